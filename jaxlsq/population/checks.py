"""Refuses a maximum that is not an estimate of the population, as curves drawn from it show.

Two things can make it so. The distribution may reach values at which no curve is possible, so that
the likelihood draws it in. Or each curve's own parameters may take a bias from its few counts or
censored points, which more curves do not lessen (Neyman and Scott, 1948).
"""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.batch.evaluate import evaluate
from jaxlsq.batch.simulation import simulated
from jaxlsq.noise.counts import SOFT_WALL
from jaxlsq.population.estimates import Estimate
from jaxlsq.population.marginal import Scoring, evaluated, scores
from jaxlsq.population.maximum import Maximum
from jaxlsq.population.members import Members
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.solvers.objective import Objective
from jaxlsq.status import Role

MOST_BIAS = 1.0
"""In errors. A 95% interval then holds the truth 83% of the time."""
CHANCE = 3
"""A bias must exceed that by so many times the error with which the draws measure it."""
DRAWS, LEAST_DRAWS, MOST_DRAWS = 16, 2**10, 2**15
"""For each curve, and in all. Every curve has at least one."""


def _is_censored(members: Members) -> bool:
    return bool(members.tallies(members.problem.start)[2].any())


def _drawn(members: Members, point: Array, least: int, rng: np.random.Generator) -> Members:
    """At least so many, which start at new random parameters. Those may be beyond their bounds."""
    times, at = -(-least // len(members)), members.coordinates.at(point)
    if times > 1:
        members = members.take(np.argsort(members.rank).repeat(times))
        members = replace(members, rank=np.arange(len(members)))
    params, coordinates = np.array(members.problem.start), members.coordinates
    normal = rng.standard_normal((members.rank.max() + 1, len(at.factor)))[members.rank]
    params[:, coordinates.common] = at.centre[coordinates.common]
    params[:, coordinates.random] += normal @ at.factor.T
    return replace(members, problem=members.problem.with_start(params))


@dataclass(frozen=True)
class _Judging:
    """Gives whether the model is NaN, and whether the mean of a count is beyond its range."""

    passes = 64

    def __call__(self, curve: Objective, params: Array) -> tuple[Array, Array]:
        params, blocks = jnp.clip(params, curve.lower, curve.upper), curve.blocks

        def sums(part: Objective) -> Array:
            points = part.points_at(params)
            counts = points.weighted(points.mean) * points.weight
            terms = jnp.isnan(counts).astype(counts.dtype), jnp.minimum(counts, 0) ** 2
            return jnp.stack([blocks.summed(part.data.block, each) for each in terms])

        (undefined, depth), cost = curve.total(sums), curve.own_tally(params).cost
        is_count = np.array([noise.is_count for noise in blocks.noises])
        is_beyond = is_count & ((depth > SOFT_WALL) | jnp.isnan(cost))
        return undefined.sum(), is_beyond.astype(cost.dtype).sum()


def check_reach(members: Members, point: Array) -> None:
    """The bias is the step to the maximum for a distribution that is cut off there."""
    if members.is_gaussian:
        return
    drawn, count = _drawn(members, point, LEAST_DRAWS, np.random.default_rng(0)), len(members)
    coordinates, params = drawn.coordinates, drawn.problem.start
    undefined, beyond = drawn.each(_Judging(), (), params)
    # An own parameter may be able to bring a mean back.
    is_impossible = (undefined > 0) | ((beyond > 0) & (not drawn.moving))
    if not is_impossible.any():
        return
    at, slopes = coordinates.at(point), coordinates.slopes(point)[1]
    random, inverse = coordinates.random, drawn.prior_rows(at)[:, coordinates.random]
    normal = (params - at.centre)[:, random] @ inverse.T
    by_factor = normal[:, :, None] * normal[:, None] - np.eye(len(random))
    score = normal @ inverse @ slopes.centre[:, random].T
    score += np.tensordot(by_factor, inverse @ slopes.factor, ((1, 2), (1, 2)))
    # Where the data say little of a parameter, its score is far larger than theirs.
    unit = np.sqrt(count * np.mean(score**2, axis=0))
    each = (is_impossible - is_impossible.mean())[:, None] * score * count / unit
    bias = abs(each.mean(axis=0)) - each.std(axis=0) / np.sqrt(len(each))
    if not (bias > MOST_BIAS).any():
        return
    name = coordinates.free.name(random[np.argmax(abs(normal[is_impossible].mean(axis=0)))])
    fault = "the model is NaN" if undefined.any() else "the mean of a count is out of its range"
    raise ValueError(
        f"The distribution of {name} reaches values at which {fault}, in {is_impossible.mean():.1%}"
        f" of its draws, so it would come out too narrow. Give {name} its bounds, or fit its "
        "logarithm."
    )


def _observed(
    drawn: Members, estimate: Estimate, table: Solution, rng: np.random.Generator
) -> Members:
    """With new data about their starts."""
    problem = drawn.problem.with_start(np.clip(drawn.problem.start, *drawn.problem.data.bounds))
    data, blocks = problem.data, problem.structure.options.blocks
    fitted: Array = evaluate(problem, gradients=False, traced=False)[0]
    block = 0 if data.block is None else data.block.astype(int)
    level = drawn.coordinates.at(estimate.point).level[block]
    # These are the residuals of a noise that is not known, which is drawn from its residuals.
    y = rng.normal(fitted, level * data.points(data.y).sigma) + 0 * data.y
    names = "dof", "pooled_dof", "sse", "settings"
    rows = {name: getattr(table, name)[drawn.index] for name in names}
    priors = blocks.priors.residuals(data.prior, problem.start) if blocks.priors.count else None
    problem = simulated(
        problem.with_per_fit(y=y.astype(data.y.dtype)), fitted, priors,
        SimpleNamespace(**rows), 1, rng,
        is_strict=False, shrinkage=np.ones(y.shape),
    )  # fmt: skip
    return replace(drawn, problem=problem, rivals=np.nan * drawn.rivals, first_sited=None)


def check_own(best: Maximum, estimate: Estimate, table: Solution) -> None:
    """The bias is the step that the estimates would take, for curves of which they are true."""
    members, rng = best.members, np.random.default_rng(0)
    noises = members.problem.structure.options.blocks.noises
    if not (members.moving and (any(noise.is_count for noise in noises) or _is_censored(members))):
        return
    drawn = _drawn(members, estimate.point, min(DRAWS * len(members), MOST_DRAWS), rng)
    drawn = _observed(drawn, estimate, table, rng)
    coordinates, is_free = drawn.coordinates, estimate.roles == Role.FREE
    cov_root: Array = Scoring(best.correction).covariance(best.local, is_free).cov_root
    drawn = drawn.sited_at(coordinates.at(estimate.point))
    each = scores(drawn, evaluated(drawn, estimate.point))
    each = each[np.isfinite(each).all(axis=1)] @ cov_root @ cov_root.T * len(best.members)
    each = (each / np.linalg.norm(cov_root, axis=1))[:, : len(coordinates.names)]
    bias = abs(each.mean(axis=0))
    excess = np.nan_to_num(bias - CHANCE * each.std(axis=0) / np.sqrt(len(each)))
    if (excess := excess * is_free[: len(bias)]).max() > MOST_BIAS:
        worst, own = excess.argmax(), ", ".join(map(coordinates.free.name, drawn.moving))
        raise ValueError(
            f"The curves have too few counts or uncensored points for each to have its own {own}: "
            f"that biases {coordinates.names[worst]} by about {bias[worst]:.0f} standard errors. "
            f"Make {own} random or shared."
        )
