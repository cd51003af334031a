"""Wald intervals at bounds, at folds, and without the model. Data are simulated."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxlsq as lsq
from tests.nonlinear.common import P0, X, curves, decay, scipy_fit


def test_an_interval_ends_at_a_bound(tmp_path):
    y, bounds = curves(noise=20), {"c": (0, None), "k": (None, 1.5)}
    values, errors = scipy_fit(y)
    right = values + stats.t.ppf(0.975, 29) * np.outer([-1, 1], errors)
    assert right[0, 2] < 0 < values[2] and values[1] < 1.5 < right[1, 1]
    right[0, 2], right[1, 1] = 0, 1.5
    fit = lsq.fit(decay, X, y, P0, bounds=bounds)
    fit.save(tmp_path / "fit", data=False)
    for each in fit, lsq.load(tmp_path / "fit"):
        np.testing.assert_allclose(np.transpose([*each.conf_int().values()]), right, 1e-5)


@pytest.mark.long
def test_it_does_in_every_entry_point():
    y, floors = curves(noise=20), np.array([0.0, -1])
    ys, start = np.stack([y, y]), P0 | {"c": 2}
    table = pd.DataFrame({"x": [*X, *X[1:]], "y": [*y, *y[1:]], "g": [0] * 32 + [1] * 31})
    options = {"bounds": {"c": (0, None)}}

    def lows(ys, floors, **more):
        return lsq.fit_many(decay, X, ys, start, bounds={"c": (floors, None)}, **more).conf_int()[
            "c"
        ][0]

    np.testing.assert_array_equal(lows(ys, floors), floors)
    np.testing.assert_array_equal(lows(ys, floors, shared="c"), [0, 0])
    np.testing.assert_array_equal(jax.jit(lows)(ys, floors), floors)
    groups = lsq.fit_groups(decay, table, start, x="x", y="y", by="g", **options)
    np.testing.assert_array_equal(groups.conf_int()["c"][0], [0, 0])
    joint = lsq.fit_joint({"one": lsq.Experiment(decay, X, y)}, start, **options)
    tied = lsq.fit(decay, X, y, {"a": 80, "k": 1, "top": 85}, tied={"c": "top - a"}, **options)
    assert joint.conf_int()["c"][0] == joint["one"].conf_int()["c"][0] == 0
    assert tied.conf_int()["c"][0] == 0 < tied.params["c"]


@pytest.mark.long
@pytest.mark.parametrize("tied", [None, {"c": "s**2"}])
def test_the_delta_method_at_a_fold_is_that_of_the_model_unfolded(tied):
    ys = curves(6) - np.linspace(3.5, 6, 6)[:, None]
    model = decay if tied else lambda x, a, k, s: decay(x, a, k, s**2)
    folded = lsq.fit_many(model, X, ys, {"a": 80, "k": 1, "s": 1}, tied=tied)
    plain = lsq.fit_many(decay, X, ys, P0, bounds={"c": (0, None)})
    assert 1 < plain.at_bound["c"].sum() < 6
    errors = folded.stderr["c"] if tied else folded.derive(lambda p: p["s"] ** 2).stderr
    np.testing.assert_allclose(errors, plain.derive(lambda p: p["c"]).stderr, rtol=0.01)
    np.testing.assert_allclose(*(np.ptp(f.band(2 * X), axis=0) for f in (folded, plain)), rtol=0.01)
    ends = folded.conf_int(method="profile", of=lambda p: p["s"] ** 2)
    np.testing.assert_allclose(ends, plain.conf_int(method="profile")["c"], atol=2e-3)


def test_a_function_that_is_level_at_the_estimate_has_an_error():
    fit = lsq.fit(decay, X, curves(), P0)
    k, error = fit.params["k"], fit.stderr["k"]
    found = fit.derive(lambda p: [(p["k"] - k) ** 2, (p["k"] - k) ** 3, p["k"] ** 2]).stderr
    np.testing.assert_allclose(found, [error**2, error**3, 2 * k * error], rtol=1e-6)


@pytest.mark.long
def test_a_function_keeps_its_own_dof_without_the_model(tmp_path):
    def other(x, b, m):
        return decay(x, b, m, 0)

    experiments = {
        "long": lsq.Experiment(decay, X, curves()),
        "short": lsq.Experiment(other, X[:4], curves(x=X[:4])),
    }
    fit = lsq.fit_joint(experiments, P0 | {"b": 90, "m": 1})
    values, errors = scipy_fit(curves())
    right = 2 * (values[1] + stats.t.ppf([0.025, 0.975], 29) * errors[1])
    fit.save(tmp_path / "first")
    lsq.load(tmp_path / "first").save(tmp_path / "second", data=False)
    for each in fit, lsq.load(tmp_path / "first"), lsq.load(tmp_path / "second"):
        np.testing.assert_allclose(each.conf_int(of=lambda p: 2 * p["k"]), right, rtol=1e-5)
