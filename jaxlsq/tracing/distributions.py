"""The distributions of `scipy.stats`, for a model that is traced.

The common ones are written out, so that a kernel can take them. SciPy is called back for the rest.
"""

import math
from collections.abc import Callable
from functools import cache, reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.numpy import exp, expm1, log, log1p

from jaxlsq.arrays import Array
from jaxlsq.tracing.elementwise import elementwise
from jaxlsq.tracing.numpy_tracer import UntraceableError, either
from jaxlsq.tracing.special import betaln, erfcx, gammainc, gammaincc, ndtr

_METHODS = ("pdf", "logpdf", "cdf", "logcdf", "sf", "logsf", "pmf", "logpmf")
LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
Formula = Callable[..., Array] | None


def _all_positive(*shapes: Array) -> Array:
    return reduce(jnp.minimum, shapes) > 0


class Family(NamedTuple):
    """Functions of the standard variable and the shapes, which hold inside the `support`."""

    logpdf: Formula
    cdf: Formula = None
    sf: Formula = None
    support: tuple[float, float] = (-math.inf, math.inf)
    allows: Callable[..., Array] = _all_positive
    pdf: Formula = None
    """If it is not to be the exponential of `logpdf`."""


def _xlogy(x: Array, y: Array) -> Array:
    """With a slope in x at x = 0, where the shape of many a fit begins."""
    return x * log(jnp.where((x == 0) & (y == 0), 1, y))


def _log_normal(z: Array) -> Array:
    return -(z**2) / 2 - LOG_ROOT_TWO_PI


def _lognorm(z: Array, s: Array) -> Array:
    safe = jnp.where(z == 0, 1, z)
    return jnp.where(z == 0, -jnp.inf, _log_normal(log(safe) / s) - log(s * safe))


def _invgauss(z: Array, mu: Array) -> Array:
    safe = jnp.where(z == 0, 1, z)
    found = -((safe / mu - 1) ** 2) / (2 * safe) - 1.5 * log(safe) - LOG_ROOT_TWO_PI
    return jnp.where(z == 0, -jnp.inf, found)


def _exponnorm(z: Array, k: Array) -> Array:
    """On each side, the form in which no factor overflows."""
    u = (1 / k - z) / math.sqrt(2)
    early = exp(-(z**2) / 2) * erfcx(jnp.where(u > 0, u, 0))
    late = exp(jnp.where(u > 0, 0, (0.5 / k - z) / k)) * lax.erfc(u)
    return jnp.where(u > 0, early, late) / (2 * k)


def _student(z: Array, df: Array) -> Array:
    nu = jnp.where(df == jnp.inf, 1, df)
    found = -betaln(nu / 2, 0.5) - log(nu) / 2 - (nu + 1) / 2 * log1p(z**2 / nu)
    return jnp.where(df == jnp.inf, _log_normal(z), found)


def _binomial(k: Array, n: Array, p: Array) -> Array:
    rest = jnp.maximum(n - k, 0)
    found = _xlogy(k, p) + _xlogy(rest, 1 - p) - log1p(n) - betaln(k + 1, rest + 1)
    return jnp.where(k > n, -jnp.inf, found)


def _symmetric(logpdf: Formula, cdf: Callable[[Array], Array]) -> Family:
    return Family(logpdf, cdf, lambda z: cdf(-z))


def _by_hazard(log_rate: Any, total: Any, low: float = 0) -> Family:
    """From the logarithm of the rate of failure, and the rate's integral."""
    return Family(
        lambda *args: log_rate(*args) - total(*args),
        lambda *args: -expm1(-total(*args)),
        lambda *args: exp(-total(*args)),
        (low, math.inf),
    )


_POSITIVE = (0, math.inf)
_GAMMA = Family(
    lambda z, a: _xlogy(a - 1, z) - z - lax.lgamma(a),
    lambda z, a: gammainc(a, z),
    lambda z, a: gammaincc(a, z),
    _POSITIVE,
)
FAMILIES = {
    "norm": _symmetric(_log_normal, ndtr),
    "cauchy": _symmetric(
        lambda z: -log1p(z**2) - math.log(math.pi), lambda z: jnp.arctan2(1, -z) / math.pi
    ),
    "laplace": _symmetric(
        lambda z: -abs(z) - math.log(2),
        lambda z: jnp.where(z < 0, exp(-abs(z)) / 2, 1 - exp(-abs(z)) / 2),
    ),
    "logistic": _symmetric(lambda z: -abs(z) - 2 * log1p(exp(-abs(z))), lax.logistic),
    "t": Family(_student),
    "gennorm": Family(lambda z, b: log(b / 2) - lax.lgamma(1 / b) - abs(z) ** b),
    "skewnorm": Family(
        None, pdf=lambda z, a: 2 * exp(_log_normal(z)) * ndtr(a * z), allows=jnp.isfinite
    ),
    "exponnorm": Family(None, pdf=_exponnorm),
    "moyal": Family(
        lambda z: -(z + exp(-z)) / 2 - LOG_ROOT_TWO_PI,
        lambda z: lax.erfc(exp(-z / 2) / math.sqrt(2)),
        lambda z: lax.erf(exp(-z / 2) / math.sqrt(2)),
    ),
    "gumbel_r": Family(lambda z: -z - exp(-z), lambda z: exp(-exp(-z)), lambda z: -expm1(-exp(-z))),
    "gumbel_l": _by_hazard(lambda z: z, exp, -math.inf),
    "vonmises": Family(
        lambda z, k: k * (jnp.cos(z) - 1) - log(2 * math.pi * lax.bessel_i0e(k)),
        allows=lambda k: k >= 0,
    ),
    "expon": _by_hazard(lambda z: 0, lambda z: z),
    "rayleigh": _by_hazard(log, lambda z: z**2 / 2),
    "weibull_min": _by_hazard(lambda z, c: log(c) + _xlogy(c - 1, z), lambda z, c: z**c),
    "pareto": _by_hazard(lambda z, b: log(b / z), lambda z, b: b * log(z), 1),
    "gompertz": _by_hazard(lambda z, c: log(c) + z, lambda z, c: c * expm1(z)),
    "fisk": _by_hazard(
        lambda z, c: log(c) + _xlogy(c - 1, z) - log1p(z**c), lambda z, c: log1p(z**c)
    ),
    "lognorm": Family(
        _lognorm, lambda z, s: ndtr(log(z) / s), lambda z, s: ndtr(-log(z) / s), _POSITIVE
    ),
    "halfnorm": Family(
        lambda z: _log_normal(z) + math.log(2),
        lambda z: lax.erf(z / math.sqrt(2)),
        lambda z: 2 * ndtr(-z),
        _POSITIVE,
    ),
    "gamma": _GAMMA,
    "erlang": _GAMMA,
    "chi2": Family(
        lambda z, df: _xlogy(df / 2 - 1, z / 2) - z / 2 - lax.lgamma(df / 2) - math.log(2),
        lambda z, df: gammainc(df / 2, z / 2),
        lambda z, df: gammaincc(df / 2, z / 2),
        _POSITIVE,
    ),
    "maxwell": Family(
        lambda z: _log_normal(z) + log(2 * z**2),
        lambda z: gammainc(1.5, z**2 / 2),
        lambda z: gammaincc(1.5, z**2 / 2),
        _POSITIVE,
    ),
    "invgauss": Family(_invgauss, support=_POSITIVE),
    "uniform": Family(jnp.zeros_like, lambda z: z, lambda z: 1 - z, (0, 1)),
    "beta": Family(
        lambda z, a, b: _xlogy(a - 1, z) + _xlogy(b - 1, 1 - z) - betaln(a, b), support=(0, 1)
    ),
    "poisson": Family(
        lambda k, mu: _xlogy(k, mu) - mu - lax.lgamma(k + 1),
        lambda k, mu: gammaincc(k + 1, mu),
        lambda k, mu: gammainc(k + 1, mu),
        _POSITIVE,
        lambda mu: mu >= 0,
    ),
    "binom": Family(
        _binomial,
        support=_POSITIVE,
        allows=lambda n, p: (n >= 0) & (n == jnp.floor(n)) & (p >= 0) & (p <= 1),
    ),
    "nbinom": Family(
        lambda k, n, p: n * log(p) + _xlogy(k, 1 - p) - log(n + k) - betaln(n, k + 1),
        support=_POSITIVE,
        allows=lambda n, p: (n > 0) & (p > 0) & (p <= 1),
    ),
    "geom": Family(
        lambda k, p: log(p) + _xlogy(k - 1, 1 - p),
        lambda k, p: -expm1(k * log1p(-p)),
        lambda k, p: exp(k * log1p(-p)),
        (1, math.inf),
        lambda p: (p > 0) & (p <= 1),
    ),
}
_OUTSIDE = {"pdf": (0, 0), "logpdf": (-math.inf, -math.inf), "cdf": (0, 1), "sf": (1, 0)}
"""The values below the support and above it."""


def _written_out(family: Family, method: str, is_discrete: bool, z: Array, *shapes: Array) -> Any:
    """None if there is no formula."""
    method = method.replace("pmf", "pdf")
    formula = getattr(family, method, None)
    if method == "pdf" and not formula and (logpdf := family.logpdf):
        formula = lambda *args: exp(logpdf(*args))  # noqa: E731
    if not formula:
        return None
    (low, high), (below, above) = family.support, _OUTSIDE[method]
    at = jnp.floor(z) if is_discrete else z
    if low > -math.inf:
        at = jnp.where((z < low) | (z > high), low + 0.5, at)
    found = formula(at, *shapes)
    if is_discrete and method.endswith("pdf"):
        found = jnp.where(z > at, below, found)
    if low > -math.inf:
        found = jnp.where(z < low, below, jnp.where(z > high, above, found))
    return jnp.where(family.allows(*shapes), found, jnp.nan) if shapes else found


@cache
def _method(distribution: Any, name: str) -> Callable[..., Any]:
    return lambda *args: getattr(distribution, name)(*args)


def _evaluated(distribution: Any, name: str, *args: Any, **kwargs: Any) -> Array:
    is_discrete = not hasattr(distribution, "pdf")
    shapes = distribution.shapes.replace(",", " ").split() if distribution.shapes else []
    names = ["k" if is_discrete else "x", *shapes, "loc", *["scale"] * (not is_discrete)]
    given = {"loc": 0.0, "scale": 1.0} | dict(zip(names, args, strict=False)) | kwargs
    if len(args) > len(names) or given.keys() != {*names, "scale"}:
        raise TypeError(f"{distribution.name}.{name} takes {', '.join(names)}.")
    given = {key: jnp.asarray(value, float) for key, value in given.items()}
    scale = jnp.where(given["scale"] > 0, given["scale"], jnp.nan)
    operands = [(given[names[0]] - given["loc"]) / scale, *(given[shape] for shape in shapes)]
    family = FAMILIES.get(distribution.name)
    found = _written_out(family, name, is_discrete, *operands) if family else None
    if found is None:
        found = elementwise(_method(distribution, name), operands)
    return found / scale if name == "pdf" else found - log(scale) if name == "logpdf" else found


class Distribution:
    """One of `scipy.stats`; if it has been called, then frozen with those arguments."""

    def __init__(self, distribution: Any, *args: Any, **kwargs: Any) -> None:
        self._distribution, self._args, self._kwargs = distribution, args, kwargs

    def __call__(self, *args: Any, **kwargs: Any) -> "Distribution":
        return Distribution(self._distribution, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        frozen = {"args": self._args, "kwds": self._kwargs, "dist": self._distribution}
        if name in frozen:
            return frozen[name]
        if not callable(original := getattr(self._distribution, name)):
            return original

        def twin(*args: Any, **kwargs: Any) -> Array:
            if name not in _METHODS:
                raise UntraceableError(f"there is no traced form of {name} in scipy.stats")
            return _evaluated(self._distribution, name, *args, **kwargs)

        def call(*args: Any, **kwargs: Any) -> Any:
            # The frozen arguments follow the variable, even if that is given by its name.
            named = [kwargs.pop(key) for key in ("x", "k", "q") if key in kwargs and not args]
            return either(original, twin, *named, *args, *self._args, **kwargs, **self._kwargs)

        return call


def twin_of_distribution(stats: Any, value: Any) -> Any:
    """For one of the module's own distributions, frozen or not; else the value."""
    if isinstance(value, stats.rv_continuous | stats.rv_discrete):
        return Distribution(value) if getattr(stats, value.name, None) is value else value
    if isinstance(value, stats.distributions.rv_frozen):
        # A frozen distribution has an instance of its own.
        family = getattr(stats, value.dist.name, None)
        if type(family) is type(value.dist):
            return Distribution(family, *value.args, **value.kwds)
    return value
