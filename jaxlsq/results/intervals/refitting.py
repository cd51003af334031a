"""The fits that a profile asks for, with something held, whether they are separate or global."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.batch.driver import solve_problem
from jaxlsq.batch.stages import solve_eagerly
from jaxlsq.devices import gathered
from jaxlsq.inference import wald
from jaxlsq.noise.base import Gaussian
from jaxlsq.problem.problem import Problem
from jaxlsq.results.fit import balance
from jaxlsq.solvers.solve import TRACED_TOLERANCE

BLOCK_POINTS = 2**23
"""A batch is refitted about this many points at a time."""
FEW_CURVES, MOST_EXACT = 4, 32
"""The curves' own quantities are followed by global fits, if there are so few of either."""


def by_fit(result: Any, array: Array) -> Array:
    """With one axis over the fits."""
    return np.reshape(array, (-1, *np.shape(array)[len(result.batch_shape) :]))


def flat_values(result: Any, tree: Any) -> Array:
    """`(*batch, q)`, from a pytree of arrays that have the batch axes in front."""
    return np.concatenate(
        [np.reshape(a, (*result.batch_shape, -1)) for a in jax.tree.leaves(tree)], -1
    )


def shaped_like(result: Any, like: Any, flat: Array) -> Any:
    """The inverse of `flat_values`."""
    leaves, tree = jax.tree.flatten(like)
    ends = np.cumsum([np.size(leaf) // np.size(result.sse) for leaf in leaves])
    parts = zip(np.split(flat, ends[:-1], axis=-1), leaves, strict=True)
    return jax.tree.unflatten(tree, (part.reshape(np.shape(leaf))[()] for part, leaf in parts))


def widened(ends: Array, centre: Array, values: Array, more: Array) -> Array:
    """The `ends` about their `centre`, moved to `values` and with `more` added in quadrature."""
    return values + np.reshape([-1, 1], (2, 1, 1)) * np.hypot(ends - centre, more)


@dataclass(frozen=True)
class Refits:
    problem: Problem
    """At the estimates, with the levels of its noise held."""
    cost: Array
    variance: Array
    """`(B,)`: the least cost, and the variance of the noise in its unit."""
    shared: tuple[int, ...] = ()
    good: Array | None = None
    """The curves of a global fit."""

    def solved(self, fits: Array, held: Problem) -> tuple[Array, Array, Array]:
        """The costs, parameters and statuses of these `fits`, whose problems are now `held`."""
        if not self.shared:
            # A tie must be on its wall to far less than the width by which a function is held.
            has_walls = held.structure.options.blocks.priors.walls
            solution = solve_eagerly(held, tolerance=TRACED_TOLERANCE if has_walls else None)[0]
            return solution.cost, solution.params, solution.status
        lower, upper = (
            np.broadcast_to(a, held.start.shape)[:, self.shared] for a in held.data.bounds
        )
        priors = self.problem.structure.options.blocks.priors
        are_own = held.structure.options.blocks.priors == priors and not any(priors.is_shared)
        if are_own and (lower == upper).all():
            step = max(BLOCK_POINTS // (self.problem.count * held.points), 1)
            some = (slice(i, i + step) for i in range(0, len(fits), step))
            found = zip(*(self._apart(fits[i], held.take(i)) for i in some), strict=True)
            return tuple(map(np.concatenate, found))  # type: ignore[return-value]
        each = (self._in_whole(fit, held.take(np.array([i]))) for i, fit in enumerate(fits))
        return tuple(map(np.array, zip(*each, strict=True)))  # type: ignore[return-value]

    def _apart(self, fits: Array, held: Problem) -> tuple[Array, Array, Array]:
        """With every shared parameter held, the curves of all the refits are one batch."""
        curves, lanes = np.flatnonzero(self.good), np.arange(len(fits))  # type: ignore[arg-type]
        every, own = self.problem.take(np.tile(curves, len(fits))), np.searchsorted(curves, fits)

        def spread(array: Array, rows: Array) -> Array:
            rows = np.broadcast_to(rows, held.start.shape)
            array = np.array(array).reshape(len(fits), len(curves), -1)
            array[lanes, own], array[..., self.shared] = rows, rows[:, None, self.shared]
            return array.reshape(every.start.shape)

        lower, upper, start = map(
            spread, (*every.data.bounds, every.start), (*held.data.bounds, held.start)
        )
        found = solve_eagerly(every.with_per_fit(lower=lower, upper=upper).with_start(start))[0]
        cost, params, status = (
            a.reshape(len(fits), len(curves), -1) for a in (found.cost, found.params, found.status)
        )
        return cost.sum(axis=(1, 2)), params[lanes, own], status.max(axis=(1, 2))

    def _in_whole(self, fit: int, held: Problem) -> tuple[Array, Array, Array]:
        whole, priors = self.problem, held.structure.options.blocks.priors
        if more := priors.rows - whole.structure.options.blocks.priors.rows:
            whole = whole.with_prior_rows(np.zeros((whole.count, more, whole.structure.size + 1)))

        def with_row(every: Array, row: Array) -> Array:
            every = np.array(np.broadcast_to(every, (whole.count, row.shape[-1])))
            every[fit] = row.ravel()
            return every

        names = ["lower", "upper", *["prior"] * bool(more)]
        whole = whole.with_per_fit(
            **{k: with_row(*(getattr(p.data, k) for p in (whole, held))) for k in names}
        )
        start = with_row(whole.start, held.start)
        start[:, self.shared] = held.start[0, list(self.shared)]
        found = solve_problem(whole.with_start(start), self.good, self.shared)[0]
        return found.cost[self.good].sum(), found.params[fit], found.status[fit]


def _refits(result: Any) -> Refits:
    options, shared = result.source.options, result.source.shared
    if not options.blocks.is_likelihood or options.cov != "classical":
        raise ValueError(
            "A profile follows a likelihood, which a robust loss or HC errors do not give. "
            "Use method='bootstrap'."
        )
    problem = result._settled("levels") if options.blocks.is_balanced else result._problem()
    problem, good = (
        problem.with_options(history=False, gives_up=False),
        by_fit(result, result.converged),
    )
    cost, dof = by_fit(result, result.cost), by_fit(result, result.dof)
    if shared:
        cost, dof = (np.full_like(cost, a) for a in (cost[good].sum(), result.pooled_dof))
        # The tightest of the curves' bounds holds a shared parameter.
        data, is_shared = gathered(problem.data), np.isin(np.arange(problem.structure.size), shared)
        lower, upper = (np.broadcast_to(a, problem.start.shape) for a in data.bounds)
        start = np.where(good[:, None], problem.start, problem.start[np.argmax(good)])
        problem = Problem(problem.structure, data, start).with_per_fit(
            lower=np.where(is_shared, lower.max(0), lower),
            upper=np.where(is_shared, upper.min(0), upper),
        )
    variance = wald.ratio(cost, dof)
    if options.blocks.is_known or options.blocks.is_balanced:
        variance = np.ones_like(cost) * options.blocks.unit(balance.settings_of(result))
    if options.blocks.is_balanced:
        # The levels are settled only to a tolerance, and the least cost must be theirs.
        found = solve_problem(problem, good, shared)[0].cost
        cost = np.full_like(cost, found[good].sum()) if shared else found
    return Refits(problem, cost, variance, shared, good)


def followed(
    result: Any, is_common: Array, follow: Callable[[Refits, Array], Array], lanes: int = 1
) -> Array:
    """`(2, B, q, ...)`: the ends that `follow(refits, wanted)` finds of the `wanted` `(B, q)`.

    A quantity of a global fit `is_common` `(q,)` if it reads only shared parameters, and is then
    followed once. Each takes so many `lanes`.
    """
    refits, good = _refits(result), by_fit(result, result.converged)
    if not refits.shared:
        return follow(refits, good[:, None] & np.ones_like(is_common))
    own, one = good[:, None] & ~is_common, np.argmax(good)
    is_few = good.sum() <= FEW_CURVES or own.sum() * lanes <= MOST_EXACT
    exact = own & is_few
    exact[one, is_common] = good[one]
    ends = follow(refits, exact)
    ends[np.ix_([0, 1], good, is_common)] = ends[:, one, None][:, :, is_common]
    if not is_few:
        ends[:, own] = follow(_with_the_others_as_priors(result, refits), own)[:, own]
    return ends


def _with_the_others_as_priors(result: Any, refits: Refits) -> Refits:
    """Each curve by itself. What the others say of the shared parameters becomes a prior."""
    problem, shared, good = refits.problem, np.array(refits.shared), refits.good
    (slopes, residuals), priors = (
        balance.weighed(result, problem, slice(None)),
        problem.structure.options.blocks.priors,
    )
    system = np.concatenate([slopes, residuals[..., None]], axis=2)
    if priors.count:
        flat, start = problem.data.prior, problem.start
        rows = np.concatenate(
            [priors.slopes(flat, start), priors.residuals(flat, start)[..., None]], 2
        )
        system = np.concatenate([system, rows[:, ~np.array(priors.is_shared[: priors.count])]], 1)
    system = np.where(good[:, None, None], system, 0)  # type: ignore[index]
    is_own = (problem.data.lower < problem.data.upper) & ~np.isin(
        np.arange(problem.structure.size), shared
    )
    own, columns = system[..., :-1] * is_own[:, None], system[..., shared]
    own = np.nan_to_num(wald.ratio(own, wald.row_norms(own.mT)[:, None]))
    gradient = np.einsum("cn,cns->cs", system[..., -1], columns)
    # What a curve's own parameters cannot make up for is its information on the shared ones.
    columns = columns - own @ (np.linalg.pinv(own) @ columns)
    information = columns.mT @ columns
    information, gradient = (each.sum(axis=0) - each for each in (information, gradient))
    unit = np.sqrt(np.diagonal(information, axis1=1, axis2=2))
    unit = np.where(unit > 0, unit, 1)
    spectrum, vectors = np.linalg.eigh(information / unit[:, None] / unit[..., None])
    root = np.sqrt(np.maximum(spectrum, 0))[..., None] * vectors.mT
    residual = np.linalg.pinv(root.mT) @ (gradient / unit)[..., None]
    rows = np.zeros((problem.count, len(shared), problem.structure.size + 1))
    rows[..., shared] = root * unit[:, None]
    rows[..., -1:] = rows[..., :-1] @ problem.start[..., None] - residual
    blocks = problem.structure.options.blocks
    if not (blocks.is_known or blocks.is_balanced):
        # The rows are in the unit of y, as the points are.
        problem = problem.with_options(
            problem.structure.options.with_blocks(noises=(Gaussian(absolute=True),))
        )
    apart = problem.with_prior_rows(rows)
    return Refits(apart, solve_eagerly(apart, good)[0].cost, refits.variance)
