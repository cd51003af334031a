"""Small made-up inputs on which other tools return a confident wrong number."""

import json
import warnings
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxlsq as lsq
from benchmarks.datasets import numpy_model
from tests.nonlinear import common

CASES = json.loads((Path(__file__).parents[1] / "curves.json").read_text())
HELD_ERRORS = {
    "optimum_on_bound": [0.162239, 0.022490, np.nan],  # SciPy's, from all three columns
    "equal_bounds_fix_parameter": [0.026377, 0.004922, 0],
    "as_many_points_as_parameters": [np.nan, np.nan],
}
ALSO_IN_BATCHES = {
    "timestamp_line", "hill_zero_dose", "logistic_tail_overflow", "redundant_scale_and_shift",
    "calendar_year_growth", "optimum_on_bound", "very_wide_bounds", "sigma_six_decades",
}  # fmt: skip

i = np.arange(12.0)
e = np.array([3, -1, 4, -1, -5, 9, -2, 6, -5, 3, -5, -8]) / 100
yd = 5 * np.exp(-0.3 * i) + e
BASE = [5.0249827484, 0.3010248439]


def model(x, a, k):
    return a * np.exp(-k * x)


def check(case, fit):
    expect = case["expect"]
    assert fit.converged
    assert fit.sse == pytest.approx(expect["sse"], rel=1e-5, abs=1e-25)
    blind = [name for name, known in fit.identified.items() if not known]
    assert blind == expect.get("unidentifiable", [])
    assert all(np.isinf(fit.stderr[name]) == (name in blind) for name in fit.names)
    errors = expect.get("stderr") or {}
    held = dict(zip(fit.names, np.nan_to_num(HELD_ERRORS.get(case["name"], [])), strict=False))
    for name, value in expect.get("params", {}).items():
        assert fit.params[name] == pytest.approx(value, rel=1e-12, abs=0.01 * (held | errors)[name])
    for name, error in errors.items():
        assert fit.stderr[name] == pytest.approx(error, rel=1e-3, abs=0)
    if case["name"] in HELD_ERRORS:
        np.testing.assert_allclose(fit.errors, HELD_ERRORS[case["name"]], rtol=1e-3)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_curves(case):
    function = numpy_model(case["model"], case["p0"])
    x, y = (np.array(case[key], case.get("dtype", float)) for key in "xy")
    options = {"sigma": case.get("sigma"), "bounds": case.get("bounds")}
    with warnings.catch_warnings(record=True, action="always") as caught:
        check(case, lsq.fit(function, x, y, case["p0"], **options))
    blind = case["expect"].get("unidentifiable")
    assert [", ".join(blind) in str(w.message) for w in caught] == ([True] if blind else [])
    if case["name"] in ALSO_IN_BATCHES:
        check(case, lsq.fit_many(function, x, np.stack([y, y]), case["p0"], **options)[1])


def test_y_is_never_broadcast():
    with pytest.raises(ValueError, match=r"\(12, 1\).*\(12,\)"):
        lsq.fit(model, i, yd[:, None], (4, 0.2))


def test_masked_entries_are_omitted():
    y, x = np.ma.masked_array(yd.copy(), i == 4), np.ma.masked_array(i.copy(), i == 4)
    y.data[4] = x.data[4] = -999
    for fit in (lsq.fit(model, i, y, (4, 0.2)), lsq.fit(model, x, yd, (4, 0.2))):
        np.testing.assert_allclose(fit.values, [5.0225353993, 0.2992448166], rtol=1e-9)
        assert fit.n_obs == 11


def test_pandas_is_never_paired_across_indexes():
    shuffled = pd.Series(yd).sort_values()
    with pytest.raises(ValueError, match="different pandas indexes"):
        lsq.fit(model, pd.Series(i), shuffled, (4, 0.2))
    with pytest.raises(ValueError, match="different pandas indexes"):
        lsq.fit(model, i, pd.Series(yd), (4, 0.2), sigma=shuffled.abs())
    with pytest.raises(ValueError, match="different pandas indexes"):
        lsq.fit_many(model, pd.Series(i), pd.DataFrame([shuffled, shuffled]), (4, 0.2))
    with pytest.raises(ValueError, match="different pandas indexes"):
        lsq.fit_many(model, i, pd.DataFrame([yd, yd]), {"a": pd.Series([4, 5], [1, 0]), "k": 0.2})
    fit = lsq.fit(model, pd.Series(i)[shuffled.index], shuffled, pd.Series({"k": 0.2, "a": 4}))
    np.testing.assert_allclose(fit.values, BASE, rtol=1e-9)


def test_complex_data():
    def impedance(x, r, t):
        return r / (1 + 1j * x * t)

    y = impedance(i, 5, 0.4) + e + 1j * e[::-1]
    for fit in (
        lsq.fit(impedance, i, y, (4, 0.2)),
        lsq.fit_many(impedance, i, [y, y], (4, 0.2))[1],
    ):
        np.testing.assert_allclose(fit.values, [5.017553, 0.402642], rtol=2e-5)
        np.testing.assert_allclose(fit.errors, [0.0328827, 0.0043420], rtol=1e-4)
        np.testing.assert_allclose(fit.residuals, y - impedance(i, *fit.values), atol=1e-12)
    with pytest.raises(ValueError, match="returns complex values, but y is real"):
        lsq.fit(impedance, i, y.real, (4, 0.2))


@pytest.mark.parametrize("bad", [0, np.nan, -1])
def test_bad_sigma_names_its_row(bad):
    with pytest.raises(ValueError, match=r"sigma must be positive.*row 2"):
        lsq.fit(model, i, yd, (4, 0.2), sigma=np.where(i == 2, bad, 0.05))


def test_model_that_is_nan_at_the_start():
    with pytest.raises(lsq.ConvergenceError, match="NON_FINITE") as caught:
        lsq.fit(lambda x, a, b: a * np.log(x - b), i, 2 + 0.5 * i + e, (1, 0.5))
    assert np.isnan(caught.value.fit.values).all()
    assert caught.value.fit.last_params == {"a": 1, "b": 0.5}


def test_sigma_and_weights_mean_one_thing_each():
    sigma = 0.02 * (1 + i)
    for options in ({"sigma": sigma}, {"weights": sigma**-2}):
        fit = lsq.fit(model, i, yd, (4, 0.2), **options)
        np.testing.assert_allclose(fit.values, [5.0276817, 0.3019685], rtol=1e-6)
        np.testing.assert_allclose(fit.errors, [0.0086746, 0.0026677], rtol=1e-4)
    fit = lsq.fit(model, i, yd, (4, 0.2), sigma=sigma, absolute_sigma=True)
    np.testing.assert_allclose(fit.errors, [0.0195318, 0.0060066], rtol=1e-4)
    assert "absolute" in fit.summary()
    with pytest.raises(ValueError, match="absolute_sigma=True needs sigma"):
        lsq.fit(model, i, yd, (4, 0.2), absolute_sigma=True)


@pytest.mark.filterwarnings("ignore::jaxlsq.UndeterminedWarning")
@pytest.mark.parametrize("origin", [100, 400, 4000])
def test_flat_start_is_no_answer(origin):
    fit = lsq.fit(model, origin + 100 * i, yd, check=False)
    right = fit.params["k"] == pytest.approx(BASE[1] / 100, rel=1e-6)
    assert right or not (fit.converged and all(fit.identified.values()))


def test_one_bad_row_in_a_batch():
    ys = np.stack([yd, np.where(i == 3, np.inf, yd), 2 * yd])
    fit = lsq.fit_many(model, i, ys, (4, 0.2))
    assert fit.status.tolist() == [0, lsq.Status.NON_FINITE, 0]
    np.testing.assert_allclose(fit.values, [BASE, [np.nan] * 2, np.multiply(BASE, [2, 1])], 1e-4)
    assert np.isnan([fit.sse[1], fit.r2[1], *fit.errors[1]]).all()


def test_timestamps_survive_32_bit_mode():
    stamps = 1_760_000_000_000 + i.astype(np.int64)
    fit = lsq.fit(lambda t, a, k: a * jnp.exp(-k * (t - 1.76e12)), stamps, yd, (4, 0.2))
    np.testing.assert_allclose(fit.values, BASE, rtol=1e-9)
    assert jnp.ones(1).dtype == jnp.float32


@pytest.mark.parametrize(("dtype", "unit"), [("float64", 1e-160), ("float32", 1e-21)])
def test_data_too_small_to_square_never_look_fitted(dtype, unit):
    ys = common.curves(2) * [[1], [unit]]
    start = common.P0 | {"a": np.array([80, 80 * unit]), "c": 0}
    fit = lsq.fit_many(common.decay, common.X, ys, start, dtype=dtype)
    assert list(fit.status) == [lsq.Status.CONVERGED, lsq.Status.NON_FINITE]
    with pytest.raises(lsq.ConvergenceError, match="change the data's units"):
        lsq.ols(common.X, 1e-200 * ys[0])
