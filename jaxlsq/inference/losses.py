"""Losses other than the square, each as a cost and a reweighting of the residuals.

A robust loss is s² ρ(z) with z = (r/s)², as in SciPy. Multiplying a residual and its row of the
Jacobian by sqrt(ρ'(z)) gives a least-squares problem with the same gradient, so the solvers need
know nothing more of it. The Poisson deviance is reweighted by its variance (Fisher scoring).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxlsq.arrays import Array
from jaxlsq.tracing.guarded import guarded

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
    deviance = 2 * (mean - counts + counts * guarded(lax.log_p, (("accuracy", None),), ratio))
    possible = (mean > 0) & (counts >= 0) | (mean == 0) & (counts == 0)
    return jnp.where(possible, deviance, jnp.nan), lax.rsqrt(positive)


def scores(loss: str, residuals: Array, scale: Array) -> tuple[Array, Array]:
    """ψ(r) and ψ'(r) of a robust loss."""

    def score(r: Array) -> Array:
        return r * ROBUST[loss].root_weight((r / scale) ** 2) ** 2

    return jax.jvp(score, (residuals,), (jnp.ones_like(residuals),))


def suited_scale(
    loss: str, ranked: Callable[[Array], Array], size: Any, count: Array, magnitude: Array
) -> Array:
    """The scale of a robust loss, from the median size of `count` residuals.

    `ranked` gives the sizes at two ranks. A fit of `size` parameters can make that many residuals
    vanish, so those never count.
    """
    middle = jnp.floor(jnp.stack([count - 1, count]) / 2)
    ranks = jnp.minimum(jnp.maximum(middle, size), jnp.maximum(count - 1, 0))
    noise = jnp.sum(ranked(ranks)) / (2 * NORMAL_MAD)
    # Where most points are fitted exactly the noise is rounding, but it must not be zero.
    limits = jnp.finfo(noise.dtype)
    floor = 1e3 * limits.eps * lax.stop_gradient(magnitude) / jnp.sqrt(count)
    return ROBUST[loss].tuning * jnp.maximum(noise, jnp.maximum(floor, limits.tiny**0.25))
