"""Groups of parameters that no residual links, but through the few that many groups share."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from jaxlsq.arrays import Array

WIDELY_READ = 8
"""A parameter is shared if so many times the rows read it that read the median one."""
FEWEST_GROUPS = 8
"""Fewer do not hold each other back for long."""


class Groups(NamedTuple):
    """The number of each parameter's group and of each row's. It is zero for what is in none."""

    of_columns: np.ndarray
    of_rows: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> "Groups":
        """From where the entries of J are, row by row."""
        reads, of_rows = np.bincount(columns, minlength=shape[1]), np.zeros(shape[0], int)
        is_own = (reads > 0) & (reads <= WIDELY_READ * np.median(reads[reads > 0]))
        rows, columns = rows[kept := is_own[columns]], columns[kept]
        # Each entry is linked to the next in its row.
        first = np.flatnonzero(rows[1:] == rows[:-1])
        links = np.ones(len(first), bool), (columns[first], columns[first + 1])
        count, numbers = connected_components(sparse.coo_array(links, shape[1:] * 2), False)
        numbers = (numbers + 1) * (is_own & (count - np.sum(~is_own) >= FEWEST_GROUPS))
        of_rows[rows] = numbers[columns]
        return cls(numbers, of_rows)

    def total(self, values: Array) -> Array:
        """`(p,)`: for each parameter, the sum of these over its group."""
        return np.bincount(self.of_columns, values)[self.of_columns]

    def total_of_rows(self, values: Array) -> Array:
        return np.bincount(self.of_rows, values, len(self.of_columns) + 1)[self.of_columns]


def shortfalls(
    jacobian: Any, aim: Array, move: Array, costs: Array, gradient: Array
) -> tuple[Array, Array, Array]:
    """`(p,)`: by how much each one's group has gained less than the linear model said of `aim`.

    A `move` has led to these `costs` of the rows, and to this `gradient`. The first answer is from
    the costs, and the second from the gradients, for where that is rounding. The third is |J aim|².
    """
    groups, terms, norms = jacobian.pattern.groups, jacobian.terms, jacobian.norms
    image = jacobian.matrix @ (aim * norms)
    by_costs = costs - terms.costs - image * (2 * terms.residual + image)
    before = jacobian.gradient * norms
    by_slopes = (before + gradient) * move - (2 * before + jacobian.transpose @ image * norms) * aim
    return groups.total_of_rows(by_costs), groups.total(by_slopes), groups.total_of_rows(image**2)
