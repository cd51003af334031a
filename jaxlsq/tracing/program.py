"""A traced model as a list of operations that compares by what it computes.

Compiled code is keyed on a `Program`, never on the function that it came from. Every array and
float that the function closed over is lifted out into an input. So an equal fresh lambda finds the
same code, and a changed global changes the answer without compiling again.
"""

import inspect
import math
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Number
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxlsq.arrays import Array, is_traced
from jaxlsq.tracing import convolution
from jaxlsq.tracing.guarded import NONLINEAR, guarded
from jaxlsq.tracing.signed_zeros import FOR_XLA
from jaxlsq.tracing.snapshot import is_library

ELEMENTWISE = NONLINEAR | frozenset(
    """add add_any sub neg abs sign max min clamp floor ceil round rem eq ne lt le gt ge and or not
    xor select_n is_finite convert_element_type copy real imag conj complex stop_gradient igamma
    igammac polygamma zeta nextafter polynomial""".split()  # noqa: SIM905
)


class Literal(NamedTuple):
    """An operand that stays in the program: an integer, a flag or an exponent."""

    value: Any
    dtype: np.dtype


class Op(NamedTuple):
    """One primitive. Variables are numbered; `args` and `outs` hold their numbers."""

    primitive: core.Primitive
    params: dict[str, Any]
    args: tuple[int | Literal, ...]
    outs: tuple[int, ...]
    source: Any = None
    """The traceback of the call that made it, which is no part of what it computes."""


@dataclass(frozen=True, eq=False)
class Program:
    """Maps parameter leaves, a vector of lifted floats, and further inputs to a list of arrays."""

    ops: tuple[Op, ...]
    types: tuple[tuple[tuple[int, ...], np.dtype], ...]
    """The shape and dtype of each variable."""
    params: tuple[int, ...]
    floats: tuple[int, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int | Literal, ...] = field(repr=False)

    @cached_property
    def _operations(self) -> Hashable:
        return tuple((op.primitive, freeze(op.params), op.args) for op in self.ops)

    @cached_property
    def _key(self) -> Hashable:
        ops = self._operations
        rules = self._derivative() if _has_users_rule(self.ops) else None
        return ops, self.types, self.params, self.floats, self.inputs, self.outputs, rules

    def _derivative(self) -> Hashable:
        """What the user's own derivative rules compute, which their source does not tell."""
        shapes = [
            [jax.ShapeDtypeStruct(*self.types[v]) for v in group]
            for group in (self.params, self.inputs)
        ]
        dtype = np.dtype(shapes[0][0].dtype if shapes[0] else jnp.result_type(float))

        def forward(params: list[Array], inputs: list[Array]) -> Any:
            return jax.jvp(lambda params: self(params, inputs), (params,), (params,))

        def backward(params: list[Array], inputs: list[Array]) -> Any:
            out, pull = jax.vjp(lambda params: self(params, inputs), params)
            return pull(out)

        inputs = [jax.ShapeDtypeStruct((len(self.floats),), dtype), *shapes[1]]
        for derivative in (backward, forward):
            with suppress(Exception), jax.enable_x64(dtype == np.float64):
                return freeze(jax.make_jaxpr(derivative)(shapes[0], inputs))
        return object()

    @cached_property
    def outline(self) -> Hashable:
        """What it computes, in plain values: its closures are new whenever a model is traced."""
        return _plain((self._operations, self.outputs))

    @cached_property
    def _hash(self) -> int:
        return hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._key == other._key

    def shape(self, operand: int | Literal) -> tuple[int, ...]:
        return () if isinstance(operand, Literal) else self.types[operand][0]

    @property
    def output_types(self) -> list[tuple[tuple[int, ...], np.dtype]]:
        return [self.types[o] if isinstance(o, int) else ((), o.dtype) for o in self.outputs]

    def leaves(self, params: Array) -> list[Array]:
        """Those of the parameters, from one vector of them all."""
        shapes = [*map(self.shape, self.params)]
        pieces = jnp.split(params, np.cumsum([*map(math.prod, shapes)])[:-1])
        return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]

    def __call__(
        self, params: Iterable[Array], inputs: Sequence[Array], *, for_xla: bool = True
    ) -> list[Array]:
        """Evaluate; `inputs` is the vector of floats followed by the other inputs."""
        floats, *others = inputs
        values = dict(zip((*self.params, *self.inputs), (*params, *others), strict=True))
        values |= {variable: floats[i] for i, variable in enumerate(self.floats)}

        def read(operand: int | Literal) -> Array:
            return np.asarray(*operand) if isinstance(operand, Literal) else values[operand]

        for op in self.ops:
            found = self._apply(op, for_xla, *map(read, op.args))
            values.update(zip(op.outs, found, strict=True))
        return [jnp.asarray(read(output)) for output in self.outputs]

    def _apply(self, op: Op, for_xla: bool, *args: Array) -> list[Array]:
        primitive = op.primitive
        if primitive.name in NONLINEAR and self.types[op.outs[0]][1].kind == "f":
            return [guarded(primitive, tuple(op.params.items()), *args)]
        if for_xla and primitive.name in FOR_XLA and self.types[op.outs[0]][1].kind == "c":
            return [FOR_XLA[primitive.name](*args)]
        is_convolution = for_xla and primitive.name == "conv_general_dilated"
        if is_convolution and convolution.is_of_vectors(op.params, [a.shape for a in args]):
            return [convolution.correlate(args[0], args[1], op.params["padding"][0])]
        out = primitive.bind(*args, **primitive.get_bind_params(op.params))
        return out if primitive.multiple_results else [out]


CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr"}
"""The primitives that only call a jaxpr, and the parameter that holds it."""


def called_by(eqn: Any) -> tuple[Any, list[int]] | None:
    """The closed jaxpr that gives an equation's results, if one does; and the operands it takes."""
    name, params, operands = eqn.primitive.name, eqn.params, [*range(len(eqn.invars))]
    if name == "custom_linear_solve":
        lengths = params["const_lengths"]
        first = lengths.matvec + lengths.vecmat
        taken = operands[first : first + lengths.solve] + operands[sum(lengths) :]
        return params["jaxprs"].solve, taken
    if name == "remat2":
        inner = params["jaxpr"]
        return inner if hasattr(inner, "consts") else core.ClosedJaxpr(inner, ()), operands
    return (params[CALLS[name]], operands) if name in CALLS else None


def scan_operands(eqn: Any, args: Sequence[Any]) -> tuple[Sequence[Any], ...]:
    """The constants, the carry, and what is scanned: that has one more axis than the body sees."""

    def unscanned(outer: Any, inner: Any) -> int:
        return sum(a.aval.shape == b.aval.shape for a, b in zip(outer, inner, strict=True))

    body = eqn.params["jaxpr"].jaxpr
    carried, whole = unscanned(eqn.outvars, body.outvars), unscanned(eqn.invars, body.invars)
    return args[: whole - carried], args[whole - carried : whole], args[whole:]


_RULES = ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees")
"""Custom derivative rules are new closures in each trace. JAX's own go by their source."""


def freeze(value: Any) -> Hashable:
    """A hashable stand-in for a primitive's parameter, equal when they compute the same."""
    if isinstance(value, dict):
        return tuple(
            (name, (_source if name in _RULES else _static if name == "static" else freeze)(item))
            for name, item in value.items()
        )
    if type(value) in (tuple, list):
        return tuple(map(freeze, value))
    if isinstance(value, core.ClosedJaxpr | core.Jaxpr):
        return _freeze_jaxpr(getattr(value, "jaxpr", value), getattr(value, "consts", ()))
    if isinstance(value, np.ndarray | jax.Array) and not is_traced(value):
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        return value.shape, value.dtype, np.asarray(value).tobytes()
    try:
        hash(value)
    except TypeError:
        return object()
    return _of_equinox(value) or value


def _static(leaves: Any) -> Hashable:
    """A closure of Equinox's passes its tracers as operands, but its jaxpr may still hold them."""

    def one(leaf: Any) -> Hashable:
        if not isinstance(leaf, core.Jaxpr):
            return freeze(leaf)
        consts = getattr(leaf, "consts", ())
        return _freeze_jaxpr(leaf, [None if is_traced(const) else const for const in consts])

    return tuple(map(one, leaves)) if type(leaves) is tuple else freeze(leaves)


def _of_equinox(value: Any) -> Hashable:
    """Two things that Equinox, and so diffrax, makes anew in each trace; else None."""
    if (type(value).__module__, type(value).__name__) == ("equinox.internal._primitive", "Flatten"):
        # It only notes the structure of a result.
        return type(value).__name__
    function: Any = getattr(value, "callback_func", None)
    if getattr(function, "__module__", None) == "equinox._errors":
        # It reports one of these errors.
        messages = inspect.getclosurevars(function).nonlocals.get("msgs")
        return messages and (function.__code__, *messages)
    return None


def _plain(frozen: Any) -> Hashable:
    """Of what `freeze` gave, the part that is the same in any process and can be pickled."""
    if isinstance(frozen, tuple):
        # Names and the places of rules in the source change when a notebook's cell is run again.
        is_label = len(frozen) == 2 and type(frozen[0]) is str and frozen[0] in ("name", *_RULES)
        return None if is_label else tuple(map(_plain, frozen))
    if hasattr(frozen, "outline"):
        return frozen.outline
    is_plain = isinstance(frozen, Number | np.generic | np.dtype | str | core.Primitive)
    return str(frozen) if is_plain else frozen if isinstance(frozen, bytes) else None


def _has_users_rule(ops: Iterable[Any]) -> bool:
    for op in ops:
        sources = (_source(op.params[name]) for name in _RULES if name in op.params)
        if any(source and not is_library(str(source).partition(" at ")[2]) for source in sources):
            return True
        if any(_has_users_rule(inner.eqns) for inner in core.jaxprs_in_params(op.params)):
            return True
    return False


def _source(rule: Any) -> Hashable:
    return getattr(getattr(rule, "debug_info", None), "func_src_info", None)


def _freeze_jaxpr(jaxpr: Any, consts: Sequence[Array]) -> Hashable:
    numbers = {var: i for i, var in enumerate((*jaxpr.constvars, *jaxpr.invars))}

    def operands(atoms: Any) -> Hashable:
        return tuple(
            (a.aval, freeze(np.asarray(a.val))) if isinstance(a, core.Literal) else numbers[a]
            for a in atoms
        )

    eqns = []
    for eqn in jaxpr.eqns:
        eqns.append((eqn.primitive, freeze(eqn.params), operands(eqn.invars)))
        numbers |= {var: len(numbers) + i for i, var in enumerate(eqn.outvars)}
    avals = tuple(var.aval for var in jaxpr.invars)
    return avals, tuple(eqns), operands(jaxpr.outvars), freeze(list(consts))
