"""Diagnostics in plain words: what looks wrong, where, and which call to try next."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxlsq.inference.diagnostics_tests import Test, first_few, name_rows
from jaxlsq.inference.sandwich import KINDS
from jaxlsq.inference.wald import two_sided_p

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

_MISFIT = (
    "Either the model lacks something or the noise is larger than stated, and the errors are too "
    "small."
)
_REGRESSION = {
    "shape": (
        "Add curvature, as in lsq.ols('y ~ poly(x, 2)', table), or try lsq.linearized(...) or "
        "lsq.fit(model, ...). Mend this first: it can cause the other findings."
    ),
    "misfit": f"{_MISFIT} If it is the noise, leave out absolute_sigma.",
    "overstated": "The errors are then too large; check sigma, or leave out absolute_sigma.",
    "autocorrelation": (
        "If the rows are in time order, use lsq.ols(..., correlation='ar1'), or cov='HAC' to mend "
        "only the errors; if they come in groups, cov='cluster' with groups=."
    ),
    "heteroscedasticity": "Use lsq.ols(..., cov='HC3'), give weights=, or model log(y).",
    "outliers": "Check those data, and compare with lsq.robust(..., method='mm').",
    "leverage": "Check those data; an error there would not show in the residuals.",
    "non-normal": (
        "Prediction bands suffer most. Try conf_int(method='bootstrap'), a transform of y, or "
        "lsq.robust(...)."
    ),
    "aliased": "Drop one of them; a formula's C(...) leaves out the redundant dummy.",
    "collinearity": (
        "Drop or combine some, centre before taking powers, or use lsq.ridge(..., alpha='gcv') or "
        "lsq.pcr(...)."
    ),
    "exact": "There is no noise to diagnose.",
}
# A sentence that names an option is left out if the fit would refuse that option.
_CURVE = {
    "shape": [
        "Try a model with another term, and rank the two with lsq.compare(old, new).",
        "Mend this first: it can cause the other findings.",
    ],
    "misfit": [
        _MISFIT,
        "If it is the noise, leave out absolute_sigma.",
        "If there is noise beyond sigma, fit it with noise='scatter'.",
        "If it is the noise, use cov='HC3'.",
    ],
    "overstated": [
        "The errors are then too large.",
        "Check sigma, or leave out absolute_sigma.",
        "Use cov='HC3' for errors that follow the residuals.",
    ],
    "autocorrelation": [
        "The model may be missing a feature of the data.",
        "If the noise itself is correlated, fit that with correlation='ar1' or 'exponential'.",
        "If its covariance is known, state it by y_cov= alone.",
        "If it is correlated within groups, use cov='cluster' with groups=.",
    ],
    "heteroscedasticity": [
        "If it grows with the signal, fit that with noise='combined'.",
        "For another growth, try noise='power'.",
        "If there is noise beyond sigma, fit it with noise='scatter'.",
        "Give a sigma= that follows the noise.",
        "Errors by cov='HC3' allow for any uneven noise.",
        "For counts, use loss='poisson'.",
    ],
    "outliers": ["Check those data.", "Compare with loss='huber' or loss='tukey'."],
    "leverage": ["Check those data, or measure more points near them."],
    "non-normal": [
        "Prediction bands suffer most.",
        "Try conf_int(method='bootstrap').",
        "If the tails are heavy, try loss='huber'.",
    ],
    "aliased": ["Hold one of them with fixed=, or take it out of the model."],
    "collinearity": [
        "Hold one with fixed=, or widen the range of x.",
        "Use conf_int(method='profile').",
    ],
    "exact": [_REGRESSION["exact"]],
}
_REMEDIED_BY = {
    "heteroscedasticity": KINDS,
    "autocorrelation": ("HAC", "cluster"),
    "collinearity": ("ridge", "pcr"),
    "aliased": ("ridge", "pcr", "priors", "the other data"),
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
    if d.exact and np.isnan(d.goodness.agreement.pvalue):
        yield _finding(d, "exact", "The fit passes through every point.")
    elif d.exact or np.isnan(d.chances).any():
        yield from _goodness_of_fit(d)
    else:
        if (p := d.reset.pvalue) < LEVEL:
            message = f"The residuals bend with the fitted values (RESET p = {p:.2g})."
            yield _finding(d, "shape", message)
        yield from _goodness_of_fit(d)
        yield from (odd := list(_odd_rows(d)))
        yield from _noise_problems(d, any(found.problem == "outliers" for found in odd))
    yield from _column_problems(d)


def _finding(d: Any, problem: str, message: str, rows: Any = (), columns: Any = ()) -> Finding:
    key = "outliers" if problem == "influence" else problem
    allowed = (each for each in _CURVE[key] if not any(words in each for words in d.refused))
    advice = " ".join(allowed) if d.kind == "curve" else _REGRESSION[key]
    if used := [name for name in d.remedies if name in _REMEDIED_BY.get(problem, ())]:
        advice = f"This fit allows for that already ({used[0]})."
    return Finding(problem, message, advice, tuple(map(int, rows)), tuple(columns))


def contradiction(test: Test, odd_one: str) -> tuple[str, str]:
    """The message and the advice."""
    return (
        f"The parts of this fit contradict each other (p = {test.pvalue:.2g}), so its errors are "
        f"too small. Alone, {odd_one} would give the common parameters other values.",
        "Mend the part that is wrong, or give each its own parameters and test that with "
        "lsq.compare.",
    )


def _goodness_of_fit(d: Any) -> Iterator[Finding]:
    found = d.goodness
    if found.agreement.pvalue < LEVEL:
        yield Finding("contradiction", *contradiction(found.agreement, found.odd_one))
    p, figures = found.pvalue, f"χ² = {found.chi2:.4g} on {found.dof:.4g} degrees of freedom"
    if np.isnan(p):
        share, p = found.noise
        figures = f"the scores show {share:.3g} times the misfit that the likelihood expects"
    if p < LEVEL:
        message = f"The misfit is too large for the known noise ({figures}, p = {p:.2g})."
        yield _finding(d, "misfit", message)
    elif p > 1 - LEVEL / 10:
        message = f"The misfit is too small for the stated noise ({figures})."
        yield _finding(d, "overstated", message)


def _worst(measure: Any, flagged: Any) -> Any:
    rows = np.flatnonzero(flagged)
    return rows[np.argsort(-measure[rows], kind="stable")]


def _odd_rows(d: Any) -> Iterator[Finding]:
    size = abs(d.studentized)
    cook, hat = (np.where(d.firsts, 0, each) for each in (d.cooks_distance, d.leverage))
    chance = np.maximum(two_sided_p(size, d.dof - 1), d.chances)
    if len(rows := _worst(size, chance * d.n_obs < LEVEL)):  # Bonferroni.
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
    spread = {"Breusch-Pagan": d.breusch_pagan.pvalue, "White": d.white.pvalue}
    if d.is_gaussian and (failed := _failed(spread)):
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
    if d.is_gaussian and not has_outliers and (failed := _failed(shape)):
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
