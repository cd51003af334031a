"""Ready models that guess their own starts, their sums and products, and expressions."""

from jaxlsq.models.base import Model, Sum, as_model, expression, wrap
from jaxlsq.models.curves import (
    Constant,
    DampedSine,
    Exponential,
    Hill,
    Line,
    Logistic,
    MichaelisMenten,
    PowerLaw,
    Sine,
    polynomial,
)
from jaxlsq.models.peaks import Gaussian, Gaussian2d, Lorentzian, Voigt

constant = Constant("constant", ("offset",))
line = Line("line", ("slope", "intercept"))
exponential = Exponential("exponential", ("amplitude", "rate"))
biexponential = Sum(
    Exponential("fast", ("fast_amplitude", "fast_rate")),
    Exponential("slow", ("slow_amplitude", "slow_rate")),
    "biexponential",
)
power_law = PowerLaw("power_law", ("amplitude", "exponent"))
sine = Sine("sine", ("amplitude", "frequency", "phase"))
damped_sine = DampedSine("damped_sine", ("amplitude", "frequency", "phase", "rate"))
gaussian = Gaussian("gaussian", ("height", "center", "sigma"))
lorentzian = Lorentzian("lorentzian", ("height", "center", "gamma"))
voigt = Voigt("voigt", ("height", "center", "sigma", "gamma"))
gaussian2d = Gaussian2d("gaussian2d", ("height", "center_x", "center_y", "sigma_x", "sigma_y"))
logistic = Logistic("logistic", ("bottom", "top", "midpoint", "rate"))
hill = Hill("hill", ("bottom", "top", "ec50", "slope"))
michaelis_menten = MichaelisMenten("michaelis_menten", ("vmax", "km"))

__all__ = [
    "Model",
    "as_model",
    "biexponential",
    "constant",
    "damped_sine",
    "exponential",
    "expression",
    "gaussian",
    "gaussian2d",
    "hill",
    "line",
    "logistic",
    "lorentzian",
    "michaelis_menten",
    "polynomial",
    "power_law",
    "sine",
    "voigt",
    "wrap",
]
