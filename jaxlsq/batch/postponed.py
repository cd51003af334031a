"""The covariance of a large batch is not kept, but found again when it is asked for.

Its factor is most of a solution's bytes, and most users want only the errors. A fit that begins at
its own solution ends there with the same factor, after one pass over its points.
"""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array, precision
from jaxlsq.backends.table import enter_better
from jaxlsq.backends.xla.tiling import room_on
from jaxlsq.batch.stages import solve_eagerly
from jaxlsq.devices import is_resident, mesh_of, resident_leaves
from jaxlsq.problem.problem import Problem
from jaxlsq.solvers.settling import settles
from jaxlsq.status import Status

WORTH_POSTPONING = 2**19
"""The entries of all the factors. Fewer are written in under a millisecond."""
SAME_POWER = 0.5
"""Two solutions are the same within eps to this of their errors."""


def can_postpone(problem: Problem) -> bool:
    """Data on a card must be copied there, since the caller may delete or donate its own."""
    structure, residents = problem.structure, resident_leaves(problem.data)
    if problem.count * structure.size**2 < WORTH_POSTPONING or mesh_of(residents):
        return False
    fits = not residents or sum(a.nbytes for a in residents) < room_on([*residents[0].devices()])
    return fits and not settles(structure.options, firms_wall=False)


def with_own_data(problem: Problem) -> Problem:
    data = jax.tree.map(lambda a: a.copy() if is_resident(a) else a, problem.data)
    return dataclasses.replace(problem, data=data)


@dataclasses.dataclass(frozen=True, eq=False)
class Postponed:
    """Stands for `cov_root`, of the fits of a `problem` that ended so."""

    problem: Problem
    params: Array
    errors: Array
    status: Array
    batch: tuple[int, ...]
    places: Any
    size: int
    """Where the fitted parameters stand among so many, the others being fixed."""

    def rows(self, fits: Array) -> Any:
        """That of the fits with these flat positions, in their shape."""
        if "formed" in vars(self):
            return self.formed.reshape(-1, *self.formed.shape[-2:])[fits]
        flat = np.ravel(fits)
        ends = {name: getattr(self, name)[flat] for name in ("params", "errors", "status")}
        with self._eagerly():
            problem = self.problem.take(flat)
        return dataclasses.replace(self, problem=problem, batch=np.shape(fits), **ends)

    @cached_property
    def formed(self) -> Array:
        with self._eagerly():
            found = self._solved_again()
        if self.size > found.shape[1]:
            found, free = np.zeros((len(found), self.size, found.shape[2]), found.dtype), found
            found[:, self.places] = free
        found.flags.writeable = False
        return found.reshape(self.batch + found.shape[1:])

    @contextmanager
    def _eagerly(self) -> Iterator[None]:
        """Outside any trace that the caller is in."""
        with jax.core.eval_context(), precision(x64=self.params.dtype == np.float64):
            yield

    @np.errstate(invalid="ignore")
    def _solved_again(self) -> Array:
        """A fit whose errors depend on the way that it came takes all that way again."""
        problem, good = self.problem, self.status == Status.CONVERGED
        if not good.any():
            return np.full(self.params.shape + self.params.shape[1:], np.nan, self.params.dtype)
        mask = None if good.all() else good
        found: Any = solve_eagerly(problem.with_start(self.params), mask)[0]
        # A NaN, as for a parameter on a bound, says nothing; nor does an infinity.
        margin = np.finfo(self.errors.dtype).eps ** SAME_POWER * self.errors
        moved = abs(found.params - self.params)
        differs = (moved > margin) | (abs(found.errors - self.errors) > margin) | (margin == np.inf)
        again = np.unique(np.flatnonzero(differs) // self.params.shape[1])
        if len(again := again[good[again]]):
            # So few may run on another device, and take another way.
            whole_way = solve_eagerly(problem.take(again))[0]
            is_further = (abs(whole_way.params - self.params[again]) > moved[again]).all(axis=1)
            enter_better(found, again, whole_way, ~is_further)
        return found.cov_root
