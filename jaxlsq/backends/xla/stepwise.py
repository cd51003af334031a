"""A solver that runs in NumPy, one fit at a time, so that nothing but the model is compiled."""

import operator
from collections.abc import Callable
from functools import lru_cache, reduce
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array, cores, workers
from jaxlsq.backends.table import Fits, enter
from jaxlsq.backends.xla.kernels import CACHED_KERNELS
from jaxlsq.devices import gathered
from jaxlsq.problem.problem import Data, Problem, Structure
from jaxlsq.quota import one_thread
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.solvers.factors import scaled_triangle
from jaxlsq.solvers.objective import Objective
from jaxlsq.solvers.pooled import OnCurve
from jaxlsq.solvers.solve import solve
from jaxlsq.solvers.stages import Stage
from jaxlsq.solvers.state import HANDED_OVER, State

THREAD_WORK = 2**25
"""The multiplications that are worth a thread: about a millisecond's."""


@lru_cache(maxsize=CACHED_KERNELS)
def _compiled(structure: Structure, function: OnCurve) -> Callable[..., Any]:
    return jax.jit(lambda data, *arrays: function(Objective(structure, data), *arrays))


class Stepwise(Objective):
    """Whatever needs the model is compiled by itself, and gives NumPy's arrays."""

    def __init__(self, structure: Structure, data: Data) -> None:
        super().__init__(structure, data)
        self._resident = jax.device_put(self.data)

    def each(self, function: Callable[..., Any], *arrays: Any, **static: Any) -> Any:
        purpose = self.purpose if self.blocks.heeds_purpose else "step"
        on_curve = OnCurve(function, purpose, tuple(static.items()), self.is_stepped)

        def cast(array: Array) -> Array:
            is_float = not _is_key(array) and (array := np.asarray(array)).dtype.kind == "f"
            return array.astype(self.structure.dtype, copy=False) if is_float else array

        given = jax.tree.map(cast, (self.weighing, *arrays))
        found = _compiled(self.structure, on_curve)(self._resident, *given)
        found = jax.block_until_ready(found)
        return jax.tree.map(lambda a: a if _is_key(a) else np.asarray(a)[()], found)

    def gram(self, rows: Callable[[Objective], tuple[Array, Any]]) -> tuple[Array, Any]:
        columns, sums = rows(self)
        return reduce(operator.iadd, _in_shares(lambda some: some @ some.T, columns)), sums

    def triangle(self, rows: Callable[[Objective], tuple[Array, Any]]) -> tuple[Array, Any]:
        columns, sums = rows(self)
        first, *others = _in_shares(scaled_triangle, columns, least=3 * len(columns))
        return scaled_triangle(np.hstack([first, *others])) if others else first, sums

    def system(self, params: Array, **how: bool) -> Any:
        return self.each(Objective.system, params, **how)

    def prior_columns(self, params: Array) -> Array:
        return self.each(Objective.prior_columns, params)

    def linear_step(self, params: Array) -> tuple[Array, Array]:
        return self.each(Objective.linear_step, params)

    def predict(self, params: Array) -> Array:
        return self.weighed("step").each(Objective.predict, params)

    def penalty(self, params: Array) -> Array:
        return self.each(Objective.penalty, params) if self.blocks.priors else 0 * params[0]


def _is_key(array: Array) -> bool:
    """An optimiser may keep a random key, which NumPy cannot hold."""
    return isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _in_shares(function: Callable[[Array], Array], columns: Array, least: int = 1) -> list[Array]:
    """`function` of each core's share of the points of `(k, n)`, which has at `least` so many.

    BLAS's own threads would go on spinning while XLA needs the cores for the model.
    """
    count, points = columns.shape
    threads = min(cores(), count**2 * points // THREAD_WORK, points // least)
    if threads < 2:
        return [function(columns)]
    with workers(threads) as pool:
        quietly = np.errstate(all="ignore")(function)
        return [*pool.map(quietly, np.array_split(columns, threads, axis=1))]


def of_fit(problem: Problem, fit: int) -> Stepwise:
    data = problem.structure.map_per_fit(lambda array: array[fit], problem.data)
    return Stepwise(problem.structure, gathered(data))


@np.errstate(all="ignore")
def run_stepwise(
    problem: Problem, stage: Stage, fits: Fits, table: Solution, report: Callable[[int], Any]
) -> Fits:
    """One stage of these fits. Those that it hands over are returned."""
    left = []
    for i, fit in enumerate(fits.index):
        if fits.states is None:
            state, history = State.first(np.asarray(problem.start[fit])), None
        else:
            state = State.unpacked(fits.states[i])
            history = None if table.history is None else table.history[fit]
        with one_thread():
            solution, state = solve(of_fit(problem, fit), stage, state, history=history)
        enter(table, fit, solution)
        if solution.status == HANDED_OVER:
            left.append(fits.among(np.array([i]), state.packed()[None].astype(table.params.dtype)))
        else:
            report(1)
    return Fits.joined(left)
