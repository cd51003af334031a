"""Refit the doubtful from other starts, and keep the better.

A fit is doubted if it has failed or has an undetermined parameter. It is tried again only if its
start was not the user's: if that was the defaults, or a fit that left out the errors in x. A fit
from the defaults is also doubted if it is plainly poor. A ready model adds doubts of its own, and
knows where else to start; see `second_guess.py`.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce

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


def _is_doubted_whole(problem: Problem, solution: Solution, doubted: Array) -> Array:
    """If most of the curves are, or one has failed for which its data are not to blame."""
    xp, data = namespace(doubted), problem.data
    counts = (xp.isfinite(data.y) | (data.weight == 0)).all(axis=1)
    counts &= solution.status <= Status.NON_FINITE
    has_failed = counts & (solution.status != Status.CONVERGED)
    return has_failed.any() | (2 * (doubted & counts).sum() > counts.sum())


def _has_own_optima(problem: Problem, shared: tuple[int, ...]) -> bool:
    """Whether a curve can be in a wrong minimum while what is shared is right."""
    return not (np.isin(np.arange(problem.structure.size), shared) | problem.structure.linear).all()


def _with_shared_held(
    problem: Problem, whole: Solution, doubted: Array, shared: tuple[int, ...]
) -> Problem:
    """The curves of a global fit as separate fits, which start where it has ended."""
    xp, is_shared = namespace(whole.params), np.isin(np.arange(problem.structure.size), shared)
    start = xp.where(is_shared, whole.params[whole.status.argmin()], whole.params)
    # Other starts keep the linear parameters, and a missed peak's may have the wrong sign.
    is_reset = doubted[:, None] & problem.structure.linear & ~is_shared
    start = xp.where(xp.isfinite(start) & ~is_reset, start, problem.start)
    start = start.astype(problem.start.dtype)
    lower, upper = (xp.where(is_shared, start, limit) for limit in problem.data.bounds)
    held = problem.with_per_fit(lower=lower, upper=upper)
    return held.with_start(start).with_options(history=False)


def _ends(held: Problem, own: Solution) -> Array:
    """`(B, p)`: the start, but for the curves that have converged by themselves."""
    is_found = (own.status == Status.CONVERGED)[:, None]
    return namespace(own.params).where(is_found, own.params, held.start).astype(held.start.dtype)


def tried_as_a_whole(
    problem: Problem,
    best: Solution,
    others: Given | Blind,
    mask: Array | None,
    solve: Solve,
    apart: Solve,
    shared: tuple[int, ...],
) -> Solution:
    """Likewise for a global fit: first the whole, and then each curve, which `apart` solves.

    Among many curves, no one start suits them all.
    """
    if not (doubted := is_doubted(best) | _doubts(problem, best, others)).any():
        return best
    host = replace(problem, data=gathered(problem.data))

    def better(best: Solution, start: Array) -> Solution:
        attempt = solve(problem.with_start(start), mask)[0]
        return attempt if judged(host, best, attempt, is_global=True)[0].all() else best

    if _is_doubted_whole(host, best, doubted):
        starts = others.take(np.arange(problem.count)).starts(host, np.arange(others.count))
        best = reduce(better, starts.swapaxes(0, 1), best)
        doubted = is_doubted(best) | _doubts(problem, best, others)
    if not (doubted.any() and _has_own_optima(problem, shared)):
        return best
    held = _with_shared_held(host, best, doubted, shared)
    own = apart(held, doubted)[0]
    tried_again(held, own, others, apart)
    return better(best, _ends(held, own))


def tried_under_trace(
    problem: Problem,
    others: Given | Blind,
    mask: Array | None,
    solve: Solve,
    apart: Solve,
    shared: tuple[int, ...],
) -> tuple[Solution, Backend]:
    """The same tries as those of `tried_again` and `tried_as_a_whole`."""
    chosen = jnp.ones(problem.count, bool) if mask is None else jnp.asarray(mask)
    best, backend = _in_turns(constant(problem), others, chosen, solve, apart, shared)
    return with_derivative(problem, best, shared), backend


def _in_turns(
    problem: Problem,
    others: Given | Blind,
    chosen: Array,
    solve: Solve,
    apart: Solve,
    shared: tuple[int, ...],
) -> tuple[Solution, Backend]:
    """The first try and the others are the turns of one loop, so the solver is compiled once.

    A global fit has one more turn, from the best that its doubted curves find by themselves.
    """
    backends, has_own = [], bool(shared) and _has_own_optima(problem, shared)

    def attempt(start: Array, chosen: Array) -> Solution:
        solution, backend = solve(problem.with_start(start), chosen)
        backends.append(backend)
        return solution

    def own_start(doubted: Array, best: Solution) -> Array:
        held = _with_shared_held(problem, best, doubted, shared)
        return _ends(held, _in_turns(held, others, doubted, apart, apart, ())[0])

    def turn(state: tuple[Array, Array, Solution]) -> tuple[Array, Array, Solution]:
        number, doubted, best = state
        other = others.starts(problem, jnp.clip(number, 0, others.count - 1)[None])[:, 0]
        start = jnp.where(is_first := number < 0, problem.start, lax.stop_gradient(other))
        if has_own:
            is_last, drawn = number == others.count, start.astype(problem.start.dtype)
            start = lax.cond(is_last, lambda: own_start(doubted & is_last, best), lambda: drawn)
        found = attempt(start, pending := chosen if shared else doubted)
        is_kept = is_first | pending & judged(problem, best, found, is_global=bool(shared))[0]
        doubts = is_doubted(found) | others.doubts(problem, found, traced=True)
        if shared:
            is_sound = is_first & ~_is_doubted_whole(problem, found, doubts)
            number = jnp.where(is_sound, others.count - 1, number)
        doubted = jnp.where(is_kept if shared else is_first, doubts, doubted)
        return number + 1, doubted, _select(is_kept, found, best)

    def goes_on(state: tuple[Array, Array, Solution]) -> Array:
        number, is_open = state[0], state[1].any()
        is_searching = (number < others.count) & (bool(shared) | is_open)
        return (number < 0) | is_searching | has_own & (number == others.count) & is_open

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(attempt, problem.start, chosen))
    return lax.while_loop(goes_on, turn, (jnp.array(-1), chosen, blank))[2], backends[0]
