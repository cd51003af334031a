"""Covariances that hold when the noise is uneven, serially correlated or clustered.

With `F @ F.T = inv(J.T @ J)` and scores `S = diag(r) @ J @ F`, every estimator here is
`F @ S.T @ K @ S @ F.T` for a kernel K that has a simple square root. The result is returned
as a factor, so it is positive semidefinite by construction and no n×n matrix is formed.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array, namespace
from jaxlsq.devices import by_shards, matrix_by_matrix, mesh_of
from jaxlsq.inference.wald import ratio

HC = ("HC0", "HC1", "HC2", "HC3")
KINDS = (*HC, "HAC", "cluster")


def sandwich_root(
    jacobian: Array,
    residuals: Array,
    cov_root: Array,
    kind: str,
    *,
    n_obs: Array,
    dof: Array,
    observed: Array | None = None,
    lags: Any = None,
    groups: Array | None = None,
) -> Array:
    """A factor F `(*batch, p, k)` of the covariance `F @ F.T`; NaN with no degrees of freedom.

    Args:
        jacobian: `(*batch, n, p)`, weighted; zero in the rows that are no observations.
        residuals: `(*batch, n)`, weighted likewise.
        root: `(*batch, p, k)`, the classical factor *before* it is scaled by sqrt(sse/dof).
        kind: one of `KINDS`.
        observed: `(*batch, n)`, which rows count; `"HAC"` closes the gaps between them.
        lags: how far the Bartlett window of `"HAC"` (Newey-West) reaches; see `default_lags`.
        groups: `(n,)` integer codes below n, for `"cluster"`.
    """
    xp = namespace(jacobian, residuals, cov_root)
    basis = jacobian @ cov_root
    n_obs, dof = xp.asarray(n_obs, basis.dtype), xp.asarray(dof, basis.dtype)
    observed = xp.broadcast_to(True if observed is None else observed, residuals.shape)
    inflation = xp.where(dof > 0, 1.0, np.nan)
    if kind in ("HC2", "HC3"):
        variance = (residuals**2).sum(-1) / xp.where(dof > 0, dof, 1)
        residuals = adjusted_for_leverage(residuals, basis, kind, variance[..., None])
    scores = basis * residuals[..., None]
    if kind == "HC1":
        inflation = ratio(n_obs, dof)
    elif kind == "HAC":
        scores = _window_sums(scores, observed, default_lags(n_obs) if lags is None else lags)
    elif kind == "cluster":
        scores, count = _group_sums(scores, groups), count_groups(groups, observed)
        inflation = ratio(count * (n_obs - 1), (count - 1) * dof)
    return cov_root @ gram_root(scores) * xp.sqrt(inflation)[..., None, None]


def adjusted_for_leverage(residuals: Array, basis: Array, kind: str, variance: Array) -> Array:
    """The residuals `(*batch, n)` as HC2 or HC3 inflates them. `basis` is J times `cov_root`.

    The `variance` of the residuals has an axis over them too.
    """
    if kind not in ("HC2", "HC3"):
        return residuals
    xp = namespace(residuals, basis)
    free = 1 - xp.einsum("...k,...k->...", basis, basis)
    # A row of leverage 1 is fitted exactly and says nothing of its own noise: lend it the pooled
    # `variance`, where the textbook formula divides rounding error by rounding error.
    exact = free < np.sqrt(np.finfo(basis.dtype).eps)
    free = xp.where(exact, 1.0, free)
    adjusted = residuals / (xp.sqrt(free) if kind == "HC2" else free)
    return xp.where(exact, xp.sqrt(xp.where(exact, variance, 1.0)), adjusted)


def default_lags(n_obs: Array) -> Array:
    """Newey and West's (1994) rule, floor(4 (n/100)^(2/9))."""
    return namespace(n_obs).floor(4 * (n_obs / 100) ** (2 / 9)).astype(int)


def count_groups(groups: Array, observed: Array) -> Array:
    """`(*batch,)`: how many groups have an observation."""
    return (_group_sums(observed[..., None] * 1.0, groups) > 0).sum(axis=(-2, -1))


def gram_root(rows: Array) -> Array:
    """F `(*batch, k, k)` with `F @ F.T = rows.T @ rows`, for `rows` `(*batch, n, k)`."""
    if rows.ndim == 2 and mesh_of(rows):
        rows = by_shards(gram_root, rows, [0]).mT.reshape(-1, rows.shape[-1])
    xp = namespace(rows)
    if (short := rows.shape[-1] - rows.shape[-2]) >= 0:
        return xp.pad(rows.mT, [(0, 0)] * (rows.ndim - 1) + [(0, short)])
    if xp is np:
        return np.asarray(np.linalg.qr(rows, mode="r")).mT
    return rows.mT @ _orthonormal(rows)


@jax.custom_jvp
def _orthonormal(rows: Array) -> Array:
    """Q of their QR. Only its span is differentiated, which stays finite when rank is lacking."""
    return matrix_by_matrix(lambda a: jnp.linalg.qr(a)[0], rows)


@_orthonormal.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (rows,), (change,) = primals, tangents
    basis, cut = _orthonormal(rows), float(np.finfo(rows.dtype).eps) ** 0.5
    inverse = matrix_by_matrix(lambda a: jnp.linalg.pinv(a, rtol=cut), basis.mT @ rows)
    return basis, (change - basis @ (basis.mT @ change)) @ inverse


def _window_sums(scores: Array, observed: Array, lags: Any) -> Array:
    """Sums over every run of lags + 1 rows: rows j apart share 1 - j/(lags + 1) of their runs."""
    xp, n = namespace(scores, lags), scores.shape[-2]
    order = xp.argsort(~observed, axis=-1, stable=True)
    totals = xp.cumsum(xp.take_along_axis(scores, order[..., None], axis=-2), axis=-2)
    totals = xp.concatenate([xp.zeros_like(totals[..., :1, :]), totals], axis=-2)
    ends = np.arange(1, n + 1 + (lags if isinstance(lags, int) else int(default_lags(np.array(n)))))
    width = xp.broadcast_to(lags, scores.shape[:-2])[..., None] + 1
    before = xp.take_along_axis(totals, xp.clip(ends - width, 0, n)[..., None], axis=-2)
    return (totals[..., np.minimum(ends, n), :] - before) / xp.sqrt(width)[..., None]


def _group_sums(rows: Array, groups: Array) -> Array:
    """`(*batch, groups, k)` from `(*batch, n, k)`."""
    xp = namespace(rows, groups)
    count = groups.max() + 1 if isinstance(groups, np.ndarray) else rows.shape[-2]
    if xp is not np:
        sums = xp.zeros((*rows.shape[:-2], count, rows.shape[-1]), rows.dtype)
        return sums.at[..., groups, :].add(rows)
    order = np.argsort(groups, kind="stable")
    starts = np.flatnonzero(np.diff(groups[order], prepend=-1))
    return np.add.reduceat(rows[..., order, :], starts, axis=-2)
