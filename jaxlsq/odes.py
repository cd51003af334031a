"""`solve_ode`."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxlsq.arrays import Array, is_staging
from jaxlsq.backends.fused.cpu.integrating import solved_at_once
from jaxlsq.ode.solve import solution, staged
from jaxlsq.ode.system import Operands, System
from jaxlsq.status import IntegrationError
from jaxlsq.tracing.numpy_tracer import in_present_style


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
        atol: Seldom needed. Where the tail of a decay is not followed, a state may err by a small
            share of its own peak. This limits that error, for all states or for each.
        max_step: The longest step. Only a short pulse inside a `lax.while_loop` needs it.
        max_steps: The integration fails after so many. By default, 100,000 and 10 for each time.

    Raises:
        IntegrationError: If it fails, outside a model or a transform. It gives the time reached.
    """
    args = args if isinstance(args, tuple) else (args,)
    limits: dict[str, Any] = {
        "rtol": rtol,
        "atol": atol,
        "max_step": max_step,
        "max_steps": max_steps,
    }
    solve = staged if is_staging() else _at_once
    found = solution(rates, y0, t, args, t0=t0, doses=doses, solve=solve, **limits)
    return in_present_style(found)


def _at_once(system: System, operands: Operands) -> Array:
    leaves = [np.asarray(leaf) for leaf in jax.tree.leaves(operands)]
    states, (reached, steps) = solved_at_once(system, leaves)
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
