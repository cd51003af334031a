"""A key that is equal for two calls only if tracing them is sure to give the same program.

It holds a function's code and, by value, all that the code can reach. Whatever is not understood,
such as an object of the user's, a file or a random generator, gives no key, and the function is
then traced again. So a small fit that is repeated skips the trace, and no answer is ever stale.
"""

import builtins
import sys
import types
from collections.abc import Hashable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from jaxlsq.tracing.reach import JITTED, is_library, reading

MOST_BYTES = 2**22
"""Of arrays. Beside a fit of more data, tracing costs little."""
MOST_VALUES = 2_000

_PURE_BUILTINS = {
    name: vars(builtins)[name]
    for name in """abs all any bool complex dict divmod enumerate float int isinstance len list map
    max min pow range reversed round slice sorted sum tuple zip""".split()  # noqa: SIM905
}
_PURE_MODULES = """numpy jax.numpy scipy.special math cmath numpy.fft numpy.linalg scipy
    scipy.constants jax jax.lax jax.nn jax.numpy.fft jax.numpy.linalg jax.scipy
    jax.scipy.special scipy.integrate jaxlsq.odes""".split()  # noqa: SIM905
_IMPURE = frozenset(
    """load loadtxt genfromtxt fromfile fromregex memmap empty empty_like ndarray datetime64 geterr
    pure_callback ctypes format format_map""".split()  # noqa: SIM905
)
"""What those modules have whose result depends on more than its arguments; and the methods of
text that read attributes by names which are not in the code."""
_SOLVERS = ("diffrax", "lineax", "optimistix")
"""Packages whose functions are pure, and whose objects are frozen. They take seconds to trace."""


class _UnknownError(Exception):
    pass


def fingerprint(value: Any) -> Hashable | None:
    reader = _Reader()
    try:
        return reader(value), reader.attributes(), reader.bytes
    except (_UnknownError, RecursionError):
        return None


def held(key: Any) -> int:
    """The bytes of the arrays in a fingerprint."""
    return key[-1]


@lru_cache(maxsize=256)
def _is_legible(code: types.CodeType) -> bool:
    """Whether it reaches things only through its globals and their plain attributes."""
    found = reading(code)
    return not (found.imports or any(n.startswith("__") or n in _IMPURE for n in found.names))


def _is_pure(value: Any) -> bool:
    """Whether it is one of the public functions or types of the `_PURE_MODULES`."""
    name = getattr(value, "__name__", None)
    if not isinstance(name, str) or name in _IMPURE or isinstance(value, types.ModuleType):
        return False
    for home in _PURE_MODULES:
        if (module := sys.modules.get(home)) and vars(module).get(name) is value:
            return True
    return False


class _Reader:
    def __init__(self) -> None:
        self.bytes = self.count = 0
        self.functions: dict[Any, int] = {}
        self.modules: dict[types.ModuleType, None] = {}
        self.names: set[str] = set()

    def __call__(self, value: Any) -> Any:
        kind, self.count = type(value), self.count + 1
        if self.count > MOST_VALUES:
            raise _UnknownError
        if value is None or kind is str:
            return value
        if kind in (float, int, bool, complex):
            return kind, repr(value)
        if kind in (tuple, list):
            return (kind, *map(self, value)) if value else kind
        if kind is dict:
            return kind, *map(self, value), *map(self, value.values())
        if kind is np.ndarray or isinstance(value, np.number | np.bool_):
            self.bytes += value.nbytes
            if self.bytes > MOST_BYTES or value.dtype.kind not in "biufc":
                raise _UnknownError
            return kind, value.dtype, value.shape, value.tobytes()
        if kind is types.ModuleType:
            self.modules[value] = None
            return value
        if (home := str(getattr(value, "__module__", ""))).partition(".")[0] in _SOLVERS:
            name = getattr(value, "__name__", "")
            if getattr(sys.modules.get(home), name, None) is value:
                return home, name
            if kind.__module__ == home and hasattr(value, "__dict__"):
                return kind, self(vars(value))
        if kind is types.FunctionType and not (
            is_library(value.__code__.co_filename) and _is_pure(value)
        ):
            return self._function(value)
        if kind is partial:
            return kind, self(value.func), self(value.args), self(value.keywords), self(vars(value))
        if kind is types.SimpleNamespace:
            return kind, self(vars(value))
        if kind.__module__.startswith("jaxlsq.models") and hasattr(kind, "__match_args__"):
            return kind, *(self(getattr(value, name)) for name in kind.__match_args__)
        if _is_pure(value):
            return value
        if kind is JITTED:
            return kind, self(value.__wrapped__)
        raise _UnknownError

    def _function(self, function: Any) -> Hashable:
        if function in self.functions:
            return self.functions[function]
        self.functions[function] = len(self.functions)
        if not _is_legible(function.__code__):
            raise _UnknownError
        found, scope, reached = reading(function.__code__), function.__globals__, []
        self.names |= found.names
        try:
            for name in found.globals:
                reached.append(self(scope[name]) if name in scope else _PURE_BUILTINS[name])
            cells = [cell.cell_contents for cell in function.__closure__ or ()]
        except (KeyError, ValueError):
            raise _UnknownError from None
        rest = [cells, function.__defaults__, function.__kwdefaults__, vars(function)]
        return function.__code__, function.__name__, *reached, self(rest)

    def attributes(self) -> Hashable:
        """What each module has under any name that any of the functions uses."""
        found: dict[Any, Hashable] = {}
        while todo := [
            (module, name)
            for module in self.modules
            for name in sorted(vars(module).keys() & self.names)
            if (module, name) not in found
        ]:
            for module, name in todo:
                found[module, name] = self(vars(module)[name])
        for module in self.modules:
            # This package's own only imports, and then keeps what it has found.
            is_ours = module.__name__ == "jaxlsq" and self.names & {*dir(module)} <= {*vars(module)}
            if (
                module.__name__ not in _PURE_MODULES
                and "__getattr__" in vars(module)
                and not is_ours
            ):
                raise _UnknownError
        return tuple(found.items())
