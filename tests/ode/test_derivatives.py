"""Sensitivities on XLA and in the kernel, and derivatives of fits, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxlsq as lsq
from jaxlsq.batch.evaluate import evaluate
from tests.fused.common import in_kernel
from tests.ode.systems import (
    HOURS,
    absorbed,
    assert_near,
    bateman,
    by_scipy,
    differences,
    infused,
    robertson,
)


@pytest.fixture(autouse=True)
def in_double_precision():
    with jax.enable_x64(True):
        yield


def oral(t, p):
    return lsq.solve_ode(absorbed, [p[0], 0], t, (p[1], p[2]))[:, 1]


def oral_exactly(t, p):
    return p[0] * bateman(t, p[1], p[2], jnp)


def dosed(t, p):
    doses = {"time": [p[2], 7], "amount": [1, p[3]], "duration": [0, p[4]], "state": [0, 1]}
    return lsq.solve_ode(absorbed, [0, 0], t, (p[0], p[1]), doses=doses)[:, 1]


def dosed_exactly(t, p):
    return bateman(t - p[2], p[0], p[1], jnp) + p[3] * infused(t, 7, p[4], p[1], jnp)


def shifted(t, p):
    return lsq.solve_ode(lambda t, y: -p[0] * t * y, 1, p[1] * t[::-1] - 1, t0=p[2])[:, 0]


def shifted_exactly(t, p):
    return jnp.exp(-p[0] / 2 * ((p[1] * t[::-1] - 1) ** 2 - p[2] ** 2))


def switched(t, p):
    def rates(t, y):
        return -p[0] * y[0] + jnp.where(t < p[1], 1 / p[1], 0), jnp.where(y[1] < p[2], 1, p[0])

    return lsq.solve_ode(rates, [0, 0], t) @ np.array([1, 0.1])


def switched_exactly(t, p):
    return infused(t, 0, p[1], p[0], jnp) + 0.1 * jnp.minimum(t, p[2] + p[0] * (t - p[2]))


def ramped(t, p):
    """One of the corners is at the time of the jump, but does not move with it."""

    def rates(t, y):
        return jnp.clip(t - 1.5, 0, p[0]) + jnp.where(t > p[1], 1, 0)

    return lsq.solve_ode(rates, 0, t)[:, 0]


def ramped_exactly(t, p):
    ramp = jnp.maximum(t - 1.5, 0) ** 2 - jnp.maximum(t - 1.5 - p[0], 0) ** 2
    return ramp / 2 + jnp.maximum(t - p[1], 0)


def pulsed(t, p):
    def rates(t, y):
        return jnp.exp(-(((t - p[0]) / p[1]) ** 2)) - y[0] * p[2], y[0] * p[2]

    return lsq.solve_ode(rates, [0, 0], t) @ np.array([1, 2])


def pulsed_exactly(t, p):
    """At times that are far from the pulse."""
    left = jnp.exp((p[2] * p[1] / 2) ** 2 - p[2] * (t - p[0]))
    return jnp.where(t > p[0], np.sqrt(np.pi) * p[1] * (2 - left), 0)


def at_rest(t, p):
    """The state never moves, so only the sensitivities can choose the steps."""
    return lsq.solve_ode(lambda t, y: p[1] * (p[0] - y), 1, t)[:, 0]


def at_rest_exactly(t, p):
    return p[0] + (1 - p[0]) * jnp.exp(-p[1] * t)


def conditions(t, p):
    return jax.vmap(lambda dose: oral(t, jnp.array([dose * p[0], p[1], p[2] / dose])))(
        DOSES
    ).ravel()


def conditions_exactly(t, p):
    return jnp.concatenate([dose * p[0] * bateman(t, p[1], p[2] / dose, jnp) for dose in DOSES])


DOSES, P = np.array([1.0, 2, 5]), np.array([10, 1.2, 0.2])
CASES = {
    "oral": (oral, oral_exactly, P),
    "stiff": (oral, oral_exactly, np.array([10, 1e4, 0.2])),
    "doses": (dosed, dosed_exactly, np.array([1.2, 0.2, 0.3, 2, 3])),
    "times": (shifted, shifted_exactly, np.array([0.5, 0.2, 0.3])),
    "switches": (switched, switched_exactly, np.array([0.3, 1.5, 5])),
    "corners": (ramped, ramped_exactly, np.array([3.3, 1.5])),
    "pulse": (pulsed, pulsed_exactly, np.array([9.3, 0.01, 0.2])),
    "at rest": (at_rest, at_rest_exactly, np.array([1, 3.0])),
    "conditions": (conditions, conditions_exactly, P),
}


@pytest.mark.long
@pytest.mark.cpu
@pytest.mark.parametrize("name", CASES)
def test_slopes_in_the_kernel(name):
    model, exactly, p = CASES[name]
    values, slopes = in_kernel(lambda t, *p: model(t, p), HOURS, p)
    assert_near(values, exactly(HOURS, p), 1e-7)
    assert_near(slopes.T, jax.jacfwd(exactly, 1)(HOURS, p), 1e-5)


@pytest.mark.long
@pytest.mark.parametrize(
    "name", ["doses", *(pytest.param(n, marks=pytest.mark.long) for n in CASES if n != "doses")]
)
def test_reverse_mode(name):
    """Code that is exported has XLA's own integrator, as on a GPU. Other code calls a kernel."""
    model, exactly, p = CASES[name]
    slopes, expected = jax.jit(jax.jacrev(model, 1)), jax.jacfwd(exactly, 1)(HOURS, p)
    assert_near(slopes(HOURS, p), expected, 1e-5)
    assert_near(jax.export.export(slopes)(HOURS, p).call(HOURS, p), expected, 1e-5)


@pytest.mark.cpu
def test_compiled_code_calls_a_kernel_for_each_of_a_batch():
    each, slopes = P * np.array([[1], [1.5]]), jax.vmap(jax.jacfwd(oral, 1), (None, 0))
    assert "stablehlo.while" not in jax.jit(slopes).lower(HOURS, each).as_text()
    expected = jax.vmap(jax.jacfwd(oral_exactly, 1), (None, 0))(HOURS, each)
    assert_allclose(jax.jit(slopes)(HOURS, each), expected, 1e-5, 1e-7)


@pytest.mark.cpu
def test_stiff_slopes_against_differences():
    t, p = np.logspace(-2, 4, 13), np.array([0.04, 3e7, 1e4])

    def model(t, p):
        return lsq.solve_ode(robertson, [1, 0, 0], t, tuple(p))[:, 1]

    def reference(p):
        return by_scipy(robertson, [1, 0, 0], t, tuple(p), atol=1e-20)[:, 1]

    fit = lsq.fit(model, t, reference(p), {"p": p * [1.5, 0.7, 2]})
    assert_allclose(fit.params["p"], p, 1e-6)
    slopes = evaluate(fit._problem(), gradients=True, traced=False)[1][0]
    assert_near(slopes, differences(reference, p, 1e-4), 1e-5)


@pytest.mark.long
def test_forward_mode_under_vmap_and_second_derivatives():
    each = P * np.array([[1], [1.5]])
    for transform in (lambda f: jax.vmap(jax.jacfwd(f)), lambda f: jax.vmap(jax.hessian(f))):
        found, expected = (
            transform(lambda p, f=f: f(HOURS, p))(each) for f in (oral, oral_exactly)
        )
        assert_allclose(found, expected, 1e-5, 1e-6)


@pytest.mark.long
@pytest.mark.parametrize("name", ["switches", "doses"])
def test_second_derivatives_by_times_and_thresholds(name):
    model, exactly, p = CASES[name]
    found, expected = (jax.jit(jax.hessian(f, 1))(HOURS, p) for f in (model, exactly))
    assert_allclose(found, expected, atol=1e-5 * abs(expected).max())


@pytest.mark.long
def test_single_precision():
    with jax.enable_x64(False):
        found = jax.jit(oral)(HOURS, P)
    assert found.dtype == np.float32
    assert_near(found, oral_exactly(HOURS, P), 1e-5)


@pytest.mark.long
def test_gradient_of_a_fit():
    y = oral_exactly(HOURS, P) + np.random.default_rng(0).normal(0, 0.2, len(HOURS))

    def gradients(model):
        def of(y, t):
            fit = lsq.fit(model, t, y, {"p": 1.2 * P})
            return fit.params["p"][1] + fit.stderr["p"][2]

        return jax.jit(jax.grad(of, (0, 1)))(y, HOURS)

    for found, expected in zip(gradients(oral), gradients(oral_exactly), strict=True):
        assert_near(found, expected, 1e-5)


@pytest.mark.long
def test_errors_in_x_under_jit():
    y = oral_exactly(HOURS, P) + np.random.default_rng(0).normal(0, 0.2, len(HOURS))

    def estimates(model):
        options = {"sigma": 0.2, "sigma_x": 0.05}
        fit = jax.jit(lambda t, y, p: lsq.fit(model, t, y, {"p": p}, **options).solution)
        return fit(HOURS[::-1], y[::-1], 1.2 * P)

    assert_allclose(estimates(oral), estimates(oral_exactly), 1e-6)


def test_errors_in_a_traced_x_are_refused_if_the_model_does_mix_its_points():
    def model(t, k):
        return lsq.solve_ode(lambda t, y: -k * y, 1, t, t0=t[0])[:, 0]

    with pytest.raises(ValueError, match="mixes its points"):
        jax.eval_shape(lambda t: lsq.fit(model, t, t, [1.0], sigma=1, sigma_x=1).solution, HOURS)


def test_the_gradient_by_a_plain_float_that_the_rates_close_over():
    slope = jax.grad(lambda k: lsq.solve_ode(lambda t, y: -k * y, 1, [2])[0, 0])(0.5)
    assert_allclose(slope, -2 * np.exp(-1), 1e-6)
