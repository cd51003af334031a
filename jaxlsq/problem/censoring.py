"""A y at or beyond a limit is put on the limit, so that nothing depends on how it was recorded."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array, float_type, is_traced, namespace
from jaxlsq.noise.base import Noise
from jaxlsq.noise.normal import Normal
from jaxlsq.problem.setup import Block


def censored(
    y: Array,
    weight: Array,
    given: Any,
    blocks: Sequence[Block],
    noises: Sequence[Noise],
    batch: tuple[int, ...],
) -> Array:
    """The flat y `(B, n)`. A limit may have been rounded to the type in which y was `given`."""
    if not any(isinstance(noise, Normal) and noise.sides for noise in noises):
        return y
    types = {getattr(leaf, "dtype", None) for leaf in jax.tree.leaves(given)}
    narrow = [each for each in (np.float16, np.float32) if np.dtype(each) in types - {None}]
    parts = [y[:, block.first : block.end].astype(float_type(), copy=False) for block in blocks]
    for i, (block, noise) in enumerate(zip(blocks, noises, strict=True)):
        if not (isinstance(noise, Normal) and noise.sides):
            continue
        xp, is_cut = namespace(y, *noise.limits), np.False_
        for side, limit in zip(noise.sides, noise.limits, strict=True):
            limit = edge = xp.asarray(limit, float_type())
            for each in narrow:
                edge = (xp.maximum if side < 0 else xp.minimum)(edge, limit.astype(each))
            here = parts[i] <= edge if side < 0 else parts[i] >= edge
            parts[i], is_cut = xp.where(here, limit, parts[i]), is_cut | here
        if not is_traced(is_cut, weight):
            own = weight if weight.shape[-1] == 1 else weight[..., block.first : block.end]
            _check_some_seen(is_cut, parts[i], own, block, batch)
    return parts[0] if len(parts) == 1 else namespace(*parts).concatenate(parts, axis=1)


def _check_some_seen(
    is_cut: Array, y: Array, weight: Array, block: Block, batch: tuple[int, ...]
) -> None:
    """A curve of a batch that is all censored fails by itself, unless it has others' help."""
    if not batch and is_cut.any() and not (~is_cut & (y == y) & (weight != 0)).any():
        raise ValueError(
            f"Every y{f' of {block.name!r}' * bool(block.path)} is censored, at or beyond a "
            "limit, so the data say nothing of the curve's shape. Check that censored=(low, high) "
            "gives the range within which y can be measured."
        )
