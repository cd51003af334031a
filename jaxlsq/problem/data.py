"""Data as people hold it becomes checked float arrays. Shared by linear and nonlinear fits."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array, is_traced, namespace
from jaxlsq.devices import home_of, kept, managed, to_host
from jaxlsq.noise.weights import with_slope_at_zero
from jaxlsq.problem.carried import check_same_coordinates, is_pandas, plain

NARROW_TYPES = tuple(map(np.dtype, ("i1", "u1", "i2", "u2", "i4", "u4", "f2", "f4")))
"""Those of cameras and image files. A batch keeps its y in them, and widens a chunk at a time."""


def is_narrow(value: Any) -> bool:
    is_plain = type(value) in (np.ndarray, np.memmap) or isinstance(value, jax.Array)
    return is_plain and value.dtype in NARROW_TYPES


def as_it_is(value: Any, *, home: Any = None) -> Array:
    """As `as_numbers` for an array that `is_narrow`, which keeps its type."""
    return managed(value) if home and home_of(value) == home else np.asarray(to_host(value))


def as_numbers(value: Any, name: str, *, home: Any = None) -> Array:
    """`value` as float64 or complex128, with NaN for masked and missing entries.

    A float64 NumPy array is returned as it is, not copied. Tracers keep their precision. An
    array whose device or mesh is the given `home` is left there.
    """
    if type(value) is np.ndarray and value.dtype == np.float64:
        return value
    if isinstance(value, float):
        return np.array(value)
    if is_traced(value):
        traced = jnp.asarray(value)
        return traced if jnp.issubdtype(traced.dtype, jnp.inexact) else traced.astype(float)
    if home and isinstance(value, jax.Array) and home_of(value) == home:
        return kept(value)
    value = plain(to_host(value), name)
    try:
        if is_pandas(value):
            value = value.to_numpy(na_value=np.nan) if value.isna().any(axis=None) else value
        array = np.ma.asarray(value) if _holds_mask(value) else np.asarray(value)
        if array.dtype.kind in "mMSU":
            raise TypeError(_NOT_NUMBERS[array.dtype.kind])
        array = array.astype(complex if array.dtype.kind == "c" else float, copy=False)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a rectangular array of numbers: {error}") from None
    return np.ma.filled(array, np.nan)


_NOT_NUMBERS = {
    "M": "it holds dates; subtract an origin and divide by a unit, as (t - t[0]) / one_day",
    "m": "it holds durations; divide by a unit, such as np.timedelta64(1, 's')",
    "S": "it holds text",
    "U": "it holds text",
}


def _holds_mask(value: Any) -> bool:
    if type(value) is np.ndarray:
        return False
    rows = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(row, np.ma.MaskedArray) for row in rows)


def masked_entries(value: Any) -> Array:
    """The mask of a masked array, whose entries are always omitted; else False."""
    value = plain(value, "An array")
    return np.ma.getmaskarray(np.ma.asarray(value)) if _holds_mask(value) else np.False_


def check_same_index(values: dict[str, Any]) -> None:
    """Refuse pandas objects whose rows would be paired by position across differing indexes."""
    check_same_coordinates({{"ydata": "y"}.get(name, name): v for name, v in values.items()})
    indexed = [(name, value.index) for name, value in values.items() if is_pandas(value)]
    for name, index in indexed[1:]:
        first, reference = indexed[0]
        if len(index) == len(reference) and not index.equals(reference):
            raise ValueError(
                f"{first} and {name} have different pandas indexes, so their rows may not belong "
                f"together. Align them with {name}.reindex({first}.index), or pass .to_numpy() "
                "to pair them by position."
            )


def first_position(flags: Array) -> str:
    """Words for where the first true entry is: `row 3`, or `index (2, 5)`, and how many more."""
    flags = np.atleast_1d(to_host(flags))
    index = tuple(map(int, np.unravel_index(np.argmax(flags), flags.shape)))
    more = np.count_nonzero(flags) - 1
    place = f"row {index[0]}" if len(index) == 1 else f"index {index}"
    return place + (f" (and {more} more)" if more else "")


def root_weights(
    sigma: Any, weights: Any, *, unused: Array = False, home: Any = None, are_trials: bool = False
) -> Array | None:
    """What multiplies each residual: 1/sigma or sqrt(weights), in the shape given; else None.

    Zero marks a point that is no observation: a zero weight, an infinite sigma, no trials or
    a masked entry. Where `unused` is true the point is omitted anyway, and is not checked.
    """
    if sigma is not None and weights is not None:
        raise ValueError("Give sigma (standard deviations) or weights (1/sigma²), not both.")
    if sigma is None and weights is None:
        return None
    name, given = ("weights", weights) if sigma is None else ("sigma", sigma)
    values = as_numbers(given, name, home=home)
    if values.dtype.kind == "c":
        raise TypeError(f"{name} must be real; it applies to the real and imaginary parts alike.")
    xp = namespace(values)
    valid = values >= 0 if are_trials or name == "weights" else values > 0
    valid = valid & xp.isfinite(values) if name == "weights" else valid
    if not is_traced(values, unused):
        bad = ~(valid | masked_entries(given) | unused)
        if bad.any():
            bad, values = to_host(bad), to_host(values)
            rule = "positive" if name == "sigma" else "finite and not negative"
            raise ValueError(
                f"{name} must be {rule}, but is {np.broadcast_to(values, bad.shape)[bad][0]} at "
                f"{first_position(bad)}. To leave a point out, give it a zero weight or mask it."
            )
    usable = valid & (values > 0)
    safe = xp.where(usable, values, 1.0)
    root_weight = xp.where(usable, 1 / safe if name == "sigma" else xp.sqrt(safe), 0.0)
    if not is_traced(values):
        return root_weight
    root_weight = with_slope_at_zero(root_weight, values) if name == "weights" else root_weight
    # A traced value cannot be refused, so a bad one fails its own fit instead.
    return xp.where(valid, root_weight, xp.nan)


def check_choice(name: str, value: Any, choices: Any) -> None:
    """Refuse an option that is not one of `choices`."""
    if value not in choices:
        raise ValueError(f"{name}={value!r} is not one of {', '.join(map(repr, choices))}.")
