"""x, y and their errors, checked against what the model returns and laid flat."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array, is_traced, namespace, private_copy
from jaxlsq.problem.axes import along_points, bare
from jaxlsq.problem.carried import check_same_coordinates, is_xarray
from jaxlsq.problem.data import (
    as_numbers,
    check_same_index,
    first_position,
    is_pandas,
    masked_entries,
    root_weights,
)


def map_arrays(function: Any, value: Any, name: str) -> Any:
    """Apply `function(array, name)` within dicts and tuples; lists are arrays unless ragged."""
    if type(value) is np.ndarray:
        return function(value, name)
    if isinstance(value, Mapping):
        return {key: map_arrays(function, item, f"{name}[{key!r}]") for key, item in value.items()}
    if isinstance(value, list | tuple):
        if not value or all(isinstance(item, numbers.Number | None) for item in value[:2]):
            return function(value, name)
        if isinstance(value, list) and len({_length(item) for item in value}) == 1:
            return function(value, name)
        items = [map_arrays(function, item, f"{name}[{i}]") for i, item in enumerate(value)]
        return value._make(items) if hasattr(value, "_make") else tuple(items)
    if value is None or jax.tree_util.all_leaves([value]):
        return None if value is None else function(value, name)
    return jax.tree.map(lambda leaf: function(leaf, name), value)


def _length(item: Any) -> Any:
    if isinstance(item, Mapping):
        return id(item)
    return getattr(item, "shape", (len(item),) if isinstance(item, list | tuple) else ())


def as_x(x: Any, *, per_fit: bool = False, home: Any = None) -> Any:
    """A private copy of x in floats. A DataFrame common to the fits becomes a dict of columns."""
    if is_pandas(x) and x.ndim == 2 and not per_fit:
        x = dict(x.items())

    def convert(leaf: Any, name: str) -> Array:
        array = as_numbers(leaf, name, home=home)
        return private_copy(array) if isinstance(array, np.ndarray) else array

    return map_arrays(convert, x, "x")


def flat_x(x: Any, batch: tuple[int, ...]) -> Any:
    """An x for each fit, with the batch axes made one."""
    for leaf in jax.tree.leaves(x):
        if leaf.shape[: len(batch)] != batch:
            raise ValueError(
                f"With per_fit_x, x must begin with the batch axes {batch}, but has the shape "
                f"{leaf.shape}."
            )
    return jax.tree.map(lambda leaf: leaf.reshape(math.prod(batch), *leaf.shape[len(batch) :]), x)


def check_indexes(batched: bool, **arguments: Any) -> None:
    """Refuse pandas objects that would be paired across differing labels."""
    found: dict[str, Any] = {}
    labelled: dict[str, Any] = {}

    def note(leaf: Any, name: str) -> None:
        if is_pandas(leaf := bare(leaf)):
            found[name] = leaf
        elif is_xarray(leaf):
            labelled[name] = leaf

    for name, value in arguments.items():
        if value is not None:
            map_arrays(note, value, name)
    check_same_coordinates(labelled)
    if not batched:
        return check_same_index(found)
    # The rows of a table are fits and its columns points; a Series may run along either.
    tables = {name: value for name, value in found.items() if value.ndim == 2}
    check_same_index(tables)
    check_same_index({f"{name}.T": table.iloc[:0].T for name, table in tables.items()})
    by_point: dict[str, Any] = {
        name: found[name] for name in ("x", "sigma", "weights") if name in found
    }
    by_point = {name: value for name, value in by_point.items() if value.ndim == 1}
    check_same_index({name: value for name, value in found.items() if name not in by_point})
    check_same_index(by_point)
    if "y" in tables:
        columns = set(tables["y"].columns)
        shuffled = {name: s for name, s in by_point.items() if set(s.index) == columns}
        check_same_index({"y.T": tables["y"].iloc[:0].T, **shuffled})
    return None


@dataclass(frozen=True)
class Outputs:
    """The structure of one fit's y, and its flat form, in which a complex number is two reals."""

    tree: Any
    shapes: tuple[tuple[int, ...], ...]
    is_complex: tuple[bool, ...]

    @classmethod
    def of(cls, tree: Any, types: list[tuple[tuple[int, ...], np.dtype]]) -> "Outputs":
        return cls(tree, tuple(shape for shape, _ in types), tuple(t.kind == "c" for _, t in types))

    @property
    def sizes(self) -> list[int]:
        return [math.prod(s) * (1 + c) for s, c in zip(self.shapes, self.is_complex, strict=True)]

    @property
    def size(self) -> int:
        return sum(self.sizes)

    def flatten(self, leaves: list[Array], lead: tuple[int, ...]) -> Array:
        """`(*lead, n)`. A real leaf stands for both parts of a complex output."""
        xp, parts = namespace(*leaves), []
        for leaf, size, is_complex in zip(leaves, self.sizes, self.is_complex, strict=True):
            if is_complex:
                both = (leaf.real, leaf.imag) if leaf.dtype.kind == "c" else (leaf, leaf)
                leaf = xp.stack(both, axis=-1)
            parts.append(leaf.reshape(*lead, size))
        return parts[0] if len(parts) == 1 else xp.concatenate(parts, axis=-1)

    def unflatten(self, flat: Array) -> Any:
        """The structure of y from `(*batch, n)`."""
        leaves, first = [], 0
        for shape, size, is_complex in zip(self.shapes, self.sizes, self.is_complex, strict=True):
            part, first = flat[..., first : first + size], first + size
            part = part[..., ::2] + 1j * part[..., 1::2] if is_complex else part
            leaves.append(part.reshape(flat.shape[:-1] + shape)[()])
        return self.tree.unflatten(leaves)

    def mismatch(self, y: Any, batch_axes: int) -> str | None:
        """What is wrong with this y, if anything."""
        leaves, tree = jax.tree.flatten(y)
        shapes = tuple(leaf.shape[batch_axes:] for leaf in leaves)
        batches = {leaf.shape[:batch_axes] for leaf in leaves}
        if tree != self.tree or shapes != self.shapes or len(batches) > 1:
            ours = self.tree.unflatten(self.shapes)
            theirs = jax.tree.unflatten(tree, [leaf.shape for leaf in leaves])
            rule = "y must have the batch axes first, then" if batch_axes else "y must have"
            return (
                f"y has shape {theirs}, but the model returns shape {ours}. {rule} exactly the "
                "model's shape; it is never broadcast."
            )
        if tuple(leaf.dtype.kind == "c" for leaf in leaves) != self.is_complex:
            kinds = ("complex", "real") if any(self.is_complex) else ("real", "complex")
            return (
                f"The model returns {kinds[0]} values, but y is {kinds[1]}. Make them alike, for "
                "instance with .real, abs() or + 0j."
            )
        return None


def missing_x(x: Any, y_shape: tuple[int, ...], batch_axes: int, flags: Any) -> Array:
    """The points of y whose x has `flags`; `batch_axes` lead both if x is per fit."""
    missing = np.False_
    for leaf in jax.tree.leaves(map_arrays(lambda leaf, _: flags(leaf), x, "x")):
        if not leaf.any():
            continue
        lead, shape = leaf.shape[:batch_axes], leaf.shape[batch_axes:]
        extra = len(shape) - len(y_shape)
        if shape[max(extra, 0) :] == y_shape[max(-extra, 0) :]:
            leaf = leaf.any(axis=tuple(range(batch_axes, batch_axes + max(extra, 0))))
            leaf = leaf.reshape(lead + (1,) * -extra + leaf.shape[batch_axes:])
        elif shape[: len(y_shape)] == y_shape[: len(shape)]:
            leaf = leaf.any(axis=tuple(range(batch_axes + len(y_shape), leaf.ndim)))
            leaf = leaf.reshape(leaf.shape + (1,) * -extra)
        else:
            raise ValueError(f"x is missing at {first_position(leaf)}, which is no point of y.")
        missing = missing | leaf
    return missing


@dataclass(frozen=True)
class Observations:
    """y and its errors as the user gave them, beside y and x in floats."""

    given_x: Any
    given_y: Any
    x: Any
    y: Any
    sigma: Any
    weights: Any
    per_fit_x: bool
    missing: str
    home: Any = None
    """The device or mesh at which weights may be left."""
    are_trials: bool = False
    """Whether that is what `sigma` holds."""
    outside: tuple[Array, ...] = ()
    """For each leaf of y, the gaps that `x_range` made."""
    censored: tuple[int, ...] = ()
    """The sides on which an infinite y is only beyond a limit, as the logarithm of zero is."""

    def flatten(
        self,
        outputs: Outputs,
        batch: tuple[int, ...],
        chosen: Array,
        each: Sequence["Observations"] = (),
    ) -> tuple[Array, Array]:
        """y as `(B, n)` with NaN where omitted, and the root weights as `Data` has them.

        Only the fits that are `chosen` are checked. The leaves of y may `each` have their errors.
        """
        count, ys = math.prod(batch), jax.tree.leaves(self.y)
        masks = jax.tree.leaves(map_arrays(lambda leaf, _: masked_entries(leaf), self.given_y, "y"))
        # Residuals may be nested in any way, and have no mask.
        masks = [np.False_] * len(ys) if self.given_y is None else masks
        pairs = zip(masks, self.outside, strict=False)
        masks = [mask | outside for mask, outside in pairs] or masks
        ys = [self._omit(y, mask, batch, chosen) for y, mask in zip(ys, masks, strict=True)]
        flat = outputs.flatten(ys, (count,))
        if isinstance(flat, np.ndarray):
            # The result keeps y for its residuals, and the caller may reuse the array.
            flat = private_copy(flat)
        if all(one.sigma is None and one.weights is None for one in each or [self]):
            return flat, np.ones(1)
        by_leaf = [
            (each[i] if each else self)._weigh(y, 0 if each else i, batch, chosen)
            for i, y in enumerate(ys)
        ]
        is_per_fit = any(math.prod(r.shape[: len(batch)]) > 1 for r in by_leaf)
        lead = batch if is_per_fit else (1,) * len(batch)
        full = [
            namespace(r).broadcast_to(r, lead + shape)
            for r, shape in zip(by_leaf, outputs.shapes, strict=True)
        ]
        return flat, outputs.flatten(full, (count,) if is_per_fit else ())

    def point_weights(self, batch: tuple[int, ...], chosen: Array) -> Array | None:
        """The root weights of a y that is one array, with as many axes; None if there are none."""
        if (self.sigma is None and self.weights is None) or not hasattr(self.y, "shape"):
            return None
        return self._weigh(self.y, 0, batch, chosen)

    def _omit(self, y: Array, masked: Array, batch: tuple[int, ...], chosen: Array) -> Array:
        if not batch and _are_finite(y, *jax.tree.leaves(self.x)):
            return y
        shape, axes = y.shape[len(batch) :], len(batch) * self.per_fit_x
        no_x = missing_x(self.x, shape, axes, _known_gaps)
        xp = namespace(y, no_x)
        if self.missing == "raise":
            given = self.given_x
            given = None if is_pandas(given) else given
            masked = masked | missing_x(given, shape, axes, masked_entries)
            known = np.False_ if is_traced(masked) else masked
            for name, gaps in (("x", no_x), ("y", _known_gaps(y))):
                if (gaps := gaps & ~known & _per_point(chosen, y)).any():
                    raise ValueError(
                        f"{name} is NaN at {first_position(gaps)}. Pass missing='omit' to leave "
                        "such points out."
                    )
            if is_traced(y):
                # It cannot be refused now, so it fails its own fit.
                y = xp.where(xp.isnan(y), np.inf, y)
                no_x = no_x | masked
        if not batch and not is_traced(y) and (infinite := namespace(y).isinf(y)).any():
            for side in self.censored:
                infinite = infinite & (y != side * np.inf)
            if infinite.any():
                raise ValueError(
                    f"y is infinite at {first_position(infinite)}. Mask it, or make it NaN."
                )
        if y.dtype.kind == "c":
            return xp.where(no_x | xp.isnan(y), complex(np.nan, np.nan), y)
        return xp.where(no_x, np.nan, y) if is_traced(no_x) or np.any(no_x) else y

    def _weigh(self, y: Array, leaf: int, batch: tuple[int, ...], chosen: Array) -> Array:
        """The root weights of one leaf of y, with as many axes as it has."""
        name, given = ("weights", self.weights) if self.sigma is None else ("sigma", self.sigma)
        if given is None:
            return np.ones((1,) * y.ndim)
        if self.sigma is not None and self.weights is not None:
            root_weights(self.sigma, self.weights)
        given = along_points(name, by_output(name, given, self.y)[leaf], y.shape, batch)
        shape = as_numbers(given, name, home=self.home).shape
        shape = (1,) * (y.ndim - len(shape)) + shape
        sigma, weights = (given, None) if name == "sigma" else (None, given)
        unused = np.False_
        if not is_traced(y, chosen):
            repeated = tuple(axis for axis, size in enumerate(shape) if size == 1)
            unused = (_known_gaps(y) | ~_per_point(chosen, y)).all(axis=repeated, keepdims=True)
            unused = unused.reshape(np.shape(given))
        found = root_weights(
            sigma, weights, unused=unused, home=self.home, are_trials=self.are_trials
        )
        return found.reshape(shape)  # type: ignore[union-attr]


def _are_finite(*arrays: Array) -> bool:
    return all(type(array) is np.ndarray and np.isfinite(array).all() for array in arrays)


def _known_gaps(array: Array) -> Array:
    return np.False_ if is_traced(array) else namespace(array).isnan(array)


def by_output(name: str, given: Any, y: Any) -> list[Any]:
    """`sigma` or `weights` for each leaf of y: the same for all, or given in y's own structure."""
    tree: Any = jax.tree.structure(y)
    if jax.tree_util.treedef_is_leaf(tree):
        return [given]
    if isinstance(y, tuple) and type(given) in (list, tuple) and len(given) == len(y):
        given = y._make(given) if hasattr(y, "_make") else tuple(given)
    elif isinstance(y, Mapping) and type(given) in (list, tuple) and len(given) == len(y):
        raise ValueError(f"y is a dict, so {name} must be one too, with the keys {list(y)}.")
    elif isinstance(given, Mapping):
        given = dict(given)
    elif type(given) is not type(y) or type(y) is tuple:
        return [given] * tree.num_leaves
    try:
        return tree.flatten_up_to(given)
    except ValueError:
        keys = jax.tree.map(lambda _: ..., y)
        raise ValueError(f"{name} must have the keys and structure of y, {keys}.") from None


def _per_point(chosen: Array, y: Array) -> Array:
    if is_traced(chosen):
        return np.True_
    return np.reshape(chosen, np.shape(chosen) + (1,) * (y.ndim - np.ndim(chosen)))


def inverse_cholesky(cov: Array, name: str) -> Array:
    """L⁻¹, where L Lᵀ is the covariance that the user calls by this `name`."""
    if (xp := namespace(cov)) is np:
        from scipy.linalg import solve_triangular
    else:
        from jax.scipy.linalg import solve_triangular
    try:
        return solve_triangular(xp.linalg.cholesky(cov), xp.eye(len(cov)), lower=True)
    except np.linalg.LinAlgError:
        raise ValueError(f"{name} must be positive definite; some variance in it is not.") from None
