"""How many fits go side by side, and how a pytree of their arrays is packed into one matrix."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.scheduling_groups import xla_metadata_call

from jaxlsq.arrays import Array, cores
from jaxlsq.problem.analysis import derivative_mode, is_plain
from jaxlsq.problem.problem import Form

WIDEST_TILE = 64
"""On the CPU. Wider tiles fall out of cache, and wait longer for their slowest fit."""
WIDEST_ON_ACCELERATOR, NARROW_ON_ACCELERATOR = 2**17, (2**7, 2**10, 2**13)
"""The first fills a large card. The others are for stragglers, and for smaller batches."""


class Tiling(NamedTuple):
    """A tile of fits shares one loop, and waits for its slowest. A chunk is one compiled call."""

    tile: int
    chunk: int
    workers: int
    """Host threads that send chunks."""
    only_first: bool = False
    """Whether the fits that this kernel leaves go on in another."""

    @classmethod
    def choose(cls, form: Form, devices: Sequence[Any]) -> "Tiling":
        """For each one of the `devices`."""
        entries = form.points * (form.size + 1)
        if form.options.history:
            entries += form.options.max_steps * (form.size + 1) // 8
        if derivative_mode(form.program) == "differences":
            # A black box holds the interpreter's lock, and need not be safe between threads.
            return cls(1, 16, 1)
        if devices[0].platform != "cpu":
            return cls._for_accelerator(entries, devices)
        # Wide enough to fill the vector units, and small enough that the Jacobians stay in cache.
        tile = _power_of_two(2**16 // entries, 1, WIDEST_TILE if is_plain(form.program) else 8)
        tiles = _power_of_two(2**20 // (entries * tile), 1, 64 if is_plain(form.program) else 8)
        return cls(tile, tile * tiles, max(cores() // len(devices), 1))

    @classmethod
    def _for_accelerator(cls, entries: int, devices: Sequence[Any]) -> "Tiling":
        """Each turn of a loop costs kernel launches, so tiles are as wide as free memory allows.

        While one worker's chunk is being solved, the others' are on their way in or out.
        """
        stats, workers = [d.memory_stats() or {} for d in devices], min(max(cores(), 2), 8)
        free = min(each.get("bytes_limit", 2**32) - each.get("bytes_in_use", 0) for each in stats)
        # Every worker has a chunk in flight, and the thorough algebra holds about eight Jacobians.
        tile = _power_of_two(free // (workers * 8 * 8 * entries), 1, WIDEST_ON_ACCELERATOR)
        return cls(tile, tile, workers)

    def stages(self, count: int) -> tuple["Tiling", "Tiling"]:
        """The tilings in which `count` fits begin, and in which their stragglers go on."""
        width = next((w for w in NARROW_ON_ACCELERATOR if w >= count), NARROW_ON_ACCELERATOR[-1])
        if self.tile <= width:
            return self, self
        narrow = Tiling(width, width, self.workers)
        fills_wide = count > max(self.tile // 2, width)
        return (self._replace(only_first=True) if fills_wide else narrow), narrow


ALONE = Tiling(1, 1, 1)


def as_one_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Ask XLA's CPU back end to compile `function`, loops and all, as one piece of machine code.

    Otherwise each of the hundred small operations of a step is handed to a thread pool, which
    takes longer than doing it.
    """
    if jax.__version_info__ < (0, 12):
        # These abort on a kernel with an argument that nothing uses; the inner call uses them all.
        # Later ones give up the one kernel if it has such a call.
        function = xla_metadata_call(function, inlineable="false")
    return xla_metadata_call(function, xla_cpu_small_call="true", inlineable="false")


def _power_of_two(wanted: int, least: int, most: int) -> int:
    return min(max(2 ** (wanted.bit_length() - 1) if wanted else 0, least), most)


def pack(tree: Any) -> Array:
    """`(rows, T)` from a pytree of `(..., T)` arrays: one buffer moves faster than twenty."""
    return jnp.concatenate([leaf.reshape(-1, leaf.shape[-1]) for leaf in jax.tree.leaves(tree)])


def unpack(matrix: Array, like: Any) -> Any:
    """The inverse of `pack`, for any number of fits; for NumPy the leaves are views."""
    shapes, tree = jax.tree.flatten(like)
    leaves, first = [], 0
    for leaf in shapes:
        last = first + math.prod(leaf.shape[:-1])
        leaves.append(matrix[first:last].reshape(*leaf.shape[:-1], matrix.shape[-1]))
        first = last
    return jax.tree.unflatten(tree, leaves)
