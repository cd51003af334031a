"""What a ready model must say about itself for its start to be found."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import jax
import numpy as np

from jaxlsq.arrays import Array, is_staging
from jaxlsq.models.base import Model
from jaxlsq.models.curve import Curve, Hints, Values
from jaxlsq.portable import xp
from jaxlsq.tracing import special
from jaxlsq.tracing.numpy_tracer import unwrap

FADED = -100.0
"""An exponent far below rounding, whose exponential can still be squared twice."""


@dataclass(frozen=True, repr=False)
class Ready(Model):
    """A formula that is linear in all but its shape parameters."""

    name: str
    names: tuple[str, ...]
    is_unit: bool = False
    """The amplitude, which comes first, is 1 and no parameter: another factor has the scale."""

    shape_at: ClassVar[tuple[int, ...]] = ()
    """Where the shape parameters stand in `names`."""
    positive_at: ClassVar[tuple[int, ...]] = ()
    between: ClassVar[tuple[tuple[int, float, float], ...]] = ()
    """The place and the natural bounds of each parameter that has two."""
    one_amplitude: ClassVar[bool] = True
    is_decay: ClassVar[bool] = False
    """Whether it begins at x = 0, when it is convolved."""
    uses_x: ClassVar[bool] = True
    for_negative_x: ClassVar[str | None] = None
    """What to tell a user who gives one, if the formula cannot take it."""
    turn: ClassVar[int] = 0
    """Lower turns are sought first: backgrounds, then waves, then peaks."""
    direction: ClassVar[int] = 1
    """Like terms are listed by rising (1) or falling (-1) first shape parameter."""

    def formula(self, x: Any, *values: Any) -> Array:
        raise NotImplementedError

    def basis(self, curve: Curve, *shape: Any) -> list[Array]:
        """The columns, each of a size near 1. Shapes `(..., B, 1)` give `(..., B, n)`."""
        return [self.formula(curve.axis.x, 1.0, *shape)]

    def values(self, curve: Curve, weights: Array, *shape: Any) -> tuple[Any, ...]:
        """The parameters for which the formula is `weights @ basis`."""
        return (*weights, *shape)

    def limits(self, curve: Curve) -> list[tuple[Array, Array]]:
        """For each shape parameter, the range in which the points could tell its values apart."""
        return []

    def candidates(self, curve: Curve, hints: Hints) -> Array:
        """`(k, B, shapes)` worth trying."""
        raise NotImplementedError

    def dictionary(self, curve: Curve, hints: Hints) -> Array | None:
        """`(k, 1, shapes)`, one of which is a good start for any curve on this x; if few are."""
        return self.candidates(curve, hints)

    def coordinates(self, x: Any, batch_axes: int = 0) -> tuple[Array, ...]:
        if isinstance(x, dict) and len(x) == 1:
            (x,) = x.values()
        if isinstance(x, dict | tuple):
            raise TypeError(f"{self.name} takes one array as x, not {len(x)} of them.")
        return (x,)

    @property
    def __name__(self) -> str:
        return self.name

    @property
    def param_names(self) -> tuple[str, ...]:
        return self.names[self.is_unit :]

    @property
    def shape_names(self) -> list[str]:
        return [self.names[i] for i in self.shape_at]

    @property
    def natural_bounds(self) -> dict[str, tuple[float | None, float | None]]:
        positive = ((i, 0.0, None) for i in self.positive_at)
        return {self.names[i]: (low, high) for i, low, high in (*positive, *self.between)}

    def prefixed(self, prefix: str) -> Self:
        name = prefix.rstrip("_") if prefix.startswith(self.name) else prefix + self.name
        return replace(self, name=name, names=tuple(prefix + n for n in self.names))

    @property
    def _has_scale(self) -> bool:
        return not self.is_unit

    def _without_scale(self) -> Model | None:
        return replace(self, is_unit=True) if self.one_amplitude else None

    def _evaluate(self, x: Any, values: Values) -> Array:
        arguments = [1.0] * self.is_unit + [unwrap(values[name]) for name in self.param_names]
        x = [xp.asarray(coordinate) for coordinate in self.coordinates(unwrap(x))]
        return self.formula(x[0] if len(x) == 1 else x, *arguments)

    def _columns(self, curve: Curve, shape: Values) -> list[Array]:
        arguments = [shape[name] for name in self.shape_names]
        columns = self.basis(curve, *arguments)
        if not arguments or not (is_staging() or np.isnan(arguments[0]).any()):
            return columns
        return [xp.where(xp.isnan(arguments[0]), 1, column) for column in columns]

    def _assign(self, curve: Curve, shape: Values, weights: Array) -> tuple[Values, Array]:
        values = self.values(curve, weights, *(shape[name] for name in self.shape_names))
        named = dict(zip(self.param_names, values[self.is_unit :], strict=True))
        return named, values[0] if self.is_unit else 1.0


def _portable(name: str, traced: Callable[..., Array]) -> Callable[..., Array]:
    """SciPy's special function of this name, or while JAX is tracing its twin."""

    def either(*args: Any) -> Array:
        if is_staging():
            return traced(*args)
        import scipy.special

        return getattr(scipy.special, name)(*args)

    return either


erfc, ndtr = _portable("erfc", jax.lax.erfc), _portable("ndtr", special.ndtr)
erfcx = _portable("erfcx", special.erfcx)
voigt_profile = _portable("voigt_profile", special.voigt_profile)


def fading(exponent: Array) -> Array:
    """exp, but zero where that is negligible beside 1, since NumPy's is slow to underflow."""
    if is_staging():
        return xp.exp(exponent)
    values = np.maximum(exponent, FADED)
    return np.subtract(np.exp(values, out=values), np.exp(FADED), out=values)


def grid(*axes: Array) -> Array:
    """`(k, B, len(axes))`: every combination of each curve's values `(B, any)`."""
    places = np.indices([axis.shape[1] for axis in axes]).reshape(len(axes), -1)
    return xp.stack([axis.T[at] for axis, at in zip(axes, places, strict=True)], axis=-1)
