"""One reading of a call: a shape for the batch, which values have it, and the traced model."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array, is_traced, namespace, private_copy
from jaxlsq.devices import gathered
from jaxlsq.problem import axes, constraints, orthogonal, parameters
from jaxlsq.problem.data import as_numbers, first_position
from jaxlsq.problem.guesses import guess_starts
from jaxlsq.problem.measures import width_limits
from jaxlsq.problem.model import BoundModel
from jaxlsq.problem.observations import (
    Observations,
    Outputs,
    flat_x,
)
from jaxlsq.problem.options import Request
from jaxlsq.problem.priors import marginals, with_walls
from jaxlsq.problem.ready import ReadyGuess
from jaxlsq.problem.setup import Specification
from jaxlsq.problem.signature import Signature, as_value
from jaxlsq.tracing.layout import Layout
from jaxlsq.tracing.trace import Traced


@dataclass(frozen=True, eq=False, kw_only=True)
class Draft(Specification):
    """With the model traced, but the data not yet flattened or checked."""

    traced: Traced
    per_fit: dict[str, Any]
    start: Array
    guessed: frozenset[str]
    unstarted: tuple[str, ...] = ()
    """The parameters of the noise that have no start yet."""


def guessed_starts(
    function: Any,
    data: Observations,
    p0: Any,
    start: dict[str, Any],
    request: Request,
    batch: tuple[int, ...],
) -> tuple[dict[str, Any], bool, ReadyGuess | None]:
    """The starts that were not given, whether each fit has its own, and what is to check them."""
    signature, held = Signature.of(function), {**request.fixed, **request.tied}

    def name(values: Any) -> dict[str, Any]:
        return {k: as_value(v) for k, v in signature.name_values(values, held).items()}

    if hasattr(function, "_check_x"):
        function._check_x(data.x, len(batch) * data.per_fit_x)
    if callable(p0):
        return guess_starts(p0, name, data, batch), True, None
    if not (hasattr(function, "guess") and set(signature.required) - {*start, *held}):
        return (
            (*_default_start(signature, request, batch), None) if p0 is None else ({}, False, None)
        )
    if not hasattr(function, "prefixed"):
        return guess_starts(function.guess, name, data, batch, ready_for=request.loss), True, None
    bounds, mask = (
        request.bounds if isinstance(request.bounds, Mapping) else {},
        as_mask(request.mask),
    )
    known = {k: tuple(v) for k, v in bounds.items() if isinstance(v, tuple | list) and len(v) == 2}
    known = width_limits(function, request.tied_bounds or {}) | known
    known |= {k: (v, v) for k, v in (start | request.fixed).items() if v is not None}
    ready = ReadyGuess(
        function, data, batch, known, request.loss, np.True_ if mask is None else mask
    )
    ready.names -= {*start, *held}
    ready.heed(marginals(request.priors), request.tied)
    return name(ready.values), True, ready if ready.matched or ready.is_constrained else None


def _default_start(
    signature: Signature, request: Request, batch: tuple[int, ...]
) -> tuple[dict[str, Any], bool]:
    """A parameter that has a prior and no default starts at the prior's mean."""
    start, priors = signature.default_start(), marginals(request.priors)
    means = {k: as_value(priors[k][0]) for k in signature.required if k in priors}
    means = {k: mean for k, mean in means.items() if np.shape(mean) in ((), batch)}
    if not means:
        return start, False
    start |= {k: namespace(mean).where(mean == mean, mean, 1.0) for k, mean in means.items()}
    return {k: namespace(v).broadcast_to(v, batch) for k, v in start.items()}, True


def curve_draft(
    function: Any,
    data: Observations,
    start: dict[str, Any],
    guesses: tuple[dict[str, Any], bool],
    request: Request,
    batch: tuple[int, ...],
    per_fit_names: frozenset[str],
) -> Draft:
    signature, held = Signature.of(function), {**request.fixed, **request.tied}
    per_fit = {"x": flat_x(data.x, batch)} if data.per_fit_x else {}
    start = {k: as_value(axes.bare(v)) for k, v in start.items()}
    fixed = {k: as_value(gathered(axes.bare(v))) for k, v in request.fixed.items()}
    guessed = {k: v for k, v in guesses[0].items() if k not in start}
    leads = dict.fromkeys(guessed, batch if guesses[1] else ())
    unstarted = [k for k in request.own if k not in (*start, *guessed, *held)]
    guessed |= dict.fromkeys(unstarted, 1.0)
    leads |= dict.fromkeys(unstarted, ())
    if request.lengths is not None:
        per_fit["length"] = request.lengths
    names, helpers = constraints.names_of(signature, guessed | start, request)
    for k in start | fixed:
        leads[k] = batch if k in per_fit_names else ()
    one = {k: parameters.one_fit(v, leads[k]) for k, v in (guessed | start).items()}
    # A tracer is carried as data, so that a result can outlive the trace.
    fixed_per_fit = {
        k: v if axes.has_batch_axes(v, leads[k]) else jnp.broadcast_to(v, batch + v.shape)
        for k, v in fixed.items()
        if axes.has_batch_axes(v, leads[k]) or isinstance(v, jax.core.Tracer)
    }
    count = math.prod(batch)
    per_fit["fixed"] = {
        k: (private_copy(v) if isinstance(v, np.ndarray) else v).reshape(
            count, *v.shape[len(batch) :]
        )
        for k, v in fixed_per_fit.items()
    }
    free = [name for name in names if name not in held]
    model = BoundModel(
        function,
        signature,
        Layout.split({name: one[name] for name in free})[0],
        tuple(names),
        {k: v for k, v in fixed.items() if k not in fixed_per_fit},
        request.tied,
        jax.tree.structure(data.y),
        helpers,
    )
    constraints.check_ties(model, one, fixed, per_fit["fixed"], request)
    start = {name: start[name] if name in start else guessed[name] for name in free}
    x = None if data.per_fit_x else data.x
    if request.sigma_x is not None:
        mask = as_mask(request.mask)
        points = orthogonal.measured(
            data, request.sigma_x, batch, np.True_ if mask is None else mask
        )
        model = dataclasses.replace(
            model,
            uncertain=orthogonal.uncertain_part(data.x, request.sigma_x)[0],
            gives="values to differentiate twice" if request.traced else "values",
        )
        first = parameters.flat_start(start, model.free, batch)[0]
        constraints.check_pointwise(model, per_fit, x, first, request.traced)
        per_fit["measured"] = points
    elif uncertain := {
        k: s for k, s in (request.experiments or {}).items() if "measured" in s.per_fit
    }:
        per_fit["measured"] = {name: each.per_fit["measured"] for name, each in uncertain.items()}
        model = dataclasses.replace(
            model,
            uncertain=tuple((name, each.model.uncertain) for name, each in uncertain.items()),
            gives=next(iter(uncertain.values())).model.gives,
        )
    draft = traced_draft(model, start, frozenset(guessed), per_fit, x, batch, request)
    return dataclasses.replace(draft, unstarted=tuple(unstarted)) if unstarted else draft


def traced_draft(
    model: BoundModel,
    start: Any,
    guessed: frozenset[str],
    per_fit: dict[str, Any],
    x: Any,
    batch: tuple[int, ...],
    request: Request,
) -> Draft:
    for name, value in start.items() if model.free.keys else ():
        if isinstance(value, str) or (value is None and model.signature):
            raise TypeError(f"p0 of {name} is {value!r}; starts must be numbers.")
    if not model.free.size:
        raise ValueError("There is no parameter to fit: p0 is empty, or all are fixed or tied.")
    flat = parameters.flat_start(start, model.free, batch)
    model, per_fit = with_walls(model, per_fit, request.tied_bounds, batch)
    traced = model.trace(per_fit, x, flat[0], request.traced)
    return Draft(
        model=model,
        outputs=Outputs.of(traced.out_tree, traced.program.output_types),
        batch=batch,
        traced=traced,
        per_fit=per_fit,
        start=flat,
        guessed=guessed,
    )


def as_mask(mask: Any) -> Array | None:
    if mask is None:
        return None
    if is_traced(mask):
        return mask.astype(bool)
    numbers = as_numbers(mask, "mask")
    if (odd := (numbers != 0) & (numbers != 1)).any():
        raise ValueError(
            f"mask must be True or False, but is {numbers[odd][0]} at {first_position(odd)}."
        )
    return numbers == 1
