"""Complex arithmetic with NumPy's signs of zero, which choose the side of a branch cut."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array


def promoted(ops: Sequence[Any], types: list[Any], literal: Callable[..., Any]) -> Iterator[Any]:
    """The operations, with a real number made complex before it meets a complex one.

    Newer versions of JAX work on the two parts instead, so that 1 - (2 + 0j) is -1 - 0j where NumPy
    has -1 + 0j. The variables that this adds are appended to `types`.
    """
    makers: dict[Any, Any] = {out: op for op in ops for out in op.outs}

    def operands(variable: Any, name: str) -> tuple[Any, ...] | None:
        op = makers.get(variable)
        return op.args if op and op.primitive.name == name else None

    def complex_side(real: Any, imag: Any) -> int | None:
        """Which operand of the real part's operation comes from a complex number, if one does."""
        name = real.primitive.name
        for side, part in enumerate(real.args if name in ("add", "sub", "mul", "div") else ()):
            if name in ("mul", "div"):
                pair = [*(operands(imag, name) or (None, None))]
                is_alike = pair[1 - side] == real.args[1 - side] and (name, side) != ("div", 1)
                other = pair[side] if is_alike else None
            else:
                other = (operands(imag, "neg") or [None])[0] if (name, side) == ("sub", 1) else imag
            if operands(part, "real") and operands(part, "real") == operands(other, "imag"):
                return side
        return None

    for op in ops:
        real = makers.get(op.args[0]) if op.primitive.name == "complex" else None
        if real is None or (side := complex_side(real, op.args[1])) is None:
            yield op
            continue
        number, plain = makers[real.args[side]].args[0], real.args[1 - side]
        shape, dtype = types[plain] if isinstance(plain, int) else ((), plain.dtype)
        made = len(types)
        types.append((shape, types[op.outs[0]][1]))
        yield op._replace(args=(plain, literal(0.0, dtype)), outs=(made,))
        yield real._replace(args=(made, number) if side else (number, made), outs=op.outs)


def _square_root(z: Array) -> Array:
    """XLA's takes the upper side of the cut for either zero."""
    root = lax.sqrt(z)
    return jnp.where((z.real < 0) & jnp.signbit(z.imag) & (root.imag > 0), -root, root)


def _sum(a: Array, b: Array) -> Array:
    """XLA drops a constant 0j, which is there to turn -0j into +0j. So it is computed."""
    for constant, z in ((a, b), (b, a)):
        if isinstance(constant, np.ndarray) and not constant.ndim and constant == 0:
            zero = jnp.minimum(abs(lax.stop_gradient(jnp.imag(z))), 0)
            return lax.add(z, lax.complex(jnp.zeros_like(zero), zero))
    return lax.add(a, b)


def _roots_about_one(z: Array) -> tuple[Array, Array]:
    """√(1 - z) and √(1 + z). In terms of these, the inverse functions have the right side of their
    cuts in their slopes too (Kahan, "Branch cuts for complex elementary functions", 1987)."""
    x, y = z.real, z.imag
    return _square_root(lax.complex(1 - x, -y)), _square_root(lax.complex(1 + x, y))


def _arcsine(z: Array) -> Array:
    a, b = _roots_about_one(z)
    return lax.complex(lax.atan2(z.real, (a * b).real), lax.asinh((a.conj() * b).imag))


def _arccosine(z: Array) -> Array:
    a, b = _roots_about_one(z)
    return lax.complex(2 * lax.atan2(a.real, b.real), lax.asinh((b.conj() * a).imag))


def _area_cosine(z: Array) -> Array:
    w = _arccosine(z)
    sign = jnp.where(jnp.signbit(z.imag), -1, 1)
    return lax.complex(-sign * w.imag, sign * w.real)


def _area_tangent(z: Array) -> Array:
    """It is odd, and its real part cancels on the left."""
    sign = jnp.where(z.real < 0, -1, 1)
    x, y = sign * z.real, z.imag
    real = sign * lax.log1p(4 * x / ((1 - x) ** 2 + y**2)) / 4
    return lax.complex(real, lax.atan2(2 * y, (1 - x) * (1 + x) - y**2) / 2)


def _turned(function: Callable[[Array], Array], z: Array) -> Array:
    """-i f(iz)."""
    w = function(lax.complex(-z.imag, z.real))
    return lax.complex(w.imag, -w.real)


FOR_XLA: dict[str, Callable[..., Array]] = {
    "sqrt": _square_root,
    "add": _sum,
    "asin": _arcsine,
    "acos": _arccosine,
    "acosh": _area_cosine,
    "atanh": _area_tangent,
    "asinh": partial(_turned, _arcsine),
    "atan": partial(_turned, _area_tangent),
}
"""What takes the place of these primitives, for complex values."""
