"""Factors of a sparse positive definite matrix, whose entries are in an `Elimination`'s order."""

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import qdldl
from scipy import sparse
from scipy.linalg import blas, lapack

from jaxlsq.arrays import Array
from jaxlsq.quota import memory_for_matrices
from jaxlsq.solvers.sparse.ordering import Elimination, Front

KEPT_SHARE = 1 / 4
"""The places of updates are kept from one factor to the next, in up to this share of the memory."""


class Thin:
    """QDLDL's, which works entry by entry."""

    def __init__(self, elimination: Elimination, entries: Array) -> None:
        upper = elimination.upper
        matrix = sparse.csc_matrix((entries, upper.indices, upper.indptr), upper.shape)
        try:
            self._solver = elimination.idle.pop()
        except IndexError:
            identity = (elimination.rows == elimination.columns).astype(float)
            self._solver = qdldl.Solver(
                sparse.csc_matrix((identity, upper.indices, upper.indptr)), True
            )
        self._solver.update(matrix, True)
        weakref.finalize(self, elimination.idle.append, self._solver)

    def solve(self, sides: Array) -> Array:
        """For a vector `(p,)`, or the columns of a matrix."""
        if sides.ndim == 1:
            return self._solver.solve(sides)
        return np.array([*map(self._solver.solve, sides.T.copy())]).reshape(sides.T.shape).T

    @property
    def pivots(self) -> Array:
        _, diagonal, order = self._solver.factors()
        return diagonal[np.argsort(order)]


class _Places(NamedTuple):
    """Where a front's numbers go. It has two buffers, in which each block is held by columns.

    Its *panel* is the triangle of its pivots and then what is below that. The rest is its *update*.
    """

    entries: np.ndarray
    """Those of the matrix, in the panel."""
    lower: np.ndarray
    """The lower triangle of the update."""
    in_panel: np.ndarray
    in_update: np.ndarray
    """Where its first entries, and the others, are added in the parent."""

    @classmethod
    def of(cls, front: Front, parent: Front) -> "_Places":
        column, row = np.triu_indices(size := len(front.later))
        lower, row, column = column * size + row, front.inside[row], front.inside[column]
        first, count = np.searchsorted(column, parent.pivots), parent.pivots
        in_update = (column[first:] - count) * len(parent.later) + row[first:] - count
        in_panel = _in_panel(parent, row[:first], column[:first])
        return cls(_in_panel(front, front.row, front.column), lower, in_panel, in_update)


def _in_panel(front: Front, row: np.ndarray, column: np.ndarray) -> np.ndarray:
    count = front.pivots
    below = count * count + column * len(front.later) + row - count
    return np.where(row < count, column * count + row, below)


def _places(elimination: Elimination) -> Iterable[_Places]:
    fronts = elimination.fronts
    found = (_Places.of(front, fronts[front.parent]) for front in fronts)
    room = KEPT_SHARE * memory_for_matrices() / np.intp().nbytes
    if not elimination.kept and sum(len(front.later) ** 2 for front in fronts) <= room:
        elimination.kept = [*found]
    return elimination.kept or found


def _divided(corner: Array, part: Array, transposed: int) -> Array:
    """In place, by a lower triangle. SciPy reads arguments faster by their places than by name."""
    if part.ndim == 1:
        return blas.dtrsv(corner, part, 1, 0, 1, transposed, 0, 1)
    return blas.dtrsm(1, corner, part.T, 1, 1, 1 - transposed, 0, 1).T if part.size else part


class Frontal:
    """The multifrontal method (Duff and Reid, 1983), where LAPACK factorises each front."""

    def __init__(self, elimination: Elimination, entries: Array) -> None:
        self.elimination = elimination
        self.blocks: list[tuple[Array, Array]] = []
        """Each front's columns of L: their triangle, and what is below that."""
        passed: dict[int, list[tuple[_Places, Array]]] = {}
        for i, places in enumerate(_places(elimination)):
            _, later, count, parent, _, source, *_ = elimination.fronts[i]
            panel, update = np.zeros(count * (count + (size := len(later)))), np.zeros(size * size)
            panel[places.entries] = entries.take(source)
            for child, terms in passed.pop(i, ()):
                np.add.at(panel, child.in_panel, terms[: len(child.in_panel)])
                np.add.at(update, child.in_update, terms[len(child.in_panel) :])
            corner = panel[: count * count].reshape(count, count).T
            below = panel[count * count :].reshape(count, size).T
            # SciPy works in place on arrays that are held by columns.
            if lapack.dpotrf(corner, lower=True, clean=False, overwrite_a=True)[1]:
                raise np.linalg.LinAlgError("The matrix is not positive definite.")
            if size:
                blas.dtrsm(1, corner, below, side=1, lower=True, trans_a=True, overwrite_b=True)
                blas.dsyrk(-1, below, 1, update.reshape(size, size).T, lower=True, overwrite_c=True)
                passed.setdefault(parent, []).append((places, update.take(places.lower)))
            self.blocks.append((corner, below))

    def solve(self, sides: Array) -> Array:
        found = np.ascontiguousarray(sides[self.elimination.order], float)
        pairs = [*zip(self.elimination.fronts, self.blocks, strict=True)]
        for (own, later, *_), (corner, below) in pairs:
            found[later] -= below.dot(_divided(corner, found[own], 0))
        for (own, later, *_), (corner, below) in pairs[::-1]:
            part = found[own]
            part -= below.T.dot(found.take(later, 0))
            _divided(corner, part, 1)
        return self._in_place(found)

    def _in_place(self, ordered: Array) -> Array:
        found = np.empty_like(ordered)
        found[self.elimination.order] = ordered
        return found

    @property
    def pivots(self) -> Array:
        return self._in_place(np.concatenate([corner.diagonal() for corner, _ in self.blocks]) ** 2)

    def inverse_entries(self) -> Array:
        """Those of the inverse where the matrix has entries, by Takahashi's recurrence."""
        found, fronts = np.empty(len(self.elimination.rows)), self.elimination.fronts
        above: list[tuple[int, Any]] = []
        for i, (corner, below) in [*enumerate(self.blocks)][::-1]:
            _, later, count, parent, inside, source, row, column = fronts[i]
            while above and above[-1][0] != parent:
                above.pop()
            root, inverse = (
                np.tril(lapack.dtrtri(corner, 1)[0]),
                np.empty((count + len(later),) * 2),
            )
            if above:
                inverse[count:, count:] = above[-1][1].take(inside, 0).take(inside, 1)
            follows = -below @ root
            inverse[count:, :count] = cross = inverse[count:, count:] @ follows
            inverse[:count, count:] = cross.T
            inverse[:count, :count] = root.T @ root + follows.T @ cross
            found[source] = inverse[row, column]
            above.append((i, inverse))
        return found
