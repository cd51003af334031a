"""The splines and tables of `scipy.interpolate`, evaluated at points that are traced.

Each is a piecewise polynomial. SciPy gives the pieces once, from its derivatives at the breaks.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array, is_traced
from jaxlsq.tracing.numpy_tracer import UntraceableError, either

_FITPACK_ENDS = ("extrapolate", "zeros", "raise", "const")


def _piecewise(
    derivative: Callable[[Array, int], Array], knots: Array, degree: int, x: Array, nu: int
) -> Array:
    """The `nu`th derivative, with the axes of x first. The pieces at the ends go on for ever."""
    breaks = np.unique(knots).astype(float)
    starts = breaks[:-1]
    piece = (
        jnp.searchsorted(starts[1:], x, side="right") if len(starts) > 1 else jnp.zeros_like(x, int)
    )
    offset, total = x - jnp.asarray(starts)[piece], jnp.zeros(())
    for order in range(max(degree, nu), nu - 1, -1):
        terms = derivative(starts, min(order, degree)) * (order <= degree)
        step = offset.reshape(offset.shape + (1,) * (terms.ndim - 1))
        total = total * step + jnp.asarray(terms / math.factorial(order - nu))[piece]
    return total


def _filled(values: Array, x: Array, ends: Array, below: Any, above: Any) -> Array:
    x = x.reshape(x.shape + (1,) * (values.ndim - x.ndim))
    return jnp.where(x < ends[0], below, jnp.where(x > ends[-1], above, values))


def _along(values: Array, x: Array, axis: int) -> Array:
    """With the axes of x in place of the one that was interpolated."""
    return jnp.moveaxis(values, range(x.ndim), range(axis, axis + x.ndim))


def _polynomials(spline: Any, x: Array, nu: int = 0, extrapolate: Any = None) -> Array:
    """A `PPoly` or a `BSpline`."""
    if hasattr(spline, "t"):
        degree, knots = spline.k, spline.t[spline.k : len(spline.t) - spline.k]
    elif spline.x[0] < spline.x[-1]:
        degree, knots = len(spline.c) - 1, spline.x
    else:
        raise UntraceableError("its spline has breaks that decrease")
    x, extrapolate = (
        jnp.asarray(x, float),
        spline.extrapolate if extrapolate is None else extrapolate,
    )
    if extrapolate == "periodic":
        x = knots[0] + (x - knots[0]) % (knots[-1] - knots[0])

    def derivative(at: Array, order: int) -> Array:
        return np.moveaxis(spline(at, order, extrapolate=True), spline.axis, 0)

    values = _piecewise(derivative, knots, degree, x, nu)
    values = values if extrapolate else _filled(values, x, knots, np.nan, np.nan)
    return _along(values, x, spline.axis)


def splev(x: Array, tck: Any, der: int = 0, ext: int = 0) -> Array:
    """Where SciPy would raise an error, the value is NaN, so that the step is refused."""
    from scipy import interpolate

    if is_traced(tck):
        raise UntraceableError("its spline depends on a parameter")
    all_knots, _, degree = getattr(tck, "tck", tck)
    knots, x = all_knots[degree : len(all_knots) - degree], jnp.asarray(x, float)
    ends = _FITPACK_ENDS[ext]

    def derivative(at: Array, order: int) -> Array:
        return np.transpose(interpolate.splev(at, tck, order))

    # FITPACK extrapolates a derivative that is asked to be constant.
    at = jnp.clip(x, knots[0], knots[-1]) if ends == "const" and not der else x
    values = _piecewise(derivative, knots, degree, at, der)
    if ends in ("zeros", "raise"):
        values = _filled(values, x, knots, *[0 if ends == "zeros" else np.nan] * 2)
    return _along(values, x, values.ndim - x.ndim)


def _smoothing(spline: Any, x: Array, nu: int = 0, ext: Any = None) -> Array:
    """A `UnivariateSpline`, which shows its degree only by its count of coefficients."""
    inner, terms = spline.get_knots(), spline.get_coeffs()
    degree, ext = len(terms) - len(inner) + 1, spline.ext if ext is None else ext
    tck = np.pad(inner, degree, "edge"), np.pad(terms, (0, degree + 1)), degree
    return splev(x, tck, nu, _FITPACK_ENDS.index(ext) if isinstance(ext, str) else ext)


def _steps(kind: str, knots: Array, y: Array, x: Array) -> Array:
    """A piece holds its own start, so the kinds whose pieces hold their ends are mirrored."""
    way, is_nearest = -1 if kind in ("next", "nearest") else 1, kind.startswith("nearest")
    knots, y, x = way * knots[::way].astype(float), y[::way], way * x
    breaks = np.r_[knots[0], (knots[:-1] + knots[1:]) / 2 if is_nearest else knots[1:], np.inf]
    values = _piecewise(lambda *_: y[np.diff(breaks) > 0], breaks, 0, x, 0)
    return values if is_nearest else _filled(values, x, breaks, np.nan, np.nan)


def _table(table: Any, x: Array) -> Array:
    """An `interp1d`, which keeps its kind to itself."""
    x, y = jnp.asarray(x, float), np.moveaxis(table.y, table.axis, 0)
    if table._kind == "spline":
        values = _polynomials(table._spline, x).reshape(x.shape + y.shape[1:])
    elif table._kind == "linear":
        # Of a repeated x, the last begins the next piece.
        kept = np.diff(table.x) > 0
        terms = y[:-1][kept], (np.diff(y, axis=0)[kept].T / np.diff(table.x)[kept]).T
        values = _piecewise(lambda _, order: terms[order], table.x, 1, x, 0)
    else:
        values = _steps(table._kind, table.x, y, x)
    fill = np.nan if table.bounds_error else table.fill_value
    if not isinstance(fill, str):
        pair: Any = fill if isinstance(fill, tuple) and len(fill) == 2 else (fill, fill)
        values = _filled(values, x, table.x, *map(np.asarray, pair))
    return _along(values, x, table.axis)


class Interpolant:
    def __init__(self, original: Any, evaluate: Callable[..., Array]) -> None:
        self._original, self._evaluate = original, evaluate

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return either(self._original, partial(self._evaluate, self._original), *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._original, name)
        if name in ("derivative", "antiderivative"):
            return lambda *args, **kwargs: Interpolant(member(*args, **kwargs), self._evaluate)
        return member


def twin_of_interpolant(interpolate: Any, value: Any) -> Any:
    """For an object of one of the module's own classes; else the value."""
    kinds: dict[tuple[type, ...], Callable[..., Array]] = {
        (interpolate.PPoly, interpolate.BSpline): _polynomials,
        (interpolate.UnivariateSpline,): _smoothing,
        (interpolate.interp1d,): _table,
    }
    return next((Interpolant(value, f) for k, f in kinds.items() if isinstance(value, k)), value)
