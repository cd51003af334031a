"""The solver's large scans as real loops over scratch memory.

Written out, a factorisation's code grows as the cube of the parameters. Here the scan is a loop,
and so is each pass over the rows of its matrix, so that only one row is written out.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from jaxlsq.backends.fused.ir.graph import BOOL, BYTES, I64, SCRATCH, Node
from jaxlsq.backends.fused.lowering import scalars
from jaxlsq.backends.fused.lowering.interpret import Interpreter
from jaxlsq.backends.fused.lowering.lazy import Lazy, Shape, flat_index, indices
from jaxlsq.backends.fused.solver.layouts import LaneLayout
from jaxlsq.tracing.program import scan_operands


class ScratchArray:
    """An array in scratch memory, where every type is held as a float."""

    def __init__(self, layout: LaneLayout, shape: Shape, kind: str, varying: bool) -> None:
        self.layout, self.shape, self.kind, self.varying = layout, shape, kind, varying
        self.step = BYTES[layout.type] * (layout.width if varying else 1)
        self.address = layout.reserve(self.step * math.prod(shape))

    def _place(self, index: Any) -> Node:
        return self.address + flat_index(index, self.shape) * self.step

    def read(self, index: Any) -> Node:
        graph = self.layout.graph
        value = graph.load(self._place(index), self.layout.type, varying=self.varying, changes=True)
        return value.ne(0) if self.kind == BOOL else value.convert(self.kind)

    def write(self, index: Any, value: Node) -> None:
        graph, value = self.layout.graph, value.convert(self.layout.type)
        value = graph.splat(value) if self.varying else value
        graph.store(self._place(index), value, space=SCRATCH)

    @property
    def array(self) -> Lazy:
        return Lazy.remembered(self.shape, self.read)


class RollingInterpreter(Interpreter):
    """Inside a rolled scan, an index may be a uniform node."""

    def __init__(self, layout: LaneLayout) -> None:
        super().__init__(layout.graph)
        self.layout, self._is_rolling = layout, False

    def is_eager(self, shape: Shape) -> bool:
        # Half of a symmetric or triangular matrix is never asked for.
        return len(shape) < 2

    def _buffer(self, aval: Any) -> ScratchArray:
        return ScratchArray(
            self.layout, aval.shape, scalars.type_of(aval.dtype), self.layout.is_varying
        )

    def _indexable(self, array: Lazy) -> Lazy:
        """The array is settled, and is copied to memory if it is ever read at a computed index."""
        entries, copies = array.entries(), []  # type: ignore[var-annotated]

        def at(index: Any) -> Node:
            if not isinstance(flat := flat_index(index, array.shape), Node):
                return entries[flat]
            if not copies:
                varying = any(entry.varying for entry in entries)
                copies.append(ScratchArray(self.layout, array.shape, entries[0].type, varying))
                with self.graph.beside(entries):
                    for place, entry in zip(indices(array.shape), entries, strict=True):
                        copies[0].write(place, entry)
            return copies[0].read(index)

        return Lazy(array.shape, at)

    def _computed(self, shape: Shape, at: Any) -> Lazy:
        if self._is_rolling and len(shape) == 1:
            return self._indexable(Lazy(shape, at))
        return super()._computed(shape, at)

    def _by_rows(self, array: Lazy, buffer: ScratchArray) -> Lazy:
        def write_row(row: Node, _: Sequence[Node]) -> list[Node]:
            for rest in indices(array.shape[1:]):
                buffer.write((row, *rest), array.at((row, *rest)))
            return []

        self.graph.count(0, self.layout.integer(array.shape[0]), [], write_row)
        return buffer.array

    def reduced(self, eqn: Any, at: Any) -> Lazy:
        aval = eqn.outvars[0].aval
        if self._is_rolling and aval.shape:
            return self._by_rows(Lazy(aval.shape, at), self._buffer(aval))
        return super().reduced(eqn, at)

    def _dynamic_slice(self, eqn: Any, array: Lazy, *starts: Lazy) -> list[Lazy]:
        """The solver indexes only by a scan's counter, which is uniform and in range."""
        nodes = [start.at(()).convert(I64) for start in starts]
        firsts = [node.attr if node.is_constant() else node for node in nodes]

        def at(index: Any) -> Node:
            return array.at(tuple([first + i for first, i in zip(firsts, index, strict=True)]))

        return [Lazy(eqn.outvars[0].aval.shape, at)]

    def _scan(self, eqn: Any, *args: Lazy) -> list[Lazy]:
        consts, carry, scanned = scan_operands(eqn, args)
        length, avals = eqn.params["length"], [var.aval for var in eqn.outvars]
        is_one_matrix = len(carry) == 1 and len(carry[0].shape) == 2 and not eqn.params["reverse"]
        if not is_one_matrix or length * avals[0].size <= self.layout.most_unrolled:
            return super()._scan(eqn, *args)
        consts, scanned = (list(map(self._indexable, arrays)) for arrays in (consts, scanned))
        matrix, spare, *stacks = map(self._buffer, [avals[0], *avals])
        for index in indices(matrix.shape):
            matrix.write(index, carry[0].at(index))

        def row_of(array: Lazy, step: Node, index: Any) -> Node:
            return array.at((step, *index))

        def one_step(step: Node, addresses: list[Node]) -> list[Node]:
            """Each step reads one of the two buffers and writes the other."""
            matrix.address, spare.address = addresses
            rows = [self._indexable(Lazy(a.shape[1:], partial(row_of, a, step))) for a in scanned]
            after, *found = self.run(eqn.params["jaxpr"], [*consts, matrix.array, *rows])
            self._by_rows(after, spare)
            for array, stack in zip(found, stacks, strict=True):
                for index in indices(array.shape):
                    stack.write((step, *index), array.at(index))
            return addresses[::-1]

        self._is_rolling, addresses = True, [matrix.address, spare.address]
        self.graph.count(0, self.layout.integer(length), addresses, one_step)
        self._is_rolling, matrix.address = False, addresses[length % 2]
        return [buffer.array for buffer in (matrix, *stacks)]
