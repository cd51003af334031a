"""Diagnostics find each planted fault, stay quiet on sound fits, and draw."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import signal

import jaxlsq as lsq
from jaxlsq.inference.diagnostics import Diagnostics
from tests.linear.data import close, frame, i, simulate, yl


def findings(fit):
    return {finding.problem: finding for finding in fit.diagnostics().findings}


def test_each_fault_is_found_with_its_remedy():
    X, y, _ = simulate(300)
    noise = np.random.default_rng(9).normal(size=300)
    spike, wild = 12.0 * (np.arange(300) == 17), X + 60 * (np.arange(300) == 5)[:, None]
    faults = {
        "shape": (X, y + X.sum(1) ** 2, "poly("),
        "heteroscedasticity": (X, y + 3 * np.exp(X[:, 0] / 2) * noise, "HC3"),
        "autocorrelation": (X, y + signal.lfilter([1], [1, -0.9], noise), "HAC"),
        "outliers": (X, y + spike, "lsq.robust"),
        "influence": (wild, y, "lsq.robust"),
        "non-normal": (X, y + 9 * np.sign(noise), "bootstrap"),
        "collinearity": (np.c_[X, X[:, 0] + 0.05 * noise], y, "lsq.ridge"),
    }
    found = {}
    for problem, (design, response, remedy) in faults.items():
        found[problem] = findings(lsq.ols(design, response))[problem]
        assert remedy in found[problem].advice
    assert (found["outliers"].rows, found["influence"].rows) == ((17,), (5,))
    assert found["collinearity"].columns == ("x1", "x4")
    mended = lsq.ols(*faults["heteroscedasticity"][:2], cov="HC3")
    assert "already" in findings(mended)["heteroscedasticity"].advice


def test_sound_fits_seldom_draw_a_remark():
    remarks = [bool(findings(lsq.ols(*simulate(100, seed=seed)[:2]))) for seed in range(200)]
    assert np.mean(remarks) < 0.1


def test_durbin_watson_pvalue_against_simulation():
    X, y, _ = simulate(25)
    d = lsq.ols(X, y).diagnostics()
    r = lsq.ols_many(X, np.random.default_rng(0).normal(size=(20_000, 25))).residuals
    below = np.mean((np.diff(r) ** 2).sum(1) / (r**2).sum(1) < d.durbin_watson)
    close(d.durbin_watson_pvalue, 2 * min(below, 1 - below), 0, atol=0.02)


def test_influence_equals_refitting_without_the_row():
    X, y, w = simulate(30)
    fit = lsq.ols(X, y, weights=w)
    d = fit.diagnostics()
    for k in (0, 11):
        without = lsq.ols(X, y, weights=w * (np.arange(30) != k))
        moved = np.sum(w * (fit.fitted - without.fitted) ** 2)
        close(d.cooks_distance[k], moved / 4 / fit.rmse**2)
        dummy = lsq.ols(np.c_[X, np.arange(30) == k], y, weights=w)
        close(d.studentized[k], dummy.tvalues["x4"])


def test_rows_go_by_label_and_labels_stay_text():
    y = pd.Series(yl + 5 * (i == 6), index=[f"<b>{k}" for k in range(12)])
    d = lsq.ols(i, y).diagnostics()
    assert "row <b>6" in str(d) and "row &lt;b&gt;6" in d._repr_html_()
    assert d.to_frame()["studentized"].idxmax() == "<b>6"
    assert "left out of these figures: row <b>6" in str(lsq.robust(i, y).diagnostics())


def test_advice_for_a_curve():
    x = np.linspace(0, 5, 50)
    J = np.c_[np.exp(-x), -x * np.exp(-x)]
    d = Diagnostics(J, np.sin(3 * x), 5 * np.exp(-x), ["a", "k"], kind="curve")
    assert "y_cov" in str(d) and "lsq.ols" not in str(d)


def test_a_row_of_leverage_one():
    fit = lsq.ols(np.c_[i, i == 4], yl, cov="HC3")
    assert findings(fit)["leverage"].rows == (4,) and np.isnan(fit.diagnostics().studentized[4])
    assert 0.8 < fit.stderr["x2"] / lsq.ols(np.c_[i, i == 4], yl).stderr["x2"] < 1.2


@pytest.mark.parametrize("n", [2, 3, 4])
def test_tiny_fits_report_without_warnings(n):
    fit = lsq.ols(i[:n], yl[:n])
    assert f"{n} points" in str(fit.diagnostics()) and "Intercept" in fit.summary()


def test_plots_draw_the_right_numbers():
    data = frame().rename(columns={"y": r"$\cost$"})
    fit = lsq.ols(r"`$\cost$` ~ poly(x, 2)", data)
    figure = Figure()
    ax = figure.subplots()
    assert fit.plot(ax=ax) is ax and len(ax.collections) == 2
    grid, curve = ax.lines[1].get_data()
    close(curve, np.polyval(np.polyfit(data.x, data.iloc[:, 0], 2), grid))
    figure.draw_without_rendering()
    grid = Figure().subplots(2, 2)
    assert fit.plot("diagnostics", grid) is grid
    close(grid[0, 0].lines[1].get_xydata(), np.c_[fit.fitted, fit.residuals])
    close(grid[1, 1].lines[1].get_xdata(), fit.diagnostics().leverage)


def test_every_kind_of_fit_plots():
    X, y, w = simulate()
    fits = [lsq.ridge(X, y), lsq.robust(X[:, 0], y, "lts"), lsq.ols(X[:, 0], y, weights=w)]
    for fit in [*fits, lsq.linearized("power", i + 1, yl), lsq.ols(i, 2 * i)]:
        assert len(fit.plot(ax=Figure().subplots()).lines[0].get_xdata()) > 10
        assert fit.plot("diagnostics", Figure().subplots(2, 2))[0, 1].get_title() == "Normal Q-Q"
