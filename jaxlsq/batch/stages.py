"""Takes the fits of a problem through their stages, each on the back end that suits it."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxlsq.arrays import Array
from jaxlsq.backends.choice import FUSED, Backend, choose, route
from jaxlsq.backends.fused.run import run_stage
from jaxlsq.backends.placement import Placement
from jaxlsq.backends.table import NO_FITS, Fits, as_index, blank_table
from jaxlsq.backends.xla import kernels
from jaxlsq.backends.xla.schedule import Scheduler
from jaxlsq.backends.xla.single import run_alone
from jaxlsq.problem.problem import Data, Form, Problem
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.solvers.levenberg import HANDED_OVER
from jaxlsq.solvers.solve import BATCH_TOLERANCE, SINGLE_TOLERANCE, Stage, solution_shapes


def solve_eagerly(
    problem: Problem,
    mask: Array | None = None,
    report: Callable[[int], Any] = int,
    *,
    alone: bool = False,
) -> tuple[Solution, Backend]:
    """Solve the fits that `mask` chooses; `report` is told how many more have ended."""
    placement = Placement(problem, alone=alone)
    tolerance = SINGLE_TOLERANCE if alone else BATCH_TOLERANCE
    backend = choose(problem.form, tolerance, placement)
    table, pending = blank_table(problem, masked=mask is not None), placement.chosen(mask)
    for stage, fused in route(problem.form, tolerance, backend is FUSED):
        if not any(len(fits.index) for fits in pending):
            break
        if fused:
            pending = [
                _run_fused(placement, i, stage, fits, table, report)
                for i, fits in enumerate(pending)
            ]
        elif alone:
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


def solve_staged(form: Form, tolerance: float, data: Data, start: Array, chosen: Array) -> Solution:
    """The same for traced arrays."""
    if choose(form, tolerance) is not FUSED:
        return _through_stages(form, tolerance, False, data, start, chosen)
    fields = iter(
        _solve_p.bind(*jax.tree.leaves(data), start, chosen, form=form, tolerance=tolerance)
    )
    shapes = solution_shapes(form, basis=True)
    return Solution._make(None if shape is None else next(fields) for shape in shapes)


def _through_stages(
    form: Form, tolerance: float, fused: bool, data: Data, start: Array, chosen: Array
) -> Solution:
    from jaxlsq.backends.fused import traced

    found: Any = None
    for stage, in_kernel in route(form, tolerance, fused):
        run = partial((traced if in_kernel else kernels).solve_traced, form, stage, data)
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


def _lowered(fused: bool, *args: Array, form: Form, tolerance: float) -> list[Array]:
    data = jax.tree.unflatten(jax.tree.structure(form.per_fit), args[:-2])
    return jax.tree.leaves(_through_stages(form, tolerance, fused, data, *args[-2:]))


@_solve_p.def_abstract_eval
def _shapes(*args: Any, form: Form, tolerance: float) -> list[Any]:
    shapes = (shape for shape in solution_shapes(form, basis=True) if shape is not None)
    return [jax.core.ShapedArray((args[-1].size, *shape), form.dtype) for shape in shapes]


def _mapped(args: Any, axes: Any, *, form: Form, tolerance: float) -> tuple[list[Array], list[int]]:
    outer = next(a.shape[axis] for a, axis in zip(args, axes, strict=True) if axis is not None)
    inner = batching.bdim_at_front(args[-1], axes[-1], outer).shape[1]
    flags, tree = jax.tree.flatten(form.per_fit)

    def merged(array: Array, axis: int | None, per_fit: bool) -> Array:
        if axis is None and not per_fit:
            return array
        array = batching.bdim_at_front(array, axis, outer)
        return array.reshape(-1, *array.shape[2:]) if per_fit else jnp.repeat(array, inner, axis=0)

    now = [flag or axis is not None for flag, axis in zip(flags, axes, strict=False)]
    form = dataclasses.replace(form, per_fit=jax.tree.unflatten(tree, now))
    found = _solve_p.bind(
        *map(merged, args, axes, [*flags, True, True]), form=form, tolerance=tolerance
    )
    return [a.reshape(outer, inner, *a.shape[1:]) for a in found], [0] * len(found)


_solve_p.def_impl(partial(_lowered, False))
batching.primitive_batchers[_solve_p] = _mapped
mlir.register_lowering(_solve_p, mlir.lower_fun(partial(_lowered, False)))
mlir.register_lowering(_solve_p, mlir.lower_fun(partial(_lowered, True)), platform="cpu")
