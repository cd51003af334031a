"""Options that meet: each pair here is tested against the fit that it should equal."""

import datetime

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import jaxlsq as lsq
from tests.nonlinear.common import P0, X, curves, decay_jacobian, numpy_decay

KNOWN = {"sigma": 2.0, "absolute_sigma": True}
TEXT = "a*exp(-k*x) + c"


def parabola(x, c):
    return c[0] + c[1] * x + c[2] * x**2


def test_a_tied_entry_has_no_prior():
    ys = parabola(X, [1, 2, 1]) + np.random.default_rng(0).normal(0, 2, (2, len(X)))
    options = {"p0": {"c": np.ones(3)}, "tied": {"c[1]": "2*c[0]"}, **KNOWN}
    pooled = lsq.fit(parabola, np.tile(X, 2), ys.ravel(), **options)
    second = lsq.fit(parabola, X, ys[1], priors=lsq.fit(parabola, X, ys[0], **options), **options)
    np.testing.assert_allclose([second.values, second.errors], [pooled.values, pooled.errors])
    whole = lsq.fit(parabola, X, ys[1], priors={"c": ([1, 2, 1], 0.1)}, **options)
    each = lsq.fit(parabola, X, ys[1], priors={"c[0]": (1, 0.1), "c[2]": (1, 0.1)}, **options)
    assert whole.cost == pytest.approx(each.cost)


def test_a_fixed_entry_keeps_to_its_bounds():
    with pytest.raises(ValueError, match="outside its bounds"):
        lsq.fit(parabola, X, X, {"c": np.ones(3)}, fixed={"c[1]": 2}, bounds={"c[1]": (0, 1)})


def test_an_earlier_batch_is_paired_by_its_labels():
    table = pd.DataFrame(curves(3), index=[*"abc"])
    first = lsq.fit_many(numpy_decay, X, table, P0, **KNOWN)
    second = lsq.fit_many(numpy_decay, X, table, P0, priors=first, **KNOWN)
    np.testing.assert_allclose(second.errors, first.errors / 2**0.5, rtol=1e-3)
    with pytest.raises(ValueError, match="different pandas indexes"):
        lsq.fit_many(numpy_decay, X, table[::-1], P0, priors=first, **KNOWN)


def test_an_earlier_dataset_is_a_prior():
    cube = xr.DataArray(curves(2, 3), {"u": [0, 1], "v": [0, 1, 2], "x": X})
    first = lsq.xarray.fit(numpy_decay, cube, "x", P0, extra=["cov"], **KNOWN)
    second = lsq.xarray.fit(numpy_decay, cube.T, "x", P0, priors=first, **KNOWN)
    xr.testing.assert_allclose(second.stderr.transpose("u", ...), first.stderr / 2**0.5, rtol=1e-3)


def test_a_masked_fit_needs_no_prior():
    priors = {"k": (np.array([1.2, np.nan]), 0.1)}
    fits = lsq.fit_many(numpy_decay, X, curves(2), P0, priors=priors, mask=[True, False], **KNOWN)
    assert [*fits.status] == [lsq.Status.CONVERGED, lsq.Status.MASKED]


def test_counts_with_a_prior_have_their_likelihood():
    counts = np.random.default_rng(0).poisson(numpy_decay(X, 100, 1.2, 5))
    fit = lsq.fit(numpy_decay, X, counts, P0, loss="poisson", priors={"k": (1, 0.1)})
    assert fit.loglik == pytest.approx(stats.poisson.logpmf(counts, fit.fitted).sum())
    assert "With priors on k" in str(fit)


@pytest.mark.long
@pytest.mark.parametrize("start", [P0, {"a": 120, "k": 1.5, "c": 8}])
def test_a_likelihood_with_a_corner_has_fisher_s_errors(start):
    x = np.linspace(0, 5, 200)
    y = numpy_decay(x, 100, 1.2, 5) + np.random.default_rng(0).laplace(0, 2, 200)
    fit = lsq.fit(numpy_decay, x, y, start, loss=lambda mean, y: abs(mean - y) / 2)
    slopes = decay_jacobian(x, *fit.values) / 2
    np.testing.assert_allclose(fit.cov, np.linalg.inv(slopes.T @ slopes), rtol=1e-5)


def test_a_rician_band_covers_where_there_is_no_signal():
    noise = np.random.default_rng(0).normal(0, 2, (len(X), 2)) @ [1, 1j]
    y = np.r_[abs(numpy_decay(X, 100, 1.2, 0) + noise)[:-1], 0]
    fit = lsq.fit(numpy_decay, X, y, P0, fixed={"c": 0}, loss=lsq.likelihoods.rician(2))
    (low,), (high,) = fit.band([20.0], kind="prediction")
    assert 0.93 < np.diff(stats.rayleigh.cdf([low, high], scale=2)) < 0.97
    assert np.isfinite(fit.aic)


def test_a_profile_closes_in_single_precision():
    counts = np.random.default_rng(0).poisson(numpy_decay(X, 1e6, 1, 1e4))
    fit = lsq.fit(numpy_decay, X, counts, [8e5, 0.8, 1e3], loss="poisson", dtype="float32")
    ends = fit.conf_int(method="profile")["k"]
    np.testing.assert_allclose(ends, fit.conf_int()["k"], 0, 0.2 * fit.stderr["k"])


def test_a_sigma_that_y_cannot_hold_is_refused_with_errors_in_x():
    with pytest.raises(ValueError, match="lost in the rounding of y"):
        lsq.fit(numpy_decay, X, curves(), P0, sigma=1e-5, sigma_x=0.1, dtype="float32")


def test_all_parameters_may_be_shared():
    fits = lsq.fit_many(numpy_decay, X, curves(2), P0, shared=[*P0])
    pooled = lsq.fit(numpy_decay, np.tile(X, 2), curves(2).ravel(), P0)
    np.testing.assert_allclose(
        [fits.values[1], fits.errors[1]], [pooled.values, pooled.errors], 1e-6
    )


def test_one_experiment_is_a_plain_fit():
    options = {"x": X[:20], "y": abs(curves()[:20]), "loss": lsq.likelihoods.rician(2)}
    joint = lsq.fit_joint({"only": lsq.Experiment(numpy_decay, **options)}, P0)
    np.testing.assert_allclose(joint.values, lsq.fit(numpy_decay, p0=P0, **options).values, 1e-7)


def test_a_small_precise_experiment_lends_its_few_degrees_of_freedom():
    rng, few, many = np.random.default_rng(0), np.linspace(0, 1, 5), np.linspace(0, 1, 200)
    y = 1 + 2 * few + rng.normal(0, 1e-3, 5)
    experiments = {
        "few": lsq.Experiment("a + b*x", few, y),
        "many": lsq.Experiment("c + b*x", many, 2 * many + rng.normal(size=200)),
    }
    joint, alone = lsq.fit_joint(experiments, dict.fromkeys("abc", 1)), lsq.ols(few, y).conf_int()
    for method in ("wald", "profile"):
        ends = joint.conf_int(method=method)
        np.testing.assert_allclose(np.diff(ends["b"]), np.diff(alone["x"]), 1e-3)
        assert np.diff(ends["c"]) / 2 / joint.stderr["c"] == pytest.approx(
            stats.t.isf(0.025, 199), 1e-3
        )


def table_of(*keys):
    """Groups of 32, 27, 22, ... points."""
    parts = [
        pd.DataFrame({"key": key, "x": X, "y": y, "run": np.arange(len(X)) // 4})[: 32 - 5 * i]
        for i, (key, y) in enumerate(zip(keys, curves(len(keys)), strict=True))
    ]
    return pd.concat(parts, ignore_index=True)


def test_ragged_groups_share_a_parameter_with_errors_in_x():
    options = {"x": "x", "y": "y", "by": "key", "sigma": 2, "shared": "k"}
    exact = lsq.fit_groups(numpy_decay, table_of(0, 1), P0, **options)
    nearly = lsq.fit_groups(numpy_decay, table_of(0, 1), P0, sigma_x=1e-6, **options)
    np.testing.assert_allclose(nearly.values, exact.values, 1e-5)


def test_a_group_of_one_cluster_has_no_errors_and_stops_nothing():
    table = table_of(0, 1).assign(run=lambda t: t.run * (1 - t.key))
    fits = lsq.fit_groups(
        numpy_decay, table, P0, x="x", y="y", by="key", cov="cluster", groups="run"
    )
    assert np.isfinite(fits.errors[0]).all() and np.isnan(fits.errors[1]).all()


@pytest.mark.parametrize(
    "keys",
    [
        [datetime.date(2020, 1, 1), datetime.date(2020, 1, 2)],
        pd.period_range("2020-01", periods=2, freq="M"),
        pd.interval_range(0, 2),
    ],
)
@pytest.mark.parametrize("data", [True, False])
def test_loaded_groups_answer_to_their_keys(keys, data, tmp_path):
    fits = lsq.fit_groups(TEXT, table_of(*keys), P0, x="x", y="y", by="key", shared="k")
    fits.save(tmp_path / "fits.lsq", data=data)
    again = lsq.load(tmp_path / "fits.lsq")
    assert again[keys[1]].conf_int() == fits[keys[1]].conf_int()
    assert again.shared.stderr == fits.shared.stderr


@pytest.mark.filterwarnings("ignore::jaxlsq.UndeterminedWarning")
def test_a_determined_sum_keeps_its_error_without_the_data(tmp_path):
    fit = lsq.fit("(a + b)*exp(-k*x)", X, curves(), [50, 50, 1])
    fit.save(tmp_path / "fit.lsq", data=False)
    errors = [
        r.derive(lambda p: p["a"] + p["b"]).stderr for r in (fit, lsq.load(tmp_path / "fit.lsq"))
    ]
    assert errors[0] == errors[1] < np.inf


def test_an_expression_that_is_given_to_load_is_checked(tmp_path):
    lsq.fit(numpy_decay, X, curves(), P0).save(tmp_path / "fit.lsq")
    assert lsq.load(tmp_path / "fit.lsq", TEXT).predict([0.0]) == pytest.approx(105, abs=4)
    with pytest.raises(ValueError, match="not the one that was fitted"):
        lsq.load(tmp_path / "fit.lsq", "a*exp(-k*x) - c")
