"""Edges that rise from zero to their height, and a plateau between two of them."""

from typing import Any, ClassVar

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.models.curve import Curve, Hints, Values, picked, total
from jaxlsq.models.peaks import Peak, Reports, centre_limits, finest_step
from jaxlsq.models.ready import Ready, grid, ndtr
from jaxlsq.models.widths import full_width_of
from jaxlsq.portable import xp

SHARPEST = 1e-4
"""Of a plateau's half width. A sharper edge gives it the same full width, and has no slope."""


class Step(Ready):
    shape_at, positive_at = (1, 2), (2,)
    is_edge = True

    def formula(self, x: Any, *values: Any) -> Array:
        height, center, sigma = values
        return height * ndtr((x - center) / sigma)

    def limits(self, curve: Curve) -> list[tuple[Array, Array]]:
        return [centre_limits(curve.axis), (finest_step(curve.axis) / 4, curve.axis.span)]

    def halves(self, center: Array, width: Array) -> list[tuple[Array, ...]]:
        """The shapes of two steps that this one may stand for, by how far they are apart."""
        gaps, half = (width * gap for gap in (0.8, 1.2, 1.7, 2.4)), 0.4 * width
        return [(center - gap, half, center + gap, half) for gap in gaps]

    def candidates(self, curve: Curve, hints: Hints) -> Array:
        """Gentle ones all along, and ones of any width where a jump would explain the most."""
        axis = curve.axis
        x, residual, squares = (picked(a, axis.order) for a in (axis.x, *hints[:2]))
        below, share = xp.cumsum(residual, axis=1), xp.cumsum(squares, axis=1) / total(squares)
        gain = (below - share * below[:, -1:]) ** 2 / (share * (1 - share))
        is_allowed = (
            (np.arange(x.shape[1]) < curve.count - 1) & (x >= hints.low) & (x <= hints.high)
        )
        cut = xp.argmax(xp.where(is_allowed, gain, -1), axis=1, keepdims=True)
        jump = (picked(x, cut) + picked(x, xp.minimum(cut + 1, x.shape[1] - 1))) / 2
        at_jump = grid(jump, axis.span * np.array([1 / 400, 1 / 100, 1 / 40, 1 / 16]))
        places = axis.quantiles(*np.linspace(0.05, 0.95, 13))
        return xp.concatenate([at_jump, grid(places, axis.span * np.array([1 / 40, 1 / 10]))])


class ArctanStep(Step):
    def formula(self, x: Any, *values: Any) -> Array:
        height, center, gamma = values
        return height * (0.5 + xp.arctan((x - center) / gamma) / np.pi)


class Rectangle(Peak):
    shape_at, positive_at, widths = (1, 2, 3, 4), (2, 3, 4), (2.0, 0.3, 0.3)
    reports: ClassVar[Reports] = {"area": 0, "fwhm": None}

    def formula(self, x: Any, *values: Any) -> Array:
        height, center, width, left, right = values
        u = x - center
        return height * (ndtr((u + width / 2) / left) - ndtr((u - width / 2) / right))

    def measures(self, *values: Any) -> Values:
        height, _, width, *edges = values
        scale = (width + sum(edges)) / 2
        left, right = (xp.maximum(edge, SHARPEST * scale) for edge in edges)
        # Beside a plateau whose edges differ lies a hollow, so the top is not found by bisection.
        folds = 2 * xp.log(right / left)
        root = xp.sqrt(width**2 + folds * (right**2 - left**2))
        top = left * (width**2 + folds * right**2) / (width * left + right * root) - width / 2
        fwhm = full_width_of(lambda x: self.formula(x, 1, 0, width, left, right), scale, top)
        return {"area": height * width, "fwhm": fwhm}

    def candidates(self, curve: Curve, hints: Hints) -> Array:
        """A plateau may cover most of the points, and so be wider than any bump."""
        ends = curve.axis.quantiles(*np.linspace(0.05, 0.95, 7)).T
        left, right = (ends[each] for each in np.triu_indices(len(ends), 2))
        wide = self.placed((left + right) / 2, (right - left) / 2)
        return xp.concatenate([super().candidates(curve, hints), wide])
