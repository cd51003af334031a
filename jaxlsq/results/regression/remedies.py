"""The results of ridge, principal-component and robust regression."""

import dataclasses
from typing import Any, ClassVar

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.inference.diagnostics import Diagnostics
from jaxlsq.inference.diagnostics_tests import name_rows
from jaxlsq.inference.losses import ROBUST
from jaxlsq.inference.wald import row_norms
from jaxlsq.results.pytree import STATIC, result_type
from jaxlsq.results.regression.data import Rows
from jaxlsq.results.regression.result import LinearResult

OUTLIER = 2.5
"""The customary limit in robust scales, which about 1% of normal noise passes too."""
GROSS = ROBUST["tukey"].tuning
"""Where Tukey's weight reaches zero; trimming there leaves the shape of normal noise intact."""


@result_type
class ShrunkResult(LinearResult):
    """A linear smoother. Its `rank` is the trace of its hat matrix, and need not be whole."""

    hat_root: Array
    standardize: bool = dataclasses.field(metadata=STATIC)
    _least_squares, _likelihood = False, ()
    _remedy: ClassVar[str]

    def _diagnose(self, rows: Rows, **options: Any) -> Diagnostics:
        leverage = row_norms(rows.design(self.origin) @ self.hat_root) ** 2
        return super()._diagnose(rows, leverage=leverage, remedies=(self.cov_type, self._remedy))

    def _notes(self) -> list[str]:
        return [*super()._notes(), "Errors and intervals leave out the bias of shrinking."]


@result_type
class RidgeResult(ShrunkResult):
    """Ridge regression."""

    alpha: Array
    """The penalty, as given or as chosen."""
    _remedy = "ridge"

    def _heading(self) -> str:
        return f"Ridge regression of {self.rows.schema.response}"

    def _statistics(self) -> dict[str, Any]:
        label = "alpha (standardized columns)" if self.standardize else "alpha"
        return {label: self.alpha, **super()._statistics()}


@result_type
class PCRResult(ShrunkResult):
    """Principal-component regression."""

    components: Array
    """How many were used."""
    explained_variance: Array
    """`(k,)`: the share of the variance of X in each component, used or not."""
    loadings: Array
    """`(q, k)`: the components as unit vectors in the scaled columns."""
    _remedy = "pcr"

    def _heading(self) -> str:
        return f"Principal-component regression of {self.rows.schema.response}"

    def _statistics(self) -> dict[str, Any]:
        share = np.sum(self.explained_variance[: int(self.components)])
        used = f"{self.components}, with {share:.1%} of the variance of X"
        return {"components": used, **super()._statistics()}


@result_type
class RobustResult(LinearResult):
    """Robust regression. `sse` and `r2` count every row, outliers too; `scale` does not."""

    method: str = dataclasses.field(metadata=STATIC)
    scale: Array
    """The robust estimate of the noise; zero if over half of the rows lie on the fit."""
    robust_weights: Array
    """`(n,)`: from 1 for a row that is trusted to 0 for one that is ignored."""
    distances: Array
    """`(n,)`: the size of each weighted residual in scales."""

    @property
    def outliers(self) -> Array:
        """`(n,)`: whether each row is more than 2.5 scales from the fit."""
        return self.distances > OUTLIER

    @property
    def loglik(self) -> Array:
        """NaN: a robust fit assumes no distribution."""
        return self.sse * np.nan

    @property
    def fvalue(self) -> Array:
        return self._wald_f()

    def _noise(self, x: Any, sigma: Any, centre: Array, each: Any) -> Array:
        sigma = self._default_sigma(x) if sigma is None else self._xp.asarray(sigma)
        return sigma * self._xp.asarray(self.scale)[each]

    def _diagnose(self, rows: Rows, **options: Any) -> Diagnostics:
        gross = np.asarray(self.distances > GROSS)
        where = name_rows(np.flatnonzero(gross), rows.schema.labels)
        notes = [f"The gross outliers are left out of these figures: {where}."] * int(gross.any())
        kept = rows.replace(root_weight=np.where(gross, 0.0, rows.root_weight))
        return super()._diagnose(kept, remedies=("robust",), notes=notes)

    def _heading(self) -> str:
        name = self.method.title() if len(self.method) > 3 else self.method.upper()
        return f"Robust regression ({name}) of {self.rows.schema.response}"

    def _statistics(self) -> dict[str, Any]:
        return {
            "points": self.n_obs,
            "degrees of freedom": self.dof,
            "robust scale": self.scale,
            "outliers": self.outliers.sum(),
        }

    def _notes(self) -> list[str]:
        notes = self._row_notes()
        if self.method in ("lms", "lts"):
            notes.append(
                "This estimate has no standard errors. Use method='mm', or refit the other rows "
                "with lsq.ols(..., weights=result.robust_weights)."
            )
        if self.batch_shape:
            return notes
        if self.scale == 0:
            notes.append("Over half of the rows lie exactly on the fit, so the scale is zero.")
        if self.outliers.any():
            order = np.argsort(-np.where(self.outliers, self.distances, 0), kind="stable")
            where = name_rows(order[: self.outliers.sum()], self.rows.schema.labels)
            notes.append(f"More than {OUTLIER} scales from the fit, farthest first: {where}.")
        return notes
