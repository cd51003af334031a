"""What a minimiser's last point amounts to: a status, a role for each parameter, and errors."""

from typing import NamedTuple

import numpy as np

from jaxlsq.arrays import Array, has_underflowed
from jaxlsq.inference.wald import by_role
from jaxlsq.noise.base import Tally
from jaxlsq.portable import flow, xp
from jaxlsq.solvers.algebra import IN_NULL_VECTOR, Algebra, Covariance, Local
from jaxlsq.solvers.errors import FLOOR_ROUNDS, floored, scaled_covariance, with_noise
from jaxlsq.solvers.factors import dot, safe_inverse
from jaxlsq.solvers.levenberg import Minimiser
from jaxlsq.solvers.probes import MOST_SUSPECTS
from jaxlsq.solvers.state import RUNNING, State
from jaxlsq.solvers.stopping import FADED
from jaxlsq.solvers.whole import Whole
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
HOLDING_ROUNDS, FEW_LOOSE = 4, 0.02
"""A large fit may be singular in several places. A step that is carried by over this share of its
parameters is along a soft direction instead, and has yet to be taken."""


class Solution(NamedTuple):
    """The outcome of one fit: scalars unless said. That of a batch has an axis over them first."""

    params: Array
    """`(p,)`."""
    cov_root: Array | None
    """`(p, p)`: a factor of the covariance; None if it is left until it is asked for."""
    roles: Array
    """`(p,)`."""
    status: Array
    steps: Array
    sse: Array
    cost: Array
    n_obs: Array
    dof: Array
    settings: Array
    """Flat; see `Blocks.settings`."""
    basis: Array | None = None
    """`(p, p)`: the like factor of (JᵀJ)⁻¹, kept only for the derivative of the solution."""
    errors: Array | None = None
    """`(p,)`: as the user is to see them. The fits of an eager batch have these."""
    history: Array | None = None
    """`(max_steps + 1, 1 + p)`: the cost and the parameters, NaN after the last step."""
    pooled_dof: Array | None = None
    """In each curve's solution: the degrees of freedom of its global fit as a whole."""
    curve_status: Array | None = None
    """`(C,)`, in that of the whole: how the curves ended, if they were fitted separately."""


INTEGER_TYPES = {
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


def assess(
    minimiser: Minimiser, state: State, local: Local, information: Local, *, is_final: bool
) -> Verdict:
    """Judge the fit. Unless `is_final`, a stall stands and any doubt shows as undetermined roles.

    `information` is the `local` model without what only bounds have added to it.
    """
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
    if minimiser.objective.is_stepped:
        # The column of a variance shrinks only as the variance grows.
        is_other = ~minimiser.objective.among([*minimiser.blocks.stepped])
        faded, stayed = faded & is_other, stayed & is_other
    inert = faded & (effect <= FADED_EFFECT) | stayed & (effect <= STAYED_EFFECT)
    inert = ~fixed & (inert | (local.norms == 0))
    pinned = ~fixed & ~inert & ((params <= minimiser.lower) | (params >= minimiser.upper))
    free = ~fixed & ~inert & ~pinned
    # A bound is not knowledge of the value, so a parameter on one is in the others' errors.
    covariance = algebra.covariance(information, fitted := free | pinned)

    status, undetermined = state.verdict, covariance.undetermined | inert
    if is_final and covariance.null is not None:
        # A small share counts too if it is a large change for that parameter, as for the rate of
        # an exponential that has become a straight line.
        change = covariance.null * safe_inverse(local.norms * abs(params))
        main = xp.min(
            xp.where(covariance.null > IN_NULL_VECTOR, change, xp.inf), axis=1, keepdims=True
        )
        undetermined |= ((change > LARGE_CHANGE * main) & (main > 0)).any(axis=0)
    if is_final:
        stalled = status == Status.STALLED
        at_minimum, loose = flow.cond(
            stalled,
            lambda: _examine_stall(minimiser, state, local, covariance, free),
            lambda: (stalled, xp.zeros_like(free)),
        )
        status = xp.where(at_minimum, Status.CONVERGED, status)
        undetermined |= loose
    if algebra.decides_rank:
        flat = (inert | fixed).all() & inert.any() & (state.steps == 0) & (local.cost > rounding)
        # Terms that cancel can leave a misfit that is nothing but their rounding.
        swamped = (SWAMPED * rounding > local.cost) & (magnitude > 0)
        swamped &= local.cost > minimiser.eps**EXACT_POWER * magnitude**2
        status = xp.where((flat | swamped) & (status == Status.CONVERGED), Status.STALLED, status)
    size = xp.where(magnitude > 0, magnitude, dot(state.peak, abs(state.start)))
    lost = has_underflowed(local.cost, minimiser.count, size) & (status < Status.NON_FINITE)
    status = xp.where(lost & (status > RUNNING), Status.NON_FINITE, status)

    roles = xp.where(undetermined, Role.UNDETERMINED, xp.full_like(params, Role.FREE))
    roles = xp.where(pinned & (is_final | ~undetermined), Role.AT_BOUND, roles)
    roles = xp.where(fixed, Role.FIXED, roles)
    if not algebra.has_factor:
        # So many that are dependent are a free gauge, which no probe or leap could improve on.
        undetermined &= inert | (xp.sum(undetermined) <= MOST_SUSPECTS)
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
    is_final: bool = True,
) -> tuple[Solution, Verdict, Tally]:
    """The verdict, with the errors and statistics that go with it.

    The errors are those at a point that lies a small `nudge` away, if one is given.
    """
    objective, algebra, blocks = minimiser.objective, minimiser.algebra, minimiser.blocks
    params, n_obs, cost = state.params, minimiser.count, local.cost
    if blocks.priors.walls:
        objective = objective.weighed("levels")
        cost = xp.where(cost == np.inf, cost, objective.cost(params))
    tally = objective.tally(params, cost)
    objective, information = _information(objective, algebra, params, local, tally, nudge)
    local = local if blocks.priors.walls else information
    verdict = assess(minimiser, state, local, information, is_final=is_final)
    status, covariance = verdict.status, verdict.covariance
    # A count with no mean has no slope to draw the model towards it.
    is_lost = (tally.lost.sum() > 0) & (status < Status.NON_FINITE) & (status > RUNNING)
    movable = (minimiser.lower < minimiser.upper) & ~objective.linear
    verdict = verdict._replace(suspects=verdict.suspects | is_lost & movable)
    status = xp.where(is_lost, Status.NON_FINITE, status)

    rank = covariance.rank
    if places := blocks.level_places:
        # As the level of a plain fit, these take no degree of freedom from the curve.
        rank = rank - xp.sum(verdict.fitted & objective.among(places), dtype=rank.dtype)
    dof = xp.maximum(n_obs - rank, 0)
    objective = with_noise(objective, tally, dof)
    cov_root = scaled_covariance(
        objective, algebra, params, tally, covariance.cov_root, verdict.fitted
    )
    sse, cost = (
        xp.where(status >= Status.NON_FINITE, np.nan, each)
        for each in reported(objective, tally, cost)
    )
    found = Solution(
        params, cov_root, verdict.roles, status, state.steps, sse, cost, n_obs, dof,
        objective.packed(), curve_status=local.curves and local.curves.status,
    )  # fmt: skip
    return found, verdict, tally


def with_errors(solution: Solution) -> Solution:
    cov_root: Array = solution.cov_root
    largest = abs(cov_root).max(axis=-1)
    unit = cov_root * safe_inverse(largest)[:, None]
    errors = by_role(largest * xp.sqrt(dot(unit, unit)), solution.roles)
    return solution._replace(errors=xp.where(solution.status == Status.CONVERGED, errors, np.nan))


def reported(objective: Whole, tally: Tally, cost: Array) -> tuple[Array, Array]:
    """The sse and the cost: in the unit of y for one block, and in variances for several."""
    blocks, settings = objective.options.blocks, objective.settings
    if not blocks.is_balanced:
        return tally.sse.sum(axis=-1), cost
    unit = blocks.unit(settings)
    return (tally.sse / settings.level**2).sum(axis=-1) * unit, cost * unit


def whole_cost(objective: Whole, tally: Tally, penalty: Array) -> Array:
    """That of the blocks and the priors, as it is minimised."""
    level = objective.settings.level
    return (tally.cost if level is None else tally.cost / level**2).sum(axis=-1) + penalty


def _information(
    objective: Whole,
    algebra: Algebra,
    params: Array,
    local: Local,
    tally: Tally,
    nudge: Array | None,
) -> tuple[Whole, Local]:
    """The linear model from which errors come. That of the last step nearly always serves."""
    blocks, at = objective.options.blocks, params
    is_anew = xp.array(blocks.priors.walls > 0)
    if nudge is not None:
        at = xp.where(params + nudge > objective.upper, params - nudge, params + nudge)
        at, is_anew = xp.maximum(at, objective.lower), is_anew | (nudge != 0).any()
    if blocks.has_wall and algebra.has_factor:
        rounds = xp.where(
            is_anew | (tally.faint.sum() > 0), FLOOR_ROUNDS, xp.zeros_like(local.cost)
        )
        return floored(objective, algebra, at, local, rounds)
    if nudge is None and not blocks.priors.walls:
        return objective, local

    def evaluated() -> Local:
        return algebra.evaluate(objective, at)._replace(cost=local.cost, curves=local.curves)

    return objective, evaluated() if blocks.priors.walls else flow.cond(
        is_anew, evaluated, lambda: local
    )


def _examine_stall(
    minimiser: Minimiser, state: State, local: Local, covariance: Covariance, free: Array
) -> tuple[Array, Array]:
    """Whether a fit that cannot gain is at a minimum, and what is running off `(p,)`.

    It is, if the undamped step is negligible and only noise in the model kept it from the
    tolerance. It also is, if the best fit lies at infinity (a flat curve whose rate is anything
    large) or where J is singular. The slope has then vanished although the linear model still
    predicts a gain, and the parameters that would have to move for it are undetermined.
    """
    yardsticks, params = minimiser.yardsticks(state, local), state.params
    movable = minimiser.is_free(params, local) & (state.kinked == 0)
    step = minimiser.algebra.checked_step(local, xp.zeros_like(params), movable, None, True)
    gain = abs(dot(local.gradient, step))
    settled = (gain <= yardsticks.negligible) | (abs(step) <= SETTLED * abs(params)).all()
    level = abs(local.gradient) <= LEVEL * state.peak * xp.sqrt(yardsticks.variance)
    at_minimum = settled | (~movable | level).all()
    if not minimiser.algebra.exact:
        return at_minimum & (gain <= NEARLY * yardsticks.variance) | settled, xp.zeros_like(free)
    if covariance.errors is None:
        # With no errors to go by, the few that carry the step are held, and the rest must be done.
        loose = (abs(step) > abs(params)) & (local.norms < LEVEL * state.peak)
        for _ in range(HOLDING_ROUNDS):
            rest = movable & ~loose
            step = minimiser.algebra.checked_step(local, xp.zeros_like(params), rest, None, True)
            is_near = abs(dot(local.gradient, step)) <= NEARLY * yardsticks.variance
            share = abs(step) * local.norms
            carries = share > LARGE_CHANGE * xp.max(share)
            loose |= carries & ~is_near & (xp.sum(carries) <= FEW_LOOSE * len(params))
        return at_minimum & is_near | settled, loose & free & ~settled
    # The correlation of each parameter with the direction of the step.
    share = abs(step) * safe_inverse(covariance.errors * xp.sqrt(gain))
    loose = (share >= ALONG_STEP * xp.max(share)) | (abs(step) > RUNS_OFF * abs(params)) & (
        share > FAR_ALONG_STEP
    )
    # Heavy damping can stall a fit just short of an ordinary minimum, from which nothing runs off.
    is_short = (~loose | (abs(step) <= NEARLY * abs(params))).all()
    settled |= is_short & (gain <= NEARLY * yardsticks.variance)
    return at_minimum, loose & free & ~settled
