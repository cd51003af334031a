"""The signed distance from a point to a curve, for many points at once.

All is in standard deviations, with the point at the origin: the curve is v(u), and the squared
distance to a place on it is u² + v². That may have several minima, as beside a step. So the curve
is first drawn as a polygon, and the nearest place on that is refined within a bracket. The steps
are Newton's, with bisection to fall back on. If those from both ends of the bracket pass the place
where their tangents meet, the curve has a corner, and that place is tried instead.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxlsq.arrays import Array, with_slope

Curve = Callable[[Array], Array]

SIDES, FIRST_SIDE, REACH = 7, 0.5, 6.0
"""The polygon has so many sides each way. They grow from this length, and span this u in all."""
STEPS = 8
"""Of the refinement. It converges in half as many unless the curve bends within a side."""
FLATTEST = 0.2
"""No step assumes less than this share of the curvature that a straight curve would give."""
TO_SINGULAR = 0.9
"""A step goes this share of the way to an end whose slope is infinite, as at a zero dose."""
CORNER = 1e-3
"""Two slopes differ, and their tangents meet within the bracket, to this share."""


class _End(NamedTuple):
    """Of a bracket. The rest is NaN until the curve has been evaluated at `u`."""

    u: Array
    v: Array
    slope: Array
    target: Array
    """Where Newton's step leads."""

    @property
    def squared(self) -> Array:
        return jnp.where(jnp.isfinite(self.v), self.u**2 + self.v**2, jnp.inf)


class Place(NamedTuple):
    u: Array
    other: Array
    """Beyond the corner, if it is at one; else `u` again."""
    is_stuck: Array
    """Whether the curve ends there, or has no tangent."""


def _select(chosen: Array, ours: Any, others: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(chosen, a, b), ours, others)


def _evaluated(curve: Curve, u: Array) -> _End:
    (v, slope), (_, bend) = with_slope(lambda u: with_slope(curve, u), u)
    straight = 1 + slope**2
    curvature = jnp.maximum(straight + v * bend, FLATTEST * straight)
    return _End(u, v, slope, u - (u + v * slope) / curvature)


def _meeting(one: _End, other: _End) -> Array:
    """The u at which their tangents cross."""
    return one.u + (other.v - one.v - other.slope * (other.u - one.u)) / (one.slope - other.slope)


def _on_polygon(curve: Curve, floor: Array, miss: Array) -> tuple[Array, ...]:
    """The nearest place on the polygon, a bound on the squared distance, and a bracket."""
    # Nothing further away can be nearer than the place straight above or below.
    first = jnp.maximum(floor, 0)
    far = jnp.sqrt(first**2 + miss**2)
    far = jnp.where(far < jnp.inf, far, REACH)
    scale, growth = jnp.minimum(far * (1 / REACH), 1), (REACH / SIDES - FIRST_SIDE) / SIDES**2

    def vertex(number: Array) -> Array:
        u = scale * number * (FIRST_SIDE + growth * number**2)
        return jnp.maximum(jnp.where(abs(number) > SIDES, jnp.sign(number) * far, u), floor)

    def side(state: tuple[Array, ...], _: None) -> tuple[tuple[Array, ...], None]:
        number, last_u, last_v, *best = state
        v = curve(u := vertex(number))
        du, dv = last_u - u, last_v - v
        share = -(u * du + v * dv) / (du**2 + dv**2)
        is_inner = share > 0
        share = jnp.minimum(share, 1)
        near_u, near_v = _select(is_inner, (u + share * du, v + share * dv), (u, v))
        bound = jnp.where(v * last_v < 0, jnp.maximum(u**2, last_u**2), jnp.inf)
        found = [near_u**2 + near_v**2, near_u, bound, number]
        return (number + 1, u, v, *_select(found[0] < best[0], found, best)), None

    zeros = jnp.zeros_like(far)
    start = zeros - SIDES, zeros, zeros + jnp.nan, zeros + jnp.inf, first, zeros + jnp.inf, zeros
    *_, u, bound, number = lax.scan(side, start, length=2 * SIDES + 1)[0]
    return u, bound, vertex(number - 2), vertex(number + 1)


def _next_trial(best: _End, other: _End, floor: Array) -> tuple[Array, Array]:
    """Where to look between the better end and the other, and whether that is a corner."""
    width = other.u - best.u
    ours, theirs, meeting = (
        (u - best.u) / width for u in (best.target, other.target, _meeting(best, other))
    )
    meets = (meeting > -CORNER) & (meeting < 1 + CORNER)
    meets &= abs(best.slope - other.slope) > CORNER * (1 + abs(best.slope))
    is_corner = meets & (ours > meeting) & (theirs < meeting)
    is_new = other.v != other.v
    otherwise = jnp.where(jnp.isfinite(other.slope) | is_new, 0.5, TO_SINGULAR)
    otherwise = jnp.where(is_new & (other.u <= floor), 1, otherwise)
    otherwise = jnp.where(jnp.isfinite(best.slope), otherwise, 1 - TO_SINGULAR)
    otherwise = jnp.where((theirs > 0) & (theirs < 1), theirs, otherwise)
    share = jnp.where(is_corner, meeting, otherwise)
    trial = jnp.where(share < 1, best.u + share * width, other.u)
    is_within = (ours > -CORNER) & (ours < 1) | (best.target == best.u)
    return jnp.maximum(jnp.where(is_within & ~is_corner, best.target, trial), floor), is_corner


def nearest_place(curve: Curve, floor: Array) -> Place:
    """That at which u² + `curve(u)`² is least, among those that are not below the `floor`."""

    def ends(low: _End, high: _End) -> tuple[_End, _End]:
        """The one with the shorter step first."""
        steps = [low.target - low.u, high.u - high.target]
        steps = [
            jnp.where(step < -CORNER * (high.u - low.u), high.u - low.u, step) for step in steps
        ]
        both = (steps[0] < jnp.inf) & (steps[1] < jnp.inf)
        is_high = jnp.where(both, steps[1] < steps[0], high.squared < low.squared)
        return _select(is_high, (high, low), (low, high))

    def refine(state: tuple[Any, ...], _: None) -> tuple[tuple[Any, ...], None]:
        trial, low, high = state
        found = _evaluated(curve, trial)
        rise = found.u + found.v * found.slope
        is_high = jnp.where(rise == rise, rise > 0, low.squared < high.squared)
        # Where the curve is known to pass the point's height, the nearest place is just before.
        is_high = jnp.where((found.squared > bound) & (trial**2 < bound), trial < 0, is_high)
        is_high = jnp.where(found.v * miss < 0, trial > 0, is_high)
        low, high = _select(is_high, (low, found), (found, high))
        return (_next_trial(*ends(low, high), floor)[0], low, high), None

    miss = curve(jnp.maximum(floor, 0))
    trial, bound, *bracket = _on_polygon(curve, floor, miss)
    unknown = [_End(u, *[jnp.full_like(u, jnp.nan)] * 3) for u in bracket]
    best, other = ends(*lax.scan(refine, (trial, *unknown), length=STEPS)[0][1:])
    is_corner = _next_trial(best, other, floor)[1]
    is_stuck = ~(best.target >= floor) | ~jnp.isfinite(best.slope)
    return Place(best.u, jnp.where(is_corner, other.u, best.u), is_stuck)


def signed_distance(curve: Curve, place: Place, floor: Array, *, twice: bool) -> Array:
    """To the curve's tangent at the `place`, or to its corner or end there.

    The distance is stationary in the place and in the tangent's slope. So those need a derivative
    only if it is to be differentiated `twice`, as a fit under `grad` is.
    """
    u, is_corner = jnp.where(place.u <= floor, floor, place.u), place.other != place.u
    if twice:
        target = _evaluated(curve, place.u).target
        u += jnp.where(place.is_stuck | is_corner, 0, target - lax.stop_gradient(target))

    def end(u: Array) -> _End:
        v, slope = with_slope(curve, u)
        return _End(u, v, slope if twice else lax.stop_gradient(slope), u)

    here, beyond = end(u), end(place.other)
    u = jnp.where(is_corner, _meeting(here, beyond), u)
    v = jnp.where(is_corner, here.v + here.slope * (u - here.u), here.v)
    # An end or a corner lies on the line through it that is square to the way from the point.
    slope = jnp.where(is_corner | place.is_stuck, jnp.where(u * v == 0, 0, -u / v), here.slope)
    slope = slope if twice else lax.stop_gradient(slope)
    return (v - slope * u) * lax.rsqrt(1 + slope**2)
