"""`fit_groups`: a long table, to one fit for each group of its rows."""

import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.batch.driver import solve_setup
from jaxlsq.batch.progress import progress_bar
from jaxlsq.models import as_model
from jaxlsq.problem.analysis import resized
from jaxlsq.problem.build import curve_problem
from jaxlsq.problem.data import as_numbers, first_position, is_pandas, root_weights
from jaxlsq.problem.options import Request
from jaxlsq.problem.signature import check_names
from jaxlsq.results.nonlinear import FitResult
from jaxlsq.results.parts import GroupsResult, Part
from jaxlsq.results.source import Labels

_NOT_FOR_GROUPS = ("y_cov", "mask", "per_fit_x", "check", "history", "traced", "own_names")


def fit_groups(
    model: Callable[..., Any] | str,
    table: Any,
    p0: Any = None,
    *,
    x: str | Sequence[str],
    y: str,
    by: str | Sequence[str],
    sigma: Any = None,
    weights: Any = None,
    **options: Any,
) -> GroupsResult:
    """Fit the model to each group of a table's rows. Groups may differ in length.

    Args:
        table: A DataFrame, or a dict of columns. Within a group, rows keep their order.
        p0: As for `fit`. A value, here or in `fixed` or `bounds`, may be a Series indexed by the
            groups' keys, or an array in their order.
        x: The column that the model gets as x; for a list of columns it gets a dict of them.
        y: The column to fit.
        by: The column or columns whose values name the groups.
        sigma: A column, or one number for all rows. Likewise `weights`.
        options: As for `fit_many`: `bounds`, `fixed`, `tied`, `shared`, `loss`, `starts` and so on.

    Returns:
        A batch in the order of its `groups`. `to_frame()` has a row for each, and `result[key]`
        is one group's fit.
    """
    import pandas as pd

    for name in options.keys() - (Request.__dataclass_fields__.keys() - set(_NOT_FOR_GROUPS)):
        raise TypeError(f"fit_groups takes no argument {name!r}.")
    table = pd.DataFrame(table)
    if not len(table):
        raise ValueError("The table is empty: there is nothing to fit.")
    if (
        isinstance(model, str)
        and isinstance(x, str)
        and x != "x"
        and re.search(rf"(?<!\w){re.escape(x)}(?!\w)", model)
    ):
        x = [x]
    keys = list(by) if isinstance(by, list | tuple) else [by]
    grouped = table.groupby(
        [_column(table, key, "by") for key in keys], dropna=False, observed=True
    )
    sizes = grouped.size()
    order = np.argsort(grouped.ngroup().to_numpy(), stable=True)

    def numbers(name: Any, role: str) -> Array:
        return as_numbers(_column(table, name, role), f"Column {name!r}")

    xs: Any = {n: numbers(n, "x") for n in x} if isinstance(x, list | tuple) else numbers(x, "x")
    ys, model = numbers(y, "y"), as_model(model, xs)
    gaps = np.isnan(ys) | np.isnan(list(xs.values()) if isinstance(xs, dict) else [xs]).any(axis=0)
    if options.get("missing") == "raise" and gaps.any():
        raise ValueError(
            f"x or y is NaN at {first_position(gaps)}. Pass missing='omit' to leave it out."
        )
    errors = {"sigma": sigma, "weights": weights}
    for name, value in errors.items():
        if np.ndim(value):
            raise TypeError(f"{name} must be the name of a column, or one number.")
        errors[name] = numbers(value, name) if isinstance(value, str) else value
    root = root_weights(**errors, unused=gaps if any(map(np.ndim, errors.values())) else False)
    options.update(errors, missing="omit", per_fit_x=True)
    request = Request(traced=False, **options)
    by_group = {
        "p0": p0,
        "fixed": request.fixed,
        "bounds": request.bounds,
        "loss_scale": request.loss_scale,
    }
    by_group = {
        k: v if k == "p0" and not isinstance(v, Mapping) else _in_order(v, sizes.index, k)
        for k, v in by_group.items()
    }
    named = (by_group[name] for name in ("p0", "fixed") if isinstance(by_group[name], Mapping))
    own = frozenset(k for values in named for k, v in values.items() if isinstance(v, _Each))
    lengths = sizes.to_numpy()
    firsts, all_rows = np.cumsum(lengths) - lengths, []

    def solve_parts(report: Callable[[int], Any]) -> Iterator[tuple[Part, FitResult]]:
        """Groups of one length are one batch, so a long group costs the others nothing."""
        left, width, least = np.argsort(-lengths, stable=True), 0, 0
        while len(left):
            # Groups that are too short to fit need only a status, and borrow the last shape.
            together = request.shared or lengths[left[0]] < least
            width = max(width, lengths[left[0]]) if together else lengths[left[0]]
            fits, left = np.split(left, [len(left) if together else np.sum(lengths[left] == width)])
            real = np.arange(width) < lengths[fits, None]
            rows = order[firsts[fits, None] + np.minimum(np.arange(width), lengths[fits, None] - 1)]
            chosen = _pick(by_group, fits)
            start = chosen.pop("p0")
            part = replace(request, **chosen, own_names=own)
            if root is not None and root.ndim:
                part = replace(part, sigma=None, weights=root[rows] ** 2)
            x_rows = {k: v[rows] for k, v in xs.items()} if isinstance(xs, dict) else xs[rows]
            y_rows = np.where(real, ys[rows], np.nan)
            setup = curve_problem(model, x_rows, y_rows, start, part, batched=True)
            if (
                request.shared
                and not real.all()
                and not resized(setup.problem.form.program, 2 * width)
            ):
                raise ValueError(
                    "With shared, a model that mixes points needs groups of one length."
                )
            least = int(np.sum(setup.problem.data.lower < setup.problem.data.upper, axis=-1).min())
            result = FitResult.of(setup, solve_setup(setup, part, report), Labels(x, y))
            all_rows.append(np.where(real, rows, -1))
            yield Part(fits, result.context().copy), result

    with request.precision(), progress_bar(len(sizes), request.progress) as report:
        fields = GroupsResult.gather((len(sizes),), solve_parts(report))
    return GroupsResult(**fields, groups=sizes.index, index=table.index, rows=tuple(all_rows))


def _column(table: Any, name: Any, role: str) -> Any:
    if not isinstance(name, Hashable):
        raise TypeError(f"{role} must be the name of a column, not {type(name).__name__}.")
    if name not in table and name is not None and name in table.index.names:
        return table.index.get_level_values(name)
    check_names(role, [name], table.columns, "columns")
    if table[name].ndim > 1:
        raise ValueError(f"The table has more than one column called {name!r}.")
    return table[name]


@dataclass(frozen=True)
class _Each:
    """A value for each group, in their order."""

    values: Array


def _in_order(value: Any, groups: Any, name: str) -> Any:
    """Mark what has a value for each group, within dicts and pairs."""
    if isinstance(value, Mapping):
        return {key: _in_order(item, groups, key) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(_in_order(item, groups, name) for item in value)
    if is_pandas(value):
        if len(absent := groups.difference(value.index)):
            raise ValueError(f"The Series for {name} has no value for the group {absent[0]!r}.")
        return _Each(value.reindex(groups).to_numpy())
    return (
        _Each(value) if isinstance(value, np.ndarray) and value.shape[:1] == groups.shape else value
    )


def _pick(value: Any, fits: Array) -> Any:
    if isinstance(value, Mapping):
        return {key: _pick(item, fits) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(_pick(item, fits) for item in value)
    return value.values[fits] if isinstance(value, _Each) else value
