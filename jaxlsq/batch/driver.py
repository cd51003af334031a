"""Sends a problem down the path that suits it: traced or eager, one fit or many."""

from typing import Any

from jaxlsq.batch.progress import progress_bar
from jaxlsq.batch.schedule import Scheduler, solve_one
from jaxlsq.batch.traced import solve_traced
from jaxlsq.problem.build import Setup
from jaxlsq.problem.options import Request
from jaxlsq.solvers.conclusion import Solution


def solve_setup(setup: Setup, request: Request) -> tuple[Solution, Any]:
    problem, mask = setup.problem, setup.mask
    if request.traced:
        return solve_traced(problem, mask), None
    if not setup.batch:
        solution = solve_one(problem)
    else:
        with progress_bar(
            problem.count if mask is None else int(mask.sum()), request.progress
        ) as report:
            solution = Scheduler(problem).solve(mask, report)
    setup.model.raise_pending()
    return solution, None
