"""The robust losses, each as a cost and a reweighting of the residuals.

A robust loss is s² ρ(z) with z = (r/s)², as in SciPy. Multiplying a residual and its row of the
Jacobian by sqrt(ρ'(z)) gives a least-squares problem with the same gradient, so the solvers need
know nothing more of it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from jaxlsq.arrays import Array, namespace
from jaxlsq.portable import flow, xp

NORMAL_MAD = 0.6744897501960817
"""The median of |z| for a standard normal z."""
LEAST_SCALE = 1e3
"""In roundings of y. Below it, exact data would have their rounding taken for outliers."""
FEW_SPARE = 10
"""So many residuals beyond the number of parameters may all be needed to outvote outliers."""
JUMP = 1 + 1e-5
"""The z at which Huber's ψ' falls to zero. Whole numbers can put a residual exactly on the
threshold, and rounding must not decide its side."""


class Robust(NamedTuple):
    rho: Callable[[Array], Array]
    root_weight: Callable[[Array], Array]
    """sqrt(ρ'(z))."""
    curvature: Callable[[Array], Array]
    """ψ'(r), which is ρ'(z) + 2 z ρ''(z)."""
    tuning: float
    """The scale, in standard deviations, that is 95% efficient on Gaussian noise."""


def rsqrt(z: Array) -> Array:
    return z**-0.5 if namespace(z) is np else lax.rsqrt(z)


def _huber(z: Array) -> Array:
    xp = namespace(z)
    return xp.where(z > 1, 2 * xp.sqrt(xp.maximum(z, 1)) - 1, z)


def _root(z: Array) -> Array:
    return namespace(z).sqrt(z)


def _at_least(z: Array, least: float) -> Array:
    return namespace(z).maximum(z, least)


ROBUST = {
    "huber": Robust(
        _huber,
        lambda z: rsqrt(_root(_at_least(z, 1))),
        lambda z: (z <= JUMP).astype(z.dtype),
        1.345,
    ),
    "soft_l1": Robust(
        lambda z: 2 * z / (_root(1 + z) + 1),
        lambda z: rsqrt(_root(1 + z)),
        lambda z: rsqrt(1 + z) ** 3,
        1.287,
    ),
    "cauchy": Robust(
        lambda z: namespace(z).log1p(z),
        lambda z: rsqrt(1 + z),
        lambda z: (2 / (1 + z) - 1) / (1 + z),
        2.385,
    ),
    "tukey": Robust(
        lambda z: namespace(z).where(z > 1, 1 / 3, z * (1 - z + z**2 / 3)),
        lambda z: _at_least(1 - z, 0),
        lambda z: _at_least(1 - z, 0) * (5 * _at_least(1 - z, 0) - 4),
        4.685,
    ),
}
"""Their functions take NumPy's arrays or JAX's."""


def suited_scale(
    loss: str,
    ranked: Callable[[Array], Array],
    size: Any,
    count: Array,
    magnitude: Array,
    ties: Any = 0,
    outliers: int = 0,
) -> Array:
    """The scale of a robust loss, from the median size of `count` residuals.

    `ranked` gives the sizes at two ranks. A fit of `size` parameters can make that many residuals
    vanish, so those never count; and it shrinks the others, so the rank is at least a third of the
    way through them. Nor do `ties` count that show no noise, as responses clipped to zero.
    These are left out by degrees, from a quarter of the points to half; but the scale is never
    that of so many `outliers`.
    """
    middle = xp.floor(xp.stack([count - 1, count]) / 2)
    left_out = xp.where(ties < count, xp.minimum(ties, 2 * ties - count / 2), 0)
    untied = xp.maximum(xp.floor((count - 1 + left_out) / 2), xp.floor(left_out) + size)
    untied = xp.where(left_out > 0, xp.minimum(untied, count - 1 - outliers), 0)
    felt = size + xp.floor(xp.maximum(count - size - FEW_SPARE, 0) / 3)
    ranks = xp.minimum(xp.maximum(middle, xp.maximum(felt, untied)), xp.maximum(count - 1, 0))
    noise = xp.where(count > 0, xp.sum(ranked(ranks)) / (2 * NORMAL_MAD), 1)
    return ROBUST[loss].tuning * xp.maximum(noise, least_noise(count, magnitude))


def median_of(loss: str, scale: Array) -> Array:
    """The median size of the residuals that this scale would suit."""
    return scale * (NORMAL_MAD / ROBUST[loss].tuning)


def least_noise(count: Array, magnitude: Array) -> Array:
    """Where most points are fitted exactly the noise is rounding, but it must not be zero."""
    limits, size = (
        np.finfo(count.dtype),
        flow.stop_gradient(magnitude) / xp.sqrt(xp.maximum(count, 1)),
    )
    return xp.maximum(LEAST_SCALE * float(limits.eps) * size, float(limits.tiny) ** 0.25)
