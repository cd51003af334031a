"""Doses, as the events that the integrator takes."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq.arrays import Array, float_type, is_traced
from jaxlsq.ode.primitives import order_p
from jaxlsq.ode.system import Events
from jaxlsq.tracing.numpy_tracer import unwrap

FIELDS = ("time", "amount", "duration", "state")


def numbers(value: Any, name: str, *, may_be_complex: bool = False) -> Array:
    """An array of floats. It is NumPy's unless it is traced."""
    value = unwrap(value)
    try:
        array = jnp.asarray(value) if is_traced(value) else np.asarray(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of numbers: {error}") from None
    if may_be_complex and array.dtype.kind == "c":
        return array.astype(np.promote_types(float_type(), np.complex64))
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must be real numbers, not {array.dtype}.")
    return array.astype(float_type())


def order_of(keys: Array) -> Array | None:
    """`argsort`; None if the keys are known to be in order."""
    if is_traced(keys):
        return order_p.bind(lax.stop_gradient(keys))
    return None if (keys[:-1] <= keys[1:]).all() else np.argsort(keys, kind="stable")


def reordered(array: Array, order: Array | None) -> Array:
    if order is None or not is_traced(array, order):
        return array if order is None else array[order]
    return jnp.asarray(array).at[order].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _fields(doses: Any) -> dict[str, Any]:
    if isinstance(doses, Mapping) or hasattr(doses, "columns"):
        given = {str(key).removesuffix("s"): doses[key] for key in doses}
    elif type(doses) is tuple and len(doses) <= len(FIELDS):
        given = dict(zip(FIELDS, doses, strict=False))
    else:
        raise TypeError(
            "doses must be a dict or a table with the keys 'time' and 'amount', and perhaps "
            "'duration' and 'state'; or a tuple of these in that order."
        )
    if not {"time", "amount"} <= given.keys() <= set(FIELDS):
        raise ValueError(
            "doses needs 'time' and 'amount', and may have 'duration' and 'state'. "
            f"It has {', '.join(map(repr, given))}."
        )
    return {name: numbers(value, f"The doses' {name}") for name, value in given.items()}


def events_of(doses: Any, size: int, t0: Array) -> Events | None:
    """For so many states. An infusion is two events. A dose whose time or amount is NaN is none."""
    fields = _fields(doses)
    xp: Any = jnp if is_traced(fields) else np
    amount, state = fields["amount"], fields.get("state", np.zeros(()))
    if amount.ndim == 2 and ("state" in fields or amount.shape[1] != size):
        raise ValueError(f"Rows of amounts have one for each of the {size} states, and no 'state'.")
    if not is_traced(state) and not np.isin(state, np.arange(size))[state == state].all():
        raise ValueError(f"The state of a dose is a whole number from 0 to {size - 1}.")
    shapes = {name: a.shape[:1] if name == "amount" else a.shape for name, a in fields.items()}
    if len(lengths := set(shapes.values()) - {(), (1,)}) > 1 or any(len(s) > 1 for s in lengths):
        raise ValueError(
            f"Each field of the doses is a number, or has one for each dose: {shapes}."
        )
    (count,) = lengths.pop() if lengths else (1,)
    if not count:
        return None
    amount = xp.where(amount == amount, amount, 0)
    if amount.ndim < 2:
        is_chosen, amount = state[..., None] == np.arange(size), amount[..., None]
        # A state that is traced cannot be checked, but its dose must not vanish.
        is_lost = ~is_chosen.any(axis=-1, keepdims=True) & (amount != 0)
        amount = xp.where(is_chosen, amount, xp.where(is_lost, np.nan, 0))
    amount = xp.broadcast_to(amount, (count, size))
    time, duration = xp.broadcast_to(fields["time"], count), fields.get("duration", np.zeros(()))
    if not is_traced(duration) and (duration < 0).any():
        raise ValueError("The duration of a dose cannot be negative.")
    is_given = (time == time) & ((amount != 0).any(axis=1) | is_traced(amount))
    # A dose of nothing may still have a slope, unless it cannot be given at all.
    is_given &= (time >= t0) | (amount != 0).any(axis=1)
    time = (jnp if is_traced(is_given) else np).where(is_given, time, np.inf)
    if not is_traced(time, amount) and np.isnan(amount[time < np.inf]).any():
        raise ValueError("The state of a dose is NaN, although it has a time and an amount.")
    if not is_traced(time, t0) and (time < t0).any():
        raise ValueError(f"A dose is given at {time.min():g}, before the start at t0={t0:g}.")
    events = Events(time, amount, None)
    if is_traced(duration) or (duration > 0).any():
        xp, lasts = jnp if is_traced(time, fields) else np, (duration > 0)[..., None]
        # A negative duration that is traced makes the solution NaN.
        jump = xp.where(lasts, 0, xp.where((duration < 0)[..., None], np.nan, amount))
        rate = xp.where(lasts, amount / xp.where(lasts, duration[..., None], 1), 0)
        events = Events(
            xp.concatenate([time, xp.where(duration > 0, time + duration, np.inf)]),
            xp.concatenate([jump, xp.zeros_like(jump)]),
            xp.concatenate([rate, -rate]),
        )
    order = order_of(events.times)
    return Events._make(a if a is None else reordered(a.astype(t0.dtype), order) for a in events)
