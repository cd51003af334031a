"""Figures of nonlinear fits. Each takes axes, or makes them, and returns them."""

import itertools
import math
import re
import textwrap
from typing import Any

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.problem.data import check_choice
from jaxlsq.results.fit.statistics import bar_scales
from jaxlsq.results.plots import residual_plots
from jaxlsq.results.plots.panels import (
    Panel,
    View,
    is_decay,
    shown,
    spans_decades,
    trimmed,
    view_of,
)
from jaxlsq.results.plots.residual_plots import GUIDE, MANY, axes, band, points, subplots
from jaxlsq.status import Role, Status

MOST_PANELS = 12
WORST, MOST_CURVES, MOST_ASKED = 6, 24, 96
"""A batch of up to the second is drawn as its curves by default, and up to the third on request."""
MOST_CONTOURS, ONE_ERROR = 5, 0.6827
TITLE: dict[str, Any] = {"fontsize": "medium", "parse_math": False}
PANEL_WIDTH, PANEL_HEIGHT = 3.4, 2.8


def _grid(count: int, ax: Any) -> Array:
    """At least `count` axes, in a flat array."""
    if ax is not None:
        if np.size(ax) < count:
            raise ValueError(f"This plot needs {count} axes, and ax has {np.size(ax)}.")
        return np.ravel(ax)
    columns = 2 if count == 4 else min(count, 3 if count <= 9 else 4 if count <= 16 else 6)
    rows = math.ceil(count / columns)
    grid = np.ravel(subplots(rows, columns, figsize=(PANEL_WIDTH * columns, PANEL_HEIGHT * rows)))
    for spare in grid[count:]:
        spare.remove()
    return grid[:count]


def plot_one(result: Any, kind: str | None, ax: Any, level: float) -> Any:
    special = {"nyquist": _nyquist, "profiles": _profiles, "contours": _contours}
    check_choice("kind", kind, (None, "fit", *special, "history", *residual_plots.KINDS))
    if kind == "history":
        return result.history.plot(ax)
    if kind in special:
        return special[kind](result, ax, level)
    if kind in residual_plots.KINDS:
        return residual_plots.plot(result.diagnostics(), kind, ax)
    (shape, *others), is_complex = result.source.outputs.shapes, result.source.outputs.is_complex[0]
    if len(shape) == 2 and min(shape) > 3 and not (others or is_complex):
        return _images(result, ax)
    return plot_experiments({None: result}, ax, level)


def plot_experiments(results: dict[Any, Any], ax: Any, level: float) -> Any:
    """A column for each x of each result: its curves, above their residuals if there is room."""
    views = {name: view_of(result, level) for name, result in results.items()}
    each = [(name, panel) for name, view in views.items() for panel in view.panels]
    if ax is None:
        size = (1.2 * PANEL_WIDTH * len(each), 4.4) if len(each) > 1 else None
        ax = subplots(2, len(each), sharex="col", height_ratios=(3, 1), figsize=size)
    flat = _grid(len(each), ax)
    below = flat[len(each) :] if len(flat) >= 2 * len(each) else [None] * len(each)
    for (name, panel), above, under in zip(each, flat, below, strict=False):
        result = results[name]
        _draw(result, views[name], panel, above, under, level)
        _legend(above)
        title = " ".join(filter(None, [name, panel.name])) if len(each) > 1 else result._heading()
        title += "" if result.converged else f": {result.status.name}"
        above.set_title(textwrap.fill(title, 64 if len(each) == 1 else 36), **TITLE)
    return ax


def _draw(result: Any, view: View, panel: Panel, ax: Any, below: Any, level: float) -> None:
    measured, (panel, at, kept) = result._measured, trimmed(panel)
    sigma_x = None
    if measured:
        sigma_x = np.broadcast_to(measured.sigma_x[0] * bar_scales(result)[0], at.shape)[at]
    order, is_one = np.argsort(panel.grid), len(panel.series) == 1
    for i, series in enumerate(panel.series):
        points(ax, panel.x, series.y, color=f"C{i}")
        if series.bars is not None or sigma_x is not None:
            look = {
                "elinewidth": 0.9,
                "zorder": 1,
                "alpha": 0.6 if len(panel.x) < 100 else 0.25,
                "rasterized": len(panel.x) >= MANY,
            }
            ax.errorbar(panel.x, series.y, series.bars, sigma_x, "none", ecolor=f"C{i}", **look)
        colour, dashes = f"C{i + is_one}", "-" if result.converged else ":"
        label = series.name if not is_one else None if result.converged else "where it stopped"
        ax.plot(panel.grid[order], series.line[order], dashes, color=colour, label=label, zorder=3)
        if series.start is not None:
            name = None if i else "start"
            ax.plot(panel.grid[order], series.start[order], "--", color="0.3", lw=1, label=name)
        if series.band is not None:
            edges = [edge[order] for edge in series.band]
            band(ax, panel.grid[order], edges, level, "confidence", colour, labelled=is_one)
        if below is not None:
            points(below, panel.x, series.misfit, color=f"C{i}")
    if is_one and len(view.panels) == 1 and result.converged:
        terms = {name: np.ravel(term)[kept] for name, term in result.components(view.x).items()}
        _terms(terms, ax, panel.grid, order)
    _scale_y(result, panel, ax)
    if panel.label != "point" and spans_decades(panel.x):
        if np.nanmin(panel.x) > 0:
            ax.set_xscale("log")
        else:
            # A dose of zero stands a decade to the left of the least.
            least = 10 ** np.floor(np.log10(panel.x[panel.x > 0].min()))
            ax.set_xscale("symlog", linthresh=least, linscale=0.9)
    axes(ax, panel.label if below is None else "", str(result.labels.y or "y"), "")
    if below is not None:
        axes(below, panel.label, view.misfit_label.replace(" ", "\n"), "").axhline(0, **GUIDE)


def _scale_y(result: Any, panel: Panel, ax: Any) -> None:
    """The data set the limits, if curves that fade or run away could."""
    y = np.concatenate([series.y for series in panel.series])
    if not len(y := y[np.isfinite(y)]):
        return
    noises = result.source.options.blocks.noises
    if all(noise.is_count for noise in noises) and is_decay(panel):
        ax.set_yscale("log")
        ax.set_ylim(y[y > 0].min() / 2, 2 * y.max())
    elif not result.converged and (span := np.ptp(y)):
        low, high = ax.get_ylim()
        ax.set_ylim(max(low, y.min() - span), min(high, y.max() + span))


def _legend(ax: Any) -> None:
    """One of many entries stands beside the axes, where it covers nothing."""
    count = len(ax.get_legend_handles_labels()[0])
    beside = {"loc": "upper left", "bbox_to_anchor": (1, 1), "ncols": count // 16 + 1}
    if count:
        for text in ax.legend(fontsize="small", frameon=False, **beside if count > 4 else {}).texts:
            text.set_parse_math(False)


def _terms(terms: dict[str, Array], ax: Any, grid: Array, order: Array) -> None:
    # Peaks stand on their baseline, or a high one would leave no room for the data.
    flat = [
        name for name in terms if re.search(r"(constant|line|polynomial|spline)\W*\d*\W*$", name)
    ]
    baseline = sum(terms[name] for name in flat)
    for i, (name, term) in enumerate(terms.items()):
        values = np.ravel(term if name in flat else term + baseline)[order]
        ax.plot(grid[order], values, "--", color=f"C{i % 8 + 2}", lw=1, label=name)


def _nyquist(result: Any, ax: Any, level: float) -> Any:
    if result.source.outputs.is_complex != (True,):
        raise ValueError("A Nyquist plot is of a model that returns one complex array.")
    (whole,), name = view_of(result, level).panels, result.labels.y or "y"
    panel = trimmed(whole)[0]
    ax, order, half = (
        axes(ax, f"Re {name}", f"−Im {name}", ""),
        np.argsort(panel.grid),
        len(panel.series) // 2,
    )
    for i, (real, imag) in enumerate(zip(panel.series[:half], panel.series[half:], strict=True)):
        points(ax, real.y, -imag.y, color=f"C{i}")
        if real.bars is not None:
            look = {"fmt": "none", "ecolor": f"C{i}", "elinewidth": 0.9, "alpha": 0.6}
            ax.errorbar(real.y, -imag.y, imag.bars, real.bars, **look)
        ax.plot(real.line[order], -imag.line[order], color=f"C{i + (half == 1)}")
    ax.set_aspect("equal", "datalim")
    ax.set_title(textwrap.fill(result._heading(), 64), **TITLE)
    return ax


def _profiles(result: Any, ax: Any, level: float) -> Array:
    """The first free parameters' profiles, each beside the parabola that its error stands for."""
    found = result._profile_curves(level, MOST_PANELS)
    for one, (name, each) in zip(grid := _grid(len(found), ax), found.items(), strict=False):
        axes(one, name, "rise in χ²", "").plot(each.values, each.rise, label="profile")
        if 0 < each.error < np.inf:
            parabola = ((each.values - each.estimate) / each.error) ** 2
            one.plot(each.values, parabola, "--", color="C1", lw=1, label="from stderr")
        one.axhline(each.threshold, label=f"{100 * level:g}%", **GUIDE)
        one.set_ylim(min(np.nanmin(each.rise), 0) - each.threshold / 20, 2 * each.threshold)
        one.locator_params(axis="x", nbins=4)
    _legend(grid[0])
    return grid


def _contours(result: Any, ax: Any, level: float) -> Array:
    """Each pair of the first free parameters, at one standard error and at the `level`."""
    model = result.source.model
    moves = (result.roles != Role.FIXED)[result._free] & ~np.isin(
        model.free.names, model.tied_entries
    )
    names = [*itertools.compress(model.free.names, moves)][:MOST_CONTOURS]
    if (side := len(names) - 1) < 1:
        raise ValueError("Contours need two parameters that are not fixed or tied.")
    pairs, values = (
        [(i, j) for j in range(side) for i in range(j + 1)],
        dict(zip(result.names, result.values, strict=True)),
    )
    if is_new := ax is None:
        size = (1.6 + 2.1 * side, 1.2 + 2 * side)
        square = subplots(side, side, sharex="col", sharey="row", squeeze=False, figsize=size)
        for spare in square[np.triu_indices(side, 1)]:
            spare.remove()
        ax = [square[j, i] for i, j in pairs]
    for one, (i, j) in zip(grid := _grid(len(pairs), ax), pairs, strict=False):
        a, b = names[i], names[j + 1]
        for each, shade in zip(sorted({ONE_ERROR, level}), (0.45, 0.2), strict=False):
            line = result.contour(a, b, each)
            line = np.where(np.isfinite(line), line, np.nan).T
            one.fill(*line, facecolor=("C0", shade), edgecolor="C0", label=f"{each:.0%}")
        axes(one, a, b, "").plot(values[a], values[b], "+", color="k")
        one.locator_params(nbins=4)
        if is_new:
            one.label_outer()
    beside = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
    grid[0].legend(fontsize="small", frameon=False, **beside).set_in_layout(side == 1)
    return grid


def _images(result: Any, ax: Any) -> Array:
    attempt, y = shown(result)
    fitted, grid = attempt.fitted, _grid(3, ax)
    spread = np.nanmax(abs(y - fitted))
    same = {"vmin": np.nanmin(y), "vmax": np.nanmax(y)}
    panels = {"data": (y, same), "fit" if result.converged else result.status.name: (fitted, same)}
    panels["residual"] = y - fitted, {"vmin": -spread, "vmax": spread, "cmap": "RdBu_r"}
    for one, (title, (image, style)) in zip(grid, panels.items(), strict=False):
        one.figure.colorbar(axes(one, "", "", title).imshow(image, **style), ax=one)
    return grid


def plot_batch(result: Any, kind: str | None, ax: Any) -> Array:
    check_choice("kind", kind, (None, "curves", "maps", "histograms", "worst"))
    batch = result.batch_shape
    if kind == "curves" or (kind is None and len(batch) == 1 and batch[0] <= MOST_CURVES):
        return _every_curve(result, ax)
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
            _histogram(
                axes(one, result.names[i], "fits", ""),
                known if low is None else known.clip(low, high),
            )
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
    return _some_curves(result, chosen, ax, with_rmse=True)


def _natural_key(label: str) -> list[Any]:
    """For the order 1, 2, 10, also among words and with signs and decimals."""
    parts = re.split(r"((?:(?<!\w)-)?\d+(?:\.\d+)?(?:e[-+]?\d+)?)", label.casefold())
    return [float(part) if i % 2 else part for i, part in enumerate(parts)]


def _every_curve(result: Any, ax: Any) -> Array:
    if (count := result.sse.size) > MOST_ASKED:
        raise ValueError(f"There are {count:,} curves, and a grid holds {MOST_ASKED}; see 'worst'.")
    return _some_curves(
        result, sorted(range(count), key=lambda i: _natural_key(result._title(i))), ax
    )


def _some_curves(result: Any, chosen: list[int], ax: Any, *, with_rmse: bool = False) -> Array:
    for one, position in zip(grid := _grid(len(chosen), ax), chosen, strict=False):
        fit, title = result._one(int(position)), result._title(position)
        if fit.status in (Status.MASKED, Status.TOO_FEW_POINTS, Status.NON_FINITE):
            one.set(xticks=[], yticks=[])
        else:
            view = view_of(fit, 0.95)
            _draw(fit, view, view.panels[0], one, None, 0.95)
        title += (
            f": {fit.status.name}" if not fit.converged else f": rmse {fit.rmse:.3g}" * with_rmse
        )
        one.set_title(textwrap.fill(title, 34), **TITLE)
    return grid
