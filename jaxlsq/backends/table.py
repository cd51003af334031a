"""What a back end is given and gives back: fits that are still to do, and a table of solutions."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.problem.problem import Problem
from jaxlsq.solvers.conclusion import INTEGER_TYPES, Solution
from jaxlsq.solvers.stages import solution_shapes
from jaxlsq.status import Status


class Fits(NamedTuple):
    """Some of the fits of a batch."""

    index: Any
    """A range or an array."""
    states: np.ndarray | None = None
    """A packed `State` for each; None for fits that have not begun."""

    def cut(self, part: Any) -> "Fits":
        return Fits(self.index[part], None if self.states is None else self.states[part])

    def among(self, positions: np.ndarray, states: np.ndarray) -> "Fits":
        """Those at these `positions`, with new states."""
        is_range = isinstance(self.index, range)
        return Fits(self.index.start + positions if is_range else self.index[positions], states)

    def shifted(self, by: int) -> "Fits":
        """The same fits, numbered from another first one."""
        index = self.index
        is_range = isinstance(index, range)
        return Fits(
            range(index.start + by, index.stop + by) if is_range else index + by, self.states
        )

    @staticmethod
    def joined(parts: Iterable["Fits"]) -> "Fits":
        some = [part for part in parts if len(part.index)] or [NO_FITS]
        return some[0] if len(some) == 1 else Fits(*map(np.concatenate, zip(*some, strict=True)))


NO_FITS = Fits(range(0))


def as_index(fits: Any) -> Any:
    """A slice for a range, so that NumPy does not copy."""
    return slice(fits.start, fits.stop) if isinstance(fits, range) else fits


def blank_table(
    problem: Problem, *, masked: bool, basis: bool = False, keeps_factor: bool = True
) -> Solution:
    """A row for each fit. If some are `masked`, every row begins as theirs."""
    count, dtype = problem.count, problem.structure.dtype
    shapes = solution_shapes(problem.structure, basis=basis)
    shapes = shapes if keeps_factor else shapes._replace(cov_root=None)
    table = Solution._make(
        None if shape is None else np.empty((count, *shape), INTEGER_TYPES.get(name, dtype))
        for name, shape in zip(Solution._fields, shapes, strict=True)
    )
    blocks = problem.structure.options.blocks
    if blocks.is_least_squares and len(blocks) == 1 and not blocks.priors:
        table = table._replace(cost=table.sse)
    if masked:
        fill_masked(table)
    return table


def fill_masked(table: Solution) -> None:
    for name, column in zip(Solution._fields, table, strict=True):
        if column is not None:
            column.fill(
                Status.MASKED if name == "status" else 0 if name in INTEGER_TYPES else np.nan
            )


def enter(table: Solution, index: Any, found: Solution) -> None:
    """Write the solutions of these fits into their rows."""
    for column, values in zip(table, found, strict=True):
        if column is not None:
            column[as_index(index)] = values


def enter_better(table: Solution, fits: Array, found: Solution, is_better: Array) -> None:
    """Enter only those of the fits that are better."""
    enter(table, fits[is_better], jax.tree.map(lambda column: column[is_better], found))
