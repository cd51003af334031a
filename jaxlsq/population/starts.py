"""Where a population starts: from fits of some of its curves without it."""

from collections.abc import Callable
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.batch.evaluate import evaluate
from jaxlsq.inference.losses import NORMAL_MAD
from jaxlsq.population.members import Members
from jaxlsq.problem.setup import Setup
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.status import Role, Status

STARTING_CURVES = 128
"""So many are fitted without the population, for its start."""
MOST_EXCHANGED, MOST_IMAGES = 10, 3
"""Mirror images are sought for so many parameters, which have 675 exchanges, and so many tried."""
Solve = Callable[[Setup], Solution]


def starts(setup: Setup, members: Members, solve: Solve) -> Any:
    """The curves and a point to start from: by separate fits if they serve, and by one of all."""
    coordinates, sample = members.coordinates, members.sample(STARTING_CURVES)
    mask = np.zeros(setup.problem.count, bool)
    mask[sample.index] = True
    plain = replace(setup, problem=setup.problem.with_options(cov="classical"), mask=mask)
    is_spare = sample.counts.sum(axis=1) > setup.problem.structure.size
    for shared in [()] * int(is_spare.mean() >= 0.5) + [setup.shared]:
        found = solve(replace(plain, shared=shared))
        params, roles, status = (a[sample.index] for a in (found.params, found.roles, found.status))
        is_good = (status < Status.NON_FINITE) & np.isfinite(params).all(axis=1)
        if not shared:
            is_good &= is_spare & (status == Status.CONVERGED)
            is_good &= ~(roles == Role.UNDETERMINED).any(axis=1)
        if is_good.sum() < (1 if shared else max(len(sample) / 2, 2)):
            continue
        middle = np.median(params[is_good], axis=0)
        # The variance of a noise is zero in many a curve, and the likelihood has no slope there.
        noises = coordinates.common[coordinates.is_variance[coordinates.means]]
        root: Array = found.cov_root
        errors = np.nan_to_num(root[sample.index][is_good][:, noises], posinf=0, neginf=0)
        middle[noises] = np.sqrt(np.mean(params[is_good][:, noises] ** 2, axis=0))
        middle[noises] = np.fmax(
            middle[noises], np.median(np.linalg.norm(errors, axis=2), axis=0) / 3
        )
        start = np.array(members.problem.start)
        is_own = np.isin(np.arange(len(middle)), coordinates.own) & (np.ptp(start, axis=0) > 0)
        start[:, ~is_own] = middle[~is_own]
        start[np.searchsorted(members.index, sample.index[is_good])] = params[is_good]
        good = replace(sample, problem=sample.problem.with_start(params)).take(is_good)
        point = _first_point(good, middle, are_apart=not shared)
        yield replace(members, problem=members.problem.with_start(start)), point


def mirror_images(found: Members) -> Array:
    """`(m, p)`: a typical curve, with one or two pairs of its parameters exchanged.

    Each is the same curve, but of another population: what was shared may now be random.
    """
    coordinates, middle = found.coordinates, np.median(found.problem.start, axis=0)
    one = found.problem.take(found.counts.sum(axis=1).argmax(keepdims=True)).with_start(
        middle[None]
    )
    values, slopes = (np.nan_to_num(a[0]) for a in evaluate(one, gradients=True, traced=False))
    lower, upper = (np.ravel(limit) for limit in one.data.bounds)
    moving = np.flatnonzero(slopes.any(axis=0) & (lower < upper))
    # Two of one kind can be exchanged in the population too.
    kinds, sizes = np.zeros(len(middle)), np.array([*map(len, coordinates.effects.groups)])
    kinds[coordinates.common] = 1
    kinds[coordinates.random] = np.repeat(2 + (sizes > 1) * (1 + np.arange(len(sizes))), sizes)
    pairs = [*combinations(moving, 2)] if len(moving) <= MOST_EXCHANGED else []
    orders = []
    for chosen in (*combinations(pairs, 1), *combinations(pairs, 2)):
        order, places = np.arange(len(middle)), np.array(chosen)
        order[places] = places[:, ::-1]
        if len({*places.flat}) == places.size and (kinds[order] != kinds).any():
            orders.append(order)
    images = middle[np.array(orders, int).reshape(-1, len(middle))]
    images = images[((lower <= images) & (images <= upper)).all(axis=1)]
    each = one.take(np.zeros(len(images), int)).with_start(images)
    change = abs(np.nan_to_num(evaluate(each, gradients=False, traced=False)[0]) - values)
    rounding = np.sqrt(np.finfo(middle.dtype).eps) * np.ptp(values)
    return images[change.max(axis=1) < rounding][:MOST_IMAGES]


def _first_point(fits: Members, middle: Array, *, are_apart: bool) -> Array:
    """From their fits: each by itself if they `are_apart`, else with nothing but own parameters."""
    coordinates, params = fits.coordinates, fits.problem.start
    point, random = np.zeros(coordinates.size), coordinates.random
    costs = fits.tallies(params)[1] @ coordinates.has_level.T
    spare = 1 - params.shape[1] * are_apart / fits.counts.sum(axis=1, keepdims=True)
    variances = costs.sum(axis=0) / ((fits.counts * spare).sum(axis=0) @ coordinates.has_level.T)
    points = fits.problem.data.points(fits.problem.data.y)
    least = np.finfo(params.dtype).eps * np.mean(points.weighted(points.y) ** 2)
    point[coordinates.levels] = np.fmax(variances / (1 if are_apart else 2), least or 1)
    point[coordinates.means], point[coordinates.deviations] = middle[coordinates.common], 1
    point[coordinates.means] **= 1 + coordinates.is_variance[coordinates.means]
    site = fits.siting(coordinates.at(point))[1]
    grams = np.einsum("cii->ci", site.gram)[:, random]
    if are_apart:
        spread = (np.median(abs(params - middle), axis=0)[random] / NORMAL_MAD) ** 2
        spread = np.fmax(spread, 0.1 / grams.mean(axis=0))
    else:
        # Each alone is to account for the scatter of the curves' slopes.
        spread = np.mean(site.gradient[:, random] ** 2 + grams, axis=0) / grams.mean(axis=0) ** 2
    point[coordinates.deviations] = np.where(spread < np.inf, spread, middle[random] ** 2 + 1)
    for i, value in coordinates.starts.items():
        point[i] = max(value**2, 1e-6 * point[i]) if coordinates.is_variance[i] else 0.99 * value
    return np.clip(point, coordinates.lower, coordinates.upper)
