"""Intervals from refits to data that are drawn about the estimates."""

import dataclasses
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.batch.driver import solve_problem
from jaxlsq.batch.evaluate import evaluate
from jaxlsq.batch.simulation import simulated
from jaxlsq.devices import gathered
from jaxlsq.inference import wald
from jaxlsq.inference.delta import linearize_function
from jaxlsq.problem import axes
from jaxlsq.problem.options import check_count
from jaxlsq.problem.problem import Problem
from jaxlsq.results.fit import balance
from jaxlsq.results.fit.assemble import result_fields
from jaxlsq.results.intervals.refitting import BLOCK_POINTS, by_fit, flat_values, growth, widened
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.status import Role, Status

STAYED = 1e-3
"""An interval under this share of Wald's is taken to have no width."""
LEVERAGE_POWERS = {"HC2": 0.5, "HC3": 1.0}
"""These errors divide each residual by one less its leverage, to this power."""


def _refitted(result: Any, draws: Problem, samples: int) -> Solution:
    """`draws` has all the samples of one fit, and then those of the next."""
    shared = result.source.shared
    # Each sample of a global fit is one problem, and separate fits are one all together.
    wholes = [draws.take(slice(i, None, samples)) for i in range(samples)] if shared else [draws]
    each = [solve_problem(whole, None, shared)[0] for whole in wholes]
    return jax.tree.map(lambda *a: np.stack(a, axis=1).reshape(-1, *a[0].shape[1:]), *each)


def _drawn(
    result: Any, problem: Problem, fits: Array, count: int, rng: np.random.Generator
) -> Problem:
    """`count` data sets for each of the `fits`."""
    some, priors = problem.take(fits), problem.structure.options.blocks.priors
    fitted = evaluate(some, gradients=False, traced=False)[0]
    some = Problem(some.structure, gathered(some.data), some.start)
    residuals = priors.residuals(some.data.prior, some.start) if priors.count else None
    found = {
        "dof": result.dof,
        "pooled_dof": result.global_dof,
        "settings": result.settings,
        "sse": result.sse,
    }
    solution, shrinkage = SimpleNamespace(**result._rows(found, fits)), None
    if power := LEVERAGE_POWERS.get(problem.structure.options.cov):
        shrinkage = (1 - balance.leverages(result, problem, fits)) ** power
    draws = simulated(some, fitted, residuals, solution, count, rng, shrinkage=shrinkage)
    if (measured := result.per_fit.get("measured")) is None:
        return draws
    source, rows, y = result.source, fits.repeat(count), draws.data.y.copy()
    per_fit = jax.tree.map(lambda a: a[rows], result.per_fit)
    if isinstance(measured, dict):
        per_fit["x"] = {}
        for name in measured:
            x, points, own = _measured_again(result[name], rows, rng)
            per_fit["x"][name], per_fit["measured"][name] = x, points
            first = next(block.first for block in source.blocks if block.path[0] == name)
            y[:, first : first + own.shape[1]] = own
    else:
        per_fit["x"], per_fit["measured"], y[:] = _measured_again(result, rows, rng)
    traced = source.model.trace(per_fit, None, draws.start[0], False)
    return source.stated(
        traced, per_fit, draws.data._replace(y=y), draws.start, draws.structure.options
    )


def _measured_again(result: Any, rows: Array, rng: np.random.Generator) -> tuple[Any, Any, Array]:
    """For these fits: x, the measured points and y, with Gaussian errors about the true points."""
    key, true_x = result.source.model.uncertain, result.x_fitted
    points = jax.tree.map(lambda a: a[rows], result.per_fit["measured"])
    given = result.per_fit.get("x") or jax.tree.map(lambda a: a[None], result.x) if key else None

    def with_part(part: Array, lead: tuple[int, ...], index: Any) -> Any:
        def spread(array: Array) -> Array:
            array = np.broadcast_to(array, (result.sse.size, *array.shape[1:]))
            return array[index].reshape(lead + array.shape[1:])

        return jax.tree.map(spread, given) | {key: part} if key else part

    true_y = result.predict(axes.per_fit(with_part(true_x, result.batch_shape, slice(None))))
    level = balance.levels(result)[rows, 0]
    x, y = (
        rng.normal(
            by_fit(result, true)[rows], (np.nan_to_num(sigma).T * level).T.reshape(len(rows), -1)
        )
        for true, sigma in ((true_x, points.sigma_x), (true_y, points.sigma))
    )
    return with_part(x, rows.shape, rows), points._replace(y=np.nan_to_num(y)), y


def bootstrap(
    result: Any, level: float, samples: int = 1000, seed: int = 0, function: Any = None
) -> tuple[Array, Array]:
    """Percentiles of refits to resampled data, widened from the normal's tails to Student's.

    They are those of the parameters; or `(B, q)`, of what a `function` of them gives.
    """
    from scipy.special import ndtr

    check_count("samples", samples)
    problem, rng = result._problem().with_options(history=False), np.random.default_rng(seed)
    values, roles = by_fit(result, result.values), by_fit(result, result.roles)
    test_dof = result._test_dof[..., None] if function else result._parameter_dof
    tail = ndtr(-by_fit(result, wald.critical_value(level, test_dof)))
    good = np.flatnonzero(by_fit(result, result.converged) & np.isfinite(tail).all(axis=1))
    if function:
        values, errors = (by_fit(result, flat_values(result, a)) for a in result.derive(function))
    low, high = np.full(values.shape, np.nan), np.full(values.shape, np.nan)
    middle, source = values.copy(), result.source
    # The curves of a global fit go together, and it is their samples that come in blocks.
    block = max(BLOCK_POINTS // (samples * problem.points), len(good) * bool(source.shared), 1)

    def fields(fits: Array, count: int) -> list[Array]:
        draws = _drawn(result, problem, fits, count, rng)
        per_fit = jax.tree.map(lambda a: a[fits.repeat(count)], result.per_fit)
        spec = dataclasses.replace(source, batch=(len(fits), count))
        found = result_fields(spec, source.options.blocks, per_fit, _refitted(result, draws, count))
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
    if result._restricted_root is not None:
        slopes = None
        if function:
            leaves = jax.tree.leaves(result._linearized(function)[1])
            slopes = np.hstack([a.reshape(len(values), -1, result.layout.size) for a in leaves])
        ends = middle + (np.stack([low, high]) - middle) * growth(result, slopes)
        if not function:
            ends[..., result._free] = np.clip(ends[..., result._free], *problem.data.bounds)
        low, high = ends
    if function:
        # Refits stay where they start along any direction that the data do not see.
        is_open = np.isinf(errors)
        return np.where(is_open, -np.inf, low), np.where(is_open, np.inf, high)
    is_unmeasured = np.zeros(values.shape, bool)
    if (restricted := result._restricted_fields()) is not None:
        # Every refit has the bias of a noise's parameters once more.
        centre, power = (by_fit(result, a) for a in (restricted.value, restricted.low_power))
        ends = np.stack([low, high])
        ends = np.where(power == 0, ends * wald.ratio(centre, middle), ends + centre - middle)
        # Refits on a bound would have gone beyond it, by who knows how much.
        free, (least, most) = result._free, problem.data.bounds
        ends[..., free] = np.clip(ends[..., free], least, most)
        ends[0][:, free] = np.where(low[:, free] <= least, least, ends[0][:, free])
        ends[1][:, free] = np.where(high[:, free] >= most, most, ends[1][:, free])
        is_unmeasured[:, free] = (middle[:, free] <= least) | (middle[:, free] >= most)
        is_unmeasured &= ~np.isnan(centre)
        low, high = np.where(np.isnan(centre), [low, high], ends)
    if result._pinned_bias is not None:
        # Every refit has the bias once more, which is not to be taken for a shift of the truth.
        critical = by_fit(result, wald.critical_value(level, result._test_dof))[:, None]
        bias = critical * by_fit(result, result._pinned_bias)
        ends, free = widened(np.stack([low, high]), middle, values, bias), result._free
        ends[..., free] = np.clip(ends[..., free], *problem.data.bounds)
        low, high = ends
    # Refits that all stay put, as at the place of a step or with no counts, have measured nothing.
    wald_low, wald_high = (by_fit(result, end) for end in result._interval(level))
    with np.errstate(invalid="ignore"):
        stayed = np.isfinite(wald_low) & (high - low < STAYED * (wald_high - wald_low))
    stayed |= is_unmeasured
    low, high = np.where(stayed, wald_low, low), np.where(stayed, wald_high, high)
    blind = (roles == Role.UNDETERMINED) & np.isfinite(values)
    fixed = roles == Role.FIXED
    low, high = (
        np.where(fixed, values, np.where(blind, edge, end))
        for end, edge in ((low, -np.inf), (high, np.inf))
    )
    return low.reshape(result.solution.shape), high.reshape(result.solution.shape)
