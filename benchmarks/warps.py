"""The steps that a GPU's warps take, counted in the tests' emulator. This needs no card."""

from unittest.mock import patch

import numpy as np

from benchmarks.timing import show
from benchmarks.workloads import WORKLOADS
from jaxlsq.backends.fused.cuda import kernel as cuda
from jaxlsq.backends.fused.cuda import launching
from jaxlsq.problem.build import curve_problem
from jaxlsq.problem.options import Request
from jaxlsq.solvers.stages import BATCH_TOLERANCE, TRACED_TOLERANCE, stages
from tests.fused import emulator

GROUPS = 96
"""Of 32 fits each."""
CALLS = {"eager": (3, BATCH_TOLERANCE), "under jit": (16, TRACED_TOLERANCE)}
"""The usual groups in a warp's queue, for a chunk and for 4 million fits; and the tolerance."""
CASES = [(name, "squared") for name in WORKLOADS] + [("spot", "poisson"), ("decay", "huber")]


def count(name, loss, tolerance, queue, groups=GROUPS):
    """For 32 fits: the mean of their own turns, a warp's turns, and how often it is filled."""
    load, request, fits = WORKLOADS[name], Request(traced=False, loss=loss), launching.WARP * groups
    with request.precision(), patch.object(cuda, "launch", emulator.launch):
        ys = load.simulate(fits, counts=loss == "poisson")[1]
        problem = curve_problem(load.model, load.x, ys, load.start, request, batched=True).problem
        structure, data = problem.structure, problem.data
        spec = cuda.spec_for(structure, stages(structure, tolerance, fused=True)[0], data, 2**18)
        with emulator.counting(cuda.kernel_for(spec)) as counts:
            chosen = np.ones(fits, bool)
            found = cuda.run_task(spec, structure, data, problem.start, chosen, groups // queue)
            found["status"].block_until_ready()
    return counts / [fits, groups, fits]


def run():
    rows = []
    for name, loss in CASES if emulator.IS_POSSIBLE else ():
        for call, (queue, tolerance) in CALLS.items():
            own, waiting, _ = count(name, loss, tolerance, 1)
            _, refilled, fillings = count(name, loss, tolerance, queue)
            rows.append(
                {
                    "workload": name,
                    "loss": loss,
                    "call": call,
                    "a fit's turns": own,
                    "a warp's, not refilled": waiting,
                    "a warp's": refilled,
                    "fillings": fillings,
                }
            )
    return rows


if __name__ == "__main__":
    print(show(run()))
