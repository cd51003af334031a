"""The estimated scale of a robust loss: its fixed point, and data that would make it collapse."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxlsq as lsq
from tests.nonlinear.common import P0, X, curves, decay


@pytest.mark.parametrize("points", [len(X), len(X) - 1])
def test_the_scale_is_that_of_the_median_residual_after_few_steps(points):
    ys = np.array(curves(200))
    ys[:, points:], ys[::2, 5] = np.nan, 30
    fits = lsq.fit_many(decay, X, ys, P0, loss="huber")
    median = np.nanmedian(abs(fits.residuals), axis=1)
    np.testing.assert_allclose(fits.loss_scale, 1.345 * median / 0.67449, rtol=3e-3)
    assert fits.converged.all()
    assert fits.steps.mean() < 11


@pytest.mark.parametrize("floor", [0, 100])
@pytest.mark.parametrize("loss", ["huber", "tukey"])
def test_responses_that_are_clipped_to_a_floor_do_not_hide_the_noise(floor, loss):
    """Simulated: a narrow peak whose baseline is stored as exactly its floor."""

    def peak(x, height, place, width):
        return floor + height * np.exp(-0.5 * ((x - place) / width) ** 2)

    rng, x, truth = np.random.default_rng(0), np.linspace(-10, 10, 101), (10, 0, 1)
    ys = np.where(abs(x) < 3, peak(x, *truth) + rng.normal(0, 0.3, (300, len(x))), floor)
    fits = lsq.fit_many(peak, x, ys, (8, 0.2, 1.2), loss=loss)
    assert fits.converged.all()
    scatter = np.nanstd(fits.values, axis=0)
    assert (scatter < [0.25, 0.03, 0.03]).all()
    # The classical errors of least squares take the baseline for noiseless points too.
    plain = lsq.fit_many(peak, x, ys, (8, 0.2, 1.2))
    assert (np.median(fits.errors / plain.errors, axis=0) > 0.6).all()


def test_exact_data_with_an_outlier_are_fitted_exactly():
    y = np.where(np.arange(len(X)) == 4, 90, 5 * np.exp(-0.8 * X) + 1)
    np.testing.assert_allclose(lsq.fit(decay, X, y, P0, loss="huber").values, (5, 0.8, 1), 1e-9)


def test_a_start_that_meets_most_equations_exactly_is_left():
    clean = np.sin(np.linspace(0, 3, 12))
    y = clean + np.random.default_rng(1).normal(0, 0.1, 12)

    def residual(p):
        return p - y, 3 * jnp.diff(p, 2), 0.01 * p

    fit, other = (lsq.least_squares(residual, p0, loss="huber") for p0 in (np.zeros(12), y))
    np.testing.assert_allclose(fit.values, other.values, atol=1e-7)
    assert np.std(fit.values - clean) < 0.1


@pytest.mark.long
def test_one_response_among_zeros_determines_nothing_precisely():
    ys = np.zeros((2, len(X)))
    ys[0, 0], ys[0, 2], ys[1, 9] = 110, 50, 7
    fits = lsq.fit_many(decay, X, ys, P0, loss="huber")
    assert (fits.loss_scale > 1).all()
    assert not (fits.stderr["k"] < 0.05 * abs(fits.params["k"])).any()


@pytest.mark.parametrize("options", [{}, {"priors": {"c": (4, 1)}}, {"loss_scale": 0.3}])
def test_huber_does_not_heed_how_far_off_an_outlier_is(options):
    ys = np.array(curves(1)).repeat(2, axis=0)
    ys[:, 9] = 1e3, 9.97e36
    ys[:, np.arange(len(X)) != 9] /= 10
    fits = lsq.fit_many(decay, X, ys, P0, loss="huber", **options)
    np.testing.assert_allclose(*fits.loss_scale, rtol=0.02)
    np.testing.assert_allclose(*fits.errors, rtol=0.02)
    assert (abs(np.subtract(*fits.values)) < 0.05 * fits.errors[0]).all()
