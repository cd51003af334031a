"""Takes a population to the maximum of its likelihood, with as many nodes as that needs.

The `Minimiser` runs in rounds, between which the curves are looked at again. While the estimate
moves far, their modes are found anew. Then each round has at least twice the nodes of the last,
with new shifts, until that moves no estimate by more than a small share of its error.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.population import singular
from jaxlsq.population.marginal import Evaluation, Marginal, Rows, Scoring, evaluated, observed
from jaxlsq.population.members import Members
from jaxlsq.solvers.algebra import Local
from jaxlsq.solvers.levenberg import Minimiser
from jaxlsq.solvers.state import RUNNING, State
from jaxlsq.status import Status

MOST_ROUNDS, FIRST_STEPS, LATER_STEPS, MOST_LEAPS = 60, 3, 25, 4
FAR = 0.25
"""In the errors that one curve would give, or as a share of a variance: a move after which the
modes are found again."""
MOST_MOVE = 0.2
"""In errors. The finer of two rules that are so far apart errs by about half of this."""
TOLERANCE, TOLERANCE_BY_CURVES = 0.01, 2e-3
"""In errors: the last step, which is not tried. The second is times the root of the curves' count,
since the likelihood of many is the nearer to a parabola."""
EDGE = 3e-3
"""In errors: how near a variance comes to zero, and a correlation to one. The likelihood has a
cusp there, if only by the nodes' error."""
MOST_SHARPNESS = 1e13
"""The population's variance over that of a curve's own fit. Beyond it rounding hides what the
curves say of the population, so that is where the noise of exact data stops."""
PILOT, MOST_OBSERVED = 2**11, 2**12
"""A large population is first fitted by so many of its curves; and so many give its curvature."""
LOGLIK_ERROR, LOGLIK_ERROR_BY_CURVES = 0.03, 7e-4
"""The most by which half the nodes may change a log-likelihood; the second as above."""
MOST_LOSS = 2
"""For each point. A cost that rises by so much between rounds has been led astray by its nodes."""
MOST_EVALUATIONS = 2**28
"""Of all the curves' nodes together."""


class Maximum(NamedTuple):
    members: Members
    point: Array
    cost: float
    status: int
    steps: int
    bounds: Array
    """`(2, k)`: those that held, which are within the `EDGE`."""
    evaluation: Evaluation
    local: Local
    """The last, which are a short step from the point."""
    correction: Array
    aim: Array
    """Where the first step of its round was bound. Rough nodes may have stopped it short."""

    @property
    def is_pinned(self) -> Array:
        return (self.point <= self.bounds[0]) | (self.point >= self.bounds[1])

    @property
    def edge(self) -> Array:
        """The point, with what is at an edge on the bound itself. A level of noise stays."""
        coordinates, point = self.members.coordinates, self.point
        edge = np.where(point <= self.bounds[0], coordinates.lower, coordinates.upper)
        is_moved = self.is_pinned & (np.arange(len(point)) < coordinates.levels.start)
        return np.where(is_moved, edge, point)

    @property
    def cov_root(self) -> Array:
        coordinates = self.members.coordinates
        moves = coordinates.lower < coordinates.upper
        return Scoring(self.correction).covariance(self.local, moves).cov_root


def _within_edges(members: Members, found: Evaluation, bounds: Array) -> Array:
    coordinates, (lower, upper), point = members.coordinates, bounds, found.point
    errors = np.nan_to_num(found.information.diagonal() ** -0.5, posinf=np.inf, nan=np.inf)
    least = EDGE * np.where(errors < np.inf, errors, point)
    if coordinates.has_level.any():
        at, random = coordinates.at(point), coordinates.random
        gram = members.site.gram[:, random, random].mean(axis=0) * members.sharpness(at)
        sharpness = gram @ np.sum(at.factor**2, axis=1) / MOST_SHARPNESS
        if sharpness > EDGE and len(coordinates.has_level) == 1:
            least[-1] = max(least[-1], point[-1] * sharpness)
    gap = EDGE * np.minimum(errors, 1)
    low = np.where(
        coordinates.is_variance, least, np.where(coordinates.is_correlation, gap - 1, lower)
    )
    high = np.where(coordinates.is_correlation, 1 - gap, upper)
    return np.clip([low, high], lower, upper)


def _round(
    members: Members, point: Array, bounds: Array, algebra: Scoring, rows: Any, steps: int
) -> Maximum:
    """A descent, and more of them while a leap in the covariance finds a better point."""
    found, coordinates = _descent(members, point, bounds, algebra, rows, steps), members.coordinates
    objective, random = Marginal(members, bounds, rows), coordinates.random

    def is_better(point: Array) -> bool:
        residuals = objective.penalty(there := objective.at(point))[0]
        return bool(there.cost + residuals @ residuals < found.cost - singular.LEAST_GAIN / 2)

    for _ in range(MOST_LEAPS if steps and coordinates.pairs else 0):
        each = found.evaluation.integrals
        by_factor = each.slopes.factor.sum(axis=0, dtype=float)
        on_means = each.information[:, random[:, None], random]
        leaps = singular.leaps(coordinates, found.evaluation.point, by_factor, on_means)
        if (point := next(filter(is_better, (p.clip(*bounds) for p in leaps)), None)) is None:
            break
        further = _descent(members, point, bounds, algebra, rows, steps)
        found = further._replace(steps=found.steps + further.steps + 1)
    return found


def _descent(
    members: Members, point: Array, bounds: Array, algebra: Scoring, rows: Any, steps: int
) -> Maximum:
    """With no `steps`, it takes one of any length without trying it."""
    objective = Marginal(members, bounds, rows)
    edges = _within_edges(members, objective.at(point), bounds)
    # One that has come to its edge stays there, though the edge moves a little with each round.
    is_near = (point < edges[0]) & (point > edges[0] - abs(edges[0] - bounds[0]) / 2)
    edges[0] = np.where(is_near, point, edges[0])
    objective.lower, objective.upper = edges
    tolerance = max(TOLERANCE, TOLERANCE_BY_CURVES * len(members) ** 0.5)
    tolerance = tolerance if steps else len(members) ** 0.5
    algebra.forget()
    minimiser = Minimiser(objective, algebra, tolerance)
    state = State.first(np.clip(point, *edges))

    def last_step(params: Array, local: Local) -> tuple[Array, Array]:
        step = algebra.step(local, 0 * params, minimiser.is_free(params, local), None)
        return step, -local.gradient @ step

    def proceed(now: State) -> bool:
        if now.verdict != RUNNING or now.steps >= steps:
            return False
        if algebra.last is None or not np.array_equal(now.params, objective.last.point):
            return True
        return not last_step(now.params, algebra.last)[1] <= tolerance**2

    aim = state.params + last_step(state.params, algebra.evaluate(objective, state.params))[0]
    algebra.forget()
    state, local, _ = minimiser.run(state, None, proceed)
    step, gain = last_step(state.params, local)
    is_done = gain <= tolerance**2 or (state.verdict == Status.STALLED and gain <= MOST_MOVE**2)
    status = Status.CONVERGED if is_done and np.isfinite(local.cost) else int(state.verdict)
    step = np.clip(state.params + step * (gain <= tolerance**2), *edges) - state.params
    cost = local.cost + 2 * local.gradient @ step + algebra.image(local, step)
    return Maximum(
        members, np.clip(state.params + step, *edges), cost, status, int(state.steps), edges,
        objective.at(state.params), local, algebra.correction, np.clip(aim, *edges),
    )  # fmt: skip


def _is_far(found: Maximum, sited: Array, share: float = FAR) -> bool:
    """Whether the point is so from where the modes were found."""
    # The data may say little of a variance, and its modes still depend on it.
    move, coordinates = found.point - sited, found.members.coordinates
    distance = move @ found.evaluation.information @ move
    grown = abs(np.log(found.point / sited))[coordinates.is_variance & ~found.is_pinned]
    is_other = distance > share**2 * len(found.members) or (grown > share).any()
    return bool(is_other and distance > 1)


def _has_moved(found: Maximum, before: Array) -> bool:
    free = (found.bounds[0] < found.point) & (found.point < found.bounds[1]) | (
        found.point != before
    )
    errors: Array = Scoring(found.correction).covariance(found.local, free).errors
    moves = np.fmax(abs(found.point - before), abs(found.aim - before) / 2)
    return bool((moves > MOST_MOVE * errors)[errors > 0].any())


def _can_refine(members: Members) -> bool:
    return bool(members.rule.count.sum() < MOST_EVALUATIONS and members.rule.count.min() < 2**14)


def maximum(members: Members, point: Array, first: Array) -> Maximum:
    """From this point. `first` are the starts that the whole batch was given."""
    coordinates, steps = members.coordinates, 0
    algebra, bounds = Scoring(np.eye(len(point))), coordinates.bounds
    is_searched = is_near = has_rivals = False
    if len(members) > 2 * MOST_OBSERVED:
        pilot = maximum(members.sample(PILOT), point, first)
        if is_near := pilot.status == Status.CONVERGED:
            point, steps = pilot.point, pilot.steps
            algebra.correction = observed(
                pilot.members, pilot.evaluation, PILOT, ~pilot.is_pinned
            ).correction
            has_rivals = np.isfinite(pilot.members.rivals).any()
            is_searched = not has_rivals and not np.ptp(first[:, coordinates.random], axis=0).any()
    sited, is_far, is_finer, is_piloted, least = point, True, False, is_near, np.inf
    for turn in range(MOST_ROUNDS):
        if is_far:
            starts = first[members.index] if (is_near or turn == 0) and not is_searched else None
            members, sited = members.sited_at(coordinates.at(point), starts), point
            is_searched |= is_near
        if is_piloted and not turn:
            # The first pass over them all serves to place the nodes, and for the long step.
            found = _round(members, point, bounds, algebra, (), 0)
            members, point, steps = (
                members.refined(found.evaluation.integrals, 1),
                found.point,
                steps + 1,
            )
        found = _round(members, point, bounds, algebra, (), FIRST_STEPS if is_far else LATER_STEPS)
        steps, before, point = steps + found.steps, point, found.point
        if found.status == Status.NON_FINITE:
            break
        if found.cost > least + MOST_LOSS * members.counts.sum():
            found = found._replace(status=Status.STALLED)
            break
        least = min(least, found.cost)
        # A fit that wanders between rules that are too coarse is given finer ones.
        is_far = _is_far(found, sited) and (turn < MOST_ROUNDS / 2 or turn % 4 == 0)
        if not (is_far or is_searched):
            is_near = is_far = not members.is_gaussian
            is_searched = not is_near
        is_same = is_finer and not (is_far or _has_moved(found, before))
        if is_same and (found.status == Status.CONVERGED or not _can_refine(members)):
            break
        if not (is_far or _can_refine(members)):
            found = found._replace(status=Status.MAX_STEPS)
            break
        if is_finer := not is_far:
            members = members.refined(found.evaluation.integrals)
    else:
        found = found._replace(status=Status.MAX_STEPS)
    status = Status.MAX_STEPS if found.status == RUNNING else found.status
    return found._replace(status=status, steps=steps)


def refitted(best: Maximum, start: Array, bounds: Array, *rows: Rows) -> Maximum:
    """Within other bounds or with more priors, by the same nodes unless that goes far."""
    members, sited = best.members, best.point
    algebra, point = Scoring(best.correction), np.clip(start, *bounds)
    found = best._replace(point=point)
    for _ in range(MOST_ROUNDS // 10):
        if _is_far(found, sited, 2 * FAR):
            members, sited = members.sited_at(members.coordinates.at(point), None), point
            members = members.refined(evaluated(members, point).integrals, 1)
        found = _round(members, point, bounds, algebra, rows, LATER_STEPS)
        if not _is_far(found, sited, 2 * FAR):
            break
        point = found.point
    return found._replace(status=Status.MAX_STEPS) if found.status == RUNNING else found


def is_accurate(members: Members, found: Evaluation) -> bool:
    """Whether the nodes give the likelihood itself closely enough, and not only its maximum."""
    error = np.linalg.norm(np.nan_to_num(found.integrals.error, nan=1.0))
    return bool(error <= max(LOGLIK_ERROR, LOGLIK_ERROR_BY_CURVES * len(members) ** 0.5))


def accurate_nodes(
    members: Members, point: Array, rounds: int = MOST_ROUNDS
) -> tuple[Members, Evaluation]:
    """With such nodes at this point, from the modes alone."""
    members = replace(members, rule=None).sited_at(
        members.coordinates.at(point), members.problem.start
    )
    found = evaluated(members, point)
    for turn in range(rounds):
        if (turn and is_accurate(members, found)) or not _can_refine(members):
            break
        found = evaluated(members := members.refined(found.integrals), point)
    return members, found


def maximum_at(members: Members, point: Array, rounds: int) -> Maximum:
    """The maximum that is known to be at this point, by `accurate_nodes`."""
    members, bounds = accurate_nodes(members, point, rounds)[0], members.coordinates.bounds
    return _round(members, point, bounds, Scoring(np.eye(len(point))), (), LATER_STEPS)
