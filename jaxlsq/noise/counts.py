"""The Poisson deviance as a cost and a reweighting of the residuals (Fisher scoring).

A mean cannot be negative. A bin with counts enforces that itself, since its deviance has no bound
near zero. An empty bin does not, and the best fit often has a mean of exactly zero there. So below
zero an empty bin meets a *wall*, a penalty of mean²/compliance. A fit that leans on the soft wall
is done again with a firmer one. Coming from outside, it cannot jam against the wall on its way.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxlsq.arrays import Array, namespace
from jaxlsq.inference.goodness import Cumulants, Misfit
from jaxlsq.inference.losses import rsqrt
from jaxlsq.inference.wald import ratio, special_functions
from jaxlsq.noise.base import Noise, Points, Tally, Tuning, Weighted, log, outcomes, tabulated

SOFT_WALL = 0.003
"""The first compliance, in counts. It is also the least variance of an empty bin, so that a step
can reach the wall."""
FIRM_POWER = 0.55
"""The last compliance is eps to this: far under any error, and far over the rounding of a mean."""
MOST_EXCESS = 100
"""Newton's step only doubles a mean that is far too small, so no more curvature is assumed."""
LOST_POWER = -0.5
"""A count at which the model has no positive mean costs eps to this, more than any other can."""


class _Bins(NamedTuple):
    deviance: Array
    slope: Array
    """Half the derivative of the deviance by the mean."""
    variance: Array
    """One over the curvature that a step is to assume."""
    is_lost: Array
    """Whether it has counts, but a mean that is not positive or has underflowed."""


def firm_wall(dtype: Any) -> float:
    return float(np.finfo(dtype).eps) ** FIRM_POWER


def _in_counts(points: Points) -> tuple[Array, Array]:
    """The means and the counts. A weight multiplies both, as an exposure does."""
    return points.weighted(points.mean) * points.weight, points.weighted(points.y) * points.weight


def _bins(mean: Array, counts: Array, compliance: Array, floor: Array | None = None) -> _Bins:
    """With a `floor`, the variance is that for the errors: the mean, but no less than the floor."""
    xp, limits = namespace(mean, counts), np.finfo(mean.dtype)
    least = float(limits.tiny) ** 0.9
    # A GPU keeps subnormal numbers, whose ratio to the mean would have no logarithm.
    is_empty = counts < least
    is_lost = (counts >= least) & (mean < least)
    share = xp.where(is_empty | is_lost, 1, counts / xp.where(is_empty | is_lost, 1, mean))
    deviance = 2 * (mean - counts + counts * log(share))
    # A lost count meets the wall too, which draws its mean up if any parameter still can.
    depth = xp.where(is_lost, mean - SOFT_WALL, xp.where(mean < 0, mean, 0))
    push = depth * (1 / compliance)
    deviance += depth * push + xp.where(is_lost, float(limits.eps) ** LOST_POWER + 2 * counts, 0)
    slope = xp.where(is_empty | is_lost, 1, 1 - share) + push
    if floor is None:
        variance = xp.where(is_empty, xp.maximum(mean, SOFT_WALL), mean)
        variance = xp.where(depth < 0, compliance, variance)
    else:
        variance = xp.maximum(mean, xp.maximum(floor, least))
    return _Bins(xp.where(counts < 0, np.nan, deviance), slope, variance, is_lost)


def _misfit(mean: Array, counts: Array) -> Misfit:
    xp = namespace(mean, counts)
    mean = xp.maximum(mean, float(np.finfo(mean.dtype).tiny) ** 0.25)
    deviance = 2 * (mean - counts + counts * xp.log(xp.where(counts > 0, counts / mean, 1)))
    # A mean that rests on its wall has no variance, and must not take all of the information.
    root = xp.maximum(mean, firm_wall(mean.dtype)) ** -0.5
    return Misfit(deviance, (counts - mean) * root, root)


@tabulated
def _cumulants(mean: Array) -> Cumulants:
    from scipy.special import gammaln

    counts, mean = outcomes(mean, np.sqrt(mean)), mean[:, None]
    chance = np.exp(counts * np.log(mean) - mean - gammaln(counts + 1))
    return Cumulants.of(chance, _misfit(mean, counts))


def _excess(mean: Array, counts: Array) -> Array:
    """The observed curvature is counts/mean times the expected. This much of that is no chance."""
    xp = namespace(mean, counts)
    excess = (counts - 1 - 2 * xp.sqrt(abs(mean))) / xp.where(mean > 0, mean, np.inf)
    return xp.clip(excess, 1, MOST_EXCESS)


@dataclass(frozen=True)
class Poisson(Noise):
    name, is_scored, has_wall, is_count = "poisson", True, True, True
    remedy = "A count needs a positive mean: give the model a background, or start nearer."

    def weigh(self, points: Points, tuning: Tuning) -> Weighted:
        floor, compliance = None, tuning.compliance
        xp = namespace(points.mean, points.y)
        if tuning.floor is not None:
            errors, least = tuning.floor
            floor = xp.maximum(points.weighted(errors), least)
        compliance = firm_wall(points.mean.dtype) if compliance is None else compliance
        deviance, slope, variance, _ = _bins(*_in_counts(points), compliance, floor)
        if tuning.is_slow is not None:
            variance /= xp.where(tuning.is_slow, _excess(*_in_counts(points)), 1)
        factor = rsqrt(variance)
        residual = xp.where(points.used, slope * (variance * factor), 0)
        return Weighted(residual, factor * points.weight, deviance)

    def tally(self, points: Points, tuning: Tuning) -> Tally:
        mean, counts = _in_counts(points)
        return (
            super()
            .tally(points, tuning)
            ._replace(
                faint=points.used & (mean < 1),
                negative=mean < -firm_wall(mean.dtype),
                lost=_bins(mean, counts, 1.0).is_lost,
            )
        )

    def size(self, points: Points) -> Array:
        return namespace(points.y).sqrt(abs(points.weighted(points.y)) * points.weight)

    def constant(self, y: Array, sigma: Array) -> Array:
        special = special_functions(y, sigma)
        return (special.gammaln(y + 1) + y - special.xlogy(y, y)) / sigma**2

    def flat_cost(self, y: Array, weight: Array) -> Array:
        xp, mean = namespace(y), ratio((weight**2 * y).sum(-1), (weight**2).sum(-1))[:, None]
        return 2 * (weight**2 * y * xp.log(xp.where(y > 0, ratio(y, mean), 1))).sum(-1)

    def fault(self, y: Array, sigma: Array) -> tuple[Array, str]:
        return y < 0, "counts"

    def variance(self, mean: Array, sigma: Array) -> Array:
        return namespace(mean, sigma).maximum(mean, 0) * sigma**2

    def skew_and_range(self, mean: Array, sigma: Array) -> tuple[Array, Array, Array]:
        return sigma**2, 0.0, np.inf

    def deviation(self, mean: Array, sigma: Array) -> Array:
        return sigma * np.sqrt(np.maximum(mean, SOFT_WALL))

    def misfit(self, mean: Array, y: Array, sigma: Array) -> Misfit:
        found = _misfit(mean / sigma**2, y / sigma**2)
        return found._replace(root=found.root / sigma**2)

    def tested(self, mean: Array, y: Array, sigma: Array) -> tuple[Misfit, Cumulants]:
        return self.misfit(mean, y, sigma), _cumulants(mean / sigma**2)

    def error_bars(self, points: Points) -> Array:
        return points.sigma * np.sqrt(np.maximum(points.y, points.sigma**2))

    def draw(self, rng: np.random.Generator, mean: Array, sigma: Array, shape: Any) -> Array:
        means = np.where((mean > 0) & (mean < np.inf), mean / sigma**2, 0)
        return rng.poisson(means, shape) * sigma**2
