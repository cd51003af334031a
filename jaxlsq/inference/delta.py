"""The value and gradient of a user's function of the parameters, for the delta method.

A slope of zero is no proof that a quantity is exact. It may be *folded* in a parameter, as s² is at
zero. The slope is then taken a little way off, and scaled to that of the chord over one error.
"""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array, is_staging, namespace, precision
from jaxlsq.inference import wald
from jaxlsq.status import Role
from jaxlsq.tracing.layout import Layout
from jaxlsq.tracing.program import Program
from jaxlsq.tracing.snapshot import snapshot
from jaxlsq.tracing.trace import Traced, trace

FEW_PARAMETERS = 1_000
NUDGE = 0.01
"""So many of its errors away, a parameter has left a fold."""
FOLDED = 0.05
"""At a fold, the slope is under this share of what it is there."""
WHOLE = 0.15


def nudges(cov_root: Array | None, roles: Array) -> Array | None:
    """`(*batch, p)`: a small move of each parameter that has an error."""
    if cov_root is None:
        return None
    xp = namespace(cov_root, roles)
    errors = wald.row_norms(cov_root if xp is np else jax.lax.stop_gradient(cov_root))
    has_error = (roles == Role.FREE) | (roles == Role.AT_BOUND)
    return xp.where(has_error & xp.isfinite(errors), NUDGE * errors, 0)


@np.errstate(all="ignore")
def unfolded(at: Callable[[int], Array], nudge: Array, axis: int | None = None) -> Array:
    """The slopes `at(0)` `(..., p)`, or chords at a fold. `at(k)` are those after k nudges.

    Quantities along an `axis` are folded all together or not at all.
    """
    xp = namespace(slopes := at(0), beside := at(1))

    def size(slopes: Array) -> Array:
        slopes = slopes if xp is np else jax.lax.stop_gradient(slopes)
        if axis is None:
            return abs(slopes)
        return xp.expand_dims(wald.row_norms(xp.moveaxis(slopes, axis, -1)), axis)

    is_folded = (size(slopes) < FOLDED * size(beside)) & (nudge != 0)
    if xp is np and not is_folded.any():
        return slopes
    # The slope must grow as that of a square, a cube or a fourth power, and not as a tail does.
    power = 1 + xp.log2(size(at(2)) / size(beside))
    whole = xp.clip(xp.round(xp.nan_to_num(power)), 2, 4)
    is_folded &= abs(power - whole) < WHOLE
    return xp.where(is_folded, beside / (whole * NUDGE ** (whole - 1)), slopes)


def linearize_function(
    function: Callable[..., Any],
    layout: Layout,
    values: Array,
    per_fit: Any = None,
    nudge: Array | None = None,
    along: Array | None = None,
) -> tuple[Any, Any]:
    """`function(params)` at flat `(*batch, p)` values, and its gradients with p as a last axis.

    If `per_fit` is given, its leaves have a flat axis over the fits and it is a second argument.
    With a `nudge` like the values, folds are allowed for. With moves to go `along` `(B, m, p)`, the
    last axis has the slopes along those instead.
    """
    batch, eager = values.shape[:-1], namespace(values) is np and not is_staging()
    with precision(traced=not eager):
        traced = traced_function(function, layout, per_fit)
        flat = values.reshape(-1, layout.size).astype(float)
        compiled = _compiled(traced.program, traced.per_fit, layout)

        @cache
        def at(nudges: int) -> Any:
            moved = flat + nudges * nudge.reshape(flat.shape) if nudges else flat  # type: ignore[union-attr]
            found = compiled(moved, traced.inputs, along)
            return jax.tree.map(np.asarray, found) if eager else found

        def slopes(leaf: int, out: Array) -> Array:
            if nudge is None:
                return at(0)[1][leaf]
            own = nudge.reshape(len(flat), *[1] * (out.ndim - 1), layout.size)
            return unfolded(lambda nudges: at(nudges)[1][leaf], own)

        both = at(0)[0], [slopes(*each) for each in enumerate(at(0)[0])]
    outs, gradients = jax.tree.map(lambda a: a.reshape(batch + a.shape[1:])[()], both)
    return traced.out_tree.unflatten(outs), traced.out_tree.unflatten(gradients)


def flat_linearizer(
    function: Callable[..., Any], layout: Layout, per_fit: Any, rows: int
) -> Callable[[Array, Array], list[Array]]:
    """From fits' numbers and `(N, p)` values, to the `(N, q)` outputs and their `(N, q, p)` slopes.

    It is traced once, and takes so many `rows` at a time, so that it is compiled once.
    """
    with precision(traced=False):
        traced = traced_function(function, layout, per_fit)
    compiled = _compiled(traced.program, traced.per_fit, layout)

    def run(fits: Array, values: Array) -> list[Array]:
        parts = []
        for first in range(0, len(fits), rows):
            some = np.minimum(np.arange(first, first + rows), len(fits) - 1)
            pairs = zip(traced.inputs, traced.per_fit, strict=True)
            inputs = tuple(a[fits[some]] if is_own else a for a, is_own in pairs)
            with precision(traced=False):
                outs, slopes = compiled(values[some].astype(float), inputs, None)
            outs = np.hstack([np.asarray(a).reshape(rows, -1) for a in outs])
            slopes = np.hstack([np.asarray(a).reshape(rows, -1, layout.size) for a in slopes])
            parts.append((outs, slopes))
        return [np.concatenate(each)[: len(fits)] for each in zip(*parts, strict=True)]

    return run


def traced_function(function: Callable[..., Any], layout: Layout, per_fit: Any) -> Traced:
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
    def one(flat: Array, inputs: Any, along: Array | None) -> Any:
        def outputs(flat: Array) -> list[Array]:
            return [out.astype(flat.dtype) for out in program(layout.leaves(flat), inputs)]

        values = outputs(flat)
        if along is not None:
            push = jax.vmap(lambda move: jax.jvp(outputs, (flat,), (move,))[1], out_axes=-1)
            return values, push(along.astype(flat.dtype))
        # A few quantities of very many parameters would need a vast identity matrix going forward.
        is_wide = sum(value.size for value in values) < layout.size > FEW_PARAMETERS
        return values, (jax.jacrev if is_wide else jax.jacfwd)(outputs)(flat)

    return jax.jit(jax.vmap(one, in_axes=(0, tuple(0 if flag else None for flag in per_fit), 0)))
