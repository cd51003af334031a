"""Levenberg-Marquardt for one fit and any linear algebra; Gauss-Newton shares the loop.

Each turn evaluates the model and its Jacobian once, at a trial point, and then has three phases.

*Judge.* The trial is accepted if it gains a part ρ > 0 of what the linear model predicted, and the
damping λ follows `damping.py`. It is refused if it is not finite, or if the model has all but
stopped responding to a parameter, since such a parameter rarely comes back. It is also refused if
a parameter has followed a column that was only rounding. In a curved valley a poor trial gets a
second chance: its linear parameters are solved for exactly, which returns it to the valley's floor.

*Propose.* The step minimises |r + J s|² + λ |D s|², where D holds the recent lengths of the columns
of J, so that units do not matter. Parameters that push against a bound are held. Those that would
cross one stop on it, and the rest are solved for again.

*Stop.* `stopping.py` gives the verdict, from what the undamped step could still gain.

Nothing is carried between turns that cannot be rebuilt from `State`, so a fit can be paused and
resumed without changing its course.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

from jaxlsq.arrays import Array
from jaxlsq.noise.counts import SOFT_WALL
from jaxlsq.portable import flow, select, solver_loop, xp
from jaxlsq.solvers.algebra import Algebra, Local
from jaxlsq.solvers.damping import GOOD_GAIN, LEAST_GAIN, adapted, from_undamped, shortening
from jaxlsq.solvers.factors import dot, safe_inverse
from jaxlsq.solvers.state import HANDED_OVER, RUNNING, State
from jaxlsq.solvers.stopping import SLOW, SLOW_SCORING, StoppingRule, Yardsticks
from jaxlsq.status import Status

# Tuned on the NIST problems, the hard set and the real screens; see docs/method.md.
TIMID_GAIN, MOST_STRETCH = 1.5, 10
"""From this ρ on, a step for counts was too short; the next may be up to so many times longer."""
COLLAPSE = 0.1
"""A trial is refused if a column shrinks to this share, beyond the shrinking of the residuals."""
REVIVAL_POWER, OVERSHOOT = -0.4, 100
"""A column was only rounding if a step lengthens it by eps to this power, and if at that length the
parameter's move is so many times the misfit."""
FADE, LIGHT_DAMPING = 0.5, 0.1
"""D forgets a longer column by this factor a step, unless heavy damping shows that it is needed."""
OUT_OF_SCALE = 0.05
"""A start is out of scale if its linear terms are under this share of the residuals."""
CORNER = 100
"""A slope has jumped if it changes by so many times what a smooth model would allow."""
ROUGHNESS = 1e-6
"""The values of a differential equation jump by up to this share, as its steps change."""
UNTRIED = 1e-4
"""A black box's last step is taken untried if it changes no parameter by more than this share."""


class Turn(NamedTuple):
    state: State
    local: Local
    """The model about `state.params`."""
    yardsticks: Yardsticks
    """Those of `local`."""
    trial: Array
    predicted: Array
    """The gain that the linear model predicts at `trial`."""
    correcting: Array
    """Whether `trial` is a second chance."""
    fresh: Array
    """Whether this is the first turn, which only rebuilds `local`."""
    history: Array | None
    own_damping: Array | None = None
    """`(p,)`: that of each parameter's group, or zero if it has the fit's; see `groupwise.py`."""

    @property
    def dampings(self) -> Array:
        own, common = self.own_damping, self.state.damping
        return common if own is None else xp.where(own > 0, own, common)


class Minimiser(StoppingRule):
    """Runs one fit. If it `hands_over`, it stops at a finite point whose slope is not finite.

    Fisher scoring overshoots where there are many more counts than the model gives, and then
    crawls. `if_slow` says whether such a fit is handed over, or steps by the observed curvature.
    """

    def __init__(
        self,
        objective: Any,
        algebra: Algebra,
        tolerance: float,
        *,
        hands_over: bool = False,
        if_slow: Literal["hand over", "observe"] | None = None,
        minds_threshold: bool = False,
    ) -> None:
        super().__init__(objective, algebra, tolerance, minds_threshold=minds_threshold)
        self.hands_over, self.if_slow = hands_over, if_slow

    def run(
        self,
        state: State,
        history: Array | None = None,
        proceed: Callable[[State], Array] | None = None,
    ) -> tuple[State, Local, Array | None]:
        """Step until the fit has ended, or until `proceed(state)` pauses it.

        `history`, if given, is `(max_steps + 1, 1 + p)` and gets each step's cost and params.
        """

        def unfinished(turn: Turn) -> Array:
            state = turn.state
            return turn.fresh | (state.verdict == RUNNING if proceed is None else proceed(state))

        def advance(turn: Turn) -> Turn:
            objective = self.objective
            if self.if_slow == "observe":
                objective = objective.weighed(is_slow=turn.state.steps >= SLOW_SCORING)
            turn, found = self._tried(objective, turn)
            return self._propose(self._record(self._judge(turn, found)), found)

        too_few = (state.verdict == RUNNING) & self.has_too_few
        state = state._replace(verdict=xp.where(too_few, Status.TOO_FEW_POINTS, state.verdict))
        if (first := self.algebra.first_damping) and self.options.method == "lm":
            state = state._replace(damping=xp.where(state.steps == 0, first, state.damping))
        local = self.algebra.blank(state.params)
        zero, no, yes = local.cost, xp.array(False), xp.array(True)
        turn = Turn(state, local, Yardsticks(*[zero] * 4), state.params, zero, no, yes, history)
        turn = turn._replace(own_damping=self._first_dampings(state.params))
        turn = solver_loop(unfinished, advance, turn)
        if self.if_slow == "observe":
            # The errors need the curvature that is expected.
            expected = partial(self.algebra.evaluate, self.objective, turn.state.params)
            is_slow = turn.state.steps >= SLOW_SCORING
            turn = turn._replace(local=flow.cond(is_slow, expected, lambda: turn.local))
        return turn.state, turn.local, turn.history

    def _first_dampings(self, params: Array) -> Array | None:
        return None

    def _tried(self, objective: Any, turn: Turn) -> tuple[Turn, Local]:
        """The model at the trial, and the turn with any parameters that the algebra has moved."""
        found = self.algebra.at_trial(objective, turn.trial)
        if found.curves is not None:
            trial = found.curves.params
            state = turn.state._replace(params=xp.where(turn.fresh, trial, turn.state.params))
            turn = turn._replace(state=state, trial=trial)
        return turn, found

    def _judge(self, turn: Turn, found: Local) -> Turn:
        """Accept the trial, refuse it, or give it a second chance; then adapt the damping."""
        state, local, yardsticks = turn.state, turn.local, turn.yardsticks
        move, predicted = turn.trial - state.params, turn.predicted

        # Where the costs are too close to rank, the trapezoid rule on the gradients still can.
        gain = local.cost - found.cost
        blur = yardsticks.cost_rounding
        if self.objective.is_integrated:
            blur += ROUGHNESS * self.magnitude * xp.sqrt(abs(yardsticks.variance))
        unranked = (predicted <= blur) & (abs(gain) <= blur)
        gain = xp.where(unranked, -dot(local.gradient + found.gradient, move), gain)
        finite = xp.isfinite(found.cost + found.norms.sum())
        valid = finite & (predicted > 0)
        if self.algebra.exact:
            collapsed = self._stepped(self._has_collapsed(local, found)).any()
            on_bound = (turn.trial <= self.lower) | (turn.trial >= self.upper)
            valid &= self._stepped(on_bound & (move != 0)).any() | ~collapsed
        overshot = self._stepped(self._has_overshot(local, found, move)) & valid & (gain > 0)
        valid &= ~overshot.any()
        rho = xp.where(valid, gain / predicted, -1)

        judged, correcting = ~turn.fresh, turn.correcting
        verdict = xp.where(turn.fresh & ~finite, Status.NON_FINITE, state.verdict)
        if self.hands_over:
            steep = xp.isfinite(found.cost) & ~finite
            judged, verdict = judged & ~steep, xp.where(steep, HANDED_OVER, verdict)
        if self._has_corrector:
            correcting = judged & valid & ~turn.correcting & ~unranked & (rho < GOOD_GAIN)
            correcting &= (state.steps >= SLOW) & (state.damping < 1)
            if turn.own_damping is not None:
                correcting &= ~turn.own_damping.any()
            judged &= ~correcting
        accepted = judged & (rho > LEAST_GAIN)

        if self.options.method == "gauss-newton":
            damping, growth = shortening(state.damping, rho, self.eps), state.growth
        else:
            damping, growth = adapted(state, rho, accepted, self.eps)
            if self.algebra.first_damping:
                felt = predicted * safe_inverse(xp.sum((state.scale * move) ** 2))
                damping = from_undamped(state, damping, rho, accepted, felt, self.eps)
        # A stretched step says nothing of the damping.
        adapts = judged & (state.stretch == 1) if self.blocks.is_scored else judged
        exhausted = (rho < GOOD_GAIN) | (state.damping <= self.eps**2)
        quiet = ~(predicted > self._least_progress(state, yardsticks))
        fade = xp.where(accepted & (turn.dampings < LIGHT_DAMPING), FADE, 1)
        taken = accepted | turn.fresh
        norms = xp.where(finite & taken, found.norms, 0)
        state = state._replace(
            params=xp.where(accepted, turn.trial, state.params),
            scale=xp.maximum(fade * state.scale, xp.where(overshot, found.norms, norms)),
            peak=xp.maximum(state.peak, norms),
            kinked=self._find_kink(turn, found, judged & ~accepted & quiet & finite),
            damping=xp.where(adapts, damping, state.damping),
            growth=xp.where(adapts, growth, state.growth),
            stretch=self._stretch(state, rho, judged),
            steps=state.steps + judged,
            idle=state.idle + (judged & quiet & exhausted),
            verdict=xp.where(state.verdict == RUNNING, verdict, state.verdict),
        )
        local = select(taken, found, local)
        return turn._replace(
            state=state,
            local=local,
            yardsticks=self.yardsticks(state, local),
            correcting=correcting,
            fresh=xp.array(False),
        )

    def _clipped(self, params: Array) -> Array:
        return xp.minimum(xp.maximum(params, self.lower), self.upper)

    def _stepped(self, flags: Array) -> Array:
        """Those of the parameters that steps move."""
        return flags if self.algebra.passive is None else flags & ~self.algebra.passive

    def _has_collapsed(self, local: Local, found: Local) -> Array:
        """`(p,)`: which parameters the model has all but stopped responding to."""
        shrinking = xp.sqrt(xp.minimum(abs(found.cost / local.cost), 1))
        collapsed = found.norms < COLLAPSE * shrinking * local.norms
        # A firm wall makes the columns far longer on its one side than on its other.
        if self.blocks.priors.walls:
            return xp.zeros_like(collapsed)
        if self.blocks.has_wall:
            collapsed &= self.objective.settings.compliance[0] >= SOFT_WALL
        return collapsed

    def _has_overshot(self, local: Local, found: Local, move: Array) -> Array:
        """`(p,)`: which parameters followed a column that was nothing but rounding."""
        revived = found.norms > self.eps**REVIVAL_POWER * local.norms
        return (
            revived
            & ((found.norms * move) ** 2 > OVERSHOOT**2 * abs(local.cost))
            & ~self.objective.linear
        )

    @property
    def _has_corrector(self) -> bool:
        linear = self.objective.linear
        return (
            bool(self._stepped(linear).any() and not linear.all()) and self.options.method == "lm"
        )

    def _is_out_of_scale(self, state: State, local: Local) -> Array:
        """Whether the fit is at a start whose linear parameters are far too small for the data.

        They are then solved for first. Else the others would be overshot about to make up for them.
        """
        size = xp.sum(xp.where(self.objective.linear, local.norms * abs(state.params), 0))
        # Below rounding the model is not small but flat, and scaling it up would fit one point.
        misfit = xp.sqrt(abs(local.cost))
        return (state.steps == 0) & (size > self.eps * misfit) & (size < OUT_OF_SCALE * misfit)

    def _stretch(self, state: State, rho: Array, judged: Array) -> Array:
        """Fisher scoring crawls where few counts have come of many expected.

        A step that gains ρ times its prediction has met only 2 - ρ of the curvature assumed.
        """
        if not self.blocks.is_scored:
            return state.stretch
        is_short = (rho > TIMID_GAIN) & (state.stretch == 1) & (state.damping < LIGHT_DAMPING)
        stretch = xp.where(is_short, 1 / xp.maximum(2 - rho, 1 / MOST_STRETCH), 1)
        return xp.where(judged, stretch, state.stretch)

    def _find_kink(self, turn: Turn, found: Local, refused: Array) -> Array:
        """Hold a parameter if its slope alone jumps from downhill to uphill, as at a corner."""
        state, before, after = turn.state, turn.local.gradient, found.gradient
        if not self.algebra.decides_rank:
            return state.kinked
        move = turn.trial - state.params
        smooth, way = state.peak * dot(state.peak, abs(move)), xp.sign(move)
        jumps = (before * way < 0) & (after * way > 0) & (abs(before - after) > CORNER * smooth)
        # A column that explodes on the way is a cliff, and no corner.
        jumps &= (state.kinked == 0) & ~self.objective.linear
        jumps &= (COLLAPSE * found.norms <= state.peak).all()
        alone = xp.sum(jumps, dtype=move.dtype) == 1
        return xp.where(jumps & alone & refused, turn.local.cost, state.kinked)

    def _record(self, turn: Turn) -> Turn:
        return turn._replace(
            history=self.objective.record(turn.history, turn.state, turn.local.cost)
        )

    def _propose(self, turn: Turn, found: Local) -> Turn:
        """Find the next trial, and how much the undamped step could still gain."""
        state, correcting = turn.state, turn.correcting
        origin, local, only_linear = state.params, turn.local, correcting
        if self._has_corrector:
            origin, local = select(correcting, (turn.trial, found), (origin, local))
            only_linear |= self._is_out_of_scale(state, turn.local)
        free = self.is_free(origin, local) & (state.kinked == 0)
        free &= ~only_linear | self.objective.linear
        bends = ~only_linear & (self.options.method == "lm")
        ridge = xp.where(bends, xp.sqrt(turn.dampings) * state.scale, 0)
        length = 1 if self.options.method == "lm" else 1 / (1 + state.damping)
        stretch = xp.where(only_linear, 1, state.stretch) if self.blocks.is_scored else 1
        length *= stretch

        full = self.algebra.step(local, ridge, free, None)
        target = origin + length * full
        trial = self._clipped(target)
        crossed = (target < self.lower) | (target > self.upper)

        # One more solve serves whichever the fit needs: the undamped step, which cannot gain
        # less than the damped one, or a step along the bound. A fit that needs both takes turns.
        near = ~only_linear & ~(-dot(local.gradient, full) > turn.yardsticks.negligible)
        probing = near & (~crossed.any() | (state.steps == 2 * xp.floor(state.steps / 2)))
        stopped = crossed & ~probing

        def solve_again() -> Array:
            shift = xp.where(stopped, (trial - origin) / length, 0)
            damped = xp.where(probing, 0, ridge)
            return self.algebra.checked_step(local, damped, free & ~stopped, shift, probing)

        second = flow.cond(probing | stopped.any(), solve_again, lambda: full)
        along = self._clipped(origin + length * second)
        trial = xp.where(stopped.any() & ~stopped, along, trial)
        if self.algebra.within is not None:
            path = origin, trial, length, self.lower, self.upper
            search = partial(self.algebra.within, local, ridge, free, *path)
            trial = flow.cond(crossed.any(), search, lambda: path[1])
        undamped_gain = xp.where(probing, abs(dot(local.gradient, second)), xp.inf)

        was_running = state.verdict == RUNNING
        hands_over = self.if_slow == "hand over"
        state = self._stop(state, turn.local, undamped_gain, turn.yardsticks, hands_over=hands_over)
        if self.is_differenced:
            # The last step is too short to need a trial, so its digits cost no call.
            is_last = was_running & (state.verdict == Status.CONVERGED) & probing
            is_last &= (abs(second) <= UNTRIED * abs(origin)).all()
            last = self._clipped(origin + second)
            state = state._replace(params=xp.where(is_last, last, state.params))
        trial = xp.where(xp.isfinite(trial).all(), trial, state.params)
        move = trial - origin
        predicted = -2 * dot(local.gradient, move) - self.algebra.image(local, move) / stretch
        predicted = xp.where(correcting, turn.predicted, predicted)
        return turn._replace(state=state, trial=trial, predicted=predicted)
