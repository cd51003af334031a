"""One program after another, and which parameters each of a program's outputs reads."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jaxlsq.arrays import Array
from jaxlsq.tracing.program import Program


def flat_real(outputs: Sequence[Array], dtype: Any) -> Array:
    """As one real vector, in which a complex number is two entries."""

    def real(out: Array) -> Array:
        parts = jnp.stack([out.real, out.imag], axis=-1) if jnp.iscomplexobj(out) else out
        return parts.astype(dtype).ravel()

    return jnp.concatenate(list(map(real, outputs)))


def chained(first: Program, second: Program) -> Program:
    """`second`, with the outputs of `first` as its parameters. Its floats and inputs come last."""
    outputs = dict(zip(second.params, first.outputs, strict=True))

    def renumbered(variables: Any) -> tuple[Any, ...]:
        return tuple(
            outputs.get(v, v + len(first.types)) if isinstance(v, int) else v for v in variables
        )

    ops = (op._replace(args=renumbered(op.args), outs=renumbered(op.outs)) for op in second.ops)
    return dataclasses.replace(
        first,
        ops=(*first.ops, *ops),
        types=first.types + second.types,
        floats=first.floats + renumbered(second.floats),
        inputs=first.inputs + renumbered(second.inputs),
        outputs=renumbered(second.outputs),
    )


def leaves_read(program: Program) -> list[frozenset[int]]:
    """For each output, the numbers of the parameter leaves that it may depend on."""
    reads: dict[Any, frozenset[int]] = {v: frozenset([i]) for i, v in enumerate(program.params)}
    nothing: frozenset[int] = frozenset()
    for op in program.ops:
        found = nothing.union(*(reads.get(v, nothing) for v in op.args if isinstance(v, int)))
        reads |= dict.fromkeys(op.outs, found)
    return [reads.get(v, nothing) if isinstance(v, int) else nothing for v in program.outputs]
