"""Which of several attempts at one fit is the best, when each has found its own noise."""

from typing import Any

import numpy as np

from jaxlsq.arrays import Array, namespace
from jaxlsq.noise.blocks import Blocks


@np.errstate(all="ignore")
def misfits(blocks: Blocks, attempts: Any) -> Array:
    """`(B, T)`, for solutions with these two axes in front; infinite where there is none."""
    xp, settings = namespace(attempts.cost), blocks.settings(attempts.settings)
    found = attempts.cost
    if blocks.is_balanced:
        # This is minus twice the restricted likelihood, but for a constant.
        is_sound = xp.isfinite(found)[..., None]
        dof = xp.where(is_sound, settings.dof, 0).sum(axis=1) / xp.maximum(is_sound.sum(axis=1), 1)
        sizes = xp.where(blocks.rescaled, settings.scale, settings.level)
        found = found / blocks.unit(settings) + 2 * (dof[:, None] * xp.log(sizes)).sum(axis=-1)
    elif blocks.rescaled.any() and blocks.levels:
        found = (settings.dof * settings.noise**2 / settings.gain).sum(axis=-1) + 0 * found
    elif blocks.rescaled.any():
        # Costs under different scales cannot be compared, but the scales themselves can.
        found = settings.scale[..., 0] ** 2 * attempts.n_obs + 0 * found
    return xp.where(xp.isnan(found), np.inf, found)


def variance(blocks: Blocks, misfit: Array, dof: Array) -> Array:
    """What a move of one standard error adds to this least misfit."""
    is_scaled = blocks.is_known or blocks.is_balanced
    return 1.0 if is_scaled else misfit / namespace(misfit, dof).maximum(dof, 1)
