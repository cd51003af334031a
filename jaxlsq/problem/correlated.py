"""Points whose noise is correlated, as `y_cov` says.

The model's values and y are both multiplied by a matrix that makes their noise independent. So the
solver sees an ordinary weighted fit. The matrices are the last inputs of the model's program.
"""

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array, float_type, is_traced, namespace
from jaxlsq.devices import matrix_by_matrix
from jaxlsq.inference.covariance import ASYMMETRY
from jaxlsq.problem.axes import bare
from jaxlsq.problem.data import as_numbers
from jaxlsq.tracing.composing import chained, flat_real
from jaxlsq.tracing.lifting import lift
from jaxlsq.tracing.program import Program
from jaxlsq.tracing.trace import Traced

BLOCK_ENTRIES = 2**22


class Correlated(NamedTuple):
    """A run of the points. Its inputs are a matrix, and which points are present.

    If fits differ in those, each input is a table, and a third says which row a fit takes.
    """

    first: int
    end: int
    has_table: bool


def decorrelation(
    y_cov: Any, y: Array, order: Array, batch: tuple[int, ...], *, symmetric: bool
) -> tuple[Correlated, tuple[Array, ...], Array]:
    """The run and its inputs for y `(B, n)`, and the weights that then hold.

    `order` has each point's row in `y_cov`. A `symmetric` root does not depend on the order of the
    points, which matters to a robust loss and to a sandwich.
    """
    cov, size = as_numbers(bare(y_cov), "y_cov"), y.shape[-1]
    if cov.shape not in ((size, size), (*batch, size, size)) or cov.dtype.kind == "c":
        each = f", or {(*batch, size, size)} for one in each fit" if batch else ""
        raise ValueError(f"y_cov has shape {cov.shape}, but must be real and {(size, size)}{each}.")
    cov, present, index = cov.reshape(-1, size, size)[:, order[:, None], order], y == y, None
    if len(cov) == 1 and not is_traced(y):
        codes = np.packbits(present, axis=1)
        _, firsts, index = np.unique(codes.view(f"V{codes.shape[1]}")[:, 0], True, True)
        present = present[firsts]
    xp, both = namespace(cov, y), present[:, None] & present[..., None]
    cov = xp.where(both, cov, np.eye(size))
    with np.errstate(all="ignore"):
        deviation = xp.sqrt(abs(xp.diagonal(cov, axis1=1, axis2=2)))
        corr = cov / deviation[:, None] / deviation[..., None]
    if xp is np and not (np.isfinite(cov) & ~(abs(corr - corr.mT) > ASYMMETRY)).all():
        raise ValueError("y_cov must be finite and symmetric.")
    root, weight = _inverse_root(corr, present, symmetric)
    weight = weight / deviation
    matrix = xp.where(both, root / deviation[:, None] / weight[..., None], 0)
    inputs = tuple(array.astype(float_type()) for array in (matrix, present))
    if len(matrix) == 1:
        return Correlated(0, size, False), tuple(array[0] for array in inputs), weight[0]
    index = (np.arange(len(y)) if index is None else index).astype(np.int32)
    return Correlated(0, size, True), (*inputs, index), weight[index]


def _inverse_root(corr: Array, present: Array, symmetric: bool) -> tuple[Array, Array]:
    """W with W corr Wᵀ = 1, and weights whose product is its determinant."""
    xp = namespace(corr)

    def each(function: Any, matrices: Array) -> Array:
        return function(matrices) if xp is np else matrix_by_matrix(function, matrices)

    try:
        factor = each(xp.linalg.cholesky, corr)
        if xp is np and not np.isfinite(factor).all():
            raise np.linalg.LinAlgError
    except np.linalg.LinAlgError:
        raise ValueError("y_cov must be positive definite; some variance in it is not.") from None
    weight = 1 / xp.diagonal(factor, axis1=1, axis2=2)
    if not symmetric:
        return xp.tril(each(xp.linalg.inv, factor)), weight
    mean = xp.log(weight).sum(axis=1) / xp.maximum(present.sum(axis=1), 1)
    root = _symmetric_root.fun if xp is np else _symmetric_root
    return each(root, corr), xp.exp(mean)[:, None] + 0 * weight


@jax.custom_jvp
def _symmetric_root(corr: Array) -> Array:
    spectrum, vectors = namespace(corr).linalg.eigh(corr)
    return vectors * spectrum[..., None, :] ** -0.5 @ vectors.mT


@_symmetric_root.defjvp
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """That of the eigenvectors is not finite where two eigenvalues are equal, but this is."""
    spectrum, vectors = jnp.linalg.eigh(primals[0])
    a, b = jnp.sqrt(spectrum)[..., None], jnp.sqrt(spectrum)[..., None, :]
    inner = vectors.mT @ tangents[0] @ vectors / (a * b * (a + b))
    return _symmetric_root(primals[0]), -vectors @ inner @ vectors.mT


def inputs_of(runs: Sequence[Correlated], inputs: Sequence[Array]) -> tuple[Array, ...]:
    """Theirs, among all of a program's."""
    return tuple(inputs[len(inputs) - sum(2 + run.has_table for run in runs) :])


def between(
    runs: Sequence[Correlated], inputs: Sequence[Array], first: int, end: int
) -> tuple[tuple[Correlated, ...], tuple[Array, ...]]:
    """The runs among these points, counted from the `first`, and their inputs."""
    inputs = iter(inputs_of(runs, inputs))  # type: ignore[assignment]
    each = [(run, tuple(itertools.islice(inputs, 2 + run.has_table))) for run in runs]
    each = [(run, own) for run, own in each if first <= run.first < end]
    moved = (run._replace(first=run.first - first, end=run.end - first) for run, _ in each)
    return tuple(moved), sum((own for _, own in each), ())


def shortened(
    runs: Sequence[Correlated], inputs: Sequence[Array], length: int
) -> tuple[tuple[Correlated, ...], tuple[Array, ...]]:
    """Likewise for the first points of one run, if all the later ones are absent."""
    if not runs:
        return (), ()
    matrix, present, *index = inputs_of(runs, inputs)
    own = matrix[..., :length, :length], present[..., :length], *index
    return (runs[0]._replace(end=length),), own


def decorrelated(
    runs: Sequence[Correlated], inputs: Sequence[Array], values: Array, *, undo: bool = False
) -> Array:
    """`(B, ..., n)` values with their runs multiplied, or divided. Gaps are as they were."""
    if not runs:
        return values
    xp, left, done = namespace(values, *inputs), iter(inputs_of(runs, inputs)), 0
    parts: list[Array] = []
    for first, end, has_table in runs:
        matrix, present = next(left), next(left)
        if undo:
            matrix = xp.linalg.inv(matrix + np.eye(end - first) * (1 - present[..., None]))
        run = values[..., first:end].reshape(
            len(values), math.prod(values.shape[1:-1]), end - first
        )
        if has_table:
            index, step = next(left), BLOCK_ENTRIES // (end - first) ** 2 + 1
            present = present[index][:, None]
        given = xp.where(present != 0, run, 0)
        if has_table:
            rows = [slice(i, i + step) for i in range(0, len(run), step)] if xp is np else [...]
            found = xp.concatenate([given[i] @ matrix[index[i]].mT for i in rows or [...]])
        else:
            found = given @ matrix.T
        found = xp.where(present != 0, found, run).reshape(*values.shape[:-1], end - first)
        parts, done = [*parts, values[..., done:first], found], end
    return xp.concatenate([*parts, values[..., done:]], axis=-1)


def with_decorrelation(
    traced: Traced, runs: Sequence[Correlated], inputs: Sequence[Array]
) -> Traced:
    """The model followed by `decorrelated`, with the runs' `inputs`."""
    if not runs:
        return traced
    flags = tuple(flag for run in runs for flag in (False, False, *[True] * run.has_table))
    types = tuple((a.shape[flag:], a.dtype) for a, flag in zip(inputs, flags, strict=True))
    program, floats = _followed(traced.program, tuple(runs), types, float_type())
    floats = namespace(traced.inputs[0]).concatenate([traced.inputs[0], floats])
    return traced._replace(
        program=program,
        inputs=(floats, *traced.inputs[1:], *inputs),
        per_fit=traced.per_fit + flags,
    )


@lru_cache(maxsize=32)
def _followed(
    program: Program, runs: tuple[Correlated, ...], types: Any, dtype: np.dtype
) -> tuple[Program, Array]:
    def multiplied(outputs: list[Array], inputs: list[Array]) -> Array:
        values, left, parts, done = flat_real(outputs, dtype), iter(inputs), [], 0
        for first, end, has_table in runs:
            matrix, present = next(left), next(left)
            if has_table:
                matrix, present = matrix[index := next(left)], present[index]
            parts += [values[done:first], matrix @ jnp.where(present != 0, values[first:end], 0)]
            done = end
        return jnp.concatenate([part for part in (*parts, values[done:]) if len(part)])

    shapes = ([jax.ShapeDtypeStruct(*t) for t in each] for each in (program.output_types, types))
    tail, (floats,) = lift(jax.make_jaxpr(multiplied)(*shapes), len(program.outputs), dtype)
    return chained(program, tail), floats
