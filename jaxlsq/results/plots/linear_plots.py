"""A regression drawn over its data."""

from typing import Any

import numpy as np

from jaxlsq.problem.data import check_choice
from jaxlsq.results.plots import residual_plots
from jaxlsq.results.regression.data import Rows


def plot(result: Any, rows: Rows, kind: str, ax: Any, level: float) -> Any:
    """The fit against its only variable, or y against the fit if there are several."""
    check_choice("kind", kind, ("fit", *residual_plots.KINDS))
    if kind != "fit":
        return residual_plots.plot(result.diagnostics(), kind, ax)
    schema, used = rows.schema, np.asarray(rows.root_weight != 0)
    variable = schema.variable
    if variable is None and len(schema.columns) == 1 and not hasattr(schema.encode, "response"):
        variable = schema.columns[0], rows.X[:, 0]
    label, x = variable or ("fitted value", result.fitted)
    x, y = np.asarray(x)[used], np.asarray(rows.y)[used]
    ax = residual_plots.axes(ax, label, schema.response, result._heading())
    outliers = np.broadcast_to(getattr(result, "outliers", False), used.shape)[used]
    residual_plots.points(ax, x[~outliers], y[~outliers], label="data")
    if outliers.any():
        residual_plots.points(ax, x[outliers], y[outliers], label="outliers", color="C3")
    grid = np.linspace(x.min(), x.max(), residual_plots.CURVE_POINTS)
    ax.plot(grid, result.predict(grid) if variable else grid, color="C1", label="fit")
    if variable:
        # A prediction band after a weighted fit would need a sigma at every point of the grid.
        for band in ("confidence",) if schema.weighted else ("confidence", "prediction"):
            residual_plots.band(ax, grid, result.band(grid, level, band), level, band)
    ax.legend(fontsize="small", loc="best" if len(x) < residual_plots.MANY else "upper left")
    return ax
