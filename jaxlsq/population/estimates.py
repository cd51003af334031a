"""What the maximum amounts to: the population's estimates and errors, and each curve's."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.population.coordinates import Coordinates
from jaxlsq.population.marginal import (
    Evaluation,
    Marginal,
    Scoring,
    dof_by_block,
    observed,
    scores,
)
from jaxlsq.population.maximum import MOST_OBSERVED, Maximum, is_accurate
from jaxlsq.population.members import Members
from jaxlsq.problem.effects import Effects
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.status import Role, Status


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
    prior_cost: float
    curves: int = 0
    points: int = 0
    sse: float = 0.0
    loglik: float | None = None
    """If a file has it."""


def estimate_of(best: Maximum, cov: str) -> tuple[Estimate, Array]:
    """With a factor of the covariance of the solver's point."""
    members, coordinates, found = best.members, best.members.coordinates, best.evaluation
    point, edge, is_pinned = best.point, best.edge, best.is_pinned
    is_fixed, is_edge = coordinates.lower >= coordinates.upper, edge != point
    # With no spread there is nothing to correlate.
    is_flat = coordinates.reported(edge)[coordinates.deviations] == 0
    is_void = np.zeros_like(is_edge)
    is_void[coordinates.correlations] = [is_flat[[*pair]].any() for pair in coordinates.pairs]
    moves = ~(is_fixed | is_edge | is_void)

    curvature = observed(members.sample(MOST_OBSERVED), found, len(members), moves)
    algebra, objective = Scoring(curvature.correction), Marginal(members, best.bounds)
    objective.last = found._replace(bend=0 * found.bend)
    local, (residuals, rows) = algebra.evaluate(objective, found.point), objective.penalty(found)
    # A prior is on a deviation, which is curved as a function of the solver's variance.
    bends = np.where(coordinates.is_variance & moves, -(residuals @ rows) / (2 * found.point), 0)
    local = local._replace(matrix=local.matrix + np.diag(bends))
    covariance = algebra.covariance(local, moves)
    # A deviation may be at zero only because another can stand in for it.
    is_open = algebra.covariance(local, moves | (coordinates.is_variance & ~is_fixed)).undetermined
    cov_root: Array = covariance.cov_root
    dof = _dof(members, found, curvature.drifts, cov_root)
    if cov != "classical":
        parts = np.r_[scores(members, found), rows] @ cov_root
        inflation = 1 if cov == "HC0" else len(members) / (len(members) - 1)
        meat = np.pad(np.linalg.qr(parts, "r"), ((0, len(point)), (0, 0)))[: len(point)]
        cov_root, dof = cov_root @ meat.T * inflation**0.5, np.minimum(dof, len(members) - 1)

    roles = np.where(is_pinned, Role.AT_BOUND, Role.FREE)
    roles = np.where(is_void | is_open, Role.UNDETERMINED, roles)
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
    return Estimate(
        coordinates.effects, coordinates.common, structure, point, edge, values,
        slopes.T @ cov_root, roles, dof, coordinates.reported_limits, int(best.status), best.steps,
        nodes=float(members.rule.count.mean()),
        cost=cost_at(found, edge) if is_accurate(members, found) else None,
        prior_cost=float(residuals @ residuals),
    ), cov_root  # fmt: skip


def cost_at(found: Evaluation, point: Array) -> float:
    """That of the curves with no restriction, a short step from where they were evaluated."""
    step, more = point - found.point, found.restriction
    cost, gradient = found.cost - more.cost, found.gradient - more.scores.sum(axis=0)
    return float(cost + 2 * gradient @ step + step @ found.information @ step)


def _dof(members: Members, found: Evaluation, drifts: Array, cov_root: Array) -> Array:
    """`(k,)`: Satterthwaite's, from how an estimate's variance follows the estimated variances.

    The likelihood's own estimate of those is too small, by about one of the degrees of freedom.
    """
    coordinates, count = members.coordinates, len(members)
    cov, is_spread = cov_root @ cov_root.T, np.arange(len(cov_root)) >= coordinates.means.stop
    slopes = np.einsum("ja,mab,bj->jm", cov, drifts, cov) * is_spread
    dof = 2 * cov.diagonal() ** 2 / np.einsum("jm,mn,jn->j", slopes, cov, slopes) - 1
    dof = np.where(is_spread, count - 1, np.nan_to_num(dof, nan=np.inf, posinf=np.inf))
    blocks = members.problem.structure.options.blocks
    if not blocks.is_known or blocks.fit_levels.any():
        dof = np.minimum(dof, dof_by_block(members, members.counts.sum(axis=0)).sum() - 1)
    return np.maximum(dof, max(count - coordinates.means.stop, 1))


def with_curves(table: Solution, best: Maximum, estimate: Estimate, cov_root: Array) -> Solution:
    """The modes. A curve's covariance is its posterior's about that, and the population's.

    As in a global fit, the columns of the latter stand for the same direction in every curve.
    """
    members, coordinates, each = best.members, best.members.coordinates, best.evaluation.integrals
    at, random, own = (
        coordinates.distribution(estimate.values),
        coordinates.random,
        [*coordinates.own],
    )
    modes = members.solved(members.given(at), 1e-4)
    blocks, index = members.problem.structure.options.blocks, members.index
    is_good = np.isfinite(modes.params).all(axis=1) & (modes.status < Status.NON_FINITE)
    params: Array = np.where(is_good[:, None], modes.params, members.problem.start)
    is_flat = estimate.values[coordinates.deviations] == 0
    params[:, random[is_flat]] = at.centre[random[is_flat]]

    posterior = np.zeros((len(members), len(at.centre), len(at.centre)))
    posterior[:, random[:, None], random] = each.posterior * ~is_flat[:, None]
    cov_root = np.concatenate([posterior, _followed(best, params, cov_root)], axis=2)
    if own:
        cov_root[:, own] = members.site.follows @ cov_root
        cov_root[:, np.c_[own], own] = _own_root(modes, coordinates)

    roles = np.where(modes.roles == Role.UNDETERMINED, Role.FREE, modes.roles)
    roles[:, own] = modes.roles[:, own]
    is_shared = ~np.isin(coordinates.common, random)
    roles[:, coordinates.common[is_shared]] = estimate.roles[coordinates.means][is_shared]
    sse, cost, _ = members.tallies(params)
    n_obs, unit = members.counts.sum(axis=1), at.level[0] ** 2 if blocks.has_one_level else 1
    dof = n_obs - np.sum(roles[:, own] != Role.FIXED, axis=1)
    settings = blocks.settings(
        np.broadcast_to(members.problem.data.settings, table.settings[index].shape)
    )
    levels = np.broadcast_to(at.level, settings.scale.shape)
    settings = settings._replace(noise=levels, dof=dof_by_block(members, members.counts))
    settings = settings._replace(level=levels if blocks.is_balanced else None)
    status = np.where(is_good, estimate.status, Status.NON_FINITE)
    found = {
        "params": params, "roles": roles, "status": status, "steps": estimate.steps,
        "sse": sse @ (unit / at.level**2), "cost": cost @ (unit / at.level**2), "n_obs": n_obs,
        "dof": dof, "settings": settings.packed(),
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
    rows = np.nan_to_num(np.asarray(modes.cov_root)[:, order], posinf=0, neginf=0)
    return np.swapaxes(np.linalg.qr(rows.mT, "r"), 1, 2)[:, -size:, -size:]


def _followed(best: Maximum, modes: Array, moves: Array) -> Array:
    """`(C, p, m)`: how the modes follow these `moves` `(k, m)` of the point, by their sites."""
    members, found, random = best.members, best.evaluation, best.members.coordinates.random
    at, site, slopes = members.coordinates.at(found.point), members.site, found.slopes[1]
    gram, spread = site.gram[:, random] * members.sharpness(at), found.integrals.spread
    pull = site.gradient[:, random] * members.sharpness(at)
    pull += np.einsum("cij,cj->ci", gram, modes - site.mode)
    # More noise does to a mode what less spread does.
    by_log = 2 * (slopes.level / at.level).mean(axis=1)[:, None, None]
    by_cov = (half := slopes.factor @ at.factor.T) + half.mT - by_log * (at.factor @ at.factor.T)
    by_cov = np.einsum("kij,km->jim", by_cov, moves).reshape(len(random), -1)
    moved = np.tile(slopes.centre.T @ moves, (len(members), 1, 1))
    moved[:, random] -= (pull @ by_cov).reshape(len(members), len(random), -1)
    spread = np.ascontiguousarray(spread)
    moved[:, random] -= spread @ np.ascontiguousarray(spread.mT) @ gram @ moved
    return moved
