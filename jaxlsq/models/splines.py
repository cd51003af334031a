"""A smooth background of no particular form."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.models.base import Model
from jaxlsq.models.curve import Curve
from jaxlsq.models.ready import Ready
from jaxlsq.portable import xp
from jaxlsq.problem.data import as_numbers

MOST_KNOTS = 100


@dataclass(frozen=True, repr=False)
class Spline(Ready):
    """The natural cubic spline through its parameters, which is straight beyond its ends."""

    knots: tuple[float, ...] = ()
    one_amplitude: ClassVar[bool] = False

    def _curvatures(self, values: Any) -> list[Array]:
        """A sixth of the second derivative at each knot, by Thomas's algorithm."""
        gaps = np.diff(self.knots).tolist()
        slopes = [(b - a) / h for (a, b), h in zip(itertools.pairwise(values), gaps, strict=True)]
        ratios, found = [0.0], [0.0]
        for i, (left, right) in enumerate(itertools.pairwise(gaps)):
            pivot = 2 * (left + right) - left * ratios[-1]
            ratios.append(right / pivot)
            found.append((slopes[i + 1] - slopes[i] - left * found[-1]) / pivot)
        found.append(0.0)
        for i in reversed(range(1, len(gaps))):
            found[i] = found[i] - ratios[i] * found[i + 1]
        return found

    def formula(self, x: Any, *values: Any) -> Array:
        """Each interval adds its rise and its sag, so no point need look its interval up."""
        bends, last, result = self._curvatures(values), len(values) - 2, values[0]
        for i, (low, high) in enumerate(itertools.pairwise(self.knots)):
            rise, left, right = values[i + 1] - values[i], bends[i], bends[i + 1]
            square, place = (high - low) ** 2, (x - low) / (high - low)
            t = xp.clip(place, 0, 1)
            result = result + rise * t - square * t * (1 - t) * (left * (2 - t) + right * (1 + t))
            if i == 0:
                result = result + (rise - square * right) * xp.minimum(place, 0)
            if i == last:
                result = result + (rise + square * left) * xp.maximum(place - 1, 0)
        return result

    def basis(self, curve: Curve, *shape: Any) -> list[Array]:
        units = np.eye(len(self.knots), dtype=curve.y.dtype)[..., None, None]
        return [*self.formula(curve.axis.x, *units)]


def spline(knots: Iterable[float]) -> Model:
    """A natural cubic spline, whose parameters `s0`, `s1`... are its values at these x."""
    places = as_numbers(list(knots) if isinstance(knots, Iterable) else knots, "knots")
    is_sound = places.ndim == 1 and places.dtype.kind == "f" and 2 <= len(places) <= MOST_KNOTS
    if not (is_sound and np.isfinite(places).all() and (np.diff(places) > 0).all()):
        raise ValueError(
            f"knots must be 2 to {MOST_KNOTS} rising values of x, such as "
            f"np.linspace(x.min(), x.max(), 6), not {knots!r:.60}."
        )
    names = tuple(f"s{k}" for k in range(len(places)))
    return Spline("spline", names, knots=tuple(places.tolist()))
