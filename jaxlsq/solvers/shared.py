"""A global fit: C curves with s parameters in common and q of their own each.

It is one fit of s + qC parameters, for the same minimiser. Its Jacobian is an arrow: each curve's
own parameters are eliminated within that curve, and only an s-column problem is left to solve
together. Time and memory are linear in C.
"""

import copy
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array
from jaxlsq.inference import losses, priors
from jaxlsq.inference.covariance import noise
from jaxlsq.problem.problem import Data, Form
from jaxlsq.solvers import factors
from jaxlsq.solvers.algebra import (
    IN_NULL_VECTOR,
    Covariance,
    Local,
    Triangle,
    rank_tolerance,
    unit_ridge,
    with_rows,
)
from jaxlsq.solvers.conclusion import Solution, assess
from jaxlsq.solvers.continuation import settle_scale, settle_wall
from jaxlsq.solvers.errors import FLOOR_ROUNDS, ResidualSums, floored
from jaxlsq.solvers.factors import inverse_sqrt, lengths, safe_inverse
from jaxlsq.solvers.iterative import solve_hessian
from jaxlsq.solvers.levenberg import RUNNING, Minimiser, State
from jaxlsq.solvers.objective import Objective, Sizes, Spread
from jaxlsq.solvers.solve import TRACED_TOLERANCE
from jaxlsq.status import Role, Status
from jaxlsq.tracing.guarded import without_derivative

Mapper = Callable[..., Any]
"""As `vmapped`. A back end's own may reach the points only through an objective's reductions."""


def vmapped(form: Form, data: Data, function: Callable[..., Any], *arrays: Any) -> Any:
    """`function(objective, *rows)` of every curve, for `arrays` `(C, ...)`."""
    axes = (form.fit_axes, *[0] * len(arrays))
    return jax.vmap(lambda data, *rows: function(Objective(form, data), *rows), axes)(data, *arrays)


class Pooled:
    """The curves as one objective. Its `(s + qC,)` parameters have the shared ones first."""

    def __init__(self, form: Form, data: Data, shared: tuple[int, ...], mapper: Mapper) -> None:
        self.form, self.data, self.options, self.mapper = form, data, form.options, mapper
        self.loss, self.loss_scale = form.options.loss, data.loss_scale.ravel()[0]
        self.rescaled, self.give = False, None
        self.spread: Spread | None = None
        """Its `root` is `(C, p, p)`."""
        self.shared = np.array(shared)
        self.own = np.setdiff1d(np.arange(form.size), shared)
        self.is_shared = np.isin(np.arange(form.size), shared)
        self.order = np.concatenate([self.own, self.shared])
        self.shape = (len(data.y), form.size)
        lower, upper = (jnp.broadcast_to(a, self.shape) for a in (data.lower, data.upper))
        self.lower, self.upper = self.join(lower, jnp.max), self.join(upper, jnp.min)
        self.linear = np.r_[form.linear[self.shared], np.tile(form.linear[self.own], len(data.y))]

    def join(self, each: Array, combine: Any = jnp.sum) -> Array:
        """`(s + qC,)` from `(C, p)`, combining the curves' entries for a shared parameter."""
        return jnp.concatenate([combine(each[:, self.shared], axis=0), each[:, self.own].ravel()])

    def split(self, flat: Array) -> Array:
        """`(C, p)` from `(s + qC,)`."""
        size, count = len(self.shared), self.shape[0]
        own, common = flat[size:].reshape(count, -1), jnp.broadcast_to(flat[:size], (count, size))
        return jnp.hstack([own, common])[:, np.argsort(self.order)]

    def each(self, function: Callable[..., Any], *arrays: Array, mapper: Any = None) -> Any:
        """`function(objective, *rows)` of every curve under the present loss."""
        loss = self.loss

        def for_each(value: Any) -> Array:
            return None if value is None else jnp.full(self.shape[0], value, self.form.dtype)

        def one(curve: Objective, settings: dict[str, Any], _: Array, *rows: Array) -> Any:
            return function(curve.with_loss(loss=loss, **settings), *rows)

        settings = {
            "scale": for_each(self.loss_scale if self.rescaled else None),
            "give": for_each(self.give),
            "spread": self.spread and self.spread._replace(least=for_each(self.spread.least)),
        }
        return (mapper or self.mapper)(self.form, self.data, one, settings, for_each(0), *arrays)

    def with_loss(self, *, scale: Array | None = None, **changes: Any) -> "Pooled":
        twin = copy.copy(self)
        vars(twin).update(changes)
        if scale is not None:
            twin.loss_scale, twin.rescaled = scale, True
        return twin

    def balance(self, cost: Array, params: Array) -> tuple[priors.Balance, Array]:
        """As `Objective.balance`, for each curve. They split a shared parameter's prior."""
        rows = jnp.broadcast_to(self.data.prior, (self.shape[0], *self.data.prior.shape[-2:]))
        is_used = (self.data.y == self.data.y).any(axis=1)[:, None]
        shares = jnp.where(rows[..., self.own].any(axis=2), 1, is_used.sum() ** -0.5) * is_used
        columns = priors.prior_columns(
            rows * shares[..., None].astype(rows.dtype), self.split(params)
        )
        spare = self.sizes.count - len(self.shared) - len(self.own) * is_used.sum()
        spare = None if self.options.absolute_sigma else spare.astype(cost.dtype)
        return priors.balance(cost, jnp.sum(columns[:, -1] ** 2), spare), columns

    def is_negative(self, params: Array) -> Array:
        return self.each(Objective.is_negative, self.split(params)).any()

    @cached_property
    def sizes(self) -> Sizes:
        counts, magnitudes = self.each(lambda curve: curve.sizes)
        return Sizes(counts.sum(), lengths(magnitudes))

    def estimated_scale(self, params: Array) -> Array:
        sizes = self.each(Objective.residual_sizes, self.split(params), mapper=vmapped).ravel()

        def ranked(ranks: Array) -> Array:
            return jnp.sort(sizes)[ranks.astype(int)]

        return losses.suited_scale(self.loss, ranked, jnp.sum(self.lower < self.upper), *self.sizes)


class Arrow:
    """Holds a triangular factor for each curve, with the curve's own columns first."""

    decides_rank, exact = True, True

    def __init__(self, pooled: Pooled, *, repair: bool = True) -> None:
        self.pooled, self.repair = pooled, repair and pooled.mapper is vmapped

    def blank(self, params: Array) -> Local:
        zeros, each = jnp.zeros_like(params), jnp.zeros(self.pooled.shape, params.dtype)
        return Local(
            zeros[0], zeros, zeros, Triangle(each[:, None] * each[..., None], each, zeros[0])
        )

    def _ordered(self, flat: Array) -> Array:
        return self.pooled.split(flat)[:, self.pooled.order]

    def _flat(self, ordered: Array, combine: Any = jnp.sum) -> Array:
        return self.pooled.join(ordered[:, np.argsort(self.pooled.order)], combine)

    def evaluate(self, objective: Pooled, params: Array) -> Local:
        order, repair = np.append(objective.order, objective.shape[1]), self.repair

        def triangle(curve: Objective, params: Array) -> Any:
            def rows(block: Objective) -> Any:
                columns, cost, error = block.system(params, repair=repair)
                return columns[order], (cost, error)

            return curve.triangle(rows)

        r, (costs, errors) = objective.each(triangle, objective.split(params))
        cost = costs.sum()
        if objective.options.priors:
            (cost, *shares), rows = objective.balance(cost, params)
            r = jax.vmap(with_rows, (0, 0, None, None))(r, rows[:, order], *shares)
        columns, residual = r[:, :-1, :-1], r[:, -1, :-1]
        norms = self._flat(lengths(columns), lambda a, axis: lengths(a.T))
        unit = columns * safe_inverse(self._ordered(norms))[..., None]
        gradient = self._flat(jnp.sum(columns * residual[:, None], axis=2))
        return Local(cost, gradient, norms, Triangle(unit, residual, rank_tolerance(errors.max())))

    def _times(self, local: Local, step: Array) -> Array:
        return jnp.sum(local.matrix.columns * self._ordered(step * local.norms)[..., None], axis=1)

    def _eliminate(
        self, local: Local, ridge: Array, free: Array, residual: Array
    ) -> tuple[factors.Basis, factors.Basis]:
        """Orthogonalise each curve's own columns, and then what they leave of the others."""
        own, size, tolerance = len(self.pooled.own), len(self.pooled.shared), local.matrix.tolerance

        def within(columns: Array, residual: Array, ridge: Array, free: Array) -> factors.Basis:
            system = jnp.vstack([jnp.where(free[:, None], columns, 0), residual])
            damping = jnp.eye(own + size + 1, own, dtype=ridge.dtype) * ridge[:own]
            return factors.orthogonalize(jnp.hstack([system, damping]), tolerance, own)

        each = jax.vmap(within)(local.matrix.columns, residual, *map(self._ordered, (ridge, free)))
        rest = each.columns[:, own:].swapaxes(0, 1).reshape(size + 1, -1)
        damping = jnp.eye(size + 1, size, dtype=ridge.dtype) * ridge[:size]
        return each, factors.orthogonalize(jnp.hstack([rest, damping]), tolerance)

    def step(self, local: Local, ridge: Array, free: Array, shift: Array | None) -> Array:
        residual = local.matrix.residual
        if shift is not None:
            residual = residual + self._times(local, shift)
        inverse, own = safe_inverse(local.norms), len(self.pooled.own)
        ridge = jnp.where(free, unit_ridge(ridge, inverse), 0)
        each, together = self._eliminate(local, ridge, free, residual)
        step = jnp.sum(together.weights[-1][:, None] * each.weights[:, own:], axis=1)[:, :-1]
        return self._flat(step, lambda a, axis: a[0]) * inverse

    def image(self, local: Local, step: Array) -> Array:
        return jnp.sum(self._times(local, step) ** 2)

    def marginals(self, local: Local, free: Array) -> tuple[Array, Array, Array]:
        """A factor `(C, p, p)` of each curve's block of (JᵀJ)⁻¹; what is undetermined; the rank."""
        own, (count, size) = len(self.pooled.own), self.pooled.shape
        zero = jnp.zeros_like(local.norms)
        each, together = self._eliminate(local, zero, free, 0 * local.matrix.residual)
        common = jnp.sum(together.weights[:-1, :, None] * each.weights[:, None, own:], axis=2)
        weights = jnp.concatenate([each.weights[:, :own], common], axis=1)[..., :-1]
        squares, kept = (
            jnp.hstack([a, jnp.broadcast_to(b[:-1], (count, size - own))])
            for a, b in ((each.squares, together.squares), (each.kept, together.kept))
        )
        root = (weights * inverse_sqrt(squares, kept)[..., None]).mT
        root *= safe_inverse(self._ordered(local.norms))[..., None]
        # A shared column's weight is spread over the curves, so it is compared with their largest.
        is_own = np.arange(size) < own
        sizes = jnp.where(is_own, abs(weights), 0).max(axis=2)
        largest = jnp.where(is_own, sizes, sizes.max(axis=0))
        null = (abs(weights) > IN_NULL_VECTOR * largest[..., None]) & ~kept[..., None]
        rank = jnp.sum(each.kept, dtype=zero.dtype) + jnp.sum(together.kept[:-1], dtype=zero.dtype)
        return root, self._flat(null.any(axis=1), jnp.any) & free, rank

    def covariance(self, local: Local, free: Array) -> Covariance:
        root, undetermined, rank = self.marginals(local, free)
        return Covariance(None, undetermined, rank, self._flat(lengths(root), jnp.max))


class Effort(NamedTuple):
    tolerance: Any = TRACED_TOLERANCE
    steps: Any = np.inf
    verdict: Any = Status.MAX_STEPS
    """That of a fit which is still running after those `steps`."""


def solve_shared(
    form: Form,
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
    n_obs, failure = given.each(partial(_screen, given.own), start)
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
        data = form.map_own(stand_in, data)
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
    root, sums = _scaled_covariance(moving, params, verdict.fitted, dof)
    status, sse = jnp.where(sums.lost.any(), Status.NON_FINITE, verdict.status), sums.sse
    each, roles = moving.split(params), moving.split(verdict.roles)
    own_rank = jnp.sum((roles == Role.FREE) | (roles == Role.AT_BOUND), 1, where=~moving.is_shared)
    costs = moving.each(_cost, each)
    if form.options.priors:
        (_, growth, _), rows = moving.balance(costs.sum(), params)
        costs = growth * costs + form.options.absolute_sigma * jnp.sum(rows[:, -1] ** 2, axis=1)
    solution = Solution(
        params=jnp.where(active[:, None], each, jnp.nan),
        root=root,
        roles=jnp.where(active[:, None], roles, Role.FREE),
        status=jnp.where(active, status, failure),
        steps=jnp.full_like(sse, state.steps),
        sse=jnp.where(active, sse, jnp.nan),
        cost=jnp.where(active, costs, jnp.nan),
        n_obs=n_obs,
        dof=jnp.maximum(n_obs - own_rank, 0),
        loss_scale=jnp.full_like(sse, moving.loss_scale),
    )
    return solution, dof


def _cost(curve: Objective, params: Array) -> Array:
    return curve.total(lambda block: block.cost(params))


def _sums(curve: Objective, params: Array) -> ResidualSums:
    return curve.total(lambda block: ResidualSums.of(block, params))


def _screen(own: np.ndarray, curve: Objective, start: Array) -> tuple[Array, Array]:
    """A curve's number of points; and why it must be left out, or `CONVERGED` if it need not."""
    count = curve.sizes.count
    enough = count >= jnp.maximum(jnp.sum((curve.lower < curve.upper)[own]), 1)
    finite = jnp.isfinite(_cost(curve, start) + start.sum())
    failure = jnp.where(finite, Status.CONVERGED, Status.NON_FINITE)
    failure = jnp.where(enough, failure, Status.TOO_FEW_POINTS)
    return count, failure.astype(start.dtype)


def _root(pooled: Pooled, params: Array, fitted: Array) -> Array:
    """`(C, p, p)`: each curve's share of the factor of (JᵀJ)⁻¹."""
    algebra = Arrow(pooled, repair=False)
    root = algebra.marginals(algebra.evaluate(pooled, params), fitted)[0]
    return root[:, np.argsort(pooled.order)]


def _spread(pooled: Pooled, params: Array, fitted: Array) -> Spread:
    """That for the errors of counts."""

    def root_at(spread: Spread) -> tuple[Array, Array]:
        return (root := _root(pooled.with_loss(spread=spread), params, fitted)), root

    blank = jnp.zeros((*pooled.shape, pooled.shape[1]), params.dtype)
    rounds = jnp.asarray(FLOOR_ROUNDS - 1, params.dtype)
    return Spread(floored(root_at, blank, blank, rounds)[1], 0 * rounds)


def _scaled_covariance(
    pooled: Pooled, params: Array, fitted: Array, dof: Array
) -> tuple[Array, ResidualSums]:
    """The factor `(C, p, p)` of each curve's covariance, with pooled noise; and its sums `(C,)`."""
    plain = pooled.with_loss(loss="squared") if pooled.loss in losses.ROBUST else pooled
    root, each = _root(plain, params, fitted), pooled.each(_sums, pooled.split(params))
    if pooled.options.absolute_sigma:
        return root, each
    sums = ResidualSums(*map(jnp.sum, each))
    if pooled.options.priors:
        sums = sums._replace(scores=pooled.balance(sums.scores, params)[0].cost)
    return root * sums.gain(pooled.loss, pooled.sizes.count, dof) * noise(sums.scores, dof), each


def _differentiable(objective: Pooled, params: Array, free: Array, scale: Array) -> Array:
    """`params`, with the derivative that the optimality condition gives them."""
    on_lower, on_upper = params <= objective.lower, params >= objective.upper
    origin = jnp.where(on_lower, objective.lower, jnp.where(on_upper, objective.upper, params))
    scale = jnp.where(free, scale, 0)

    def condition(shift: Array) -> Array:
        each = objective.split(origin + scale * shift)
        costs, gradient = objective.each(Objective.cost_and_gradient, each)
        if objective.options.priors:
            (_, ours, theirs), rows = objective.balance(costs.sum(), origin + scale * shift)
            gradient = ours * gradient + theirs * factors.dot(rows[:, :-1], rows[:, -1:])
        return jnp.where(free, scale * objective.join(gradient), shift)

    zero = jnp.zeros_like(params)
    shift = lax.custom_root(condition, zero, lambda _, shift: shift, solve_hessian)
    if objective.options.estimate_scale:
        advice = "To differentiate a global fit with a robust loss, give its loss_scale."
        shift = without_derivative(advice, shift)
    return origin + scale * shift
