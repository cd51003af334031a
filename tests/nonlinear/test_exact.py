"""Ill-conditioned fits of simulated data, against their minima found in 60-digit arithmetic."""

import mpmath as mp
import numpy as np
import pytest

import jaxlsq as lsq

PROBLEMS = {
    "three close rates": (
        lambda f, x, a, k, b, m, c, n: a * f.exp(-k * x) + b * f.exp(-m * x) + c * f.exp(-n * x),
        np.linspace(0, 1.5, 24),
        [0.2, 1.1, 0.9, 2.9, 1.4, 5.3],
        [0.8, 0.5, 3.0, 4.0, 4.0, 7.0],
        1e-6,
    ),
    "a curved valley": (
        lambda f, x, a, b, c: a * f.exp(b / (x + c)),
        np.linspace(40, 130, 19),
        [0.007, 5900.0, 330.0],
        [0.05, 3500.0, 220.0],
        2.0,
    ),
    "a saturated start": (
        lambda f, x, a, k: a * (1 - f.exp(-k * x)),
        np.array([1.0, 2, 3, 4, 6, 8, 11]),
        [190.0, 0.6],
        [1.0, 1.0],
        12.0,
    ),
    "a ratio of polynomials": (
        lambda f, x, a, b, c, d, e: (a + b * x + c * x**2) / (1 + d * x + e * x**2),
        np.linspace(10, 380, 30),
        [1.5, -0.15, 0.003, -0.002, 2e-5],
        [2.0, -0.1, 0.002, -0.001, 1e-5],
        0.15,
    ),
}


@mp.workdps(60)
def exact(model, x, y, params):
    """Gauss-Newton from the truth, until the gradient is zero to 30 digits."""
    params, size = mp.matrix(params), len(params)
    for _ in range(200):
        residuals = mp.matrix(
            [b - model(mp, mp.mpf(a), *params) for a, b in zip(x, y, strict=True)]
        )
        jacobian = mp.matrix(len(x), size)
        for i, j in np.ndindex(len(x), size):
            # A complex step has no cancellation.
            moved = [value + 1e-40j * (k == j) for k, value in enumerate(params)]
            jacobian[i, j] = model(mp, mp.mpf(x[i]), *moved).imag / mp.mpf(1e-40)
        inverse = (jacobian.T * jacobian) ** -1
        params += (step := inverse * (jacobian.T * residuals))
        if all(abs(step[j] / params[j]) < 1e-30 for j in range(size)):
            variance = mp.norm(residuals) ** 2 / (len(x) - size)
            errors = [mp.sqrt(variance * inverse[j, j]) for j in range(size)]
            return np.array([*params], float), np.array(errors, float)
    raise AssertionError("The exact solution was not found.")


@pytest.mark.parametrize("name", PROBLEMS)
def test_estimates_to_nine_digits_and_errors_to_seven(name):
    model, x, truth, start, noise = PROBLEMS[name]
    y = model(np, x, *truth) + np.random.default_rng(0).normal(0, noise, len(x))
    values, errors = exact(model, x.tolist(), y.tolist(), truth)
    fit = lsq.fit(lambda x, *p: model(np, x, *p), x, y, start)
    assert fit.backend == "fused"
    np.testing.assert_allclose(fit.values, values, rtol=1e-9)
    np.testing.assert_allclose(fit.errors, errors, rtol=1e-7)
