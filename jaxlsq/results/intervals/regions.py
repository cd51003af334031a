"""Profiles along something other than one parameter: a function of them, or a ray in a plane."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.batch.refits import profile as search
from jaxlsq.devices import gathered
from jaxlsq.inference import wald
from jaxlsq.inference.delta import linearize_function
from jaxlsq.problem.problem import Problem
from jaxlsq.problem.signature import check_names
from jaxlsq.results.intervals.refitting import (
    BLOCK_POINTS,
    Refits,
    by_fit,
    flat_values,
    followed,
    widened,
)
from jaxlsq.status import Role

STIFFNESS = 1e3
"""A function is held at a value by a prior that is so many times narrower than its error."""
RELINEARIZATIONS = 4
RAYS = 48
"""Lines through the estimate, each of which meets a contour twice."""


def _followed(
    refits: Refits, fits: Array, refit: Any, centre: Array, room: Any, first: Array, critical: Array
) -> Array:
    """`(2, L)`: the ends of a profile in one more quantity, for lanes that belong to these `fits`.

    `refit(lanes, part, values)` is `Refits.solved` for those lanes, with the quantity at `values`.
    """
    problem = Problem(refits.problem.structure, gathered(refits.problem.data), refits.problem.start)
    first = np.where(refits.variance[fits] > 0, first, np.nan)
    ends, size = np.empty((2, len(fits))), problem.structure.size
    step = max(BLOCK_POINTS // (2 * (size + 1) * problem.points), 1)
    for lanes in (np.arange(len(fits))[i : i + step] for i in range(0, len(fits), step)):
        some = problem.take(fits[lanes])

        def run(which: Array, held: Array, _: Array, start: Array, lanes: Array = lanes) -> Any:
            part = problem.take(fits[lanes[which]]).with_start(
                start[:, :-1].astype(problem.structure.dtype)
            )
            cost, params, status = refit(lanes[which], part, held[:, -1])
            return cost, np.c_[params, held[:, -1]], status

        limits = [
            np.c_[np.broadcast_to(limit, some.start.shape), last[lanes]]
            for limit, last in zip(some.data.bounds, room, strict=True)
        ]
        distance = np.c_[np.full(some.start.shape, np.nan), first[lanes]]
        each = refits.cost[fits[lanes]], refits.variance[fits[lanes]], critical[lanes]
        found = search(run, np.c_[some.start, centre[lanes]], limits, *each, distance)
        ends[:, lanes] = np.array(found)[..., -1]
    return ends


def function_profile(
    result: Any, level: float, function: Callable[[Any], Any], limits: Any = (-np.inf, np.inf)
) -> Array:
    """`(2, B, q)`: the profile intervals of the q numbers that the `function` gives."""
    model, fixed = result.source.model, result.per_fit.get("fixed", {})
    values, errors = (by_fit(result, flat_values(result, tree)) for tree in result.derive(function))
    fits, which = np.indices(values.shape).reshape(2, -1)
    spread = np.where(
        (errors > 0) & (errors < np.inf), errors, abs(values) / 10 + (values == 0)
    ).ravel()

    def whole(free: Any, fixed: Any) -> Any:
        return function(model.complete(free, fixed))

    def linearized(fits: Array, params: Array) -> list[Array]:
        """`(L, q)` values and their `(L, q, p)` slopes."""
        # As many rows every time, so that the function is compiled once.
        rows = np.resize(np.arange(len(fits)), max(len(fits), min(2 * values.size, 2**12)))
        found = linearize_function(
            whole, model.free, params[rows], jax.tree.map(lambda a: a[fits[rows]], fixed)
        )
        return [
            np.concatenate([a.reshape(len(rows), -1, *last) for a in jax.tree.leaves(tree)], 1)[
                : len(fits)
            ]
            for tree, last in zip(found, ((), (model.free.size,)), strict=True)
        ]

    slopes = np.zeros((*values.shape, result.layout.size))
    slopes[..., result._free] = own = np.nan_to_num(
        linearized(np.arange(len(values)), result._free_values)[1]
    )
    dof = result._dof_of(slopes.reshape(result.batch_shape + slopes.shape[1:]))
    critical = (by_fit(result, wald.critical_value(level, dof)) + 0 * values).ravel()

    def follow(refits: Refits, wanted: Array) -> Array:
        blocks = refits.problem.structure.options.blocks
        unit = np.sqrt(refits.variance[fits]) if not blocks.is_balanced else 1.0
        stiffness = STIFFNESS * unit / spread

        def refit(lanes: Array, part: Problem, target: Array) -> Any:
            for _ in range(RELINEARIZATIONS):
                value, slope = (
                    a[np.arange(len(lanes)), which[lanes]]
                    for a in linearized(fits[lanes], part.start)
                )
                row = (
                    np.c_[slope, (slope * part.start).sum(1) + target - value]
                    * stiffness[lanes, None]
                )
                found = refits.solved(fits[lanes], part.with_prior_rows(row[:, None]))
                part = part.with_start(found[1])
            return found

        first = np.where(wanted.ravel(), spread * critical, np.nan)
        room = [np.broadcast_to(limit, values.shape).ravel() for limit in limits]
        ends = _followed(refits, fits, refit, values.ravel(), room, first, critical)
        return ends.reshape(2, *values.shape)

    is_common = ~np.delete(own, result.source.shared or [], axis=2).any(axis=(0, 2))
    is_common &= np.fmin.reduce(values) == np.fmax.reduce(values)
    ends = followed(result, is_common, follow, RELINEARIZATIONS)
    if result._bias is not None:
        bias = critical.reshape(values.shape) * (
            slopes * by_fit(result, result._bias)[:, None]
        ).sum(-1)
        ends = widened(ends, values, values, bias)
    return np.clip(ends, *limits)


def contour(result: Any, names: tuple[str, str], level: float) -> Array:
    """`(*batch, 2 RAYS + 1, 2)`: a closed line around the joint region of two parameters."""
    free = result.source.model.free
    check_names("contour", names, free.names, "free parameters")
    pair, places = (
        [free.names.index(name) for name in names],
        [result.names.index(n) for n in names],
    )
    is_held = (by_fit(result, result.roles)[:, places] == Role.FIXED).all(axis=0).any()
    if names[0] == names[1] or is_held or {*names} & {*result.source.model.tied}:
        raise ValueError("A contour is of two different parameters that are not fixed or tied.")
    # The root of 2F for two parameters, which has a closed form.
    dof, tail = np.minimum(by_fit(result, result._test_dof), 1e12), -2 * np.log1p(-level)
    critical, centre = np.sqrt(dof * np.expm1(wald.ratio(tail, dof))), result._free_values[:, pair]
    # The rays are evenly spread over the ellipse of the covariance.
    cov_root = by_fit(result, result.cov_root)[:, places]
    cov_root = np.nan_to_num(cov_root @ cov_root.mT, posinf=0, neginf=0)
    sizes = np.diagonal(cov_root, axis1=1, axis2=2)
    cov_root += np.eye(2) * np.where(sizes > 0, 1e-9 * sizes, (centre / 10) ** 2 + 1e-6)[:, None]
    angles = np.pi * np.arange(RAYS) / RAYS
    rays = (np.c_[np.cos(angles), np.sin(angles)] @ np.linalg.cholesky(cov_root).mT).reshape(-1, 2)
    fits = np.arange(len(centre)).repeat(RAYS)

    def follow(refits: Refits, wanted: Array) -> Array:
        limits = (
            np.broadcast_to(a, (len(centre), free.size))
            for a in gathered(refits.problem.data.bounds)
        )
        box = np.array([limit[fits][:, pair] for limit in limits])
        with np.errstate(divide="ignore", invalid="ignore"):
            to_bounds = np.where(rays == 0, [[[-np.inf]], [[np.inf]]], (box - centre[fits]) / rays)
        room = to_bounds.min(axis=0).max(axis=1), to_bounds.max(axis=0).min(axis=1)

        def refit(lanes: Array, part: Problem, along: Array) -> Any:
            held = np.clip(centre[fits[lanes]] + along[:, None] * rays[lanes], *box[:, lanes])
            lower, upper = (
                np.array(np.broadcast_to(a, part.start.shape)) for a in part.data.bounds
            )
            lower[:, pair] = upper[:, pair] = held
            part = part.with_per_fit(lower=lower, upper=upper)
            return refits.solved(fits[lanes], part.with_start(np.clip(part.start, lower, upper)))

        first = np.where(wanted[:, 0], critical, np.nan)[fits]
        ends = _followed(refits, fits, refit, 0.0 * fits, room, first, critical[fits])
        with np.errstate(invalid="ignore"):
            along = np.where(rays == 0, 0 * first[:, None], ends[::-1, :, None] * rays)
        return (centre[fits] + along).reshape(2, -1, 1, RAYS, 2)

    is_common = np.isin(pair, result.source.shared).all(keepdims=True)
    points = followed(result, is_common, follow, RAYS)
    line = np.concatenate(points.reshape(2, -1, RAYS, 2), axis=1)
    return np.concatenate([line, line[:, :1]], axis=1).reshape(*result.batch_shape, -1, 2)
