"""A sparse Jacobian from a few tangents, for any values of the program's indices.

Columns that share no row have one *colour*, and one tangent finds them all (Curtis et al.,
1974). Which do share one must not depend on an index, since that may be traced or may move with the
parameters. So the tangent is *cut* wherever it is gathered, scattered or summed at length. The
entries of a cut's result are further columns, and those of its operands are further rows. Its
indices are found as the program runs, and `solvers/sparse/pattern.py` joins the pieces.

A node with a thousand neighbours then needs no more colours than one with two.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxlsq.arrays import Array
from jaxlsq.tracing.composing import flat_real
from jaxlsq.tracing.program import Program, called_by
from jaxlsq.tracing.sparsity.reads import REARRANGES, DenseError, Reads, in_one_table, through

SHARE = 1 / 4
"""A Jacobian is sparse if it has under this share of its entries, and of its columns as colours."""
LONG_SUM = 64
"""A sum of more columns is cut, if it has fewer results than terms in each."""
SHORT_SUM = 8
"""Batched products with up to so many terms are written out."""
MOST_SHIFTS = 125
"""So are convolutions of images with up to so many terms."""
_PICKS = ("gather", "dynamic_slice", "dynamic_update_slice", "scatter")
_SUMS = ("scatter-add", "scatter_add", "scatter-sub", "scatter_sub")


class Cut(NamedTuple):
    """Each result is one of the operands' entries; or each of those is added to one result."""

    is_sum: bool
    operands: int
    results: int
    """How many entries they have."""
    is_plain: bool
    """Whether the operands are only columns rearranged, so that their slopes are one."""


class _Step(NamedTuple):
    eqn: Any
    args: list[int]
    outs: list[int]
    moving: list[int]
    """The places among the `args` of the tangents that are cut here, if any are."""
    cut: Cut | None = None


@dataclass(frozen=True, eq=False)
class Sparsity:
    """The rows are the model's n values, and then each cut's operands; the columns likewise."""

    size: int
    points: int
    cuts: tuple[Cut, ...]
    pattern: Any
    """A sparse matrix, of the entries that may not be zero."""
    colours: np.ndarray
    """That of each column."""
    _reader: "_Reader"

    def slopes(self, params: Array, inputs: Sequence[Array]) -> tuple[Array, Array, Array]:
        """The values `(n,)`, each row's slope `(colours, rows)`, and the indices of the cuts.

        The rows of plain cuts are left out. A cut has an index for each result, or a sum for each
        term. It is -1 where there is none.
        """
        colours = lax.optimization_barrier(jnp.asarray(self.colours))

        def along(colour: Array) -> tuple[Array, Array, Array]:
            return self._reader.run(params, inputs, (colours == colour).astype(params.dtype))

        each = jnp.arange(self.colours.max() + 1, dtype=colours.dtype)
        values, slopes, indices = jax.vmap(along)(each)
        return values[0], slopes, indices[0]

    @cached_property
    def compiled(self) -> Callable[..., Any]:
        return jax.jit(self.slopes)


def _bind(eqn: Any, *args: Array) -> list[Array]:
    out = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return out if eqn.primitive.multiple_results else [out]


class _Reader:
    """The derivative of a program as a flat list of steps, and what each variable reads."""

    def __init__(self, program: Program, size: int) -> None:
        self.dtype, self.size = program.types[program.params[0]][1], size
        self.steps: list[_Step] = []
        self.constants: dict[int, Array] = {}
        self.reads: dict[int, Reads | None] = {}
        self.operands: list[Reads] = []
        self.weights = np.ones(size)
        """For each column, about how many parameters it stands for."""
        self._numbers = itertools.count()
        inputs = [jax.ShapeDtypeStruct(*program.types[v]) for v in program.inputs]
        inputs.insert(0, jax.ShapeDtypeStruct((len(program.floats),), self.dtype))

        def model(inputs: Any, params: Array) -> Array:
            return flat_real(program(program.leaves(params), inputs), self.dtype)

        def derivative(params: Array, tangent: Array, *inputs: Array) -> tuple[Array, Array]:
            return jax.jvp(partial(model, inputs), (params,), (tangent,))

        flat = jax.ShapeDtypeStruct((size,), self.dtype)
        self.args = [next(self._numbers) for _ in range(2 + len(inputs))]
        self.reads[self.args[1]], self._plain = Reads.own((size,), 0), {self.args[1]}
        self.outs = self._inline(jax.make_jaxpr(derivative)(flat, flat, *inputs), self.args)

    def _constant(self, value: Array) -> int:
        self.constants[number := next(self._numbers)] = value
        return number

    def _inline(self, closed: Any, args: Sequence[int]) -> list[int]:
        jaxpr = closed.jaxpr
        scope = dict(zip(jaxpr.invars, args, strict=True))
        scope |= zip(jaxpr.constvars, map(self._constant, closed.consts), strict=True)

        def numbers(atoms: Any) -> list[int]:
            return [
                self._constant(np.asarray(a.val, a.aval.dtype))  # type: ignore[attr-defined]
                if isinstance(a, core.Literal)
                else scope[a]
                for a in atoms
            ]

        for eqn in jaxpr.eqns:
            scope.update(zip(eqn.outvars, self._read(eqn, numbers(eqn.invars)), strict=True))
        return numbers(jaxpr.outvars)

    def _read(self, eqn: Any, args: list[int]) -> list[int]:
        name, reads = eqn.primitive.name, [*map(self.reads.get, args)]
        moving = [i for i, each in enumerate(reads) if each]
        if moving and (inner := called_by(eqn)):
            return self._inline(inner[0], [args[i] for i in inner[1]])
        is_cut = bool(moving) and (name in _PICKS or name in _SUMS)
        found = [] if is_cut else through(eqn, reads)
        if name in ("reduce_sum", "dot_general") and found[0]:
            counts = found[0].counts
            is_vector = name == "reduce_sum" or all(var.aval.ndim == 1 for var in eqn.invars)
            is_cut = is_vector and counts.max(initial=0) > max(LONG_SUM, counts.size)
        if simpler := _simpler(eqn, moving) if is_cut else _written_out(eqn):
            return self._inline(jax.make_jaxpr(simpler)(*(var.aval for var in eqn.invars)), args)
        step = _Step(eqn, args, [next(self._numbers) for _ in eqn.outvars], moving)
        is_plain = bool(moving) and self._plain.issuperset(args[i] for i in moving)
        if is_cut or (is_plain and name in REARRANGES):
            self._plain.update(step.outs)
        if is_cut:
            found = [own := Reads.own(eqn.outvars[0].aval.shape, len(self.weights))]
            cut = self._cut(name not in _PICKS, reads, own.rows.size, is_plain)
            step = step._replace(cut=cut)
            # The indices are found by running the operation on numbers, which must stay exact.
            if max(cut.operands, cut.results) * jnp.finfo(eqn.outvars[0].aval.dtype).eps > 1:
                raise DenseError
        elif moving and any(
            r and r.table.nnz > SHARE * self.size * r.table.shape[0] for r in found
        ):
            raise DenseError
        self.steps.append(step)
        self.reads.update(zip(step.outs, found, strict=True))
        return step.outs

    def weight(self, reads: Reads) -> float:
        """About how many slopes by the parameters its entries have in all."""
        each = reads.table @ self.weights[: reads.table.shape[1]]
        return float(np.minimum(each, self.size)[reads.rows].sum())

    def _cut(self, is_sum: bool, reads: list[Reads | None], results: int, is_plain: bool) -> Cut:
        self.operands += (operands := [each for each in reads if each])
        cut = Cut(is_sum, sum(each.rows.size for each in operands), results, is_plain)
        weight = sum(map(self.weight, operands)) / max(results if is_sum else cut.operands, 1)
        self.weights = np.r_[self.weights, np.full(results, weight)]
        return cut

    def run(self, params: Array, inputs: Any, seeds: Array) -> tuple[Array, Array, Array]:
        """With the `seeds` as the tangents of all the columns."""
        values = self.constants | dict(
            zip(self.args, (params, seeds[: self.size], *inputs), strict=True)
        )
        rows, indices, first = [], [jnp.zeros(0, np.int32)], self.size
        for eqn, numbers, outs, moving, cut in self.steps:
            args = [values[number] for number in numbers]
            if cut is None:
                values.update(zip(outs, _bind(eqn, *args), strict=True))
                continue
            rows += [args[i].ravel().astype(self.dtype) for i in moving if not cut.is_plain]
            indices.append(_indices(eqn, args, moving, cut))
            out = eqn.outvars[0].aval
            values[outs[0]] = (
                seeds[first : first + cut.results].reshape(out.shape).astype(out.dtype)
            )
            first += cut.results
        model, slopes = (values[number] for number in self.outs)
        return model, jnp.concatenate([slopes, *rows]), jnp.concatenate(indices)


def _written_out(eqn: Any) -> Callable[..., Array] | None:
    """A batch of small products as a sum of terms, since XLA would make a call for each."""
    if eqn.primitive.name == "conv_general_dilated":
        return _as_shifts(eqn)
    if eqn.primitive.name != "dot_general":
        return None
    (summed, batched), left = eqn.params["dimension_numbers"], eqn.invars[0].aval
    terms, out = math.prod(left.shape[i] for i in summed[0]), eqn.outvars[0].aval
    if not (batched[0] and 0 < terms <= SHORT_SUM and out.size and out.dtype.kind in "fc"):
        return None

    def product(*args: Array) -> Array:
        lead, sides = out.shape[: len(batched[0])], []
        for array, inner, outer in zip(args, summed, batched, strict=True):
            front = jnp.moveaxis(
                array.astype(out.dtype), (*inner, *outer), range(len(inner + outer))
            )
            sides.append(front.reshape(terms, *lead, -1))
        each = (a[..., None] * b[..., None, :] for a, b in zip(*sides, strict=True))
        return reduce(operator.add, each).reshape(out.shape)

    return product


def _as_shifts(eqn: Any) -> Callable[..., Array] | None:
    """A short convolution of an image. In float64, JAX 0.10's code for a large one crashes."""
    params, (signal, kernel) = eqn.params, (var.aval for var in eqn.invars)
    steps = *params["window_strides"], *params["lhs_dilation"], *params["rhs_dilation"]
    is_plain = all(spec == tuple(range(signal.ndim)) for spec in params["dimension_numbers"])
    is_plain &= {*steps, signal.shape[1], *kernel.shape[:2], params["batch_group_count"]} == {1}
    if not (is_plain and signal.ndim > 3 and 0 < kernel.size <= MOST_SHIFTS):
        return None

    def convolution(signal: Array, kernel: Array) -> Array:
        out, edges = eqn.outvars[0].aval, [(0, 0), (0, 0), *params["padding"]]
        padded = lax.pad(signal, jnp.zeros((), signal.dtype), [(a, b, 0) for a, b in edges])
        terms = (
            lax.slice(padded, at, np.add(at, out.shape).tolist()) * kernel[at]
            for at in np.ndindex(kernel.shape)
        )
        return reduce(operator.add, terms).astype(out.dtype)

    return convolution


def _simpler(eqn: Any, moving: list[int]) -> Callable[..., Array] | None:
    """The same operation by others, unless it is a real one that only picks or only sums."""
    name = eqn.primitive.name

    def of_part(part: Callable[[Array], Array], args: Any) -> Array:
        each = (part(a) if jnp.iscomplexobj(a) else a for a in args)
        return _bind(eqn, *each)[0]

    if name == "dot_general":
        return lambda a, b: jnp.sum(a * b).astype(eqn.outvars[0].aval.dtype)
    if eqn.outvars[0].aval.dtype.kind == "c":
        return lambda *args: lax.complex(of_part(jnp.real, args), of_part(jnp.imag, args))
    if name.endswith("sub"):
        numbers, mode = eqn.params["dimension_numbers"], eqn.params["mode"]
        return lambda a, index, terms: lax.scatter_add(a, index, -terms, numbers, mode=mode)
    if name in _SUMS and 0 in moving:
        return lambda a, *rest: a + _bind(eqn, jnp.zeros_like(a), *rest)[0]
    return None


def _indices(eqn: Any, args: list[Array], moving: list[int], cut: Cut) -> Array:
    """Entries that are numbered from one are sent through the operation; or back, for a sum."""
    like = [eqn.invars[i].aval for i in moving]

    def operation(flat: Array) -> Array:
        given, parts = list(args), jnp.split(flat, np.cumsum([a.size for a in like])[:-1])
        for i, part, aval in zip(moving, parts, like, strict=True):
            given[i] = part.reshape(aval.shape)
        return _bind(eqn, *given)[0].ravel()

    numbered = jnp.arange(1, 1 + cut.operands, dtype=like[0].dtype)
    if cut.is_sum:
        back = jax.linear_transpose(operation, numbered)
        return back(jnp.arange(1, 1 + cut.results, dtype=like[0].dtype))[0].astype(np.int32) - 1
    return operation(numbered).astype(np.int32) - 1


def _coloured(table: Any, most: int) -> np.ndarray:
    """Each column takes the first colour that none of its rows has. A row's are a number's bits."""
    columns, taken, colours = table.tocsc(), [0] * table.shape[0], []
    rows, starts = columns.indices.tolist(), columns.indptr.tolist()
    for first, end in itertools.pairwise(starts):
        used = 0
        for row in (own := rows[first:end]):
            used |= taken[row]
        bit = ~used & (used + 1)
        for row in own:
            taken[row] |= bit
        colours.append(bit.bit_length() - 1)
        if colours[-1] >= most:
            raise DenseError
    return np.array(colours, np.int32)


def sparsity_of(program: Program) -> Sparsity | None:
    """None if the Jacobian is dense, or may be. The program must allow forward derivatives."""
    with jax.enable_x64(jax.enable_x64.value or program.types[program.params[0]][1] == np.float64):
        return _sparsity_of(program, jax.enable_x64.value)


@lru_cache(maxsize=8)
def _sparsity_of(program: Program, _: bool) -> Sparsity | None:
    size = sum(math.prod(program.shape(leaf)) for leaf in program.params)
    try:
        reader = _Reader(program, size)
        if not (model := reader.reads.get(reader.outs[1])):
            return None
        each, points = [model, *reader.operands], model.rows.size
        if reader.weight(model) > SHARE * size * points:
            return None
        table, rows = in_one_table(each, [reads.rows.shape for reads in each])
        flat = np.concatenate([np.ravel(part) for part in rows])
        table = table.copy()
        table.resize(table.shape[0], len(reader.weights))
        colours = _coloured(table[np.unique(flat)], math.ceil(SHARE * size))
    except DenseError:
        return None
    reader.reads, reader.operands = {}, []
    cuts = tuple(step.cut for step in reader.steps if step.cut)
    return Sparsity(size, points, cuts, table[flat], colours, reader)
