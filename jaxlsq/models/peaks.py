"""Peaks, and how to find them. A height is the value at the centre, and may be negative."""

import itertools
import math
from functools import cache
from typing import Any, ClassVar

import numpy as np
from numpy.polynomial.chebyshev import chebinterpolate, chebval

from jaxlsq.arrays import Array
from jaxlsq.models.curve import Axis, Curve, Hints, Values, least, picked
from jaxlsq.models.ready import Ready, erfcx, fading, grid, voigt_profile
from jaxlsq.portable import flow, xp

HALF_WIDTH = math.sqrt(2 * math.log(2))
"""Of a Gaussian at half its height, in sigmas."""
ROOT_2, ROOT_2PI = math.sqrt(2), math.sqrt(2 * math.pi)
TALLER = math.sqrt(math.pi * math.log(2))
"""How much higher a Gaussian is than a Lorentzian of its area and full width."""

Reports = dict[str, int | None]
"""For each key of a peak's `measures`, the place of the parameter to which it is proportional."""


def up_to(found: Array, fits: Array) -> Array:
    """`(sizes, k, B, q)` as `(any, B, q)`. A curve repeats the last size that `fits` it."""
    last = xp.maximum(fits.sum(axis=1) - 1, 0)
    sizes = xp.minimum(np.arange(len(found))[:, None], last)[:, None, :, None]
    return xp.take_along_axis(found, sizes, axis=0).reshape(-1, *found.shape[2:])


def _bumps(curve: Curve, hints: Hints) -> Array:
    """`(k, B, 2)`: for windows of 3, 5, 9... points, the centre and half width of the best ones.

    A window of m points whose residuals sum to s could take s²/m off the sum of squares. One is
    chosen so, and one by how far it stands out from its flanks, which a misfit background spares.
    """
    axis, n = curve.axis, curve.y.shape[1]
    x, *both = (picked(a, axis.order) for a in (axis.x, hints.residual, hints.squares))
    sums = xp.cumsum(xp.pad(xp.stack(both), ((0, 0), (0, 0), (1, 0))), axis=-1)
    allowed = (np.arange(n) < curve.count) & (x >= hints.low) & (x <= hints.high)

    def best(half_width: Array) -> Array:
        reach = xp.stack([-2 * half_width, -half_width, half_width + 1, 2 * half_width + 1])
        edges = xp.clip(xp.arange(n) + reach[:, None], 0, n)
        at = [sums.take(edge, axis=-1) for edge in edges]
        (left, few), (inside, count), (right, more) = (b - a for a, b in itertools.pairwise(at))
        contrast = inside - count * (left / few + right / more) / 2
        gain = xp.stack([inside, xp.where((few > 0) & (more > 0), contrast, 0)]) / xp.sqrt(count)
        gain = xp.where(hints.sign == 0, abs(gain), hints.sign * gain)
        i = xp.argmax(xp.where(allowed, gain, -xp.inf), axis=-1).T
        width = picked(x, edges[2][i] - 1) - picked(x, edges[1][i])
        return xp.stack([picked(x, i).T, width.T / 2], axis=-1)

    half_widths = 2 ** np.arange(max(int(math.log2(n)) - 1, 1))
    return up_to(flow.map(best, half_widths), 4 * half_widths <= curve.count)


def centre_limits(axis: Axis) -> tuple[Array, Array]:
    """A peak just outside the points still shows its flank."""
    return axis.low - axis.span / 4, axis.high + axis.span / 4


def finest_step(axis: Axis) -> Array:
    steps = xp.diff(picked(axis.x, axis.order), append=axis.high)
    return least(steps, steps > 0, axis.span)


class Peak(Ready):
    """Its shape parameters are its centre, its widths, and then any that give it its form."""

    shape_at: ClassVar[tuple[int, ...]] = (1, 2)
    positive_at: ClassVar[tuple[int, ...]] = (2,)
    turn = 2
    reports: ClassVar[Reports] = {"area": 0, "fwhm": 2}
    is_skewed = False
    """Whether its `fwhm` depends on an asymmetry too."""
    widths: tuple[float, ...]
    """The width parameters of a peak whose half width at half height is 1."""

    def placed(self, centre: Array, half_width: Array) -> Array:
        """The centre and the widths, along a last axis."""
        return xp.stack([centre, *(half_width * width for width in self.widths)], axis=-1)

    def forms(self, centre: Array, half_width: Array) -> list[tuple[Any, ...]]:
        """All the shape parameters, for each form in which such a bump is tried."""
        return [(centre, *(half_width * width for width in self.widths))]

    def form_limits(self, curve: Curve) -> list[tuple[Any, Any]]:
        return []

    def half_width(self, shape: Array) -> Array:
        return shape[..., 1 : 1 + len(self.widths)].sum(axis=-1) / sum(self.widths)

    def limits(self, curve: Curve) -> list[tuple[Array, Array]]:
        axis, zero = curve.axis, 0 * curve.axis.span
        forms = [(low + zero, high + zero) for low, high in self.form_limits(curve)]
        widths = [(finest_step(axis) / 4, axis.span)] * len(self.widths)
        return [centre_limits(axis), *widths, *forms]

    def known_sign(self, curve: Curve) -> int:
        """That which the user's bounds give the height; 0 for either."""
        low, high = curve.range_of(self.names[0])
        return int(low >= 0) - int(high <= 0) if low < high else 0

    def dips(self, curve: Curve, centre: Array, half_width: Array) -> list[tuple[Any, ...]]:
        """Any forms in which such a bump has the opposite sign to the height."""
        return []

    def _in_each_form(self, curve: Curve, centre: Array, half_width: Array) -> Array:
        each = self.forms(centre, half_width) + self.dips(curve, centre, half_width)
        return xp.concatenate([xp.stack(xp.broadcast_arrays(*form), axis=-1) for form in each])

    def candidates(self, curve: Curve, hints: Hints) -> Array:
        axis = curve.axis
        if sign := self.known_sign(curve):
            hints = hints._replace(sign=xp.asarray(sign))
        bumps = _bumps(curve, hints)
        if self.dips(curve, axis.low, axis.span):
            opposite = hints._replace(sign=xp.where(hints.sign == 0, 1, -hints.sign))
            bumps = xp.concatenate([_bumps(curve, opposite), bumps])
        # An envelope shows as no bump and has no sign, so a few broad peaks are tried too.
        broad = grid(axis.low + axis.span * np.array([0.2, 0.5, 0.8]), axis.span / 5)
        broad = xp.where((hints.sign == 0) | (not curve.is_term(self)), broad, bumps[-1])
        return self._in_each_form(curve, *xp.moveaxis(xp.concatenate([bumps, broad]), -1, 0))

    def dictionary(self, curve: Curve, hints: Hints) -> Array:
        """Widths from a typical step up, each at centres that lie as far apart."""
        axis, found = curve.axis, []
        for count in axis.used.sum() // 2 ** np.arange(max(int(math.log2(axis.used.sum())) - 1, 1)):
            centres = axis.quantiles(*(np.arange(count) + 0.5) / count).T
            found.append(self._in_each_form(curve, centres, 0.8 * axis.span / count))
        return np.concatenate(found)


class Gaussian(Peak):
    widths = (1 / HALF_WIDTH,)

    def formula(self, x: Any, *values: Any) -> Array:
        height, center, sigma = values
        return height * xp.exp(-0.5 * ((x - center) / sigma) ** 2)

    def measures(self, *values: Any) -> Values:
        height, _, sigma = values
        return {"area": ROOT_2PI * height * abs(sigma), "fwhm": 2 * HALF_WIDTH * abs(sigma)}

    def basis(self, curve: Curve, *shape: Any) -> list[Array]:
        center, sigma = shape
        return [fading(-0.5 * ((curve.axis.x - center) / sigma) ** 2)]


class Lorentzian(Peak):
    widths = (1.0,)

    def formula(self, x: Any, *values: Any) -> Array:
        height, center, gamma = values
        return height / (1 + ((x - center) / gamma) ** 2)

    def measures(self, *values: Any) -> Values:
        height, _, gamma = values
        return {"area": math.pi * height * abs(gamma), "fwhm": 2 * abs(gamma)}


def _mixture(square: Array, fraction: Array, exp: Any) -> Array:
    """Of a Lorentzian that has this `fraction` of the area, and a Gaussian as wide."""
    share = fraction / (fraction + (1 - fraction) * TALLER)
    return share / (1 + square) + (1 - share) * exp(-math.log(2) * square)


class PseudoVoigt(Peak):
    shape_at, widths = (1, 2, 3), (1.0,)
    between = ((3, 0.0, 1.0),)

    def formula(self, x: Any, *values: Any) -> Array:
        height, center, gamma, fraction = values
        return height * _mixture(((x - center) / gamma) ** 2, fraction, xp.exp)

    def measures(self, *values: Any) -> Values:
        height, _, gamma, fraction = values
        area = math.pi * height * abs(gamma) / (fraction + (1 - fraction) * TALLER)
        return {"area": area, "fwhm": 2 * abs(gamma)}

    def basis(self, curve: Curve, *shape: Any) -> list[Array]:
        center, gamma, fraction = shape
        return [_mixture(((curve.axis.x - center) / gamma) ** 2, fraction, fading)]

    def forms(self, centre: Array, half_width: Array) -> list[tuple[Any, ...]]:
        return [(centre, half_width, 0.5)]

    def form_limits(self, curve: Curve) -> list[tuple[Any, Any]]:
        return [(0, 1)]


@cache
def _voigt_widths() -> Array:
    """A Chebyshev series for the half width over the sum of the two, by the Lorentzian's share.

    It is good to 1e-11, and compiles in a fraction of the time that Faddeeva's function would.
    """
    from scipy.optimize import brentq
    from scipy.special import voigt_profile

    def half_width(place: float) -> float:
        widths = (1 - place) / 2 / HALF_WIDTH, (1 + place) / 2
        half = voigt_profile(0, *widths) / 2
        return brentq(lambda x: voigt_profile(x, *widths) - half, 0.5, 1.5, xtol=1e-15)

    return chebinterpolate(np.vectorize(half_width), 40)


class Voigt(Peak):
    shape_at, positive_at, widths = (1, 2, 3), (2, 3), (0.55, 0.55)
    reports: ClassVar[Reports] = {"area": 0, "fwhm": None}

    def formula(self, x: Any, *values: Any) -> Array:
        height, center, sigma, gamma = values
        return height * self._unit_area(sigma, gamma) * voigt_profile(x - center, sigma, gamma)

    def _unit_area(self, sigma: Array, gamma: Array) -> Array:
        safe = xp.where(sigma == 0, 1.0, sigma) * ROOT_2
        top = erfcx(gamma / safe) / (safe * math.sqrt(math.pi))
        return xp.where(sigma == 0, math.pi * gamma, 1 / top)

    def measures(self, *values: Any) -> Values:
        height, _, sigma, gamma = values
        both = HALF_WIDTH * abs(sigma) + abs(gamma)
        half = both * chebval(2 * abs(gamma) / both - 1, _voigt_widths())
        return {"area": height * self._unit_area(sigma, gamma), "fwhm": 2 * half}

    def basis(self, curve: Curve, *shape: Any) -> list[Array]:
        """A mixture of the two shapes, within about 1% and many times cheaper.

        The width is Olivero and Longbothum's, and the share Thompson, Cox and Hastings's.
        """
        center, sigma, gamma = shape
        width = 0.5346 * gamma + xp.sqrt(0.2166 * gamma**2 + (HALF_WIDTH * sigma) ** 2)
        ratio, square = gamma / width, ((curve.axis.x - center) / width) ** 2
        return [_mixture(square, ratio * (1.36603 - ratio * (0.47719 - 0.11116 * ratio)), fading)]
