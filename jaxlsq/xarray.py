"""`fit_many` along the named dimensions of a DataArray, lazily if it is backed by Dask."""

import json
import math
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np

try:
    import xarray as xr
except ImportError as error:
    raise ImportError("jaxlsq.xarray needs xarray: pip install 'jaxlsq[xarray]'") from error

import jaxlsq as lsq
from jaxlsq.arrays import Array
from jaxlsq.problem.axes import Marked, bare
from jaxlsq.problem.carried import check_same_unit, never_written, packing_of, refuse_unit
from jaxlsq.problem.data import check_choice
from jaxlsq.problem.options import Scaled, loss_and_sigma
from jaxlsq.problem.priors import Multivariate, as_priors
from jaxlsq.problem.signature import as_value
from jaxlsq.results.base import Result
from jaxlsq.tracing.snapshot import snapshot

__all__ = ["fit"]

PARAM, OTHER, SHARED = "param", "other_param", "shared_param"
_BY_NAME = ("params", "stderr", "identified", "at_bound", "tvalues", "pvalues", "last_params")
_USUAL = (*_BY_NAME[:4], "status", "converged", "steps", "sse", "n_obs", "dof", "rmse", "r2")
_EXTRA: tuple[str, ...] = (
    *_BY_NAME[4:],
    "cov",
    "corr",
    "fitted",
    "residuals",
    "adj_r2",
    "loglik",
    "aic",
    "bic",
    "x_fitted",
)
_EXTRA += ("chi2", "reduced_chi2", "chi2_pvalue", "prior")
_PRIOR = ("prior_mean", "prior_cov")
"""What `extra=["prior"]` adds."""
_BY_POINT = ("sigma", "weights", "sigma_x", "groups")
_LABELLED: tuple[str, ...] = (
    "x",
    "p0",
    "fixed",
    "bounds",
    "sigma",
    "weights",
    "mask",
    "x_range",
    "loss_scale",
)
_LABELLED += ("priors", "sigma_x", "groups", "y_cov")
"""The arguments that may hold DataArrays."""
_ONE_AT_A_TIME = threading.Lock()
"""`fit_many` already uses every core, and a black-box model need not be safe between threads."""


def fit(
    model: Callable[..., Any] | str,
    data: xr.DataArray,
    dim: Hashable | Sequence[Hashable],
    p0: Any = None,
    *,
    x: Any = None,
    extra: Sequence[str] = (),
    **options: Any,
) -> xr.Dataset:
    """Fit `model` along `dim`, once for each position on the other dimensions of `data`.

    Args:
        dim: The dimension that each curve lies along, or a list of them for an image.
        x: By default the coordinate of `dim`, or a tuple of grids for several. Otherwise the name
            of a coordinate, an array, a DataArray, or a tuple or dict of those.
        extra: More variables to return, such as `"cov"`, `"fitted"` or `"aic"`.
        options: Those of `fit_many`. Whatever differs between fits (in `x`, `p0`, `fixed`,
            `bounds`, `sigma`, `weights`, `mask` or `loss_scale`) is a DataArray, matched by name.
            `loss_axis` may be the name of one of `dim`.

    Returns:
        `params`, `stderr`, `identified` and `at_bound`, which have a dimension `param`; and
        `status`, `converged`, `steps`, `sse`, `n_obs`, `dof`, `rmse` and `r2`. If an input is
        backed by Dask, so are they, and nothing has been fitted yet.
    """
    if not isinstance(data, xr.DataArray):
        raise TypeError(
            f"data must be a DataArray, not {type(data).__name__}. From a Dataset pick a variable; "
            "for a plain array use jaxlsq.fit_many."
        )
    _refuse_encoded(data, "data")
    core = tuple(dim) if isinstance(dim, list | tuple) else (dim,)
    for name in core or [dim]:
        check_choice("dim", name, data.dims)
    extra = [extra] if isinstance(extra, str) else extra
    for name in extra:
        check_choice("extra", name, _EXTRA)
    if refused := options.keys() & {"per_fit_x", "history"}:
        raise TypeError(f"{min(refused)} is an option of jaxlsq.fit_many only.")
    extra = [each for name in extra for each in (_PRIOR if name == "prior" else [name])]
    variables = tuple(dict.fromkeys((*_USUAL, *extra)))
    if clash := {PARAM, OTHER, *variables} & {*data.coords, *data.dims}:
        raise ValueError(
            f"data has a coordinate {min(clash)!r}, as the result does. Rename or drop it."
        )

    made = _provenance(model, core, options)
    if "loss" in options:
        given = (options.get(name) for name in ("loss", "sigma", "weights"))
        options["loss"], options["sigma"] = loss_and_sigma(*given)
    if (axis := options.get("loss_axis")) is not None:
        axes = axis if type(axis) is tuple else (axis,)
        for name in (name for name in axes if isinstance(name, str)):
            check_choice("loss_axis", name, core)
        options["loss_axis"] = tuple(core.index(i) if i in core else i for i in axes)
    arguments = {"x": _read_x(x, data, core), "p0": p0, **options}
    task, arrays = _Task.of(model, data, core, arguments, variables)
    arrays = [data.transpose(..., *core), *arrays]
    if options.get("random"):
        if any(len(array.chunksizes.get(d, ())) > 1 for array in arrays for d in task.batch):
            raise ValueError("random needs all the curves at once. Call data.compute() first.")
        result = task.fitted(*(array.values for array in arrays))
        found = _dataset(task, data, *task.read(result, arrays[0].shape))
        return found.assign(_of_population(result.shared, "loglik" in extra)).assign_attrs(made)
    if not any(array.chunks for array in arrays):
        names, values = task.run(*(array.values for array in arrays))
    else:
        arrays = _chunk_alike(arrays, task.batch)
        if options.get("shared") and any(len(arrays[0].chunksizes[d]) > 1 for d in task.batch):
            raise ValueError("shared needs all the curves at once. Call data.compute() first.")
        names, values = _run_lazily(task, arrays)
    return _dataset(task, data, names, values).assign_attrs(made)


def _of_population(shared: Any, with_loglik: bool) -> dict[str, Any]:
    by_name = {"params": shared.values, "stderr": shared.errors}
    by_name["low"], by_name["high"] = shared._interval(0.95)
    found = {f"shared_{name}": (SHARED, np.array(values)) for name, values in by_name.items()}
    likelihood = {"shared_loglik": shared.loglik} if with_loglik else {}
    return {**found, SHARED: [*shared.names], **likelihood}


def _provenance(model: Any, core: tuple[Hashable, ...], options: dict[str, Any]) -> dict[str, str]:
    """How a result was made, as text, which every format of file can hold."""

    def described(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {str(key): described(item) for key, item in value.items()}
        if type(value) in (tuple, list):
            return list(map(described, value))
        if isinstance(value, Scaled):
            return {"likelihood": str(value.likelihood), value.name: described(value.scale)}
        if isinstance(value, str | int | float | np.generic | None):
            return value.item() if isinstance(value, np.generic) else value
        if hasattr(value, "shape"):
            return f"an array of shape {value.shape}"
        return getattr(value, "__name__", type(value).__name__)

    return {
        "source": f"jaxlsq {lsq.__version__}, JAX {jax.__version__}",
        "model": described(model),
        "fitted_along": ", ".join(map(str, core)),
        "options": json.dumps(described(options), ensure_ascii=False),
    }


def _refuse_encoded(array: xr.DataArray, name: str) -> None:
    refuse_unit(array, name)
    if packing := packing_of(array):
        raise ValueError(
            f"{name} has the attribute {min(packing)}. Decode it with xarray.decode_cf."
        )


def _dataset(task: "_Task", data: xr.DataArray, names: list[str], values: list[Any]) -> xr.Dataset:
    """The task's variables, with those of the data's coordinates that still apply."""
    found = {
        name: (task.batch + task.dims_of(name), value)
        for name, value in zip(task.variables, values, strict=True)
    }
    dims = {d for var_dims, _ in found.values() for d in var_dims}
    kept = data.coords.to_dataset().drop_dims(set(task.core) - dims, errors="ignore")
    # As objects, because fixed-width text is no part of the Zarr standard.
    labels = {d: np.array(names, object) for d in (PARAM, OTHER) if d in dims}
    result = xr.Dataset(found, kept.coords).assign_coords(labels)
    result["status"].attrs = {
        "flag_values": np.array(list(lsq.Status), result["status"].dtype),
        "flag_meanings": " ".join(status.name for status in lsq.Status),
    }
    return result


def _priors(given: Any) -> Any:
    """In the form that `as_priors` gives them, with DataArrays for what differs between fits."""
    if type(given) in (list, tuple):
        return sum(map(_priors, given), ())
    if getattr(given, "batch_shape", ()):
        raise TypeError("priors must be a Dataset if it differs between fits.")
    if not isinstance(given, xr.Dataset):
        return as_priors(given)
    if {*_PRIOR} <= given.data_vars.keys():
        values, cov = (given[name] for name in _PRIOR)
    elif {"params", "cov"} <= given.data_vars.keys() and not np.any(given.get("at_bound", False)):
        # Without a parameter on a bound, these say the same.
        values, cov = given["params"], given["cov"]
    else:
        raise ValueError("A Dataset given as priors must be a result with extra=['prior'].")
    return (Multivariate(values, cov, tuple(given[PARAM].values)),)


def _read_x(x: Any, data: xr.DataArray, core: tuple[Hashable, ...]) -> Any:
    def coordinate(name: Hashable) -> xr.DataArray:
        if name not in data.coords:
            raise ValueError(f"data has no coordinate {name!r}. Assign one, or pass x.")
        return data.coords[name]

    if x is None:
        return coordinate(core[0]) if len(core) == 1 else tuple(map(coordinate, core))
    return jax.tree.map(lambda leaf: coordinate(leaf) if isinstance(leaf, str) else leaf, x)


@dataclass(frozen=True)
class _Slot:
    """Stands for the block of the `index`th array, which has `axes` after the batch's."""

    index: int
    axes: int


@dataclass(frozen=True)
class _Task:
    """The fit of one block. It holds nothing that grows with the data, and travels to workers."""

    model: Any
    arguments: dict[str, Any]
    batch: tuple[Hashable, ...]
    core: tuple[Hashable, ...]
    variables: tuple[str, ...]

    @classmethod
    def of(
        cls,
        model: Any,
        data: xr.DataArray,
        core: tuple[Hashable, ...],
        arguments: dict[str, Any],
        variables: tuple[str, ...],
    ) -> tuple["_Task", list[xr.DataArray]]:
        """The task, and the arrays for its slots, each with all the batch axes in front."""
        batch = tuple(d for d in data.dims if d not in core)
        arrays: list[xr.DataArray] = []

        def place(name: str, leaf: Any) -> Any:
            if isinstance(leaf, Marked) and leaf.is_per_fit:
                raise TypeError(f"{name} must be a DataArray if it differs between fits.")
            if not isinstance(leaf, xr.DataArray):
                if name in ("mask", "loss_scale") and np.ndim(leaf):
                    raise TypeError(f"{name} must be a DataArray, so that its axes have names.")
                return leaf
            _refuse_encoded(leaf, name)
            check_same_unit(data, leaf, name)
            try:
                xr.align(data, leaf, join="exact", copy=False)
            except ValueError as error:
                raise ValueError(f"{name} does not line up with data: {error}") from None
            per_point = name in ("x", *_BY_POINT)
            allowed = data.dims if per_point else batch if name in ("mask", "loss_scale") else None
            if allowed is not None and set(leaf.dims) - set(allowed):
                raise ValueError(f"{name} has dimensions {leaf.dims}, but may have only {allowed}.")
            variable = leaf.variable
            # An x with none of the curve's dimensions is one number for each fit.
            if per_point and (name != "x" or set(core) & set(leaf.dims)):
                variable = variable.set_dims({**leaf.sizes, **{d: data.sizes[d] for d in core}})
            core_dims = [d for d in core if d in variable.dims]
            core_dims += [d for d in variable.dims if d not in data.dims]
            if not (set(batch) & set(leaf.dims) or name == "mask"):
                return np.array(variable.transpose(*core_dims))[()]
            arrays.append(xr.DataArray(variable.set_dims([*batch, *core_dims])))
            return _Slot(len(arrays), len(core_dims))

        placed = dict(arguments)
        for name in _LABELLED:
            if name == "priors" and arguments.get(name) is not None:
                value = _priors(arguments[name])
            elif isinstance(value := arguments.get(name), xr.Dataset):
                value = dict(value.data_vars)
            elif name == "p0" and isinstance(value, xr.DataArray) and PARAM in value.dims:
                value = dict(value.to_dataset(PARAM).data_vars)
            if value is not None:
                placed[name] = _map_leaves(partial(place, name), value)
        # A lazy fit must not see what happens to the model's globals before it is computed.
        return cls(snapshot(model), snapshot(placed), batch, core, variables), arrays

    def dims_of(self, name: str) -> tuple[Hashable, ...]:
        if name in ("fitted", "residuals", "x_fitted"):
            return self.core
        if name in ("cov", "corr", "prior_cov"):
            return PARAM, OTHER
        return (PARAM,) * (name in (*_BY_NAME, "prior_mean"))

    def run(self, y: Array, *blocks: Array, dry: bool = False) -> tuple[list[str], list[Array]]:
        """The parameters' names and the variables of one block. A `dry` run masks every fit."""
        return self.read(self.fitted(y, *blocks, dry=dry), y.shape)

    def fitted(self, y: Array, *blocks: Array, dry: bool = False) -> Any:
        shape = y.shape[: len(self.batch)]
        count, arguments = math.prod(shape), self._filled(shape, (y, *blocks))
        if dry or not count:
            arguments["mask"] = np.zeros_like(arguments["mask"])
        with _ONE_AT_A_TIME:
            return lsq.fit_many(self.model, y=_flat(y, shape, len(self.core)), **arguments)

    def read(self, result: Any, shape: tuple[int, ...]) -> tuple[list[str], list[Array]]:
        count = math.prod(shape := shape[: len(self.batch)])
        with _ONE_AT_A_TIME:
            values = [_variable(result, name) for name in self.variables]
        shaped = [np.array(value[:count]).reshape(shape + value.shape[1:]) for value in values]
        return list(result.names), shaped

    def _filled(self, shape: tuple[int, ...], blocks: tuple[Array, ...]) -> dict[str, Any]:
        """The arguments of `fit_many` for a block of fits of this shape."""
        given, rows = self.arguments, max(math.prod(shape), 1)

        def fill(leaf: Any) -> Any:
            return _flat(blocks[leaf.index], shape, leaf.axes) if isinstance(leaf, _Slot) else leaf

        def for_each(leaf: Any) -> Any:
            if isinstance(leaf, _Slot):
                return fill(leaf)
            return np.broadcast_to(leaf, (rows, *np.shape(leaf)))

        def marked(value: Any) -> Any:
            """The dimensions' names have told what differs between fits."""
            if _has_slot(value):
                return lsq.per_fit(_map_leaves(for_each, value))
            return value if isinstance(value, Marked) else lsq.common(value)

        arguments = given | {k: _map_leaves(fill, given[k]) for k in _LABELLED if k in given}
        if per_fit_x := _has_slot(given["x"]):
            arguments["x"] = _map_leaves(for_each, given["x"])
        for name in ("p0", "fixed"):
            if isinstance(value := given.get(name), Mapping):
                arguments[name] = {key: marked(item) for key, item in value.items()}
        for name in _BY_POINT:
            if not (isinstance(given.get(name), Mapping | None) or _has_slot(given[name])):
                if np.ndim(bare(given[name])) > len(self.core):
                    raise TypeError(f"{name} must be a DataArray if it differs between fits.")
                arguments[name] = marked(given[name])
        mask = True if given.get("mask") is None else arguments["mask"]
        return arguments | {"per_fit_x": per_fit_x, "mask": np.full(rows, mask)}

    @property
    def __name__(self) -> str:
        """What Dask calls the tasks. The repr will not do: a hyphen in it breaks Dask."""
        return "jaxlsq_fit"

    def __call__(self, *blocks: Array) -> tuple[Array, ...]:
        return tuple(self.run(*blocks)[1])


def _flat(block: Array, shape: tuple[int, ...], axes: int) -> Array:
    """A row for each fit. An empty block gets one, as it must still give the results' layout."""
    core_shape = block.shape[block.ndim - axes :]
    if not (count := math.prod(shape)):
        return np.ones((1, *core_shape), block.dtype)
    if (gaps := never_written(block)).any():
        block = np.where(gaps, np.nan, block)
    return np.broadcast_to(block, shape + core_shape).reshape(count, *core_shape)


def _map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Unlike `jax.tree.map`, this keeps a dict's order and takes a list of numbers as one leaf."""
    if isinstance(tree, Mapping):
        return {key: _map_leaves(function, value) for key, value in tree.items()}
    if isinstance(tree, Multivariate):
        return tree.mapped(function)
    if type(tree) in (tuple, list) and not isinstance(as_value(tree), np.ndarray):
        return type(tree)(_map_leaves(function, value) for value in tree)
    return None if tree is None else function(tree)


def _has_slot(tree: Any) -> bool:
    return any(isinstance(leaf, _Slot) for leaf in jax.tree.leaves(tree))


def _variable(result: Result, name: str) -> Array:
    value = result._as_prior[_PRIOR.index(name)] if name in _PRIOR else getattr(result, name)
    if name not in _BY_NAME:
        return value
    leaves = [leaf for key in value for leaf in jax.tree.leaves(value[key])]
    return np.concatenate([leaf.reshape(len(leaf), -1) for leaf in leaves], axis=1)


def _chunk_alike(arrays: list[xr.DataArray], batch: tuple[Hashable, ...]) -> list[xr.DataArray]:
    """Whole curves in each chunk, and chunks of one size, as Zarr needs."""
    data = arrays[0]
    if not data.chunks or any(len(data.chunksizes[d]) > 1 for d in data.dims if d not in batch):
        # Joining the pieces of each curve must not multiply the size of a chunk.
        data = data.chunk({d: "auto" if d in batch else -1 for d in data.dims})
    sizes = {d: max(*data.chunksizes[d], 1) for d in batch}
    return [a.chunk({d: sizes.get(d, -1) for d in a.dims}) for a in (data, *arrays[1:])]


def _run_lazily(task: _Task, arrays: list[xr.DataArray]) -> tuple[list[str], list[Any]]:
    import dask.array

    axes = len(task.batch)
    corners = [array[(slice(0, 1),) * axes] for array in arrays]
    try:
        names, like = task.run(*_stand_ins(task, corners), dry=True)
    except Exception:
        # Either the call is wrong, and this raises again, or the user's code needs a real curve.
        names, like = task.run(*(corner.values for corner in corners), dry=True)

    inputs = [[f"a{i}_{k}" for k in range(axes, a.ndim)] for i, a in enumerate(arrays)]
    outs = [[f"b{i}_{k}" for k in range(axes, a.ndim)] for i, a in enumerate(like)]
    sizes = {f"b{i}_{k}": a.shape[k] for i, a in enumerate(like) for k in range(axes, a.ndim)}
    signature = "->".join(",".join(f"({','.join(d)})" for d in side) for side in (inputs, outs))
    quiet = replace(task, arguments=task.arguments | {"progress": False})
    values = dask.array.apply_gufunc(
        quiet, signature, *(a.data for a in arrays), output_sizes=sizes,
        meta=tuple(np.empty(0, a.dtype) for a in like),
    )  # fmt: skip
    return names, list(values)


def _stand_ins(task: _Task, corners: list[xr.DataArray]) -> list[Array]:
    """Harmless values, with which to learn the result's layout without reading any data."""
    values = [np.ones(corner.shape, corner.dtype) for corner in corners]
    bounds = task.arguments.get("bounds")
    for pair in bounds.values() if isinstance(bounds, Mapping) else ():
        for limit, unlimited in zip(pair, (-np.inf, np.inf), strict=False):
            if isinstance(limit, _Slot):
                values[limit.index] = np.full(values[limit.index].shape, unlimited)
    return values
