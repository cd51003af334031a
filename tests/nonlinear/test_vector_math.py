"""The vectorised logarithm and power against the C library's."""

import itertools

import jax
import numpy as np
import pytest

from jaxlsq.problem import vector_math

EPS = np.finfo(float).eps
SPECIAL = [0.0, 1.0, -1.0, 2.0, -2.0, -3.0, 0.5, -0.5, np.nan, np.inf, -np.inf]


@pytest.fixture(autouse=True)
def double_precision():
    with jax.enable_x64(True), np.errstate(all="ignore"):
        yield


def test_log():
    rng = np.random.default_rng(0)
    near_one = 1 + rng.normal(size=9999) * 10 ** rng.uniform(-15, -1, 9999)
    x = np.r_[SPECIAL, 10 ** rng.uniform(-307, 308, 9999), rng.uniform(0, 3, 9999), near_one]
    np.testing.assert_allclose(jax.jit(vector_math.log)(x), np.log(x), rtol=2 * EPS)


def test_power():
    rng = np.random.default_rng(0)
    x, y = 10 ** rng.uniform(-20, 20, 9999), rng.uniform(-10, 10, 9999)
    error = abs(np.asarray(jax.jit(vector_math.power)(x, y)) / x**y - 1)
    assert (error < 3 * EPS * (1 + abs(y * np.log(x)))).all()


def test_power_of_special_numbers():
    x, y = np.transpose(list(itertools.product(SPECIAL, SPECIAL)))
    np.testing.assert_allclose(jax.jit(vector_math.power)(x, y), x**y, rtol=4 * EPS)
