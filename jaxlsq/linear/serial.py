"""A regression with a `correlation`. That has no closed form, so it is a nonlinear fit."""

from typing import Any

import numpy as np

from jaxlsq import nonlinear
from jaxlsq.arrays import Array, namespace
from jaxlsq.models.terms import Terms
from jaxlsq.problem import axes, series
from jaxlsq.problem.data import as_numbers
from jaxlsq.problem.signature import check_names
from jaxlsq.results.regression.data import Rows


def _variable(rows: Rows) -> Array | None:
    """The one that the regression is on, if it has only one."""
    schema = rows.schema
    if hasattr(schema.encode, "response"):
        return schema.variable[1] if schema.variable else None
    return rows.X[..., 0] if len(schema.columns) == 1 else None


def _place(rows: Rows, name: str | None, table: Any) -> Array:
    """What an exponential correlation goes by."""
    if name is None and (found := _variable(rows)) is not None:
        return found
    if name is None:
        raise ValueError(
            "Say which column the correlation goes by, as correlation='exponential(time)'."
        )
    if table is not None:
        check_names("correlation", [name], [*table], "columns")
        return as_numbers(table[name], f"Column {name!r}")
    check_names("correlation", [name], rows.schema.columns, "columns")
    return rows.X[..., rows.schema.columns.index(name)]


def fit(rows: Rows, plain: Any, correlation: str, table: Any, **options: Any) -> Any:
    """From the `plain` regression of the same `rows`, which may be a formula's `table`."""
    rows, schema, (kind, name) = rows.complete(), rows.schema, series.parsed(correlation)
    xp, used = namespace(rows.X, rows.y), rows.root_weight != 0
    x = {"terms": xp.where(xp.isfinite(rows.X), rows.X, 0), "variable": _variable(rows)}
    if kind == "exponential":
        x["place"], correlation = _place(rows, name, table), "exponential(place)"
    x = {key: each for key, each in x.items() if each is not None}
    each = axes.per_fit if rows.y.ndim > 1 else lambda array: array
    if schema.weighted:
        weights = xp.broadcast_to(rows.root_weight**2, rows.y.shape)
        options["weights"] = each(weights)
    if rows.groups is not None:
        options["groups"] = axes.common(rows.groups)
    start = xp.nan_to_num(plain.solution)
    p0 = {name: each(start[..., i]) for i, name in enumerate(schema.names)}
    return (nonlinear.fit_many if rows.y.ndim > 1 else nonlinear.fit)(
        Terms(schema.names, schema.intercept, schema.encode),
        each(x) if rows.X.ndim > 2 else x,
        xp.where(used, rows.y, np.nan),
        p0,
        correlation=correlation,
        missing="omit",
        **options,
    )
