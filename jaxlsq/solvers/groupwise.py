"""Levenberg-Marquardt for a sparse fit that falls into many groups, such as indexed curves.

With one damping and one verdict on a trial, a few hard groups would hold back all the rest. So once
a trial has been poor, each group has its own ρ and its own damping. It gets its own second chance,
and goes back alone if it has lost. The fit's damping then serves the parameters that they share.
"""

from functools import partial
from typing import Any, NamedTuple

from jaxlsq.arrays import Array
from jaxlsq.portable import binned, flow, xp
from jaxlsq.solvers.algebra import Local
from jaxlsq.solvers.damping import EASING, FELT, GOOD_GAIN, LEAST_GAIN, POOR_GAIN, bounded, nielsen
from jaxlsq.solvers.factors import dot, safe_inverse
from jaxlsq.solvers.levenberg import Minimiser, Turn
from jaxlsq.solvers.stopping import SLOW

MOST_CHANCES, MOST_TRIALS = 3, 6
"""In one turn. Several second chances are needed where the cost is not quadratic, as for counts."""
GROWTH = 4
"""What the damping of a group that goes back is multiplied by, at the least."""
OWN_SHARE = 0.1
"""If |D s|² of a group is under this share of |J s|² in its rows, what it shares has moved them."""
NEARLY_EXACT = 0.1
"""The damping falls by `EASING` if ρ is within this of one, and else by Nielsen's rule."""


class _Sifting(NamedTuple):
    trial: Array
    found: Local
    rho: Array
    predicted: Array
    is_back: Array
    """`(p,)`: these three are of each parameter's group."""
    count: Array
    again: Array


class Groupwise(Minimiser):
    algebra: Any

    def _first_dampings(self, params: Array) -> Array:
        return xp.zeros_like(params)

    def _tried(self, objective: Any, turn: Turn) -> tuple[Turn, Local]:
        state, own = turn.state, turn.own_damping
        assert own is not None
        is_due = own.any() | (state.damping > self.algebra.first_damping)
        is_due &= ~turn.fresh & ~turn.correcting
        groups = flow.cond(
            is_due, partial(self.algebra.groups, turn.local), lambda: xp.zeros(len(own), int)
        )

        def one_trial(last: _Sifting) -> _Sifting:
            found = self.algebra.at_trial(objective, last.trial)
            now = last._replace(found=found, count=last.count + 1, again=xp.array(False))
            return flow.cond(groups.any(), partial(self._sifted, turn, groups, now), lambda: now)

        first = _Sifting(turn.trial, turn.local, own, own, own < 0, 0 * state.steps, xp.array(True))
        end = flow.while_loop(lambda sifting: sifting.again, one_trial, first)
        adapted = partial(self._adapted, turn, groups, end)
        predicted, own = flow.cond(groups.any(), adapted, lambda: (turn.predicted, 0 * own))
        return turn._replace(trial=end.trial, predicted=predicted, own_damping=own), end.found

    def _sifted(self, turn: Turn, groups: Array, now: _Sifting) -> _Sifting:
        """Judge each group, and find the next trial if some need one."""
        origin, trial, found = turn.state.params, now.trial, now.found
        rho, predicted = self._ratios(turn, groups, trial, found)
        poor = (groups > 0) & (rho > -xp.inf) & (rho < GOOD_GAIN) & (turn.dampings < 1)
        poor &= self.objective.linear & self.is_free(trial, found) & (turn.state.kinked == 0)
        corrects = (now.count <= MOST_CHANCES) & (turn.state.steps >= SLOW) & poor.any()
        corrects &= xp.isfinite(found.cost + found.norms.sum())
        lost = (groups > 0) & (rho <= LEAST_GAIN) & ~now.is_back
        again = corrects | lost.any() & (now.count < MOST_TRIALS)

        def corrected() -> Array:
            step = self.algebra.step(found, xp.zeros_like(trial), poor, None)
            return self._clipped(trial + step)

        is_back = now.is_back | lost & again & ~corrects
        following = flow.cond(corrects, corrected, lambda: xp.where(is_back, origin, trial))
        rho = xp.where(lost | is_back, -1, xp.maximum(rho, -1))
        return _Sifting(following, found, rho, predicted, is_back, now.count, again)

    def _ratios(self, turn: Turn, groups: Array, trial: Array, found: Local) -> tuple[Array, Array]:
        """`(p,)`: the ρ of each one's group, or -∞ if its move is invalid; and its predicted gain.

        A group's residuals may grow for the good of what it shares, so ρ comes from the shortfall.
        """
        local, blur = turn.local, turn.yardsticks.cost_rounding
        aim, move = turn.trial - turn.state.params, trial - turn.state.params
        by_costs, by_slopes, image = self.algebra.shortfalls(local, found, aim, move)
        length = _length(turn, groups)
        predicted = image + 2 * turn.dampings * length
        shortfall = xp.where((predicted <= blur) & (abs(by_costs) <= blur), by_slopes, by_costs)
        is_to_blame = (length > OWN_SHARE * image) & (predicted > turn.yardsticks.rounding)
        rho = xp.where(is_to_blame, 1 - shortfall * safe_inverse(predicted), 1)
        on_bound = ((trial <= self.lower) | (trial >= self.upper)) & (move != 0)
        fails = self._has_collapsed(local, found) & ~_any(groups, on_bound)
        fails |= self._has_overshot(local, found, move) | ~xp.isfinite(found.norms + by_costs)
        return xp.where(_any(groups, fails), -xp.inf, rho), predicted

    def _adapted(self, turn: Turn, groups: Array, end: _Sifting) -> tuple[Array, Array]:
        """The gain that is predicted without the groups that went back, and the next dampings."""
        rho, aim = end.rho, xp.where(end.is_back, 0, turn.trial - turn.state.params)
        predicted = -2 * dot(turn.local.gradient, aim) - self.algebra.image(turn.local, aim)
        change = xp.where(rho < 0, GROWTH, nielsen(rho))
        own = turn.dampings * xp.where(abs(rho - 1) < NEARLY_EXACT, EASING, change)
        felt = end.predicted * safe_inverse(_length(turn, groups))
        least = xp.where(rho < 0, xp.minimum(felt, 1), FELT * felt)
        own = xp.where(rho < POOR_GAIN, xp.maximum(own, least), own)
        return predicted, xp.where(groups > 0, bounded(own, self.eps), 0)


def _total(groups: Array, values: Array) -> Array:
    """`(p,)`: for each parameter, the sum of these over its group."""
    return binned(len(groups) + 1, groups, values).astype(values.dtype)[groups]


def _any(groups: Array, flags: Array) -> Array:
    return _total(groups, flags.astype("float32")) > 0


def _length(turn: Turn, groups: Array) -> Array:
    """|D s|² of each parameter's group."""
    return _total(groups, (turn.state.scale * (turn.trial - turn.state.params)) ** 2)
