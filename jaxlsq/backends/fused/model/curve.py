"""A model that mixes its points, as a function of its own that computes the whole curve.

It puts the values and their slopes in memory. The solver's kernel calls it for each set of
parameters, and then reads them there as it goes through the points.
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlsq.backends.fused.ir.graph import BYTES, I64, Graph, Node
from jaxlsq.backends.fused.lowering import scalars
from jaxlsq.backends.fused.lowering.cuts import before_cuts
from jaxlsq.backends.fused.lowering.lazy import Lazy, UnsupportedError, flat_index
from jaxlsq.backends.fused.lowering.moves import REARRANGEMENTS
from jaxlsq.backends.fused.math.special import LIBRARY
from jaxlsq.backends.fused.model import odes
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
from jaxlsq.ode.primitives import tangents_p
from jaxlsq.tracing.analysis import integrates
from jaxlsq.tracing.program import CALLS, Program

MOST_BYTES = 2**29
"""Of the arrays that one fit needs at once."""
MOST_ROUNDED = 128
"""Subjects have few points and many lengths, and an integrator is slow to compile for each."""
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
    # Whatever can be done with a fit in each lane can be done for one fit. But an integrator
    # takes far longer to write that way, and a batch may never come.
    in_lanes = not integrates(curve.program)
    if function_of(curve, width, in_lanes).work > MOST_BYTES * width**in_lanes:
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

    def __init__(self, memory: Memory, points: int, *, varying: bool) -> None:
        super().__init__(memory, points)
        self.varying = varying
        self._solved: dict[Any, list[Lazy]] = {}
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

    # Differential equations.

    def integrate_together(self, closed: Any, pushes: Sequence[Sequence[Lazy]]) -> None:
        """One integration gives an equation's solution and its tangents for all these arguments."""
        for eqn in (eqn for eqn in closed.jaxpr.eqns if eqn.primitive is tangents_p):
            before = _leading_to(closed, eqn)
            each = [self.run(before, args) for args in pushes]
            for args, found in zip(each, self._tangents(eqn, each), strict=True):
                self.is_zero[found] = False
                self._known[id(eqn), self.graph.region, *args] = [found], eqn

    def _integrated(self, eqn: Any, args: Sequence[Lazy]) -> list[Lazy]:
        params, dtypes = eqn.params, (var.aval.dtype for var in eqn.invars)
        how = params["system"], params.get("moving", ()), params["mapped"]
        pairs = list(zip(args, dtypes, strict=True))
        # Code for one fit on a CPU is better small. A GPU's threads have their arrays in turn.
        is_batch = self.varying or self.memory.spacing > 1
        return odes.integrated(self.memory, *how, pairs, varying=self.varying, writes_out=is_batch)

    def _tangents(self, eqn: Any, each: Sequence[Sequence[Lazy]]) -> list[Lazy]:
        """For each set of arguments. They differ only in the operands' tangents."""
        system, mapped, shape = (
            eqn.params["system"],
            eqn.params["mapped"],
            eqn.outvars[0].aval.shape,
        )
        first, count = system.tree.num_leaves, shape[-3]

        def joined(i: int) -> Lazy:
            axis, arrays = sum(flags[i] for flags in mapped), [args[i] for args in each]
            sizes = [n * len(each) if a == axis else n for a, n in enumerate(arrays[0].shape)]
            return Lazy(tuple(sizes), REARRANGEMENTS["concatenate"](None, *arrays, dimension=axis))

        operands = each[0][:first]
        found = self._integrated(eqn, [*operands, *map(joined, range(first, len(each[0])))])
        self._solved[system, self.graph.region, *operands] = found

        def columns(start: int) -> Lazy:
            return Lazy(shape, lambda i: found[0].at((*i[:-3], i[-2], i[-3] + start, i[-1])))

        return [columns(1 + number * count) for number in range(len(each))]

    def _jaxlsq_ode_tangents(self, eqn: Any, *args: Lazy) -> list[Lazy]:
        return self._tangents(eqn, [args])

    def _jaxlsq_ode(self, eqn: Any, *args: Lazy) -> list[Lazy]:
        key = eqn.params["system"], self.graph.region, *args
        found, progress = self._solved.get(key) or self._integrated(eqn, args)
        shape = eqn.outvars[0].aval.shape
        return [Lazy(shape, lambda index: found.at((*index[:-1], 0, index[-1]))), progress]

    def _jaxlsq_order(self, eqn: Any, keys: Lazy) -> list[Lazy]:
        return [odes.ordered(self.memory, keys, eqn.invars[0].aval.dtype)]


def _leading_to(closed: Any, last: Any) -> Any:
    """The part of a closed jaxpr that computes the operands of one of its equations."""
    needed, eqns = set(map(id, last.invars)), []
    for eqn in reversed(closed.jaxpr.eqns):
        if not needed.isdisjoint(map(id, eqn.outvars)):
            needed.update(map(id, eqn.invars))
            eqns.append(eqn)
    jaxpr = closed.jaxpr
    part = SimpleNamespace(
        constvars=jaxpr.constvars, invars=jaxpr.invars, eqns=eqns[::-1], outvars=last.invars
    )
    return SimpleNamespace(jaxpr=part, consts=closed.consts)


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
    run = _Pushing(memory := memory_type(graph, work, width), points, varying=fit_per_lane)
    memory.most_rounded = MOST_ROUNDED * integrates(program)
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

    def arguments(number: int) -> list[Lazy]:
        moves = [
            run.tangent(zero.shape, curve.dtype, number - first) if first <= number < end else zero
            for zero, first, end in zip(zeros, firsts, firsts[1:], strict=False)
        ]
        return [*leaves, *moves, *inputs]

    pushes = list(map(arguments, range(curve.size)))
    run.integrate_together(_linearized(curve), pushes)
    for number, args in enumerate(pushes):
        found = run.run(_linearized(curve), args)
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
    return [*map(layout.vector_at, places)]
