"""Finding an index past the end of an array, for which JAX would take the nearest entry."""

import dis
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from functools import lru_cache, partial
from itertools import takewhile
from types import CodeType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr

from jaxlsq.arrays import Array
from jaxlsq.tracing import numpy_tracer
from jaxlsq.tracing.lifting import lift
from jaxlsq.tracing.program import Op, Program
from jaxlsq.tracing.reach import is_library

_JAX = tuple(jax.__path__)
_INDEXING = ("dynamic_slice", "dynamic_update_slice", "gather", "scatter")
_BODIES = ("jaxpr", "call_jaxpr", "cond_jaxpr", "body_jaxpr", "branches")
_CALLS = ("custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint", "closed_call")
_Found = tuple[list[Array], list[Array]]
"""The outputs, and the `_overrun` of each of the `subscripts`."""


def _is_subscript(op: Op) -> bool:
    """Whether it is the user's own `array[index]`, or `array.at[index]` with no `mode`.

    A library may count on the clamping.
    """
    if not (op.primitive.name.startswith(_INDEXING) and op.source):
        return False
    codes, offsets = op.source.raw_frames()
    inner = list(takewhile(lambda code: code.co_filename.startswith(_JAX), codes))
    if len(inner) == len(codes):
        return False
    caller, entries = codes[len(inner)], [code.co_qualname for code in inner[-2:]]
    if caller.co_filename != numpy_tracer.__file__ and is_library(caller.co_filename):
        return False
    if any("IndexUpdateRef" in name for name in entries):
        # A scatter does not record whether its mode was asked for, but the caller's code does.
        return not _names_mode(caller, offsets[len(inner)])
    return any("getitem" in name for name in entries)


@lru_cache(maxsize=64)
def _names_mode(code: CodeType, offset: int) -> bool:
    """Whether the call at this offset has that keyword. Python loads the names just before it."""
    before = [each for each in dis.get_instructions(code) if each.offset <= offset]
    last = next(each for each in reversed(before) if "CALL" not in each.opname)
    is_keywords = last.opname == "KW_NAMES" or before[-1].opname == "CALL_KW"
    return is_keywords and "mode" in code.co_consts[last.arg or 0]


def _bodies(op: Op) -> list[tuple[Program, list[Array]]]:
    """Those that are followed, with all their arguments as parameters and no float lifted out."""
    if op.primitive.name not in ("scan", "while", "cond", *_CALLS):
        return []
    each = jax.tree.leaves([op.params[name] for name in _BODIES if name in op.params])
    closed = (body if hasattr(body, "consts") else ClosedJaxpr(body, ()) for body in each)
    return [lift(body, len(body.in_avals), np.dtype(object)) for body in closed]


def subscripts(ops: Sequence[Op]) -> list[Op]:
    """Those that the user wrote, in order, with those inside loops, branches and calls."""
    found = []
    for op in ops:
        found += [op] * _is_subscript(op)
        for body, _ in _bodies(op):
            found += subscripts(body.ops)
    return found


def _overrun(op: Op, array: Array, *indices: Array) -> Array:
    """`(2,)`: the length of an axis and an index that is outside it; else zeros."""
    axes: Sequence[int] = range(array.ndim)
    if numbers := op.params.get("dimension_numbers"):
        is_gather = op.primitive.name == "gather"
        axes = numbers.start_index_map if is_gather else numbers.scatter_dims_to_operand_dims
        indices = tuple(indices[0][..., i] for i in range(len(axes)))
    elif op.primitive.name == "dynamic_update_slice":
        indices = indices[1:]
    found = jnp.zeros(2, int)
    for axis, index in zip(axes, indices, strict=True):
        # XLA would search constant indices while it compiles, at ten seconds a million.
        index, length = lax.optimization_barrier(jnp.ravel(index).astype(int)), array.shape[axis]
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

    def _apply(self, op: Op, for_xla: bool, *args: Array) -> list[Array]:
        if _is_subscript(op):
            self.overruns.append(_overrun(op, *args))
        elif subscripts([op]):
            ways = {"scan": self._scan, "while": _while, "cond": _cond}
            outs, overruns = ways.get(op.primitive.name, _call)(op, args)
            self.overruns.extend(overruns)
            return outs
        return super()._apply(op, for_xla, *args)

    def _scan(self, op: Op, args: Sequence[Array]) -> _Found:
        ((body, inputs),) = _bodies(op)

        def unscanned(outer: Sequence[Any], inner: Sequence[Any]) -> int:
            return sum(self.shape(a) == body.shape(b) for a, b in zip(outer, inner, strict=True))

        carried, whole = unscanned(op.outs, body.outputs), unscanned(op.args, body.params)

        def step(carry: list[Array], row: Sequence[Array]) -> Any:
            outs, overruns = _watch(body, inputs, [*args[: whole - carried], *carry, *row])
            return outs[:carried], (outs[carried:], overruns)

        first, course = list(args[whole - carried : whole]), op.params
        last, (outs, overruns) = lax.scan(
            step, first, args[whole:], course["length"], course["reverse"]
        )
        return [*last, *outs], [each[jnp.argmax(each[:, 0] > 0)] for each in overruns]


def _watch(program: Program, inputs: list[Array], params: Sequence[Array]) -> _Found:
    watched = _Watched(*(getattr(program, each.name) for each in fields(Program)))
    return watched(params, inputs), watched.overruns


def _none(program: Program) -> list[Array]:
    return [jnp.zeros(2, int)] * len(subscripts(program.ops))


def _call(op: Op, args: Sequence[Array]) -> _Found:
    return _watch(*_bodies(op)[0], args)


def _cond(op: Op, args: Sequence[Array]) -> _Found:
    bodies = _bodies(op)

    def branch(taken: int) -> _Found:
        outs, own = _watch(*bodies[taken], args[1:])
        each = (own if i == taken else _none(body) for i, (body, _) in enumerate(bodies))
        return outs, [overrun for overruns in each for overrun in overruns]

    return lax.switch(args[0], [partial(branch, i) for i in range(len(bodies))])


def _while(op: Op, args: Sequence[Array]) -> _Found:
    """The last test is not watched: `(i < n) & (a[i] > 0)` cannot stop short, as `and` does."""
    test, body = _bodies(op)
    first, second = op.params["cond_nconsts"], op.params["cond_nconsts"] + op.params["body_nconsts"]

    def step(state: _Found) -> _Found:
        outs, own = _watch(*body, [*args[first:second], *state[0]])
        now = _watch(*test, [*args[:first], *state[0]])[1] + own
        return outs, [jnp.where(a[0] > 0, a, b) for a, b in zip(state[1], now, strict=True)]

    def goes_on(state: _Found) -> Array:
        return test[0]([*args[:first], *state[0]], test[1])[0]

    return lax.while_loop(goes_on, step, (list(args[second:]), _none(test[0]) + _none(body[0])))


@lru_cache(maxsize=32)
def _overruns(program: Program, _: int, per_fit: tuple[bool, ...] | None) -> Callable[..., Any]:
    """Equal programs may differ in which subscripts are the user's, so their number is a key."""

    def of_one(params: list[Array], inputs: list[Array]) -> list[Array]:
        return _watch(program, inputs, params)[1]

    def of_any(params: list[Array], inputs: list[Array]) -> list[Array]:
        found = jax.vmap(of_one, (0, [0 if own else None for own in per_fit or ()]))(params, inputs)
        return [each[jnp.argmax(each[:, 0] > 0)] for each in found]

    return jax.jit(of_one if per_fit is None else of_any)


@lru_cache(maxsize=32)
def has_overrun(program: Program, _: int, per_fit: tuple[bool, ...]) -> Callable[..., Array]:
    """A flag for each row of the parameters. XLA drops all of the model that no index needs."""

    def of_one(params: Array, inputs: list[Array]) -> Array:
        found = _watch(program, inputs, program.leaves(params))[1]
        return jnp.stack([length for length, _ in found]).any()

    each = jax.vmap(of_one, (0, [0 if own else None for own in per_fit]))
    return jax.jit(lambda *args: each(*lax.stop_gradient(args)))


def indexes_by(program: Program, inputs: Sequence[bool]) -> bool:
    """Whether a subscript's index may depend on the `inputs` that are flagged."""
    moved = {v for v, flag in zip(program.inputs, inputs[1:], strict=True) if flag}
    for op in program.ops if moved else ():
        if read := [arg for arg in op.args if type(arg) is int and arg in moved]:
            is_index = any(program.types[arg][1].kind in "iu" for arg in read)
            if subscripts([op]) and (is_index or _bodies(op)):
                return True
            moved.update(op.outs)
    return False


def check_subscripts(
    program: Program,
    params: list[Array],
    inputs: list[Array],
    per_fit: tuple[bool, ...] | None = None,
) -> None:
    """Raise as NumPy would, for one fit; or for several, given which inputs are `per_fit`."""
    if not (ops := subscripts(program.ops)):
        return
    found = jax.device_get(_overruns(program, len(ops), per_fit)(params, inputs))
    for op, (length, index) in zip(ops, found, strict=True):
        if length:
            frame = next((f for f in op.source.frames if not is_library(f.file_name)), None)
            where = f", at {frame.file_name}, line {frame.line_num}" if frame else ""
            raise IndexError(
                f"index {index} is out of bounds for an axis with size {length}{where}. JAX would "
                "take the nearest entry, or drop a write; if that is meant, clip the index."
            )
