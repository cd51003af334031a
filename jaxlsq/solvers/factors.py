"""Factorisations of small matrices, as array operations that every back end can take.

A matrix is held by its columns: `columns[j]` is column j. So an upper triangle R is a lower
triangle as an array.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxlsq.arrays import Array
from jaxlsq.portable import flow, xp

SMALL = 32
"""Beyond this many columns LAPACK's blocked routines win."""
UNROLLED = 8
"""Up to this many columns, XLA is asked to write the steps out, and can then fuse them."""


def dot(a: Array, b: Array) -> Array:
    """Along the last axis. XLA fuses this with its neighbours, where `@` is a call for each fit."""
    return (a * b).sum(axis=-1)


def safe_inverse(values: Array) -> Array:
    """1/values where they are positive, else zero, with a finite derivative in both cases."""
    positive = values > 0
    return jnp.where(positive, 1 / jnp.where(positive, values, 1), 0)


def inverse_sqrt(squares: Array, keep: Array) -> Array:
    """1/sqrt where `keep`, else zero, with a finite derivative in both cases."""
    return jnp.where(keep, lax.rsqrt(jnp.where(keep, squares, 1)), 0)


def lengths(vectors: Array) -> Array:
    """`(...)` from `(..., n)`, scaled so that the squares neither overflow nor vanish."""
    largest = lax.stop_gradient(jnp.max(abs(vectors), axis=-1))
    squares = jnp.sum((vectors * safe_inverse(largest)[..., None]) ** 2, axis=-1)
    return largest * squares * inverse_sqrt(squares, squares != 0)


def triangularize(columns: Array) -> Array:
    """The columns `(k, k)` of R in the QR factorisation of `(k, n)`, whose squares can be held.

    Modified Gram-Schmidt gives an R as accurate as Householder's (Björck and Paige, 1992).
    """
    count = len(columns)
    if count > SMALL:
        r = jnp.linalg.qr(columns.T, mode="r").T
        return jnp.pad(r, ((0, 0), (0, count - r.shape[1])))
    _, dots, kept = _gram_schmidt(columns, columns.shape[1], 0, count)
    return jnp.tril(dots.T * inverse_sqrt(_diagonal(dots), kept))


def _gram_schmidt(
    work: Array, rows: int, tolerance: Array, first: int
) -> tuple[Array, Array, Array]:
    """Project each of the `first` columns out of those after it, measuring by the first `rows`.

    Further rows are carried along. A column under `tolerance` times their length is dropped.
    Returns what is left `(k, ...)`, each pivot's products `(first, k)`, and which were kept.
    """
    order = jnp.arange(len(work))

    def project_out(work: Array, j: Array) -> tuple[Array, tuple[Array, Array]]:
        pivot = work[j]
        dots = dot(work[:, :rows], pivot[:rows])
        if rows < len(pivot):
            keep = dots[j] > tolerance**2 * jnp.sum(pivot[rows:] ** 2)
        else:
            keep = dots[j] != 0
        shares = jnp.where(keep & (order > j), dots * (1 / jnp.where(keep, dots[j], 1)), 0)
        return work - shares[:, None] * pivot, (dots, keep)

    work, (dots, kept) = lax.scan(project_out, work, order[:first])
    return work, dots, kept


def _diagonal(matrix: Array) -> Array:
    return jnp.sum(jnp.where(jnp.eye(len(matrix), matrix.shape[1], dtype=bool), matrix, 0), axis=1)


def scaled_triangle(columns: Array) -> Array:
    """As `triangularize`, for columns of any size."""
    norms = lax.stop_gradient(lengths(columns))[:, None]
    return triangularize(columns * safe_inverse(norms)) * norms


class Basis(NamedTuple):
    """Combinations of k columns A that are orthogonal, each the column less those before it."""

    weights: Array
    """`(k, k)`: `A @ weights[j]` is what is left of column j."""
    squares: Array
    """`(k,)`: the squared length of what is left."""
    kept: Array
    """`(k,)`: false where nothing is left, so that `weights[j]` is a null vector of A."""
    columns: Array
    """`(k, n)`: what is left of each column."""


def orthogonalize(columns: Array, tolerance: Array, first: int | None = None) -> Basis:
    """The `Basis` of `(k, n)`, projecting out all the columns, or only the `first` so many.

    A column is dropped if |A w| <= tolerance |w| for its weights w.
    """
    count, rows = columns.shape
    work = jnp.concatenate([columns, jnp.eye(count, dtype=columns.dtype)], axis=1)
    work, dots, kept = _gram_schmidt(work, rows, tolerance, count if first is None else first)
    return Basis(jnp.tril(work[:, rows:]), _diagonal(dots), kept, work[:, :rows])


def _eliminate(matrix: Array, border: Array, floor: Array) -> tuple[Array, Array]:
    """Factorise `matrix` `(p, p)` as L D Lᵀ, from its lower triangle alone.

    Returns the diagonal of D⁻¹, and the columns `(p, p + k)` of L stacked on `border` L⁻ᵀ D⁻¹,
    without L's unit diagonal. A pivot that is not above its `floor` is taken to be infinite.
    """
    size = len(matrix)
    below = xp.arange(size + len(border))

    def step(work: Array, at: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        j, least = at
        column = work[j]
        pivot = column[j]
        inverse = xp.where(pivot > least, 1 / pivot, 0)
        column = xp.where(below > j, column, 0)
        multipliers = column * inverse
        return work - column[:size, None] * multipliers, (inverse, multipliers)

    work = xp.concatenate([matrix, border]).T
    return flow.scan(step, work, (below[:size], floor), unroll=size <= UNROLLED)[1]


def solve_positive(matrix: Array, rhs: Array, floor: Array) -> Array:
    """Solve a positive definite system. An unknown whose pivot is under its `floor` stays zero."""
    size = len(matrix)
    columns = _eliminate(matrix, rhs[None], floor)[1]
    order = xp.arange(size)

    def substitute(found: Array, at: tuple[Array, Array]) -> tuple[Array, None]:
        j, column = at
        return xp.where(order == j, column[size] - dot(column[:size], found), found), None

    return flow.scan(
        substitute, xp.zeros_like(rhs), (order, columns), reverse=True, unroll=size <= UNROLLED
    )[0]


def inverse_factor(matrix: Array) -> Array:
    """F `(p, p)` with `F @ F.T` the inverse of a positive definite matrix; else not finite."""
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    inverses, columns = _eliminate(matrix, identity, jnp.zeros(len(matrix), matrix.dtype))
    return jnp.tril(columns[:, len(matrix) :]).T * lax.rsqrt(inverses)
