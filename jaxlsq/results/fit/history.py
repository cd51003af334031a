"""The course of a fit, step by step."""

from typing import Any, NamedTuple

import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.results.plots.residual_plots import subplots

MOST_CURVES = 12


class History(NamedTuple):
    """The start and each step, on the last batch axis. In a batch, NaN follows a fit's end."""

    sse: Array
    """The sum of squares, or whichever loss was minimised."""
    params: Any
    names: tuple[str, ...]
    values: Array
    """`(*batch, steps + 1, p)`: `params` in the order of `names`."""

    def plot(self, ax: Any = None) -> Any:
        """Draw the sse and the parameters against the step, on a pair of axes, and return them."""
        if np.ndim(self.sse) > 1:
            raise ValueError(
                "This is a batch; plot one fit's history, as result[0].history.plot()."
            )
        ax = subplots(1, 2, figsize=(9, 3.5)) if ax is None else ax
        ax[0].semilogy(self.sse)
        ax[0].set(xlabel="step", ylabel="sse")
        for name, values in zip(self.names[:MOST_CURVES], np.transpose(self.values), strict=False):
            ax[1].plot(values, label=name)
        ax[1].set(xlabel="step", ylabel="parameter")
        ax[1].legend()
        return ax
