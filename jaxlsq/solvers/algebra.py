"""Two ways to hold the linearised problem min |r + J s|², behind one interface.

`NormalEquations` is the fastest, but squares the condition number. `Orthogonal` does not, and
decides the rank. A batch tries the first and passes each fit that it cannot serve to the second.
"""

from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular

from jaxlsq.arrays import Array
from jaxlsq.solvers import lanes
from jaxlsq.solvers.lanes import total
from jaxlsq.solvers.objective import Objective

RANK_EPSILONS = 100
"""Unit columns are dependent if they cancel to this many rounding errors."""
TALL, BLOCK, BLOCK_LANES = 2**16, 2**12, 64
"""A curve this long is taken in blocks. Its standard length is a whole number of them."""
IN_NULL_VECTOR = 1e-3
"""A parameter is undetermined if it has this share, in unit columns, of a null vector."""


class Local(NamedTuple):
    """The quadratic model of the cost about one point."""

    cost: Array
    """`(T,)`."""
    gradient: Array
    """`(p, T)`: Jᵀr, half the gradient of the cost."""
    norms: Array
    """`(p, T)`: the length of each column of J."""
    matrix: Any
    """What the algebra needs beside these."""


class Covariance(NamedTuple):
    root: Array | None
    """`(p, p, T)`: `root @ root.T` is a generalised inverse of JᵀJ over the free parameters."""
    undetermined: Array
    """`(p, T)`."""
    rank: Array
    """`(T,)`."""
    errors: Array | None = None
    """`(p, T)`: the lengths of the rows of `root`, where a thorough algebra knows them."""
    null: Array | None = None
    """`(p, p, T)`: for each dependent column, the share of every unit column in it."""


class Algebra(Protocol):
    objective: Any
    thorough: bool
    """False if a thorough algebra will take over the fits that do not end cleanly."""
    exact: bool
    """False if the lengths of the columns are only estimates."""

    def blank(self, params: Array) -> Local:
        """Zeros in the shape of a `Local`."""

    def evaluate(self, params: Array) -> Local: ...

    def step(self, local: Local, ridge: Array, free: Array, shift: Array | None) -> Array:
        """The s, zero where not `free`, that minimises |r + J (shift + s)|² + |ridge * s|²."""

    def image(self, local: Local, step: Array) -> Array:
        """|J step|²."""

    def covariance(self, local: Local, free: Array) -> Covariance: ...


class NormalEquations:
    """Holds JᵀJ."""

    thorough, exact = False, True

    def __init__(self, objective: Objective) -> None:
        self.objective = objective

    def blank(self, params: Array) -> Local:
        zeros = jnp.zeros_like(params)
        return Local(zeros[0], zeros, zeros, zeros * zeros[:, None])

    def evaluate(self, params: Array) -> Local:
        values, columns, _ = self.objective.differentiate(params, repair=False)
        weighted = self.objective.weigh(values)
        gram = lanes.inner_products([*(c * weighted.factor for c in columns), weighted.residual])
        cost = gram[-1, -1] if weighted.terms is None else weighted.cost
        matrix = gram[:-1, :-1]
        return Local(cost, gram[-1, :-1], jnp.sqrt(_diagonal(matrix)), matrix)

    def step(self, local: Local, ridge: Array, free: Array, shift: Array | None) -> Array:
        gradient = local.gradient
        if shift is not None:
            gradient = gradient + total(local.matrix * shift[:, None])
        matrix = local.matrix + _identity(ridge) * ridge**2
        eps = jnp.finfo(ridge.dtype).eps
        floor = jnp.where(free, RANK_EPSILONS * eps * local.norms**2, jnp.inf)
        return lanes.solve_normal(matrix, -gradient[:, None], floor)[:, 0]

    def image(self, local: Local, step: Array) -> Array:
        return total(step * total(local.matrix * step[:, None]))

    def covariance(self, local: Local, free: Array) -> Covariance:
        """Calls undetermined whatever is too collinear for errors good to seven digits."""
        matrix = jnp.where(free & free[:, None], local.matrix, _identity(local.norms))
        root = jnp.where(free[:, None], lanes.inverse_factor(matrix), 0)
        inflation = total((root**2).swapaxes(0, 1)) * local.norms**2
        sound = inflation < float(jnp.finfo(root.dtype).eps) ** -0.55
        return Covariance(root, ~sound, total(free.astype(root.dtype)))


class Triangle(NamedTuple):
    columns: Array
    """`(p, p, T)`: the columns of R, where QR is J with unit columns."""
    residual: Array
    """`(p, T)`: Qᵀr."""
    tolerance: Array
    """`(T,)`: the singular value under which a direction is null."""


class Orthogonal:
    """Holds the triangular factor of J."""

    thorough, exact = True, True

    def __init__(self, objective: Objective) -> None:
        self.objective = objective

    def blank(self, params: Array) -> Local:
        zeros = jnp.zeros_like(params)
        return Local(zeros[0], zeros, zeros, Triangle(zeros * zeros[:, None], zeros, zeros[0]))

    def evaluate(self, params: Array, *, repair: bool = True) -> Local:
        objective, points = self.objective, len(self.objective.y)
        is_tall = params.shape[-1] == 1 and points >= TALL and points % BLOCK == 0
        if is_tall and len(params) < lanes.SMALL and objective.is_divisible:
            return factorize(*_condensed(objective, params, repair))
        return factorize(*_linearized(objective, params, repair))

    def step(self, local: Local, ridge: Array, free: Array, shift: Array | None) -> Array:
        columns, residual, tolerance = local.matrix
        if shift is not None:
            residual = residual + _times(local, shift)
        inverse = safe_inverse(local.norms)
        largest = float(jnp.finfo(ridge.dtype).max) ** 0.25
        ridge = jnp.where(free, jnp.minimum(ridge * inverse, largest), 1)
        large = len(ridge) > lanes.SMALL
        if large:
            ridge = jnp.maximum(ridge, tolerance)
        stacked = jnp.concatenate(
            [jnp.where(free[:, None], columns, 0), _identity(ridge) * ridge], 1
        )
        system = jnp.concatenate([stacked, jnp.concatenate([residual, 0 * residual])[None]])
        if large:
            r = lanes.triangularize(system).T
            return -solve_triangular(r[:, :-1, :-1], r[:, :-1, -1:])[..., 0].T * inverse
        return lanes.orthogonalize(system, tolerance).weights[-1, :-1] * inverse

    def image(self, local: Local, step: Array) -> Array:
        return total(_times(local, step) ** 2)

    def covariance(self, local: Local, free: Array) -> Covariance:
        columns, _, tolerance = local.matrix
        basis = lanes.orthogonalize(jnp.where(free[:, None], columns, 0), tolerance)
        root = basis.weights * lanes.inverse_root(basis.squares, basis.kept)[:, None]
        shares = abs(basis.weights) / jnp.max(abs(basis.weights), axis=1, keepdims=True)
        null = jnp.where(~basis.kept[:, None] & (shares > 100 * tolerance) & free, shares, 0)
        undetermined = (null > IN_NULL_VECTOR).any(axis=0)
        root = root.swapaxes(0, 1) * safe_inverse(local.norms)[:, None]
        rank = total(basis.kept.astype(root.dtype))
        return Covariance(root, undetermined, rank, lanes.column_norms(root), null)


def _linearized(objective: Objective, params: Array, repair: bool) -> tuple[Array, ...]:
    values, columns, error = objective.differentiate(params, repair=repair)
    weighted = objective.weigh(values)
    return lanes.stack(columns) * weighted.factor, weighted.residual, weighted.cost, error


def _condensed(objective: Objective, params: Array, repair: bool) -> tuple[Array, ...]:
    """A few rows with the same inner products as all those of one long curve.

    Each block of points is dealt out over the vector lanes, and folded into their triangles while
    it is in cache. The whole Jacobian is never held.
    """
    count = len(params) + 1

    def fold(triangles: Array, first: Array) -> tuple[Array, tuple[Array, Array]]:
        block = objective.part(
            BLOCK, lambda a, axis: lax.dynamic_slice_in_dim(a, first, BLOCK, axis)
        )
        columns, residual, cost, error = _linearized(block, params, repair)
        rows = jnp.concatenate([columns, residual[None]]).reshape(count, -1, BLOCK_LANES)
        return lanes.triangularize(jnp.concatenate([triangles, rows], axis=1)), (cost, error)

    empty = jnp.zeros((count, count, BLOCK_LANES), params.dtype)
    triangles, (costs, errors) = lax.scan(fold, empty, jnp.arange(0, len(objective.y), BLOCK))
    rows = triangles.reshape(count, -1, 1)
    return rows[:-1], rows[-1], costs.sum(axis=0), errors.max(axis=0)


def factorize(columns: Array, residual: Array, cost: Array, error: Array) -> Local:
    """The `Orthogonal` model of `(p, n, T)` columns that have the relative `error`."""
    norms = lanes.column_norms(columns)
    unit = columns * safe_inverse(norms)[:, None]
    r = lanes.triangularize(jnp.concatenate([unit, residual[None]]))[:, :-1]
    gradient = jnp.sum(r[:-1] * r[-1], axis=1) * norms
    return Local(cost, gradient, norms, Triangle(r[:-1], r[-1], rank_tolerance(error)))


def rank_tolerance(error: Array) -> Array:
    """The singular value under which unit columns with this relative error may be dependent."""
    rounding = RANK_EPSILONS * jnp.finfo(error.dtype).eps
    return jnp.maximum(jnp.minimum(30 * error, 1e-6), rounding)


def safe_inverse(norms: Array) -> Array:
    return jnp.where(norms > 0, 1 / jnp.where(norms > 0, norms, 1), 0)


def _times(local: Local, step: Array) -> Array:
    return jnp.sum(local.matrix.columns * (step * local.norms)[:, None], axis=0)


def _identity(like: Array) -> Array:
    return jnp.eye(len(like), dtype=like.dtype)[..., None]


def _diagonal(matrix: Array) -> Array:
    size = len(matrix)
    return matrix.reshape(size * size, -1)[:: size + 1]
