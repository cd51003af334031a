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
LEAST_VARIANCE = 0.02
"""That of a hundredth of a degree of freedom. With less, the estimates decide the misfit."""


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
        terms = twice, twice * d, once * z, scored * d, twice * z, scored * z
        sums = [each.sum(axis=-1) for each in terms]
        return cls._make([mean, *sums, sums[2]])


class Regression(NamedTuple):
    """Of some targets on the columns of each fit's Jacobian."""

    coefficients: Array
    """`(B, p)`."""
    root: Array
    """`(B, p, k)`: the combinations of the columns that are orthonormal, or else zero."""

    @staticmethod
    def products(columns: Array, targets: Array) -> Array:
        """`(B, p + 1, p)`: those of the columns `(B, n, p)`, and of the targets `(B, n)`."""
        xp = namespace(columns, targets)
        return xp.concatenate([columns.mT @ columns, targets[:, None] @ columns], axis=1)

    def projected(self, columns: Array) -> tuple[Array, Array]:
        """`(B, n)`: each point's leverage, and the fit to its target."""
        basis = columns @ self.root
        leverage = namespace(basis).einsum("bnk,bnk->bn", basis, basis)
        return leverage, (columns @ self.coefficients[..., None])[..., 0]

    @classmethod
    def of(cls, products: Array, is_shared: Array) -> "Regression":
        """The columns that are shared `(p,)` have one coefficient for all the fits."""
        xp, gram, inner = namespace(products), products[:, :-1], products[:, -1:]
        own = inverse_root(gram, ~is_shared)
        found = inner @ own @ own.mT
        if not is_shared.any():
            return cls(found[:, 0], own)
        rest = np.eye(len(is_shared), dtype=gram.dtype) - own @ own.mT @ gram
        common = rest @ inverse_root((rest.mT @ gram @ rest).sum(axis=0, keepdims=True), is_shared)
        found = found + (inner @ common).sum(axis=0) @ common.mT
        return cls(found[:, 0], xp.concatenate([own, common], axis=2))


def inverse_root(gram: Array, chosen: Array = np.True_) -> Array:
    """`(B, p, p)`: a factor of a generalised inverse, in the `chosen` rows and columns."""
    xp = namespace(gram)
    squares = xp.diagonal(gram, axis1=1, axis2=2) * chosen
    inverse = xp.where(squares > 0, xp.where(squares > 0, squares, 1) ** -0.5, 0)[:, None]
    identity = np.eye(gram.shape[-1], dtype=gram.dtype)
    return (whitened(identity, gram * inverse * inverse.mT) * inverse).mT


def misfit_sums(
    misfit: Misfit, k: Cumulants, leverage: Array, b: Array, rank: Array = None
) -> Array:
    """`(B, 3)`, which add up over fits: see `misfit_pvalue`.

    The `leverage` and the fit `b` are those of `k.drift` on the Jacobian times `misfit.root`.
    If other data help to determine the parameters, the leverages add up to only this `rank`.
    """
    xp = namespace(leverage, misfit.term)
    leverage = leverage if rank is None else leverage * xp.nan_to_num(ratio(rank, leverage.sum()))
    left = xp.maximum(1 - leverage, 0)
    # These are of d - b z. Its mean is McCullagh's to first order, and zero at a leverage of one.
    mean = left * (k.d + leverage * (k.d - (k.dzz - b * k.zzz) / 2))
    variance = left * (k.dd + b * (b - 2 * k.dz))
    third = left * (k.ddd - b * (3 * k.ddz - b * (3 * k.dzz - b * k.zzz)))
    excess = misfit.term - b * misfit.score - mean
    return xp.stack([each.sum(axis=1) for each in (excess, variance, third)], axis=1)


def misfit_pvalue(sums: Array) -> Array:
    """From the misfit less its mean, and its next two cumulants."""
    xp, (excess, variance, third) = namespace(sums), sums.T
    sd = xp.sqrt(xp.where(variance > LEAST_VARIANCE, variance, np.nan))
    dof = 8 / xp.clip(ratio(third, sd**3), LEAST_SKEW, MOST_SKEW) ** 2
    return chi2_tail(dof + ratio(excess, sd) * xp.sqrt(2 * dof), dof)
