"""Profile and bootstrap intervals of a nonlinear result."""

from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.backends.placement import sent_ahead
from jaxlsq.batch import refits
from jaxlsq.inference import wald
from jaxlsq.problem.build import Setup
from jaxlsq.problem.options import ROBUST_LOSSES, check_count
from jaxlsq.results.assemble import result_fields
from jaxlsq.status import Role, Status

BLOCK_POINTS = 2**23
"""A batch is refitted about this many points at a time."""


def _flat(result: Any, array: Array) -> Array:
    return np.reshape(array, (-1, *np.shape(array)[len(result.batch_shape) :]))


def profile(result: Any, level: float) -> tuple[Array, Array]:
    """Where the cost, minimised over the other parameters, rises by an F test's threshold."""
    options = result.source.options
    if options.loss in ROBUST_LOSSES or options.cov != "classical":
        raise ValueError(
            "A profile follows a likelihood, which a robust loss or HC errors do not give. "
            "Use method='bootstrap'."
        )
    values, errors, roles, cost, dof = (
        _flat(result, a)
        for a in (result.values, result.errors, result.roles, result.cost, result.dof)
    )
    critical = _flat(result, wald.critical_value(level, result._test_dof))
    variance = np.ones_like(cost) if options.absolute_sigma else wald.ratio(cost, dof)
    guess = np.where(
        np.isfinite(errors), errors * critical[:, None], np.where(values, abs(values) / 10, 1e-3)
    )
    known = np.isfinite(values) & (roles != Role.FIXED) & (variance > 0)[:, None]
    problem = result._problem().with_options(history=False, gives_up=False)
    first, ends = (
        np.where(known, guess, np.nan)[:, result._free],
        np.empty((2, *problem.start.shape)),
    )
    refits_each = 2 * problem.form.size
    block = max(BLOCK_POINTS // (refits_each * problem.points), 1)
    for fits in (slice(i, i + block) for i in range(0, problem.count, block)):
        part = sent_ahead(problem.take(fits), refits_each)
        ends[:, fits] = refits.profile(part, *(a[fits] for a in (cost, variance, critical, first)))
    # A fixed parameter has no spread, and a tied one cannot be held by itself.
    low, high = (np.where(errors == 0, values, np.nan) for _ in ends)
    for full, free in zip((low, high), ends, strict=True):
        full[:, result._free] = np.where(known[:, result._free], free, full[:, result._free])
    return low.reshape(result.solution.shape), high.reshape(result.solution.shape)


def bootstrap(result: Any, level: float, samples: int = 1000, seed: int = 0) -> tuple[Array, Array]:
    """Percentiles of refits to resampled data, widened from the normal's tails to Student's."""
    from scipy.special import ndtr

    check_count("samples", samples)
    problem, rng = result._problem().with_options(history=False), np.random.default_rng(seed)
    values, roles, dof = (_flat(result, a) for a in (result.values, result.roles, result.dof))
    tail = ndtr(-_flat(result, wald.critical_value(level, result._test_dof)))
    good = np.flatnonzero(_flat(result, result.converged) & np.isfinite(tail))
    low, high = np.full(values.shape, np.nan), np.full(values.shape, np.nan)
    block = max(BLOCK_POINTS // (samples * problem.points), 1)
    for fits in (good[first : first + block] for first in range(0, len(good), block)):
        draws, solution = refits.resampled(problem.take(fits), dof[fits], samples, rng)
        own = jax.tree.map(lambda a, fits=fits: a[fits.repeat(samples)], result.own)
        source = result.source
        setup = Setup(draws, source.model, None, own, source.outputs, (len(fits), samples), None)
        found = result_fields(setup, solution)
        # A refit that failed could lie anywhere, and one that ran off lies beyond all others.
        failed = (found["status_code"] != Status.CONVERGED)[..., None]
        loose, rose = found["roles"] == Role.UNDETERMINED, found["solution"] > values[fits, None]
        rank = np.floor(tail[fits] * (samples - 1)).astype(int)[:, None, None]
        for end, sign, outward in ((low, 1, ~rose), (high, -1, rose)):
            ordered = np.sort(
                np.where(failed | loose & outward, -np.inf, sign * found["solution"]), axis=1
            )
            end[fits] = sign * np.take_along_axis(ordered, rank, axis=1)[:, 0]
    blind = (roles == Role.UNDETERMINED) & np.isfinite(values)
    fixed = roles == Role.FIXED
    low, high = (
        np.where(fixed, values, np.where(blind, edge, end))
        for end, edge in ((low, -np.inf), (high, np.inf))
    )
    return low.reshape(result.solution.shape), high.reshape(result.solution.shape)
