"""Runs a global fit, and measures the bias that bounds on the curves' own parameters give it."""

import dataclasses
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.backends.choice import FUSED, Backend, choose
from jaxlsq.backends.fused.cpu.reducing import each_fit
from jaxlsq.backends.placement import Place, choose_devices
from jaxlsq.backends.xla.kernels import CACHED_KERNELS
from jaxlsq.batch.alternation import alternated
from jaxlsq.batch.evaluate import evaluate
from jaxlsq.batch.refits import simulated
from jaxlsq.batch.stages import solve_eagerly
from jaxlsq.devices import gathered
from jaxlsq.inference.wald import row_norms
from jaxlsq.problem.problem import Problem, Structure, standard_length
from jaxlsq.solvers.arrow import Mapper, vmapped
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.solvers.levenberg import NEGLIGIBLE
from jaxlsq.solvers.probes import WORTHWHILE
from jaxlsq.solvers.shared import Effort, solve_shared
from jaxlsq.solvers.solve import BATCH_TOLERANCE
from jaxlsq.status import Role, Status
from jaxlsq.tracing.analysis import is_smooth

MANY_CURVES = 256
"""From so many curves on, a global fit stops as a batch does, and may be finished by turns."""
TOGETHER = 8
"""A fit that has not converged in so many steps is held back by some of its curves."""
MOST_ESCAPES, LENDERS = 5, 3
FEWEST_PINNED, LEAST_SHARE = 10, 0.02
"""The bias is looked for if so many curves, and such a share of them, end on a bound."""
BIAS_FOUND = 2 / 3
"""Data simulated from the estimates show about this share of the bias that the true values have."""


@lru_cache(maxsize=CACHED_KERNELS)
def _solver(form: Structure, shared: tuple[int, ...], mapper: Mapper) -> Callable[..., Any]:
    return jax.jit(partial(solve_shared, form, shared, mapper))


def backend_of_global(problem: Problem, *, traced: bool = False) -> Backend:
    """A kernel can go through the curves. The step is found by XLA in either case."""
    place = Place.under_trace(problem) if traced else Place(tuple(choose_devices(problem)))
    return choose(problem, None, place)


def solve_global(
    problem: Problem, shared: tuple[int, ...], mask: Array | None, *, traced: bool = False
) -> tuple[Solution, Array]:
    """Each curve's share of the solution, and the degrees of freedom of the whole."""
    count, form = problem.count, problem.form
    chosen = np.ones(count, bool) if mask is None else mask
    if traced:
        return _solver(form, shared, vmapped)(problem.data, problem.start, chosen, Effort())
    # Spare curves, masked, let nearby numbers of curves share their code.
    fits = np.arange(standard_length(count))
    chosen = chosen.take(fits, mode="clip") & (fits < count)
    problem = problem.take(np.minimum(fits, count - 1))

    def solved(mapper: Mapper, start: Array, effort: Effort) -> tuple[Solution, Array]:
        effort = Effort(*(np.asarray(each, form.dtype) for each in effort))
        solution, dof = _solver(form, shared, mapper)(problem.data, start, chosen, effort)
        jax.block_until_ready(dof)  # Unlike the copies, this wait can be interrupted.
        return jax.tree.map(np.array, (solution, dof))

    effort = Effort(BATCH_TOLERANCE) if count >= MANY_CURVES else Effort()
    found = None
    if backend_of_global(problem) is FUSED:
        problem = dataclasses.replace(problem, data=gathered(problem.data))
        with jax.default_device(choose_devices(problem)[0]):
            found = _in_kernels(problem, shared, partial(solved, each_fit), effort)
    # Only XLA repairs a derivative that is not finite.
    if not (found and (is_smooth(form.program) or (found[0].status == Status.CONVERGED).any())):
        found = solved(vmapped, problem.start, effort)
    return jax.tree.map(lambda a: a[:count], found[0]), found[1]


def _may_alternate(problem: Problem) -> bool:
    options = problem.form.options
    is_open = options.max_steps > TOGETHER and not (options.estimate_scale or options.priors)
    return is_open and problem.count >= MANY_CURVES and backend_of_global(problem) is FUSED


def _in_kernels(
    problem: Problem, shared: tuple[int, ...], solved: Any, effort: Effort
) -> tuple[Solution, Array]:
    """Together; and if that is slow, by turns from where it has got to."""
    together = TOGETHER if _may_alternate(problem) else np.inf
    first, dof = solved(problem.start, effort._replace(steps=together))
    if together == np.inf or not (running := first.status == Status.MAX_STEPS).any():
        return first, dof
    start = np.where(running[:, None], first.params, problem.start)
    apart = alternated(problem.with_start(start), shared, running, (start, problem.start))
    if apart is None:
        return solved(problem.start, effort)
    start = np.where(running[:, None], apart.params, start)
    last, dof = solved(start, effort._replace(steps=0, verdict=Status.CONVERGED))
    status = np.where(running, np.maximum(last.status, apart.status), last.status)
    return last._replace(status=status, steps=first.steps + apart.steps), dof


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
        lower, upper = (np.where(held, start, limit) for limit in problem.data.bounds)
        apart = problem.with_per_fit(lower=lower, upper=upper).with_start(start)
        alone = solve_eagerly(apart.with_options(backend="auto"), suspects.any(axis=1))[0]
        margin = (
            WORTHWHILE * NEGLIGIBLE * (1 if problem.form.options.is_scored else cost / max(dof, 1))
        )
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
    if pinned.sum() < max(FEWEST_PINNED, LEAST_SHARE * good.sum()) or solution.cov_root is None:
        return solution
    cov_root, first = solution.cov_root, np.argmax(good)
    rng = np.random.default_rng(problem.form.options.seed)
    drawn = simulated(at_solution, solution.dof, 1, rng)
    again = alternated(drawn, shared, good) if _may_alternate(drawn) else None
    again = again or solve_global(drawn, shared, good)[0]
    errors = row_norms(cov_root[first, rows])
    if again.status[first] != Status.CONVERGED or not np.isfinite(errors).all():
        return solution
    # The shift in units of the errors, less what the noise of one refit would give.
    unit = np.where(errors > 0, errors, 1)
    shift = (again.params - solution.params)[first, rows] / unit
    mix = np.linalg.lstsq(cov_root[first, rows] / unit[:, None], shift)[0]
    excess = 1 - len(rows) / max(mix @ mix, len(rows))
    column = cov_root @ (mix * np.sqrt(excess) / BIAS_FOUND).astype(cov_root.dtype)
    return solution._replace(cov_root=np.concatenate([cov_root, column[..., None]], axis=2))
