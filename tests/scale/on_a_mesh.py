"""Checks that need several devices, which JAX must be told of before it starts.

`python -m tests.scale.on_a_mesh` runs them on four CPU devices. With a port and a rank it is one of
two processes that have two devices each. Answers are compared with SciPy's and statsmodels'.
"""

import pickle
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import statsmodels.api as sm
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxlsq as lsq
from jaxlsq.backends.xla.kernels import Kernel
from tests.nonlinear.common import P0, X, curves, scipy_fit

ROWS = 4 * 17_001


def decay(x, a, k, c):
    return a * jnp.exp(-k * x) + c


def sharded(array, *spec, mesh=None):
    """Each process reads only the part that its own devices hold."""
    mesh = mesh or jax.make_mesh((4,), ("data",))
    sharding = NamedSharding(mesh, PartitionSpec(*spec or mesh.axis_names[:1]))
    with jax.enable_x64(True):
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def assert_like_scipy(fit, ys, rows):
    for i in rows:
        values, errors = scipy_fit(ys[i])[:2]
        assert (abs(fit.values[i] - values) < 0.01 * errors).all()
        np.testing.assert_allclose(fit.errors[i], errors, rtol=1e-3)


def spoilt(count):
    """Every part of the batch has stragglers, and fits that only QR can judge."""
    ys = curves(count)
    ys[3::50], ys[7::50], ys[9::50] = 5 + np.sin(99 * ys[3::50]), 5, np.nan
    return ys


def long_curve():
    x = np.linspace(0, 5, ROWS)
    y = 90 * np.exp(-1.3 * x) + 4 + np.random.default_rng(0).normal(0, 1, ROWS)
    return x, y


def regression():
    rng = np.random.default_rng(1)
    design = rng.normal(size=(ROWS, 3)) + np.array([0, 1000, 0])
    return design, design @ [1, -2, 3] + 4 + rng.normal(size=ROWS) * (1 + abs(design[:, 0]))


def check_host_batch():
    ys, seen, call = spoilt(12_001), set(), Kernel.__call__

    def spy(self, *args):
        out = call(self, *args)
        seen.add(len(out[0].sharding.device_set))
        return out

    with pytest.MonkeyPatch.context() as patch, jax.set_mesh(jax.make_mesh((4,), ("other",))):
        patch.setattr(Kernel, "__call__", spy)
        patch.setattr("jaxlsq.backends.placement.WORTH_SENDING", 0)
        spread = lsq.fit_many(decay, X, ys, P0, backend="xla")
        fused = lsq.fit_many(decay, X, ys, P0, backend="fused")
    assert seen == {4}
    for fit in (spread, fused):
        assert_like_scipy(fit, ys, (0, 3001, 6002, 12_000))
    with jax.default_device(jax.devices()[1]):
        alone = lsq.fit_many(decay, X, ys, P0, backend="xla")
    np.testing.assert_array_equal(spread.status, alone.status)
    np.testing.assert_allclose(spread.sse, alone.sse, rtol=1e-9, atol=1e-20)


def check_library_calls():
    """These hang if every thread of XLA's pool waits in LAPACK, or in an FFT, for the others."""
    x = np.linspace(0, 5, 2048)
    ys = curves(700, x=x)
    fit = lsq.fit_many(
        lambda x, p: jnp.polyval(p, x), x, ys, {"p": np.ones(4)}, cov="HC1", backend="xla"
    )
    peer = sm.OLS(ys[-1], np.vander(x, 4)).fit(cov_type="HC1")
    np.testing.assert_allclose(fit.errors[-1], peer.bse, rtol=1e-3)
    fit = lsq.fit_many(lambda x, a: jnp.fft.irfft(a * jnp.fft.rfft(x)), x, ys, [1.0])
    np.testing.assert_allclose(fit.params["a"], ys @ x / (x @ x), rtol=1e-4)


def check_sharded_batch(backend="fused"):
    ys = spoilt(2000)
    cube, mask = ys.reshape(40, 50, 32), np.arange(2000).reshape(40, 50) != 1500
    y = sharded(cube)
    fit = lsq.fit_many(
        decay, X, y, P0 | {"a": sharded(np.nan_to_num(cube[..., 0]))}, mask=mask, backend=backend
    )
    assert len(fit.data.y.sharding.device_set) == 4
    assert type(fit.values) is np.ndarray
    assert fit.status[30, 0] == lsq.Status.MASKED
    assert (fit.status[:, 9] == lsq.Status.TOO_FEW_POINTS).all()
    assert not fit.identified["k"][:, 7].any()
    for i in (0, 510, 1020, 1999):
        values, errors = scipy_fit(ys[i])[:2]
        assert (abs(fit.values.reshape(-1, 3)[i] - values) < 0.01 * errors).all()
    np.testing.assert_allclose(fit.sst[:, 0], 32 * cube[:, 0].var(axis=-1))
    if jax.process_index() == 0:
        assert "2,000" in str(fit.summary())
        assert len(fit.to_frame()) == 2000
        assert fit.band(X[:2])[0].shape == (40, 50, 2)
    if jax.process_count() > 1:
        for ask in (lambda: fit.residuals, lambda: fit[0, 0], lambda: pickle.dumps(fit)):
            with pytest.raises(ValueError, match="spread over several processes"):
                ask()
        return
    stored = pickle.loads(pickle.dumps(fit))
    np.testing.assert_array_equal(stored.data.y, ys)
    np.testing.assert_allclose(fit[39, 49].residuals, stored.residuals[39, 49], atol=1e-10)


def check_sharded_batch_on_xla():
    check_sharded_batch("xla")


def check_sharded_rows():
    x, y = long_curve()
    sigma = 1 + x / 5
    y[5] = np.nan
    with pytest.raises(ValueError, match="y is NaN at row 5"):
        lsq.fit(decay, sharded(x), sharded(y), P0)
    fit = lsq.fit(decay, sharded(x), sharded(y), P0, sigma=sharded(sigma), missing="omit")
    values, cov = scipy.optimize.curve_fit(
        lambda x, a, k, c: a * np.exp(-k * x) + c,
        *(np.delete(a, 5) for a in (x, y)),
        [*P0.values()],
        np.delete(sigma, 5),
        xtol=1e-14,
        ftol=1e-14,
    )
    assert fit.n_obs == ROWS - 1
    np.testing.assert_allclose(fit.values, values, rtol=1e-8)
    np.testing.assert_allclose(fit.cov, cov, rtol=1e-5)
    if jax.process_index() == 0:
        assert "R²" in str(fit.summary())
        np.testing.assert_allclose(fit.predict([0.0]), values[0] + values[2])
    if jax.process_count() == 1:
        stored = pickle.loads(pickle.dumps(fit))
        np.testing.assert_allclose(stored.predict([0.0]), values[0] + values[2])
        np.testing.assert_allclose(np.nansum((stored.residuals / sigma) ** 2), fit.sse)


def check_sharded_rows_by_qr():
    """A NumPy model, a mesh of two axes, and errors that need a second pass over the rows."""
    x, y = long_curve()
    mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b"))

    def residual(p, x, y):
        return p[0] + p[1] * np.exp(-x) + p[2] * np.exp(-x) - y

    args = (sharded(x, mesh=mesh), sharded(y, mesh=mesh))
    with pytest.warns(lsq.UndeterminedWarning):
        fit = lsq.least_squares(residual, np.ones(3), args, cov="HC3")
    peer = sm.OLS(y, sm.add_constant(np.exp(-x))).fit(cov_type="HC3")
    np.testing.assert_allclose([fit.values[0], fit.values[1:].sum()], peer.params, rtol=1e-9)
    np.testing.assert_allclose(fit.errors, [peer.bse[0], np.inf, np.inf], rtol=1e-7)


def check_other_sharded_rows():
    """A short curve, and a long one whose points depend on each other."""
    y = curves()
    np.testing.assert_allclose(lsq.fit(decay, sharded(X), sharded(y), P0).values, scipy_fit(y)[0])
    x, y = long_curve()
    fit = lsq.fit(lambda x, a, c: a * x[::-1] + c, sharded(x), sharded(y), [1, 1])
    np.testing.assert_allclose(fit.values, np.polyfit(x[::-1], y, 1))


def check_awkward_places():
    """A model that needs x's values, arrays on two meshes, a batch sharded by its points."""
    x, y = long_curve()
    expected = np.polyfit(x, y, 1)
    backwards = Mesh(np.array(jax.devices()[::-1]), ("data",))

    def line(x, a, c):
        return a * (x - float(x[0])) + c

    held = sharded(y)
    fit = lsq.fit(line, sharded(x), held, [1, 1], sigma=sharded(1 + 0 * x, mesh=backwards))
    np.testing.assert_allclose(fit.values, expected)
    np.testing.assert_allclose(lsq.ols(sharded(x, mesh=backwards), held).values, expected[::-1])
    ys = curves(3)
    assert_like_scipy(lsq.fit_many(decay, sharded(X), sharded(ys, None, "data"), P0), ys, [2])
    fit.data.y.delete()
    with pytest.raises(ValueError, match="deleted or donated"):
        fit.summary()


def check_sharded_regression():
    design, y = regression()
    design[7, 1] = np.nan
    with pytest.raises(ValueError, match="x2 is NaN at row 7"):
        lsq.ols(sharded(design), sharded(y))
    fit = lsq.ols(sharded(design), sharded(y), cov="HC1", missing="omit")
    peer = sm.OLS(y, sm.add_constant(design), missing="drop").fit(cov_type="HC1")
    assert len(fit.rows.X.sharding.device_set) == 4
    np.testing.assert_allclose(fit.values, peer.params, rtol=1e-8)
    np.testing.assert_allclose(fit.errors, peer.bse, rtol=1e-8)
    if jax.process_index() == 0:
        np.testing.assert_allclose([fit.r2, fit.fvalue], [peer.rsquared, peer.fvalue], rtol=1e-8)
        assert "Omitted for missing values: 1" in str(fit.summary())
    if jax.process_count() == 1:
        np.testing.assert_allclose(np.delete(fit.residuals, 7), peer.resid, atol=1e-8)


def check_under_jit():
    """No device is sent the others' rows, whichever kind of mesh the caller has."""
    ys, (x, y), (design, response) = curves(256), long_curve(), regression()
    automatic = Mesh(np.array(jax.devices()), ("data",))

    def run(function, *arrays, mesh=None):
        args = [sharded(array, mesh=mesh) for array in arrays]
        compiled = jax.jit(function).lower(*args).compile()
        gathers = [line for line in compiled.as_text().splitlines() if " all-gather(" in line]
        assert not [line for line in gathers if str(ROWS) in line or "32]" in line.split("(")[0]]
        return compiled(*args)

    def rates(ys):
        return lsq.fit_many(decay, X, ys, P0 | {"a": ys[:, 0]}).params["k"]

    with jax.enable_x64(True):
        for mesh in (automatic, None):
            np.testing.assert_allclose(run(rates, ys, mesh=mesh)[-1], scipy_fit(ys[-1])[0][1], 1e-5)
        slope = run(jax.grad(lambda ys: rates(ys).sum()), ys)
        change = [scipy_fit(ys[200] + step * np.eye(32)[3])[0][1] for step in (-0.1, 0.1)]
        np.testing.assert_allclose(np.asarray(slope)[200, 3], np.diff(change) / 0.2, rtol=1e-2)
        found = run(lambda x, y: lsq.fit(decay, x, y, P0).values, x, y)
        np.testing.assert_allclose(found, [90, 1.3, 4], rtol=0.01)
        found = run(lambda X, y: lsq.ols(X, y).errors, design, response)
        np.testing.assert_allclose(found, sm.OLS(response, sm.add_constant(design)).fit().bse, 1e-8)


ACROSS_PROCESSES = (
    check_sharded_batch,
    check_sharded_batch_on_xla,
    check_sharded_rows,
    check_sharded_regression,
)
IN_ONE_PROCESS = (
    check_host_batch,
    check_library_calls,
    *ACROSS_PROCESSES,
    check_sharded_rows_by_qr,
    check_other_sharded_rows,
    check_awkward_places,
    check_under_jit,
)


def main(port=None, rank=None):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2 if port else 4)
    if port:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address,
            num_processes=2,
            process_id=int(rank),
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
    for check in ACROSS_PROCESSES if port else IN_ONE_PROCESS:
        check()


if __name__ == "__main__":
    main(*sys.argv[1:])
