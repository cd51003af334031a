"""One fit from its start to its `Solution`: the stages that it passes through, and each stage."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.inference import counts
from jaxlsq.inference.likelihoods import Likelihood
from jaxlsq.problem.options import SECOND_ORDER
from jaxlsq.problem.problem import Structure
from jaxlsq.solvers.algebra import Algebra, NormalEquations, Orthogonal
from jaxlsq.solvers.conclusion import Solution, conclude
from jaxlsq.solvers.continuation import settle_scale, settle_wall
from jaxlsq.solvers.descent import descend
from jaxlsq.solvers.escapes import Attempt, with_probes
from jaxlsq.solvers.factors import SMALL
from jaxlsq.solvers.iterative import Iterative
from jaxlsq.solvers.levenberg import FADED, PATIENCE, Minimiser
from jaxlsq.solvers.objective import Objective
from jaxlsq.solvers.state import HANDED_OVER, RUNNING, State
from jaxlsq.status import Role, Status
from jaxlsq.tracing.analysis import allows, derivative_mode, is_smooth

# How near the minimum a fit must be, in standard errors.
SINGLE_TOLERANCE = 1e-10
MAPPED_TOLERANCE = 1e-9
"""For one fit under a transform. `vmap` may make a batch of it, so it begins as a batch does."""
TRACED_TOLERANCE = 1e-7
"""For batches under a transform, whose derivatives assume that the gradient is zero."""
BATCH_TOLERANCE = 1e-3
LOOSEST_ALONE = 1e-7
"""First-order and matrix-free methods pay dearly for each further digit, and stop here."""

DENSE_PARAMETERS = 2_000
DENSE_ENTRIES = 50_000_000
"""Past either size, a problem of more than `SMALL` parameters never forms its Jacobian."""
LONG_CURVE = 2**16
"""From this many points, even one fit is worth trying by the normal equations."""


class Stage(NamedTuple):
    """One attempt at a fit. Each but the last hands over the fits that it cannot vouch for."""

    algebra: Literal["normal equations", "QR", "conjugate gradients"]
    tolerance: float
    first: bool
    last: bool
    careful: bool = False
    """Whether it probes where the slope is silent, and makes the wall under Poisson means firm."""
    repairs: bool = False
    """Whether it finds by differences the derivatives that are not finite."""
    is_traced: bool = False
    """Whether it is under a transform, whose derivative needs the solution's `basis`."""


def stages(
    form: Structure, tolerance: float, *, fused: bool = False, is_traced: bool = False
) -> list[Stage]:
    """A plain stage, by the normal equations where they pay, and then a careful one by QR.

    A `fused` kernel cannot repair derivatives, so a model that may need that has a third stage.
    Under a transform every stage is compiled, needed or not, so XLA then leaves plain QR out.
    """
    options, is_rough = form.options, not is_smooth(form.program)
    kinds: list[Any] = [
        ("QR", True, is_rough and not fused),
        *[("QR", True, True)] * (is_rough and fused),
    ]
    is_exact = derivative_mode(form.program) != "differences" and options.method in SECOND_ORDER
    if is_matrix_free(form):
        is_twice = not (options.history or is_traced) and options.method in SECOND_ORDER
        kinds = [
            ("conjugate gradients", careful, False) for careful in (False, True)[1 - is_twice :]
        ]
    elif not options.history and is_bulk(form, tolerance) and is_exact and form.size <= SMALL:
        kinds.insert(0, ("normal equations", False, False))
    elif not options.history and (fused or not is_traced):
        kinds.insert(0, ("QR", False, is_rough and not fused))
    return [
        Stage(algebra, tolerance, i == 0, i == len(kinds) - 1, careful, repairs, is_traced)
        for i, (algebra, careful, repairs) in enumerate(kinds)
    ]


def is_bulk(form: Structure, tolerance: float) -> bool:
    """Whether the work is that of a batch or of a long curve."""
    return tolerance > SINGLE_TOLERANCE or form.points >= LONG_CURVE


def is_matrix_free(form: Structure) -> bool:
    if form.options.priors or isinstance(form.options.loss, Likelihood):
        return False
    large = form.size > DENSE_PARAMETERS or form.size * form.points > DENSE_ENTRIES
    return (
        (large or form.options.matrix_free)
        and form.size > SMALL
        and allows(form.program, "reverse")
    )


def can_pause(form: Structure, stage: Stage) -> bool:
    """Whether a fit that is paused and resumed from its `State` keeps its course."""
    options = form.options
    return options.method in SECOND_ORDER and not (stage.careful or options.estimate_scale)


def solution_shapes(form: Structure, *, basis: bool = False) -> Solution:
    """The shape of each field of one fit's `Solution`, or None for one that it lacks."""
    size, options = form.size, form.options
    square = None if is_matrix_free(form) else (size, size)
    history = (options.max_steps + 1, 1 + size) if options.history else None
    return Solution._make([(size,), square, (size,), *[()] * 7, square if basis else None, history])


def solve(
    objective: Objective,
    stage: Stage,
    state: State,
    proceed: Callable[[State], Array] | None = None,
) -> tuple[Solution, State]:
    """Run one stage. A fit that it hands over has that status, and a state from which to go on.

    `proceed` is as for `Minimiser.run`.
    """
    options, history = objective.options, None
    if options.history:
        shape = (options.max_steps + 1, 1 + len(state.params))
        history = jnp.full(shape, np.nan, state.params.dtype)

    def run(objective: Objective, state: State, history: Array | None) -> Any:
        minimiser = _minimiser(objective, stage)
        if options.method in SECOND_ORDER:
            return minimiser.run(state, history, proceed)
        return descend(minimiser, state, history)

    def attempt(state: State, history: Array | None, nudge: Array | None) -> Attempt:
        current, minimiser = objective, _minimiser(objective, stage)
        if options.estimate_scale:
            state, local, history, scale, *_ = settle_scale(minimiser, run, state, history)
            current = objective.with_loss(scale=scale)
        elif options.loss == "poisson" and stage.careful:
            state, local, history, give, *_ = settle_wall(minimiser, run, state, history)
            current = objective.with_loss(give=give)
        else:
            current = objective.with_loss(give=counts.SOFT_GIVE)
            state, local, history = run(current, state, history)
        minimiser = _minimiser(current, stage, concluding=True)
        solution, verdict, sums = conclude(minimiser, state, local, nudge, careful=stage.careful)
        if stage.is_traced:
            solution = solution._replace(
                basis=minimiser.algebra.covariance(
                    local, verdict.free & (state.kinked == 0)
                ).cov_root
            )
        return Attempt(minimiser, state, local, solution._replace(history=history), verdict, sums)

    _ = objective.sizes
    is_dense = stage.algebra == "QR"
    if (
        stage.careful
        and (is_dense or options.method in SECOND_ORDER)
        and not objective.linear.all()
    ):
        zeros, zero = jnp.zeros_like(state.params), jnp.zeros_like(state.steps)
        cov_root = jnp.zeros_like(zeros, shape=zeros.shape * 2) if is_dense else None
        basis = cov_root if stage.is_traced else None
        blank = Solution._make([zeros, cov_root, zeros, *[zero] * 7, basis, history])
        solution, state = with_probes(attempt, state, blank)
    else:
        found = attempt(state, history, None)
        solution, state = found.solution, found.state
        if not stage.careful:
            status = jnp.where(_is_doubtful(found, stage), HANDED_OVER, solution.status)
            solution = solution._replace(status=status)
    state = state._replace(
        verdict=jnp.maximum(solution.status, RUNNING), idle=jnp.minimum(state.idle, PATIENCE - 1)
    )
    return solution, state


def _is_doubtful(found: Attempt, stage: Stage) -> Array:
    """Whether a plain stage must hand the fit over."""
    status = found.solution.status
    doubtful = found.verdict.suspects.any() | (status == Status.STALLED)
    doubtful |= (status == Status.MAX_STEPS) & (found.local.norms < FADED * found.state.peak).any()
    doubtful |= found.state.has_settled & (found.sums.negative + found.sums.lost > 0)
    doubtful |= (status == Status.CONVERGED) & (found.solution.roles == Role.UNDETERMINED).any()
    return doubtful | (status == Status.NON_FINITE) & (stage.algebra == "normal equations")


def _minimiser(objective: Objective, stage: Stage, *, concluding: bool = False) -> Minimiser:
    algebra: Algebra = NormalEquations()
    if stage.algebra == "QR":
        algebra = Orthogonal(repair=stage.repairs and not concluding)
    elif stage.algebra == "conjugate gradients":
        algebra = Iterative(objective)
    is_expensive = not algebra.exact or objective.options.method not in SECOND_ORDER
    tolerance = max(stage.tolerance, LOOSEST_ALONE) if is_expensive else stage.tolerance
    hands_over = stage.algebra == "QR" and not (stage.last or stage.repairs or objective.is_smooth)
    return Minimiser(objective, algebra, tolerance, hands_over=hands_over)
