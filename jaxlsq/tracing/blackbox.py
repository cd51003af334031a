"""Models that cannot be traced: compiled code calls back into Python for their values."""

import functools
import itertools
import math
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array, is_traced, precision
from jaxlsq.tracing.guarded import without_derivative


class Blackbox:
    """A function marked by `blackbox`. It can still be called as before."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def _snapshot(self, copy: Callable[[Any], Any]) -> "Blackbox":
        return Blackbox(copy(self.function))


def blackbox(model: Callable[..., Any]) -> Blackbox:
    """Mark a model, or a residual function, to be fitted by finite differences.

    It is called with plain NumPy values, one fit at a time, so it may branch, use `math` or call
    any library. An `ArithmeticError` or `ValueError` at a trial point refuses that step.
    """
    if not callable(model):
        raise TypeError(f"blackbox takes a function, not {model!r:.60}.")
    return Blackbox(model)


_numbers = itertools.count()
_live: weakref.WeakValueDictionary[int, "Callback"] = weakref.WeakValueDictionary()


class Callback:
    """`function(*arrays) -> list of arrays` as an operation that can be traced.

    Eager fits reach it by a number that is data to the compiled code, so that all black boxes of
    one shape share that code. The caller must then keep this object alive.
    """

    def __init__(self, function: Callable[..., list], probe: list[Array], traced: bool) -> None:
        self.function, self.traced = function, traced
        self.shapes = list(map(np.shape, probe))
        self.error: BaseException | None = None
        with jax.core.eval_context(), np.errstate(all="ignore"):
            self.like = [np.asarray(out) for out in function(*probe)]
        self.number = next(_numbers) % 2**31
        _live[self.number] = self

    def __call__(self, *args: Array) -> list[Array]:
        dtype = jnp.result_type(float)
        size = sum(out.size * (1 + np.iscomplexobj(out)) for out in self.like)
        # JAX's cost for a call is mostly that of each argument, so they travel as one.
        packed = jnp.concatenate([jnp.ravel(jnp.asarray(a, dtype)) for a in args])
        # Without this refusal, autodiff would take the bits below to be constant, with zero slope.
        packed = without_derivative("A black box has no derivative.", packed)
        # JAX would round float64 on its way through a thread that is in 32-bit mode: send bits.
        bits = lax.bitcast_convert_type(packed, jnp.uint32).ravel()
        words = dtype.itemsize // 4
        message = jnp.concatenate([np.array([self.number, words], np.uint32), bits])
        shape = jax.ShapeDtypeStruct((size, words), jnp.uint32)
        callback = functools.partial(_dispatch, keep=self) if self.traced else _dispatch
        out = jax.pure_callback(callback, shape, message, vmap_method="sequential")
        flat = lax.bitcast_convert_type(out, dtype).reshape(size)
        outs = []
        for like in self.like:
            part, flat = jnp.split(flat, [like.size * (1 + np.iscomplexobj(like))])
            part = lax.complex(part[::2], part[1::2]) if np.iscomplexobj(like) else part
            outs.append(part.reshape(like.shape))
        return outs

    def evaluate(self, packed: np.ndarray) -> np.ndarray:
        pieces = np.split(packed, np.cumsum([*map(math.prod, self.shapes[:-1])], dtype=int))
        args = [piece.reshape(shape)[()] for piece, shape in zip(pieces, self.shapes, strict=True)]
        try:
            with precision(), np.errstate(all="ignore"):
                outs = None if self.error else self.function(*args)
        except (ArithmeticError, ValueError):
            outs = None
        except BaseException as error:
            # Raising through compiled code would bury it; the caller raises it afterwards.
            if self.traced:
                raise
            outs, self.error = None, error
        parts = [
            _real_parts(np.full(like.shape, np.nan) if outs is None else outs[i], like)
            for i, like in enumerate(self.like)
        ]
        return np.concatenate(parts).astype(packed.dtype)[:, None].view(np.uint32)


def _real_parts(out: Any, like: np.ndarray) -> np.ndarray:
    out = np.ravel(out)
    if np.iscomplexobj(like):
        return out.astype(complex).view(float)
    # Python's power turns complex where NumPy's gives NaN.
    return np.where(out.imag == 0, out.real, np.nan)


def _dispatch(message: Array, keep: Callback | None = None) -> np.ndarray:
    """The `message` has the callback's number, the words in a float, and the arguments' bits."""
    (number, words), bits = np.split(np.asarray(message), [2])
    return _live[int(number)].evaluate(bits.copy().view(f"f{4 * words}"))


def probe_value(value: Array) -> Array:
    """A plain value at which to learn the shape of a black box's output."""
    return np.ones(value.shape) if is_traced(value) else np.array(value, float)[()]
