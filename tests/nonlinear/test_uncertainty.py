"""Losses, covariances, intervals, bands, diagnostics and plots."""

import lmfit
import matplotlib.pyplot as plt
import numpy as np
import pytest
import scipy.optimize
import statsmodels.api as sm

import jaxlsq as lsq
from tests.nonlinear.common import (
    P0,
    TRUTH,
    X,
    assert_agrees,
    curves,
    decay,
    decay_jacobian,
    numpy_decay,
)

DESIGN = np.c_[np.ones(32), X]
SPOILT = 2 + X + np.random.default_rng(0).normal(0, 0.2 + 0.1 * X) + 9 * (np.arange(32) % 11 == 5)


def line(x, intercept, slope):
    return intercept + slope * x


@pytest.mark.parametrize("loss", ["soft_l1", "cauchy"])
def test_a_given_scale_is_scipys(loss):
    fit = lsq.fit(line, X, SPOILT, (0, 0), loss=loss, loss_scale=0.5)
    theirs = scipy.optimize.least_squares(
        lambda p: DESIGN @ p - SPOILT, (0, 0), loss=loss, f_scale=0.5, ftol=1e-15, xtol=1e-15
    )
    np.testing.assert_allclose([*fit.values, fit.cost], [*theirs.x, 2 * theirs.cost], rtol=1e-6)


@pytest.mark.long
@pytest.mark.parametrize(("loss", "norm"), [("huber", "HuberT"), ("tukey", "TukeyBiweight")])
def test_an_estimated_scale_and_its_errors_are_statsmodels(loss, norm):
    theirs = sm.RLM(SPOILT, DESIGN, getattr(sm.robust.norms, norm)()).fit(
        tol=1e-14, maxiter=500, conv="coefs"
    )
    assert_agrees(lsq.fit(line, X, SPOILT, (0, 0), loss=loss), (theirs.params, theirs.bse))
    if loss == "huber":
        batch = lsq.fit_many(line, X, [SPOILT, 1 + 2 * X + 90 * (X == X[7])], (0, 0), loss=loss)
        assert_agrees(batch[0], (theirs.params, theirs.bse), 5e-3)
        np.testing.assert_allclose(batch.values[1], [1, 2], rtol=1e-9)


@pytest.mark.parametrize("scale", [None, 1.0])
def test_a_batch_finds_the_side_of_hubers_threshold_that_each_residual_is_on(scale):
    y = 1 + 2 * X + np.random.default_rng(0).standard_t(3, (3000, 32))
    batch = lsq.fit_many(line, X, y, (0, 0), loss="huber", loss_scale=scale)
    gaps = abs(abs(batch.residuals) / batch.loss_scale[:, None] - 1).min(axis=1)
    for i in np.argsort(gaps)[:30]:
        alone = lsq.fit(line, X, y[i], (0, 0), loss="huber", loss_scale=scale)
        np.testing.assert_allclose(batch[i].cov, alone.cov, rtol=1e-2)


def test_a_residual_exactly_on_hubers_threshold_is_within_it_in_any_units():
    # The line is y = 0, and a quarter of the residuals are one scale long.
    y = np.resize([1, -1, -1, 1, 0.5, -0.5, -0.5, 0.5, *[0] * 8], 32)
    plain = lsq.fit(line, X, y, (1, 1)).cov
    for unit in 0.1, 0.7, 3:
        fit = lsq.fit(line, X, unit * (y + 5), (1, 1), loss="huber", loss_scale=unit)
        np.testing.assert_allclose(fit.cov, unit**2 * plain, rtol=1e-6)


def test_poisson_counts_match_a_glm():
    counts = np.random.default_rng(0).poisson(np.exp(3 - X), (2, 32))
    theirs = sm.GLM(counts[1], DESIGN, sm.families.Poisson()).fit(tol=1e-14)
    assert (counts[1] == 0).any()

    def model(x, intercept, slope):
        return np.exp(line(x, intercept, slope))

    fit = lsq.fit(model, X, counts[1], (0, 0), loss="poisson")
    assert_agrees(fit, (theirs.params, theirs.bse))
    assert (fit.cost, fit.loglik, fit.aic) == pytest.approx(
        (theirs.deviance, theirs.llf, theirs.aic)
    )
    assert_agrees(
        lsq.fit_many(model, X, counts, (0, 0), loss="poisson")[1], (theirs.params, theirs.bse), 1e-3
    )


@pytest.mark.parametrize("cov", ["HC0", "HC3"])
def test_sandwich_errors(cov):
    theirs = sm.WLS(SPOILT, DESIGN, 1 / (1 + X)).fit(cov_type=cov)
    assert_agrees(
        lsq.fit(line, X, SPOILT, (0, 0), weights=1 / (1 + X), cov=cov), (theirs.params, theirs.bse)
    )


def test_intervals_bands_and_derived_values_cover():
    count, new = 20_000, np.array([0.3, 7.0])
    fit = lsq.fit_many(decay, X, curves(count), P0)
    truth = numpy_decay(new, **TRUTH)
    half_life = fit.derive(lambda p: np.log(2) / p["k"])
    checks = [
        *((fit.conf_int()[name], value) for name, value in TRUTH.items()),
        (fit.band(new), truth),
        (fit.band(new, kind="prediction"), curves(count, seed=1, x=new)),
        (half_life.value + np.outer([-2.045, 2.045], half_life.stderr), np.log(2) / 1.2),
        (fit[:4000].conf_int(method="profile")["k"], 1.2),
        (fit[:2000].conf_int(method="bootstrap", samples=399)["k"], 1.2),
    ]
    for (low, high), value in checks:
        covered = np.mean((low < value) & (value < high), axis=0)
        assert np.all((covered > 0.94) & (covered < 0.96)), covered
    gradient = decay_jacobian(new, *fit.values[0])
    half = 2.04523 * np.sqrt(np.diag(gradient @ fit.cov[0] @ gradient.T))
    np.testing.assert_allclose(np.diff(fit[0].band(new), axis=0)[0], 2 * half, rtol=1e-5)


def test_a_determined_combination_of_undetermined_parameters():
    y = curves()
    with pytest.warns(lsq.UndeterminedWarning):
        fit = lsq.fit(lambda x, a, b, k, c: decay(x, a * b, k, c), X, y, (8, 10, 1, 1))
    plain = lsq.fit(decay, X, y, P0)
    assert fit.derive(lambda p: p["a"] * p["b"]) == pytest.approx(
        (plain.params["a"], plain.stderr["a"])
    )
    assert fit.derive(lambda p: p["a"] / p["b"]).stderr == np.inf
    np.testing.assert_allclose(fit.band(X), plain.band(X), rtol=1e-7)


def test_outliers_do_not_mislead_a_ready_models_guess():
    y = curves() + np.bincount([3, 10, 20], [170, -100, 1300], 32)
    fit = lsq.fit(lsq.models.exponential + lsq.models.constant, X, y, loss="tukey")
    assert (
        np.all(abs(fit.values - [*TRUTH.values()]) < 3 * fit.errors)
        and np.isfinite(fit.errors).all()
    )


def test_a_ready_model_starts_where_counts_are_possible():
    counts = np.random.default_rng(0).poisson(30 * np.exp(-2 * X) + 0.5, (200, 32))
    counts[0, 5] = -1
    fit = lsq.fit_many(lsq.models.exponential + lsq.models.constant, X, counts, loss="poisson")
    assert np.flatnonzero(fit.status == lsq.Status.NON_FINITE).tolist() == [0]
    assert np.nanmedian(fit.params["rate"]) == pytest.approx(2, rel=0.05)


def test_profiles_agree_with_lmfit():
    y = curves(noise=15)
    theirs = lmfit.Model(numpy_decay).fit(y, x=X, **P0).conf_interval(sigmas=[0.95])
    for name, ends in lsq.fit(decay, X, y, P0).conf_int(method="profile").items():
        assert ends == pytest.approx([theirs[name][0][1], theirs[name][-1][1]], rel=2e-3)


@pytest.mark.long
def test_an_interval_that_does_not_close_is_open():
    y = np.r_[50, 1.5, np.random.default_rng(0).normal(0, 1, 30)]
    fit = lsq.fit(decay, X, y, P0)
    assert np.isfinite(fit.conf_int()["k"]).all()
    for method in ("profile", "bootstrap"):
        low, high = fit.conf_int(method=method)["k"]
        assert 0 < low < fit.params["k"] and high == np.inf
    assert lsq.fit(decay, X, y, P0, bounds={"k": (0, 40)}).conf_int(method="profile")["k"][1] == 40


def test_diagnostics_and_comparison():
    y = curves()
    straight, curved = lsq.fit(line, X, y, (0, 0)), lsq.fit(decay, X, y, P0)
    influence = sm.OLS(y, DESIGN).fit().get_influence()
    np.testing.assert_allclose(straight.diagnostics().cooks_distance, influence.cooks_distance[0])
    assert straight.diagnostics().reset.pvalue < 1e-6 < curved.diagnostics().reset.pvalue
    assert curved.aic < straight.aic
    assert f"{curved.aic:.6g}"[:5] in str(lsq.compare(straight=straight, curved=curved))


def test_plots_draw_the_data_on_the_axes_they_are_given():
    plt.switch_backend("agg")
    ys = curves(4, 5)
    batch, ax = lsq.fit_many(decay, X, ys, P0), plt.subplots()[1]
    assert batch[0, 0].plot(ax=ax) is ax
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), ys[0, 0])
    np.testing.assert_allclose(
        ax.lines[1].get_ydata(), numpy_decay(ax.lines[1].get_xdata(), *batch.values[0, 0])
    )
    np.testing.assert_array_equal(batch.plot()[1].images[0].get_array(), batch.params["k"])
    assert sum(bar.get_height() for bar in batch.plot("histograms")[1].patches) == 20
    worst = [*map(int, np.unravel_index(batch.rmse.argmax(), (4, 5)))]
    assert batch.plot("worst")[0].get_title().startswith(f"fit {worst}")
    assert batch[0, 0].plot("diagnostics").shape == (2, 2)
    plt.close("all")
