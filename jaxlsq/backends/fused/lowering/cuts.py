"""Where the sign of a complex number's zero part matters: on the way to a branch cut.

The graph folds constant zeros away, as it must for the slopes and the real factors of a complex
model to be cheap. But 0 - 0 is +0 and its folded form, -0, is on the other side of the cut of a
square root or a logarithm. So the operations that lead to one keep their zeros.
"""

from collections.abc import Iterable
from typing import Any

from jax.extend.core import Literal, jaxprs_in_params

from jaxlsq.backends.fused.lowering.lazy import Lazy
from jaxlsq.backends.fused.math.complexes import Complex
from jaxlsq.backends.fused.math.elementary import copysign

_CUTS = frozenset({"sqrt", "rsqrt", "log", "pow"})


def is_complex(atom: Any) -> bool:
    return getattr(getattr(atom.aval, "dtype", None), "kind", "") == "c"


def before_cuts(jaxpr: Any, wanted: Iterable[Any] = ()) -> set[int]:
    """The ids of the equations, at any depth, that have a cut or lead to one or to the `wanted`."""
    found: set[int] = set()
    needed = {atom for atom in wanted if type(atom) is not Literal}
    for eqn in reversed(jaxpr.eqns):
        name, leads = eqn.primitive.name, not needed.isdisjoint(eqn.outvars)
        inside: set[int] = set()
        for inner in jaxprs_in_params(eqn.params):
            inside |= before_cuts(inner, inner.outvars if leads else ())
            if inside and name == "scan":
                # One step's results are the next one's operands.
                inside |= before_cuts(inner, inner.outvars)
        if leads or inside or name == "atan2" or (name in _CUTS and is_complex(eqn.invars[0])):
            found |= inside | {id(eqn)}
            needed.update(atom for atom in eqn.invars if type(atom) is not Literal)
    return found


def with_signed_zeros(array: Lazy) -> Lazy:
    """The same complex entries. A constant zero is hidden in an operation that is not folded."""

    def at(index: Any) -> Complex:
        return Complex(*(copysign(p, p) if p.is_constant(0) else p for p in array.at(index)))

    return Lazy(array.shape, at)
