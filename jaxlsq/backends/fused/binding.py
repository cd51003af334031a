"""A problem's arrays as the operands of a kernel."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from jaxlsq.backends.fused.lazy import Ramp
from jaxlsq.backends.fused.points import POSITIONS, Reading, Source, as_floats


def _view(flat: np.ndarray, index: Any) -> np.ndarray:
    """`(..., *grid)`: the entries of the last axis that a `Ramp`, or one number, picks."""
    if not isinstance(index, Ramp):
        return flat[..., index : index + 1]
    if not 0 <= index.span[0] <= index.span[1] < flat.shape[-1]:
        raise IndexError(f"{index} leaves an array of {flat.shape[-1]} entries.")
    if index.steps == (1,):
        return flat[..., index.offset : index.offset + index.grid[0]]
    strides = (*flat.strides[:-1], *(step * flat.strides[-1] for step in index.steps))
    return as_strided(flat[..., index.offset :], flat.shape[:-1] + index.grid, strides)


def model_operands(
    reading: Reading, inputs: Sequence[Any], dtype: np.dtype, *, per_fit: bool
) -> list[np.ndarray | None]:
    """The scalars and then the columns: those that differ between fits, or those that do not.

    The others are None.
    """

    def flat(source: Source, index: Any = None) -> Any:
        array = np.arange(index.span[1] + 1) if source.input == POSITIONS else inputs[source.input]
        array = np.asarray(array)
        return as_floats(array.reshape((len(array), -1) if per_fit else -1), source.part, dtype)

    def column(slot: int) -> np.ndarray:
        parts = [(p.points, *p.columns[slot]) for p in reading.pieces if slot in p.columns]
        views = [(points, _view(flat(source, index), index)) for points, source, index in parts]
        if len(reading.pieces) == 1:
            return views[0][1].reshape((-1, reading.points) if per_fit else -1)
        if not parts:
            views = [(piece.points, number) for number, piece in enumerate(reading.pieces)]
        whole = np.zeros((len(views[0][1]), reading.points) if per_fit else reading.points, dtype)
        for points, values in views:
            _view(whole, points)[...] = values
        return whole

    model = reading.model
    groups = zip(reading.scalars, model.scalars, strict=True)
    return [
        *(flat(s).take(at, -1) if own == per_fit else None for (s, at), (own, _) in groups),
        *(column(slot) if own == per_fit else None for slot, own in enumerate(model.columns)),
    ]


def by_rows(array: np.ndarray, rows: int) -> list[np.ndarray]:
    """An array along the residuals, as one along the points for each of a point's rows."""
    return [array] if rows == 1 else [array[..., row::rows] for row in range(rows)]
