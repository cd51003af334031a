"""Lets a model written with NumPy and `scipy.special` be traced, by forwarding its calls to JAX."""

import opcode
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, partialmethod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array, in_native_order, is_traced
from jaxlsq.tracing import special
from jaxlsq.tracing.assignments import Assignments, places_of


class LongLoopError(ValueError):
    """No other way of tracing the model would do better."""


class UntraceableError(TypeError):
    """The model did something that has no meaning for a value that is not yet known."""


MOST_ASSIGNMENTS = 2_000
"""Unless its loop can be rolled up, each is compiled on its own, which takes about 15 ms."""

_REDUCTIONS: dict[str, Any] = {
    "add": jnp.sum,
    "multiply": jnp.prod,
    "maximum": jnp.max,
    "minimum": jnp.min,
}


_chooser: ContextVar[Callable[["NumpyTracer"], bool] | None] = ContextVar("chooser", default=None)
_is_wrapping = ContextVar("is_wrapping", default=False)


@contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


choosing = partial(_setting, _chooser)
"""Within this, a function of a traced condition says which way a branch on it is to go."""
wrapping = partial(_setting, _is_wrapping)
"""Says whether the function that is being traced was given `NumpyTracer`s."""


def in_present_style(array: Array) -> Any:
    """A result for the function that is being traced, which may use NumPy on it."""
    return wrap(array) if _is_wrapping.get() else array


def _counterpart(function: Any) -> Callable[..., Array]:
    """JAX's function of the same name as a NumPy function or a ufunc."""
    name = function.__name__
    if isinstance(function, np.ufunc):
        if getattr(np, name, None) is not function:
            return special.counterpart(function)
        found = getattr(jnp, name, None)
    else:
        home = {"numpy": jnp, "numpy.fft": jnp.fft, "numpy.linalg": jnp.linalg}
        found = getattr(home.get(function.__module__), name, None)
    if found is None:
        raise UntraceableError(f"JAX has no counterpart of {name}")
    return found


def _is_basic(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return all(
        part is None or part is ... or isinstance(part, int | np.integer | slice) for part in parts
    )


@jax.tree_util.register_pytree_node_class
class NumpyTracer(np.lib.mixins.NDArrayOperatorsMixin):
    """A mutable array around a JAX tracer. A slice is a view, and writes through, as in NumPy.

    It may hold a plain array, such as x. NumPy itself then does the work until a tracer joins in.
    """

    __pandas_priority__ = 5000

    def __init__(self, value: Array, base: "NumpyTracer | None" = None, index: Any = None) -> None:
        self._value, self.base, self._index, self._assignments = value, base, index, 0
        self._held: Assignments | None = None

    @property
    def value(self) -> Array:
        if self._index is not None:
            return self.base._read(self._index)  # type: ignore[union-attr]
        if self._held is None:
            return self._value
        value = self._held.applied()
        if self._held.is_in_own_trace:
            self._value, self._held = value, None
        return value

    def _read(self, index: Any) -> Array:
        places = self._held and places_of(index, self._value.shape)
        if self._held and places and places.keys() >= {*self._held.axes}:
            return self._held.read(places)
        return self.value[index]

    def _count_assignment(self) -> None:
        self._assignments += 1
        if self._assignments > MOST_ASSIGNMENTS:
            raise LongLoopError(
                f"The model assigns to one array over {MOST_ASSIGNMENTS:,} times, which could "
                "take minutes to compile. Write the loop with jax.lax.scan, np.cumsum or "
                "scipy.signal.lfilter; or wrap the model in lsq.blackbox(model)."
            )

    def _assign(self, value: Array) -> None:
        if self.base is None:
            self._count_assignment()
            self._value, self._held = value, None
        elif self._index is None:
            raise UntraceableError("it writes into a reshaped view of an array")
        else:
            self.base[self._index] = value

    def tree_flatten(self) -> tuple[tuple[Array], None]:
        return (self.value,), None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: Any) -> Any:
        # Inside a JAX function the wrapper has no more work to do.
        return leaves[0]

    def __jax_array__(self) -> Array:
        return self.value

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *args: Any, out: Any = None, **kwargs: Any
    ) -> Any:
        args = unwrap(args)
        if not is_traced(args, out, kwargs):
            result = _natively(getattr(ufunc, method), args, kwargs | ({"out": out} if out else {}))
            return out[0] if out else result
        if method == "reduce" and ufunc.__name__ in _REDUCTIONS:
            return _forward(_REDUCTIONS[ufunc.__name__], *args, **({"axis": 0} | kwargs))
        function = _counterpart(ufunc)
        where = kwargs.pop("where", True)
        result = _forward(
            function if method == "__call__" else getattr(function, method), *args, **kwargs
        )
        if out is None:
            return result
        if where is not True:
            result = _forward(jnp.where, where, result, out[0])
        if not isinstance(out[0], NumpyTracer):
            # A plain array cannot hold the result. That is harmless in `total += term`, where
            # Python rebinds the name, and would silently lose the result in `out=total`.
            caller = sys._getframe(1)
            if (
                opcode.opname[caller.f_code.co_code[caller.f_lasti]] != "BINARY_OP"
                and where is True
            ):
                raise UntraceableError("it writes into a NumPy array with out=")
            return result
        if not out[0].ndim:
            return result
        out[0]._assign(jnp.broadcast_to(result.value, out[0].shape))
        return out[0]

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is not np.piecewise and not is_traced(unwrap(args), kwargs):
            return _natively(function, args, kwargs)
        if function is np.piecewise:
            x, conditions, pieces, *rest = args
            pieces = [_with_tracers(f, *rest, **kwargs) if callable(f) else f for f in pieces]
            return _forward(jnp.piecewise, x, conditions, pieces)
        result = _forward(_take if function is np.take else _counterpart(function), *args, **kwargs)
        if function.__name__ in _VIEWS and isinstance(result, NumpyTracer):
            result.base = self
        return result

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        """`np.array([u, v])` cannot be intercepted, so it gets an array of the entries' views."""
        if not is_traced(self):
            return np.array(self.value, dtype, copy=copy)
        if sys._getframe(1).f_globals.get("__name__", "").startswith("scipy."):
            # SciPy would go through the entries one by one, or fail obscurely.
            raise UntraceableError("it calls into SciPy")
        if dtype not in (None, object):
            raise UntraceableError("it stores a value that depends on a parameter in a NumPy array")
        frozen = NumpyTracer(self.value)
        entries = (NumpyTracer(None, frozen, index) for index in np.ndindex(self.shape))
        return np.fromiter(entries, object, self.size).reshape(self.shape)

    def __getitem__(self, index: Any) -> "NumpyTracer":
        if _is_basic(index) and (picked := self._read(index)).ndim:
            return NumpyTracer(picked, self, index if isinstance(index, tuple) else (index,))
        if _is_basic(index):
            return wrap(picked, plain=True)
        value = jnp.asarray(self.value) if is_traced(index) else self.value
        return wrap(value[unwrap(index)], plain=True)

    def __setitem__(self, index: Any, value: Any) -> None:
        index, value = unwrap(index), unwrap(value)
        if not (self._held or is_traced(self, index, value)):
            self.value[index] = value
            return
        if self.base is None and (places := places_of(index, self._value.shape)):
            if self._held is None or self._held.axes != tuple(places):
                self._held = Assignments(self.value, tuple(places))
                self._value = self._held.array
            self._count_assignment()
            self._held.write(places, value)
            return
        value = jnp.asarray(value)
        if isinstance(index, jax.core.Tracer) and index.dtype == bool and not value.ndim:
            self._assign(jnp.where(index, value, self.value))
        else:
            self._assign(jnp.asarray(self.value).at[index].set(value))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if self._held and name in ("shape", "ndim", "size"):
            return getattr(self._value, name)
        if not hasattr(self.value, name) and isinstance(getattr(np, name, None), np.ufunc):
            # A ufunc on an array of objects calls each entry's method of that name.
            return lambda *others: getattr(np, name)(self, *others)
        member = getattr(self.value, name)

        def finish(result: Any) -> Any:
            is_view = name in _VIEWS and isinstance(result, jax.Array)
            return NumpyTracer(result, self) if is_view else wrap(result, plain=True)

        if not callable(member):
            return finish(member)
        if name == "dot":
            return lambda other: np.dot(self, other)
        return lambda *args, **kwargs: finish(member(*unwrap(args), **unwrap(kwargs)))

    def tolist(self) -> Any:
        if not is_traced(self):
            return self.value.tolist()
        return [row.tolist() for row in self] if self.ndim else self

    def __len__(self) -> int:
        return len(self._value if self._held else self.value)

    def __iter__(self) -> Iterator["NumpyTracer"]:
        return (self[i] for i in range(len(self)))

    def _concrete(self, convert: Callable[[Any], Any]) -> Any:
        return convert(self.value)

    def __bool__(self) -> bool:
        choose = _chooser.get()
        return choose(self) if choose and self.size == 1 and is_traced(self) else bool(self.value)

    __float__ = partialmethod(_concrete, float)
    __int__ = partialmethod(_concrete, int)
    __complex__ = partialmethod(_concrete, complex)
    __index__ = partialmethod(_concrete, operator.index)


_VIEWS = frozenset({"T", "reshape", "ravel", "transpose", "squeeze", "real", "imag"})
_ARRAYS = frozenset({"weights", "x", "xp", "fp", "v", "prepend", "append", "to_begin", "to_end"})
"""The keywords by which NumPy's functions are given arrays."""


def _forward(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    args, kwargs = unwrap(args), unwrap(kwargs)
    try:
        return wrap(function(*args, **kwargs))
    except TypeError:
        # NumPy takes a list wherever it takes an array; JAX does not.
        named = {k: v for k, v in kwargs.items() if k in _ARRAYS and isinstance(v, list | tuple)}
        if not (named or any(isinstance(arg, list | tuple) for arg in args)):
            raise
        kwargs |= {name: jnp.asarray(value) for name, value in named.items()}
        arrays = [jnp.asarray(arg) if isinstance(arg, list | tuple) else arg for arg in args]
        return wrap(function(*arrays, **kwargs))


def _take(a: Any, indices: Any, axis: Any = None, out: None = None, mode: str = "raise") -> Array:
    """NumPy's default mode is a subscript, and is checked as one."""
    a, indices = jnp.asarray(a), jnp.asarray(indices)
    if mode != "raise" or out is not None:
        return jnp.take(a, indices, axis, out, mode)
    if axis is None:
        return a.ravel()[indices]
    return a[(slice(None),) * range(a.ndim)[axis] + (indices,)]


def _with_tracers(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Callable[..., Array]:
    return lambda x: unwrap(function(NumpyTracer(x), *args, **kwargs))


def _natively(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    # It may write into an argument, so none is copied.
    args, kwargs = _unwrapped((args, kwargs))
    return wrap(function(*args, **kwargs), plain=True)


def either(
    original: Callable[..., Any], twin: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """A library's own function serves until something depends on a parameter."""
    leaves = jax.tree.leaves((args, kwargs), is_leaf=lambda leaf: isinstance(leaf, NumpyTracer))
    is_wrapped = any(isinstance(leaf, NumpyTracer) for leaf in leaves)
    args, kwargs = unwrap((args, kwargs))
    found = (twin if is_traced(args, kwargs) else original)(*args, **kwargs)
    return wrap(found, plain=True) if is_wrapped else found


def wrap(tree: Any, *, plain: bool = False) -> Any:
    """Put a `NumpyTracer` around each JAX array and, if `plain`, each NumPy array of numbers."""

    def one(leaf: Any) -> Any:
        is_plain = plain and type(leaf) is np.ndarray and leaf.dtype.kind in "biufc"
        return NumpyTracer(leaf) if is_plain or isinstance(leaf, jax.Array) else leaf

    return jax.tree.map(one, tree)


def unwrap(tree: Any) -> Any:
    """The JAX arrays inside each `NumpyTracer`, or array of them; and others as JAX takes them."""
    return jax.tree.map(
        lambda leaf: in_native_order(leaf) if isinstance(leaf, np.ndarray) else leaf,
        _unwrapped(tree),
    )


def _unwrapped(tree: Any) -> Any:
    return jax.tree.map(_unwrap_leaf, tree, is_leaf=lambda x: isinstance(x, NumpyTracer))


def _unwrap_leaf(leaf: Any) -> Any:
    if isinstance(leaf, NumpyTracer):
        return leaf.value
    if hasattr(leaf, "to_numpy"):
        return leaf.to_numpy()
    if not (isinstance(leaf, np.ndarray) and leaf.dtype == object):
        return leaf
    # Entries that are still views of whole arrays are fetched by one gather, not one by one.
    sources: dict[int, tuple[int, Array]] = {}
    positions, size = [], 0
    for entry in leaf.flat:
        is_view = isinstance(entry, NumpyTracer) and bool(entry._index)
        source = entry.base if is_view else entry
        if id(source) not in sources:
            sources[id(source)] = size, jnp.asarray(_unwrap_leaf(source))
            size += sources[id(source)][1].size
        first, array = sources[id(source)]
        positions.append(
            first + (np.ravel_multi_index(entry._index, array.shape) if is_view else 0)
        )
    flat = jnp.concatenate([array.ravel() for _, array in sources.values()])
    in_order = positions == list(range(size))
    return (flat if in_order else flat[np.array(positions)]).reshape(leaf.shape)
