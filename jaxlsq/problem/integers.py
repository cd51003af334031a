"""x reaches a model as floats, but for the integers and flags that it cannot take as floats.

Those are its indices and masks. The rest must not stay whole, since `t ** -1` and `zeros_like(t)`
would then go wrong. Only calling the model can tell which are which.
"""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from jaxlsq.arrays import Array, is_traced, namespace
from jaxlsq.caching import Recent
from jaxlsq.problem.axes import REJECTIONS
from jaxlsq.problem.data import is_pandas
from jaxlsq.problem.observations import map_arrays

T = TypeVar("T")
MOST_ATTEMPTS = 64
_needed = Recent(64)
"""By a model's code, the arrays that it last needed. Failed attempts take longer than a fit."""


def kept_whole(given: Any, floats: Any) -> Any:
    """The `floats` that were made of the `given` x, with its integers and flags restored."""
    given = dict(given.items()) if is_pandas(given) and isinstance(floats, dict) else given
    return jax.tree.map(_restored, floats, map_arrays(lambda leaf, _: _Given(leaf), given, "x"))


class _Given:
    """One array, although it may be a list."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _restored(floats: Array, given: _Given) -> Array:
    dtype = getattr(given.value, "dtype", None)
    kind = getattr(np.asarray(given.value).dtype if dtype is None else dtype, "kind", "f")
    if kind not in "biu":
        return floats
    if is_traced(given.value):
        return given.value if kind == "b" else given.value.astype(int)
    # A masked entry has become NaN, and narrow integers would overflow.
    has_gaps = namespace(floats).isnan(floats).any()
    return floats if has_gaps else floats.astype(bool if kind == "b" else int)


def with_indices(attempt: Callable[[Any], T], given: Any, floats: Any, model: Any = None) -> T:
    """`attempt(x)`, with as few of the `given` x's arrays left whole as it takes."""
    code, (leaves, tree) = getattr(model, "__code__", None), jax.tree.flatten(floats)
    wholes: list[Array] = []

    def keeping(places: set[int]) -> T:
        chosen = (wholes[i] if i in places else leaf for i, leaf in enumerate(leaves))
        return attempt(jax.tree.unflatten(tree, chosen))

    if (last := _needed.get(code)) and last[0] == tree:
        wholes = jax.tree.leaves(kept_whole(given, floats))
        with contextlib.suppress(*REJECTIONS):
            return keeping(last[1])
    try:
        return attempt(floats)
    except REJECTIONS as error:
        if not _is_about_types(error):
            raise
        wholes = jax.tree.leaves(kept_whole(given, floats))
        if not (every := {i for i, leaf in enumerate(leaves) if wholes[i] is not leaf}):
            raise
    errors = []
    for places in itertools.islice(_subsets(every), MOST_ATTEMPTS):
        try:
            found = keeping(places)
            break
        except REJECTIONS as error:
            errors.append(error)
    else:
        raise next((error for error in errors if not _is_about_types(error)), errors[0])
    for i in sorted(places):
        if len(places) > 1:
            with contextlib.suppress(*REJECTIONS):
                found, places = keeping(places - {i}), places - {i}
    if code:
        _needed.put(code, (tree, places))
    return found


def _is_about_types(error: Exception) -> bool:
    """As NumPy, JAX and Python word it, of floats as an index or in a logical operation."""
    return bool(re.search("(?i)integer|dtype|ufunc", str(error)))


def _subsets(every: set[int]) -> Iterator[set[int]]:
    """All of them first; then those that lack few, in turn with those that have few."""
    for count in range(len(every) // 2 + 1):
        for few in map(set, itertools.combinations(sorted(every), count)):
            yield every - few
            if 0 < 2 * count < len(every):
                yield few
