"""A copy of the user's function that later changes to its globals and closures do not reach.

A result must go on predicting with the model that was fitted. The copy also escapes two of JAX's
caches, which go by object identity: a jitted helper or a loop body would keep the globals of its
first trace, and a NumPy array keeps the precision in which a live jitted function first saw it.
"""

import copy
import sys
import sysconfig
import types
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

LARGEST_ARRAY = 2**20
"""Larger arrays are viewed, not copied: a model may name a whole data set and use one row."""
LARGEST_CONTAINER = 256
DEEPEST = 8

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_JITTED = type(jax.jit(abs))


def snapshot(value: Any) -> Any:
    """Copy the user's own functions, objects and arrays that `value` reaches."""
    return _copy(value, {}, DEEPEST)


def is_library(filename: str) -> bool:
    """Whether code in this file is an installed package's, or this package's."""
    return filename.startswith((*_LIBRARIES, __file__.rpartition("problem")[0], "<frozen"))


def _copy(value: Any, seen: dict[int, Any], depth: int) -> Any:
    if id(value) in seen or not depth:
        return seen.get(id(value), value)
    inner = partial(_copy, seen=seen, depth=depth - 1)
    kind = type(value)
    if kind is np.ndarray:
        return seen.setdefault(
            id(value), value.copy() if value.size <= LARGEST_ARRAY else value[...]
        )
    if kind in (tuple, list, dict) and len(value) <= LARGEST_CONTAINER:
        items = list(map(inner, value.values() if kind is dict else value))
        return dict(zip(value, items, strict=True)) if kind is dict else kind(items)
    if hasattr(kind, "_snapshot"):
        # A sum or product of ready models, which may hold a function of the user's.
        return value._snapshot(inner)
    if kind is partial:
        return partial(inner(value.func), *inner(value.args), **inner(value.keywords))
    if kind is types.MethodType:
        return types.MethodType(inner(value.__func__), inner(value.__self__))
    if kind is _JITTED and _is_users(value.__wrapped__):
        return inner(value.__wrapped__)
    if kind is types.FunctionType:
        return _copy_function(value, seen, inner) if _is_users(value) else value
    if kind is types.SimpleNamespace or (_is_users_class(kind) and hasattr(value, "__dict__")):
        twin = seen[id(value)] = copy.copy(value)
        if twin is not value:
            vars(twin).update(inner(dict(vars(value))))
        return twin
    return value


def _is_users(function: Any) -> bool:
    code = getattr(function, "__code__", None)
    return code is not None and not is_library(code.co_filename)


def _is_users_class(kind: type) -> bool:
    if issubclass(kind, type) or kind.__module__ == "builtins":
        return False
    module = sys.modules.get(kind.__module__)
    filename = getattr(module, "__file__", None)
    return not is_library(filename) if filename else kind.__module__ == "__main__"


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


def _copy_function(function: Any, seen: dict[int, Any], inner: Any) -> Any:
    scope = dict(function.__globals__)
    cells = tuple(types.CellType() for _ in function.__closure__ or ())
    twin = seen[id(function)] = types.FunctionType(function.__code__, scope, closure=cells)
    twin.__name__, twin.__qualname__ = function.__name__, function.__qualname__
    twin.__defaults__ = inner(function.__defaults__)
    twin.__kwdefaults__ = inner(function.__kwdefaults__)
    vars(twin).update(vars(function))
    for name in scope.keys() & set(_global_names(function.__code__)):
        scope[name] = inner(scope[name])
    for cell, original in zip(cells, function.__closure__ or (), strict=True):
        if original != types.CellType():
            cell.cell_contents = inner(original.cell_contents)
    return twin
