"""Gaussian noise that is correlated along a series, as AR(1) or exponentially in x.

Both are Markov. If z is a residual over its deviation, z′ that of the point before, and φ their
correlation, the *innovation* u = (z - φ z′)/√(1 - φ²) is independent of all that went before. So
the likelihood is a sum over the points, each of which reads one other.

With L the logarithm of a deviation, a point's score and Fisher's information are those of 3 rows:

    (dm/sd - φ dm′/sd′)/√(1 - φ²)        with the residual u
    (φ (dL - dL′) + dφ)/√(1 - φ²)                          -u z′
    √2 (dL - φ dφ/(1 - φ²))                                (1 - u²)/√2

Unless the deviation follows the mean m, the last two concern only the noise's parameters.
"""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array, namespace
from jaxlsq.noise.base import Noise, Points, Tuning, Weighted, log
from jaxlsq.noise.normal import Normal
from jaxlsq.noise.parameters import NoiseScores, Parameter, Row

ROOT = math.sqrt(2)
CORRELATIONS = {
    "ar1": Parameter("noise_rho", "plain", -1.0, 1.0),
    "exponential": Parameter("noise_length", "log", 0.0),
}


class Correlation(NamedTuple):
    """What a point keeps of the one before."""

    share: Array
    """φ."""
    slope: Array
    """That of φ by the coordinate of its parameter."""
    log_rest: Array
    inverse_root: Array
    """Of 1 - φ²."""


@dataclass(frozen=True)
class Serial(Normal):
    """The last of its parameters is that of the correlation."""

    is_serial = True
    correlation: str = field(kw_only=True)
    is_even: bool = field(default=False, kw_only=True)
    step: Array = field(default=1.0, kw_only=True, compare=False)
    """If it `is_even`, every gap is this, and φ is found once. It is the last of its constants."""

    def __str__(self) -> str:
        return f"{'AR(1)' if self.correlation == 'ar1' else self.correlation} {super().__str__()}"

    @classmethod
    def of(cls, noise: Normal, correlation: str) -> "Serial":
        parameters = (*noise.parameters, CORRELATIONS[correlation])
        return cls(noise.form, parameters=parameters, correlation=correlation)

    @property
    def marginal(self) -> Normal:
        """The noise of a point by itself."""
        own = {"parameters": self.parameters[:-1], "values": self.values[:-1]}
        return Normal(self.form, gain=self.gain, **own)  # type: ignore[arg-type]

    @property
    def fits_level(self) -> bool:
        return self.marginal.fits_level

    @property
    def fits_weights(self) -> bool:
        return self.marginal.fits_weights or not self.parameters[-1].is_fixed

    @property
    def has_test(self) -> bool:  # type: ignore[override]
        return False

    @property
    def constants(self) -> int:
        return super().constants + 1

    def parted(self) -> tuple[Noise, Array]:
        noise, constants = super().parted()
        return replace(noise, step=1.0), namespace(constants).append(constants, self.step)  # type: ignore[call-arg]

    def given(self, constants: Array) -> Noise:
        return replace(super().given(constants[..., :-1]), step=constants[..., -1])  # type: ignore[call-arg]

    def variance(self, mean: Array, sigma: Array) -> Array:
        return self.marginal.variance(mean, sigma)

    def row(self, mean: Array, y: Array, sigma: Array, *, for_errors: bool = False) -> Weighted:
        """That of a point with none before it."""
        return self.marginal.row(mean, y, sigma)

    def _correlation(self, gap: Array) -> Correlation:
        """There is none where the `gap` is zero."""
        xp, value, is_linked = namespace(gap, *self.values), self.values[-1], gap != 0
        gap = self.step if self.is_even else xp.where(is_linked, gap, 1)
        if self.correlation == "exponential":
            lengths = gap * xp.exp(-value)
            share = 1 + (less := xp.expm1(-lengths))
            slope, rest = share * lengths, -less * (1 + share)
        elif self.is_even:
            share, slope, rest = value, 1.0, (1 - value) * (1 + value)
        else:
            # The power is one less than the gap. At zero it is 1, ρ or 0, with their slopes.
            size = xp.exp((gap - 1) * log(abs(xp.where(value == 0, 1, value))))
            power = xp.where((value < 0) & (xp.floor(gap / 2) == gap / 2), -size, size)
            power = xp.where((gap == 2) | (value == 0), xp.where(gap == 2, value, gap == 1), power)
            share = power * value
            slope, rest = power * gap, (1 - share) * (1 + share)
        found = share, slope, log(rest), 1 / xp.sqrt(rest) if xp is np else lax.rsqrt(rest)
        pairs = zip(found, (0, 0, 0, 1), strict=True)
        return Correlation._make(xp.where(is_linked, *pair) for pair in pairs)

    def _standardised(self, points: Points, used: Array) -> tuple[Array, ...]:
        """L, z, dm/sd for a weighted dm, and dL by that dm and by each parameter."""
        mean, y, sigma = (*(jnp.where(used, each, 1) for each in points[:2]), points.sigma)
        log_sd, inverse, growth, slopes = self.form.spread(mean, sigma, *self.values[:-1])
        by_mean = 0.0 if growth is None else growth * sigma * inverse
        return log_sd, (mean - y) * inverse, sigma * inverse, by_mean, *slopes

    def _rows(self, points: Points) -> tuple[Array, Array, Row, Row, Row]:
        """The cost, dm′/sd′ for a weighted dm′, and the three rows."""
        assert points.link, "A serial noise needs the point before each."
        before, gap = points.link
        share, slope, log_rest, inverse = self._correlation(gap)
        log_sd, z, unit, growth, *slopes = self._standardised(points, points.used)
        _, last, last_unit, last_growth, *last_slopes = self._standardised(before, gap != 0)
        u, lean = (z - share * last) * inverse, share * inverse
        pairs = zip(slopes, last_slopes, strict=True)
        of_lag = (*(lean * (a - b) for a, b in pairs), slope * inverse)
        of_size = (*(ROOT * each for each in slopes), -ROOT * lean * slope * inverse)
        return (
            2 * log_sd + log_rest + u**2,
            last_unit,
            Row(u, unit * inverse, -lean * last_unit, (0.0,) * len(of_lag)),
            Row(-u * last, lean * growth, -lean * last_growth, of_lag),
            Row((1 - u**2) / ROOT, ROOT * growth, 0.0, of_size),
        )

    def slopes(self, points: Points) -> tuple[Array, ...]:
        """Those of the log deviation of each point's innovation."""
        return tuple(each / ROOT for each in self._rows(points)[-1].cross)

    def lag_slopes(self, points: Points) -> tuple[Array, ...]:
        """Beside those, how each parameter takes the weighted dm′ away from the first row."""
        _, last_unit, _, second, _ = self._rows(points)
        return tuple(each * last_unit for each in second.cross)

    def weigh(self, points: Points, tuning: Tuning) -> Weighted:
        cost, _, (u, factor, lag, cross), *others = self._rows(points)
        rows = tuple(others)
        summed = () if self.form.reads_mean else rows
        each = range(len(self.parameters))
        own = NoiseScores(
            tuple(sum(row.cross[i] * row.residual for row in rows) for i in each),
            cross,
            tuple(
                tuple(sum(row.cross[i] * row.cross[j] for row in summed) for j in range(i + 1))
                for i in each
            ),
            lag=lag,
            rows=() if summed else rows,
        )
        found = Weighted(u, factor, cost, own=(own,))
        return jax.tree.map(lambda each: jnp.where(points.used, each, jnp.zeros_like(u)), found)

    def residuals(self, points: Points) -> Array:
        """The innovations, each with the deviation of its point."""
        return -np.asarray(
            self.weigh(points, Tuning()).residual * self.deviation(points.mean, points.sigma)
        )

    def correlated(self, y: Array, points: Points, earlier: Array, gap: Array) -> Array:
        """From a `y` `(..., n)` that was drawn point by point. `earlier` has each one's link.

        Each pass doubles the number of points that have been taken in.
        """
        share, _, _, inverse = map(np.asarray, self._correlation(gap))
        sd = np.asarray(self.deviation(points.mean, points.sigma))
        z = np.where(points.used, (y - points.mean) / sd / inverse, 0)
        share, earlier = np.broadcast_arrays(np.nan_to_num(share), earlier)
        while share.any():
            z = z + share * np.take_along_axis(z, earlier, -1)
            share, earlier = (
                share * np.take_along_axis(share, earlier, -1),
                np.take_along_axis(earlier, earlier, -1),
            )
        return np.where(points.used, points.mean + sd * z, np.nan)
