"""Sums and products of models."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from jaxlsq.arrays import Array
from jaxlsq.models.base import Model
from jaxlsq.models.curve import Curve, Values
from jaxlsq.portable import xp


@dataclass(frozen=True, repr=False)
class _Pair(Model):
    left: Model
    right: Model
    name: str = ""
    operation: ClassVar[Any]

    def __post_init__(self) -> None:
        if clash := [name for name in self.right.param_names if name in self.left.param_names]:
            raise ValueError(
                f"{self.left.__name__} and {self.right.__name__} both have {', '.join(clash)}. "
                "Tell them apart with a prefix, as in model.prefixed('b_'); to make two "
                "parameters equal, use tied."
            )

    @property
    def param_names(self) -> tuple[str, ...]:
        return self.left.param_names + self.right.param_names

    @property
    def natural_bounds(self) -> dict[str, tuple[float | None, float | None]]:
        return self.left.natural_bounds | self.right.natural_bounds

    def prefixed(self, prefix: str) -> Self:
        left, right = self.left.prefixed(prefix), self.right.prefixed(prefix)
        return replace(self, left=left, right=right, name=self.name and prefix + self.name)

    def _evaluate(self, x: Any, values: Values) -> Array:
        return self.operation(self.left._evaluate(x, values), self.right._evaluate(x, values))

    def _check_x(self, x: Any, batch_axes: int) -> None:
        for side in (self.left, self.right):
            side._check_x(x, batch_axes)

    def _parts(self) -> tuple[Any, ...]:
        return self.left._parts() + self.right._parts()

    def _snapshot(self, copy: Callable[[Any], Any]) -> Self:
        """The model with `copy` applied to the user's functions in it."""
        # Not `copy(side)`, whose limit on depth a long sum would pass.
        sides: list[Any] = [
            side._snapshot(copy) if hasattr(side, "_snapshot") else side
            for side in (self.left, self.right)
        ]
        return replace(self, left=sides[0], right=sides[1])


class Sum(_Pair):
    operation = operator.add

    @property
    def __name__(self) -> str:
        return self.name or f"{self.left.__name__} + {self.right.__name__}"

    components = Model._components

    def _terms(self) -> tuple[Any, ...]:
        return self.left._terms() + self.right._terms()

    def _kinds(self) -> list[tuple[Any, Any]]:
        return self.left._kinds() + self.right._kinds()

    @property
    def _has_scale(self) -> bool:
        return self.left._has_scale and self.right._has_scale

    def _columns(self, curve: Curve, shape: Values) -> list[Array]:
        return self.left._columns(curve, shape) + self.right._columns(curve, shape)

    def _assign(self, curve: Curve, shape: Values, weights: Array) -> tuple[Values, Array]:
        count = len(self.left._columns(curve, shape))
        left, _ = self.left._assign(curve, shape, weights[:count])
        return left | self.right._assign(curve, shape, weights[count:])[0], 1.0


class Product(_Pair):
    operation = operator.mul

    @property
    def __name__(self) -> str:
        names = (side.__name__ for side in (self.left, self.right))
        return " * ".join(f"({name})" if "+" in name or "-" in name else name for name in names)

    @property
    def _has_scale(self) -> bool:
        return self.left._has_scale or self.right._has_scale

    def _columns(self, curve: Curve, shape: Values) -> list[Array]:
        right = self.right._columns(curve, shape)
        return [a * b for a in self.left._columns(curve, shape) for b in right]

    def _assign(self, curve: Curve, shape: Values, weights: Array) -> tuple[Values, Array]:
        # The weights are nearly an outer product, whose largest entry's row and column factor it.
        table = weights.reshape(len(self.left._columns(curve, shape)), -1, *weights.shape[1:])
        i, j = (xp.argmax(abs(table).max(axis=other), axis=0)[None] for other in (1, 0))
        a = xp.take_along_axis(table, j[None], axis=1)[:, 0]
        row, largest = xp.take_along_axis(table, i[None], axis=0)[0], xp.take_along_axis(a, i, 0)
        b = xp.where(largest == 0, 1, row / largest)
        spare = self.left._assign(curve, shape, a)[1]
        right, back = self.right._assign(curve, shape, b * spare)
        left, rest = self.left._assign(curve, shape, a * back / xp.where(spare == 0, 1, spare))
        return left | right, rest


def product(left: Model, right: Model) -> Product:
    """The data can determine only one overall scale, so a second amplitude is dropped."""
    if left._has_scale and right._has_scale:
        if (unit := right._without_scale()) is not None:
            right = unit
        else:
            left = left._without_scale() or left
    return Product(left, right)
