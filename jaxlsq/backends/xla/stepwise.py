"""A solver that runs in NumPy, one fit at a time, so that nothing but the model is compiled."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.backends.table import NO_FITS, Fits, enter
from jaxlsq.backends.xla.kernels import CACHED_KERNELS
from jaxlsq.devices import gathered
from jaxlsq.problem.problem import Data, Problem, Structure
from jaxlsq.quota import one_thread
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.solvers.objective import Objective
from jaxlsq.solvers.pooled import OnCurve
from jaxlsq.solvers.solve import Stage, solve
from jaxlsq.solvers.state import State


@lru_cache(maxsize=CACHED_KERNELS)
def _compiled(structure: Structure, function: OnCurve) -> Callable[..., Any]:
    return jax.jit(lambda data, *arrays: function(Objective(structure, data), *arrays))


class Stepwise(Objective):
    """Whatever needs the model is compiled by itself, and gives NumPy's arrays."""

    def __init__(self, structure: Structure, data: Data) -> None:
        super().__init__(structure, data)
        self._resident = jax.device_put(self.data)

    def each(self, function: Callable[..., Any], *arrays: Any, **static: Any) -> Any:
        matters = self.blocks.robust.any() or self.blocks.priors.walls
        on_curve = OnCurve(function, self.purpose if matters else "step", tuple(static.items()))

        def cast(array: Array) -> Array:
            array = np.asarray(array)
            return (
                array.astype(self.structure.dtype, copy=False) if array.dtype.kind == "f" else array
            )

        given = jax.tree.map(cast, (self.weighing, *arrays))
        found = _compiled(self.structure, on_curve)(self._resident, *given)
        return jax.tree.map(lambda array: np.asarray(array)[()], jax.block_until_ready(found))

    def predict(self, params: Array) -> Array:
        return self.weighed("step").each(Objective.predict, params)

    def penalty(self, params: Array) -> Array:
        return self.each(Objective.penalty, params) if self.blocks.priors else 0 * params[0]


def of_fit(problem: Problem, fit: int) -> Stepwise:
    data = problem.structure.map_per_fit(lambda array: array[fit], problem.data)
    return Stepwise(problem.structure, gathered(data))


@np.errstate(all="ignore")
def run_stepwise(
    problem: Problem, stage: Stage, fits: Fits, table: Solution, report: Callable[[int], Any]
) -> Fits:
    """The only stage of these fits."""
    for fit in fits.index:
        start = np.asarray(problem.start[fit])
        with one_thread():
            enter(table, fit, solve(of_fit(problem, fit), stage, State.first(start))[0])
        report(1)
    return NO_FITS
