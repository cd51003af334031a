"""Regressions inside `jit`, `vmap` and `grad`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlsq as lsq
from tests.linear.data import close, simulate

# Each function runs once, so optimising its machine code would only slow the tests.
jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})

FITS = {
    "HAC": partial(lsq.ols, cov="HAC", intercept=False),
    "cluster": partial(lsq.ols, cov="cluster", groups=np.arange(25) // 3),
    "ridge": partial(lsq.ridge, alpha=3.0, standardize=True, cov="HC3"),
    "pcr": partial(lsq.pcr, components=1),
    "linearized": lambda X, y, **options: lsq.linearized("exponential", X[:, 0], y + 20, **options),
    **{m: partial(lsq.robust, method=m, subsets=60) for m in ("huber", "mm", "lts", "lms")},
}


@pytest.mark.long
@pytest.mark.parametrize("name", FITS)
def test_values_and_derivatives_match_eager_calls(name):
    data = simulate(25, 2)
    directions = tuple(np.random.default_rng(1).normal(size=a.shape) for a in data)

    def f(X, y, w):
        fit = FITS[name](X, y, weights=w)
        return [fit.values, fit.sse, *([] if name in ("lts", "lms") else [fit.errors])]

    with jax.enable_x64(True):
        values, slopes = jit(partial(jax.jvp, f))(data, directions)
    above, below = (
        f(*(a + h * d for a, d in zip(data, directions, strict=True))) for h in (1e-6, -1e-6)
    )
    close(np.hstack(values), np.hstack(f(*data)))
    close(np.hstack(slopes), (np.hstack(above) - np.hstack(below)) / 2e-6, 1e-4)


@pytest.mark.long
@pytest.mark.parametrize("fit", [FITS["mm"], partial(lsq.ridge, alpha="gcv", cov="HC3")])
def test_second_derivatives_match_differences_of_eager_calls(fit):
    X, y, _ = simulate(25, 1)
    direction = np.random.default_rng(1).normal(size=25)

    def f(step):
        found = fit(X + step * direction[::-1, None], y + step * direction)
        return found.values[1], found.conf_int()[found.names[1]][1]

    def slope(f):
        return lambda step: jax.jvp(f, (step,), (1.0,))[1]

    with jax.enable_x64(True):
        bends = jit(slope(slope(f)))(0.0)
    close(np.array(bends), [1, -2, 1] @ np.array([f(h) for h in (3e-3, 0, -3e-3)]) / 9e-6, 3e-3)


@pytest.mark.long
def test_gradients_where_qr_and_svd_have_none():
    """Orthogonal columns and a perfect fit; and a column that is there twice."""
    X = np.array([[1, 1], [1, -1], [-1, 1], [-1, -1.0]])
    y = 1 + X @ [2, 3]
    by_X, by_y = jit(jax.grad(lambda X, y: lsq.ols(X, y).params["x1"], (0, 1)))(X, y)
    close(by_y, X[:, 0] / 4, 1e-5)
    close(by_X, -np.outer(X[:, 0], [2, 3]) / 4, 1e-5)
    twice = jit(jax.grad(lambda y: lsq.ols(X[:, [0, 1, 1]], y).params["x1"]))(y)
    close(twice, X[:, 0] / 4, 1e-5)


@pytest.mark.long
def test_gradients_of_the_penalty_given_or_chosen():
    X, y, _ = simulate(25, 2)
    functions = (
        lambda a: lsq.ridge(X, y, a).values[1],
        lambda a: lsq.ridge(X, y + a * y**2, "gcv").alpha,
    )
    for f in functions:
        with jax.enable_x64(True):
            slope = jit(jax.grad(f))(0.1)
        close(slope, (f(0.1 + 1e-3) - f(0.1 - 1e-3)) / 2e-3, 1e-3)


@pytest.mark.long
def test_one_bad_row_under_vmap_in_float32():
    X, y, _ = simulate()
    Y = np.stack([y, np.where(np.arange(60) == 3, np.nan, y), 2 * y])

    @jit
    def run(Y):
        fits = jax.vmap(lambda y: lsq.ols(X, y))(Y)
        names = ("status", "values", "errors", "fvalue", "aic", "fitted")
        return {name: getattr(fits, name) for name in names}, lsq.ols_many(X, Y).values

    fits, omitted = run(Y)
    assert fits["status"].tolist() == [0, lsq.Status.NON_FINITE, 0]
    assert fits["values"].dtype == jnp.float32 and np.isnan(fits["values"][1]).all()
    alone = lsq.ols(X, 2 * y)
    for name in ("values", "errors", "fvalue", "aic", "fitted"):
        close(fits[name][2], getattr(alone, name), 1e-4)
    close(omitted, lsq.ols_many(X, Y).values, 1e-5)


@pytest.mark.long
def test_robust_under_vmap_in_float32():
    X, y, _ = simulate(40, 1)
    Y = np.stack([y, np.where(np.arange(40) < 10, 100, y)])
    fits = jit(jax.vmap(lambda y: lsq.robust(X, y, subsets=50).values))(Y)
    close(fits, [lsq.robust(X, y).values for y in Y], 1e-4)


def test_constant_data_inside_jit():
    X, y, _ = simulate()
    close(jit(lambda x: lsq.ols(X, y).predict(x))(X[:2]), lsq.ols(X, y).fitted[:2], 1e-5)
