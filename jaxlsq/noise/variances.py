"""How the variance of a Gaussian point depends on its mean, its sigma and some parameters."""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array, namespace
from jaxlsq.noise.base import log
from jaxlsq.noise.parameters import Parameter
from jaxlsq.tracing.scalar import ScalarFunction

SD, CV = Parameter("noise_sd", "square", 0.0), Parameter("noise_cv", "square", 0.0)
FIRST_CV = 0.01
"""Beside a constant part that explains all the residuals. The first step finds both."""


@dataclass(frozen=True)
class Variance:
    """That of a point is the square of its sigma."""

    name: ClassVar[str] = "known"
    parameters: ClassVar[tuple[Parameter, ...]] = ()
    power: ClassVar[float] = 0.0
    """The fit that finds the starts divides each residual by its y to this."""
    remedy: ClassVar[str] = "Its variance is zero there: leave that point out."

    def __call__(self, mean: Array, sigma: Array, *values: Array) -> Array:
        """`values` are those of the parameters, in their coordinates."""
        return sigma**2 + 0 * mean

    def starts(self, level: Array, sigma: Array) -> tuple[Array, ...]:
        """From the `level` of that fit's noise, and a usual `sigma`; not in coordinates."""
        return ()


@dataclass(frozen=True)
class Constant(Variance):
    name, parameters = "constant", (SD,)

    def __call__(self, mean: Array, sigma: Array, *values: Array) -> Array:
        return values[0] * sigma**2 + 0 * mean

    def starts(self, level: Array, sigma: Array) -> tuple[Array, ...]:
        return (level,)


@dataclass(frozen=True)
class Proportional(Constant):
    name, parameters, power = "proportional", (CV,), 1.0
    remedy = "A mean of zero has no noise: use noise='combined', or leave that point out."

    def __call__(self, mean: Array, sigma: Array, *values: Array) -> Array:
        return values[0] * (sigma * mean) ** 2


@dataclass(frozen=True)
class Combined(Variance):
    name, parameters = "combined", (SD, CV)

    def __call__(self, mean: Array, sigma: Array, *values: Array) -> Array:
        return (values[0] + values[1] * mean**2) * sigma**2

    def starts(self, level: Array, sigma: Array) -> tuple[Array, ...]:
        return level, FIRST_CV / sigma + 0 * level


@dataclass(frozen=True)
class Power(Variance):
    """In logarithms its two parameters are those of a line, whatever the unit of y."""

    name, power, remedy = "power", 0.5, Proportional.remedy
    parameters = SD._replace(coordinate="log"), Parameter("noise_power")

    def __call__(self, mean: Array, sigma: Array, *values: Array) -> Array:
        exponent = values[0] + values[1] * log(abs(mean))
        return namespace(exponent).exp(2 * exponent) * sigma**2

    def starts(self, level: Array, sigma: Array) -> tuple[Array, ...]:
        return level, self.power + 0 * level


@dataclass(frozen=True)
class Scatter(Variance):
    name, parameters = "scatter", (SD,)

    def __call__(self, mean: Array, sigma: Array, *values: Array) -> Array:
        return sigma**2 + values[0] + 0 * mean

    def starts(self, level: Array, sigma: Array) -> tuple[Array, ...]:
        xp = namespace(level)
        return (sigma * xp.sqrt(xp.maximum(level**2 - 1, level**2 / 100)),)


@dataclass(frozen=True)
class Function(Variance):
    """The user's `sd(mean, *values)`."""

    name = "function"
    remedy = "Its sd is not positive there: add a constant to the sd, or leave that point out."
    sd: ScalarFunction

    def __call__(self, mean: Array, sigma: Array, *values: Array) -> Array:
        sd = self.sd(mean, *values)
        return namespace(mean, *values).asarray(jnp.where(sd > 0, sd**2, np.nan))


NAMED = {each.name: each for each in (Proportional(), Combined(), Power(), Scatter())}
"""Those that `noise` may name."""
