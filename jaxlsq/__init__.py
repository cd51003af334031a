"""Least squares on JAX: one curve or a million, with errors and a status for each."""

from jaxlsq import models
from jaxlsq.inference.compare import compare
from jaxlsq.linear.linearize import linearized
from jaxlsq.linear.ordinary import ols, ols_many
from jaxlsq.linear.robust import robust
from jaxlsq.linear.shrinkage import pcr, ridge
from jaxlsq.groups import fit_groups
from jaxlsq.nonlinear import fit, fit_many, least_squares
from jaxlsq.problem.blackbox import blackbox
from jaxlsq.results.nonlinear import FitResult
from jaxlsq.status import ConvergenceError, Status, UndeterminedWarning

__all__ = [
    "ConvergenceError",
    "FitResult",
    "Status",
    "UndeterminedWarning",
    "blackbox",
    "compare",
    "fit",
    "fit_groups",
    "fit_many",
    "least_squares",
    "linearized",
    "models",
    "ols",
    "ols_many",
    "pcr",
    "ridge",
    "robust",
]
