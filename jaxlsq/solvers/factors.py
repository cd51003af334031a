"""Factorisations of small matrices, as array operations that every back end can take.

A matrix is held by its columns: `columns[j]` is column j. So an upper triangle R is a lower
triangle as an array. `orthogonalize` also takes many matrices, along further axes at the end.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg
from jax import lax

from jaxlsq.arrays import Array, is_staging
from jaxlsq.inference.covariance import RANK_EPSILONS
from jaxlsq.portable import eliminate, flow, xp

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
    return xp.where(positive, 1 / xp.where(positive, values, 1), 0)


def inverse_sqrt(squares: Array, keep: Array) -> Array:
    """1/sqrt where `keep`, else zero, with a finite derivative in both cases."""
    return xp.where(keep, flow.rsqrt(xp.where(keep, squares, 1)), 0)


def lengths(vectors: Array) -> Array:
    """`(...)` from `(..., n)`, scaled so that the squares neither overflow nor vanish."""
    largest = flow.stop_gradient(xp.max(abs(vectors), axis=-1))
    squares = xp.sum((vectors * safe_inverse(largest)[..., None]) ** 2, axis=-1)
    return largest * squares * inverse_sqrt(squares, squares != 0)


def triangularize(columns: Array) -> Array:
    """The columns `(k, k)` of R in the QR factorisation of `(k, n)`, whose squares can be held.

    Modified Gram-Schmidt gives an R as accurate as Householder's (Björck and Paige, 1992).
    """
    count = len(columns)
    if count > SMALL:
        r = xp.linalg.qr(columns.T, mode="r").T
        return xp.pad(r, ((0, 0), (0, count - r.shape[1])))
    _, dots, kept = _gram_schmidt(columns, columns.shape[1], 0, count)
    return xp.tril(dots.T * inverse_sqrt(_diagonal(dots), kept))


def _gram_schmidt(
    work: Array, rows: int, tolerance: Array, first: int
) -> tuple[Array, Array, Array]:
    """Project each of the `first` columns out of those after it, measuring by the first `rows`.

    Further rows are carried along. A column under `tolerance` times their length is dropped.
    Returns what is left `(k, ...)`, each pivot's products `(first, k)`, and which were kept.
    """
    order = xp.arange(len(work))

    def project_out(work: Array, at: tuple[Array]) -> tuple[Array, tuple[Array, Array]]:
        pivot = work[j := at[0]]
        dots = (work[:, :rows] * pivot[:rows]).sum(axis=1)
        if rows < len(pivot):
            keep = dots[j] > tolerance**2 * xp.sum(pivot[rows:] ** 2, axis=0)
        else:
            keep = dots[j] != 0
        is_later = _over_matrices(order > j, dots)
        shares = xp.where(keep & is_later, dots * (1 / xp.where(keep, dots[j], 1)), 0)
        return work - shares[:, None] * pivot, (dots, keep)

    if not first:
        return work, work[:0, :1].repeat(len(work), 1), work[:0, 0] > 0
    work, (dots, kept) = eliminate(project_out, work, (order[:first],))
    return work, dots, kept


def _over_matrices(array: Array, like: Array) -> Array:
    return array.reshape(array.shape + (1,) * (like.ndim - array.ndim))


def _diagonal(matrix: Array) -> Array:
    is_diagonal = _over_matrices(xp.eye(*matrix.shape[:2], dtype=bool), matrix)
    return xp.sum(xp.where(is_diagonal, matrix, 0), axis=1)


def scaled_triangle(columns: Array) -> Array:
    """As `triangularize`, for columns of any size."""
    norms = flow.stop_gradient(lengths(columns))[:, None]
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
    count, rows, *many = columns.shape
    identity = _over_matrices(xp.eye(count, dtype=columns.dtype), columns)
    work = xp.concatenate([columns, xp.broadcast_to(identity, (count, count, *many))], axis=1)
    if count > SMALL and first is None and not (many or is_staging()):
        squares, kept = _in_panels(work, rows, tolerance)
    else:
        work, dots, kept = _gram_schmidt(work, rows, tolerance, count if first is None else first)
        squares = _diagonal(dots)
    weights = work[:, rows:] if many else xp.tril(work[:, rows:])
    return Basis(weights, squares, kept, work[:, :rows])


def _in_panels(work: np.ndarray, rows: int, tolerance: Array) -> tuple[Array, Array]:
    """`_gram_schmidt` in place, by matrix products. Gives the pivots' squares, and which were kept.

    The triangular solve takes a panel's pivots out of the later columns one after another, as the
    modified method does (Björck, 1994).
    """
    found = []
    for first in range(0, len(work), SMALL):
        panel, later = work[first : first + SMALL], work[first + SMALL :]
        panel[:], dots, kept = _gram_schmidt(panel, rows, tolerance, len(panel))
        found.append((_diagonal(dots), kept))
        if len(later) and len(pivots := panel[kept]):
            measured = pivots[:, :rows]
            later -= solve_lower(measured @ measured.T, measured @ later[:, :rows].T).T @ pivots
    squares, kept = map(np.concatenate, zip(*found, strict=True))
    return squares, kept


def cholesky(matrix: Array) -> Array:
    """L of a large symmetric matrix, which is used up; NaN unless that is positive definite.

    What lies above the diagonal means nothing.
    """
    if is_staging():
        return lax.linalg.cholesky(matrix, symmetrize_input=False)
    potrf = scipy.linalg.get_lapack_funcs("potrf", (matrix,))
    lower, failed = potrf(matrix.T, lower=True, overwrite_a=True, clean=False)
    return np.full_like(lower, np.nan) if failed else lower


def floored_cholesky(matrix: Array, least: float) -> Array:
    """With no pivot under `least`. It is written out, so that a kernel can take its derivative."""
    columns, order = [], np.arange(len(matrix))
    for j in range(len(matrix)):
        pivot = xp.where(matrix[j, j] < least, least, matrix[j, j])
        column = xp.where(order > j, matrix[j], xp.where(order == j, pivot, 0)) * lax.rsqrt(pivot)
        columns.append(column)
        matrix = matrix - column * column[:, None]
    return xp.stack(columns, axis=1)


def written_inverse(lower: Array) -> Array:
    """Of a lower triangle. It is written out too."""
    rows: list[Array] = []
    for j, unit in enumerate(np.eye(len(lower), dtype=lower.dtype)):
        rows.append((unit - sum(lower[j, i] * row for i, row in enumerate(rows))) / lower[j, j])
    return xp.stack(rows)


def solve_lower(lower: Array, sides: Array, *, transposed: bool = False) -> Array:
    """L⁻¹ or L⁻ᵀ times `(p,)` or `(p, k)`, for the lower triangle of a large matrix."""
    columns = sides.reshape(len(sides), -1)
    if is_staging():
        found = lax.linalg.triangular_solve(
            lower, columns, left_side=True, lower=True, transpose_a=transposed
        )
    else:
        trsm = scipy.linalg.get_blas_funcs("trsm", (lower, columns))
        found = trsm(1, lower, columns, lower=True, trans_a=transposed)
    return found.reshape(sides.shape)


def _ldl(matrix: Array, border: Array, floor: Array) -> tuple[Array, Array]:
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
    return eliminate(step, work, (below[:size], floor), unroll=size <= UNROLLED)[1]


def pivot_floor(squares: Array, free: Array) -> Array:
    """A pivot of JᵀJ under this is the rounding of its column's square, or is not `free`."""
    return xp.where(free, RANK_EPSILONS * float(xp.finfo(squares.dtype).eps) * squares, xp.inf)


def solve_positive(matrix: Array, rhs: Array, floor: Array) -> Array:
    """Solve a positive definite system. An unknown whose pivot is under its `floor` stays zero."""
    size = len(matrix)
    columns = _ldl(matrix, rhs[None], floor)[1]
    order = xp.arange(size)

    def substitute(found: Array, at: tuple[Array, Array]) -> tuple[Array, None]:
        j, column = at
        return xp.where(order == j, column[size] - dot(column[:size], found), found), None

    return flow.scan(
        substitute, xp.zeros_like(rhs), (order, columns), reverse=True, unroll=size <= UNROLLED
    )[0]


def inverse_factor(matrix: Array) -> Array:
    """F `(p, p)` with `F @ F.T` the inverse of a positive definite matrix; else not finite."""
    identity = xp.eye(len(matrix), dtype=matrix.dtype)
    inverses, columns = _ldl(matrix, identity, xp.zeros(len(matrix), matrix.dtype))
    return xp.tril(columns[:, len(matrix) :]).T * flow.rsqrt(inverses)


def semidefinite_root(matrices: Array, first: int | None = None) -> tuple[Array, Array]:
    """Cholesky's L of each of `(..., p, p)`, or its `first` columns; and what those leave.

    A column whose pivot is rounding, or negative, is zero.
    """
    size, columns, rest = matrices.shape[-1], [], matrices
    floors = pivot_floor(xp.diagonal(matrices, axis1=-2, axis2=-1), True)
    for j in range(size):
        if first is not None and j >= first:
            columns.append(xp.zeros_like(floors))
            continue
        pivot = rest[..., j, j : j + 1]
        column = rest[..., j, :] * inverse_sqrt(pivot, ~(pivot <= abs(floors[..., j : j + 1])))
        columns.append(column := xp.where(xp.arange(size) >= j, column, 0))
        rest = rest - column[..., None] * column[..., None, :]
    return xp.stack(columns, axis=-1), rest


def inverse_of_lower(matrices: Array) -> Array:
    """Of each triangle of `(..., p, p)`; not finite if it is singular."""
    identity, rows = xp.eye(matrices.shape[-1], dtype=matrices.dtype), []  # type: ignore[var-annotated]
    for j in range(len(identity)):
        known = sum(matrices[..., j, i : i + 1] * row for i, row in enumerate(rows))
        rows.append((identity[j] - known) / matrices[..., j, j : j + 1])
    return xp.stack(rows, axis=-2)
