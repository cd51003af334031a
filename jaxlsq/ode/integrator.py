"""The integrator: it steps from each time, dose or switch to the next, and chooses its steps.

*Accuracy.* The error of a step is held under `rtol` of each state's own size, so that no unit
matters. `tails` has the exceptions, for states that have decayed. Each column of the
sensitivities is measured against its own peak, in units of the states' peaks.

*Stiffness.* Steps are explicit at first. If many are needed to reach the next time, a stiff one is
tried, and such steps go on for as long as an explicit one of their length would be unstable.

*Failure.* The integration ends if the rates are not finite, if the step is lost in the rounding of
the time, or after `max_steps`. Every later value is NaN.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array
from jaxlsq.ode.crossing import Crossing
from jaxlsq.ode.loops import at_least, at_most, blank, get, put, repeat, where
from jaxlsq.ode.pulses import NARROWEST
from jaxlsq.ode.steps import Point, Stepper, Trial
from jaxlsq.ode.system import Operands, System
from jaxlsq.ode.tails import Tails

SAFETY, MOST_GROWTH, MOST_SHRINKING = 0.85, 6.0, 0.1
"""Of the next step, beside the one that would just meet the tolerance and the last."""
COLUMN_SLACK = 10
"""Estimates move only by the slopes' error times the residuals, so that may be so much larger."""
FAINT = 1e-6
"""A column is negligible, and may be only rounding, if doubling its parameter moves so little."""
FIRST_TRY, LONGEST_WAIT = 8, 64
"""A stiff step is tried after so many others towards one time, and then ever more rarely."""
STABLE = 2.0
"""Explicit steps are stable up to 3.3 over the largest eigenvalue, and cost a third as much."""
STRUGGLING, USUALLY_REFUSED = 200, 0.1
"""If so many steps are refused beyond this share, a state may be only the others' rounding."""
ROUNDING = 50
"""In units of eps: no tolerance is finer."""


class _State(NamedTuple):
    point: Point
    h: Array
    """The length of the next step, if nothing is in its way."""
    peak: Array
    peak_columns: Array | None
    record: Array
    """Of the `Tails`."""
    depth: Array
    has_regrown: Array
    is_stiff: Array
    is_sound: Array
    steps: Array
    """Those that a tail held back have their own budget, and do not count."""
    refused: Array
    """Those whose error was too large, less the usual share."""
    event: Array
    """The number of the next."""


class _Leg(NamedTuple):
    """The way to one stop."""

    state: _State
    span: Array
    steps: Array
    next_try: Array
    limit: Array
    """The distance to a switch that the last step ran into."""
    misses: Array
    """The steps that have run into one, since one was last crossed."""
    cut: Array | None
    """The length to try after a step that went too far into a pulse of the states."""


def integrate(
    system: System,
    operands: Operands,
    moves: Operands | None = None,
    count: int = 0,
    lengths: Any = None,
) -> tuple[Array, Array]:
    """`(m, 1 + count, n)`: the states, and their tangents for each of so many `moves`; and `(2,)`:
    the time reached, and the steps taken. Neither the times nor `t0` move.

    With `lengths`, only so many of the times and of the events are read.
    """
    lengths = lengths or (len(operands.times), len(operands.events.times) if operands.events else 0)
    return _Integrator(system, operands, moves, count, lengths).run()


class _Integrator(Stepper):
    def __init__(
        self, system: System, operands: Operands, moves: Any, count: int, lengths: Any
    ) -> None:
        super().__init__(system, operands, moves, count)
        self.time_count, self.event_count = lengths
        self.operands, self.events, self.eps = operands, operands.events, np.finfo(self.dtype).eps
        control: Any = lax.stop_gradient(operands.control)
        self.control, self.rtol = control, at_least(control.rtol, ROUNDING * self.eps)
        self.tails = Tails(self.rtol, ROUNDING * self.eps, control.atol)
        self.zero, self.zeros = np.zeros((), self.dtype), lax.full_like(operands.y0, 0)
        self.faint = self._faint() if count else None

    def _number(self, value: float) -> Array:
        return np.asarray(value, self.dtype)

    def _faint(self) -> Array:
        """`(c,)`: the size under which each column is negligible."""
        pairs = [
            (self.operands.y0, self.moves.y0),
            *zip(self.inputs, self.moves.inputs, strict=True),
        ]

        def of_column(j: Array, found: Array) -> Array:
            least = self._number(np.inf)
            for value, move in pairs:
                if move is not None:
                    ratio = abs(get(move, j) / value)
                    least = at_most(least, where(ratio > 0, ratio, np.inf).min())
            return put(found, where(least < np.inf, FAINT * least, 0), j)

        return lax.stop_gradient(repeat(self.count, of_column, blank(self.zero, self.count)))

    # From time to time.

    def _started(self, state: _State) -> _State:
        """At `t0`, in the same memory."""

        def fill(j: Array, arrays: Any) -> Any:
            start = self.zeros if self.moves.y0 is None else get(self.moves.y0, j)
            columns, peaks, inflows = arrays
            inflows = None if inflows is None else put(inflows, self.zeros, j)
            return put(columns, start, j), put(peaks, abs(start), j), inflows

        point, y0 = state.point, self.operands.y0
        arrays = point.columns, state.peak_columns, point.inflow_columns
        columns, peaks, inflows = repeat(self.count, fill, arrays)
        return state._replace(
            point=Point(self.operands.t0, y0, columns, point.inflow, inflows),
            h=self._number(np.inf),
            peak=abs(y0),
            peak_columns=peaks,
            record=self.tails.started(state.record),
            is_stiff=np.False_,
        )

    def run(self) -> tuple[Array, Array]:
        def again(carry: tuple[Array, ...]) -> tuple[Array, ...]:
            state, out = self._through(*carry[1:3])
            return state.has_regrown, self.zero, out, jnp.stack([state.point.t, state.steps])

        out = blank(self.operands.y0, len(self.operands.times), 1 + self.count)
        first = np.True_, self.control.depth, out, jnp.zeros(2, self.dtype)
        return lax.while_loop(lambda carry: carry[0], again, first)[2:]

    def _through(self, depth: Array, out: Array) -> tuple[_State, Array]:
        """All the times, unless it fails or a state grows again."""
        times, y0, t0 = self.operands[:3]

        def room(is_needed: bool = True) -> Array | None:
            return blank(y0, self.count) if self.count and is_needed else None

        def visit(i: Array, carry: tuple[_State, Array]) -> tuple[_State, Array]:
            (state, out), target = carry, get(times, i)
            if self.system.has_past:
                turns = (state.point.t < t0) & (target >= t0)
                state = lax.cond(turns, self._started, lambda state: state, state)
            is_given = lax.is_finite(target)
            state = self._reached(state, where(is_given, target, state.point.t))
            is_known, point = state.is_sound & is_given, state.point

            def write(j: Array, out: Array) -> Array:
                return put(out, where(is_known, get(point.columns, j), np.nan), i, j + 1)

            out = put(out, where(is_known, point.y, np.nan), i, 0)
            return state, repeat(self.count, write, out)

        has_inflow = self.events is not None and self.events.inflows is not None
        inflows = room(has_inflow and self.count > 0 and self.moves.events.inflows is not None)
        point = Point(t0, y0, room(), self.zeros if has_inflow else None, inflows)
        is_sound = lax.is_finite(t0)
        if self.events is not None:
            is_sound &= get(self.events.times, 0) >= t0
        flags = depth, np.False_, None, is_sound
        state = _State(point, None, None, room(), blank(y0, 2), *flags, *[self.zero] * 3)
        return repeat(self.time_count, visit, (self._started(state), out))

    def _reached(self, state: _State, target: Array) -> _State:
        """With the events up to the `target`, and at it."""
        if (events := self.events) is None:
            return self._advanced(state, target)

        def onward(carry: tuple[_State, Array]) -> tuple[_State, Array]:
            state = carry[0]
            is_left = (number := state.event.astype(np.int32)) < self.event_count
            time = get(events.times, number := where(is_left, number, 0))
            is_due = is_left & (time <= target)
            state = self._advanced(state, where(is_due, time, target))
            state = lax.cond(is_due, lambda s: self._dosed(s, number), lambda s: s, state)
            return state, is_due & state.is_sound

        return lax.while_loop(lambda carry: carry[1], onward, (state, np.True_))[0]

    def _dosed(self, state: _State, number: Array) -> _State:
        events: Any = self.events
        before = state.point
        after = before._replace(y=before.y + get(events.jumps, number))
        if events.inflows is not None:
            inflow = before.inflow + (change := get(events.inflows, number))
            # What is left when infusions that overlapped have ended is rounding.
            is_over = abs(inflow) < ROUNDING * self.eps * abs(change)
            after = after._replace(inflow=inflow - lax.stop_gradient(where(is_over, inflow, 0)))

        def move(j: Array, point: Point) -> Point:
            moves, column = self.moves.events, get(point.columns, j)
            if moves.jumps is not None:
                column += get(moves.jumps, j, number)
            if moves.times is not None:
                fall = self.rates(before, before.t, before.y) - self.rates(after, after.t, after.y)
                column += get(moves.times, j, number) * fall
            if moves.inflows is not None:
                inflow = get(point.inflow_columns, j) + get(moves.inflows, j, number)
                point = point._replace(inflow_columns=put(point.inflow_columns, inflow, j))
            return point._replace(columns=put(point.columns, column, j))

        return state._replace(
            point=repeat(self.count, move, after),
            peak=at_least(abs(after.y), state.peak),
            record=self.tails.dosed(state.record, before.y, after.y),
            event=state.event + 1,
        )

    def _advanced(self, state: _State, stop: Array) -> _State:
        span, next_try = lax.stop_gradient(stop - state.point.t), self._number(FIRST_TRY)
        cut = self._number(np.inf) if self.system.state_pulses else None
        leg = _Leg(state, span, self.zero, next_try, self._number(np.inf), self.zero, cut)
        return lax.while_loop(
            lambda leg: leg.state.is_sound & (leg.state.point.t != stop),
            lambda leg: self._attempt(leg, stop),
            leg,
        ).state

    # One step.

    def _length(self, leg: _Leg, way: Any, stop: Array) -> tuple[Array, Crossing | None]:
        """That of the next step, short of any switch or pulse; it may be past the `stop`."""
        point, length, system, crossing = leg.state.point, leg.state.h, self.system, None
        if self.control.max_step is not None:
            length = at_most(length, self.control.max_step)
        if leg.cut is not None:
            length = at_most(length, leg.cut)
        if system.switches or system.pulses:
            least = ROUNDING * self.eps * abs(point.t)
        if system.switches:
            scale = at_most(length, abs(stop - self.operands.t0))
            narrow = at_least(self.rtol * jnp.sqrt(self.rtol) * scale, least)
            crossing = Crossing(
                self, point, way, length, narrow=narrow, limit=leg.limit, misses=leg.misses
            )
            # A step that ends at a switch moves with it, for the sake of second derivatives.
            length, least = crossing.length, crossing.narrow
        if system.pulses:
            least = at_least(NARROWEST * abs(leg.span), least)
            reach = at_most(length, abs(stop - point.t))
            given = point.t, self.inputs, jnp.asarray(way, self.dtype), reach, least
            length = at_most(length, system.pulses.longest(*lax.stop_gradient(given)))
        return length, crossing

    def _cut(self, leg: _Leg, trial: Trial, h: Array, crossing: Crossing | None) -> Array:
        """The length to take instead of this step; infinite if it passes over no pulse."""
        point, slopes = leg.state.point, trial.slopes or ()
        given = point.t, point.y, self.inputs, h, trial.y, *slopes[:1]
        length = lax.stop_gradient(abs(h))
        share = self.system.state_pulses.share(*lax.stop_gradient(given))
        least = crossing.narrow if crossing else ROUNDING * self.eps * abs(point.t)
        least = lax.stop_gradient(at_least(NARROWEST * abs(leg.span), least))
        return where(length > 2 * least, at_least(share * length, least), np.inf)

    def _attempt(self, leg: _Leg, stop: Array) -> _Leg:
        state, point, control = leg.state, leg.state.point, self.control
        way = where(stop < point.t, -1, self._number(1)) if self.system.has_past else 1
        left, shortest = abs(stop - point.t), ROUNDING / 10 * self.eps * abs(point.t)
        length, crossing = self._length(leg, way, stop)
        end = where(length < left, point.t + way * length, stop)
        h = end - point.t

        is_try = leg.steps == leg.next_try
        is_stiff = state.is_stiff | (is_try & (left > FIRST_TRY * state.h))
        room = blank(point.y, 2, self.count) if self.count else None
        trial = lax.cond(is_stiff, self.stiff, self.explicit, point, h, room)
        error, record, is_tail = self._error(leg, trial, h)
        error = lax.stop_gradient(error)

        is_good, jump = error <= 1, None
        # The power is 1/4 where theory has 1/5, which needs only roots. So growth is held back.
        change = SAFETY / jnp.sqrt(jnp.sqrt(jnp.sqrt(error)))
        change = at_least(self._number(MOST_SHRINKING), at_most(change, (1 + change) / 2))
        proposed = abs(lax.stop_gradient(h)) * at_most(change, MOST_GROWTH)
        # A step that was cut short says little of a longer one.
        keeps = (abs(h) < state.h) & (change >= 1) & (state.h < np.inf)
        proposed = where(keeps, at_least(proposed, state.h), proposed)
        refused = where(is_good, -self._number(USUALLY_REFUSED), 1)
        if leg.cut is not None:
            # The states of a step whose error is too large say little of where a pulse is.
            leg = leg._replace(cut=where(is_good, self._cut(leg, trial, h, crossing), np.inf))
            is_good &= leg.cut == np.inf
        if crossing:
            is_good, is_blameless, limit, jump = crossing.judged(trial, end, is_good)
            proposed = where(is_blameless, at_most(state.h, lax.stop_gradient(left)), proposed)
            refused = where(is_blameless, 0, refused)
            misses = where(is_blameless, where(is_good, 0, leg.misses + 1), leg.misses)
            leg = leg._replace(limit=limit, misses=misses)
        state = self._accepted(state, trial, end, is_good, jump)
        sizes = lax.stop_gradient((point.y, at_least(abs(trial.y), abs(point.y)), state.peak))
        record, has_regrown = lax.cond(
            is_good & (state.depth > 0),
            lambda record: self.tails.watched(record, *sizes, state.depth),
            lambda record: (record, np.False_),
            record,
        )
        state = state._replace(
            record=record,
            has_regrown=has_regrown,
            h=proposed,
            is_stiff=proposed * trial.reach > STABLE,
            is_sound=lax.is_finite(trial.first).all() & ~has_regrown,
            steps=where(is_tail, state.steps, state.steps + 1),
            refused=where(is_tail, state.refused, state.refused + refused),
        )
        can_go_on = (is_good | (proposed > shortest)) & (state.steps < control.max_steps)
        return leg._replace(
            state=state._replace(is_sound=state.is_sound & can_go_on),
            steps=leg.steps + 1,
            next_try=where(is_try, leg.steps + at_most(leg.steps, LONGEST_WAIT), leg.next_try),
        )

    def _error(self, leg: _Leg, trial: Trial, h: Array) -> tuple[Array, Array, Array]:
        """The square of the step's error, as a share of what is allowed; the record of the tails;
        and whether one of them holds it back."""
        state, rtol = leg.state, self.rtol
        size = at_least(abs(trial.y), abs(state.point.y))
        peak = at_least(size, state.peak)
        finest = ROUNDING * self.eps
        allowed, floor = rtol * size, self.tails.floor(peak)
        # A state that rises from zero as a high power has no correct digit at first, whatever the
        # step. While it grows so fast, it is measured against a trace of the largest state.
        largest, struggles = peak.max(), state.refused > STRUGGLING
        growth = lax.square(lax.square(peak / state.peak))
        # If all rise from zero, the first step is taken once it is negligibly short.
        share = at_least(
            rtol * rtol, where(state.peak.max() > 0, 0, self.eps**2 * abs(leg.span / h))
        )
        trace = largest * where(struggles, finest, share)
        allowed = at_least(allowed, where(struggles, trace, at_most(allowed * growth, trace)))
        # Nor can it be better than the rounding of the time. A stiff step might then leap a pole.
        blur = where(trial.reach == 0, finest * abs(state.point.t / h), 0)
        allowed = at_least(allowed, blur * abs(trial.y - state.point.y))
        allowed, record, is_tail = lax.cond(
            state.depth < 1,
            lambda record: self.tails.followed(
                record, state.point.y, trial, leg.span, allowed, (floor, rtol * state.depth * peak)
            ),
            lambda record: (at_least(allowed, floor), record, np.False_),
            state.record,
        )
        found = jnp.sum(lax.square(where(trial.error == 0, 0, trial.error / allowed))) + 0 * largest
        if not self.count:
            return found, record, is_tail
        unit = at_least(rtol * peak, allowed)
        weight = 1 / where(unit > 0, unit, rtol * where(largest > 0, largest, 1))
        weight *= rtol

        def worst(j: Array, found: Array) -> Array:
            """A column that is not finite is left so, since the states may be sound."""
            peak = at_least(abs(get(trial.columns, 0, j)), get(state.peak_columns, j))
            size = at_least(jnp.sum(peak * weight), get(self.faint, j))
            error = jnp.sum(abs(get(trial.columns, 1, j)) * weight) / (COLUMN_SLACK * rtol * size)
            return at_least(found, where(error < np.inf, lax.square(error), 0))

        return repeat(self.count, worst, found), record, is_tail

    def _accepted(
        self, state: _State, trial: Trial, end: Array, is_good: Array, jump: Any
    ) -> _State:
        def take(j: Array, arrays: tuple[Array, Array]) -> tuple[Array, Array]:
            (columns, peaks), new = arrays, get(trial.columns, 0, j)
            old = get(columns, j)
            new = where(is_good, new if jump is None else new + jump(j, old), old)
            return put(columns, new, j), put(peaks, at_least(get(peaks, j), abs(new)), j)

        point, y = state.point, where(is_good, trial.y, state.point.y)
        columns, peaks = repeat(self.count, take, (point.columns, state.peak_columns))
        return state._replace(
            point=point._replace(t=where(is_good, end, point.t), y=y, columns=columns),
            peak=at_least(abs(y), state.peak),
            peak_columns=peaks,
        )
