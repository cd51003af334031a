"""What a formula from a file would cost, found before any of it is evaluated."""

import ast
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxlsq.linear.expansion import MOST_COLUMNS

LARGEST = 2.0**63
"""Past this, NumPy leaves whole numbers to Python, whose powers have no end."""
_NUMBERS = (float, complex, np.number, np.ndarray)
_BASES = ("poly", "bs", "cc", "cr", "cs", "hashed")
_COUNTS = ("df", "degree", "levels")


def _bound(node: Any, constants: Mapping[str, Any]) -> float:
    """On the size of any Python integer that it gives; 0 if it gives none, NaN for a sequence."""
    if isinstance(node, ast.Constant | ast.Name):
        value = node.value if isinstance(node, ast.Constant) else constants.get(node.id, 0.0)
        if isinstance(value, int | np.integer):
            return float(max(abs(int(value)), 1))
        return 0 if isinstance(value, _NUMBERS) and np.ndim(value) < 2 else math.nan
    if isinstance(node, ast.List | ast.Tuple | ast.Dict):
        return math.nan
    if not isinstance(node, ast.BinOp):
        if isinstance(node, ast.Call) and ast.unparse(node.func) not in ("I", "abs"):
            return 0
        parts = [_bound(part, constants) for part in ast.iter_child_nodes(node)]
        return sum(parts) + isinstance(node, ast.Compare) + isinstance(node, ast.Invert)
    left, right = _bound(node.left, constants), _bound(node.right, constants)
    if math.isnan(left + right):
        return math.inf
    if not (left and right) or isinstance(node.op, ast.Div):
        return 0
    if isinstance(node.op, ast.Pow):
        return 0 if re.fullmatch(r"-[1-9]\d*", ast.unparse(node.right)) else left**right
    sizes = {ast.Mult: left * right, ast.LShift: left * 2 ** min(right, 64)}
    return sizes.get(type(node.op), left + right)


def _counts(tree: ast.AST, constants: Mapping[str, Any]) -> Iterator[list[float]]:
    """For each basis, the bounds of those arguments that set its number of columns."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and (name := ast.unparse(node.func)) in _BASES:
            counts = node.args[1 : 4 if name == "bs" else 2 : 2]
            counts += [each.value for each in node.keywords if each.arg in _COUNTS]
            yield [_bound(each, constants) for each in counts if ast.unparse(each) != "None"]


def is_modest(tree: ast.AST, constants: Mapping[str, Any]) -> bool:
    """Whether it makes no vast whole number, repeats no list or text, and shows its width."""
    try:
        is_vast = any(_bound(node, constants) >= LARGEST for node in ast.walk(tree))
    except OverflowError:
        return False
    return not is_vast and all(n > 0 for counts in _counts(tree, constants) for n in counts)


def _width(code: str, stored: dict[str, Any]) -> float:
    """About how many columns the bases in a factor are asked for."""
    bases = _counts(ast.parse(code), stored["constants"])
    return math.prod(max(counts, default=1) for counts in bases)


def check_width(stored: dict[str, Any]) -> None:
    """Refuse terms that would make far more columns than the file has coefficients."""
    total = 0.0
    for terms, state in zip(stored["terms"], stored["states"], strict=True):
        for term in terms:
            widths = [_width(code, stored) for code, how in term if how == "python"]
            encodings = (state["encodings"].get(code, (None, {}))[1] for code, _ in term)
            levels = (each["categories"]["levels"] for each in encodings if "categories" in each)
            total += math.prod([*widths, *(len(each[0]["values"]) for each in levels)])
    if total > max(MOST_COLUMNS, 4 * len(stored["names"])):
        raise ValueError(
            f"The file is damaged: its formula would make {total:.0f} columns for "
            f"{len(stored['names'])} coefficients."
        )
