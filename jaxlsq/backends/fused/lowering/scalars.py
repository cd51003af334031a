"""What JAX's elementwise primitives do to one entry."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jaxlsq.backends.fused.ir.graph import BOOL, BYTES, F32, F64, I32, I64, Graph, Node, fma, select
from jaxlsq.backends.fused.lowering.lazy import UnsupportedError
from jaxlsq.backends.fused.math import complexes, elementary
from jaxlsq.backends.fused.math.complexes import Complex
from jaxlsq.backends.fused.math.elementary import at_least, at_most, maximum, minimum, sqrt
from jaxlsq.backends.fused.math.special import LIBRARY

_NARROW = ("int8", "uint8", "int16", "uint16")
"""These are held in 32 bits, so they can be read and compared, but cannot wrap around."""
_TYPES = {
    np.dtype(name): kind
    for kind, names in {
        F64: ("float64", "complex128"),
        F32: ("float32", "complex64"),
        I64: ("int64", "uint64"),
        I32: ("int32", "uint32", *_NARROW),
        BOOL: ("bool",),
    }.items()
    for name in names
}


def type_of(dtype: Any) -> str:
    """That of the nodes for an entry, or for each part of a complex one."""
    if dtype not in _TYPES:
        raise UnsupportedError(f"the model has values of type {dtype}")
    return _TYPES[dtype]


def constant(graph: Graph, value: Any, dtype: np.dtype) -> Any:
    kind = type_of(dtype)
    if dtype.kind == "c":
        return Complex(graph.constant(value.real, kind), graph.constant(value.imag, kind))
    return graph.constant(value, kind)


def converted(value: Any, dtype: np.dtype) -> Any:
    kind = type_of(dtype)
    if dtype.kind == "c":
        parts = value if isinstance(value, Complex) else (value, value.like(0))
        return Complex(*(part.convert(kind) for part in parts))
    if kind == BOOL:
        return value if getattr(value, "type", None) == BOOL else value.ne(value.like(0))
    value = value.real if isinstance(value, Complex) else value
    if kind[0] == "i" and value.type[0] == "f":
        # LLVM leaves a float out of range undefined, where XLA takes the nearest.
        limit = 2 ** (8 * BYTES[kind] - 1)
        inside = select(abs(value) < limit, value, 0).convert(kind)
        return select(value >= limit, limit - 1, select(value <= -limit, -limit, inside))
    return value.convert(kind)


def _product(a: Any, b: Any, *, strict: bool) -> Any:
    if strict and isinstance(a, Complex):
        return complexes.choose(a.ne(zero := a.like(0)) & b.ne(zero), a * b, zero)
    return a.graph.call("strict_product", a, b) if strict else a * b


def _polynomial(x: Any, *terms: Any) -> Any:
    """Lowest power first. As in XLA, each step is rounded once."""
    total = terms[-1]
    for term in terms[-2::-1]:
        total = total * x + term if isinstance(x, Complex) else fma(total, x, term)
    return total


def _shifted(op: str, a: Node, by: Node) -> Node:
    """LLVM leaves a shift by too many bits undefined, where XLA shifts them all out."""
    bits = 8 * BYTES[a.type]
    inside = (by >= 0) & (by < bits)
    found = a.then(op, select(inside, by, bits - 1))
    return found if op == "ashr" else select(inside, found, 0)


def _in_total_order(compare: Callable[[Node, Node], Node], *floats: Node) -> Node:
    """As sorting compares, by the bits, with those of a negative number turned over."""
    kind, top = (I64, 63) if floats[0].type == F64 else (I32, 31)
    bits = [value.bitcast(kind) for value in floats]
    return compare(*(each ^ (each.then("ashr", top) >> 1) for each in bits))


def _unsigned(value: Node) -> Node:
    """The signed 64 bits that hold an unsigned 32."""
    return value.convert(I64) & 2**32 - 1


def _divided(a: Node, b: Node) -> Node:
    """Of whole numbers. A processor has no fast or safe way but for a known divisor."""
    if not b.is_constant() or b.attr <= 0:
        raise UnsupportedError("a kernel has no form of it for whole numbers", "div")
    return a / b


def _polygamma(order: Node, x: Node) -> Node:
    if not order.is_constant(1):
        raise UnsupportedError("a kernel has no form of it", "polygamma")
    return x.graph.call("trigamma", x)


def _rounded(x: Node, rounding_method: Any) -> Node:
    to_even = rounding_method.name == "TO_NEAREST_EVEN"
    return x.then("round") if to_even else elementary.round_half_away(x)


def _called(name: str) -> Callable[..., Node]:
    return lambda *args, **_: args[0].graph.call(name, *(a.convert(args[0].type) for a in args))


def _ignoring_params(functions: dict[str, Any]) -> dict[str, Callable[..., Any]]:
    return {name: lambda *args, f=f, **_: f(*args) for name, f in functions.items()}


_IDENTITIES = ("copy", "copy_p", "stop_gradient", "reshard", "sharding_constraint")
_SAME = _ignoring_params(dict.fromkeys(_IDENTITIES, lambda a: a))
_EQUALITY = _ignoring_params({"eq": lambda a, b: a.eq(b), "ne": lambda a, b: a.ne(b)})
_ORDER = _ignoring_params({name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")})
_LOGIC = _ignoring_params({"and": operator.and_, "or": operator.or_, "xor": operator.xor})
_RING = _ignoring_params(
    {name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")}
    | {
        "add_any": operator.add,
        "square": lambda a: a * a,
        "one_minus_square": lambda a: (a.like(1) - a) * (a.like(1) + a),
        "polynomial": _polynomial,
    }
) | {"integer_pow": lambda a, y: elementary.integer_power(a, y, a.like(1))}
_FIELD = _ignoring_params({"div": operator.truediv, "abs": abs})
_EXTREMES = _ignoring_params(
    {
        "max": maximum,
        "min": minimum,
        "clamp": lambda low, x, high: minimum(maximum(x, low), high),
        "sign": elementary.sign,
    }
)
_REAL = {
    **{name: _called(name) for name in LIBRARY},
    **_ignoring_params(
        {
            "sqrt": sqrt,
            "rsqrt": lambda x: 1 / sqrt(x),
            "floor": lambda x: x.then("floor"),
            "ceil": lambda x: x.then("ceil"),
            "is_finite": lambda x: abs(x) < math.inf,
            "complex": Complex,
            "polygamma": _polygamma,
            "fma": fma,
            "fmuladd": fma,
            "log2": lambda x: x.graph.call("log", x) / math.log(2),
            "log2p1": lambda x: x.graph.call("log1p", x) / math.log(2),
        }
    ),
    **{f"{name}_to": partial(_in_total_order, _ORDER[name]) for name in ("lt", "le")},
    "round": _rounded,
    "jaxlsq_product": _product,
}
_COMPLEX = _ignoring_params(
    complexes.FUNCTIONS
    | {"real": lambda z: z.real, "imag": lambda z: z.imag, "conj": lambda z: Complex(z[0], -z[1])}
)
_WHOLE = _ignoring_params(
    {
        "abs": lambda a: select(a < 0, -a, a),
        "max": at_least,
        "min": at_most,
        "not": lambda a: a ^ -1,
        "div": _divided,
        "rem": lambda a, b: a - _divided(a, b) * b,
        "lt_to": operator.lt,
        "le_to": operator.le,
    }
)
_BITS = _ignoring_params(
    {
        "shift_left": partial(_shifted, "shl"),
        "shift_right_logical": partial(_shifted, "lshr"),
        "shift_right_arithmetic": partial(_shifted, "ashr"),
    }
)
_FLAGS = _ignoring_params({"not": operator.invert, "max": operator.or_, "min": operator.and_})

RULES: dict[str, dict[str, Any]] = {
    "f": _SAME | _EQUALITY | _ORDER | _RING | _FIELD | _EXTREMES | _REAL,
    "c": _SAME | _EQUALITY | _RING | _FIELD | _COMPLEX | {"jaxlsq_product": _product},
    "i": _SAME | _EQUALITY | _ORDER | _LOGIC | _RING | _EXTREMES | _WHOLE | _BITS,
    "u": _SAME | _EQUALITY | _LOGIC | _BITS,
    "b": _SAME | _EQUALITY | _LOGIC | _FLAGS,
}
ELEMENTWISE = frozenset(name for rules in RULES.values() for name in rules) | {
    "convert_element_type",
    "bitcast_convert_type",
}


def rule(name: str, dtype: np.dtype, params: Any) -> Callable[..., Any]:
    """The function of entries for a primitive whose first operand has this `dtype`."""
    type_of(dtype)
    is_narrow, new = dtype.name in _NARROW, params.get("new_dtype")
    rules = _SAME | _EQUALITY | _ORDER if is_narrow else RULES[dtype.kind]
    if dtype == np.uint32 and name not in rules and name != "bitcast_convert_type":
        wide = rule(name, np.dtype(np.int64), params)

        def narrowed(*args: Node) -> Any:
            found = wide(*map(_unsigned, args))
            return found.convert(I32) if new is None and found.type == I64 else found

        return narrowed
    if name == "convert_element_type" and dtype.kind == "i" and new == np.uint32:
        return lambda value: value.convert(I32)
    if name == "bitcast_convert_type" and new.itemsize == dtype.itemsize >= 4:
        if "c" not in (dtype.kind, new.kind):
            return lambda value: value.bitcast(type_of(new))
    # Whole numbers are held as signed ones, so the widest unsigned ones serve only as bits.
    elif (
        name == "convert_element_type"
        and new.name not in _NARROW
        and "u" not in (new.kind, "" if is_narrow else dtype.kind)
    ):
        return lambda value: converted(value, new)
    if name not in rules:
        raise UnsupportedError(f"a kernel has no form of it for {dtype}", name)
    function = rules[name]
    return lambda *args: function(*args, **params)
