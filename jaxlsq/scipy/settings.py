"""SciPy's options, checked as SciPy checks them."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import Bounds

from jaxlsq.arrays import Array
from jaxlsq.inference.losses import ROBUST, Robust
from jaxlsq.problem.data import check_choice, first_position

EPS = float(np.finfo(float).eps)
NEARLY_ZERO = 1e-8
"""Under this z, ρ(z)/z is better known from ρ'(z) than from a ρ that may have cancelled."""

_LOSSES = {
    "linear": Robust(lambda z: z, np.ones_like, np.ones_like, np.nan),
    **{name: ROBUST[name] for name in ("huber", "soft_l1", "cauchy")},
    "arctan": Robust(
        np.arctan, lambda z: (1 + z**2) ** -0.5, lambda z: (1 - 3 * z**2) / (1 + z**2) ** 2, np.nan
    ),
}
_BUILT_IN = {"linear": "squared", "huber": "huber", "soft_l1": "soft_l1", "cauchy": "cauchy"}


@dataclass(frozen=True)
class Loss:
    """The cost of a residual r is scale² ρ(z) / 2, with z = (r/scale)²."""

    kind: Any
    scale: float

    @property
    def built_in(self) -> str | None:
        """The solver's name for it, if it has one."""
        return None if callable(self.kind) else _BUILT_IN.get(self.kind)

    def rho(self, residuals: Array) -> Array:
        """`(3, m)`: ρ, its derivative, and the loss's curvature in the residual."""
        with np.errstate(all="ignore"):
            z = (residuals / self.scale) ** 2
            if not callable(self.kind):
                loss = _LOSSES[self.kind]
                return np.array([loss.rho(z), loss.root_weight(z) ** 2, loss.curvature(z)])
            rows = np.array(self.kind(z), float)
            if rows.shape != (3, residuals.size):
                raise ValueError(f"loss returns shape {rows.shape}, not {(3, residuals.size)}.")
            return np.array([rows[0], rows[1], rows[1] + 2 * z * rows[2]])

    def cost(self, residuals: Array) -> float:
        return self.scale**2 * self.rho(residuals)[0].sum() / 2

    def roots(self, residuals: Array) -> list[Array]:
        """Residuals whose plain sum of squares is this loss, and their slopes by the given ones."""
        rho, slope, _ = self.rho(residuals)
        with np.errstate(all="ignore"):
            z = (residuals / self.scale) ** 2
            rise = rho - self.rho(np.zeros_like(z))[0]
            ratio = np.sqrt(np.where(z > NEARLY_ZERO, rise / z, slope))
            ratio = np.where(np.isinf(ratio) & (z == 0), 0, ratio)
            return [residuals * ratio, np.where(ratio > 0, slope / ratio, 0)]

    def row_scales(self, residuals: Array) -> Array:
        """What multiplies the rows of J so that JᵀJ has the curvature of the loss."""
        return np.sqrt(np.maximum(self.rho(residuals)[2], EPS))


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The arguments of `least_squares` that are not the problem itself.

    The solver does not depend on the scale of a variable, so it is the same for every `x_scale`.
    It stops nearer the minimum than a tolerance can ask, and picks its linear algebra by size.
    """

    method: str
    jac: Any = "2-point"
    ftol: float | None = 1e-8
    xtol: float | None = 1e-8
    gtol: float | None = 1e-8
    x_scale: Any = None
    loss: Any = "linear"
    f_scale: float = 1.0
    diff_step: Any = None
    tr_solver: str | None = None
    tr_options: Any = None
    jac_sparsity: Any = None
    max_nfev: float | None = None
    verbose: int = 0
    callback: Callable[..., Any] | None = None
    workers: Any = None

    def __post_init__(self) -> None:
        check_choice("method", self.method, ("trf", "dogbox", "lm"))
        check_choice("tr_solver", self.tr_solver, (None, "exact", "lsmr"))
        check_choice("verbose", self.verbose, (0, 1, 2))
        for name, choices in (("jac", ("2-point", "3-point", "cs")), ("loss", tuple(_LOSSES))):
            if not callable(getattr(self, name)):
                check_choice(name, getattr(self, name), choices)
        if self.method == "lm" and self.loss != "linear":
            raise ValueError("method='lm' supports only the 'linear' loss; use 'trf'.")
        needs_dense = self.method == "lm" or self.tr_solver == "exact"
        if needs_dense and self.jac_sparsity is not None and not callable(self.jac):
            raise ValueError("jac_sparsity goes with neither method='lm' nor tr_solver='exact'.")
        if self.max_nfev is not None and not self.max_nfev > 0:
            raise ValueError(f"max_nfev={self.max_nfev} must be None or positive.")
        if self.loss != "linear" and not 0 < abs(self.f_scale) < np.inf:
            raise ValueError(f"f_scale={self.f_scale} must be finite and not zero.")
        if self.tr_options:
            raise ValueError("tr_options cannot be honoured, as SciPy's lsmr is not used. Omit it.")
        if self.workers not in (None, 1, map):
            raise ValueError("workers cannot be honoured: a fit runs in one process. Omit it.")

    @property
    def the_loss(self) -> Loss:
        return Loss(self.loss, 1.0 if self.loss == "linear" else abs(float(self.f_scale)))

    def check_tolerances(self) -> None:
        """`least_squares` is stricter about these than the `leastsq` behind `curve_fit`."""
        given = {"ftol": self.ftol, "xtol": self.xtol, "gtol": self.gtol}
        usable = [value is not None and value >= EPS for value in given.values()]
        for (name, value), is_usable in zip(given.items(), usable, strict=True):
            if value is not None and not is_usable:
                warnings.warn(f"{name}={value} is below the machine epsilon.", stacklevel=3)
        if not (all if self.method == "lm" else any)(usable):
            which = "Each" if self.method == "lm" else "One"
            raise ValueError(f"{which} of ftol, xtol and gtol must be above the machine epsilon.")

    def check_start(self, start: Array, lower: Array, upper: Array) -> None:
        if self.method == "lm" and is_bounded(lower, upper):
            raise ValueError("method='lm' does not support bounds; use 'trf' or 'dogbox'.")
        if (outside := ~((lower <= start) & (start <= upper) & np.isfinite(start))).any():
            raise ValueError(
                "Initial guess is outside of provided bounds, or not finite: it is "
                f"{start[outside][0]} at {first_position(outside)}."
            )
        if self.x_scale is None or (isinstance(self.x_scale, str) and self.x_scale == "jac"):
            return
        scale = np.asarray(self.x_scale)
        is_numbers = scale.dtype.kind in "iuf" and scale.shape in ((), start.shape)
        if not (is_numbers and ((scale > 0) & (scale < np.inf)).all()):
            raise ValueError(
                f"x_scale={self.x_scale!r:.60} must be 'jac', or 1 or {start.size} numbers > 0."
            )


def is_bounded(lower: Array, upper: Array) -> bool:
    return bool(((lower > -np.inf) | (upper < np.inf)).any())


def read_bounds(bounds: Any, size: int) -> tuple[Array, Array]:
    """The lower and upper limits `(size,)` from a pair or a `Bounds`."""
    pair = [bounds.lb, bounds.ub] if isinstance(bounds, Bounds) else list(bounds)
    if len(pair) != 2:
        raise ValueError(f"bounds must be a pair (lower, upper), but has {len(pair)} elements.")
    sides = [np.asarray(side, float) for side in pair]
    if any(side.shape not in ((), (1,), (size,)) for side in sides):
        raise ValueError(
            f"bounds has shapes {sides[0].shape} and {sides[1].shape}, but there are {size} "
            "parameters."
        )
    lower, upper = (np.resize(side, size) for side in sides)
    if (crossed := ~(lower <= upper)).any():
        raise ValueError(
            f"A lower bound must not be above its upper bound, but they are {lower[crossed][0]} "
            f"and {upper[crossed][0]} at {first_position(crossed)}. Use np.inf for no limit."
        )
    return lower, upper


def read_start(start: Any, name: str) -> Array:
    if np.iscomplexobj(start):
        raise ValueError(f"{name} must be real. Fit a complex parameter as two.")
    array = np.array(start, float, ndmin=1)
    if array.ndim > 1 or not array.size:
        raise ValueError(f"{name} must be a number or a row of them, not of shape {array.shape}.")
    return array
