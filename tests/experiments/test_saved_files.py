"""Files that do not hold together, and the time zones of labels."""

import datetime
import io
import json
import zipfile

import dateutil.tz
import numpy as np
import pandas as pd
import pytest

import jaxlsq as lsq
from jaxlsq.saving import container
from jaxlsq.saving.labels import describe_index, index_of

X = np.linspace(0.1, 5, 40)


@pytest.fixture(scope="module")
def members(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "fits.lsq"
    lsq.fit_many("a*exp(-k*x)", X, np.outer([1, 2, 3], np.exp(-X))).save(path)
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def assert_refused_unread(members, path, cause, monkeypatch, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    monkeypatch.setattr(np.lib.format, "read_array", lambda *_, **__: pytest.fail("It was read."))
    with pytest.raises(ValueError, match=cause):
        lsq.load(path)


def test_a_compressed_file(members, tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile.ZipFile, "read", lambda *_: pytest.fail("It was read."))
    assert_refused_unread(members, tmp_path / "f", "compressed", monkeypatch, zipfile.ZIP_DEFLATED)


@pytest.mark.parametrize(
    ("place", "shape"),
    [
        ("estimates sse", (2,)),
        ("estimates roles", (3, 1)),
        ("estimates cov_root", (3, 1, 2)),
        ("statistics loglik", (4,)),
        ("problem data y", (1, 40)),
        ("problem data weight", (39,)),
    ],
)
def test_an_array_of_another_shape(members, place, shape, tmp_path, monkeypatch):
    entry, file = json.loads(members[container.HEADER]), io.BytesIO()
    for key in place.split():
        entry = entry[key]
    np.save(file, np.ones(shape))
    changed = members | {entry["$array"]: file.getvalue()}
    assert_refused_unread(changed, tmp_path / "f", f"{key} has shape", monkeypatch)


def test_parts_that_are_missing_or_cut_short(members, tmp_path, monkeypatch):
    header = json.loads(members[container.HEADER])
    twice = header["estimates"] | {"steps": header["estimates"]["sse"]}
    for cause, change in {
        "no estimates": {container.HEADER: json.dumps(header | {"estimates": None})},
        "used twice": {container.HEADER: json.dumps(header | {"estimates": twice})},
        "not as long": {"0.npy": members["0.npy"][:-8]},
    }.items():
        assert_refused_unread(members | change, tmp_path / "f", cause, monkeypatch)


ZONES = {
    "key": "Europe/Berlin",
    "named offset": datetime.timezone(datetime.timedelta(hours=2), "CEST"),
    "misnamed offset": datetime.timezone(-datetime.timedelta(hours=3.5), "CET"),
    "dateutil": dateutil.tz.gettz("Europe/Berlin"),
    "dateutil's UTC": dateutil.tz.tzutc(),
    "dateutil's offset": dateutil.tz.tzoffset("IST", 19800),
    "local": dateutil.tz.tzlocal(),
}


@pytest.mark.parametrize("zone", ZONES.values(), ids=ZONES)
def test_labels_keep_their_instant_and_their_wall_clock(zone):
    # Across the end of summer time.
    times = pd.date_range("2024-10-25", periods=4, tz="UTC").tz_convert(zone)
    for index in (times, times.astype(object), pd.CategoricalIndex(times)):
        found = index_of(describe_index(index))
        assert [t.isoformat() for t in found] == [t.isoformat() for t in times]
        assert getattr(found, "categories", found).dtype.kind == "M"
    spans = index_of(describe_index(pd.IntervalIndex.from_breaks(times)))
    assert [t.isoformat() for t in spans.right] == [t.isoformat() for t in times[1:]]


@pytest.mark.parametrize(
    ("zone", "hour"),
    [
        ("Europe/Berlin", 14),
        ("UTC-03:00", 9),
        ("tzfile('/usr/share/zoneinfo/Europe/Berlin')", 14),
        ("tzoffset(None, 7200)", 14),
        ("pytz.FixedOffset(-120)", 10),
        ("tzutc()", 12),
        ("CEST", 12),
    ],
)
def test_zones_as_they_were_once_written_still_open(zone, hour):
    level = {"values": np.array(["2024-07-01T12:00"], "M8[s]"), "zone": zone}
    (found,) = index_of({"levels": [level], "names": [None]})
    assert (found, found.hour) == (pd.Timestamp("2024-07-01T12:00Z"), hour)


def test_categorical_labels_keep_their_order():
    doses = pd.CategoricalIndex(["low", None, "high"], ["low", "mid", "high"], ordered=True)
    for index in doses, pd.MultiIndex.from_arrays([doses, [1, 2, 3]]):
        pd.testing.assert_index_equal(index_of(describe_index(index)), index)
