"""Solving under `jit`, `vmap` and `grad`, with the implicit derivative."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxlsq.arrays import Array
from jaxlsq.backends.choice import Backend
from jaxlsq.backends.xla.kernels import CACHED_KERNELS
from jaxlsq.backends.xla.tiling import map_fits, on_each_shard
from jaxlsq.batch.stages import choose_under_trace, solve_staged
from jaxlsq.devices import auto_sharded
from jaxlsq.problem.problem import Data, Problem, Structure
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.solvers.implicit import Sensitivity
from jaxlsq.solvers.solve import MAPPED_TOLERANCE, TRACED_TOLERANCE


def solve_traced(problem: Problem, mask: Array | None = None) -> tuple[Solution, Backend]:
    """The `Solution` of all the fits."""
    chosen = jnp.ones(problem.count, bool) if mask is None else mask
    tolerance = MAPPED_TOLERANCE if problem.count == 1 else TRACED_TOLERANCE
    backend, platforms = choose_under_trace(problem, tolerance)
    solver = auto_sharded(_solver(problem.form, tolerance, platforms))
    return solver(problem.data, lax.stop_gradient(problem.start), chosen), backend


@lru_cache(maxsize=CACHED_KERNELS)
def _solver(
    form: Structure, tolerance: float, platforms: frozenset[str]
) -> Callable[[Data, Array, Array], Solution]:
    @jax.custom_jvp
    def solver(data: Data, start: Array, chosen: Array) -> Solution:
        solve = partial(solve_staged, form, tolerance, platforms)
        return on_each_shard(solve, (data, start, chosen), (form.fit_axes, 0, 0))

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

        args = (data, moving, solution)
        axes = (form.fit_axes, [0 if flag else None for flag in jax.tree.leaves(form.per_fit)], 0)
        # Two loops, so that the second is dropped whole when only the parameters are used.
        params, scale = map_fits(form, minimum, args, axes)
        sse, cost, cov_root = map_fits(form, statistics, (*args, params, scale), (*axes, 0, 0))
        return solution, still._replace(
            params=params, loss_scale=scale, sse=sse, cost=cost, cov_root=cov_root
        )

    solver.defjvp(derivative, symbolic_zeros=True)
    return jax.jit(solver)
