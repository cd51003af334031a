"""In words: why one eager fit failed, or why it is no answer although it converged."""

from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array, precision
from jaxlsq.batch.evaluate import evaluate
from jaxlsq.batch.verify import with_own_integrator
from jaxlsq.devices import fetched, spans_processes
from jaxlsq.inference.diagnostics_advice import contradiction
from jaxlsq.models import Model
from jaxlsq.problem.data import first_position
from jaxlsq.results import tables
from jaxlsq.results.fit import balance, goodness
from jaxlsq.results.fit.holding import with_data
from jaxlsq.status import IntegrationError, Status
from jaxlsq.tracing.analysis import integrates

CONTRADICTION = 1e-4
"""The p-value under which experiments draw a warning; that is four standard errors."""
FAR_OFF = 2
"""Counts are looked at from this deviance a point, and are far off their means by this factor."""


def failure(result: Any) -> str:
    status = Status(result.status)
    shown = zip(result.layout.first_names(tables.MOST_NAMES), result.solution, strict=False)
    where = ", ".join(f"{name}={value:.6g}" for name, value in shown)
    is_lost = status == Status.NON_FINITE
    cause = _outside_domain(result) or _failed_integration(result) if is_lost else None
    if not cause and result.source.options.blocks.is_scored and not spans_processes(result.data):
        cause = _probabilities(result)
        cause = cause or (_impossible_point(result) if status == Status.NON_FINITE else None)
    return (
        f"The fit did not converge ({status.name} after {result.steps} steps, at {where}). "
        f"{cause or status.message} Pass check=False to get the attempt without this error."
    )


def doubt(result: Any) -> str | None:
    """Of a fit that converged, or of the model of a batch. A plain fit is not looked at."""
    options = result.source.options
    if (len(options.blocks) == 1 and not options.blocks.is_scored) or spans_processes(result.data):
        return None
    is_far = np.ravel(result.cost > FAR_OFF * result.n_obs)
    is_far &= any(noise.is_count for noise in options.blocks.noises)
    if is_far.any() and is_far[np.ravel(result.converged)].all():
        one = result._one(int(is_far.argmax())) if result.batch_shape else result
        if found := with_data(_probabilities)(one):
            return found
    # Points that are correlated in clusters may disagree by any amount.
    is_testable = result._has_errors and options.cov != "cluster"
    if options.blocks.has_one_level or result.batch_shape or not is_testable:
        return None
    test, odd_one = with_data(goodness.agreement)(result)
    return " ".join(contradiction(test, odd_one)) if test.pvalue < CONTRADICTION else None


def _outside_domain(result: Any) -> str | None:
    function = result.source.model.function
    members = [(each.function, each.x) for each in getattr(function, "members", ())]
    for model, x in members or [(function, result.x)]:
        for part in model._parts() if isinstance(model, Model) else ():
            advice = getattr(part, "for_negative_x", None)
            if advice and (bad := np.asarray(jax.tree.leaves(fetched(x))[0]) < 0).any():
                return f"x is negative at {first_position(bad)}, but {advice}"
    return None


def _failed_integration(result: Any) -> str | None:
    """With plain numbers, an integration says where it ended."""
    if spans_processes(result.data) or not integrates(result.source.structure.program):
        return None
    x, per_fit = fetched((result.x, result.per_fit))
    model, common = with_own_integrator(result.source.model), result.source.args if x is None else x
    try:
        with np.errstate(all="ignore"), precision():
            free = model.free.unflatten(np.ravel(result._free_values))
            model(free, jax.tree.map(lambda array: array[0], per_fit), common)
    except IntegrationError as error:
        return str(error)
    except Exception:
        pass  # The model needs JAX's arrays.
    return None


def _means(result: Any) -> tuple[Any, Array]:
    """The data, and the model's values `(n,)` where the solver stopped."""
    problem = result._problem()
    return fetched(problem.data), evaluate(problem, gradients=False, traced=False)[0][0]


@np.errstate(all="ignore")
def _impossible_point(result: Any) -> str | None:
    """The first at which the model is finite, but the likelihood is not."""
    (data, means), blocks = _means(result), result.source.options.blocks
    points = balance.points_of(data._replace(y=data.y[0]), means)
    if not np.isfinite(means[points.used]).all():
        return None
    found = blocks.tallied(data.block, points, balance.settings_of_one(result))
    is_bad = np.asarray(points.used & (~np.isfinite(found.cost) | (found.lost != 0)))
    for block, noise in zip(result.source.blocks, blocks.noises, strict=True):
        if (here := is_bad[block.first : block.end]).any():
            i, name = block.first + here.argmax(), f" of {block.name!r}" * bool(block.path)
            return (
                f"The {noise} likelihood is not finite at {first_position(here)}{name}, where y "
                f"is {points.y[i]:.6g} and the model gives {means[i]:.6g}. {noise.remedy}"
            )
    return None


def _probabilities(result: Any) -> str | None:
    """Whether the model seems to give those, where it should give counts."""
    noises = result.source.options.blocks.noises
    if not (result.steps and any(noise.is_count for noise in noises)):
        return None
    data, means = _means(result)
    for block, noise in zip(result.source.blocks, noises, strict=True):
        here = np.flatnonzero(data.points(means).used[0, block.first : block.end]) + block.first
        mean, y = means[here], data.y[0, here]
        is_short = y.sum() > FAR_OFF * abs(mean).sum() and y.max(initial=0) > FAR_OFF
        if noise.is_count and is_short and ((mean >= 0) & (mean <= 1)).all() and mean.any():
            return (
                f"The model stays within 0 and 1, but the counts go up to {y.max():.6g}. It must "
                "give mean counts: multiply a probability by the trials, or a density by the total."
            )
    return None
