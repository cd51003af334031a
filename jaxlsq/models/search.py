"""Finds the start of any ready model, sum or product, for one curve and in pure JAX.

A model is a combination of columns that depend on a few shape parameters (centres, widths,
rates). For given shapes the best weights are a linear fit, so only shapes are searched, and the
sign, size and baseline of y never have to be guessed. The parts are placed in turn: each offers
candidates for what the others leave over, the best is taken, and all the shapes so far settle
together. Then each part is lifted out and placed again, now that the rest are there.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.models.curve import Axis, Curve, Hints, Limits, Values
from jaxlsq.tracing.numpy_tracer import unwrap

SETTLING_STEPS = 5
CROWDED = 4
"""Each of several peaks is first given a share of the range that is this many half widths."""
RIDGE = 100
"""In units of rounding. It lets columns coincide, as those of parts not yet placed do."""


class Trial(NamedTuple):
    shape: Array
    """`(q,)`, NaN for a part that is not placed."""
    weights: Array
    residual: Array
    sse: Array


class _Move(NamedTuple):
    offer: Callable[..., Array]
    """`(shape, residual, sign)` to `(k, q)` candidates."""
    lifted: Sequence[str] = ()
    """The shape parameters of the part that is taken out first."""


class _Visit(NamedTuple):
    """One making of a move."""

    move: Any
    """Its index."""
    sign: Any = 0
    afresh: Any = False
    from_best: Any = False
    """Go on from the best so far, not from the last visit."""


def search(model: Any, x: Any, y: Any, limits: Limits) -> Values:
    """The start, by name. `limits` are what the user has said of some parameters."""
    curve, size = _read(model, x, y, limits)
    parts = [part for part in model._parts() if getattr(part, "shape_at", ())]
    # What the user has placed goes first, so that no other part takes its feature.
    parts.sort(key=lambda part: (part.shape_names[0] not in limits, part.turn))
    problem = _Search(model, curve, parts, size)
    best = problem.run() if parts else problem.solve(jnp.zeros(0))
    values = model._assign(curve, problem.named(best.shape), best.weights * size)[0]
    return _in_order(curve.terms, values, limits)


def _read(model: Any, x: Any, y: Any, limits: Limits) -> tuple[Curve, Array]:
    """The curve with y scaled to about 1, and that scale."""
    # The optimum does not depend on the start, so no derivative need pass through the search.
    y, plain = jax.lax.stop_gradient((jnp.real(jnp.asarray(unwrap(y))), unwrap(x)))
    ready = [part for part in model._parts() if getattr(part, "uses_x", False)]
    coordinates = jnp.broadcast_arrays(*ready[0].coordinates(plain)) if ready else []
    if coordinates and coordinates[0].shape != y.shape:
        raise ValueError(
            f"y has shape {y.shape}, but x has points of shape {coordinates[0].shape}."
        )
    flat = [jnp.ravel(a).astype(y.dtype) for a in coordinates]
    used = jnp.isfinite(jnp.stack([y.ravel(), *flat])).all(axis=0)
    # The order ignores y, so an x that is common to a batch is sorted only once.
    axes = tuple(Axis.of(a, used, jnp.argsort(a)) for a in flat)
    values = jnp.where(used, y.ravel(), 0)
    size = jnp.where(values.any(), abs(values).max(), 1)
    return Curve(axes, values / size, used, x, y.shape, limits, model._terms()), size


def _regress(columns: Array, y: Array, damping: Any = 0.0) -> Array:
    """The `(m,)` weights of `(m, n)` columns, by elimination on the scaled normal equations.

    Mapped over a batch of such small systems, this loop is faster than `jnp.linalg.solve`.
    """
    gram = columns @ columns.T
    norms = jnp.sqrt(jnp.diagonal(gram))
    norms = jnp.where(norms > 0, norms, 1)
    ridge = jnp.eye(len(norms)) * (RIDGE * jnp.finfo(y.dtype).eps + damping)
    table = jnp.column_stack([gram / norms / norms[:, None] + ridge, columns @ y / norms])

    def eliminate(i: Array, table: Array) -> Array:
        row = table[i] / table[i, i]
        return jnp.where(jnp.arange(len(table))[:, None] == i, row, table - table[:, i, None] * row)

    return jax.lax.fori_loop(0, len(table), eliminate, table)[:, -1] / norms


def _where(condition: Array, a: Any, b: Any) -> Any:
    return jax.tree.map(partial(jnp.where, condition), a, b)


def _better(new: Trial, old: Trial) -> Trial:
    """Any trial beats one in which a part is still to be placed."""
    return _where(jnp.isnan(old.shape).any() | (new.sse < old.sse), new, old)


class _Search:
    def __init__(self, model: Any, curve: Curve, parts: list[Any], size: Array) -> None:
        self.model, self.curve, self.parts = model, curve, parts
        self.names = [name for part in parts for name in part.shape_names]
        self.own = [np.array([self.names.index(n) for n in part.shape_names]) for part in parts]
        self.peaks = [i for i, part in enumerate(parts) if hasattr(part, "placed")]
        self.positive = np.array([name in model.natural_bounds for name in self.names], bool)
        sensible = jnp.array([pair for part in parts for pair in part.limits(curve)]).reshape(-1, 2)
        asked = np.array([curve.range_of(name) for name in self.names], float).reshape(-1, 2)
        self.low, self.high = jnp.clip(sensible, asked[:, :1], asked[:, 1:]).T
        shape = self.named(self.low)
        held = [w for t in curve.terms for w in t._held(curve, len(t._columns(curve, shape)))]
        self.is_free, self.held = np.isnan(held)[:, None], np.nan_to_num(held) / size

    def named(self, shape: Array) -> Values:
        return dict(zip(self.names, shape, strict=True))

    def columns(self, shape: Array) -> Array:
        columns = self.model._columns(self.curve, self.named(shape))
        return jnp.where(self.curve.used, jnp.stack(columns), 0)

    def solve(self, shape: Array) -> Trial:
        columns = self.columns(shape)
        weights = self.held + _regress(columns * self.is_free, self.curve.y - self.held @ columns)
        residual = self.curve.y - weights @ columns
        return Trial(shape, weights, residual, jnp.nan_to_num(residual @ residual, nan=jnp.inf))

    def settle(self, shape: Array, high: Array) -> Trial:
        """A few damped steps of variable projection: enough to rank places, not to converge."""

        def step(_: Array, state: tuple[Trial, Array, Array]) -> tuple[Trial, Array, Array]:
            best, shape, damping = state
            trial = self.solve(shape)
            damping *= jnp.where(trial.sse < best.sse, 0.1, 100.0)
            best = _where(jnp.isinf(best.sse) | (trial.sse < best.sse), trial, best)
            slopes = jax.jacfwd(lambda s: best.weights @ self.columns(s))(best.shape).T
            slopes = jnp.where((self.low < self.high)[:, None] & jnp.isfinite(slopes), slopes, 0)
            both = jnp.concatenate([slopes, self.columns(best.shape) * self.is_free])
            is_shape = np.arange(len(both)) < len(shape)
            move = _regress(both, best.residual, damping * is_shape)[: len(shape)]
            scaled = best.shape * jnp.exp(jnp.clip(move / best.shape, -1, 1))
            shape = jnp.where(self.positive & (best.shape > 0), scaled, best.shape + move)
            return best, jnp.clip(shape, self.low, high), damping

        state = self.nothing(), shape, jnp.asarray(1e-2, shape.dtype)
        return jax.lax.fori_loop(0, SETTLING_STEPS + 1, step, state)[0]

    def nothing(self) -> Trial:
        y, shape = self.curve.y, jnp.full_like(self.low, jnp.nan)
        weights = jnp.zeros(len(self.columns(shape)), y.dtype)
        residual = y - y.mean(where=self.curve.used)
        return Trial(shape, weights, residual, jnp.asarray(np.inf, y.dtype))

    # What the moves offer.

    def place(self, i: int, shape: Array, residual: Array, sign: Array) -> Array:
        own = self.own[i]
        hints = Hints(residual, self.low[own], self.high[own], sign)
        found = self.parts[i].candidates(self.curve, hints)
        return jnp.tile(shape, (len(found), 1)).at[:, own].set(found)

    def pair(self, i: int, j: int, shape: Array, *hints: Array) -> Array:
        """Every candidate of one part with every candidate of another."""
        first, second = self.place(i, shape, *hints), self.place(j, shape, *hints)
        is_first = np.isin(np.arange(len(shape)), self.own[i])
        return jnp.where(is_first, first[:, None], second).reshape(-1, len(shape))

    def split(self, i: int, others: list[int], shape: Array, *_: Array) -> Array:
        """Peak i takes a side of another, which may be two that overlap."""
        rows = []
        for j in others:
            centre, width = self._peak(j, shape)
            row = self._moved(i, shape, centre + width / 2, 0.7 * width)
            rows.append(self._moved(j, row, centre - width / 2, 0.7 * width))
        return jnp.stack(rows)

    def swap(self, i: int, j: int, shape: Array, *_: Array) -> Array:
        """Two peaks of different kinds change places."""
        row = self._moved(i, shape, *self._peak(j, shape))
        return self._moved(j, row, *self._peak(i, shape))[None]

    def _peak(self, i: int, shape: Array) -> tuple[Array, Array]:
        return shape[self.own[i][0]], self.parts[i].half_width(shape[self.own[i]])

    def _moved(self, i: int, shape: Array, centre: Array, half_width: Array) -> Array:
        return shape.at[self.own[i]].set(self.parts[i].placed(centre, half_width))

    def narrow(self) -> Array:
        """Upper limits under which one of several peaks cannot cover them all."""
        high = self.high
        for i in self.peaks if len(self.peaks) > 1 else ():
            high = self._moved(i, high, np.inf, self.curve.axis.span / (CROWDED * len(self.peaks)))
        return jnp.clip(high, self.low, self.high)

    def plan(self) -> tuple[list[_Move], list[_Visit]]:
        """The moves, and the order of making them."""
        parts, peaks, every = self.parts, self.peaks, range(len(self.parts))
        pairs = list(itertools.combinations(every, 2))
        moves = [_Move(partial(self.place, i), parts[i].shape_names) for i in every]
        for i, j in pairs:
            if not parts[i].turn:
                moves.append(_Move(partial(self.pair, i, j), parts[j].shape_names))
        placings = range(len(moves))
        for i in peaks:
            if others := [j for j in peaks if j != i]:
                moves.append(_Move(partial(self.split, i, others)))
        for i, j in itertools.combinations(peaks, 2):
            if type(parts[i]) is not type(parts[j]):
                moves.append(_Move(partial(self.swap, i, j)))
        stay = len(moves)
        moves.append(_Move(lambda shape, *_: shape[None]))

        # Over a baseline, the hollow beside a peak can look more like one than the peak does, and
        # no single move leads back. So peaks are first all taken as rising, then all as falling.
        signs = [0]
        if peaks and len(self.model._parts()) > 1:
            signs = [1, -1, 0] if len(peaks) > 1 else [1, -1]
        visits = []
        for sign in signs:
            visits += [_Visit(move, sign, afresh=move == 0) for move in placings]
            if len(parts) > 1:
                visits.append(_Visit(stay))
        if len(parts) > 1:
            visits += [
                _Visit(move, from_best=True) for move in (*range(len(placings), stay), *every)
            ]
        return moves, visits

    def leader(self, shapes: Array, count: Array) -> Array:
        """The best of the first `count` candidates."""

        def compare(k: Array, leader: tuple[Array, Array]) -> tuple[Array, Array]:
            sse = self.solve(shapes[k]).sse
            return _where(sse < leader[1], (shapes[k], sse), leader)

        worst = jnp.asarray(np.inf, self.curve.y.dtype)
        return jax.lax.fori_loop(0, count, compare, (shapes[0], worst))[0]

    def run(self) -> Trial:
        """All visits are one `scan`, so that solving and settling are compiled once."""
        (moves, visits), start, narrow = self.plan(), self.nothing(), self.narrow()
        lifted = jnp.array([[name in move.lifted for name in self.names] for move in moves])
        counts = [len(jax.eval_shape(move.offer, start.shape, start.residual, 0)) for move in moves]
        size = (max(counts), len(self.names))
        padded = [lambda *a, move=move: jnp.resize(move.offer(*a), size) for move in moves]

        def visit(state: tuple[Trial, Trial], now: _Visit) -> tuple[tuple[Trial, Trial], None]:
            last, best = state
            old = _where(now.afresh, start, _where(now.from_best, best, last))
            rest = self.solve(jnp.where(lifted[now.move], jnp.nan, old.shape))
            shapes = jax.lax.switch(now.move, padded, old.shape, rest.residual, now.sign)
            high = jnp.where(now.sign == 0, self.high, narrow)
            shape = self.leader(jnp.clip(shapes, self.low, high), jnp.array(counts)[now.move])
            new = _better(self.settle(shape, high), old)
            return (new, _where(jnp.isnan(new.shape).any(), best, _better(new, best))), None

        stacked = _Visit(*map(np.array, zip(*visits, strict=True)))
        (_, best), _ = jax.lax.scan(visit, (start, start), stacked)
        return best


def _in_order(terms: tuple[Any, ...], values: Values, limits: Limits) -> Values:
    """Sort like terms, such as peaks from left to right, so a name means one thing in a batch."""
    kinds: dict[type, list[Any]] = {}
    for term in terms:
        if getattr(term, "shape_at", ()) and not limits.keys() & set(term.shape_names):
            kinds.setdefault(type(term), []).append(term)
    for like in (group for group in kinds.values() if len(group) > 1):
        keys = jnp.stack([values[term.shape_names[0]] * term.direction for term in like])
        table = jnp.array([[values[name] for name in term.names] for term in like])
        for term, row in zip(like, table[jnp.argsort(keys)], strict=True):
            values.update(zip(term.names, row, strict=True))
    return values
