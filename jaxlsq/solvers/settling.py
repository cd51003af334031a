"""What changes while a loss is minimised: robust scales, levels of noise, and walls.

The fit is run, these `Settings` are found again from its residuals, and that is repeated until they
stay. `run(objective, state, history, steps)` minimises the loss as it stands, for so many steps.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.inference import losses
from jaxlsq.inference.covariance import noise
from jaxlsq.noise import counts
from jaxlsq.noise.blocks import Settings
from jaxlsq.portable import flow, select, solver_loop, xp
from jaxlsq.problem.options import Options
from jaxlsq.solvers.algebra import Algebra, Local
from jaxlsq.solvers.factors import lengths, safe_inverse
from jaxlsq.solvers.levenberg import Minimiser
from jaxlsq.solvers.objective import Objective
from jaxlsq.solvers.state import RUNNING, State
from jaxlsq.solvers.threshold import may_cross
from jaxlsq.solvers.whole import Whole
from jaxlsq.status import Status

MOST_ROUNDS = 60
SHORT_ROUNDS, SHORT_STEPS = 12, 2
"""The first rounds end after so many steps: a minimum is not worth finding while the loss moves."""
PROPORTIONAL = 0.01
"""Two rounds shrink a setting alike if their ratios differ by under this share of the shrinking."""
SECANT_FROM, SECANT_SLOPES, SURE_FROM = 0.3, (-3, 0.8, 0.99), 10
"""A setting that has moved by under this share is extrapolated. The slope is at least the first of
these, and at most the second; or the third, if the move was over so many tolerances."""
FIRMING = 3
"""Each round multiplies the compliance by so many times its own root. If the wall is curved, the
fit then stays behind it and does not lose sight of it: its depth is as the compliance, the bend as
the square."""
SETTING_SLACK = 2
"""A scale or level that changes by a share δ moves a fit by under δ errors over this."""
SCALE_ROUNDINGS = 1e3
"""A setting cannot settle to fewer roundings than this, whatever the tolerance."""
LEAST_DOF = 0.5
"""A block that the fit passes through is left this much, so that its level is finite."""
NO_DOF = 1e-6
"""Degrees of freedom under this share of the points are rounding."""
LEAST_LEVEL = 1e-7
"""As a share of the spread of y. A block that is fitted exactly would get all the weight."""
WALL_POWER = 0.6
"""A value is on its wall within eps to this of its terms, even if the fit is exact."""
FIRST_WIDTH, NARROWING, LAST_WIDTH = 2.0, 0.5, 0.1
"""That of a wall, as a share of the least error that its value could have. A narrow one holds the
steps back, but brings the value to its place by two digits a round."""


class Settled(NamedTuple):
    state: State
    local: Local
    history: Array | None
    settings: Settings
    earlier: tuple[Settings, Settings]
    """Those with which the last round began, and those that it found."""
    again: Array
    count: Array


def settles(options: Options, *, firms_wall: bool) -> bool:
    """Whether a fit with these options has any setting to find."""
    blocks = options.blocks
    has_levels = blocks.is_balanced and not options.held
    has_walls = blocks.priors.walls > 0 or (blocks.has_wall and firms_wall)
    return options.held != "settings" and bool(blocks.rescaled.any() or has_levels or has_walls)


def soft(objective: Whole) -> Whole:
    """With the wall under Poisson means as it is at first."""
    if objective.settings.compliance is None or objective.options.held == "settings":
        return objective
    return objective.weighed(compliance=np.full(1, counts.SOFT_WALL, objective.lower.dtype))


def settle(
    minimiser: Minimiser, run: Callable[..., Any], state: State, history: Any, *, firms_wall: bool
) -> Settled:
    """The first scale and levels are large, and they tighten as the fit improves.

    A Poisson fit that leans on its wall goes on with a firmer one, if it `firms_wall`.
    """
    objective, algebra, blocks = minimiser.objective, minimiser.algebra, minimiser.options.blocks
    enough = max(minimiser.tolerance, SCALE_ROUNDINGS * minimiser.eps)
    may_be_short = bool(blocks.rescaled.any()) and not (blocks.priors.walls or blocks.has_wall)
    ties = _ties(objective)
    if blocks.priors.walls:
        # The forces begin at zero, so a fit that rests on a wall has to find it again.
        state = select(state.has_settled, state.reopened(), state)

    def refit(last: Settled) -> Settled:
        current, old = objective.weighed(settings=last.settings), last.settings
        is_short = (last.count < SHORT_ROUNDS) & may_be_short
        state, local, history = run(
            current, last.state, last.history, xp.where(is_short, SHORT_STEPS, np.inf)
        )
        found = new = estimated(current, algebra, state.params, local, ties)
        is_cut, moves = is_short & (state.verdict == RUNNING), xp.array(False)
        for name in ("scale", "level"):
            if (after := getattr(new, name)) is not (before := getattr(old, name)):
                was, gave = (getattr(each, name) for each in last.earlier)
                further = _extrapolated(was, gave, before, after, last.count, enough)
                change = xp.maximum(abs(after - before), abs(further - before))
                moves |= (change > SETTING_SLACK * enough * before).any()
                new = new._replace(**{name: further})
        if minimiser.minds_threshold and blocks.rescaled.any():
            change = xp.maximum(abs(found.scale - old.scale), abs(new.scale - old.scale))
            change = xp.maximum(change / old.scale - SCALE_ROUNDINGS * minimiser.eps, 0)
            moves |= may_cross(current, state.params, change**2, state.has_settled & ~moves)
        following = state.reopened()
        following = following._replace(damping=xp.where(is_cut, state.damping, following.damping))
        if blocks.has_wall and firms_wall:
            compliance, firm = old.compliance[0], counts.firm_wall(objective.lower.dtype)
            leans = (compliance > firm) & (current.tally(state.params).negative.sum() > 0)
            ratio = xp.where(leans, FIRMING * xp.sqrt(compliance), 1)
            # The wall lengthens the columns, and must not bring more damping or a higher peak.
            peak = xp.where(compliance < counts.SOFT_WALL, last.state.peak, state.peak)
            state = state._replace(peak=peak)
            following = following._replace(peak=peak, damping=ratio * following.damping)
            new, moves = (
                new._replace(compliance=xp.maximum(ratio * old.compliance, firm)),
                moves | leans,
            )
        if blocks.priors.walls:
            variance = minimiser.yardsticks(state, local).variance
            share = xp.maximum(
                FIRST_WIDTH * xp.exp(math.log(NARROWING) * (last.count + 1)), LAST_WIDTH
            )
            force, width, is_off = _walls(
                current, algebra, state.params, enough * xp.sqrt(variance), share
            )
            new, moves = new._replace(force=force, width=width), moves | is_off
            # Bounds that cannot all be met leave no minimum.
            fails = is_off & state.has_settled & (last.count >= MOST_ROUNDS)
            state = state._replace(verdict=xp.where(fails, Status.MAX_STEPS, state.verdict))
            local = local._replace(cost=xp.where(fails, np.inf, local.cost))
        again = is_cut | state.has_settled & moves & (last.count < MOST_ROUNDS)
        settings = select(again, new, old._replace(dof=new.dof))
        return Settled(
            select(again, following, state),
            local,
            history,
            settings,
            (old, found),
            again,
            last.count + 1,
        )

    blank, first = algebra.blank(state.params), _first(objective, algebra, state.params, ties)
    return solver_loop(
        lambda last: last.again,
        refit,
        Settled(state, blank, history, first, (first, first), xp.array(True), blank.cost),
    )


def _extrapolated(
    was: Array, gave: Array, now: Array, gives: Array, count: Array, noise: float
) -> Array:
    """Towards the setting that gives itself, by the secant through two rounds."""
    is_near = (abs(now - was) < SECANT_FROM * now) & (abs(gives - now) < SECANT_FROM * now)
    # With exact data the residuals shrink with the scale, and zero is what gives itself.
    vanishes = (abs(gives * was - gave * now) < PROPORTIONAL * (now - gives) * was) & (now < was)
    is_near = (is_near | vanishes) & (now != was)
    slope = xp.where(is_near, (gives - gave) / xp.where(is_near, now - was, 1), 0)
    # Rounds that end within their `noise` of each other cannot tell a slope that is nearly one.
    is_sure = abs(now - was) > SURE_FROM * noise * now
    slope = xp.maximum(slope, SECANT_SLOPES[0])
    slope = xp.minimum(slope, xp.where(is_sure, SECANT_SLOPES[2], SECANT_SLOPES[1] + 0 * now))
    # A median can make the iteration cycle, so late changes are halved.
    slope = xp.where((count > MOST_ROUNDS // 3) & ~vanishes, -1, slope)
    least = gives * xp.where(vanishes, 0.1, 1 - SECANT_FROM / 2 + 0 * now)
    return xp.minimum(
        xp.maximum(now + (gives - now) / (1 - slope), least), gives * (1 + SECANT_FROM / 2)
    )


def _first(objective: Whole, algebra: Algebra, params: Array, ties: dict[int, Array]) -> Settings:
    """The spreads of y as levels already make a fit of several blocks free of their units."""
    objective, blocks = soft(objective), objective.options.blocks
    # A start may meet most of the equations exactly, as zeros do those of a penalty.
    zero = xp.zeros_like(params[:1])
    ties = {i: xp.maximum(n, objective.count_sizes(params, i, zero)[0]) for i, n in ties.items()}
    objective = objective.weighed(
        scale=_scales(objective, params, ties, _magnitudes(objective, params))
    )
    if blocks.is_balanced and not objective.options.held:
        count, spread = objective.moments.count, _spreads(objective)
        squares = objective.moments.squares
        if not objective.options.has_y:
            squares = objective.tally(params).sse
        size = xp.sqrt(blocks.pooled(squares) / xp.maximum(blocks.pooled(count), 1))
        spread = xp.where(blocks.is_short, size, spread) if blocks.short else spread
        level = xp.where(spread > 0, spread, xp.where(size > 0, size, 1))
        objective = objective.weighed(level=xp.where(blocks.known, 1, level), dof=count)
    if blocks.priors.walls:
        width = _walls(objective, algebra, params, 0.0, FIRST_WIDTH)[1]
        objective = objective.weighed(force=0 * width, width=width)
    return objective.settings


def _spreads(objective: Whole) -> Array:
    """`(K,)`: the scatter of the weighted y about their mean."""
    count, squares, _, weights, values = flow.stop_gradient(objective.moments)
    rest = squares - values * (values * safe_inverse(weights))
    is_resolved = rest > SCALE_ROUNDINGS * float(np.finfo(rest.dtype).eps) * squares
    pooled = objective.options.blocks.pooled
    return xp.sqrt(pooled(xp.where(is_resolved, rest, 0)) / xp.maximum(pooled(count), 1))


def _ties(objective: Whole) -> dict[int, Array]:
    """For each block whose scale is estimated, how many of its y are on a plateau.

    One that has over a quarter of them, at either end, has a quartile.
    """

    def of_block(i: int) -> Array:
        count = objective.moments.count[i]
        if not objective.options.has_y:
            return 0 * count
        ranks = (
            xp.floor(xp.maximum(count - 1, 0) * xp.full(2, q, count.dtype)) for q in (0.25, 0.75)
        )
        near = objective.moments.sizes[i] / xp.maximum(count, 1)
        quartiles = xp.stack([objective.ranked_sizes(None, i, each, near)[0] for each in ranks])
        ties = objective.count_sizes(None, i, quartiles)
        ties = xp.where(ties > 2 * objective.options.blocks.noises[i].length, ties, 0)
        return xp.where(quartiles[0] == quartiles[1], ties[0], ties.sum())

    return {int(i): of_block(int(i)) for i in np.flatnonzero(objective.options.blocks.rescaled)}


def _magnitudes(objective: Whole, params: Array) -> Array:
    """`(K,)`: the lengths of the weighted y, without what outliers add to those of robust blocks.

    Else one wild value, such as a file's fill value, would pass off all the noise as rounding.
    """
    options, whole = objective.options, objective.moments.magnitudes
    if not (options.has_y and options.blocks.robust.any()):
        return whole
    squares = objective.summed(objective.each(_own_squares, objective.split(params)))
    return xp.where(options.blocks.robust, xp.sqrt(squares), whole)


def _own_squares(curve: Objective, params: Array) -> Array:
    """`(K,)`: those of y, or of the model's values where these are smaller."""

    def sums(part: Objective) -> Array:
        points = part.points_at(params)
        sizes = points.weighted(xp.minimum(abs(points.y), abs(points.mean)))
        return curve.blocks.summed(part.data.block, sizes**2)

    return curve.total(sums)


def _scales(objective: Whole, params: Array, ties: dict[int, Array], magnitudes: Array) -> Array:
    blocks, moments, given = objective.options.blocks, objective.moments, objective.settings.scale
    if not ties:
        return given
    free, found = xp.sum(objective.lower < objective.upper, dtype=given.dtype), list(given)
    # A line can pass through a plateau and miss one point. A curve may only run off towards it.
    lone = int(objective.linear.all())
    for i in ties:
        loss, size = str(blocks.noises[i]), xp.floor(blocks.reads[i] * free + 0.5)
        ranked = partial(objective.ranked_sizes, params, i, near=losses.median_of(loss, given[i]))
        length = blocks.noises[i].length
        found[i] = losses.suited_scale(
            loss, ranked, size, moments.count[i], magnitudes[i], ties[i], lone * length
        )
    return xp.stack(found)


def estimated(
    objective: Whole, algebra: Algebra, params: Array, local: Local | None, ties: Any = None
) -> Settings:
    """The scales and levels that suit the residuals at `params`, about which `local` is.

    Each block is charged its leverage, so a level is that of restricted maximum likelihood.
    """
    blocks, settings = objective.options.blocks, objective.settings
    magnitudes = _magnitudes(objective, params)
    found = settings._replace(
        scale=_scales(objective, params, ties or _ties(objective), magnitudes)
    )
    if objective.options.held or not blocks.is_balanced:
        return found
    objective, moments = objective.weighed("levels"), objective.moments
    if local is None or blocks.priors.walls:
        local = algebra.evaluate(objective, params)
    fitted = (objective.lower < objective.upper) & (local.norms > 0)
    if blocks.level_places:
        fitted &= ~objective.among(blocks.level_places)
    dof = moments.count - algebra.leverages(objective, params, local, fitted)
    is_met = blocks.pooled(dof) <= NO_DOF * blocks.pooled(moments.count)
    dof = xp.maximum(xp.where(xp.isfinite(dof), dof, settings.dof), LEAST_DOF)
    tally = objective.tally(params, local.cost)
    # The best weight of a robust loss is the mean of ψ' over that of ψ².
    slope = xp.where(blocks.robust, tally.smooth_slopes / xp.maximum(moments.count, 1), 1)
    count, slope = blocks.pooled(moments.count), blocks.pooled(dof * slope)
    variance = blocks.pooled(tally.scores) * safe_inverse(slope)
    spreads = xp.minimum(_spreads(objective), magnitudes / xp.sqrt(xp.maximum(moments.count, 1)))
    least = xp.maximum(LEAST_LEVEL * spreads, losses.least_noise(moments.count, magnitudes))
    least = blocks.pooled(least)
    if blocks.short:
        size = noise(blocks.pooled(moments.squares), xp.maximum(count, 1))
        least = xp.where(blocks.is_short, xp.maximum(size, least), least)
    level = xp.sqrt(xp.maximum(variance, least**2))
    is_found = ~blocks.known & (count > 0) & (slope > 0) & (variance < np.inf)
    # Points that are met however little they weigh show no noise, and keep their spread for it.
    is_found &= ~(is_met & (2 * settings.level > _spreads(objective)) & ~blocks.is_short)
    return found._replace(level=xp.where(is_found, level, settings.level), dof=dof)


def _walls(
    objective: Whole, algebra: Algebra, params: Array, enough: Array, share: Array
) -> tuple[Array, ...]:
    """The next forces and widths, and whether a value is over `enough` widths from its place."""
    norms = algebra.evaluate(objective.weighed("levels"), params).norms
    steps = xp.where(objective.lower < objective.upper, safe_inverse(norms), 0)
    force, width, miss = objective.each(_own_walls, *map(objective.split, (params, share * steps)))
    return force, xp.where(width > 0, width, 1), (miss > enough * width).any()


def _own_walls(curve: Objective, params: Array, steps: Array) -> tuple[Array, ...]:
    priors, flat, (force, width) = curve.blocks.priors, curve.data.prior, curve.settings[-2:]
    overshoot = priors.overshoot(flat, params, force * width**2)
    slopes = priors.tied_slopes(flat, params)[:, priors.tied :]
    rounding = float(np.finfo(params.dtype).eps) ** WALL_POWER * abs(params) @ abs(slopes)
    following = lengths((slopes * steps[:, None]).T)
    following = xp.where((following > 0) & (following < np.inf), following, width)
    return overshoot / width**2, following, abs(overshoot - force * width**2) - rounding
