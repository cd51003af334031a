"""How a kernel takes a model: a point at a time if it can, and else as a whole curve."""

import dataclasses
import itertools
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.backends.fused.ir import processor
from jaxlsq.backends.fused.ir.graph import Graph
from jaxlsq.backends.fused.lowering import scalars
from jaxlsq.backends.fused.lowering.interpret import PRIMITIVES, Interpreter
from jaxlsq.backends.fused.lowering.lazy import Lazy, UnsupportedError, all_entries
from jaxlsq.backends.fused.model import mixing
from jaxlsq.backends.fused.model.curve import WholeCurve, read_whole
from jaxlsq.backends.fused.model.points import CACHED_READINGS, TOO_LARGE, PointReader, Reading
from jaxlsq.noise.blocks import Blocks
from jaxlsq.noise.likelihoods import Likelihood
from jaxlsq.noise.normal import Normal
from jaxlsq.problem.problem import Structure
from jaxlsq.tracing.analysis import primitives_in
from jaxlsq.tracing.program import Program

MOST_OPERATIONS, MOST_WITH_ASSIGNMENTS = 4_000, 40_000
"""JAX takes seconds to differentiate more, before it is known whether a kernel takes them. But XLA
would take far longer over a Python loop that assigns to each point."""


def reading_of(structure: Structure) -> Reading:
    """Raises `UnsupportedError` if no kernel can be made of the model."""
    if (rows := structure.options.blocks.rows) is None:
        raise UnsupportedError("the loss's vectors are long, unalike or not along the last axis")
    found = _read(
        structure.program, structure.per_fit.inputs, structure.dtype, 1 + structure.is_curved, rows
    )
    if isinstance(found, Reading):
        return found
    raise UnsupportedError(*found)


@lru_cache(maxsize=CACHED_READINGS)
def _read(
    program: Program, per_fit: tuple[bool, ...], dtype: np.dtype, order: int, rows: int
) -> Reading | tuple[str, ...]:
    """The reading, or what to refuse the model with."""
    names = dict.fromkeys(name for op in program.ops for name in primitives_in(op))
    if unknown := [name for name in names if name not in mixing.PRIMITIVES]:
        return "a kernel has no form of it", *unknown
    if len(program.ops) > (MOST_WITH_ASSIGNMENTS if "scatter" in names else MOST_OPERATIONS):
        return (TOO_LARGE,)
    width = processor.host().vector_bytes // dtype.itemsize
    ways = [lambda: PointReader(program, per_fit, dtype, order, rows).read()] * (
        names.keys() <= PRIMITIVES
    )
    ways += [lambda: read_whole(WholeCurve(program, per_fit, dtype), width)] * (order == rows == 1)
    refusal: tuple[str, ...] = (
        f"a kernel has no {'second derivatives' if rows == 1 else 'vectors'} of a model that mixes "
        "points",
    )
    for way in ways:
        try:
            with jax.enable_x64(dtype == np.float64):
                return way()
        except UnsupportedError as error:
            refusal = (error.why, *error.primitives)
        except RecursionError:
            refusal = (TOO_LARGE,)
    return refusal


def _row(noise: Any, mean: Array, y: Array, sigma: Array, *values: Array) -> Any:
    changes: dict[str, Any] = {"sides": ()} if isinstance(noise, Normal) else {}
    noise = dataclasses.replace(noise, values=values, **changes)
    found = noise.given(np.zeros(noise.constants, mean.dtype)).row(mean, y, sigma)
    return [jnp.asarray(each) for each in jax.tree.leaves(found)]


@lru_cache(maxsize=CACHED_READINGS)
def refusal_of(blocks: Blocks, dtype: np.dtype) -> str | None:
    """Why a kernel cannot take the user's own code in a likelihood or a bounded tie, if so."""
    priors, kind = blocks.priors, scalars.type_of(dtype)
    parts = [
        ("the likelihood", partial(_row, noise), (1,) * (3 + len(noise.parameters)))
        for noise in blocks.noises
        if isinstance(noise, Likelihood)
    ]
    parts += [("a tie", priors.tied_slopes, (priors.length, priors.size))] * bool(priors.ties)  # type: ignore[list-item]
    for what, function, sizes in parts:
        graph, numbers = Graph(), itertools.count()
        inputs = [
            Lazy.of(
                (n,), [graph.pure("argument", kind, (), next(numbers), False) for _ in range(n)]
            )
            for n in sizes
        ]
        try:
            with jax.enable_x64(dtype == np.float64):
                closed = jax.make_jaxpr(function)(
                    *(jax.ShapeDtypeStruct((n,), dtype) for n in sizes)
                )
            all_entries(Interpreter(graph).run(closed, inputs))
        except UnsupportedError as error:
            return f"{what} uses {', '.join(error.primitives)}, and {error.why}"
    return None
