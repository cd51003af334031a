"""The map between parameters as users hold them and the flat vector that solvers move."""

import math
import numbers
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array


@dataclass(frozen=True)
class StaticLeaf:
    """A leaf that is not a number to fit, such as a network's activation function."""

    value: Any


@dataclass(frozen=True)
class Layout:
    """The structure of a pytree of parameters, without their values.

    JAX sorts the keys of a dict, so the outermost dict is held as a tuple beside its `keys`.
    """

    keys: tuple[Any, ...] | None
    treedef: Any
    slots: tuple[tuple[int, ...] | StaticLeaf, ...]

    @classmethod
    def of_names(cls, names: Iterable[str]) -> "Layout":
        """A dict of scalars."""
        return cls.split(dict.fromkeys(names, 0.0))[0]

    @classmethod
    def split(cls, tree: Any) -> tuple["Layout", list[Array]]:
        """The layout of `tree`, and its leaves that are numbers to fit."""
        keys = tuple(tree) if type(tree) is dict else None
        body = tree if keys is None else tuple(tree.values())
        treedef: Any
        leaves, treedef = jax.tree.flatten(body)
        if (
            all(isinstance(leaf, float) for leaf in leaves)
            and treedef.num_nodes == len(leaves) + 1
            and keys
        ):
            return cls(keys, treedef, ((),) * len(leaves)), leaves
        fitted = list(_fitted_leaves(body))
        slots = tuple(
            np.shape(leaf) if is_fitted else StaticLeaf(leaf)
            for leaf, is_fitted in zip(leaves, fitted, strict=True)
        )
        return cls(keys, treedef, slots), [x for x, f in zip(leaves, fitted, strict=True) if f]

    @cached_property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """The shape of each leaf that is fitted."""
        return tuple(slot for slot in self.slots if not isinstance(slot, StaticLeaf))

    @cached_property
    def size(self) -> int:
        """The length of the flat vector."""
        return sum(map(math.prod, self.shapes))

    @cached_property
    def names(self) -> tuple[str, ...]:
        """A name for each entry of the flat vector, such as `k`, `w[0,1]` or `net.bias[2]`."""
        paths = jax.tree.flatten_with_path(self.treedef.unflatten(range(len(self.slots))))[0]
        return tuple(
            self._leaf_name(path) + (f"[{','.join(map(str, index))}]" if index else "")
            for (path, _), slot in zip(paths, self.slots, strict=True)
            if not isinstance(slot, StaticLeaf)
            for index in np.ndindex(slot)
        )

    @cached_property
    def places(self) -> dict[Any, Any]:
        """For each top-level name and each flat one, its positions in the flat vector."""
        whole = self.unflatten(np.arange(self.size)) if self.keys else {}
        leaves = {key: Layout.split(tree)[1] for key, tree in whole.items()}
        whole = {
            k: v[0] if len(v) == 1 else np.hstack([*map(np.ravel, v)])
            for k, v in leaves.items()
            if v
        }
        return whole | {name: i for i, name in enumerate(self.names)}

    def _leaf_name(self, path: tuple[Any, ...]) -> str:
        head, rest = ("p", path) if self.keys is None else (self.keys[path[0].idx], path[1:])
        steps = (
            f".{key.key}" if isinstance(key, jax.tree_util.DictKey) else str(key) for key in rest
        )
        name = str(head) + "".join(steps)
        return name.removeprefix("p.") if self.keys is None else name

    def build(self, leaves: Iterable[Any]) -> Any:
        """The user's structure around these fitted leaves."""
        supply = iter(leaves)
        body = self.treedef.unflatten(
            slot.value if isinstance(slot, StaticLeaf) else next(supply) for slot in self.slots
        )
        return body if self.keys is None else dict(zip(self.keys, body, strict=True))

    def leaves(self, flat: Array) -> list[Array]:
        """The fitted leaves from `(*batch, size)`; each keeps the batch axes in front."""
        pieces, first = [], 0
        for shape in self.shapes:
            last = first + math.prod(shape)
            if flat.ndim == 1 and not shape:
                pieces.append(flat[first])
            else:
                pieces.append(flat[..., first:last].reshape(flat.shape[:-1] + shape))
            first = last
        return pieces

    def unflatten(self, flat: Array) -> Any:
        """The user's structure from `(*batch, size)`."""
        return self.build(self.leaves(flat))


def _fitted_leaves(tree: Any) -> Iterator[bool]:
    """Numbers are fitted; inside an Equinox module only float arrays are, as is its custom."""
    equinox = sys.modules.get("equinox")

    def is_module(node: Any) -> bool:
        return equinox is not None and isinstance(node, equinox.Module)

    for node in jax.tree.leaves(tree, is_leaf=is_module):
        if equinox is not None and is_module(node):
            yield from map(equinox.is_inexact_array, jax.tree.leaves(node))
        elif hasattr(node, "dtype"):
            # Objects are read as numbers or refused, so that a start is never held in silence.
            yield node.dtype == object or jax.dtypes.issubdtype(node.dtype, np.number)
        else:
            yield isinstance(node, numbers.Number) and not isinstance(node, bool)
