"""What is said of a fit beside its estimates, held to an equivalent fit or to a distribution."""

import jax
import numpy as np
import pytest
from scipy import stats

import jaxlsq as lsq

T = np.linspace(0, 5, 40)
START = {"a": 80, "k": 1, "c": 3}


def decay(t, a, k, c):
    return a * np.exp(-k * t) + c


def factored(t, a, b, k, c):
    return a * b * np.exp(-k * t) + c


def product(p):
    return p["a"] * p["b"]


MEAN = decay(T, 100, 1.2, 5)
Y = MEAN + np.random.default_rng(0).normal(0, 2, T.size)


@pytest.fixture(scope="module")
def redundant():
    with pytest.warns(lsq.UndeterminedWarning):
        return lsq.fit(factored, T, Y, START | {"a": 5, "b": 10})


@pytest.mark.long
def test_the_profile_of_a_product_of_undetermined_factors_is_that_of_one_parameter(redundant):
    expected = lsq.fit(decay, T, Y, START).conf_int(method="profile", of="a")["a"]
    np.testing.assert_allclose(redundant.conf_int(method="profile", of=product), expected, 2e-4)


@pytest.mark.long
def test_the_profile_of_a_product_of_loose_factors_is_that_of_the_model_rewritten():
    options = {"sigma": 2, "absolute_sigma": True, "priors": {"b": (10, 4)}}
    loose = lsq.fit(factored, T, Y, START | {"a": 5, "b": 10}, **options)
    expected = lsq.fit(decay, T, Y, START, sigma=2, absolute_sigma=True)
    expected = expected.conf_int(method="profile", of="a")["a"]
    np.testing.assert_allclose(loose.conf_int(method="profile", of=product), expected, 2e-4)


@pytest.mark.long
def test_a_bootstrap_leaves_an_undetermined_function_open(redundant):
    def both(p):
        return product(p), p["a"] / p["b"]

    low, high = redundant.conf_int(method="bootstrap", of=both, samples=300)
    assert (low[1], high[1]) == (-np.inf, np.inf)
    np.testing.assert_allclose([low[0], high[0]], redundant.conf_int(of=product), 0.01)


@pytest.mark.parametrize("shared", [None, pytest.param(["k"], marks=pytest.mark.long)])
def test_a_bootstrap_allows_for_leverage_as_its_errors_do(shared):
    y = MEAN * np.random.default_rng(1).normal(1, 0.05, (2, T.size))
    fit = lsq.fit_many(decay, T, y, START, cov="HC3", shared=shared)
    drawn, wald = fit.conf_int(0.68, method="bootstrap", samples=200), fit.conf_int(0.68)
    for name in "ak":
        ratio = np.subtract(*drawn[name]) / np.subtract(*wald[name])
        # Random signs on a few large residuals have wide shoulders.
        assert ((ratio > 0.85) & (ratio < 1.35)).all()


def test_the_noise_of_a_robust_fit_leaves_out_its_outliers():
    y = np.where(np.isin(np.arange(T.size), [5, 20]), 1e4, Y)
    fit = lsq.fit(decay, T, y, START, loss="huber")
    whole = lsq.fit_many(decay, T, y[None], START, loss="huber", shared=[*START])
    assert fit.noise == pytest.approx(whole.noise[0], 1e-4)
    assert fit.noise == pytest.approx(2, 0.25)
    ours, theirs = (np.array(each.band(kind="prediction")) for each in (fit, whole))
    np.testing.assert_allclose(ours, theirs[:, 0], atol=1e-2)


@pytest.mark.parametrize("level", [0.95, 0.99])
@pytest.mark.parametrize(
    ("loss", "readings"),
    [
        ("poisson", stats.poisson),
        (lsq.likelihoods.binomial(21), lambda mean: stats.binom(21, mean / 21)),
        (lsq.likelihoods.rician(2), lambda mean: stats.rice(mean / 2, scale=2)),
    ],
    ids=["poisson", "binomial", "rician"],
)
def test_a_prediction_band_covers_faint_readings(loss, readings, level):
    t = np.linspace(0, 5, 4000)
    y = readings(decay(t, 20, 1.2, 0.05)).rvs(random_state=np.random.default_rng(0))
    fit = lsq.fit(decay, t, y, {"a": 15, "k": 1}, fixed={"c": 0.05}, loss=loss)
    low, high = fit.band(t[::40], level, "prediction")
    new = readings(fit.predict(t[::40]))
    missed = new.cdf(low - 1e-9) + new.sf(high)
    assert low.min() >= 0 and high.max() <= (new.support()[1]).max()
    assert missed.max() < 1.7 * (1 - level)
    assert 0.3 * (1 - level) < missed.mean() < 1.1 * (1 - level)


@pytest.mark.long
def test_diagnostics_do_not_advise_dropping_what_other_data_determine():
    experiments = {
        "product": lsq.Experiment("a*b*exp(-k*x) + c", T, Y),
        "line": lsq.Experiment("b + slope*x", T, 10 + T + Y - MEAN),
    }
    joint = lsq.fit_joint(experiments, START | {"b": 5, "slope": 2})
    assert np.isfinite([*joint["line"].diagnostics().vif.values()]).all()
    advice = [each.advice for each in joint["product"].diagnostics().findings]
    assert any("the other data" in each for each in advice)
    assert not any("take it out" in each for each in advice)


def test_two_loss_functions_have_no_likelihood_ratio():
    def loss(width):
        return lambda mean, y: ((y - mean) / width) ** 2 / 2

    small = lsq.fit(decay, T, Y, START, fixed={"c": 5}, loss=loss(2.0))
    same, other = (lsq.fit(decay, T, Y, START, loss=loss(width)) for width in (2.0, 4.0))
    assert lsq.compare(small, same).lr[1] == pytest.approx((small.sse - same.sse) / 4, 1e-5)
    assert np.isnan(lsq.compare(small, other).lr_pvalue[1])


@pytest.mark.long
def test_a_second_derivative_follows_the_noise_that_is_estimated():
    change = np.random.default_rng(1).normal(0, 2, T.size)

    def rate(by):
        return lsq.fit(decay, T, Y + by * change, START, priors={"k": (1.25, 0.02)}).params["k"]

    with jax.enable_x64(True):
        found = jax.jit(jax.jacfwd(jax.jacfwd(rate)))(0.0)
    assert found == pytest.approx((rate(0.02) - 2 * rate(0) + rate(-0.02)) / 0.02**2, 0.01)
