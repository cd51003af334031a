"""The linear algebra of a global fit, whose Jacobian is an arrow.

Each curve's own parameters are eliminated within that curve, and only the shared columns are left
to solve together. Time and memory are linear in the curves, which are the arrays' last axis here.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.portable import flow, xp
from jaxlsq.solvers import factors
from jaxlsq.solvers.algebra import (
    IN_NULL_VECTOR,
    Algebra,
    Covariance,
    Local,
    Orthogonal,
    Triangle,
    rank_tolerance,
    unit_ridge,
)
from jaxlsq.solvers.factors import dot, inverse_sqrt, lengths, safe_inverse
from jaxlsq.solvers.objective import Objective
from jaxlsq.status import Role, Status

STILL_PULLS = 30
"""In tolerances of the separate fits: a slope that is more than what they leave."""
ANOTHER_MINIMUM = 0.1
"""In variances. A smaller gain from another start is the same minimum, found more closely."""


class Triangles(NamedTuple):
    """As `Triangle`, for each curve, with the curve's own columns first."""

    columns: Array
    residual: Array
    tolerance: Array
    corner: Array | None = None
    """`(s + 1, s + 1)`: the triangle of what the curves' own parameters cannot make up for."""


class Separate(NamedTuple):
    """The curves, each fitted by itself at some values of the shared parameters."""

    params: Array
    widths: Array
    """`(s + qC,)`. The second are their errors, which are infinite if undetermined."""
    cost: Array
    status: Array
    """`(C,)`."""


class Arrow(Algebra):
    def __init__(self, pooled: Any, *, differences: bool = False) -> None:
        self.pooled, self.differences = pooled, differences

    def blank(self, params: Array) -> Local:
        zeros, each = xp.zeros_like(params), xp.zeros(self.pooled.shape[::-1], params.dtype)
        return Local(zeros[0], zeros, zeros, Triangles(each[:, None] * each, each, zeros[0]))

    def evaluate(self, objective: Any, params: Array) -> Local:
        order = (*map(int, objective.order), objective.shape[1])
        r, costs, errors = objective.each(
            Objective.factorized, objective.split(params), order=order, differences=self.differences
        )
        r = xp.moveaxis(r, 0, -1).copy()
        columns, residual = r[:-1, :-1], r[-1, :-1]
        norms = objective.flat(lengths(columns.swapaxes(1, 2)), lengths)
        unit = columns * safe_inverse(objective.ordered(norms))[:, None]
        gradient = objective.flat((columns * residual).sum(axis=1))
        return Local(
            costs.sum(), gradient, norms, Triangles(unit, residual, rank_tolerance(errors.max()))
        )

    def _times(self, local: Local, step: Array) -> Array:
        return (local.matrix.columns * self.pooled.ordered(step * local.norms)[:, None]).sum(axis=0)

    def _within(
        self, local: Local, ridge: Array, free: Array, residual: Array
    ) -> tuple[factors.Basis, Array]:
        """Orthogonalise each curve's own columns. Also gives what they leave of the others."""
        pooled, own = self.pooled, self.pooled.own
        columns = xp.where(pooled.ordered(free)[:, None], local.matrix.columns, 0)
        damping = (
            xp.eye(len(columns) + 1, own, dtype=ridge.dtype)[..., None]
            * pooled.ordered(ridge)[:own]
        )
        system = xp.concatenate([xp.concatenate([columns, residual[None]]), damping], axis=1)
        each = factors.orthogonalize(system, local.matrix.tolerance, own)
        return each, each.columns[own:].reshape(pooled.shared + 1, -1)

    def _eliminate(
        self, local: Local, ridge: Array, free: Array, residual: Array
    ) -> tuple[factors.Basis, ...]:
        (each, rest), size = self._within(local, ridge, free, residual), self.pooled.shared
        damping = xp.eye(size + 1, size, dtype=ridge.dtype) * ridge[:size]
        return each, factors.orthogonalize(xp.hstack([rest, damping]), local.matrix.tolerance)

    def step(self, local: Local, ridge: Array, free: Array, shift: Array | None) -> Array:
        residual, inverse = local.matrix.residual, safe_inverse(local.norms)
        if shift is not None:
            residual = residual + self._times(local, shift)
        ridge = xp.where(free, unit_ridge(ridge, inverse), 0)
        each, together = self._eliminate(local, ridge, free, residual)
        step = (together.weights[-1][:, None, None] * each.weights[self.pooled.own :, :-1]).sum(
            axis=0
        )
        return self.pooled.flat(step, lambda common: common[:, 0]) * inverse

    def image(self, local: Local, step: Array) -> Array:
        return xp.sum(self._times(local, step) ** 2)

    def covariance(self, local: Local, free: Array) -> Covariance:
        """Its factor `(C, p, p)` has each curve's rows. The shared columns are common to them."""
        pooled, own, zero = self.pooled, self.pooled.own, xp.zeros_like(local.norms)
        each, together = self._eliminate(local, zero, free, 0 * local.matrix.residual)
        common = xp.einsum("jk,kic->jic", together.weights[:-1], each.weights[own:])
        weights = xp.concatenate([each.weights[:own], common])[:, :-1]
        squares, kept = (
            xp.concatenate([a, xp.broadcast_to(b[:-1, None], (pooled.shared, pooled.shape[0]))])
            for a, b in ((each.squares, together.squares), (each.kept, together.kept))
        )
        cov_root = (
            weights
            * inverse_sqrt(squares, kept)[:, None]
            * safe_inverse(pooled.ordered(local.norms))
        )
        # A shared column's weight is spread over the curves, so it is compared with their largest.
        is_own = (np.arange(len(weights)) < own)[:, None]
        sizes = xp.where(is_own, abs(weights), 0).max(axis=1)
        overall = xp.where(is_own, sizes, sizes.max(axis=1, keepdims=True))
        null = (abs(weights) > IN_NULL_VECTOR * overall[:, None]) & ~kept[:, None]
        rank = xp.sum(each.kept, dtype=zero.dtype) + xp.sum(together.kept[:-1], dtype=zero.dtype)
        errors = pooled.flat(lengths(xp.moveaxis(cov_root, 0, -1)), "max")
        undetermined = pooled.flat(null.any(axis=0) | ~kept, "any") & free
        return Covariance(pooled.unordered(cov_root.T), undetermined, rank, errors)


class Nested(Arrow):
    """Steps in the shared parameters alone, with each curve fitted by itself at every trial.

    One minimiser has one damping, so a few hard curves would hold the rest back. Apart, each takes
    the steps that it needs, and is probed; and the cost that is left is smooth in the shared
    parameters. This is variable projection, with inner problems that need not be linear.
    """

    def __init__(self, pooled: Any, tolerance: float, *, differences: bool = False) -> None:
        super().__init__(pooled, differences=differences)
        self.tolerance, self.passive = tolerance, pooled.is_own
        self.slack = pooled.shape[0] * tolerance**2

    def blank(self, params: Array) -> Local:
        local, (count, _), size = super().blank(params), self.pooled.shape, self.pooled.shared + 1
        corner, each = (xp.zeros(shape, params.dtype) for shape in ((size, size), count))
        curves = Separate(local.norms, local.norms, each, each)
        return local._replace(matrix=local.matrix._replace(corner=corner), curves=curves)

    def _separately(self, params: Array, start: Array) -> Separate:
        pooled, found = self.pooled, self.pooled.separately(params, start, self.tolerance)
        errors = lengths(found.cov_root)
        errors = xp.where(found.roles == Role.UNDETERMINED, np.inf, errors)
        status = xp.where(pooled.active, found.status, Status.CONVERGED).astype(params.dtype)
        has_ended = pooled.active & (status <= Status.STALLED)
        own = pooled.join(xp.where(has_ended[:, None], found.params, start))
        cost = xp.where(has_ended, found.cost, np.inf)
        return Separate(xp.where(pooled.is_own, own, params), pooled.join(errors), cost, status)

    def at_trial(self, objective: Any, params: Array) -> Local:
        curves = self._separately(params, objective.split(params))
        return self.evaluate(objective, curves.params)._replace(curves=curves)

    def evaluate(self, objective: Any, params: Array) -> Local:
        local = super().evaluate(objective, params)
        moves = ~self.passive | (objective.lower < params) & (params < objective.upper)
        # One that still has a slope is at a corner or has run off, and can make up for nothing.
        gains = (local.gradient * safe_inverse(local.norms)) ** 2 * objective.moments.count.sum()
        moves &= ~self.passive | (gains <= (STILL_PULLS * self.tolerance) ** 2 * abs(local.cost))
        rest = self._within(local, 0 * params, moves, local.matrix.residual)[1]
        corner = factors.scaled_triangle(rest)
        gradient = self._padded(dot(corner[:-1, :-1], corner[-1, :-1])) * local.norms
        return local._replace(gradient=gradient, matrix=local.matrix._replace(corner=corner))

    def _padded(self, shared: Array) -> Array:
        return xp.pad(shared, (0, len(self.passive) - len(shared)))

    def _reduced(self, local: Local) -> Local:
        size, corner = self.pooled.shared, local.matrix.corner
        triangle = Triangle(corner[:-1, :-1], corner[-1, :-1], local.matrix.tolerance)
        return Local(local.cost, local.gradient[:size], local.norms[:size], triangle)

    def step(self, local: Local, ridge: Array, free: Array, shift: Array | None) -> Array:
        size, reduced = self.pooled.shared, self._reduced(local)
        ridge = ridge[:size] * lengths(reduced.matrix.columns)
        shift = None if shift is None else shift[:size]
        return self._padded(Orthogonal().step(reduced, ridge, free[:size], shift))

    def image(self, local: Local, step: Array) -> Array:
        return Orthogonal().image(self._reduced(local), step[: self.pooled.shared])

    def covariance(self, local: Local, free: Array) -> Covariance:
        found = super().covariance(local, free)
        if local.curves is None:
            return found
        runs_off = self.passive & free & (local.curves.widths == np.inf)
        return found._replace(undetermined=found.undetermined | runs_off)

    def second_try(self, local: Local, variance: Array) -> tuple[Array, Array]:
        """Each curve from its other starts. Gives the best parameters, and whether any gained.

        While the shared parameters were wrong, a curve may have run into a valley and stayed.
        """
        pooled, here = self.pooled, local.curves
        margin = ANOTHER_MINIMUM * variance * pooled.options.blocks.unit(pooled.settings)

        def from_one(i: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
            found = self._separately(here.params, pooled.restart(i))
            gains = found.cost < best[1] - margin
            own = pooled.is_own & pooled.join(xp.broadcast_to(gains[:, None], pooled.shape), "any")
            return xp.where(own, found.params, best[0]), xp.where(gains, found.cost, best[1])

        count = 0 if pooled.linear[pooled.shared :].all() else len(pooled.restarts)
        params, cost = flow.fori_loop(0, count, from_one, (here.params, here.cost))
        return params, (cost < here.cost).any()
