"""Other starts for a fit: about its p0, from the sizes of its data, or as they are given."""

from dataclasses import dataclass, replace
from typing import Self

import jax
import numpy as np

from jaxlsq.arrays import Array, namespace
from jaxlsq.batch.evaluate import misfit_and_norms
from jaxlsq.devices import gathered
from jaxlsq.inference.wald import ratio
from jaxlsq.problem.problem import Problem
from jaxlsq.problem.setup import Setup

SPREAD = 10.0
"""Without bounds, a start is up to this factor away from p0."""
ABSURD = 1e8
"""Bounds this many times wider than p0 were written to mean no limit."""
DECADES = 100
"""Positive bounds that are this factor apart are sampled in the logarithm."""
BLIND_STARTS = 64
"""Half as many found every fit of the usual sigmoids, peaks and decays that were tried."""
NEGATIVE = 0.3
"""This share of the rates and pure numbers are drawn below zero."""


@dataclass(frozen=True)
class Draw:
    count: int
    """With the fit's own start, which comes first."""

    def starts(self, problem: Problem, fits: Array, traced: bool) -> Array:
        """`(B, count, p)`, for the `problem` of these `fits`."""
        raise NotImplementedError

    def take(self, fits: Array) -> Self:
        return self


@dataclass(frozen=True)
class Given(Draw):
    others: Array
    """`(B, count - 1, p)`."""

    def starts(self, problem: Problem, fits: Array, traced: bool) -> Array:
        xp = namespace(problem.start, self.others, *problem.data.bounds)
        others = xp.clip(self.others[fits], *(a[..., None, :] for a in problem.data.bounds))
        return xp.concatenate([problem.start[:, None], others], axis=1)

    def take(self, fits: Array) -> Self:
        return replace(self, others=self.others[fits])


@dataclass(frozen=True)
class Around(Draw):
    """A Latin hypercube over the bounds, or around p0."""

    seed: int

    def starts(self, problem: Problem, fits: Array, traced: bool) -> Array:
        misfit, norms = misfit_and_norms(problem, traced=traced)
        xp, rng, start = namespace(misfit), np.random.default_rng(self.seed), problem.start[:, None]
        share = _hypercube(rng, self.count, problem)
        with np.errstate(all="ignore"):
            # Half the starts scale p0, which suits a rate or a width. The others shift it by what
            # takes the model as far as the data lie from it, which suits a phase or a centre.
            shift = ratio(misfit[:, None], norms)[:, None]
            shift = xp.where(xp.isfinite(shift), shift, xp.where(start == 0, 1, abs(start)))
            boldness = (SPREAD ** rng.uniform(-0.5, 1, (self.count, 1))).astype(misfit.dtype)
            shifted = start + shift * (2 * share - 1) * xp.where(start == 0, 1, boldness)
            scales = (np.arange(self.count)[:, None] % 2 == 1) & (start != 0)
            around = xp.where(scales, start * SPREAD ** (2 * share - 1), shifted)
            return _within_bounds(problem, around, share, xp.maximum(abs(start), shift))


@dataclass(frozen=True)
class Blind(Draw):
    """With no p0 to go by, each parameter is drawn as one of the things that it may well be."""

    seed: int
    common: list[Array]
    own: list[Array]
    """The arrays of x: those of all the fits, and those with an axis over them."""

    @classmethod
    def of(cls, setup: Setup, seed: int) -> Self:
        experiments = [member.x for member in getattr(setup.model.function, "members", ())]
        x = [setup.x, experiments], setup.per_fit.get("x")
        return cls(BLIND_STARTS, seed, *map(jax.tree.leaves, x))

    def take(self, fits: Array) -> Self:
        return replace(self, own=[array[fits] for array in self.own])

    @np.errstate(all="ignore")
    def starts(self, problem: Problem, fits: Array, traced: bool) -> Array:
        rng, data = (
            np.random.default_rng(self.seed),
            problem.structure.widened(gathered(problem.data)),
        )
        share, kind, side, which = (_hypercube(rng, self.count, problem) for _ in range(4))
        used = data.points(data.y).used
        arrays = gathered([a[None] for a in self.common] + [a[fits] for a in self.own])
        xp, ranges = namespace(used, *arrays), [_range(a, used) for a in arrays or [np.eye(2)[:1]]]
        low, high = (
            xp.stack(each, 1)[:, (which * len(ranges)).astype(int)]
            for each in zip(*ranges, strict=True)
        )
        size = _range(abs(data.y), used)[1][:, None, None]
        span, sign = high - low, np.where(side < NEGATIVE, -1, 1)

        def decades(first: float, last: float) -> Array:
            return 10 ** (first + (last - first) * share)

        kinds = {
            "a pure number": sign * decades(-1.3, 0.7),
            "a place": low + span * share,
            "a width": span * decades(-2, 0.3),
            "a rate": sign * decades(-0.5, 1.7) / span,
            "a dose, or a level of y": xp.where(
                side < 0.5, high * decades(-4, 0), size * decades(-0.3, 0.3)
            ),
        }
        number, drawn = (kind * len(kinds)).astype(int), problem.start[:, None]
        for i, values in enumerate(kinds.values()):
            drawn = xp.where((number == i) & xp.isfinite(values), values, drawn)
        typical = xp.maximum(xp.maximum(abs(low), abs(high)), 1)
        return _within_bounds(problem, drawn.astype(share.dtype), share, typical)


def _range(values: Array, used: Array) -> tuple[Array, Array]:
    """`(B,)`: the least and the greatest. Points that are not `used` have no say."""
    xp = namespace(values, used)
    values = values.real.reshape(len(values), -1)
    counts = xp.isfinite(values) & (
        used if values.shape[1] == used.shape[1] else used[:, :1] | True
    )
    return xp.where(counts, values, np.inf).min(1), xp.where(counts, values, -np.inf).max(1)


def _hypercube(rng: np.random.Generator, count: int, problem: Problem) -> Array:
    """`(count, p)` shares. SciPy has this too, but importing it takes longer than a first fit."""
    size = problem.structure.size
    strata = rng.permuted(np.tile(np.arange(count)[:, None], size), axis=0)
    return ((strata + rng.random((count, size))) / count).astype(problem.structure.dtype)


def _within_bounds(problem: Problem, drawn: Array, share: Array, typical: Array) -> Array:
    """Between two bounds that are meant as such, the `share` of the way is taken instead."""
    start, lower, upper = (a[..., None, :] for a in (problem.start, *problem.data.bounds))
    xp = namespace(drawn, start, lower, upper)
    # A linear parameter has no local minima of its own.
    drawn = xp.where(problem.structure.linear & (start != 0), start, drawn)
    drawn = xp.where(drawn < lower, lower + (start - lower) * share, drawn)
    drawn = xp.where(drawn > upper, upper + (start - upper) * share, drawn)
    decades = (lower > 0) & (upper > DECADES * lower)
    within = xp.where(decades, lower * (upper / lower) ** share, lower + (upper - lower) * share)
    drawn = xp.clip(xp.where(upper - lower < ABSURD * typical, within, drawn), lower, upper)
    return xp.where(np.arange(len(share))[:, None] == 0, start, drawn)
