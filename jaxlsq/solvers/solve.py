"""One fit from its start to its `Solution`: the stages that it passes through, and each stage."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.portable import flow, xp
from jaxlsq.problem.options import SECOND_ORDER
from jaxlsq.problem.problem import Structure
from jaxlsq.solvers.algebra import Algebra, Local, NormalEquations, Orthogonal
from jaxlsq.solvers.arrow import Arrow, Nested
from jaxlsq.solvers.conclusion import Solution, conclude, with_errors
from jaxlsq.solvers.coordinates import in_coordinates
from jaxlsq.solvers.descent import Course, descend
from jaxlsq.solvers.escapes import Attempt, with_probes
from jaxlsq.solvers.factors import SMALL
from jaxlsq.solvers.groupwise import Groupwise
from jaxlsq.solvers.iterative import Iterative
from jaxlsq.solvers.levenberg import FADED, PATIENCE, Minimiser
from jaxlsq.solvers.settling import settle, settles, soft
from jaxlsq.solvers.sparse.algebra import Sparse
from jaxlsq.solvers.state import HANDED_OVER, RUNNING, State
from jaxlsq.solvers.threshold import LEAST_GAP
from jaxlsq.solvers.wide import Cholesky, Screened, Unranked
from jaxlsq.status import Role, Status
from jaxlsq.tracing.analysis import allows, derivative_mode, is_smooth
from jaxlsq.tracing.sparsity.slopes import sparsity_of

# How near the minimum a fit must be, in standard errors.
SINGLE_TOLERANCE = 1e-10
MAPPED_TOLERANCE = 1e-9
"""For one fit under a transform. `vmap` may make a batch of it, so it begins as a batch does."""
TRACED_TOLERANCE = 1e-7
"""For batches under a transform, whose derivatives assume that the gradient is zero."""
BATCH_TOLERANCE = 1e-3
LOOSEST_ALONE = 1e-7
"""First-order and matrix-free methods pay dearly for each further digit, and stop here."""
INTEGRATED_TOLERANCE = 1e-5
"""The solution of a differential equation has no further digits, at any common level of noise."""

DENSE_PARAMETERS = 2_000
DENSE_ENTRIES = 50_000_000
"""Past either size, a problem of more than `SMALL` parameters never forms a dense Jacobian."""
FEWEST_SPARSE = 200
"""From so many parameters on, a program is read for its sparsity."""
WITHOUT_FACTOR = {"sparse": Sparse, "conjugate gradients": Iterative}
LONG_CURVE = 2**16
"""From this many points, even one fit is worth trying by the normal equations."""
MANY_CURVES = 256
"""From so many curves on, an eager global fit stops as a batch does."""
MANY_PARAMETERS = 5_000
"""So does a sparse fit from so many parameters on."""
TOGETHER_FEW, TOGETHER_MANY = 40, 8
"""A global fit that has not converged in so many steps is held back by some of its curves."""
NESTED_SLACK = 10
"""Their own tolerances add up, and leave no slope to follow that is finer by less than this."""


class Stage(NamedTuple):
    """One attempt at a fit. Each but the last hands over the fits that it cannot vouch for."""

    algebra: Literal["normal equations", "QR", "sparse", "conjugate gradients", "arrow", "nested"]
    tolerance: float
    first: bool
    """Whether it begins at the start. Each that cannot take over a history does."""
    last: bool
    probes: bool = False
    """Whether it probes where the slope is silent, and makes the wall under Poisson means firm."""
    differences: bool = False
    """Whether it finds by differences the derivatives that are not finite."""
    is_traced: bool = False
    """Whether it is under a transform, whose derivative needs the solution's `basis`."""
    patience: float = np.inf
    """It hands over a fit that takes more steps than this to a minimum."""
    is_alone: bool = False
    """Whether the fit was asked for by itself, so that its code need not suit a batch."""


def stages(
    structure: Structure,
    tolerance: float,
    *,
    is_bulk: bool = True,
    is_alone: bool = False,
    fused: bool = False,
    is_traced: bool = False,
    is_stepwise: bool = False,
) -> list[Stage]:
    """A plain stage, by the normal equations if the work `is_bulk` or wide, then QR with probes.

    A `fused` kernel takes no differences, so a model that may need them has a third stage.
    Under a transform every stage is compiled, needed or not, so XLA then leaves plain QR out.
    Only a solver that `is_stepwise` can take a history from one stage to the next.
    """
    options, is_rough = structure.options, not is_smooth(structure.program)
    kinds: list[Any] = [
        ("QR", True, is_rough and not fused),
        *[("QR", True, True)] * (is_rough and fused),
    ]
    is_exact = (
        derivative_mode(structure.program) != "differences" and options.method in SECOND_ORDER
    )
    if (algebra := algebra_of(structure)) == "sparse":
        # The tolerance is of the whole step, which is the longer the more parameters it has.
        loosest = LOOSEST_ALONE * (1 if is_traced else structure.size**0.5)
        if structure.size >= MANY_PARAMETERS and not is_traced:
            loosest = BATCH_TOLERANCE
        kinds, tolerance = [(algebra, True, False)], max(tolerance, loosest)
    elif algebra != "dense":
        is_twice = not (options.history or is_traced) and options.method in SECOND_ORDER
        kinds = [(algebra, probes, False) for probes in (False, True)[1 - is_twice :]]
    elif structure.size > SMALL:
        if is_exact and (is_stepwise or not options.history):
            kinds.insert(0, ("normal equations", False, False))
    elif not options.history and is_bulk and is_exact:
        kinds.insert(0, ("normal equations", False, False))
    elif not options.history and (fused or not is_traced):
        kinds.insert(0, ("QR", False, is_rough and not fused))
    return [
        Stage(
            algebra,
            tolerance,
            i == 0 or (options.history and not is_stepwise),
            i == len(kinds) - 1,
            probes,
            differences,
            is_traced,
            is_alone=is_alone,
        )
        for i, (algebra, probes, differences) in enumerate(kinds)
    ]


def pooled_stages(
    structure: Structure, curves: int, own: int, tolerance: float, *, fused: bool, is_traced: bool
) -> list[Stage]:
    """All the curves of a global fit together; and then, if need be, each by itself at each step.

    A `fused` kernel hands over a fit whose derivatives are not finite, even from the second.
    """
    is_rough = not is_smooth(structure.program)
    last = Stage(
        "arrow", tolerance, False, not (fused and is_rough), True, is_rough and not fused, is_traced
    )
    if structure.options.method not in SECOND_ORDER:
        return [last._replace(first=True)]
    patience = (TOGETHER_MANY if curves >= MANY_CURVES else TOGETHER_FEW) if own else np.inf
    first = last._replace(first=True, last=False, probes=False, patience=patience)
    return [first, last._replace(algebra="nested") if own else last]


def algebra_of(structure: Structure) -> Literal["dense", "sparse", "conjugate gradients"]:
    """Only a dense one gives a factor of the covariance."""
    program, options, size = structure.program, structure.options, structure.size
    if size <= SMALL < FEWEST_SPARSE or options.is_dense or options.blocks.parameters:
        return "dense"
    is_large = size > DENSE_PARAMETERS or size * structure.points > DENSE_ENTRIES
    may_be_sparse = size >= FEWEST_SPARSE and (is_large or options.has_plain_errors)
    # A model whose points can be told apart has all its parameters in each.
    if (
        may_be_sparse
        and not structure.is_divisible
        and derivative_mode(program) == "forward"
        and sparsity_of(program)
    ):
        return "sparse"
    return "conjugate gradients" if is_large and allows(program, "reverse") else "dense"


def can_pause(structure: Structure, stage: Stage) -> bool:
    """Whether a fit that is paused and resumed from its `State` keeps its course."""
    options = structure.options
    return options.method in SECOND_ORDER and not (
        stage.probes or settles(options, firms_wall=False)
    )


@lru_cache(maxsize=64)
def solution_shapes(structure: Structure, *, basis: bool = False) -> Solution:
    """The shape of each field of one fit's `Solution`, or None for one that it lacks."""
    size, options = structure.size, structure.options
    square = (size, size) if algebra_of(structure) == "dense" else None
    history = (options.max_steps + 1, 1 + size) if options.history else None
    return Solution(
        (size,), square, (size,), (), (), (), (), (), (), (options.blocks.settings_length,),
        basis=square if basis else None, errors=(size,) if square and not basis else None,
        history=history,
    )  # fmt: skip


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
