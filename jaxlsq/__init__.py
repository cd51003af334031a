"""Least squares on JAX: one curve or a million, with errors and a status for each."""

from jaxlsq.status import ConvergenceError, Status, UndeterminedWarning

__all__ = ["ConvergenceError", "Status", "UndeterminedWarning"]
