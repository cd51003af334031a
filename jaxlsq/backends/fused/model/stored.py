"""Arrays in a kernel's memory, and the loops that fill them.

A loop stands for its turns by a `Ramp`. Where an operation treats them unalike, the loop is given
up and begun again in parts. An array is written once, so reading it is a pure operation; its
address is a statement that follows the writing, which keeps the reads after that.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

from jaxlsq.backends.fused.ir.graph import BOOL, BYTES, CACHE_LINE, I32, I64, Graph, Node
from jaxlsq.backends.fused.lowering.lazy import (
    Lazy,
    Ramp,
    Shape,
    UnevenError,
    UnsupportedError,
    flat_index,
    full_index,
    refined,
)
from jaxlsq.backends.fused.math.complexes import Complex
from jaxlsq.backends.fused.model.points import TOO_LARGE

T = TypeVar("T")
MOST_NODES = 60_000
"""Many are addresses, or belong to loops that were given up."""
MOST_IN_STEP = 16
"""Inside a loop so many entries are written out, since LLVM is slow over many small loops."""


class VariesError(Exception):
    """A value differs between the lanes, where there was room for only one."""


def parts_of(entry: Any) -> list[Node]:
    return [*entry] if isinstance(entry, Complex) else [entry]


def from_parts(parts: Sequence[Node]) -> Any:
    return Complex(*parts) if len(parts) == 2 else parts[0]


def uniform_if_possible(build: Callable[[bool], T]) -> T:
    """`build(varying)`."""
    try:
        return build(False)
    except VariesError:
        return build(True)


def matched(value: Node, varying: bool) -> Node:
    if value.varying and not varying:
        raise VariesError
    return value.graph.splat(value) if varying else value


class Buffer:
    """Entries of `kinds`, one for each part of a number. A varying one has a vector for each.

    Those of any other are `spacing` apart.
    """

    def __init__(
        self, address: Node, kinds: Sequence[str], varying: bool, width: int, spacing: int = 1
    ) -> None:
        self.address, self.kinds, self.varying, self.width = address, kinds, varying, width
        self.spacing = spacing
        self.held = I32 if kinds[0] == BOOL else kinds[0]
        self.step = BYTES[self.held] * (width if varying else spacing)

    def at(self, address: Node) -> "Buffer":
        return Buffer(address, self.kinds, self.varying, self.width, self.spacing)

    def written(self) -> "Buffer":
        """The same memory, to be read from here on."""
        return self.at(self.address.graph.statement("splat", I64, self.address))

    def places(self, flat: Any) -> list[Node]:
        first = self.address + as_node(flat) * (self.step * len(self.kinds))
        return [first + part * self.step for part in range(len(self.kinds))]

    def read(self, flat: Any, *, changes: bool = False) -> Any:
        graph = self.address.graph

        def load(place: Node) -> Node:
            if not place.varying:
                return graph.load(place, self.held, varying=self.varying, changes=changes)
            lane = graph.pure("lane", I64, (), varying=True) * BYTES[self.held]
            return graph.pure("gather", self.held, (place + lane if self.varying else place,))

        values = map(load, self.places(flat))
        return from_parts([v.ne(0) if self.kinds[0] == BOOL else v for v in values])

    def write(self, flat: Any, entry: Any) -> None:
        values = [matched(part.convert(self.held), self.varying) for part in parts_of(entry)]
        for place, value in zip(self.places(flat), values, strict=True):
            place.graph.store(place, value)


def as_node(index: Any) -> Any:
    """A plain number stays one."""
    return index.node() if isinstance(index, Ramp) else index


def addressed(shape: Shape, buffer: Callable[[], Buffer | None], zero: Any = None) -> Lazy:
    """An array that any index can read. Its `buffer` is asked for late; None stands for `zero`."""

    def at(index: Any) -> Any:
        found = buffer()
        return zero if found is None else found.read(flat_index([*map(as_node, index)], shape))

    return Lazy(shape, at, is_addressed=True)


class Memory:
    """Hands out the memory from an address on, and writes loops into a graph."""

    spacing = 1
    sums, tap_stride = 8, 1
    """Of a convolution's turn. Taps that are a vector apart share their reads of the signal."""

    def __init__(self, graph: Graph, address: Node, width: int) -> None:
        self.graph, self.address, self.width = graph, address, width
        self.size = 0
        """In bytes."""
        self.most_rounded = 0
        """Up to this, buffers have room for a power of two, so that lengths share their places."""

    def buffer(self, count: int, kinds: Sequence[str], varying: bool) -> Buffer:
        count = 1 << (count - 1).bit_length() if 0 < count <= self.most_rounded else count
        found = Buffer(self.address + self.size, kinds, varying, self.width, self.spacing)
        self.size += -(-count * found.step * len(kinds) // CACHE_LINE) * CACHE_LINE
        return found

    def later(self, build: Callable[..., T]) -> Callable[..., T]:
        """`build` once for each argument. Whenever that is, its statements go in this region."""
        region = self.graph.region

        @cache
        def built(*args: Any) -> T:
            with self.graph.inside(region):
                return build(*args)

        return built

    def in_any_order(self, count: int, visit: Callable[[Node], object]) -> None:
        """A loop whose turns do not depend on each other. A GPU's threads may share them."""

        def turn(i: Node, _: list[Node]) -> list[Node]:
            visit(i)
            return []

        self.graph.count(0, self.graph.constant(count, I64), [], turn)

    def over(
        self,
        places: Any,
        visit: Callable[[Any, list[Node]], list[Node]],
        carried: Sequence[Node] = (),
        outer: Ramp | None = None,
    ) -> list[Node]:
        """`carried = visit(place, carried)` for each of `places`, a `Ramp` or one number.

        Its grid follows that of the `outer` loops, so that their indices can be added.
        """
        grid, counters = (outer.grid, outer.counters) if outer else ((), ())
        todo, carried = [places], list(carried)

        def nest(part: Any, opened: tuple[Node, ...], carried: list[Node]) -> list[Node]:
            if not isinstance(part, Ramp):
                return visit(part, carried)
            if len(opened) == len(part.grid):
                steps = (0,) * len(grid) + part.steps
                return visit(Ramp(part.offset, steps, grid + part.grid, counters + opened), carried)
            if not carried and len(opened) == part.grid.index(max(part.grid)):
                self.in_any_order(max(part.grid), lambda i: nest(part, (*opened, i), []))
                return []
            end = self.graph.constant(part.grid[len(opened)], I64)
            return self.graph.count(0, end, carried, lambda i, c: nest(part, (*opened, i), c))

        while todo:
            if self.graph.size > MOST_NODES:
                raise UnsupportedError(TOO_LARGE)
            try:
                carried = nest(part := todo.pop(), (), carried)
            except UnevenError as uneven:
                if uneven.axis < len(grid):
                    raise
                uneven.axis -= len(grid)
                todo += refined(part, uneven)
        return carried

    def each(self, array: Lazy, write: Callable[[Any, Any], None]) -> None:
        """`write(flat, entry)` for every entry."""

        def visit(flat: Any, _: list[Node]) -> list[Node]:
            write(flat, array.at(full_index(flat, array.shape)))
            return []

        size = math.prod(array.shape)
        if size <= (MOST_IN_STEP if self.graph.region.depth else 0):
            for flat in range(size):
                visit(flat, [])
        else:
            self.over(Ramp.of(0, [1], (size,)), visit)

    def copy(self, array: Lazy, kinds: Sequence[str], margin: int = 0) -> Buffer:
        """The array in new memory, with a `margin` of zeros on each side."""
        size = math.prod(array.shape)

        def build(varying: bool) -> Buffer:
            whole = self.buffer(size + 2 * margin, kinds, varying)
            self.each(array, (inner := whole.at(whole.places(margin)[0])).write)
            zero = from_parts([self.graph.constant(0, kind) for kind in kinds])
            ends = Lazy((2 * margin,), lambda _: zero)

            def write(flat: Any, entry: Any) -> None:
                side, place = divmod(flat, margin)
                whole.write(side * (size + margin) + place, entry)

            self.each(ends, write)
            return inner

        return uniform_if_possible(build).written()

    def stored(self, array: Lazy, kinds: Sequence[str]) -> Lazy:
        """The same array, which is put in memory when it is first read."""
        if array.is_addressed:
            return array
        return addressed(array.shape, self.later(lambda: self.copy(array, kinds)))
