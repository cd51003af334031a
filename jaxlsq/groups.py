"""`fit_groups`: a long table, to one fit for each group of its rows."""

import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.batch.progress import progress_bar
from jaxlsq.models import as_model
from jaxlsq.population.fitting import solve_curves
from jaxlsq.problem import axes
from jaxlsq.problem.build import curve_problem, named_start
from jaxlsq.problem.carried import as_frame
from jaxlsq.problem.data import as_numbers, check_choice, first_position, is_pandas, root_weights
from jaxlsq.problem.integers import kept_whole
from jaxlsq.problem.options import Request, loss_and_sigma
from jaxlsq.problem.priors import Multivariate, as_priors
from jaxlsq.problem.setup import Setup
from jaxlsq.problem.signature import check_names
from jaxlsq.results.fit.groups import GroupsResult
from jaxlsq.results.fit.parts import Part
from jaxlsq.results.fit.result import FitResult
from jaxlsq.results.fit.source import Labels
from jaxlsq.tracing.analysis import resized

FREE_POINTS = 2**16
"""Groups are padded to one length if that at most doubles their points, or gives so few."""
_NOT_FOR_GROUPS = """per_fit_x check traced lengths may_be_short experiments tied_bounds
    held_parts own prefix population""".split()  # noqa: SIM905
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
        sigma: A column, or one number for all rows. Likewise `weights` and `sigma_x`; and
            `groups` is the column of the clusters. `y_cov` is a dict of matrices by key.
        options: As for `fit_many`: `bounds`, `fixed`, `tied`, `shared`, `random`, `loss` and so on.

    Returns:
        A batch in the order of its `groups`. `to_frame()` has a row for each, and `result[key]`
        is one group's fit.
    """
    if unknown := options.keys() - _OPTIONS:
        raise TypeError(f"fit_groups takes no argument {min(unknown)!r}.")
    table = as_frame(table)
    if not len(table):
        raise ValueError("The table is empty: there is nothing to fit.")
    if _is_named_in(model, x):
        x = [x]  # type: ignore[list-item]
    keys = [_column(table, key, "by") for key in (by if isinstance(by, list | tuple) else [by])]
    grouped = table.groupby(keys, dropna=False, observed=True)
    sizes, order = grouped.size(), np.argsort(grouped.ngroup().to_numpy(), stable=True)
    options["loss"], sigma = loss_and_sigma(options.get("loss", "squared"), sigma, weights)
    errors = {"sigma": sigma, "weights": weights}
    by_row = {name: _by_row(table, options.get(name), name) for name in ("sigma_x", "groups")}
    options["priors"] = as_priors(options.get("priors"))
    earlier = (getattr(each, "labels", None) for each in options["priors"])
    if any(each is not None and not each.index.equals(sizes.index) for each in earlier):
        raise ValueError(
            "The fit that is given as priors has other groups than this table, or another order."
        )
    xs, ys, errors, root_weight = _read(table, x, y, errors, options)
    model = as_model(model, xs)
    covariances = _covariances(options.get("y_cov"), sizes)
    if (
        options.get("mask") is not None
        and np.shape(options["mask"]) != sizes.shape
        and not is_pandas(options["mask"])
    ):
        raise ValueError(f"mask must have an entry for each of the {len(sizes)} groups.")
    options.update(errors, missing="omit", per_fit_x=True)
    request = Request(traced=False, **options)
    p0, lengths = request.without_population(p0, "p0"), sizes.to_numpy()
    firsts, all_rows = np.cumsum(lengths) - lengths, []
    start = named_start(model, p0, request)
    given: dict[str, Any] = (
        {"p0": start}
        | {k: getattr(request, k) for k in ("fixed", "bounds", "loss_scale", "priors")}
        | {"mask": options.get("mask"), "x_range": request.x_range}
    )
    given |= {
        k: np.asarray(given[k]) for k in ("mask", "loss_scale") if type(given[k]) in (list, tuple)
    }
    given = {name: _in_order(value, sizes.index, name) for name, value in given.items()}

    def setup_of(
        per_fit_names: frozenset[str], fits: Array, width: int, **more: Any
    ) -> tuple[Setup, Request, Array]:
        """The problem of these groups, and their rows. A short one repeats its last, with no y."""
        real = np.arange(width) < lengths[fits, None]
        rows = order[firsts[fits, None] + np.minimum(np.arange(width), lengths[fits, None] - 1)]
        chosen = given | {name: axes.marked(given[name], per_fit_names) for name in ("p0", "fixed")}
        chosen = _pick(chosen, fits, len(lengths))
        start = chosen.pop("p0") or p0
        if root_weight is not None and root_weight.ndim:
            with np.errstate(divide="ignore"):
                chosen |= (
                    {"weights": root_weight[rows] ** 2}
                    if sigma is None
                    else {"sigma": 1 / root_weight[rows]}
                )
        at = (
            order[firsts[more.pop("borrowed")] + np.arange(width)] + 0 * rows
            if "borrowed" in more
            else rows
        )
        chosen |= jax.tree.map(lambda a: axes.per_fit(a[rows]) if np.ndim(a) else a, by_row)
        if covariances:
            chosen["y_cov"] = np.array([_padded_cov(covariances[fit], width) for fit in fits])
        part = replace(request, **chosen, **more)
        x_rows = {k: v[at] for k, v in xs.items()} if isinstance(xs, dict) else xs[at]
        y_rows = np.where(real, ys[rows], np.nan)
        return (
            curve_problem(model, x_rows, y_rows, start, part, batched=True),
            part,
            np.where(real, rows, -1),
        )

    def decided() -> frozenset[str]:
        """The names with a value for each group, as the longest group shows them."""
        longest, everyone = lengths.argmax(keepdims=True), (len(lengths),)
        if not any(
            axes.could_be_per_fit(k, v, everyone) for k, v in (given["p0"] | given["fixed"]).items()
        ):
            return frozenset()

        def attempt(per_fit_names: frozenset[str]) -> frozenset[str]:
            setup_of(per_fit_names, longest, lengths.max())
            return per_fit_names

        return axes.decide(given["p0"], given["fixed"], everyone, lengths.max(), attempt)

    def padded(per_fit_names: frozenset[str], fits: Array) -> tuple[Setup, Request, Array] | None:
        """These groups as one batch; None if the model can tell, unless the fit is global."""
        width, distinct = lengths[fits].max(), np.unique(lengths[fits], return_index=True)
        if len(distinct[0]) > 1 and callable(p0) and not request.is_global:
            return None
        found = setup_of(per_fit_names, fits, width, may_be_short=width < lengths.max())
        # Errors in x have already needed the model to be pointwise.
        is_pointwise = found[0].has_errors_in_x
        if len(distinct[0]) == 1 or is_pointwise or _cannot_tell(found[0], *distinct):
            return found
        return (
            setup_of(per_fit_names, fits, width, lengths=lengths[fits])
            if request.is_global
            else None
        )

    def batches(per_fit_names: frozenset[str]) -> Iterator[tuple[Array, Setup, Request, Array]]:
        """From the longest groups down, so that a long group costs the others little."""
        left, least, last, may_pad = np.argsort(-lengths, stable=True), 0, 0, True
        while len(left) and lengths[left[0]] >= least:
            is_long = lengths[left] >= lengths[left[0]] / (2 if may_pad else 1)
            is_long |= bool(request.is_global) or (
                may_pad and lengths[left[0]] * len(left) <= FREE_POINTS
            )
            if (found := padded(per_fit_names, fits := np.sort(left[is_long]))) is None:
                may_pad = False
                continue
            yield fits, *found
            problem, last, left = found[0].problem, left[0], left[~is_long]
            least = int(np.sum(problem.data.lower < problem.data.upper, axis=-1).min())
            least -= problem.structure.options.blocks.priors.count
        if len(left):
            # Groups that are too short to fit need only a status, and borrow the last one's x.
            yield left, *setup_of(per_fit_names, left, lengths[last], borrowed=last)

    def solve_parts(report: Callable[[int], Any]) -> Iterator[tuple[Part, FitResult]]:
        for fits, setup, part, rows in batches(decided()):
            all_rows.append(rows)
            result = FitResult.of(setup, solve_curves(setup, part, report))
            yield Part(fits, result._context().copy), result

    with request.precision(), progress_bar(len(sizes), request.progress) as report:
        labels = Labels(x, y, sizes.index)
        found = GroupsResult.gathered((len(sizes),), solve_parts(report), labels=labels)
    found = replace(found, index=table.index, rows=tuple(all_rows))
    return found._of_population(found.population.estimate) if found.population else found


def _covariances(given: Any, sizes: Any) -> list[Array] | None:
    """That of each group's y."""
    if given is None:
        return None
    found = []
    for key, size in sizes.items():
        if isinstance(given, Mapping) and key not in given:
            raise ValueError(f"y_cov has no matrix for the group {key!r}.")
        found.append(as_numbers(given[key] if isinstance(given, Mapping) else given, "y_cov"))
        if found[-1].shape != (size, size):
            raise ValueError(
                f"The group {key!r} has {size} rows, but its y_cov has shape {found[-1].shape}. "
                "Give a dict with a matrix for each group."
            )
    return found


def _padded_cov(cov: Array, width: int) -> Array:
    whole = np.eye(width)
    whole[: len(cov), : len(cov)] = cov
    return whole


def _is_named_in(model: Any, x: Any) -> bool:
    """Whether the model is an expression that calls the column by its name, and not x."""
    if not (isinstance(model, str) and isinstance(x, str)) or x == "x":
        return False
    return bool(re.search(rf"(?<!\w){re.escape(x)}(?!\w)", model))


def _read(
    table: Any, x: Any, y: str, errors: dict[str, Any], options: dict[str, Any]
) -> tuple[Any, Array, dict[str, Any], Array | None]:
    """x, y and the `errors` as numbers, and the root weights. A fault is named by its row."""

    def numbers(name: Any, role: str) -> Array:
        return as_numbers(_column(table, name, role), f"Column {name!r}")

    def of_x(name: Any) -> Array:
        return kept_whole(_column(table, name, "x"), numbers(name, "x"))

    check_choice("missing", missing := options.get("missing", "omit"), ("raise", "omit"))
    xs: Any = {n: of_x(n) for n in x} if isinstance(x, list | tuple) else of_x(x)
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
    root_weight = root_weights(
        **errors,
        unused=gaps if any(map(np.ndim, errors.values())) else False,
        are_trials=getattr(options["loss"], "is_count", False),
    )
    return xs, ys, errors, root_weight


def _by_row(table: Any, value: Any, role: str) -> Any:
    """The column of this name. A number stays one, and a dict has an entry for each part of x."""
    if isinstance(value, Mapping):
        return {key: _by_row(table, item, role) for key, item in value.items()}
    if value is None or (role == "sigma_x" and not isinstance(value, str) and not np.ndim(value)):
        return value
    column = _column(table, value, role)
    return np.asarray(column) if role == "groups" else as_numbers(column, f"Column {value!r}")


def _column(table: Any, name: Any, role: str) -> Any:
    if not isinstance(name, Hashable):
        raise TypeError(f"{role} must be the name of a column, not {type(name).__name__}.")
    if name not in table and name is not None and name in table.index.names:
        return table.index.get_level_values(name)
    check_names(role, [name], table.columns, "columns")
    if table[name].ndim > 1:
        raise ValueError(f"The table has more than one column called {name!r}.")
    return table[name]


def _cannot_tell(setup: Setup, lengths: Array, fits: Array) -> bool:
    """Whether the model provably gives a padded curve the values that it gives the curve itself."""
    problem = setup.problem
    padded = setup.model.trace(setup.per_fit, None, problem.start[fits[-1]], False)
    flags = padded.per_fit
    for length, fit in zip(lengths, fits, strict=True):
        if (expected := resized(padded.program, int(length))) is None:
            return False
        x = jax.tree.map(itemgetter((slice(1), slice(length))), setup.per_fit["x"])
        traced = setup.model.trace(setup.per_fit | {"x": x}, None, problem.start[fit], False)
        if traced.program.outline != expected.outline or traced.per_fit != flags:
            return False
        for is_per_fit, short, long in zip(flags, traced.inputs, padded.inputs, strict=True):
            if not (is_per_fit or np.array_equal(short, long, equal_nan=True)):
                return False
    return True


def _in_order(value: Any, groups: Any, name: str) -> Any:
    """With each Series, within dicts and pairs, as an array in the order of the groups."""
    if isinstance(value, Mapping):
        return {key: _in_order(item, groups, key) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(_in_order(item, groups, name) for item in value)
    if is_pandas(series := axes.bare(value)) and getattr(value, "is_per_fit", True) is True:
        if len(absent := groups.difference(series.index)):
            raise ValueError(f"The Series for {name} has no value for the group {absent[0]!r}.")
        return axes.per_fit(series.reindex(groups).to_numpy())
    return value


def _pick(value: Any, fits: Array, count: int) -> Any:
    """The share of these `fits` in all that has a value for each of the `count` groups."""
    if isinstance(value, Mapping):
        return {key: _pick(item, fits, count) for key, item in value.items()}
    if isinstance(value, Multivariate):
        return value.mapped(lambda array: _pick(array, fits, count))
    if type(value) in (tuple, list):
        return type(value)(_pick(item, fits, count) for item in value)
    if not axes.could_be_per_fit("A value", value, (count,)):
        return value
    return axes.per_fit(np.asarray(axes.bare(value))[fits])
