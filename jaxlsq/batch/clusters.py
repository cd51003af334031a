"""Errors that allow for any correlation within clusters of points, by the sandwich."""

import jax
import numpy as np

from jaxlsq.arrays import Array, namespace
from jaxlsq.batch.evaluate import CHUNK_ENTRIES, evaluate
from jaxlsq.devices import gathered
from jaxlsq.inference.counts import SOFT_GIVE
from jaxlsq.inference.covariance import noise
from jaxlsq.inference.sandwich import gram_root
from jaxlsq.inference.wald import ratio
from jaxlsq.problem.problem import Problem
from jaxlsq.solvers.conclusion import Solution


def clustered(
    problem: Problem, solution: Solution, codes: Array, *, traced: bool
) -> tuple[Solution, Array]:
    """The solution with those errors, and the degrees of freedom `(B,)` of its tests.

    `codes` `(B or 1, n)` numbers each point's cluster.
    """
    if solution.cov_root is None:
        raise ValueError("Clustered errors need the Jacobian, which is too large to form.")
    data = problem.data if traced else gathered(problem.data)
    problem, found = Problem(problem.form, data, solution.params), []
    step = (
        problem.count if traced else 16 * CHUNK_ENTRIES // (problem.points * problem.form.size) + 1
    )
    for rows in (slice(i, i + step) for i in range(0, problem.count, step)):
        some = jax.tree.map(lambda column, rows=rows: column[rows], solution)
        with np.errstate(all="ignore"):
            found.append(
                _sandwich(
                    problem.take(rows), some, codes[rows] if len(codes) > 1 else codes, traced
                )
            )
    cov_root, dof = (namespace(*parts).concatenate(parts) for parts in zip(*found, strict=True))
    return solution._replace(cov_root=cov_root), dof


def _sandwich(
    problem: Problem, solution: Solution, codes: Array, traced: bool
) -> tuple[Array, Array]:
    (values, slopes), (y, weight) = (
        evaluate(problem, gradients=True, traced=traced),
        problem.data[:2],
    )
    xp, count = namespace(values), int(codes.max()) + 1
    cov_root: Array = solution.cov_root
    sums: Array
    used = (y == y) & (weight != 0)
    scores = xp.where(used, (values - xp.where(used, y, 0)) * weight, 0)
    if problem.form.options.loss == "poisson":
        scores = scores / xp.maximum(values, SOFT_GIVE)
    else:
        # The classical factor has the noise in it, and the sandwich has it twice.
        scores = scores * xp.nan_to_num(ratio(1.0, noise(solution.sse, solution.dof) ** 2))[:, None]
    rows = xp.concatenate([slopes * scores[..., None] @ cov_root, used[..., None]], axis=2)
    cells = (np.arange(len(y))[:, None] * count + codes).ravel()
    if xp is np:
        flat = rows.reshape(len(cells), -1).T
        sums = np.stack([np.bincount(cells, each, len(y) * count) for each in flat], axis=1)
    else:
        sums = jax.ops.segment_sum(rows.reshape(len(cells), -1), cells, len(y) * count)
    sums = sums.reshape(len(y), count, -1)
    clusters = (sums[..., -1] > 0).sum(axis=1)
    inflation = ratio(clusters * (solution.n_obs - 1.0), (clusters - 1) * solution.dof)
    meat = gram_root(xp.nan_to_num(sums[..., :-1])) * xp.sqrt(inflation)[:, None, None]
    return (cov_root @ meat).astype(cov_root.dtype), xp.maximum(clusters - 1, 0)
