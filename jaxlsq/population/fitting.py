"""From a call's `Setup` to the estimates of its population, and to each curve's own."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.backends.choice import Backend, plan_of_global
from jaxlsq.backends.placement import Place, choose_devices
from jaxlsq.backends.table import blank_table
from jaxlsq.batch.curves import CompiledCurves, KernelCurves
from jaxlsq.batch.driver import Outcome, model_errors, solve_setup
from jaxlsq.devices import gathered
from jaxlsq.population.checks import check_own, check_reach
from jaxlsq.population.coordinates import Coordinates
from jaxlsq.population.estimates import estimate_of, with_curves
from jaxlsq.population.maximum import Maximum, maximum
from jaxlsq.population.members import Members
from jaxlsq.population.starts import Solve, mirror_images, starts
from jaxlsq.problem.effects import Effects
from jaxlsq.problem.options import Request
from jaxlsq.problem.problem import Problem
from jaxlsq.problem.setup import Setup, Specification
from jaxlsq.status import Status

CLEARLY_BETTER = 1.0
"""In twice the log-likelihood: far more than the error of its quadrature."""


def members_of(
    spec: Specification, effects: Effects, problem: Problem, chosen: Array
) -> tuple[Members, Backend]:
    """The `chosen` curves, before their modes are known."""
    place = Place(tuple(choose_devices(problem, is_global=True)))
    data = problem.structure.widened(gathered(problem.data))
    problem = Problem(problem.structure, data, np.asarray(problem.start))
    problem = problem.with_options(method="lm", cov="classical", history=False, gives_up=True)
    plan, blocks = plan_of_global(problem, spec.shared, place), problem.structure.options.blocks
    kind: Any = partial(CompiledCurves, platforms=plan.platforms, device=place.devices[0])
    kind = kind if plan.reason or plan.platforms else KernelCurves
    index = np.flatnonzero(chosen)
    problem = problem if chosen.all() else problem.take(index)
    points = problem.data.points(problem.data.y)
    lower, upper = (np.atleast_2d(limit) for limit in problem.data.bounds)
    bounds = np.array([lower.max(axis=0), upper.min(axis=0)], float)
    # One curve's bound on its draw does not hold the mean of the others.
    random = [*effects.places]
    bounds[:, random] = lower.min(axis=0)[random], upper.max(axis=0)[random]
    rank = np.empty(len(index), int)
    rank[np.argsort(np.einsum("cn->c", points.weighted(points.y)))] = np.arange(len(index))
    members = Members(
        Coordinates(effects, spec.model.free, spec.shared, blocks, bounds), kind, problem, index,
        rank=rank,
        counts=blocks.summed(problem.data.block, points.used * 1.0),
        rivals=np.full(problem.start.shape, np.nan),
    )  # fmt: skip
    return members, plan.backend


def _failures(setup: Setup) -> Array:
    """`(B,)`: why a curve cannot take part. One needs a point, and more than its own parameters."""
    data, priors = gathered(setup.problem.data), setup.problem.structure.options.blocks.priors
    own = np.delete(data.lower < data.upper, setup.shared, axis=-1).sum(axis=-1)
    own = own - priors.count + sum(priors.is_shared[: priors.count])
    status = np.where(
        ((data.y == data.y) & (data.weight != 0)).sum(axis=1) < np.maximum(own, 1),
        Status.TOO_FEW_POINTS,
        0,
    )
    is_finite = np.isfinite(setup.problem.start).all(axis=1) & ~np.isinf(data.y).any(axis=1)
    status = np.where((status == 0) & ~is_finite, Status.NON_FINITE, status)
    return status if setup.mask is None else np.where(setup.mask, status, Status.MASKED)


def _check_priors(problem: Problem) -> None:
    priors, flat = problem.structure.options.blocks.priors, problem.data.prior
    if flat is None or np.ndim(flat) == 1:
        return
    arrays, named = priors.unpacked(np.asarray(flat)), priors.count - priors.rows
    is_shared = np.array(priors.is_shared[: priors.count], bool)
    each = [a[:, is_shared[:named]] for a in arrays[:2]] + [arrays.rows[:, is_shared[named:]]]
    if not all(np.allclose(a, a[0], atol=0) for a in each):
        raise ValueError(
            "A prior on a shared parameter, or on the mean of a random one, cannot differ between "
            "the curves. Put what is known of each curve in the model, as a covariate."
        )


def solve_curves(setup: Setup, request: Request, report: Any, **how: bool) -> Outcome:
    """As `solve_setup`, for a batch that may be a population."""
    if not setup.effects:
        return solve_setup(setup, request, report, **how)
    with model_errors(setup), np.errstate(all="ignore"):
        outcome = _solved(setup, lambda plain: solve_setup(plain, request).solution)
    report(int(np.sum(outcome.solution.status != Status.MASKED)))
    return outcome


def _of_possible(members: Members, point: Array, first: Array) -> Maximum | None:
    """That of the curves which have a likelihood at the start, and of any which then gain one."""
    coordinates, best = members.coordinates, None
    is_possible = np.isfinite(members.siting(coordinates.at(point))[0])
    while is_possible.sum() > (len(best.members) if best else 1):
        found = maximum(members if is_possible.all() else members.take(is_possible), point, first)
        best = min(best or found, found, key=_demerit)
        if is_possible.all() or found.status != Status.CONVERGED:
            break
        point, starts = found.point, np.array(members.problem.start)
        starts[:, coordinates.common] = (at := coordinates.at(point)).centre[coordinates.common]
        starts = np.clip(starts, *members.problem.data.bounds).astype(first.dtype)
        starts[np.searchsorted(members.index, found.members.index)] = found.members.problem.start
        members = replace(members, problem=members.problem.with_start(starts))
        is_possible |= np.isfinite(members.siting(at)[0])
    return best


def _demerit(found: Maximum) -> tuple[bool, int, float]:
    """Costs can be compared only for the same curves."""
    return (
        found.status != Status.CONVERGED,
        -len(found.members),
        np.nan_to_num(found.cost, nan=np.inf),
    )


def _best_image(setup: Setup, members: Members, best: Maximum, solve: Solve) -> Maximum:
    """With no p0 to choose among the model's mirror images, the likelihood does."""
    for image in mirror_images(best.members):
        first = np.tile(image, (setup.problem.count, 1))
        other = replace(setup, problem=setup.problem.with_start(first), has_default_start=False)
        moved = replace(members, problem=members.problem.with_start(first[members.index]))
        for begun, point in starts(other, moved, solve):
            if (found := _of_possible(begun, point, first)) and found.status == Status.CONVERGED:
                is_whole = len(found.members) >= len(best.members)
                best = found if is_whole and found.cost < best.cost - CLEARLY_BETTER else best
                break
    return best


def _solved(setup: Setup, solve: Solve) -> Outcome:
    assert setup.effects
    failures = _failures(setup)
    if (count := np.sum(failures == 0)) < 2:
        raise ValueError(
            f"random needs at least two curves to tell how they differ, and {count} can be fitted."
        )
    members, backend = members_of(setup, setup.effects, setup.problem, failures == 0)
    _check_priors(members.problem)
    table, best = blank_table(setup.problem, masked=True), None
    failed: list[tuple[Members, Array]] = []
    for begun, point in starts(setup, members, solve):
        if found := _of_possible(begun, point, np.asarray(setup.problem.start)):
            best = min(best or found, found, key=_demerit)
            if best.status == Status.CONVERGED:
                if setup.has_default_start:
                    best = _best_image(setup, members, best, solve)
                check_reach(best.members, best.point)
                break
            failed.append((found.members, point))
    else:
        # A fit that has gone astray says nothing of the population, but its start may say why.
        for begun, point in failed[:1]:
            check_reach(begun, point)
    table.status[:] = np.where(failures == 0, Status.NON_FINITE, failures)
    if best is None:
        noises = setup.problem.structure.options.blocks.noises
        remedies = dict.fromkeys(each.remedy for each in noises if each.parameters or each.is_count)
        raise ValueError(
            " ".join(["The population has no start.", *remedies, Status.NON_FINITE.message])
        )
    estimate, cov_root = estimate_of(best, setup.problem.structure.options.cov)
    table = with_curves(table, best, estimate, cov_root)
    if best.status == Status.CONVERGED:
        check_own(best, estimate, table)
    points, sse = int(table.n_obs.sum()), float(np.nansum(table.sse))
    estimate = estimate._replace(curves=len(best.members), points=points, sse=sse)
    return Outcome(table, backend, population=estimate)
