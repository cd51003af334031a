"""The chance of a misfit, whatever the noise of each point.

A misfit is a sum of terms d, one for each point. It follows χ² only if the noise is Gaussian: the
deviance of a count with a mean of 0.1 has a mean of 0.47, and that of a mean of 1.3 has 1.16. So
its first three cumulants are worked out, given the estimates (McCullagh, "The conditional
distribution of goodness-of-fit statistics for discrete data", 1986), and matched by a shifted χ².

Given the estimates, the scores z sum to zero along each column of the Jacobian. The part of d that
goes with those sums is taken out, and each point then loses its leverage.
"""

from typing import NamedTuple

import numpy as np

from jaxlsq.arrays import Array, namespace
from jaxlsq.inference.covariance import whitened
from jaxlsq.inference.wald import chi2_tail, ratio

LEAST_SKEW, MOST_SKEW = 1e-3, 20.0
"""With less, the shifted χ² is the normal distribution; with more, its tail is all rounding."""
DEGENERATE = 1e-9
"""A misfit that keeps under this share of its variance is decided by the estimates alone."""


class Misfit(NamedTuple):
    """For each point."""

    term: Array
    score: Array
    """The slope of the log-likelihood by the mean, over `root`; so of unit variance."""
    root: Array
    """That of the information on the mean."""


class Cumulants(NamedTuple):
    """Joint ones of a point's term d and score z, by default for Gaussian noise: d = z²."""

    d: Array = 1.0
    dd: Array = 2.0
    ddd: Array = 8.0
    dz: Array = 0.0
    dzz: Array = 2.0
    ddz: Array = 0.0
    zzz: Array = 0.0
    drift: Array = 0.0
    """How fast d falls behind its expectation as the mean grows: `dz`, if z is a true score."""

    @classmethod
    def of(cls, chance: Array, misfit: Misfit) -> "Cumulants":
        """From `(..., k)` outcomes, with weights in proportion to their probabilities."""
        chance = chance / chance.sum(axis=-1, keepdims=True)
        mean = (chance * misfit.term).sum(axis=-1)
        d, z = misfit.term - mean[..., None], misfit.score
        once, twice, scored = chance * d, chance * d * d, chance * z * z
        sums = [a.sum(axis=-1) for a in (twice, twice * d, once * z, scored * d, twice * z)]
        return cls(mean, *sums, (scored * z).sum(axis=-1), sums[2])


def inverse_root(columns: Array, is_shared: Array | None = None) -> tuple[Array, Array]:
    """`(B, p, p)` twice: combinations of the columns `(B, n, p)` that are orthonormal or zero.

    The first are of each fit's own columns. The second are orthogonal to those, and orthonormal
    over all the fits together, as the shared parameters of a global fit are.
    """
    xp, identity = namespace(columns), np.eye(columns.shape[-1], dtype=columns.dtype)

    def of(gram: Array, mask: Array) -> Array:
        squares = xp.diagonal(gram, axis1=1, axis2=2) * mask
        inverse = xp.where(squares > 0, xp.where(squares > 0, squares, 1) ** -0.5, 0)[:, None]
        return (whitened(identity, gram * inverse * inverse.mT) * inverse).mT

    gram = columns.mT @ columns
    if is_shared is None or not is_shared.any():
        return (own := of(gram, np.True_)), own[..., :0]
    own = of(gram, ~is_shared)
    rest = identity - own @ own.mT @ gram
    return own, rest @ of((rest.mT @ gram @ rest).sum(axis=0, keepdims=True), is_shared)


def regressed(
    columns: Array, targets: Array, is_shared: Array | None = None
) -> tuple[Array, Array]:
    """The coefficients `(B, p)` of the columns for targets `(B, n)`, and the leverages `(B, n)`."""
    xp, (own, common) = namespace(columns, targets), inverse_root(columns, is_shared)
    inner = targets[:, None] @ columns
    found = inner @ own @ own.mT + (inner @ common).sum(axis=0) @ common.mT
    basis = columns @ xp.concatenate([own, common], axis=2)
    return found[:, 0], xp.einsum("bnk,bnk->bn", basis, basis)


def misfit_pvalue(
    misfit: Misfit,
    cumulants: Cumulants,
    columns: Array,
    is_shared: Array | None = None,
) -> Array:
    """For points `(B, n)`, whose Jacobian `(B, n, p)` has been multiplied by `misfit.root`.

    If some columns are shared, it is that of all the fits together.
    """
    xp, k = namespace(columns, misfit.term), cumulants

    def total(terms: Array) -> Array:
        return terms.sum(axis=-1 if is_shared is None else None)

    coefficients, leverage = regressed(columns, k.drift, is_shared)
    b, left = (columns @ coefficients[..., None])[..., 0], xp.maximum(1 - leverage, 0)
    # The cumulants of d - b z.
    mean = k.d - leverage * (k.dzz - b * k.zzz) / 2
    variance = total(left * (k.dd + b * (b - 2 * k.dz)))
    third = total(left * (k.ddd - b * (3 * k.ddz - b * (3 * k.dzz - b * k.zzz))))
    sd = xp.sqrt(xp.where(variance > DEGENERATE * total(k.dd), variance, np.nan))
    excess = ratio(total(misfit.term - b * misfit.score - mean), sd)
    dof = 8 / xp.clip(ratio(third, sd**3), LEAST_SKEW, MOST_SKEW) ** 2
    return chi2_tail(dof + excess * xp.sqrt(2 * dof), dof)
