"""The solver's large matrices in scratch memory, and its work on them as real loops.

Written out, a factorisation's code grows as the cube of the parameters, and all else as the square.
Here a large scan is a loop, and so is each pass over the rows of a matrix, so that only one row is
written out.
"""

import copy
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from jaxlsq.backends.fused.ir.graph import BOOL, BYTES, I64, SCRATCH, Node, select
from jaxlsq.backends.fused.lowering import moves, scalars
from jaxlsq.backends.fused.lowering.interpret import Interpreter
from jaxlsq.backends.fused.lowering.lazy import (
    ComputedIndexError,
    Lazy,
    Shape,
    all_entries,
    flat_index,
    indices,
    regrouped,
)
from jaxlsq.backends.fused.solver.layouts import LaneLayout
from jaxlsq.portable import ELIMINATION
from jaxlsq.tracing.program import scan_operands

LEAST_WIDE = 17
"""A processor keeps a matrix in memory if it has so many rows and columns."""


class ScratchArray:
    """An array in scratch memory, where every type is held as a float."""

    def __init__(self, layout: LaneLayout, shape: Shape, kind: str, varying: bool) -> None:
        self.layout, self.shape, self.kind, self.varying = layout, shape, kind, varying
        self.step = BYTES[layout.type] * (layout.width if varying else 1)
        self.address = layout.reserve(self.step * math.prod(shape))

    def _place(self, index: Any) -> Node:
        """The constant is added last, so that the entries of a row share the rest."""
        computed = flat_index([i if type(i) is Node else 0 for i in index], self.shape)
        constant = flat_index([0 if type(i) is Node else i for i in index], self.shape)
        return self.address + computed * self.step + constant * self.step

    def read(self, index: Any) -> Node:
        graph = self.layout.graph
        value = graph.load(self._place(index), self.layout.type, varying=self.varying, changes=True)
        return value.ne(0) if self.kind == BOOL else value.convert(self.kind)

    def write(self, index: Any, value: Node) -> None:
        graph, value = self.layout.graph, value.convert(self.layout.type)
        value = graph.splat(value) if self.varying else value
        graph.store(self._place(index), value, space=SCRATCH)

    def write_out(self, array: Lazy, *row: Node) -> None:
        """Copy an array here, or into one `row`, with no loop."""
        for index in indices(array.shape):
            self.write((*row, *index), array.at(index))

    def fill(self, array: Lazy, lanes: Node | None = None, first: Node | int = 0) -> Lazy:
        """Copy an array here, in these `lanes` and from a `first` row. Gives what is then here."""

        def chosen(index: Any) -> Node:
            value = array.at(index)
            return value if lanes is None else select(lanes, value, self.read(index))

        def copy_row(row: Node, _: Sequence[Node]) -> list[Node]:
            self.write_out(Lazy(self.shape[1:], lambda rest: chosen((row, *rest))), row)
            return []

        try:
            self.layout.graph.count(first, self.layout.integer(self.shape[0]), [], copy_row)
        except ComputedIndexError:
            self.write_out(Lazy(self.shape, chosen))
        return self.array

    @property
    def array(self) -> Lazy:
        return Lazy(self.shape, Lazy.remembered(self.shape, self.read).at, is_addressed=True)

    @property
    def flat(self) -> Lazy:
        row = copy.copy(self)
        row.shape = (math.prod(self.shape),)
        return row.array


class RollingInterpreter(Interpreter):
    """An index into a wide matrix, or into anything in a rolled scan, may be a uniform node."""

    def __init__(self, layout: LaneLayout) -> None:
        super().__init__(layout.graph)
        self.layout, self._is_rolling = layout, False
        self.keeps_wide = layout.has_vectors
        """Whether a wide matrix goes in memory. One of a single point's never does."""

    def is_eager(self, shape: Shape) -> bool:
        # Half of a symmetric or triangular matrix is never asked for.
        return len(shape) < 2

    def is_wide(self, shape: Shape) -> bool:
        return self.keeps_wide and len(shape) == 2 and min(shape) >= LEAST_WIDE

    def buffer(self, aval: Any) -> ScratchArray:
        return ScratchArray(
            self.layout, aval.shape, scalars.type_of(aval.dtype), self.layout.is_varying
        )

    def stored(self, array: Lazy) -> ScratchArray:
        kind = array.at((0,) * len(array.shape)).type
        (buffer := ScratchArray(self.layout, array.shape, kind, self.layout.is_varying)).fill(array)
        return buffer

    def position(self, index: Any, dtype: Any) -> Any:
        if type(index) is Node:
            return index.convert(scalars.type_of(dtype))
        return super().position(index, dtype)

    def _indexable(self, array: Lazy) -> Lazy:
        """The array is settled, and is copied to memory if it is ever read at a computed index."""
        if self.is_wide(array.shape):
            return array if array.is_addressed else self.stored(array).array
        entries, held = array.entries(), []  # type: ignore[var-annotated]

        def at(index: Any) -> Node:
            if Node not in map(type, index):
                return entries[flat_index(index, array.shape)]
            if not (held and held[1].is_open):
                varying = any(entry.varying for entry in entries)
                with self.graph.beside(entries) as region:
                    held[:] = (
                        ScratchArray(self.layout, array.shape, entries[0].type, varying),
                        region,
                    )
                    held[0].write_out(Lazy.of(array.shape, entries))
            return held[0].read(index)

        return Lazy(array.shape, at)

    def _computed(self, shape: Shape, at: Any) -> Lazy:
        if self._is_rolling and len(shape) == 1:
            return self._indexable(Lazy(shape, at))
        return super()._computed(shape, at)

    def _broadcast_in_dim(self, eqn: Any, array: Lazy) -> list[Lazy]:
        shape = eqn.outvars[0].aval.shape
        if not self._is_rolling and len(shape) == 2 and self.is_wide(array.shape * 2):
            array = self._indexable(array)
        return [Lazy(shape, moves.REARRANGEMENTS["broadcast_in_dim"](None, array, **eqn.params))]

    def reduced(self, eqn: Any, at: Any) -> Lazy:
        aval = eqn.outvars[0].aval
        if aval.shape and (self._is_rolling or self.is_wide(eqn.invars[0].aval.shape)):
            found = self.buffer(aval).fill(Lazy(aval.shape, at))
            return found if self._is_rolling else found.settled()
        return super().reduced(eqn, at)

    def _dynamic_slice(self, eqn: Any, array: Lazy, *starts: Lazy) -> list[Lazy]:
        """The solver indexes only by a scan's counter, which is uniform and in range."""
        nodes = [start.at(()).convert(I64) for start in starts]
        firsts = [node.attr if node.is_constant() else node for node in nodes]

        def at(index: Any) -> Node:
            return array.at(tuple([first + i for first, i in zip(firsts, index, strict=True)]))

        return [Lazy(eqn.outvars[0].aval.shape, at)]

    def _scan(self, eqn: Any, *args: Lazy) -> list[Lazy]:
        """A large elimination is rolled, and so is a substitution through a wide matrix."""
        consts, carry, scanned = scan_operands(eqn, args)
        length, avals = eqn.params["length"], [var.aval for var in eqn.outvars]
        if eliminates := ELIMINATION in str(eqn.source_info.name_stack) and avals[0].ndim == 2:
            is_large = length * avals[0].size > self.layout.most_unrolled
        else:
            is_large = any(self.is_wide(array.shape) for array in scanned)
            is_large &= [len(array.shape) for array in carry] == [1]
        if not is_large:
            return super()._scan(eqn, *args)
        consts, scanned = (list(map(self._indexable, arrays)) for arrays in (consts, scanned))
        carried, *stacks = map(self.buffer, avals)
        (carried.fill if self.is_wide(carried.shape) else carried.write_out)(carry[0])

        def row_of(array: Lazy, step: Node, index: Any) -> Node:
            return array.at((step, *index))

        def one_step(step: Node, _: list[Node]) -> list[Node]:
            step = length - 1 - step if eqn.params["reverse"] else step
            rows = [self._indexable(Lazy(a.shape[1:], partial(row_of, a, step))) for a in scanned]
            after, *found = self.run(eqn.params["jaxpr"], [*consts, carried.array, *rows])
            for array, stack in zip(found, stacks, strict=True):
                stack.write_out(array, step)
            if eliminates:
                later = partial(carried.fill, after, first=step + 1)
                self.graph.when(step + 1 < carried.shape[0], later)
            else:
                carried.write_out(after.settled())
            return []

        self._is_rolling = True
        self.graph.count(0, self.layout.integer(length), [], one_step)
        self._is_rolling = False
        return [buffer.array for buffer in (carried, *stacks)]


class Slots:
    """What a loop carries, or a branch gives: wide matrices in memory, and the rest as nodes."""

    def __init__(self, interpreter: RollingInterpreter, variables: Sequence[Any]) -> None:
        avals = dict(enumerate(var.aval for var in variables))
        self._buffers = {
            i: interpreter.buffer(aval)
            for i, aval in avals.items()
            if interpreter.is_wide(aval.shape)
        }
        self._shapes = {i: aval.shape for i, aval in avals.items() if i not in self._buffers}

    def put(self, arrays: Sequence[Lazy], lanes: Node | None = None) -> list[Node]:
        """Gives the nodes. The matrices are written in these `lanes`, and must not be read here."""
        nodes = all_entries([arrays[i] for i in self._shapes])
        for i, buffer in self._buffers.items():
            buffer.fill(arrays[i], lanes)
        return nodes

    def get(self, nodes: Sequence[Node]) -> list[Lazy]:
        found = dict(zip(self._shapes, regrouped(nodes, [*self._shapes.values()]), strict=True))
        found |= {i: buffer.array for i, buffer in self._buffers.items()}
        return [found[i] for i in range(len(found))]
