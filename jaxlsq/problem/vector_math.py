"""A logarithm and a power that the CPU's vector units can run.

In float64 XLA calls the C library for each number, which is most of the time of a Hill curve or a
Poisson fit. This logarithm is good to 2 rounding errors, and this power to about |y log x| of them.
So the power serves only the quick pass over a batch; what that cannot settle is done again exactly.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array
from jaxlsq.platforms import platform, stored

_FRACTION_BITS = 52
_ROOT_HALF = int(np.float64(math.sqrt(0.5)).view(np.int64))
_TERMS = 10
"""s is at most 0.172, so that s²¹/21 is lost in the rounding of s."""


def log(x: Array) -> Array:
    if x.dtype != np.float64 or platform() != "cpu":
        return lax.log(x)
    return jnp.where(x < 0, np.nan, _log_of_size(x))


def _log_of_size(x: Array) -> Array:
    """With |x| = 2ᵏ m and s = (m - 1)/(m + 1), log|x| = k log 2 + 2 (s + s³/3 + s⁵/5 + ...)."""
    x = abs(x)
    bits = lax.bitcast_convert_type(x, np.int64)
    k = (bits - _ROOT_HALF) >> _FRACTION_BITS
    m = lax.bitcast_convert_type(bits - (k << _FRACTION_BITS), np.float64)
    s = (m - 1) / (m + 1)
    series = jnp.zeros_like(s)
    for term in range(_TERMS - 1, 0, -1):
        series = (series + 2 / (2 * term + 1)) * (s * s)
    found = k.astype(np.int32).astype(x.dtype) * math.log(2) + (2 * s + s * series)
    special = jnp.where(x == 0, -np.inf, x)
    return stored(jnp.where((x > 0) & (x < np.inf), found, special))


def power(base: Array, exponent: Array) -> Array:
    if base.dtype != np.float64 or exponent.dtype != np.float64:
        return lax.pow(base, exponent)
    size = jnp.where(abs(base) == 1, 1.0, jnp.exp(exponent * _log_of_size(base)))
    is_whole, is_even = (jnp.floor(part) == part for part in (exponent, exponent / 2))
    of_negative = jnp.where(is_whole, jnp.where(is_even, size, -size), np.nan)
    found = jnp.where((base < 0) & (is_whole | (base > -np.inf)), of_negative, size)
    return stored(jnp.where(exponent == 0, 1.0, found))


FUNCTIONS: dict[str, Callable[..., Array]] = {"log": log, "pow": power}
