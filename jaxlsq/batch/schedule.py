"""Eager batches: worker threads send chunks of fits, and stragglers get tiles of their own.

A tile stops when few of its fits are still running. Those go back to the host with their state, and
wait for other stragglers, so one slow curve does not hold up 63 others. Chunks are collected in the
order in which they were sent, so timing has no say in how a batch is cut up.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array, precision
from jaxlsq.batch.kernels import CACHED_KERNELS, Kernel, kernel_for
from jaxlsq.batch.placement import Placement, as_index, padded, take
from jaxlsq.batch.tiling import Tiling, pack, unpack
from jaxlsq.problem.analysis import resized
from jaxlsq.problem.problem import WORTH_COMPILING, Problem
from jaxlsq.solvers import solve
from jaxlsq.solvers.conclusion import WHOLE_NUMBERS, Solution
from jaxlsq.solvers.levenberg import RUNNING, State
from jaxlsq.status import Status

FIRST_LEFT, LATER_LEFT = 1 / 8, 3 / 8
"""The share of a tile that may be left running: little at first, when most fits end together."""
WIDE_LEFT = 1 / 32
"""That of an accelerator's wide tile, whose stragglers are to fit into one narrow tile."""


class _Fits(NamedTuple):
    """Some of one device's fits."""

    index: Any
    """A range or an array."""
    states: np.ndarray | None
    """Packed, with a row for each fit; None for fits that have not begun."""

    def cut(self, part: Any) -> "_Fits":
        return _Fits(self.index[part], None if self.states is None else self.states[part])


class _Job(NamedTuple):
    kernel: Kernel
    fits: list[_Fits]
    hurry: bool
    leave: int


class _Queue:
    """Fits that wait for the same kernel, device by device."""

    def __init__(self, kernel: Kernel, hurry: bool, share: float, fits: list[_Fits]) -> None:
        self.kernel, self.hurry, self.share, self.fits = kernel, hurry, share, fits

    def __len__(self) -> int:
        return max(len(fits.index) for fits in self.fits)

    def add(self, device: int, more: _Fits) -> None:
        if not len(self.fits[device].index):
            self.fits[device] = more
        elif len(more.index):
            pairs: Any = zip(self.fits[device], more, strict=True)
            self.fits[device] = _Fits(*map(np.concatenate, pairs))

    def jobs(self, *, all_of_it: bool) -> Iterator[_Job]:
        """Whole chunks; or all the fits, split evenly between the workers in whole tiles."""
        tiling, tile = self.kernel.tiling, self.kernel.width(self.hurry)
        size, regroups = tiling.chunk, True
        if all_of_it:
            size = min(size, -(-len(self) // (tile * tiling.workers)) * tile)
            regroups = tiling.only_first or len(self) > tile * tiling.workers
        leave = int(tile * self.share) if regroups and solve.can_pause(self.kernel.form) else 0
        while len(self) >= (1 if all_of_it else size):
            first = [fits.cut(slice(size)) for fits in self.fits]
            self.fits = [fits.cut(slice(size, None)) for fits in self.fits]
            yield _Job(self.kernel, first, self.hurry, leave)


class Scheduler:
    """Solves the fits of one problem."""

    def __init__(self, problem: Problem, tolerance: float = solve.BATCH_TOLERANCE) -> None:
        self.problem = problem = _in_standard_length(problem)
        self.placement = Placement(problem)
        devices, longest = self.placement.devices, max(map(len, self.placement.runs))
        widest = Tiling.choose(problem.form, devices)
        self.first, self.later = (
            kernel_for(problem.form, tiling, tolerance, devices)
            for tiling in widest.stages(longest)
        )
        self.table: Solution = None  # type: ignore[assignment]
        self._common_states: dict[tuple[Any, int], Array] = {}

    def solve(self, mask: Array | None = None, report: Callable[[int], Any] = int) -> Solution:
        """Solve the fits that `mask` chooses; `report` is told how many more have ended."""
        runs = self.placement.runs
        chosen = [r if mask is None else r.start + np.flatnonzero(mask[as_index(r)]) for r in runs]
        none = [_Fits(range(0), None)] * len(runs)
        share = WIDE_LEFT if self.first.tiling.only_first else FIRST_LEFT
        fresh = _Queue(self.first, self.first.hurries, share, [_Fits(c, None) for c in chosen])
        slow, doubtful = (_Queue(self.later, hurry, LATER_LEFT, [*none]) for hurry in (True, False))
        # Compiling and waiting happen in the workers, so that this thread can be interrupted.
        pool = ThreadPoolExecutor(self.first.tiling.workers, thread_name_prefix="jaxlsq")
        try:
            if self.first.solution is None:
                pool.submit(self._call, _Job(self.first, none, self.first.hurries, 0)).result()
            self.table = self._blank_table(masked=mask is not None)
            self._drain(pool, fresh, slow, doubtful, report)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return jax.tree.map(self.placement.complete, self.table)

    def _blank_table(self, *, masked: bool) -> Solution:
        def blank(name: str, like: Any) -> np.ndarray:
            shape, dtype = (*like.shape[:-1], self.problem.count), WHOLE_NUMBERS.get(name)
            if not masked:
                return np.empty(shape, dtype or like.dtype)
            value = Status.MASKED if name == "status" else 0 if dtype else np.nan
            return np.full(shape, value, dtype or like.dtype)

        fields = self.first.solution._asdict().items()
        return Solution(**{k: None if like is None else blank(k, like) for k, like in fields})

    def _drain(
        self, pool: ThreadPoolExecutor, fresh: _Queue, slow: _Queue, doubtful: _Queue, report: Any
    ) -> None:
        sent: deque[tuple[_Job, Future]] = deque()
        unsent = fresh.jobs(all_of_it=True)
        while True:
            jobs = [*slow.jobs(all_of_it=False), *doubtful.jobs(all_of_it=False)]
            while len(sent) + len(jobs) < 2 * self.first.tiling.workers and len(fresh):
                jobs.append(next(unsent))
            if not (sent or jobs):
                jobs = [*doubtful.jobs(all_of_it=True), *slow.jobs(all_of_it=True)]
            sent.extend((job, pool.submit(self._work, job)) for job in jobs)
            if not sent:
                return
            job, future = sent.popleft()
            for device, (left, is_doubtful) in enumerate(future.result()):
                report(len(job.fits[device].index) - len(left.index))
                slow.add(device, left.cut(~is_doubtful))
                doubtful.add(device, left.cut(is_doubtful))

    def _call(self, job: _Job) -> tuple[Array, Array]:
        """The packed solutions and states of the job's chunk."""
        place, size, width = self.placement, job.kernel.tiling.chunk, job.kernel.width(job.hurry)
        tiles = [-(-len(fits.index) // width) for fits in job.fits]
        used = max(tiles) * width
        with precision(x64=self.problem.start.dtype == np.float64):
            pairs = zip(job.fits, place.devices, strict=True)
            states = [self._states(fits, device, size, used) for fits, device in pairs]
            data = place.chunk([fits.index for fits in job.fits], size, used)
            orders = np.array([[count, job.leave, job.hurry] for count in tiles], np.int32)
            return job.kernel(data, place.join(states, 1), orders)

    def _states(self, fits: _Fits, device: Any, size: int, used: int) -> Array:
        """`(rows, size)`. The lanes that only fill up a tile are masked."""
        count, start = len(fits.index), self.problem.start
        if fits.states is None:
            with jax.default_device(device):
                if start.strides[0]:
                    return _first_states(
                        padded(start[as_index(fits.index)], size, used), count, size
                    )
                if (device, count) not in self._common_states:
                    self._common_states[device, count] = _first_states(start[:1], count, size)
                return self._common_states[device, count]
        states = np.zeros((fits.states.shape[1], size), start.dtype)
        states[:, :count], states[:, count:used] = fits.states.T, fits.states[-1:].T if count else 0
        unpack(states, self.first.first_state).verdict[count:] = Status.MASKED
        return states

    def _work(self, job: _Job) -> list[tuple[_Fits, np.ndarray]]:
        """Do a job and enter its solutions. For each device: the fits left, and the doubtful."""
        outcome = []
        packed = map(self.placement.parts, self._call(job))
        for (index, _), solutions, states in zip(job.fits, *packed, strict=True):
            found = unpack(np.asarray(solutions)[:, : len(index)], job.kernel.solution)
            for column, values in zip(*map(jax.tree.leaves, (self.table, found)), strict=True):
                column[..., as_index(index)] = values
            left = np.flatnonzero(found.status <= RUNNING)
            fits = index.start + left if isinstance(index, range) else index[left]
            is_doubtful = (found.status[left] == solve.DOUBTFUL) | (not job.hurry)
            outcome.append((_Fits(fits, self._states_of(states, left)), is_doubtful))
        return outcome

    def _states_of(self, states: jax.Array, lanes: np.ndarray) -> np.ndarray:
        """`(lanes, rows)`. An accelerator picks them out itself, and sends no more."""
        most = self.later.tiling.chunk
        if not len(lanes):
            return np.empty((0, len(states)), states.dtype)
        if len(lanes) > most or states.shape[1] == most:
            return np.asarray(states).T[lanes]
        with precision(x64=states.dtype == np.float64):
            return np.asarray(take(states, padded(lanes, most, most), 1)).T[: len(lanes)]


@partial(jax.jit, static_argnums=2)
def _first_states(start: Array, count: Array, size: int) -> Array:
    state = State.first(jnp.broadcast_to(start.T, (start.shape[1], size)))
    verdict = jnp.where(jnp.arange(size) < count, state.verdict, Status.MASKED)
    return pack(state._replace(verdict=verdict))


@lru_cache(maxsize=CACHED_KERNELS)
def _first_length(model: Any) -> list[int]:
    return []


def _in_standard_length(problem: Problem) -> Problem:
    """Most programs keep to one length, and get code for it; later lengths share a few."""
    model = resized(problem.form.program, 10_007)
    if model is None or problem.count * problem.points >= WORTH_COMPILING:
        return problem
    first = _first_length(model)
    first[:] = first or [problem.points]
    padded = problem.padded_form()
    return problem.padded_to(padded) if padded and first != [problem.points] else problem
