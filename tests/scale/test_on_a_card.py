"""Arrays that are on an accelerator stay there. Without one, the CPU's arrays stand in for them."""

import pickle

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from jax.sharding import NamedSharding, PartitionSpec

import jaxlsq as lsq
from jaxlsq import devices
from tests.nonlinear.common import P0, X, assert_agrees, curves, decay, scipy_fit


@pytest.fixture(params=["device", "mesh of one"])
def put(request, monkeypatch):
    monkeypatch.setattr(devices, "HOST_PLATFORM", None)
    place = jax.devices()[0]
    if request.param != "device":
        place = NamedSharding(jax.make_mesh((1,), ("d",), devices=[place]), PartitionSpec("d"))

    def put(array):
        with jax.enable_x64(True):
            return jax.device_put(array, place)

    return put


@pytest.mark.long
def test_batch(put):
    ys = curves(2100)
    fit = lsq.fit_many(decay, X, put(ys), P0, sigma=put(1 + 0 * ys), mask=np.arange(2100) != 5)
    assert isinstance(fit.data.y, jax.Array)
    assert isinstance(fit.data.weight, jax.Array)
    assert fit.status[5] == lsq.Status.MASKED
    assert_agrees(fit[2099], scipy_fit(ys[2099]), rtol=1e-3)
    np.testing.assert_allclose(fit.sst, 32 * ys.var(axis=1))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fit)).data.y, ys)


@pytest.mark.long
def test_long_curve_and_regression(put):
    x = np.linspace(0, 5, 70_000)
    y = curves(x=x)
    fit, line = lsq.fit(decay, put(x), put(y), P0), lsq.ols(put(x), put(y))
    assert isinstance(fit.data.y, jax.Array)
    assert isinstance(line.rows.X, jax.Array)
    assert_agrees(fit, scipy_fit(y, x), rtol=1e-8)
    peer = sm.OLS(y, sm.add_constant(x)).fit()
    assert_agrees(line, (peer.params, peer.bse), rtol=1e-9)
    np.testing.assert_allclose(line.residuals, peer.resid, atol=1e-9)
