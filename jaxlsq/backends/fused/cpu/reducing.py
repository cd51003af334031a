"""Any function of one fit's `Objective` that sums over its points, for every fit, in a kernel."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxlsq.backends.fused.cpu.kernel import launch
from jaxlsq.backends.fused.cpu.run import in_chunks, spec_for
from jaxlsq.backends.fused.solver.binding import Binding
from jaxlsq.backends.fused.solver.objective import Reduction
from jaxlsq.backends.fused.solver.program import reducing
from jaxlsq.problem.problem import Data, Structure

FEW_POINTS = 2**12
"""Of all the fits. So few are summed in less time than vector code takes longer to compile."""


class _Rows:
    """Arguments that are packed a chunk at a time, by its own thread and within its cache."""

    def __init__(self, arrays: Any, dtype: np.dtype) -> None:
        self.leaves, self.dtype = jax.tree.leaves(arrays), dtype

    def __len__(self) -> int:
        return len(self.leaves[0])

    def __getitem__(self, part: slice) -> np.ndarray:
        return Reduction.packed([leaf[part] for leaf in self.leaves], self.dtype)


def each_fit(structure: Structure, data: Data, function: Callable[..., Any], *arrays: Any) -> Any:
    """`function(objective, *rows)`, for pytrees of NumPy arrays with an axis over the fits.

    The function must reach the points through the objective's reductions, and be equal only to
    one that computes the same. If it goes through the points many times, it says so in `passes`.
    """
    task = Reduction.of(function, arrays)
    found = run_reduction(structure, task, data, _Rows(arrays, structure.dtype))
    return task.unpacked(reducing(structure, task, structure.has_weights(data))[1], found)


def run_reduction(structure: Structure, task: Reduction, data: Data, rows: Any) -> Any:
    """A row of results for each row of arguments."""
    (program, like), count = reducing(structure, task, structure.has_weights(data)), len(rows)
    size = sum(leaf.size for leaf in jax.tree.leaves(like))
    found, binding = np.empty((count, size), structure.dtype), Binding(structure, data)
    points = structure.points * getattr(task.function, "passes", 1)
    spec = spec_for(structure, program, alone=count * points < FEW_POINTS)

    def work(part: slice) -> None:
        arrays = [*binding.of_solver(part, rows[part]), found[part]]
        launch(spec, binding.reading, part.stop - part.start, arrays)

    list(in_chunks(count, points * (structure.size + 1) // 2, work))
    return found
