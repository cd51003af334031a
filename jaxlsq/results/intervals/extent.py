"""How far quantities reach in the region where the cost is under a ceiling.

A walk follows one valley, and the region may branch or have islands. So the further an end is from
where a parabola would put it, the more other starts are tried: just beyond that end, and with
nothing held. Every point under the ceiling that any refit finds is kept, and a lane that has not
reached one of them goes on from it. If one is a better minimum, the ceiling is lowered to suit.

A model may have its minimum twice, as when two peaks change places. Such a *mirror image* is the
same answer under other names, and is no part of the region.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.results.intervals.walk import CLOSE, Lanes, Refit, walk

MOST_PASSES = 8
MOST_STARTS = 8
"""So many are tried for an end that is twice or half as far as expected, and fewer if nearer."""
BEYOND = 4e-3
"""They are tried this share of its reach beyond the end."""
PAST_POLE = 0.05
"""A quantity that runs off is looked at again this share of the parameters' way further on."""
BETTER, SAME = 2e-4, 1e-4
"""As shares of the ceiling's height: the gain of a better minimum, and the most of an equal one."""
SCATTER, MOST_FOLDS = 6.0, 4.0
"""Other starts are spread over so many errors, or at most so many e-folds of a parameter."""
RUN_OFF, MOST_LEAP_POWER = 100.0, 0.8
"""A parameter has run off by this factor. Its way back is at most the largest number to this."""


class Quantities(NamedTuple):
    """q functions of the parameters of each of R fits."""

    values: Callable[[Array, Array], Array]
    """`(N, q)`, from some fits' numbers and parameters."""
    held: Callable[[Array, Array, Array, Array], Refit]
    """From some fits' numbers, one quantity's number and value for each, and starts."""
    first: Array
    """`(R, q)`: the distance at which the ends are expected; NaN for a quantity to pass over."""
    limits: Array
    """`(2, R, q)`."""


@dataclass(frozen=True)
class Region:
    """That of each of R fits. Quantities may differ in their ceiling."""

    solve: Callable[[Array, Array], Refit]
    """From some fits' numbers and starts."""
    best: Array
    errors: Array
    """`(R, p)`."""
    bounds: Array
    """`(2, R, p)`."""
    least: Array
    """`(R,)`: the cost at `best`."""
    offset: Array
    factor: Array
    """`(R, q)`: the ceiling is `offset + factor * least`, whatever the least turns out to be."""
    rivals: Array | None = None
    """`(R, k, p)`: other minima that are known, or NaN."""


class Extent(NamedTuple):
    ends: Array
    """`(2, R, q)`."""
    points: Array
    """`(2, R, q, p)`: the parameters there; or, at an end that is open, on the way to it."""
    best: Array
    least: Array
    is_bent: Array
    """`(R,)`: whether any end is far from where it was expected."""


class _Points(NamedTuple):
    fit: Array
    cost: Array
    params: Array

    def take(self, index: Array) -> "_Points":
        return _Points._make(array[index] for array in self)


def _joined(*points: _Points) -> _Points:
    return _Points._make(map(np.concatenate, zip(*points, strict=True)))


def extent(region: Region, quantities: Quantities, starts: int = MOST_STARTS) -> Extent:
    with np.errstate(all="ignore"):
        return _Search(region, quantities, starts).run()


class _Search:
    """A lane is one side of one quantity of one fit."""

    def __init__(self, region: Region, quantities: Quantities, starts: int) -> None:
        self.region, self.quantities, self.starts = region, quantities, starts
        self.best, self.least = region.best.copy(), region.least.astype(float)
        is_wanted = (quantities.first > 0) & (self._heights() > 0)
        self.side, self.fit, self.which = np.nonzero(np.stack([is_wanted] * 2))
        self.number = np.full((2, *is_wanted.shape), -1)
        self.number[self.side, self.fit, self.which] = np.arange(len(self.fit))
        self.height = np.where(is_wanted, self._heights(), np.inf).min(axis=1, initial=np.inf)
        self.lanes = self._lanes()
        self.end, self.last = self.lanes.centre.copy(), self.best[self.fit]

    def _heights(self) -> Array:
        return self.region.offset + (self.region.factor - 1) * self.least[:, None]

    def _lanes(self) -> Lanes:
        fit, own, region = self.fit, (self.fit, self.which), self.region
        centre = self.quantities.values(np.arange(len(self.best)), self.best)[own].astype(float)
        return Lanes(
            2.0 * self.side - 1, centre, self.quantities.limits[self.side, *own].astype(float),
            self.quantities.first[own], self.least[fit], self.least[fit] + self._heights()[own],
            *region.bounds[:, fit],
        )  # fmt: skip

    def run(self) -> Extent:
        todo, is_new = np.arange(len(self.fit)), np.ones(len(self.best), bool)
        known = _Points(np.arange(len(self.best)), self.least.copy(), self.best.copy())
        value, start, is_bent = self.end.copy(), known.take(self.fit), ~is_new
        for left in reversed(range(MOST_PASSES)):
            if not len(todo):
                break
            doubt, reached, lowest = self._walk(todo, value, start)
            is_bent[self.fit[todo[doubt > 1]]] = True
            if not left:
                break
            tried = self._other_starts(todo, doubt, lowest, is_new)
            known, is_new = _joined(known, reached, tried), self._lowered(tried)
            known = known.take(
                np.isin(known.fit, self.fit[todo[doubt > 0]]) | np.isin(known.fit, tried.fit)
            )
            todo, value, start = self._overtaken(known, is_new)
        ends = np.full(self.number.shape, np.nan)
        points = np.full((*ends.shape, self.best.shape[1]), np.nan, self.best.dtype)
        ends[self.number >= 0], points[self.number >= 0] = self.end, self.last
        return Extent(ends, points, self.best, self.least, is_bent)

    def _held(self, lanes: Array, values: Array, starts: Array) -> Refit:
        return self.quantities.held(self.fit[lanes], self.which[lanes], values, starts)

    def _walk(self, todo: Array, value: Array, start: _Points) -> tuple[Array, _Points, _Points]:
        """How many other starts each lane deserves; and its outermost and its lowest point."""
        lanes, fit = self.lanes.take(todo), self.fit[todo]
        begun = Refit(start.cost, start.params, np.zeros(len(todo), int))
        found = walk(lambda i, *rest: self._held(todo[i], *rest), lanes, value, begun)
        self.end[todo], self.last[todo] = found.end, found.last.params
        expected = np.minimum(lanes.first, abs(lanes.limit - lanes.centre))
        surprise = np.nan_to_num(abs(np.log2(abs(found.end - lanes.centre) / expected)))
        is_plain = found.is_smooth & np.isfinite(self.region.errors[fit]).all(axis=1)
        doubt = (self.starts * np.where(is_plain, np.minimum(surprise, 1), 1)).astype(int)
        return doubt, _Points(fit, *found.last[:2]), _Points(fit, *found.lowest[:2])

    def _other_starts(self, todo: Array, doubt: Array, lowest: _Points, is_new: Array) -> _Points:
        """Points beyond the ends of these lanes, and minima, but for mirror images.

        A fit is searched for other minima once about each best point, when that `is_new`.
        """
        beyond = self._beyond(todo, doubt)
        most = np.zeros(len(self.best), int)
        np.maximum.at(most, self.fit[todo], doubt)
        fit, turn = _repeated(most * is_new)
        starts = [beyond, _Points(fit, 0.0 * fit, self._scattered(fit, self.best[fit], turn))]
        starts.append(lowest.take(self._is_better(lowest)))
        if (rivals := self.region.rivals) is not None:
            fit, turn = np.nonzero(
                np.isfinite(rivals).all(axis=2) & (is_new & (self.height < np.inf))[:, None]
            )
            starts.append(_Points(fit, 0.0 * fit, rivals[fit, turn]))
        fit, _, params = _joined(*starts)
        minima = _Points(fit, *self._unless_empty(self.region.solve, fit, params))
        is_own = ~self._is_mirror_image(minima)
        return _joined(beyond.take(is_own[: len(beyond.fit)]), minima.take(is_own))

    def _beyond(self, todo: Array, doubt: Array) -> _Points:
        """The points under the ceiling that other starts find beyond these lanes' ends."""
        some, turn = _repeated(doubt * (self.end[todo] != self.lanes.limit[todo]))
        lanes, fit = self.lanes.take(near := todo[some]), self.fit[todo[some]]
        value = self.end[near] + lanes.sign * BEYOND * lanes.reach(self.end[near])
        value = lanes.sign * np.minimum(lanes.sign * value, lanes.sign * lanes.limit)
        about = np.where(turn[:, None] % 2 == 1, self.best[fit], self.last[near])
        tries = [(near, value, self._scattered(fit, about, turn))]
        tries += self._leaps(todo[doubt > 0]), self._past_poles(todo)
        lane, value, start = map(np.concatenate, zip(*tries, strict=True))
        found = _Points(self.fit[lane], *self._unless_empty(self._held, lane, value, start))
        return found.take(found.cost < self.lanes.ceiling[lane])

    def _leaps(self, todo: Array) -> tuple[Array, Array, Array]:
        """Lanes, values and starts. A valley that runs off may come back from the other side.

        So does a ratio as its divisor passes zero, and a midpoint as the slope does.
        """
        last, best, fit = self.last[todo], self.best[self.fit[todo]], self.fit[todo]
        ratio, most = abs(best / last), np.finfo(last.dtype).max ** MOST_LEAP_POWER
        has_run = (abs(np.log(ratio)) > np.log(RUN_OFF)) & (ratio > 0) & (ratio < np.inf)
        some = has_run.any(axis=1) & (self.end[todo] / self.lanes.centre[todo] > 0)
        todo, last, fit = todo[some], last[some], fit[some]
        if not len(todo):
            return todo, self.end[todo], last
        value = -2.0 * self.quantities.values(fit, last)[np.arange(len(todo)), self.which[todo]]
        low, high = self.quantities.limits[:, fit, self.which[todo]]
        lower, upper = self.region.bounds[:, fit]
        is_signed = (lower < -last) & (-last < upper)
        back = np.where(is_signed, -last, best[some] * ratio[some].clip(1 / most, most))
        start = np.where(has_run[some], back, last)
        return tuple(a[(low < value) & (value < high)] for a in (todo, value, start))  # type: ignore[return-value]

    def _past_poles(self, todo: Array) -> tuple[Array, Array, Array]:
        """Likewise if only the quantity runs off, as a crossing does when lines turn parallel."""
        todo = todo[np.isinf(self.end[todo])]
        if not len(todo):
            return todo, self.end[todo], self.last[todo]
        last, fit, own = self.last[todo], self.fit[todo], (np.arange(len(todo)), self.which[todo])
        start = (last + PAST_POLE * (last - self.best[fit])).clip(*self.region.bounds[:, fit])
        start = start.astype(last.dtype)
        value = self.quantities.values(fit, start)[own].astype(float)
        has_crossed = self.lanes.sign[todo] * (value - self.lanes.centre[todo]) < 0
        return tuple(a[has_crossed & np.isfinite(value)] for a in (todo, value, start))  # type: ignore[return-value]

    @staticmethod
    def _unless_empty(solve: Callable[..., Refit], *arguments: Array) -> tuple[Array, Array]:
        return solve(*arguments)[:2] if len(arguments[0]) else (np.zeros(0), arguments[-1])

    def _scattered(self, fit: Array, about: Array, turn: Array) -> Array:
        """Starts some errors away. They come in opposite pairs, and the later go further.

        A parameter that is hardly known may be a rate or a width, so it is scaled. At odd turns
        it is shifted, if it has no size to speak of, or put anywhere between two bounds.
        """
        (lower, upper), errors = self.region.bounds[:, fit], self.region.errors[fit]
        rng, shape = np.random.default_rng(0), (MOST_STARTS, about.shape[1])
        signs = rng.choice([-1, 1], shape)[turn // 4] * (-1) ** (turn[:, None] // 2)
        draws, is_odd = signs * (turn[:, None] // 4 + 1) / 2, turn[:, None] % 2 == 1
        errors = np.where(errors < np.inf, SCATTER * errors, np.inf)
        scaled = about * np.exp(draws * np.fmin(errors / abs(about), MOST_FOLDS))
        shifted = about + draws * np.where(errors < np.inf, errors, 1)
        is_tiny = (errors < np.inf) & (errors > RUN_OFF * abs(about))
        moved = np.where((about == 0) | is_odd & is_tiny, shifted, scaled)
        within = (lower + upper) / 2 + signs * (upper - lower) * rng.uniform(0, 0.5, shape)[turn]
        is_boxed = upper - lower < np.minimum(SCATTER * errors, RUN_OFF * abs(about))
        return np.where(is_odd & is_boxed, within, moved).clip(lower, upper).astype(about.dtype)

    def _is_mirror_image(self, minima: _Points) -> Array:
        fit = minima.fit
        is_equal = abs(minima.cost - self.least[fit]) < SAME * self.height[fit]
        return is_equal & (abs(minima.params - self.best[fit]) > self.region.errors[fit]).any(
            axis=1
        )

    def _is_better(self, points: _Points) -> Array:
        return points.cost < (self.least - BETTER * self.height)[points.fit]

    def _lowered(self, points: _Points) -> Array:
        """Move to any better minimum among these. `(R,)`: which fits have one."""
        better = points.take(self._is_better(points))
        better = better.take(np.argsort(better.cost, kind="stable"))
        fits, first = np.unique(better.fit, return_index=True)
        if len(fits):
            self.best[fits], self.least[fits] = better.params[first], better.cost[first]
            self.lanes = self._lanes()
            is_moved = np.isin(self.fit, fits)
            self.end[is_moved] = self.lanes.centre[is_moved]
        return np.isin(np.arange(len(self.best)), fits)

    def _overtaken(self, known: _Points, is_new: Array) -> tuple[Array, Array, _Points]:
        """The lanes that must be walked again, and the value and point at which each begins."""
        if not len(known.fit):
            return known.fit, known.cost, known
        side, point, which = np.nonzero(self.number[:, known.fit] >= 0)
        lane = self.number[side, known.fit[point], which]
        value = self.quantities.values(known.fit, known.params)[point, which].astype(float)
        lanes, end = self.lanes._replace(lower=self.end, upper=self.end).take(lane), self.end[lane]
        value = lanes.sign * np.minimum(lanes.sign * value, lanes.sign * lanes.limit)
        lead = lanes.sign * (value - end)
        is_ahead = (lead > BEYOND / 2 * lanes.reach(end)) | is_new[self.fit[lane]] & (lead >= 0)
        ahead = np.flatnonzero(
            is_ahead & np.isfinite(value) & (lanes.rise(known.cost[point]) < 1 + CLOSE)
        )
        ahead = ahead[np.argsort(-(lanes.sign * value)[ahead], kind="stable")]
        todo, first = np.unique(lane[ahead], return_index=True)
        return todo, value[ahead[first]], known.take(point[ahead[first]])


def _repeated(counts: Array) -> tuple[Array, Array]:
    """Each position so many times, and the number of each repeat."""
    positions = np.repeat(np.arange(len(counts)), counts)
    return positions, np.arange(len(positions)) - (np.cumsum(counts) - counts)[positions]
