"""Serial noise, against likelihoods with a dense covariance and against R's nlme.

The data are simulated, but for the ovaries'.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, signal, stats

import jaxlsq as lsq
from benchmarks.datasets import DATA
from tests.nonlinear.common import P0, TRUTH, decay, decay_jacobian, numpy_decay
from tests.reference import needs_data

N = 60
RNG = np.random.default_rng(3)
X, SERIES, SIGMA = RNG.uniform(0, 5, N), RNG.integers(3, size=N), RNG.uniform(1, 2, N)
OWN = {"ar1": {"noise_rho": -0.6}, "exponential": {"noise_length": 0.5}}
SIZES = {None: {"noise_sd": 1.5}, "combined": {"noise_sd": 1.0, "noise_cv": 0.05}, "known": {}}
long = pytest.mark.long


def moments(p):
    """The mean and the covariance of y."""
    mean, same = numpy_decay(X, p["a"], p["k"], p["c"]), SERIES[:, None] == SERIES
    sd = SIGMA * np.hypot(p.get("noise_sd", 1), p.get("noise_cv", 0) * mean)
    if "noise_rho" in p:
        step = np.tril(same).sum(axis=1)
        corr = p["noise_rho"] ** abs(step[:, None] - step)
    else:
        corr = np.exp(-abs(X[:, None] - X) / p["noise_length"])
    return mean, corr * same * sd * sd[:, None]


def drawn(truth, count, gaps=True):
    y = np.random.default_rng(0).multivariate_normal(*moments(truth), count, method="cholesky")
    return np.where(gaps & (np.random.default_rng(1).random(y.shape) < 0.15), np.nan, y)


def loglik(p, y):
    (mean, cov), used = moments(p), np.isfinite(y)
    return stats.multivariate_normal.logpdf(y[used], mean[used], cov[np.ix_(used, used)])


def best(function, start, scale):
    """Its maximum over the names in `scale`, and the parameters there."""

    def at(steps):
        return start | {k: start[k] + scale[k] * step for k, step in zip(scale, steps, strict=True)}

    found = optimize.minimize(lambda steps: -function(at(steps / 5)), np.full(len(scale), 0.5))
    return -found.fun, at(found.x / 5)


def information(p, y):
    used, slopes = np.isfinite(y), []
    for name in p:
        up, down = (moments(p | {name: p[name] + h}) for h in (1e-6, -1e-6))
        slopes.append(((up[0] - down[0])[used] / 2e-6, (up[1] - down[1])[used][:, used] / 2e-6))
    inverse = np.linalg.inv(moments(p)[1][used][:, used])
    return np.array(
        [
            [a @ inverse @ b + np.trace(inverse @ u @ inverse @ v) / 2 for b, v in slopes]
            for a, u in slopes
        ]
    )


def options(correlation, size=None, **more):
    noise = {"absolute_sigma": True} if size == "known" else {"noise": size} if size else {}
    return (
        {"correlation": correlation, "sigma": SIGMA, "groups": SERIES, "missing": "omit"}
        | noise
        | more
    )


@pytest.mark.parametrize(
    ("correlation", "size", "backend"),
    [
        ("ar1", None, "fused"),
        ("exponential", "combined", "fused"),
        pytest.param("exponential", "known", "fused", marks=long),
        pytest.param("ar1", "combined", "xla", marks=long),
    ],
)
def test_the_fit_is_at_the_top_of_the_dense_likelihood(correlation, size, backend):
    y = drawn(TRUTH | SIZES[size] | OWN[correlation], 1)[0]
    result = lsq.fit(decay, X, y, P0, **options(correlation, size, backend=backend))
    top, found = best(lambda p: loglik(p, y), result.params, result.stderr)
    assert_allclose(([*found.values()] - result.values) / result.errors, 0, atol=0.01)
    assert result.loglik == pytest.approx(top, abs=1e-5)
    inflation = 1 if size == "known" else result.n_obs / (result.n_obs - 3)
    cov = np.linalg.inv(information(result.params, y)) * inflation
    assert_allclose(result.errors, np.sqrt(np.diag(cov)), rtol=1e-5)


@long
@pytest.mark.parametrize("gaps", [True, pytest.param(False, marks=long)])
def test_each_curve_of_a_batch_has_its_own_gaps(gaps):
    y = drawn(TRUTH | SIZES[None] | OWN["ar1"], 300, gaps)
    result = lsq.fit_many(decay, X, y, P0, **options("ar1", backend="fused"))
    assert result.converged.all()
    for i in (0, 150, 299):
        assert result.loglik[i] == pytest.approx(loglik(result[i].params, y[i]))
        alone = lsq.fit(decay, X, y[i], P0, **options("ar1"))
        assert_allclose((result.values[i] - alone.values) / alone.errors, 0, atol=0.01)


@long
def test_a_model_that_mixes_its_points():
    def summed(x, a, k, c):
        return jnp.diff(jnp.cumsum(decay(x, a, k, c)), prepend=0)

    y = drawn(TRUTH | SIZES[None] | OWN["ar1"], 100)
    plain, mixed = (
        lsq.fit_many(m, X, y, P0, **options("ar1", backend="fused")) for m in (decay, summed)
    )
    assert_allclose((mixed.values - plain.values) / plain.errors, 0, atol=0.01)
    assert_allclose(
        lsq.fit(summed, X, y[0], P0, **options("ar1")).values, plain.values[0], rtol=1e-3
    )


@long
def test_profiles_the_bootstrap_and_bands():
    y = drawn(TRUTH | SIZES[None] | OWN["ar1"], 1)[0]
    result = lsq.fit(decay, X, y, P0, **options("ar1"))
    n, others = result.n_obs, {k: v for k, v in result.stderr.items() if k != "noise_rho"}
    for end in result.conf_int(method="profile", of="noise_rho")["noise_rho"]:
        top = best(lambda p: loglik(p, y), result.params | {"noise_rho": end}, others)[0]
        fall = n * np.log1p(stats.chi2.ppf(0.95, 1) / (n - 3))
        assert 2 * (result.loglik - top) == pytest.approx(fall, rel=0.01)
    drawn_ends, wald = result.conf_int(method="bootstrap"), result.conf_int()
    for name in ("a", "c", "noise_rho"):
        assert_allclose(drawn_ends[name], wald[name], atol=0.6 * result.stderr[name])
    slopes = decay_jacobian(np.ones(1), *result.values[:3])[0]

    def variance(name="a", by=0):
        moved = result.params | {name: result.params[name] + by}
        return slopes @ np.linalg.inv(information(moved, y))[:3, :3] @ slopes * n / (n - 3)

    # Satterthwaite's degrees of freedom, from the errors of the noise's parameters.
    growth = np.array([variance(k, 1e-3) - variance(k, -1e-3) for k in result.names[3:]]) / 2e-3
    dof = 2 * variance() ** 2 / (growth @ result.cov[3:, 3:] @ growth)

    # A step to the restricted likelihood raises the variance by more than n/(n - 3) does.
    def restriction(name, by):
        moved = result.params | {name: result.params[name] + by}
        return -np.linalg.slogdet(information(moved, y)[:3, :3])[1] / 2

    score = (
        np.array([restriction(k, 1e-3) - restriction(k, -1e-3) for k in result.names[3:]]) / 2e-3
    )
    short = growth @ result.cov[3:, 3:] @ score / variance() - 3 / (n - 3)
    dof = 1 / (1 / dof + 2 * max(short, 0) / (1 + 1.96**2))
    half = stats.t.ppf(0.975, dof) * np.sqrt(variance())
    assert_allclose(np.ptp(result.band([1.0])) / 2, half, rtol=1e-4)


@long
def test_a_derivative_by_x_and_y():
    y = drawn(TRUTH | SIZES[None] | OWN["exponential"], 1)[0]

    def found(by):
        moved = X + by * np.sin(3 * X), y + by * np.cos(np.arange(N))
        result = lsq.fit(decay, *moved, P0, **options("exponential"))
        return result.params["noise_length"] + result.params["k"] + result.stderr["c"]

    with jax.enable_x64(True):
        value, slope = jax.jit(jax.value_and_grad(found))(0.0)
    assert_allclose(value, found(0.0), rtol=1e-5)
    assert_allclose(slope, (found(1e-3) - found(-1e-3)) / 2e-3, rtol=1e-3)


@long
def test_coverage():
    x, fresh = np.linspace(0, 5, 1500), np.random.default_rng(0).normal(0, 1.6, (2000, 1550))
    y = numpy_decay(x, **TRUTH) + signal.lfilter([1], [1, -0.6], fresh)[:, 50:]
    result = lsq.fit_many(decay, x, y, P0, correlation="ar1")
    truth = TRUTH | {"noise_sd": 2, "noise_rho": 0.6}
    for name, (low, high) in result.conf_int().items():
        assert 0.93 < np.mean((low < truth[name]) & (truth[name] < high)) < 0.97, name


@long
def test_short_series_cover():
    x, fresh = np.linspace(0, 5, N), np.random.default_rng(0).normal(0, 1.7, (3000, N + 50))
    y = numpy_decay(x, **TRUTH) + signal.lfilter([1], [1, -0.5], fresh)[:, 50:]
    for name, (low, high) in lsq.fit_many(decay, x, y, P0, correlation="ar1").conf_int().items():
        if name in TRUTH:
            assert 0.93 < np.mean((low < TRUTH[name]) & (TRUTH[name] < high)) < 0.97, name


def test_the_diagnostics_name_the_correlation_and_then_pass():
    fresh = np.random.default_rng(0).normal(0, 1.5, N + 50)
    y = numpy_decay(x := np.linspace(0, 5, N), **TRUTH) + signal.lfilter([1], [1, -0.7], fresh)[50:]
    assert "correlation='ar1'" in str(lsq.fit(decay, x, y, P0).diagnostics().findings)
    found = lsq.fit(decay, x, y, P0, correlation="ar1").diagnostics()
    assert found.leverage[0] > 0.5 and not found.findings


def test_with_no_correlation_the_length_is_on_its_bound():
    y = numpy_decay(x := np.linspace(0, 5, N), **TRUTH) + (-1) ** np.arange(N) * SIGMA
    result, plain = lsq.fit(decay, x, y, P0, correlation="exponential"), lsq.fit(decay, x, y, P0)
    assert result.at_bound["noise_length"]
    assert_allclose(result.errors[:3], plain.errors, rtol=1e-4)


def cycle(t, a, b, c, w):
    return a + b * np.sin(2 * np.pi * w * t) + c * np.cos(2 * np.pi * w * t)


@long
@needs_data
def test_the_ovaries():
    table, p0 = pd.read_csv(DATA / "tables/Ovary.csv"), [12, -3, -1, 1]
    plain = lsq.fit(cycle, table.Time, table.follicles, p0)
    result = lsq.fit(cycle, table.Time, table.follicles, p0, correlation="ar1", groups=table.Mare)
    expected = [12.2327, -2.7369, -1.5204, 0.93488, 0.73884]
    assert_allclose(np.delete(result.values, 4) - expected, 0, atol=0.01 * result.errors.min())
    assert result.loglik == pytest.approx(-781.98801, abs=1e-4)
    assert "correlation='ar1'" in str(plain.diagnostics())
    assert result.diagnostics().durbin_watson == pytest.approx(2, abs=0.3)
    assert plain.aic - result.aic == pytest.approx(2 * (result.loglik - plain.loglik) - 2)
    assert lsq.compare(plain, result).lr_pvalue[1] == pytest.approx(
        stats.chi2.sf(2 * (result.loglik - plain.loglik), 1), rel=1e-6, abs=0
    )


@needs_data
@long
def test_each_mare_has_a_random_level_too():
    table = pd.read_csv(DATA / "tables/Ovary.csv")
    how = {"x": "Time", "y": "follicles", "by": "Mare", "random": "a", "shared": ["b", "c", "w"]}
    whole = lsq.fit_groups(cycle, table, [12, -3, -1, 1], correlation="ar1", **how).shared

    def marginal(p):
        def of(x, y):
            steps = abs(np.arange(len(x)) - np.arange(len(x))[:, None])
            cov = p["noise_sd"] ** 2 * p["noise_rho"] ** steps + p["sd(a)"] ** 2
            return stats.multivariate_normal.logpdf(y, cycle(x, *map(p.get, "abcw")), cov)

        return sum(of(*rows.values.T) for _, rows in table.groupby("Mare")[["Time", "follicles"]])

    top, found = best(marginal, whole.params, whole.stderr)
    assert whole.loglik == pytest.approx(top, abs=1e-3)
    assert all(abs(found[k] - whole.params[k]) < 0.01 * whole.stderr[k] for k in found)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"x": np.arange(N) // 2}, r"x=0 is repeated.*groups="),
        ({"correlation": "ar2"}, "is not 'ar1'"),
        ({"correlation": "exponential(t)"}, "x has no parts"),
        ({"correlation": None, "groups": SERIES}, "groups is for"),
        ({"loss": "huber"}, "for Gaussian noise"),
        ({"censored": (0, None)}, "not censored"),
        ({"x": X.reshape(2, -1), "y": X.reshape(2, -1)}, "no one series"),
    ],
)
def test_errors_name_their_cause(changes, words):
    with pytest.raises(ValueError, match=words):
        lsq.fit(decay, p0=P0, **{"x": X, "y": X, "correlation": "exponential"} | changes)


@pytest.mark.long
def test_a_regression_is_generalised_least_squares_at_the_likeliest_rho(tmp_path):
    import statsmodels.api as sm

    noise = drawn(TRUTH | SIZES[None] | OWN["ar1"], 1)[0] - numpy_decay(X, **TRUTH)
    table = pd.DataFrame({"t": X, "g": SERIES, "s": SIGMA, "y": 3 * X + SERIES + noise})
    how = {"sigma": "s", "groups": "g", "missing": "omit"}
    result, used = lsq.ols("y ~ t + C(g)", table, correlation="ar1", **how), np.isfinite(noise)
    design = pd.DataFrame({"Intercept": 1, "t": X} | {f"C(g)[T.{i}]": SERIES == i for i in (1, 2)})

    def peer(by=0):
        own = {"noise_rho": result.params["noise_rho"] + by}
        cov = moments(TRUTH | own)[1][used][:, used]
        return sm.GLS(table.y[used], design[used].astype(float), cov).fit()

    assert result.names == (*design, "noise_sd", "noise_rho")
    assert_allclose([result.values[:4], result.errors[:4]], [peer().params, peer().bse], rtol=1e-5)
    assert max(peer(-1e-3).llf, peer(1e-3).llf) < result.loglik == pytest.approx(peer().llf)
    plain = lsq.ols("y ~ t + C(g)", table, sigma="s", missing="omit")
    assert lsq.compare(plain, result).lr[1] == pytest.approx(2 * (result.loglik - plain.loglik))
    for data in (True, False):
        result.save(tmp_path / "fit", data=data)
        found = lsq.load(tmp_path / "fit").predict(table[:5])
        assert_allclose(found, design[:5].astype(float) @ result.values[:4])


@long
def test_regressions_of_arrays_and_in_a_named_variable():
    y = drawn(TRUTH | SIZES[None] | OWN["exponential"], 3) - numpy_decay(X, **TRUTH) + 3 * X
    how = options("exponential")
    line, one = lsq.fit(lambda x, a, b: a + b * x, X, y[2], [0, 1], **how), lsq.ols(X, y[2], **how)
    named = lsq.ols("y ~ u", {"y": y[2], "u": X, "t": X}, **options("exponential(t)"))
    for found in (one, named, lsq.ols_many(X, y, **how)[2]):
        assert_allclose((found.values - line.values) / line.errors, 0, atol=0.01)
    assert_allclose(one.invert(6, sigma=1), line.invert(6, sigma=1), rtol=1e-5)
    with pytest.raises(ValueError, match="which column"):
        lsq.ols(np.c_[X, X**2], y[2], **how)
