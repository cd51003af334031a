"""Starts and bounds, by name or as pytrees, become flat arrays."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array, is_traced, namespace
from jaxlsq.problem.axes import Marked, bare, could_be_per_fit, has_batch_axes
from jaxlsq.problem.data import as_numbers, first_position
from jaxlsq.problem.signature import as_value, check_names
from jaxlsq.status import ArgumentError
from jaxlsq.tracing.layout import Layout


def one_fit(value: Any, batch: tuple[int, ...]) -> Any:
    """Stand-ins for one fit's share of the leaves that have the batch axes."""

    def strip(leaf: Any) -> Any:
        if not has_batch_axes(leaf, batch):
            return leaf
        return np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape[len(batch) :])

    return jax.tree.map(strip, value) if batch else value


def flat_start(tree: Any, layout: Layout, batch: tuple[int, ...]) -> Array:
    """`(B, p)`, or `(1, p)` if no leaf of `tree` has the batch axes."""
    if type(tree) is dict and all(isinstance(value, float) for value in tree.values()):
        return np.array([[*tree.values()]])
    leaves = [as_numbers(leaf, "p0") for leaf in Layout.split(tree)[1]]
    if any(leaf.dtype.kind == "c" for leaf in leaves):
        raise TypeError("p0 must be real. Fit a complex parameter as two, its re and its im.")
    return _side_by_side(leaves, layout.shapes, batch)


def _side_by_side(leaves: list[Array], shapes: Any, batch: tuple[int, ...]) -> Array:
    xp = namespace(*leaves)
    pairs = list(zip(leaves, shapes, strict=True))
    rows = math.prod(batch) if any(leaf.ndim > len(shape) for leaf, shape in pairs) else 1
    flat = [leaf.reshape(-1, math.prod(shape)) for leaf, shape in pairs]
    return xp.concatenate([xp.broadcast_to(part, (rows, part.shape[1])) for part in flat], axis=1)


def flat_bounds(bounds: Any, layout: Layout, batch: tuple[int, ...]) -> tuple[Array, Array]:
    """Lower and upper limits, each `(B, p)` or `(1, p)`.

    A key is a name, whose limits hold for all that is under it, or a part such as `w[0]` or
    `X[:,2]`. A pair `(low, high)` in place of the dict holds for the whole tree.
    """
    if not bounds:
        return np.full((1, layout.size), -np.inf), np.full((1, layout.size), np.inf)
    is_whole = not isinstance(bounds, Mapping)
    entries = {None: bounds} if is_whole else bounds
    if not is_whole and not entries.keys() <= set(layout.keys or ()):
        check_names("bounds", entries, layout.places)
    for name, pair in entries.items():
        if isinstance(pair, str | Mapping) or not hasattr(pair, "__len__") or len(pair) != 2:
            raise ValueError(
                f"The bounds of {name or 'p0'} must be a pair (low, high), not {pair!r:.60}."
            )
    lower, upper = (
        flat_values({name: pair[i] for name, pair in entries.items()}, layout, batch, far, "bound")
        for i, far in enumerate((-np.inf, np.inf))
    )
    if (
        not is_traced(lower, upper)
        and (bad := ~(lower <= upper) | np.isinf(lower) & (lower == upper)).any()
    ):
        i, low, high, where = _first(bad, batch, lower, upper)
        raise ValueError(
            f"The bounds of {layout.name(i)}{where} are ({low}, {high}), but low must not be "
            "above high. Use None for no limit."
        )
    return lower, upper


def flat_values(
    given: Mapping[Any, Any], layout: Layout, batch: tuple[int, ...], default: float, what: str
) -> Array:
    """`(B or 1, p)`, from values by name. The name None stands for the whole tree."""
    positions = layout.build(range(len(layout.shapes)))
    trees = {None: positions} if None in given else positions if layout.keys else {}
    leaves = [np.full(shape, float(default)) for shape in layout.shapes]
    for name in given.keys() & trees.keys():
        for i, value in _spread(given[name], trees[name], name or "p0"):
            leaves[i] = _fit_limit(value, name or "p0", layout.shapes[i], batch, what)
    flat = _side_by_side(leaves, layout.shapes, batch)
    parts = {k: value for k, value in given.items() if k not in trees and value is not None}
    return with_parts(flat, parts, layout, batch, what)


def with_parts(
    flat: Array, parts: Mapping[Any, Any], layout: Layout, batch: tuple[int, ...], what: str
) -> Array:
    """`flat` `(B or 1, p)`, with these values in the places that they name.

    Of two names for an entry, the one with fewer entries has its way, whatever their order.
    """
    if not parts:
        return flat
    named = sorted(((k, layout.places[k]) for k in parts), key=lambda pair: -np.size(pair[1]))
    values = [_fit_limit(parts[k], k, np.shape(at), batch, what) for k, at in named]
    sizes = np.array([np.size(at) for _, at in named])
    given = _side_by_side(values, [np.shape(at) for _, at in named], batch)
    places = np.concatenate([np.ravel(at) for _, at in named])
    owner, chosen = np.arange(len(named)).repeat(sizes), np.full(layout.size, -1)
    np.maximum.at(chosen, places, np.arange(len(places)))
    rival = chosen[places]
    even = np.flatnonzero((sizes[owner] == sizes[owner[rival]]) & (owner != owner[rival]))
    if not is_traced(given) and (bad := (given[:, even] != given[:, rival[even]]).any(0)).any():
        i = even[np.argmax(bad)]
        raise ValueError(
            f"{named[owner[i]][0]} and {named[owner[rival[i]]][0]} each give "
            f"{layout.name(places[i])} another {what}. Leave it out of one, or name it by itself."
        )
    return namespace(flat, given).where(chosen < 0, flat, given[:, chosen])


def with_held(
    limits: tuple[Array, Array], held: Mapping[Any, Any], layout: Layout, batch: tuple[int, ...]
) -> tuple[Array, Array]:
    """A part cannot be taken out of its array. If it is fixed or tied, equal bounds hold it."""
    if not held:
        return limits
    check_names("The call", held, layout.places)
    values = with_parts(np.zeros((1, layout.size)), held, layout, batch, "fixed value")
    if not is_traced(values) and (bad := ~np.isfinite(values)).any():
        i, value, where = _first(bad, batch, values)
        raise ValueError(f"{layout.name(i)}{where} is fixed at {value}, which is not finite.")
    xp, is_held = namespace(values, *limits), layout.among(held)
    return xp.where(is_held, values, limits[0]), xp.where(is_held, values, limits[1])


def _spread(limit: Any, positions: Any, name: str) -> list[tuple[int, Any]]:
    """Pair the leaves under one name with their limits: one for all, or a tree like theirs."""
    numbers = [leaf for leaf in jax.tree.leaves(positions) if type(leaf) is int]
    if limit is None:
        return []
    if isinstance(positions, int):
        return [(positions, limit)]
    if np.ndim(limit) == 0 and jax.tree_util.all_leaves([limit]):
        return [(i, limit) for i in numbers]
    if type(positions) in (list, tuple) and hasattr(limit, "__len__"):
        limit = type(positions)(limit)
    structure: Any = jax.tree.structure(positions)
    try:
        limits = structure.flatten_up_to(limit)
    except ValueError:
        raise ValueError(f"Each limit of {name} must be a number or shaped like its p0.") from None
    pairs = zip(jax.tree.leaves(positions), limits, strict=True)
    return [(i, value) for i, value in pairs if type(i) is int and value is not None]


def _fit_limit(
    limit: Any, name: str, shape: tuple[int, ...], batch: tuple[int, ...], what: str
) -> Array:
    array, allowed = as_numbers(as_value(bare(limit)), f"A {what} of {name}"), [(), shape]
    if could_be_per_fit(f"A {what} of {name}", limit, batch):
        if isinstance(limit, Marked) and array.shape == batch:
            array = namespace(array).broadcast_to(
                array.reshape(batch + (1,) * len(shape)), batch + shape
            )
        allowed.append(batch + shape)
    if array.shape not in allowed:
        raise ValueError(
            f"A {what} of {name} has shape {array.shape}, but {name} has shape {shape}."
        )
    return array if array.shape else namespace(array).broadcast_to(array, shape)


def _first(bad: Array, batch: tuple[int, ...], *arrays: Array) -> tuple[Any, ...]:
    """The first flagged parameter, its entry in each array, and words for which fit it is."""
    fit, i = np.unravel_index(np.argmax(bad), bad.shape)
    where = f" at {first_position(bad[:, i].reshape(batch))}" if len(bad) > 1 else ""
    return i, *(np.broadcast_to(array, bad.shape)[fit, i] for array in arrays), where


def within_bounds(
    start: Array,
    limits: tuple[Array, Array],
    guessed: Array,
    layout: Layout,
    batch: tuple[int, ...],
    chosen: Array,
) -> Array:
    """The start, checked. It is moved inside its bounds where it was `guessed` `(p,)`.

    So is one that is outside them for only some fits of a batch, as a start from noisy data may be.
    """
    lower, upper = limits
    xp = namespace(start, lower, upper)
    if xp is np and ((lower < start) & (start < upper)).all():
        return start
    outside = ((start < lower) | (start > upper)) & ~guessed & (lower < upper)
    inside = xp.clip(start, lower, upper)
    if is_traced(outside, chosen):
        like = namespace(outside, chosen)
        return like.where(outside.all(axis=0) | (lower > upper), np.nan, inside)
    if len(outside) > 1:
        rows = np.reshape(chosen, (-1, 1))
        outside &= rows & (outside | ~rows).all(axis=0)
    if outside.any():
        i, value, low, high, where = _first(outside, batch, start, lower, upper)
        raise ArgumentError(
            "p0", f"of {layout.name(i)}{where} is {value}, outside its bounds ({low}, {high})."
        )
    is_common = not batch or len(start) < math.prod(batch)
    if is_common and (bad := ~np.isfinite(start) & ~guessed).any():
        i, value, _ = _first(bad, batch, start)
        raise ArgumentError("p0", f"of {layout.name(i)} is {value}; a start must be finite.")
    return inside
