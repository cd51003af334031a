"""Functions and objects of SciPy's, for a model that is traced.

They have no hook for foreign arrays, as NumPy's have. So the copy of the model that is traced finds
these twins under their names.
"""

import sys
import types
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
from jax import lax

from jaxlsq.arrays import Array, is_traced
from jaxlsq.tracing import lists, splines
from jaxlsq.tracing.distributions import twin_of_distribution
from jaxlsq.tracing.numpy_tracer import UntraceableError, either

LONGEST_DIRECT = 4096
"""Vectors are convolved directly unless both are longer, since an FFT's rounding swamps the tail of
a decay, and keeps a model from the kernel."""
_PADDINGS = {
    **dict.fromkeys(("reflect", "grid-mirror"), "symmetric"),
    **dict.fromkeys(("constant", "grid-constant"), "constant"),
    **dict.fromkeys(("wrap", "grid-wrap"), "wrap"),
    "nearest": "edge",
    "mirror": "reflect",
}
"""NumPy's names for the modes of `scipy.ndimage`."""


def convolve(in1: Array, in2: Array, mode: Any = "full", method: str = "auto") -> Array:
    return _convolved(in1, in2, mode, None, is_direct=method == "direct")


def fftconvolve(in1: Array, in2: Array, mode: Any = "full", axes: Any = None) -> Array:
    return _convolved(in1, in2, mode, axes, is_direct=False)


def _convolved(in1: Array, in2: Array, mode: str, axes: Any, *, is_direct: bool) -> Array:
    from scipy.fft import next_fast_len

    in1, in2 = jnp.asarray(in1), jnp.asarray(in2)
    if in1.ndim != in2.ndim or mode not in ("full", "same", "valid"):
        raise ValueError("A convolution takes arrays of one rank, and is full, same or valid.")
    axes = range(in1.ndim) if axes is None else (np.atleast_1d(axes) % in1.ndim).tolist()
    # Along an axis where one has a single entry, it is broadcast.
    pairs = {a: (in1.shape[a], in2.shape[a]) for a in axes if 1 not in (in1.shape[a], in2.shape[a])}
    if not pairs:
        full = in1 * in2
    elif in1.ndim == 1 and (is_direct or min(pairs[0]) <= LONGEST_DIRECT):
        full = jnp.convolve(in1, in2)
    else:
        is_real = not (jnp.iscomplexobj(in1) or jnp.iscomplexobj(in2))
        there, back = (jnp.fft.rfftn, jnp.fft.irfftn) if is_real else (jnp.fft.fftn, jnp.fft.ifftn)
        sizes, along = [next_fast_len(m + n - 1, real=True) for m, n in pairs.values()], [*pairs]
        full = back(there(in1, sizes, along) * there(in2, sizes, along), sizes, along)

    def kept(axis: int) -> slice:
        m, n = pairs.get(axis, (full.shape[axis], 1))
        count = {"full": m + n - 1, "same": in1.shape[axis], "valid": abs(m - n) + 1}[mode]
        return slice(first := (m + n - 1 - count) // 2, first + count)

    return full[tuple(map(kept, range(in1.ndim)))]


def gaussian_filter1d(
    input: Array,
    sigma: Array,
    axis: int = -1,
    order: int = 0,
    output: None = None,
    mode: str = "reflect",
    cval: Array = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | None = None,
) -> Array:
    """A `sigma` that is fitted may reach as far as the axis is long; beyond that all is NaN."""
    if order or output is not None:
        raise UntraceableError("a Gaussian filter is traced without `order` and `output`")
    rows = jnp.moveaxis(jnp.asarray(input) * 1.0, axis, -1)
    reach: Any = truncate * sigma + 0.5 if radius is None else radius
    most = rows.shape[-1] if is_traced(reach) else int(reach)
    offsets = np.arange(-most, most + 1.0)
    weights = jnp.where(abs(offsets) <= reach, jnp.exp(-0.5 * (offsets / sigma) ** 2), 0)
    weights = weights / jnp.where(reach < most + 1, weights.sum(), jnp.nan)
    filler = {"constant_values": cval} if _PADDINGS[mode] == "constant" else {}
    padded = jnp.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(most, most)], _PADDINGS[mode], **filler)
    return jnp.moveaxis(convolve(padded, weights[(None,) * (rows.ndim - 1)], "valid"), -1, axis)


def gaussian_filter(
    input: Array, sigma: Array, *args: Any, axes: Any = None, **kwargs: Any
) -> Array:
    found = jnp.asarray(input)
    axes = range(found.ndim) if axes is None else np.atleast_1d(axes).tolist()
    is_each = isinstance(sigma, list | tuple) or np.ndim(sigma)
    for axis, width in zip(axes, sigma if is_each else [sigma] * len(axes), strict=True):
        if is_traced(width) or width > 0:
            found = gaussian_filter1d(found, width, axis, *args, **kwargs)
    return found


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


def trapezoid(y: Array, x: Array | None = None, dx: Array = 1.0, axis: int = -1) -> Array:
    return jnp.trapezoid(jnp.asarray(y), None if x is None else jnp.asarray(x), dx, axis)


def _of_matrices(function: Callable[..., Array]) -> Callable[..., Array]:
    """The options that only spare SciPy some work are dropped."""

    def twin(*matrices: Array, **options: Any) -> Array:
        if others := options.keys() - {"overwrite_a", "overwrite_b", "check_finite"}:
            raise UntraceableError(f"{function.__name__} is traced without {', '.join(others)}")
        return function(*map(jnp.asarray, matrices))

    return twin


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "signal.convolve": convolve,
    "signal.fftconvolve": fftconvolve,
    "signal.oaconvolve": fftconvolve,
    "signal.lfilter": lfilter,
    "ndimage.gaussian_filter1d": gaussian_filter1d,
    "ndimage.gaussian_filter": gaussian_filter,
    "integrate.cumulative_trapezoid": cumulative_trapezoid,
    "integrate.trapezoid": trapezoid,
    "interpolate.splev": splines.splev,
    "linalg.solve": _of_matrices(jnp.linalg.solve),
    "linalg.inv": _of_matrices(jnp.linalg.inv),
    "linalg.det": _of_matrices(jnp.linalg.det),
    "linalg.expm": _of_matrices(jax.scipy.linalg.expm),
}
_OBJECTS = {"stats": twin_of_distribution, "interpolate": splines.twin_of_interpolant}
_MODULES = {"numpy", "numpy.linalg", "numpy.fft", "scipy"} | {
    f"scipy.{name.partition('.')[0]}" for name in (*_FUNCTIONS, *_OBJECTS)
}


class Module:
    """Stands for the `original`, with a `twin` for each of its attributes."""

    def __init__(self, original: types.ModuleType, twin: Callable[[Any], Any]) -> None:
        self.original, self._twin = original, twin

    def __getattr__(self, name: str) -> Any:
        return self._twin(getattr(self.original, name))


def twin_of(value: Any) -> Any:
    """What stands for one of these modules, functions or objects; else the value."""
    if isinstance(value, types.ModuleType):
        return Module(value, twin_of) if value.__name__ in _MODULES else value
    is_function = isinstance(value, types.FunctionType)
    package, _, inner = str((value if is_function else type(value)).__module__).partition(".")
    if package != "scipy":
        return lists.twin_of_function(value)
    home = inner.partition(".")[0]
    if is_function and home == "integrate" and value.__name__ in ("odeint", "solve_ivp"):
        # These trace the rates in their turn, so they import this module.
        return getattr(import_module("jaxlsq.ode.scipy_forms"), value.__name__)
    if is_function and (twin := _FUNCTIONS.get(f"{home}.{value.__name__}")):
        return partial(either, value, twin)
    return _OBJECTS[home](sys.modules[f"scipy.{home}"], value) if home in _OBJECTS else value
