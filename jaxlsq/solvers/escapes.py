"""Fit, probe the suspects, and go on from any better point; then use what the probes showed.

A parameter with no slope is still determined if a move either way costs enough. It may be the place
of a step. Or the model may be *folded* in it, as in s² at zero: its column then has a direction but
no length, and is taken a little way off, so that the others' errors still allow for it.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxlsq.arrays import Array
from jaxlsq.inference.covariance import noise
from jaxlsq.portable import select
from jaxlsq.solvers.algebra import Local
from jaxlsq.solvers.conclusion import Solution, Verdict
from jaxlsq.solvers.errors import ResidualSums
from jaxlsq.solvers.factors import lengths, safe_inverse
from jaxlsq.solvers.levenberg import Minimiser
from jaxlsq.solvers.probes import probe
from jaxlsq.solvers.state import State
from jaxlsq.status import Role, Status

MOST_ESCAPES = 40
"""A fit goes on so many times from a better point. Each halves the way to the place of a step."""
MOST_RETRIES = 3
NEAR_FOLD = 0.03
"""A column is near a fold if it has shrunk to this share of its peak."""
NUDGE = 0.01
"""The column of a folded parameter is taken so many of its errors away."""


class Attempt(NamedTuple):
    minimiser: Minimiser
    state: State
    local: Local
    solution: Solution
    verdict: Verdict
    sums: ResidualSums


class _Round(NamedTuple):
    state: State
    solution: Solution
    widths: Array
    """`(p,)`: the errors that probes have given, and zero for the other parameters."""
    doubts: Array
    """`(p,)`: what the round that gave them left undetermined."""
    again: Array
    count: Array


def with_probes(
    attempt: Callable[..., Attempt], state: State, blank: Solution
) -> tuple[Solution, State]:
    """`attempt(state, history, nudge)` fits and concludes. `blank` is zeros like its solution."""

    def one_round(last: _Round) -> _Round:
        is_last = (last.widths > 0).any()
        found = attempt(last.state, last.solution.history, NUDGE * last.widths)
        minimiser, state, local, solution, verdict, _ = found
        suspects = verdict.suspects & ~is_last
        better, is_better, widths = probe(minimiser, state, local, suspects, verdict.inert)
        status = jnp.where(is_better, Status.MAX_STEPS, solution.status)

        shrunk = local.norms * safe_inverse(state.peak)
        is_silent = suspects & (verdict.inert | (shrunk < NEAR_FOLD))
        known = is_silent & (widths < jnp.inf) & (status == Status.CONVERGED)
        is_blind = (solution.roles == Role.UNDETERMINED) & ~known
        # What only shared in a fold's doubt is cleared with it, unless something else runs off.
        doubts = is_blind & (is_blind & suspects & (widths == jnp.inf)).any()

        # A stall may be only the want of patience, as at a corner. Or steps may keep overshooting
        # a fold, whose curvature they cannot see: that parameter is held while the others settle.
        held = is_silent & (shrunk == jnp.min(jnp.where(is_silent, shrunk, jnp.inf)))
        retries = (status == Status.STALLED) & (last.count < 1 + MOST_RETRIES * held.any())
        retried = state.reopened()._replace(kinked=jnp.where(held, local.cost, 0))
        anew = State.first(better)._replace(start=state.start, steps=state.steps + 1)
        anew = anew._replace(peak=jnp.where(suspects, 0, state.peak))
        may_go_on = (last.count < MOST_ESCAPES) & (state.steps < minimiser.options.max_steps)
        goes_on = may_go_on & (is_better | retries)
        settled = state._replace(verdict=jnp.where(known.any(), status, state.verdict))
        return _Round(
            select(goes_on, select(is_better, anew, retried), settled),
            _with_widths(found._replace(solution=solution._replace(status=status)), last),
            jnp.where(known, widths, 0),
            doubts & known.any(),
            goes_on | known.any(),
            last.count + 1,
        )

    zeros = jnp.zeros_like(state.params)
    first = _Round(state, blank, zeros, zeros > 0, jnp.array(True), jnp.zeros_like(state.steps))
    end = lax.while_loop(lambda each: each.again, one_round, first)
    return end.solution, end.state


def _with_widths(found: Attempt, last: _Round) -> Solution:
    """The solution, with the errors that the last round's probes gave."""
    solution, minimiser, params = found.solution, found.minimiser, found.state.params
    folds, steps = (
        (last.widths > 0) & each for each in (~found.verdict.inert, found.verdict.inert)
    )
    # Each was moved alone, so two places of steps might still make up for each other.
    steps &= jnp.sum(steps, dtype=params.dtype) == 1
    pinned = (params <= minimiser.lower) | (params >= minimiser.upper)
    roles = jnp.where(steps, jnp.where(pinned, Role.AT_BOUND, Role.FREE), solution.roles)
    roles = jnp.where(last.doubts, Role.UNDETERMINED, roles).astype(params.dtype)
    dof = jnp.maximum(solution.dof - steps.any(), 0)
    if (cov_root := solution.cov_root) is not None:
        cov_root = (
            cov_root if minimiser.options.absolute_sigma else cov_root * noise(solution.dof, dof)
        )
        cov_root *= jnp.where(folds, last.widths * safe_inverse(lengths(cov_root)), 1)[:, None]
        cov_root = jnp.where(jnp.eye(len(params), dtype=bool) & steps, last.widths, cov_root)
    return solution._replace(cov_root=cov_root, roles=roles, dof=dof)
