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
from jaxlsq.backends.choice import (
    FUSED,
    MOST_PARAMETERS,
    Backend,
    calls_model,
    checked,
    choose,
    is_pointwise,
    route,
)
from jaxlsq.backends.fused.cpu.calling import run_calling
from jaxlsq.backends.fused.cpu.run import run_stage
from jaxlsq.backends.fused.cuda.card import CardKernel
from jaxlsq.backends.placement import Place, Placement
from jaxlsq.backends.schedule import Scheduler
from jaxlsq.backends.table import NO_FITS, Fits, as_index, blank_table
from jaxlsq.backends.xla import kernels
from jaxlsq.backends.xla.model import linearizer
from jaxlsq.backends.xla.single import run_alone
from jaxlsq.backends.xla.tiling import on_each_shard
from jaxlsq.problem.problem import Data, Problem, Structure
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.solvers.solve import (
    BATCH_TOLERANCE,
    MAPPED_TOLERANCE,
    SINGLE_TOLERANCE,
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
) -> tuple[Solution, Backend]:
    """Solve the fits that `mask` chooses; `report` is told how many more have ended."""
    placement = Placement(problem, alone=alone)
    tolerance = SINGLE_TOLERANCE if alone else BATCH_TOLERANCE
    if alone and MOST_PARAMETERS["QR"] < problem.form.size <= MOST_PARAMETERS["normal equations"]:
        # A kernel takes so many parameters only by the normal equations, as a batch begins.
        tolerance = MAPPED_TOLERANCE
    backend = choose(placement.problem, tolerance, place := placement.place)
    table, pending = blank_table(problem, masked=mask is not None), placement.chosen(mask)
    calls = backend is not FUSED and len(pending) == 1 and calls_model(problem, place)
    # A few such fits have the time to be exact, and so share the stages of one.
    for stage, fused in route(
        problem.form, SINGLE_TOLERANCE if calls else tolerance, calls or backend is FUSED
    ):
        if not any(len(fits.index) for fits in pending):
            break
        if fused and calls:
            model_of = partial(linearizer(problem.form.program).of_fit, problem)
            with jax.default_device(place.devices[0]):
                left = run_calling(problem, stage, pending[0], table, model_of)
            report(len(pending[0].index) - len(left.index))
            pending = [left]
        elif fused and place.is_host:
            pending = [
                _run_fused(placement, i, stage, fits, table, report)
                for i, fits in enumerate(pending)
            ]
        elif fused and (backend := checked(placement.problem, stage, place)) is FUSED:
            pending = Scheduler(placement, stage, table, CardKernel).run(pending, report)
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


def choose_under_trace(problem: Problem, tolerance: float) -> tuple[Backend, frozenset[str]]:
    """Also the platforms that get a kernel. It is not yet known which the code is compiled for."""
    backend = choose(problem, tolerance, place := Place.under_trace(problem))
    for stage, fused in route(problem.form, tolerance, backend is FUSED, is_traced=True):
        if fused and backend is FUSED:
            backend = checked(problem, stage, place)
    if backend is not FUSED:
        return backend, frozenset()
    # Code for a card that is not at hand cannot be checked, so it has a kernel only on request.
    on_card = not place.is_host or problem.form.options.backend == "fused"
    on_card &= is_pointwise(problem.form)
    return backend, frozenset(KERNELS if on_card else ["cpu"])


def solve_staged(
    form: Structure,
    tolerance: float,
    platforms: frozenset[str],
    data: Data,
    start: Array,
    chosen: Array,
) -> Solution:
    """Solve traced arrays, by a kernel if the code is compiled for one of the `platforms`."""
    if not platforms:
        return _through_stages(form, tolerance, None, data, start, chosen)
    settings = {"form": form, "tolerance": tolerance, "platforms": platforms}
    fields = iter(_solve_p.bind(*jax.tree.leaves(data), start, chosen, **settings))
    shapes = solution_shapes(form, basis=True)
    return Solution._make(None if shape is None else next(fields) for shape in shapes)


def _through_stages(
    form: Structure, tolerance: float, launcher: Any, data: Data, start: Array, chosen: Array
) -> Solution:
    found: Any = None
    for stage, in_kernel in route(form, tolerance, launcher is not None, is_traced=True):
        run = partial((launcher if in_kernel else kernels).solve_traced, form, stage, data)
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


def _lowered(
    platform: str | None, *args: Array, form: Structure, tolerance: float, platforms: frozenset[str]
) -> list[Array]:
    data = jax.tree.unflatten(jax.tree.structure(form.per_fit.map(bool)), args[:-2])
    launcher = import_module(KERNELS[platform]) if platform in platforms else None
    return jax.tree.leaves(_through_stages(form, tolerance, launcher, data, *args[-2:]))


@_solve_p.def_abstract_eval
def _shapes(*args: Any, form: Structure, **_: Any) -> list[Any]:
    shapes = (shape for shape in solution_shapes(form, basis=True) if shape is not None)
    return [jax.core.ShapedArray((args[-1].size, *shape), form.dtype) for shape in shapes]


def _mapped(
    args: Any, axes: Any, *, form: Structure, **settings: Any
) -> tuple[list[Array], list[int]]:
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
    arrays = tuple(map(merged, args, axes, [*flags, True, True]))
    mapped = tuple(0 if flag else None for flag in [*now, True, True])
    found = on_each_shard(partial(_solve_p.bind, form=form, **settings), arrays, mapped)
    return [a.reshape(outer, inner, *a.shape[1:]) for a in found], [0] * len(found)


_solve_p.def_impl(partial(_lowered, None))
batching.primitive_batchers[_solve_p] = _mapped
mlir.register_lowering(_solve_p, mlir.lower_fun(partial(_lowered, None)))
for _platform in KERNELS:
    mlir.register_lowering(_solve_p, mlir.lower_fun(partial(_lowered, _platform)), _platform)
