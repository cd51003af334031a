"""Any function of one fit's `Objective` that sums over its points, for every fit, in a kernel."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from jaxlsq.backends.fused.cpu.kernel import CACHED_KERNELS, launch
from jaxlsq.backends.fused.cpu.run import in_chunks, spec_for
from jaxlsq.backends.fused.solver.binding import Binding
from jaxlsq.backends.fused.solver.objective import Reduction
from jaxlsq.backends.fused.solver.program import Solving
from jaxlsq.problem.problem import Data, Structure

FEW_POINTS = 2**12
"""Of all the fits. So few are summed in less time than vector code takes longer to compile."""


def each_fit(structure: Structure, data: Data, function: Callable[..., Any], *arrays: Any) -> Any:
    """`function(objective, *rows)`, for pytrees of NumPy arrays with an axis over the fits.

    The function must reach the points through the objective's reductions, and be equal only to
    one that computes the same.
    """
    leaves, tree = jax.tree.flatten(arrays)
    count = len(leaves[0])
    task = Reduction(function, tree, tuple(leaf.shape[1:] for leaf in leaves))
    program, like = _program(structure, task, structure.has_weights(data))
    shapes = [leaf.shape for leaf in jax.tree.leaves(like)]
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    rows = np.concatenate(
        [leaf.reshape(count, -1) for leaf in leaves], axis=1, dtype=structure.dtype
    )

    found, binding = np.empty((count, ends[-1]), structure.dtype), Binding(structure, data)
    spec = spec_for(structure, program, alone=count * structure.points < FEW_POINTS)

    def work(part: slice) -> None:
        arrays = [*binding.of_solver(part, rows[part]), found[part]]
        launch(spec, binding.reading, part.stop - part.start, arrays)

    list(in_chunks(count, structure.points * (structure.size + 1) // 2, work))
    parts = np.split(found, ends[:-1], axis=1)
    shaped = (part.reshape(count, *shape) for part, shape in zip(parts, shapes, strict=True))
    return jax.tree.map(
        lambda a, b: a.astype(b.dtype, copy=False),
        jax.tree.unflatten(jax.tree.structure(like), shaped),
        like,
    )


@lru_cache(maxsize=CACHED_KERNELS)
def _program(structure: Structure, task: Reduction, is_weighted: bool) -> tuple[Solving, Any]:
    program = Solving.of(structure, task, is_weighted=is_weighted)
    return program, task.traced(program.solver)[1]
