"""A user's function of a few numbers, which compiled code can be keyed on."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp

from jaxlsq.arrays import Array, is_traced
from jaxlsq.tracing.analysis import linear_leaves, primitives_in
from jaxlsq.tracing.layout import Layout
from jaxlsq.tracing.snapshot import for_tracing, snapshot
from jaxlsq.tracing.trace import Traced, remembered, trace

_CORNERS = frozenset({"abs", "sign", "max", "min", "clamp", "select_n", "sqrt", "cond"})


class ScalarFunction:
    """It is written for one point, and applied to arrays. Its constants are part of its key."""

    def __init__(self, function: Callable[..., Any], count: int, what: str) -> None:
        self.function, self.count, self.what = snapshot(function), count, what
        self._traces: dict[bool, Traced] = {}

    def _trace(self) -> Traced:
        function, habits = for_tracing(self.function)
        return trace(
            lambda args, *_: function(*args), Layout.split([0.0] * self.count)[0], habits=habits
        )

    def _traced(self) -> Traced:
        if (x64 := jax.enable_x64.value) not in self._traces:
            found = remembered(self.function, self.count, None, self._trace)
            if [shape for shape, _ in found.program.output_types] != [()]:
                raise ValueError(f"{self.what} must give one number for one point, and no array.")
            if is_traced(found.inputs):
                raise TypeError(f"{self.what} cannot use a value that jit, vmap or grad traces.")
            self._traces[x64] = found
        return self._traces[x64]

    def __call__(self, *arrays: Array) -> Array:
        program, inputs = self._traced()[:2]
        one = jnp.vectorize(lambda *args: program(args, inputs)[0])
        return one(*arrays).astype(arrays[0].dtype)

    @property
    def has_corners(self) -> bool:
        """Whether its slope may jump."""
        names = (name for op in self._traced().program.ops for name in primitives_in(op))
        return not _CORNERS.isdisjoint(names)

    @property
    def is_linear(self) -> bool:
        """In its first argument."""
        return linear_leaves(self._traced().program)[0]

    @cached_property
    def _key(self) -> Hashable:
        program, inputs = self._traced()[:2]
        return program, *(jax.device_get(array).tobytes() for array in inputs)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ScalarFunction) and self._key == other._key

    def __reduce__(self) -> tuple[Any, ...]:
        return ScalarFunction, (self.function, self.count, self.what)
