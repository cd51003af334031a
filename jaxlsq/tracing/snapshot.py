"""Stand-ins for the user's function, which read other values than the function itself does.

A result must go on predicting with the model that was fitted, so it keeps a `snapshot`. The fit
itself traces the user's own objects, except those that lead to a NumPy array: an array keeps the
precision in which a live jitted function first saw it, so it is `refreshed`.

A stand-in must mean what its original does. So it is made without running any of the user's code,
never for an object that owns a resource, and never for one whose original the model could still
meet (`reach.py`). What has none is used as it is, and `Source.retrace` tells if it has changed.
"""

import types
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxlsq.arrays import in_native_order
from jaxlsq.tracing.reach import JITTED, Reach, globals_of, is_library, reading
from jaxlsq.tracing.scipy_twins import twin_of

__all__ = ["Habits", "for_tracing", "in_native_order", "is_library", "refreshed", "snapshot"]

LARGEST_ARRAY = 2**20
"""Larger arrays are viewed, not copied: a model may name a whole data set and use one row."""
LARGEST_SWAPPED = 2**25
"""A big-endian array is of no use without a copy, so the limit for those is a large image."""


def snapshot(value: Any, *, is_legible: bool = False) -> Any:
    """`value` as it is now, whatever becomes of the user's variables, attributes and arrays.

    Code that `is_legible` reads only the globals that it names, so no others are kept alive.
    """
    reach = Reach(value, _new_array)
    return _StandIns(reach, set(reach.open), is_legible).of(value)


def refreshed(value: Any) -> Any:
    """With new arrays, and stand-ins only for what holds them; a model's own counter counts."""
    return _with_replacements(Reach(value, _new_array), value)


class Habits(NamedTuple):
    """What the user's own code in a model does, as far as can be told without running it."""

    has_code: bool = False
    uses_jax: bool = False
    writes_in_place: bool = False


def for_tracing(value: Any, twin: Callable[[Any], Any] = twin_of) -> tuple[Any, Habits]:
    """`refreshed`, with twins in place of the functions of SciPy's that have them."""
    reach = Reach(value, lambda each: twin(_new_array(each)))
    codes = [reading(function.__code__) for function in reach.functions]
    uses_jax = any(map(_is_jax, reach.seen.values()))
    uses_jax |= any("solve_ode" in code.names for code in codes)
    habits = Habits(bool(codes), uses_jax, any(code.writes_in_place for code in codes))
    return _with_replacements(reach, value), habits


def _with_replacements(reach: Reach, value: Any) -> Any:
    # Without its jit, a helper is given the data as they are, and may use NumPy on them.
    jitted = (i for i, each in reach.open.items() if type(each) is JITTED)
    return _StandIns(reach, reach.holding([*reach.replaced, *jitted])).of(value)


def _new_array(value: Any) -> Any:
    if type(value) not in (np.ndarray, np.memmap):
        return value
    if not value.dtype.isnative and value.size <= LARGEST_SWAPPED:
        return in_native_order(value)
    if type(value) is np.memmap:
        return value
    return value.copy() if value.size <= LARGEST_ARRAY else value[...]


def _is_jax(value: Any) -> bool:
    is_module = isinstance(value, types.ModuleType)
    home = value.__name__ if is_module else type(value).__module__
    if type(value) is types.FunctionType:
        home = value.__module__ or ""
    return home.partition(".")[0] in ("jax", "jaxlib", "diffrax", "equinox")


class _StandIns:
    """One for each of the `wanted` objects. They refer to each other as their originals do."""

    def __init__(self, reach: Reach, wanted: set[int], is_legible: bool = False) -> None:
        self.is_legible = is_legible
        self.wanted = wanted and wanted - reach.pinned()
        self.made = dict(reach.replaced)
        self.scopes: dict[int, dict[str, Any]] = {}
        # What can hold itself is made empty, and filled once all that it holds can be found.
        self.fillers: list[Callable[[], Any]] = []

    def of(self, root: Any) -> Any:
        stand_in = self(root)
        while self.fillers:
            self.fillers.pop()()
        return stand_in

    def __call__(self, value: Any) -> Any:
        if id(value) in self.wanted and id(value) not in self.made:
            self.made[id(value)] = self._make(value)
        return self.made.get(id(value), value)

    def _make(self, value: Any) -> Any:
        kind = type(value)
        if kind is tuple:
            return tuple(map(self, value))
        if kind is list:
            items: list[Any] = []
            self.fillers.append(lambda: items.extend(map(self, value)))
            return items
        if kind is dict:
            return self._fill({}, value)
        if kind is types.CellType:
            self.fillers.append(partial(self._fill_cell, cell := types.CellType(), value))
            return cell
        if kind is types.FunctionType:
            return self._function(value)
        if kind is partial:
            keywords = {name: self(item) for name, item in value.keywords.items()}
            return partial(self(value.func), *self(value.args), **keywords)
        if kind is types.MethodType:
            return types.MethodType(self(value.__func__), self(value.__self__))
        if kind is JITTED:
            return self(value.__wrapped__)
        if hasattr(kind, "_snapshot"):
            return value._snapshot(self)
        record = kind() if kind is types.SimpleNamespace else object.__new__(kind)
        self._fill(vars(record), vars(value))
        return record

    def _fill(self, target: dict[Any, Any], source: dict[Any, Any]) -> dict[Any, Any]:
        target.update(source)
        self.fillers.append(lambda: target.update({k: self(v) for k, v in source.items()}))
        return target

    def _fill_cell(self, target: types.CellType, source: types.CellType) -> None:
        with suppress(ValueError):  # Its variable is not assigned yet.
            target.cell_contents = self(source.cell_contents)

    def _function(self, function: Any) -> Any:
        if (scope := self.scopes.get(id(function.__globals__))) is None:
            scope = dict(function.__globals__)
            if self.is_legible:
                scope = {
                    name: scope[name] for name in ("__builtins__", "__name__") if name in scope
                }
            self.scopes[id(function.__globals__)] = scope
        self._fill(scope, globals_of(function))
        cells, defaults = tuple(map(self, function.__closure__ or ())), self(function.__defaults__)
        twin = types.FunctionType(function.__code__, scope, function.__name__, defaults, cells)
        twin.__qualname__, twin.__dict__ = function.__qualname__, self(vars(function))
        twin.__kwdefaults__ = self(function.__kwdefaults__)
        return twin
