"""The error, gamma and Bessel functions as nodes, and the library of all generated functions."""

import math
from collections.abc import Callable
from typing import Any

from jaxlsq.backends.fused.ir.graph import I64, Node, fma, select
from jaxlsq.backends.fused.math import coefficients, elementary
from jaxlsq.backends.fused.math.elementary import (
    at_least,
    at_most,
    copysign,
    estrin,
    exp,
    exp_of_product,
    horner,
    in_double,
    log,
    log1p,
    sqrt,
)
from jaxlsq.backends.fused.math.incomplete_gamma import incomplete_gamma

BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
"""B₂ to B₁₆."""
ASYMPTOTIC = 10
"""From here on, those terms of Stirling's series and of its derivatives are exact to rounding."""
BESSEL_TERMS, BESSEL_FAR = 32, 16
"""So many terms of the power series of I₀ and I₁ are exact to rounding up to this argument."""


def _erfc_of_size(x: Node) -> Node:
    size = at_most(abs(x), 30)
    scaled = estrin((size - 4) / (size + 4), coefficients.ERFCX) * (1 / fma(size, 2, 1))
    return scaled * exp_of_product(-size, size)


@in_double
def erfc(x: Node) -> Node:
    return select(x < 0, 2 - _erfc_of_size(x), _erfc_of_size(x))


@in_double
def erf(x: Node) -> Node:
    return select(abs(x) < 1, x * horner(x * x, coefficients.ERF), copysign(1 - erfc(abs(x)), x))


@in_double
def erf_inv(y: Node) -> Node:
    """Winitzki's approximation, which is good to 0.2%, and three of Halley's steps."""
    size = abs(y)
    logarithm = log1p(-size) + log1p(size)
    middle = 2 / (math.pi * 0.147) + logarithm / 2
    guess = sqrt(at_least(sqrt(middle * middle - logarithm / 0.147) - middle, 0))

    def halley(_: Node, carried: list[Node]) -> list[Node]:
        (x,) = carried
        excess = select(size < 0.5, erf(x) - size, (1 - size) - erfc(x))
        step = excess * exp(x * x) * (math.sqrt(math.pi) / 2)
        return [x - step / fma(x, step, 1)]

    (x,) = y.graph.count(0, y.graph.constant(3, I64), [guess], halley)
    return copysign(select(size.eq(1), math.inf, x), y)


def _raised(x: Node) -> tuple[Node, Node, list[Node]]:
    """For x reflected to be positive: whether it is small; it made large; the values passed."""
    x = select(x < 0, 1 - x, x)
    small = x < ASYMPTOTIC
    return small, select(small, x + ASYMPTOTIC, x), [x + i for i in range(ASYMPTOTIC)]


def _reflection_angle(x: Node) -> Node:
    return math.pi * (x - x.then("round"))


@in_double
def lgamma(x: Node) -> Node:
    small, z, passed = _raised(x)
    terms = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(BERNOULLI, 1)]
    tail = horner(1 / (z * z), terms) / z + (math.log(2 * math.pi) - 1) / 2
    found = fma(z - 0.5, log(z) - 1, tail) - log(select(small, math.prod(passed), 1))  # type: ignore[arg-type]
    reflected = math.log(math.pi) - log(abs(elementary.sin(_reflection_angle(x)))) - found
    return select(abs(x).eq(math.inf), math.inf, select(x < 0, reflected, found))


@in_double
def digamma(x: Node) -> Node:
    small, z, passed = _raised(x)
    terms = [0, *(b / (2 * k) for k, b in enumerate(BERNOULLI, 1))]
    found = log(z) - 0.5 / z - horner(1 / (z * z), terms)
    found -= select(small, sum(1 / each for each in reversed(passed)), 0)
    angle = _reflection_angle(x)
    reflected = select(angle.eq(0), math.nan, found - math.pi / elementary.tan(angle))
    return select(x <= 0, reflected, found)


@in_double
def trigamma(x: Node) -> Node:
    small, z, passed = _raised(x)
    found = (horner(1 / (z * z), (1, *BERNOULLI)) + 0.5 / z) / z
    found += select(small, sum(1 / (each * each) for each in reversed(passed)), 0)
    ratio = math.pi / elementary.sin(_reflection_angle(x))
    return select(x < 0, ratio * ratio - found, found)


def _scaled_bessel(size: Node, order: int, far_terms: Any) -> Node:
    terms = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(BESSEL_TERMS)]
    far = horner(2 * BESSEL_FAR * (1 / size) - 1, far_terms) * (sqrt(size) * (1 / size))
    far, is_near = select(size.eq(math.inf), 0, far), size < BESSEL_FAR

    def either() -> list[Node]:
        near = estrin(size * size / 4, [*map(size.like, terms)]) * exp(-size)
        return [select(is_near, near * (size / 2 if order else 1), far)]

    return size.graph.branch(size.graph.any(is_near), either, lambda: [far])[0]


@in_double
def bessel_i0e(x: Node) -> Node:
    return _scaled_bessel(abs(x), 0, coefficients.I0_FAR)


@in_double
def bessel_i1e(x: Node) -> Node:
    return copysign(_scaled_bessel(abs(x), 1, coefficients.I1_FAR), x)


def _part_of_incomplete_gamma(which: int) -> Callable[..., Node]:
    return in_double(lambda a, x: a.graph.call("incomplete_gamma", a, x)[which])


def strict_product(a: Node, b: Node) -> Node:
    """That of `tracing.guarded`: zero if either is, even if the other is not finite."""
    if any(each.is_constant() and math.isfinite(each.attr) for each in (a, b)):
        return a * b
    return select(a.ne(0) & b.ne(0), a * b, 0)


_ELEMENTARY = """exp exp2 expm1 log log1p cbrt logistic tanh sinh cosh asinh acosh atanh sin cos tan
    asin acos atan atan2 hypot quadrants"""
_SPECIAL = (erf, erfc, erf_inv, lgamma, digamma, trigamma, bessel_i0e, bessel_i1e, strict_product)

LIBRARY: dict[str, Callable[..., Any]] = {
    **{name: getattr(elementary, name) for name in _ELEMENTARY.split()},
    **{function.__name__: function for function in _SPECIAL},
    "incomplete_gamma": incomplete_gamma,
    "igamma": _part_of_incomplete_gamma(0),
    "igammac": _part_of_incomplete_gamma(1),
    "igamma_grad_a": _part_of_incomplete_gamma(2),
    "pow": elementary.power,
    "rem": elementary.remainder,
}
"""By the names of JAX's primitives, where they have one."""
