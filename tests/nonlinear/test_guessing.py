"""Starts that are guessed for a batch as a whole. All data are simulated."""

import jax
import numpy as np
import pytest
from scipy.optimize import least_squares

import jaxlsq as lsq
from benchmarks import guesses
from jaxlsq import models
from jaxlsq.problem.guesses import for_loss
from jaxlsq.problem.ready import ReadyGuess

X = np.linspace(900, 1800, 450)
BANDS = sum(models.lorentzian.prefixed(p) for p in ("a_", "b_", "c_")) + models.line


def spectra(*bands):
    y = sum(h / (1 + ((X - c) / g) ** 2) for h, c, g in bands) + 100 + 0.02 * X
    return y + np.random.default_rng(0).normal(0, 4, y.shape)


@pytest.mark.long
def test_a_term_is_the_same_band_in_every_pixel():
    """The first band is absent in half of them; in one, it lies beyond the last."""
    pixel = np.arange(60)[:, None]
    first = 100 * (pixel < 30), np.where(pixel == 7, 1760, 1003), 5
    fits = lsq.fit_many(BANDS, X, spectra(first, (80, 1450, 14), (90, 1660, 20)))
    assert fits.converged.mean() > 0.9
    for name, centre in ("b_center", 1450), ("c_center", 1660):
        np.testing.assert_allclose(fits.params[name][fits.converged], centre, atol=3)
    np.testing.assert_allclose(fits.params["a_center"][:30], first[1][:30, 0], atol=2)


@pytest.mark.long
def test_curves_that_are_unalike_find_their_own_peaks_in_order():
    centres = np.sort(np.random.default_rng(1).permuted(np.tile(X[20::60], (12, 1)), axis=1)[:, :3])
    fits = lsq.fit_many(BANDS, X, spectra(*((90, c[:, None], 9) for c in centres.T)))
    np.testing.assert_allclose(fits.values[:, 1:9:3], centres, atol=2)


def test_a_search_that_goes_astray_spoils_no_fit(monkeypatch):
    """Half of the curves are alike, and are right before the search."""
    centres = np.sort(np.random.default_rng(1).permuted(np.tile(X[20::60], (24, 1)), axis=1)[:, :3])
    centres[:12] = centres[0]
    calls, search = [], ReadyGuess.searched

    def astray(self, fits):
        calls.append(fits)
        found = search(self, fits)
        return found | {"a_center": np.full(24, np.nan)} if len(fits) == 24 else found

    monkeypatch.setattr(ReadyGuess, "searched", astray)
    fits = lsq.fit_many(BANDS, X, spectra(*((90, c[:, None], 9) for c in centres.T)))
    assert 24 in map(len, calls)
    np.testing.assert_allclose(np.sort(fits.values[:12, 1:9:3]), centres[:12], atol=2)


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


@pytest.mark.long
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


def starts_of(model, x, y):
    """Those of a batch with its own x, without the cost of a fit."""
    return model._search_many(x, y, {}, per_fit_x=True)


def padded(array, lengths, fill=None):
    """Each row cut to its length, and filled to twice the longest with `fill` or its last."""
    places = np.arange(2 * lengths.max())
    rows = np.take_along_axis(array, np.minimum(places, lengths[:, None] - 1), axis=1)
    return rows if fill is None else np.where(places < lengths[:, None], rows, fill)


@pytest.mark.parametrize(
    "name",
    [
        "hill",
        "power_law",
        "damped_sine + constant",
        "biexponential",
        "voigt + line",
        "gaussian2d + constant",
        "p1_gaussian + p2_gaussian + p3_gaussian + line",
    ],
)
def test_neither_padding_nor_neighbours_change_a_guess(name):
    case = guesses.CASES[name]
    x, y, _ = guesses.simulate(case, 4, seed=4)
    lengths = case.points - np.arange(4) * (case.points // 8)
    starts = starts_of(
        case.model, jax.tree.map(lambda a: padded(a, lengths), x), padded(y, lengths, np.nan)
    )
    for i, n in enumerate(lengths):
        alone = case.model.guess(jax.tree.map(lambda a, i=i, n=n: a[i, :n], x), y[i, :n])
        assert {k: v[i] for k, v in starts.items()} == pytest.approx(alone, rel=1e-4, abs=0)


def test_a_spike_is_passed_over_however_its_curve_is_padded():
    rng, lengths = np.random.default_rng(0), np.array([20, 14, 9])
    x = np.sort(rng.uniform(0, 1, (3, 20)))
    y = x + rng.normal(0, 0.05, x.shape)
    y[0, 5] = y[1, 13] = y[2, 0] = 50
    y = padded(y, lengths, np.nan)
    for run in for_loss, jax.jit(for_loss, static_argnums=0):
        found = run("huber", padded(x, lengths), y)
        np.testing.assert_allclose(found, np.where(y == 50, np.nan, y), 1e-6)


@pytest.mark.long
def test_a_guess_under_jit_passes_over_a_spike_in_whole_numbers():
    x = np.linspace(0, 100, 64)
    y = np.random.default_rng(0).normal(500 * np.exp(-((x - 40) ** 2) / 50), 10).astype(np.int32)
    y[50] = 30_000
    fit = jax.jit(lambda y: lsq.fit(models.gaussian, x, y, loss="cauchy"))(y)
    np.testing.assert_allclose(fit.values, [500, 40, 5], 0.03)


def test_curves_of_many_lengths_reach_scipys_optimum_without_a_compiled_guess(monkeypatch):
    monkeypatch.delattr("jaxlsq.problem.guesses.trace")
    # Several chunks, of which the first has a curve with no points.
    monkeypatch.setattr("jaxlsq.problem.ready.SEARCHED_POINTS", 1000)
    rng = np.random.default_rng(0)
    lengths, ec50 = rng.integers(8, 41, 50), 10 ** rng.uniform(-8, 2, (50, 1))
    dose = ec50 * 10 ** (4 * np.arange(40) / lengths[:, None] - rng.uniform(1.5, 2.5, (50, 1)))
    y = 5 + 90 / (1 + ec50 / dose) + rng.normal(0, 2, dose.shape)
    y[0] = np.nan
    fits = lsq.fit_many(
        models.hill, padded(dose, lengths), padded(y, lengths, np.nan), per_fit_x=True
    )
    assert list(fits.converged) == [False] + 49 * [True]
    for i, n in enumerate(lengths[1:], 1):

        def residual(p, x=dose[i, :n] / ec50[i], y=y[i, :n]):
            return p[0] + (p[1] - p[0]) / (1 + (np.exp(p[2]) / x) ** p[3]) - y

        assert fits.sse[i] <= 2 * least_squares(residual, [5, 95, 0, 1]).cost * (1 + 1e-6)


@pytest.mark.parametrize("name", ["sine", "hill", "gaussian", "exponential"])
def test_curves_with_nothing_to_find_do_not_disturb_the_others(name):
    model = sum(getattr(models, name).prefixed(p) for p in ("a_", "b_", "c_"))
    x = np.linspace(0.1, 10, 40) + np.zeros((4, 1))
    y = np.exp(-((x - 4) ** 2)) + np.random.default_rng(0).normal(0, 0.02, x.shape)
    y[0], y[1], x[2] = np.nan, 0, 1
    start = {k: v[3] for k, v in starts_of(model, x, y).items()}
    assert start == pytest.approx(model.guess(x[3], y[3]), rel=1e-4)


def test_a_function_in_a_sum_sees_each_curves_own_x():
    def tail(x, size=1.0):
        return size / (x - x[0] + 1)

    x = np.linspace(0, 10, 60) + np.c_[[0, 30, 70]]
    y = models.gaussian(x, 0.3, x[:, :1] + 6, 0.5) + 5 / (x - x[:, :1] + 1)
    starts = starts_of(models.gaussian + tail, x, y)
    np.testing.assert_allclose(starts["center"], [6, 36, 76], rtol=1e-6)


@pytest.mark.long
@pytest.mark.parametrize("how", ["jit", "as on a card"])
def test_the_compiled_search_takes_weights_bounds_and_functions(how, monkeypatch):
    def tail(x, size=1.0):
        return size / (x + 1)

    model, centres = models.gaussian + tail, np.array([3.0, 5, 7])
    x = np.linspace(0, 10, 60) + np.c_[[0, 0.1, 0.2]]
    y = model(x, 1, centres[:, None], 0.3, 2) + models.gaussian(x, 2, 9.5, 0.1)
    sigma, bounds = np.where(x > 9, 1e3, 0.01), {"center": (centres - 1, centres + 1)}

    def found(y):
        fits = lsq.fit_many(model, x, y, sigma=sigma, bounds=bounds, per_fit_x=True)
        return fits.params["center"]

    monkeypatch.setattr("jaxlsq.problem.ready.is_for_card", lambda _: how != "jit")
    np.testing.assert_allclose((jax.jit(found) if how == "jit" else found)(y), centres, atol=1e-3)
