"""Tests on residuals, as functions of NumPy arrays that hold the observed rows only."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.inference.wald import f_tail, ratio

EPS = np.finfo(float).eps
ROUNDING = 8 * EPS
"""What is under this share of the fitted values is rounding, and says nothing of the noise."""
BLOCK = 4096
"""Rows of an auxiliary regression held at a time."""
DEPENDENT = 1e-9
"""Auxiliary columns are dependent under this share of the largest singular value."""
SHAPIRO_ROWS = 5000
"""Royston's p-value holds up to this many rows; more are sampled, always in the same way."""
WHITE_TERMS = 250
"""Past this many products White's test uses the fitted values, since its cost grows as p⁴."""
MOST_NAMED = 8
"""A finding names this many rows or columns at most."""


class Test(NamedTuple):
    """A test statistic and its p-value; both are NaN where the test cannot be made."""

    statistic: float
    pvalue: float

    def __str__(self) -> str:
        return f"{self.statistic:.4g}, p = {self.pvalue:.3g}"


UNDEFINED = Test(np.nan, np.nan)


def first_few(items: Any, most: int = MOST_NAMED, spell: Callable[[Any], Any] = str) -> str:
    """`a, b and 2 more`."""
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(str(spell(item)) for item in items[:most]) + more


def name_rows(positions: Array, labels: Sequence[Any] | None) -> str:
    """`rows 3, 7 and 2 more`, by label if there are any, else by position from zero."""
    shown = first_few(positions, spell=str if labels is None else labels.__getitem__)
    return f"row{'s' * (len(positions) > 1)} {shown}"


def unit_columns(matrix: Array) -> tuple[Array, Array]:
    """`matrix` with columns of length one, or zero, and the lengths that they had."""
    matrix = np.asarray(matrix, float)
    largest = abs(matrix).max(axis=0, initial=np.finfo(float).tiny)
    scaled = matrix / largest
    length = np.sqrt(np.einsum("ij,ij->j", scaled, scaled))
    scaled /= np.where(length > 0, length, 1)
    return scaled, largest * length


def orthonormal(matrix: Array, cut: float = DEPENDENT) -> Array:
    """An orthonormal basis `(n, rank)` of the columns, whatever their units."""
    left, singular, _ = np.linalg.svd(unit_columns(matrix)[0], full_matrices=False)
    return left[:, : np.sum(singular > cut * singular.max(initial=0))]


def durbin_watson(residuals: Array) -> float:
    return float(ratio(np.sum(np.diff(residuals) ** 2), residuals @ residuals))


def jarque_bera(residuals: Array) -> Test:
    """Every summary has it, and importing scipy.stats would make the first wait a second."""
    centred = residuals - residuals.mean()
    z = ratio(centred, centred.std())
    square = z * z
    statistic = len(z) / 6 * (np.mean(square * z) ** 2 + (np.mean(square * square) - 3) ** 2 / 4)
    return Test(float(statistic), float(np.exp(-statistic / 2)))


def shapiro_wilk(residuals: Array) -> Test:
    from scipy.stats import shapiro

    if len(residuals) > SHAPIRO_ROWS:
        residuals = np.random.default_rng(0).choice(residuals, SHAPIRO_ROWS, replace=False)
    if len(residuals) < 3 or not np.ptp(residuals) > 0:
        return UNDEFINED
    return Test(*map(float, shapiro(residuals / np.ptp(residuals))))


def _variance_test(blocks: Iterable[Array], n: int) -> Test:
    """n·R² of the last column on the others, of which the first is constant, against chi²."""
    from scipy.special import chdtrc

    triangle: Array = None
    for block in blocks:
        triangle = np.linalg.qr(block if triangle is None else np.vstack([triangle, block]), "r")
    # The columns come from an orthonormal basis, so they are on one scale already.
    left, singular, _ = np.linalg.svd(triangle[1:, 1:-1], full_matrices=False)
    left, squares = left[:, singular > DEPENDENT * np.sqrt(n)], triangle[1:, -1]
    if not 0 < left.shape[1] < n - 1:
        return UNDEFINED
    statistic = n * ratio(np.sum((squares @ left) ** 2), squares @ squares)
    return Test(float(statistic), float(chdtrc(left.shape[1], statistic)))


def _standardized(columns: Array) -> Array:
    """Uncorrelated columns of unit variance that, with a constant, span the same space."""
    centred = columns - columns.mean(axis=0)
    varies = np.ptp(columns, axis=0) > 4 * EPS * abs(columns).max(axis=0)
    return orthonormal(centred[:, varies], cut=DEPENDENT**1.4) * np.sqrt(len(columns))


def heteroscedasticity(residuals: Array, columns: Array, *, products: bool) -> Test:
    """Koenker's form of the Breusch-Pagan test on `columns`; with their `products`, White's."""
    z = _standardized(columns)
    first, second = np.triu_indices(z.shape[1] if products else 0)
    if len(first) > WHITE_TERMS:
        return UNDEFINED
    squares = ratio(residuals, abs(residuals).max()) ** 2
    if not np.isfinite(squares).all():
        return UNDEFINED

    def block(rows: slice) -> Array:
        part = z[rows]
        terms = part[:, first] * part[:, second]
        return np.column_stack([np.ones(len(part)), part, terms, squares[rows]])

    return _variance_test((block(slice(i, i + BLOCK)) for i in range(0, len(z), BLOCK)), len(z))


def reset(residuals: Array, basis: Array, fitted: Array, root_weight: Array) -> Test:
    """Ramsey's F test for adding the square and cube of the fitted values to the model."""

    def unexplained(columns: Array) -> Array:
        return columns - basis @ (basis.T @ columns)

    def absorbed(column: Array) -> bool:
        return bool(np.linalg.norm(unexplained(column)) <= DEPENDENT * np.linalg.norm(column))

    # Where it leaves the span as it is, centring keeps powers of a large mean apart.
    centred = fitted - fitted.mean()
    if not abs(centred).max() > ROUNDING * abs(fitted).max():
        return UNDEFINED
    z = centred if absorbed(root_weight) and absorbed(root_weight * fitted) else fitted
    z = z / abs(z).max()
    powers = unit_columns(root_weight[:, None] * np.column_stack([z * z, z * z * z]))[0]
    left, singular, _ = np.linalg.svd(unexplained(powers), full_matrices=False)
    left, residuals = left[:, singular > DEPENDENT], unexplained(residuals)
    added = left.shape[1]
    dof, along = len(z) - basis.shape[1] - added, residuals @ left
    if not added or dof <= 0 or not residuals.any():
        return UNDEFINED
    with np.errstate(divide="ignore"):
        statistic = (along @ along / added) / (np.sum((residuals - left @ along) ** 2) / dof)
    return Test(float(statistic), float(f_tail(statistic, added, dof)))
