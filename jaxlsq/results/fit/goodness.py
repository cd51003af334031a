"""Whether a nonlinear fit agrees with its data and its priors, and they with each other."""

from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array, namespace
from jaxlsq.batch.evaluate import evaluate
from jaxlsq.devices import fetched
from jaxlsq.inference.diagnostics_tests import UNDEFINED, Test, orthonormal
from jaxlsq.inference.goodness import Cumulants, Misfit, inverse_root, misfit_pvalue, regressed
from jaxlsq.inference.wald import chi2_tail, row_norms
from jaxlsq.noise.base import Noise, Points
from jaxlsq.noise.likelihoods import Custom
from jaxlsq.problem.problem import Problem
from jaxlsq.results.fit import balance
from jaxlsq.status import Role

CHUNK_POINTS = 2**14
"""The many arrays for so many points stay in a processor's cache."""
FEWEST_LEFT = 1
"""A block whose noise is not known needs so many degrees of freedom to contradict another."""


def _by_chunks(result: Any, function: Any, *, is_pooled: bool = False) -> Array:
    """`function(problem, fits)` for all the fits, a few at a time unless they are pooled."""
    problem = result._problem()
    step = max(problem.count, 1)
    if not (result._is_traced or is_pooled):
        step = CHUNK_POINTS // problem.points + 1
    chunks = (slice(i, i + step) for i in range(0, problem.count, step))
    with np.errstate(all="ignore"):
        found = [function(problem, fits) for fits in chunks]
    return namespace(*found).concatenate(found) if found else np.zeros(0, result.solution.dtype)


def _is_shared(result: Any) -> Array:
    return np.isin(np.arange(result.source.model.free.size), result.source.shared)


def _moving(result: Any, fits: slice) -> Array:
    """`(B, 1, p)`: the parameters that were fitted, in the fits that converged."""
    roles, good = result._rows((result.roles, result.converged), fits)
    is_tied = np.isin(result.source.model.free.names, result.source.model.tied_entries)
    return ((roles[:, result._free] != Role.FIXED) & good[:, None] & ~is_tied)[:, None]


def _prior_system(result: Any, some: Problem, *, is_pooled: bool) -> tuple[Array, Array, Array]:
    """The priors' slopes `(B, k, p)` and residuals `(B, k)`, and which of them count.

    One that is on shared parameters counts in the first curve of the whole, and in none by itself.
    """
    priors, flat, start = some.structure.options.blocks.priors, fetched(some.data.prior), some.start
    xp = namespace(start, flat)
    if not priors.count:
        return start[:, None][:, :0], start[:, :0], start[:, :0] > 0
    counts = xp.broadcast_to(priors.in_force(flat), (len(start), priors.count))
    if priors.is_shared:
        good = result.converged.ravel()
        is_first = (np.arange(len(good)) == xp.argmax(good))[:, None] if is_pooled else np.False_
        counts = counts & (is_first | ~np.array(priors.is_shared[: priors.count]))
    slopes, residuals = priors.slopes(flat, start), priors.residuals(flat, start)
    return xp.where(counts[..., None], slopes, 0), xp.where(counts, residuals, 0), counts


def _each_point(
    result: Any, some: Problem, values: Array, method: str, fits: slice = slice(None)
) -> tuple[Any, Points]:
    """What that method of its noise gives for each point, and the points."""
    data, blocks = fetched(some.data), result.source.options.blocks
    points = balance.points_of(data, values)

    def of(noise: Any, points: Points) -> Any:
        mean, y = (namespace(values).where(points.used, each, 1) for each in points[:2])
        return getattr(noise, method)(mean, y, points.sigma)

    settings = jax.tree.map(lambda array: array[fits], balance.settings_of(result))
    return blocks.each(data.block, points, of, settings), points


def chi2(result: Any) -> Array:
    """`(B,)`: that of the data alone."""

    def of(problem: Problem, fits: slice) -> Array:
        values = evaluate(some := problem.take(fits), gradients=False, traced=result._is_traced)[0]
        found, points = _each_point(result, some, values, "misfit", fits)
        return namespace(values).where(points.used, found.term, 0).sum(axis=1)

    return _by_chunks(result, of)


def pvalue(result: Any, *, is_pooled: bool = False) -> Array:
    """`(B,)`: that of each fit, with any shared parameters as known; or that of the whole."""

    def of(problem: Problem, fits: slice) -> Array:
        some, good = problem.take(fits), result._rows(result.converged, fits)[:, None]
        values, slopes = evaluate(some, gradients=True, traced=result._is_traced)
        found, points = _each_point(result, some, values, "tested", fits)
        xp, is_shared = namespace(values), _is_shared(result)
        rows, residuals, counts = _prior_system(result, some, is_pooled=is_pooled)
        used = xp.concatenate([points.used, counts], axis=1) & good

        def joined(of_points: Array, of_priors: Array) -> Array:
            both = (
                xp.broadcast_to(of_points, values.shape),
                xp.broadcast_to(of_priors, counts.shape),
            )
            return xp.where(used, xp.concatenate(both, axis=1), 0).astype(values.dtype)

        of_priors = Misfit(residuals**2, -residuals, 1.0), Cumulants()
        misfit, cumulants = jax.tree.map(joined, found, of_priors)
        # The slopes of the points have their weights in them.
        columns = xp.concatenate([slopes * points.sigma[..., None], rows], axis=1)
        columns = xp.nan_to_num(columns * misfit.root[..., None], posinf=0, neginf=0)
        columns = columns * (_moving(result, fits) & (is_pooled | ~is_shared))
        found = misfit_pvalue(misfit, cumulants, columns, is_shared if is_pooled else None)
        return xp.broadcast_to(found, (len(values),))

    return _by_chunks(result, of, is_pooled=is_pooled)


def _system(result: Any, problem: Problem, fits: slice) -> tuple[Array, Array]:
    """The columns and the residuals of the points and then the priors, in units of their noise."""
    is_pooled = bool(result.source.shared)
    slopes, residuals = balance.weighed(result, problem, fits, for_errors=True)
    rows, of_priors, _ = _prior_system(result, problem.take(fits), is_pooled=is_pooled)
    xp = namespace(slopes, rows)
    columns = xp.where(_moving(result, fits), xp.concatenate([slopes, rows], axis=1), 0)
    return columns, xp.nan_to_num(xp.concatenate([residuals, of_priors], axis=1))


def pull(result: Any) -> Array:
    """`(B, all the parameters)`: the step to the minimum that there would be without bounds."""
    xp, is_pooled, size = result._xp, bool(result.source.shared), result.layout.size

    def of(problem: Problem, fits: slice) -> Array:
        step = -regressed(*_system(result, problem, fits), _is_shared(result))[0]
        if not result.source.model.tied:
            return step @ np.eye(size, dtype=step.dtype)[result._free]
        # The ties follow as they do in the covariance.
        root = xp.nan_to_num(result._rows(result.cov_root, fits), posinf=0, neginf=0)
        free = root[:, result._free] * _moving(result, fits).mT
        inverse = inverse_root(free.mT)[0]
        return (root @ free.mT @ inverse @ inverse.mT @ step[..., None])[..., 0]

    is_pinned = (result.roles == Role.AT_BOUND).reshape(-1, size).any(axis=1, keepdims=True)
    found = _by_chunks(result, of, is_pooled=is_pooled).reshape(-1, size)
    return xp.where(is_pinned.any() if is_pooled else is_pinned, found, 0)


@np.errstate(all="ignore")
def agreement(result: Any) -> tuple[Test, str]:
    """Of one fit: whether its blocks and its priors want the same parameters; and the worst.

    Each block would gain something with parameters of its own. In units of the noise that it would
    then have, those gains sum to χ², on the parameters that would be added.
    """
    source, problem = result.source, result._problem()
    (columns,), (residuals,) = _system(result, problem, slice(None))
    # What all of them would gain, if it were not for a bound, is no disagreement.
    whole, used = orthonormal(columns), balance.points_of(problem.data, problem.data.y).used[0]
    residuals = residuals - whole @ (residuals @ whole)
    parts = [
        (repr(block.name) if block.path else "the data", block.first, block.end, noise)
        for block, noise in zip(source.blocks, source.options.blocks.noises, strict=True)
    ]
    gains, added = {}, -whole.shape[1]
    for name, first, end, noise in [*parts, ("the priors", problem.points, len(residuals), None)]:
        if first == end:
            continue
        basis, ours = orthonormal(columns[first:end]), residuals[first:end]
        gain, rank = row_norms(ours @ basis) ** 2, basis.shape[1]
        if noise and not (noise.is_known and noise.has_test):
            left, rest = used[first:end].sum() - rank, ours @ ours - gain
            # With Bartlett's correction, for the sake of short experiments.
            gain = (left + rank / 2 - 1 / 2) * np.log1p(gain / rest) if left >= FEWEST_LEFT else 0
        gains[name], added = np.nan_to_num(gain), added + rank
    total = np.float64(sum(gains.values()))
    worst = max(gains, key=lambda name: gains[name])
    return Test(float(total), float(chi2_tail(total, np.float64(added)))), worst


@np.errstate(all="ignore")
def chances(result: Any, fit: Array) -> Array:
    """`(n,)`, of one fit: about that of each residual, by its deviance if it is a count's.

    A user's likelihood has said that its tails are not Gaussian, but not what they are.
    """
    found, points = _each_point(result, result._problem(), fit[None], "misfit")
    tail = chi2_tail(np.asarray(found.term[0]), np.ones(1))

    def of(noise: Noise, _: Points) -> Array:
        return tail * noise.is_scored if noise.has_test else 1 + 0 * tail

    return result.source.options.blocks.each(fetched(result.data.block), points, of)


def _is_users(noise: Noise) -> bool:
    """A loss that is linear in the model is not the density of y, and the test does not hold."""
    return isinstance(noise, Custom) and not noise.is_linear


@np.errstate(all="ignore")
def information_test(result: Any, fit: Array, jacobian: Array) -> Test:
    """Of one fit by a user's likelihood: the variance of its scores, over what it should be.

    For any true likelihood that is the mean curvature (White, 1982). Each point counts by its
    leverage, so the ratio has no unit.
    """
    blocks, data = result.source.options.blocks, fetched(result.data)
    if not any(map(_is_users, blocks.noises)):
        return UNDEFINED
    points = balance.points_of(data._replace(y=data.y[0]), fit)
    settings = jax.tree.map(lambda array: array[0], balance.settings_of(result))
    found = jax.tree.map(np.asarray, blocks.weigh(data.block, points, settings))
    columns = np.nan_to_num(jacobian * np.broadcast_to(found.factor, fit.shape)[:, None])
    leverage = (orthonormal(columns) ** 2).sum(axis=1)
    leverage *= blocks.each(data.block, points, lambda noise, _: np.array(_is_users(noise)))
    # Weights multiply the cost, as repeats of a point would.
    spread, bend = leverage * (found.residual * points.sigma) ** 2, leverage * (1 - found.excess)
    if not spread.any():
        return UNDEFINED
    if bend.sum() <= 0:
        return Test(np.inf, 0.0)
    share = spread.sum() / bend.sum()
    # The first is the variance that Gaussian noise would give it, which few points may not show.
    least = 2 * (leverage**2).sum() / leverage.sum() ** 2
    variance = max(least, ((spread / spread.sum() - bend / bend.sum()) ** 2).sum())
    return Test(float(share), float(chi2_tail(share * 2 / variance, 2 / variance)))
