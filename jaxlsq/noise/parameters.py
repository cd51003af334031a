"""The parameters that a noise reads. They are among the fit's, but the model need not see them.

A point is one row of the linearised problem, or three in `serial.py`. It has `cross` entries in
the columns of the noise's parameters. What is left of the point's score and information concerns
those parameters alone, so it is summed over the points, and the sum is factorised as a few rows.

A noise is written in *coordinates* in which its likelihood is nearly quadratic, and the solver
steps in those. A deviation's is its square, so that zero is a bound like any other.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Literal, NamedTuple

import jax
import numpy as np

from jaxlsq.arrays import Array, namespace, row_by_row

Coordinate = Literal["plain", "square", "log"]
LEAST_BEND = 0.1
"""A step assumes at least this share of the sizes of the points' curvatures, which may cancel."""
DEPENDENT = 100
"""A pivot under so many roundings of its diagonal is zero."""


class Parameter(NamedTuple):
    name: str
    coordinate: Coordinate = "plain"
    low: float | None = None
    high: float | None = None
    place: int = -1
    """Among the free parameters; or, after those, among the tied values that have priors."""
    is_fixed: bool = False
    is_stepped: bool = False
    """Whether the solver can step in its coordinate, since only the noise reads it."""


class DataSizes:
    """Those `(B,)` of a block's data, which are found only if a start needs them."""

    def __init__(self, y: Array, weight: Array) -> None:
        self._y, self._weight = y, weight

    @property
    def y(self) -> Array:
        """Its root mean square."""
        xp, y = namespace(self._y), self._y
        y = y if y.dtype == self._weight.dtype else y.astype(self._weight.dtype)
        if xp is np and not np.isnan(found := np.einsum("ij,ij->i", y, y)).any():
            return np.sqrt(found / y.shape[1])
        return xp.sqrt(xp.nansum(y**2, axis=1) / (y == y).sum(axis=1))

    @cached_property
    def floor(self) -> Array:
        """The end of the range of y that is nearer to zero. Anything smaller is noise."""
        xp, y = namespace(self._y, self._weight), self._y
        if self._weight.shape[-1] > 1 or y.dtype.kind != "f":
            y = xp.where(self._weight != 0, y, np.nan)
        if xp is np:
            return row_by_row(_nearer_end, y)
        return xp.minimum(abs(xp.nanmin(y, axis=1)), abs(xp.nanmax(y, axis=1)))

    @property
    def sigma(self) -> Array:
        """By way of the weights."""
        return ((self._weight**2).sum(axis=-1) / (self._weight != 0).sum(axis=-1)) ** -0.5


def _nearer_end(y: np.ndarray) -> np.ndarray:
    # NumPy is several times faster with the fits along the last axis.
    return np.minimum(abs(np.fmin.reduce(y := y.T.copy())), abs(np.fmax.reduce(y)))


def to_coordinate(coordinate: Coordinate, value: Array) -> Array:
    if coordinate == "plain":
        return value
    return value**2 if coordinate == "square" else namespace(value).log(value)


def from_coordinate(coordinate: Coordinate, value: Array) -> Array:
    """A root has no slope at zero, and is given none."""
    if coordinate == "plain":
        return value
    xp = namespace(value)
    if coordinate == "log":
        return xp.exp(value)
    return xp.where(value == 0, 0, xp.sqrt(xp.where(value == 0, 1, value)))


def coordinate_slope(coordinate: Coordinate, value: Array) -> Array:
    if coordinate == "plain":
        return 1.0
    return 2 * value if coordinate == "square" else 1 / value


class Row(NamedTuple):
    """One more for each point, which reads the model there and at the point before."""

    residual: Array
    factor: Array
    lag: Array
    """What multiplies the model's weighted slopes at those two."""
    cross: tuple[Array, ...]


class NoiseScores(NamedTuple):
    """What each point says of the q parameters of its noise. Each entry is an array of points."""

    score: tuple[Array, ...]
    """The slopes of half the cost."""
    cross: tuple[Array, ...]
    """The entries of the point's own row."""
    information: tuple[tuple[Array, ...], ...]
    """The lower triangle, row by row, of what that row leaves out."""
    coupling: tuple[Array, ...] = ()
    """If the information is the observed one: the `cross` entries, which a step does without."""
    lag: Array | None = None
    """If the noise is serial: as `Row.lag`, for the point's own row."""
    rows: tuple[Row, ...] = ()

    def scaled(self, root: Array) -> "NoiseScores":
        """With its rows multiplied by this."""
        return NoiseScores(
            tuple(each * root**2 for each in self.score),
            tuple(each * root for each in self.cross),
            tuple(tuple(each * root**2 for each in row) for row in self.information),
            tuple(each * root for each in self.coupling),
            *jax.tree.map(lambda each: each * root, (self.lag, self.rows)),
        )

    def left(self, residual: Array) -> tuple[Array, ...]:
        """The scores that are not in each point's row, which has this `residual`."""
        found = self.score
        for cross, times in [(self.cross, residual), *((r.cross, r.residual) for r in self.rows)]:
            found = tuple(a - b * times for a, b in zip(found, cross, strict=True))
        return found

    def summed(self, residual: Array) -> "SummedScores":
        diagonal = [row[-1] for row in self.information] * bool(self.coupling)
        return SummedScores(
            tuple(each.sum(axis=-1) for each in self.left(residual)),
            tuple(tuple(each.sum(axis=-1) for each in row) for row in self.information),
            tuple(abs(each).sum(axis=-1) for each in diagonal),
        )


class SummedScores(NamedTuple):
    """The sums over the points of what their own rows leave out."""

    score: tuple[Array, ...]
    information: tuple[tuple[Array, ...], ...]
    sizes: tuple[Array, ...]
    """If the information may be negative: the sums of the sizes of its diagonal's terms."""

    def rows(self) -> list[Array]:
        """Cholesky's q rows, as the column `(..., q)` of each parameter and then the residual's."""
        xp, size = namespace(*self.score), len(self.score)
        eps, zero = float(np.finfo(self.score[0].dtype).eps), xp.zeros_like(self.score[0])
        work = [[*row] for row in (*self.information, self.score)]
        for i, total in enumerate(self.sizes):
            work[i][i] = xp.maximum(abs(work[i][i]), LEAST_BEND * total)
        floors = [DEPENDENT * eps * work[i][i] for i in range(size)]
        for j in range(size):
            pivot = xp.where(abs(work[j][j]) < floors[j], 0, abs(work[j][j]))
            inverse = xp.where(pivot == 0, 0, 1 / xp.sqrt(xp.where(pivot == 0, 1, pivot)))
            work[j][j] = pivot
            for i in range(j, size + 1):
                work[i][j] = work[i][j] * inverse
                for k in range(j + 1, min(i + 1, size)):
                    work[i][k] = work[i][k] - work[i][j] * work[k][j]
        return [xp.stack([*row, *[zero] * (size - len(row))], axis=-1) for row in work]


class NoiseValues(NamedTuple):
    """The parameters of all the noises, in their coordinates, at some of the fit's parameters."""

    values: Array
    """`(..., Q)`."""
    places: tuple[int | None, ...]
    slopes: tuple[Array, ...]
    """Of each: `(...)` by the parameter at its place; or, if it has none, `(..., p)` by all."""

    def added(self, columns: Array, entries: Sequence[Array]) -> Array:
        """Columns `(..., p, m)` with `entries` `(..., m)`, one for each of these parameters."""
        xp, numbers = namespace(columns, *entries), np.arange(columns.shape[-2])[:, None]
        for place, slope, entry in zip(self.places, self.slopes, entries, strict=True):
            if place is None:
                columns = columns + slope[..., None] * entry[..., None, :]
            else:
                entry = entry if type(slope) is float else entry * slope[..., None]
                columns = xp.where(numbers == place, columns + entry[..., None, :], columns)
        return columns

    def rows(self, rests: Sequence[SummedScores], size: int) -> Array:
        """`(..., p + 1, Q)`: the columns of all the `rests`' rows, with the residual's last."""
        each, found, first = [rest.rows() for rest in rests], [], 0
        xp = namespace(*each[0])
        for *columns, residual in each:
            ours = slice(first, first := first + len(columns))
            blank = xp.zeros((*residual.shape[:-1], size, len(columns)), residual.dtype)
            some = NoiseValues(None, self.places[ours], self.slopes[ours])
            found.append(xp.concatenate([some.added(blank, columns), residual[..., None, :]], -2))
        return xp.concatenate(found, axis=-1)
