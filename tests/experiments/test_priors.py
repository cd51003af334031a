"""Priors and ties. All data are simulated."""

import iminuit.cost
import jax
import numpy as np
import pandas as pd
import pytest
import xarray
from scipy import optimize

import jaxlsq as lsq
import jaxlsq.xarray
from jaxlsq import models
from tests.nonlinear.common import BACKENDS, P0, X, assert_agrees, curves, numpy_decay

PRIORS, KNOWN = {"k": (1.1, 0.03), "c": (4.0, 0.5)}, {"sigma": 2.0, "absolute_sigma": True}


def penalties(k, c):
    return np.array([(k - 1.1) / 0.03, (c - 4) / 0.5])


def by_scipy(residuals, start):
    found = optimize.least_squares(residuals, start, "3-point", xtol=1e-15, ftol=1e-15, gtol=1e-15)
    return found.x, np.sqrt(np.diag(np.linalg.inv(found.jac.T @ found.jac)))


def with_noise(y, sigma):
    return by_scipy(
        lambda p: np.r_[(numpy_decay(X, *p) - y) / sigma, penalties(*p[1:])], [80, 1, 1]
    )


@pytest.mark.long
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_fit_is_iminuits_constrained_one(backend):
    y = curves()
    cost = iminuit.cost.LeastSquares(X, y, 2.0, numpy_decay)
    peer = iminuit.Minuit(
        cost + iminuit.cost.NormalConstraint(["k", "c"], [1.1, 4], [0.03, 0.5]), **P0
    )
    peer.tol = 1e-6
    peer.migrad().minos()
    fit = lsq.fit(numpy_decay, X, y, P0, priors=PRIORS, backend=backend, **KNOWN)
    np.testing.assert_allclose([*fit.values, fit.cost], [*peer.values, peer.fval], rtol=1e-5)
    np.testing.assert_allclose(fit.errors, peer.errors, rtol=0.02)
    ends = np.array(fit.conf_int(0.682689, "profile", of="k")["k"]) - fit.params["k"]
    np.testing.assert_allclose(ends, [peer.merrors["k"].lower, peer.merrors["k"].upper], rtol=2e-3)
    assert (fit.n_obs, fit.sse) == (32, pytest.approx(np.sum((fit.residuals / 2) ** 2)))
    assert (fit.chi2, fit.dof) == (pytest.approx(peer.fval), peer.ndof)


@pytest.mark.parametrize("unit", [1, 1e-8])
def test_unknown_noise_is_estimated(unit):
    priors = PRIORS | {"c": (4 * unit, 0.5 * unit)}
    fit = lsq.fit(numpy_decay, X, unit * curves(), [80 * unit, 30, unit], priors=priors)
    assert fit.sse == pytest.approx(np.sum(fit.residuals**2))
    assert_agrees(fit, np.array(with_noise(curves(), fit.rmse / unit)) * [unit, 1, unit])


def test_two_fits_in_turn_are_one_of_both():
    model, (first, second) = models.polynomial(2), curves(2)
    earlier = lsq.fit(model, X, first, **KNOWN)
    both = lsq.fit(model, np.r_[X, X[:2]], np.r_[first, second[:2]], **KNOWN)
    assert_agrees(
        lsq.fit(model, X[:2], second[:2], priors=earlier, **KNOWN), (both.values, both.errors)
    )


def test_a_list_of_priors_is_one_fit_of_everything():
    model, ys = models.polynomial(2), curves(3)
    first, second = (lsq.fit(model, X, y, **KNOWN) for y in ys[:2])
    cov = np.array([[0.04, -0.01], [-0.01, 0.09]])
    said = [{"c0": (90, 2), ("c2", "c1"): ([6, -45], cov)}, {"c0": (85, 1)}]
    fit = lsq.fit(model, X, ys[2], priors=[first, *said, second], **KNOWN)
    root = np.linalg.inv(np.linalg.cholesky(cov))

    def residuals(c):
        own = (c[0] - 90) / 2, c[0] - 85, root @ (c[[2, 1]] - [6, -45])
        return np.hstack([((model(X, *c) - ys) / 2).ravel(), *own])

    assert_agrees(fit, expected := by_scipy(residuals, [1.0, 1, 1]))
    assert fit.chi2 + first.chi2 + second.chi2 == pytest.approx(np.sum(residuals(expected[0]) ** 2))
    assert fit.dof + first.dof + second.dof == 3 * 32 + 4 - 3


def test_an_earlier_fit_is_conditioned_on_what_is_now_fixed():
    model, ys = models.polynomial(2), curves(2, 2)
    now = {"fixed": {"c0": np.array([80.0, 85])}, **KNOWN}
    earlier = lsq.fit_many(model, X, ys[0], **KNOWN)
    later = lsq.fit_many(model, X, ys[1], priors=earlier, **now)
    both = lsq.fit_many(model, np.r_[X, X], np.hstack(ys), **now)
    assert_agrees(later, (both.values, both.errors))
    np.testing.assert_allclose(later.chi2 + earlier.chi2, both.chi2)


@pytest.mark.long
@pytest.mark.parametrize("way", ["as it is", "from a file", "on a tie", "global", "xarray"])
def test_an_earlier_fit_on_a_bound_still_constrains_that_parameter(way, tmp_path):
    """The first curves want c0 under its bound, and the second far over it."""
    model, rng = models.polynomial(2), np.random.default_rng(0)
    ys = rng.normal(np.reshape([-2, 6], (2, 1, 1)) + 3 * X, 2, (2, 2, 32))
    options = {"bounds": {"c0": (0, None)}, **KNOWN}
    if way == "on a tie":
        options |= {"tied": {"twice": "2*c0"}, "bounds": {"twice": (0, None)}}
    if way == "global":
        ys, options["shared"] = ys[:, :1], "c1"
    earlier = lsq.fit_many(model, X, ys[0], **options)
    assert earlier.at_bound["twice" if way == "on a tie" else "c0"].all()
    if way == "from a file":
        earlier.save(tmp_path / "fit.lsq", data=False)
        earlier = lsq.load(tmp_path / "fit.lsq")
    both = lsq.fit_many(model, np.r_[X, X], np.hstack(ys), **options)
    if way == "xarray":
        cubes = [xarray.DataArray(y, {"t": X}, ("g", "t")) for y in ys]
        earlier = jaxlsq.xarray.fit(model, cubes[0], "t", extra=["prior"], **options)
        found = jaxlsq.xarray.fit(model, cubes[1], "t", priors=[earlier], **options).params
    else:
        found = lsq.fit_many(model, X, ys[1], priors=earlier, **options).values
    assert both.params["c0"].min() > 0.1
    np.testing.assert_allclose(found, both.values, atol=0.002)


def test_a_tie_may_only_report_a_quantity():
    fit = lsq.fit(numpy_decay, X, curves(), P0, tied={"half_life": "log(2)/k"})
    k, error = fit.params["k"], fit.stderr["k"]
    found = fit.params["half_life"], fit.stderr["half_life"]
    assert found == pytest.approx((np.log(2) / k, np.log(2) / k**2 * error))
    assert "no parameter of the model: half_life" in fit.summary()


def guessing(way, model, x, y, **options):
    if way == "batch":
        return lsq.fit_many(model, x, [y] * 3, **options)[1]
    if way == "joint":
        return lsq.fit_joint({"only": lsq.Experiment(model, x, y)}, **options)
    if way == "jit":
        with jax.enable_x64():
            return jax.device_get(jax.jit(lambda y: lsq.fit(model, x, y, **options))(y))
    return lsq.fit(model, x, y, **options)


WAYS = ["alone", "batch", "joint", pytest.param("jit", marks=pytest.mark.long)]


@pytest.mark.long
@pytest.mark.parametrize("way", WAYS)
def test_the_guess_heeds_a_prior_unless_the_data_forbid_it(way):
    y = models.gaussian(X, 5, 1, 0.2) + models.gaussian(X, 4, 4, 0.2)
    y = y + np.random.default_rng(0).normal(0, 0.05, 32)
    fit = guessing(way, models.gaussian, X, y, priors={"center": (4, 0.3)})
    assert fit.params["center"] == pytest.approx(4, abs=0.05)
    if way != "jit":
        fit = guessing(way, models.gaussian, X, y * (X < 2.5), priors={"center": (4, 0.3)})
        assert fit.params["center"] == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("way", WAYS[:3])
def test_the_guess_heeds_the_ties_of_two_doublets(way):
    x, tied = np.linspace(146, 133, 260), {}

    def spectrum(p):
        lines = [(w * h, m + d, s) for h, m, s in (p[:3], p[3:6]) for w, d in ((1, 0), (0.75, 4.8))]
        return sum(models.gaussian(x, *line) for line in lines) + p[6] * x + p[7]

    truth = [400, 136.6, 0.35, 1500, 138.5, 0.45, 10, -1000]
    y = spectrum(truth) + np.random.default_rng(0).normal(0, 15, 260)
    for main, partner in "ab", "cd":
        rules = {"center": "{} + 4.8", "height": "0.75*{}", "sigma": "{}"}
        tied |= {f"{partner}_{k}": rule.format(f"{main}_{k}") for k, rule in rules.items()}
    model = sum(models.gaussian.prefixed(f"{name}_") for name in "abcd") + models.line
    best = optimize.least_squares(lambda p: spectrum(p) - y, truth, x_scale="jac")
    assert guessing(way, model, x, y, tied=tied).sse == pytest.approx(2 * best.cost, rel=1e-5)


def test_with_no_start_a_parameter_begins_at_its_prior():
    y = np.sin(9 * X) + np.random.default_rng(0).normal(0, 0.1, 32)
    fit = lsq.fit("a*sin(w*x)", X, y, priors={"w": (9.1, 1)})
    assert fit.params["w"] == pytest.approx(9, abs=0.05)


def test_each_fit_has_its_own_prior_and_the_intervals_cover():
    rng = np.random.default_rng(0)
    ys, means = curves(1000), rng.normal(1.2, 0.03, 1000)
    ys[3, 4] = np.nan
    fits = lsq.fit_many(
        numpy_decay, X, ys, P0, priors={"k": (means, 0.03)}, bounds={"a": (0, None)}
    )
    low, high = fits.conf_int()["k"]
    assert 0.93 <= np.mean((low < 1.2) & (1.2 < high)) <= 0.97
    table = pd.DataFrame(
        {"g": np.arange(4).repeat(32), "x": np.tile(X, 4), "y": ys[:4].ravel()}
    ).dropna()
    groups = lsq.fit_groups(
        numpy_decay, table, P0, x="x", y="y", by="g", priors={"k": (pd.Series(means[:4]), 0.03)}
    )
    cube, prior = (
        xarray.DataArray(ys[:4], {"t": X}, ("g", "t")),
        xarray.DataArray(means[:4], dims="g"),
    )
    labelled = jaxlsq.xarray.fit(numpy_decay, cube, "t", P0, priors={"k": (prior, 0.03)})
    np.testing.assert_allclose([groups.values, labelled.params], [fits.values[:4]] * 2, rtol=1e-3)
    assert '"priors"' in labelled.attrs["options"] and labelled.attrs["model"] == "numpy_decay"
    # The same data twice over halve the variances.
    once = lsq.fit_many(numpy_decay, X, ys[:4], P0, sigma=2, absolute_sigma=True)
    twice = lsq.fit_many(numpy_decay, X, ys[:4], P0, sigma=2, absolute_sigma=True, priors=once)
    np.testing.assert_allclose(twice.errors / once.errors, 0.5**0.5, 1e-3)


@pytest.mark.long
@pytest.mark.parametrize("known", [KNOWN, {}])
def test_a_shared_parameter_has_its_prior_once(known):
    ys = curves(3)
    fits = lsq.fit_many(numpy_decay, X, ys, P0, priors=PRIORS, shared="k", **known)
    sigma = 2 if known else np.sqrt(fits.shared.sse / fits.shared.dof)

    def residuals(p):
        misfit = (numpy_decay(X, p[1:4, None], p[0], p[4:, None]) - ys) / sigma
        return np.r_[misfit.ravel(), (p[0] - 1.1) / 0.03, (p[4:] - 4) / 0.5]

    expected = np.array(by_scipy(residuals, [1, 80, 80, 80, 1, 1, 1]))
    assert_agrees(fits[0], expected[:, [1, 0, 4]], 1e-5)


@pytest.mark.long
@pytest.mark.parametrize("loss", ["squared", "huber", "poisson"])
def test_the_gradient_by_a_prior_is_that_of_differences(loss):
    def fit(mean):
        found = lsq.fit(numpy_decay, X, abs(curves()), P0, priors={"k": (mean, 0.03)}, loss=loss)
        return found.params["a"] + found.stderr["a"]

    with jax.enable_x64(True):
        slope = float(jax.grad(fit)(1.1))
    assert slope == pytest.approx((fit(1.1001) - fit(1.0999)) / 2e-4, 1e-3)


@pytest.mark.long
def test_an_inequality_between_ready_peaks():
    model, x = (
        models.gaussian.prefixed("a_") + models.gaussian.prefixed("b_"),
        np.linspace(0, 9, 90),
    )
    y = model(x, 3, 3, 0.5, 2, 5, 0.6) + np.random.default_rng(0).normal(0, 0.05, 90)
    free, tied = lsq.fit(model, x, y), {"b_center": "a_center + split"}
    fit = lsq.fit(model, x, y, {"split": 1}, tied=tied, bounds={"split": (0, None)})
    np.testing.assert_allclose(
        [fit.values[:6], fit.errors[:6]], [free.values, free.errors], rtol=1e-6
    )
    gap = free.conf_int(method="profile", of=lambda p: p["b_center"] - p["a_center"])
    np.testing.assert_allclose(fit.conf_int(method="profile", of="split")["split"], gap, rtol=1e-5)
    ends = [each.conf_int(method="profile", of="b_center")["b_center"] for each in (fit, free)]
    np.testing.assert_allclose(*ends, rtol=1e-5)
    doubled = lsq.fit(model, x, y, {"split": 1}, tied={"b_center": "a_center + 2*split"})
    assert 2 * doubled.params["split"] == pytest.approx(fit.params["split"])


def cubic(x, c):
    return np.polyval(c, x)


def test_single_entries_are_fixed_bounded_and_tied():
    y = cubic(X, [1, 2, 4, 7.0]) + np.random.default_rng(0).normal(0, 0.5, 32)
    plain = lsq.fit(lambda x, a: cubic(x, np.stack([a, 2 * a, 4 * a, 7 + 0 * a])), X, y, [2])
    tied = {"c[2]": "2*c[1]", "c[1]": lambda p: 2 * p["c"][0]}
    options = {"tied": tied, "fixed": {"c[3]": 7}, "bounds": {"c[0]": (0, 9)}}
    fit = lsq.fit(cubic, X, y, {"c": np.ones(4)}, **options)
    shares = np.array([1, 2, 4, 0])
    assert_agrees(fit, (plain.values * shares + [0, 0, 0, 7], plain.errors * shares))
    assert (fit.dof, fit.aic) == (plain.dof, pytest.approx(plain.aic))
    np.testing.assert_allclose(fit.band(X), plain.band(X))
    np.testing.assert_allclose(
        fit.conf_int(0.9, "profile", "c[2]")["c[2]"], 4 * np.array(plain.conf_int(0.9)["a"]), 1e-5
    )
    fits = lsq.fit_many(cubic, X, [y, y], {"c": np.ones(4)}, **options)
    np.testing.assert_allclose(fits.values, [fit.values] * 2, rtol=1e-5)


def test_a_start_outside_its_bounds_for_some_fits_is_moved_inside():
    start = P0 | {"a": np.array([80, -3, 90.0])}
    assert lsq.fit_many(numpy_decay, X, curves(3), start, bounds={"a": (1, None)}).converged.all()
    with pytest.raises(ValueError, match="outside its bounds"):
        lsq.fit_many(numpy_decay, X, curves(3), start, bounds={"a": (95, None)})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"priors": {"k": (1, 0)}}, "prior of k.*positive"),
        ({"priors": {"k": (1, -1)}}, "prior of k.*positive"),
        ({"priors": {"kk": (1, 1)}}, "priors names 'kk'.*Did you mean 'k'"),
        ({"priors": {"k": (1, 1)}, "fixed": {"k": 1}}, "k is fixed"),
        ({"priors": {("a", "kk"): ([1, 1], np.eye(2))}}, "priors names 'kk'"),
        ({"priors": {("a", "k"): ([1, 1], [1, 1])}}, "2×2 covariance"),
        ({"priors": {("a", "k"): ([1, 1], [[1, 2], [2, 1]])}}, "positive definite"),
        ({"priors": {0: (1, 1), "k": (1, 1)}}, "priors names 0"),
        ({"tied": {"c": "a/ratio"}}, "uses 'ratio'.*start"),
        ({"tied": {"c": "a/20"}, "p0": P0 | {"spare": 1}}, "p0 names 'spare'"),
        ({"tied": {"c": "a", "a": "2*c"}}, "circle"),
        (
            {"model": cubic, "p0": {"c": np.ones(3)}, "tied": {"c[0]": "c[1]", "c[1]": "c[0]"}},
            "circle",
        ),
        ({"model": cubic, "p0": {"c": np.ones(3)}, "tied": {"c[0]": "c[3]"}}, r"c\[3\].*shape"),
    ],
)
def test_bad_input_names_its_cause(options, words):
    with pytest.raises(ValueError, match=words):
        lsq.fit(**{"model": numpy_decay, "x": X, "y": curves(), "p0": P0} | options)


@pytest.mark.parametrize("earlier", [None, "b"])
@pytest.mark.parametrize("way", ["batch", "xarray", "loaded"])
def test_earlier_curves_each_count_for_a_parameter_that_is_now_shared(way, earlier, tmp_path):
    def fit(x, ys, **options):
        p0, options = {"a": 1, "b": 1}, KNOWN | options
        if way != "xarray":
            return lsq.fit_many("a + b*x", x, ys, p0, **options)
        data = xarray.DataArray(ys, dims=("curve", "x"), coords={"x": x})
        return lsq.xarray.fit("a + b*x", data, "x", p0, extra=["prior"], **options)

    ys = np.random.default_rng(0).normal(3 * X, 2, (2, 3, len(X)))
    first = fit(X, ys[0], shared=earlier)
    if way == "loaded":
        first.save(tmp_path / "fit.lsq")
        first = lsq.load(tmp_path / "fit.lsq")
    found, whole = (
        fit(X, ys[1], shared="b", priors=first),
        fit(np.r_[X, X], np.hstack(ys), shared="b"),
    )
    for name in ("params", "stderr"):
        pair = (getattr(each, name) for each in (found, whole))
        pair = (each.values if way == "xarray" else [*each.values()] for each in pair)
        np.testing.assert_allclose(*pair, atol=1e-5)
