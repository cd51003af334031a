"""A kernel called from inside XLA's own code, on XLA's buffers."""

from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.backends.fused.cpu import callback
from jaxlsq.backends.fused.cpu.reducing import run_reduction
from jaxlsq.backends.fused.cpu.run import run_stage
from jaxlsq.backends.fused.solver.objective import Reduction
from jaxlsq.backends.fused.solver.program import reducing
from jaxlsq.backends.table import Fits, fill_masked
from jaxlsq.problem.problem import Data, Problem, Structure
from jaxlsq.solvers.conclusion import INTEGER_TYPES, Solution
from jaxlsq.solvers.stages import Stage, solution_shapes
from jaxlsq.solvers.state import State


def reduce_traced(structure: Structure, task: Reduction, data: Data, rows: Array) -> Array:
    """A row of results for each row of arguments."""

    def call(_: Any, out: Any, *args: Any) -> None:
        np.asarray(out)[...] = run_reduction(structure, task, *jax.tree.map(np.asarray, args))

    like = reducing(structure, task, structure.has_weights(data))[1]
    size = sum(leaf.size for leaf in jax.tree.leaves(like))
    out = jax.ShapeDtypeStruct((len(rows), size), structure.dtype)
    return callback.on_buffers(call, out)(data, rows)


def solve_traced(
    structure: Structure, stage: Stage, data: Data, begin: Array, chosen: Array
) -> tuple[Solution, Array]:
    """As `xla.kernels.solve_traced`, on the CPU."""

    def call(_: Any, out: Any, *args: Any) -> None:
        (table, states), (data, begin, chosen) = jax.tree.map(np.asarray, (out, args))
        index: Any = range(len(chosen))
        if not chosen.all():
            fill_masked(table)
            index = np.flatnonzero(chosen)
        if len(index):
            fits = Fits(index, None if stage.first else begin[index])
            left = run_stage(Problem(structure, data, begin), stage, fits, table)
            if len(left.index):
                states[left.index] = left.states

    def buffer(name: str, shape: Any) -> Any:
        dtype = INTEGER_TYPES.get(name, structure.dtype)
        return None if shape is None else jax.ShapeDtypeStruct((len(begin), *shape), dtype)

    table = Solution(*map(buffer, Solution._fields, solution_shapes(structure, basis=True)))
    out = table, buffer("state", (State.length(structure.size),))
    solution, states = callback.on_buffers(call, out)(data, begin, chosen)
    return jax.tree.map(lambda a: a.astype(structure.dtype), solution), states
