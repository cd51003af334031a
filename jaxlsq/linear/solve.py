"""The closed-form solve behind every regression, for NumPy or JAX arrays with batch axes.

1. A column far from zero, such as a timestamp, is measured from one of its own values.
2. Blocked QR reduces the rows to a small triangle R.
3. `jnp.linalg.lstsq` inverts R with its columns scaled, so units play no part in the rank.
4. The answer is corrected by `pinv(A) @ (y - A @ b)`, with residuals and gradient in
   extended precision. This removes the error in cond² that any factorisation leaves.

Eager calls reduce the rows through LAPACK, so only step 3 is compiled, once for each width.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array, namespace, precision
from jaxlsq.devices import by_shards, matrix_by_matrix, mesh_of
from jaxlsq.inference.covariance import rank_cut
from jaxlsq.inference.wald import column_norms, row_norms
from jaxlsq.results.regression.data import Rows, times

BLOCK = 2048
"""Rows reduced at a time: a block of a few dozen columns stays in the processor's cache."""
PANEL = 8
"""Columns that LAPACK reflects at a time; measured best from 30 columns up."""
ROUNDING = 2
"""Data carry this many eps of rounding, so variation under that is not information."""
CHEAP = 100_000
"""Designs of up to this many entries are always corrected."""
ACCURATE = 1e-11
"""Larger ones are corrected when their error may exceed this share of the coefficients."""
CORRECTIONS = 2
"""Each multiplies the error by about eps·cond, which the rank rule keeps under 1e-3."""


class LinearSolution(NamedTuple):
    """Least squares with the predictors measured from `origin`; fields gain the batch axes."""

    coef: Array
    """`(p,)`: with an intercept, the first is the fitted value at `origin`."""
    origin: Array
    """`(q,)`."""
    cov_root: Array
    """`(p, k)`: `cov_root @ cov_root.T` is a generalised inverse of `A.T @ A`."""
    null: Array
    """`(p, k)`: spans the changes of `coef` that the data cannot see; exact zeros elsewhere."""
    rank: Array
    sse: Array
    sst: Array
    centred: Array
    """Whether the model holds a constant, so that `sst` is taken about the mean."""
    n_obs: Array


def frozen(tree: Any) -> Any:
    """`tree` without derivatives; NumPy arrays stay NumPy's."""
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if isinstance(x, jax.Array) else x, tree)


def with_derivative(value: Array, of: Array) -> Array:
    """`value`, differentiated as `of`, which is the same quantity computed less accurately."""
    return frozen(value) + (of - frozen(of))


def solve(rows: Rows) -> LinearSolution:
    """Weighted least squares. Where rank is lacking, the shortest solution in scaled columns."""
    if namespace(rows.X, rows.y, rows.root_weight) is not np:
        return _solve_compiled(rows.replace(schema=rows.schema.bare, groups=None))
    with np.errstate(all="ignore"):  # A fit with non-finite data ends as NaN, and gets its status.
        return _solve(rows)


def _solve(rows: Rows) -> LinearSolution:
    xp, still = namespace(rows.X, rows.y, rows.root_weight), frozen(rows)
    intercept, p = rows.schema.intercept, len(rows.schema.names)
    origin = exact_origin(still.X, still.root_weight) * intercept
    level = exact_origin(still.y[..., None], still.root_weight)[..., 0] * intercept
    still = still.replace(y=still.y - level[..., None])
    # A design common to many responses is reduced once, and `vmap` does the same.
    apart = xp is not np or max(rows.X.ndim - 1, rows.root_weight.ndim) < rows.y.ndim
    reduced = _triangle(still, origin, with_y=not apart)
    triangle = reduced[..., :p, :p]
    sizes = column_norms(triangle)
    cov_root, null, rank = _invert(triangle, sizes, origin, intercept)

    if apart:
        design, y = still.design(origin), still.weigh(still.y)
        coef = times(cov_root, times(cov_root.mT, times(design.mT, y)))
        sse = ((y - times(design, coef)) ** 2).sum(-1)
    else:
        coef = times(cov_root, reduced[..., :p, p])
        sse = ((reduced[..., p] - times(reduced[..., :p], coef)) ** 2).sum(-1)
    if xp is not np or rows.y.size * p <= CHEAP or _in_doubt(coef, cov_root, sizes, sse, apart):
        coef, sse = _corrected(still, origin, coef, cov_root, sizes, CORRECTIONS + apart)
    if xp is not np:
        live = rows.replace(y=rows.y - level[..., None])
        coef, cov_root, sse = _differentiable(
            live.design(origin), live.weigh(live.y), coef, cov_root, sse
        )

    centred = (
        xp.asarray(True) if intercept else _spans_constant(still, origin, frozen(cov_root), sizes)
    )
    sst = total_squares(rows, centred)
    coef = coef + level[..., None] * (np.arange(p) == 0)
    n_obs = xp.count_nonzero(rows.root_weight, axis=-1)
    sse = xp.where(sst == 0, 0 * sse, sse)
    return LinearSolution(coef, origin, cov_root, null, rank, sse, sst, centred, n_obs)


_solve_compiled = jax.jit(_solve)


def total_squares(rows: Rows, centred: Array) -> Array:
    """The weighted squares of y, about its mean if `centred`; zero if only rounding varies."""
    xp = namespace(rows.y, rows.root_weight)
    y = rows.y - exact_origin(frozen(rows.y)[..., None], frozen(rows.root_weight))
    whole = (rows.weigh(rows.y) ** 2).sum(-1)
    about_mean = (rows.weigh(y - rows.mean(y)[..., None]) ** 2).sum(-1)
    flat = about_mean <= np.finfo(y.dtype).eps ** 2 * whole
    return xp.where(centred, xp.where(flat, 0.0, about_mean), whole)


def exact_origin(X: Array, root_weight: Array) -> Array:
    """`(*batch, q)`: a value of each column that stays within a factor of 2, else zero.

    Subtracting it is exact (Sterbenz's lemma), which subtracting the mean is not.
    """
    xp, used = namespace(X, root_weight), root_weight != 0
    if xp is np and X.ndim == 2 and root_weight.ndim == 1 and len(X) > BLOCK:
        sample = np.flatnonzero(used)
        sample = sample[:: len(sample) // BLOCK + 1]
        X, used = X[sample], used[sample]
    every = xp is np and used.all()
    low = (X if every else xp.where(used[..., None], X, np.inf)).min(axis=-2, initial=np.inf)
    high = (X if every else xp.where(used[..., None], X, -np.inf)).max(axis=-2, initial=-np.inf)
    return xp.where(xp.isfinite(low) & (high - low <= xp.minimum(abs(low), abs(high))), low, 0.0)


def _blocks(rows: Rows, origin: Array) -> Iterator[tuple[Array, Array]]:
    """The weighted design and response; one long eager fit comes a block at a time."""
    n = rows.y.shape[-1]
    step = BLOCK if namespace(rows.X, rows.y, rows.root_weight) is np and rows.y.ndim == 1 else n
    for first in range(0, n, step):
        block = rows.take(slice(first, first + step))
        yield block.design(origin), block.weigh(block.y)


def _triangle(rows: Rows, origin: Array, *, with_y: bool) -> Array:
    """R of the QR factorisation of the weighted design, with y as a last column if asked."""
    xp, n, width = (
        namespace(rows.X, rows.y, rows.root_weight),
        rows.y.shape[-1],
        len(rows.schema.names),
    )
    if xp is np and rows.y.ndim == 1 and n > max(BLOCK, width):
        from scipy.linalg.lapack import dtpqrt

        triangle = np.zeros((width + 1, width + 1), order="F")
        first, moved, weighted = (
            int(rows.schema.intercept),
            origin.any(),
            (rows.root_weight != 1).any(),
        )
        for start in range(0, n, BLOCK):
            # `rows.design`, in place and in LAPACK's order, which halves the time of a long fit.
            span = slice(start, start + BLOCK)
            block = np.empty((len(rows.y[span]), width + 1), order="F")
            block[:, :first], block[:, first:-1], block[:, -1] = 1, rows.X[span], rows.y[span]
            if moved:
                block[:, first:-1] -= origin
            if weighted:
                block *= rows.root_weight[span, None]
                block[rows.root_weight[span] == 0] = 0
            triangle = dtpqrt(0, min(PANEL, width), triangle, block, True, True)[0]
        return triangle
    matrix = rows.design(origin)
    if with_y:
        matrix = xp.broadcast_to(matrix, (*rows.y.shape, width))
        matrix = xp.concatenate([matrix, rows.weigh(rows.y)[..., None]], axis=-1)
    return tall_triangle(matrix)


def tall_triangle(matrix: Array) -> Array:
    """R of `(*batch, n, width)`: shards and blocks become triangles, until one is left."""
    if matrix.ndim == 2 and mesh_of(matrix):
        matrix = by_shards(tall_triangle, matrix, [0]).reshape(-1, matrix.shape[-1])
    xp, (*batch, n, width) = namespace(matrix), matrix.shape
    triangle = partial(xp.linalg.qr, mode="r")
    triangle = triangle if xp is np else partial(matrix_by_matrix, triangle)
    while n > BLOCK > 4 * width:
        matrix = xp.pad(matrix, [(0, 0)] * len(batch) + [(0, -n % BLOCK), (0, 0)])
        matrix = triangle(matrix.reshape(*batch, -1, BLOCK, width))
        matrix = matrix.reshape(*batch, -1, width)
        n = matrix.shape[-2]
    return triangle(matrix)


@jax.jit
@jax.vmap
def _pseudo_inverse(scaled: Array) -> tuple[Array, Array, Array]:
    """The inverse, the projector on the null space, and the rank, of each scaled triangle."""
    (m, p), cut = scaled.shape, rank_cut(scaled.dtype)
    # `lstsq` cuts at a share of the greatest singular value, and the rule is for unit columns.
    greatest, identity = jnp.maximum(jnp.linalg.norm(scaled, 2), 1), jnp.eye(m, dtype=scaled.dtype)
    share: Any = cut / greatest
    inverse, _, rank, singular = jnp.linalg.lstsq(scaled, identity, rcond=share)
    if m < p:  # Too few points: the fit has failed, and a p×p projector may not fit in memory.
        return inverse, jnp.zeros_like(inverse), rank
    null = jnp.eye(p, dtype=scaled.dtype) - inverse @ scaled
    noise = jnp.minimum(cut * singular[0] / singular[rank - 1], 0.5 / p)
    return inverse, jnp.where((abs(null) <= noise) | (rank == p), 0.0, null), rank


def _invert(triangle: Array, sizes: Array, origin: Array, intercept: bool) -> tuple[Array, ...]:
    """`cov_root`, `null` and `rank` from R `(*batch, m, p)`, whose columns' norms are `sizes`."""
    xp, dtype = namespace(triangle), triangle.dtype
    if intercept:
        # Moving a column's origin does not remove its rounding; scale that to under the cut.
        rounding = abs(origin) * sizes[..., :1] * (ROUNDING * np.finfo(dtype).eps)
        floor = xp.concatenate([sizes[..., :1], rounding / rank_cut(dtype)], axis=-1)
        sizes = xp.maximum(sizes, floor)
    sizes = xp.where(sizes > 0, sizes, 1.0)
    scaled = (triangle / sizes[..., None, :]).reshape(-1, *triangle.shape[-2:])
    scaled, count = xp.where(xp.isfinite(scaled), scaled, 0.0), len(scaled)
    if xp is np:
        spare = 4 ** int(np.ceil(np.log2(count) / 2)) - count  # Few batch sizes to compile for.
        with precision():
            padded = np.concatenate([scaled, np.zeros((spare, *scaled.shape[1:]))])
            parts = [np.array(part)[:count] for part in _pseudo_inverse(padded)]
    else:
        parts = _pseudo_inverse(scaled)
    inverse, null, rank = (part.reshape(triangle.shape[:-2] + part.shape[1:]) for part in parts)
    return inverse / sizes[..., None], null / sizes[..., None], rank.astype(int)


def _in_doubt(coef: Array, cov_root: Array, sizes: Array, sse: Array, apart: bool) -> bool:
    """Whether the bound eps·cond·(1 + cond·|r|/|b|) (Wedin, 1973) is too high for any fit.

    If y was kept `apart` from the QR, the term in cond² is there even with no residual.
    """
    cond = abs(cov_root * sizes[..., None]).sum(-1).max(-1)
    slack = np.sqrt(sse / ((coef * sizes) ** 2).sum(-1))
    return bool((np.finfo(float).eps * cond * (1 + cond * (slack + apart)) > ACCURATE).any())


def _leading_bits(values: Array, size: Array) -> Array:
    """`values` rounded to a grid of about sqrt(eps)·size, on which dot products are exact."""
    xp, info = namespace(values), np.finfo(values.dtype)
    exponent = xp.maximum(xp.frexp(size)[1] - (info.nmant // 2 - 1), info.minexp)
    grid = xp.ldexp(xp.ones_like(size), exponent)
    return xp.round(values / grid) * grid


def _corrected(
    rows: Rows, origin: Array, coef: Array, cov_root: Array, sizes: Array, steps: int
) -> tuple[Array, Array]:
    """`coef` and sse after iterative refinement.

    Each product is split into a part on a coarse grid, which is exact, and a small rest (Ozaki
    et al., 2012). That gives half as many digits again at the price of ordinary matrix products.
    """
    xp = namespace(coef)
    unit = xp.ldexp(xp.ones_like(sizes), xp.frexp(sizes)[1])
    y_size = column_norms(rows.weigh(rows.y)[..., None])
    for _ in range(steps):
        size = abs(coef * unit).sum(-1, keepdims=True) + y_size
        coef_high = _leading_bits(coef * unit, size) / unit
        exact, rest, sse = 0.0, 0.0, 0.0
        for design, y in _blocks(rows, origin):
            high = _leading_bits(design, sizes[..., None, :])
            low, y_high = design - high, _leading_bits(y, size)
            main = y_high - times(high, coef_high)
            small = (y - y_high) - times(low, coef) - times(high, coef - coef_high)
            residuals = main + small
            r_high = _leading_bits(residuals, y_size)
            exact += times(high.mT, r_high)
            rest += times(low.mT, residuals) + times(high.mT, (main - r_high) + small)
            sse += (residuals**2).sum(-1)
        step = times(cov_root.mT, exact + rest)
        coef, sse = coef + times(cov_root, step), xp.maximum(sse - (step**2).sum(-1), 0)
    return coef, sse


def _differentiable(design: Array, y: Array, coef: Array, cov_root: Array, sse: Array) -> tuple:
    """The same `coef`, `cov_root` and `sse`, with exact derivatives of every order.

    JAX's own derivatives of QR and SVD are NaN for a perfect fit, aliased columns or repeated
    singular values. In the basis `design @ cov_root` the Gram matrix is the identity, so solving
    once more there changes no value and is as smooth as the answer itself.
    """
    basis = design @ cov_root
    identity = jnp.eye(cov_root.shape[-1], dtype=cov_root.dtype)
    factor = jnp.linalg.cholesky(with_derivative(identity, basis.mT @ basis))
    inverse = jnp.linalg.inv(factor)
    step = times(inverse, times(basis.mT, y - times(design, coef)))
    cov_root = cov_root @ inverse.mT
    coef = with_derivative(coef, times(cov_root, step))
    return coef, cov_root, with_derivative(sse, ((y - times(design, coef)) ** 2).sum(-1))


def _spans_constant(rows: Rows, origin: Array, cov_root: Array, sizes: Array) -> Array:
    """Whether columns such as a full set of dummies hold an intercept without naming one."""
    design, left = rows.design(origin), rows.root_weight
    for _ in range(CORRECTIONS):
        left = left - times(design, times(cov_root, times(cov_root.mT, times(design.mT, left))))
    mix = times(cov_root, times(cov_root.mT, times(design.mT, rows.root_weight)))
    return row_norms(left) <= rank_cut(design.dtype) * abs(mix * sizes).sum(-1)
