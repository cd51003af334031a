"""Solving under `jit`, `vmap` and `grad`: a loop of tiles, with the implicit derivative."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxlsq.arrays import Array
from jaxlsq.batch.kernels import CACHED_KERNELS
from jaxlsq.batch.tiling import Tiling
from jaxlsq.devices import auto_sharded, by_shards, mesh_of
from jaxlsq.platforms import platform
from jaxlsq.problem.problem import Data, Form, Problem
from jaxlsq.solvers import solve
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.solvers.implicit import Sensitivity
from jaxlsq.solvers.lanes import select
from jaxlsq.solvers.levenberg import RUNNING, State
from jaxlsq.solvers.objective import Objective
from jaxlsq.status import Status


def solve_traced(problem: Problem, mask: Array | None = None) -> Solution:
    """The `Solution` of all B fits, with that axis last."""
    chosen = jnp.ones(problem.count, bool) if mask is None else mask
    return auto_sharded(_solver(problem.form))(
        problem.data, lax.stop_gradient(problem.start), chosen
    )


@lru_cache(maxsize=CACHED_KERNELS)
def _solver(form: Form) -> Callable[[Data, Array, Array], Solution]:
    @jax.custom_jvp
    def solver(data: Data, start: Array, chosen: Array) -> Solution:
        def tile(data: Data, _: Any, start: Array, chosen: Array) -> Solution:
            return _solve_tile(Objective(form, data), start, chosen)

        return _map_tiles(form, tile, data, None, start.T, chosen)

    def derivative(primals: Any, tangents: Any) -> tuple[Solution, Solution]:
        data, solution = primals[0], solver(*primals)
        zero = jax.custom_derivatives.SymbolicZero
        moving = [None if isinstance(t, zero) else t for t in jax.tree.leaves(tangents[0])]
        still = jax.tree.map(jnp.zeros_like, solution)
        if all(tangent is None for tangent in moving):
            return solution, still

        def minimum(data: Data, moving: Any, solution: Solution) -> Any:
            return Sensitivity(form, data, moving, solution).of_minimum()

        def statistics(data: Data, moving: Any, solution: Solution, *minimum: Array) -> Any:
            return Sensitivity(form, data, moving, solution).of_statistics(*minimum)

        # Two loops, so that the second is dropped whole when only the parameters are used.
        params, scale = _map_tiles(form, minimum, data, moving, solution)
        sse, cost, root = _map_tiles(form, statistics, data, moving, solution, params, scale)
        return solution, still._replace(
            params=params, loss_scale=scale, sse=sse, cost=cost, root=root
        )

    solver.defjvp(derivative, symbolic_zeros=True)
    return jax.jit(solver)


def _solve_tile(objective: Objective, start: Array, chosen: Array) -> Solution:
    state = State.first(start)
    state = state._replace(verdict=jnp.where(chosen, state.verdict, Status.MASKED))
    if len(chosen) == 1:
        return solve.solve_thoroughly(objective, state, solve.SINGLE_TOLERANCE)[0]
    if not solve.can_hurry(objective.form):
        return solve.solve_thoroughly(objective, state, solve.TRACED_TOLERANCE)[0]
    quick, state = solve.solve_quickly(objective, state, solve.TRACED_TOLERANCE)
    doubtful = state.verdict == RUNNING

    def finish() -> Solution:
        thorough = solve.solve_thoroughly(objective, state, solve.TRACED_TOLERANCE)[0]
        return select(doubtful, thorough, quick)

    return lax.cond(doubtful.any(), finish, lambda: quick)


def _map_tiles(
    form: Form, function: Callable[..., Any], data: Data, tangents: Any, *lanes: Any
) -> Any:
    """Apply `function(data, tangents, *lanes)` to each tile; on a mesh, each device to its own.

    The data and the list of their `tangents` have the fits in front; `lanes`, the arguments that
    the function gets, and its results have them last.
    """
    own = [0 if flag else None for flag in jax.tree.leaves(form.per_fit)]
    if jax.tree.leaves(lanes)[0].shape[-1] == 1 or mesh_of((data, lanes)) is None:
        return _loop_tiles(form, function, data, tangents, lanes)
    moving = [axis for axis, t in zip(own, tangents or (), strict=False) if t is not None]
    axes = [*own, *moving, *(leaf.ndim - 1 for leaf in jax.tree.leaves(lanes))]
    shards = by_shards(
        lambda args: _loop_tiles(form, function, *args), (data, tangents, lanes), axes, gather=False
    )
    return jax.tree.map(_join, shards)


def _join(array: Array) -> Array:
    """`(..., kT)` from `(k, ..., T)`."""
    return jnp.moveaxis(array, 0, -2).reshape(*array.shape[1:-1], -1)


def _loop_tiles(
    form: Form, function: Callable[..., Any], data: Data, tangents: Any, lanes: Any
) -> Any:
    count = jax.tree.leaves(lanes)[0].shape[-1]
    width = min(Tiling.choose(form, jax.local_devices(backend=platform())).tile, count)
    tiles = -(-count // width)
    own = jax.tree.leaves(form.per_fit)
    groups = [jax.tree.leaves(data), tangents or [None] * len(own)]

    def split(array: Array, axis: int) -> Array:
        array = jnp.moveaxis(array, axis, 0)
        filler = jnp.broadcast_to(array[-1:], (tiles * width - count, *array.shape[1:]))
        return jnp.concatenate([array, filler]).reshape(tiles, width, *array.shape[1:])

    def one_tile(pieces: Any) -> Any:
        sliced, lanes = jax.tree.map(lambda a: jnp.moveaxis(a, 0, -1), pieces)
        leaves, tangents = (
            [part if flag else whole for flag, part, whole in zip(own, parts, wholes, strict=True)]
            for parts, wholes in zip(sliced, groups, strict=True)
        )
        return function(jax.tree.unflatten(jax.tree.structure(data), leaves), tangents, *lanes)

    sliced = [
        [
            split(a, 0) if flag and a is not None else None
            for flag, a in zip(own, group, strict=True)
        ]
        for group in groups
    ]
    pieces = sliced, jax.tree.map(lambda a: split(a, -1), lanes)
    if tiles == 1:
        return one_tile(jax.tree.map(lambda a: a[0], pieces))
    return jax.tree.map(lambda a: _join(a)[..., :count], lax.map(one_tile, pieces))
