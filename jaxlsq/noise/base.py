"""The noise of one block of points. It weighs them, draws them and gives their likelihood.

Every method acts on each point alone, or on each of its `vectors`, and takes NumPy's arrays or
JAX's. A point's `sigma` is one over its weight: its standard deviation, its read noise or its
number of trials.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jax import lax

from jaxlsq.arrays import Array, namespace
from jaxlsq.inference import losses
from jaxlsq.inference.goodness import Cumulants, Misfit
from jaxlsq.noise.parameters import DataSizes, NoiseScores, Parameter, Row
from jaxlsq.noise.vectors import Vectors, by_length, medians, tunings
from jaxlsq.tracing.guarded import guarded

HALF_LOG_TAU = math.log(2 * math.pi) / 2
TABLE = np.linspace(-24, 16, 40 * 64 + 1)
"""The logarithms of the means at which cumulants are tabulated. They are straight between these to
a few parts in 10⁵, and beyond the ends they are those of no signal, or of Gaussian noise."""
OUTCOMES = 48


def log(value: Array) -> Array:
    """Under a trace, with a slope that zero cancels."""
    if namespace(value) is np:
        return np.log(value)
    return guarded(lax.log_p, (("accuracy", None),), value)


def outcomes(mean: Array, sd: Array, most: Array = np.inf) -> Array:
    """`(..., OUTCOMES)`: whole numbers about a mean count, at equal steps of under its deviation.

    A sum over those is that over all counts, as the trapezoid rule is exact for a smooth peak.
    """
    xp = namespace(mean, sd, most)
    step = xp.maximum(xp.ceil(sd / 3), 1)
    first = xp.minimum(xp.round(mean) - step * (OUTCOMES // 2), most - step * (OUTCOMES - 1))
    count = min(np.max(most, initial=0) + 1, OUTCOMES) if xp is np else OUTCOMES
    return xp.maximum(first, 0)[..., None] + step[..., None] * np.arange(count, dtype=sd.dtype)


def tabulated(function: Callable[[Array], Cumulants]) -> Callable[[Array], Cumulants]:
    """A function of a positive number, which is worked out once for the `TABLE`."""
    table = cache(lambda: np.array(function(np.exp(TABLE))))

    def looked_up(value: Array) -> Cumulants:
        xp, ends = namespace(value), np.exp(TABLE[[0, -1]]).tolist()
        place = xp.log(xp.clip(xp.nan_to_num(value), *ends)) - float(TABLE[0])
        place = place / float(TABLE[1] - TABLE[0])
        below = xp.clip(xp.floor(place), 0, len(TABLE) - 2)
        rows, at, share = xp.asarray(table(), value.dtype), below.astype(int), place - below
        return Cumulants._make(rows.take(at, axis=1) + share * xp.diff(rows).take(at, axis=1))

    return looked_up


class Points(NamedTuple):
    mean: Array
    """The model's values."""
    y: Array
    weight: Array
    used: Array
    """Whether each is an observation."""
    link: Any = None
    """If any noise is serial: the `Points` before these, and the gaps; zero where there is none."""

    def weighted(self, values: Array) -> Array:
        """Those of omitted points become zero, even if NaN."""
        return namespace(values, self.used).where(self.used, values, 0) * self.weight

    @property
    def residual(self) -> Array:
        return self.weighted(self.mean - self.y)

    @property
    def sigma(self) -> Array:
        return 1 / namespace(self.weight).where(self.weight == 0, 1, self.weight)


class Tuning(NamedTuple):
    """What a loss depends on that is settled during the fit."""

    scale: Array = 1.0
    """Where a robust loss leaves the parabola."""
    compliance: Array | None = None
    """That of the wall under Poisson means; by default it is firm."""
    floor: Array | None = None
    """The standard error of each weighted mean, and a least variance of a count beside that."""
    for_errors: bool = False
    """Whether the points are weighed for the covariance, and not for a step."""
    is_slow: Array | None = None
    """Whether scoring has crawled, so that a step is to allow for the curvature observed."""


class Weighted(NamedTuple):
    """The least-squares problem that stands for the loss at one point."""

    residual: Array
    factor: Array
    """What the loss multiplies each weighted residual and its derivatives by."""
    terms: Array
    """What sums to the cost."""
    excess: Array = 0.0
    """The share of the squared factor that a step needs, but that is no information."""
    own: tuple[NoiseScores, ...] = ()
    """One for each noise that has parameters."""

    def scaled(self, root: Array) -> "Weighted":
        """With its rows multiplied by this."""
        own = tuple(each.scaled(root) for each in self.own)
        return Weighted(
            self.residual * root, self.factor * root, self.terms * root**2, self.excess, own
        )

    @property
    def cross(self) -> list[Array]:
        """The entries of each point's row, for all the noises' parameters."""
        return [each for own in self.own for each in own.cross]

    @property
    def lags(self) -> list[Array]:
        """What multiplies the slopes at the point before, for each noise that is serial."""
        return [own.lag for own in self.own if own.lag is not None]

    @property
    def scores(self) -> tuple[Array, Array]:
        """The `score` of all a point's rows: by the model's value there, and by the one before."""
        rows = self.further
        return (
            sum((row.residual * row.factor for row in rows), self.score),
            sum((row.residual * row.lag for row in rows), self.residual * sum(self.lags)),
        )

    @property
    def further(self) -> list[Row]:
        """The points' other rows, with entries for all the noises' parameters."""
        return [
            row._replace(
                cross=tuple(
                    each
                    for other in self.own
                    for each in (
                        row.cross if other is own else [0 * row.residual] * len(other.score)
                    )
                )
            )
            for own in self.own
            for row in own.rows
        ]

    @property
    def left(self) -> list[Array]:
        """Likewise the scores that those rows leave out."""
        return [each for own in self.own for each in own.left(self.residual)]

    @property
    def score(self) -> Array:
        """Half the derivative of the cost by each weighted value of the model."""
        return self.residual * self.factor


class Tally(NamedTuple):
    """What is summed over a block's points to estimate its noise and to judge its fit."""

    sse: Array
    cost: Array
    scores: Array
    """The squares of ψ(r) for a robust loss, else of the reweighted residuals."""
    slopes: Array = 0.0
    square_slopes: Array = 0.0
    """ψ'(r) of a robust loss, and its square."""
    smooth_slopes: Array = 0.0
    """ρ'³, which is ψ' to first order and has no jump."""
    faint: Array = 0.0
    negative: Array = 0.0
    lost: Array = 0.0
    """For counts: the bins with a mean under one, one below zero, and counts but no mean."""
    censored: Array = 0.0
    idle: Array = 0.0
    """Of a global fit: its curves' own parameters for which they have no uncensored point."""


@dataclass(frozen=True)
class Noise:
    name: ClassVar[str]
    is_scored: ClassVar[bool] = False
    """Whether a step is Fisher scoring."""
    has_misfit: ClassVar[bool] = True
    """Whether the cost of a perfect fit is zero."""
    has_test: ClassVar[bool] = True
    """Whether the distribution of y is known, so that a misfit has a p-value."""
    is_count: ClassVar[bool] = False
    remedy: ClassVar[str] = "Start where it is, or leave that point out."
    """For a point at which the likelihood is not finite."""
    is_likelihood: ClassVar[bool] = True
    """Whether the cost is one, as a profile needs."""
    is_expected: ClassVar[bool] = True
    """Whether the curvature of a step is the information, so that the errors need nothing more."""
    has_wall: ClassVar[bool] = False
    is_serial: ClassVar[bool] = False
    """Whether each point reads the one before it."""
    can_draw: ClassVar[bool] = True
    vectors: Vectors | None = field(default=None, kw_only=True)
    """Which residuals a robust loss takes together."""
    parameters: tuple[Parameter, ...] = field(default=(), kw_only=True)
    values: tuple[Array, ...] = field(default=(), kw_only=True, compare=False)
    """Those of the parameters in their coordinates, once `Blocks.given` has put them in."""

    def __str__(self) -> str:
        return self.name

    @property
    def length(self) -> int:
        """That of its vectors."""
        return self.vectors.length if self.vectors else 1

    def moved(self, by: int) -> "Noise":
        """For the same points, so much further along the flat residuals."""
        return replace(self, vectors=self.vectors.moved(by)) if self.vectors else self

    @property
    def is_known(self) -> bool:
        """Whether its size is known. Else it is a multiple of sigma that the residuals give."""
        return True

    @property
    def fits_level(self) -> bool:
        """Whether parameters of its own give its size, so that it has degrees of freedom."""
        return False

    @property
    def fits_weights(self) -> bool:
        """Whether those also weigh its points against each other."""
        return False

    @property
    def has_own_errors(self) -> bool:
        """Whether it weighs the points in another way for the errors than for a step."""
        return False

    @property
    def rough(self) -> "Noise":
        """One for a first fit, whose level gives the `starts`; itself, if there is none."""
        return self

    def starts(self, level: Array, data: DataSizes) -> tuple[Array, ...]:
        """For its first parameters, from that `level` `(B,)`."""
        return ()

    @property
    def second_rough(self) -> "Noise | None":
        """Another for data that span decades, whose small values the first fit would not heed."""
        return None

    def second_starts(self, level: Array, data: DataSizes) -> tuple[Array, ...]:
        return self.starts(level, data)

    @property
    def is_linear(self) -> bool:
        """Whether the cost is so in the model's values, as it is if they are log densities."""
        return False

    @property
    def constants(self) -> int:
        """How many numbers of a user's function are traced, and so are among the settings."""
        return 0

    def parted(self) -> tuple["Noise", Array]:
        """Without those `constants`; and them."""
        return self, np.zeros(0)

    def given(self, constants: Array) -> "Noise":
        return self

    def weigh(self, points: Points, tuning: Tuning) -> Weighted:
        raise NotImplementedError

    def tally(self, points: Points, tuning: Tuning) -> Tally:
        weighted = self.weigh(points, tuning)
        return Tally(points.residual**2, weighted.terms, weighted.residual**2)

    def ranking(self, points: Points, values: Array) -> Array:
        """The sizes of residuals, whose median gives the scale as `losses.suited_scale` says."""
        return abs(values)

    def size(self, points: Points) -> Array:
        """That of each weighted y, which sets the rounding error of its residual."""
        return abs(points.weighted(points.y))

    def constant(self, y: Array, sigma: Array) -> Array:
        """What the negative log-likelihood has beside half the cost, if the noise is known."""
        return 0 * y

    def flat_cost(self, y: Array, weight: Array) -> Array | None:
        """The cost `(B,)` of the best flat line, if that is not the total sum of squares."""
        return np.nan * y[:, 0]

    def fault(self, y: Array, sigma: Array) -> tuple[Array, str]:
        """Which values of y it cannot have given, and what they must be."""
        return np.False_, ""

    def expected(self, mean: Array, sigma: Array) -> Array:
        """The mean of y, for what the model gives."""
        return mean

    def residuals(self, points: Points) -> Array:
        """Those that diagnostics test, in the unit of y."""
        return points.y - self.expected(points.mean, points.sigma)

    def widened(self, by: Array) -> "Noise":
        """If it `fits_level`: for new data, whose deviation is so many times the likeliest."""
        return self

    def variance(self, mean: Array, sigma: Array) -> Array | None:
        """That of y; None if it cannot be told."""
        return None

    def skew_and_range(self, mean: Array, sigma: Array) -> tuple[Array, Array, Array]:
        """The third cumulant of y over its variance; and the least and the most that y can be."""
        return 0.0, -np.inf, np.inf

    def deviation(self, mean: Array, sigma: Array) -> Array:
        """What a residual is divided by in plots and diagnostics."""
        variance = self.variance(mean, sigma)
        return sigma + 0 * mean if variance is None else namespace(variance).sqrt(variance)

    def misfit(self, mean: Array, y: Array, sigma: Array) -> Misfit:
        """The terms of χ², if the noise is known: by default Pearson's."""
        root = 1 / self.deviation(mean, sigma)
        return Misfit((score := (y - mean) * root) ** 2, score, root)

    def tested(self, mean: Array, y: Array, sigma: Array) -> tuple[Misfit, Cumulants]:
        """The misfit that the p-value is of, and its cumulants if the mean is the true one."""
        return self.misfit(mean, y, sigma), Cumulants()

    def error_bars(self, points: Points) -> Array | None:
        variance = self.variance(points.mean, points.sigma)
        return None if variance is None else np.sqrt(variance)

    def draw(self, rng: np.random.Generator, mean: Array, sigma: Array, shape: Any) -> Array:
        """y about the `mean`, if the noise is known."""
        raise ValueError(f"There is no drawing data from a {self} likelihood. Use a profile.")


@dataclass(frozen=True)
class Gaussian(Noise):
    name = "squared"
    absolute: bool = False

    @property
    def is_known(self) -> bool:
        return self.absolute

    def weigh(self, points: Points, tuning: Tuning) -> Weighted:
        return Weighted(residual := points.residual, 1.0, residual**2)

    def constant(self, y: Array, sigma: Array) -> Array:
        return namespace(y, sigma).log(sigma) + HALF_LOG_TAU

    def flat_cost(self, y: Array, weight: Array) -> None:
        return None

    def variance(self, mean: Array, sigma: Array) -> Array:
        return sigma**2 + 0 * mean

    def deviation(self, mean: Array, sigma: Array) -> Array:
        # Not by way of the variance, which may underflow.
        return sigma + 0 * mean

    def draw(self, rng: np.random.Generator, mean: Array, sigma: Array, shape: Any) -> Array:
        return mean + sigma * rng.standard_normal(shape)


@dataclass(frozen=True, kw_only=True)
class Robust(Gaussian):
    """Gaussian but for outliers, which one of `losses.ROBUST` discounts.

    The residuals of a vector have one weight, that of its length, and equal parts of its cost.
    """

    is_likelihood = False
    loss: str
    estimates_scale: bool

    def __str__(self) -> str:
        return self.loss

    @property
    def has_own_errors(self) -> bool:
        return True

    def _counts(self, points: Points, like: Array) -> Array:
        """How many observations each point's vector has; at least one."""
        assert self.vectors
        xp = namespace(like)
        used = xp.broadcast_to(points.used, like.shape).astype(like.dtype)
        return xp.maximum(self.vectors.total(used), 1)

    def _squares(self, points: Points, scale: Array) -> tuple[Array, Array, Array]:
        """The squared lengths over their scales; those scales; and the `_counts`."""
        residual = points.residual
        if not self.vectors:
            return (residual * (1 / scale)) ** 2, scale, 1
        counts = self._counts(points, residual)
        if self.estimates_scale:
            table = tunings(self.loss, self.vectors.length)
            scale = scale * by_length(table / table[-1], counts)
        return self.vectors.total((residual * (1 / scale)) ** 2), scale, counts

    def weigh(self, points: Points, tuning: Tuning) -> Weighted:
        robust, residual = losses.ROBUST[self.loss], points.residual
        xp, (z, scale, counts) = namespace(residual), self._squares(points, tuning.scale)
        factor = robust.root_weight(z)
        terms = scale**2 * xp.where(xp.isfinite(residual), robust.rho(z), np.nan)
        terms = xp.where(points.used, terms / counts, 0) if self.vectors else terms
        if tuning.for_errors:
            # Huber's errors take the Jacobian as it is, and the noise from the scores.
            return Weighted(residual * factor**2, 1.0, terms)
        return Weighted(residual * factor, factor, terms)

    def tally(self, points: Points, tuning: Tuning) -> Tally:
        residual, (z, _, counts) = points.residual, self._squares(points, tuning.scale)
        _, factor, terms, *_ = self.weigh(points, tuning._replace(for_errors=False))
        along, across = losses.ROBUST[self.loss].curvature(z), factor**2
        slopes = [along, along**2, across**3]
        if self.vectors:
            # ψ' is a matrix, with one eigenvalue along the vector and the others across it.
            pairs = zip(slopes, (across, across**2, across), strict=True)
            slopes = [other + (one - other) / counts for one, other in pairs]
        slopes = [namespace(each).where(points.used, each, 0) for each in slopes]
        return Tally(residual**2, terms, (residual * across) ** 2, *slopes)

    def ranking(self, points: Points, values: Array) -> Array:
        if not self.vectors:
            return abs(values)
        xp, length = namespace(values), self.vectors.length
        squares = self.vectors.total(xp.where(points.used, values, 0) ** 2)
        lengths = xp.where(squares == 0, 0, xp.sqrt(xp.where(squares == 0, 1, squares)))
        suited = losses.median_of(self.loss, tunings(self.loss, length)[-1]) / medians(length)
        return lengths * by_length(suited, self._counts(points, values))
