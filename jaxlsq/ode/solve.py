"""From the arguments of `solve_ode` to the integrator's operands, and back."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array, is_staging, is_traced, precision
from jaxlsq.ode.doses import events_of, numbers, order_of, reordered
from jaxlsq.ode.primitives import solution_p
from jaxlsq.ode.rates import as_complex, as_real, traced_rates
from jaxlsq.ode.system import Control, Operands, System
from jaxlsq.tracing.numpy_tracer import unwrap

RTOL = 1e-9
DEPTH = 1e-40
"""Beyond what is measured. To underflow, a stiff system would take several times the steps."""
MAX_STEPS = 100_000
STEPS_FOR_A_STOP = 10
"""The default allows so many more for each time and dose."""


def staged(system: System, operands: Operands) -> Array:
    """The states as one operation of the program that is being traced."""
    return solution_p.bind(*jax.tree.leaves(operands), system=system, mapped=())[0]


def solution(
    rates: Callable[..., Any],
    y0: Any,
    t: Any,
    args: tuple[Any, ...],
    *,
    t0: Any,
    doses: Any = None,
    rtol: Any,
    atol: Any,
    max_step: Any,
    max_steps: Any = None,
    is_time_first: bool = True,
    solve: Callable[[System, Operands], Array] = staged,
) -> Array:
    """As `solve_ode`, for rates that may take the states first."""
    if not callable(rates):
        raise TypeError(f"rates must be a function of (t, y, *args), not {type(rates).__name__}.")
    with precision(traced=is_staging()):
        y0, t, t0 = numbers(y0, "y0", may_be_complex=True), numbers(t, "t"), numbers(t0, "t0")
        if t0.ndim or not y0.size:
            raise ValueError("t0 must be one number, and y0 must have at least one state.")
        y0 = y0.reshape(shape := y0.shape or (1,))
        if not t.size:
            return np.empty(t.shape + shape, y0.dtype)
        traced = traced_rates(rates, unwrap(args), y0, is_time_first=is_time_first)
        is_complex = y0.dtype.kind == "c"
        y0 = as_real(y0.ravel()) if is_complex else y0.ravel()
        events = None if doses is None else events_of(doses, len(y0), t0)
        if max_steps is None:
            max_steps = MAX_STEPS + STEPS_FOR_A_STOP * (
                t.size + len(events.times if events else ())
            )
        if atol is not None:
            atol = _positive(atol, "atol", shape, or_zero=True).ravel()
        control = Control(
            _positive(RTOL if rtol is None else rtol, "rtol", ()),
            np.asarray(DEPTH, t0.dtype),
            as_real(atol + 1j * atol) if is_complex and atol is not None else atol,
            None if max_step is None else _positive(max_step, "max_step", ()),
            _positive(max_steps, "max_steps", ()),
        )
        order = order_of(_distances(times := t.ravel(), t0))
        inputs = (traced.inputs[0] if len(traced.inputs[0]) else None, *traced.inputs[1:])
        operands = Operands(reordered(times, order), y0, t0, events, inputs, control)
        has_past = is_traced(times, t0) or bool((times < t0).any())
        system = System.of(traced.program, jax.tree.structure(operands), has_past, rtol is None)
        if max_step is None and system.hides_inputs:
            raise ValueError(
                "The rates have a switch or a pulse of the time inside a loop of unknown length, "
                "where the integrator cannot foresee it. Use lax.scan, or a fori_loop with fixed "
                "bounds; or give a max_step that is shorter than the shortest pulse."
            )
        back = None if order is None else order_of(order.astype(t0.dtype))
        states = reordered(solve(system, operands), back)
        return (as_complex(states) if is_complex else states).reshape(t.shape + shape)


def _positive(value: Any, name: str, shape: tuple[int, ...], *, or_zero: bool = False) -> Array:
    array = numbers(value, name)
    if array.shape not in ((), shape):
        each = ", or have one for each state" if shape else ""
        raise ValueError(f"{name} must be one number{each}. Its shape is {array.shape}.")
    if is_traced(array):
        return jnp.broadcast_to(array, shape)
    if not (array >= 0 if or_zero else array > 0).all():
        raise ValueError(
            f"{name} must be {'zero or more' if or_zero else 'positive'}, not {value}."
        )
    return np.full(shape, array)


def _distances(times: Array, t0: Array) -> Array:
    """They put the times before `t0` first, from the nearest on; then the others; and NaN last."""
    xp: Any = jnp if is_traced(times, t0) else np
    since = times - t0
    with np.errstate(all="ignore"):
        return xp.where(since < 0, 1 / since, xp.where(since >= 0, since, np.inf))
