"""The smooth pulses in the rates, read from their program, which no step may pass over unseen.

A step samples the rates at a few times, so its error says nothing of a pulse between them. But a
pulse is made by a function such as `exp` or `tanh`, which is flat unless its argument is near zero;
and an argument that depends on the time alone is known before the step. So a step may take such an
argument only a few times as near to zero, or as far from it. The steps then close in on a pulse, in
a number that grows as the logarithm of its sharpness, and the control of error does the rest.

An argument that depends on a state is known only after the step, which is then refused if it went
too far. Of the states, only a divisor or a base that may rise and fall counts.

| argument | of | a step takes it at most |
| --- | --- | --- |
| exponent | `exp`, `tanh` and their like; n log x, of a power | `WIDTH` past 1/8 or 8 times it |
| divisor | a quotient, as in a Lorentzian | half its size past zero |
| phase | a sine that is sharpened, as by a threshold or a power | to the next crest or zero |
"""

from collections.abc import Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array
from jaxlsq.ode.loops import at_least, at_most, where
from jaxlsq.ode.shapes import SUMS, folded, paired, shifted
from jaxlsq.tracing.dependence import after, before, giving, is_real
from jaxlsq.tracing.program import Op, Program

WIDTH = 2.0
"""Of an exponent: so far from zero, each of the functions has done most of its turning."""
MOST_GROWTH = 8
"""Of an argument in one step. The first stage of a step then samples a pulse that begins it."""
SHORTENING = 4
"""Of a step that would take an argument too far, although its slope did not show that."""
NARROWEST = 1e-9
"""No step is held under this share of the gap between two times."""
AT_CREST, PAST_CREST = 1e-6, 0.05
"""A phase so near a crest is at it, and one that is not linear may overshoot by so much."""
HIGH_POWER = 5
_GROWING = ("exp", "exp2", "expm1", "sinh", "cosh")
_SATURATING = ("tanh", "logistic", "erf", "erfc", "atan")
_SINES = ("sin", "cos")
_STEPPED = ("sign", "floor", "ceil", "round")
_THRESHOLDS = ("lt", "le", "gt", "ge", "min", "max", "clamp", *_STEPPED)

_Argument = tuple[Literal["exponent", "power", "divisor", "phase"], tuple[Any, ...]]
"""Its kind, and its variable; for a power, the base and the exponent."""


class Pulses:
    def __init__(self, program: Program, *, of_states: bool) -> None:
        self._found = list(dict.fromkeys(_arguments(program, of_states)))
        outputs = (v for _, variables in self._found for v in variables if type(v) is not float)
        self._program = giving(program, outputs)
        self.longest, self.share = jax.jit(self._longest), jax.jit(self._share)

    def __len__(self) -> int:
        return len(self._found)

    def _read(self, t: Array, y: Array | None, inputs: Any) -> list[Array]:
        values, found = iter(self._program((t, y), inputs, for_xla=False)), []
        for _, variables in self._found:
            x, *power = (v if type(v) is float else next(values) for v in variables)
            found.append(jnp.asarray(power[0] * jnp.log(abs(x)) if power else x, t.dtype))
        return found

    def _longest(self, t: Array, inputs: Any, way: Array, length: Array, least: Array) -> Array:
        """The longest step from `t` of at most this `length`. None is held under the `least`."""
        starts, slopes = jax.jvp(lambda t: self._read(t, None, inputs), (t,), (way,))
        h, ranges = length, []
        for (kind, _), start, slope in zip(self._found, starts, slopes, strict=True):
            size, sign = abs(start), where(start < 0, -1, np.ones((), t.dtype))
            low, high, slack = _range(kind, size)
            distance = where(sign * slope > 0, high - size, size - low) / abs(slope)
            h = at_most(h, where(distance < np.inf, distance, np.inf).min())
            ranges.append((sign, low - slack, high + slack, lax.is_finite(start)))

        def shortened(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            h, is_far = carry[0] / SHORTENING, np.False_
            ends = self._read(t + way * h, None, inputs)
            for end, (sign, low, high, was_finite) in zip(ends, ranges, strict=True):
                is_outside = (sign * end < low) | (sign * end > high)
                is_far = where(was_finite, is_outside, lax.is_finite(end)).any() | is_far
            return h, is_far & (h > least)

        h = lax.while_loop(lambda carry: carry[1], shortened, (SHORTENING * h, np.True_))[0]
        return at_least(h, least)

    def _share(self, t: Array, y: Array, inputs: Any, h: Array, new: Array, slope: Array) -> Array:
        """Of a step from `y` to `new`, the share to take instead; infinite if it may stand.

        The arguments are followed along its chord, and along half of the first `slope`, which is as
        far as a state gets that turns back within it.
        """
        starts, along = jax.linearize(lambda t, y: self._read(t, y, inputs), t, y)
        moves = along(h, new - y), along(h / 2, h / 2 * slope)
        ends, share, is_far = self._read(t + h, new, inputs), np.array(np.inf, t.dtype), np.False_
        for (kind, _), start, end, *changes in zip(self._found, starts, ends, *moves, strict=True):
            size, sign = abs(start), where(start < 0, -1, np.ones((), t.dtype))
            low, high, slack = _range(kind, size)
            is_outside = (sign * end < low - slack) | (sign * end > high + slack)
            is_far = where(lax.is_finite(start), is_outside, lax.is_finite(end)).any() | is_far
            for change in changes:
                room = where(sign * change > 0, high - size, size - low)
                is_beyond = (abs(change) > room + slack) & lax.is_finite(change) & (room > 0)
                share = at_most(share, where(is_beyond, room / abs(change), np.inf).min())
        return where(is_far & (share == np.inf), 1 / SHORTENING, share)


def _range(kind: str, size: Array) -> tuple[Any, Array, Any]:
    """Where a step may take an argument that is this far above zero, and by how much it may err."""
    if kind == "phase":
        quarters = size * (2 / np.pi)
        low, high = jnp.ceil(quarters - AT_CREST) - 1, jnp.floor(quarters + AT_CREST) + 1
        return low * (np.pi / 2), high * (np.pi / 2), PAST_CREST
    if kind == "divisor":
        return -size / 2, MOST_GROWTH * size, size / 2
    return size / MOST_GROWTH - WIDTH, MOST_GROWTH * size + WIDTH, WIDTH


def _power(op: Op) -> Any:
    """The exponent, if it may be a high power."""
    if op.primitive.name == "integer_pow" and abs(op.params["y"]) >= HIGH_POWER:
        return float(op.params["y"])
    return op.args[1] if op.primitive.name == "pow" else None


def _divisor(op: Op) -> Any:
    name = op.primitive.name
    is_reciprocal = name == "rsqrt" or (name == "integer_pow" and op.params["y"] < 0)
    return op.args[1] if name == "div" else op.args[0] if is_reciprocal else None


def _arguments(program: Program, of_states: bool) -> Iterator[_Argument]:
    time, states = program.params

    def is_gradual(op: Op) -> bool:
        return op.primitive.name not in _STEPPED and any(is_real(program, v) for v in op.outs)

    # What only jumps, as the entry of a table does, is left to the switches.
    timed, stated = after(program, [time, states], is_gradual), after(program, [states])
    timed = timed & stated if of_states else after(program, [time], is_gradual) - stated
    timed = {v for v in timed if is_real(program, v)}

    def results(names: tuple[str, ...]) -> list[int]:
        ops = (op for op in program.ops if op.primitive.name in names)
        return [op.outs[0] for op in ops if op.outs[0] in timed]

    # A power of the time has no place of its own. What grows exponentially would take a step for
    # each e-fold, and is followed by its own exponent; so is what is made of a sine by its phase.
    placed = (folded if of_states else shifted)(program, timed)
    periodic = after(program, results(_SINES))
    grown = after(program, results(_GROWING))
    scaled = after(program, results(_GROWING), lambda op: op.primitive.name not in SUMS)
    dividing = placed - grown
    if of_states:
        # Two Hill functions of one state may make a band.
        below = before(program, map(_divisor, program.ops)) & timed
        powers = (op for op in program.ops if _power(op) is not None and op.outs[0] in below)
        dividing |= (periodic | after(program, paired(program, timed, powers))) - grown
    sharpened: list[Any] = []
    for op in program.ops:
        name, power, divisor = op.primitive.name, _power(op), _divisor(op)
        if name in _GROWING + _SATURATING + _THRESHOLDS or power is not None:
            sharpened += op.args
        if name in _GROWING + _SATURATING and op.args[0] in timed - scaled:
            yield "exponent", op.args[:1]
        elif name == "pow" and power in timed:
            yield "exponent", (power,)
        elif power is not None and op.outs[0] in timed and op.args[0] in placed - periodic:
            yield "power", (op.args[0], power)
        if divisor in timed:
            sharpened += [] if of_states else [divisor]
            if divisor in dividing:
                yield "divisor", (divisor,)
    sharp = before(program, sharpened) & timed
    for op in program.ops:
        if op.primitive.name in _SINES and op.outs[0] in sharp:
            yield "phase", op.args[:1]
