"""scikit-learn estimators, for pipelines, cross-validation and grid searches.

Each keeps its full result, with errors, summary and diagnostics, as `result_`. A `sample_weight`
is the library's `weights`: 1/sigma², with zero for a row that is no observation.
"""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np

try:
    from sklearn.base import BaseEstimator, RegressorMixin
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        "jaxlsq.sklearn needs scikit-learn 1.6 or later: pip install 'jaxlsq[sklearn]'"
    ) from error

import jaxlsq as lsq
from jaxlsq.arrays import Array

__all__ = ["PCR", "CurveRegressor", "LinearRegression", "Ridge", "RobustRegression"]


class _Regressor(RegressorMixin, BaseEstimator):
    """Validation as scikit-learn expects it; a subclass supplies `_fit` and `_predict`."""

    def _fit(self, X: Array, y: Array, weights: Array | None) -> Any:
        """Fit X `(n, q)`, set any attributes of the subclass, and return the result."""
        raise NotImplementedError

    def _predict(self, X: Array) -> Array:
        raise NotImplementedError

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y = validate_data(self, X, y, dtype=np.float64, y_numeric=True)
        weights = None if sample_weight is None else np.asarray(sample_weight, float)
        if weights is not None and not weights.any():
            raise ValueError("Every sample_weight is zero, so there is nothing to fit.")
        self.result_ = self._fit(X, y, weights)
        return self

    def predict(self, X: Any) -> Array:
        check_is_fitted(self)
        return self._predict(validate_data(self, X, dtype=np.float64, reset=False))


class _Linear(_Regressor):
    fit_intercept: bool

    def _regress(self, X: Array, y: Array, **options: Any) -> Any:
        raise NotImplementedError

    def _fit(self, X: Array, y: Array, weights: Array | None) -> Any:
        names = getattr(self, "feature_names_in_", None)
        if names is not None and self.fit_intercept and "Intercept" in names:
            names = None
        result = self._regress(
            X, y, weights=weights, intercept=self.fit_intercept, names=names, check=False
        )
        if result.status == lsq.Status.TOO_FEW_POINTS:
            # scikit-learn's contract is that a small fold still gives a model.
            warnings.warn(
                f"{result.n_obs} samples cannot determine {len(result.names)} coefficients; coef_ "
                "is one of many exact fits. Ridge and PCR suit such data.",
                lsq.UndeterminedWarning,
                stacklevel=3,
            )
        elif not result.converged:
            raise lsq.ConvergenceError(result.status.message, result)
        self.coef_ = np.array(result.solution[int(self.fit_intercept) :])
        self.intercept_ = float(result.solution[0]) if self.fit_intercept else 0.0
        return result

    def _predict(self, X: Array) -> Array:
        return X @ self.coef_ + self.intercept_


class LinearRegression(_Linear):
    """`lsq.ols`. `cov` chooses the standard errors in `result_`, such as `"HC3"`."""

    def __init__(self, *, fit_intercept: bool = True, cov: str = "classical") -> None:
        self.fit_intercept = fit_intercept
        self.cov = cov

    def _regress(self, X: Array, y: Array, **options: Any) -> Any:
        return lsq.ols(X, y, cov=self.cov, **options)


class Ridge(_Linear):
    """`lsq.ridge`. `alpha` may be `"gcv"`; the value used is `alpha_`."""

    def __init__(
        self, alpha: float | str = 1.0, *, fit_intercept: bool = True, standardize: bool = False
    ) -> None:
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.standardize = standardize

    def _regress(self, X: Array, y: Array, **options: Any) -> Any:
        result = lsq.ridge(X, y, self.alpha, standardize=self.standardize, **options)
        self.alpha_ = float(result.alpha)
        return result


class PCR(_Linear):
    """`lsq.pcr`. `n_components` is a count, a share of the variance, `"gcv"`, or None for all."""

    def __init__(
        self,
        n_components: float | str | None = None,
        *,
        fit_intercept: bool = True,
        standardize: bool = True,
    ) -> None:
        self.n_components = n_components
        self.fit_intercept = fit_intercept
        self.standardize = standardize

    def _regress(self, X: Array, y: Array, **options: Any) -> Any:
        result = lsq.pcr(X, y, self.n_components, standardize=self.standardize, **options)
        self.n_components_ = int(result.components)
        return result


class RobustRegression(_Linear):
    """`lsq.robust`. Sets `scale_`, and `outliers_` for the rows of the fit.

    A sample weight scales a residual before it is judged; it is not a count of repeats.
    """

    def __init__(
        self,
        method: str = "mm",
        *,
        fit_intercept: bool = True,
        tuning: float | None = None,
        coverage: float | None = None,
        subsets: int | None = None,
        random_state: int = 0,
    ) -> None:
        self.method = method
        self.fit_intercept = fit_intercept
        self.tuning = tuning
        self.coverage = coverage
        self.subsets = subsets
        self.random_state = random_state

    def _regress(self, X: Array, y: Array, **options: Any) -> Any:
        options |= {"tuning": self.tuning, "coverage": self.coverage, "subsets": self.subsets}
        result = lsq.robust(X, y, self.method, seed=self.random_state, **options)
        self.scale_, self.outliers_ = float(result.scale), np.array(result.outliers)
        return result


class CurveRegressor(_Regressor):
    """`lsq.fit`, whose options these are. Sets `params_` by name, and `coef_` as one row.

    A function or a ready model gets one feature as `(n,)`, and several as `(features, n)`. An
    expression calls them by a DataFrame's column names, or else `x`, or `x0`, `x1` and so on.
    """

    def __init__(
        self,
        model: Callable[..., Any] | str,
        p0: Any = None,
        *,
        bounds: Mapping[str, Any] | None = None,
        fixed: Mapping[str, Any] | None = None,
        tied: Mapping[str, Callable[..., Any]] | None = None,
        absolute_sigma: bool = False,
        loss: str = "squared",
        loss_scale: float | None = None,
        cov: str = "classical",
        method: Any = "lm",
        starts: int | None = None,
        max_steps: int | None = None,
        random_state: int = 0,
        x_range: Any = None,
    ) -> None:
        self.model = model
        self.x_range = x_range
        self.p0 = p0
        self.bounds = bounds
        self.fixed = fixed
        self.tied = tied
        self.absolute_sigma = absolute_sigma
        self.loss = loss
        self.loss_scale = loss_scale
        self.cov = cov
        self.method = method
        self.starts = starts
        self.max_steps = max_steps
        self.random_state = random_state

    def _x(self, X: Array) -> Any:
        if not self._by_name:
            return X[:, 0] if X.shape[1] == 1 else X.T
        # A scaler earlier in a pipeline drops the names, so one feature is always x as well.
        alone = {"x": X[:, 0]} if X.shape[1] == 1 else {}
        numbered = [] if alone else [f"x{i}" for i in range(X.shape[1])]
        return alone | dict(zip(getattr(self, "feature_names_in_", numbered), X.T, strict=False))

    def _fit(self, X: Array, y: Array, weights: Array | None) -> Any:
        options = self.get_params(deep=False)
        model, options["seed"] = options.pop("model"), options.pop("random_state")
        self._by_name = isinstance(model, str)
        result = lsq.fit(model, self._x(X), y, weights=weights, **options)
        # Any offset is one of the model's own parameters.
        self.params_, self.coef_, self.intercept_ = result.params, np.array(result.values), 0.0
        return result

    def _predict(self, X: Array) -> Array:
        return np.array(self.result_.predict(self._x(X)))
