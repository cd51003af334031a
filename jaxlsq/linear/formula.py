"""Formulas, through formulaic.

A formula is the user's own Python. A table is not: every column gets a made-up name before
formulaic sees it, so a column may be called anything, `C`, `1` or a line of code included.
"""

import ast
import re
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from formulaic import Formula, ModelSpec
from formulaic.errors import DataMismatchWarning, FormulaicError
from formulaic.parser.algos import tokenize

from jaxlsq.arrays import Array
from jaxlsq.linear.expansion import check_columns, check_terms
from jaxlsq.problem.carried import as_frame
from jaxlsq.problem.data import as_numbers

ALIAS = re.compile(r"_jaxlsq_(raw|num)(\d+)_")
"""A column as it is, or with its integers as floats, since powers of integers overflow."""
_DATES = ("date", "datetime", "time", "timedelta", "period")
MANY_LEVELS = 20
"""More distinct numbers than this in a text column are likelier measurements than categories."""
PROBE_ROWS = 7


def exp10(x: Array) -> Array:
    """10**x; formulaic's function of this name returns x**10."""
    return 10.0**x


def as_table(table: Any) -> pd.DataFrame:
    """A DataFrame from one, a dict of columns, a record array, or a table with `to_pandas`."""
    is_record = getattr(table, "dtype", np.dtype(float)).names
    if isinstance(table, Mapping):
        table = {
            k: v if isinstance(v, list | tuple) or np.ndim(v) else [v] for k, v in table.items()
        }
    elif not (isinstance(table, pd.DataFrame) or hasattr(table, "to_pandas") or is_record):
        raise TypeError(
            f"A formula needs a DataFrame or a dict of columns, not a {type(table).__name__}."
        )
    return as_frame(table).rename(columns=str)


def column(table: pd.DataFrame, name: str) -> pd.Series:
    """The one column called `name`."""
    if (count := list(table.columns).count(name)) != 1:
        shown = ", ".join(map(repr, table.columns[:20]))
        raise ValueError(f"The table has {count or 'no'} columns called {name!r}; it has {shown}.")
    return table[name]


class _Aliases(ast.NodeTransformer):
    """Replaces the columns in a Python expression, but not functions that share their names."""

    def __init__(self, columns: tuple[str, ...]) -> None:
        self.index = {name: i for i, name in enumerate(columns)}

    def alias(self, name: str, kind: str = "num") -> str:
        if name not in self.index:
            shown = ", ".join(map(repr, list(self.index)[:20]))
            raise ValueError(
                f"The formula uses {name!r}, but the table has only {shown}. "
                "Put a name with spaces or symbols between backticks."
            )
        return f"_jaxlsq_{kind}{self.index[name]}_"

    def rewrite(self, code: str) -> str:
        code = re.sub(r"`([^`]*)`", lambda match: self.alias(match[1]), code)
        return ast.unparse(self.visit(ast.parse(code.strip(), mode="eval")))

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Name | ast.Attribute) and ast.unparse(node) in self.index:
            return ast.Name(self.alias(ast.unparse(node)))
        if not isinstance(node, ast.Call):
            return self.generic_visit(node)
        function, name = node.func, ast.unparse(node.func)
        if name == "Q" and node.args and isinstance(node.args[0], ast.Constant):
            return ast.Name(self.alias(str(node.args[0].value)))
        in_library = name.partition(".")[0] in ("np", "contr")
        # Only the arguments are visited, so the function is taken out meanwhile.
        node.func = ast.Constant(None)
        self.generic_visit(node)
        node.func = (
            function if in_library or isinstance(function, ast.Name) else self.visit(function)
        )
        if name == "C" and node.args and isinstance(first := node.args[0], ast.Name):
            first.id = first.id.replace("_jaxlsq_num", "_jaxlsq_raw")
        return node


@dataclass(frozen=True, eq=False)
class FormulaEncoder:
    """Applies a formula's right side to new data, with the levels and scales of the fit."""

    spec: ModelSpec
    left_spec: ModelSpec
    columns: tuple[str, ...]
    intercept: bool
    names: tuple[str, ...]
    """Of the design's columns, in terms of aliases."""
    context: dict[str, Any]
    probe: pd.DataFrame | None = None
    """If the user gave a context, made-up rows on which its functions can be recognised."""

    @property
    def variables(self) -> list[str]:
        return _variables(self.spec.formula, self.columns)

    def __call__(self, data: Any) -> Array:
        variables, shape = self.variables, None
        if isinstance(data, pd.Series) and set(variables) <= set(data.index):
            data, shape = data.to_dict(), ()
        elif len(variables) == 1 and not isinstance(data, Mapping) and np.ndim(data) <= 1:
            data, shape = {variables[0]: data}, np.shape(data)
        X, spec = self._apply(self.spec, data)
        if tuple(spec.column_names) != self.names:
            raise ValueError("This formulaic makes other columns than the fit had; fit it again.")
        X = X[:, int(self.intercept) :]
        return X if shape is None else X.reshape(*shape, X.shape[-1])

    def response(self, data: Any) -> Array:
        """The left side on new data."""
        return self._apply(self.left_spec, data)[0][:, 0]

    def _apply(self, spec: ModelSpec, data: Any) -> tuple[Array, Any]:
        table = as_table(data)
        known = ~_gaps(table, _variables(spec.formula, self.columns)).any(axis=1)
        return _materialize(spec, table, self.columns, known, self.context)


@dataclass(frozen=True)
class Parsed:
    """A formula applied to its table. Rows that are missing or unused hold NaN."""

    X: Array
    y: Array
    names: tuple[str, ...]
    response: str
    encoder: FormulaEncoder
    gaps: dict[str, Array]
    """For each column that the formula uses, where it is missing."""


def apply_formula(
    text: str,
    table: pd.DataFrame,
    *,
    intercept: bool,
    used: Array,
    reserved: Collection[str],
    context: Mapping[str, Any] | None,
) -> Parsed:
    """Build the design from the `used` rows. `.` stands for the columns that are not `reserved`."""
    columns, context = tuple(table.columns), {"exp10": exp10, **(context or {})}
    formula, code = parse(text, columns, intercept, reserved)
    variables = _variables([*formula.lhs, *formula.rhs], columns)
    gaps = _gaps(table, variables)
    known = used & ~gaps.any(axis=1)
    if not known.any():
        raise ValueError(f"No row of the table has a value for each of {', '.join(variables)}.")
    if not known.all() and re.search(r"\blag\(", code):
        raise ValueError("lag() would skip over the rows left out; add a lagged column instead.")
    y, left_spec = _materialize(ModelSpec(formula=formula.lhs), table, columns, known, context)
    X, spec = _materialize(ModelSpec(formula=formula.rhs), table, columns, known, context)
    if y.shape[1] != 1 or left_spec.factor_contrasts:
        raise TypeError(f"The left side of {text!r} must be one column of numbers.")
    has_intercept = spec.column_names[:1] == ("Intercept",)
    probe = (
        _probe(table.loc[known, variables])
        if any(f is not exp10 for f in context.values())
        else None
    )
    names = tuple(spec.column_names)
    return Parsed(
        X[:, int(has_intercept) :],
        y[:, 0],
        tuple(unaliased(name, columns) for name in names[int(has_intercept) :]),
        unaliased(left_spec.column_names[0], columns),
        FormulaEncoder(spec, left_spec, columns, has_intercept, names, context, probe),
        dict(zip(variables, gaps.T, strict=True)),
    )


def _probe(table: pd.DataFrame) -> pd.DataFrame:
    """Values from all over each column's range. They are sorted apart, so they are no one's row."""

    def spread(values: pd.Series) -> pd.Series:
        places = np.linspace(0, len(values) - 1, PROBE_ROWS).astype(int)
        ordered = values.sort_values() if values.dtype.kind in "biufmM" else values
        return ordered.iloc[places].reset_index(drop=True)

    return pd.DataFrame({name: spread(values) for name, values in table.items()})


def parse(
    text: str, columns: tuple[str, ...], intercept: bool, reserved: Collection[str]
) -> tuple[Any, str]:
    """The formula in terms of aliases, parsed and as text."""
    aliases = _Aliases(columns)
    try:
        code = " ".join(_rewrite(token, aliases) for token in tokenize(text))
        left = ALIAS.findall(code.partition("~")[0])
        taken = {*reserved, *(columns[int(i)] for _, i in left)}
        free = [aliases.alias(name) for name in columns if name not in taken]
        check_terms(list(tokenize(text)), len(free))
        context = {"__formulaic_variables_available__": free}
        formula: Any = Formula(code if intercept else f"{code} - 1", _context=context)
    except (FormulaicError, SyntaxError) as error:
        cause = unaliased(str(error).splitlines()[0], columns)
        raise ValueError(f"Cannot read the formula {text!r}: {cause}") from None
    if not hasattr(formula, "lhs") or isinstance(formula.rhs, tuple):
        raise ValueError(f"The formula {text!r} must have the form 'response ~ terms'.")
    return formula, code


def _rewrite(token: Any, aliases: _Aliases) -> str:
    if token.kind is token.Kind.PYTHON:
        return "{" + aliases.rewrite(token.token) + "}"
    if token.kind is token.Kind.NAME:
        return aliases.alias(token.token)
    return str(token.token)


def unaliased(text: str, columns: tuple[str, ...]) -> str:
    return ALIAS.sub(lambda match: columns[int(match[2])], text)


def _aliases_in(terms: Any) -> list[re.Match[str]]:
    factors = [factor.expr for term in terms for factor in term.factors]
    return list({match[0]: match for match in ALIAS.finditer(" ".join(factors))}.values())


def _variables(terms: Any, columns: tuple[str, ...]) -> list[str]:
    return list(dict.fromkeys(columns[int(match[2])] for match in _aliases_in(terms)))


def _gaps(table: pd.DataFrame, variables: list[str]) -> Array:
    """`(n, variables)`: where a value is missing."""
    flags = [column(table, name).isna().to_numpy() for name in variables]
    return np.array(flags, bool).reshape(len(variables), len(table)).T


def _refuse_stray_words(name: str, values: pd.Series) -> None:
    """One typo must not silently turn a column of measurements into as many categories."""
    levels = pd.Series(values.unique())
    words = levels[pd.to_numeric(levels, errors="coerce").isna()]
    if len(levels) > MANY_LEVELS and 0 < len(words) < len(levels) / 10:
        raise TypeError(
            f"Column {name!r} is mostly numbers but holds {words.iloc[0]!r}. Mend that, or wrap "
            "the column in C(...) if it does hold categories."
        )


def _materialize(
    spec: ModelSpec, table: pd.DataFrame, columns: tuple[str, ...], known: Array, context: Any
) -> tuple[Array, Any]:
    """The matrix `(n, k)` of one side, NaN outside the `known` rows, and the fitted spec."""
    bare = {factor.expr for term in spec.formula for factor in term.factors}  # type: ignore[union-attr]
    data, states = {}, spec.encoder_state.items()
    categorical = {name for name, (kind, _) in states if kind.value == "categorical"}
    for match in _aliases_in(spec.formula):
        name = columns[int(match[2])]
        values = column(table, name)[known].infer_objects().reset_index(drop=True)
        if match[0] in categorical and values.dtype.kind in "iuf":
            # New data may hold the categories of the fit as plain numbers.
            values = values.astype("category")
        elif (
            match[0] in bare
            and pd.api.types.infer_dtype(values) in _DATES
            and values.dtype == object
        ):
            raise TypeError(
                f"Column {name!r} holds dates. Subtract an origin and divide by a unit to get "
                "numbers, or wrap the column in C(...) for a category a day."
            )
        if isinstance(values.dtype, pd.CategoricalDtype):
            values = values.cat.remove_unused_categories()
        elif pd.api.types.infer_dtype(values) == "decimal":
            values = values.astype(float)
        elif values.dtype.kind in "OSUT":
            values = values.astype(object)
            if match[0] in bare:
                _refuse_stray_words(name, values)
        elif match[0] in bare or (match[1] == "num" and values.dtype.kind in "iuf"):
            values = pd.Series(as_numbers(values, f"Column {name!r}"))
        data[match[0]] = values
    if not spec.encoder_state:
        check_columns(
            spec.formula, data, int(np.count_nonzero(known)), partial(unaliased, columns=columns)
        )
    dropped: set[int] = set()
    frame = pd.DataFrame(data, index=pd.RangeIndex(np.count_nonzero(known)))
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            # formulaic would treat a level that it has not seen as the reference level.
            warnings.simplefilter("error", DataMismatchWarning)
            matrix = spec.update(output="numpy").get_model_matrix(frame, context, dropped)
    except DataMismatchWarning as warning:
        levels = re.search(r"\{.*\}", str(warning), re.DOTALL)
        raise ValueError(
            f"The fit has no coefficient for the categories {levels[0] if levels else warning}."
        ) from None
    except FormulaicError as error:
        raise ValueError(f"Cannot apply the formula: {unaliased(str(error), columns)}") from None
    values = as_numbers(np.asarray(matrix), "The formula's terms")
    full = np.full((len(table), values.shape[1]), np.nan, values.dtype)
    full[np.delete(np.flatnonzero(known), list(dropped))] = values
    return full, matrix.model_spec
