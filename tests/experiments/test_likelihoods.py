"""Likelihoods as losses, against direct maxima of SciPy's densities. All data are simulated."""

import jax
import numpy as np
import pandas as pd
import pytest
import xarray
from scipy import optimize, stats

import jaxlsq as lsq
import jaxlsq.xarray
from benchmarks.workloads import WORKLOADS
from jaxlsq import likelihoods
from tests.nonlinear.common import BACKENDS, X

TRIALS, TRUTH = 40 + np.arange(32), {"a": 30.0, "k": 0.5}


def model(x, a, k):
    return a * np.exp(-k * x)


def student(mean, y):
    return 2.5 * np.log1p((y - mean) ** 2 / 4)


CASES = {
    "rician": (likelihoods.rician(3.0), lambda mean: stats.rice(mean / 3, scale=3)),
    "binomial": (likelihoods.binomial(TRIALS), lambda mean: stats.binom(TRIALS, mean / TRIALS)),
    "gaussian": (
        likelihoods.gaussian(lambda m: 0.2 + 0.1 * m),
        lambda m: stats.norm(m, 0.2 + 0.1 * m),
    ),
    "function": (student, lambda mean: stats.t(4, mean)),
}


def simulated(name, *batch):
    return CASES[name][1](model(X, **TRUTH)).rvs((*batch, 32), random_state=0) * 1.0


def log_likelihood(name, y, params):
    density = CASES[name][1](model(X, *params))
    return np.nansum((density.logpmf if name == "binomial" else density.logpdf)(y))


@pytest.mark.long
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CASES)
def test_a_fit_is_the_maximum(name, backend):
    y = simulated(name)
    y[7] = np.nan
    best = optimize.minimize(
        lambda p: -log_likelihood(name, y, p), [30, 0.5], method="Nelder-Mead", tol=1e-10
    )
    fit = lsq.fit(model, X, y, [20, 1], loss=CASES[name][0], backend=backend, missing="omit")
    np.testing.assert_allclose(fit.values, best.x, rtol=1e-6)
    constant = 31 * stats.t.logpdf(0, 4) if name == "function" else 0
    assert fit.loglik + constant == pytest.approx(-best.fun)
    assert "information" in fit.summary()


@pytest.mark.parametrize("name", CASES)
def test_intervals_cover(name):
    fits = lsq.fit_many(
        model, X, simulated(name, 2000), [20, 1], loss=CASES[name][0], bounds={"k": (0, 9)}
    )
    assert fits.converged.all() and fits.backend == "fused"
    for low, high in fits.conf_int()["k"], fits[:1000].conf_int(method="profile", of="k")["k"]:
        assert 0.93 <= np.mean((low < 0.5) & (0.5 < high)) <= 0.97
    if name != "function":
        ends = [fits[0].conf_int(method=method)["k"] for method in ("wald", "bootstrap")]
        np.testing.assert_allclose(*ends, atol=0.5 * fits.errors[0, 1])
        assert np.diff(fits[0].band(kind="prediction"), axis=0).min() > 1


def test_spots_with_read_noise_reach_the_cramer_rao_bound():
    spot, rng, truth = WORKLOADS["spot"], np.random.default_rng(0), np.array([60, 4, 4, 1.3, 2])
    x = np.indices((9, 9), float).reshape(2, -1)
    mean = spot.build(np)(x, *truth)
    ys = rng.poisson(mean, (8000, 81)) + rng.normal(0, 2, (8000, 81))
    fits = lsq.fit_many(spot.model, x, ys, truth * 1.1, loss=likelihoods.poisson_gaussian(2.0))
    # The exact information of one pixel, from the convolution of the two distributions.
    seen, counts = np.linspace(-15, 120, 1500)[:, None], np.arange(130)[:, None]
    blur, poisson = stats.norm.pdf(seen, counts.T, 2), stats.poisson.pmf(counts, mean)
    information = np.trapezoid(
        (blur @ (poisson * (counts / mean - 1))) ** 2 / (blur @ poisson), seen, axis=0
    )
    slopes = optimize.approx_fprime(truth, lambda p: spot.build(np)(x, *p))
    bound = np.sqrt(np.diag(np.linalg.inv(slopes.T * information @ slopes)))
    assert fits.converged.all() and (ys < 0).any(axis=1).mean() > 0.99, (
        "most spots have a negative count"
    )
    np.testing.assert_allclose(
        [fits.values.std(axis=0), fits.errors.mean(axis=0)], [bound] * 2, 0.05
    )


def test_the_scale_may_be_a_column_or_a_data_array():
    ys = simulated("binomial", 2)
    expected = lsq.fit_many(model, X, ys, [20, 1], loss=CASES["binomial"][0]).values
    table = pd.DataFrame(
        {"g": np.arange(2).repeat(32), "x": np.tile(X, 2), "y": ys.ravel(), "n": np.tile(TRIALS, 2)}
    )
    groups = lsq.fit_groups(
        model, table, [20, 1], x="x", y="y", by="g", loss=likelihoods.binomial("n")
    )
    loss = likelihoods.binomial(xarray.DataArray(TRIALS, dims="t"))
    labelled = jaxlsq.xarray.fit(
        model, xarray.DataArray(ys, {"t": X}, ("g", "t")), "t", [20, 1], loss=loss
    )
    np.testing.assert_allclose([groups.values, labelled.params], [expected] * 2, rtol=1e-6)


@pytest.mark.long
@pytest.mark.parametrize("name", ["rician", "function"])
def test_the_gradient_is_that_of_differences(name):
    def rate(by):
        loss = likelihoods.rician(3 + by) if name == "rician" else student
        return lsq.fit(model, X, simulated(name) + by * X, [20, 1], loss=loss).params["k"]

    with jax.enable_x64(True):
        slope = float(jax.jit(jax.grad(rate))(0.0))
    assert slope == pytest.approx((rate(1e-4) - rate(-1e-4)) / 2e-4, 1e-4)


@pytest.mark.long
@pytest.mark.parametrize("way", ["sd", "joint"])
def test_a_loss_may_have_a_traced_constant(way):
    ys = simulated("gaussian", 2)

    def found(size):
        def loss(mean, y, size=size):
            return (size + 1) / 2 * np.log1p((y - mean) ** 2 / size)

        if way == "joint":
            both = {"u": loss, "v": lambda mean, y: loss(mean, y, 2 * size)}
            both = {k: lsq.Experiment(model, X, ys[i], loss=both[k]) for i, k in enumerate(both)}
            fit = lsq.fit_joint(both, TRUTH)
        else:
            sd = likelihoods.gaussian(lambda mean: 0.2 + size * mean / 30)
            fit = lsq.fit(model, X, ys[0], TRUTH, loss=sd)
        figures = [fit.params["a"], fit.stderr["a"], fit.loglik, *[fit.chi2] * (way == "sd")]
        return jax.numpy.stack(figures).ravel()

    with jax.enable_x64():
        value, slope = jax.jit(lambda size: jax.jvp(found, (size,), (1.0,)))(3.0)
        np.testing.assert_allclose(value, found(3.0), 1e-4)
        np.testing.assert_allclose(slope, (found(3.01) - found(2.99)) / 0.02, 5e-3)


@pytest.mark.parametrize("factor", [1, 0.5, 30])
def test_a_loss_that_is_linear_in_the_model_has_the_errors_of_its_curvature(factor):
    """Events that are not Gaussian, so the squares of the scores would give other errors."""
    events = np.random.default_rng(0).uniform(-3, 3, 64)

    def log_density(x, mu, s):
        return -(((x - mu) / s) ** 2) / 2 - np.log(s)

    fit = lsq.fit(log_density, events, factor + 0 * events, [1, 1], loss=lambda mean, y: -y * mean)
    np.testing.assert_allclose(fit.values, [events.mean(), events.std()], 1e-4)
    np.testing.assert_allclose(
        fit.errors, events.std() / np.sqrt([64 * factor, 128 * factor]), 1e-4
    )


def test_a_point_with_no_trials_is_no_observation():
    trials, y = TRIALS * (np.arange(32) % 9 != 2), simulated("binomial")
    kept = trials > 0
    fit = lsq.fit(model, X, y * kept, [20, 1], loss=likelihoods.binomial(trials))
    table = pd.DataFrame({"g": 0, "x": X, "y": y * kept, "n": trials})
    loss = likelihoods.binomial("n")
    group = lsq.fit_groups(model, table, [20, 1], x="x", y="y", by="g", loss=loss)[0]
    less = lsq.fit(model, X[kept], y[kept], [20, 1], loss=likelihoods.binomial(trials[kept]))
    for name in "values", "errors", "dof", "loglik", "chi2", "chi2_pvalue":
        np.testing.assert_allclose(
            [getattr(fit, name), getattr(group, name)], [getattr(less, name)] * 2, 1e-3
        )


@pytest.mark.long
def test_a_changed_constant_changes_the_fit():
    def with_noise(sd):
        return lsq.fit(
            model, X, simulated("gaussian"), [20, 1], loss=lambda m, y: ((m - y) / sd) ** 2 / 2
        )

    np.testing.assert_allclose(with_noise(3.0).errors, 3 * with_noise(1.0).errors)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"loss": likelihoods.rician(0)}, "sigma=0 must be positive"),
        ({"loss": likelihoods.poisson_gaussian(-1)}, "read_noise=-1"),
        ({"loss": likelihoods.rician(1), "sigma": 1}, "leave sigma"),
        ({"loss": student, "sigma": 2}, "takes no sigma"),
        ({"loss": likelihoods.gaussian(lambda mean: mean - 1)}, "at row 19.*sd is not positive"),
        ({"loss": likelihoods.binomial(50)}, "whole numbers of successes"),
        ({"loss": lambda mean, y: np.log(mean - y)}, "likelihood is not finite"),
        ({"loss": lambda mean, y: (mean - y) * X}, "one number for one point"),
    ],
)
def test_bad_input_names_its_cause(options, words):
    with pytest.raises((ValueError, lsq.ConvergenceError), match=words):
        lsq.fit(model, X, simulated("rician"), [20, 1], **options)
