"""Wald tests of linear restrictions on a regression's coefficients, and reading them."""

import ast
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxlsq.arrays import Array, namespace
from jaxlsq.inference.covariance import rank_cut
from jaxlsq.inference.diagnostics_tests import orthonormal, unit_columns
from jaxlsq.inference.wald import f_tail, ratio, row_norms

SAME = 1e-6
"""Two fits' data, or two spaces of columns, are the same if they agree to this share."""
REDUNDANT_POWER = 0.7
"""A restriction repeats the others if it adds under eps to this, as a share of the largest."""


class FTest(NamedTuple):
    """An F statistic with its p-value and both degrees of freedom."""

    statistic: float
    pvalue: float
    dof_num: float
    dof_den: float


def quadratic_form(gap: Array, spread: Array) -> tuple[Array, Array]:
    """`gap @ pinv(spread @ spread.T) @ gap` and the rank of `spread` `(*batch, m, k)`."""
    xp = namespace(gap, spread)
    spread = xp.where(xp.isfinite(spread), spread, 0.0)
    left, singular, _ = xp.linalg.svd(spread, full_matrices=False)
    kept = singular > np.finfo(spread.dtype).eps ** REDUNDANT_POWER * singular[..., :1]
    along = (gap[..., None, :] @ left)[..., 0, :] / xp.where(kept, singular, np.inf)
    return (along**2).sum(-1), kept.sum(-1)


def read_restrictions(given: Any, values: Any, names: Sequence[str]) -> tuple[Array, Array]:
    """R `(k, p)` and q `(k,)` of `R @ params = q`. Text is parsed, never run."""
    if isinstance(given, str):
        given = [given]
    if isinstance(given, list | tuple) and given and all(isinstance(text, str) for text in given):
        given = dict(zip(given, np.broadcast_to(values, len(given)), strict=True))
    if isinstance(given, Mapping):
        parts = [(_parse(text, names), value) for text, value in given.items()]
        matrix = np.vstack([rows for (rows, _), _ in parts])
        return matrix, np.hstack([constant + value for (_, constant), value in parts])
    matrix = np.atleast_2d(np.asarray(given, float))
    if matrix.shape[1:] != (len(names),) or np.shape(values) not in ((), matrix.shape[:1]):
        raise ValueError(
            f"The restrictions have shape {matrix.shape} and values {np.shape(values)}, but must "
            f"be (k, {len(names)}) and (k,)."
        )
    return matrix, np.broadcast_to(np.asarray(values, float), len(matrix))


def _parse(text: str, names: Sequence[str]) -> tuple[Array, Array]:
    """R and q of `"a = b, 2*c = -1"`. formulaic's parser for these cannot read `= -1`."""
    place = {name: i for i, name in enumerate(names)}
    known = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    code = re.sub(
        rf"`({known})`|(?<![\w.])({known})(?![\w.])", lambda m: f"_{place[m[1] or m[2]]}", text
    )

    def linear(node: ast.expr) -> Array:
        """The multiple of each parameter, and then the constant."""
        match node:
            case ast.Name(name) if re.fullmatch(r"_\d+", name):
                return 1.0 * (np.arange(len(names) + 1) == int(name[1:]))
            case ast.Constant(int(value) | float(value)):
                return np.append(np.zeros(len(names)), float(value))
            case ast.UnaryOp(ast.UAdd() | ast.USub() as sign, operand):
                return linear(operand) * (-1 if isinstance(sign, ast.USub) else 1)
            case ast.BinOp(left, op, right):
                a, b = linear(left), linear(right)
                if isinstance(op, ast.Add | ast.Sub):
                    return a + b if isinstance(op, ast.Add) else a - b
                if isinstance(op, ast.Mult) and not (a[:-1].any() and b[:-1].any()):
                    return a * b[-1] if a[:-1].any() else b * a[-1]
                if isinstance(op, ast.Div) and b[-1] and not b[:-1].any():
                    return a / b[-1]
        raise SyntaxError

    rows: list[Array] = []
    try:
        for clause in code.split(","):
            sides = [linear(ast.parse(s.strip(), mode="eval").body) for s in re.split("=+", clause)]
            rows.extend(-np.diff(sides, axis=0) if len(sides) > 1 else sides)
    except SyntaxError:
        shown = ", ".join(names[:20])
        raise ValueError(f"Cannot read {text!r} as linear equations in {shown}.") from None
    return np.array(rows)[:, :-1], -np.array(rows)[:, -1]


def wald_test(matrix: Array, gap: Array, spread: Array, dof: Array) -> FTest:
    """The F test that `gap` `(k,)`, with covariance factor `spread`, is zero."""
    matrix, gap, spread = (np.asarray(array, float) for array in (matrix, gap, spread))
    balanced, lengths = unit_columns(unit_columns(matrix)[0].T)
    basis = orthonormal(balanced.T)
    miss, count = gap / np.where(lengths > 0, lengths, 1), basis.shape[1]
    if not count or np.linalg.norm(miss - basis @ (basis.T @ miss)) > SAME * np.linalg.norm(miss):
        raise ValueError("The restrictions contradict each other, or restrict nothing.")
    errors = row_norms(spread)
    form, rank = quadratic_form(ratio(gap, errors), ratio(spread, errors[:, None]))
    f = form / count if rank == count else np.nan
    return FTest(float(f), float(f_tail(np.float64(f), count, float(dof))), count, float(dof))


def spans(big: Array, small: Array) -> bool:
    """Whether the columns of `small` are combinations of those of `big`."""
    basis = orthonormal(np.asarray(big, float), rank_cut())
    columns = unit_columns(np.asarray(small, float))[0]
    return bool((row_norms((columns - basis @ (basis.T @ columns)).T) < SAME).all())
