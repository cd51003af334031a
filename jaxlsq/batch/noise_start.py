"""Starts for a fit whose noise has parameters, from a first fit by least squares.

Far from the data, a likelihood can explain the misfit as noise; least squares cannot.
"""

from dataclasses import replace

import numpy as np

from jaxlsq.arrays import Array, namespace
from jaxlsq.batch.second_try import constant
from jaxlsq.devices import fetched
from jaxlsq.noise.blocks import Blocks
from jaxlsq.noise.parameters import Sizes
from jaxlsq.problem.problem import Problem
from jaxlsq.problem.setup import Setup
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.status import Status


def rough(setup: Setup) -> Setup | None:
    """The first fit, which holds the parameters that it does without; None if none is needed."""
    if not setup.unstarted:
        return None
    problem = constant(setup.problem)
    blocks, data = problem.structure.options.blocks, problem.data
    if (noises := tuple(noise.rough for noise in blocks.noises)) == blocks.noises:
        return None
    first = Blocks.of(noises, blocks.priors, blocks.reads, blocks.levels, keeps_noise=True)
    settings = blocks.settings(data.settings)
    constants = [
        own.reshape(-1, own.shape[-1])[0] if noise.constants else np.zeros(0)
        for noise, own in zip(noises, blocks.constants(settings), strict=True)
    ]
    helpers = setup.model.helpers - {each.name for each in first.parameters}
    places = [each.place for each in blocks.parameters if each.name in helpers]
    is_held = np.isin(np.arange(problem.structure.size), places)
    xp = namespace(*data.bounds)
    held = xp.clip(xp.ones((), data.lower.dtype), *data.bounds)
    lower, upper = (xp.where(is_held, held, limit) for limit in data.bounds)
    flags = problem.structure.per_fit._replace(
        lower=lower.ndim > 1, upper=upper.ndim > 1, links=None
    )
    problem = Problem(
        replace(problem.structure, per_fit=flags),
        data._replace(
            lower=lower,
            upper=upper,
            links=None,
            settings=first.first_settings(settings.scale, constants),
        ),
        namespace(held, problem.start).where(is_held, held, problem.start),
    )
    problem = problem.with_options(blocks=first, cov="classical", history=False)
    return replace(setup, problem=problem, unstarted=())


@np.errstate(all="ignore")
def started(setup: Setup, first: Setup, found: Solution) -> Array:
    """`(B, p)`: where the `first` fit ended, with the starts that its noise suggests."""
    problem, before = constant(setup.problem), first.problem.structure.options.blocks
    blocks = problem.structure.options.blocks
    (lower, upper), weight = fetched((problem.data.bounds, problem.data.weight))
    xp, numbers = namespace(found.params, problem.start), np.arange(problem.structure.size)
    is_kept = np.isin(numbers, [each.place for each in blocks.parameters])
    is_kept = is_kept & fetched(first.problem.data.lower >= first.problem.data.upper)
    has_ended = (found.status <= Status.MAX_STEPS)[:, None]
    start = xp.where(has_ended & ~is_kept, found.params, problem.start)
    levels = before.settings(found.settings).noise
    for i, (block, noise) in enumerate(zip(setup.blocks, blocks.noises, strict=True)):
        own = weight if weight.shape[-1] == 1 else weight[..., block.first : block.end]
        sizes = Sizes(problem.data.y[:, block.first : block.end], own)
        for each, value in zip(noise.parameters, noise.starts(levels[:, i], sizes), strict=False):
            value = fetched(value)
            if each.name in setup.unstarted:
                is_found = (numbers == each.place) & ((value > 0) & (value < np.inf))[:, None]
                start = xp.where(is_found, value[:, None], start)
    return xp.clip(start, lower, upper).astype(problem.start.dtype)
