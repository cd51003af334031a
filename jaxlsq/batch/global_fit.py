"""Takes a global fit through its stages, and measures the bias that the curves' bounds give it."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array, is_staging, on_host
from jaxlsq.backends.choice import Backend, Plan, plan_of_global
from jaxlsq.backends.placement import Place, choose_devices
from jaxlsq.backends.xla.kernels import CACHED_KERNELS
from jaxlsq.batch.curves import CompiledCurves, KernelCurves, TracedCurves
from jaxlsq.batch.reducing import as_run
from jaxlsq.batch.simulation import simulated
from jaxlsq.devices import gathered
from jaxlsq.inference.wald import row_norms
from jaxlsq.portable import flow, select, xp
from jaxlsq.problem.options import SECOND_ORDER
from jaxlsq.problem.problem import Data, Problem, Structure
from jaxlsq.solvers.conclusion import INTEGER_TYPES, Solution, reported, whole_cost
from jaxlsq.solvers.pooled import Curves, Pooled, summary
from jaxlsq.solvers.solve import solve
from jaxlsq.solvers.stages import Stage, solution_shapes
from jaxlsq.solvers.state import HANDED_OVER, RUNNING, State
from jaxlsq.status import Role, Status

FEWEST_PINNED, LEAST_SHARE = 10, 0.02
"""The bias is looked for if so many curves, and such a share of them, end on a bound."""
MOST_UNSETTLED = 0.02
"""If a greater share of the curves fail when they are fitted separately, the whole fails."""
BIAS_FOUND = 2 / 3
"""Data simulated from the estimates show about this share of the bias that the true values have."""


def solve_global(
    problem: Problem, shared: tuple[int, ...], mask: Array | None, *, with_bias: bool = False
) -> tuple[Solution, Backend]:
    """Each curve's share of the solution, in an eager call."""
    place = Place(tuple(choose_devices(problem, is_global=True)))
    problem = Problem(problem.structure, gathered(problem.data), problem.start)
    chosen = np.ones(problem.count, bool) if mask is None else mask
    plan = plan_of_global(problem, shared, place)
    with jax.default_device(place.devices[0]):
        found = by_plan(problem, shared, plan, chosen, with_bias)
        if (found.status == HANDED_OVER).any():
            plan = plan_of_global(problem, shared, place, "a slope of the model is not finite")
            found = by_plan(problem, shared, plan, chosen, with_bias)
    return found._replace(
        **{k: getattr(found, k).astype(t) for k, t in INTEGER_TYPES.items()}
    ), as_run(problem, plan.backend) if plan.platforms else plan.backend


def by_plan(
    problem: Problem, shared: tuple[int, ...], plan: Plan, chosen: Array, with_bias: bool
) -> Solution:
    """In NumPy or under a trace, with every field as floats."""
    structure, on_cpu = problem.structure, not (plan.reason or plan.platforms)
    if is_staging() and on_cpu:
        run = partial(_from_arrays, structure, shared, plan, with_bias)
        return on_host(run, _blank(problem, plan, with_bias), problem.data, problem.start, chosen)
    if is_staging() or structure.options.method not in SECOND_ORDER:
        if structure.ragged:
            # The lengths decide what is traced, so the data cannot be arguments.
            traced = partial(TracedCurves, platforms=plan.platforms)
            found = jax.jit(partial(_ended, traced, problem, shared, plan, chosen, with_bias))()
        else:
            found = _compiled(structure, shared, plan, with_bias)(
                problem.data, problem.start, chosen
            )
        return found if is_staging() else jax.tree.map(np.array, jax.block_until_ready(found))
    compiled = partial(CompiledCurves, platforms=plan.platforms, device=jax.default_device.value)
    kind: Any = KernelCurves if on_cpu else compiled
    with np.errstate(all="ignore"):
        return _ended(kind, problem, shared, plan, chosen, with_bias)


def _from_arrays(
    structure: Structure,
    shared: Any,
    plan: Plan,
    with_bias: bool,
    data: Data,
    start: Array,
    chosen: Array,
) -> Solution:
    problem = Problem(structure, data, start)
    if is_staging():
        kind = partial(TracedCurves, platforms=plan.platforms)
        return _ended(kind, problem, shared, plan, chosen, with_bias)
    return by_plan(problem, shared, plan, chosen, with_bias)


@lru_cache(maxsize=CACHED_KERNELS)
def _compiled(*static: Any) -> Callable[..., Solution]:
    return jax.jit(partial(_from_arrays, *static))


def _blank(problem: Problem, plan: Plan, with_bias: bool) -> Solution:
    structure = problem.structure
    shapes = solution_shapes(structure, basis=plan.steps[0][0].is_traced)
    shapes = shapes._replace(
        cov_root=(structure.size, structure.size + with_bias), errors=None, pooled_dof=()
    )
    if plan.steps[0][0].is_traced:
        shapes = shapes._replace(basis=(structure.size, structure.size))
    return Solution._make(
        s if s is None else xp.zeros((problem.count, *s), structure.dtype) for s in shapes
    )


def _ended(
    kind: Callable[[Problem], Curves],
    problem: Problem,
    shared: Any,
    plan: Plan,
    chosen: Array,
    with_bias: bool,
) -> Solution:
    """The solution; `with_bias`, its covariance's factor has one more column for that.

    A bound lets a curve's own parameter err to one side only. The shared parameters make up for
    that in every curve alike, so more curves shrink their errors but not their bias. It is measured
    by a fit of simulated data, which is a second turn of one loop so that it is compiled once.
    """
    problem = Problem(problem.structure, problem.structure.widened(problem.data), problem.start)
    if not with_bias or len(shared) == problem.structure.size or problem.count < FEWEST_PINNED:
        found = _solved(kind(problem), shared, plan, chosen)
        return _biased(found, found, shared) if with_bias else found
    if (prior := problem.data.prior) is not None:
        problem = problem.with_per_fit(
            prior=xp.broadcast_to(prior, (problem.count, prior.shape[-1]))
        )

    def turn(last: Any) -> Any:
        observed, start, chosen, first, _, count, _ = last
        curves = kind(Problem(problem.structure, problem.data._replace(**observed), start))
        found = _solved(curves, shared, plan, chosen)
        good = found.status == Status.CONVERGED
        start = xp.where(good[:, None], found.params, start)
        again = flow.cond(
            count == 0, lambda: _is_pinned(curves, found, shared), lambda: xp.array(False)
        )
        observed = flow.cond(again, lambda: _drawn(curves, found, start), lambda: observed)
        return observed, start, good, select(count == 0, found, first), found, count + 1, again

    blank = _blank(problem, plan, False) if is_staging() else None
    observed = {"y": problem.data.y, "prior": problem.data.prior}
    first = observed, problem.start, chosen, blank, blank, xp.array(0), xp.array(True)
    solution, again = flow.while_loop(lambda last: last[-1], turn, first)[3:5]
    return _biased(solution, again, shared)


def _is_pinned(curves: Curves, found: Solution, shared: tuple[int, ...]) -> Array:
    blocks, good = curves.problem.structure.options.blocks, found.status == Status.CONVERGED
    is_own = ~np.isin(np.arange(found.params.shape[1]), shared)
    pinned = ((found.roles == Role.AT_BOUND) & is_own).any(axis=1)
    if blocks.has_wall:
        # The wall under the means is a bound too.
        is_count = blocks.along(
            curves.problem.data.block, np.array([n.has_wall for n in blocks.noises])
        )
        pinned |= ((curves.values(xp.nan_to_num(found.params)) < 0) & is_count).any(axis=1)
    if blocks.priors.walls:
        is_own_wall = ~np.array(blocks.priors.is_shared[blocks.priors.count :])
        pinned |= ((blocks.settings(found.settings).force != 0) & is_own_wall).any(axis=1)
    return (pinned & good).sum() >= xp.maximum(FEWEST_PINNED, LEAST_SHARE * good.sum())


def _drawn(curves: Curves, found: Solution, start: Array) -> dict[str, Array]:
    """Data about the solution. NumPy draws them, so that they are the same under a transform."""
    structure, data = curves.problem.structure, curves.problem.data
    like = {"y": data.y, "prior": data.prior}
    priors = structure.options.blocks.priors

    def draw(data: Data, start: Array, fitted: Array, found: Solution, residuals: Array) -> Any:
        problem, rng = Problem(structure, data, start), np.random.default_rng(0)
        drawn = simulated(problem, fitted, residuals, found, 1, rng, is_strict=False).data
        return {name: getattr(drawn, name) for name in like}

    residuals = priors.residuals(data.prior, start) if priors.count else None
    return on_host(draw, like, data, start, curves.values(start), found, residuals)


def _biased(solution: Solution, again: Solution, shared: tuple[int, ...]) -> Solution:
    """With the shift that the fit shows `again`, less what the noise of one refit would give."""
    cov_root: Array = solution.cov_root
    column = xp.zeros_like(solution.params)
    if again is not solution:
        rows, one = np.array(shared), xp.argmax(solution.status == Status.CONVERGED)
        errors = row_norms(corner := cov_root[one][rows])
        unit = xp.where(errors > 0, errors, 1)
        shift = (again.params - solution.params)[one][rows] / unit
        is_known = (again.status[one] == Status.CONVERGED) & xp.isfinite(errors + shift).all()
        mix = xp.linalg.lstsq(*(xp.where(is_known, a, 0) for a in (corner / unit[:, None], shift)))[
            0
        ]
        excess = 1 - len(rows) / xp.maximum(mix @ mix, len(rows))
        column = xp.where(excess > 0, cov_root @ mix * (xp.sqrt(excess) / BIAS_FOUND), column)
    column = column[..., None].astype(cov_root.dtype)
    return solution._replace(cov_root=xp.concatenate([cov_root, column], axis=2))


def _solved(curves: Curves, shared: tuple[int, ...], plan: Plan, chosen: Array) -> Solution:
    structure, start = curves.problem.structure, curves.problem.start
    pooled, n_obs, failure = _screened(curves, shared, chosen)
    active, start = pooled.active, xp.nan_to_num(start)
    first = pooled.join(start, lambda each: xp.nan_to_num(_median(each, active)))
    state = State.first(xp.clip(first, pooled.lower, pooled.upper))
    (stage, _), *later = plan.steps
    found, state = solve(pooled, stage, state)
    for stage, _ in later:
        pooled.restarts = xp.stack([start, pooled.split(state.params)])
        if stage.algebra == "nested":
            found = found._replace(curve_status=xp.zeros_like(n_obs))
        go_on = partial(_gone_on, pooled, stage, state, found)
        found = flow.cond(found.status <= RUNNING, go_on, lambda: found)  # noqa: B023

    final = pooled.weighed("levels", settings=structure.options.blocks.settings(found.settings))
    params, roles = pooled.split(found.params), pooled.split(found.roles)
    _, tally, penalty = final.each(summary, params)
    sse, cost = reported(final, tally, whole_cost(final, tally, penalty))
    status = found.status
    if found.curve_status is not None:
        # The shared parameters are no better than the curves that they were fitted with.
        fails = (active & (found.curve_status > 0)).sum() > MOST_UNSETTLED * active.sum()
        own = xp.where(fails, found.curve_status.max(), found.curve_status)
        status = xp.where(status < 0, status, xp.maximum(status, own))
    has_ended = active & (status < Status.NON_FINITE)
    is_fitted = ((roles == Role.FREE) | (roles == Role.AT_BOUND)) & ~pooled.is_shared
    history = found.history
    if history is not None:
        places = 1 + pooled.split(np.arange(len(first)))
        history = history[:, np.c_[np.zeros(len(places), int), places]].swapaxes(0, 1)
    each = found._replace(
        params=xp.where(active[:, None], params, np.nan),
        roles=xp.where(active[:, None], roles, Role.FREE),
        status=xp.where(active, status, failure),
        steps=found.steps + 0 * n_obs,
        sse=xp.where(has_ended, sse, np.nan),
        cost=xp.where(has_ended, xp.where(found.cost == np.inf, np.inf, cost), np.nan),
        n_obs=n_obs,
        dof=xp.maximum(n_obs - is_fitted.sum(axis=1), 0),
        history=history,
        pooled_dof=found.dof + 0 * n_obs,
        curve_status=None,
    )
    return jax.tree.map(lambda array: array.astype(structure.dtype), each)


def _gone_on(pooled: Pooled, stage: Stage, state: State, last: Solution) -> Solution:
    """The next stage. It begins again if separate fits at the first shared values do better."""
    state = state.reopened()
    if stage.algebra == "nested":
        current = pooled.weighed(settings=pooled.options.blocks.settings(last.settings))
        apart = current.separately(state.start, pooled.split(state.start), stage.tolerance)
        is_better = xp.where(pooled.active, apart.cost, 0).sum() < last.cost
        params = xp.where(pooled.is_own, pooled.join(xp.nan_to_num(apart.params)), state.start)
        anew = State.first(params)._replace(start=state.start, steps=state.steps)
        state = select(is_better, anew, state)
    return solve(pooled, stage, state, None, last.history)[0]


def _median(each: Array, active: Array) -> Array:
    """`(s,)` from `(s, C)`, over the active curves."""
    ordered, count = xp.sort(xp.where(active, each, np.inf), axis=1), active.sum()
    return (
        ordered[:, xp.maximum(count - 1, 0) // 2]
        + ordered[:, xp.minimum(count // 2, len(active) - 1)]
    ) / 2


def _screened(
    curves: Curves, shared: tuple[int, ...], chosen: Array
) -> tuple[Pooled, Array, Array]:
    """The objective of the curves that can be fitted; their points; and why the others cannot.

    A curve needs only so many points as its own parameters are more than their priors.
    """
    start, data, priors = (
        curves.problem.start,
        curves.problem.data,
        curves.problem.structure.options.blocks.priors,
    )
    given = Pooled(curves, shared, chosen, xp.nan_to_num(start))
    moments, tally, penalty = given.each(summary, start)
    n_obs, own = (
        moments.count.sum(axis=1),
        ((data.lower < data.upper) & ~given.is_shared).sum(axis=-1),
    )
    is_finite = xp.isfinite(tally.cost.sum(axis=1) + penalty + start.sum(axis=1))
    failure = xp.where(is_finite, Status.CONVERGED, Status.NON_FINITE)
    has_enough = n_obs + priors.count - sum(priors.is_shared[: priors.count]) >= own
    failure = xp.where(chosen, xp.where(has_enough, failure, Status.TOO_FEW_POINTS), Status.MASKED)
    pooled = Pooled(curves, shared, failure == Status.CONVERGED, xp.nan_to_num(start))
    pooled.moments = pooled.summed(pooled.masked(moments))
    return pooled, n_obs, failure
