"""Least squares on JAX: one curve or a million, with errors and a status for each."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# Importing this adds to the key of JAX's caches. Inside a user's `jit` it would compile that twice.
import jax.extend  # noqa: F401

from jaxlsq.status import (
    BackendWarning,
    BetterMinimumWarning,
    ConvergenceError,
    IntegrationError,
    MisfitWarning,
    Status,
    UndeterminedWarning,
)
from jaxlsq.version import __version__ as __version__

if TYPE_CHECKING:
    from jaxlsq import likelihoods, models
    from jaxlsq.groups import fit_groups
    from jaxlsq.inference.compare import compare
    from jaxlsq.joint import Experiment, fit_joint
    from jaxlsq.linear.linearize import linearized
    from jaxlsq.linear.ordinary import ols, ols_many
    from jaxlsq.linear.robust import robust
    from jaxlsq.linear.shrinkage import pcr, ridge
    from jaxlsq.loading.results import load
    from jaxlsq.nonlinear import fit, fit_many, least_squares
    from jaxlsq.odes import solve_ode
    from jaxlsq.problem.axes import common, per_fit
    from jaxlsq.results.fit.result import FitResult
    from jaxlsq.tracing.blackbox import blackbox

__all__ = [
    "BackendWarning",
    "BetterMinimumWarning",
    "ConvergenceError",
    "Experiment",
    "FitResult",
    "IntegrationError",
    "MisfitWarning",
    "Status",
    "UndeterminedWarning",
    "blackbox",
    "common",
    "compare",
    "fit",
    "fit_groups",
    "fit_joint",
    "fit_many",
    "least_squares",
    "likelihoods",
    "linearized",
    "load",
    "models",
    "ols",
    "ols_many",
    "pcr",
    "per_fit",
    "ridge",
    "robust",
    "solve_ode",
]

# Each name is imported on first use, so that a regression does not load the nonlinear solvers.
_HOMES = {
    "groups": ("fit_groups",),
    "inference.compare": ("compare",),
    "joint": ("Experiment", "fit_joint"),
    "loading.results": ("load",),
    "linear.linearize": ("linearized",),
    "linear.ordinary": ("ols", "ols_many"),
    "linear.robust": ("robust",),
    "linear.shrinkage": ("pcr", "ridge"),
    "nonlinear": ("fit", "fit_many", "least_squares"),
    "odes": ("solve_ode",),
    "problem.axes": ("common", "per_fit"),
    "tracing.blackbox": ("blackbox",),
    "results.fit.result": ("FitResult",),
}
_MODULES = ("likelihoods", "models", "scipy", "sklearn", "xarray")


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"jaxlsq.{name}")
    for home, names in _HOMES.items():
        if name in names:
            return globals().setdefault(name, getattr(import_module(f"jaxlsq.{home}"), name))
    raise AttributeError(f"module 'jaxlsq' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
