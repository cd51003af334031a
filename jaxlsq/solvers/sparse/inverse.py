"""A generalised inverse of a sparse JᵀJ: its rank, its null vectors, and the variances it gives.

JᵀJ has the square of J's rounding, so its factor cannot tell a free gauge from a direction that is
only soft. The *weak* columns, whose pivots are mostly ridge, are left out of the factor. Each is
moved by one while the others follow, and J itself then says which such moves cost nothing.
"""

import weakref
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from jaxlsq.arrays import Array
from jaxlsq.inference.covariance import rank_cut
from jaxlsq.inference.wald import ESTIMABLE
from jaxlsq.quota import memory_for_matrices
from jaxlsq.solvers.factors import safe_inverse
from jaxlsq.solvers.iterative import MOST_TO_SOLVE, NULL_POWER, PROBES, conjugate_gradients
from jaxlsq.solvers.sparse.cholesky import Frontal
from jaxlsq.solvers.sparse.jacobian import LEAST_RIDGE, Jacobian, Solver
from jaxlsq.solvers.sparse.pattern import ranges

SOUND = 100
"""No column is weak if the least eigenvalue seems to be over so many times the ridge."""
MOST_ROUNDS, MOSTLY_RIDGE = 10, 0.5
FEW_WEAK, MIXTURES = 100, 4
"""More weak columns are first moved together, in so many ways. If that costs nothing they are all
dependent, and those null vectors stand for the rest."""
BYTES_OF_MOVE = 32
REFINEMENTS = 2
"""Each gains the four digits that `LEAST_RIDGE` is above rounding."""
FEW_SOLVES = 32
"""So many are made at a time, and cost less than all the entries of the inverse do."""
MOST_PROBES = 32
"""Without a factor, fewer null vectors than this in one piece are counted, and more estimated."""
LEAST_LOST = 1e-10
"""The square of a random vector's share in a null vector is under this once in 100,000 times."""
SOLVED, ROUNDING = 1e-10, 1e-15
"""Without a factor, a solve's residual must fall by the first, or to the second of its answer."""


class Inverse:
    """Over the `free` parameters. Its methods take and give the parameters' own units."""

    def __init__(self, jacobian: Jacobian, free: Array) -> None:
        self.jacobian: Jacobian = weakref.proxy(jacobian)
        self.asked, self.scale = free, jacobian.inverse_norms
        self.free, self._rng = free & (jacobian.norms > 0), np.random.default_rng(0)
        self.kept, self.rank = self.free, int(self.free.sum())
        self.soft = self.null = np.zeros((len(free), 0))
        """`(p, k)`: what the weak columns add to a factor of the inverse; and the null vectors."""
        self.is_finite = bool(np.isfinite(jacobian.norms.sum()))
        self._is_factored, turns = False, jacobian.pattern.spare_turns
        if self.is_finite and not (turns and not jacobian.is_stiff and self._probe(turns)):
            self._factorise() if jacobian.pattern.elimination else self._probe(MOST_TO_SOLVE)
        self.has_needed_factor = self._is_factored

    @classmethod
    def of(cls, jacobian: Jacobian, free: Array) -> "Inverse":
        if not ((last := jacobian.inverse) and np.array_equal(last.asked, free)):
            jacobian.inverse = last = cls(jacobian, free)
        return last

    def _factorise(self) -> None:
        """Choose the columns that the factor keeps."""
        if self._is_factored:
            return
        self.null, self.rank, self._is_factored = self.soft, int(self.free.sum()), True
        if not self._is_sound(self.free):
            self.kept = self._strong()
            self._examine(np.flatnonzero(self.free & ~self.kept))

    def _ridged(self, free: Array, ridge: float = LEAST_RIDGE) -> Any:
        return self.jacobian.solver(np.full(len(free), ridge), free).factor

    def _is_sound(self, free: Array) -> bool:
        """By one turn of inverse iteration, after which a null vector would outweigh the rest."""
        lent = self.jacobian.lent
        is_lent = lent and np.array_equal(lent.free, free)
        solve = (lent.factor if lent and is_lent else self._ridged(free)).solve
        first = solve(self._rng.normal(size=len(free)) * free)
        return bool(SOUND * LEAST_RIDGE * abs(first @ solve(first)) <= first @ first)

    def _strong(self) -> Array:
        """The determinant grows in proportion to the ridge for each eigenvalue far under that."""
        kept = self.free.copy()
        for _ in range(MOST_ROUNDS):
            pivots = [self._ridged(kept, LEAST_RIDGE * by).pivots for by in (1, 4)]
            growth = np.log(pivots[1] / pivots[0]) / np.log(4)
            if not (count := round(growth.sum())):
                break
            # Along a soft chain all pivots grow a little, and the weak ones must be spread over it.
            kept &= ~(is_weak := growth > MOSTLY_RIDGE)
            total = np.cumsum(np.where(kept, np.maximum(growth, 0), 0))
            count = max(count - int(is_weak.sum()), 0)
            kept[np.searchsorted(total, (np.arange(count) + 0.5) * total[-1] / max(count, 1))] = (
                False
            )
            if self._is_sound(kept):
                break
        return kept

    def _examine(self, weak: Array) -> None:
        jacobian, count = self.jacobian, len(weak)
        if not count:
            return
        cut, room = rank_cut(jacobian.terms.residual.dtype), memory_for_matrices()
        has_room = BYTES_OF_MOVE * count * sum(jacobian.matrix.shape) <= room
        if count > FEW_WEAK or not has_room:
            mixed = self._followed(weak, self._rng.normal(size=(count, MIXTURES)))
            if not has_room or np.linalg.norm(jacobian.matrix @ mixed) < cut * np.linalg.norm(
                mixed
            ):
                self.rank, self.null = self.rank - count, mixed
                return
        # Weak columns that lie close together have long moves that are nearly alike, and making
        # those orthogonal magnifies their rounding. So the others make up for that too.
        moves = np.linalg.qr(self._followed(weak, np.eye(count)))[0]
        moves -= self._solver(jacobian.normal(moves))
        images = np.linalg.qr(np.pad(jacobian.matrix @ moves, ((0, count), (0, 0))), "r")
        _, singular, right = np.linalg.svd(images)
        moves, is_null = moves @ right.T, singular < cut
        self.soft, self.null = moves[:, ~is_null] / singular[~is_null], moves[:, is_null]
        self.rank -= int(is_null.sum())

    def _followed(self, weak: Array, by: Array) -> Array:
        """`(p, k)`: these moves of the weak columns, with the others making up for them."""
        moves = np.zeros((len(self.free), by.shape[1]))
        moves[weak] = by
        for _ in range(1 + REFINEMENTS):
            moves -= self._solver(self.jacobian.normal(moves))
        return moves

    def _probe(self, turns: int) -> bool:
        """What a solve cannot bring back of a random vector is a null vector in each piece.

        Says whether the solves have ended, and J agrees.
        """
        pieces, self.null = self.jacobian.pattern.pieces, self.soft
        squares: list[Array] = []
        while len(squares) < MOST_PROBES:
            lost = self._rng.normal(size=len(self.free)) * self.free
            for i in range(1 + REFINEMENTS):
                lost = self._without_null(lost)
                if not (lost := lost * (np.bincount(pieces, lost**2) > LEAST_LOST)[pieces]).any():
                    break
                noise = ROUNDING**2 * (lost @ lost)
                found = self._iterated(self.jacobian.normal(lost), turns, noise)
                if not (i or np.isfinite(found.sum())):
                    return False
                lost -= np.nan_to_num(found)
            if not lost.any():
                break
            self.null = np.c_[self.null, lost]
            squares.append(np.bincount(pieces, lost**2))
        if squares:
            # Each probe has lost what the earlier ones left.
            counts, guess = np.count_nonzero(squares, 0), np.mean(squares, 0) + MOST_PROBES / 2
            counts = np.where(counts < MOST_PROBES, counts, np.maximum(guess, counts))
            self.rank = int(self.free.sum() - counts.sum())
        cut, null = rank_cut(self.jacobian.terms.residual.dtype), self.null
        return bool(np.linalg.norm(self.jacobian.matrix @ null) <= cut * np.linalg.norm(null))

    def _without_null(self, vector: Array) -> Array:
        """Less its share in those that `_probe` has found, which are orthogonal in each piece."""
        pieces = self.jacobian.pattern.pieces
        for null in self.null.T:
            share = np.bincount(pieces, null * vector) * safe_inverse(np.bincount(pieces, null**2))
            vector = vector - share[pieces] * null
        return vector

    def _iterated(self, side: Array, turns: int, noise: float = 0.0) -> Array:
        """A solve without a factor; NaN if it takes more turns."""
        found, is_solved = conjugate_gradients(
            lambda v: self.free * self.jacobian.normal(v),
            side * self.free,
            SOLVED,
            turns,
            noise=noise,
        )
        return found if is_solved else np.nan * found

    @cached_property
    def _solver(self) -> Solver:
        return Solver(self.jacobian, np.zeros(len(self.free)), self.kept)

    @cached_property
    def undetermined(self) -> Array:
        return abs(self.null).max(axis=1, initial=0) > self.jacobian.eps**NULL_POWER

    def _unit_times(self, sides: Array) -> Array:
        if not self.is_finite:
            return np.nan * sides
        pattern, columns = self.jacobian.pattern, np.atleast_2d(sides.T)

        def iterated(turns: int) -> Array:
            seen = map(self._without_null, columns)
            found = [self._iterated(side, turns) for side in seen]
            return np.stack(found, axis=1).reshape(sides.shape)

        if not self._is_factored and pattern.spare_turns:
            found = iterated(pattern.spare_turns // len(columns))
            if np.isfinite(found.sum()):
                return found
        if not pattern.elimination:
            return iterated(MOST_TO_SOLVE)
        self._factorise()
        return self._solver(sides) + self.soft @ (self.soft.T @ sides)

    def times(self, sides: Array) -> Array:
        """For a vector `(p,)`, or the columns of a matrix."""
        return (self._unit_times((sides.T * self.scale).T).T * self.scale).T

    def variances_along(self, gradients: Any) -> Array:
        """`(k,)`, for gradients `(k, p)`. One that changes along a null vector has no end."""
        unit = (gradients := sparse.csr_array(gradients)).astype(float).sorted_indices()
        unit.data *= self.scale[unit.indices]
        null = np.where(self.undetermined[:, None], self.null, 0)
        moved, terms = (np.linalg.norm(a, axis=1) for a in (unit @ null, abs(unit) @ abs(null)))
        is_blind = (moved > ESTIMABLE * terms) | (abs(gradients) @ (self.asked & ~self.free) > 0)
        return np.where(is_blind, np.inf, np.maximum(_by_rows(unit, self.beside(unit)), 0))

    @cached_property
    def _selected(self) -> tuple[Array, Array]:
        """The factor's inverse where JᵀJ has entries, and what the long rows take from that."""
        if (elimination := self.jacobian.pattern.elimination) is None:
            raise MemoryError(
                "All the errors need a factor of JᵀJ, which does not fit in memory. Ask for some "
                "of them, as derive(lambda p: p['name'][:10])."
            )
        if not self.is_finite:
            return np.full(len(elimination.rows), np.nan), self.soft
        self._factorise()
        if elimination.is_thin:
            solver = Solver(self.jacobian, np.zeros(len(self.free)), self.kept, Frontal)
        else:
            solver = self._solver
        is_kept = self.kept[elimination.rows] & self.kept[elimination.columns]
        factor: Any = solver.factor
        return factor.inverse_entries() * is_kept, solver.less

    @property
    def variances(self) -> Array:
        """`(p,)`."""
        (entries, less), elimination = self._selected, self.jacobian.pattern.elimination
        assert elimination is not None
        found = (
            entries[elimination.diagonal] + np.sum(self.soft**2, axis=1) - np.sum(less**2, axis=1)
        )
        return np.where(self.undetermined | self.asked & ~self.free, np.inf, found * self.scale**2)

    @property
    def rough_variances(self) -> Array:
        """The same, if they are cheap. Else each is as if the other parameters were known."""
        return self.variances if self.has_needed_factor else self.scale**2

    def beside(self, matrix: Any) -> Array:
        """A sparse `matrix` of unit columns times the inverse, wherever it has an entry.

        A row is read off the factor's inverse if JᵀJ has all its pairs, and is solved for if not.
        """
        counts = np.diff(matrix.indptr)
        rows, columns = np.repeat(np.arange(len(counts)), counts), matrix.indices
        found, is_solved = np.zeros(matrix.nnz), counts > 0
        if len(counts) > FEW_SOLVES and (elimination := self.jacobian.pattern.elimination):
            (entries, less), is_solved = self._selected, counts**2 > len(elimination.rows) * 2
            here = there = np.flatnonzero(~is_solved[rows])
            while len(here):
                places = elimination.places(columns[here], columns[there])
                is_solved[rows[here[elimination.rows[places] != columns[here]]]] = True
                found[here] += matrix.data[there] * entries[places]
                found[there] += matrix.data[here] * entries[places] * (there is not here)
                goes_on = (there + 1 < matrix.indptr[1:][rows[here]]) & ~is_solved[rows[here]]
                here, there = here[goes_on], there[goes_on] + 1
            for sign, vectors in (1, self.soft), (-1, less):
                for vector in vectors.T:
                    found += sign * (matrix @ vector)[rows] * vector[columns]
        left = np.flatnonzero(is_solved)
        for some in (left[i : i + FEW_SOLVES] for i in range(0, len(left), FEW_SOLVES)):
            solved = self._unit_times(matrix[some].toarray().T)
            places = ranges(matrix.indptr[some], counts[some])
            found[places] = solved[columns[places], np.repeat(np.arange(len(some)), counts[some])]
        return found

    def beside_jacobian(self) -> Array:
        """Likewise for J. If no factor was needed, by draws whose covariance is the inverse."""
        matrix, pattern = self.jacobian.matrix, self.jacobian.pattern
        if self.has_needed_factor:
            return self.beside(matrix)
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (matrix.shape[0], PROBES))
        draws = self._unit_times(self.jacobian.transpose @ signs).T
        found = sum((matrix @ each)[pattern.rows] * each[pattern.columns] for each in draws)
        # The leverages add up to the rank.
        return found * self.rank * safe_inverse(matrix.data @ found)

    def leverages(self) -> Array:
        """Those of the rows of J."""
        return _by_rows(self.jacobian.matrix, self.beside_jacobian())


def _by_rows(matrix: Any, entries: Array) -> Array:
    """The inner product of each of its rows with that of another, which has these `entries`."""
    terms = (matrix.data * entries, matrix.indices, matrix.indptr)
    return sparse.csr_array(terms, matrix.shape).sum(axis=1)
