"""Refit the doubtful from other starts, and keep the better.

A fit is doubted if it has failed or has an undetermined parameter. It is tried again only if its
start was not the user's: if that was the defaults, or a fit that left out the errors in x. A ready
model adds doubts of its own, and knows where else to start; see `second_guess.py`.
"""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array, is_staging, is_traced, namespace
from jaxlsq.backends.table import enter
from jaxlsq.batch.draws import Draw
from jaxlsq.batch.starts import Starts
from jaxlsq.devices import gathered
from jaxlsq.problem.problem import Problem
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.status import Role, Status


def is_doubted(solution: Solution) -> Array:
    """`(B,)`. No start would help a fit that is masked or has too few points."""
    has_failed = solution.status != Status.CONVERGED
    is_open = (solution.roles == Role.UNDETERMINED).any(axis=1)
    return (has_failed | is_open) & (solution.status <= Status.NON_FINITE)


def constant(problem: Problem) -> Problem:
    """No derivative need pass through the search for a start."""
    if not is_staging():
        return problem
    return Problem(problem.structure, *lax.stop_gradient((problem.data, problem.start)))


def moved_to(problem: Problem, start: Array) -> Problem:
    """With another start. A fit that is left unfinished still depends on the first."""
    if is_traced(problem.start):
        start = lax.stop_gradient(start) + (problem.start - lax.stop_gradient(problem.start))
    return problem.with_start(start)


def tried_again(
    problem: Problem,
    first: Solution,
    draw: Draw,
    mask: Array | None,
    search: Callable[[Problem, Draw, Array | None], tuple[Array, Starts]],
    solve: Callable[[Problem, Array | None], Solution],
    *,
    is_global: bool,
) -> Solution:
    """The `first` solution, but for the doubted fits. Those get the best that the `draw` leads to.

    Their own start is among those drawn, and if none converges they stay as they are.
    """
    xp, doubted = namespace(first.params), is_doubted(first)
    if xp is np and not doubted.any():
        return first
    if xp is np and not is_global:
        some = problem.take(fits := np.flatnonzero(doubted))
        some = replace(some, data=gathered(some.data))
        best, starts = search(some, draw.take(fits), None)
        if len(found := np.flatnonzero(starts.agreed > 0)):
            enter(first, fits[found], solve(some.with_start(best).take(found), None))
        return first
    if xp is np:
        best, starts = search(problem, draw, mask)
        return solve(problem.with_start(best), mask) if starts.agreed.any() else first

    still = constant(problem)
    chosen = doubted.any() & (first.status != Status.MASKED) if is_global else doubted

    def searched(_: object) -> tuple[Array, Array, Array]:
        best, starts = search(still, draw, chosen)
        return jnp.array(False), best, chosen & (starts.agreed > 0)

    # A loop of no or one turn, because under vmap a cond would always run both branches.
    _, best, again = lax.while_loop(
        lambda state: state[0], searched, (doubted.any(), still.start, jnp.zeros_like(doubted))
    )

    def with_second() -> Solution:
        second = solve(moved_to(problem, best), again)
        return jax.tree.map(lambda new, old: jnp.where(again, new.T, old.T).T, second, first)

    return lax.cond(again.any(), with_second, lambda: first)
