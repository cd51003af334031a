"""The error that is allowed in a state which has decayed.

Each decade of a decay takes as many steps as the first. So a tail is *followed*, or held to `rtol`
of its own size, only down to some `depth`. If a state sinks further and grows again, its error
grows with it, and the integration begins anew with no such limit.

A state that is not followed may err by a share of its peak, its *floor*. That also serves for one
that is only rounding, or will underflow by the next stop.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array
from jaxlsq.ode.loops import at_least, at_most, get, put, where
from jaxlsq.ode.steps import Trial

TAIL = 100
"""A state has decayed when it is under so many times `rtol`^(3/4) of its peak."""
SUNK, REGROWTH = 30, 30
"""Its error matters if it has fallen so many times further, and has then risen so many times."""
LEAP = 10
"""A state that rises so many times in one step is fed from outside, which magnifies no error."""
ROUGH = 0.01
"""The tolerance below the depth. With none, a stiff step could leap over a state's new growth."""
VANISHING = 3000
"""So many e-folds before the next stop leave nothing of a state, even if its decay slows."""
BUDGET, IDLE_COST = 100_000, 500
"""The steps that one state's tails may take. A true tail moves in each step that it holds back.
Rounding hardly does, and such a step counts as so many."""
HOLDS_BACK = 0.1
"""From about this share of what is allowed, a state's error decides the next step."""
_BUDGET, _TROUGH = 0, 1


class Tails:
    """The rules, for one tolerance. No floor is under the `finest` share of a peak.

    What they remember is in a `record` of two rows. One has the steps that are left for following
    each state. The other has its least size if it has sunk unfollowed, or else infinity.
    """

    def __init__(self, rtol: Array, finest: float, atol: Array | None) -> None:
        root, limits = jnp.sqrt(jnp.sqrt(rtol)), np.finfo(rtol.dtype)
        self.share = at_least(rtol * at_most(TAIL * rtol / root, 1), finest)
        self.rtol, self.idle = rtol, root / 2
        self.atol, self.underflow = atol, limits.tiny / limits.eps

    def started(self, record: Array) -> Array:
        budget, trough = (lax.full(record.shape[1:], x, record.dtype) for x in (BUDGET, np.inf))
        return put(put(record, budget, _BUDGET), trough, _TROUGH)

    def dosed(self, record: Array, before: Array, after: Array) -> Array:
        is_fed = abs(after) > LEAP * abs(before)
        return put(record, where(is_fed, np.inf, get(record, _TROUGH)), _TROUGH)

    def floor(self, peak: Array) -> Array:
        floor = peak * self.share
        return floor if self.atol is None else at_most(floor, self.atol)

    def followed(
        self,
        record: Array,
        y: Array,
        trial: Trial,
        span: Array,
        own: Array,
        floors: tuple[Array, Array],
    ) -> tuple[Array, Array, Array]:
        """The error that is allowed in a step from `y`, where `own` is that without any floor; the
        record; and whether a tail holds the step back. The stops are a `span` apart. The `floors`
        are the usual one, and that at the depth."""
        floor, deep = floors[0], at_most(floors[1], ROUGH * abs(y))
        budget, drift = get(record, _BUDGET), span * trial.first
        vanishes = where(y < 0, drift, -drift) > VANISHING * abs(y)
        least = where(
            (budget > 0) & ~vanishes, at_most(floor, at_least(deep, self.underflow)), floor
        )
        allowed = at_least(own, least)
        holds_back = (allowed < floor) & (trial.error > HOLDS_BACK * allowed)
        is_idle = abs(trial.y - y) < self.idle * abs(y)
        budget = where(holds_back, where(is_idle, budget - IDLE_COST, budget - 1), budget)
        return allowed, put(record, budget, _BUDGET), holds_back.any()

    def watched(
        self, record: Array, y: Array, size: Array, peak: Array, depth: Array
    ) -> tuple[Array, Array]:
        """The record after a step from `y`, and whether a state has grown again."""
        trough, floor = get(record, _TROUGH), peak * at_most(self.share, self.rtol * depth)
        has_risen = size > REGROWTH * trough
        trough = where(has_risen, np.inf, trough)
        # Under its floor, a state may rise and fall by its error alone.
        lower = at_most(trough, at_least(size, floor))
        trough = where(SUNK * self.rtol * size < floor, lower, trough)
        return put(record, trough, _TROUGH), (has_risen & (size < LEAP * abs(y))).any()
