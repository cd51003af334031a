"""What a fit's peaks report: their areas and full widths, and the slopes that give them errors.

An eager result takes differences in NumPy. They are good to nine digits, and spare its summary
from waiting for a compiler.
"""

from collections import OrderedDict
from typing import Any

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.models.base import measured
from jaxlsq.saving import descriptions

STEP = 1e-5
"""Of a parameter's size, or of its error if that is greater."""
SAME = 1e-3
"""A parameter called `fwhm` is that of the peak if it is so near, as 2.355 sigmas are."""


def peaks_of(result: Any) -> list[tuple[str, Any]]:
    """Each with its prefix. A file has them even if it lacks a function of the model."""
    if result.source:
        model = result.source.model.function
    else:
        described = result.stored and result.stored.content.get("curve")
        model = described and descriptions.ready_terms(described["model"])
    return model._peaks() if hasattr(model, "_peaks") else []


def linearized(result: Any) -> tuple[dict[str, Array], dict[str, Array]]:
    """By name, the values `(*batch,)` and their slopes `(*batch, p)`."""
    if not (peaks := peaks_of(result)):
        return {}, {}
    if result._is_traced:
        return result._linearized(lambda params: OrderedDict(measured(peaks, params)))
    values, slopes = {}, {}
    sizes = np.fmax(abs(result.values), np.nan_to_num(result.errors, posinf=0))
    for prefix, peak in peaks:
        places = [int(result.layout.places[name]) for name in peak.names]
        at, size = (
            np.moveaxis(a[..., places], -1, 0).astype(float) for a in (result.values, sizes)
        )
        # What is zero and has no error goes by the peak's widths.
        step = STEP * np.where(size > 0, size, STEP * size[2:].sum(axis=0))
        floor = np.where(np.isin(range(len(at)), peak.positive_at), 0, -np.inf)
        ends = np.stack([np.maximum((at - step).T, np.minimum(floor, at.T)).T, at + step])
        with np.errstate(all="ignore"):
            for name, value in peak.measures(*at).items():
                values[prefix + name] = value
                slopes[prefix + name] = np.zeros(result.solution.shape)
            for i, place in enumerate(places):
                moved = np.broadcast_arrays(*at[:i], ends[:, i], *at[i + 1 :])
                for name, (low, high) in peak.measures(*moved).items():
                    slopes[prefix + name][..., place] = (high - low) / (ends[1, i] - ends[0, i])
    return values, slopes
