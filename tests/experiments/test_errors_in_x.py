"""`sigma_x`. The data are simulated, but for Pearson's line with York's weights."""

import jax
import numpy as np
import odrpack
import pandas as pd
import pytest
import xarray
from scipy import optimize

import jaxlsq as lsq
import jaxlsq.xarray
from benchmarks import errors_in_x as survey
from benchmarks.errors_in_x import DOSES, hill, line
from tests.nonlinear.common import BACKENDS, P0, TRUTH, X, assert_agrees, numpy_decay

ERRORS = {"sigma": 1.0, "sigma_x": 0.03}


def simulated(*batch):
    rng = np.random.default_rng(0)
    return X + rng.normal(0, 0.03, (*batch, 32)), rng.normal(
        numpy_decay(X, **TRUTH), 1, (*batch, 32)
    )


def by_odrpack(model, x, y, start, sigma, sigma_x):
    weights = {"weight_x": sigma_x**-2.0 + 0 * x, "weight_y": sigma**-2.0 + 0 * y}
    tight = {"sstol": 1e-15, "partol": 1e-15, "diff_scheme": "central", "maxit": 500}
    return odrpack.odr_fit(
        lambda x, p: model(x, *p), x, y, np.array(start, float), **weights, **tight
    )


def peak(x, a, k, c):
    return a / (1 + ((x - 2.5) * k) ** 2) + c


@pytest.mark.long
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("model", [numpy_decay, peak])
def test_estimates_errors_and_true_x_are_odrpacks(model, backend):
    rng, sigma_x = np.random.default_rng(1), 0.02 + 0.02 * X
    x, y = rng.normal(X, sigma_x), rng.normal(model(X, **TRUTH), 1)
    fit = lsq.fit(model, x, y, P0, sigma=1.0, sigma_x=sigma_x, backend=backend)
    peer = by_odrpack(model, x, y, [*TRUTH.values()], 1.0, sigma_x)
    assert_agrees(fit, (peer.beta, peer.sd_beta), 1e-4)
    assert fit.sse == pytest.approx(peer.sum_square, 1e-7)
    np.testing.assert_allclose(fit.x_fitted, x + peer.delta, atol=1e-5)
    np.testing.assert_allclose(fit.residuals, y - model(x, *fit.values), atol=1e-9)


def test_yorks_line():
    """The values are those of York, Evensen, Martínez and Delgado (2004)."""
    x = [0, 0.9, 1.8, 2.6, 3.3, 4.4, 5.2, 6.1, 6.5, 7.4]
    y = [5.9, 5.4, 4.4, 4.6, 3.5, 3.7, 2.8, 2.8, 2.4, 1.5]
    sigma_x = np.array([1000, 1000, 500, 800, 200, 80, 60, 20, 1.8, 1]) ** -0.5
    weights = [1, 1.8, 4, 8, 20, 20, 70, 70, 100, 500]
    fit = lsq.fit(lsq.models.line, x, y, weights=weights, sigma_x=sigma_x, absolute_sigma=True)
    np.testing.assert_allclose(
        [fit.values, fit.errors], [[-0.4805, 5.4799], [0.058, 0.295]], atol=1e-4
    )


@pytest.mark.long
def test_batches_groups_and_xarray_with_gaps_and_bounds():
    (xs, ys), options = simulated(400), ERRORS | {"bounds": {"k": (0, None)}}
    ys[2, 5] = xs[2, 9] = np.nan
    fits, used = (
        lsq.fit_many(numpy_decay, lsq.per_fit(xs), ys, P0, **options),
        ~np.isnan(xs + ys)[2],
    )
    peer = by_odrpack(numpy_decay, xs[2, used], ys[2, used], fits.values[2], **ERRORS)
    assert_agrees(fits[2], (peer.beta, peer.sd_beta), 1e-3)
    low, high = fits.conf_int()["k"]
    assert 0.93 <= np.mean((low < 1.2) & (1.2 < high)) <= 0.97
    table = pd.DataFrame(
        {"g": np.arange(3).repeat(32), "x": xs[:3].ravel(), "y": ys[:3].ravel(), "dx": 0.03}
    )
    groups = lsq.fit_groups(numpy_decay, table, P0, x="x", y="y", by="g", sigma=1.0, sigma_x="dx")
    np.testing.assert_allclose(groups.x_fitted, fits.x_fitted[:3].ravel(), atol=1e-4)
    x, y = (xarray.DataArray(a[:3], dims=("g", "t")) for a in (xs, ys))
    found = jaxlsq.xarray.fit(
        numpy_decay, y, "t", P0, x=x, sigma=1.0, sigma_x=0 * y.fillna(0) + 0.03
    )
    np.testing.assert_allclose(found.params, fits.values[:3], rtol=1e-3)


@pytest.mark.long
def test_intervals_by_refits_are_near_walds():
    x, y = simulated()
    fit = lsq.fit(lambda x, a, k, c: numpy_decay(x["t"], a, k, c), {"t": x}, y, P0, **ERRORS)
    for method in "profile", "bootstrap":
        np.testing.assert_allclose(
            fit.conf_int(0.95, method)["k"], fit.conf_int()["k"], atol=0.4 * fit.stderr["k"]
        )


@pytest.mark.long
def test_the_gradient_is_that_of_differences():
    (x, y), move = simulated(), np.cos(3 * X)

    def rate(by):
        return lsq.fit(
            numpy_decay, x + by * move / 30, y + by * move, P0, sigma=1 + by, sigma_x=0.03
        ).params["k"]

    with jax.enable_x64(True):
        found = float(jax.jit(jax.grad(rate))(0.0))
    assert found == pytest.approx((rate(1e-4) - rate(-1e-4)) / 2e-4, 1e-5)


@pytest.mark.parametrize(
    ("model", "change", "words"),
    [
        (numpy_decay, {"sigma": None}, "needs the sigma of y"),
        (numpy_decay, {"sigma_x": np.where(X > 4.9, np.inf, 1)}, "finite.*row 31"),
        (numpy_decay, {"sigma_x": -1.0}, "not negative"),
        (lambda x, a, k, c: np.cumsum(numpy_decay(x, a, k, c)), {}, "pointwise"),
        (lambda x, a, k, c: numpy_decay(x - x.mean(), a, k, c), {}, "pointwise"),
    ],
)
def test_bad_input_names_its_cause(model, change, words):
    with pytest.raises(ValueError, match=words):
        lsq.fit(model, *simulated(), P0, **ERRORS | change)


@pytest.mark.long
def test_a_table_of_values_is_pointwise():
    def model(x, a):
        return a * np.interp(x, X, np.sqrt(X + 1))

    assert lsq.fit(model, X, model(X, 3), [1], **ERRORS).values[0] == pytest.approx(3)


def falling_line(*batch):
    rng, true = np.random.default_rng(0), np.linspace(20, 60, 15)
    return rng.normal(true, 2, (*batch, 15)), rng.normal(200 - 2.5 * true, 1, (*batch, 15))


def yorks(x, y, sigma_x):
    def residual(p):
        return np.ravel((y - line(x, *p)) / np.hypot(1, sigma_x * p[0]))

    return optimize.least_squares(residual, [-2.5, 200], "3-point", xtol=1e-14, ftol=1e-14).x


def test_a_line_from_a_slope_of_the_wrong_sign_and_with_some_x_exact():
    (x, y), sigma_x = falling_line(), np.where(np.arange(15) % 4, 2.0, 0)
    fit = lsq.fit(line, x, y, [1, 1], sigma=1, sigma_x=sigma_x)
    assert fit.values == pytest.approx(yorks(x, y, sigma_x), rel=1e-6)
    np.testing.assert_array_equal(fit.x_fitted[::4], x[::4])


@pytest.mark.long
def test_from_the_wrong_sign_in_a_global_fit_a_joint_one_and_under_jit():
    (x, y), errors = falling_line(2), {"sigma": 1, "sigma_x": 2, "absolute_sigma": True}
    whole = lsq.fit_many(line, lsq.per_fit(x), y, [1, 1], shared=["slope", "intercept"], **errors)
    joint = lsq.fit_joint({f"run{i}": lsq.Experiment(line, x[i], y[i], **errors) for i in (0, 1)})
    np.testing.assert_allclose([whole.values[0], joint.values], [yorks(x, y, 2)] * 2, rtol=1e-5)
    low, high = joint.band(kind="prediction")
    assert np.all(high["run1"] - low["run1"] > 2 * 1.96 * np.hypot(1, 2 * joint.values[0]))
    found = jax.jit(lambda y: lsq.fit(line, x[0], y, [1, 1], **errors).values)(y[0])
    np.testing.assert_allclose(found, yorks(x[0], y[0], 2), rtol=1e-3)


@pytest.mark.long
@pytest.mark.parametrize("blank", [0.0, -0.01])
def test_a_curve_that_ends_at_a_zero_dose(blank):
    """The reference fits every true x, and keeps them at or above zero."""
    rng, truth = np.random.default_rng(1), [5, 0.7, 0.6, 9]
    x = np.r_[blank, rng.normal(DOSES[1:], 0.02)]
    y = rng.normal(hill(DOSES, *truth), 0.05)

    def residual(q):
        return np.r_[(hill(q[4:] ** 2, *q[:4]) - y) / 0.05, (q[4:] ** 2 - x) / 0.02]

    best = optimize.least_squares(residual, np.r_[truth, abs(x) ** 0.5 + 0.01], ftol=1e-14)
    fit = lsq.fit(hill, x, y, truth, sigma=0.05, sigma_x=0.02)
    assert fit.sse == pytest.approx(2 * best.cost, abs=1e-3)
    assert (abs(fit.values - best.x[:4]) < 0.05 * fit.errors).all()


@pytest.mark.long
@pytest.mark.parametrize("name", ["step", "step, from afar", "sine", "hyperbola"])
def test_as_good_as_odrpack(name):
    fits, peer = survey.compared(survey.KINDS[name], 30)
    assert fits.converged.all() and np.sum(fits.sse > peer + survey.SAME_SSE) <= (name == "sine")


def test_bands_and_r2_allow_for_the_errors_in_x():
    """For a line they add (slope * sigma_x)² to the variance of y."""
    x, y = falling_line()
    fit = lsq.fit(line, x, y, [1, 1], sigma=1, sigma_x=2, absolute_sigma=True)
    assert fit.r2 == pytest.approx(1 - np.sum(fit.residuals**2) / np.sum((y - y.mean()) ** 2))
    for at, given, sigma_x in (
        (None, {}, 2),
        (x[:3], {}, 2),
        (x[:3], {"sigma_x": [0, 1, 5]}, [0, 1, 5]),
    ):
        curve, new = (
            np.subtract(*band) / 2
            for band in (fit.band(at), fit.band(at, kind="prediction", **given))
        )
        variance = (new**2 - curve**2) / 1.959964**2
        np.testing.assert_allclose(variance, 1 + (fit.values[0] * np.array(sigma_x)) ** 2, 1e-5)
    flat = lsq.fit(
        line, x, y, [-1, 1], sigma=1, sigma_x=2, absolute_sigma=True, bounds={"slope": (-2, 0)}
    )
    assert flat.sst != pytest.approx(fit.sst)
    assert lsq.compare(fit, flat).aic == pytest.approx([fit.aic, flat.aic])


def test_fits_with_other_errors_in_x_are_not_compared():
    x, y = simulated()

    def fit(keep=slice(None), y=y, **options):
        return lsq.fit(numpy_decay, x[keep], y[keep], P0, **ERRORS | options)

    for sigma_x in (None, 0.3):
        with pytest.raises(ValueError, match="different errors in x"):
            lsq.compare(fit(), fit(sigma_x=sigma_x))
    omitted = fit(y=np.where(np.arange(32) == 0, np.nan, y), missing="omit")
    aic = lsq.compare(omitted, fit(slice(1, None), sigma=2.0, sigma_x=0.06)).aic
    assert aic[0] == pytest.approx(aic[1])


@pytest.mark.long
def test_a_pole_is_no_place_on_the_curve():
    """The first points lie within a few sigma_x of it."""
    kind = survey.Kind(
        lambda x, a, b: a / x + b, (1, 2), np.linspace(0.15, 3, 15), 0.1, 0.05, (1, 1)
    )
    fits, peer = survey.compared(kind, 60)
    assert fits.converged.all()
    np.testing.assert_allclose(fits.sse, peer, atol=survey.SAME_SSE)


def test_models_that_differ_only_in_their_numbers_are_told_apart():
    x, y = simulated()

    def fit(factor, offset):
        def model(x, a, k, c):
            return numpy_decay(x, factor * a, k, c) + (offset * c).sum()

        return lsq.fit(model, x, y, P0, **ERRORS).values

    first = fit(1.0, np.zeros(2))
    np.testing.assert_allclose(fit(1.0, np.ones(2)), first / [1, 1, 3], 1e-6)
    np.testing.assert_allclose(fit(2.0, np.zeros(2)), first / [2, 1, 1], 1e-6)
