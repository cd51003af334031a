"""Eager batches that XLA launches: worker threads send chunks of fits to the devices.

A tile stops when few of its fits are still running. Those go back to the host with their state, and
wait for other stragglers, so one slow curve does not hold up 63 others. Chunks are collected in the
order in which they were sent, so timing has no say in how a batch is cut up.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array, precision, workers
from jaxlsq.backends.placement import Placement
from jaxlsq.backends.table import NO_FITS, Fits, as_index
from jaxlsq.backends.xla import kernels
from jaxlsq.backends.xla.kernels import (
    CACHED_KERNELS,
    Kernel,
    kernel_for,
    local_sharding,
    some_rows,
    take_rows,
)
from jaxlsq.backends.xla.tiling import Tiling
from jaxlsq.caching import Recent
from jaxlsq.problem.problem import WORTH_COMPILING, Problem
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.solvers.stages import Stage
from jaxlsq.solvers.state import HANDED_OVER
from jaxlsq.tracing.analysis import resized

FIRST_LEFT, LATER_LEFT = 1 / 8, 3 / 8
"""The share of a tile that may be left running: little at first, when most fits end together."""
WIDE_LEFT = 1 / 32
"""That of an accelerator's wide tile, whose stragglers are to fit into one narrow tile."""
SHRINK = 4
"""What a chunk that did not fit in memory is divided by."""

_first_lengths = Recent(CACHED_KERNELS)
"""By model: the number of points with which it first came."""


class _Job(NamedTuple):
    kernel: Kernel
    fits: list[Fits]
    leave: int


class _Queue:
    """Fits that wait for the same kernel, device by device."""

    def __init__(self, kernel: Kernel, share: float, fits: list[Fits]) -> None:
        self.kernel, self.share, self.fits = kernel, share, fits

    def __len__(self) -> int:
        return max(len(fits.index) for fits in self.fits)

    def jobs(self, *, all_of_it: bool) -> Iterator[_Job]:
        """Whole chunks; or all the fits, split evenly between the workers in whole tiles."""
        tile, size, count, only_first = self.kernel.tiling
        regroups = True
        if all_of_it:
            size = min(size, -(-len(self) // (tile * count)) * tile)
            regroups = only_first or len(self) > tile * count
        while len(self) >= (1 if all_of_it else size):
            first = [fits.cut(slice(size)) for fits in self.fits]
            self.fits = [fits.cut(slice(size, None)) for fits in self.fits]
            yield _Job(self.kernel, first, int(tile * self.share) if regroups else 0)


class Scheduler:
    """Runs one stage of a batch, and enters its solutions in the `table`."""

    def __init__(
        self, placement: Placement, stage: Stage, table: Solution, kind: type[Kernel] = Kernel
    ) -> None:
        self.placement, self.stage, self.table, self.kind = placement, stage, table, kind
        problem = placement.problem
        # A kernel's layout depends on the points, and is the same up to their standard length.
        keeps_length = kind.is_fused and not problem.structure.is_divisible
        self.problem = problem = problem if keeps_length else _in_standard_length(problem)
        self._widest = math.inf
        """The most fits that a chunk may have, once the devices have run short of memory."""
        repeated = local_sharding(placement.devices, split=False)
        self.data = problem.structure.per_fit.map(
            lambda is_per_fit, a: a if is_per_fit else jax.device_put(a, repeated),
            problem.data,
        )
        self._common_states: dict[tuple[Any, int], Array] = {}

    def run(self, pending: list[Fits], report: Callable[[int], Any]) -> list[Fits]:
        """For each device, the fits that are handed over. `report` is told of those that end."""
        structure, devices = self.problem.structure, self.placement.devices
        tilings = self.kind.tilings(structure, devices, max(len(fits.index) for fits in pending))
        first, later = map(self._kernel, tilings)
        fresh = _Queue(first, WIDE_LEFT if first.tiling.only_first else FIRST_LEFT, pending)
        slow = _Queue(later, LATER_LEFT, [NO_FITS] * len(devices))
        handed_over: list[list[Fits]] = [[] for _ in devices]
        sent: deque[tuple[_Job, Future]] = deque()
        unsent = fresh.jobs(all_of_it=True)
        # Compiling and waiting happen in the workers, so that this thread can be interrupted.
        with workers(first.tiling.workers) as pool:
            while len(fresh) or len(slow) or sent:
                jobs = list(slow.jobs(all_of_it=not (sent or len(fresh))))
                while len(sent) + len(jobs) < 2 * first.tiling.workers and len(fresh):
                    jobs.append(next(unsent))
                sent.extend((job, pool.submit(self._work, job)) for job in jobs)
                job, future = sent.popleft()
                for i, (left, is_paused) in enumerate(future.result()):
                    report(len(job.fits[i].index) - len(left.index))
                    slow.fits[i] = Fits.joined([slow.fits[i], left.cut(is_paused)])
                    handed_over[i].append(left.cut(~is_paused))
        return list(map(Fits.joined, handed_over))

    def _kernel(self, tiling: Tiling) -> Kernel:
        return kernel_for(
            self.problem.structure, self.stage, tiling, self.placement.devices, self.kind
        )

    def _work(self, job: _Job) -> list[tuple[Fits, np.ndarray]]:
        """As `_attempt`, but in smaller chunks if the devices are short of memory."""
        tiling = job.kernel.tiling
        if tiling.chunk <= self._widest:
            try:
                return self._attempt(job)
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                if "RESOURCE_EXHAUSTED" not in str(error) or tiling.chunk == 1:
                    raise
                self._widest = min(self._widest, max(tiling.chunk // SHRINK, 1))
        size = int(self._widest)
        kernel = self._kernel(tiling._replace(tile=min(tiling.tile, size), chunk=size))
        parts = [
            self._work(_Job(kernel, [fits.cut(slice(i, i + size)) for fits in job.fits], 0))
            for i in range(0, max(len(fits.index) for fits in job.fits), size)
        ]
        return [
            (Fits.joined(left for left, _ in each), np.concatenate([paused for _, paused in each]))
            for each in zip(*parts, strict=True)
        ]

    def _attempt(self, job: _Job) -> list[tuple[Fits, np.ndarray]]:
        """Do a job and enter its solutions. For each device: the fits left, and the paused."""
        outcome = []
        with precision(x64=self.problem.start.dtype == np.float64):
            packed = self._call(job)
            for which, fits in enumerate(job.fits):
                sent, states = jax.tree.map(lambda a, i=which: self.placement.parts(a)[i], packed)
                left, status = job.kernel.deliver(sent, self.table, fits.index)
                is_paused = status != HANDED_OVER
                outcome.append((fits.among(left, some_rows(states, left)), is_paused))
        return outcome

    def _call(self, job: _Job) -> tuple[Any, Array]:
        """The packed solutions and states of the job's chunk."""
        tile, size = job.kernel.tiling[:2]
        counts = [len(fits.index) for fits in job.fits]
        used = -(-max(counts) // tile) * tile

        def chunk(rows: Callable[[int, Fits], Array]) -> Array:
            return self._join([rows(i, fits) for i, fits in enumerate(job.fits)])

        def data_rows(array: Array, which: int, fits: Fits) -> Array:
            if isinstance(array, np.ndarray):
                return _padded(array[as_index(fits.index)], size, used)
            shard, first = self.placement.parts(array)[which], self.placement.runs[which].start
            if isinstance(fits.index, range):
                return _run_of(shard, fits.index.start - first, size)
            return take_rows(shard, _padded(fits.index - first, size, size))

        data = self.problem.structure.map_per_fit(lambda a: chunk(partial(data_rows, a)), self.data)
        states = chunk(lambda which, fits: self._states(job.kernel, which, fits, used))
        return job.kernel(data, states, np.array([[n, job.leave] for n in counts], np.int32))

    def _states(self, kernel: Kernel, which: int, fits: Fits, used: int) -> Array:
        start, device, size = self.problem.start, self.placement.devices[which], kernel.tiling.chunk
        if fits.states is not None:
            return _padded(fits.states, size, used)
        begin = partial(_beginnings, size=size, as_states=not kernel.stage.first)
        with jax.default_device(device):
            if start.strides[0] and len(start) > 1:
                return begin(_padded(start[as_index(fits.index)], size, used))
            if (device, size) not in self._common_states:
                self._common_states[device, size] = begin(start[:1])
            return self._common_states[device, size]

    def _join(self, parts: list[Array]) -> Array:
        """One sharded array, from a part for each device."""
        if len(parts) == 1:
            return parts[0]
        devices = self.placement.devices
        return jax.make_array_from_single_device_arrays(
            (len(parts) * len(parts[0]), *parts[0].shape[1:]),
            local_sharding(devices, split=True),
            jax.device_put(parts, [*devices]),
        )


def _padded(rows: np.ndarray, size: int, used: int) -> np.ndarray:
    """`size` rows: these, the last again up to `used`, and zeros that nothing looks at."""
    if len(rows) == size:
        return rows
    full = np.zeros((size, *rows.shape[1:]), rows.dtype)
    if len(rows):
        full[: len(rows)], full[len(rows) : used] = rows, rows[-1]
    return full


@partial(jax.jit, static_argnums=2)
def _run_of(array: Array, first: Array, size: int) -> Array:
    return take_rows(array, first + jnp.arange(size))


@partial(jax.jit, static_argnames=("size", "as_states"))
def _beginnings(start: Array, size: int, as_states: bool) -> Array:
    start = jnp.broadcast_to(start, (size, start.shape[1]))
    return kernels.first_states(start) if as_states else start


def _in_standard_length(problem: Problem) -> Problem:
    """Most programs keep to one length, and get code for it; later lengths share a few."""
    model = resized(problem.structure.program, 10_007)
    if model is None or problem.count * problem.points >= WORTH_COMPILING:
        return problem
    first = _first_lengths.get(model) or _first_lengths.put(model, problem.points)
    padded = problem.padded_structure()
    return problem.padded_to(padded) if padded and first != problem.points else problem
