"""Functions of several curves' parameters, with their errors by the delta method.

In a global fit a curve's estimates are a regression on the shared ones, and a rest that is
independent of every other curve's. So the covariance between curves is never formed.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlsq.arrays import Array, is_staging, namespace, precision, summed_by
from jaxlsq.inference import wald
from jaxlsq.inference.delta import linearize_function, nudges, traced_function
from jaxlsq.tracing.layout import Layout

MOST_SLOPES = 2**22
"""More than these are found as a sparse matrix, as when every curve is set against a control."""


class Covariances(NamedTuple):
    """Of some fits of a batch."""

    root: Array
    """`(B, p, k)`; with further rows for any shared parameters that are none of the model's."""
    null_space: Array | None
    shared: Array = np.zeros(0, int)
    """The positions of the parameters that they have in common."""
    classical: Array | None = None
    """The `root` before a sandwich was made of it."""
    bias: Array | None = None
    """`(B, p)`: one more column of the `root`, which is common to all the fits."""


class Fits(Mapping[Any, Any]):
    """What a contrast is given: the params of each fit, by its key or its index."""

    def __init__(self, result: Any, values_of: Callable[[Array], Array]) -> None:
        self._result, self._values_of, self._keys = result, values_of, result._keys
        self._numbers = np.arange(math.prod(result.batch_shape)).reshape(result.batch_shape)

    def __getitem__(self, key: Any) -> Any:
        return self._result.layout.unflatten(self._values_of(self._numbers[self._index(key)]))

    def _index(self, key: Any) -> Any:
        if self._keys is None:
            if isinstance(key, str):
                raise TypeError(f"Choose a fit before a parameter, as g[0][{key!r}].")
            return key
        if isinstance(key, slice):
            return self._keys.slice_indexer(key.start, key.stop, key.step)
        if isinstance(key, list) or (np.ndim(key) and not isinstance(key, tuple)):
            return [*map(self._index, key)]
        if key not in self._keys:
            raise KeyError(f"No group is called {key!r}; see result.groups.")
        return self._keys.get_loc(key)

    def __iter__(self) -> Iterator[Any]:
        return iter(range(len(self)) if self._keys is None else self._keys)

    def __len__(self) -> int:
        return len(self._numbers)


@np.errstate(all="ignore")
def contrast(result: Any, f: Callable[[Any], Any]) -> tuple[Any, Any]:
    """The values of `f` and their errors."""
    values, size = result.values.reshape(-1, result.layout.size), result.layout.size
    is_eager = namespace(values) is np and not is_staging()
    fits = _read_by(f, result, values) if is_eager else np.arange(len(values))
    layout, covariances = Layout.split(np.empty((len(fits), size)))[0], result._covariances(fits)
    flat, xp = values[fits].ravel(), namespace(values) if is_eager else jax.numpy

    def function(rows: Array) -> Any:
        return f(Fits(result, lambda numbers: rows[np.searchsorted(fits, numbers)]))

    found = linearize_function(function, layout, flat, along=np.zeros((1, 0, layout.size)))[0]
    leaves, tree = jax.tree.flatten(found)
    count = sum(leaf.size for leaf in leaves)
    terms = (
        _sparse(function, layout, flat) if is_eager and count * flat.size > MOST_SLOPES else None
    )
    if terms is None:
        nudge = nudges(covariances.root[:, :size], result.roles.reshape(-1, size)[fits]).ravel()  # type: ignore[union-attr]
        slopes = jax.tree.leaves(linearize_function(function, layout, flat, nudge=nudge)[1])
        slopes = xp.concatenate([each.reshape(-1, size) for each in slopes])
        pairs = np.flatnonzero((slopes != 0).any(axis=1)) if is_eager else np.arange(len(slopes))
        terms = *np.divmod(pairs, len(fits)), slopes[pairs]
    errors = _errors(covariances, result.converged.ravel()[fits], count, *terms)
    errors = xp.split(errors, np.cumsum([leaf.size for leaf in leaves])[:-1])
    errors = (
        xp.where(xp.isnan(a), np.nan, e.reshape(a.shape))[()]
        for a, e in zip(leaves, errors, strict=True)
    )
    return found, jax.tree.unflatten(tree, errors)


def _read_by(f: Callable[[Any], Any], result: Any, values: Array) -> Array:
    """The fits that it looks at. The others need neither slopes nor a covariance."""
    is_read = np.zeros(len(values), bool)

    def values_of(numbers: Array) -> Array:
        is_read[numbers] = True
        return values[numbers]

    with precision(traced=False):
        f(Fits(result, values_of))
    if not is_read.any():
        raise ValueError("The contrast reads no fit. Write it as lambda g: g[a]['k'] - g[b]['k'].")
    return np.flatnonzero(is_read)


def _sparse(function: Any, layout: Layout, flat: Array) -> tuple[Array, Array, Array] | None:
    """As the last arguments of `_errors`; None if most quantities read most fits."""
    from jaxlsq.solvers.sparse.pattern import Pattern
    from jaxlsq.tracing.sparsity.slopes import sparsity_of

    with precision(traced=False):
        traced = traced_function(function, layout, None)
        if (sparsity := sparsity_of(traced.program)) is None:
            return None
        _, slopes, indices = map(np.asarray, sparsity.compiled(flat.astype(float), traced.inputs))
    pattern = Pattern(sparsity, indices, (), np.zeros((0, layout.size), bool))
    count, size = layout.shapes[0]
    fit, place = np.divmod(pattern.columns, size)
    pairs, pair = np.unique(pattern.rows * count + fit, return_inverse=True)
    rows = np.zeros((len(pairs), size))
    rows[pair, place] = pattern.chained(slopes)[1]
    return *np.divmod(pairs, count), rows


def _errors(
    covariances: Covariances,
    converged: Array,
    count: int,
    quantity: Array,
    fit: Array,
    slopes: Array,
) -> Array:
    """`(count,)`, from the `slopes` `(K, p)` of each `quantity` by the parameters of one `fit`."""
    root, null_space, shared, classical, bias = covariances
    xp, is_read = namespace(root, slopes), (slopes != 0).any(axis=1)
    size = slopes.shape[1]

    def total(terms: Array) -> Array:
        return summed_by(xp.where(is_read[:, None], terms, 0), quantity, count)

    # What is not finite is read apart from the rest, so that a slope of zero cancels it.
    alone = wald.propagate(
        slopes, root[fit, :size], None if null_space is None else null_space[fit]
    )
    variance = 0.0 if bias is None else total(slopes * bias[fit]).sum(axis=1) ** 2
    slopes = xp.pad(slopes, ((0, 0), (0, root.shape[1] - size)))
    faults = xp.where(converged[fit], xp.where(xp.isfinite(alone), 0, alone), np.nan)
    root = xp.nan_to_num(root, posinf=0, neginf=0)
    own = xp.vecdot(root[fit], slopes[..., None], axis=1)
    if len(shared):
        basis = root if classical is None else xp.nan_to_num(classical, posinf=0, neginf=0)
        unit = xp.nan_to_num(wald.ratio(1.0, wald.row_norms(basis[:, shared])))[:, None]
        regression = basis @ xp.linalg.pinv(basis[:, shared] * unit.mT) * unit
        through = xp.vecdot(regression[fit], slopes[..., None], axis=1)
        own -= xp.vecdot(common := root[:, shared][fit], through[..., None], axis=1)
        through, cross = total(through), total(xp.vecdot(common, own[:, None]))
        variance += ((through @ root[xp.argmax(converged)][shared]) ** 2).sum(axis=1)
        variance += 2 * xp.vecdot(through, cross)
    variance += total(own**2).sum(axis=1)
    errors = xp.where(variance > 0, xp.sqrt(xp.where(variance > 0, variance, 1)), 0)
    return errors + total(faults[:, None])[:, 0]
