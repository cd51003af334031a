"""What is fitted is what was written and handed over. All data are simulated."""

import datetime
import subprocess
import sys
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import jaxlsq as lsq
from jaxlsq import scipy as adapter
from tests.nonlinear.common import P0, X, assert_agrees, curves, numpy_decay, scipy_fit

START = [*P0.values()]


def noise(size, shape):
    return np.random.default_rng(0).normal(0, size, shape)


# The model


def test_an_operation_in_place_is_kept():
    efficiency = np.linspace(0.4, 0.8, 32)

    def detect(y):
        y *= efficiency

    def model(x, a, g):
        y = a / (1 + (x / g) ** 2)
        detect(y)
        return y

    y = model(X, 10, 2) + noise(0.05, 32)
    best = optimize.curve_fit(model, X, y, [8, 1], xtol=1e-14, ftol=1e-14)[0]
    np.testing.assert_allclose(lsq.fit(model, X, y, [8, 1]).values, best, rtol=1e-6)


def test_an_index_past_the_end_is_an_error():
    with pytest.raises(IndexError):
        lsq.fit(lambda x, p: p[0] + p[1] * x + p[2] * x**2, X, 1 + X**2, {"p": np.ones(2)})
    fit = lsq.fit(lambda x, a: a * (x - x[20]), X, X - X[20], [2])
    with pytest.raises(IndexError):
        fit.predict(X[:5])


def test_rules_from_one_line_of_source_are_told_apart():
    def make(factor):
        exp = jax.custom_jvp(lambda u: jnp.exp(u))
        exp.defjvp(lambda u, du: (jnp.exp(u[0]), factor * jnp.exp(u[0]) * du[0]))
        return lambda x, a, k, c: a * exp(-k * x) + c

    lsq.fit(make(2.0), X, curves(), P0, check=False)
    assert_agrees(lsq.fit(make(1.0), X, curves(), P0), scipy_fit(curves()))


# Filler


def table_of(model, lengths, *truth):
    times = [np.linspace(0, 5, n) for n in lengths]
    rows = ({"g": len(t), "t": t, "y": model(t, *truth) + noise(0.02, len(t))} for t in times)
    return pd.concat(map(pd.DataFrame, rows), ignore_index=True)


@pytest.mark.parametrize("shared", [None, "k"])
def test_groups_keep_their_lengths(shared):
    def model(t, a, k, drift):
        return a * np.exp(-k * t) + drift * np.linspace(0, 1, len(t))

    table = table_of(model, (20, 40, 80), 10, 1, 3)
    fits = lsq.fit_groups(model, table, [8, 1, 1], x="t", y="y", by="g", shared=shared)
    np.testing.assert_allclose(fits.params["drift"], 3, atol=0.05)


def test_a_model_sees_only_the_x_that_was_given():
    import equinox

    def model(t, a, k):
        return a * jnp.exp(-k * equinox.error_if(t, (jnp.diff(t) <= 0).any(), "time stands still"))

    table = table_of(lambda t: 3 * np.exp(-t), (9, 9, 12)).assign(g=np.repeat([*"abc"], (9, 9, 12)))
    fits = lsq.fit_groups(model, table, [1, 2], x="t", y="y", by="g")
    np.testing.assert_allclose(fits.params["k"], 1, atol=0.05)


@pytest.mark.long
def test_two_long_rows_are_not_padded():
    x = np.linspace(0, 5, 200_000)
    y = np.stack([2 * x, 3 * x])
    tracemalloc.start()
    fit = lsq.fit(lambda x, a, b: np.stack([a * x, b * x]), x, y, [1, 1], backend="xla")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(fit.values, [2, 3])
    assert peak < 12 * y.nbytes


# Which axis


def test_as_many_curves_as_points():
    def model(x, a, k, bump):
        return a * np.exp(-k * x) + bump

    bump, start = 20 * np.exp(-((X - 2) ** 2)), {"a": 80, "k": 1}
    with pytest.raises(ValueError, match=r"fixed\['bump'\].*per_fit.*common"):
        lsq.fit_many(model, X, curves(32), start, fixed={"bump": bump})
    for mark, added in (lsq.common, bump), (lsq.per_fit, bump[:, None]):
        y = np.broadcast_to(model(X, 100, 1.2, added), (32, 32))
        fits = lsq.fit_many(model, X, y, start, fixed={"bump": mark(bump)})
        np.testing.assert_allclose(fits.params["k"], 1.2, rtol=1e-6)


def test_a_noise_map_on_a_cube():
    x, sigma = X[:5], np.linspace(0.1, 3, 25).reshape(5, 5)
    y, known = curves(5, 5, x=x, noise=0.1), {"absolute_sigma": True}
    with pytest.raises(ValueError, match=r"sigma.*per_fit"):
        lsq.fit_many(numpy_decay, x, y, P0, sigma=sigma)
    fits = lsq.fit_many(numpy_decay, x, y, P0, sigma=lsq.per_fit(sigma), **known)
    expected = scipy_fit(y[1, 3], x, sigma=np.full(5, sigma[1, 3]), **known)
    assert_agrees(fits[1, 3], expected, 1e-3)


def test_marks_are_checked_and_work_for_x_and_bounds():
    xs = X * np.array([[1], [0.5], [2]])
    low = lsq.per_fit(np.array([0, 0, 7.0]))
    fits = lsq.fit_many(
        numpy_decay,
        lsq.per_fit(xs),
        numpy_decay(xs, 100, 1.2, 5),
        [80, 1, 8],
        bounds={"c": (low, 9)},
    )
    np.testing.assert_allclose(fits.params["c"], [5, 5, 7], rtol=1e-6)
    with pytest.raises(ValueError, match="marked per_fit"):
        lsq.fit_many(numpy_decay, X, curves(3), P0 | {"a": lsq.per_fit(np.ones(4))})


def test_sigma_goes_with_the_output_of_its_name():
    y = {"v": 2 * X**2 + noise(1, 32), "u": 2 * X + noise(0.01, 32)}

    def fit(sigma):
        return lsq.fit(
            lambda x, a: {"u": a * x, "v": a * x**2}, X, y, [1], sigma=sigma, absolute_sigma=True
        )

    expected = np.sum(X**4 + (X / 0.01) ** 2) ** -0.5
    assert fit({"v": 1.0, "u": 0.01}).errors[0] == pytest.approx(expected)
    for unclear in (1.0, 0.01), {"V": 1.0, "u": 0.01}:
        with pytest.raises((TypeError, ValueError), match="sigma"):
            fit(unclear)


# What an array carries

ENTRIES = {
    "fit": lambda x, y: lsq.fit(numpy_decay, x, y, P0).values,
    "fit_many": lambda x, y: lsq.fit_many(numpy_decay, x, y[None], P0).values[0],
    "fit_groups": lambda x, y: lsq.fit_groups(
        numpy_decay, {"x": x, "y": y, "g": np.zeros(32)}, P0, x="x", y="y", by="g"
    ).values[0],
    "curve_fit": lambda x, y: adapter.curve_fit(numpy_decay, x, y, START)[0],
    "ols": lambda x, y: lsq.ols(x, y).values,
}


@pytest.mark.parametrize("entry", ENTRIES)
def test_units_are_refused(entry):
    import astropy.units
    import pint

    for unit in astropy.units.mV, pint.Unit("mV"):
        for x, y in (X * unit, curves()), (X, curves() * unit):
            with pytest.raises(TypeError, match="unit"):
                ENTRIES[entry](x, y)


@pytest.mark.parametrize("entry", ENTRIES)
def test_masks_and_packing_are_honoured(entry, tmp_path):
    import astropy.table
    import astropy.utils.masked
    import dask.array
    import h5py
    import zarr

    packed, bad = np.round(100 * curves()).astype("i2"), np.arange(32) == 3
    y = np.where(bad, -999, packed / 100)
    packed[bad], packing = -9999, {"scale_factor": 0.01, "_FillValue": -9999}
    forms = [
        astropy.utils.masked.Masked(y, bad),
        astropy.table.MaskedColumn(y, mask=bad),
        dask.array.from_array(np.ma.array(y, mask=bad), chunks=8, asarray=False),
    ]
    if entry == "ols":
        expected = np.polyfit(X[~bad], y[~bad], 1)[::-1]
    else:
        expected = scipy_fit(y[~bad], X[~bad])[0]
    with h5py.File(tmp_path / "y.h5", "w") as file:
        file["y"] = stored = packed[None] if entry == "fit_many" else packed
        for on_disk in file["y"], zarr.array(stored):
            on_disk.attrs.update(packing)
            if entry == "fit_many":
                found = lsq.fit_many(numpy_decay, X, on_disk, P0).values[0]
                np.testing.assert_allclose(found, expected, rtol=1e-3)
            else:
                forms.append(on_disk)
        for form in forms:
            np.testing.assert_allclose(ENTRIES[entry](X, form), expected, rtol=1e-3)


def test_coordinates_in_another_order_are_refused():
    import xarray

    y = xarray.DataArray(curves(), {"t": X})
    with pytest.raises(ValueError, match="coordinate 't'"):
        lsq.fit(numpy_decay, y.t, y.sortby("t", ascending=False), P0)
    cube = xarray.DataArray(curves(32), dims=("pixel", "t"))
    with pytest.raises(ValueError, match="another order"):
        lsq.fit_many(numpy_decay, X, cube, P0, sigma=abs(cube.T))


def test_categories_that_are_numbers_and_dates_that_are_objects():
    table = pd.DataFrame({"n": pd.Categorical([4, 6, 8] * 2), "y": [27, 19, 14, 25, 21, 16.0]})
    fit = lsq.ols("y ~ n", table)
    np.testing.assert_allclose(fit.predict({"n": [4, 6, 8]}), [26, 20, 15])
    with pytest.raises(ValueError, match="5"):
        fit.predict({"n": [5]})
    with pytest.raises((TypeError, ValueError), match="date"):
        lsq.ols("y ~ n", table.assign(n=[datetime.date(2021, 3, d) for d in (1, 2, 3) * 2]))


# A result does not change


def test_a_result_outlives_changes_to_its_inputs():
    class Settings:
        order = 2

    x, sigma = np.linspace(1, 3, 30), np.linspace(1, 2, 30)
    y = 2 * (x + 1) ** 2 + noise(0.1, 30)
    fit, twin = (
        lsq.fit(lambda x, a, b: a * (x + b) ** Settings.order, x, y, [1, 1], sigma=sigma)
        for _ in range(2)
    )
    before = twin.r2, twin.residuals
    Settings.order, sigma[:5], y[0], x[1] = 3, 50, 0, 0
    np.testing.assert_equal((fit.r2, fit.residuals), before)
    with pytest.raises(RuntimeError, match="has changed"):
        fit.predict(2.0)


def test_a_file_that_has_changed_is_noticed(tmp_path):
    np.save(path := tmp_path / "curves.npy", y := curves(140_000))
    fits = lsq.fit_many(numpy_decay, X, np.load(path, mmap_mode="r"), P0)
    np.load(path, mmap_mode="r+")[70_000, 5] += 1
    assert fits.r2[0] == pytest.approx(lsq.fit(numpy_decay, X, y[0], P0).r2)
    with pytest.raises((RuntimeError, ValueError), match="changed"):
        _ = fits.residuals


def test_one_changed_cell_of_a_large_design_is_noticed():
    design = noise(1, (300_000, 8))
    fit = lsq.ols(design, design.sum(1))
    design[1234, 2] = 0
    with pytest.raises((RuntimeError, ValueError), match="changed"):
        _ = fit.residuals


# Limits


def test_a_formula_that_would_explode_is_refused():
    table = pd.DataFrame({"y": noise(1, 30_000), "id": [f"s{i}" for i in range(30_000)]})
    with pytest.raises(ValueError, match=r"30,00\d columns.*id"):
        lsq.ols("y ~ .", table)
    table = pd.DataFrame(noise(1, (30, 23)), columns=[f"c{i}" for i in range(23)])
    with pytest.raises(ValueError, match="4,194,303 terms"):
        lsq.ols("c22 ~ " + "*".join(table.columns[:22]), table)


FORK = """
import multiprocessing, numpy as np, jaxlsq as lsq
def work(slope):
    return lsq.fit(lambda x, a: a * x, np.arange(9.0), slope * np.arange(9.0), [1]).values[0]
work(1)
with multiprocessing.get_context("fork").Pool(1) as pool:
    pool.map(work, [2])
"""


@pytest.mark.long
@pytest.mark.skipif(sys.platform == "win32", reason="There is no fork.")
def test_a_forked_pool_fails_at_once():
    done = subprocess.run([sys.executable, "-c", FORK], capture_output=True, text=True, timeout=120)
    assert "forked after a fit" in done.stderr


def test_scipys_empty_kwargs_and_small_maxfev():
    y = curves()
    found = adapter.least_squares(lambda p: numpy_decay(X, *p) - y, START, kwargs={})
    np.testing.assert_allclose(found.x, scipy_fit(y)[0])
    needed = optimize.least_squares(lambda p: numpy_decay(X, *p) - y, START).nfev
    values = adapter.curve_fit(numpy_decay, X, y, START, maxfev=needed + 1)[0]
    np.testing.assert_allclose(values, found.x, rtol=1e-5)
