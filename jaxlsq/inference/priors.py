"""How Gaussian priors are weighed against data whose noise is known, or is to be estimated.

A prior is a matrix `(k, p + 1)` of rows [A | b], and its cost is P = |A θ - b|². If the noise is
known, that is added to the data's cost S. If not, the cost is S exp(P/ν) for ν degrees of freedom.
Its gradient is a multiple of S' + (S/ν) P', so the data are weighed by their estimated variance S/ν
at every point, and there is no need to fit twice.
"""

from typing import NamedTuple

from jaxlsq.arrays import Array, namespace

STEEPEST = 10.0
"""Beyond this exponent the cost grows as a straight line, so that a far start cannot overflow."""


class Balance(NamedTuple):
    """The whole cost, and what multiplies the squares of the data's rows and of the prior's."""

    cost: Array
    data: Array
    prior: Array


def prior_columns(prior: Array, params: Array) -> Array:
    """`(..., p + 1, k)`: those of A, with the residual last."""
    slopes = prior[..., :-1]
    residual = (slopes * params[..., None, :]).sum(axis=-1) - prior[..., -1]
    xp = namespace(residual)
    slopes = xp.broadcast_to(slopes, (*residual.shape, slopes.shape[-1]))
    return xp.concatenate([slopes, residual[..., None]], axis=-1).mT


def balance(cost: Array, penalty: Array, spare: Array | None) -> Balance:
    """For the data's `cost` and the prior's. `spare` is ν, or None if the noise is known."""
    if spare is None:
        return Balance(cost + penalty, 1.0, 1.0)
    xp = namespace(cost, penalty, spare)
    exponent = penalty / (spare := xp.maximum(spare, 1))
    slope = xp.exp(xp.minimum(exponent, STEEPEST))
    growth = slope * (1 + xp.maximum(exponent - STEEPEST, 0))
    return Balance(cost * growth, growth, cost * slope / spare)


def without_prior(cost: Array, penalty: Array, spare: Array | None) -> Array:
    """The data's cost, from the whole."""
    return cost - penalty if spare is None else cost / balance(cost, penalty, spare).data
