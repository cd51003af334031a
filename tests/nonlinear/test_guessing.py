"""Starts that are guessed for a batch as a whole. All data are simulated."""

import numpy as np
import pytest

import jaxlsq as lsq
from benchmarks import guesses
from jaxlsq import models

X = np.linspace(900, 1800, 450)
BANDS = sum(models.lorentzian.prefixed(p) for p in ("a_", "b_", "c_")) + models.line


def spectra(*bands):
    y = sum(h / (1 + ((X - c) / g) ** 2) for h, c, g in bands) + 100 + 0.02 * X
    return y + np.random.default_rng(0).normal(0, 4, y.shape)


def test_a_term_is_the_same_band_in_every_pixel():
    """The first band is absent in half of them; in one, it lies beyond the last."""
    pixel = np.arange(60)[:, None]
    first = 100 * (pixel < 30), np.where(pixel == 7, 1760, 1003), 5
    fits = lsq.fit_many(BANDS, X, spectra(first, (80, 1450, 14), (90, 1660, 20)))
    assert fits.converged.mean() > 0.9
    for name, centre in ("b_center", 1450), ("c_center", 1660):
        np.testing.assert_allclose(fits.params[name][fits.converged], centre, atol=3)
    np.testing.assert_allclose(fits.params["a_center"][:30], first[1][:30, 0], atol=2)


def test_curves_that_are_unalike_find_their_own_peaks_in_order():
    centres = np.sort(np.random.default_rng(1).permuted(np.tile(X[20::60], (12, 1)), axis=1)[:, :3])
    fits = lsq.fit_many(BANDS, X, spectra(*((90, c[:, None], 9) for c in centres.T)))
    np.testing.assert_allclose(fits.values[:, 1:9:3], centres, atol=2)


@pytest.mark.parametrize("name", ["hill", "lorentzian + line", "exponential + constant"])
def test_a_dictionary_leads_to_the_optimum(name):
    row = guesses.measure(guesses.CASES[name], curves=100, seed=5, one_x=True)
    assert row["right"] == row["curves"] == 100


@pytest.mark.parametrize("shape", ["one", "common", "own", "own x"])
def test_a_guess_honours_sigma(shape):
    x, model = np.linspace(0, 10, 80), models.gaussian + models.constant
    y = model(x, 2, 3, 0.4, 1) + np.random.default_rng(0).normal(0, 0.05, (3, 80))
    y[:, 60:64], sigma = 50, np.where((np.arange(80) // 4) == 15, 1e3, 0.05)
    if shape == "one":
        fit = lsq.fit(model, x, y[0], sigma=sigma)
    else:
        x = lsq.per_fit(x + np.c_[[0, 1e-9, 0]]) if shape == "own x" else x
        fit = lsq.fit_many(model, x, y, sigma=sigma * ([[1], [2], [3]] if shape == "own" else 1))
    np.testing.assert_allclose(fit.params["center"], 3, atol=0.05)


@pytest.mark.long
def test_masks_starts_and_shared_parameters_go_with_a_guess():
    x, model = np.linspace(0, 10, 80), models.gaussian + models.constant
    centres = np.linspace(1, 9, 6).reshape(2, 3)
    y = model(x, 2, centres[..., None], 0.4, 1) + np.random.default_rng(0).normal(0, 0.05, 80)
    mask, y[0, 1] = centres != centres[0, 1], np.inf
    for options in {}, {"starts": 2}, {"shared": "sigma"}, {"p0": {"offset": 0.5}}:
        fits = lsq.fit_many(model, x, y, mask=mask, **options)
        np.testing.assert_allclose(
            fits.params["center"], np.where(mask, centres, np.nan), atol=0.05
        )


def test_thirty_peaks_are_found():
    x, centres = np.linspace(0, 60, 1500), np.arange(1.0, 60, 2)
    y = np.exp(-8 * (x[:, None] - centres) ** 2) @ np.linspace(3, 9, 30) + 1
    y += np.random.default_rng(0).normal(0, 0.1, len(x))
    start = (guesses.peaks(*["gaussian"] * 30) + models.constant).guess(x, y)
    np.testing.assert_allclose([*start.values()][1::3], centres, atol=0.03)


@pytest.mark.long
def test_curves_that_the_model_cannot_describe_do_not_hide_a_wrong_guess():
    """Half of the pixels have a fringe. In a few others the first band is elsewhere."""
    pixel = np.arange(60)[:, None]
    centres = np.where(pixel < 3, 1200, 1003)
    y = spectra((60, centres, 5), (80, 1450, 14), (90, 1660, 20))
    fits = lsq.fit_many(BANDS, X, y + 12 * np.sin(X / 5 + pixel) * (pixel >= 30))
    np.testing.assert_allclose(fits.params["a_center"], centres[:, 0], atol=3)


@pytest.mark.parametrize("own_x", [False, True])
def test_each_fit_takes_the_peak_inside_its_own_bounds(own_x):
    x, model, c = (
        np.linspace(0, 100, 150),
        models.gaussian + models.constant,
        np.linspace(15, 85, 9),
    )
    y = model(x, 30, c[:, None], 3, 7) + model(x, 36, (c[:, None] + 40) % 100, 2, 0)
    y += np.random.default_rng(0).normal(0, 1, y.shape)
    x = lsq.per_fit(x + 1e-9 * c[:, None]) if own_x else x
    fits = lsq.fit_many(model, x, y, bounds={"center": (c - 8, c + 8)})
    np.testing.assert_allclose(fits.params["center"], c, atol=1)
