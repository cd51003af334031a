"""Bessel's functions of orders 0 and 1, and the exponential integral, in plain JAX.

Each is a smooth part times, or plus, its known singularity or oscillation. The smooth parts are
Chebyshev series, which interpolate SciPy's own values when they are first needed.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array
from jaxlsq.tracing.guarded import product, with_slopes

OSCILLATING, DECAYING = 8.0, 2.0
"""From here on J and Y, or K and E₁, take their forms for large arguments."""


@cache
def _coefficients(part: Callable[..., Any], order: int, count: int) -> list[float]:
    from scipy import fft, special

    nodes = np.cos(np.pi * (np.arange(count) + 0.5) / (2 * count)) ** 2
    first, *others = (fft.dct(part(special, order, nodes)) / count).tolist()
    return [first / 2, *others]


def _series(part: Callable[..., Any], order: int, count: int, t: Array) -> Array:
    """`part(scipy.special, order, t)` for t from 0 to 1, by Clenshaw's sum of `count` terms."""
    first, *middle, last = _coefficients(part, order, count)
    twice, total, before = 4 * t - 2, last, 0.0
    for term in reversed(middle):
        total, before = twice * total + (term - before), total
    return twice / 2 * total + (first - before)


def _j_part(special: Any, order: int, t: Array) -> Array:
    x = OSCILLATING * np.sqrt(t)
    return special.jv(order, x) / x**order


def _y_part(special: Any, order: int, t: Array) -> Array:
    """x^order (Y - 2/π J log x) is entire in x²."""
    x = OSCILLATING * np.sqrt(t)
    return x**order * (special.yv(order, x) - 2 / np.pi * np.log(x) * special.jv(order, x))


def _hankel(special: Any, order: int, t: Array) -> Array:
    """√x exp(-ix) (J + iY), turned to be real at infinity."""
    x = OSCILLATING / np.sqrt(t)
    return np.sqrt(x) * special.hankel1e(order, x) * np.exp(1j * np.pi * (order / 2 + 1 / 4))


def _in_phase(special: Any, order: int, t: Array) -> Array:
    return _hankel(special, order, t).real


def _in_quadrature(special: Any, order: int, t: Array) -> Array:
    return _hankel(special, order, t).imag / np.sqrt(t)


def _waves(order: int, x: Array) -> tuple[Array, Array]:
    """J and Y of a large x. The phase is turned by sums, since x - π/4 would be rounded."""
    ratio, sine, cosine = OSCILLATING / x, lax.sin(x), lax.cos(x)
    p, q = (_series(part, order, 13, ratio * ratio) for part in (_in_phase, _in_quadrature))
    c, s = (sine - cosine, -sine - cosine) if order else (sine + cosine, sine - cosine)
    size = lax.rsqrt(2 * x)
    return size * (p * c - q * ratio * s), size * (p * s + q * ratio * c)


def _j_near(order: int, x: Array) -> Array:
    # The series is good only to rounding, and J₀(0) is 1 exactly.
    part = _series(_j_part, order, 17, (x / OSCILLATING) ** 2)
    return x * part if order else lax.select(x == 0, jnp.ones_like(x), part)


@partial(jax.jit, static_argnums=0)
def _j(order: int, x: Array) -> Array:
    far = _waves(order, abs(x))[0] * (lax.sign(x) if order else 1)
    return lax.select(abs(x) < OSCILLATING, _j_near(order, x), far)


@partial(jax.jit, static_argnums=0)
def _y(order: int, x: Array) -> Array:
    part = _series(_y_part, order, 18, (x / OSCILLATING) ** 2) / abs(x) ** order
    near = part + product(2 / math.pi * lax.log(x), _j_near(order, x))
    return lax.select(x < OSCILLATING, near, _waves(order, x)[1])


def _i_part(special: Any, order: int, t: Array) -> Array:
    x = DECAYING * np.sqrt(t)
    return special.iv(order, x) / x**order


def _k_part(special: Any, order: int, t: Array) -> Array:
    """x^order (K ± I log x) is entire in x²."""
    x = DECAYING * np.sqrt(t)
    return x**order * (special.kv(order, x) + (-1) ** order * np.log(x) * special.iv(order, x))


def _k_far(special: Any, order: int, t: Array) -> Array:
    return np.sqrt(DECAYING / t) * special.kve(order, DECAYING / t)


@partial(jax.jit, static_argnums=0)
def _k(order: int, x: Array) -> Array:
    k, i = (_series(part, order, 11, (x / DECAYING) ** 2) for part in (_k_part, _i_part))
    near = k / abs(x) ** order - product(lax.log(x), i * (-x) ** order)
    far = _series(_k_far, order, 25, DECAYING / x) * lax.rsqrt(x) * lax.exp(-x)
    return lax.select(x < DECAYING, near, far)


def _e_part(special: Any, _: int, t: Array) -> Array:
    return special.exp1(DECAYING * t) + np.log(DECAYING * t)


def _e_far(special: Any, _: int, t: Array) -> Array:
    """x exp(x) E₁(x) by its continued fraction, since the factors overflow."""
    x, tail = DECAYING / t, 0.0
    for k in range(100, 0, -1):
        tail = k / (1 + k / (x + tail))
    return x / (x + tail)


@jax.jit
def _exp1(x: Array) -> Array:
    near = _series(_e_part, 0, 14, x / DECAYING) - lax.log(x)
    return lax.select(x < DECAYING, near, _series(_e_far, 0, 36, DECAYING / x) * lax.exp(-x) / x)


def _i(scaled: Callable[[Array], Array], x: Array) -> Array:
    """By halves, since exp overflows before the function does."""
    return scaled(x) * jnp.exp(abs(x) / 2) * jnp.exp(abs(x) / 2)


def _over(value: Array, x: Array) -> Array:
    """J₁(x)/x or I₁(x)/x."""
    return jnp.where(x == 0, 0.5, value / jnp.where(x == 0, 1, x))


j0: Any = with_slopes(lambda x: _j(0, x), lambda out, x: -j1(x))
j1: Any = with_slopes(lambda x: _j(1, x), lambda out, x: j0(x) - _over(out, x))
y0: Any = with_slopes(lambda x: _y(0, x), lambda out, x: -y1(x))
y1: Any = with_slopes(lambda x: _y(1, x), lambda out, x: y0(x) - out / x)
k0: Any = with_slopes(lambda x: _k(0, x), lambda out, x: -k1(x))
k1: Any = with_slopes(lambda x: _k(1, x), lambda out, x: -k0(x) - out / x)
i0: Any = with_slopes(lambda x: _i(lax.bessel_i0e, x), lambda out, x: i1(x))
i1: Any = with_slopes(lambda x: _i(lax.bessel_i1e, x), lambda out, x: i0(x) - _over(out, x))
exp1 = with_slopes(lambda x: _exp1(x), lambda out, x: -jnp.exp(-x) / x)
