"""Intervals of functions, contours, bands, clusters, `log_prob` and maps. Data are simulated."""

import iminuit.cost
import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats

import jaxlsq as lsq
from tests.nonlinear.common import P0, X, curves, numpy_decay


def half_life(p):
    return np.log(2) / p["k"]


@pytest.mark.long
@pytest.mark.parametrize("priors", [None, {"c": (4, 3)}])
def test_the_profile_of_a_function_is_that_of_the_model_rewritten(priors):
    def by_area(x, area, k, c):
        return numpy_decay(x, area * k, k, c)

    ys = curves(3, noise=12)
    fits, other = (
        lsq.fit_many(model, X, ys, [80, 1, 1], priors=priors) for model in (numpy_decay, by_area)
    )
    low, high = fits.conf_int(
        0.9, "profile", lambda p: {"area": p["a"] / p["k"], "t": half_life(p)}
    )
    expected = other.conf_int(0.9, "profile", of=["area", "k"])
    np.testing.assert_allclose([low["area"], high["area"]], expected["area"], rtol=3e-4)
    np.testing.assert_allclose(
        [high["t"], low["t"]], np.log(2) / np.array(expected["k"]), rtol=3e-4
    )


def test_intervals_of_a_function_cover():
    fits = lsq.fit_many(numpy_decay, X, curves(600, noise=4), P0)
    for method, options in ("wald", {}), ("profile", {}), ("bootstrap", {"samples": 400}):
        low, high = fits.conf_int(0.95, method, half_life, **options)
        assert 0.93 <= np.mean((low < np.log(2) / 1.2) & (np.log(2) / 1.2 < high)) <= 0.97


def test_a_contour_is_iminuits():
    y = curves(noise=12)
    fit = lsq.fit(numpy_decay, X, y, P0, sigma=12, absolute_sigma=True)
    peer = iminuit.Minuit(iminuit.cost.LeastSquares(X, y, 12.0, numpy_decay), **fit.params).migrad()
    ours, theirs = fit.contour("k", "c", 0.95), peer.mncontour("k", "c", cl=0.95, size=100)

    def polar(line):
        z = np.linalg.solve(np.linalg.cholesky(fit.cov[1:, 1:]), (line - fit.values[1:]).T)
        return np.arctan2(*z), np.hypot(*z)

    angles, radii = polar(theirs)
    np.testing.assert_allclose(np.interp(angles, *polar(ours), period=2 * np.pi), radii, rtol=0.01)
    assert np.ptp(radii) > 0.3 and (ours[0] == ours[-1]).all()
    bounded = lsq.fit_many(numpy_decay, X, [y, y], P0 | {"c": 5}, bounds={"c": (0, None)})
    assert bounded.contour("k", "c")[..., 1].min() == pytest.approx(0, abs=1e-9)


@pytest.mark.long
def test_bands_of_complex_and_several_outputs():
    def parts(x, a, k):
        return np.stack([a * np.cos(k * x), a * np.sin(k * x)])

    y = parts(X, 2, 1) + np.random.default_rng(0).normal(0, 0.1, (2, 32))
    for kind in "confidence", "prediction":
        expected = np.array(lsq.fit(parts, X, y, [1, 1]).band(X / 2, kind=kind))
        found = np.array(
            lsq.fit(lambda x, a, k: a * np.exp(1j * k * x), X, y[0] + 1j * y[1], [1, 1]).band(
                X / 2, kind=kind
            )
        )
        np.testing.assert_allclose(np.stack([found.real, found.imag], 1), expected, atol=1e-9)
        fit = lsq.fit(
            lambda x, a, k: dict(zip("uv", parts(x, a, k), strict=True)),
            X,
            {"u": y[0], "v": y[1]},
            [1, 1],
            sigma=1,
        )
        np.testing.assert_allclose(
            [end["v"] for end in fit.band(X / 2, kind=kind)], expected[:, 1], atol=1e-9
        )


def test_clustered_errors_are_statsmodels_and_cover():
    rng, x, labels = np.random.default_rng(0), np.linspace(0, 5, 240), np.arange(240) % 40
    ys = 1 + 2 * x + rng.normal(0, 1, (6000, 40))[:, labels] + rng.normal(0, 0.3, (6000, 240))
    peer = sm.OLS(ys[0], np.c_[x, 0 * x + 1]).fit(
        cov_type="cluster", cov_kwds={"groups": labels}, use_t=True
    )
    options = {"p0": [1, 1], "cov": "cluster", "groups": labels}
    fits = lsq.fit_many(lsq.models.line, x, ys, **options)
    table = pd.DataFrame({"x": x, "y": ys[0], "day": labels.astype(str), "g": 0})
    groups = lsq.fit_groups(
        lsq.models.line, table, x="x", y="y", by="g", **options | {"groups": "day"}
    )
    for fit in lsq.fit(lsq.models.line, x, ys[0], **options), fits[0], groups[0]:
        np.testing.assert_allclose([*fit.conf_int().values()], peer.conf_int(), rtol=1e-4)
    with jax.enable_x64(True):
        errors = jax.jit(lambda y: lsq.fit(lsq.models.line, x, y, **options).errors)(ys[0])
    np.testing.assert_allclose(errors, peer.bse)
    low, high = fits.conf_int()["intercept"]
    assert 0.93 <= np.mean((low < 1) & (1 < high)) <= 0.97


def test_log_prob_is_the_likelihood_with_priors_and_bounds():
    y, options = curves(), {"bounds": {"k": (0, 2)}, "fixed": {"c": 5}, "priors": {"k": (1, 0.5)}}
    fit = lsq.fit(numpy_decay, X, y, P0, sigma=2, absolute_sigma=True, **options)
    expected = stats.norm.logpdf(y, numpy_decay(X, 97, 1.25, 5), 2).sum() - 0.5**3
    np.testing.assert_allclose(fit.log_prob([[97, 1.25], [97, 2.1]]), [expected, -np.inf])
    value, slope = jax.jit(jax.value_and_grad(fit.log_prob))(np.float32([97, 1.25]))
    assert value == pytest.approx(expected, 1e-4)
    assert slope[0] == pytest.approx(np.diff(fit.log_prob([[96.5, 1.25], [97.5, 1.25]]))[0], 1e-3)
    fits = lsq.fit_many(numpy_decay, X, curves(2), P0)
    np.testing.assert_allclose(fits.log_prob(fits.values), fits.loglik)
    sse = np.sum((curves(2) - numpy_decay(X, 99, 1, 4)) ** 2, axis=1)
    np.testing.assert_allclose(
        fits.log_prob([[99, 1, 4]] * 2), -16 * (np.log(2 * np.pi * sse / 32) + 1)
    )


def test_models_are_compared_voxel_by_voxel():
    ys = curves(2, 3) - 5 * np.array([[1], [0]])[..., None]
    ys[1, 2] = np.nan
    small, big = (lsq.fit_many(numpy_decay, X, ys, P0, fixed=fixed) for fixed in ({"c": 0}, {}))
    maps, one = lsq.compare(small=small, big=big, per_fit=True), lsq.compare(small[1, 0], big[1, 0])
    assert maps.best[1].tolist() == ["big", "big", ""] and maps.winner[1, 2] == -1
    for name in "aic", "bic", "aic_weight", "fvalue", "f_pvalue":
        np.testing.assert_allclose(getattr(maps, name)[:, 1, 0], getattr(one, name))
    with pytest.raises(ValueError, match="different y"):
        lsq.compare(small, lsq.fit_many(numpy_decay, X, 2 * ys, P0), per_fit=True)
    with pytest.raises(ValueError, match="different y"):
        lsq.compare(*(lsq.fit_many(numpy_decay, X, y, P0) for y in (ys, 2 * ys)))
    masks = np.arange(ys[..., 0].size).reshape(ys.shape[:-1]) != np.reshape([1, 2], (2, 1, 1))
    with pytest.raises(ValueError, match="in only one"):
        lsq.compare(*(lsq.fit_many(numpy_decay, X, ys, P0, mask=mask) for mask in masks))
