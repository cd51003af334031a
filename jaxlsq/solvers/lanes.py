"""Small linear algebra for T fits at once.

Every array in the solvers has the fits on its *last* axis, so that vector instructions run across
fits; one fit is T = 1. Library routines want that axis first and handle one small matrix at a
time, which is ten times slower. So the factorisations are written out as array operations.
"""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array
from jaxlsq.platforms import matrix_by_matrix, platform, stored

UNROLLED = 12
"""Up to this many terms are written out, so that the compiler fuses them with their neighbours."""
FEW = 9
"""On the CPU, the inner products of up to so many columns are fastest one by one."""
CPU_RUN, ACCELERATOR_RUN = 32, 31
"""Inner products are summed in runs of at most so many points, which XLA leaves to one lane.

It runs a longer sum without vectors on the CPU. On a GPU it spreads one over a block of threads,
and fails to compile if that lacks the shared memory for all the results.
"""
SMALL = 32
"""Beyond this many columns the blocked library routines win."""


def _fold(operation: Callable, reduction: Callable) -> Callable[[Array], Array]:
    def fold(array: Array) -> Array:
        short = 0 < len(array) <= UNROLLED and array.shape[-1] > 1
        return reduce(operation, list(array)) if short else reduction(array, axis=0)

    return fold


total = _fold(operator.add, jnp.sum)
some = _fold(operator.or_, jnp.any)
every = _fold(operator.and_, jnp.all)


def select(condition: Array, yes: Any, no: Any) -> Any:
    """Choose between two pytrees, lane by lane."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), yes, no)


def store(tree: Any) -> Any:
    """`stored`, unless there is one lane, which gains nothing from it."""
    return tree if jax.tree.leaves(tree)[0].shape[-1] == 1 else stored(tree)


def stack(columns: Any) -> Array:
    """`(k, n, T)` from a list of columns, or as it is.

    A stack that is fused with its columns holds a copy of the whole model for each of them, and for
    a large model takes minutes to compile.
    """
    return jnp.stack(stored(columns)) if isinstance(columns, list) else columns


def units(like: Array) -> Array:
    """`(k, k, T)`: the identity in each lane, for `like` `(k, T)`."""
    eye = jnp.eye(len(like), dtype=like.dtype)
    return jnp.broadcast_to(eye[..., None], (len(like), *like.shape))


def inverse_root(squares: Array, keep: Array) -> Array:
    """1/sqrt where `keep`, else zero, with a finite derivative in both cases."""
    return jnp.where(keep, lax.rsqrt(jnp.where(keep, squares, 1)), 0)


def column_norms(columns: Array) -> Array:
    """`(k, T)` from `(k, n, T)`, scaled so that the squares neither overflow nor vanish."""
    largest = lax.stop_gradient(jnp.max(abs(columns), axis=1))
    squares = jnp.sum((columns / jnp.where(largest > 0, largest, 1)[:, None]) ** 2, axis=1)
    return largest * squares * inverse_root(squares, squares != 0)


def triangularize(columns: Array) -> Array:
    """The columns `(k, k, T)` of R in the QR factorisation of `(k, n, T)`.

    Modified Gram-Schmidt gives an R as accurate as Householder's (Björck and Paige, 1992).
    """
    count = len(columns)
    if count > SMALL:
        r = matrix_by_matrix(partial(jnp.linalg.qr, mode="r"), columns.T).T
        return jnp.pad(r, ((0, 0), (0, count - r.shape[1]), (0, 0)))
    order = jnp.arange(count)[:, None]

    def project_out(columns: Array, j: Array) -> tuple[Array, Array]:
        dots = jnp.sum(columns * columns[j], axis=1)
        inverse = inverse_root(dots[j], dots[j] != 0)
        row = jnp.where(order >= j, dots * inverse, 0)
        return columns - (row * inverse)[:, None] * columns[j], row

    return lax.scan(project_out, columns, jnp.arange(count))[1].swapaxes(0, 1)


class Basis(NamedTuple):
    """Combinations of k columns A that are orthogonal, each the column less those before it."""

    weights: Array
    """`(k, k, T)`: `A @ weights[j]` is what is left of column j."""
    squares: Array
    """`(k, T)`: the squared length of what is left."""
    kept: Array
    """`(k, T)`: false where nothing is left, so that `weights[j]` is a null vector of A."""
    columns: Array
    """`(k, n, T)`: what is left of each column."""


def orthogonalize(columns: Array, tolerance: Array, first: int | None = None) -> Basis:
    """The `Basis` of `(k, n, T)`, projecting out all the columns, or only the `first` so many.

    A column is dropped if |A w| <= tolerance |w| for its weights w.
    """
    count, rows, _ = columns.shape
    order = jnp.arange(count)[:, None]

    def project_out(work: Array, j: Array) -> tuple[Array, tuple[Array, Array]]:
        pivot = work[j]
        dots = jnp.sum(work[:, :rows] * pivot[:rows], axis=1)
        keep = dots[j] > tolerance**2 * jnp.sum(pivot[rows:] ** 2, axis=0)
        factors = jnp.where(keep & (order > j), dots / jnp.where(keep, dots[j], 1), 0)
        return work - factors[:, None] * pivot, (dots[j], keep)

    work = jnp.concatenate([columns, units(columns[:, 0])], axis=1)
    work, (squares, kept) = lax.scan(project_out, work, jnp.arange(count)[:first])
    return Basis(work[:, rows:], squares, kept, work[:, :rows])


def solve_normal(matrix: Array, rhs: Array, floor: Array) -> Array:
    """Solve `(p, p, T)` positive definite systems for `(p, k, T)` by Gauss-Jordan elimination.

    An unknown whose pivot is not above its `floor` `(p, T)` is left at zero.
    """
    work, floor = store((jnp.concatenate([matrix, rhs], axis=1), floor))
    order = np.arange(len(matrix))[:, None, None]
    for j in range(len(matrix)):
        pivot = work[j, 0]
        row = work[j, 1:] * jnp.where(pivot > floor[j], 1 / pivot, 0)
        work = store(jnp.where(order == j, row, work[:, 1:] - work[:, :1] * row))
    return work


def inverse_factor(matrix: Array) -> Array:
    """F `(p, p, T)` with `F @ F.T` the inverse of a positive definite matrix; else NaN."""
    size = len(matrix)
    work, columns = store(jnp.concatenate([matrix, units(matrix[0])], axis=1)), []
    for _ in range(size):
        inverse = lax.rsqrt(work[0, 0])
        row = work[0, 1:] * inverse
        columns.append(row[-size:])
        work = store(work[1:, 1:] - (work[1:, :1] * inverse) * row)
    return store(jnp.stack(columns, axis=1))


def inner_products(columns: list[Array]) -> Array:
    """The Gram matrix `(k, k, T)` of k columns `(n, T)`."""
    count = len(columns)
    if count > UNROLLED + 1:
        stacked = jnp.stack([column.T for column in columns], axis=1)
        return jnp.einsum("tin,tjn->ijt", stacked, stacked)
    pairs = [(i, j) for i in range(count) for j in range(i + 1)]
    if count <= FEW and platform() == "cpu":
        runs = store(_in_runs(columns, CPU_RUN))
        found = _join_runs(store([jnp.sum(runs[i] * runs[j], axis=1) for i, j in pairs]))
    else:
        columns = store(columns)
        found = sums([columns[i] * columns[j] for i, j in pairs])
    entry = dict(zip(pairs, found, strict=True))
    flat = [entry[max(i, j), min(i, j)] for i in range(count) for j in range(count)]
    return jnp.stack(flat).reshape(count, count, -1)


def sums(terms: list[Array]) -> list[Array]:
    """The sum `(T,)` of each `(n, T)`, in one reduction that reads what they share only once."""
    runs = _in_runs(terms, len(terms[0]) if platform() == "cpu" else ACCELERATOR_RUN)
    zeros = [jnp.zeros((), terms[0].dtype)] * len(terms)
    return _join_runs(lax.reduce(runs, zeros, lambda a, b: list(map(operator.add, a, b)), (1,)))


def _in_runs(columns: list[Array], longest: int) -> list[Array]:
    """Each `(n, T)` as `(runs, length, T)`, filled up with zeros."""
    points, width = columns[0].shape
    runs = -(-points // longest)
    return [jnp.pad(c, ((0, -points % runs), (0, 0))).reshape(runs, -1, width) for c in columns]


def _join_runs(each: list[Array]) -> list[Array]:
    return [runs[0] for runs in each] if len(each[0]) == 1 else store(list(map(total, each)))
