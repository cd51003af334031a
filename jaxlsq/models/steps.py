"""Edges that rise from zero to their height, and a plateau between two of them."""

from typing import Any

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.models.curve import Curve, Hints, Values, picked, total
from jaxlsq.models.peaks import Peak, centre_limits, finest_step
from jaxlsq.models.ready import Ready, grid, ndtr
from jaxlsq.models.widths import full_width_of
from jaxlsq.portable import xp


class Step(Ready):
    shape_at, positive_at = (1, 2), (2,)

    def formula(self, x: Any, *values: Any) -> Array:
        height, center, sigma = values
        return height * ndtr((x - center) / sigma)

    def limits(self, curve: Curve) -> list[tuple[Array, Array]]:
        return [centre_limits(curve.axis), (finest_step(curve.axis) / 4, curve.axis.span)]

    def candidates(self, curve: Curve, hints: Hints) -> Array:
        """Gentle ones all along, and sharp ones where a jump would explain the most."""
        axis = curve.axis
        x, residual, squares = (picked(a, axis.order) for a in (axis.x, *hints[:2]))
        below, share = xp.cumsum(residual, axis=1), xp.cumsum(squares, axis=1) / total(squares)
        gain = (below - share * below[:, -1:]) ** 2 / (share * (1 - share))
        is_allowed = (
            (np.arange(x.shape[1]) < curve.count - 1) & (x >= hints.low) & (x <= hints.high)
        )
        cut = xp.argmax(xp.where(is_allowed, gain, -1), axis=1, keepdims=True)
        jump = (picked(x, cut) + picked(x, xp.minimum(cut + 1, x.shape[1] - 1))) / 2
        sharp = grid(jump, axis.span * np.array([1 / 400, 1 / 100]))
        places = axis.quantiles(*np.linspace(0.05, 0.95, 13))
        return xp.concatenate([sharp, grid(places, axis.span * np.array([1 / 40, 1 / 10]))])


class ArctanStep(Step):
    def formula(self, x: Any, *values: Any) -> Array:
        height, center, gamma = values
        return height * (0.5 + xp.arctan((x - center) / gamma) / np.pi)


class Rectangle(Peak):
    shape_at, positive_at, widths = (1, 2, 3, 4), (2, 3, 4), (2.0, 0.3, 0.3)

    def formula(self, x: Any, *values: Any) -> Array:
        height, center, width, left, right = values
        u = x - center
        return height * (ndtr((u + width / 2) / left) - ndtr((u - width / 2) / right))

    def measures(self, *values: Any) -> Values:
        height, _, *lengths = values
        fwhm = full_width_of(lambda x: self.formula(x, 1, 0, *lengths), sum(lengths) / 2)
        return {"area": height * lengths[0], "fwhm": fwhm}

    def candidates(self, curve: Curve, hints: Hints) -> Array:
        """A plateau may cover most of the points, and so be wider than any bump."""
        ends = curve.axis.quantiles(*np.linspace(0.05, 0.95, 7)).T
        left, right = (ends[each] for each in np.triu_indices(len(ends), 2))
        wide = self.placed((left + right) / 2, (right - left) / 2)
        return xp.concatenate([super().candidates(curve, hints), wide])
