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
def test_many_curves_have_the_errors_of_the_restricted_noise():
    y = lines(60, rho=0.7)
    fit = lsq.fit_many(line, X, y, [0, 1], correlation="ar1", shared=["noise_rho"])
    (sd, rho), design = restricted(y), np.vander(X, 2, increasing=True)
    cov = sd**2 * np.linalg.inv(design.T @ np.linalg.solve(rho**LAGS, design))
    # The scoring finds the correlation to 1e-3, which moves a variance by five times as much.
    assert_allclose(fit.cov[5, :2, :2], cov, 5e-3)
    error = (design[-1] @ cov @ design[-1]) ** 0.5
    assert fit[5].derive(lambda p: line(5, p["a"], p["b"])).stderr == pytest.approx(error, 2e-3)
    difference = fit.contrast(lambda g: g[1]["b"] - g[2]["b"]).stderr
    assert difference == pytest.approx((2 * cov[1, 1]) ** 0.5, 2e-3)
    low, high = fit[5].band(5.0, kind="prediction")
    assert high - low == pytest.approx(2 * 1.96 * np.hypot(sd, error), 0.02)
    for how in {}, {"method": "profile"}, {"method": "bootstrap", "samples": 200}:
        low, high = fit.conf_int(of="b", **how)["b"]
        assert np.mean(high - low) == pytest.approx(2 * 1.96 * cov[1, 1] ** 0.5, 0.05), how


@long
def test_a_scatter_that_the_bias_has_put_at_zero_is_found():
    x, sigma = np.arange(4.0), np.array([1, 1.2, 1.4, 1.6])
    y = np.random.default_rng(0).normal(line(x, 1, 3), np.hypot(sigma, 1), (1000, 4))
    fit = lsq.fit_many(line, x, y, [0, 1], sigma=sigma, noise="scatter", shared=["noise_sd"])
    contrasts = linalg.null_space((design := np.vander(x, 2, increasing=True)).T)

    def cost(sd):
        cov = contrasts.T * (sigma**2 + sd**2) @ contrasts
        squares = (y @ contrasts).T @ (y @ contrasts) / len(y)
        return np.linalg.slogdet(cov)[1] + np.trace(np.linalg.solve(cov, squares))

    sd = optimize.minimize_scalar(cost, bounds=(0, 3)).x
    assert fit.shared.params["noise_sd"] == 0
    assert fit[0].conf_int(1e-9)["noise_sd"][0] == pytest.approx(sd, 2e-3)
    low, high = fit[0].conf_int()["noise_sd"]
    assert 0.75 < low < 1 < high < 1.25
    assert fit.conf_int(method="profile", of="noise_sd")["noise_sd"][1][0] > 1
    cov = np.linalg.inv(design.T / (sigma**2 + sd**2) @ design)
    assert_allclose(fit.errors[0, :2], cov.diagonal() ** 0.5, 5e-3)
    assert "REML" in str(fit.summary())


@long
def test_a_noise_that_has_run_off_leaves_no_errors():
    def decay(t, a, k, c):
        return a * np.exp(-k * t) + c

    mean = decay(t := np.linspace(0, 5, 6), 100, 1, 4)
    y = np.random.default_rng(0).normal(mean, 0.2 * mean**0.7, (400, 6))[200:]
    fit = lsq.fit_many(decay, t, y, [90, 1, 3], noise="power", shared=["noise_sd", "noise_power"])
    assert not np.isfinite(fit.errors[:, :3]).any()


@long
def test_a_shared_error_allows_for_the_weights_that_the_curves_find():
    rng, x, covered = np.random.default_rng(0), np.linspace(0, 5, 6), []
    for _ in range(150):
        y = line(x, 10, 3) * rng.normal(1, 0.05, (40, 6))
        fit = lsq.fit_many(line, x, y, [9, 2], noise="proportional", shared="b")
        low, high = fit[0].conf_int()["b"]
        covered.append(low < 3 < high)
    assert 0.91 < np.mean(covered) < 0.99


@long
def test_the_profile_of_a_flexible_curve_with_serial_noise_is_near_its_default_interval():
    rng, x, lags = np.random.default_rng(6), np.linspace(-1, 1, 60), np.arange(60)
    y = rng.normal(size=(12, 60)) @ np.linalg.cholesky(0.5 ** abs(lags - lags[:, None])).T
    design = np.polynomial.legendre.legvander(x, 11)
    fit = lsq.fit_many(lambda x, c: design @ c, x, y, {"c": np.zeros(12)}, correlation="ar1")
    widths = (np.diff(fit.conf_int(method=how)["c"], axis=0) for how in ("profile", "wald"))
    assert_allclose(np.divide(*widths), 1, atol=0.5)


@long
def test_an_experiment_with_plain_noise_has_its_band_beside_one_with_serial_noise():
    y, design = lines(2), np.polynomial.legendre.legvander(X / 2.5 - 1, 6)
    plain = lsq.Experiment(line, X, y[0])
    serial = lsq.Experiment(lambda x, c: design @ c, X, y[1], correlation="ar1")
    joint = lsq.fit_joint({"plain": plain, "serial": serial}, {"a": 0, "b": 1, "c": np.zeros(7)})
    expected = lsq.fit(line, X, y[0], [0, 1]).band(1.0, kind="prediction")
    assert_allclose(joint["plain"].band(1.0, kind="prediction"), expected, 1e-4)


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
