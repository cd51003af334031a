"""Solves a global fit, as one fit of a `Pooled` objective."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array
from jaxlsq.inference import losses
from jaxlsq.inference.covariance import noise
from jaxlsq.problem.problem import Data, Structure
from jaxlsq.solvers.arrow import Arrow, Mapper, Pooled, vmapped
from jaxlsq.solvers.conclusion import Solution, assess
from jaxlsq.solvers.continuation import settle_scale, settle_wall
from jaxlsq.solvers.errors import FLOOR_ROUNDS, ResidualSums, floored
from jaxlsq.solvers.factors import safe_inverse
from jaxlsq.solvers.implicit import implicit_solution, with_prior_gradient
from jaxlsq.solvers.iterative import solve_hessian
from jaxlsq.solvers.levenberg import Minimiser
from jaxlsq.solvers.objective import Objective, Spread
from jaxlsq.solvers.solve import TRACED_TOLERANCE
from jaxlsq.solvers.state import RUNNING, State
from jaxlsq.status import Role, Status
from jaxlsq.tracing.guarded import without_derivative


class Effort(NamedTuple):
    tolerance: Any = TRACED_TOLERANCE
    steps: Any = np.inf
    verdict: Any = Status.MAX_STEPS
    """That of a fit which is still running after those `steps`."""


def solve_shared(
    form: Structure,
    shared: tuple[int, ...],
    mapper: Mapper,
    data: Data,
    start: Array,
    chosen: Array,
    effort: Effort,
) -> tuple[Solution, Array]:
    """Each curve's share of the global solution, and the degrees of freedom of the whole.

    It has a derivative if the `mapper` is `vmapped`.
    """
    still, start = lax.stop_gradient((data := form.widened(data), start))
    given = Pooled(form, still, shared, mapper)
    n_obs, failure = given.each(partial(_screen, ~given.is_shared), start)
    failure = jnp.where(chosen, failure, Status.MASKED)
    active = failure == Status.CONVERGED

    def stand_in(array: Array) -> Array:
        return jnp.where(active, array.T, array[jnp.argmax(active)].T[..., None]).T

    first = given.join(
        stand_in(start),
        lambda a, axis: jnp.nanmedian(jnp.where(active[:, None], a, jnp.nan), axis=axis),
    )

    def pooled(data: Data) -> Pooled:
        """A curve that is left out becomes a weightless copy of one that is not, and is held."""
        data = form.map_per_fit(stand_in, data)
        objective = Pooled(
            form, data._replace(y=jnp.where(active[:, None], data.y, jnp.nan)), shared, mapper
        )
        held = ~objective.join(jnp.broadcast_to(active[:, None], start.shape), jnp.any)
        objective.lower, objective.upper = (
            jnp.where(held, first, a) for a in (objective.lower, objective.upper)
        )
        return objective

    def minimiser(objective: Pooled) -> Minimiser:
        return Minimiser(objective, Arrow(objective), effort.tolerance)

    def proceed(state: State) -> Array:
        return (state.verdict == RUNNING) & (state.steps < effort.steps)

    def run(objective: Pooled, state: State, history: None) -> Any:
        return minimiser(objective).run(state, None, proceed)

    objective = pooled(still)
    _ = objective.sizes
    moving = pooled(data) if mapper is vmapped else objective
    state = State.first(jnp.clip(first, objective.lower, objective.upper))
    if form.options.estimate_scale:
        state, local, _, scale, *_ = settle_scale(minimiser(objective), run, state, None)
        objective, moving = objective.with_loss(scale=scale), moving.with_loss(scale=scale)
    elif form.options.loss == "poisson":
        state, local, *_ = settle_wall(minimiser(objective), run, state, None)
    else:
        state, local, _ = run(objective, state, None)
    state = state._replace(
        verdict=jnp.where(state.verdict == RUNNING, effort.verdict, state.verdict)
    )
    verdict = assess(minimiser(objective), state, local)

    params, _ = state.params, moving.sizes
    if mapper is vmapped:
        params = _differentiable(moving, params, verdict.free, safe_inverse(local.norms))
    dof = jnp.maximum(objective.sizes.count - verdict.covariance.rank, 0)
    if form.options.loss == "poisson":
        moving = moving.with_loss(spread=_spread(objective, state.params, verdict.fitted))
    cov_root, sums = _scaled_covariance(moving, params, verdict.fitted, dof)
    status, sse = jnp.where(sums.lost.any(), Status.NON_FINITE, verdict.status), sums.sse
    each, roles = moving.split(params), moving.split(verdict.roles)
    curve_rank = jnp.sum(
        (roles == Role.FREE) | (roles == Role.AT_BOUND), 1, where=~moving.is_shared
    )
    costs = moving.each(_cost, each)
    if form.options.priors:
        (_, growth, _), rows = moving.balance(costs.sum(), params)
        costs = growth * costs + form.options.absolute_sigma * jnp.sum(rows[:, -1] ** 2, axis=1)
    solution = Solution(
        params=jnp.where(active[:, None], each, jnp.nan),
        cov_root=cov_root,
        roles=jnp.where(active[:, None], roles, Role.FREE),
        status=jnp.where(active, status, failure),
        steps=jnp.full_like(sse, state.steps),
        sse=jnp.where(active, sse, jnp.nan),
        cost=jnp.where(active, costs, jnp.nan),
        n_obs=n_obs,
        dof=jnp.maximum(n_obs - curve_rank, 0),
        loss_scale=jnp.full_like(sse, moving.loss_scale),
    )
    return solution, dof


def _cost(curve: Objective, params: Array) -> Array:
    return curve.total(lambda block: block.cost(params))


def _sums(curve: Objective, params: Array) -> ResidualSums:
    return curve.total(lambda block: ResidualSums.of(block, params))


def _screen(is_per_curve: np.ndarray, curve: Objective, start: Array) -> tuple[Array, Array]:
    """A curve's number of points; and why it must be left out, or `CONVERGED` if it need not."""
    count = curve.sizes.count
    enough = count >= jnp.maximum(jnp.sum((curve.lower < curve.upper) & is_per_curve), 1)
    finite = jnp.isfinite(_cost(curve, start) + start.sum())
    failure = jnp.where(finite, Status.CONVERGED, Status.NON_FINITE)
    failure = jnp.where(enough, failure, Status.TOO_FEW_POINTS)
    return count, failure.astype(start.dtype)


def _cov_root(pooled: Pooled, params: Array, fitted: Array) -> Array:
    """`(C, p, p)`: each curve's share of the factor of (JᵀJ)⁻¹."""
    algebra = Arrow(pooled, repair=False)
    cov_root = algebra.marginals(algebra.evaluate(pooled, params), fitted)[0]
    return cov_root[:, np.argsort(pooled.order)]


def _spread(pooled: Pooled, params: Array, fitted: Array) -> Spread:
    """That for the errors of counts."""

    def cov_root_at(spread: Spread) -> tuple[Array, Array]:
        return (cov_root := _cov_root(pooled.with_loss(spread=spread), params, fitted)), cov_root

    blank = jnp.zeros((*pooled.shape, pooled.shape[1]), params.dtype)
    rounds = jnp.asarray(FLOOR_ROUNDS - 1, params.dtype)
    return Spread(floored(cov_root_at, blank, blank, rounds)[1], 0 * rounds)


def _scaled_covariance(
    pooled: Pooled, params: Array, fitted: Array, dof: Array
) -> tuple[Array, ResidualSums]:
    """The factor `(C, p, p)` of each curve's covariance, with pooled noise; and its sums `(C,)`."""
    plain = pooled.with_loss(loss="squared") if pooled.loss in losses.ROBUST else pooled
    cov_root, each = _cov_root(plain, params, fitted), pooled.each(_sums, pooled.split(params))
    if pooled.options.absolute_sigma:
        return cov_root, each
    sums = ResidualSums(*map(jnp.sum, each))
    if pooled.options.priors:
        sums = sums._replace(scores=pooled.balance(sums.scores, params)[0].cost)
    return cov_root * sums.gain(pooled.loss, pooled.sizes.count, dof) * noise(
        sums.scores, dof
    ), each


def _differentiable(objective: Pooled, params: Array, free: Array, scale: Array) -> Array:
    """`params`, with the derivative that the optimality condition gives them."""
    on_lower, on_upper = params <= objective.lower, params >= objective.upper
    origin = jnp.where(on_lower, objective.lower, jnp.where(on_upper, objective.upper, params))
    scale = jnp.where(free, scale, 0)

    def condition(shift: Array) -> Array:
        each = objective.split(origin + scale * shift)
        costs, gradient = objective.each(Objective.cost_and_gradient, each)
        gradient = with_prior_gradient(objective, costs.sum(), gradient, origin + scale * shift)
        return jnp.where(free, scale * objective.join(gradient), shift)

    shift = implicit_solution(condition, jnp.zeros_like(params), solve_hessian)
    if objective.options.estimate_scale:
        advice = "To differentiate a global fit with a robust loss, give its loss_scale."
        shift = without_derivative(advice, shift)
    return origin + scale * shift
