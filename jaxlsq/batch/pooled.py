"""Runs a global fit, and measures the bias that bounds on the curves' own parameters give it."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.backends.xla.kernels import CACHED_KERNELS
from jaxlsq.batch.evaluate import evaluate
from jaxlsq.batch.refits import simulated
from jaxlsq.batch.stages import solve_eagerly
from jaxlsq.inference.wald import row_norms
from jaxlsq.problem.problem import Form, Problem, standard_length
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.solvers.levenberg import NEGLIGIBLE
from jaxlsq.solvers.probes import WORTHWHILE
from jaxlsq.solvers.shared import solve_shared
from jaxlsq.status import Role, Status

MOST_ESCAPES, LENDERS = 5, 3
FEWEST_PINNED, LEAST_SHARE = 10, 0.02
"""The bias is looked for if so many curves, and such a share of them, end on a bound."""
BIAS_FOUND = 2 / 3
"""Data simulated from the estimates show about this share of the bias that the true values have."""


@lru_cache(maxsize=CACHED_KERNELS)
def _solver(form: Form, shared: tuple[int, ...]) -> Callable[..., Any]:
    return jax.jit(partial(solve_shared, form, shared))


def solve_global(
    problem: Problem, shared: tuple[int, ...], mask: Array | None, *, traced: bool = False
) -> tuple[Solution, Array]:
    """Each curve's share of the solution, and the degrees of freedom of the whole."""
    count = problem.count
    chosen = np.ones(count, bool) if mask is None else mask
    if traced:
        return _solver(problem.form, shared)(problem.data, problem.start, chosen)
    # Spare curves, masked, let nearby numbers of curves share their code.
    fits = np.arange(standard_length(count))
    chosen = chosen.take(fits, mode="clip") & (fits < count)
    problem = problem.take(np.minimum(fits, count - 1))
    solution, dof = _solver(problem.form, shared)(problem.data, problem.start, chosen)
    jax.block_until_ready(dof)  # Unlike the copies, this wait can be interrupted.
    return jax.tree.map(lambda a: np.array(a)[:count], solution), np.array(dof)


def with_escapes(
    problem: Problem, shared: tuple[int, ...], solution: Solution, dof: Array
) -> tuple[Solution, Array]:
    """Go on from a better point, if separate fits of the curves can find one by their probes."""
    is_shared, nonlinear = np.isin(np.arange(problem.form.size), shared), ~problem.form.linear
    for _ in range(MOST_ESCAPES):
        good = solution.status <= Status.STALLED
        is_stalled = (solution.status == Status.STALLED)[:, None]
        suspects = ((solution.roles == Role.UNDETERMINED) | is_stalled) & good[:, None] & nonlinear
        if not suspects.any():
            break
        start, cost = (
            np.where(good[:, None], solution.params, problem.start),
            solution.cost[good].sum(),
        )
        held = is_shared & ~suspects.any(axis=0)
        lower, upper = (np.where(held, start, limit) for limit in problem.data[2:4])
        apart = problem.with_own(lower=lower, upper=upper).with_start(start)
        alone = solve_eagerly(apart.with_options(backend="auto"), suspects.any(axis=1))[0]
        margin = WORTHWHILE * NEGLIGIBLE * cost / max(dof, 1)
        gains = np.nan_to_num(solution.cost - alone.cost)
        moved = np.where((gains > margin)[:, None], alone.params, start)
        best = solution, dof
        # The curves that gain most lend their values of the shared parameters.
        for lender in np.argsort(-gains)[
            : min(np.sum(gains > margin), 1 if held[is_shared].all() else LENDERS)
        ]:
            again = solve_global(
                problem.with_start(np.where(is_shared, moved[lender], moved)), shared, good
            )
            if again[0].cost[good].sum() < best[0].cost[good].sum() - margin:
                best = (
                    again[0]._replace(status=np.where(good, again[0].status, solution.status)),
                    again[1],
                )
        if best[0] is solution:
            break
        solution, dof = best
    return solution, dof


def with_bias(problem: Problem, shared: tuple[int, ...], solution: Solution) -> Solution:
    """The solution, with one more column in its covariance's factor if it may be biased.

    A bound lets a curve's own parameter err to one side only. The shared parameters make up for
    that in every curve alike, so more curves shrink their errors but not their bias.
    """
    good, rows = solution.status == Status.CONVERGED, np.array(shared)
    pinned = np.delete(solution.roles == Role.AT_BOUND, rows, axis=1).any(axis=1) & good
    at_solution = problem.with_start(np.where(good[:, None], solution.params, problem.start))
    if problem.form.options.loss == "poisson":
        # The wall under the means is a bound too.
        pinned |= good & (evaluate(at_solution, gradients=False, traced=False)[0] < 0).any(axis=1)
    if pinned.sum() < max(FEWEST_PINNED, LEAST_SHARE * good.sum()) or solution.root is None:
        return solution
    root, first = solution.root, np.argmax(good)
    rng = np.random.default_rng(problem.form.options.seed)
    again = solve_global(simulated(at_solution, solution.dof, 1, rng), shared, good)[0]
    errors = row_norms(root[first, rows])
    if again.status[first] != Status.CONVERGED or not np.isfinite(errors).all():
        return solution
    # The shift in units of the errors, less what the noise of one refit would give.
    unit = np.where(errors > 0, errors, 1)
    shift = (again.params - solution.params)[first, rows] / unit
    mix = np.linalg.lstsq(root[first, rows] / unit[:, None], shift)[0]
    excess = 1 - len(rows) / max(mix @ mix, len(rows))
    column = root @ (mix * np.sqrt(excess) / BIAS_FOUND).astype(root.dtype)
    return solution._replace(root=np.concatenate([root, column[..., None]], axis=2))
