"""The Poisson deviance as a cost and a reweighting of the residuals (Fisher scoring).

A mean cannot be negative. A bin with counts enforces that itself, since its deviance has no bound
near zero. An empty bin does not, and the best fit often has a mean of exactly zero there. So below
zero an empty bin meets a *wall*, a penalty of mean²/give. A fit that leans on the soft wall is done
again with less and less give. Coming from outside, it cannot jam against the wall on its way.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxlsq.arrays import Array
from jaxlsq.tracing.guarded import guarded

SOFT_GIVE = 0.003
"""In counts. It is also the least variance of an empty bin, so that a step can reach the wall."""
FIRM_POWER = 0.55
"""The last give is eps to this: far under any error, and far over the rounding of a mean."""
LOST_POWER = -0.5
"""A count at which the model has no positive mean costs eps to this, more than any other can."""


class BinTerms(NamedTuple):
    """For each bin."""

    deviance: Array
    slope: Array
    """Half the derivative of the deviance by the mean."""
    variance: Array
    """One over the curvature that a step is to assume."""
    is_lost: Array
    """Whether it has counts, but a mean that is not positive or has underflowed."""


def firm_give(dtype: jnp.dtype) -> float:
    return float(jnp.finfo(dtype).eps) ** FIRM_POWER


def terms(mean: Array, counts: Array, give: Array, floor: Array | None = None) -> BinTerms:
    """With a `floor`, the variance is that for the errors: the mean, but no less than the floor."""
    limits = jnp.finfo(mean.dtype)
    least = float(limits.tiny) ** 0.9
    # A GPU keeps subnormal numbers, whose ratio to the mean would have no logarithm.
    is_empty = counts < least
    is_lost = (counts >= least) & (mean < least)
    ratio = jnp.where(is_empty | is_lost, 1, counts / jnp.where(is_empty | is_lost, 1, mean))
    deviance = 2 * (mean - counts + counts * guarded(lax.log_p, (("accuracy", None),), ratio))
    # A lost count meets the wall too, which draws its mean up if any parameter still can.
    depth = jnp.where(is_lost, mean - SOFT_GIVE, jnp.where(mean < 0, mean, 0))
    push = depth * (1 / give)
    deviance += depth * push + jnp.where(is_lost, float(limits.eps) ** LOST_POWER + 2 * counts, 0)
    slope = jnp.where(is_empty | is_lost, 1, 1 - ratio) + push
    if floor is None:
        variance = jnp.where(is_empty, jnp.maximum(mean, SOFT_GIVE), mean)
        variance = jnp.where(depth < 0, give, variance)
    else:
        variance = jnp.maximum(mean, jnp.maximum(floor, least))
    return BinTerms(jnp.where(counts < 0, jnp.nan, deviance), slope, variance, is_lost)
