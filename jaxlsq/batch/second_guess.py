"""Checks the fits whose starts were guessed for a whole batch, and guesses again where they fail.

A fit is doubted if it failed, if its residuals run together, or if a term has next to no amplitude.
A doubted fit gets a search of its own, the worst first. If that does not help, the pattern in its
residuals is one that the model cannot describe, and it excuses that pattern in the other fits. Of
the fits that have no pattern, the search goes on down the list for as long as it helps.
"""

import math
from collections.abc import Callable

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.backends.table import enter_better
from jaxlsq.batch.evaluate import CHUNK_ENTRIES, evaluate
from jaxlsq.batch.other_starts import LEAST_RUN
from jaxlsq.batch.second_try import is_doubted, judged
from jaxlsq.batch.stages import solve_eagerly
from jaxlsq.batch.starts import SAME_COST
from jaxlsq.inference.wald import row_norms
from jaxlsq.problem import parameters
from jaxlsq.problem.problem import Problem
from jaxlsq.problem.setup import Setup
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.status import Status

MOST_RUN = 4.5
"""In standard errors of the residuals' autocorrelation. The more curves, the higher chance goes."""
SIGNIFICANT = 5.0
"""In standard errors. Noise has peaks nearly this high, so a lesser gain shows no mistake."""
FIRST_TRIED, GROWTH = 4, 4
UNALIKE = 0.25
"""If this share of the curves need a search of their own, they all get one."""
EXCUSED = 0.05
"""A pattern is a known one if no more than this share of it is new."""
POINTS_PER_PATTERN = 4
"""More known patterns than one for so many points would excuse anything."""


def second_guessed(setup: Setup, solution: Solution) -> tuple[Solution, Array]:
    """The `solution` with the better fits entered in it, and the starts that led to it."""
    problem, guess = setup.problem, setup.guess
    assert guess is not None
    start, tried = np.array(problem.start), solution.status <= Status.NON_FINITE
    order, known = guess.matched.order, np.zeros((0, problem.points))
    runs = _runs(problem.with_start(solution.params), order, known)
    chance = np.clip(math.sqrt(2 * math.log(problem.count)), LEAST_RUN, MOST_RUN)
    doubted = is_doubted(solution)
    names = setup.model.free.names
    for i in (names.index(name) for name in guess.matched.amplitudes if name in names):
        if solution.errors is not None:
            doubted |= ~(abs(solution.params[:, i]) / SIGNIFICANT > solution.errors[:, i])

    # Among several terms, one that is absent is to stay where it is, and not chase the noise.
    worthwhile = SIGNIFICANT**2 if len(guess.matched.amplitudes) > 1 else SAME_COST

    def present(fits: Array) -> Solution:
        return Solution._make(None if column is None else column[fits] for column in solution)

    def worst_first(flags: Array) -> Array:
        fits = np.flatnonzero(flags)
        return fits[np.argsort(-np.nan_to_num(runs[fits]), stable=True)]

    def again(fits: Array, search: Callable[[Array], dict[str, Array]]) -> tuple[Solution, Array]:
        some = problem.take(fits)
        found = setup.model.free.unflatten(some.start) | {
            name: value for name, value in search(fits).items() if name in guess.names
        }
        flat = parameters.flat_start(found, setup.model.free, (len(fits),))
        begin = np.clip(flat, some.data.lower, some.data.upper).astype(start.dtype)
        return solve_eagerly(some.with_start(begin))[0], begin

    def improve(fits: Array) -> tuple[Array, Array]:
        """Which fits were improved, and which of those had been far off."""
        found, begin = again(fits, guess.aligned)
        before = present(fits)
        has_failed = before.status != Status.CONVERGED
        is_better, gain = judged(problem.take(fits), before, found, worthwhile)
        enter_better(solution, fits, found, is_better)
        waiting[fits] = False
        start[fits[is_better]] = begin[is_better]
        was_far = is_better & (gain > SIGNIFICANT**2)
        return was_far | is_better & has_failed, was_far

    waiting = tried.copy()
    left = worst_first(tried & (doubted | (runs > chance)))
    if len(left) > UNALIKE * tried.sum():
        sample = left[np.unique(np.linspace(0, len(left) - 1, FIRST_TRIED + 2)[1:-1].astype(int))]
        if improve(sample)[1].mean() * len(left) > UNALIKE * tried.sum():
            found, begin = again(fits := np.flatnonzero(tried), guess.searched)
            # Of two fits that are as good, the searched one has its terms in order.
            is_taken = ~judged(problem.take(fits), found, present(fits), worthwhile)[0]
            is_taken &= (found.status == Status.CONVERGED) | (
                solution.status[fits] != Status.CONVERGED
            )
            enter_better(solution, fits, found, is_taken)
            start[fits[is_taken]] = begin[is_taken]
            return solution, start
    size = FIRST_TRIED
    while len(left := worst_first(waiting & (runs > chance))):
        unimproved, rest = left[:size][~improve(left[:size])[0]], left[size:]
        if len(unimproved) and len(rest):
            at = problem.with_start(solution.params)
            known = _main_patterns(known, _residuals(at.take(unimproved[: problem.points]), order))
            runs[rest] = _runs(at.take(rest), order, known)
        size *= GROWTH
    left, size = worst_first(waiting & doubted), FIRST_TRIED
    while len(left) and improve(left[:size])[0].any():
        left, size = left[size:], size * GROWTH
    return solution, start


def _residuals(problem: Problem, order: Array) -> Array:
    """`(B, n)`: at the start, weighted and in `order`, with zero for a gap."""
    residuals = evaluate(problem, gradients=False, traced=False)[0]
    data, blocks = problem.data, problem.structure.options.blocks
    weight = data.weight
    with np.errstate(all="ignore"):
        if blocks.is_scored:
            points = data.points(residuals)
            settings = blocks.at(data.settings, problem.start, data.prior)
            deviation = blocks.each(
                data.block, points, lambda n, p: n.deviation(p.mean, p.sigma), settings
            )
            weight = (weight != 0) / deviation
        residuals -= data.y
        residuals *= weight
    np.copyto(residuals, 0, where=~np.isfinite(residuals))
    return residuals if (np.diff(order) == 1).all() else residuals[:, order]


def _main_patterns(known: Array, residuals: Array) -> Array:
    """`(k, n)`: an orthonormal basis for most of both."""
    rows = np.vstack([known, residuals / row_norms(residuals)[:, None].clip(np.finfo(float).tiny)])
    return np.linalg.svd(rows, full_matrices=False).Vh[: rows.shape[1] // POINTS_PER_PATTERN]


def _runs(problem: Problem, order: Array, known: Array) -> Array:
    """`(B,)`: the correlation of neighbouring residuals, in its standard errors.

    The `known` patterns `(k, n)` are taken out first.
    """

    def together(residuals: Array) -> Array:
        return np.einsum("bi,bi->b", residuals[:, 1:], residuals[:, :-1])

    runs, step = np.empty(problem.count), 8 * CHUNK_ENTRIES // problem.points + 1
    for rows in (slice(i, i + step) for i in range(0, problem.count, step)):
        residuals = _residuals(problem.take(rows), order)
        pattern, count = together(residuals), np.count_nonzero(residuals, axis=1)
        if len(known):
            residuals = residuals - residuals @ known.T @ known
            pattern = np.where((new := together(residuals)) > EXCUSED * pattern, new, 0)
        with np.errstate(all="ignore"):
            runs[rows] = pattern / np.einsum("bi,bi->b", residuals, residuals) * np.sqrt(count)
    return runs
