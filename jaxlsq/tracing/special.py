"""Functions of `scipy.special` that JAX lacks, or gets wrong."""

import math

import jax
import jax.numpy as jnp

from jaxlsq.arrays import Array


def erfcx(x: Array) -> Array:
    """exp(x²) erfc(x). JAX's own returns zero near 26.6, where erfc underflows."""
    x = jnp.asarray(x) * 1.0
    if jnp.iscomplexobj(x):
        return jax.scipy.special.wofz(1j * x)
    # From here on, nine terms of the asymptotic series are exact to rounding.
    switch = 20.0 if x.dtype == jnp.float64 else 6.0
    near, far = jnp.where(x < switch, x, 0.0), jnp.where(x < switch, switch, x)
    series: Array = 1.0
    for k in range(8, 0, -1):
        series = 1 - (k - 0.5) / far**2 * series
    tail = series / (far * math.sqrt(math.pi))
    return jnp.where(x < switch, jnp.exp(near**2) * jax.lax.erfc(near), tail)


def voigt_profile(x: Array, sigma: Array, gamma: Array) -> Array:
    """A Gaussian of deviation `sigma` convolved with a Lorentzian of half width `gamma`."""
    width = jnp.where(sigma == 0, 1.0, sigma) * math.sqrt(2)
    voigt = jax.scipy.special.wofz((x + 1j * gamma) / width).real / (width * math.sqrt(math.pi))
    return jnp.where(sigma == 0, gamma / (math.pi * (x**2 + gamma**2)), voigt)


def exp10(x: Array) -> Array:
    return 10.0**x


def log_expit(x: Array) -> Array:
    return jax.nn.log_sigmoid(x)


def psi(x: Array) -> Array:
    return jax.lax.digamma(jnp.asarray(x) * 1.0)
