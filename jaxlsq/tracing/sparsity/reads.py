"""Which columns each entry of a tangent may depend on, through each of JAX's primitives.

When in doubt an entry depends on more. None stands for an array that depends on no column.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core
from scipy import sparse

from jaxlsq.tracing.program import ELEMENTWISE, called_by, scan_operands

MOST_ENTRIES = 100_000_000
"""The most pairs of an entry and a column that one operation may look at."""
Shape = tuple[int, ...]


class DenseError(Exception):
    """The Jacobian cannot be shown to be sparse."""


class Reads(NamedTuple):
    table: Any
    """A sparse matrix, with a row for each set of columns."""
    rows: np.ndarray
    """In the array's shape: each entry's row of the table."""

    @classmethod
    def own(cls, shape: Shape, first: int) -> "Reads":
        """Each entry is a column of its own, from the `first` on."""
        size = math.prod(shape)
        return cls(_table(first + np.arange(size), 1, first + size), np.arange(size).reshape(shape))

    @property
    def counts(self) -> np.ndarray:
        return np.diff(self.table.indptr)[self.rows]


def _table(columns: np.ndarray, each: int, width: int) -> Any:
    """With so many of the `columns` in `each` row."""
    starts = np.arange(0, columns.size + 1, each)
    return sparse.csr_array(
        (np.ones(columns.size, bool), columns.ravel(), starts), (len(starts) - 1, width)
    )


def in_one_table(each: Sequence[Reads | None], shapes: Sequence[Shape]) -> tuple[Any, list[Any]]:
    """A table that serves them all, and the rows of each in that."""
    tables = {id(reads.table): reads.table for reads in each if reads}
    if len(tables) == 1 and all(each):
        return tables.popitem()[1], [reads.rows for reads in each if reads]
    width = max((table.shape[1] for table in tables.values()), default=1)
    parts = [sparse.csr_array((1, width), dtype=bool)] + [
        sparse.csr_array((t.data, t.indices, t.indptr), (t.shape[0], width))
        for t in tables.values()
    ]
    firsts = dict(zip(tables, np.cumsum([part.shape[0] for part in parts]), strict=False))
    return sparse.vstack(parts, "csr"), [
        np.broadcast_to(_compact(reads.rows) + firsts[id(reads.table)] if reads else 0, shape)
        for reads, shape in zip(each, shapes, strict=True)
    ]


def _compact(rows: np.ndarray) -> np.ndarray:
    """With one entry along each axis that is only broadcast."""
    return rows[(*(slice(None if step else 1) for step in rows.strides), ...)]


def reduced(reads: Reads, axes: Sequence[int]) -> Reads | None:
    """Each entry depends on all that lie along these axes, which are dropped."""
    kept = [axis for axis in range(reads.rows.ndim) if axis not in axes]
    rows, shape = _compact(reads.rows).transpose(*kept, *axes), [reads.rows.shape[a] for a in kept]
    if not rows.size:
        return None
    if np.diff(reads.table.indptr)[rows].sum() > MOST_ENTRIES:
        raise DenseError
    count = math.prod(distinct := rows.shape[: len(kept)])
    table = _table(rows, rows.size // count, reads.table.shape[0]) @ reads.table
    return Reads(table, np.broadcast_to(np.arange(count).reshape(distinct), shape))


def united(each: Sequence[Reads | None], shape: Shape) -> Reads | None:
    """If one of them holds all the others it is the answer itself, so later unions are free."""
    some = [*{id(reads): reads for reads in each if reads}.values()]
    some = [
        r if r.rows.shape == shape else Reads(r.table, np.broadcast_to(r.rows, shape)) for r in some
    ]
    if len(some) < 2:
        return some[0] if some else None
    table, rows = in_one_table(some, [shape] * len(some))
    stacked = np.stack(np.broadcast_arrays(*map(_compact, rows)))
    if not (found := reduced(Reads(table, stacked), [0])):
        return None
    counts = found.counts
    same = (r for r in some if (Reads(r.table, _compact(r.rows)).counts == counts).all())
    return next(same, None) or Reads(found.table, np.broadcast_to(found.rows, shape))


def _spread(reads: Reads | None, axes: Sequence[int], shape: Shape) -> Reads | None:
    """In this `shape`, where its own axes are these."""
    if not reads:
        return None
    rows = reads.rows.transpose(np.argsort(axes).tolist())
    rows = np.expand_dims(rows, [axis for axis in range(len(shape)) if axis not in axes])
    return Reads(reads.table, np.broadcast_to(rows, shape))


def _mixed(reads: Reads | None, axes: Sequence[int], shape: Shape) -> Reads | None:
    """Of an operation that mixes the entries along these axes, and keeps the others."""
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    return reads and _spread(reduced(reads, axes), kept, shape)


def _padded(rows: np.ndarray, filler: np.ndarray, padding_config: Any) -> np.ndarray:
    for axis, (low, high, gap) in enumerate(padding_config):
        size = rows.shape[axis]
        place, between = np.divmod(np.arange(-low, max(size + (size - 1) * gap, 0) + high), gap + 1)
        place[(place < 0) | (place >= size) | (between > 0)] = size
        more = np.full((*rows.shape[:axis], 1, *rows.shape[axis + 1 :]), filler)
        rows = np.concatenate([rows, more], axis).take(place, axis)
    return rows


def _sliced(rows: np.ndarray, start_indices: Any, limit_indices: Any, strides: Any) -> np.ndarray:
    cuts: Any = map(slice, start_indices, limit_indices, strides or [1] * rows.ndim)
    return rows[(*cuts, ...)]


_MOVES: dict[str, Callable[..., Any]] = {
    "reshape": lambda a, new_sizes, dimensions, **_: a.transpose(
        dimensions or range(a.ndim)
    ).reshape(new_sizes),
    "squeeze": lambda a, dimensions: a.squeeze(dimensions),
    "transpose": lambda a, permutation: a.transpose(permutation),
    "slice": _sliced,
    "rev": lambda a, dimensions: np.flip(a, dimensions),
    "tile": lambda a, reps: np.tile(a, reps),
    "concatenate": lambda *each, dimension: np.concatenate(each, dimension),
    "stack": lambda *each, axis: np.stack(each, axis),
    "unstack": lambda a, axis: [*map(np.asarray, np.moveaxis(a, axis, 0))],
    "split": lambda a, sizes, axis: np.split(a, np.cumsum(sizes)[:-1], axis),
    "pad": _padded,
}
REARRANGES = {*_MOVES, "broadcast_in_dim"}
_EACH_ALONE = ELEMENTWISE | {"jaxlsq_product", "sharding_constraint", "reshard", "name"}


def through(eqn: Any, args: Sequence[Reads | None]) -> list[Reads | None]:
    """Those of the results of one equation."""
    name, outs = eqn.primitive.name, [var.aval for var in eqn.outvars]
    if not any(args):
        return [None] * len(outs)
    if name in _EACH_ALONE:
        return [united(args, outs[0].shape)]
    if name in _MOVES:
        table, rows = in_one_table(args, [var.aval.shape for var in eqn.invars])
        found = _MOVES[name](*rows, **eqn.params)
        return [Reads(table, each) for each in (found if type(found) is list else [found])]
    if inner := called_by(eqn):
        return _run(inner[0], [args[i] for i in inner[1]])
    if name in _RULES:
        found = _RULES[name](eqn, outs[0].shape, *args)
        return found if type(found) is list else [found]
    if eqn.primitive.multiple_results:
        # Some of those may be no tangents at all.
        raise DenseError
    whole = (reads and reduced(reads, range(reads.rows.ndim)) for reads in args)
    return [united([*whole], outs[0].shape)]


def _run(closed: Any, args: Sequence[Reads | None]) -> list[Reads | None]:
    jaxpr = closed.jaxpr
    scope = dict(zip(jaxpr.invars, args, strict=True))

    def read(atoms: Any) -> list[Reads | None]:
        return [None if isinstance(atom, core.Literal) else scope.get(atom) for atom in atoms]

    for eqn in jaxpr.eqns:
        scope.update(zip(eqn.outvars, through(eqn, read(eqn.invars)), strict=True))
    return read(jaxpr.outvars)


def is_diagonal(function: Callable[[Any], Any], like: Any) -> bool:
    """Whether each value of a function of a vector provably moves with its own entry alone."""
    closed = jax.make_jaxpr(lambda at, by: jax.jvp(function, (at,), (by,))[1])(like, like)
    try:
        (found,) = _run(closed, [None, Reads.own(like.shape, 0)])
    except DenseError:
        return False
    if not found or found.rows.shape != like.shape or found.counts.max() > 1:
        return not found
    return bool(np.array_equal(*found.table[found.rows].nonzero()))


def _dot_general(eqn: Any, shape: Shape, *args: Reads | None) -> Reads | None:
    found, first = [], len(eqn.params["dimension_numbers"][1][0])
    for reads, var, summed, batch in zip(
        args, eqn.invars, *eqn.params["dimension_numbers"], strict=True
    ):
        kept = [axis for axis in range(var.aval.ndim) if axis not in summed]
        free = [axis for axis in kept if axis not in batch]
        axes = [batch.index(a) if a in batch else first + free.index(a) for a in kept]
        found.append(reads and _spread(reduced(reads, summed), axes, shape))
        first += len(free)
    return united(found, shape)


def _in_windows(reads: Reads | None, axis: int, count: int, window: Sequence[Any]) -> Reads | None:
    """Each of so many entries along the `axis` depends on a window of the operand's."""
    size, stride, (low, _), spacing, dilation = window
    if not reads or size * reads.rows.size > MOST_ENTRIES:
        raise DenseError
    places = (stride * np.arange(count)[:, None] + dilation * np.arange(size) - low) // spacing
    return reduced(Reads(reads.table, reads.rows.take(places, axis, mode="clip")), [axis + 1])


def _convolution(eqn: Any, shape: Shape, signal: Any, kernel: Reads | None) -> Reads | None:
    params, (ours, theirs, out) = eqn.params, eqn.params["dimension_numbers"]
    if signal and params["batch_group_count"] == 1:
        names = "window_strides", "padding", "lhs_dilation", "rhs_dilation"
        sizes = [eqn.invars[1].aval.shape[axis] for axis in theirs[2:]]
        for i, window in enumerate(zip(sizes, *map(params.get, names), strict=True)):
            signal = _in_windows(signal, ours[2 + i], shape[out[2 + i]], window)
        kept = [out[ours.index(axis)] for axis in range(len(ours)) if axis != ours[1]]
        signal = signal and _spread(reduced(signal, ours[1:2]), kept, shape)
    elif signal:
        raise DenseError
    return united([signal, kernel and reduced(kernel, range(kernel.rows.ndim))], shape)


def _window_sum(eqn: Any, shape: Shape, reads: Reads | None) -> Reads | None:
    names = "window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation"
    for axis, window in enumerate(zip(*map(eqn.params.get, names), strict=True)):
        reads = _in_windows(reads, axis, shape[axis], window)
    return reads


def _gather(eqn: Any, shape: Shape, reads: Reads, _: None) -> Reads | None:
    """Inside a loop, where any entry may be the one that is picked."""
    numbers = eqn.params["dimension_numbers"]
    batch = [axis for axis in range(len(shape)) if axis not in numbers.offset_dims]
    pairs = sorted(
        zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    )
    mixed = [axis for axis in range(reads.rows.ndim) if axis not in dict(pairs)]
    return _spread(reduced(reads, mixed), [batch[axis] for _, axis in pairs], shape)


def _carried(
    step: Callable[[list[Any]], list[Any]], carry: list[Any], shapes: list[Shape], most: float
) -> list[Any]:
    """What a loop's carry may depend on after any number of steps, up to the `most`."""
    while most > 0:
        pairs = zip(carry, step(carry), shapes, strict=False)
        following, most = [united([old, new], shape) for old, new, shape in pairs], most - 1
        if all(new is old for new, old in zip(following, carry, strict=True)):
            break
        carry = following
    return carry


def _while(eqn: Any, _: Shape, *args: Reads | None) -> list[Any]:
    first = eqn.params["cond_nconsts"]
    end, body = first + eqn.params["body_nconsts"], eqn.params["body_jaxpr"]
    shapes = [var.aval.shape for var in eqn.outvars]
    return _carried(
        lambda carry: _run(body, [*args[first:end], *carry]), [*args[end:]], shapes, np.inf
    )


def _scan(eqn: Any, _: Shape, *args: Reads | None) -> list[Any]:
    """All its steps are taken side by side, each from a carry that any of them may have left."""
    (consts, carry, scanned), length = scan_operands(eqn, args), eqn.params["length"]
    axes = (*[None] * (len(consts) + len(carry)), *[0] * len(scanned))
    body = jax.vmap(core.jaxpr_as_fun(eqn.params["jaxpr"]), axes, axis_size=length)
    steps = partial(_run, jax.make_jaxpr(body)(*(var.aval for var in eqn.invars)))

    def step(carry: list[Any]) -> list[Any]:
        return [r and reduced(r, [0]) for r in steps([*consts, *carry, *scanned])[: len(carry)]]

    shapes = [var.aval.shape for var in eqn.outvars]
    carry = _carried(step, [*carry], shapes, length)
    return carry + steps([*consts, *carry, *scanned])[len(carry) :]


def _cond(eqn: Any, _: Shape, __: None, *args: Reads | None) -> list[Any]:
    sides = zip(*(_run(branch, args) for branch in eqn.params["branches"]), strict=True)
    return [united(each, var.aval.shape) for each, var in zip(sides, eqn.outvars, strict=True)]


def _last_axes(count: int, shape: Shape, *args: Reads | None) -> Reads | None:
    return united([_mixed(r, range(len(shape) - count, len(shape)), shape) for r in args], shape)


_RULES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": lambda eqn, shape, a: _spread(a, eqn.params["broadcast_dimensions"], shape),
    "reduce_sum": lambda eqn, _, a: reduced(a, eqn.params["axes"]),
    "cumsum": lambda eqn, shape, a: _mixed(a, [eqn.params["axis"]], shape),
    "fft": lambda eqn, shape, a: _last_axes(len(eqn.params["fft_lengths"]), shape, a),
    "triangular_solve": lambda _, *rest: _last_axes(2, *rest),
    "dot_general": _dot_general,
    "conv_general_dilated": _convolution,
    "reduce_window_sum": _window_sum,
    "gather": _gather,
    "while": _while,
    "scan": _scan,
    "cond": _cond,
}
