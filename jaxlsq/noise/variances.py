"""How the variance of a Gaussian point depends on its mean, its sigma and some parameters."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array, along, namespace
from jaxlsq.noise.base import log
from jaxlsq.noise.parameters import DataSizes, Parameter
from jaxlsq.noise.units import powers_of
from jaxlsq.tracing.scalar import ScalarFunction

SD, CV = Parameter("noise_sd", "square", 0.0), Parameter("noise_cv", "square", 0.0)
EVEN_SHARE = 0.5
"""Of the deviation of the residuals, which a combined noise starts by taking to be constant."""


class Deviation(NamedTuple):
    """A point's deviation, and the slopes of its logarithm."""

    log: Array
    inverse: Array
    growth: Array | None
    """By the mean, in deviations; None if it does not depend on that."""
    slopes: tuple[Array, ...]
    """By each parameter."""


@dataclass(frozen=True)
class Variance:
    """That of a point is the square of its sigma."""

    name: ClassVar[str] = "known"
    parameters: ClassVar[tuple[Parameter, ...]] = ()
    power: ClassVar[float] = 0.0
    """The fit that finds the starts divides each residual by its y to this."""
    has_second: ClassVar[bool] = False
    """Whether it has `second_starts`."""
    reads_mean: ClassVar[bool] = False
    remedy: ClassVar[str] = "Its variance is zero there: leave that point out."

    def __call__(self, mean: Array, sigma: Array, *values: Array) -> Array:
        """`values` are those of the parameters, in their coordinates."""
        return sigma**2

    def spread(self, mean: Array, sigma: Array, *values: Array) -> Deviation:
        def variance(mean: Array, *values: Array) -> Array:
            return jnp.broadcast_to(self(mean, sigma, *values), mean.shape)

        at = [jnp.broadcast_to(each, mean.shape) for each in (mean, *values)]
        inverse = lax.rsqrt(found := variance(*at))
        growth = along(variance, 0)(*at) * inverse / 2 if self.reads_mean else None
        slopes = (along(variance, i)(*at) * inverse**2 / 2 for i in range(1, len(at)))
        return Deviation(log(found) / 2, inverse, growth, tuple(slopes))

    def starts(self, level: Array, data: DataSizes) -> tuple[Array, ...]:
        """From the `level` of that fit's noise; not in coordinates."""
        return ()

    def second_starts(self, level: Array, data: DataSizes) -> tuple[Array, ...]:
        """Likewise for a fit of the relative residuals."""
        return ()


@dataclass(frozen=True)
class Constant(Variance):
    name, parameters = "constant", (SD,)

    def __call__(self, mean: Array, sigma: Array, *values: Array) -> Array:
        return values[0] * sigma**2

    def starts(self, level: Array, data: DataSizes) -> tuple[Array, ...]:
        return (level,)


@dataclass(frozen=True)
class Proportional(Constant):
    name, parameters, power = "proportional", (CV,), 1.0
    reads_mean = True
    remedy = "A mean of zero has no noise: use noise='combined', or leave that point out."

    def __call__(self, mean: Array, sigma: Array, *values: Array) -> Array:
        return values[0] * (sigma * mean) ** 2


@dataclass(frozen=True)
class Combined(Variance):
    name, parameters, reads_mean = "combined", (SD, CV), True
    has_second = True

    def __call__(self, mean: Array, sigma: Array, *values: Array) -> Array:
        return (values[0] + values[1] * mean**2) * sigma**2

    def starts(self, level: Array, data: DataSizes) -> tuple[Array, ...]:
        return EVEN_SHARE * level, (1 - EVEN_SHARE**2) ** 0.5 * level / data.y

    def second_starts(self, level: Array, data: DataSizes) -> tuple[Array, ...]:
        return level * data.floor, level


@dataclass(frozen=True)
class Power(Variance):
    """In logarithms its two parameters are those of a line, whatever the unit of y."""

    name, power, reads_mean, remedy = "power", 0.5, True, Proportional.remedy
    parameters = SD._replace(coordinate="log"), Parameter("noise_power")
    has_second = True

    def __call__(self, mean: Array, sigma: Array, *values: Array) -> Array:
        exponent = values[0] + values[1] * log(abs(mean))
        return namespace(exponent).exp(2 * exponent) * sigma**2

    def spread(self, mean: Array, sigma: Array, *values: Array) -> Deviation:
        """As in general, but with no root and one logarithm fewer."""
        size = log(abs(mean))
        found = values[0] + values[1] * size + log(sigma)
        inverse = jnp.exp(-found)
        return Deviation(found, inverse, values[1] / (mean * inverse), (jnp.ones_like(size), size))

    def starts(self, level: Array, data: DataSizes) -> tuple[Array, ...]:
        return level, self.power + 0 * level

    def second_starts(self, level: Array, data: DataSizes) -> tuple[Array, ...]:
        return level, 1 + 0 * level


@dataclass(frozen=True)
class Scatter(Variance):
    name, parameters = "scatter", (SD,)

    def __call__(self, mean: Array, sigma: Array, *values: Array) -> Array:
        return sigma**2 + values[0]

    def starts(self, level: Array, data: DataSizes) -> tuple[Array, ...]:
        xp = namespace(level)
        return (data.sigma * xp.sqrt(xp.maximum(level**2 - 1, level**2 / 100)),)


@dataclass(frozen=True)
class Function(Variance):
    """The user's `sd(mean, *values)`."""

    name, reads_mean = "function", True
    remedy = "Its sd is not positive there: add a constant to the sd, or leave that point out."
    sd: ScalarFunction

    def __call__(self, mean: Array, sigma: Array, *values: Array) -> Array:
        sd = self.sd(mean, *values)
        return namespace(mean, *values).asarray(jnp.where(sd > 0, sd**2, np.nan))

    def starts(self, level: Array, data: DataSizes) -> tuple[Array, ...]:
        return tuple(level**power for power in powers_of(self.sd, is_sd=True))


NAMED = {each.name: each for each in (Proportional(), Combined(), Power(), Scatter())}
"""Those that `noise` may name."""
