"""The solution of a differential equation within a whole curve, and the order of its times."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from jaxlsq.backends.fused.ir.graph import I32, I64, Node, select
from jaxlsq.backends.fused.lowering import scalars
from jaxlsq.backends.fused.lowering.lazy import Lazy, Shape
from jaxlsq.backends.fused.model.integration import IntegratorInterpreter
from jaxlsq.backends.fused.model.stored import (
    Buffer,
    Memory,
    addressed,
    uniform_if_possible,
)
from jaxlsq.ode.primitives import Mapped, batch_shape, integrator_of
from jaxlsq.ode.system import CACHED_SYSTEMS, System
from jaxlsq.problem.problem import standard_length


@lru_cache(maxsize=CACHED_SYSTEMS)
def _jaxpr(system: System, moving: tuple[int, ...], types: tuple[Any, ...]) -> Any:
    with jax.enable_x64(types[0][1] == np.float64), jax.default_matmul_precision("highest"):
        shapes = (jax.ShapeDtypeStruct(*each) for each in types)
        lengths = [jax.ShapeDtypeStruct((), np.int32)] * 2
        return integrator_of(system, moving).trace(*shapes, lengths=lengths).jaxpr


def _padded(system: System, moving: tuple[int, ...], shapes: list[Shape]) -> list[Shape]:
    """With room for more times and events, so that subjects of many lengths share one trace."""
    size, shapes = system.tree.num_leaves, list(shapes)
    places = system.tree.unflatten(range(size))
    for place, leaf in enumerate((*range(size), *moving)):
        if leaf == places.times or leaf in (places.events or ()):
            shape, axis = shapes[place], int(place >= size)
            shapes[place] = (*shape[:axis], standard_length(shape[axis]), *shape[axis + 1 :])
    return shapes


def integrated(
    memory: Memory,
    system: System,
    moving: tuple[int, ...],
    mapped: Mapped,
    args: Sequence[tuple[Lazy, np.dtype]],
    *,
    varying: bool,
    writes_out: bool,
) -> list[Lazy]:
    """The results of `integrate`, after the axes that are `mapped`."""
    graph, batch = memory.graph, batch_shape([array.shape for array, _ in args], mapped)
    levels = [[level for level, flags in enumerate(mapped) if flags[i]] for i in range(len(args))]
    given = [array.shape[len(own) :] for (array, _), own in zip(args, levels, strict=True)]
    padded = _padded(system, moving, given)
    types = tuple((shape, dtype) for shape, (_, dtype) in zip(padded, args, strict=True))
    closed, kinds = _jaxpr(system, moving, types), [scalars.type_of(args[0][1])]
    run = IntegratorInterpreter(
        memory, varying=varying, writes_out=writes_out, guards=system.needs_guards
    )
    arrays = [
        run.indexable(array, dtype, any_length=shape != room) if array.shape else array.settled()
        for (array, dtype), shape, room in zip(args, given, padded, strict=True)
    ]
    events = system.tree.unflatten(given[: system.tree.num_leaves]).events
    lengths = [
        run.fixed(np.int32(length), np.dtype(np.int32))
        for length in (given[0][0], events.times[0] if events else 0)
    ]
    shapes = [given[0] + closed.out_avals[0].shape[1:], closed.out_avals[1].shape]

    def solved(place: Sequence[Any]) -> list[Lazy]:
        def part(array: Lazy, own: list[int], shape: Shape) -> Lazy:
            outer = tuple(place[level] for level in own)
            return Lazy(shape, lambda i: array.at(outer + tuple(i)), True)

        with graph.contracting():
            states, progress = run.run(closed, [*map(part, arrays, levels, padded), *lengths])
        written = states.buffer.written()  # type: ignore[attr-defined]
        return [addressed(shapes[0], lambda: written), progress.settled()]

    if not batch:
        return solved(())
    buffers = [memory.buffer(math.prod(batch + shape), kinds, varying) for shape in shapes]

    def one(flat: Node, _: list[Node]) -> list[Node]:
        strides = (math.prod(batch[level + 1 :]) for level in range(len(batch)))
        rows = (flat / stride for stride in strides)
        place = [row - row / size * size for row, size in zip(rows, batch, strict=True)]
        for array, buffer in zip(solved(place), buffers, strict=True):
            memory.each(array, buffer.at(buffer.places(flat * math.prod(array.shape))[0]).write)
        return []

    graph.count(0, graph.constant(math.prod(batch), I64), [], one)
    done = [buffer.written() for buffer in buffers]
    return [addressed(batch + s, lambda b=b: b) for s, b in zip(shapes, done, strict=True)]  # type: ignore[misc]


def ordered(memory: Memory, keys: Lazy, dtype: np.dtype) -> Lazy:
    """`argsort` by a bitonic network, whose steps are the same in every lane."""
    graph, length, size = memory.graph, keys.shape[-1], math.prod(keys.shape)
    end = graph.constant(length, I64)

    def sort(values: Buffer, places: Buffer) -> None:
        def exchange(i: Node, j: Node) -> None:
            pairs = [[b.read(k, changes=True) for k in (i, j)] for b in (values, places)]
            swaps = pairs[0][1] < pairs[0][0]
            for buffer, (a, b) in zip((values, places), pairs, strict=True):
                buffer.write(i, select(swaps, b, a))
                buffer.write(j, select(swaps, a, b))

        def begin(i: Node, carried: list[Node]) -> list[Node]:
            places.write(i, i.convert(I32))
            value = values.read(i, changes=True)
            return [value, carried[1] | (value < carried[0])]

        def merge(level: Node, _: list[Node]) -> list[Node]:
            def sweep(turn: Node, _: list[Node]) -> list[Node]:
                half = end.like(1) << level - turn
                flip = select(turn.eq(0), 2 * half - 1, half)

                def compare(i: Node, _: list[Node]) -> list[Node]:
                    graph.when((i < (i ^ flip)) & ((i ^ flip) < end), lambda: exchange(i, i ^ flip))
                    return []

                return graph.count(0, end, [], compare)

            return graph.count(0, level + 1, [], sweep)

        first = values.read(0, changes=True)
        is_mixed = graph.count(0, end, [first, first < first], begin)[1]
        levels = end.like(max((length - 1).bit_length(), 1))
        graph.when(graph.any(is_mixed), lambda: graph.count(0, levels, [], merge))

    def build(varying: bool) -> Buffer:
        memory.each(keys, (values := memory.buffer(size, [scalars.type_of(dtype)], varying)).write)
        places = memory.buffer(size, [I32], varying)

        def one(first: Node, _: list[Node]) -> list[Node]:
            sort(*(buffer.at(buffer.places(first)[0]) for buffer in (values, places)))
            return []

        graph.count(0, end.like(size), [], one, length)
        return places.written()

    return addressed(keys.shape, memory.later(lambda: uniform_if_possible(build)))
