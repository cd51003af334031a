"""`scipy.optimize.curve_fit`."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.linalg
from scipy.optimize import OptimizeWarning

from jaxlsq.arrays import Array, namespace, precision
from jaxlsq.inference.covariance import noise
from jaxlsq.problem.carried import refuse_unit
from jaxlsq.problem.data import (
    as_numbers,
    check_choice,
    check_same_index,
    first_position,
    masked_entries,
    root_weights,
)
from jaxlsq.problem.observations import inverse_cholesky
from jaxlsq.problem.signature import Signature
from jaxlsq.scipy.jacobians import dense, read_jacobian
from jaxlsq.scipy.residuals import Residuals, first_output
from jaxlsq.scipy.settings import EPS, Settings, is_bounded, read_bounds, read_start
from jaxlsq.scipy.solve import SOLVED, NotFiniteError, Run
from jaxlsq.status import ConvergenceError, Role
from jaxlsq.tracing.blackbox import Blackbox

_LEASTSQ_FACTOR = 100
_ARRAYS = (list, tuple, np.ndarray)
"""The kinds of xdata that become float arrays. The model gets any other as it is."""


def curve_fit(
    f: Callable[..., Any],
    xdata: Any,
    ydata: Any,
    p0: Any = None,
    sigma: Any = None,
    absolute_sigma: bool = False,
    check_finite: bool | None = None,
    bounds: Any = (-np.inf, np.inf),
    method: str | None = None,
    jac: Any = None,
    *,
    full_output: bool = False,
    nan_policy: str | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Fit `f(xdata, *params)` to `ydata`, and return `popt, pcov`.

    The arguments and returns are those of `scipy.optimize.curve_fit`. Every `method` runs this
    library's solver. docs/scipy.md lists the differences.

    Raises:
        ValueError: The data are not finite, or options do not go together.
        TypeError: There are fewer points than parameters, with `method="lm"`.
        RuntimeError: The fit did not converge.

    Warns:
        OptimizeWarning: Part of `pcov` is infinite; the message says which and why.
    """
    names = list(Signature.of(f).positional)
    if p0 is None and not names:
        raise ValueError("Unable to determine number of fit parameters; pass p0.")
    start = None if p0 is None else read_start(np.ravel(p0), "p0")
    lower, upper = read_bounds(bounds, len(names) if start is None else start.size)
    start = _feasible(lower, upper) if start is None else start
    method = ("trf" if is_bounded(lower, upper) else "lm") if method is None else method
    if method != "lm" and (named := kwargs.pop("kwargs", None)):
        raise ValueError(f"curve_fit cannot pass {min(named)!r} on to f; use functools.partial.")
    transposed = method == "lm" and kwargs.pop("col_deriv", False)
    settings = _settings(method, "2-point" if jac is None else jac, kwargs)
    settings.check_start(start, lower, upper)
    if method != "lm":
        settings.check_tolerances()

    check_same_index({"ydata": ydata, "xdata": xdata, "sigma": sigma})
    x, y, kept, used = _read_data(xdata, ydata, check_finite, nan_policy)
    call, first = first_output(partial(_call, f, x), start, (lower, upper), spread=True)
    points = _Points(first, y, kept, used, sigma)
    if method == "lm" and start.size > points.count:
        raise TypeError(
            f"The number of func parameters={start.size} must not exceed the number of data "
            f"points={points.count}."
        )

    def jacobian(params: Array) -> Array:
        with precision():
            matrix = _call(jac, x, *params)  # type: ignore[arg-type]
        return points.weigh_jacobian(np.transpose(matrix) if transposed else matrix, start.size)

    residuals = Residuals(call, points.weigh, points.target, spread=True)
    try:
        run = Run(
            residuals, start, (lower, upper), settings, jacobian if callable(jac) else None,
            traceable=not isinstance(f, Blackbox),
        )  # fmt: skip
    except NotFiniteError as error:
        if method != "lm":
            raise
        # SciPy's 'lm' has no such error, so a script is ready only for a failed fit.
        raise ConvergenceError(f"Optimal parameters not found: {error}") from None
    if run.status != SOLVED:
        raise ConvergenceError(f"Optimal parameters not found: {run.message}")
    names += [f"p[{i}]" for i in range(len(names), start.size)]
    pcov = _covariance(run, points.count, absolute_sigma, np.array(names[: start.size]))
    if not full_output:
        return run.x, pcov
    return run.x, pcov, _information(run, points.rows), run.message, SOLVED


def _call(f: Callable[..., Any], x: Any, *params: Any) -> Any:
    # A model that shifts x in place must not shift it again at each step.
    return f(x.copy() if isinstance(x, np.ndarray) else x, *params)


def _feasible(lower: Array, upper: Array) -> Array:
    """SciPy's start: midway between two bounds, 1 inside a single one, and else 1."""
    low, high = np.isfinite(lower), np.isfinite(upper)
    middle = np.where(low, lower, 0) / 2 + np.where(high, upper, 0) / 2
    return np.select([low & high, low, high], [middle, lower + 1, upper - 1], 1.0)


def _settings(method: str, jac: Any, options: dict[str, Any]) -> Settings:
    """The further keywords are those of `leastsq` for 'lm', and else of `least_squares`."""
    if "args" in options:
        raise ValueError("'args' is not a supported keyword argument; use functools.partial.")
    known = {"ftol", "xtol", "gtol", "maxfev", "epsfcn", "factor", "diag"}
    if method != "lm":
        known = {*Settings.__dataclass_fields__, "maxfev"}
    if unknown := options.keys() - known:
        name = min(unknown)
        hint = " It needs method='trf'." if name in Settings.__dataclass_fields__ else ""
        raise TypeError(f"curve_fit got an unexpected keyword argument {name!r}.{hint}")
    if options.pop("factor", _LEASTSQ_FACTOR) != _LEASTSQ_FACTOR:
        raise ValueError("factor cannot be honoured: the first step has no such bound. Omit it.")
    if "diag" in options:
        options["x_scale"] = options.pop("diag")
    if (epsfcn := options.pop("epsfcn", None)) is not None and epsfcn > EPS:
        options["diff_step"] = np.sqrt(epsfcn)
    options.setdefault("max_nfev", options.pop("maxfev", None) or None)
    return Settings(method=method, jac=jac, **options)


def _read_data(
    xdata: Any, ydata: Any, check_finite: bool | None, nan_policy: str | None
) -> tuple[Any, Array, Array, Array]:
    """x for the model, y, the points of y that are still in x, and those that are to be fitted.

    A point that lacks only its y stays in x, where a convolution or a running sum needs it.
    """
    check_choice("nan_policy", nan_policy, (None, "raise", "omit"))
    check_finite = nan_policy is None if check_finite is None else check_finite

    def read(given: Any, name: str) -> tuple[Array, Array]:
        refuse_unit(given, name)
        try:
            array = as_numbers(given, name)
        except TypeError:
            # SciPy also takes dates and numerals.
            array = np.asarray(given, float)
        masked = np.broadcast_to(masked_entries(given), array.shape)
        bad = ~np.isfinite(array) if check_finite else np.isnan(array) & (nan_policy == "raise")
        if (bad := bad & ~masked).any():
            raise ValueError(
                f"{name} must not contain infs or NaNs, but is {array[bad][0]} at "
                f"{first_position(bad)}. nan_policy='omit' leaves out NaNs."
            )
        return array, masked | np.isnan(array) & (nan_policy == "omit")

    y, no_y = read(ydata, "ydata")
    if not y.size:
        raise ValueError("ydata must not be empty.")
    refuse_unit(xdata, "xdata")
    x, no_x = xdata, np.False_
    if isinstance(xdata, _ARRAYS):
        x, no_x = read(xdata, "xdata")
    elif nan_policy is not None and np.asarray(xdata).dtype.kind == "f":
        no_x = read(xdata, "xdata")[1]
    x, kept = _drop_points(x, no_x, y) if no_x.any() else (x, np.ones(y.shape, bool))
    return x, y, kept, kept & ~no_y


def _drop_points(x: Any, missing: Array, y: Array) -> tuple[Any, Array]:
    """x without the points at which any of it is `missing`, and which points remain."""
    if is_table := hasattr(x, "iloc") and len(x) == y.size:
        missing = missing.T
    if y.ndim != 1 or missing.shape[-1:] != y.shape:
        raise ValueError(
            f"xdata is missing at {first_position(missing)}, which is no point of ydata: their "
            f"shapes are {np.shape(x)} and {y.shape}."
        )
    kept = ~np.asarray(missing.reshape(-1, y.size).any(axis=0))
    return x[kept] if is_table else x[..., kept], kept


class _Points:
    """Turns values in the shape of y into a flat, real, weighted row, zero where y is not used."""

    def __init__(self, first: Array, y: Array, kept: Array, used: Array, sigma: Any) -> None:
        size, shape = int(kept.sum()), y.shape if kept.all() else (int(kept.sum()),)
        is_single = 1 in (first.size, y.size)
        if not is_single and np.squeeze(first).shape != tuple(n for n in shape if n != 1):
            raise ValueError(f"ydata has shape {shape}, but f returns shape {first.shape}.")
        self.is_complex = y.dtype.kind == "c"
        if first.dtype.kind == "c" and not self.is_complex:
            raise TypeError("f returns complex values, but ydata is real. Take .real or abs().")
        self.size = max(size, first.size) if is_single else size
        self.weight, used = _whitener(sigma, used.ravel())
        if not used.any():
            raise ValueError("ydata has no point left to fit: all are missing.")
        kept = kept.ravel()
        self.weight = self.weight[np.ix_(*[kept] * self.weight.ndim)]
        self.used = np.broadcast_to(used[kept], self.size)
        self.rows = np.tile(self.used, 1 + self.is_complex)
        self.count = int(self.rows.sum())
        self.target = self.weigh(y.ravel()[kept])

    def weigh(self, values: Array, columns: tuple[int, ...] = ()) -> Array:
        xp, each = namespace(values), (..., *(None,) * len(columns))
        values = xp.reshape(values, (-1, *columns))
        values = xp.where(self.used[each], values, 0)
        values = self.weight @ values if self.weight.ndim == 2 else self.weight[each] * values
        if self.is_complex:
            return xp.concatenate([values.real, values.imag])
        # Python's power turns complex where NumPy's gives NaN.
        return (
            xp.where(values.imag == 0, values.real, np.nan) if xp.iscomplexobj(values) else values
        )

    def weigh_jacobian(self, matrix: Any, size: int) -> Array:
        if size == 1 or self.size == 1:
            matrix = np.reshape(dense(matrix), (-1, size))
        return self.weigh(dense(read_jacobian(matrix, (self.size, size))), (size,))


def _whitener(sigma: Any, used: Array) -> tuple[Array, Array]:
    """1/sigma `(m,)` or an inverse root `(m, m)` of the covariance, and the points still used."""
    size = used.size
    if sigma is None:
        return np.ones(size), used
    values = as_numbers(sigma, "sigma")
    if values.size > 1 and values.shape == (size, size):
        both, weight = np.ix_(used, used), np.zeros((size, size))
        weight[both] = inverse_cholesky(values[both], "sigma")
        return weight, used
    if values.size not in (1, size) and size > 1:
        raise ValueError(
            f"sigma has incorrect shape {values.shape}; it must be (), {(size,)} or {(size, size)}."
        )
    values, used = np.broadcast_arrays(values.ravel(), used & ~np.ravel(masked_entries(sigma)))
    # SciPy squares sigma, so scripts pass such things as 0.1 * y.
    weight = np.copysign(root_weights(abs(values), None, unused=~used), values)  # type: ignore[arg-type]
    return weight, used & (weight != 0)


def _covariance(run: Run, count: int, absolute: bool, names: Array) -> Array:
    """Rows and columns are zero for a fixed parameter, and infinite for one with no error."""
    fit, loss = run.fit, run.loss
    if loss.kind == "linear" and fit.cov_root is not None:
        cov_root = fit.cov_root
    else:
        moving = fit.roles != Role.FIXED
        columns = loss.row_scales(run.fun)[:, None] * dense(run.slopes) * moving
        lengths = np.linalg.norm(columns, axis=0)
        lengths[lengths == 0] = 1
        _, singular, right = np.linalg.svd(columns / lengths, full_matrices=False)
        rank = min(int(fit.n_obs - fit.dof), np.count_nonzero(singular))
        cov_root = right[:rank].T / singular[:rank] / lengths[:, None]
    dof = count - int(fit.n_obs - fit.dof)
    causes = {
        "the data do not determine {}": fit.roles == Role.UNDETERMINED,
        "the fit ends on the bound of {}": fit.roles == Role.AT_BOUND,
        "no point is left over to measure the noise for {}": (fit.roles == Role.FREE)
        & (dof <= 0 and not absolute),
    }
    unknown, fixed = np.any(list(causes.values()), axis=0), fit.roles == Role.FIXED
    cov_root = np.where((unknown | fixed)[:, None], 0, cov_root)
    if not absolute:
        cov_root = cov_root * noise(np.float64(2 * loss.cost(run.fun)), np.float64(max(dof, 1)))
    if unknown.any():
        why = [text.format(", ".join(names[at])) for text, at in causes.items() if at.any()]
        message = f"Covariance of the parameters could not be estimated: {'; '.join(why)}."
        warnings.warn(message, OptimizeWarning, stacklevel=3)
    return np.where(
        (unknown | unknown[:, None]) & ~(fixed | fixed[:, None]), np.inf, cov_root @ cov_root.T
    )


def _information(run: Run, rows: Array) -> dict[str, Any]:
    """`infodict`. For 'lm' it holds the Jacobian's pivoted QR factors in MINPACK's layout."""
    info = {"fvec": run.fun[rows], "nfev": run.nfev}
    if run.settings.method == "lm":
        q, r, order = scipy.linalg.qr(dense(run.slopes)[rows], mode="economic", pivoting=True)
        fjac = np.pad(r.T, ((0, 0), (0, len(q) - len(r))))
        info |= {"fjac": fjac, "ipvt": order, "qtf": q.T @ info["fvec"]}
        if callable(run.settings.jac):
            info["njev"] = run.nfev
    return info
