"""The algebras of a dense Jacobian of over `SMALL` columns, whose factor is most of the work."""

from typing import Any

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.portable import flow, with_entries, xp
from jaxlsq.solvers.algebra import Algebra, Covariance, Local, NormalEquations, Orthogonal
from jaxlsq.solvers.factors import cholesky, solve_lower

LEAST_RIDGE = 8
"""So many roundings of a row of JᵀJ keep a singular one positive. A fit in which that holds a step
back has errors that these equations cannot give, so it goes on to QR."""


class Cholesky(NormalEquations):
    """The normal equations, by LAPACK. It holds both triangles of JᵀJ."""

    def diagonal(self, matrix: Array) -> Array:
        return xp.diagonal(matrix)

    def step(self, local: Local, ridge: Array, free: Array, shift: Array | None) -> Array:
        gradient = local.gradient if shift is None else local.gradient + local.matrix @ shift
        least = LEAST_RIDGE * len(free) ** 0.5 * float(xp.finfo(ridge.dtype).eps)
        lower = _factor(local, xp.maximum(ridge**2, least * local.norms**2), free)
        half = solve_lower(lower, xp.where(free, -gradient, 0))
        return solve_lower(lower, half, transposed=True)

    def image(self, local: Local, step: Array) -> Array:
        return step @ (local.matrix @ step)

    def inverse_root(self, local: Local, free: Array) -> Array:
        lower = _factor(local, xp.zeros_like(local.norms), free)
        return solve_lower(lower, xp.eye(len(free), dtype=lower.dtype)).T


def _factor(local: Local, added: Array, free: Array) -> Array:
    """That of JᵀJ with this `added` to its diagonal, and the identity where it is not `free`."""
    matrix, order = local.matrix, np.arange(len(free))
    matrix = flow.cond(
        free.all(), lambda: matrix, lambda: xp.where(free & free[:, None], matrix, 0)
    )
    diagonal = xp.where(free, xp.diagonal(local.matrix) + added, 1)
    return cholesky(with_entries(matrix, (order, order), diagonal))


class Unranked(Algebra):
    """For a fit that has failed, and so has no errors. Each free parameter counts in the rank."""

    has_factor = False

    def __init__(self, local: Local) -> None:
        self.local = local

    def evaluate(self, objective: Any, params: Array) -> Local:
        return self.local

    def covariance(self, local: Local, free: Array) -> Covariance:
        return Covariance(None, xp.zeros_like(free), xp.sum(free, dtype=local.cost.dtype))

    def leverages(self, objective: Any, params: Array, local: Local, fitted: Array) -> Array:
        count = objective.moments.count
        return self.covariance(local, fitted).rank * count / xp.maximum(count.sum(), 1)


class Screened(Orthogonal):
    """For a first-order method, which leaves the triangle blank if it ends far from a minimum."""

    def leverages(self, objective: Any, params: Array, local: Local, fitted: Array) -> Array:
        return flow.cond(
            local.matrix.tolerance > 0,
            lambda: Orthogonal.leverages(self, objective, params, local, fitted),
            lambda: Unranked(local).leverages(objective, params, local, fitted),
        )
