"""Whether a nonlinear fit agrees with its data and its priors, and they with each other."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array, namespace
from jaxlsq.batch import large
from jaxlsq.batch.evaluate import evaluate
from jaxlsq.devices import fetched
from jaxlsq.inference.diagnostics_tests import UNDEFINED, Test, orthonormal
from jaxlsq.inference.goodness import (
    Cumulants,
    Misfit,
    Regression,
    inverse_root,
    misfit_pvalue,
    misfit_sums,
)
from jaxlsq.inference.wald import chi2_tail, row_norms
from jaxlsq.noise.base import Noise, Points, Tuning
from jaxlsq.noise.likelihoods import Custom
from jaxlsq.problem.problem import Problem
from jaxlsq.results.fit import balance
from jaxlsq.status import Role

CHUNK_POINTS = 2**14
"""The many arrays for so many points stay in a processor's cache."""
SKEWED = 0.1
"""A share of doubt in a user's noise: the model may give the median of a skewed y, not its mean."""
FEWEST_LEFT = 1
"""A block whose noise is not known needs so many degrees of freedom to contradict another."""


def _by_chunks(result: Any, function: Callable[[Problem, slice], Array]) -> Array:
    """`function(problem, fits)` for all the fits, a few at a time."""
    problem = result._problem()
    step = problem.count if result._is_traced else CHUNK_POINTS // problem.points + 1
    with np.errstate(all="ignore"):
        found = [function(problem, slice(i, i + step)) for i in range(0, problem.count, step)]
    return namespace(*found).concatenate(found)


def _regressed(
    result: Any,
    system: Callable[[Problem, slice], tuple[Any, ...]],
    then: Callable[..., Array],
    *,
    is_pooled: bool,
) -> Array:
    """`then(fits, regression, *system)`, where a system begins with its columns and targets.

    Unless `is_pooled`, the shared parameters are taken as known.
    """
    is_shared = np.isin(np.arange(result.source.model.free.size), result.source.shared)
    if is_pooled:
        products = _by_chunks(result, lambda *some: Regression.products(*system(*some)[:2]))
        whole = Regression.of(products, is_shared)

    def of(problem: Problem, fits: slice) -> Array:
        columns, *rest = system(problem, fits)
        if is_pooled:
            return then(fits, Regression._make(a[fits] for a in whole), columns, *rest)
        own = Regression.of(
            Regression.products(columns * ~is_shared, rest[0]), np.zeros_like(is_shared)
        )
        return then(fits, own, columns, *rest)

    return _by_chunks(result, of)


def _moving(result: Any, fits: slice) -> Array:
    """`(B, 1, p)`: the parameters that were fitted, in the fits that converged."""
    roles, good = result._rows((result.roles, result.converged), fits)
    is_tied = result.source.model.is_tied_entry
    return ((roles[:, result._free] != Role.FIXED) & good[:, None] & ~is_tied)[:, None]


def _prior_residuals(
    result: Any, some: Problem, fits: slice, *, is_pooled: bool
) -> tuple[Array, Array]:
    """The priors' `(B, k)`, and which of them count.

    One that is on shared parameters counts in the first curve of the whole, and in none by itself.
    """
    priors, flat, start = some.structure.options.blocks.priors, fetched(some.data.prior), some.start
    xp = namespace(start, flat)
    if not priors.count:
        return start[:, :0], start[:, :0] > 0
    counts = xp.broadcast_to(priors.in_force(flat), (len(start), priors.count))
    if priors.is_shared:
        good = result.converged.ravel()
        is_first = (np.arange(len(good))[fits] == xp.argmax(good))[:, None] & is_pooled
        counts = counts & (is_first | ~np.array(priors.is_shared[: priors.count]))
    return xp.where(counts, priors.residuals(flat, start), 0), counts


def _prior_slopes(some: Problem, counts: Array) -> Array:
    """`(B, k, p)`."""
    if not counts.size:
        return some.start[:, None][:, :0]
    slopes = some.structure.options.blocks.priors.slopes(fetched(some.data.prior), some.start)
    return namespace(slopes, counts).where(counts[..., None], slopes, 0)


def _each_point(
    result: Any, some: Problem, values: Array, method: str, fits: slice = slice(None)
) -> tuple[Any, Points]:
    """What that method of its noise gives for each point, and the points."""
    data, blocks = fetched(some.data), result.source.options.blocks
    points = balance.points_of(data, values)

    def of(noise: Any, points: Points) -> Any:
        mean, y = (namespace(values).where(points.used, each, 1) for each in points[:2])
        return getattr(noise, method)(mean, y, points.sigma)

    settings = jax.tree.map(lambda array: array[fits], balance.settings_of(result))
    return blocks.each(data.block, points, of, settings), points


def chi2(result: Any) -> Array:
    """`(B,)`: that of the data alone."""

    def of(problem: Problem, fits: slice) -> Array:
        values = evaluate(some := problem.take(fits), gradients=False, traced=result._is_traced)[0]
        found, points = _each_point(result, some, values, "misfit", fits)
        return namespace(values).where(points.used, found.term, 0).sum(axis=1)

    return _by_chunks(result, of)


def pvalue(result: Any, *, is_pooled: bool = False, rank: Array = None) -> Array:
    """`(B,)`: that of each fit; or that of a global fit as a whole, repeated.

    `rank` is one experiment's share of the parameters of a joint fit.
    """

    is_sparse = getattr(result, "_is_factored", False) and not result._is_traced

    def system(problem: Problem, fits: slice) -> tuple[Array, Array, Misfit, Cumulants]:
        some, good = problem.take(fits), result._rows(result.converged, fits)[:, None]
        values, slopes = evaluate(some, gradients=not is_sparse, traced=result._is_traced)
        found, points = _each_point(result, some, values, "tested", fits)
        residuals, counts = _prior_residuals(result, some, fits, is_pooled=is_pooled)
        xp = namespace(values)
        used = xp.concatenate([points.used, counts], axis=1) & good

        def joined(of_points: Array, of_priors: Array) -> Array:
            both = zip((of_points, of_priors), (values.shape, counts.shape), strict=True)
            whole = xp.concatenate([xp.broadcast_to(*pair) for pair in both], 1, dtype=values.dtype)
            return whole if xp is np and used.all() else xp.where(used, whole, 0)

        of_priors = Misfit(residuals**2, -residuals, 1.0), Cumulants()
        misfit, cumulants = jax.tree.map(joined, found, of_priors)
        if is_sparse:
            return some, cumulants.drift, misfit, cumulants
        rows = _prior_slopes(some, counts)
        # The slopes of the points have their weights in them.
        columns = xp.concatenate([slopes * points.sigma[..., None], rows], axis=1)
        columns = columns * misfit.root[..., None]
        columns = xp.where(xp.isfinite(columns) & _moving(result, fits), columns, 0)
        return columns, cumulants.drift, misfit, cumulants

    def sums(_: slice, drift: Regression, columns: Array, *rest: Any) -> Array:
        return misfit_sums(rest[1], rest[2], *drift.projected(columns), rank)

    def sparse_sums(problem: Problem, fits: slice) -> Array:
        some, drift, misfit, cumulants = system(problem, fits)
        return misfit_sums(misfit, cumulants, *large.projected(some, misfit.root, drift), rank)

    if is_sparse:
        found = _by_chunks(result, sparse_sums)
    else:
        found = _regressed(result, system, sums, is_pooled=is_pooled)
    with np.errstate(all="ignore"):
        return misfit_pvalue(found.sum(axis=0) + 0 * found if is_pooled else found)


def _system(
    result: Any, problem: Problem, fits: slice, *, is_pooled: bool = False
) -> tuple[Array, Array]:
    """The columns and the residuals of the points and then the priors, in units of their noise."""
    slopes, residuals = balance.weighed(result, problem, fits, for_errors=True)
    of_priors, counts = _prior_residuals(
        result, some := problem.take(fits), fits, is_pooled=is_pooled
    )
    rows = _prior_slopes(some, counts)
    xp = namespace(slopes, rows)
    columns = xp.where(_moving(result, fits), xp.concatenate([slopes, rows], axis=1), 0)
    return columns, xp.nan_to_num(xp.concatenate([residuals, of_priors], axis=1))


def pull(result: Any) -> Array:
    """`(B, all the parameters)`: the step to the minimum that there would be without bounds."""
    xp, size = result._xp, result.layout.size
    is_pooled = bool(result.source.shared) and not result.source.is_part

    def step(fits: slice, regression: Regression, *_: Array) -> Array:
        found = -regression.coefficients
        if not result.source.model.tied:
            return found @ np.eye(size, dtype=found.dtype)[result._free]
        # The ties follow as they do in the covariance.
        root = xp.nan_to_num(result._rows(result.cov_root, fits), posinf=0, neginf=0)
        free = root[:, result._free] * _moving(result, fits).mT
        inverse = inverse_root(free @ free.mT)
        return (root @ free.mT @ inverse @ inverse.mT @ found[..., None])[..., 0]

    is_pinned = (result.roles == Role.AT_BOUND).reshape(-1, size).any(axis=1, keepdims=True)
    system = partial(_system, result, is_pooled=is_pooled)
    found = _regressed(result, system, step, is_pooled=is_pooled)
    return xp.where(is_pinned.any() if is_pooled else is_pinned, found, 0)


@np.errstate(all="ignore")
def agreement(result: Any) -> tuple[Test, str]:
    """Of one fit: whether its blocks and its priors want the same parameters; and the worst.

    Each block would gain something with parameters of its own. In units of the noise that it would
    then have, those gains sum to χ², on the parameters that would be added.
    """
    source, problem = result.source, result._problem()
    (columns,), (residuals,) = _system(result, problem, slice(None))
    # What all of them would gain, if it were not for a bound, is no disagreement.
    whole, used = orthonormal(columns), balance.points_of(problem.data, problem.data.y).used[0]
    residuals = residuals - whole @ (residuals @ whole)
    parts = [
        (repr(block.name) if block.path else "the data", block.first, block.end, noise)
        for block, noise in zip(source.blocks, source.options.blocks.noises, strict=True)
    ]
    gains, added = {}, -whole.shape[1]
    for name, first, end, noise in [*parts, ("the priors", problem.points, len(residuals), None)]:
        if first == end:
            continue
        basis, ours = orthonormal(columns[first:end]), residuals[first:end]
        gain, rank = row_norms(ours @ basis) ** 2, basis.shape[1]
        if noise and not (noise.is_known and noise.has_test):
            left, rest = used[first:end].sum() - rank, ours @ ours - gain
            # With Bartlett's correction, for the sake of short experiments.
            gain = (left + rank / 2 - 1 / 2) * np.log1p(gain / rest) if left >= FEWEST_LEFT else 0
        gains[name], added = np.nan_to_num(gain), added + rank
    total = np.float64(sum(gains.values()))
    worst = max(gains, key=lambda name: gains[name])
    return Test(float(total), float(chi2_tail(total, np.float64(added)))), worst


@np.errstate(all="ignore")
def chances(result: Any, fit: Array) -> Array:
    """`(n,)`, of one fit: about that of each residual, by its deviance if it is a count's.

    A user's likelihood has said that its tails are not Gaussian, but not what they are. If it is
    not least at y, y less the fit is no residual at all, and this is NaN.
    """
    found, points = _each_point(result, result._problem(), fit[None], "misfit")
    tail = chi2_tail(np.asarray(found.term[0]), np.ones(1))

    def of(noise: Noise, points: Points) -> Array:
        if not isinstance(noise, Custom):
            return tail * noise.is_scored
        is_apart = (noise.weigh(points, Tuning()).score * points.residual < 0).any()
        return np.full(len(tail), np.nan if is_apart else 1)

    block, settings = fetched(result.data.block), balance.settings_of(result)
    return result.source.options.blocks.each(block, points, of, settings)


def _is_users(noise: Noise) -> bool:
    """A loss that is linear in the model is not the density of y, and the test does not hold."""
    return isinstance(noise, Custom) and not noise.is_linear


@np.errstate(all="ignore")
def noise_test(result: Any, fit: Array, jacobian: Array) -> Test:
    """Of one fit by a user's likelihood: the noise that its scores show, over what it states.

    If the loss is least at y, the product of the residual and the score has a mean of one. Else
    the square of the score has the mean of the curvature (White, 1982), each by its leverage.
    Neither holds for weights, which may stand for precisions or for repeats.
    """
    blocks, data = result.source.options.blocks, fetched(result.data)
    points = balance.points_of(data._replace(y=data.y[0]), fit)
    ours = points.used & blocks.each(
        data.block, points, lambda noise, _: np.array(_is_users(noise))
    )
    if not ours.any() or (points.weight[ours] != 1).any():
        return UNDEFINED
    settings = balance.settings_of_one(result)
    found = jax.tree.map(np.asarray, blocks.weigh(data.block, points, settings))
    columns = np.nan_to_num(jacobian * found.factor[:, None])
    leverage = (orthonormal(columns) ** 2).sum(axis=1)[ours]
    seen, stated = (found.score * points.residual)[ours], 1 - leverage
    weights = stated
    if (seen < 0).any():
        weights = leverage
        seen, stated = weights * found.residual[ours] ** 2, weights * (1 - found.excess[ours])
    if stated.sum() <= 0:
        return Test(np.inf, 0.0) if result.dof > 0 else UNDEFINED
    share = seen.sum() / stated.sum()
    # The first is the variance that Gaussian noise would give it, which few points may not show.
    least = 2 * (weights**2).sum() / weights.sum() ** 2
    variance = max(least, ((seen / seen.sum() - stated / stated.sum()) ** 2).sum()) + SKEWED**2
    return Test(float(share), float(chi2_tail(share * 2 / variance, 2 / variance)))
