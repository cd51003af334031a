"""Inverse prediction: the x at which the curve meets a reading, and those at which its band does.

For a straight line the second is Fieller's interval. The band is scanned over the range of the
data. Beyond that it is followed for as long as the curve goes one way and the answer lies further
on. The estimate is found in the same way, from a band of no width.
"""

import contextlib
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.problem import axes
from jaxlsq.problem.data import as_numbers, is_pandas
from jaxlsq.status import UndeterminedWarning

FEWEST_KNOTS, MOST_KNOTS = 32, 512
"""The scan takes so many of the data's x, and as many at even steps."""
FIRST_STEP, LEAST_GAP, DOUBLINGS, HALVINGS = 2**-5, 2**-24, 56, 36
"""A walk beyond the data begins with this share of the scan's last gap, which is at least such a
share of their range. It doubles its step until the curve turns back or ends, and then halves it."""
TOLERANCE, MOST_ROUNDS = 1e-11, 60
"""An end is found to this share of its bracket."""
SAME_ROOT = 1e-5
"""Roots are one if they are within this share of their bracket."""
OF_OTHERS = 1e-3
"""A value that changes by this share of the curve's range, as other points do, depends on them."""
STRAIGHT = 1e-8
"""A curve is a line if it leaves its chord by less than this share of its rise."""
CHUNK_ENTRIES = 2**21

Band = Callable[[Array], Array]
"""From x `(B, M or 1, K)` to the curve, its low side and its high side, `(3, B, M or 1, K)`."""


class Inverse(NamedTuple):
    """The x that gives a reading, and its interval."""

    value: Any
    low: Any
    high: Any


def knots(x: Array, used: Array, points: int) -> Array:
    """`(B, K)`: evenly chosen among each fit's x `(B or 1, n)` that are `used`, in order.

    K suits curves of so many `points`.
    """
    count = int(np.clip(points, FEWEST_KNOTS, MOST_KNOTS))
    ordered = np.sort(np.where(used & np.isfinite(x), x, np.nan), axis=1)
    last = np.maximum(np.isfinite(ordered).sum(axis=1, keepdims=True) - 1, 0)
    return np.take_along_axis(ordered, np.rint(last * np.linspace(0, 1, count)).astype(int), 1)


def knots_within(limits: tuple[float, float], batch: tuple[int, ...]) -> Array:
    """Those of a result that has no data."""
    if not np.isfinite(limits).all():
        raise ValueError("The result has no data, so say where x may lie: within=(low, high).")
    return np.broadcast_to(np.linspace(*limits, MOST_KNOTS), (*batch, MOST_KNOTS))


def invert(result: Any, y: Any, within: Any, errors: dict[str, Any], **how: Any) -> Inverse:
    """The `errors` are those of the readings, and go to `band` with the rest."""
    batch, count = result.batch_shape, math.prod(result.batch_shape)
    given = {k: _by_reading(result, v, k) for k, v in {"y": y, **errors}.items() if v is not None}
    shape = given["y"].shape[1:]
    for name, values in given.items():
        if values.shape[1:] not in ((), shape):
            raise ValueError(f"{name} has shape {values.shape[1:]}, but the readings have {shape}.")
    given = {
        name: values.reshape(count, math.prod(values.shape[1:])) for name, values in given.items()
    }
    readings, limits = given.pop("y"), limits_of(within)
    least, most = result._detection_limits if how["kind"] == "prediction" else (-np.inf, np.inf)
    side = ((readings >= most) & (most < np.inf)) * 1 - ((readings <= least) & (least > -np.inf))
    readings = readings.clip(least, most)
    found, is_ambiguous = np.full((3, *readings.shape), np.nan), np.zeros(readings.shape, bool)
    good = np.flatnonzero(result.converged)
    step = CHUNK_ENTRIES // (2 * FEWEST_KNOTS * result.layout.size * max(readings.shape[1], 1)) + 1
    for fits in (good[i : i + step] for i in range(0, len(good) * bool(readings.size), step)):
        some = result._chosen(fits) if batch else result
        band = _band_of(some, {name: values[fits] for name, values in given.items()}, how)
        band = _opened(band, side[fits, :, None]) if side[fits].any() else band
        with np.errstate(all="ignore"):
            span = some._knots(limits).reshape(len(fits), -1)
            found[:, fits], is_ambiguous[fits] = _inverted(
                band, readings[fits], span, limits, is_exact=result._has_exact_band
            )
    found[0, side != 0] = np.nan
    if (is_ambiguous := is_ambiguous & (side == 0)).any():
        which = (
            "the reading" if is_ambiguous.size == 1 else f"{is_ambiguous.sum():,} of the readings"
        )
        warnings.warn(
            f"The curve gives {which} at more than one x, so the value is NaN and the interval "
            "holds them all. Choose a branch by within=(low, high).",
            UndeterminedWarning,
            stacklevel=3,
        )
    return Inverse._make(each.reshape(batch + shape)[()] for each in found)


def _by_reading(result: Any, given: Any, name: str) -> Array:
    """`(B, ...)`."""
    batch, value = result.batch_shape, axes.bare(given)
    is_own = bool(batch) and isinstance(given, axes.Marked) and given.is_per_fit
    if is_own and is_pandas(value) and result._keys is not None:
        value = value.reindex(result._keys)
    value = np.asarray(as_numbers(value, name))
    if value.dtype.kind == "c":
        raise TypeError(f"{name} is complex, and only a real curve can be inverted.")
    if not is_own:
        return np.broadcast_to(value, (math.prod(batch), *value.shape))
    axes.could_be_per_fit(name, axes.per_fit(value), batch)
    return value.reshape(math.prod(batch), *value.shape[len(batch) :])


def limits_of(within: Any) -> tuple[float, float]:
    try:
        low, high = (None, None) if within is None else within
        low, high = -np.inf if low is None else float(low), np.inf if high is None else float(high)
    except (TypeError, ValueError):
        raise TypeError(f"within must be (low, high), not {within!r:.60}.") from None
    if not low < high:
        raise ValueError(f"within={within!r} must have its low end first.")
    return low, high


def _band_of(result: Any, errors: dict[str, Array], how: dict[str, Any]) -> Band:
    width = max((values.shape[1] for values in errors.values()), default=1)

    def band(x: Array) -> Array:
        x = np.broadcast_to(x, shape := (len(x), max(width, x.shape[1]), x.shape[2]))
        own = {name: np.broadcast_to(values[..., None], shape) for name, values in errors.items()}
        x, own = jax.tree.map(lambda a: a.reshape(*result.batch_shape, -1), (x, own))
        return np.reshape(result._own_band(x, **own, **how), (3, *shape))

    return band


def _opened(band: Band, side: Array) -> Band:
    """For a reading that is censored on a `side`: any x may give it whose band gets that far."""

    def opened(x: Array) -> Array:
        centre, low, high = band(x)
        low, high = np.where(side > 0, -np.inf, low), np.where(side < 0, np.inf, high)
        return np.array(np.broadcast_arrays(centre, low, high))

    return opened


def _sides(band: Array, y: Array) -> Array:
    """`(2, B, M, K)`: whether the curve, and the band, is above y or below; 0 if it holds y."""
    centre, low, high = band - y[..., None]
    is_known = ~np.isnan(centre) & ~np.isnan(low) & ~np.isnan(high)
    found = np.sign(centre), np.where(is_known, (low > 0) * 1 - (high < 0), np.nan)
    return np.array(found, np.float16)


def _meets(sides: Array) -> Array:
    """At each x: whether y is held there, or has been passed since the last."""
    passed = sides[..., 1:] * sides[..., :-1] == -1
    return (sides == 0) | np.concatenate([np.zeros_like(passed[..., :1]), passed], axis=-1)


def _inverted(
    band: Band, y: Array, span: Array, limits: tuple[float, float], *, is_exact: bool
) -> tuple[Array, Array]:
    """The fields of `Inverse` `(3, B, M)`, and where there is more than one root."""
    reach = span[:, -1:] - span[:, :1]
    span = span.clip(*limits)
    even = np.linspace(span[:, 0], span[:, -1], span.shape[1] + 2, axis=1)[:, 1:-1]
    x = np.sort(np.hstack([span, even]), axis=1)[:, None]
    reach = np.where(reach > 0, reach, np.maximum(abs(span[:, :1]), 1))[..., None]
    gaps = abs(x[..., None, :] - x[..., [0, -1], None])
    step = FIRST_STEP * np.where(gaps > LEAST_GAP * reach[..., None], gaps, reach[..., None]).min(
        axis=-1
    )
    scanned = band(x)
    _check_pointwise(band, x, scanned[0])
    sides, is_exact_band = _sides(scanned, y), is_exact | _is_straight(x, scanned[0])
    x = np.broadcast_to(x, sides.shape[1:])
    edges = np.broadcast_to(scanned[..., [0, -1]], (3, *y.shape, 2))
    has_root = _meets(sides[0]).any(axis=-1, keepdims=True)
    far, far_sides = _walked(band, y, x[..., [0, -1]], edges, step * [-1, 1], limits, has_root)
    x, sides = (
        np.concatenate([outer[..., 0, ::-1], inner, outer[..., 1, :]], axis=-1)
        for inner, outer in ((x, far), (sides, far_sides))
    )
    brackets = _bracket(x, sides), _bracket(x[..., ::-1], sides[..., ::-1])
    inside, outside, sign = np.stack(brackets, axis=-1)
    outside[0] = np.where(np.isnan(sign[0]), inside[0], outside[0])
    (first, last), (low, high) = np.moveaxis(
        _ends(band, y, span[:, :1, None], inside, outside, sign), -1, 1
    )
    is_ray = ((low == limits[0]) != (high == limits[1])) & is_exact_band
    if is_ray.any():
        # A slope that may have either sign gives two rays.
        distant = (span[:, :1, None] + step * [-1, 1] * 2.0**DOUBLINGS).clip(*limits)
        distant = np.where(is_ray.any(axis=1)[:, None, None], distant, span[:, :1, None])
        with contextlib.suppress(ValueError, ArithmeticError):
            holds = (_sides(band(distant), y)[1] == 0) & is_ray[..., None]
            low = np.where(holds[..., 0], limits[0], low)
            high = np.where(holds[..., 1], limits[1], high)
    width = np.nan_to_num(abs(inside - outside)[0], posinf=0).max(axis=-1)
    is_ambiguous = last - first > SAME_ROOT * width
    return np.array([np.where(is_ambiguous, np.nan, first), low, high]), is_ambiguous


def _is_straight(x: Array, values: Array) -> Array:
    rise = values - values[..., :1]
    chord = rise[..., -1:] * (x - x[..., :1]) / (x[..., -1:] - x[..., :1])
    return (abs(rise - chord) < STRAIGHT * abs(rise[..., -1:])).all(axis=-1)


def _check_pointwise(band: Band, x: Array, values: Array) -> None:
    order = np.arange(x.shape[2])[::-1] * 2 // 3 + 1
    change = abs(band(x[..., order])[0] - values[..., order])
    values = np.where(np.isfinite(values), values, np.nan)
    size = np.fmax.reduce(values, axis=-1) - np.fmin.reduce(values, axis=-1)
    if (change > OF_OTHERS * size[..., None] + 1e-9 * abs(values[..., order])).any():
        raise ValueError(
            "The model's value at one x depends on the other points, as a convolution's does, so "
            "a reading has no x of its own."
        )


def _walked(
    band: Band, y: Array, x: Array, here: Array, step: Array, limits: Any, has_root: Array
) -> tuple[Array, Array]:
    """Outwards from both edges `(B, M, 2)`: the places visited, along a last axis, and `_sides`.

    The last is infinite if the curve turned back or never ended.
    """
    sides, wall = _sides(here, y), np.full(x.shape, np.nan)
    inward = (x - step * FIRST_STEP).clip(x[..., :1], x[..., 1:])
    direction = np.nan_to_num(np.sign(here[0] - band(inward)[0]))
    path, has_ended, halvings = [], np.zeros(x.shape, bool), np.zeros(x.shape, int)
    for turn in range(DOUBLINGS + HALVINGS):
        approaches = ~has_root & (sides[0] * direction <= 0) & ~np.isnan(sides[0])
        goes_on = (approaches | (sides[1] == 0)) & (x != limits) & (halvings < HALVINGS)
        if not (goes_on := goes_on & (np.isfinite(wall) | (turn < DOUBLINGS))).any():
            break
        trial = np.where(np.isnan(wall), (x + step * 2.0**turn).clip(*limits), (x + wall) / 2)
        try:
            found = band(np.where(goes_on, trial, x))
        except (ValueError, ArithmeticError):
            # A table or a spline may refuse an x outside its range.
            found = np.full_like(here, np.nan)
        rise = np.where(
            np.isnan(found[1]) | np.isinf(found[0]), np.nan, np.sign(found[0] - here[0])
        )
        moves = goes_on & (abs(rise) == 1) & (rise != -direction)
        is_wall = goes_on & ~moves
        halvings += goes_on & np.isfinite(wall)
        wall, has_ended = (
            np.where(is_wall, trial, wall),
            np.where(is_wall, np.isnan(found[0]), has_ended),
        )
        x, direction = np.where(moves, trial, x), np.where(moves, rise, direction)
        here = np.where(moves, found, here)
        path.append((x, sides := _sides(here, y)))
    path.append((np.where(has_ended, x, (step * np.inf).clip(*limits)), sides))
    x, sides = (np.stack(each, axis=-1) for each in zip(*path, strict=True))
    # What lies beyond the data is no rival to a root among them.
    sides[0] = np.where(has_root[..., None], np.nan, sides[0])
    return x, sides


def _bracket(x: Array, sides: Array) -> Array:
    """`(3, 2, B, M)`: the first x that `_meets` y, the x before, and the side there."""
    meets = _meets(sides)
    first = meets.argmax(axis=-1, keepdims=True)
    before, x = np.maximum(first - 1, 0), x[None]
    found = [
        np.take_along_axis(*pair, -1)[..., 0] for pair in ((x, first), (x, before), (sides, before))
    ]
    return np.where(meets.any(axis=-1), found, np.nan)


def _ends(band: Band, y: Array, spare: Array, inside: Array, outside: Array, sign: Array) -> Array:
    """`(2, B, M, 2)`: where the curve and the band begin to meet y, by Chandrupatla's method.

    Where there is nothing to find, the model is given a `spare` x.
    """
    is_open = ~np.isfinite(inside - outside)

    def excess(share: Array) -> Array:
        """Positive if y is not yet met, and infinite where the model has no value."""
        x = np.where(is_open, spare, inside + share * (outside - inside))
        found = band(np.concatenate(x, axis=-1)) - y[..., None]
        centre, (low, high) = found[0, ..., :2], found[1:, ..., 2:]
        low, high = np.array([centre, low]), np.array([centre, high])
        found = np.where(sign > 0, low, np.where(sign < 0, -high, 0 * low - 1))
        return np.where(np.isnan(found), np.inf, found)

    a, b, t = (np.full(inside.shape, share) for share in (0, 1, 0.5))
    fa, fb = excess(a), excess(b)
    for _ in range(MOST_ROUNDS):
        if (is_done := is_open | (inside == outside) | (abs(b - a) <= 2 * TOLERANCE)).all():
            break
        least = TOLERANCE / abs(b - a)
        new = np.where(is_done, a, a + np.clip(t, least, 1 - least) * (b - a))
        is_same = is_done | (((f := excess(new)) > 0) == (fa > 0))
        c, fc = np.where(is_same, [a, fa], [b, fb])
        (b, fb), a, fa = np.where(is_same, [b, fb], [a, fa]), new, f
        place, rise = (a - b) / (c - b), (fa - fb) / (fc - fb)
        t = fa / (fb - fa) * fc / (fb - fc) + (c - a) / (b - a) * fa / (fc - fa) * fb / (fc - fb)
        t = np.where((rise**2 < place) & ((1 - rise) ** 2 < 1 - place), t, 0.5)
    return np.where(is_open, inside, inside + np.minimum(a, b) * (outside - inside))
