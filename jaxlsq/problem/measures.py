"""A peak's area or width becomes a tie that only reports, if a tie, a bound or a prior names it."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from jaxlsq.portable import xp
from jaxlsq.problem.axes import bare
from jaxlsq.problem.options import Request
from jaxlsq.problem.ties import Tie, like
from jaxlsq.tracing.numpy_tracer import unwrap


@dataclasses.dataclass(frozen=True)
class Measure:
    peak: Any
    key: str
    text = "<peak>"
    """What a file has in place of a formula."""

    def __call__(self, params: dict[str, Any]) -> Any:
        given = [params[name] for name in self.peak.names]
        values = xp.broadcast_arrays(*(xp.asarray(value) * 1.0 for value in unwrap(given)))
        return like(given, self.peak.measures(*values)[self.key])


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


def with_ties(request: Request, model: Any, p0: Any) -> Request:
    uses = {k: t.formula.variables if isinstance(t, Tie) else () for k, t in request.tied.items()}
    said = [
        k for each in (request.bounds, *request.priors) if isinstance(each, Mapping) for k in each
    ]
    taken = {*request.fixed, *(bare(p0) if isinstance(bare(p0), Mapping) else ())}
    found = {k: each for k, each in named_in(model, uses, said).items() if k not in taken}
    return dataclasses.replace(request, tied=request.tied | found) if found else request
