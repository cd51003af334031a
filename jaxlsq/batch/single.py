"""One eager fit, on one device or with its rows sharded over many."""

import numpy as np

from jaxlsq.batch.kernels import is_short, kernel_for
from jaxlsq.batch.placement import choose_devices
from jaxlsq.batch.tiling import ALONE, unpack
from jaxlsq.devices import gathered, shard_rows
from jaxlsq.problem.problem import WORTH_COMPILING, Problem
from jaxlsq.solvers import solve
from jaxlsq.solvers.blocks import is_tall
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.solvers.levenberg import RUNNING, State


def solve_one(problem: Problem) -> Solution:
    """Solve a problem of one fit, to the last digit."""
    if is_short(problem.form):
        problem = Problem(problem.form, gathered(problem.data), problem.start)
    if problem.points < WORTH_COMPILING and (padded := problem.padded_form()):
        problem = problem.padded_to(padded)
    form, where = problem.form, tuple(choose_devices(problem)[:1])
    data = shard_rows(problem.data, form.point_axes(problem.data))
    states = np.vstack(State.first(problem.start.T))
    # As in a batch, a long curve tries normal equations first. QR is compiled only if it is needed.
    for hurry in (True, False) if is_tall(form) and solve.can_hurry(form) else (False,):
        kernel = kernel_for(form, ALONE._replace(only_first=hurry), solve.SINGLE_TOLERANCE, where)
        packed, states = kernel(data, states, np.array([[1, 0, hurry]], np.int32))
        # Unlike the copy, this wait can be interrupted.
        solution = unpack(np.array(packed.block_until_ready()), kernel.solution)
        if solution.status[0] > RUNNING:
            break
    return solution
