"""A population's estimates are the maximum of its likelihood, as that is written out."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import interpolate, optimize, special, stats

import jaxlsq as lsq
from benchmarks.datasets import DATA
from jaxlsq.population.starts import starts
from tests.population.common import TIMES, assert_is_maximum, decay, decays, integrated, newton
from tests.reference import needs_data

P0 = {"a": 8, "log_k": 0}


def normal(y, mean=0, sd=1):
    return -(((y - mean) / sd) ** 2) / 2 - np.log(sd * np.sqrt(2 * np.pi))


def fitted(y, t=TIMES, p0=P0, **options):
    return lsq.fit_many(decay, t, y, p0, **{"shared": "a", "random": "log_k"} | options)


def written(y, t=TIMES):
    def loglik(a, log_k, sd, noise):
        return integrated(lambda u: normal(y, decay(t, a, log_k + sd * u), noise))

    return loglik


@pytest.mark.long
def test_skewed_posteriors_of_three_points_and_of_one():
    y = decays(120)[0]
    y[:40] = np.where(np.arange(3) == np.arange(40)[:, None] % 3, y[:40], np.nan)
    result = fitted(y)
    assert result.converged.all()
    assert result.shared.n_obs == 280
    assert_is_maximum(result.shared, written(y))


def test_each_curve_is_the_fit_with_the_population_as_its_prior():
    y, truth = decays(400)
    result = fitted(y)
    p, noise = result.shared.params, result.shared.noise

    def cost(log_k, row):
        misfit = (row - decay(TIMES, p["a"], log_k)) / noise
        return misfit @ misfit + ((log_k - p["log_k"]) / p["sd(log_k)"]) ** 2

    modes = [optimize.minimize_scalar(cost, (-2, 0), args=(row,)).x for row in y[:20]]
    np.testing.assert_allclose(result.params["log_k"][:20], modes, atol=1e-3)
    low, high = result.conf_int()["log_k"]
    assert 0.92 < np.mean((low < truth) & (truth < high)) < 0.98


def test_many_curves_have_no_bias_from_linearising():
    y = decays(12_000)[0]
    shared = fitted(y).shared
    at = [*shared.values, shared.noise]
    steps = np.diag([*shared.errors, shared.noise / np.sqrt(4 * len(y))])

    def loglik(a, log_k, sd, noise):
        grid = np.linspace(-6, 6, 121)
        return integrated(
            lambda u: -(((y - decay(TIMES, a, log_k + sd * u)) / noise) ** 2) / 2, grid
        )

    def whole(at):
        return loglik(*at) - y.size * np.log(at[3] * np.sqrt(2 * np.pi))

    assert all(abs(whole(at + h) - whole(at - h)) / 2 < 0.15 for h in steps)
    assert abs(shared.loglik - whole(at)) < 0.1


def test_a_linear_model_with_correlated_effects_has_the_closed_form():
    rng, t = np.random.default_rng(1), np.arange(5.0)
    design = np.c_[np.ones(5), t]
    y = rng.multivariate_normal([3, 1], [[1, 0.3], [0.3, 0.25]], 30) @ design.T
    y += rng.normal(0, 0.7, y.shape)

    def loglik(c, b, sd_c, sd_b, corr, noise):
        cov = np.outer(*[[sd_c, sd_b]] * 2) * [[1, corr], [corr, 1]]
        cov = design @ cov @ design.T + noise**2 * np.eye(5)
        return stats.multivariate_normal.logpdf(y, design @ [c, b], cov).sum()

    result = lsq.fit_many(line, t, y, {"c": 0, "b": 0}, random=[("c", "b")])
    assert result.shared.names == ("c", "b", "sd(c)", "sd(b)", "corr(c,b)")
    assert_is_maximum(result.shared, loglik)

    # Henderson's equations give each curve's estimates, and the delta method what adds to errors.
    known = lsq.fit_many(
        line, t, y, {"c": 0, "b": 0}, random=[("c", "b")], sigma=0.7, absolute_sigma=True
    )

    def henderson(c, b, sd_c, sd_b, corr):
        inverse = np.linalg.inv(np.outer(*[[sd_c, sd_b]] * 2) * [[1, corr], [corr, 1]])
        cov = np.linalg.inv(design.T @ design / 0.49 + inverse)
        return (y @ design / 0.49 + inverse @ [c, b]) @ cov, cov

    at = known.shared.values
    (modes, own), steps = henderson(*at), 1e-5 * np.eye(5)
    slopes = np.stack([henderson(*at + h)[0] - henderson(*at - h)[0] for h in steps], -1) / 2e-5
    np.testing.assert_allclose(known.values, modes, atol=1e-4)
    np.testing.assert_allclose(
        known.cov, own + slopes @ known.shared.cov @ slopes.mT, rtol=0.02, atol=1e-4
    )
    apart = slopes[0, 1] - slopes[1, 1]
    expected = np.sqrt(2 * own[1, 1] + apart @ known.shared.cov @ apart)
    np.testing.assert_allclose(
        known.contrast(lambda g: g[0]["b"] - g[1]["b"]).stderr, expected, rtol=0.01
    )


def test_a_deviation_of_zero_is_on_its_bound():
    # The noise is orthogonal to the slope by log_k, so the curves scatter less than it explains.
    slope = TIMES * decay(TIMES, 10, -1)
    noise = np.random.default_rng(0).normal(0, 0.3, (50, 3))
    y = decay(TIMES, 10, -1) + noise - np.outer(noise @ slope, slope) / (slope @ slope) * 0.7
    result, pooled = fitted(y), lsq.fit(decay, np.tile(TIMES, 50), y.ravel(), P0)
    shared = result.shared
    assert result.converged.all()
    assert (shared.params["sd(log_k)"], shared.at_bound["sd(log_k)"]) == (0, True)
    np.testing.assert_allclose(shared.values[:2], pooled.values, atol=0.01 * pooled.errors.min())
    np.testing.assert_allclose(shared.loglik, pooled.loglik, atol=0.01)
    np.testing.assert_array_equal(result.params["log_k"], shared.params["log_k"])
    low, high = shared.conf_int(method="profile", of="sd(log_k)")["sd(log_k)"]
    assert low == 0 < high < 0.05


def test_the_ends_of_a_profile_are_where_the_likelihood_has_fallen():
    y = decays(25)[0]
    shared, loglik = fitted(y).shared, written(y)
    ends = shared.conf_int(method="profile")["sd(log_k)"]
    for end in ends:
        start = [*shared.values[:2], shared.noise]
        best = optimize.minimize(lambda p, sd=end: -loglik(p[0], p[1], sd, p[2]), start)
        fall = 2 * (shared.loglik + best.fun)
        np.testing.assert_allclose(fall, stats.t.ppf(0.975, 24) ** 2, atol=0.03)
    variance = shared.conf_int(method="profile", of=lambda p: p["sd(log_k)"] ** 2)
    np.testing.assert_allclose(variance, np.square(ends), rtol=0.01)


@pytest.mark.long
def test_what_is_stated_of_the_population_holds():
    y = decays(60)[0]
    loglik = written(y)
    held = fitted(y, fixed={"sd(log_k)": 0.5, "log_k": -1.2}).shared
    assert (held.params["sd(log_k)"], held.params["log_k"]) == (0.5, -1.2)
    assert_is_maximum(held, lambda a, noise: loglik(a, -1.2, 0.5, noise), names=["a"])
    bounded = fitted(y, fixed={"log_k": -1.2}, bounds={"sd(log_k)": (None, 0.5)}).shared
    assert bounded.at_bound["sd(log_k)"]
    np.testing.assert_allclose(bounded.values, held.values, atol=0.005)

    priors = {"a": (9, 0.3), "log_k": (-0.5, 0.1), "sd(log_k)": (0.6, 0.1)}
    shared = fitted(y, priors=priors).shared
    means, sds = np.transpose([*priors.values()])
    at_estimate = normal(shared.values, means, sds).sum()
    assert_is_maximum(shared, lambda *p: loglik(*p) + normal(p[:3], means, sds).sum() - at_estimate)
    np.testing.assert_allclose([shared.aic + 2 * shared.loglik, shared.dof], [6, 177])


@pytest.mark.long
def test_two_humps():
    """The sign of a position is not seen, and the population has some of each."""
    rng, t = np.random.default_rng(2), np.array([1.0, 2, 3])
    y = rng.normal(1, 0.8, (80, 1)) ** 2 * t + rng.normal(0, 0.3, (80, 3))

    def loglik(b, sd, noise):
        grid = np.linspace(-6, 6, 1501)
        return integrated(lambda u: normal(y, (b + sd * u) ** 2 * t, noise), grid)

    assert_is_maximum(
        lsq.fit_many(lambda t, b: b**2 * t, t, y, {"b": 1}, random="b").shared, loglik
    )


@pytest.mark.long
def test_a_draw_beyond_a_bound_is_that_bound():
    y = decays(100)[0]
    result = fitted(y, bounds={"log_k": (-2, None)})

    def loglik(a, log_k, sd, noise):
        grid = np.linspace(-6, 6, 1501)
        return integrated(
            lambda u: normal(y, decay(TIMES, a, np.maximum(log_k + sd * u, -2)), noise), grid
        )

    assert result.params["log_k"].min() == -2
    assert_is_maximum(result.shared, loglik)


@pytest.mark.long
@pytest.mark.parametrize("case", ["poisson", "combined", "censored"])
def test_any_noise(case):
    rng = np.random.default_rng(3)
    t = np.array([0.2, 0.5, 1, 2, 3, 5])
    mean = decay(t, 10, rng.normal(-1, 0.6, (60, 1)))
    noisy = rng.normal(mean, np.hypot(0.4, 0.1 * mean))
    y, options, density = {
        "poisson": (rng.poisson(mean) * 1.0, {"loss": "poisson"}, stats.poisson.logpmf),
        "combined": (
            noisy,
            {"noise": "combined"},
            lambda y, m, s, cv: normal(y, m, np.hypot(s, cv * m)),
        ),
        "censored": (
            noisy.clip(2),
            {"censored": (2, None)},
            lambda y, m, s: np.where(y > 2, normal(y, m, s), special.log_ndtr((2 - m) / s)),
        ),
    }[case]

    def loglik(a, log_k, *rest):
        return integrated(lambda u: density(y, decay(t, a, log_k + rest[-1] * u), *rest[:-1]))

    assert_is_maximum(fitted(y, t, **options).shared, loglik, has_level=False)


@pytest.mark.long
def test_serially_correlated_noise():
    rng, t = np.random.default_rng(4), np.linspace(0.2, 5, 8)
    lags = abs(np.arange(8) - np.arange(8)[:, None])
    y = decays(60, t=t, noise=0)[0] + rng.multivariate_normal(0 * t, 0.3 * 0.5**lags, 60)
    shared = fitted(y, t, correlation="ar1").shared
    names = ["a", "log_k", "sd(log_k)", "noise_rho", "noise_sd"]

    def loglik(a, log_k, sd, rho, noise):
        density = stats.multivariate_normal(0 * t, noise**2 * rho**lags).logpdf
        return integrated(lambda u: density(y - decay(t, a, log_k + sd * u))[..., None])

    assert_is_maximum(shared, loglik, names=names, has_level=False)


def line(t, c, b):
    return c + b * t


@pytest.mark.long
def test_the_interval_of_a_mean_is_students_for_the_curves_own_means():
    rng = np.random.default_rng(0)
    y = rng.normal(rng.normal(0, 2, (12, 1)), 1, (12, 3))
    shared = lsq.fit_many(line, TIMES, y, {"c": 0}, fixed={"b": 0}, random="c").shared
    expected = stats.ttest_1samp(y.mean(axis=1), 0).confidence_interval()
    np.testing.assert_allclose(np.ptp(shared.conf_int()["c"]), np.ptp(expected), rtol=0.01)


@pytest.mark.long
def test_a_singular_covariance_is_the_best_of_all_covariances():
    """With x far from zero the maximum is hard to reach by deviations and correlations."""
    t, below = np.arange(10.0, 16), np.tril_indices(3)
    basis = np.linalg.qr(np.vander(t, 3))[0]

    def cost(entries, y):
        factor = np.zeros((3, 3))
        factor[below] = entries
        cov = basis @ factor @ factor.T @ basis.T + np.eye(6)
        residuals = y - basis @ basis.T @ y.mean(axis=0)
        variance = np.sum(residuals.T * np.linalg.solve(cov, residuals.T)) / y.size
        return y.size * np.log(2 * np.pi * np.e * variance) + len(y) * np.linalg.slogdet(cov)[1]

    for seed in range(6):
        rng = np.random.default_rng(seed)
        y = rng.normal(line(t, rng.normal(0, 0.4, (8, 1)), rng.normal(1, 0.03, (8, 1))))
        shared = lsq.fit_many(
            lambda t, c, b, d: c + b * t + d * t**2, t, y, dict.fromkeys("cbd", 0),
            random=("c", "b", "d"),
        ).shared  # fmt: skip
        assert abs(shared.loglik + optimize.minimize(cost, np.ones(6), (y,)).fun / 2) < 0.03


@pytest.mark.long
def test_own_parameters_give_the_restricted_likelihood_with_any_noise():
    rng, t = np.random.default_rng(5), np.arange(5.0)
    y = rng.normal(line(t, rng.normal(0, 3, (200, 1)), rng.normal(1, 0.5, (200, 1))))
    lags, contrasts = abs(t - t[:, None]), np.diff(np.eye(5), axis=0)

    def restricted(b, sd, rho, noise):
        cov = contrasts @ (sd**2 * np.outer(t, t) + noise**2 * rho**lags) @ contrasts.T
        return stats.multivariate_normal.logpdf((y - b * t) @ contrasts.T, cov=cov).sum()

    def with_prior(b, sd, noise):
        cov = 0.5**2 + sd**2 * np.outer(t, t) + noise**2 * np.eye(5)
        return stats.multivariate_normal.logpdf(y - b * t, cov=cov).sum()

    for options, loglik, names in [
        ({"correlation": "ar1"}, restricted, ["b", "sd(b)", "noise_rho", "noise_sd"]),
        ({"priors": {"c": (0, 0.5)}}, with_prior, ["b", "sd(b)"]),
    ]:
        shared = lsq.fit_many(line, t, y, {"c": 0, "b": 0}, random="b", **options).shared
        at = [shared.params[k] for k in names] + [shared.noise] * (len(names) == 2)
        step, errors = newton(loglik, at, np.full(len(at), 1e-3))
        np.testing.assert_array_less(abs(step), 0.05 * errors)
        np.testing.assert_allclose([shared.stderr[k] for k in names], errors[: len(names)], 0.02)


@pytest.mark.long
def test_an_own_parameter_that_its_curve_hardly_feels():
    t = np.array([0, 1, 2, 4.0])
    y = decays(3000, t=t, sd=0.4, sd_a=2, noise=1.5)[0]
    shared = fitted(y, t, shared=None, random="a").shared
    np.testing.assert_array_less(abs(shared.values - [10, 2]), 3 * shared.errors)


def test_exact_data_give_the_moments_of_the_true_parameters():
    y, truth = decays(60, noise=0)
    shared = fitted(y).shared
    np.testing.assert_allclose(shared.values, [10, truth.mean(), truth.std()], atol=1e-3)
    np.testing.assert_allclose(shared.errors[1:], truth.std() / np.sqrt([60, 120]), rtol=0.02)


@pytest.mark.long
def test_deviations_that_stand_in_for_each_other_are_not_determined():
    shared = lsq.fit_many(
        lambda t, a, log_k, more: decay(t, a, log_k + more), TIMES, decays(100)[0],
        P0 | {"more": 1}, shared="a", random=["log_k", "more"],
    ).shared  # fmt: skip
    assert [name for name, is_known in shared.identified.items() if is_known] == ["a"]


@pytest.mark.long
def test_one_curves_bound_does_not_hold_the_mean():
    y, lowest = decays(60)[0], np.r_[-0.5, np.full(59, -np.inf)][:, None]

    def loglik(a, log_k, sd, noise):
        return integrated(
            lambda u: normal(y, decay(TIMES, a, np.maximum(log_k + sd * u, lowest)), noise),
            np.linspace(-5, 5, 4001),
        )

    assert_is_maximum(fitted(y, bounds={"log_k": (lowest[:, 0], None)}).shared, loglik)


@pytest.mark.long
def test_a_curves_own_parameter_costs_the_noise_a_degree_of_freedom():
    t = np.array([0, 1, 2, 4.0])
    y = decays(3000, t=t, sd=0.4, sd_a=3, noise=0.3)[0]
    shared = fitted(y, t, shared=None).shared
    np.testing.assert_array_less(abs(shared.values - [-1, 0.4]), 3 * shared.errors)
    np.testing.assert_allclose(shared.noise, 0.3, rtol=0.03)


def _assert_near(shared, expected, loglik, slack):
    for name, value in expected.items():
        assert abs(shared.params[name] - value) < 0.3 * shared.stderr[name], name
    assert abs(shared.loglik - loglik) < slack


@needs_data
def test_orange_as_nlme_has_it():
    """It is linear in its random effect, so nlme's likelihood is the exact one."""
    result = lsq.fit_groups(
        "Asym/(1 + exp((xmid - age)/scal))", pd.read_csv(DATA / "tables/Orange.csv"),
        {"Asym": 150, "xmid": 600, "scal": 300}, x="age", y="circumference", by="Tree",
        shared=["xmid", "scal"], random="Asym",
    )  # fmt: skip
    expected = {"Asym": 191.05, "xmid": 722.56, "scal": 344.17, "sd(Asym)": 31.48}
    _assert_near(result.shared, expected, -131.585, 0.02)
    np.testing.assert_allclose(result.shared.noise, 7.846, rtol=1e-3)


@needs_data
@pytest.mark.long
def test_theophylline_as_nlme_has_it():
    def conc(x, lKe, lKa, lCl):
        ke, ka, t = np.exp(lKe), np.exp(lKa), x["Time"]
        return x["Dose"] * np.exp(lKe + lKa - lCl) * (np.exp(-ke * t) - np.exp(-ka * t)) / (ka - ke)

    result = lsq.fit_groups(
        conc, pd.read_csv(DATA / "tables/Theoph.csv"), {"lKe": -2, "lKa": 0, "lCl": -3},
        x=["Time", "Dose"], y="conc", by="Subject", shared="lKe", random=["lKa", "lCl"],
    )  # fmt: skip
    expected = {"lKe": -2.4547, "lKa": 0.4657, "lCl": -3.2272, "sd(lKa)": 0.6436, "sd(lCl)": 0.1669}
    _assert_near(result.shared, expected, -177.02, 1)
    np.testing.assert_allclose(result.shared.errors[:3], [0.052, 0.199, 0.060], rtol=0.03)


@needs_data
@pytest.mark.long
def test_phenobarbital_with_each_infants_doses():
    table = pd.read_csv(DATA / "tables/Phenobarb.csv")
    doses = table.dropna(subset="dose")
    doses = doses.assign(turn=doses.groupby("Subject").cumcount())
    at, amount = (
        doses.pivot(index="Subject", columns="turn", values=k).fillna(0).to_numpy()
        for k in ("time", "dose")
    )

    def solved(t, log_cl, log_v, at, amount):
        doses, k = {"time": at, "amount": amount}, np.exp(log_cl - log_v)
        return lsq.solve_ode(lambda t, y, k: -k * y, [0], t, (k,), doses=doses)[:, 0] / np.exp(
            log_v
        )

    seen = table.dropna(subset="conc")
    result = lsq.fit_groups(
        solved, seen, {"log_cl": -5, "log_v": 0},
        x="time", y="conc", by="Subject", random=["log_cl", "log_v"],
        fixed={"at": lsq.per_fit(at), "amount": lsq.per_fit(amount)},
    )  # fmt: skip
    assert result.converged.sum() == 59

    # nlme's linearisation puts log_cl at -5.093, which is nearly an error from this maximum.
    grid, who = np.mgrid[-5:5:41j, -5:5:201j].reshape(2, -1, 1), seen.Subject.to_numpy() - 1
    since = seen.time.to_numpy()[:, None] - at[who]
    rates = np.linspace(-13, 2, 3001)
    left = [(np.exp(-np.exp(k) * since.clip(0)) * (since > 0) * amount[who]).sum(1) for k in rates]
    left = interpolate.CubicSpline(rates, left)

    def loglik(log_cl, log_v, sd_cl, sd_v, noise):
        log_cl, log_v = log_cl + sd_cl * grid[0], log_v + sd_v * grid[1]
        misfit = (seen.conc.to_numpy() - left((log_cl - log_v)[:, 0]) / np.exp(log_v)) / noise
        each = (misfit**2 / 2 + np.log(noise * np.sqrt(2 * np.pi))) @ (
            who[:, None] == np.arange(59)
        )
        return special.logsumexp(normal(grid).sum(0) - each + np.log(0.25 * 0.05), axis=0).sum()

    assert_is_maximum(result.shared, loglik)


def test_the_entries_of_an_array_correlate_in_a_tuple_of_its_own():
    rng, t = np.random.default_rng(0), np.arange(5.0)
    p = rng.multivariate_normal([1, 2], [[1, 0.4], [0.4, 0.25]], 60)
    y = rng.normal(line(t, p[:, :1], p[:, 1:]), 0.3)
    joint, apart = (
        lsq.fit_many(
            lambda t, p: line(t, p[0], p[1]), t, y, {"p": np.zeros(2)}, random=random
        ).shared
        for random in ([("p",)], ["p"])
    )
    named = lsq.fit_many(line, t, y, {"c": 0, "b": 0}, random=[("c", "b")]).shared
    np.testing.assert_allclose(joint.values, named.values, rtol=1e-3)
    assert apart.names == joint.names[:-1]


@pytest.mark.long
def test_a_population_that_reaches_impossible_curves_is_refused():
    rng, t = np.random.default_rng(1), np.array([0.2, 0.5, 1, 2, 3, 5])
    a = rng.normal(3, 2.5, (400, 1))
    counts = 1.0 * rng.poisson(decay(t, a.clip(0), -1))
    options = {"shared": "log_k", "random": "a", "loss": "poisson"}
    with pytest.raises(ValueError, match="of a reaches values at which the mean of a count"):
        fitted(counts, t, **options)
    shared = fitted(counts, t, bounds={"a": (0, None)}, **options).shared
    np.testing.assert_array_less(abs(shared.values - [a.mean(), -1, a.std()]), 2 * shared.errors)


@pytest.mark.long
def test_own_parameters_are_refused_where_censoring_biases_them():
    rng, t = np.random.default_rng(1), np.arange(4.0)
    y = rng.normal(line(t, rng.normal(0, 3, (2000, 1)), rng.normal(1, 0.5, (2000, 1))))

    def censored(limit, random="b"):
        options = {"random": random, "censored": (limit, None)}
        return lsq.fit_many(line, t, y.clip(limit), {"c": 0, "b": 0}, **options).shared

    with pytest.raises(ValueError, match="its own c: that biases b"):
        censored(-1)
    for shared in censored(-5), censored(-1, ["c", "b"]):
        assert abs(shared.params["b"] - 1) < 2.5 * shared.stderr["b"]


@pytest.mark.long
def test_own_parameters_of_many_counts_beside_another_output_are_not_refused():
    def both(t, c, b):
        return {"counts": np.exp(c + b * t / 5), "size": b * t}

    rng = np.random.default_rng(0)
    mean = both(TIMES, rng.normal(3, 0.5, (100, 1)), rng.normal(1, 0.3, (100, 1)))
    y = {"counts": 1.0 * rng.poisson(mean["counts"]), "size": rng.normal(mean["size"], 0.5)}
    shared = lsq.fit_many(both, TIMES, y, (3, 1), random="b", loss={"counts": "poisson"}).shared
    np.testing.assert_array_less(abs(shared.values - [1, 0.3]), 3 * shared.errors)


@pytest.mark.long
def test_a_curve_that_is_impossible_only_at_the_start_takes_part(monkeypatch):
    def ended(t, a, end):
        return a * np.sqrt(end - t)

    def too_early(*args):
        for members, point in starts(*args):
            start = np.array(members.problem.start)
            start[:, 1] = point[1] = 7
            yield replace(members, problem=members.problem.with_start(start)), point

    rng, t = np.random.default_rng(0), np.tile(TIMES, (40, 1))
    t[:2, -1] = 7.5
    y = rng.normal(ended(t, rng.normal(3, 0.5, (40, 1)), 8), 0.05)
    call = partial(lsq.fit_many, ended, lsq.per_fit(t), y, (3, 9), shared="end", random="a")
    expected = call().shared
    monkeypatch.setattr("jaxlsq.population.fitting.starts", too_early)
    found = call()
    assert found.converged.all()
    np.testing.assert_array_less(abs(found.shared.values - expected.values), 0.02 * expected.errors)


@pytest.mark.long
def test_with_no_start_the_likelier_mirror_image_is_found_whatever_the_order_of_the_names():
    rng, t = np.random.default_rng(0), np.geomspace(0.25, 20, 9)
    ka = np.exp(rng.normal(0.5, 0.6, (20, 1)))
    y = rng.normal(ka / (ka - 0.1) * (np.exp(-0.1 * t) - np.exp(-ka * t)), 0.03)
    text = "c*exp(u + v)*(exp(-exp(u)*x) - exp(-exp(v)*x))/(exp(v) - exp(u))"
    for shared, random in "uv", "vu":
        p0 = {"c": 10, shared: -2, random: 0.5}
        started, found = (
            lsq.fit_many(text, t, y, start, shared=["c", shared], random=random).shared
            for start in (p0, None)
        )
        np.testing.assert_array_less(abs(found.values - started.values), 0.05 * started.errors)
