"""With no p0 and no guess, a fit that fails from the defaults has its start searched for."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import jaxlsq as lsq
from jaxlsq.batch import driver

X = np.linspace(300, 1500, 9)


def rise(x, middle, rate):
    return 1 / (1 + np.exp(-rate * (x - middle)))


def rational(x, a, b, c):
    return a / (1 + b * x**c)


def peak(x, height, center, width, base):
    return height * np.exp(-(((x - center) / width) ** 2) / 2) + base


def from_the_truth(residual, truth):
    tight = {"x_scale": "jac", "xtol": 1e-14, "ftol": 1e-14, "gtol": 1e-14}
    return optimize.least_squares(residual, truth, jac="3-point", **tight).x


YS = rise(X, 950, 0.008) + np.random.default_rng(0).normal(0, 0.03, (2, 9))
APART = np.array([from_the_truth(lambda p, y=y: rise(X, *p) - y, [950, 0.008]) for y in YS])


def test_a_sigmoid_in_the_hundreds():
    assert lsq.fit(rise, X, YS[0]).values == pytest.approx(APART[0], rel=1e-5)


def test_a_start_that_is_given_is_kept():
    fits = lsq.fit_many(rise, X, YS, [1, 1])
    assert not (fits.converged & fits.identified["middle"] & fits.identified["rate"]).any()


def test_in_a_batch_with_a_mask_and_in_groups():
    fits = lsq.fit_many(rise, X, YS[[0, 0, 1]], mask=np.array([True, False, True]))
    np.testing.assert_allclose(fits.values[[0, 2]], APART, rtol=1e-3)
    assert fits.status[1] == lsq.Status.MASKED
    table = pd.DataFrame({"g": np.repeat([0, 1], 9), "x": np.r_[X, X / 1e6], "y": YS.ravel()})
    groups = lsq.fit_groups(rise, table, x="x", y="y", by="g")
    np.testing.assert_allclose(groups.values, APART * [[1, 1], [1e-6, 1e6]], rtol=1e-3)


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "x", "truth"),
    [
        (rational, np.arange(25.0), [18, -0.13, 0.45]),
        (peak, np.linspace(500, 700, 80), [50, 632, 6, 3]),
    ],
)
def test_other_curves(model, x, truth):
    y = model(x, *truth) + np.random.default_rng(0).normal(0, 0.4, len(x))
    right = from_the_truth(lambda p: model(x, *p) - y, truth)
    assert abs(lsq.fit(model, x, y).values) == pytest.approx(abs(right), rel=1e-5)


@pytest.mark.long
def test_in_a_joint_fit_and_a_global_one():
    right = from_the_truth(lambda p: (rise(X, *p) - YS).ravel(), [950, 0.008])
    known = {"sigma": 0.03, "absolute_sigma": True}
    joint = lsq.fit_joint({f"run{i}": lsq.Experiment(rise, X, YS[i], **known) for i in (0, 1)})
    assert joint.values == pytest.approx(right, rel=1e-5)
    right = from_the_truth(lambda p: (rise(X, p[:2, None], p[2]) - YS).ravel(), [950, 950, 0.008])
    fits = lsq.fit_many(rise, X, YS, shared="rate")
    assert fits.values == pytest.approx(right[[[0, 2], [1, 2]]], rel=1e-5)


@pytest.mark.long
def test_under_transforms():
    """Moving x moves the middle with it."""

    def middle(shift, y):
        return lsq.fit(rise, X + shift, y).params["middle"]

    with jax.enable_x64(True):
        values, slopes = jax.jit(jax.vmap(jax.value_and_grad(middle), (None, 0)))(0.0, YS)
    np.testing.assert_allclose(values, APART[:, 0], rtol=1e-6)
    np.testing.assert_allclose(slopes, 1, rtol=1e-6)


def wave(x, size, frequency, phase):
    return size * np.sin(frequency * x + phase)


def dip(x, base, depth, center, width):
    return base - depth / (1 + ((x - center) / width) ** 2)


def simulated(model, truth):
    """The points are in no order."""
    rng = np.random.default_rng(0)
    x = rng.permutation(np.linspace(0, 10, 120))
    y = model(x, *truth) + rng.normal(0, 0.1, x.size)
    return x, y, ((model(x, *from_the_truth(lambda p: model(x, *p) - y, truth)) - y) ** 2).sum()


@pytest.mark.long
@pytest.mark.parametrize(("model", "truth"), [(wave, [3, 2.9, 0.5]), (dip, [5, 3, 7.3, 0.2])])
def test_a_minimum_that_is_plainly_no_fit_is_searched_past(model, truth):
    x, y, least = simulated(model, truth)
    assert lsq.fit(model, x, y).sse == pytest.approx(least, 1e-6)


@pytest.mark.long
def test_so_it_is_in_a_global_fit_and_under_jit():
    x, y, least = simulated(wave, [3, 2.9, 0.5])
    assert lsq.fit(wave, x, y, [1, 1, 1]).sse > 100 * least
    assert lsq.fit_many(wave, x, [y, y], shared="frequency").sse == pytest.approx(least, 1e-4)
    assert jax.jit(lambda y: lsq.fit(wave, x, y).sse)(y) == pytest.approx(least, 1e-3)


def scattered_peaks(count):
    """With one width. From the defaults, a global fit misses a few of them."""
    rng, x = np.random.default_rng(0), np.arange(1.0, 51)
    centers = rng.uniform(8, 42, count)
    return x, peak(x, 5, centers[:, None], 2, 1) + rng.normal(0, 0.1, (count, 50)), centers


@pytest.mark.long
def test_each_curve_of_a_global_fit_finds_its_own_peak():
    x, y, centers = scattered_peaks(40)
    fits = lsq.fit_many(peak, x, y, shared="width")
    assert fits.params["center"] == pytest.approx(centers, abs=0.1)


def test_a_curve_with_no_data_does_not_have_the_whole_searched(monkeypatch):
    x, y, centers = scattered_peaks(40)
    y[0], calls, solve = np.nan, [], driver.solve_global
    monkeypatch.setattr(driver, "solve_global", lambda *a, **k: calls.append(0) or solve(*a, **k))
    fits = lsq.fit_many(peak, x, y, shared="width")
    assert fits.params["center"][1:] == pytest.approx(centers[1:], abs=0.1)
    assert len(calls) == 2


@pytest.mark.long
def test_each_curve_finds_its_own_peak_under_jit():
    x, y, centers = scattered_peaks(40)
    with jax.enable_x64(True):
        found = jax.jit(lambda y: lsq.fit_many(peak, x, y, shared="width").params["center"])(y)
    assert np.asarray(found) == pytest.approx(centers, abs=0.1)
