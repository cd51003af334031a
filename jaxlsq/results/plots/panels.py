"""What there is to draw of one fit: each curve with its own x, its errors and its band."""

import dataclasses
import itertools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlsq.arrays import Array, precision_of
from jaxlsq.results.fit.statistics import observed, point_deviations
from jaxlsq.results.plots.residual_plots import CURVE_POINTS
from jaxlsq.status import Status

CROWDED = 6
"""x gets a logarithmic axis if half its values are in the first part of so many."""
DECAYED, SLOWER = 30, 3
"""A decay falls so many times, and takes so many times longer over it than it did to rise."""
SAME_VALUE = 1e-6
"""A model takes other points if its values stay to this share, as in single precision."""


class Series(NamedTuple):
    """One real curve. The first four arrays are at the data, and the others on the panel's grid."""

    name: str | None
    y: Array
    bars: Array | None
    misfit: Array
    fitted: Array
    line: Array
    start: Array | None
    """The curve from which a fit that failed set out."""
    band: tuple[Array, Array] | None


class Panel(NamedTuple):
    """The series that have one x."""

    name: str | None
    label: str
    x: Array
    grid: Array
    """Where the curves are drawn: densely, if the model can be asked for other points."""
    series: list[Series]


class View(NamedTuple):
    panels: list[Panel]
    misfit_label: str
    x: Any
    """The model's x on the grids; None if that is the data's own."""


def shown(result: Any) -> tuple[Any, Any]:
    """The result, or for a failed fit its last attempt; and y in its own shape."""
    attempt = dataclasses.replace(result, status_code=np.int8(Status.CONVERGED), found_errors=None)
    y = np.where(observed(result)[1] != 0, result._flat_y, np.nan)[0]
    return attempt, result.source.outputs.unflatten(y)


def spans_decades(x: Array) -> bool:
    positive = np.unique(x[x > 0])
    crowded = len(positive) > 3 and np.median(positive) < positive[-1] / CROWDED
    return bool(crowded and np.nanmin(x) >= 0)


def _dense(x: Array, y: Array) -> Array:
    """With many points between those that were fitted."""
    used = np.isfinite(x) & np.isfinite(_rows(y, len(x))).any(axis=0)
    finite = x[used if used.any() else np.isfinite(x)]
    grid = np.linspace(finite.min(), finite.max(), CURVE_POINTS)
    if spans_decades(finite):
        least = finite[finite > 0].min()
        grid = np.r_[
            np.geomspace(least, finite.max(), CURVE_POINTS), np.linspace(finite.min(), least, 30)
        ]
    return np.union1d(grid, x[np.isfinite(x)])


def _rows(leaf: Array, length: int) -> list[Array]:
    """Real curves of this length: each row or column of an output, and each complex part."""
    rows = np.moveaxis(leaf, leaf.shape.index(length), -1).reshape(-1, length)
    return [*rows.real, *rows.imag] if np.iscomplexobj(rows) else [*rows]


def _words(path: tuple[Any, ...]) -> str:
    return " ".join(str(getattr(key, "key", getattr(key, "idx", key))) for key in path)


def _axes_of(x: Any, y: Any) -> list[tuple[Any, Array] | None]:
    """For each output, the path and the values of the part of x that it runs along."""
    varying = [(path, a) for path, a in jax.tree.leaves_with_path(x) if len(np.unique(a)) > 1]
    outputs = jax.tree.leaves_with_path(y)

    def of(number: int, path: Any, shape: tuple[int, ...]) -> Any:
        able = [(p, a) for p, a in varying if a.size in shape and np.squeeze(a).ndim == 1]
        if len(able) > 1 < len(outputs):
            in_order = [
                each
                for each in able
                if len(varying) == len(outputs) and each[1] is varying[number][1]
            ]
            able = [each for each in able if each[0] == path] or in_order
        return able[0] if len(able) == 1 else None

    return [of(i, path, np.shape(leaf)) for i, (path, leaf) in enumerate(outputs)]


def _resampled(attempt: Any, x: Any, axes: list[Any], grids: list[Array]) -> Any:
    """x on the grids, if the model gives the same values among those other points."""
    by_array = {id(axis[1]): grid for axis, grid in zip(axes, grids, strict=True)}
    lengths = {axis[1].size: len(grid) for axis, grid in zip(axes, grids, strict=True)}

    def stretch(leaf: Array) -> Array:
        stretched = {leaf.size: len(by_array[id(leaf)])} if id(leaf) in by_array else lengths
        values: Array = by_array.get(id(leaf), leaf)
        return np.resize(values, [stretched.get(size, size) for size in leaf.shape])

    try:
        dense = jax.tree.map(stretch, x)
        found = zip(
            axes,
            grids,
            *map(jax.tree.leaves, (attempt.predict(dense), attempt.fitted)),
            strict=True,
        )
        for (_, values), grid, line, fitted in found:
            known = np.isfinite(values := np.ravel(values))
            again = np.array(_rows(line, len(grid)))[:, np.searchsorted(grid, values[known])]
            before = np.array(_rows(fitted, len(values)))[:, known]
            if not np.allclose(again, before, rtol=SAME_VALUE, atol=0, equal_nan=True):
                return None
    except (TypeError, ValueError, IndexError):
        return None
    return dense


def _at_start(attempt: Any, x: Any) -> Any:
    if attempt.failed_start is None:
        return None
    solution = np.array(attempt.solution)
    solution[attempt._free] = attempt.failed_start
    return dataclasses.replace(attempt, solution=solution).predict(x)


def trimmed(panel: Panel) -> tuple[Panel, Array, Array]:
    """Without what lies beyond the fitted points; and which of its x and its grid are left."""
    used = panel.x[np.any([np.isfinite(series.y) for series in panel.series], axis=0)]
    low, high = (np.nanmin(used), np.nanmax(used)) if used.size else (-np.inf, np.inf)
    at, on = (~((x < low) | (x > high)) for x in (panel.x, panel.grid))

    def cut(series: Series) -> Series:
        parts = (series[1:5], at), (series[5:], on)
        some = [jax.tree.map(lambda a, kept=kept: a[kept], arrays) for arrays, kept in parts]
        return Series(series.name, *some[0], *some[1])

    series = [*map(cut, panel.series)]
    return panel._replace(x=panel.x[at], grid=panel.grid[on], series=series), at, on


def is_decay(panel: Panel) -> bool:
    """Whether its curves fall by decades, and much more slowly than they rose."""

    def falls(y: Array) -> bool:
        x, y = panel.x[order := np.argsort(panel.x)], y[order]
        x, y = x[known := np.isfinite(y)], y[known]
        if len(y) < 4 or y.max() < DECAYED * max(y[-len(y) // 10 :].mean(), 1):
            return False
        high, top = x[y > y.max() / 10], x[y.argmax()]
        return bool(high[-1] - top > SLOWER * (top - high[0]))

    return all(falls(series.y) for series in panel.series)


def view_of(result: Any, level: float) -> View:
    with precision_of(result.solution):
        return _view(result, level)


def _view(result: Any, level: float) -> View:
    (attempt, y), outputs = shown(result), result.source.outputs
    x = jax.tree.map(np.squeeze, attempt.per_fit["x"]) if "x" in attempt.per_fit else attempt.x
    axes, dense = _axes_of(x, y), None
    grids: list[Any] = [axis and np.ravel(axis[1]) for axis in axes]
    if (
        all(axes)
        and (
            dense := _resampled(attempt, x, axes, fine := [*map(_dense, grids, jax.tree.leaves(y))])
        )
        is not None
    ):
        grids = fine
    # With errors in x these are not the fitted values, but stand for the distances to the curve.
    values, weight = attempt._evaluate(attempt._problem())[0], observed(result)[1][0]
    with np.errstate(all="ignore"):
        deviation, bars = point_deviations(attempt, values)
        misfit = np.where(weight != 0, (result.data.y[0] - values) / deviation, np.nan)
    at_data = [
        y,
        None if bars is None else outputs.unflatten(bars),
        outputs.unflatten(misfit),
        attempt.fitted,
    ]
    has_band = result.converged and result.cov_root is not None
    on_grid = [attempt.predict(dense), _at_start(attempt, dense)]
    on_grid += [*(result.band(dense, level) if has_band else [None] * 2)]
    panels: dict[Any, Panel] = {}
    for i, (path, leaf) in enumerate(jax.tree.leaves_with_path(y)):
        axis, size = axes[i], np.size(leaf)
        along, grid = (np.ravel(axis[1]), grids[i]) if axis else (np.arange(size),) * 2

        def rows(tree: Any, length: int, i: int = i, is_flat: bool = not axis) -> Any:
            if tree is None:
                return itertools.repeat(None)
            found = np.asarray(jax.tree.leaves(tree)[i])
            return _rows(found.ravel() if is_flat else found, length)

        columns = [*(rows(t, len(along)) for t in at_data), *(rows(t, len(grid)) for t in on_grid)]
        parts = ["real", "imaginary"] if np.iscomplexobj(leaf) and len(columns[0]) == 2 else None
        label = (
            "point"
            if not axis
            else str(_words(axis[0][-1:]) if _is_named(axis[0]) else result.labels.x or "x")
        )
        panel = panels.setdefault(
            id(axis[1]) if axis else i, Panel(_words(path) or None, label, along, grid, [])
        )
        for k, (*arrays, low, high) in enumerate(zip(*columns, strict=False)):
            name = " ".join(filter(None, [_words(path), parts[k] if parts else None])) or None
            panel.series.append(Series._make([name, *arrays, None if low is None else (low, high)]))
    is_plain = np.allclose(deviation[weight != 0], 1)
    return View([*panels.values()], "residual" if is_plain else "weighted residual", dense)


def _is_named(path: tuple[Any, ...]) -> bool:
    return bool(path) and hasattr(path[-1], "key")
