"""The block that has no points: Gaussian priors, and the bounds of tied parameters.

Its residuals are functions of the parameters alone, with a known noise of one. They are, in order:
free parameters and tied ones less their means, over their deviations; linear rows A θ - b, as an
earlier fit gives; and a *wall* for each tied value that has bounds.

A bound on a function of the parameters cannot be met by stopping a step on it. So the value meets a
quadratic penalty of some `width`, which a `force` shifts until the value rests on the bound. That
is the augmented Lagrangian method (Nocedal and Wright, chapter 17).
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array, namespace, with_columns
from jaxlsq.tracing.program import Program

MOST_PICKED = 32
"""Up to so many parameters are picked one by one, which a kernel can do."""


def side_by_side(parts: Sequence[Array]) -> Array:
    """`(B or 1, ...)` arrays, each flat, as one."""
    xp, count = namespace(*parts), max(map(len, parts))
    flat = (part.reshape(len(part), math.prod(part.shape[1:])) for part in parts)
    return xp.concatenate([xp.broadcast_to(a, (count, a.shape[1])) for a in flat], axis=1)


class PriorArrays(NamedTuple):
    """For one fit, or with axes over the fits in front."""

    mean: Array
    root_weight: Array
    """`(m,)`, for the free parameters and then the tied."""
    rows: Array
    """`(k, p + 1)`: [A | b]."""
    low: Array
    high: Array
    """`(w,)`."""
    inputs: Array
    """Those of the ties' program, flat and side by side."""

    def packed(self) -> Array:
        """`(B or 1, L)`, from arrays that each have an axis over the fits."""
        return side_by_side(self)


@dataclass(frozen=True)
class Priors:
    """All that compiled code knows of them. Their numbers are one flat array of `Data`."""

    size: int = 0
    """p."""
    places: tuple[int, ...] = ()
    """Those of the free parameters that have a prior of their own."""
    tied: int = 0
    rows: int = 0
    walls: int = 0
    inputs: int = 0
    """How many there are of each."""
    ties: Program | None = None
    """Gives the `tied` values that have priors, and then those that have `walls`."""
    is_shared: tuple[bool, ...] = ()
    """In a global fit, the residuals that read only shared parameters, and so count once."""

    def __bool__(self) -> bool:
        return bool(self.count + self.walls)

    def __reduce__(self) -> tuple[Any, ...]:
        """A program cannot be pickled, so it is traced again."""
        fields = (f.name for f in dataclasses.fields(self))
        return Priors, tuple(None if name == "ties" else getattr(self, name) for name in fields)

    @property
    def count(self) -> int:
        """Of the priors proper."""
        return len(self.places) + self.tied + self.rows

    @cached_property
    def _shapes(self) -> list[tuple[int, ...]]:
        named, walls = (len(self.places) + self.tied,), (self.walls,)
        return [named, named, (self.rows, self.size + 1), walls, walls, (self.inputs,)]

    @property
    def length(self) -> int:
        return sum(map(math.prod, self._shapes))

    def unpacked(self, flat: Array) -> PriorArrays:
        return PriorArrays._make(_pieces(flat, self._shapes))

    def with_rows(self, flat: Array | None, rows: Array) -> tuple["Priors", Array]:
        """With more linear rows `(B, k, p + 1)`, which belong to each fit's own."""
        ours = dataclasses.replace(self, size=rows.shape[-1] - 1)
        arrays = ours.unpacked(
            np.zeros((1, 0), rows.dtype) if flat is None else np.atleast_2d(flat)
        )
        before = np.broadcast_to(arrays.rows, (len(rows), *arrays.rows.shape[1:]))
        flags = self.is_shared and (
            self.is_shared[: self.count] + (False,) * rows.shape[1] + self.is_shared[self.count :]
        )
        return (
            dataclasses.replace(ours, rows=self.rows + rows.shape[1], is_shared=flags),
            arrays._replace(rows=np.concatenate([before, rows], axis=1)).packed(),
        )

    def without_shared(self, flat: Array) -> Array:
        """`(B or 1, L)`: the numbers, with no weight on those that a global fit counts once."""
        arrays, named = self.unpacked(np.atleast_2d(flat)), self.count - self.rows
        is_own = ~np.array(self.is_shared[: self.count], bool)
        weight, rows = arrays.root_weight * is_own[:named], arrays.rows * is_own[named:, None]
        return arrays._replace(root_weight=weight, rows=rows).packed()

    def in_force(self, flat: Array) -> Array:
        """`(..., count)`: which say anything. One with no finite deviation does not."""
        arrays = self.unpacked(flat)
        each = [arrays.root_weight > 0, (arrays.rows != 0).any(axis=-1)]
        return namespace(flat).concatenate(each, axis=-1)

    def tied_values(self, flat: Array, params: Array) -> Array:
        """`(..., tied + walls)`."""
        program, inputs = self.ties, self.unpacked(flat).inputs
        assert program is not None

        def values(inputs: Array, params: Array) -> Array:
            leaves = _typed(params, [program.types[v] for v in program.params])
            types = [((len(program.floats),), params.dtype)]
            given = _typed(inputs, types + [program.types[v] for v in program.inputs])
            return jnp.hstack([out.astype(params.dtype).ravel() for out in program(leaves, given)])

        found = jnp.vectorize(values, signature="(i),(p)->(t)")(inputs, params)
        return np.asarray(found) if namespace(flat, params) is np else found

    def residuals(self, flat: Array, params: Array) -> Array:
        """`(..., count)`."""
        xp, arrays, parts = namespace(flat, params), self.unpacked(flat), []
        if len(self.places) > MOST_PICKED:
            parts.append(params[..., np.array(self.places)])
        else:
            parts += [params[..., i : i + 1] for i in self.places]
        if self.tied:
            parts.append(self.tied_values(flat, params)[..., : self.tied])
        if parts:
            parts = [(xp.concatenate(parts, axis=-1) - arrays.mean) * arrays.root_weight]
        if self.rows:
            rows = arrays.rows
            parts.append((rows[..., :-1] * params[..., None, :]).sum(axis=-1) - rows[..., -1])
        return xp.concatenate(parts, axis=-1) if parts else params[..., :0]

    def slopes(self, flat: Array, params: Array) -> Array:
        """`(B, count, p)`, for `params` `(B, p)`."""
        xp, arrays = namespace(flat, params), self.unpacked(flat)
        named = np.arange(self.size) == np.array(self.places, int)[:, None]
        named = xp.broadcast_to(named, (len(params), *named.shape))
        if self.tied:
            of_ties = jnp.vectorize(self.tied_slopes, signature="(l),(p)->(p,t)")
            named = xp.concatenate([named, xp.asarray(of_ties(flat, params)).mT[:, : self.tied]], 1)
        rows = xp.broadcast_to(arrays.rows[..., :-1], (len(params), self.rows, self.size))
        return xp.concatenate([named * arrays.root_weight[..., None], rows], axis=1)

    def tied_slopes(self, flat: Array, params: Array) -> Array:
        """`(p, tied + walls)`, for one fit."""
        return with_columns(partial(self.tied_values, flat), params)[1]

    def tied_value(self, flat: Array, params: Array, number: int) -> tuple[Array, Array]:
        """One of the `tied_values` `(...)`, and its slopes `(..., p)`."""
        slopes = jnp.vectorize(self.tied_slopes, signature="(l),(p)->(p,t)")(flat, params)
        slopes = namespace(flat, params).asarray(slopes)
        return self.tied_values(flat, params)[..., number], slopes[..., number]

    def overshoot(self, flat: Array, params: Array, shift: Array = 0.0) -> Array:
        """`(..., walls)`: how far each bounded value, with this `shift`, is beyond its bounds."""
        xp, arrays = namespace(flat, params), self.unpacked(flat)
        values = self.tied_values(flat, params)[..., self.tied :] + shift
        above = xp.where(values > arrays.high, values - arrays.high, 0)
        return xp.where(values < arrays.low, values - arrays.low, above)

    def moved(self, flat: Array, by: Array) -> Array:
        """`(B, L)`: with the means moved `by` `(B, count)` of their deviations."""
        arrays, named = self.unpacked(np.atleast_2d(flat)), self.count - self.rows
        rows = np.array(np.broadcast_to(arrays.rows, (len(by), *arrays.rows.shape[1:])))
        rows[..., -1] += by[:, named:]
        weight = np.where(arrays.root_weight > 0, arrays.root_weight, 1)
        mean = arrays.mean + by[:, :named] / weight
        return arrays._replace(mean=mean, rows=rows).packed().astype(flat.dtype)

    def shares(self, curves: Array) -> Array:
        """`(count + walls,)`: what multiplies each residual in one of so many `curves`."""
        return namespace(curves).where(np.array(self.is_shared), curves**-0.5, 1)


def _pieces(flat: Array, shapes: Sequence[tuple[int, ...]]) -> list[Array]:
    """The last axis, cut into arrays of these shapes."""
    found, first = [], 0
    for shape in shapes:
        end = first + math.prod(shape)
        found.append(flat[..., first:end].reshape(flat.shape[:-1] + shape))
        first = end
    return found


def _typed(flat: Array, types: list[tuple[tuple[int, ...], np.dtype]]) -> list[Array]:
    pieces = _pieces(flat, [shape for shape, _ in types])
    return [piece.astype(dtype) for piece, (_, dtype) in zip(pieces, types, strict=True)]
