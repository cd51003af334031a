"""The data of a regression, as its solvers read it and as its result keeps it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxlsq.arrays import Array, namespace
from jaxlsq.results.pytree import STATIC, result_type

INTERCEPT = "Intercept"


@dataclasses.dataclass(frozen=True)
class Schema:
    """What is known about the data besides its numbers."""

    columns: tuple[str, ...]
    intercept: bool
    encode: Callable[[Any], Array]
    """Turns new data, as the user holds it, into predictors `(*points, q)`."""
    response: str = "y"
    weighted: bool = False
    labels: Sequence[Any] | None = dataclasses.field(default=None, compare=False)
    """The index of a pandas table."""
    missing: Array = dataclasses.field(default=(), compare=False)
    """The positions of the rows left out for missing values."""
    variable: tuple[str, Array] | None = dataclasses.field(default=None, compare=False)
    """The name and values of the only variable in a formula, to plot against."""

    @property
    def names(self) -> tuple[str, ...]:
        return (INTERCEPT,) * self.intercept + self.columns

    @property
    def bare(self) -> "Schema":
        """Without names and labels, so that they cause no recompiling."""
        return Schema(("",) * len(self.columns), self.intercept, np.asarray)


@result_type
class Rows:
    """Predictors, response and weights. A row that is left out stays in place with zero weight."""

    schema: Schema = dataclasses.field(metadata=STATIC)
    X: Array
    """`(n, q)` or `(*batch, n, q)`, without a column for the intercept. None if not saved."""
    y: Array
    """`(*batch, n)`."""
    root_weight: Array
    """`(n,)` or `(*batch, n)`: the square roots of the weights."""
    groups: Array | None = None
    """`(n,)`: the code of each row's cluster."""
    omit: bool = dataclasses.field(default=False, metadata=STATIC)
    """Whether rows with NaN are yet to be given zero weight, which a large batch puts off."""

    def replace(self, **changes: Any) -> "Rows":
        return dataclasses.replace(self, **changes)

    def checked(self) -> "Rows":
        if self.y is None:
            raise ValueError("This needs the data, and the result was saved without them.")
        return self

    def complete(self) -> "Rows":
        """These rows, with zero weight on any that is to be omitted."""
        if not self.omit:
            return self
        xp = namespace(self.X, self.y, self.root_weight)
        gaps = xp.isnan(self.y) | xp.isnan(self.X).any(axis=-1)
        return self.replace(root_weight=xp.where(gaps, 0.0, self.root_weight), omit=False)

    def take(self, index: Any) -> "Rows":
        """Some of the rows."""
        return self.replace(
            X=self.X[..., index, :],
            y=self.y[..., index],
            root_weight=self.root_weight[..., index],
            groups=None if self.groups is None else self.groups[index],
        )

    def weigh(self, values: Array) -> Array:
        """`values` `(*batch, n)` times the root weights; zero, never NaN, in rows left out."""
        if (
            isinstance(self.root_weight, np.ndarray)
            and self.root_weight.ndim == 1
            and (self.root_weight == 1).all()
        ):
            return values
        return (
            namespace(values, self.root_weight).where(self.root_weight == 0, 0.0, values)
            * self.root_weight
        )

    def mean(self, values: Array) -> Array:
        """The weighted mean `(*batch,)` of `values` `(*batch, n)`."""
        return namespace(values, self.root_weight).vecdot(self.weigh(values), self.root_weight) / (
            self.root_weight**2
        ).sum(-1)

    def design(self, origin: Array) -> Array:
        """`(*batch, n, p)`: the weighted design, with the predictors measured from `origin`."""
        xp, root_weight = namespace(self.X, self.root_weight, origin), self.root_weight[..., None]
        design = with_intercept(self.X - origin[..., None, :], self.schema.intercept)
        if xp is np and root_weight.ndim <= design.ndim and (root_weight == 1).all():
            return design
        return xp.where(root_weight == 0, 0.0, design) * root_weight


def with_intercept(X: Array, intercept: bool) -> Array:
    """`(*points, p)` from `(*points, q)`."""
    xp = namespace(X)
    return xp.concatenate([xp.ones((*X.shape[:-1], 1), X.dtype), X], axis=-1) if intercept else X


def times(matrix: Array, vector: Array) -> Array:
    """`matrix @ vector` with batch axes; one product when the matrix is common to the batch."""
    return vector @ matrix.T if matrix.ndim == 2 else (matrix @ vector[..., None])[..., 0]
