"""Starts from a function `(x, y) -> dict` that is written for one curve."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array, is_staging, is_traced, namespace
from jaxlsq.problem.options import ROBUST_LOSSES
from jaxlsq.problem.problem import standard_length
from jaxlsq.tracing.layout import Layout
from jaxlsq.tracing.program import Program
from jaxlsq.tracing.snapshot import snapshot
from jaxlsq.tracing.trace import Traced, trace

CHUNK_POINTS = 2**13
"""Curves are guessed about this many points at a time, so any batch size shares the code."""


def fill_gaps(y: Array, batch_axes: int) -> Array:
    """Give each missing point the value of the one before it, so that `y.max()` is not NaN."""
    xp = namespace(y)
    if xp is np and not np.isnan(y).any():
        return y
    flat = y.reshape(*y.shape[:batch_axes], -1)
    known = ~xp.isnan(flat)
    source = xp.where(known, np.arange(flat.shape[-1]), xp.argmax(known, axis=-1)[..., None])
    source = (
        np.maximum.accumulate(source, -1) if xp is np else jax.lax.cummax(source, flat.ndim - 1)
    )
    return xp.take_along_axis(flat, source, axis=-1).reshape(y.shape)


def for_loss(loss: str, x: Any, y: Any, batch: tuple[int, ...]) -> Any:
    """The y on which a ready model's least-squares guess gives a start that suits the loss."""
    if loss != "poisson":
        return _without_spikes(x, y, batch) if loss in ROBUST_LOSSES else y

    def lifted(counts: Array) -> Array:
        """A mean must be positive, so the baseline is guessed a little too high."""
        xp, points = namespace(counts), tuple(range(len(batch), counts.ndim))
        top = xp.max(xp.where(counts > 0, counts, 0), axis=points, keepdims=True)
        return counts + xp.sqrt(top) / 2 + 0.1

    return jax.tree.map(lifted, y)


def _without_spikes(x: Any, y: Any, batch: tuple[int, ...]) -> Any:
    """y with NaN for points far from their neighbours' median, which would mislead a guess."""
    curves = isinstance(y, np.ndarray) and y.ndim == len(batch) + 1 and y.dtype.kind == "f"
    if not (
        curves
        and isinstance(x, np.ndarray)
        and x.shape in (y.shape, y.shape[-1:])
        and y.shape[-1] >= 8
    ):
        return y
    from scipy.ndimage import median_filter

    order = np.broadcast_to(np.argsort(x, axis=-1), y.shape)
    ordered = fill_gaps(np.take_along_axis(y, order, -1), len(batch))
    smooth = median_filter(ordered, 5, axes=(-1,), mode="mirror")
    with np.errstate(invalid="ignore"):
        # A spike stands out both from the noise and beside the curve's own rise and fall.
        noise = np.median(abs(np.diff(ordered)), axis=-1, keepdims=True)
        spikes = abs(ordered - smooth) > np.maximum(
            6 * noise, np.ptp(smooth, axis=-1, keepdims=True) / 2
        )
    return np.where(np.take_along_axis(spikes, np.argsort(order, axis=-1), -1), np.nan, y)


def guess_starts(
    guess: Callable[[Any, Any], Any],
    name: Callable[[Any], dict[str, Any]],
    x: Any,
    y: Any,
    batch: tuple[int, ...],
    per_fit_x: bool,
    *,
    ready: bool,
) -> dict[str, Any]:
    """`name(guess(x, y))` for each fit, with the batch axes in front.

    The function is traced and mapped over the batch if it can be, and else called in a loop. For
    one eager fit it is simply called, unless it is a `ready` model's. Those pass over gaps,
    so their curves are padded to a standard length, to share the compiled code.
    """
    if not (batch or ready or is_traced(x, y)):
        return name(guess(snapshot(x), snapshot(y)))
    count = math.prod(batch)
    own = {"y": y, "x": x} if per_fit_x else {"y": y}
    own = jax.tree.map(lambda a: a.reshape(count, *a.shape[len(batch) :]), own)
    common = None if per_fit_x else x

    def one(_: Any, own: dict[str, Any], x: Any) -> dict[str, Any]:
        return name(guess(own.get("x", x), own["y"]))

    def attempt(own: dict[str, Any], common: Any) -> Traced:
        return trace(one, Layout.of_names(()), own, common)

    try:
        try:
            traced = attempt(*_padded(own, common)) if ready else attempt(own, common)
        except (TypeError, ValueError, IndexError):
            # A function of the user's in a sum of models may hold arrays of the true length.
            traced = attempt(own, common)
    except Exception:
        if ready or is_traced(own, x):
            raise
        rows = [
            one(None, jax.tree.map(lambda a, i=i: a[i].copy(), own), snapshot(common))
            for i in range(count)
        ]
        found = jax.tree.map(lambda *values: np.array(values), *rows)
    else:
        found = traced.out_tree.unflatten(
            map_program(traced.program, traced.inputs, traced.per_fit, count)
        )
    return jax.tree.map(lambda a: a.reshape(batch + a.shape[1:]), found)


def _padded(own: dict[str, Any], common: Any) -> tuple[dict[str, Any], Any]:
    y = own["y"]
    if getattr(y, "ndim", 0) != 2 or is_traced(own, common):
        return own, common
    length, points = y.shape[1], np.arange(standard_length(y.shape[1]))

    def pad(leaf: Array) -> Array:
        return leaf.take(points, -1, mode="clip") if leaf.shape[-1:] == (length,) else leaf

    own, common = jax.tree.map(pad, (own, common))
    own["y"][:, length:] = np.nan
    return own, common


@lru_cache(maxsize=32)
def _mapped(program: Program, per_fit: tuple[bool, ...]) -> Callable[..., list[Array]]:
    axes = tuple(0 if own else None for own in per_fit)
    return jax.jit(jax.vmap(lambda inputs: program([], inputs), in_axes=(axes,)))


def map_program(
    program: Program, inputs: Any, per_fit: tuple[bool, ...], count: int
) -> list[Array]:
    """The outputs of a program without parameters, for each fit."""
    run = _mapped(program, per_fit)
    if is_traced(inputs) or is_staging():
        return run(inputs)
    points = max(math.prod(a.shape[1:]) for a, own in zip(inputs, per_fit, strict=True) if own)
    size = 1 if count == 1 else max(CHUNK_POINTS // points, 1)
    parts = []
    for first in range(0, count, size):
        rows = np.minimum(np.arange(first, first + size), count - 1)
        parts.append(
            run(tuple(a[rows] if own else a for a, own in zip(inputs, per_fit, strict=True)))
        )
    return [np.concatenate(outs)[:count] for outs in zip(*parts, strict=True)]
