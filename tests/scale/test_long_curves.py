"""One fit of many points, which is taken in blocks."""

import jax
import numpy as np
import pytest
import scipy.optimize
import statsmodels.api as sm

import jaxlsq as lsq
from jaxlsq.solvers import stages
from tests.nonlinear.common import (
    P0,
    assert_agrees,
    curves,
    decay,
    numpy_decay,
    scipy_fit,
)

# On a GPU a long curve takes XLA.
BACKENDS = (pytest.param("fused", marks=pytest.mark.cpu), "xla")

X = np.linspace(0, 5, 70_001)


@pytest.mark.long
@pytest.mark.parametrize(
    ("backend", "padded"),
    [pytest.param("fused", False, marks=pytest.mark.cpu), ("xla", True), ("xla", False)],
)
def test_agrees_with_scipy(backend, padded, monkeypatch):
    if not padded:
        monkeypatch.setattr("jaxlsq.backends.xla.single.WORTH_COMPILING", 0)
    y, sigma = curves(x=X), 1 + X
    y[[3, -2]] = np.nan
    fit, known = (
        lsq.fit(decay, X, y, P0, sigma=sigma, missing="omit", backend=backend),
        ~np.isnan(y),
    )
    assert fit.n_obs == len(X) - 2
    assert_agrees(fit, scipy_fit(y[known], X[known], sigma=sigma[known]), rtol=1e-8)


@pytest.mark.long
@pytest.mark.parametrize("backend", BACKENDS)
def test_what_normal_equations_cannot_serve_goes_to_qr(backend):
    def cubic(x, a, b, c, d):
        return a + b * x + c * x**2 + d * x**3

    x = 300 + X
    y = cubic(X, 1, 2, 3, 4) + np.random.default_rng(0).normal(size=len(X))
    fit, peer = (
        lsq.fit(cubic, x, y, [0, 0, 0, 0], backend=backend),
        sm.OLS(y, np.vander(X, 4)).fit(),
    )
    np.testing.assert_allclose([fit.params["d"], fit.sse], [peer.params[0], peer.ssr], rtol=1e-7)
    np.testing.assert_allclose(fit.stderr["d"], peer.bse[0], rtol=1e-6)


@pytest.mark.long
@pytest.mark.parametrize("backend", BACKENDS)
def test_robust_fit_with_sandwich_errors(backend, monkeypatch):
    y = curves(x=X)
    y[::50] += 40
    fit = lsq.fit(decay, X, y, P0, loss="soft_l1", loss_scale=3, cov="HC3", backend=backend)
    tight = {"xtol": 1e-14, "ftol": 1e-14, "gtol": 1e-14}
    peer = scipy.optimize.least_squares(
        lambda p: numpy_decay(X, *p) - y, fit.values * 1.01, loss="soft_l1", f_scale=3, **tight
    )
    np.testing.assert_allclose(fit.values, peer.x, rtol=1e-7)
    monkeypatch.setattr(stages, "LONG_CURVE", 10**9)
    whole = lsq.fit(
        decay, X, y, P0, loss="soft_l1", loss_scale=3, cov="HC3", max_steps=999, backend="xla"
    )
    np.testing.assert_allclose(fit.cov, whole.cov, rtol=1e-7)


@pytest.mark.long
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_jacobian_is_never_held(backend):
    def model(x, p):
        return sum(p[i] * jax.numpy.cos(p[i + 1] * x) for i in range(0, 12, 2))

    points = jax.ShapeDtypeStruct((2**24,), np.float32)
    fit = jax.jit(
        lambda x, y: lsq.fit(model, x, y, {"p": np.arange(1.0, 13)}, backend=backend).errors
    )
    held = fit.lower(points, points).compile().memory_analysis().temp_size_in_bytes
    assert held < 12 * 4 * 2**24 / 3
