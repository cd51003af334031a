"""Finds the start of any ready model, sum or product, for one curve and in pure JAX.

A model is a combination of columns that depend on a few shape parameters (centres, widths,
rates). For given shapes the best weights are a linear fit, so only shapes are searched, and the
sign, size and baseline of y never have to be guessed. The parts are placed in turn: each offers
candidates for what the others leave over, the best is taken, and all the shapes so far settle
together. Then each part is lifted out and placed again, now that the rest are there.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.models.curve import Axis, Curve, Limits, Values
from jaxlsq.problem.numpy_tracer import unwrap

SETTLING_STEPS = 5
ROUNDS = 2
RIDGE = 100
"""In units of rounding. It lets columns coincide, as those of parts not yet placed do."""


class Trial(NamedTuple):
    shape: Array
    """`(q,)`, NaN for a part that is not placed."""
    weights: Array
    residual: Array
    sse: Array


def search(model: Any, x: Any, y: Any, limits: Limits) -> Values:
    """The start, by name. `limits` are what the user has said of some parameters."""
    curve, size = _read(model, x, y, limits)
    parts = [part for part in model._parts() if getattr(part, "shape_at", ())]
    # What the user has placed goes first, so that no other part takes its feature.
    parts.sort(key=lambda part: (part.shape_names[0] not in limits, part.turn))
    problem = _Search(model, curve, parts, limits)
    best = problem.run() if parts else problem.solve(jnp.zeros(0))
    values = model._assign(curve, problem.named(best.shape), best.weights * size)[0]
    return _in_order(curve.terms, values, limits)


def _read(model: Any, x: Any, y: Any, limits: Limits) -> tuple[Curve, Array]:
    """The curve with y scaled to about 1, and that scale."""
    y, plain = jnp.real(jnp.asarray(unwrap(y))), unwrap(x)
    ready = [p for p in model._parts() if getattr(p, "shape_at", ()) or getattr(p, "names", ())[1:]]
    ready = [part for part in ready if hasattr(part, "coordinates")]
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
    given = {name: low for name, (low, high) in limits.items() if low is not None and low == high}
    return Curve(axes, values / size, used, x, y.shape, given, model._terms()), size


def _regress(columns: Array, y: Array, damping: Any = 0.0) -> Array:
    """The `(m,)` weights of `(m, n)` columns, by elimination on the scaled normal equations."""
    gram = columns @ columns.T
    norms = jnp.sqrt(jnp.diagonal(gram))
    norms = jnp.where(norms > 0, norms, 1)
    ridge = jnp.eye(len(norms)) * (RIDGE * jnp.finfo(y.dtype).eps + damping)
    table = jnp.column_stack([gram / norms / norms[:, None] + ridge, columns @ y / norms])

    def eliminate(i: Array, table: Array) -> Array:
        row = table[i] / table[i, i]
        return jnp.where(jnp.arange(len(table))[:, None] == i, row, table - table[:, i, None] * row)

    return jax.lax.fori_loop(0, len(table), eliminate, table)[:, -1] / norms


def _better(new: Trial, old: Trial, anyway: Array = False) -> Trial:
    return jax.tree.map(partial(jnp.where, anyway | (new.sse < old.sse)), new, old)


class _Search:
    def __init__(self, model: Any, curve: Curve, parts: list[Any], limits: Limits) -> None:
        self.model, self.curve, self.parts = model, curve, parts
        self.names = [name for part in parts for name in part.shape_names]
        self.own = [np.array([self.names.index(n) for n in part.shape_names]) for part in parts]
        self.positive = np.array([name in model.natural_bounds for name in self.names], bool)
        sensible = jnp.array([pair for part in parts for pair in part.limits(curve)]).reshape(-1, 2)
        asked = np.array([limits.get(name, (None, None)) for name in self.names], float)
        asked = np.where(np.isnan(asked.reshape(-1, 2)), [-np.inf, np.inf], asked.reshape(-1, 2))
        self.low, self.high = jnp.clip(sensible, asked[:, :1], asked[:, 1:]).T

    def named(self, shape: Array) -> Values:
        return dict(zip(self.names, shape, strict=True))

    def columns(self, shape: Array) -> Array:
        columns = self.model._columns(self.curve, self.named(shape))
        return jnp.where(self.curve.used, jnp.stack(columns), 0)

    def solve(self, shape: Array) -> Trial:
        columns = self.columns(shape)
        weights = _regress(columns, self.curve.y)
        residual = self.curve.y - weights @ columns
        return Trial(shape, weights, residual, jnp.nan_to_num(residual @ residual, nan=jnp.inf))

    def settle(self, shape: Array) -> Trial:
        """A few damped steps of variable projection: enough to rank places, not to converge."""

        def step(_: Array, state: tuple[Trial, Array, Array]) -> tuple[Trial, Array, Array]:
            best, shape, damping = state
            trial = self.solve(shape)
            damping *= jnp.where(trial.sse < best.sse, 0.1, 100.0)
            best = _better(trial, best, jnp.isinf(best.sse))
            slopes = jax.jacfwd(lambda s: best.weights @ self.columns(s))(best.shape).T
            slopes = jnp.where((self.low < self.high)[:, None] & jnp.isfinite(slopes), slopes, 0)
            both = jnp.concatenate([slopes, self.columns(best.shape)])
            is_shape = np.arange(len(both)) < len(shape)
            move = _regress(both, best.residual, damping * is_shape)[: len(shape)]
            scaled = best.shape * jnp.exp(jnp.clip(move / best.shape, -1, 1))
            shape = jnp.where(self.positive & (best.shape > 0), scaled, best.shape + move)
            return best, jnp.clip(shape, self.low, self.high), damping

        state = self.nothing(), shape, jnp.asarray(1e-2, shape.dtype)
        return jax.lax.fori_loop(0, SETTLING_STEPS + 1, step, state)[0]

    def nothing(self) -> Trial:
        y, shape = self.curve.y, jnp.full_like(self.low, jnp.nan)
        weights = jnp.zeros(len(self.columns(shape)), y.dtype)
        return Trial(
            shape, weights, y - y.mean(where=self.curve.used), jnp.asarray(np.inf, y.dtype)
        )

    # A move is a function (shape, residual) -> (k, q) candidates.

    def place(self, i: int, shape: Array, residual: Array) -> Array:
        own = self.own[i]
        found = self.parts[i].candidates(self.curve, residual, self.low[own], self.high[own])
        return jnp.tile(shape, (len(found), 1)).at[:, own].set(found)

    def split(self, i: int, others: list[int], shape: Array, _: Array) -> Array:
        """Peak i takes a side of another, which may be two that overlap."""
        rows = []
        for j in others:
            centre, width = shape[self.own[j][0]], self.parts[j].half_width(shape[self.own[j]])
            row = shape.at[self.own[i]].set(self.parts[i].placed(centre + width / 2, 0.7 * width))
            rows.append(
                row.at[self.own[j]].set(self.parts[j].placed(centre - width / 2, 0.7 * width))
            )
        return jnp.stack(rows)

    def swap(self, i: int, j: int, shape: Array, _: Array) -> Array:
        """Two peaks of different kinds change places."""
        row = shape
        for a, b in ((i, j), (j, i)):
            old = shape[self.own[b]]
            row = row.at[self.own[a]].set(
                self.parts[a].placed(old[0], self.parts[b].half_width(old))
            )
        return row[None]

    def run(self) -> Trial:
        count = len(self.parts)
        peaks = [i for i, part in enumerate(self.parts) if hasattr(part, "placed")]
        moves: list[Callable[..., Array]] = [partial(self.place, i) for i in range(count)]
        moves += [partial(self.split, i, [j for j in peaks if j != i]) for i in peaks if peaks[1:]]
        moves += [
            partial(self.swap, i, j)
            for i, j in itertools.combinations(peaks, 2)
            if type(self.parts[i]) is not type(self.parts[j])
        ]
        lifted = np.zeros((len(moves), len(self.names)), bool)
        for i, own in enumerate(self.own):
            lifted[i, own] = True
        start = self.nothing()
        most = max(len(jax.eval_shape(move, start.shape, start.residual)) for move in moves)
        padded = [
            lambda *a, move=move: jnp.resize(move(*a), (most, len(self.names))) for move in moves
        ]
        is_alone = len(self.model._parts()) == 1

        def visit(best: Trial, move: Array) -> tuple[Trial, None]:
            rest = (
                best
                if is_alone
                else self.solve(jnp.where(jnp.asarray(lifted)[move], jnp.nan, best.shape))
            )
            shapes = jax.lax.switch(move, padded, best.shape, rest.residual)
            shapes = jnp.clip(shapes, self.low, self.high)
            sse = jax.lax.map(lambda shape: self.solve(shape).sse, shapes)
            return _better(
                self.settle(shapes[jnp.argmin(sse)]), best, jnp.isnan(best.shape).any()
            ), None

        again = [*range(count, len(moves)), *range(count)] * (ROUNDS - 1) if count > 1 else []
        return jax.lax.scan(visit, start, np.array([*range(count), *again]))[0]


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
