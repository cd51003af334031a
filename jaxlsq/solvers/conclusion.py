"""What a minimiser's last point amounts to: a status, a role for each parameter, and errors."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array, has_underflowed
from jaxlsq.solvers.algebra import IN_NULL_VECTOR, Covariance, Local
from jaxlsq.solvers.errors import FLOOR_ROUNDS, ResidualSums, floored, scaled_covariance
from jaxlsq.solvers.factors import dot, safe_inverse
from jaxlsq.solvers.levenberg import FADED, Minimiser
from jaxlsq.solvers.objective import Objective, Spread
from jaxlsq.solvers.state import RUNNING, State
from jaxlsq.status import Role, Status

LEVEL = 1e-2
"""On an asymptote the slope, against the steepest that the columns once allowed, is under this."""
NEARLY = 1e-2
"""A step is to a nearby minimum if it gains under this many variances, and moves by this share."""
SETTLED = 1e-6
"""A stalled fit is at its minimum if the undamped step changes no parameter by this share."""
FADED_EFFECT, STAYED_EFFECT = 1e6, 1e3
"""A parameter is inert if its whole value changes the cost by under so many roundings.

The first is for one whose column has faded, and the second for one still near its start.
"""
LARGE_CHANGE = 0.1
"""In a null vector, a relative change counts from this share of that of its main parameters."""
SWAMPED, EXACT_POWER = 100, 0.75
"""A cost under so many roundings is noise, unless it is under eps to this of the data's size."""
ALONG_STEP, FAR_ALONG_STEP, RUNS_OFF = 0.7, 0.3, 10
"""A parameter runs off if its correlation with the step is that share of the greatest; or if
the correlation is the second figure, and the step is so many times the parameter's size."""


class Solution(NamedTuple):
    """The outcome of one fit: scalars unless said. That of a batch has an axis over them first."""

    params: Array
    """`(p,)`."""
    cov_root: Array | None
    """`(p, p)`: a factor of the covariance; None if there are too many parameters."""
    roles: Array
    """`(p,)`."""
    status: Array
    steps: Array
    sse: Array
    cost: Array
    n_obs: Array
    dof: Array
    loss_scale: Array
    basis: Array | None = None
    """`(p, p)`: the like factor of (JᵀJ)⁻¹, kept only for the derivative of the solution."""
    history: Array | None = None
    """`(max_steps + 1, 1 + p)`: the cost and the parameters, NaN after the last step."""


WHOLE_NUMBERS = {
    **dict.fromkeys(("roles", "status"), np.int8),
    **dict.fromkeys(("steps", "n_obs", "dof"), np.int32),
}
"""The types of these fields of a `Solution` outside the solver, in which all is float."""


class Verdict(NamedTuple):
    status: Array
    roles: Array
    free: Array
    fitted: Array
    """`(p,)`: those that no bound holds; and with those that one does, all that have an effect."""
    inert: Array
    """`(p,)`: those that have none."""
    suspects: Array
    """`(p,)`: those for which the slope is no proof of a minimum."""
    covariance: Covariance


def assess(minimiser: Minimiser, state: State, local: Local, *, careful: bool = True) -> Verdict:
    """Judge the fit. Unless `careful`, a stall stands and any doubt shows as undetermined roles."""
    algebra, params, magnitude = minimiser.algebra, state.params, minimiser.magnitude
    rounding = minimiser.yardsticks(state, local).rounding
    fixed = minimiser.lower >= minimiser.upper
    # A parameter that the model has stopped feeling leaves a column of rounding errors. One whose
    # value is truly zero has no effect either, but its column has not faded and its start is gone.
    stayed = (
        (abs(params) > FADED * abs(state.start)) & (state.start != 0) & ~minimiser.objective.linear
    )
    effect = (local.norms * params) ** 2 / rounding
    faded = local.norms < FADED * state.peak
    inert = faded & (effect <= FADED_EFFECT) | stayed & (effect <= STAYED_EFFECT)
    inert = ~fixed & (inert | (local.norms == 0))
    pinned = ~fixed & ~inert & ((params <= minimiser.lower) | (params >= minimiser.upper))
    free = ~fixed & ~inert & ~pinned
    # A bound is not knowledge of the value, so a parameter on one is in the others' errors.
    covariance = algebra.covariance(local, fitted := free | pinned)

    status, undetermined = state.verdict, covariance.undetermined | inert
    if careful and covariance.null is not None:
        # A small share counts too if it is a large change for that parameter, as for the rate of
        # an exponential that has become a straight line.
        change = covariance.null * safe_inverse(local.norms * abs(params))
        main = jnp.min(
            jnp.where(covariance.null > IN_NULL_VECTOR, change, jnp.inf), axis=1, keepdims=True
        )
        undetermined |= ((change > LARGE_CHANGE * main) & (main > 0)).any(axis=0)
    if careful:
        stalled = status == Status.STALLED
        at_minimum, loose = jax.lax.cond(
            stalled,
            lambda: _examine_stall(minimiser, state, local, covariance, free),
            lambda: (stalled, jnp.zeros_like(free)),
        )
        status = jnp.where(at_minimum, Status.CONVERGED, status)
        undetermined |= loose
    if algebra.decides_rank:
        flat = (inert | fixed).all() & inert.any() & (state.steps == 0) & (local.cost > rounding)
        # Terms that cancel can leave a misfit that is nothing but their rounding.
        swamped = (SWAMPED * rounding > local.cost) & (magnitude > 0)
        swamped &= local.cost > minimiser.eps**EXACT_POWER * magnitude**2
        status = jnp.where((flat | swamped) & (status == Status.CONVERGED), Status.STALLED, status)
    size = jnp.where(magnitude > 0, magnitude, dot(state.peak, abs(state.start)))
    lost = has_underflowed(local.cost, minimiser.count, size) & (status < Status.NON_FINITE)
    status = jnp.where(lost & (status > RUNNING), Status.NON_FINITE, status)

    roles = jnp.where(undetermined, Role.UNDETERMINED, jnp.full_like(params, Role.FREE))
    roles = jnp.where(pinned & (careful | ~undetermined), Role.AT_BOUND, roles)
    roles = jnp.where(fixed, Role.FIXED, roles)
    is_silent = undetermined | faded | (state.kinked != 0)
    suspects = (status == Status.CONVERGED) & is_silent | (status == Status.STALLED)
    suspects &= ~fixed & ~minimiser.objective.linear
    return Verdict(status, roles, free, fitted, inert, suspects, covariance)


def conclude(
    minimiser: Minimiser,
    state: State,
    local: Local,
    nudge: Array | None = None,
    *,
    careful: bool = True,
) -> tuple[Solution, Verdict, ResidualSums]:
    """The verdict, with the errors and statistics that go with it.

    The errors are those at a point that lies a small `nudge` away, if one is given.
    """
    objective, algebra = minimiser.objective, minimiser.algebra
    params, n_obs, cost = state.params, minimiser.count, local.cost
    sums = ResidualSums.at(objective, params, cost)
    objective, local = _for_errors(minimiser, params, local, sums, nudge)
    verdict = assess(minimiser, state, local, careful=careful)
    status, covariance = verdict.status, verdict.covariance
    # A count with no mean has no slope to draw the model towards it.
    is_lost = (sums.lost > 0) & (status < Status.NON_FINITE) & (status > RUNNING)
    movable = (minimiser.lower < minimiser.upper) & ~objective.linear
    verdict = verdict._replace(suspects=verdict.suspects | is_lost & movable)
    status = jnp.where(is_lost, Status.NON_FINITE, status)

    dof = jnp.maximum(n_obs - covariance.rank, 0)
    cov_root = scaled_covariance(
        objective, algebra, params, sums, covariance.cov_root, verdict.fitted, dof
    )
    sse, cost = (jnp.where(status >= Status.NON_FINITE, jnp.nan, s) for s in (sums.sse, cost))
    scale, roles = objective.loss_scale, verdict.roles
    found = Solution(params, cov_root, roles, status, state.steps, sse, cost, n_obs, dof, scale)
    return found, verdict, sums


def _for_errors(
    minimiser: Minimiser, params: Array, local: Local, sums: ResidualSums, nudge: Array | None
) -> tuple[Objective, Local]:
    """The linear model from which errors come. That of the last step nearly always serves."""
    objective, algebra = minimiser.objective, minimiser.algebra
    is_nudged = jnp.array(False) if nudge is None else (nudge != 0).any()

    def evaluated(objective: Objective) -> Local:
        at = params
        if nudge is not None:
            at = jnp.where(params + nudge > minimiser.upper, params - nudge, params + nudge)
        found = algebra.evaluate(objective, jnp.maximum(at, minimiser.lower))
        return found._replace(cost=local.cost)

    if objective.loss != "poisson" or not algebra.exact:
        if nudge is None:
            return objective, local
        return objective, jax.lax.cond(is_nudged, lambda: evaluated(objective), lambda: local)

    def cov_root_at(spread: Spread) -> tuple[Array, Local]:
        found = evaluated(objective.with_loss(spread=spread))
        fitted = (minimiser.lower < minimiser.upper) & (found.norms > 0)
        return algebra.covariance(found, fitted).cov_root, found

    rounds = jnp.where(is_nudged | (sums.faint > 0), FLOOR_ROUNDS, jnp.zeros_like(local.cost))
    square = jnp.zeros_like(params, shape=params.shape * 2)
    spread, local = floored(cov_root_at, square, local, rounds)
    return objective.with_loss(spread=spread), local


def _examine_stall(
    minimiser: Minimiser, state: State, local: Local, covariance: Covariance, free: Array
) -> tuple[Array, Array]:
    """Whether a fit that cannot gain is at a minimum, and what is running off `(p,)`.

    It is, if the undamped step is negligible and only noise in the model kept it from the
    tolerance. It also is, if the best fit lies at infinity (a flat curve whose rate is anything
    large) or where J is singular. The slope has then vanished although the linear model still
    predicts a gain, and the parameters that would have to move for it are undetermined.
    """
    sticks, params = minimiser.yardsticks(state, local), state.params
    movable = minimiser.is_free(params, local) & (state.kinked == 0)
    step = minimiser.algebra.step(local, jnp.zeros_like(params), movable, None)
    gain = abs(dot(local.gradient, step))
    settled = (gain <= sticks.negligible) | (abs(step) <= SETTLED * abs(params)).all()
    level = abs(local.gradient) <= LEVEL * state.peak * jnp.sqrt(sticks.variance)
    at_minimum = settled | (~movable | level).all()
    if covariance.errors is None:
        return at_minimum, jnp.zeros_like(free)
    # The correlation of each parameter with the direction of the step.
    share = abs(step) * safe_inverse(covariance.errors * jnp.sqrt(gain))
    loose = (share >= ALONG_STEP * jnp.max(share)) | (abs(step) > RUNS_OFF * abs(params)) & (
        share > FAR_ALONG_STEP
    )
    # Heavy damping can stall a fit just short of an ordinary minimum, from which nothing runs off.
    is_short = (~loose | (abs(step) <= NEARLY * abs(params))).all()
    settled |= is_short & (gain <= NEARLY * sticks.variance)
    return at_minimum, loose & free & ~settled
