"""Seeded curves with errors in x, fitted by jaxlsq and by odrpack from the same starts.

`python -m benchmarks.errors_in_x [curves]` prints, for each kind, how many of the curves that
odrpack fits are not fitted, or are fitted worse, and how many are fitted better.
"""

import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import odrpack

import jaxlsq as lsq

SAME_SSE = 0.01
"""In variances: a tenth of a standard error."""


class Kind(NamedTuple):
    model: Callable[..., Any]
    truth: tuple[float, ...]
    x: np.ndarray
    sigma: float
    sigma_x: float
    start: tuple[float, ...] | None = None
    """By default, the truth with each parameter off by some 20%."""


def line(x: Any, slope: Any, intercept: Any) -> Any:
    return slope * x + intercept


def step(x: Any, a: Any, c: Any, w: Any) -> Any:
    return a * np.tanh((x - c) / w)


def peak(x: Any, a: Any, c: Any, w: Any) -> Any:
    return a * np.exp(-(((x - c) / w) ** 2) / 2)


def hill(x: Any, low: Any, slope: Any, middle: Any, high: Any) -> Any:
    return high + (low - high) / (1 + (x / middle) ** slope)


def decay(x: Any, a: Any, k: Any, c: Any) -> Any:
    return a * np.exp(-k * x) + c


def sine(x: Any, a: Any, w: Any, phase: Any) -> Any:
    return a * np.sin(w * x + phase)


def hinge(x: Any, a: Any, c: Any, b: Any) -> Any:
    return a * np.maximum(x - c, 0) + b


def pole(x: Any, a: Any, c: Any) -> Any:
    return a / (x - c)


WIDE, DOSES = np.linspace(-3, 3, 60), np.array([0, 0.1, 0.2, 0.4, 0.6, 0.9, 1.3, 2, 3])
KINDS = {
    "line, from the wrong sign": Kind(line, (-2.5, 200), np.linspace(20, 60, 15), 1, 2, (1, 1)),
    "line, x far worse than y": Kind(line, (3, 1), np.linspace(0, 5, 15), 0.01, 1, (-1, 0)),
    "step": Kind(step, (5, 0.1, 0.3), WIDE, 0.05, 0.15),
    "step as narrow as sigma_x": Kind(step, (5, 0.1, 0.15), WIDE, 0.05, 0.15),
    "step, from afar": Kind(step, (5, 0.1, 0.3), WIDE, 0.05, 0.15, (1, 1, 1)),
    "peak": Kind(peak, (10, 0.2, 0.5), WIDE, 0.1, 0.1),
    "peak, from afar": Kind(peak, (10, 0.2, 0.5), WIDE, 0.1, 0.1, (1, 1, 1)),
    "narrow peak": Kind(peak, (10, 0.2, 0.25), WIDE, 0.1, 0.15),
    "shallow response with a blank": Kind(hill, (5, 0.7, 0.6, 9), DOSES, 0.05, 0.02),
    "steep response with a blank": Kind(hill, (5, 2.5, 0.6, 9), DOSES, 0.05, 0.02, (4, 1, 1, 8)),
    "decay, from ones": Kind(decay, (100, 1.2, 5), WIDE + 3, 1, 0.1, (1, 1, 1)),
    "sine": Kind(sine, (3, 1.5, 1), WIDE, 0.05, 0.2),
    "hinge": Kind(hinge, (4, 0.5, 1), WIDE, 0.1, 0.2),
    "hyperbola": Kind(pole, (2, -3.4), WIDE, 0.02, 0.05, (1, -4)),
}


def simulated(kind: Kind, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """x, y and the starts. An x of zero is a blank, which is exact."""
    rng, shape = np.random.default_rng(0), (count, len(kind.x))
    x = rng.normal(kind.x, kind.sigma_x * (kind.x != 0), shape)
    y = rng.normal(kind.model(kind.x, *kind.truth), kind.sigma, shape)
    near = kind.truth * np.exp(rng.normal(0, 0.2, (count, len(kind.truth))))
    return x, y, near if kind.start is None else kind.start + 0 * near


def by_odrpack(kind: Kind, x: np.ndarray, y: np.ndarray, start: np.ndarray) -> float:
    """Its sse; infinite if it fails. Unless a blank is held, it leaves the model's domain."""
    with warnings.catch_warnings(action="ignore"):
        found = odrpack.odr_fit(
            lambda x, p: kind.model(x, *p), x, y, start, fix_x=x == 0, maxit=500,
            weight_x=kind.sigma_x**-2, weight_y=kind.sigma**-2,
        )  # fmt: skip
    return found.sum_square if found.success and np.isfinite(found.sum_square) else np.inf


def compared(kind: Kind, count: int) -> tuple[Any, np.ndarray]:
    """Our fits, and odrpack's sse."""
    x, y, starts = simulated(kind, count)
    names = kind.model.__code__.co_varnames[1 : 1 + len(kind.truth)]
    p0 = {name: lsq.per_fit(each) for name, each in zip(names, starts.T, strict=True)}
    errors = {"sigma": kind.sigma, "sigma_x": kind.sigma_x * (kind.x != 0)}
    fits = lsq.fit_many(kind.model, lsq.per_fit(x), y, p0, **errors)
    return fits, np.array([by_odrpack(kind, *each) for each in zip(x, y, starts, strict=True)])


def main(count: int = 100) -> None:
    print("| curve | odrpack fits | of those, not fitted | fitted worse | fitted better |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for name, kind in KINDS.items():
        fits, peer = compared(kind, count)
        is_fitted, gain = peer < np.inf, np.where(fits.converged, peer - fits.sse, 0)
        counts = True, ~fits.converged, gain < -SAME_SSE, gain > SAME_SSE
        print(f"| {name} |", " | ".join(str(np.sum(is_fitted & each)) for each in counts), "|")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
