"""Where a nonlinear result's data are: at hand, in parts that are read when needed, or left out."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import jax
import numpy as np

from jaxlsq.arrays import Array, is_staging, precision_of
from jaxlsq.batch.postponed import Postponed
from jaxlsq.devices import check_at_hand, gathered, is_resident, resident_leaves
from jaxlsq.problem import axes
from jaxlsq.problem.problem import Data
from jaxlsq.problem.setup import Setup
from jaxlsq.results.base import Result
from jaxlsq.results.fit.parts import Part, holding, joined
from jaxlsq.results.fit.source import NO_LABELS, Labels, Source
from jaxlsq.results.pytree import STATIC, result_type
from jaxlsq.tracing.blackbox import Blackbox
from jaxlsq.tracing.snapshot import snapshot

CONTEXT = ("x", "per_fit", "data", "source")
"""The fields that hold the model and the data. All other arrays have the batch axes in front."""


@dataclasses.dataclass(frozen=True, eq=False)
class Stored:
    """What a file says of a result that was loaded without its model or its data."""

    content: dict[str, Any]
    lack: str
    """A sentence on what is missing."""
    with_model: Callable[[Any], Any] | None = None
    """If only the data are missing: from the result, one that can be evaluated at a new x."""


def with_data(method: Callable[..., Any]) -> Callable[..., Any]:
    """Run where the data are at hand: in each part, and inside any axes of an outer `vmap`.

    A method whose first argument is `x` needs only the model, if that is given.
    """
    takes_x = [*inspect.signature(method).parameters][1:2] == ["x"]

    @functools.wraps(method)
    def run(self: "Holding", *args: Any, **kwargs: Any) -> Any:
        has_x = takes_x and (args[0] if args else kwargs.get("x")) is not None
        if has_x and self.stored and self.stored.with_model and not self.source:
            return getattr(self.stored.with_model(self), method.__name__)(*args, **kwargs)
        if self.parts:
            return joined(
                self.batch_shape, ((p, of_part(self, p, args, kwargs)) for p in self.parts)
            )
        if len(self.batch_shape) > len(self._source.batch):
            return jax.vmap(lambda inner: run(inner, *args, **kwargs))(self)
        with precision_of(self.solution):
            return method(self, *args, **kwargs)

    def of_part(self: "Holding", part: Part, *arguments: Any) -> Any:
        def share(value: Any) -> Any:
            if not (isinstance(value, axes.Marked) and value.is_per_fit):
                return value
            return axes.per_fit(self._rows(jax.tree.map(np.asarray, value.value), part.fits))

        args, kwargs = arguments
        return run(self._part(part), *map(share, args), **{k: share(v) for k, v in kwargs.items()})

    return run


def statistic(method: Callable[..., Any]) -> Any:
    """A property that needs the data, unless it is `known`."""
    found, name = with_data(method), method.__name__.lstrip("_")

    def get(self: "Holding") -> Any:
        return self.known[name] if self.known and name in self.known else found(self)

    return property(get, doc=method.__doc__)


@result_type
class Holding(Result):
    x: Any = None
    per_fit: Any = None
    data: Any = None
    source: Any = dataclasses.field(default=None, metadata=STATIC)
    """Of a batch in `parts`, that of the first."""
    parts: tuple[Part, ...] = dataclasses.field(default=(), metadata=STATIC)
    stored: Stored | None = dataclasses.field(default=None, metadata=STATIC)
    known: dict[str, Any] | None = None
    """Statistics that were found while the data were at hand."""
    labels: Labels = dataclasses.field(default=NO_LABELS, metadata=STATIC)

    @staticmethod
    def context_of(setup: Setup, is_part: bool = False) -> dict[str, Any]:
        structure, is_curve = setup.problem.structure, setup.model.signature is not None
        source = Source(
            **setup.specified(model=setup.model.frozen(setup.memo)),
            # A black box's program calls the user's live function, so it is traced again.
            structure=None if isinstance(setup.model.function, Blackbox) else structure,
            per_fit=structure.per_fit,
            options=structure.options,
            args=None if is_curve else snapshot(setup.x),
            resident_x=bool(resident_leaves(setup.x)),
            outline=structure.program.outline,
            is_part=is_part,
        )
        x = setup.x if is_curve else None
        return {"x": x, "per_fit": setup.per_fit, "data": setup.problem.data, "source": source}

    @classmethod
    def gathered(
        cls, batch: tuple[int, ...], results: Iterable[tuple[Part, Any]], **more: Any
    ) -> Self:
        """Each part's result is let go as soon as it is copied in."""
        parts: list[Part] = []
        common: dict[str, Any] = {}

        def arrays() -> Iterator[tuple[Part, Any]]:
            for part, result in results:
                # The back end that is named is the slower, if any part ran on it.
                if not parts or (result.backend_reason and not common["backend_reason"]):
                    common.update(result._common(), source=common.get("source", result.source))
                parts.append(part)
                yield part, result._arrays()

        return cls(**joined(batch, arrays()) | common | more, parts=tuple(parts))

    @property
    def _source(self) -> Source:
        if self.stored:
            raise ValueError(f"This needs the model and the data. {self.stored.lack}")
        return self.source

    @statistic
    def _weight_range(self) -> Array:
        """`(*batch, K, 2)`: each block's least and greatest, from which new points get theirs."""
        weight, found = np.atleast_2d(gathered(self.data.weight)), []
        for block in self.source.blocks:
            own = weight[:, block.first : block.end] if weight.shape[1] > 1 else weight
            top = own.max(axis=1, initial=0)
            low = np.where(own > 0, own, top[:, None]).min(axis=1, initial=np.inf)
            # Correlated points have no one weight.
            is_correlated = any(block.first <= run.first < block.end for run in self.source.runs)
            found.append([top / 2 if is_correlated else low, top])
        every = np.broadcast_to(np.transpose(found, (2, 0, 1)), (self.sse.size, len(found), 2))
        return self._batched(every)

    @property
    def _plain(self) -> Any:
        """The class of a part of it."""
        return type(self)

    @property
    def _is_traced(self) -> bool:
        return self._xp is not np or is_staging()

    def _context(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in CONTEXT}

    def _arrays(self) -> dict[str, Any]:
        fields = dataclasses.fields(self._plain)
        return {f.name: vars(self)[f.name] for f in fields if not (f.metadata or f.name in CONTEXT)}

    def _common(self) -> dict[str, Any]:
        fields = (f.name for f in dataclasses.fields(self._plain) if f.metadata)
        return {name: getattr(self, name) for name in fields if name not in ("source", "parts")}

    def _rows(self, tree: Any, fits: Any) -> Any:
        """Those of these `fits`, from arrays that have the batch axes in front."""
        count, first = math.prod(self.batch_shape), len(self.batch_shape)

        def rows(array: Array) -> Array:
            if isinstance(array, Postponed):
                return array.rows(fits)
            return array.reshape(count, *array.shape[first:])[fits]

        return jax.tree.map(rows, tree)

    def _batched(self, flat: Array) -> Array:
        return flat.reshape(self.batch_shape + flat.shape[1:])[()]

    def _part(self, part: Part) -> Self:
        labels = self.labels._replace(fits=None)
        fields = self._rows(self._arrays(), part.fits) | self._common() | {"labels": labels}
        return self._plain(**fields, **part.load())

    @property
    def _sample(self) -> Self:
        """Itself, or its first part."""
        return self._part(self.parts[0]) if self._source and self.parts else self

    def __getitem__(self, index: Any) -> Self:
        """One fit of a batch, or a part of the batch, as NumPy would index its axes."""
        is_whole = self.parts or self.stored or self.batch_shape == self.source.batch
        if not (self.batch_shape and is_whole):
            raise TypeError(
                "Only a result of fit_many can be indexed; see params for a value by name."
            )
        return self._chosen(np.arange(math.prod(self.batch_shape)).reshape(self.batch_shape)[index])

    def _one(self, position: int) -> Self:
        return self._chosen(np.array(position))

    def _chosen(self, chosen: Array) -> Self:
        """The fits with these flat positions, in their shape."""
        named = self.labels.fits is not None and np.ndim(chosen) == 1
        labels = self.labels._replace(fits=self.labels.fits[chosen] if named else None)
        fields = self._rows(self._arrays(), chosen) | self._common() | {"labels": labels}
        if self.stored:
            content = self.stored.content
            content = {k: v for k, v in content.items() if k not in ("problem", "parts", "rows")}
            stored = dataclasses.replace(self.stored, content=content)
            return self._plain(**fields | {"stored": stored})
        if not self.parts:
            return self._plain(**fields, **_taken(self._context(), chosen))
        found = holding(self.parts, np.ravel(chosen), math.prod(self.batch_shape))
        if len(found) == 1:
            part, _, places = found[0]
            return self._plain(**fields, **_taken(part.load(), places.reshape(np.shape(chosen))))
        if not found:
            return self._plain(**fields, **_taken(self.parts[0].load(), chosen))
        parts = (Part(which, functools.partial(_loaded, p, places)) for p, which, places in found)
        return self._plain(**fields, source=self.source, parts=tuple(parts))

    @property
    def _fit_labels(self) -> Any:
        return self.labels.fits


def _loaded(part: Part, places: Array) -> dict[str, Any]:
    return _taken(part.load(), places)


def _taken(context: dict[str, Any], chosen: Array) -> dict[str, Any]:
    data: Data = context["data"]
    fits, source = np.ravel(chosen), context["source"]
    check_at_hand(data)

    def rows(array: Array) -> Array:
        if not is_resident(array):
            return array[fits]
        with precision_of(data.weight):
            return np.asarray(array[fits])

    return context | {
        "per_fit": jax.tree.map(rows, context["per_fit"]),
        "data": source.per_fit.map(lambda flag, a: rows(a) if flag else a, data),
        "source": dataclasses.replace(source, batch=np.shape(chosen), is_part=True),
    }
