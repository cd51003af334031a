"""Starts from a function `(x, y) -> dict` that is written for one curve."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from jaxlsq import devices
from jaxlsq.arrays import Array, is_staging, is_traced, namespace
from jaxlsq.devices import gathered, mesh_of, platform, to_host
from jaxlsq.problem.data import is_narrow
from jaxlsq.problem.observations import Observations
from jaxlsq.problem.options import ROBUST_LOSSES
from jaxlsq.problem.problem import standard_length
from jaxlsq.tracing.layout import Layout
from jaxlsq.tracing.program import Program
from jaxlsq.tracing.snapshot import for_tracing, snapshot
from jaxlsq.tracing.trace import Traced, trace

CHUNK_POINTS, LARGE_CHUNK_POINTS = 2**13, 2**18
"""Curves are guessed about this many points at a time, so any batch size shares the code."""
WEIGHED = "weighed counts"
"""In place of a loss. Their guess is close where they are few, so they need less of a lift."""
FEWEST_FOR_SPIKES = 8
"""A running median of five tells a spike from the curve only among so many points."""
SPIKE = 6
"""In median differences between neighbours, each of which is about one standard deviation."""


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


def for_loss(loss: str, x: Any, y: Any) -> Any:
    """The y `(B, ...)` on which a ready model's least-squares guess suits the loss."""
    if loss == WEIGHED:
        return y + 0.5
    if loss != "poisson":
        return _without_spikes(*jax.tree.map(to_host, (x, y))) if loss in ROBUST_LOSSES else y

    def lifted(counts: Array) -> Array:
        """A mean must be positive, so the baseline is guessed a little too high."""
        xp, points = namespace(counts), tuple(range(1, counts.ndim))
        top = xp.max(xp.where(counts > 0, counts, 0), axis=points, keepdims=True)
        return counts + xp.sqrt(top) / 2 + 0.1

    return jax.tree.map(lifted, y)


def _without_spikes(x: Any, y: Any) -> Any:
    """y with NaN for points far from their neighbours' median, which would mislead a guess."""
    curves = getattr(y, "ndim", 0) == 2 and y.dtype.kind != "c"
    if not (
        curves
        and getattr(x, "shape", None) in (y.shape, y.shape[-1:])
        and y.shape[-1] >= FEWEST_FOR_SPIKES
    ):
        return y
    xp, y = namespace(x, y), y if y.dtype.kind == "f" else y * 1.0
    x, y = (x, y) if xp is np else jax.lax.stop_gradient((x, y))

    def picked(values: Array, places: Array) -> Array:
        return xp.take_along_axis(values, places, -1)

    # The gaps go last, and each curve is mirrored at its own end, so that padding changes nothing.
    known, places = xp.isfinite(y), np.arange(y.shape[-1])
    order = xp.argsort(xp.where(known, x, np.inf), stable=True)
    count, wide = known.sum(axis=-1, keepdims=True), abs(np.arange(-2, len(places) + 2))
    mirrored = picked(y, picked(order, (count - 1 - abs(count - 1 - wide)).clip(0)))
    ordered, smooth = mirrored[:, 2:-2], _running_median(mirrored)
    with np.errstate(invalid="ignore"):
        # A spike stands out both from the noise and beside the curve's own rise and fall.
        steps = xp.sort(xp.where(places[1:] < count, abs(xp.diff(ordered)), np.inf))
        middle = (xp.hstack([count - 2, count - 1]) // 2).clip(0)
        noise = picked(steps, middle).mean(axis=-1, keepdims=True)
        rise = xp.ptp(xp.where(places < count, smooth, smooth[:, :1]), axis=-1, keepdims=True)
        spikes = abs(ordered - smooth) > xp.maximum(SPIKE * noise, rise / 2)
    spikes = picked(spikes, xp.argsort(order, stable=True)) & (count >= FEWEST_FOR_SPIKES)
    return xp.where(spikes, np.nan, y)


def _running_median(values: Array) -> Array:
    """`(B, n)` from `(B, n + 4)`. The least and the greatest of four are no median of five."""
    xp, length = namespace(values), values.shape[-1] - 4
    a, b, c, d, last = (values[:, i : i + length] for i in range(5))
    one = xp.maximum(xp.minimum(a, b), xp.minimum(c, d))
    other = xp.minimum(xp.maximum(a, b), xp.maximum(c, d))
    return xp.clip(last, xp.minimum(one, other), xp.maximum(one, other))


def is_for_card(points: int) -> bool:
    """Whether there is an accelerator, and enough points to be worth compiling a guess for it."""
    return points >= LARGE_CHUNK_POINTS and platform() != devices.HOST_PLATFORM


def guess_starts(
    guess: Callable[[Any, Any], Any],
    name: Callable[[Any], dict[str, Any]],
    data: Observations,
    batch: tuple[int, ...],
    *,
    ready_for: str | None = None,
    extras: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """`name(guess(x, y))` for each fit, with the batch axes in front.

    The function is traced and mapped over the batch if it can be, and else called in a loop. For
    one eager fit it is simply called, unless it is a ready model's, which is `ready_for` a loss.
    Those pass over gaps, so their curves are padded to a standard length, to share compiled code.
    They also take each fit's `extras` by keyword.
    """
    x, y = gathered((data.x, data.y)) if mesh_of((data.x, data.y)) else (data.x, data.y)
    if not (batch or ready_for or is_traced(x, y)):
        x, y = gathered((x, y))
        return name(guess(snapshot(x), snapshot(jax.tree.map(lambda y: fill_gaps(y, 0), y))))
    guess, habits = for_tracing(guess)
    count, common = math.prod(batch), None if data.per_fit_x else gathered(x)
    per_fit = {"y": y, "x": x} if data.per_fit_x else {"y": y}
    per_fit |= extras or {}
    per_fit = jax.tree.map(lambda a: a.reshape(count, *a.shape[len(batch) :]), per_fit)
    first = jax.tree.map(lambda a: to_host(a[:1]), per_fit)

    def one(_: Any, per_fit: dict[str, Any], x: Any) -> dict[str, Any]:
        return name(
            guess(per_fit.get("x", x), per_fit["y"], **{key: per_fit[key] for key in extras or ()})
        )

    def prepared(per_fit: dict[str, Any], *, pad: bool = False) -> tuple[dict[str, Any], Any]:
        """Some of the fits, and the common x, as the function is to see them."""
        y = jax.tree.map(lambda y: y.astype(float) if is_narrow(y) else y, per_fit["y"])
        if ready_for:
            y = for_loss(ready_for, per_fit.get("x", common), y)
        else:
            # A user's function need not know of gaps.
            y = jax.tree.map(lambda y: fill_gaps(y, 1), y)
        return _padded(per_fit | {"y": y}, common) if pad else (per_fit | {"y": y}, common)

    # A function of the user's in a sum of models could tell that it was padded.
    traced, pad = None, bool(ready_for) and not (is_traced(per_fit, common) or habits.has_code)
    try:
        traced = trace(one, Layout.of_names(()), *prepared(first, pad=pad), habits=habits)
    except Exception:
        if ready_for or is_traced(per_fit, x):
            raise
    if traced:
        found = _in_chunks(traced, per_fit, lambda some: prepared(some, pad=pad)[0])
    else:
        whole = prepared(gathered(per_fit))[0]
        rows = [
            one(None, jax.tree.map(lambda a, i=i: a[i].copy(), whole), snapshot(common))
            for i in range(count)
        ]
        found = jax.tree.map(lambda *values: np.array(values), *rows)
    return jax.tree.map(lambda a: a.reshape(batch + a.shape[1:]), found)


def _padded(per_fit: dict[str, Any], common: Any) -> tuple[dict[str, Any], Any]:
    y = per_fit["y"]
    if getattr(y, "ndim", 0) != 2:
        return per_fit, common
    length, points = y.shape[1], np.arange(standard_length(y.shape[1]))

    def pad(leaf: Array) -> Array:
        return leaf.take(points, -1, mode="clip") if leaf.shape[-1:] == (length,) else leaf

    per_fit, common = (
        jax.tree.map(lambda a: pad(a) if a.ndim > 1 else a, per_fit),
        jax.tree.map(pad, common),
    )
    return per_fit | {"y": namespace(y).where(points < length, per_fit["y"], np.nan)}, common


@lru_cache(maxsize=32)
def _mapped(program: Program, per_fit: tuple[bool, ...]) -> Callable[..., list[Array]]:
    axes = tuple(0 if flag else None for flag in per_fit)
    return jax.jit(jax.vmap(lambda inputs: program([], inputs), in_axes=(axes,)))


def _in_chunks(traced: Traced, per_fit: Any, prepare: Callable[[Any], Any]) -> Any:
    """What a traced function without parameters gives for each fit's `prepare`d arrays."""
    leaves, program = jax.tree.leaves(per_fit), _mapped(traced.program, traced.per_fit)

    def run(some: Any) -> list[Array]:
        ours = jax.tree.leaves(prepare(some))
        return program((traced.inputs[0], *ours, *traced.inputs[1 + len(ours) :]))

    if is_traced(per_fit, traced.inputs) or is_staging():
        return traced.out_tree.unflatten(jax.lax.stop_gradient(run(per_fit)))
    count, points = len(leaves[0]), max(math.prod(leaf.shape[1:]) for leaf in leaves)
    is_large = count * points >= LARGE_CHUNK_POINTS
    on_card = is_for_card(count * points)
    # A search has arrays of many times a chunk's size, which are to stay in a processor's cache.
    is_large &= on_card or all(
        op.primitive.name not in ("scan", "while") for op in traced.program.ops
    )
    size = 1 if count == 1 else max((LARGE_CHUNK_POINTS if is_large else CHUNK_POINTS) // points, 1)
    # On a card y is sent as it is, and is widened there.
    place, parts = jax.numpy.asarray if on_card else to_host, []
    for first in range(0, count, size):
        rows: Any = np.minimum(np.arange(first, first + size), count - 1)
        rows = slice(first, first + size) if first + size <= count and not on_card else rows
        parts.append(run(jax.tree.map(lambda a, rows=rows: place(a[rows]), per_fit)))
        if len(parts) > 2:
            parts[-3] = jax.device_get(parts[-3])
    outputs = [np.concatenate(outs)[:count] for outs in zip(*parts, strict=True)]
    return traced.out_tree.unflatten(outputs)
