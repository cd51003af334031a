"""A sparse Jacobian at one point, with unit columns, and the steps that it gives."""

import threading
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.solvers.factors import safe_inverse
from jaxlsq.solvers.iterative import MOST_TO_SOLVE, conjugate_gradients
from jaxlsq.solvers.sparse.cholesky import Frontal, Thin
from jaxlsq.solvers.sparse.pattern import Pattern, times

LEAST_RIDGE = 1e-12
"""Added to the unit diagonal of JᵀJ, it is well above the rounding of a singular one."""
ROUGH, DECISIVE = 3e-2, 1e-3
"""The relative error that a step may have, and the like for one that decides convergence."""
SURE = 1e-8
"""A residual that falls by this without a factor has left out no soft mode."""
FEW_TURNS, LENT_TURNS = 200, 4
"""The most of conjugate gradients: with this point's factor, and with that of the last."""
NEAR = 1e-3
"""After a step that gains under this share of the cost, the same factor is likely to serve."""
LIGHT = 10
"""What is found with up to so many times the least ridge may serve an undamped step."""
BOX_ROUNDS, BOX_HALVINGS, BOX_GAIN = 8, 30, 0.05
"""A search within bounds takes so many factors, and halves each step so often. It ends on a round
that brings under this share of its gain."""


class Terms(NamedTuple):
    """What compiled code finds of the points and the priors."""

    slopes: Array
    indices: Array
    """See `Sparsity.slopes`."""
    factor: Array
    """`(n + k,)`: what multiplies each of the model's rows, and the slope of each named prior."""
    rest: Array
    """`(m, p)`: the other priors' rows."""
    residual: Array
    costs: Array
    """`(n + k + m,)`. The second sum to the cost."""


class Solver:
    """With a factor of the short rows' JᵀJ. The long rows join it by Woodbury's identity."""

    def __init__(self, jacobian: "Jacobian", ridge: Array, free: Array, kind: Any = None) -> None:
        elimination, self.ridge, self.free = jacobian.pattern.elimination, ridge, free
        assert elimination is not None
        entries = jacobian.gram.copy()
        if not free.all():
            entries *= free[elimination.rows] & free[elimination.columns]
        entries[elimination.diagonal] += np.where(free, ridge, 1)
        self.factor = (kind or (Thin if elimination.is_thin else Frontal))(elimination, entries)
        self.less = np.zeros((len(free), 0))
        """`(p, k)`: the inverse is the factor's, less the square of this."""
        if len(rows := jacobian.pattern.long_rows):
            solved = self.factor.solve((long := jacobian.matrix[rows].toarray() * free).T)
            inner = np.linalg.cholesky(np.eye(len(rows)) + long @ solved)
            self.less = np.linalg.solve(inner, solved.T).T

    def __call__(self, sides: Array) -> Array:
        found = self.factor.solve(sides := (sides.T * self.free).T)
        return found - self.less @ (self.less.T @ sides) if self.less.size else found


class Jacobian:
    @np.errstate(all="ignore")
    def __init__(self, pattern: Pattern, terms: Terms) -> None:
        self.pattern, self.terms, self.lock = pattern, terms, threading.RLock()
        self.eps = float(np.finfo(terms.residual.dtype).eps)
        self.unweighted = pattern.chained(terms.slopes)[1]
        if named := len(terms.factor) - pattern.sparsity.points:
            self.unweighted = np.r_[self.unweighted, np.ones(named)]
        entries = times(
            self.unweighted, np.repeat(terms.factor, pattern.counts[: len(terms.factor)])
        )
        entries = np.r_[entries, terms.rest[pattern.rest]] if len(terms.rest) else entries
        self.norms = np.sqrt(pattern.matrix(entries**2).T @ np.ones(len(pattern.counts)))
        self.inverse_norms = safe_inverse(self.norms)
        self.matrix = pattern.matrix(entries * self.inverse_norms.take(pattern.columns))
        self.transpose = self.matrix.T
        self.gradient = self.transpose @ terms.residual
        """By the unit columns."""
        self._solver: Solver | None = None
        self.lent: Solver | None = None
        self.to_lend: Solver | None = None
        """The solver of a point nearby, which spares a factor; and one for the next point."""
        self._step: tuple[Array, Array, Array] | None = None
        """What the lent solver was last asked; that step, and its ridge."""
        self.inverse: Any = None
        """The last `Inverse` that was asked for."""

    @cached_property
    def gram(self) -> Array:
        return self.pattern.gram(self.matrix.data)

    def solver(self, ridge: Array, free: Array) -> Solver:
        """For JᵀJ with this added to its diagonal. The last is kept."""
        last = self._solver
        if last and np.array_equal(last.free, free) and np.array_equal(last.ridge, ridge):
            return last
        self._solver = last = None
        self._solver = last = Solver(self, ridge, free)
        return last

    @property
    def is_stiff(self) -> bool:
        """Whether conjugate gradients have needed a factor, here or nearby."""
        return bool(self._solver or self.lent)

    def normal(self, vectors: Array) -> Array:
        return self.transpose @ (self.matrix @ vectors)

    def step(self, ridge: Array, free: Array, shift: Array | None, is_decisive: bool) -> Array:
        """As `Algebra.step`. A decisive one that cannot be found is NaN.

        The factor has at least `LEAST_RIDGE`. If that has held the step back, conjugate gradients
        go on with J itself, whose rounding is not squared.
        """
        side = self.gradient if shift is None else self.gradient + self.normal(shift * self.norms)
        side, least = np.where(free, -side, 0), max(LEAST_RIDGE, 10 * self.eps)
        if not np.isfinite(self.norms.sum() + side.sum()):
            return np.full(len(side), np.nan)
        ridge = np.minimum(ridge * self.inverse_norms, self.eps**-2).astype(float) ** 2
        accuracy, floored = DECISIVE if is_decisive else ROUGH, np.maximum(ridge, least)
        cost = float(self.terms.residual @ self.terms.residual)
        # The gradient along a free gauge is rounding, and must not be followed.
        noise = self.eps**2 / least * cost

        def iterated(*how: Any) -> tuple[Array, Array]:
            def damped(move: Array) -> Array:
                return free * (self.normal(move) + ridge * move)

            return conjugate_gradients(damped, side, *how)

        def serves(step: Array, found_with: Array) -> bool:
            return abs(found_with - ridge) @ step**2 <= accuracy**2 * (side @ step)

        is_solved: Any = False
        pattern, jacobi = self.pattern, partial(np.multiply, free / (1 + ridge))
        is_light = (floored <= LIGHT * least).all()
        if self._step and np.array_equal(self._step[0], np.r_[side, free]):
            is_solved = serves(step := self._step[1], self._step[2])
        if not is_solved and self.lent and np.array_equal(self.lent.free, free):
            step, is_solved = iterated(DECISIVE, LENT_TURNS, self.lent, noise)
            self._step = (np.r_[side, free], step, ridge) if is_solved and is_light else None
        if not is_solved and pattern.spare_turns and not self.is_stiff:
            step, is_solved = iterated(SURE, pattern.spare_turns, jacobi, 100 * least * noise)
        if not is_solved and not pattern.elimination:
            step, is_solved = iterated(accuracy / 10, MOST_TO_SOLVE, jacobi)
        elif not is_solved:
            self.lent, step = None, (solver := self.solver(floored, free))(side)
            is_solved = serves(step, floored)
            if not is_solved or len(pattern.long_rows):
                step, is_solved = iterated(accuracy / 10, FEW_TURNS, solver, noise)
        is_near = side @ step <= NEAR * cost and is_light
        self.to_lend = self.lent or self._solver if is_near else None
        return step * self.inverse_norms * (1 if is_solved or not is_decisive else np.nan)

    def within(
        self, ridge: Array, free: Array, origin: Array, trial: Array, length: Array, *box: Array
    ) -> Array:
        """A better `trial` in the `box`, by projected Newton steps on the damped linear model.

        Among many parameters some always meet a bound, and cutting their step short can lose all
        its gain. The move from the `origin` is `length` times the step.
        """

        def loss(point: Array) -> float:
            step = (point - origin).astype(float) / length
            penalty = np.sum(np.where(step != 0, ridge * step, 0) ** 2)
            return 2 * self.gradient @ (step * self.norms) + self.image(step) + penalty

        if not (free & ((trial <= box[0]) | (trial >= box[1]))).any():
            return trial
        best, least = (trial, found) if (found := loss(trial)) < 0 else (origin, 0.0)
        for _ in range(BOX_ROUNDS):
            step = (best - origin).astype(float) / length
            slope = (self.gradient + self.normal(step * self.norms)) * self.norms + ridge**2 * step
            moves = free & ((best > box[0]) | (slope < 0)) & ((best < box[1]) | (slope > 0))
            shift = np.where(moves, 0, step)
            aim = origin + length * (shift + self.step(ridge, moves, shift, False))
            for share in 0.5 ** np.arange(BOX_HALVINGS):
                point = np.where(moves, np.clip(best + share * (aim - best), *box), best)
                if (found := loss(point := point.astype(best.dtype))) < least:
                    break
            else:
                break
            best, least, gain = point, found, least - found
            if gain < BOX_GAIN * -least or np.array_equal(aim, np.clip(aim, *box)):
                break
        return best

    def image(self, step: Array) -> Array:
        return np.sum((self.matrix @ (step * self.norms)) ** 2)
