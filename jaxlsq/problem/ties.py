"""Parameters that follow from others: by a function or an expression, whole or in a slice."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import is_traced, namespace
from jaxlsq.problem.expressions import Formula, names_in
from jaxlsq.tracing.layout import INDEX, split_index
from jaxlsq.tracing.numpy_tracer import NumpyTracer, unwrap, wrap

Ties = Mapping[str, Callable[[dict[str, Any]], Any]]
_ENTRY = re.compile(rf"[^\W\d]\w*\[{INDEX}\]")


def entry_of(name: Any) -> tuple[str, tuple[Any, ...]] | None:
    """The array and the index that a name such as `c[0]` or `c[1:]` stands for."""
    return split_index(name) if isinstance(name, str) and _ENTRY.fullmatch(name) else None


def is_among(name: Any, tied: Ties) -> bool:
    return name in tied or bool((entry := entry_of(name)) and entry[0] in tied)


def value_of(params: dict[str, Any], name: str) -> Any:
    """That of a parameter, or of one of its entries."""
    return _Resolver(params, {})[name]


def limit_names(name: str) -> tuple[str, str]:
    """Those under which the bounds of a tied name stand among the fixed values."""
    return f"{name} at least", f"{name} at most"


def within(tie: Callable[..., Any], limits: tuple[Any, Any], mirrors: bool) -> Callable[..., Any]:
    """The `tie`, with what it has beyond its limits cut off, or else mirrored in them."""

    def bounded(params: dict[str, Any]) -> Any:
        given = tie(params)
        value, low, high = unwrap((given, *limits))
        xp = namespace(value, low, high)
        found = xp.where(value < low, low, xp.where(value > high, high, value))
        if mirrors:
            value = 2 * found - value
            found = xp.where(value < low, low, xp.where(value > high, high, value))
        return like((given, limits), found)

    return bounded


@dataclass(frozen=True)
class Tie:
    """A tie that was given as text."""

    text: str
    formula: Formula

    @classmethod
    def parse(cls, text: str) -> "Tie":
        quoted = re.sub(f"`[^`]*`|{_ENTRY.pattern}", lambda m: f"`{m[0].strip('`')}`", text)
        return cls(text, Formula.parse(quoted, names_in(quoted)))

    def __call__(self, params: dict[str, Any]) -> Any:
        values = {name: params[name] for name in self.formula.variables}
        with folding(values):
            return like(values, self.formula(values))


def folding(inputs: Any) -> contextlib.AbstractContextManager[Any]:
    """Within it, what follows from constants alone is a constant, even while a model is traced."""
    return contextlib.nullcontext() if is_traced(unwrap(inputs)) else jax.core.eval_context()


def like(inputs: Any, value: Any) -> Any:
    """`value` as the kind of array that the model is getting."""
    leaves = jax.tree.leaves(inputs, is_leaf=lambda leaf: isinstance(leaf, NumpyTracer))
    if any(isinstance(leaf, NumpyTracer) for leaf in leaves):
        return wrap(value)
    return value if namespace(*leaves) is not np else np.asarray(value)[()]


def reads(tie: Any) -> set[str]:
    """The names that it uses itself."""
    if isinstance(tie, Tie):
        return {*tie.formula.variables}
    params: dict[str, Any] = defaultdict(lambda: np.float64(0.5))
    # A function may fail on these values; the names that it has asked for by then still count.
    with contextlib.suppress(Exception), np.errstate(all="ignore"):
        tie(params)
    return {*params}


def sources(names: Iterable[str], uses: Mapping[str, set[str]]) -> set[str]:
    """All that the ties of these names read, directly or not."""
    found: set[str] = set()
    while names := {k for name in names for k in uses.get(name, ())} - found:
        found |= {*names}
    return found


def is_constant(name: str, tied: Ties, fixed: Iterable[str]) -> bool:
    """Whether its tie uses only what is `fixed`, directly or not."""
    used = sources([name], {k: reads(tie) for k, tie in tied.items()}) - {*tied}
    return {entry[0] if (entry := entry_of(k)) else k for k in used} <= {*fixed}


class _Resolver(dict):
    """The params dict that a tie sees. It works out other ties as they are asked for."""

    def __init__(self, known: dict[str, Any], tied: Ties, asker: str | None = None) -> None:
        super().__init__(known)
        self.tied, self.path = tied, [asker] if asker else []
        self.used: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.used |= {name} if self.path else set()
        return super().__getitem__(name)

    def __missing__(self, name: str) -> Any:
        if (entry := entry_of(name)) and (entry[0] in self or entry[0] in self.tied):
            _check_entry(name, array := self[entry[0]], entry[1])
            return array[entry[1]]
        if name in self.path:
            raise ValueError(f"tied goes in a circle: {' -> '.join([*self.path, name])}.")
        if name not in self.tied:
            raise ValueError(
                f"The tie of {self.path[-1]!r} uses {name!r}, which is no parameter. If it is to "
                "be fitted, give it a start in p0."
            )
        self.path.append(name)
        self[name] = self.tied[name](self)
        self.path.pop()
        return self[name]


def _check_entry(name: str, array: Any, index: tuple[Any, ...]) -> None:
    shape = np.shape(unwrap(array))
    with contextlib.suppress(IndexError, ValueError):
        if np.broadcast_to(False, shape)[index].size:
            return
    raise ValueError(f"tied names {name}, but that parameter has the shape {shape}.")


def _with_entry(array: Any, index: tuple[Any, ...], value: Any) -> Any:
    here = np.zeros(np.shape(unwrap(array)), bool)
    here[index], (new, old) = True, unwrap((value, array))
    if shape := np.shape(new):
        if shape != here[index].shape:
            raise ValueError(f"A tie has the shape {shape}, and its slice {here[index].shape}.")
        order = np.zeros(here.shape, int)
        order[index] = np.arange(np.size(new)).reshape(shape)
        new = new.ravel()[order]
    return like((array, value), namespace(new, old).where(here, new, old))


def resolved(
    known: dict[str, Any], tied: Ties, names: Iterable[Any], used: set[str] | None = None
) -> dict[str, Any]:
    """All of `names`, from those that are `known`. What the ties read is added to `used`."""
    used = set() if used is None else used
    entries = {k: entry for k in tied if (entry := entry_of(k)) and entry[0] in known}
    whole, known = {k: tie for k, tie in tied.items() if k not in entries}, dict(known)
    # Each round settles at least one more entry, whatever their order.
    for name, (base, index) in [*entries.items()] * len(entries):
        _check_entry(name, known[base], index)
        value = tied[name](resolver := _Resolver(known, whole, name))
        known[base] = _with_entry(known[base], index, value)
        used |= resolver.used
    resolver = _Resolver(known, whole)
    found = {name: resolver[name] for name in names}
    used |= resolver.used
    return found


def names_used(known: dict[str, Any], tied: Ties, names: Iterable[Any]) -> set[str]:
    """Those that the ties read, for values like the `known`. Entries must not go in a circle."""
    used: set[str] = set()
    known = jax.tree.map(lambda a: np.full(np.shape(a), 0.5) if hasattr(a, "dtype") else a, known)
    entries = {k: entry for k in tied if (entry := entry_of(k)) and entry[0] in known}
    with np.errstate(all="ignore"), jax.ensure_compile_time_eval():
        first = resolved(known, tied, names, used)
        for base, index in entries.values():
            known[base] = _with_entry(known[base], index, np.nan)
        second = resolved(known, tied, names) if entries else first
    for name, (base, index) in entries.items():
        if (np.isnan(second[base][index]) > np.isnan(first[base][index])).any():
            raise ValueError(f"tied goes in a circle through {name}.")
    return used
