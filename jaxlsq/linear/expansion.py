"""How far a formula would expand, found before any of it is built."""

import ast
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

MOST_TERMS, MOST_COLUMNS = 5_000, 20_000
WIDE, MOST_ENTRIES = 1_000, 2**28
"""A design of more columns than the first may have no more entries than the second: 2 GB."""

# Python's operators of like precedence stand for a formula's.
_OPERATORS = {"+": "|", "-": "^", "*": "+", "/": "-", "in": "-", ":": "*", "**": "**", "^": "**"}


def check_terms(tokens: Sequence[Any], others: int) -> None:
    """`others` is the number of columns that a dot stands for."""
    words: list[str] = []
    before = ""
    for token in tokens:
        word = str(token.token)
        if word.startswith("~"):
            words = []
        elif token.kind is token.Kind.OPERATOR and word != ".":
            words += [_OPERATORS.get(word, "|")] * bool(words and words[-1] not in "|^(")
        elif token.kind is token.Kind.CONTEXT:
            words.append(word)
        else:
            is_power = before in ("**", "^") and word.isdigit()
            words.append(word if is_power else str(others) if word == "." else "1")
        before = word
    try:
        count = _terms(ast.parse(" ".join(words), mode="eval").body)
    except (SyntaxError, RecursionError):
        return  # formulaic says what is wrong; and a long plain sum expands to no more.
    if count > max(MOST_TERMS, others):
        raise ValueError(
            f"The formula would expand to {count:,} terms, and the limit is {MOST_TERMS:,}. Cross "
            "fewer of them, or limit the order, as (a + b + c)**2."
        )


def _terms(node: Any) -> int:
    """At most."""
    if not isinstance(node, ast.BinOp):
        return getattr(node, "value", 1)
    left, right = _terms(node.left), _terms(node.right)
    if isinstance(node.op, ast.Pow):
        return sum(math.comb(left, order) for order in range(1, min(left, right, 64) + 1))
    counts = {ast.Add: left + right + left * right, ast.Mult: left * right, ast.BitXor: left}
    return counts.get(type(node.op), left + right)


def check_columns(
    terms: Any, data: Mapping[str, Any], rows: int, restore: Callable[[str], str]
) -> None:
    """Each category of a factor is a column, and those of an interaction multiply."""

    def levels(factor: Any) -> int:
        name = factor.expr.removeprefix("C(").partition(")")[0].partition(",")[0]
        is_category = name in data and (name != factor.expr or data[name].dtype.kind in "OU")
        return data[name].nunique() if is_category else 1

    widths = {term: math.prod(map(levels, term.factors)) for term in terms}
    total = sum(widths.values())
    if total > MOST_COLUMNS or (total > WIDE and total * rows > MOST_ENTRIES):
        widest = max(widths, key=widths.__getitem__)
        raise ValueError(
            f"The formula would make {total:,} columns of {rows:,} rows, {widths[widest]:,} of "
            f"them for {restore(str(widest))}. The limit is {MOST_COLUMNS:,} columns, and past "
            f"{WIDE:,} it is {MOST_ENTRIES:,} entries. If that is an identifier, leave it out."
        )
