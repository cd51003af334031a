"""What an array carries beside its numbers: a unit, a mask, packing or coordinates."""

import base64
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from itertools import combinations
from typing import Any

import jax
import numpy as np

_GAPS, _PACKING = ("_FillValue", "missing_value"), ("scale_factor", "add_offset")
_VALID = ("valid_min", "valid_max", "valid_range")
VAST = 1e19
"""CMIP marks gaps with 1e20, and NetCDF with 1e37."""
NEVER_WRITTEN = 15 * 2.0**119
"""NetCDF's own fill for floats of either width. No attribute names it, so xarray shows it."""


def _is_a(value: Any, module: str, *names: str) -> bool:
    """Found without importing that module."""
    home = sys.modules.get(module)
    return home is not None and isinstance(value, tuple(getattr(home, name) for name in names))


def is_pandas(value: Any) -> bool:
    return _is_a(value, "pandas", "Series", "DataFrame")


def is_pandas_array(value: Any) -> bool:
    """What `.values` gives for a nullable column."""
    return _is_a(value, "pandas.api.extensions", "ExtensionArray")


def is_xarray(value: Any) -> bool:
    return _is_a(value, "xarray", "DataArray", "Variable")


def _is_scipys_netcdf(value: Any) -> bool:
    return _is_a(value, "scipy.io", "netcdf_variable")


def never_written(values: Any) -> Any:
    """Where values from xarray hold that fill."""
    return values == NEVER_WRITTEN if values.dtype.char in "fd" else np.False_


def refuse_unit(value: Any, name: str) -> None:
    """A quantity, as astropy and pint have. A unit that is only a label in a file is none."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    if is_pandas(value):
        value = value.dtypes.iloc[0] if value.ndim == 2 and value.shape[1] else value.dtypes
        unit = getattr(value, "units", None)
    else:
        # Only the wrapped array of a DataArray can be a quantity. One that is on disk is not read.
        value = value[(slice(0, 0),) * value.ndim].data if is_xarray(value) else value
        unit = getattr(value, "unit", getattr(value, "units", None))
    is_label = isinstance(unit, str) and not isinstance(value, np.ndarray)
    if unit is not None and not is_label and str(unit) not in ("", "dimensionless"):
        raise TypeError(
            f"{name} has the unit {unit}, which a fit cannot keep. Pass bare numbers in units that "
            "agree, as .to_value(unit) or .m_as(unit) gives them."
        )


def packing_of(value: Any) -> dict[str, Any]:
    """The attributes of an HDF5, Zarr or NetCDF array that say how to decode it, by CF's rules."""
    attrs = None if is_pandas(value) else getattr(value, "attrs", None)
    if _is_scipys_netcdf(value):
        dtype = value.data.dtype
        fill = -np.iinfo(dtype).max if dtype.char in "hi" else NEVER_WRITTEN
        attrs = ({"_FillValue": fill} if dtype.char in "hifd" else {}) | vars(value)
    if not isinstance(attrs, Mapping):
        return {}
    # xarray leaves the valid range on an array that it has unpacked, in the units of the file.
    keys = (*_GAPS, *_PACKING, "_Unsigned", *(() if is_xarray(value) else _VALID))
    packing = {key: attrs[key] for key in keys if key in attrs}
    if isinstance(text := packing.get("_FillValue"), str) and _is_a(value, "zarr", "Array"):
        # In format 3, xarray writes that of floats as the bytes of a double.
        with suppress(ValueError):
            packing["_FillValue"] = np.frombuffer(base64.b64decode(text, validate=True), "<f8")
    elif "_FillValue" not in packing:
        packing |= _own_fill(value)
    return packing


def _own_fill(array: Any) -> dict[str, Any]:
    """What a Zarr or HDF5 array holds where nothing was written: a `_FillValue`, or in doubt."""
    name = "fill_value" if _is_a(array, "zarr", "Array") else "fillvalue"
    fill: Any = getattr(array, name, None) if not is_xarray(array) else None
    if np.asarray(fill).dtype.kind not in "iuf" or np.isnan(fill):
        return {}
    # In Zarr's format 2, which has this attribute, xarray sets it only to keep a `_FillValue`.
    if "_ARRAY_DIMENSIONS" in array.attrs:
        return {"_FillValue": fill}
    if fill in (0, 1):  # `zeros` and `ones` make these, to be written over.
        return {}
    return {"_FillValue" if _is_marker(fill, array.dtype) else "fill_value": fill}


def _is_marker(fill: Any, dtype: np.dtype) -> bool:
    """Whether custom keeps it for gaps: -999 and its like, or a number at the end of its type."""
    if re.fullmatch(r"-9{3,}(\.0)?", str(fill)):
        return True
    if dtype.kind == "f":
        return abs(float(fill)) > VAST
    return not np.iinfo(dtype).min + 2 < int(fill) < np.iinfo(dtype).max - 1 and abs(int(fill)) > 2


def unpacked(array: np.ndarray, packing: dict[str, Any], name: str) -> np.ndarray:
    for key, given in packing.items():
        is_pair = key != "valid_range" or np.size(given) == 2
        if np.asarray(given).dtype.kind not in "iuf" or key == "_Unsigned" or not is_pair:
            raise TypeError(
                f"{name} has the attribute {key}={given!r}. Open it with xarray to decode it."
            )
    scale, offset = packing.get("scale_factor", 1), packing.get("add_offset", 0)
    values = np.ma.asarray(array, float) * np.ravel(scale)[0] + np.ravel(offset)[0]
    if not packing.keys() & {*_GAPS, *_VALID, "fill_value"}:
        return values
    marks = [np.asarray(packing[key], array.dtype).ravel() for key in _GAPS if key in packing]
    gaps = np.isin(array, np.concatenate(marks)) if marks else np.False_
    gaps = gaps | _is_invalid(array, values.data, packing)
    if (fill := packing.get("fill_value")) is not None and ((array == fill) & ~gaps).any():
        raise ValueError(
            f"{name} holds its fill value {fill}, which may be data or a place never written. Pass "
            f"{name}[...] if it is data, or set {name}.attrs['missing_value'] = {fill} if not."
        )
    return np.ma.masked_where(gaps, values)


def _is_invalid(stored: np.ndarray, values: np.ndarray, packing: dict[str, Any]) -> np.ndarray:
    low, high = np.ravel(packing.get("valid_range", (None, None)))
    invalid = np.zeros(stored.shape, bool)
    for limit, is_beyond in (
        (packing.get("valid_min", low), np.less),
        (packing.get("valid_max", high), np.greater),
    ):
        if limit is None:
            continue
        limit = np.ravel(limit)[0]
        if stored.dtype.kind == "f":
            invalid |= is_beyond(stored, limit.astype(stored.dtype))
        else:
            # CF gives a limit as it is stored. A float beside packed integers is an unpacked value.
            invalid |= is_beyond(values if limit.dtype.kind == "f" else stored, limit)
    return invalid


def _masked_objects(array: np.ndarray) -> np.ndarray:
    """NumPy's `masked` and pandas' `NA` are gaps among objects, which `float` does not know."""
    marks = {id(np.ma.masked), id(getattr(sys.modules.get("pandas"), "NA", np.ma.masked))}
    gaps = np.array([id(each) in marks for each in array.flat], bool).reshape(array.shape)
    return np.ma.array(np.where(gaps, np.nan, array), mask=gaps) if gaps.any() else array


def _read(array: Any, index: Any) -> Any:
    """netCDF4 decodes what it reads, unless that has been switched off. SciPy's is read raw."""
    if _is_scipys_netcdf(array):
        return np.array(array.data[index])
    if not _is_a(array, "netCDF4", "Variable") or (array.mask and array.scale):
        return array[index]
    mask, scale = array.mask, array.scale
    array.set_auto_maskandscale(True)
    try:
        return array[index]
    finally:
        array.set_auto_mask(mask)
        array.set_auto_scale(scale)


def plain(value: Any, name: str) -> Any:
    """`value`, or NumPy's masked array if it has a mask of another kind or is packed."""
    if type(value) is np.ndarray and value.dtype == object:
        return _masked_objects(value)
    if type(value) in (np.ndarray, float, int) or isinstance(value, jax.Array):
        return value
    refuse_unit(value, name)
    if isinstance(value, list | tuple):
        has_arrays = bool(value) and hasattr(value[0], "ndim") and value[0].ndim > 0
        return [plain(row, name) for row in value] if has_arrays else value
    if is_pandas(value) or isinstance(value, np.ma.MaskedArray):
        return value
    packing = packing_of(value)
    value = _read(value, ...) if _is_scipys_netcdf(value) else value
    if packing:
        return unpacked(np.asarray(value), packing, name)
    if _is_a(value, "dask.array", "Array"):
        return plain(value.compute(), name)
    if _is_a(value, "netCDF4", "Variable"):
        return _read(value, ...)
    if is_xarray(value):
        gaps = never_written(values := value.values)
        return np.ma.array(values, mask=gaps) if gaps.any() else values
    mask = getattr(value, "mask", None)
    if mask is None or callable(mask):
        return value
    return np.ma.array(np.asarray(getattr(value, "unmasked", value)), mask=mask)


def rows_of(array: Any, index: Any, name: str) -> Any:
    """`plain` of a part of an array that may be on disk."""
    refuse_unit(array, name)
    part, packing = _read(array, index), packing_of(array)
    is_decoded = not packing or packing_of(part)
    return np.asanyarray(plain(part, name) if is_decoded else unpacked(part, packing, name))


def check_same_coordinates(values: Mapping[str, Any]) -> None:
    """Refuse xarray objects that would be paired by position although their labels differ."""
    labelled = [(k, v) for k, v in values.items() if _is_a(v, "xarray", "DataArray")]
    for (first, a), (name, b) in combinations(labelled, 2):
        shared = [dim for dim in a.dims if dim in b.dims]
        if shared != [dim for dim in b.dims if dim in a.dims]:
            raise ValueError(
                f"{first} has the coordinates {a.dims} and {name} has {b.dims}, in another order. "
                f"Use {name}.transpose(...), or jaxlsq.xarray.fit, which goes by names."
            )
        for dim in (dim for dim in shared if dim in a.indexes and dim in b.indexes):
            if a.sizes[dim] == b.sizes[dim] and not a.indexes[dim].equals(b.indexes[dim]):
                raise ValueError(
                    f"{first} and {name} differ in the coordinate {dim!r}, so their entries may "
                    f"not belong together. Use {name}.reindex_like({first}), or pass .values."
                )
    y = dict(labelled).get("y")
    for name, errors in (pair for pair in labelled if pair[0] in ("sigma", "weights")):
        if y is None or not set(errors.dims) <= set(y.dims):
            continue
        if errors.dims != y.dims[y.ndim - errors.ndim :]:
            raise ValueError(
                f"{name} has the coordinates {errors.dims}, not the last of y's {y.dims}. "
                f"Use {name}.broadcast_like(y)."
            )
        check_same_unit(y, errors, name)


def check_same_unit(y: Any, errors: Any, name: str) -> None:
    units = [each.attrs.get("units") for each in (y, errors)]
    if name == "sigma" and None not in units and units[0] != units[1]:
        raise ValueError(
            f"y has the unit {units[0]} and sigma has {units[1]}. Convert one of them."
        )


def _column(column: Any, name: str) -> Any:
    """A list that was made from a masked array holds `masked` itself."""
    if isinstance(column := plain(column, name), list | tuple):
        return [np.nan if each is np.ma.masked else each for each in column]
    return column


def as_frame(table: Any) -> Any:
    """A DataFrame of a table of any library's. Its masks become NaN, and its units are refused."""
    import pandas as pd

    if is_pandas(table):
        return table
    if type(table) is np.ma.MaskedArray and table.dtype.names:
        table = {name: table[name] for name in table.dtype.names}
    columns = table if isinstance(table, Mapping) else getattr(table, "columns", None)
    if isinstance(columns, Mapping):
        check_same_coordinates(columns)
        columns = {key: _column(column, f"Column {key!r}") for key, column in columns.items()}
    if hasattr(table, "to_pandas"):
        return table.to_pandas()
    return pd.DataFrame(columns if isinstance(table, Mapping) else table)
