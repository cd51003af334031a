"""The derivative of a fit takes its Hessian from a kernel, and is held to differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlsq as lsq
from jaxlsq.batch import traced

pytestmark = pytest.mark.cpu
X = np.linspace(0, 4, 24)


def hill(x, top, middle, slope):
    return top / (1 + (x / middle) ** slope)


def normalised(x, area, rate):
    return area * jnp.exp(-rate * x) / jnp.exp(-rate * x).sum()


def arc(x, r, tau):
    return r / (1 + 1j * x * tau)


def both(x, a, k):
    return {"fall": a * jnp.exp(-k * x), "rise": a * jnp.tanh(k * x)}


long = pytest.mark.long
CASES = [
    pytest.param(hill, (9.0, 1.5, 2.0), {"sigma": 1 + X}, id="a zero dose", marks=long),
    pytest.param(normalised, (90.0, 0.7), {"loss": "poisson"}, id="counts", marks=long),
    pytest.param(normalised, (90.0, 0.7), {"loss": "cauchy"}, id="a robust scale", marks=long),
    pytest.param(normalised, (90.0, 0.7), {"priors": {"rate": (0.6, 0.02)}}, id="sum"),
    pytest.param(arc, (9.0, 0.7), {"bounds": {"tau": (0.7, 1)}}, id="complex", marks=long),
    pytest.param(both, (9.0, 0.7), {}, id="two outputs", marks=long),
]


@pytest.mark.long
@pytest.mark.parametrize(("model", "truth", "options"), CASES)
def test_it_agrees_with_differences(model, truth, options, monkeypatch):
    rng, taken, each_fit = np.random.default_rng(0), [], traced.each_fit
    monkeypatch.setattr(traced, "each_fit", lambda *a: taken.append(a) or each_fit(*a))
    traced._follower.cache_clear()
    with jax.enable_x64(True):
        clean = jax.tree.map(np.asarray, model(X, *truth))
        gaps = np.where(np.eye(3, len(X), 4), np.nan, 0)
        y = jax.tree.map(lambda a: a + rng.uniform(0, 0.5, gaps.shape) + gaps, clean)
        way = jax.tree.map(lambda a: rng.normal(size=a.shape).astype(a.dtype), y)

        def values(move):
            moved = jax.tree.map(lambda a, b: a + move * b, y, way)
            return jnp.sum(lsq.fit_many(model, X, moved, truth, **options).values / np.array(truth))

        at = jax.jit(jax.value_and_grad(values))
        # Over a longer step, another residual becomes the median of the robust case.
        np.testing.assert_allclose(at(0.0)[1], (at(1e-5)[0] - at(-1e-5)[0]) / 2e-5, 1e-4)
    assert taken
