"""A Python loop is rolled up, so that its length costs the compiler nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import linalg

import jaxlsq as lsq
from jaxlsq.problem.build import curve_problem
from jaxlsq.problem.options import Request
from tests.fused.test_scipy_forms import assert_is_scipys

pytestmark = pytest.mark.cpu


def epidemic(t, b, g):
    s, i, out, h = 0.99, 0.01, [], 20 / len(t)
    for _ in t:
        s, i = s - h * b * s * i, i + h * (b * s * i - g * i)
        out.append(i)
    return np.array(out)


def leapfrog(t, b, g):
    y = [0.0, g]
    for now in t[2:]:
        y.append((2 - 0.01 * b) * y[-1] - y[-2] + 0.01 * np.sin(now))
    return np.array(y)[::-1]


def driven(t, b, g):
    inflow, level, out = b * np.exp(-g * t), 0.0, []
    for i in range(len(t)):
        level = level + 0.1 * (inflow[i] - np.sqrt(level))
        out.append(level)
    return np.stack(out)


def runge_kutta(t, b, g):
    def rates(y):
        return np.array([b * y[0] - y[0] * y[1], y[0] * y[1] - g * y[1]])

    rows = [np.array([1.0, 0.5])]
    for h in np.diff(t):
        y = rows[-1]
        rows.append(y + h * rates(y + h / 2 * rates(y)))
    return np.array(rows)[:, 1]


def point_by_point(t, b, g):
    return np.array([b / (1 + 1j * w * g) ** 0.5 + b * g * w for w in t])


def exponentials(t, b, g):
    rates = np.array([[-b, g], [b, -g - 0.1]])
    return np.array([(linalg.expm(rates * now) @ [1, 0])[1] for now in t])


def two_phases(t, b, g):
    y, out = b, []
    for now in t:
        y = y + 0.02 * (b - y * y) if now < 2.5 else y * np.exp(-0.02 * g * y) + 0.001
        out.append(y)
    return np.array(out)


def assigned(t, b, g):
    s, i = np.zeros_like(t), np.zeros_like(t)
    s[0], i[0] = 0.99, 0.01
    for n in range(len(t) - 1):
        s[n + 1] = s[n] - b * s[n] * i[n] * 20 / len(s)
        i[n + 1] = i[n] + (b * s[n] * i[n] - g * i[n]) * 20 / i.size
    return i


def assigned_rows(t, b, g):
    y = np.zeros_like(t, shape=(2, len(t))) + 0 * b
    y[:, 0] = 1, g
    for n in range(1, len(t)):
        y[:, n] = y[:, n - 1] + 0.02 * np.array([y[1, n - 1], -b * np.sin(y[0, n - 1])])
    return y[0]


def program_of(model, t):
    request = Request(traced=False)
    with request.precision():
        setup = curve_problem(model, t, model(t, 1.5, 0.4), [1.5, 0.4], request, batched=False)
    return setup.problem.structure.program


LOOPS = (
    leapfrog,
    driven,
    runge_kutta,
    point_by_point,
    exponentials,
    two_phases,
    assigned,
    assigned_rows,
)


@pytest.mark.parametrize(
    "model",
    [
        epidemic,
        *(pytest.param(model, marks=pytest.mark.long) for model in LOOPS),
    ],
)
def test_values_and_slopes_are_numpys(model):
    t = np.linspace(0, 5, 120)
    assert len(program_of(model, t).ops) < 200
    assert_is_scipys(model, t, [1.5, 0.4], atol=1e-13)


@pytest.mark.long
@pytest.mark.parametrize("backend", ["fused", "xla"])
def test_a_year_by_days(backend):
    t = np.arange(365.0)
    fit = lsq.fit(epidemic, t, epidemic(t, 1.5, 0.4), [1.4, 0.4], backend=backend)
    np.testing.assert_allclose(fit.values, [1.5, 0.4])
    np.testing.assert_allclose(fit.predict(t[:300]), epidemic(t[:300], 1.5, 0.4))


@pytest.mark.long
def test_a_constant_in_the_loop_is_still_an_input():
    def decay(loss):
        def model(t, b, g):
            y = [b]
            for _ in t[1:]:
                y.append(y[-1] - loss * g * y[-1] ** 2)
            return np.array(y)

        return model

    t = np.arange(99.0)
    assert program_of(decay(0.1), t) == program_of(decay(0.2), t)
    y = decay(0.1)(t, 1.5, 0.4)
    assert lsq.fit(decay(0.2), t, y, [1, 0.3]).params["g"] == pytest.approx(0.2)
    with jax.enable_x64(True):
        slope = jax.grad(lambda c: lsq.fit(decay(c), t, jnp.asarray(y), [1, 0.3]).params["g"])(0.2)
    assert float(slope) == pytest.approx(-1)


@pytest.mark.long
def test_assignments_mean_what_they_do_in_numpy():
    def model(t, b, g):
        y = np.outer(t, [1, b, g])
        row, before = y[2], y.copy()
        y[2], y[-1, :] = b, y[2] * g
        y[2, 1] += row[0] * y[3, 2]
        row[2] = y[2, 1] ** 2
        y[0] = y[2]
        y[2] *= 2
        y[1], y[3] = np.array([[b, 0, g]]), np.ones(3)
        y[3][0], y[4][1] = 2.0, 3.0
        return y + before

    assert_is_scipys(model, np.arange(5.0), [1.5, 0.4])


def test_a_sum_of_peaks_is_left_for_the_kernel_to_take_by_points():
    def comb(t, b, g):
        return sum(b * np.exp(-((t - i / 8) ** 2) / g) for i in range(40))

    assert all(op.primitive.name != "scan" for op in program_of(comb, np.arange(99.0)).ops)


def test_steps_that_are_not_alike_are_refused_with_the_remedy():
    rainy = np.random.default_rng(0).random(400) < 0.5

    def model(t, b, g):
        y = [b]
        for rain in rainy[1:]:
            y.append(np.sqrt(y[-1] + b) * g if rain else np.tanh(y[-1] * g) + b)
        return np.array(y)

    with pytest.raises(ValueError, match=r"not all alike.*jax\.lax\.scan"):
        lsq.fit(model, np.arange(400.0), np.ones(400), [1, 1])


def test_sums_up_to_each_point_are_refused_with_the_remedy():
    def model(t, b, g):
        rate = b * np.exp(-g * t)
        return np.array([rate[: i + 1].sum() for i in range(len(t))])

    with pytest.raises(ValueError, match=r"different lengths.*np\.cumsum"):
        lsq.fit(model, np.arange(160.0), np.ones(160), [1, 1])
