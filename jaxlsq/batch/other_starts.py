"""Where else a doubted fit may start: at a place that is given, or at the sizes of its data."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import jax
import numpy as np

from jaxlsq.arrays import Array, namespace
from jaxlsq.batch.evaluate import evaluate
from jaxlsq.batch.starts import hypercube, within_bounds
from jaxlsq.devices import gathered
from jaxlsq.problem.problem import Problem
from jaxlsq.problem.setup import Setup
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.status import Status

NEGATIVE = 0.3
"""This share of the rates and pure numbers are drawn below zero."""
UNEXPLAINED = 0.1
"""A fit that leaves less than this share of the variance of y has found its main features."""
LEAST_RUN = 3.0
"""In standard errors: a lesser correlation of neighbouring residuals may be chance."""


@dataclass(frozen=True)
class Given:
    count: ClassVar[int] = 1
    start: Array
    """`(B, p)`."""

    def take(self, fits: Array | slice) -> Self:
        return replace(self, start=self.start[fits])

    def doubts(self, problem: Problem, solution: Solution, *, traced: bool) -> Array:
        """`(B,)`: the sound minima that are worth these starts too."""
        return np.zeros(problem.count, bool)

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

    def take(self, fits: Array | slice) -> Self:
        own = jax.tree.map(lambda array: array[fits], self.own)
        return replace(self, common=gathered(self.common), own=gathered(own))

    @np.errstate(all="ignore")
    def doubts(self, problem: Problem, solution: Solution, *, traced: bool) -> Array:
        """`(B,)`: the minima that are plainly no fit, as one is that has missed its peak.

        They leave much of y unexplained, and what they leave is more pattern than noise.
        """
        data, blocks = problem.structure.widened(problem.data), problem.structure.options.blocks
        data = data if traced else gathered(data)
        xp, used = namespace(data.y, solution.sse), data.points(data.y).used
        weight = blocks.reported_weight(data.block, data.weight, solution.settings)
        y = data.y
        if traced or not used.all():
            y, weight = (xp.where(used, each, 0) for each in (y, weight))
        squares = weight**2 * xp.ones(problem.points, y.dtype)
        means = blocks.summed(data.block, y * squares) / blocks.summed(data.block, squares)
        rest = (y - blocks.along(data.block, xp.nan_to_num(means))) * weight
        total = xp.einsum("bi,bi->b", rest, rest)
        is_poor = (solution.status == Status.CONVERGED) & (solution.sse > UNEXPLAINED * total)
        if not (traced or is_poor.any()):
            return is_poor
        values = evaluate(problem.with_start(solution.params), gradients=False, traced=traced)[0]
        residuals = xp.where(used, values - y, 0) * weight
        places = xp.where(used, self._places(problem.points, traced=traced), np.inf)
        residuals = xp.take_along_axis(residuals, xp.argsort(places, axis=1, stable=True), axis=1)
        # The parts of complex points alternate.
        runs = xp.maximum(*((residuals[:, i:] * residuals[:, :-i]).sum(axis=1) for i in (1, 2)))
        least = xp.maximum(LEAST_RUN / xp.sqrt(used.sum(axis=1)), 0.5)
        return is_poor & (runs > least * (residuals**2).sum(axis=1))

    def _places(self, points: int, *, traced: bool) -> Array:
        """`(B or 1, n)`: x, if that puts the points in an order; else their numbers."""
        arrays = self._variables()
        if len(arrays) != 1 or arrays[0].shape[1:] != (points,):
            return np.arange(points)[None]
        return (arrays[0] if traced else gathered(arrays[0])).real

    def _variables(self) -> list[Array]:
        return [x[None] for x in jax.tree.leaves(self.common)] + jax.tree.leaves(self.own)

    @np.errstate(all="ignore")
    def starts(self, problem: Problem, numbers: Array) -> Array:
        rng, data = np.random.default_rng(self.seed), problem.structure.widened(problem.data)
        xp, used = namespace(numbers), data.points(data.y).used
        share, kind, side, variable = (
            xp.asarray(hypercube(rng, self.count, problem))[numbers] for _ in range(4)
        )
        arrays = self._variables() or [np.array([[0.0, 1.0]])]
        ranges = xp.asarray([_range(x, used) for x in arrays])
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
