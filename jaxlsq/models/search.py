"""Finds the start of any ready model, sum or product, for B curves in NumPy or for one in JAX.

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

from jaxlsq.arrays import Array, is_staging, is_traced
from jaxlsq.models.curve import Axis, Curve, Hints, Limits, Values, Windows, least, picked, total
from jaxlsq.models.projection import Projection, Trial, diagonal, dot, either, solved
from jaxlsq.portable import select, with_entries, xp
from jaxlsq.tracing.numpy_tracer import unwrap

CROWDED = 4
"""Each of several peaks is first given a share of the range that is this many half widths."""
EXPLAINED = 0.02
"""Like peaks are all found once the pattern in the residuals is under this share of the least."""
CLEAR = 100
"""A term is beyond doubt if it explains so many variances: ten standard errors."""
MISFITS, VARIANCES = 8, 25
"""To be kept, a peak and an equal dip must gain so many times the misfit, and so many variances."""
AS_BEFORE = 2
"""In place of a sign: that of the peaks so far."""
MOST_ENTRIES = 2**19
"""Of the candidates' columns that NumPy holds at once."""


class _Move(NamedTuple):
    offer: Callable[..., Array]
    """`(search, shape, residual, sign)` to `(groups, k, B, q)`. Few shapes vary within a group."""
    lifted: Sequence[str] = ()
    """The shape parameters of the part that is taken out first."""


class _Visit(NamedTuple):
    """One making of a move."""

    move: Any
    """Its index."""
    sign: Any = 0
    """Of the peaks; 0 for either."""
    is_narrow: Any = False
    afresh: Any = False
    from_best: Any = False
    """Go on from the best so far, not from the last visit."""


def search(
    model: Any,
    x: Any,
    y: Array,
    limits: Limits,
    weight: Array | None = None,
    windows: Windows | None = None,
    *,
    per_fit_x: bool = False,
) -> Values:
    """The `(B,)` starts for y `(B, *points)`. `limits` are what the user has said of some."""
    curve, parts = prepared(model, x, y, limits, weight, per_fit_x=per_fit_x)
    problem = _Search(model, curve, parts, _constant(windows or {}))
    best = problem.run() if parts else problem.solve(problem.low)
    weights = (best.weights * curve.size).T[..., None]
    found = model._assign(curve, problem.named(best.shape), weights)[0]
    values = {name: found[name][:, 0] for name in model.param_names}
    for like in model._like_terms(limits):
        # Peaks go from left to right, so that a name means one thing in a batch.
        keys = xp.stack([values[term.shape_names[0]] * term.direction for term in like])
        table = xp.array([[values[name] for name in term.names] for term in like])
        table = xp.take_along_axis(table, xp.argsort(keys, axis=0)[:, None], axis=0)
        for term, row in zip(like, table, strict=True):
            values.update(zip(term.names, row, strict=True))
    return values


def _constant(tree: Any) -> Any:
    """The optimum does not depend on the start, so no derivative need pass through the search."""
    return jax.lax.stop_gradient(unwrap(tree)) if is_staging() else tree


def prepared(
    model: Any, x: Any, y: Array, limits: Limits, weight: Array | None, *, per_fit_x: bool = False
) -> tuple[Curve, list]:
    """The curves with y scaled to about 1; and the parts that have shapes, in turn."""
    y, plain, weight = _constant((y, x, 1.0 if weight is None else weight))
    y = xp.real(xp.asarray(y))
    points = y.shape[1:]

    def flat(array: Array) -> Array:
        return xp.broadcast_to(array, (len(y), *points)).reshape(len(y), -1).astype(y.dtype)

    ready = [part for part in model._parts() if getattr(part, "uses_x", False)]
    coordinates = ready[0].coordinates(plain, int(per_fit_x)) if ready else []
    shapes = [np.shape(a)[per_fit_x:] for a in coordinates]
    if shapes and (shape := np.broadcast_shapes(*shapes)) != points:
        raise ValueError(f"y has shape {points}, but x has points of shape {shape}.")
    coordinates = [
        flat(xp.reshape(a, (-1, *(1,) * (len(points) - len(shape)), *shape)))
        for a, shape in zip(coordinates, shapes, strict=True)
    ]
    functions = {
        id(part): flat(part._at_start(x, y.shape, limits, per_fit_x=per_fit_x))
        for part in model._parts()
        if hasattr(part, "_at_start")
    }
    values, weight = flat(y), flat(weight)
    used = xp.isfinite(xp.stack([values, weight, *coordinates])).all(axis=0) & (weight > 0)
    count = total(used).astype(y.dtype)
    weight = xp.where(used, weight / -least(-weight, used, 0), 0)
    weight *= xp.sqrt(xp.maximum(count, 1) / xp.maximum(total(weight**2), 1))
    is_new = used
    for a in coordinates:
        is_new = is_new | (abs(xp.diff(a, prepend=np.inf)) > 0)
    orders = (xp.argsort(xp.where(used, a, np.inf), stable=True) for a in coordinates)
    axes = tuple(Axis.of(a, used, order) for a, order in zip(coordinates, orders, strict=True))
    for part in (part for part in ready if hasattr(part, "blur")):
        axes = (axes[0]._replace(blur=part.blur(axes[0])),)
    values = xp.where(used, values, 0)
    size = abs(values).max(axis=1, keepdims=True)
    size, length = xp.where(size > 0, size, 1), total(is_new)
    parts = [part for part in model._parts() if getattr(part, "shape_at", ())]
    # What the user has placed goes first, so that no other part takes its feature.
    parts.sort(key=lambda part: (part.shape_names[0] not in limits, part.turn))
    terms = model._terms()
    return Curve(axes, values / size, size, weight, count, length, functions, limits, terms), parts


def _better(new: Trial, old: Trial) -> Trial:
    """Any trial beats one in which a part is still to be placed."""
    return either(xp.isnan(old.shape).any(axis=1) | (new.sse < old.sse), new, old)


class _Search(Projection):
    def __init__(self, model: Any, curve: Curve, parts: list[Any], windows: Windows) -> None:
        super().__init__(model, curve, parts, windows)
        self.model, self.parts = model, parts
        self.places = [np.array([self.names.index(n) for n in part.shape_names]) for part in parts]
        self.peaks = [i for i, part in enumerate(parts) if hasattr(part, "placed")]
        self.edges = [i for i, part in enumerate(parts) if hasattr(part, "is_edge")]
        terms = [term._kinds()[0][1] for term in curve.terms]
        signs = {i: t.known_sign(curve) for i, t in enumerate(terms) if hasattr(t, "placed")}
        columns = self.ends[[*signs]]
        self.is_peak = np.isin(np.arange(self.ends[-1]), columns) & (len(signs) > 1)
        """`(m,)`: the columns of the peaks that are terms, if there are several."""
        self.signs = np.zeros(self.ends[-1], np.int8)
        """`(m,)`: those that the user's bounds give their heights."""
        self.signs[columns] = [*signs.values()]

    def nothing(self) -> Trial:
        y, weight, shape = self.y, self.curve.weight, xp.full_like(self.low, np.nan)
        residual = y - weight * total(y * weight) / xp.maximum(self.curve.count, 1)
        weights = xp.zeros((len(y), self.ends[-1]), y.dtype)
        return Trial(shape, weights, residual, xp.full(len(y), np.inf, y.dtype))

    def pattern(self, trial: Trial) -> Array:
        """`(B,)`: the part of the sse that neighbours have in common, beyond what chance gives."""
        residual = picked(trial.residual, self.curve.axis.order)
        chance = dot(residual, residual) / xp.sqrt(self.curve.count[:, 0])
        return dot(residual[:, 1:], residual[:, :-1]) - chance

    def charged(self, trial: Trial, signs: Array) -> Trial:
        """With more sse if it has peaks of both signs, or against their `signs` `(B, m)`.

        Peaks that cancel can imitate any lineshape, so where the model's is not quite right they
        often have the least sse. They must gain much more than the misfit that they leave.
        """
        if not (is_signed := self.is_peak | (self.signs != 0)).any():
            return trial
        columns, up, down, wrong = self.columns(trial.shape), 0.0, 0.0, 0.0
        for i in np.flatnonzero(is_signed).tolist():
            weight = trial.weights[:, i]
            term = weight[:, None] * columns[i]
            up, down = up + term * (weight > 0)[:, None], down + term * (weight < 0)[:, None]
            wrong += dot(term, term) * (weight * signs[:, i] < 0)
        mixed = 2 * xp.sqrt(dot(up, up) * dot(down, down)) / dot(up + down, up + down)
        variance = trial.sse / self.curve.count[:, 0]
        price = MISFITS * xp.maximum(self.pattern(trial), 0) + VARIANCES * variance
        return trial._replace(sse=trial.sse + wrong + xp.where(mixed > 0, mixed * price, 0))

    def is_explained(self, trial: Trial) -> Array:
        """`(B,)`: whether the residuals hold too little for any peak to be worth moving."""
        is_placed = ~xp.isnan(trial.shape).any(axis=1)
        kinds = {type(part) for part in self.parts}
        if (
            len(self.peaks) < 3
            or len(kinds) > 1
            or len(self.curve.terms) < len(self.model._parts())
        ):
            return xp.zeros_like(is_placed)
        if not (is_staging() or is_placed.any()):
            return is_placed
        pattern, count = self.pattern(trial), self.curve.count[:, 0]
        # Without one column the sse would rise by its squared weight over this variance.
        columns = xp.stack(self.columns(trial.shape), axis=1)
        gram = columns @ columns.mT
        variances = diagonal(solved(gram, xp.zeros_like(gram) + xp.eye(self.ends[-1])))
        peaks = self.ends[:-1][[len(each) > 0 for each in self.places_by_term]]
        rise = xp.where(variances > 0, trial.weights**2 / variances, 0)[:, peaks].min(axis=1)
        return is_placed & (pattern < EXPLAINED * rise) & (rise > CLEAR * trial.sse / count)

    # What the moves offer.

    def place(self, shape: Array, residual: Array, sign: Array, *, i: int) -> Array:
        places, weight = self.places[i], self.curve.weight
        low, high = self.low[:, places[:1]], self.high[:, places[:1]]
        found = self.parts[i].candidates(
            self.curve, Hints(residual * weight, weight**2, low, high, sign)
        )
        return with_entries(xp.tile(shape, (1, len(found), 1, 1)), (..., places), found)

    def pair(self, shape: Array, *hints: Array, i: int, j: int) -> Array:
        """Every candidate of one part with every candidate of another."""
        first, second = self.place(shape, *hints, i=i), self.place(shape, *hints, i=j)
        is_first = np.isin(np.arange(len(self.names)), self.places[i])
        return xp.where(is_first, first.swapaxes(0, 1), second)

    def split(self, shape: Array, *_: Array, i: int, others: list[int]) -> Array:
        """Peak i takes a side of another, which may be two that overlap."""
        rows = []
        for j in others:
            centre, width = self._peak(j, shape)
            row = self._moved(i, shape, centre + width / 2, 0.7 * width)
            rows.append(self._moved(j, row, centre - width / 2, 0.7 * width))
        return xp.stack(rows)[:, None]

    def divide(self, shape: Array, *_: Array, i: int, others: list[int]) -> Array:
        """The same for a step or a spot, which says what its halves are."""
        rows, first = [], shape[:, self.places[others[0]]]
        for j in others:
            both, whole = np.r_[self.places[i], self.places[j]], shape[:, self.places[j]]
            for halves in self.parts[j].halves(*xp.where(whole == whole, whole, first).T):
                rows.append(with_entries(shape, (..., both), xp.stack(halves, axis=-1)))
        return xp.stack(rows)[:, None]

    def cross(self, shape: Array, *_: Array, i: int, j: int, swaps: bool) -> Array:
        """Edge i goes to the other side of peak j; or the two change places."""
        centres = np.array([self.places[i][0], self.places[j][0]])
        edge, peak = shape[:, centres].T
        moved = (peak, edge) if swaps else (2 * peak - edge, peak)
        return with_entries(shape, (..., centres), xp.stack(moved, axis=-1))[None, None]

    def nest(self, shape: Array, *_: Array) -> Array:
        """Two peaks become one that covers both, and a dip in it."""
        rows = []
        for i, j in itertools.combinations(self.peaks, 2):
            (a, one), (b, other) = self._peak(i, shape), self._peak(j, shape)
            gap, cover = abs(a - b) / 2, (abs(a - b) + one + other) / 2
            row = self._moved(i, shape, (a + b) / 2, 0.75 * cover)
            rows.append(self._moved(j, row, (a + b) / 2, gap / 2))
        return xp.stack(rows)[:, None]

    def swap(self, shape: Array, *_: Array, i: int, j: int) -> Array:
        """Two peaks of different kinds, or with different limits on their widths, change places."""
        row = self._moved(i, shape, *self._peak(j, shape))
        return self._moved(j, row, *self._peak(i, shape))[None, None]

    def mirror(self, shape: Array, *_: Array, i: int) -> Array:
        """A peak's tail goes to its other side, which steps are slow to bring about."""
        found = xp.stack(self.parts[i].mirrored(*shape[:, self.places[i]].T), axis=-1)
        return with_entries(shape, (..., self.places[i]), found)[None, None]

    def _peak(self, i: int, shape: Array) -> tuple[Array, Array]:
        return shape[:, self.places[i][0]], self.parts[i].half_width(shape[:, self.places[i]])

    def _moved(self, i: int, shape: Array, centre: Array, half_width: Array) -> Array:
        found = self.parts[i].placed(centre, half_width)
        return with_entries(shape, (..., self.places[i][: found.shape[-1]]), found)

    def narrow(self) -> Array:
        """Upper limits under which one of several peaks cannot cover them all."""
        high = self.high
        for i in self.peaks if len(self.peaks) > 1 else ():
            span = self.curve.axis.span[:, 0]
            high = self._moved(i, high, span * np.inf, span / (CROWDED * len(self.peaks)))
        return xp.clip(high, self.low, self.high)

    def plan(self) -> tuple[list[_Move], list[_Visit]]:
        """The moves, and the order of making them."""
        parts, peaks, every = self.parts, self.peaks, range(len(self.parts))
        pairs = list(itertools.combinations(every, 2))
        moves = [_Move(partial(_Search.place, i=i), parts[i].shape_names) for i in every]
        for i, j in pairs:
            if not parts[i].turn:
                moves.append(_Move(partial(_Search.pair, i=i, j=j), parts[j].shape_names))
        placings, first_change = [*range(len(moves))], len(moves)
        for i in peaks:
            if others := [j for j in peaks if j != i]:
                moves.append(_Move(partial(_Search.split, i=i, others=others)))
        for i in (i for i in every if hasattr(parts[i], "halves")):
            if others := [j for j in every if j != i and type(parts[j]) is type(parts[i])]:
                if others[0] < i and i in self.edges:
                    # Once two steps cancel, neither is where the one that covers both was.
                    placings.insert(placings.index(i), len(moves))
                moves.append(_Move(partial(_Search.divide, i=i, others=others)))
        for i, j, swaps in itertools.product(self.edges, peaks, (False, True)):
            moves.append(_Move(partial(_Search.cross, i=i, j=j, swaps=swaps)))
        limits = {k: (*pair,) for k, pair in self.curve.limits.items() if not is_traced(pair)}
        for i, j in itertools.combinations(peaks, 2):
            one, other = ([*map(limits.get, parts[k].shape_names)] for k in (i, j))
            if type(parts[i]) is not type(parts[j]) or (one[0] == other[0] and one != other):
                moves.append(_Move(partial(_Search.swap, i=i, j=j)))
        moves += [
            _Move(partial(_Search.mirror, i=i)) for i in peaks if hasattr(parts[i], "mirrored")
        ]
        moves += [_Move(_Search.nest)] * (len(peaks) > 1)
        stay = len(moves)
        moves.append(_Move(lambda _, shape, *hints: shape[None, None]))

        # Over a baseline, the hollow beside a peak can look more like one than the peak does, and
        # no single move leads back. So peaks are first all taken as rising, then all as falling.
        signs = [0]
        if peaks and len(self.model._parts()) > 1:
            signs = [1, -1, 0] if len(peaks) > 1 else [1, -1]
        again = *range(first_change, stay), *(every if len(parts) > 1 else ())
        visits = []
        for sign in signs:
            if sign == 0 and len(peaks) > 2:
                # Peaks of one sign get their every chance, before any that could cancel.
                visits += [_Visit(move, AS_BEFORE, afresh=move == 0) for move in placings]
                visits += [_Visit(move, AS_BEFORE, from_best=True) for move in again]
            visits += [_Visit(move, sign, sign != 0, afresh=move == 0) for move in placings]
            if len(parts) > 1:
                visits.append(_Visit(stay, sign))
        visits += [_Visit(move, from_best=True) for move in again]
        return moves, visits

    def leader(
        self, moves: list[_Move], move: Any, high: Array, signs: Array, *hints: Array
    ) -> Array:
        """`(B, q)`: the best of the candidates that a move offers."""
        if not is_staging():
            groups = np.clip(moves[move].offer(self, *hints), self.low, high)
            shapes, step = np.concatenate(groups), MOST_ENTRIES // self.y.size + 1
            if len(shapes) == 1:
                return shapes[0]
            some = (group[k : k + step] for group in groups for k in range(0, len(group), step))
            best = np.concatenate([self.misfits(each, signs.T) for each in some]).argmin(axis=0)
            return shapes[best, np.arange(len(best))]

        # Compiled, every offer has the size of the largest, and its candidates are tried in turn.
        offers = [partial(each.offer, self) for each in moves]
        counts = [jax.eval_shape(offer, *hints).size // high.size for offer in offers]
        size = (max(counts), *high.shape)
        padded = [lambda *a, offer=offer: xp.resize(offer(*a), size) for offer in offers]
        shapes = xp.clip(jax.lax.switch(move, padded, *hints), self.low, high)

        def compare(k: Array, leader: tuple[Array, Array]) -> tuple[Array, Array]:
            trial = self.solve(shapes[k])
            is_moved = ((shapes[k] != hints[0]) & ~xp.isnan(shapes[k]))[:, None] & self.uses
            is_turned = (is_moved.any(axis=2) & (trial.weights * signs < 0)).any(axis=1)
            sse = trial.sse + is_turned * dot(self.y, self.y)
            return either(sse < leader[1], (shapes[k], sse), leader)

        first = shapes[0], self.nothing().sse
        return jax.lax.fori_loop(0, xp.array(counts)[move], compare, first)[0]

    def run(self) -> Trial:
        """All visits are one loop, so that solving and settling are compiled once."""
        (moves, visits), start = self.plan(), self.nothing()
        lifted = xp.array([[name in move.lifted for name in self.names] for move in moves])
        plan = [*map(xp.array, zip(*visits, strict=True))]

        def visit(self: _Search, turn: Any, state: tuple[Any, ...]) -> tuple[Any, Array]:
            start, narrow, last, best = state
            now = _Visit(*(each[turn] for each in plan))
            old = select(now.afresh, start, select(now.from_best, best, last))
            rest = self.solve(xp.where(lifted[now.move], np.nan, old.shape))
            before = xp.sign(total(best.weights * self.is_peak))
            sign = xp.where(now.sign == AS_BEFORE, before, now.sign).astype(before.dtype)
            high = xp.where(now.is_narrow, narrow, self.high)
            signs = xp.where(self.signs != 0, self.signs, self.is_peak * sign)
            shape = self.leader(moves, now.move, high, signs, old.shape, rest.residual, sign)
            new = _better(self.charged(self.settle(shape, high, signs), signs), old)
            best = either(xp.isnan(new.shape).any(axis=1), best, _better(new, best))
            return (start, narrow, new, best), self.is_explained(best)

        return self.repeat(visit, (start, self.narrow(), start, start), len(visits))[3]
