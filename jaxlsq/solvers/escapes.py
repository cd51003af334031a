"""Fit, probe the suspects, and go on from any better point; then use what the probes showed.

A parameter with no slope is still determined if a move either way costs enough. It may be the place
of a step. Or the model may be *folded* in it, as in s² at zero: its column then has a direction but
no length, and is taken a little way off, so that the others' errors still allow for it.

A fit may also end where columns become dependent, as a skewed peak's do at no skew. The cost may
fall further along a curved valley, which no move of one parameter finds. So the fit *leaps*: one
of those parameters is moved to each side in turn, and held there while the others follow it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxlsq.arrays import Array
from jaxlsq.inference.covariance import noise
from jaxlsq.inference.delta import NUDGE
from jaxlsq.noise.base import Tally
from jaxlsq.portable import flow, select, solver_loop, xp
from jaxlsq.solvers.algebra import Local
from jaxlsq.solvers.conclusion import Solution, Verdict
from jaxlsq.solvers.factors import dot, lengths, safe_inverse
from jaxlsq.solvers.levenberg import Minimiser
from jaxlsq.solvers.probes import WORTHWHILE, Findings, probe
from jaxlsq.solvers.state import State
from jaxlsq.status import Role, Status

MOST_ESCAPES = 40
"""A fit goes on so many times from a better point. Each halves the way to the place of a step."""
MOST_RETRIES = 3
NEAR_FOLD = 0.03
"""A column is near a fold if it has shrunk to this share of its peak."""
SQUARE = 5.0
"""A fold is that of a square if the error that follows is within this factor of the probes'."""
LEAP, NEAR_START = 3, 10
"""A leap alone would change the model by so many misfits. A parameter whose whole way would have
changed it by the second figure times its size is running off, and there is nothing to leap over."""


class Attempt(NamedTuple):
    minimiser: Minimiser
    state: State
    local: Local
    solution: Solution
    verdict: Verdict
    tally: Tally


class _Round(NamedTuple):
    state: State
    solution: Solution
    widths: Array
    """`(p,)`: the errors that probes have given, and zero for the other parameters."""
    doubts: Array
    """`(p,)`: what the round that gave them left undetermined."""
    again: Array
    count: Array
    leap: "_Leap"


class _Leap(NamedTuple):
    origin: State
    """Where the fit goes back to, if it gains nothing."""
    move: Array
    """`(p,)`: that of the leap under way; else zero."""
    count: Array


def with_probes(
    attempt: Callable[..., Attempt], state: State, blank: Solution
) -> tuple[Solution, State]:
    """`attempt(state, history, nudge)` fits and concludes. `blank` is zeros like its solution."""

    def one_round(last: _Round) -> _Round:
        is_last = (last.widths > 0).any()
        found = attempt(last.state, last.solution.history, NUDGE * last.widths)
        minimiser, state, local, solution, verdict, _ = found
        is_futile = _is_futile(found, last.leap)
        suspects = verdict.suspects & ~is_last & ~is_futile
        better, is_better, widths = _findings(found, suspects, is_last)
        status = xp.where(is_better, Status.MAX_STEPS, solution.status)

        shrunk = local.norms * safe_inverse(state.peak)
        variance = 1.0 if minimiser.blocks.is_known else minimiser.yardsticks(state, local).variance
        # A column also shrinks on the way from a poor start, and then still accounts for the rise.
        is_felt = (widths < xp.inf) & ((local.norms * widths) ** 2 > variance / 4)
        is_silent = suspects & (verdict.inert | (shrunk < NEAR_FOLD) & ~is_felt)
        known = is_silent & (widths < xp.inf) & (status == Status.CONVERGED)
        is_blind = (solution.roles == Role.UNDETERMINED) & ~known
        # What only shared in a fold's doubt is cleared with it, unless something else runs off.
        doubts = is_blind & (is_blind & suspects & (widths == xp.inf)).any()

        # A stall may be only the want of patience, as at a corner. Or steps may keep overshooting
        # a fold, whose curvature they cannot see: that parameter is held while the others settle.
        held = is_silent & (shrunk == xp.min(xp.where(is_silent, shrunk, xp.inf)))
        retries = (status == Status.STALLED) & (last.count < 1 + MOST_RETRIES * held.any())
        retried = state.reopened()._replace(kinked=xp.where(held, local.cost, 0))
        anew = State.first(better)._replace(start=state.start, steps=state.steps + 1)
        anew = anew._replace(peak=xp.where(suspects, 0, state.peak))
        may_go_on = (last.count < MOST_ESCAPES) & (state.steps < minimiser.options.max_steps)
        goes_on = may_go_on & (is_better | retries)
        settled = state._replace(verdict=xp.where(known.any(), status, state.verdict))
        following = _Round(
            select(goes_on, select(is_better, anew, retried), settled),
            _with_widths(found._replace(solution=solution._replace(status=status)), last),
            xp.where(known, widths, 0),
            doubts & known.any(),
            goes_on | known.any(),
            last.count + 1,
            last.leap._replace(move=0 * last.leap.move),
        )
        # After a futile leap the fit is as it was, and the other side is tried.
        following = select(
            is_futile, last._replace(state=last.leap.origin, again=xp.array(False)), following
        )
        is_due = ~following.again & ~is_last & (last.leap.count == 0) & (status == Status.CONVERGED)
        move = xp.where(is_due & may_go_on, _first_leap(found), 0)
        move = xp.where(is_futile & (last.leap.count == 1), -last.leap.move, move)
        leap = _Leap(following.state, move, last.leap.count + 1)
        leaping = following._replace(state=_leapt(minimiser, leap), again=xp.array(True), leap=leap)
        return select((move != 0).any(), leaping, following)

    zeros = xp.zeros_like(state.params)
    leap = _Leap(state, zeros, zero := xp.zeros_like(state.steps))
    first = _Round(state, blank, zeros, zeros > 0, xp.array(True), zero, leap)
    end = solver_loop(lambda each: each.again, one_round, first)
    return end.solution, end.state


def _first_leap(found: Attempt) -> Array:
    """`(p,)`: a move of one parameter, onwards; zero unless the fit rests where it could help."""
    minimiser, state, local, solution, verdict, _ = found
    way, is_open = state.params - state.start, solution.roles == Role.UNDETERMINED
    size = minimiser.magnitude + dot(state.peak, abs(state.start))
    is_off = verdict.inert | (state.peak * abs(way) > NEAR_START * size)
    is_off |= local.norms < NEAR_FOLD * state.peak
    able = is_open & verdict.suspects & ~(is_open & is_off).any()
    if minimiser.algebra.passive is not None:
        able &= ~minimiser.algebra.passive
    # Such a place is most often one of symmetry, where a parameter is zero.
    effect = xp.where(able, local.norms * abs(state.params), xp.inf)
    length = xp.maximum(LEAP * xp.sqrt(abs(local.cost)) * safe_inverse(local.norms), abs(way))
    return xp.where(able & (effect == xp.min(effect)), xp.where(way < 0, -length, length), 0)


def _leapt(minimiser: Minimiser, leap: _Leap) -> State:
    origin = leap.origin
    params = xp.minimum(xp.maximum(origin.params + leap.move, minimiser.lower), minimiser.upper)
    held = xp.where(leap.move != 0, xp.inf, 0 * params)
    return State.first(params)._replace(start=origin.start, kinked=held, steps=origin.steps + 1)


def _is_futile(found: Attempt, leap: _Leap) -> Array:
    """Whether this attempt began with a leap, and has gained nothing by it."""
    minimiser, state, local = found[:3]

    def gains() -> Array:
        margin = WORTHWHILE * minimiser.yardsticks(state, local).negligible
        return local.cost < minimiser.objective.cost(leap.origin.params) - margin

    return flow.cond((leap.move != 0).any(), lambda: ~gains(), lambda: xp.array(False))


def _findings(found: Attempt, suspects: Array, is_last: Array) -> Findings:
    """Curves that were fitted separately have been probed, and are tried from other starts."""
    minimiser, state, local, _, verdict, _ = found
    if local.curves is None:
        return probe(minimiser, state, local, suspects, verdict.inert)
    algebra: Any = minimiser.algebra
    better, is_better, widths = probe(
        minimiser, state, local, suspects & ~algebra.passive, verdict.inert
    )
    variance = minimiser.yardsticks(state, local).variance
    better, is_better = flow.cond(
        is_better | is_last | (state.verdict > Status.STALLED),
        lambda: (better, is_better),
        lambda: algebra.second_try(local, variance),
    )
    own = xp.where(suspects & (local.curves.widths > 0), local.curves.widths, xp.inf)
    return Findings(better, is_better, xp.where(algebra.passive, own, widths))


def _with_widths(found: Attempt, last: _Round) -> Solution:
    """The solution, with the errors that the last round's probes gave."""
    solution, minimiser, params = found.solution, found.minimiser, found.state.params
    folds, steps = (
        (last.widths > 0) & each for each in (~found.verdict.inert, found.verdict.inert)
    )
    # A column may shrink with another factor, as a height's does with the width. If its slope
    # accounts for what the probe cost, it is no fold, and its error has to allow for the others.
    variance = minimiser.yardsticks(found.state, found.local).variance
    folds &= (found.local.norms * last.widths) ** 2 < (1 if minimiser.blocks.is_known else variance)
    # Each was moved alone, so two places of steps might still make up for each other.
    objective, each = minimiser.objective, minimiser.objective.split(steps)
    steps &= objective.join(each & (xp.sum(each, -1, params.dtype, keepdims=True) == 1), "all")
    pinned = (params <= minimiser.lower) | (params >= minimiser.upper)
    roles = xp.where(steps, xp.where(pinned, Role.AT_BOUND, Role.FREE), solution.roles)
    roles = xp.where(last.doubts, Role.UNDETERMINED, roles).astype(params.dtype)
    dof = xp.maximum(solution.dof - xp.sum(steps, dtype=params.dtype), 0)
    if (cov_root := solution.cov_root) is not None:
        if not (minimiser.options.absolute_sigma or minimiser.blocks.is_balanced):
            cov_root = cov_root * noise(solution.dof, dof)
        folds, steps, widths = map(objective.split, (folds, steps, last.widths))
        # The error of s is the root of that of s², whose slope where the column was taken is known.
        root = xp.sqrt(2 * NUDGE * widths * (errors := lengths(cov_root)))
        root = xp.where((root < SQUARE * widths) & (widths < SQUARE * root), root, widths)
        cov_root = cov_root * xp.where(folds, root * safe_inverse(errors), 1)[..., None]
        is_step = xp.eye(steps.shape[-1], dtype=bool) & steps[..., None]
        cov_root = xp.where(is_step, widths[..., None], cov_root)
    return solution._replace(cov_root=cov_root, roles=roles, dof=dof)
