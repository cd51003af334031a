"""Diagnostics of one fit, from its weighted design or Jacobian and its residuals.

Everything follows from one orthonormal basis of the columns: nothing is refitted, no n×n matrix
is formed, and each figure is computed when it is first read.
"""

import html
import textwrap
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.inference import diagnostics_tests as tests
from jaxlsq.inference.covariance import rank_cut
from jaxlsq.inference.diagnostics_advice import Finding, read_out
from jaxlsq.inference.diagnostics_tests import EPS, ROUNDING
from jaxlsq.inference.wald import ratio

if TYPE_CHECKING:
    import pandas as pd


class Goodness(NamedTuple):
    """The tests that need to know the noise, which the fit has made."""

    chi2: float = np.nan
    dof: float = np.nan
    pvalue: float = np.nan
    noise: tests.Test = tests.UNDEFINED
    """For a likelihood of the user's: the noise that its scores show, over what it states."""
    agreement: tests.Test = tests.UNDEFINED
    """Whether experiments, outputs and priors want the same parameters."""
    odd_one: str = ""
    """That which agrees least."""


class Diagnostics:
    """Tests of a fit's assumptions, and each row's influence. Print it to have them read out.

    Args:
        jacobian: `(n, p)`, real and weighted: the design, or the Jacobian in the free parameters.
        residuals: `(n,)`, weighted: y less the fit, times `root_weights`.
        fitted: `(n,)`, not weighted.
        names: One for each column.
        labels: One for each row; by default rows go by position, from zero.
        root_weights: `(n,)`. A row where it is zero is left out, and is NaN in per-row arrays.
        rank: The rank that the fit found.
        kind: Word the advice for a `"regression"` or a `"curve"`.
        remedies: What the fit does already, so that it is not advised again: its `cov`, and any
            of `"robust"`, `"ridge"` and `"pcr"`.
        leverage: `(n,)`, for a smoother such as ridge whose hat matrix is not a projection.
        refused: Words for what does not go with the fit, so that it is not advised.
        goodness: The tests that the fit has made.
        chances: `(n,)`, if the noise is not Gaussian: that of so large a residual in each row;
            NaN if the fit is not in the unit of y.
        firsts: `(n,)`, if the rows are whitened: those that begin a series. Each holds the level of
            its series, which the next would take over, so its influence is no finding.
        notes: Sentences to print after the findings.
    """

    def __init__(
        self,
        jacobian: Array,
        residuals: Array,
        fitted: Array,
        names: Sequence[str],
        *,
        labels: Sequence[Any] | None = None,
        root_weights: Array | None = None,
        rank: int | None = None,
        kind: str = "regression",
        remedies: Collection[str] = (),
        leverage: Array | None = None,
        refused: Collection[str] = (),
        goodness: Goodness | None = None,
        chances: Array | None = None,
        firsts: Array = np.False_,
        notes: Sequence[str] = (),
    ) -> None:
        root_weight = np.ones(len(residuals)) if root_weights is None else np.asarray(root_weights)
        self.observed = root_weight != 0
        used = slice(None) if self.observed.all() else self.observed
        self._jacobian, self._residuals, self._fitted, self._root_weight = (
            np.asarray(array, float)[used] for array in (jacobian, residuals, fitted, root_weight)
        )
        self.names, self.labels, self.kind = tuple(names), labels, kind
        self.remedies, self.notes, self._rank = tuple(remedies), tuple(notes), rank
        self._smoother = None if leverage is None else np.asarray(leverage, float)[used]
        self.refused, self.is_gaussian, self.firsts = tuple(refused), chances is None, firsts
        self.n_obs, self.goodness = len(self._root_weight), goodness or Goodness()
        self.chi2, self.chances = np.float64(self.goodness.chi2), 0 if chances is None else chances
        size = abs(self._fitted * self._root_weight).max()
        self.exact = bool(abs(self._residuals).max() <= ROUNDING * size or self.dof < 0.5)
        if self.exact:
            self._residuals = np.zeros(self.n_obs)

    @cached_property
    def _plain(self) -> Array:
        """The columns without their weights."""
        return (
            self._jacobian
            if (self._root_weight == 1).all()
            else self._jacobian / self._root_weight[:, None]
        )

    @cached_property
    def _constant(self) -> Array:
        """`(p,)`: which columns are an intercept."""
        size = abs(self._plain[0])
        return (np.ptp(self._plain, axis=0) <= ROUNDING * size) & (size > 0)

    @cached_property
    def _factors(self) -> tuple[Array, Array, Array, int]:
        """The SVD of the scaled columns, centred if one of them is an intercept, and the rank."""
        columns = self._jacobian
        if self._constant.any():
            mean = self._root_weight @ columns / (self._root_weight @ self._root_weight)
            columns = columns - np.outer(self._root_weight, np.where(self._constant, 0, mean))
        left, singular, right = np.linalg.svd(tests.unit_columns(columns)[0], full_matrices=False)
        found = int(np.sum(singular > rank_cut()))
        return left, singular, right, found if self._rank is None else self._rank

    @property
    def _basis(self) -> Array:
        return self._factors[0][:, : self._factors[3]]

    @cached_property
    def _hat(self) -> Array:
        if self._smoother is not None:
            return self._smoother
        return np.einsum("ij,ij->i", self._basis, self._basis)

    @property
    def rank(self) -> float:
        """The number of parameters in effect: the sum of the leverages."""
        return self._factors[3] if self._smoother is None else float(self._smoother.sum())

    @property
    def dof(self) -> float:
        return self.n_obs - self.rank

    def _by_row(self, values: Array) -> Array:
        full = np.full(len(self.observed), np.nan)
        full[self.observed] = values
        return full

    # Rows.

    @property
    def fitted(self) -> Array:
        return self._by_row(self._fitted)

    @property
    def residuals(self) -> Array:
        """The weighted residuals."""
        return self._by_row(self._residuals)

    @property
    def leverage(self) -> Array:
        """The diagonal of the hat matrix."""
        return self._by_row(self._hat)

    @property
    def standardized(self) -> Array:
        """Each residual over its own standard error; NaN for a row of leverage 1."""
        free = np.where(1 - self._hat > np.sqrt(EPS), 1 - self._hat, 0)
        variance = ratio(self._residuals @ self._residuals, self.dof) * free
        return self._by_row(ratio(self._residuals, np.sqrt(variance)))

    @property
    def studentized(self) -> Array:
        """The same with the noise estimated from the other rows: Student's t on dof - 1."""
        t = self.standardized
        with np.errstate(divide="ignore", invalid="ignore"):
            return t * np.sqrt((self.dof - 1 or np.nan) / np.maximum(self.dof - t**2, 0))

    @property
    def cooks_distance(self) -> Array:
        """How far the estimates move without each row, in units of their joint error."""
        return self.standardized**2 * ratio(self.leverage, (1 - self.leverage) * self.rank)

    # Columns.

    @cached_property
    def vif(self) -> dict[str, float]:
        """By name, the intercept aside: the variance inflation; infinite for an aliased column."""
        _, singular, right, rank = self._factors
        inflation = np.sum((right[:rank] / singular[:rank, None]) ** 2, axis=0)
        inflation[np.sum(right[:rank] ** 2, axis=0) < 1 - np.sqrt(EPS)] = np.inf
        intercept = np.argmax(self._constant) if self._constant.any() else None
        return {name: float(inflation[j]) for j, name in enumerate(self.names) if j != intercept}

    @cached_property
    def _triangle(self) -> Array:
        return np.linalg.qr(self._jacobian, mode="r")

    @property
    def condition_number(self) -> float:
        """Of the columns as given, as statsmodels reports it. It depends on their units."""
        return float(np.linalg.cond(self._triangle)) if self.names else np.nan

    @property
    def scaled_condition_number(self) -> float:
        """Of the columns at unit length (Belsley's); over 30 is commonly called high."""
        scaled = tests.unit_columns(self._triangle)[0]
        return float(np.linalg.cond(scaled)) if self.names else np.nan

    # Tests.

    @property
    def reduced_chi2(self) -> float:
        return float(ratio(self.chi2, np.float64(self.goodness.dof)))

    @property
    def chi2_pvalue(self) -> float:
        """The chance of so large a `chi2`; NaN unless the noise is known."""
        return float(self.goodness.pvalue)

    @cached_property
    def durbin_watson(self) -> float:
        """Near 2 for independent rows, and lower when neighbours err alike."""
        return tests.durbin_watson(self._residuals)

    @cached_property
    def durbin_watson_pvalue(self) -> float:
        """Two-sided, from the beta distribution with the statistic's exact mean and variance."""
        from scipy.special import betainc

        # With A the second-difference matrix and M the residual projector, the moments need
        # tr(MA) and tr(MAMA) (Durbin and Watson, 1950).
        steps = np.diff(self._basis, axis=0)
        inner, bends = steps.T @ steps, np.diff(steps, axis=0, prepend=0, append=0)
        m = self.n_obs - len(inner)
        first = 2 * (self.n_obs - 1) - np.trace(inner)
        second = 6 * self.n_obs - 8 - 2 * np.sum(bends**2) + np.sum(inner**2)
        if m < 2 or (variance := (second - first**2 / m) / (8 * m * (m + 2))) <= EPS:
            return np.nan
        mean = first / m / 4
        size = mean * (1 - mean) / variance - 1
        below = betainc(mean * size, (1 - mean) * size, self.durbin_watson / 4)
        return float(2 * min(below, 1 - below))

    @cached_property
    def breusch_pagan(self) -> tests.Test:
        """Whether the noise varies with the columns; Koenker's form, which needs no normality."""
        return tests.heteroscedasticity(self._residuals, self._plain, products=False)

    @cached_property
    def white(self) -> tests.Test:
        """The same for squares and products too; of the fitted values if those are too many."""
        full = tests.heteroscedasticity(self._residuals, self._plain, products=True)
        if np.isnan(full.statistic):
            return tests.heteroscedasticity(self._residuals, self._fitted[:, None], products=True)
        return full

    @cached_property
    def jarque_bera(self) -> tests.Test:
        """Whether skewness and kurtosis are those of normal noise."""
        return tests.jarque_bera(self._residuals)

    @cached_property
    def shapiro_wilk(self) -> tests.Test:
        """Whether the noise is normal; on a fixed sample of 5,000 rows if there are more."""
        return tests.shapiro_wilk(self._residuals)

    @cached_property
    def reset(self) -> tests.Test:
        """Ramsey's F test of whether the square and cube of the fit would improve it."""
        return tests.reset(self._residuals, self._basis, self._fitted, self._root_weight)

    # Reading out.

    @cached_property
    def findings(self) -> tuple[Finding, ...]:
        """What looks wrong: each has a `problem`, `message`, `advice`, `rows` and `columns`."""
        return tuple(read_out(self))

    def to_frame(self) -> "pd.DataFrame":
        """The per-row measures as a table."""
        import pandas as pd

        names = ("fitted", "residuals", "leverage", "studentized", "cooks_distance")
        return pd.DataFrame({name: getattr(self, name) for name in names}, index=self.labels)

    def _parts(self) -> tuple[str, dict[str, str], list[str]]:
        known = {
            "χ² (goodness of fit)": tests.Test(self.chi2, self.chi2_pvalue),
            "noise seen over stated": self.goodness.noise,
            "agreement of the parts": self.goodness.agreement,
        }
        normal = {
            "Breusch-Pagan (spread)": self.breusch_pagan,
            "White (spread)": self.white,
            "Shapiro-Wilk (normality)": self.shapiro_wilk,
            "Jarque-Bera (normality)": self.jarque_bera,
        }
        figures = {k: test for k, test in known.items() if not np.isnan(test.pvalue)} | {
            "RESET (shape)": self.reset,
            "Durbin-Watson (order)": tests.Test(self.durbin_watson, self.durbin_watson_pvalue),
            **(normal if self.is_gaussian else {}),
            "largest VIF": f"{max(self.vif.values(), default=np.nan):.4g}",
            "condition number": (
                f"{self.condition_number:.4g} ({self.scaled_condition_number:.4g} scaled)"
            ),
        }
        words = [f"{finding.message} {finding.advice}" for finding in self.findings]
        words = words or ["Nothing looks wrong."]
        heading = f"Diagnostics of {self.n_obs:,} points"
        return heading, {k: str(v) for k, v in figures.items()}, [*words, *self.notes]

    def __repr__(self) -> str:
        heading, figures, words = self._parts()
        table = "\n".join(f"{label:<26}{value}" for label, value in figures.items())
        wrapped = (
            textwrap.fill(text, 96, initial_indent="- ", subsequent_indent="  ") for text in words
        )
        return "\n\n".join([heading, table, "\n".join(wrapped)])

    def _repr_html_(self) -> str:
        heading, figures, words = self._parts()
        rows = "".join(f"<tr><td>{k}</td><td>{v}</td></tr>" for k, v in figures.items())
        items = "".join(f"<li>{html.escape(text)}</li>" for text in words)
        return f"<div><p><b>{heading}</b></p><table>{rows}</table><ul>{items}</ul></div>"
