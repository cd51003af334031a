"""Runs kernels on the processor's cores, a chunk of fits at a time."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import cores, workers
from jaxlsq.backends.fused import cpu
from jaxlsq.backends.fused.binding import by_rows, model_operands
from jaxlsq.backends.fused.cpu import CACHED_KERNELS, Recipe, kernel_for
from jaxlsq.backends.fused.lazy import UnsupportedError
from jaxlsq.backends.fused.objective import Outline
from jaxlsq.backends.fused.points import Reading, read_model
from jaxlsq.backends.fused.program import Evaluating, Solving
from jaxlsq.backends.table import NO_FITS, Fits, as_index, enter
from jaxlsq.problem.problem import Form, Problem
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.solvers.levenberg import HANDED_OVER, State
from jaxlsq.solvers.solve import SINGLE_TOLERANCE, Stage
from jaxlsq.tracing.analysis import is_smooth
from jaxlsq.tracing.program import Program

LONGEST_IN_A_LANE = 2048
"""The data of longer curves, one in each lane, would not stay in the cache."""
SHORTEST_IN_VECTORS = 256
"""One fit of fewer points takes less time than Python does around it, and scalars compile sooner."""
CHUNK_ENTRIES = 2**20
"""Of the Jacobians in a chunk: a few milliseconds of work, beside which Python's share is small."""
THREAD_ENTRIES = 2**15
"""Less work than this is done before a thread has started."""
QR_COST = 8
"""Of a fit that goes on to QR beside one that does not, in steps that are more and slower."""


@lru_cache(maxsize=CACHED_KERNELS)
def _read(program: Program, per_fit: tuple[bool, ...], dtype: np.dtype) -> Reading | tuple:
    try:
        with jax.enable_x64(dtype == np.float64):
            return read_model(program, per_fit, dtype)
    except UnsupportedError as error:
        return error.why, *error.primitives


def reading_of(form: Form) -> Reading:
    """Raises `UnsupportedError` if no kernel can be made of the model."""
    found = _read(form.program, form.per_fit.inputs, form.dtype)
    if isinstance(found, Reading):
        return found
    raise UnsupportedError(*found)


def solving(form: Form, stage: Stage, *, is_weighted: bool, keeps_basis: bool) -> Solving:
    model, own = reading_of(form).model, form.per_fit
    outline = Outline(
        form.options,
        form.dtype,
        tuple(form.linear),
        model.rows,
        is_smooth(form.program),
        is_weighted,
    )
    per_fit = (own.weight, own.lower, own.upper, own.loss_scale)
    return Solving(model, outline, stage, per_fit, keeps_basis)


@lru_cache(maxsize=CACHED_KERNELS)
def _recipe(form: Form, stage: Stage, is_weighted: bool, keeps_basis: bool, alone: bool) -> Recipe:
    points = reading_of(form).points
    fit_per_lane = not alone and points <= LONGEST_IN_A_LANE
    program = solving(form, stage, is_weighted=is_weighted, keeps_basis=keeps_basis)
    return Recipe(program, fit_per_lane, fit_per_lane or points >= SHORTEST_IN_VECTORS, cpu.host())


def _in_chunks(count: int, entries: int, work: Callable[[slice], Any]) -> Iterator[Any]:
    """`work` on slices that cover `count` fits, each with a Jacobian of so many `entries`."""
    if count * entries < THREAD_ENTRIES:
        yield work(slice(0, count))
        return
    threads = min(cores(), count, count * entries // THREAD_ENTRIES + 1)
    size = -(-count // (threads * -(-count * entries // (threads * CHUNK_ENTRIES))))
    # This thread only waits, so that it can be interrupted.
    with workers(threads) as pool:
        yield from pool.map(work, (slice(i, min(i + size, count)) for i in range(0, count, size)))


class _Operands:
    """The model's scalars and columns, of which the common ones are made only once."""

    def __init__(self, problem: Problem) -> None:
        self.form, self.reading = problem.form, reading_of(problem.form)
        self.inputs = problem.data.inputs
        self.common = model_operands(self.reading, self.inputs, self.form.dtype, per_fit=False)

    def __call__(self, rows: Any) -> list[Any]:
        flags = self.form.per_fit.inputs
        if not any(flags):
            return self.common
        inputs = [a[rows] if own else None for a, own in zip(self.inputs, flags, strict=True)]
        own = model_operands(self.reading, inputs, self.form.dtype, per_fit=True)
        return [b if a is None else a for a, b in zip(self.common, own, strict=True)]


def run_stage(
    problem: Problem, stage: Stage, fits: Fits, table: Solution, report: Callable[[int], Any] = int
) -> Fits:
    """Run these fits of a problem in host memory, enter them, and give back those handed over."""
    form, data, dtype = problem.form, problem.data, problem.form.dtype
    is_weighted = data.weight.shape[-1] == form.points
    alone = problem.count == 1 and stage.tolerance == SINGLE_TOLERANCE
    recipe = _recipe(form, stage, is_weighted, table.basis is not None, alone)
    model = _Operands(problem)
    points, rows = model.reading.points, model.reading.model.rows

    def work(part: slice) -> tuple[int, Fits]:
        some = fits.cut(part)
        index, count = as_index(some.index), len(some.index)

        def field(name: str) -> np.ndarray:
            array = getattr(data, name)
            return np.asarray(array[index] if getattr(form.per_fit, name) else array, dtype)

        inputs = [
            problem.start[index] if stage.first else some.states,
            field("lower"),
            field("upper"),
            field("loss_scale")[..., None],
            *by_rows(field("y"), rows),
            *(by_rows(field("weight"), rows) if is_weighted else ()),
            *model(index),
        ]
        # For a slice these are views of the table, and else copies that go back into it.
        found = Solution._make(None if column is None else column[index] for column in table)
        outputs = [column.reshape(count, -1) for column in found if column is not None]
        states = np.empty((0 if stage.last else count, State.length(form.size)), dtype)
        kernel_for(recipe)(count, points, [*inputs, *outputs, *[states] * (not stage.last)])
        if not isinstance(index, slice):
            enter(table, index, found)
        left = np.flatnonzero(found.status == HANDED_OVER) if len(states) else ()
        return count, some.among(left, states[left]) if len(left) else NO_FITS  # type: ignore[arg-type]

    entries = form.points * (form.size + 1) * (1 if stage.first else QR_COST)
    handed_over = []
    for count, left in _in_chunks(len(fits.index), entries, work):
        report(count - len(left.index))
        handed_over.append(left)
    return Fits.joined(handed_over)


def evaluate(problem: Problem, *, gradients: bool) -> tuple[np.ndarray, np.ndarray]:
    """The model's values `(B, n)` at `problem.start`, and their slopes `(B, p or 0, n)`."""
    form, model = problem.form, _Operands(problem)
    points, rows, slopes = model.reading.points, model.reading.model.rows, form.size * gradients
    program, processor = Evaluating(model.reading.model, form.dtype, form.size, slopes), cpu.host()
    recipe = Recipe(
        program, False, points * form.dtype.itemsize >= processor.vector_bytes, processor
    )
    found = np.empty((problem.count, 1 + slopes, rows, points), form.dtype)

    def work(part: slice) -> None:
        outputs = found[part].reshape(part.stop - part.start, -1, points).swapaxes(0, 1)
        kernel_for(recipe)(outputs.shape[1], points, [problem.start[part], *model(part), *outputs])

    # Evaluating is a tenth of the work of fitting.
    list(_in_chunks(problem.count, max(found[0].size // 10, 1), work))
    found = found.swapaxes(2, 3).reshape(problem.count, 1 + slopes, -1)
    return found[:, 0], found[:, 1:]
