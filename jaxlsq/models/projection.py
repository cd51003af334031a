"""Variable projection: a ready model's best weights for given shapes, and steps in the shapes.

All of it is done for B curves at once, and nothing passes from one curve to another.
"""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import jax
import numpy as np

from jaxlsq.arrays import Array, is_staging
from jaxlsq.models.curve import Curve, Values, Windows, rows_of
from jaxlsq.portable import xp
from jaxlsq.solvers.factors import solve_positive

STEPS = 5
"""Enough to rank places, not to converge."""
SETTLED = 0.01
"""A gain of this many variances is a move of 0.1 standard errors."""
FIRST_DAMPING = 1e-2
"""With unit columns, the first step is then close to that of Gauss-Newton."""
COLLAPSE = 0.1
"""A step is refused if a slope shrinks to this share, beyond the shrinking of the residuals."""
FADE = 0.5
"""The scale of the damping forgets a steeper slope by this factor a step."""
RIDGE = 100
"""In units of rounding. It lets columns coincide, as those of parts not yet placed do."""
FEW_COLUMNS = 4
"""Beyond so many, BLAS and LAPACK are worth a call for each curve."""
DIFFERENCE = 1e-7
"""NumPy's slopes are differences over this share of a shape's range."""

S = TypeVar("S")


class Trial(NamedTuple):
    shape: Array
    """`(B, q)`, NaN for a part that is not placed."""
    weights: Array
    """`(B, m)`."""
    residual: Array
    """`(B, n)`, weighted."""
    sse: Array
    """`(B,)`."""


class _Descent(NamedTuple):
    trial: Trial
    downhill: Array
    """`(B, q)`: -Jᵀr."""
    matrix: Array
    """`(B, q, q)`: JᵀJ."""
    scale: Array
    """`(B, q)`: the recent diagonal of JᵀJ, so that the damping has no unit."""
    damping: Array
    growth: Array
    high: Array
    signs: Array
    """`(B, m)`: those that the weights are to keep; 0 for either."""
    target: Array
    """`(B, q)`: the shape to try next."""
    predicted: Array
    """The gain that the linear model predicts there."""


def either(flags: Array, yes: S, no: S) -> S:
    """Each curve's choice between two pytrees."""
    return jax.tree.map(lambda a, b: xp.where(flags, a.T, b.T).T, yes, no)


def dot(a: Array, b: Array) -> Array:
    return (a * b).sum(axis=-1) if is_staging() else np.vecdot(a, b)


def diagonal(matrices: Array) -> Array:
    return matrices.diagonal(axis1=-2, axis2=-1)


def solved(gram: Array, sides: Array) -> Array:
    """The normal equations `(B, m, m)`, scaled, for `(B, k, m)` right-hand sides."""
    limits, size = np.finfo(gram.dtype), gram.shape[-1]
    # Squares near underflow have lost digits, which could make the matrix singular.
    least, ridge = limits.tiny / limits.eps**2, RIDGE * limits.eps
    if size <= FEW_COLUMNS and not is_staging():
        # Gauss-Jordan elimination across the curves, where LAPACK would be called for each.
        work = np.concatenate([gram, sides], axis=1).T.copy()
        squares = work[range(size), range(size)]
        work[range(size), range(size)] = np.where(squares > least, squares * (1 + ridge), np.inf)
        for j in range(size):
            row = work[j, j + 1 :] / work[j, j]
            work[:, j + 1 :] -= work[:, j, None] * row
            work[j, j + 1 :] = row
        return work[:, size:].T.copy()
    squares = diagonal(gram)[:, None]
    inverse = xp.where(squares > least, 1 / xp.sqrt(squares), 0)
    gram, sides = (
        gram * inverse * inverse.mT + ridge * np.eye(size, dtype=gram.dtype),
        sides * inverse,
    )
    if not is_staging():
        return np.linalg.solve(gram, sides.mT).mT * inverse
    # Mapped over a batch of such small systems, this is faster than LAPACK.
    each = jax.vmap(lambda gram, side: solve_positive(gram, side, 0 * gram[0]), (None, 0))
    return jax.vmap(each)(gram, sides) * inverse


def products(a: Array, b: Array) -> Array:
    """`(B, j, k)` for `(B, j, n)` and `(B, k, n)`."""
    is_small = a.shape[1] * b.shape[1] <= FEW_COLUMNS**2 and not is_staging()
    return np.vecdot(a[:, :, None], b[:, None]) if is_small else a @ b.mT


def regress(columns: Array, targets: Array) -> Array:
    """The `(B, k, m)` weights of `(B, m, n)` columns for `(B, k, n)` targets."""
    return solved(products(columns, columns), products(targets, columns))


class Projection:
    """The `parts` are those with shape parameters."""

    def __init__(self, model: Any, curve: Curve, parts: list[Any], windows: Windows) -> None:
        self.curve, self.y = curve, curve.y * curve.weight
        self.names = [name for part in parts for name in part.shape_names]
        natural = model.natural_bounds
        self.positive = np.array([natural.get(name) == (0, None) for name in self.names], bool)
        sensible = [pair for part in parts for pair in part.limits(curve)]
        asked = [windows.get(name, curve.range_of(name)) for name in self.names]
        ranges = [
            xp.clip(xp.stack(pair)[..., 0], *ends)
            for pair, ends in zip(sensible, asked, strict=True)
        ]
        self.low, self.high = (
            xp.array(ranges).reshape(len(ranges), 2, len(self.y)).swapaxes(0, 1).mT
        )
        self.places_by_term = [
            np.flatnonzero([name in term.param_names for name in self.names])
            for term in curve.terms
        ]
        """For each term, where its shape parameters stand."""
        self._blocks = [self._block(i, self.low) for i in range(len(curve.terms))]
        """Each term's latest columns. Those of a term that has no shape serve for good."""
        self._shapes = [b""] * len(curve.terms)
        pairs = zip(curve.terms, self._blocks, strict=True)
        self.held = np.array([w for term, block in pairs for w in term._held(curve, len(block))])
        """`(m,)`: the weights that the user has given, in the unit of y; NaN for the rest."""
        self.ends = np.cumsum([0, *map(len, self._blocks)])
        uses = [np.isin(np.arange(len(self.names)), at) for at in self.places_by_term]
        self.uses = np.repeat(uses, np.diff(self.ends), axis=0)
        """`(m, q)`: the shape parameters of each column."""

    def take(self, rows: Array) -> Self:
        some = copy.copy(self)
        some.curve, some._shapes = self.curve.take(rows), [b""] * len(self._shapes)
        some.y, some.low, some.high = rows_of((self.y, self.low, self.high), rows)
        pairs = zip(self._blocks, self.places_by_term, strict=True)
        some._blocks = [[] if len(places) else rows_of(block, rows) for block, places in pairs]
        return some

    def repeat(self, step: Callable[[Self, Any, S], tuple[S, Array]], state: S, most: int) -> S:
        """Take each curve's `state` through `step(self, turn, state)` until that says it is done.

        NumPy goes on with the other curves alone. JAX has one curve, which the caller maps.
        """
        if is_staging():
            return jax.lax.while_loop(
                lambda now: (now[0] < most) & ~now[2].all(),
                lambda now: (now[0] + 1, *step(self, now[0], now[1])),
                (0, state, np.zeros(1, bool)),
            )[1]
        problem, rows, ended = self, np.arange(len(self.y)), []
        for turn in range(most):
            state, done = step(problem, turn, state)
            if done.all() or turn == most - 1:
                break
            if done.any():
                ended.append(rows_of((rows, state), done))
                problem, (rows, state) = problem.take(~done), rows_of((rows, state), ~done)
        if not ended:
            return state
        rows, state = jax.tree.map(lambda *each: np.concatenate(each), (rows, state), *ended)
        return rows_of(state, np.argsort(rows))

    def is_placed(self, shape: Array) -> Array:
        """`(B, m)`: for each column, whether its term has a shape."""
        return ~(xp.isnan(shape)[:, None] & self.uses).any(axis=2)

    def named(self, shape: Array) -> Values:
        return {name: shape[..., i, None] for i, name in enumerate(self.names)}

    def _block(self, term: int, shape: Array) -> list[Array]:
        named = {self.names[i]: shape[..., i, None] for i in self.places_by_term[term]}
        return [c * self.curve.weight for c in self.curve.terms[term]._columns(self.curve, named)]

    def columns(self, shape: Array) -> list[Array]:
        """Weighted. Those that differ between candidates `(k, B, q)` are `(k, B, n)`."""
        if is_staging():
            pairs = enumerate(zip(self.places_by_term, self._blocks, strict=True))
            return [
                c for i, (at, old) in pairs for c in (self._block(i, shape) if len(at) else old)
            ]
        # NumPy makes again only those whose shape has changed.
        first = shape[0] if shape.ndim == 3 else shape
        for i, places in enumerate(self.places_by_term):
            key, own = shape[..., places].tobytes(), first[:, places].tobytes()
            is_common = key == own * (len(key) // max(len(own), 1))
            if (key := own if is_common else key) != self._shapes[i]:
                self._blocks[i], self._shapes[i] = (
                    self._block(i, first if is_common else shape),
                    key,
                )
        return [column for block in self._blocks for column in block]

    def _free(self, columns: list[Array]) -> tuple[list[Array], Array]:
        """The columns whose weights are sought, and what the others leave of y."""
        pairs = list(zip(columns, self.held.tolist(), strict=True))
        rest = self.y - sum(c * (w / self.curve.size) for c, w in pairs if w == w)
        return [c if w != w else xp.zeros_like(self.y) for c, w in pairs], rest

    def _solve(self, shape: Array) -> tuple[Trial, Array]:
        free, rest = self._free(self.columns(shape))
        columns = xp.stack(free, axis=1)
        weights = regress(columns, rest[:, None])
        residual = rest - (weights @ columns)[:, 0]
        weights = xp.where(np.isnan(self.held), weights[:, 0], self.held / self.curve.size)
        sse = dot(residual, residual)
        return Trial(shape, weights, residual, xp.where(sse < np.inf, sse, np.inf)), columns

    def solve(self, shape: Array) -> Trial:
        return self._solve(shape)[0]

    def misfits(self, shapes: Array, signs: Array) -> Array:
        """`(k, B)`: the sse of `(k, B, q)` candidates, in NumPy.

        The columns that they all have are projected out once, and the rest by Gram-Schmidt.
        The last of those gains nothing if its weight has the opposite of its sign in `(m, B)`.
        """
        free, rest = self._free(self.columns(shapes))
        work = [a.reshape(-1, *self.y.shape) for a in (*(c for c in free if c.ndim == 3), rest)]
        floors = [RIDGE * np.finfo(float).eps * dot(c, c) + np.finfo(float).tiny for c in work[:-1]]
        if common := [column for column in free if column.ndim == 2]:
            basis = np.stack(common, axis=1)
            work = [a - (regress(basis, a.swapaxes(0, 1)) @ basis).swapaxes(0, 1) for a in work]
        gain, sign = 0.0, [0, *(s for s, c in zip(signs, free, strict=True) if c.ndim == 3)][-1]
        for floor in floors:
            pivot, *work = work
            shares = [dot(pivot, a) / (dot(pivot, pivot) + floor) for a in work]
            if len(work) == 1:
                gain = shares[0] * dot(pivot, work[0]) * (shares[0] * sign >= 0)
            else:
                work = [a - s[..., None] * pivot for a, s in zip(work, shares, strict=True)]
        sse = dot(work[0], work[0]) - gain
        return np.broadcast_to(np.where(abs(sse) < np.inf, sse, np.inf), shapes.shape[:2])

    def _slopes(self, trial: Trial) -> Array:
        """`(B, q, n)`: those of the weighted model by each shape parameter."""
        shape, found = trial.shape, [xp.zeros_like(self.y)] * len(self.names)
        units = np.eye(len(self.names), dtype=shape.dtype)[:, None]
        steps = DIFFERENCE * xp.where(self.positive, shape, self.high - self.low)
        for term, places in enumerate(self.places_by_term):
            weights = trial.weights.T[self.ends[term] : self.ends[term + 1], :, None]
            for i in places.tolist():
                if is_staging():
                    way = xp.broadcast_to(units[i], shape.shape)
                    block = jax.jvp(lambda s, t=term: self._block(t, s), (shape,), (way,))[1]
                    found[i] = sum((w * c for w, c in zip(weights, block, strict=True)), found[i])
                elif not np.isnan(shape[:, i]).all():
                    moved = self._block(term, shape + steps * units[i])
                    each = zip(weights / steps[:, i, None], moved, self._blocks[term], strict=True)
                    found[i] = sum((w * (there - here) for w, there, here in each), found[i])
        slopes = xp.stack(found, axis=1)
        return xp.where(xp.isfinite(slopes), slopes, 0)

    def settle(self, shape: Array, high: Array, signs: Array) -> Trial:
        """A few steps of Levenberg-Marquardt in the shapes that are placed."""
        zeros, one = xp.zeros_like(shape), xp.ones_like(self.y[:, 0])
        blank = Trial(shape, xp.zeros((len(one), self.ends[-1]), one.dtype), self.y, one * np.inf)
        matrix = zeros[:, None] * zeros[..., None]
        # The first turn only evaluates the start, and its endless gain cuts the damping by three.
        damping = 3 * FIRST_DAMPING * one
        first = _Descent(blank, zeros, matrix, zeros, damping, 2 * one, high, signs, shape, one)
        return self.repeat(Projection._descend, first, STEPS + 1).trial

    def _descend(self, turn: Any, old: _Descent) -> tuple[_Descent, Array]:
        """Judge the target, and find the next. A positive shape goes by its logarithm."""
        is_log = self.positive & (self.low > 0)
        trial, columns = self._solve(old.target)
        moves = (self.low < old.high) & (trial.shape == trial.shape)
        slopes = self._slopes(trial)
        # What the weights can make up for is taken out of the slopes (Kaufman, 1975).
        slopes *= xp.where(moves, xp.where(is_log, trial.shape, 1), 0)[..., None]
        slopes -= regress(columns, slopes) @ columns
        downhill, matrix = dot(slopes, trial.residual[:, None]), products(slopes, slopes)

        # A shape to which the model has stopped responding rarely comes back.
        faint = COLLAPSE**2 * (trial.sse / old.trial.sse)[:, None] * diagonal(old.matrix)
        on_limit = (trial.shape <= self.low) | (trial.shape >= old.high)
        is_sound = ~(diagonal(matrix) < faint).any(axis=1)
        is_sound |= (on_limit & (trial.shape != old.trial.shape)).any(axis=1)
        is_turned = (trial.weights * old.signs < 0) & (old.trial.weights * old.signs > 0)
        is_sound &= ~(is_turned & self.is_placed(trial.shape)).any(axis=1)
        is_taken = is_sound & (trial.sse < old.trial.sse)
        scale = xp.maximum(FADE**2 * old.scale, diagonal(matrix))
        trial, downhill, matrix, scale = either(is_taken, (trial, downhill, matrix, scale), old[:4])
        # Nielsen's rule.
        ratio = (old.trial.sse - trial.sse) / abs(old.predicted)
        change = xp.where(is_taken, 1 - xp.minimum((2 * ratio - 1) ** 3, 2 / 3), old.growth)
        damping, growth = old.damping * change, xp.where(is_taken, 2, 2 * old.growth)

        shape = trial.shape
        is_free = moves & xp.where(downhill > 0, shape < old.high, shape > self.low)
        damped = matrix + xp.eye(len(self.names)) * (damping[:, None] * scale)[:, None]
        step = solved(damped * is_free[:, None] * is_free[..., None], downhill[:, None])[:, 0]
        target = xp.clip(xp.where(is_log, shape * xp.exp(step), shape + step), self.low, old.high)
        target = xp.where(is_free & (step == step), target, shape)
        move = xp.where(is_free, xp.where(is_log, xp.log(target / shape), target - shape), 0)
        predicted = dot(move, 2 * downhill - dot(matrix, move[:, None]))
        variance = trial.sse / xp.maximum(self.curve.count[:, 0] - len(self.names), 1)
        # The undamped step could gain more by up to the inverse of the damping.
        done = ~(dot(step, downhill) > SETTLED * xp.minimum(damping, FIRST_DAMPING) * variance)
        kept = old.high, old.signs
        new = _Descent(trial, downhill, matrix, scale, damping, growth, *kept, target, predicted)
        return new, done
