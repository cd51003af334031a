"""Errors that allow for any correlation within clusters of points, by the sandwich.

They are made from the classical factor F. With the scores of the points in its basis, the
covariance is F M Fᵀ, where M sums the outer products of each cluster's total, and the priors' own.
"""

import jax
import numpy as np

from jaxlsq.arrays import Array, namespace, summed_by
from jaxlsq.batch.evaluate import CHUNK_ENTRIES, evaluate
from jaxlsq.devices import gathered
from jaxlsq.inference.sandwich import gram_root
from jaxlsq.inference.wald import ratio
from jaxlsq.problem.problem import Problem
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.solvers.pooled import pooled_root
from jaxlsq.status import Status


@np.errstate(all="ignore")
def clustered(
    problem: Problem, solution: Solution, codes: Array, shared: tuple[int, ...], *, traced: bool
) -> tuple[Solution, Array]:
    """The solution with those errors, and the degrees of freedom `(B,)` of its tests.

    `codes` `(B or 1, n)` numbers each point's cluster. In a global fit a cluster may span curves.
    """
    if solution.cov_root is None:
        raise ValueError("Clustered errors need the Jacobian, which is too large to form.")
    data, size = problem.data if traced else gathered(problem.data), problem.structure.size
    xp, good = namespace(solution.params), solution.status < Status.NON_FINITE
    problem = Problem(
        problem.structure, data, xp.where(good[:, None], solution.params, problem.start)
    )
    own_codes, labels = _renumbered(codes)
    step = problem.count if traced else 16 * CHUNK_ENTRIES // (problem.points * size) + 1
    found = []
    for rows in (slice(i, i + step) for i in range(0, problem.count, step)):
        some = jax.tree.map(lambda column, rows=rows: column[rows], solution)
        these = own_codes[rows] if len(codes) > 1 else own_codes
        found.append(_totals(problem.take(rows), some, these, labels.shape[1], traced))
    totals, counts, of_priors = (xp.concatenate(parts) for parts in zip(*found, strict=True))
    blocks, n_obs, dof = problem.structure.options.blocks, solution.n_obs, solution.dof
    if shared:
        labels, is_shared = np.broadcast_to(labels, counts.shape), np.isin(np.arange(size), shared)
        whole = summed_by(
            xp.concatenate([totals, counts[..., None]], axis=2), labels, int(codes.max()) + 2
        )
        totals, counts = xp.where(is_shared, whole[labels, :-1], totals), whole[None, :, -1]
        n_obs, dof = xp.where(good, n_obs, 0).sum(), solution.pooled_dof
    if blocks.is_balanced and blocks.has_one_level:
        dof = blocks.settings(solution.settings).dof.sum(axis=1)
    clusters = (counts > 0).sum(axis=1) + 0 * solution.n_obs.astype(int)
    inflation = ratio(clusters * (n_obs - 1.0), (clusters - 1) * dof)[:, None, None]
    if shared:
        priors = problem.structure.options.blocks.priors
        if priors.count:
            of_priors = (
                of_priors * priors.shares(good.sum().astype(totals.dtype))[: priors.count, None]
            )
        grams, corner = of_priors.mT @ of_priors, whole[:, np.array(shared)]
        total = (
            corner.T @ corner * inflation[xp.argmax(good)]
            + grams.sum(axis=0)[np.ix_(shared, shared)]
        )
        meat = pooled_root(grams + totals.mT @ totals * inflation, is_shared, total)
    else:
        scaled = totals * xp.sqrt(xp.nan_to_num(inflation))
        meat = gram_root(xp.concatenate([scaled, of_priors], axis=1)) + 0 * inflation
    cov_root = solution.cov_root
    cov_root = xp.concatenate([cov_root[..., :size] @ meat, cov_root[..., size:]], axis=2)
    return solution._replace(
        cov_root=cov_root.astype(problem.structure.dtype), errors=None
    ), xp.maximum(clusters - 1, 0)


def _renumbered(codes: Array) -> tuple[Array, Array]:
    """Each fit's clusters from zero, however many the batch has; and the code of each of those."""
    order = np.argsort(codes, axis=1)
    ordered = np.take_along_axis(codes, order, 1)
    ranks = np.cumsum(np.diff(ordered, prepend=-1) > 0, axis=1) - 1
    own, labels = np.empty_like(codes), np.full((len(codes), ranks.max() + 1), codes.max() + 1)
    np.put_along_axis(own, order, ranks, 1)
    np.put_along_axis(labels, ranks, ordered, 1)
    return own, labels


def _totals(
    problem: Problem, solution: Solution, codes: Array, count: int, traced: bool
) -> tuple[Array, Array, Array]:
    """Each cluster's scores `(B, count, p)` and its number of points; and the priors' rows."""
    (values, slopes), data = evaluate(problem, gradients=True, traced=traced), problem.data
    blocks, xp = problem.structure.options.blocks, namespace(values)
    points, settings = (
        problem.structure.widened(data).points(values),
        blocks.at(solution.settings, problem.start, data.prior),
    )
    is_good = (solution.status < Status.NON_FINITE)[:, None]
    # The classical factor has the noise in it, and the sandwich has it twice.
    settings = settings._replace(level=xp.where(settings.noise > 0, settings.noise, 1))
    weighted = jax.tree.map(xp.asarray, blocks.weigh(data.block, points, settings, for_errors=True))
    scores = slopes * (data.score(weighted) * blocks.along(data.block, settings.gain))[..., None]
    if own := [score for each in weighted.own for score in each.score]:
        scores = blocks.own_values(problem.start, data.prior).added(scores.mT, own).mT
    cov_root = xp.nan_to_num(solution.cov_root[..., : problem.structure.size]) * is_good[..., None]  # type: ignore[index]
    rows = xp.nan_to_num(scores, posinf=0, neginf=0) @ cov_root
    rows = xp.concatenate([rows, (points.used & is_good)[..., None]], axis=2)
    cells = np.arange(problem.count)[:, None] * count + codes
    sums = summed_by(rows, cells, problem.count * count).reshape(problem.count, count, -1)
    of_priors = cov_root[:, :0]
    if blocks.priors.count:
        of_priors = xp.nan_to_num(blocks.priors.slopes(data.prior, problem.start)) @ cov_root
    return sums[..., :-1], sums[..., -1], of_priors
