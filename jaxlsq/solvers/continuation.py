"""Losses that change while they are minimised: a robust scale, and the wall under Poisson means.

Each function takes `run(objective, state, history)`, which minimises the loss as it stands.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxlsq.arrays import Array
from jaxlsq.inference import counts
from jaxlsq.portable import select
from jaxlsq.solvers.algebra import Local
from jaxlsq.solvers.levenberg import Minimiser
from jaxlsq.solvers.state import State

MOST_RESCALINGS = 60
FIRMING = 3
"""Each round multiplies the give by so many times its own root. If the wall is curved, the fit then
stays behind it and does not lose sight of it: its depth is as the give, the bend as the square."""
SCALE_ROUNDINGS = 1e3
"""A scale cannot settle to fewer roundings than this, whatever the tolerance."""


class Settled(NamedTuple):
    state: State
    local: Local
    history: Array | None
    value: Array
    """The scale, or the give."""
    again: Array
    count: Array


def _repeat(
    refit: Callable[[Settled], Settled],
    minimiser: Minimiser,
    state: State,
    history: Any,
    value: Any,
) -> Settled:
    blank = minimiser.algebra.blank(state.params)
    first = Settled(state, blank, history, blank.cost + value, jnp.array(True), blank.cost)
    return lax.while_loop(lambda last: last.again, refit, first)


def settle_scale(
    minimiser: Minimiser, run: Callable[..., Any], state: State, history: Array | None
) -> Settled:
    """Fit, estimate the robust loss's scale from the residuals, and repeat until it stays.

    The first scale comes from the residuals at the start, and is large. The loss is then nearly a
    parabola for all but the wildest points, and it tightens as the fit improves.
    """
    objective, enough = (
        minimiser.objective,
        max(minimiser.tolerance, SCALE_ROUNDINGS * minimiser.eps),
    )

    def refit(last: Settled) -> Settled:
        state, local, history = run(objective.with_loss(scale=last.value), last.state, last.history)
        change = objective.estimated_scale(state.params) - last.value
        again = state.has_settled & (abs(change) > enough * last.value)
        again &= last.count < MOST_RESCALINGS
        # A median can make the plain iteration cycle, so late changes are halved.
        change = jnp.where(last.count > MOST_RESCALINGS // 3, change / 2, change)
        scale = last.value + jnp.where(again, change, 0)
        state = select(again, state.reopened(), state)
        return Settled(state, local, history, scale, again, last.count + 1)

    return _repeat(refit, minimiser, state, history, objective.estimated_scale(state.params))


def settle_wall(
    minimiser: Minimiser, run: Callable[..., Any], state: State, history: Array | None
) -> Settled:
    """Fit counts, and go on with a firmer wall for as long as some mean is negative."""
    objective, firm = minimiser.objective, counts.firm_give(state.params.dtype)

    def refit(last: Settled) -> Settled:
        state, local, history = run(objective.with_loss(give=last.value), last.state, last.history)
        again = state.has_settled & (last.value > firm) & objective.is_negative(state.params)
        # The wall lengthens the columns, and must not bring more damping or a higher peak with it.
        state = state._replace(peak=jnp.where(last.count == 0, state.peak, last.state.peak))
        ratio, firmer = FIRMING * jnp.sqrt(last.value), state.reopened()
        firmer = firmer._replace(damping=ratio * firmer.damping)
        give = jnp.where(again, jnp.maximum(ratio * last.value, firm), last.value)
        return Settled(select(again, firmer, state), local, history, give, again, last.count + 1)

    return _repeat(refit, minimiser, state, history, counts.SOFT_GIVE)
