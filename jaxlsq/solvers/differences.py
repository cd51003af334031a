"""Finite differences, for black boxes and for the entries at which autodiff is not finite.

The size of a parameter says little about the scale on which the model bends (think of a peak at a
Unix time), so each step is adapted until rounding and truncation errors balance.
A black box's calls are dear, so it first takes one forward step for each parameter, and keeps the
columns that are shown to be good enough.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxlsq.arrays import Array
from jaxlsq.solvers.factors import SMALL, inverse_factor, lengths, safe_inverse
from jaxlsq.tracing.analysis import primitives_in

MOST_TRIES = 8
LARGEST_CHANGE = 1e4
"""The most by which one try stretches or shrinks the step."""
ONE_SIDED = 1e-3
"""The truncation error assumed for a step of which one side is not finite."""
FORWARD_STEP = 5e-7
"""Relative. It is longer than usual, since a solver in the model is noisier than rounding."""
FORWARD_ERROR = 1e-3
"""The most by which a forward column's error may change a standard error, as a share of it."""
STRETCH, MOST_STRETCHES = 8, 6
"""By how much, and how often, a black box's step is lengthened to get clear of its noise."""


class _Slope(NamedTuple):
    """From two secants. They are a relative `gap` apart, which is a bend or else noise."""

    step: Array
    slope: Array
    gap: Array
    error: Array


class _StepSearch(NamedTuple):
    step: Array
    tries: Array
    done: Array
    best: _Slope


def _chosen(condition: Array, yes: _Slope, no: _Slope) -> _Slope:
    return jax.tree.map(partial(jnp.where, condition), yes, no)


def _forward_step(params: Array) -> Array:
    return FORWARD_STEP * jnp.where(params == 0, 1, abs(params))


def _clear_of_noise(
    measure: Callable[[Array], _Slope], found: _Slope, is_skipped: Array, enough: Array
) -> _Slope:
    """A bend's gap grows with the step, and only its square is an error. Noise is an error as it
    is, and shrinks. A model has it if it rounds its parameters or its values, or runs a solver."""

    def stretch(search: _StepSearch) -> _StepSearch:
        new, old = measure(search.step), search.best
        is_better = (new.gap < STRETCH / 2 * old.gap) & (new.gap**2 < jnp.minimum(old.gap, 1) / 2)
        noise = old.gap * old.step / new.step
        new = new._replace(gap=jnp.maximum(new.gap, noise), error=noise + new.gap**2)
        best = _chosen(is_better, new, old)
        # While noise is all there is, a longer step need not show any gain.
        done = jnp.where(is_better, best.gap < enough, old.gap < 0.5)
        return _StepSearch(search.step * STRETCH, search.tries + 1, done, best)

    done = is_skipped | ~(found.gap >= enough)
    start = _StepSearch(found.step * STRETCH, jnp.array(0), done, found)
    return lax.while_loop(lambda s: ~s.done & (s.tries < MOST_STRETCHES), stretch, start).best


def _forward(
    predict: Callable[[Array], Array], params: Array, centre: Array, lower: Array, upper: Array
) -> tuple[Array, Array]:
    """Columns `(p, n)` and their relative errors `(p,)`, from p + 1 evaluations."""
    step = _forward_step(params)
    step = jnp.where(upper - params >= jnp.minimum(step, params - lower), step, -step)
    moved = jnp.clip(params + step, lower, upper)
    alone = jnp.where(jnp.eye(len(params), dtype=bool), moved, params)
    halfway = params + (moved - params) / 2
    changes = jax.vmap(predict)(jnp.vstack([alone, halfway])) - centre
    step = jnp.where(moved == params, 1, moved - params)
    columns = changes[:-1] / step[:, None]
    # Halfway along all the steps at once, a parabola is off its chord by a quarter of their error.
    missed = 4 * lengths(changes[-1] - (halfway - params) @ columns)
    errors = (missed + jnp.finfo(params.dtype).eps * lengths(centre)) / lengths(changes[:-1])
    return columns, jnp.where(lower >= upper, 0, jnp.nan_to_num(errors, nan=jnp.inf))


def _inflation(columns: Array) -> Array:
    """`(p,)`: by how much the other columns magnify an error in each."""
    columns = jnp.where(jnp.isfinite(columns), columns, 0)
    unit = columns * safe_inverse(lengths(columns))[:, None]
    gram = jnp.where(jnp.eye(len(unit), dtype=bool), 1, unit @ unit.T)
    return jnp.sqrt(jnp.sum(inverse_factor(gram) ** 2, axis=1))


def _calls_back(predict: Callable[[Array], Array], params: Array) -> bool:
    return any("pure_callback" in primitives_in(op) for op in jax.make_jaxpr(predict)(params).eqns)


def difference_columns(
    predict: Callable[[Array], Array], params: Array, centre: Array, lower: Array, upper: Array
) -> tuple[Array, Array]:
    """The Jacobian `(p, n)` of `predict`, which is `centre` at `params`, within the bounds.

    Also returns an estimate of the relative error of its worst column.
    """
    eps = float(jnp.finfo(params.dtype).eps)
    # The usual central step, and ten times the error that it has on a well-scaled model.
    first_step, good_enough = eps ** (1 / 3), 10 * eps ** (2 / 3)

    def column(i: Array, is_skipped: Array, forward: Array, enough: Array) -> tuple[Array, Array]:
        value, above, below = params[i], upper[i] - params[i], params[i] - lower[i]

        def secant(offset: Array) -> tuple[Array, Array]:
            moved = jnp.clip(value + offset, lower[i], upper[i])
            offset = jnp.where(moved == value, 1, moved - value)
            return offset, (predict(params.at[i].set(moved)) - centre) / offset

        def measure(step: Array) -> tuple[_Slope, Array]:
            """Also gives the factor on the step that would balance its errors."""
            step = jnp.minimum(step, jnp.maximum(above, below) / 2)
            inward = jnp.where(above >= below, step, -step)
            central = jnp.minimum(above, below) >= step
            (h1, h2), (s1, s2) = lax.map(
                secant, jnp.stack([inward, jnp.where(central, -1, 2) * inward])
            )
            both = jnp.isfinite(s1) & jnp.isfinite(s2)
            parabola = (h2 * s1 - h1 * s2) / jnp.where(h1 == h2, 1, h2 - h1)
            slope = jnp.where(both, parabola, jnp.where(jnp.isfinite(s1), s1, s2))
            size = lengths(slope)
            rounding, gap = eps * (lengths(centre) / (size * step) + 1), lengths(s1 - s2) / size
            # A side outside the model's domain asks for a shorter step, as a sharp bend does.
            truncation = jnp.where(both.all(), gap**2, ONE_SIDED)
            error = jnp.where(size > 0, rounding + truncation, jnp.inf)
            change = jnp.clip(jnp.cbrt(rounding / truncation), 1 / LARGEST_CHANGE, LARGEST_CHANGE)
            # A step that clears a peak on both sides also finds no slope, but is too long.
            unfelt = ((s1 == 0) & (s2 == 0)).all()
            change = jnp.where(
                unfelt, LARGEST_CHANGE, jnp.nan_to_num(change, nan=1 / LARGEST_CHANGE)
            )
            return _Slope(step, slope, gap, error), change

        def attempt(search: _StepSearch) -> _StepSearch:
            new, change = measure(search.step)
            better = (new.error < search.best.error) | (search.tries == 0)
            settled = (new.error < enough) | (abs(jnp.log2(change)) < 1) | (new.step == 0)
            step = jnp.maximum(new.step * change, 16 * eps * abs(value))
            return _StepSearch(step, search.tries + 1, settled, _chosen(better, new, search.best))

        step, unknown = (
            first_step * jnp.where(value == 0, 1, abs(value)),
            jnp.full_like(value, jnp.inf),
        )
        start = _StepSearch(step, jnp.array(0), is_skipped, _Slope(step, centre, unknown, unknown))
        found = lax.while_loop(lambda s: ~s.done & (s.tries < MOST_TRIES), attempt, start).best
        if forward is not None:
            # Two secants can be rounded alike. A shorter forward step then shows the noise.
            share = _forward_step(value) / found.step
            shown = share * lengths(forward - found.slope) / lengths(found.slope)
            found = found._replace(
                gap=jnp.where((share < 1) & (shown > found.gap), shown, found.gap)
            )
            found = _clear_of_noise(lambda step: measure(step)[0], found, is_skipped, enough)
        # A slope that rounding swamps is no slope.
        known = found.error < 1
        noise = jnp.isfinite(found.slope) & ~known
        return jnp.where(noise, 0, found.slope), jnp.where(known, found.error, 0)

    def searched(
        is_skipped: Array, forward: Array = None, enough: Array = good_enough
    ) -> tuple[Array, Array]:
        each = jnp.arange(len(params)), is_skipped, forward
        return lax.map(lambda at: column(at[0], at[1], at[2], enough), each)

    none = jnp.zeros(len(params), bool)
    if params.dtype != jnp.float64 or len(params) > SMALL or not _calls_back(predict, params):
        columns, errors = searched(none)
        return columns, errors.max()

    def doubtful(found: tuple[Array, Array, Array]) -> Array:
        columns, errors, is_final = found
        return ~is_final & ~(errors * _inflation(columns) <= FORWARD_ERROR)

    def mend(found: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """A column that is mended may turn out to be like another, which is then in doubt."""
        again = doubtful(found)
        # Seeking more than the fit needs would mistake a solver's noise for a bend.
        enough = jnp.fmax(FORWARD_ERROR / _inflation(found[0]).max() ** 2, good_enough)
        columns, errors = searched(~again, found[0], enough)
        columns = jnp.where(again[:, None], columns, found[0])
        return columns, jnp.where(again, errors, found[1]), found[2] | again

    first = *_forward(predict, params, centre, lower, upper), none
    columns, errors, is_central = lax.while_loop(lambda found: doubtful(found).any(), mend, first)
    # A forward column that is kept is far from all the others, so it has no bearing on the rank.
    return columns, jnp.where(is_central, errors, 0).max()
