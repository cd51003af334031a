"""Models that mix their points give XLA's values and slopes, for one fit and for a fit per lane."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import integrate, optimize, signal

import jaxlsq as lsq
from jaxlsq.backends.fused.model.reading import reading_of
from tests.fused.common import in_kernel, in_xla, problem_of

pytestmark = pytest.mark.cpu

N = 77
X = np.linspace(0, 5, N)
RNG = np.random.default_rng(0)
RESPONSE, MATRIX = np.exp(-(((X - 0.6) / 0.2) ** 2)), RNG.uniform(0, 1, (N, 70))
ORDER = RNG.permutation(N)


def python_loop(x, a, k):
    y = jnp.zeros(N).at[0].set(a)
    for i in range(1, N):
        y = y.at[i].set(y[i - 1] * (1 - 0.1 * k) + RESPONSE[i])
    return y


def listed(x, a, k):
    values = [a]
    for i in range(1, N):
        values.append(values[-1] / (1 + 0.1 * k) + RESPONSE[i])
    return jnp.stack(values)


def runge_kutta(x, a, k):
    def slope(y):
        return jnp.stack([-k * y[0], k * y[0] - y[1] / (1 + y[1])])

    def step(y, h):
        return (y := y + h * slope(y + h / 2 * slope(y))), y[1]

    return lax.scan(step, jnp.stack([a, 0.0]), jnp.diff(x, prepend=0))[1]


def diffusion(x, a, k):
    def step(u, _):
        return u + 0.2 * k * (jnp.roll(u, 1) + jnp.roll(u, -1) - 2 * u), None

    return lax.scan(step, a * RESPONSE, length=30)[0]


def counted_loop(x, a, k):
    def step(i, y):
        return y.at[i].set(y[i - 1] * jnp.exp(-0.1 * k) + jnp.asarray(RESPONSE)[i])

    return lax.fori_loop(1, N, step, jnp.full(N, a))


def masked(x, a, k):
    y, late = jnp.zeros(N), X > 2
    return y.at[late].set(a * jnp.exp(-k * X[late])).at[ORDER[:20] // 2].add(a * k * X[:20])


def uptake(x, a, k):
    c = jnp.interp(x - 0.1 * k, x, RESPONSE)
    return a * c + 0.1 * jnp.convolve(c, jnp.exp(-k * x))[:N]


MODELS = {
    "causal": lambda x, a, k: jnp.convolve(RESPONSE, a * jnp.exp(-k * x))[:N],
    "same": lambda x, a, k: jnp.convolve(a * jnp.exp(-k * x), RESPONSE[5:16], "same"),
    "valid": lambda x, a, k: jnp.correlate(a * jnp.exp(-k * x), jnp.cos(k * x[:30]), "valid"),
    "full": lambda x, a, k: jnp.convolve(a * x[:3], jnp.exp(-k * x))[::-2],
    "uptake": uptake,
    "knots": lambda x, a, k: jnp.interp(x, k * X[::2] - 0.31, a * jnp.sin(X[::2])),
    "running": lambda x, a, k: a * jnp.cumsum(jnp.exp(-k * x)) + lax.cumsum(k * x, reverse=True),
    "rows": lambda x, a, k: jnp.cumsum(a * jnp.exp(-k * MATRIX[:, :3]), 0),
    "matrix": lambda x, a, k: MATRIX @ (a * jnp.exp(-k * x[:70])),
    "broadened": lambda x, a, k: a * (jnp.exp(-((x[:, None] - x) ** 2) / k) * RESPONSE).sum(1),
    "greatest": lambda x, a, k: a * jnp.sin(k * x) / jnp.max(jnp.cumsum(jnp.sin(k * x))),
    "complex": lambda x, a, k: a * jnp.cumsum(jnp.exp((1j - k) * x)),
    "outputs": lambda x, a, k: (a * jnp.cumsum(jnp.exp(-k * x)), jnp.exp(1j * k * x[:5]) * a),
    "shuffled": lambda x, a, k: (a * jnp.exp(-k * x))[ORDER],
    "masked": masked,
    "python loop": python_loop,
    "list": listed,
    "counted loop": counted_loop,
    "scan": runge_kutta,
    "wide carry": diffusion,
}


@pytest.mark.long
@pytest.mark.parametrize("name", MODELS)
def test_values_slopes_and_fits(name):
    model, truth = MODELS[name], (2.0, 0.8)
    assert reading_of(problem_of(model, X, truth).structure).model.mixes_points
    for found, expected in zip(in_kernel(model, X, truth), in_xla(model, X, truth), strict=True):
        np.testing.assert_allclose(found, expected, 1e-11, 1e-13)
    truths = truth * RNG.uniform(0.9, 1.1, (11, 2))
    with jax.enable_x64(True):
        ys = jax.device_get(jax.vmap(lambda p: model(X, *p))(truths))
    fits = lsq.fit_many(model, X, ys, truth, backend="fused")
    np.testing.assert_allclose(fits.values, truths, rtol=1e-8)


def filtered(x, a, k):
    return signal.lfilter([a], [1, -k / 2], np.cos(x)) + integrate.cumulative_trapezoid(
        np.exp(-k * x), x, initial=0
    )


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_own_x_gaps_and_errors_against_scipy(dtype):
    xs = X * RNG.uniform(0.8, 1.2, (19, 1))
    ys = np.array([filtered(x, 2, 0.8) for x in xs]) + RNG.normal(0, 0.05, xs.shape)
    ys[:, 7], used = np.nan, np.arange(N) != 7
    fits = lsq.fit_many(filtered, lsq.per_fit(xs), ys, [1, 1], backend="fused", dtype=dtype)
    for i in 0, 18:
        values, cov = optimize.curve_fit(
            lambda x, *p: filtered(x, *p)[used], xs[i], ys[i, used], [1, 1]
        )
        np.testing.assert_allclose(fits.values[i], values, rtol=1e-4)
        np.testing.assert_allclose(fits.errors[i], np.sqrt(np.diag(cov)), rtol=1e-3)


def test_convolutions_of_random_sizes():
    for _ in range(12):
        sizes, mode = RNG.integers(1, 150, 2), RNG.choice(["full", "same", "valid"])
        u, v = (RNG.normal(size=size) for size in sizes)
        values, slopes = in_kernel(lambda x, a: jnp.convolve(a * u, v, mode), X, [2.0])  # noqa: B023
        np.testing.assert_allclose([values / 2, slopes[0]], [np.convolve(u, v, mode)] * 2, 0, 1e-12)


def test_a_computed_index_cannot_leave_its_array():
    def model(x, a):
        return jnp.asarray(RESPONSE).at[(a * (x - 2)).astype(int)].get(mode="clip") * a

    for a in 3.0, -1e30, 1e30:
        np.testing.assert_allclose(in_kernel(model, X, [a])[0], in_xla(model, X, [a])[0])


@pytest.mark.parametrize("knots", [2, 6, 40])
def test_interpolation_in_a_table_of_any_length(knots):
    def model(x, a, shift):
        return a * np.interp(x - shift, np.linspace(-1, 6, knots), np.sin(np.arange(knots)))

    fit = lsq.fit(model, X, model(X, 2, 0.3), [1, 0.28], backend="fused")
    np.testing.assert_allclose(fit.values, [2, 0.3])


def test_einsum():
    def model(x, a, k):
        return np.einsum("ij,j->i", MATRIX, a * np.exp(-k * x[:70]))

    np.testing.assert_allclose(
        lsq.fit(model, X, model(X, 2, 0.8), [1, 1], backend="fused").values, [2, 0.8]
    )


def test_a_python_loop_past_the_limit_is_refused(monkeypatch):
    def model(x, a, k):
        y = a + 0 * np.exp(k * x)
        for i in range(1, N):
            y[i] = k * y[i - 1]
        return y

    monkeypatch.setattr("jaxlsq.tracing.numpy_tracer.MOST_ASSIGNMENTS", 20)
    with pytest.raises(ValueError, match=r"over 20 times.*scan"):
        lsq.fit(model, X, X, [1, 1])
