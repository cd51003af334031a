"""`jaxlsq.xarray` against a loop over SciPy, in memory, lazily and on a cluster. Simulated data."""

import contextlib
import multiprocessing
import os

import dask
import numpy as np
import pytest
import xarray as xr
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import curve_fit

import jaxlsq as lsq
from jaxlsq.xarray import fit

TIME = np.linspace(0, 5, 16)
P0 = {"k": 1.0, "a": 4.0}


def decay(t, k, a):
    return a * np.exp(-k * t)


def simulate(rows=6, columns=5):
    rng = np.random.default_rng(0)
    y = decay(TIME[:, None], rng.uniform(0.5, 2, (rows, 1, columns)), 5.0)
    coords = {
        "row": ("row", 10.0 * np.arange(rows), {"units": "m"}),
        "time": TIME,
        "minutes": ("time", 60 * TIME),
        "area": (("row", "column"), rng.uniform(size=(rows, columns))),
        "run": 7,
    }
    return xr.DataArray(y + rng.normal(0, 0.05, y.shape), coords, ("row", "time", "column"))


def assert_like_scipy(found, model, x, y, p0, **options):
    """A batch stops within a thousandth of a standard error or so of the minimum."""
    popt, pcov = curve_fit(model, x, np.ravel(y), p0, nan_policy="omit", **options)
    errors = np.sqrt(np.diag(pcov))
    assert (abs(found.params.values[: len(popt)] - popt) < 0.01 * errors).all()
    assert_allclose(found.stderr[: len(popt)], errors, 1e-3)
    return pcov


def never(*args, **kwargs):
    raise AssertionError("Something was computed.")


def test_estimates_and_coordinates():
    data = simulate()
    data[0, 3, 1] = data[2, :, 2] = np.nan
    result = fit(decay, data, "time", P0, extra=["cov", "residuals"])
    assert result.params.dims == ("row", "column", "param") and list(result.param) == ["k", "a"]
    assert all(result[name].variable.identical(data[name].variable) for name in data.coords)
    for i, j in np.argwhere(result.converged.values):
        one, y = result.isel(row=i, column=j), data.values[i, :, j]
        assert_allclose(one.cov, assert_like_scipy(one, decay, TIME, y, [1, 4]), 1e-2)
        assert_allclose(one.residuals, y - decay(TIME, *one.params.values), atol=1e-12)
        assert_allclose(one.r2, 1 - np.nansum(one.residuals**2) / np.nanvar(y) / one.n_obs)
    assert result.converged.sum() == 29 and result.params[2, 2].isnull().all()
    assert result.status.flag_meanings.split()[int(result.status[2, 2])] == "TOO_FEW_POINTS"
    assert set(fit(decay, data, "time", P0).coords) == {"row", "area", "run", "param"}


def test_one_curve_and_none():
    data = simulate()
    one = fit(decay, data[0, :, 0], "time", [0.01, 4], x="minutes")
    assert_like_scipy(one, decay, 60 * TIME, data[0, :, 0], [0.01, 4])
    assert fit(decay, data[:0], "time", P0).params.shape == (0, 5, 2)


def test_a_result_starts_another_fit():
    data = simulate()
    data[2, :, 2] = np.nan
    first = fit(decay, data, "time", P0)
    again = fit(decay, data.chunk(row=1, column=1), "time", first.params).compute()
    assert_allclose(again.params, first.params, 1e-4)
    assert again.steps.max() < first.steps.max()


def test_arguments_are_matched_by_name_whatever_the_chunks():
    data = simulate(5, 5)
    column = xr.DataArray(np.arange(5.0), dims="column")
    options = {
        "x": data.time * (1 + column / 10),
        "sigma": (0.05 + data.time / 100) * (1 + data.row),
        "fixed": {"a": 5 + data.area.T / 100},
        "bounds": {"k": (column / 100 - 1, 0.9 + 10 * (column > 0))},
        "mask": data.row != 20,
    }
    call = {"p0": {"k": 0.5 + data.area / 10}, "absolute_sigma": True, **options}
    result = fit(decay, data, "time", **call)
    assert (result.status[2] == lsq.Status.MASKED).all() and result.converged.sum() == 20
    assert result.at_bound[:, 0].any() and (result.params[:, 0, 0].fillna(0) <= 0.9).all()
    for i, j in [(0, 3), (4, 1)]:
        a, sigma = 5 + data.area.values[i, j] / 100, options["sigma"].isel(row=i).values
        assert_like_scipy(
            result.isel(row=i, column=j), lambda t, k, a=a: decay(t, k, a), TIME * (1 + j / 10),
            data[i, :, j], [1], sigma=sigma, absolute_sigma=True,
        )  # fmt: skip
    with dask.config.set(scheduler=never):
        lazy = fit(decay, data.chunk(row=(1, 3, 1), time=8), "time", **call)
        lazier = fit(decay, data, "time", **call | {"sigma": options["sigma"].chunk(row=2)})
    for found in (lazy, lazier):
        assert found.params.chunks and found.dtypes == result.dtypes
        xr.testing.assert_allclose(found.compute(), result, rtol=1e-12)


def test_images_with_an_array_parameter_as_long_as_the_block():
    def plane(grid, c):
        return c[0] * grid[0] + c[1] * grid[1]

    data = simulate(6, 2)
    result = fit(plane, data, ["time", "row"], {"c": np.zeros(2)})
    assert list(result.param) == ["c[0]", "c[1]"]
    grid = np.reshape(np.meshgrid(TIME, data.row, indexing="ij"), (2, -1))
    one = result.isel(column=1)
    assert_like_scipy(one, lambda grid, *c: plane(grid, c), grid, data[..., 1].T, [1, 1])


def test_a_lazy_fit_keeps_the_model_it_was_given():
    def model(t, k, a):
        return decay(t * stretch, k, a)

    data, stretch = simulate(), 1.0
    lazy = fit(model, data.chunk(row=2), "time", P0)
    stretch = 2.0
    assert_like_scipy(lazy.isel(row=0, column=0), decay, TIME, data[0, :, 0], [1, 4])


@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        ({"data": np.ones((3, 16))}, TypeError, "DataArray"),
        ({"dim": "t"}, ValueError, "'t' is not one of 'row', 'time'"),
        ({"dim": "column"}, ValueError, "no coordinate 'column'"),
        ({"data": simulate().rename(run="status")}, ValueError, "'status'"),
        (
            {"data": simulate().assign_coords(time=np.arange(16).astype("M8[s]"))},
            TypeError,
            "dates",
        ),
        ({"sigma": simulate().sortby("row", ascending=False)}, ValueError, "sigma does not line"),
        ({"sigma": np.ones((30, 16))}, TypeError, "sigma must be a DataArray"),
        ({"mask": np.ones((6, 5), bool)}, TypeError, "mask must be a DataArray"),
        ({"mask": simulate() > 0}, ValueError, "mask has dimensions"),
        ({"p0": {"k": 1, "b": 1}}, ValueError, "'b'"),
        ({"extra": "colour"}, ValueError, "extra"),
        ({"history": True}, TypeError, "history"),
        ({"shared": "a"}, ValueError, "shared"),
    ],
)
def test_a_wrong_call_is_refused_before_any_fit(change, kind, words):
    call = {"model": decay, "data": simulate().chunk(row=2), "dim": "time", "p0": P0}
    with pytest.raises(kind, match=words):
        fit(**call | change)


@pytest.mark.long
def test_a_cluster_that_loses_a_worker_writes_the_same_result(tmp_path):
    data = simulate(24, 5)
    expected = fit(decay, data, "time", P0)
    source, store, file = (tmp_path / name for name in ("in.zarr", "out.zarr", "out.nc"))
    data.chunk(row=2).to_dataset(name="signal").to_zarr(source, consolidated=False)
    lost, parent = tmp_path / "lost", os.getpid()

    def read(block):
        """The first worker that comes here with some results written dies without a word."""
        assert os.getpid() != parent
        if any(store.glob("params/c/*")):
            with contextlib.suppress(FileExistsError):
                lost.touch(exist_ok=False)
                os._exit(1)
        return block

    with (
        dask.config.set({"temporary-directory": str(tmp_path)}),
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        Client(cluster) as client,
    ):  # fmt: skip
        before = set(client.run(os.getpid).values())
        signal = xr.open_zarr(source, consolidated=False).signal
        fit(decay, signal.chunk(row=8), "time", P0).to_netcdf(file, engine="h5netcdf")
        result = fit(decay, signal.map_blocks(read, template=signal), "time", P0)
        result.to_zarr(store, consolidated=False)
        alive = {process.pid for process in multiprocessing.active_children()}
        assert len(before) == 2 and len(before & alive) == 1
    for found in (xr.open_zarr(store, consolidated=False), xr.load_dataset(file)):
        xr.testing.assert_allclose(found.compute(), expected, rtol=1e-12)
        assert_array_equal(found.status.flag_values, list(lsq.Status))
