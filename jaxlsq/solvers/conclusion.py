"""What a minimiser's last point amounts to: a status, a role for each parameter, and errors."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array, has_underflowed
from jaxlsq.inference import losses
from jaxlsq.inference.sandwich import adjusted_for_leverage
from jaxlsq.solvers.algebra import IN_NULL_VECTOR, Algebra, Covariance, Local
from jaxlsq.solvers.factors import dot, inverse_sqrt, safe_inverse
from jaxlsq.solvers.levenberg import RUNNING, Minimiser, State
from jaxlsq.solvers.objective import Objective
from jaxlsq.status import Role, Status

LEVEL = 1e-2
"""On an asymptote the slope, against the steepest that the columns once allowed, is under this."""
SETTLED = 1e-6
"""A stalled fit is at its minimum if the undamped step changes no parameter by this share."""
FADED = 1e-6
"""A column that has shrunk to this share of its peak is suspected of being rounding."""


class Solution(NamedTuple):
    """The outcome of one fit: scalars unless said. That of a batch has an axis over them first."""

    params: Array
    """`(p,)`."""
    root: Array | None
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
    """`(p,)`: the parameters that the covariance covers."""
    covariance: Covariance


def assess(minimiser: Minimiser, state: State, local: Local) -> Verdict:
    """Judge the fit. If the algebra does not decide the rank, doubt shows as undetermined roles."""
    algebra, params, magnitude = minimiser.algebra, state.params, minimiser.magnitude
    rounding = minimiser.yardsticks(state, local).rounding
    fixed = minimiser.lower >= minimiser.upper
    # A parameter that the model has stopped feeling leaves a column of rounding errors. One whose
    # value is truly zero has no effect either, but its column has not faded and its start is gone.
    stayed = (
        (abs(params) > FADED * abs(state.start)) & (state.start != 0) & ~minimiser.objective.linear
    )
    effect = (local.norms * params) ** 2 / rounding
    inert = (local.norms < FADED * state.peak) & (effect <= 1e6) | stayed & (effect <= 1e3)
    inert = ~fixed & (inert | (local.norms == 0))
    pinned = ~fixed & ~inert & ((params <= minimiser.lower) | (params >= minimiser.upper))
    free = ~fixed & ~inert & ~pinned
    covariance = algebra.covariance(local, free)

    status, undetermined = state.verdict, covariance.undetermined | inert
    if covariance.null is not None:
        # A small share counts too if it is a large change for that parameter, as for the rate of
        # an exponential that has become a straight line.
        change = covariance.null * safe_inverse(local.norms * abs(params))
        main = jnp.min(
            jnp.where(covariance.null > IN_NULL_VECTOR, change, jnp.inf), axis=1, keepdims=True
        )
        undetermined |= ((change > main / 10) & (main > 0)).any(axis=0)
    if algebra.decides_rank:
        stalled = status == Status.STALLED
        at_minimum, loose = jax.lax.cond(
            stalled,
            lambda: _examine_stall(minimiser, state, local, covariance, free),
            lambda: (stalled, jnp.zeros_like(free)),
        )
        status = jnp.where(at_minimum, Status.CONVERGED, status)
        undetermined |= loose
        flat = (inert | fixed).all() & inert.any() & (state.steps == 0) & (local.cost > rounding)
        # Terms that cancel can leave a misfit that is nothing but their rounding.
        swamped = (100 * rounding > local.cost) & (magnitude > 0)
        swamped &= local.cost > minimiser.eps**0.75 * magnitude**2
        status = jnp.where((flat | swamped) & (status == Status.CONVERGED), Status.STALLED, status)
    size = jnp.where(magnitude > 0, magnitude, dot(state.peak, abs(state.start)))
    lost = has_underflowed(local.cost, minimiser.count, size) & (status < Status.NON_FINITE)
    status = jnp.where(lost & (status > RUNNING), Status.NON_FINITE, status)

    roles = jnp.where(pinned, Role.AT_BOUND, jnp.full_like(params, Role.FREE))
    roles = jnp.where(fixed, Role.FIXED, jnp.where(undetermined, Role.UNDETERMINED, roles))
    return Verdict(status, roles, free, covariance)


def conclude(minimiser: Minimiser, state: State, local: Local) -> Solution:
    """The verdict, with the errors and statistics that go with it."""
    objective, params, n_obs = minimiser.objective, state.params, minimiser.count
    status, roles, free, covariance = assess(minimiser, state, local)
    dof = jnp.maximum(n_obs - covariance.rank, 0)
    basis, scale = covariance.root, objective.loss_scale
    root, sse = scaled_covariance(
        objective, minimiser.algebra, params, local.cost, basis, free, dof
    )
    sse, cost = (jnp.where(status >= Status.NON_FINITE, jnp.nan, s) for s in (sse, local.cost))
    return Solution(params, root, roles, status, state.steps, sse, cost, n_obs, dof, scale, basis)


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
    loose = (share >= 0.7 * jnp.max(share)) | (abs(step) > 10 * abs(params)) & (share > 0.3)
    return at_minimum, loose & free & ~settled


class ResidualSums(NamedTuple):
    sse: Array
    scores: Array
    """The sum of squares of ψ(r) for a robust loss, else of the reweighted residuals."""
    slopes: Array
    square_slopes: Array
    """The sums of ψ'(r) and of its square."""

    @classmethod
    def of(cls, objective: Objective, params: Array) -> "ResidualSums":
        values = objective.predict(params)
        residual = objective.residuals(values)
        if objective.loss in losses.ROBUST:
            scores, slopes = losses.scores(objective.loss, residual, objective.loss_scale)
        else:
            scores, slopes = objective.weigh(values).residual, jnp.ones_like(residual)
        slopes = jnp.where(objective.used, slopes, 0)
        return cls(*(jnp.sum(a) for a in (residual**2, scores**2, slopes, slopes**2)))

    def huber_factor(self, count: Array, dof: Array) -> Array:
        """What a robust loss multiplies the least-squares errors from its scores by.

        It is one over the mean of ψ', with Huber's correction for small samples (1981, eq. 7.6.5).
        """
        mean = self.slopes / count
        scatter = self.square_slopes / count - mean**2
        return (1 + (count - dof) / count * scatter / mean**2) / mean


def scaled_covariance(
    objective: Objective,
    algebra: Algebra,
    params: Array,
    cost: Array,
    root: Any,
    free: Array,
    dof: Array,
) -> tuple[Array | None, Array]:
    """The covariance's factor from `root`, that of (JᵀJ)⁻¹; and the sum of squares."""
    options, count = objective.options, objective.sizes.count
    robust, sandwich = options.loss in losses.ROBUST, options.cov != "classical"
    sums = ResidualSums(cost, cost, count, count)
    if options.loss != "squared":
        sums = objective.total(lambda block: ResidualSums.of(block, params))
    if root is None or options.absolute_sigma:
        return root, sums.sse
    spare, gain = jnp.where(dof > 0, dof, jnp.nan), 1.0
    if robust:
        plain = algebra.evaluate(objective.with_loss(loss="squared"), params)
        root, gain = algebra.covariance(plain, free).root, sums.huber_factor(count, dof)
    if not sandwich:
        noise = sums.scores * inverse_sqrt(sums.scores, sums.scores > 0) / jnp.sqrt(spare)
        return root * (gain * noise), sums.sse

    def scores(block: Objective) -> tuple[Array, tuple[()]]:
        values, columns, _ = block.differentiate(params, repair=False)
        weighted = block.weigh(values)
        columns = jnp.where(free[:, None], columns if robust else columns * weighted.factor, 0)
        basis = root.T @ columns
        residuals = weighted.score if robust else weighted.residual
        variance = sums.scores / jnp.maximum(dof, 1)
        return basis * adjusted_for_leverage(residuals, basis.T, options.cov, variance), ()

    inflation = (count if options.cov == "HC1" else spare) / spare
    return root @ objective.triangle(scores)[0] * (gain * jnp.sqrt(inflation)), sums.sse
