"""Arrays whose entries become nodes when they are asked for, at plain or symbolic indices.

A symbolic index stands for many points at once. Where an operation treats those points unalike, as
a concatenation does, it raises `UnevenError`, and the caller asks again for fewer of them.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from jaxlsq.backends.fused.graph import Node

Shape = tuple[int, ...]


class UnsupportedError(Exception):
    """No kernel can be made. `primitives` names the operations at fault, if there are any."""

    def __init__(self, why: str, *primitives: str) -> None:
        super().__init__(why)
        self.why, self.primitives = why, primitives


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

    @staticmethod
    def of(offset: int, steps: Sequence[int], grid: Shape) -> Any:
        """A plain number if nothing moves."""
        steps = tuple(step * (size > 1) for step, size in zip(steps, grid, strict=True))
        return Ramp(offset, steps, grid) if any(steps) else offset

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, Ramp):
            return Ramp(self.offset + other, self.steps, self.grid)
        steps = [a + b for a, b in zip(self.steps, other.steps, strict=True)]
        return Ramp.of(self.offset + other.offset, steps, self.grid)

    def __mul__(self, factor: int) -> Any:
        return Ramp.of(self.offset * factor, [step * factor for step in self.steps], self.grid)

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
        rest = Ramp.of(self.offset % size, [s if s % size else 0 for s in self.steps], self.grid)
        if isinstance(rest, Ramp) and not 0 <= rest.span[0] <= rest.span[1] < size:
            axis = rest.main_axis
            run, left = divmod(size, abs(rest.steps[axis]))
            if not left and self.grid[axis] > run and self.grid[axis] % run == 0:
                raise UnevenError(axis, run, fold=True)
            is_below(rest, 0 if rest.span[0] < 0 else size)
        return Ramp.of(self.offset // size, whole, self.grid), rest


def is_below(index: Any, limit: int) -> bool:
    """Whether an index is under the `limit`, if that is so for all its points or for none."""
    if not isinstance(index, Ramp):
        return index < limit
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
    return index


def flat_index(index: Sequence[Any], shape: Shape) -> Any:
    flat = 0
    for each, size in zip(index, shape, strict=True):
        flat = flat * size + each
    return flat


def full_index(flat: Any, shape: Shape) -> tuple[Any, ...]:
    index = []
    for size in shape[:0:-1]:
        flat, last = divmod(flat, size)
        index.append(last)
    return (flat, *index[::-1]) if shape else ()


@lru_cache(maxsize=256)
def indices(shape: Shape) -> list[Shape]:
    return list(itertools.product(*map(range, shape)))


class Lazy:
    """`at(index)` gives an entry: a `Node`, or a `Complex`."""

    __slots__ = ("at", "shape")

    def __init__(self, shape: Shape, at: Callable[[Any], Any]) -> None:
        self.shape, self.at = shape, at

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
