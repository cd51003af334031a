"""Diagnostics in plain words: what looks wrong, where, and which call to try next."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxlsq.inference.diagnostics_tests import first_few, name_rows
from jaxlsq.inference.sandwich import KINDS
from jaxlsq.inference.wald import chi2_tail, two_sided_p

LEVEL = 0.01
"""Five things are tested, so at 1% each about one sound fit in twenty draws a remark."""
HIGH_VIF = 10
"""The customary limit for predictors."""
HIGH_CURVE_VIF = 1000
"""A curve's parameters are correlated by nature; this is a multiple correlation of 0.9995."""
HIGH_COOK = 1.0
"""Cook and Weisberg's limit: the estimates move to the edge of their 50% confidence region."""
HIGH_LEVERAGE, LEVERAGE_TIMES_MEAN = 0.5, 3
"""Huber's limit, where a row decides half of its own fit; it must also stand out from the rest."""

# For a regression, then for a curve.
_ADVICE = {
    "shape": (
        "Add curvature, as in lsq.ols('y ~ poly(x, 2)', table), or try lsq.linearized(...) or "
        "lsq.fit(model, ...). Mend this first: it can cause the other findings.",
        "Try a model with another term, and rank the two with lsq.compare(old, new). Mend this "
        "first: it can cause the other findings.",
    ),
    "misfit": (
        "Either the model lacks something or the noise is larger than stated, and the errors are "
        "too small. If it is the noise, leave out absolute_sigma or use cov='HC3'.",
    )
    * 2,
    "overstated": ("The errors are then too large; check sigma, or leave out absolute_sigma.",) * 2,
    "autocorrelation": (
        "If the rows are in time order, use lsq.ols(..., cov='HAC'); if they come in groups, "
        "cov='cluster' with groups=.",
        "The model may be missing a feature of the data. If the noise itself is correlated, give "
        "its covariance: lsq.fit(..., y_cov=...).",
    ),
    "heteroscedasticity": (
        "Use lsq.ols(..., cov='HC3'), give weights=, or model log(y).",
        "Give sigma=, use lsq.fit(..., cov='HC3'), or loss='poisson' for counts.",
    ),
    "outliers": (
        "Check those data, and compare with lsq.robust(..., method='mm').",
        "Check those data, and compare with lsq.fit(..., loss='huber') or loss='tukey'.",
    ),
    "leverage": (
        "Check those data; an error there would not show in the residuals.",
        "Check those data, or measure more points near them.",
    ),
    "non-normal": (
        "Prediction bands suffer most. Try conf_int(method='bootstrap'), a transform of y, or "
        "lsq.robust(...).",
        "Prediction bands suffer most. Try conf_int(method='bootstrap') or loss='huber'.",
    ),
    "aliased": (
        "Drop one of them; a formula's C(...) leaves out the redundant dummy.",
        "Hold one of them with fixed=, or take it out of the model.",
    ),
    "collinearity": (
        "Drop or combine some, centre before taking powers, or use lsq.ridge(..., alpha='gcv') or "
        "lsq.pcr(...).",
        "Hold one with fixed=, widen the range of x, and use conf_int(method='profile').",
    ),
    "exact": ("There is no noise to diagnose.",) * 2,
}
_ADVICE["influence"] = _ADVICE["outliers"]
_REMEDIED_BY = {
    "heteroscedasticity": KINDS,
    "autocorrelation": ("HAC", "cluster"),
    "collinearity": ("ridge", "pcr"),
    "aliased": ("ridge", "pcr"),
    "outliers": ("robust",),
    "non-normal": ("robust",),
}
JARQUE_BERA_ROWS = 2000
"""From so many rows its chi² approximation holds in the tail."""


class Finding(NamedTuple):
    """One thing that looks wrong. `rows` are positions, worst first."""

    problem: str
    message: str
    advice: str
    rows: tuple[int, ...] = ()
    columns: tuple[str, ...] = ()


def read_out(d: Any) -> Iterator[Finding]:
    """The findings of a `Diagnostics`, in the order in which to mend them."""
    if d.exact:
        yield _finding(d, "exact", "The fit passes through every point.")
    else:
        if (p := d.reset.pvalue) < LEVEL:
            message = f"The residuals bend with the fitted values (RESET p = {p:.2g})."
            yield _finding(d, "shape", message)
        yield from _goodness_of_fit(d)
        yield from (odd := list(_odd_rows(d)))
        yield from _noise_problems(d, any(found.problem == "outliers" for found in odd))
    yield from _column_problems(d)


def _finding(d: Any, problem: str, message: str, rows: Any = (), columns: Any = ()) -> Finding:
    advice = _ADVICE[problem][d.kind == "curve"]
    if used := [name for name in d.remedies if name in _REMEDIED_BY.get(problem, ())]:
        advice = f"This fit allows for that already ({used[0]})."
    return Finding(problem, message, advice, tuple(map(int, rows)), tuple(columns))


def _goodness_of_fit(d: Any) -> Iterator[Finding]:
    """The deviance of faint counts does not follow χ², so Pearson's sum must agree with it."""
    pearson = np.nansum(d.residuals**2)
    figures = f"χ² = {d.chi2:.4g} on {d.dof:.4g} degrees of freedom"
    if d.chi2_pvalue < LEVEL and chi2_tail(pearson, np.float64(d.dof)) < LEVEL:
        message = (
            f"The misfit is too large for the known noise ({figures}, p = {d.chi2_pvalue:.2g})."
        )
        yield _finding(d, "misfit", message)
    elif d.chi2_pvalue > 1 - LEVEL / 10 and np.isclose(pearson, d.chi2):
        yield _finding(
            d, "overstated", f"The misfit is too small for the stated noise ({figures})."
        )


def _worst(measure: Any, flagged: Any) -> Any:
    rows = np.flatnonzero(flagged)
    return rows[np.argsort(-measure[rows], kind="stable")]


def _odd_rows(d: Any) -> Iterator[Finding]:
    size, cook, hat = abs(d.studentized), d.cooks_distance, d.leverage
    if len(rows := _worst(size, two_sided_p(size, d.dof - 1) * d.n_obs < LEVEL)):  # Bonferroni.
        where, top = name_rows(rows, d.labels), size[rows[0]]
        message = f"Far from the fit: {where} (studentized residual up to {top:.3g})."
        yield _finding(d, "outliers", message, rows)
    if len(rows := _worst(cook, cook > HIGH_COOK)):
        where, top = name_rows(rows, d.labels), cook[rows[0]]
        message = f"The estimates lean on {where} (Cook's distance up to {top:.3g})."
        yield _finding(d, "influence", message, rows)
    limit = max(HIGH_LEVERAGE, min(LEVERAGE_TIMES_MEAN * d.rank / d.n_obs, 0.999))
    if len(rows := _worst(hat, (hat > limit) & ~(cook > HIGH_COOK))):
        where, top = name_rows(rows, d.labels), hat[rows[0]]
        message = f"The fit is forced close to {where} (leverage {top:.2g})."
        yield _finding(d, "leverage", message, rows)


def _noise_problems(d: Any, has_outliers: bool) -> Iterator[Finding]:
    if failed := _failed({"Breusch-Pagan": d.breusch_pagan.pvalue, "White": d.white.pvalue}):
        message = f"The noise is uneven ({failed}), so classical errors are unreliable."
        yield _finding(d, "heteroscedasticity", message)
    if d.durbin_watson_pvalue < LEVEL:
        how, so = ("err alike", "small") if d.durbin_watson < 2 else ("alternate", "large")
        message = (
            f"Neighbouring rows {how} (Durbin-Watson {d.durbin_watson:.3g}), so classical errors "
            f"tend to be too {so}."
        )
        yield _finding(d, "autocorrelation", message)
    # Jarque-Bera's p-value is far too small in the tail until there are thousands of rows.
    shape = {"Shapiro-Wilk": d.shapiro_wilk.pvalue}
    if d.n_obs > JARQUE_BERA_ROWS:
        shape["Jarque-Bera"] = d.jarque_bera.pvalue
    if not has_outliers and (failed := _failed(shape)):
        yield _finding(d, "non-normal", f"The residuals are not normal ({failed}).")


def _failed(pvalues: dict[str, float]) -> str:
    """The tests that reject, sharing the level between them."""
    return ", ".join(
        f"{name} p = {p:.2g}" for name, p in pvalues.items() if p < LEVEL / len(pvalues)
    )


def _column_problems(d: Any) -> Iterator[Finding]:
    if names := [name for name, vif in d.vif.items() if vif == np.inf]:
        message = f"The data cannot separate the effects of {first_few(names)}."
        yield _finding(d, "aliased", message, columns=names)
    limit = HIGH_CURVE_VIF if d.kind == "curve" else HIGH_VIF
    if names := [name for name, vif in d.vif.items() if limit < vif < np.inf]:
        which, top = first_few(names), max(d.vif[name] for name in names)
        message = f"Nearly redundant, and so poorly determined: {which} (VIF up to {top:.3g})."
        yield _finding(d, "collinearity", message, columns=names)
