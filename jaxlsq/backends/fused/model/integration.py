"""Interprets the integrator of differential equations, with a fit in each lane.

Vectors are in registers. Arrays from `loops.blank` are in memory, and are changed in place. A loop
goes on while any lane needs it, and a lane that does not keeps its values.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from jaxlsq.backends.fused.ir.graph import I32, I64, SCRATCH, Node, select
from jaxlsq.backends.fused.lowering import moves, scalars
from jaxlsq.backends.fused.lowering.interpret import Interpreter
from jaxlsq.backends.fused.lowering.lazy import (
    Lazy,
    Shape,
    UnsupportedError,
    all_entries,
    flat_index,
    indices,
    plain,
    regrouped,
)
from jaxlsq.backends.fused.model.mixing import MixingInterpreter, kinds_of
from jaxlsq.backends.fused.model.points import TOO_LARGE
from jaxlsq.backends.fused.model.stored import MOST_NODES, Buffer, Memory, as_node, matched
from jaxlsq.ode.loops import BLANK, WRITTEN_OUT

MOST_ROWS_WRITTEN_OUT = 4
"""A product with a larger matrix is a loop over its rows."""
_FOR_MIXING = frozenset(
    """cumsum cumprod cummax cummin scatter scatter-add scatter-mul gather""".split()  # noqa: SIM905
)
"""What the rates may use beyond the operations of one point."""


class _InMemory(Lazy):
    """Its `mask` has the lanes in which it is needed. The others' entries may be written over."""

    __slots__ = ("buffer", "mask")

    def __init__(self, shape: Shape, buffer: Buffer, mask: Node) -> None:
        self.buffer, self.mask = buffer, mask
        graph, kind, varying = buffer.address.graph, buffer.held, buffer.varying
        super().__init__(
            shape, lambda i: graph.load(self._place(i), kind, varying=varying, changes=True), True
        )

    def _place(self, index: Any) -> Node:
        """What is known of an address comes last, where an instruction adds it for nothing."""
        address, known, stride = self.buffer.address, 0, self.buffer.step * math.prod(self.shape)
        for i, size in zip(map(as_node, index), self.shape, strict=True):
            stride //= size
            address, known = (
                (address + i * stride, known) if type(i) is Node else (address, known + i * stride)
            )
        return address + known

    def write(self, index: Any, entry: Node) -> None:
        entry.graph.store(self._place(index), matched(entry, self.buffer.varying), space=SCRATCH)


class _InRegisters(Lazy):
    """A blank array whose places are all known when the code is written."""

    __slots__ = ("known",)

    def __init__(self, shape: Shape) -> None:
        self.known: dict[Any, Node] = {}
        super().__init__(shape, self.known.__getitem__)


def _is_changed_in_place(array: Lazy) -> bool:
    return isinstance(array, _InMemory | _InRegisters)


def _is_integer(node: Node) -> bool:
    """The integers that the integrator's loops carry are the same in every lane."""
    return node.type in (I32, I64)


class IntegratorInterpreter(MixingInterpreter):
    """If it is `varying`, the fits differ. With `writes_out`, speed matters more than size.

    Without `guards`, no product is tested for zero times infinity.
    """

    def __init__(self, memory: Memory, *, varying: bool, writes_out: bool, guards: bool) -> None:
        super().__init__(memory, 1)
        self.varying, self.writes_out, self.guards = varying, writes_out, guards
        self.mask = self.graph.constant(True, "i1")
        self._is_unrolling = False
        self._tables: dict[Any, Lazy] = {}
        self._home = self.graph.region

    def is_eager(self, shape: Shape) -> bool:
        return len(shape) < 2 and math.prod(shape) <= moves.MOST_UNROLLED

    def fold(self, combine: Any, name: str, index: Any, extent: Shape, term: moves.Entry) -> Any:
        is_short = math.prod(extent) <= moves.MOST_UNROLLED
        kind = Interpreter if is_short else MixingInterpreter
        return kind.fold(self, combine, name, index, extent, term)

    def fixed(self, value: Any, dtype: np.dtype) -> Lazy:
        array = super().fixed(value, dtype)
        if not array.shape:
            return array
        if (key := (array.shape, dtype, np.asarray(value).tobytes())) not in self._tables:
            with self.graph.inside(self._home):
                self._tables[key] = self.indexable(array, dtype)
        return self._tables[key]

    def indexable(self, array: Lazy, dtype: np.dtype, *, any_length: bool = False) -> Lazy:
        """It is copied to memory, in the present region, if it is read at a computed index. For
        `any_length` that is always a loop, so that the code does not depend on the length."""
        copy = self.memory.later(partial(self._copied, array, dtype, any_length))

        def at(index: Any) -> Any:
            if all(type(i) is int for i in index):
                return array.at(index)
            return copy().read(flat_index([*map(as_node, index)], array.shape))

        return array if array.is_addressed else Lazy(array.shape, at, is_addressed=True)

    def _copied(self, array: Lazy, dtype: np.dtype, is_loop: bool) -> Buffer:
        if is_loop or math.prod(array.shape) > 2 * moves.MOST_UNROLLED:
            return self.memory.copy(array, kinds_of(dtype))
        entries = array.entries()
        varying = any(getattr(entry, "varying", self.varying) for entry in entries)
        buffer = self.memory.buffer(len(entries), kinds_of(dtype), varying)
        for flat, entry in enumerate(entries):
            buffer.write(flat, entry)
        return buffer.written()

    def _apply(self, eqn: Any, args: list[Lazy]) -> list[Lazy]:
        if not self.guards and eqn.params.get("strict"):
            eqn = eqn.replace(params={"strict": False})
        kind = MixingInterpreter if eqn.primitive.name in _FOR_MIXING else Interpreter
        return kind._apply(self, eqn, args)

    def _scan(self, eqn: Any, *args: Lazy) -> list[Lazy]:
        return Interpreter._scan(self, eqn, *args)

    def _is_written_out(self, eqn: Any) -> bool:
        is_asked = self.writes_out and WRITTEN_OUT in str(eqn.source_info.name_stack)
        return self._is_unrolling or is_asked

    # Arrays.

    def _jit(self, eqn: Any, *args: Lazy) -> list[Lazy]:
        if eqn.params["name"] != BLANK:
            if self.graph.size > MOST_NODES:
                raise UnsupportedError(TOO_LARGE)
            return self.run(eqn.params["jaxpr"], args)
        aval = eqn.outvars[0].aval
        if self._is_written_out(eqn):
            return [_InRegisters(aval.shape)]
        buffer = self.memory.buffer(aval.size, kinds_of(aval.dtype), self.varying)
        return [_InMemory(aval.shape, buffer, self.mask)]

    def _firsts(self, starts: Sequence[Lazy], whole: Shape, part: Shape) -> list[Any]:
        """Plain numbers where they are known. The integrator's own indices are never outside."""
        found = []
        for start, size, length in zip(starts, whole, part, strict=True):
            node = start.at(())
            if node.is_constant() or size == length:
                found.append(min(max(node.attr, 0), size - length) if size > length else 0)
            else:
                is_counter = node.op == "phi" or (node.op == "add" and node.args[0].op == "phi")
                found.append(
                    node.convert(I64) if is_counter else moves.clamped(node, size - length)
                )
        return found

    def _dynamic_slice(self, eqn: Any, array: Lazy, *starts: Lazy) -> list[Lazy]:
        aval = eqn.outvars[0].aval
        firsts = self._firsts(starts, array.shape, aval.shape)
        if any(type(first) is Node for first in firsts):
            array = self.indexable(array, aval.dtype)

        def at(index: Any) -> Any:
            return array.at(tuple([first + i for first, i in zip(firsts, index, strict=True)]))

        if _is_changed_in_place(array):
            return [Lazy(aval.shape, at).settled()]
        return [Lazy(aval.shape, at, is_addressed=array.is_addressed)]

    def _squeeze(self, eqn: Any, array: Lazy) -> list[Lazy]:
        at = moves.REARRANGEMENTS["squeeze"](None, array, **eqn.params)
        return [Lazy(eqn.outvars[0].aval.shape, at, array.is_addressed)]

    def _dynamic_update_slice(self, eqn: Any, array: Lazy, new: Lazy, *starts: Lazy) -> list[Lazy]:
        if not _is_changed_in_place(array):
            return super()._dynamic_update_slice(eqn, array, new, *starts)
        firsts = self._firsts(starts, array.shape, new.shape)
        for index, entry in zip(indices(new.shape), new.entries(), strict=True):
            place = tuple([first + i for first, i in zip(firsts, index, strict=True)])
            if isinstance(array, _InRegisters):
                array.known[tuple(map(plain, place))] = entry
            elif isinstance(array, _InMemory):
                if self.mask is not array.mask:
                    entry = select(self.mask, entry, array.at(place))
                array.write(place, entry)
        return [array]

    def _dot_general(self, eqn: Any, *args: Lazy) -> list[Lazy]:
        vector, matrix = args
        if not isinstance(matrix, _InMemory):
            return super()._dot_general(eqn, *args)
        (rows, size), dtype = matrix.shape, eqn.outvars[0].aval.dtype
        vector = self.indexable(vector.settled(), dtype)

        def add(row: Any, sums: list[Node]) -> list[Node]:
            factor = vector.at((row,))
            return [total + factor * matrix.at((row, j)) for j, total in enumerate(sums)]

        sums = [scalars.constant(self.graph, 0, dtype)] * size
        if rows > MOST_ROWS_WRITTEN_OUT:
            end = self.graph.constant(rows, I64)
            return [Lazy.of((size,), self.graph.count(0, end, self._carried(sums), add))]
        for row in range(rows):
            sums = add(row, sums)
        return [Lazy.of((size,), sums)]

    # Control flow.

    def _carried(self, nodes: Sequence[Node]) -> list[Node]:
        return [self.graph.splat(n) if self.varying and not _is_integer(n) else n for n in nodes]

    @contextmanager
    def _within(self, mask: Node) -> Iterator[None]:
        before, self.mask = self.mask, self.mask & mask if mask.varying else self.mask
        try:
            yield
        finally:
            self.mask = before

    def _needed(self, mask: Node) -> Node:
        return self.graph.any(mask & self.mask if mask.varying else mask)

    def _while(self, eqn: Any, *args: Lazy) -> list[Lazy]:
        params, graph = eqn.params, self.graph
        split, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

        def holds(arrays: Sequence[Lazy]) -> Node:
            return self.run(params["cond_jaxpr"], [*args[:split], *arrays])[0].at(())

        def advance(arrays: Sequence[Lazy]) -> list[Lazy]:
            return self.run(params["body_jaxpr"], [*args[split:end], *arrays])

        arrays, first = list(args[end:]), holds(args[end:])
        if self._is_written_out(eqn) and first.is_constant():
            before, self._is_unrolling = self._is_unrolling, True
            while holds(arrays).attr:
                arrays = advance(arrays)
            self._is_unrolling = before
            return arrays
        initial, rebuilt = _in_registers(arrays)
        initial = self._carried(initial)
        is_masked = first.varying or (
            self.varying and not all(map(_is_integer, _read_by(params, arrays)))
        )

        def looped() -> list[Node]:
            start = graph.splat(first & self.mask) if is_masked else first
            with graph.loop() as loop:
                carried, active = list(map(loop.carry, initial)), loop.carry(start)
                with self._within(active):
                    found = _in_registers(advance(rebuilt(carried)))[0]
                    again = holds(rebuilt(found))
                if is_masked:
                    found = [select(active, *pair) for pair in zip(found, carried, strict=True)]
                    again &= active
                if any(new.varying > old.varying for new, old in zip(found, carried, strict=True)):
                    raise UnsupportedError("a kernel has no form of it", "while")
                loop.update([*carried, active], [*found, again])
                loop.again = graph.any(again)
            return [loop.results[node] for node in carried]

        return rebuilt(graph.branch(self._needed(first), looped, lambda: initial))

    def _cond(self, eqn: Any, which: Lazy, *args: Lazy) -> list[Lazy]:
        number, branches = which.at(()), eqn.params["branches"]
        if len(branches) != 2 or any(var.aval.dtype.kind == "c" for var in eqn.outvars):
            return super()._cond(eqn, which, *args)
        wanted = number.args[0] if number.op == "convert" else number.ne(0)
        wanted = wanted if wanted.type == "i1" else number.ne(0)
        if wanted.is_constant():
            return self.run(branches[wanted.attr], args)
        rebuilders: list[Callable[[Sequence[Node]], list[Lazy]]] = []

        def side(taken: bool) -> list[Node]:
            with self._within(wanted if taken else ~wanted):
                found, rebuilt = _in_registers(self.run(branches[taken], args))
            rebuilders.append(rebuilt)
            return found

        if not wanted.varying:
            found = self.graph.branch(wanted, partial(side, True), partial(side, False))
            return rebuilders[0](found)
        # Most often no lane takes the second branch, and every lane takes the first.
        kinds: list[str] = []

        def first() -> list[Node]:
            found = side(False)
            kinds.extend(node.type for node in found)
            return found

        otherwise = self.graph.branch(
            self._needed(~wanted), first, lambda: [self.graph.constant(0, k) for k in kinds]
        )
        found = self.graph.branch(
            self._needed(wanted),
            lambda: [select(wanted, *pair) for pair in zip(side(True), otherwise, strict=True)],
            lambda: otherwise,
        )
        return rebuilders[0](found)


def _read_by(params: Any, arrays: Sequence[Lazy]) -> list[Node]:
    """The carried values that a loop's condition reads."""
    jaxpr = params["cond_jaxpr"].jaxpr
    used = {id(atom) for eqn in jaxpr.eqns for atom in eqn.invars} | set(map(id, jaxpr.outvars))
    pairs = zip(jaxpr.invars[params["cond_nconsts"] :], arrays, strict=True)
    return all_entries([array for var, array in pairs if id(var) in used])


def _in_registers(arrays: Sequence[Lazy]) -> tuple[list[Node], Callable[..., list[Lazy]]]:
    """The entries of those that are; and a function from others in their place to the arrays."""
    held = [array for array in arrays if not _is_changed_in_place(array)]

    def rebuilt(entries: Sequence[Node]) -> list[Lazy]:
        found = iter(regrouped(entries, [array.shape for array in held]))
        return [array if _is_changed_in_place(array) else next(found) for array in arrays]

    return all_entries(held), rebuilt
