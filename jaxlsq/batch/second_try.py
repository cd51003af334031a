"""Refit the doubtful from other starts, and keep the better.

A fit is doubted if it has failed or has an undetermined parameter. It is tried again only if its
start was not the user's: if that was the defaults, or a fit that left out the errors in x. A fit
from the defaults is also doubted if it is plainly poor. A ready model adds doubts of its own, and
knows where else to start; see `second_guess.py`.
"""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array, is_staging, is_traced, namespace
from jaxlsq.backends.choice import Backend
from jaxlsq.backends.table import enter
from jaxlsq.batch.comparing import misfits, variance
from jaxlsq.batch.evaluate import CHUNK_ENTRIES
from jaxlsq.batch.other_starts import Blind, Given
from jaxlsq.batch.stages import solve_eagerly
from jaxlsq.batch.starts import BLOCK_ENTRIES, SAME_COST, as_wholes
from jaxlsq.batch.traced import with_derivative
from jaxlsq.devices import gathered
from jaxlsq.problem.problem import Problem
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.status import Role, Status

Solve = Callable[[Problem, Array | None], tuple[Solution, Backend]]


def is_doubted(solution: Solution) -> Array:
    """`(B,)`. No start would help a fit that is masked or has too few points."""
    has_failed = solution.status != Status.CONVERGED
    is_open = (solution.roles == Role.UNDETERMINED).any(axis=1)
    return (has_failed | is_open) & (solution.status <= Status.NON_FINITE)


@np.errstate(all="ignore")
def judged(
    problem: Problem,
    before: Solution,
    after: Solution,
    worthwhile: float = SAME_COST,
    *,
    is_global: bool = False,
) -> tuple[Array, Array]:
    """`(B,)`: whether the fits `after` are better, and what they gain in variances of the noise."""
    xp, blocks, data = namespace(after.cost), problem.structure.options.blocks, problem.data
    both = jax.tree.map(lambda *each: xp.stack(each, axis=1), *map(_figures, (before, after)))
    both = as_wholes(both) if is_global else both
    (first, second), (old, new), dof = misfits(blocks, both).T, both.status.T, both.dof[:, 1]
    sizes = xp.nansum((data.y.astype(second.dtype) * data.weight) ** 2, axis=1)
    sizes = sizes.sum() if is_global else sizes
    noise = variance(blocks, second + (100 * np.finfo(second.dtype).eps) ** 2 * sizes * dof, dof)
    gain = xp.where(first == np.inf, np.inf, (first - second) / noise)
    least = xp.where(old == Status.CONVERGED, worthwhile, -1)
    return (new == Status.CONVERGED) & (gain > least), gain


def _figures(solution: Solution) -> Solution:
    return solution._replace(cov_root=None, basis=None, history=None)


def _select(chosen: Array, ours: Solution, others: Solution) -> Solution:
    return jax.tree.map(lambda a, b: namespace(a).where(chosen, a.T, b.T).T, ours, others)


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


def _doubts(problem: Problem, table: Solution, others: Given | Blind) -> Array:
    """Those of the `others`, found a chunk at a time."""
    found, step = np.zeros(problem.count, bool), CHUNK_ENTRIES // problem.points + 1
    for fits in (slice(i, i + step) for i in range(0, problem.count, step)):
        some = jax.tree.map(lambda a, i=fits: a[i], _figures(table))
        found[fits] = others.take(fits).doubts(problem.take(fits), some, traced=False)
    return found


def tried_again(problem: Problem, table: Solution, others: Given | Blind, solve: Solve) -> Problem:
    """Each doubted fit in the `table` becomes the best of its tries. Gives the starts of all."""
    doubted = np.flatnonzero(is_doubted(table) | _doubts(problem, table, others))
    size, count = problem.structure.size, others.count
    block = max(BLOCK_ENTRIES // (problem.points * max(count, size)), 1)
    begun = np.array(problem.start) if len(doubted) else problem.start
    for fits in (doubted[i : i + block] for i in range(0, len(doubted), block)):
        some, rows = problem.take(fits), np.arange(len(fits))
        some = replace(some, data=gathered(some.data))
        starts = others.take(fits).starts(some, np.arange(count))
        tries = some.take(rows.repeat(count)).with_start(starts.reshape(-1, size))
        found = _figures(solve_eagerly(tries.with_options(history=False))[0])
        best, winner = jax.tree.map(lambda a, i=fits: a[i], _figures(table)), np.full(len(fits), -1)
        for number in range(count):
            attempt = jax.tree.map(lambda a, i=number: a[i::count], found)
            is_better = judged(some, best, attempt)[0]
            best, winner[is_better] = _select(is_better, attempt, best), number
        # The winners are solved as the call asks: to its tolerance, and with a whole history.
        start = starts[rows, winner] if problem.structure.options.history else best.params
        if len(won := np.flatnonzero(winner >= 0)):
            enter(table, fits[won], solve(some.with_start(start).take(won), None)[0])
            begun[fits[won]] = start[won]
    return problem.with_start(begun)


def _is_doubted_whole(solution: Solution, doubts: Array) -> Array:
    """If any curve is. But an odd curve or two that fit poorly cast no doubt on what is shared."""
    return is_doubted(solution).any() | (
        2 * doubts.sum() > (solution.status == Status.CONVERGED).sum()
    )


def tried_as_a_whole(
    problem: Problem, best: Solution, others: Given | Blind, mask: Array | None, solve: Solve
) -> Solution:
    """Likewise for a global fit."""
    if not _is_doubted_whole(best, _doubts(problem, best, others)):
        return best
    host = replace(problem, data=gathered(problem.data))
    starts = others.take(np.arange(problem.count)).starts(host, np.arange(others.count))
    for start in starts.swapaxes(0, 1):
        attempt = solve(problem.with_start(start), mask)[0]
        best = attempt if judged(host, best, attempt, is_global=True)[0].all() else best
    return best


def tried_under_trace(
    problem: Problem,
    others: Given | Blind,
    mask: Array | None,
    solve: Solve,
    shared: tuple[int, ...],
) -> tuple[Solution, Backend]:
    """The first try and the others are the turns of one loop, so the solver is compiled once."""
    still, backends = constant(problem), []
    chosen = jnp.ones(problem.count, bool) if mask is None else jnp.asarray(mask)

    def attempt(start: Array, chosen: Array) -> Solution:
        solution, backend = solve(still.with_start(start), chosen)
        backends.append(backend)
        return solution

    def turn(state: tuple[Array, Array, Solution]) -> tuple[Array, Array, Solution]:
        number, pending, best = state
        other = lax.stop_gradient(others.starts(still, jnp.maximum(number, 0)[None])[:, 0])
        found = attempt(jnp.where(is_first := number < 0, still.start, other), pending)
        is_better = pending & judged(still, best, found, is_global=bool(shared))[0]
        doubts = others.doubts(still, found, traced=True)
        doubted = (
            _is_doubted_whole(found, doubts) & chosen if shared else is_doubted(found) | doubts
        )
        pending = jnp.where(is_first, doubted, pending)
        return number + 1, pending, _select(is_first | is_better, found, best)

    def goes_on(state: tuple[Array, Array, Solution]) -> Array:
        return (state[0] < 0) | (state[0] < others.count) & state[1].any()

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(attempt, still.start, chosen))
    best = lax.while_loop(goes_on, turn, (jnp.array(-1), chosen, blank))[2]
    return with_derivative(problem, best, shared), backends[0]
