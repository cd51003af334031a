"""JᵀJ from the entries of a sparse J, in the order of an `Elimination`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from jaxlsq.arrays import Array
from jaxlsq.solvers.sparse.ordering import Elimination

FEW_PAIRS = 32
"""The products are listed if there are under so many for each entry of J."""
LEAST_STACK = 64
"""Fewer blocks of one shape are taken row by row, which spares calls."""


def gram_of(numbered: Any, elimination: Elimination, most: float) -> Callable[[Array], Array]:
    """For a matrix with each entry's number as its value. At `most` so many products are listed."""
    stacks = _stacks(numbered)
    if sum(stack[0].size * stack.shape[1] for stack in stacks) > min(
        FEW_PAIRS * numbered.nnz, most
    ):
        return partial(_sampled, numbered, elimination)
    places = [np.zeros(0, int)]
    for stack in stacks:
        columns, (first, second) = numbered.indices[stack[0]], np.triu_indices(stack.shape[1])
        places.append(elimination.places(columns[first], columns[second]).ravel())
    numbers = [numbered.data[stack] for stack in stacks]
    return partial(_listed, numbers, np.concatenate(places), len(elimination.rows))


def _stacks(matrix: Any) -> list[np.ndarray]:
    """The places of its entries, as dense blocks `(rows, columns, blocks)` of each shape.

    A block is the rows that have the same columns, as those of one measurement do.
    """
    counts = np.diff(matrix.indptr).astype(int)
    keys = np.random.default_rng(0).integers(0, 2**64, matrix.shape[1], np.uint64)
    hashes = np.diff(np.r_[np.uint64(0), np.cumsum(keys[matrix.indices])][matrix.indptr])
    _, firsts, block, heights = np.unique(
        hashes, return_index=True, return_inverse=True, return_counts=True
    )
    shapes = heights[block] * (wide := counts.max(initial=0) + 1) + counts
    _, shape, rows = np.unique(shapes, return_inverse=True, return_counts=True)
    shapes = np.where(rows[shape] < LEAST_STACK * heights[block], wide + counts, shapes)
    order = np.lexsort((firsts[block], shapes))
    found = []
    for own in np.split(order, np.flatnonzero(np.diff(shapes[order])) + 1):
        height, width = divmod(shapes[own[0]], wide) if len(own) else (0, 0)
        if width:
            starts = matrix.indptr[own].reshape(-1, height).T
            found.append(np.ascontiguousarray(starts[:, None] + np.arange(width)[:, None]))
    return found


def _listed(stacks: list[np.ndarray], places: np.ndarray, size: int, entries: Array) -> Array:
    products, first = np.empty(len(places)), 0
    for stack in map(entries.take, stacks):
        for i in range(stack.shape[1]):
            out = products[first : (first := first + stack[0, i:].size)].reshape(-1, stack.shape[2])
            np.einsum("rb,rcb->cb", stack[:, i], stack[:, i:], out=out)
    return np.bincount(places, products, size).astype(float, copy=False)


def _sampled(numbered: Any, elimination: Elimination, entries: Array) -> Array:
    """SciPy's product leaves out the sums that are zero."""
    rows = (entries.take(numbered.data), numbered.indices, numbered.indptr)
    matrix = sparse.csr_array(rows, numbered.shape)
    product = (matrix.T.tocsr() @ matrix).sorted_indices()
    return product[elimination.columns, elimination.rows]
