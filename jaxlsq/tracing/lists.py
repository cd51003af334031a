"""NumPy's functions, for a model that hands them a list of traced arrays.

NumPy looks for foreign arrays among the arguments, but not inside a list. It would make an array of
objects of `[peak1, peak2]`, and every entry would be traced on its own.
"""

from contextlib import suppress
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import is_traced
from jaxlsq.tracing.numpy_tracer import NumpyTracer, UntraceableError, unwrap

_CONVERSIONS = (np.array, np.asarray, np.asanyarray, np.ascontiguousarray)
_OF_SEQUENCES = frozenset(
    """concatenate stack hstack vstack dstack column_stack block select piecewise choose multi_dot
    lexsort""".split()  # noqa: SIM905
)
"""These do look inside their lists, whose members may differ in shape."""


def _holds_tracers(value: Any) -> bool:
    leaves = jax.tree.leaves(value, is_leaf=lambda leaf: isinstance(leaf, NumpyTracer))
    return is_traced([leaf for leaf in leaves if isinstance(leaf, NumpyTracer)])


def _stacked(value: Any) -> Any:
    is_list = type(value) in (list, tuple) and _holds_tracers(value)
    return NumpyTracer(jnp.asarray(unwrap(value))) if is_list else value


class _Stacking:
    """A function or a ufunc, which gets each such list as one array."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arrays = [*map(_stacked, args)]
        if any(new is not old for new, old in zip(arrays, args, strict=True)):
            # If JAX has no such function, NumPy may still manage with objects.
            with suppress(UntraceableError):
                return self._function(*arrays, **kwargs)
        return self._function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._function, name)
        return _Stacking(member) if name in ("reduce", "accumulate", "outer") else member

    def __eq__(self, other: object) -> bool:
        return self._function == getattr(other, "_function", other)

    def __hash__(self) -> int:
        return hash(self._function)


class _Converting(_Stacking):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        array = _stacked(args[0]) if args else None
        dtype = args[1] if len(args) > 1 else kwargs.get("dtype")
        if not (isinstance(array, NumpyTracer) and is_traced(array)) or np.dtype(dtype).hasobject:
            return self._function(*args, **kwargs)
        dtype = array.dtype if dtype is None else jax.dtypes.canonicalize_dtype(dtype)
        if self._function is not np.array and dtype == array.dtype:
            return array
        return NumpyTracer(jnp.array(array.value, dtype, ndmin=kwargs.get("ndmin", 0)))


def twin_of_function(value: Any) -> Any:
    """For a function of NumPy's; else the value."""
    is_numpys = type(value) is type(np.sum) or any(value is each for each in _CONVERSIONS)
    is_numpys |= type(value) is np.ufunc and vars(np).get(value.__name__) is value
    return _twin(value) if is_numpys and value.__name__ not in _OF_SEQUENCES else value


@cache
def _twin(function: Any) -> _Stacking:
    return (_Converting if function in _CONVERSIONS else _Stacking)(function)
