"""The parameters of a call's noises join those of its model, and each noise learns their places."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxlsq.arrays import Array, namespace
from jaxlsq.noise.base import Noise
from jaxlsq.noise.parameters import Parameter
from jaxlsq.noise.priors import Priors
from jaxlsq.noise.variances import Combined
from jaxlsq.problem.model import BoundModel
from jaxlsq.problem.observations import map_arrays
from jaxlsq.problem.options import Request
from jaxlsq.problem.outputs import outputs_of
from jaxlsq.problem.ties import Tie
from jaxlsq.tracing.composing import leaves_read
from jaxlsq.tracing.program import Program

LEAST_FLOOR = 1e-4
"""Of the least y that is not zero. A lower floor would change no point's weight."""


def with_parameters(request: Request, y: Any) -> Request:
    """With the `own` parameters of the noises of these outputs."""
    if request.experiments:
        each = (setup.problem.structure.options.blocks for setup in request.experiments.values())
        parameters = [parameter for blocks in each for parameter in blocks.parameters]
    elif isinstance(request.loss, str) and not (
        request.noise or request.censored or request.correlation
    ):
        return request
    else:
        outputs = outputs_of(request, map_arrays(lambda *_: 0, y, "y"))
        parameters = [parameter for output in outputs for parameter in output.noise.parameters]
        # One that only stands for the level of a plain fit is common to the curves, as that is.
        levels = [
            each.name
            for output in outputs
            if not output.request.noise and output.request.loss == "squared"
            for each in output.noise.parameters
            if each.name not in request.fixed and each.name not in request.tied
        ]
        if request.random:
            # The curves of a population have one noise, unless that is random too.
            apart = {*request.fixed, *request.tied, *sum(request.random, ())}
            levels = [each.name for each in parameters if each.name not in apart]
        if request.is_global and levels:
            shared = tuple(dict.fromkeys([*(request.shared or ()), *levels]))
            request = dataclasses.replace(request, shared=shared)
    return dataclasses.replace(request, own={each.name: each for each in parameters})


def _alias(request: Request, name: str) -> str | None:
    """The free parameter of another noise that this one is tied to, as it stands."""
    tie = request.tied.get(name)
    other = request.own.get(tie.text.strip()) if isinstance(tie, Tie) else None
    is_like = other and other.coordinate == request.own[name].coordinate
    return other.name if other and is_like and other.name not in request.tied else None


def with_constraints(request: Request) -> Request:
    """With their natural bounds. The solver reads a tied one through a prior of no weight."""
    if not request.own or not isinstance(request.bounds, Mapping | None):
        return request
    bounds, unweighted = dict(request.bounds or {}), dict[str, Any]()
    for name, each in request.own.items():
        if name in request.tied:
            unweighted |= {} if _alias(request, name) else {name: (0.0, np.inf)}
        elif each.low is not None or each.high is not None:
            given = bounds.get(name, (None, None))
            if isinstance(given, tuple | list) and len(given) == 2:
                bounds[name] = _within(given[0], each.low, 1), _within(given[1], each.high, -1)
    priors = (*request.priors, *[unweighted] * bool(unweighted))
    return dataclasses.replace(request, bounds=bounds, priors=priors)


def _within(given: Any, limit: float | None, side: int) -> Any:
    if given is None or limit is None:
        return limit if given is None else given
    is_plain = isinstance(given, int | float | np.ndarray | np.generic)
    return (np.maximum if side > 0 else np.minimum)(given, limit) if is_plain else given


def with_least_floor(
    noise: Noise, y: Array, points: slice, limits: tuple[Array, Array]
) -> tuple[Array, Array]:
    """The bounds `(B or 1, p)`, for a noise of some `points` of y `(B, n)`.

    If a curve passes through a blank of exactly zero, the likelihood of a combined noise has no
    top: it grows as the floor falls. So that floor is given a bound.
    """
    is_combined = isinstance(getattr(noise, "form", None), Combined)
    if not is_combined or namespace(y, *limits) is not np or (y := y[:, points]).all():
        return limits
    (lower, upper), size = limits, np.where(y == 0, np.nan, abs(y.astype(float)))
    least = LEAST_FLOOR * np.nan_to_num(np.fmin.reduce(size, axis=1, keepdims=True), posinf=0)
    here = (np.arange(lower.shape[1]) == noise.parameters[0].place) & (lower == 0)
    here = here & (y == 0).any(axis=1, keepdims=True)
    return np.where(here, np.minimum(least, upper), lower), upper


def located(
    noises: Sequence[Noise],
    request: Request,
    model: BoundModel,
    program: Program,
    priors: Priors,
    tied: tuple[str, ...],
) -> tuple[Noise, ...]:
    """The noises with the places of their parameters. `tied` are the names that have priors."""
    if not request.own:
        return tuple(noises)
    free, programs = model.free, (program, *filter(None, [priors.ties]))
    leaves = frozenset().union(*(each for one in programs for each in leaves_read(one)))
    numbers = free.leaves(np.arange(free.size))
    read = {*priors.places, *(int(i) for leaf in leaves for i in np.ravel(numbers[leaf]))}
    together = {name for each in request.priors for name in getattr(each, "names", ())}
    sizes = [int(np.prod(shape)) for shape, _ in priors.ties.output_types] if priors.ties else []

    def placed(each: Parameter) -> Parameter:
        name = _alias(request, each.name) or each.name
        if name in request.tied:
            size, place = sizes[number := tied.index(name)], free.size + sum(sizes[:number])
            is_stepped = False
        else:
            size, place = np.size(free.places[name]), int(np.ravel(free.places[name])[0])
            is_stepped = each.coordinate != "plain" and place not in read and name not in together
        if size != 1:
            raise ValueError(f"{name} is a parameter of the noise, so it must be one number.")
        return each._replace(
            place=place, is_fixed=name in request.held_parts, is_stepped=is_stepped
        )

    return tuple(
        dataclasses.replace(noise, parameters=tuple(map(placed, noise.parameters)))
        for noise in noises
    )
