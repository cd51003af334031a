"""Finishes a large global fit by turns: separate fits of the curves, and a step in the shared.

One minimiser has one damping for all the curves, so a few hard ones hold the rest back. Apart, each
takes as many steps as it needs, and the cost that is left is smooth in the shared parameters.

While those are still wrong, a curve may run into a valley that it never leaves. So once they have
settled, every curve is fitted again from its earlier starts, and keeps the best.
"""

import dataclasses
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.backends.fused.cpu.reducing import each_fit
from jaxlsq.backends.table import enter_better
from jaxlsq.batch.stages import solve_eagerly
from jaxlsq.devices import gathered
from jaxlsq.problem.problem import Problem
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.solvers.objective import Objective
from jaxlsq.status import Role, Status

MOST_TURNS = 16
ANOTHER_MINIMUM = 0.1
"""In variances. A smaller gain from another start is the same minimum, found more closely."""
TOLERANCE = 0.01
"""In standard errors. The curves' own tolerances add up, and leave no finer slope to follow."""


def alternated(
    problem: Problem, shared: tuple[int, ...], chosen: Array, restarts: Sequence[Array] = ()
) -> Solution | None:
    """The separate fits at the best shared values; None unless those are near the start."""
    data, start, rows = gathered(problem.data), problem.start, np.array(shared)
    is_shared = np.isin(np.arange(problem.form.size), rows)
    lower, upper = (np.broadcast_to(limit, start.shape)[:, rows] for limit in data.bounds)
    lower, upper, values = lower.max(axis=0), upper.min(axis=0), start[np.argmax(chosen)].copy()
    triangle = _triangle((*np.flatnonzero(~is_shared), *shared, problem.form.size))
    steps, least, is_checked = 0, np.inf, not restarts
    for _ in range(MOST_TURNS):
        limits = {k: np.where(is_shared, values, getattr(data, k)) for k in ("lower", "upper")}
        apart = dataclasses.replace(problem, data=data._replace(**limits))
        found = solve_eagerly(apart.with_start(np.where(is_shared, values, start)), chosen)[0]
        cost, start, steps = found.cost[chosen].sum(), found.params, steps + found.steps
        variance = 1 if problem.form.options.is_scored else cost / max(found.dof.sum(), 1)
        if not (found.status[chosen] <= Status.STALLED).all() or cost > least + variance:
            return None
        least = cost
        # What each curve's own parameters cannot make up for is in the corner of its triangle.
        moving = (found.roles != Role.AT_BOUND) & (found.roles != Role.FIXED) | is_shared
        corners = each_fit(problem.form, data, triangle, start, moving * 1.0)[chosen]
        system = corners[:, -len(rows) - 1 :, -len(rows) - 1 :].mT.reshape(-1, len(rows) + 1)
        columns, residual = system[:, :-1], system[:, -1]
        slope = residual @ columns
        held = (values[rows] <= lower) & (slope >= 0) | (values[rows] >= upper) & (slope <= 0)
        norms = np.where(held, np.inf, np.linalg.norm(columns, axis=0))
        if not (np.isfinite(system).all() and (norms > 0).all()):
            return None
        step = -np.linalg.lstsq(columns / norms, residual)[0] / norms
        if -slope @ step > TOLERANCE**2 * variance:
            values[rows], is_checked = np.clip(values[rows] + step, lower, upper), not restarts
            continue
        has_moved = False
        for restart in () if is_checked else restarts:
            again = solve_eagerly(apart.with_start(np.where(is_shared, values, restart)), chosen)[0]
            gains = (again.status <= Status.STALLED) & (
                again.cost < found.cost - ANOTHER_MINIMUM * variance
            )
            enter_better(found, np.arange(len(gains)), again, gains)
            has_moved |= gains.any()
        if not has_moved:
            return found._replace(steps=steps)
        start, is_checked = found.params, True
    return None


@lru_cache(maxsize=32)
def _triangle(order: tuple[int, ...]) -> Any:
    def rows(params: Array, moving: Array, block: Objective) -> tuple[Array, tuple[()]]:
        columns = block.system(params, repair=False)[0]
        return jnp.where(jnp.append(moving, 1)[:, None] > 0, columns, 0)[np.array(order)], ()

    return lambda curve, *arrays: curve.triangle(partial(rows, *arrays))[0]
