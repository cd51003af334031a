"""Complex numbers as pairs of nodes. A real one has a structural zero, which folds away."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxlsq.backends.fused.ir.graph import Node, fma, select
from jaxlsq.backends.fused.math.elementary import (
    FORMATS,
    at_least,
    at_most,
    copysign,
    inverse_scale,
    maximum,
    sqrt,
)


class Complex(NamedTuple):
    real: Node
    imag: Node

    def like(self, value: float) -> "Complex":
        return Complex(self.real.like(value), self.real.like(0))

    def __neg__(self) -> "Complex":
        return Complex(-self.real, -self.imag)

    def __add__(self, other: "Complex") -> "Complex":  # type: ignore[override]
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: "Complex") -> "Complex":
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: "Complex") -> "Complex":  # type: ignore[override]
        (a, b), (c, d) = self, other
        return Complex(fma(a, c, -(b * d)), fma(a, d, b * c))

    def __truediv__(self, other: "Complex") -> "Complex":
        """Scaled, so that the divisor's square can be held. As in C, 1/0 is ∞ and 1/∞ is 0."""
        c, d = other
        if d.is_constant(0):
            return Complex(self.real / c, self.imag / c)
        size = maximum(abs(c), abs(d))
        scale = inverse_scale(at_least(size, FORMATS[c.type].tiny))
        infinite, vanishes = abs(c).eq(math.inf) | abs(d).eq(math.inf), size.eq(0)
        c, d = c * scale, d * scale
        # The sign of the larger part comes last, as in Smith's rule, for NumPy's signed zeros.
        sign = select(select(abs(c) < abs(d), d, c) < 0, c.like(-1), 1)
        factor = sign * scale / fma(c, c, d * d)
        real = select(vanishes, math.inf, select(infinite, 0, c * factor))
        found = self * Complex(real, select(vanishes | infinite, 0, -d * factor))
        return Complex(found.real * sign, found.imag * sign)

    def __abs__(self) -> Node:
        return _call("hypot", *self)

    def eq(self, other: "Complex") -> Node:
        return self.real.eq(other.real) & self.imag.eq(other.imag)

    def ne(self, other: "Complex") -> Node:
        return ~self.eq(other)

    def turned(self, way: int) -> "Complex":
        """Times i or -i."""
        return Complex(self.imag * -way, self.real * way)


def choose(condition: Node, yes: Any, no: Any) -> Any:
    """`select`, for real or complex values."""
    if isinstance(yes, Complex):
        return Complex(select(condition, yes.real, no.real), select(condition, yes.imag, no.imag))
    return select(condition, yes, no)


def _call(name: str, *args: Node) -> Node:
    return args[0].graph.call(name, *args)


def exp(z: Complex) -> Complex:
    size = _call("exp", z.real)
    real, imag = (_call("strict_product", size, _call(f, z.imag)) for f in ("cos", "sin"))
    return Complex(real, select(z.imag.eq(0), z.imag, imag))


def _sine(x: Node) -> Node:
    """With the sign of a zero."""
    return select(x.eq(0), x, _call("sin", x))


def log(z: Complex) -> Complex:
    return Complex(_call("log", abs(z)), _call("atan2", z.imag, z.real))


def square_root(z: Complex) -> Complex:
    larger = sqrt(abs(z) / 2 + abs(z.real) / 2)
    smaller = select(larger.eq(0), 0, abs(z.imag) / (2 * larger))
    left = z.real < 0
    return Complex(select(left, smaller, larger), copysign(select(left, larger, smaller), z.imag))


def power(z: Complex, w: Complex) -> Complex:
    zero = z.like(0)
    found = choose(z.eq(zero) & (w.real > 0), zero, exp(w * log(z)))
    return choose(w.eq(zero), z.like(1), found)


def sinh(z: Complex) -> Complex:
    x, y = z
    return Complex(_call("sinh", x) * _call("cos", y), _call("cosh", x) * _sine(y))


def cosh(z: Complex) -> Complex:
    x, y = z
    return Complex(_call("cosh", x) * _call("cos", y), _call("sinh", x) * _sine(y))


def tanh(z: Complex) -> Complex:
    """A form that does not cancel; beyond 40 the imaginary part is lost beside the real one."""
    x, y = at_most(at_least(z.real, -40), 40), z.imag
    sine, cosine = _call("sinh", x), _call("cos", y)
    bottom = fma(sine, sine, cosine * cosine)
    return Complex(sine * _call("cosh", x) / bottom, _sine(y) * cosine / bottom)


FUNCTIONS: dict[str, Callable[..., Complex]] = {
    "exp": exp,
    "log": log,
    "sqrt": square_root,
    "rsqrt": lambda z: z.like(1) / square_root(z),
    "pow": power,
    "sinh": sinh,
    "cosh": cosh,
    "tanh": tanh,
    "sin": lambda z: sinh(z.turned(1)).turned(-1),
    "cos": lambda z: cosh(z.turned(1)),
    "tan": lambda z: tanh(z.turned(1)).turned(-1),
}
