"""Elementwise operations whose chain rule takes zero times infinity to be zero.

Autodiff gives NaN for `(x/k)**n` at x = 0: the tangent of `x/k` is exactly zero, the slope of the
power is infinite, and IEEE arithmetic multiplies them to NaN. A saturated logistic fails the other
way round. In both the true derivative is zero, because an exact zero in the chain means that
nothing moves. So every link of the chain goes through `product`, a multiplication with that rule.
It is a primitive in order that the rule survives transposition and higher derivatives.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxlsq.arrays import Array


def _multiply(a: Array, b: Array, *, strict: bool) -> Array:
    return jnp.where((a == 0) | (b == 0), 0, a * b) if strict else a * b


def product(a: Array, b: Array, *, strict: bool = True) -> Array:
    """`a * b`, but zero if either is zero, even if the other is infinite or NaN.

    If not `strict`, the rule holds only for the transpose.
    """
    dtype = jnp.result_type(a, b)
    a, b = jnp.broadcast_arrays(jnp.asarray(a, dtype), jnp.asarray(b, dtype))
    return _product_p.bind(a, b, strict=strict)


def _batch_product(args: Any, axes: Any, *, strict: bool) -> tuple[Array, int]:
    size = next(a.shape[axis] for a, axis in zip(args, axes, strict=True) if axis is not None)
    return product(*map(partial(batching.bdim_at_front, size=size), args, axes), strict=strict), 0


_product_p = Primitive("jaxlsq_product")
_product_p.def_impl(_multiply)
_product_p.def_abstract_eval(lambda a, b, strict: a.update(weak_type=False))
mlir.register_lowering(_product_p, mlir.lower_fun(_multiply, multiple_results=False))
batching.primitive_batchers[_product_p] = _batch_product
ad.defbilinear(
    _product_p, lambda ct, a, b, strict: product(ct, b), lambda ct, a, b, strict: product(a, ct)
)

NONLINEAR = frozenset(
    """mul div pow integer_pow square sqrt rsqrt cbrt exp exp2 expm1 log log1p logistic tanh sinh
    cosh asinh acosh atanh sin cos tan asin acos atan atan2 erf erfc erf_inv lgamma digamma
    bessel_i0e bessel_i1e log2 log2p1 one_minus_square max min""".split()  # noqa: SIM905
)
"""The primitives that are guarded: those with a slope that can be zero or infinite."""


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def guarded(primitive: Primitive, params: tuple[tuple[str, Any], ...], *args: Array) -> Array:
    """Apply one of the `NONLINEAR` primitives to real arguments."""
    return primitive.bind(*args, **dict(params))


def _guarded_jvp(primitive: Primitive, params: Any, args: Any, tangents: Any) -> Any:
    out = guarded(primitive, params, *args)
    # Going forward, a plain product is spared the test, which costs a fifth of a batch's time. Its
    # slope is infinite only if its value is, and whatever makes that finite again has zero slope.
    strict = primitive.name not in ("mul", "square") and dict(params).get("y", 0) < 1
    terms = [
        product(tangent, _slope(primitive, params, index, args, out), strict=strict)
        for index, tangent in enumerate(tangents)
        if not isinstance(tangent, jax.custom_derivatives.SymbolicZero)
    ]
    return out, jnp.broadcast_to(reduce(jnp.add, terms), out.shape).astype(out.dtype)


guarded.defjvp(_guarded_jvp, symbolic_zeros=True)


def unguarded(op: Any) -> list[Any]:
    """The operations within one that is a call of `guarded`; any other stands for itself."""
    inner = op.params["call_jaxpr"].jaxpr if op.primitive.name == "custom_jvp_call" else None
    return inner.eqns if inner and inner.debug_info.func_filename == __file__ else [op]


def _reciprocal(x: Array) -> Array:
    return guarded(lax.div_p, (), jnp.ones((), x.dtype), x)


def _power_slope(base: Array, exponent: Array, out: Array) -> Array:
    """d(base**exponent)/d(base), from `out` because a second power is slow."""
    at_zero = jnp.where(exponent < 1, jnp.inf, exponent == 1).astype(out.dtype)
    return product(exponent, jnp.where(base == 0, at_zero, product(out, _reciprocal(base))))


# Written with guarded operations, so that second derivatives are guarded too. The slope of a
# quotient avoids the square of its divisor, which overflows long before the quotient does.
_SLOPES: dict[tuple[str, int], Callable[..., Array]] = {
    ("mul", 0): lambda out, a, b: b,
    ("mul", 1): lambda out, a, b: a,
    ("div", 0): lambda out, a, b: _reciprocal(b),
    ("div", 1): lambda out, a, b: -product(out, _reciprocal(b)),
    ("pow", 0): lambda out, a, b: _power_slope(a, b, out),
    ("exp", 0): lambda out, a: out,
    ("log", 0): lambda out, a: _reciprocal(a),
    ("sqrt", 0): lambda out, a: 0.5 * _reciprocal(out),
}


def _slope(primitive: Primitive, params: Any, index: int, args: Any, out: Array) -> Array:
    args = [jnp.asarray(arg) for arg in args]
    if (primitive.name, index) == ("pow", 1):
        return product(out, guarded(lax.log_p, (("accuracy", None),), args[0]))
    if rule := _SLOPES.get((primitive.name, index)):
        return rule(out, *args)

    def alone(value: Array) -> Array:
        return primitive.bind(*args[:index], value, *args[index + 1 :], **dict(params))

    return jax.jvp(alone, (args[index],), (jnp.ones_like(args[index]),))[1]


def with_slopes(function: Callable[..., Array], *slopes: Callable[..., Array]) -> Any:
    """An elementwise function, with a `slope(value, *args)` for each argument."""
    ruled = jax.custom_jvp(function)

    def jvp(args: Any, tangents: Any) -> tuple[Array, Array]:
        out = ruled(*args)
        terms = [
            product(tangent, slope(out, *args))
            for tangent, slope in zip(tangents, slopes, strict=True)
            if not isinstance(tangent, jax.custom_derivatives.SymbolicZero)
        ]
        return out, reduce(jnp.add, terms)

    ruled.defjvp(jvp, symbolic_zeros=True)
    return ruled
