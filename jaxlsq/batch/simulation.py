"""Data drawn about a solution, as its errors assume that the real data were."""

from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.noise.base import Noise, Points
from jaxlsq.noise.serial import Serial
from jaxlsq.problem.problem import Problem


def simulated(
    problem: Problem,
    fitted: Array,
    prior_residuals: Array | None,
    solution: Any,
    samples: int,
    rng: np.random.Generator,
    *,
    is_strict: bool = True,
    shrinkage: Array | None = None,
) -> Problem:
    """For each fit, `samples` data sets about its `fitted` values, where the `problem` starts.

    A noise that is known is drawn. Else the residuals get random signs, for a sandwich; or they are
    drawn with replacement, from all the curves if those are a global fit's. The `solution` has
    `dof`, `pooled_dof`, `sse` and `settings`. Unless it `is_strict`, a noise that cannot be drawn
    gets signs too. The fit has left this `shrinkage` `(B, n)` of each residual; by default, the
    same of each.
    """
    options, data = problem.structure.options, problem.structure.widened(problem.data)
    blocks, is_pooled = options.blocks, solution.pooled_dof is not None
    dof = np.reshape(solution.pooled_dof if is_pooled else solution.dof, (-1, 1))
    dof = blocks.settings(solution.settings).dof if blocks.is_balanced or blocks.levels else dof
    every = [np.broadcast_to(each, data.y.shape) for each in data.points(fitted)[:-1]]
    every[-1] = every[-1] & np.isfinite(fitted) & np.isfinite(solution.sse)[:, None]
    y = np.empty((problem.count, samples, problem.points), data.y.dtype)
    settings = blocks.at(solution.settings, problem.start, data.prior)
    noises = blocks.for_new_data(jax.tree.map(lambda array: array[:, None], settings))
    for i, noise in enumerate(noises):
        here: Any = slice(None) if data.block is None else data.block == i
        is_drawn = noise.is_known and (is_strict or noise.can_draw)
        is_own = is_drawn and (noise.parameters or noise.constants)
        rows = 1 if is_pooled and not is_own else problem.count
        points = Points(*(each[:, here].reshape(rows, 1, -1) for each in every))
        free = dof[:, min(i, dof.shape[1] - 1)]
        free = np.nanmax(free, keepdims=True) if is_pooled else free
        count = np.maximum(points.used.sum(axis=-1, keepdims=True), 1)
        left = np.sqrt(np.maximum(free, 1)[:, None, None] / count)
        left = left if shrinkage is None else shrinkage[:, here].reshape(rows, 1, -1)
        drawn = _of_block(noise, points, left, samples, rng, is_drawn, options.cov != "classical")
        if isinstance(noise, Serial):
            links = np.asarray(data.links)[..., here].reshape(-1, 2, 1, drawn.shape[-1])
            before = links[:, 0].astype(int) + np.arange(drawn.shape[-1])
            drawn = noise.correlated(drawn, points, before, links[:, 1])
        y[..., here] = (
            drawn.reshape(rows, samples, problem.count // rows, -1)
            .swapaxes(1, 2)
            .reshape(problem.count, samples, -1)
        )
    draws = problem.take(np.arange(problem.count).repeat(samples))
    draws = draws.with_per_fit(y=y.reshape(-1, problem.points))
    return with_priors_drawn(draws, prior_residuals, rng, is_pooled=is_pooled)


def _of_block(
    noise: Noise, points: Points, shrinkage: Array, samples: int, rng: np.random.Generator,
    is_drawn: bool, has_signs: bool,
) -> Array:  # fmt: skip
    """`(B, samples, n)`, for points `(B, 1, n)`."""
    used, shape = points.used, (len(points.y), samples, points.y.shape[-1])
    if is_drawn:
        return np.where(
            used,
            noise.draw(
                rng, np.where(used, points.mean, 0.5), np.where(used, points.sigma, 1), shape
            ),
            np.nan,
        )
    count = np.maximum(used.sum(axis=-1, keepdims=True), 1)
    residual = -points.residual / shrinkage
    # Signs leave the length of each vector as it is.
    if has_signs or noise.is_known or noise.vectors:
        drawn = residual * rng.choice([-1.0, 1.0], shape)
    else:
        if noise.is_likelihood:
            residual = residual - residual.sum(axis=-1, keepdims=True) / count
        packed = np.take_along_axis(residual, np.argsort(~used, axis=-1, stable=True), axis=-1)
        drawn = np.take_along_axis(packed, rng.integers(count, size=shape), axis=-1)
    return np.where(used, points.mean + drawn * points.sigma, np.nan)


def with_priors_drawn(
    draws: Problem, residuals: Array | None, rng: np.random.Generator, *, is_pooled: bool
) -> Problem:
    """A prior stands for an earlier measurement, so it is drawn again too, about the solution.

    The `residuals` `(B, k)` of the priors are those of the fits, each of which has several draws.
    """
    if residuals is None:
        return draws
    priors, fits = draws.structure.options.blocks.priors, len(residuals)
    noise = rng.standard_normal((fits, draws.count // fits, priors.count))
    if is_pooled:
        noise = np.where(priors.is_shared[: priors.count], noise[0], noise)
    by = (residuals[:, None] + noise).reshape(draws.count, -1)
    return draws.with_per_fit(prior=priors.moved(draws.data.prior, by))
