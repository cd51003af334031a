"""Levenberg-Marquardt for one fit and any linear algebra; Gauss-Newton shares the loop.

Each turn evaluates the model and its Jacobian once, at a trial point, and then has three phases.

*Judge.* The trial is accepted if it gains a part ρ > 0 of what the linear model predicted, and the
damping λ follows Nielsen's rule. It is refused if it is not finite, or if the model has all but
stopped responding to a parameter, since such a parameter rarely comes back. It is also refused if
a parameter has followed a column that was only rounding. In a curved valley a poor trial gets a
second chance: its linear parameters are solved for exactly, which returns it to the valley's floor.

*Propose.* The step minimises |r + J s|² + λ |D s|², where D holds the recent lengths of the columns
of J, so that units do not matter. Parameters that push against a bound are held. Those that would
cross one stop on it, and the rest are solved for again.

*Stop.* The fit has converged when the *undamped* step is shorter than `tolerance` standard errors,
or is lost in rounding. A short damped step proves nothing. A fit that has ceased to gain without
that is stalled; `conclusion.py` decides whether it lies on an asymptote.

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
from jaxlsq.solvers.factors import dot, safe_inverse
from jaxlsq.solvers.state import HANDED_OVER, RUNNING, State
from jaxlsq.solvers.threshold import may_cross
from jaxlsq.solvers.whole import is_free
from jaxlsq.status import Status

# Tuned on the NIST problems, the hard set and the real screens; see docs/method.md.
LEAST_GAIN = 1e-4
"""The least ρ at which a trial is accepted (MINPACK's)."""
POOR_GAIN, GOOD_GAIN = 0.25, 0.75
"""The usual ρ of trust regions: the linear model is trusted less below, and further above."""
EXACT_GAIN, EASING = 0.02, 0.1
"""If ρ is within the first of one, the model is as good as linear, and λ falls by the second."""
FELT = 1e-6
"""A fit that began undamped meets a poor trial with so many times the curvature along it."""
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
CORNER = 100
"""A slope has jumped if it changes by so many times what a smooth model would allow."""
CORNER_MOVED = 0.01
"""A parameter held at a corner is released if the others have gained this share of negligible."""
NEGLIGIBLE = 1e-4
"""A gain of this many variances is a move of 0.01 standard errors."""
MOST_NOISE = 30
"""In robust scales that were given. What the cost has beyond that is taken for outliers."""
PATIENCE = 10
"""A fit is stalled after this many poor steps whose total gain is negligible."""
ROUGHNESS = 1e-6
"""The values of a differential equation jump by up to this share, as its steps change."""
HOPELESS, CRAWL = 100, 0.03
"""After this many steps a batch gives up a fit that gains under this many variances in as long."""
DIFFERENCED_TOLERANCE, DIFFERENCED_SLACK = 5e-5, 1e-5
"""A black box's own noise, such as an ODE solver's, is taken to hide a step of so many standard
errors, and a gain of so many variances."""
LINEAR_RATE = 0.05
"""A fit converges only linearly if a step is over this share of the one before."""
UNTRIED = 1e-4
"""A black box's last step is taken untried if it changes no parameter by more than this share."""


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


class Minimiser:
    """Runs one fit. If it `hands_over`, it stops at a finite point whose slope is not finite.

    Fisher scoring overshoots where there are many more counts than the model gives, and then
    crawls. `if_slow` says whether such a fit is handed over, or steps by the observed curvature.
    If it `minds_threshold`, it does not stop while a residual may cross that of Huber's loss.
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
        self.if_slow, self.minds_threshold = if_slow, minds_threshold
        self.objective, self.algebra = objective, algebra
        self.is_differenced = getattr(objective, "mode", None) == "differences"
        self.tolerance, self.hands_over = tolerance, hands_over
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
        state, local, yardsticks, predicted = (
            turn.state,
            turn.local,
            turn.yardsticks,
            turn.predicted,
        )
        move = turn.trial - state.params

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

        damping, growth = self._adapt(state, rho, accepted)
        if self.algebra.first_damping and self.options.method == "lm":
            # Less damping than the curvature along the move would leave the next trial the same.
            felt = predicted * safe_inverse(xp.sum((state.scale * move) ** 2))
            damping = xp.where(rho > GOOD_GAIN, EASING * state.damping, damping)
            damping = xp.where(
                rho < POOR_GAIN, xp.maximum(damping, xp.where(accepted, FELT, 1) * felt), damping
            )
            damping = _clip(damping, self.eps**2, self.eps**-2)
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

    def _adapt(self, state: State, rho: Array, accepted: Array) -> tuple[Array, Array]:
        """The next damping and its growth. Gauss-Newton's shortens the step by 1/(1 + λ)."""
        if self.options.method == "gauss-newton":
            restored = xp.where(
                rho > POOR_GAIN, xp.maximum(state.damping - 3, 0) / 4, 2 * state.damping + 1
            )
            return xp.minimum(restored, self.eps**-2), state.growth
        change = xp.where(accepted, 1 - xp.minimum((2 * rho - 1) ** 3, 2 / 3), state.growth)
        change = xp.where(abs(rho - 1) < EXACT_GAIN, EASING, change)
        damping = _clip(state.damping * change, self.eps**2, self.eps**-2)
        return damping, xp.where(accepted, 2, xp.minimum(2 * state.growth, 1 / self.eps))

    def _stretch(self, state: State, rho: Array, judged: Array) -> Array:
        """Fisher scoring crawls where few counts have come of many expected.

        A step that gains ρ times its prediction has met only 2 - ρ of the curvature assumed.
        """
        if not self.blocks.is_scored:
            return state.stretch
        is_short = (rho > TIMID_GAIN) & (state.stretch == 1) & (state.damping < LIGHT_DAMPING)
        stretch = xp.where(is_short, 1 / xp.maximum(2 - rho, 1 / MOST_STRETCH), 1)
        return xp.where(judged, stretch, state.stretch)

    def _is_hopeless(self, state: State) -> Array:
        """A wall on a tie takes several rounds of steps."""
        return (
            state.steps > HOPELESS * (4 if self.blocks.priors.walls else 1)
        ) & self.options.gives_up

    def _least_progress(self, state: State, yardsticks: Yardsticks) -> Array:
        return yardsticks.negligible + xp.where(
            self._is_hopeless(state), CRAWL * yardsticks.variance, 0
        )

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
        trial = _clip(target, self.lower, self.upper)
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
        along = _clip(origin + length * second, self.lower, self.upper)
        trial = xp.where(stopped.any() & ~stopped, along, trial)
        if self.algebra.within is not None:
            path = origin, trial, length, self.lower, self.upper
            search = partial(self.algebra.within, local, ridge, free, *path)
            trial = flow.cond(crossed.any(), search, lambda: path[1])
        undamped_gain = xp.where(probing, abs(dot(local.gradient, second)), xp.inf)

        was_running = state.verdict == RUNNING
        state = self._stop(state, turn.local, undamped_gain, turn.yardsticks)
        if self.is_differenced:
            # The last step is too short to need a trial, so its digits cost no call.
            is_last = was_running & (state.verdict == Status.CONVERGED) & probing
            is_last &= (abs(second) <= UNTRIED * abs(origin)).all()
            last = _clip(origin + second, self.lower, self.upper)
            state = state._replace(params=xp.where(is_last, last, state.params))
        trial = xp.where(xp.isfinite(trial).all(), trial, state.params)
        move = trial - origin
        predicted = -2 * dot(local.gradient, move) - self.algebra.image(local, move) / stretch
        predicted = xp.where(correcting, turn.predicted, predicted)
        return turn._replace(state=state, trial=trial, predicted=predicted)

    def _stop(
        self, state: State, local: Local, undamped_gain: Array, yardsticks: Yardsticks
    ) -> State:
        """Give the fit its verdict, if it has ended."""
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
        if self.if_slow == "hand over":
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


def _clip(values: Array, lower: Array, upper: Array) -> Array:
    return xp.minimum(xp.maximum(values, lower), upper)
