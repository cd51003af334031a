"""B curves as the guesses see them: flat, with their gaps given zero weight.

What belongs to the points is `(B, n)` and what belongs to a curve is `(B, 1)`, so that they
broadcast. Nothing may depend on n itself, which padding changes.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.portable import xp

Values: TypeAlias = dict[str, Any]
Limits: TypeAlias = Mapping[str, tuple[float | None, float | None]]
Windows: TypeAlias = Mapping[str, tuple[Array, Array]]
"""Limits `(B,)` on shape parameters that differ between the curves of a batch."""


def total(values: Array) -> Array:
    return values.sum(axis=-1, keepdims=True)


def least(values: Array, where: Array, otherwise: Array) -> Array:
    """`(B, 1)`: the least of each curve's values among those that count."""
    return xp.where(where, values, otherwise).min(axis=-1, keepdims=True)


def picked(values: Array, places: Array) -> Array:
    """`(B, k)`: each curve's own `places` among its values."""
    return xp.take_along_axis(values, places, axis=-1)


def rows_of(tree: Any, rows: Array) -> Any:
    return jax.tree.map(lambda leaf: leaf[rows], tree)


class Axis(NamedTuple):
    """One coordinate of the points. A missing point lies at `high`."""

    x: Array
    low: Array
    high: Array
    span: Array
    order: Array
    """Sorts x, with the curve's missing points last."""
    used: Array
    blur: Array
    """The width of the instrument's response, if the model is convolved."""

    @classmethod
    def of(cls, x: Array, used: Array, order: Array) -> "Axis":
        low, high = least(x, used, np.inf), -least(-x, used, np.inf)
        span = xp.where(high > low, high - low, 1)
        return cls(xp.where(used, x, high), low, high, span, order, used, 0 * span)

    @property
    def unit(self) -> Array:
        """x mapped to 0..1."""
        return (self.x - self.low) / self.span

    @property
    def first_step(self) -> Array:
        """From the lowest x to the next that can be told from it."""
        return xp.maximum(least(self.x - self.low, self.x > self.low, self.span), self.blur)

    def quantiles(self, *shares: float) -> Array:
        """`(B, len(shares))`."""
        counts = xp.cumsum(picked(self.used, self.order), axis=-1)[:, None]
        places = xp.sum(counts < np.array(shares)[:, None] * counts[..., -1:], axis=-1)
        return picked(xp.where(self.used, self.x, self.low), picked(self.order, places))

    def log(self) -> "Axis":
        """The logarithm of the positive points."""
        return Axis.of(xp.log(self.x), self.used & (self.x > 0), self.order)


@dataclass(frozen=True)
class Curve:
    axes: tuple[Axis, ...]
    y: Array
    """Over `size`, and zero where missing."""
    size: Array
    weight: Array
    """What multiplies each residual. Its square has a mean of 1 over the points in use."""
    count: Array
    """Of the points in use."""
    length: Array
    """The count with the gaps, but without those that only repeat the x before them."""
    functions: dict[int, Array]
    """The user's own functions at their starts, by the `id` of their parts."""
    limits: Limits
    """What the user has said of the parameters."""
    terms: tuple[Any, ...]
    """Those of the whole model."""

    def take(self, rows: Array) -> "Curve":
        arrays = {k: v for k, v in vars(self).items() if k not in ("limits", "terms")}
        return replace(self, **rows_of(arrays, rows))

    @property
    def given(self) -> Values:
        """The parameters whose values are known."""
        return given(self.limits)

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


def given(limits: Limits) -> Values:
    return {k: low for k, (low, high) in limits.items() if low is not None and low == high}


class Hints(NamedTuple):
    """What a part is told when it is asked for candidates."""

    residual: Array
    """What the other parts leave over, times the squared weights."""
    squares: Array
    """The squared weights."""
    low: Array
    high: Array
    """`(B, 1)`: the limits of its first shape parameter."""
    sign: Array
    """Of the peaks that are sought; 0 for either."""
