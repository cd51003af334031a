"""Why a kernel cannot take a model, in terms of the call that the user wrote."""

import dis
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from jax.extend.core import jaxprs_in_params

from jaxlsq.backends.fused.ir import processor
from jaxlsq.backends.fused.lowering.lazy import UnsupportedError
from jaxlsq.backends.fused.model.reading import reading_of, refusal_of
from jaxlsq.problem.options import SECOND_ORDER
from jaxlsq.problem.problem import Structure
from jaxlsq.tracing.analysis import primitives_in
from jaxlsq.tracing.program import Program
from jaxlsq.tracing.snapshot import is_library
from jaxlsq.tracing.trace import trace

MOST_PARAMETERS = {"normal equations": 60, "QR": 16, "Hessian": 12}
"""Beyond these, a kernel takes too long to compile."""
_SPOKEN = {
    "while": "a loop",
    "pure_callback": "a call back into Python",
    "conv_general_dilated": "a convolution",
    "fft": "a Fourier transform",
    "custom_vjp_call": "a function with its own reverse rule",
    **dict.fromkeys(("lu", "cholesky", "qr", "svd", "eig", "eigh"), "a factorisation"),
    "scan": "a loop",
    "scatter": "an assignment to part of an array",
    "sort": "a sort",
    "gather": "an index",
    "dynamic_slice": "an index",
    "dot_general": "a matrix product",
    "cumsum": "a cumulative sum",
    "reduce_sum": "a sum",
}
"""The primitives that most often decide, the most telling first. The words serve where there is no
call to name, as for an operator or inside an installed package's model."""


class Site(NamedTuple):
    """A place in the user's code: an instruction, by its offset in bytes."""

    code: CodeType
    offset: int

    def __str__(self) -> str:
        line = next(n for start, end, n in self.code.co_lines() if start <= self.offset < end)
        return f"{self.code.co_filename}, line {line}"

    @property
    def callee(self) -> str:
        """The dotted name that is called here, if any. Code from a prompt has no source to read."""
        *before, call = (i for i in dis.get_instructions(self.code) if i.offset <= self.offset)

        def start(instruction: Any) -> tuple[int, int]:
            return instruction.positions.lineno, instruction.positions.col_offset

        if "CALL" not in call.opname or None in start(call):
            return ""
        # `np`, `np.fft` and `np.fft.rfft` all begin where the call does.
        loads = (i for i in before if i.opname.startswith("LOAD_") and start(i) == start(call))
        return ".".join(i.argval for i in loads if isinstance(i.argval, str))


def site_of(traceback: Any) -> Site | None:
    """The innermost frame that is the user's and is part of the model."""
    for code, offset in zip(*traceback.raw_frames(), strict=True) if traceback else ():
        if code is trace.__code__:
            break
        if not is_library(code.co_filename):
            return Site(code, offset)
    return None


def _sites_inside(op: Any, primitive: str) -> Iterator[Site | None]:
    """Innermost first. The body of a jitted function remembers only who called it first."""
    for jaxpr in jaxprs_in_params(op.params) if op.primitive.name != "jit" else ():
        for eqn in jaxpr.eqns:
            if primitive in primitives_in(eqn):
                yield from _sites_inside(eqn, primitive)
                yield site_of(eqn.source_info.traceback)


def _largest_use(program: Program, primitive: str) -> Site | None:
    def size(op: Any) -> int:
        return max((max(program.shape(arg), default=1) for arg in op.args), default=1)

    if not (uses := [op for op in program.ops if primitive in primitives_in(op)]):
        return None
    op = max(uses, key=size)
    is_body = op.primitive.name in ("scan", "cond") and op.primitive.name != primitive
    inside = _sites_inside(op, primitive) if is_body else ()
    return next(filter(None, inside), None) or site_of(op.source)


def explained(program: Program, error: UnsupportedError) -> str:
    if not error.primitives:
        return error.why
    name = next((name for name in _SPOKEN if name in error.primitives), error.primitives[0])
    site = _largest_use(program, name)
    what = f"calls {site.callee}" if site and site.callee else f"uses {_SPOKEN.get(name, name)}"
    return f"the model {what}{f' at {site}' if site else ''}, and {error.why}"


def refusal_of_call(structure: Structure, is_bulk: bool) -> str | None:
    if structure.options.method not in SECOND_ORDER:
        return "its method is a first-order one"
    most = MOST_PARAMETERS[
        "normal equations" if is_bulk and not structure.options.history else "QR"
    ]
    if structure.size > most:
        return f"it has {structure.size:,} parameters, and a kernel takes up to {most}"
    return refusal_of(structure.options.blocks, structure.dtype)


def refusal_of_model(structure: Structure) -> str | None:
    try:
        reading_of(structure)
    except UnsupportedError as error:
        return explained(structure.program, error)
    return processor.refusal(processor.host())
