"""Copies of the user's function, with the globals, closures and objects that it reaches.

A result must go on predicting with the model that was fitted, so it keeps a `snapshot`. The fit
itself traces a lighter copy, `refreshed`, to escape two of JAX's caches that go by object identity:
a jitted helper or a loop body would keep the globals of its first trace, and a NumPy array keeps
the precision in which a live jitted function first saw it.
"""

import copy
import dis
import operator
import sys
import sysconfig
import types
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlsq.tracing.scipy_twins import twin_of

LARGEST_ARRAY = 2**20
"""Larger arrays are viewed, not copied: a model may name a whole data set and use one row."""
LARGEST_CONTAINER = 256
DEEPEST = 8

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_IMMUTABLE = (int, float, str, type, types.ModuleType, types.NoneType)
_JITTED = type(jax.jit(abs))


def snapshot(value: Any) -> Any:
    """Copy the user's own functions, objects, containers and arrays that `value` reaches."""
    return _Copier(everything=True)(value)


def refreshed(value: Any) -> Any:
    """Copy only arrays and functions, and what holds them; a model's own counter still counts."""
    return _Copier(everything=False)(value)


class Habits(NamedTuple):
    """What the user's own code in a model does, as far as can be told without running it."""

    has_code: bool = False
    uses_jax: bool = False
    writes_in_place: bool = False


def for_tracing(value: Any) -> tuple[Any, Habits]:
    """`refreshed`, with twins in place of the functions of SciPy's that have them."""
    copier = _Copier(everything=False, twins=True)
    twin, reached = copier(value), [original for original, _ in copier.seen.values()]
    codes = [
        each.__code__ for each in reached if type(each) is types.FunctionType and _is_users(each)
    ]
    return twin, Habits(bool(codes), any(map(_is_jax, reached)), any(map(_writes_in_place, codes)))


def _is_jax(value: Any) -> bool:
    is_module = isinstance(value, types.ModuleType)
    home = value.__name__ if is_module else type(value).__module__
    if type(value) is types.FunctionType:
        home = value.__module__ or ""
    return home.partition(".")[0] in ("jax", "jaxlib", "diffrax", "equinox")


def _writes_in_place(code: types.CodeType) -> bool:
    operators = (op.argrepr for op in dis.get_instructions(code) if op.opname == "BINARY_OP")
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return any(name.endswith("=") for name in operators) or any(map(_writes_in_place, inner))


def is_library(filename: str) -> bool:
    """Whether code in this file is an installed package's, or this package's."""
    return filename.startswith((*_LIBRARIES, __file__.rpartition("tracing")[0], "<frozen"))


class _Copier:
    def __init__(self, everything: bool, twins: bool = False) -> None:
        self.everything, self.twins, self.depth = everything, twins, 0
        self.seen: dict[int, tuple[Any, Any]] = {}

    def __call__(self, value: Any) -> Any:
        if id(value) in self.seen:
            return self.seen[id(value)][1]
        if self.twins and (
            (twin := twin_of(value)) is not value or type(value) is types.ModuleType
        ):
            return self._note(value, twin)
        if self.depth == DEEPEST or isinstance(value, _IMMUTABLE):
            return value
        self.depth += 1
        twin = self._note(value, self._copy(value))
        self.depth -= 1
        return twin

    def _note(self, value: Any, twin: Any) -> Any:
        # The original is held too, so that its id is not used again.
        self.seen[id(value)] = value, twin
        return twin

    def _copy(self, value: Any) -> Any:
        kind = type(value)
        if kind is np.ndarray:
            return value.copy() if value.size <= LARGEST_ARRAY else value[...]
        if kind in (tuple, list, dict) and len(value) <= LARGEST_CONTAINER:
            old = list(value.values() if kind is dict else value)
            new = list(map(self, old))
            if not self.everything and all(map(operator.is_, old, new)):
                return value
            return dict(zip(value, new, strict=True)) if kind is dict else kind(new)
        if hasattr(kind, "_snapshot"):
            # A wrapper of this package's, which may hold a function of the user's.
            return value._snapshot(self)
        if kind is partial:
            return partial(self(value.func), *self(value.args), **self(value.keywords))
        if kind is types.MethodType:
            return types.MethodType(self(value.__func__), self(value.__self__))
        if kind is _JITTED and _is_users(value.__wrapped__):
            return self(value.__wrapped__)
        if kind is types.FunctionType:
            return self._copy_function(value) if _is_users(value) else value
        if kind is types.SimpleNamespace or (_is_users_class(kind) and hasattr(value, "__dict__")):
            self._note(value, value)
            if (state := self(vars(value))) is not vars(value):
                twin = copy.copy(value)
                vars(twin).update(state if twin is not value else {})
                return twin
        return value

    def _copy_function(self, function: Any) -> Any:
        self._note(function, function)
        scope, code = function.__globals__, function.__code__
        used = {name: scope[name] for name in _global_names(code) if name in scope}
        if (copies := self(used)) is not used:
            scope = scope | copies
        cells = tuple(map(self._copy_cell, function.__closure__ or ()))
        twin = types.FunctionType(
            code, scope, function.__name__, self(function.__defaults__), cells
        )
        twin.__qualname__, twin.__kwdefaults__ = (
            function.__qualname__,
            self(function.__kwdefaults__),
        )
        vars(twin).update(vars(function))
        return twin

    def _copy_cell(self, cell: types.CellType) -> types.CellType:
        try:
            contents = cell.cell_contents
        except ValueError:
            return cell
        twin = self(contents)
        return types.CellType(twin) if self.everything or twin is not contents else cell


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
