"""How the damping λ follows ρ, the gain of a trial over that which the linear model predicted."""

from jaxlsq.arrays import Array
from jaxlsq.portable import xp
from jaxlsq.solvers.state import State

LEAST_GAIN = 1e-4
"""The least ρ at which a trial is accepted (MINPACK's)."""
POOR_GAIN, GOOD_GAIN = 0.25, 0.75
"""The usual ρ of trust regions: the linear model is trusted less below, and further above."""
EXACT_GAIN, EASING = 0.02, 0.1
"""If ρ is within the first of one, the model is as good as linear, and λ falls by the second."""
FELT = 1e-6
"""A fit that began undamped meets a poor trial with so many times the curvature along it."""


def nielsen(rho: Array) -> Array:
    """The factor on λ after a trial that is accepted (Nielsen, 1999)."""
    return 1 - xp.minimum((2 * rho - 1) ** 3, 2 / 3)


def bounded(damping: Array, eps: float) -> Array:
    """Beyond these limits a change of λ would be lost in rounding."""
    return xp.minimum(xp.maximum(damping, eps**2), eps**-2)


def adapted(state: State, rho: Array, accepted: Array, eps: float) -> tuple[Array, Array]:
    """The next damping and its growth."""
    change = xp.where(accepted, nielsen(rho), state.growth)
    change = xp.where(abs(rho - 1) < EXACT_GAIN, EASING, change)
    damping = bounded(state.damping * change, eps)
    return damping, xp.where(accepted, 2, xp.minimum(2 * state.growth, 1 / eps))


def from_undamped(
    state: State, damping: Array, rho: Array, accepted: Array, felt: Array, eps: float
) -> Array:
    """In place of the `adapted` damping, for a fit that began with none.

    Less than is `felt`, the curvature along the move, would leave the next trial the same.
    """
    damping = xp.where(rho > GOOD_GAIN, EASING * state.damping, damping)
    least = xp.where(accepted, FELT, 1) * felt
    return bounded(xp.where(rho < POOR_GAIN, xp.maximum(damping, least), damping), eps)


def shortening(damping: Array, rho: Array, eps: float) -> Array:
    """The next damping of Gauss-Newton, which shortens its step by 1/(1 + λ)."""
    restored = xp.where(rho > POOR_GAIN, xp.maximum(damping - 3, 0) / 4, 2 * damping + 1)
    return xp.minimum(restored, eps**-2)
