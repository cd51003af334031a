"""Arithmetic between a real and a complex number, as NumPy does it: the real one is made complex.

Newer versions of JAX work on the two parts instead, so that 1 - (2 + 0j) is -1 - 0j where NumPy has
-1 + 0j. Its square root is then on the other side of the cut.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxlsq.tracing.program import Op


def promoted(ops: Sequence["Op"], types: list[Any], literal: Callable[..., Any]) -> Iterator["Op"]:
    """The same program's operations. The variables that this adds are appended to its `types`."""
    makers: dict[Any, Op] = {out: op for op in ops for out in op.outs}

    def operands(variable: Any, name: str) -> tuple[Any, ...] | None:
        op = makers.get(variable)
        return op.args if op and op.primitive.name == name else None

    def complex_side(real: "Op", imag: Any) -> int | None:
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
