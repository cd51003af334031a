"""What a minimiser's last point amounts to: a status, a role for each parameter, and errors."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array, has_underflowed
from jaxlsq.inference.sandwich import gram_root, sandwich_root
from jaxlsq.solvers import blocks, lanes, losses
from jaxlsq.solvers.algebra import (
    IN_NULL_VECTOR,
    Covariance,
    Local,
    Orthogonal,
    safe_inverse,
)
from jaxlsq.solvers.lanes import every, some, total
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
    """The outcome of T fits: `(T,)` unless said, and all of one float type."""

    params: Array
    """`(p, T)`."""
    root: Array | None
    """`(p, p, T)`: a factor of the covariance; None if there are too many parameters."""
    roles: Array
    """`(p, T)`."""
    status: Array
    steps: Array
    sse: Array
    cost: Array
    n_obs: Array
    dof: Array
    loss_scale: Array
    basis: Array | None = None
    """`(p, p, T)`: the like factor of (JᵀJ)⁻¹, kept only for the derivative of the solution."""
    history: Array | None = None
    """`(max_steps + 1, 1 + p, T)`: the cost and the parameters, NaN after the last step."""


WHOLE_NUMBERS = {
    **dict.fromkeys(("roles", "status"), np.int8),
    **dict.fromkeys(("steps", "n_obs", "dof"), np.int32),
}
"""The types that these fields of a `Solution` get once they leave the solver."""


class Verdict(NamedTuple):
    status: Array
    roles: Array
    free: Array
    """`(p, T)`: the parameters that the covariance covers."""
    covariance: Covariance


def assess(minimiser: Minimiser, state: State, local: Local) -> Verdict:
    """Judge the fits. With an algebra that is not thorough, doubt shows as undetermined roles."""
    algebra, params = minimiser.algebra, state.params
    gauge = minimiser.gauge(state, local)
    fixed = minimiser.lower >= minimiser.upper
    # A parameter that the model has stopped feeling leaves a column of rounding errors. One whose
    # value is truly zero has no effect either, but its column has not faded and its start is gone.
    stayed = (
        (abs(params) > FADED * abs(state.start)) & (state.start != 0) & ~minimiser.objective.linear
    )
    effect = (local.norms * params) ** 2 / gauge.rounding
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
    if algebra.thorough:
        at_minimum, loose = _examine_stall(minimiser, state, local, covariance, free)
        stalled = status == Status.STALLED
        status = jnp.where(stalled & at_minimum, Status.CONVERGED, status)
        undetermined |= stalled & loose
        flat = (
            every(inert | fixed) & some(inert) & (state.steps == 0) & (local.cost > gauge.rounding)
        )
        # Terms that cancel can leave a misfit that is nothing but their rounding.
        swamped = (100 * gauge.rounding > local.cost) & (minimiser.magnitude > 0)
        swamped &= local.cost > minimiser.eps**0.75 * minimiser.magnitude**2
        status = jnp.where((flat | swamped) & (status == Status.CONVERGED), Status.STALLED, status)
    magnitude = minimiser.magnitude
    size = jnp.where(magnitude > 0, magnitude, total(state.peak * abs(state.start)))
    lost = has_underflowed(local.cost, minimiser.count, size) & (status < Status.NON_FINITE)
    status = jnp.where(lost & (status != RUNNING), Status.NON_FINITE, status)

    roles = jnp.where(undetermined, Role.UNDETERMINED, jnp.where(pinned, Role.AT_BOUND, Role.FREE))
    roles = jnp.where(fixed, Role.FIXED, roles).astype(params.dtype)
    return Verdict(status, roles, free, covariance)


def conclude(minimiser: Minimiser, state: State, local: Local) -> Solution:
    """The verdict, with the errors and statistics that go with it."""
    objective, params = minimiser.objective, state.params
    status, roles, free, covariance = assess(minimiser, state, local)
    n_obs = jnp.broadcast_to(minimiser.count, status.shape)
    dof = jnp.maximum(n_obs - covariance.rank, 0)
    root, sse = spread(objective, params, local.cost, covariance.root, free, dof)
    scale = jnp.broadcast_to(objective.loss_scale, status.shape)
    sse, cost = (jnp.where(status >= Status.NON_FINITE, jnp.nan, s) for s in (sse, local.cost))
    return Solution(
        params, root, roles, status, state.steps, sse, cost, n_obs, dof, scale, covariance.root
    )


def _examine_stall(
    minimiser: Minimiser, state: State, local: Local, covariance: Covariance, free: Array
) -> tuple[Array, Array]:
    """Whether a fit that cannot gain is at a minimum `(T,)`, and what is running off `(p, T)`.

    It is, if the undamped step is negligible and only noise in the model kept it from the
    tolerance. It also is, if the best fit lies at infinity (a flat curve whose rate is anything
    large) or where J is singular. The slope has then vanished although the linear model still
    promises a gain, and the parameters that would have to move for it are undetermined.
    """
    gauge, params = minimiser.gauge(state, local), state.params
    movable = minimiser.is_free(params, local) & (state.kinked == 0)
    step = minimiser.algebra.step(local, jnp.zeros_like(params), movable, None)
    reach = abs(total(local.gradient * step))
    settled = (reach <= gauge.negligible) | every(abs(step) <= SETTLED * abs(params))
    level = every(~movable | (abs(local.gradient) <= LEVEL * state.peak * jnp.sqrt(gauge.variance)))
    if covariance.errors is None:
        return settled | level, jnp.zeros_like(free)
    # The correlation of each parameter with the direction of the step.
    share = abs(step) * safe_inverse(covariance.errors * jnp.sqrt(reach))
    loose = (share >= 0.7 * jnp.max(share, axis=0)) | (abs(step) > 10 * abs(params)) & (share > 0.3)
    return settled | level, loose & free & ~settled


def spread(
    objective: Objective, params: Array, cost: Array, root: Any, free: Array, dof: Array
) -> tuple[Array | None, Array]:
    """The covariance's factor from `root`, that of (JᵀJ)⁻¹; and the sum of squares."""
    options = objective.form.options
    robust, sandwich = options.loss in losses.ROBUST, options.cov != "classical"
    spare = jnp.where(dof > 0, dof, jnp.nan)
    sse = cost
    if options.loss != "squared":
        sse = jnp.sum(objective.whiten(objective.predict(params) - objective.y) ** 2, axis=0)
    if root is None:
        return None, sse
    if not (robust or sandwich):
        noise = sse * lanes.inverse_root(sse, sse > 0) / jnp.sqrt(spare)
        return root if options.absolute_sigma else root * noise, sse

    values, count = objective.predict(params), objective.count()
    residual, gain = objective.weigh(values).residual, jnp.ones_like(dof)
    if robust:
        residual, gain = robust_noise(objective, objective.whiten(values - objective.y), count, dof)
        plain = Orthogonal(objective.without_loss())
        root = plain.covariance(plain.evaluate(params, repair=False), free).root
    noise = lanes.column_norms(residual[None])[0] / jnp.sqrt(spare)
    if not sandwich:
        return root * gain * noise, sse

    def factor(part: Objective) -> Array:
        """`(T, p, p)`, from the points of `part`."""
        values, columns, _ = part.differentiate(params, repair=False)
        weighted = part.weigh(values)
        columns = jnp.where(free[:, None], lanes.stack(columns), 0)
        return sandwich_root(
            (columns if robust else columns * weighted.factor).T,
            (weighted.score if robust else weighted.residual).T,
            root.transpose(2, 0, 1),
            options.cov,
            n_obs=count,
            dof=dof,
            variance=noise**2,
        )

    if not blocks.applies(objective, params):
        return factor(objective).transpose(1, 2, 0) * gain, sse
    factors = blocks.fold(
        objective,
        lambda total, block: gram_root(jnp.vstack([total.T, factor(block)[0].T])),
        lambda _: jnp.zeros_like(root[..., 0]),
    )
    return gram_root(factors.mT.reshape(-1, len(params)))[..., None] * gain, sse


def robust_noise(
    objective: Objective, residual: Array, count: Array, dof: Array, axis: int | None = 0
) -> tuple[Array, Array]:
    """The scores ψ(r) of a robust loss, and the factor on least-squares errors taken from them.

    It is one over the mean of ψ', with Huber's correction for small samples (1981, eq. 7.6.5).
    """
    root_weight = losses.ROBUST[objective.form.options.loss].root_weight

    def score(r: Array) -> Array:
        return r * root_weight((r / objective.loss_scale) ** 2) ** 2

    scores, slopes = jax.jvp(score, (residual,), (jnp.ones_like(residual),))
    slopes = jnp.where(objective.used, slopes, 0)
    mean = jnp.sum(slopes, axis=axis) / count
    scatter = jnp.sum(slopes**2, axis=axis) / count - mean**2
    return scores, (1 + (count - dof) / count * scatter / mean**2) / mean
