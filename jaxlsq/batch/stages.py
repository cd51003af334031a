"""Takes the fits of a problem through their stages, each on the back end that suits it."""

import dataclasses
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxlsq.arrays import Array
from jaxlsq.backends.choice import Backend, Plan, fault_of, plan_of, why_handed_over
from jaxlsq.backends.fused.cpu.calling import run_calling
from jaxlsq.backends.fused.cpu.run import run_stage
from jaxlsq.backends.fused.cuda.card import CardKernel
from jaxlsq.backends.placement import Placement
from jaxlsq.backends.schedule import Scheduler
from jaxlsq.backends.table import NO_FITS, Fits, as_index, blank_table, enter
from jaxlsq.backends.xla import kernels
from jaxlsq.backends.xla.model import linearizer
from jaxlsq.backends.xla.single import run_alone
from jaxlsq.backends.xla.tiling import on_each_shard
from jaxlsq.problem.problem import Data, Problem, Structure
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.solvers.solve import (
    Stage,
    solution_shapes,
)
from jaxlsq.solvers.state import HANDED_OVER

KERNELS = {"cpu": "jaxlsq.backends.fused.cpu.traced", "cuda": "jaxlsq.backends.fused.cuda.kernel"}
"""For each platform, the module whose `solve_traced` calls a kernel from XLA's code."""


def solve_eagerly(
    problem: Problem,
    mask: Array | None = None,
    report: Callable[[int], Any] = int,
    *,
    alone: bool = False,
    tolerance: float | None = None,
    may_postpone: bool = False,
) -> tuple[Solution, Backend]:
    """Solve the fits that `mask` chooses; `report` is told how many more have ended.

    If it `may_postpone` the covariance, a kernel's solutions have their errors but no `cov_root`.
    """
    blank = partial(blank_table, problem, masked=mask is not None)
    if problem.structure.ragged:
        table, backends = blank(), []
        for fits, part in problem.by_length():
            found = solve_eagerly(
                part, mask if mask is None else mask[fits], report, tolerance=tolerance
            )
            enter(table, fits, found[0])
            backends.append(found[1])
        return table, max(backends, key=lambda each: (each.name == "xla", bool(each.reason)))
    placement = Placement(problem, alone=alone)
    plan = plan_of(placement.problem, place := placement.place, alone=alone, tolerance=tolerance)
    table = blank(keeps_factor=not may_postpone or plan.reason is not None)
    pending, backend = placement.chosen(mask), plan.backend
    chosen = sum(len(fits.index) for fits in pending)
    for stage, runner in plan.steps:
        if not (count := sum(len(fits.index) for fits in pending)):
            break
        fault = runner == "kernel" and fault_of(placement.problem, stage, place)
        if runner == "calling":
            model_of = partial(linearizer(problem.structure.program).of_fit, problem)
            with jax.default_device(place.devices[0]):
                pending = [run_calling(problem, stage, pending[0], table, model_of)]
            report(count - len(pending[0].index))
        elif runner == "kernel" and place.is_host:
            pending = [
                _run_fused(placement, i, stage, fits, table, report)
                for i, fits in enumerate(pending)
            ]
        elif runner == "kernel" and not fault:
            pending = Scheduler(placement, stage, table, CardKernel).run(pending, report)
        else:
            if backend.reason is None:
                why = fault or why_handed_over(problem.structure)
                some = f"{count:,} of the {chosen:,} fits were finished by XLA: {why}"
                backend = Backend("xla", why) if count == chosen else Backend("fused", some)
            if alone:
                pending = [run_alone(placement, stage, pending[0], table)]
            else:
                pending = Scheduler(placement, stage, table).run(pending, report)
    return placement.complete(table), backend


def _run_fused(
    placement: Placement, which: int, stage: Stage, fits: Fits, table: Solution, report: Any
) -> Fits:
    """One stage of the fits of one CPU device."""
    if not len(fits.index):
        return NO_FITS
    run = placement.runs[which]
    if len(run) == len(table.status):
        return run_stage(placement.on_host(which), stage, fits, table, report)
    rows = Solution._make(None if column is None else column[as_index(run)] for column in table)
    left = run_stage(placement.on_host(which), stage, fits.shifted(-run.start), rows, report)
    return left.shifted(run.start)


def solve_staged(
    structure: Structure, plan: Plan, data: Data, start: Array, chosen: Array
) -> Solution:
    """Solve traced arrays, by a kernel if the code is compiled for one of the plan's platforms."""
    if not plan.platforms:
        return _through_stages(structure, plan, None, data, start, chosen)
    fields = iter(
        _solve_p.bind(*jax.tree.leaves(data), start, chosen, structure=structure, plan=plan)
    )
    shapes = solution_shapes(structure, basis=True)
    return Solution._make(None if shape is None else next(fields) for shape in shapes)


def _through_stages(
    structure: Structure, plan: Plan, launcher: Any, data: Data, start: Array, chosen: Array
) -> Solution:
    found: Any = None
    for stage, runner in plan.steps if launcher else ((each, "xla") for each in plan.elsewhere):
        run = partial(
            (kernels if runner == "xla" else launcher).solve_traced, structure, stage, data
        )
        if stage.first:
            found = run(start, chosen)
            continue
        pending = found[0].status == HANDED_OVER

        def finish(found: Any, run: Any = run, pending: Array = pending) -> Any:
            more = run(found[1], pending)
            return jax.tree.map(lambda new, old: jnp.where(pending, new.T, old.T).T, more, found)

        found = lax.cond(pending.any(), finish, lambda found: found, found)
    return found[0]


# As a primitive, a batch waits to learn its platform, and an outer `vmap` only makes it larger.
_solve_p = Primitive("jaxlsq_solve")
_solve_p.multiple_results = True


def _lowered(platform: str | None, *args: Array, structure: Structure, plan: Plan) -> list[Array]:
    data = jax.tree.unflatten(jax.tree.structure(structure.per_fit.map(bool)), args[:-2])
    launcher = import_module(KERNELS[platform]) if platform in plan.platforms else None
    return jax.tree.leaves(_through_stages(structure, plan, launcher, data, *args[-2:]))


@_solve_p.def_abstract_eval
def _shapes(*args: Any, structure: Structure, **_: Any) -> list[Any]:
    shapes = (shape for shape in solution_shapes(structure, basis=True) if shape is not None)
    return [jax.core.ShapedArray((args[-1].size, *shape), structure.dtype) for shape in shapes]


def _mapped(
    args: Any, axes: Any, *, structure: Structure, **settings: Any
) -> tuple[list[Array], list[int]]:
    outer = next(a.shape[axis] for a, axis in zip(args, axes, strict=True) if axis is not None)
    inner = batching.bdim_at_front(args[-1], axes[-1], outer).shape[1]
    flags, tree = jax.tree.flatten(structure.per_fit)

    def merged(array: Array, axis: int | None, per_fit: bool) -> Array:
        if axis is None and not per_fit:
            return array
        array = batching.bdim_at_front(array, axis, outer)
        return array.reshape(-1, *array.shape[2:]) if per_fit else jnp.repeat(array, inner, axis=0)

    now = [flag or axis is not None for flag, axis in zip(flags, axes, strict=False)]
    structure = dataclasses.replace(structure, per_fit=jax.tree.unflatten(tree, now))
    arrays = tuple(map(merged, args, axes, [*flags, True, True]))
    mapped = tuple(0 if flag else None for flag in [*now, True, True])
    found = on_each_shard(partial(_solve_p.bind, structure=structure, **settings), arrays, mapped)
    return [a.reshape(outer, inner, *a.shape[1:]) for a in found], [0] * len(found)


_solve_p.def_impl(partial(_lowered, None))
batching.primitive_batchers[_solve_p] = _mapped
mlir.register_lowering(_solve_p, mlir.lower_fun(partial(_lowered, None)))
for _platform in KERNELS:
    mlir.register_lowering(_solve_p, mlir.lower_fun(partial(_lowered, _platform)), _platform)
