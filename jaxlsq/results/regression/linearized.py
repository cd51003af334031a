"""The result of a curve fitted as a straight line in logarithms."""

import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxlsq.arrays import Array, is_traced, namespace
from jaxlsq.inference import wald
from jaxlsq.inference.diagnostics import Diagnostics
from jaxlsq.problem.data import as_numbers, first_position
from jaxlsq.results.base import Result
from jaxlsq.results.inversion import Inverse, limits_of
from jaxlsq.results.plots import linear_plots
from jaxlsq.results.pytree import STATIC, result_type
from jaxlsq.results.regression.data import Rows
from jaxlsq.results.regression.result import LinearResult, Score, held_out
from jaxlsq.saving import regressions

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def exponential(x: Array, a: Array, b: Array) -> Array:
    return a * namespace(x, a, b).exp(b * x)


def power(x: Array, a: Array, b: Array) -> Array:
    return a * x**b


def logarithmic(x: Array, a: Array, b: Array) -> Array:
    return a + b * namespace(x, a, b).log(x)


class Linearization(NamedTuple):
    model: Callable[[Array, Array, Array], Array]
    equation: str
    log_x: bool
    log_y: bool


FORMS = {
    "exponential": Linearization(exponential, "y = a*exp(b*x)", log_x=False, log_y=True),
    "power": Linearization(power, "y = a*x**b", log_x=True, log_y=True),
    "logarithmic": Linearization(logarithmic, "y = a + b*log(x)", log_x=True, log_y=False),
}


def logarithm(values: Array, name: str, used: Array = True) -> Array:
    """log(values); a value that has none is an error unless it is not `used` or cannot be seen."""
    if not is_traced(values, used) and (bad := (values <= 0) & used).any():
        raise ValueError(
            f"{name} is {np.asarray(values)[bad][0]:g} at {first_position(bad)}, which has no "
            "logarithm. Fit the curve itself with lsq.fit, or give such rows zero weight."
        )
    xp = namespace(values, used)
    with np.errstate(all="ignore"):
        return xp.log(xp.where(used | (values > 0), values, np.nan))


@result_type
class LinearizedResult(Result):
    """Parameters `a` and `b` on the original scale; `sse`, `rmse` and `r2` are the line's.

    `lsq.fit(result.model, x, y, result.params)` goes on to least squares in y itself.
    """

    kind: str = dataclasses.field(metadata=STATIC)
    regression: LinearResult
    """The straight line in the transformed variables."""
    rows: Rows
    correction: Array
    """Duan's smearing factor, which turns the curve (a geometric mean) into the mean of y."""
    known: dict[str, Array] | None = None
    """If it was saved without its data: the statistics that need them."""

    def _of_rows(self) -> dict[str, Array]:
        return {"log_weight": self._log_weight}

    def _content(self, data: bool) -> dict[str, Any]:
        return super()._content(data) | {"regression": regressions.describe(self, data)}

    @property
    def model(self) -> Callable[[Array, Array, Array], Array]:
        """The function `model(x, a, b)`."""
        return FORMS[self.kind].model

    def _line_x(self, x: Any) -> Any:
        if x is None:
            return None
        X = self.rows.schema.encode(x)
        X = logarithm(X[..., 0], "x")[..., None] if FORMS[self.kind].log_x else X
        return {self.regression.names[1]: X[..., 0]}

    def _back(self, values: Array) -> Array:
        return namespace(values).exp(values) if FORMS[self.kind].log_y else values

    def _corrected(self, values: Array) -> Array:
        return values * self.correction[(..., *(None,) * (values.ndim - len(self.batch_shape)))]

    def predict(self, x: Any = None, *, corrected: bool = True) -> Array:
        """The mean of y at x; without the correction, the curve `model(x, a, b)`."""
        curve = self._back(self.regression.predict(self._line_x(x)))
        return self._corrected(curve) if corrected else curve

    @property
    def fitted(self) -> Array:
        return self.predict()

    @property
    def residuals(self) -> Array:
        """y less the fit, on the original scale."""
        return self.rows.checked().y - self.fitted

    def score(self, x: Any, y: Any) -> Score:
        """MSE and R² on held-out data, on the original scale."""
        return held_out(self.predict(x), y, len(self.batch_shape))

    def band(
        self, x: Any = None, level: float = 0.95, kind: str = "confidence", *, sigma: Any = None
    ) -> tuple[Array, Array]:
        """The line's band, transformed back: for the mean of y, or for a new point."""
        if sigma is not None and FORMS[self.kind].log_y:
            sigma = as_numbers(sigma, "sigma") / self.predict(x, corrected=False)
        low, high = map(self._back, self.regression.band(self._line_x(x), level, kind, sigma=sigma))
        if kind == "prediction":
            return low, high
        return self._corrected(low), self._corrected(high)

    def invert(
        self,
        y: Any,
        level: float = 0.95,
        kind: str = "prediction",
        *,
        within: Any = None,
        **errors: Any,
    ) -> Inverse:
        """The line's, transformed back."""
        form, y = FORMS[self.kind], as_numbers(y, "y")
        if form.log_y:
            errors = {k: v if v is None else as_numbers(v, k) / y for k, v in errors.items()}
            y = logarithm(y if kind == "prediction" else y / self.correction, "y")
        if form.log_x and within is not None:
            within = [math.log(end) if end > 0 else -np.inf for end in limits_of(within)]
        found = self.regression.invert(y, level, kind, within=within, **errors)
        return Inverse._make(map(np.exp, found)) if form.log_x else found

    def _interval(self, level: float, method: str = "wald", **options: Any) -> tuple[Array, Array]:
        low, high = (
            self._xp.concatenate([self._back(side[..., :1]), side[..., 1:]], axis=-1)
            for side in self.regression._interval(level, method, **options)
        )
        return low, high

    @property
    def _test_dof(self) -> Array:
        return self.regression._test_dof

    @property
    def sst(self) -> Array:
        return self.regression.sst

    @property
    def _log_weight(self) -> Array:
        """With the Jacobian of log(y), so that AIC compares with that of fits to y itself."""
        if self.known:
            return self.known["log_weight"]
        line = self.regression.rows
        jacobian = (
            self._xp.where(line.root_weight != 0, line.y, 0.0).sum(-1) * FORMS[self.kind].log_y
        )
        return self.regression._log_weight - jacobian

    def _contains(self, other: Result) -> bool:
        return False

    @property
    def _t(self) -> Array:
        """NaN for an `a` that is positive by construction, and so cannot be tested against 0."""
        t = self.regression._t
        return self._xp.where(np.array([FORMS[self.kind].log_y, False]), np.nan, t)

    def diagnostics(self) -> Diagnostics:
        """Those of the straight line."""
        return self.regression.diagnostics()

    def plot(self, kind: str = "fit", ax: Any = None, *, level: float = 0.95) -> "Axes":
        """As for `ols`: `"fit"` is on the original scale, and the others are the line's."""
        wald.check_level(level)
        self.regression._need_one("plot()")
        return linear_plots.plot(self, self.rows.checked(), kind, ax, level)

    def _heading(self) -> str:
        return f"Linearized fit of {FORMS[self.kind].equation}"

    def _statistics(self) -> dict[str, Any]:
        if not FORMS[self.kind].log_y:
            return super()._statistics()
        logged = {"sse", "rmse", "R²"}
        figures = {k + " of log(y)" * (k in logged): v for k, v in super()._statistics().items()}
        return figures | {"bias correction": self.correction}

    def _notes(self) -> list[str]:
        note = "The noise is taken to multiply y. Predictions include the bias correction."
        return self.regression._notes() + [note] * FORMS[self.kind].log_y
