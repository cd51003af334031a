"""`CurveRegressor` keeps scikit-learn's contract and gives SciPy's answers, on simulated data."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import curve_fit
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler

import jaxlsq as lsq
from jaxlsq.sklearn import CurveRegressor

rng = np.random.default_rng(0)
X = rng.uniform(0, 5, (30, 1))
y = 4 * np.exp(-0.8 * X[:, 0]) + 1 + rng.normal(0, 0.05, 30)
TIGHT = {"ftol": 1e-14, "xtol": 1e-14}


def decay(x, a, k, c):
    return a * np.exp(-k * x) + c


def test_weighted_fit_and_errors():
    weights = np.linspace(0.5, 2, 30)
    popt, pcov = curve_fit(decay, X[:, 0], y, sigma=weights**-0.5, **TIGHT)
    model = CurveRegressor(decay).fit(X, y, weights)
    assert_allclose(model.coef_, popt, 1e-7)
    assert_allclose(model.params_["k"], popt[1], 1e-7)
    assert_allclose(model.result_.cov, pcov, 1e-5)
    assert_allclose(pickle.loads(pickle.dumps(model)).predict([[7]]), [decay(7, *popt)], 1e-7)


def test_cross_validation():
    expected = [
        r2_score(y[test], decay(X[test, 0], *curve_fit(decay, X[train, 0], y[train], **TIGHT)[0]))
        for train, test in KFold(3).split(X)
    ]
    assert_allclose(cross_val_score(CurveRegressor(decay), X, y, cv=3), expected, 1e-7)


def test_grid_search_over_a_pipeline():
    grid = {"curveregressor__bounds": [{"c": (0, 0)}, {"c": (0, None)}]}
    search = GridSearchCV(make_pipeline(MaxAbsScaler(), CurveRegressor(decay)), grid, cv=3)
    assert search.fit(X, y).best_index_ == 1
    assert_allclose(search.predict(X), decay(X[:, 0], *curve_fit(decay, X[:, 0], y)[0]), 1e-6)


@pytest.mark.parametrize(
    ("model", "columns"),
    [
        (lambda x, a, b: a * x[0] + b * x[1], None),
        ("a*x0 + b*x1", None),
        ("a*u + b*v", ["u", "v"]),
    ],
)
def test_several_features(model, columns):
    both = np.hstack([X, X**2])
    table = pd.DataFrame(both, columns=columns) if columns else both
    fitted, expected = CurveRegressor(model).fit(table, y), np.linalg.lstsq(both, y)[0]
    assert_allclose(fitted.coef_, expected, 1e-9)
    assert_allclose(fitted.predict(table), both @ expected, 1e-9)


@pytest.mark.parametrize("model", ["a*exp(-k*x) + c", "a*exp(-k*t) + c"])
def test_one_named_feature(model):
    table = pd.DataFrame({"t": X[:, 0]})
    fitted = clone(CurveRegressor(model)).fit(table, y)
    assert_allclose(fitted.coef_, curve_fit(decay, X[:, 0], y, **TIGHT)[0], 1e-7)


def test_failures():
    with pytest.raises(NotFittedError):
        CurveRegressor(decay).predict(X)
    with pytest.raises(lsq.ConvergenceError):
        CurveRegressor(decay, [1, -1e3, 0]).fit(X, y)
    with pytest.raises(ValueError, match="2 features"):
        CurveRegressor(decay).fit(X, y).predict(np.hstack([X, X]))
