"""Remedies for collinear columns: ridge regression and principal-component regression."""

import numbers
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlsq.arrays import Array, is_traced, namespace, precision
from jaxlsq.devices import auto_sharded
from jaxlsq.inference.covariance import rank_cut
from jaxlsq.inference.sandwich import gram_root
from jaxlsq.inference.wald import column_norms, ratio
from jaxlsq.linear import solve as core
from jaxlsq.linear.estimate import Errors, build, deliver, estimates, split_options
from jaxlsq.linear.inputs import prepare
from jaxlsq.results.regression.data import Rows, Schema, times
from jaxlsq.results.regression.remedies import PCRResult, RidgeResult
from jaxlsq.solvers.implicit import implicit_solution

GRID, ZOOMS = 129, 4
"""GCV is searched on a grid in log(alpha), each zoom 64 times finer than the last."""
BEYOND = 12.0
"""The search goes e¹² past the squared singular values, where alpha has no further effect."""


@auto_sharded
def ridge(
    X: Any, y: Any, alpha: Any = 1.0, *, standardize: bool = False, **options: Any
) -> RidgeResult:
    """Minimise `sse + alpha * |slopes|²`; the intercept is not penalised.

    `alpha="gcv"` chooses it by generalised cross-validation. The penalty depends on the units of
    the columns, unless `standardize` applies it to columns of unit standard deviation. Slopes are
    always in the original units. The other options are those of `ols`.
    """
    if not is_traced(alpha) and not (isinstance(alpha, str) and alpha == "gcv"):
        if isinstance(alpha, str) or np.ndim(alpha) or not 0 <= alpha < np.inf:
            raise ValueError(f"alpha={alpha!r} must be a number, zero or more, or 'gcv'.")
        alpha = float(alpha)
    data, errors, check = split_options(options)
    rows = _need_columns(prepare(X, y, also=alpha, **data).complete())
    return deliver(_fit_ridge(rows, alpha, standardize, errors.check(rows)), check)


@auto_sharded
def pcr(
    X: Any, y: Any, components: Any = "gcv", *, standardize: bool = True, **options: Any
) -> PCRResult:
    """Regress on the leading principal components; coefficients are on the original columns.

    `components` is a count, a share of the variance between 0 and 1 to reach, `"gcv"`, or None
    for all. Columns are scaled to unit standard deviation first, unless `standardize=False`. The
    other options are those of `ols`.
    """
    data, errors, check = split_options(options)
    rows = _need_columns(prepare(X, y, **data).complete())
    count = isinstance(components, numbers.Integral) and not isinstance(components, bool)
    share = isinstance(components, float) and 0 < components < 1
    if not (share or components in (None, "gcv") or (count and components >= 1)):
        raise ValueError(
            f"components={components!r} must be a count from 1, a share between 0 and 1, 'gcv' "
            "or None."
        )
    result = _fit_pcr(rows, components, standardize, errors.check(rows))
    most = rows.X.shape[-1] if is_traced(result) else result.components
    if count and components > most and (is_traced(result) or result.converged):
        raise ValueError(
            f"components={components}, but {len(rows.y)} sample(s) of X have only {most}."
        )
    return deliver(result, check)


def _need_columns(rows: Rows) -> Rows:
    if not rows.schema.columns:
        raise ValueError("There is nothing to shrink: the model has no term but the intercept.")
    return rows


class _Centred(NamedTuple):
    X: Array
    """Weighted, centred and divided by `scale`."""
    y: Array
    """Weighted and centred."""
    means: Array
    level: Array
    """The mean of y."""
    scale: Array


def _centre(rows: Rows, standardize: bool) -> _Centred:
    xp, root_weight, intercept = (
        namespace(rows.X, rows.y, rows.root_weight),
        rows.root_weight,
        rows.schema.intercept,
    )
    both = xp.concatenate([rows.X, rows.y[:, None]], axis=1)
    both = xp.where(root_weight[:, None] == 0, 0.0, both)
    origin = core.exact_origin(core.frozen(both), core.frozen(root_weight)) * intercept
    mass = (root_weight**2).sum()
    offset = root_weight**2 @ (both - origin) / mass * intercept
    both = (both - origin - offset) * root_weight[:, None]
    means, sizes = origin + offset, column_norms(core.frozen(both))
    varies = sizes > core.ROUNDING * np.finfo(both.dtype).eps * abs(means) * xp.sqrt(mass)
    both, scale = both * varies, xp.ones_like(sizes[:-1])
    if standardize:
        unit = xp.where(varies, sizes, 1.0)[:-1]
        share = ((both[:, :-1] / unit) ** 2).sum(0) / mass
        scale = unit * xp.sqrt(xp.where(varies[:-1], share, 1.0))
    return _Centred(both[:, :-1] / scale, both[:, -1], means[:-1], means[-1], scale)


def _spectrum(X: Array, y: Array) -> tuple[Array, Array, Array, Array]:
    """Singular values, right vectors `(q, k)`, y along the left vectors, and its other squares."""
    xp = namespace(X, y)
    left, singular, right = xp.linalg.svd(xp.where(xp.isfinite(X), X, 0.0), full_matrices=False)
    along = y @ left
    return singular, right.T, along, ((y - left @ along) ** 2).sum()


def _gcv(kept: Array, along: Array, rest: Array, dof: Array) -> Array:
    """sse/(n - trace)² for fits that keep the share `kept` `(..., k)` of each component."""
    xp, free = namespace(kept, along), dof - kept.sum(-1)
    sse = rest + (((1 - kept) * along) ** 2).sum(-1)
    return xp.where(free >= 0.5, sse / xp.maximum(free, 0.5) ** 2, np.inf)


def _choose_alpha(X: Array, y: Array, dof: Array) -> Array:
    xp = namespace(X, y)
    sizes = column_norms(core.frozen(X))
    # Largest columns first, which lets the SVD resolve those in much smaller units.
    singular, _, along, rest = _spectrum(X[:, xp.argsort(-sizes)], y)
    real = singular > rank_cut(X.dtype) * xp.where(sizes > 0, sizes, np.inf).min()
    logs = 2 * xp.log(xp.where(real, singular, 1.0))

    def criterion(log_alpha: Array) -> Array:
        kept = real * (1 - xp.tanh((log_alpha[..., None] - logs) / 2)) / 2
        return _gcv(kept, along, rest, dof)

    ends = xp.where(real, logs, logs[0])
    low, high = core.frozen((ends.min() - BEYOND, ends.max() + BEYOND))
    centre, radius = (low + high) / 2, (high - low) / 2
    for _ in range(ZOOMS):
        grid = xp.clip(centre + radius * xp.linspace(-1, 1, GRID, dtype=X.dtype), low, high)
        centre, radius = grid[xp.argmin(criterion(grid))], 2 * radius / (GRID - 1)
    if xp is not np:  # The chosen alpha moves with the data, unless it is at an end.
        found, slope_at = core.frozen(centre), jax.grad(criterion)
        slope, bend = jax.value_and_grad(slope_at)(found)
        inside = (bend > 0) & (abs(slope) < bend) & (found > low) & (found < high)
        centre = implicit_solution(
            lambda at: xp.where(inside, slope_at(at), at - found),
            found,
            lambda linear, r: r / linear(xp.ones_like(found)),
        )
    return xp.exp(centre)


@np.errstate(all="ignore")
def _fit_ridge(rows: Rows, alpha: Any, standardize: bool, errors: Errors) -> RidgeResult:
    with precision(traced=True):
        data = _centre(rows, standardize)
        X, y, xp = data.X, data.y, namespace(data.X, alpha)
        if isinstance(alpha, str):
            alpha = _choose_alpha(X, y, xp.count_nonzero(rows.root_weight) - rows.schema.intercept)
        # The slopes lie in the span of the rows, which is the smaller space for wide data.
        wide = xp is np and len(X) < X.shape[1] and alpha > 0
        span = np.linalg.qr(X.T)[0] if wide else None
        reduced = X @ span if wide else X
        k = reduced.shape[1]
        padded = Rows(
            schema=Schema(("",) * k, False, np.asarray),
            X=xp.concatenate([reduced, xp.sqrt(alpha) * xp.eye(k, dtype=X.dtype)]),
            y=xp.concatenate([y, xp.zeros(k, y.dtype)]),
            root_weight=xp.ones(len(y) + k, y.dtype),
        )
        fit = core.solve(padded)
        parts = (fit.coef[:, None], fit.cov_root, fit.null)
        coef, cov_root, null = (span @ part for part in parts) if wide else parts
        fields = _shrunk(rows, errors, data, coef[:, 0], cov_root, null)
    return build(RidgeResult, rows, alpha=xp.asarray(alpha)[()], standardize=standardize, **fields)


@np.errstate(all="ignore")
def _fit_pcr(rows: Rows, components: Any, standardize: bool, errors: Errors) -> PCRResult:
    with precision(traced=True):
        X, y, means, _, scale = data = _centre(rows, standardize)
        xp = namespace(X)
        singular, loadings, along, rest = _spectrum(X, y)
        # Rounding in columns far from zero makes components that are not there.
        rounding = xp.linalg.norm(means / scale * X.any(axis=0)) * xp.linalg.norm(rows.root_weight)
        noise = core.ROUNDING * np.finfo(X.dtype).eps * rounding
        real = singular > xp.maximum(rank_cut(X.dtype) * singular[0], noise)
        explained, order = ratio(singular**2, (singular**2).sum()), np.arange(len(singular))
        if components is None:
            components = len(order)
        elif isinstance(components, str):
            dof = xp.count_nonzero(rows.root_weight) - rows.schema.intercept
            nested = (order[:, None] >= order) * real.astype(X.dtype)
            components = 1 + xp.argmin(_gcv(nested, along, rest, dof))
        elif isinstance(components, float):
            components = 1 + (xp.cumsum(explained) < components).sum()
        kept = real & (order < components)
        cov_root = loadings * (kept / xp.where(kept, singular, 1.0))
        null = (~X.any(axis=0) * xp.arange(1, len(scale) + 1, dtype=X.dtype))[:, None]
        fields = _shrunk(rows, errors, data, cov_root @ along, cov_root, null, kept.sum())
    fields |= {"components": kept.sum(), "explained_variance": explained, "loadings": loadings}
    return build(PCRResult, rows, standardize=standardize, **fields)


def _shrunk(
    rows: Rows,
    errors: Errors,
    data: _Centred,
    coef: Array,
    cov_root: Array,
    null: Array,
    rank: Array | None = None,
) -> dict[str, Any]:
    """A result's fields for the slopes `coef` of centred, scaled X."""
    X, y, means, level, scale = data
    xp, intercept = namespace(X, coef), rows.schema.intercept
    basis, sse = X @ cov_root, ((y - times(X, coef)) ** 2).sum()
    rank = ((basis**2).sum() if rank is None else rank) + intercept
    coef, cov_root, null = coef / scale, cov_root / scale[:, None], null / scale[:, None]
    spread = cov_root @ gram_root(basis)
    if intercept:
        coef, null = xp.concatenate([level[None], coef]), xp.pad(null, [(1, 0), (0, 0)])
        cov_root, spread = (xp.pad(part, [(1, 0), (1, 0)]) for part in (cov_root, spread))
        corner = xp.eye(len(cov_root), 1, dtype=X.dtype) * xp.eye(
            1, cov_root.shape[1], dtype=X.dtype
        )
        cov_root, spread = (
            part + corner / xp.linalg.norm(rows.root_weight) for part in (cov_root, spread)
        )
    centred = xp.asarray(intercept)
    sst, n_obs = core.total_squares(rows, centred), xp.count_nonzero(rows.root_weight)
    fit = core.LinearSolution(coef, means, cov_root, null, rank, sse, sst, centred, n_obs)
    scaled = spread * errors.noise(fit) if errors.cov == "classical" else errors.cov_root(rows, fit)
    return {
        **estimates(rows, fit, scaled, 1),
        **errors.fields,
        "hat_root": cov_root,
        "refit": refit_shrunk,
    }


def refit_shrunk(rows: Rows, like: Any) -> Any:
    if isinstance(like, RidgeResult):
        return _fit_ridge(rows, like.alpha, like.standardize, Errors())
    return _fit_pcr(rows, int(like.components), like.standardize, Errors())
