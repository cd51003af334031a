"""A traced model as scalar code for one point, and the places in its inputs that the code reads.

Each entry of the output is followed back through the program with a symbolic index. What it reaches
is a *scalar*, the same for every point, or a *column*, a strided view with an entry for each point.
The code knows nothing of how many points there are or how they are shaped, so one kernel serves
them all. Points that are computed unalike, as several outputs are, fall into *pieces*.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlsq.backends.fused.ir.graph import BOOL, F32, F64, I32, I64, Graph, Node
from jaxlsq.backends.fused.lowering import scalars
from jaxlsq.backends.fused.lowering.cuts import before_cuts
from jaxlsq.backends.fused.lowering.interpret import Interpreter
from jaxlsq.backends.fused.lowering.lazy import (
    Lazy,
    Ramp,
    Shape,
    UnevenError,
    UnsupportedError,
    flat_index,
    full_index,
    plain,
    refined,
)
from jaxlsq.backends.fused.lowering.moves import Entry
from jaxlsq.backends.fused.math.complexes import Complex
from jaxlsq.tracing.program import Program

CACHED_READINGS = 64
MOST_PIECES = 32
MOST_NODES = 12_000
"""Of the model and its derivatives, written out. LLVM takes about a second for so many."""
CALL_NODES = 40
"""What a function of the library is taken to add."""
POSITIONS = -1
"""In place of an input's number: the array whose entries are their own indices."""
MOST_SUMMED = 8
"""A sum over no more points than this is written out."""
_OVER_POINTS = {"reduce_sum": "sum", "dot_general": "sum", "reduce_max": "max", "reduce_min": "min"}
TOO_LARGE = "the model is too large to compile quickly as one kernel"


class InputPart(NamedTuple):
    """One of `Data.inputs`, or one part of it if it is complex."""

    input: int
    part: int


class Code(NamedTuple):
    """Instructions `(op, type, operands, attr)` in order, and which of them are the results."""

    instructions: tuple[tuple[str, str, tuple[int, ...], Any], ...]
    values: tuple[int, ...]
    tangents: tuple[int, ...]
    curvatures: tuple[int, ...] = ()
    """The tangents of those, along a second set of the parameters' tangents."""


@dataclass(frozen=True)
class PointModel:
    """All that a kernel depends on. Its inputs are numbered groups of scalars, and columns."""

    pieces: tuple[Code, ...]
    rows: int
    """The residuals of a point: those of a vector, or two if the model is complex."""
    scalars: tuple[tuple[bool, int | None], ...]
    """For each group: whether it differs between fits, and its size."""
    columns: tuple[bool, ...]
    """Whether each differs between fits. With several pieces, the last says which a point is in."""
    mixes_points: bool = False
    """Whether, in place of pieces, a function that is given at each launch computes the curve."""

    @cached_property
    def _hash(self) -> int:
        return hash(self.pieces)

    def __hash__(self) -> int:
        return self._hash


class Piece(NamedTuple):
    points: Any
    """Which of all the points these are: a `Ramp`, or one number."""
    columns: dict[int, tuple[InputPart, Ramp]]


class Reading(NamedTuple):
    """A model, and where its inputs are to be found."""

    model: PointModel
    points: int
    scalars: list[tuple[InputPart, Any]]
    pieces: list[Piece]
    curve: Any = None
    """The `WholeCurve` of a model that mixes its points."""


def rows_and_points(program: Program, rows: int = 1) -> tuple[int, int]:
    types = program.output_types
    rows = max(rows, 1 + all(dtype.kind == "c" for _, dtype in types))
    sizes = [math.prod(shape) * (1 + (dtype.kind == "c")) for shape, dtype in types]
    if any(size % rows for size in sizes):
        raise UnsupportedError("an output is no whole number of the loss's vectors")
    return rows, sum(sizes) // rows


def differentiated(
    program: Program, dtype: np.dtype, push: Callable[..., Any], order: int = 1
) -> Any:
    """The jaxpr from the parameters, their tangents and the inputs to values and then tangents."""
    params, floats, arrays = (
        [jax.ShapeDtypeStruct(*program.types[variable]) for variable in group]
        for group in (program.params, program.floats, program.inputs)
    )

    def tangents(params: list, moves: list, floats: list, arrays: list) -> Any:
        def outputs(params: list) -> list:
            outs = program(params, [floats, *arrays], for_xla=False)
            return [out if out.dtype.kind == "c" else out.astype(dtype) for out in outs]

        return push(outputs, params, *moves)

    try:
        return jax.make_jaxpr(tangents)(params, [params] * order, floats, arrays)
    except (TypeError, NotImplementedError):
        raise UnsupportedError("the model has no derivative in forward mode") from None


def carried(value: Node, kind: str) -> Node:
    """An input of this type from the float that carries it; `as_floats` is the other half."""
    if kind[0] == "f":
        return value.convert(kind)
    bits = value.bitcast(I64 if value.type == F64 else I32)
    return bits.ne(0) if kind == BOOL else bits.convert(kind)


def as_floats(array: Any, part: int, dtype: np.dtype) -> Any:
    """A kernel reads only floats, so whole numbers and flags travel in their bits."""
    if array.dtype.kind in "biu":
        return array.astype(f"i{dtype.itemsize}").view(dtype)
    if array.dtype.kind == "c":
        array = array.imag if part else array.real
    return array if array.dtype == dtype else array.astype(dtype)


def _part(array: Lazy, place: Any, part: Any) -> Node:
    entry = array.at(full_index(place, array.shape))
    return [*entry][plain(part)] if isinstance(entry, Complex) else entry


def _once(function: Any, at: Any, move: Any) -> Any:
    return jax.jvp(function, [at], [move])


def _twice(function: Any, at: Any, first: Any, second: Any) -> Any:
    (values, slopes), (_, curvatures) = _once(lambda at: _once(function, at, first), at, second)
    return values, slopes, curvatures


class PointReader(Interpreter):
    """It reads the derivatives up to this `order`. A point has at least so many `rows`."""

    def __init__(
        self,
        program: Program,
        per_fit: Sequence[bool],
        dtype: np.dtype,
        order: int = 1,
        rows: int = 1,
    ) -> None:
        super().__init__(Graph())
        self.order = order
        self.program, self.per_fit, self.dtype = program, (*per_fit, False), dtype
        self.kind = F64 if dtype == np.float64 else F32
        self.size = sum(math.prod(program.shape(leaf)) for leaf in program.params)
        self.groups: dict[InputPart, dict[int, int]] = {}
        self.columns: list[bool] = []
        self.nodes, (self.rows, self.points) = 0, rows_and_points(program, rows)

    def _apply(self, eqn: Any, args: list[Lazy]) -> list[Lazy]:
        # A second derivative can be infinite where the first is not, so every product is guarded.
        if self.order > 1 and eqn.params.get("strict") is False:
            eqn = eqn.replace(params={"strict": True})
        return super()._apply(eqn, args)

    def _input(self, name: str, *attr: Any) -> Node:
        return self.graph.pure(name, self.kind, (), attr, varying=True)

    def _entry(self, number: int, flat: Any, dtype: np.dtype) -> Any:
        parts = [
            carried(self._input("read", InputPart(number, part), flat), scalars.type_of(dtype))
            for part in range(1 + (dtype.kind == "c"))
        ]
        return Complex(*parts) if dtype.kind == "c" else parts[0]

    def position(self, index: Any, dtype: np.dtype) -> Any:
        if not isinstance(index, Ramp):
            return super().position(index, dtype)
        whole = np.dtype(f"i{self.dtype.itemsize}")
        return scalars.converted(self._entry(POSITIONS, index, whole), dtype)

    def fold(self, combine: Any, name: str, index: Any, extent: Shape, term: Entry) -> Any:
        """One over all the points, as in a normalisation, is a loop of its own."""
        count, is_scalar = math.prod(extent), not any(isinstance(i, Ramp) for i in index)
        kind = _OVER_POINTS.get(name)
        if (
            kind
            and is_scalar
            and count == self.points > MOST_SUMMED
            and len(self.program.outputs) == 1
        ):
            places = Ramp.of(0, [1], (count,))
            while True:
                try:
                    found = term(full_index(places, extent))
                    break
                except UnevenError as uneven:
                    if not uneven.fold:
                        return super().fold(combine, name, index, extent, term)
                    (places,) = refined(places, uneven)
            parts = found if isinstance(found, Complex) else [found]
            if parts[0].type[0] == "f":
                totals = [self.graph.pure("fold", part.type, (part,), kind) for part in parts]
                return Complex(*totals) if isinstance(found, Complex) else totals[0]
        return super().fold(combine, name, index, extent, term)

    def _array(self, number: int, shape: tuple[int, ...], dtype: Any, first: int = 0) -> Lazy:
        return Lazy(shape, lambda i: self._entry(number, first + flat_index(i, shape), dtype))

    def _parameters(self, name: str, first: int = 0) -> Iterator[Lazy]:
        for shape in map(self.program.shape, self.program.params):
            size = math.prod(shape)
            yield Lazy.of(shape, [self._input(name, first + i) for i in range(size)])
            first += size

    def _outputs(self) -> list[Lazy]:
        """The values and then their tangents, as JAX differentiates the program."""
        program = self.program
        inputs = [
            *self._parameters("param"),
            *(a for i in range(self.order) for a in self._parameters("tangent", i * self.size)),
            *(self._array(0, (), self.dtype, i) for i in range(len(program.floats))),
            *(self._array(i, *program.types[v]) for i, v in enumerate(program.inputs, 1)),
        ]
        closed = differentiated(program, self.dtype, (_once, _twice)[self.order - 1], self.order)
        self.before_cuts = before_cuts(closed.jaxpr)
        return self.run(closed, inputs)

    def read(self) -> Reading:
        arrays, types, rows = self._outputs(), self.program.output_types, self.rows
        codes: list[Code] = []
        pieces: list[Piece] = []
        first = 0
        for number, (shape, dtype) in enumerate(types):
            # Beside real outputs, each part of a complex number is a point of its own.
            parts = 1 + (dtype.kind == "c")
            size = math.prod(shape) * parts // rows
            todo = [Ramp.of(0, [1], (size,))] if size else []
            while todo:
                if len(pieces) + len(todo) > MOST_PIECES:
                    raise UnsupportedError(
                        "the model's points are computed in too many different ways"
                    )
                try:
                    points, own = todo.pop(), arrays[number :: len(types)]
                    at = [divmod(points * rows + row, parts) for row in range(rows)]
                    orders = [[_part(array, *each) for each in at] for array in own]
                except UnevenError as uneven:
                    todo += refined(points, uneven)
                    continue
                code, columns = self._code(orders)
                codes.append(code)
                pieces.append(Piece(first + points, columns))
            first += size
        if len(codes) > 1 and any(op == "fold" for code in codes for op, *_ in code.instructions):
            raise UnsupportedError("it sums over points that are computed unalike", "reduce_sum")
        groups = tuple((self.per_fit[s.input], len(places)) for s, places in self.groups.items())
        model = PointModel(tuple(codes), rows, groups, (*self.columns, *[False] * (len(codes) > 1)))
        return Reading(model, first, [(s, np.array([*g])) for s, g in self.groups.items()], pieces)

    def _code(self, orders: list[list[Node]]) -> tuple[Code, dict[int, Any]]:
        """What these depend on, with each read given its place among the scalars or the columns."""
        orders = [[node.convert(self.kind) for node in each] for each in orders]
        needed, stack = set(), [node for each in orders for node in each]
        while stack:
            if (node := stack.pop()) not in needed:
                needed.add(node)
                stack += node.args
        numbers: dict[Node, int] = {}
        moved_by: dict[Node, set[int]] = {}
        instructions, columns = [], {}  # type: ignore[var-annotated]
        for node in sorted(needed, key=lambda node: node.number):
            op, attr = (
                self._placed(node.attr, columns) if node.op == "read" else (node.op, node.attr)
            )
            # As text, since NaN is not equal to itself and the two zeros are.
            attr = repr(attr) if op == "const" and node.type[0] == "f" else attr
            numbers[node] = len(instructions)
            instructions.append((op, node.type, tuple(numbers[arg] for arg in node.args), attr))
            direct: Any = attr if op == "tangent" else ()
            moved_by[node] = set(direct).union(*(moved_by[arg] for arg in node.args))
            is_long = op == "call" and attr != "strict_product"
            first = sum(i < self.size for i in moved_by[node])
            copies = max(
                first * (len(moved_by[node]) - first + 1) // 2, first, len(moved_by[node]) - first
            )
            self.nodes += (CALL_NODES if is_long else 1) * max(copies, 1)
        # Each piece has its own columns of the Jacobian to merge.
        self.nodes += self.size
        if self.nodes > MOST_NODES:
            raise UnsupportedError(TOO_LARGE)
        results = (tuple(numbers[node] for node in each) for each in orders)
        return Code(tuple(instructions), *results), columns

    def _placed(self, read: tuple[InputPart, Any], columns: dict[int, Any]) -> tuple[str, Any]:
        source, flat = read
        if not isinstance(flat, Ramp):
            group = self.groups.setdefault(source, {})
            return "scalar", (list(self.groups).index(source), group.setdefault(flat, len(group)))
        per_fit = self.per_fit[source.input]
        free = (i for i, flag in enumerate(self.columns) if flag == per_fit and i not in columns)
        if (slot := next(free, len(self.columns))) == len(self.columns):
            self.columns.append(per_fit)
        columns[slot] = source, flat
        return "column", (slot,)
