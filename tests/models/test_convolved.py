"""Convolution against closed forms: a Gaussian response makes known shapes."""

import pickle
import warnings

import jax
import numpy as np
import pytest
from scipy import special, stats

import jaxlsq as lsq
from jaxlsq import models

T = np.linspace(2, 27, 401)
RESPONSE = 50 * stats.norm.pdf(T, 5, 0.3)
LIFETIMES = models.biexponential.convolved(RESPONSE, shift=True) + models.constant
TRUTH = (9000, 1.4, 3000, 0.25, 0.21, 6)


def decay(t, amplitude, rate, shift=0.0):
    return amplitude / rate * stats.exponnorm.pdf(t, 1 / (0.3 * rate), 5 + shift, 0.3)


MEAN = decay(T, 9000, 1.4, 0.21) + decay(T, 3000, 0.25, 0.21) + 6
COUNTS = np.random.default_rng(0).poisson(MEAN, (60, T.size))


@pytest.mark.parametrize("shift", [0, 0.21, -0.4])
@pytest.mark.parametrize(
    ("model", "more"),
    [
        (models.exponential, ()),
        (models.stretched_exponential, (1,)),
        (models.expression("a*exp(-k*x)"), ()),
    ],
)
def test_a_decay_begins_at_the_response(model, more, shift):
    """The step is a fifth of the response's deviation."""
    found = model.convolved(RESPONSE, shift=True)(T, 2, 0.8, *more, shift)
    np.testing.assert_allclose(found, decay(T, 2, 0.8, shift), atol=1e-3)
    anywhere, fine = np.random.default_rng(0).uniform(0, 30, 50), np.linspace(3, 7, 150)
    response = fine, stats.norm.pdf(fine, 5, 0.3)
    found = model.convolved(response, shift=True)(anywhere, 2, 0.8, *more, shift)
    np.testing.assert_allclose(found, decay(anywhere, 2, 0.8, shift), atol=3e-3)


def test_a_peak_is_broadened_where_it_stands():
    expected = 2 * np.pi * 0.4 * special.voigt_profile(T - 15, 0.3, 0.4) + 0.1 * T + 1
    model, uneven = models.lorentzian + models.line, np.linspace(-1.4, 1.4, 201) ** 3
    pair = (uneven, stats.norm.pdf(uneven, 0, 0.3))
    for response, way in ((RESPONSE, 1), (RESPONSE[::-1], -1), (pair, 1)):
        seen, x, y = model.convolved(response), T[::way], expected[::way]
        np.testing.assert_allclose(seen(x, 2, 15, 0.4, 0.1, 1), y, rtol=1e-4)
        assert [*seen.guess(x, y).values()] == pytest.approx([2, 15, 0.4, 0.1, 1], rel=0.05)
    own = models.expression("2/(1 + ((x - c)/0.4)**2) + 0.1*x + 1")
    np.testing.assert_allclose(own.convolved(RESPONSE, causal=False)(T, 15), expected, rtol=1e-6)


@pytest.mark.parametrize("has_x", [False, True])
@pytest.mark.parametrize("gamma", [0.5, 0.1, 0.02, 1e-4])
def test_a_peak_may_be_narrower_than_a_step(gamma, has_x):
    x = np.arange(60.0)
    response = stats.norm.pdf(x, 20.3, 1.5)
    seen = models.lorentzian.convolved((x, response) if has_x else response)
    for center in (30, 30.2, 30.3625, 30.5):
        found = seen(x, 1 / (np.pi * gamma), center, gamma)
        np.testing.assert_allclose(found, special.voigt_profile(x - center, 1.5, gamma), atol=1e-3)
    seen = models.gaussian.convolved((x, response) if has_x else response)
    assert seen(x, 1, 30.2, gamma).min() >= 0


@pytest.mark.parametrize("has_x", [False, True])
@pytest.mark.parametrize("more", [(), (1,)])
def test_a_decay_may_be_shorter_than_a_step(more, has_x):
    model, t = models.stretched_exponential if more else models.exponential, T[::3]
    found = model.convolved((t, RESPONSE[::3]) if has_x else RESPONSE[::3])(t, 2, 10, *more)
    np.testing.assert_allclose(found, decay(t, 2, 10), atol=0.005 * found.max())


@pytest.mark.long
def test_a_line_that_is_not_resolved_has_an_area_and_no_height():
    x = np.arange(470, 570, 2.8)
    model = models.lorentzian.convolved(stats.norm.pdf(x, x[18], 3)) + models.constant
    y = np.random.default_rng(0).normal(100 * stats.norm.pdf(x, 521.1, 3) + 1, 0.02)
    with warnings.catch_warnings(action="ignore", category=lsq.UndeterminedWarning):
        fit = lsq.fit(model, x, y)
    assert fit.peaks().value["area"] == pytest.approx(100, rel=0.01)
    assert fit.stderr["height"] > fit.params["height"]


@pytest.mark.parametrize("unit", [1e-9, 1e6])
@pytest.mark.parametrize("has_x", [False, True])
def test_the_guess_is_near_in_any_unit(unit, has_x):
    response = (T * unit, RESPONSE) if has_x else RESPONSE
    model = (models.biexponential + models.constant).convolved(response, shift=True)
    y = np.where((T > 3) & (T < 25), MEAN / unit, np.nan)
    start = np.array([*model.guess(T * unit, y).values()]) * unit ** np.array([1, 1, 1, 1, 1, -1.0])
    assert start[[0, 1, 2, 3, 5]] == pytest.approx(TRUTH[:5], rel=0.15)


@pytest.mark.long
def test_lifetimes_without_a_start(tmp_path):
    fits = lsq.fit_many(LIFETIMES, T, COUNTS, loss="poisson", x_range=(3, 25))
    assert fits.converged.all()
    assert (abs(fits.values.mean(axis=0) - TRUTH) < 0.7 * fits.errors.mean(axis=0)).all()
    one = lsq.fit(LIFETIMES, T, COUNTS[3], loss="poisson", x_range=(3, 25))
    np.testing.assert_allclose(one.values, fits.values[3], rtol=1e-3)
    assert list(one.components()) == ["convolved fast", "convolved slow", "constant"]
    for data in (True, False):
        one.save(tmp_path / "fit.lsq", data=data)
        np.testing.assert_allclose(lsq.load(tmp_path / "fit.lsq").predict(T), one.fitted)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(one)).predict(T), one.fitted)
    for other in (T[:50], T / 2, T + 1):
        with pytest.raises(ValueError, match="with its own x"):
            one.predict(other)


@pytest.mark.long
def test_the_response_may_be_traced():
    def rate(response):
        model = models.exponential.convolved(response) + models.constant
        return lsq.fit(model, T, decay(T, 2, 0.8) + 1).params["rate"]

    with jax.enable_x64():
        assert jax.jit(rate)(RESPONSE) == pytest.approx(0.8, rel=1e-3)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: models.exponential.convolved(np.ones((3, 4))), "one curve"),
        (lambda: models.exponential.convolved((T, RESPONSE[1:])), "of one length"),
        (lambda: models.exponential.convolved([1, np.nan, 2]), "not finite at row 1"),
        (lambda: models.exponential.convolved(0 * T), "positive sum"),
        (lambda: models.gaussian.convolved(RESPONSE, shift=True), "its own center"),
        (lambda: LIFETIMES.convolved(RESPONSE), "convolved already"),
        (lambda: lsq.fit(LIFETIMES, T[1:], MEAN[1:]), "401 points.*its own x"),
        (lambda: lsq.fit(LIFETIMES, T**2, MEAN), "rise in even steps"),
        (lambda: lsq.fit(LIFETIMES, T[::-1], MEAN, TRUTH), "rise in even steps"),
    ],
)
def test_mistakes_are_named(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
