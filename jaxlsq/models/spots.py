"""Peaks in an image."""

import math
from typing import Any, ClassVar

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.models.curve import Curve, Hints, Values
from jaxlsq.models.peaks import HALF_WIDTH, Reports, centre_limits, up_to
from jaxlsq.models.ready import Ready
from jaxlsq.portable import binned, flow, xp

FINEST_IMAGE = 256
"""An image is searched on at most this many cells a side."""
LEAN = 0.4
"""The correlation of x and y in the candidates for a rotated spot."""


class Gaussian2d(Ready):
    shape_at: ClassVar[tuple[int, ...]] = (1, 2, 3, 4)
    positive_at, turn = (3, 4), 2
    is_image = True
    reports: ClassVar[Reports] = {"volume": 0, "fwhm_x": 3, "fwhm_y": 4}
    is_skewed = False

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

    def measures(self, *values: Any) -> Values:
        height, _, _, sigma_x, sigma_y = values[:5]
        return {
            "volume": 2 * math.pi * height * abs(sigma_x * sigma_y),
            "fwhm_x": 2 * HALF_WIDTH * abs(sigma_x),
            "fwhm_y": 2 * HALF_WIDTH * abs(sigma_y),
        }

    def basis(self, curve: Curve, *shape: Any) -> list[Array]:
        return [self.formula([axis.x for axis in curve.axes], 1.0, *shape)]

    def limits(self, curve: Curve) -> list[tuple[Array, Array]]:
        widths = [(axis.first_step / 4, axis.span) for axis in curve.axes]
        return [*map(centre_limits, curve.axes), *widths]

    def halves(self, *shape: Array) -> list[tuple[Array, ...]]:
        """The shapes of two spots that together look like this one, along each of its axes."""
        x, y, first, second, *angle = shape
        cos, sin = (xp.cos(*angle), xp.sin(*angle)) if angle else (1, 0)
        ways = [
            (0.8 * first * cos, 0.8 * first * sin, 0.5 * first, second),
            (-0.8 * second * sin, 0.8 * second * cos, first, 0.5 * second),
        ]
        return [(x - u, y - v, *w, *angle, x + u, y + v, *w, *angle) for u, v, *w in ways]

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
        return up_to(flow.map(best, sizes), 2 * sizes <= side)


class RotatedGaussian2d(Gaussian2d):
    """Its own axes are turned by `angle`, from x towards y."""

    shape_at = (1, 2, 3, 4, 5)

    def formula(self, x: Any, *values: Any) -> Array:
        height, center_x, center_y, *widths, angle = values
        u, v, cos, sin = x[0] - center_x, x[1] - center_y, xp.cos(angle), xp.sin(angle)
        return super().formula((cos * u + sin * v, cos * v - sin * u), height, 0, 0, *widths)

    def values(self, curve: Curve, weights: Array, *shape: Any) -> tuple[Any, ...]:
        """A quarter turn exchanges the widths, so the angle is kept within an eighth."""
        if not curve.limits.keys().isdisjoint(self.names[3:]):
            return (*weights, *shape)
        *centre, first, second, angle = shape
        turns = xp.rint(angle / (np.pi / 2))
        widths = xp.where(turns % 2 == 1, xp.stack([second, first]), xp.stack([first, second]))
        return *weights, *centre, *widths, angle - turns * np.pi / 2

    def limits(self, curve: Curve) -> list[tuple[Array, Array]]:
        *centres, (least_x, span_x), (least_y, span_y) = super().limits(curve)
        widths = xp.minimum(least_x, least_y), xp.hypot(span_x, span_y)
        return [*centres, widths, widths, (0 * span_x - np.pi, 0 * span_x + np.pi)]

    def candidates(self, curve: Curve, hints: Hints) -> Array:
        """Each upright one, leaning either way. A round spot would not respond to its angle."""
        *centre, wide, tall = xp.moveaxis(super().candidates(curve, hints), -1, 0)
        found = []
        for correlation in (-LEAN, LEAN):
            product, excess = correlation * wide * tall, wide**2 - tall**2
            angle = xp.arctan2(2 * product * xp.where(excess < 0, -1, 1), abs(excess)) / 2
            change = product * xp.tan(angle)
            widths = xp.sqrt(wide**2 + change), xp.sqrt(tall**2 - change)
            found.append(xp.stack([*centre, *widths, angle], axis=-1))
        return xp.concatenate(found)
