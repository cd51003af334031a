"""`fit_joint`. All data are simulated."""

import pickle

import jax
import numpy as np
import pytest
from scipy import optimize, stats

import jaxlsq as lsq
from jaxlsq import Experiment

T1, T2, P0 = np.linspace(0, 4, 25), np.linspace(0, 6, 40), {"a": 1, "b": 30, "k": 1}


def rise(t, a, k):
    return a * (1 - np.exp(-k * t))


def fall(t, b, k):
    return b * np.exp(-k * t) + 2


def simulated(seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(rise(T1, 2, 0.7), 0.05), rng.poisson(fall(T2, 50, 0.7)) * 1.0


@pytest.mark.long
def test_gaussian_and_poisson_experiments_have_their_joint_maximum():
    y, counts = simulated()

    def cost(p):
        normal = stats.norm.logpdf(y, rise(T1, p[0], p[1]), 0.05).sum()
        return -normal - stats.poisson.logpmf(counts, fall(T2, p[2], p[1])).sum()

    best = optimize.minimize(cost, [2, 0.7, 50], method="Nelder-Mead", tol=1e-11)
    up = Experiment(rise, T1, y, sigma=0.05, absolute_sigma=True)
    fit = lsq.fit_joint({"rise": up, "fall": Experiment(fall, T2, counts, loss="poisson")}, P0)
    np.testing.assert_allclose([*fit.values, fit.loglik], [*best.x, -best.fun], rtol=1e-6)
    apart = (
        lsq.fit(rise, T1, y, [2, 1], sigma=0.05, absolute_sigma=True),
        lsq.fit(fall, T2, counts, [50, 1], loss="poisson"),
    )
    assert fit.stderr["k"] == pytest.approx(sum(f.stderr["k"] ** -2 for f in apart) ** -0.5, 0.05)
    for method in "profile", "bootstrap":
        np.testing.assert_allclose(
            fit.conf_int(0.9, method)["k"], fit.conf_int(0.9)["k"], atol=0.005
        )
    view = pickle.loads(pickle.dumps(fit))["fall"]
    np.testing.assert_allclose(view.residuals, counts - fall(T2, *fit.values[[2, 1]]))
    np.testing.assert_allclose(view.band(T1), [end["fall"] for end in fit.band({"fall": T1})])
    assert (view.n_obs, list(fit)) == (40, ["rise", "fall"]) and 0.5 < view.reduced_chi2 < 1.5


def estimated(y, other, unit=1.0, loss="squared", **options):
    down = Experiment(
        lambda t, b, k: unit * fall(t, b, k), T2, unit * other, loss=loss, missing="omit"
    )
    return lsq.fit_joint({"rise": Experiment(rise, T1, y), "fall": down}, P0, **options)


@pytest.mark.long
@pytest.mark.parametrize("loss", ["squared", "huber"])
def test_each_noise_is_estimated_so_units_do_not_matter(loss):
    y, other = simulated()[0], np.random.default_rng(1).normal(fall(T2, 50, 0.7), 1)
    other[3], other[9] = np.nan, other[9] + 30 * (loss == "huber")
    fit, scaled = (estimated(y, other, unit, loss) for unit in (1.0, 1e-9))
    np.testing.assert_allclose([scaled.values, scaled.errors], [fit.values, fit.errors], rtol=1e-5)
    noise = abs(np.delete(fit["fall"].residuals, 3))
    # Its leverage is its own parameter, and its share of what is known of k.
    b, k = fit.params["b"], fit.params["k"]
    slopes = (
        np.delete((np.array([1 + 0 * T2, -b * T2]) * np.exp(-k * T2)).T, 3, 0) / fit["fall"].rmse
    )
    own = [fit.names.index(name) for name in "bk"]
    leverage = np.trace(slopes @ fit.cov[np.ix_(own, own)] @ slopes.T)
    if loss == "squared":
        assert fit["fall"].rmse == pytest.approx(np.sqrt(noise @ noise / (39 - leverage)), 1e-4)
    else:
        # Huber's estimate, as statsmodels' RLM has it.
        scale, dof = 1.345 * np.median(noise) / 0.67449, fit["fall"].dof
        inside, scores = np.mean(noise < scale), np.minimum(noise, scale)
        factor = 1 + (39 - dof) / 39 * (1 - inside) / inside
        assert dof == pytest.approx(39 - leverage, abs=0.1)
        assert fit["fall"].rmse == pytest.approx(
            factor / inside * np.sqrt(scores @ scores / dof), 1e-4
        )
    assert fit["rise"].rmse == pytest.approx(0.05, 0.3)
    assert abs(fit.params["k"] - 0.7) < 3 * fit.stderr["k"] < 0.05
    assert "fall: noise estimated" in fit.summary()


@pytest.mark.long
def test_intervals_cover(recwarn):
    rng, hits = np.random.default_rng(0), 0
    for _ in range(400):
        fit = estimated(rng.normal(rise(T1, 2, 0.7), 0.05), rng.normal(fall(T2, 50, 0.7), 2))
        hits += np.prod(np.subtract(fit.conf_int()["k"], 0.7)) < 0
    assert 0.93 <= hits / 400 <= 0.97
    # By chance, two sound experiments in thousands seem to contradict each other.
    assert [each.category for each in recwarn] in ([], [lsq.MisfitWarning])


def test_ties_priors_bounds_and_guesses():
    x, model = np.linspace(0, 9, 60), lsq.models.gaussian
    ys = model(x, [[3], [6]], 4, 0.6) + np.random.default_rng(0).normal(0, 0.05, (2, 60))
    experiments = {
        "one": Experiment(model, x, ys[0]),
        "two": Experiment(model.prefixed("b_"), x, ys[1]),
    }
    tied = {"b_center": "center", "b_sigma": "sigma", "b_height": "ratio*height"}
    fit = lsq.fit_joint(
        experiments, {"ratio": 1}, tied=tied, priors={"ratio": (2, 1e-4)}, bounds={"height": (0, 9)}
    )
    np.testing.assert_allclose([fit.params[k] for k in ("b_height", "center")], [6, 4], rtol=0.01)
    assert fit.stderr["ratio"] == pytest.approx(1e-4, 0.02)


@pytest.mark.long
def test_the_gradient_is_that_of_differences():
    y, other = simulated()

    def rate(by):
        return estimated(y + by * np.cos(T1) / 10, other).params["k"]

    with jax.enable_x64(True):
        slope = float(jax.jit(jax.grad(rate))(0.0))
    assert slope == pytest.approx((rate(1e-3) - rate(-1e-3)) / 2e-3, 1e-3)


def test_bad_input_names_its_experiment():
    with pytest.raises(ValueError, match=r"(?s)y has shape.*experiment 'rise'"):
        lsq.fit_joint({"rise": Experiment(rise, T1, T2)}, {"a": 1, "k": 1})
    with pytest.raises(ValueError, match="p0 names 'b'"):
        lsq.fit_joint({"rise": Experiment(rise, T1, T1)}, P0)
    with pytest.raises(ValueError, match=r"'fall' has 1 usable"):
        lsq.fit_joint({"rise": Experiment(rise, T1, T1), "fall": Experiment(fall, [1], [9])}, P0)


def test_an_experiment_has_its_components():
    x, model = np.linspace(0, 10, 100), lsq.models.gaussian + lsq.models.line
    y = np.random.default_rng(0).normal(model(x, 5, 4, 0.5, 0.1, 1), 0.1, (2, 100))
    fit = lsq.fit_joint({"a": lsq.Experiment(model, x, y[0]), "b": lsq.Experiment(model, x, y[1])})
    terms = fit["a"].components(x[:5])
    assert [*terms] == ["gaussian", "line"]
    np.testing.assert_allclose(terms["line"], fit.params["slope"] * x[:5] + fit.params["intercept"])
    np.testing.assert_allclose(sum(fit.components().values()), sum(fit.fitted.values()))


def test_in_single_precision_the_experiments_are_still_compared():
    rng = np.random.default_rng(0)
    ys = rng.normal(rise(T1, 2, 0.7), 0.05), rng.normal(fall(T2, 50, 0.7), 2)
    single, double = estimated(*ys, dtype="float32"), estimated(*ys)
    assert (abs(single.values - double.values) < 0.05 * double.errors).all()
