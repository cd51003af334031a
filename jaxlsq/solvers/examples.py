"""The Jacobian of a model that treats each example alone, by a reverse pass for each.

Forward mode runs the whole model once for every parameter. This costs as much as writing J down.
"""

import dataclasses
import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxlsq.arrays import Array
from jaxlsq.tracing.analysis import allows, resized
from jaxlsq.tracing.program import ELEMENTWISE, Op, Program, called_by


class _Resizable(Program):
    """An activation with its own derivative, such as `relu`, holds code for one shape only.

    Here it stands as an elementwise operation, with a `function` that takes any shape.
    """

    @classmethod
    def of(cls, program: Program) -> "_Resizable":
        fields = {field.name: getattr(program, field.name) for field in dataclasses.fields(program)}
        fields["ops"] = tuple(_for_any_shape(program, op) for op in program.ops)
        return cls(**fields)

    def _apply(self, op: Op, for_xla: bool, *args: Array) -> list[Array]:
        if op.primitive is lax.copy_p and op.params:
            return [op.params["function"](*args)]
        return super()._apply(op, for_xla, *args)


def _for_any_shape(program: Program, op: Op) -> Op:
    """The operation as it is, unless it has its own derivative and both are elementwise."""
    if op.primitive.name != "custom_jvp_call" or len(op.outs) > 1:
        return op
    if not all(type(arg) is int and program.types[arg][1].kind == "f" for arg in op.args):
        return op
    like = tuple(jax.ShapeDtypeStruct(*program.types[arg]) for arg in op.args)  # type: ignore[index]
    with jax.enable_x64(jax.enable_x64.value or like[0].dtype.itemsize > 4):
        rule = jax.make_jaxpr(partial(jax.jvp, partial(program._apply, op, True)))(like, like)
    if not _is_elementwise(rule, program.shape(op.outs[0])):
        return op

    def both(primals: Any, tangents: Any) -> tuple[Array, ...]:
        shape = jnp.broadcast_shapes(*map(jnp.shape, primals))
        return tuple(_evaluated(rule, shape, [*primals, *tangents]))

    function = jax.custom_jvp(lambda *args: both(args, args)[0])
    function.defjvp(both)
    return op._replace(primitive=lax.copy_p, params={"function": function})


def _is_elementwise(closed: Any, shape: tuple[int, ...]) -> bool:
    def is_so(eqn: Any) -> bool:
        if any(var.aval.shape not in ((), shape) for var in (*eqn.invars, *eqn.outvars)):
            return False
        if called := called_by(eqn):
            return _is_elementwise(called[0], shape)
        is_filled = eqn.primitive.name == "broadcast_in_dim" and not eqn.invars[0].aval.shape
        return is_filled or eqn.primitive.name in ELEMENTWISE

    return not any(map(jnp.ndim, closed.consts)) and all(map(is_so, closed.jaxpr.eqns))


def _evaluated(closed: Any, shape: tuple[int, ...], args: Sequence[Array]) -> list[Array]:
    """A jaxpr that `_is_elementwise`, on arrays of another `shape`."""
    jaxpr = closed.jaxpr
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*closed.consts, *args), strict=True))

    def read(var: Any) -> Array:
        return jnp.asarray(var.val, var.aval.dtype) if hasattr(var, "val") else values[var]

    for eqn in jaxpr.eqns:
        given = [*map(read, eqn.invars)]
        if called := called_by(eqn):
            found = _evaluated(called[0], shape, [given[i] for i in called[1]])
        elif eqn.primitive.name == "broadcast_in_dim":
            found = [jnp.broadcast_to(given[0], shape if eqn.outvars[0].aval.shape else ())]
        else:
            found = [eqn.primitive.bind(*given, **eqn.params)]
        values.update(zip(eqn.outvars, found, strict=True))
    return [*map(read, jaxpr.outvars)]


@lru_cache(maxsize=32)
def of_one_example(program: Program) -> Program | None:
    """The program for one example, if it has fewer real outputs than there are parameters."""
    if not allows(program, "reverse") or not (one := resized(_Resizable.of(program), 1)):
        return None
    (shape, dtype), *_ = one.output_types
    size = sum(math.prod(program.shape(leaf)) for leaf in program.params)
    return one if dtype.kind == "f" and math.prod(shape) < size else None


def by_examples(program: Program, params: Array, inputs: Sequence[Array]) -> tuple[Array, Array]:
    """The values `(n,)` and the columns `(p, n)` of a program that has an `of_one_example`."""
    one, count = of_one_example(program), program.shape(program.outputs[0])[0]
    assert one is not None
    shapes = [(), *map(program.shape, program.inputs)]
    axes = [shape.index(count) if count in shape else None for shape in shapes]

    def slopes(*own: Array) -> tuple[Array, list[Array]]:
        own = tuple(
            a if i is None else jnp.expand_dims(a, i) for a, i in zip(own, axes, strict=True)
        )
        values, pull = jax.vjp(lambda leaves: one(leaves, own)[0].ravel(), program.leaves(params))
        return values, jax.vmap(pull)(jnp.eye(len(values), dtype=values.dtype))[0]

    values, leaves = jax.vmap(slopes, axes, axis_size=count)(*inputs)
    columns = jnp.concatenate([leaf.reshape(values.size, -1).T for leaf in leaves])
    return values.ravel().astype(params.dtype), columns
