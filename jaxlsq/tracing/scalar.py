"""A user's function of a few numbers, which compiled code can be keyed on."""

import copy
import math
from collections.abc import Callable, Hashable
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array, is_traced
from jaxlsq.tracing.analysis import has_corners, linear_leaves
from jaxlsq.tracing.layout import Layout
from jaxlsq.tracing.snapshot import for_tracing, snapshot
from jaxlsq.tracing.trace import Traced, remembered, trace


class _Gap(NamedTuple):
    """Stands for a constant that was traced."""

    shape: tuple[int, ...]
    dtype: np.dtype


class ScalarFunction:
    """It is written for one point, and applied to arrays. Its constants are part of its key.

    Those that a transform traces cannot be. They are `parted` from it, and `given` back.
    """

    def __init__(self, function: Callable[..., Any], count: int, what: str) -> None:
        self.function, self.count, self.what = snapshot(function), count, what
        self._traces: dict[bool, Traced] = {}
        self._constants: Array = None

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
            self._traces[x64] = found
        return self._traces[x64]

    def parted(self) -> tuple["ScalarFunction", Array]:
        """Without its traced constants; and those, flat."""
        traced = self._traced()
        if not (moving := [array for array in traced.inputs if is_traced(array)]):
            return self, np.zeros(0)
        if any(array.dtype.kind not in "biuf" for array in moving):
            raise TypeError(f"What {self.what} takes from jit, vmap or grad must be real numbers.")
        inputs = tuple(_Gap(a.shape, a.dtype) if is_traced(a) else a for a in traced.inputs)
        bare = copy.copy(self)
        bare.function, bare._traces = (
            None,
            dict.fromkeys((False, True), traced._replace(inputs=inputs)),
        )
        return bare, jnp.concatenate([array.astype(float).ravel() for array in moving])

    @property
    def size(self) -> int:
        """The number of constants that have been parted from it."""
        return sum(math.prod(a.shape) for a in self._traced().inputs if isinstance(a, _Gap))

    def given(self, constants: Array) -> "ScalarFunction":
        """With `(..., size or more)` constants, whose other axes go with those of the points."""
        whole = copy.copy(self)
        whole._constants = constants
        return whole

    def __call__(self, *arrays: Array) -> Array:
        program, inputs = self._traced()[:2]

        def one(constants: Array, *args: Array) -> Array:
            filled, first = list[Array](), 0
            for each in inputs:
                end = first + (math.prod(each.shape) if (is_gap := isinstance(each, _Gap)) else 0)
                part = (
                    constants[first:end].reshape(each.shape).astype(each.dtype) if is_gap else each
                )
                filled, first = [*filled, part], end
            return program(args, filled)[0]

        if not self.size:
            return jnp.vectorize(partial(one, None))(*arrays).astype(arrays[0].dtype)
        constants = np.full(self.size, np.nan) if self._constants is None else self._constants
        signature = f"(c){',()' * self.count}->()"
        return jnp.vectorize(one, signature=signature)(constants, *arrays).astype(arrays[0].dtype)

    @property
    def has_corners(self) -> bool:
        """Whether its slope may jump."""
        return has_corners(self._traced().program)

    @property
    def is_linear(self) -> bool:
        """In its first argument."""
        return linear_leaves(self._traced().program)[0]

    @cached_property
    def _key(self) -> Hashable:
        program, inputs = self._traced()[:2]
        return program, *(a if isinstance(a, _Gap) else jax.device_get(a).tobytes() for a in inputs)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ScalarFunction) and self._key == other._key

    def __copy__(self) -> "ScalarFunction":
        other = object.__new__(ScalarFunction)
        vars(other).update(vars(self))
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        if self.function is None:
            raise TypeError(f"This {self.what} used a traced value, so it cannot be pickled.")
        return ScalarFunction, (self.function, self.count, self.what)
