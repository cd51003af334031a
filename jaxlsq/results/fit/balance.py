"""What a result reads off its blocks: their noise, sums and shares of the information."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array, namespace
from jaxlsq.batch.evaluate import CHUNK_ENTRIES, evaluate
from jaxlsq.devices import fetched
from jaxlsq.inference import wald
from jaxlsq.inference.covariance import huber_factor, noise, rank_cut
from jaxlsq.inference.sandwich import gram_root
from jaxlsq.noise.base import Points, Tally, Weighted
from jaxlsq.noise.blocks import Blocks, Settings
from jaxlsq.noise.normal import Normal
from jaxlsq.noise.parameters import NoiseValues, to_coordinate
from jaxlsq.noise.serial import Serial
from jaxlsq.problem.problem import Data, Problem
from jaxlsq.problem.setup import Specification
from jaxlsq.results.fit.assemble import free_positions
from jaxlsq.status import Role, Status

LEAST_FREE = 1e-8
"""A residual with less freedom than this is rounding."""
PER_SHORTFALL = 2 / (1 + 1.96**2)
"""Student's 95% interval allows for a variance that is short by b, if 1/dof gains this times b."""


def settings_of(result: Any) -> Settings:
    """`(B, K)`."""
    blocks = result.source.options.blocks
    found = blocks.settings(result.settings.reshape(-1, blocks.settings_length))
    if not blocks.parameters:
        return found
    values, places = result.solution.reshape(-1, result.layout.size), result.layout.places
    own = [
        to_coordinate(each.coordinate, values[:, int(np.ravel(places[each.name])[0])])
        for each in blocks.parameters
    ]
    return found._replace(own=result._xp.stack(own, axis=-1))


def settings_of_one(result: Any) -> Settings:
    """`(K,)`, of one fit."""
    return jax.tree.map(lambda array: array[0], settings_of(result))


def levels(result: Any) -> Array:
    """`(B, K)`: the noise of a point of unit weight; one where it is known."""
    blocks, settings = result.source.options.blocks, settings_of(result)
    if blocks.is_known:
        return result._xp.ones_like(settings.scale)
    if len(blocks) > 1 or result.source.shared:
        return settings.noise
    return result._xp.reshape(result._level, (-1, 1))


@np.errstate(all="ignore")
def robust_level(result: Any) -> Array:
    """`(B,)`: the noise that Huber's errors of one block assume, which discounts outliers."""
    found, dof, count = tally(result), result.dof.reshape(-1, 1), result.n_obs.reshape(-1, 1)
    gain = huber_factor(found.slopes, found.square_slopes, count, dof)
    return (gain * noise(found.scores, dof))[:, 0]


def points_of(data: Data, values: Array) -> Points:
    xp = namespace(values, data.y)
    return jax.tree.map(lambda each: xp.broadcast_to(each, values.shape), data.points(values))


@np.errstate(all="ignore")
def tally(result: Any) -> Tally:
    """`(B, K)` sums at the estimates."""
    problem = result._problem()
    values, data = evaluate(problem, gradients=False, traced=result._is_traced)[0], problem.data
    return result.source.options.blocks.tally(
        data.block, points_of(data, values), settings_of(result)
    )


def weighed(
    result: Any, problem: Problem, fits: slice | Array, *, for_errors: bool = False
) -> tuple[Array, Array]:
    """The Jacobian `(B, n, p)` and the residuals `(B, n)` of some fits, weighed by their noise."""
    slopes, found = _weighed(result, problem, fits, for_errors)
    return finite(slopes), finite(found.residual)


def finite(array: Array) -> Array:
    return namespace(array).nan_to_num(array, posinf=0, neginf=0)


@np.errstate(all="ignore")
def _weighed(
    result: Any, problem: Problem, fits: slice | Array, for_errors: bool
) -> tuple[Array, Weighted]:
    blocks, problem = result.source.options.blocks, problem.take(fits)
    settings = jax.tree.map(lambda array: array[fits], settings_of(result))
    values, slopes = evaluate(problem, gradients=True, traced=result._is_traced)
    if for_errors and (blocks.is_balanced or blocks.fits_weights):
        settings = settings._replace(level=settings.noise)
    return whitened(blocks, fetched(problem.data), settings, values, slopes, for_errors)


def whitened(
    blocks: Blocks,
    data: Data,
    settings: Settings,
    values: Array,
    slopes: Array,
    for_errors: bool = False,
) -> tuple[Array, Weighted]:
    """The model's weighted `slopes` `(B, n, k)`, over their noise."""
    xp = namespace(values)
    found = blocks.weigh(data.block, points_of(data, values), settings, for_errors=for_errors)
    columns = xp.moveaxis(slopes, -1, 0)
    slopes = slopes * xp.broadcast_to(found.factor, values.shape)[..., None]
    if found.lags:
        slopes += xp.moveaxis(data.earlier(columns) * xp.asarray(sum(found.lags)), 0, -1)
    return slopes, found


@np.errstate(all="ignore")
def _information_rows(result: Any, problem: Problem, fits: slice) -> list[Array]:
    """Each block's `(B, m, p)`, with those for the levels of noise that are parameters."""
    (slopes, found), blocks = _weighed(result, problem, fits, True), result.source.options.blocks
    parts = [slice(block.first, block.end) for block in result.source.blocks]
    if blocks.fits_weights or not blocks.level_places:
        return [finite(slopes[:, part]) for part in parts]
    some, xp = problem.take(fits), namespace(slopes)
    values = blocks.own_values(some.start, fetched(some.data.prior))
    slopes, rests = _with_noises(values, slopes, found)
    ends = np.cumsum([len(each.parameters) for each in blocks.noises])
    pairs = zip(parts, xp.split(rests[:, :-1].mT, ends[:-1], axis=1), strict=True)
    return [finite(xp.concatenate([slopes[:, part], rest], axis=1)) for part, rest in pairs]


def _with_noises(values: NoiseValues, slopes: Array, found: Weighted) -> tuple[Array, Array]:
    """The points' rows with the columns of the noises' parameters; and the rest `(B, p + 1, Q)`."""
    rests = values.rows([own.summed(found.residual) for own in found.own], slopes.shape[-1])
    return values.added(slopes.mT, found.cross).mT, rests


@np.errstate(all="ignore")
def system(result: Any, problem: Problem) -> Array:
    """`(B, m, p + 1)`: the rows of the points, with the residual last, and those of their noise."""
    (slopes, found), parts = _weighed(result, problem, slice(None), False), []
    if (blocks := result.source.options.blocks).parameters:
        values = blocks.own_values(problem.start, fetched(problem.data.prior))
        for row in found.further:
            columns = values.added(np.zeros_like(slopes.mT), row.cross).mT
            parts.append(np.dstack([columns, row.residual]))
        slopes, rests = _with_noises(values, slopes, found)
        parts.append(rests.mT)
    return finite(np.hstack([np.dstack([slopes, found.residual]), *parts]))


def leverages(result: Any, problem: Problem, fits: Array) -> Array:
    """`(B, n)`: those of some fits' points, short of one. A global fit needs all its curves."""
    slopes = weighed(result, problem, fits, for_errors=True)[0]
    blocks, some = problem.structure.options.blocks, problem.take(fits)
    shared, data = list(result.source.shared), fetched(some.data)
    if (priors := blocks.priors).count:
        rows = priors.slopes(data.prior, some.start)
        rows = rows * priors.shares(np.float64(len(fits)))[: priors.count, None] if shared else rows
        slopes = np.concatenate([slopes, rows], axis=1)
    slopes = slopes * (data.lower < data.upper)[..., None, :]

    def basis(columns: Array) -> Array:
        unit = np.nan_to_num(wald.ratio(columns, wald.row_norms(columns.mT)[..., None, :]))
        vectors, singular, _ = np.linalg.svd(unit, full_matrices=False)
        return vectors * (singular > rank_cut(unit.dtype))[..., None, :]

    own = basis(np.delete(slopes, shared, axis=2))
    found = (own**2).sum(axis=2)
    if shared:
        rest = slopes[..., shared] - own @ (own.mT @ slopes[..., shared])
        found += (basis(rest.reshape(-1, len(shared))) ** 2).sum(axis=1).reshape(found.shape)
    return np.minimum(found[:, : problem.points], 1 - LEAST_FREE)


def shares(result: Any) -> Array:
    """`(B, K, k, k)`: each block's share of the information, in the basis of `cov_root`.

    If weights are fitted, Q more follow: how that changes within the errors of those weights.
    The last is then their `_shortfall`.
    """
    xp, source, problem = result._xp, result.source, result._problem()
    cov_root = result.cov_root.reshape(-1, *result.cov_root.shape[-2:])[:, result._free]
    step = (
        problem.count
        if result._is_traced
        else 16 * CHUNK_ENTRIES // (problem.points * cov_root.shape[1]) + 1
    )

    def of(fits: slice) -> Array:
        each = [rows @ finite(cov_root[fits]) for rows in _information_rows(result, problem, fits)]
        found = [rows.mT @ rows for rows in each]
        if source.options.blocks.fits_weights:
            basis = xp.concatenate(each, axis=1)
            changes = _doubts(result, problem, fits, cov_root[fits], basis)
            found += [basis.mT @ change for change in changes]
        return xp.stack(found, axis=1)

    found = xp.concatenate([of(slice(i, i + step)) for i in range(0, problem.count, step)])
    has_one_noise = all(
        each.is_fixed or each.place in source.shared for each in source.options.blocks.parameters
    )
    if source.options.blocks.fits_weights:
        found = xp.concatenate([found, _shortfall(result, found, has_one_noise)], axis=1)
    if not source.shared:
        return found
    # The columns of the shared parameters stand for the same direction in every curve.
    is_shared = np.isin(np.arange(cov_root.shape[-1]), source.shared)
    total = xp.where(result.converged.reshape(-1, 1, 1, 1), found, 0).sum(axis=0)
    if source.options.blocks.fits_weights and not has_one_noise:
        # The errors of the curves' own weights are independent, and so add in quadrature.
        is_doubt = np.isin(np.arange(len(total)), range(len(source.blocks), len(total) - 1))
        is_doubt = is_doubt[:, None, None]
        total = xp.where(is_doubt, total / xp.sqrt(xp.maximum(result.converged.sum(), 1)), total)
    return xp.where(np.outer(is_shared, is_shared), total, found)


def _shortfall(result: Any, shares: Array, has_one_noise: bool) -> Array:
    """`(B, 1, k, k)`: by how much the variances would grow with restricted maximum likelihood.

    Fitted residuals are smaller and less correlated than the noise. One step towards the restricted
    estimates moves each independent error of the noises by the trace of its share. The errors allow
    for the part of that which is in the level.
    """
    xp, blocks = result._xp, result.source.options.blocks
    own, doubts = shares[:, : len(blocks)], shares[:, len(blocks) :]
    steps = xp.trace(doubts, axis1=-2, axis2=-1)
    if has_one_noise:
        steps = xp.where(result.converged.reshape(-1, 1), steps, 0).sum(axis=0, keepdims=True)
    allowed = xp.nan_to_num(xp.where(blocks.fit_levels, settings_of(result).noise ** 2 - 1, 0))
    grown = (2 * steps[..., None, None] * doubts).sum(axis=1, keepdims=True)
    return grown - (allowed[..., None, None] * own).sum(axis=1, keepdims=True)


@np.errstate(all="ignore")
def _doubts(
    result: Any, problem: Problem, fits: slice, cov_root: Array, basis: Array
) -> Iterator[Array]:
    """How the rows of the `basis` `(B, n, k)` shrink, for Q independent errors of the noises."""
    some, xp = problem.take(fits), result._xp
    blocks, data = some.structure.options.blocks, fetched(some.data)
    values, columns = evaluate(some, gradients=blocks.is_serial, traced=result._is_traced)
    points, count = points_of(data, values), len(blocks.parameters)
    settings = jax.tree.map(lambda array: array[fits], settings_of(result))
    blank = xp.zeros((*some.start.shape, count), cov_root.dtype)
    chain = blocks.own_values(some.start, data.prior).added(
        blank, [*np.eye(count, dtype=blank.dtype)]
    )
    root = gram_root(finite(cov_root.mT @ chain))

    def changes(
        kind: type, slopes_of: Callable[[Any, Points], Any], rows: Array
    ) -> Iterator[Array]:
        slopes = []
        for i, each in enumerate(blocks.given(settings)):
            own = (
                slopes_of(each, points) if isinstance(each, kind) else [0.0] * len(each.parameters)
            )
            here = points.used if data.block is None else points.used & (data.block == i)
            slopes += [xp.where(here, xp.asarray(slope), 0) for slope in own]
        doubts = xp.moveaxis(xp.stack(slopes, axis=-1) @ root, -1, 0)
        return (finite(rows * doubt[..., None]) for doubt in doubts)

    found = changes(Normal, lambda noise, points: noise.slopes(points), basis)
    if not blocks.is_serial:
        return found
    earlier = data.earlier(xp.moveaxis(columns, -1, 0)) / blocks.along(data.block, settings.noise)
    earlier = xp.moveaxis(earlier, 0, -1) @ finite(cov_root)
    return map(operator.add, found, changes(Serial, Serial.lag_slopes, earlier))


def welch_terms(result: Any) -> dict[str, Array]:
    """With the batch axes: each block's share of the information, and the dof of its noise."""
    options = result.source.options
    blocks, xp, shares = options.blocks, result._xp, result._shares
    is_known = blocks.known & ~(blocks.fit_levels & (not blocks.fits_weights))
    dof = xp.where(
        is_known & (not options.is_sandwich), np.inf, blocks.pooled(settings_of(result).dof)
    )
    shares, doubts = shares[..., : len(blocks), :, :], shares[..., len(blocks) :, :, :]
    if levels := blocks.levels:
        # Blocks that share a level have one estimate of noise, so the first stands for them all.
        members = np.equal.outer(np.arange(len(levels)), levels).astype(shares.dtype)
        shares = xp.einsum("ab,...bij->...aij", members, shares)
    found = {}
    if blocks.fits_weights and not options.is_sandwich:
        doubts, shortfall = doubts[..., :-1, :, :], doubts[..., -1, :, :]
        found = {"shortfall": shortfall} if result._restricted_root is None else {}
        # A variance changes by twice such a share, as one with half a degree of freedom does.
        shares = xp.concatenate([shares, doubts], axis=-3)
        dof = xp.pad(dof, ((0, 0), (0, doubts.shape[-3])), constant_values=0.5)
    # A sandwich's shares are scaled to add up to one, which would take the priors' from them.
    is_sandwich = options.is_sandwich or (options.has_block_sandwich and not blocks.priors.count)
    return found | {
        "shares": shares,
        "dof": result._batched(dof),
        "is_sandwich": xp.full(result.batch_shape, is_sandwich),
    }


def welch_dof(cov_root: Array, terms: dict[str, Array], gradient: Array) -> Array:
    """Those of quantities with the gradients `(*batch, *points, p)`, by Welch and Satterthwaite.

    A variance is a sum over the blocks, and is only as sure as their estimates of noise.
    """
    xp = namespace(cov_root, gradient)
    along = gradient.reshape(*cov_root.shape[:-2], -1, gradient.shape[-1]) @ cov_root
    along = xp.nan_to_num(wald.ratio(along, wald.row_norms(along)[..., None]))
    parts = xp.einsum("...qi,...eij,...qj->...qe", along, terms["shares"], along)
    whole = xp.nan_to_num(wald.ratio(parts, parts.sum(axis=-1, keepdims=True)))
    parts = xp.where(xp.asarray(terms["is_sandwich"])[..., None, None], whole, parts)
    inverse = (parts**2 / terms["dof"][..., None, :]).sum(axis=-1)
    if "shortfall" in terms:
        inverse += PER_SHORTFALL * xp.maximum(((along @ terms["shortfall"]) * along).sum(-1), 0)
    with np.errstate(divide="ignore"):
        return (1 / inverse).reshape(gradient.shape[:-1])


def prior_cost(result: Any) -> Array:
    """`(B,)`. The curves of a global fit have equal shares of that of a shared parameter."""
    blocks, xp = result.source.options.blocks, result._xp
    priors = (
        result._problem().structure.options.blocks.priors if blocks.priors.tied else blocks.priors
    )
    squares = priors.residuals(fetched(result.data.prior), result._free_values) ** 2
    if result.source.shared:
        curves = xp.maximum(result.converged.sum(), 1)
        squares = squares * blocks.priors.shares(curves * 1.0)[: blocks.priors.count] ** 2
    return squares.sum(axis=1) * blocks.unit(settings_of(result))


def prior_counts(blocks: Blocks, prior: Array | None, batch: tuple[int, ...]) -> tuple[Array, ...]:
    """`(*batch,)` twice: the priors that count as points: each fit's own, and the shared ones.

    If the noise is not known, the data's degrees of freedom allow for them in another way.
    """
    priors = blocks.priors
    if not (priors.count and blocks.is_known):
        return (np.zeros(batch, np.int32),) * 2
    xp, counts = namespace(prior), priors.in_force(fetched(prior))
    is_shared = np.array(priors.is_shared[: priors.count] or False)
    each = ((counts & flags).sum(axis=-1, dtype=np.int32) for flags in (~is_shared, is_shared))
    return tuple(xp.broadcast_to(a, (math.prod(batch),)).reshape(batch) for a in each)


def with_priors_counted(
    fields: dict[str, Any], spec: Specification, blocks: Blocks, prior: Array | None
) -> dict[str, Any]:
    """A result's fields, with a degree of freedom for each prior if the noise is known."""
    if not (blocks.priors.count and blocks.is_known):
        return fields
    (own, shared), n_obs = prior_counts(blocks, prior, spec.batch), fields["n_obs"]
    xp, free = namespace(own, n_obs), spec.model.free
    is_fitted = fields["roles"][..., free_positions(free, fields["layout"])] != Role.FIXED
    is_fitted &= ~spec.model.is_tied_entry
    is_shared = np.isin(np.arange(free.size), spec.shared)

    def counted(dof: Array, n_obs: Array, size: Array, priors: Array) -> Array:
        # The solver leaves no fewer than none, where the points alone are too few.
        dof = xp.where(dof > 0, dof, xp.minimum(n_obs - size, 0)).astype(dof.dtype)
        return xp.maximum(dof + priors, 0).astype(dof.dtype)[()]

    size = (is_fitted & ~is_shared).sum(axis=-1)
    fields = fields | {"dof": counted(fields["dof"], n_obs, size, own)}
    if not spec.shared:
        return fields
    good = fields["status_code"] == Status.CONVERGED
    n_obs, size, own = (xp.where(good, each, 0).sum() for each in (n_obs, size, own))
    size += (is_fitted & is_shared).sum(axis=-1).max()
    return fields | {"global_dof": counted(fields["global_dof"], n_obs, size, own + shared.max())}
