"""One model and simulated data that many tests share, so that they share its compiled code."""

import jax.numpy as jnp
import numpy as np
import scipy.optimize

BACKENDS = ("fused", "xla")
X = np.linspace(0, 5, 32)
TRUTH = {"a": 100.0, "k": 1.2, "c": 5.0}
P0 = {"a": 80.0, "k": 1.0, "c": 1.0}


def decay(x, a, k, c):
    return a * jnp.exp(-k * x) + c


def numpy_decay(x, a, k, c):
    return a * np.exp(-k * x) + c


def decay_jacobian(x, a, k, c):
    return np.stack([np.exp(-k * x), -a * x * np.exp(-k * x), np.ones_like(x)], axis=1)


def curves(*batch, seed=0, noise=2.0, x=X):
    return numpy_decay(x, **TRUTH) + np.random.default_rng(seed).normal(0, noise, (*batch, len(x)))


def scipy_fit(y, x=X, **options):
    """SciPy's estimates and errors, with exact derivatives and tight tolerances."""
    tight = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15, "jac": decay_jacobian}
    values, cov = scipy.optimize.curve_fit(numpy_decay, x, y, [*P0.values()], **tight, **options)
    return values, np.sqrt(np.diag(cov))


def assert_agrees(result, expected, rtol=1e-6):
    np.testing.assert_allclose(result.values, expected[0], rtol=rtol)
    np.testing.assert_allclose(result.errors, expected[1], rtol=rtol)
