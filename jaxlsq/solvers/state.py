"""What a fit carries from one step to the next, so that it can be paused and resumed."""

from typing import NamedTuple

from jaxlsq.arrays import Array, namespace
from jaxlsq.portable import xp
from jaxlsq.status import Status

RUNNING, HANDED_OVER = -1, -2
"""The verdicts on a fit that has not ended, and on one that needs a later stage.

The others are values of `Status`.
"""

FIRST_DAMPING = 1e-2
"""With unit columns, the first step is then close to that of Gauss-Newton."""


class State(NamedTuple):
    """What a fit carries from step to step: `(p,)` for the first five, then scalars."""

    params: Array
    start: Array
    scale: Array
    """D."""
    peak: Array
    """The greatest length that each column has had."""
    kinked: Array
    """Parameters held because the cost has a corner in them; nonzero is the cost at the time."""
    damping: Array
    growth: Array
    """What the damping is multiplied by if the next trial is refused."""
    stretch: Array
    """What the next step is lengthened by, if the cost has bent less than was assumed."""
    steps: Array
    idle: Array
    """Poor steps since the last progress."""
    mark_cost: Array
    mark_gain: Array
    """The cost, and the gain predicted for the undamped step, at the last progress."""
    verdict: Array

    @classmethod
    def first(cls, params: Array) -> "State":
        like = namespace(params)
        zeros = like.zeros_like(params)
        scalars = (FIRST_DAMPING, 2, 1, 0, 0, xp.inf, xp.inf, RUNNING)
        return cls(
            params, params, zeros, zeros, zeros, *(like.array(s, params.dtype) for s in scalars)
        )

    @staticmethod
    def length(size: int) -> int:
        """That of the `packed` state of `size` parameters."""
        return 5 * size + 8

    def packed(self) -> Array:
        """All of it in one vector."""
        like = namespace(self.params)
        return like.concatenate([*self[:5], like.stack(self[5:])])

    @classmethod
    def unpacked(cls, vector: Array) -> "State":
        return cls(*vector[:-8].reshape(5, -1), *vector[-8:])

    @property
    def has_settled(self) -> Array:
        """Whether the fit ended because no step gains, and not by failing."""
        return (self.verdict == Status.CONVERGED) | (self.verdict == Status.STALLED)

    def reopened(self) -> "State":
        """The fit goes on from where it is, with a fresh allowance of patience."""
        return State.first(self.params)._replace(
            start=self.start,
            scale=self.scale,
            peak=self.peak,
            steps=self.steps,
            damping=xp.minimum(self.damping, FIRST_DAMPING),
        )
