"""Checks that tracing did not change a model: called with plain numbers, it must give the same.

Python code can write through an alias that the tracer never sees, or index past an end that JAX
would clamp, and so be fitted as something else in silence.
"""

import math
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.devices import auto_sharded, gathered, to_host
from jaxlsq.noise.normal import Normal
from jaxlsq.problem.correlated import decorrelated
from jaxlsq.problem.model import BoundModel
from jaxlsq.problem.observations import Outputs
from jaxlsq.problem.problem import Problem, in_order
from jaxlsq.problem.setup import Setup, shortened
from jaxlsq.status import Status
from jaxlsq.tracing.analysis import integrates
from jaxlsq.tracing.indices import check_subscripts, has_overrun, indexes_by, subscripts
from jaxlsq.tracing.numpy_tracer import UntraceableError
from jaxlsq.tracing.snapshot import for_tracing, refreshed

CHECKED_POINTS = 2**20
"""The indices of about so many are checked at a time."""
SAME_MISFIT = 0.02
"""Rounding alone can change the misfit by this share, in a model whose terms cancel."""
SLACK_POWER = 0.4
"""It can change the values by eps to this, as a share of their size."""
_ADVICE = (
    "It may change an array through another name for it, draw random numbers, or catch the error "
    "that tracing raises.\nBuild new arrays instead of changing them; or wrap the model in "
    "lsq.blackbox(model) to fit it by finite differences."
)


def plain_values(
    model: BoundModel, outputs: Outputs, x: Any, per_fit: dict[str, Any], fit: int, params: Array
) -> Array | None:
    """`(n,)`, for one of the fits. None if the model needs JAX's arrays, as `x.at[...]` does."""
    length = per_fit["length"][fit] if "length" in per_fit else None
    per_fit = jax.tree.map(
        lambda a: to_host(a[0]).copy(), shortened(per_fit, slice(fit, fit + 1), length)
    )
    x, out = gathered(x), None
    try:
        with np.errstate(all="ignore"):
            out = model(model.free.unflatten(params.astype(float)), per_fit, refreshed(x))
    except IndexError as error:
        error.add_note("The model raised this when it was called with plain numbers.")
        raise
    except Exception:
        pass
    if out is None or any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(out)):
        _check_subscripts(model, x, per_fit, params)
    if out is None:
        return None
    leaves = list(map(np.asarray, jax.tree.leaves(model.arrange(out, np))))
    return outputs.flatten(
        leaves if length is None else [np.pad(leaves[0], (0, outputs.shapes[0][0] - length))], ()
    )


def with_own_integrator(model: BoundModel) -> BoundModel:
    """SciPy's integrators may be far off at their tolerances, which is no fault of the trace."""
    return replace(model, function=for_tracing(model.function)[0])


def _check_subscripts(model: BoundModel, x: Any, per_fit: dict[str, Any], params: Array) -> None:
    """JAX's arrays clamp an index even in a call with plain numbers."""
    if np.isfinite(params).all():
        traced = model.trace(jax.tree.map(lambda a: a[None], per_fit), x, params, False)
        inputs = [a[0] if own else a for a, own in zip(traced.inputs, traced.per_fit, strict=True)]
        check_subscripts(traced.program, model.free.leaves(params), inputs)


def check_own_indices(problem: Problem, params: Array, is_good: Array) -> None:
    """Where each fit has its own indices, one fit cannot vouch for the others."""
    flags = problem.structure.per_fit.inputs
    if problem.count == 1 or not indexes_by(problem.structure.program, flags):
        return
    for fits, some in problem.by_length():
        program, flags = some.structure.program, tuple(some.structure.per_fit.inputs)
        chosen, own = np.flatnonzero(is_good[fits]), params[fits]
        # A power of two, so that few sizes are compiled.
        size = 1 << min(len(chosen), CHECKED_POINTS // some.structure.points).bit_length()
        for first in range(0, len(chosen), size):
            rows = np.resize(chosen[first : first + size], size)
            pairs = zip(some.data.inputs, flags, strict=True)
            inputs = [to_host(array[rows]) if is_own else array for array, is_own in pairs]
            check_subscripts(program, jax.vmap(program.leaves)(own[rows]), inputs, flags)


def overrun_fits(problem: Problem, params: Array) -> Array | None:
    """`(B,)`, under a transform: which fits index past an end. None if nothing is indexed."""
    program, flags = problem.structure.program, tuple(problem.structure.per_fit.inputs)
    if problem.structure.ragged:
        fits, parts = zip(*problem.by_length(), strict=True)
        found = [overrun_fits(some, params[own]) for own, some in zip(fits, parts, strict=True)]
        return None if any(each is None for each in found) else in_order(fits, found)
    if not (count := len(subscripts(program.ops))):
        return None
    return auto_sharded(has_overrun(program, count, flags))(params, [*problem.data.inputs])


def changed_sse(
    setup: Setup, params: Array, status: Array, sse: Array, settings: Array
) -> tuple[float, ...]:
    """One fit's sse from plain numbers and as it was found, if these differ; else nothing."""
    # Of all the statuses, `CONVERGED` is the least.
    fit, problem = int(status.argmin()), setup.problem

    def values_at(params: Array) -> Array | None:
        return plain_values(setup.model, setup.outputs, setup.x, setup.per_fit, fit, params[fit])

    if (values := values_at(params)) is None or status[fit]:
        return ()
    data, blocks = problem.data, problem.structure.options.blocks
    y, weight = (
        to_host(data.y[fit]),
        to_host(data.weight[fit] if problem.structure.per_fit.weight else data.weight),
    )
    weight = blocks.reported_weight(data.block, weight, settings[fit])
    used = (y == y) & (weight != 0)
    inputs = problem.take([fit]).data.inputs if setup.runs else ()
    y = decorrelated(setup.runs, inputs, y[None], undo=True)[0]
    for block, noise in zip(
        setup.blocks, blocks.given(blocks.settings(settings[fit])), strict=True
    ):
        if isinstance(noise, Normal) and noise.sides:
            is_here = (block.first <= np.arange(len(y))) & (np.arange(len(y)) < block.end)
            values = np.where(is_here & noise.is_met(values, y), y, values)

    def length(values: Array) -> float:
        values = decorrelated(setup.runs, inputs, np.where(used, values, 0.0)[None])[0] * weight
        return math.sqrt(values @ values)

    with np.errstate(all="ignore"):
        found, true = math.sqrt(sse[fit]), length(values - y)
        slack = np.finfo(sse.dtype).eps ** SLACK_POWER
        if not abs(found - true) - SAME_MISFIT * found > slack * length(y):
            return ()
        first = values_at(problem.start)
        is_rounding = first is not None and abs(found - true) <= slack * length(first - y)
    return () if is_rounding else (true**2, found**2)


def verify(setup: Setup, solution: Any) -> None:
    """Call the model with plain numbers at one fit's solution; raise if it disagrees."""
    if setup.memo.is_vouched:
        return
    check_own_indices(setup.problem, solution.params, solution.status == Status.CONVERGED)
    if setup.memo.is_faithful and not (structure := setup.problem.structure).ragged:
        if np.isfinite(params := solution.params[fit := int(solution.status.argmin())]).all():
            data = structure.map_per_fit(lambda array: to_host(array[fit]), setup.problem.data)
            check_subscripts(structure.program, setup.model.free.leaves(params), [*data.inputs])
        return
    status = solution.status
    if status.all():
        # A trace that fell into an `except` of the model's is flat, so no fit leaves its start.
        status = np.where((status == Status.STALLED) & (solution.steps == 0), 0, status)
    ends = solution.params, status, solution.sse, solution.settings
    if (both := changed_sse(setup, *ends)) and integrates(setup.problem.structure.program):
        both = changed_sse(replace(setup, model=with_own_integrator(setup.model)), *ends)
    if both:
        raise UntraceableError(
            "The model cannot be traced faithfully: called with plain numbers it gives an sse of "
            f"{both[0]:.6g}, and traced {both[1]:.6g}. {_ADVICE}"
        )
    setup.memo.is_vouched = setup.memo.can_vouch and not solution.status.all()


def agree(found: Array, expected: Array, share: float) -> bool:
    """Whether each row of values is as expected, to within this share of its largest."""
    finite = np.isfinite(expected)
    sizes = np.max(abs(expected), axis=-1, keepdims=True, where=finite, initial=0)
    with np.errstate(invalid="ignore"):
        close = abs(found - expected) <= share * sizes + np.finfo(found.dtype).tiny
    return bool(np.where(finite, close, ~np.isfinite(found)).all())


def verify_values(plain: Array | None, traced: Array) -> None:
    """The same for a prediction."""
    if plain is None:
        return
    known = np.isfinite(plain) & np.isfinite(traced)
    if not agree(traced[known], plain[known], SAME_MISFIT):
        apart = np.max(abs(plain[known] - traced[known]))
        raise UntraceableError(
            "The model cannot be traced faithfully at this x: called with plain numbers its values "
            f"differ by up to {apart:.3g}. {_ADVICE}"
        )
