"""Likelihoods as losses. The cost is twice the negative logarithm, and a step is Fisher scoring.

Each point has a `scale`, which is its sigma, its read noise or its number of trials.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array, namespace, with_slope
from jaxlsq.inference import counts, losses
from jaxlsq.inference.wald import special_functions
from jaxlsq.tracing.guarded import guarded, product
from jaxlsq.tracing.scalar import ScalarFunction

HALF_LOG_TAU = math.log(2 * math.pi) / 2
STRONG = 25
"""In sigmas: a Rician signal whose noise is Gaussian."""
STIFFEST_POWER = -0.4
"""At a corner a step assumes up to eps to this of the information, for the errors' sake."""
FAINT = 0.1
"""In a joint fit, the least variance of a count for the errors."""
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


def _log(value: Array) -> Array:
    return guarded(lax.log_p, (("accuracy", None),), value)


@dataclass(frozen=True)
class Likelihood:
    name: ClassVar[str]
    is_expected: ClassVar[bool] = True
    """Whether the curvature is the information, so that the errors need nothing more."""

    def __str__(self) -> str:
        return self.name

    def terms(self, mean: Array, y: Array, scale: Array) -> Terms:
        raise NotImplementedError

    def constant(self, y: Array, scale: Array) -> Array:
        """What the negative log-likelihood has beside its `cost`."""
        return 0 * y

    def fault(self, y: Array, scale: Array) -> tuple[Array, str]:
        """Which values of y it cannot have given, and what they must be."""
        return np.False_, ""

    def expected(self, mean: Array, scale: Array) -> Array:
        """The mean of y, for what the model gives."""
        return mean

    def variance(self, mean: Array, scale: Array) -> Array | None:
        return None

    def draw(self, rng: np.random.Generator, mean: Array, scale: Array, shape: Any) -> Array:
        raise ValueError(f"There is no drawing data from a {self} likelihood. Use a profile.")


@dataclass(frozen=True)
class Rician(Likelihood):
    name = "Rician"

    def terms(self, mean: Array, y: Array, scale: Array) -> Terms:
        inverse = 1 / scale
        signal, seen = mean * inverse, y * inverse
        zeroth = lax.bessel_i0e(signal * seen)
        slope = (signal - seen * lax.bessel_i1e(signal * seen) / zeroth) * inverse
        # The information has no closed form. This is within 0.11% of its integral.
        u = signal**2
        share = u * (1 + u * (0.5366 + 0.2367 * u)) / (1 + u * (1.52 + u * (0.6448 + 0.2367 * u)))
        cost = (seen - abs(signal)) ** 2 / 2 - _log(zeroth)
        return Terms(cost, slope, *[share * inverse**2] * 2)

    def constant(self, y: Array, scale: Array) -> Array:
        # A magnitude that was rounded to zero would make the likelihood of every model zero.
        xp = namespace(y, scale)
        return -xp.log(xp.where(y > 0, y, scale) / scale**2)

    def fault(self, y: Array, scale: Array) -> tuple[Array, str]:
        return y < 0, "magnitudes, which are not negative"

    def expected(self, mean: Array, scale: Array) -> Array:
        special, half = special_functions(mean, scale), (mean / scale) ** 2 / 4
        laguerre = (1 + 2 * half) * special.i0e(half) + 2 * half * special.i1e(half)
        return scale * math.sqrt(math.pi / 2) * laguerre

    def variance(self, mean: Array, scale: Array) -> Array:
        # Beyond this the difference would cancel, and the variance is scale² to 0.1%.
        near = namespace(mean, scale).minimum(abs(mean), STRONG * scale)
        return 2 * scale**2 + near**2 - self.expected(near, scale) ** 2

    def draw(self, rng: np.random.Generator, mean: Array, scale: Array, shape: Any) -> Array:
        return np.hypot(rng.normal(mean, scale, shape), rng.normal(0, scale, shape))


@dataclass(frozen=True)
class PoissonGaussian(Likelihood):
    """The read noise's variance is added to the counts and to their mean, which are then Poisson.

    Under a mean of zero the variance stays that of the read noise, so the cost has a lower bound.
    """

    name = "Poisson-Gaussian"

    def terms(self, mean: Array, y: Array, scale: Array) -> Terms:
        above, below = jnp.where(mean < 0, 0, mean), jnp.where(mean < 0, mean, 0)
        inverse, shifted = 1 / (above + scale**2), y + scale**2
        ratio = jnp.maximum(shifted, scale**2) * inverse
        cost = above - y + shifted * _log(ratio) + below * (below / 2 - y) * inverse
        return Terms(cost, (mean - y) * inverse, inverse, inverse)

    def constant(self, y: Array, scale: Array) -> Array:
        xp = namespace(y, scale)
        # With the normal approximation at the best mean.
        variance, below = xp.maximum(y, 0) + scale**2, xp.minimum(y, 0)
        return HALF_LOG_TAU + xp.log(variance) / 2 + below + below**2 / (2 * variance)

    def variance(self, mean: Array, scale: Array) -> Array:
        return namespace(mean, scale).maximum(mean, 0) + scale**2

    def draw(self, rng: np.random.Generator, mean: Array, scale: Array, shape: Any) -> Array:
        return rng.poisson(np.maximum(mean, 0), shape) + rng.normal(0, scale, shape)


@dataclass(frozen=True)
class Binomial(Likelihood):
    name = "binomial"

    def terms(self, mean: Array, y: Array, scale: Array) -> Terms:
        trials, eps = jnp.round(scale), float(jnp.finfo(mean.dtype).eps)
        is_possible = (mean >= 0) & (mean <= trials * (1 + 4 * eps))
        sides = jnp.maximum(mean, eps**2), jnp.maximum(trials - mean, eps * trials)
        seen = y, trials - y
        inverse = 1 / (sides[0] * sides[1])
        ratios = [each * (other * inverse) for each, other in zip(seen, sides[::-1], strict=True)]
        cost = sum(product(each, _log(ratio)) for each, ratio in zip(seen, ratios, strict=True))
        information = trials * inverse
        return Terms(
            jnp.where(is_possible, cost, np.nan), ratios[1] - ratios[0], *[information] * 2
        )

    def constant(self, y: Array, scale: Array) -> Array:
        special, trials = special_functions(y, scale), namespace(scale).round(scale)

        def part(count: Array) -> Array:
            return special.gammaln(count + 1) - special.xlogy(count, count)

        return part(y) + part(trials - y) - part(trials)

    def fault(self, y: Array, scale: Array) -> tuple[Array, str]:
        is_odd = (
            (y < 0)
            | (y > np.round(scale))
            | (y > np.floor(y))
            | (abs(scale - np.round(scale)) > WHOLE)
        )
        return is_odd, "whole numbers of successes, up to a whole number of trials"

    def variance(self, mean: Array, scale: Array) -> Array:
        return mean * (1 - mean / scale)

    def draw(self, rng: np.random.Generator, mean: Array, scale: Array, shape: Any) -> Array:
        return rng.binomial(np.round(scale).astype(int), np.clip(mean / scale, 0, 1), shape)


@dataclass(frozen=True)
class ModelledVariance(Likelihood):
    """Its deviation is a function of the mean."""

    name = "Gaussian"
    sd: ScalarFunction

    def terms(self, mean: Array, y: Array, scale: Array) -> Terms:
        sd, growth = with_slope(self.sd, mean)
        z = (mean - y) * (inverse := 1 / sd)
        information = (1 + 2 * growth**2) * inverse**2
        return Terms(_log(sd) + z**2 / 2, (z + growth * (1 - z**2)) * inverse, *[information] * 2)

    def constant(self, y: Array, scale: Array) -> Array:
        return HALF_LOG_TAU + 0 * y

    def variance(self, mean: Array, scale: Array) -> Array:
        return namespace(mean).asarray(self.sd(mean)) ** 2

    def draw(self, rng: np.random.Generator, mean: Array, scale: Array, shape: Any) -> Array:
        return rng.normal(mean, np.sqrt(self.variance(mean, scale)), shape)


@dataclass(frozen=True)
class Custom(Likelihood):
    """The user's `function(mean, y)`. Its information is the observed one; weights multiply it."""

    name, is_expected = "custom", False
    function: ScalarFunction

    def terms(self, mean: Array, y: Array, scale: Array) -> Terms:
        def cost(mean: Array) -> Array:
            return self.function(mean, y) / scale**2

        (value, slope), (_, bend) = with_slope(lambda mean: with_slope(cost, mean), mean)
        # Where the cost bends down, the parabola about y with its slope lies above it.
        secant = slope / jnp.where(mean == y, 1, mean - y)
        otherwise = jnp.where(secant > 0, secant, jnp.where(bend == 0, slope**2, -bend))
        curvature = jnp.where(bend > 0, bend, otherwise)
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


@cache
def _calibration(loss: str) -> float:
    """What makes the curvature of a robust loss, on Gaussian noise, the variance of its slope."""
    z = np.linspace(-8, 8, 16_001)
    scores, slopes = losses.scores(loss, z, losses.ROBUST[loss].tuning)
    return float(slopes @ np.exp(-(z**2) / 2) / (scores**2 @ np.exp(-(z**2) / 2)))


@dataclass(frozen=True)
class Mixed(Likelihood):
    """A loss for each run of so many points, as the experiments of a joint fit have."""

    name, is_expected = "mixed", False
    parts: tuple[tuple[Any, int], ...]

    def _each(self, *arrays: Array) -> Any:
        if len(self.parts) == 1:
            # One output may be padded, or taken in blocks.
            yield self.parts[0][0], *namespace(*arrays).broadcast_arrays(*arrays)
            return
        ends = np.cumsum([size for _, size in self.parts])
        arrays = namespace(*arrays).broadcast_arrays(*arrays)
        for (loss, size), end in zip(self.parts, ends, strict=True):
            yield loss, *(array[..., end - size : end] for array in arrays)

    def terms(self, mean: Array, y: Array, scale: Array) -> Terms:
        each = (_terms_of(*part) for part in self._each(mean, y, scale))
        return Terms(*map(jnp.concatenate, zip(*each, strict=True)))

    def constant(self, y: Array, scale: Array) -> Array:
        xp, special = namespace(y, scale), special_functions(y, scale)

        def of(loss: Any, y: Array, scale: Array) -> Array:
            if loss == "poisson":
                return (special.gammaln(y + 1) + y - special.xlogy(y, y)) / scale**2
            if isinstance(loss, Likelihood):
                return loss.constant(y, scale)
            return xp.log(scale) + (HALF_LOG_TAU if loss == "squared" else np.nan)

        return xp.concatenate([of(*part) for part in self._each(y, scale)], axis=-1)

    def draw(self, rng: np.random.Generator, mean: Array, scale: Array, shape: Any) -> Array:
        def of(loss: Any, mean: Array, scale: Array) -> Array:
            size = (*shape[:-1], mean.shape[-1])
            if loss == "poisson":
                return rng.poisson(np.maximum(mean, 0) / scale**2, size) * scale**2
            can_draw = isinstance(loss, Likelihood)
            return loss.draw(rng, mean, scale, size) if can_draw else rng.normal(mean, scale, size)

        return np.concatenate([of(*part) for part in self._each(mean, scale)], axis=-1)


def _terms_of(loss: Any, mean: Array, y: Array, scale: Array) -> Terms:
    if isinstance(loss, Likelihood):
        return loss.terms(mean, y, scale)
    weight = scale**-2
    if loss == "poisson":
        deviance, slope, variance, _ = counts.terms(mean * weight, y * weight, counts.SOFT_GIVE)
        bends = (weight**2 / each for each in (variance, jnp.maximum(variance, FAINT)))
        return Terms(deviance / 2, slope * weight, *bends)
    if loss == "squared":
        return Terms((mean - y) ** 2 * weight / 2, (mean - y) * weight, weight, weight)
    robust, weight = losses.ROBUST[loss], weight * _calibration(loss)
    z = ((mean - y) / (robust.tuning * scale)) ** 2
    curvature = robust.root_weight(z) ** 2 * weight
    cost = (robust.tuning * scale) ** 2 * robust.rho(z) * weight / 2
    return Terms(cost, (mean - y) * curvature, curvature, robust.curvature(z) * weight)
