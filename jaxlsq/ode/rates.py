"""From the user's function for the rates to a program."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array, is_traced
from jaxlsq.ode.idioms import along_every_way, twin_in_rates
from jaxlsq.tracing.indices import check_subscripts, subscripts
from jaxlsq.tracing.layout import Layout
from jaxlsq.tracing.numpy_tracer import NumpyTracer, unwrap, wrap
from jaxlsq.tracing.snapshot import for_tracing
from jaxlsq.tracing.trace import Traced, remembered, trace


def traced_rates(
    rates: Callable[..., Any], args: tuple[Any, ...], y0: Array, *, is_time_first: bool = True
) -> Traced:
    """Its parameters are t and the states, flat and real. `rates` is given them as `y0` is."""
    is_complex = y0.dtype.kind == "c"

    def flat(out: Any) -> Array:
        if out is None:
            raise ValueError("The rates returned None. Does the function lack a return statement?")
        parts = out if type(out := unwrap(out)) in (list, tuple) else [out]
        found = jnp.concatenate([jnp.asarray(part).ravel() for part in parts])
        if len(found) != y0.size or (found.dtype.kind == "c" and not is_complex):
            raise ValueError(
                f"The rates must be {y0.size} numbers, one for each of y0, and real if that is. "
                f"They are {len(found)} of type {found.dtype}."
            )
        return as_real(found + 0j) if is_complex else found

    def anew() -> Traced:
        function, habits = for_tracing(rates, twin_in_rates)

        def once(point: Any, args: Any) -> Array:
            t, y = unwrap(point)
            y = (as_complex(y) if is_complex else y).reshape(y0.shape)
            t, y = wrap((t, y)) if isinstance(point[0], NumpyTracer) else (t, y)
            return flat(function(t, y, *args) if is_time_first else function(y, t, *args))

        def call(point: Any, _: None, args: Any) -> Array:
            return along_every_way(partial(once, point, args))

        layout = Layout.split([0.0, np.zeros(math.prod(y0.shape) * (1 + is_complex))])[0]
        code = getattr(getattr(rates, "func", rates), "__code__", None)
        traced = trace(call, layout, None, args, code=code, habits=habits)
        _check_subscripts(traced)
        return traced

    if is_traced(args):
        return anew()
    return remembered((rates, args), ("rates", y0.shape, is_complex, is_time_first), None, anew)


def _check_subscripts(traced: Traced) -> None:
    """JAX would take the last state for one past the end. Only fixed indices can be checked."""
    program = traced.program
    known = [
        (v, a) for v, a in zip(program.inputs, traced.inputs[1:], strict=True) if not is_traced(a)
    ]
    fixed = {variable for variable, _ in known}
    for op in program.ops:
        if all(type(arg) is not int or arg in fixed for arg in op.args):
            fixed.update(op.outs)
    indices = [arg for op in subscripts(program.ops) for arg in op.args[1:]]
    if indices and all(type(arg) is not int or arg in fixed for arg in indices):
        params, inputs = (
            [np.zeros(*program.types[v]) for v in program.params],
            list(traced.inputs),
        )
        with jax.core.eval_context():
            inputs = [np.zeros(a.shape, a.dtype) if is_traced(a) else a for a in inputs]
            check_subscripts(program, params, inputs)


def as_real(array: Array) -> Array:
    """The real parts along the last axis, and then the imaginary ones."""
    return (jnp if is_traced(array) else np).concatenate([array.real, array.imag], axis=-1)


def as_complex(array: Array) -> Array:
    half = array.shape[-1] // 2
    return array[..., :half] + 1j * array[..., half:]
