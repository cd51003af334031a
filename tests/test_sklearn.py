"""The scikit-learn estimators keep scikit-learn's contract and give this library's answers."""

import numpy as np
import pandas as pd
import pytest
from sklearn import linear_model
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import jaxlsq as lsq
from jaxlsq.sklearn import PCR, LinearRegression, Ridge, RobustRegression
from tests.linear.data import close, simulate


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::jaxlsq.UndeterminedWarning")
@pytest.mark.parametrize("estimator", [LinearRegression, Ridge, PCR, RobustRegression])
def test_check_estimator(estimator):
    checks = check_estimator(estimator(), on_fail=None, on_skip=None)
    assert len(checks) > 50
    assert [(c["check_name"], c["exception"]) for c in checks if c["status"] == "failed"] == []


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("name", ["LinearRegression", "Ridge"])
def test_agrees_with_scikit_learn(name, intercept):
    X, y, w = simulate()
    ours = {"LinearRegression": LinearRegression, "Ridge": Ridge}[name](fit_intercept=intercept)
    theirs = getattr(linear_model, name)(fit_intercept=intercept).fit(X, y, w)
    ours.fit(X, y, w)
    close([ours.intercept_, *ours.coef_], [theirs.intercept_, *theirs.coef_])
    close(cross_val_score(ours, X, y), cross_val_score(theirs, X, y))


def test_grid_search_over_a_pipeline():
    X, y, _ = simulate()
    search = GridSearchCV(make_pipeline(StandardScaler(), PCR()), {"pcr__n_components": [1, 2, 3]})
    assert search.fit(X, y).best_params_ == {"pcr__n_components": 3}
    close(search.predict(X), lsq.ols(X, y).fitted)


def test_the_full_result_keeps_the_names_of_a_table():
    X, y, _ = simulate()
    y[:10] += 50
    model = RobustRegression().fit(pd.DataFrame(X, columns=list("abc")), y)
    assert model.result_.names == ("Intercept", "a", "b", "c") and model.outliers_[:10].all()
    close(model.coef_, [1, 2, 3], 0, atol=0.4)


def test_too_few_samples_warn_and_interpolate():
    X, y, _ = simulate(5, 9)
    with pytest.warns(lsq.UndeterminedWarning, match="5 samples"):
        model = LinearRegression().fit(X, y)
    close(model.predict(X), y)
    assert np.isnan(model.result_.values).all()
