"""Two ways to hold the linearised problem min |r + J s|², behind one interface.

`NormalEquations` is the fastest, but squares the condition number. `Orthogonal` does not, and
decides the rank. A batch tries the first and passes each fit that it cannot serve to the second.
"""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from jaxlsq.arrays import Array
from jaxlsq.platforms import matrix_by_matrix
from jaxlsq.solvers import blocks, lanes
from jaxlsq.solvers.lanes import total
from jaxlsq.solvers.objective import Objective

RANK_EPSILONS = 100
"""Unit columns are dependent if they cancel to this many rounding errors."""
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
        tall = blocks.applies(self.objective, params)
        gram, cost = (_tall_gram if tall else _gram)(self.objective, params)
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
        tall = blocks.applies(self.objective, params)
        return factorize(*(_condensed if tall else _linearized)(self.objective, params, repair))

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
            solved = matrix_by_matrix(_back_substitute, lanes.triangularize(system).T)
            return -solved[..., 0].T * inverse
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


def _gram(objective: Objective, params: Array, arrange: Any = lambda a: a) -> tuple[Array, Array]:
    """The inner products of the columns and the residual, and the cost."""
    values, columns, _ = objective.differentiate(params, repair=False)
    weighted = objective.weigh(values)
    columns = [*(column * weighted.factor for column in columns), weighted.residual]
    gram = lanes.inner_products(list(map(arrange, columns)))
    return gram, gram[-1, -1] if weighted.terms is None else arrange(weighted.terms).sum(axis=0)


def _tall_gram(objective: Objective, params: Array) -> tuple[Array, Array]:
    count = len(params) + 1

    def add(sums: Any, block: Objective) -> Any:
        return jax.tree.map(jnp.add, sums, _gram(block, params, blocks.in_lanes))

    def empty(width: int) -> tuple[Array, Array]:
        return jnp.zeros((count, count, width), params.dtype), jnp.zeros(width, params.dtype)

    gram, cost = (a.sum(axis=(0, -1))[..., None] for a in blocks.fold(objective, add, empty))
    return gram, cost


def _linearized(objective: Objective, params: Array, repair: bool) -> tuple[Array, ...]:
    values, columns, error = objective.differentiate(params, repair=repair)
    weighted = objective.weigh(values)
    return lanes.stack(columns) * weighted.factor, weighted.residual, weighted.cost, error


def _condensed(objective: Objective, params: Array, repair: bool) -> tuple[Array, ...]:
    """A few rows with the same inner products as all those of one long curve."""
    count, zero = len(params) + 1, jnp.zeros(1, params.dtype)

    def add(sums: tuple[Array, ...], block: Objective) -> tuple[Array, ...]:
        columns, residual, cost, error = _linearized(block, params, repair)
        rows = blocks.in_lanes(jnp.concatenate([columns, residual[None]]))
        triangles = lanes.triangularize(jnp.concatenate([sums[0], rows], axis=1))
        return triangles, sums[1] + cost, jnp.maximum(sums[2], error)

    triangles, costs, errors = blocks.fold(
        objective, add, lambda width: (jnp.zeros((count, count, width), zero.dtype), zero, zero)
    )
    rows = triangles.swapaxes(0, 1).reshape(count, -1, 1)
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


def _back_substitute(r: Array) -> Array:
    return solve_triangular(r[..., :-1, :-1], r[..., :-1, -1:])


def _times(local: Local, step: Array) -> Array:
    return jnp.sum(local.matrix.columns * (step * local.norms)[:, None], axis=0)


def _identity(like: Array) -> Array:
    return jnp.eye(len(like), dtype=like.dtype)[..., None]


def _diagonal(matrix: Array) -> Array:
    size = len(matrix)
    return matrix.reshape(size * size, -1)[:: size + 1]
