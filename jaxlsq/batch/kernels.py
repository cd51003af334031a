"""The compiled programs of eager calls, kept for the most recently used forms."""

import math
import threading
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array
from jaxlsq.batch.tiling import WIDEST_TILE, Tiling, as_one_kernel, pack, rows_of, unpack
from jaxlsq.problem.analysis import is_arithmetic
from jaxlsq.problem.problem import Data, Form
from jaxlsq.solvers import solve
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.solvers.lanes import UNROLLED
from jaxlsq.solvers.levenberg import State
from jaxlsq.solvers.objective import Objective, to_lanes

CACHED_KERNELS = 64
LONGEST_PROGRAM = 200
"""The time to compile one kernel grows faster than its operations, and its gain shrinks."""
TINY = 256
"""One fit with a Jacobian this small runs no faster for being optimised, and compiles slower."""

CPU_OPTIONS = {
    # XLA keeps to 256-bit vectors by default, even where the processor has wider ones.
    "xla_cpu_prefer_vector_width": 512,
    # The host's threads keep the cores busy with whole chunks, so no operation is to be split
    # between threads or handed to a threaded library. Neither works inside one kernel.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_experimental_ynn_fusion_type": "",
}


def _longest(form: Form) -> int:
    return max(math.prod(shape) for shape, _ in form.program.types)


def _fits_one_kernel(form: Form) -> bool:
    """Whether the solver is only arithmetic. Sorts, scatters and libraries need XLA's runtime."""
    plain = form.options.cov == "classical" and form.per_fit.whitener is None
    # One kernel is one thread, so a very long curve is better left to the runtime.
    small = form.size <= UNROLLED and _longest(form) <= 2**16
    small &= len(form.program.ops) <= LONGEST_PROGRAM
    return plain and small and solve.can_hurry(form) and is_arithmetic(form.program)


class Kernel:
    """Solves a chunk of fits. Its solutions and states are packed, a column for each fit."""

    def __init__(self, form: Form, tiling: Tiling, tolerance: float, device: Any) -> None:
        self.form, self.tiling, self.tolerance = form, tiling, tolerance
        self.hurries = tiling.chunk > 1 and solve.can_hurry(form)
        self.first_state = State.first(np.zeros((form.size, 1)))
        self.solution: Solution = None  # type: ignore[assignment]
        """The shapes of a tile's solution, known once the kernel is traced."""
        self.is_one_kernel = device.platform == "cpu" and _fits_one_kernel(form)
        options = CPU_OPTIONS if self.is_one_kernel else None
        if options and tiling.chunk == 1 and form.size * _longest(form) <= TINY:
            options = options | {"xla_backend_optimization_level": 0}
        self._run = jax.jit(self._chunk, compiler_options=options)
        self._lock = threading.Lock()
        self._ready: set[Any] = set()

    def width(self, hurry: bool) -> int:
        """The fits in a tile. QR on long curves gains nothing from lanes, so few of them wait."""
        is_narrow = self.is_one_kernel and not hurry and self.tiling.tile < WIDEST_TILE // 2
        return min(self.tiling.tile, 2) if is_narrow else self.tiling.tile

    def __call__(self, device: Any, *args: Any) -> np.ndarray:
        """The packed solutions, above the packed states; see `_chunk` for the arguments."""
        with jax.default_device(device):
            if device not in self._ready:
                # Two threads that found no compiled code would both compile it.
                with self._lock:
                    out = self._run(*args)
                    self._ready.add(device)
                return np.asarray(out)
            return np.asarray(self._run(*args))

    def _chunk(self, data: Data, states: Array, orders: Array) -> Array:
        """`orders` are: how many tiles to do, how many fits each may leave, whether to hurry."""
        tiles, leave, hurry = orders

        def one_tile(solver: Callable[..., Any], first: Array) -> Array:
            width = self.width(solver is solve.solve_quickly)
            own = self.form.map_own(lambda a: lax.dynamic_slice_in_dim(a, first, width), data)
            state = unpack(lax.dynamic_slice_in_dim(states, first, width, axis=1), self.first_state)
            objective = Objective(self.form, to_lanes(self.form, own))
            solution, state = solver(objective, state, self.tolerance, leave)
            solution = solution._replace(basis=None)
            self.solution = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), solution)
            return pack((solution, state))

        if self.tiling.chunk == 1:
            whole = partial(one_tile, solve.solve_thoroughly, 0)
            return as_one_kernel(whole)() if self.is_one_kernel else whole()

        def all_tiles(solver: Callable[..., Any]) -> Array:
            width = self.width(solver is solve.solve_quickly)
            tile: Any = jax.jit(lambda first: one_tile(solver, first), inline=True)
            tile = as_one_kernel(tile) if self.is_one_kernel else tile
            rows = jax.eval_shape(tile, tiles).shape[0]

            def write(i: Array, out: Array) -> Array:
                return lax.dynamic_update_slice_in_dim(out, tile(i * width), i * width, axis=1)

            return lax.fori_loop(
                0, tiles, write, jnp.zeros((rows, self.tiling.chunk), states.dtype)
            )

        if not self.hurries:
            return all_tiles(solve.solve_thoroughly)
        return lax.cond(
            hurry, lambda: all_tiles(solve.solve_quickly), lambda: all_tiles(solve.solve_thoroughly)
        )

    @property
    def solution_rows(self) -> int:
        return rows_of(self.solution)


_cached = lru_cache(maxsize=CACHED_KERNELS)(Kernel)
_lock = threading.Lock()


def kernel_for(form: Form, tiling: Tiling, tolerance: float, device: Any) -> Kernel:
    with _lock:
        return _cached(form, tiling, tolerance, device)
