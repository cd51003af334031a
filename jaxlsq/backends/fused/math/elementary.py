"""The elementary functions, written as nodes so that every target has them and gives the same bits.

docs/kernel.md states their errors. Subnormal arguments count as zero, as they do in XLA.
"""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from jaxlsq.backends.fused.ir.graph import F32, F64, I32, I64, Node, fma, select
from jaxlsq.backends.fused.math import coefficients

LOG_TWO = Fraction(math.log(2)) + Fraction(2.3190468138462996e-17)
REDUCIBLE = 2.0**40
"""Up to here three floats of π/2 reduce an angle; beyond it takes all the digits of 2/π."""


class Format(NamedTuple):
    """A type of float."""

    bits: str
    """The whole numbers of the same size."""
    fraction: int
    bias: int
    exp: Sequence[float]
    log: Sequence[float]

    @property
    def tiny(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def log_two(self) -> tuple[float, float]:
        """Two parts. The first is so short that its product with any exponent is exact."""
        scale = 2 ** (self.fraction - self.bias.bit_length() - 1)
        high = Fraction(int(LOG_TWO * scale), scale)
        return float(high), float(LOG_TWO - high)


FORMATS = {
    F64: Format(I64, 52, 1023, coefficients.EXP, coefficients.LOG),
    F32: Format(I32, 23, 127, coefficients.EXP_SINGLE, coefficients.LOG_SINGLE),
}


def in_double(function: Callable[..., Node]) -> Callable[..., Node]:
    """For a function that has no shorter form in float32."""

    @functools.wraps(function)
    def widened(*args: Node) -> Node:
        return function(*(arg.convert(F64) for arg in args)).convert(args[0].type)

    return widened


def horner(x: Node, terms: Sequence[float]) -> Node:
    total = x.like(terms[-1])
    for term in reversed(terms[:-1]):
        total = fma(total, x, term)
    return total


def estrin(x: Node, terms: Sequence[Any]) -> Node:
    """A few more products than Horner's rule, in a chain that is only logarithmically long."""
    while len(terms) > 1:
        pairs = [fma(x, high, low) for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms, x = [*pairs, *terms[2 * len(pairs) :]], x * x
    return terms[0]


def at_least(x: Node, least: Any) -> Node:
    """`max`, in one instruction: a NaN `x` stays, and a NaN `least` is ignored."""
    return select(x < least, least, x)


def at_most(x: Node, most: Any) -> Node:
    return select(x > most, most, x)


def maximum(a: Node, b: Node) -> Node:
    a, b = (b, a) if a.is_constant() else (a, b)
    return select(b.ne(b), b, at_least(a, b))


def minimum(a: Node, b: Node) -> Node:
    a, b = (b, a) if a.is_constant() else (a, b)
    return select(b.ne(b), b, at_most(a, b))


def sqrt(x: Node) -> Node:
    """That of max(u², 1), which Huber's loss takes at every point, is max(|u|, 1)."""
    if x.op == "select" and x.args[1].is_constant(1):
        condition, one, other = x.args
        if other.op == "mul" and other.args[0] is other.args[1]:
            return select(condition, one, abs(other.args[0]))
    return x if x.is_constant(0) or x.is_constant(1) else x.then("sqrt")


def copysign(size: Node, sign: Node) -> Node:
    return size.then("copysign", sign)


def sign(x: Node) -> Node:
    return select(x > 0, 1, select(x < 0, -1, x))


def round_half_away(x: Node) -> Node:
    whole = x.then("trunc")
    return select(abs(x - whole) >= 0.5, whole + copysign(x.like(1), x), whole)


def inverse_scale(size: Node) -> Node:
    """A power of two that takes a normal `size` to between 2 and 4; zero if that is not finite."""
    form = FORMATS[size.type]
    exponents = (2 * form.bias + 1) << form.fraction
    return (exponents - (size.bitcast(form.bits) & exponents)).bitcast(size.type)


def hypot(a: Node, b: Node) -> Node:
    larger = maximum(abs(a), abs(b))
    scale = inverse_scale(at_least(larger, FORMATS[a.type].tiny))
    a, b = a * scale, b * scale
    return select(larger < math.inf, sqrt(fma(a, a, b * b)) / scale, larger)


def quotient(x: Node, y: Node) -> Node:
    """x/y, in a loop that leaves y alone by a product with 1/y and a correction.

    That costs less, and rounds to the same number (Markstein, 1990) unless 1/y is subnormal.
    """
    if y.region.depth >= x.region.depth or not x.varying:
        return x / y
    rough = x * (1 / y)
    corrected = fma(fma(-rough, y, x), 1 / y, rough)
    return select(corrected.eq(corrected), corrected, rough)


def integer_power(x: Any, exponent: int, one: Any) -> Any:
    """By repeated squaring, for real or complex values."""
    if exponent < 2:
        return one / integer_power(x, -exponent, one) if exponent < 0 else x if exponent else one
    half = integer_power(x * x, exponent // 2, one)
    return half * x if exponent % 2 else half


def remainder(x: Node, y: Node) -> Node:
    """C's `fmod`. A rounded quotient's remainder is exact, so it is taken until it is small."""
    graph, size, form = x.graph, abs(y), FORMATS[x.type]
    with graph.loop() as loop:
        rest = loop.carry(graph.splat(abs(x)) if y.varying else abs(x))
        step = select(abs(rest) / size < math.inf, size, size * 2.0**form.bias)
        less = select(abs(rest) >= size, fma(-(rest / step).then("trunc"), step, rest), rest)
        loop.update([rest], [less])
        loop.again = graph.any(abs(less) >= at_least(size, form.tiny))
    rest = loop.results[rest]
    return select(size > 0, copysign(select(rest < 0, rest + size, rest), x), math.nan)


# Exponentials and logarithms.


def _split_exponent(x: Node) -> tuple[Node, Node]:
    """r and 2ᵏ⁻¹ with x = k log 2 + r. Half the scale can be held where the whole overflows."""
    form = FORMATS[x.type]
    x = at_most(at_least(x, (1 - form.bias) * math.log(2)), (form.bias + 1.25) * math.log(2))
    # Adding this rounds to a whole number, whose last bits are then the exponent of 2ᵏ⁻¹.
    shift = 1.5 * 2**form.fraction + form.bias - 1
    shifted = fma(x, 1 / math.log(2), shift)
    k, (high, low) = shifted - shift, form.log_two
    half_scale = (shifted.bitcast(form.bits) << form.fraction).bitcast(x.type)
    return fma(k, -low, fma(k, -high, x)), half_scale


def exp(x: Node, correction: Node | None = None) -> Node:
    """exp(x + correction), for a correction that is lost in the rounding of x."""
    r, half_scale = _split_exponent(x)
    if correction is not None:
        r += select(abs(x) < 1000, correction, 0)
    series = estrin(r, [2 * term for term in FORMATS[x.type].exp])
    return fma(r, fma(r, series, 2), 2) * half_scale


def exp_of_product(a: Node, b: Node, b_correction: Any = 0) -> Node:
    """exp(a (b + b_correction)), without the rounding of the product."""
    return exp(a * b, fma(a, b_correction, fma(a, b, -(a * b))))


@in_double
def exp2(x: Node) -> Node:
    return exp_of_product(x, x.like(math.log(2)), float(LOG_TWO - Fraction(math.log(2))))


def expm1(x: Node) -> Node:
    r, half_scale = _split_exponent(x)
    less_one = fma(r * r, horner(r, FORMATS[x.type].exp), r)
    return select(abs(x) < 0.25, less_one, 2 * fma(half_scale, less_one, half_scale - 0.5))


def _log_of_size(x: Node) -> tuple[Node, Node]:
    """log|x| and its rounding error. With |x| = 2ᵏ m, log m = 2 atanh((m - 1)/(m + 1))."""
    form, size = FORMATS[x.type], abs(x)
    # With this added, the exponent goes up at m = √2, not at 2.
    offset = int((2 - math.sqrt(2)) * 2**form.fraction)
    bits = size.bitcast(form.bits) + offset
    whole = (form.bias + form.fraction) << form.fraction
    k = ((bits >> form.fraction) | whole).bitcast(x.type) - (2**form.fraction + form.bias)
    m = ((bits & 2**form.fraction - 1) + ((form.bias << form.fraction) - offset)).bitcast(x.type)
    f, inverse, (high, low) = m - 1, 1 / (m + 1), form.log_two
    s = f * inverse
    s_error = fma(-s, f, fma(s, -2, f)) * inverse
    series = fma(s * (s * s), horner(s * s, form.log), s_error * fma(s * s, 2, 2))
    main = fma(k, high, 2 * s)
    rest = fma(s, 2, fma(k, high, -main)) + fma(k, low, series)
    total = main + rest
    special = select(size < form.tiny, -math.inf, size)
    return select((size >= form.tiny) & (size < math.inf), total, special), (main - total) + rest


def log(x: Node) -> Node:
    return select(x <= -FORMATS[x.type].tiny, math.nan, _log_of_size(x)[0])


def log1p(x: Node) -> Node:
    whole = 1 + x
    return log(whole) + select((whole > 0) & (whole < math.inf), (x - (whole - 1)) / whole, 0)


def power(x: Node, y: Node) -> Node:
    """With C's rules for negative, zero and infinite arguments."""
    if y.is_constant(0.5):
        return sqrt(x)
    if y.is_constant() and y.attr in range(-2, 5):
        return integer_power(x, int(y.attr), x.like(1))
    size = select(abs(x).eq(1), 1, exp_of_product(y, *_log_of_size(x)))
    is_whole, is_even = (part.then("floor").eq(part) for part in (y, y / 2))
    signed = select(is_whole & ~is_even, copysign(size, x), size)
    return select(y.eq(0), 1, select((x < 0) & (x > -math.inf) & ~is_whole, math.nan, signed))


def cbrt(x: Node) -> Node:
    rough = exp(_log_of_size(x)[0] * (1 / 3))
    refined = fma(abs(x) / (rough * rough) - rough, 1 / 3, rough)
    return copysign(select((rough > 0) & (rough < math.inf), refined, rough), x)


def logistic(x: Node) -> Node:
    return 1 / (1 + exp(-x))


def tanh(x: Node) -> Node:
    grown = expm1(2 * at_most(abs(x), 20))
    return copysign(grown / (grown + 2), x)


def sinh(x: Node) -> Node:
    """From half the argument, since exp overflows just before sinh does."""
    grown = expm1(at_most(abs(x) / 2, 0.6 * FORMATS[x.type].bias))
    inverse = 1 / (grown + 1)
    return copysign(fma(grown, inverse, grown) * ((grown + 1 + inverse) / 2), x)


def cosh(x: Node) -> Node:
    root = exp(abs(x) / 2)
    return fma(root / 2, root, 0.5 / (root * root))


def _log_of_twice(size: Node, less_one: Node) -> Node:
    """log1p(less_one), which is log(2 size) where that is too large to square."""
    large = size > 1e9
    return log1p(select(large, size - 1, less_one)) + select(large, size.like(math.log(2)), 0)


def asinh(x: Node) -> Node:
    return copysign(_log_of_twice(abs(x), abs(x) + x * x / (1 + sqrt(fma(x, x, 1)))), x)


def acosh(x: Node) -> Node:
    return select(x < 1, math.nan, _log_of_twice(x, (x - 1) + sqrt((x - 1) * (x + 1))))


def atanh(x: Node) -> Node:
    return copysign(log1p(2 * abs(x) / (1 - abs(x))) / 2, x)


# Angles.


def quadrants(x: Node) -> list[Node]:
    """A whole number q, and r within π/4, with x = q π/2 + r to within whole turns."""
    q, r = (x * (2 / math.pi)).then("round"), x
    for part in coefficients.HALF_PI:
        r = fma(q, -part, r)
    far = abs(x) > REDUCIBLE

    def exactly() -> list[Node]:
        return [select(far, a, b) for a, b in zip(_far_quadrants(x), (q, r), strict=True)]

    return x.graph.branch(x.graph.any(far), exactly, lambda: [q, r])


def _far_quadrants(x: Node) -> tuple[Node, Node]:
    """Payne and Hanek's reduction: exact products with the digits of 2/π, less whole turns."""
    graph, count = x.graph, coefficients.TWO_OVER_PI_DIGITS

    def add_digit(i: Node, carried: list[Node]) -> list[Node]:
        (scaled, total, error), digit = carried, x.like(0)
        for place in range(count):
            whole = coefficients.TWO_OVER_PI >> 53 * (count - 1 - place) & 2**53 - 1
            digit = select(i.eq(place), whole / 2**53, digit)
        for part in (scaled * digit, fma(scaled, digit, -(scaled * digit))):
            part = fma((part / 4).then("round"), -4, part)
            before, total = total, total + part
            error += (before - (total - (total - before))) + (part - (total - before))
        return [scaled * 2.0**-53, total, error]

    zero = graph.constant(0, F64, varying=x.varying)
    _, total, error = graph.count(0, graph.constant(count, I64), [x, zero, zero], add_digit)
    q = total.then("round")
    return q, (total - q + error) * (math.pi / 2)


def _sine(x: Node, quarter_turns: int) -> Node:
    q, r = x.graph.call("quadrants", x)
    sine = fma(r * (r * r), horner(r * r, coefficients.SIN), r)
    cosine = horner(r * r, (1, *coefficients.COS))
    turns = (q + quarter_turns) / 4
    turns -= turns.then("floor")
    size = select(turns.eq(0) | turns.eq(0.5), sine, cosine)
    return select(turns < 0.5, size, -size)


@in_double
def sin(x: Node) -> Node:
    return _sine(x, 0)


@in_double
def cos(x: Node) -> Node:
    return _sine(x, 1)


@in_double
def tan(x: Node) -> Node:
    return _sine(x, 0) / _sine(x, 1)


@in_double
def atan2(y: Node, x: Node) -> Node:
    low, high = minimum(abs(y), abs(x)), maximum(abs(y), abs(x))
    ratio = select(low.eq(high), (high > 0).convert(F64), low / high)
    steep = ratio > math.sqrt(2) - 1
    t = select(steep, (ratio - 1) / (ratio + 1), ratio)
    angle = fma(t * (t * t), horner(t * t, coefficients.ATAN), t)
    angle = select(steep, angle + math.pi / 4, angle)
    angle = select(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return copysign(select(copysign(x.like(1), x) < 0, math.pi - angle, angle), y)


def atan(x: Node) -> Node:
    return atan2(x, x.like(1))


def asin(x: Node) -> Node:
    return atan2(x, sqrt((1 - x) * (1 + x)))


def acos(x: Node) -> Node:
    return atan2(sqrt((1 - x) * (1 + x)), x)
