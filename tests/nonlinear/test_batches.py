"""`fit_many`: shapes, failures, independence of neighbours, and arrays on disk."""

import os
import pickle
import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxlsq as lsq
from benchmarks.peers import curve_fit_loop
from benchmarks.workloads import WORKLOADS
from jaxlsq import streaming
from jaxlsq.arrays import cores
from jaxlsq.backends.fused.cpu import kernel as cpu
from jaxlsq.backends.schedule import Scheduler
from jaxlsq.backends.xla import tiling
from jaxlsq.backends.xla.tiling import Tiling
from tests.nonlinear.common import BACKENDS, P0, X, curves, decay, numpy_decay, scipy_fit


def assert_near(fit, values, errors):
    assert np.all(abs(fit.values - values) <= 0.01 * errors)
    np.testing.assert_allclose(fit.errors, errors, rtol=1e-3)


@pytest.mark.long
@pytest.mark.parametrize("name", ["decay", "spot", "peaks"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_as_good_as_scipy(name, backend):
    load = WORKLOADS[name]
    ys = load.simulate(150)[1]
    fit = lsq.fit_many(load.model, load.x, ys, load.start, backend=backend)
    assert fit.converged.all() and fit.backend == backend
    assert np.all(fit.sse <= curve_fit_loop(load.build(np), load.x, ys, load.start) * (1 + 1e-5))


def test_any_batch_shape_with_a_mask_gaps_and_own_starts():
    ys, mask = curves(3, 4, 5), np.random.default_rng(0).random((3, 4, 5)) < 0.7
    mask[1, 2, 3] = mask[0, 0, 0] = mask[0, 0, 1] = True
    ys[1, 2, 3, :6], ys[0, 0, 0], ys[0, 0, 1, 2:] = np.nan, np.nan, np.nan
    before = ys.copy()
    fit = lsq.fit_many(decay, X, ys, P0 | {"a": np.nan_to_num(ys[..., 0], nan=80)}, mask=mask)
    np.testing.assert_array_equal(ys, before)
    assert (fit.params["k"].shape, fit.cov.shape, fit.fitted.shape) == (
        (3, 4, 5),
        (3, 4, 5, 3, 3),
        ys.shape,
    )
    assert (fit.status[~mask] == lsq.Status.MASKED).all() and np.isnan(fit.values[~mask]).all()
    assert (fit.status[0, 0, :2] == lsq.Status.TOO_FEW_POINTS).all()
    assert_near(fit[1, 2, 3], *scipy_fit(ys[1, 2, 3, 6:], X[6:]))
    assert fit.n_obs[1, 2, 3] == 26
    frame = fit.to_frame()
    assert frame.loc[(1, 2, 3), "k_stderr"] == fit.stderr["k"][1, 2, 3]
    assert frame.loc[(0, 0, 0), "status"] == "TOO_FEW_POINTS"
    assert "TOO_FEW_POINTS" in fit.summary()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fit)).residuals, fit.residuals)


@pytest.mark.long
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_fit_does_not_depend_on_its_neighbours(backend):
    """Noise keeps tiles waiting, so fits are set aside and regrouped differently in each order."""
    rng, ys = np.random.default_rng(1), curves(6000)
    ys[::7] = rng.normal(0, 2, ys[::7].shape)
    ys[::50, 4] = np.inf
    order = rng.permutation(len(ys))[:2500]
    whole, part = (lsq.fit_many(decay, X, y, P0, backend=backend) for y in (ys, ys[order]))
    for name in ("solution", "errors", "status", "steps"):
        np.testing.assert_array_equal(getattr(whole, name)[order], getattr(part, name))
    assert whole.converged[1::7].mean() > 0.97


def test_everything_can_differ_between_fits():
    rng = np.random.default_rng(2)
    xs, sigma, c = (
        np.sort(rng.uniform(0, 5, (5, 32))),
        rng.uniform(1, 3, (5, 32)),
        rng.normal(5, 1, 5),
    )
    ys, high = (
        numpy_decay(xs, 100, 1.2, c[:, None]) + rng.normal(0, sigma),
        np.array([9, 9, 1.1, 9, 9]),
    )
    xs[4, 5] = np.nan
    fit = lsq.fit_many(
        decay, xs, ys, lambda x, y: {"a": y.max(), "k": 1.0}, per_fit_x=True, sigma=sigma,
        fixed={"c": c}, bounds={"k": (0, high)},
    )  # fmt: skip
    for i in range(5):
        bounds = {"k": (0, high[i]), "c": (c[i], c[i])}
        one = lsq.fit(decay, xs[i], ys[i], P0, sigma=sigma[i], bounds=bounds, missing="omit")
        np.testing.assert_allclose(fit.values[i], one.values, rtol=1e-4)
        np.testing.assert_allclose(fit.errors[i], one.errors, rtol=1e-3)
    np.testing.assert_allclose(fit.predict(X), numpy_decay(X, *fit.values.T[..., None]))


def test_a_start_function_that_cannot_be_traced_sees_no_gaps():
    ys = curves(4)
    ys[1, 0] = np.nan
    fit = lsq.fit_many(decay, X, ys, lambda x, y: {"a": float(max(y)), "k": 1, "c": 0})
    assert_near(fit[1], *scipy_fit(ys[1, 1:], X[1:]))


def test_vector_parameter_with_the_length_of_the_batch():
    ys = curves(3)
    fit = lsq.fit_many(lambda x, c: jnp.polyval(c, x), X, ys, {"c": np.zeros(3)})
    np.testing.assert_allclose(fit.params["c"], np.polyfit(X, ys.T, 2).T, rtol=1e-3)


def test_images_and_several_outputs():
    def both(grid, a, s):
        spot = a * np.exp(-(grid["u"] ** 2 + grid["v"] ** 2) / s)
        return {"image": spot, "total": spot.sum()}

    grid = dict(zip("uv", np.indices((4, 5)), strict=True))
    ys = jax.tree.map(lambda *parts: np.stack(parts), both(grid, 2, 3), both(grid, 5, 7))
    fit = lsq.fit_many(both, grid, ys, (1, 1))
    np.testing.assert_allclose(fit.values, [[2, 3], [5, 7]])
    assert fit.fitted["image"].shape == (2, 4, 5)


def test_table_labels_and_progress(capsys):
    table = pd.DataFrame(curves(3), index=["u", "v", "w"])
    assert list(lsq.fit_many(decay, X, table, P0).to_frame().index) == ["u", "v", "w"]
    assert capsys.readouterr().err == ""
    lsq.fit_many(decay, X, table, P0, progress=True)
    assert "3/3" in capsys.readouterr().err


def test_float32_on_request():
    ys = curves(200)
    single, double = (lsq.fit_many(decay, X, ys, P0, dtype=d) for d in ("float32", "float64"))
    assert single.values.dtype == single.fitted.dtype == np.float32
    assert_near(single, double.values, double.errors)


@pytest.mark.long
def test_the_accelerator_layout_gives_the_same_answers(monkeypatch):
    class Card:
        platform = "gpu"

        def memory_stats(self):
            return {"bytes_limit": 2**24}

    ys = curves(3000)
    ys[::9] = curves(334, noise=200.0)
    usual, choose = lsq.fit_many(decay, X, ys, P0, backend="xla"), Tiling.choose
    monkeypatch.setattr(Tiling, "choose", lambda form, _: choose(form, [Card()]))
    monkeypatch.setattr(tiling, "NARROW_ON_ACCELERATOR", (64,))
    wide = lsq.fit_many(decay, X, ys, P0, backend="xla")
    np.testing.assert_array_equal(wide.status, usual.status)
    np.testing.assert_allclose(wide.values[1::9], usual.values[1::9], rtol=1e-9)
    np.testing.assert_allclose(wide.sse, usual.sse, rtol=1e-3)


@pytest.mark.long
@pytest.mark.parametrize(
    ("backend", "owner", "method"),
    [("fused", cpu.CpuKernel, "__call__"), ("xla", Scheduler, "_work")],
)
def test_an_interrupt_stops_the_workers(backend, owner, method, tmp_path, monkeypatch):
    ys = np.lib.format.open_memmap(tmp_path / "y.npy", "w+", np.float32, (60, 5000, 32))
    ys[:] = curves(5000)
    calls, work = [], getattr(owner, method)

    def interrupting(self, *job):
        calls.append(job)
        if len(calls) == 1:
            os.kill(os.getpid(), signal.SIGINT)
        return work(self, *job)

    monkeypatch.setattr(owner, method, interrupting)
    # A job in the background of a shell begins with this signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(KeyboardInterrupt):
        lsq.fit_many(decay, X, ys, P0, backend=backend)
    for thread in threading.enumerate():
        if thread.name.startswith("jaxlsq"):
            thread.join()
    assert len(calls) <= 2 * cores()
    assert lsq.fit_many(decay, X, ys[0], P0).converged.all()


@pytest.mark.long
def test_lowers_for_cuda():
    x = np.linspace(0, 5, 100)
    fit = jax.jit(lambda y: lsq.fit_many(decay, x, y, P0, backend="xla").stderr)
    lowered = fit.trace(np.float32(curves(100, x=x))).lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.while" in lowered
    assert "custom_call" not in lowered


@pytest.mark.parametrize("store", ["memmap", "hdf5", "zarr"])
def test_an_array_on_disk_is_read_in_blocks(store, tmp_path, monkeypatch):
    ys = curves(3, 70).astype(np.float32)
    if store == "memmap":
        np.save(tmp_path / "y.npy", ys)
        disk = np.load(tmp_path / "y.npy", mmap_mode="r")
    elif store == "hdf5":
        disk = pytest.importorskip("h5py").File(tmp_path / "y.h5", "w").create_dataset("y", data=ys)
    else:
        disk = pytest.importorskip("zarr").create_array(tmp_path / "y", data=ys, chunks=(1, 16, 32))
    monkeypatch.setattr(streaming, "BLOCK_POINTS", 40 * 32)
    options = {"p0": P0 | {"a": ys[..., 0]}, "mask": ys[..., 1] > 86, "sigma": 1 + X}
    streamed, whole = (lsq.fit_many(decay, X, y, **options) for y in (disk, ys))
    assert len(streamed.parts) > 3
    for name in ("values", "errors", "status", "r2", "aic", "residuals"):
        np.testing.assert_allclose(getattr(streamed, name), getattr(whole, name), rtol=1e-12)
    pd.testing.assert_frame_equal(streamed.to_frame(), whole.to_frame())
    assert streamed[2, 69].status == whole.status[2, 69]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": curves()}, "For one curve, use fit"),
        ({"y": curves(5).T}, "batch axes first"),
        ({"y": np.empty((0, 32))}, "y is empty"),
        ({"x": np.tile(X, (5, 1))}, "per_fit_x=True"),
        ({"per_fit_x": True}, r"x must begin with the batch axes \(5,\)"),
        ({"mask": np.ones((5, 32), bool)}, "mask has shape"),
        ({"sigma": np.ones(5)}, "lsq.per_fit"),
        ({"p0": P0 | {"a": np.ones(4)}}, r"p0 of a has shape \(4,\)"),
        ({"p0": P0 | {"k": -np.ones(5)}, "bounds": {"k": (0, 9)}}, "p0 of k at row 0"),
        ({"history": True, "max_steps": 10**8}, "history=True would keep"),
        ({"shared": ["z"]}, "shared names 'z'"),
    ],
)
def test_bad_input_names_its_cause(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        lsq.fit_many(**({"model": decay, "x": X, "y": curves(5), "p0": P0} | change))
