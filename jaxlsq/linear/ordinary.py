"""Ordinary and weighted least squares: `ols` and `ols_many`."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jaxlsq.arrays import Array, is_staging, precision
from jaxlsq.devices import auto_sharded, is_resident, shard_rows, to_host
from jaxlsq.linear import many
from jaxlsq.linear.estimate import Errors, build, deliver, estimates
from jaxlsq.linear.inputs import prepare
from jaxlsq.linear.solve import LinearSolution, solve
from jaxlsq.results.regression.data import Rows
from jaxlsq.results.regression.result import LinearResult


@auto_sharded
def ols(
    X: Any,
    y: Any,
    *,
    intercept: bool = True,
    sigma: Any = None,
    weights: Any = None,
    absolute_sigma: bool = False,
    cov: str = "classical",
    lags: int | None = None,
    groups: Any = None,
    correlation: str | None = None,
    missing: str = "raise",
    names: Sequence[str] | None = None,
    context: Mapping[str, Any] | None = None,
    check: bool = True,
) -> LinearResult:
    """Linear regression, as `ols(X, y)` or `ols("y ~ x + C(group)", table)`.

    Args:
        X: `(n,)` for one predictor, `(n, q)`, a DataFrame, a dict of columns, or a formula.
        y: `(n,)`, or the table of a formula.
        intercept: Whether to add one. It comes first and is called "Intercept".
        sigma, weights: Standard deviations, or 1/sigma². A zero weight is no observation. With
            a formula these and `groups` may be the names of columns.
        absolute_sigma: Take sigma as known, and do not scale the errors by sse/dof.
        cov: "classical", "HC0" to "HC3", "HAC" (Newey-West, over `lags`) or "cluster" (by
            `groups`).
        correlation: "ar1" along the rows, or "exponential" in the only variable or a named one, as
            "exponential(time)"; within each of `groups`. The result is then that of `fit`.
        missing: "raise" names the first row with NaN; "omit" leaves such rows out.
        names: Names for the columns of an array; by default "x", or "x1", "x2" and so on.
        context: Functions and constants that a formula may use besides `np` and formulaic's.
        check: If false, a failed fit is returned with its status and does not raise.
    """
    with precision(traced=is_staging()):
        rows = prepare(
            X,
            y,
            intercept=intercept,
            sigma=sigma,
            weights=weights,
            groups=groups,
            missing=missing,
            names=names,
            context=context,
            stay=correlation is None,
        )
        if correlation is not None:
            how = {"cov": cov, "absolute_sigma": absolute_sigma, "check": check}
            table = y if isinstance(X, str) else None
            return _correlated(rows, fit_ols(rows, Errors()), correlation, table, lags, **how)
        return deliver(fit_ols(rows, Errors(cov, lags, absolute_sigma).check(rows)), check)


@auto_sharded
def ols_many(
    X: Any,
    Y: Any,
    *,
    intercept: bool = True,
    sigma: Any = None,
    weights: Any = None,
    absolute_sigma: bool = False,
    cov: str = "classical",
    lags: int | None = None,
    groups: Any = None,
    correlation: str | None = None,
    missing: str = "omit",
    names: Sequence[str] | None = None,
) -> LinearResult:
    """Many regressions at once; a bad one gets its status and leaves the others as they are.

    `Y` is `(*batch, n)`. `X` is `(n,)` or `(n, q)` if the fits share it, else `(*batch, n, q)`.
    `sigma` and `weights` are `(n,)` or of Y's shape. The rest is as in `ols`. Index the result,
    as `result[3]`, for one fit with its summary and diagnostics.
    """
    rows = prepare(
        X,
        Y,
        intercept=intercept,
        sigma=sigma,
        weights=weights,
        groups=groups,
        missing=missing,
        names=names,
        many=True,
    )
    if correlation is not None:
        how = {"cov": cov, "absolute_sigma": absolute_sigma}
        return _correlated(rows, _fit_many(rows, Errors()), correlation, None, lags, **how)
    return _fit_many(rows, Errors(cov, lags, absolute_sigma).check(rows))


def _correlated(rows: Rows, plain: Any, correlation: str, table: Any, lags: Any, **how: Any) -> Any:
    from jaxlsq.linear import serial  # It loads the nonlinear solvers.

    if lags is not None or how["cov"] == "HAC":
        raise ValueError("HAC errors are for correlation that is not modelled; choose one of them.")
    return serial.fit(rows, plain, correlation, table, **how)


def _fit_many(rows: Rows, errors: Errors) -> LinearResult:
    if isinstance(rows.y, jax.Array) or rows.y.ndim == 1:
        return fit_ols(rows, errors)
    return build(LinearResult, rows, refit=refit_ols, **errors.fields, **many.fit(rows, errors))


def fit_ols(rows: Rows, errors: Errors) -> LinearResult:
    with precision(traced=True):
        rows = rows.complete()
        if is_resident(rows.X) and not is_staging():
            bare = rows.replace(schema=rows.schema.bare)
            spread = shard_rows(bare, [0] * len(jax.tree.leaves(bare)))
            fit, cov_root = jax.tree.map(to_host, _solve_compiled(spread, errors))
        else:
            fit, cov_root = _solve(rows, errors)
        fields = estimates(rows, fit, cov_root, len(rows.schema.names))
    return build(LinearResult, rows, refit=refit_ols, **errors.fields, **fields)


def _solve(rows: Rows, errors: Errors) -> tuple[LinearSolution, Array]:
    fit = solve(rows)
    return fit, errors.cov_root(rows, fit)


_solve_compiled = jax.jit(_solve, static_argnums=1)


def refit_ols(rows: Rows, _: LinearResult) -> LinearResult:
    return fit_ols(rows, Errors())
