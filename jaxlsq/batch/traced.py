"""Solving under `jit`, `vmap` and `grad`, with the implicit derivative."""

import dataclasses
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxlsq.arrays import Array
from jaxlsq.backends.choice import (
    Backend,
    Plan,
    plan_of_global,
    plan_under_trace,
    platforms_for_hessian,
)
from jaxlsq.backends.placement import Place
from jaxlsq.backends.xla.kernels import CACHED_KERNELS
from jaxlsq.backends.xla.tiling import map_fits, map_shards, on_each_shard
from jaxlsq.batch.accuracy import finely_under_trace
from jaxlsq.batch.curves import TracedCurves
from jaxlsq.batch.global_fit import by_plan
from jaxlsq.batch.reducing import as_run, each_fit
from jaxlsq.batch.stages import solve_staged
from jaxlsq.batch.verify import overrun_fits
from jaxlsq.devices import auto_sharded
from jaxlsq.problem.problem import Data, Problem, Structure
from jaxlsq.solvers.algebra import Algebra, Orthogonal
from jaxlsq.solvers.arrow import Arrow
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.solvers.implicit import Sensitivity, inverse_hessian, undefined
from jaxlsq.solvers.objective import Objective
from jaxlsq.solvers.pooled import Pooled, summary
from jaxlsq.solvers.solve import WITHOUT_FACTOR
from jaxlsq.solvers.stages import MAPPED_TOLERANCE, TRACED_TOLERANCE, algebra_of
from jaxlsq.solvers.whole import Whole
from jaxlsq.status import Role, Status


def solve_traced(
    problem: Problem,
    mask: Array | None = None,
    shared: tuple[int, ...] = (),
    *,
    with_bias: bool = False,
) -> tuple[Solution, Backend]:
    """The `Solution` of all the fits, which are one global fit if parameters are `shared`."""
    chosen = jnp.ones(problem.count, bool) if mask is None else mask
    if shared:
        plan = plan_of_global(problem, shared, Place.under_trace(problem))
    else:
        plan = plan_under_trace(
            problem, MAPPED_TOLERANCE if problem.count == 1 else TRACED_TOLERANCE
        )
    solver = auto_sharded(_solver(problem.structure, plan, shared, with_bias))
    solution = solver(*lax.stop_gradient((problem.data, problem.start)), chosen)
    if (overrun := overrun_fits(problem, solution.params)) is not None:
        solution = _failed(solution, overrun, is_global=bool(shared))
    backend = as_run(problem, plan.backend) if shared and plan.platforms else plan.backend
    return with_derivative(problem, solution, shared), backend


def _failed(solution: Solution, faulty: Array, *, is_global: bool) -> Solution:
    """Nothing can be raised under a transform. A global fit fails with any of its curves."""
    has_ended = solution.status < Status.NON_FINITE
    fails = has_ended & ((faulty & has_ended).any() if is_global else faulty)
    return solution._replace(
        status=jnp.where(fails, Status.NON_FINITE.value, solution.status),
        sse=jnp.where(fails, jnp.nan, solution.sse),
        cost=jnp.where(fails, jnp.nan, solution.cost),
    )


def with_derivative(problem: Problem, solution: Solution, shared: tuple[int, ...]) -> Solution:
    """The `solution`, however it was found, as a function of the problem's arrays."""
    follow = auto_sharded(_follower(problem.structure, shared))
    return follow(problem.data, problem.start, solution)


@lru_cache(maxsize=CACHED_KERNELS)
def _solver(
    structure: Structure, plan: Plan, shared: tuple[int, ...], with_bias: bool
) -> Callable[[Data, Array, Array], Solution]:
    def once(data: Data, start: Array, chosen: Array) -> Solution:
        if shared:
            return by_plan(Problem(structure, data, start), shared, plan, chosen, with_bias)
        solve = partial(solve_staged, structure, plan)
        return on_each_shard(solve, (data, start, chosen), (structure.fit_axes, 0, 0))

    def solver(data: Data, start: Array, chosen: Array) -> Solution:
        problem = Problem(structure, data, start)
        return finely_under_trace(problem, chosen, once, is_global=bool(shared))

    return jax.jit(solver)


@lru_cache(maxsize=CACHED_KERNELS)
def _follower(
    structure: Structure, shared: tuple[int, ...]
) -> Callable[[Data, Array, Solution], Solution]:
    @jax.custom_jvp
    def follow(data: Data, start: Array, solution: Solution) -> Solution:
        return solution

    def derivative(primals: Any, tangents: Any) -> tuple[Solution, Solution]:
        data, solution = primals[0], follow(*primals)
        zero = jax.custom_derivatives.SymbolicZero
        moving = [None if isinstance(t, zero) else t for t in jax.tree.leaves(tangents[0])]
        found = jax.tree.map(jnp.zeros_like, solution)
        if by_data := [tangent for tangent in moving if tangent is not None]:
            of_all = partial(_of_global_fit, shared) if shared else _of_separate_fits
            found = found._replace(**of_all(structure, data, moving, solution))
        by_start = [] if isinstance(tangents[1], zero) else [tangents[1]]
        if by_start:
            found = _by_start(solution, found, by_start[0], is_global=bool(shared))
        if solution.history is not None and (by_data or by_start):
            # No step is differentiated.
            steps = undefined(by_data + by_start, jnp.ones(solution.history.shape, bool))
            found = found._replace(history=steps.astype(structure.dtype))
        return solution, found

    follow.defjvp(derivative, symbolic_zeros=True)
    return jax.jit(follow)


def _by_start(solution: Solution, found: Solution, start: Array, *, is_global: bool) -> Solution:
    """A minimum does not depend on the `start`. What is unfinished or undetermined does."""

    def where(flags: Array) -> Array:
        if is_global:
            return undefined([start], (flags.T & (solution.status <= Status.DIVERGED)).T)
        return jax.vmap(lambda start, flags: undefined([start], flags))(start, flags)

    failed = solution.status != Status.CONVERGED
    unfinished = where(failed)
    names = ["sse", "cost", "settings", *["cov_root"] * (solution.cov_root is not None)]
    return found._replace(
        params=found.params + where(failed[:, None] | (solution.roles == Role.UNDETERMINED)),
        **{name: (getattr(found, name).T + unfinished).T for name in names},
    )


def _of_separate_fits(
    structure: Structure, data: Data, moving: Any, solution: Solution
) -> dict[str, Array]:
    def sensitivity(
        data: Data, moving: Any, solution: Solution, inverse: Any = None
    ) -> Sensitivity:
        def stated(data: Data) -> tuple[Whole, Algebra]:
            objective = Objective(structure, data)
            objective = objective.weighed(
                settings=_settled(structure, data.settings, solution.settings)
            )
            kind = WITHOUT_FACTOR.get(algebra_of(structure))
            return objective, kind(objective) if kind else Orthogonal()

        return Sensitivity(structure, stated, data, moving, solution, inverse)

    def of_minimum(*args: Any) -> tuple[Array, ...]:
        minimum = (each := sensitivity(*args)).of_minimum()
        return each.of_params(minimum[0]), *minimum

    args = (data, moving, solution)
    axes = (
        structure.fit_axes,
        [0 if flag else None for flag in jax.tree.leaves(structure.per_fit)],
        0,
    )
    # Two loops, so that the second is dropped whole when only the parameters are used.
    inverses, blocks = _inverse_hessians(structure, data, solution), structure.options.blocks
    mapped: Any = partial(map_fits, structure)
    if inverses is not None and not (blocks.rescaled.any() or blocks.is_balanced):
        # What is left is one pass over the points, which XLA fuses if it is not cut into tiles.
        mapped = map_shards
    params, *minimum = mapped(of_minimum, (*args, inverses), (*axes, 0))
    rest = map_fits(
        structure,
        lambda *a: sensitivity(*a[:3]).of_statistics(*a[3:]),
        (*args, *minimum),
        (*axes, 0, 0),
    )
    return rest | {"params": params}


def _inverse_hessians(structure: Structure, data: Data, solution: Solution) -> Array | None:
    """Each fit's, from a kernel; None if no kernel takes the model's second derivatives."""
    curved = Problem(dataclasses.replace(structure, is_curved=True), data, solution.params)
    if solution.basis is None or not (platforms := platforms_for_hessian(curved)):
        return None

    @jax.custom_jvp
    def found(data: Data, *rows: Array) -> Array:
        return each_fit(Problem(curved.structure, data, rows[0]), platforms, inverse_hessian, *rows)

    def by_xla(data: Data, *rows: Array) -> Array:
        def one(data: Data, *rows: Array) -> Array:
            return inverse_hessian(Objective(structure, data), *rows)

        return map_fits(structure, one, (data, *rows), (structure.fit_axes, 0, 0, 0))

    found.defjvp(partial(jax.jvp, by_xla))
    # A failed fit is at a point where the model may not be finite.
    basis = jnp.where((solution.status == Status.CONVERGED)[:, None, None], solution.basis, 0)
    settings = jax.vmap(
        lambda *a: _settled(structure, *a).packed(), (structure.fit_axes.settings, 0)
    )
    return found(
        data, solution.params, lax.stop_gradient(basis), settings(data.settings, solution.settings)
    )


def _settled(structure: Structure, given: Array, found: Array) -> Any:
    """The settings that the fit `found`, but with the scales that were `given` as inputs still."""
    blocks = structure.options.blocks
    settings, stated = blocks.settings(found), blocks.settings(given)
    scale = jnp.where(blocks.rescaled, settings.scale, stated.scale)
    if stated.constants is not None:
        settings = settings._replace(constants=stated.constants + 0 * settings.constants)
    return settings._replace(scale=scale)


def _of_global_fit(
    shared: tuple[int, ...], structure: Structure, data: Data, moving: Any, each: Solution
) -> dict[str, Array]:
    """A curve that was left out becomes a copy of one that was not, which nothing reads."""
    active = each.status <= Status.DIVERGED
    one, size = jnp.argmax(active), structure.size

    def stand_in(array: Array) -> Array:
        return jnp.where(active, array.T, array[one].T[..., None]).T

    whole = jax.tree.map(stand_in, each)

    def stated(data: Data) -> tuple[Pooled, Algebra]:
        data = structure.widened(structure.map_per_fit(stand_in, data))
        data = data._replace(settings=_settled(structure, data.settings, whole.settings).packed())
        per_fit = Problem(structure, data, whole.params).with_per_fit(settings=data.settings)
        pooled = Pooled(TracedCurves(per_fit), shared, active, whole.params)
        pooled.moments = pooled.summed(pooled.each(summary, whole.params).moments)
        return pooled, Arrow(pooled)

    pooled, cov_root = stated(data)[0], whole.cov_root
    solution = whole._replace(
        params=pooled.join(whole.params, "max"),
        roles=pooled.join(
            jnp.where(active[:, None] | pooled.is_shared, whole.roles, Role.FIXED), "max"
        ),
        status=whole.status.min(),
        dof=whole.pooled_dof[one],
        cov_root=cov_root[..., :size],
        basis=jnp.where(active[:, None, None], whole.basis, 0),
    )
    sensitivity = Sensitivity(structure, stated, data, moving, solution)
    params, growth = sensitivity.of_minimum()
    found = sensitivity.of_statistics(params, growth)
    # The bias comes from one draw of simulated data, and has no derivative.
    bias = undefined([t for t in moving if t is not None], cov_root[..., size:] != 0)
    found["cov_root"] = jnp.concatenate([found["cov_root"], bias.astype(structure.dtype)], axis=2)
    params = sensitivity.of_params(params)
    return found | {"params": jnp.where(active[:, None], pooled.split(params), 0)}
