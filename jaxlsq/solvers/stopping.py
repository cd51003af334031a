"""When a fit has ended, by any method and with any linear algebra.

The fit has converged when the *undamped* step is shorter than `tolerance` standard errors, or is
lost in rounding. A short damped step proves nothing. A fit that has ceased to gain without that is
stalled; `conclusion.py` decides whether it lies on an asymptote.
"""

from typing import Any, NamedTuple

from jaxlsq.arrays import Array
from jaxlsq.portable import xp
from jaxlsq.solvers.algebra import Algebra, Local
from jaxlsq.solvers.factors import dot
from jaxlsq.solvers.state import HANDED_OVER, RUNNING, State
from jaxlsq.solvers.threshold import may_cross
from jaxlsq.solvers.whole import is_free
from jaxlsq.status import Status

# Tuned on the NIST problems, the hard set and the real screens; see docs/method.md.
FADED = 1e-6
"""A column that has shrunk to this share of its peak is suspected of being rounding."""
SLOW = 15
"""A fit that has taken this many steps is in a valley, or converges only linearly."""
SLOW_TIGHTENING = 0.1
"""A fit that converges linearly is some ten steps from its minimum, so its last must be shorter."""
ROUNDS_OF_STEPS = 4
"""A fit whose robust scale is still moving takes so many times the steps, without being slow."""
SLOW_SCORING = 30
"""Counts that are far from their minimum after so many steps have a model that misses some."""
CORNER_MOVED = 0.01
"""A parameter held at a corner is released if the others have gained this share of negligible."""
NEGLIGIBLE = 1e-4
"""A gain of this many variances is a move of 0.01 standard errors."""
MOST_NOISE = 30
"""In robust scales that were given. What the cost has beyond that is taken for outliers."""
PATIENCE = 10
"""A fit is stalled after this many poor steps whose total gain is negligible."""
HOPELESS, CRAWL = 100, 0.03
"""After this many steps a batch gives up a fit that gains under this many variances in as long."""
DIFFERENCED_TOLERANCE, DIFFERENCED_SLACK = 5e-5, 1e-5
"""A black box's own noise, such as an ODE solver's, is taken to hide a step of so many standard
errors, and a gain of so many variances."""
LINEAR_RATE = 0.05
"""A fit converges only linearly if a step is over this share of the one before."""


class Yardsticks(NamedTuple):
    """The sizes against which a gain is measured."""

    variance: Array
    """cost/dof: moving one standard error from the minimum costs this much."""
    rounding: Array
    """The rounding error in the length of the residuals, squared."""
    cost_rounding: Array
    """A difference of costs under this may be rounding."""
    negligible: Array
    """A gain under this does not matter."""

    def is_converged(self, undamped_gain: Array, tolerance: Array) -> Array:
        """Whether the undamped step is under `tolerance` standard errors, or lost in rounding."""
        return undamped_gain <= tolerance**2 * self.variance + self.rounding


class StoppingRule:
    """If it `minds_threshold`, it does not stop while a residual may cross that of Huber's loss."""

    def __init__(
        self, objective: Any, algebra: Algebra, tolerance: float, *, minds_threshold: bool = False
    ) -> None:
        self.objective, self.algebra = objective, algebra
        self.is_differenced = getattr(objective, "mode", None) == "differences"
        self.tolerance, self.minds_threshold = tolerance, minds_threshold
        self.options, self.lower, self.upper = objective.options, objective.lower, objective.upper
        self.blocks, (self.count, self.magnitude) = self.options.blocks, objective.sizes
        self.eps = float(xp.finfo(self.magnitude.dtype).eps)
        self.spare = (
            self.count
            + self.options.blocks.priors.count
            - xp.sum(self.lower < self.upper, dtype=self.count.dtype)
        )

    @property
    def has_too_few(self) -> Array:
        """Equations may be fewer than their unknowns, but a curve's points may not."""
        return self.spare < 0 if self.options.has_y else self.count < 1

    def yardsticks(self, state: State, local: Local) -> Yardsticks:
        # Rounding a parameter moves the residuals too, which matters when terms cancel.
        size = self.magnitude + dot(local.norms, abs(state.params))
        if self.options.has_y:
            # Data that are all zero have no size, so the start's stands in.
            size += xp.where(self.magnitude == 0, dot(state.peak, abs(state.start)), 0)
        noise, cost = self.eps * size, abs(local.cost)
        cost_rounding = 4 * noise * xp.sqrt(cost) + 16 * self.eps * cost
        variance = local.cost * (1 / xp.maximum(self.spare, 1))
        if not self.blocks.has_misfit:
            # A likelihood's cost has an arbitrary zero, and its terms may cancel.
            variance = 1 + 0 * cost
            cost_rounding = 16 * self.eps * cost + self.eps**0.6 * self.count
        elif self.blocks.is_balanced:
            variance = 1 + 0 * cost
        elif self.blocks.is_scored:
            # Counts have no more, however ill the model fits them.
            variance = xp.minimum(abs(variance), 1)
        elif self.blocks.rescaled.any():
            # Outliers add to the cost, and not to the errors.
            scale = self.objective.settings.scale[int(self.blocks.rescaled.argmax())]
            variance = xp.minimum(variance, scale**2)
        elif self.blocks.robust.any():
            scale = self.objective.settings.scale[int(self.blocks.robust.argmax())]
            variance = xp.minimum(variance, (MOST_NOISE * scale) ** 2)
        if slack := self.algebra.slack or DIFFERENCED_SLACK * self.is_differenced:
            cost_rounding = cost_rounding + slack * variance
        return Yardsticks(variance, noise**2, cost_rounding, NEGLIGIBLE * variance + cost_rounding)

    def is_free(self, params: Array, local: Local) -> Array:
        return is_free(params, local, self.lower, self.upper)

    def _is_hopeless(self, state: State) -> Array:
        """A wall on a tie takes several rounds of steps."""
        return (
            state.steps > HOPELESS * (4 if self.blocks.priors.walls else 1)
        ) & self.options.gives_up

    def _least_progress(self, state: State, yardsticks: Yardsticks) -> Array:
        return yardsticks.negligible + xp.where(
            self._is_hopeless(state), CRAWL * yardsticks.variance, 0
        )

    def _stop(
        self,
        state: State,
        local: Local,
        undamped_gain: Array,
        yardsticks: Yardsticks,
        *,
        hands_over: bool,
    ) -> State:
        """Give the fit its verdict, if it has ended. It `hands_over` one whose scoring is slow."""
        cost = local.cost
        # Under slow convergence the minimum is many steps away, not one.
        usual = SLOW / 2 * (ROUNDS_OF_STEPS if self.blocks.rescaled.any() else 1)
        tolerance = self.tolerance * xp.where(state.steps < usual, 1, SLOW_TIGHTENING)
        if self.is_differenced:
            # A fit that is still closing in, but only linearly, has not yet met the noise.
            shrunk = undamped_gain / state.mark_gain
            share = xp.where((shrunk > LINEAR_RATE**2) & (shrunk < 1 / 2), SLOW_TIGHTENING, 1)
            tolerance = xp.maximum(tolerance, share * DIFFERENCED_TOLERANCE)
        converged = yardsticks.is_converged(undamped_gain, tolerance)
        if self.minds_threshold:
            scale, level = self.objective.settings[:2]
            move = (undamped_gain - yardsticks.rounding) / scale**2
            move = move if level is None else move * level**2
            converged &= ~may_cross(self.objective, state.params, move, converged)
        progress = state.mark_cost - cost > self._least_progress(state, yardsticks)
        progress |= undamped_gain < state.mark_gain / 2
        if self.algebra.decides_rank:
            # The corner may have moved while the other parameters settled.
            ending = converged | (state.idle >= PATIENCE)
            moved = (
                state.kinked - cost
                > CORNER_MOVED * yardsticks.negligible + yardsticks.cost_rounding
            )
            released = ending & moved & (state.kinked != 0)
            converged &= ~released.any()
            progress |= released.any()
            undamped_gain = xp.where(released.any(), xp.inf, undamped_gain)
            state = state._replace(kinked=xp.where(released, 0, state.kinked))
        idle = xp.where(progress, 0, state.idle)
        verdict = state.verdict
        if hands_over:
            verdict = xp.where(
                (undamped_gain > yardsticks.negligible) & (state.steps >= SLOW_SCORING),
                HANDED_OVER,
                verdict,
            )
        verdict = xp.where(state.steps >= self.options.max_steps, Status.MAX_STEPS, verdict)
        crawling = self._is_hopeless(state) & (undamped_gain > yardsticks.negligible)
        if self.algebra.decides_rank:
            # The gain that a faded column predicts is no sign of a way down.
            crawling &= ~(local.norms < FADED * state.peak).any()
        ending = xp.where(crawling, Status.MAX_STEPS, Status.STALLED)
        verdict = xp.where(idle >= PATIENCE, ending, verdict)
        verdict = xp.where(converged, Status.CONVERGED, verdict)
        running = state.verdict == RUNNING
        return state._replace(
            idle=xp.where(running, idle, state.idle),
            mark_cost=xp.where(running & progress, cost, state.mark_cost),
            mark_gain=xp.where(running & progress, undamped_gain, state.mark_gain),
            verdict=xp.where(running, verdict, state.verdict),
        )
