"""One eager fit, on one device or with its rows sharded over many."""

import numpy as np

from jaxlsq.backends.placement import Placement
from jaxlsq.backends.table import NO_FITS, Fits
from jaxlsq.backends.xla.kernels import kernel_for
from jaxlsq.backends.xla.tiling import ALONE
from jaxlsq.devices import shard_rows
from jaxlsq.problem.problem import WORTH_COMPILING
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.solvers.stages import Stage
from jaxlsq.solvers.state import HANDED_OVER, State


def run_alone(placement: Placement, stage: Stage, fit: Fits, table: Solution) -> Fits:
    """Run one stage and enter its solution; give the fit back if it is handed over."""
    problem = placement.problem
    if problem.points < WORTH_COMPILING and (padded := problem.padded_structure()):
        problem = problem.padded_to(padded)
    data = shard_rows(problem.data, problem.structure.point_axes(problem.data))
    states = State.first(problem.start[0]).packed()[None] if fit.states is None else fit.states
    kernel = kernel_for(problem.structure, stage, ALONE, placement.devices)
    packed, states = kernel(data, states, np.array([[1, 0]], np.int32))
    # Unlike the copy, this wait can be interrupted.
    kernel.deliver(packed.block_until_ready(), table, fit.index)
    return Fits(fit.index, np.asarray(states)) if table.status[0] == HANDED_OVER else NO_FITS
