"""The derivative by a weight that is zero.

A fit is smooth in its weights, but holds their roots, whose slope at zero is infinite. So where a
root weight is zero its tangent is that of the weight itself. A point with no weight is left out of
every sum, and that tangent reaches only those sums that ask for it here.
"""

import jax.numpy as jnp
from jax import lax

from jaxlsq.arrays import Array

SLIGHT_POWER = 1 / 3
"""A readmitted point has eps to this of the greatest root weight. It balances bias and rounding."""


def with_slope_at_zero(root_weight: Array, weight: Array) -> Array:
    return jnp.where(weight == 0, weight - lax.stop_gradient(weight), root_weight)


def sum_of_weightless(root_weight: Array, terms: Array) -> Array:
    """What the points with no weight add to a weighted sum of `terms`: zero, but with a slope."""
    terms = lax.stop_gradient(terms)
    return (root_weight * jnp.where((root_weight == 0) & jnp.isfinite(terms), terms, 0)).sum(-1)


def slight_weight(root_weight: Array) -> Array:
    """`(..., 1)`: a root weight that changes no sum, but keeps a point in it."""
    greatest = lax.stop_gradient(root_weight).max(axis=-1, keepdims=True)
    return greatest * float(jnp.finfo(root_weight.dtype).eps) ** SLIGHT_POWER


def readmitted(root_weight: Array, chosen: Array, slight: Array) -> Array:
    """The `chosen` ones, which are zero, become `slight`, with the tangent of a root there."""
    return jnp.where(
        chosen, slight + root_weight / jnp.where(slight > 0, 2 * slight, 1), root_weight
    )
