"""From a call's `Setup` to the estimates of its population, and to each curve's own."""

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
from jaxlsq.population.coordinates import Coordinates
from jaxlsq.population.estimates import estimate_of, with_curves
from jaxlsq.population.maximum import maximum
from jaxlsq.population.members import Members
from jaxlsq.population.starts import Solve, starts
from jaxlsq.problem.effects import Effects
from jaxlsq.problem.options import Request
from jaxlsq.problem.problem import Problem
from jaxlsq.problem.setup import Setup, Specification
from jaxlsq.status import Status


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
    for begun, point in starts(setup, members, solve):
        cost = begun.siting(begun.coordinates.at(point))[0]
        if (is_finite := np.isfinite(cost)).sum() < 2:
            continue
        begun = begun if is_finite.all() else begun.take(is_finite)
        found = maximum(begun, point, np.asarray(setup.problem.start))
        if best is None or found.status == Status.CONVERGED or found.cost < best.cost:
            best = found
        if best.status == Status.CONVERGED:
            break
    table.status[:] = np.where(failures == 0, Status.NON_FINITE, failures)
    if best is None:
        noises = setup.problem.structure.options.blocks.noises
        remedies = dict.fromkeys(each.remedy for each in noises if each.parameters or each.is_count)
        raise ValueError(
            " ".join(["The population has no start.", *remedies, Status.NON_FINITE.message])
        )
    estimate, cov_root = estimate_of(best, setup.problem.structure.options.cov)
    table = with_curves(table, best, estimate, cov_root)
    points, sse = int(table.n_obs.sum()), float(np.nansum(table.sse))
    estimate = estimate._replace(curves=len(best.members), points=points, sse=sse)
    return Outcome(table, backend, population=estimate)
