"""`interp` needs no search in an even table, and gives NumPy's values in any."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.fused.common import in_kernel, problem_of

EVEN = np.linspace(-1, 3, 17)
JITTERED = EVEN + np.random.default_rng(0).uniform(-0.04, 0.04, 17)
X = np.r_[np.linspace(-2, 4, 29) + 0.013, EVEN, JITTERED]


@pytest.mark.parametrize(
    ("places", "ends", "searches"),
    [(EVEN, {}, False), (JITTERED, {"right": 7.0}, False), (EVEN**3, {"left": 0.0}, True)],
)
def test_values_and_slopes(places, ends, searches):
    table = np.sin(2 * places)

    def model(x, lag, gain):
        return np.interp(x - lag, places, gain * table, **ends)

    def by_jax(x, lag, gain):
        return jnp.interp(x - lag, places, gain * table, **ends)

    ops = problem_of(by_jax, X, (0.0, 2.0)).structure.program.ops
    assert any(op.primitive.name in ("scan", "while") for op in ops) == searches
    values, slopes = in_kernel(by_jax, X, (0.0, 2.0))
    np.testing.assert_allclose(values, model(X, 0, 2), atol=1e-14)
    by_lag = (model(X, 1e-7, 2) - model(X, -1e-7, 2)) / 2e-7
    np.testing.assert_allclose(slopes[0, :29], by_lag[:29], atol=1e-5)
    np.testing.assert_allclose(slopes[1], model(X, 0, 3) - model(X, 0, 2), atol=1e-14)
