"""Gauss-Newton, gradient descent, optax, histories and many starts."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxlsq as lsq
from tests.nonlinear.common import P0, X, assert_agrees, curves, decay, numpy_decay, scipy_fit

rng = np.random.default_rng(0)
LINE_X = np.linspace(0, 1, 100)
LINE_Y = 4 * LINE_X + 2 + rng.normal(0, 0.1, 100)


def line(x, slope, intercept):
    return slope * x + intercept


@pytest.mark.long
@pytest.mark.parametrize(
    "method", ["lm", "gauss-newton", "gd", optax.lbfgs()], ids=["lm", "gn", "gd", "lbfgs"]
)
def test_each_method_reaches_a_bounded_optimum_and_keeps_its_history(method):
    y = curves()
    fit = lsq.fit(decay, X, y, P0, bounds={"c": (0, 3)}, method=method, history=True)
    np.testing.assert_allclose(
        fit.values, scipy_fit(y, bounds=([0, 0, 0], [np.inf, np.inf, 3]))[0], 1e-6
    )
    history = fit.history
    assert len(history.sse) == fit.steps + 1
    assert [values[0] for values in history.params.values()] == list(P0.values())
    np.testing.assert_allclose(
        history.sse, ((numpy_decay(X, *history.values.T[..., None]) - y) ** 2).sum(1)
    )
    assert history.params["c"].max() <= 3


def test_gauss_newton_searches_along_its_step():
    y = curves()
    assert_agrees(
        lsq.fit(decay, X, y, {"a": 5, "k": 4, "c": 0}, method="gauss-newton", history=True),
        scipy_fit(y),
    )


@pytest.mark.long
def test_gd_needs_no_learning_rate_whatever_the_scales():
    def plane(x, u, v, w):
        return u * x[0] + v * x[1] + w

    for seed in range(5):
        rng = np.random.default_rng(seed)
        x = rng.uniform(1, 2, (2, 100)) * [[1], [1e4]]
        y = plane(x, 3, 5e-4, 2) + rng.normal(0, 0.1 * (seed > 0), 100)
        exact = np.linalg.lstsq(np.c_[x.T, np.ones(100)], y)[0]
        np.testing.assert_allclose(
            lsq.fit(plane, x, y, (0, 0, 0), method="gd").values, exact, rtol=1e-6
        )


@pytest.mark.long
def test_learning_rates_that_work_blow_up_and_crawl():
    def run(rate):
        return lsq.fit(line, LINE_X, LINE_Y, (0, 0), method=optax.sgd(rate), check=False)

    np.testing.assert_allclose(run(0.3).values, np.polyfit(LINE_X, LINE_Y, 1), rtol=1e-6)
    assert run(3.0).status == lsq.Status.DIVERGED
    assert "learning rate" in lsq.Status.DIVERGED.message
    assert run(1e-7).status == lsq.Status.MAX_STEPS


@pytest.mark.long
def test_optax_in_a_batch_with_a_robust_loss():
    ys = np.stack([LINE_Y, LINE_Y + 30 * (np.arange(100) == 7), np.full(100, np.nan)])
    options = {"loss": "huber", "loss_scale": 0.2}
    fit = lsq.fit_many(line, LINE_X, ys, (0, 0), method=optax.adam(0.05), **options)
    exact = lsq.fit(line, LINE_X, ys[1], (0, 0), **options)
    assert fit.status.tolist() == [0, 0, lsq.Status.TOO_FEW_POINTS]
    assert np.all(abs(fit.values[1] - exact.values) < 0.01 * exact.errors)


@pytest.mark.long
def test_mini_batches():
    method = optax.sgd(optax.exponential_decay(0.3, 1000, 0.6))
    fit = lsq.fit(line, LINE_X, LINE_Y, (0, 0), method=method, batch_size=20)
    assert np.all(abs(fit.values - np.polyfit(LINE_X, LINE_Y, 1)) < 0.1 * fit.errors)


def sine(x, a, b, c):
    return a * jnp.sin(b * x + c)


@pytest.mark.parametrize("seed", range(8))
def test_many_starts_find_a_frequency(seed):
    x = np.linspace(0, 10, 100)
    y = 2.5 * np.sin(1.3 * x + 0.5) + np.random.default_rng(seed).normal(0, 0.3, 100)
    fit = lsq.fit(sine, x, y, (1, 5, 0), starts=64, seed=seed)
    assert np.all(abs(fit.values - [2.5, 1.3, 0.5]) < 4 * fit.errors)
    assert 1 <= fit.starts.agreed < 64
    assert f"{fit.starts.agreed} of 64 starts" in fit.summary()


@pytest.mark.long
def test_rival_optima_are_reported_for_each_fit():
    def bump(x, centre):
        return jnp.exp(-(((x - centre) / 0.3) ** 2))

    one, two = (np.exp(-(((X - centre) / 0.3) ** 2)) for centre in (1, 4))
    fit = lsq.fit_many(
        bump,
        X,
        [one + 0.99 * two, two + 0.01 * np.cos(9 * X)],
        [2.5],
        bounds={"centre": (0, 5)},
        starts=16,
    )
    np.testing.assert_allclose(fit.params["centre"], [1, 4], atol=0.01)
    assert fit.starts.has_rival.tolist() == [True, False]
    assert fit[0].starts.rivals[0]["params"]["centre"] == pytest.approx(4, abs=0.01)
