"""Arrays that live on an accelerator or are sharded, and work that is shared between devices."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax.core import Tracer
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxlsq.arrays import Array, is_staging, swapped

F = TypeVar("F", bound=Callable[..., Any])
HOST_PLATFORM = "cpu"
"""Its arrays become NumPy's without a copy, so there is no gain in leaving them."""
WORTH_KEEPING = 2**16
"""A smaller array on an accelerator is fetched sooner than code to check it there is compiled."""


def platform() -> str:
    """That of the device for which code is now being traced."""
    chosen = jax.default_device.value
    return getattr(chosen, "platform", chosen) or jax.default_backend()


def is_host(device: Any) -> bool:
    return device.platform == HOST_PLATFORM


def matrix_by_matrix(function: Callable[[Array], Array], matrices: Array) -> Array:
    """A LAPACK `function` of each of `(*batch, m, n)`, in turn if on the CPU.

    JAX hands a batch to its thread pool and waits. When every thread of the pool does so, as with
    several devices or several chunks in flight, none is left to do the work.
    """
    batch = matrices.shape[:-2]
    if platform() != "cpu" or math.prod(batch) == 1:
        return function(matrices)
    found = jax.lax.map(function, matrices.reshape(-1, *matrices.shape[-2:]))
    return found.reshape(batch + found.shape[1:])


def is_resident(value: Any) -> bool:
    """Whether an eager call should leave this array where it is, and go to it."""
    if type(value) is np.ndarray or not isinstance(value, jax.Array) or isinstance(value, Tracer):
        return False
    if not value.is_fully_replicated:
        return isinstance(value.sharding, NamedSharding)
    device: Any = next(iter(value.sharding.device_set))
    on_accelerator = device.platform != HOST_PLATFORM
    return on_accelerator and value.is_fully_addressable and value.size >= WORTH_KEEPING


def resident_leaves(tree: Any) -> list[jax.Array]:
    return list(filter(is_resident, jax.tree.leaves(tree)))


def spans_processes(tree: Any) -> bool:
    return not all(leaf.is_fully_addressable for leaf in resident_leaves(tree))


def home_of(tree: Any) -> Any:
    """The mesh or the one device of the first resident array; None if there is none."""
    first = resident_leaves(tree)[:1]
    return (mesh_of(first) or next(iter(first[0].devices()))) if first else None


def managed(array: jax.Array) -> jax.Array:
    """A resident array; if it is on a mesh, then on one that the compiler manages."""
    mesh = mesh_of(array)
    return jax.device_put(array, array.sharding.update(mesh=mesh)) if mesh else array  # type: ignore[attr-defined]


def kept(array: jax.Array) -> jax.Array:
    """The `managed` array in floats of the present precision."""
    return managed(array).astype(
        jax.numpy.result_type(complex if array.dtype.kind == "c" else float)
    )


def settled(tree: Any) -> Any:
    """`tree` with every array on the host but those that share the first resident one's home."""
    home = home_of(tree)
    return jax.tree.map(lambda a: a if home and home_of(a) == home else to_host(a), tree)


def _automatic(mesh: Any) -> Mesh:
    return Mesh(mesh.devices, mesh.axis_names)


def to_host(value: Any) -> Any:
    """A concrete JAX array as NumPy's. If it spans processes, all of them must call this."""
    if not isinstance(value, jax.Array) or isinstance(value, Tracer):
        return value
    if value.is_fully_addressable or value.is_fully_replicated:
        return np.asarray(value)
    from jax.experimental.multihost_utils import process_allgather

    with jax.enable_x64(True):
        return process_allgather(value, tiled=True)


def gathered(tree: Any) -> Any:
    """`tree` with `to_host` applied to its resident arrays."""
    residents = resident_leaves(tree)
    return swapped(tree, residents, map(to_host, residents))


def check_alive(tree: Any) -> None:
    if any(
        isinstance(a, jax.Array) and not isinstance(a, Tracer) and a.is_deleted()
        for a in jax.tree.leaves(tree)
    ):
        raise ValueError(
            "This needs the data, which were left on their device and have since been deleted or "
            "donated. Ask for it before that, or fit a copy."
        )


def check_at_hand(tree: Any) -> None:
    """Also refuse what would wait for ever if only one of several processes asked for it."""
    check_alive(tree)
    if spans_processes(tree):
        raise ValueError(
            "This needs the data, which are spread over several processes. Each has all the "
            "estimates, errors and statistics, and can call predict(x) on the rows that it holds."
        )


def fetched(tree: Any) -> Any:
    """The data that a result kept, on the host."""
    check_at_hand(tree)
    return gathered(tree)


def mesh_of(tree: Any) -> Any:
    """The mesh of the first array that is on one; abstract for a tracer. Else None."""
    for leaf in jax.tree.leaves(tree):
        typed = jax.typeof(leaf) if isinstance(leaf, Tracer) else leaf
        mesh = getattr(getattr(typed, "sharding", None), "mesh", None)
        # Inside the caller's own `shard_map`, each device is on its own already.
        if mesh is not None and not mesh.empty and not mesh.manual_axes:
            return mesh if isinstance(leaf, Tracer) else _automatic(mesh)
    return None


def split(mesh: Any, length: int, axis: int | None) -> PartitionSpec:
    """Divide an `axis` of this `length` between as many of the mesh's devices as go into it."""
    names = []
    for name, size in mesh.shape.items():
        if length % size == 0:
            names.append(name)
            length //= size
    return PartitionSpec() if axis is None else PartitionSpec(*(None,) * axis, tuple(names) or None)


def shard_rows(tree: Any, axes: list[int | None]) -> Any:
    """Put every array on the mesh of the sharded ones, if any; `axes` are as for `by_shards`."""
    leaves, structure = jax.tree.flatten(tree := settled(tree))
    if (mesh := mesh_of(leaves)) is None:
        return tree

    def place(array: Array, axis: int | None) -> Array:
        sharding = NamedSharding(mesh, split(mesh, 1 if axis is None else array.shape[axis], axis))
        if is_resident(array):
            return jax.device_put(array, sharding)
        return jax.make_array_from_callback(array.shape, sharding, np.asarray(array).__getitem__)

    return jax.tree.unflatten(structure, map(place, leaves, axes))


def by_shards(
    function: Callable[[Any], Any], tree: Any, axes: list[int | None], *, gather: bool = True
) -> Any:
    """`function` of each device's rows of a traced `tree`, stacked along a new first axis.

    `axes` has, for each leaf, its axis over the rows or None. Without a mesh there is one shard.
    With `gather` every device gets the whole stack, so that what follows needs no more exchange.
    """
    leaves, structure = jax.tree.flatten(tree)
    if (mesh := mesh_of(leaves)) is None:
        return jax.tree.map(lambda a: a[None], function(tree))
    rows = next(a.shape[axis] for a, axis in zip(leaves, axes, strict=True) if axis is not None)
    stacked = split(mesh, rows, 0)

    def shard(*leaves: Array) -> Any:
        found = function(jax.tree.unflatten(structure, leaves))
        if gather and stacked[0]:
            return jax.lax.all_gather(found, stacked[0])
        return jax.tree.map(lambda a: a[None], found)

    return jax.shard_map(
        shard,
        mesh=mesh,
        in_specs=tuple(split(mesh, rows, axis) for axis in axes),
        out_specs=PartitionSpec() if gather else stacked,
        check_vma=False,
    )(*leaves)


def auto_sharded(function: F) -> F:
    """Let the compiler shard `function`, even where the caller's mesh has explicit axes."""

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        leaves = jax.tree.leaves((args, kwargs)) if is_staging() else []
        tracers = [leaf for leaf in leaves if isinstance(leaf, Tracer)]
        if (mesh := mesh_of(tracers)) is None or not mesh.explicit_axes:
            return function(*args, **kwargs)

        def call(*automatic: Array) -> Any:
            positional, named = swapped((args, kwargs), tracers, automatic)
            return function(*positional, **named)

        whole = NamedSharding(mesh, PartitionSpec())
        return jax.sharding.auto_axes(call, out_sharding=whole)(*tracers)

    return cast(F, wrapped)
