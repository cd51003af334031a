"""The ufuncs of `scipy.special`, for a model that is traced.

Some have a form in JAX that gives SciPy's values. SciPy is called back for the rest.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.tracing.elementwise import elementwise

FAR = 200
"""From this size of its argument on, four terms give Faddeeva's function to rounding."""


def erfcx(x: Array) -> Array:
    """exp(x²) erfc(x). JAX's own returns zero near 26.6, where erfc underflows."""
    x = jnp.asarray(x) * 1.0
    # From here on, nine terms of the asymptotic series are exact to rounding.
    switch = 20.0 if x.dtype == jnp.float64 else 6.0
    near, far = jnp.where(x < switch, x, 0.0), jnp.where(x < switch, switch, x)
    series: Array = 1.0
    for k in range(8, 0, -1):
        series = 1 - (k - 0.5) / far**2 * series
    tail = series / (far * math.sqrt(math.pi))
    return jnp.where(x < switch, jnp.exp(near**2) * jax.lax.erfc(near), tail)


def voigt_profile(x: Array, sigma: Array, gamma: Array) -> Array:
    """A Gaussian of deviation `sigma` convolved with a Lorentzian of half width `gamma`."""
    # Far out, the slope of Faddeeva's function is all cancellation. Its asymptotic series has none.
    square = x**2 + gamma**2
    is_far = (sigma == 0) | (square > 2 * (FAR * sigma) ** 2) & (sigma > 0) & (gamma >= 0)
    width = jnp.where(is_far, 1.0, sigma) * math.sqrt(2)
    near = jax.scipy.special.wofz((x + 1j * gamma) / width).real / (width * math.sqrt(math.pi))
    inverse = (gamma + 1j * x) * (1 / jnp.where(is_far, square, 1.0))
    small = -((sigma * inverse) ** 2)
    far = (inverse * (1 + small * (1 + small * (3 + 15 * small)))).real / math.pi
    return jnp.where(is_far, far, near)


_TWINS: dict[str, Callable[..., Array]] = {
    "erf": jax.lax.erf,
    "erfc": jax.lax.erfc,
    "erfcx": erfcx,
    "erfinv": jax.lax.erf_inv,
    "ndtr": lambda x: jax.lax.erfc(-x / math.sqrt(2)) / 2,
    "voigt_profile": voigt_profile,
    "expit": jax.lax.logistic,
    "log_expit": jax.nn.log_sigmoid,
    "logit": lambda p: jnp.where(
        abs(p - 0.5) < 0.25, 2 * jnp.arctanh(2 * p - 1), jnp.log(p / (1 - p))
    ),
    "exp10": lambda x: 10.0**x,
    "exp2": jnp.exp2,
    "expm1": jnp.expm1,
    "log1p": jnp.log1p,
    "cbrt": jnp.cbrt,
    "xlogy": jax.scipy.special.xlogy,
    "xlog1py": jax.scipy.special.xlog1py,
    "gamma": jax.scipy.special.gamma,
    "gammaln": jax.lax.lgamma,
    "psi": lambda x: jnp.where(x == 0, -1 / x, jax.lax.digamma(x)),
    "gammainc": jax.lax.igamma,
    "i0e": jax.lax.bessel_i0e,
    "i1e": jax.lax.bessel_i1e,
    "i0": lambda x: jax.lax.bessel_i0e(x) * jnp.exp(abs(x) / 2) * jnp.exp(abs(x) / 2),
    "i1": lambda x: jax.lax.bessel_i1e(x) * jnp.exp(abs(x) / 2) * jnp.exp(abs(x) / 2),
}
"""For real arguments."""


def _named(name: str, *args: Array) -> Array:
    import scipy.special

    return counterpart(getattr(scipy.special, name))(*args)


def _bessel_slope(name: str, below: int, above: int, order: Array, x: Array) -> Array:
    return (below * _named(name, order - 1, x) + above * _named(name, order + 1, x)) / 2


_SIGNS = {"j": (1, -1), "y": (1, -1), "k": (-1, -1), "i": (1, 1)}
_SLOPES: dict[str, dict[int, Any]] = {
    **{f"{k}v": {1: partial(_bessel_slope, f"{k}v", *s)} for k, s in _SIGNS.items()},
    **{f"{k}1": {0: partial(_bessel_slope, f"{k}v", *s, 1.0)} for k, s in _SIGNS.items()},
    **{f"{k}0": {0: lambda x, k=k: -_named(f"{k}1", x)} for k in "jyk"},
}
"""By recurrence, which takes two calls where differences take twelve."""


@cache
def _output(ufunc: np.ufunc, which: int) -> Callable[..., Any]:
    return ufunc if ufunc.nout == 1 else lambda *args: ufunc(*args)[which]


def counterpart(ufunc: np.ufunc) -> Callable[..., Any]:
    name = ufunc.__name__

    def apply(*args: Array) -> Any:
        if name == "wofz":
            return jax.scipy.special.wofz(jnp.asarray(args[0]) + 0j)
        if name in _TWINS and not any(map(jnp.iscomplexobj, args)):
            return _TWINS[name](*jnp.broadcast_arrays(*(jnp.asarray(arg, float) for arg in args)))
        found = [elementwise(_output(ufunc, i), args, _SLOPES.get(name)) for i in range(ufunc.nout)]
        return tuple(found) if ufunc.nout > 1 else found[0]

    return apply
