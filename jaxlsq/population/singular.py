"""Covariances that are singular, or nearly, which variances and correlations describe badly.

The valid ones are a cone with a curved surface. A fit that slides along it meets a curvature that
the information lacks. And it can come to rest where a deviation is zero, since no correlation then
has a slope, though with other correlations that deviation would grow. Both follow from G, the slope
of the cost by the covariance itself, which is positive semidefinite at a true maximum.
"""

from collections.abc import Iterator

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.population.coordinates import Coordinates

LEAST_GAIN = 0.01
"""Of the cost: a tenth of an error."""
LEAST_VARIANCE = 1e-3
"""In its errors: that of any direction after a step, which keeps the correlations defined."""


def _groups(
    coordinates: Coordinates, factor: Array, by_factor: Array
) -> Iterator[tuple[Array, ...]]:
    """For each group that correlates: its corner of the matrices, and G there."""
    ends = np.cumsum([*map(len, coordinates.effects.groups)])
    for group in np.split(np.arange(len(factor)), ends[:-1]):
        corner = np.s_[..., group[0] : group[-1] + 1, group[0] : group[-1] + 1]
        if len(group) > 1 and factor.diagonal()[group].all():
            half = np.linalg.solve(factor[corner].T, by_factor[corner].T)
            if np.isfinite(half).all():
                yield corner, (half + half.T) / 4


def bend(coordinates: Coordinates, factor: Array, by_factor: Array, slopes: Array) -> Array:
    """`(k, k)`: tr(dLᵀ G dL) for the `factor` L with these `slopes`, where G pushes outwards."""
    found = np.zeros((len(slopes),) * 2)
    for corner, slope in _groups(coordinates, factor, by_factor):
        sizes = np.linalg.norm(factor[corner], axis=1)
        values, vectors = np.linalg.eigh(slope * sizes * sizes[:, None])
        rows = (vectors * np.sqrt(values.clip(0))).T / sizes @ slopes[corner]
        found += np.einsum("aij,bij->ab", rows, rows)
    return found


def leaps(
    coordinates: Coordinates, point: Array, by_factor: Array, information: Array
) -> Iterator[Array]:
    """Points along a step of scoring in the covariance itself, if that promises a gain.

    `information` `(C, q, q)` is each curve's on the means. Were it the same in all, the nearest
    valid covariance would have the negative eigenvalues, in those units, raised to zero.
    """
    factor, count = coordinates.at(point).factor, len(information)
    cov, gain = factor @ factor.T, 0.0
    step = np.zeros_like(cov)
    for corner, slope in _groups(coordinates, factor, by_factor):
        try:
            root = np.linalg.cholesky(information[corner].mean(axis=0, dtype=float))
        except np.linalg.LinAlgError:
            continue
        inverse = np.linalg.inv(root)
        now, slope = root.T @ cov[corner] @ root, inverse @ slope @ inverse.T
        values, vectors = np.linalg.eigh(now - slope / count)
        move = vectors * values.clip(LEAST_VARIANCE / count**0.5) @ vectors.T - now
        gain -= np.sum(move * (slope + count * move / 2))
        step[corner] = inverse.T @ move @ inverse
    for length in (1, 1 / 4, 1 / 16):
        if gain * length > LEAST_GAIN:
            yield coordinates.with_covariance(point, cov + length * step)
