"""Runs kernels on the processor's cores, a chunk of fits at a time."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from jaxlsq.arrays import cores, workers
from jaxlsq.backends.fused.cpu.kernel import CACHED_KERNELS, KernelSpec, launch
from jaxlsq.backends.fused.ir import processor
from jaxlsq.backends.fused.lowering.lazy import UnsupportedError
from jaxlsq.backends.fused.model.curve import function_of
from jaxlsq.backends.fused.model.reading import reading_of
from jaxlsq.backends.fused.solver.binding import Binding
from jaxlsq.backends.fused.solver.program import Evaluating, Solving
from jaxlsq.backends.table import NO_FITS, Fits, as_index, enter
from jaxlsq.problem.problem import Problem, Structure
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.solvers.stages import Stage
from jaxlsq.solvers.state import HANDED_OVER, State

LONGEST_IN_A_LANE = 2048
"""The data of longer curves, one in each lane, would not stay in the cache."""
MOST_WORK_IN_LANES = 2**26
"""The like for the bytes that a model needs which mixes its points."""
SHORTEST_IN_VECTORS = 256
"""One fit of fewer points takes less time than Python around it, and scalars compile sooner."""
CHUNK_ENTRIES = 2**20
"""Of the Jacobians in a chunk: a few milliseconds of work, beside which Python's share is small."""
THREAD_ENTRIES = 2**15
"""Less work than this is done before a thread has started."""
QR_COST = 8
"""Of a fit that goes on to QR beside one that does not, in steps that are more and slower."""


@lru_cache(maxsize=CACHED_KERNELS)
def _spec_of(structure: Structure, stage: Stage, is_weighted: bool, alone: bool) -> KernelSpec:
    return spec_for(structure, Solving.of(structure, stage, is_weighted=is_weighted), alone=alone)


def spec_for(structure: Structure, program: Solving, *, alone: bool) -> KernelSpec:
    reading, host = reading_of(structure), processor.host()
    points = reading.points
    fit_per_lane = not (alone or program.keeps_history) and points <= LONGEST_IN_A_LANE
    if fit_per_lane and reading.curve:
        width = host.vector_bytes // structure.dtype.itemsize
        try:
            fit_per_lane = function_of(reading.curve, width, True).work <= MOST_WORK_IN_LANES
        except UnsupportedError:
            fit_per_lane = False
    return KernelSpec(program, fit_per_lane, fit_per_lane or points >= SHORTEST_IN_VECTORS, host)


def in_chunks(count: int, entries: int, work: Callable[[slice], Any]) -> Iterator[Any]:
    """`work` on slices that cover `count` fits, each with a Jacobian of so many `entries`."""
    if count * entries < THREAD_ENTRIES:
        yield work(slice(0, count))
        return
    threads = min(cores(), count, count * entries // THREAD_ENTRIES + 1)
    size = -(-count // (threads * -(-count * entries // (threads * CHUNK_ENTRIES))))
    # This thread only waits, so that it can be interrupted.
    with workers(threads) as pool:
        yield from pool.map(work, (slice(i, min(i + size, count)) for i in range(0, count, size)))


def run_some(problem: Problem, stage: Stage, some: Fits, table: Solution, run: Any) -> Fits:
    """`run(index, begin, outputs)` calls a kernel. The fits that it hands over are returned."""
    structure, index, count = problem.structure, as_index(some.index), len(some.index)
    # For a slice these are views of the table, and else copies that go back into it.
    found = Solution._make(None if column is None else column[index] for column in table)
    outputs = [column.reshape(count, -1) for column in found if column is not None]
    if found.history is not None:
        found.history.fill(np.nan)
    if found.cov_root is None:
        # Each fit writes over the last one's.
        row = np.empty(structure.size**2, structure.dtype)
        outputs.insert(1, np.broadcast_to(row, (count, len(row))))
    states = np.empty((0 if stage.last else count, State.length(structure.size)), structure.dtype)
    outputs += [] if stage.last else [states]
    run(index, problem.start[index] if stage.first else some.states, outputs)
    if not isinstance(index, slice):
        enter(table, index, found)
    left = np.flatnonzero(found.status == HANDED_OVER) if len(states) else ()
    return some.among(left, states[left]) if len(left) else NO_FITS  # type: ignore[arg-type]


def run_stage(
    problem: Problem, stage: Stage, fits: Fits, table: Solution, report: Callable[[int], Any] = int
) -> Fits:
    """Run these fits of a problem in host memory, enter them, and give back those handed over."""
    structure, binding = problem.structure, Binding(problem.structure, problem.data)
    alone = problem.count == 1 and stage.is_alone
    spec = _spec_of(structure, stage, binding.is_weighted, alone)

    def run(index: Any, begin: np.ndarray, outputs: list[np.ndarray]) -> None:
        launch(spec, binding.reading, len(begin), binding.of_solver(index, begin) + outputs)

    def work(part: slice) -> tuple[int, Fits]:
        return part.stop - part.start, run_some(problem, stage, fits.cut(part), table, run)

    entries = structure.points * (structure.size + 1) * (1 if stage.first else QR_COST)
    handed_over = []
    for count, left in in_chunks(len(fits.index), entries, work):
        report(count - len(left.index))
        handed_over.append(left)
    return Fits.joined(handed_over)


def evaluate(problem: Problem, *, gradients: bool) -> tuple[np.ndarray, np.ndarray]:
    """The model's values `(B, n)` at `problem.start`, and their slopes `(B, p or 0, n)`."""
    structure, model = problem.structure, Binding(problem.structure, problem.data)
    points, rows, slopes = (
        model.reading.points,
        model.reading.model.rows,
        structure.size * gradients,
    )
    program, host = (
        Evaluating(model.reading.model, structure.dtype, structure.size, slopes),
        processor.host(),
    )
    spec = KernelSpec(program, False, points * structure.dtype.itemsize >= host.vector_bytes, host)
    found = np.empty((problem.count, 1 + slopes, rows, points), structure.dtype)

    def work(part: slice) -> None:
        outputs = found[part].reshape(part.stop - part.start, -1, points).swapaxes(0, 1)
        arrays = [problem.start[part], *model.of_model(part), *outputs]
        launch(spec, model.reading, outputs.shape[1], arrays)

    # Evaluating is a tenth of the work of fitting.
    list(in_chunks(problem.count, max(found[0].size // 10, 1), work))
    found = found.swapaxes(2, 3).reshape(problem.count, 1 + slopes, -1)
    return found[:, 0], found[:, 1:]
