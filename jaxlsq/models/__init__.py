"""Ready models that guess their own starts, their sums and products, and expressions."""

from jaxlsq.models.asymmetric import DoniachSunjic, ExponentialGaussian, Fano, SkewedGaussian
from jaxlsq.models.base import Model
from jaxlsq.models.combined import Sum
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
    StretchedExponential,
    polynomial,
)
from jaxlsq.models.peaks import Gaussian, Lorentzian, PseudoVoigt, Voigt
from jaxlsq.models.splines import spline
from jaxlsq.models.spots import Gaussian2d, RotatedGaussian2d
from jaxlsq.models.steps import ArctanStep, Rectangle, Step
from jaxlsq.models.wrapped import as_model, expression, wrap

constant = Constant("constant", ("offset",))
line = Line("line", ("slope", "intercept"))
exponential = Exponential("exponential", ("amplitude", "rate"))
biexponential = Sum(
    Exponential("fast", ("fast_amplitude", "fast_rate")),
    Exponential("slow", ("slow_amplitude", "slow_rate")),
    "biexponential",
)
stretched_exponential = StretchedExponential("stretched_exponential", ("amplitude", "rate", "beta"))
power_law = PowerLaw("power_law", ("amplitude", "exponent"))
sine = Sine("sine", ("amplitude", "frequency", "phase"))
damped_sine = DampedSine("damped_sine", ("amplitude", "frequency", "phase", "rate"))
gaussian = Gaussian("gaussian", ("height", "center", "sigma"))
lorentzian = Lorentzian("lorentzian", ("height", "center", "gamma"))
voigt = Voigt("voigt", ("height", "center", "sigma", "gamma"))
pseudo_voigt = PseudoVoigt("pseudo_voigt", ("height", "center", "gamma", "fraction"))
skewed_gaussian = SkewedGaussian("skewed_gaussian", ("height", "center", "sigma", "skew"))
exponential_gaussian = ExponentialGaussian(
    "exponential_gaussian", ("height", "center", "sigma", "tau")
)
doniach_sunjic = DoniachSunjic("doniach_sunjic", ("height", "center", "gamma", "asymmetry"))
fano = Fano("fano", ("height", "center", "gamma", "asymmetry"))
step = Step("step", ("height", "center", "sigma"))
arctan_step = ArctanStep("arctan_step", ("height", "center", "gamma"))
rectangle = Rectangle("rectangle", ("height", "center", "width", "left_sigma", "right_sigma"))
gaussian2d = Gaussian2d("gaussian2d", ("height", "center_x", "center_y", "sigma_x", "sigma_y"))
rotated_gaussian2d = RotatedGaussian2d("rotated_gaussian2d", (*gaussian2d.names, "angle"))
logistic = Logistic("logistic", ("bottom", "top", "midpoint", "rate"))
hill = Hill("hill", ("bottom", "top", "ec50", "slope"))
michaelis_menten = MichaelisMenten("michaelis_menten", ("vmax", "km"))

__all__ = [
    "Model",
    "arctan_step",
    "as_model",
    "biexponential",
    "constant",
    "damped_sine",
    "doniach_sunjic",
    "exponential",
    "exponential_gaussian",
    "expression",
    "fano",
    "gaussian",
    "gaussian2d",
    "hill",
    "line",
    "logistic",
    "lorentzian",
    "michaelis_menten",
    "polynomial",
    "power_law",
    "pseudo_voigt",
    "rectangle",
    "rotated_gaussian2d",
    "sine",
    "skewed_gaussian",
    "spline",
    "step",
    "stretched_exponential",
    "voigt",
    "wrap",
]
