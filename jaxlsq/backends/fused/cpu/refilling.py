"""A fit in each vector lane of a processor, and a new one there when that has ended."""

from collections.abc import Callable, Sequence
from functools import partial

from jaxlsq.backends.fused.ir.graph import BOOL, BYTES, I64, Node, select
from jaxlsq.backends.fused.lowering.lazy import Lazy
from jaxlsq.backends.fused.math.elementary import at_most
from jaxlsq.backends.fused.solver.layouts import (
    MOST_TOGETHER,
    Carried,
    LaneLayout,
    Point,
    Sweep,
)
from jaxlsq.backends.fused.solver.operands import Operand

MOST_COPIES = 32
"""A copy of more numbers than this is a loop."""


def _if_active(active: Node, new: Node, old: Node) -> Node:
    """A value that is a choice already makes this one too. In idle lanes nothing else uses it."""
    if not (new.op == "select" and new.args[2] is old and new.region is active.region):
        return select(active, new, old)
    new.args = (new.args[0] & active, *new.args[1:])
    return new


class FitPerLane(LaneLayout):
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

    def row(self, operand: Operand) -> Node:
        return self._slot(operand) if operand.per_fit else self.arguments.address(operand, None, 0)

    def column(self, operand: Operand, point: Point) -> Node:
        if point.position.varying and operand.per_fit:
            return self.vector_at(self._slot(operand, point.position))
        if point.position.varying:
            address = self.arguments.address(operand, None, point.position)
            return self.graph.pure("gather", self.type, (address,))
        is_y = operand in self.signature.observed[0]
        return self._read(operand, point.turn if is_y else point.position)

    def _each_lane(self, bits: Node, visit: Callable[[Node, Node], None], most: Node) -> list[Node]:
        """`visit(lane, count)` for the first `most` lanes in `bits`. Gives the rest and count."""
        graph = self.graph

        def visited() -> list[Node]:
            with graph.loop() as loop:
                left, count = loop.carry(bits), loop.carry(self.integer(0))
                visit(graph.pure("cttz", I64, (left,)), count)
                loop.update([left, count], [left & (left - 1), count + 1])
                loop.again = (left & (left - 1)).ne(0) & (count + 1 < most)
            return [loop.results[left], loop.results[count]]

        return graph.branch(bits.ne(0) & (most > 0), visited, lambda: [bits, self.integer(0)])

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
            size = self.arguments.points if operand.size is None else self.integer(operand.size)
            self.graph.count(0, size, [], copy)

    def _bits(self, mask: Node) -> Node:
        return self.graph.pure("bits", I64, (self.graph.splat(mask),), varying=False)

    def build(self, program: Callable[[], list[Lazy]]) -> None:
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

            self._each_lane(self._bits(lanes), visit, self.integer(self.width))

        with graph.loop() as rounds:
            begun = rounds.carry(self.integer(0))
            running = rounds.carry(graph.constant(False, BOOL, varying=True))
            vacant = self._bits(~running)
            unfilled, taken = self._each_lane(vacant, fill, count - begun)
            self._rounds, self._waiting = rounds, begun + taken < count
            self._fresh = graph.pure("mask", BOOL, (vacant ^ unfilled,), varying=True)
            self.mask = busy = running | self._fresh
            self._entries = {
                operand: [self._read(operand, i) for i in range(operand.size or 0)]
                for operand in (
                    *signature.fit,
                    *(() if self.model.mixes_points else signature.scalars),
                )
            }
            self._running: Node | None = None
            outputs = dict(zip(signature.outputs, program(), strict=True))
            if self._running is None:
                self._running = graph.constant(False, BOOL)
            ended = busy & ~self._running

            def write(operand: Operand, position: Node | int, entry: Node) -> None:
                graph.store(self._slot(operand, position), graph.splat(entry.convert(operand.type)))

            def deliver(operands: Sequence[Operand], lanes: Node) -> None:
                for operand in operands:
                    self.each_entry(outputs[operand], partial(write, operand))
                empty(operands, lanes)

            deliver(signature.solution, ended)
            if (state := signature.state) is not None:
                handed_over = ended & (outputs[signature.status].at((0,)) < 0)
                graph.when(graph.any(handed_over), lambda: deliver([state], handed_over))
            rounds.update([begun, running], [begun + taken, self._running])
            rounds.again = self._waiting | graph.any(self._running)

    def point(self, turn: Node, *, may_be_beyond: bool = False) -> Point:
        """Beyond the end it has the last point's x. Its y is NaN, as scratch memory begins."""
        index = at_most(turn, self.arguments.points - 1) if may_be_beyond else turn
        return Point(turn, index, self.graph.constant(True, BOOL))

    def counts(self, point: Point) -> Node:
        return point.is_new if point.turn is point.position else point.turn.eq(point.position)

    def reduce(self, initial: list[Node], sweep: Sweep, merge: Callable) -> list[Node]:
        return sweep(self.integer(0), self.arguments.points, initial)

    def beginning(self, *, nested: bool) -> Node | None:
        return self._fresh if not nested and self._running is None else None

    def iterate(
        self, initial: Sequence[Node], holds: Callable, advance: Carried, *, nested: bool = False
    ) -> list[Node]:
        graph, outer = self.graph, self.mask
        if is_main := self.beginning(nested=nested) is not None:
            self._running = outer
            paused = [self._rounds.carry(graph.splat(node.like(0))) for node in initial]
            initial = [select(self._fresh, *pair) for pair in zip(initial, paused, strict=True)]
        first = graph.splat(outer & holds(initial))
        starts = list(map(graph.splat, initial))
        with graph.loop() as loop:
            carried, idled = list(map(loop.carry, starts)), loop.carry(self.integer(0))
            self.mask = active = loop.carry(first)
            after = [
                _if_active(active, *pair) for pair in zip(advance(carried), carried, strict=True)
            ]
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
