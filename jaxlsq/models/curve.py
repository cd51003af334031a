"""One curve as the guesses see it: flat, with its gaps given zero weight."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.portable import flow, xp

Values: TypeAlias = dict[str, Any]
Limits: TypeAlias = Mapping[str, tuple[float | None, float | None]]
Windows: TypeAlias = Mapping[str, tuple[Array, Array]]
"""Limits on shape parameters that differ between the curves of a batch."""


@dataclass(frozen=True)
class Axis:
    """One coordinate of the n points. A missing point lies at `high`."""

    x: Array
    low: Array
    high: Array
    order: Array
    """`(n,)`: sorts x, with the missing points anywhere."""
    used: Array

    @classmethod
    def of(cls, x: Array, used: Array, order: Array) -> "Axis":
        low, high = x.min(where=used, initial=xp.inf), x.max(where=used, initial=-xp.inf)
        return cls(xp.where(used, x, high), low, high, order, used)

    @property
    def span(self) -> Array:
        return xp.where(self.high > self.low, self.high - self.low, 1)

    @property
    def unit(self) -> Array:
        """x mapped to 0..1."""
        return (self.x - self.low) / self.span

    @property
    def first_step(self) -> Array:
        """From the lowest x to the next."""
        return (self.x - self.low).min(where=self.x > self.low, initial=self.span)

    @property
    def sorted(self) -> Array:
        """`(n,)` in `order`; a missing point repeats the one before it."""
        return flow.cummax(xp.where(self.used, self.x, self.low)[self.order])

    def quantiles(self, *shares: float) -> Array:
        counts = xp.cumsum(self.used[self.order])
        return self.sorted[xp.sum(counts < np.array(shares)[:, None] * counts[-1], axis=1)]

    def log(self) -> "Axis":
        """The logarithm of the positive points."""
        return Axis.of(xp.log(self.x), self.used & (self.x > 0), self.order)


@dataclass(frozen=True)
class Curve:
    axes: tuple[Axis, ...]
    y: Array
    """`(n,)`, zero where missing."""
    used: Array
    weight: Array
    """`(n,)`: what multiplies each residual. Its square has a mean of 1 over the points in use."""
    original: Any
    """x as it was given, for the user's own functions."""
    shape: tuple[int, ...]
    limits: Limits
    """What the user has said of the parameters."""
    terms: tuple[Any, ...]
    """Those of the whole model."""
    windows: Windows

    @property
    def given(self) -> Values:
        """The parameters whose values are known."""
        return {k: low for k, (low, high) in self.limits.items() if low is not None and low == high}

    def range_of(self, name: str) -> tuple[float, float]:
        low, high = self.limits.get(name, (None, None))
        return -np.inf if low is None else low, np.inf if high is None else high

    def is_term(self, part: Any) -> bool:
        """Whether the part is added to the rest, not a factor."""
        return any(part is term for term in self.terms)

    @property
    def axis(self) -> Axis:
        return self.axes[0]

    @property
    def centred(self) -> list[Array]:
        """Each coordinate mapped to -1..1."""
        return [2 * axis.unit - 1 for axis in self.axes]


class Hints(NamedTuple):
    """What a part is told when it is asked for candidates."""

    residual: Array
    """`(n,)`: what the other parts leave over, times the squared weights."""
    squares: Array
    """`(n,)`: the squared weights."""
    low: Array
    high: Array
    """The limits of its shape parameters."""
    sign: Array
    """Of the peaks that are sought; 0 for either."""
