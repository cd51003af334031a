"""What the command line says of the model, matched with the table's columns."""

import itertools
import math
import operator
import re
from collections.abc import Collection, Iterable
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from jaxlsq import models
from jaxlsq.cli.table import Table
from jaxlsq.problem.expressions import DEEPEST, LONGEST, names_in
from jaxlsq.problem.patterns import matches

READY = {name: m for name in models.__all__ if isinstance(m := getattr(models, name), models.Model)}
MODELS = ", ".join([*READY, "polynomial(N)", "spline(X0,X1,...)"])
MOST_TERMS = 30
_NAME = (
    r"`([^`]+)`|Q\(['\"]([^'\"]+)['\"]\)"  # a quoted name
    r"|'[^']*'|\"[^\"]*\""  # a string, which is passed over
    r"|(?<![\w.])([^\W\d][\w.]*+)(?!\s*(?:\(|=[^=]))"  # a bare name, unless it is called or set
)


def _items(text: str) -> list[str]:
    """Those between commas, but for the commas within brackets, as in `corr(a,b)`."""
    return [item for item in re.split(r",(?![^()]*\))", text) if item.strip()]


def random(texts: Iterable[str]) -> list[str | tuple[str, ...]]:
    """`ka,cl` for two that are independent, and `ka+cl` for two that correlate."""
    items = (item for text in texts for item in _items(text))
    groups = (tuple(name.strip(" `") for name in item.split("+")) for item in items)
    return [group if len(group) > 1 else group[0] for group in groups]


def assignments(option: str, texts: Iterable[str]) -> dict[str, str]:
    """`a=1,k=2`, perhaps given several times, by name."""
    found: dict[str, str] = {}
    for item in (item for text in texts for item in _items(text)):
        name, equals, value = item.rpartition("=")
        if not equals or not (name := name.strip(" `")):
            raise ValueError(f"{option} takes NAME=VALUE, with a point for decimals, not {item!r}.")
        if name in found:
            raise ValueError(f"{option} names {name!r} twice.")
        found[name] = value.strip()
    return found


def _number(option: str, name: str, text: str) -> float:
    try:
        if not math.isnan(value := float(text)):
            return value
    except ValueError:
        pass
    raise ValueError(f"{option} gives {name} the value {text!r}, which is not a number.")


def values(option: str, texts: Iterable[str]) -> dict[str, float]:
    return {name: _number(option, name, text) for name, text in assignments(option, texts).items()}


def bounds(texts: Iterable[str]) -> dict[str, tuple[float | None, ...]]:
    """`k=0:10,c=0:`, where an empty side has no limit."""
    found = {}
    for name, text in assignments("--bounds", texts).items():
        if len(sides := text.split(":")) != 2:
            raise ValueError(f"--bounds takes NAME=LOW:HIGH, such as {name}=0: or {name}=0:10.")
        found[name] = tuple(_number("--bounds", name, s) if s.strip() else None for s in sides)
    return found


def bounds_of(name: str, bounds: dict[str, Any]) -> tuple[float | None, float | None]:
    """Its own, or those of the longest pattern that matches it."""
    keys = sorted((key for key in bounds if matches(key, name)), key=lambda k: (k == name, len(k)))
    return bounds[keys[-1]] if keys else (None, None)


def limits(text: str | None) -> tuple[float | None, ...] | None:
    """`0.5:` or `0.5:100`, as `--censored` has them."""
    if text is None:
        return None
    if len(sides := text.split(":")) != 2:
        raise ValueError(f"--censored takes LOW:HIGH, such as 0.5: or 0.5:100, not {text!r}.")
    return tuple(_number("--censored", "y", side) if side.strip() else None for side in sides)


def ranges(texts: Iterable[str], variables: Collection[str]) -> Any:
    """`400:600,800:`; with several variables, each range has its name, as in `time=0:10`."""
    found: dict[str, list[tuple[float | None, ...]]] = {}
    # The coordinates of an image have a number before their names.
    keys = {re.sub(r"^\d: ", "", key): key for key in variables}
    for item in (item for text in texts for item in text.split(",")):
        name, _, limits = item.rpartition("=")
        name = name.strip(" `") or (next(iter(keys)) if len(keys) == 1 else "")
        if len(sides := limits.split(":")) != 2:
            raise ValueError(f"--range takes LOW:HIGH, such as 400:600 or 400:, not {item!r}.")
        if name not in keys:
            raise ValueError(f"--range must be NAME=LOW:HIGH for one of {', '.join(keys)}.")
        pair = tuple(_number("--range", name, side) if side.strip() else None for side in sides)
        found.setdefault(keys[name], []).append(pair)
    return (found if len(keys) > 1 else next(iter(found.values()))) if found else None


def within(x_range: Any, columns: dict[str, pd.Series]) -> pd.Series:
    """Which rows are in the `ranges` of these columns."""
    inside = pd.Series(True, next(iter(columns.values())).index)
    each = x_range if isinstance(x_range, dict) else dict.fromkeys(columns, x_range)
    for name, pairs in each.items():
        x = columns[name]
        inside &= np.any([x == x.clip(*pair) for pair in pairs or [()]], axis=0)
    return inside


def priors(texts: Iterable[str]) -> dict[str, tuple[float, ...]]:
    """`k=1.2:0.1`, or with ± or +- between the mean and its standard deviation."""
    found = {}
    for name, text in assignments("--prior", texts).items():
        if len(sides := re.split(r":|±|\+/?-", text)) != 2:
            raise ValueError(f"--prior takes NAME=MEAN:SD, such as {name}=1.2:0.1.")
        found[name] = tuple(_number("--prior", name, side) for side in sides)
    return found


def ties(texts: Iterable[str]) -> dict[str, str]:
    """`b=2*a,c=max(a, b)`: only a comma before a name and an equals sign parts two of them."""
    found: dict[str, str] = {}
    for item in (item for text in texts for item in re.split(r",(?=\s*(?:`[^`]*`|\w+)\s*=)", text)):
        name, equals, expression = item.partition("=")
        if not equals or (name := name.strip(" `")) in found:
            raise ValueError(f"--tie takes NAME=EXPRESSION, once for a name, not {item!r}.")
        found[name] = expression
    return found


def default_start(low: float | None = None, high: float | None = None) -> float:
    """1, or a point inside the bounds if that is not."""
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    if low < 1 < high:
        return 1.0
    if math.isfinite(high - low):
        return (low + high) / 2
    return 2 * low if low >= 1 else high - max(abs(high), 1)


def ready_model(text: str) -> models.Model:
    """`hill`, or `gaussian + gaussian + polynomial(2)`. Parts whose names clash get prefixes."""
    terms = [[name.strip() for name in term.split("*")] for term in text.lower().split("+")]
    names = [name for term in terms for name in term]
    if len(names) > MOST_TERMS:
        raise ValueError(f"--model has {len(names)} parts; the limit is {MOST_TERMS}.")

    def named(name: str) -> models.Model:
        if degree := re.fullmatch(r"polynomial\(([0-9]{1,3})\)", name):
            return models.polynomial(int(degree[1]))
        if knots := re.fullmatch(r"spline\((.*)\)", name):
            return models.spline([_number("--model", "a knot", k) for k in knots[1].split(",")])
        if (key := name.replace("-", "_")) not in READY:
            raise ValueError(
                f"--model has {name!r}, but the models are {MODELS}. "
                'Give an expression as the formula, as in "y ~ a*x + b".'
            )
        return READY[key]

    parts = list(map(named, names))
    every = [name for part in parts for name in part.param_names]
    for i, part in enumerate(parts[:]):
        if any(every.count(name) > 1 for name in part.param_names):
            number = names[: i + 1].count(names[i]) if names.count(names[i]) > 1 else ""
            parts[i] = part.prefixed(f"{part.__name__}{number}_")
    rest = iter(parts)
    return reduce(operator.add, (reduce(operator.mul, [next(rest) for _ in t]) for t in terms))


def sides(formula: str) -> tuple[str | None, str]:
    """Left and right of the `~`, if there is one outside backticks."""
    if len(formula) > LONGEST:
        raise ValueError(f"The formula has {len(formula):,} characters; the limit is {LONGEST:,}.")
    steps = ((mark in "([{") - (mark in ")]}") for mark in re.sub("`[^`]*`", "", formula))
    if max(itertools.accumulate(steps), default=0) > DEEPEST:
        raise ValueError(f"The formula is nested more than {DEEPEST} deep.")
    found = re.fullmatch(r"((?:`[^`]*`|[^`~])*)~(.*)", formula, re.DOTALL)
    return (found[1].strip() or None, found[2].strip()) if found else (None, formula)


def mentioned(formula: str) -> list[str]:
    """The names in a formula that are not functions or keywords of a call."""
    found = ("".join(groups) for groups in re.findall(_NAME, formula + " "))
    return list(dict.fromkeys(filter(None, found)))


def axes(table: Table, y: str | None, x: list[str]) -> tuple[pd.Series, list[int], set[int]]:
    """The response, the columns of x, and those of the response. Two columns need no naming."""
    is_pair, xs = len(table.names) == 2, list(map(table.need, x))
    if not (y or is_pair):
        raise ValueError(f"Say which columns to fit with --x and --y; there are {table.listed()}.")
    values, taken = _response(table, y or ("col1" if xs == [1] else "col2"))
    return values, xs or ([1 if taken == {0} else 0] if is_pair else []), taken


def _response(table: Table, text: str) -> tuple[pd.Series, set[int]]:
    """A column, or an expression of columns such as `log(counts)`; and the columns that it uses."""
    if (i := table.find(text.strip("`"))) is not None or not re.search(r"[-+*/^(]", text):
        i = table.need(text.strip("`"))
        return table.numbers(i).rename(table.names[i]), {i}
    used = {name: table.need(name) for name in names_in(text)}
    columns = pd.DataFrame({name: table.numbers(i) for name, i in used.items()})
    y = pd.Series(models.expression(text, used)(columns), columns.index, name=text)
    if (bad := ~np.isfinite(y) & columns.notna().all(axis=1)).any():
        raise ValueError(f"On line {bad.idxmax()}, {text} is {y[bad.idxmax()]}.")
    return y, set(used.values())


def variables(
    table: Table, text: str, x: int | None, parameters: Collection[str], taken: Collection[int]
) -> dict[str, int]:
    """Which names in an expression are columns. `x` is the column that a bare x stands for."""
    names = [name for name in names_in(text) if name not in parameters]
    found = {name: table.find(name, any_case=False) for name in names}
    if x is not None and "x" in names:
        found["x"] = x
    if all(i is None or i in taken for i in found.values()):
        found = {name: table.find(name) for name in names}
    if columns := {name: i for name, i in found.items() if i is not None and i not in taken}:
        return columns
    raise ValueError(
        f"The expression uses no column to predict from; the columns are {table.listed()}. Put a "
        "name with spaces or symbols in backticks, or write x and pass --x."
    )


def regression_columns(table: Table, formula: str) -> dict[str, Any]:
    """The columns that a regression formula uses, under the names that it gives them."""
    left, right = sides(formula)
    if left is None:
        raise ValueError(f'The formula must have the form "response ~ terms", not {formula!r:.60}.')
    as_categories = re.findall(r"\bC\(\s*(?:`([^`]+)`|([\w.]+))\s*[,)]", right)
    categories, responses = set(map("".join, as_categories)), mentioned(left)
    found = {name: i for name in mentioned(formula) if (i := table.find(name)) is not None}
    for name in mentioned(formula):
        if name not in found and not re.match(
            r"(np|contr)\.|(True|False|None|Treatment|Sum|Poly|Helmert|Diff)$", name
        ):
            table.need(name)
    if re.search(r"(?<![\w.)`])\.(?![\w.])", re.sub("`[^`]*`", "``", right)):
        rest = [i for i in range(len(table.names)) if i not in found.values()]
        found |= {
            table.names[i]: table.need(table.names[i]) for i in rest if table.labels(i).count()
        }

    def column(name: str, i: int) -> pd.Series:
        if name in responses:
            return table.numbers(i)
        try:
            return table.categories(i) if name in categories else table.either(i)
        except ValueError as error:
            raise ValueError(f"{error} If it holds categories, write C({name}).") from None

    return {name: column(name, i) for name, i in found.items()}
