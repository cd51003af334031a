"""Finite differences, for black boxes and for the entries at which autodiff is not finite.

The size of a parameter says little about the scale on which the model bends (think of a peak at a
Unix time), so each step is adapted until rounding and truncation errors balance.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxlsq.arrays import Array
from jaxlsq.solvers.factors import lengths

MOST_TRIES = 8
LARGEST_CHANGE = 1e4
"""The most by which one try stretches or shrinks the step."""
ONE_SIDED = 1e-3
"""The truncation error assumed for a step of which one side is not finite."""


class _StepSearch(NamedTuple):
    step: Array
    tries: Array
    done: Array
    error: Array
    slope: Array


def difference_columns(
    predict: Callable[[Array], Array], params: Array, centre: Array, lower: Array, upper: Array
) -> tuple[Array, Array]:
    """The Jacobian `(p, n)` of `predict`, which is `centre` at `params`, within the bounds.

    Also returns an estimate of the relative error of its worst column.
    """
    eps = float(jnp.finfo(params.dtype).eps)
    # The usual central step, and ten times the error that it has on a well-scaled model.
    first_step, good_enough = eps ** (1 / 3), 10 * eps ** (2 / 3)

    def column(i: Array) -> tuple[Array, Array]:
        value, above, below = params[i], upper[i] - params[i], params[i] - lower[i]

        def secant(offset: Array) -> tuple[Array, Array]:
            moved = jnp.clip(value + offset, lower[i], upper[i])
            offset = jnp.where(moved == value, 1, moved - value)
            return offset, (predict(params.at[i].set(moved)) - centre) / offset

        def attempt(search: _StepSearch) -> _StepSearch:
            step = jnp.minimum(search.step, jnp.maximum(above, below) / 2)
            inward = jnp.where(above >= below, step, -step)
            central = jnp.minimum(above, below) >= step
            (h1, h2), (s1, s2) = lax.map(
                secant, jnp.stack([inward, jnp.where(central, -1, 2) * inward])
            )
            both = jnp.isfinite(s1) & jnp.isfinite(s2)
            parabola = (h2 * s1 - h1 * s2) / jnp.where(h1 == h2, 1, h2 - h1)
            slope = jnp.where(both, parabola, jnp.where(jnp.isfinite(s1), s1, s2))
            size = lengths(slope)
            rounding = eps * (lengths(centre) / (size * step) + 1)
            # A side outside the model's domain asks for a shorter step, as a sharp bend does.
            truncation = jnp.where(both.all(), (lengths(s1 - s2) / size) ** 2, ONE_SIDED)
            error = jnp.where(size > 0, rounding + truncation, jnp.inf)
            change = jnp.clip(jnp.cbrt(rounding / truncation), 1 / LARGEST_CHANGE, LARGEST_CHANGE)
            # A step that clears a peak on both sides also finds no slope, but is too long.
            unfelt = ((s1 == 0) & (s2 == 0)).all()
            change = jnp.where(
                unfelt, LARGEST_CHANGE, jnp.nan_to_num(change, nan=1 / LARGEST_CHANGE)
            )
            better = (error < search.error) | (search.tries == 0)
            settled = (error < good_enough) | (abs(jnp.log2(change)) < 1) | (step == 0)
            step = jnp.maximum(step * change, 16 * eps * abs(value))
            best = jnp.where(better, error, search.error), jnp.where(better, slope, search.slope)
            return _StepSearch(step, search.tries + 1, settled, *best)

        step = first_step * jnp.where(value == 0, 1, abs(value))
        start = _StepSearch(
            step, jnp.array(0), jnp.array(False), jnp.full_like(value, jnp.inf), centre
        )
        found = lax.while_loop(lambda s: ~s.done & (s.tries < MOST_TRIES), attempt, start)
        # A slope that rounding swamps is no slope.
        known = found.error < 1
        noise = jnp.isfinite(found.slope) & ~known
        return jnp.where(noise, 0, found.slope), jnp.where(known, found.error, 0)

    columns, errors = lax.map(column, jnp.arange(len(params)))
    return columns, errors.max()
