"""The entries or rows that a loop assigns to an array, held back until the whole array is read.

The next step then reads what the last one computed, and not an array that has been copied with it.
So the steps are alike, and `loops.py` can roll them up.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jaxlsq.arrays import Array

Places = dict[int, int]
"""An index of whole numbers and colons: the number for each axis that has one."""
MOST_SINGLE = 8
"""So few are written one by one, which a kernel does without a copy of the array."""


def places_of(index: Any, shape: tuple[int, ...]) -> Places | None:
    """None for any other index, and for one that is out of range."""
    parts, places = index if isinstance(index, tuple) else (index,), {}
    for axis, (part, size) in enumerate(zip(parts, shape, strict=False)):
        if (type(part) is int or isinstance(part, np.integer)) and -size <= part < size:
            places[axis] = int(part) % size
        elif not (isinstance(part, slice) and part == slice(None)):
            return None
    return places if places and len(parts) <= len(shape) else None


class Assignments:
    """To an `array`, all by numbers on the same `axes`, so that no two overlap in part."""

    def __init__(self, array: Array, axes: tuple[int, ...]) -> None:
        self.array, self.axes, self._trace = array, axes, get_opaque_trace_state()
        self._others = [axis for axis in range(array.ndim) if axis not in axes]
        self._rows: dict[tuple[int, ...], Array] = {}

    @property
    def is_in_own_trace(self) -> bool:
        """What is computed inside the body of a `scan`, say, must not be kept beyond it."""
        return get_opaque_trace_state() == self._trace

    def write(self, places: Places, value: Array) -> None:
        shape = [self.array.shape[axis] for axis in self._others]
        value = jnp.asarray(value, jnp.result_type(self.array))
        # NumPy drops leading axes of one entry.
        value = value.reshape(value.shape[max(value.ndim - len(shape), 0) :])
        self._rows[tuple(places.values())] = jnp.broadcast_to(value, shape)

    def read(self, places: Places) -> Array:
        """`places` has a number for each of the `axes`, at least."""
        row = self._rows.get(tuple(places[axis] for axis in self.axes))
        array, axes = (self.array, range(self.array.ndim)) if row is None else (row, self._others)
        index = tuple(places.get(axis, slice(None)) for axis in axes)
        return array[index] if index else array

    def applied(self) -> Array:
        front = range(len(self.axes))
        array = jnp.moveaxis(jnp.asarray(self.array), self.axes, front)
        if len(self._rows) > MOST_SINGLE:
            keys = sorted(self._rows, key=lambda key: key[::-1])
            array = array.at[tuple(np.transpose(keys))].set(
                jnp.stack([self._rows[k] for k in keys])
            )
        else:
            for key, row in self._rows.items():
                array = array.at[key].set(row)
        return jnp.moveaxis(array, front, self.axes)
