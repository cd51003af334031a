"""SciPy's `curve_fit` and `least_squares` on this library's solver; see docs/scipy.md."""

from scipy.optimize import Bounds, OptimizeResult, OptimizeWarning

from jaxlsq.scipy.curves import curve_fit
from jaxlsq.scipy.squares import least_squares

__all__ = ["Bounds", "OptimizeResult", "OptimizeWarning", "curve_fit", "least_squares"]
