"""Factors of a sparse positive definite matrix, whose entries are in an `Elimination`'s order."""

import weakref
from typing import Any

import numpy as np
import qdldl
from scipy import sparse
from scipy.linalg import blas, lapack

from jaxlsq.arrays import Array
from jaxlsq.solvers.sparse.ordering import Elimination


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


class Frontal:
    """The multifrontal method (Duff and Reid, 1983), where LAPACK factorises each front."""

    def __init__(self, elimination: Elimination, entries: Array) -> None:
        self.elimination = elimination
        self.blocks: list[tuple[Array, Array]] = []
        """Each front's columns of L: their triangle, and what is below that."""
        updates: dict[int, list[tuple[Array, Array]]] = {}
        for i, (_, later, count, parent, inside, source, target) in enumerate(elimination.fronts):
            flat = np.zeros((size := count + len(later)) ** 2)
            flat[target] = entries.take(source)
            for places, update in updates.pop(i, ()):
                np.add.at(flat, (size * places[:, None] + places).ravel(), update.T.ravel())
            front = flat.reshape(size, size).T
            corner, failed = lapack.dpotrf(front[:count, :count], lower=True, clean=False)
            if failed:
                raise np.linalg.LinAlgError("The matrix is not positive definite.")
            below = np.zeros((0, count))
            if parent >= 0:
                below = blas.dtrsm(1, corner, front[count:, :count], 1, lower=True, trans_a=True)
                update = blas.dsyrk(-1, below, 1, front[count:, count:], lower=True)
                updates.setdefault(parent, []).append((inside, update))
            self.blocks.append((corner, below))

    def solve(self, sides: Array) -> Array:
        found = sides[self.elimination.order]
        pairs = [*zip(self.elimination.fronts, self.blocks, strict=True)]
        for (own, later, *_), (corner, below) in pairs:
            found[own] = part = lapack.dtrtrs(corner, found[own], lower=True)[0]
            found[later] -= below @ part
        for (own, later, *_), (corner, below) in pairs[::-1]:
            part = found[own] - below.T @ found[later]
            found[own] = lapack.dtrtrs(corner, part, lower=True, trans=1)[0]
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
            _, later, count, parent, inside, source, target = fronts[i]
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
            found[source] = inverse.take(target)
            above.append((i, inverse))
        return found
