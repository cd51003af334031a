"""Functions of several curves, against one fit of them all and against R's drc. Simulated data."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxlsq as lsq
from benchmarks.datasets import DATA
from tests.nonlinear.common import P0, X, curves, decay
from tests.reference import needs_data

Y = curves(3, noise=1 + 4 * np.exp(-X) * np.array([[1], [2], [0.3]]))


def mixed(g):
    return {"ratio": g[0]["k"] / g[2]["k"], "sum": g[:]["a"].sum() + 9 * g[1]["c"], "k": g[1:]["k"]}


def as_one(cov):
    def model(x, a, k, c):
        return decay(x, a[:, None], k[:, None], c)

    return lsq.fit(model, X, Y, {"a": np.full(3, 80.0), "k": np.ones(3), "c": 1.0}, cov=cov)


@pytest.mark.parametrize("cov", ["classical", pytest.param("HC3", marks=pytest.mark.long)])
def test_a_global_fit_has_the_covariance_between_its_curves(cov, tmp_path):
    result = lsq.fit_many(decay, X, Y, P0, shared=["c"], cov=cov)
    expected = as_one(cov).derive(
        lambda p: {
            "ratio": p["k"][0] / p["k"][2],
            "sum": p["a"].sum() + 9 * p["c"],
            "k": p["k"][1:],
        }
    )
    result.save(tmp_path / "fit")
    each = [result, lsq.load(tmp_path / "fit", model=decay)]
    for found in each + ([lsq.load(tmp_path / "fit")] if cov == "classical" else []):
        jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-5), found.contrast(mixed), expected)
    assert result.contrast(lambda g: g[0]["c"] - g[1]["c"]).stderr < 1e-9


def test_separate_fits_are_independent_and_only_those_read_matter():
    y = curves(2, 2)
    y[1, 1] = np.nan
    result = lsq.fit_many(decay, X, y, P0)
    k, error = result.params["k"], result.stderr["k"]
    found = result.contrast(lambda g: g[:, :]["k"] - g[0, 0]["k"])
    assert_allclose(found.value, k - k[0, 0])
    assert_allclose(found.stderr, np.hypot(error, error[0, 0]) * [[0, 1], [1, 1]])
    with pytest.raises(TypeError, match="Choose a fit"):
        result.contrast(lambda g: g["k"])
    with pytest.raises(TypeError, match="use derive"):
        result[0, 0].contrast(lambda g: g[0])


def test_many_regressions_against_a_control_and_one_that_is_undetermined():
    x = np.tile(X, (3000, 1))
    x[5] = 1
    result = lsq.ols_many(x[..., None], curves(3000))
    found, error = result.contrast(lambda g: g[1:]["x1"] - g[0]["x1"]), result.stderr["x1"]
    assert_allclose(found.stderr, np.hypot(error[1:], error[0]))
    assert found.stderr[4] == np.inf


@pytest.mark.long
def test_under_jit_and_grad():
    def error(y):
        return lsq.fit_many(decay, X, y, P0, shared=["c"]).contrast(mixed).stderr["sum"]

    with jax.enable_x64(True):
        value, slope = jax.jit(lambda y: jax.jvp(error, (y,), (jnp.array(Y - Y[0]),)))(Y.copy())
    assert_allclose(value, error(Y), rtol=1e-6)
    steps = [error(Y + h * (Y - Y[0])) for h in (-1e-3, 1e-3)]
    assert_allclose(slope, np.diff(steps)[0] / 2e-3, rtol=1e-3)


@pytest.mark.long
def test_a_joint_fit():
    def other(x, a, rate, c):
        return decay(x, a, rate, c)

    both = {"A": lsq.Experiment(decay, X, Y[0]), "B": lsq.Experiment(other, X, Y[1])}
    result = lsq.fit_joint(both, P0 | {"rate": 1.0})
    found, at = result.contrast(lambda g: g["A"]["k"] - g["B"]["rate"]), result.names.index
    along = np.eye(4)[at("k")] - np.eye(4)[at("rate")]
    assert_allclose(found, [along @ result.values, np.sqrt(along @ result.cov @ along)])


@needs_data
def test_the_relative_potency_of_two_herbicides():
    def logistic(x, low, high, ed50, b):
        return low + (high - low) / (1 + (x / ed50) ** b)

    table, p0 = pd.read_csv(DATA / "tables/S.alba.csv"), {"low": 1, "high": 4, "ed50": 50, "b": 2}
    result = lsq.fit_groups(
        logistic, table, p0, x="Dose", y="DryMatter", by="Herbicide", shared=["low", "high"]
    )
    ratio, error = result.contrast(lambda g: g["Bentazone"]["ed50"] / g["Glyphosate"]["ed50"])
    assert ratio == pytest.approx(0.42805, abs=0.1 * 0.044)
    assert error == pytest.approx(0.044, rel=0.05)
    assert_allclose(result.contrast(lambda g: g[[*g]]["b"]).stderr, result.stderr["b"])
    with pytest.raises(KeyError, match="No group is called 'Salt'"):
        result.contrast(lambda g: g["Salt"]["b"])


@needs_data
@pytest.mark.long
def test_four_forms_of_selenium():
    def dead(x, ed50, b):
        return x["total"] / (1 + (x["conc"] / ed50) ** -b)

    table = pd.read_csv(DATA / "tables/selenium.csv").query("conc > 0")
    how = {
        "x": ["conc", "total"],
        "y": "dead",
        "by": "type",
        "loss": lsq.likelihoods.binomial("total"),
    }
    apart, common = (
        lsq.fit_groups(dead, table, {"ed50": 200, "b": 1}, shared=shared, **how)
        for shared in (None, ["ed50"])
    )
    assert 2 * (apart.loglik.sum() - common.loglik.sum()) == pytest.approx(123.56, abs=0.01)
    found = apart.contrast(lambda g: np.log(g[1]["ed50"] / g[3]["ed50"]))
    assert_allclose(found.stderr, np.hypot(*(apart.stderr["ed50"] / apart.params["ed50"])[[0, 2]]))
