"""Sparse fits against closed forms, dense algebra and differences. The data are simulated."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, signal, sparse, stats

import jaxlsq as lsq
from benchmarks import graphs
from jaxlsq.caching import Recent
from jaxlsq.solvers.sparse.cholesky import Frontal
from jaxlsq.solvers.sparse.graph import Graph
from jaxlsq.solvers.sparse.jacobian import Jacobian
from tests.reference import DATA, needs_data

P = 240
RNG = np.random.default_rng(0)
Y = np.sin(np.arange(P) / 20) + 2 + RNG.normal(0, 0.1, P)
FIRST, SECOND = np.r_[0 : P - 1, RNG.integers(0, P, 200)], np.r_[1:P, RNG.integers(0, P, 200)]
RISES = Y[SECOND] - Y[FIRST] + RNG.normal(0, 0.1, len(FIRST))


def jacobian(residual, at):
    with jax.enable_x64(True):
        return np.asarray(jax.jit(jax.jacfwd(residual))(at))


def smoother(p, y, stiffness):
    return jnp.r_[jnp.exp(p["z"]) - y, stiffness * jnp.diff(p["z"], 2)]


def smoothed(y=Y, stiffness=30.0, **options):
    return lsq.least_squares(smoother, {"z": np.zeros(P)}, (y, stiffness), **options)


def levelling(height, rises=RISES, first=FIRST, second=SECOND):
    return height[second] - height[first] - rises


@pytest.mark.long
def test_a_smoother_has_the_errors_of_its_dense_jacobian(tmp_path):
    fit = smoothed()
    slopes = jacobian(lambda z: smoother({"z": z}, Y, 30.0), fit.values)
    cov = np.linalg.inv(slopes.T @ slopes) * fit.sse / (P - 2)
    assert fit.cov_root is None and fit.dof == P - 2
    np.testing.assert_allclose(slopes.T @ fit.residuals, 0, atol=1e-6)
    np.testing.assert_allclose(fit.errors, np.sqrt(np.diag(cov)), rtol=1e-8)
    np.testing.assert_allclose(fit.cov, cov, atol=1e-12)
    np.testing.assert_allclose(fit.derive(lambda p: p["z"].sum()).stderr, cov.sum() ** 0.5)
    assert "stderr" in str(fit.summary()) and len(fit.to_frame()) == P
    fit.save(tmp_path / "fit.lsq")
    np.testing.assert_allclose(lsq.load(tmp_path / "fit.lsq").errors, fit.errors)


@pytest.mark.long
@pytest.mark.parametrize("stiffness", [1e2, 1e5, 1e8])
def test_a_stiff_linear_smoother_of_many_points(stiffness, tmp_path):
    t = np.linspace(-1, 1, 3000)
    y = np.random.default_rng(1).normal(np.sin(3 * t), 0.1)
    fit = lsq.least_squares(lambda z: jnp.r_[z - y, stiffness * jnp.diff(z, 2)], 0 * y)
    # Smooth functions hold all but a negligible part of the solution, and are well conditioned.
    basis = np.c_[np.cos(np.outer(t + 1, np.arange(400) * np.pi / 2)), np.vander(t, 8)[:, :-1]]
    basis = np.linalg.qr(basis)[0]
    q, r = np.linalg.qr(np.r_[basis, stiffness * np.diff(basis, 2, axis=0)])
    errors = np.linalg.norm(basis @ np.linalg.inv(r), axis=1) * fit.rmse
    assert fit.dof == 2998 and fit.steps < 8
    assert (abs(fit.values - basis @ np.linalg.solve(r, q[:3000].T @ y)) < 0.02 * errors).all()
    np.testing.assert_allclose(fit.errors, errors, rtol=3e-3)
    fit.save(tmp_path / "fit.lsq")
    loaded = lsq.load(tmp_path / "fit.lsq")
    np.testing.assert_array_equal(loaded.conf_int(), fit.conf_int())
    assert str(loaded) == str(fit)


@pytest.mark.long
@pytest.mark.parametrize("limit", [P, P - 1], ids=["with room", "without"])
def test_many_derived_errors_bands_and_ties(limit, monkeypatch):
    monkeypatch.setattr("jaxlsq.results.fit.covariance.DENSE_PARAMETERS", limit)
    x, y = np.r_[0 : P - 1 : 0.4], np.random.default_rng(0).normal(5, 0.1, 598)

    def model(x, z, scale):
        return scale * jnp.interp(x, np.arange(P), z)

    fit = lsq.fit(model, x, y, {"z": np.ones(P)}, fixed={"scale": 2}, tied={"w": "1 / z"})
    slopes, z = jacobian(lambda z: model(x, z, 2), fit.params["z"]), fit.params["z"]
    cov = np.linalg.inv(slopes.T @ slopes) * fit.sse / fit.dof
    errors = np.sqrt(np.diag(cov))
    np.testing.assert_allclose(fit.errors, np.r_[errors, 0, errors / z**2])
    np.testing.assert_allclose(fit.cov[:P, -P:], -cov / z**2, atol=1e-14)
    found = fit.derive(lambda p: {"near": np.diff(p["z"]), "far": p["z"][:-9] * p["w"][9:]}).stderr
    far = np.eye(P)[:-9] / z[9:, None] - np.eye(P)[9:] * (z[:-9] / z[9:] ** 2)[:, None]
    for name, rows in ("near", np.diff(np.eye(P), axis=0)), ("far", far):
        np.testing.assert_allclose(found[name] ** 2, np.sum(rows @ cov * rows, axis=1))
    (low, high), half = fit.band(), stats.t.isf(0.025, fit.dof)
    np.testing.assert_allclose(((high - low) / 2 / half) ** 2, np.sum(slopes @ cov * slopes, 1))
    folded = fit.derive(lambda p: (p["z"] - z) ** 2).stderr
    np.testing.assert_allclose(folded, errors**2, rtol=1e-6)
    ends = fit.conf_int(method="profile", of="z[7]")["z[7]"]
    np.testing.assert_allclose(np.diff(ends), 2 * half * errors[7], rtol=2e-3)


def test_a_free_gauge_is_found_and_what_it_leaves_has_its_error():
    with pytest.warns(lsq.UndeterminedWarning):
        fit = lsq.least_squares(levelling, np.zeros(P))
    slopes = jacobian(levelling, fit.values)
    assert fit.dof == len(RISES) - P + 1 and np.isinf(fit.errors).all()
    inverse = np.linalg.pinv(slopes.T @ slopes) * fit.sse / fit.dof
    errors = fit.derive(lambda h: jnp.r_[h[7] - h[99], h[7] + h[99]]).stderr
    np.testing.assert_allclose(
        errors**2, [inverse[7, 7] + inverse[99, 99] - 2 * inverse[7, 99], np.inf]
    )


def test_a_constraint_on_the_mean_holds_the_gauge():
    def residual(height):
        return jnp.r_[levelling(height), 10 * height.mean()]

    fit = lsq.least_squares(residual, np.ones(P), sigma=0.1, absolute_sigma=True)
    inverse = np.linalg.pinv(jacobian(residual, fit.values))
    assert fit.cov_root is None
    np.testing.assert_allclose(fit.values, inverse[:, :-1] @ RISES, atol=1e-7)
    np.testing.assert_allclose(fit.errors, 0.1 * np.linalg.norm(inverse, axis=1), rtol=1e-7)


@pytest.mark.long
def test_a_bundle_has_seven_free_directions():
    problem = graphs.bundle(6, 70)
    with pytest.warns(lsq.UndeterminedWarning):
        fit = problem.fit()
    flat = jacobian(
        lambda v: graphs.reprojection(fit.layout.unflatten(v), *problem.args).ravel(), fit.values
    )
    lengths = np.linalg.norm(flat, axis=0)
    errors = np.linalg.norm(np.linalg.pinv(flat / lengths, 1e-10), axis=1) / lengths * fit.rmse
    assert fit.dof == 700 - (6 * 9 + 210 - 7)
    assert fit.identified["camera"][:, 6:].all() and np.sum(np.isfinite(fit.errors)) == 18
    np.testing.assert_allclose(fit.stderr["camera"][:, 6:], errors[:54].reshape(6, 9)[:, 6:], 1e-5)


def test_more_dependent_pairs_than_can_be_examined():
    pixel = np.r_[0:1000, 500:1000]
    x, y = np.r_[np.ones(1000), np.zeros(500)], RNG.normal(size=1500)
    start = {"a": np.zeros(1000), "b": np.zeros(1000)}
    with pytest.warns(lsq.UndeterminedWarning):
        fit = lsq.least_squares(
            lambda p: p["a"][pixel] * x + p["b"][pixel] - y, start, sigma=1, absolute_sigma=True
        )
    assert fit.dof == 0
    np.testing.assert_allclose(fit.stderr["a"], np.repeat([np.inf, 2**0.5], 500))


def test_many_soft_directions_are_not_taken_for_null():
    t, line = np.tile(1.8e9 + np.linspace(0, 600, 6), 410), np.arange(410).repeat(6)
    y, start = RNG.normal(size=len(t)), {"a": np.zeros(410), "b": np.zeros(410)}
    fit = lsq.least_squares(lambda p: p["a"][line] + p["b"][line] * t - y, start)
    assert fit.dof == 410 * 4
    np.testing.assert_allclose(fit.stderr["b"], fit.rmse / np.std(t) / 6**0.5, rtol=1e-5)


def test_a_large_fit_with_a_gauge_and_a_bound_is_saved_small(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxlsq.results.fit.covariance.DENSE_PARAMETERS", P - 1)
    with pytest.warns(lsq.UndeterminedWarning):
        fit = lsq.least_squares(
            lambda p: jnp.r_[levelling(p["h"]), p["c"] - 1],
            {"h": np.zeros(P), "c": 0.0},
            bounds={"c": (-1, 0.5)},
        )
    fit.save(path := tmp_path / "fit.lsq")
    assert path.stat().st_size < 8 * P**2 / 10
    np.testing.assert_array_equal(lsq.load(path).errors, fit.errors)


@pytest.mark.long
def test_bounds_and_a_slope_that_is_infinite_on_one():
    def residual(p):
        return jnp.r_[jnp.sqrt(p["z"]) - Y, 2 * jnp.diff(p["z"])]

    fit = lsq.least_squares(residual, {"z": np.zeros(P)}, bounds={"z": (0, 7)})
    with jax.enable_x64(True):
        flat = jax.jit(lambda z: residual({"z": z}))
        peer = optimize.least_squares(
            flat, np.ones(P), jax.jit(jax.jacfwd(flat)), (0, 7), ftol=1e-13
        )
    assert fit.at_bound["z"].sum() > 5
    np.testing.assert_allclose(fit.sse, 2 * peer.cost, rtol=1e-7)


@pytest.mark.long
def test_faint_counts_have_the_errors_of_the_dense_algebra():
    t, pixel = np.tile(np.arange(6.0), P), np.arange(P).repeat(6)
    counts = np.random.default_rng(0).poisson(20 * np.exp(-t))
    start = {"a": np.full(P, 10.0), "k": 0.5}
    fit = lsq.fit(lambda t, a, k: a[pixel] * np.exp(-k * t), t, counts, start, loss="poisson")
    np.testing.assert_allclose(fit.errors, fit._dense.errors, rtol=1e-6)
    np.testing.assert_allclose(fit.chi2_pvalue, fit._dense.chi2_pvalue, rtol=1e-6)


@pytest.mark.long
@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"bounds": {"z": (None, 1)}, "loss": "soft_l1"}, marks=pytest.mark.long),
        pytest.param({"priors": {"z": (0.7, 0.05)}}, marks=pytest.mark.long),
    ],
    ids=str,
)
@jax.enable_x64(True)
def test_the_gradient_is_that_of_differences(options):
    weights, way = np.random.default_rng(2).normal(size=(2, P))

    def score(move):
        fit = smoothed(Y + move[0] * way, 30 + move[1], **options)
        return weights @ fit.values + fit.sse

    expected = [(score(h) - score(-h)) / (2 * h.sum()) for h in np.diag([1e-4, 1e-2])]
    np.testing.assert_allclose(jax.jit(jax.grad(score))(np.zeros(2)), expected, rtol=2e-4)


@pytest.mark.long
@jax.enable_x64(True)
def test_the_gradient_follows_the_noise_of_an_indexed_model_with_priors():
    rng = np.random.default_rng(2)
    weights, way = rng.normal(size=P), rng.normal(size=len(RISES))

    def score(move):
        def residual(p):
            return p["z"][SECOND] - p["z"][FIRST] - RISES - move * way

        fit = lsq.least_squares(residual, {"z": np.ones(P)}, priors={"z": (2, 0.3)})
        return weights @ fit.values + fit.sse

    expected = (score(1e-4) - score(-1e-4)) / 2e-4
    np.testing.assert_allclose(jax.jit(jax.grad(score))(0.0), expected, rtol=2e-4)


@pytest.mark.long
@jax.enable_x64(True)
def test_indices_may_be_traced():
    def heights(first, second):
        fit = lsq.least_squares(
            partial(levelling, first=first, second=second), np.zeros(P), fixed={"p[0]": 0}
        )
        return fit.values

    compiled = jax.jit(heights)
    for second in SECOND, np.r_[SECOND[:-50], SECOND[:50]]:
        slopes = np.eye(P)[second] - np.eye(P)[FIRST]
        expected = np.linalg.lstsq(slopes[:, 1:], RISES)[0]
        np.testing.assert_allclose(compiled(FIRST, second)[1:], expected, atol=1e-9)


@pytest.mark.long
def test_the_errors_of_robust_and_squared_outputs_are_a_sandwich():
    """Under a small scale ψ² is far less than one level of noise would make it."""
    rises = RISES + 3 * (np.arange(len(RISES)) % 9 == 0)
    fit = lsq.least_squares(
        lambda p: {"heights": p - Y, "rises": levelling(p, rises)}, Y,
        loss={"rises": "soft_l1"}, loss_scale={"rises": 0.05},
    )  # fmt: skip
    slopes, (own, r) = np.eye(P)[SECOND] - np.eye(P)[FIRST], fit.residuals.values()
    weight = (1 + (r / 0.05) ** 2) ** -0.5
    bend, gram = weight**3, slopes.T @ slopes
    slope = bend.mean() / (1 + P / (P + len(r)) * bend.var() / bend.mean() ** 2)
    bread = np.linalg.inv(np.eye(P) + slope * gram)
    meat = own @ own / (P - bread.trace()) * np.eye(P)
    meat += np.sum((r * weight) ** 2) / (len(r) - P + bread.trace()) * gram
    expected = bread @ meat @ bread
    np.testing.assert_allclose(fit.errors, expected.diagonal() ** 0.5, 0.01)
    np.testing.assert_allclose(fit.cov, expected, atol=0.01 * expected.max())


def test_a_factor_that_would_not_fit_gives_way_to_conjugate_gradients(monkeypatch):
    # A pattern that an earlier test has left would have its factor already.
    monkeypatch.setattr("jaxlsq.solvers.sparse.algebra._patterns", Recent(2))
    monkeypatch.setattr("jaxlsq.solvers.sparse.pattern.Pattern.elimination", None)
    fit = smoothed()
    error = fit.derive(lambda p: p["z"][9]).stderr
    with pytest.raises(MemoryError, match="some of them"):
        _ = fit.errors
    with pytest.warns(lsq.UndeterminedWarning):
        assert not lsq.least_squares(levelling, np.zeros(P)).identified.any()
    monkeypatch.undo()
    np.testing.assert_allclose(fit.values, (factored := smoothed()).values, atol=1e-7)
    np.testing.assert_allclose(error, factored.errors[9], rtol=1e-6)


def league(teams, games, divisions=1):
    """Differences of ratings, between teams that are drawn at random within a division."""
    rng = np.random.default_rng(0)
    home, away = divisions * rng.integers(teams // divisions, size=(2, games))
    home, away = (each + np.arange(games) % divisions for each in (home, away))
    rows = np.arange(games)
    design = sparse.coo_array(
        (np.repeat([1.0, -1.0], games), (np.r_[rows, rows], np.r_[home, away]))
    )
    margins = design @ rng.normal(size=teams) + rng.normal(0, 0.1, games)
    with pytest.warns(lsq.UndeterminedWarning):
        fit = lsq.least_squares(lambda p: p[home] - p[away] - margins, np.zeros(teams))
    return fit, design.tocsr(), margins


@pytest.mark.long
@pytest.mark.parametrize(("teams", "divisions"), [(24_000, 2), (80_000, 1)])
def test_links_drawn_at_random_are_fitted_without_an_order_being_sought(
    monkeypatch, teams, divisions
):
    monkeypatch.setattr(Graph, "by_least_degree", lambda _: pytest.fail("An order was sought."))
    fit, design, margins = league(teams, 12 * teams, divisions)
    best = sparse.linalg.lsqr(design, margins, atol=1e-13, btol=1e-13)[0]
    np.testing.assert_allclose(design @ fit.values, design @ best, atol=1e-4)
    assert fit.dof == 11 * teams + divisions
    assert fit.steps <= 4
    assert "when you ask" in str(fit.summary())
    lead = np.zeros(teams)
    lead[[0, 2]] = 1, -1
    variance = lead @ sparse.linalg.cg(design.T @ design, lead, rtol=1e-10)[0]
    found = fit.derive(lambda p: {"lead": p[0] - p[2], "level": p[0]}).stderr
    assert found["lead"] == pytest.approx(fit.rmse * variance**0.5, 1e-6)
    assert found["level"] == np.inf


@pytest.mark.long
def test_priors_are_weighed_against_the_noise_without_a_factor(monkeypatch):
    rng, size = np.random.default_rng(0), 3000
    first, second = rng.integers(size, size=(2, 8 * size))
    truth = rng.normal(0, 0.1, size)
    y = truth[first] + truth[second] + rng.normal(0, 0.3, len(first))

    def fit():
        residual = lambda p: p["z"][first] + p["z"][second] - y  # noqa: E731
        return lsq.least_squares(residual, {"z": np.zeros(size)}, priors={"z": (0, 0.1)})

    with monkeypatch.context() as patch:
        patch.setattr(Frontal, "__init__", lambda *_: pytest.fail("A factor was made."))
        without = fit()
    monkeypatch.setattr("jaxlsq.solvers.sparse.pattern.Pattern.spare_turns", property(lambda _: 0))
    factored = fit()
    assert abs((without.values - factored.values) / factored.errors).max() < 0.01


def test_a_fit_whose_factor_would_not_fit_is_saved(monkeypatch, tmp_path):
    monkeypatch.setattr("jaxlsq.solvers.sparse.pattern.memory_for_matrices", lambda: 10**7)
    fit = league(2500, 30_000)[0]
    fit.save(tmp_path / "fit")
    np.testing.assert_array_equal(lsq.load(tmp_path / "fit").values, fit.values)


def test_the_gauges_of_many_small_pieces_are_counted_without_a_factor(monkeypatch):
    monkeypatch.setattr(Frontal, "__init__", lambda *_: pytest.fail("A factor was made."))
    rng, pairs = np.random.default_rng(0), 4000 + np.arange(200).reshape(2, -1)
    home, away = np.c_[rng.integers(4000, size=(2, 50_000)), pairs]
    margins = rng.normal(size=len(home))
    with pytest.warns(lsq.UndeterminedWarning):
        fit = lsq.least_squares(lambda p: p[home] - p[away] - margins, np.zeros(4200))
    assert fit.dof == len(home) - 4200 + 101
    found = fit.derive(lambda p: p[4000] - p[np.array([4100, 4001])]).stderr
    np.testing.assert_allclose(found, [fit.rmse, np.inf])


@pytest.mark.long
def test_an_image_is_deconvolved():
    rng, ridge = np.random.default_rng(0), 0.1
    kernel, y = rng.uniform(size=(5, 4)) / 10, rng.normal(size=(160, 160))

    def residual(image):
        return jax.scipy.signal.convolve2d(image, kernel, "same") - y, ridge * image

    image = lsq.least_squares(residual, np.zeros_like(y)).params
    misfit = np.pad(signal.convolve2d(image, kernel, "same") - y, ((2, 2), (1, 2)))
    gradient = signal.correlate2d(misfit, kernel, "valid") + ridge**2 * image
    np.testing.assert_allclose(gradient, 0, atol=1e-6)


@pytest.mark.long
def test_a_fit_that_needed_no_factor_makes_one_for_many_errors():
    fit, design, _ = league(3000, 30_000)
    inverse = np.linalg.inv((design.T @ design).toarray()[1:, 1:])
    found = fit.derive(lambda p: p[1:] - p[0]).stderr
    np.testing.assert_allclose(found, fit.rmse * inverse.diagonal() ** 0.5, 1e-6)


@pytest.mark.long
def test_a_dense_fit_by_conjugate_gradients_finds_its_free_gauges(monkeypatch):
    monkeypatch.setattr("jaxlsq.solvers.stages.DENSE_PARAMETERS", 40)
    design = (rng := np.random.default_rng(0)).normal(size=(120, 43))
    y = rng.normal(size=120)
    # These two are nearly alike, but not quite.
    design[:, -1] = design[:, -2] + 1e-4 * design[:, -1]
    for twins in 1, 3, 15:
        design[:, 1 : twins + 1] = design[:, :1] * 2.0 ** np.arange(twins)
        with pytest.warns(lsq.UndeterminedWarning):
            fit = lsq.least_squares(lambda p, design: design @ p - y, np.zeros(43), (design,))
        assert fit.dof == pytest.approx(120 - 43 + twins, abs=0 if twins < 8 else 3)
        np.testing.assert_array_equal(fit.identified, np.arange(43) > twins)


def test_a_batch_in_single_precision():
    def model(x, z):
        return jnp.exp(z)[FIRST] + z[SECOND] * x

    x = RNG.normal(size=len(FIRST))
    ys = RNG.normal(np.exp(Y)[FIRST] + Y[SECOND] * x, 0.1, (2, len(x)))
    fits = lsq.fit_many(model, x, ys, {"z": np.ones(P)}, dtype="float32")
    alone = lsq.fit(model, x, ys[1], {"z": np.ones(P)})
    assert (abs(fits.values[1] - alone.values) < 0.02 * alone.errors).all()
    np.testing.assert_allclose(fits.errors[1], alone.errors, rtol=1e-3)


def test_a_deconvolution_that_mostly_rests_on_its_bound():
    rng, kernel = np.random.default_rng(0), stats.norm.pdf(np.arange(-6, 7), 0, 1.5)
    blur = np.array([np.convolve(row, kernel, "same") for row in np.eye(P)])
    for _ in range(4):
        y = rng.normal(blur @ (rng.uniform(20, 100, P) * (rng.random(P) < 0.05)), 0.1)
        fit = lsq.least_squares(
            lambda s, y: jnp.convolve(s, kernel, "same") - y, np.ones(P), (y,), bounds=(0, np.inf)
        )
        assert fit.steps < 12
        np.testing.assert_allclose(fit.values, optimize.nnls(blur, y)[0], atol=1e-6)


def test_the_errors_of_a_chain_with_many_soft_directions():
    bends = np.random.default_rng(0).normal(size=(2, count := 12_000))
    fit = lsq.least_squares(lambda u: jnp.diff(u, 2, prepend=jnp.zeros(2)) - bends, np.zeros(count))
    errors = fit.rmse * np.sqrt(np.cumsum(np.arange(1.0, count + 1) ** 2) / 2)
    np.testing.assert_allclose(fit.errors, errors, rtol=1e-5)


def test_a_robust_scale_stays_near_the_noise_with_few_spare_residuals():
    rng = np.random.default_rng(0)
    first = np.r_[0:1999, rng.integers(0, 1970, 1000)]
    second = first + np.r_[np.ones(1999, int), rng.integers(2, 30, 1000)]
    rises = rng.normal(0, 0.1, len(first))
    fit = lsq.least_squares(
        levelling, np.zeros(2000), (rises, first, second), fixed={"p[0]": 0}, loss="cauchy"
    )
    assert fit.steps < 200 and fit.loss_scale == pytest.approx(0.2385, rel=0.2)


def test_groups_whose_rates_run_off_leave_the_others_their_answer():
    t, rng, shape = np.linspace(0, 4, 8), np.random.default_rng(3), (P // 2, 1)
    y = rng.normal(rng.uniform(0.3, 5, shape) * np.exp(-rng.uniform(0.5, 2, shape) * t), 0.2)
    with pytest.warns(lsq.UndeterminedWarning, match=r"k\[0\]"):
        fit = lsq.least_squares(
            lambda p: p["a"][:, None] * jnp.exp(-p["k"][:, None] * t) - y,
            {"a": np.full(len(y), 2.0), "k": np.ones(len(y))},
        )
    np.testing.assert_array_equal(np.isinf(fit.stderr["k"]), fit.params["k"] > 20)
    for i in np.argsort(y[:, 0])[-3:]:
        alone = optimize.curve_fit(lambda t, a, k: a * np.exp(-k * t), t, y[i])[0]
        np.testing.assert_allclose([fit.params["a"][i], fit.params["k"][i]], alone, 1e-4)


def indexed_decays(y, t):
    def model(x, a, k, c):
        return a[x["curve"]] * jnp.exp(-k[x["curve"]] * x["t"]) + c

    x = {"curve": np.arange(len(y)).repeat(len(t)), "t": np.tile(t, len(y))}
    start = {"a": np.full(len(y), 2.0), "k": np.ones(len(y)), "c": 0.0}
    return lsq.fit(model, x, y.ravel(), start, check=False)


@pytest.mark.parametrize("transform", [lambda f: f, pytest.param(jax.jit, marks=pytest.mark.long)])
@pytest.mark.filterwarnings("ignore::jaxlsq.UndeterminedWarning")
def test_groups_with_no_signal_do_not_hold_back_the_others(transform):
    t, rng, shape = np.linspace(0, 4, 8), np.random.default_rng(0), (1500, 1)
    a = rng.uniform(0, 5, shape)
    y = rng.normal(a * np.exp(-rng.uniform(0.5, 2, shape) * t) + 0.3, 0.2)

    def ends(y):
        fit = indexed_decays(y, t)
        return fit.status_code, fit.steps, fit.params

    with jax.enable_x64(True):
        status, steps, p = jax.tree.map(np.asarray, transform(ends)(y))
    assert status == lsq.Status.CONVERGED and steps < 200
    residuals = p["a"][:, None] * np.exp(-p["k"][:, None] * t) + p["c"] - y
    assert abs(residuals.sum()) < 0.01 * 0.2 * y.size**0.5
    for i in np.flatnonzero(a > 2)[:20]:
        alone = optimize.curve_fit(lambda t, a, k: a * np.exp(-k * t), t, y[i] - p["c"])[0]
        np.testing.assert_allclose([p["a"][i], p["k"][i]], alone, 1e-4)


def test_one_factor_serves_every_request_and_a_pickle_makes_its_own(monkeypatch):
    fit = smoothed()
    before, errors = pickle.dumps(fit), fit.errors
    with monkeypatch.context() as patch:
        patch.setattr(Jacobian, "__init__", None)
        first = fit.derive(lambda p: p["z"]).stderr
    np.testing.assert_allclose(first, errors)
    for state in before, pickle.dumps(fit):
        np.testing.assert_allclose(pickle.loads(state).derive(lambda p: p["z"]).stderr, errors)


@pytest.mark.long
@pytest.mark.parametrize("limit", [2000, 100], ids=["with room", "without"])
def test_an_experiment_has_the_errors_of_its_whole_joint_fit(limit, monkeypatch):
    monkeypatch.setattr("jaxlsq.results.fit.covariance.DENSE_PARAMETERS", limit)
    models = {"rises": lambda x, h: levelling(h, 0), "heights": lambda x, h: h[x]}
    seen = {"rises": (None, RISES), "heights": (np.arange(0, P, 10), Y[::10])}
    known = {"sigma": 0.1, "absolute_sigma": True}
    fit = lsq.fit_joint({k: lsq.Experiment(models[k], *seen[k], **known) for k in seen}, {"h": Y})
    slopes = np.r_[jacobian(levelling, Y), np.eye(P)[::10]]
    errors = 0.1 * np.sqrt(np.diag(np.linalg.inv(slopes.T @ slopes)))
    for name in fit:
        np.testing.assert_allclose(fit[name].errors, errors)
    high = fit["heights"].band(np.arange(5), stats.norm.cdf(1) * 2 - 1)[1]
    np.testing.assert_allclose(high - fit.values[:5], errors[:5])


def test_an_output_with_fewer_points_than_the_parameters_has_its_own_noise():
    def model(x, h):
        return {"rises": levelling(h, 0), "heights": h[::3]}

    heights = np.random.default_rng(1).normal(Y[::3], 1)
    fit = lsq.fit(model, None, {"rises": RISES, "heights": heights}, {"h": Y})
    assert fit.noise == pytest.approx({"rises": 0.1, "heights": 1}, rel=0.2)
    # No other point reads these parameters, so their errors are not known to be small.
    y = {"heights": Y[:130], "rest": Y[np.arange(130, P).repeat(2)] + RISES[:220] / 100}
    apart = lambda x, h: {"heights": h[:130], "rest": h[130:].repeat(2)}  # noqa: E731
    assert (lsq.fit(apart, None, y, {"h": 0 * Y}).errors[:130] > 0.1).all()


def test_a_point_whose_ranges_do_not_meet_lies_between_them():
    def residual(p):
        ranges = jnp.linalg.norm(p["at"] - np.array([[0, 0], [2, 2]]), axis=1) - 1.3
        return jnp.r_[ranges, levelling(p["h"]), p["h"][0]]

    with pytest.warns(lsq.UndeterminedWarning, match=r"at\[0\], at\[1\]"):
        fit = lsq.least_squares(residual, {"at": np.array([0.5, 1.2]), "h": np.zeros(P)})
    slopes = jacobian(lambda h: jnp.r_[levelling(h), h[0]], np.zeros(P))
    np.testing.assert_allclose(fit.params["at"], 1, atol=0.01)
    heights = np.linalg.lstsq(slopes, np.r_[RISES, 0])[0]
    np.testing.assert_allclose(fit.params["h"], heights, atol=1e-3)


@needs_data
def test_the_manhattan_graph_has_its_published_minimum_and_errors():
    fit = graphs.graph(*graphs.read_g2o(DATA / "graphs" / "input_M3500_g2o.g2o")).fit()
    np.testing.assert_allclose(fit.sse, 137.91295, atol=1e-5)
    np.testing.assert_allclose(fit.stderr["pose"][-1], [2.1714, 1.2560, 0.10044], 1e-4)
