"""Errors in x, by orthogonal distance regression.

Each point's true x is its measured one plus the shift δ that minimises the squared distance
(δ/σx)² + ((f(x + δ) - y)/σy)². That is found within the model, point by point, and the model gives
the value whose weighted residual is that distance. So the solver sees an ordinary fit, and its time
is linear in the points. The estimates and errors are those of the fit of all the shifts at once.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array, float_type, is_traced, namespace, with_slope
from jaxlsq.problem.axes import along_points
from jaxlsq.problem.data import as_numbers, first_position
from jaxlsq.problem.observations import Observations

RESOLVED = 100
"""sigma must be so many roundings of y, which then change the sse by under 0.01%."""
STEPS = 8
"""Of Newton's method for a shift. It converges in half as many unless σx spans a bend."""
FLATTEST = 0.2
"""No step assumes less than this share of the curvature that a straight model would give."""
ROUNDINGS = 1e3
"""A distance has not grown if it has by under so many roundings."""


class Measured(NamedTuple):
    """The points of one curve, with their deviations."""

    y: Array
    sigma: Array
    sigma_x: Array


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
    if not hasattr(y, "shape") or y.dtype.kind == "c" or y.ndim != len(batch) + 1:
        raise ValueError("sigma_x needs a y that is one real vector for each fit.")
    if x.shape[len(batch) * data.per_fit_x :] != y.shape[-1:]:
        raise ValueError(f"sigma_x needs one x for each point, and x has shape {x.shape}.")
    sigma_x = as_numbers(along_points("sigma_x", sigma_x, y.shape, batch), "sigma_x")
    xp = namespace(y, x, sigma_x, weight := data.point_weights(batch, chosen))
    is_sound = (sigma_x > 0) & (sigma_x < np.inf)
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
                f"sigma_x must be positive and finite, but is "
                f"{np.broadcast_to(sigma_x, bad.shape)[bad][0]} at {first_position(bad)}."
            )

    def by_fit(array: Array) -> Array:
        shape = batch + (array.shape[-1:] if array.size > 1 and array.shape[-1] > 1 else ())
        array = array if len(shape) > len(batch) or not array.ndim else array[..., 0]
        return xp.broadcast_to(array, shape).reshape(-1, *shape[len(batch) :])

    y = xp.where(y == y, y, 0.0).astype(float, copy=False)
    sigmas = 1 / xp.where(weight == 0, 1, weight), xp.where(is_sound, sigma_x, np.nan)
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


def _newton(curve: Callable[[Array], Array], points: Measured, shift: Array) -> tuple[Array, Array]:
    """The squared distance at a `shift`, times σy², and the step towards its minimum."""
    (value, slope), (_, bend) = with_slope(lambda shift: with_slope(curve, shift), shift)
    miss, stiffness = value - points.y, (points.sigma / points.sigma_x) ** 2
    straight = stiffness + slope**2
    curvature = jnp.maximum(straight + miss * bend, FLATTEST * straight)
    return miss**2 + stiffness * shift**2, -(miss * slope + stiffness * shift) / curvature


def nearest_shift(curve: Callable[[Array], Array], points: Measured) -> Array:
    """δ, where `curve(δ)` is the model at x + δ. A step that does not gain is cut to a quarter."""

    def advance(state: tuple[Array, ...], _: None) -> tuple[tuple[Array, ...], None]:
        best, least, step = state
        distance, following = _newton(curve, points, best + step)
        # Near the minimum, rounding may hide a gain.
        gains = distance <= least * (1 + ROUNDINGS * jnp.finfo(least.dtype).eps)
        found = best + step, distance, jnp.where(jnp.isfinite(following), following, 0)
        return jax.tree.map(lambda *a: jnp.where(gains, *a), found, (best, least, step / 4)), None

    zeros = jnp.zeros_like(points.y)
    return lax.scan(advance, (zeros, zeros + np.inf, zeros), length=STEPS)[0][0]


def equivalent_values(
    curve: Callable[[Array], Array], points: Measured, shift: Array, *, twice: bool
) -> Array:
    """Those whose weighted residuals are the signed distances to the curve's tangents at `shift`.

    The distance is stationary in the shift and in the tangent's slope. So those need a derivative
    only if it is to be differentiated `twice`, as a fit under `grad` is.
    """
    if twice:
        step = _newton(curve, points, shift)[1]
        shift += step - lax.stop_gradient(step)
    value, slope = with_slope(curve, shift)
    slope = slope if twice else lax.stop_gradient(slope)
    share = lax.rsqrt(1 + (slope * points.sigma_x / points.sigma) ** 2)
    return points.y + (value - points.y - slope * shift) * share
