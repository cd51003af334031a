"""Simulated populations, and their likelihoods written out on a dense grid."""

import numpy as np
from scipy import special, stats

TIMES = np.array([0.5, 2, 5])
GRID = np.linspace(-7, 7, 281)


def decay(t, a, log_k):
    return a * np.exp(-np.exp(log_k) * t)


def decays(count, seed=0, t=TIMES, sd=0.9, sd_a=0.0, noise=1.0):
    """The curves, and their true log_k."""
    rng = np.random.default_rng(seed)
    a, log_k = rng.normal(10, sd_a, (count, 1)), rng.normal(-1, sd, (count, 1))
    return decay(t, a, log_k) + rng.normal(0, noise, (count, len(t))), log_k[:, 0]


def integrated(log_density, grid=GRID):
    """The log-likelihood, from `log_density(u)` `(grid, curves, points)` of a standard normal u."""
    each = np.nansum(log_density(grid[:, None, None]), axis=2) + stats.norm.logpdf(grid)[:, None]
    return np.sum(special.logsumexp(each, axis=0) + np.log(grid[1] - grid[0]))


def newton(loglik, at, steps):
    """By differences: the step to the maximum, and the standard errors."""
    at, units = np.array(at, float), np.diag(steps)

    def slope(at):
        return np.array([loglik(*(at + h)) - loglik(*(at - h)) for h in units]) / (2 * steps)

    hessian = np.array([slope(at + h) - slope(at - h) for h in units]) / (2 * steps[:, None])
    cov = np.linalg.inv(-hessian)
    return cov @ slope(at), np.sqrt(cov.diagonal())


def assert_is_maximum(shared, loglik, *, names=None, has_level=True):
    """`loglik` takes these of the population's parameters, and then any level of noise."""
    names = names or shared.names
    at, errors = ([each[k] for k in names] for each in (shared.params, shared.stderr))
    at, steps = [*at, *[shared.noise] * has_level], [*errors, *[shared.noise / 30] * has_level]
    step, expected = newton(loglik, at, np.array(steps) / 30)
    assert shared.converged
    np.testing.assert_array_less(abs(step), 0.05 * expected)
    np.testing.assert_allclose(errors, expected[: len(names)], rtol=0.02)
    assert abs(shared.loglik - loglik(*at)) < 0.05
