"""A global fit: C curves with s parameters in common and q of their own each.

It is one fit of s + qC parameters, for the same minimiser. Its Jacobian is an arrow: each curve's
own parameters are eliminated within that curve, across the vector lanes, and only an s-column
problem is left to solve together. Time and memory are linear in C.
"""

import copy
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array
from jaxlsq.problem.guarded import without_derivative
from jaxlsq.problem.problem import Data, Form
from jaxlsq.solvers import lanes, losses
from jaxlsq.solvers.algebra import (
    IN_NULL_VECTOR,
    Covariance,
    Local,
    Triangle,
    rank_tolerance,
    safe_inverse,
)
from jaxlsq.solvers.conclusion import Solution, assess, robust_noise
from jaxlsq.solvers.iterative import solve_hessian
from jaxlsq.solvers.levenberg import Minimiser, State
from jaxlsq.solvers.objective import Objective, to_lanes
from jaxlsq.solvers.solve import TRACED_TOLERANCE, settle_scale
from jaxlsq.status import Role, Status


class Pooled:
    """The `curves` as one objective. Its `(s + qC, 1)` parameters have the shared ones first."""

    def __init__(self, curves: Objective, shared: tuple[int, ...], active: Array) -> None:
        self.curves, self.form, self.active = curves, curves.form, active
        self.shared = np.array(shared)
        self.own = np.setdiff1d(np.arange(self.form.size), shared)
        self.order = np.concatenate([self.own, self.shared])
        self.loss_scale = curves.loss_scale[:1]
        shape = (self.form.size, len(active))
        lower, upper = (jnp.broadcast_to(a, shape) for a in (curves.lower, curves.upper))
        self.lower, self.upper = self.join(lower, jnp.max), self.join(upper, jnp.min)
        linear = np.broadcast_to(curves.linear, shape)
        self.linear = np.concatenate([linear[self.shared, 0], linear[self.own].ravel()])[:, None]

    def join(self, each: Array, combine: Any = jnp.sum) -> Array:
        """`(s + qC, 1)` from `(p, C)`, combining the curves' entries for a shared parameter."""
        return jnp.concatenate([combine(each[self.shared], axis=1), each[self.own].ravel()])[
            :, None
        ]

    def split(self, flat: Array) -> Array:
        """`(p, C)` from `(s + qC, 1)`."""
        size, count = len(self.shared), len(self.active)
        common = jnp.broadcast_to(flat[:size], (size, count))
        return jnp.concatenate([flat[size:].reshape(-1, count), common])[np.argsort(self.order)]

    def with_loss_scale(self, scale: Array) -> "Pooled":
        twin = copy.copy(self)
        twin.curves, twin.loss_scale = self.curves.with_loss_scale(scale), scale
        return twin

    def count(self) -> Array:
        return self.curves.count().sum(keepdims=True)

    def magnitude(self) -> Array:
        return lanes.column_norms(self.curves.magnitude()[None, :, None])[0]

    def residuals(self, params: Array) -> Array:
        return self.curves.whiten(self.curves.predict(self.split(params)) - self.curves.y)

    def estimated_scale(self, params: Array) -> Array:
        column = self.residuals(params).reshape(-1, 1), self.curves.used.reshape(-1, 1)
        size = jnp.sum(self.lower < self.upper)
        return losses.suited_scale(self.form.options.loss, *column, size, self.magnitude())


class Arrow:
    """Holds a triangular factor for each curve, with the curve's own columns first."""

    thorough, exact = True, True

    def __init__(self, objective: Pooled) -> None:
        self.objective = objective

    def blank(self, params: Array) -> Local:
        zeros, each = jnp.zeros_like(params), jnp.zeros_like(self.objective.split(params))
        # The curves' axis is folded away, so that the last axis is the minimiser's one lane.
        triangle = Triangle((each * each[:, None])[..., None], each[..., None], zeros[0])
        return Local(zeros[0], zeros, zeros, triangle)

    def _ordered(self, flat: Array) -> Array:
        return self.objective.split(flat)[self.objective.order]

    def _flat(self, ordered: Array, combine: Any = jnp.sum) -> Array:
        return self.objective.join(ordered[np.argsort(self.objective.order)], combine)

    def evaluate(self, params: Array, *, repair: bool = True, plain: bool = False) -> Local:
        """With `plain`, the rows are not reweighted by the loss."""
        curves, order = self.objective.curves, self.objective.order
        values, columns, error = curves.differentiate(self.objective.split(params), repair=repair)
        weighted = curves.weigh(values)
        columns = lanes.stack(columns)[order] * (1 if plain else weighted.factor)
        norms = self._flat(
            lanes.column_norms(columns), lambda a, axis: lanes.column_norms(a[..., None])[:, 0]
        )
        unit = columns * safe_inverse(self._ordered(norms))[:, None]
        r = lanes.triangularize(jnp.concatenate([unit, weighted.residual[None]]))[:, :-1]
        gradient = self._flat(jnp.sum(r[:-1] * r[-1], axis=1)) * norms
        triangle = Triangle(
            r[:-1, ..., None], r[-1, ..., None], rank_tolerance(error.max(keepdims=True))
        )
        return Local(weighted.cost.sum(keepdims=True), gradient, norms, triangle)

    def _times(self, local: Local, step: Array) -> Array:
        return jnp.sum(
            local.matrix.columns[..., 0] * self._ordered(step * local.norms)[:, None], axis=0
        )

    def _eliminate(
        self, local: Local, ridge: Array, free: Array, residual: Array
    ) -> tuple[lanes.Basis, lanes.Basis]:
        """Orthogonalise each curve's own columns, and then what they leave of the others."""
        own, size = len(self.objective.own), len(self.objective.shared)
        columns = jnp.where(self._ordered(free)[:, None], local.matrix.columns[..., 0], 0)
        system = jnp.concatenate([columns, residual[None]])
        damping = jnp.eye(own + size + 1, own)[..., None] * self._ordered(ridge)[:own]
        tolerance = local.matrix.tolerance
        each = lanes.orthogonalize(jnp.concatenate([system, damping], axis=1), tolerance, own)
        damping = jnp.eye(size + 1, size)[..., None] * ridge[:size]
        rest = jnp.concatenate([each.columns[own:].reshape(size + 1, -1, 1), damping], axis=1)
        return each, lanes.orthogonalize(rest, tolerance)

    def step(self, local: Local, ridge: Array, free: Array, shift: Array | None) -> Array:
        residual = local.matrix.residual[..., 0]
        if shift is not None:
            residual = residual + self._times(local, shift)
        inverse, own = safe_inverse(local.norms), len(self.objective.own)
        ridge = jnp.where(
            free, jnp.minimum(ridge * inverse, float(jnp.finfo(ridge.dtype).max) ** 0.25), 0
        )
        each, together = self._eliminate(local, ridge, free, residual)
        step = jnp.sum(together.weights[-1][:, None] * each.weights[own:], axis=0)[:-1]
        return self._flat(step, lambda a, axis: a[:, 0]) * inverse

    def image(self, local: Local, step: Array) -> Array:
        return jnp.sum(self._times(local, step) ** 2)[None]

    def marginals(self, local: Local, free: Array) -> tuple[Array, Array, Array]:
        """A factor `(p, p, C)` of each curve's block of (JᵀJ)⁻¹; what is undetermined; the rank."""
        own = len(self.objective.own)
        zero = jnp.zeros_like(local.norms)
        each, together = self._eliminate(local, zero, free, 0 * local.matrix.residual[..., 0])
        common = jnp.sum(together.weights[:-1, :, None] * each.weights[own:], axis=1)
        weights = jnp.concatenate([each.weights[:own], common])[:, :-1]
        squares, kept = (
            jnp.concatenate([a, jnp.broadcast_to(b[:-1], (len(b) - 1, a.shape[-1]))])
            for a, b in ((each.squares, together.squares), (each.kept, together.kept))
        )
        root = (weights * lanes.inverse_root(squares, kept)[:, None]).swapaxes(0, 1)
        root *= safe_inverse(self._ordered(local.norms))[:, None]
        # A shared column's weight is spread over the curves, so it is compared with their sum.
        sizes = abs(weights) * jnp.where(np.arange(len(kept))[:, None] < own, 1, 0)[None]
        largest = jnp.where(
            np.arange(len(kept))[:, None] < own, sizes.max(axis=1), sizes.max(axis=(1, 2))[:, None]
        )
        null = (abs(weights) > IN_NULL_VECTOR * largest[:, None]) & ~kept[:, None]
        rank = jnp.sum(each.kept, dtype=zero.dtype) + jnp.sum(together.kept[:-1], dtype=zero.dtype)
        return root, self._flat(null.any(axis=0), jnp.any) & free, rank[None]

    def covariance(self, local: Local, free: Array) -> Covariance:
        root, undetermined, rank = self.marginals(local, free)
        return Covariance(None, undetermined, rank, self._flat(lanes.column_norms(root), jnp.max))


def solve_shared(
    form: Form, shared: tuple[int, ...], data: Data, start: Array, chosen: Array
) -> tuple[Solution, Array]:
    """Each curve's share of the global solution, and the degrees of freedom of the whole."""
    options, data = form.options, to_lanes(form, data)
    still, start = lax.stop_gradient((data, start.T))
    failure = _failures(Objective(form, still), shared, start, chosen)
    active = failure == Status.CONVERGED

    def pooled(data: Data) -> Pooled:
        """A curve that is left out becomes a weightless copy of one that is not, and is held."""
        data = form.map_own(lambda a: jnp.where(active, a, a[..., jnp.argmax(active), None]), data)
        curves = Objective(form, data._replace(y=jnp.where(active, data.y, jnp.nan)))
        objective = Pooled(curves, shared, active)
        held = ~objective.join(jnp.broadcast_to(active, start.shape), jnp.any)
        objective.lower, objective.upper = (
            jnp.where(held, first, a) for a in (objective.lower, objective.upper)
        )
        return objective

    sample = jnp.where(active, start, start[:, jnp.argmax(active), None])
    first = Pooled(Objective(form, still), shared, active).join(
        sample, lambda a, axis: jnp.nanmedian(jnp.where(active, a, jnp.nan), axis=axis)
    )
    objective = pooled(still)
    state = State.first(jnp.clip(first, objective.lower, objective.upper))

    def run(objective: Pooled, state: State, history: None) -> Any:
        return Minimiser(Arrow(objective), TRACED_TOLERANCE).run(state)

    if options.estimate_scale:
        state, local, _, scale = settle_scale(Arrow(objective), run, state, TRACED_TOLERANCE, None)
        objective = objective.with_loss_scale(scale)
    else:
        state, local, _ = run(objective, state, None)
    verdict = assess(Minimiser(Arrow(objective), TRACED_TOLERANCE), state, local)

    moving = (
        pooled(data).with_loss_scale(objective.loss_scale)
        if options.estimate_scale
        else pooled(data)
    )
    params = _differentiable(moving, state.params, verdict.free, safe_inverse(local.norms))
    curves, each, algebra = moving.curves, moving.split(params), Arrow(moving)
    robust = options.loss in losses.ROBUST
    root = algebra.marginals(algebra.evaluate(params, repair=False, plain=robust), verdict.free)[0]
    residual, dof = (
        moving.residuals(params),
        jnp.maximum(moving.count() - verdict.covariance.rank, 0),
    )
    sse = jnp.sum(residual**2, axis=0)
    if robust:
        scores, gain = robust_noise(curves, residual, moving.count(), dof, axis=None)
        root *= gain * jnp.sqrt(jnp.sum(scores**2) / dof)
    elif not options.absolute_sigma:
        root *= jnp.sqrt(sse.sum() / jnp.where(dof > 0, dof, jnp.nan))
    roles, n_obs = moving.split(verdict.roles), Objective(form, still).count()
    own_rank = jnp.sum(roles[moving.own] == Role.FREE, axis=0)
    wide = jnp.zeros_like(sse)
    solution = Solution(
        params=jnp.where(active, each, jnp.nan),
        root=root[np.argsort(moving.order)],
        roles=jnp.where(active, roles, Role.FREE),
        status=jnp.where(active, verdict.status, failure),
        steps=state.steps + wide,
        sse=jnp.where(active, sse, jnp.nan),
        cost=jnp.where(active, curves.weigh(curves.predict(each)).cost, jnp.nan),
        n_obs=n_obs,
        dof=jnp.maximum(n_obs - own_rank, 0),
        loss_scale=moving.loss_scale + wide,
    )
    return solution, dof[0]


def _failures(curves: Objective, shared: tuple[int, ...], start: Array, chosen: Array) -> Array:
    """`(C,)`: why a curve must be left out, or `CONVERGED` if it need not."""
    own = np.setdiff1d(np.arange(len(start)), shared)
    enough = curves.count() >= jnp.maximum(jnp.sum((curves.lower < curves.upper)[own], axis=0), 1)
    finite = jnp.isfinite(curves.weigh(curves.predict(start)).cost + start.sum(axis=0))
    reasons = [Status.MASKED, Status.TOO_FEW_POINTS, Status.NON_FINITE]
    return jnp.select([~chosen, ~enough, ~finite], reasons, Status.CONVERGED).astype(start.dtype)


def _differentiable(objective: Pooled, params: Array, free: Array, scale: Array) -> Array:
    """`params`, with the derivative that the optimality condition gives them."""
    on_lower, on_upper = params <= objective.lower, params >= objective.upper
    origin = jnp.where(on_lower, objective.lower, jnp.where(on_upper, objective.upper, params))
    scale = jnp.where(free, scale, 0)

    def condition(shift: Array) -> Array:
        gradient = objective.curves.cost_and_gradient(objective.split(origin + scale * shift))[1]
        return jnp.where(free, scale * objective.join(gradient), shift)

    zero = jnp.zeros_like(params)
    shift = lax.custom_root(condition, zero, lambda _, shift: shift, solve_hessian)
    if objective.form.options.estimate_scale:
        advice = "To differentiate a global fit with a robust loss, give its loss_scale."
        shift = without_derivative(advice, shift)
    return origin + scale * shift
