"""One tile of fits from start to `Solution`: its algebra, its method and its loss's scale."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxlsq.arrays import Array
from jaxlsq.problem.analysis import allows, derivative_mode
from jaxlsq.problem.options import SECOND_ORDER
from jaxlsq.problem.problem import Form
from jaxlsq.solvers import lanes
from jaxlsq.solvers.algebra import Algebra, Local, NormalEquations, Orthogonal
from jaxlsq.solvers.conclusion import Solution, conclude
from jaxlsq.solvers.descent import descend
from jaxlsq.solvers.iterative import Iterative
from jaxlsq.solvers.levenberg import PATIENCE, RUNNING, Minimiser, State
from jaxlsq.solvers.objective import Objective
from jaxlsq.status import Role, Status

# How near the minimum a fit must be, in standard errors.
SINGLE_TOLERANCE = 1e-10
TRACED_TOLERANCE = 1e-7
"""For batches under a transform, whose derivatives assume that the gradient is zero."""
BATCH_TOLERANCE = 1e-3
LOOSEST_ALONE = 1e-7
"""First-order and matrix-free methods pay dearly for each further digit, and stop here."""

DENSE_PARAMETERS = 2_000
DENSE_ENTRIES = 50_000_000
"""Past either size, a problem of more than `lanes.SMALL` parameters never forms its Jacobian."""
MOST_RESCALINGS = 60

DOUBTFUL = -2
"""The status of a fit that `solve_quickly` leaves to `solve_thoroughly`."""


def is_matrix_free(form: Form) -> bool:
    large = form.size > DENSE_PARAMETERS or form.size * form.points > DENSE_ENTRIES
    return large and form.size > lanes.SMALL and allows(form.program, "reverse")


def can_pause(form: Form) -> bool:
    """Whether all that a fit needs in order to go on is in its `State`."""
    options = form.options
    return options.method in SECOND_ORDER and not (options.history or options.estimate_scale)


def can_hurry(form: Form) -> bool:
    """Whether `solve_quickly` applies."""
    exact = derivative_mode(form.program) != "differences"
    return can_pause(form) and exact and form.size <= lanes.SMALL


def solve_quickly(
    objective: Objective, state: State, tolerance: float, leave: Array | int = 0
) -> tuple[Solution, State]:
    """By normal equations. A fit that they cannot vouch for is left running and `DOUBTFUL`."""
    minimiser = Minimiser(NormalEquations(objective), tolerance)
    state, local, _ = minimiser.run(state, leave)
    solution = conclude(minimiser, state, local)
    verdict = solution.status
    doubtful = (verdict == Status.STALLED) | (verdict == Status.NON_FINITE)
    doubtful |= (verdict == Status.CONVERGED) & lanes.some(solution.roles == Role.UNDETERMINED)
    state = state._replace(
        verdict=jnp.where(doubtful, RUNNING, verdict),
        idle=jnp.minimum(state.idle, PATIENCE - 1 * doubtful),
    )
    return solution._replace(status=jnp.where(doubtful, DOUBTFUL, verdict)), state


def solve_thoroughly(
    objective: Objective, state: State, tolerance: float, leave: Array | int = 0
) -> tuple[Solution, State]:
    """By orthogonal factors, or by conjugate gradients where those would be too large."""
    options, params = objective.form.options, state.params
    history = None
    if options.history:
        shape = (options.max_steps + 1, 1 + len(params), params.shape[-1])
        history = jnp.full(shape, jnp.nan, params.dtype)
    if options.estimate_scale:

        def run(objective: Objective, state: State, history: Array | None) -> Any:
            return _minimise(objective, state, tolerance, 0, history)

        algebra = thorough_algebra(objective)
        state, local, history, scale = settle_scale(algebra, run, state, tolerance, history)
        objective = objective.with_loss_scale(scale)
    else:
        state, local, history = _minimise(objective, state, tolerance, leave, history)
    solution = conclude(Minimiser(thorough_algebra(objective), tolerance), state, local)
    return solution._replace(history=history), state


def thorough_algebra(objective: Objective) -> Algebra:
    large = is_matrix_free(objective.form)
    return Iterative(objective) if large else Orthogonal(objective)


def _minimise(
    objective: Objective, state: State, tolerance: float, leave: Array | int, history: Array | None
) -> tuple[State, Local, Array | None]:
    form, algebra = objective.form, thorough_algebra(objective)
    if form.options.method in SECOND_ORDER:
        tolerance = tolerance if algebra.exact else max(tolerance, LOOSEST_ALONE)
        return Minimiser(algebra, tolerance).run(state, leave, history)

    # An optimiser's state is its own affair, so each fit gets its own, under vmap.
    def alone(data: Any, scale: Array, state: State, history: Array | None) -> Any:
        lone = Objective(form, form.map_own(lambda a: a[..., None], data))
        scale, state, history = jax.tree.map(lambda a: a[..., None], (scale, state, history))
        minimiser = Minimiser(
            thorough_algebra(lone.with_loss_scale(scale)), max(tolerance, LOOSEST_ALONE)
        )
        return jax.tree.map(lambda a: a[..., 0], descend(minimiser, state, history))

    if state.params.shape[-1] == 1:
        return descend(Minimiser(algebra, max(tolerance, LOOSEST_ALONE)), state, history)
    axes = jax.tree.map(lambda own: -1 if own else None, form.per_fit)
    scale = jnp.broadcast_to(objective.loss_scale, state.steps.shape)
    return jax.vmap(alone, (axes, -1, -1, -1), -1)(objective.data, scale, state, history)


class _Rescaling(NamedTuple):
    state: State
    local: Local
    history: Array | None
    scale: Array
    settled: Array
    count: Array


def settle_scale(
    algebra: Algebra, run: Callable[..., Any], state: State, tolerance: float, history: Array | None
) -> tuple[State, Local, Array | None, Array]:
    """Fit, estimate the robust loss's scale from the residuals, and repeat until it stays.

    The first scale comes from the residuals at the start, and is large. The loss is then nearly a
    parabola for all but the wildest points, and it tightens as the fit improves.
    """
    objective = algebra.objective
    enough = max(tolerance, 1e3 * float(jnp.finfo(state.params.dtype).eps))

    def refit(last: _Rescaling) -> _Rescaling:
        state, local, history = run(objective.with_loss_scale(last.scale), last.state, last.history)
        change = objective.estimated_scale(state.params) - last.scale
        alive = (state.verdict == Status.CONVERGED) | (state.verdict == Status.STALLED)
        again = alive & ~last.settled & (abs(change) > enough * last.scale)
        again &= last.count < MOST_RESCALINGS
        # A median can make the plain iteration cycle, so late changes are halved.
        scale = last.scale + jnp.where(again, change, 0) / (1 + (last.count > MOST_RESCALINGS // 3))
        return _Rescaling(state.reopened(again), local, history, scale, ~again, last.count + 1)

    scale = objective.estimated_scale(state.params)
    blank = algebra.blank(state.params)
    first = _Rescaling(state, blank, history, scale, jnp.zeros(scale.shape, bool), jnp.array(0))
    return lax.while_loop(lambda r: ~r.settled.all(), refit, first)[:4]
