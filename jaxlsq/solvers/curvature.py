"""The observed information of a loss that is linear in the model, as that of a log density is.

Such a loss has no curvature of its own, and all of the information is in the model's second
derivatives. No back end has those, so they are central differences of the exact gradient.
"""

import jax.numpy as jnp
import numpy as np

from jaxlsq.arrays import Array
from jaxlsq.solvers.factors import inverse_sqrt, safe_inverse
from jaxlsq.solvers.objective import Objective

STEP_POWER = 0.2
"""A difference is over eps to this of a standard error: 7e-4 of it in double precision."""


def excess_over_observed(curve: Objective, params: Array, fitted: Array, cov_root: Array) -> Array:
    """In the basis of `cov_root`: the curvature that the steps assumed, less the cost's own."""
    assumed, size = curve.normal_equations(params)[0][:-1, :-1], len(params)
    squares = jnp.stack([assumed[i, i] for i in range(size)])
    steps = float(np.finfo(params.dtype).eps) ** STEP_POWER * inverse_sqrt(squares, squares > 0)
    rows = []
    for i in range(size):
        step = jnp.where(np.arange(size) == i, steps, 0)
        low, high = jnp.maximum(params - step, curve.lower), jnp.minimum(params + step, curve.upper)
        below, above = (curve.normal_equations(at)[0][-1, :-1] for at in (low, high))
        rows.append((above - below) * safe_inverse(high[i] - low[i]))
    observed, is_fitted = jnp.stack(rows), fitted != 0
    excess = jnp.where(is_fitted & is_fitted[:, None], assumed - (observed + observed.T) / 2, 0)
    return cov_root.T @ excess @ cov_root
