"""The unit of each parameter of a user's likelihood, as a power of that of y."""

import itertools
from functools import lru_cache

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq.tracing.scalar import ScalarFunction

POWERS = 0.0, 1.0, 2.0, 0.5, -1.0, -2.0
"""A pure number, a width, a variance or a gain, its root, a rate, and a precision."""
MOST_PARAMETERS = 5
MEANS, YS = np.array([[1.0, 2.1, 0.4, 3.0, 1.7], [1.3, 1.6, 0.9, 3.2, 4.1]])
STRETCH, ALIKE = 4.0, 1e-3
"""The other unit; and costs are alike within this, which is far above float32's rounding."""


@lru_cache(64)
def powers_of(function: ScalarFunction, *, is_sd: bool = False) -> tuple[float, ...]:
    """Those with which another unit of y only adds a constant to the cost; empty if none do.

    The `function` is the cost of a mean and y, or the deviation at a mean.
    """
    if not 0 < (count := function.count - 2 + is_sd) <= MOST_PARAMETERS:
        return ()
    tried = np.array([*itertools.product(POWERS, repeat=count)])
    function = function.given(np.ones(function.size))

    def cost(unit: float) -> jax.Array:
        mean, y, *values = jnp.broadcast_arrays(
            MEANS * unit, YS * unit, *unit ** tried.T[..., None]
        )
        if not is_sd:
            return function(mean, y, *values)
        return jnp.log(sd := function(mean, *values)) + ((y - mean) / sd) ** 2 / 2

    with jax.core.eval_context():
        change = np.asarray(jax.jit(lambda: cost(STRETCH) - cost(1.0))())
    with np.errstate(invalid="ignore"):
        found = tried[np.ptp(change, axis=1) < ALIKE]
    return tuple(map(float, found[0])) if len(found) and found[0].any() else ()
