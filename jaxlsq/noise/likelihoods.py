"""Likelihoods as losses. The cost is twice the negative logarithm, and a step is Fisher scoring."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array, along, namespace, with_slope
from jaxlsq.inference.goodness import Cumulants, Misfit
from jaxlsq.inference.wald import special_functions
from jaxlsq.noise.base import (
    HALF_LOG_TAU,
    OUTCOMES,
    Gaussian,
    Noise,
    Points,
    Tally,
    Tuning,
    Weighted,
    log,
    outcomes,
    tabulated,
)
from jaxlsq.noise.parameters import DataSizes, NoiseScores
from jaxlsq.noise.units import powers_of
from jaxlsq.tracing.guarded import product
from jaxlsq.tracing.scalar import ScalarFunction

STRONG = 25
"""In sigmas: a Rician signal whose noise is Gaussian."""
FAINT, REACH = 1e-3, 8
"""In sigmas: a Rician signal whose noise is that of none, and the farthest that noise goes."""
RAYLEIGH_LEAN = math.sqrt(math.pi / 2) * (math.pi - 3) / (2 - math.pi / 2)
"""In sigmas: the third cumulant over the variance, with no signal."""
STIFFEST_POWER = -0.4
"""At a corner a step assumes up to eps to this of the information, for the errors' sake."""
WHOLE = 1e-3
"""A count of trials is whole within this, since it has been through a reciprocal."""


class Terms(NamedTuple):
    """For each point."""

    cost: Array
    """The negative log-likelihood, less what depends on y alone."""
    slope: Array
    curvature: Array
    """What a step assumes: positive, and at least the `information`."""
    information: Array


@dataclass(frozen=True)
class Likelihood(Noise):
    is_scored, has_misfit = True, False

    def terms(self, mean: Array, y: Array, sigma: Array) -> Terms:
        raise NotImplementedError

    def row(self, mean: Array, y: Array, sigma: Array, *, for_errors: bool = False) -> Weighted:
        """What `weigh` gives for a point that is used."""
        cost, slope, curvature, information = self.terms(mean, y, sigma)
        curvature = jnp.maximum(curvature, float(jnp.finfo(mean.dtype).tiny) ** 0.5)
        inverse = lax.rsqrt(curvature)
        excess = 1 - information * inverse**2
        return Weighted(slope * inverse, curvature * inverse * sigma, 2 * cost, excess)

    def weigh(self, points: Points, tuning: Tuning) -> Weighted:
        mean, y = (jnp.where(points.used, each, 1) for each in points[:2])
        # Sigma is often the same in every fit, and what follows from it is then found once.
        found = self.row(mean, y, points.sigma, for_errors=tuning.for_errors)
        return jax.tree.map(lambda each: jnp.where(points.used, each, 0), found)

    def size(self, points: Points) -> Array:
        """The size of y says nothing of that of the scores."""
        return jnp.zeros_like(points.y)


def _rician_share(signal: Array) -> Array:
    """Of the information of Gaussian noise. It has no closed form; this is within 0.11% of it."""
    u = signal**2
    return u * (1 + u * (0.5366 + 0.2367 * u)) / (1 + u * (1.52 + u * (0.6448 + 0.2367 * u)))


@tabulated
def _rician_cumulants(signal: Array) -> Cumulants:
    from scipy.special import i0e

    nodes, weights = np.polynomial.legendre.leggauss(OUTCOMES)
    signal = signal[:, None]
    low = np.maximum(signal - REACH, 0)
    seen = low + (signal + REACH - low) * (nodes + 1) / 2
    chance = weights * seen * np.exp(-((seen - signal) ** 2) / 2) * i0e(seen * signal)
    return Cumulants.of(chance, Rician().misfit(signal, seen, np.ones(1)))


@dataclass(frozen=True)
class Rician(Likelihood):
    name = "Rician"

    def terms(self, mean: Array, y: Array, sigma: Array) -> Terms:
        inverse = 1 / sigma
        signal, seen = mean * inverse, y * inverse
        zeroth = lax.bessel_i0e(signal * seen)
        slope = (signal - seen * lax.bessel_i1e(signal * seen) / zeroth) * inverse
        cost = (seen - abs(signal)) ** 2 / 2 - log(zeroth)
        return Terms(cost, slope, *[_rician_share(signal) * inverse**2] * 2)

    def constant(self, y: Array, sigma: Array) -> Array:
        # A magnitude that was rounded to zero would make the likelihood of every model zero.
        xp = namespace(y, sigma)
        return -xp.log(xp.where(y > 0, y, sigma) / sigma**2)

    def fault(self, y: Array, sigma: Array) -> tuple[Array, str]:
        return y < 0, "magnitudes, which are not negative"

    def expected(self, mean: Array, sigma: Array) -> Array:
        special, half = special_functions(mean, sigma), (mean / sigma) ** 2 / 4
        laguerre = (1 + 2 * half) * special.i0e(half) + 2 * half * special.i1e(half)
        return sigma * math.sqrt(math.pi / 2) * laguerre

    def variance(self, mean: Array, sigma: Array) -> Array:
        # Beyond this the difference would cancel, and the variance is scale² to 0.1%.
        near = namespace(mean, sigma).minimum(abs(mean), STRONG * sigma)
        return 2 * sigma**2 + near**2 - self.expected(near, sigma) ** 2

    def skew_and_range(self, mean: Array, sigma: Array) -> tuple[Array, Array, Array]:
        # Rayleigh's skew fades as the signal grows; this follows it to within 0.04 sigma.
        return RAYLEIGH_LEAN * sigma / (1 + (mean / sigma / 1.75) ** 4), 0.0, np.inf

    def misfit(self, mean: Array, y: Array, sigma: Array) -> Misfit:
        xp, special = namespace(mean, y, sigma), special_functions(mean, y, sigma)
        signal, seen = xp.maximum(abs(mean) / sigma, FAINT), y / sigma
        slope = seen * special.i1e(signal * seen) / special.i0e(signal * seen) - signal
        root = xp.sqrt(_rician_share(signal))
        term = (y - self.expected(mean, sigma)) ** 2 / self.variance(mean, sigma)
        return Misfit(term, slope / root, xp.where(mean < 0, -root, root) / sigma)

    def tested(self, mean: Array, y: Array, sigma: Array) -> tuple[Misfit, Cumulants]:
        return self.misfit(mean, y, sigma), _rician_cumulants(abs(mean) / sigma)

    def draw(self, rng: np.random.Generator, mean: Array, sigma: Array, shape: Any) -> Array:
        return np.hypot(rng.normal(mean, sigma, shape), rng.normal(0, sigma, shape))


@dataclass(frozen=True)
class PoissonGaussian(Likelihood):
    """The read noise's variance is added to the counts and to their mean, which are then Poisson.

    Under a mean of zero the variance stays that of the read noise, so the cost has a lower bound.
    """

    name = "Poisson-Gaussian"

    def terms(self, mean: Array, y: Array, sigma: Array) -> Terms:
        above, below = jnp.where(mean < 0, 0, mean), jnp.where(mean < 0, mean, 0)
        inverse, shifted = 1 / (above + sigma**2), y + sigma**2
        ratio = jnp.maximum(shifted, sigma**2) * inverse
        cost = above - y + shifted * log(ratio) + below * (below / 2 - y) * inverse
        return Terms(cost, (mean - y) * inverse, inverse, inverse)

    def constant(self, y: Array, sigma: Array) -> Array:
        xp = namespace(y, sigma)
        # With the normal approximation at the best mean.
        variance, below = xp.maximum(y, 0) + sigma**2, xp.minimum(y, 0)
        return HALF_LOG_TAU + xp.log(variance) / 2 + below + below**2 / (2 * variance)

    def variance(self, mean: Array, sigma: Array) -> Array:
        return namespace(mean, sigma).maximum(mean, 0) + sigma**2

    def skew_and_range(self, mean: Array, sigma: Array) -> tuple[Array, Array, Array]:
        return 1 - sigma**2 / self.variance(mean, sigma), -np.inf, np.inf

    def tested(self, mean: Array, y: Array, sigma: Array) -> tuple[Misfit, Cumulants]:
        # Beyond the second, each cumulant of y is the mean count.
        xp, found = namespace(mean, sigma), self.misfit(mean, y, sigma)
        k3, k4, k5, k6 = (xp.maximum(mean, 0) * found.root**n for n in range(3, 7))
        third, drift = 8 + k6 + 12 * k4 + 10 * k3**2, xp.where(mean > 0, found.root, 0)
        return found, Cumulants(1.0, 2 + k4, third, k3, 2 + k4, k5 + 8 * k3, k3, drift)

    def draw(self, rng: np.random.Generator, mean: Array, sigma: Array, shape: Any) -> Array:
        return rng.poisson(np.maximum(mean, 0), shape) + rng.normal(0, sigma, shape)


@dataclass(frozen=True)
class Binomial(Likelihood):
    name, is_count = "binomial", True
    remedy = (
        "The mean must be between zero and the trials, and at neither end unless y is: give the "
        "model a background rate, or start nearer."
    )

    @staticmethod
    def _sides(mean: Array, trials: Array) -> tuple[Array, Array]:
        """The mean successes and failures, but no fewer than can be told from none."""
        xp, eps = namespace(mean, trials), float(np.finfo(mean.dtype).eps)
        return xp.maximum(mean, eps**2), xp.maximum(trials - mean, eps * trials)

    def terms(self, mean: Array, y: Array, sigma: Array) -> Terms:
        trials, eps = jnp.round(sigma), float(jnp.finfo(mean.dtype).eps)
        is_possible = (mean >= 0) & (mean <= trials * (1 + 4 * eps))
        sides = self._sides(mean, trials)
        seen = y, trials - y
        inverse = 1 / (sides[0] * sides[1])
        ratios = [each * (other * inverse) for each, other in zip(seen, sides[::-1], strict=True)]
        cost = sum(product(each, log(ratio)) for each, ratio in zip(seen, ratios, strict=True))
        information = trials * inverse
        return Terms(
            jnp.where(is_possible, cost, np.nan), ratios[1] - ratios[0], *[information] * 2
        )

    def tally(self, points: Points, tuning: Tuning) -> Tally:
        mean, y, trials = points.mean, points.y, namespace(points.weight).round(points.sigma)
        hits, misses = self._sides(mean, trials)
        is_lost = (y > 0) & (hits > mean) | (y < trials) & (misses > trials - mean)
        return super().tally(points, tuning)._replace(lost=points.used & is_lost)

    def misfit(self, mean: Array, y: Array, sigma: Array) -> Misfit:
        xp = namespace(mean, y, sigma)
        hits, misses = self._sides(mean, trials := xp.round(sigma))
        pairs = (y, hits), (trials - y, misses)
        deviance = 2 * sum(n * xp.log(xp.where(n > 0, n / side, 1)) for n, side in pairs)
        # A point whose outcome is certain must not take all of the information.
        root = xp.maximum(hits * misses / trials, float(np.finfo(mean.dtype).eps) ** 0.5) ** -0.5
        return Misfit(deviance, (y - mean) * root, root)

    def tested(self, mean: Array, y: Array, sigma: Array) -> tuple[Misfit, Cumulants]:
        xp, special = namespace(mean, y, sigma), special_functions(mean, y, sigma)

        def misfit(mean: Array, y: Array, trials: Array) -> Misfit:
            # The deviance of single trials is decided by a logistic fit's estimates, and says
            # nothing of its misfit. Their squared residuals do (Copas, 1989).
            found = self.misfit(mean, y, trials)
            return found._replace(term=xp.where(trials == 1, 4 * (y - mean) ** 2, found.term))

        hits, misses = self._sides(mean, trials := xp.round(sigma) + 0 * mean)
        counts = outcomes(hits, xp.sqrt(hits * misses / trials), trials)
        hits, misses, each = (array[..., None] for array in (hits, misses, trials))
        is_possible, counts = counts <= each, xp.minimum(counts, each)
        chance: Array = sum(
            n * xp.log(side) - special.gammaln(n + 1)
            for n, side in ((counts, hits), (each - counts, misses))
        )
        chance = xp.exp(chance - chance.max(axis=-1, keepdims=True)) * is_possible
        return misfit(mean, y, trials), Cumulants.of(chance, misfit(mean[..., None], counts, each))

    def constant(self, y: Array, sigma: Array) -> Array:
        special, trials = special_functions(y, sigma), namespace(sigma).round(sigma)

        def part(count: Array) -> Array:
            return special.gammaln(count + 1) - special.xlogy(count, count)

        return part(y) + part(trials - y) - part(trials)

    def fault(self, y: Array, sigma: Array) -> tuple[Array, str]:
        is_odd = (
            (y < 0)
            | (y > np.round(sigma))
            | (y > np.floor(y))
            | (abs(sigma - np.round(sigma)) > WHOLE)
        )
        return is_odd, "whole numbers of successes, up to a whole number of trials"

    def variance(self, mean: Array, sigma: Array) -> Array:
        return mean * (1 - mean / sigma)

    def skew_and_range(self, mean: Array, sigma: Array) -> tuple[Array, Array, Array]:
        return 1 - 2 * mean / sigma, 0.0, namespace(sigma).round(sigma)

    def draw(self, rng: np.random.Generator, mean: Array, sigma: Array, shape: Any) -> Array:
        return rng.binomial(np.round(sigma).astype(int), np.clip(mean / sigma, 0, 1), shape)


@dataclass(frozen=True)
class Custom(Likelihood):
    """The user's `function(mean, y, *values)`, times the weights. Its information is observed."""

    name, is_expected, can_draw, has_test = "custom", False, False, False
    function: ScalarFunction

    @property
    def constants(self) -> int:
        return self.function.size

    def parted(self) -> tuple[Noise, Array]:
        function, constants = self.function.parted()
        return replace(self, function=function), constants

    def given(self, constants: Array) -> Noise:
        return replace(self, function=self.function.given(constants))

    @property
    def is_linear(self) -> bool:
        return self.function.is_linear

    @property
    def rough(self) -> Noise:
        """Least squares has a meaning if the mean and some parameter have the unit of y."""
        return Gaussian() if powers_of(self.function) else self

    def starts(self, level: Array, data: DataSizes) -> tuple[Array, ...]:
        return tuple(level**power for power in powers_of(self.function))

    def row(self, mean: Array, y: Array, sigma: Array, *, for_errors: bool = False) -> Weighted:
        found = super().row(mean, y, sigma)
        if not self.parameters:
            return found

        def cost(mean: Array, *values: Array) -> Array:
            return self.function(mean, y, *values) / sigma**2

        at = [jnp.broadcast_to(each, mean.shape) for each in (mean, *self.values)]
        slopes = [along(cost, i) for i in range(1, len(at))]
        own = NoiseScores(
            tuple(slope(*at) for slope in slopes),
            (jnp.zeros_like(mean),) * len(slopes),
            tuple(
                tuple(along(slope, j)(*at) for j in range(1, i + 1))
                for i, slope in enumerate(slopes, 1)
            ),
            tuple(along(slope, 0)(*at) * sigma / found.factor for slope in slopes),
        )
        return found._replace(own=(own,))

    def terms(self, mean: Array, y: Array, sigma: Array) -> Terms:
        def cost(mean: Array) -> Array:
            return self.function(mean, y, *self.values) / sigma**2

        (value, slope), (_, bend) = with_slope(lambda mean: with_slope(cost, mean), mean)
        # Where the cost bends down, the parabola about y with its slope lies above it.
        secant = slope / jnp.where(mean == y, 1, mean - y)
        otherwise = jnp.where(secant > 0, secant, jnp.where(bend == 0, slope**2, -bend))
        curvature = jnp.where(bend > 0, bend, otherwise)
        if self.is_linear:
            # The model is a log density, and the curvature is all its own. The square of the score
            # stands in for that in a step, but a factor in the loss counts its point so many times.
            return Terms(value, slope, *[jnp.minimum(slope**2, abs(slope))] * 2)
        if not self.function.has_corners:
            return Terms(value, slope, curvature, bend)
        # A corner at y, as in |mean - y|, holds information that no second derivative shows. The
        # square of the slope has the same expectation as the curvature, corner and all.
        eps = float(jnp.finfo(mean.dtype).eps)
        step = eps**0.5 * (abs(y) + abs(mean) + eps)
        left, right = (with_slope(cost, y + side * step)[1] for side in (-1, 1))
        far_left, far_right = (with_slope(cost, y + side * 4 * step)[1] for side in (-1, 1))
        # Across a smooth minimum the change of slope grows with the step.
        is_corner = right - left > (far_right - far_left) / 2
        squared = jnp.where(mean == y, abs(left * right), slope**2)
        stiff = jnp.clip(curvature, squared, squared * eps**STIFFEST_POWER)
        is_corner &= (left < 0) & (right > 0)
        curvature = jnp.where(is_corner, stiff, curvature)
        return Terms(value, slope, curvature, jnp.where(is_corner, squared, bend))
