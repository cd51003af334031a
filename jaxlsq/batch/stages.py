"""Takes the fits of a problem through their stages, each on the back end that suits it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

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
from jaxlsq.backends.xla.stepwise import run_stepwise
from jaxlsq.batch.accuracy import as_finely_as_needed
from jaxlsq.batch.primitives import BatchPrimitive
from jaxlsq.problem.problem import Data, Problem, Structure
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.solvers.stages import Stage, solution_shapes
from jaxlsq.solvers.state import HANDED_OVER
from jaxlsq.status import Status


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
    if problem.structure.ragged:
        table, backends = blank_table(problem, masked=mask is not None), []
        for fits, part in problem.by_length():
            found = solve_eagerly(
                part, mask if mask is None else mask[fits], report, tolerance=tolerance
            )
            enter(table, fits, found[0])
            backends.append(found[1])
        return table, max(backends, key=lambda each: (each.name == "xla", bool(each.reason)))

    def solve(
        problem: Problem, mask: Array | None, again: bool = False, may_leave: float = 0
    ) -> tuple[Solution, Backend]:
        told = int if again else report
        return _in_stages(problem, mask, told, alone, tolerance, may_postpone, may_leave)

    return as_finely_as_needed(problem, mask, solve)


def _in_stages(
    problem: Problem,
    mask: Array | None,
    report: Callable[[int], Any],
    alone: bool,
    tolerance: float | None,
    may_postpone: bool,
    may_leave: float,
) -> tuple[Solution, Backend]:
    blank = partial(blank_table, problem, masked=mask is not None)
    placement = Placement(problem, alone=alone)
    plan = plan_of(placement.problem, place := placement.place, alone=alone, tolerance=tolerance)
    table = blank(keeps_factor=not may_postpone or plan.reason is not None)
    pending, backend = placement.chosen(mask), plan.backend
    chosen = sum(len(fits.index) for fits in pending)
    for stage, runner in plan.steps:
        if not (count := sum(len(fits.index) for fits in pending)):
            break
        if not stage.first and count <= may_leave:
            table.status[np.concatenate([fits.index for fits in pending])] = Status.STALLED
            report(count)
            break
        pending = [Fits(fits.index) for fits in pending] if stage.first else pending
        fault = runner == "kernel" and fault_of(placement.problem, stage, place)
        if runner == "calling":
            model_of = partial(linearizer(problem.structure.program).of_fit, problem)
            with jax.default_device(place.devices[0]):
                pending = [run_calling(problem, stage, pending[0], table, model_of)]
            report(count - len(pending[0].index))
        elif runner == "stepwise":
            with jax.default_device(place.devices[0]):
                pending = [run_stepwise(problem, stage, pending[0], table, report)]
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
        return _through_stages(None, structure, plan, data, start, chosen)
    fields = iter(_solve(plan.platforms, structure, plan, data, start, chosen))
    shapes = solution_shapes(structure, basis=True)
    return Solution._make(None if shape is None else next(fields) for shape in shapes)


def _through_stages(
    launcher: Any, structure: Structure, plan: Plan, data: Data, start: Array, chosen: Array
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


_solve = BatchPrimitive(
    "jaxlsq_solve",
    lambda *arguments: jax.tree.leaves(_through_stages(*arguments)),
    lambda structure, _: [s for s in solution_shapes(structure, basis=True) if s is not None],
)
