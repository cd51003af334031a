"""What a model can reach: its globals, closures and objects. Nothing here runs the user's code."""

import dis
import enum
import gc
import re
import sys
import sysconfig
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np

LARGEST_CONTAINER = 256
DEEPEST = 8
MOST_SEARCHED, DEEPEST_SEARCH = 5_000, 4
"""Limits on following what a library's objects hold. A weak dict has its keys at this depth."""

JITTED = type(jax.jit(abs))
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_INSTALLED = re.compile(r"[\\/](site|dist)-packages[\\/]")
"""Any environment's: the user's own, the system's, or one that this is layered on."""
_ATOMS = (int, float, complex, str, bytes, types.NoneType, np.generic)
_BY_VALUE = (tuple, list, dict, types.CellType, types.MethodType)
"""Programs tell these apart by what they hold, and everything else by which object it is."""
_MAKERS = ("__init__", "__post_init__", "__new__", "__del__")


class Reading(NamedTuple):
    """What a function's code mentions, with that of the functions inside it."""

    globals: tuple[str, ...]
    names: frozenset[str]
    """Of globals and attributes alike."""
    imports: bool
    writes_in_place: bool


@lru_cache(maxsize=256)
def reading(code: types.CodeType) -> Reading:
    inner = [reading(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    ops = list(dis.get_instructions(code))
    loads = [op.argval for op in ops if op.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    return Reading(
        tuple(dict.fromkeys([*loads, *(name for each in inner for name in each.globals)])),
        frozenset(code.co_names).union(*(each.names for each in inner)),
        any(op.opname.startswith("IMPORT") for op in ops) or any(each.imports for each in inner),
        any(op.opname == "BINARY_OP" and op.argrepr.endswith("=") for op in ops)
        or any(each.writes_in_place for each in inner),
    )


def globals_of(function: Any) -> dict[str, Any]:
    scope = function.__globals__
    return {name: scope[name] for name in reading(function.__code__).globals if name in scope}


def is_library(filename: str) -> bool:
    """Whether code in this file is an installed package's, or this package's."""
    homes = (*_LIBRARIES, __file__.rpartition("tracing")[0], "<frozen")
    return filename.startswith(homes) or bool(_INSTALLED.search(filename))


def is_users_function(value: Any) -> bool:
    return type(value) is types.FunctionType and not is_library(value.__code__.co_filename)


def _is_users_module(module: types.ModuleType) -> bool:
    filename = vars(module).get("__file__")
    return not is_library(filename) if filename else module.__name__ not in sys.stdlib_module_names


def _is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return module is not None and _is_users_module(module)


def _is_record(value: Any) -> bool:
    """Whether it is an object of the user's that is no more than its `vars`.

    One with a finaliser owns something, such as a file, which must end with that object alone.
    """
    kind = type(value)
    if kind is types.SimpleNamespace:
        return True
    is_unique = hasattr(kind, "__del__") or issubclass(kind, enum.Enum)
    if is_unique or not _is_users_class(kind) or not kind.__dictoffset__:
        return False
    return not any(
        vars(base).get("__slots__") or isinstance(vars(base).get("__new__"), type(len))
        for base in kind.__mro__[:-1]
    )


def _parts(value: Any) -> Iterable[Any] | None:
    """What a stand-in for `value` would be made of; None if it can have none."""
    kind = type(value)
    if kind in (tuple, list, dict):
        items = value.values() if kind is dict else value
        return items if len(value) <= LARGEST_CONTAINER else None
    if kind is types.CellType:
        return gc.get_referents(value)
    if is_users_function(value):
        rest = value.__defaults__, value.__kwdefaults__, vars(value)
        return *globals_of(value).values(), *(value.__closure__ or ()), *rest
    if kind is partial:
        return value.func, value.args, value.keywords
    if kind is types.MethodType:
        return value.__func__, value.__self__
    if kind is JITTED:
        return (value.__wrapped__,) if is_users_function(value.__wrapped__) else None
    if hasattr(kind, "_snapshot"):
        # A wrapper of this package's, which may hold a function of the user's.
        found: list[Any] = []
        value._snapshot(lambda part: found.append(part) or part)  # type: ignore[func-returns-value]
        return found
    if _is_record(value) and len(vars(value)) <= LARGEST_CONTAINER:
        return vars(value).values()
    return None


class Reach:
    """The graph of the objects that `root` leads to, each under its `id`.

    Attributes:
        replaced: What `replace` gave for those that it did not return as they were.
        open: Those that a stand-in can be made for, out of stand-ins for their parts.
        closed: All the others.
    """

    def __init__(self, root: Any, replace: Callable[[Any], Any]) -> None:
        self.replaced: dict[int, Any] = {}
        self.open: dict[int, Any] = {}
        self.closed: list[Any] = []
        self._holders: dict[int, list[int]] = defaultdict(list)
        # Each is kept, so that its id is not used again.
        self.seen, level = {id(root): root}, [root]
        for depth in range(DEEPEST + 1):
            level, above = [], level
            for value in above:
                if (other := replace(value)) is not value:
                    self.replaced[id(value)] = other
                elif depth == DEEPEST or (parts := _parts(value)) is None:
                    self.closed.append(value)
                else:
                    level += self._add(value, parts)

    def _add(self, holder: Any, parts: Iterable[Any]) -> list[Any]:
        """Note what it holds, and return what is new of that."""
        self.open[id(holder)], new = holder, []
        if type(holder) is dict:
            self.closed += (key for key in holder if not isinstance(key, _ATOMS))
        elif type(holder) is types.FunctionType:
            # The functions of a module must go on sharing their globals, which one may assign to.
            self._holders[id(holder.__globals__)].append(id(holder))
            self._holders[id(holder)].append(id(holder.__globals__))
        for part in parts:
            if not isinstance(part, _ATOMS):
                self._holders[id(part)].append(id(holder))
                if id(part) not in self.seen:
                    self.seen[id(part)] = part
                    new.append(part)
        return new

    @property
    def functions(self) -> list[types.FunctionType]:
        """The user's own."""
        return [each for each in self.open.values() if type(each) is types.FunctionType]

    def holding(self, ids: Iterable[int]) -> set[int]:
        """Those of the open objects that are among these, or lead to one."""
        found = set(todo := list(ids))
        while todo:
            new = set(self._holders.get(todo.pop(), ())) - found
            found |= new
            todo += new
        return found & self.open.keys()

    def pinned(self) -> set[int]:
        """The open objects that the model may also meet by a way that no stand-in changes.

        That is in a set, as a key, or through a class, a module or a library's object. There it
        would find the original, which is not its stand-in to `is`, `in` or `==`.
        """
        objects = {i for i, each in self.open.items() if type(each) not in _BY_VALUE}
        classes = (type(self.open[i]) for i in objects)
        todo = [(each, 0) for each in (*self.closed, *filter(_is_users_class, classes))]
        names = set().union(*(reading(each.__code__).names for each in self.functions))
        called, homes = self._called_methods(), set[Any]()
        found: dict[int, Any] = {}
        while todo and len(found) < MOST_SEARCHED:
            level, todo = todo, []
            for value, depth in level:
                if id(value) in found or not gc.is_tracked(value):
                    continue
                found[id(value)] = value
                if isinstance(value, type):
                    homes.update(filter(_is_users_class, value.__mro__))
                elif isinstance(value, types.ModuleType):
                    homes.update([value] * _is_users_module(value))
                elif is_users_function(value):
                    names |= reading(value.__code__).names
                    todo += ((part, 0) for part in _parts(value) or ())
                elif depth < DEEPEST_SEARCH:
                    todo += ((part, depth + 1) for part in _references(value))
            todo += (
                (value, 0)
                for home in homes
                for name, value in list(vars(home).items())
                if name in names or _is_special(name, value)
                if id(value) not in found and id(value) not in called and gc.is_tracked(value)
            )
        return objects & found.keys()

    def _called_methods(self) -> set[int]:
        """The functions of methods that are there to be called, and not an object's setting."""
        return {
            id(each.__func__)
            for i, each in self.open.items()
            if type(each) is types.MethodType and id(each.__self__) not in self._holders[i]
        }


def _is_special(name: str, value: Any) -> bool:
    """Whether it is a method, such as `__call__`, that a model can run without naming it."""
    return name.startswith("__") and name not in _MAKERS and type(value) is types.FunctionType


def _references(value: Any) -> list[Any]:
    if isinstance(value, weakref.ref):
        return [weakref.ref.__call__(value)]
    is_data = type(value) in (tuple, list) and len(value) > MOST_SEARCHED
    # A library's object may lead to all of a notebook's variables, which the model never sees.
    is_scope = type(value) is dict and "__builtins__" in value
    if is_data or is_scope or isinstance(value, types.FunctionType | types.FrameType | jax.Array):
        return []
    return gc.get_referents(value)[:MOST_SEARCHED]
