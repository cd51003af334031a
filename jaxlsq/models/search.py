"""Finds the start of any ready model, sum or product, for one curve, in NumPy or JAX.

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
import numpy as np

from jaxlsq.arrays import Array, is_staging
from jaxlsq.models.curve import Axis, Curve, Hints, Limits, Values, Windows
from jaxlsq.models.projection import Projection, Trial, solved
from jaxlsq.portable import flow, select, with_entries, xp
from jaxlsq.tracing.numpy_tracer import unwrap

CROWDED = 4
"""Each of several peaks is first given a share of the range that is this many half widths."""
EXPLAINED = 0.02
"""Like peaks are all found once the pattern in the residuals is under this share of the least."""
CLEAR = 100
"""A term is beyond doubt if it explains so many variances: ten standard errors."""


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


def search(
    model: Any, x: Any, y: Any, limits: Limits, weight: Any = None, windows: Windows | None = None
) -> Values:
    """The start, by name. `limits` are what the user has said of some parameters."""
    curve, size, parts = prepared(model, x, y, limits, weight, windows)
    problem = _Search(model, curve, parts, size)
    best = problem.run() if parts else problem.solve(xp.zeros(0))
    values = model._assign(curve, problem.named(best.shape), best.weights * size)[0]
    for like in model._like_terms(limits):
        # Peaks go from left to right, so that a name means one thing in a batch.
        keys = xp.stack([values[term.shape_names[0]] * term.direction for term in like])
        table = xp.array([[values[name] for name in term.names] for term in like])
        for term, row in zip(like, table[xp.argsort(keys)], strict=True):
            values.update(zip(term.names, row, strict=True))
    return values


def prepared(
    model: Any, x: Any, y: Any, limits: Limits, weight: Any, windows: Windows | None = None
) -> tuple[Curve, Array, list]:
    """The curve with y scaled to about 1; that scale; and the parts that have shapes, in turn."""
    y, (plain, weight, windows) = xp.real(xp.asarray(unwrap(y))), unwrap((x, weight, windows))
    if is_staging():
        # The optimum does not depend on the start, so no derivative need pass through the search.
        y, plain, weight, windows = jax.lax.stop_gradient((y, plain, weight, windows))
    ready = [part for part in model._parts() if getattr(part, "uses_x", False)]
    coordinates = xp.broadcast_arrays(*ready[0].coordinates(plain)) if ready else []
    if coordinates and coordinates[0].shape != y.shape:
        raise ValueError(
            f"y has shape {y.shape}, but x has points of shape {coordinates[0].shape}."
        )
    flat = [xp.ravel(a).astype(y.dtype) for a in coordinates]
    weight = xp.broadcast_to(1.0 if weight is None else weight, y.shape).ravel().astype(y.dtype)
    used = xp.isfinite(xp.stack([y.ravel(), weight, *flat])).all(axis=0) & (weight > 0)
    weight = xp.where(used, weight / xp.max(xp.where(used, weight, 0)), 0)
    weight *= xp.sqrt(xp.maximum(used.sum(), 1) / xp.maximum(weight @ weight, 1))
    # The order ignores y, so an x that is common to a batch is sorted only once.
    axes = tuple(Axis.of(a, used, xp.argsort(a, stable=True)) for a in flat)
    values = xp.where(used, y.ravel(), 0)
    size = xp.where(values.any(), abs(values).max(), 1)
    parts = [part for part in model._parts() if getattr(part, "shape_at", ())]
    # What the user has placed goes first, so that no other part takes its feature.
    parts.sort(key=lambda part: (part.shape_names[0] not in limits, part.turn))
    terms = model._terms()
    return (
        Curve(axes, values / size, used, weight, x, y.shape, limits, terms, windows or {}),
        size,
        parts,
    )


def _better(new: Trial, old: Trial) -> Trial:
    """Any trial beats one in which a part is still to be placed."""
    return select(xp.isnan(old.shape).any() | (new.sse < old.sse), new, old)


class _Search(Projection):
    def __init__(self, model: Any, curve: Curve, parts: list[Any], size: Array) -> None:
        super().__init__(model, curve, parts, size)
        self.model, self.parts = model, parts
        self.places = [np.array([self.names.index(n) for n in part.shape_names]) for part in parts]
        self.peaks = [i for i, part in enumerate(parts) if hasattr(part, "placed")]

    def nothing(self) -> Trial:
        y, weight, shape = self.y, self.curve.weight, xp.full_like(self.low, np.nan)
        residual = y - weight * (y @ weight) / xp.maximum(weight @ weight, 1)
        return Trial(shape, xp.zeros(self.ends[-1], y.dtype), residual, xp.asarray(np.inf, y.dtype))

    def is_explained(self, trial: Trial) -> Array:
        """Whether the residuals hold too little for any peak to be worth moving."""
        kinds = {type(part) for part in self.parts}
        if (
            len(self.peaks) < 3
            or len(kinds) > 1
            or len(self.curve.terms) < len(self.model._parts())
        ):
            return xp.array(False)
        residual, columns = trial.residual[self.curve.axis.order], self.columns(trial.shape)
        pattern = residual[1:] @ residual[:-1] - trial.sse / np.sqrt(len(residual))
        # Without one column the sse would rise by its squared weight over this variance.
        variances = xp.diagonal(solved(columns @ columns.T, xp.eye(len(columns))))
        rises = trial.weights**2 / variances
        peaks = self.ends[:-1][[len(each) > 0 for each in self.places_by_term]]
        least = rises[peaks].min()
        return (pattern < EXPLAINED * least) & (least > CLEAR * trial.sse / len(residual))

    # What the moves offer.

    def place(self, i: int, shape: Array, residual: Array, sign: Array) -> Array:
        places, weight = self.places[i], self.curve.weight
        hints = Hints(residual * weight, weight**2, self.low[places], self.high[places], sign)
        found = self.parts[i].candidates(self.curve, hints)
        return with_entries(xp.tile(shape, (len(found), 1)), (slice(None), places), found)

    def pair(self, i: int, j: int, shape: Array, *hints: Array) -> Array:
        """Every candidate of one part with every candidate of another."""
        first, second = self.place(i, shape, *hints), self.place(j, shape, *hints)
        is_first = np.isin(np.arange(len(shape)), self.places[i])
        return xp.where(is_first, first[:, None], second).reshape(-1, len(shape))

    def split(self, i: int, others: list[int], shape: Array, *_: Array) -> Array:
        """Peak i takes a side of another, which may be two that overlap."""
        rows = []
        for j in others:
            centre, width = self._peak(j, shape)
            row = self._moved(i, shape, centre + width / 2, 0.7 * width)
            rows.append(self._moved(j, row, centre - width / 2, 0.7 * width))
        return xp.stack(rows)

    def swap(self, i: int, j: int, shape: Array, *_: Array) -> Array:
        """Two peaks of different kinds change places."""
        row = self._moved(i, shape, *self._peak(j, shape))
        return self._moved(j, row, *self._peak(i, shape))[None]

    def _peak(self, i: int, shape: Array) -> tuple[Array, Array]:
        return shape[self.places[i][0]], self.parts[i].half_width(shape[self.places[i]])

    def _moved(self, i: int, shape: Array, centre: Array, half_width: Array) -> Array:
        return with_entries(shape, self.places[i], self.parts[i].placed(centre, half_width))

    def narrow(self) -> Array:
        """Upper limits under which one of several peaks cannot cover them all."""
        high = self.high
        for i in self.peaks if len(self.peaks) > 1 else ():
            high = self._moved(i, high, np.inf, self.curve.axis.span / (CROWDED * len(self.peaks)))
        return xp.clip(high, self.low, self.high)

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
            return select(sse < leader[1], (shapes[k], sse), leader)

        worst = xp.asarray(np.inf, self.curve.y.dtype)
        return flow.fori_loop(0, count, compare, (shapes[0], worst))[0]

    def offers(self, moves: list[_Move], like: Trial) -> Callable[..., tuple[Array, Array]]:
        """A move's candidates and their number. Compiled, they all have the size of the most."""
        if not is_staging():
            return lambda move, *args: (found := moves[move].offer(*args), len(found))
        counts = [len(jax.eval_shape(move.offer, like.shape, like.residual, 0)) for move in moves]
        size = (max(counts), len(self.names))
        padded = [lambda *a, move=move: xp.resize(move.offer(*a), size) for move in moves]
        return lambda move, *args: (flow.switch(move, padded, *args), xp.array(counts)[move])

    def run(self) -> Trial:
        """All visits are one loop, so that solving and settling are compiled once."""
        (moves, visits), start, narrow = self.plan(), self.nothing(), self.narrow()
        lifted = xp.array([[name in move.lifted for name in self.names] for move in moves])
        offers, plan = self.offers(moves, start), [*map(xp.array, zip(*visits, strict=True))]

        def visit(state: tuple[Array, Trial, Trial]) -> tuple[Array, Trial, Trial]:
            turn, last, best = state
            now = _Visit(*(each[turn] for each in plan))
            old = select(now.afresh, start, select(now.from_best, best, last))
            rest = self.solve(xp.where(lifted[now.move], np.nan, old.shape))
            shapes, count = offers(now.move, old.shape, rest.residual, now.sign)
            high = xp.where(now.sign == 0, self.high, narrow)
            shape = self.leader(xp.clip(shapes, self.low, high), count)
            new = _better(self.settle(shape, high), old)
            best = select(is_partial := xp.isnan(new.shape).any(), best, _better(new, best))
            is_done = flow.cond(
                is_partial, lambda: xp.array(False), lambda: self.is_explained(best)
            )
            return xp.where(is_done, len(visits), turn + 1), new, best

        return flow.while_loop(lambda s: s[0] < len(visits), visit, (xp.array(0), start, start))[2]
