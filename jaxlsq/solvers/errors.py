"""The covariance of a solution under its noise, from the factor of (JᵀJ)⁻¹."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array
from jaxlsq.inference.covariance import huber_factor, noise
from jaxlsq.inference.sandwich import adjusted_for_leverage
from jaxlsq.noise.base import Tally
from jaxlsq.portable import flow, xp
from jaxlsq.solvers.algebra import Algebra, Local, block_leverages
from jaxlsq.solvers.curvature import excess_over_observed
from jaxlsq.solvers.factors import dot, inverse_sqrt, safe_inverse, scaled_triangle
from jaxlsq.solvers.objective import Objective, in_basis
from jaxlsq.solvers.settling import LEAST_DOF
from jaxlsq.solvers.whole import VarianceFloor, Whole

FLOOR_ROUNDS = 3
"""Each takes the square root of the factor by which the floor is still too high."""
MOST_GAIN = 1e6
"""That of an output whose points are all outliers, and so add no curvature."""
FEW_DOF = 10
"""With so many, a block's own scores count for as much as those of its level. What their scatter
then adds to the errors is never more than with 30 degrees of freedom."""


def floored(
    objective: Any, algebra: Algebra, params: Array, local: Local, rounds: Array
) -> tuple[Whole, Local]:
    """With the `VarianceFloor` that is consistent with the covariance which it leads to.

    After no `rounds` there is no floor, and the `local` model stands.
    """

    def once_more(carry: Any) -> Any:
        _, following, _, count = carry
        floor, found = _next_floor(objective, algebra, params, following)
        return following, floor, found._replace(cost=local.cost, curves=local.curves), count + 1

    zero, floor = xp.zeros_like(rounds), _first_floor(objective, algebra, params)
    first = floor._replace(least=zero), floor, local, zero
    floor, _, local, _ = flow.while_loop(lambda carry: carry[3] < rounds, once_more, first)
    return objective.weighed(floor=floor), local


def last_floor(objective: Whole, algebra: Algebra, params: Array) -> VarianceFloor:
    """That of `floored`, by a loop that can be differentiated in either mode.

    It is too low to matter in a fit that has no faint bin, and so needs no rounds.
    """
    return lax.fori_loop(
        1,
        FLOOR_ROUNDS,
        lambda _, floor: _next_floor(objective, algebra, params, floor)[0],
        _first_floor(objective, algebra, params),
    )


def _first_floor(objective: Any, algebra: Algebra, params: Array) -> VarianceFloor:
    nothing = (
        objective.blank_root(params) if algebra.has_factor else xp.zeros_like(objective.data.y)
    )
    return VarianceFloor(nothing, xp.ones_like(params[0]))


def _next_floor(
    objective: Any, algebra: Algebra, params: Array, floor: VarianceFloor
) -> tuple[VarianceFloor, Local]:
    found = algebra.evaluate(objective.weighed(floor=floor), params)
    fitted = (objective.lower < objective.upper) & (found.norms > 0)
    return VarianceFloor(algebra.floor_root(objective, found, fitted), 0 * floor.least), found


def with_noise(objective: Whole, tally: Tally, dof: Array) -> Whole:
    """With each block's `noise`, `gain` and `dof` in its settings. `dof` is that of the whole."""
    blocks, settings, count = objective.options.blocks, objective.settings, objective.moments.count
    share = count / xp.maximum(count.sum(), 1) if blocks.levels else 1 + 0 * count
    dof = settings.dof if blocks.is_balanced else dof * share
    gain = xp.ones_like(count)
    if blocks.robust.any():
        has_slopes = blocks.robust & (count > 0)
        slopes, squares, points = (
            xp.where(has_slopes, each, 1) for each in (tally.slopes, tally.square_slopes, count)
        )
        gain = xp.where(has_slopes, huber_factor(slopes, squares, points, dof), 1)
    found = gain * noise(tally.scores, dof)
    if blocks.levels:
        # Their weights are as written, so each adds to the curvature by its mean slope, 1/gain.
        gain = xp.where((gain > 0) & (gain < MOST_GAIN), gain, MOST_GAIN)
        found = xp.sqrt(gain) * noise(blocks.pooled(tally.scores), blocks.pooled(dof / gain))
    if blocks.is_balanced:
        is_robust = (blocks.pooled(blocks.robust) > 0) & ~blocks.is_short
        found = xp.where(is_robust & (found > 0), found, settings.level)
    found = xp.where(blocks.known, 1, found)
    if blocks.fit_levels.any():
        # The most likely level is too low, by the share of the points that the curve has used up.
        # A censored point says little of the level, and one far beyond its limit says nothing.
        hidden = xp.where(blocks.fit_levels, tally.censored, 0)
        count, dof = count - hidden, xp.maximum(dof - hidden + tally.idle, 0)
        dof = xp.where(tally.idle > 0, xp.minimum(dof, count), dof)
        found = xp.where(
            blocks.fit_levels & (objective.moments.count > 0), noise(count, dof), found
        )
    return objective.weighed(noise=found, gain=gain, dof=dof)


def for_errors(objective: Whole) -> Whole:
    """As it is weighed for the covariance, once it is `with_noise`."""
    blocks, settings = objective.options.blocks, objective.settings
    if blocks.is_balanced:
        return objective.weighed("errors", level=settings.noise)
    if blocks.levels:
        # The covariance is then multiplied by the noise of the first block.
        return objective.weighed("errors", level=xp.sqrt(settings.gain / settings.gain[0]))
    return objective.weighed("errors")


def score_ratios(objective: Whole, tally: Tally, leverages: Array) -> Array:
    """`(K,)`: the variance of each block's scores, over what the level that it shares implies.

    One level would make the mean of ψ² the same multiple of that of ψ' in every block. Outliers
    and the scale of a loss change that multiple, so only the squared losses keep one in common.
    """
    blocks, settings = objective.options.blocks, objective.settings
    squares = tally.scores * (settings.gain * safe_inverse(settings.noise)) ** 2
    squares, dof = (
        xp.where(blocks.robust, each, blocks.pooled(xp.where(blocks.robust, 0, each)))
        for each in (squares, objective.moments.count - leverages)
    )
    is_seen = blocks.beside_robust & (dof > LEAST_DOF) & (squares > 0) & (settings.gain < MOST_GAIN)
    squares, dof = xp.where(is_seen, squares, 1), xp.where(is_seen, dof, 1)
    # A loss that has discounted no point is the squared one.
    discounted = blocks.pooled(xp.where(blocks.robust, objective.moments.count - tally.slopes, 0))
    trust = xp.clip(discounted, 0, 1) * dof**2 / (dof**2 + FEW_DOF**2)
    return xp.exp(xp.log(squares / dof) * trust)


def scaled_covariance(
    objective: Whole, algebra: Algebra, params: Array, tally: Tally, cov_root: Any, fitted: Array
) -> Array | None:
    """The factor of the covariance of the `fitted` parameters, from `cov_root`, that of (JᵀJ)⁻¹.

    The objective is `with_noise`.
    """
    if cov_root is None:
        return None
    options, blocks, settings = objective.options, objective.options.blocks, objective.settings
    objective = for_errors(objective)
    if blocks.has_own_errors:
        cov_root = algebra.covariance(algebra.evaluate(objective, params), fitted).cov_root
    at = objective.split(params), objective.split(fitted.astype(params.dtype))
    if not all(each.is_expected for each in blocks.noises):
        excess = excess_over_observed if any(each.is_linear for each in blocks.noises) else _excess
        cov_root = cov_root @ objective.inverse_factor(objective.each(excess, *at, cov_root))
    if options.is_sandwich:
        count, dof = blocks.pooled(objective.moments.count), blocks.pooled(settings.dof)
        inflation = noise(count if options.cov == "HC1" else dof, dof)
        inflation = settings.gain * xp.where(count > 0, inflation, 1)
        pooled = blocks.pooled(tally.scores) / xp.maximum(dof, 1)
        pooled = pooled / settings.noise**2 if blocks.is_balanced else pooled
        scores = objective.weighed(gain=inflation, noise=pooled).each(_scores, *at, cov_root)
        return cov_root @ objective.meat(scores)
    if options.has_block_sandwich:
        leverages = objective.summed(objective.each(block_leverages, *at, cov_root))
        gain = xp.sqrt(score_ratios(objective, tally, leverages))
        scores = objective.weighed(gain=gain).each(_expected_scores, *at, cov_root)
        cov_root = cov_root @ objective.meat(scores)
    if blocks.is_balanced and len(blocks) == 1:
        # Data that the fit passes through say nothing of their noise.
        has_none = (settings.dof[0] <= LEAST_DOF) & (objective.moments.count[0] > 0)
        return cov_root + xp.where(has_none, np.nan, xp.zeros_like(params[0]))
    is_whole = blocks.is_balanced or (blocks.is_known and not blocks.fit_levels.any())
    return cov_root if is_whole else cov_root * settings.noise[0]


def _excess(curve: Objective, params: Array, fitted: Array, cov_root: Array) -> Array:
    """In the factor's basis: the curvature that the steps assumed beyond the observed one."""

    def rows(part: Objective) -> tuple[Array, Any]:
        basis, weighted = part.basis(params, fitted, cov_root)
        excess = jnp.asarray(weighted.excess, params.dtype)
        rests = tuple(own.summed(weighted.residual) for own in weighted.own)
        coupled = [
            (basis * each).sum(axis=1)
            for own in weighted.own
            for each in own.coupling or [0.0] * len(own.score)
        ]
        return basis * (excess * inverse_sqrt(excess, excess > 0)), (rests, coupled)

    found, (rests, coupled) = curve.gram(rows)
    if not rests:
        return found
    # Half of what the steps had too much of, in the row of each of the noises' parameters.
    units = [*np.eye(len(coupled), dtype=params.dtype)]
    along, first = in_basis(curve.own_columns(params, units), fitted, cov_root).T, 0
    halves = [-each for each in coupled]
    for rest in rests:
        columns = rest.rows()
        for i, row in enumerate(rest.information):
            for j, observed in enumerate(row):
                surplus = (dot(columns[i], columns[j]) - observed) / (2 if i == j else 1)
                halves[first + i] += surplus * along[first + j]
        first += len(rest.score)
    half = along.T @ jnp.stack(halves)
    return found + half + half.T


def _scores(curve: Objective, params: Array, fitted: Array, cov_root: Array) -> Array:
    """In that basis: a factor of the variance of the gradient, as the residuals show it.

    The settings have each block's inflation as `gain`, and its pooled variance as `noise`.
    """

    def rows(part: Objective) -> tuple[Array, tuple[()]]:
        basis, weighted = part.basis(params, fitted, cov_root)
        gain, variance = (
            part.blocks.along(part.data.block, a) for a in (part.settings.gain, part.settings.noise)
        )
        scores = basis * adjusted_for_leverage(
            weighted.residual, basis.T, curve.options.cov, variance
        )
        if weighted.own:
            scores += in_basis(part.own_columns(params, weighted.left), fitted, cov_root)
        if weighted.further:
            for row in part.further_rows(params, part.differentiate(params)[1], weighted):
                scores += in_basis(row[:-1] * row[-1], fitted, cov_root)
        return scores * gain, ()

    return _with_priors(curve, curve.triangle(rows)[0], params, fitted, cov_root)


def _expected_scores(curve: Objective, *at: Array) -> Array:
    """Likewise, if the scores of each block have the settings' `gain` as their deviation."""

    def rows(part: Objective) -> tuple[Array, tuple[()]]:
        return part.basis(*at)[0] * part.blocks.along(part.data.block, part.settings.gain), ()

    return _with_priors(curve, curve.triangle(rows)[0], *at)


def _with_priors(curve: Objective, root: Array, *at: Array) -> Array:
    """The variance of a prior is as it was stated."""
    if not curve.blocks.priors.count:
        return root
    return scaled_triangle(jnp.hstack([root, curve.prior_basis(*at)]))
