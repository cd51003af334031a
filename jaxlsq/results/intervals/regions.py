"""Profiles along something other than one parameter: a function of them, or a ray in a plane."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.batch import refits
from jaxlsq.batch.stages import solve_eagerly
from jaxlsq.devices import gathered
from jaxlsq.inference import wald
from jaxlsq.inference.delta import linearize_function
from jaxlsq.problem.problem import Problem
from jaxlsq.problem.signature import check_names
from jaxlsq.results.intervals.profiles import BLOCK_POINTS, by_fit, flat_values, profile_scales
from jaxlsq.status import Role

STIFFNESS = 1e3
"""A function is held at a value by a prior that is so many times narrower than its error."""
RELINEARIZATIONS = 4
RAYS = 48
"""Lines through the estimate, each of which meets a contour twice."""


def _followed(
    problem: Problem, fits: Array, refit: Any, centre: Array, room: Any, first: Array, *each: Array
) -> Array:
    """`(2, L)`: the ends of a profile in one more quantity, for lanes that belong to these `fits`.

    `refit(lanes, part, values)` gives the `Solution` of those lanes with the quantity at `values`.
    `each` are the cost, the variance and the critical value of each fit.
    """
    ends, size = np.empty((2, len(fits))), problem.form.size
    step = max(BLOCK_POINTS // (2 * (size + 1) * problem.points), 1)
    for lanes in (np.arange(len(fits))[i : i + step] for i in range(0, len(fits), step)):
        some = problem.take(fits[lanes])

        def run(which: Array, held: Array, _: Array, start: Array, lanes: Array = lanes) -> Any:
            part = problem.take(fits[lanes[which]]).with_start(
                start[:, :-1].astype(problem.form.dtype)
            )
            found = refit(lanes[which], part, held[:, -1])
            return found.cost, np.c_[found.params, held[:, -1]], found.status

        limits = [
            np.c_[np.broadcast_to(limit, some.start.shape), last[lanes]]
            for limit, last in zip(some.data.bounds, room, strict=True)
        ]
        distance = np.c_[np.full(some.start.shape, np.nan), first[lanes]]
        cost, variance, critical = (array[fits[lanes]] for array in each)
        found = refits.profile(
            run, np.c_[some.start, centre[lanes]], limits, cost, variance, critical, distance
        )
        ends[:, lanes] = np.array(found)[..., -1]
    return ends


def _to_refit(result: Any) -> Problem:
    if result.source.shared:
        raise ValueError("A global fit has profiles of single parameters only.")
    problem = result._problem().with_options(history=False, gives_up=False)
    return Problem(problem.form, gathered(problem.data), problem.start)


def function_profile(result: Any, level: float, function: Callable[[Any], Any]) -> Array:
    """`(2, B, q)`: the profile intervals of the q numbers that the `function` gives."""
    problem, model, fixed = _to_refit(result), result.source.model, result.per_fit.get("fixed", {})
    values, errors = (by_fit(result, flat_values(result, tree)) for tree in result.derive(function))
    cost, variance, critical = profile_scales(result, level)
    fits, which = np.indices(values.shape).reshape(2, -1)
    spread = np.where(
        (errors > 0) & (errors < np.inf), errors, abs(values) / 10 + (values == 0)
    ).ravel()

    def whole(free: Any, fixed: Any) -> Any:
        return function(model.complete(free, fixed))

    def refit(lanes: Array, part: Problem, target: Array) -> Any:
        count, known = len(lanes), part.data.prior
        known = np.zeros((0, problem.form.size + 1)) if known is None else known
        known, theirs = (
            np.broadcast_to(known, (count, *known.shape[-2:])),
            jax.tree.map(lambda a: a[fits[lanes]], fixed),
        )
        part = part.with_options(priors=known.shape[1] + 1)
        for _ in range(RELINEARIZATIONS):
            # As many rows every time, so that the function is compiled once.
            rows = np.resize(np.arange(count), max(count, min(2 * len(fits), 2**12)))
            found = linearize_function(
                whole,
                model.free,
                part.start[rows],
                jax.tree.map(lambda a, rows=rows: a[rows], theirs),
            )
            value, slope = (
                np.concatenate([a.reshape(len(rows), -1, *last) for a in jax.tree.leaves(tree)], 1)[
                    np.arange(count), which[lanes]
                ]
                for tree, last in zip(found, ((), (problem.form.size,)), strict=True)
            )
            row = np.c_[slope, (slope * part.start).sum(1) + target - value] * (
                STIFFNESS / spread[lanes, None]
            )
            prior = np.concatenate([known, row[:, None]], axis=1).astype(problem.form.dtype)
            solution = solve_eagerly(part.with_per_fit(prior=prior))[0]
            part = part.with_start(solution.params)
        return solution

    is_known = (np.isfinite(values) & (variance > 0)[:, None]).ravel()
    first, far = np.where(is_known, spread * critical[fits], np.nan), np.full(len(fits), np.inf)
    ends = _followed(
        problem, fits, refit, values.ravel(), (-far, far), first, cost, variance, critical
    )
    return ends.reshape(2, *values.shape)


def contour(result: Any, names: tuple[str, str], level: float) -> Array:
    """`(*batch, 2 RAYS + 1, 2)`: a closed line around the joint region of two parameters."""
    problem, free = _to_refit(result), result.source.model.free
    check_names("contour", names, free.names, "free parameters")
    pair, places = (
        [free.names.index(name) for name in names],
        [result.names.index(n) for n in names],
    )
    is_held = (by_fit(result, result.roles)[:, places] == Role.FIXED).all(axis=0).any()
    if names[0] == names[1] or is_held or {*names} & {*result.source.model.tied}:
        raise ValueError("A contour is of two different parameters that are not fixed or tied.")
    cost, variance, _ = profile_scales(result, level)
    # The root of 2F for two parameters, which has a closed form.
    dof, tail = np.minimum(by_fit(result, result._test_dof), 1e12), -2 * np.log1p(-level)
    critical, centre = np.sqrt(dof * np.expm1(wald.ratio(tail, dof))), problem.start[:, pair]
    # The rays are evenly spread over the ellipse of the covariance.
    cov_root = by_fit(result, result.cov_root)[:, places]
    cov_root = np.nan_to_num(cov_root @ cov_root.mT, posinf=0, neginf=0)
    sizes = np.diagonal(cov_root, axis1=1, axis2=2)
    cov_root += np.eye(2) * np.where(sizes > 0, 1e-9 * sizes, (centre / 10) ** 2 + 1e-6)[:, None]
    angles = np.pi * np.arange(RAYS) / RAYS
    rays = (np.c_[np.cos(angles), np.sin(angles)] @ np.linalg.cholesky(cov_root).mT).reshape(-1, 2)
    fits = np.arange(problem.count).repeat(RAYS)
    box = np.array(
        [np.broadcast_to(a, problem.start.shape)[fits][:, pair] for a in problem.data.bounds]
    )
    with np.errstate(divide="ignore", invalid="ignore"):
        to_bounds = np.where(rays == 0, [[[-np.inf]], [[np.inf]]], (box - centre[fits]) / rays)
    room = to_bounds.min(axis=0).max(axis=1), to_bounds.max(axis=0).min(axis=1)

    def refit(lanes: Array, part: Problem, along: Array) -> Any:
        held = np.clip(centre[fits[lanes]] + along[:, None] * rays[lanes], *box[:, lanes])
        lower, upper = (np.array(np.broadcast_to(a, part.start.shape)) for a in part.data.bounds)
        lower[:, pair] = upper[:, pair] = held
        part = part.with_per_fit(lower=lower, upper=upper)
        return solve_eagerly(part.with_start(np.clip(part.start, lower, upper)))[0]

    first = np.where(by_fit(result, result.converged) & (variance > 0), critical, np.nan)[fits]
    ends = _followed(problem, fits, refit, 0.0 * fits, room, first, cost, variance, critical)
    with np.errstate(invalid="ignore"):
        points = centre[fits] + np.where(rays == 0, 0 * first[:, None], ends[::-1, :, None] * rays)
    line = np.concatenate(points.reshape(2, -1, RAYS, 2), axis=1)
    return np.concatenate([line, line[:, :1]], axis=1).reshape(*result.batch_shape, -1, 2)
