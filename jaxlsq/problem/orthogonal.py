"""Errors in x, by orthogonal distance regression.

Each point's true x is its measured one plus the shift δ that minimises the squared distance
(δ/σx)² + ((f(x + δ) - y)/σy)². A wrapper of the model finds that, point by point, and gives
the value whose weighted residual is that distance. So the solver sees an ordinary fit, and its time
is linear in the points. The estimates and errors are those of the fit of all the shifts at once.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array, float_type, is_traced, namespace
from jaxlsq.problem.axes import along_points
from jaxlsq.problem.data import as_numbers, first_position
from jaxlsq.problem.nearest import Curve, nearest_place, signed_distance
from jaxlsq.problem.observations import Observations
from jaxlsq.tracing.lifting import lift
from jaxlsq.tracing.program import freeze
from jaxlsq.tracing.trace import REMEMBERED

KEY = "measured"
"""That of the points, among the values that each fit has of its own."""
RESOLVED = 100
"""sigma must be so many roundings of y, which then change the sse by under 0.01%."""
NUDGE = 2**-20
"""A share of each parameter, which is not lost in single precision."""

Wanted = Literal["values", "values to differentiate twice", "x", "moved values"]
"""Of points with errors in x: values to fit, the true x, or the model at x + `sigma_x`."""


class Measured(NamedTuple):
    """The points of one curve, with their deviations."""

    y: Array
    sigma: Array
    sigma_x: Array


def points_in(per_fit: dict[str, Any]) -> Any:
    """Those that have errors in x: by experiment in a joint fit, and None if there are none."""
    return per_fit.get(KEY)


def with_points(per_fit: dict[str, Any], points: Any) -> dict[str, Any]:
    """With others in their place, or with none."""
    rest = {key: value for key, value in per_fit.items() if key != KEY}
    return rest if points is None else rest | {KEY: points}


def uncertain_part(x: Any, sigma_x: Any) -> tuple[Any, Any]:
    """The key of the part of x that has errors, or None if that is x itself; and those errors."""
    if isinstance(x, Mapping) and isinstance(sigma_x, Mapping) and len(sigma_x) == 1:
        ((key, sigma_x),) = sigma_x.items()
        if key in x:
            return key, sigma_x
    elif isinstance(x, Mapping) and len(x) == 1:
        return next(iter(x)), sigma_x
    elif hasattr(x, "shape") and not isinstance(sigma_x, Mapping):
        return None, sigma_x
    raise ValueError(
        "sigma_x is for one variable. If x has several, pass it as a dict, and sigma_x as a dict "
        "with the key of the uncertain one."
    )


def measured(data: Observations, sigma_x: Any, batch: tuple[int, ...], chosen: Array) -> Measured:
    """With a flat axis over the fits in front."""
    (key, sigma_x), y = uncertain_part(data.x, sigma_x), data.y
    x = data.x if key is None else data.x[key]
    if x.dtype.kind in "biu":
        raise ValueError("The model takes this x as an index or a mask, so it can have no sigma_x.")
    if not hasattr(y, "shape") or y.dtype.kind == "c" or y.ndim != len(batch) + 1:
        raise ValueError("sigma_x needs a y that is one real vector for each fit.")
    if x.shape[len(batch) * data.per_fit_x :] != y.shape[-1:]:
        hint = " If each fit has its own, pass per_fit_x=True." * (x.shape == y.shape)
        raise ValueError(f"sigma_x needs one x for each point, and x has shape {x.shape}.{hint}")
    sigma_x = as_numbers(along_points("sigma_x", sigma_x, y.shape, batch), "sigma_x")
    xp = namespace(y, x, sigma_x, weight := data.point_weights(batch, chosen))
    is_sound = (sigma_x >= 0) & (sigma_x < np.inf)
    if not (is_traced(y, x, sigma_x, weight) or is_sound.all()):
        bad = (
            ~is_sound
            & (y == y)
            & (x == x)
            & (weight != 0)
            & np.reshape(chosen, (*np.shape(chosen), 1))
        )
        if bad.any():
            raise ValueError(
                f"sigma_x must be finite and not negative, but is "
                f"{np.broadcast_to(sigma_x, bad.shape)[bad][0]} at {first_position(bad)}."
            )

    def by_fit(array: Array) -> Array:
        shape = batch + (array.shape[-1:] if array.size > 1 and array.shape[-1] > 1 else ())
        array = array if len(shape) > len(batch) or not array.ndim else array[..., 0]
        return xp.broadcast_to(array, shape).reshape(-1, *shape[len(batch) :])

    y = xp.where(y == y, y, 0.0).astype(float, copy=False)
    sigma_x = xp.where(is_sound, sigma_x, np.nan)
    if is_traced(weight):
        # As a weight grows from zero, the error of y dwarfs that of x.
        sigma_x = xp.where(weight == 0, 0, sigma_x)
    sigmas = 1 / xp.where(weight == 0, 1, weight), sigma_x
    # The distance reaches the solver as a change of y by so many sigmas.
    least = RESOLVED * np.finfo(float_type()).eps * abs(y)
    is_lost = (sigmas[0] < least) & (weight != 0)
    if is_traced(is_lost):
        sigmas = namespace(is_lost).where(is_lost, np.nan, sigmas[0]), sigmas[1]
    elif is_lost.any():
        raise ValueError(
            f"sigma is lost in the rounding of y at {first_position(is_lost)}. If y is exact, a "
            f"sigma of {10 * np.max(least):.0e} says so just as well."
        )
    return Measured(*map(by_fit, (y, *sigmas)))


def of_new_points(points: Measured, given: Any, batch: tuple[int, ...], *, is_new: bool) -> Array:
    """`(B,)` or `(B, m)`: the `sigma_x` of readings to come. By default it is that of the data."""
    xp, own = namespace(points.sigma_x, given), points.sigma_x
    if given is not None:
        given = xp.asarray(given, own.dtype)
        return xp.broadcast_to(given, batch + given.shape[-1:]).reshape(-1, *given.shape[-1:])
    if not is_new or own.ndim == 1:
        return own
    most = xp.nan_to_num(own).max(axis=1)
    is_even = ~(own < most[:, None]).any(axis=1)
    if not (is_traced(is_even) or is_even.all()):
        raise ValueError("The errors in x differed, so the band needs sigma_x= for the new points.")
    return xp.where(is_even, most, np.nan)


def values(
    model: Callable[[Any, Array], Array], params: Any, x: Array, points: Measured, gives: Wanted
) -> Array:
    """The wrapper of `model(params, x)`: those whose weighted residuals are the distances."""
    if gives == "moved values":
        return model(params, x + points.sigma_x)
    x = x.astype(float_type())
    closed = jax.make_jaxpr(model)(params, x)
    leaves = jax.tree.leaves(params)
    # The program tells the user's own rules of differentiation apart, and the jaxpr the literals.
    # Its constants come last, and are arguments here.
    frozen: Any = freeze(closed.jaxpr)
    key = lift(closed, len(leaves), float_type())[0], frozen[:-1]
    arguments = list(closed.consts), leaves, x, points
    flat, tree = jax.tree.flatten(arguments)
    wrapper = _wrapper(_Model(key, closed.jaxpr), tree, tuple(map(jax.typeof, flat)), gives)
    return jax.core.eval_jaxpr(wrapper.jaxpr, wrapper.consts, *flat)[0]


@dataclass(frozen=True)
class _Model:
    """A jaxpr that compares by what it computes."""

    key: Hashable
    jaxpr: Any = field(compare=False)


@lru_cache(maxsize=REMEMBERED)
def _wrapper(model: _Model, tree: Any, types: tuple[Any, ...], gives: Wanted) -> Any:
    """Its jaxpr, which takes a hundred times longer to trace than a small model does."""

    def wrapped(consts: list[Array], *arguments: Any) -> Array:
        def called(params: list[Array], x: Array) -> Array:
            return jax.core.eval_jaxpr(model.jaxpr, consts, *params, x)[0]

        return _wrapped(called, gives, *arguments)

    return jax.make_jaxpr(wrapped)(*tree.unflatten(types))


def _wrapped(
    model: Callable[[Any, Array], Array], gives: Wanted, params: Any, x: Array, points: Measured
) -> Array:
    still, given = lax.stop_gradient((params, (x, points)))
    # Many curves end at x = 0. A power is whole only by chance, so the parameters are nudged.
    nudged = jax.tree.map(lambda value: value * (1 + NUDGE), still)
    ends = jnp.isnan(model(nudged, jnp.zeros_like(x) - given[1].sigma_x)) & (points.sigma_x > 0)

    def floor(x: Array, points: Measured) -> Array:
        return jnp.where(ends, -x / points.sigma_x, -np.inf)

    def moved(x: Array, points: Measured, lowest: Array, u: Array) -> Array:
        at = x + points.sigma_x * u
        # The rounding of that sum must not miss the end, nor hide the slope there.
        return at - jnp.where(u <= lowest, lax.stop_gradient(at), 0)

    def curve(params: Any, x: Array, points: Measured) -> tuple[Curve, Array]:
        place, weight = partial(moved, x, points, lowest := floor(x, points)), 1 / points.sigma
        return lambda u: (model(params, place(u)) - points.y) * weight, lowest

    place = lax.stop_gradient(nearest_place(*curve(still, *given)))
    if gives == "x":
        return moved(x, points, floor(x, points), place.u)
    distance = signed_distance(*curve(params, x, points), place, twice=gives != "values")
    return points.y + points.sigma * distance
