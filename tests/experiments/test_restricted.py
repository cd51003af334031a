"""The intervals of a noise's own parameters, against restricted likelihoods written out.

The data are simulated.
"""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, optimize

import jaxlsq as lsq

X = np.linspace(0, 5, 16)
LAGS = abs(np.arange(16) - np.arange(16)[:, None])
long = pytest.mark.long


def line(x, a, b):
    return a + b * x


def lines(count, rho=0.5):
    noise = np.random.default_rng(0).normal(0, 2, (count, len(X)))
    return line(X, 1, 3) + noise @ np.linalg.cholesky(rho**LAGS).T


def restricted(y):
    """The deviation and the correlation that make the contrasts of these lines likeliest."""
    contrasts = linalg.null_space(np.vander(X, 2).T)
    scatter = (y @ contrasts).T @ (y @ contrasts) / len(y)

    def cost(p):
        cov = p[0] ** 2 * contrasts.T @ p[1] ** LAGS @ contrasts
        return np.linalg.slogdet(cov)[1] + np.trace(np.linalg.solve(cov, scatter))

    return optimize.minimize(cost, [2, 0.5], bounds=[(1, 4), (0, 0.9)], tol=1e-12).x


@long
def test_many_curves_have_intervals_about_the_restricted_estimates(tmp_path):
    y = lines(500)
    fit = lsq.fit_many(line, X, y, [0, 1], correlation="ar1", shared=["noise_rho"])
    sd, rho = restricted(y)
    narrow = fit[3].conf_int(1e-9)
    assert_allclose([narrow["noise_sd"][0], narrow["noise_rho"][0]], [sd, rho], atol=1e-3)
    low, high = fit[3].conf_int()["noise_rho"]
    assert fit.shared.params["noise_rho"] < 0.35 < low < 0.5 < high < low + 0.06
    error = fit.shared.stderr["noise_rho"]
    assert error == pytest.approx(rho - fit.shared.params["noise_rho"], abs=1e-3)
    assert fit.derive(lambda p: 2 * p["noise_rho"]).stderr[0] == pytest.approx(2 * error)
    assert fit.contrast(lambda g: g[7]["noise_rho"]).stderr == pytest.approx(error)
    assert "REML" in str(fit.summary())
    fit.save(tmp_path / "fit", data=False)
    loaded = lsq.load(tmp_path / "fit")
    assert_allclose(loaded.errors, fit.errors)
    assert_allclose(loaded[3].conf_int()["noise_rho"], (low, high))


@long
def test_one_fit_of_all_the_curves_has_the_same_bias_as_a_global_one():
    y = lines(20)
    apart = lsq.fit_many(line, X, y, [0, 1], correlation="ar1", shared=["noise_rho"])

    def together(y):
        start, series = [np.zeros((20, 1)), np.ones((20, 1))], np.indices(y.shape)[0]
        fit = lsq.fit(line, X, y, start, correlation="ar1", groups=series)
        return fit.stderr["noise_rho"], *fit.conf_int()["noise_rho"]

    expected = apart.shared.stderr["noise_rho"], *apart[0].conf_int()["noise_rho"]
    assert_allclose(together(y), expected, 1e-4)
    with jax.enable_x64():
        assert_allclose(jax.jit(together)(y), expected, 1e-4)


@long
def test_intervals_of_the_noise_cover_in_short_series():
    x = np.arange(32.0)
    noise = np.random.default_rng(1).normal(0, 2, (3000, 32))
    y = x + noise @ np.linalg.cholesky(0.5 ** abs(x - x[:, None])).T
    ends = lsq.fit_many(line, x, y, [0, 1], correlation="ar1").conf_int()
    for name, truth in ("noise_sd", 2), ("noise_rho", 0.5):
        assert 0.93 < np.mean((ends[name][0] < truth) & (truth < ends[name][1])) < 0.97


@long
def test_the_restricted_estimates_leave_other_derivatives_alone():
    def ends(y):
        found = lsq.fit(line, X, y, [0, 1], noise="scatter", sigma=1).conf_int()
        return jax.numpy.stack([found["a"][1], found["noise_sd"][1]])

    y, along = lines(2, rho=0.0)
    with jax.enable_x64():
        slopes = np.asarray(jax.jit(jax.jacrev(ends))(y))
        expected = (ends(y + 1e-4 * along)[0] - ends(y - 1e-4 * along)[0]) / 2e-4
    assert slopes[0] @ along == pytest.approx(float(expected), 1e-5)
    assert not np.isfinite(slopes[1]).any()


@long
@pytest.mark.parametrize("shared", [None, ["noise_rho"]])
def test_the_restricted_estimates_do_not_depend_on_the_kind_of_errors(shared):
    def centre(y, cov):
        how = {"correlation": "ar1", "groups": np.arange(16) // 8, "shared": shared}
        ends = lsq.fit_many(line, X, y, [0, 1], cov=cov, **how).conf_int(1e-9)
        return ends["noise_sd"][0], ends["noise_rho"][0]

    y = lines(6)[3:]
    assert_allclose(centre(y, "cluster"), centre(y, "classical"), 1e-4)


@long
def test_a_bootstrap_whose_refits_reach_a_bound_reaches_it_too():
    fit = lsq.fit_many(line, X, lines(12), [0, 1], correlation="ar1", bounds={"noise_rho": (0, 1)})
    is_weak = (fit.params["noise_rho"] > 0) & (fit.params["noise_rho"] < 0.3)
    low, high = fit.conf_int(method="bootstrap", samples=200)["noise_rho"]
    assert is_weak.sum() > 3
    assert (low[is_weak] == 0).all()
    assert (high[is_weak] > 0.5).all()
