"""`scipy.optimize.least_squares`."""

import dataclasses
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy.optimize import OptimizeResult

from jaxlsq.arrays import Array, precision
from jaxlsq.scipy.jacobians import read_jacobian, scale_rows
from jaxlsq.scipy.residuals import Residuals, first_output
from jaxlsq.scipy.settings import Settings, read_bounds, read_start
from jaxlsq.scipy.solve import SOLVED, Run
from jaxlsq.tracing.blackbox import Blackbox


def least_squares(
    fun: Callable[..., Any],
    x0: Any,
    jac: Any = "2-point",
    bounds: Any = (-np.inf, np.inf),
    method: str = "trf",
    ftol: float | None = 1e-8,
    xtol: float | None = 1e-8,
    gtol: float | None = 1e-8,
    x_scale: Any = None,
    loss: Any = "linear",
    f_scale: float = 1.0,
    diff_step: Any = None,
    tr_solver: str | None = None,
    tr_options: Any = None,
    jac_sparsity: Any = None,
    max_nfev: int | None = None,
    verbose: int = 0,
    args: Any = (),
    kwargs: Any = None,
    callback: Callable[..., Any] | None = None,
    workers: Any = None,
) -> OptimizeResult:
    """Minimise half the sum of `loss` over the squares of `fun(x, *args, **kwargs)`.

    The arguments and the result are those of `scipy.optimize.least_squares`. Every `method` runs
    this library's solver. `status` is 1 at a minimum, 0 when `max_nfev` ran out, -1 for a fit that
    stalled elsewhere, and -2 if the callback stopped it. docs/scipy.md lists the differences.
    """
    given = locals()
    settings = Settings(**{field.name: given[field.name] for field in dataclasses.fields(Settings)})
    start = read_start(x0, "x0")
    lower, upper = read_bounds(bounds, start.size)
    settings.check_start(start, lower, upper)
    settings.check_tolerances()
    if method == "lm" and callback is not None:
        warnings.warn("As in SciPy, method='lm' does not call the callback.", stacklevel=2)
        settings = dataclasses.replace(settings, callback=None)

    bound = partial(_call, fun, tuple(args), dict(kwargs or {}))
    call, first = first_output(bound, start, (lower, upper), spread=False)
    if first.ndim > 1 or not first.size or first.dtype.kind == "c":
        raise ValueError(
            f"fun must return a real number or a row of them, but returns {first.dtype} of shape "
            f"{first.shape}. Ravel it, and return real and imaginary parts as separate residuals."
        )
    if method == "lm" and first.size < start.size:
        raise ValueError(
            f"method='lm' needs as many residuals as variables, {start.size}, not {first.size}."
        )

    def jacobian(x: Array) -> Any:
        with precision():
            matrix = jac(np.array(x), *args, **(kwargs or {}))
        matrix = read_jacobian(matrix, (first.size, start.size))
        if not isinstance(matrix, np.ndarray) and (method == "lm" or tr_solver == "exact"):
            raise ValueError("method='lm' and tr_solver='exact' need jac to return a dense array.")
        return matrix

    residuals = Residuals(call, _flat, np.zeros(first.size), spread=False)
    run = Run(
        residuals, start, (lower, upper), settings, jacobian if callable(jac) else None,
        traceable=not isinstance(fun, Blackbox),
    )  # fmt: skip
    return _report(run)


def _call(fun: Callable[..., Any], args: tuple, kwargs: dict[str, Any], x: Array) -> Any:
    return fun(x, *args, **kwargs)


def _flat(out: Array) -> Array:
    return (out.filled(0) if isinstance(out, np.ma.MaskedArray) else out).ravel()


def _report(run: Run) -> OptimizeResult:
    x, fun, loss, settings, (lower, upper) = run.x, run.fun, run.loss, run.settings, run.bounds
    gradient = run.slopes.T @ (loss.rho(fun)[1] * fun)
    # How far each variable can go downhill, which is how SciPy discounts a slope against a bound.
    room = np.where(gradient > 0, x - lower, upper - x)
    discount = np.where(np.isfinite(room), room, 1) if settings.method == "trf" else room > 0
    return OptimizeResult(
        message=run.message,
        success=run.status == SOLVED,
        status=run.status,
        fun=fun,
        x=x,
        cost=loss.cost(fun),
        jac=run.slopes if loss.kind == "linear" else scale_rows(loss.row_scales(fun), run.slopes),
        grad=gradient,
        optimality=abs(gradient * discount).max(),
        active_mask=np.where(x <= lower, -1, x >= upper),
        nfev=run.nfev,
        njev=None if settings.method == "lm" and not callable(settings.jac) else run.nfev,
    )
