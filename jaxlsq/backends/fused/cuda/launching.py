"""How a launch shares its fits between warps, and what it tells the kernel."""

from typing import Any, NamedTuple

import numpy as np

from jaxlsq.backends.fused.ir.graph import BYTES, CACHE_LINE, I8, I32, I64, Graph, Node
from jaxlsq.backends.fused.math.elementary import at_most
from jaxlsq.backends.fused.solver.operands import Arguments, KernelSignature, Operand

WARP, BLOCK = 32, 64
"""Threads. A small block has more shared memory for each, and waits for fewer slow fits."""
RESIDENT_WARPS = 1536
"""About as many as an H100 runs at once: 8 to 12 on each of its 132 multiprocessors."""
MOST_GROUPS = 16
"""For one warp. A longer queue would save few further steps."""
MOST_MEMORY = 2**29
"""The bytes that all the warps of a launch have as their `WarpMemory`."""
BLOCK_TURNS = 256
"""A warp adds up so many points in each thread before it adds those sums to its total."""


def layers(groups: int, most_warps: int) -> list[int]:
    """How many warps take a first group of fits, how many of those a second, and so on.

    A group is what a warp holds at once. The warps that start first get the most, and those that
    start last get one, so that the card stays full to the end: guided self-scheduling.
    """
    sizes = np.arange(1, MOST_GROUPS + 1)
    taken = np.clip(groups - (sizes - 1) * RESIDENT_WARPS, 0, RESIDENT_WARPS)
    taken[-1] += groups - taken.sum()
    warps = np.cumsum(-(-taken // sizes)[::-1])[::-1]
    if warps[0] > most_warps:
        return [most_warps] * -(-groups // most_warps)
    return warps[warps > 0].tolist()


class WarpMemory(NamedTuple):
    """The bytes that a warp needs for a whole curve, and for values that it keeps, in order."""

    calls: int = 0
    curves: int = 0
    work: int = 0

    def for_points(self, points: int) -> "WarpMemory":
        return self._replace(curves=-(-self.curves * points // CACHE_LINE) * CACHE_LINE)

    @property
    def most_warps(self) -> int:
        return MOST_MEMORY // max(sum(self), 1)


class Launch(Arguments):
    """The arguments are pointers: to a table, to flags, to each operand, and to the warps' memory.

    Neighbouring threads are to touch neighbouring memory. So with a fit in each thread an operand
    has the fits last, and with a fit in each warp it has them first.
    """

    HEADER = ("count", "points", *WarpMemory._fields, "sizes")
    """The table has these; the first group of each of the `layers`; and a whole curve's sizes."""

    @staticmethod
    def table(count: int, points: int, memory: WarpMemory, layers: list[int], sizes: Any) -> Any:
        """There are empty layers, for the threads that look beyond the end of their queue."""
        firsts = np.cumsum([0, *layers, 0, 0, 0])
        header = count, points, *memory, len(Launch.HEADER) + len(firsts)
        return np.array([*header, *firsts, *sizes], np.int32)

    def __init__(
        self, graph: Graph, signature: KernelSignature, threads: int, transposed: frozenset[Operand]
    ) -> None:
        self.graph, self._transposed, self.group = graph, transposed, WARP // threads
        self._table, self._flags, *pointers, memory = (
            graph.pure("argument", I64, (), i, varying=False)
            for i in range(3 + len(signature.operands))
        )
        self._pointers = dict(zip(signature.operands, pointers, strict=True))
        words = map(self._word, range(len(self.HEADER)))
        self.count, self.points, calls, curves, work, sizes = words
        self.sizes = self._table + 4 * sizes
        block, self.thread, self.lane = map(self._register, ("ctaid.x", "tid.x", "laneid"))
        self.warp = block * BLOCK + self.thread >> WARP.bit_length() - 1
        self.calls = memory + self.warp * (calls + curves + work)
        self.curves = self.calls + calls + self.lane * (BYTES[signature.type] * (threads == 1))
        self.work = self.calls + calls + curves
        self.depth = graph.constant(BLOCK_TURNS, I64)
        self.reserved = graph.pure("local", I64, (), varying=False)
        self.function = graph.constant(0, I64)

    def _register(self, name: str) -> Node:
        return self.graph.pure("register", I64, (), name, False)

    def _word(self, position: Any) -> Node:
        return self.graph.load(self._table + 4 * position, I32, varying=False).convert(I64)

    def read_count(self) -> None:
        """Anew from here on, so that no address that depends on it is kept in a register."""
        self.count = self.graph.statement("load", I32, self._table).convert(I64)

    def read_again(self) -> None:
        """At the top of a loop over fits: the like for the count, and for all that they share."""
        self.read_count()
        for operand, pointer in self._pointers.items():
            if not operand.per_fit:
                self._pointers[operand] = self.graph.statement("splat", I64, pointer)

    def address(self, operand: Operand, fit: Any, position: Any) -> Node:
        if operand in self._transposed:
            position = position * self.count + fit
        elif operand.per_fit:
            position = fit * (self.points if operand.size is None else operand.size) + position
        return self._pointers[operand] + position * BYTES[operand.type]

    def queued(self, place: Node) -> tuple[Node, Node, Node]:
        """The fit at this place in the warp's queue; whether there is one; and if it is chosen."""
        layer = (place >> self.group.bit_length() - 1) + len(self.HEADER)
        group = self._word(layer) + self.warp
        fit = group * self.group + (place & self.group - 1)
        exists = (group < self._word(layer + 1)) & (fit < self.count)
        fit = at_most(fit, self.count - 1)
        return fit, exists, exists & self.graph.load(self._flags + fit, I8, varying=False).ne(0)
