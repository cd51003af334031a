"""A peak's area and width as parameters.

One that a tie, a bound or a prior uses becomes a tie that only reports. One that is itself fixed,
tied or given a start gives the peak its height or its width.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

from jaxlsq.portable import xp
from jaxlsq.problem.axes import bare
from jaxlsq.problem.options import Request
from jaxlsq.problem.patterns import matches, written_out_among
from jaxlsq.problem.signature import Signature
from jaxlsq.problem.ties import folding, like, reads, sources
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

    @property
    def reads(self) -> tuple[str, ...]:
        """The parameters on which it may depend."""
        height, _, *rest = (k for k in self.peak.names if not k.endswith("center_y"))
        if self.own == height:
            return (height, *rest)
        return (self.own,) if self.own and not self.peak.is_skewed else (*rest,)

    @property
    def is_multiple(self) -> bool:
        """Whether it is its `own` parameter times a constant."""
        return self.reads == (self.own,)

    def __call__(self, params: dict[str, Any], unit: str | None = None) -> Any:
        """With 1 for the parameter `unit`."""
        given = [params[k] if k in self.reads and k != unit else 1 for k in self.peak.names]
        with folding(given):
            values = xp.broadcast_arrays(*(xp.asarray(value) * 1.0 for value in unwrap(given)))
            return like(given, self.peak.measures(*values)[self.key])


@dataclasses.dataclass(frozen=True)
class Scale:
    """The value of the `measure`'s own parameter at which that equals the parameter `name`."""

    name: str
    measure: Measure
    text = "<scale>"

    def __call__(self, params: dict[str, Any]) -> Any:
        given = [params[self.name], self.measure(params, self.measure.own)]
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
        and not any(name in ties.get(own, ()) for own in each.reads)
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
    tied, uses = dict(request.tied), {k: reads(tie) for k, tie in request.tied.items()}
    for model in models:
        for name, each in measures_of(model).items():
            if name in given and _is_imposed(name, each, uses):
                tied[own := _scale_of(name, each, (*request.fixed, *tied))] = Scale(name, each)
                uses[own] = reads(tied[own])
    for model in models:
        tied = {k: v for k, v in named_in(model, uses, said).items() if k not in taken} | tied
    request = dataclasses.replace(request, tied=request.tied | tied)
    held = {*request.fixed, *request.tied}
    started = {k: tie for k, tie in tied.items() if isinstance(tie, Scale) and tie.name not in held}
    if isinstance(request.shared, tuple):
        ours = {k: each for model in models for k, each in measures_of(model).items() if k in every}
        free = {k for k in taken if not any(matches(key, k) for key in held)}
        shared = (k for key in request.shared for k in _shared(key, ours, started, free, given))
        request = dataclasses.replace(request, shared=tuple(dict.fromkeys(shared)))
    return request


def _shared(
    key: str,
    every: Mapping[str, Measure],
    started: Mapping[str, Scale],
    free: set[str],
    given: set[str],
) -> list[str]:
    """What a name or a pattern in `shared` stands for. A width and its multiple are alike."""
    found = [
        tie.name if tie.measure.is_multiple else own
        for own, tie in started.items()
        if matches(key, own) and not matches(key, tie.name)
    ]
    if not any(matches(key, k) for k in {*free, *started} - {*every}):
        for name in (k for k in every if matches(key, k) and k not in given):
            if (own := every[name].own) is None:
                _scale_of(name, every[name], ())
            if own in free and not every[name].is_multiple:
                raise ValueError(f"To share {name}, give it a start in p0.")
            found += [own] if own in free else []
    return [key] * (not found or any(matches(key, k) for k in free)) + found


def _declared(model: Any) -> Sequence[str]:
    return Signature.of(model).declared


def _is_imposed(name: str, measure: Measure, uses: dict[str, set[str]]) -> bool:
    """Not if a tie already gives the peak from it, or only works it out from the peak."""
    if name in sources(measure.reads, uses):
        return False
    own = measure.reads if measure.own is None else [measure.own]
    return sources([name], uses).isdisjoint(own)


def _scale_of(name: str, measure: Measure, held: Sequence[str]) -> str:
    if (own := measure.own) is None:
        raise ValueError(
            f"{name} follows from {' and '.join(measure.peak.names[2:])} together, so it cannot be "
            "fixed, tied, shared or started. Set those, or give it a narrow prior."
        )
    if any(matches(key, own) for key in held):
        raise ValueError(f"{name} sets {own}, which is fixed or tied too; choose one.")
    return own


def width_limits(model: Any, bounds: Mapping[str, Any]) -> dict[str, tuple[Any, ...]]:
    """For a guess: the limits that the `bounds` of an `fwhm` put on the peak's own width."""
    found = {}
    for name, each in measures_of(model).items():
        pair = bounds.get(name)
        if not (each.own and each.is_multiple and isinstance(pair, tuple | list)):
            continue
        if len(pair) == 2 and all(end is None or isinstance(end, Real) for end in pair):
            found[each.own] = tuple(end and end / float(each({}, each.own)) for end in pair)
    return found


def restored(model: Any, name: str, text: str) -> Any:
    """The `Measure` or the `Scale` of this name, if that is what a file's `text` stands for."""
    measures = measures_of(model)
    if text == Measure.text:
        return measures.get(name)
    return next((Scale(k, each) for k, each in measures.items() if each.own == name), None)
