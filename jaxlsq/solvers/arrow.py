"""The linear algebra of a global fit: C curves with s parameters in common and q more each.

It is one fit of s + qC parameters, for the same minimiser. Its Jacobian is an arrow: each curve's
own parameters are eliminated within that curve, and only an s-column problem is left to solve
together. Time and memory are linear in C.
"""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.inference import losses, priors
from jaxlsq.problem.problem import Data, Structure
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
from jaxlsq.solvers.factors import inverse_sqrt, lengths, safe_inverse
from jaxlsq.solvers.objective import Objective, Sizes, Spread

Mapper = Callable[..., Any]
"""As `vmapped`. A back end's own may reach the points only through an objective's reductions."""


def vmapped(form: Structure, data: Data, function: Callable[..., Any], *arrays: Any) -> Any:
    """`function(objective, *rows)` of every curve, for `arrays` `(C, ...)`."""
    axes = (form.fit_axes, *[0] * len(arrays))
    return jax.vmap(lambda data, *rows: function(Objective(form, data), *rows), axes)(data, *arrays)


class Pooled:
    """The curves as one objective. Its `(s + qC,)` parameters have the shared ones first."""

    def __init__(
        self, form: Structure, data: Data, shared: tuple[int, ...], mapper: Mapper
    ) -> None:
        self.form, self.data, self.options, self.mapper = form, data, form.options, mapper
        self.loss, self.loss_scale = form.options.loss, data.loss_scale.ravel()[0]
        self.rescaled, self.give = False, None
        self.spread: Spread | None = None
        """Its `cov_root` is `(C, p, p)`."""
        self.shared = np.array(shared)
        self.per_curve = np.setdiff1d(np.arange(form.size), shared)
        self.is_shared = np.isin(np.arange(form.size), shared)
        self.order = np.concatenate([self.per_curve, self.shared])
        self.shape = (len(data.y), form.size)
        lower, upper = (jnp.broadcast_to(a, self.shape) for a in (data.lower, data.upper))
        self.lower, self.upper = self.join(lower, jnp.max), self.join(upper, jnp.min)
        self.linear = np.r_[
            form.linear[self.shared], np.tile(form.linear[self.per_curve], len(data.y))
        ]

    def join(self, each: Array, combine: Any = jnp.sum) -> Array:
        """`(s + qC,)` from `(C, p)`, combining the curves' entries for a shared parameter."""
        return jnp.concatenate(
            [combine(each[:, self.shared], axis=0), each[:, self.per_curve].ravel()]
        )

    def split(self, flat: Array) -> Array:
        """`(C, p)` from `(s + qC,)`."""
        size, count = len(self.shared), self.shape[0]
        per_curve, common = (
            flat[size:].reshape(count, -1),
            jnp.broadcast_to(flat[:size], (count, size)),
        )
        return jnp.hstack([per_curve, common])[:, np.argsort(self.order)]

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
        prior: Array = self.data.prior
        rows = jnp.broadcast_to(prior, (self.shape[0], *prior.shape[-2:]))
        is_used = (self.data.y == self.data.y).any(axis=1)[:, None]
        shares = (
            jnp.where(rows[..., self.per_curve].any(axis=2), 1, is_used.sum() ** -0.5) * is_used
        )
        columns = priors.prior_columns(
            rows * shares[..., None].astype(rows.dtype), self.split(params)
        )
        spare = self.sizes.count - len(self.shared) - len(self.per_curve) * is_used.sum()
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
        per_curve, size, tolerance = (
            len(self.pooled.per_curve),
            len(self.pooled.shared),
            local.matrix.tolerance,
        )

        def within(columns: Array, residual: Array, ridge: Array, free: Array) -> factors.Basis:
            system = jnp.vstack([jnp.where(free[:, None], columns, 0), residual])
            damping = (
                jnp.eye(per_curve + size + 1, per_curve, dtype=ridge.dtype) * ridge[:per_curve]
            )
            return factors.orthogonalize(jnp.hstack([system, damping]), tolerance, per_curve)

        each = jax.vmap(within)(local.matrix.columns, residual, *map(self._ordered, (ridge, free)))
        rest = each.columns[:, per_curve:].swapaxes(0, 1).reshape(size + 1, -1)
        damping = jnp.eye(size + 1, size, dtype=ridge.dtype) * ridge[:size]
        return each, factors.orthogonalize(jnp.hstack([rest, damping]), tolerance)

    def step(self, local: Local, ridge: Array, free: Array, shift: Array | None) -> Array:
        residual = local.matrix.residual
        if shift is not None:
            residual = residual + self._times(local, shift)
        inverse, per_curve = safe_inverse(local.norms), len(self.pooled.per_curve)
        ridge = jnp.where(free, unit_ridge(ridge, inverse), 0)
        each, together = self._eliminate(local, ridge, free, residual)
        step = jnp.sum(together.weights[-1][:, None] * each.weights[:, per_curve:], axis=1)[:, :-1]
        return self._flat(step, lambda a, axis: a[0]) * inverse

    def image(self, local: Local, step: Array) -> Array:
        return jnp.sum(self._times(local, step) ** 2)

    def marginals(self, local: Local, free: Array) -> tuple[Array, Array, Array]:
        """A factor `(C, p, p)` of each curve's block of (JᵀJ)⁻¹; what is undetermined; the rank."""
        per_curve, (count, size) = len(self.pooled.per_curve), self.pooled.shape
        zero = jnp.zeros_like(local.norms)
        each, together = self._eliminate(local, zero, free, 0 * local.matrix.residual)
        common = jnp.sum(together.weights[:-1, :, None] * each.weights[:, None, per_curve:], axis=2)
        weights = jnp.concatenate([each.weights[:, :per_curve], common], axis=1)[..., :-1]
        squares, kept = (
            jnp.hstack([a, jnp.broadcast_to(b[:-1], (count, size - per_curve))])
            for a, b in ((each.squares, together.squares), (each.kept, together.kept))
        )
        cov_root = (weights * inverse_sqrt(squares, kept)[..., None]).mT
        cov_root *= safe_inverse(self._ordered(local.norms))[..., None]
        # A shared column's weight is spread over the curves, so it is compared with their largest.
        is_per_curve = np.arange(size) < per_curve
        sizes = jnp.where(is_per_curve, abs(weights), 0).max(axis=2)
        largest = jnp.where(is_per_curve, sizes, sizes.max(axis=0))
        null = (abs(weights) > IN_NULL_VECTOR * largest[..., None]) & ~kept[..., None]
        rank = jnp.sum(each.kept, dtype=zero.dtype) + jnp.sum(together.kept[:-1], dtype=zero.dtype)
        return cov_root, self._flat(null.any(axis=1), jnp.any) & free, rank

    def covariance(self, local: Local, free: Array) -> Covariance:
        cov_root, undetermined, rank = self.marginals(local, free)
        return Covariance(None, undetermined, rank, self._flat(lengths(cov_root), jnp.max))
