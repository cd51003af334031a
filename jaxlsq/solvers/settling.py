"""What changes while a loss is minimised: robust scales, levels of noise, and walls.

The fit is run, these `Settings` are found again from its residuals, and that is repeated until they
stay. `run(objective, state, history)` minimises the loss as it stands.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.inference import losses
from jaxlsq.noise import counts
from jaxlsq.noise.blocks import Settings
from jaxlsq.portable import flow, select, solver_loop, xp
from jaxlsq.problem.options import Options
from jaxlsq.solvers.algebra import Algebra, Local
from jaxlsq.solvers.factors import lengths, safe_inverse
from jaxlsq.solvers.levenberg import Minimiser
from jaxlsq.solvers.objective import Objective
from jaxlsq.solvers.state import State
from jaxlsq.solvers.whole import Whole
from jaxlsq.status import Status

MOST_ROUNDS = 60
FIRMING = 3
"""Each round multiplies the compliance by so many times its own root. If the wall is curved, the
fit then stays behind it and does not lose sight of it: its depth is as the compliance, the bend as
the square."""
SCALE_ROUNDINGS = 1e3
"""A setting cannot settle to fewer roundings than this, whatever the tolerance."""
LEAST_DOF = 0.5
"""A block that the fit passes through is left this much, so that its level is finite."""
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
    if blocks.priors.walls:
        # The forces begin at zero, so a fit that rests on a wall has to find it again.
        state = select(state.has_settled, state.reopened(), state)

    def refit(last: Settled) -> Settled:
        current, old = objective.weighed(settings=last.settings), last.settings
        state, local, history = run(current, last.state, last.history)
        new, moves = estimated(current, algebra, state.params, local), xp.array(False)
        for name in ("scale", "level"):
            if (after := getattr(new, name)) is not (before := getattr(old, name)):
                moves |= (abs(after - before) > enough * before).any()
                # A median can make the plain iteration cycle, so late changes are halved.
                late = xp.where(last.count > MOST_ROUNDS // 3, (before + after) / 2, after)
                new = new._replace(**{name: late})
        following = state.reopened()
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
        again = state.has_settled & moves & (last.count < MOST_ROUNDS)
        settings = select(again, new, old._replace(dof=new.dof))
        return Settled(
            select(again, following, state), local, history, settings, again, last.count + 1
        )

    blank, first = algebra.blank(state.params), _first(objective, algebra, state.params)
    return solver_loop(
        lambda last: last.again,
        refit,
        Settled(state, blank, history, first, xp.array(True), blank.cost),
    )


def _first(objective: Whole, algebra: Algebra, params: Array) -> Settings:
    """The spreads of y as levels already make a fit of several blocks free of their units."""
    objective, blocks = soft(objective), objective.options.blocks
    objective = objective.weighed(scale=_scales(objective, params))
    if blocks.is_balanced and not objective.options.held:
        count, spread = objective.moments.count, _spreads(objective)
        squares = objective.moments.squares
        if not objective.options.has_y:
            squares = objective.tally(params).sse
        size = xp.sqrt(squares / xp.maximum(count, 1))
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
    return xp.sqrt(xp.where(is_resolved, rest, 0) / xp.maximum(count, 1))


def _scales(objective: Whole, params: Array) -> Array:
    blocks, moments, given = objective.options.blocks, objective.moments, objective.settings.scale
    if not blocks.rescaled.any():
        return given
    free, found = xp.sum(objective.lower < objective.upper, dtype=given.dtype), list(given)
    for i in map(int, np.flatnonzero(blocks.rescaled)):
        ranked, noise = partial(objective.ranked_sizes, params, i), blocks.noises[i]
        size = xp.floor(blocks.reads[i] * free + 0.5)
        found[i] = losses.suited_scale(
            str(noise), ranked, size, moments.count[i], moments.magnitudes[i]
        )
    return xp.stack(found)


def estimated(objective: Whole, algebra: Algebra, params: Array, local: Local | None) -> Settings:
    """The scales and levels that suit the residuals at `params`, about which `local` is.

    Each block is charged its leverage, so a level is that of restricted maximum likelihood.
    """
    blocks, settings = objective.options.blocks, objective.settings
    found = settings._replace(scale=_scales(objective, params))
    if objective.options.held or not blocks.is_balanced:
        return found
    objective, moments = objective.weighed("levels"), objective.moments
    if local is None or blocks.priors.walls:
        local = algebra.evaluate(objective, params)
    fitted = (objective.lower < objective.upper) & (local.norms > 0)
    dof = moments.count - algebra.leverages(objective, params, local, fitted)
    dof = xp.maximum(xp.where(xp.isfinite(dof), dof, settings.dof), LEAST_DOF)
    tally = objective.tally(params, local.cost)
    # The best weight of a robust loss is the mean of ψ' over that of ψ².
    slope = xp.where(blocks.robust, tally.smooth_slopes / xp.maximum(moments.count, 1), 1)
    variance = tally.scores * safe_inverse(dof * slope)
    least = losses.least_noise(moments.count, moments.magnitudes)
    least = xp.maximum(LEAST_LEVEL * _spreads(objective), least)
    level = xp.sqrt(xp.maximum(variance, least**2))
    is_found = ~blocks.known & (moments.count > 0) & (slope > 0) & (variance < np.inf)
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
