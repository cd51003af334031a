"""Starts for many curves on one x: each takes the best of a few shapes, with its own weights.

A model with one shaped part has a dictionary of them. Any other has one, the *template*, which is
found on the mean curve. A term then means the same peak in every curve.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.models.curve import Curve, Hints, Limits, Values, Windows
from jaxlsq.models.projection import RIDGE, Projection
from jaxlsq.models.search import prepared, search
from jaxlsq.problem.guesses import fill_gaps

FEWEST_POINTS = 24
"""In a shorter curve, the residuals could not show that the template was a poor start."""
MOST_POINTS = 256
"""The dictionary of a longer curve would cost more than its fit."""
SLIGHT = 0.2
"""A point with under this share of its usual weight has no say in the choice of a shape."""
BLOCK_ENTRIES = 2**17
SAME_PLACE = 0.25
"""Peaks are the same within this share of the least distance between those of the template."""
DEPENDENT = 1e-9
"""A column that adds under this share to the others adds nothing."""
TIE_BREAK = 1e-3
"""The weight of the distance between terms that are all too far apart to match."""


class Match(NamedTuple):
    values: Values
    """`(B,)` by name."""
    template: Values | None
    order: Array
    """`(n,)`: puts neighbouring points side by side."""
    amplitudes: list[str]


def match(
    model: Any, x: Any, y: Array, weight: Array | None, limits: Limits, windows: Windows
) -> Match | None:
    """For y and weights `(B, *points)`. None if each curve needs a search of its own."""
    if any(len(term._parts()) > 1 for _, term in model._kinds()):
        return None
    points, y = y.shape[1:], y.reshape(len(y), -1)
    weight = None if weight is None else weight.reshape(len(weight), -1)
    mean, usual = (each.reshape(1, *points) for each in _mean_curve(y, weight))
    curve, parts = prepared(model, x, mean, limits, usual)
    projection, template = Projection(model, curve, parts, {}), None
    if not np.isnan(projection.held).all() or curve.count < 2:
        return None
    shapes = _dictionary(projection, parts)
    if shapes is None and y.shape[1] < FEWEST_POINTS:
        return None
    if shapes is None:
        template = {k: v[0] for k, v in search(model, x, mean, limits, usual).items()}
        shapes = np.array([[template[name] for name in projection.names]])
    columns = projection.columns(shapes[:, None])
    atoms = np.hstack([np.broadcast_to(c, (len(shapes), *curve.y.shape)) for c in columns])
    shapes, atoms = (a[np.isfinite(atoms).all(axis=(1, 2))] for a in (shapes, atoms))
    if not len(shapes):
        return None
    order = curve.axis.order[0] if len(curve.axes) == 1 else np.arange(y.shape[1])
    used = curve.weight[0] > 0
    inverse = np.where(used, 1 / curve.weight[0], 0)
    relative = inverse > 0 if weight is None else weight * inverse
    choice = np.zeros(len(y), int)
    if len(shapes) > 1:
        inside = [(shapes[:, projection.names.index(k)], *pair) for k, pair in windows.items()]
        choice = _chosen(projection, parts[0], atoms, y, relative, order, inside)
    values = {name: np.empty(len(y)) for name in model.param_names}
    for k in np.flatnonzero(np.bincount(choice)):
        fits = np.flatnonzero(choice == k) if len(shapes) > 1 else slice(None)
        point_weights = 1.0 if weight is None else weight[fits] if len(weight) > 1 else weight
        weights = _weights(atoms[k] * inverse, y[fits], point_weights * used)
        found = model._assign(curve, projection.named(shapes[k, None]), weights.T[..., None])[0]
        for name, value in found.items():
            values[name][fits] = value[:, 0]
    return Match(values, template, order, [part.names[0] for part in parts if part.one_amplitude])


def _mean_curve(y: Array, weight: Array | None) -> tuple[Array, Array]:
    """Of some of the curves, with its weights."""
    some = slice(None, None, y.size // 2**20 + 1)
    y, weight = y[some], np.ones(1) if weight is None else weight[some if len(weight) > 1 else 0]
    squares = np.where(np.isfinite(y), weight**2, 0)
    return (np.where(squares > 0, y, 0) * squares).sum(0) / squares.sum(0), np.sqrt(squares.sum(0))


def _dictionary(projection: Projection, parts: list[Any]) -> Array | None:
    curve, low, high = projection.curve, projection.low, projection.high
    if not parts:
        return np.zeros((1, 0))
    if len(parts) > 1 or curve.y.size > MOST_POINTS:
        return None
    found = parts[0].dictionary(curve, Hints(curve.y, curve.weight, low[:, :1], high[:, :1], 0))
    return None if found is None else np.clip(found, low, high)[:, 0]


def _chosen(
    projection: Projection,
    part: Any,
    atoms: Array,
    y: Array,
    relative: Array,
    order: Array,
    windows: list[tuple[Array, Array, Array]],
) -> Array:
    """`(B,)`: the one of the `(k, m, n)` atoms that explains most of each curve.

    A window has a shape parameter's `(k,)` values, and its limits `(B,)`.
    """
    curve: Curve = projection.curve
    term = next(i for i, each in enumerate(curve.terms) if each._kinds()[0][1] is part)
    places = np.arange(*projection.ends[term : term + 2])
    others = np.delete(atoms[0], places, axis=0)
    background = np.linalg.svd(others, full_matrices=False)
    background = background.Vh[background.S > DEPENDENT * background.S.max(initial=0)]
    # A basis of what the part adds to the background, in which a gain is a sum of squares.
    q, r = np.linalg.qr((atoms[:, places] - atoms[:, places] @ background.T @ background).mT)
    lengths = np.diagonal(r, axis1=1, axis2=2)
    basis = q * (np.sign(lengths) * (abs(lengths) > DEPENDENT))[:, None] * curve.weight.T
    basis = np.ascontiguousarray(basis.transpose(2, 1, 0)[:, order])
    low, high = curve.range_of(part.names[0])
    sign = 0 if len(places) > 1 else 1 if low >= 0 else -1 if high <= 0 else 0
    choice, step = np.empty(len(y), int), BLOCK_ENTRIES // len(atoms) + 1
    for rows in (slice(i, i + step) for i in range(0, len(y), step)):
        some = np.asarray(y[rows][:, order], float)
        share = (relative[rows] if np.size(relative) > y.shape[1] else relative)[..., order]
        if (slight := share <= SLIGHT * share.mean(axis=-1, keepdims=True)).any():
            some = np.where(slight, np.nan, some)
        first, *rest = fill_gaps(some, 1) @ basis
        gains = first * sign if sign else np.square(first, out=first)
        gains = sum(map(np.square, rest), gains)
        for values, least, most in windows:
            outside = np.maximum(least[rows, None] - values, values - most[rows, None]).clip(0)
            outside = np.where(gains > -np.inf, outside, np.inf)
            gains[outside > outside.min(axis=1, keepdims=True)] = -np.inf
        choice[rows] = gains.argmax(axis=1)
    return choice


def _weights(columns: Array, y: Array, weight: Array) -> Array:
    """`(B, m)`: each curve's least-squares weights of `(m, n)` columns."""
    norms = np.linalg.norm(columns, axis=1)
    columns, squares = columns / np.where(norms > 0, norms, 1)[:, None], np.atleast_2d(weight**2)
    if not (known := np.isfinite(y)).all():
        squares, y = squares * known, np.where(known, y, 0)
    count = len(columns)
    gram = (squares @ (columns[:, None] * columns).reshape(count**2, -1).T).reshape(
        -1, count, count
    )
    ridge = RIDGE * np.finfo(float).eps * np.trace(gram, axis1=1, axis2=2) + np.finfo(float).tiny
    gram += ridge[:, None, None] * np.eye(count)
    if len(gram) == 1:
        found = y @ np.linalg.solve(gram[0], columns * squares).T
    else:
        found = np.linalg.solve(gram, ((y * squares) @ columns.T)[..., None])[..., 0]
    return found / np.where(norms > 0, norms, 1)


def aligned(model: Any, values: Values, template: Values, limits: Limits) -> Values:
    """The `(B,)` values, with like terms exchanged so that each keeps its place in the template."""
    from scipy.optimize import linear_sum_assignment

    values = dict(values)
    for like in model._like_terms(limits):
        places = np.array([template[term.shape_names[0]] for term in like])
        table = np.array([[values[name] for name in term.names] for term in like])
        near = SAME_PLACE * np.diff(np.sort(places)).min() + np.finfo(float).tiny
        for each in np.moveaxis(table, 2, 0):
            apart = np.nan_to_num(abs(places[:, None] - each[:, like[0].shape_at[0]]) / near)
            # Terms that have no counterpart keep their order.
            cost = np.minimum(apart, 1) + TIE_BREAK * (apart / max(apart.max(), 1)) ** 2
            each[:] = each[linear_sum_assignment(cost)[1]]
        for term, rows in zip(like, table, strict=True):
            values.update(zip(term.names, rows, strict=True))
    return values
