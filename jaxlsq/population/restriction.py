"""What the curves' own parameters take from the estimate of the noise.

Each is fitted to its curve, so the residuals are smaller than the noise however many curves there
are (Neyman and Scott, 1948). The restricted likelihood makes up for that with the log determinant
of their information. Here only its change with the noise counts, with the model held at each
curve's mode, so it does not depend on how an own parameter is written. For a linear model it is
exact, and for one level of noise and no priors it is a degree of freedom for each.
"""

from typing import NamedTuple

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.population.members import Members


class Restriction(NamedTuple):
    cost: float
    """It is zero at the members' `first_sited`."""
    scores: Array
    """`(C, k)`: half the slopes of each curve's part."""


def restriction(members: Members, point: Array, information: Array) -> Restriction:
    coordinates = members.coordinates
    scores = np.zeros((len(members), len(point)))
    if not (members.moving and coordinates.is_noise.any()):
        return Restriction(0.0, scores)
    share = np.finfo(members.problem.structure.dtype).eps ** (1 / 3)
    sizes = np.where(coordinates.is_variance, point, np.sqrt(len(members) / information.diagonal()))
    moves = coordinates.is_noise & (coordinates.lower < coordinates.upper) & (sizes < np.inf)
    for i in np.flatnonzero(moves & (sizes > 0)):
        step = share * sizes[i] * np.eye(len(point))[i]
        ends = np.clip([point + step, point - step], coordinates.lower, coordinates.upper)
        one, other = (members.own_information(coordinates.at(end)) for end in ends)
        scores[:, i] = (one - other) / (ends[0, i] - ends[1, i]) / 2
    cost = members.own_information(coordinates.at(point)) - members.first_own_information
    return Restriction(float(cost.sum(dtype=float)), scores)
