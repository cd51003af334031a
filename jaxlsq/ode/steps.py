"""One step of the states and of their sensitivities, by an explicit method or a stiff one.

A step of the sensitivities is the derivative of the step of the states. So it is the same method
applied to their own equations, and the stiff one solves for them with the states' own matrix.

The states are a vector `(n,)`. The sensitivities are c such vectors, the *columns*.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array
from jaxlsq.ode.loops import at_least, blank, get, put, repeat, where, written_out
from jaxlsq.ode.system import Operands, System, tangent_of
from jaxlsq.ode.tableaus import (
    COUPLINGS,
    EXPLICIT,
    GAMMA,
    ROSENBROCK,
    SECOND_ERROR,
    TIME_WEIGHTS,
    Tableau,
)

MOST_WRITTEN_OUT = 600
"""An explicit step compiles quickly if a stage, with its columns, has so many operations."""
SECOND_SHARE = 0.1
"""Of the stiff method's second estimate, which still exceeds the true error."""


class Point(NamedTuple):
    """Where the integration is."""

    t: Array
    y: Array
    columns: Array | None
    """`(c, n)`."""
    inflow: Array | None
    inflow_columns: Array | None
    """What infusions add to the rates of each."""


class Trial(NamedTuple):
    """The end of a step, and the estimate of its error."""

    y: Array
    error: Array
    columns: Array | None
    """`(2, c, n)`: the same two."""
    first: Array
    """The rates at the start."""
    reach: Array
    """A stiff step's bound on the size of the Jacobian's eigenvalues."""
    slopes: tuple[Array, Array] | None = None
    """Those of the solution at the two ends, if the system watches its states."""


class Stepper:
    """The `moves` are the tangents of the operands, with a leading axis over `count` columns."""

    def __init__(self, system: System, operands: Operands, moves: Any, count: int) -> None:
        self.system, self.inputs, self.moves, self.count = system, operands.inputs, moves, count
        self.dtype = operands.y0.dtype

    def rates(self, point: Point, t: Array, y: Array) -> Array:
        found = self.system.rates(t, y, self.inputs)
        return found if point.inflow is None else found + point.inflow

    def moves_of(self, column: Array) -> Any:
        return jax.tree.map(lambda move: get(move, column), self.moves.inputs)

    def _slope(self, point: Point, column: Array, t: Array, y: Array, dy: Array) -> Array:
        found = self.system.slope(t, y, self.inputs, None, dy, self.moves_of(column))
        return found if point.inflow_columns is None else found + get(point.inflow_columns, column)

    def _stages(
        self,
        point: Point,
        tableau: Tableau,
        unit: Any,
        stage: Callable[..., Any],
        room: Array | None,
    ) -> tuple[Trial, Array]:
        """`stage(i, stages)` gives stage i of the states, and a function for each column's.

        Times the `unit`, they are changes of the states.
        """

        def one(i: Array, stages: Array) -> Array:
            found, of_column = stage(i, stages)
            return repeat(
                self.count,
                lambda j, stages: put(stages, of_column(j, stages), j + 1, i),
                put(stages, found, 0, i),
            )

        size = len(tableau.nodes)
        stages = repeat(size, one, blank(point.y, 1 + self.count, size))
        weights = unit * self._table(tableau.solution), unit * self._table(tableau.error)

        def finish(j: Array, room: Array) -> Array:
            new, error = _combined(stages, j + 1, size, weights, get(point.columns, j))
            return put(put(room, new, 0, j), error, 1, j)

        y, error = _combined(stages, 0, size, weights, point.y)
        columns, first = repeat(self.count, finish, room), get(stages, 0, 0)
        return Trial(y, abs(error), columns, first, np.zeros((), self.dtype)), stages

    def _table(self, table: np.ndarray) -> Array:
        return jnp.asarray(table.astype(self.dtype))

    def explicit(self, point: Point, h: Array, room: Array | None) -> Trial:
        """The columns are written into the `room`."""

        def stage(i: Array, stages: Array) -> Any:
            weights = (h * get(self._table(EXPLICIT.weights), i),)
            t = point.t + h * get(self._table(EXPLICIT.nodes), i)
            (y,) = _combined(stages, 0, i, weights, point.y)

            def of_column(j: Array, stages: Array) -> Array:
                (dy,) = _combined(stages, j + 1, i, weights, get(point.columns, j))
                return self._slope(point, j, t, y, dy)

            return self.rates(point, t, y), of_column

        size = self.system.operations + len(EXPLICIT.nodes) * len(point.y)
        with written_out(size * (1 + self.count) <= MOST_WRITTEN_OUT):
            trial, stages = self._stages(point, EXPLICIT, h, stage, room)
            if not self.system.watches_states:
                return trial
            # The last stage is at the end of the step.
            return trial._replace(slopes=(trial.first, get(stages, 0, len(EXPLICIT.nodes) - 1)))

    def stiff(self, point: Point, h: Array, room: Array | None) -> Trial:
        """Stage i solves (1/(γ h) - J) k = f(tᵢ, yᵢ) + Σ cᵢⱼ kⱼ / h + dᵢ h ∂f/∂t."""
        system, still, per_step = self.system, (None,) * len(self.inputs), 1 / h

        def along(y: Array, inputs: Any, dt: Array, dy: Array) -> Array:
            return system.slope(point.t, y, inputs, dt, dy, still)

        inverse, reach = _inverse(
            lambda unit: along(point.y, self.inputs, jnp.zeros_like(h), unit),
            per_step * (1 / GAMMA),
            point.y,
        )
        drift = along(point.y, self.inputs, h, jnp.zeros_like(point.y))

        def stage(i: Array, stages: Array) -> Any:
            weights = get(self._table(ROSENBROCK.weights), i), get(self._table(COUPLINGS), i)
            t = point.t + h * get(self._table(ROSENBROCK.nodes), i)
            share = get(self._table(TIME_WEIGHTS), i)
            y, earlier = _combined(stages, 0, i, weights, point.y)
            found = _times(self.rates(point, t, y) + per_step * earlier + share * drift, inverse)

            def of_column(j: Array, stages: Array) -> Array:
                start = get(point.columns, j)
                dy, earlier = _combined(stages, j + 1, i, weights, start)
                # J and ∂f/∂t change with the column too.
                change = tangent_of(
                    lambda y, inputs: along(y, inputs, share * h, found),
                    (point.y, self.inputs),
                    (start, self.moves_of(j)),
                )
                return _times(
                    self._slope(point, j, t, y, dy) + per_step * earlier + change, inverse
                )

            return found, of_column

        trial, stages = self._stages(point, ROSENBROCK, 1, stage, room)
        # The second estimate is far too large for fast states, which the matrix filters out.
        weights = (self._table(SECOND_SHARE / GAMMA * SECOND_ERROR),)
        (second,) = _combined(stages, 0, len(SECOND_ERROR), weights, jnp.zeros_like(point.y))
        error = trial.error + abs(_times(second * per_step, inverse))
        trial = trial._replace(error=error, first=self.rates(point, point.t, point.y), reach=reach)
        if not system.watches_states:
            return trial

        def slope(t: Array, y: Array) -> Array:
            """A fast state's rate is its error times a large eigenvalue. F = 1/(1 - γhJ) takes that
            out, and F(f + γh ∂f/∂t) has the state's true slope. But it has a slow state's of a
            time γh later, so what F lets through of the difference is put back."""
            rates, scale = self.rates(point, t, y), per_step * (1 / GAMMA)
            drift = system.slope(t, y, self.inputs, h, jnp.zeros_like(y), still)
            later = _times(scale * rates + drift, inverse)
            return later + _times(scale * (rates - later), inverse)

        return trial._replace(slopes=(slope(point.t, point.y), slope(point.t + h, trial.y)))


def _combined(
    stages: Array, row: Any, count: Any, weights: tuple[Array, ...], start: Array
) -> tuple[Array, ...]:
    """The sums of a row's first stages by each of the `weights`. The first begins at `start`."""

    def add(j: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
        stage = get(stages, row, j)
        return tuple(s + get(w, j) * stage for s, w in zip(sums, weights, strict=True))

    return repeat(count, add, (start, *[lax.full_like(start, 0)] * (len(weights) - 1)))


def _times(vector: Array, matrix: Array) -> Array:
    return lax.dot(vector, matrix, precision="highest")


def _inverse(along: Callable[[Array], Array], shift: Array, like: Array) -> tuple[Array, Array]:
    """The transposed inverse of `shift` - J, where `along(v)` is J v; and J's `reach`.

    Elimination in order does not depend on the units of the states, as pivoting would. A small
    pivot spoils the error estimate, and a shorter step then has a larger one.
    """
    size, zero = len(like), jnp.zeros_like(shift)
    places = lax.iota(np.int32, size)

    def fill(j: Array, matrix: Array) -> Array:
        return put(matrix, -along((places == j).astype(like.dtype)), j)

    def widen(j: Array, reach: Array) -> Array:
        """The products Jᵢⱼ Jⱼᵢ have no unit but that of time."""
        column = lax.dynamic_index_in_dim(matrix, j, 1, False, allow_negative_indices=False)
        return at_least(jnp.sum(abs(get(matrix, j) * column)), reach)

    def eliminate(k: Array, matrix: Array) -> Array:
        is_pivot, factor = places == k, 1 / (get(matrix, k, k) + shift)
        pivot = where(is_pivot, factor, get(matrix, k) * factor)

        def reduce(i: Array, matrix: Array) -> Array:
            return put(matrix, where(is_pivot, zero, get(matrix, i)) - get(matrix, i, k) * pivot, i)

        return put(repeat(size, reduce, matrix), pivot, k)

    matrix = repeat(size, fill, blank(like, size))
    reach = jnp.sqrt(repeat(size, widen, zero))
    return repeat(size, eliminate, matrix), reach
