"""Fitted noise and censored values, against likelihoods written out. Data are simulated."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln
from scipy import optimize, stats

import jaxlsq as lsq
from jaxlsq.noise.normal import Tail

X = np.linspace(0, 5, 32)
SIGMA = np.linspace(2, 0.5, 32)
TRUTH, P0 = (100, 1.0, 4), {"a": 60.0, "k": 0.6, "c": 2.0}
LIMITS = 6.0, 80.0


def decay(x, a, k, c):
    return a * np.exp(-k * x) + c


def growing(mean, floor, slope):
    return floor + slope * mean


CASES = {
    "proportional": ({"noise": "proportional"}, lambda m, cv: cv * m, [0.1]),
    "combined": ({"noise": "combined"}, lambda m, sd, cv: np.hypot(sd, cv * m), [1, 0.07]),
    "power": ({"noise": "power"}, lambda m, sd, power: sd * m**power, [0.2, 0.7]),
    "scatter": ({"noise": "scatter", "sigma": SIGMA}, lambda m, sd: np.hypot(SIGMA, sd), [1.5]),
    "a fitted sd": ({"loss": lsq.likelihoods.gaussian(growing)}, growing, [0.8, 0.04]),
    "censored": ({"censored": LIMITS}, lambda m, sd: sd, [2]),
    "censored with sigma": (
        {"censored": LIMITS, "sigma": SIGMA, "absolute_sigma": True},
        lambda m: SIGMA,
        [],
    ),
    "censored and proportional": (
        {"censored": LIMITS, "noise": "proportional"},
        lambda m, cv: cv * m,
        [0.1],
    ),
}
"""The options, the deviation that they mean, and the truth of its parameters."""


def long_but(*everyday):
    return [pytest.param(k, marks=[pytest.mark.long] * (k not in everyday)) for k in CASES]


def drawn(case, *shape, seed=0):
    _, sd, own = CASES[case]
    mean = decay(X, *TRUTH)
    return np.random.default_rng(seed).normal(mean, sd(mean, *own), (*shape, len(X)))


def minus_loglik(case, y, p):
    options, sd, _ = CASES[case]
    mean, (low, high) = decay(X, *p[:3]), options.get("censored", (-np.inf, np.inf))
    noise = stats.norm(mean, sd(mean, *p[3:]))
    found = np.where(y <= low, noise.logcdf(low), noise.logpdf(y))
    return -np.where(y >= high, noise.logsf(high), found).sum()


def n_seen(case, y):
    low, high = CASES[case][0].get("censored", (-np.inf, np.inf))
    return ((low < y) & (y < high)).sum()


def minimum(cost, near, steps):
    """Where it is, the least cost, and the errors that its curvature gives."""

    def scaled(u):
        with np.errstate(all="ignore"):
            return np.nan_to_num(cost(near + u * steps), nan=1e10)

    found = optimize.minimize(scaled, np.full(len(near), 0.5), method="BFGS", jac="3-point")
    h = 1e-3 * np.eye(len(near))
    signs = (1, 1), (1, -1), (-1, 1), (-1, -1)
    bend = [[sum(s * t * scaled(found.x + s * a + t * b) for s, t in signs) for a in h] for b in h]
    errors = np.diag(np.linalg.inv(np.array(bend) / 4e-6)) ** 0.5
    return near + found.x * steps, found.fun, errors * steps


@pytest.mark.parametrize("case", long_but("proportional", "combined", "scatter", "censored"))
def test_the_estimates_are_the_top_of_the_likelihood(case):
    y, (options, _, own) = drawn(case), CASES[case]
    fit = lsq.fit(decay, X, y, P0, **options)
    top, least, errors = minimum(lambda p: minus_loglik(case, y, p), fit.values, fit.errors)
    assert fit.backend == "fused" and fit.dof == 29
    assert (abs(fit.values - top) < 1e-3 * errors).all()
    assert fit.loglik == pytest.approx(-least, abs=1e-6)
    assert fit.aic == pytest.approx(2 * (least + 3 + len(own[1:])), abs=1e-5)
    seen = n_seen(case, y)
    inflation = (seen / (seen - 3)) ** 0.5 if own else 1
    np.testing.assert_allclose(fit.errors[:3], inflation * errors[:3], 0.1)
    moved = fit.values + 0.3 * fit.errors
    assert fit.log_prob(moved) == pytest.approx(-minus_loglik(case, y, moved), abs=1e-6)


@pytest.mark.long
@pytest.mark.parametrize("case", ["combined", "censored"])
def test_a_profile_follows_the_likelihood(case):
    y = drawn(case)
    fit, seen = lsq.fit(decay, X, y, P0, **CASES[case][0]), n_seen(case, y)
    for name in "k", "noise_sd":
        i = fit.names.index(name)
        wald = np.diff(fit.conf_int()["k"])[0] / 2 / fit.stderr["k"]
        end = fit.conf_int(method="profile", of=name)[name][1]
        rest = np.delete(fit.values, i), np.delete(fit.errors, i)
        least = minimum(lambda p, i=i, v=end: minus_loglik(case, y, np.insert(p, i, v)), *rest)[1]
        rise = 2 * (least + fit.loglik)
        if name == "k":
            assert rise == pytest.approx(seen * np.log1p(wald**2 / (seen - 3)), rel=0.01)
        assert 3.8 < rise < 6


@pytest.mark.long
@pytest.mark.parametrize("case", long_but("censored"))
def test_intervals_cover(case):
    fits = lsq.fit_many(decay, X, drawn(case, 3000), P0, **CASES[case][0])
    assert fits.converged.mean() > 0.995
    for (low, high), truth in zip(fits.conf_int().values(), TRUTH, strict=False):
        assert 0.925 < ((low < truth) & (truth < high)).mean() < 0.975


def test_prediction_bands_cover_at_each_end():
    ys = drawn("proportional", 2, 2000)
    low, high = lsq.fit_many(decay, X, ys[0], P0, noise="proportional").band(X, kind="prediction")
    share = ((low < ys[1]) & (ys[1] < high)).mean(axis=0)
    assert (abs(share - 0.95) < 0.025).all()


@pytest.mark.long
def test_limits_that_nothing_reaches_leave_the_plain_fit():
    y = drawn("censored")
    plain, fit = (lsq.fit(decay, X, y, P0, **more) for more in ({}, {"censored": (-50, 500)}))
    np.testing.assert_allclose([fit.values[:3], fit.errors[:3]], [plain.values, plain.errors], 1e-7)
    assert (fit.loglik, fit.aic) == pytest.approx((plain.loglik, plain.aic))
    np.testing.assert_allclose(*(r.band(X, kind="prediction") for r in (fit, plain)), 1e-7)
    for method, tolerance in ("profile", 2e-3), ("bootstrap", 0.4):
        ends = (r.conf_int(method=method)["k"] for r in (fit, plain))
        np.testing.assert_allclose(*ends, atol=tolerance * plain.stderr["k"])


def test_how_a_censored_value_was_recorded_does_not_matter():
    y, limits = drawn("censored"), (6.1, 80)
    fit = lsq.fit(decay, X, y, P0, censored=limits)
    for recorded in np.where(y < 6.1, -np.inf, y), np.clip(y, *limits).astype(np.float32):
        other = lsq.fit(decay, X, recorded, P0, censored=limits)
        np.testing.assert_allclose([*other.values, other.r2], [*fit.values, fit.r2], 1e-5)
    is_cut, curve = (y <= 6.1) | (y >= 80), fit.predict(X)
    misses = np.where(is_cut, curve.clip(*limits), curve) - y.clip(*limits)
    assert fit.sse == pytest.approx(misses @ misses)
    rounded = np.maximum(y, 6.3).astype(np.float32)
    assert rounded.min() > np.float64(6.3)
    pair = (lsq.fit(decay, X, each, P0, censored=(6.3, 80)).values for each in (rounded, y))
    np.testing.assert_allclose(*pair, 1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_normal_tail(dtype):
    u = np.r_[-1e4, -200, np.linspace(-40, 40, 161)]
    with jax.enable_x64():
        tail = jax.tree.map(np.float64, Tail.below(jnp.asarray(u, dtype)))
    tolerance, chance = np.finfo(dtype).eps ** 0.6, stats.norm.logcdf(u)
    np.testing.assert_allclose(np.log(tail.share) - tail.depth / 2, chance, tolerance, tolerance)
    hazard = np.exp(stats.norm.logpdf(u) - chance)
    np.testing.assert_allclose(tail.hazard, hazard, 100 * tolerance, tolerance)
    assert ((tail.bend >= 0) & (tail.bend < 1.001)).all() and (tail.bend[u < -9] > 0.98).all()


def test_points_far_beyond_a_limit_change_nothing():
    x, y = np.r_[X, -X[10:]], np.r_[drawn("censored"), np.full(22, 200)]
    few, fit = (lsq.fit(decay, x[:n], y[:n], P0, censored=(6, 200)) for n in (32, 54))
    np.testing.assert_allclose([fit.values, fit.errors], [few.values, few.errors], 1e-6)
    np.testing.assert_allclose(fit.conf_int()["k"], few.conf_int()["k"], 1e-6)


@pytest.mark.parametrize("case", ["proportional", "combined", "censored"])
def test_exact_data_are_fitted(case):
    fit = lsq.fit(decay, X, decay(X, *TRUTH), P0, **CASES[case][0])
    np.testing.assert_allclose(fit.values[:3], TRUTH, 1e-12)
    assert (fit.values[3:] < 1e-11).all()


@pytest.mark.long
def test_a_flat_curve_cannot_part_two_noises():
    y = np.random.default_rng(0).normal(5, 1, 32)
    with pytest.warns(lsq.UndeterminedWarning, match="noise_sd, noise_cv"):
        fit = lsq.fit(lambda x, c: c + 0 * x, X, y, noise="combined")
    assert fit.params["c"] == pytest.approx(y.mean())


@pytest.mark.long
def test_a_tail_of_several_decades_is_not_taken_for_noise():
    def two(x, a, k, b, slow):
        return a * np.exp(-k * x) + b * np.exp(-slow * x)

    x, truth = np.geomspace(0.1, 48, 12), {"a": 100, "k": 1.5, "b": 1, "slow": 0.1}
    ys = two(x, **truth) * np.random.default_rng(0).normal(1, 0.15, (300, 12))
    starts = [50, 1, 5, 0.3], truth | {"noise_sd": 1e-3, "noise_cv": 0.15}
    found, best = (lsq.fit_many(two, x, ys, p0, noise="combined").loglik for p0 in starts)
    assert (found > best - 0.1).mean() > 0.97


def test_no_scatter_is_on_its_bound():
    mean = decay(X, *TRUTH)
    y = mean + 0.6 * (drawn("censored with sigma") - mean)
    fit = lsq.fit(decay, X, y, P0, sigma=SIGMA, noise="scatter")
    known = lsq.fit(decay, X, y, P0, sigma=SIGMA, absolute_sigma=True)
    assert fit.params["noise_sd"] == 0 and fit.at_bound["noise_sd"]
    np.testing.assert_allclose(fit.values[:3], known.values, 1e-8)
    low, high = fit.conf_int(method="profile", of="noise_sd")["noise_sd"]
    assert low == 0 < high < 1
    assert np.diff(lsq.compare(known, fit).aic) == pytest.approx(2)


@pytest.mark.long
@pytest.mark.parametrize(
    ("options", "whole", "penalty"),
    [
        ({"fixed": {"noise_sd": 0.7}}, lambda p: np.insert(p, 3, 0.7), 0),
        ({"bounds": {"noise_c*": (None, 0.03)}}, lambda p: np.r_[p, 0.03], 0),
        ({"tied": {"noise_sd": "c / 5"}}, lambda p: np.insert(p, 3, p[2] / 5), 0),
        ({"priors": {"noise_cv": (0.04, 0.01)}}, lambda p: p, 1),
    ],
    ids=["fixed", "bounds", "tied", "priors"],
)
def test_a_noise_has_parameters_like_any_other(options, whole, penalty):
    y = drawn("combined")
    fit = lsq.fit(decay, X, y, P0, noise="combined", **options)
    moves = fit.roles == lsq.status.Role.FREE
    moves[3] &= "tied" not in options

    def cost(p):
        return minus_loglik("combined", y, whole(p)) + penalty * (p[-1] - 0.04) ** 2 / 2e-4

    top, _, errors = minimum(cost, fit.values[moves], fit.errors[moves])
    np.testing.assert_allclose(fit.values, whole(top), atol=1e-3 * errors.min(), rtol=1e-5)
    assert ("With priors" in str(fit.summary())) == bool(penalty)


def test_fixed_values_give_a_known_noise():
    y, fixed = drawn("combined"), {"noise_sd": 1, "noise_cv": 0.07}
    fit = lsq.fit(decay, X, y, P0, noise="combined", fixed=fixed)
    known = lsq.fit(decay, X, y, P0, loss=lsq.likelihoods.gaussian(lambda m: np.hypot(1, 0.07 * m)))
    np.testing.assert_allclose(fit.errors[:3], known.errors, 1e-6)
    assert (fit.chi2, fit.chi2_pvalue) == pytest.approx((known.chi2, known.chi2_pvalue), 1e-5)


def negative_binomial(mean, y, size):
    found = gammaln(y + size) - gammaln(size) - gammaln(y + 1)
    return -(found + size * jnp.log(size / (size + mean)) + y * jnp.log(mean / (size + mean)))


def skewed(mean, y, *, width, shift=0.0):
    """Gumbel's, whose two parameters are not orthogonal."""
    z = (y - mean - shift) / width
    return np.log(width) + z + np.exp(-z)


@pytest.mark.parametrize(
    ("loss", "draw", "density"),
    [
        (skewed, lambda r, m: r.gumbel(m, 2), lambda y, m, s: stats.gumbel_r.logpdf(y, m, s)),
        pytest.param(
            negative_binomial,
            lambda r, m: r.negative_binomial(5, 5 / (5 + m)),
            lambda y, m, n: stats.nbinom.logpmf(y, n, n / (n + m)),
            marks=pytest.mark.long,
        ),
    ],
)
def test_a_loss_has_its_further_arguments_fitted(loss, draw, density):
    y = draw(np.random.default_rng(0), decay(X, *TRUTH))
    fit = lsq.fit(decay, X, y, P0, loss=loss)
    top, least, errors = minimum(
        lambda p: -density(y, decay(X, *p[:3]), p[3]).sum(), fit.values, fit.errors
    )
    assert len(fit.names) == 4 and (abs(fit.values - top) < 1e-3 * errors).all()
    np.testing.assert_allclose(fit.errors, errors, 0.05)
    assert fit.aic == pytest.approx(2 * (least + 4))


@pytest.mark.parametrize(
    ("loss", "powers"), [(skewed, [1]), (lsq.likelihoods.gaussian(growing), [1, 0])]
)
def test_the_parameters_of_a_loss_need_no_start_in_any_unit(loss, powers):
    y = drawn("a fitted sd")
    fit = lsq.fit(decay, X, y, P0, loss=loss)
    for unit in 1e-12, 1e9:
        units = unit ** np.array([1, 0, 1, *powers])
        start = {name: value * by for (name, value), by in zip(P0.items(), units, strict=False)}
        other = lsq.fit(decay, X, y * unit, start, loss=loss)
        found = np.array([other.values, other.errors]) / units
        np.testing.assert_allclose(found, [fit.values, fit.errors], 1e-4)


@pytest.mark.long
def test_a_loss_that_resists_outliers_is_not_led_off_by_least_squares():
    def cauchy(mean, y, width):
        return jnp.log(width) + jnp.log1p(((y - mean) / width) ** 2)

    y = np.where(np.arange(32) == 29, 1e7, drawn("censored"))
    fit = lsq.fit(decay, X, y, P0, loss=cauchy)
    assert (abs(fit.values[:3] - TRUTH) < 3 * fit.errors[:3]).all() and fit.stderr["k"] < 0.1


@pytest.mark.long
def test_blank_curves_take_nothing_from_a_censored_global_fit():
    ys, how = drawn("censored", 2), {"censored": LIMITS, "shared": ["k", "c"]}
    alone, among = (
        lsq.fit_many(decay, X, y, P0, **how) for y in (ys, np.r_[ys, np.zeros((60, 32))])
    )
    np.testing.assert_allclose(among.errors[:2], alone.errors, 1e-3)


@pytest.mark.long
@pytest.mark.parametrize(
    "how", [{"noise": "combined"}, {"noise": "proportional", "censored": (0.5, None)}]
)
def test_a_blank_of_zero_says_nothing_of_the_curve(how):
    def saturation(x, top, half):
        return top * x / (half + x)

    y = saturation(X, 10, 1) * np.random.default_rng(0).normal(1, 0.05, 32)
    fit = lsq.fit(saturation, X, y, [8, 2], **how)
    rest = lsq.fit(saturation, X[1:], y[1:], [8, 2], noise="proportional")
    np.testing.assert_allclose(fit.values[:2], rest.values[:2], 1e-5)
    np.testing.assert_allclose(fit.errors[:2], rest.errors[:2], 0.01)
    np.testing.assert_allclose(fit.conf_int()["half"], rest.conf_int()["half"], 0.01)
    assert np.isfinite(fit.loglik) and "points" in str(fit.diagnostics())


def test_a_censored_reading_only_bounds_its_x(tmp_path):
    fit = lsq.fit(decay, X, drawn("censored"), P0, censored=(12, 80))
    fit.save(tmp_path / "fit", data=False)
    for each in fit, lsq.load(tmp_path / "fit", model=decay):
        value, low, high = each.invert([0, 12, 30, 80, 200], within=(0, 9))
        assert np.isnan(value).tolist() == [True, True, False, True, True]
        assert (high[:2] == 9).all() and (low[3:] == 0).all()
        np.testing.assert_allclose(fit.band(low[:2], kind="prediction")[0], 12)
        np.testing.assert_allclose(fit.band(high[3:], kind="prediction")[1], 80)
    assert fit.predict(fit.invert([10], kind="confidence").value) == pytest.approx(10)


@pytest.mark.long
def test_each_output_has_its_own_noise(tmp_path):
    def both(x, a, k, c):
        return {"u": decay(x, a, k, c), "v": 1e-3 * decay(x, a, k, c)}

    y = {"u": drawn("proportional"), "v": 1e-3 * drawn("censored", seed=1)}
    limits = tuple(1e-3 * each for each in LIMITS)
    fit = lsq.fit(both, X, y, P0, noise={"u": "proportional"}, censored={"v": limits})
    assert fit.names[3:] == ("u_noise_cv", "v_noise_sd")

    def cost(p):
        ours = minus_loglik("proportional", y["u"], p[:4])
        return ours + minus_loglik("censored", 1e3 * y["v"], [*p[:3], 1e3 * p[4]])

    top, _, errors = minimum(cost, fit.values, fit.errors)
    assert (abs(fit.values - top) < 1e-3 * errors).all()
    second = lambda x, a, k, c: both(x, a, k, c)["v"]  # noqa: E731
    experiments = {
        "u": lsq.Experiment(decay, X, y["u"], noise="proportional"),
        "v": lsq.Experiment(second, X, y["v"], censored=limits),
    }
    lsq.fit_joint(experiments, P0).save(tmp_path / "fit.lsq")
    joint = lsq.load(tmp_path / "fit.lsq", {"u": decay, "v": second})
    assert joint.names == fit.names and joint.aic == pytest.approx(fit.aic)
    np.testing.assert_allclose([joint.values, joint.errors], [fit.values, fit.errors], 1e-6)
    np.testing.assert_allclose(
        joint["u"].band(X, kind="prediction"),
        [end["u"] for end in fit.band(X, kind="prediction")],
        1e-6,
    )


def test_the_curves_of_a_global_fit_may_each_have_their_noise():
    ys = decay(X, *TRUTH) * np.random.default_rng(0).normal(1, [[0.02], [0.2]], (2, 32))
    fit = lsq.fit_many(decay, X, ys, P0, shared=[*P0], noise="proportional")

    def cost(p):
        return sum(
            minus_loglik("proportional", y, [*p[:3], cv]) for y, cv in zip(ys, p[3:], strict=True)
        )

    values, errors = (np.r_[a[0], a[1, 3]] for a in (fit.values, fit.errors))
    assert (abs(values - minimum(cost, values, errors)[0]) < 1e-2 * errors).all()


@pytest.mark.long
@pytest.mark.parametrize("case", ["combined", "censored"])
def test_derivatives_are_those_of_differences(case):
    y, way = drawn(case), np.random.default_rng(1).normal(size=32)

    def found(step):
        options = CASES[case][0] | ({"censored": (6 + step, 80)} if case == "censored" else {})
        fit = lsq.fit(decay, X, y + step * way, P0, **options)
        return jnp.r_[fit.values, fit.errors, fit.loglik]

    with jax.enable_x64():
        slopes = jax.jit(jax.jacfwd(found))(0.0)
        np.testing.assert_allclose(slopes, (found(1e-4) - found(-1e-4)) / 2e-4, 1e-3, 1e-5)


def test_diagnostics_name_the_noise_and_then_pass():
    x = np.linspace(0, 5, 200)
    y = np.random.default_rng(0).normal(mean := decay(x, *TRUTH), np.hypot(0.5, 0.1 * mean))
    found = {f.problem: f.advice for f in lsq.fit(decay, x, y, P0).diagnostics().findings}
    assert "noise='combined'" in found["heteroscedasticity"]
    for more in {}, {"censored": LIMITS}:
        checks = lsq.fit(decay, x, y, P0, noise="combined", **more).diagnostics()
        assert not checks.findings and checks.shapiro_wilk.pvalue > 0.05
        assert np.std(checks.residuals) == pytest.approx(1, abs=0.1)
    known = lsq.fit(decay, X, drawn("scatter"), P0, sigma=SIGMA, absolute_sigma=True)
    assert "noise='scatter'" in str(known.diagnostics().findings)


def test_a_curve_that_is_all_censored_fails_by_itself():
    ys = np.r_[drawn("censored", 2), np.zeros((1, 32))]
    fits = lsq.fit_many(decay, X, ys, P0, censored=LIMITS)
    assert [*fits.status] == [0, 0, lsq.Status.TOO_FEW_POINTS]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"noise": "proportionl"}, "proportional"),
        ({"noise": "scatter"}, "needs sigma"),
        ({"noise": "power", "loss": "huber"}, "no other loss"),
        ({"noise": "power", "sigma": 1, "absolute_sigma": True}, "scatter"),
        ({"noise": "power", "fixed": {"noise_cv": 1}}, "noise_cv.*noise_power"),
        ({"noise": "combined", "fixed": {"noise_cv": -1}}, "outside its bounds"),
        ({"censored": (1e3, None)}, "Every y is censored"),
        ({"censored": (5, 1)}, "low limit under"),
        ({"censored": 5}, "pair"),
        ({"censored": (X, None)}, "pair"),
        ({"censored": (np.nan, None)}, "low limit under"),
        ({"censored": LIMITS, "loss": "poisson"}, "Gaussian"),
    ],
)
def test_bad_input_is_named(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        lsq.fit(decay, X, drawn("censored"), P0, **options)


def test_a_mean_of_zero_has_no_proportional_noise():
    y = X * np.random.default_rng(0).normal(2, 0.1, 32)
    with pytest.raises(lsq.ConvergenceError, match=r"row 0.*noise='combined'"):
        lsq.fit("a*x", X, y, noise="proportional")
