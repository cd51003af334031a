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

from jaxlsq.arrays import Array, is_traced
from jaxlsq.tracing import bessel
from jaxlsq.tracing.elementwise import elementwise
from jaxlsq.tracing.guarded import product, with_slopes

FAR = 200
"""From this size of its argument on, four terms give Faddeeva's function to rounding."""
TINY_ORDER = 1e-3
ZETA = (np.euler_gamma, math.pi**2 / 6, 1.2020569031595942, math.pi**4 / 90, 1.03692775514337)
"""Euler's constant and ζ(2) to ζ(5), which give log Γ(1 + a) to rounding below that order."""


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


def ndtr(x: Array) -> Array:
    return jax.lax.erfc(-x / math.sqrt(2)) / 2


def betaln(a: Array, b: Array) -> Array:
    """For positive arguments."""
    a, b = jnp.asarray(a, float), jnp.asarray(b, float)
    return jax.lax.lgamma(a) + jax.lax.lgamma(b) - jax.lax.lgamma(a + b)


def _trigamma(x: Array) -> Array:
    """By reflection, since XLA's is wrong for negative arguments."""
    found = jax.lax.polygamma(jnp.ones_like(x), jnp.where(x < 0, 1 - x, x))
    sine = jnp.sin(math.pi * jnp.where(x < 0, x - jnp.round(x), 0.5))
    return jnp.where(x < 0, (math.pi / sine) ** 2 - found, found)


psi = with_slopes(
    lambda x: jnp.where(x == 0, -1 / x, jax.lax.digamma(x)), lambda out, x: _trigamma(x)
)


def _gamma_density(a: Array, x: Array) -> Array:
    return jnp.exp(jax.scipy.special.xlogy(a - 1, x) - x - jax.lax.lgamma(a))


def _order_curvature(_: Array, a: Array, x: Array) -> Array:
    """JAX has no such derivative, and that of a fit needs it. It is a central difference."""
    step = jnp.finfo(a.dtype).eps ** (1 / 3) * jnp.minimum(a, jnp.sqrt(a))
    return (_order_slope(a + step, x) - _order_slope(a - step, x)) / (2 * step)


_order_slope: Any = with_slopes(
    jax.lax.igamma_grad_a,
    _order_curvature,
    lambda out, a, x: product(_gamma_density(a, x), jnp.log(x) - jax.lax.digamma(a)),
)


def _upper_gamma(a: Array, x: Array) -> Array:
    """For a tiny a, 1 - P has lost the digits that DLMF 8.7.3 keeps."""
    tail = sum((-x) ** n / (math.factorial(n) * (a + n)) for n in range(18, 0, -1))
    log_gamma = sum(c * (-a) ** k / k for k, c in enumerate(ZETA, 1))
    exponent = a * jnp.log(x) - log_gamma
    small = -jnp.expm1(exponent) - a * jnp.exp(exponent) * tail
    is_tiny = (a > 0) & (a < TINY_ORDER) & (x > 0) & (x < 1 + a)
    return jnp.where(is_tiny, small, jax.lax.igammac(a, x))


def _of_floats(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *args: function(*jnp.broadcast_arrays(*(jnp.asarray(a, float) for a in args)))


def _incomplete_gamma(function: Callable[..., Array], sign: int) -> Callable[..., Array]:
    """JAX's own slope in x is NaN at x = 0."""
    return _of_floats(
        with_slopes(
            function,
            lambda out, a, x: sign * _order_slope(a, x),
            lambda out, a, x: sign * _gamma_density(a, x),
        )
    )


gammainc, gammaincc = _incomplete_gamma(jax.lax.igamma, 1), _incomplete_gamma(_upper_gamma, -1)


@partial(jax.jit, static_argnums=0)
def _lambert(branch: int, x: Array) -> Array:
    """Lambert's W of a real number, on branch 0 or -1: three of Halley's steps from a guess."""
    side, square = 1 + 2 * branch, 2 * (math.e * x + 1)
    root = jnp.sqrt(abs(square))
    p = side * jax.lax.complex(jnp.where(square > 0, root, 0), jnp.where(square > 0, 0, root))
    near = -1 + p * (1 + p * (-1 / 3 + p * (11 / 72)))
    # Where W is real the guess is too, and then the steps leave it so.
    angle = jnp.where(x < 0, side * math.pi, 2 * math.pi * branch)
    first = jax.lax.complex(jnp.log(abs(x)), jnp.where((x < 0) & (square > 0), 0, angle))
    second = jnp.log(jnp.where(first.imag == 0, -first, first))
    w = first - second + second / first
    if branch == 0:
        grown = jnp.log1p(x)
        w = jnp.where(square > 0, grown * (1 - jnp.log1p(grown) / (2 + grown)), w)
    w = jnp.where((x > -0.9) & (x < -0.2), near, w)
    for _ in range(3):
        excess = w - x * jnp.exp(-w)
        w -= excess * (w + 1) / ((w + 1) ** 2 - (w / 2 + 1) * excess)
    # Beside the branch point the series is exact, and a step would divide by almost nothing.
    w = jnp.where(abs(square) < math.sqrt(jnp.finfo(x.dtype).eps), near, w)
    return jnp.where(jnp.isinf(x) | (x == 0) & (branch != 0), jnp.where(x == 0, -jnp.inf, first), w)


def lambertw(branch: int, x: Array) -> Array:
    ruled = with_slopes(lambda x: _lambert(branch, x), lambda w, x: jnp.exp(-w) / (1 + w))
    return ruled(jnp.asarray(x, float))


_TWINS: dict[str, Callable[..., Array]] = {
    "erf": jax.lax.erf,
    "erfc": jax.lax.erfc,
    "erfcx": erfcx,
    "erfinv": jax.lax.erf_inv,
    "ndtr": ndtr,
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
    "psi": psi,
    "gammainc": gammainc,
    "gammaincc": gammaincc,
    "i0e": jax.lax.bessel_i0e,
    "i1e": jax.lax.bessel_i1e,
    **{name: getattr(bessel, name) for name in ("j0", "j1", "y0", "y1", "k0", "k1", "i0", "i1")},
    "exp1": bessel.exp1,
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
            return _of_floats(_TWINS[name])(*args)
        if name == "_lambertw" and not (jnp.iscomplexobj(args[0]) or is_traced(args[1])):
            branch = np.asarray(args[1]).tolist()
            if branch in (0, -1):
                return lambertw(branch, args[0])
        found = [elementwise(_output(ufunc, i), args, _SLOPES.get(name)) for i in range(ufunc.nout)]
        return tuple(found) if ufunc.nout > 1 else found[0]

    return apply
