"""A second start for a ready model, whose own guess knows nothing of ties and priors.

Ties and priors tell like terms apart, so those may have to change places. And a prior may mean
another feature of the curve than the one that the guess took, which a guess near the priors finds.
The second start is kept only if its fit is the better, so terms otherwise keep their usual order.
"""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array, namespace
from jaxlsq.batch import comparing
from jaxlsq.batch.evaluate import evaluate
from jaxlsq.devices import fetched
from jaxlsq.problem.problem import Problem
from jaxlsq.problem.ready import NEAR
from jaxlsq.problem.setup import Setup
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.status import Status

SWEEPS = 2
"""Each tries to exchange every pair of like terms."""
BETTER = 1.0
"""In variances of the noise: what another start must gain."""


@np.errstate(all="ignore")
def heeded(
    setup: Setup, start: Array, solve: Callable[[Problem, Array], Solution], *, traced: bool
) -> Array:
    """The starts `(B, p)`; the very same array, if they are all to stay."""
    guess, problem = setup.guess, setup.problem.with_options(history=False, cov="classical")
    if guess is None or not guess.is_constrained:
        return start
    data, first = jax.lax.stop_gradient((problem.data, start)) if traced else (problem.data, start)
    problem, count = Problem(problem.structure, data, first), problem.count
    xp, priors = jax.numpy if traced else np, problem.structure.options.blocks.priors
    names = [name for name in setup.model.free.names if name in guess.names]
    places = np.array([*map(setup.model.free.names.index, names)], int)

    def flat(values: dict[str, Array]) -> Array:
        each = dict(zip(places.tolist(), (values[name] for name in names), strict=True))
        columns = [each.get(i, first[:, i]) for i in range(first.shape[1])]
        return xp.clip(xp.stack(columns, axis=1), *fetched(data.bounds)).astype(first.dtype)

    values, is_far = (
        {k: xp.reshape(v, (count,)) for k, v in guess.values.items() if np.size(v) == count},
        np.zeros(count, bool),
    )
    if priors.count and guess.near_priors:
        is_far = (abs(priors.residuals(fetched(data.prior), first)) > NEAR).any(axis=1)
        if traced or is_far.any():
            near = guess.near_priors().values
            values = {k: xp.where(is_far, xp.reshape(near[k], -1), v) for k, v in values.items()}
    values, has_moved = _arranged(
        values, guess.like_terms, lambda v: _misfit(problem, flat(v), traced)
    )
    is_tried = (is_far | has_moved) & (True if setup.mask is None else setup.mask)
    if not (traced or is_tried.any()):
        return start
    fits = np.arange(count) if traced else np.flatnonzero(is_tried)
    both = xp.stack([first, other := flat(values)], axis=1)[fits].reshape(2 * len(fits), -1)
    found = solve(problem.take(fits.repeat(2)).with_start(both), is_tried[fits].repeat(2))
    found = jax.tree.map(lambda a: a.reshape(len(fits), 2, *a.shape[1:]), found)
    blocks = problem.structure.options.blocks
    old, new = xp.where(
        found.status == Status.CONVERGED, comparing.misfits(blocks, found), np.inf
    ).T
    is_better = new < old - BETTER * comparing.variance(blocks, new, found.dof[:, 1])
    if not traced:
        is_better = np.isin(np.arange(count), fits[is_better])
    return xp.where(is_better[:, None], other, start) if traced or is_better.any() else start


def _arranged(
    values: dict[str, Array], like_terms: list[list[Any]], misfit: Callable[[Any], Array]
) -> tuple[dict[str, Array], Array]:
    """With like terms exchanged wherever that lowers the misfit, and for which fits any were."""
    pairs = [pair for like in like_terms for pair in itertools.combinations(like, 2)]
    if not pairs:
        return values, np.False_
    least = first = misfit(values)
    for a, b in pairs * min(SWEEPS, len(pairs)):
        names = zip(a.names + b.names, b.names + a.names, strict=True)
        other = values | {name: values[partner] for name, partner in names}
        xp = namespace(found := misfit(other))
        is_better = found < least - BETTER
        values = {k: xp.where(is_better, other[k], v) for k, v in values.items()}
        least = xp.where(is_better, found, least)
    return values, least < first


def _misfit(problem: Problem, start: Array, traced: bool) -> Array:
    """`(B,)`: at a start, minus twice the log-likelihood as if the noise were Gaussian."""
    blocks, data = problem.structure.options.blocks, fetched(problem.data)
    points = data.points(evaluate(problem.with_start(start), gradients=False, traced=traced)[0])
    xp, found = namespace(points.mean), (points.residual**2).sum(axis=1)
    if not (blocks.is_known and blocks.is_least_squares):
        found = points.used.sum(axis=1) * xp.log(found)
    if blocks.priors.count:
        found = found + (blocks.priors.residuals(data.prior, start) ** 2).sum(axis=1)
    return xp.where(xp.isnan(found), np.inf, found)
