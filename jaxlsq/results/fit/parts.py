"""A batch whose data come in parts: groups of unequal length, or blocks of an array on disk."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array


@dataclass(frozen=True, eq=False)
class Part:
    fits: Any
    """A slice or the indices of its fits, in the flat batch."""
    load: Callable[[], dict[str, Any]]
    """Gives the fields of a result that hold its model and data, reading them again if need be."""

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        return _unpickle, (self.fits, cloudpickle.dumps(self.load))


def _unpickle(fits: Any, load: bytes) -> Part:
    import cloudpickle

    return Part(fits, cloudpickle.loads(load))


def joined(batch: tuple[int, ...], pieces: Iterable[tuple[Part, Any]]) -> Any:
    """A pytree with the batch axes, from a like one for the fits of each part."""
    whole = None
    for part, found in pieces:
        if whole is None:
            whole = jax.tree.map(
                lambda a: np.empty((math.prod(batch), *a.shape[1:]), a.dtype), found
            )
        for target, values in zip(jax.tree.leaves(whole), jax.tree.leaves(found), strict=True):
            target[part.fits] = values
    return jax.tree.map(lambda a: a.reshape(batch + a.shape[1:]), whole)


def holding(parts: Iterable[Part], fits: Array, count: int) -> list[tuple[Part, Array, Array]]:
    """The parts that hold some of these `fits`; which of them; and their places in the part."""
    owner, place, parts = np.empty(count, int), np.empty(count, int), list(parts)
    for i, part in enumerate(parts):
        owner[part.fits], place[part.fits] = i, np.arange(len(np.r_[part.fits]))
    each = ((parts[i], np.flatnonzero(owner[fits] == i)) for i in np.unique(owner[fits]))
    return [(part, which, place[fits[which]]) for part, which in each]
