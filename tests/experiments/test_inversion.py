"""Inverse prediction, against Fieller's formula and by its coverage. The data are simulated."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxlsq as lsq
from tests.nonlinear.common import P0, TRUTH, X, curves, decay, numpy_decay

NOISE = np.random.default_rng(1).normal(size=32)


def fieller(x, y, reading, replicates=1):
    slope, intercept = np.polyfit(x, y, 1)
    bound = stats.t.ppf(0.975, len(x) - 2) ** 2 * np.sum((y - intercept - slope * x) ** 2)
    bound, gap = bound / (len(x) - 2), reading - y.mean()
    square = slope**2 - bound / np.sum((x - x.mean()) ** 2)
    ends = np.roots([square, -2 * slope * gap, gap**2 - bound * (1 / replicates + 1 / len(x))])
    return (reading - intercept) / slope, *np.sort(ends) + x.mean()


def test_a_line_has_fiellers_interval_within_the_data_and_beyond():
    y, readings = 2 - 3 * X + NOISE, [-4.0, 1.9, 30.0, -1e4]
    expected = np.transpose([fieller(X, y, each) for each in readings])
    for result in (
        lsq.ols(X, y),
        lsq.ols("y ~ t", {"t": X, "y": y}),
        lsq.fit(lambda x, a, b: a + b * x, X, y, [0, 1]),
    ):
        assert_allclose(result.invert(readings), expected, rtol=1e-7)
        assert_allclose(result.invert(-4, sigma=0.5), fieller(X, y, -4, 4), rtol=1e-7)
    many = lsq.ols_many(X, np.stack([y, 2 * y])).invert(lsq.per_fit([-4, -8]))
    assert_allclose(many, expected[:, [0, 0]], rtol=1e-7)
    back = lsq.linearized("power", np.exp(X), np.exp(y)).invert(np.exp(readings[:3]))
    assert_allclose(np.log(back), expected[:, :3], rtol=1e-7)


def test_a_line_that_may_be_flat_bounds_nothing():
    for result in lsq.ols(X, NOISE), lsq.fit(lambda x, a, b: a + b * x, X, NOISE, [0, 1]):
        assert_allclose(result.invert([0.0, 9.0])[1:], [[-np.inf] * 2, [np.inf] * 2])
        assert_allclose(result.invert(9.0, within=(-1e4, 1e4))[1:], [-1e4, 1e4])


def test_readings_near_a_plateau_and_beyond_it():
    result = lsq.fit(decay, X, curves(), P0)
    a, k, c = result.values
    value, low, high = result.invert(
        readings := np.array([50, 150, c + 0.1, c - 1, c - 30, np.nan])
    )
    assert_allclose(value[:3], -np.log((readings[:3] - c) / a) / k, rtol=1e-9)
    assert np.isnan([*value[3:], *low[4:], *high[4:]]).all()
    assert (high[2:4] == np.inf).all()
    assert_allclose(result.band(low[:4], kind="prediction")[0], readings[:4], rtol=1e-8)
    assert_allclose(result.band(high[:2], kind="prediction")[1], readings[:2], rtol=1e-8)
    exact = result.invert(50, kind="confidence")
    assert_allclose(result.band(exact.low)[0], 50)
    assert result.invert(c - 1, within=(None, 20)).high == 20


def test_a_curve_with_two_branches():
    result = lsq.ols("y ~ x + I(x**2)", {"x": X, "y": 9 - (X - 2) ** 2 + 0.1 * NOISE})
    with pytest.warns(lsq.UndeterminedWarning, match="more than one x"):
        both = result.invert(8)
    left, right = (result.invert(8, within=each) for each in ((None, 2), (2, None)))
    assert_allclose([left.value, right.value], np.sort(np.roots(result.values[::-1] - [0, 0, 8])))
    assert_allclose(both, [np.nan, left.low, right.high])
    assert result.invert(2).low > 4


def test_an_interval_ends_where_the_model_does():
    result = lsq.fit(lambda x, a, n: a * x**n, X, 5 * X**0.7 + 0.3 * NOISE, [1, 1])
    assert result.invert(0.1).low == 0
    logarithm = lsq.ols("y ~ np.log(x)", {"x": X[1:], "y": np.log(X[1:]) + 0.1 * NOISE[1:]})
    expected = fieller(np.log(X[1:]), np.log(X[1:]) + 0.1 * NOISE[1:], -8)
    assert_allclose(np.log(logarithm.invert(-8)), expected, rtol=1e-6)


def test_a_pole_beside_the_data_is_not_crossed():
    result = lsq.fit(lambda x, v, k: v * x / (k + x), X, X / (0.05 + X) + 0.02 * NOISE, [1, 0.1])
    found = result.invert([0, 1.2])
    assert_allclose(found.value, [0, np.nan], atol=1e-12)
    assert_allclose(np.array(found)[1:, 0], 0, atol=0.005)


@pytest.mark.parametrize("loss", ["squared", "poisson"])
def test_coverage_in_a_batch(loss):
    rng, true = np.random.default_rng(2), np.array([0.3, 1.5, 4.0])
    mean = np.broadcast_to(numpy_decay(np.r_[X, true], **TRUTH), (1500, 35))
    y = rng.poisson(mean) if loss == "poisson" else rng.normal(mean, 2)
    _, low, high = lsq.fit_many(decay, X, y[:, :32], P0, loss=loss).invert(lsq.per_fit(y[:, 32:]))
    assert_allclose(((low <= true) & (true <= high)).mean(axis=0), 0.95, atol=0.02)


def test_groups_and_files_give_what_one_fit_does(tmp_path):
    table = pd.DataFrame(
        {"t": np.tile(X, 2), "y": curves(2).ravel(), "g": np.repeat(["b", "a"], 32)}
    )
    result = lsq.fit_groups(decay, table[:-9], P0, x="t", y="y", by="g")
    found = result.invert(lsq.per_fit(pd.Series({"b": 30, "a": 60})), sigma=2)
    assert_allclose(np.array(found)[:, 1], result["b"].invert(30, sigma=2))
    result["a"].save(tmp_path / "fit", data=False)
    loaded = lsq.load(tmp_path / "fit", model=decay)
    assert_allclose(loaded.invert(60, within=(0, 5), sigma=2), np.array(found)[:, 0])
    with pytest.raises(ValueError, match="within="):
        loaded.invert(60)


def test_groups_that_are_fitted_in_parts():
    x = np.r_[np.linspace(0, 5, 40), X]
    table = pd.DataFrame({"t": x, "y": curves(x=x), "g": np.arange(72) // 40})
    result = lsq.fit_groups(decay, table, lambda x, y: P0, x="t", y="y", by="g")
    assert len(result.parts) == 2
    assert_allclose(np.transpose(result.invert(30)), [result[g].invert(30) for g in result])


def test_what_has_no_inverse_is_refused():
    with pytest.raises(TypeError, match="one variable"):
        lsq.ols(np.c_[X, X**2], NOISE).invert(0)
    with pytest.raises(ValueError, match="depends on the other points"):
        lsq.fit(lambda x, a: a * jnp.cumsum(x), X, X**2, [1]).invert(3)
    with pytest.raises(ValueError, match="sigma"):
        lsq.fit(decay, X, curves(), P0, sigma=1 + X).invert(50)
    with pytest.raises(ValueError, match="low end first"):
        lsq.ols(X, NOISE).invert(0, within=(2, 1))
