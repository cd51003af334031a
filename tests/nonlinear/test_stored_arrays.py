"""Starts and data as tables and files hold them."""

import types
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from scipy.io import netcdf_file

import jaxlsq as lsq

X = np.linspace(0.1, 5, 40)
Y = 6 * np.exp(-0.7 * X)


def decay(x, a, k):
    return a * np.exp(-k * x)


ROW = pd.DataFrame({"sample": ["s1"], "a": [5.0], "k": [0.6]}).iloc[0]


@pytest.mark.parametrize(
    "start",
    [ROW[1:], ROW[1:].to_numpy(), pd.array([5, 0.6]), [Decimal(5), 0.6], np.array([5, 0.6], ">f8")],
    ids=["row", "objects", "nullable", "decimal", "big-endian"],
)
def test_a_start_is_fitted_whatever_its_type(start):
    fit = lsq.fit(lambda x, p, c: decay(x, *p) + c, X, Y + 1, {"p": start, "c": 0})
    np.testing.assert_allclose(fit.values, [6, 0.7, 1])


def test_objects_within_a_tree_are_fitted_or_refused():
    def residual(p):
        return decay(X, *p[0]) + p[1] - Y - 1

    np.testing.assert_allclose(
        lsq.least_squares(residual, (ROW[1:].to_numpy(), 0.0)).values, [6, 0.7, 1]
    )
    with pytest.raises(TypeError, match="p0 must be a rectangular array of numbers"):
        lsq.least_squares(residual, (ROW[:2].to_numpy(), 0.0))


def test_whole_defaults_are_a_start_only_if_nothing_else_is():
    fit = lsq.fit(lambda x, a=5, k=1, verbose=False: decay(x, a, k), X, Y)
    assert fit.params == pytest.approx({"a": 6, "k": 0.7})
    fit = lsq.fit(lambda x, a, k=1.0, order=1: decay(x**order, a, k), X, Y)
    assert fit.params == pytest.approx({"a": 6, "k": 0.7})


def test_big_endian_arrays():
    ones, y = np.ones(40, ">f8"), Y.astype(">f8")
    records = np.ones(40, [("gain", ">f4"), ("name", "S2")])
    table = types.ModuleType("table")
    table.gain, table.order = ones, np.arange(40, dtype=">i4")

    class Detector:
        gain = ones

        def __call__(self, x, a, k):
            return np.where(x < 9, self.gain * decay(x, a, k), self.gain)

    for fit in (
        lsq.fit(lambda x, a, k: decay(x, a, k) * ones, X.astype(">f8"), y, [5, 0.6]),
        lsq.fit(lambda x, a, k: decay(x, a, k) * records["gain"], X, Y, [5, 0.6]),
        lsq.fit(lambda x, a, k: decay(x, a, k)[table.order] * table.gain, X, Y, [5, 0.6]),
        lsq.fit(Detector(), X, Y, [5, 0.6]),
        lsq.least_squares(lambda p, y: decay(X, *p) - y, [5, 0.6], (y,)),
        lsq.fit_many(decay, X, np.stack([y] * 3), {"k": 0.6}, fixed={"a": 6 * ones[:3]})[0],
        lsq.fit_many(decay, X, np.stack([y] * 3), {"k": 0.6}, fixed={"a": np.full(3, 6, ">i2")})[0],
    ):
        np.testing.assert_allclose(fit.values, [6, 0.7])


def assert_left_out(stored, count):
    fits = lsq.fit_many(decay, X, stored, [5, 0.6])
    assert (fits.n_obs == 40 - count).all()
    np.testing.assert_allclose(fits.values, [[6, 0.7]] * 2, rtol=1e-3)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    "encoding",
    [{}, {"_FillValue": -9999.0}, {"dtype": "int16", "scale_factor": 0.001, "_FillValue": 0}],
    ids=["plain", "float", "packed"],
)
def test_gaps_in_zarr_from_xarray(zarr_format, encoding):
    xr, zarr = pytest.importorskip("xarray"), pytest.importorskip("zarr")
    ys, store = np.where(np.arange(40) == 10, np.nan, [Y, Y]), zarr.storage.MemoryStore()
    xr.Dataset({"v": (("i", "t"), ys)}).to_zarr(
        store, zarr_format=zarr_format, encoding={"v": encoding}, consolidated=False
    )
    assert_left_out(zarr.open(store, mode="r")["v"], 1)


def test_what_was_never_written_is_a_gap_but_zeros_are_data(tmp_path):
    h5py, zarr = pytest.importorskip("h5py"), pytest.importorskip("zarr")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for stored in (
            zarr.full((2, 40), -9999.0),
            file.create_dataset("v", (2, 40), float, fillvalue=1e20),
        ):
            stored[:, :30] = [Y[:30]] * 2
            assert_left_out(stored, 10)
    assert (
        lsq.fit_many(decay, X, zarr.array(np.array([Y, Y]).round()), [5, 0.6]).n_obs == 40
    ).all()


@pytest.mark.parametrize(
    "limits",
    [
        {"valid_range": np.array([0, 32000], "i2")},
        {"valid_min": np.int16(0), "valid_max": np.int16(32000)},
        {"valid_range": [0.0, 32.0]},
    ],
)
def test_values_outside_the_valid_range_are_gaps(limits, tmp_path):
    packed = np.round([Y * 1000] * 2).astype("i2")
    packed[:, 10], packed[:, 20] = 32767, -5
    with pytest.importorskip("h5py").File(tmp_path / "a.h5", "w") as file:
        stored = file.create_dataset("v", data=packed)
        stored.attrs.update(scale_factor=0.001, **limits)
        assert_left_out(stored, 2)


@pytest.mark.parametrize(
    ("fill", "dtype", "meaning"),
    [
        *[(1, "f8", "data"), (1, "u1", "data"), (2, "u1", "doubt"), (-1, "i2", "doubt")],
        *[(-999, "f4", "gap"), (-32767, "i2", "gap"), (255, "u1", "gap"), (9.97e36, "f4", "gap")],
    ],
)
def test_only_a_marker_is_left_out_unasked(fill, dtype, meaning):
    stored = pytest.importorskip("zarr").full(40, fill, dtype=dtype)
    stored[:30] = np.arange(10, 40)
    if meaning == "doubt":
        with pytest.raises(ValueError, match="may be data or a place never written"):
            lsq.ols(X, stored)
        stored.attrs["missing_value"] = fill
    assert lsq.ols(X, stored, missing="omit").n_obs == (40 if meaning == "data" else 30)


@pytest.mark.parametrize("gap", [np.ma.masked, pd.NA], ids=["masked", "NA"])
def test_gaps_among_objects(gap):
    ys = np.array([Y, Y], object)
    ys[0, 3] = ys[1, 7] = gap
    assert_left_out(ys, 1)


def test_masks_of_records_and_of_clusters():
    table = np.ma.array(np.array([*zip(X, 2 * X, strict=True)], [("x", float), ("y", float)]))
    table[3] = (1, 99)
    table["y"][3] = np.ma.masked
    fit = lsq.ols("y ~ x", table, missing="omit")
    np.testing.assert_allclose(fit.values, [0, 2], atol=1e-12)
    with pytest.raises(ValueError, match="groups is missing"):
        lsq.ols(X, Y, cov="cluster", groups=np.ma.masked_equal(np.arange(40) % 5, 4))


def test_netcdf_is_decoded_whatever_its_switches(tmp_path):
    with pytest.importorskip("netCDF4").Dataset(tmp_path / "a.nc", "w") as file:
        axes = file.createDimension("i", 2), file.createDimension("t", 40)
        stored = file.createVariable("v", "i4", axes, fill_value=-1)
        stored.scale_factor = 1e-6
        stored[:, :30] = [Y[:30]] * 2
        stored.set_auto_maskandscale(False)
        assert_left_out(stored, 10)
        assert stored[0, -1] == -1


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_what_netcdf_never_wrote_is_a_gap_in_xarray_too(dtype):
    xr, by_name = pytest.importorskip("xarray"), pytest.importorskip("jaxlsq.xarray")
    # As `open_dataset` shows a variable that has no `_FillValue`.
    ys = np.where(X < X[30], [Y, Y], 9.969209968386869e36).astype(dtype)
    opened = xr.DataArray(ys, dims=("i", "t"))
    assert_left_out(opened, 10)
    assert lsq.fit(decay, X, opened[0], [5, 0.6]).n_obs == 30
    assert (by_name.fit(decay, opened, "t", [5, 0.6], x=X).n_obs == 30).all()


@pytest.mark.parametrize("decodes", [False, True])
def test_scipys_netcdf_is_decoded(tmp_path, decodes):
    with netcdf_file(tmp_path / "a.nc", "w") as file:
        file.createDimension("i", 2), file.createDimension("t", 40)
        packed, bare = (file.createVariable(kind, kind, ("i", "t")) for kind in "id")
        packed.scale_factor, packed._FillValue = 1e-6, -1
        packed[:] = np.where(X < X[30], np.round(Y * 1e6), -1)
        bare[:] = np.where(X < X[30], Y, 9.969209968386869e36)
        file.createVariable("t", "d", ("t",))[:] = X
    with netcdf_file(tmp_path / "a.nc", mmap=False, maskandscale=decodes) as file:
        assert_left_out(file.variables["i"], 10)
        assert_left_out(file.variables["d"], 10)
        np.testing.assert_allclose(lsq.fit(decay, file.variables["t"], Y).values, [6, 0.7])


def test_a_column_may_be_a_list_from_a_masked_array():
    y = np.ma.array(np.where(X < 4, 2 * X, 0), mask=X >= 4)
    fit = lsq.ols("y ~ x", {"y": list(y), "x": X}, missing="omit")
    np.testing.assert_allclose(fit.values, [0, 2], atol=1e-12)
