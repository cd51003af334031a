"""Profile and bootstrap intervals of a nonlinear result."""

import dataclasses
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.backends.placement import sent_ahead
from jaxlsq.batch import refits
from jaxlsq.batch.pooled import solve_global
from jaxlsq.batch.stages import solve_eagerly
from jaxlsq.inference import wald
from jaxlsq.inference.delta import linearize_function
from jaxlsq.problem import axes
from jaxlsq.problem.options import ROBUST_LOSSES, check_count
from jaxlsq.problem.problem import Problem
from jaxlsq.results.fit.assemble import result_fields
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.status import Role, Status

BLOCK_POINTS = 2**23
"""A batch is refitted about this many points at a time."""
STAYED = 1e-3
"""A bootstrap interval under this share of Wald's is taken to have no width."""
MOST_PER_CURVE = 32
"""Up to so many parameters of the curves' own are profiled by global fits."""
FROM_ZERO = 1e-3
"""The first distance for a parameter that has neither a size nor an error to go by."""


def by_fit(result: Any, array: Array) -> Array:
    """With one axis over the fits."""
    return np.reshape(array, (-1, *np.shape(array)[len(result.batch_shape) :]))


def flat_values(result: Any, tree: Any) -> Array:
    """`(*batch, q)`, from a pytree of arrays that have the batch axes in front."""
    return np.concatenate(
        [np.reshape(a, (*result.batch_shape, -1)) for a in jax.tree.leaves(tree)], -1
    )


def shaped_like(result: Any, like: Any, flat: Array) -> Any:
    """The inverse of `flat_values`."""
    leaves, tree = jax.tree.flatten(like)
    ends = np.cumsum([np.size(leaf) // np.size(result.sse) for leaf in leaves])
    parts = zip(np.split(flat, ends[:-1], axis=-1), leaves, strict=True)
    return jax.tree.unflatten(tree, (part.reshape(np.shape(leaf))[()] for part, leaf in parts))


def profile_scales(result: Any, level: float) -> tuple[Array, Array, Array]:
    """`(B,)`: the least cost, the variance of the noise, and the critical value."""
    options = result.source.options
    if options.loss in ROBUST_LOSSES or options.cov != "classical":
        raise ValueError(
            "A profile follows a likelihood, which a robust loss or HC errors do not give. "
            "Use method='bootstrap'."
        )
    cost, dof = by_fit(result, result.cost), by_fit(result, result.dof)
    critical = by_fit(result, wald.critical_value(level, result._test_dof))
    if result.source.shared:
        cost, dof = (np.full_like(cost, a) for a in (np.nansum(cost), result.pooled_dof))
    variance = np.ones_like(cost) if options.absolute_sigma else wald.ratio(cost, dof)
    return cost, variance, critical


def profile(result: Any, level: float, wanted: Array = True) -> tuple[Array, Array]:
    """Where the cost, minimised over the other parameters, rises by an F test's threshold."""
    cost, variance, critical = profile_scales(result, level)
    each = by_fit(result, wald.critical_value(level, result._parameter_dof))
    if each.shape[1] > 1:
        critical = each[:, result._free]
    values, errors, roles = (
        by_fit(result, a) for a in (result.values, result.errors, result.roles)
    )
    guess = np.where(
        np.isfinite(errors),
        errors * each,
        np.where(values, abs(values) / 10, FROM_ZERO),
    )
    known = np.isfinite(values) & (roles != Role.FIXED) & (variance > 0)[:, None]
    known &= wanted & ~np.isin(result.names, result.source.model.tied_entries)
    problem = result._problem().with_options(history=False, gives_up=False)
    first = np.where(known, guess, np.nan)[:, result._free]
    follow = partial(_global_profile, result) if result.source.shared else _separate_profiles
    ends = follow(problem, cost, variance, critical, first)
    # A fixed parameter has no spread, and a tied one cannot be held by itself.
    low, high = (np.where(errors == 0, values, np.nan) for _ in ends)
    for full, free in zip((low, high), ends, strict=True):
        full[:, result._free] = np.where(known[:, result._free], free, full[:, result._free])
    return low.reshape(result.solution.shape), high.reshape(result.solution.shape)


def _separate_profiles(problem: Problem, *each: Array) -> Array:
    """`(2, B, p)`; `each` are the last four arguments of `refits.profile`."""
    ends, repeats = np.empty((2, *problem.start.shape)), 2 * problem.form.size
    block = max(BLOCK_POINTS // (repeats * problem.points), 1)
    for fits in (slice(i, i + block) for i in range(0, problem.count, block)):
        part = sent_ahead(problem.take(fits), repeats)
        ends[:, fits] = refits.profile(
            refits.refitting(part), part.start, part.data.bounds, *(a[fits] for a in each)
        )
    return ends


def _global_profile(
    result: Any, problem: Problem, cost: Array, variance: Array, critical: Array, first: Array
) -> Array:
    """`(2, C, p)`. Each step along a profile is a global fit.

    If there are many curves, their own parameters are followed with the shared ones held, and the
    uncertainty of those is then added.
    """
    shared, good, shape = result.source.shared, by_fit(result, result.converged), first.shape
    is_shared, one = np.isin(np.arange(shape[1]), shared), np.argmax(good)
    values = np.where(good[:, None], problem.start, problem.start[one])
    lower, upper = (np.broadcast_to(limit, shape) for limit in problem.data.bounds)
    is_small = good.sum() * (~is_shared).sum() <= MOST_PER_CURVE
    followed = good[:, None] & ~is_shared & is_small
    followed[one, is_shared] = True

    def refit(_: Array, *rows: Array) -> tuple[Array, Array, Array]:
        def one_fit(*row: Array) -> tuple[Array, Array, Array]:
            low, high, start = (a.copy() for a in (lower, upper, values))
            for whole, some in zip((low, high, start), row, strict=True):
                whole[followed] = some
                whole[:, is_shared] = whole[one, is_shared]
            held = problem.with_per_fit(lower=low, upper=high).with_start(start)
            found = solve_global(held, shared, good)[0]
            return found.cost[good].sum(), found.params[followed], found.status[one]

        costs, params, status = map(np.array, zip(*map(one_fit, *rows), strict=True))
        return costs, params, status

    ends = np.full((2, *shape), np.nan)
    cov_root = by_fit(result, result.cov_root)[:, result._free]
    carried = np.zeros(shape) + wald.row_norms(cov_root[..., shape[1] :])
    if not is_small:
        held = [np.where(is_shared, values, limit) for limit in (lower, upper)]
        apart = problem.with_per_fit(lower=held[0], upper=held[1]).with_start(values)
        curve_cost, curve_first = by_fit(result, result.cost), np.where(is_shared, np.nan, first)
        ends = _separate_profiles(apart, curve_cost, variance, critical, curve_first)
        carried = np.where(is_shared, carried, wald.row_norms(cov_root[..., (~is_shared).sum() :]))
    # The tightest of the curves' bounds holds a shared parameter.
    limits = [np.where(is_shared, lower.max(0), lower), np.where(is_shared, upper.min(0), upper)]
    ends[:, followed] = np.concatenate(
        refits.profile(
            refit, values[followed][None], [limit[followed] for limit in limits],
            cost[one, None], variance[one, None], critical[one, None], first[followed][None],
        )
    )  # fmt: skip
    ends[..., is_shared] = ends[:, one, None][..., is_shared]
    return np.clip(_widened(ends, values, values, critical[:, None] * carried), *limits)


def _widened(ends: Array, centre: Array, values: Array, more: Array) -> Array:
    """The `ends` about their `centre`, moved to `values` and with `more` added in quadrature."""
    return values + np.reshape([-1, 1], (2, 1, 1)) * np.hypot(ends - centre, more)


def _refitted(result: Any, draws: Problem, samples: int) -> Solution:
    """`draws` has all the samples of one fit, and then those of the next."""
    if not result.source.shared:
        return solve_eagerly(draws)[0]
    curves = (draws.take(slice(i, None, samples)) for i in range(samples))
    each = [solve_global(one, result.source.shared, None)[0] for one in curves]
    return jax.tree.map(lambda *a: np.stack(a, axis=1).reshape(-1, *a[0].shape[1:]), *each)


def _with_errors_in_x(result: Any, fits: Array, count: int, rng: np.random.Generator) -> Problem:
    """`count` data sets for each of the `fits`, with Gaussian errors about the true points."""
    source, rows, key = result.source, fits.repeat(count), result.source.model.uncertain
    problem, per_fit = result._problem().take(rows), jax.tree.map(lambda a: a[rows], result.per_fit)
    given = result.per_fit.get("x") or jax.tree.map(lambda a: a[None], result.x) if key else None
    true_x = result.x_fitted

    def with_part(part: Array, lead: tuple[int, ...], index: Any) -> Any:
        def spread(array: Array) -> Array:
            return np.broadcast_to(array, (result.sse.size, *array.shape[1:]))[index].reshape(
                lead + array.shape[1:]
            )

        return jax.tree.map(spread, given) | {key: part} if key else part

    true_y = result.predict(axes.per_fit(with_part(true_x, result.batch_shape, slice(None))))
    level = np.ones(len(rows)) if result.absolute_sigma else by_fit(result, result.rmse)[rows]
    x, y = (
        rng.normal(
            by_fit(result, true)[rows], (np.nan_to_num(sigma).T * level).T.reshape(len(rows), -1)
        )
        for true, sigma in (
            (true_x, per_fit["measured"].sigma_x),
            (true_y, per_fit["measured"].sigma),
        )
    )
    per_fit |= {
        "x": with_part(x, rows.shape, rows),
        "measured": per_fit["measured"]._replace(y=np.nan_to_num(y)),
    }
    traced = source.model.trace(per_fit, None, problem.start[0], False)
    data = problem.data._replace(y=y.astype(problem.form.dtype))
    draws = Problem.of(traced, data, problem.start, problem.form.options)
    return refits.with_priors_drawn(draws.with_options(history=False), rng)


def bootstrap(
    result: Any, level: float, samples: int = 1000, seed: int = 0, function: Any = None
) -> tuple[Array, Array]:
    """Percentiles of refits to resampled data, widened from the normal's tails to Student's.

    They are those of the parameters; or `(B, q)`, of what a `function` of them gives.
    """
    from scipy.special import ndtr

    check_count("samples", samples)
    problem, rng = result._problem().with_options(history=False), np.random.default_rng(seed)
    values, roles, dof = (by_fit(result, a) for a in (result.values, result.roles, result.dof))
    test_dof = result._test_dof[..., None] if function else result._parameter_dof
    tail = ndtr(-by_fit(result, wald.critical_value(level, test_dof)))
    good = np.flatnonzero(by_fit(result, result.converged) & np.isfinite(tail).all(axis=1))
    if function:
        values = by_fit(result, flat_values(result, result.derive(function).value))
    low, high = np.full(values.shape, np.nan), np.full(values.shape, np.nan)
    middle, source = values.copy(), result.source
    # The curves of a global fit go together, and it is their samples that come in blocks.
    block = max(BLOCK_POINTS // (samples * problem.points), len(good) * bool(source.shared), 1)

    def fields(fits: Array, count: int) -> list[Array]:
        if "measured" in result.per_fit:
            draws = _with_errors_in_x(result, fits, count, rng)
        else:
            draws = refits.simulated(problem.take(fits), dof[fits], count, rng)
        per_fit = jax.tree.map(lambda a: a[fits.repeat(count)], result.per_fit)
        spec = dataclasses.replace(source, batch=(len(fits), count))
        found = result_fields(spec, per_fit, _refitted(result, draws, count))
        if function:
            leaves = jax.tree.leaves(
                linearize_function(function, result.layout, found["solution"])[0]
            )
            flat = np.concatenate([leaf.reshape(len(fits), count, -1) for leaf in leaves], axis=2)
            return [flat, found["status_code"], np.zeros_like(flat)]
        return [found[name] for name in ("solution", "status_code", "roles")]

    for fits in (good[first : first + block] for first in range(0, len(good), block)):
        step = max(BLOCK_POINTS // (len(fits) * problem.points), 1)
        parts = [fields(fits, min(step, samples - done)) for done in range(0, samples, step)]
        found, status, found_roles = (np.concatenate(a, axis=1) for a in zip(*parts, strict=True))
        # A refit that failed could lie anywhere, and one that ran off lies beyond all others.
        failed, middle[fits] = (status != Status.CONVERGED)[..., None], np.median(found, axis=1)
        loose, rose = found_roles == Role.UNDETERMINED, found > values[fits, None]
        rank = np.floor(tail[fits] * (samples - 1)).astype(int)[:, None]
        for end, sign, outward in ((low, 1, ~rose), (high, -1, rose)):
            ordered = np.sort(np.where(failed | loose & outward, -np.inf, sign * found), axis=1)
            end[fits] = sign * np.take_along_axis(ordered, rank, axis=1)[:, 0]
    if function:
        return low, high
    if result._is_biased:
        # Every refit has the bias once more, which is not to be taken for a shift of the truth.
        critical = by_fit(result, wald.critical_value(level, result._test_dof))[:, None]
        bias = critical * by_fit(result, result.cov_root)[..., -1]
        ends, free = _widened(np.stack([low, high]), middle, values, bias), result._free
        ends[..., free] = np.clip(ends[..., free], *problem.data.bounds)
        low, high = ends
    # Refits that all stay put, as at the place of a step or with no counts, have measured nothing.
    wald_low, wald_high = (by_fit(result, end) for end in result._interval(level))
    with np.errstate(invalid="ignore"):
        stayed = np.isfinite(wald_low) & (high - low < STAYED * (wald_high - wald_low))
    low, high = np.where(stayed, wald_low, low), np.where(stayed, wald_high, high)
    blind = (roles == Role.UNDETERMINED) & np.isfinite(values)
    fixed = roles == Role.FIXED
    low, high = (
        np.where(fixed, values, np.where(blind, edge, end))
        for end, edge in ((low, -np.inf), (high, np.inf))
    )
    return low.reshape(result.solution.shape), high.reshape(result.solution.shape)
