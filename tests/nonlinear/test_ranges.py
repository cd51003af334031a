"""`x_range`, against SciPy's fit of the points within it. The laws have it with each option."""

import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.optimize import curve_fit

import jaxlsq as lsq
from jaxlsq import models

X = np.linspace(-2, 10, 49)
Y = np.random.default_rng(0).normal(30 * np.sqrt(abs(X)) + 100 * (X > 8), 1)


def power(x, amplitude, exponent):
    return amplitude * x**exponent


def expected(kept, y=Y):
    return curve_fit(power, X[kept], y[kept], (30, 0.5))[0]


def test_nothing_outside_matters():
    """There the model is NaN, y is NaN or infinite, and sigma is zero."""
    kept = (X >= 1) & (X <= 8)
    y = np.where(kept, Y, np.where(X < 0, np.nan, np.inf))
    fit = lsq.fit(models.power_law, X, y, sigma=1.0 * kept, x_range=(1, 8))
    np.testing.assert_allclose(fit.values, expected(kept), rtol=1e-6)
    assert fit.n_obs == kept.sum()
    with pytest.raises(ValueError, match="y is NaN at row 4"):
        lsq.fit(models.power_law, X, y, x_range=(-1, 8))


def test_each_fit_may_have_its_own(tmp_path, monkeypatch):
    high, ys = np.array([5.0, 8.0]), np.array([Y, Y]).clip(0).astype(np.uint16)
    right = [expected((X >= 1) & (end >= X), ys[0]) for end in high]
    found = [lsq.fit_many(power, X, ys, (30, 0.5), x_range=(1, high)).values]
    table = pd.DataFrame({"x": np.tile(X, 2), "y": ys.ravel(), "g": np.repeat(["a", "b"], 49)})
    by_key = (1, pd.Series({"b": 8.0, "a": 5.0}))
    found += [lsq.fit_groups(power, table, (30, 0.5), x="x", y="y", by="g", x_range=by_key).values]
    data, limit = xr.DataArray(ys, dims=("g", "x"), coords={"x": X}), xr.DataArray(high, dims="g")
    found += [lsq.xarray.fit(power, data, "x", (30, 0.5), x_range=(1, limit))["params"].values]
    monkeypatch.setattr("jaxlsq.streaming.BLOCK_POINTS", 49)
    np.save(tmp_path / "y.npy", ys)
    on_disk = np.load(tmp_path / "y.npy", mmap_mode="r")
    found += [lsq.fit_many(power, X, on_disk, (30, 0.5), x_range=(1, high)).values]
    np.testing.assert_allclose(found, [right] * 4, rtol=1e-4)


def test_a_range_by_name_is_that_of_one_output():
    def both(x, amplitude, exponent):
        return {key: power(x[key], amplitude, exponent) for key in x}

    x, y = {"a": X[12:], "b": X[12:]}, {"a": Y[12:], "b": Y[12:]}
    fit = lsq.fit(both, x, y, (30, 0.5), sigma=1, x_range={"a": (None, 8), "b": [(2, 3), (4, 5)]})
    rows = np.r_[12:41, 16:21, 24:29]
    np.testing.assert_allclose(fit.values, expected(rows), rtol=1e-6)


def test_a_square_y_does_not_say_where_x_lies():
    gains = np.linspace(1, 2, len(X))
    y = np.outer(Y, gains)
    with pytest.raises(ValueError, match=r"which axis .* \(49, 1\) or \(1, 49\)"):
        lsq.fit(lambda x, a, b: power(x[:, None], a, b) * gains, X, y, (30, 0.5), x_range=(1, 8))
    fit = lsq.fit(lambda x, a, b: power(x, a, b) * gains, X[:, None], y, (30, 0.5), x_range=(1, 8))
    np.testing.assert_allclose(fit.values, expected((X >= 1) & (X <= 8)), rtol=1e-6)


@pytest.mark.long
def test_the_limits_may_be_traced():
    with jax.enable_x64():
        found = jax.jit(lambda end: lsq.fit(power, X, Y, (30, 0.5), x_range=(1, end)).values)(8.0)
    np.testing.assert_allclose(found, expected((X >= 1) & (X <= 8)), rtol=1e-6)


@pytest.mark.parametrize(
    ("x", "x_range", "message"),
    [
        (X, 5, r"must be \(low, high\)"),
        (X, (1, 2, 3), r"must be \(low, high\)"),
        (X, (8, 1), "low is above its high"),
        (X, (np.nan, 1), "None or a number"),
        (X, (20, 30), "No point is within x_range; x goes from -2 to 10"),
        ({"t": X, "u": X}, (1, 8), "must be a dict"),
        ({"time": X, "u": X}, {"tim": (1, 8)}, "Did you mean 'time'"),
        (np.stack([X, X]), (1, 8), "an x for each point"),
    ],
)
def test_mistakes_are_named(x, x_range, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lsq.fit(power, x, Y, (30, 0.5), x_range=x_range)
