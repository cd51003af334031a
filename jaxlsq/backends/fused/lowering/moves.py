"""JAX's primitives that rearrange, index or reduce, as rules for `Lazy` arrays.

A rule takes the shapes of the results, the operands and the primitive's params. It gives a function
from an index to an entry, or a list of them.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from jaxlsq.backends.fused.ir.graph import I64, Node, select
from jaxlsq.backends.fused.lowering.lazy import (
    Lazy,
    Shape,
    UnsupportedError,
    flat_index,
    full_index,
    is_below,
    plain,
)
from jaxlsq.backends.fused.math.complexes import choose

MOST_UNROLLED = 64
"""The most entries that a sum is written out for."""
MOST_NESTED = 256
"""The like for all the steps of a loop within a loop."""
MOST_CHOSEN = 16
"""The like for a choice by a computed index, and for a cumulative sum."""
Entry = Callable[[Any], Any]
Fold = Callable[[str, Any, Shape, Entry], Any]
"""For a primitive and an index of its result, combines the terms that have an extent."""


def _replaced(index: Any, axis: int, *values: Any) -> tuple[Any, ...]:
    return (*index[:axis], *values, *index[axis + 1 :])


def _broadcast_in_dim(_: Any, array: Lazy, *, broadcast_dimensions: Shape, **__: Any) -> Entry:
    axes = [a if n != 1 else None for a, n in zip(broadcast_dimensions, array.shape, strict=True)]
    return lambda index: array.at(tuple([0 if axis is None else index[axis] for axis in axes]))


def _reshape(shapes: list[Shape], array: Lazy, **params: Any) -> Entry:
    if params.get("dimensions") is not None:
        raise UnsupportedError("a kernel has no form of it", "reshape")
    return lambda index: array.at(full_index(flat_index(index, shapes[0]), array.shape))


def _squeeze(_: Any, array: Lazy, *, dimensions: Shape) -> Entry:
    return lambda index: array.at(_merged(index, dimensions, [0] * len(dimensions)))


def _transpose(_: Any, array: Lazy, *, permutation: Shape) -> Entry:
    axes = [permutation.index(axis) for axis in range(len(permutation))]
    return lambda index: array.at(tuple([index[axis] for axis in axes]))


def _slice(_: Any, array: Lazy, *, start_indices: Shape, strides: Any, **__: Any) -> Entry:
    moves = list(zip(start_indices, strides or itertools.repeat(1), strict=False))
    return lambda index: array.at(
        tuple([a + i * s for i, (a, s) in zip(index, moves, strict=True)])
    )


def _rev(_: Any, array: Lazy, *, dimensions: Shape) -> Entry:
    def at(index: Any) -> Any:
        for axis in dimensions:
            index = _replaced(index, axis, index[axis] * -1 + (array.shape[axis] - 1))
        return array.at(index)

    return at


def _tile(_: Any, array: Lazy, **__: Any) -> Entry:
    return lambda index: array.at(
        tuple(divmod(i, n)[1] for i, n in zip(index, array.shape, strict=True))
    )


def _concatenate(_: Any, *arrays: Lazy, dimension: int) -> Entry:
    def at(index: Any) -> Any:
        position = index[dimension]
        for array in arrays:
            if is_below(position, array.shape[dimension]):
                break
            position += -array.shape[dimension]
        return array.at(_replaced(index, dimension, position))

    return at


def stack(_: Any, *arrays: Lazy, axis: int) -> Entry:
    return lambda index: arrays[plain(index[axis])].at(_replaced(index, axis))


def unstack(_: Any, array: Lazy, *, axis: int) -> list[Entry]:
    def part(i: int, index: Any) -> Any:
        return array.at((*index[:axis], i, *index[axis:]))

    return [functools.partial(part, i) for i in range(array.shape[axis])]


def _split(_: Any, array: Lazy, *, sizes: Sequence[int], axis: int) -> list[Entry]:
    def part(first: int, index: Any) -> Any:
        return array.at(_replaced(index, axis, index[axis] + first))

    return [functools.partial(part, int(a)) for a in itertools.accumulate([0, *sizes[:-1]])]


def _pad(_: Any, array: Lazy, filler: Lazy, *, padding_config: Any) -> Entry:
    def at(index: Any) -> Any:
        inner = []
        for i, (low, _, gap), size in zip(index, padding_config, array.shape, strict=True):
            if is_below(i, low) or not is_below(i, low + (size - 1) * (gap + 1) + 1):
                return filler.at(())
            place, between = divmod(i + -low, gap + 1)
            if not is_below(between, 1):
                return filler.at(())
            inner.append(place)
        return array.at(tuple(inner))

    return at


def clamped(start: Node, last: int) -> Node:
    start = start.convert(I64)
    return select(start < 0, 0, select(start > last, last, start))


def _picked(array: Lazy, index: Any, starts: list[tuple[int, Node, int]], name: str) -> Any:
    """The entry at `index`, moved along some axes by computed starts, each at most its `last`."""
    if not starts:
        return array.at(index)
    (axis, start, last), *others = starts

    def entry(by: Any) -> Any:
        return _picked(array, _replaced(index, axis, index[axis] + by), others, name)

    if start.is_constant():
        return entry(min(max(start.attr, 0), last))
    if array.is_addressed:
        return entry(clamped(start, last))
    check_unrolled(math.prod(last + 1 for _, _, last in starts), name, MOST_CHOSEN)
    found = entry(0)
    for by in range(1, last + 1):
        found = choose(start >= by, entry(by), found)
    return found


def _dynamic_slice(shapes: list[Shape], array: Lazy, *starts: Lazy, **_: Any) -> Entry:
    lasts = map(operator.sub, array.shape, shapes[0])
    moves = [(axis, starts[axis].at(()), last) for axis, last in enumerate(lasts)]
    return lambda index: _picked(array, index, moves, "dynamic_slice")


def _gather(_: Any, array: Lazy, starts: Lazy, **params: Any) -> Entry:
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    if numbers.operand_batching_dims:
        raise UnsupportedError("a kernel has no form of it", "gather")
    sliced = [axis for axis in range(len(sizes)) if axis not in numbers.collapsed_slice_dims]

    def at(index: Any) -> Any:
        batch = [i for axis, i in enumerate(index) if axis not in numbers.offset_dims]
        offsets = dict(zip(sliced, (index[axis] for axis in numbers.offset_dims), strict=True))
        moves = [
            (axis, starts.at((*batch, k)), array.shape[axis] - sizes[axis])
            for k, axis in enumerate(numbers.start_index_map)
        ]
        found = _picked(array, tuple(offsets.get(a, 0) for a in range(len(sizes))), moves, "gather")
        for _, start, last in moves if params["mode"].name == "FILL_OR_DROP" else ():
            found = choose((start >= 0) & (start <= last), found, found.like(params["fill_value"]))
        return found

    return at


def check_unrolled(count: int, name: str, most: int = MOST_UNROLLED) -> None:
    if not 0 < count <= most:
        raise UnsupportedError(f"it combines {count:,} values, where a kernel takes {most}", name)


def _merged(kept: Sequence[Any], axes: Sequence[int], values: Sequence[Any]) -> tuple[Any, ...]:
    """The index that has `values` on `axes`, and `kept` on the others."""
    given, rest = dict(zip(axes, values, strict=True)), iter(kept)
    return tuple([given[a] if a in given else next(rest) for a in range(len(kept) + len(axes))])


def reduction(name: str, array: Lazy, axes: Shape, fold: Fold) -> Entry:
    extent = tuple(array.shape[axis] for axis in axes)
    return lambda index: fold(name, index, extent, lambda i: array.at(_merged(index, axes, i)))


def _cumsum(_: Any, array: Lazy, *, axis: int, reverse: bool) -> Entry:
    check_unrolled(array.shape[axis], "cumsum", MOST_CHOSEN)

    def at(index: Any) -> Any:
        last = plain(index[axis])
        terms = range(array.shape[axis] - 1, last - 1, -1) if reverse else range(last + 1)
        return functools.reduce(operator.add, (array.at(_replaced(index, axis, i)) for i in terms))

    return at


def dot_general(left: Lazy, right: Lazy, dimension_numbers: Any, fold: Fold) -> Entry:
    (left_summed, right_summed), (left_batch, right_batch) = dimension_numbers
    extent, shared = tuple(left.shape[axis] for axis in left_summed), len(left_batch)
    split = len(left.shape) - len(left_summed)

    def at(index: Any) -> Any:
        def term(i: Shape) -> Any:
            both = (*index[:shared], *i)
            a = left.at(_merged(index[shared:split], (*left_batch, *left_summed), both))
            return a * right.at(_merged(index[split:], (*right_batch, *right_summed), both))

        return fold("dot_general", index, extent, term)

    return at


REDUCTIONS = {
    "reduce_sum": "add",
    "reduce_prod": "mul",
    **{f"reduce_{name}": name for name in ("max", "min", "and", "or")},
}
"""The elementwise primitive by which each combines."""
REARRANGEMENTS: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast_in_dim,
    "reshape": _reshape,
    "squeeze": _squeeze,
    "transpose": _transpose,
    "slice": _slice,
    "rev": _rev,
    "tile": _tile,
    "concatenate": _concatenate,
    "stack": stack,
    "unstack": unstack,
    "split": _split,
    "pad": _pad,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "cumsum": _cumsum,
}
