"""The outline of two parameters' joint profile region.

The profile of the first gives the region's tips. Between them it is cut into slices, and the
profile of the second in each gives two points of the outline. So the region may bend any way. A few
slices show where it bends, and the rest are put there.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.inference import wald
from jaxlsq.problem.signature import check_names
from jaxlsq.results.intervals.extent import MOST_STARTS, Extent, Region, extent
from jaxlsq.results.intervals.profiles import first_distance, parameters
from jaxlsq.results.intervals.refitting import Refits, by_fit, followed
from jaxlsq.results.intervals.walk import WIDE
from jaxlsq.status import Role

SLICES, FIRST_SLICES = 46, 12
"""With those at the tips."""
OPEN = 1e3
"""A region that does not close is drawn for so many times the extent of its other side."""
INSET = 1e-6
"""The outermost slices are this share of the way from the tips."""


class Scale(NamedTuple):
    """`(B, 1)`: an axis that is logarithmic beyond a `length` from its `origin`."""

    origin: Array
    length: Array
    start: Array
    stop: Array
    """The ends of what is drawn, which are at 0 and 1."""

    @classmethod
    def of(cls, ends: Array, centre: Array, first: Array) -> "Scale":
        """For a parameter with this profile interval `(2, B)`."""
        sides = abs(ends - centre)
        length = np.where(np.isfinite(sides) & (sides > 0), sides, np.inf).min(axis=0)
        length = np.where(
            length < np.inf, np.maximum(length, np.minimum(first, sides.max(axis=0)) / WIDE), first
        )
        start, stop = np.where(np.isinf(ends), centre + np.sign(ends) * OPEN * length, ends)
        inner = np.minimum(abs(start), abs(stop))
        spans_decades = (np.sign(start) == np.sign(stop)) & (abs(centre) > WIDE * inner)
        origin, length = np.where(spans_decades, 0, centre), np.where(spans_decades, inner, length)
        return cls._make(a[:, None] for a in (origin, length, start, stop))

    def _bent(self, values: Array) -> Array:
        return np.arcsinh((values - self.origin) / self.length)

    def share(self, values: Array) -> Array:
        low, high = self._bent(self.start), self._bent(self.stop)
        return np.nan_to_num((self._bent(values) - low) / (high - low)).clip(0, 1)

    def value(self, shares: Array) -> Array:
        low, high = self._bent(self.start), self._bent(self.stop)
        found = self.origin + self.length * np.sinh(low + shares * (high - low))
        return np.clip(found, self.start, self.stop)


class Slices(NamedTuple):
    """`(B, S, ...)`."""

    ends: Array
    """`(2, B, S)`."""
    points: Array
    """`(3, B, S, p)`: the parameters at the least cost of each, and at its ends."""


def contour(result: Any, names: tuple[str, str], level: float) -> Array:
    """`(*batch, points, 2)`: a closed line, anticlockwise from the first parameter's least."""
    free = result.source.model.free
    check_names("contour", names, free.names, "free parameters")
    pair, places = ([each.index(name) for name in names] for each in (free.names, result.names))
    is_held = (by_fit(result, result.roles)[:, places] == Role.FIXED).all(axis=0).any()
    if names[0] == names[1] or is_held or {*names} & {*result.source.model.tied}:
        raise ValueError("A contour is of two different parameters that are not fixed or tied.")
    # The root of 2F for two parameters, which has a closed form.
    dof, tail = np.minimum(by_fit(result, result._test_dof), 1e12), -2 * np.log1p(-level)
    critical = np.sqrt(dof * np.expm1(wald.ratio(tail, dof)))[:, None].repeat(2, axis=1)
    correlation = np.nan_to_num(by_fit(result, result.corr)[:, *places])

    def follow(refits: Refits, fits: slice, wanted: Array) -> tuple[Array, Extent]:
        region = refits.region(critical[fits])
        first = first_distance(region.best[:, pair], refits.errors[:, pair], critical[fits])
        first = np.where(wanted, first, np.nan)
        found = extent(
            region, parameters(refits, np.arange(len(first)), refits.bounds, first, pair)
        )
        good = np.flatnonzero(~np.isnan(found.ends).any(axis=(0, 2)))
        halves = np.full((2, len(first), 1, SLICES + 2, 2), np.nan)
        if len(good):
            with np.errstate(all="ignore"):
                slicer = _Slicer(refits, region, found, good, pair, first, correlation[fits])
                halves[:, good, 0] = slicer.outline()
        return halves, found

    is_common = np.isin(pair, result.source.shared).all(keepdims=True)
    low, high = followed(result, is_common, follow, SLICES)[:, :, 0]
    line = np.concatenate([low, high[:, ::-1], low[:, :1]], axis=1)
    return line.reshape(*result.batch_shape, -1, 2)


class _Slicer:
    """The regions of some `fits`, whose extent in a `pair` of parameters has been `found`."""

    def __init__(
        self, refits: Refits, region: Region, found: Extent, fits: Array, pair: list[int],
        first: Array, correlation: Array,
    ) -> None:  # fmt: skip
        self.refits, self.fits, self.pair = refits, fits, pair
        self.ends, self.tips = found.ends[:, fits], found.points[:, fits]
        self.best, self.least = found.best[fits], found.least[fits]
        self.ceiling = region.offset[fits, 0] + region.factor[fits, 0] * self.least
        self.across, self.along = (
            Scale.of(self.ends[..., i], self.best[:, pair[i]], first[fits, i]) for i in (0, 1)
        )
        self.width = first[fits, 1] * np.sqrt(np.maximum(1 - correlation[fits] ** 2, INSET**2))
        """Half that of the slice through the estimate, if the region is an ellipse."""

    def outline(self) -> Array:
        """`(2, B, SLICES + 2, 2)`: its lower and its upper half."""
        a = self.pair[0]
        known = np.concatenate([self.best[:, None], *self.tips], axis=1)
        shares = (1 - np.cos(np.linspace(0, np.pi, FIRST_SLICES))) / 2 + 0 * self.least[:, None]
        rough = self._cut(shares, known, MOST_STARTS // 2)
        shares = _where_it_bends(shares, self.along.share(rough.ends))
        fine = self._cut(shares, np.concatenate([known, *rough.points], axis=1), 0)
        places = self._places(shares)
        places[:, 0], places[:, -1] = self.ends[..., 0]
        halves = np.stack(np.broadcast_arrays(places, fine.ends), axis=-1)
        # Each half also passes through the second parameter's own end.
        extremes = np.stack([self.tips[:, :, 1, a], self.ends[..., 1]], axis=-1)
        extremes[..., 0] = extremes[..., 0].clip(*self.ends[..., 0])
        tips = np.stack([halves[0, :, 0], halves[1, :, -1]])
        halves = np.concatenate([halves, extremes[:, :, None], tips[:, :, None]], axis=2)
        return np.take_along_axis(halves, np.argsort(halves[..., :1], axis=2, kind="stable"), 2)

    def _places(self, shares: Array) -> Array:
        return self.across.value(shares.clip(INSET, 1 - INSET))

    def _cut(self, shares: Array, known: Array, starts: int) -> Slices:
        """Each slice begins at the better of the `known` points `(B, K, p)` to either side."""
        (a, b), refits, count = self.pair, self.refits, shares.shape[1]
        rows = np.arange(len(shares)).repeat(count)
        fits, bounds = self.fits[rows], refits.bounds[:, self.fits[rows]]
        bounds[..., a] = self._places(shares).ravel()
        apart = self.across.share(known[..., a])[:, None] - shares[..., None]
        nearest = np.argmin([np.where(s * apart >= 0, 0, 2) + abs(apart) for s in (-1, 1)], axis=3)
        begun = known[rows, nearest.reshape(2, -1)].reshape(2 * len(rows), -1)
        both = refits.solved(np.tile(fits, 2), np.tile(bounds, (1, 2, 1)), begun)
        costs = np.nan_to_num(both.cost, nan=np.inf).reshape(2, -1)
        better = np.argmin(costs, axis=0) * len(rows) + np.arange(len(rows))
        least, best, ceiling = both.cost[better], both.params[better], self.ceiling[rows]
        left = np.sqrt((ceiling - least) / (ceiling - self.least[rows]))
        region = Region(
            lambda some, start: refits.solved(fits[some], bounds[:, some], start),
            best, refits.errors[fits], *bounds, least, ceiling[:, None], 0 * ceiling[:, None],
        )  # fmt: skip
        first = (self.width[rows] * left)[:, None]
        found = extent(region, parameters(refits, fits, bounds, first, [b]), starts)
        # Between two islands the outline is a line, along the pass.
        ends = np.where(np.isnan(found.ends), found.best[:, [b]], found.ends)
        points = np.stack(
            [found.best, *np.where(np.isnan(found.points[:, :, 0]), best, found.points[:, :, 0])]
        )
        return Slices(ends.reshape(2, -1, count), points.reshape(3, len(shares), count, -1))


def _where_it_bends(shares: Array, heights: Array) -> Array:
    """`(B, SLICES)`, from the outline's `heights` `(2, B, S)` at these `shares` `(B, S)`.

    A chord strays by its length squared times the curvature, so the slices are as dense as the
    root of that. Half of them are spread as the first were.
    """
    run, climb = np.diff(shares), np.diff(heights)
    turns = np.pad(abs(np.diff(np.arctan2(climb, run))), ((0, 0), (0, 0), (1, 1)), "edge")
    need = np.sqrt(np.hypot(run, climb) * (turns[..., 1:] + turns[..., :-1])).sum(axis=0)
    need = np.nan_to_num(need / need.sum(axis=1, keepdims=True)) + 1 / need.shape[1]
    total = np.pad(need.cumsum(axis=1), ((0, 0), (1, 0)))
    wanted, angles = np.linspace(0, 1, SLICES), np.arccos(1 - 2 * shares)
    found = [np.interp(wanted * t[-1], t, each) for t, each in zip(total, angles, strict=True)]
    return (1 - np.cos(found)) / 2
