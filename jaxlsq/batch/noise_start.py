"""Starts for a fit whose noise has parameters, from a first fit by least squares.

Far from the data, a likelihood can explain the misfit as noise; least squares cannot. But where y
spans decades, that first fit takes no heed of the small values, and the likelihood may go on to
call them noise. Such a fit is tried again from a fit of the relative residuals. And a user's loss
may be there to resist outliers, which drag the first fit; it is tried again from the user's start.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from jaxlsq.arrays import Array, is_staging, namespace
from jaxlsq.batch.other_starts import Given
from jaxlsq.batch.second_try import constant
from jaxlsq.devices import fetched
from jaxlsq.noise.base import Noise
from jaxlsq.noise.blocks import Blocks
from jaxlsq.noise.likelihoods import Custom
from jaxlsq.noise.parameters import DataSizes
from jaxlsq.problem.problem import Problem
from jaxlsq.problem.setup import Setup
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.status import Status

UNHEEDED = 5
"""Small values are lost on a fit whose residuals are so many times their size."""
OUTLYING = 5
"""Outliers have ruled a fit by least squares if its noise is off by this factor."""


@dataclass(frozen=True)
class Relatively(Given):
    is_wide: Array
    """`(B,)`: the fits whose data span decades."""

    def take(self, fits: Array | slice) -> Self:
        return replace(super().take(fits), is_wide=self.is_wide[fits])

    def doubts(self, problem: Problem, solution: Solution, *, traced: bool) -> Array:
        return self.is_wide & (solution.status == Status.CONVERGED)


@dataclass(frozen=True)
class Resistant(Given):
    def doubts(self, problem: Problem, solution: Solution, *, traced: bool) -> Array:
        """The fits whose noise has turned out to be far from what least squares made of it."""
        places = np.array([each.place for each in problem.structure.options.blocks.parameters])
        places = places[places < problem.structure.size]
        found, begun = abs(solution.params[:, places]), abs(self.start[:, places])
        is_far = ((found > OUTLYING * begun) | (begun > OUTLYING * found)).any(axis=1)
        return is_far & (solution.status == Status.CONVERGED)


@np.errstate(all="ignore")
def starts(setup: Setup, solve: Callable[[Setup], Solution]) -> tuple[Array, Given | None] | None:
    """The starts `(B, p)`, and any others to try; None if the fit needs no first one."""
    problem = constant(setup.problem)
    blocks, data = problem.structure.options.blocks, problem.data
    noises = tuple(noise.rough for noise in blocks.noises)
    if not setup.unstarted or noises == blocks.noises:
        return None
    weight = fetched(data.weight)
    sizes = [
        DataSizes(data.y[:, here], weight if weight.shape[-1] == 1 else weight[..., here])
        for here in (slice(block.first, block.end) for block in setup.blocks)
    ]

    def started(first: Setup, method: str) -> tuple[Array, Array]:
        found = solve(first)
        levels = first.problem.structure.options.blocks.settings(found.settings).noise
        each = zip(blocks.noises, levels.T, sizes, strict=True)
        values = [getattr(noise, method)(level, size) for noise, level, size in each]
        return _started(setup, problem, first.problem, found, fetched(values)), levels

    start, levels = started(_rough(setup, problem, noises), "starts")
    if not any(seconds := [noise.second_rough for noise in blocks.noises]):
        if not any(isinstance(noise, Custom) for noise in blocks.noises):
            return start, None
        is_own = np.isin(np.arange(start.shape[1]), [each.place for each in blocks.parameters])
        return start, Resistant(namespace(start).where(is_own, start, problem.start))
    is_wide: Array = np.False_
    xp, floors = namespace(start), []
    for i, (noise, second, size) in enumerate(zip(noises, seconds, sizes, strict=True)):
        scale = blocks.settings(data.settings).scale[..., i]
        floors.append(fetched(size.floor if second else scale) + 0 * levels[:, i])
        if second:
            noise_there = levels[:, i] * size.sigma * floors[i] ** getattr(noise, "power", 0)
            is_wide = is_wide | (noise_there > UNHEEDED * floors[i])
    if not (is_staging() or is_wide.any()):
        return start, None
    noises = tuple(second or noise for noise, second in zip(noises, seconds, strict=True))
    second_fit = _rough(setup, problem, noises, xp.nan_to_num(xp.stack(floors, axis=1), nan=1))
    if setup.shared:
        is_wide = xp.broadcast_to(is_wide.any(), is_wide.shape)
    elif setup.batch:
        second_fit = replace(second_fit, mask=is_wide)
    other = started(replace(second_fit, guess=None), "second_starts")[0]
    return start, Relatively(xp.where(is_wide[:, None], other, start), is_wide)


def _rough(setup: Setup, problem: Problem, noises: tuple[Noise, ...], scale: Array = None) -> Setup:
    """A first fit with these noises. It holds the parameters that they do without."""
    blocks, data = problem.structure.options.blocks, problem.data
    first = Blocks.of(noises, blocks.priors, blocks.reads, blocks.levels, keeps_noise=True)
    settings = blocks.settings(data.settings)
    constants = [
        own.reshape(-1, own.shape[-1])[0] if noise.constants else np.zeros(0)
        for noise, own in zip(noises, blocks.constants(settings), strict=True)
    ]
    scale = settings.scale if scale is None else scale.astype(problem.structure.dtype)
    helpers = setup.model.helpers - {each.name for each in first.parameters}
    places = [each.place for each in blocks.parameters if each.name in helpers]
    is_held = np.isin(np.arange(problem.structure.size), places)
    xp = namespace(*data.bounds)
    held = xp.clip(xp.ones((), data.lower.dtype), *data.bounds)
    lower, upper = (xp.where(is_held, held, limit) for limit in data.bounds)
    flags = problem.structure.per_fit._replace(
        lower=lower.ndim > 1, upper=upper.ndim > 1, settings=scale.ndim > 1, links=None
    )
    problem = Problem(
        replace(problem.structure, per_fit=flags),
        data._replace(
            lower=lower, upper=upper, links=None, settings=first.first_settings(scale, constants)
        ),
        namespace(held, problem.start).where(is_held, held, problem.start),
    )
    problem = problem.with_options(blocks=first, cov="classical", history=False)
    return replace(setup, problem=problem, unstarted=())


def _started(
    setup: Setup, problem: Problem, first: Problem, found: Solution, values: list[tuple[Array, ...]]
) -> Array:
    """`(B, p)`: where the `first` fit ended, with each noise's `values` for its parameters."""
    blocks, numbers = problem.structure.options.blocks, np.arange(problem.structure.size)
    xp = namespace(found.params, problem.start)
    is_kept = np.isin(numbers, [each.place for each in blocks.parameters])
    is_kept = is_kept & fetched(first.data.lower >= first.data.upper)
    # NumPy is several times faster with the fits along the last axis.
    is_kept = xp.atleast_2d(is_kept).T | (found.status > Status.MAX_STEPS)
    start = xp.where(is_kept, problem.start.T, found.params.T.copy())
    for noise, own in zip(blocks.noises, values, strict=True):
        for each, value in zip(noise.parameters, own, strict=False):
            if each.name in setup.unstarted:
                is_found = (numbers == each.place)[:, None] & ((value > 0) & (value < np.inf))
                start = xp.where(is_found, value, start)
    start = xp.clip(start, *(xp.atleast_2d(limit).T for limit in fetched(problem.data.bounds)))
    return start.T.astype(problem.start.dtype).copy()
