"""Models, losses and indexes as plain values, and back. A user's function is not stored."""

import dataclasses
import datetime
import re
import zoneinfo
from typing import Any

import numpy as np

from jaxlsq.inference import likelihoods
from jaxlsq.models import as_model, base, curves, peaks
from jaxlsq.models.joint import Joint, Member
from jaxlsq.problem.expressions import Formula
from jaxlsq.problem.options import loss_and_sigma

_READY = {
    "polynomial": curves.Polynomial,
    "line": curves.Line,
    "constant": curves.Constant,
    "exponential": curves.Exponential,
    "power_law": curves.PowerLaw,
    "sine": curves.Sine,
    "damped_sine": curves.DampedSine,
    "logistic": curves.Logistic,
    "hill": curves.Hill,
    "michaelis_menten": curves.MichaelisMenten,
    "gaussian": peaks.Gaussian,
    "lorentzian": peaks.Lorentzian,
    "voigt": peaks.Voigt,
    "gaussian2d": peaks.Gaussian2d,
}
"""By their names in a file, which must not change when the classes' do."""
_CLOCKS = ("datetime", "date", "time")
_PAIRS = {"sum": base.Sum, "product": base.Product}
_LIKELIHOODS = {
    "rician": likelihoods.Rician(),
    "poisson_gaussian": likelihoods.PoissonGaussian(),
    "binomial": likelihoods.Binomial(),
}


class NotGivenError(ValueError):
    """The fit used a function, which has not been passed again."""


def _name_of(value: Any, table: dict[str, Any]) -> str | None:
    return next((name for name, each in table.items() if each == value), None)


def describe_model(model: Any) -> dict[str, Any]:
    if kind := _name_of(type(model), _READY):
        return {"kind": kind, "name": model.name, "names": [*model.names], "unit": model.is_unit}
    if kind := _name_of(type(model), _PAIRS):
        return {
            "kind": kind,
            "name": model.name,
            "of": [*map(describe_model, (model.left, model.right))],
        }
    if isinstance(model, Joint):
        members = [m._asdict() | {"function": describe_model(m.function)} for m in model.members]
        return {"kind": "joint", "members": members, "only": model.only}
    if isinstance(model, base.Wrapped):
        fields = {"names": [*model.names], "starts": dict(model.starts), "prefix": model.prefix}
        return {"kind": "wrapped", "of": describe_model(model.function), **fields}
    if isinstance(model, Formula):
        return {"kind": "expression", "text": model.text, "variables": [*model.variables]}
    return {"kind": "function", "name": getattr(model, "__name__", type(model).__name__)}


def model_of(stored: dict[str, Any], given: Any = None, x: Any = None) -> Any:
    """The model, or the one that is `given` in its place: for a joint fit, a dict by experiment."""
    if (kind := stored["kind"]) == "joint":
        if not isinstance(given, dict | None):
            raise TypeError("For a joint fit, model must be a dict by experiment.")
        members = (
            Member(
                **m | {"function": model_of(m["function"], (given or {}).get(m["name"]), m["x"])}
            )
            for m in stored["members"]
        )
        return Joint(tuple(members), stored["only"])
    if given is not None:
        return as_model(given, x)
    if kind in _READY:
        return _READY[kind](stored["name"], tuple(stored["names"]), stored["unit"])
    if kind in _PAIRS:
        left, right = map(model_of, stored["of"])
        return _PAIRS[kind](left, right, stored["name"])
    if kind == "expression":
        return Formula.parse(stored["text"], stored["variables"])
    if kind == "wrapped":
        inner = model_of(stored["of"])
        wrapper = base.Expression if isinstance(inner, Formula) else base.Wrapped
        return wrapper(
            inner, tuple(stored["names"]), tuple(stored["starts"].items()), stored["prefix"]
        )
    raise NotGivenError(f"The fit used the function {stored['name']}. Pass it to load, as model.")


def describe_loss(loss: Any) -> Any:
    if isinstance(loss, likelihoods.Mixed):
        return [[describe_loss(each), size] for each, size in loss.parts]
    return loss if isinstance(loss, str) else _name_of(loss, _LIKELIHOODS) or "function"


def loss_of(stored: Any, given: Any) -> Any:
    if isinstance(stored, list):
        return likelihoods.Mixed(tuple((loss_of(each, given), size) for each, size in stored))
    if stored != "function":
        return _LIKELIHOODS.get(stored, stored)
    if given is None:
        raise NotGivenError("The fit's likelihood has a function. Pass it to load again, as loss.")
    return loss_and_sigma(given, None, None)[0]


def describe_options(options: Any) -> dict[str, Any]:
    """An optax optimiser is stored by that name alone."""
    plain = {f.name: getattr(options, f.name) for f in dataclasses.fields(options)}
    method = options.method if isinstance(options.method, str) else "optax"
    kept = "priors estimate_scale cov absolute_sigma max_steps gives_up history backend"
    return {"method": method, "loss": describe_loss(options.loss)} | {
        k: plain[k] for k in kept.split()
    }


def _describe_zone(times: Any) -> str | None:
    """A key of the zone database, or else a fixed offset, that gives these times' wall clock."""
    known = times.dropna()
    names = [] if isinstance(times.tz, datetime.timezone) else [str(_zone_of(str(times.tz)))]
    names += [str(datetime.timezone(offset)) for offset in (t.utcoffset() for t in known[:1])]
    clock = known.tz_localize(None)
    return next(
        (
            n
            for n in names or ["UTC"]
            if known.tz_convert(_zone_of(n)).tz_localize(None).equals(clock)
        ),
        None,
    )


def _zone_of(name: str) -> datetime.tzinfo:
    """The zone of this name, or the one that dateutil or pytz prints so.

    If this machine knows none, it is UTC, in which the times are still the same instants.
    """
    if fixed := re.fullmatch(r"UTC([-+])(\d\d):(\d\d)(?::(\d\d))?", name):
        hours, minutes, seconds = (int(fixed[1] + (part or "0")) for part in fixed.groups()[1:])
        return datetime.timezone(datetime.timedelta(0, 3600 * hours + 60 * minutes + seconds))
    if fixed := re.fullmatch(r"(tzoffset|pytz.FixedOffset)\(.*?(-?\d+)\)", name):
        unit = 1 if fixed[1] == "tzoffset" else 60
        return datetime.timezone(datetime.timedelta(0, unit * int(fixed[2])))
    key = re.sub(r"^tzfile\('(?:.*zoneinfo/)?|'\)$", "", name)
    try:
        return datetime.UTC if key == "UTC" else zoneinfo.ZoneInfo(key)
    except (KeyError, ValueError, OSError):
        return datetime.UTC


def _describe_label(label: Any) -> Any:
    """One of a kind that is not listed here becomes text."""
    import pandas as pd

    label = label.item() if isinstance(label, np.generic) else label
    if isinstance(label, pd.Interval):
        return {
            "interval": [_describe_label(label.left), _describe_label(label.right), label.closed]
        }
    if isinstance(label, pd.Period):
        return {"period": [str(label.start_time), label.freqstr]}
    if isinstance(label, datetime.datetime) and label.tzinfo:
        return {"datetime": [label.isoformat(), _describe_zone(pd.DatetimeIndex([label]))]}
    for kind in _CLOCKS:
        if isinstance(label, getattr(datetime, kind)):
            return {kind: [label.isoformat()]}
    return label if isinstance(label, str | int | float | None) else str(label)


def _label_of(stored: Any) -> Any:
    import pandas as pd

    if not isinstance(stored, dict):
        return stored
    ((kind, parts),) = stored.items()

    def stamp(text: str, zone: str | None = None) -> Any:
        return pd.Timestamp(text).tz_convert(_zone_of(zone)) if zone else pd.Timestamp(text)

    def interval(left: Any, right: Any, closed: Any) -> Any:
        # Its ends must have one zone, and a change of the clocks may lie between their offsets.
        zone = getattr(left, "tz", None)
        return pd.Interval(left, right.tz_convert(zone) if zone else right, closed)

    makers: dict[str, Any] = {"interval": interval, "period": pd.Period, "datetime": stamp}
    makers |= {"date": datetime.date.fromisoformat, "time": datetime.time.fromisoformat}
    return makers[kind](*map(_label_of, parts))


def describe_index(index: Any) -> dict[str, Any] | None:
    """A pandas index."""

    def level(values: Any) -> dict[str, Any]:
        # Times in a zone that has no name become labels, each with its own offset.
        zone = _describe_zone(values) if getattr(values, "tz", None) else None
        array = np.asarray(values.tz_convert(None) if zone else values)
        if not array.dtype.hasobject:
            return {"values": array, "zone": zone}
        return {"values": [*map(_describe_label, array)], "zone": None}

    if index is None:
        return None
    levels = [level(index.get_level_values(i)) for i in range(index.nlevels)]
    names = [name if isinstance(name, int | None) else str(name) for name in index.names]
    return {"levels": levels, "names": names}


def index_of(stored: dict[str, Any] | None) -> Any:
    import pandas as pd

    if stored is None:
        return None
    levels = [
        pd.DatetimeIndex(each["values"], tz="UTC").tz_convert(_zone_of(each["zone"]))
        if each["zone"]
        else pd.Index(
            [*map(_label_of, each["values"])] if type(each["values"]) is list else each["values"]
        )
        for each in stored["levels"]
    ]
    whole = pd.MultiIndex.from_arrays(levels) if len(levels) > 1 else levels[0]
    return whole.set_names(stored["names"])
