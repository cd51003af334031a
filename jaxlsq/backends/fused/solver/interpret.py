"""Interprets the solver's jaxpr: its loops and branches under masks, and its sums over points."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from jaxlsq.backends.fused.ir.graph import BYTES, I64, Node, fma, select
from jaxlsq.backends.fused.lowering.lazy import Lazy, all_entries, indices, regrouped
from jaxlsq.backends.fused.math.elementary import FORMATS, at_least, at_most, inverse_scale, sqrt
from jaxlsq.backends.fused.solver.layouts import MOST_TOGETHER, Point
from jaxlsq.backends.fused.solver.replay import model_at
from jaxlsq.backends.fused.solver.rolled import RollingInterpreter, Slots
from jaxlsq.portable import SOLVER_LOOP

MOST_IN_REGISTERS = 6
"""The inner products of more columns than this would not stay in registers beside the model."""
PANEL_TURNS = 6 * MOST_TOGETHER
"""So many points' columns stay in the first level of the cache."""
TILES = {16: (3, 3), 32: (4, 4)}
"""They are then summed from memory, so many columns by so many at a time as the registers hold."""
GUESSED_PASSES = 5
"""A selection that has not ended in so many passes goes on by halving the logarithm."""


class _Bracket(NamedTuple):
    low: Node
    high: Node
    within: Node
    above: Node
    """How many sizes are at most `high`, and the least other."""
    pivot: Node
    passes: Node


class SolverInterpreter(RollingInterpreter):
    """Runs the solver for the fits that `layout` holds, in the lanes that are in `layout.mask`."""

    point: Point
    before: Point

    # Control flow. Operands are settled first, so that no later use finds them in a closed region.

    def _settled(self, arrays: Sequence[Lazy]) -> list[Lazy]:
        """A wide matrix is made again by whichever loop reads it."""
        return [array if self.is_wide(array.shape) else array.settled() for array in arrays]

    def _while(self, eqn: Any, *args: Lazy) -> list[Lazy]:
        params, layout, slots = eqn.params, self.layout, Slots(self, eqn.outvars)
        split, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        consts = self._settled(args[:end])

        def holds(carried: Sequence[Node]) -> Node:
            return self.run(params["cond_jaxpr"], [*consts[:split], *slots.get(carried)])[0].at(())

        def advance(carried: Sequence[Node]) -> list[Node]:
            found = self.run(params["body_jaxpr"], [*consts[split:], *slots.get(carried)])
            found = [self.stored(a).array if self.is_wide(a.shape) else a for a in found]
            return slots.put(found, layout.mask)

        nested = SOLVER_LOOP not in str(eqn.source_info.name_stack)
        initial = slots.put(args[end:], layout.beginning(nested=nested))
        return slots.get(layout.iterate(initial, holds, advance, nested=nested))

    def _cond(self, eqn: Any, which: Lazy, *args: Lazy) -> list[Lazy]:
        """The first branch must be cheap. The second is skipped if no lane wants it."""
        operands, (rest, work) = self._settled(args), eqn.params["branches"]
        slots = Slots(self, eqn.outvars)
        number, otherwise = which.at(()), slots.put(self.run(rest, operands))
        wanted = number.args[0] if number.op == "convert" else number.ne(0)

        def worked() -> list[Node]:
            pairs = zip(slots.put(self.run(work, operands), wanted), otherwise, strict=True)
            return [select(wanted, new, old) if wanted.varying else new for new, old in pairs]

        needed = self.graph.any(wanted & self.layout.mask)
        return slots.get(self.graph.branch(needed, worked, lambda: otherwise))

    def output(self, array: Lazy) -> Lazy:
        """As a vector, of nodes or in memory."""
        if self.is_wide(array.shape):
            return self.stored(array).flat
        return Lazy.of((math.prod(array.shape),), array.entries())

    # The primitives of `PointObjective`.

    def _model(self, eqn: Any, params: Lazy, _: Lazy) -> list[Lazy]:
        point = self.before if eqn.params["is_earlier"] else self.point
        entries = model_at(self.layout, point, params.entries(), slopes=len(eqn.outvars) > 1)
        return regrouped(entries, [var.aval.shape for var in eqn.outvars])

    def _record(self, eqn: Any, history: Lazy, step: Lazy, row: Lazy) -> list[Lazy]:
        """Only for a layout that takes one fit at a time."""
        layout: Any = self.layout
        operand, first = layout.signature.solution[-1], step.at(()).convert(I64) * row.shape[0]
        for i, entry in enumerate(row.entries()):
            self.graph.store(layout.arguments.address(operand, layout.fit, first + i), entry)
        return [history]

    def _at_point(self, eqn: Any, consts: Sequence[Lazy]) -> Callable[[Point], list[Lazy]]:
        consts = [array.settled() for array in consts]

        def run(point: Point) -> list[Lazy]:
            self.point, observed = point, (layout := self.layout).observed(point)
            if layout.signature.links:
                self.before = layout.before(point)
                gap = layout.column(layout.signature.links[1], point)
                observed += [*layout.observed(self.before)[:2], [gap]]
            rows = [Lazy.of((len(each),), each) for each in observed]
            keeps_wide, self.keeps_wide = self.keeps_wide, False
            found = self.run_open(eqn.params["body"].jaxpr, consts, rows)
            self.keeps_wide = keeps_wide
            return found

        return run

    def _zeros(self, count: int) -> list[Node]:
        return [self.graph.constant(0, self.layout.type, varying=True)] * count

    def _total(self, eqn: Any, *consts: Lazy) -> list[Lazy]:
        shapes, terms = [var.aval.shape for var in eqn.outvars], self._at_point(eqn, consts)

        def add(point: Point, sums: list[Node]) -> list[Node]:
            return _added(sums, all_entries(terms(point)))

        zeros = self._zeros(sum(map(math.prod, shapes)))
        return regrouped(self.layout.reduce(zeros, self.layout.sweep(add), _added), shapes)

    def _gram(self, eqn: Any, *consts: Lazy) -> list[Lazy]:
        (size, _), *shapes = (var.aval.shape for var in eqn.outvars)
        layout, graph, rows_of = self.layout, self.graph, self._at_point(eqn, consts)
        pairs = [(i, j) for i in range(size) for j in range(i + 1)]
        rows = eqn.params["body"].jaxpr.outvars[0].aval.shape[1]
        held = self.buffer(eqn.outvars[0].aval) if self.is_wide((size, size)) else None
        # With a fit in each lane, sums need no merging, and can stay in memory all along.
        running = held if layout.is_varying else None
        count = 0 if running else len(pairs)

        def products(sums: list[Node], some: list[Any], entry: Callable[[Any], Node]) -> list[Node]:
            for row in range(rows):
                sums = _added(sums, [entry((i, row)) * entry((j, row)) for i, j in some])
            return sums

        def one_pass(some: list[Any], others: int) -> list[Node]:
            """These inner products, and then the `others` unless there are none."""

            def add(point: Point, sums: list[Node]) -> list[Node]:
                columns, *terms = rows_of(point)
                found = products(sums[: len(some)], some, columns.at)
                return found + _added(sums[len(some) :], all_entries(terms)[:others])

            return layout.reduce(self._zeros(len(some) + others), layout.sweep(add), _added)

        def one_panel(first: Node, end: Node, sums: list[Node]) -> list[Node]:
            vector = layout.width * BYTES[layout.type]
            panel = layout.reserve(PANEL_TURNS * size * rows * vector)

            def place(turn: Node, index: tuple[int, ...]) -> Node:
                return panel + turn * (size * rows * vector) + (index[0] * rows + index[1]) * vector

            def write(point: Point, others: list[Node]) -> list[Node]:
                columns, *terms = rows_of(point)
                for index in indices(columns.shape):
                    graph.store(place(point.turn - first, index), graph.splat(columns.at(index)))
                return _added(others, all_entries(terms))

            others = layout.sweep(write)(first, end, sums[count:])
            found = dict(zip(pairs, sums[:count], strict=False))
            tile = partial(_tile, TILES[layout.registers])
            for _, group in itertools.groupby(sorted(pairs, key=tile), tile):
                some = list(group)

                def add_tile(turn: Node, sums: list[Node], some: list[Any] = some) -> list[Node]:
                    def read(index: Any) -> Node:
                        return graph.load(
                            place(turn, index), layout.type, varying=True, changes=True
                        )

                    return products(sums, some, Lazy.remembered((size, rows), read).at)

                before = [*map(running.read if running else found.__getitem__, some)]
                after = graph.count(0, end - first, before, add_tile)
                for pair, total in zip(some, after, strict=True):
                    (running.write if running else found.__setitem__)(pair, total)
            return [*found.values(), *others]

        def by_panels(first: Node, end: Node, sums: list[Node]) -> list[Node]:
            def next_panel(start: Node, sums: list[Node]) -> list[Node]:
                return one_panel(start, at_most(start + PANEL_TURNS, end), sums)

            return graph.count(first, end, sums, next_panel, PANEL_TURNS)

        totals = sum(map(math.prod, shapes))
        if running:
            running.fill(Lazy((size, size), lambda _: self._zeros(1)[0]))
        if size > MOST_IN_REGISTERS and layout.has_vectors:
            found = layout.reduce(self._zeros(count + totals), by_panels, _added)
        else:
            # The first rows need only the first columns, and the rest of the model falls away.
            passes = max(math.ceil(count / layout.most_sums), 1)
            ends = [count * i // passes for i in range(passes + 1)]
            parts = (pairs[first:end] for first, end in itertools.pairwise(ends))
            sums = (one_pass(some, totals * (pairs[-1] in some)) for some in parts)
            found = [n for each in sums for n in (layout.set_aside(each) if passes > 1 else each)]
        entries = dict(zip(pairs, found[:count], strict=False))
        gram = Lazy((size, size), lambda index: entries[_in_lower(*index)])
        if held:
            for pair, total in entries.items():
                held.write(pair, total)
            gram = Lazy.remembered((size, size), lambda index: held.read(_in_lower(*index)))
        return [gram, *regrouped(found[count:], shapes)]

    def _triangle(self, eqn: Any, *consts: Lazy) -> list[Lazy]:
        """R is carried row by row, and the rows of each point are rotated into it."""
        (size, _), *shapes = (var.aval.shape for var in eqn.outvars)
        rows_of, count = self._at_point(eqn, consts), size * (size + 1) // 2

        def add(point: Point, carried: list[Node]) -> list[Node]:
            (columns, *terms), r = rows_of(point), carried[:count]
            for i in range(columns.shape[1]):
                r = _rotated(r, [columns.at((j, i)) for j in range(size)])
            return r + _added(carried[count:], all_entries(terms))

        def merge(ours: list[Node], theirs: list[Node]) -> list[Node]:
            def next_row(_: Node, both: list[Node]) -> list[Node]:
                """Take in the other triangle's first row, and move its other rows up."""
                first, *others = _rows(both[count:], size)
                raised = [entry for row in [*others, []] for entry in (*self._zeros(1), *row)]
                return _rotated(both[:count], first) + raised

            both = self.graph.count(
                0, self.layout.integer(size), ours[:count] + theirs[:count], next_row
            )
            return both[:count] + _added(ours[count:], theirs[count:])

        found = self.layout.reduce(
            self._zeros(count + sum(map(math.prod, shapes))), self.layout.sweep(add), merge
        )
        r, zero = _rows(found, size), self.graph.constant(0, self.layout.type)
        entries = [r[j][i - j] if j <= i else zero for i, j in indices((size, size))]
        columns = Lazy.of((size, size), entries)
        columns = self.stored(columns).array if self.is_wide(columns.shape) else columns
        return [columns, *regrouped(found[count:], shapes)]

    def _ranked(self, eqn: Any, ranks: Lazy, near: Lazy, *consts: Lazy) -> list[Lazy]:
        """Selection by counting: each pass narrows a bracket to two of the sizes themselves.

        The first splits the sizes at `near`, and from a good guess it is often the only one.
        """
        layout, sizes_of, (rank, next_rank) = (
            self.layout,
            self._at_point(eqn, consts),
            ranks.entries(),
        )
        (zero,), infinite = self._zeros(1), self.graph.constant(math.inf, layout.type, varying=True)

        def merge(a: list[Node], b: list[Node]) -> list[Node]:
            """Counts, greatest sizes and least sizes, in turn."""
            rules = itertools.cycle((operator.add, at_least, at_most))
            return [rule(*pair) for rule, *pair in zip(rules, a, b, strict=False)]

        def computed(point: Point) -> list[Node]:
            return [
                select(size < math.inf, size, math.inf) for size in sizes_of(point)[0].entries()
            ]

        def sides(size: Node, pivot: Node) -> list[Node]:
            """How many sizes are at most `pivot`, the greatest of them, and the least other."""
            under = size <= pivot
            return [
                select(under, size.like(1), 0),
                select(under, size, 0),
                select(under, math.inf, size),
            ]

        def first_pass(point: Point, found: list[Node]) -> list[Node]:
            sizes = computed(point)
            if layout.can_keep:
                layout.keep(point, sizes)
            for size in sizes:
                finite = sides(size, size.like(1 / FORMATS[size.type].tiny))
                found = merge(found, [*finite[:2], size, *sides(size, guess)])
            return found

        def narrowed(bracket: _Bracket, count: Node, under: Node, over: Node) -> _Bracket:
            is_over = count > rank
            high, within, above = (
                select(is_over, *pair)
                for pair in zip((under, count, over), bracket[1:4], strict=True)
            )
            # Near their median, the sizes of residuals are spread almost evenly.
            edge = select(is_over, under, over)
            pivot = edge * (rank + 1.5) / select(is_over, count, count + 1)
            return _Bracket(
                select(is_over, bracket.low, over), high, within, above, pivot, bracket.passes + 1
            )

        def next_pass(carried: Sequence[Node]) -> list[Node]:
            bracket = _Bracket(*carried)
            low, high = bracket[:2]
            pivot = select(bracket.passes < GUESSED_PASSES, bracket.pivot, sqrt(low) * sqrt(high))
            pivot = at_most(pivot, high * (1 - 2.0 ** -FORMATS[high.type].fraction))
            pivot = select((pivot >= low) & (pivot < high), pivot, low)

            def add(point: Point, found: list[Node]) -> list[Node]:
                for size in (layout.kept if layout.can_keep else computed)(point):
                    found = merge(found, sides(size, pivot))
                return found

            return [*narrowed(bracket, *layout.reduce(nothing, layout.sweep(add), merge))]

        nothing, guess = [zero, zero, infinite], at_most(near.at(()), 1 / FORMATS[layout.type].tiny)
        finite, high, low, *split = layout.reduce(2 * nothing, layout.sweep(first_pass), merge)
        first = _Bracket(low, high, finite, low.like(math.inf), low, low.like(0))
        found = _Bracket(
            *layout.iterate(
                narrowed(first, *split),
                lambda b: (b[0] < b[1]) & (b[2] > rank + 1),
                next_pass,
                nested=True,
            )
        )
        pair = (select(found.within > each, found.high, found.above) for each in (rank, next_rank))
        return [Lazy.of((2,), [*pair])]


def _in_lower(i: Any, j: Any) -> tuple[Any, Any]:
    """The place of a symmetric matrix's entry in its lower triangle."""
    if Node not in (type(i), type(j)):
        return max(i, j), min(i, j)
    return select(i < j, j, i), select(i < j, i, j)


def _tile(shape: tuple[int, int], pair: tuple[int, int]) -> tuple[int, int]:
    return pair[0] // shape[0], pair[1] // shape[1]


def _added(sums: Sequence[Node], terms: Sequence[Node]) -> list[Node]:
    return [total + term for total, term in zip(sums, terms, strict=True)]


def _rows(triangle: Sequence[Node], size: int) -> list[list[Node]]:
    """The rows of an upper triangle, each from its diagonal on."""
    entries = iter(triangle)
    return [[next(entries) for _ in range(size - i)] for i in range(size)]


def _rotated(triangle: Sequence[Node], row: list[Node]) -> list[Node]:
    """The triangle with one more row taken in, by Givens rotations that cannot overflow."""
    found = []
    for upper in _rows(triangle, len(row)):
        a = at_least(upper[0], FORMATS[row[0].type].tiny)
        scale = inverse_scale(at_least(a, abs(row[0])))
        a, b = a * scale, row[0] * scale
        inverse = 1 / sqrt(fma(a, a, b * b))
        cosine, sine = a * inverse, b * inverse
        pairs = list(zip(upper, row, strict=True))
        found += [fma(cosine, above, sine * below) for above, below in pairs]
        row = [fma(cosine, below, -(sine * above)) for above, below in pairs[1:]]
    return found
