"""Any function of one fit's `Objective` that sums over its points, for every fit, under a trace."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxlsq.arrays import Array
from jaxlsq.backends.choice import Backend, fault_of
from jaxlsq.backends.fused.solver.objective import Reduction
from jaxlsq.backends.fused.solver.program import reducing
from jaxlsq.backends.placement import Place
from jaxlsq.backends.xla.kernels import CACHED_KERNELS
from jaxlsq.backends.xla.tiling import map_fits, on_each_shard
from jaxlsq.batch.primitives import BatchPrimitive
from jaxlsq.caching import Recent
from jaxlsq.problem.problem import Data, Problem, Structure
from jaxlsq.solvers.objective import Objective

_faults = Recent(CACHED_KERNELS)
"""By structure: why a card's kernel was left out of code that has been traced."""


def as_run(problem: Problem, backend: Backend) -> Backend:
    """That of a global fit's plan, or with a reason if XLA has taken over any of its sums."""
    for _, part in () if backend.reason else problem.by_length():
        if fault := _faults.get(part.structure):
            return backend._replace(reason=f"some sums over the points were left to XLA: {fault}")
    return backend


def each_fit(
    problem: Problem, platforms: frozenset[str], function: Callable[..., Any], *arrays: Any
) -> Any:
    """As `cpu.reducing.each_fit`, for traced arrays. It has no derivative.

    A kernel runs it if the code is compiled for one of the `platforms`, which are a plan's.
    """
    structure, data, task = problem.structure, problem.data, Reduction.of(function, arrays)
    if "cuda" in platforms and (fault := fault_of(problem, task, Place.under_trace(problem))):
        _faults.put(structure, fault)
        platforms = frozenset()
    like = reducing(structure, task, structure.has_weights(data))[1]
    size = sum(leaf.size for leaf in jax.tree.leaves(like))
    reduce = partial(_reduce, platforms, structure, (task, size))
    rows = jnp.asarray(task.packed(arrays, structure.dtype))
    return task.unpacked(like, *on_each_shard(reduce, (data, rows), (structure.fit_axes, 0)))


def _run(
    launcher: Any, structure: Structure, sized: tuple[Reduction, int], data: Data, rows: Array
) -> list[Array]:
    def one(data: Data, row: Array) -> Array:
        return sized[0].flat(Objective(structure, data), row)[0]

    if launcher:
        return [launcher.reduce_traced(structure, sized[0], data, rows)]
    return [map_fits(structure, one, (data, rows), (structure.fit_axes, 0))]


_reduce = BatchPrimitive("jaxlsq_reduce", _run, lambda _, sized: [sized[1:]])
