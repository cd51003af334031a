"""Peaks that have a tail on one side. The sign of the last parameter says on which."""

import math
from typing import Any, ClassVar

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.models.curve import Curve, Values
from jaxlsq.models.curves import Constant, Polynomial
from jaxlsq.models.peaks import ROOT_2, ROOT_2PI, Peak, Reports
from jaxlsq.models.ready import erfc, erfcx
from jaxlsq.models.widths import full_width_of
from jaxlsq.portable import xp

MOST_SKEW = 20
"""Of those that are searched. By then one side is all but a jump."""
SHORTEST_TAIL = 1e-9
"""In sigmas. It stands for a `tau` of zero, which gives the Gaussian."""
SIDES = (-1, 1)


def _side(value: Array) -> Array:
    """The sign, which is positive for zero."""
    return xp.where(value < 0, -1, 1)


class SkewedGaussian(Peak):
    is_skewed = True
    shape_at, widths = (1, 2, 3), (1.25,)

    def formula(self, x: Any, *values: Any) -> Array:
        height, center, sigma, skew = values
        u = (x - center) / sigma
        return height * xp.exp(-0.5 * u**2) * erfc(-skew / ROOT_2 * u)

    def measures(self, *values: Any) -> Values:
        height, _, sigma, skew = values
        width = full_width_of(lambda u: self.formula(u, 1, 0, 1, skew), xp.ones_like(skew))
        return {"area": ROOT_2PI * height * abs(sigma), "fwhm": width * abs(sigma)}

    def forms(self, centre: Array, half_width: Array) -> list[tuple[Any, ...]]:
        # With no skew, its slope is that of the centre, and neither could be found.
        return [(centre - 0.66 * side * half_width, 1.25 * half_width, 2 * side) for side in SIDES]

    def form_limits(self, curve: Curve) -> list[tuple[Any, Any]]:
        return [(-MOST_SKEW, MOST_SKEW)]

    def mirrored(self, center: Array, sigma: Array, skew: Array) -> tuple[Array, ...]:
        """The shape's image in its own mean."""
        return center + 4 / ROOT_2PI * sigma * skew / xp.hypot(1, skew), sigma, -skew


class ExponentialGaussian(Peak):
    """A Gaussian convolved with a decay, in a form that overflows for no length of tail."""

    is_skewed = True
    shape_at, widths = (1, 2, 3), (0.63,)
    reports: ClassVar[Reports] = {"area": 0, "fwhm": None}

    def _ratio(self, sigma: Array, tau: Array) -> Array:
        return 1 / (abs(tau / sigma) + SHORTEST_TAIL * (tau == 0))

    def formula(self, x: Any, *values: Any) -> Array:
        height, center, sigma, tau = values
        u, ratio = (x - center) * (_side(tau) / sigma), self._ratio(sigma, tau)
        is_tail = u > ratio
        core = xp.exp(-0.5 * u**2) * erfcx(xp.where(is_tail, u - ratio, ratio - u) / ROOT_2)
        tail = 2 * xp.exp(xp.where(is_tail, ratio * (ratio / 2 - u), 0))
        return height / erfcx(ratio / ROOT_2) * xp.where(is_tail, tail - core, core)

    def measures(self, *values: Any) -> Values:
        height, _, sigma, tau = values
        ratio = self._ratio(sigma, tau)
        width = full_width_of(lambda u: self.formula(u, 1, 0, 1, 1 / ratio), 1 + 1 / ratio)
        area = 2 * height * abs(sigma) / (ratio * erfcx(ratio / ROOT_2))
        return {"area": area, "fwhm": width * abs(sigma)}

    def forms(self, centre: Array, half_width: Array) -> list[tuple[Any, ...]]:
        return [
            (centre - 0.55 * side * half_width, sigma * half_width, tau * side * half_width)
            for sigma, tau in ((0.63, 0.8), (0.3, 1.6))
            for side in SIDES
        ]

    def form_limits(self, curve: Curve) -> list[tuple[Any, Any]]:
        return [(-curve.axis.span, curve.axis.span)]

    def mirrored(self, center: Array, sigma: Array, tau: Array) -> tuple[Array, ...]:
        return center + 2 * tau, sigma, -tau


class DoniachSunjic(Peak):
    """Its tail falls too slowly to have an area."""

    is_skewed = True
    shape_at, widths = (1, 2, 3), (1.0,)
    between = ((3, -1.0, 1.0),)
    reports: ClassVar[Reports] = {"fwhm": 2}

    def formula(self, x: Any, *values: Any) -> Array:
        height, center, gamma, asymmetry = values
        u, index = (x - center) * (_side(asymmetry) / gamma), asymmetry * _side(asymmetry)
        wave = xp.cos(np.pi / 2 * index + (1 - index) * xp.arctan(u))
        return height / xp.cos(np.pi / 2 * index) * wave * xp.exp((index - 1) / 2 * xp.log1p(u**2))

    def measures(self, *values: Any) -> Values:
        *_, gamma, asymmetry = values
        scale = 1 / (1 - abs(asymmetry))
        width = full_width_of(lambda u: self.formula(u, 1, 0, 1, asymmetry), scale)
        return {"fwhm": width * abs(gamma)}

    def forms(self, centre: Array, half_width: Array) -> list[tuple[Any, ...]]:
        return [(centre + 0.15 * side * half_width, 0.8 * half_width, 0.2 * side) for side in SIDES]

    def form_limits(self, curve: Curve) -> list[tuple[Any, Any]]:
        return [(-0.8, 0.8)]

    def mirrored(self, center: Array, gamma: Array, asymmetry: Array) -> tuple[Array, ...]:
        return center, gamma, -asymmetry


class Fano(Peak):
    """The asymmetry is 1/q, so that a Lorentzian lies between the two sides and not at infinity."""

    is_skewed = True
    shape_at, widths = (1, 2, 3), (1.0,)

    def formula(self, x: Any, *values: Any) -> Array:
        height, center, gamma, asymmetry = values
        u = (x - center) / gamma
        return height * (1 + asymmetry * u) ** 2 / (1 + u**2)

    def measures(self, *values: Any) -> Values:
        """The area is that over the level which both wings approach."""
        height, _, gamma, asymmetry = values
        return {
            "area": math.pi * height * abs(gamma) * (1 - asymmetry**2),
            "fwhm": 2 * abs(gamma * (1 + asymmetry**2) / (1 - asymmetry**2)),
        }

    def forms(self, centre: Array, half_width: Array) -> list[tuple[Any, ...]]:
        return [(centre - a * half_width, half_width, a) for a in (-0.5, 0, 0.5)]

    def dips(self, curve: Curve, centre: Array, half_width: Array) -> list[tuple[Any, ...]]:
        """The asymmetry sets how high the wings are, so it must be near from the start."""
        beyond = (-10, -3, -1.4, -0.9, 0.9, 1.4, 3, 10) if self.form_limits(curve)[0][1] > 1 else ()
        return [(centre + half_width / a, half_width, a) for a in beyond]

    def form_limits(self, curve: Curve) -> list[tuple[Any, Any]]:
        # Over a free baseline, a peak with the asymmetry a is also a dip with -1/a.
        has_twin = any(isinstance(term, Constant | Polynomial) for term in curve.terms)
        is_told = not curve.limits.keys().isdisjoint((self.names[0], self.names[3]))
        return [(-1, 1) if has_twin and not is_told else (-MOST_SKEW, MOST_SKEW)]

    def mirrored(self, center: Array, gamma: Array, asymmetry: Array) -> tuple[Array, ...]:
        return center, gamma, -asymmetry
