"""`fit_many` on an array that stays on disk: memory-mapped, HDF5 or Zarr, a block at a time."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxlsq.batch.driver import solve_setup
from jaxlsq.batch.progress import progress_bar
from jaxlsq.problem.build import Setup, batch_shapes, curve_problem
from jaxlsq.problem.data import is_pandas
from jaxlsq.problem.observations import map_arrays
from jaxlsq.problem.options import Request
from jaxlsq.problem.parameters import has_batch_axes
from jaxlsq.results.nonlinear import FitResult
from jaxlsq.results.parts import Part, PartedResult
from jaxlsq.tracing.snapshot import snapshot

BLOCK_POINTS = 2**22
"""A block is at most this many numbers (32 MB in float64), or else one curve."""


def is_streamed(y: Any, request: Request) -> bool:
    """Whether y is a large array on disk. A global fit and a history need it all at once."""
    on_disk = isinstance(y, np.memmap) or hasattr(y, "chunks")
    if not on_disk or is_pandas(y) or hasattr(y, "coords"):
        return False
    whole = request.traced or request.shared or request.history
    return not whole and math.prod(y.shape) > BLOCK_POINTS


def fit_streamed(model: Any, x: Any, y: Any, p0: Any, request: Request) -> PartedResult:
    model = snapshot(model)
    x = x if request.per_fit_x else snapshot(x)
    read, batch = _reader(model, x, y, p0, request)

    def load(index: tuple[Any, ...]) -> dict[str, Any]:
        with request.precision():
            return FitResult.context_of(read(index))

    def solve_blocks(report: Callable[[int], Any]) -> Iterator[tuple[Part, FitResult]]:
        first = 0
        for index in _blocks(y, batch):
            setup = read(index)
            fits, first = slice(first, first + setup.problem.count), first + setup.problem.count
            yield (
                Part(fits, partial(load, index)),
                FitResult.of(setup, solve_setup(setup, request, report)),
            )

    total = math.prod(batch) if request.mask is None else int(np.count_nonzero(request.mask))
    with progress_bar(total, request.progress) as report:
        return PartedResult(**PartedResult.gather(batch, solve_blocks(report)))


def _reader(
    model: Any, x: Any, y: Any, p0: Any, request: Request
) -> tuple[Callable[[Any], Setup], tuple[int, ...]]:
    """A function from a block's index to its problem, and the batch's shape, found on one curve."""
    errors = []
    for batch in batch_shapes(y.shape, request.mask):
        named = {**(p0 if isinstance(p0, Mapping) else {}), **request.fixed}
        for own in dict.fromkeys(
            [frozenset(k for k, v in named.items() if has_batch_axes(v, batch)), frozenset()]
        ):
            read = partial(_read, model, x, y, p0, replace(request, own_names=own), batch)
            try:
                read((*(0,) * (len(batch) - 1), slice(0, 1)))
            except (ValueError, TypeError, IndexError) as error:
                errors.append(error)
            else:
                return read, batch
    raise errors[0]


def _read(
    model: Any, x: Any, y: Any, p0: Any, request: Request, batch: tuple[int, ...], index: Any
) -> Setup:
    def cut(array: Any, _: str = "") -> Any:
        """The block's share of an array that has the batch axes; any other passes whole."""
        if not has_batch_axes(array, batch):
            return array
        return np.asanyarray(array[index]).reshape(-1, *array.shape[len(batch) :])

    def by_name(values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values if callable(values) else jax.tree.map(cut, values)
        return {k: cut(v) if k in (request.own_names or ()) else v for k, v in values.items()}

    def per_point(array: Any) -> Any:
        if np.ndim(array) <= y.ndim - len(batch):
            return array
        own = (
            array
            if has_batch_axes(array, batch)
            else np.broadcast_to(array, batch + np.shape(array)[len(batch) - y.ndim :])
        )
        return cut(own)

    block = cut(y)
    part = replace(
        request,
        sigma=per_point(request.sigma),
        weights=per_point(request.weights),
        fixed=by_name(request.fixed),
        bounds=jax.tree.map(cut, request.bounds),
        loss_scale=cut(request.loss_scale),
        mask=np.ones(len(block), bool) if request.mask is None else cut(np.asarray(request.mask)),
    )
    x = map_arrays(cut, x, "x") if request.per_fit_x else x
    try:
        setup = curve_problem(model, x, block, by_name(p0), part, batched=True)
    except ValueError as error:
        if len(block) > 1:
            error.add_note(f"Positions count from the start of the block y{list(index)}.")
        raise
    return setup._replace(mask=None) if request.mask is None else setup


def _blocks(y: Any, batch: tuple[int, ...]) -> Iterator[tuple[Any, ...]]:
    """Indices that cover the batch in its flat order, on whole stored chunks where they can."""
    axis = next(
        (i for i in range(len(batch)) if math.prod(y.shape[i + 1 :]) <= BLOCK_POINTS),
        len(batch) - 1,
    )
    step = max(BLOCK_POINTS // math.prod(y.shape[axis + 1 :]), 1)
    stored = (getattr(y, "chunks", None) or [1] * y.ndim)[axis]
    if isinstance(stored, int) and stored <= step:
        step -= step % stored
    for outer in np.ndindex(batch[:axis]):
        for first in range(0, batch[axis], step):
            yield (*outer, slice(first, first + step))
