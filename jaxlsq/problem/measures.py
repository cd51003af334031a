"""A peak's area and width as parameters.

One that a tie, a bound or a prior uses becomes a tie that only reports. One that is itself fixed,
tied or given a start gives the peak its height or its width.
"""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxlsq.portable import xp
from jaxlsq.problem.axes import bare
from jaxlsq.problem.options import Request
from jaxlsq.problem.patterns import matches, written_out_among
from jaxlsq.problem.signature import Signature
from jaxlsq.problem.ties import Tie, like
from jaxlsq.tracing.numpy_tracer import unwrap


@dataclasses.dataclass(frozen=True)
class Measure:
    peak: Any
    key: str
    text = "<peak>"
    """What a file has in place of a formula."""

    @property
    def own(self) -> str | None:
        """The parameter to which it is proportional, if there is one."""
        place = self.peak.reports[self.key]
        return None if place is None else self.peak.names[place]

    def __call__(self, params: dict[str, Any]) -> Any:
        return self.of([params[name] for name in self.peak.names])

    def of(self, given: list[Any]) -> Any:
        values = xp.broadcast_arrays(*(xp.asarray(value) * 1.0 for value in unwrap(given)))
        return like(given, self.peak.measures(*values)[self.key])


@dataclasses.dataclass(frozen=True)
class Scale:
    """The value of the `measure`'s own parameter at which that equals the parameter `name`."""

    name: str
    measure: Measure
    text = "<scale>"

    def __call__(self, params: dict[str, Any]) -> Any:
        # No measure depends on the height but by a factor, so an area and a width make no circle.
        names = self.measure.peak.names
        units = (names[0], self.measure.own)
        given = [
            params[self.name],
            self.measure.of([1 if k in units else params[k] for k in names]),
        ]
        wanted, unit = unwrap(given)
        return like(given, wanted / unit)


def measures_of(model: Any) -> dict[str, Measure]:
    peaks = model._peaks() if hasattr(model, "_peaks") else ()
    return {prefix + key: Measure(peak, key) for prefix, peak in peaks for key in peak.reports}


def named_in(
    model: Any, ties: Mapping[str, Iterable[str]], others: Iterable[Any]
) -> dict[str, Any]:
    """Those that the `ties` use, or that are among the `others`.

    A name from which a tie gives the peak's own height or width is a new parameter instead.
    """
    every = measures_of(model)
    named = {*others, *(name for names in ties.values() for name in names)}
    return {
        name: each
        for name, each in every.items()
        if name in named - {*model.param_names, *ties}
        and not any(name in ties.get(own, ()) for own in each.peak.names)
    }


def with_ties(request: Request, models: Sequence[Any], p0: Any) -> Request:
    """The request with the ties that it implies, for one model or those of a joint fit."""
    if not any(map(measures_of, models)):
        return request
    declared = {name for model in models if callable(model) for name in _declared(model)}
    every = [name for model in models for name in measures_of(model) if name not in declared]
    request = written_out_among(request, every, {*declared, *request.tied} - {*every})
    said = [
        k for each in (request.bounds, *request.priors) if isinstance(each, Mapping) for k in each
    ]
    taken = {*declared, *request.fixed, *(bare(p0) if isinstance(bare(p0), Mapping) else ())}
    given = {*taken, *request.tied} - declared
    tied, uses = dict(request.tied), {k: _reads(tie) for k, tie in request.tied.items()}
    for model in models:
        for name, each in measures_of(model).items():
            if name in given and _is_imposed(name, each, uses):
                tied[own := _scale_of(name, each, (*request.fixed, *tied))] = Scale(name, each)
                uses[own] = _reads(tied[own])
    for model in models:
        tied = {k: v for k, v in named_in(model, uses, said).items() if k not in taken} | tied
    return dataclasses.replace(request, tied=request.tied | tied)


def _declared(model: Any) -> Sequence[str]:
    return Signature.of(model).declared


def _reads(tie: Any) -> set[str]:
    if isinstance(tie, Tie):
        return {*tie.formula.variables}
    params: dict[str, Any] = defaultdict(lambda: np.float64(0.5))
    # A function may fail on these values; the names that it has asked for by then still count.
    with contextlib.suppress(Exception), np.errstate(all="ignore"):
        tie(params)
    return {*params}


def _sources(names: Iterable[str], uses: Mapping[str, set[str]]) -> set[str]:
    """All that the ties of these names read, directly or not."""
    found: set[str] = set()
    while names := {k for name in names for k in uses.get(name, ())} - found:
        found |= {*names}
    return found


def _is_imposed(name: str, measure: Measure, uses: dict[str, set[str]]) -> bool:
    """Not if a tie already gives the peak from it, or only works it out from the peak."""
    peak = measure.peak
    if name in _sources(peak.names, uses):
        return False
    own = peak.names[2:] if measure.own is None else [measure.own]
    return _sources([name], uses).isdisjoint(own)


def _scale_of(name: str, measure: Measure, held: Sequence[str]) -> str:
    if (own := measure.own) is None:
        raise ValueError(
            f"{name} follows from {' and '.join(measure.peak.names[2:])} together, so it cannot be "
            "fixed, tied or given a start. Set those, or give it a narrow prior."
        )
    if any(matches(key, own) for key in held):
        raise ValueError(f"{name} sets {own}, which is fixed or tied too; choose one.")
    return own


def restored(model: Any, name: str, text: str) -> Any:
    """The `Measure` or the `Scale` of this name, if that is what a file's `text` stands for."""
    measures = measures_of(model)
    if text == Measure.text:
        return measures.get(name)
    return next((Scale(k, each) for k, each in measures.items() if each.own == name), None)
