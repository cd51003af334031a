"""SciPy's `odeint` and `solve_ivp`, for a model that is traced.

Their options for how to integrate are passed over, since they do not change the solution. Their
tolerances count where they are finer than the default. What asks for SciPy's own steps is refused.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array, is_traced
from jaxlsq.ode.doses import numbers
from jaxlsq.ode.solve import MAX_STEPS, RTOL, STEPS_FOR_A_STOP, solution
from jaxlsq.tracing.numpy_tracer import UntraceableError, in_present_style

_HOW = frozenset({"first_step", "min_step", "jac", "jac_sparsity", "lband", "uband"})
_NO_STEPS = "solve_ivp is traced without its own steps; give t_eval, or dense_output=True"


def _finer(rtol: Any) -> Any:
    return None if rtol is None or np.min(rtol) >= RTOL else float(np.min(rtol)) or None


def odeint(
    func: Callable[..., Any],
    y0: Any,
    t: Any,
    args: Any = (),
    Dfun: Any = None,
    col_deriv: Any = 0,
    full_output: Any = 0,
    ml: Any = None,
    mu: Any = None,
    rtol: Any = None,
    atol: Any = None,
    tcrit: Any = None,
    h0: float = 0.0,
    hmax: float = 0.0,
    hmin: float = 0.0,
    ixpr: Any = 0,
    mxstep: int = 0,
    mxhnil: int = 0,
    mxordn: int = 12,
    mxords: int = 5,
    printmessg: Any = 0,
    tfirst: bool = False,
) -> Array:
    if full_output:
        raise UntraceableError("odeint is traced without full_output, which tells of SciPy's steps")
    start, times = numbers(y0, "y0").ravel(), numbers(t, "t").ravel()
    count = len(times)
    if tcrit is not None:
        xp: Any = jnp if is_traced(times, stops := numbers(tcrit, "tcrit").ravel()) else np
        times = xp.concatenate([times, xp.clip(stops, times.min(), times.max())])
    found = solution(
        func,
        start,
        times,
        tuple(args),
        t0=times[0],
        rtol=_finer(rtol),
        atol=atol,
        max_step=hmax or None,
        max_steps=max(mxstep, MAX_STEPS) + STEPS_FOR_A_STOP * count,
        is_time_first=tfirst,
    )
    return in_present_style(found if tcrit is None else found[:count])


def solve_ivp(
    fun: Callable[..., Any],
    t_span: Any,
    y0: Any,
    method: Any = "RK45",
    t_eval: Any = None,
    dense_output: bool = False,
    events: Any = None,
    vectorized: bool = False,
    args: Any = None,
    *,
    rtol: Any = None,
    atol: Any = None,
    max_step: float = np.inf,
    **options: Any,
) -> "Result":
    if refused := sorted(options.keys() - _HOW) + ["events"] * (events is not None):
        raise UntraceableError(f"solve_ivp is traced without {', '.join(refused)}")
    (t0, end), start = t_span, numbers(y0, "y0", may_be_complex=True)
    if start.ndim != 1:
        raise ValueError("`y0` must be 1-dimensional.")
    solve = partial(
        solution,
        fun,
        start[:, None] if vectorized else start,
        args=() if args is None else tuple(args),
        t0=t0,
        rtol=_finer(rtol),
        atol=atol if atol is None or not (vectorized and np.ndim(atol)) else np.c_[atol],
        max_step=None if max_step == np.inf else max_step,
    )

    def at(t: Any) -> Array:
        found = solve(t)
        return in_present_style((found[..., 0] if vectorized else found).T)

    return Result(at, t_eval, end, dense_output)


class Result:
    """A failed integration has NaN for its values, which a fit refuses."""

    success, status, t_events, y_events = True, 0, None, None
    message = "The solver successfully reached the end of the integration interval."

    def __init__(self, at: Callable[[Any], Array], times: Any, end: Any, is_dense: bool) -> None:
        self.sol = at if is_dense else None
        if times is None:
            self.y = _Ends(lambda: at(end))
        else:
            self.t, self.y = np.array(times) if type(times) in (list, tuple) else times, at(times)

    def __getattr__(self, name: str) -> Any:
        if name in ("nfev", "njev", "nlu"):
            raise UntraceableError(f"solve_ivp is traced without {name}")
        raise UntraceableError(_NO_STEPS) if name == "t" else AttributeError(name)

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)


class _Ends:
    """The states at steps that are not known, of which only the last can be had."""

    def __init__(self, last: Callable[[], Array], ndim: int = 2) -> None:
        self._last, self._ndim = last, ndim

    def __getitem__(self, index: Any) -> Any:
        *rows, step = index if type(index) is tuple else (index,)
        if self._ndim == 2 and not rows and type(step) is int:
            return _Ends(lambda: self._last()[step], 1)
        if len(rows) != self._ndim - 1 or type(step) is not int or step != -1:
            raise UntraceableError(_NO_STEPS)
        return self._last()[rows[0]] if rows else self._last()

    def __iter__(self) -> Any:
        raise UntraceableError(_NO_STEPS)

    def __getattr__(self, name: str) -> Any:
        raise UntraceableError(_NO_STEPS)
