"""Fits inside jit, vmap and grad; derivatives are checked against differences of eager fits."""

import enum

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlsq as lsq
from tests.fused.common import problem_of
from tests.nonlinear.common import P0, X, assert_agrees, curves, decay, scipy_fit

Y = curves(noise=15)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


def directional(function, point, direction, step=1e-5):
    plus, minus = (
        jax.tree.map(lambda p, d, s=s: p + s * d, point, direction) for s in (step, -step)
    )
    return jax.tree.map(lambda a, b: (a - b) / (2 * step), function(plus), function(minus))


def random_like(tree):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda leaf: rng.normal(size=np.shape(leaf)), tree)


def dot(left, right):
    return sum(map(np.vdot, jax.tree.leaves(left), jax.tree.leaves(right)))


@pytest.mark.long
@pytest.mark.parametrize("loss", ["squared", "cauchy"])
def test_gradient_by_everything_at_once(x64, loss):
    """Large residuals, an active bound, an estimated scale, and a closed-over value."""

    def outcome(inputs):
        def model(x, a, k, c):
            return decay(x, a, k, c) + inputs["tilt"] * x

        fit = lsq.fit(
            model,
            inputs["x"],
            inputs["y"],
            P0,
            sigma=inputs["sigma"],
            loss=loss,
            bounds={"c": (None, inputs["top"])},
        )
        return (
            fit.params["k"]
            + 0.01 * fit.params["a"]
            + fit.params["c"]
            + fit.stderr["k"]
            + 1e-3 * fit.sse
        )

    point = {"x": X, "y": Y, "sigma": 2 + X, "tilt": 0.3, "top": 1.5}
    gradient, direction = jax.jit(jax.grad(outcome))(point), random_like(point)
    for name in point:
        one = {k: v * (k == name) for k, v in direction.items()}
        assert dot(gradient, one) == pytest.approx(directional(outcome, point, one), rel=1e-6)


@pytest.mark.long
def test_forward_mode_and_second_derivatives_at_a_zero_dose(x64):
    def hill(x, top, k, n):
        return top / (1 + (x / k) ** n)

    y = hill(X, 100, 1.5, 0.7) + np.random.default_rng(0).normal(0, 3, 32)

    def half_dose(shift):
        return lsq.fit(hill, X, y + shift * X, (90, 1, 1)).params["k"]

    slope, bend = jax.jit(lambda s: jax.jvp(jax.grad(half_dose), (s,), (1.0,)))(0.0)
    low, mid, high = map(half_dose, (-1e-2, 0, 1e-2))
    assert slope == pytest.approx(directional(half_dose, 0.0, 1.0), rel=1e-6)
    assert bend == pytest.approx((low - 2 * mid + high) / 1e-4, rel=1e-4)


@pytest.mark.long
@pytest.mark.parametrize("door", ["vmap", "fit_many"])
def test_a_failed_fit_spoils_no_other_in_32_bit_mode(door):
    ys = curves(70)
    ys[1, 3] = np.inf

    def fits(x, ys):
        if door == "vmap":
            return jax.vmap(lambda y: lsq.fit(decay, x, y, P0))(ys)
        return lsq.fit_many(decay, x, ys, P0)

    @jax.jit
    def both(x, ys):
        _, pull, fit = jax.vjp(
            lambda x, ys: ((fit := fits(x, ys)).params["k"], fit), x, ys, has_aux=True
        )
        return fit, pull(jnp.ones(70))[1], pull(fit.converged * 1.0)[0]

    fit, by_y, by_x = both(X, ys)
    assert fit.params["k"].dtype == jnp.float32
    assert fit.status[1] == lsq.Status.NON_FINITE and np.isnan(fit.params["k"][1])
    values, errors = scipy_fit(ys[69])
    assert np.all(abs(fit.values[69] - values) < 0.01 * errors)
    np.testing.assert_allclose(fit.errors[69], errors, rtol=1e-3)
    np.testing.assert_allclose(fit.residuals[69] + fit.fitted[69], ys[69], atol=1e-4)
    assert np.isnan(by_y[1]).all() and np.isfinite(np.delete(by_y, 1, axis=0)).all()
    # Stretching x by a share shrinks every rate by that share.
    assert by_x @ X == pytest.approx(-np.nansum(fit.params["k"]), rel=1e-3)


@pytest.mark.long
def test_gradient_of_a_global_fit(x64):
    ys = curves(4, noise=10)

    def rate(ys):
        fit = lsq.fit_many(decay, X, ys, P0, shared="k")
        return fit.params["k"][0] + 0.01 * fit.params["a"][1]

    direction = random_like(ys)
    assert dot(jax.jit(jax.grad(rate))(ys), direction) == pytest.approx(
        directional(rate, ys, direction, 1e-2), rel=1e-5
    )


def ode_model(**options):
    def model(t, a, k, c):
        term = diffrax.ODETerm(lambda t, y, args: -k * (y - c))
        saveat = diffrax.SaveAt(ts=t)
        return diffrax.diffeqsolve(
            term, diffrax.Tsit5(), 0, t[-1], 0.05, a + c, saveat=saveat, **options
        ).ys

    return model


@pytest.mark.long
def test_an_ode_with_default_settings():
    y = curves()
    fit = lsq.fit(ode_model(), X, y, P0)
    assert_agrees(fit, scipy_fit(y))
    with pytest.raises(RuntimeError, match=r"(?s)maximum number of solver steps.*throw=False"):
        lsq.fit(ode_model(max_steps=3, adjoint=diffrax.ForwardMode()), X, y, P0)
    with pytest.raises(RuntimeError, match=r"increasing or decreasing.\nSort the rows"):
        lsq.fit(ode_model(max_steps=3, adjoint=diffrax.ForwardMode()), np.roll(X, 3), y, P0)


@pytest.mark.long
@pytest.mark.parametrize("solver", [diffrax.Tsit5, diffrax.Kvaerno3])
def test_a_diffrax_model_is_one_program_however_often_it_is_traced(solver):
    Order = enum.IntEnum("Order", ["FIRST"])

    def program(order=1):
        def model(t, a, k):
            term = diffrax.ODETerm(lambda t, y, args: -k * y ** int(order))
            steps, save = diffrax.PIDController(1e-6, 1e-8), diffrax.SaveAt(ts=t)
            return diffrax.diffeqsolve(
                term, solver(), 0, t[-1], 0.05, a, saveat=save, stepsize_controller=steps
            ).ys

        return problem_of(model, X, [1.0, 1.0], "auto").structure.program

    assert program() is program() != program(2)
    # An order that has no fingerprint is traced anew.
    assert program(Order.FIRST) == program(Order.FIRST)


@jax.custom_vjp
def reverse_only(u):
    return jnp.exp(u)


reverse_only.defvjp(lambda u: (jnp.exp(u), u), lambda u, cotangent: (cotangent * jnp.exp(u),))


def forward_only(u):
    return jax.lax.while_loop(
        lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] ** 2), (0, jnp.exp(u / 8))
    )[1]


@pytest.mark.long
@pytest.mark.parametrize("exp", [reverse_only, forward_only])
def test_gradient_with_a_model_that_has_one_mode(x64, exp):
    def rate(y):
        return lsq.fit(lambda x, k: 100 * exp(-k * x), X, y, [1]).params["k"]

    direction = random_like(Y)
    assert dot(jax.jit(jax.grad(rate))(Y), direction) == pytest.approx(
        directional(rate, Y, direction), rel=1e-6
    )


def test_an_equinox_module():
    class Curve(eqx.Module):
        size: jax.Array
        rate: jax.Array
        activation: object
        power: int

        def __call__(self, x):
            return self.size[0] * self.activation(-self.rate * x**self.power) + self.size[1]

    start = Curve(jnp.array([80.0, 1.0]), jnp.array(1.0), jnp.exp, 1)
    fit = lsq.least_squares(lambda net: net(X) - Y, start)
    values, errors = scipy_fit(Y)
    assert fit.names == ("size[0]", "size[1]", "rate")
    assert (fit.params.rate, fit.stderr.rate) == pytest.approx((values[1], errors[1]))
    assert (fit.params.activation, fit.params.power) == (jnp.exp, 1)


@pytest.mark.long
def test_many_parameters_need_no_jacobian():
    """Each of 3,000 rates is seen through five points, so the problem splits into small ones."""
    rng, t = np.random.default_rng(0), np.linspace(0.2, 2, 5)[:, None]
    y = np.exp(-rng.uniform(0.5, 2, 3000) * t) + rng.normal(0, 0.01, (5, 3000))
    fit = lsq.least_squares(lambda k: jnp.exp(-k * t) - y, np.ones(3000))
    model = np.exp(-fit.params * t)
    assert abs(((model - y) * t * model).sum(axis=0)).max() < 1e-8
    errors = fit.rmse / np.linalg.norm(t * model, axis=0)
    assert fit.cov_root is None
    np.testing.assert_allclose(fit.stderr, errors)


@pytest.mark.long
def test_gradient_without_a_jacobian(x64):
    """A linear problem's solution is linear in y, so its gradient has a closed form."""
    slopes = np.random.default_rng(0).normal(size=(2, 2500))
    gradient = jax.grad(
        lambda y: lsq.least_squares(lambda p: slopes * p - y, np.zeros(2500)).params.sum()
    )
    np.testing.assert_allclose(gradient(slopes + 1), slopes / (slopes**2).sum(axis=0), rtol=1e-7)


def test_a_dense_problem_of_sixty_parameters():
    rng = np.random.default_rng(0)
    design, y = rng.normal(size=(200, 60)) * 10 ** rng.uniform(-6, 6, 60), rng.normal(size=200)
    fit, exact = (
        lsq.least_squares(lambda w: design @ w - y, np.zeros(60)),
        lsq.ols(design, y, intercept=False),
    )
    assert_agrees(fit, (exact.values, exact.errors))
