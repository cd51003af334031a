"""Figures of nonlinear fits. Each takes axes, or makes them, and returns them."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.problem.analysis import resized
from jaxlsq.problem.data import check_choice
from jaxlsq.results import residual_plots
from jaxlsq.results.residual_plots import GUIDE, axes, points
from jaxlsq.status import Role, Status

CURVE_POINTS = 400
MOST_PANELS = 12
WORST = 6


def _grid(count: int, ax: Any, size: tuple[float, float] = (3.4, 2.8)) -> Array:
    """At least `count` axes, in a flat array."""
    if ax is not None:
        if np.size(ax) < count:
            raise ValueError(f"This plot needs {count} axes, and ax has {np.size(ax)}.")
        return np.ravel(ax)
    import matplotlib.pyplot as plt

    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)
    figsize = (size[0] * columns, size[1] * rows)
    grid = plt.subplots(rows, columns, figsize=figsize, layout="constrained", squeeze=False)[
        1
    ].ravel()
    for spare in grid[count:]:
        spare.remove()
    return grid[:count]


def plot_one(result: Any, kind: str | None, ax: Any, level: float) -> Any:
    check_choice("kind", kind, (None, "fit", "history", *residual_plots.KINDS))
    if kind == "history":
        return result.history.plot(ax)
    if kind in residual_plots.KINDS:
        return residual_plots.plot(result.diagnostics(), kind, ax)
    outputs = result.source.outputs
    shape = outputs.shapes[0]
    if (
        len(outputs.shapes) == 1
        and len(shape) == 2
        and min(shape) > 3
        and not outputs.is_complex[0]
    ):
        return _images(result, ax)
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.subplots(2, sharex=True, height_ratios=(3, 1), layout="constrained")[1]
    _curves(result, *np.ravel(ax)[:2], level=level)
    return ax


def _shown(result: Any) -> tuple[Any, Any]:
    """The result, or for a failed fit its last attempt; and y in its own shape."""
    attempt = dataclasses.replace(result, status_code=np.int8(Status.CONVERGED))
    y = np.where(result._weights()[1] != 0, result._y(), np.nan)[0]
    return attempt, result.source.outputs.unflatten(y)


def _series(tree: Any, length: int) -> list[Array]:
    """Real curves of this length: each output, each of its rows or columns, each complex part."""
    found = []
    for leaf in jax.tree.leaves(tree):
        rows = np.moveaxis(leaf, leaf.shape.index(length), -1).reshape(-1, length)
        found += [*rows.real, *rows.imag] if np.iscomplexobj(rows) else [*rows]
    return found


def _curves(result: Any, ax: Any, below: Any = None, *, level: float) -> None:
    attempt, y = _shown(result)
    x = result.own["x"] if "x" in result.own else result.x
    leaves = [np.squeeze(leaf) for leaf in jax.tree.leaves(x)]
    shapes, fitted = result.source.outputs.shapes, attempt.fitted
    on_x = len(leaves) == 1 and leaves[0].ndim == 1 and all(len(leaves[0]) in s for s in shapes)
    if not on_x:
        y, fitted = (
            np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(t)]) for t in (y, fitted)
        )
    along = leaves[0] if on_x else np.arange(len(y))
    logarithmic = on_x and _spans_decades(along)
    # Only a model that treats each point on its own can be asked for other points.
    smooth, grid = None, along
    if (
        on_x
        and resized(result._problem().form.program, CURVE_POINTS)
        and not _closes_over_points(result, len(along))
    ):
        grid = _dense(along, logarithmic)
        smooth = jax.tree.map(lambda _: grid, x)
        fitted_grid = attempt.predict(smooth)
    order = np.argsort(grid)
    data, lines = (
        _series(y, len(along)),
        _series(fitted if smooth is None else fitted_grid, len(grid)),
    )
    for i, (observed, line, at_data) in enumerate(
        zip(data, lines, _series(fitted, len(along)), strict=True)
    ):
        points(ax, along, observed, color=f"C{i}")
        ax.plot(
            grid[order],
            line[order],
            color="C1" if len(data) == 1 else f"C{i}",
            linestyle="-" if result.converged else ":",
        )
        if below is not None:
            points(below, along, observed - at_data, color=f"C{i}")
    if len(data) == 1 and on_x and result.converged and result.cov_root is not None:
        low, high = (np.ravel(edge)[order] for edge in result.band(smooth, level))
        ax.fill_between(
            grid[order],
            low,
            high,
            color="C1",
            alpha=0.25,
            linewidth=0,
            label=f"{level:.0%} confidence",
        )
        for i, (name, term) in enumerate(result.components(smooth).items()):
            ax.plot(
                grid[order],
                np.broadcast_to(term, grid.shape)[order],
                "--",
                color=f"C{i + 2}",
                linewidth=1,
                label=name.replace("$", r"\$"),
            )
        if below is not None:
            ax.legend(fontsize="small", frameon=False)
    if logarithmic:
        least = along[along > 0].min()
        ax.set_xscale(
            *(["log"] if np.nanmin(along) > 0 else ["symlog"]),
            **({} if np.nanmin(along) > 0 else {"linthresh": least, "linscale": 0.5}),
        )
    label = "x" if on_x else "point"
    title = result._heading() + ("" if result.converged else f": {result.status.name}")
    axes(ax, label if below is None else "", "y", title)
    if below is not None:
        axes(below, label, "residual", "").axhline(0, **GUIDE)


def _closes_over_points(result: Any, length: int) -> bool:
    """Whether the model holds arrays of its own that go with the points, or mixes them in NumPy."""
    try:
        x = result.own["x"] if "x" in result.own else result.x
        half = jax.tree.map(lambda a: np.squeeze(a)[: length // 2 + 1], x)
        attempt = _shown(result)[0]
        return not np.allclose(
            attempt.predict(half), attempt.fitted[: length // 2 + 1], atol=0, equal_nan=True
        )
    except (TypeError, ValueError, IndexError):
        return True


def _spans_decades(x: Array) -> bool:
    positive = np.unique(x[x > 0])
    crowded = len(positive) > 3 and np.median(positive) < positive[-1] / 20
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


def position_title(batch: tuple[int, ...], position: int) -> str:
    return f"fit {list(map(int, np.unravel_index(position, batch)))}"


def plot_batch(result: Any, kind: str | None, ax: Any) -> Array:
    check_choice("kind", kind, (None, "maps", "histograms", "worst"))
    batch = result.batch_shape
    if kind == "worst":
        return _worst(result, ax)
    if kind == "maps" and len(batch) < 2:
        raise ValueError(f"Maps need two batch axes or more, and this batch has the shape {batch}.")
    values = np.where(result.roles == Role.UNDETERMINED, np.nan, result.values)
    varying = np.flatnonzero(
        (result.roles != Role.FIXED).reshape(-1, len(result.names)).any(axis=0)
    )
    grid = _grid(len(varying[:MOST_PANELS]), ax)
    for one, i in zip(grid, varying, strict=False):
        known = values[..., i][np.isfinite(values[..., i])]
        # A few wild fits must not squeeze all the others into one colour or one bar.
        low, high = np.percentile(known, [0.5, 99.5]) if known.size > 200 else (None, None)
        if kind == "histograms" or len(batch) < 2:
            spread = known.size and np.ptp(known) > 1e-9 * abs(known).max()
            bins = int(np.clip(np.sqrt(known.size), 5, 60)) if spread else 1
            axes(one, result.names[i], "fits", "").hist(
                known, bins, (low, high) if spread and low != high else None
            )
            continue
        middle = tuple(size // 2 for size in batch[2:])
        title = result.names[i] + (f", slice {list(middle)}" if middle else "")
        image = values[(slice(None), slice(None), *middle, i)]
        one.figure.colorbar(axes(one, "", "", title).imshow(image, vmin=low, vmax=high), ax=one)
    return grid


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
