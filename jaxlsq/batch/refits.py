"""Intervals that need the model fitted again, with all the refits in one batch."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.devices import to_host
from jaxlsq.status import Status

MOST_ROUNDS = 100
GROWTH = 3.0
"""The most by which one round stretches the distance, so that each refit starts near its answer."""
CLOSE = 1e-4
"""A limit is found when the profile is within this share of the critical value."""
SHUT, SAME_PLACE = 1e-7, 1e-5
"""As shares of the distance: a bracket that has closed, and two that closed at one place."""
COARSE = 0.1
"""A bracket that cannot shrink has found a limit if its ends rise alike to within this share."""
FAR = 1e12
"""A profile that has not risen at this many times the first distance never will."""


Refit = Callable[[Array, Array, Array, Array], tuple[Array, Array, Array]]
"""From some fits' numbers, bounds and starts, to their costs, parameters and statuses."""


def profile(
    refit: Refit, solution: Array, bounds: Any, cost: Array, variance: Array, critical: Array,
    distance: Array,
) -> tuple[Array, Array]:  # fmt: skip
    """`(low, high)` `(B, p)`: where holding a parameter raises the cost by critical² variances.

    The `solution` `(B, p)` has the `cost` `(B,)`. `distance` `(B, p)` is the first guess, and NaN
    for a parameter to pass over. A side ends at a bound if it meets one, and is infinite if the
    cost never rises enough or cannot be followed until it does.
    """
    count, size = solution.shape
    fit, index, side = (a.ravel() for a in np.indices((count, size, 2)))
    lanes, sign = np.arange(len(fit)), 2.0 * side - 1
    lower, upper = (np.broadcast_to(to_host(a), (count, size))[fit] for a in bounds)
    start, centre = solution[fit], solution[fit, index]
    room = np.where(side, upper[lanes, index] - centre, centre - lower[lanes, index])
    first = distance[fit, index]
    critical = np.broadcast_to(np.reshape(critical, (count, -1)), (count, size))[fit, index]
    resolution = 8 * np.finfo(solution.dtype).eps * abs(centre)
    trial, found = np.minimum(first, room), np.where(np.isnan(first), np.nan, np.inf)
    # The bracket: distances, and the root of the rise in cost as a share of the critical value.
    near, near_rise = np.zeros(len(fit)), np.zeros(len(fit))
    far, far_rise = np.full(len(fit), np.inf), np.full(len(fit), np.inf)
    todo, shut_at = np.flatnonzero(~np.isnan(first)), np.full(len(fit), np.nan)
    for _ in range(MOST_ROUNDS):
        if not len(todo):
            break
        here = np.arange(size) == index[todo, None]
        held = np.clip((centre + sign * trial)[todo, None], lower[todo], upper[todo])
        limits = [np.where(here, held, a[todo]).astype(start.dtype) for a in (lower, upper)]
        costs, params, status = refit(
            fit[todo], limits[0], limits[1], np.clip(start[todo], *limits)
        )
        with np.errstate(all="ignore"):
            gap = np.maximum(costs - cost[fit[todo]], 0) / variance[fit[todo]]
            rise = np.nan_to_num(np.sqrt(gap) / critical[todo], nan=np.inf, posinf=np.inf)
        inside = rise < 1
        near[todo[inside]], near_rise[todo[inside]] = trial[todo[inside]], rise[inside]
        far[todo[~inside]], far_rise[todo[~inside]] = trial[todo[~inside]], rise[~inside]
        start[todo[inside]] = params[inside]

        closed = (abs(rise - 1) < CLOSE) & (status == Status.CONVERGED)
        closed |= inside & (trial[todo] >= room[todo])
        # In single precision the cost may be too coarse for that.
        is_tight = (far - near <= np.maximum(resolution, SAME_PLACE * near))[todo]
        closed |= is_tight & (far_rise - near_rise < COARSE)[todo]
        found[todo[closed]] = trial[todo[closed]]
        todo = todo[~closed & (near[todo] < FAR * first[todo])]
        # A bracket that shrinks to nothing was closed by a poor refit, not by the data.
        # But if it does so twice in one place, the cost has a step there.
        is_shut = far - near <= SHUT * near
        is_step = is_shut & np.isclose(near, shut_at, SAME_PLACE, 0)
        found[is_step], todo = near[is_step], todo[~is_step[todo]]
        far[is_shut], shut_at[is_shut] = np.inf, near[is_shut]
        with np.errstate(all="ignore"):
            share = np.nan_to_num((1 - near_rise) / (far_rise - near_rise))
            between = near + (far - near) * np.where(far_rise < 2, np.clip(share, 0.02, 0.98), 0.5)
            outward = near * np.clip(1 / near_rise, 1, GROWTH)
        trial = np.minimum(np.where(np.isfinite(far), between, outward), room)
    ends = (centre + sign * found).reshape(count, size, 2)
    return ends[..., 0], ends[..., 1]
