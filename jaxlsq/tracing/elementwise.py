"""A NumPy function of one point at a time, as an operation that can be traced and differentiated.

Compiled code calls back into it once for all the points of a tile, so its values are its own.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array
from jaxlsq.tracing.guarded import product

STEP = 1e-3
"""Of five-point differences, which then lose about as much to rounding as to truncation."""
REMEMBERED = 256


def _as_bits(array: Array) -> Array:
    """JAX would round float64 on its way through a thread that is in 32-bit mode."""
    parts = [array.real, array.imag] if jnp.iscomplexobj(array) else [array]
    return lax.bitcast_convert_type(jnp.stack(parts, -1), jnp.uint32).reshape(*array.shape, -1)


def _from_bits(bits: Array, dtype: np.dtype) -> Array:
    real = np.finfo(dtype).dtype
    words = bits.reshape(*bits.shape[:-1], -1, *[2] * (real.itemsize == 8))
    parts = lax.bitcast_convert_type(words, real)
    return lax.complex(parts[..., 0], parts[..., 1]) if dtype.kind == "c" else parts[..., 0]


def _widened(array: np.ndarray) -> np.ndarray:
    return array.astype({"f": float, "c": complex}.get(array.dtype.kind, int))


@lru_cache(maxsize=REMEMBERED)
def _on_bits(function: Callable[..., Any], types: tuple[np.dtype, ...]) -> Callable[..., Any]:
    """The last of the `types` is the result's. Equal calls share this, and so their code."""

    def call(*bits: Array) -> np.ndarray:
        arrays = (np.array(b, order="C").view(t)[..., 0] for b, t in zip(bits, types, strict=False))
        with np.errstate(all="ignore"):
            found = function(*map(_widened, arrays))
            return np.array(found, types[-1], order="C")[..., None].view(np.uint32)

    return call


@lru_cache(maxsize=REMEMBERED)
def _differenced(function: Callable[..., Any], index: int) -> Callable[..., Any]:
    """The slope in one argument. Of several steps, each point takes that of the least error."""

    def slope(*args: Array) -> Array:
        size = abs(args[index])
        best, least = np.nan * size, np.full(size.shape, np.inf)

        def at(offset: Array) -> Array:
            return function(*args[:index], args[index] + offset, *args[index + 1 :])

        for step in STEP * np.array([size, 1 + 0 * size, np.minimum(size, 1) / 30]):
            ends = [at(k * step) for k in (1, -1, 2, -2)]
            near, far = (ends[0] - ends[1]) / (2 * step), (ends[2] - ends[3]) / (4 * step)
            truncation = abs(near - far) ** 2 / (abs(near) + abs(far) + np.finfo(float).tiny)
            error = truncation + np.finfo(float).eps * sum(map(abs, ends)) / step
            best = np.where(error < least, near + (near - far) / 3, best)
            least = np.fmin(error, least)
        return best

    return slope


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _called(function: Callable[..., Any], slopes: Any, *args: Array) -> Array:
    with np.errstate(all="ignore"):
        kind = np.asarray(function(*(_widened(np.ones(1, a.dtype)) for a in args))).dtype
    dtype = jnp.result_type(complex if kind.kind == "c" else float)
    shape = jax.ShapeDtypeStruct((*args[0].shape, dtype.itemsize // 4), jnp.uint32)
    call = _on_bits(function, (*(a.dtype for a in args), dtype))
    bits = jax.pure_callback(call, shape, *map(_as_bits, args), vmap_method="broadcast_all")
    return _from_bits(bits, dtype)


def _called_jvp(function: Any, slopes: Any, args: Any, tangents: Any) -> tuple[Array, Array]:
    out, known = _called(function, slopes, *args), dict(slopes)
    terms = [
        product(t, known[i](*args) if i in known else _called(_differenced(function, i), (), *args))
        for i, t in enumerate(tangents)
        if not isinstance(t, jax.custom_derivatives.SymbolicZero)
    ]
    return out, sum(terms[1:], terms[0]).astype(out.dtype)


_called.defjvp(_called_jvp, symbolic_zeros=True)


def elementwise(
    function: Callable[..., Any], args: Sequence[Array], slopes: dict[int, Any] | None = None
) -> Array:
    """`function(*args)`. `slopes` has its derivatives by some arguments; others are differences."""
    # An order stays a whole number, which some functions insist on.
    arrays = jnp.broadcast_arrays(
        *(a if a.dtype.kind in "fc" else a.astype(np.int32) for a in map(jnp.asarray, args))
    )
    return _called(function, tuple((slopes or {}).items()), *arrays)
