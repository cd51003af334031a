"""Intervals and p-values, held to simulation; and the derivatives of fits, held to differences."""

import sys
import warnings

import jax
import numpy as np

from benchmarks.scenes import SCENES
from benchmarks.timing import show

CURVES, PROFILED, DIFFERENCED = 10_000, 1000, 100
STEP = 1e-4
"""Of the differences, as a share of the noise."""
AGREES = 0.01
"""A derivative is right within this share of its size, or of a hundredth of an error for each
deviation of the noise."""


def coverage(scene, fits, method):
    """Of the intervals that there are: a failed fit has none, and Wald's has none on a bound."""
    low, high = np.transpose([*fits.conf_int(method=method).values()], (1, 2, 0))
    return ((low <= scene.truth) & (scene.truth <= high))[~np.isnan(low)].mean()


def rejected(scene, ys, outside):
    """The share of true models whose p-value is under 0.05."""
    fits = scene.fit(ys, outside, is_known=True)
    return np.mean(fits.chi2_pvalue[fits.converged] < 0.05)


def derivatives_agree(scene, ys, outside):
    """For each fit that converged. A count of zero, or of every trial, is not moved."""
    is_count = isinstance(scene.noise, str)
    way = np.random.default_rng(0).normal(size=ys.shape)
    way *= (ys > 0) & (ys != 100) if is_count else scene.noise

    def estimates(ys):
        fits = scene.fit(ys, outside)
        return fits.values, fits.errors

    with_slopes = jax.jit(lambda ys: jax.jvp(estimates, (ys,), (way,), has_aux=True))

    with jax.enable_x64(True):
        (values, ours, errors), (below, *_), (above, *_) = (
            jax.device_get(with_slopes(ys + shift * way)) for shift in (0, -STEP, STEP)
        )
    right = (above - below) / (2 * STEP)
    is_right = abs(ours - right) <= AGREES * np.fmax(abs(right), errors / 100)
    return is_right.all(axis=1)[np.isfinite(values).all(axis=1)]


def measure(name, curves=CURVES, profiled=PROFILED, differenced=DIFFERENCED):
    scene = SCENES[name]
    ys, outside = scene.simulate(curves, seed=1)
    with warnings.catch_warnings(action="ignore"):
        fits = scene.fit(ys, outside)
        agrees = derivatives_agree(scene, ys[:differenced], outside[:differenced])
        return {
            "experiment": name,
            "converged": f"{fits.converged.mean():.1%}",
            "Wald covers": f"{coverage(scene, fits, 'wald'):.1%}",
            "profile covers": f"{coverage(scene, fits[:profiled], 'profile'):.1%}",
            "p under 0.05": f"{rejected(scene, ys, outside):.1%}",
            "derivatives right": f"{agrees.sum()} of {agrees.size}",
        }


def run(names=()):
    return [measure(name) for name in names or SCENES]


if __name__ == "__main__":
    print(show(run(sys.argv[1:])))
