"""Follows valleys of the cost outwards until it reaches a ceiling, with all refits in one batch.

Each *lane* holds one quantity at ever further values, and fits the rest again from the last point
that was under the ceiling. Its *rise* is the root of the cost's excess, as a share of the
ceiling's, and is linear in the quantity if the model is. The end is where the rise is one. It is
bracketed by secants, and then found by the Illinois method. A valley may span hundreds of decades,
so strides are squared while they succeed, and a wide bracket is cut on a logarithmic scale.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.status import Status

MOST_ROUNDS = 200
GROWTH, RUNNING_GROWTH = 3.0, 10.0
"""The most by which the distance is stretched: at first, and while other parameters run off."""
CLOSE, PRECISE = 1e-4, 2e-3
"""At an end the rise is this near to one, and the value is known to this share of itself."""
SHUT = 1e-6
"""A bracket has closed at this share of its `reach`."""
COARSE = 0.1
"""A closed bracket is at a step in the cost if its ends rise by more than this apart."""
STEEP = 2.0
"""A greater rise says nothing of where the end is, and may be that of a poor refit."""
RETRY = 3
"""Such a refit is tried again after so many nearer ones in a row have been under the ceiling."""
WIDE = 8.0
"""A bracket is wide if its ends differ by this factor."""
RUNS_OFF = 0.2
"""A parameter runs off if it goes at least as this power of the distance."""
NOISE = 1e-6
"""A refit may miss its least cost by this share of the ceiling's height."""
FAR = 1e4
"""A valley that is level at so many times the first distance is on its asymptote."""
HORIZON_POWER = 0.45
"""The greatest number to this power counts as infinite, since its square would soon overflow."""


class Refit(NamedTuple):
    cost: Array
    params: Array
    status: Array


class Lanes(NamedTuple):
    """`(L,)` each."""

    sign: Array
    centre: Array
    """The quantity at the least cost."""
    limit: Array
    """Its bound on this side, which may be infinite."""
    first: Array
    """The distance at which the end is expected."""
    least: Array
    ceiling: Array
    lower: Array
    upper: Array
    """`(L, p)`: the bounds of the parameters."""

    def take(self, index: Array) -> "Lanes":
        return Lanes._make(array[index] for array in self)

    def rise(self, cost: Array) -> Array:
        excess = np.maximum(cost - self.least, 0) / (self.ceiling - self.least)
        return np.nan_to_num(np.sqrt(excess), nan=np.inf, posinf=np.inf)

    def reach(self, value: Array) -> Array:
        """The length against which a value is precise: its distance, or its size if less."""
        return np.minimum(abs(value - self.centre), abs(value))


class Walked(NamedTuple):
    end: Array
    is_smooth: Array
    """Whether the cost passes through the ceiling there, and does not jump."""
    last: Refit
    """The outermost point that is not above the ceiling."""
    lowest: Refit


@dataclass
class _Bracket:
    """`near` is under the ceiling. `far` is above it, or NaN."""

    near: Array
    near_rise: Array
    far: Array
    far_rise: Array
    before: Array
    before_rise: Array
    """The point that was `near` before."""
    run: Array
    """How many refits in a row were under the ceiling; or, if negative, above it."""
    growth: Array
    level: Array
    slope: Array
    """Over how many strides in a row the cost has been level, and its gain for each e-fold."""
    is_moving: Array
    is_running: Array
    """Whether other parameters had to move at all in the last stride, and whether they ran off."""

    def take(self, index: Array) -> "_Bracket":
        return _Bracket(*(array[index] for array in vars(self).values()))


@np.errstate(all="ignore")
def walk(
    refit: Callable[[Array, Array, Array], Refit], lanes: Lanes, value: Array, start: Refit
) -> Walked:
    """From a `start` under the ceiling, at which the quantity has this `value`.

    `refit(which, values, starts)` holds the quantities of some lanes. A lane ends at its limit if
    the cost never rises enough.
    """
    count, numbers = len(value), np.finfo(start.params.dtype)
    horizon = float(numbers.max) ** HORIZON_POWER
    last, lowest = (Refit._make(map(np.array, start)) for _ in range(2))
    end, is_smooth, todo = lanes.limit.copy(), np.ones(count, bool), np.arange(count)
    zeros, nowhere = np.zeros(count), np.full(count, np.nan)
    at = _Bracket(
        value, lanes.rise(start.cost), nowhere, zeros + np.inf, lanes.centre, zeros, zeros,
        zeros + GROWTH, zeros, zeros + np.inf, zeros > 0, zeros > 0,
    )  # fmt: skip
    goes_on = value != lanes.limit
    for left in reversed(range(MOST_ROUNDS)):
        todo, lanes, at = todo[goes_on], lanes.take(goes_on), at.take(goes_on)
        if not len(todo):
            break
        trial = _trial(lanes, at, 8 * numbers.eps)
        found = refit(todo, trial, previous := last.params[todo])
        rise = lanes.rise(found.cost)
        error = abs((rise - 1) * (trial - at.near) / (rise - at.near_rise))
        meets = (abs(rise - 1) < CLOSE) & (error <= PRECISE * abs(trial))
        meets &= found.status == Status.CONVERGED
        for kept, is_new in (last, (rise < 1) | meets), (lowest, found.cost < lowest.cost[todo]):
            for array, new in zip(kept, found, strict=True):
                array[todo[is_new]] = new[is_new]
        at = _narrowed(lanes, at, trial, rise, previous, found.params, np.log(horizon))

        width, distance = abs(at.far - at.near), abs(at.near - lanes.centre)
        is_shut = width <= np.maximum(SHUT * lanes.reach(at.near), 8 * numbers.eps * abs(at.near))
        jumps = is_shut & ~(at.far_rise - at.near_rise < COARSE)
        # Far along an asymptote terms cancel or overflow, and then the cost means nothing.
        is_far = distance > FAR * lanes.first
        is_open = (at.level > 1) & (at.is_running | is_far & (at.is_moving | ~np.isfinite(rise)))
        is_open |= jumps & is_far & at.is_moving
        is_open |= (at.near == lanes.limit) | (distance > horizon * np.maximum(lanes.first, 1))
        is_zero = width < np.minimum(np.maximum(abs(lanes.centre), lanes.first), 1) / horizon
        is_open |= is_zero & (at.far == lanes.limit)
        closes = meets | (is_shut | is_zero | (left == 0) & (width > 0)) & ~is_open
        end[todo[closes]] = np.where(meets, trial, np.where(is_zero, 0, at.near))[closes]
        is_smooth[todo[closes]] = (meets | ~jumps)[closes]
        goes_on = ~(closes | is_open)
    return Walked(end, is_smooth, last, lowest)


def _narrowed(
    lanes: Lanes, at: _Bracket, trial: Array, rise: Array, old: Array, new: Array, folds: float
) -> _Bracket:
    """The bracket after a refit that took the parameters from `old` to `new`.

    A stride is level if the cost, going on so for this many e-`folds`, would stay low enough.
    """
    inside, is_passed = rise < 1, (rise < 1) & (trial == at.far)
    outwards = np.log((trial - lanes.centre) / (at.near - lanes.centre))
    inwards = np.log((lanes.limit - at.near) / (lanes.limit - trial))
    stride = np.where(np.isnan(at.far), outwards, np.where(at.far == lanes.limit, inwards, 0))
    is_long = inside & (stride > np.log(2)) & (stride < np.inf)
    slope = abs(rise**2 - at.near_rise**2) / stride
    is_level = is_long & (slope * folds < 1 - rise**2) & (slope < 2 * at.slope + NOISE)
    change = np.log(abs(new / old))
    has_room = np.where(
        change > 0,
        np.isinf(np.where(new > 0, lanes.upper, lanes.lower)),
        (lanes.lower <= 0) & (lanes.upper >= 0),
    )
    # One of them is the quantity itself, or sets it.
    is_running = (has_room & (abs(change) > RUNS_OFF * stride[:, None])).sum(axis=1) > 1
    is_running = np.where(is_long, is_running, at.is_running)
    is_moving = np.where(is_long, (new != old).sum(axis=1) > 1, at.is_moving)
    growth = np.where(is_long & (at.run > 0), np.minimum(at.growth**2, np.exp(folds / 8)), GROWTH)
    return _Bracket(
        near=np.where(inside, trial, at.near),
        near_rise=np.where(inside, rise, at.near_rise),
        far=np.where(is_passed, np.nan, np.where(inside, at.far, trial)),
        far_rise=np.where(is_passed, np.inf, np.where(inside, at.far_rise, rise)),
        before=np.where(inside, at.near, at.before),
        before_rise=np.where(inside, at.near_rise, at.before_rise),
        run=np.where(inside, np.maximum(at.run, 0) + 1, np.minimum(at.run, 0) - 1),
        growth=np.where(
            is_running | is_moving & is_level, np.minimum(growth, RUNNING_GROWTH), growth
        ),
        level=np.where(inside, (at.level + 1) * is_level, at.level),
        slope=np.where(is_long, slope, at.slope),
        is_moving=is_moving,
        is_running=is_running,
    )


def _trial(lanes: Lanes, at: _Bracket, resolution: float) -> Array:
    distance = abs(at.near - lanes.centre)
    secant = (1 - at.near_rise) * abs(at.near - at.before) / (at.near_rise - at.before_rise)
    step = np.fmin(
        np.where(at.near_rise > at.before_rise, secant, np.inf), (at.growth - 1) * distance
    )
    step = np.maximum(step, np.maximum(CLOSE * lanes.reach(at.near), resolution * abs(at.near)))
    step = np.where(at.run == 0, np.maximum(step, lanes.first - distance), step)
    outward = lanes.sign * np.minimum(lanes.sign * at.near + step, lanes.sign * lanes.limit)
    if np.isnan(at.far).all():
        return outward
    is_retried = (at.run > 0) & (at.run % RETRY == 0) & (at.far != lanes.limit)
    is_retried &= at.far_rise >= STEEP
    return np.where(np.isnan(at.far), outward, np.where(is_retried, at.far, _within(lanes, at)))


def _within(lanes: Lanes, at: _Bracket) -> Array:
    """The next value in a bracket. An end that stays has its weight halved at each round."""
    weight = 0.5 ** (abs(at.run) - 1)
    below = (1 - at.near_rise) * np.where(at.run < 0, weight, 1)
    above = (at.far_rise - 1) * np.where(at.run > 0, weight, 1)
    share = np.where(at.far_rise < STEEP, np.clip(below / (below + above), 0.02, 0.98), 0.5)
    is_stuck = (at.far_rise >= STEEP) | (abs(at.run) > 1)
    is_outer = abs(at.far - lanes.centre) > WIDE * abs(at.near - lanes.centre)
    origin = np.where(is_outer, lanes.centre, 0)
    near, far = at.near - origin, at.far - origin
    is_wide = is_stuck & (is_outer | (far / near < 1 / WIDE))
    # A logarithm has no way to the origin, so the way is linear within this length of it.
    least = np.where((near == 0) | (far == 0), abs(near + far), np.minimum(abs(near), abs(far)))
    length = np.maximum(least * 0.25 ** (2 ** np.minimum(abs(at.run), 7) - 1), np.finfo(float).tiny)
    low, high = np.arcsinh(near / length), np.arcsinh(far / length)
    curved = origin + length * np.sinh(low + share * (high - low))
    is_between = (curved - at.near) / (at.far - curved) > 0
    trial = np.where(is_wide & is_between, curved, at.near + share * (at.far - at.near))
    # No bracket about zero is narrow for its size, and zero is often where a quantity ends.
    is_narrow = abs(at.far - at.near) < CLOSE * lanes.first
    return np.where(is_narrow & (at.far_rise >= STEEP) & (at.far / at.near < 0), 0, trial)
