"""The memory and the loops of a model that mixes its points, on a GPU.

A warp shares one fit if its points can be computed side by side, as in a convolution. The arrays of
that fit then stay in the cache. A recurrence has a fit in each thread.
"""

from collections.abc import Callable, Sequence
from typing import Any

from jaxlsq.backends.fused.cuda.launching import WARP
from jaxlsq.backends.fused.ir.graph import BYTES, I64, Graph, Node
from jaxlsq.backends.fused.lowering.lazy import Lazy
from jaxlsq.backends.fused.math.elementary import at_most
from jaxlsq.backends.fused.model.stored import Buffer, Memory


def _lane(graph: Graph) -> Node:
    return graph.pure("register", I64, (), "laneid", False)


class MemoryOfThread(Memory):
    """The threads of a warp have their entries in turn, so that they read them together."""

    spacing = WARP

    def buffer(self, count: int, kinds: Sequence[str], varying: bool) -> Buffer:
        found = super().buffer(count, kinds, varying)
        return found.at(found.address + _lane(self.graph) * BYTES[found.held])


class MemoryOfWarp(Memory):
    """The threads share the entries of an array, or all write the same. Then they wait for all."""

    sums, tap_stride = 4, WARP

    def each(self, array: Lazy, write: Callable[[Any, Any], None]) -> None:
        self.graph.statement("sync", I64)
        super().each(array, write)
        self.graph.statement("sync", I64)

    def in_any_order(self, count: int, visit: Callable[[Node], object]) -> None:
        graph = self.graph

        def turn(first: Node, _: list[Node]) -> list[Node]:
            visit(at_most(first + _lane(graph), count - 1))
            return []

        graph.statement("sync", I64)
        graph.count(0, graph.constant(count, I64), [], turn, WARP)
        graph.statement("sync", I64)
