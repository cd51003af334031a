"""Levenberg-Marquardt, for T fits at once and any linear algebra; Gauss-Newton shares the loop.

Each turn evaluates the model and its Jacobian once, at a trial point, and then has three phases.

*Judge.* The trial is accepted if it gains a part ρ > 0 of what the linear model promised, and the
damping λ follows Nielsen's rule. It is refused if it is not finite, or if the model has all but
stopped responding to a parameter, since such a parameter rarely comes back. In a curved valley a
poor trial gets a second chance: its linear parameters are solved for exactly, which returns it to
the valley's floor.

*Propose.* The step minimises |r + J s|² + λ |D s|², where D holds the recent lengths of the columns
of J, so that units do not matter. Parameters that push against a bound are held. Those that would
cross one stop on it, and the rest are solved for again.

*Stop.* The fit has converged when the *undamped* step is shorter than `tolerance` standard errors,
or is lost in rounding. A short damped step proves nothing. A fit that has ceased to gain without
that is stalled; `conclusion.py` decides whether it lies on an asymptote.

Nothing is carried between turns that cannot be rebuilt from `State`, so a fit can be set aside and
resumed among other neighbours without changing its course.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxlsq.arrays import Array, namespace
from jaxlsq.solvers import blocks
from jaxlsq.solvers.algebra import Algebra, Local
from jaxlsq.solvers.lanes import every, select, some, store, total
from jaxlsq.status import Status

RUNNING = -1
"""The verdict on a fit that has not ended; the others are values of `Status`."""

# Tuned on the NIST problems, the hard set and the real screens; see docs/method.md.
FIRST_DAMPING = 1e-2
LEAST_GAIN = 1e-4
"""The least ρ at which a trial is accepted (MINPACK's)."""
GOOD_GAIN = 0.75
"""The ρ from which the linear model is to be trusted further."""
COLLAPSE = 0.1
"""A trial is refused if a column shrinks to this share, beyond the shrinking of the residuals."""
FADE, LIGHT_DAMPING = 0.5, 0.1
"""D forgets a longer column by this factor a step, unless heavy damping shows that it is needed."""
OUT_OF_SCALE = 0.05
"""A start is out of scale if its linear terms are under this share of the residuals."""
SLOW = 15
"""A fit that has taken this many steps is in a valley, or converges only linearly."""
NEGLIGIBLE = 1e-4
"""A gain of this many variances is a move of 0.01 standard errors."""
PATIENCE = 10
"""A fit is stalled after this many poor steps whose total gain is negligible."""
HOPELESS, CRAWL = 100, 0.03
"""After this many steps a batch gives up a fit that gains under this many variances in as long."""


class State(NamedTuple):
    """What a fit carries from step to step: `(p, T)` for the first five, then `(T,)`."""

    params: Array
    start: Array
    scale: Array
    """D."""
    peak: Array
    """The greatest length that each column has had."""
    kinked: Array
    """Parameters held because the cost has a corner in them; nonzero is the cost at the time."""
    damping: Array
    growth: Array
    """What the damping is multiplied by if the next trial is refused."""
    steps: Array
    idle: Array
    """Poor steps since the last progress."""
    mark_cost: Array
    mark_reach: Array
    """The cost, and the gain that the undamped step promised, at the last progress."""
    verdict: Array

    @classmethod
    def first(cls, params: Array) -> "State":
        none = namespace(params).zeros_like(params)
        zero = none[0]
        damping, never = zero + FIRST_DAMPING, zero + jnp.inf
        return cls(
            params,
            params,
            none,
            none,
            none,
            damping,
            zero + 2,
            zero,
            zero,
            never,
            never,
            zero + RUNNING,
        )

    def reopened(self, which: Array) -> "State":
        """These fits go on from where they are, with a fresh allowance of patience."""
        first = State.first(self.params)._replace(
            start=self.start, scale=self.scale, peak=self.peak, steps=self.steps
        )
        damping = jnp.minimum(self.damping, FIRST_DAMPING)
        return select(which, first._replace(damping=damping), self)


class Gauge(NamedTuple):
    """The sizes `(T,)` against which a gain is measured."""

    variance: Array
    """cost/dof: moving one standard error from the minimum costs this much."""
    rounding: Array
    """The rounding error in the length of the residuals, squared."""
    blur: Array
    """A difference of costs under this may be rounding."""

    @property
    def negligible(self) -> Array:
        return NEGLIGIBLE * self.variance + self.blur


class _Turn(NamedTuple):
    state: State
    local: Local
    """The model about `state.params`."""
    trial: Array
    promised: Array
    correcting: Array
    """Whether `trial` is a second chance."""
    fresh: Array
    """A scalar: this is the first turn, which only rebuilds `local`."""
    history: Array | None


class Minimiser:
    """Runs the fits of `algebra.objective`."""

    def __init__(self, algebra: Algebra, tolerance: float) -> None:
        self.algebra, self.tolerance = algebra, tolerance
        self.objective = objective = algebra.objective
        self.options = objective.form.options
        self.lower, self.upper = objective.lower, objective.upper
        self.count, self.magnitude = blocks.sizes(objective)
        self.eps = float(jnp.finfo(self.magnitude.dtype).eps)
        self.spare = self.count - jnp.sum(self.lower < self.upper, axis=0)

    def gauge(self, state: State, local: Local) -> Gauge:
        # Rounding a parameter moves the residuals too, which matters when terms cancel.
        noise = self.eps * (self.magnitude + total(local.norms * abs(state.params)))
        if self.options.has_y:
            # Data that are all zero have no size, so the start's stands in.
            noise += self.eps * jnp.where(
                self.magnitude == 0, total(state.peak * abs(state.start)), 0
            )
        blur = 4 * noise * jnp.sqrt(abs(local.cost)) + 16 * self.eps * abs(local.cost)
        return store(Gauge(local.cost / jnp.maximum(self.spare, 1), noise**2, blur))

    def is_free(self, params: Array, local: Local) -> Array:
        """The parameters that the cost depends on and that no bound holds back."""
        held = (params <= self.lower) & (local.gradient >= 0)
        held |= (params >= self.upper) & (local.gradient <= 0)
        return ~held & (local.norms > 0)

    def run(
        self, state: State, leave: Array | int = 0, history: Array | None = None
    ) -> tuple[State, Local, Array | None]:
        """Step until no more than `leave` fits are still running.

        `history`, if given, is `(max_steps + 1, 1 + p, T)` and gets each step's cost and params.
        """

        def unfinished(turn: _Turn) -> Array:
            return turn.fresh | (jnp.sum(turn.state.verdict == RUNNING) > leave)

        def advance(turn: _Turn) -> _Turn:
            found = self.algebra.evaluate(turn.trial)
            return self._propose(self._record(self._judge(turn, found)), found)

        too_few = (state.verdict == RUNNING) & (self.spare < 0)
        state = state._replace(verdict=jnp.where(too_few, Status.TOO_FEW_POINTS, state.verdict))
        blank = self.algebra.blank(state.params)
        zero = jnp.zeros_like(state.damping)
        turn = _Turn(state, blank, state.params, zero, zero > 0, jnp.array(True), history)
        turn = lax.while_loop(unfinished, advance, turn)
        return turn.state, turn.local, turn.history

    def _judge(self, turn: _Turn, found: Local) -> _Turn:
        """Accept the trial, refuse it, or give it a second chance; then adapt the damping."""
        state, local, promised = turn.state, turn.local, turn.promised
        gauge, move = self.gauge(state, local), turn.trial - state.params
        running = state.verdict == RUNNING

        # Where the costs are too close to rank, the trapezoid rule on the gradients still can.
        gain = local.cost - found.cost
        blurred = (promised <= gauge.blur) & (abs(gain) <= gauge.blur)
        gain = jnp.where(blurred, -total((local.gradient + found.gradient) * move), gain)
        finite = jnp.isfinite(found.cost + total(found.norms))
        shrinking = jnp.sqrt(jnp.minimum(abs(found.cost / local.cost), 1))
        collapsed = some(found.norms < COLLAPSE * shrinking * local.norms) & self.algebra.exact
        landed = some(((turn.trial <= self.lower) | (turn.trial >= self.upper)) & (move != 0))
        valid = finite & (promised > 0) & (landed | ~collapsed)
        rho = jnp.where(valid, gain / promised, -1)
        rho, finite, valid, blurred = store((rho, finite, valid, blurred))

        correcting = running & valid & ~turn.correcting & ~turn.fresh & ~blurred
        correcting &= (rho < GOOD_GAIN) & (state.steps >= SLOW) & (state.damping < 1)
        correcting &= self._has_corrector
        judged = running & ~turn.fresh & ~correcting
        correcting, judged, accepted = store((correcting, judged, judged & (rho > LEAST_GAIN)))

        damping, growth = self._adapt(state, rho, accepted)
        exhausted = (rho < GOOD_GAIN) | (state.damping <= self.eps**2)
        quiet = ~(promised > self._least_progress(state, gauge))
        fade = jnp.where(accepted & (state.damping < LIGHT_DAMPING), FADE, 1)
        taken = accepted | turn.fresh
        local = store(select(taken, found, local))
        state = state._replace(
            params=jnp.where(accepted, turn.trial, state.params),
            scale=jnp.maximum(fade * state.scale, jnp.where(finite & taken, local.norms, 0)),
            peak=jnp.maximum(state.peak, jnp.where(finite & taken, local.norms, 0)),
            kinked=self._find_kink(turn, found, judged & ~accepted & quiet & finite),
            damping=jnp.where(judged, damping, state.damping),
            growth=jnp.where(judged, growth, state.growth),
            steps=state.steps + judged,
            idle=state.idle + (judged & quiet & exhausted),
            verdict=jnp.where(running & turn.fresh & ~finite, Status.NON_FINITE, state.verdict),
        )
        return turn._replace(
            state=store(state), local=local, correcting=correcting, fresh=jnp.array(False)
        )

    @property
    def _has_corrector(self) -> bool:
        linear = self.objective.linear
        return bool(linear.any() and not linear.all()) and self.options.method == "lm"

    def _is_out_of_scale(self, state: State, local: Local) -> Array:
        """Whether the fit is at a start whose linear parameters are far too small for the data.

        They are then solved for first. Else the others would be flung about to make up for them.
        """
        if not self._has_corrector:
            return jnp.array(False)
        size = total(jnp.where(self.objective.linear, local.norms * abs(state.params), 0))
        # Below rounding the model is not small but flat, and scaling it up would fit one point.
        share = size**2 / local.cost
        return (state.steps == 0) & (share > self.eps**2) & (share < OUT_OF_SCALE**2)

    def _adapt(self, state: State, rho: Array, accepted: Array) -> tuple[Array, Array]:
        """The next damping and its growth. Gauss-Newton's shortens the step by 1/(1 + λ)."""
        if self.options.method == "gauss-newton":
            restored = jnp.where(
                rho > 0.25, jnp.maximum(state.damping - 3, 0) / 4, 2 * state.damping + 1
            )
            return jnp.minimum(restored, self.eps**-2), state.growth
        change = jnp.where(accepted, jnp.maximum(1 / 3, 1 - (2 * rho - 1) ** 3), state.growth)
        damping = jnp.clip(state.damping * change, self.eps**2, self.eps**-2)
        return damping, jnp.where(accepted, 2, jnp.minimum(2 * state.growth, 1 / self.eps))

    def _is_hopeless(self, state: State) -> Array:
        return (state.steps > HOPELESS) & self.options.gives_up

    def _least_progress(self, state: State, gauge: Gauge) -> Array:
        return gauge.negligible + jnp.where(self._is_hopeless(state), CRAWL * gauge.variance, 0)

    def _find_kink(self, turn: _Turn, found: Local, refused: Array) -> Array:
        """Hold a parameter if its slope alone jumps from downhill to uphill, as at a corner."""
        state, before, after = turn.state, turn.local.gradient, found.gradient
        if not self.algebra.thorough:
            return state.kinked
        smooth = state.peak * total(state.peak * abs(turn.trial - state.params))
        way = jnp.sign(turn.trial - state.params)
        jumps = (before * way < 0) & (after * way > 0) & (abs(before - after) > 100 * smooth)
        jumps &= state.kinked == 0
        alone = total(jumps.astype(before.dtype)) == 1
        return jnp.where(jumps & alone & refused, turn.local.cost, state.kinked)

    def _record(self, turn: _Turn) -> _Turn:
        return (
            turn
            if turn.history is None
            else turn._replace(
                history=record(turn.history, turn.state.steps, turn.local.cost, turn.state.params)
            )
        )

    def _propose(self, turn: _Turn, found: Local) -> _Turn:
        """Find the next trial, and how much the undamped step could still gain."""
        state, correcting = turn.state, turn.correcting
        gauge = self.gauge(state, turn.local)
        origin, local = state.params, turn.local
        if self._has_corrector:
            origin, local = select(correcting, (turn.trial, found), (origin, local))
        free = self.is_free(origin, local) & (state.kinked == 0)
        only_linear = correcting | self._is_out_of_scale(state, turn.local)
        free &= ~only_linear | self.objective.linear
        bends = ~only_linear & (self.options.method == "lm")
        ridge = jnp.where(bends, jnp.sqrt(state.damping) * state.scale, 0)
        length = 1 if self.options.method == "lm" else 1 / (1 + state.damping)

        free, ridge = store((free, ridge))
        full = self.algebra.step(local, ridge, free, None)
        target = origin + length * full
        trial = jnp.clip(target, self.lower, self.upper)
        crossed = (target < self.lower) | (target > self.upper)

        # One more solve serves whichever the fit needs: the undamped step, which cannot promise
        # less than the damped one, or a step along the bound. A fit that needs both takes turns.
        near = ~only_linear & ~(-total(local.gradient * full) > gauge.negligible)
        probing = store(near & (~some(crossed) | (state.steps == 2 * jnp.floor(state.steps / 2))))
        stopped = crossed & ~probing
        shift = jnp.where(stopped, (trial - origin) / length, 0)
        second = lax.cond(
            jnp.any((state.verdict == RUNNING) & (probing | some(stopped))),
            lambda: self.algebra.step(local, jnp.where(probing, 0, ridge), free & ~stopped, shift),
            lambda: full,
        )
        along = jnp.clip(origin + length * second, self.lower, self.upper)
        trial = store(jnp.where(store(some(stopped)) & ~stopped, along, trial))
        reach = jnp.where(probing, abs(total(local.gradient * second)), jnp.inf)

        state = self._stop(state, turn.local.cost, store(reach), gauge)
        going = store((state.verdict == RUNNING) & every(jnp.isfinite(trial)))
        trial = jnp.where(going, trial, state.params)
        move = store(trial - origin)
        promised = -2 * total(local.gradient * move) - self.algebra.image(local, move)
        promised = jnp.where(correcting, turn.promised, promised)
        return turn._replace(state=state, trial=trial, promised=promised)

    def _stop(self, state: State, cost: Array, reach: Array, gauge: Gauge) -> State:
        """Give a verdict to each fit that has ended."""
        # Under slow convergence the minimum is many steps away, not one.
        tolerance = self.tolerance * jnp.where(state.steps < SLOW / 2, 1, 0.1)
        converged = reach <= tolerance**2 * gauge.variance + gauge.rounding
        progress = (state.mark_cost - cost > self._least_progress(state, gauge)) | (
            reach < state.mark_reach / 2
        )
        if self.algebra.thorough:
            # The corner may have moved while the other parameters settled.
            ending = converged | (state.idle >= PATIENCE)
            released = ending & (state.kinked - cost > gauge.negligible / 100 + gauge.blur)
            converged &= ~some(released)
            progress |= some(released)
            reach = jnp.where(some(released), jnp.inf, reach)
            state = state._replace(kinked=jnp.where(released, 0, state.kinked))
        idle = jnp.where(progress, 0, state.idle)
        verdict = jnp.where(state.steps >= self.options.max_steps, Status.MAX_STEPS, RUNNING)
        crawling = self._is_hopeless(state) & (reach > gauge.negligible)
        ending = jnp.where(crawling, Status.MAX_STEPS, Status.STALLED)
        verdict = jnp.where(idle >= PATIENCE, ending, verdict)
        verdict = jnp.where(converged, Status.CONVERGED, verdict)
        running = state.verdict == RUNNING
        return state._replace(
            idle=jnp.where(running, idle, state.idle),
            mark_cost=jnp.where(running & progress, cost, state.mark_cost),
            mark_reach=jnp.where(running & progress, reach, state.mark_reach),
            verdict=jnp.where(running, verdict, state.verdict),
        )


def record(history: Array, steps: Array, cost: Array, params: Array) -> Array:
    """Write each lane's cost and parameters into the row of its step."""
    row = jnp.concatenate([cost[None], params]).T
    return history.at[steps.astype(int), :, jnp.arange(len(steps))].set(row)
