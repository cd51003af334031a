"""Two ways to hold the linearised problem min |r + J s|², behind one interface.

`NormalEquations` is the fastest, but squares the condition number. `Orthogonal` does not, and
decides the rank. A batch tries the first and passes each fit that it cannot serve to the second.
"""

from typing import Any, NamedTuple

from jaxlsq.arrays import Array
from jaxlsq.inference.covariance import rank_cut
from jaxlsq.portable import flow, xp
from jaxlsq.solvers import factors
from jaxlsq.solvers.factors import dot, inverse_sqrt, lengths, pivot_floor, safe_inverse
from jaxlsq.solvers.objective import Objective

IN_NULL_VECTOR = 1e-3
"""A parameter is undetermined if it has this share, in unit columns, of a null vector."""
MOST_INFLATION_POWER = -0.55
"""The normal equations give errors to seven digits up to a variance inflation of eps to this."""
NULL_ROUNDING = 100
"""A share of a null vector under so many times the rank's tolerance is rounding."""
ERROR_MARGIN, MOST_TOLERANCE = 30, 1e-6
"""Differenced columns are dependent within so many times their error, but no further."""


class Local(NamedTuple):
    """The quadratic model of the cost about one point."""

    cost: Array
    gradient: Array
    """`(p,)`: Jᵀr, half the gradient of the cost."""
    norms: Array
    """`(p,)`: the length of each column of J."""
    matrix: Any
    """What the algebra needs beside these."""
    curves: Any = None
    """Those of a global fit, if they were fitted separately on the way to this point."""


class Covariance(NamedTuple):
    cov_root: Array | None
    """`(p, p)`: a factor of a generalised inverse of JᵀJ over the free parameters."""
    undetermined: Array
    """`(p,)`."""
    rank: Array
    errors: Array | None = None
    """`(p,)`: the lengths of the rows of `cov_root`, from an algebra that decides the rank."""
    null: Array | None = None
    """`(p, p)`: for each dependent column, the share of every unit column in it."""


class Algebra:
    decides_rank = True
    """False if another algebra will take over the fits that do not end cleanly."""
    exact = True
    """False if the lengths of the columns are only estimates."""
    has_factor = True
    """False if it gives no dense factor of the covariance, which is then found on request."""
    first_damping: float | None = None
    """If it is given, a fit begins with this, and is damped only once a trial shows the need."""
    passive: Any = None
    """`(p,)`: the parameters that `at_trial` moves by itself, and that no step does."""
    within: Any = None
    """If it is given, this improves a trial that bounds have cut short; see `Jacobian.within`."""
    slack = 0.0
    """By so many variances that may leave the cost above its least."""

    def blank(self, params: Array) -> Local:
        """Zeros in the shape of a `Local`."""
        raise NotImplementedError

    def evaluate(self, objective: Any, params: Array) -> Local:
        raise NotImplementedError

    def at_trial(self, objective: Any, params: Array) -> Local:
        return self.evaluate(objective, params)

    def step(self, local: Local, ridge: Array, free: Array, shift: Array | None) -> Array:
        """The s, zero where not `free`, that minimises |r + J (shift + s)|² + |ridge * s|²."""
        raise NotImplementedError

    def checked_step(
        self, local: Local, ridge: Array, free: Array, shift: Array | None, is_decisive: Any
    ) -> Array:
        """If it `is_decisive` of convergence, one that an iteration has not reached is NaN."""
        return self.step(local, ridge, free, shift)

    def image(self, local: Local, step: Array) -> Array:
        """|J step|²."""
        raise NotImplementedError

    def covariance(self, local: Local, free: Array) -> Covariance:
        raise NotImplementedError

    def floor_root(self, objective: Any, local: Local, free: Array) -> Array:
        """What a `VarianceFloor` needs of the covariance."""
        return self.covariance(local, free).cov_root

    def leverages(self, objective: Any, params: Array, local: Local, fitted: Array) -> Array:
        """`(K,)`: how much of the rank rests on each block's points, and not on the priors."""
        found = self.covariance(local, fitted)
        at = objective.split(params), objective.split(fitted.astype(params.dtype)), found.cov_root
        if len(blocks := objective.options.blocks) == 1 and not blocks.parameters:
            return found.rank - objective.summed(objective.each(_prior_leverage, *at))
        return objective.summed(objective.each(block_leverages, *at))


def _prior_leverage(curve: Objective, *at: Array) -> Array:
    # One axis at a time: a kernel writes a sum out, and takes only so many terms.
    return xp.sum(curve.prior_basis(*at) ** 2, axis=0).sum()[None]


def block_leverages(curve: Objective, *at: Array) -> Array:
    return curve.total(
        lambda part: curve.blocks.summed(part.data.block, xp.sum(part.basis(*at)[0] ** 2, axis=0))
    )


class NormalEquations(Algebra):
    """Holds JᵀJ, and reads only its lower triangle."""

    decides_rank = False

    def blank(self, params: Array) -> Local:
        zeros = xp.zeros_like(params)
        return Local(zeros[0], zeros, zeros, xp.zeros_like(params, shape=params.shape * 2))

    def evaluate(self, objective: Objective, params: Array) -> Local:
        gram, cost = objective.normal_equations(params, checked=False)
        matrix = gram[:-1, :-1]
        return Local(cost, gram[-1, :-1], xp.sqrt(self.diagonal(matrix)), matrix)

    def diagonal(self, matrix: Array) -> Array:
        return xp.sum(xp.where(_identity(matrix), matrix, 0), axis=1)

    def step(self, local: Local, ridge: Array, free: Array, shift: Array | None) -> Array:
        gradient = local.gradient
        if shift is not None:
            gradient = gradient + dot(_symmetric(local.matrix), shift)
        matrix = local.matrix + xp.where(_identity(ridge), ridge**2, 0)
        return factors.solve_positive(matrix, -gradient, pivot_floor(local.norms**2, free))

    def image(self, local: Local, step: Array) -> Array:
        return dot(step, dot(_symmetric(local.matrix), step))

    def inverse_root(self, local: Local, free: Array) -> Array:
        return factors.inverse_factor(xp.where(free & free[:, None], local.matrix, _identity(free)))

    def covariance(self, local: Local, free: Array) -> Covariance:
        """Calls undetermined whatever is too collinear for errors good to seven digits."""
        cov_root = xp.where(free[:, None], self.inverse_root(local, free), 0)
        inflation = xp.sum(cov_root**2, axis=1) * local.norms**2
        sound = inflation < float(xp.finfo(cov_root.dtype).eps) ** MOST_INFLATION_POWER
        return Covariance(cov_root, ~sound, xp.sum(free, dtype=cov_root.dtype))


class Triangle(NamedTuple):
    columns: Array
    """`(p, p)`: the columns of R, where QR is J with unit columns."""
    residual: Array
    """`(p,)`: Qᵀr."""
    tolerance: Array
    """The singular value under which a direction is null."""


class Orthogonal(Algebra):
    """Holds the triangular factor of J. `differences` may stand in where autodiff is not finite."""

    def __init__(self, *, differences: bool = False) -> None:
        self.differences = differences

    def blank(self, params: Array) -> Local:
        cost, zeros, _, square, _ = NormalEquations().blank(params)
        return Local(cost, zeros, zeros, Triangle(square, zeros, cost))

    def evaluate(self, objective: Objective, params: Array) -> Local:
        r, cost, error = objective.factorized(params, differences=self.differences)
        columns, residual = r[:-1, :-1], r[-1, :-1]
        norms = lengths(columns)
        unit = columns * safe_inverse(norms)[:, None]
        triangle = Triangle(unit, residual, rank_tolerance(error))
        return Local(cost, dot(columns, residual), norms, triangle)

    def step(self, local: Local, ridge: Array, free: Array, shift: Array | None) -> Array:
        _, residual, tolerance = local.matrix
        if shift is not None:
            residual = residual + _times(local, shift)
        inverse = safe_inverse(local.norms)
        ridge = xp.where(free, unit_ridge(ridge, inverse), 1)
        large = len(ridge) > factors.SMALL
        if large:
            ridge = xp.maximum(ridge, tolerance)
        damped = xp.hstack([_columns(local, free), xp.where(_identity(ridge), ridge, 0)])
        system = xp.vstack([damped, xp.concatenate([residual, xp.zeros_like(residual)])])
        if large:
            r = factors.triangularize(system)
            return -factors.solve_lower(r[:-1, :-1], r[-1, :-1], transposed=True) * inverse
        return factors.orthogonalize(system, tolerance, len(ridge)).weights[-1, :-1] * inverse

    def image(self, local: Local, step: Array) -> Array:
        return xp.sum(_times(local, step) ** 2)

    def covariance(self, local: Local, free: Array) -> Covariance:
        if len(free) <= factors.SMALL:
            return self._by_elimination(local, free)
        # LAPACK inverts a large triangle far sooner, but cannot find its rank.
        held = xp.where(_identity(free), ~free, 0).astype(local.cost.dtype)
        r = factors.triangularize(xp.hstack([_columns(local, free), held]))
        unit = factors.solve_lower(r, xp.eye(len(r), dtype=r.dtype), transposed=True)
        unit = xp.where(free[:, None], unit, 0)
        cov_root = unit * safe_inverse(local.norms)[:, None]
        rank = xp.sum(free, dtype=cov_root.dtype)
        full = Covariance(
            cov_root, xp.zeros_like(free), rank, lengths(cov_root), xp.zeros_like(cov_root)
        )
        is_full = xp.sum(unit**2) * local.matrix.tolerance**2 < 1
        return flow.cond(is_full, lambda: full, lambda: self._by_elimination(local, free))

    def _by_elimination(self, local: Local, free: Array) -> Covariance:
        tolerance = local.matrix.tolerance
        basis = factors.orthogonalize(_columns(local, free), tolerance)
        cov_root = basis.weights * inverse_sqrt(basis.squares, basis.kept)[:, None]
        shares = abs(basis.weights) * (1 / xp.max(abs(basis.weights), axis=1, keepdims=True))
        null = xp.where(
            ~basis.kept[:, None] & (shares > NULL_ROUNDING * tolerance) & free, shares, 0
        )
        # A dropped column has no error to give, however small its share of its own null vector.
        undetermined = (null > IN_NULL_VECTOR).any(axis=0) | (~basis.kept & free)
        cov_root = cov_root.T * safe_inverse(local.norms)[:, None]
        rank = xp.sum(basis.kept, dtype=cov_root.dtype)
        return Covariance(cov_root, undetermined, rank, lengths(cov_root), null)


def rank_tolerance(error: Array) -> Array:
    """The singular value under which unit columns with this relative error may be dependent."""
    return xp.maximum(xp.minimum(ERROR_MARGIN * error, MOST_TOLERANCE), rank_cut(error.dtype))


def unit_ridge(ridge: Array, inverse_norms: Array) -> Array:
    """The ridge for unit columns, kept small enough to be squared twice."""
    return xp.minimum(ridge * inverse_norms, float(xp.finfo(ridge.dtype).max) ** 0.25)


def _columns(local: Local, free: Array) -> Array:
    return xp.where(free[:, None], xp.tril(local.matrix.columns), 0)


def _times(local: Local, step: Array) -> Array:
    return dot(xp.tril(local.matrix.columns).T, step * local.norms)


def _identity(like: Array) -> Array:
    return xp.eye(len(like), dtype=bool)


def _symmetric(lower: Array) -> Array:
    return xp.where(xp.tri(len(lower), dtype=bool), lower, lower.T)
