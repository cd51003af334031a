"""The model and its Jacobian, compiled apart from any solver, for a few fits that XLA must take.

An ODE takes seconds to compile. A fit, its later stages, its profiles and its residuals share this.
"""

from collections.abc import Callable
from functools import lru_cache

import jax
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.backends.xla.kernels import CACHED_KERNELS
from jaxlsq.problem.options import Options
from jaxlsq.problem.problem import Data, PerFit, Problem, Structure
from jaxlsq.solvers.objective import Objective
from jaxlsq.tracing.program import Program

FEW_FITS = 32
"""More are faster side by side, in code that is compiled with the solver."""


class Linearizer:
    """From one fit's inputs and parameters to `(1 + p, n)`: the values, and then their slopes."""

    def __init__(self, program: Program) -> None:
        def linearize(inputs: tuple[Array, ...], params: Array) -> Array:
            data = Data(params[:1], None, None, None, params[:1], inputs)
            values, columns = Objective(
                Structure(program, PerFit.of(data, ()), Options()), data
            ).linearize(params)
            return jax.numpy.vstack([values, columns])

        self.function = jax.jit(linearize)

    def of_fit(self, problem: Problem, fit: int) -> Callable[[Array], Array]:
        pairs = zip(problem.data.inputs, problem.structure.per_fit.inputs, strict=True)
        inputs = jax.device_put(
            tuple(array[fit] if is_per_fit else array for array, is_per_fit in pairs)
        )
        return lambda params: np.asarray(self.function(inputs, params))


linearizer = lru_cache(maxsize=CACHED_KERNELS)(Linearizer)
