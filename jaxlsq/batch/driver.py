"""Sends a problem down the path that suits it: traced or eager, one fit, many, or a global one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlsq.arrays import Array, namespace
from jaxlsq.backends.choice import Backend
from jaxlsq.batch import noise_start
from jaxlsq.batch.accuracy import finely_as_a_whole
from jaxlsq.batch.clusters import clustered
from jaxlsq.batch.global_fit import solve_global
from jaxlsq.batch.heeding import heeded
from jaxlsq.batch.other_starts import Blind, Given
from jaxlsq.batch.postponed import can_postpone, with_own_data
from jaxlsq.batch.second_guess import second_guessed
from jaxlsq.batch.second_try import (
    constant,
    is_doubted,
    moved_to,
    tried_again,
    tried_as_a_whole,
    tried_under_trace,
)
from jaxlsq.batch.stages import solve_eagerly
from jaxlsq.batch.starts import Starts, search
from jaxlsq.batch.traced import solve_traced
from jaxlsq.batch.verify import verify
from jaxlsq.problem.options import Request
from jaxlsq.problem.problem import Problem
from jaxlsq.problem.setup import Setup
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.status import Status
from jaxlsq.tracing.analysis import derivative_mode

MOST_HISTORY = 2**28
"""The most numbers that `history=True` may keep: 2 GB."""
MOST_DIFFERENCED = 2**31
"""The most entries of a Jacobian by finite differences, which is held whole: 17 GB."""


class Outcome(NamedTuple):
    solution: Solution
    backend: Backend
    starts: Starts | None = None
    cluster_dof: Array | None = None
    """`(B,)`: those of the tests, if the errors are clustered."""
    postponed: Problem | None = None
    """The problem that was solved, if the solution's covariance has been left for later."""
    population: Any = None
    """The estimate of it, if the fit had random parameters."""


def solve_setup(
    setup: Setup,
    request: Request,
    report: Callable[[int], Any] = int,
    *,
    may_postpone: bool = False,
) -> Outcome:
    """Solve; `report` is told of each count of fits that have ended."""
    _check_history(setup.problem)
    _check_differences(setup.problem)
    # Ties and clusters need the covariance for their errors.
    may_postpone &= not (request.traced or setup.model.tied) and setup.clusters is None
    outcome = _solve(
        setup, request, report, may_postpone=may_postpone and can_postpone(setup.problem)
    )
    if setup.clusters is not None:
        solution, dof = clustered(
            setup.problem, outcome.solution, setup.clusters, setup.shared, traced=request.traced
        )
        outcome = outcome._replace(solution=solution, cluster_dof=dof)
    # With errors in x, the model is checked by a prediction.
    if setup.needs_check and not (request.traced or setup.has_errors_in_x):
        verify(setup, outcome.solution)
    return outcome


def solve_problem(
    problem: Problem,
    mask: Array | None = None,
    shared: tuple[int, ...] = (),
    *,
    traced: bool = False,
    with_bias: bool = False,
    **eager: Any,
) -> tuple[Solution, Backend]:
    """From its starts as they are. The other arguments are those of `solve_eagerly`."""
    if traced:
        return solve_traced(problem, mask, shared, with_bias=with_bias)
    if shared:
        whole = partial(solve_global, shared=shared, mask=mask, with_bias=with_bias)
        return finely_as_a_whole(problem, whole)
    return solve_eagerly(problem, mask, **eager)


def heeded_start(setup: Setup, start: Array, *, traced: bool) -> Array:
    """A ready model's guess, or a better one for its ties and priors."""
    return heeded(setup, start, partial(solve_problem, traced=traced), traced=traced)


def _solve(
    setup: Setup,
    request: Request,
    report: Callable[[int], Any],
    *,
    with_bias: bool = True,
    may_postpone: bool = False,
) -> Outcome:
    problem, mask, shared, traced, starts = (
        setup.problem,
        setup.mask,
        setup.shared,
        request.traced,
        None,
    )

    def roughly(first: Setup) -> Solution:
        once = replace(request, starts=None)
        return _solve(first, once, int, with_bias=False, may_postpone=may_postpone).solution

    with model_errors(setup):
        others: Given | Blind | None = None
        if setup.unstarted and (found := noise_start.starts(setup, roughly)):
            problem, others = moved_to(problem, found[0]), found[1]
        elif setup.has_errors_in_x:
            others = Given(constant(problem).start)
            problem = moved_to(problem, _start_with_exact_x(setup, request))
        elif setup.has_default_start and request.max_steps is None:
            others = Blind.of(setup, request.seed)
        elif setup.guess and not setup.guess.matched:
            problem = moved_to(problem, heeded_start(setup, problem.start, traced=traced))
        elif setup.guess:
            apart = replace(setup, problem=problem.with_options(history=False))
            is_all = not (shared or request.starts or problem.structure.options.history)
            solution, backend = solve_eagerly(
                apart.problem, mask, report if is_all else int, may_postpone=may_postpone
            )
            solution, first = second_guessed(apart, solution)
            if (start := heeded_start(setup, first, traced=False)) is first and is_all:
                return Outcome(
                    solution, backend, postponed=_left(problem.with_start(first), solution)
                )
            problem = problem.with_start(start)
        if request.starts and request.starts > 1:
            best, starts = _searched(constant(problem), setup, request)
            problem = moved_to(problem, best)
            starts = jax.tree.map(lambda a: a.reshape(setup.batch + a.shape[1:])[()], starts)
        solve = partial(
            solve_problem, shared=shared, traced=traced, with_bias=with_bias, alone=not setup.batch
        )
        each = partial(solve_problem, traced=traced)
        if others and traced:
            return Outcome(*tried_under_trace(problem, others, mask, solve, each, shared), starts)
        solution, backend = solve(
            problem, mask, report=report, may_postpone=may_postpone and not setup.has_errors_in_x
        )
        if others and shared:
            solution = tried_as_a_whole(problem, solution, others, mask, solve, each, shared)
        elif others:
            problem = tried_again(problem, solution, others, solve)
        return Outcome(solution, backend, starts, postponed=_left(problem, solution))


def _left(problem: Problem, solution: Solution) -> Problem | None:
    """What the covariance will need, if it has been left for later."""
    is_postponed = solution.cov_root is None and solution.errors is not None
    return with_own_data(problem) if is_postponed else None


def _start_with_exact_x(setup: Setup, request: Request) -> Array:
    """The fit that leaves out the errors in x, where it is sound.

    With them any steep curve passes near every point, so a poor start is drawn to the vertical.
    """
    exact = setup.with_exact_x(traced=request.traced)
    exact = replace(exact, problem=constant(exact.problem))
    found = _solve(exact, replace(request, starts=None), int, with_bias=False).solution
    is_sound = (found.status == Status.CONVERGED) & ~is_doubted(found)
    return namespace(found.params).where(is_sound[:, None], found.params, exact.problem.start)


def _searched(problem: Problem, setup: Setup, request: Request) -> tuple[Array, Starts]:
    """A global fit has its shared parameters searched for first, and then each curve's own."""
    traced, shared = request.traced, setup.shared

    def searched(problem: Problem, shared: tuple[int, ...]) -> tuple[Array, Starts]:
        def solve(problem: Problem, mask: Array | None) -> Solution:
            return solve_problem(problem, mask, shared, traced=traced)[0]

        given = setup.model.free, request.starts or 1, request.seed, setup.mask
        return search(problem, *given, solve, traced=traced, is_global=bool(shared))

    best, starts = searched(problem, shared)
    is_shared = np.isin(np.arange(problem.structure.size), shared)
    if not shared or (is_shared | problem.structure.linear).all():
        return best, starts
    if problem.structure.options.history:
        whole = problem.with_start(best).with_options(history=False)
        best = solve_problem(whole, setup.mask, shared, traced=traced)[0].params
    lower, upper = (namespace(best).where(is_shared, best, limit) for limit in problem.data.bounds)
    own = searched(problem.with_per_fit(lower=lower, upper=upper).with_start(best), ())[0]
    return own, starts


def _check_history(problem: Problem) -> None:
    options = problem.structure.options
    size = problem.count * (options.max_steps + 1) * (problem.structure.size + 1)
    if options.history and size > MOST_HISTORY:
        raise ValueError(
            f"history=True would keep {size:,} numbers, and the limit is {MOST_HISTORY:,}. "
            "Lower max_steps, or keep the history of fewer fits."
        )


def _check_differences(problem: Problem) -> None:
    structure = problem.structure
    size = structure.size * max(structure.points, structure.size)
    if size > MOST_DIFFERENCED and derivative_mode(structure.program) == "differences":
        raise ValueError(
            f"Finite differences of {structure.size:,} parameters would hold {size:,} numbers, "
            f"and the limit is {MOST_DIFFERENCED:,}. Write the model so that it can be traced."
        )


@contextmanager
def model_errors(setup: Setup) -> Iterator[None]:
    """Bring out what the model raised while compiled code was running it, or what JAX means."""
    try:
        yield
    except TypeError as error:
        if "manual axis" in str(error) or "manual axes" in str(error):
            raise TypeError(
                "A fit inside jax.shard_map needs check_vma=False. Or leave shard_map out: a fit "
                "of sharded arrays shares itself between their devices."
            ) from error
        raise
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        _, marker, rest = str(error).rpartition("EquinoxRuntimeError: ")
        if not marker:
            raise
        message = rest.splitlines()[0]
        if message.startswith("saveat.ts"):
            message += "\nSort the rows by time; or use lsq.solve_ode, which takes any times."
        elif "must " not in message.lower():
            message += (
                "\nIf it uses diffrax, pass throw=False to diffeqsolve: a failed integration then "
                "returns inf, and the fit refuses that step and goes on."
            )
        raise RuntimeError(f"The model raised an error at a trial point: {message}") from None
    setup.model.raise_pending()
