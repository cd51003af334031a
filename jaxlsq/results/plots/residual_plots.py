"""Residual plots of any fit, drawn from its `Diagnostics`, and what all figures share."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.inference.diagnostics import Diagnostics

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MANY = 2000
"""From this many points markers are small and rasterised."""
CURVE_POINTS = 400
LABELLED = 3
"""The most extreme rows are named, up to this many."""
TREND_BINS, TREND_ROWS = 12, 12
"""A trend joins the medians of at most this many bins, each with at least this many rows."""
GUIDE: dict[str, Any] = {"color": "0.5", "linewidth": 0.8, "linestyle": "--", "zorder": 1}


def subplots(*shape: int, **options: Any) -> Any:
    """The axes of a new figure. pyplot is slow to import, and chooses a backend, so it waits."""
    import matplotlib.pyplot as plt

    return plt.subplots(*shape, layout="constrained", **options)[1]


def axes(ax: "Axes | None", xlabel: str, ylabel: str, title: str) -> "Axes":
    """`ax`, or the axes of a new figure, labelled. A `$` in a name stays a `$`."""
    ax = subplots() if ax is None else ax
    ax.set_xlabel(xlabel, parse_math=False)
    ax.set_ylabel(ylabel, parse_math=False)
    ax.set_title(title, parse_math=False)
    return ax


def points(ax: "Axes", x: Array, y: Array, **style: Any) -> None:
    many = len(x) >= MANY
    look: Any = {"markersize": 1.5 if many else 4.5, "alpha": 0.35 if many else 0.75, "color": "C0"}
    ax.plot(x, y, "o", markeredgewidth=0, rasterized=many, **(look | style))


def band(
    ax: "Axes",
    x: Array,
    edges: Any,
    level: float,
    kind: str,
    colour: str = "C1",
    labelled: bool = True,
) -> None:
    """Shade between the low and high `edges`, unless the errors are unknown."""
    low, high = edges
    if np.isfinite(high - low).any():
        alpha, label = 0.3 if kind == "confidence" else 0.12, f"{100 * level:g}% {kind}"
        ax.fill_between(
            x, low, high, color=colour, alpha=alpha, linewidth=0, label=label if labelled else None
        )


def _name_extremes(
    ax: "Axes", d: Diagnostics, x: Array, y: Array, size: Array, least: float
) -> None:
    order = np.argsort(-np.nan_to_num(size, nan=-1))[:LABELLED]
    middle = np.mean(ax.get_xlim())
    for i in order[size[order] > least]:
        side = -1 if x[i] > middle else 1
        ax.annotate(
            str(i if d.labels is None else d.labels[i]),
            (x[i], y[i]),
            xytext=(5 * side, 0),
            textcoords="offset points",
            ha="right" if side < 0 else "left",
            va="center",
            fontsize="small",
            parse_math=False,
        )


def _trend(ax: "Axes", x: Array, y: Array) -> None:
    known = np.flatnonzero(np.isfinite(x + y))
    if (count := min(len(known) // TREND_ROWS, TREND_BINS)) >= 3:
        bins = np.array_split(known[np.argsort(x[known])], count)
        ax.plot([np.median(x[i]) for i in bins], [np.median(y[i]) for i in bins], color="C3")


def residuals(d: Diagnostics, ax: "Axes | None") -> "Axes":
    """Weighted residuals against fitted values: a bend means a missing term."""
    ax = axes(ax, "fitted value", "residual", "Residuals against fitted")
    ax.axhline(0, **GUIDE)
    points(ax, d.fitted, d.residuals)
    _trend(ax, d.fitted, d.residuals)
    _name_extremes(ax, d, d.fitted, d.residuals, abs(d.standardized), 2)
    return ax


def qq(d: Diagnostics, ax: "Axes | None") -> "Axes":
    """Standardized residuals against normal quantiles: normal noise follows the line."""
    from scipy.special import ndtri

    ax, t = axes(ax, "normal quantile", "standardized residual", "Normal Q-Q"), d.standardized
    count, quantiles = np.isfinite(t).sum(), np.full(len(t), np.nan)
    # Blom's plotting positions.
    quantiles[np.argsort(t)[:count]] = ndtri((np.arange(count) + 0.625) / (count + 0.25))
    ax.axline((0, 0), slope=1, **GUIDE)
    points(ax, quantiles, t)
    _name_extremes(ax, d, quantiles, t, abs(t), 2)
    return ax


def scale_location(d: Diagnostics, ax: "Axes | None") -> "Axes":
    """The size of the residuals against fitted values: a slope means uneven noise."""
    ax = axes(ax, "fitted value", "√|standardized residual|", "Scale-location")
    size = np.sqrt(abs(d.standardized))
    points(ax, d.fitted, size)
    _trend(ax, d.fitted, size)
    _name_extremes(ax, d, d.fitted, size, size**2, 2)
    ax.set_ylim(bottom=0)
    return ax


def leverage(d: Diagnostics, ax: "Axes | None") -> "Axes":
    """Residuals against leverage, with the contours of Cook's distance 0.5 and 1."""
    ax, t = axes(ax, "leverage", "standardized residual", "Leverage and influence"), d.standardized
    ax.axhline(0, **GUIDE)
    points(ax, d.leverage, t)
    right = min(1.1 * np.nanmax(d.leverage), 1) or 1
    top = 1.15 * np.nanmax(abs(t), initial=2)
    ax.set(xlim=(0, right), ylim=(-top, top))
    h = np.linspace(right / 200, right, 200)
    for cook, dashes in ((0.5, ":"), (1, "--")):
        contour = np.sqrt(cook * d.rank * (1 - h) / h)
        if contour[-1] < top:
            both = np.r_[h, np.nan, h], np.r_[contour, np.nan, -contour]
            ax.plot(*both, dashes, color="C3", linewidth=1)
            words: Any = {"color": "C3", "fontsize": "x-small", "ha": "right", "va": "top"}
            ax.text(0.99 * right, contour[-1] - top / 50, f"Cook's distance {cook}", **words)
    _name_extremes(ax, d, d.leverage, t, d.cooks_distance, 4 / d.n_obs)
    return ax


PLOTS = {"residuals": residuals, "qq": qq, "scale": scale_location, "leverage": leverage}
KINDS = (*PLOTS, "diagnostics")


def plot(d: Diagnostics, kind: str, ax: Any) -> Any:
    """One of `PLOTS` by name, or all four (`"diagnostics"`) on a 2×2 array of axes."""
    if kind in PLOTS:
        return PLOTS[kind](d, ax)
    ax = subplots(2, 2, figsize=(9, 7)) if ax is None else ax
    if np.size(ax) != len(PLOTS):
        raise ValueError(f"kind='diagnostics' needs 4 axes, and ax has {np.size(ax)}.")
    for draw, one in zip(PLOTS.values(), np.ravel(ax), strict=True):
        draw(d, one)
    return ax
