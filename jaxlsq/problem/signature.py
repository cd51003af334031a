"""Which parameters a model has, and how to hand them to it."""

import difflib
import inspect
import numbers
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from types import CellType, CodeType, FunctionType
from typing import Any

import numpy as np

from jaxlsq.problem.carried import is_pandas, is_pandas_array, is_xarray, refuse_unit
from jaxlsq.status import ArgumentError
from jaxlsq.tracing.snapshot import in_native_order

_Kind = inspect.Parameter


@dataclass(frozen=True)
class Signature:
    """The arguments of `model(x, ...)` after x."""

    positional: tuple[str, ...]
    keyword_only: tuple[str, ...] = ()
    defaults: tuple[tuple[str, Any], ...] = ()
    star: str | None = None
    """The name of `*params`, if there is one."""
    any_keyword: bool = False

    @classmethod
    def of(cls, model: Any) -> "Signature":
        if names := getattr(model, "param_names", None):
            return cls(tuple(names))
        if not callable(model):
            raise TypeError(
                f"model must be a function, a ready model or an expression, not {model!r:.60}."
            )
        if type(model) is FunctionType and not vars(model):
            # Its code says all but the defaults, and reading it takes a tenth of a small fit.
            bare, code = _of_code(model.__code__), model.__code__
            if not (model.__defaults__ or model.__kwdefaults__):
                return bare
            values, last = model.__defaults__ or (), code.co_varnames[: code.co_argcount][:0:-1]
            defaults = [*zip(last, values[::-1], strict=False)][::-1]
            return replace(bare, defaults=(*defaults, *(model.__kwdefaults__ or {}).items()))
        return cls.inspected(model)

    @classmethod
    def inspected(cls, model: Any) -> "Signature":
        try:
            args = list(inspect.signature(model).parameters.values())
        except ValueError:
            return cls((), star="p")
        if args and args[0].kind != _Kind.VAR_POSITIONAL:
            del args[0]

        def named(*kinds: Any) -> tuple[str, ...]:
            return tuple(arg.name for arg in args if arg.kind in kinds)

        return cls(
            named(_Kind.POSITIONAL_ONLY, _Kind.POSITIONAL_OR_KEYWORD),
            named(_Kind.KEYWORD_ONLY),
            tuple((arg.name, arg.default) for arg in args if arg.default is not arg.empty),
            next(iter(named(_Kind.VAR_POSITIONAL)), None),
            bool(named(_Kind.VAR_KEYWORD)),
        )

    @property
    def declared(self) -> tuple[str, ...]:
        return self.positional + self.keyword_only

    @cached_property
    def required(self) -> list[str]:
        optional = dict(self.defaults)
        return [name for name in self.declared if name not in optional]

    def default_start(self, *, is_part: bool = False) -> dict[str, Any]:
        """Without p0: a float default where there is one, else 1. Other defaults are options.

        A whole number may be an order or a count, so it is a start only if nothing else is, and
        the function is not a part of a larger model.
        """
        if self.star or not self.declared:
            raise ArgumentError("p0", "is needed to tell how many parameters the model has.")
        usual = {k: v for k, v in self.defaults if k in self.positional and type(v) is not bool}
        floats = {k: v for k, v in usual.items() if isinstance(v, float)}
        whole = {k: float(v) for k, v in usual.items() if isinstance(v, numbers.Real)}
        return dict.fromkeys(self.required, 1.0) | floats or ({} if is_part else whole)

    def name_values(self, p0: Any, held: Iterable[str]) -> dict[str, Any]:
        """`p0` as a dict. A sequence may leave out the `held` names, which have other values."""
        if isinstance(p0, Mapping) or (
            is_pandas(p0) and all(isinstance(k, str) for k in p0.axes[-1])
        ):
            return dict(p0.items())
        if isinstance(p0, numbers.Number) or getattr(p0, "ndim", 1) == 0:
            p0 = [p0]
        if isinstance(p0, str) or not hasattr(p0, "__len__"):
            raise TypeError(f"p0 must be a dict, a sequence or a function (x, y), not {p0!r:.60}.")
        names = list(self.declared)
        free = [name for name in names if name not in held]
        if is_pandas(p0):
            p0 = p0.to_numpy()
        if getattr(p0, "ndim", 1) > 1 and (self.star or p0.shape[-1] in (len(names), len(free))):
            p0 = [p0[..., i] for i in range(p0.shape[-1])]
        if self.star and len(p0) >= len(self.positional):
            extra = (f"{self.star}{i}" for i in range(len(p0) - len(self.positional)))
            names = [*self.positional, *extra]
        elif len(free) == 1 and len(p0) > len(names):
            return {free[0]: p0}
        elif len(p0) == len(free) or len(p0) < len(self.required):
            names = free
        if len(p0) > len(names) or set(self.required) - {*names[: len(p0)], *held}:
            raise ArgumentError(
                "p0", f"has {len(p0)} values, but the model's parameters are {', '.join(names)}."
            )
        return dict(zip(names, p0, strict=False))

    def order(self, given: Mapping[str, Iterable[str]]) -> list[str]:
        """The names that the arguments in `given` mention, checked and in the model's order."""
        mentioned = dict.fromkeys(name for names in given.values() for name in names)
        if not (self.star or self.any_keyword):
            for argument, names in given.items():
                check_names(argument, names, self.declared)
        if missing := [name for name in self.required if name not in mentioned]:
            raise ArgumentError("p0", f"has no start for {', '.join(missing)}. Add it, or fix it.")
        declared = [name for name in self.declared if name in mentioned]
        return declared + [name for name in mentioned if name not in declared]

    def call(self, model: Callable[..., Any], x: Any, params: dict[str, Any]) -> Any:
        rest, args = dict(params), []
        for name in self.positional:
            if name not in rest:
                break
            args.append(rest.pop(name))
        if self.star and not (self.any_keyword and not all(map(self._is_starred, rest))):
            args += [rest.pop(name) for name in list(rest) if name not in self.declared]
        return model(x, *args, **rest)

    def _is_starred(self, name: str) -> bool:
        return name in self.declared or name.removeprefix(self.star or "").isdigit()


@lru_cache(maxsize=256)
def _of_code(code: CodeType) -> Signature:
    cells = tuple(CellType() for _ in code.co_freevars)
    return Signature.inspected(FunctionType(code, {}, closure=cells))


def check_names(
    argument: str, names: Iterable[Any], known: Collection[str], kind: str = "parameters"
) -> None:
    for name in names:
        if name not in known:
            known = list(known)
            close = difflib.get_close_matches(str(name), map(str, known), n=1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            shown = ", ".join(map(str, known[:20])) + (", ..." if len(known) > 20 else "")
            raise ArgumentError(argument, f"names {name!r}, but the {kind} are {shown}.{hint}")


def as_value(value: Any) -> Any:
    """A parameter's value as a pytree of arrays: a list of numbers is one array."""
    if isinstance(value, float):
        return value
    refuse_unit(value, "A parameter's value")
    if is_pandas(value) or is_xarray(value) or is_pandas_array(value):
        value = value.to_numpy()
    elif type(value) in (list, tuple) and value and all(_is_row(item) for item in value):
        value = np.asarray(value)
    if not isinstance(value, np.ndarray):
        return value
    # A row of a table that has text in another column gives its numbers as objects.
    if value.dtype == object and all(map(_is_row, value.flat)):
        return np.array(value.tolist(), float)
    return in_native_order(value)


def _is_row(item: Any) -> bool:
    if type(item) in (list, tuple):
        return all(map(_is_row, item))
    return isinstance(item, numbers.Number)
