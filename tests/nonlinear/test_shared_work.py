"""Ways of fitting that spare work give the answers of those that do not. Data are simulated."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import jaxlsq as lsq
from jaxlsq import scipy as adapter
from jaxlsq.backends.fused.cpu import kernel as cpu
from tests.nonlinear.common import P0, X, assert_agrees, curves, numpy_decay


def blurred(x, a, k, c):
    return np.fft.irfft(np.fft.rfft(a * np.exp(-k * x)) * 0.9 ** np.arange(17)) + c


@pytest.mark.long
def test_a_model_that_is_compiled_apart_serves_fits_profiles_and_bands():
    ys = blurred(X, 100, 1.2, 5) + np.random.default_rng(0).normal(0, 2, (3, 32))
    values, cov = optimize.curve_fit(blurred, X, ys[2], [80, 1, 1], xtol=1e-14, ftol=1e-14)
    fit, whole = (lsq.fit(blurred, X, ys[2], P0, backend=name) for name in ("auto", "xla"))
    for each in fit, lsq.fit_many(blurred, X, ys, P0, mask=[1, 0, 1])[2]:
        assert_agrees(each, (values, np.sqrt(np.diag(cov))), 1e-5)
    np.testing.assert_allclose(fit.band(X / 2), whole.band(X / 2))
    ours, theirs = (each.conf_int(method="profile")["k"] for each in (fit, whole))
    np.testing.assert_allclose(ours, theirs, rtol=1e-5)


@pytest.mark.cpu
def test_an_interrupt_passes_through_the_kernel(monkeypatch):
    def interrupted(params):
        raise KeyboardInterrupt

    monkeypatch.setattr("jaxlsq.backends.xla.model.Linearizer.of_fit", lambda *_: interrupted)
    with pytest.raises(KeyboardInterrupt):
        lsq.fit(blurred, X, curves(), P0)


def test_a_new_exponent_compiles_nothing():
    def fit(n):
        return lsq.fit(
            lambda x, a, k: a * jnp.exp(-((k * x) ** n)), X + 1, np.exp(-((X + 1) ** n)), [2, 0.8]
        )

    fit(0.7)
    before = cpu._cached.cache_info().misses
    np.testing.assert_allclose([fit(n).values for n in (0.8, 1.5)], 1)
    assert cpu._cached.cache_info().misses == before


@pytest.mark.cpu
@pytest.mark.long
def test_a_global_fit_by_turns_ends_where_the_joint_one_does(monkeypatch):
    rng = np.random.default_rng(0)
    counts = rng.poisson(numpy_decay(X, rng.uniform(5, 30, (256, 1)), 1.2, 0.3))

    def fit():
        options = {"loss": "poisson", "bounds": {"c": (1e-3, None)}}
        return lsq.fit_many(numpy_decay, X, counts, P0, shared="k", **options)

    apart = fit()
    monkeypatch.setattr("jaxlsq.solvers.stages.MANY_CURVES", 1000)
    together = fit()
    assert apart.backend == "fused"
    assert (
        abs(apart.values - together.values) < 0.02 * np.nan_to_num(together.errors, nan=1)
    ).all()
    np.testing.assert_allclose(apart.errors[:, 0], together.errors[:, 0], rtol=0.01)


@pytest.mark.long
def test_a_sparse_problem_has_the_dense_answer_and_still_warns():
    steps = np.random.default_rng(0).normal(size=450)

    def chain(p, anchor):
        return jnp.r_[jnp.diff(p) - steps[1:], jnp.diff(p, 2) / 3, anchor * p[::10]]

    with jax.enable_x64(True):
        design, side = np.array(jax.jacfwd(chain)(0 * steps, 1)), -np.array(chain(0 * steps, 1))
    values, (sse,), *_ = np.linalg.lstsq(design, side)
    errors = np.sqrt(np.diag(np.linalg.inv(design.T @ design)) * sse / (len(side) - 450))
    fit = lsq.least_squares(chain, np.ones(450), (1.0,))
    assert fit.cov_root is None
    np.testing.assert_allclose([fit.params, fit.stderr], [values, errors], atol=1e-6)
    found, cov = adapter.curve_fit(lambda x, *p: chain(jnp.stack(p), 1), X, 0 * side, np.ones(450))
    np.testing.assert_allclose([found, np.sqrt(np.diag(cov))], [values, errors], atol=1e-6)
    with pytest.warns(lsq.UndeterminedWarning):
        lsq.least_squares(chain, np.ones(450), (0.0,))
