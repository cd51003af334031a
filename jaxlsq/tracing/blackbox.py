"""Models that cannot be traced: compiled code calls back into Python for their values."""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxlsq import buffers
from jaxlsq.arrays import Array, float_type, is_traced, on_host, precision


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
        self.error: BaseException | None = None
        with jax.core.eval_context(), np.errstate(all="ignore"):
            outs = [np.asarray(out) for out in function(*probe)]
        self.like = tuple((out.shape, np.iscomplexobj(out)) for out in outs)
        self.number = next(_numbers) % 2**31
        _live[self.number] = self

    def __call__(self, *args: Array) -> list[Array]:
        number, keep = np.array([self.number], np.int32), self if self.traced else None
        args = tuple(map(jnp.asarray, args))
        return _call.bind(number, *args, like=self.like, real=float_type(), batch=(), keep=keep)

    def fill(self, outs: list[np.ndarray], args: list[np.ndarray], batch: tuple[int, ...]) -> None:
        """Every array has the `batch` axes in front."""
        with precision(), np.errstate(all="ignore"):
            for at in itertools.product(*map(range, batch)):
                found = self._values([arg[at] for arg in args])
                for i, (out, (shape, is_complex)) in enumerate(zip(outs, self.like, strict=True)):
                    values = np.asarray(np.nan) if found is None else np.reshape(found[i], shape)
                    if values.dtype.kind == "c" and not is_complex:
                        # Python's power turns complex where NumPy's gives NaN.
                        values = np.where(values.imag == 0, values.real, np.nan)
                    out[at] = values

    def _values(self, args: list[Array]) -> list[Array] | None:
        try:
            return None if self.error else self.function(*args)
        except (ArithmeticError, ValueError):
            return None
        except BaseException as error:
            # Raising through compiled code would bury it; the caller raises it afterwards.
            if self.traced:
                raise
            self.error = error
            return None


def _outputs(*_: Any, like: Any, real: np.dtype, batch: tuple[int, ...], keep: Any) -> list[Any]:
    """`like` has each one's shape, and whether it is complex."""
    kinds = real, np.result_type(real, np.complex64)
    return [jax.core.ShapedArray(batch + shape, kinds[is_complex]) for shape, is_complex in like]


def _fill(outs: list[np.ndarray], number: Any, args: Any, form: dict[str, Any]) -> None:
    copies = [np.asarray(arg).astype(form["real"]) for arg in args]
    _live[np.asarray(number).item(0)].fill(outs, copies, form["batch"])


def _in_place(*args: Array, **form: Any) -> list[Array]:
    """On the CPU's own buffers, which spares the copies that take longer than a small model."""

    def call(_: Any, outs: list[Any], number: Any, *args: Any) -> None:
        _fill([*map(np.asarray, outs)], number, args, form)

    return buffers.on_buffers(call, _outputs(**form))(*args)


def _by_copies(*args: Array, **form: Any) -> list[Array]:
    types, real = _outputs(**form), form["real"]

    def call(number: Array, *args: Array) -> list[Array]:
        _fill(outs := [np.empty(each.shape, each.dtype) for each in types], number, args, form)
        return [out.reshape(-1).view(real) for out in outs]

    sizes = (each.size * each.dtype.itemsize // real.itemsize for each in types)
    found = on_host(call, [jax.ShapeDtypeStruct((size,), real) for size in sizes], *args)
    return [a.view(each.dtype).reshape(each.shape) for a, each in zip(found, types, strict=True)]


def _mapped(args: Any, axes: Any, *, batch: tuple[int, ...], **form: Any) -> Any:
    count = next(a.shape[axis] for a, axis in zip(args, axes, strict=True) if axis is not None)
    rows = [batching.bdim_at_front(a, axis, count) for a, axis in zip(args, axes, strict=True)]
    outs = _call.bind(*rows, batch=(count, *batch), **form)
    return outs, [0] * len(outs)


def _refuse(*_: Any, **__: Any) -> Any:
    raise TypeError("A black box has no derivative.")


# To the back ends it is what JAX's primitive of this name is. `keep` holds a callback alive.
_call = Primitive("pure_callback")
_call.multiple_results = True
_call.def_abstract_eval(_outputs)
_call.def_impl(_by_copies)
ad.primitive_jvps[_call] = _refuse
batching.primitive_batchers[_call] = _mapped
mlir.register_lowering(_call, mlir.lower_fun(_by_copies))
if buffers.EXISTS:
    mlir.register_lowering(_call, mlir.lower_fun(_in_place), "cpu")


def probe_value(value: Array) -> Array:
    """A plain value at which to learn the shape of a black box's output."""
    return np.ones(value.shape) if is_traced(value) else np.array(value, float)[()]
