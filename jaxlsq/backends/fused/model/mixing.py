"""The primitives that mix a curve's points, as loops over arrays in memory.

Other operations stay lazy, and are fused into the loops that use them. What is dear to compute is
stored, since each parameter's slope reads it again.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from jax.extend.core import jaxprs_in_params

from jaxlsq.backends.fused.ir.graph import I64, Node, select
from jaxlsq.backends.fused.lowering import moves, scalars
from jaxlsq.backends.fused.lowering.interpret import PRIMITIVES as POINTWISE
from jaxlsq.backends.fused.lowering.interpret import Interpreter
from jaxlsq.backends.fused.lowering.lazy import (
    Lazy,
    Ramp,
    Shape,
    UnsupportedError,
    flat_index,
    full_index,
    indices,
    plain,
)
from jaxlsq.backends.fused.math.special import LIBRARY
from jaxlsq.backends.fused.model import convolution
from jaxlsq.backends.fused.model.stored import (
    Buffer,
    Memory,
    VariesError,
    addressed,
    as_node,
    from_parts,
    matched,
    parts_of,
    uniform_if_possible,
)
from jaxlsq.tracing.analysis import primitives_in
from jaxlsq.tracing.convolution import is_of_vectors
from jaxlsq.tracing.program import CALLS, scan_operands

_RUNNING = {"cumsum": "add", "cumprod": "mul", "cummax": "max", "cummin": "min"}
_SCATTERS = {"scatter": None, "scatter-add": "add", "scatter-mul": "mul"}
_ORDERED = (*_RUNNING, *_SCATTERS, "dynamic_update_slice", "jaxlsq_ode", "jaxlsq_order")
PRIMITIVES = POINTWISE.union(_ORDERED, ["conv_general_dilated"])
_EXPENSIVE = frozenset([*LIBRARY, "div", "sqrt", "rsqrt", "gather"])
MOST_WRITTEN_OUT = 8
"""A longer sum is a loop, with this many partial sums so that none waits for another."""
MOST_IN_REGISTERS = 16
"""A scan carries a larger array in memory."""
MOST_KEPT, ALWAYS_KEPT = 16, 4096
"""A dear array is stored if it has up to this many entries for each point, or this many in all."""
LONG_FUNCTION, MOST_KEPT_LONG = 100, 256
"""The like for a function of over so many operations, which a sum would write out many times."""


def kinds_of(dtype: np.dtype) -> list[str]:
    return [scalars.type_of(dtype)] * (1 + (dtype.kind == "c"))


def is_sequential(op: Any) -> bool:
    """Whether an operation writes in an order, or has a loop that is longer than it is wide."""
    name = op.primitive.name
    bodies: list[Any] = list(jaxprs_in_params(op.params))
    if name == "scan" and op.params["length"] > max(v.aval.size for v in bodies[0].outvars):
        return True
    return name in _ORDERED or any(is_sequential(eqn) for body in bodies for eqn in body.eqns)


def _are_square(*arrays: Lazy) -> bool:
    return all(len(array.shape) == 2 and len(set(array.shape)) == 1 for array in arrays)


class Patched(Lazy):
    """An array with single entries replaced, as a Python loop over the points leaves it."""

    __slots__ = ("base", "patches")

    def __init__(self, base: Lazy, patches: dict[int, Any]) -> None:
        if isinstance(base, Patched):
            patches, base = base.patches | patches, base.base
        self.base: Lazy = base
        self.patches: dict[int, Any] = patches

        def at(index: Any) -> Any:
            flat = flat_index(index, base.shape)
            low, high = flat.span if isinstance(flat, Ramp) else (flat, flat)
            is_patched = flat in patches or (low < high and any(low <= i <= high for i in patches))
            return patches[plain(flat)] if is_patched else base.at(index)

        super().__init__(base.shape, at)


class MixingInterpreter(Interpreter):
    def __init__(self, memory: Memory, points: int) -> None:
        super().__init__(memory.graph)
        self.memory, self.points = memory, points

    def position(self, index: Any, dtype: np.dtype) -> Any:
        if isinstance(index, Ramp):
            return scalars.converted(index.node(), dtype)
        return super().position(index, dtype)

    def _stored(self, array: Lazy, var: Any) -> Lazy:
        return self.memory.stored(array, kinds_of(var.aval.dtype))

    def _apply(self, eqn: Any, args: list[Lazy]) -> list[Lazy]:
        name = eqn.primitive.name
        if name in _RUNNING:
            return [self._running(eqn, *args)]
        if name in _SCATTERS:
            return [self._scattered(eqn, *args)]
        if name in ("gather", "dynamic_slice"):
            args[0] = self._indexable(args[0], eqn.invars[0])
        found = super()._apply(eqn, args)
        size = math.prod(found[0].shape) if found else 0
        if name == "dot_general" and size <= MOST_IN_REGISTERS and _are_square(*args, *found):
            return [found[0].settled()]
        is_matrix = name in ("concatenate", "stack") and _are_square(*found)
        if is_matrix and size <= MOST_IN_REGISTERS and self.graph.region is self.graph.root:
            # Else each loop over its entries would be cut into a loop for each.
            return [self._indexable(found[0], eqn.outvars[0], Node | Ramp)]
        # A clipped index usually serves several tables.
        is_index = name == "min" and eqn.outvars[0].aval.dtype.kind == "i"
        is_expensive = (
            (name in _EXPENSIVE or is_index)
            and name != "strict_product"
            and size <= max(MOST_KEPT * self.points, ALWAYS_KEPT)
        )
        if name in CALLS and size <= MOST_KEPT_LONG * self.points:
            is_expensive = len(found) == 1 and len([*primitives_in(eqn)]) > LONG_FUNCTION
        if size > 1 and (is_expensive or name == "dot_general" or name in moves.REDUCTIONS):
            return [self._stored(found[0], eqn.outvars[0])]
        return found

    def _indexable(self, array: Lazy, var: Any, computed: Any = Node) -> Lazy:
        """The array is stored only if it is read at a computed index."""
        stored = self._stored(array, var)

        def at(index: Any) -> Any:
            return (stored if any(isinstance(i, computed) for i in index) else array).at(index)

        return Lazy(array.shape, at, is_addressed=True)

    def fold(self, combine: Any, name: str, index: Any, extent: Shape, term: moves.Entry) -> Any:
        count, together = math.prod(extent), MOST_WRITTEN_OUT
        if count <= together:
            return super().fold(combine, name, index, extent, term)
        outer = next((i for i in index if isinstance(i, Ramp)), None)
        together = together if len(extent) == 1 and count >= 4 * together else 1
        # Each partial sum begins with a term, so that no rule needs a neutral value.
        sums = [term(full_index(i, extent)) for i in range(together)]
        # The rest of one long sum is a loop of two or more turns, whatever the length.
        has_tail = together > 1 and outer is None
        left = (count - 2) % together + 2 if has_tail else count % together
        turns, parts = (count - left) // together - 1, len(parts_of(sums[0]))

        def add(turn: Any, carried: list[Node], varying: bool) -> list[Node]:
            terms = [term(full_index(turn + i, extent)) for i in range(len(carried) // parts)]
            totals = (from_parts(carried[i : i + parts]) for i in range(0, len(carried), parts))
            with self.graph.contracting(name == "dot_general"):
                return _flat(map(combine, totals, terms), varying)

        def build(varying: bool) -> list[Node]:
            places, visit = Ramp.of(together, [together], (turns,)), partial(add, varying=varying)
            found = self.memory.over(places, visit, _flat(sums, varying), outer)
            if has_tail:
                tail = Ramp.of(count - left, [1], (left,))
                found[:parts] = self.memory.over(tail, visit, found[:parts])
            return found

        found = uniform_if_possible(build)
        sums = [from_parts(found[i : i + parts]) for i in range(0, len(found), parts)]
        rest = (term(full_index(i, extent)) for i in range(count - left * (not has_tail), count))
        return reduce(combine, [*sums, *rest])

    def _running(self, eqn: Any, array: Lazy) -> Lazy:
        """A cumulative sum, or the like."""
        axis, dtype, graph = eqn.params["axis"], eqn.invars[0].aval.dtype, self.graph
        combine, shape = scalars.rule(_RUNNING[eqn.primitive.name], dtype, {}), array.shape
        length, stride, size = shape[axis], math.prod(shape[axis + 1 :]), math.prod(shape)
        first, step = ((length - 1) * stride, -stride) if eqn.params["reverse"] else (0, stride)

        def build() -> Buffer:
            terms = self.memory.copy(array, kinds_of(dtype))
            out = self.memory.buffer(size, terms.kinds, terms.varying)

            def one_row(start: Any, _: list[Node]) -> list[Node]:
                def add(i: Node, total: list[Node]) -> list[Node]:
                    place = i * step + as_node(start)
                    out.write(place, found := combine(from_parts(total), terms.read(place)))
                    return parts_of(found)

                out.write(start, entry := terms.read(start))
                return graph.count(1, graph.constant(length, I64), parts_of(entry), add)[:0]

            rows = (size // (length * stride), stride)
            self.memory.over(Ramp.of(first, [length * stride, 1], rows), one_row)
            return out.written()

        return addressed(shape, self.memory.later(build)) if length > 1 else array

    def _conv_general_dilated(self, eqn: Any, *args: Lazy) -> list[Lazy]:
        sizes, (before, after) = [array.shape[-1] for array in args], eqn.params["padding"][0]
        aval, shapes = eqn.outvars[0].aval, [array.shape for array in args]
        if not is_of_vectors(eqn.params, shapes) or max(before, after) >= sizes[1]:
            raise UnsupportedError("a kernel takes only that of two vectors", eqn.primitive.name)
        if any(var.aval.dtype != aval.dtype for var in eqn.invars) or aval.dtype.kind != "f":
            raise UnsupportedError("a kernel takes only a real one", eqn.primitive.name)
        margin, kinds = convolution.margin(self.memory), kinds_of(aval.dtype)
        operands = self.memory.later(lambda: [self.memory.copy(a, kinds, margin) for a in args])
        return [convolution.correlation(self.memory, operands, sizes, before, aval.shape[-1])]

    # Writing into an array.

    def _updated(self, eqn: Any, array: Lazy, updates: Lazy, place_of: Any, rule: Any) -> Lazy:
        """`place_of(index)` gives the flat place of an update, or the array's size to drop it."""
        dtype, size = eqn.outvars[0].aval.dtype, math.prod(array.shape)
        combine = rule and scalars.rule(rule, dtype, {})
        if math.prod(updates.shape) == 1:
            place, (new,) = place_of(indices(updates.shape)[0]), updates.entries()
            if place.is_constant() and place.attr < size:
                old = combine and array.at(full_index(place.attr, array.shape))
                return Patched(array, {place.attr: combine(old, new) if combine else new})

        def build(varying: bool) -> Buffer:
            out = self.memory.buffer(size + 1, kinds_of(dtype), varying)
            self.memory.each(array, out.write)

            def write(flat: Any, new: Any) -> None:
                if (place := place_of(full_index(flat, updates.shape))).varying:
                    why = "a kernel takes one only at places that are the same in every fit"
                    raise UnsupportedError(why, eqn.primitive.name)
                out.write(place, combine(out.read(place, changes=True), new) if combine else new)

            self.memory.each(updates, write)
            return out.written()

        return addressed(array.shape, self.memory.later(partial(uniform_if_possible, build)))

    def _dynamic_update_slice(self, eqn: Any, array: Lazy, new: Lazy, *starts: Lazy) -> list[Lazy]:
        lasts = [whole - part for whole, part in zip(array.shape, new.shape, strict=True)]
        firsts = [moves.clamped(s.at(()), last) for s, last in zip(starts, lasts, strict=True)]

        def place_of(index: Any) -> Node:
            return flat_index(
                [a + as_node(i) for a, i in zip(firsts, index, strict=True)], array.shape
            )

        return [self._updated(eqn, array, new, place_of, None) if starts else new]

    def _scattered(self, eqn: Any, array: Lazy, starts: Lazy, updates: Lazy) -> Lazy:
        numbers, shape = eqn.params["dimension_numbers"], array.shape
        if numbers.operand_batching_dims:
            raise UnsupportedError("a kernel has no form of it", eqn.primitive.name)
        axes = [axis for axis in range(len(shape)) if axis not in numbers.inserted_window_dims]
        windows = dict(zip(axes, numbers.update_window_dims, strict=True))

        def place_of(index: Any) -> Node:
            batch = [i for axis, i in enumerate(index) if axis not in numbers.update_window_dims]
            zero = self.graph.constant(0, I64)
            at = [
                zero + as_node(index[windows[a]]) if a in axes else zero for a in range(len(shape))
            ]
            inside = zero.eq(0)
            for k, axis in enumerate(numbers.scatter_dims_to_operand_dims):
                given = starts.at((*batch, k)).convert(I64)
                last = shape[axis] - (updates.shape[windows[axis]] if axis in axes else 1)
                at[axis] += moves.clamped(given, last)
                if eqn.params["mode"].name != "CLIP":
                    inside &= (given >= 0) & (given <= last)
            return select(inside, zero + flat_index(at, shape), math.prod(shape))

        return self._updated(eqn, array, updates, place_of, _SCATTERS[eqn.primitive.name])

    # Recurrences.

    def _scan(self, eqn: Any, *args: Lazy) -> list[Lazy]:
        if not eqn.params["length"]:
            raise UnsupportedError("it has no steps", "scan")
        consts, carry, scanned = scan_operands(eqn, args)
        variables = eqn.invars[len(args) - len(scanned) :]
        scanned = [self._stored(array, var) for array, var in zip(scanned, variables, strict=True)]

        def build() -> list[Lazy]:
            """Each result is uniform until it proves not to be."""
            varying = [False] * len(eqn.outvars)
            while True:
                try:
                    return _Scan(self, eqn, varying).run(consts, carry, scanned)
                except _ResultsVaryError:
                    continue

        results = self.memory.later(build)

        def result(i: int, var: Any) -> Lazy:
            return Lazy(var.aval.shape, lambda index: results()[i].at(index))

        return [result(*pair) for pair in enumerate(eqn.outvars)]


class _ResultsVaryError(Exception):
    """A scan is to be written again, with more of its results varying."""


def _flat(entries: Any, varying: bool) -> list[Node]:
    return [matched(part, varying) for entry in entries for part in parts_of(entry)]


class _Scan:
    """A small carry is in registers. A large one has two buffers: a step reads one, writes one."""

    def __init__(self, interpreter: MixingInterpreter, eqn: Any, varying: list[bool]) -> None:
        self.interpreter, self.memory, self.params = interpreter, interpreter.memory, eqn.params
        self.avals, self.varying = [var.aval for var in eqn.outvars], varying

    def _buffer(self, i: int) -> Buffer:
        return self.memory.buffer(
            self.avals[i].size, kinds_of(self.avals[i].dtype), self.varying[i]
        )

    def _each_result(self, function: Callable[..., Any], *results: Sequence[Any]) -> list[Any]:
        found, before = [], list(self.varying)
        for i, each in enumerate(zip(*results, strict=False)):
            try:
                found.append(function(i, *each))
            except VariesError:
                self.varying[i] = True
        if before != self.varying:
            raise _ResultsVaryError
        return found

    def run(self, consts: Sequence[Lazy], carry: Sequence[Lazy], scanned: list[Lazy]) -> list[Lazy]:
        graph, length, count = self.memory.graph, self.params["length"], len(carry)
        is_large = [i >= count or a.size > MOST_IN_REGISTERS for i, a in enumerate(self.avals)]
        buffers = {i: self._buffer(i) for i, large in enumerate(is_large) if large}

        def put(i: int, array: Lazy, addresses: list[Node]) -> list[Node]:
            """What the loop carries for this result."""
            if not is_large[i]:
                return _flat(array.entries(), self.varying[i])
            self.memory.each(array, buffers[i].at(addresses[1]).write)
            return addresses[::-1]

        def got(i: int, nodes: list[Node]) -> Lazy:
            shape, parts = self.avals[i].shape, len(kinds_of(self.avals[i].dtype))
            if is_large[i]:
                buffer = buffers[i].at(nodes[0]).written()
                return addressed(shape, lambda: buffer)
            return Lazy.of(
                shape, [from_parts(nodes[k : k + parts]) for k in range(0, len(nodes), parts)]
            )

        pairs = [
            [self._buffer(i).address, buffers[i].address] if is_large[i] else []
            for i in range(count)
        ]
        initial = self._each_result(put, carry, pairs)
        with graph.loop() as loop:
            turn, held = (
                loop.carry(graph.constant(0, I64)),
                [[*map(loop.carry, n)] for n in initial],
            )
            step = length - 1 - turn if self.params["reverse"] else turn
            rows = [Lazy(a.shape[1:], lambda i, a=a: a.at((step, *i))) for a in scanned]  # type: ignore[misc]
            inputs = [*consts, *map(got, range(count), held), *rows]
            found = self.interpreter.run(self.params["jaxpr"], inputs)

            def finish(i: int, array: Lazy) -> list[Node]:
                if i < count:
                    return put(i, array, held[i])
                row = buffers[i].places(step * math.prod(array.shape))[0]
                self.memory.each(array, buffers[i].at(row).write)
                return []

            for nodes, after in zip(held, self._each_result(finish, found), strict=False):
                loop.update(nodes, after)
            loop.update([turn], [turn + 1])
            loop.again = turn + 1 < length
        ends = [[loop.results[node] for node in nodes] for nodes in held]
        ends += [[buffers[i].address] for i in range(count, len(self.avals))]
        return list(map(got, range(len(ends)), ends))
