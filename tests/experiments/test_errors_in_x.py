"""`sigma_x`. The data are simulated, but for Pearson's line with York's weights."""

import jax
import numpy as np
import odrpack
import pandas as pd
import pytest
import xarray

import jaxlsq as lsq
import jaxlsq.xarray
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


def test_a_table_of_values_is_pointwise():
    def model(x, a):
        return a * np.interp(x, X, np.sqrt(X + 1))

    assert lsq.fit(model, X, model(X, 3), [1], **ERRORS).values[0] == pytest.approx(3)
