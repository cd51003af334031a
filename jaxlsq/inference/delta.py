"""The value and gradient of a user's function of the parameters, for the delta method."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array, is_staging, namespace, precision
from jaxlsq.tracing.layout import Layout
from jaxlsq.tracing.program import Program
from jaxlsq.tracing.snapshot import snapshot
from jaxlsq.tracing.trace import Traced, trace

FEW_PARAMETERS = 1_000


def linearize_function(
    function: Callable[..., Any], layout: Layout, values: Array, per_fit: Any = None
) -> tuple[Any, Any]:
    """`function(params)` at flat `(*batch, p)` values, and its gradients with p as a last axis.

    If `per_fit` is given, its leaves have a flat axis over the fits and it is a second argument.
    """
    batch, eager = values.shape[:-1], namespace(values) is np and not is_staging()
    with precision(traced=not eager):
        traced = _traced(function, layout, per_fit)
        flat = values.reshape(-1, layout.size).astype(float)
        both = _compiled(traced.program, traced.per_fit, layout)(flat, traced.inputs)
        both = jax.tree.map(np.asarray, both) if eager else both
    outs, gradients = jax.tree.map(lambda a: a.reshape(batch + a.shape[1:])[()], both)
    return traced.out_tree.unflatten(outs), traced.out_tree.unflatten(gradients)


def flat_linearizer(
    function: Callable[..., Any], layout: Layout, per_fit: Any, rows: int
) -> Callable[[Array, Array], list[Array]]:
    """From fits' numbers and `(N, p)` values, to the `(N, q)` outputs and their `(N, q, p)` slopes.

    It is traced once, and takes so many `rows` at a time, so that it is compiled once.
    """
    with precision(traced=False):
        traced = _traced(function, layout, per_fit)
    compiled = _compiled(traced.program, traced.per_fit, layout)

    def run(fits: Array, values: Array) -> list[Array]:
        parts = []
        for first in range(0, len(fits), rows):
            some = np.minimum(np.arange(first, first + rows), len(fits) - 1)
            pairs = zip(traced.inputs, traced.per_fit, strict=True)
            inputs = tuple(a[fits[some]] if is_own else a for a, is_own in pairs)
            with precision(traced=False):
                outs, slopes = compiled(values[some].astype(float), inputs)
            outs = np.hstack([np.asarray(a).reshape(rows, -1) for a in outs])
            slopes = np.hstack([np.asarray(a).reshape(rows, -1, layout.size) for a in slopes])
            parts.append((outs, slopes))
        return [np.concatenate(each)[: len(fits)] for each in zip(*parts, strict=True)]

    return run


def _traced(function: Callable[..., Any], layout: Layout, per_fit: Any) -> Traced:
    function = snapshot(function)
    traced = trace(
        lambda p, per_fit, _: function(p) if per_fit is None else function(p, per_fit),
        layout,
        per_fit,
    )
    if any(dtype.kind == "c" for _, dtype in traced.program.output_types):
        raise TypeError("A derived quantity must be real; return its parts, or abs and angle.")
    return traced


@lru_cache(maxsize=32)
def _compiled(program: Program, per_fit: tuple[bool, ...], layout: Layout) -> Callable[..., Any]:
    def one(flat: Array, inputs: Any) -> Any:
        def outputs(flat: Array) -> list[Array]:
            return [out.astype(flat.dtype) for out in program(layout.leaves(flat), inputs)]

        # A few quantities of very many parameters would need a vast identity matrix going forward.
        values = outputs(flat)
        is_wide = sum(value.size for value in values) < layout.size > FEW_PARAMETERS
        return values, (jax.jacrev if is_wide else jax.jacfwd)(outputs)(flat)

    return jax.jit(jax.vmap(one, in_axes=(0, tuple(0 if flag else None for flag in per_fit))))
