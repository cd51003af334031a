"""`solve_ode`."""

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
from jaxlsq.status import IntegrationError
from jaxlsq.tracing.numpy_tracer import in_present_style, unwrap

RTOL = 1e-9
MAX_STEPS = 100_000
STEPS_FOR_A_STOP = 10
"""The default allows so many more for each time and dose."""


def solve_ode(
    rates: Callable[..., Any],
    y0: Any,
    t: Any,
    args: Any = (),
    *,
    t0: Any = 0,
    doses: Any = None,
    rtol: float | None = None,
    atol: Any = None,
    max_step: float | None = None,
    max_steps: int | None = None,
) -> Array:
    """The solution of dy/dt = `rates(t, y, *args)` at the times `t`, as `(len(t), len(y0))`.

    It chooses its own steps, and notices if the equations are stiff. Within a model, `jit` or
    `grad`, any of the numbers may be traced, and a failed integration gives NaN from there on.

    Args:
        rates: Written with NumPy or JAX. It returns a rate for each state.
        y0: The states at `t0`.
        t: In any order. They may repeat, and may be before `t0`.
        args: Further arguments of `rates`.
        t0: The time of `y0`.
        doses: A dict or table of `time` and `amount`. `state` says which state gets each, by
            default the first, and a `duration` makes it an infusion. A dose counts from its own
            time on.
        rtol: The error allowed in a step, as a share of each state. By default it is 1e-9, or
            whatever a fit's data need.
        atol: A state that has decayed may err by a small share of its own peak, so that units do
            not matter. This limits that error, for all states or for each.
        max_step: The longest step, for a smooth pulse that could pass between two of the times.
        max_steps: The integration fails after so many. By default, 100,000 and 10 for each time.

    Raises:
        IntegrationError: If it fails, outside a model or a transform. It gives the time reached.
    """
    args = args if isinstance(args, tuple) else (args,)
    limits = {"rtol": rtol, "atol": atol, "max_step": max_step, "max_steps": max_steps}
    return in_present_style(solution(rates, y0, t, args, t0=t0, doses=doses, **limits))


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
            as_real(atol + 1j * atol) if is_complex and atol is not None else atol,
            None if max_step is None else _positive(max_step, "max_step", ()),
            _positive(max_steps, "max_steps", ()),
        )
        order = order_of(_distances(times := t.ravel(), t0))
        inputs = (traced.inputs[0] if len(traced.inputs[0]) else None, *traced.inputs[1:])
        operands = Operands(reordered(times, order), y0, t0, events, inputs, control)
        has_past = is_traced(times, t0) or bool((times < t0).any())
        system = System.of(traced.program, jax.tree.structure(operands), has_past, rtol is None)
        back = None if order is None else order_of(order.astype(t0.dtype))
        states = reordered(_states(system, operands), back)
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


def _states(system: System, operands: Operands) -> Array:
    leaves = jax.tree.leaves(operands)
    if is_staging():
        return solution_p.bind(*leaves, system=system, mapped=())[0]
    # A back end is needed only here, and itself imports the integrator.
    from jaxlsq.backends.fused.cpu.integrating import solved_at_once

    states, (reached, steps) = solved_at_once(system, [np.asarray(leaf) for leaf in leaves])
    is_lost = ~np.isfinite(states).all(axis=1) & np.isfinite(operands.times)
    if not is_lost.any():
        return states
    control: Any = operands.control
    cause = (
        f"It has taken {steps:,.0f} steps. Raise max_steps, or check the size of the rates."
        if steps >= control.max_steps
        else "The solution grows without limit there, or it or the rates are not finite."
    )
    raise IntegrationError(
        f"The integration stopped at t={reached:.6g}, short of "
        f"t={operands.times[is_lost][0]:.6g}. {cause}"
    )
