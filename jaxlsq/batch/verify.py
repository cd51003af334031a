"""A check that tracing did not change a NumPy model: its own values must give the sse found.

NumPy code can write through an alias that the tracer never sees, and so lose a term in silence.
"""

import math

import jax
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.devices import gathered, to_host
from jaxlsq.problem.build import Setup
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.tracing.numpy_tracer import UntraceableError
from jaxlsq.tracing.snapshot import refreshed

SAME_MISFIT = 0.02
"""Rounding alone can change the misfit by this share, in a model whose terms cancel."""


def verify(setup: Setup, solution: Solution) -> None:
    """Call the model with plain numbers at one fit's solution; raise if it disagrees."""
    # Of all the statuses, `CONVERGED` is the least.
    fit = int(solution.status.argmin())
    if solution.status[fit]:
        return
    problem, model = setup.problem, setup.model
    y, weight = problem.data.y[fit], problem.data.weight
    y, weight = to_host(y), to_host(weight[fit] if problem.form.per_fit.weight else weight)
    own = jax.tree.map(lambda a: to_host(a[fit]).copy(), setup.own)
    used, whitener = (y == y) & (weight != 0), problem.data.whitener

    def length(values: Array) -> float:
        values = np.where(used, values, 0.0)
        values = (values if whitener is None else whitener @ values) * weight
        return math.sqrt(values @ values)

    def misfit(params: Array) -> float:
        out = model(model.free.unflatten(params.astype(float)), own, refreshed(gathered(setup.x)))
        leaves = [np.asarray(leaf) for leaf in jax.tree.leaves(model.arrange(out, np))]
        return length(setup.outputs.flatten(leaves, ()) - y)

    with np.errstate(all="ignore"):
        found, true = math.sqrt(solution.sse[fit]), misfit(solution.params[fit])
        if not (excess := abs(found - true) - SAME_MISFIT * found) > 0:
            return
        slack = np.finfo(solution.sse.dtype).eps ** 0.4
        if not (
            excess > slack * length(y) and abs(found - true) > slack * misfit(problem.start[fit])
        ):
            return
    raise UntraceableError(
        f"The model cannot be traced faithfully: called with plain numbers it gives an sse of "
        f"{true**2:.6g}, and traced {found**2:.6g}. It may change an array through another name "
        "for it, or draw random numbers.\nBuild new arrays instead of changing them; or wrap the "
        "model in lsq.blackbox(model) to fit it by finite differences."
    )
