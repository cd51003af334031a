"""Intervals that need refits: a population's profiles and bootstrap, and its curves' profiles."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxlsq.arrays import Array, precision_of
from jaxlsq.inference import wald
from jaxlsq.inference.delta import linearize_function
from jaxlsq.population.maximum import Maximum, refitted
from jaxlsq.problem.options import check_count
from jaxlsq.results.intervals import profiles
from jaxlsq.results.intervals.extent import Quantities, Region, extent
from jaxlsq.results.intervals.refitting import Refits, by_fit, flat_values, shaped_like, widened
from jaxlsq.results.intervals.walk import Refit
from jaxlsq.status import Role, Status

STIFFNESS = 30
"""A function is held at a value by a prior that is so many times narrower than its error."""
Linear = Callable[[Array], tuple[Array, Array]]
"""From the k reported values: q quantities, and their slopes `(q, k)`."""


def of_function(population: Any, level: float, method: str, f: Any, **options: Any) -> Any:
    size, like = population.layout.size, population.derive(f).value

    def linear(values: Array) -> tuple[Array, Array]:
        found, slopes = linearize_function(f, population.layout, values[:size])
        slopes = flat_values(population, slopes).reshape(-1, size)
        return flat_values(population, found), np.pad(slopes, ((0, 0), (0, len(values) - size)))

    ends = refitted_ends(population, level, method, True, linear, **options)
    return tuple(shaped_like(population, like, end) for end in ends)


def refitted_ends(
    population: Any, level: float, method: str, wanted: Array, linear: Linear | None, **options: Any
) -> Array:
    """`(2, q)`: those of some `linear` quantities, or with none of the parameters."""
    population._source_for(f"method={method!r}")
    size, estimate = population.layout.size, population.estimate
    units = np.eye(size, len(estimate.values))
    each = linear or (lambda values: (values[:size], units))
    values, slopes = each(estimate.values)
    if not population.converged:
        return np.full((2, len(values)), np.nan)
    moves = (slopes * (estimate.roles != Role.FIXED)).any(axis=1)
    with precision_of(population.curves.solution), np.errstate(all="ignore"):
        if method == "bootstrap":
            ends = _bootstrap(population._best, level, each, **options)
            # Refits stay where they start along any direction that the data do not see.
            is_open = (slopes * (estimate.roles == Role.UNDETERMINED)).any(axis=1)
            ends = np.where(is_open, [[-np.inf], [np.inf]], ends)
            ends = ends if linear else ends.clip(*estimate.limits[:, :size])
            return np.where(moves, ends, values)
        if options:
            raise TypeError(f"Profile intervals take no {', '.join(options)}.")
        if population.curves._sample.source.options.cov != "classical":
            raise ValueError("A profile follows a likelihood, which HC errors do not give.")
        dof = np.where(slopes[:, :size] != 0, estimate.dof[:size], np.inf).min(axis=1)
        critical = wald.critical_value(level, dof)
        ends = _profile(population._best, critical, each, wanted & moves, linear is None)
    return np.where(moves, ends, values)


def _profile(best: Maximum, critical: Array, linear: Linear, wanted: Array, are_own: bool) -> Array:
    """One of the solver's coordinates is held by its bounds, and any other quantity by a prior."""
    coordinates, point = best.members.coordinates, best.point
    size, bounds = len(critical), coordinates.bounds
    is_direct = np.zeros(size, bool)
    limits = np.array([[-np.inf], [np.inf]]) + 0 * critical
    if are_own:
        is_direct = ~coordinates.is_partial[:size] & ~np.isin(np.arange(size), [*coordinates.ties])
        limits = np.where(is_direct, best.bounds[:, :size], coordinates.reported_limits[:, :size])

    def values(_: Array, points: Array) -> Array:
        found = np.array([linear(coordinates.reported(each))[0] for each in points])
        return np.where(is_direct, points[:, :size] if are_own else 0, found.reshape(-1, size))

    slopes = linear(coordinates.reported(point))[1] @ coordinates.slopes(point)[0].T
    slopes = np.where(is_direct[:, None], np.eye(size, len(point)), slopes)
    errors = np.linalg.norm(slopes @ (root := best.cov_root), axis=1)

    def one(which: int, value: float, start: Array) -> Maximum:
        def row(reported: Array) -> tuple[Array, Array]:
            found, slopes = (
                a[which : which + 1] * STIFFNESS / errors[which] for a in linear(reported)
            )
            return found - value * STIFFNESS / errors[which], slopes

        if not is_direct[which]:
            return refitted(best, start, bounds, row)
        held, guess = (
            bounds.copy(),
            start + root @ root[which] * (value - start[which]) / errors[which] ** 2,
        )
        held[:, which] = value
        is_inside = ((best.bounds[0] < guess) & (guess < best.bounds[1]))[bounds[0] < bounds[1]]
        return refitted(best, guess if is_inside.all() else start, held)

    def refits(found: Any) -> Refit:
        return Refit(
            *map(np.array, zip(*((f.cost, f.point, f.status) for f in found), strict=True))
        )

    region = Region(
        lambda _, starts: refits(refitted(best, start, bounds) for start in starts),
        point[None], np.linalg.norm(root, axis=1)[None], best.bounds[:, None],
        np.array([best.cost]), offset=critical[None] ** 2, factor=np.ones((1, size)),
    )  # fmt: skip
    first = profiles.first_distance(values(0, point[None])[0], errors, critical)
    quantities = Quantities(
        values, lambda _, *lanes: refits(map(one, *lanes)), np.where(wanted, first, np.nan)[None],
        limits[:, None],
    )  # fmt: skip
    ends = extent(region, quantities, starts=0).ends[:, 0]
    if not are_own:
        return ends
    ends = np.where(is_direct & (ends == limits), bounds[:, :size], ends)
    return np.where(is_direct & coordinates.is_variance[:size], np.sqrt(ends), ends)


def _bootstrap(
    best: Maximum, level: float, linear: Linear, samples: int = 500, seed: int = 0
) -> Array:
    """Whole curves are drawn, with replacement."""
    check_count("samples", samples)
    members, rng = best.members, np.random.default_rng(seed)
    values = linear(members.coordinates.reported(best.edge))[0]
    found = np.full((samples, len(values)), np.nan)
    bounds = members.coordinates.bounds
    for row in found:
        drawn = members.take(np.sort(rng.integers(len(members), size=len(members))))
        fit = refitted(best._replace(members=drawn), best.point, bounds)
        if fit.status == Status.CONVERGED:
            row[:] = linear(members.coordinates.reported(fit.edge))[0]
    # Percentiles of few curves are too close, as a normal interval is beside Student's.
    from scipy.special import ndtr

    count = len(members)
    tail = ndtr(-wald.critical_value(level, np.float64(count - 1)) * np.sqrt(count / (count - 1)))
    # A refit that failed could lie anywhere.
    sides = (np.where(np.isnan(found), -np.inf, sign * found) for sign in (1, -1))
    ends = np.array([np.quantile(side, tail, axis=0) for side in sides])
    return np.where(np.isnan(ends), -np.inf, ends) * [[1], [-1]]


def of_curves(result: Any, wanted: Array, level: float) -> tuple[Array, Array]:
    """The profiles of each curve's posterior, which what is not known of the population widens."""
    population, free = result.population, np.arange(result.layout.size)[result._free]
    members, ends = population._members, np.array([by_fit(result, result.values)] * 2)
    coordinates, fits = members.coordinates, members.index[:, None]
    ends[:, :, (by_fit(result, result.errors) != 0).any(axis=0)] = np.nan
    is_shared = ~np.isin(coordinates.common, coordinates.random)
    asked = np.zeros(population.layout.size, bool)
    asked[coordinates.means] = is_shared & wanted[free[coordinates.common]]
    if asked.any():
        found = refitted_ends(population, level, "profile", asked, None)
        ends[:, fits, free[coordinates.common[is_shared]]] = found[:, None, coordinates.means][
            ..., is_shared
        ]
    own = np.array([i for i in (*coordinates.random, *coordinates.own) if wanted[free[i]]], int)
    if len(own):
        at = coordinates.distribution(population.estimate.values)
        problem = members.given(at)
        found, blocks = members.solved(problem, 1e-4), problem.structure.options.blocks
        variance = np.full(len(members), at.level[0] ** 2 if blocks.has_one_level else 1.0)
        refits = Refits(problem, found.cost, variance, wald.row_norms(found.cov_root), False)
        values, critical, root = (
            by_fit(result, a)[fits, free[own]]
            for a in (
                result.values,
                wald.critical_value(level, result._parameter_dof),
                result.cov_root,
            )
        )
        first = profiles.first_distance(values, refits.errors[:, own], critical)
        each = profiles.parameters(refits, np.arange(len(members)), refits.bounds, first, own)
        found = extent(refits.region(critical), each).ends
        more = critical * wald.row_norms(root[..., len(free) :])
        ends[:, fits, free[own]] = widened(found, values, values, more).clip(
            *refits.bounds[..., own]
        )
    return tuple(ends.reshape(2, *result.solution.shape))  # type: ignore[return-value]
