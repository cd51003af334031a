"""A problem's arrays, NumPy's or JAX's, as the operands of a kernel."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from jaxlsq.arrays import Array, is_staging, namespace
from jaxlsq.backends.fused.lowering.lazy import Ramp
from jaxlsq.backends.fused.model.points import POSITIONS, InputPart, Reading, as_floats
from jaxlsq.backends.fused.model.reading import reading_of
from jaxlsq.problem.problem import Data, Structure


def _picked(flat: Array, index: Any) -> Array:
    """The entries of the last axis that a `Ramp`, or one number, picks; a view if it can be."""
    if not isinstance(index, Ramp):
        return flat[..., index : index + 1]
    low, high = index.span
    if not 0 <= low <= high < flat.shape[-1]:
        raise IndexError(f"{index} leaves an array of {flat.shape[-1]} entries.")
    if index.steps == (1,):
        return flat[..., low : high + 1]
    if not isinstance(flat, np.ndarray):
        return flat[..., _picked(np.arange(high + 1), index)]
    strides = (*flat.strides[:-1], *(step * flat.strides[-1] for step in index.steps))
    grid = as_strided(flat[..., index.offset :], flat.shape[:-1] + index.grid, strides)
    return grid.reshape(*flat.shape[:-1], -1)


def _model_operands(
    reading: Reading, inputs: Sequence[Array], dtype: np.dtype, *, per_fit: bool
) -> list[Array]:
    """The scalars and then the columns that differ between fits, or those that do not.

    The others are None.
    """

    def flat(source: InputPart, index: Any = None) -> Array:
        array = np.arange(index.span[1] + 1) if source.input == POSITIONS else inputs[source.input]
        return as_floats(array.reshape((len(array), -1) if per_fit else -1), source.part, dtype)

    def scalars(source: InputPart, at: Any, size: int | None) -> Array:
        found = flat(source)[..., at]
        if reading.curve and not is_staging():
            return np.require(found, requirements=["C", "A"])[..., :size]
        return found

    def column(slot: int) -> Array:
        reads = {
            i: piece.columns[slot]
            for i, piece in enumerate(reading.pieces)
            if slot in piece.columns
        }
        parts = {i: _picked(flat(*read), read[1]) for i, read in reads.items()}
        if len(reading.pieces) == 1:
            return parts[0]
        # Each point takes its entry from among the pieces' own. With no reads, it is their number.
        order, first = np.zeros(reading.points, int), 0
        for i in parts or range(len(reading.pieces)):
            points = _picked(np.arange(reading.points), reading.pieces[i].points)
            order[points] = first + np.arange(len(points)) if parts else i
            first += len(points)
        if not parts:
            return order.astype(dtype)
        return namespace(*parts.values()).concatenate([*parts.values()], axis=-1)[..., order]

    model = reading.model
    groups = zip(reading.scalars, model.scalars, strict=True)
    return [
        *(scalars(*read, size) if flag == per_fit else None for read, (flag, size) in groups),
        *(column(slot) if flag == per_fit else None for slot, flag in enumerate(model.columns)),
    ]


class Binding:
    """Gives the input operands of some of the fits. Those that are common are made only once."""

    def __init__(self, structure: Structure, data: Data) -> None:
        self.structure, self.data, self.reading = structure, data, reading_of(structure)
        self.is_weighted = structure.has_weights(data)
        self._common = _model_operands(self.reading, data.inputs, structure.dtype, per_fit=False)

    def of_model(self, fits: Any) -> list[Array]:
        flags = self.structure.per_fit.inputs
        if not any(flags):
            return self._common
        inputs = [
            a[fits] if flag else None for a, flag in zip(self.data.inputs, flags, strict=True)
        ]
        per_fit = _model_operands(self.reading, inputs, self.structure.dtype, per_fit=True)
        return [b if a is None else a for a, b in zip(self._common, per_fit, strict=True)]

    def of_solver(self, fits: Any, begin: Array) -> list[Array]:
        """All the inputs, with these starts or states."""
        of_fits = solver_operands(
            self.structure, self.data, fits, begin, rows=self.reading.model.rows
        )
        return of_fits + self.of_model(fits)


def solver_operands(
    structure: Structure, data: Data, fits: Any, begin: Array, *, rows: int
) -> list[Array]:
    """The inputs that are not the model's."""

    def field(name: str) -> Array:
        array = getattr(data, name)
        array = array[fits] if getattr(structure.per_fit, name) else array
        return array if array.dtype == structure.dtype else array.astype(structure.dtype)

    names = "y", *["weight"] * structure.has_weights(data), *["block"] * (data.block is not None)
    return [
        begin,
        field("lower"),
        field("upper"),
        field("settings"),
        *map(field, ["prior"] * (data.prior is not None)),
        *(array[..., row::rows] for array in map(field, names) for row in range(rows)),
        *(() if data.links is None else field("links").swapaxes(0, -2)),
    ]
