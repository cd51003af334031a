"""Many starts as one batch: drawing them, choosing the best, and noting rival optima."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array, namespace
from jaxlsq.backends.placement import sent_ahead
from jaxlsq.batch import comparing
from jaxlsq.batch.evaluate import misfit_and_norms
from jaxlsq.devices import resident_leaves, to_host
from jaxlsq.inference.wald import ratio, row_norms
from jaxlsq.problem.problem import Problem
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.status import Role, Status
from jaxlsq.tracing.layout import Layout

SPREAD = 10.0
"""Without bounds, a start is up to this factor away from p0."""
ABSURD = 1e8
"""Bounds this many times wider than p0 were written to mean no limit."""
SAME_COST, RIVAL_COST = 0.01, 4.0
"""Costs within these many variances of the best agree with it, or fit about as well (95%)."""
MOST_RIVALS = 4
BLOCK_ENTRIES = 2**22
DECADES = 100
"""Positive bounds that are this factor apart are sampled in the logarithm."""
SAME_VALUE = 1e-4
"""Optima within this share of each other are one, even if a perfect fit has no errors."""


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["agreed", "rival_values", "rival_cost"],
    meta_fields=["count", "layout"],
)
@dataclasses.dataclass(frozen=True)
class Starts:
    """What the other starts found. In a batch the arrays have the batch axes in front."""

    count: int
    layout: Layout
    agreed: Array
    """How many starts ended at the best cost."""
    rival_values: Array
    """`(*batch, MOST_RIVALS, p)`: other optima that fit about as well, best first; else NaN."""
    rival_cost: Array

    @property
    def has_rival(self) -> Array:
        return self.rival_cost[..., 0] == self.rival_cost[..., 0]

    @property
    def rivals(self) -> list[dict[str, Any]]:
        """`{"params": ..., "sse": ...}` for each rival; in a batch NaN where a fit has fewer."""
        return [
            {"params": self.layout.unflatten(self.rival_values[..., i, :]), "sse": cost[()]}
            for i in range(MOST_RIVALS)
            if not np.isnan(cost := self.rival_cost[..., i]).all()
        ]

    def __str__(self) -> str:
        if np.ndim(self.agreed):
            return (
                f"Of {self.count} starts, a median of {np.median(self.agreed):g} agreed. "
                f"{np.sum(self.has_rival):,} fits have a rival optimum that fits about as well."
            )
        text = f"{self.agreed} of {self.count} starts reached this sse."
        if self.has_rival:
            pairs = zip(self.layout.first_names(12), self.rival_values[0], strict=False)
            where = ", ".join(f"{name}={value:.5g}" for name, value in pairs)
            text += f" Another optimum fits about as well (sse {self.rival_cost[0]:.6g}): {where}."
        return text


def search(
    problem: Problem,
    layout: Layout,
    count: int,
    seed: int,
    mask: Array | None,
    solve: Callable[[Problem, Array | None], Solution],
    *,
    traced: bool,
    is_global: bool = False,
) -> tuple[Array, Starts]:
    """The best start `(B, p)` for each fit, from `count` that are solved as one batch.

    If the fits are the curves of one that `is_global`, it is solved from each start in turn.
    """
    block = BLOCK_ENTRIES // (problem.points * max(count, layout.size))
    block, found = problem.count if traced or is_global else max(block, 1), []
    for first in range(0, problem.count, block):
        fits = np.arange(first, min(first + block, problem.count))
        part = problem.take(fits) if traced else sent_ahead(problem.take(fits), count)
        # Data on a card stay there, and only the starts come back.
        starts = to_host(_draw(part, count, seed, traced or bool(resident_leaves(part.data))))
        part = part.with_options(history=False)
        if is_global:
            attempts = as_wholes(
                each_start(lambda s, part=part: solve(part.with_start(s), mask), starts)  # type: ignore[misc]
            )
        else:
            tries = part.take(np.arange(len(fits)).repeat(count))
            tries = tries.with_start(starts.reshape(-1, layout.size))
            solution = solve(tries, None if mask is None else mask[fits].repeat(count))
            attempts = jax.tree.map(lambda a: a.reshape(-1, count, *a.shape[1:]), solution)
        found.append(_choose(starts, attempts, problem.structure.options, is_global))
    best, *rest = (namespace(*parts).concatenate(parts) for parts in zip(*found, strict=True))
    return best, Starts(count, layout, *rest)


def each_start(solve: Callable[[Array], Solution], starts: Array) -> Solution:
    """The solutions from `starts` `(B, T, p)`, with those two axes in front."""
    if namespace(starts) is np:
        return jax.tree.map(lambda *a: np.stack(a, axis=1), *map(solve, starts.swapaxes(0, 1)))
    return jax.tree.map(lambda a: a.swapaxes(0, 1), jax.lax.map(solve, starts.swapaxes(0, 1)))


def as_wholes(attempts: Solution) -> Solution:
    """With the figures of the whole in every curve. A start that loses a curve has failed."""
    xp = namespace(attempts.cost)
    counts = (attempts.status < Status.NON_FINITE).any(axis=1, keepdims=True)

    def total(array: Array) -> Array:
        return xp.broadcast_to(xp.where(counts, array, 0).sum(axis=0), array.shape)

    status = xp.broadcast_to(
        xp.where(counts, attempts.status, 0).max(axis=0), attempts.status.shape
    )
    sums = {name: total(getattr(attempts, name)) for name in ("sse", "cost", "n_obs")}
    return attempts._replace(**sums, status=status, dof=attempts.pooled_dof)


def _draw(problem: Problem, count: int, seed: int, traced: bool) -> Array:
    """`(B, count, p)`: p0 itself, and a Latin hypercube over the bounds or around p0."""
    misfit, norms = misfit_and_norms(problem, traced=traced)
    xp, rng, start = namespace(misfit), np.random.default_rng(seed), problem.start[:, None]
    share = hypercube(rng, count, problem)
    with np.errstate(all="ignore"):
        # Half the starts scale p0, which suits a rate or a width. The others shift it by what it
        # takes to move the model as far as the data lie from it, which suits a phase or a centre.
        shift = ratio(misfit[:, None], norms)[:, None]
        shift = xp.where(xp.isfinite(shift), shift, xp.where(start == 0, 1, abs(start)))
        boldness = (SPREAD ** rng.uniform(-0.5, 1, (count, 1))).astype(misfit.dtype)
        shifted = start + shift * (2 * share - 1) * xp.where(start == 0, 1, boldness)
        scales = (np.arange(count)[:, None] % 2 == 1) & (start != 0)
        around = xp.where(scales, start * SPREAD ** (2 * share - 1), shifted)
        drawn = within_bounds(problem, around, share, xp.maximum(abs(start), shift))
    return xp.where(np.arange(count)[:, None] == 0, start, drawn)


def hypercube(rng: np.random.Generator, count: int, problem: Problem) -> Array:
    """`(count, p)` shares. SciPy has this too, but importing it takes longer than a first fit."""
    size = problem.structure.size
    strata = rng.permuted(np.tile(np.arange(count)[:, None], size), axis=0)
    return ((strata + rng.random((count, size))) / count).astype(problem.structure.dtype)


def within_bounds(problem: Problem, drawn: Array, share: Array, typical: Array) -> Array:
    """Between two bounds that are meant as such, the `share` of the way is taken instead."""
    start, lower, upper = (a[..., None, :] for a in (problem.start, *problem.data.bounds))
    xp = namespace(drawn, start, lower, upper)
    # A linear parameter has no local minima of its own.
    drawn = xp.where(problem.structure.linear & (start != 0), start, drawn)
    drawn = xp.where(drawn < lower, lower + (start - lower) * share, drawn)
    drawn = xp.where(drawn > upper, upper + (start - upper) * share, drawn)
    decades = (lower > 0) & (upper > DECADES * lower)
    within = xp.where(decades, lower * (upper / lower) ** share, lower + (upper - lower) * share)
    return xp.clip(xp.where(upper - lower < ABSURD * typical, within, drawn), lower, upper)


def _choose(starts: Array, solution: Solution, options: Any, is_global: bool) -> tuple[Array, ...]:
    """From the solutions `(B, T)` that these starts have led to."""
    xp, rows, params = namespace(solution.params), np.arange(len(starts)), solution.params
    cost, status, dof = comparing.misfits(options.blocks, solution), solution.status, solution.dof

    def over_curves(array: Array, how: str) -> Array:
        return xp.broadcast_to(getattr(array, how)(axis=0), array.shape) if is_global else array

    settled = xp.where(status == Status.CONVERGED, cost, np.inf)
    least = xp.argmin(settled, axis=1)
    lowest = settled[rows, least][:, None]
    eps = np.finfo(cost.dtype).eps
    with np.errstate(all="ignore"):
        variance = comparing.variance(options.blocks, lowest, dof[rows, least][:, None])
        floor = (100 * eps) ** 2 * xp.max(
            xp.where(xp.isfinite(cost), abs(cost), 0), axis=1, keepdims=True
        )
        agrees = xp.isfinite(settled) & (settled <= lowest + SAME_COST * variance + floor)
        # Among equal optima, such as a sine's, the user means the one nearest to p0.
        scale = xp.maximum(
            abs(starts[:, :1]), xp.median(abs(starts - starts[:, :1]), axis=1)[:, None]
        )
        moved = xp.nan_to_num((params - starts[:, :1]) / scale)
        best = xp.argmin(
            xp.where(agrees, over_curves(row_norms(moved) ** 2, "sum"), np.inf), axis=1
        )
        # A start that has not converged but is already far lower must not be passed over.
        beaten = cost.min(axis=1) < (lowest - RIVAL_COST * variance)[:, 0]
        best = xp.where(beaten | ~agrees.any(axis=1), xp.argmin(cost, axis=1), best)

        errors = (
            xp.zeros_like(params) if solution.cov_root is None else row_norms(solution.cov_root)
        )
        errors = xp.nan_to_num(errors) + SAME_VALUE * abs(params)
        errors = xp.where(solution.roles == Role.UNDETERMINED, np.inf, errors)
        left, pick = (
            xp.where(settled <= lowest + RIVAL_COST * variance + floor, settled, np.inf),
            best,
        )
        values: list[Array] = []
        costs: list[Array] = []
        for _ in range(MOST_RIVALS):
            apart = abs(params - params[rows, pick][:, None]) > errors[rows, pick][:, None]
            left = xp.where(over_curves(apart.any(axis=2), "any"), left, np.inf)
            pick = xp.argmin(left, axis=1)
            exists = xp.isfinite(left[rows, pick])
            if xp is np and not exists.any():
                values += [np.full_like(params[:, 0], np.nan)] * (MOST_RIVALS - len(values))
                costs += [np.full_like(cost[:, 0], np.nan)] * (MOST_RIVALS - len(costs))
                break
            values.append(xp.where(exists[:, None], params[rows, pick], np.nan))
            costs.append(xp.where(exists, solution.sse[rows, pick], np.nan))
    # A history is to show the whole way, so it begins where the winner did.
    winner = (starts if options.history else params)[rows, best]
    winner = xp.where(winner == winner, winner, starts[:, 0])
    return winner, agrees.sum(axis=1), xp.stack(values, axis=1), xp.stack(costs, axis=1)
