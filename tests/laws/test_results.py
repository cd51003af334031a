"""What is asked of a result afterwards obeys the laws too. Data are simulated."""

import pickle

import numpy as np
import pytest
from scipy import linalg, optimize

import jaxlsq as lsq

X, P0 = np.linspace(0, 4, 16), {"a": 40.0, "k": 0.8}


def decay(x, a, k):
    return a * np.exp(-k * x)


def curves(count):
    rng = np.random.default_rng(0)
    return rng.normal(decay(X, rng.uniform(30, 60, (count, 1)), 1), 2)


def both(count, **options):
    """A global fit, and one fit of all its curves."""
    ys, start = curves(count), P0 | {"a": np.full(count, 40.0)}
    flat = lsq.fit(lambda x, a, k: decay(x, a[:, None], k), X, ys, start, **options)
    return lsq.fit_many(decay, X, ys, P0, shared="k", **options), flat


@pytest.mark.long
@pytest.mark.parametrize(("count", "share"), [(3, 2e-3), (12, 2e-2)])
@pytest.mark.parametrize("options", [{}, {"priors": {"k": (1.05, 0.03)}}])
def test_regions_of_a_global_fit(count, share, options):
    pooled, flat = both(count, **options)
    ours, theirs = pooled.contour("a", "k")[1], flat.contour("a[1]", "k")
    assert (abs(ours - theirs) < share * 3 * pooled.errors[1]).all()
    for of in lambda p: p["a"] / p["k"], lambda p: 1 / p["k"]:
        ours, theirs = (
            np.reshape(r.conf_int(method="profile", of=of), (2, -1)) for r in (pooled, flat)
        )
        assert (abs(ours - theirs) < share * np.diff(theirs, axis=0)).all()


def test_log_prob_of_a_global_fit():
    pooled, flat = both(3, priors={"k": (1.05, 0.03), "a": (45, 20)})
    walkers = np.random.default_rng(0).normal(flat.values, flat.errors, (5, 4))
    np.testing.assert_allclose(
        pooled.log_prob(np.roll(walkers, 1, 1)), flat.log_prob(walkers), 1e-6
    )


def test_one_curve_of_a_global_fit_keeps_its_statistics(tmp_path):
    options = {"loss": "poisson", "priors": {"k": (1.2, 0.02)}}
    whole = lsq.fit_many(decay, X, np.round(abs(curves(3))), P0, shared="k", **options)
    whole[1].save(tmp_path / "one.lsq")
    for one in whole[1], lsq.load(tmp_path / "one.lsq", decay):
        assert (one.chi2, one.aic) == pytest.approx((whole.chi2[1], whole.aic[1]))
        assert one.shared.chi2 == pytest.approx(whole.chi2.sum())


def test_correlated_groups_of_a_model_that_can_tell_their_lengths():
    lengths, ys = {"u": 16, "v": 11}, curves(2)
    table = {"x": np.r_[X, X[:11]], "y": np.r_[ys[0], ys[1, :11]], "g": [*"u" * 16, *"v" * 11]}
    cov = {key: 0.6 ** abs(X[:n] - X[:n, None]) for key, n in lengths.items()}
    fit = lsq.fit_groups(
        lambda x, a, b: a + b * (x - x.mean()),
        table,
        [1, 1],
        x="x",
        y="y",
        by="g",
        shared="b",
        y_cov=cov,
    )
    design = np.c_[
        linalg.block_diag(*(np.ones((n, 1)) for n in (16, 11))), np.r_[X - 2, X[:11] - X[5]]
    ]
    root = np.linalg.inv(np.linalg.cholesky(linalg.block_diag(*cov.values())))
    expected = np.linalg.lstsq(root @ design, root @ table["y"])[0]
    np.testing.assert_allclose([*fit.params["a"], fit.shared.params["b"]], expected, 1e-6)
    np.testing.assert_allclose(fit.fitted, design @ expected, 1e-6)
    assert fit["v"].residuals.shape == (11,)


def test_earlier_groups_as_priors_are_more_data():
    table = {"x": np.r_[X, X[:11]], "y": curves(2).ravel()[:27], "g": np.arange(27) // 16}
    options = {"x": "x", "y": "y", "by": "g", "sigma": 2, "absolute_sigma": True}
    first = lsq.fit_groups("a + b*x", table, **options)
    again = lsq.fit_groups("a + b*x", table, priors=first, **options)
    np.testing.assert_allclose(
        [again.values, again.errors], [first.values, first.errors / 2**0.5], 1e-4
    )


@pytest.mark.long
def test_shares_that_add_up_to_one_stay_positive():
    basis = np.random.default_rng(1).uniform(size=(3, 16))
    y = np.random.default_rng(2).normal([0.7, 0.4, -0.1] @ basis, 0.01)
    fit = lsq.fit(
        lambda x, a, b, c: a * x[0] + b * x[1] + c * x[2], basis, y, {"a": 0.3, "b": 0.3},
        tied={"c": "1 - a - b"}, bounds=dict.fromkeys("abc", (0, 1)),
    )  # fmt: skip
    edge = optimize.lsq_linear((basis[0] - basis[1])[:, None], y - basis[1]).x[0]
    np.testing.assert_allclose(fit.values, [edge, 1 - edge, 0], atol=1e-8)
    assert fit.at_bound["c"] and fit.params["c"] == 0
    low, high = fit.conf_int(method="profile", of="c")["c"]
    assert low == 0 < high < 0.05
    doubled = fit.conf_int(method="profile", of=lambda p: 2 * p["c"])
    np.testing.assert_allclose(doubled, [0, 2 * high], atol=high / 50)


def test_a_prior_on_a_tie_survives_pickling():
    options = {"loss": "poisson", "tied": {"area": "a / k"}, "priors": {"area": (50, 2)}}
    fit = lsq.fit(decay, X, np.round(abs(curves(1)[0])), P0, **options)
    assert pickle.loads(pickle.dumps(fit)).chi2 == fit.chi2 == fit.cost


def test_an_output_that_is_too_short_to_show_its_noise_leaves_the_others_alone(tmp_path):
    def model(x, a, k, b):
        return {"curve": decay(x, a, k), "once": b * k}

    alone = lsq.fit(decay, X, y := curves(1)[0], P0)
    (a, k), errors = alone.values, alone.errors
    for unit in 1e-4, 1e4:
        ys = {"curve": y, "once": np.array(unit)}
        fit = lsq.fit(model, X, ys, P0 | {"b": unit})
        np.testing.assert_allclose(fit.values, [a, k, unit / k], 1e-4)
        np.testing.assert_allclose(fit.errors, [*errors, unit / k], 0.01)
        assert fit.loglik == pytest.approx(alone.loglik - np.log(2 * np.pi * unit**2) / 2)
    fit.save(tmp_path / "fit")
    assert lsq.load(tmp_path / "fit", model=model).source.options.blocks.short == (1,)


def test_each_output_has_its_own_noise():
    def model(x, a, k, b):
        return {"small": decay(x, a, k), "large": decay(x, b, k)}

    y = {"small": curves(2)[0], "large": 1e3 * curves(2)[1]}
    fit = lsq.fit(model, X, y, P0 | {"b": 4e4})
    parts = {"small": decay, "large": lambda x, b, k: decay(x, b, k)}
    joint = lsq.fit_joint(
        {k: lsq.Experiment(f, X, y[k]) for k, f in parts.items()}, P0 | {"b": 4e4}
    )
    np.testing.assert_allclose([fit.values, fit.errors], [joint.values, joint.errors], 1e-6)
    assert fit.noise == pytest.approx({"small": 2, "large": 2e3}, rel=0.35)
    np.testing.assert_allclose(
        [end["large"] for end in fit.band(X / 2, kind="prediction")],
        joint["large"].band(X / 2, kind="prediction"),
        1e-6,
    )
