"""A stage that steps in the coordinates of the noises' parameters; see `noise/parameters.py`.

Nothing outside it sees those: the state and the solution are given back as the user has them.
"""

from collections.abc import Callable
from typing import Any

from jaxlsq.arrays import Array
from jaxlsq.noise.parameters import Coordinate, to_coordinate
from jaxlsq.portable import xp
from jaxlsq.solvers.conclusion import Solution
from jaxlsq.solvers.factors import safe_inverse
from jaxlsq.solvers.state import State
from jaxlsq.solvers.whole import Whole


def _slope(coordinate: Coordinate, value: Array) -> Array:
    """That of a parameter by its coordinate; zero for a deviation of zero."""
    return safe_inverse(2 * value) if coordinate == "square" else value


def in_coordinates(
    solve: Callable[..., tuple[Solution, State]],
    objective: Whole,
    stage: Any,
    state: State,
    proceed: Any,
    history: Array | None,
) -> tuple[Solution, State]:
    inner = objective.in_coordinates()

    def there(params: Array) -> Array:
        return objective.mapped(to_coordinate, params)

    def back(flat: Array) -> Array:
        """One that is on a bound is exactly that, whatever the rounding."""
        params = xp.where(flat <= inner.lower, objective.lower, inner.from_coordinates(flat))
        return xp.where(flat >= inner.upper, objective.upper, params)

    def moved(state: State, function: Callable[[Array], Array]) -> State:
        return state._replace(params=function(state.params), start=function(state.start))

    found, state = solve(inner, stage, moved(state, there), proceed, history)
    params = back(found.params)
    slopes = xp.where(
        objective.among([*objective.options.blocks.stepped]), objective.mapped(_slope, params), 1
    )
    each = objective.split(slopes)
    if (cov_root := found.cov_root) is not None:
        # A deviation of zero has the root of its square's error, as a measure for profiles.
        sizes = xp.sqrt(xp.sqrt(xp.where(each == 0, xp.sum(cov_root**2, axis=-1), 1)))
        cov_root = cov_root * xp.where(each == 0, safe_inverse(sizes), each)[..., None]
    return found._replace(
        params=params,
        cov_root=cov_root,
        basis=None if found.basis is None else found.basis * each[..., None],
        errors=None if found.errors is None else found.errors * xp.where(slopes == 0, 1, slopes),
    ), moved(state, back)
