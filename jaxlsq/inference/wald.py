"""Inference from the covariance alone: t and F tests, critical values and error propagation."""

from importlib import import_module
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array, in_pieces, namespace
from jaxlsq.status import Role
from jaxlsq.tracing.elementwise import elementwise

ESTIMABLE = 1e-6
"""A gradient ignores a null direction when their product cancels to this share of its terms."""


def ratio(top: Array, bottom: Array) -> Array:
    """`top / bottom`, and NaN without a warning where `bottom` is not positive."""
    xp = namespace(top, bottom)
    with np.errstate(invalid="ignore", over="ignore"):
        return xp.where(bottom > 0, top / xp.where(bottom > 0, bottom, 1), np.nan)[()]


def row_norms(matrix: Array) -> Array:
    """Norms along the last axis, in any units; the derivative at a zero row is zero."""
    xp = namespace(matrix)
    if xp is np:
        if matrix.ndim < 3:
            return _norms(matrix)
        norms = np.empty(matrix.shape[:-1], np.result_type(matrix, 1.0))
        in_pieces(lambda rows: np.copyto(norms[rows], _norms(matrix[rows])), matrix)
        return norms
    largest = jax.lax.stop_gradient(xp.max(abs(matrix), axis=-1, initial=0))
    largest = xp.where((largest > 0) & (largest < np.inf), largest, 1)
    squares = xp.sum((matrix / largest[..., None]) ** 2, axis=-1)
    return xp.where(squares == 0, 0.0, largest * xp.sqrt(xp.where(squares == 0, 1.0, squares)))


@np.errstate(all="ignore")
def _norms(matrix: np.ndarray) -> Array:
    norms = np.asarray(np.sqrt(np.einsum("...k,...k->...", matrix, matrix)))
    extreme = (norms < np.finfo(norms.dtype).tiny ** 0.4) | (norms == np.inf)
    if extreme.any():
        norms[extreme] = np.hypot.reduce(matrix[extreme], axis=-1, initial=0)
    return norms[()]


def by_role(errors: Array, roles: Array) -> Array:
    """The standard errors of parameters, of which only the free have those of the covariance."""
    xp = namespace(errors, roles)
    for role, error in (Role.FIXED, 0), (Role.AT_BOUND, np.nan), (Role.UNDETERMINED, np.inf):
        errors = xp.where(roles == role.value, error, errors)
    return errors


def column_norms(matrix: Array) -> Array:
    return row_norms(matrix.mT)


def check_level(level: Any) -> None:
    if not 0 < level < 1:
        raise ValueError(f"level={level!r} must be between 0 and 1, such as 0.95.")


def special_functions(*arrays: Array) -> Any:
    """`scipy.special`, or JAX's for JAX's arrays. SciPy's is slow to import, so it waits."""
    return import_module("scipy.special" if namespace(*arrays) is np else "jax.scipy.special")


def two_sided_p(t: Array, dof: Array) -> Array:
    """P(|T| > |t|) for Student's T; infinite `dof` gives the normal distribution."""
    xp, special = namespace(t, dof), special_functions(t, dof)
    if xp is np:
        return 2 * special.stdtr(dof, -np.abs(t))
    finite = xp.where(xp.isfinite(dof), dof, 1.0).astype(t.dtype)
    student = special.betainc(finite / 2, 0.5, finite / (finite + t**2))
    return xp.where(xp.isfinite(dof), student, 2 * special.ndtr(-xp.abs(t)))


def f_tail(f: Array, top: Array, bottom: Array) -> Array:
    """P(F > f); with an infinite `bottom`, of chi²/top."""
    xp, special = namespace(f, top, bottom), special_functions(f, top, bottom)
    finite = xp.where(xp.isfinite(bottom), bottom, 1.0)
    with np.errstate(invalid="ignore"):
        tail = special.betainc(finite / 2, top / 2, finite / (finite + top * f))
        return xp.where(xp.isfinite(bottom), tail, special.gammaincc(top / 2, top * f / 2))[()]


def chi2_tail(chi2: Array, dof: Array) -> Array:
    """P(χ² > chi2); NaN with no degrees of freedom."""
    xp = namespace(chi2, dof)
    half = xp.where(dof > 0, dof / 2, np.nan).astype(chi2.dtype)
    return special_functions(chi2, dof).gammaincc(half, xp.maximum(chi2, 0) / 2)[()]


def critical_value(level: float, dof: Array) -> Array:
    """The t that |T| stays under with probability `level`; NaN with no degrees of freedom."""
    from scipy.special import stdtrit

    def quantiles(dof: Array) -> Array:
        # The inverse is slow, and a batch has few distinct values.
        distinct, where = np.unique(dof, return_inverse=True)
        distinct, tail = distinct.astype(float), (1 + level) / 2
        # Those that are not whole numbers are many, but the quantile is smooth in 1/dof.
        is_dense = (distinct >= 1) & (len(distinct) > 2**14)
        found = np.empty(len(distinct))
        found[~is_dense] = stdtrit(distinct[~is_dense], tail)
        if is_dense.any():
            curve = np.polynomial.Chebyshev.interpolate(
                lambda u: np.log(stdtrit(1 / u, tail)), 48, (0, 1)
            )
            found[is_dense] = np.exp(curve(1 / distinct[is_dense]))
        return found[where].reshape(np.shape(dof))

    return quantiles(dof) if namespace(dof) is np else elementwise(quantiles, [dof.astype(float)])


def propagate(gradient: Array, cov_root: Array, null_space: Array | None) -> Array:
    """Standard errors `(*batch, *points)` from gradients `(*batch, *points, p)`.

    A quantity that changes along a column of `null_space` `(*batch, p, k)` has an infinite error.
    """
    xp, batch = namespace(gradient, cov_root), cov_root.shape[:-2]
    rows = gradient.reshape((*batch, -1, gradient.shape[-1]))

    @np.errstate(invalid="ignore")
    def of(fits: Any) -> Array:
        errors = column_norms(cov_root[fits].mT @ rows[fits].mT)
        if null_space is None:
            return errors
        some, null = rows[fits], null_space[fits]
        moves = abs(some @ null) > ESTIMABLE * (abs(some) @ abs(null))
        return xp.where(moves.any(axis=-1), np.inf, errors)

    if xp is not np or not batch or namespace(null_space) is not np:
        return of(...).reshape(gradient.shape[:-1])[()]
    errors = np.empty(rows.shape[:-1], np.result_type(rows, cov_root))
    in_pieces(lambda fits: np.copyto(errors[fits], of(fits)), rows)
    return errors.reshape(gradient.shape[:-1])
