"""Huber's errors count the residuals within the threshold, so they jump as one crosses it.

A batch stops short of its minimum. Each fit goes on until what is left can carry no residual over.
"""

from typing import Any

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.inference.losses import JUMP
from jaxlsq.portable import flow, xp

LEAST_GAP = 1e-6
"""As a share of the scale. A residual that is nearer to the threshold counts as so near."""
REACH = 3
"""A residual may yet move by so many times the next step, or the scale's next change."""
MOST_POINTS = 400
"""Among more, one point changes the errors by no more than a batch's tolerance does."""


def may_cross(objective: Any, params: Array, squared_move: Array, is_ending: Array) -> Array:
    """Whether a fit that `is_ending` must go on. Its next move `(K,)` is in scales."""
    matters = objective.options.blocks.jumping & (objective.moments.count <= MOST_POINTS)

    def crosses() -> Array:
        nearness = objective.summed(objective.each(_nearness, objective.split(params)))
        return (matters & (REACH**2 * squared_move * nearness > 1)).any()

    return is_ending & flow.cond(is_ending & matters.any(), crosses, lambda: xp.array(False))


def _nearness(curve: Any, params: Array) -> Array:
    """`(K,)`: the sum of the inverse squares of the gaps, which the least of them dominates."""

    def sums(part: Any) -> Array:
        inverse = curve.blocks.along(part.data.block, 1 / part.settings.scale)
        gap = abs(part.points_at(params).residual * inverse) - float(np.sqrt(JUMP))
        return curve.blocks.summed(part.data.block, 1 / (gap**2 + LEAST_GAP**2))

    return curve.total(sums)
