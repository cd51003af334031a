"""Where else a doubted fit may start: at a place that is given, or at the sizes of its data."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import jax
import numpy as np

from jaxlsq.arrays import Array, namespace
from jaxlsq.batch.starts import hypercube, within_bounds
from jaxlsq.devices import gathered
from jaxlsq.problem.problem import Problem
from jaxlsq.problem.setup import Setup

NEGATIVE = 0.3
"""This share of the rates and pure numbers are drawn below zero."""


@dataclass(frozen=True)
class Given:
    count: ClassVar[int] = 1
    start: Array
    """`(B, p)`."""

    def take(self, fits: Array) -> Self:
        return replace(self, start=self.start[fits])

    def starts(self, problem: Problem, numbers: Array) -> Array:
        """`(B, T, p)`: those with these `numbers` `(T,)`."""
        return self.start[:, None]


@dataclass(frozen=True)
class Blind:
    """With no p0 to go by, each parameter is drawn as one of the things that it may well be."""

    count: ClassVar[int] = 64
    """Half as many found every fit of the usual sigmoids, peaks and decays that were tried."""
    seed: int
    common: Any
    own: Any
    """The x of all the fits, and that which has an axis over them."""

    @classmethod
    def of(cls, setup: Setup, seed: int) -> Self:
        experiments = [member.x for member in getattr(setup.model.function, "members", ())]
        return cls(seed, [setup.x, experiments], setup.per_fit.get("x"))

    def take(self, fits: Array) -> Self:
        own = jax.tree.map(lambda array: array[fits], self.own)
        return replace(self, common=gathered(self.common), own=gathered(own))

    @np.errstate(all="ignore")
    def starts(self, problem: Problem, numbers: Array) -> Array:
        rng, data = np.random.default_rng(self.seed), problem.structure.widened(problem.data)
        xp, used = namespace(numbers), data.points(data.y).used
        share, kind, side, variable = (
            xp.asarray(hypercube(rng, self.count, problem))[numbers] for _ in range(4)
        )
        arrays = [x[None] for x in jax.tree.leaves(self.common)] + jax.tree.leaves(self.own)
        ranges = xp.asarray([_range(x, used) for x in arrays or [np.array([[0.0, 1.0]])]])
        low, high = xp.moveaxis(ranges[(variable * len(ranges)).astype(int)], (0, 1), (2, 3))
        span, sign = high - low, xp.where(side < NEGATIVE, -1, 1)
        level = _range(abs(data.y), used)[1][:, None, None]

        def decades(first: float, last: float) -> Array:
            return 10 ** (first + (last - first) * share)

        kinds = {
            "a pure number": sign * decades(-1.3, 0.7),
            "a place": low + span * share,
            "a width": span * decades(-2, 0.3),
            "a rate": sign * decades(-0.5, 1.7) / span,
            "a dose, or a level of y": xp.where(
                side < 0.5, high * decades(-4, 0), level * decades(-0.3, 0.3)
            ),
        }
        drawn = problem.start[:, None]
        for i, values in enumerate(kinds.values()):
            is_chosen = (kind * len(kinds)).astype(int) == i
            drawn = xp.where(is_chosen & xp.isfinite(values), values, drawn)
        typical = xp.maximum(xp.maximum(abs(low), abs(high)), 1)
        return within_bounds(problem, drawn.astype(share.dtype), share, typical)


def _range(values: Array, used: Array) -> list[Array]:
    """`(B,)`: the least and the greatest. Points that are not `used` have no say."""
    xp, values = namespace(values, used), values.real.reshape(len(values), -1)
    is_by_point = values.shape[1] == used.shape[1]
    counts = xp.isfinite(values) & (used if is_by_point else xp.ones_like(used[:, :1]))
    return [xp.where(counts, values, np.inf).min(1), xp.where(counts, values, -np.inf).max(1)]
