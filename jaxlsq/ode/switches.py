"""The places at which the rates may jump or have a corner, read from their program.

A comparison switches where its two sides are equal, `floor` and its like at whole numbers, and a
table at its knots. The integrator steps up to each, so that it passes over no short pulse, and
gives the sensitivities the jump that comes of moving the switch.

A pulse may also be made of the corners of `min`, `max` and `abs`. Those of a state count only where
they may make one: the control of error finds a lone corner, such as that of `max(y, 0)`.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array
from jaxlsq.ode.shapes import CORNERS, folded, paired, shifted
from jaxlsq.tracing.dependence import after, before, giving, is_real
from jaxlsq.tracing.program import Op, Program

_COMPARISONS = ("lt", "le", "gt", "ge")
_ROUNDINGS = ("floor", "ceil", "round", "rem")
_LOOKUPS = ("gather", "dynamic_slice")
_VIEWS = ("squeeze", "reshape", "broadcast_in_dim", "convert_element_type", "copy")


class _Switch(NamedTuple):
    kind: Literal["comparison", "sign", "corner", "floor", "ceil", "round", "rem", "knot", "index"]
    operands: tuple[Any, ...]
    size: int
    is_timed: bool
    """Whether it does not depend on the states, so that it can be foreseen."""


class Reading(NamedTuple):
    """`(q,)` each."""

    side: Array
    """It changes at a switch."""
    ahead: Array
    behind: Array
    """Smooth functions that are zero at the next switch, as they rise and as they fall."""


class Switches:
    def __init__(self, program: Program) -> None:
        self._found = list(dict.fromkeys(_Finder(program).switches()))
        operands = tuple(v for switch in self._found for v in switch.operands)
        self._program = giving(program, operands)
        sizes = [s.size for s in self._found]
        self.is_timed = np.repeat([s.is_timed for s in self._found], sizes)
        self.may_jump = np.repeat([s.kind != "corner" for s in self._found], sizes)
        self.read = jax.jit(self._read)

    def __bool__(self) -> bool:
        return bool(self._found)

    def _read(self, t: Array, y: Array, inputs: Any) -> Reading:
        values = iter(self._program((t, y), inputs, for_xla=False))
        each = [_reading(s.kind, *(next(values) for _ in s.operands)) for s in self._found]
        return Reading._make(
            jnp.concatenate([part.astype(y.dtype).ravel() for part in parts])
            for parts in zip(*(jnp.broadcast_arrays(*one) for one in each), strict=True)
        )


def _reading(kind: str, x: Array, *others: Array) -> tuple[Array, Array, Array]:
    if kind in ("comparison", "sign"):
        gap = x - others[0] if kind == "comparison" else x
        return others[-1], gap, gap
    if kind == "corner":
        gap = x - others[0] if others else x
        return gap > 0, gap, gap
    if kind == "index":
        return x, np.nan, np.nan
    if kind == "knot":
        table, index = others[0], others[1].reshape(x.shape)
        return index, x - table.at[index + 1].get(mode="clip"), x - table.at[index].get(mode="clip")
    x = x / others[0] if kind == "rem" else {"floor": x, "ceil": -x, "round": x + 0.5}[kind]
    side = lax.stop_gradient(jnp.floor(x))
    return side, x - side - 1, x - side


class _Finder:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.makers: dict[Any, Op] = {v: op for op in program.ops for v in op.outs}
        self.moving = after(program, program.params)
        self.of_states = after(program, program.params[1:])
        self._is_real = partial(is_real, program)

    def _before(self, variable: Any) -> set[Any]:
        return before(self.program, [variable]) & (self.moving | {variable})

    def _knots(self, op: Op) -> tuple[Any, ...] | None:
        """If it is `x - table[i]`, as in any interpolation: x, the table and i."""
        lookup = self.makers.get(op.args[1]) if op.primitive.name == "sub" else None
        while lookup and lookup.primitive.name in _VIEWS:
            lookup = self.makers.get(lookup.args[0])
        if not (lookup and lookup.primitive.name in _LOOKUPS and len(lookup.args) == 2):
            return None
        x, (table, index), shape = op.args[0], lookup.args, self.program.shape
        is_table = len(shape(table)) == 1 and table not in self.moving and self._is_real(table)
        is_found = x in self.moving and x in self._before(index)
        is_one_each = np.prod(shape(index)) == np.prod(shape(x))
        return (x, table, index) if is_table and is_found and is_one_each else None

    def _pulsing(self, ops: list[Op]) -> set[Any]:
        """What follows the corners of states that may make a pulse: that of a value which rises and
        falls, and several of one value."""
        program, states = self.program, self.of_states
        corners = [op for op in ops if op.primitive.name in CORNERS and op.outs[0] in states]
        # One that is neither shifted nor half of a `clip` is a guard at zero, unless there are
        # the three that a peak needs.
        placed = shifted(program, states) | {v for op in corners for v in op.args}
        found = paired(program, states, (op for op in corners if op.outs[0] in placed))
        found += paired(program, states, corners, least=3)
        turning = folded(program, states)
        return after(program, found + [op.outs[0] for op in corners if turning & {*op.args}])

    def switches(self) -> Iterator[_Switch]:
        ops = [op for op in self.program.ops if not self.moving.isdisjoint(op.args)]
        known: set[Any] = set()
        """The steps of a search for a knot, and other whole numbers that are accounted for."""
        for x, table, index in filter(None, map(self._knots, ops)):
            known |= self._before(index) - self._before(x)
            yield self._switch("knot", x, table, index)
        unwatched = self.of_states - self._pulsing(ops)
        for op in ops:
            name, first, out = op.primitive.name, op.args[0], op.outs[0]
            if out in known:
                continue
            if name in CORNERS and self._is_real(first) and out not in unwatched:
                yield self._switch("corner", *op.args)
                continue
            is_cast = name == "convert_element_type" and op.params["new_dtype"].kind in "iu"
            if name in _COMPARISONS and any(map(self._is_real, op.args)):
                yield self._switch("comparison", *op.args, out)
            elif name == "sign" and self._is_real(first):
                yield self._switch("sign", first, out)
            elif (name in _ROUNDINGS or is_cast) and self._is_real(out if name == "rem" else first):
                yield self._switch("floor" if is_cast else name, *op.args)
            elif name in _LOOKUPS:
                for index in sorted(self.moving.intersection(op.args[1:])):
                    if known.isdisjoint(self._before(index)):
                        yield self._switch("index", index)
                continue
            else:
                continue
            known.add(out)

    def _switch(self, kind: Any, *operands: Any) -> _Switch:
        shapes = map(self.program.shape, operands[:1] if kind == "knot" else operands)
        size = int(np.prod(np.broadcast_shapes(*shapes)))
        return _Switch(kind, operands, size, self.of_states.isdisjoint(operands))
