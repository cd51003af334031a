"""A tree of plain values as a ZIP file of one JSON header and NumPy arrays. It holds no code."""

import json
import math
import os
import zipfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxlsq.devices import to_host
from jaxlsq.files import written_atomically

FORMAT, HEADER = 2, "jaxlsq.json"


class NotPlainError(TypeError):
    """A value is not made of dicts, tuples, lists, arrays, numbers and text."""


def encoded(value: Any, put: Callable[[np.ndarray], str]) -> Any:
    """JSON for `value`. `put` stores an array and names it. An iterator becomes a list."""
    if (
        value is None
        or type(value) in (str, bool, int)
        or (type(value) is float and math.isfinite(value))
    ):
        return value
    if isinstance(value, Mapping):
        if all(type(key) is str and not key.startswith("$") for key in value):
            return {key: encoded(item, put) for key, item in value.items()}
        return {"$dict": [[encoded(key, put), encoded(item, put)] for key, item in value.items()]}
    if isinstance(value, tuple):
        return {"$tuple": [encoded(item, put) for item in value]}
    if isinstance(value, list) or hasattr(value, "__next__"):
        return [encoded(item, put) for item in value]
    array = (
        np.asarray(to_host(value))
        if hasattr(value, "dtype") or isinstance(value, float | complex)
        else None
    )
    if array is None or array.dtype.hasobject:
        raise NotPlainError(f"{value!r:.60} cannot be stored without code.")
    return {"$array": put(array)}


def _decoded(node: Any, get: Callable[[str], np.ndarray]) -> Any:
    if isinstance(node, list):
        return [_decoded(item, get) for item in node]
    if not isinstance(node, dict):
        return node
    if "$array" in node:
        return get(node["$array"])[()]
    if "$tuple" in node:
        return tuple(_decoded(node["$tuple"], get))
    if "$dict" in node:
        return dict(_decoded(node["$dict"], get))
    return {key: _decoded(item, get) for key, item in node.items()}


def write(path: Path, content: dict[str, Any]) -> None:
    with written_atomically(path) as draft, zipfile.ZipFile(draft, "w") as archive:

        def put(array: np.ndarray) -> str:
            with archive.open(
                name := f"{len(archive.filelist)}.npy", "w", force_zip64=True
            ) as file:
                np.lib.format.write_array(file, array, allow_pickle=False)
            return name

        header = {"format": FORMAT} | encoded(content, put)
        archive.writestr(HEADER, json.dumps(header, indent=1, allow_nan=False))


def read(path: Path) -> dict[str, Any]:
    """No array is read until all is known to agree, and none takes more than it has in the file."""

    def get(name: str) -> np.ndarray:
        with archive.open(name) as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
            file.read()  # The checksum is tested at the end.
            return array

    with path.open("rb") as stream:
        try:
            with zipfile.ZipFile(stream) as archive:
                unread = _members(archive, os.fstat(stream.fileno()).st_size)
                header = json.loads(archive.read(HEADER))
                if (found := header["format"]) in range(1, FORMAT + 1):
                    _check_agreement(_decoded(header, partial(_outline, archive, unread)))
                    return _decoded(header, get)
        except Exception as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(
                f"{path} is not a result that jaxlsq saved, or is truncated or damaged ({cause})."
            ) from None
    raise ValueError(
        f"{path} has format {found!r:.20}, and this jaxlsq reads up to format {FORMAT}. It was "
        "saved by a newer version; upgrade jaxlsq."
    )


def _members(archive: zipfile.ZipFile, size: int) -> dict[str, zipfile.ZipInfo]:
    members = archive.infolist()
    if any(member.compress_type != zipfile.ZIP_STORED for member in members):
        raise ValueError("it is compressed; if it was zipped again, store its members as they are")
    if sum(max(member.file_size, member.compress_size) for member in members) > size:
        raise ValueError("its members are larger than it is")
    return {member.filename: member for member in members}


def _outline(archive: zipfile.ZipFile, unread: dict[str, zipfile.ZipInfo], name: str) -> np.ndarray:
    """An array of that member's shape, which takes no memory. It is taken out of the `unread`."""
    if (member := unread.pop(name, None)) is None:
        raise ValueError(f"the array {name} is missing, or is used twice")
    with archive.open(member) as file:
        npy = np.lib.format
        is_first = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(
            file
        )
        if file.tell() + math.prod(shape) * dtype.itemsize != member.file_size:
            raise ValueError(f"the array {name} is not as long as its shape says")
    return np.broadcast_to(np.False_, shape)


def _check_shape(name: str, value: Any, *allowed: tuple[int, ...]) -> None:
    if value is None or np.shape(value) not in allowed:
        found = "nothing" if value is None else f"shape {np.shape(value)}"
        raise ValueError(f"{name} has {found} where the rest needs shape {allowed[0]}")


def _check_agreement(content: dict[str, Any]) -> None:
    """Refuse parts that differ on how many fits, parameters or points there are."""
    for key in ("estimates", "statistics", "further"):
        if not isinstance(content[key], dict):
            raise ValueError(f"it has no {key}")
    estimates, size = content["estimates"], len(content["names"])
    batch = np.shape(estimates["values"])[:-1]
    for key in ("values", "roles"):
        _check_shape(key, estimates[key], (*batch, size))
    for key in ("status", "sse", "steps", "n_obs", "dof"):
        _check_shape(key, estimates[key], batch)
    if (errors := content["further"].get("errors")) is not None:
        _check_shape("errors", errors, (*batch, size))
    if (root := estimates["cov_root"]) is not None:
        _check_shape("cov_root", root, (*batch, size, *np.shape(root)[-1:]))
    for key in ("sst", "loglik", "chi2"):
        if (value := content["statistics"][key]) is not None:
            _check_shape(key, value, batch, ())
    for level in content["labels"]["levels"] if content["labels"] else ():
        _check_shape("labels", np.broadcast_to(0, len(level["values"])), (math.prod(batch),))
    if content.get("regression"):
        _check_regression(content["regression"], batch, size)
    if content.get("problem"):
        _check_data(content["problem"]["data"], math.prod(batch))
    for part in content.get("parts") or ():
        _check_data(part["problem"]["data"], len(part["fits"]))


def _check_regression(stored: dict[str, Any], batch: tuple[int, ...], size: int) -> None:
    _check_shape("solution", stored["fields"]["solution"], (*batch, size))
    if data := stored["rows"]["data"]:
        points, columns = np.shape(data["y"])[-1:], len(stored["rows"]["schema"]["columns"])
        _check_shape("y", data["y"], batch + points)
        _check_shape("X", data["X"], (*points, columns), (*batch, *points, columns))
        _check_shape("root_weight", data["root_weight"], points, batch + points)


def _check_data(data: dict[str, Any], count: int) -> None:
    points, free = (np.shape(data[key])[-1:] for key in ("y", "lower"))
    _check_shape("y", data["y"], (count, *points))
    _check_shape("weight", data["weight"], points, (count, *points), (1,), (count, 1))
    for key in ("lower", "upper"):
        _check_shape(key, data[key], free, (count, *free))
