"""One fit from its start to its `Solution`: the stages that it passes through, and each stage."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array
from jaxlsq.problem.options import SECOND_ORDER
from jaxlsq.problem.problem import Form
from jaxlsq.solvers.algebra import Algebra, Local, NormalEquations, Orthogonal
from jaxlsq.solvers.conclusion import Solution, conclude
from jaxlsq.solvers.descent import descend
from jaxlsq.solvers.factors import SMALL
from jaxlsq.solvers.iterative import Iterative
from jaxlsq.solvers.levenberg import HANDED_OVER, PATIENCE, RUNNING, Minimiser, State, select
from jaxlsq.solvers.objective import Objective
from jaxlsq.status import Role, Status
from jaxlsq.tracing.analysis import allows, derivative_mode, is_smooth

# How near the minimum a fit must be, in standard errors.
SINGLE_TOLERANCE = 1e-10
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
MOST_RESCALINGS = 60


class Stage(NamedTuple):
    """One attempt at a fit. Each but the last hands over the fits that it cannot vouch for."""

    algebra: Literal["normal equations", "QR", "conjugate gradients"]
    tolerance: float
    first: bool
    last: bool

    @property
    def repairs(self) -> bool:
        return self.last and self.algebra == "QR"


def stages(form: Form, tolerance: float, *, can_repair: bool = True) -> list[Stage]:
    """Normal equations where they pay, and then QR.

    A back end that cannot repair derivatives by differences gets a stage of QR without that, ahead
    of the one with it. A smooth model needs no repairs, and so only that stage.
    """
    names: list[Any] = ["conjugate gradients" if is_matrix_free(form) else "QR"]
    if not (can_repair or is_smooth(form.program)):
        names.append("QR")
    is_exact = derivative_mode(form.program) != "differences"
    resumable = form.options.method in SECOND_ORDER and not form.options.history
    if is_bulk(form, tolerance) and is_exact and resumable and form.size <= SMALL:
        names.insert(0, "normal equations")
    return [Stage(name, tolerance, i == 0, i == len(names) - 1) for i, name in enumerate(names)]


def is_bulk(form: Form, tolerance: float) -> bool:
    """Whether the work is that of a batch or of a long curve."""
    return tolerance > SINGLE_TOLERANCE or form.points >= LONG_CURVE


def is_matrix_free(form: Form) -> bool:
    large = form.size > DENSE_PARAMETERS or form.size * form.points > DENSE_ENTRIES
    return large and form.size > SMALL and allows(form.program, "reverse")


def can_pause(form: Form) -> bool:
    """Whether a fit that is paused and resumed from its `State` keeps its course."""
    options = form.options
    return options.method in SECOND_ORDER and not (options.history or options.estimate_scale)


def solution_shapes(form: Form, *, basis: bool = False) -> Solution:
    """The shape of each field of one fit's `Solution`, or None for one that it lacks."""
    size, options = form.size, form.options
    square = None if is_matrix_free(form) else (size, size)
    history = (options.max_steps + 1, 1 + size) if options.history else None
    return Solution._make([(size,), square, (size,), *[()] * 7, square if basis else None, history])


def solve(
    objective: Objective,
    stage: Stage,
    state: State,
    proceed: Callable[[Array], Array] | None = None,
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

    if options.estimate_scale:
        state, local, history, scale = settle_scale(
            _minimiser(objective, stage), run, state, history
        )
        objective = objective.with_loss(scale=scale)
    else:
        state, local, history = run(objective, state, history)
    solution = conclude(_minimiser(objective, stage, concluding=True), state, local)
    status = solution.status
    if stage.algebra == "normal equations":
        doubtful = (status == Status.STALLED) | (status == Status.NON_FINITE)
        doubtful |= (status == Status.CONVERGED) & (solution.roles == Role.UNDETERMINED).any()
        status = jnp.where(doubtful, HANDED_OVER, status)
    state = state._replace(
        verdict=jnp.maximum(status, RUNNING), idle=jnp.minimum(state.idle, PATIENCE - 1)
    )
    return solution._replace(status=status, history=history), state


def _minimiser(objective: Objective, stage: Stage, *, concluding: bool = False) -> Minimiser:
    algebra: Algebra = NormalEquations()
    if stage.algebra == "QR":
        algebra = Orthogonal(repair=stage.repairs and not concluding)
    elif stage.algebra == "conjugate gradients":
        algebra = Iterative(objective)
    is_dear = not algebra.exact or objective.options.method not in SECOND_ORDER
    tolerance = max(stage.tolerance, LOOSEST_ALONE) if is_dear else stage.tolerance
    hands_over = stage.algebra == "QR" and not stage.last
    return Minimiser(objective, algebra, tolerance, hands_over=hands_over)


class _Rescaling(NamedTuple):
    state: State
    local: Local
    history: Array | None
    scale: Array
    again: Array
    count: Array


def settle_scale(
    minimiser: Minimiser, run: Callable[..., Any], state: State, history: Array | None
) -> tuple[State, Local, Array | None, Array]:
    """Fit, estimate the robust loss's scale from the residuals, and repeat until it stays.

    The first scale comes from the residuals at the start, and is large. The loss is then nearly a
    parabola for all but the wildest points, and it tightens as the fit improves.
    """
    objective, enough = minimiser.objective, max(minimiser.tolerance, 1e3 * minimiser.eps)

    def refit(last: _Rescaling) -> _Rescaling:
        state, local, history = run(objective.with_loss(scale=last.scale), last.state, last.history)
        change = objective.estimated_scale(state.params) - last.scale
        alive = (state.verdict == Status.CONVERGED) | (state.verdict == Status.STALLED)
        again = alive & (abs(change) > enough * last.scale) & (last.count < MOST_RESCALINGS)
        # A median can make the plain iteration cycle, so late changes are halved.
        change = jnp.where(last.count > MOST_RESCALINGS // 3, change / 2, change)
        scale = last.scale + jnp.where(again, change, 0)
        state = select(again, state.reopened(), state)
        return _Rescaling(state, local, history, scale, again, last.count + 1)

    scale, blank = objective.estimated_scale(state.params), minimiser.algebra.blank(state.params)
    first = _Rescaling(state, blank, history, scale, jnp.array(True), blank.cost)
    return lax.while_loop(lambda r: r.again, refit, first)[:4]
