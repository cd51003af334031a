"""Finding an index past the end of an array, for which JAX would take the nearest entry."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from functools import lru_cache
from itertools import takewhile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array
from jaxlsq.tracing import numpy_tracer
from jaxlsq.tracing.lifting import lift
from jaxlsq.tracing.program import Op, Program
from jaxlsq.tracing.reach import is_library

_JAX = tuple(jax.__path__)


def _is_subscript(op: Op) -> bool:
    """Whether it is the user's own `array[index]`. A library may count on the clamping."""
    if op.primitive.name not in ("dynamic_slice", "gather") or not op.source:
        return False
    frames = op.source.frames
    inner = list(takewhile(lambda frame: frame.file_name.startswith(_JAX), frames))
    if len(inner) == len(frames) or not any("getitem" in f.function_name for f in inner[-2:]):
        return False
    caller = frames[len(inner)].file_name
    return caller == numpy_tracer.__file__ or not is_library(caller)


def _body(scan: Op) -> tuple[Program, list[Array]]:
    """With all its arguments as parameters, and no float lifted out."""
    closed = scan.params["jaxpr"]
    return lift(closed, len(closed.in_avals), np.dtype(object))


def subscripts(ops: Sequence[Op]) -> list[Op]:
    """Those that the user wrote, in order, with those inside each `scan`."""
    found = []
    for op in ops:
        is_scan = op.primitive.name == "scan"
        found += subscripts(_body(op)[0].ops) if is_scan else [op] * _is_subscript(op)
    return found


def _overrun(op: Op, array: Array, *indices: Array) -> Array:
    """`(2,)`: the length of an axis and an index that is outside it; else zeros."""
    axes: Sequence[int] = range(array.ndim)
    if op.primitive.name == "gather":
        axes = op.params["dimension_numbers"].start_index_map
        indices = tuple(indices[0][..., i] for i in range(len(axes)))
    found = jnp.zeros(2, int)
    for axis, index in zip(axes, indices, strict=True):
        index, length = jnp.ravel(index).astype(int), array.shape[axis]
        if index.size:
            outside = (index < 0) | (index >= length)
            first = index[jnp.argmax(outside)]
            # JAX has added the length to a negative index.
            written = jnp.where(first < 0, first - length, first)
            found = jnp.where(outside.any(), jnp.array([length, written]), found)
    return found


@dataclass(frozen=True, eq=False)
class _Watched(Program):
    """As it is evaluated, it notes the `_overrun` of each of its `subscripts`."""

    overruns: list[Array] = field(default_factory=list)

    @classmethod
    def of(cls, program: Program) -> "_Watched":
        return cls(*(getattr(program, each.name) for each in fields(Program)))

    def _apply(self, op: Op, for_xla: bool, *args: Array) -> list[Array]:
        if op.primitive.name == "scan" and subscripts([op]):
            return self._scan(op, args)
        if _is_subscript(op):
            self.overruns.append(_overrun(op, *args))
        return super()._apply(op, for_xla, *args)

    def _scan(self, op: Op, args: Sequence[Array]) -> list[Array]:
        body, inputs = _body(op)

        def unscanned(outer: Sequence[Any], inner: Sequence[Any]) -> int:
            return sum(self.shape(a) == body.shape(b) for a, b in zip(outer, inner, strict=True))

        carried, whole = unscanned(op.outs, body.outputs), unscanned(op.args, body.params)

        def step(carry: list[Array], row: Sequence[Array]) -> Any:
            watched = _Watched.of(body)
            outs = watched([*args[: whole - carried], *carry, *row], inputs)
            return outs[:carried], (outs[carried:], watched.overruns)

        first, course = list(args[whole - carried : whole]), op.params
        last, (outs, overruns) = lax.scan(
            step, first, args[whole:], course["length"], course["reverse"]
        )
        self.overruns.extend(each[jnp.argmax(each[:, 0] > 0)] for each in overruns)
        return [*last, *outs]


@lru_cache(maxsize=32)
def _overruns(program: Program, _: int) -> Callable[..., list[Array]]:
    """Equal programs may differ in which subscripts are the user's, so their number is a key."""

    def run(params: list[Array], inputs: list[Array]) -> list[Array]:
        watched = _Watched.of(program)
        watched(params, inputs)
        return watched.overruns

    return jax.jit(run)


def check_subscripts(program: Program, params: list[Array], inputs: list[Array]) -> None:
    """Raise as NumPy would, for one fit's parameters and inputs."""
    if not (ops := subscripts(program.ops)):
        return
    found = jax.device_get(_overruns(program, len(ops))(params, inputs))
    for op, (length, index) in zip(ops, found, strict=True):
        if length:
            frame = next((f for f in op.source.frames if not is_library(f.file_name)), None)
            where = f", at {frame.file_name}, line {frame.line_num}" if frame else ""
            raise IndexError(
                f"index {index} is out of bounds for an axis with size {length}{where}. JAX would "
                "take the nearest entry; if that is meant, clip the index."
            )
