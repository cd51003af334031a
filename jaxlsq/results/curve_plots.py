"""Figures of nonlinear fits. Each takes axes, or makes them, and returns them."""

import dataclasses
import math
import re
import textwrap
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.problem.data import check_choice
from jaxlsq.results import residual_plots
from jaxlsq.results.residual_plots import CURVE_POINTS, GUIDE, axes, band, points, subplots
from jaxlsq.results.statistics import count_weight, observed
from jaxlsq.status import Role, Status

MOST_PANELS = 12
WORST = 6
PANEL_WIDTH, PANEL_HEIGHT = 3.4, 2.8


def _grid(count: int, ax: Any) -> Array:
    """At least `count` axes, in a flat array."""
    if ax is not None:
        if np.size(ax) < count:
            raise ValueError(f"This plot needs {count} axes, and ax has {np.size(ax)}.")
        return np.ravel(ax)
    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)
    grid = np.ravel(subplots(rows, columns, figsize=(PANEL_WIDTH * columns, PANEL_HEIGHT * rows)))
    for spare in grid[count:]:
        spare.remove()
    return grid[:count]


def plot_one(result: Any, kind: str | None, ax: Any, level: float) -> Any:
    check_choice("kind", kind, (None, "fit", "history", *residual_plots.KINDS))
    if kind == "history":
        return result.history.plot(ax)
    if kind in residual_plots.KINDS:
        return residual_plots.plot(result.diagnostics(), kind, ax)
    (shape, *others), is_complex = result.source.outputs.shapes, result.source.outputs.is_complex[0]
    if len(shape) == 2 and min(shape) > 3 and not (others or is_complex):
        return _images(result, ax)
    ax = subplots(2, sharex=True, height_ratios=(3, 1)) if ax is None else ax
    _curves(result, *np.ravel(ax)[:2], level=level)
    return ax


def _shown(result: Any) -> tuple[Any, Any]:
    """The result, or for a failed fit its last attempt; and y in its own shape."""
    attempt = dataclasses.replace(result, status_code=np.int8(Status.CONVERGED))
    y = np.where(observed(result)[1] != 0, result.data.y, np.nan)[0]
    return attempt, result.source.outputs.unflatten(y)


def _series(tree: Any, length: int) -> list[Array]:
    """Real curves of this length: each output, each of its rows or columns, each complex part."""
    found = []
    for leaf in jax.tree.leaves(tree):
        rows = np.moveaxis(leaf, leaf.shape.index(length), -1).reshape(-1, length)
        found += [*rows.real, *rows.imag] if np.iscomplexobj(rows) else [*rows]
    return found


class _Axis(NamedTuple):
    """What to draw one fit against."""

    label: str
    values: Array
    grid: Array
    """Where the curve is drawn: densely, if the model can be asked for other points."""
    x: Any
    """The model's x on the grid; None if that is the data's own."""


def _find_axis(attempt: Any) -> _Axis | None:
    """The one part of x that varies, if it runs along every output."""
    x = attempt.own.get("x", attempt.x)
    x = jax.tree.map(np.squeeze, x) if "x" in attempt.own else x
    varying = [(path, a) for path, a in jax.tree.leaves_with_path(x) if len(np.unique(a)) > 1]
    if len(varying) != 1 or (values := np.squeeze(varying[0][1])).ndim != 1:
        return None
    if not all(len(values) in shape for shape in attempt.source.outputs.shapes):
        return None
    path, name = varying[0][0], attempt.source.labels.x
    label = str(getattr(path[-1], "key", "x") if path else name or "x")

    def resampled(grid: Array) -> Any:
        """x at these values of the varying part."""

        def stretch(leaf: Array) -> Array:
            shape = [len(grid) if size == len(values) else size for size in leaf.shape]
            return np.resize(grid if leaf is varying[0][1] else leaf, shape)

        return jax.tree.map(stretch, x)

    # Only a model that treats each point on its own gives the same values among other points.
    grid = _dense(values, _spans_decades(values))
    known = np.isfinite(values)
    try:
        dense = _series(attempt.predict(resampled(grid)), len(grid))
        own = _series(attempt.fitted, len(values))
        again = np.array(dense)[:, np.searchsorted(grid, values[known])]
        if np.allclose(again, np.array(own)[:, known], rtol=1e-6, atol=0, equal_nan=True):
            return _Axis(label, values, grid, resampled(grid))
    except (TypeError, ValueError, IndexError):
        pass
    return _Axis(label, values, values, None)


def _curves(result: Any, ax: Any, below: Any = None, *, level: float) -> None:
    attempt, y = _shown(result)
    fitted, axis = attempt.fitted, _find_axis(attempt)
    misfit, misfit_label = _weighted_residuals(attempt)
    if on_index := axis is None:
        y, fitted, misfit = (
            np.concatenate([*map(np.ravel, jax.tree.leaves(t))]) for t in (y, fitted, misfit)
        )
    axis = axis or _Axis("point", np.arange(len(y)), np.arange(len(y)), None)
    order = np.argsort(axis.grid)
    data, at_data, misfit = (_series(tree, len(axis.values)) for tree in (y, fitted, misfit))
    lines = at_data if axis.x is None else _series(attempt.predict(axis.x), len(axis.grid))
    names = ["real", "imaginary"] if np.iscomplexobj(y) and len(data) == 2 else [None] * len(data)
    for i, name in enumerate(names):
        points(ax, axis.values, data[i], color=f"C{i}")
        colour, dashes = f"C{i + (len(data) == 1)}", "-" if result.converged else ":"
        ax.plot(axis.grid[order], lines[i][order], dashes, color=colour, label=name)
        if below is not None:
            points(below, axis.values, misfit[i], color=f"C{i}")
    if len(data) == 1 and not on_index and result.converged and result.cov_root is not None:
        _band_and_terms(result, ax, axis, order, level)
    if not on_index and _spans_decades(axis.values):
        if np.nanmin(axis.values) > 0:
            ax.set_xscale("log")
        else:
            ax.set_xscale("symlog", linthresh=axis.values[axis.values > 0].min(), linscale=0.5)
    title = result._heading() + ("" if result.converged else f": {result.status.name}")
    axes(ax, axis.label if below is None else "", str(result.source.labels.y or "y"), "")
    ax.set_title(textwrap.fill(title, 64), fontsize="medium", parse_math=False)
    if below is not None:
        axes(below, axis.label, misfit_label, "").axhline(0, **GUIDE)
        if ax.get_legend_handles_labels()[0]:
            ax.legend(fontsize="small", frameon=False)


def _weighted_residuals(attempt: Any) -> tuple[Any, str]:
    """Residuals in the shape of y, on the scale on which the fit weighed them; and their name."""
    y, weight = (array[0] for array in observed(attempt))
    values = attempt.source.outputs.flatten(jax.tree.leaves(attempt.fitted), ())
    weight = weight * count_weight(attempt, values)
    name = "residual" if np.isin(weight, (0, 1)).all() else "weighted residual"
    misfit = np.where(weight != 0, (y - values) * weight, np.nan)
    return attempt.source.outputs.unflatten(misfit), name


def _band_and_terms(result: Any, ax: Any, axis: _Axis, order: Array, level: float) -> None:
    grid = axis.grid[order]
    edges = [np.ravel(edge)[order] for edge in result.band(axis.x, level)]
    band(ax, grid, edges, level, "confidence")
    terms = result.components(axis.x)
    # Peaks stand on their baseline, or a high one would leave no room for the data.
    flat = [name for name in terms if re.search(r"(constant|line|polynomial)\W*\d*\W*$", name)]
    baseline = sum(terms[name] for name in flat)
    for i, (name, term) in enumerate(terms.items()):
        values = (term if name in flat else term + baseline)[order]
        ax.plot(grid, values, "--", color=f"C{i + 2}", lw=1, label=name.replace("$", r"\$"))


def _spans_decades(x: Array) -> bool:
    positive = np.unique(x[x > 0])
    crowded = len(positive) > 3 and np.median(positive) < positive[-1] / 8
    return bool(crowded and np.nanmin(x) >= 0)


def _dense(x: Array, logarithmic: bool) -> Array:
    finite = x[np.isfinite(x)]
    if not logarithmic:
        return np.union1d(np.linspace(finite.min(), finite.max(), CURVE_POINTS), finite)
    return np.union1d(np.geomspace(finite[finite > 0].min(), finite.max(), CURVE_POINTS), finite)


def _images(result: Any, ax: Any) -> Array:
    attempt, y = _shown(result)
    fitted, grid = attempt.fitted, _grid(3, ax)
    spread = np.nanmax(abs(y - fitted))
    same = {"vmin": np.nanmin(y), "vmax": np.nanmax(y)}
    panels = {"data": (y, same), "fit" if result.converged else result.status.name: (fitted, same)}
    panels["residual"] = y - fitted, {"vmin": -spread, "vmax": spread, "cmap": "RdBu_r"}
    for one, (title, (image, style)) in zip(grid, panels.items(), strict=False):
        one.figure.colorbar(axes(one, "", "", title).imshow(image, **style), ax=one)
    return grid


def plot_batch(result: Any, kind: str | None, ax: Any) -> Array:
    check_choice("kind", kind, (None, "maps", "histograms", "worst"))
    batch = result.batch_shape
    if kind == "worst":
        return _worst(result, ax)
    if kind == "maps" and len(batch) < 2:
        raise ValueError(f"Maps need two batch axes or more, and this batch has the shape {batch}.")
    values = np.where(result.roles == Role.UNDETERMINED, np.nan, result.values)
    is_fixed = (result.roles == Role.FIXED).reshape(-1, len(result.names)).all(axis=0)
    varying = np.flatnonzero(~is_fixed)[:MOST_PANELS]
    grid = _grid(len(varying), ax)
    for one, i in zip(grid, varying, strict=False):
        known = values[..., i][np.isfinite(values[..., i])]
        # A few wild fits must not squeeze all the others into one colour or one bar.
        low, high = np.percentile(known, [0.5, 99.5]) if known.size > 200 else (None, None)
        if kind == "histograms" or len(batch) < 2:
            shown = known if low is None else known.clip(low, high)
            _histogram(axes(one, result.names[i], "fits", ""), shown)
            continue
        middle = tuple(size // 2 for size in batch[2:])
        title = result.names[i] + (f", slice {list(middle)}" if middle else "")
        image = values[(slice(None), slice(None), *middle, i)]
        one.figure.colorbar(axes(one, "", "", title).imshow(image, vmin=low, vmax=high), ax=one)
    return grid


def _histogram(ax: Any, values: Array) -> None:
    bins: Any = int(np.clip(np.sqrt(values.size), 5, 60))
    if not values.size or np.ptp(values) <= 1e-9 * abs(values).max():
        bins = 1
    elif values.min() > 0 and values.max() > 100 * values.min():
        bins = np.geomspace(values.min(), values.max(), bins + 1)
        ax.set_xscale("log")
    ax.hist(values, bins=bins)


def _worst(result: Any, ax: Any) -> Array:
    """Fits that failed come first, up to half the panels; then those with the largest rmse."""
    status = np.ravel(result.status_code)
    failed = np.flatnonzero(np.isin(status, [Status.MAX_STEPS, Status.STALLED, Status.DIVERGED]))
    good = np.flatnonzero(status == Status.CONVERGED)
    good = good[np.argsort(-np.nan_to_num(np.ravel(result.rmse)[good]))]
    count = WORST if ax is None else np.size(ax)
    chosen = [*failed[: max(count // 2, count - len(good))], *good][:count]
    if not chosen:
        raise ValueError("No fit in this batch has anything to draw; see its summary().")
    grid = _grid(len(chosen), ax)
    for one, position in zip(grid, chosen, strict=False):
        fit = result._one(int(position))
        _curves(fit, one, level=0.95)
        remark = f"rmse {fit.rmse:.3g}" if fit.converged else fit.status.name
        one.set_title(f"{result._title(position)}: {remark}", fontsize="medium", parse_math=False)
    return grid
