"""Peaks, and how to find them. A height is the value at the centre, and may be negative."""

import itertools
import math
from typing import Any, ClassVar

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.models.curve import Axis, Curve, Hints, least, picked
from jaxlsq.models.ready import Ready, fading, grid
from jaxlsq.portable import binned, flow, select, xp
from jaxlsq.tracing.special import erfcx, voigt_profile

HALF_WIDTH = math.sqrt(2 * math.log(2))
"""Of a Gaussian at half its height, in sigmas."""
FINEST_IMAGE = 256
"""An image is searched on at most this many cells a side."""


def _up_to(found: Array, fits: Array) -> Array:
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
        gain = select(hints.sign == 0, abs(gain), hints.sign * gain)
        i = xp.argmax(xp.where(allowed, gain, -xp.inf), axis=-1).T
        width = picked(x, edges[2][i] - 1) - picked(x, edges[1][i])
        return xp.stack([picked(x, i).T, width.T / 2], axis=-1)

    half_widths = 2 ** np.arange(max(int(math.log2(n)) - 1, 1))
    return _up_to(flow.map(best, half_widths), 4 * half_widths <= curve.count)


def _centre_limits(axis: Axis) -> tuple[Array, Array]:
    """A peak just outside the points still shows its flank."""
    return axis.low - axis.span / 4, axis.high + axis.span / 4


class Peak(Ready):
    shape_at: ClassVar[tuple[int, ...]] = (1, 2)
    positive_at: ClassVar[tuple[int, ...]] = (2,)
    turn = 2
    widths: tuple[float, ...]
    """The width parameters of a peak whose half width at half height is 1."""

    def placed(self, centre: Array, half_width: Array) -> Array:
        """`(..., shapes)`."""
        return xp.stack([centre, *(half_width * width for width in self.widths)], axis=-1)

    def half_width(self, shape: Array) -> Array:
        return shape[..., 1:].sum(axis=-1) / sum(self.widths)

    def limits(self, curve: Curve) -> list[tuple[Array, Array]]:
        axis = curve.axis
        steps = xp.diff(picked(axis.x, axis.order), append=axis.high)
        finest = least(steps, steps > 0, axis.span)
        return [_centre_limits(axis), *[(finest / 4, axis.span)] * len(self.widths)]

    def candidates(self, curve: Curve, hints: Hints) -> Array:
        axis = curve.axis
        low, high = curve.range_of(self.names[0])
        if low < high and (low >= 0 or high <= 0):
            hints = hints._replace(sign=xp.asarray(1 if low >= 0 else -1))
        bumps = _bumps(curve, hints)
        # An envelope shows as no bump and has no sign, so a few broad peaks are tried too.
        broad = grid(axis.low + axis.span * np.array([0.2, 0.5, 0.8]), axis.span / 5)
        broad = xp.where((hints.sign == 0) | (not curve.is_term(self)), broad, bumps[-1])
        return self.placed(*xp.moveaxis(xp.concatenate([bumps, broad]), -1, 0))

    def dictionary(self, curve: Curve, hints: Hints) -> Array:
        """Widths from a typical step up, each at centres that lie as far apart."""
        axis, found = curve.axis, []
        for count in axis.used.sum() // 2 ** np.arange(max(int(math.log2(axis.used.sum())) - 1, 1)):
            centres = axis.quantiles(*(np.arange(count) + 0.5) / count).T
            found.append(self.placed(centres, np.full((count, 1), 0.8 * axis.span / count)))
        return np.concatenate(found)


class Gaussian(Peak):
    widths = (1 / HALF_WIDTH,)

    def formula(self, x: Any, *values: Any) -> Array:
        height, center, sigma = values
        return height * xp.exp(-0.5 * ((x - center) / sigma) ** 2)

    def basis(self, curve: Curve, *shape: Any) -> list[Array]:
        center, sigma = shape
        return [fading(-0.5 * ((curve.axis.x - center) / sigma) ** 2)]


class Lorentzian(Peak):
    widths = (1.0,)

    def formula(self, x: Any, *values: Any) -> Array:
        height, center, gamma = values
        return height / (1 + ((x - center) / gamma) ** 2)


class Voigt(Peak):
    shape_at, positive_at, widths = (1, 2, 3), (2, 3), (0.55, 0.55)

    def formula(self, x: Any, *values: Any) -> Array:
        height, center, sigma, gamma = values
        safe = xp.where(sigma == 0, 1.0, sigma) * math.sqrt(2)
        top = erfcx(gamma / safe) / (safe * math.sqrt(math.pi))
        inverse = xp.where(sigma == 0, math.pi * gamma, 1 / top)
        return height * inverse * voigt_profile(x - center, sigma, gamma)

    def basis(self, curve: Curve, *shape: Any) -> list[Array]:
        """A mixture of the two shapes, within about 1% and many times cheaper.

        The width is Olivero and Longbothum's, and the share Thompson, Cox and Hastings's.
        """
        center, sigma, gamma = shape
        width = 0.5346 * gamma + xp.sqrt(0.2166 * gamma**2 + (HALF_WIDTH * sigma) ** 2)
        ratio, square = gamma / width, ((curve.axis.x - center) / width) ** 2
        area = ratio * (1.36603 - ratio * (0.47719 - 0.11116 * ratio))
        share = area / (area + (1 - area) * math.sqrt(math.pi * math.log(2)))
        return [share / (1 + square) + (1 - share) * fading(-math.log(2) * square)]


class Gaussian2d(Ready):
    shape_at, positive_at, turn = (1, 2, 3, 4), (3, 4), 2

    def coordinates(self, x: Any, batch_axes: int = 0) -> tuple[Array, ...]:
        if isinstance(x, dict):
            # JAX sorts the keys of a dict, so no other order would survive tracing.
            x = tuple(x[key] for key in sorted(x))
        elif not isinstance(x, tuple):
            if np.shape(x)[batch_axes:][:1] != (2,) and np.shape(x)[-1:] == (2,):
                x = x[..., 0], x[..., 1]
            elif batch_axes:
                x = x.swapaxes(0, batch_axes)
        if len(x) != 2:
            raise ValueError(
                f"{self.name} takes two coordinates as x, such as (x, y) from np.meshgrid, "
                f"not {len(x)}."
            )
        return x[0], x[1]

    def formula(self, x: Any, *values: Any) -> Array:
        height, center_x, center_y, sigma_x, sigma_y = values
        u, v = (x[0] - center_x) / sigma_x, (x[1] - center_y) / sigma_y
        return height * xp.exp(-0.5 * (u**2 + v**2))

    def basis(self, curve: Curve, *shape: Any) -> list[Array]:
        return [self.formula([axis.x for axis in curve.axes], 1.0, *shape)]

    def limits(self, curve: Curve) -> list[tuple[Array, Array]]:
        widths = [(axis.first_step / 4, axis.span) for axis in curve.axes]
        return [*map(_centre_limits, curve.axes), *widths]

    def dictionary(self, curve: Curve, hints: Hints) -> None:
        return None

    def candidates(self, curve: Curve, hints: Hints) -> Array:
        """The best place for a spot of each size and sign, with the points binned to a square."""
        count, n = curve.y.shape
        most = min(max(math.isqrt(n), 2), FINEST_IMAGE)
        side = xp.clip(xp.floor(xp.sqrt(curve.length + 0.5)), 2, most)
        units = (xp.where(axis.used, axis.unit, 0) for axis in curve.axes)
        cells = np.arange(count)[:, None], *(xp.rint(u * (side - 1)).astype(int) for u in units)
        sums, counts = (binned((count, most, most), cells, a) for a in hints[:2])
        place, is_inside = np.arange(most) / (side - 1), np.arange(most) < side
        corner = xp.hstack([axis.low for axis in curve.axes])
        span = xp.hstack([axis.span for axis in curve.axes])

        def best(size: Array) -> Array:
            sigma = 0.7 * size / side
            kernel = xp.exp(-0.5 * ((place[..., None] - place[:, None]) / sigma[..., None]) ** 2)
            gain = kernel @ sums @ kernel / xp.sqrt(kernel**2 @ counts @ kernel**2 + 0.1)
            gain = xp.where(
                is_inside[..., None] & is_inside[:, None], xp.stack([gain, -gain]), -np.inf
            )
            at = xp.stack(xp.divmod(gain.reshape(2, count, -1).argmax(axis=-1), most), axis=-1)
            centres = corner + span * at / (side - 1)
            return xp.concatenate([centres, xp.tile(sigma * span, (2, 1, 1))], axis=-1)

        sizes = 2 ** np.arange(max(int(math.log2(most)), 1))
        return _up_to(flow.map(best, sizes), 2 * sizes <= side)
