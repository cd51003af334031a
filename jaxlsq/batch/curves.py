"""The ways through the curves of a global fit: a kernel, XLA, or the caller's trace."""

from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.backends.choice import plan_under_trace
from jaxlsq.backends.fused.cpu.reducing import each_fit
from jaxlsq.backends.xla.kernels import CACHED_KERNELS
from jaxlsq.batch import reducing
from jaxlsq.batch.evaluate import evaluate
from jaxlsq.batch.stages import solve_eagerly, solve_staged
from jaxlsq.problem.problem import Data, Problem, Structure, in_order, standard_length
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.solvers.objective import Objective
from jaxlsq.solvers.pooled import OnCurve


def _mapped(
    structure: Structure, function: Any, platforms: Any, data: Data, start: Array, *arrays: Any
) -> Any:
    if platforms:
        return reducing.each_fit(Problem(structure, data, start), platforms, function, *arrays)
    axes = (structure.fit_axes, *[0] * len(arrays))
    return jax.vmap(lambda data, *rows: function(Objective(structure, data), *rows), axes)(
        data, *arrays
    )


@lru_cache(maxsize=CACHED_KERNELS)
def _compiled(structure: Structure, function: OnCurve, platforms: frozenset[str]) -> Any:
    return jax.jit(partial(_mapped, structure, function, platforms))


class TracedCurves:
    """A kernel sums over each curve's points on the `platforms`, and XLA on any other."""

    def __init__(self, problem: Problem, platforms: frozenset[str] = frozenset()) -> None:
        self.problem, self.parts, self.platforms = problem, list(problem.by_length()), platforms

    def _of_part(self, number: int, function: OnCurve, *arrays: Any) -> Any:
        part = self.parts[number][1]
        return _compiled(part.structure, function, self.platforms)(part.data, part.start, *arrays)

    def each(self, function: OnCurve, *arrays: Any) -> Any:
        if self.problem.structure.ragged is None:
            return self._of_part(0, function, *arrays)
        found = [
            self._of_part(i, function, *jax.tree.map(lambda a, fits=fits: a[fits], arrays))
            for i, (fits, _) in enumerate(self.parts)
        ]
        return in_order([fits for fits, _ in self.parts], found)

    def values(self, params: Array) -> Array:
        return evaluate(self.problem.with_start(params), gradients=False, traced=True)[0]

    def separately(self, problem: Problem, chosen: Array, tolerance: float) -> Solution:
        """In one stage, since each use of this is compiled."""
        plan = plan_under_trace(
            problem := problem.with_options(backend="xla"), tolerance, is_bulk=False
        )
        return solve_staged(problem.structure, plan, problem.data, problem.start, chosen)


class _EagerCurves(TracedCurves):
    """The solver's own arithmetic is NumPy's, so that nothing but sums over points is compiled."""

    def values(self, params: Array) -> Array:
        at = self.problem.with_start(params.astype(self.problem.structure.dtype))
        return evaluate(at, gradients=False, traced=False)[0]

    def separately(self, problem: Problem, chosen: Array, tolerance: float) -> Solution:
        problem = problem.with_start(problem.start.astype(problem.structure.dtype))
        return solve_eagerly(problem, None if chosen.all() else chosen, tolerance=tolerance)[0]


class KernelCurves(_EagerCurves):
    def _of_part(self, number: int, function: OnCurve, *arrays: Any) -> Any:
        part = self.parts[number][1]
        return each_fit(part.structure, part.data, function, *arrays)  # type: ignore[arg-type]


class CompiledCurves(_EagerCurves):
    """Copies of the last curve let nearby numbers of curves share their code."""

    def __init__(self, problem: Problem, platforms: frozenset[str], device: Any) -> None:
        super().__init__(problem, platforms)
        counts = (part.count for _, part in self.parts)
        self.rows = [np.minimum(np.arange(standard_length(n)), n - 1) for n in counts]
        pairs = zip(self.parts, self.rows, strict=True)
        taken = (part.take(rows) for (_, part), rows in pairs)
        self.data = jax.device_put([(part.data, part.start) for part in taken], device)

    def _of_part(self, number: int, function: OnCurve, *arrays: Any) -> Any:
        part, rows = self.parts[number][1], self.rows[number]
        arrays = jax.tree.map(lambda array: array[rows].astype(part.structure.dtype), arrays)
        found = jax.block_until_ready(
            _compiled(part.structure, function, self.platforms)(*self.data[number], *arrays)
        )
        return jax.tree.map(lambda array: np.asarray(array)[: part.count], found)
