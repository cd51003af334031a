"""For a `correlation`: which point comes before each, in its series, and by what gap."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array, is_traced, namespace, row_by_row
from jaxlsq.noise.base import Noise
from jaxlsq.noise.serial import CORRELATIONS, Serial
from jaxlsq.problem.data import first_position
from jaxlsq.problem.signature import check_names

SHORTEST = 1 / 12
"""Of the least gap. At this length no two points are correlated by more than 10⁻⁵."""
EVEN = 1e-10
"""Gaps that differ by no more than this share do so by the rounding of x."""


def parsed(correlation: Any) -> tuple[str, str | None]:
    """Its kind, and the part of x that it names, as in `"exponential(time)"`."""
    found = (
        re.fullmatch(r"(exponential)\((.+)\)", correlation) if type(correlation) is str else None
    )
    if not (found or (type(correlation) is str and correlation in CORRELATIONS)):
        raise ValueError(
            f"correlation={correlation!r:.60} is not 'ar1', 'exponential' or 'exponential(name)'."
        )
    return (found[1], found[2].strip()) if found else (correlation, None)


def places_of(
    correlation: str, x: Any, path: tuple[Any, ...], shape: tuple[int, ...], lead: tuple[int, ...]
) -> Array | None:
    """`(B or 1, n)`: the x of an output of this `shape`, if its correlation goes by that."""
    kind, name = parsed(correlation)
    if kind == "ar1":
        return None
    if name is not None:
        if not isinstance(x, Mapping):
            raise ValueError(f"x has no parts, so say correlation='exponential', without {name!r}.")
        check_names("correlation", [name], x, "parts of x")
        x = x[name]
    for key in path:
        x = x[key] if isinstance(x, Mapping) and key in x else x
    x, *others = jax.tree.leaves(x) or [np.zeros(0)]
    own = np.shape(x)[len(lead) :]
    fits = len(own) == len(shape) and all(a in (1, b) for a, b in zip(own, shape, strict=True))
    if others or not fits or x.dtype.kind == "c":
        raise ValueError(
            "correlation='exponential' needs one real x for each y. If x is a dict, name the part "
            "that it goes by, as 'exponential(time)'."
        )
    return namespace(x).broadcast_to(x * 1.0, lead + shape).reshape(math.prod(lead), -1)


def links_of(used: Array, codes: Array, places: Array | None) -> Array:
    """`(B or 1, 2, n)`, as `Data.links`. Each argument is `(B or 1, n)`.

    With no `places` the points of a series are a step apart, and one that is omitted is a step too.
    """
    if not is_traced(used) and (used == used[:1]).all():
        used = used[:1]
    if is_steps := places is None:
        places = np.argsort(np.argsort(codes, stable=True)).astype(float)
    keys = (xp := namespace(places)).broadcast_arrays(places, codes)
    order = xp.lexsort(keys if xp is np else jax.lax.stop_gradient(keys))
    return row_by_row(partial(_linked, is_steps=is_steps), used, codes, places, order)


@np.errstate(all="ignore")
def _linked(used: Array, codes: Array, places: Array, order: Array, *, is_steps: bool) -> Array:
    xp, ranks = namespace(used, places), np.arange(used.shape[1], dtype=np.int32)

    def picked(values: Array, index: Array) -> Array:
        if len(values) == 1 or len(index) == 1:
            return xp.take(values[0], index) if len(values) == 1 else xp.take(values, index[0], 1)
        return xp.take_along_axis(values, index, 1)

    if not (is_sorted := xp is np and (order == ranks).all()):
        used, places, codes = (picked(each, order) for each in (used, places, codes))
    latest = xp.where(used, ranks, -1)
    latest = np.maximum.accumulate(latest, 1) if xp is np else jax.lax.cummax(latest, 1)
    last = xp.concatenate([xp.full_like(latest[:, :1], -1), latest[:, :-1]], axis=1)
    is_linked = used & (last >= 0) & (picked(codes, last) == codes)
    last = xp.where(is_linked, last, ranks)
    gap = xp.where(is_linked, places - picked(places, last), 0)
    # Two points at one place would have to be equal.
    gap = gap if is_steps else xp.where(is_linked & (gap == 0), np.nan, gap)
    if is_sorted:
        return np.stack([last - ranks, gap], axis=1, dtype=gap.dtype)
    both = (picked(order, last) - order).astype(gap.dtype), gap
    return xp.stack([picked(each, xp.argsort(order)) for each in both], axis=1)


def check_distinct(
    links: Array, places: Array | None, batch: tuple[int, ...], chosen: Array
) -> None:
    if places is None or is_traced(links, chosen):
        return
    if (is_repeat := np.isnan(links[:, 1]) & np.reshape(chosen, (-1, 1))).any():
        value = np.broadcast_to(places, is_repeat.shape)[is_repeat][0]
        where = is_repeat.reshape(*batch, -1) if len(is_repeat) > 1 else is_repeat[0]
        raise ValueError(
            f"x={value:g} is repeated, at {first_position(where)}, and correlation='exponential' "
            "would make the noise of those points equal. Put each series under its own label in "
            "groups=, or average the repeats."
        )


def with_evenness(noise: Noise, gap: Array) -> Noise:
    """With its `step`, if all the gaps are equal."""
    if not isinstance(noise, Serial) or is_traced(gap):
        return noise
    step = gap.max(initial=0) if noise.correlation == "exponential" else 1
    is_even = step > 0 and ((gap == 0) | (abs(gap - step) <= EVEN * step)).all()
    return dataclasses.replace(noise, is_even=bool(is_even), step=step)


def side_by_side(each: Sequence[Array | None], sizes: Sequence[int]) -> Array | None:
    """The links of several outputs, some of which may have none."""
    if not (given := [links for links in each if links is not None]):
        return None
    if len(each) == 1:
        return given[0]
    xp, count = namespace(*given), max(map(len, given))
    parts = zip(each, sizes, strict=True)
    return xp.concatenate(
        [xp.broadcast_to(0.0 if a is None else a, (count, 2, n)) for a, n in parts], axis=2
    )


@np.errstate(all="ignore")
def started(
    noise: Serial, gap: Array, unstarted: Sequence[str], start: Array, limits: tuple[Array, Array]
) -> tuple[Array, tuple[Array, Array]]:
    """The starts and the bounds, `(B or 1, p)` each, with those of its correlation.

    From ρ = 0 the first step is to the residuals' own correlation. A length begins at a usual gap.
    Towards zero the likelihood is flat in it, so it is bounded where no correlation is left.
    """
    own, (lower, upper) = noise.parameters[-1], limits
    xp, here = namespace(gap, start, *limits), np.arange(start.shape[1]) == own.place
    value = 0.0
    if noise.correlation == "exponential":
        gap = gap if xp is np else jax.lax.stop_gradient(gap)
        logs, count = xp.log(xp.where(gap > 0, gap, 1)), (gap > 0).sum(axis=1, keepdims=True)
        value = xp.exp(logs.sum(axis=1, keepdims=True) / xp.maximum(count, 1))
        least = xp.where(gap > 0, gap, value).min(axis=1, keepdims=True)
        lower = xp.where(here & (lower == 0), xp.minimum(SHORTEST * least, upper), lower)
    start = xp.where(here, value, start) if own.name in unstarted else start
    return xp.where(here, xp.clip(start, lower, upper), start), (lower, upper)
