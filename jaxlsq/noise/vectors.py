"""Residuals that belong together, as a point's coordinates do, and so are discounted together.

The length of k Gaussian residuals has the χ distribution. Its median and the scale that suits a
robust loss both grow with k. A vector with a gap counts as the shorter one that is left.
"""

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from jaxlsq.arrays import Array, namespace
from jaxlsq.inference.losses import NORMAL_MAD, ROBUST

EFFICIENCY = 0.95
LENGTHS = np.r_[1:32, np.geomspace(32, 2**30, 76)]
"""Those for which the scale is worked out. Over the median, it is nearly straight between them."""
REACH, NODES, HALVINGS = 8, 400, 24
"""The density of χ is summed so many deviations either side of its middle, at so many places."""
MOST_UNROLLED = 8
"""A kernel takes vectors of up to this length."""


class Vectors(NamedTuple):
    """The flat residuals are a row of arrays of this `shape`. A vector lies along their `axes`."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]
    """Counted from the end."""
    offset: int = 0
    """Where the first whole array begins."""

    @classmethod
    def of(cls, shape: Sequence[int], axes: Sequence[int]) -> "Vectors | None":
        """Along these `axes` of an output, none of them negative. None if that is no vector."""
        kept = [i for i, size in enumerate(shape) if size > 1]
        if not (along := [i for i in kept if i in axes]):
            return None
        kept = kept[kept.index(along[0]) :]
        if kept == along:
            return cls((math.prod(shape[i] for i in kept),), (-1,))
        return cls(tuple(shape[i] for i in kept), tuple(kept.index(i) - len(kept) for i in along))

    @property
    def length(self) -> int:
        return math.prod(self.shape[i] for i in self.axes)

    def moved(self, by: int) -> "Vectors":
        return self._replace(offset=(self.offset + by) % math.prod(self.shape))

    def total(self, terms: Array) -> Array:
        """`(..., n)`: for each residual, the sum over its vector."""
        xp, lead, count = namespace(terms), terms.shape[:-1], terms.shape[-1]
        before = -self.offset % (period := math.prod(self.shape))
        after = -(before + count) % period
        if before or after:
            terms = xp.pad(terms, [*[(0, 0)] * len(lead), (before, after)])
        arrays = terms.reshape(*lead, terms.shape[-1] // period, *self.shape)
        sums = xp.broadcast_to(arrays.sum(axis=self.axes, keepdims=True), arrays.shape)
        return sums.reshape(terms.shape)[..., before : before + count]


def by_length(table: np.ndarray, lengths: Array) -> Array:
    """The entries of a `table` that begins with that for a length of one."""
    xp = namespace(lengths)
    if xp is np or len(table) > MOST_UNROLLED:
        return xp.asarray(table, lengths.dtype)[lengths.astype(int) - 1]
    found = xp.full_like(lengths, table[0])
    for length, entry in enumerate(table[1:].tolist(), 2):
        found = xp.where(lengths == length, entry, found)
    return found


@lru_cache(maxsize=32)
def medians(length: int) -> np.ndarray:
    """`(length,)`: those of the lengths of 1, 2, ... standard normal residuals."""
    return _median(np.arange(1, length + 1))


@lru_cache(maxsize=32)
def tunings(loss: str, length: int) -> np.ndarray:
    """Likewise the scales, in standard deviations."""
    return np.interp(np.log(np.arange(1, length + 1)), np.log(LENGTHS), _ratios(loss)) * medians(
        length
    )


def _median(lengths: np.ndarray) -> np.ndarray:
    from scipy.special import gammaincinv

    return np.sqrt(2 * gammaincinv(lengths / 2, 0.5))


@cache
def _ratios(loss: str) -> np.ndarray:
    """For the `LENGTHS`: the scale that has the `EFFICIENCY` on Gaussian noise, over the median.

    With weights w, that efficiency is E[w r²]² / (k E[w² r²]), by Stein's identity. Long vectors
    would have it at any scale, so the scale is never under the median.
    """
    k, median = LENGTHS[:, None], _median(LENGTHS)[:, None]
    first = np.maximum(median - REACH, 0)
    r = first + (median + REACH - first) * (np.arange(NODES) + 0.5) / NODES
    density = np.exp((k - 1) * np.log(r / median) - (r**2 - median**2) / 2)
    shares = density / density.sum(axis=1, keepdims=True) * r**2 / k
    low, high = np.ones_like(k), np.full_like(k, REACH)
    for _ in range(HALVINGS):
        middle = (low + high) / 2
        weight = ROBUST[loss].root_weight((r / (middle * median)) ** 2) ** 2
        mean, square = ((shares * w).sum(axis=1, keepdims=True) for w in (weight, weight**2))
        is_enough = mean**2 >= EFFICIENCY * square
        low, high = np.where(is_enough, low, middle), np.where(is_enough, middle, high)
    return np.r_[ROBUST[loss].tuning / NORMAL_MAD, high[1:, 0]]
