"""What a population's result gives, the ways in to it, and the calls that are refused."""

import json
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import jaxlsq as lsq
from jaxlsq.cli.main import main
from tests.population.common import TIMES, decay, decays

Y = decays(40)[0]
P0, OPTIONS = {"a": 8, "log_k": 0}, {"shared": "a", "random": "log_k"}
TABLE = pd.DataFrame({"id": np.arange(40).repeat(3), "t": np.tile(TIMES, 40), "y": Y.ravel()})


@pytest.fixture(scope="module")
def result():
    return lsq.fit_many(decay, TIMES, Y, P0, **OPTIONS)


def assert_same(values, result):
    np.testing.assert_array_less(abs(values - result.shared.values), 0.01 * result.shared.errors)


@pytest.mark.long
def test_one_answer_in_any_order_and_units_and_beside_curves_that_are_left_out(result):
    order = np.random.default_rng(0).permutation(40)
    y = np.r_[Y[order, ::-1] * 1e-9, np.full((1, 3), np.nan), np.ones((1, 3))]
    mask = np.arange(42) < 41
    other = lsq.fit_many(
        decay, TIMES[::-1] * 1e3, y, {"a": 1e-8, "log_k": -7}, mask=mask, **OPTIONS
    )
    assert_same((other.shared.values + np.array([0, np.log(1e3), 0])) * [1e9, 1, 1], result)
    assert [*other.status[40:]] == [lsq.Status.TOO_FEW_POINTS, lsq.Status.MASKED]
    np.testing.assert_allclose(other.errors[:40, 1], result.errors[order, 1], rtol=0.01)


def test_xarray_has_the_population(result):
    data = xr.DataArray(Y, {"t": TIMES}, ("id", "t"))
    found = lsq.xarray.fit(decay, data, "t", P0, **OPTIONS)
    assert [*found.shared_param.values] == ["a", "log_k", "sd(log_k)"]
    assert_same(found.shared_params.values, result)
    with pytest.raises(ValueError, match="all the curves at once"):
        lsq.xarray.fit(decay, data.chunk(id=10), "t", P0, **OPTIONS)


def test_the_command_reports_it(result, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("jaxlsq.cli.cache.switch_on", lambda: None)
    TABLE.to_csv(path := tmp_path / "curves.csv", index=False)
    call = ["fit", str(path), "y ~ a*exp(-exp(log_k)*t)", "--by", "id", "--shared", "a", "--json"]
    assert not main([*call, "--random", "log_k", "--start", "a=8,log_k=0,sd(log_k)=1"])
    rows = json.loads(capsys.readouterr().out)["population"]["parameters"]
    assert_same(np.array([row["estimate"] for row in rows]), result)


def test_the_bands_of_a_new_curve_hold_new_curves():
    shared = lsq.fit_many(decay, TIMES, decays(2000)[0], P0, **OPTIONS).shared
    a, log_k, sd = shared.values
    np.testing.assert_allclose(shared.predict(TIMES), decay(TIMES, a, log_k))
    expected = decay(TIMES, a, log_k + sd * stats.norm.ppf([[0.9], [0.1]]))
    np.testing.assert_allclose(shared.band(TIMES, 0.8, "curve"), expected, atol=0.03)
    (low, high), new = shared.band(TIMES, 0.9, "prediction"), decays(20_000, seed=1)[0]
    np.testing.assert_allclose([(new < low).mean(0), (new > high).mean(0)], 0.05, atol=0.012)
    low, high = shared.band([0.0])
    np.testing.assert_allclose((high - low) / 2, 1.96 * shared.stderr["a"], rtol=0.01)


def test_compare_uses_the_marginal_likelihood(result):
    pooled = lsq.fit(decay, TABLE.t.to_numpy(), Y.ravel(), P0)
    found = lsq.compare(pooled, result)
    np.testing.assert_allclose(found.lr[1], 2 * (result.shared.loglik - pooled.loglik))
    np.testing.assert_allclose(found.aic[1], 6 - 2 * result.shared.loglik)
    np.testing.assert_allclose(found.lr_pvalue[1], stats.chi2.sf(found.lr[1], 1))


@pytest.mark.long
@pytest.mark.parametrize(
    "options",
    [{"correlation": "ar1"}, {"sigma": 1.0, "absolute_sigma": True, "priors": {"a": (10, 5)}}],
)
def test_a_deviation_is_one_degree_of_freedom_under_any_noise(options):
    y = decays(40, sd=0.3)[0]
    pooled = lsq.fit_many(decay, TIMES, y, P0, shared=["a", "log_k"], **options)
    found = lsq.compare(pooled, lsq.fit_many(decay, TIMES, y, P0, **OPTIONS, **options))
    assert found.lr[1] > 1
    np.testing.assert_allclose(found.lr_pvalue[1], stats.chi2.sf(found.lr[1], 1))


def test_a_curves_diagnostics_have_the_leverages_of_the_mixed_model():
    rng, t = np.random.default_rng(0), np.arange(6.0)
    y = rng.normal(rng.normal(3, 1, (20, 1)) + 2 * t, 2)
    fit = lsq.fit_many("a + b*x", t, y, {"a": 0, "b": 1}, shared="b", random="a")
    # Henderson's equations, in the two fixed effects and each curve's own.
    design = np.c_[np.ones(120), np.tile(t, 20), np.eye(20).repeat(6, axis=0)]
    penalty = np.diag([0, 0, *[(fit.shared.noise / fit.shared.params["sd(a)"]) ** 2] * 20])
    hat = design @ np.linalg.solve(design.T @ design + penalty, design.T)
    found = fit[0].diagnostics()
    np.testing.assert_allclose(found.leverage, hat.diagonal()[:6], rtol=0.15)
    np.testing.assert_allclose(found.vif["b"], 1)
    found = lsq.fit_many("a + b*x", t, y, {"a": 0, "b": 1}, shared="b")[0].diagnostics()
    np.testing.assert_allclose([found.vif["b"], found.dof], [1, 5])


def test_it_is_saved_whole(result, tmp_path):
    path, band = tmp_path / "fit", result.shared.band(TIMES, kind="prediction")
    for data, model in (True, decay), (False, decay), (True, None):
        result.save(path, data=data)
        lsq.load(path, model).save(path, data=data)
        loaded = lsq.load(path, model)
        assert str(loaded.shared) == str(result.shared)
        np.testing.assert_array_equal(loaded.conf_int()["log_k"], result.conf_int()["log_k"])
        if model:
            np.testing.assert_allclose(loaded.shared.band(TIMES, kind="prediction"), band)
    ends = result.shared.conf_int(method="profile", of="a")["a"]
    for other in lsq.load(path, decay), pickle.loads(pickle.dumps(result)):
        np.testing.assert_allclose(other.shared.conf_int(method="profile", of="a")["a"], ends)


@pytest.mark.long
def test_as_a_prior_it_is_of_a_new_curve_or_of_the_same_population(result):
    p, errors = result.shared.params, result.shared.stderr
    cov = result.shared.cov[:2, :2] + np.diag([0, p["sd(log_k)"] ** 2])
    one, written = (
        lsq.fit(decay, TIMES, Y[0], P0, sigma=1, absolute_sigma=True, priors=priors)
        for priors in (result.shared, {("a", "log_k"): (result.shared.values[:2], cov)})
    )
    np.testing.assert_allclose([one.values, one.errors], [written.values, written.errors])
    twice = lsq.fit_many(decay, TIMES, Y, P0, priors=result.shared, **OPTIONS).shared
    np.testing.assert_allclose(twice.errors, np.array([*errors.values()]) / 2**0.5, rtol=0.02)


def test_the_plot_has_the_curves_and_the_population(result):
    ax = result.plot()
    labels = [text.get_text() for text in ax.get_legend().texts]
    assert labels == ["each curve", "typical", "95% of new curves"]
    x, y = ax.lines[-1].get_data()
    np.testing.assert_allclose(y, decay(x, *result.shared.values[:2]))


@pytest.mark.long
def test_a_dose_must_be_given_for_a_new_curve_and_deviations_may_be_tied():
    def dosed(t, log_a, log_k, dose):
        return dose * decay(t, np.exp(log_a), log_k)

    doses, y = np.arange(40) % 2 + 1.0, decays(40, sd=0.3, sd_a=1.5, noise=0.3)[0]
    shared = lsq.fit_many(
        dosed, TIMES, y * doses[:, None], {"log_a": 2, "log_k": 0}, fixed={"dose": doses},
        random=["log_a", "log_k"], tied={"sd(log_k)": "2*sd(log_a)"},
    ).shared  # fmt: skip
    np.testing.assert_allclose(shared.errors[3] / shared.errors[2], 2)
    np.testing.assert_allclose(shared.params["sd(log_k)"], 2 * shared.params["sd(log_a)"])
    with pytest.raises(ValueError, match="its own dose"):
        shared.predict(TIMES)
    expected = dosed(TIMES, *shared.values[:2], 5)
    np.testing.assert_allclose(shared.predict(TIMES, given={"dose": 5}), expected)


@pytest.mark.long
def test_sandwich_errors_and_the_bootstrap_agree_with_the_likelihoods():
    y = decays(500)[0]
    plain, robust = (
        lsq.fit_many(decay, TIMES, y, P0, cov=cov, **OPTIONS).shared for cov in ("classical", "HC1")
    )
    np.testing.assert_allclose(robust.errors, plain.errors, rtol=0.12)
    ends = np.array([*plain.conf_int(0.68, "bootstrap", samples=150).values()])
    np.testing.assert_allclose(np.ptp(ends, axis=1) / 2, plain.errors, rtol=0.25)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"random": "logk"}, "random names 'logk'.*Did you mean 'log_k'"),
        ({"random": ["a", "log_k"]}, "a is both shared and random"),
        ({"random": ["log_k", ("log_k",)]}, "log_k twice"),
        ({"mask": np.arange(40) < 1}, "at least two curves"),
        ({"fixed": {"sd(a)": 1}}, r"fixed names 'sd\(a\)'"),
        ({"fixed": {"sd(log_k)": -1}}, "must lie within"),
        ({"bounds": {"sd(log_k)": 1}}, "a pair of numbers"),
        ({"loss": "huber"}, "needs a likelihood"),
        ({"sigma": 1, "sigma_x": 0.1}, "no sigma_x"),
        ({"priors": {"log_k": (np.arange(40.0), 1)}}, "cannot differ between the curves"),
        ({"history": True}, "no history"),
    ],
)
def test_a_wrong_call_is_told_why(options, words):
    with pytest.raises(ValueError, match=words):
        lsq.fit_many(decay, TIMES, Y, P0, **OPTIONS | options)


def test_it_is_refused_under_a_transform():
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(lambda y: lsq.fit_many(decay, TIMES, y, P0, **OPTIONS).params)(Y)


@pytest.mark.long
def test_bands_are_infinite_only_where_an_undetermined_parameter_acts():
    rng, x = np.random.default_rng(0), np.linspace(0, 3, 8)
    y = rng.normal(rng.normal(2, 0.5, (12, 1)) + 0.7 * x, 0.1)

    def hinge(x, a, b, c):
        return a + b * x + c * np.maximum(x - 5, 0)

    loose, held = (
        lsq.fit_many(hinge, x, y, (1, 1, 1), random="a", **options).shared
        for options in ({"shared": ["b", "c"]}, {"shared": "b", "fixed": {"c": 1}})
    )
    for kind in "confidence", "curve", "prediction":
        ends = np.array(loose.band([1.0, 9.0], kind=kind))
        np.testing.assert_allclose(ends[:, 0], held.band(1.0, kind=kind), atol=0.02)
        assert [*ends[:, 1]] == [-np.inf, np.inf]
    assert loose.conf_int(method="bootstrap", samples=5)["c"] == (-np.inf, np.inf)


def test_a_refit_of_the_bootstrap_that_fails_could_lie_anywhere(result, monkeypatch):
    def failing(best, *args):
        return best._replace(status=lsq.Status.STALLED)

    monkeypatch.setattr("jaxlsq.results.population.intervals.refitted", failing)
    ends = result.shared.conf_int(method="bootstrap", samples=5)
    assert (ends["a"], ends["sd(log_k)"]) == ((-np.inf, np.inf), (0, np.inf))


@pytest.mark.long
def test_what_is_stated_of_the_first_curve_is_not_of_the_others():
    bounds, sigma = {"log_k": (np.r_[-0.5, np.full(39, -9)], None)}, np.r_[5, np.ones(39)][:, None]
    result = lsq.fit_many(decay, TIMES, Y, P0, bounds=bounds, sigma=sigma + 0 * Y, **OPTIONS)
    shared, (low, _) = result.shared, result.conf_int()["log_k"]
    np.testing.assert_allclose(shared.predict(TIMES), decay(TIMES, *shared.values[:2]))
    assert result.params["log_k"][0] == -0.5
    assert (low < result.params["log_k"])[1:].all()
    with pytest.raises(ValueError, match="different weights"):
        shared.band(TIMES, kind="prediction")


@pytest.mark.long
def test_a_new_dose_need_not_be_whole():
    def dosed(t, a, log_k, dose):
        return dose * decay(t, a, log_k)

    shared = lsq.fit_many(dosed, TIMES, Y, P0, fixed={"dose": np.ones(40, int)}, **OPTIONS).shared
    expected = dosed(TIMES, *shared.values[:2], 2.5)
    np.testing.assert_allclose(shared.predict(TIMES, given={"dose": 2.5}), expected)
    with pytest.raises(ValueError, match=r"must have the shape \(\)"):
        shared.predict(TIMES, given={"dose": [1, 2]})


@pytest.mark.long
def test_a_prior_on_several_parameters_keeps_the_noise_off_zero():
    t = np.array([0.2, 0.5, 1, 2, 3, 5])
    mean = decay(t, 10, -1)
    y = np.random.default_rng(1).normal(mean, np.hypot(0.3, 0.15 * mean), (8, 6))
    named = {
        "a": (10, 0.05),
        "log_k": (-1, 0.3),
        "noise_sd": (0.36, 0.025),
        "noise_cv": (0.15, 0.004),
    }
    means, errors = np.transpose([*named.values()])
    apart, together = (
        lsq.fit_many(decay, t, y, P0, noise="combined", priors=priors)
        for priors in (named, {tuple(named): (means, np.diag(errors**2))})
    )
    np.testing.assert_allclose(together.values, apart.values, rtol=1e-3)


@pytest.mark.long
def test_a_band_is_nan_where_the_model_is_for_many_new_curves():
    def ended(t, a, end):
        return a * np.sqrt(end - t)

    rng = np.random.default_rng(1)
    y = rng.normal(ended(TIMES, 3, rng.normal(8, 0.7, (60, 1))), 0.1)
    shared = lsq.fit_many(ended, TIMES, y, (3, 8), shared="a", random="end").shared
    assert np.isnan(shared.band([5.0, 9.0], kind="curve")).tolist() == [[False, True]] * 2


@pytest.mark.long
def test_single_precision_in_extreme_units():
    for unit in 1e12, 1e-12:
        plain, single = (
            lsq.fit_many(
                decay,
                TIMES,
                Y * u,
                {"a": 8 * u, "log_k": 0},
                dtype=dtype,
                shared="log_k",
                random="a",
            ).shared
            for u, dtype in ((1, None), (unit, "float32"))
        )
        np.testing.assert_allclose(single.errors / [unit, 1, unit], plain.errors, rtol=0.01)
