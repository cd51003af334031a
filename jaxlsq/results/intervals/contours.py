"""The outline of two parameters' joint profile region.

The profile of one gives the region's tips. Between them it is cut into slices, and the profile of
the other in each gives two points of the outline. So the region need not be in sight of its
centre. A few slices show where it bends, and the rest are put there.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.devices import gathered
from jaxlsq.inference import wald
from jaxlsq.problem.signature import check_names
from jaxlsq.results.intervals.extent import Extent, Region, extent
from jaxlsq.results.intervals.profiles import first_distance, parameters
from jaxlsq.results.intervals.refitting import Refits, by_fit, followed, growth
from jaxlsq.results.intervals.walk import WIDE
from jaxlsq.status import Role

SLICES, FIRST_SLICES = 47, 12
"""With those at the tips."""
BAY = 1e-3
"""A shallower bay is no reason to slice the other way."""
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
        spans_decades = (np.sign(start) == np.sign(stop)) & (abs(centre) > 2 * inner)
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
    shares: Array
    """`(B, S)`: their places on the scale of the parameter that is held."""
    ends: Array
    """`(2, B, S)`: those of the other."""
    points: Array
    """`(B, 3 S, p)`: the parameters at the least cost of each, and at its ends."""

    def take(self, index: Array) -> "Slices":
        return Slices(self.shares[index], self.ends[:, index], self.points[index])


def contour(result: Any, names: tuple[str, str], level: float) -> Array:
    """`(*batch, points, 2)`: a closed line, which runs anticlockwise."""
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
    narrowing = np.sqrt(np.maximum(1 - correlation**2, INSET**2))

    def follow(refits: Refits, fits: slice, wanted: Array) -> tuple[Array, Extent]:
        region = refits.region(critical[fits])
        first = first_distance(region.best[:, pair], refits.errors[:, pair], critical[fits])
        first = np.where(wanted, first, np.nan)
        found = extent(
            region, parameters(refits, np.arange(len(first)), refits.bounds, first, pair)
        )
        ceiling = region.offset[:, 0] + region.factor[:, 0] * found.least
        slicers = (_Slicer(refits, found, ceiling, pair, first, narrowing[fits], i) for i in (0, 1))
        with np.errstate(all="ignore"):
            return _outlines(*slicers), found

    is_common = np.isin(pair, result.source.shared).all(keepdims=True)
    low, high = followed(result, is_common, follow, SLICES)[:, :, 0]
    line = np.concatenate([low, high[:, ::-1], low[:, :1]], axis=1)
    if result._restricted_root is not None:
        centre = by_fit(result, result.values)[:, None, places]
        line = centre + (line - centre) * growth(result)[:, None, places]
        line = np.clip(line, *(each[..., None, pair] for each in gathered(result.data.bounds)))
    return line.reshape(*result.batch_shape, -1, 2)


def _outlines(first: "_Slicer", second: "_Slicer") -> Array:
    """`(2, B, 1, SLICES + 1, 2)`: their two halves, from slices across either parameter.

    A slice has only two ends, and so would bridge a bay. The other direction shows it.
    """
    found = first.found
    halves = np.full((2, len(found.least), SLICES + 1, 2), np.nan)
    if len(fits := np.flatnonzero(~np.isnan(found.ends).any(axis=(0, 2)))):
        rough, stays = first.rough(fits), np.ones(len(fits), bool)
        has_bays = ~stays
        if len(bent := np.flatnonzero(found.is_bent[fits])):
            other = second.rough(fits[bent])
            bays = first.bay(fits, rough)[bent], second.bay(fits[bent], other)
            turns = bays[1] > bays[0] + BAY
            stays[bent], has_bays[bent] = ~turns, np.minimum(*bays) > BAY
            if turns.any():
                turned = second.outline(fits[~stays], other.take(turns), has_bays[~stays])
                halves[:, fits[~stays]] = turned[::-1, ..., ::-1]
        if stays.any():
            halves[:, fits[stays]] = first.outline(fits[stays], rough.take(stays), has_bays[stays])
    return halves[:, :, None]


@dataclass(frozen=True)
class _Slicer:
    """Cuts regions whose extent in a `pair` of parameters is `found`, with one of them `held`."""

    refits: Refits
    found: Extent
    ceiling: Array
    pair: list[int]
    first: Array
    """`(B, 2)`: half the extent of the covariance's ellipse."""
    narrowing: Array
    """`(B,)`: the share of that which the slice through its centre has."""
    held: int

    def _scale(self, fits: Array, i: int) -> Scale:
        centre = self.found.best[fits, self.pair[i]]
        return Scale.of(self.found.ends[:, fits, i], centre, self.first[fits, i])

    def _places(self, fits: Array, shares: Array) -> Array:
        return self._scale(fits, self.held).value(shares.clip(INSET, 1 - INSET))

    def _known(self, fits: Array) -> Array:
        return np.concatenate([self.found.best[fits, None], *self.found.points[:, fits]], axis=1)

    def rough(self, fits: Array) -> Slices:
        shares = (1 - np.cos(np.linspace(0, np.pi, FIRST_SLICES))) / 2
        return self._cut(
            fits, np.tile(shares, (len(fits), 1)), self._known(fits), self.found.is_bent[fits]
        )

    def bay(self, fits: Array, slices: Slices) -> Array:
        """`(B,)`: the depth of the deepest in either edge, as a share of the region's extent."""
        edges = self._scale(fits, 1 - self.held).share(slices.ends) * [[[-1]], [[1]]]
        before, after = (np.maximum.accumulate(edges[..., ::way], 2)[..., ::way] for way in (1, -1))
        return (np.minimum(before, after) - edges).max(axis=(0, 2))

    def outline(self, fits: Array, rough: Slices, has_bays: Array) -> Array:
        """`(2, B, SLICES + 1, 2)`: the lower and the upper half, with the held parameter first."""
        held, ends = self.held, self.found.ends[:, fits]
        shares = _where_it_bends(rough.shares, self._scale(fits, 1 - held).share(rough.ends))
        fine = self._cut(
            fits, shares, np.concatenate([self._known(fits), rough.points], axis=1), has_bays
        )
        places = self._places(fits, shares)
        places[:, 0], places[:, -1] = ends[..., held]
        halves = np.stack(np.broadcast_arrays(places, fine.ends), axis=-1)
        # Each half also passes through the other parameter's own end.
        where = self.found.points[:, fits, 1 - held, self.pair[held]].clip(*ends[..., held])
        extremes = np.stack([where, ends[..., 1 - held]], axis=-1)
        halves = np.concatenate([halves[:, :, :-1], extremes[:, :, None], halves[:, :, -1:]], 2)
        return np.take_along_axis(halves, np.argsort(halves[..., :1], axis=2, kind="stable"), 2)

    def _cut(self, fits: Array, shares: Array, known: Array, may_fork: Array) -> Slices:
        """Each slice begins at the better of the `known` points `(B, K, p)` to either side.

        If a region `may_fork`, its slices are also searched from each of its four tips.
        """
        a, b, refits = self.pair[self.held], self.pair[1 - self.held], self.refits
        apart = self._scale(fits, self.held).share(known[..., a])[:, None] - shares[..., None]
        nearest = np.argmin([np.where(s * apart >= 0, 0, 2) + abs(apart) for s in (-1, 1)], axis=3)
        rows = np.arange(len(fits)).repeat(shares.shape[1])
        begun = known[rows, nearest.reshape(2, -1)].reshape(2 * len(rows), -1)
        bounds = refits.bounds[:, owners := fits[rows]]
        bounds[..., a] = self._places(fits, shares).ravel()
        both = refits.solved(np.tile(owners, 2), np.tile(bounds, (1, 2, 1)), begun)
        costs = np.nan_to_num(both.cost, nan=np.inf).reshape(2, -1)
        better = np.argmin(costs, axis=0) * len(rows) + np.arange(len(rows))
        least, best, ceiling = both.cost[better], both.params[better], self.ceiling[owners]
        region = Region(
            lambda some, start: refits.solved(owners[some], bounds[:, some], start),
            best, refits.errors[owners], bounds, least, ceiling[:, None], 0 * ceiling[:, None],
            np.where(may_fork[rows, None, None], self._known(owners)[:, 1:], np.nan),
        )  # fmt: skip
        left = np.sqrt((ceiling - least) / (ceiling - self.found.least[owners]))
        first = self.first[owners, 1 - self.held] * self.narrowing[owners] * left
        found = extent(region, parameters(refits, owners, bounds, first[:, None], [b]), starts=0)
        # Between two islands the outline is a line, along the pass.
        ends = np.where(np.isnan(found.ends), found.best[:, [b]], found.ends)
        points = [
            found.best,
            *np.where(np.isnan(found.points[:, :, 0]), best, found.points[:, :, 0]),
        ]
        return Slices(
            shares,
            ends.reshape(2, *shares.shape),
            np.stack(points, axis=1).reshape(len(fits), -1, best.shape[1]),
        )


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
