"""The result of a regression, or of a batch of them."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxlsq.arrays import Array, checksum, is_traced, namespace
from jaxlsq.devices import fetched, spans_processes
from jaxlsq.inference import diagnostics_tests, sandwich, wald
from jaxlsq.inference.diagnostics import Diagnostics, Goodness
from jaxlsq.inference.restrictions import FTest, quadratic_form, read_restrictions, spans, wald_test
from jaxlsq.problem.data import as_numbers, check_same_index
from jaxlsq.results import inversion, tables
from jaxlsq.results.base import Result
from jaxlsq.results.plots import linear_plots
from jaxlsq.results.pytree import STATIC, result_type
from jaxlsq.results.regression.data import Rows, times, with_intercept
from jaxlsq.saving import regressions
from jaxlsq.status import Role

if TYPE_CHECKING:
    from matplotlib.axes import Axes

COPIED = 2**21
"""A result keeps its own copy of an array of up to this many numbers (16 MiB)."""


class Score(NamedTuple):
    """How well a fit predicts data that it has not seen."""

    mse: Any
    r2: Any


def fingerprint(rows: Rows) -> int | None:
    """A checksum of the data, which a result holds uncopied if large."""
    if not isinstance(rows.X, np.ndarray) or max(rows.X.size, rows.y.size) <= COPIED:
        return None
    return checksum(rows.X, rows.y)


@result_type
class LinearResult(Result):
    """A regression: the shared vocabulary, with sums of squares, F tests and diagnostics."""

    rows: Rows
    total: Array
    centred: Array
    """Whether the model holds a constant; if not, `sst` and R² are taken about zero."""
    origin: Array
    level: Array
    """The fitted value at `origin`. Predicting from there keeps the digits of timestamps."""
    null: Array
    refit: Callable[[Rows, Any], "LinearResult"] = dataclasses.field(metadata=STATIC)
    cov_type: str = dataclasses.field(default="classical", metadata=STATIC)
    lags: int | None = dataclasses.field(default=None, metadata=STATIC)
    fingerprint: int | None = dataclasses.field(default=None, metadata=STATIC)
    known: dict[str, Array] | None = None
    """If it was saved without its data: the statistics that need them."""

    def _of_rows(self) -> dict[str, Array]:
        found = {"log_weight": self._log_weight, "fvalue": self.fvalue}
        found |= {"n_groups": self._n_groups} if self.cov_type == "cluster" else {}
        return {name: np.broadcast_to(value, self.batch_shape) for name, value in found.items()}

    def _content(self, data: bool) -> dict[str, Any]:
        if data and not self.known:
            self._unchanged_rows()
        return super()._content(data) | {"regression": regressions.describe(self, data)}

    @property
    def _rows(self) -> Rows:
        return self._unchanged_rows().complete()

    def _unchanged_rows(self) -> Rows:
        if self.fingerprint is not None and fingerprint(self.rows) not in (None, self.fingerprint):
            raise ValueError(
                "X or y has been changed in place since the fit. A result does not copy large "
                "arrays; pass a copy if you mean to reuse them."
            )
        return fetched(self.rows.checked())

    def __getitem__(self, index: Any) -> "LinearResult":
        """Part of a batch, such as one fit."""
        if not (batch := self.batch_shape):
            raise TypeError("Only a batch can be indexed; read an estimate as result.params[name].")
        where = np.unravel_index(np.arange(np.prod(batch)).reshape(batch)[index], batch)
        rows = self.rows if self.known else self._rows_of(where)
        arrays = {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if not f.metadata}
        parts = jax.tree.map(lambda a: a[where], {k: v for k, v in arrays.items() if k != "rows"})
        return dataclasses.replace(self, rows=rows, fingerprint=None, **parts)

    def _chosen(self, fits: Array) -> "LinearResult":
        return self[np.unravel_index(fits, self.batch_shape)]

    def _rows_of(self, where: Any) -> Rows:
        rows = self._unchanged_rows()
        axes = {"X": 2, "y": 1, "root_weight": 1, "groups": 1}
        per_fit = {
            k: getattr(rows, k) for k, base in axes.items() if np.ndim(getattr(rows, k)) > base
        }
        return rows.replace(**{name: values[where].copy() for name, values in per_fit.items()})

    # Predictions.

    @property
    def coef(self) -> Array:
        """`(*batch, q)`: the estimates without the intercept."""
        return self.values[..., int(self.rows.schema.intercept) :]

    def _points(self, x: Any) -> tuple[Array, tuple[int, ...]]:
        """Predictors as `(m, q)` or `(*batch, m, q)`, and the shape of values at them."""
        X, batch = (
            self._unchanged_rows().X if x is None else self.rows.schema.encode(x),
            self.batch_shape,
        )
        if batch and X.shape[:-2] == batch:
            return X, X.shape[:-1]
        return X.reshape(int(np.prod(X.shape[:-1])), X.shape[-1]), batch + X.shape[:-1]

    @np.errstate(invalid="ignore")
    def _predict(self, X: Array) -> Array:
        if X.ndim == 2 and self.batch_shape:  # Measure from a row of X, not once for each fit.
            xp = namespace(X, self.origin)
            base = xp.where(xp.isfinite(X[:1]), X[:1], 0.0).sum(0)
            level = self.level + ((base - self.origin) * self.coef).sum(-1)
            return self._if_converged(times(X - base, self.coef) + level[..., None])
        shifted = X - self.origin[..., None, :]
        return self._if_converged(times(shifted, self.coef) + self.level[..., None])

    def predict(self, x: Any = None) -> Array:
        """The fitted values at x: an array, one row, or a table; by default the data's own."""
        X, shape = self._points(x)
        return self._predict(X).reshape(shape)[()]

    @property
    def fitted(self) -> Array:
        return self.predict()

    @property
    def residuals(self) -> Array:
        """y less the fit, unweighted, for every row given; NaN where a value is missing."""
        return fetched(self.rows.checked().y) - self.fitted

    def score(self, X: Any, y: Any = None) -> Score:
        """MSE and R² on held-out data: `score(X, y)`, or `score(table)` after a formula."""
        if y is None:
            if not hasattr(self.rows.schema.encode, "response"):
                raise TypeError("score needs y, unless the fit came from a formula.")
            y = self.rows.schema.encode.response(X)
        check_same_index({"X": X, "y": y})
        return held_out(self.predict(X), y, len(self.batch_shape))

    def _linearize(self, x: Any) -> tuple[Array, Array]:
        X, shape = self._points(x)
        design = with_intercept(X, self.rows.schema.intercept)
        design = namespace(design).broadcast_to(design, self.batch_shape + design.shape[-2:])
        return self._predict(X).reshape(shape), design.reshape((*shape, self.layout.size))

    _has_exact_band = True

    def _knots(self, limits: tuple[float, float]) -> Array:
        schema = self.rows.schema
        is_formula = hasattr(schema.encode, "response")
        if len(schema.encode.variables if is_formula else schema.columns) != 1:  # type: ignore[attr-defined]
            raise TypeError("invert needs a regression on one variable.")
        if self.known:
            return inversion.knots_within(limits, self.batch_shape)
        if is_formula and not schema.variable:
            raise TypeError("invert needs a regression on a number, and not on categories.")
        rows = self._rows
        x = schema.variable[1] if schema.variable else rows.X[..., 0]
        x, used, _ = np.broadcast_arrays(x, rows.root_weight != 0, rows.y)
        points = x.shape[-1]
        return inversion.knots(x.reshape(-1, points), used.reshape(-1, points), points)

    def _own_band(self, x: Array, **how: Any) -> Any:
        return self._band(x[..., None] if self.batch_shape else x, **how)

    def _null_space(self) -> Array:
        return self.null

    def _default_sigma(self, x: Any) -> Array:
        if not self.rows.schema.weighted:
            return self._xp.ones(())
        if x is not None:
            raise ValueError("After a weighted fit, give the sigma of the new points: sigma=...")
        return wald.ratio(1.0, self.rows.root_weight)

    # Statistics.

    @property
    def sst(self) -> Array:
        """The weighted squares of y: about its mean, or about zero if there is no constant."""
        return self._if_converged(self.total)

    @property
    def ssr(self) -> Array:
        """The squares that the regression explains: `sst - sse`."""
        return self.sst - self.sse

    @property
    def rank(self) -> Array:
        return self.n_obs - self.dof

    @property
    def dof_model(self) -> Array:
        """The rank, less one for a constant."""
        return self.rank - self.centred

    @property
    def adj_r2(self) -> Array:
        return 1 - (1 - self.r2) * wald.ratio(self.n_obs - self.centred, self.dof)

    @property
    def _log_weight(self) -> Array:
        if self.known:
            return self.known["log_weight"]
        weight = (self._rows if self.rows.omit else self.rows).root_weight
        return self._xp.log(self._xp.where(weight > 0, weight, 1.0)).sum(-1)

    @property
    def _n_groups(self) -> Array:
        if self.known:
            return self.known["n_groups"]
        groups, rows = self.rows.groups, self.rows.complete()
        assert groups is not None
        # `vmap` repeats the codes for each fit.
        return sandwich.count_groups(groups.reshape(-1, groups.shape[-1])[0], rows.root_weight != 0)

    @property
    def _test_dof(self) -> Array:
        if self.cov_type == "cluster":
            return self._xp.broadcast_to(self._n_groups - 1, self.batch_shape)
        return super()._test_dof

    @property
    @np.errstate(divide="ignore", invalid="ignore")
    def fvalue(self) -> Array:
        """F for all slopes being zero; a Wald test unless the errors are classical."""
        if self.cov_type == "classical":
            noise = 1.0 if self.absolute_sigma else wald.ratio(self.sse, self.dof)
            return wald.ratio(self._xp.maximum(self.ssr, 0), self.dof_model) / noise
        return self._wald_f()

    def _wald_f(self) -> Array:
        if self.known:
            return self.known["fvalue"]
        varying = self._varying() * (np.arange(self.layout.size) >= self.rows.schema.intercept)
        form, rank = quadratic_form(times(varying, self.values), varying @ self.cov_root)
        return self._xp.where(rank == self.dof_model, wald.ratio(form, self.dof_model), np.nan)[()]

    def _varying(self) -> Array:
        """Rows that are zero if the fit does not vary, which needs no column to be the constant."""
        if spans_processes(self.rows):
            # Without the data, the slopes stand in. A hidden constant makes the rank wrong: no F.
            return np.diag(np.nan_to_num(wald.ratio(1.0, wald.row_norms(self.cov_root))))
        rows = self._rows
        design, unit = rows.design(self.origin), rows.root_weight[..., None]
        mean = (design * unit).sum(-2, keepdims=True) / (unit**2).sum(-2, keepdims=True)
        return design - self.centred[..., None, None] * unit * mean

    @property
    def f_pvalue(self) -> Array:
        return wald.f_tail(self.fvalue, self.dof_model, self._test_dof)

    def f_test(self, restrictions: Any, values: Any = 0.0) -> FTest:
        """Test linear restrictions, under the fit's own covariance.

        Give text such as `"x1 = x2, x3 = 0"`, a list of such texts or of names that are all zero,
        a dict `{name: value}`, or a matrix R `(k, p)` for `R @ params = values`.
        """
        self._need_one("f_test")
        matrix, target = read_restrictions(restrictions, values, self.names)
        if np.isinf(self._propagate(matrix)).any():
            raise ValueError(
                "The restrictions involve a combination that the data do not determine."
            )
        gap, spread = matrix @ self.values - target, matrix @ self.cov_root
        return wald_test(matrix, gap, spread, self._test_dof)

    def _contains(self, other: Result) -> bool | None:
        """Whether `other` is this model with restrictions; None if that cannot be seen."""
        if not isinstance(other, LinearResult):
            return None
        return spans(self._rows.design(self.origin), other._rows.design(other.origin))

    def _refit_interval(
        self, level: float, method: str, samples: int = 1000, seed: int = 0, **options: Any
    ) -> tuple[Array, Array]:
        if options or samples < 2:
            raise TypeError("The bootstrap takes only `samples`, 2 or more, and `seed`.")
        if method == "profile":
            if type(self) is not LinearResult or self.cov_type != "classical":
                raise ValueError("Profiles need ols with classical errors; use method='bootstrap'.")
            return self._interval(level)  # The sum of squares is exactly quadratic.
        self._need_one("The bootstrap")
        rows, rng = self._rows, np.random.default_rng(seed)
        draws = np.full((samples, self.layout.size), np.nan)
        for draw in draws:
            fit = self.refit(rows.take(self._resample(rows, rng)), self)
            draw[:] = np.where(fit.roles == Role.FREE, fit.values, np.nan)
        known = (self.roles == Role.FREE) & ~np.isnan(draws).all(axis=0)
        tails = [(1 - level) / 2, (1 + level) / 2]
        low, high = np.nanquantile(np.where(known, draws, 0.0), tails, axis=0)
        return np.where(known, low, -np.inf), np.where(known, high, np.inf)

    def _resample(self, rows: Rows, rng: np.random.Generator) -> Array:
        """Rows drawn with replacement: singly, by cluster, or in runs if they are a series."""
        used = np.flatnonzero(rows.root_weight)
        if rows.groups is not None:
            codes = np.unique(rows.groups[used], return_inverse=True)[1]
            count = codes.max() + 1
            return used.repeat(np.bincount(rng.integers(count, size=count), minlength=count)[codes])
        run = self._lags + 1 if self.cov_type == "HAC" else 1
        starts = rng.integers(len(used), size=-(-len(used) // run))
        return used[(starts[:, None] + np.arange(run)).ravel()[: len(used)] % len(used)]

    @property
    def _lags(self) -> int:
        return int(sandwich.default_lags(np.max(self.n_obs)) if self.lags is None else self.lags)

    # Diagnostics and display.

    def _need_one(self, what: str) -> None:
        if self.batch_shape or is_traced(self):
            raise TypeError(
                f"{what} is for one fit, outside jit, vmap and grad; index a batch as result[i]."
            )
        if not self.converged:
            raise ValueError(f"{what} needs a fit that succeeded. {self.status.message}")

    def diagnostics(self) -> Diagnostics:
        """Tests of the assumptions and measures of influence; print it to have them read out."""
        self._need_one("diagnostics()")
        return self._diagnose(self._rows, rank=int(self.rank))

    def _diagnose(self, rows: Rows, **options: Any) -> Diagnostics:
        design = rows.design(np.zeros(self.origin.shape))
        goodness = Goodness(self.chi2, self.dof, self.chi2_pvalue)
        options = {"remedies": (self.cov_type,), "goodness": goodness} | options
        return Diagnostics(
            design,
            rows.weigh(self.residuals),
            self.fitted,
            self.names,
            labels=rows.schema.labels,
            root_weights=rows.root_weight,
            **options,
        )

    def plot(self, kind: str = "fit", ax: Any = None, *, level: float = 0.95) -> "Axes":
        """Draw `"fit"` (data, fit and bands), `"residuals"`, `"qq"`, `"scale"` or `"leverage"`.

        `"diagnostics"` draws the last four, and takes and returns a 2×2 array of axes.
        """
        self._need_one("plot()")
        return linear_plots.plot(self, self._rows, kind, ax, level)

    def _heading(self) -> str:
        kind = "Weighted" if self.rows.schema.weighted else "Ordinary"
        return f"{kind} least squares of {self.rows.schema.response}"

    def _statistics(self) -> dict[str, Any]:
        number, about = tables.number, "" if self.centred else " (uncentred)"
        figures = {
            "points": self.n_obs,
            "degrees of freedom": self.dof,
            "SST = SSR + SSE": f"{number(self.sst)} = {number(self.ssr)} + {number(self.sse)}",
            "rmse": self.rmse,
            f"R²{about}": self.r2,
            f"adjusted R²{about}": self.adj_r2,
            f"F({number(self.dof_model)}, {number(self._test_dof)})": (
                f"{number(self.fvalue)}, p = {number(self.f_pvalue, 3)}"
            ),
            "log-likelihood": self.loglik,
            "AIC": self.aic,
            "BIC": self.bic,
        }
        if self.converged and not (self.known or spans_processes(self.rows)):
            rows = self._rows
            residuals = np.asarray(rows.weigh(self.residuals)[rows.root_weight != 0])
            figures["Durbin-Watson"] = diagnostics_tests.durbin_watson(residuals)
            figures["Jarque-Bera"] = str(diagnostics_tests.jarque_bera(residuals))
        return figures

    def _notes(self) -> list[str]:
        if self.cov_type == "classical":
            notes = super()._notes()
        elif self.cov_type == "HAC":
            notes = [f"Errors are Newey-West, over {self._lags} lags."]
        elif self.cov_type == "cluster":
            notes = [f"Errors are clustered in {int(np.max(self._n_groups)):,} groups."]
        else:
            notes = [f"Errors are {self.cov_type}, which allows for uneven noise."]
        return notes + self._row_notes()

    def _row_notes(self) -> list[str]:
        if self.batch_shape:
            return []
        notes = [] if self.known else self._omissions()
        if (blind := np.asarray(self.roles == Role.UNDETERMINED)).any():
            notes.append(
                f"Aliased, so not separately estimable: {tables.listed(self.layout.name, blind)}."
            )
        if not self.centred:
            notes.append("With no intercept, R² is taken about zero and is not comparable.")
        return notes

    def _omissions(self) -> list[str]:
        notes, schema = [], self.rows.schema
        unused = np.asarray(self.rows.complete().root_weight == 0)
        gaps = np.isin(np.arange(len(unused)), schema.missing)
        if self.rows.omit:
            gaps = unused & np.asarray(self.rows.root_weight != 0)
        for flags, why in ((gaps, "missing values"), (unused & ~gaps, "zero weight")):
            if flags.any():
                places = diagnostics_tests.name_rows(np.flatnonzero(flags), schema.labels)
                notes.append(f"Omitted for {why}: {flags.sum():,} of {len(flags):,} ({places}).")
        return notes


def held_out(predicted: Array, y: Any, batch_axes: int = 0) -> Score:
    """MSE and R² of predictions; a point that is missing on either side is left out."""
    y = as_numbers(y, "y")
    y = y[..., 0] if y.shape == (*np.shape(predicted), 1) else y
    if y.shape != np.shape(predicted):
        raise ValueError(f"y has shape {y.shape}, but the predictions have {np.shape(predicted)}.")
    xp, axes = namespace(predicted, y), tuple(range(batch_axes, y.ndim))
    known = ~xp.isnan(y - predicted)

    def mean(values: Array) -> Array:
        total = xp.where(known, values, 0.0).sum(axes, keepdims=True)
        return wald.ratio(total, known.sum(axes, keepdims=True))

    shifted = y - xp.where(known, y, -np.inf).max(axes, keepdims=True)  # Exact for a constant y.
    mse, variance = mean((y - predicted) ** 2), mean((shifted - mean(shifted)) ** 2)
    score = Score(mse, 1 - wald.ratio(mse, variance))
    return jax.tree.map(lambda a: a.reshape(y.shape[:batch_axes])[()], score)
