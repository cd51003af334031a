"""How fits and points are dealt out over vector lanes, and the loops that this takes.

`FitPerLane` gives each lane a fit, and a new one when that has ended. `PointsAcrossLanes` has one
fit at a time, whose points the lanes share.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxlsq.backends.fused.elementary import at_most
from jaxlsq.backends.fused.graph import BOOL, BYTES, I64, Graph, Node, select
from jaxlsq.backends.fused.operands import Arguments, Operand, Signature
from jaxlsq.backends.fused.points import PointModel

MOST_COPIES = 32
"""A copy of more numbers than this is a loop."""
MOST_TOGETHER = 4
"""The most points that one pass of a loop takes. Their chains of operations overlap."""
TOGETHER_NODES = 900
"""They are as many as keep the loop's body under this size."""
CACHE_LINE = 64

Carried = Callable[[Sequence[Node]], list[Node]]
Add = Callable[["Point", list[Node]], list[Node]]
Sweep = Callable[[Node, Node, list[Node]], list[Node]]
"""Takes in the points of the turns from a first up to an end."""


class Point(NamedTuple):
    turn: Node
    """Which turn of the loop over the points this is."""
    index: Node
    """That of the point; if there is one in each lane, that of the first."""
    is_new: Node
    """False in a lane whose point an earlier turn has counted."""


class Layout:
    """What the solver's interpreter needs of a layout. `build` writes the whole kernel."""

    is_varying: bool
    """Whether the solver's own values are."""
    most_unrolled: int
    """A scan is written out up to so many steps times entries, and is a loop beyond."""

    def __init__(
        self,
        graph: Graph,
        model: PointModel,
        signature: Signature,
        arguments: Arguments,
        width: int,
    ) -> None:
        self.graph, self.model, self.signature, self.width = graph, model, signature, width
        self.arguments, self.type = arguments, signature.type
        self.mask = graph.constant(True, BOOL)
        """The lanes whose results matter."""
        self.keeps, self.reserved = False, 0
        """Whether the kernel needs scratch memory for `keep`; and how many bytes for `reserve`."""

    def whole(self, value: int) -> Node:
        return self.graph.constant(value, I64)

    def build(self, program: Callable[[], list[list[Node]]]) -> None:
        """Run `program`, which gives the entries of each output, for every fit."""
        raise NotImplementedError

    def entry(self, operand: Operand, position: int) -> Node:
        """One of a fit's few numbers."""
        raise NotImplementedError

    def column(self, operand: Operand, point: Point) -> Node:
        raise NotImplementedError

    def point(self, turn: Node, *, may_be_beyond: bool = False) -> Point:
        """A turn that is beyond the last has only points that do not count."""
        raise NotImplementedError

    def counts(self, point: Point) -> Node:
        """False in a lane whose point is only there to fill up the turn."""
        return point.is_new

    def reduce(self, initial: list[Node], sweep: Sweep, merge: Callable) -> list[Node]:
        """`sweep` all the points into `initial`, with `merge` to join two partial results."""
        raise NotImplementedError

    def sweep(self, add: Add) -> Sweep:
        """A loop that does `add` for each point. Its first turn is a multiple of `MOST_TOGETHER`."""
        graph = self.graph

        def loop_over(first: Node, end: Node, initial: list[Node]) -> list[Node]:
            with graph.loop() as loop:
                turn, carried = loop.carry(first), list(map(loop.carry, initial))
                before, found = graph.size, add(self.point(turn), carried)
                most = TOGETHER_NODES // (graph.size - before) if self.width > 1 else 1
                together = MOST_TOGETHER if most >= MOST_TOGETHER else 2 if most >= 2 else 1
                for i in range(1, together):
                    found = add(self.point(turn + i, may_be_beyond=True), found)
                loop.update([turn, *carried], [turn + together, *found])
                loop.again, loop.interleaves = turn + together < end, self.width > 1
            return [loop.results[each] for each in carried]

        return loop_over

    def reserve(self, size: int) -> Node:
        """The address of so many bytes of scratch memory."""
        first, self.reserved = self.reserved, self.reserved + -(-size // CACHE_LINE) * CACHE_LINE
        return self.arguments.reserved + first

    def iterate(
        self, initial: Sequence[Node], holds: Callable, advance: Carried, *, nested: bool = False
    ) -> list[Node]:
        """A while loop. One that is `nested` is never the solver's main loop."""
        raise NotImplementedError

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

    def observed(self, point: Point) -> tuple[list[Node], list[Node]]:
        """y and the weight of each of the point's rows."""
        y, weight = ([self.column(o, point) for o in rows] for rows in self.signature.observed)
        return [select(point.is_new, each, math.nan) for each in y], weight or y

    def _if(self, condition: Node, statements: Callable[[], object]) -> None:
        self.graph.branch(condition, lambda: [statements()][:0], list)  # type: ignore[arg-type, return-value]


class PointsAcrossLanes(Layout):
    """The solver's own arithmetic is scalar. There must be at least `width` points.

    Unless there is one lane, the points go in blocks, so that rounding errors grow only slowly.
    """

    is_varying, most_unrolled = False, 400

    def build(self, program: Callable[[], list[list[Node]]]) -> None:
        def one_fit(fit: Node, _: list[Node]) -> list[Node]:
            self.fit = fit
            for operand, entries in zip(self.signature.outputs, program(), strict=True):
                for position, entry in enumerate(entries):
                    address = self.arguments.address(operand, fit, position)
                    self.graph.store(address, entry.convert(operand.type))
            return []

        self.arguments.for_each_fit(one_fit)

    def entry(self, operand: Operand, position: int) -> Node:
        address = self.arguments.address(operand, self.fit, position)
        return self.graph.load(address, self.type, varying=False)

    def column(self, operand: Operand, point: Point) -> Node:
        address = self.arguments.address(operand, self.fit, point.index)
        return self.graph.load(address, self.type, varying=True)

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
            found = sweep(self.whole(0), self.turns, initial)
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


class FitPerLane(Layout):
    """Each fit's data are copied into its lane of scratch memory, and its results out of it.

    The solver's main loop is left when the lanes whose fits have ended have idled for long enough
    to pay for refilling them. What comes before and after that loop is then run for all lanes. For
    those that go on it has no effect, so a fit's course does not depend on its neighbours.
    """

    is_varying, most_unrolled = True, 3500

    def _slot(self, operand: Operand | None, position: Node | int = 0) -> Node:
        """The address of a vector in scratch memory. None stands for the numbers of the fits."""
        if operand is None:
            return self.arguments.lanes
        few, along = self.signature.scratch_before(operand)
        first = self.arguments.lanes + 8 * self.width * (1 + few)
        first += (self.arguments.points + MOST_TOGETHER) * (along * self.width * BYTES[self.type])
        return first + position * (self.width * BYTES[operand.type])

    def _read(self, operand: Operand, position: Node | int) -> Node:
        if operand.per_fit:
            return self.graph.load(
                self._slot(operand, position), self.type, varying=True, changes=True
            )
        address = self.arguments.address(operand, None, position)
        return self.graph.splat(self.graph.load(address, self.type, varying=False))

    def entry(self, operand: Operand, position: int) -> Node:
        return self._entries[operand][position]

    def column(self, operand: Operand, point: Point) -> Node:
        is_y = operand in self.signature.observed[0]
        return self._read(operand, point.turn if is_y else point.index)

    def _each_lane(self, bits: Node, visit: Callable[[Node, Node], None], most: Node) -> list[Node]:
        """`visit(lane, count)` for the first `most` of the lanes in `bits`; what is left of both."""
        graph = self.graph

        def visited() -> list[Node]:
            with graph.loop() as loop:
                left, count = loop.carry(bits), loop.carry(self.whole(0))
                visit(graph.pure("cttz", I64, (left,)), count)
                loop.update([left, count], [left & (left - 1), count + 1])
                loop.again = (left & (left - 1)).ne(0) & (count + 1 < most)
            return [loop.results[left], loop.results[count]]

        return graph.branch(bits.ne(0) & (most > 0), visited, lambda: [bits, self.whole(0)])

    def _copy(self, operand: Operand, fit: Node, lane: Node, *, out: bool) -> None:
        def copy(position: Node | int, _: object = None) -> list[Node]:
            theirs = self.arguments.address(operand, fit, position)
            ours = self._slot(operand, position) + lane * BYTES[operand.type]
            source, target = (ours, theirs) if out else (theirs, ours)
            self.graph.store(
                target, self.graph.load(source, operand.type, varying=False, changes=True)
            )
            return []

        if operand.size is not None and operand.size <= MOST_COPIES:
            for position in range(operand.size):
                copy(position)
        else:
            size = self.arguments.points if operand.size is None else self.whole(operand.size)
            self.graph.count(0, size, [], copy)

    def _bits(self, mask: Node) -> Node:
        return self.graph.pure("bits", I64, (self.graph.splat(mask),), varying=False)

    def build(self, program: Callable[[], list[list[Node]]]) -> None:
        graph, signature, count = self.graph, self.signature, self.arguments.count

        def fill(lane: Node, taken: Node) -> None:
            graph.store(self._slot(None) + lane * 8, begun + taken)
            for operand in signature.inputs:
                if operand.per_fit:
                    self._copy(operand, begun + taken, lane, out=False)

        def empty(operands: Sequence[Operand], lanes: Node) -> None:
            def visit(lane: Node, _: Node) -> None:
                fit = graph.load(self._slot(None) + lane * 8, I64, varying=False, changes=True)
                for operand in operands:
                    self._copy(operand, fit, lane, out=True)

            self._each_lane(self._bits(lanes), visit, self.whole(self.width))

        with graph.loop() as rounds:
            begun = rounds.carry(self.whole(0))
            running = rounds.carry(graph.constant(False, BOOL, varying=True))
            vacant = self._bits(~running)
            unfilled, taken = self._each_lane(vacant, fill, count - begun)
            self._rounds, self._waiting = rounds, begun + taken < count
            self._fresh = graph.pure("mask", BOOL, (vacant ^ unfilled,), varying=True)
            self.mask = busy = running | self._fresh
            self._entries = {
                operand: [self._read(operand, i) for i in range(operand.size)]
                for operand in signature.inputs
                if operand.size is not None
            }
            self._running: Node | None = None
            outputs = dict(zip(signature.outputs, program(), strict=True))
            assert self._running is not None
            ended = busy & ~self._running

            def deliver(operands: Sequence[Operand], lanes: Node) -> None:
                for operand in operands:
                    for position, entry in enumerate(outputs[operand]):
                        entry = graph.splat(entry.convert(operand.type))
                        graph.store(self._slot(operand, position), entry)
                empty(operands, lanes)

            deliver(signature.solution, ended)
            if signature.state is not None:
                handed_over = ended & (outputs[signature.status][0] < 0)
                self._if(graph.any(handed_over), lambda: deliver([signature.state], handed_over))  # type: ignore[list-item]
            rounds.update([begun, running], [begun + taken, self._running])
            rounds.again = self._waiting | graph.any(self._running)

    def point(self, turn: Node, *, may_be_beyond: bool = False) -> Point:
        """Beyond the end it has the last point's x. Its y is NaN, as scratch memory begins."""
        index = at_most(turn, self.arguments.points - 1) if may_be_beyond else turn
        return Point(turn, index, self.graph.constant(True, BOOL))

    def counts(self, point: Point) -> Node:
        return point.is_new if point.turn is point.index else point.turn.eq(point.index)

    def reduce(self, initial: list[Node], sweep: Sweep, merge: Callable) -> list[Node]:
        return sweep(self.whole(0), self.arguments.points, initial)

    def iterate(
        self, initial: Sequence[Node], holds: Callable, advance: Carried, *, nested: bool = False
    ) -> list[Node]:
        graph, outer = self.graph, self.mask
        is_main = not nested and self._running is None
        if is_main:
            self._running = outer
            paused = [self._rounds.carry(graph.splat(node.like(0))) for node in initial]
            initial = [select(self._fresh, *pair) for pair in zip(initial, paused, strict=True)]
        first = graph.splat(outer & holds(initial))
        starts = list(map(graph.splat, initial))
        with graph.loop() as loop:
            carried, idled = list(map(loop.carry, starts)), loop.carry(self.whole(0))
            self.mask = active = loop.carry(first)
            after = [select(active, *pair) for pair in zip(advance(carried), carried, strict=True)]
            going = active & holds(after)
            idle = idled + self._bits(~going).then("ctpop")
            loop.update([*carried, active, idled], [*after, going, idle])
            loop.again = graph.any(going)
            if is_main:
                loop.again &= ~self._waiting | (idle <= self.arguments.depth)
        found, self.mask = [loop.results[each] for each in carried], outer
        if is_main:
            self._rounds.update(paused, found)
            self._running = loop.results[active]
            self.mask = outer & ~self._running
        return found
