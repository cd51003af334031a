"""What every fit's covariance rests on, linear or not: the rank, and the size of the noise."""

from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array, namespace
from jaxlsq.inference.wald import ratio

RANK_POWER, RANK_EPSILONS = 0.8, 100

ASYMMETRY = 1e-8
"""A covariance may be this far from symmetric, in correlations: the rounding of a product."""
LEAST_EIGENVALUE = 1e-12
"""Of a matrix of correlations. A direction with less is rounding."""


def rank_cut(dtype: Any = float) -> float:
    """Unit columns are dependent if a unit combination of them is shorter than this.

    It is 3e-13 in float64: above the rounding of a QR of millions of rows, and 500 times below
    NIST's Filip. In float32 it is 100 rounding errors.
    """
    eps = float(np.finfo(dtype).eps)
    return max(eps**RANK_POWER, RANK_EPSILONS * eps)


def noise(squares: Array, dof: Array) -> Array:
    """sqrt(squares/dof), which scales the errors. A perfect fit's has a finite derivative."""
    xp, variance = namespace(squares, dof), ratio(squares, dof)
    return xp.where(variance == 0, 0.0, xp.sqrt(xp.where(variance == 0, 1.0, variance)))[()]


def huber_factor(slopes: Array, square_slopes: Array, count: Array, dof: Array) -> Array:
    """What a robust loss multiplies the errors by, if the noise is taken from its scores ψ.

    The first two are the sums of ψ' and of its square. The factor is one over the mean of ψ', with
    Huber's correction for small samples (1981, eq. 7.6.5).
    """
    mean = slopes / count
    scatter = square_slopes / count - mean**2
    return (1 + (count - dof) / count * scatter / mean**2) / mean


def whitened(rows: Array, corr: Array) -> Array:
    """Combinations of the `rows` that are independent and of unit variance, or else zero."""
    xp, cov = namespace(rows, corr), rows @ corr @ rows.mT
    if not cov.shape[-1]:
        return cov @ rows
    # Any inverse factor of the covariance will do, so the basis needs no derivative.
    spectrum, vectors = xp.linalg.eigh(cov if xp is np else jax.lax.stop_gradient(cov))
    is_kept = (spectrum > max(LEAST_EIGENVALUE, 10 * float(np.finfo(cov.dtype).eps)))[..., None]
    basis = vectors.mT * is_kept
    identity = np.eye(cov.shape[-1], dtype=cov.dtype)
    factor = xp.linalg.cholesky(basis @ cov @ basis.mT + identity * ~is_kept)
    return xp.linalg.solve(factor, basis) @ rows
