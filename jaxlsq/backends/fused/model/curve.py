"""A model that mixes its points, as a function of its own that computes the whole curve.

It puts the values and their slopes in memory. The solver's kernel calls it for each set of
parameters, and then reads them there as it goes through the points.
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlsq.backends.fused.ir.graph import BYTES, I64, Graph, Node
from jaxlsq.backends.fused.lowering import scalars
from jaxlsq.backends.fused.lowering.cuts import before_cuts
from jaxlsq.backends.fused.lowering.interpret import CALLS
from jaxlsq.backends.fused.lowering.lazy import Lazy, UnsupportedError, flat_index
from jaxlsq.backends.fused.math.special import LIBRARY
from jaxlsq.backends.fused.model.mixing import MixingInterpreter
from jaxlsq.backends.fused.model.points import (
    CACHED_READINGS,
    InputPart,
    PointModel,
    Reading,
    carried,
    differentiated,
    rows_and_points,
)
from jaxlsq.backends.fused.model.sizes import lift_sizes
from jaxlsq.backends.fused.model.stored import Buffer, Memory, as_node, from_parts, parts_of
from jaxlsq.tracing.program import Program

MOST_BYTES = 2**29
"""Of the arrays that one fit needs at once."""
HEADER = ("slopes", "params", "out", "work", "sizes")
"""The function takes a table: whether slopes are wanted, these addresses, and each input's."""


class WholeCurve(NamedTuple):
    """All that the function depends on."""

    program: Program
    per_fit: tuple[bool, ...]
    dtype: np.dtype

    @property
    def size(self) -> int:
        return sum(math.prod(self.program.shape(leaf)) for leaf in self.program.params)

    def sources(self) -> Iterator[tuple[InputPart, int]]:
        """Each input that has entries, or each part of a complex one, and how many."""
        program = self.program
        types = [((len(program.floats),), self.dtype), *(program.types[v] for v in program.inputs)]
        for number, (shape, dtype) in enumerate(types):
            for part in range(1 + (dtype.kind == "c")) if math.prod(shape) else ():
                yield InputPart(number, part), math.prod(shape)


class Function(NamedTuple):
    graph: Graph
    work: int
    """The bytes of memory that it needs."""
    sizes: np.ndarray
    """What it reads in place of the constants that depend on the length of the curve."""


def read_whole(curve: WholeCurve, width: int) -> Reading:
    """Raises `UnsupportedError` if no function can be made of the model."""
    # Whatever can be done with a fit in each lane can be done for one fit.
    if function_of(curve, width, True).work > MOST_BYTES * width:
        raise UnsupportedError("the model's arrays are too large for a kernel")
    (rows, points), sources = rows_and_points(curve.program), list(curve.sources())
    # The solver's kernel serves any length. It only passes on the address of what is common.
    groups = tuple(
        (True, None if size == points else size) if curve.per_fit[source.input] else (False, 1)
        for source, size in sources
    )
    model = PointModel((), rows, groups, (), mixes_points=True)
    return Reading(model, points, [(source, slice(None)) for source, _ in sources], [], curve)


@lru_cache(maxsize=CACHED_READINGS)
def _linearized(curve: WholeCurve) -> Any:
    def linearized(outputs: Any, params: Any, moves: Any) -> Any:
        values, push = jax.linearize(outputs, params)
        return values, push(moves)

    with jax.enable_x64(curve.dtype == np.float64):
        return differentiated(curve.program, curve.dtype, linearized)


class _Pushing(MixingInterpreter):
    """Runs one jaxpr for each parameter's tangent. It shares the values, and skips the zeros."""

    def __init__(self, memory: Memory, points: int) -> None:
        super().__init__(memory, points)
        self.is_zero: dict[Lazy, bool] = {}
        """For the arrays that are tangents."""
        self._known: dict[Any, Any] = {}

    def fixed(self, value: Any, dtype: np.dtype) -> Lazy:
        if (key := (id(value), dtype)) not in self._known:
            self._known[key] = super().fixed(value, dtype), value
        return self._known[key][0]

    def tangent(self, shape: tuple[int, ...], dtype: np.dtype, one: int | None = None) -> Lazy:
        """Zeros, but for a one at this flat place."""
        zero = scalars.constant(self.graph, 0, dtype)

        def at(index: Any) -> Any:
            flat = self.graph.constant(0, I64) + as_node(flat_index(index, shape))
            return flat.eq(one).convert(zero.type)

        self.is_zero[array := Lazy(shape, (lambda _: zero) if one is None else at)] = one is None
        return array

    def _apply(self, eqn: Any, args: list[Lazy]) -> list[Lazy]:
        if (key := (id(eqn), self.graph.region, *args)) not in self._known:
            zeros = [self.is_zero[arg] for arg in args if arg in self.is_zero]
            if zeros and all(zeros) and self.graph.region is self.graph.root:
                found = [self.tangent(var.aval.shape, var.aval.dtype) for var in eqn.outvars]
            else:
                found = super()._apply(eqn, args)
            if zeros and not all(zeros) and eqn.primitive.name not in CALLS:
                self.is_zero |= dict.fromkeys(found, False)
            self._known[key] = found, eqn
        return self._known[key][0]


@lru_cache(maxsize=CACHED_READINGS)
def function_of(
    curve: WholeCurve, width: int, fit_per_lane: bool, memory_type: type[Memory] = Memory
) -> Function:
    """Its `out` is `(1 + p, rows, points)`: the values, and then each parameter's slopes."""
    graph, program, kind = Graph(LIBRARY), curve.program, scalars.type_of(curve.dtype)
    table, sources = graph.pure("argument", I64, (), 0, varying=False), dict(curve.sources())
    wanted, params, out, work, sizes, *addresses = (
        graph.load(table + 8 * i, I64, varying=False) for i in range(len(HEADER) + len(sources))
    )
    rows, points = rows_and_points(program)
    run = _Pushing(memory := memory_type(graph, work, width), points)
    run.before_cuts = before_cuts(_linearized(curve).jaxpr)
    buffers = {
        source: Buffer(address, [kind], fit_per_lane and curve.per_fit[source.input], width)
        for source, address in zip(sources, addresses, strict=True)
    }

    def array(parts: Sequence[Buffer], shape: Any, dtype: np.dtype, first: int = 0) -> Lazy:
        def at(index: Any) -> Any:
            flat = first + flat_index([*map(as_node, index)], shape)
            return from_parts([carried(part.read(flat), scalars.type_of(dtype)) for part in parts])

        return Lazy(shape, at, is_addressed=True)

    def given(number: int, *args: Any) -> Lazy:
        return array([b for source, b in buffers.items() if source.input == number], *args)

    shapes = list(map(program.shape, program.params))
    firsts = np.cumsum([0, *map(math.prod, shapes)]).tolist()
    begin = Buffer(params, [kind], fit_per_lane, width)
    result = Buffer(out, [kind], fit_per_lane, width, memory.spacing)
    leaves = [
        array([begin], s, curve.dtype, first) for s, first in zip(shapes, firsts, strict=False)
    ]
    inputs = [given(0, (), curve.dtype, i) for i in range(len(program.floats))]
    inputs += [given(i, *program.types[v]) for i, v in enumerate(program.inputs, 1)]
    zeros = [run.tangent(shape, curve.dtype) for shape in shapes]

    def deliver(outputs: Sequence[Lazy], first: int) -> None:
        for output, (shape, dtype) in zip(outputs, program.output_types, strict=True):
            # Beside real outputs, each part of a complex number is a point of its own.
            parts = (1 + (dtype.kind == "c")) // rows

            def write(flat: Any, entry: Any, first: int = first, parts: int = parts) -> None:
                for i, part in enumerate(parts_of(entry)):
                    result.write(flat * parts + (first + i * (points if rows > 1 else 1)), part)

            memory.each(output, write)
            first += math.prod(shape) * parts

    for number in range(curve.size):
        moves = [
            run.tangent(zero.shape, curve.dtype, number - first) if first <= number < end else zero
            for zero, first, end in zip(zeros, firsts, firsts[1:], strict=False)
        ]
        found = run.run(_linearized(curve), [*leaves, *moves, *inputs])
        if not number:
            deliver(found[: len(found) // 2], 0)
            graph.statement("return", I64, wanted.eq(0))
        deliver(found[len(found) // 2 :], (1 + number) * rows * points)
    return Function(graph, memory.size, lift_sizes(graph, sizes))


def curve_at(layout: Any, point: Any, params: Sequence[Node], *, slopes: bool) -> list[Node]:
    """As `replay.model_at`. The function is called where the `params` are known, once for each."""
    graph, model, kind = layout.graph, layout.model, layout.type
    step = BYTES[kind] * (layout.width if layout.is_varying else layout.spacing)
    count = model.rows * (1 + len(params) * slopes)

    def call() -> Node:
        place = layout.reserve_call(BYTES[kind] * layout.width**layout.is_varying * len(params))
        begin = Buffer(place, [kind], layout.is_varying, layout.width)
        for i, value in enumerate(params):
            begin.write(i, value)
        out = layout.reserve_curves(count * step)
        words = [layout.integer(slopes), begin.address, out]
        words += layout.arguments.work, layout.arguments.sizes
        words += map(layout.row, layout.signature.scalars)
        table = layout.reserve_call(8 * len(words))
        for i, word in enumerate(words):
            graph.store(table + 8 * i, word)
        graph.statement("invoke", I64, layout.arguments.function, table)
        return graph.statement("splat", I64, out)

    first = graph.once(f"curve {slopes}", tuple(params), call) + point.position * step
    places = [first + layout.arguments.points * (i * step) for i in range(count)]
    return [graph.load(place, kind, varying=True) for place in places]
