"""The flat residual problem that every nonlinear entry point builds and every solver takes."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from jaxlsq.arrays import Array, namespace, summed_by
from jaxlsq.devices import resident_leaves
from jaxlsq.noise.base import Points, Weighted
from jaxlsq.noise.blocks import Blocks
from jaxlsq.problem.options import Options
from jaxlsq.tracing.analysis import linear_leaves, resized
from jaxlsq.tracing.program import Program
from jaxlsq.tracing.trace import Traced

WORTH_COMPILING = 2**21
"""A problem with this many points gets code for its exact length, not a standard one."""
FREE_POINTS = 2**12
"""Padding may more than double a problem only up to this many points."""
AXES_OF_ONE_FIT = dict.fromkeys(("y", "weight", "lower", "upper", "settings", "block", "prior"), 1)
AXES_OF_ONE_FIT["links"] = 2
DOUBLED_UP_TO = 2**12
"""Standard lengths are powers of two while compiling costs more than computing."""


class Data(NamedTuple):
    """The arrays of a problem with n residuals and p parameters, shown here for one fit."""

    y: Array
    """`(n,)`, with NaN for a point that is omitted. That of a batch may be in a narrower type."""
    weight: Array
    """`(n,)`: 1/sigma, or zero for a point that is omitted; `(1,)` if there are no weights."""
    lower: Array
    upper: Array
    settings: Array
    """The flat `Settings`: any that are given or held, and ones for those that the fit finds."""
    inputs: tuple[Array, ...]
    """What the program takes beside the parameters."""
    block: Array | None = None
    """`(n,)`: the number of each point's block, as a float; None if there is one block."""
    prior: Array | None = None
    """The flat numbers of the `Priors`."""
    links: Array | None = None
    """`(2, n)`, if any noise is serial: from each point to the one before it, the change of index
    and the gap in the series. Both are zero if there is none."""

    @property
    def bounds(self) -> tuple[Array, Array]:
        return self.lower, self.upper

    def points(self, mean: Array) -> Points:
        found = Points(mean, self.y, self.weight, (self.y == self.y) & (self.weight != 0))
        if self.links is None:
            return found
        return found._replace(link=(jax.tree.map(self.earlier, found), self.links[..., 1, :]))

    @property
    def before(self) -> Array:
        """The index of the point before each; its own, if there is none."""
        assert self.links is not None
        return self.links[..., 0, :].astype(np.int32) + np.arange(self.y.shape[-1], dtype=np.int32)

    def earlier(self, values: Array) -> Array:
        """Of `values` `(..., n)`, those at the point before each."""
        if np.shape(values)[-1:] in ((), (1,)):
            return values
        xp, before = namespace(values, self.links), self.before
        if before.ndim == 1:
            return xp.take(values, before, axis=-1, mode="clip")
        values = xp.broadcast_to(values, np.broadcast_shapes(values.shape, before.shape))
        return xp.take_along_axis(values, xp.broadcast_to(before, values.shape), axis=-1)

    def score(self, weighted: Weighted) -> Array:
        """As `Weighted.score`, with what each point has of the rows of the one after it."""
        if not weighted.lags:
            return weighted.score
        (here, lag), shape = weighted.scores, weighted.residual.shape
        cells = self.before + np.arange(0, lag.size, shape[-1]).reshape(*shape[:-1], 1)
        return here + summed_by(lag[..., None], cells, lag.size).reshape(shape)

    def shortened(self, length: int) -> "Data":
        """Of the first so many points, if all the others are omitted."""
        along = {name: getattr(self, name) for name in ("y", "weight", "links")}
        return self._replace(**jax.tree.map(lambda array: array[..., :length], along))

    def sizes_in(self, blocks: Blocks, block: int, mean: Array | None) -> Array:
        """Those of a block's weighted residuals, or with no `mean` of its y; else infinity."""
        points = self.points(mean)
        values = self.y if mean is None else points.residual
        counts = points.used if self.block is None else points.used & (self.block == block)
        sizes = blocks.noises[block].ranking(points._replace(used=counts), values)
        return namespace(mean, self.y).where(counts, sizes, np.inf)


class PerFit(NamedTuple):
    """For each array of `Data`, whether it has an axis over the fits. None if it is absent."""

    y: bool
    weight: bool
    lower: bool
    upper: bool
    settings: bool
    inputs: tuple[bool, ...]
    block: bool | None
    prior: bool | None
    links: bool | None = None

    @classmethod
    def of(cls, data: Data, inputs: tuple[bool, ...]) -> "PerFit":
        """Shapes tell it for all but the `inputs`, which may have any number of axes."""
        arrays = data._asdict()
        flags: Any = {
            name: None if arrays[name] is None else arrays[name].ndim > axes
            for name, axes in AXES_OF_ONE_FIT.items()
        }
        return cls(**flags, inputs=inputs)

    def map(self, function: Callable[..., Any], *data: Data) -> Data:
        """`function(is_per_fit, *arrays)` in the place of each array."""
        return jax.tree.map(function, Data._make(self), *data)


@dataclass(frozen=True, eq=False)
class Ragged:
    """Curves that are padded to one length, of a model that could tell."""

    traced: dict[int, Traced]
    """The model for each length."""
    place: int
    """That of the input which has each curve's length."""


@dataclass(frozen=True)
class Structure:
    """All that compiled code depends on. Equal structures share it."""

    program: Program
    per_fit: PerFit
    options: Options
    ragged: Ragged | None = None
    """If it is given, nothing is compiled for this structure; see `Problem.by_length`."""
    is_curved: bool = False
    """Whether a kernel is to have the model's second derivatives."""

    @staticmethod
    @lru_cache(maxsize=64)
    def of(_: int, *fields: Any) -> "Structure":
        """One object for one program's `id` and equal fields, which keeps what it works out."""
        return Structure(*fields)

    @cached_property
    def _hash(self) -> int:
        return hash((self.program, self.per_fit, self.options, self.ragged, self.is_curved))

    def __hash__(self) -> int:
        return self._hash

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The shape of each parameter leaf."""
        return [self.program.shape(leaf) for leaf in self.program.params]

    @cached_property
    def dtype(self) -> np.dtype:
        """The precision of the fit."""
        return self.program.types[self.program.params[0]][1]

    @cached_property
    def size(self) -> int:
        """p, the number of parameters that are fitted."""
        return sum(map(math.prod, self.shapes))

    @cached_property
    def points(self) -> int:
        """n, the number of real residuals of each fit."""
        types = self.program.output_types
        return sum(math.prod(shape) * (1 + (dtype.kind == "c")) for shape, dtype in types)

    @property
    def linear(self) -> np.ndarray:
        """`(p,)`: which parameters enter the model linearly, and no noise."""
        found = np.repeat(linear_leaves(self.program), [*map(math.prod, self.shapes)])
        places = [each.place for each in self.options.blocks.parameters]
        return found & ~np.isin(np.arange(self.size), places) if places else found

    @property
    def fit_axes(self) -> Data:
        """The `in_axes` that map a function of one fit's data over a batch."""
        return self.per_fit.map(lambda is_per_fit: 0 if is_per_fit else None)

    @cached_property
    def is_divisible(self) -> bool:
        """Whether each residual can be computed without the others."""
        is_row = self.program.shape(self.program.outputs[0]) == (self.points,)
        is_row &= not self.options.blocks.is_serial
        return is_row and self.options.blocks.rows == 1 and bool(resized(self.program, self.points))

    def resized(self, points: int) -> "Structure":
        """The structure of some of the points, if it `is_divisible`."""
        return dataclasses.replace(self, program=cast(Program, resized(self.program, points)))

    def has_weights(self, data: Data) -> bool:
        return data.weight.shape[-1] == self.points

    def widened(self, data: Data) -> Data:
        """The data with y in the precision of the fit."""
        return data if data.y.dtype == self.dtype else data._replace(y=data.y.astype(self.dtype))

    def per_fit_arrays(self, data: Data) -> list[Array]:
        """Those that have an axis over the fits."""
        return list(itertools.compress(jax.tree.leaves(data), jax.tree.leaves(self.per_fit)))

    def point_axes(self, data: Data, *, one_fit: bool = False) -> list[int | None]:
        """For each leaf of `data`, its axis over the points, if it has one."""
        points = self.points
        may = self.per_fit.map(lambda _: False)._replace(
            y=True, weight=True, inputs=(False, *[True] * len(data.inputs[1:]))
        )

        def axis(may: bool, is_per_fit: bool, array: Array) -> int | None:
            first = int(is_per_fit and not one_fit)
            return (
                array.shape.index(points, first) if may and points in array.shape[first:] else None
            )

        return list(map(axis, *map(jax.tree.leaves, (may, self.per_fit, data))))

    def map_per_fit(self, function: Any, data: Data, *others: Data) -> Data:
        """Apply `function` to the arrays that have an axis over the fits."""
        return self.per_fit.map(
            lambda is_per_fit, *arrays: function(*arrays) if is_per_fit else arrays[0],
            data,
            *others,
        )


@dataclass(frozen=True)
class Problem:
    """B fits, in a flat row. An array that differs between them has that axis in front."""

    structure: Structure
    data: Data
    start: Array
    """`(B, p)`."""

    @classmethod
    def of(
        cls,
        traced: Traced,
        data: Data,
        start: Array,
        options: Options,
        ragged: Ragged | None = None,
    ) -> "Problem":
        """The `traced` model, whose inputs take the place of any in the `data`."""
        kind: Any = Structure if ragged else partial(Structure.of, id(traced.program))
        structure = kind(traced.program, PerFit.of(data, traced.per_fit), options, ragged)
        return cls(structure, data._replace(inputs=traced.inputs), start)

    @property
    def count(self) -> int:
        return self.start.shape[0]

    @property
    def points(self) -> int:
        return self.structure.points

    def take(self, index: Array) -> "Problem":
        """The chosen fits, which may repeat."""
        return Problem(
            self.structure,
            self.structure.map_per_fit(lambda a: a[index], self.data),
            self.start[index],
        )

    def by_length(self) -> Iterator[tuple[Any, "Problem"]]:
        """The fits of each length, and their problem without the padding."""
        structure, data = self.structure, self.data
        if structure.ragged is None:
            yield slice(None), self
            return
        lengths = data.inputs[structure.ragged.place]
        for length in np.unique(lengths).tolist():
            some, traced = (
                self.take(fits := np.flatnonzero(lengths == length)),
                structure.ragged.traced[length],
            )
            inputs = list(traced.inputs)
            own = itertools.compress(some.data.inputs, structure.per_fit.inputs)
            for i, array in zip(np.flatnonzero(traced.per_fit), own, strict=True):
                shape = traced.program.shape(traced.program.inputs[i - 1])
                inputs[i] = array[(slice(None), *map(slice, shape))]
            cut = some.data.shortened(length)
            yield (
                fits,
                Problem.of(
                    traced._replace(inputs=tuple(inputs)), cut, some.start, structure.options
                ),
            )

    def with_per_fit(self, **arrays: Array) -> "Problem":
        """Replace fields of the data by arrays that have an axis over the fits."""
        flags: dict[str, Any] = dict.fromkeys(arrays, True)
        per_fit = self.structure.per_fit._replace(**flags)
        structure = dataclasses.replace(self.structure, per_fit=per_fit)
        return Problem(structure, self.data._replace(**arrays), self.start)

    def with_start(self, start: Array) -> "Problem":
        return dataclasses.replace(self, start=start)

    def with_options(self, options: Options | None = None, **changes: Any) -> "Problem":
        options = dataclasses.replace(options or self.structure.options, **changes)
        return dataclasses.replace(
            self, structure=dataclasses.replace(self.structure, options=options)
        )

    def with_prior_rows(self, rows: Array) -> "Problem":
        """With more linear priors `(B, k, p + 1)`."""
        options = self.structure.options
        priors, flat = options.blocks.priors.with_rows(self.data.prior, rows)
        changed = options.with_blocks(priors=priors)
        return self.with_per_fit(prior=flat.astype(self.structure.dtype)).with_options(changed)

    def settled(self, params: Array, settings: Array, held: Any = "settings") -> "Problem":
        """At a solution, with what is `held` of its settings."""
        return self.with_per_fit(settings=settings).with_options(held=held).with_start(params)

    def padded_structure(self) -> Structure | None:
        """The structure for the next standard length, if padding provably changes nothing."""
        program = self.structure.program
        if self.data.block is not None or not program.shape(program.outputs[0]):
            return None
        if resident_leaves(self.data) or self.data.links is not None:
            return None
        length = program.shape(program.outputs[0])[0]
        wanted = standard_length(length)
        is_cheap = wanted <= 2 * length or self.points // length * wanted <= FREE_POINTS
        longer = resized(program, wanted) if wanted > length and is_cheap else None
        return dataclasses.replace(self.structure, program=longer) if longer else None

    def padded_to(self, structure: Structure) -> "Problem":
        """The same fits in the longer `structure`: the last x repeats, with no y."""
        program, data = structure.program, structure.widened(self.data)
        old, new = (p.shape(p.outputs[0])[0] for p in (self.structure.program, program))
        if old == new:
            return self
        points = (self.points // old * new,)
        inputs = [
            _pad(array, program.shape(variable))
            for array, variable in zip(data.inputs[1:], program.inputs, strict=True)
        ]
        y = _pad(data.y, points)
        y[..., self.points :] = np.nan
        weight = _pad(data.weight, points) if data.weight.shape[-1] > 1 else data.weight
        data = data._replace(y=y, weight=weight, inputs=(data.inputs[0], *inputs))
        return Problem(structure, data, self.start)


def in_order(fits: Sequence[Any], found: Sequence[Any]) -> Any:
    """One pytree for all the fits, from one for each of the parts that `by_length` gives."""
    if len(found) == 1:
        return found[0]
    order = np.argsort(np.concatenate(fits))
    return jax.tree.map(lambda *each: namespace(*each).concatenate(each)[order], *found)


def map_points(function: Callable[[Array, int], Array], data: Data, axes: list[int | None]) -> Data:
    """Apply `function(array, axis)` to the arrays that have one of `Structure.point_axes`."""
    leaves, tree = jax.tree.flatten(data)
    pairs = zip(leaves, axes, strict=True)
    return jax.tree.unflatten(tree, (a if axis is None else function(a, axis) for a, axis in pairs))


def standard_length(length: int) -> int:
    """Powers of two, and then steps of at most an eighth."""
    step = 2 ** (length - 1).bit_length()
    if length > DOUBLED_UP_TO:
        step //= 16
    return max(32, -(-length // step) * step)


def _pad(array: Array, shape: tuple[int, ...]) -> Array:
    """Grow the trailing axes to `shape` by repeating their last entry."""
    shape = array.shape[: array.ndim - len(shape)] + shape
    if shape == array.shape:
        return array
    return np.pad(
        array, [(0, new - old) for new, old in zip(shape, array.shape, strict=True)], "edge"
    )
