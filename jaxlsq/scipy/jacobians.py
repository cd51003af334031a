"""Jacobians in the forms that SciPy allows: arrays, sparse matrices and operators."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from scipy.optimize import least_squares
from scipy.sparse.linalg import LinearOperator, aslinearoperator

from jaxlsq.arrays import Array
from jaxlsq.scipy.settings import Settings


def dense(matrix: Any) -> Array:
    if isinstance(matrix, LinearOperator):
        return matrix @ np.eye(matrix.shape[1])
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def scale_rows(factors: Array, matrix: Any) -> Any:
    if isinstance(matrix, np.ndarray):
        return factors[:, None] * matrix
    if sparse.issparse(matrix):
        return matrix.multiply(factors[:, None]).tocsr()
    return aslinearoperator(sparse.diags_array(factors)) @ matrix


def read_jacobian(matrix: Any, shape: tuple[int, int]) -> Any:
    """What the user's `jac` returned, as an array, a CSR matrix or an operator."""
    if sparse.issparse(matrix):
        matrix = matrix.tocsr().astype(float)
    elif not isinstance(matrix, LinearOperator):
        matrix = np.atleast_2d(np.asarray(matrix, complex if np.iscomplexobj(matrix) else float))
    if matrix.shape != shape:
        raise ValueError(f"jac returns shape {matrix.shape}, but must return {shape}.")
    return matrix


def differences(
    values: Callable[[Array], Array], size: int, settings: Settings, bounds: tuple[Array, Array]
) -> Callable[[Array], Any] | None:
    """SciPy's central differences of `size` values, if the user chose their step or sparsity."""
    pattern = settings.jac_sparsity
    if settings.diff_step is None and pattern is None:
        return None
    (lower, upper), step = bounds, settings.diff_step
    free = np.flatnonzero(lower < upper)
    if pattern is not None:
        pattern = sparse.csc_array(pattern if sparse.issparse(pattern) else np.atleast_2d(pattern))
        if pattern.shape != (shape := (size, lower.size)):
            raise ValueError(f"jac_sparsity has shape {pattern.shape}, but must have {shape}.")
        pattern = pattern[:, free]
    step = step if step is None else np.broadcast_to(step, lower.shape)[free]

    def jacobian(params: Array) -> Any:
        def of_free(moved: Array) -> Array:
            whole = np.array(params, float)
            whole[free] = moved
            return values(whole)

        # A fit that may take no step returns the Jacobian at its start.
        with np.errstate(all="ignore"):
            matrix = least_squares(
                of_free, params[free], "3-point", (lower[free], upper[free]), "dogbox",
                diff_step=step, jac_sparsity=pattern, max_nfev=1,
            ).jac  # fmt: skip
        if len(free) == lower.size:
            return matrix
        return matrix @ sparse.eye_array(lower.size, format="csr")[free]

    return jacobian
