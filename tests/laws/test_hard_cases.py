"""Hard problems, each stated in two ways. Data are simulated; the plainer call is right."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import jaxlsq as lsq


def decay(x, a, k, c):
    return a * jnp.exp(-k * x) + c


def line(x, u, v):
    return u + v * x


def jitted(f, y):
    with jax.enable_x64(True):
        return jax.tree.map(np.asarray, jax.jit(f)(y))


@pytest.mark.long
def test_sharing_every_parameter_is_one_fit_under_jit():

    def step(x, a, b, edge):
        return a + b * jnp.where(x > edge, 1.0, 0.0)

    x, p0 = np.linspace(0, 1, 60), {"a": 1.0, "b": 1.0, "edge": 0.4}
    y = 1 + 2 * (x > 0.52) + np.random.default_rng(0).normal(0, 0.1, (3, 60))
    right = lsq.fit(step, np.tile(x, 3), y.ravel(), p0).params["b"]
    found = jitted(lambda y: lsq.fit_many(step, x, y, p0, shared=list(p0)).params["b"], y)
    assert found[0] == pytest.approx(right, rel=1e-4)


def test_sharing_every_parameter_is_one_fit_at_a_fold():

    def model(x, a, k, s):
        return decay(x, a, k, s**2)

    x, p0 = np.linspace(0, 4, 40), {"a": 8.0, "k": 1.0, "s": 0.5}
    y = 10 * np.exp(-1.2 * x) - 0.1 + np.random.default_rng(1).normal(0, 0.2, (3, 40))
    right = lsq.fit(model, np.tile(x, 3), y.ravel(), p0).stderr["k"]
    assert lsq.fit_many(model, x, y, p0, shared=list(p0)).stderr["k"][0] == pytest.approx(
        right, rel=0.05
    )


@pytest.mark.long
def test_back_ends_agree_on_a_global_fit():
    rng, x = np.random.default_rng(0), np.linspace(-5, 5, 40)

    def peak(x, a, c, w):
        return a * np.exp(-0.5 * ((x - c) / w) ** 2)

    y = peak(x, rng.uniform(0.3, 3, (400, 1)), rng.uniform(-2.5, 2.5, (400, 1)), 0.6)
    y += rng.normal(0, 0.15, y.shape)
    fused, xla = (
        lsq.fit_many(peak, x, y, [1, 0, 1], shared="w", backend=b) for b in ("fused", "xla")
    )
    assert xla.shared.sse == pytest.approx(fused.shared.sse, abs=0.02)


@pytest.mark.long
def test_errors_of_a_global_fit_are_the_same_under_jit():
    x = np.linspace(0, 4, 24)
    y = 10 * np.exp(-1.2 * x) + np.random.default_rng(0).normal(0, 0.5, (200, 24))

    def error(y):
        return lsq.fit_many(decay, x, y, [8, 1, 0.1], shared="k", bounds={"c": (0, None)}).stderr[
            "k"
        ][0]

    assert jitted(error, y) == pytest.approx(error(y), rel=0.3)


@pytest.mark.long
def test_an_unrelated_experiment_changes_nothing():
    x, t, p0 = np.linspace(0, 10, 100), np.linspace(0, 1, 20), {"a": 15.0, "k": 1.0, "c": 0.1}
    for seed in range(4):
        rng = np.random.default_rng(seed)
        counts, z = rng.poisson(20 * np.exp(-1.2 * x)), 1 + 2 * t + rng.normal(0, 0.1, 20)
        alone = lsq.fit(decay, x, counts, p0, loss="poisson")
        parts = {
            "counts": lsq.Experiment(decay, x, counts, loss="poisson"),
            "other": lsq.Experiment(line, t, z, sigma=0.1, absolute_sigma=True),
        }
        joint = lsq.fit_joint(parts, p0 | {"u": 1, "v": 1})
        assert [joint.stderr[name] for name in p0] == pytest.approx(alone.errors, rel=0.02)


@pytest.mark.long
def test_a_result_from_disk_is_a_whole_result(tmp_path):
    x = np.linspace(0, 4, 64)
    y = np.lib.format.open_memmap(tmp_path / "y.npy", "w+", np.float32, (70_000, 64))
    y[:] = 1 + 2 * x + np.random.default_rng(0).normal(0, 0.1, y.shape)
    fits = lsq.fit_many(line, x, y, [1, 1])
    assert fits[:5].params["v"].shape == (5,)
    assert fits.predict(np.zeros((70_000, 2)), per_fit_x=True).shape == (70_000, 2)


@pytest.mark.long
def test_a_global_fit_of_groups_of_forty_lengths():
    rng, grid = np.random.default_rng(0), np.linspace(0, 5, 200)
    axes = [np.linspace(0, 4, 8 + i) for i in range(40)]
    table = pd.concat(
        pd.DataFrame({"g": i, "x": x, "y": 3 * np.exp(-x) + rng.normal(0, 0.05, len(x))})
        for i, x in enumerate(axes)
    )

    def model(x, a, k):
        return a * np.interp(k * x, grid, np.exp(-grid))

    fit = lsq.fit_groups(model, table, [2, 1.1], x="x", y="y", by="g", shared="k")
    assert fit.shared.params["k"] == pytest.approx(1, abs=0.02)


def test_a_global_fit_with_a_robust_loss_is_scipys():
    x = np.linspace(0, 4, 24)
    y = 10 * np.exp(-1.2 * x) + np.random.default_rng(0).normal(0, 0.1, (5, 24))
    fit = lsq.fit_many(decay, x, y, [8, 1, 0.1], shared="k", loss="huber")
    peer = optimize.least_squares(
        lambda p: (p[1:6, None] * np.exp(-p[0] * x) + p[6:, None] - y).ravel(),
        np.r_[1, [8] * 5, [0] * 5], loss="huber", f_scale=fit.loss_scale[0], xtol=1e-14, ftol=1e-14,
    )  # fmt: skip
    assert fit.shared.params["k"] == pytest.approx(peer.x[0], rel=1e-6)
    assert fit.loss_scale[0] == pytest.approx(1.345 * np.median(abs(peer.fun)) / 0.6745, rel=1e-4)
