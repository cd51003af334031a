"""How fits and points are dealt out over vector lanes or threads, and the loops that this takes."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from jaxlsq.backends.fused.ir.graph import (
    BOOL,
    BYTES,
    CACHE_LINE,
    I64,
    SCRATCH,
    Graph,
    Node,
    select,
)
from jaxlsq.backends.fused.lowering.lazy import Lazy
from jaxlsq.backends.fused.math.elementary import at_most
from jaxlsq.backends.fused.model.points import PointModel
from jaxlsq.backends.fused.solver.operands import Arguments, KernelSignature, Operand

MOST_TOGETHER = 4
"""The most points that one pass of a loop takes. Their chains of operations overlap."""
TOGETHER_NODES = 900
"""They are as many as keep the loop's body under this size."""
CHAINED, CHAINED_NODES = 0.25, 4000
"""If this share of a point's operations are in one chain, the body may grow to this size."""

Carried = Callable[[Sequence[Node]], list[Node]]
Add = Callable[["Point", list[Node]], list[Node]]
Sweep = Callable[[Node, Node, list[Node]], list[Node]]
"""Takes in the points of the turns from a first up to an end."""


class Point(NamedTuple):
    turn: Node
    """Which turn of the loop over the points this is."""
    position: Node
    """That of the point; if there is one in each lane, that of the first."""
    is_new: Node
    """False in a lane whose point an earlier turn has counted."""


def _worth_overlapping(results: Sequence[Node], first: int, end: int) -> int:
    """How many points like one whose nodes are numbered from `first` up to `end`."""
    if end - first <= TOGETHER_NODES // MOST_TOGETHER:
        return MOST_TOGETHER
    nodes, stack = set(), list(results)
    while stack:
        if (node := stack.pop()).number >= first and node not in nodes:
            nodes.add(node)
            stack += node.args
    chain: dict[Node, int] = {}
    for node in sorted(nodes, key=lambda node: node.number):
        chain[node] = 1 + max((chain.get(arg, 0) for arg in node.args), default=0)
    is_chained = max(chain.values(), default=0) >= CHAINED * (end - first)
    return (CHAINED_NODES if is_chained else TOGETHER_NODES) // (end - first)


class LaneLayout:
    """What the solver's interpreter needs of a layout. `build` writes the whole kernel."""

    is_varying: bool
    """Whether the solver's own values are."""
    can_keep = True
    """Whether there is scratch memory along the points."""
    is_hasty = False
    """Whether a later stage takes the fits whose slopes overflow, so that none need be tested."""
    registers = 32
    """For vectors."""
    most_unrolled: int
    """A scan is written out up to so many steps times entries, and is a loop beyond."""
    fit: Any = None
    """The number of the fit, unless each lane has its own."""
    spacing = 1
    """From one of a fit's entries in `reserve_curves` to the next, unless they are vectors."""

    def __init__(
        self,
        graph: Graph,
        model: PointModel,
        signature: KernelSignature,
        arguments: Arguments,
        width: int,
    ) -> None:
        self.graph, self.model, self.signature, self.width = graph, model, signature, width
        self.arguments, self.type = arguments, signature.type
        self.mask = graph.constant(True, BOOL)
        """The lanes whose results matter."""
        self.curves = 0
        """The bytes for each point that `reserve_curves` has given out."""
        self.keeps, self.reserved = False, 0
        """Whether the kernel needs scratch memory for `keep`; and how many bytes for `reserve`."""

    @property
    def has_vectors(self) -> bool:
        """Whether this is a processor's, with few lanes, a deep pipeline and a cache to work in."""
        return self.width > 1

    @property
    def most_sums(self) -> float:
        """More inner products than this take several passes over the points."""
        return math.inf

    def integer(self, value: int) -> Node:
        return self.graph.constant(value, I64)

    def build(self, program: Callable[[], list[Lazy]]) -> None:
        """Run `program`, which gives each output as a vector, for every fit."""
        raise NotImplementedError

    def each_entry(self, output: Lazy, visit: Callable[[Any, Node], object]) -> None:
        """`visit(position, entry)`, in a loop if they are in memory."""
        if not output.is_addressed:
            for position, entry in enumerate(output.entries()):
                visit(position, entry)
            return

        def one(position: Node, _: list[Node]) -> list[Node]:
            visit(position, output.at((position,)))
            return []

        self.graph.count(0, self.integer(output.shape[0]), [], one)

    def entry(self, operand: Operand, position: int) -> Node:
        """One of a fit's few numbers."""
        raise NotImplementedError

    def row(self, operand: Operand) -> Node:
        """The address of a fit's entries."""
        raise NotImplementedError

    def column(self, operand: Operand, point: Point) -> Node:
        raise NotImplementedError

    def point(self, turn: Node, *, may_be_beyond: bool = False) -> Point:
        """A turn that is beyond the last has only points that do not count."""
        raise NotImplementedError

    def before(self, point: Point) -> Point:
        """The one before it in its series. Its position may differ between the lanes."""
        graph, operand, position = self.graph, self.signature.links[0], point.position
        if self.width == 1 or (self.is_varying and not operand.per_fit):
            address = self.arguments.address(operand, self.fit, position)
            offset = graph.load(address, self.type, varying=False)
        else:
            offset = self.column(operand, point)
            # A lane that has had no fit holds NaN.
            offset = select(offset.eq(offset), offset, 0)
            position += 0 if self.is_varying else graph.pure("lane", I64, (), varying=True)
        position += offset.convert(I64)
        return Point(position, position, graph.constant(True, BOOL))

    def vector_at(self, address: Node) -> Node:
        """A value for each lane, from memory that is laid out as the lanes are."""
        if self.width == 1 or not address.varying:
            return self.graph.load(address, self.type, varying=True)
        if self.is_varying:
            address += self.graph.pure("lane", I64, (), varying=True) * BYTES[self.type]
        return self.graph.pure("gather", self.type, (address,))

    def counts(self, point: Point) -> Node:
        """False in a lane whose point is only there to fill up the turn."""
        return point.is_new

    def reduce(self, initial: list[Node], sweep: Sweep, merge: Callable) -> list[Node]:
        """`sweep` all the points into `initial`, with `merge` to join two partial results."""
        raise NotImplementedError

    def sweep(self, add: Add) -> Sweep:
        """A loop that does `add` for each point, from a multiple of `MOST_TOGETHER` on."""
        graph = self.graph

        def loop_over(first: Node, end: Node, initial: list[Node]) -> list[Node]:
            with graph.loop() as loop:
                turn, carried = loop.carry(first), list(map(loop.carry, initial))
                before, found = graph.size, add(self.point(turn), carried)
                most = _worth_overlapping(found, before, graph.size) if self.has_vectors else 1
                together = MOST_TOGETHER if most >= MOST_TOGETHER else 2 if most >= 2 else 1
                for i in range(1, together):
                    found = add(self.point(turn + i, may_be_beyond=True), found)
                loop.update([turn, *carried], [turn + together, *found])
                loop.again, loop.interleaves = turn + together < end, self.has_vectors
            return [loop.results[each] for each in carried]

        return loop_over

    def reserve(self, size: int) -> Node:
        """The address of so many bytes of scratch memory."""
        first, self.reserved = self.reserved, self.reserved + -(-size // CACHE_LINE) * CACHE_LINE
        return self.arguments.reserved + first

    def set_aside(self, values: Sequence[Node]) -> list[Node]:
        """Uniform values of one type, by way of scratch memory, which frees their registers."""
        graph, kind = self.graph, values[0].type
        step = BYTES[kind]
        first = self.reserve(step * len(values))
        for i, value in enumerate(values):
            graph.store(first + i * step, value, space=SCRATCH)
        first = graph.statement("splat", I64, first)
        places = (first + i * step for i in range(len(values)))
        return [graph.pure("load", kind, (place,), SCRATCH, False) for place in places]

    def reserve_call(self, size: int) -> Node:
        """The like for what the function of a whole curve is to read."""
        return self.reserve(size)

    def reserve_curves(self, size: int) -> Node:
        """The like for so many bytes for each point."""
        first, self.curves = self.curves, self.curves + size
        return self.arguments.curves + self.arguments.points * first

    def iterate(
        self, initial: Sequence[Node], holds: Callable, advance: Carried, *, nested: bool = False
    ) -> list[Node]:
        """A while loop. One that is `nested` is not marked as the solver's, and never pauses."""
        raise NotImplementedError

    def beginning(self, *, nested: bool) -> Node | None:
        """The lanes that would begin such a loop now, unless all would. The rest have paused."""
        return None

    def _kept_at(self, point: Point, row: int) -> Node:
        vector = self.width * BYTES[self.type]
        return self.arguments.kept + (point.turn * self.model.rows + row) * vector

    def keep(self, point: Point, values: Sequence[Node]) -> None:
        """Put a value for each of the point's rows in scratch memory, for later loops to read."""
        self.keeps = True
        for row, value in enumerate(values):
            self.graph.store(self._kept_at(point, row), self.graph.splat(value))

    def kept(self, point: Point) -> list[Node]:
        places = (self._kept_at(point, row) for row in range(self.model.rows))
        return [self.graph.load(at, self.type, varying=True, changes=True) for at in places]

    def observed(self, point: Point) -> list[list[Node]]:
        """y, the weight and the block of each of the point's rows."""
        y, *rest = ([self.column(o, point) for o in rows] for rows in self.signature.observed)
        return [[select(point.is_new, each, math.nan) for each in y], *(each or y for each in rest)]


class PointsAcrossLanes(LaneLayout):
    """The solver's own arithmetic is scalar. There must be at least `width` points.

    Unless there is one lane, the points go in blocks, so that rounding errors grow only slowly.
    """

    is_varying, most_unrolled = False, 400

    def build(self, program: Callable[[], list[Lazy]]) -> None:
        def one_fit(fit: Node) -> None:
            self.fit = fit
            self.deliver(program())

        self.arguments.for_each_fit(one_fit)

    def deliver(self, outputs: list[Lazy], has_ended: Node | None = None) -> None:
        """Write the fit's results. Each is tested by itself, so that few are held at once."""
        graph = self.graph

        def write(operand: Operand, position: int, entry: Node) -> None:
            address = self.arguments.address(operand, self.fit, position)
            graph.store(address, entry.convert(operand.type))

        def write_if_wanted(operand: Operand, *entry: Any) -> None:
            graph.when(wanted, partial(write, operand, *entry))

        wanted = graph.constant(True, BOOL) if has_ended is None else has_ended
        for operand, entries in zip(self.signature.outputs, outputs, strict=True):
            self.each_entry(entries, partial(write_if_wanted, operand))

    def entry(self, operand: Operand, position: int) -> Node:
        address = self.arguments.address(operand, self.fit, position)
        return self.graph.load(address, self.type, varying=False)

    def row(self, operand: Operand) -> Node:
        return self.arguments.address(operand, self.fit, 0)

    def column(self, operand: Operand, point: Point) -> Node:
        return self.vector_at(self.arguments.address(operand, self.fit, point.position))

    def point(self, turn: Node, *, may_be_beyond: bool = False) -> Point:
        """The last vector reaches back into the one before, so nothing past the end is read."""
        if self.width == 1:
            return Point(turn, turn, self.graph.constant(True, BOOL))
        index = at_most(turn * self.width, self.arguments.points - self.width)
        lane = self.graph.pure("lane", I64, (), varying=True)
        return Point(turn, index, lane >= turn * self.width - index)

    @property
    def turns(self) -> Node:
        return (self.arguments.points + (self.width - 1)) >> self.width.bit_length() - 1

    def reduce(self, initial: list[Node], sweep: Sweep, merge: Callable) -> list[Node]:
        graph, depth = self.graph, self.arguments.depth

        def paired(found: list[Node]) -> list[Node]:
            """The even lanes and the odd ones. Merging them log₂(width) times joins all lanes."""
            return [graph.pure("pair", n.type, (n,), odd) for odd in (0, 1) for n in found]

        def one_round(block: Node, found: list[Node]) -> list[Node]:
            first = block * depth
            end = at_most(first + depth, self.turns)
            both = graph.branch(
                first < end, lambda: found + sweep(first, end, initial), lambda: paired(found)
            )
            return merge(both[: len(found)], both[len(found) :])

        if self.width == 1:
            found = sweep(self.integer(0), self.turns, initial)
        else:
            rounds = (self.turns + depth - 1) / depth + (self.width.bit_length() - 1)
            found = graph.count(0, rounds, initial, one_round)
        return [graph.pure("first", node.type, (node,), varying=False) for node in found]

    def iterate(
        self, initial: Sequence[Node], holds: Callable, advance: Carried, *, nested: bool = False
    ) -> list[Node]:
        def repeated() -> list[Node]:
            with self.graph.loop() as loop:
                carried = list(map(loop.carry, initial))
                loop.update(carried, after := advance(carried))
                loop.again = holds(after)
            return [loop.results[each] for each in carried]

        return self.graph.branch(holds(initial), repeated, lambda: initial)
