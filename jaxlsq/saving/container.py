"""A tree of plain values as a ZIP file of one JSON header and NumPy arrays. It holds no code."""

import json
import math
import zipfile
from collections.abc import Callable, Mapping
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
    def get(name: str) -> np.ndarray:
        with archive.open(name) as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
            file.read()  # The checksum is tested at the end.
            return array

    with path.open("rb") as stream:
        try:
            with zipfile.ZipFile(stream) as archive:
                header = json.loads(archive.read(HEADER))
                if (found := header["format"]) in range(1, FORMAT + 1):
                    return _decoded(header, get)
        except Exception as error:
            raise ValueError(
                f"{path} is not a result that jaxlsq saved, or is truncated or damaged ({error})."
            ) from None
    raise ValueError(
        f"{path} has format {found!r:.20}, and this jaxlsq reads up to format {FORMAT}. It was "
        "saved by a newer version; upgrade jaxlsq."
    )
