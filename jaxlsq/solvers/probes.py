"""Moves a parameter on which the slope is silent, to see what the cost really does.

A zero slope is no proof of a minimum. The model may be even in the parameter, as in a Voigt's
width at zero; it may be a step; or the amplitude of the parameter's term may have been driven to
zero. So such a *suspect* is tried back at its start, and then to both sides on a ladder of ever
shorter moves. After each move the linear parameters are solved for. Suspects that have no effect
at all are also moved together, since each may be waiting for the other, as in a product.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array
from jaxlsq.portable import select
from jaxlsq.solvers import factors
from jaxlsq.solvers.algebra import Local, pivot_floor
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
    sticks, size = minimiser.yardsticks(state, local), len(params)
    variance = 1.0 if minimiser.options.absolute_sigma else sticks.variance
    margin = WORTHWHILE * (sticks.negligible - sticks.cost_rounding) + 4 * sticks.cost_rounding
    margin += sticks.rounding
    longest, shortest, is_unknown = _spans(state, cost, upper - lower)
    order, inert = jnp.arange(size + 2, dtype=params.dtype), inert & suspects
    is_first = order[:size] == jnp.min(jnp.where(inert, order[:size], jnp.inf))

    def climb(last: _Ladder) -> _Ladder:
        which = jnp.min(jnp.where(last.left, order, jnp.inf))
        here, is_joint = jnp.where(which < size, order[:size] == which, inert), which >= size
        length = longest * jnp.exp((1 - last.rung) * float(np.log(RUNG)))
        side = jnp.where(is_first & (which > size), -last.side, last.side)
        target = jnp.where(last.rung == 0, state.start, params + side * length)
        moved = jnp.where(here, jnp.minimum(jnp.maximum(target, lower), upper), params)
        found, found_cost = _with_linear_solved(minimiser, moved)
        # With no size to go by, a long move may gain by an alias. The shortest dip is taken.
        is_blind = (here & is_unknown).any()
        gains = found_cost < jnp.where(is_blind, last.recent.min(), last.least) - margin
        now = jnp.where(found_cost < last.recent[1], found_cost, last.recent[1])
        is_felt = last.is_felt | (abs(found_cost - cost) > margin)
        move = jnp.where((found_cost > cost + variance + margin) & ~is_joint, moved - params, 0)

        ends_rung, has_gained = last.side > 0, last.has_gained | gains
        is_short = (~here | (length <= shortest)).all()
        # Once some move has gained, there is no need to look for a smaller gain.
        ends = is_short & ~has_gained & (~is_felt | (last.least < cost) & ~is_blind)
        ends = ends_rung & (last.rung > 0) & (ends | (last.rung >= MOST_RUNGS))
        return _Ladder(
            last.left & ~((order == which) & ends) & (last.done + ends < MOST_SUSPECTS),
            last.done + ends,
            jnp.where(ends, 0, last.rung + ends_rung),
            jnp.where(ends_rung & ~ends, -jnp.ones_like(cost), 1),
            is_felt & ~ends_rung,
            has_gained & ~ends_rung,
            jnp.where(ends_rung, jnp.stack([now, cost]), jnp.stack([last.recent[0], now])),
            jnp.where(gains, found, last.best),
            jnp.where(gains, found_cost, last.least),
            jnp.where(move < 0, jnp.minimum(-move, last.below), last.below),
            jnp.where(move > 0, jnp.minimum(move, last.above), last.above),
        )

    zero, no, several = jnp.zeros_like(cost), jnp.array(False), (inert & ~is_first).any()
    # There is no moving beyond a bound.
    below, above = (jnp.where(at, zero, jnp.inf) for at in (params <= lower, params >= upper))
    left = jnp.concatenate([suspects, jnp.stack([several, several])])
    first = _Ladder(
        left, zero, zero, zero + 1, no, no, jnp.stack([cost] * 2), params, cost, below, above
    )
    end = lax.while_loop(lambda ladder: ladder.left.any(), climb, first)
    widths = jnp.where(suspects, jnp.maximum(end.below, end.above), jnp.inf)
    return Findings(end.best, end.least < cost, widths)


def _spans(state: State, cost: Array, room: Array) -> tuple[Array, Array, Array]:
    """`(p,)`: the longest move, the shortest if none is felt, and whether no size is known.

    Three may be: the parameter's, its start's, and the move that would have made up the
    misfit when its column was longest.
    """
    size = jnp.maximum(abs(state.params), abs(state.start))
    telling = jnp.sqrt(abs(cost)) * factors.safe_inverse(state.peak)
    greatest = jnp.maximum(size, jnp.where(size > 0, jnp.minimum(telling, WIDEST * size), telling))
    least = jnp.where(state.start == 0, greatest, abs(state.start))
    least = jnp.where(telling > 0, jnp.minimum(least, telling), least)
    longest = jnp.minimum(jnp.where(greatest > 0, LONGEST * greatest, UNKNOWN_SIZE), room)
    return longest, jnp.where(greatest > 0, SHORTEST * least, 1 / UNKNOWN_SIZE), greatest == 0


def _with_linear_solved(minimiser: Minimiser, params: Array) -> tuple[Array, Array]:
    """The better of this point and the one with its linear parameters solved for, and its cost."""
    objective, lower, upper = minimiser.objective, minimiser.lower, minimiser.upper
    linear = np.flatnonzero(objective.linear)
    if not (0 < len(linear) <= factors.SMALL and minimiser.algebra.exact):
        return params, objective.with_prior(objective.total(lambda b: b.cost(params)), params)

    def picked(array: Any, places: Any = linear) -> Array:
        return jnp.stack([array[i] for i in map(int, places)])

    def rows(block: Any) -> tuple[Array, Array]:
        columns, cost, _ = block.system(params, repair=False)
        return picked(columns, [*linear, len(params)]), cost

    gram, cost = objective.gram(rows)
    matrix, gradient, value = gram[:-1, :-1], gram[-1, :-1], picked(params)
    held = (value <= picked(lower)) & (gradient >= 0) | (value >= picked(upper)) & (gradient <= 0)
    squares = jnp.stack([matrix[i, i] for i in range(len(linear))])
    step = factors.solve_positive(matrix, -gradient, pivot_floor(squares, ~held))
    solved = params + factors.dot(np.eye(len(params), dtype=params.dtype)[:, linear], step)
    solved = jnp.minimum(jnp.maximum(solved, lower), upper)
    solved_cost = objective.with_prior(objective.total(lambda block: block.cost(solved)), solved)
    cost = objective.with_prior(cost, params)
    return select(solved_cost < cost, (solved, solved_cost), (params, cost))
