"""Interprets the solver's jaxpr: its loops and branches under masks, and its sums over points."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from jaxlsq.backends.fused.elementary import FORMATS, at_least, at_most, inverse_scale, sqrt
from jaxlsq.backends.fused.graph import Node, fma, select
from jaxlsq.backends.fused.interpret import Interpreter
from jaxlsq.backends.fused.layouts import Layout, Point
from jaxlsq.backends.fused.lazy import Lazy, all_entries, regrouped


class SolverInterpreter(Interpreter):
    """Runs the solver for the fits that `layout` holds, in the lanes that are in `layout.mask`."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout.graph)
        self.layout = layout
        self.point: Point

    def is_eager(self, shape: tuple[int, ...]) -> bool:
        # Half of a symmetric or triangular matrix is never asked for.
        return len(shape) < 2

    # Control flow. Operands are settled first, so that no later use finds them in a closed region.

    def _while(self, eqn: Any, *args: Lazy) -> list[Lazy]:
        params, operands = eqn.params, [arg.settled() for arg in args]
        split, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        shapes = [array.shape for array in operands[end:]]

        def holds(carried: Sequence[Node]) -> Node:
            inputs = [*operands[:split], *regrouped(carried, shapes)]
            return self.run(params["cond_jaxpr"], inputs)[0].at(())

        def advance(carried: Sequence[Node]) -> list[Node]:
            inputs = [*operands[split:end], *regrouped(carried, shapes)]
            return all_entries(self.run(params["body_jaxpr"], inputs))

        return regrouped(self.layout.iterate(all_entries(operands[end:]), holds, advance), shapes)

    def _cond(self, eqn: Any, which: Lazy, *args: Lazy) -> list[Lazy]:
        """The first branch must be cheap. The second is skipped if no lane wants it."""
        operands, (rest, work) = [arg.settled() for arg in args], eqn.params["branches"]
        number, otherwise = which.at(()), all_entries(self.run(rest, operands))
        wanted = number.args[0] if number.op == "convert" else number.ne(0)

        def worked() -> list[Node]:
            pairs = zip(all_entries(self.run(work, operands)), otherwise, strict=True)
            return [select(wanted, new, old) if wanted.varying else new for new, old in pairs]

        needed = self.graph.any(wanted & self.layout.mask)
        found = self.graph.branch(needed, worked, lambda: otherwise)
        return regrouped(found, [var.aval.shape for var in eqn.outvars])

    # The primitives of `PointObjective`.

    def _model(self, eqn: Any, params: Lazy, _: Lazy) -> list[Lazy]:
        values, slopes = self.layout.model_at(self.point, params.entries())
        entries = [*values, *(slope for column in slopes for slope in column)]
        return regrouped(entries, [var.aval.shape for var in eqn.outvars])

    def _at_point(self, eqn: Any, consts: Sequence[Lazy]) -> Callable[[Point], list[Lazy]]:
        consts = [array.settled() for array in consts]

        def run(point: Point) -> list[Lazy]:
            self.point = point
            rows = [Lazy.of((len(each),), each) for each in self.layout.observed(point)]
            return self.run_open(eqn.params["body"].jaxpr, consts, rows)

        return run

    def _zeros(self, count: int) -> list[Node]:
        return [self.graph.constant(0, self.layout.type, varying=True)] * count

    def _total(self, eqn: Any, *consts: Lazy) -> list[Lazy]:
        shapes, terms = [var.aval.shape for var in eqn.outvars], self._at_point(eqn, consts)

        def add(point: Point, sums: list[Node]) -> list[Node]:
            return _added(sums, all_entries(terms(point)))

        zeros = self._zeros(sum(map(math.prod, shapes)))
        return regrouped(self.layout.reduce(zeros, add, _added), shapes)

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
                0, self.layout.whole(size), ours[:count] + theirs[:count], next_row
            )
            return both[:count] + _added(ours[count:], theirs[count:])

        found = self.layout.reduce(self._zeros(count + sum(map(math.prod, shapes))), add, merge)
        r, zero = _rows(found, size), self.graph.constant(0, self.layout.type)
        columns = Lazy((size, size), lambda i: r[i[1]][i[0] - i[1]] if i[1] <= i[0] else zero)
        return [columns, *regrouped(found[count:], shapes)]

    def _ranked(self, eqn: Any, ranks: Lazy, *consts: Lazy) -> list[Lazy]:
        """Selection by counting: each pass narrows a bracket to two of the sizes themselves."""
        layout, sizes_of, (rank, next_rank) = (
            self.layout,
            self._at_point(eqn, consts),
            ranks.entries(),
        )
        (zero,), infinite = self._zeros(1), self.graph.constant(math.inf, layout.type, varying=True)

        def merge(a: list[Node], b: list[Node]) -> list[Node]:
            """Counts, greatest sizes and least sizes."""
            return [a[0] + b[0], at_least(a[1], b[1]), at_most(a[2], b[2])]

        def first_pass(point: Point, found: list[Node]) -> list[Node]:
            sizes = [
                select(size < math.inf, size, math.inf) for size in sizes_of(point)[0].entries()
            ]
            layout.keep(point, sizes)
            for size in sizes:
                finite = size < math.inf
                found = merge(found, [finite.convert(size.type), select(finite, size, 0), size])
            return found

        def split_at(pivot: Node) -> list[Node]:
            """How many sizes are at most `pivot`, the greatest of them, and the least other."""

            def add(point: Point, found: list[Node]) -> list[Node]:
                for size in layout.kept(point):
                    under = size <= pivot
                    sides = select(under, size, 0), select(under, math.inf, size)
                    found = merge(found, [under.convert(size.type), *sides])
                return found

            return layout.reduce([zero, zero, infinite], add, merge)

        def narrow(bracket: Sequence[Node]) -> list[Node]:
            low, high = bracket
            middle = sqrt(low) * sqrt(high)
            count, under, over = split_at(select((middle >= low) & (middle < high), middle, low))
            return [select(count > rank, low, over), select(count > rank, under, high)]

        finite, high, low = layout.reduce([zero, zero, infinite], first_pass, merge)
        bracket = [select(finite > rank, low, math.inf), high]
        size = layout.iterate(bracket, lambda b: b[0] < b[1], narrow, nested=True)[0]
        count, _, over = split_at(size)
        return [Lazy.of((2,), [size, select(count > next_rank, size, over)])]


def _added(sums: Sequence[Node], terms: Sequence[Node]) -> list[Node]:
    return [total + term for total, term in zip(sums, terms, strict=True)]


def _rows(triangle: Sequence[Node], size: int) -> list[list[Node]]:
    """The rows of an upper triangle, each from its diagonal on."""
    entries = iter(triangle)
    return [[next(entries) for _ in range(size - i)] for i in range(size)]


def _rotated(triangle: Sequence[Node], row: list[Node]) -> list[Node]:
    """The triangle with one more row taken in by Givens rotations, whose squares cannot overflow."""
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
