"""Ready likelihoods, to pass as `loss`. The model gives the signal, in the units of y.

A `sigma`, `read_noise` or `trials` may be anything that `sigma` may be in the same call: one
number, an array, a column's name in `fit_groups`, or a DataArray.
"""

from collections.abc import Callable
from typing import Any

from jaxlsq.noise import likelihoods as _kinds
from jaxlsq.noise.normal import Normal
from jaxlsq.noise.variances import Function
from jaxlsq.problem.options import Scaled, with_arguments

__all__ = ["binomial", "gaussian", "poisson_gaussian", "rician"]


def rician(sigma: Any) -> Scaled:
    """For the magnitude of a signal with Gaussian noise of `sigma` in each of its two parts."""
    return Scaled(_kinds.Rician(), sigma, "sigma")


def poisson_gaussian(read_noise: Any) -> Scaled:
    """For counts to which a camera has added Gaussian noise. y and `read_noise` are in counts."""
    return Scaled(_kinds.PoissonGaussian(), read_noise, "read_noise")


def binomial(trials: Any) -> Scaled:
    """For the successes in so many `trials`. The model gives their mean: trials × probability.

    A point with no trials is no observation.
    """
    return Scaled(_kinds.Binomial(), trials, "trials")


def gaussian(sd: Callable[..., Any]) -> Scaled:
    """For Gaussian noise whose deviation is `sd(mean)`. Further arguments of `sd` are fitted."""
    if not callable(sd):
        raise TypeError(
            f"sd must be a function of the mean, not {sd!r:.60}. For a number, use sigma."
        )
    function, parameters = with_arguments(sd, 1, "sd")
    return Scaled(Normal(Function(function), parameters=parameters), None, "sd")
