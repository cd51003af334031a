"""Dense fits of more than 32 parameters, on simulated data."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize

import jaxlsq as lsq
from jaxlsq.backends.xla.stepwise import Stepwise
from jaxlsq.solvers import examples, factors, objective

SIZE = 40
RNG = np.random.default_rng(0)
X, TRUTH = RNG.normal(size=(300, SIZE)), RNG.normal(size=SIZE) / 8
Y, START = np.tanh(X @ TRUTH) + 0.05 * RNG.normal(size=300), {"w": np.zeros(SIZE)}
ADAM = optax.adam(0.01)


def unit(x, w):
    return jnp.tanh(x @ w)


def by_scipy(x=X, y=Y, **options):
    def slopes(w):
        return x / np.cosh(x @ w)[:, None] ** 2

    tight = dict.fromkeys(("ftol", "xtol", "gtol"), 1e-15)
    found = scipy.optimize.least_squares(
        lambda w: np.tanh(x @ w) - y, np.zeros(x.shape[1]), slopes, **tight, **options
    )
    root = np.linalg.inv(np.linalg.qr(slopes(found.x), mode="r"))
    return found.x, np.sqrt(np.sum(root**2, axis=1) * 2 * found.cost / (len(y) - len(root)))


@pytest.fixture
def factorised(monkeypatch):
    """The points at which QR is taken."""
    calls, plain = [], Stepwise.factorized
    monkeypatch.setattr(
        Stepwise, "factorized", lambda self, at, **how: calls.append(at) or plain(self, at, **how)
    )
    return calls


@pytest.mark.parametrize("limit", [np.inf, 0.15])
def test_the_normal_equations_serve_a_plain_fit(limit, factorised):
    fit = lsq.fit(unit, X, Y, START, bounds={"w": (-limit, limit)})
    values, errors = by_scipy(bounds=(-limit, limit))
    inside = abs(values) < limit - 1e-9
    np.testing.assert_allclose(fit.params["w"], values, atol=1e-8)
    np.testing.assert_allclose(fit.stderr["w"][inside], errors[inside], rtol=1e-7)
    assert inside.all() == (limit == np.inf) and not factorised


def test_columns_that_are_nearly_dependent_pass_to_qr(factorised):
    x = X.copy()
    x[:, 1] = x[:, 0] + 1e-7 * x[:, 1]
    fit, (values, errors) = lsq.fit(unit, x, Y, START, history=True), by_scipy(x)
    assert factorised and fit.dof == len(Y) - SIZE
    assert (abs(fit.params["w"] - values) < 1e-3 * errors).all()
    np.testing.assert_allclose(fit.stderr["w"], errors, rtol=1e-4)
    np.testing.assert_allclose(fit.history.sse[[0, fit.steps]], [Y @ Y, fit.sse])


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*determine")
@pytest.mark.parametrize("method", ["lm", ADAM])
def test_dependent_columns_are_undetermined(method):
    x = X.copy()
    x[:, 37] = x[:, 2] - x[:, 35]
    fit = lsq.fit(unit, x, Y, START, method=method)
    assert fit.converged and fit.dof == len(Y) - SIZE + 1
    assert [*np.flatnonzero(np.isinf(fit.stderr["w"]))] == [2, 35, 37]


@pytest.mark.parametrize("method", [ADAM, pytest.param("gd", marks=pytest.mark.long)])
def test_a_first_order_method_is_examined_only_near_its_minimum(method, factorised):
    fit, (values, errors) = lsq.fit(unit, X, Y, START, method=method), by_scipy()
    assert (abs(np.array(factorised) - values) < 0.1 * errors).all()
    assert (abs(fit.params["w"] - values) < 0.01 * errors).all()
    np.testing.assert_allclose(fit.stderr["w"], errors, rtol=1e-3)


def test_training_on_a_budget_is_a_plain_loop_and_takes_no_factor(factorised):
    fit = lsq.fit(unit, X, Y, START, method=ADAM, max_steps=60, check=False)
    w, first, second = START["w"], 0, 0
    for step in range(1, 61):
        slope = 2 * ((np.tanh(X @ w) - Y) / np.cosh(X @ w) ** 2) @ X / len(Y)
        first, second = 0.9 * first + 0.1 * slope, 0.999 * second + 0.001 * slope**2
        w = w - 0.01 * first / (1 - 0.9**step) / (np.sqrt(second / (1 - 0.999**step)) + 1e-8)
    np.testing.assert_allclose(fit.last_params["w"], w, atol=1e-9)
    assert fit.status == lsq.Status.MAX_STEPS and not factorised
    assert np.isnan(fit.stderr["w"]).all()


@pytest.mark.long
def test_a_robust_scale_follows_training_on_a_budget():
    y = Y + 5 * (np.arange(len(Y)) % 20 == 0)
    best = lsq.fit(unit, X, y, START, loss="cauchy")
    adam = optax.adam(optax.cosine_decay_schedule(0.01, 3000))
    how = {"method": adam, "batch_size": 50, "max_steps": 3000, "check": False}
    fit = lsq.fit(unit, X, y, START, loss="cauchy", **how)
    assert fit.loss_scale == pytest.approx(best.loss_scale, rel=0.3)
    assert (abs(fit.last_params["w"] - best.values) < best.errors).all()


def test_slopes_for_each_example_are_those_of_forward_mode(monkeypatch):
    def layers(x, first, second):
        root = jnp.where(x[:, :1] > 0, jnp.sqrt(x[:, :1] * second[0] ** 2), 0)
        return root + jax.nn.softplus(jax.nn.relu(x @ first) @ second)

    start = {"first": RNG.normal(size=(8, 5)) / 3, "second": RNG.normal(size=(5, 2))}
    x, found = X[:, :8], []

    def both(program, params, inputs):
        ours = examples.by_examples(program, params, inputs)
        forward = jax.jacfwd(lambda at: program(program.leaves(at), inputs)[0].ravel())(params)
        jax.debug.callback(found.append, (ours[1].T, forward))
        return ours

    monkeypatch.setattr(objective, "by_examples", both)
    lsq.fit(layers, x, X[:, 8:10], start, max_steps=1, check=False)
    assert np.isfinite(found[0]).all()
    np.testing.assert_allclose(*found[0], rtol=1e-5, atol=1e-7)


def test_panels_find_the_basis_that_single_columns_do():
    columns = RNG.normal(size=(70, 80))
    columns[[20, 33, 69]] = columns[3] + columns[4], columns[31], columns[0] - columns[50]
    ours, plain = (factors.orthogonalize(columns, 1e-12, first) for first in (None, 70))
    assert [*np.flatnonzero(~ours.kept)] == [20, 33, 69]
    for pair in zip(ours, plain, strict=True):
        np.testing.assert_allclose(*pair, atol=1e-10)


@pytest.mark.long
@pytest.mark.parametrize(
    "options",
    [
        {"priors": {"w": (0, 0.1)}},
        {"method": ADAM, "priors": {"w": (0, 0.1)}, "max_steps": 40},
    ],
)
def test_jit_gives_the_same(options):
    def fitted(y):
        fit = lsq.fit(unit, X, y, START, check=False, **options)
        return fit.last_params["w"], fit.stderr["w"], fit.dof

    with jax.enable_x64(True):
        for pair in zip(jax.jit(fitted)(Y), fitted(Y), strict=True):
            np.testing.assert_allclose(*pair, rtol=1e-6, atol=1e-9)


@pytest.mark.cpu
@pytest.mark.parametrize("count", [pytest.param(1, marks=pytest.mark.long), 41])
def test_a_kernel_with_its_matrices_in_memory(count):
    """The fits take unlike numbers of steps, so lanes pause while others are refilled."""
    x, rng = X[:90, :18], np.random.default_rng(2)
    truths = rng.normal(size=(count, 18)) * rng.uniform(0.02, 0.3, (count, 1))
    ys = np.tanh(truths @ x.T) + 0.05 * rng.normal(size=(count, 90))
    start, bounds = {"w": np.zeros(18)}, {"w": (-0.3, 0.3)}
    fits = lsq.fit_many(unit, x, ys, start, bounds=bounds)
    assert fits.backend == "fused" and fits.converged.all()
    for y, found, errors in zip(ys, fits.params["w"], fits.stderr["w"], strict=True):
        values, expected = by_scipy(x, y, bounds=bounds["w"])
        assert (abs(found - values) < 5e-3 * expected).all()
        inside = abs(found) < 0.3
        np.testing.assert_allclose(errors[inside], expected[inside], rtol=1e-3)


@pytest.mark.long
@pytest.mark.cpu
def test_a_batch_of_more_than_32_parameters_has_a_kernel():
    ys = Y + 0.01 * np.random.default_rng(1).normal(size=(33, len(Y)))
    fits, (values, errors) = lsq.fit_many(unit, X, ys, START), by_scipy(y=ys[7])
    assert fits.backend == "fused" and fits.converged.all()
    assert (abs(fits.params["w"][7] - values) < 2e-3 * errors).all()
    np.testing.assert_allclose(fits.stderr["w"][7], errors, rtol=1e-4)
