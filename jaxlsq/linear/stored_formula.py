"""A fitted formula as plain values, and back.

formulaic gives the text of a term to `eval`. So text from a file gets there only if it is
arithmetic on the columns with the functions listed here, or if the user has passed it again.
"""

import ast
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from formulaic import ModelSpec
from formulaic.formula import SimpleFormula
from formulaic.parser.types import Factor, Term

from jaxlsq.linear.formula import ALIAS, FormulaEncoder, exp10, parse, unaliased
from jaxlsq.linear.stored_cost import check_width, is_modest
from jaxlsq.saving.estimates import is_plain
from jaxlsq.saving.labels import describe_index, index_of

_CONTRASTS = ("base", "treatment", "sum", "helmert", "diff", "poly", "SAS", "custom")
_ARITHMETIC = frozenset(
    {
        *("C", "I", "bs", "cc", "cr", "cs", "poly", "center", "scale", "standardize", "lag"),
        *("log", "log2", "log10", "exp", "exp2", "exp10", "abs", "hashed"),
        *("Treatment", "Sum", "Helmert", "Diff", "Poly"),
        *(f"contr.{name}" for name in _CONTRASTS),
        *(f"np.{name}" for name in ("pi", "e", "inf", "where", "clip", "round", "sinc")),
        *(f"np.{name}" for name, value in vars(np).items() if isinstance(value, np.ufunc)),
    }
)
_SYNTAX = (ast.Constant, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Call, ast.List, ast.Tuple)
_OPERATORS = (ast.operator, ast.unaryop, ast.cmpop, ast.Load)
_QUOTING = frozenset('"\\`')
"""formulaic pastes a term between quotes into more code, which these could break out of."""
SAME_WITHIN = 1e-6
"""Of a column's largest value. It allows for a function in float32, on another machine."""


def _is_arithmetic(code: str, constants: Mapping[str, Any]) -> bool:
    def is_allowed(node: ast.AST) -> bool:
        if isinstance(node, ast.Name | ast.Attribute):
            name = ast.unparse(node)
            is_value = isinstance(node, ast.Name) and (name in constants or ALIAS.fullmatch(name))
            return bool(is_value) or name in _ARITHMETIC
        if isinstance(node, ast.keyword):
            return not (node.arg or "_").startswith("_") and is_allowed(node.value)
        parts = ast.iter_child_nodes(node)
        return isinstance(node, (*_SYNTAX, *_OPERATORS, ast.Dict)) and all(map(is_allowed, parts))

    try:
        tree = ast.parse(code, mode="eval").body
        is_text_safe = _QUOTING.isdisjoint(code + ast.unparse(tree))
        return is_text_safe and is_allowed(tree) and is_modest(tree, constants)
    except (SyntaxError, RecursionError):
        return False


def _terms(formula: Any) -> list[list[tuple[str, str]]]:
    return [[(each.expr, each.eval_method.value) for each in term.factors] for term in formula]


def _code(terms: Any) -> list[str]:
    """That of the factors which are not columns or numbers."""
    factors = (factor for side in terms for term in side for factor in term)
    return [code for code, method in factors if method not in ("lookup", "literal")]


def _with_levels(state: dict[Any, Any], change: Callable[[Any], Any]) -> dict[Any, Any]:
    """The state of a factor's encoding. Its contrasts are made again from the term's text."""
    return {
        key: change(value) if key == "categories" else _with_levels(value, change)
        for key, value in state.items()
        if key != "contrasts"
    }


def _describe_state(spec: ModelSpec) -> dict[str, Any]:
    def levels(categories: list[Any]) -> Any:
        return describe_index(pd.Index(categories))

    encodings = spec.encoder_state.items()
    return {
        "transforms": spec.transform_state,
        "encodings": {k: (kind.value, _with_levels(v, levels)) for k, (kind, v) in encodings},
    }


def _spec_of(terms: Any, state: dict[str, Any]) -> ModelSpec:
    made = [Term(Factor(code, eval_method=method) for code, method in term) for term in terms]
    encodings = {
        name: (Factor.Kind(kind), _with_levels(each, lambda levels: list(index_of(levels))))
        for name, (kind, each) in state["encodings"].items()
    }
    formula = SimpleFormula(made, _ordering="none")
    return ModelSpec(formula, transform_state=state["transforms"], encoder_state=encodings)


def _on_probe(encoder: FormulaEncoder) -> np.ndarray | None:
    """Both sides of the formula; None if it does not apply to these rows."""
    try:
        return np.column_stack([encoder.response(encoder.probe), encoder(encoder.probe)])
    except ValueError:
        return None


def _check(encoder: FormulaEncoder) -> dict[str, Any] | None:
    if encoder.probe is None or (values := _on_probe(encoder)) is None:
        return None
    columns = {name: describe_index(pd.Index(each)) for name, each in encoder.probe.items()}
    return {"probe": columns, "values": values}


def describe(encoder: "FormulaEncoder | _Unusable") -> dict[str, Any]:
    if isinstance(encoder, _Unusable):
        return encoder.stored
    specs = encoder.left_spec, encoder.spec
    terms, states = [_terms(spec.formula) for spec in specs], [*map(_describe_state, specs)]
    nodes = (node for code in _code(terms) for node in ast.walk(ast.parse(code)))
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    own = {k: v for k, v in encoder.context.items() if k in used and v is not exp10}
    functions = [name for name, value in own.items() if not is_plain(value)]
    return {
        "terms": terms,
        "states": states if is_plain(states) else None,
        "constants": {name: value for name, value in own.items() if is_plain(value)},
        "functions": functions,
        "check": _check(encoder) if functions else None,
        **{name: getattr(encoder, name) for name in ("columns", "intercept", "names")},
    }


@dataclass(frozen=True, eq=False)
class _Unusable:
    """In place of an encoder that cannot be made, so that the rest of the result can."""

    stored: dict[str, Any]
    why: str

    def __call__(self, _: Any) -> Any:
        raise ValueError(self.why)

    response = __call__


def _is_same(formula: str, stored: dict[str, Any]) -> bool:
    """Whether it has every stored term. A dot, or its intercept, may have stood for fewer."""
    parsed = parse(formula, stored["columns"], True, ())[0]
    pairs = zip(stored["terms"], map(_terms, (parsed.lhs, parsed.rhs)), strict=True)
    return all(term in given for side, given in pairs for term in side)


def encoder_of(stored: dict[str, Any], formula: Any, context: Mapping[str, Any] | None) -> Any:
    """`formula` and `context` are the user's, if they have been passed again."""
    columns, constants = stored["columns"], stored["constants"]
    if formula is not None and not (isinstance(formula, str) and _is_same(formula, stored)):
        raise ValueError("The model is not the formula that was fitted.")
    if stored["states"] is None:
        return _Unusable(stored, "A transform in the formula has a state that no file can hold.")
    foreign = [code for code in _code(stored["terms"]) if not _is_arithmetic(code, constants)]
    if absent := [name for name in stored["functions"] if name not in (context or {})]:
        lack = f"The formula used {absent[0]}. Pass the formula to load again, with its context."
        return _Unusable(stored, lack)
    if foreign and formula is None:
        code = unaliased(foreign[0], columns)
        return _Unusable(stored, f"{code} is code. Pass the formula to load again, as model.")
    if formula is None:
        check_width(stored)
    left, right = map(_spec_of, stored["terms"], stored["states"])
    context = {"exp10": exp10, **(context if formula and context else {}), **constants}
    check = stored.get("check")
    probe = check and pd.DataFrame({name: index_of(each) for name, each in check["probe"].items()})
    made = FormulaEncoder(
        right, left, columns, stored["intercept"], stored["names"], context, probe
    )
    if check and not _agree(_on_probe(made), check["values"]):
        raise ValueError(
            f"The context is not the one that was fitted: {' or '.join(stored['functions'])} gives "
            "other values."
        )
    return made


def _agree(now: np.ndarray | None, then: np.ndarray) -> bool:
    size = abs(np.where(np.isfinite(then), then, 0)).max(axis=0)
    return now is not None and np.allclose(now, then, 0, SAME_WITHIN * size, equal_nan=True)
