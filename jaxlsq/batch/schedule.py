"""Eager solving: chunks go to worker threads, and stragglers are gathered into tiles of their own.

A tile stops when few of its fits are still running. Those go back to the host with their state, and
are packed with other stragglers for the next round, so one slow curve does not hold up 63 others.
"""

import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlsq.arrays import Array, precision
from jaxlsq.batch.kernels import CACHED_KERNELS, kernel_for
from jaxlsq.batch.tiling import Tiling, unpack
from jaxlsq.problem.analysis import resized
from jaxlsq.problem.problem import Problem
from jaxlsq.solvers import solve
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.solvers.levenberg import RUNNING, State
from jaxlsq.status import Status

WAVE = 2**24
"""Data points that are seen through to the end together, which bounds the stragglers' memory."""
WORTH_COMPILING = 2**21
"""A batch with this many points gets code for its exact length, not a standard one."""
FIRST_LEFT, LATER_LEFT = 1 / 16, 1 / 2
"""The share of a tile that may be left running: little at first, when most fits end together."""


def _devices() -> list[Any]:
    chosen = jax.default_device.value
    return [chosen] if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)


def _first_states(start: Array) -> np.ndarray:
    """The packed `State` of fits that begin at `start` `(B, p)`."""
    return np.vstack(State.first(start.T))


def solve_one(problem: Problem) -> Solution:
    """Solve a problem of one fit, to the last digit."""
    if padded := problem.padded_form():
        problem = problem.padded_to(padded)
    device = _devices()[0]
    kernel = kernel_for(problem.form, Tiling(1, 1, 1), solve.SINGLE_TOLERANCE, device)
    out = kernel(device, problem.data, _first_states(problem.start), np.array([1, 0, 0]))
    return unpack(out.copy(), kernel.solution)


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


class _Job(NamedTuple):
    fits: Any
    """A slice, or an array of indices."""
    size: int
    states: np.ndarray | None
    """None for fits that have not begun."""
    hurry: bool
    leave: int


class _Waiting(NamedTuple):
    fits: np.ndarray
    states: np.ndarray
    doubtful: np.ndarray


class Scheduler:
    """Solves the fits of one problem."""

    def __init__(self, problem: Problem, tolerance: float = solve.BATCH_TOLERANCE) -> None:
        self.problem = problem = _in_standard_length(problem)
        self.devices = _devices()
        self.tiling = Tiling.choose(problem.form, problem.points, self.devices[0])
        self.kernel = kernel_for(problem.form, self.tiling, tolerance, self.devices[0])
        self.workers = self.tiling.workers * len(self.devices)
        self.dtype = problem.start.dtype
        self.common = {device: self._send_common(device) for device in self.devices}
        self.table: np.ndarray = None  # type: ignore[assignment]

    def _send_common(self, device: Any) -> Any:
        return jax.tree.map(
            lambda own, array: array if own else jax.device_put(array, device),
            self.problem.form.per_fit,
            self.problem.data,
        )

    def solve(self, mask: Array | None = None, report: Callable[[int], Any] = int) -> Solution:
        """Solve the fits that `mask` chooses; `report` is told how many more have ended."""
        count = self.problem.count
        if self.kernel.solution is None:
            self._call(_Job(slice(0, 1), 1, None, False, 0), self.devices[0], tiles=0)
        self.table = np.empty((self.kernel.solution_rows, count), self.dtype)
        solution = unpack(self.table, self.kernel.solution)
        if mask is not None:
            self.table.fill(np.nan)
            for field in (solution.roles, solution.steps, solution.n_obs, solution.dof):
                field.fill(0)
            solution.status.fill(Status.MASKED)
        wave = max(WAVE // self.problem.points, self.tiling.chunk * self.workers)
        pool = ThreadPoolExecutor(self.workers, thread_name_prefix="jaxlsq")
        try:
            for first in range(0, count, wave):
                last = min(first + wave, count)
                fits = (
                    range(first, last) if mask is None else first + np.flatnonzero(mask[first:last])
                )
                self._see_through(pool, fits, report)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return solution

    def _see_through(
        self, pool: ThreadPoolExecutor, fits: Any, report: Callable[[int], Any]
    ) -> None:
        jobs = list(self._jobs(fits, None, self.kernel.hurries, FIRST_LEFT))
        while jobs:
            left = []
            done = pool.map(self._work, jobs, itertools.cycle(self.devices))
            for job, waiting in zip(jobs, done, strict=True):
                report(job.size - len(waiting.fits))
                left.append(waiting)
            fits, states, doubtful = (
                np.concatenate(parts, axis=-1) for parts in zip(*left, strict=True)
            )
            jobs = [
                *self._jobs(fits[~doubtful], states[:, ~doubtful], True, LATER_LEFT),
                *self._jobs(fits[doubtful], states[:, doubtful], False, LATER_LEFT),
            ]

    def _jobs(self, fits: Any, states: Array | None, hurry: bool, share: float) -> Iterator[_Job]:
        """Split the fits evenly between the workers, in whole tiles."""
        tile, count = self.kernel.width(hurry), len(fits)
        size = min(self.tiling.chunk, -(-count // (tile * self.workers)) * tile)
        regroups = solve.can_pause(self.problem.form) and count > tile * self.workers
        leave = int(tile * share) if regroups else 0
        for first in range(0, count, max(size, 1)):
            part = fits[first : first + size]
            index = slice(part.start, part.stop) if isinstance(part, range) else part
            own = None if states is None else states[:, first : first + size]
            yield _Job(index, len(part), own, hurry, leave)

    def _call(self, job: _Job, device: Any, tiles: int) -> np.ndarray:
        chunk, used = self.tiling.chunk, max(tiles * self.kernel.width(job.hurry), job.size)

        def fill(rows: Array) -> Array:
            """The last fit fills up its tile; the tiles after that are not looked at."""
            if job.size == chunk:
                return rows
            full = np.zeros((chunk, *rows.shape[1:]), rows.dtype)
            full[: job.size], full[job.size : used] = rows, rows[-1]
            return full

        data = self.problem.form.map_own(lambda a: fill(a[job.fits]), self.common[device])
        states = _first_states(self.problem.start[job.fits]) if job.states is None else job.states
        if job.size < chunk:
            states, given = np.zeros((len(states), chunk), self.dtype), states
            states[:, : job.size], states[:, job.size : used] = given, given[:, -1:]
            unpack(states, self.kernel.first_state).verdict[job.size :] = Status.MASKED
        with precision(x64=self.dtype == np.float64):
            return self.kernel(
                device, data, states, np.array([tiles, job.leave, job.hurry], np.int32)
            )

    def _work(self, job: _Job, device: Any) -> _Waiting:
        out = self._call(job, device, tiles=-(-job.size // self.kernel.width(job.hurry)))[
            :, : job.size
        ]
        solutions, states = out[: len(self.table)], out[len(self.table) :]
        status = unpack(solutions, self.kernel.solution).status
        left = np.flatnonzero(status <= RUNNING)
        if isinstance(job.fits, slice):
            self.table[:, job.fits] = solutions
            fits = job.fits.start + left
        else:
            ended = np.flatnonzero(status > RUNNING)
            self.table[:, job.fits[ended]] = solutions[:, ended]
            fits = job.fits[left]
        return _Waiting(fits, states[:, left], (status[left] == solve.DOUBTFUL) | (not job.hurry))
