"""How a model's points are read: images, several outputs, complex values, every kind of input."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlsq as lsq
from tests.fused.common import in_kernel, in_xla
from tests.nonlinear.common import X

U, V = np.indices((5, 7), float)
TABLE = np.random.default_rng(0).uniform(1, 2, (35, 3))
COUNTS, FLAGS = np.arange(32, dtype=np.uint16), X > 2
LARGE = np.arange(32) + 2**60

CASES = {
    "image": (lambda x, a, b: a * jnp.exp(-(x[0] ** 2 + b * x[1] ** 2) / 9), (U, V)),
    "open grid": (lambda x, a, b: jnp.sin(a * x[0]) * jnp.cos(b * x[1]), (U[:, :1], V[:1])),
    "flattened": (lambda x, a, b: (a * x[0] + jnp.exp(-b * x[1])).T.ravel(), (U, V)),
    "columns of x": (lambda x, a, b: jnp.exp(a * x)[:, 0] + b * x[:, 2], TABLE),
    "square": (lambda x, a, b: (a * x).T + b * x, TABLE[:3]),
    "two outputs": (lambda x, a, b: (a * jnp.exp(-b * x), b * x[:5] ** a), X + 1),
    "interleaved": (lambda x, a, b: jnp.stack([a * x, jnp.sin(b * x)], axis=1), X),
    "joined": (lambda x, a, b: jnp.concatenate([a * x[:9], (b * x)[20::-3], a * b * x[:1]]), X),
    "differences": (lambda x, a, b: jnp.diff(jnp.exp(-a * x) * b), X),
    "complex": (lambda x, a, b: a / (1 + 1j * x * b), X),
    "complex x": (lambda x, a, b: a * jnp.exp(b * x), 1j * X - 0.1),
    "complex and real": (lambda x, a, b: {"z": a / (1 + 1j * x * b), "r": a * x[:4]}, X),
    "one number": (lambda x, a, b: (a * b * x[3], a - b), X),
    "normalised": (lambda x, a, b: b * jnp.exp(-a * x) / jnp.exp(-a * x).sum(), X),
    "peak of one": (
        lambda x, a, b: b * (s := jnp.sin(a * x)) / s.max() - s.min(),
        np.linspace(0, 5, 99),
    ),
    "standardised": (
        lambda x, a, b: (s := (a * x[0] + x[1]) ** b) / s.std() + s.ravel() @ s.ravel(),
        (U + 1, V),
    ),
    "whole numbers": (lambda x, a, b: a * COUNTS + jnp.where(FLAGS, b, a * x), X),
    "large numbers": (lambda x, a, b: a * (jnp.asarray(LARGE) - 2**60 + 1) + b * x, X),
    "single precision": (lambda x, a, b: a * x.astype(np.float32) + b, X),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_slopes_are_xlas(name):
    model, x = CASES[name]
    for ours, theirs in zip(
        in_kernel(model, x, [0.7, 1.3]), in_xla(model, x, [0.7, 1.3]), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, rtol=1e-13, atol=1e-14)


@pytest.mark.long
@pytest.mark.parametrize(
    "name", ["open grid", "interleaved", "joined", "complex", "complex and real", "peak of one"]
)
def test_a_batch_with_its_own_x_finds_the_truth(name):
    (model, x), truth = CASES[name], np.random.default_rng(0).uniform(0.7, 0.75, (11, 2))
    xs = jax.tree.map(lambda a: np.stack([a * (1 + i / 99) for i in range(11)]), x)
    with jax.enable_x64(True):
        ys = jax.tree.map(np.asarray, jax.vmap(model)(xs, *truth.T))
    fit = lsq.fit_many(model, xs, ys, [0.72, 0.72], per_fit_x=True, backend="fused")
    np.testing.assert_allclose(fit.values, truth, rtol=1e-9)
    for ours, theirs in zip(*map(jax.tree.leaves, (fit.fitted, ys)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-9)


def test_a_vector_of_parameters_as_long_as_the_curve():
    x = np.array([1.0, 2, 4])
    fit = lsq.fit(lambda x, c: c * x, x, x**2, {"c": np.ones(3)}, backend="fused")
    np.testing.assert_allclose(fit.values, x)
