"""The solver mapped over tiles of fits, and compiled for the most recently used forms."""

import math
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxlsq.arrays import Array
from jaxlsq.backends.table import enter
from jaxlsq.backends.xla.blocks import objective_of
from jaxlsq.backends.xla.tiling import FITS, Tiling, map_tile, map_tiles
from jaxlsq.devices import is_host
from jaxlsq.problem.problem import Data, Structure
from jaxlsq.quota import one_thread
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.solvers.factors import SMALL
from jaxlsq.solvers.solve import solve
from jaxlsq.solvers.stages import Stage, can_pause, solution_shapes
from jaxlsq.solvers.state import RUNNING, State
from jaxlsq.status import Status
from jaxlsq.tracing.analysis import calls_library

CACHED_KERNELS = 64
FEW_ROWS = (1024, 16)
"""Rows are picked by one in so many of an array's, so that few shapes are compiled."""

_library_lock = threading.Lock()
"""Each such call blocks a thread of XLA's pool to wait for the others, so only one may run."""


def solve_tile(
    structure: Structure,
    stage: Stage,
    data: Data,
    states: Array,
    chosen: Array,
    leave: Array | None = None,
) -> tuple[Solution, Array]:
    """The solutions and packed states of a tile's `chosen` fits; the others end as masked.

    If no more than `leave` fits are still running, they are paused.
    """

    def proceed(state: State) -> Array:
        running = state.verdict == RUNNING
        return running & (lax.psum(running.astype(np.int32), FITS) > leave)

    def one(data: Data, packed: Array, chosen: Array) -> tuple[Solution, Array]:
        state = State.unpacked(packed)
        state = state._replace(verdict=jnp.where(chosen, state.verdict, Status.MASKED))
        pauses = leave is not None and len(states) > 1 and can_pause(structure, stage)
        solution, state = solve(
            objective_of(structure, data), stage, state, proceed if pauses else None
        )
        return solution, state.packed()

    return map_tile(one, (data, states, chosen), (structure.fit_axes, 0, 0))


def first_states(start: Array) -> Array:
    return jax.vmap(lambda params: State.first(params).packed())(start)


def solve_traced(
    structure: Structure, stage: Stage, data: Data, begin: Array, chosen: Array
) -> tuple[Solution, Array]:
    """One stage of a traced batch, from its starts or states. A tile with no work is skipped."""

    def tile(data: Data, begin: Array, chosen: Array) -> tuple[Solution, Array]:
        if stage.first:
            return solve_tile(structure, stage, data, first_states(begin), chosen)
        run = jax.jit(partial(solve_tile, structure, stage))
        blank = jax.tree.map(jnp.zeros_like, run.eval_shape(data, begin, chosen))
        return lax.cond(chosen.any(), run, lambda *_: blank, data, begin, chosen)

    return map_tiles(structure, tile, (data, begin, chosen), (structure.fit_axes, 0, 0))


def local_sharding(devices: tuple[Any, ...], *, split: bool) -> Any:
    """Split along the first axis, or else repeated, over some of this process's devices."""
    if len(devices) == 1:
        return devices[0]
    return NamedSharding(Mesh(np.array(devices), ("devices",)), _spec(split))


def _spec(split: bool) -> PartitionSpec:
    return PartitionSpec("devices") if split else PartitionSpec()


def some_rows(array: jax.Array, rows: np.ndarray) -> np.ndarray:
    """An accelerator picks a few rows out of many itself, and sends no more."""
    if not len(rows):
        return np.empty((0, *array.shape[1:]), array.dtype)
    sizes = (len(array) // share for share in FEW_ROWS if len(rows) <= len(array) // share)
    if not (size := next(sizes, 0)) or is_host(next(iter(array.devices()))):
        return jax.device_get(array)[rows]
    return jax.device_get(take_rows(array, np.resize(rows, size)))[: len(rows)]


@jax.jit
def take_rows(array: Array, index: Array) -> Array:
    return jnp.take(array, index, 0, mode="clip")


class Kernel:
    """Solves a chunk of fits on each of its devices, under `shard_map` if there are several."""

    is_fused = False
    """Whether it runs a fused kernel. That begins from the starts."""

    @staticmethod
    def tilings(structure: Structure, devices: Sequence[Any], count: int) -> tuple[Tiling, Tiling]:
        """Those in which `count` fits begin, and in which their stragglers go on."""
        return Tiling.choose(structure, devices).narrowed(count)

    def __init__(
        self, structure: Structure, stage: Stage, tiling: Tiling, devices: tuple[Any, ...]
    ) -> None:
        self.structure, self.stage, self.tiling, self.device = structure, stage, tiling, devices[0]
        run = self._chunk
        if len(devices) > 1:
            run = jax.shard_map(
                run,
                mesh=local_sharding(devices, split=True).mesh,
                in_specs=(structure.per_fit.map(_spec), _spec(True), _spec(True)),
                out_specs=_spec(True),
                check_vma=False,
            )
        self._run = jax.jit(run)
        self._lock, self._ready = threading.Lock(), False
        self._takes_turns = self.device.platform == "cpu" and calls_library(structure.program)
        # Each core has fits of its own, so LAPACK's threads would only wait for them.
        is_wide = structure.size > SMALL and tiling.workers > 1
        self._shares_blas = self.device.platform == "cpu" and is_wide

    def __call__(self, data: Data, states: Array, orders: Array) -> tuple[Any, Array]:
        """The packed solutions and the states, with a row for each fit.

        `orders` has a row for each device: how many fits it has, and how many of them each tile
        may leave running.
        """
        if not self._shares_blas:
            return self._called(data, states, orders)
        with one_thread():
            return jax.block_until_ready(self._called(data, states, orders))

    def _called(self, data: Data, states: Array, orders: Array) -> tuple[Any, Array]:
        with jax.default_device(self.device):
            if self._takes_turns:
                with _library_lock:
                    return jax.block_until_ready(self._run(data, states, orders))
            # Two threads that found no compiled code would both compile it.
            with nullcontext() if self._ready else self._lock:
                out, self._ready = self._run(data, states, orders), True
            return out

    def deliver(self, sent: Any, table: Solution, fits: Any) -> tuple[Array, Array]:
        """Enter one device's solutions. Gives the places of those that go on, and their status.

        They are packed, since on the CPU one buffer moves faster than ten.
        """
        rows, fields, first = np.asarray(sent)[: len(fits)], [], 0
        for shape in solution_shapes(self.structure):
            last = first if shape is None else first + math.prod(shape)
            fields.append(None if shape is None else rows[:, first:last].reshape(len(rows), *shape))
            first = last
        enter(table, fits, found := Solution(*fields))
        return (left := np.flatnonzero(found.status <= RUNNING)), found.status[left]

    def _chunk(self, data: Data, states: Array, orders: Array) -> tuple[Any, Array]:
        (count, leave), (width, size) = orders[0], self.tiling[:2]

        @partial(jax.jit, inline=True)
        def tile(first: Array) -> tuple[Array, Array]:
            def cut(array: Array) -> Array:
                return array if width == size else lax.dynamic_slice_in_dim(array, first, width)

            part, chosen = self.structure.map_per_fit(cut, data), first + jnp.arange(width) < count
            solution, after = solve_tile(
                self.structure, self.stage, part, cut(states), chosen, leave
            )
            fields = jax.tree.leaves(solution)
            return jnp.hstack([field.reshape(width, -1) for field in fields]), after

        if width == size:
            return tile(0)

        def write(i: Array, out: tuple[Array, Array]) -> tuple[Array, Array]:
            put = partial(lax.dynamic_update_slice_in_dim, start_index=i * width, axis=0)
            return jax.tree.map(put, out, tile(i * width))

        blank = tuple(jnp.zeros((size, a.shape[1]), a.dtype) for a in tile.eval_shape(count))
        return lax.fori_loop(0, -(-count // width), write, blank)


@lru_cache(maxsize=CACHED_KERNELS)
def _cached(kind: type[Kernel], *arguments: Any) -> Kernel:
    return kind(*arguments)


_lock = threading.Lock()


def kernel_for(
    structure: Structure, stage: Stage, tiling: Tiling, devices: tuple[Any, ...], kind: Any = Kernel
) -> Kernel:
    # XLA's kernels all take states, so they are the same whether or not the stage is the first.
    stage = stage._replace(first=stage.first and kind.is_fused, is_alone=False)
    with _lock:
        return _cached(kind, structure, stage, tiling, devices)
