"""How a fit ended, and what became of each parameter."""

from enum import IntEnum
from typing import Any


class Status(IntEnum):
    """How a fit ended. Anything but `CONVERGED` means that it has no estimates."""

    CONVERGED = 0
    MAX_STEPS = 1
    STALLED = 2
    DIVERGED = 3
    NON_FINITE = 4
    TOO_FEW_POINTS = 5
    MASKED = 6

    @property
    def message(self) -> str:
        """The likely cause and its remedy."""
        return self.advice()

    def advice(self, p0: str = "p0", starts: str = "starts=", max_steps: str = "max_steps") -> str:
        """The `message`, with the options spelt as another interface has them."""
        return _MESSAGES[self].format(p0=p0, starts=starts, max_steps=max_steps)


_MESSAGES = {
    Status.CONVERGED: "The fit reached a minimum.",
    Status.MAX_STEPS: (
        "The fit was still improving slowly when its steps ran out. Start nearer the answer, bound "
        "any parameter that is running off, or set a larger {max_steps}."
    ),
    Status.STALLED: (
        "No step lowers the sum of squares, yet this is not a minimum. The model may be flat at "
        "the start, have a jump, or end at the edge of its domain: start nearer the answer, set "
        "bounds, or try {starts}32. If x is far from zero, as dates are, subtract an origin."
    ),
    Status.DIVERGED: (
        "The sum of squares blew up. Lower the optimiser's learning rate, or use method='gd' or "
        "'lm', which need none."
    ),
    Status.NON_FINITE: (
        "The data, the start, or the model or its derivative at the start is NaN or infinite. "
        "Choose a {p0} at which the model is defined for every x. If x is far from zero, as dates "
        "are, subtract an origin. If y is too large or small to be squared, change its unit. "
        "Under jit, an index may be past the end of its array."
    ),
    Status.TOO_FEW_POINTS: (
        "There are fewer usable points than free parameters. Fix some parameters or add data."
    ),
    Status.MASKED: "The mask left this fit out.",
}


class Role(IntEnum):
    """What a parameter is at the solution, which decides its standard error."""

    FREE = 0
    FIXED = 1
    AT_BOUND = 2
    UNDETERMINED = 3


class ArgumentError(ValueError):
    """Something is wrong with an `argument`. The `fault` can follow another name for it."""

    def __init__(self, argument: str, fault: str) -> None:
        super().__init__(argument, fault)
        self.argument, self.fault = argument, fault

    def __str__(self) -> str:
        return f"{self.argument} {self.fault}"


class ConvergenceError(RuntimeError):
    """One eager fit did not converge. The attempt is `.fit`; see its `last_params`."""

    def __init__(self, message: str, fit: Any = None) -> None:
        super().__init__(message)
        self.fit = fit


class BackendWarning(UserWarning):
    """A kernel failed its check on a GPU, so its fits take the slower back end."""


class BetterMinimumWarning(UserWarning):
    """A profile or a contour has come upon a lower cost than that of the estimates."""


class UndeterminedWarning(UserWarning):
    """The data do not determine some parameters, whose values are therefore arbitrary."""


class MisfitWarning(UserWarning):
    """The fit converged, but no parameters of this model can describe all of its data."""


class IntegrationError(RuntimeError):
    """A differential equation could not be solved up to the last of its times."""
