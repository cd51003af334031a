"""Losses other than the square, each as a cost and a reweighting of the residuals.

A robust loss is s² ρ(z) with z = (r/s)², as in SciPy. Multiplying a residual and its row of the
Jacobian by sqrt(ρ'(z)) gives a least-squares problem with the same gradient, so the solvers need
know nothing more of it. The Poisson deviance is reweighted by its variance (Fisher scoring).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxlsq.arrays import Array
from jaxlsq.problem.guarded import QUICK, guarded

NORMAL_MAD = 0.6744897501960817
"""The median of |z| for a standard normal z."""


class Robust(NamedTuple):
    rho: Callable[[Array], Array]
    root_weight: Callable[[Array], Array]
    """sqrt(ρ'(z))."""
    tuning: float
    """The scale, in standard deviations, that is 95% efficient on Gaussian noise."""


ROBUST = {
    "huber": Robust(
        lambda z: jnp.where(z > 1, 2 * jnp.sqrt(jnp.maximum(z, 1)) - 1, z),
        lambda z: lax.rsqrt(jnp.sqrt(jnp.maximum(z, 1))),
        1.345,
    ),
    "soft_l1": Robust(
        lambda z: 2 * z / (jnp.sqrt(1 + z) + 1), lambda z: lax.rsqrt(jnp.sqrt(1 + z)), 1.287
    ),
    "cauchy": Robust(jnp.log1p, lambda z: lax.rsqrt(1 + z), 2.385),
    "tukey": Robust(
        lambda z: jnp.where(z > 1, 1 / 3, z * (1 - z + z**2 / 3)),
        lambda z: jnp.maximum(1 - z, 0),
        4.685,
    ),
}


def poisson_terms(mean: Array, counts: Array) -> tuple[Array, Array]:
    """Each point's deviance, NaN if it is impossible, and 1/sqrt of its variance."""
    positive = jnp.where(mean > 0, mean, 1)
    ratio = jnp.where(counts > 0, counts / positive, 1)
    deviance = 2 * (mean - counts + counts * guarded(lax.log_p, (QUICK,), ratio))
    possible = (mean > 0) & (counts >= 0) | (mean == 0) & (counts == 0)
    return jnp.where(possible, deviance, jnp.nan), lax.rsqrt(positive)


def suited_scale(loss: str, residuals: Array, used: Array, size: Any, magnitude: Array) -> Array:
    """The scale `(T,)` of a robust loss, from the median size of `(n, T)` residuals.

    A fit of `size` parameters can make that many residuals vanish, so those never count.
    """
    ordered = jnp.sort(jnp.where(used, abs(residuals), jnp.inf), axis=0)
    count = jnp.sum(used, axis=0)
    middle = jnp.stack([(count - 1) // 2, count // 2])
    ranks = jnp.clip(jnp.maximum(middle, size), 0, jnp.maximum(count - 1, 0))
    noise = jnp.take_along_axis(ordered, ranks, axis=0).mean(axis=0) / NORMAL_MAD
    # Where most points are fitted exactly the noise is rounding, but it must not be zero.
    limits = jnp.finfo(noise.dtype)
    floor = 1e3 * limits.eps * lax.stop_gradient(magnitude) / jnp.sqrt(count.astype(noise.dtype))
    return ROBUST[loss].tuning * jnp.maximum(noise, jnp.maximum(floor, limits.tiny**0.25))
