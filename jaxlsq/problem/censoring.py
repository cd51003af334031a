"""A y at or beyond a limit is put on the limit, so that nothing depends on how it was recorded."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array, float_type, is_traced, namespace
from jaxlsq.noise.base import Noise
from jaxlsq.noise.normal import Normal
from jaxlsq.problem.options import Request
from jaxlsq.problem.setup import Block


def censored(
    y: Array,
    weight: Array,
    given: Any,
    blocks: Sequence[Block],
    noises: Sequence[Noise],
    request: Request,
    batch: tuple[int, ...],
) -> Array:
    """The flat y `(B, n)`. A limit may have been rounded to the type in which y was `given`.

    A fit that has nothing but censored points has no minimum, and is left with too few points.
    """
    if not any(isinstance(noise, Normal) and noise.sides for noise in noises):
        return y
    types = {getattr(leaf, "dtype", None) for leaf in jax.tree.leaves(given)}
    narrow = [each for each in (np.float16, np.float32) if np.dtype(each) in types - {None}]
    parts = [y[:, block.first : block.end].astype(float_type(), copy=False) for block in blocks]
    seen = []
    for i, (block, noise) in enumerate(zip(blocks, noises, strict=True)):
        if not (isinstance(noise, Normal) and noise.sides):
            continue
        xp = namespace(y, *noise.limits)
        is_within: Any = None
        for side, limit in zip(noise.sides, noise.limits, strict=True):
            limit = edge = xp.asarray(limit, float_type())
            for each in narrow:
                edge = (xp.maximum if side < 0 else xp.minimum)(edge, limit.astype(each))
            short = parts[i] > edge if side < 0 else parts[i] < edge
            is_within = short if is_within is None else is_within & short
            if xp is np and not narrow and parts[i].flags.writeable:
                # This y is a private copy.
                (np.maximum if side < 0 else np.minimum)(parts[i], limit, out=parts[i])
            else:
                parts[i] = xp.where(short | (parts[i] != parts[i]), parts[i], limit)
        own = weight if weight.shape[-1] == 1 else weight[..., block.first : block.end]
        is_even = own.size == 1 and not is_traced(own) and own.all()
        seen.append((is_within if is_even else is_within & (own != 0)).any(axis=1))
    y = parts[0] if len(parts) == 1 else namespace(*parts).concatenate(parts, axis=1)
    is_experiment = request.may_be_short and not batch
    if len(seen) < len(blocks) or is_experiment or request.priors:
        return y
    xp = namespace(*seen)
    is_seen = xp.stack(seen).any(axis=0)
    if not is_traced(is_seen) and is_seen.all():
        return y
    # Some of the curves of a call may all be censored, as the corner of an image is.
    is_part = bool(batch) and not request.shared
    if not (is_traced(is_seen) or is_seen.any() or is_part) and (y == y).any():
        raise ValueError(
            "Every y is censored, at or beyond a limit, so the data cannot fix the curve. "
            "censored=(low, high) is the range within which y can be measured."
        )
    return y if request.shared else xp.where(is_seen[:, None], y, np.nan)
