"""The profile interval of each parameter."""

from functools import partial
from typing import Any

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.backends.placement import sent_ahead
from jaxlsq.batch.refits import profile as search
from jaxlsq.devices import gathered
from jaxlsq.inference import wald
from jaxlsq.problem.problem import Problem
from jaxlsq.results.intervals.refitting import BLOCK_POINTS, Refits, by_fit, followed, widened
from jaxlsq.status import Role

FROM_ZERO = 1e-3
"""The first distance for a parameter that has neither a size nor an error to go by."""


def profile(result: Any, level: float, wanted: Array = True) -> tuple[Array, Array]:
    """Where the cost, minimised over the other parameters, rises by an F test's threshold."""
    values, errors, roles = (
        by_fit(result, a) for a in (result.values, result.errors, result.roles)
    )
    critical = by_fit(result, wald.critical_value(level, result._parameter_dof)) + 0 * values
    guess = np.where(
        np.isfinite(errors), errors * critical, np.where(values, abs(values) / 10, FROM_ZERO)
    )
    known = np.isfinite(values) & (roles != Role.FIXED) & (errors != 0)
    known &= wanted & ~np.isin(result.names, result.source.model.tied_entries)
    free, size = result._free, result.source.model.free.size
    follow = partial(_ends, np.where(known, guess, np.nan)[:, free], critical[:, free])
    is_common = np.isin(np.arange(size), result.source.shared) | ~known[:, free].any(axis=0)
    ends = followed(result, is_common, follow)
    if result._bias is not None:
        bias = (critical * by_fit(result, result._bias))[:, free]
        ends = np.clip(
            widened(ends, values[:, free], values[:, free], bias), *gathered(result.data.bounds)
        )
    # A fixed parameter has no spread, and a tied one cannot be held by itself.
    low, high = (np.where(errors == 0, values, np.nan) for _ in ends)
    for full, own in zip((low, high), ends, strict=True):
        full[:, free] = np.where(known[:, free], own, full[:, free])
    return low.reshape(result.solution.shape), high.reshape(result.solution.shape)


def _ends(first: Array, critical: Array, refits: Refits, wanted: Array) -> Array:
    """`(2, B, p)`, from the `first` distances."""
    problem, first = (
        refits.problem,
        np.where(wanted & (refits.variance > 0)[:, None], first, np.nan),
    )
    ends, repeats = np.full((2, *first.shape), np.nan), 2 * problem.structure.size
    block = max(BLOCK_POINTS // (repeats * problem.points), 1)

    def refit(
        part: Problem, offset: int, fits: Array, lower: Array, upper: Array, start: Array
    ) -> Any:
        held = part.take(fits).with_per_fit(lower=lower, upper=upper).with_start(start)
        return refits.solved(offset + fits, held)

    for fits in (slice(i, i + block) for i in range(0, problem.count, block)):
        part = problem.take(fits) if refits.shared else sent_ahead(problem.take(fits), repeats)
        each = (a[fits] for a in (refits.cost, refits.variance, critical, first))
        ends[:, fits] = search(
            partial(refit, part, fits.start), part.start, part.data.bounds, *each
        )
    return ends
