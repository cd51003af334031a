"""Arrays whose entries become nodes when they are asked for, at plain or symbolic indices.

A symbolic index stands for many points at once. Where an operation treats those points unalike, as
a concatenation does, it raises `UnevenError`, and the caller asks again for fewer of them.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from jaxlsq.backends.fused.ir.graph import Node

Shape = tuple[int, ...]


class UnsupportedError(Exception):
    """No kernel can be made. `primitives` names the operations at fault, if there are any."""

    def __init__(self, why: str, *primitives: str) -> None:
        super().__init__(why)
        self.why, self.primitives = why, primitives


class ComputedIndexError(UnsupportedError):
    """An array whose entries are no function of their index was read at a node."""

    def __init__(self) -> None:
        super().__init__("an array is read at a computed index")


class UnevenError(Exception):
    """One `axis` of the grid is to be cut in two `at` a position, or folded into rows so long."""

    def __init__(self, axis: int, at: int, *, fold: bool = False) -> None:
        self.axis, self.at, self.fold = axis, at, fold


@dataclass(frozen=True, slots=True)
class Ramp:
    """The index `offset + Σ steps[k] i[k]`, for each position i on a `grid` of points."""

    offset: int
    steps: Shape
    grid: Shape
    counters: tuple[Node, ...] = ()
    """The i[k], if they are those of loops."""

    @staticmethod
    def of(offset: int, steps: Sequence[int], grid: Shape, counters: Any = ()) -> Any:
        """A plain number if nothing moves."""
        steps = tuple(step * (size > 1) for step, size in zip(steps, grid, strict=True))
        return Ramp(offset, steps, grid, counters) if any(steps) else offset

    def _alike(self, offset: int, steps: Sequence[int]) -> Any:
        return Ramp.of(offset, steps, self.grid, self.counters)

    def node(self) -> Any:
        return sum(map(operator.mul, self.counters, self.steps)) + self.offset

    def __add__(self, other: Any) -> Any:
        if isinstance(other, Node):
            return self.node() + other
        if not isinstance(other, Ramp):
            return Ramp(self.offset + other, self.steps, self.grid, self.counters)
        # The grid of an inner loop begins with that of the outer ones.
        steps = map(sum, itertools.zip_longest(self.steps, other.steps, fillvalue=0))
        inner = self if len(self.grid) >= len(other.grid) else other
        return inner._alike(self.offset + other.offset, [*steps])

    def __mul__(self, factor: int) -> Any:
        return self._alike(self.offset * factor, [step * factor for step in self.steps])

    __radd__, __rmul__ = __add__, __mul__

    @property
    def span(self) -> tuple[int, int]:
        """Its least and greatest values."""
        moves = [step * (size - 1) for step, size in zip(self.steps, self.grid, strict=True)]
        low, high = sum(m for m in moves if m < 0), sum(m for m in moves if m > 0)
        return self.offset + low, self.offset + high

    @property
    def main_axis(self) -> int:
        return max(range(len(self.steps)), key=lambda axis: abs(self.steps[axis]))

    def __divmod__(self, size: int) -> tuple[Any, Any]:
        whole = [0 if step % size else step // size for step in self.steps]
        rest = self._alike(self.offset % size, [s if s % size else 0 for s in self.steps])
        if isinstance(rest, Ramp) and not 0 <= rest.span[0] <= rest.span[1] < size:
            axis = rest.main_axis
            run, left = divmod(size, abs(rest.steps[axis]))
            if not left and self.grid[axis] > run and self.grid[axis] % run == 0:
                raise UnevenError(axis, run, fold=True)
            is_below(rest, 0 if rest.span[0] < 0 else size)
        return self._alike(self.offset // size, whole), rest


def refined(points: Ramp, uneven: UnevenError) -> list[Any]:
    """The same points, on a grid that is folded or cut as asked; the first part comes last."""
    axis, at, steps, grid = uneven.axis, uneven.at, points.steps, points.grid

    def changed(values: tuple[int, ...], *new: int) -> tuple[int, ...]:
        return (*values[:axis], *new, *values[axis + 1 :])

    if uneven.fold:
        steps = changed(steps, steps[axis] * at, steps[axis])
        return [Ramp.of(points.offset, steps, changed(grid, grid[axis] // at, at))]
    second = Ramp.of(points.offset + steps[axis] * at, steps, changed(grid, grid[axis] - at))
    return [second, Ramp.of(points.offset, steps, changed(grid, at))]


def is_below(index: Any, limit: int) -> bool:
    """Whether an index is under the `limit`, if that is so for all its points or for none."""
    if not isinstance(index, Ramp):
        return plain(index) < limit
    low, high = index.span
    if not low < limit <= high:
        return high < limit
    axis = index.main_axis
    step = index.steps[axis]
    at = -((index.offset - limit) // step) if step > 0 else (index.offset - limit) // -step + 1
    raise UnevenError(axis, min(max(at, 1), index.grid[axis] - 1))


def plain(index: Any) -> int:
    """An index that is needed as a number."""
    if isinstance(index, Ramp):
        raise UnevenError(index.main_axis, index.grid[index.main_axis] // 2)
    if type(index) is Node:
        raise ComputedIndexError
    return index


def flat_index(index: Sequence[Any], shape: Shape) -> Any:
    flat = 0
    for each, size in zip(index, shape, strict=True):
        flat = flat * size + each
    return flat


def full_index(flat: Any, shape: Shape) -> tuple[Any, ...]:
    index = []
    for size in shape[:0:-1]:
        flat, last = divmod(flat if isinstance(flat, Ramp) else plain(flat), size)
        index.append(last)
    return (flat, *index[::-1]) if shape else ()


@lru_cache(maxsize=256)
def indices(shape: Shape) -> list[Shape]:
    return list(itertools.product(*map(range, shape)))


class Lazy:
    """`at(index)` gives a `Node` or a `Complex`. If it `is_addressed`, an index may be a node."""

    __slots__ = ("at", "is_addressed", "shape")

    def __init__(self, shape: Shape, at: Callable[[Any], Any], is_addressed: bool = False) -> None:
        self.shape, self.at, self.is_addressed = shape, at, is_addressed

    @classmethod
    def remembered(cls, shape: Shape, at: Callable[[Any], Any]) -> "Lazy":
        known: dict[Any, Any] = {}

        def once(index: Any) -> Any:
            found = known.get(index)
            # One that was made inside a loop or a branch does not exist after it.
            if found is None or (type(found) is Node and not found.region.is_open):
                found = known[index] = at(index)
            return found

        return cls(shape, once)

    @classmethod
    def of(cls, shape: Shape, entries: Sequence[Any]) -> "Lazy":
        """From its entries in row order."""
        if not shape:
            return cls(shape, lambda _: entries[0])
        return cls(shape, lambda index: entries[plain(flat_index(index, shape))])

    def entries(self) -> list[Any]:
        return list(map(self.at, indices(self.shape)))

    def settled(self) -> "Lazy":
        """With every entry made now, in the present region."""
        return Lazy.of(self.shape, self.entries())


def all_entries(arrays: Sequence[Lazy]) -> list[Any]:
    return [entry for array in arrays for entry in array.entries()]


def regrouped(entries: Sequence[Any], shapes: Sequence[Shape]) -> list[Lazy]:
    """The inverse of `all_entries`."""
    ends = list(itertools.accumulate(map(math.prod, shapes)))
    return [
        Lazy.of(s, entries[end - math.prod(s) : end]) for s, end in zip(shapes, ends, strict=True)
    ]
