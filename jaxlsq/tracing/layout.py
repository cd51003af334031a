"""The map between parameters as users hold them and the flat vector that solvers move."""

import bisect
import itertools
import math
import numbers
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array

_BOUND = r"\s*(?:-?\d+\s*)?"
_AXIS = rf"(?:\s*-?\d+\s*|\s*\.\.\.\s*|{_BOUND}:{_BOUND}(?::{_BOUND})?)"
INDEX = rf"{_AXIS}(?:,{_AXIS})*"
_INDEXED = re.compile(rf"(.+)\[({INDEX})\]")


def split_index(name: Any) -> tuple[str, tuple[Any, ...]] | None:
    """The array and the index that a name such as `c[0]` or `X[:,2]` stands for."""
    if not (found := _INDEXED.fullmatch(name) if isinstance(name, str) else None):
        return None

    def along(text: str) -> Any:
        if ":" in text:
            return slice(*(int(end) if end.strip() else None for end in text.split(":")))
        return ... if "." in text else int(text)

    return found[1], tuple(map(along, found[2].split(",")))


class Places(dict[Any, Any]):
    """Positions in the flat vector, by name. Those of a slice are worked out when it is named."""

    def __init__(self, named: dict[Any, Any], ragged: set[Any]) -> None:
        super().__init__(named)
        self.ragged = ragged
        """The branches whose leaves make no array, and so have no slices."""

    def __contains__(self, name: Any) -> bool:
        if super().__contains__(name):
            return True
        return bool((part := split_index(name)) and part[0] not in self.ragged and part[0] in self)

    def __missing__(self, name: Any) -> Any:
        if name not in self or not (part := split_index(name)):
            raise KeyError(name)
        whole = np.asarray(self[part[0]])
        try:
            found = whole[part[1]]
        except (IndexError, ValueError):
            found = np.zeros(0)
        if not found.size:
            raise ValueError(f"The call names {name!r}, but {part[0]} has the shape {whole.shape}.")
        return found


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
        """A name for each entry of the flat vector, such as `k`, `w[0,1]` or `net.bias[2]`.

        There may be millions, so `name` and `places` do without them.
        """
        pairs = zip(self.leaf_names, self.shapes, strict=True)
        return tuple(_entry(leaf, index) for leaf, shape in pairs for index in np.ndindex(shape))

    def name(self, place: Any) -> str:
        """That of one entry."""
        leaf = bisect.bisect_right(self._firsts, place) - 1
        index = np.unravel_index(place - self._firsts[leaf], self.shapes[leaf])
        return _entry(self.leaf_names[leaf], index)

    def place(self, name: Any) -> int | None:
        """That of the entry with this name, if there is one."""
        try:
            found = self.places[name]
        except (KeyError, ValueError):
            return None
        return None if np.ndim(found) else int(found)

    def first_names(self, count: int) -> tuple[str, ...]:
        return tuple(map(self.name, range(min(count, self.size))))

    @cached_property
    def leaf_names(self) -> tuple[str, ...]:
        return tuple(map(self._leaf_name, self._paths))

    @cached_property
    def places(self) -> Places:
        """The positions of each branch, leaf, entry and slice, in its shape if it has one."""
        under: dict[Any, list[tuple[Any, Array]]] = {}
        for path, leaf in zip(self._paths, self.leaves(np.arange(self.size)), strict=True):
            for depth in range(self.keys is not None, len(path) + 1):
                is_key = self.keys is not None and depth == 1
                name = self.keys[path[0].idx] if is_key else self._leaf_name(path[:depth])  # type: ignore[index]
                under.setdefault(name, []).append((path[depth:], leaf))
        named, ragged = {}, set()
        for name, found in under.items():
            paths, leaves = zip(*found, strict=True)
            if paths == ((),):
                named[name] = leaves[0]
                continue
            is_list = paths == tuple((jax.tree_util.SequenceKey(i),) for i in range(len(paths)))
            if is_list and len(set(map(np.shape, leaves))) == 1:
                named[name] = np.stack(leaves)
            else:
                named[name] = np.hstack([*map(np.ravel, leaves)])
                ragged.add(name)
        return Places(named, ragged)

    def among(self, names: Iterable[Any]) -> np.ndarray:
        """`(size,)`: whether each entry is under one of these names. Others are passed over."""
        flags = np.zeros(self.size, bool)
        for name in names:
            if name in self.places:
                flags[self.places[name]] = True
        return flags

    @cached_property
    def _firsts(self) -> list[int]:
        return [*itertools.accumulate(map(math.prod, self.shapes), initial=0)]

    @cached_property
    def _paths(self) -> list[tuple[Any, ...]]:
        paths = jax.tree.flatten_with_path(self.treedef.unflatten(range(len(self.slots))))[0]
        pairs = zip(paths, self.slots, strict=True)
        return [path for (path, _), slot in pairs if not isinstance(slot, StaticLeaf)]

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


def _entry(leaf: str, index: tuple[Any, ...]) -> str:
    return f"{leaf}[{','.join(map(str, index))}]" if index else leaf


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
