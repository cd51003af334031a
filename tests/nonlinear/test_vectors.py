"""A robust loss on vectors, and a loss for each output, on simulated data."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, stats

import jaxlsq as lsq
from jaxlsq.noise.vectors import tunings

T = np.linspace(0, 5, 60)
TRUE = {"radius": 3.0, "rate": 1.1, "rise": 0.5}
RHO = {
    "huber": lambda z: np.where(z > 1, 2 * np.sqrt(z) - 1, z),
    "soft_l1": lambda z: 2 * (np.sqrt(1 + z) - 1),
    "cauchy": np.log1p,
    "tukey": lambda z: (1 - np.maximum(1 - z, 0) ** 3) / 3,
}


def helix(t, radius, rate, rise):
    return jnp.stack([radius * jnp.cos(rate * t), radius * jnp.sin(rate * t), rise * t], axis=-1)


def plain(values):
    radius, rate, rise = values
    return np.c_[radius * np.cos(rate * T), radius * np.sin(rate * T), rise * T]


def drawn(*batch, wild=0.15):
    rng = np.random.default_rng(0)
    size = np.where(rng.random((*batch, len(T), 1)) < wild, 2, 0.1)
    return plain(TRUE.values()) + size * rng.normal(size=(*batch, len(T), 3))


def robust_cost(loss, residuals, scale):
    return np.sum(scale**2 * RHO[loss](np.nansum(residuals**2, axis=-1) / scale**2))


def least(cost):
    options = {"xatol": 1e-10, "fatol": 1e-13}
    return optimize.minimize(cost, [*TRUE.values()], method="Nelder-Mead", options=options)


def efficient_scale(loss, length):
    """By the definition: the squared mean slope of ψ over its variance, for each coordinate."""

    def efficiency(scale):
        r, h = np.linspace(1e-2, 14, 20_000), 1e-5
        shares = stats.chi(length).pdf(r) / stats.chi(length).pdf(r).sum()
        before, at, after = (scale**2 * RHO[loss](((r + d) / scale) ** 2) / 2 for d in (-h, 0, h))
        score, slope = (after - before) / (2 * h), (after - 2 * at + before) / h**2
        return (shares @ (slope + (length - 1) * score / r)) ** 2 / (length * shares @ score**2)

    median = stats.chi(length).median()
    if efficiency(median) > 0.95:
        return median
    return optimize.brentq(lambda scale: efficiency(scale) - 0.95, median, 20)


@pytest.mark.parametrize("loss", RHO)
def test_the_scale_of_a_vector_is_95_percent_efficient(loss):
    expected = [efficient_scale(loss, length) for length in (2, 3, 6, 40)]
    np.testing.assert_allclose(tunings(loss, 40)[[1, 2, 5, 39]], expected, rtol=2e-3)


@pytest.mark.long
def test_a_given_scale_minimises_the_loss_of_the_lengths():
    y = drawn()
    y[::7, 1] = y[3] = np.nan
    expected = least(lambda p: robust_cost("cauchy", plain(p) - y, 0.3))
    options = {"loss": "cauchy", "loss_scale": 0.3, "missing": "omit"}
    last = lsq.fit(helix, T, y, TRUE, loss_axis=-1, backend="fused", **options)
    first = lsq.fit(lambda t, **p: helix(t, **p).T, T, y.T, TRUE, loss_axis=0, **options)
    for fit in last, first:
        np.testing.assert_allclose(fit.values, expected.x, rtol=1e-6)
        np.testing.assert_allclose(fit.cost, expected.fun)
    np.testing.assert_allclose(first.errors, last.errors, rtol=1e-5)
    assert "cauchy loss on vectors of 3" in last.summary()


@pytest.mark.long
def test_an_estimated_scale_suits_the_median_length_of_what_each_vector_has():
    y = drawn()
    y[::3, 2] = np.nan
    fit = lsq.fit(helix, T, y, TRUE, loss="huber", loss_axis=1, missing="omit")
    lengths, counts = np.sqrt(np.nansum((plain(fit.values) - y) ** 2, 1)), (y == y).sum(1)
    noise = np.median(np.repeat(lengths / stats.chi(counts).median(), counts))
    scales = noise * np.where(counts == 3, *(efficient_scale("huber", k) for k in (3, 2)))
    np.testing.assert_allclose(fit.loss_scale, scales.max(), rtol=1e-3)
    expected = least(lambda p: robust_cost("huber", plain(p) - y, scales)).x
    np.testing.assert_allclose((fit.values - expected) / fit.errors, 0, atol=2e-3)


def test_a_complex_residual_is_a_vector_of_two():
    y = drawn()[:, 0] + 1j * drawn()[:, 1]
    fit = lsq.fit(
        lambda t, radius, rate: radius * np.exp(1j * rate * t), T, y, [3, 1.1],
        loss="cauchy", loss_scale=0.3, loss_axis=(),
    )  # fmt: skip
    expected = least(
        lambda p: robust_cost("cauchy", (plain(p) - drawn())[:, :2], 0.3) + (p[2] - 1) ** 2
    )
    np.testing.assert_allclose(fit.values, expected.x[:2], rtol=1e-6)


@pytest.mark.long
@pytest.mark.parametrize("loss", RHO)
def test_the_errors_of_vectors_are_the_scatter_of_the_estimates(loss):
    for wild in 0, 0.15:
        fits = lsq.fit_many(helix, T, y := drawn(4000, wild=wild), TRUE, loss=loss, loss_axis=-1)
        assert fits.converged.all()
        scatter = fits.values.std(axis=0)
        np.testing.assert_allclose(np.sqrt((fits.errors**2).mean(axis=0)), scatter, rtol=0.04)
        if not wild:
            best = lsq.fit_many(helix, T, y, TRUE).values.std(axis=0)
            np.testing.assert_allclose((best / scatter) ** 2, 0.95, atol=0.025)


@pytest.mark.long
def test_the_derivative_allows_for_the_other_coordinates():
    def fitted(y):
        fit = lsq.fit(helix, T, y, TRUE, loss="cauchy", loss_axis=-1)
        return fit.params["radius"] + 10 * fit.stderr["rise"]

    y, move = drawn(), np.random.default_rng(1).normal(size=(len(T), 3))
    with jax.enable_x64():
        slope = np.vdot(jax.grad(fitted)(y), move)
    expected = (fitted(y + 2e-4 * move) - fitted(y - 2e-4 * move)) / 4e-4
    np.testing.assert_allclose(slope, expected, rtol=2e-3)


# A loss for each output.

HEIGHTS = 0.5 * T[:21] + np.random.default_rng(2).normal(0.05, 0.1, 21)


def both(t, radius, rate, rise):
    return {"heights": rise * t[:21], "places": helix(t, radius, rate, rise)}


def test_outputs_stay_weighted_as_written(tmp_path):
    y = drawn()
    fit = lsq.least_squares(
        lambda p: jax.tree.map(jnp.subtract, both(T, **p), {"heights": HEIGHTS, "places": y}),
        TRUE,
        loss={"places": "huber"},
        loss_scale={"places": 0.2},
        loss_axis={"places": -1},
    )
    expected = least(
        lambda p: robust_cost("huber", plain(p) - y, 0.2) + np.sum((p[2] * T[:21] - HEIGHTS) ** 2)
    )
    np.testing.assert_allclose(fit.values, expected.x, rtol=1e-6)
    np.testing.assert_allclose(fit.cost, expected.fun)
    assert fit.dof == 201 - 3 and fit.loss_scale["places"] == 0.2
    assert "huber loss on vectors of 3" in fit.summary()


@pytest.mark.long
def test_outputs_with_their_own_noise_are_a_joint_fit():
    counts = np.random.default_rng(3).poisson(100 * T[1:22])
    y = {"counts": counts, "heights": HEIGHTS, "places": drawn()}
    fit = lsq.fit(
        lambda t, **p: both(t, **p) | {"counts": 200 * p["rise"] * t[1:22]}, T, y, TRUE,
        loss={"counts": "poisson", "places": "tukey"}, loss_axis=-1,
    )  # fmt: skip
    experiments = {
        "counts": lsq.Experiment(lambda t, rise: 200 * rise * t, T[1:22], counts, loss="poisson"),
        "heights": lsq.Experiment(lambda t, rise: rise * t, T[:21], HEIGHTS),
        "places": lsq.Experiment(helix, T, drawn(), loss="tukey", loss_axis=-1),
    }
    joint = lsq.fit_joint(experiments, TRUE)
    for name, error in joint.stderr.items():
        np.testing.assert_allclose(fit.params[name], joint.params[name], atol=1e-3 * error)
        np.testing.assert_allclose(fit.stderr[name], error, rtol=1e-3)
    np.testing.assert_allclose(joint["places"].residuals, fit.residuals["places"], atol=1e-5)


@pytest.mark.long
@pytest.mark.parametrize("options", [{}, {"cov": "HC1"}, {"priors": {"rate": (1.1, 1)}}], ids=str)
def test_the_errors_of_outputs_that_share_a_level_are_the_scatter(options):
    heights = 0.5 * T[:21] + np.random.default_rng(4).normal(0, 0.02, (4000, 21))
    fits = lsq.fit_many(
        both, T, {"heights": heights, "places": drawn(4000)}, TRUE,
        sigma={"heights": 1, "places": 5}, loss={"places": "huber"}, loss_axis=-1, **options,
    )  # fmt: skip
    assert fits.converged.all()
    errors = np.sqrt((fits.errors**2).mean(axis=0))
    np.testing.assert_allclose(errors, fits.values.std(axis=0), rtol=0.05)


@pytest.mark.long
def test_the_errors_allow_for_outliers_in_one_output():
    rng = np.random.default_rng(5)
    y = {name: rng.normal(size=(3000, 60)) for name in ("clean", "wild")}
    y["wild"] += rng.normal(0, 30, (3000, 60)) * (rng.uniform(size=(3000, 60)) < 0.25)
    fits = lsq.fit_many(
        lambda t, a, b, c: {"clean": a + c * t, "wild": b + c * t}, T - T.mean(), y, [1, 1, 1],
        sigma=1, loss={"wild": "huber"}, loss_scale={"wild": 3},
    )  # fmt: skip
    errors = np.sqrt((fits.errors**2).mean(axis=0))
    np.testing.assert_allclose(errors, fits.values.std(axis=0), rtol=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": {"place": "huber"}}, "Did you mean 'places'"),
        ({"loss": {"places": "hubert"}}, "is not one of"),
        ({"loss": ["huber", "squared"]}, "loss must be a dict"),
        ({"loss": {"places": {"x": "huber"}}}, "which is one array"),
        ({"loss": {"places": "huber"}, "loss_scale": {"heights": 1}}, "choose a robust loss"),
        ({"loss": {"places": "squared"}, "loss_scale": 1}, "the loss of any output"),
        (
            {"loss": {"places": "huber"}, "sigma": {"places": 1}},
            "no value for the output 'heights'",
        ),
        ({"loss": {"places": "huber"}, "sigma": 1, "absolute_sigma": True}, "with a robust loss"),
        ({"loss": {"heights": "poisson"}}, "negative at row 0 .*of 'heights'"),
        ({"loss_axis": -1}, "choose a robust loss"),
        ({"loss": "huber", "loss_axis": 1}, r"no axis of the output 'heights'.*\(21,\)"),
        ({"loss": {"heights": "huber"}, "loss_axis": 0}, "one vector"),
    ],
)
def test_what_has_no_meaning_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        lsq.fit(both, T, {"heights": -abs(HEIGHTS), "places": drawn()}, TRUE, **options)
