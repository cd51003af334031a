"""The restricted estimates of a noise's parameters, on which their intervals are centred.

Fitted residuals are smaller and less correlated than the noise, so maximum likelihood finds too
little of both. More curves are no cure if each has its own parameters (Neyman and Scott, 1948).
Restricted maximum likelihood adds half the log determinant of the model's information to the cost.
Its minimum is found by scoring from the fit's own, with the model linearised there. Such a bias
also makes the model's errors too small, so a large fit has those of the restricted noise.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array, is_traced, namespace
from jaxlsq.batch.evaluate import CHUNK_ENTRIES, evaluate
from jaxlsq.devices import fetched
from jaxlsq.inference import wald
from jaxlsq.noise.blocks import Settings
from jaxlsq.noise.normal import Normal
from jaxlsq.noise.parameters import Parameter, coordinate_slope, from_coordinate, to_coordinate
from jaxlsq.noise.variances import Combined, Scatter
from jaxlsq.problem.problem import Problem
from jaxlsq.results.fit import scoring
from jaxlsq.results.fit.balance import finite, settings_of
from jaxlsq.results.fit.scoring import Linearised
from jaxlsq.status import Role
from jaxlsq.tracing.guarded import guarded

INEXACT = 0.1
"""If the points are not all Gaussian, the shift is off by about this share of it in simulations."""
WELL_KNOWN = 0.25
"""A part of a deviation whose error is under this share of it is clearly above zero."""
MANY_PARAMETERS = 10
"""With fewer, the bias is about an error at most, and `stderr` need not wait for it."""


class Restricted(NamedTuple):
    """`(*batch, p)` each. But for the `bias`, they are NaN except for the parameters of a noise."""

    value: Array
    error: Array
    dof: Array
    low_power: Array
    high_power: Array
    """Each side of an interval is Wald's in this power of the parameter; zero is its logarithm."""
    bias: Array
    """What the fit's own errors gain in quadrature, so that they are no less than its bias."""

    @np.errstate(all="ignore")
    def ends(self, critical: Array) -> tuple[Array, Array]:
        xp, half = namespace(self.value), critical * self.error

        def end(half: Array, power: Array) -> Array:
            share, safe = half / xp.where(power == 1, 1, self.value), xp.where(power == 0, 1, power)
            is_open = (power != 0) & (power != 1) & (power * share <= -1)
            bent = xp.log1p(xp.where(is_open | (power == 1), 0, power * share)) / safe
            factor = xp.exp(xp.where(power == 0, share, bent))
            found = xp.where(power == 1, self.value + half, self.value * factor)
            return xp.where(is_open, xp.where(power > 0, 0, np.inf), found)

        return end(-half, self.low_power), end(half, self.high_power)


FIELDS = len(Restricted._fields)


@np.errstate(all="ignore")
def estimates(result: Any) -> Array:
    """`(B, 6 + k, p)`: the fields of `Restricted`, and any columns that replace `cov_root`."""
    xp, source, problem = result._xp, result.source, result._problem()
    blocks, size = problem.structure.options.blocks, result.layout.size
    step = 16 * CHUNK_ENTRIES // (problem.points * problem.structure.size) + 1
    step = max(problem.count, 1) if result._is_traced or source.shared else step
    chunks = (slice(i, i + step) for i in range(0, problem.count, step))
    # A sandwich mixes the shared directions with the others, and few clusters do not span them.
    is_mixed = source.options.cov == "cluster" or (source.shared and source.options.is_sandwich)
    root = result._classical_root() if is_mixed else result.cov_root
    root = root.reshape(-1, *root.shape[-2:])
    count = len(source.shared) + (problem.structure.size - len(source.shared)) * (
        problem.count if source.shared else 1
    )
    is_rebased = blocks.fits_weights or scoring.weighs_curves(blocks, source.shared, problem.count)
    is_rebased &= count >= MANY_PARAMETERS and source.options.cov == "classical"
    linearised = (_constant(_linearised(result, problem, root[i], i, is_rebased)) for i in chunks)
    scored = [scoring.scored(blocks, source.shared, is_rebased, each) for each in linearised]
    scores, bases = (xp.concatenate([xp.asarray(a) for a in b]) for b in zip(*scored, strict=True))
    own, growth, flattening, doubt, is_lost = xp.moveaxis(scores, 1, 0)
    values, roles = result.values.reshape(-1, size), result.roles.reshape(-1, size)
    errors = wald.row_norms(result.cov_root).reshape(-1, size)
    settings = settings_of(result)
    found = xp.zeros((len(values), FIELDS, size), values.dtype)
    found += np.array([np.nan] * 5 + [0], values.dtype)[:, None]
    owners = [(i, each) for i, own in enumerate(blocks.noises) for each in own.parameters]
    for i, (block, each) in enumerate(owners):
        place, slope = result.layout.place(each.name), partial(coordinate_slope, each.coordinate)
        value, error, kind = values[:, place], errors[:, place], blocks.noises[block]
        centre = from_coordinate(each.coordinate, own[:, i]) + 0 * value
        # The errors have allowed for some of the flattening already, by n/(n - p).
        more = flattening[:, i] / (settings.noise[:, block] ** 2 if kind.fits_level else 1)
        is_raised = (value == 0) & (centre > 0) & (roles[:, place] == Role.AT_BOUND)
        spread = xp.where(is_raised, error**2, error * slope(value))
        spread = spread * growth[:, i] * xp.sqrt(xp.maximum(more, 1))
        spread = xp.hypot(spread, doubt[:, i]) / slope(centre)
        if not isinstance(kind, Normal) or kind.sides:
            spread = xp.hypot(spread, INEXACT * (centre - value))
        excess = ((centre - value) ** 2 - error**2 * ~is_raised) * (count >= MANY_PARAMETERS)
        bias = xp.sign(centre - value) * xp.sqrt(xp.where(excess > 0, excess, 1)) * (excess > 0)
        powers = _powers(kind, each, spread / centre)
        dof = settings.dof[:, block] if isinstance(kind, Normal) else np.inf
        fields = xp.stack([centre, spread, *(a + 0 * centre for a in (dof, *powers)), bias], axis=1)
        is_found = ((roles[:, place] == Role.FREE) | is_raised) & xp.isfinite(centre + spread)
        here = is_found[:, None, None] & (np.arange(size) == place)
        found = xp.where(here, fields[..., None], found)
    if is_rebased:
        # A global fit's last column may be the bias that bounds give it.
        own_columns = np.delete(np.arange(bases.shape[1]), source.shared)
        root, rest = xp.split(root, [bases.shape[1]], axis=2)
        root = xp.where(xp.isfinite(root), finite(root) @ bases, root)
        # One curve whose noise has run off does not take the errors of the shared parameters.
        is_lost, is_shared = is_lost.any(axis=1), ~(root != 0)[..., own_columns].any(axis=-1)
        is_kept = is_shared & ~(is_lost | ~result.converged.ravel()).all()
        root = xp.where((is_lost[:, None] & ~is_kept)[..., None], np.nan, root)
        found = xp.concatenate([found, root.mT, rest.mT], axis=1)
    return _constant(found)


def for_new_data(result: Any) -> Settings:
    """`(B, K)`: the settings, with the restricted noise if the errors are those of that."""
    settings, blocks, xp = settings_of(result), result.source.options.blocks, result._xp
    if not blocks.parameters or result._restricted_root is None:
        return settings
    values = result._restricted_fields().value.reshape(-1, result.layout.size)
    own = xp.stack(
        [
            to_coordinate(a.coordinate, values[:, result.layout.place(a.name)])
            for a in blocks.parameters
        ],
        axis=1,
    )
    owner = [i for i, noise in enumerate(blocks.noises) for _ in noise.parameters]
    is_found = ~xp.isnan(own)
    has_own = (is_found[..., None] & np.equal.outer(owner, range(len(blocks)))).any(axis=1)
    own = xp.where(is_found, without_slope(own, settings.own), settings.own)
    return settings._replace(
        own=own, noise=xp.where(has_own & blocks.fit_levels, 1, settings.noise)
    )


def without_slope(found: Array, values: Array) -> Array:
    """What was `found` from the fit as a constant, with no finite derivative by its `values`."""
    if not is_traced(values):
        return found
    zero = jnp.nan_to_num(values - jax.lax.stop_gradient(values))
    return jax.lax.stop_gradient(found) + guarded(jax.lax.sqrt_p, (("accuracy", None),), zero)


def _powers(noise: Any, parameter: Parameter, share: Array) -> tuple[Array, Array]:
    """Those of `Restricted`, for a parameter whose error is this `share` of it."""
    if parameter.coordinate != "square":
        return (float(parameter.coordinate == "plain"),) * 2
    if isinstance(noise.form, Combined | Scatter):
        # A part of a variance may be zero, which its square can reach and its logarithm cannot.
        return (2 * namespace(share).maximum(1 - WELL_KNOWN / share, 0),) * 2
    # A short series may be a random walk, whose deviation has no limit.
    return 0.0, -1.0 * (noise.is_serial and not noise.parameters[-1].is_fixed)


def _constant(tree: Any) -> Any:
    return jax.lax.stop_gradient(tree) if is_traced(tree) else tree


def _linearised(
    result: Any, problem: Problem, root: Array, fits: slice, releases: bool
) -> Linearised:
    some, xp, converged = problem.take(fits), result._xp, result.converged.ravel()[fits]
    blocks, data = some.structure.options.blocks, fetched(some.data)
    root = finite(root[..., : some.structure.size])
    is_held = result.roles.reshape(-1, root.shape[1])[fits] == Role.AT_BOUND
    places = [result.layout.place(each.name) for each in blocks.parameters]
    is_square = [releases and a.is_stepped and a.coordinate == "square" for a in blocks.parameters]
    is_zero = is_held & (result.solution.reshape(-1, root.shape[1])[fits] == 0)
    is_released = is_zero[:, places] & np.array(is_square)
    is_held &= ~(is_released[..., None] & np.equal.outer(places, range(root.shape[1]))).any(axis=1)
    # The row of a deviation of zero is that of its square, scaled to the root of its length.
    squares = root[:, places] * wald.row_norms(root[:, places])[..., None]
    rows, root = scoring.holding(root) * is_held[..., None], root[:, result._free]
    values, slopes = evaluate(some, gradients=True, traced=result._is_traced)
    units = np.eye(len(blocks.parameters), dtype=root.dtype)
    blank = xp.zeros((*some.start.shape, len(units)), root.dtype)
    chain = blocks.own_values(some.start, data.prior).added(blank, [*units])
    pull = 0 * root[:, 0]
    if (priors := blocks.priors).count:
        more = priors.slopes(data.prior, some.start) @ root
        is_own = ~np.array(priors.is_shared[: priors.count] or False)
        residuals = finite(priors.residuals(data.prior, some.start)) * is_own
        pull = xp.vecdot(more, residuals[..., None], axis=1).astype(root.dtype)
        if result.source.shared:
            more = more * priors.shares(xp.maximum(converged.sum(), 1.0))[: priors.count, None]
        rows = xp.concatenate([rows, more], axis=1)

    def limit(each: Parameter, side: int) -> Array:
        natural = [(-np.inf, np.inf)[side] if a is None else a for a in (each.low, each.high)][side]
        is_free = each.place < some.structure.size
        found = (data.bounds[side][..., each.place] if is_free else natural) + blank[:, 0, 0]
        return to_coordinate(each.coordinate, found)

    limits = [xp.stack([limit(each, side) for each in blocks.parameters], 1) for side in (0, 1)]
    return Linearised(
        data._replace(inputs=()),
        jax.tree.map(lambda array: array[fits], settings_of(result)),
        values,
        finite(slopes) @ root,
        xp.where(is_released[:, None], squares.mT, finite(root.mT @ chain)),
        (rows.mT @ rows).astype(root.dtype),
        pull,
        xp.stack(limits).astype(root.dtype),
        is_released,
        converged,
    )
