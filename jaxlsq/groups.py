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
from jaxlsq.problem.build import Setup, curve_problem
from jaxlsq.problem.data import as_numbers, check_choice, first_position, is_pandas, root_weights
from jaxlsq.problem.options import Request
from jaxlsq.problem.signature import check_names
from jaxlsq.results.nonlinear import FitResult
from jaxlsq.results.parts import GroupsResult, Part
from jaxlsq.results.source import Labels
from jaxlsq.tracing.analysis import resized

_NOT_FOR_GROUPS = ("y_cov", "mask", "per_fit_x", "check", "history", "traced", "own_names")
_OPTIONS = Request.__dataclass_fields__.keys() - _NOT_FOR_GROUPS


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

    if unknown := options.keys() - _OPTIONS:
        raise TypeError(f"fit_groups takes no argument {min(unknown)!r}.")
    table = pd.DataFrame(table)
    if not len(table):
        raise ValueError("The table is empty: there is nothing to fit.")
    if _is_named_in(model, x):
        x = [x]  # type: ignore[list-item]
    keys = [_column(table, key, "by") for key in (by if isinstance(by, list | tuple) else [by])]
    grouped = table.groupby(keys, dropna=False, observed=True)
    sizes, order = grouped.size(), np.argsort(grouped.ngroup().to_numpy(), stable=True)
    errors = {"sigma": sigma, "weights": weights}
    xs, ys, errors, root = _read(table, x, y, errors, options.get("missing", "omit"))
    model = as_model(model, xs)
    options.update(errors, missing="omit", per_fit_x=True)
    request = Request(traced=False, **options)
    by_group, own = _by_group(p0, request, sizes.index)
    lengths = sizes.to_numpy()
    firsts, all_rows = np.cumsum(lengths) - lengths, []

    def setup_of(fits: Array, width: int) -> tuple[Setup, Request]:
        """The problem of these groups; a short one repeats its last row, with no y."""
        real = np.arange(width) < lengths[fits, None]
        rows = order[firsts[fits, None] + np.minimum(np.arange(width), lengths[fits, None] - 1)]
        all_rows.append(np.where(real, rows, -1))
        chosen = _pick(by_group, fits)
        start = chosen.pop("p0")
        if root is not None and root.ndim:
            chosen |= {"sigma": None, "weights": root[rows] ** 2}
        part = replace(request, **chosen, own_names=own)
        x_rows = {k: v[rows] for k, v in xs.items()} if isinstance(xs, dict) else xs[rows]
        y_rows = np.where(real, ys[rows], np.nan)
        setup = curve_problem(model, x_rows, y_rows, start, part, batched=True)
        if request.shared and not real.all() and not resized(setup.problem.form.program, 2 * width):
            raise ValueError("With shared, a model that mixes points needs groups of one length.")
        return setup, part

    def solve_parts(report: Callable[[int], Any]) -> Iterator[tuple[Part, FitResult]]:
        """Groups of one length are one batch, so a long group costs the others nothing."""
        left, width, least = np.argsort(-lengths, stable=True), 0, 0
        while len(left):
            # Groups that are too short to fit need only a status, and borrow the last shape.
            together = request.shared or lengths[left[0]] < least
            width = max(width, lengths[left[0]]) if together else lengths[left[0]]
            fits, left = np.split(left, [len(left) if together else np.sum(lengths[left] == width)])
            setup, part = setup_of(fits, width)
            least = int(np.sum(setup.problem.data.lower < setup.problem.data.upper, axis=-1).min())
            result = FitResult.of(setup, solve_setup(setup, part, report), Labels(x, y))
            yield Part(fits, result.context().copy), result

    with request.precision(), progress_bar(len(sizes), request.progress) as report:
        fields = GroupsResult.gather((len(sizes),), solve_parts(report))
    return GroupsResult(**fields, groups=sizes.index, index=table.index, rows=tuple(all_rows))


def _is_named_in(model: Any, x: Any) -> bool:
    """Whether the model is an expression that calls the column by its name, and not x."""
    if not (isinstance(model, str) and isinstance(x, str)) or x == "x":
        return False
    return bool(re.search(rf"(?<!\w){re.escape(x)}(?!\w)", model))


def _read(
    table: Any, x: Any, y: str, errors: dict[str, Any], missing: str
) -> tuple[Any, Array, dict[str, Any], Array | None]:
    """x, y and the `errors` as numbers, and the root weights. A fault is named by its row."""

    def numbers(name: Any, role: str) -> Array:
        return as_numbers(_column(table, name, role), f"Column {name!r}")

    check_choice("missing", missing, ("raise", "omit"))
    xs: Any = {n: numbers(n, "x") for n in x} if isinstance(x, list | tuple) else numbers(x, "x")
    ys = numbers(y, "y")
    gaps = np.isnan(ys) | np.isnan(list(xs.values()) if isinstance(xs, dict) else [xs]).any(axis=0)
    if missing == "raise" and gaps.any():
        raise ValueError(
            f"x or y is NaN at {first_position(gaps)}. Pass missing='omit' to leave it out."
        )
    for name, value in errors.items():
        if np.ndim(value):
            raise TypeError(f"{name} must be the name of a column, or one number.")
    errors = {k: numbers(v, k) if isinstance(v, str) else v for k, v in errors.items()}
    root = root_weights(**errors, unused=gaps if any(map(np.ndim, errors.values())) else False)
    return xs, ys, errors, root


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


def _by_group(p0: Any, request: Request, groups: Any) -> tuple[dict[str, Any], frozenset[str]]:
    """The arguments that may differ between groups, and the names in p0 and `fixed` that do."""
    named = _in_order(p0, groups, "p0") if isinstance(p0, Mapping) else {}
    found = {
        k: _in_order(getattr(request, k), groups, k) for k in ("fixed", "bounds", "loss_scale")
    }
    own = (k for k, v in (*named.items(), *found["fixed"].items()) if isinstance(v, _Each))
    return found | {"p0": named or p0}, frozenset(own)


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
    is_each = isinstance(value, np.ndarray) and value.shape[:1] == groups.shape
    return _Each(value) if is_each else value


def _pick(value: Any, fits: Array) -> Any:
    if isinstance(value, Mapping):
        return {key: _pick(item, fits) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(_pick(item, fits) for item in value)
    return value.values[fits] if isinstance(value, _Each) else value
