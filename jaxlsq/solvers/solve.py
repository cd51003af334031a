"""One stage of one fit, from its start to its `Solution`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.portable import flow, xp
from jaxlsq.problem.options import SECOND_ORDER
from jaxlsq.solvers.algebra import Algebra, Local, NormalEquations, Orthogonal
from jaxlsq.solvers.arrow import Arrow, Nested
from jaxlsq.solvers.conclusion import Solution, conclude, with_errors
from jaxlsq.solvers.coordinates import in_coordinates
from jaxlsq.solvers.descent import Course, descend
from jaxlsq.solvers.escapes import Attempt, with_probes
from jaxlsq.solvers.groupwise import Groupwise
from jaxlsq.solvers.iterative import Iterative
from jaxlsq.solvers.levenberg import Minimiser
from jaxlsq.solvers.settling import settle, settles, soft
from jaxlsq.solvers.sparse.algebra import Sparse
from jaxlsq.solvers.stages import LOOSEST_ALONE, Stage
from jaxlsq.solvers.state import HANDED_OVER, RUNNING, State
from jaxlsq.solvers.stopping import FADED, PATIENCE
from jaxlsq.solvers.threshold import LEAST_GAP
from jaxlsq.solvers.wide import Cholesky, Screened, Unranked
from jaxlsq.status import Role, Status

WITHOUT_FACTOR = {"sparse": Sparse, "conjugate gradients": Iterative}
INTEGRATED_TOLERANCE = 1e-5
"""The solution of a differential equation has no further digits, at any common level of noise."""
NESTED_SLACK = 10
"""The tolerances of nested curves add up, and leave no slope that is finer by less than this."""


def solve(
    objective: Any,
    stage: Stage,
    state: State,
    proceed: Callable[[State], Array] | None = None,
    history: Array | None = None,
) -> tuple[Solution, State]:
    """Run one stage. A fit that it hands over has that status, and a state from which to go on.

    `proceed` is as for `Minimiser.run`, and `history` is that of any earlier stage.
    """
    options = objective.options
    if options.blocks.stepped and not objective.is_stepped and options.method in SECOND_ORDER:
        return in_coordinates(solve, objective, stage, state, proceed, history)
    if options.history and history is None:
        history = objective.blank_history(state.params)

    def run(objective: Any, state: State, history: Any, steps: Array = None) -> Any:
        minimiser = _minimiser(objective, stage)
        if options.method not in SECOND_ORDER:
            return descend(minimiser, state, history, steps is not None and steps < np.inf)
        if steps is None and stage.patience == np.inf:
            return minimiser.run(state, history, proceed)
        end = state.steps + (stage.patience if steps is None else xp.minimum(steps, stage.patience))
        return minimiser.run(
            state, history, lambda now: (now.verdict == RUNNING) & (now.steps < end)
        )

    def attempt(state: State, history: Any, nudge: Array | None) -> Attempt:
        if descends := options.method not in SECOND_ORDER:
            history = Course.first(objective, state, history)
        if settles(options, firms_wall=stage.probes):
            found = settle(
                _minimiser(objective, stage), run, state, history, firms_wall=stage.probes
            )
            current, (state, local, history) = objective.weighed(settings=found.settings), found[:3]
        else:
            state, local, history = run(current := soft(objective), state, history)
        history = history.history if descends else history
        minimiser = _minimiser(current, stage, concluding=True)
        solution, verdict, tally = _concluded(minimiser, stage, state, local, nudge)
        return Attempt(minimiser, state, local, solution._replace(history=history), verdict, tally)

    _ = objective.moments
    is_exact = stage.algebra != "conjugate gradients"
    if stage.probes and (is_exact or options.method in SECOND_ORDER) and not objective.linear.all():
        solution, state = with_probes(attempt, state, _blank(objective, stage, state, history))
    else:
        found = attempt(state, history, None)
        solution, state = found.solution, found.state
        if not stage.probes:
            status = xp.where(_is_doubtful(found, stage), HANDED_OVER, solution.status)
            solution = solution._replace(status=status)
    state = state._replace(
        verdict=xp.maximum(solution.status, RUNNING), idle=xp.minimum(state.idle, PATIENCE - 1)
    )
    has_errors = stage.algebra in ("normal equations", "QR") and not stage.is_traced
    if has_errors and _is_wide(objective, stage):
        failed = solution._replace(errors=solution.params * np.nan)
        is_good = solution.status == Status.CONVERGED
        return flow.cond(is_good, lambda: with_errors(solution), lambda: failed), state
    return with_errors(solution) if has_errors else solution, state


def _is_wide(objective: Any, stage: Stage) -> bool:
    return stage.algebra in ("normal equations", "QR") and objective.is_wide


def _concluded(
    minimiser: Minimiser, stage: Stage, state: State, local: Local, nudge: Array | None
) -> Any:
    """As `conclude`. A wide fit that has failed has no errors, and does not pay for its rank."""
    # The two branches must have one shape, and nothing later reads the covariance.
    dropped: Any = None

    def in_full() -> Any:
        solution, verdict, tally = conclude(minimiser, state, local, nudge, is_final=stage.probes)
        if stage.is_traced and minimiser.algebra.has_factor:
            moving = verdict.free & (state.kinked == 0)
            solution = solution._replace(basis=minimiser.algebra.covariance(local, moving).cov_root)
        return solution, verdict._replace(covariance=dropped), tally

    def as_failed() -> Any:
        unranked = Minimiser(minimiser.objective, Unranked(local), minimiser.tolerance)
        solution, verdict, tally = conclude(unranked, state, local, is_final=False)
        unknown = xp.broadcast_to(state.params * np.nan, state.params.shape * 2)
        solution = solution._replace(cov_root=unknown, basis=unknown if stage.is_traced else None)
        return solution, verdict._replace(covariance=dropped), tally

    if not _is_wide(minimiser.objective, stage):
        return in_full()
    return flow.cond(state.has_settled, in_full, as_failed)


def _blank(objective: Any, stage: Stage, state: State, history: Array | None) -> Solution:
    """Zeros in the shape of the stage's solution, with its history."""
    zeros, zero = xp.zeros_like(state.params), xp.zeros_like(state.steps)
    cov_root = None if stage.algebra in WITHOUT_FACTOR else objective.blank_root(zeros)
    settings, basis = 0 * objective.packed(), cov_root if stage.is_traced else None
    curves = objective.split(zeros)[:, 0] if stage.algebra == "nested" else None
    return Solution(
        zeros, cov_root, zeros, zero, zero, zero, zero, zero, zero, settings, basis,
        history=history, curve_status=curves,
    )  # fmt: skip


def _is_doubtful(found: Attempt, stage: Stage) -> Array:
    """Whether a plain stage must hand the fit over."""
    status, tally = found.solution.status, found.tally
    doubtful = found.verdict.suspects.any() | (status == Status.STALLED)
    has_faded = (status == Status.MAX_STEPS) & (found.local.norms < FADED * found.state.peak).any()
    if _is_wide(found.minimiser.objective, stage):
        has_faded &= found.state.steps < found.minimiser.options.max_steps
    doubtful |= has_faded
    leans = (
        tally.lost if found.minimiser.options.held == "settings" else tally.negative + tally.lost
    )
    doubtful |= found.state.has_settled & (leans.sum() > 0)
    doubtful |= (status == Status.CONVERGED) & (found.solution.roles == Role.UNDETERMINED).any()
    return doubtful | (status == Status.NON_FINITE) & (stage.algebra == "normal equations")


def _minimiser(objective: Any, stage: Stage, *, concluding: bool = False) -> Minimiser:
    is_wide = _is_wide(objective, stage)
    algebra: Algebra = Cholesky() if is_wide else NormalEquations()
    differences, tolerance = stage.differences and not concluding, stage.tolerance
    if stage.algebra == "QR":
        is_screened = is_wide and objective.options.method not in SECOND_ORDER
        algebra = (Screened if is_screened else Orthogonal)(differences=differences)
    elif stage.algebra in WITHOUT_FACTOR:
        algebra = WITHOUT_FACTOR[stage.algebra](objective)
    elif stage.algebra == "arrow":
        algebra = Arrow(objective, differences=stage.differences)
    elif stage.algebra == "nested":
        algebra = Nested(objective, tolerance, differences=stage.differences)
        tolerance *= NESTED_SLACK
    if not algebra.has_factor or objective.options.method not in SECOND_ORDER:
        tolerance = max(tolerance, LOOSEST_ALONE)
    if objective.is_integrated and not stage.is_traced:
        tolerance = max(tolerance, INTEGRATED_TOLERANCE)
    is_checked = algebra.exact and algebra.decides_rank
    hands_over = is_checked and not (stage.last or stage.differences or objective.is_smooth)
    if_slow: Any = None
    if objective.options.blocks.has_wall and stage.algebra in ("normal equations", "QR", "sparse"):
        if_slow = "observe" if stage.probes else "hand over"
    is_short = tolerance > LEAST_GAP and stage.algebra in ("normal equations", "QR")
    may_split = stage.algebra == "sparse" and objective.options.method == "lm"
    return (Groupwise if may_split and not objective.linear.all() else Minimiser)(
        objective,
        algebra,
        tolerance,
        hands_over=hands_over,
        if_slow=if_slow,
        minds_threshold=is_short and bool(objective.options.blocks.jumping.any()),
    )
