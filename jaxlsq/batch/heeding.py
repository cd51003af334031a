"""A second start for a ready model, whose own guess knows nothing of ties and priors.

Ties and priors tell like terms apart, so those may have to change places. And a prior may mean
another feature of the curve than the one that the guess took, which a guess near the priors finds.
A width that is given may hold its term to the wrong peak, which a guess with any widths avoids.
The second start is kept only if its fit is the better, so terms otherwise keep their usual order.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array, namespace
from jaxlsq.batch.evaluate import evaluate
from jaxlsq.batch.second_try import Solve, constant, judged
from jaxlsq.devices import fetched
from jaxlsq.problem.problem import Problem
from jaxlsq.problem.ready import NEAR
from jaxlsq.problem.setup import Setup

SWEEPS = 2
"""Each tries to exchange every pair of like terms."""
BETTER = 1.0
"""In variances of the noise: what another start must gain."""


@np.errstate(all="ignore")
def heeded(setup: Setup, start: Array, solve: Solve, *, traced: bool) -> Array:
    """The starts `(B, p)`; the very same array, if they are all to stay."""
    if setup.guess is None or not setup.guess.is_constrained:
        return start
    problem = constant(setup.problem.with_start(start).with_options(history=False))
    xp, (other, is_tried) = jax.numpy if traced else np, _second_start(setup, problem, traced)
    is_tried = is_tried & (True if setup.mask is None else setup.mask)
    if not (traced or is_tried.any()):
        return start
    fits = np.arange(problem.count) if traced else np.flatnonzero(is_tried)
    some = replace(some := problem.take(fits), data=fetched(some.data))
    both = xp.stack([some.start, other[fits]], axis=1).reshape(2 * len(fits), -1)
    tries = some.take(np.arange(len(fits)).repeat(2)).with_start(both)
    found = solve(tries, is_tried[fits].repeat(2))[0]
    before, after = (jax.tree.map(lambda a, i=i: a[i::2], found) for i in (0, 1))
    is_better = judged(some, before, after, BETTER)[0]
    if not traced:
        is_better = np.isin(np.arange(problem.count), fits[is_better])
    return xp.where(is_better[:, None], other, start) if traced or is_better.any() else start


def _second_start(setup: Setup, problem: Problem, traced: bool) -> tuple[Array, Array]:
    """`(B, p)`, and the fits `(B,)` for which it is another."""
    guess, first, names = setup.guess, problem.start, setup.model.free.names
    assert guess is not None
    xp, priors = jax.numpy if traced else np, problem.structure.options.blocks.priors
    # A parameter that is an array belongs to a function of the user's, and is not guessed.
    values = {k: xp.reshape(v, -1) for k, v in guess.values.items() if np.shape(v) == setup.batch}

    def flat(values: dict[str, Array]) -> Array:
        if guess.any_widths:
            # The limits that a bound on an fwhm implies are not among the problem's own.
            pairs = {k: pair for k, pair in guess.limits.items() if None not in pair}
            values = {k: xp.clip(v, *pairs[k]) if k in pairs else v for k, v in values.items()}
        columns = [values[k] if k in guess.names else first[:, i] for i, k in enumerate(names)]
        return xp.clip(xp.stack(columns, axis=1), *fetched(problem.data.bounds)).astype(first.dtype)

    if guess.any_widths:
        free = guess.any_widths().values
        values = {k: xp.reshape(free[k], -1) for k in values}
    is_far = np.zeros(problem.count, bool)
    if priors.count and guess.near_priors:
        is_far = (abs(priors.residuals(fetched(problem.data.prior), first)) > NEAR).any(axis=1)
        if traced or is_far.any():
            near = guess.near_priors().values
            values = {k: xp.where(is_far, xp.reshape(near[k], -1), v) for k, v in values.items()}
    values, has_moved = _arranged(
        values, guess.like_terms, lambda values: _misfit(problem, flat(values), traced)
    )
    if guess.any_widths:
        has_moved = (
            _misfit(problem, flat(values), traced) < _misfit(problem, first, traced) - BETTER
        )
    return flat(values), is_far | has_moved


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
