"""The profile intervals of the parameters, and of functions of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.devices import gathered
from jaxlsq.inference import wald
from jaxlsq.inference.delta import flat_linearizer
from jaxlsq.results.intervals.extent import Extent, Quantities, extent
from jaxlsq.results.intervals.refitting import (
    Refits,
    allowance,
    by_fit,
    flat_values,
    followed,
    refits_of,
    widened,
)
from jaxlsq.results.intervals.walk import Refit
from jaxlsq.status import Role

FROM_ZERO = 1e-3
"""The first distance for a quantity that has neither a size nor an error to go by."""
STIFFNESS = 1e3
"""A function is held at a value by a prior that is so many times narrower than its error."""
MOST_ROWS = 2**9
MOST_LINEARIZATIONS = 12
LINEAR_ENOUGH = 0.03
"""A function is as its linear model says, if it is within this share of that prior's width."""
CURVE_STEPS, BEYOND, OPEN = 16, 1.45, 4
"""A profile is drawn in so many steps a side, to so many times its end or, if open, its error."""
MOST_BENDS = 3
RESTRAINED = 1e-4
"""In variances: a refit that pays more than this for the function's bends has further to go."""


def first_distance(values: Array, errors: Array, critical: Array) -> Array:
    """Where a profile is expected to end."""
    blind = np.where(values, abs(values) / 10, FROM_ZERO)
    return np.where((errors > 0) & (errors < np.inf), errors * critical, blind)


def parameters(refits: Refits, fits: Array, bounds: Array, first: Array, which: Any) -> Quantities:
    """The parameters with these numbers, of some `fits` that have these `bounds` `(2, R, p)`."""
    which = np.asarray(which)

    def held(rows: Array, quantity: Array, values: Array, start: Array) -> Refit:
        limits = bounds[:, rows]
        limits[:, np.arange(len(rows)), which[quantity]] = values
        return refits.solved(fits[rows], limits, start)

    return Quantities(lambda _, params: params[:, which], held, first, bounds[..., which])


def profile(result: Any, level: float, wanted: Array = True) -> tuple[Array, Array]:
    """Where the cost, minimised over the other parameters, rises by an F test's threshold."""
    values, errors, roles = (
        by_fit(result, a) for a in (result.values, result.errors, result.roles)
    )
    critical = by_fit(result, wald.critical_value(level, result._parameter_dof)) + 0 * values
    known = np.isfinite(values) & (roles != Role.FIXED) & (errors != 0)
    known &= wanted & ~result.layout.among(result.source.model.tied_entries)
    every = np.flatnonzero(known[:, result._free].any(axis=0))
    free = np.arange(result.layout.size)[result._free][every]

    def follow(refits: Refits, fits: slice, wanted: Array) -> tuple[Array, Extent]:
        own = critical[fits, free]
        first = first_distance(values[fits, free], refits.errors[:, every], own)
        first = np.where(wanted & known[fits, free], first, np.nan)
        each = parameters(refits, np.arange(len(first)), refits.bounds, first, every)
        found = extent(refits.region(own), each)
        return found.ends, found

    ends = np.zeros((2, len(values), 0))
    if len(every):
        ends = followed(result, np.isin(every, result.source.shared), follow)
    if (more := allowance(result)) is not None:
        bias = (critical * more)[:, free]
        limits = (each[..., every] for each in gathered(result.data.bounds))
        ends = np.clip(widened(ends, values[:, free], values[:, free], bias), *limits)
    # A fixed parameter has no spread, and a tied one cannot be held by itself.
    low, high = (np.where(errors == 0, values, np.nan) for _ in ends)
    for full, own in zip((low, high), ends, strict=True):
        full[:, free] = np.where(known[:, free], own, full[:, free])
    return low.reshape(result.solution.shape), high.reshape(result.solution.shape)


class Curve(NamedTuple):
    """A parameter's profile."""

    values: Array
    rise: Array
    """Of the cost over its least, in variances of the noise; NaN where no refit was finite."""
    estimate: float
    error: float
    threshold: float
    """The rise at which the interval ends."""


def curves(result: Any, level: float, most: int) -> dict[str, Curve]:
    """Of one fit's first free parameters, out to beyond the ends of their intervals."""
    if not result.converged:
        raise ValueError(f"Profiles need a fit that converged. {result.status.message}")
    model, places = result.source.model, np.arange(result.layout.size)[result._free]
    which = np.flatnonzero((result.roles[places] != Role.FIXED) & ~model.is_tied_entry)[:most]
    wanted, places = np.isin(np.arange(result.layout.size), places[which]), places[which]
    values, refits = result.values[places], refits_of(result)
    critical = (wald.critical_value(level, result._parameter_dof) + 0 * result.values)[places]
    first = first_distance(values, refits.errors[0, which], critical)
    reach = np.array(profile(result, level, wanted))[:, places] - values
    reach = np.where(np.isfinite(reach), BEYOND * reach, [[-OPEN], [OPEN]] * first)
    ends = np.clip(values + reach, *refits.bounds[:, 0, which])
    grid = np.linspace(values, ends, CURVE_STEPS + 1).reshape(CURVE_STEPS + 1, -1)
    held = parameters(refits, np.zeros(1, int), refits.bounds, first, which).held
    rows, quantity = np.zeros(grid.shape[1], int), np.tile(np.arange(len(which)), 2)
    start, costs = np.asarray(refits.problem.start)[rows], [refits.cost[rows]]
    for target in grid[1:]:
        # Each refit sets out from the last, and so keeps to the floor of its valley.
        found = held(rows, quantity, target, start)
        start = np.where(np.isfinite(found.cost)[:, None], found.params, start)
        costs.append(np.where(np.isfinite(found.cost), found.cost, np.nan))
    rise = wald.ratio(np.array(costs) - refits.cost, refits.variance)
    grid, rise = (np.vstack([a[:0:-1, : len(which)], a[:, len(which) :]]).T for a in (grid, rise))
    each = zip(grid, rise, values, result.errors[places], critical**2, strict=True)
    return {result.names[i]: Curve(*row) for i, row in zip(places, each, strict=True)}


def function_profile(
    result: Any, level: float, function: Callable[[Any], Any], limits: Any = (-np.inf, np.inf)
) -> Array:
    """`(2, B, q)`: the profile intervals of the q numbers that the `function` gives."""
    model, fixed = result.source.model, result.per_fit.get("fixed", {})
    values, errors = (by_fit(result, flat_values(result, tree)) for tree in result.derive(function))
    room, every = (
        np.array([np.broadcast_to(a, values.shape) for a in limits]),
        np.arange(len(values)),
    )

    def whole(free: Any, fixed: Any) -> Any:
        return function(model.complete(free, fixed))

    linearized = flat_linearizer(whole, model.free, fixed, min(16 * values.size, MOST_ROWS))
    slopes = np.zeros((*values.shape, result.layout.size))
    slopes[..., result._free] = own = np.nan_to_num(linearized(every, result._free_values)[1])
    dof = result._dof_of(slopes.reshape(result.batch_shape + slopes.shape[1:]))
    critical = by_fit(result, wald.critical_value(level, dof)) + 0 * values
    first = first_distance(values, errors, critical)

    def follow(refits: Refits, fits: slice, wanted: Array) -> tuple[Array, Extent]:
        def at(rows: Array, params: Array) -> list[Array]:
            return linearized(every[fits][rows], params)

        def held(rows: Array, which: Array, target: Array, start: Array) -> Refit:
            centre, spread = (a[fits][rows, which] for a in (values, first / critical))
            spread = np.maximum(spread, abs(target - centre) / 10)
            offset = (target - centre) / spread
            return _with_function_held(refits, at, rows, which, target, spread, offset, start)

        distance = np.where(wanted, first[fits], np.nan)
        each = Quantities(lambda *point: at(*point)[0], held, distance, room[:, fits])
        found = extent(refits.region(critical[fits]), each)
        return found.ends, found

    is_common = ~np.delete(own, result.source.shared or [], axis=2).any(axis=(0, 2))
    is_common &= np.fmin.reduce(values) == np.fmax.reduce(values)
    ends = followed(result, is_common, follow, lanes=4)
    if (more := allowance(result, slopes)) is not None:
        ends = widened(ends, values, values, critical * more)
    return np.clip(ends, *room)


def _with_function_held(
    refits: Refits, linearized: Callable[[Array, Array], list[Array]], fits: Array, which: Array,
    target: Array, spread: Array, offset: Array, start: Array,
) -> Refit:  # fmt: skip
    """Refits with a narrow prior on the function's linear model, until that is true.

    The cost has the penalty on the function itself, so a value that is not reached costs much.
    If the function bends more than the cost does, as a product of two loose factors, a refit slides
    back along the linear model. Further priors then stand for the bend that was met, as in
    sequential quadratic programming with updates of rank one. The `offset` of each target from the
    estimate, in errors, gives their strength.
    """

    def own(todo: Array, params: Array) -> Any:
        return (a[np.arange(len(todo)), which[todo]] for a in linearized(fits[todo], params))

    todo, variance = np.arange(len(fits)), refits.variance[fits]
    best = Refit(np.full(len(fits), np.inf), start.copy(), np.zeros(len(fits), int))
    value, slope = own(todo, start)
    size = np.fmax(abs(target), abs(value))
    width = np.where(size > 0, np.minimum(spread, size), spread) / STIFFNESS
    is_balanced = refits.problem.structure.options.blocks.is_balanced
    noise = np.ones_like(variance) if is_balanced else np.sqrt(variance)
    has_pole, slides = np.zeros(len(fits), bool), np.zeros(len(fits), int)
    bends = np.zeros((len(fits), MOST_BENDS, start.shape[1]))
    for _ in range(MOST_LINEARIZATIONS):
        goal, unit = target[todo], width[todo]
        # A ratio overshoots on the way to its pole, where its reciprocal is nearly linear.
        move = (goal - value) * np.where(has_pole[todo] & (goal / value > 1), value / goal, 1)
        aim = (slope * start).sum(axis=1) + move
        rows, bent = (np.c_[slope, aim] / unit[:, None])[:, None], bends[todo]
        if bent.any():
            rows = np.hstack([rows, np.dstack([bent, bent @ start[..., None]])])
        rows = rows * noise[todo, None, None]
        found = refits.solved(fits[todo], refits.bounds[:, fits[todo]], start, rows)
        step = found.params - start
        restraint = (np.einsum("nkp,np->nk", bent, step) ** 2).sum(axis=1)
        expected = ((slope * found.params).sum(axis=1) - aim) / unit
        new_value, new_slope = own(todo, found.params)
        miss = (new_value - goal) / unit
        penalty = (miss**2 - expected**2).clip(0) - restraint
        found = found._replace(cost=found.cost + variance[todo] * penalty)
        is_better = found.cost < best.cost[todo]
        for array, new in zip(best, found, strict=True):
            array[todo[is_better]] = new[is_better]
        is_nearer = abs(miss) < np.maximum(abs(value - goal) / unit, 1)
        goes_on = ~(abs(miss - expected) <= LINEAR_ENOUGH * np.maximum(abs(expected), 1))
        pull, turn = offset[todo] / spread[todo], new_slope - slope
        lag = -np.sign(pull) * (miss - expected) * unit
        # A slide ends at the estimate's value at the latest. What lags more has crossed a pole.
        has_slid = (lag > abs(value - goal) / 4) & (lag < 1.01 * abs(offset * spread)[todo])
        has_slid &= goes_on & ~has_pole[todo]
        has_slid &= (curvature := -pull * (turn * step).sum(axis=1)) > 0
        slid = todo[has_slid]
        row = turn * (abs(pull) / np.sqrt(curvature))[:, None]
        bends[slid, slides[slid] % MOST_BENDS], slides[slid] = row[has_slid], slides[slid] + 1
        goes_on &= is_nearer | has_slid | ~has_pole[todo] & (goal / value > 1)
        goes_on |= is_nearer & (restraint > RESTRAINED)
        has_pole[todo] |= ~(is_nearer | has_slid)
        value = np.where(is_nearer, new_value, value)[goes_on]
        slope = np.where(is_nearer[:, None], new_slope, slope)[goes_on]
        start = np.where(is_nearer[:, None], found.params, start)[goes_on]
        if not len(todo := todo[goes_on]):
            break
    return best
