"""A fit in each warp of a GPU, or one in each thread and a new one there when that has ended."""

from collections.abc import Callable, Iterator, Sequence

from jaxlsq.backends.fused.cuda.launching import BLOCK, WARP, Launch
from jaxlsq.backends.fused.cuda.parking import Slot, SolverLoop, park
from jaxlsq.backends.fused.ir.graph import (
    BOOL,
    BYTES,
    CACHE_LINE,
    I32,
    I64,
    SCRATCH,
    SHARED,
    Node,
    select,
)
from jaxlsq.backends.fused.ir.llvm import live_nodes
from jaxlsq.backends.fused.lowering.lazy import Lazy
from jaxlsq.backends.fused.solver.layouts import Carried, Point, PointsAcrossLanes

MOST_SHARED = 48 * 2**10
"""The bytes of shared memory that every card gives a block."""
SUM_BYTES = 560
"""Of a thread's 1,020 bytes of registers, so many hold sums while it goes through the points."""
MOST_IDLE, MOST_IDLE_FOR_SANDWICH = 8, 24
"""A warp is refilled when so many of its threads are idle. That costs half a turn of the solver, or
several if the errors take passes of their own over the points."""
WHOLE_WARP = 2**WARP - 1

Program = Callable[[], list[Lazy]]


def _loop_in(statement: Node) -> Node:
    return statement if statement.op == "loop" else statement.attr[0][0].statements[-1]


class FitPerWarp(PointsAcrossLanes):
    """A lane is a thread. All the threads that share a fit go the same way, everywhere."""

    arguments: Launch
    most_unrolled = 3500
    _kept: Node | None = None
    shared = calls = 0
    """The bytes of shared memory for a block, and those that `reserve_call` has given a warp."""

    @property
    def has_vectors(self) -> bool:
        return False

    @property
    def most_sums(self) -> float:
        return SUM_BYTES // BYTES[self.type]

    @property
    def steps(self) -> int | None:
        """The number of the innermost of the solver's loops."""
        return _loop_in(self._loops[0].statement).number if self._loops else None

    def reserve_call(self, size: int) -> Node:
        size = -(-size // CACHE_LINE) * CACHE_LINE
        first, self.calls = self.calls, self.calls + WARP * size
        return self.arguments.calls + self.arguments.lane * size + first

    def _kept_at(self, point: Point, row: int) -> Node:
        """A warp's last turn reaches past the end, so each row has twice the room."""
        if self._kept is None:
            self._kept = self.reserve_curves(
                self.model.rows * BYTES[self.type] * max(self.spacing, 2)
            )
        return self._kept + (point.turn * self.model.rows + row) * (WARP * BYTES[self.type])

    def kept(self, point: Point) -> list[Node]:
        places = (self._kept_at(point, row) for row in range(self.model.rows))
        return [self.graph.statement("load", self.type, at, varying=True) for at in places]

    def build(self, program: Program) -> None:
        self._loops: list[SolverLoop] = []
        """Inner ones first."""
        self._each_fit(program)
        live, slots = live_nodes(self.graph), self._slots()
        for loop in self._loops:
            if loop is self._loops[0] or loop.paused:
                park(loop, live, slots)

    def _slots(self) -> Iterator[Slot]:
        """In shared memory for as long as that lasts, and then in the thread's own."""
        size, fits = BYTES[self.type], BLOCK // self.width
        fit = self.arguments.thread >> self.width.bit_length() - 1
        first = self.graph.pure("shared", I64, (), varying=False) + fit * size
        for offset in range(0, MOST_SHARED, fits * size):
            self.shared = offset + fits * size
            yield first + offset, SHARED
        while True:
            line = self.reserve(CACHE_LINE)
            yield from ((line + offset, SCRATCH) for offset in range(0, CACHE_LINE, size))

    def _each_fit(self, program: Program) -> None:
        graph, launch = self.graph, self.arguments
        with graph.loop() as loop:
            launch.read_again()
            self.fit, _, is_chosen = launch.queued(place := loop.carry(self.integer(0)))
            graph.when(is_chosen, lambda: self.deliver(program()))
            loop.update([place], [place + 1])
            loop.again = launch.queued(place + 1)[1]

    def iterate(
        self, initial: Sequence[Node], holds: Callable, advance: Carried, *, nested: bool = False
    ) -> list[Node]:
        found = super().iterate(initial, holds, advance)
        if not nested:
            self._mark(found)
        return found

    def _mark(self, found: Sequence[Node], paused: Sequence[Node] = ()) -> None:
        """The statement that was written last is one of the solver's loops, or skips one."""
        statement = self.graph.region.statements[-1]
        self._loops.append(SolverLoop(_loop_in(statement).attr, statement, found, paused))


class FitPerThread(FitPerWarp):
    """The threads of a warp take their fits from its queue, as the lanes of `FitPerLane` do.

    A thread leaves the solver's outermost loop when its fit has ended. The others pause once
    enough have left, if more fits are waiting. What comes before and after that loop is then run
    by all. For those that go on it has no effect, so a fit's course is its own.
    """

    spacing, most_idle = WARP, MOST_IDLE

    def _ballot(self, flag: Node, members: Node | int = WHOLE_WARP) -> Node:
        """A bit for each of the `members` in which the flag is set. They wait for each other."""
        return self.graph.statement("ballot", I32, self.graph.constant(0, I32) + members, flag)

    def _refilled(self, held: Sequence[Node]) -> list[Node]:
        """The head of the queue, the thread's fit and whether it has one, after refilling."""
        graph, launch = self.graph, self.arguments
        with graph.loop() as loop:
            head, fit, busy = carried = list(map(loop.carry, held))
            vacant = select(
                launch.queued(head)[1], self._ballot(~busy).convert(I64) & WHOLE_WARP, 0
            )
            ahead = (vacant & (self.integer(1) << launch.lane) - 1).then("ctpop")
            new, _, is_chosen = launch.queued(head + ahead)
            head, fit, busy = head + vacant.then("ctpop"), select(busy, fit, new), busy | is_chosen
            loop.update(carried, [head, fit, busy])
            loop.again = self._ballot(~busy).ne(0) & launch.queued(head)[1]
        return [loop.results[each] for each in carried]

    def _each_fit(self, program: Program) -> None:
        graph, launch, no = self.graph, self.arguments, self.graph.constant(False, BOOL)
        with graph.loop() as rounds:
            launch.read_again()
            held = list(map(rounds.carry, (self.integer(0), self.integer(0), no)))
            head, self.fit, self.mask = self._refilled(held)
            graph.statement("return", I64, self._ballot(busy := self.mask).eq(0))
            self._rounds, self._was_running, self._running = rounds, held[-1], no
            self._waiting, self._may_pause = launch.queued(head)[1], True
            head, self._fit_later = self.set_aside([head, self.fit])
            self.deliver(program(), busy & ~self._running)
            rounds.update(held, [head, self.fit, self._running])
            rounds.again = graph.constant(True, BOOL)

    def iterate(
        self, initial: Sequence[Node], holds: Callable, advance: Carried, *, nested: bool = False
    ) -> list[Node]:
        graph, outer = self.graph, self.mask
        is_main, self.mask = self._may_pause and not nested, graph.constant(True, BOOL)
        if not is_main:
            found = super().iterate(initial, lambda now: outer & holds(now), advance, nested=nested)
            self.mask = outer
            return found
        self._may_pause, paused = False, [self._rounds.carry(node.like(0)) for node in initial]
        initial = [select(self._was_running, *pair) for pair in zip(paused, initial, strict=True)]
        first = self._ballot(enters := outer & holds(initial))

        def repeated() -> list[Node]:
            with graph.loop() as loop:
                carried, members = list(map(loop.carry, initial)), loop.carry(first)
                left = self._ballot(going := holds(after := advance(carried)), members)
                loop.update([*carried, members], [*after, left])
                loop.again = going & (~self._waiting | (left.then("ctpop") > WARP - self.most_idle))
            return [loop.results[each] for each in carried]

        self._mark(found := graph.branch(enters, repeated, lambda: initial), paused)
        # Those that left first wait here, so that the warp concludes its fits together.
        graph.statement("sync", I64)
        self.fit = self._fit_later
        self.arguments.read_count()
        self._rounds.update(paused, found)
        self._running = enters & holds(found)
        self.mask = outer & ~self._running
        return found
