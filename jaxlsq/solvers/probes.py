"""Moves a parameter on which the slope is silent, to see what the cost really does.

A zero slope is no proof of a minimum. The model may be even in the parameter, as in a Voigt's
width at zero; it may be a step; or the amplitude of the parameter's term may have been driven to
zero. So such a *suspect* is tried back at its start, and then to both sides on a ladder of ever
shorter moves. After each move the linear parameters are solved for. Suspects that have no effect
at all are also moved together, since each may be waiting for the other, as in a product.
"""

from typing import NamedTuple

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.portable import flow, select, xp
from jaxlsq.solvers import factors
from jaxlsq.solvers.algebra import Local
from jaxlsq.solvers.levenberg import Minimiser
from jaxlsq.solvers.state import State

WORTHWHILE = 100
"""So many negligible gains are a move of 0.1 standard errors. Less is neither felt nor followed."""
RUNG = 3.0
"""Each move is shorter than the last by this factor."""
LONGEST, SHORTEST = 1.8, 0.05
"""The ladder spans at least these multiples of the parameter's greatest and least known size."""
WIDEST = 1e3
"""No size is taken to be more than this many times from the parameter's own."""
UNKNOWN_SIZE = 1e6
"""A parameter that is zero and has never had a slope is tried from this size to its inverse."""
MOST_RUNGS, MOST_SUSPECTS = 45, 12


class Findings(NamedTuple):
    params: Array
    """`(p,)`: the best point that was found."""
    is_better: Array
    widths: Array
    """`(p,)`: a move of this size, either way, costs over one variance. Infinite if none does."""


class _Ladder(NamedTuple):
    left: Array
    """`(p + 2,)`: the suspects, and the two joint moves, that are to do. The first is under way."""
    done: Array
    """How many suspects are."""
    rung: Array
    """Zero for the move back to the start."""
    side: Array
    is_felt: Array
    has_gained: Array
    """These two are of the other side of this rung."""
    recent: Array
    """`(2,)`: the least costs of the rung before, and of this one so far."""
    best: Array
    least: Array
    below: Array
    above: Array
    """`(p,)`: the shortest moves down and up that have cost over one variance."""


def probe(
    minimiser: Minimiser, state: State, local: Local, suspects: Array, inert: Array
) -> Findings:
    """Try the `suspects` in turn, each from the same point."""
    params, lower, upper, cost = state.params, minimiser.lower, minimiser.upper, local.cost
    yardsticks, size = minimiser.yardsticks(state, local), len(params)
    variance = 1.0 if minimiser.blocks.is_known else yardsticks.variance
    margin = (
        WORTHWHILE * (yardsticks.negligible - yardsticks.cost_rounding)
        + 4 * yardsticks.cost_rounding
    )
    margin += yardsticks.rounding
    longest, shortest, is_unknown = _spans(state, cost, upper - lower)
    order, inert = xp.arange(size + 2, dtype=params.dtype), inert & suspects
    is_first = order[:size] == xp.min(xp.where(inert, order[:size], xp.inf))

    def climb(last: _Ladder) -> _Ladder:
        which = xp.min(xp.where(last.left, order, xp.inf))
        here, is_joint = xp.where(which < size, order[:size] == which, inert), which >= size
        length = longest * xp.exp((1 - last.rung) * float(np.log(RUNG)))
        side = xp.where(is_first & (which > size), -last.side, last.side)
        target = xp.where(last.rung == 0, state.start, params + side * length)
        moved = xp.where(here, xp.minimum(xp.maximum(target, lower), upper), params)
        found, found_cost = _with_linear_solved(minimiser, moved)
        # With no size to go by, a long move may gain by an alias. The shortest dip is taken.
        is_blind = (here & is_unknown).any()
        gains = found_cost < xp.where(is_blind, last.recent.min(), last.least) - margin
        now = xp.where(found_cost < last.recent[1], found_cost, last.recent[1])
        is_felt = last.is_felt | (abs(found_cost - cost) > margin)
        move = xp.where((found_cost > cost + variance + margin) & ~is_joint, moved - params, 0)

        ends_rung, has_gained = last.side > 0, last.has_gained | gains
        is_short = (~here | (length <= shortest)).all()
        # Once some move has gained, there is no need to look for a smaller gain.
        ends = is_short & ~has_gained & (~is_felt | (last.least < cost) & ~is_blind)
        ends = ends_rung & (last.rung > 0) & (ends | (last.rung >= MOST_RUNGS))
        return _Ladder(
            last.left & ~((order == which) & ends) & (last.done + ends < MOST_SUSPECTS),
            last.done + ends,
            xp.where(ends, 0, last.rung + ends_rung),
            xp.where(ends_rung & ~ends, -xp.ones_like(cost), 1),
            is_felt & ~ends_rung,
            has_gained & ~ends_rung,
            xp.where(ends_rung, xp.stack([now, cost]), xp.stack([last.recent[0], now])),
            xp.where(gains, found, last.best),
            xp.where(gains, found_cost, last.least),
            xp.where(move < 0, xp.minimum(-move, last.below), last.below),
            xp.where(move > 0, xp.minimum(move, last.above), last.above),
        )

    zero, no, several = xp.zeros_like(cost), xp.array(False), (inert & ~is_first).any()
    # There is no moving beyond a bound.
    below, above = (xp.where(at, zero, xp.inf) for at in (params <= lower, params >= upper))
    left = xp.concatenate([suspects, xp.stack([several, several])])
    first = _Ladder(
        left, zero, zero, zero + 1, no, no, xp.stack([cost] * 2), params, cost, below, above
    )
    end = flow.while_loop(lambda ladder: ladder.left.any(), climb, first)
    widths = xp.where(suspects, xp.maximum(end.below, end.above), xp.inf)
    return Findings(end.best, end.least < cost, widths)


def _spans(state: State, cost: Array, room: Array) -> tuple[Array, Array, Array]:
    """`(p,)`: the longest move, the shortest if none is felt, and whether no size is known.

    Three may be: the parameter's, its start's, and the move that would have made up the
    misfit when its column was longest.
    """
    size = xp.maximum(abs(state.params), abs(state.start))
    telling = xp.sqrt(abs(cost)) * factors.safe_inverse(state.peak)
    greatest = xp.maximum(size, xp.where(size > 0, xp.minimum(telling, WIDEST * size), telling))
    least = xp.where(state.start == 0, greatest, abs(state.start))
    least = xp.where(telling > 0, xp.minimum(least, telling), least)
    longest = xp.minimum(xp.where(greatest > 0, LONGEST * greatest, UNKNOWN_SIZE), room)
    return longest, xp.where(greatest > 0, SHORTEST * least, 1 / UNKNOWN_SIZE), greatest == 0


def _with_linear_solved(minimiser: Minimiser, params: Array) -> tuple[Array, Array]:
    """The better of this point and the one with its linear parameters solved for, and its cost."""
    objective, lower, upper = minimiser.objective, minimiser.lower, minimiser.upper
    linear = int(objective.split(objective.linear).sum(axis=-1).max())
    if not (0 < linear <= factors.SMALL and minimiser.algebra.has_factor):
        return params, objective.cost(params)
    step, cost = objective.linear_step(params)
    solved = xp.minimum(xp.maximum(params + step, lower), upper)
    solved_cost = objective.cost(solved)
    return select(solved_cost < cost, (solved, solved_cost), (params, cost))
