"""`fit_many` on an array that stays on disk: memory-mapped, HDF5 or Zarr, a block at a time."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import checksum
from jaxlsq.batch.driver import solve_setup
from jaxlsq.batch.progress import progress_bar
from jaxlsq.problem import axes
from jaxlsq.problem.build import batch_shapes, curve_problem, named_start
from jaxlsq.problem.carried import rows_of
from jaxlsq.problem.data import is_pandas
from jaxlsq.problem.observations import map_arrays
from jaxlsq.problem.options import Request
from jaxlsq.problem.setup import Setup
from jaxlsq.problem.signature import as_value
from jaxlsq.results.fit.parts import Part
from jaxlsq.results.fit.result import FitResult
from jaxlsq.tracing.snapshot import snapshot

BLOCK_POINTS = 2**22
"""A block is at most this many numbers (32 MB in float64), or else one curve."""
_ARRAYS = (
    "sigma",
    "weights",
    "y_cov",
    "fixed",
    "bounds",
    "loss_scale",
    "mask",
    "x_range",
    "priors",
    "sigma_x",
    "groups",
)


def is_streamed(y: Any, request: Request) -> bool:
    """Whether y is a large array on disk. A global fit and a history need it all at once."""
    on_disk = isinstance(y, np.memmap) or hasattr(y, "chunks")
    if not on_disk or is_pandas(y) or hasattr(y, "coords"):
        return False
    whole = request.traced or request.is_global or request.history
    return not whole and math.prod(y.shape) > BLOCK_POINTS


def fit_streamed(model: Any, x: Any, y: Any, p0: Any, request: Request) -> FitResult:
    if isinstance(x, axes.Marked):
        x, request = x.value, replace(request, per_fit_x=x.is_per_fit)
    # Blocks are read again when the result needs them, so what is in memory must stay as it is.
    given = {name: getattr(request, name) for name in _ARRAYS}
    x, p0, given = _kept((x, p0, given))
    read, batch = _reader(snapshot(model), x, y, p0, replace(request, **given))

    def load(index: tuple[Any, ...], expected: int) -> dict[str, Any]:
        with request.precision():
            setup = read(index)
        if _checksum(setup) != expected:
            raise RuntimeError(
                f"The data on disk have changed since the fit, in y{list(index)}. The estimates, "
                "their errors and R² are still those of the fit."
            )
        return FitResult.context_of(setup)

    def solve_blocks(report: Callable[[int], Any]) -> Iterator[tuple[Part, FitResult]]:
        first = 0
        for index in _blocks(y, batch):
            setup = read(index)
            fits, first = slice(first, first + setup.problem.count), first + setup.problem.count
            result = FitResult.of(setup, solve_setup(setup, request, report))
            part = Part(fits, partial(load, index, _checksum(setup)))
            yield part, result._knowing("sst")

    total = math.prod(batch) if request.mask is None else int(np.count_nonzero(request.mask))
    with progress_bar(total, request.progress) as report:
        return FitResult.gathered(batch, solve_blocks(report))


def _kept(value: Any) -> Any:
    if isinstance(value, axes.Marked):
        return replace(value, value=_kept(value.value))
    if type(value) is dict:
        return {key: _kept(item) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map(_kept, value))
    is_in_memory = type(value) is np.ndarray and all(value.strides)
    return value.copy() if is_in_memory and value.size <= BLOCK_POINTS else snapshot(value)


def _checksum(setup: Setup) -> int:
    data = setup.problem.data
    return checksum(data.y, data.weight, *jax.tree.leaves(setup.per_fit))


def _reader(
    model: Any, x: Any, y: Any, p0: Any, request: Request
) -> tuple[Callable[[Any], Setup], tuple[int, ...]]:
    """A function from a block's index to its problem, and the batch's shape, found on one curve."""
    start, errors = named_start(model, p0, request), []
    for batch in batch_shapes(y.shape, request.mask):

        def attempt(
            per_fit_names: frozenset[str], batch: tuple[int, ...] = batch
        ) -> Callable[[Any], Setup]:
            decided = replace(request, fixed=axes.marked(request.fixed, per_fit_names))
            read = partial(
                _read, model, x, y, axes.marked(start, per_fit_names) or p0, decided, batch
            )
            read((*(0,) * (len(batch) - 1), slice(0, 1)))
            return read

        try:
            points = math.prod(y.shape[len(batch) :])
            return axes.decide(start, request.fixed, batch, points, attempt), batch
        except axes.AmbiguousError:
            raise
        except axes.REJECTIONS as error:
            errors.append(error)
    raise errors[0]


def _read(
    model: Any, x: Any, y: Any, p0: Any, request: Request, batch: tuple[int, ...], index: Any
) -> Setup:
    def cut(array: Any, name: str = "An array") -> Any:
        """The block's share of an array that has the batch axes; any other passes whole."""
        if isinstance(array, axes.Marked):
            return (
                axes.per_fit(jax.tree.map(cut, as_value(array.value)))
                if array.is_per_fit
                else array
            )
        if not axes.has_batch_axes(array, batch):
            return array
        array = array.to_numpy() if is_pandas(array) else array
        return rows_of(array, index, name).reshape(-1, *array.shape[len(batch) :])

    def by_name(values: Any) -> Any:
        return {k: cut(v) for k, v in values.items()} if isinstance(values, Mapping) else values

    def per_point(name: str) -> Any:
        if (given := getattr(request, name)) is None:
            return None
        if isinstance(given, Mapping):
            return {key: along(value, name) for key, value in given.items()}
        return along(given, name)

    def along(given: Any, name: str) -> Any:
        array = axes.along_points(name, given, y.shape, batch)
        if np.ndim(array) <= y.ndim - len(batch):
            return axes.common(array)
        if not (np.ndim(array) == y.ndim and axes.has_batch_axes(array, batch)):
            array = np.broadcast_to(array, batch + np.shape(array)[len(batch) - y.ndim :])
        return cut(array, name)

    block = cut(y, "y")
    part = replace(
        request,
        sigma=per_point("sigma"),
        weights=per_point("weights"),
        sigma_x=per_point("sigma_x"),
        groups=per_point("groups"),
        y_cov=cut(request.y_cov) if np.ndim(axes.bare(request.y_cov)) > 2 else request.y_cov,
        priors=jax.tree.map(cut, request.priors),
        fixed=by_name(request.fixed),
        bounds=jax.tree.map(cut, request.bounds),
        x_range=jax.tree.map(cut, request.x_range),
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
    return replace(setup, mask=None) if request.mask is None else setup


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
