"""The compiled programs of eager calls, kept for the most recently used forms."""

import dataclasses
import math
import threading
from contextlib import nullcontext
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxlsq.arrays import Array
from jaxlsq.batch.tiling import WIDEST_TILE, Tiling, as_one_kernel, pack, unpack
from jaxlsq.problem.analysis import calls_library, is_arithmetic, quickened
from jaxlsq.problem.problem import Data, Form
from jaxlsq.solvers import solve
from jaxlsq.solvers.blocks import TALL, is_tall
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.solvers.lanes import UNROLLED
from jaxlsq.solvers.levenberg import State
from jaxlsq.solvers.objective import Objective, to_lanes

CACHED_KERNELS = 64
LONGEST_PROGRAM = 200
"""The time to compile one kernel grows faster than its operations, and its gain shrinks."""
TINY = 256
"""One fit with a Jacobian this small runs no faster for being optimised, and compiles slower."""

CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512}
"""XLA keeps to 256-bit vectors by default, even where the processor has wider ones."""
ONE_KERNEL_OPTIONS = CPU_OPTIONS | {
    # The host's threads keep the cores busy with whole chunks, so no operation is to be split
    # between threads or handed to a threaded library. Neither works inside one kernel.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_experimental_ynn_fusion_type": "",
}


_library_lock = threading.Lock()
"""Each such call blocks a thread of XLA's pool to wait for the others, so only one may run."""


def _longest(form: Form) -> int:
    return max(math.prod(shape) for shape, _ in form.program.types)


def is_short(form: Form) -> bool:
    """Whether one fit is too little work to share, between threads or between devices."""
    return _longest(form) <= TALL and not is_tall(form)


def _fits_one_kernel(form: Form) -> bool:
    """Whether the solver is only arithmetic. Sorts, scatters and libraries need XLA's runtime."""
    plain = form.options.cov == "classical" and form.per_fit.whitener is None
    small = form.size <= UNROLLED and is_short(form) and len(form.program.ops) <= LONGEST_PROGRAM
    return plain and small and solve.can_hurry(form) and is_arithmetic(form.program)


def local_sharding(devices: tuple[Any, ...], axis: int | None) -> Any:
    """Along this axis, or else repeated, over some of this process's devices."""
    if len(devices) == 1:
        return devices[0]
    return NamedSharding(Mesh(np.array(devices), ("fits",)), _along(axis))


def _along(axis: int | None) -> PartitionSpec:
    return PartitionSpec() if axis is None else PartitionSpec(*(None,) * axis, "fits")


class Kernel:
    """Solves a chunk of fits on each of its devices, under `shard_map` if there are several."""

    def __init__(
        self, form: Form, tiling: Tiling, tolerance: float, devices: tuple[Any, ...]
    ) -> None:
        self.form, self.tiling, self.tolerance, self.device = form, tiling, tolerance, devices[0]
        self.hurries = (tiling.chunk > 1 or tiling.only_first) and solve.can_hurry(form)
        self.first_state = State.first(np.zeros((form.size, 1)))
        self.solution: Solution = None  # type: ignore[assignment]
        """The shapes of a tile's solution, known once the kernel is traced."""
        self.is_one_kernel = self.device.platform == "cpu" and _fits_one_kernel(form)
        options: Any = CPU_OPTIONS if self.device.platform == "cpu" else None
        if self.is_one_kernel:
            is_tiny = tiling.chunk == 1 and form.size * _longest(form) <= TINY
            options = ONE_KERNEL_OPTIONS | (
                {"xla_backend_optimization_level": 0} if is_tiny else {}
            )
        run = self._chunk
        if len(devices) > 1:
            data = jax.tree.map(lambda own: _along(0 if own else None), form.per_fit)
            run = jax.shard_map(
                run,
                mesh=local_sharding(devices, 0).mesh,
                in_specs=(data, _along(1), _along(0)),
                out_specs=_along(1),
                check_vma=False,
            )
        self._run = jax.jit(run, compiler_options=options)
        self._lock, self._ready = threading.Lock(), False
        self._takes_turns = self.device.platform == "cpu" and calls_library(form.program)

    def width(self, hurry: bool) -> int:
        """The fits in a tile. QR on long curves gains nothing from lanes, so few of them wait."""
        is_narrow = self.is_one_kernel and not hurry and self.tiling.tile < WIDEST_TILE // 2
        return min(self.tiling.tile, 2) if is_narrow else self.tiling.tile

    def __call__(self, data: Data, states: Array, orders: Array) -> tuple[Array, Array]:
        """The solutions and the states, packed with a column for each fit.

        `orders` has a row for each device: how many tiles to do, how many fits each tile may leave
        running, and whether to hurry.
        """
        with jax.default_device(self.device):
            if self._takes_turns:
                with _library_lock:
                    return jax.block_until_ready(self._run(data, states, orders))
            # Two threads that found no compiled code would both compile it.
            with nullcontext() if self._ready else self._lock:
                out, self._ready = self._run(data, states, orders), True
            return out

    def _chunk(self, data: Data, states: Array, orders: Array) -> tuple[Array, Array]:
        tiles, leave, hurry = orders[0]

        def one_tile(hurry: bool, first: Array) -> tuple[Array, Array]:
            def cut(array: Array, axis: int = 0) -> Array:
                return lax.dynamic_slice_in_dim(array, first, self.width(hurry), axis)

            form = self.form
            if hurry and self.is_one_kernel:
                form = dataclasses.replace(form, program=quickened(form.program))
            objective = Objective(form, to_lanes(form, form.map_own(cut, data)))
            state = unpack(cut(states, 1), self.first_state)
            solver = solve.solve_quickly if hurry else solve.solve_thoroughly
            solution, state = solver(objective, state, self.tolerance, leave)
            solution = solution._replace(basis=None)
            self.solution = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), solution)
            return pack(solution), pack(state)

        if self.tiling.chunk == 1:
            whole = partial(one_tile, self.hurries, 0)
            return as_one_kernel(whole)() if self.is_one_kernel else whole()

        def all_tiles(hurry: bool) -> tuple[Array, Array]:
            if (width := self.width(hurry)) == self.tiling.chunk and not self.is_one_kernel:
                return one_tile(hurry, 0)
            tile: Any = jax.jit(partial(one_tile, hurry), inline=True)
            tile = as_one_kernel(tile) if self.is_one_kernel else tile

            def write(i: Array, out: tuple[Array, Array]) -> tuple[Array, Array]:
                put = partial(lax.dynamic_update_slice_in_dim, start_index=i * width, axis=1)
                return jax.tree.map(put, out, tile(i * width))

            shapes = jax.eval_shape(tile, tiles)
            blank = tuple(jnp.zeros((len(a), self.tiling.chunk), a.dtype) for a in shapes)
            return lax.fori_loop(0, tiles, write, blank)

        if self.tiling.only_first or not self.hurries:
            return all_tiles(self.hurries)
        return lax.cond(hurry, partial(all_tiles, True), partial(all_tiles, False))


_cached = lru_cache(maxsize=CACHED_KERNELS)(Kernel)
_lock = threading.Lock()


def kernel_for(form: Form, tiling: Tiling, tolerance: float, devices: tuple[Any, ...]) -> Kernel:
    with _lock:
        return _cached(form, tiling, tolerance, devices)
