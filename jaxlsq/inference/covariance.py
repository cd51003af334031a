"""What every fit's covariance rests on, linear or not: the rank, and the size of the noise."""

from typing import Any

import numpy as np

from jaxlsq.arrays import Array, namespace
from jaxlsq.inference.wald import ratio

RANK_POWER, RANK_EPSILONS = 0.8, 100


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
