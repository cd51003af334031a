"""A step may cross a switch only if it is so short that what happens within it is negligible.

The distance to a switch is found by Newton's method, or else by halving.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array
from jaxlsq.ode.loops import at_least, at_most, where
from jaxlsq.ode.steps import Point, Stepper, Trial
from jaxlsq.ode.system import tangent_of

MOST_MISSES = 120
"""After so many steps that have run into a switch, ever longer ones may cross it."""


class Crossing:
    """Of one attempt at a step of this `length`, which it cuts short. A step that is so `narrow`
    may cross. The `limit` and the `misses` are those that earlier attempts have left."""

    def __init__(
        self,
        stepper: Stepper,
        point: Point,
        way: Any,
        length: Array,
        *,
        narrow: Array,
        limit: Array,
        misses: Array,
    ) -> None:
        self.stepper, self.point, self.way = stepper, point, way
        self.switches, self.inputs = stepper.system.switches, stepper.inputs
        self.limit = limit
        self.before = stepper.rates(point, point.t, point.y)
        self.reading, self.slope = self._read(point.t, point.y, self.before)
        self.rises = way * self.slope > 0
        distance = -way * self._gap(self.reading) / self.slope
        # Rounding may keep so short a step from moving the states at all.
        self.narrow = lax.stop_gradient(narrow * (1 + (misses / MOST_MISSES) ** 32))
        self.distance = where(distance >= 0, distance, np.inf)
        # One that is exactly here has either been passed, or will be met by the next step.
        foreseen = where(self.switches.is_timed & (distance > 0), self.distance, np.inf).min()
        aim = at_most(foreseen, limit)
        self.length = at_most(length, where(aim < self.narrow, self.narrow, aim - self.narrow / 2))

    def _read(self, t: Array, y: Array, rates: Array) -> tuple[Any, Array]:
        """The reading, and the slope of its gaps along the solution."""
        reading, slopes = jax.jvp(
            lambda t, y: self.switches.read(t, y, self.inputs), (t, y), (jnp.ones_like(t), rates)
        )
        return reading, slopes.ahead

    def _gap(self, reading: Any) -> Array:
        return where(self.rises, reading.ahead, reading.behind)

    def judged(self, trial: Trial, end: Array, is_good: Array) -> tuple[Any, ...]:
        """Whether the step is taken; whether a switch decided that; the next limit; and the jump
        of a column."""
        point, h = self.point, lax.stop_gradient(abs(end - self.point.t))
        after, is_narrow = self.stepper.rates(point, end, trial.y), h < 1.5 * self.narrow
        reading, slope = self._read(end, trial.y, trial.slopes[1] if trial.slopes else after)
        crossed = reading.side != self.reading.side
        if (is_soft := ~(self.switches.may_jump | self.switches.is_timed)).any():
            # One corner of a state is left to the control of error, however often it is written.
            sizes, some = abs(self.reading.ahead), crossed & is_soft
            is_several = where(some, sizes, np.inf).min() < where(some, sizes, 0).max()
            crossed &= ~is_soft | is_several
        if trial.slopes and not self.switches.is_timed.all():
            # A state may have crossed and come back, if its tangents at the two ends meet beyond
            # the switch.
            first = self.way * self._read(point.t, point.y, trial.slopes[0])[1]
            gaps = [where(first > 0, each.ahead, each.behind) for each in (self.reading, reading)]
            until, since = -gaps[0] / first, self.way * gaps[1] / slope
            crossed |= (until > 0) & (since > 0) & (until + since < h) & ~is_narrow
        is_crossing = crossed.any() & lax.is_finite(trial.y).all()
        nearest = where(crossed, self.distance, np.inf).min()
        limit = where(is_narrow, np.inf, where(nearest < h, nearest, h / 2))
        limit = where(is_crossing, limit, 2 * self.limit)
        if not (may_jump := self.switches.may_jump).all():
            crossed &= may_jump
            nearest = where(crossed, self.distance, np.inf).min()
        first = crossed & (self.distance == nearest) & (nearest < np.inf) & is_narrow
        fall = self.before - after

        def jump(j: Array, column: Array) -> Array:
            moved = tangent_of(
                lambda y, inputs: self._gap(self.switches.read(point.t, y, inputs)),
                (point.y, self.inputs),
                (column, self.stepper.moves_of(j)),
            )
            count = jnp.sum(first.astype(h.dtype))
            delay = -jnp.sum(where(first, moved / self.slope, 0)) / at_least(count, 1)
            return where(delay != 0, self.way * delay * fall, 0)

        return (is_crossing & is_narrow) | (~is_crossing & is_good), is_crossing, limit, jump
