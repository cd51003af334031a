"""Functions of `scipy.signal`, `scipy.integrate` and `scipy.stats`, for a model that is traced.

They have no hook for foreign arrays, as NumPy's have. So the copy of the model that is traced finds
these twins under their names.
"""

import math
import sys
import types
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxlsq.arrays import Array, is_traced
from jaxlsq.tracing.elementwise import elementwise
from jaxlsq.tracing.numpy_tracer import NumpyTracer, UntraceableError, unwrap, wrap


def convolve(in1: Array, in2: Array, mode: Any = "full", method: str = "auto") -> Array:
    """Vectors are convolved directly, since an FFT's rounding swamps the tail of a decay."""
    in1, in2 = jnp.asarray(in1), jnp.asarray(in2)
    if in1.ndim != 1 or in2.ndim != 1:
        return jax.scipy.signal.fftconvolve(in1, in2, mode)
    if mode != "same":
        return jnp.convolve(in1, in2, mode)
    return jnp.convolve(in1, in2)[(len(in2) - 1) // 2 :][: len(in1)]


def fftconvolve(in1: Array, in2: Array, mode: Any = "full", axes: Any = None) -> Array:
    if axes is None:
        return convolve(in1, in2, mode)
    return jax.scipy.signal.fftconvolve(jnp.asarray(in1), jnp.asarray(in2), mode, axes)


def lfilter(b: Array, a: Array, x: Array, axis: int = -1, zi: Array | None = None) -> Any:
    """In the transposed direct form, whose state is SciPy's `zi`."""
    b, a, x = (jnp.atleast_1d(jnp.asarray(each)) * 1.0 for each in (b, a, x))
    order, x = max(len(a), len(b)) - 1, jnp.moveaxis(x, axis, 0)
    b, a = (
        jnp.pad(c, (0, order + 1 - len(c))).reshape(-1, *[1] * (x.ndim - 1)) / a[0] for c in (b, a)
    )
    state = jnp.zeros((order + 1, *x.shape[1:]), jnp.result_type(a, b, x))
    if zi is not None:
        state = state.at[:order].set(jnp.moveaxis(jnp.asarray(zi), axis, 0))

    def step(state: Array, value: Array) -> tuple[Array, Array]:
        out = state[0] + b[0] * value
        return jnp.concatenate([(state + b * value - a * out)[1:], 0 * state[-1:]]), out

    state, y = lax.scan(step, state, x)
    y = jnp.moveaxis(y, 0, axis)
    return y if zi is None else (y, jnp.moveaxis(state[:order], 0, axis))


def cumulative_trapezoid(
    y: Array, x: Array | None = None, dx: Array = 1.0, axis: int = -1, initial: Any = None
) -> Array:
    y = jnp.moveaxis(jnp.asarray(y), axis, -1)
    if x is not None:
        x = jnp.asarray(x)
        dx = jnp.diff(x if x.ndim == 1 else jnp.moveaxis(x, axis, -1))
    total = jnp.cumsum(dx * (y[..., 1:] + y[..., :-1]) / 2, axis=-1)
    if initial is not None:
        total = jnp.concatenate([jnp.zeros_like(total[..., :1]), total], axis=-1)
    return jnp.moveaxis(total, -1, axis)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "signal.convolve": convolve,
    "signal.fftconvolve": fftconvolve,
    "signal.oaconvolve": fftconvolve,
    "signal.lfilter": lfilter,
    "integrate.cumulative_trapezoid": cumulative_trapezoid,
    "integrate.trapezoid": jnp.trapezoid,
}


def _normal(z: Array) -> Array:
    return jnp.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)


def _if_positive(density: Callable[..., Array]) -> Callable[..., Array]:
    return lambda z, *shapes: jnp.where(z > 0, density(jnp.where(z > 0, z, 1), *shapes), 0)


def _normal_below(z: Array) -> Array:
    return lax.erfc(-z / math.sqrt(2)) / 2


_STANDARD: dict[tuple[str, str], Callable[..., Array]] = {
    ("norm", "pdf"): _normal,
    ("norm", "cdf"): _normal_below,
    ("norm", "sf"): lambda z: _normal_below(-z),
    ("cauchy", "pdf"): lambda z: 1 / (math.pi * (1 + z**2)),
    ("laplace", "pdf"): lambda z: jnp.exp(-abs(z)) / 2,
    ("logistic", "pdf"): lambda z: lax.logistic(z) * lax.logistic(-z),
    ("logistic", "cdf"): lax.logistic,
    ("expon", "pdf"): lambda z: jnp.where(z >= 0, jnp.exp(-abs(z)), 0),
    ("skewnorm", "pdf"): lambda z, a: 2 * _normal(z) * _normal_below(a * z),
    ("lognorm", "pdf"): _if_positive(
        lambda z, s: _normal(jnp.log(z) / s) / (jnp.where(s > 0, s, jnp.nan) * z)
    ),
}
"""These are written out, so that a kernel can take them. SciPy is called back for the others."""
_METHODS = ("pdf", "logpdf", "cdf", "logcdf", "sf", "logsf", "pmf", "logpmf")


def _either(
    original: Callable[..., Any], twin: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """SciPy's own function serves until something depends on a parameter."""
    leaves = jax.tree.leaves((args, kwargs), is_leaf=lambda leaf: isinstance(leaf, NumpyTracer))
    is_wrapped = any(isinstance(leaf, NumpyTracer) for leaf in leaves)
    args, kwargs = unwrap((args, kwargs))
    found = (twin if is_traced(args, kwargs) else original)(*args, **kwargs)
    return wrap(found, plain=True) if is_wrapped else found


@cache
def _method(distribution: Any, name: str) -> Callable[..., Any]:
    return lambda *args: getattr(distribution, name)(*args)


def _of_distribution(distribution: Any, name: str, x: Array, *args: Any, **kwargs: Any) -> Array:
    shapes = distribution.shapes.replace(",", " ").split() if distribution.shapes else []
    names = [*shapes, "loc", *["scale"] * hasattr(distribution, "pdf")]
    given = {"loc": 0.0, "scale": 1.0} | dict(zip(names, args, strict=False)) | kwargs
    if len(args) > len(names) or given.keys() != {*names, "scale"}:
        raise TypeError(f"{distribution.name}.{name} takes x and {', '.join(names)}.")
    scale = jnp.where(given["scale"] > 0, given["scale"], jnp.nan)
    operands = [(jnp.asarray(x) - given["loc"]) / scale, *(given[shape] for shape in shapes)]
    formula = _STANDARD.get((distribution.name, name))
    found = formula(*operands) if formula else elementwise(_method(distribution, name), operands)
    return found / scale if name == "pdf" else found - jnp.log(scale) if name == "logpdf" else found


class _Distribution:
    """One of `scipy.stats`; if it has been called, then frozen with those arguments."""

    def __init__(self, distribution: Any, *args: Any, **kwargs: Any) -> None:
        self._distribution, self._args, self._kwargs = distribution, args, kwargs

    def __call__(self, *args: Any, **kwargs: Any) -> "_Distribution":
        return _Distribution(self._distribution, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if not callable(original := getattr(self._distribution, name)):
            return original

        def twin(*args: Any, **kwargs: Any) -> Array:
            if name not in _METHODS:
                raise UntraceableError(f"there is no traced form of {name} in scipy.stats")
            return _of_distribution(self._distribution, name, *args, **kwargs)

        return lambda *a, **k: _either(original, twin, *a, *self._args, **k, **self._kwargs)


class _Module:
    def __init__(self, module: types.ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return twin_of(getattr(self._module, name))


def twin_of(value: Any) -> Any:
    """What stands for one of these modules, functions or distributions; else the value."""
    if isinstance(value, types.ModuleType):
        has_twins = value.__name__ in ("scipy", "scipy.signal", "scipy.integrate", "scipy.stats")
        return _Module(value) if has_twins else value
    stats = sys.modules.get("scipy.stats")
    if stats and isinstance(value, stats.rv_continuous | stats.rv_discrete):
        return _Distribution(value) if getattr(stats, value.name, None) is value else value
    if isinstance(value, types.FunctionType) and (value.__module__ or "").startswith("scipy."):
        twin = _FUNCTIONS.get(f"{value.__module__.split('.')[1]}.{value.__name__}")
        return partial(_either, value, twin) if twin else value
    return value
