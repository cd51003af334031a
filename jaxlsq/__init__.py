"""Least squares on JAX: one curve or a million, with errors and a status for each."""

from jaxlsq.inference.compare import compare
from jaxlsq.linear.linearize import linearized
from jaxlsq.linear.ordinary import ols, ols_many
from jaxlsq.linear.robust import robust
from jaxlsq.linear.shrinkage import pcr, ridge
from jaxlsq.status import ConvergenceError, Status, UndeterminedWarning

__all__ = [
    "ConvergenceError",
    "Status",
    "UndeterminedWarning",
    "compare",
    "linearized",
    "ols",
    "ols_many",
    "pcr",
    "ridge",
    "robust",
]
