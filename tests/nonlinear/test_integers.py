"""An integer x that is an index stays one, and any other becomes floats. The data are simulated."""

import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import jaxlsq as lsq

RUN, T = np.arange(30, dtype=np.uint8) % 3, np.arange(1, 31, dtype=np.uint8)
X, START = {"run": RUN, "t": T}, {"level": np.zeros(3), "b": 1.0}
DESIGN = np.c_[np.eye(3)[RUN], T**-1.0]
Y = DESIGN @ [1, 2, 3, 4] + np.random.default_rng(0).normal(0, 0.1, (2, 30))
BEST = np.linalg.lstsq(DESIGN, Y.T)[0].T


def model(x, level, b):
    # As integers, t could have no negative power.
    return level[x["run"]] + b * x["t"] ** -1


def test_only_the_index_stays_whole(tmp_path):
    lsq.fit(model, pd.DataFrame(X), Y[0], START).save(tmp_path / "fit.lsq")
    for fit in lsq.fit(model, X, Y[0], START), lsq.load(tmp_path / "fit.lsq", model):
        np.testing.assert_allclose(fit.values, BEST[0])
        np.testing.assert_allclose(fit.predict({"run": [2], "t": [2]}), BEST[0] @ [0, 0, 1, 0.5])


def test_flags_stay_a_mask():
    def flagged(x, a, b):
        return np.where(~x, a, b)

    fit = lsq.fit(flagged, RUN == 1, Y[0])
    np.testing.assert_allclose(fit.values, [Y[0, RUN != 1].mean(), Y[0, RUN == 1].mean()])


def test_take_is_an_index():
    def taken(x, level, b):
        return np.take(level, x["run"]) + b / x["t"]

    np.testing.assert_allclose(lsq.fit(taken, X, Y[0], START).values, BEST[0])
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        lsq.fit(taken, X | {"run": RUN + 1}, Y[0], START)


def test_a_wrong_index_in_any_fit_of_a_batch_is_refused():
    good, bad = ({"run": np.stack([RUN, RUN + by]), "t": np.stack([T, T])} for by in (0, 1))
    fits = lsq.fit_many(model, good, Y, START, per_fit_x=True)
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        lsq.fit_many(model, bad, Y, START, per_fit_x=True)
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        fits.predict(bad, per_fit_x=True)


def test_a_wrong_index_is_refused():
    with pytest.raises(ValueError, match="can have no sigma_x"):
        lsq.fit(model, X, Y[0], START, sigma=0.1, sigma_x={"run": 0.1})
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        lsq.fit(model, X | {"run": RUN + 1}, Y[0], START)
    with pytest.raises(TypeError, match="Give x as integers"):
        lsq.fit(model, X | {"run": RUN / 2}, Y[0], START)


@pytest.mark.long
def test_an_index_in_every_entry_point():
    each = jax.tree.map(lambda a: np.stack([a, a]), X)
    table = pd.DataFrame(jax.tree.map(np.ravel, each | {"y": Y}) | {"g": np.arange(60) // 30})
    labelled = {name: xr.DataArray(array, dims="i") for name, array in X.items()}
    own = lsq.fit_many(model, each, Y, START, per_fit_x=True)
    joint = lsq.fit_joint({"one": lsq.Experiment(model, X, Y[0])}, START)
    with jax.enable_x64():
        jitted = jax.jit(lambda x: lsq.fit_many(model, x, Y, START).values)(X)
    for values in (
        own.values,
        jitted,
        lsq.fit_groups(model, table, START, x=["run", "t"], y="y", by="g").values,
        lsq.xarray.fit(model, xr.DataArray(Y, dims=("g", "i")), "i", START, x=labelled).params,
    ):
        np.testing.assert_allclose(values, BEST, rtol=1e-5)
    np.testing.assert_allclose(own.predict(each, per_fit_x=True), BEST @ DESIGN.T, rtol=1e-5)
    np.testing.assert_allclose(joint.predict({"one": X})["one"], DESIGN @ BEST[0])
    np.testing.assert_allclose(lsq.fit(lsq.blackbox(model), X, Y[0], START).values, BEST[0], 1e-5)
    with_line = lsq.models.constant + (lambda x, level: level[x])
    fit = lsq.fit(with_line, RUN, Y[0], {"level": np.zeros(3)}, fixed={"offset": 1.0})
    np.testing.assert_allclose(fit.params["level"] + 1, Y[0].reshape(-1, 3).mean(axis=0))
    assert fit.plot() is not None
