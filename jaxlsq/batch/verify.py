"""A check that tracing did not change a NumPy model: its own values must give the sse found.

NumPy code can write through an alias that the tracer never sees, and so lose a term in silence.
"""

import jax
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.devices import gathered, to_host
from jaxlsq.problem.build import Setup
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.status import Status
from jaxlsq.tracing.numpy_tracer import UntraceableError
from jaxlsq.tracing.snapshot import refreshed

SAME_MISFIT = 0.02
"""Rounding alone can change the misfit by this share, in a model whose terms cancel."""


def verify(setup: Setup, solution: Solution) -> None:
    """Call the model with plain numbers at one fit's solution; raise if it disagrees."""
    fit = int(np.argmax(solution.status == Status.CONVERGED))
    if solution.status[fit] != Status.CONVERGED:
        return
    problem, model = setup.problem.take(slice(fit, fit + 1)), setup.model
    own = jax.tree.map(lambda a: a[fit].copy(), setup.own)
    (data, own), x = jax.tree.map(to_host, (problem.data, own)), gathered(setup.x)
    used = ~np.isnan(data.y[0]) & (np.ravel(data.weight) != 0)

    def length(values: Array) -> float:
        values = np.where(used, values, 0)
        values = values if data.whitener is None else data.whitener @ values
        return float(np.linalg.norm(values * np.ravel(data.weight)))

    def misfit(params: Array) -> float:
        out = model(model.free.unflatten(params.astype(float)), own, refreshed(x))
        leaves = [np.asarray(leaf) for leaf in jax.tree.leaves(model.arrange(out, np))]
        return length(setup.outputs.flatten(leaves, ()) - data.y[0])

    with np.errstate(all="ignore"):
        found, true = np.sqrt(solution.sse[fit]), misfit(solution.params[fit])
        slack = np.finfo(found.dtype).eps ** 0.4
        if not abs(found - true) > SAME_MISFIT * found + slack * length(data.y[0]):
            return
        if not abs(found - true) > slack * misfit(problem.start[0]):
            return
    raise UntraceableError(
        f"The model cannot be traced faithfully: called with plain numbers it gives an sse of "
        f"{true**2:.6g}, and traced {found**2:.6g}. It may change an array through another name "
        "for it, or draw random numbers.\nBuild new arrays instead of changing them; or wrap the "
        "model in lsq.blackbox(model) to fit it by finite differences."
    )
