"""Polynomials, decays, waves and saturation curves."""

import math
import numbers
from typing import Any, ClassVar

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.models.base import Model
from jaxlsq.models.curve import Axis, Curve, Hints, least, picked, total
from jaxlsq.models.ready import Ready, fading, grid
from jaxlsq.portable import binned, flow, xp

HIGHEST_DEGREE = 20
"""Beyond it, powers of x cannot be told apart in float64 on any range."""
STEEPEST = 5.0
"""E-folds between neighbouring points, beyond which a curve is just a jump."""
DECAYS = 8
"""How many rates of decay are tried."""
OVERSAMPLING = 4
"""Of the periodogram, both in x and in frequency."""
WAVES = 4
"""How many peaks of the periodogram are tried."""
REPEATED = 1e-3
"""Points closer than this share of the mean spacing are replicates."""


class Polynomial(Ready):
    one_amplitude = False

    def formula(self, x: Any, *values: Any) -> Array:
        result = values[-1] + xp.zeros_like(x)
        for value in values[-2::-1]:
            result = result * x + value
        return result

    def basis(self, curve: Curve, *shape: Any) -> list[Array]:
        return [curve.centred[0] ** k for k in range(len(self.names))]

    def values(self, curve: Curve, weights: Array, *shape: Any) -> tuple[Any, ...]:
        axis, count = curve.axis, len(weights)
        stretch, shift = 2 / axis.span, -2 * axis.low / axis.span - 1
        return tuple(
            stretch**j
            * sum(math.comb(k, j) * shift ** (k - j) * weights[k] for k in range(j, count))
            for j in range(count)
        )


def polynomial(degree: int) -> Model:
    """`c0 + c1*x + ... + cn*x**n`."""
    if not isinstance(degree, numbers.Integral) or not 0 <= degree <= HIGHEST_DEGREE:
        raise ValueError(
            f"degree must be a whole number from 0 to {HIGHEST_DEGREE}, not {degree!r}."
        )
    return Polynomial("polynomial", tuple(f"c{k}" for k in range(degree + 1)))


class Line(Polynomial):
    def formula(self, x: Any, *values: Any) -> Array:
        return super().formula(x, *values[::-1])

    def values(self, curve: Curve, weights: Array, *shape: Any) -> tuple[Any, ...]:
        return super().values(curve, weights)[::-1]


class Constant(Ready):
    uses_x = False

    def _evaluate(self, x: Any, values: dict[str, Any]) -> Array:
        # A scalar suits any x, such as the pair of coordinates of an image.
        return super()._evaluate(0.0, values)

    def formula(self, x: Any, *values: Any) -> Array:
        return x + values[0]

    def basis(self, curve: Curve, *shape: Any) -> list[Array]:
        return [xp.ones_like(curve.y)]


def _top(axis: Axis, rate: Array) -> Array:
    """Where exp(-rate*x) is largest; measured from there it cannot overflow."""
    return xp.where(rate > 0, axis.low, axis.high)


def _decay(axis: Axis, rate: Array) -> Array:
    return fading(-rate * (axis.x - _top(axis, rate)))


def _rate_limits(axis: Axis) -> tuple[Array, Array]:
    last_step = least(axis.high - axis.x, axis.x < axis.high, axis.span)
    return -STEEPEST / last_step, STEEPEST / axis.first_step


def _rates(axis: Axis) -> Array:
    """`(k, B, 1)`, from a gentle bend to an e-fold a point; fewer for growth, which is rarer."""
    gentle, (lowest, highest) = 0.3 / axis.span, _rate_limits(axis)
    decays = gentle * (highest / STEEPEST / gentle) ** np.linspace(0, 1, DECAYS)
    growths = -gentle * (-lowest / STEEPEST / gentle) ** np.linspace(0, 0.8, 4)
    return grid(xp.hstack([decays, growths]))


class Exponential(Ready):
    shape_at, direction, is_decay = (1,), -1, True

    def formula(self, x: Any, *values: Any) -> Array:
        amplitude, rate = values
        return amplitude * xp.exp(-rate * x)

    def basis(self, curve: Curve, *shape: Any) -> list[Array]:
        return [_decay(curve.axis, *shape)]

    def values(self, curve: Curve, weights: Array, *shape: Any) -> tuple[Any, ...]:
        return weights[0] * xp.exp(shape[0] * _top(curve.axis, *shape)), *shape

    def limits(self, curve: Curve) -> list[tuple[Array, Array]]:
        return [_rate_limits(curve.axis)]

    def candidates(self, curve: Curve, hints: Hints) -> Array:
        return _rates(curve.axis)


class StretchedExponential(Ready):
    for_negative_x = "stretched_exponential has no value there. Subtract the decay's start from x."
    shape_at = positive_at = (1, 2)
    direction, is_decay = -1, True

    def formula(self, x: Any, *values: Any) -> Array:
        amplitude, rate, beta = values
        # At zero the power's slope is infinite, but the decay is its amplitude whatever the rest.
        power = xp.exp(beta * (xp.log(xp.where(x == 0, 1, x)) + xp.log(rate)))
        return amplitude * xp.where(x == 0, 1, xp.exp(-power))

    def limits(self, curve: Curve) -> list[tuple[Array, Array]]:
        axis, one = curve.axis, xp.ones_like(curve.axis.span)
        return [(0.01 / axis.span, STEEPEST / axis.first_step), (0.1 * one, 6 * one)]

    def candidates(self, curve: Curve, hints: Hints) -> Array:
        rates = _rates(curve.axis)[:DECAYS, :, 0].T
        return grid(rates, np.array([0.5, 1, 2]) * xp.ones_like(curve.axis.span))


class PowerLaw(Ready):
    """An exponential in log x."""

    for_negative_x = "power_law has no value there. For logarithms of x, use models.exponential."
    shape_at, is_decay = (1,), True

    def formula(self, x: Any, *values: Any) -> Array:
        amplitude, exponent = values
        return amplitude * x**exponent

    def basis(self, curve: Curve, *shape: Any) -> list[Array]:
        at_zero = xp.where(shape[0] > 0, 0, xp.inf)
        return [xp.where(curve.axis.x == 0, at_zero, _decay(curve.axis.log(), -shape[0]))]

    def values(self, curve: Curve, weights: Array, *shape: Any) -> tuple[Any, ...]:
        return weights[0] * xp.exp(-shape[0] * _top(curve.axis.log(), -shape[0])), *shape

    def limits(self, curve: Curve) -> list[tuple[Array, Array]]:
        low, high = _rate_limits(curve.axis.log())
        return [(-high, -low)]

    def candidates(self, curve: Curve, hints: Hints) -> Array:
        steps = np.geomspace(0.3, 30, 6) / curve.axis.log().span
        return grid(xp.hstack([steps, -steps]))


def _most_cycles(curve: Curve) -> Array:
    """Cycles over the range at the Nyquist frequency of the typical spacing, at most one a point.

    The lower quartile is the step of an even grid even if most of its points are missing.
    """
    steps = xp.diff(xp.sort(curve.axis.unit), append=1.0)
    distinct = steps > REPEATED / curve.length
    typical = picked(xp.sort(xp.where(distinct, steps, 1)), total(distinct) // 4)
    return xp.minimum(0.5 / typical, curve.length)


def _frequencies(curve: Curve, hints: Hints) -> Array:
    """`(B, k)`: the highest peaks of the periodogram, and two waves too slow to make one.

    The points are rounded to a fine grid, so that uneven x takes one FFT too.
    """
    axis, (count, n) = curve.axis, curve.y.shape
    sizes = 2 ** np.arange(math.ceil(math.log2(OVERSAMPLING * n)) + 1)
    cells, size = least(sizes, sizes >= OVERSAMPLING * curve.length, sizes[-1]), sizes[-1]
    # A padded curve keeps its own coarser grid, and so its own periodogram.
    places = xp.rint(xp.where(axis.used, axis.unit, 0) * cells).astype(int) * (size // cells)
    places += OVERSAMPLING * size * np.arange(count)[:, None]
    even = binned(count * OVERSAMPLING * size, places.ravel(), hints.residual.ravel())
    power = abs(xp.fft.rfft(even.reshape(count, -1))[:, : OVERSAMPLING * n + 2])
    power, is_peak = power[:, 1:-1], power[:, 1:-1] >= xp.maximum(power[:, :-2], power[:, 2:])
    cycles = xp.arange(1, power.shape[1] + 1) / OVERSAMPLING
    frequency = cycles / axis.span
    is_peak &= (frequency >= hints.low) & (frequency <= hints.high) & (cycles <= curve.length)
    best = []
    for _ in range(WAVES):
        best.append(xp.argmax(xp.where(is_peak, power, 0), axis=1, keepdims=True))
        is_peak &= np.arange(len(cycles)) != best[-1]
    return xp.hstack([picked(frequency, xp.hstack(best)), np.array([0.4, 0.8]) / axis.span])


class Sine(Ready):
    shape_at: ClassVar[tuple[int, ...]] = (1,)
    turn = 1

    def formula(self, x: Any, *values: Any) -> Array:
        amplitude, frequency, phase = values
        return amplitude * xp.sin(2 * np.pi * frequency * x + phase)

    def basis(self, curve: Curve, *shape: Any) -> list[Array]:
        angle = 2 * np.pi * shape[0] * (curve.axis.x - curve.axis.low)
        return [xp.sin(angle), xp.cos(angle)]

    def values(self, curve: Curve, weights: Array, *shape: Any) -> tuple[Any, ...]:
        phase = xp.arctan2(weights[1], weights[0]) - 2 * np.pi * shape[0] * curve.axis.low
        return xp.hypot(*weights), shape[0], (phase + np.pi) % (2 * np.pi) - np.pi

    def limits(self, curve: Curve) -> list[tuple[Array, Array]]:
        return [(0.05 / curve.axis.span, _most_cycles(curve) / curve.axis.span)]

    def candidates(self, curve: Curve, hints: Hints) -> Array:
        return grid(_frequencies(curve, hints))

    def dictionary(self, curve: Curve, hints: Hints) -> None:
        return None


class DampedSine(Sine):
    shape_at, is_decay = (1, 3), True

    def formula(self, x: Any, *values: Any) -> Array:
        return super().formula(x, *values[:3]) * xp.exp(-values[3] * x)

    def basis(self, curve: Curve, *shape: Any) -> list[Array]:
        decay = _decay(curve.axis, shape[1])
        return [wave * decay for wave in super().basis(curve, shape[0])]

    def values(self, curve: Curve, weights: Array, *shape: Any) -> tuple[Any, ...]:
        frequency, rate = shape
        amplitude, _, phase = super().values(curve, weights, frequency)
        return amplitude * xp.exp(rate * _top(curve.axis, rate)), frequency, phase, rate

    def limits(self, curve: Curve) -> list[tuple[Array, Array]]:
        return [*super().limits(curve), _rate_limits(curve.axis)]

    def candidates(self, curve: Curve, hints: Hints) -> Array:
        axis, found = curve.axis, []
        # A wave that dies early shows best in a periodogram of the early points.
        for rate in (0.5 / axis.span, 3 / axis.span, 15 / axis.span):
            early = hints._replace(residual=hints.residual * _decay(axis, rate))
            found.append(grid(_frequencies(curve, early), rate))
        return xp.concatenate(found)


class Logistic(Ready):
    """The top is above the bottom, and the sign of the rate says which comes first."""

    shape_at, one_amplitude = (2, 3), False

    def rise(self, x: Array, midpoint: Array, rate: Array) -> Array:
        return flow.logistic(rate * (x - midpoint))

    def formula(self, x: Any, *values: Any) -> Array:
        bottom, top, *shape = values
        return bottom + (top - bottom) * self.rise(x, *shape)

    def basis(self, curve: Curve, *shape: Any) -> list[Array]:
        rise = self.rise(curve.axis.x, *shape)
        return [1 - rise, rise]

    def values(self, curve: Curve, weights: Array, *shape: Any) -> tuple[Any, ...]:
        low, high = curve.range_of(self.names[3])
        swap = (weights[0] > weights[1]) & (low <= -shape[1]) & (-shape[1] <= high)
        swap &= curve.given.keys().isdisjoint(self.names[:2])
        return *xp.where(swap, weights[::-1], weights), shape[0], xp.where(swap, -1, 1) * shape[1]

    def _held(self, curve: Curve, count: int) -> list[float]:
        # With levels of 0 and 100, a weak response is the foot of a curve, not a small whole one.
        return [curve.given.get(name, np.nan) for name in self.names[:2]]

    def _is_signed(self, curve: Curve) -> bool:
        """Whether the user's values tell a curve from its twin with the levels exchanged."""
        return self.names[3] in curve.limits or not curve.given.keys().isdisjoint(self.names[:2])

    def scale(self, curve: Curve) -> Axis:
        return curve.axis

    def unscaled(self, midpoint: Array) -> Array:
        return midpoint

    def limits(self, curve: Curve) -> list[tuple[Array, Array]]:
        axis = self.scale(curve)
        steepest = STEEPEST * total(axis.used) / axis.span
        # Known levels locate a midpoint from its foot alone, far outside the points.
        margin = axis.span * (10 if curve.given.keys() >= set(self.names[:2]) else 0.5)
        return [
            (self.unscaled(axis.low - margin), self.unscaled(axis.high + margin)),
            (-steepest if self._is_signed(curve) else 0.5 / axis.span, steepest),
        ]

    def candidates(self, curve: Curve, hints: Hints) -> Array:
        axis, is_signed = self.scale(curve), self._is_signed(curve)
        places = np.linspace(-0.25, 1.25, 11) if is_signed else np.linspace(0.05, 0.95, 7)
        even = grid(self.unscaled(axis.low + axis.span * places), np.array([6.0, 24.0]) / axis.span)
        # The points may crowd into a small part of the range, as beside a nominal dose of 1e-12.
        crowded = axis.quantiles(0.25, 0.375, 0.5, 0.625, 0.75)
        width = crowded[:, -1:] - crowded[:, :1]
        rate = 6 / xp.where(width > 0, width, axis.span)
        found = xp.concatenate([even, grid(self.unscaled(crowded), rate)])
        if not is_signed:
            return found
        beyond = self.unscaled(axis.low + axis.span * np.array([-4, -2, -1, 2, 3, 5]))
        found = xp.concatenate([found, grid(beyond, np.array([0.7, 2.0]) / axis.span)])
        return xp.concatenate([found, found * np.array([1, -1])])


class Hill(Logistic):
    """A logistic in log x."""

    for_negative_x = "hill takes doses. For their logarithms, use models.logistic."
    positive_at = (2,)

    def rise(self, x: Array, midpoint: Array, rate: Array) -> Array:
        rise = flow.logistic(rate * (xp.log(xp.where(x == 0, 1, x)) - xp.log(midpoint)))
        return xp.where(x == 0, rate < 0, rise)

    def scale(self, curve: Curve) -> Axis:
        return curve.axis.log()

    def unscaled(self, midpoint: Array) -> Array:
        return xp.exp(midpoint)


class MichaelisMenten(Ready):
    shape_at = positive_at = (1,)

    def formula(self, x: Any, *values: Any) -> Array:
        vmax, km = values
        return vmax * x / (km + x)

    def limits(self, curve: Curve) -> list[tuple[Array, Array]]:
        axis = curve.axis.log()
        return [(xp.exp(axis.low) / 100, xp.exp(axis.high) * 100)]

    def candidates(self, curve: Curve, hints: Hints) -> Array:
        return grid(xp.exp(curve.axis.log().quantiles(0, 0.2, 0.4, 0.6, 0.8, 1)))
