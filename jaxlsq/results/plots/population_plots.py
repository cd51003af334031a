"""The curves of a population, against its typical curve and the band of a new one."""

from typing import Any

import jax
import numpy as np

from jaxlsq.results.plots.panels import spans_decades, view_of
from jaxlsq.results.plots.residual_plots import axes, points
from jaxlsq.results.population.new_curves import varying

MOST_CURVES = 40
"""Of a larger population, so many are drawn."""


def _constants(view: Any) -> dict[str, float]:
    """The parts of a curve's x that are the same at all its points, such as a dose."""
    parts = view.x.items() if isinstance(view.x, dict) else ()
    return {name: float(np.max(a)) for name, a in parts if np.ptp(a) == 0}


def _most_usual(views: list[Any]) -> Any:
    """The population is drawn at the x of a curve that goes far, and has middling constants."""
    reach = [np.ptp(view.panels[0].grid) * (1 if view.x is not None else 0.5) for view in views]
    far = [view for view, own in zip(views, reach, strict=True) if own >= 0.9 * max(reach)]
    return sorted(far, key=lambda view: [*_constants(view).values()])[len(far) // 2]


def plot_population(population: Any, ax: Any, level: float, given: Any) -> Any:
    """Whatever else differs between the curves is at its median, unless it is `given`."""
    curves = population.curves
    if not len(good := np.flatnonzero(curves.converged)):
        raise ValueError(f"The population did not converge. {population.status.message}")
    some = np.sort(np.random.default_rng(0).permutation(good)[:MOST_CURVES])
    views = [view_of(curves._one(int(i)), level) for i in some]
    widest = _most_usual(views)
    panel = widest.panels[0]
    title = population._heading() + f", {len(some)} of them drawn" * (len(some) < len(good))
    ax = axes(ax, panel.label, str(curves.labels.y or "y"), title)
    for i, view in enumerate(views):
        own, label = view.panels[0], None if i else "each curve"
        order, series = np.argsort(own.grid), own.series[0]
        ax.plot(own.grid[order], series.line[order], color="C0", lw=0.7, alpha=0.5, label=label)
        points(ax, own.x, series.y, markersize=3, alpha=0.55)

    usual = {k: np.sort(v, axis=0)[len(v) // 2] for k, v in varying(population).items()}
    usual, x, order = usual | dict(given or {}), widest.x, np.argsort(panel.grid)
    if x is None and "x" in (one := curves._one(int(some[views.index(widest)]))).per_fit:
        x = jax.tree.map(lambda array: array[0], one.per_fit["x"])
    found = population.predict(x, given=usual), *population.band(x, level, "curve", given=usual)
    line, low, high = (np.ravel(jax.tree.leaves(a)[0]).real[order] for a in found)
    at = "".join(
        f", {k} = {v:.4g}" for k, v in (_constants(widest) | usual).items() if not np.ndim(v)
    )
    ax.plot(panel.grid[order], line, color="C1", lw=2.2, label=f"typical{at}", zorder=3)
    look = {"color": "C1", "alpha": 0.18, "linewidth": 0, "zorder": 0}
    ax.fill_between(panel.grid[order], low, high, label=f"{level:.0%} of new curves", **look)
    if spans_decades(panel.x) and np.nanmin(panel.x) > 0:
        ax.set_xscale("log")
    for text in ax.legend(fontsize="small", frameon=False).texts:
        text.set_parse_math(False)
    return ax
