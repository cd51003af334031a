"""The other tools, called as their users would call them."""

import warnings

import numpy as np
import scipy.optimize


def curve_fit_loop(model, x, ys, starts, bounds=()):
    """The sse that `scipy.optimize.curve_fit` reaches on each curve; NaN where it raises."""
    limits = {"bounds": np.transpose(bounds)} if len(bounds) else {}
    gaps = {"nan_policy": "omit"} if np.isnan(ys).any() else {}
    starts = np.broadcast_to(starts, (len(ys), np.shape(starts)[-1]))
    found = np.full(starts.shape, np.nan)
    with warnings.catch_warnings(action="ignore"):
        for i, (y, start) in enumerate(zip(ys, starts, strict=True)):
            try:
                found[i] = scipy.optimize.curve_fit(model, x, y, start, **limits, **gaps)[0]
            except RuntimeError:
                continue
        sse = np.nansum((model(x, *found.T[..., None]) - ys) ** 2, axis=1)
    return np.where(np.isnan(found[:, 0]), np.nan, sse)


def optimistix_batch(model, x, start):
    """`jit(vmap(LevenbergMarquardt))` at tolerances of 1e-6. Call it in 64-bit mode."""
    import jax
    import optimistix

    solver = optimistix.LevenbergMarquardt(rtol=1e-6, atol=1e-6)

    def one(y, x, start):
        def residual(p, y):
            return model(x, *p) - y

        return optimistix.least_squares(residual, solver, start, y, throw=False).value

    compiled = jax.jit(jax.vmap(one, in_axes=(0, None, None)))
    return lambda ys: np.asarray(compiled(ys, x, start))
