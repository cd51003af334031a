"""Peaks, and how to find them. A height is the value at the centre, and may be negative."""

import math
from typing import Any, ClassVar

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.models.curve import Axis, Curve, Hints
from jaxlsq.models.ready import Ready, grid
from jaxlsq.portable import binned, flow, xp
from jaxlsq.tracing.special import erfcx, voigt_profile

HALF_WIDTH = math.sqrt(2 * math.log(2))
"""Of a Gaussian at half its height, in sigmas."""
FINEST_IMAGE = 256
"""An image is searched on at most this many cells a side."""


def _bumps(axis: Axis, hints: Hints) -> Array:
    """`(k, 2)`: for windows of 3, 5, 9... points, the centre and half width of the best ones.

    A window of m points whose residuals sum to s could take s²/m off the sum of squares. One is
    chosen so, and one by how far it stands out from its flanks, which a misfit background spares.
    """
    n, x, used = len(axis.x), axis.sorted, axis.used[axis.order]
    both = xp.stack([hints.residual[axis.order], hints.squares[axis.order]])
    sums = xp.cumsum(xp.pad(both, ((0, 0), (1, 0))), axis=1)
    allowed = used & (x >= hints.low[0]) & (x <= hints.high[0])

    def best(half_width: Array) -> Array:
        edges = (
            xp.arange(n)
            + xp.stack([-2 * half_width, -half_width, half_width + 1, 2 * half_width + 1])[:, None]
        )
        edges = xp.clip(edges, 0, n)
        (left, total, right), (few, count, more) = xp.diff(sums[:, edges], axis=1)
        contrast = xp.nan_to_num(total - count * (left / few + right / more) / 2)
        gain = xp.stack([total, contrast]) / xp.sqrt(count)
        gain = xp.where(hints.sign == 0, abs(gain), hints.sign * gain)
        i = xp.argmax(xp.where(allowed, gain, -xp.inf), axis=1)
        return xp.stack([x[i], (x[edges[2, i] - 1] - x[edges[1, i]]) / 2], axis=1)

    return flow.map(best, 2 ** np.arange(max(int(math.log2(n)) - 1, 1))).reshape(-1, 2)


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
        return shape[1:].sum() / sum(self.widths)

    def limits(self, curve: Curve) -> list[tuple[Array, Array]]:
        axis = curve.axis
        steps = xp.diff(axis.sorted, append=axis.high)
        finest = steps.min(where=steps > 0, initial=axis.span)
        return [_centre_limits(axis), *[(finest / 4, axis.span)] * len(self.widths)]

    def candidates(self, curve: Curve, hints: Hints) -> Array:
        axis = curve.axis
        low, high = curve.range_of(self.names[0])
        if low < high and (low >= 0 or high <= 0):
            hints = hints._replace(sign=xp.asarray(1 if low >= 0 else -1))
        bumps = _bumps(axis, hints)
        # An envelope shows as no bump and has no sign, so a few broad peaks are tried too.
        broad = grid(axis.low + axis.span * np.array([0.2, 0.5, 0.8]), axis.span[None] / 5)
        broad = xp.where((hints.sign == 0) | (not curve.is_term(self)), broad, bumps[-1])
        return self.placed(*xp.concatenate([bumps, broad]).T)

    def dictionary(self, curve: Curve, hints: Hints) -> Array:
        """Widths from a typical step up, each at centres that lie as far apart."""
        axis, found = curve.axis, []
        for count in axis.used.sum() // 2 ** np.arange(max(int(math.log2(axis.used.sum())) - 1, 1)):
            centres = axis.quantiles(*(np.arange(count) + 0.5) / count)
            found.append(self.placed(centres, np.full(count, 0.8 * axis.span / count)))
        return np.concatenate(found)


class Gaussian(Peak):
    widths = (1 / HALF_WIDTH,)

    def formula(self, x: Any, *values: Any) -> Array:
        height, center, sigma = values
        return height * xp.exp(-0.5 * ((x - center) / sigma) ** 2)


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
        return [share / (1 + square) + (1 - share) * xp.exp2(-square)]


class Gaussian2d(Ready):
    shape_at, positive_at, turn = (1, 2, 3, 4), (3, 4), 2

    def coordinates(self, x: Any) -> tuple[Array, ...]:
        if isinstance(x, dict):
            # JAX sorts the keys of a dict, so no other order would survive tracing.
            x = tuple(x[key] for key in sorted(x))
        elif not isinstance(x, tuple) and np.shape(x)[:1] != (2,) and np.shape(x)[-1:] == (2,):
            x = x[..., 0], x[..., 1]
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
        side = min(max(math.isqrt(len(curve.y)), 2), FINEST_IMAGE)
        cells = tuple(xp.rint(axis.unit * (side - 1)).astype(int) for axis in curve.axes)
        sums, counts = (binned((side, side), cells, a) for a in (hints.residual, hints.squares))
        place = xp.linspace(0, 1, side)
        corner, span = xp.array([(axis.low, axis.span) for axis in curve.axes]).T

        def best(sigma: Array) -> Array:
            kernel = xp.exp(-0.5 * ((place[:, None] - place) / sigma) ** 2)
            gain = kernel @ sums @ kernel / xp.sqrt(kernel**2 @ counts @ kernel**2 + 0.1)
            at = xp.unravel_index(xp.array([gain.argmax(), gain.argmin()]), gain.shape)
            centres = corner + span * place[xp.stack(at, axis=1)]
            return xp.concatenate([centres, xp.tile(sigma * span, (2, 1))], axis=1)

        sigmas = 0.7 / side * 2.0 ** np.arange(max(int(math.log2(side)), 1))
        return flow.map(best, sigmas).reshape(-1, 4)
