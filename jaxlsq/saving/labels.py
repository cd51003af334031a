"""The labels of fits and rows, which are pandas indexes, as plain values, and back."""

import datetime
import re
import zoneinfo
from typing import Any

import numpy as np

_CLOCKS = ("datetime", "date", "time")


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
        if hasattr(values, "categories"):
            return {
                "values": values.codes,
                "categories": level(values.categories),
                "ordered": values.ordered,
            }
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

    def level(each: dict[str, Any]) -> Any:
        values = each["values"]
        if "categories" in each:
            kind = pd.CategoricalDtype(level(each["categories"]), each["ordered"])
            return pd.CategoricalIndex(pd.Categorical.from_codes(values, dtype=kind))
        if each["zone"]:
            return pd.DatetimeIndex(values, tz="UTC").tz_convert(_zone_of(each["zone"]))
        return pd.Index([*map(_label_of, values)] if type(values) is list else values)

    levels = [*map(level, stored["levels"])]
    whole = pd.MultiIndex.from_arrays(levels) if len(levels) > 1 else levels[0]
    return whole.set_names(stored["names"])
