"""What functions for the rates commonly do, having been written for plain numbers.

They branch with `if`, call `math`, and fill an array from `np.zeros`. None of that can be traced as
it is. But the function is small, so it can be traced once for each way through its branches.
"""

import math
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.tracing.numpy_tracer import NumpyTracer, UntraceableError, choosing, either, wrap
from jaxlsq.tracing.scipy_twins import Module, twin_of

MOST_WAYS = 64
_MATH = {
    **{n: n for n in "exp expm1 log10 log2 log1p sqrt sin cos tan sinh cosh tanh".split()},  # noqa: SIM905
    **{n: n for n in "asin acos atan atan2 asinh acosh atanh floor ceil trunc".split()},  # noqa: SIM905
    **{n: n for n in ("fabs", "fmod", "hypot", "copysign")},
    "pow": "power",
}
_MAKERS = (np.zeros, np.ones, np.empty, np.full)


def _log(x: Array, base: Array = None) -> Array:
    return jnp.log(x) if base is None else jnp.log(x) / jnp.log(base)


def _made(maker: Callable[..., np.ndarray], *args: Any, **kwargs: Any) -> Any:
    """An array that a traced value can be stored in."""
    return wrap((np.zeros if maker is np.empty else maker)(*args, **kwargs), plain=True)


def twin_in_rates(value: Any) -> Any:
    if any(value is maker for maker in _MAKERS):
        return partial(_made, value)
    if type(value) is types.BuiltinFunctionType and value.__self__ is math:
        name = value.__name__
        twin = _log if name == "log" else getattr(jnp, _MATH[name]) if name in _MATH else None
        return partial(either, value, twin) if twin else value
    module = value.original if type(value) is Module else value
    return Module(module, twin_in_rates) if module is np or module is math else twin_of(value)


def along_every_way(function: Callable[[], Array]) -> Array:
    """Its value, chosen by the conditions that it branches on. A way that raises gives NaN."""
    errors: list[Exception] = []
    ways = 0

    def following(taken: list[bool]) -> Array | None:
        nonlocal ways
        ways, conditions = ways + 1, list[Array]()

        def choose(condition: NumpyTracer) -> bool:
            if ways > MOST_WAYS or len(conditions) >= MOST_WAYS:
                raise UntraceableError(f"the rates branch in over {MOST_WAYS} ways; use np.where")
            conditions.append(jnp.asarray(condition.value, bool).reshape(()))
            return taken[len(conditions) - 1] if len(conditions) <= len(taken) else True

        try:
            with choosing(choose):
                found = function()
        except (ArithmeticError, AssertionError, UnboundLocalError, ValueError) as error:
            # NumPy hides an error about a traced value behind one of its own.
            if not conditions or error.__cause__:
                raise
            errors.append(error)
            found = None
        for depth in reversed(range(len(taken), len(conditions))):
            other = following([*taken, *[True] * (depth - len(taken)), False])
            if found is not None or other is not None:
                sides = (np.nan if side is None else side for side in (found, other))
                found = jnp.where(conditions[depth], *sides)
        return found

    if (found := following([])) is None:
        raise errors[0]
    return found
