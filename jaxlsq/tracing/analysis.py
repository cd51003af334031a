"""What can be proved about a model by reading its program. When in doubt the answer is no."""

import dataclasses
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import jaxprs_in_params

from jaxlsq.tracing.dependence import after
from jaxlsq.tracing.guarded import unguarded
from jaxlsq.tracing.program import ELEMENTWISE, Op, Program

MOVES = frozenset(
    """broadcast_in_dim squeeze reshape transpose slice concatenate stack unstack split rev pad
    tile reduce_sum cumsum""".split()  # noqa: SIM905
)
_AFFINE = MOVES | {
    "add",
    "add_any",
    "sub",
    "neg",
    "select_n",
    "copy",
    "real",
    "imag",
    "conj",
    "complex",
}
_BILINEAR = frozenset({"mul", "dot_general", "conv_general_dilated"})
_PLAIN = ELEMENTWISE | MOVES | _BILINEAR | {"iota", "custom_jvp_call", "gather", "fft"}
STEEP = frozenset(
    "sqrt cbrt pow asin acos acosh atan2 igamma igammac polygamma zeta rem".split()  # noqa: SIM905
)
"""Operations that can have a finite value and no finite slope."""
_CORNERS = frozenset(
    """abs sign max min clamp select_n sqrt cond floor ceil round rem sort reduce_max reduce_min
    cummax cummin lt le gt ge""".split()  # noqa: SIM905
)
"""Those by which a slope can jump."""
_LIBRARY = frozenset(
    """fft cholesky lu qr geqrf householder_product svd eig eigh schur hessenberg tridiagonal
    triangular_solve tridiagonal_solve ffi_call""".split()  # noqa: SIM905
)
_SHAPE_PARAMS = ("shape", "limit_indices", "new_sizes")
ODE = "jaxlsq_ode"
"""The primitive of `solve_ode`."""
_DIFFERENTIABLE = frozenset(
    {
        "dynamic_slice",
        "dynamic_update_slice",
        "jaxlsq_order",
        "reduce_or",
        "reduce_and",
        "reduce_max",
        "reduce_min",
    }
)
MOST_LEAVES = 64
"""Models with more parameter leaves than this are not searched for linear ones."""


def primitives_in(op: Any) -> Iterator[str]:
    """The name of an operation, and those of all the operations inside it."""
    yield op.primitive.name
    for jaxpr in jaxprs_in_params(op.params):
        for inner in jaxpr.eqns:
            yield from primitives_in(inner)


@lru_cache(maxsize=32)
def is_plain(program: Program) -> bool:
    """Whether the program is straight-line array code, which is cheap to trace many times."""
    return all(op.primitive.name in _PLAIN for op in program.ops)


@lru_cache(maxsize=32)
def has_corners(program: Program) -> bool:
    """Whether its slope may jump."""
    return any(name in _CORNERS for op in program.ops for name in primitives_in(op))


@lru_cache(maxsize=32)
def integrates(program: Program) -> bool:
    """Whether it solves a differential equation."""
    return any(ODE in primitives_in(op) for op in program.ops)


def unsorted(program: Program) -> Program:
    """As if the times of its differential equations were in order already.

    They are sorted for the integrator and its solution is put back, so what depends on what stays.
    """
    orders = [op.outs[0] for op in program.ops if op.primitive.name == "jaxlsq_order"]
    indices = after(program, orders, lambda op: op.primitive.name != "gather")

    def rewrite(op: Op) -> Op:
        is_sorting = op.primitive.name == "gather" and op.args[1] in indices
        is_plain = is_sorting and program.shape(op.args[1]) == (program.shape(op.args[0])[0], 1)
        return Op(lax.copy_p, {}, op.args[:1], op.outs) if is_plain else op

    return dataclasses.replace(program, ops=tuple(map(rewrite, program.ops)))


@lru_cache(maxsize=32)
def calls_library(program: Program) -> bool:
    """Whether it has an FFT or a factorisation, which on the CPU wait for XLA's thread pool."""
    return any(name in _LIBRARY for op in program.ops for name in primitives_in(op))


@lru_cache(maxsize=32)
def is_smooth(program: Program) -> bool:
    """Whether guarded autodiff is sure to be finite wherever the program's value is."""
    known = (ELEMENTWISE | MOVES | {"iota"}) - STEEP
    # The times of a differential equation are sorted by the first. Its slope in time has the other.
    known |= {"gather", "jaxlsq_product"} if integrates(program) else set()
    is_real = all(dtype.kind in "biuf" for _, dtype in program.types)
    # Only those operations count through which a derivative by the parameters passes.
    moving = after(program, program.params, lambda op: op.primitive.name != "stop_gradient")
    for op in program.ops:
        name = op.primitive.name
        if name != "stop_gradient" and not moving.isdisjoint(op.args):
            inner = op.params["system"].program.ops if name == ODE else unguarded(op)
            if any(each.primitive.name not in known for each in inner):
                return False
    return is_real


@lru_cache(maxsize=32)
def allows(program: Program, mode: Literal["forward", "reverse"]) -> bool:
    """Whether autodiff works in this mode: a `custom_vjp` refuses one, a `while_loop` the other."""
    others = [op for op in program.ops if op.primitive.name not in _PLAIN | _DIFFERENTIABLE]
    if all(op.primitive.name == ODE for op in others):
        # Both modes integrate the sensitivities forward.
        return all(allows(op.params["system"].program, "forward") for op in others)
    params, inputs = (
        [jax.ShapeDtypeStruct(*program.types[v]) for v in group]
        for group in (program.params, program.inputs)
    )
    inputs.insert(0, jax.ShapeDtypeStruct((len(program.floats),), params[0].dtype))

    def differentiate(params: list, inputs: list) -> object:
        if mode == "forward":
            return jax.jvp(lambda p: program(p, inputs), (params,), (params,))
        out, pull = jax.vjp(lambda p: program(p, inputs), params)
        return pull(out)

    try:
        # Some refusals come only when the derivative is lowered.
        jax.jit(differentiate).lower(params, inputs)
    except (TypeError, ValueError, NotImplementedError):
        return False
    return True


def derivative_mode(program: Program) -> Literal["forward", "reverse", "differences"]:
    """The best way to a Jacobian that the program allows."""
    if allows(program, "forward"):
        return "forward"
    return "reverse" if allows(program, "reverse") else "differences"


@lru_cache(maxsize=32)
def linear_leaves(program: Program) -> tuple[bool, ...]:
    """A set of parameter leaves in which, taken together, the outputs are affine."""
    chosen: set[int] = set()
    if len(program.params) <= MOST_LEAVES:
        for leaf in program.params:
            if _is_affine(program, chosen | {leaf}):
                chosen.add(leaf)
    return tuple(leaf in chosen for leaf in program.params)


def _is_affine(program: Program, leaves: set[int]) -> bool:
    moving = set(leaves)
    for op in program.ops:
        name, moves = op.primitive.name, [arg in moving for arg in op.args]
        if not any(moves):
            continue
        if not (
            name in _AFFINE
            or (name in _BILINEAR and not all(moves))
            or (name in ("div", "gather", "fft") and not any(moves[1:]))
            or (
                name == "convert_element_type"
                and jnp.issubdtype(op.params["new_dtype"], jnp.inexact)
            )
        ):
            return False
        moving.update(op.outs)
    return True


def resized(program: Program, length: int) -> Program | None:
    """The program for `length` points, if it provably treats each point on its own; else None.

    The points are the first axis of the only output, and every axis of that size is taken to be
    theirs. No operation may move values along such an axis, or mix two of them.
    """
    if len(program.outputs) != 1 or not program.shape(program.outputs[0]):
        return None
    points = program.shape(program.outputs[0])[0]
    if (
        points == 1
        or any(shape.count(points) > 1 for shape, _ in program.types)
        or any(points in program.shape(leaf) for leaf in program.params)
        or not all(_keeps_points_apart(program, op, points) for op in program.ops)
    ):
        return None

    def stretch(shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(length if size == points else size for size in shape)

    def rewrite(op: Op) -> Op:
        if not any(points in program.shape(out) for out in op.outs):
            return op
        shapes = {name: stretch(op.params[name]) for name in _SHAPE_PARAMS if name in op.params}
        return op._replace(params=op.params | shapes)

    return dataclasses.replace(
        program,
        ops=tuple(map(rewrite, program.ops)),
        types=tuple((stretch(shape), dtype) for shape, dtype in program.types),
    )


def _keeps_points_apart(program: Program, op: Op, points: int) -> bool:
    name = op.primitive.name
    args, outs = ([program.shape(v) for v in group] for group in (op.args, op.outs))
    if name in ELEMENTWISE or not any(points in shape for shape in args + outs):
        return True
    if not all(points in shape for shape in outs):
        return False
    if name == "broadcast_in_dim":
        return True
    if name == "dot_general":
        (contracted, _), _ = op.params["dimension_numbers"]
        return all(args[0][axis] != points for axis in contracted)
    if not args or not all(points in shape for shape in args):
        return False
    axis = args[0].index(points)
    if name == "reshape":
        return [s for s in args[0] if s != 1] == [s for s in outs[0] if s != 1]
    if name == "slice":
        return outs[0][axis] == points and op.params["limit_indices"].count(points) == 1
    if name == "concatenate":
        return all(shape[axis] == points for shape in args + outs)
    return name in ("squeeze", "transpose", "stack", "unstack", "reduce_sum")
