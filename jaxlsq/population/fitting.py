"""From a call's `Setup` to the estimates of its population, and to each curve's own."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.backends.choice import Backend, plan_of_global
from jaxlsq.backends.placement import Place, choose_devices
from jaxlsq.backends.table import blank_table
from jaxlsq.batch.curves import CompiledCurves, KernelCurves
from jaxlsq.batch.driver import Outcome, model_errors, solve_setup
from jaxlsq.devices import gathered
from jaxlsq.population.coordinates import Coordinates
from jaxlsq.population.marginal import (
    Evaluation,
    Marginal,
    Scoring,
    dof_by_block,
    observed,
    scores,
)
from jaxlsq.population.maximum import MOST_OBSERVED, Maximum, is_accurate, maximum
from jaxlsq.population.members import Members
from jaxlsq.problem.effects import Effects
from jaxlsq.problem.options import Request
from jaxlsq.problem.problem import Problem
from jaxlsq.problem.setup import Setup, Specification
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.solvers.objective import Objective
from jaxlsq.status import Role, Status

STARTING_CURVES = 128
"""So many are fitted without the population, for its start."""
MAD = 1.4826
"""A normal deviation, in median absolute ones."""
Solve = Callable[[Setup], Solution]


class Estimate(NamedTuple):
    """Of a population. Its arrays are over the k reported values of its `Coordinates`."""

    effects: Effects
    common: Array
    """The places of the shared and the random parameters, among the free ones."""
    structure: dict[str, Any]
    """Zeros in the shapes of all but the levels of noise, by name."""
    point: Array
    edge: Array
    """The solver's; see `Maximum`."""
    values: Array
    cov_root: Array
    roles: Array
    dof: Array
    limits: Array
    status: int
    steps: int
    nodes: float
    """Of the mean curve."""
    cost: float | None
    """Of the curves' integrals; None if they would need more nodes than the estimates did."""
    spared: float
    """What that lacks of the likelihood's, as its levels allow for the curves' own parameters."""
    prior_cost: float
    curves: int = 0
    points: int = 0
    sse: float = 0.0
    loglik: float | None = None
    """If a file has it."""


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
    members = Members(
        Coordinates(effects, spec.model.free, spec.shared, blocks, bounds), kind, problem, index,
        rank=np.einsum("cn->c", points.weighted(points.y)),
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
        data.points(0).used.sum(axis=1) < np.maximum(own, 1), Status.TOO_FEW_POINTS, 0
    )
    is_finite = np.isfinite(setup.problem.start).all(axis=1) & ~np.isinf(data.y).any(axis=1)
    status = np.where((status == 0) & ~is_finite, Status.NON_FINITE, status)
    return status if setup.mask is None else np.where(setup.mask, status, Status.MASKED)


def _starts(setup: Setup, members: Members, solve: Solve) -> Any:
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
        errors = np.nan_to_num(found.cov_root[sample.index][is_good][:, noises], posinf=0, neginf=0)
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


class _Tallying:
    passes = 64

    def __call__(self, curve: Objective, params: Array) -> tuple[Array, Array]:
        tally = curve.own_tally(params)
        return tally.sse, tally.cost


_tallied: Any = _Tallying()


def _first_point(fits: Members, middle: Array, *, are_apart: bool) -> Array:
    """From their fits: each by itself if they `are_apart`, else with nothing but own parameters."""
    coordinates, params = fits.coordinates, fits.problem.start
    point, random = np.zeros(coordinates.size), coordinates.random
    costs = fits.curves.each(_tallied, params)[1] @ coordinates.has_level.T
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
        spread = (MAD * np.median(abs(params - middle), axis=0)[random]) ** 2
        spread = np.fmax(spread, 0.1 / grams.mean(axis=0))
    else:
        # Each alone is to account for the scatter of the curves' slopes.
        spread = np.mean(site.gradient[:, random] ** 2 + grams, axis=0) / grams.mean(axis=0) ** 2
    point[coordinates.deviations] = np.where(spread < np.inf, spread, middle[random] ** 2 + 1)
    for i, value in coordinates.starts.items():
        point[i] = max(value**2, 1e-6 * point[i]) if coordinates.is_variance[i] else 0.99 * value
    return np.clip(point, coordinates.lower, coordinates.upper)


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
    table, best = blank_table(setup.problem, masked=True), None
    for begun, point in _starts(setup, members, solve):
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
        raise ValueError(f"The population has no start. {Status.NON_FINITE.message}")
    estimate, cov_root = _estimate(best, setup.problem.structure.options.cov)
    table = _with_curves(table, best, estimate, cov_root)
    totals = {"curves": len(best.members), "points": int(table.n_obs.sum())}
    estimate = estimate._replace(**totals, sse=float(np.nansum(table.sse)))
    return Outcome(table, backend, population=estimate)


def _estimate(best: Maximum, cov: str) -> tuple[Estimate, Array]:
    """With a factor of the covariance of the solver's point."""
    members, coordinates, found = best.members, best.members.coordinates, best.found
    point, edge, is_pinned = best.point, best.edge, best.is_pinned
    is_fixed, is_edge = coordinates.lower >= coordinates.upper, edge != point
    # With no spread there is nothing to correlate.
    is_flat = coordinates.reported(edge)[coordinates.deviations] == 0
    is_void = np.zeros_like(is_edge)
    is_void[coordinates.correlations] = [is_flat[[*pair]].any() for pair in coordinates.pairs]
    moves = ~(is_fixed | is_edge | is_void)

    curvature = observed(members.sample(MOST_OBSERVED), found, len(members), moves)
    algebra, objective = Scoring(curvature.correction), Marginal(members, best.bounds)
    objective.last = found
    covariance = algebra.covariance(algebra.evaluate(objective, found.point), moves)
    cov_root: Array = covariance.cov_root
    dof = _dof(members, found, curvature.drifts, cov_root)
    if cov != "classical":
        parts = np.r_[scores(members, found), objective.penalty(found)[1]] @ cov_root
        inflation = 1 if cov == "HC0" else len(members) / (len(members) - 1)
        meat = np.pad(np.linalg.qr(parts, "r"), ((0, len(point)), (0, 0)))[: len(point)]
        cov_root, dof = cov_root @ meat.T * inflation**0.5, np.minimum(dof, len(members) - 1)

    roles = np.where(covariance.undetermined, Role.UNDETERMINED, Role.FREE)
    roles = np.where(is_void, Role.UNDETERMINED, np.where(is_pinned, Role.AT_BOUND, roles))
    roles = np.where(is_fixed, Role.FIXED, roles).astype(np.int8)
    slopes = coordinates.slopes(point)[0]
    for i in coordinates.ties:
        used = roles[slopes[:, i] != 0]
        roles[i] = next(
            (r for r in (Role.UNDETERMINED, Role.FREE, Role.AT_BOUND) if r in used), Role.FIXED
        )
    values = coordinates.reported(np.where(is_void & ~is_fixed, 0, edge))
    numbered = coordinates.free.unflatten(np.arange(coordinates.free.size))
    structure = {
        name: jax.tree.map(lambda a: np.zeros(np.shape(a)), places)
        for name, places in numbered.items()
        if np.ravel(jax.tree.leaves(places)[0])[0] in coordinates.common
    } | dict.fromkeys(coordinates.names[coordinates.means.stop :], 0.0)
    counts, level = members.counts.sum(axis=0), coordinates.distribution(values).level
    return Estimate(
        coordinates.effects, coordinates.common, structure, point, edge, values,
        slopes.T @ cov_root, roles, dof, coordinates.reported_limits, int(best.status), best.steps,
        nodes=float(members.rule.count.mean()),
        cost=cost_at(found, edge) if is_accurate(members, found) else None,
        spared=float(2 * (counts - dof_by_block(members, counts)) @ np.log(level)),
        prior_cost=float(np.sum(objective.penalty(found)[0] ** 2)),
    ), cov_root  # fmt: skip


def cost_at(found: Evaluation, point: Array) -> float:
    """That of the curves, a short step from where they were evaluated."""
    step = point - found.point
    return float(found.cost + 2 * found.gradient @ step + step @ found.information @ step)


def _dof(members: Members, found: Evaluation, drifts: Array, cov_root: Array) -> Array:
    """`(k,)`: Satterthwaite's, from how an estimate's variance follows the estimated variances.

    The likelihood's own estimate of those is too small, by about one of the degrees of freedom.
    """
    coordinates, count = members.coordinates, len(members)
    cov, is_spread = cov_root @ cov_root.T, np.arange(len(cov_root)) >= coordinates.means.stop
    slopes = np.einsum("ja,mab,bj->jm", cov, drifts, cov) * is_spread
    dof = 2 * cov.diagonal() ** 2 / np.einsum("jm,mn,jn->j", slopes, cov, slopes) - 1
    dof = np.where(is_spread, count - 1, np.nan_to_num(dof, nan=np.inf, posinf=np.inf))
    if coordinates.has_level.any():
        dof = np.minimum(dof, dof_by_block(members, members.counts.sum(axis=0)).sum() - 1)
    return np.maximum(dof, max(count - coordinates.means.stop, 1))


def _with_curves(table: Solution, best: Maximum, estimate: Estimate, cov_root: Array) -> Solution:
    """The modes. A curve's covariance is its posterior's about that, and the population's.

    As in a global fit, the columns of the latter stand for the same direction in every curve.
    """
    members, coordinates, each = best.members, best.members.coordinates, best.found.integrals
    at, random, own = (
        coordinates.distribution(estimate.values),
        coordinates.random,
        [*coordinates.own],
    )
    modes = members.solved(members.given(at), 1e-4)
    blocks, index = members.problem.structure.options.blocks, members.index
    is_good = np.isfinite(modes.params).all(axis=1) & (modes.status < Status.NON_FINITE)
    params = np.where(is_good[:, None], modes.params, members.problem.start)
    is_flat = estimate.values[coordinates.deviations] == 0
    params[:, random[is_flat]] = at.centre[random[is_flat]]

    # The site, at the population, says how a mode follows the shared parameters and the means.
    near, size = coordinates.at(best.found.point), len(at.centre)
    root = np.linalg.inv(members.precision_root(near)).mT
    spread = near.factor @ root
    gram, slopes = members.site.gram * members.sharpness(near), best.found.slopes[1]
    pull = members.site.gradient * members.sharpness(near)
    pull = (pull + np.einsum("cij,cj->ci", gram, params - members.site.mode))[:, random]
    by_cov = (half := slopes.factor @ near.factor.T) + half.mT
    by_log = 2 * (slopes.level / near.level).mean(axis=1)
    moved = np.tile(slopes.centre.T, (len(members), 1, 1))
    by_spread = by_cov - by_log[:, None, None] * (near.factor @ near.factor.T)
    moved[:, random] -= (
        (pull @ by_spread.reshape(-1, len(random)).T).reshape(len(pull), -1, len(random)).mT
    )
    moved[:, random] -= spread @ (spread.mT @ (gram[:, random] @ moved))
    common = moved @ cov_root

    # The nodes give the spread about the posterior's mean, which a skew takes from the mode.
    sharp = np.nan_to_num(np.concatenate([each.root, each.middle[..., None]], axis=2))
    posterior = np.zeros((len(members), size, size))
    posterior[:, random[:, None], random] = spread @ np.linalg.cholesky(
        sharp @ sharp.mT + 1e-12 * np.eye(len(random))
    )
    posterior[:, random[is_flat]] = 0
    cov_root = np.concatenate([posterior, common], axis=2)
    if own:
        cov_root[:, own] = members.site.follows @ cov_root
        cov_root[np.ix_(np.arange(len(members)), own, own)] = _own_root(modes, coordinates)

    roles = np.where(modes.roles == Role.UNDETERMINED, Role.FREE, modes.roles)
    roles[:, own] = modes.roles[:, own]
    is_shared = ~np.isin(coordinates.common, random)
    roles[:, coordinates.common[is_shared]] = estimate.roles[coordinates.means][is_shared]
    sse, cost = members.curves.each(_tallied, params)
    n_obs, unit = members.counts.sum(axis=1), at.level[0] ** 2 if blocks.has_one_level else 1
    dof = n_obs - np.sum(roles[:, own] != Role.FIXED, axis=1)
    settings = blocks.settings(
        np.broadcast_to(members.problem.data.settings, table.settings[index].shape)
    )
    levels = np.broadcast_to(at.level, settings.scale.shape)
    settings = settings._replace(noise=levels, dof=dof_by_block(members, members.counts))
    status = np.where(is_good, estimate.status, Status.NON_FINITE)
    found = {
        "params": params, "roles": roles, "status": status, "steps": estimate.steps,
        "sse": sse @ (unit / at.level**2), "cost": cost @ (unit / at.level**2), "n_obs": n_obs,
        "dof": dof, "settings": settings._replace(level=levels if blocks.is_balanced else None).packed(),
    }  # fmt: skip
    table = table._replace(cost=table.sse.copy(), errors=None, history=None)
    for name, values in found.items():
        getattr(table, name)[index] = values
    roots = np.full((len(table.sse), *cov_root.shape[1:]), np.nan, table.sse.dtype)
    roots[index] = cov_root
    spent = np.sum((coordinates.lower < coordinates.upper)[: coordinates.levels.start])
    return table._replace(cov_root=roots, pooled_dof=np.full(len(roots), dof.sum() - spent))


def _own_root(modes: Solution, coordinates: Coordinates) -> Array:
    """`(C, own, own)`: a factor of the own parameters' covariance, given the random ones."""
    order, size = [*coordinates.random, *coordinates.own], len(coordinates.own)
    rows = np.nan_to_num(modes.cov_root[:, order], posinf=0, neginf=0)
    return np.linalg.qr(rows.mT, "r").mT[:, -size:, -size:]
