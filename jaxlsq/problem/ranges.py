"""`x_range`: the points outside it become gaps in y, and x stays whole for the model."""

import dataclasses
import operator
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array, is_traced, namespace
from jaxlsq.devices import gathered
from jaxlsq.problem.axes import bare
from jaxlsq.problem.data import as_numbers
from jaxlsq.problem.observations import Observations
from jaxlsq.problem.signature import check_names


def as_ranges(given: Any) -> Any:
    """A tuple of pairs `(low, high)`; or a dict of such, by part of x."""
    if isinstance(given, Mapping):
        return {key: as_ranges(item) for key, item in given.items()}
    if given is None:
        return None
    pairs = given.tolist() if type(given) is np.ndarray else given
    if isinstance(pairs, list | tuple) and pairs:
        pairs = pairs if all(isinstance(pair, list | tuple) for pair in pairs) else [pairs]
        if all(len(pair) == 2 and not {*map(type, pair)} & {list, tuple} for pair in pairs):
            return tuple(map(tuple, pairs))
    raise TypeError(
        f"x_range must be (low, high), or a list of those, not {given!r:.60}. None is no limit."
    )


def within_range(data: Observations, ranges: Any, batch: tuple[int, ...]) -> Observations:
    """The data with NaN for y outside the `ranges`, if the batch has this shape."""
    if ranges is None:
        return data
    parts, (leaves, tree) = [*_limited(data.x, ranges)], jax.tree.flatten_with_path(data.y)
    names = [getattr(path[0], "key", None) if path else None for path, _ in leaves]
    ys, outside = [], []
    for name, (_, y) in zip(names, leaves, strict=True):
        # A part of x that has the name of an output belongs to that output alone.
        ours = ((x, pairs) for key, x, pairs in parts if key in (None, name) or key not in names)
        each = (_outside(*part, y.shape, batch, per_fit_x=data.per_fit_x) for part in ours)
        outside.append(flags := reduce(operator.or_, each, np.False_))
        # A camera's integers need no more than single precision to hold a NaN.
        gap = np.full((), np.nan, np.result_type(y.dtype, np.float32))
        ys.append(namespace(y, flags).where(flags, gap, y))
    if not (batch or is_traced(outside)) and all(flags.all() for flags in outside):
        x = gathered(parts[0][1])
        raise ValueError(
            f"No point is within x_range; x goes from {np.nanmin(x):g} to {np.nanmax(x):g}."
        )
    return dataclasses.replace(data, y=jax.tree.unflatten(tree, ys), outside=tuple(outside))


def _limited(x: Any, ranges: Any) -> Iterator[tuple[Any, Array, Any]]:
    """The key, the array and the ranges of each part of x that has any."""
    parts: Any = dict(enumerate(x)) if isinstance(x, tuple) else x if isinstance(x, dict) else {}
    if isinstance(ranges, dict) and parts:
        check_names("x_range", ranges, parts, "parts of x")
        for key, pairs in ranges.items():
            yield from ((key, *found[1:]) for found in _limited(parts[key], pairs))
    elif len(leaves := jax.tree.leaves(x)) == 1 and not isinstance(ranges, dict):
        yield None, leaves[0], ranges
    elif parts:
        raise TypeError(
            f"With several x, x_range must be a dict, as {{{next(iter(parts))!r}: (low, high)}}."
        )
    else:
        raise TypeError("x_range needs an x that is an array, or a dict of ranges by part of x.")


def _outside(
    x: Array, pairs: Any, shape: tuple[int, ...], batch: tuple[int, ...], *, per_fit_x: bool
) -> Array:
    """Which points of a y of this `shape` are in none of the ranges. A NaN x is not outside."""
    if x.dtype.kind == "c":
        raise TypeError("x_range needs a real x.")
    x, points = gathered(x), shape[len(batch) :]
    lead = x.shape[: len(batch)] if per_fit_x else (1,) * len(batch)
    own = x.shape[len(batch) :] if per_fit_x else x.shape
    room = (1,) * (len(points) - len(own))
    ways = {
        aligned
        for aligned in (room + own, own + room)
        if len(aligned) == len(points)
        and all(a in (1, b) for a, b in zip(aligned, points, strict=True))
    }
    if not ways:
        raise ValueError(
            f"x_range needs an x for each point, but x has shape {own} and y {points}. If x holds "
            "several variables, make it a dict and give the range by name."
        )
    if len(ways) > 1:
        raise ValueError(
            f"x_range cannot tell along which axis of y {points} an x of shape {own} lies. Give x "
            f"the shape {own + room} or {room + own}."
        )
    x = x.reshape(lead + ways.pop())

    def limit(given: Any, otherwise: float) -> Array:
        value = gathered(as_numbers(otherwise if given is None else bare(given), "x_range"))
        if value.shape not in ((), batch) or not (is_traced(value) or (value == value).all()):
            each = f", or one for each fit {batch}" * bool(batch)
            raise ValueError(
                f"A limit of x_range must be None or a number{each}, not {given!r:.60}."
            )
        return value.reshape(value.shape + (1,) * len(points))

    found = np.True_
    for pair in pairs:
        low, high = map(limit, pair, (-np.inf, np.inf))
        if not is_traced(low, high) and (low > high).any():
            raise ValueError(f"x_range has {pair!r:.60}, whose low is above its high.")
        found = found & ((x < low) | (x > high))
    return found
