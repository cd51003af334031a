"""The width of a peak at half its height, where no formula gives it.

Bisection finds each place, and one step of Newton's method then gives it its derivative. The
`shape` has one maximum, which is positive and within a `scale` of zero.
"""

from collections.abc import Callable

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.portable import flow, xp

HALVINGS = 32
REACH = 12.0
"""A half width is sought within so many e-folds of the scale."""


def _bisected(is_short: Callable[[Array], Array], reach: Array) -> Array:
    """The place within ±`reach` at which `is_short` turns false."""

    def halve(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        at, step = state
        return at + xp.where(is_short(at), step, -step), step / 2

    return flow.stop_gradient(flow.fori_loop(0, HALVINGS, halve, (0 * reach, reach / 2))[0])


def _slope(shape: Callable[[Array], Array], x: Array, size: Array) -> Array:
    step = np.finfo(x.dtype).eps ** (1 / 3) * size
    return flow.stop_gradient((shape(x + step) - shape(x - step)) / (2 * step))


def full_width_of(shape: Callable[[Array], Array], scale: Array, mode: Array = None) -> Array:
    """The height does not change with the mode, so that needs no derivative."""
    if mode is None:
        mode = _bisected(lambda x: _slope(shape, x, scale) > 0, scale)
    mode = flow.stop_gradient(mode)
    half, sides = shape(mode) / 2, flow.stop_gradient(xp.stack([scale, -scale]))
    folds = _bisected(lambda at: shape(mode + sides * xp.exp(at)) > half, REACH + 0 * sides)
    x = mode + (distance := sides * xp.exp(folds))
    return abs(distance - (shape(x) - half) / _slope(shape, x, distance)).sum(axis=0)
