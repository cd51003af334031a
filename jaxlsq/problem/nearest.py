"""The signed distance from a point to a curve, for many points at once.

All is in standard deviations, with the point at the origin: the curve is v(u), and the squared
distance to a place on it is u² + v². That may have several minima, as beside a step. So the curve
is first drawn as a polygon, and the nearest place on that is refined within a bracket. The steps
are Newton's, with bisection to fall back on. None passes the place where the tangents at the
bracket's ends meet: that halves the bracket on a smooth curve, and is the corner of a bent one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array, with_slope

Curve = Callable[[Array], Array]

SIDES, FIRST_SIDE, REACH = 7, 0.5, 6.0
"""The polygon has so many sides each way. They grow from this length, and span this u in all."""
LENGTHENING = 0.35
"""No side is longer than the first by more than this share of its u."""
POLE = 0.5
"""The neighbours of a side that spans the pole of 1/u rise by over 2/3 as much as it falls."""
STEPS = 8
"""Of the refinement. It converges in half as many unless the curve bends within a side."""
FLATTEST = 0.2
"""No step assumes less than this share of the curvature that a straight curve would give."""
SETTLED = 1e-5
"""A step this short is taken wherever it leads, since the bracket may be lost in rounding."""
FROM_END = 0.1
"""Bisection keeps this share beside the curve's end, where it may be as steep as a root."""
CORNER = 1e-3
"""Two slopes differ, and their tangents meet within the bracket, to this share."""


class _Tangent(NamedTuple):
    """At an end of a bracket, all but `u` is NaN until the curve has been evaluated there."""

    u: Array
    v: Array
    slope: Array

    @property
    def foot(self) -> Array:
        """The u of its own nearest place."""
        return self.slope * (self.slope * self.u - self.v) / (1 + self.slope**2)


class Place(NamedTuple):
    u: Array
    other: Array
    """Beyond the corner, if it is at one; else `u` again."""
    is_stuck: Array
    """Whether the curve ends there, or its tangent is of no use."""


def _select(chosen: Array, ours: Any, others: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(chosen, a, b), ours, others)


def _at_least(value: Array, least: Array) -> Array:
    """NaN becomes the `least` too, which also makes this cheaper than a maximum."""
    return jnp.where(value > least, value, least)


def _newton(curve: Curve, u: Array) -> tuple[_Tangent, Array]:
    """The tangent at u, and the step from there."""
    (v, slope), (_, bend) = with_slope(lambda u: with_slope(curve, u), u)
    straight = 1 + slope**2
    curvature = _at_least(straight + v * bend, FLATTEST * straight)
    return _Tangent(u, v, slope), -(u + v * slope) / curvature


def _meeting(one: _Tangent, other: _Tangent) -> Array:
    """The u at which they cross."""
    return one.u + (other.v - one.v - other.slope * (other.u - one.u)) / (one.slope - other.slope)


def _on_polygon(curve: Curve, floor: Array, far: Array) -> tuple[Array, ...]:
    """The nearest place on the polygon, a bound on the squared distance, and a bracket."""
    scale, numbers = jnp.minimum(far * (1 / REACH), 1), np.arange(-SIDES, SIDES + 1)
    vertices = numbers * (FIRST_SIDE + (REACH / SIDES - FIRST_SIDE) * (numbers / SIDES) ** 2)

    def side(state: tuple[Any, ...], vertex: Array) -> tuple[tuple[Any, ...], None]:
        last_u, last_v, last_dv, before, earlier, best = state
        v = curve(u := _at_least(scale * vertex, floor))
        du, dv = last_u - u, last_v - v
        share = _at_least(-(u * du + v * dv) / (du**2 + dv**2), 0)
        near_u, near_v = _select(share < 1, (u + share * du, v + share * dv), (last_u, last_v))
        found = [near_u**2 + near_v**2, near_u, v * last_v]
        # A side that runs against both its neighbours, and beside a steep one, spans a pole.
        turns = dv * last_dv < 0
        best = _select(turns & (abs(dv) + before > POLE * abs(last_dv)), earlier, best)
        before = jnp.where(turns, abs(last_dv), -np.inf)
        return (u, v, dv, before, best, _select(found[0] < best[0], found, best)), None

    zeros = jnp.zeros_like(far)
    none = [zeros + np.inf, _at_least(zeros, floor), zeros]
    start = zeros, zeros + np.nan, zeros, zeros, none, none
    _, u, signs = lax.scan(side, start, vertices.astype(far.dtype))[0][-1]
    # This is no shorter than the side on which it lies.
    length = scale * FIRST_SIDE + LENGTHENING * abs(u)
    bound = jnp.where(signs < 0, (abs(u) + length) ** 2, np.inf)
    low, high = u - length, u + length
    low, high = jnp.where(low < -REACH, -far, low), jnp.where(high > REACH, far, high)
    return u, bound, _at_least(low, floor), high


def nearest_place(curve: Curve, floor: Array) -> Place:
    """That at which u² + `curve(u)`² is least, among those that are not below the `floor`."""
    # Nothing further away can be nearer than the place straight above or below.
    miss = curve(first := jnp.maximum(floor, 0))
    far = jnp.sqrt(first**2 + miss**2)
    trial, bound, *bracket = _on_polygon(curve, floor, jnp.where(far < np.inf, far, REACH))

    def refine(state: tuple[Any, ...], _: None) -> tuple[tuple[Any, ...], None]:
        u, low, high, _ = state
        found, step = _newton(curve, u)
        rise = u + found.v * found.slope
        # Where the curve passes the point's height, the nearest place comes just before.
        is_early = (u**2 + found.v**2 > bound) & (u**2 < bound)
        is_late = (found.v * miss < 0) | (rise != rise)
        is_high = jnp.where(is_late, u > first, jnp.where(is_early, u < first, rise > 0))
        low, high = _select(is_high, (low, found), (found, high))

        meeting, width = _meeting(low, high), high.u - low.u
        meets = abs(2 * meeting - low.u - high.u) < (1 + CORNER) * width
        limit = jnp.where(meets, meeting, jnp.where(is_high, low.u, high.u))
        is_newton = (step * (limit - u - step) > 0) | (abs(step) < SETTLED)
        share = jnp.where(low.u > floor, 0.5, jnp.where(low.v == low.v, FROM_END, 0))
        otherwise = jnp.where(meets, meeting, low.u + share * width)
        return (jnp.where(is_newton, u + step, otherwise), low, high, is_newton), None

    unknown = [_Tangent(u, *[jnp.full_like(u, np.nan)] * 2) for u in bracket]
    state: Any = trial, *unknown, jnp.zeros_like(trial, bool)
    trial, low, high, is_newton = lax.scan(refine, state, length=STEPS)[0]
    is_corner = (
        (low.foot > trial) & (high.foot < trial) & (abs(trial - _meeting(low, high)) < SETTLED)
    )
    is_corner &= ~is_newton & (abs(low.slope - high.slope) > CORNER * (1 + abs(low.slope)))
    squares = [jnp.nan_to_num(end.u**2 + end.v**2, nan=np.inf) for end in (low, high)]
    nearer = jnp.where(is_corner | (squares[0] <= squares[1]), low.u, high.u)
    u = _at_least(jnp.where(is_newton, trial, nearer), floor)
    return Place(u, jnp.where(is_corner, high.u, u), ~(is_newton | is_corner) | (u <= floor))


def signed_distance(curve: Curve, floor: Array, place: Place, *, twice: bool) -> Array:
    """To the curve's tangent at the `place`, or to its corner or end there.

    The distance is stationary in the place and in the tangent's slope. So those need a derivative
    only if it is to be differentiated `twice`, as a fit under `grad` is.
    """
    u, is_corner = jnp.where(place.u <= floor, floor, place.u), place.other != place.u
    if twice:
        step = _newton(curve, place.u)[1]
        u += jnp.where(place.is_stuck | is_corner, 0, step - lax.stop_gradient(step))

    def end(u: Array) -> _Tangent:
        v, slope = with_slope(curve, u)
        return _Tangent(u, v, slope if twice else lax.stop_gradient(slope))

    here, beyond = end(u), end(place.other)
    u = jnp.where(is_corner, _meeting(here, beyond), u)
    v = jnp.where(is_corner, here.v + here.slope * (u - here.u), here.v)
    # An end or a corner lies on the line through it that is square to the way from the point.
    slope = jnp.where(is_corner | place.is_stuck, jnp.where(u * v == 0, 0, -u / v), here.slope)
    slope = slope if twice else lax.stop_gradient(slope)
    return (v - slope * u) * lax.rsqrt(1 + slope**2)
