"""Gaussian noise whose variance is modelled, or whose values are censored.

A point's likelihood depends on its mean and on the logarithm of its deviation. `Scores` has its
slopes and information by those two, and the chain rule takes them to the variance's parameters.

If the level is fitted or a point may be censored, that information is the curvature by mean/sd and
1/sd, in which the cost is convex (Olsen, 1978). Its expectation is Fisher's, and at the minimum of
a line with an even noise it is the observed one, so a fit needs fewer steps than by scoring.
"""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array, namespace
from jaxlsq.inference.goodness import Cumulants, Misfit
from jaxlsq.noise.base import HALF_LOG_TAU, Gaussian, Noise, Points, Tally, Tuning, Weighted, log
from jaxlsq.noise.likelihoods import Likelihood
from jaxlsq.noise.parameters import DataSizes, NoiseScores
from jaxlsq.noise.variances import Constant, Function, Variance

FAR_TAIL = {np.dtype("float64"): 36.0, np.dtype("float32"): 12.0}
"""In deviations. The normal tail underflows soon after, and its series is exact from there."""
ROUNDINGS = 16
"""y is taken to scatter by so many of its own, so that exact data have a likeliest noise."""
NEGLIGIBLE = 1e-8
"""Of a limit. A mean under this is as far beyond it as zero is, and still has some noise."""


class Scores(NamedTuple):
    """Of the negative log-likelihood, by the mean in deviations and by the log deviation."""

    mean: Array
    spread: Array
    mean_mean: Array = 1.0
    mean_spread: Array = 0.0
    spread_spread: Array = 2.0
    determinant: Array = 2.0
    """The information; by default Fisher's."""


class Tail(NamedTuple):
    """The normal distribution below u. Its chance is `share` × exp(-`depth`/2)."""

    share: Array
    depth: Array
    hazard: Array
    """The density at u, over that chance."""
    bend: Array
    """The second derivative of minus its logarithm."""

    @classmethod
    def below(cls, u: Array) -> "Tail":
        is_far = u < -FAR_TAIL[u.dtype]
        near, far = jnp.where(is_far, 0, u), jnp.where(is_far, u, -1)
        density = jnp.exp(-(near**2) / 2 - HALF_LOG_TAU)
        inverse = -1 / far
        small = inverse**2
        series = 1 - small * (3 - small * (15 - small * (105 - 945 * small)))
        share = jnp.where(
            is_far, density * inverse * (1 - small * series), lax.erfc(near * -math.sqrt(0.5)) / 2
        )
        hazard = density / share
        gap = jnp.where(is_far, hazard * small * series, hazard + near)
        return cls(share, jnp.where(is_far, far**2, 0), hazard, hazard * gap)


def _censored(z: Array, side: Array, seen: tuple[Array, Scores]) -> tuple[Array, Scores]:
    """The cost and the scores: those that are `seen`, unless y has reached a limit."""
    tail = Tail.below(u := side * z)
    bend = tail.bend
    scores = Scores(-tail.hazard * side, tail.hazard * u, bend, -bend * z, bend * z**2, 0.0)
    cut = tail.depth / 2 - log(tail.share), scores
    return jax.tree.map(partial(jnp.where, side != 0), cut, seen)


@dataclass(frozen=True)
class Relative(Gaussian):
    """Least squares, with each residual divided by its y to a `power`. It only finds starts."""

    power: float = 1.0
    has_floor: bool = False
    """Whether the `scale` of its tuning is added to the size of y."""

    def _factor(self, points: Points, floor: Array = 0.0) -> Array:
        xp, is_sized = namespace(points.y), points.used & (points.y != 0)
        size = abs(xp.where(is_sized, points.y, 1)) + floor
        return xp.where(is_sized, 1 / (size if self.power == 1 else xp.sqrt(size)), 0)

    def weigh(self, points: Points, tuning: Tuning) -> Weighted:
        factor = self._factor(points, tuning.scale if self.has_floor else 0.0)
        residual = points.residual * factor
        return Weighted(residual, factor, residual**2)

    def size(self, points: Points) -> Array:
        return super().size(points) * self._factor(points)


@dataclass(frozen=True)
class Normal(Likelihood):
    name = "Gaussian"
    form: Variance = field(default_factory=Variance)
    sides: tuple[int, ...] = ()
    """-1 if y is censored below a limit, and 1 if it is above one."""
    limits: tuple[Array, ...] = field(default=(), compare=False)
    """One for each side. They travel among the constants, so that new ones compile nothing."""
    gain: Array = field(default=1.0, compare=False)
    """What multiplies the deviation of new data."""

    def __str__(self) -> str:
        kind = [self.form.name] * (self.form.name not in ("known", "constant", "function"))
        return " ".join(["censored"] * bool(self.sides) + kind + [self.name])

    @property
    def remedy(self) -> str:  # type: ignore[override]
        return self.form.remedy

    @property
    def fits_level(self) -> bool:
        return not all(each.is_fixed for each in self.parameters)

    @property
    def has_test(self) -> bool:  # type: ignore[override]
        return not (self.sides or self.fits_level)

    @property
    def fits_weights(self) -> bool:
        return self.fits_level and not isinstance(self.form, Constant)

    @property
    def rough(self) -> Noise:
        return Relative(power=self.form.power) if self.form.power else Gaussian()

    @property
    def second_rough(self) -> Noise | None:
        return Relative(has_floor=True) if self.form.has_second else None

    def second_starts(self, level: Array, data: DataSizes) -> tuple[Array, ...]:
        return self.form.second_starts(level, data) or self.starts(level, data)

    def starts(self, level: Array, data: DataSizes) -> tuple[Array, ...]:
        return self.form.starts(level, data)

    @property
    def constants(self) -> int:
        return len(self.sides) + (self.form.sd.size if isinstance(self.form, Function) else 0)

    def parted(self) -> tuple[Noise, Array]:
        form, constants = self.form, np.zeros(0)
        if isinstance(form, Function):
            sd, constants = form.sd.parted()
            form = Function(sd)
        flat = namespace(constants, *self.limits).hstack([*self.limits, constants])
        return replace(self, form=form, limits=()), flat

    def given(self, constants: Array) -> Noise:
        form, count = self.form, len(self.sides)
        if isinstance(form, Function):
            form = Function(form.sd.given(constants[..., count:]))
        return replace(self, form=form, limits=tuple(constants[..., i] for i in range(count)))

    def clipped(self, y: Array) -> Array:
        """As it would be recorded."""
        for side, limit in zip(self.sides, self.limits, strict=True):
            y = namespace(y, limit).where(side * (y - limit) >= 0, limit, y)
        return y

    def side_of(self, y: Array) -> Array:
        """For each y, that of the limit which it has reached; else zero."""
        found = 0 * y
        for side, limit in zip(self.sides, self.limits, strict=True):
            found = namespace(y, limit).where(side * (y - limit) >= 0, side, found)
        return found

    def slopes(self, points: Points) -> tuple[Array, ...]:
        """Those of each point's log deviation, by the parameters of its variance."""
        return self.form.spread(jnp.asarray(points.mean), points.sigma, *self.values).slopes

    def row(self, mean: Array, y: Array, sigma: Array, *, for_errors: bool = False) -> Weighted:
        if self.sides and self.form.power:
            is_nothing = (self.side_of(y) != 0) & (abs(mean) < NEGLIGIBLE * abs(y))
            mean = jnp.where(is_nothing, NEGLIGIBLE * y, mean)
        log_sd, inverse, growth, slopes = self.form.spread(mean, sigma, *self.values)
        z = (mean - y) * inverse
        cost, found = log_sd + z**2 / 2, Scores(z, 1 - z**2)
        if self.sides or self.fits_level:
            blur = (ROUNDINGS * float(jnp.finfo(y.dtype).eps) * y * inverse) ** 2
            cost, found = cost + blur / 2, Scores(z, 1 - z**2 - blur, 1.0, -z, 1 + z**2, 1.0)
        if self.sides:
            side, seen = (
                self.side_of(y),
                jax.tree.map(lambda a: a + jnp.zeros_like(z), (cost, found)),
            )
            cost, found = lax.cond(
                (side != 0).any(), partial(_censored, z, side), lambda s: s, seen
            )
        slope, mixed, information = found.mean, found.mean_spread, found.mean_mean
        if growth is not None:
            slope += growth * found.spread
            mixed += growth * found.spread_spread
            information += growth * (found.mean_spread + mixed)
        information = jnp.maximum(information, float(jnp.finfo(mean.dtype).tiny) ** 0.25)
        root = lax.rsqrt(information)
        rest = found.determinant * root**2
        own = NoiseScores(
            tuple(found.spread * each for each in slopes),
            tuple(mixed * root * each for each in slopes),
            tuple(tuple(rest * a * b for b in slopes[: i + 1]) for i, a in enumerate(slopes)),
        )
        factor = information * root * inverse * sigma
        return Weighted(slope * root, factor, 2 * cost, own=(own,) * bool(slopes))

    def tally(self, points: Points, tuning: Tuning) -> Tally:
        found = super().tally(points, tuning)._replace(sse=self.squares(points))
        return found._replace(censored=self.is_censored(points)) if self.sides else found

    def is_met(self, mean: Array, y: Array) -> Array:
        """Whether both are beyond one limit, so that the curve does not miss y."""
        return self.side_of(y) * (mean - y) > 0

    def squares(self, points: Points) -> Array:
        """Those of the weighted residuals, which the sse adds up."""
        if not self.sides:
            return points.residual**2
        is_met = self.is_met(points.mean, points.y)
        return namespace(is_met, points.residual).where(is_met, 0, points.residual**2)

    def is_censored(self, points: Points) -> Array:
        return points.used & (self.side_of(points.y) != 0)

    def constant(self, y: Array, sigma: Array) -> Array:
        return HALF_LOG_TAU * (self.side_of(y) == 0) + 0 * y

    def variance(self, mean: Array, sigma: Array) -> Array:
        return self.form(mean, sigma, *self.values) * self.gain**2 + 0 * mean

    def widened(self, by: Array) -> Noise:
        return replace(self, gain=by)

    def residuals(self, points: Points) -> Array:
        """A censored y is drawn from beyond its limit, so that it is as normal as the others."""
        from scipy.special import log_ndtr, ndtri_exp

        found, side = super().residuals(points), self.side_of(points.y)
        sd = np.asarray(self.deviation(points.mean, points.sigma))
        share = np.log1p(-np.random.default_rng(0).random(found.shape))
        return np.where(
            side == 0, found, -side * sd * ndtri_exp(log_ndtr(-side * found / sd) + share)
        )

    def tested(self, mean: Array, y: Array, sigma: Array) -> tuple[Misfit, Cumulants]:
        # The score has a part in the square of the residual, by the growth of the deviation.
        _, inverse, growth, _ = self.form.spread(jnp.asarray(mean), sigma, *self.values)
        sd, growth = map(
            namespace(mean).asarray, (1 / inverse, 0 * mean if growth is None else growth)
        )
        u, size = (y - mean) / sd, (1 + 2 * growth**2) ** 0.5
        found, share = Misfit(u**2, (u + growth * (u**2 - 1)) / size, size / sd), growth / size
        dzz, zzz = 2 + 4 * share**2, share * (6 - 4 * share**2)
        return found, Cumulants(1.0, 2.0, 8.0, 2 * share, dzz, 8 * share, zzz, 2 * share)

    def draw(self, rng: np.random.Generator, mean: Array, sigma: Array, shape: Any) -> Array:
        return self.clipped(rng.normal(mean, np.sqrt(self.variance(mean, sigma)), shape))
