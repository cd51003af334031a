"""Tests of fit, against simulation, statsmodels and closed forms.

The selenium counts are those of R's drc. The rest is simulated.
"""

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats
from scipy.special import expit

import jaxlsq as lsq
from jaxlsq import likelihoods, models
from tests.nonlinear.common import P0, X, curves, decay, numpy_decay

KNOWN = {"sigma": 2.0, "absolute_sigma": True}


def successes(x, middle, width):
    return x["trials"] * expit((x["dose"] - middle) / width)


def assert_calibrated(fits):
    p = fits.chi2_pvalue[fits.converged]
    assert len(p) > 0.99 * fits.sse.size and not np.isnan(p).any()
    assert 0.04 <= np.mean(p < 0.05) <= 0.06 and 0.45 <= np.mean(p < 0.5) <= 0.55


@pytest.mark.parametrize(("a", "c"), [(5, 0.3), (10, 1.3), (1000, 100)])
def test_the_p_value_of_counts_is_calibrated_at_any_mean(a, c):
    counts = np.random.default_rng(0).poisson(numpy_decay(X, a, 1.5, c), (6000, 32))
    assert_calibrated(lsq.fit_many(decay, X, counts, [a, 1, c], loss="poisson"))


def test_counts_that_are_fitted_exactly_are_not_rejected():
    fits = lsq.fit_many(decay, X, [[1], [3]] * (X == 0), [2, 1, 0.1], loss="poisson")
    assert (fits.chi2 < 1e-3).all() and np.isnan(fits.chi2_pvalue).all()


def test_faint_counts_reject_a_false_model():
    """Their deviance is under its degrees of freedom, so χ²'s own tail would accept it."""
    x = np.linspace(0, 5, 2000)
    mean = numpy_decay(x, 1, 1.5, 0.01) + 1.5 * (abs(x - 3.5) < 0.1)
    counts = np.random.default_rng(0).poisson(mean, (20, 2000))
    fits = lsq.fit_many(decay, x, counts, [1, 1, 0.1], loss="poisson")
    assert (fits.chi2 < fits.dof).all() and np.mean(fits.chi2_pvalue < 0.05) > 0.8


@pytest.mark.long
@pytest.mark.parametrize(("points", "trials"), [(128, 1), (32, 3), (9, 40), (9, 1000)])
def test_the_p_value_of_proportions_is_calibrated(points, trials):
    x = {"dose": np.linspace(-3, 3, points), "trials": np.full(points, trials)}
    hits = np.random.default_rng(0).binomial(trials, expit(x["dose"]), (6000, points))
    assert_calibrated(lsq.fit_many(successes, x, hits, [0, 1], loss=likelihoods.binomial(trials)))


@pytest.mark.long
@pytest.mark.parametrize("kind", ["rician", "camera", "sd", "priors"])
def test_the_p_value_of_other_noise_is_calibrated(kind):
    rng, shape = np.random.default_rng(0), (6000, 32)
    mean, noise = numpy_decay(X, 20, 1.5, 2), rng.normal(size=shape)
    y, options = {
        "rician": (np.hypot(mean + noise, rng.normal(size=shape)), {"loss": likelihoods.rician(1)}),
        "camera": (rng.poisson(mean, shape) + noise, {"loss": likelihoods.poisson_gaussian(1)}),
        "sd": (mean * (1 + 0.2 * noise), {"loss": likelihoods.gaussian(lambda mean: 0.2 * mean)}),
        "priors": (
            rng.poisson(mean, shape),
            {"loss": "poisson", "priors": {"k": (rng.normal(1.5, 0.02, 6000), 0.02)}},
        ),
    }[kind]
    assert_calibrated(lsq.fit_many(decay, X, y, [20, 1, 2], **options))


def test_priors_count_in_chi2_even_where_they_outnumber_the_points():
    x, rng = np.linspace(0, 1, 4), np.random.default_rng(0)
    y = rng.normal(0, 1, (6000, 5)) @ np.vander(x, 5, True).T + rng.normal(0, 2, (6000, 4))
    priors = {f"c{i}": (0, 1) for i in range(5)}
    fits = lsq.fit_many(models.polynomial(4), x, y, priors=priors, **KNOWN)
    assert (fits.dof == 4).all()
    assert_calibrated(fits)


@pytest.mark.long
@pytest.mark.parametrize("options", [KNOWN, {}])
def test_a_prior_that_is_far_off_is_reported(options):
    plain = lsq.fit(decay, X, curves(), P0, **options)
    k, sd = plain.params["k"], plain.stderr["k"]
    near, far = (
        lsq.fit(decay, X, curves(), P0, priors={"k": (k + n * sd * 2**0.5, sd)}, **options)
        for n in (1, 6)
    )
    found = [[each.problem for each in fit.diagnostics().findings] for fit in (near, far)]
    assert "contradiction" not in found[0] and "contradiction" in found[1]
    if options:
        assert far.chi2 == pytest.approx(plain.chi2 + 36, rel=0.1) and far.dof == plain.dof + 1
        assert far.chi2_pvalue == pytest.approx(stats.chi2.sf(far.chi2, 30))


def test_a_global_fit_of_counts_has_the_p_value_of_one_fit(tmp_path):
    counts = np.random.default_rng(0).poisson(numpy_decay(X, 10, 1.5, 0.7), (3, 32))
    options = {"loss": "poisson", "priors": {"k": (1.4, 0.1), "c": (0.8, 0.2)}}
    whole = lsq.fit_many(decay, X, counts, [10, 1, 1], shared="k", **options)
    start = {"a": np.full(3, 10.0), "k": 1, "c": np.ones(3)}
    flat = lsq.fit(
        lambda x, a, k, c: decay(x, a[:, None], k, c[:, None]), X, counts, start, **options
    )
    whole.save(tmp_path / "fit.lsq")
    for shared in whole.shared, lsq.load(tmp_path / "fit.lsq").shared:
        found = shared.chi2, shared.dof, shared.chi2_pvalue
        assert found == pytest.approx((flat.chi2, 96 + 4 - 7, flat.chi2_pvalue), rel=1e-3)


def selenium(conc, total, dead):
    x = {"conc": np.array(conc, float), "total": np.array(total, float)}
    text, loss = "total / (1 + (conc/lc50)**slope)", likelihoods.binomial(x["total"])
    return lsq.fit(text, x, np.array(dead), {"slope": -1, "lc50": 200}, loss=loss)


def test_overdispersed_proportions_are_reported():
    conc = [5, 25, 50, 100, 200, 400, 800]
    total, dead = np.array([[106, 63, 145, 127, 140, 172, 188], [0, 11, 22, 31, 105, 166, 188]])
    fit, design = selenium(conc, total, dead), sm.add_constant(np.log(conc))
    peer = sm.GLM(np.c_[dead, total - dead], design, sm.families.Binomial()).fit()
    assert (fit.chi2, fit.dof) == pytest.approx((peer.deviance, peer.df_resid))
    assert fit.chi2_pvalue < 1e-6 and "misfit" in [f.problem for f in fit.diagnostics().findings]


def test_deaths_that_the_model_calls_impossible_are_named():
    total = [151, 146, 116, 159, 150, 140]
    with pytest.raises(lsq.ConvergenceError, match="row 0, where y is 3 and the model gives 0"):
        selenium([0, 100, 200, 300, 400, 500], total, [3, 40, 31, 85, 102, 112])


@pytest.mark.parametrize("loss", ["poisson", likelihoods.binomial(40)], ids=str)
def test_a_model_that_gives_probabilities_for_counts_draws_a_warning(loss):
    x = {"dose": np.linspace(-3, 3, 9), "trials": np.ones(9)}
    hits = np.random.default_rng(0).binomial(40, expit(1.5 * x["dose"]))
    with pytest.raises((lsq.MisfitWarning, lsq.ConvergenceError), match="by the trials"):
        lsq.fit(successes, x, hits, [0, 1], loss=loss)


def student(mean, y):
    return 2.5 * np.log1p((y - mean) ** 2 / 4)


def test_a_likelihood_of_the_users_is_held_to_its_own_noise():
    noise = np.random.default_rng(0).standard_t(4, (21, 32))
    ys = curves(noise=0) + noise * np.r_[np.ones(20), 10][:, None]
    fits = lsq.fit_many(decay, X, ys, P0, loss=student)
    found = ["misfit" in [f.problem for f in fits[i].diagnostics().findings] for i in range(21)]
    assert sum(found[:20]) <= 1 and found[20]


@pytest.mark.long
def test_so_is_one_whose_model_is_not_in_the_unit_of_y():
    rng, mean = np.random.default_rng(0), np.exp(4 - 0.3 * X)
    counts = rng.poisson([mean] * 20 + [mean * rng.gamma(4, 1 / 4, 32)])
    fits = lsq.fit_many("a + b*x", X, counts, [3, 0], loss=lambda eta, y: np.exp(eta) - y * eta)
    found = [[f.problem for f in fits[i].diagnostics().findings] for i in range(21)]
    assert sum(map(len, found[:20])) <= 1 and found[20] == ["misfit"]


def test_faint_counts_draw_few_findings_and_no_advice_that_is_refused():
    x, rng = np.linspace(0, 5, 2000), np.random.default_rng(0)
    counts = rng.poisson(numpy_decay(x, 5, 1.5, 0.1), (10, 2000))
    counts[0] = rng.poisson(numpy_decay(x, 3000, 5, 5) + 300 * np.exp(-x))
    fits = lsq.fit_many(decay, x, counts, [10, 2, 1], loss="poisson")
    assert sum(bool(fits[i].diagnostics().findings) for i in range(1, 10)) <= 1
    advice = str(fits[0].diagnostics())
    assert "misfit is too large" in advice and "cov='HC3'" in advice
    assert not [word for word in ("y_cov", "sigma", "loss=") if word in advice]


def test_known_noise_is_not_advised_to_take_a_sandwich():
    y = curves() + np.where(X == X[20], 40, 0)
    advice = str(lsq.fit(decay, X, y, P0, **KNOWN).diagnostics())
    assert "leave out absolute_sigma" in advice and "Far from the fit" in advice
    assert not [word for word in ("cov='", "loss=") if word in advice]


def levels(ys, **options):
    each = {
        str(i): lsq.Experiment(models.constant, X[: len(y)], y, **options) for i, y in enumerate(ys)
    }
    return lsq.fit_joint(each)


@pytest.mark.parametrize("options", [{}, {"sigma": 1, "absolute_sigma": True}, {"loss": "huber"}])
def test_experiments_that_contradict_each_other_draw_a_warning(options):
    ys = np.random.default_rng(0).normal([[10], [10], [13]], 1, (3, 32))
    with pytest.warns(lsq.MisfitWarning, match="Alone, '2' would") as seen:
        found = levels(ys, **options).diagnostics().goodness.agreement
    assert seen[0].filename == __file__
    if "sigma" in options:
        # This is Cochran's Q.
        assert found.statistic == pytest.approx(32 * 3 * ys.mean(axis=1).var())
        assert found.pvalue == pytest.approx(stats.chi2.sf(found.statistic, 2))


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::jaxlsq.MisfitWarning")
def test_experiments_that_agree_are_seldom_doubted():
    rng = np.random.default_rng(0)
    fits = (levels([rng.normal(1, 1, 6), rng.normal(1, 3, 12)]) for _ in range(300))
    assert (
        0.025 <= np.mean([f.diagnostics().goodness.agreement.pvalue < 0.05 for f in fits]) <= 0.075
    )


@pytest.mark.long
def test_the_likelihood_ratio_test_is_statsmodels():
    rng, text = np.random.default_rng(0), "exp(a + b*x + c*x**2)"
    counts, start = rng.poisson(np.exp(2 - 0.5 * X + 0.05 * X**2), (2, 32)), [1, 0, 0]
    held = {"small": {"c": 0}, "big": {}}
    fits = {k: lsq.fit_many(text, X, counts, start, fixed=held[k], loss="poisson") for k in held}
    peers = [
        [sm.GLM(y, np.vander(X, n), sm.families.Poisson()).fit() for n in (2, 3)] for y in counts
    ]
    lr = np.array([small.deviance - big.deviance for small, big in peers])
    maps, whole = lsq.compare(**fits, per_fit=True), lsq.compare(**fits)
    one = lsq.compare(fits["big"][0], fits["small"][0])
    found = [*maps.lr_pvalue[1], whole.lr_pvalue[1], one.lr_pvalue[1]]
    np.testing.assert_allclose(found, stats.chi2.sf([*lr, lr.sum(), lr[0]], [1, 1, 2, 1]), 1e-4)
    assert np.isnan(whole.fvalue).all()
    squares = lsq.fit(text, X, counts[0], start, sigma=1, absolute_sigma=True)
    assert np.isnan(lsq.compare(fits["small"][0], squares).lr).all()
    lines = [np.vander(X, n)[:, :-1] for n in (2, 3)]
    small, big = (sm.OLS(counts[0], sm.add_constant(each)).fit() for each in lines)
    found = lsq.compare(*(lsq.ols(each, counts[0]) for each in lines))
    assert (found.lr[1], found.lr_pvalue[1]) == pytest.approx(big.compare_lr_test(small)[:2])


def test_an_empty_selection_has_empty_statistics():
    counts = np.round(abs(curves(2)))
    counts[0, 3] = np.nan
    for options in {"y_cov": 0.5 ** abs(X - X[:, None])}, {"loss": "poisson"}:
        none = lsq.fit_many(decay, X, counts, P0, **options)[:0]
        assert none.residuals.shape == none.fitted.shape == (0, 32)
        assert none.r2.shape == none.loglik.shape == none.chi2_pvalue.shape == (0,)


@pytest.mark.long
def test_the_log_likelihood_has_a_gradient_by_a_covariance():
    def loglik(length):
        cov = jax.numpy.exp(-abs(X[:, None] - X) / length)
        return lsq.fit("a*x", X, curves(), [1], y_cov=cov).loglik

    with jax.enable_x64():
        slope = jax.jit(jax.grad(loglik))(0.3)
        assert slope == pytest.approx((loglik(0.3001) - loglik(0.2999)) / 2e-4, rel=1e-4)
