"""The fits that a profile asks for, with something held, whether they are separate or global."""

import itertools
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.backends.placement import sent_ahead
from jaxlsq.batch.driver import solve_problem
from jaxlsq.batch.stages import solve_eagerly
from jaxlsq.devices import gathered
from jaxlsq.inference import wald
from jaxlsq.noise.base import Gaussian
from jaxlsq.problem.problem import Problem
from jaxlsq.results.fit import balance
from jaxlsq.results.intervals.extent import Extent, Region
from jaxlsq.results.intervals.walk import Refit
from jaxlsq.solvers.stages import TRACED_TOLERANCE
from jaxlsq.status import BetterMinimumWarning

BLOCK_POINTS = 2**23
"""A batch is refitted about this many points at a time."""
FEW_CURVES, MOST_EXACT = 4, 32
"""The curves' own quantities are followed by global fits, if there are so few of either."""
MOST_NAMED, ROUNDINGS = 12, 100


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


def _both_errors(result: Any, slopes: Array | None) -> list[Array]:
    """`(B, q)` twice: the errors, and those at the likeliest noise, which is what refits have.

    They are the parameters', or those of quantities with these `slopes` `(B, q, p)`.
    """
    roots = (by_fit(result, each) for each in (result._root_of_errors, result.cov_root))
    return [wald.row_norms(each if slopes is None else slopes @ each) for each in roots]


def growth(result: Any, slopes: Array | None = None) -> Array:
    """The ratio of those two."""
    return np.nan_to_num(wald.ratio(*_both_errors(result, slopes)), nan=1, posinf=1)


@np.errstate(invalid="ignore")
def allowance(result: Any, slopes: Array | None = None) -> Array | None:
    """`(B, q)`: what the errors have beyond those of refits, in quadrature; None if nothing."""
    if (bias := result._bias) is not None:
        bias = by_fit(result, bias)
        bias = bias if slopes is None else (slopes * bias[:, None]).sum(-1)
    if result._restricted_root is None:
        return bias
    errors, likeliest = _both_errors(result, slopes)
    return np.hypot(0 if bias is None else bias, np.fmax(errors**2 - likeliest**2, 0) ** 0.5)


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
    errors: Array
    """`(B, p)`: those of the free parameters, on a bound or not."""
    is_scaled: bool
    """Whether the variance is in proportion to the least cost."""
    rivals: Array | None = None
    """`(B, k, p)`: the other minima that `starts` found."""
    shared: tuple[int, ...] = ()
    good: Array | None = None
    """The curves of a global fit."""
    dof: Array | None = None
    """`(B,)`, if the noise's level is among the parameters, so that the cost has its logarithm."""

    @cached_property
    def bounds(self) -> Array:
        """`(2, B, p)`."""
        shape, each = self.problem.start.shape, gathered(self.problem.data.bounds)
        return np.array([np.broadcast_to(limit, shape) for limit in each])

    def blocks(self, repeats: int) -> Iterator[tuple[slice, "Refits"]]:
        """Runs of the fits, each with its own refits, if each fit is to have so many at once."""
        if self.shared:
            yield slice(None), self
            return
        step = max(BLOCK_POINTS // (repeats * self.problem.points), 1)
        for fits in (slice(i, i + step) for i in range(0, self.problem.count or 1, step)):
            each = (a[fits] for a in (self.cost, self.variance, self.errors))
            rivals = None if self.rivals is None else self.rivals[fits]
            part = sent_ahead(self.problem.take(fits), repeats)
            dof = None if self.dof is None else self.dof[fits]
            yield fits, Refits(part, *each, self.is_scaled, rivals, dof=dof)  # type: ignore[arg-type, call-arg, misc]

    def region(self, critical: Array) -> Region:
        """Where the cost is within `critical`² variances `(B, q)` of its least."""
        squares, dof = critical**2, None if self.dof is None else self.dof[:, None]
        # The second is the F test's region, as a plain fit has it.
        squares = squares if dof is None else dof * np.log1p(wald.ratio(squares, dof))
        height = squares * self.variance[:, None]
        # A better minimum has less noise, but even a perfect one must leave some room.
        offset = height * (np.finfo(self.cost.dtype).eps if self.is_scaled else 1)
        share = np.nan_to_num(wald.ratio(height - offset, self.cost[:, None]))
        return Region(
            lambda fits, start: self.solved(fits, self.bounds[:, fits], start),
            np.asarray(self.problem.start), self.errors, self.bounds, self.cost,
            offset=offset, factor=1 + share, rivals=self.rivals,
        )  # fmt: skip

    def solved(self, fits: Array, bounds: Array, start: Array, rows: Array | None = None) -> Refit:
        """These `fits` within other `bounds` `(2, N, p)`, and perhaps with more prior `rows`."""
        lower, upper = bounds.astype(self.problem.structure.dtype)
        start = np.clip(start, lower, upper).astype(lower.dtype)

        def some(i: slice) -> Any:
            held = self.problem.take(fits[i]).with_per_fit(lower=lower[i], upper=upper[i])
            held = held if rows is None else held.with_prior_rows(rows[i])
            return self._solved(fits[i], held.with_start(start[i]))

        step = max(BLOCK_POINTS // self.problem.points, 1)
        found = (some(slice(i, i + step)) for i in range(0, len(fits), step))
        return Refit._make(map(np.concatenate, zip(*found, strict=True)))

    def _solved(self, fits: Array, held: Problem) -> tuple[Array, Array, Array]:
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


def refits_of(result: Any) -> Refits:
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
    if not (is_scaled := not (options.blocks.is_known or options.blocks.is_balanced)):
        variance = np.ones_like(cost) * options.blocks.unit(balance.settings_of(result))
    if options.blocks.is_balanced:
        # The levels are settled only to a tolerance, and the least cost must be theirs.
        found = solve_problem(problem, good, shared)[0].cost
        cost = np.full_like(cost, found[good].sum()) if shared else found
    rivals = result.starts and by_fit(result, result.starts.rival_values)
    errors = by_fit(result, result._spreads)[:, result._free]
    found = Refits(problem, cost, variance, errors, is_scaled, rivals, shared, good)
    if options.blocks.is_balanced or not options.blocks.fit_levels.any():
        return found
    settings = balance.settings_of(result)
    return replace(found, variance=settings.noise[:, 0] ** 2, dof=settings.dof[:, 0])


Follow = Callable[[Refits, slice, Array], tuple[Array, Extent]]
"""From the refits of a run of the fits, and which quantities `(B, q)` are wanted, to their ends."""


def followed(result: Any, is_common: Array, follow: Follow, lanes: int = 1) -> Array:
    """`(2, B, q, ...)`: the ends that `follow` finds.

    A quantity of a global fit `is_common` `(q,)` if it reads only shared parameters, and is then
    followed once. Each takes so many `lanes`.
    """
    refits, good = refits_of(result), by_fit(result, result.converged)
    gain, best = np.zeros(len(good)), np.array(refits.problem.start)

    def in_blocks(refits: Refits, wanted: Array) -> Array:
        parts = []
        for fits, part in refits.blocks(2 * lanes * len(is_common)):
            ends, found = follow(part, fits, wanted[fits] & (part.variance > 0)[:, None])
            now = wald.ratio(part.cost - found.least, part.variance)
            best[fits] = np.where((now > gain[fits])[:, None], found.best, best[fits])
            gain[fits] = np.fmax(gain[fits], now)
            parts.append(ends)
        return np.concatenate(parts, axis=1)

    if not refits.shared:
        ends = in_blocks(refits, good[:, None] & np.ones_like(is_common))
    else:
        own, one = good[:, None] & ~is_common, np.argmax(good)
        is_few = good.sum() <= FEW_CURVES or own.sum() * lanes <= MOST_EXACT
        exact = own & is_few
        exact[one, is_common] = good[one]
        ends = in_blocks(refits, exact)
        ends[np.ix_([0, 1], good, is_common)] = ends[:, one, None][:, :, is_common]
        if not is_few:
            ends[:, own] = in_blocks(_with_the_others_as_priors(result, refits), own)[:, own]
    # The cost of a perfect fit is all rounding.
    is_perfect = refits.errors < ROUNDINGS * np.finfo(best.dtype).eps * abs(refits.problem.start)
    _report_better(result, gain * ~(is_perfect & (refits.errors > 0)).any(axis=1), best)
    return ends


def _report_better(result: Any, gain: Array, best: Array) -> None:
    """Warn if the cost is lower than the estimates' by a variance or more, at the `best`."""
    if not (count := (gain > 1).sum()):
        return
    fit = int(np.argmax(gain))
    pairs = zip(result.source.model.free.first_names(MOST_NAMED), best[fit], strict=False)
    whose = f" for {count:,} of the fits; for {result._title(fit)}" if result.batch_shape else ":"
    warnings.warn(
        f"Profiling found a better minimum than the estimates{whose} the cost is lower by "
        f"{gain[fit]:.3g} variances at {', '.join(f'{k}={v:.6g}' for k, v in pairs)}. What is "
        "returned is about the better minimum. Fit again from there, or with starts=.",
        BetterMinimumWarning,
        stacklevel=_callers_level(),
    )


def _callers_level() -> int:
    """The `stacklevel` of the first frame outside this package."""
    names = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1))
    )
    return 1 + len([*itertools.takewhile(lambda name: name.startswith("jaxlsq."), names)])


def _with_the_others_as_priors(result: Any, refits: Refits) -> Refits:
    """Each curve by itself. What the others say of the shared parameters becomes a prior."""
    problem, shared, good = refits.problem, np.array(refits.shared), refits.good
    system, priors = balance.system(result, problem), problem.structure.options.blocks.priors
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
    # A deviation of zero has no slope, and so no prior could keep it there.
    is_zero = np.isin(np.arange(problem.structure.size), [*{*blocks.stepped} & {*refits.shared}])
    lower, upper = refits.bounds
    upper = np.where(is_zero & (problem.start == 0), lower, upper)
    apart = problem.with_per_fit(upper=upper).with_prior_rows(rows)
    cost = solve_eagerly(apart, good)[0].cost
    return replace(refits, problem=apart, cost=cost, is_scaled=False, shared=(), good=None)
