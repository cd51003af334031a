"""The error that is allowed in a state which has decayed.

Each decade of a decay takes as many steps as the first. So where only large values count, a state
may err by a share of its peak, its *floor*. If it then grows again, that error grows with it, and
the integration must begin anew and *follow* the tails: hold each to `rtol` of its own size.

Even then, the floor serves for a state that is only rounding, or will underflow by the next stop.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array
from jaxlsq.ode.loops import at_least, at_most, where

TAIL = 100
"""A state has decayed when it is under so many times `rtol`^(3/4) of its peak."""
SUNK, REGROWTH = 30, 30
"""Its error matters if it has fallen so many times further, and has then risen so many times."""
LEAP = 10
"""A state that rises so many times in one step is fed from outside, which magnifies no error."""
VANISHING = 3000
"""So many e-folds before the next stop leave nothing of a state, even if its decay slows."""
BUDGET, IDLE_COST = 100_000, 500
"""The steps that one state's tails may take. A true tail moves in each step that it holds back.
Rounding hardly does, and such a step counts as so many."""


class Tails(NamedTuple):
    """Each is `(n,)`."""

    budget: Array
    """The steps that are left for following it."""
    trough: Array
    """Its least size, if it has sunk unfollowed; or else infinity."""

    @staticmethod
    def fresh(like: Array, follows: Array) -> "Tails":
        zeros = lax.full_like(like, 0)
        return Tails(where(follows, zeros + BUDGET, zeros), zeros + np.inf)

    def dosed(self, before: Array, after: Array) -> "Tails":
        return self._replace(trough=where(abs(after) > LEAP * abs(before), np.inf, self.trough))


class Floors:
    """For one tolerance. None is under the `finest` share of a peak."""

    def __init__(self, rtol: Array, finest: float, atol: Array | None) -> None:
        root, limits = jnp.sqrt(jnp.sqrt(rtol)), np.finfo(rtol.dtype)
        self.share = at_least(rtol * at_most(TAIL * rtol / root, 1), finest)
        self.sunk, self.idle = self.share / (SUNK * rtol), root / 2
        self.atol, self.underflow = atol, limits.tiny / limits.eps

    def of_peak(self, peak: Array) -> Array:
        floor = peak * self.share
        return floor if self.atol is None else at_most(floor, self.atol)

    def followed(self, tails: Tails, floor: Array, y: Array, drift: Array) -> Array:
        """What is left of the `floor`. At their present rates, the states `drift` so far between
        one stop and the next."""
        vanishes = where(y < 0, drift, -drift) > VANISHING * abs(y)
        return where((tails.budget > 0) & ~vanishes, at_most(floor, self.underflow), floor)

    def spent(self, tails: Tails, holds_back: Array, size: Array, change: Array) -> Tails:
        """After a step that the tails of some states held back."""
        cost = where(change < self.idle * size, lax.full_like(size, IDLE_COST), 1)
        return tails._replace(budget=tails.budget - where(holds_back, cost, 0))

    def watched(
        self, tails: Tails, before: Array, size: Array, peak: Array, counts: Array
    ) -> tuple[Tails, Array]:
        """After a step, if it `counts`; and whether a state has grown again."""
        has_risen = counts & (size > REGROWTH * tails.trough)
        trough = where(has_risen, np.inf, tails.trough)
        # Under its floor, a state may rise and fall by its error alone.
        lower = at_most(trough, at_least(size, self.share * peak))
        trough = where(counts & (size < self.sunk * peak), lower, trough)
        return tails._replace(trough=trough), (has_risen & (size < LEAP * abs(before))).any()
