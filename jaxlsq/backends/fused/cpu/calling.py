"""A kernel's solver around a model that it cannot hold. It calls back for the whole curve."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.backends.fused.cpu.kernel import KernelSpec, kernel_for
from jaxlsq.backends.fused.cpu.run import SHORTEST_IN_VECTORS, run_some
from jaxlsq.backends.fused.ir import processor
from jaxlsq.backends.fused.model.curve import HEADER
from jaxlsq.backends.fused.model.points import PointModel
from jaxlsq.backends.fused.solver.binding import solver_operands
from jaxlsq.backends.fused.solver.program import Solving
from jaxlsq.backends.table import Fits
from jaxlsq.problem.problem import Problem
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.solvers.stages import Stage


def run_calling(
    problem: Problem,
    stage: Stage,
    fits: Fits,
    table: Solution,
    model_of: Callable[[int], Callable[[Array], Array]],
) -> Fits:
    """As `run_stage`. `model_of(fit)` gives a function from parameters to values and slopes."""
    structure, host = problem.structure, processor.host()
    rows = structure.options.blocks.rows or 1
    model, points = PointModel((), rows, (), (), mixes_points=True), structure.points // rows
    program = Solving.of(
        structure, stage, is_weighted=structure.has_weights(problem.data), model=model
    )
    kernel = kernel_for(KernelSpec(program, False, points >= SHORTEST_IN_VECTORS, host))
    errors: list[BaseException] = []

    def view(address: int, count: int) -> np.ndarray:
        memory: Any = (ctypes.c_char * (count * structure.dtype.itemsize)).from_address(address)
        return np.frombuffer(memory, structure.dtype)

    def one(some: Fits) -> Fits:
        linearize = model_of(int(some.index[0]))

        @ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_int64))
        def call(words: Array) -> None:
            """An error cannot pass through the kernel. It gets NaN from then on, and soon ends."""
            given = dict(zip(HEADER, words[: len(HEADER)], strict=True))
            out = view(given["out"], structure.points * (1 + structure.size * given["slopes"]))
            out.fill(np.nan)
            try:
                if not errors:
                    found = linearize(view(given["params"], structure.size).copy())
                    out[:] = found.reshape(-1, points, rows).mT.ravel()[: len(out)]
            except BaseException as error:
                errors.append(error)

        def launch(index: Array, begin: Array, outputs: list[Array]) -> None:
            inputs = solver_operands(structure, problem.data, index, begin, rows=rows)
            kernel(1, points, inputs + outputs, ctypes.cast(call, ctypes.c_void_p).value or 0)

        left = run_some(problem, stage, some, table, launch)
        if errors:
            raise errors[0]
        return left

    return Fits.joined([one(fits.cut(slice(i, i + 1))) for i in range(len(fits.index))])
