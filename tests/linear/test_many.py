"""Each fit of a batch is what it would have been alone."""

import numpy as np
import pytest

import jaxlsq as lsq
from jaxlsq.linear.many import COMPILED_FITS
from tests.linear.data import close, simulate

FIELDS = ("values", "errors", "sse", "r2", "adj_r2", "aic", "fvalue", "f_pvalue", "dof", "fitted")


def assert_as_alone(batch, k, X, y, **options):
    alone = lsq.ols(X, y, missing="omit", **options)
    for name in FIELDS:
        close(getattr(batch, name)[k], getattr(alone, name), 1e-9)
    close(batch[k].diagnostics().leverage, alone.diagnostics().leverage)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::jaxlsq.UndeterminedWarning")
@pytest.mark.parametrize("count", [10, COMPILED_FITS + 10])
@pytest.mark.parametrize(
    "options", [{}, {"intercept": False, "cov": "HC1", "weights": np.arange(12)}]
)
def test_awkward_designs_in_a_batch(count, options):
    rng = np.random.default_rng(0)
    X, Y = rng.normal(size=(count, 12, 2)), rng.normal(size=(count, 12))
    X[1, :, 1] = 2 * X[1, :, 0]
    X[2, :, 0] = 1.76e12 + 6e4 * np.arange(12)
    Y[3, 4] = X[3, 7, 0] = np.nan
    Y[4], Y[5, 3] = np.nan, np.inf
    X[6, :, 0] = 1
    X[7, :, 1] = X[7, :, 0] + 1e-4 * X[7, :, 1]
    Y[8] = 0.1
    batch = lsq.ols_many(X, Y, **options)
    assert batch.status[4:6].tolist() == [lsq.Status.TOO_FEW_POINTS, lsq.Status.NON_FINITE]
    assert np.isnan(batch.values[4:6]).all() and batch.converged.sum() == count - 2
    for k in (0, 1, 2, 3, 6, 7, 8, count - 1):
        assert_as_alone(batch, k, X[k], Y[k], **options)


@pytest.mark.parametrize("cov", ["classical", "HC3", "HAC", "cluster"])
def test_many_responses(cov):
    X, y, w = simulate(30)
    Y = y + np.random.default_rng(1).normal(size=(2, 3, 30))
    Y[1, 1, 5] = X[8, 0] = np.nan
    options = {"weights": w, "cov": cov, "groups": np.arange(30) // 3 if cov == "cluster" else None}
    batch = lsq.ols_many(X, Y, **options)
    assert batch.params["x1"].shape == (2, 3) and len(batch.to_frame()) == 6
    assert "6 fits" in batch.summary()
    for k in np.ndindex(2, 3):
        assert_as_alone(batch, k, X, Y[k], **options)
    low, _ = batch.band(X[:4])
    close(low[1, 2], batch[1, 2].band(X[:4])[0])
    close(batch.score(X, Y).mse[0, 1], np.nanmean(batch.residuals[0, 1] ** 2))


def test_weights_for_each_fit_pad_a_ragged_batch():
    rng = np.random.default_rng(0)
    x, Y = np.arange(9.0), rng.normal(size=(COMPILED_FITS, 9))
    lengths = rng.integers(4, 10, len(Y))
    batch = lsq.ols_many(x, Y, weights=x < lengths[:, None])
    assert (batch.dof == lengths - 2).all()
    for k in range(5):
        close(batch.errors[k], lsq.ols(x[: lengths[k]], Y[k, : lengths[k]]).errors)


def test_bad_batches():
    with pytest.raises(ValueError, match="X has shape"):
        lsq.ols_many(np.ones((5, 8)), np.ones((5, 8)))
    with pytest.raises(ValueError, match=r"index \(1, 0\)"):
        lsq.ols_many([1, 2, 3], [[1, 2, 4], [np.nan, 1, 2]], missing="raise")
    with pytest.raises(TypeError, match=r"result\[i\]"):
        lsq.ols_many([1, 2, 3], [[1, 2, 4]]).diagnostics()
    assert lsq.ols_many([1, 2, 3], np.empty((0, 3))).values.shape == (0, 2)
    assert lsq.ols_many(np.ones((2, 3)), np.ones((4, 2))).status.tolist() == [5] * 4
