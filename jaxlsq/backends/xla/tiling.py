"""How many fits go side by side under `vmap`, and a loop over such tiles."""

import math
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxlsq.arrays import Array, cores
from jaxlsq.devices import by_shards, mesh_of, platform
from jaxlsq.problem.problem import Structure
from jaxlsq.solvers.factors import SMALL
from jaxlsq.tracing.analysis import calls_library, derivative_mode, is_plain

FITS = "jaxlsq_fits"
"""The name of the mapped axis."""
WIDEST_TILE = 64
"""On the CPU. Wider tiles fall out of cache, and wait longer for their slowest fit."""
WIDEST_ON_ACCELERATOR, NARROW_ON_ACCELERATOR = 2**17, (2**7, 2**10, 2**13)
"""The first fills a large card. The others are for stragglers, and for smaller batches."""
MOST_LOOPS, LEAST_SHARED = 4, 256
"""From so many tiles on, a derivative is shared between loops, each of which is compiled."""


class Tiling(NamedTuple):
    """A tile of fits shares one loop, and waits for its slowest. A chunk is one compiled call."""

    tile: int
    chunk: int
    workers: int
    """Host threads that send chunks."""
    only_first: bool = False
    """Whether the fits that this tiling leaves go on in a narrower one."""

    @classmethod
    def choose(cls, structure: Structure, devices: Sequence[Any]) -> "Tiling":
        """For each one of the `devices`."""
        entries = structure.points * (structure.size + 1)
        if structure.options.history:
            entries += structure.options.max_steps * (structure.size + 1) // 8
        if derivative_mode(structure.program) == "differences":
            # A black box holds the interpreter's lock, and need not be safe between threads.
            return cls(1, 16, 1)
        if devices[0].platform != "cpu":
            return cls._for_accelerator(entries, devices)
        # Wide enough to fill the vector units, and small enough that the Jacobians stay in cache.
        # A solver that calls LAPACK is not mapped at all; see `devices.matrix_by_matrix`.
        most = WIDEST_TILE if is_plain(structure.program) else 8
        tile = _power_of_two(
            2**16 // max(entries, _convolution_entries(structure)),
            most if structure.size < SMALL else 1,
        )
        tiles = _power_of_two(2**20 // (entries * tile), most)
        return cls(tile, tile * tiles, max(cores() // len(devices), 1))

    @classmethod
    def _for_accelerator(cls, entries: int, devices: Sequence[Any]) -> "Tiling":
        """Each turn of a loop costs kernel launches, so tiles are as wide as free memory allows."""
        # Every worker has a chunk in flight, and QR holds about eight Jacobians.
        workers = senders()
        tile = _power_of_two(room_on(devices) // (workers * 8 * 8 * entries), WIDEST_ON_ACCELERATOR)
        return cls(tile, tile, workers)

    def narrowed(self, count: int) -> tuple["Tiling", "Tiling"]:
        """The tilings in which `count` fits begin, and in which their stragglers go on."""
        width = next((w for w in NARROW_ON_ACCELERATOR if w >= count), NARROW_ON_ACCELERATOR[-1])
        if self.tile <= width:
            return self, self
        narrow = Tiling(width, width, self.workers)
        fills_wide = count > max(self.tile // 2, width)
        return (self._replace(only_first=True) if fills_wide else narrow), narrow


ALONE = Tiling(1, 1, 1)


def senders() -> int:
    """Threads for an accelerator: while one's chunk is solved, the others' go in or come out."""
    return min(max(cores(), 3), 8)


def room_on(devices: Sequence[Any]) -> int:
    """The bytes that are free on the fullest."""
    stats = [device.memory_stats() or {} for device in devices]
    return min(each.get("bytes_limit", 2**32) - each.get("bytes_in_use", 0) for each in stats)


def _convolution_entries(structure: Structure) -> int:
    """Those of the matrices that stand for the model's convolutions and their derivatives."""
    program = structure.program
    convolutions = (op for op in program.ops if op.primitive.name == "conv_general_dilated")
    sizes = ([math.prod(program.shape(arg)) for arg in op.args] for op in convolutions)
    return sum(4 * sum(pair) * math.isqrt(pair[1]) for pair in sizes) * (structure.size + 1)


def _power_of_two(wanted: int, most: int) -> int:
    return min(2 ** (max(wanted, 1).bit_length() - 1), most)


def map_tile(function: Callable[..., Any], args: tuple[Any, ...], axes: tuple[Any, ...]) -> Any:
    """`vmap`; but one fit is not mapped, so that a model's branches stay as they were written."""
    flags, leaves = _flags(args, axes), jax.tree.leaves(args)
    if len(leaves[flags.index(True)]) > 1:
        return jax.vmap(function, axes, axis_name=FITS)(*args)
    one = (leaf[0] if flag else leaf for flag, leaf in zip(flags, leaves, strict=True))
    found = function(*jax.tree.unflatten(jax.tree.structure(args), one))
    return jax.tree.map(lambda a: a[None], found)


def _flags(args: Any, axes: Any) -> list[bool]:
    """For each leaf of `args`, whether `axes`, which is as for `vmap`, gives it a first axis."""
    flags = jax.tree.map(lambda axis: axis is not None, axes, is_leaf=lambda axis: axis is None)
    return jax.tree.leaves(jax.tree.broadcast(flags, args))


def on_each_shard(
    function: Callable[..., Any], args: tuple[Any, ...], axes: tuple[Any, ...]
) -> Any:
    """A traced `function` of a batch. On a mesh, each device takes the fits that it holds."""
    flags = _flags(args, axes)
    if len(jax.tree.leaves(args)[flags.index(True)]) == 1 or mesh_of(args) is None:
        return function(*args)
    rows = [0 if flag else None for flag in flags]
    shards = by_shards(lambda args: function(*args), args, rows, gather=False)
    return jax.tree.map(lambda a: a.reshape(len(a) * a.shape[1], *a.shape[2:]), shards)


def map_tiles(
    structure: Structure,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    axes: tuple[Any, ...],
    side_by_side: bool = False,
) -> Any:
    """A traced `function` of each tile of a batch, in turn; `axes` are as for `vmap`."""
    flags, (leaves, tree) = _flags(args, axes), jax.tree.flatten(args)
    count = len(leaves[flags.index(True)])
    width = min(Tiling.choose(structure, jax.local_devices(backend=platform())).tile, count)
    tiles = -(-count // width)
    if tiles == 1:
        return function(*args)

    def split(array: Array) -> Array:
        filler = jnp.broadcast_to(array[-1:], (tiles * width - count, *array.shape[1:]))
        return jnp.concatenate([array, filler]).reshape(tiles, width, *array.shape[1:])

    def one_tile(pieces: dict[int, Array]) -> Any:
        return function(*jax.tree.unflatten(tree, (dict(enumerate(leaves)) | pieces).values()))

    pieces = {i: split(leaf) for i, leaf in enumerate(leaves) if flags[i]}
    # XLA runs a loop on one core, but independent loops side by side.
    loops = min(cores(), MOST_LOOPS) if side_by_side and tiles >= LEAST_SHARED else 1
    shares = [slice(tiles * i // loops, tiles * (i + 1) // loops) for i in range(loops)]
    one_tile = jax.jit(one_tile)
    parts = [lax.map(one_tile, jax.tree.map(itemgetter(share), pieces)) for share in shares]
    found = jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *parts)
    return jax.tree.map(lambda a: a.reshape(len(a) * a.shape[1], *a.shape[2:])[:count], found)


def map_shards(function: Callable[..., Any], args: tuple[Any, ...], axes: tuple[Any, ...]) -> Any:
    """`vmap` of a traced function of one fit, a whole shard at a time."""
    return on_each_shard(lambda *shard: map_tile(function, shard, axes), args, axes)


def map_fits(
    structure: Structure, function: Callable[..., Any], args: tuple[Any, ...], axes: tuple[Any, ...]
) -> Any:
    """`vmap` of a traced function of one fit, a shard and a tile at a time."""

    def shard(*args: Any) -> Any:
        return map_tiles(
            structure,
            lambda *tile: map_tile(function, tile, axes),
            args,
            axes,
            is_plain(structure.program) and not calls_library(structure.program),
        )

    return on_each_shard(shard, args, axes)
