"""Sends a problem down the path that suits it: traced or eager, one fit, many, or a global one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import jax

from jaxlsq.arrays import Array
from jaxlsq.backends.choice import Backend
from jaxlsq.batch.clusters import clustered
from jaxlsq.batch.large import solved_as_sparse
from jaxlsq.batch.pooled import backend_of_global, solve_global, with_bias, with_escapes
from jaxlsq.batch.second_guess import second_guessed
from jaxlsq.batch.stages import solve_eagerly
from jaxlsq.batch.starts import Starts, search
from jaxlsq.batch.traced import solve_traced
from jaxlsq.batch.verify import verify
from jaxlsq.problem.options import Request
from jaxlsq.problem.problem import Problem
from jaxlsq.problem.setup import Setup
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.tracing.analysis import derivative_mode

MOST_HISTORY = 2**28
"""The most numbers that `history=True` may keep: 2 GB."""
MOST_DIFFERENCED = 2**31
"""The most entries of a Jacobian by finite differences, which is held whole: 17 GB."""


class Outcome(NamedTuple):
    solution: Solution
    backend: Backend
    starts: Starts | None = None
    pooled_dof: Array | None = None
    """The degrees of freedom of a global fit as a whole."""
    cluster_dof: Array | None = None
    """`(B,)`: those of the tests, if the errors are clustered."""


def solve_setup(setup: Setup, request: Request, report: Callable[[int], Any] = int) -> Outcome:
    """Solve; `report` is told of each count of fits that have ended."""
    _check_history(setup.problem)
    _check_differences(setup.problem)
    outcome = _solve(setup, request, report)
    if setup.clusters is not None:
        solution, dof = clustered(
            setup.problem, outcome.solution, setup.clusters, traced=request.traced
        )
        outcome = outcome._replace(solution=solution, cluster_dof=dof)
    # With errors in x, the model is checked by a prediction.
    if setup.needs_check and not (request.traced or "measured" in setup.per_fit):
        verify(setup, outcome.solution.params, outcome.solution.status, outcome.solution.sse)
    return outcome


def _solve(setup: Setup, request: Request, report: Callable[[int], Any]) -> Outcome:
    problem, mask, traced = setup.problem, setup.mask, request.traced

    def solve_many(problem: Problem, mask: Array | None) -> Solution:
        return (solve_traced if traced else solve_eagerly)(problem, mask)[0]

    with _model_errors(setup):
        if setup.guess:
            apart = replace(setup, problem=problem.with_options(history=False))
            is_all = not (setup.shared or request.starts or problem.form.options.history)
            solution, backend = solve_eagerly(apart.problem, mask, report if is_all else int)
            solution, start = second_guessed(apart, solution)
            if is_all:
                return Outcome(solution, backend)
            problem = problem.with_start(start)
        if setup.shared:
            backend = backend_of_global(problem, traced=traced)
            solution, dof = solve_global(problem, setup.shared, mask, traced=traced)
            if not traced:
                solution, dof = with_escapes(problem, setup.shared, solution, dof)
                solution = with_bias(problem, setup.shared, solution)
            return Outcome(solution, backend, None, dof)
        starts = None
        if request.starts and request.starts > 1:
            still = problem
            if traced:
                still = Problem(problem.form, *jax.lax.stop_gradient((problem.data, problem.start)))
            layout = setup.model.free
            best, starts = search(
                still, layout, request.starts, request.seed, mask, solve_many, traced=traced
            )
            problem = problem.with_start(best)
            starts = jax.tree.map(lambda a: a.reshape(setup.batch + a.shape[1:])[()], starts)
        if traced:
            return Outcome(*solve_traced(problem, mask), starts)
        found = None if setup.batch or setup.clusters is not None else solved_as_sparse(problem)
        return Outcome(
            *found or solve_eagerly(problem, mask, report, alone=not setup.batch), starts
        )


def _check_history(problem: Problem) -> None:
    options = problem.form.options
    size = problem.count * (options.max_steps + 1) * (problem.form.size + 1)
    if options.history and size > MOST_HISTORY:
        raise ValueError(
            f"history=True would keep {size:,} numbers, and the limit is {MOST_HISTORY:,}. "
            "Lower max_steps, or keep the history of fewer fits."
        )


def _check_differences(problem: Problem) -> None:
    form = problem.form
    size = form.size * max(form.points, form.size)
    if size > MOST_DIFFERENCED and derivative_mode(form.program) == "differences":
        raise ValueError(
            f"Finite differences of {form.size:,} parameters would hold {size:,} numbers, and the "
            f"limit is {MOST_DIFFERENCED:,}. Write the model so that it can be traced."
        )


@contextmanager
def _model_errors(setup: Setup) -> Iterator[None]:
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
        raise RuntimeError(
            f"The model raised an error at a trial point: {rest.splitlines()[0]}\n"
            "If it uses diffrax, pass throw=False to diffeqsolve: a failed integration then "
            "returns inf, and the fit refuses that step and goes on."
        ) from None
    setup.model.raise_pending()
