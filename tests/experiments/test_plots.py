"""What the figures of simulated fits show."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import jaxlsq as lsq
from tests.nonlinear.common import P0, X, curves, numpy_decay


@pytest.fixture(autouse=True)
def no_windows():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def half_bars(ax):
    (bars,) = ax.containers[0].lines[2][-1:]
    return np.array([np.ptp(segment[:, 1]) / 2 for segment in bars.get_segments()])


def test_error_bars_are_sigma_as_the_errors_scale_it_or_the_root_of_the_counts():
    sigma, counts = np.linspace(1, 3, len(X)), np.round(curves()).clip(1)
    weighted = lsq.fit(numpy_decay, X, curves(), P0, sigma=sigma)
    np.testing.assert_allclose(half_bars(np.ravel(weighted.plot())[0]), sigma * weighted.rmse)
    known = lsq.fit(numpy_decay, X, curves(), P0, sigma=sigma, absolute_sigma=True)
    np.testing.assert_allclose(half_bars(np.ravel(known.plot())[0]), sigma)
    counted = lsq.fit(numpy_decay, X, counts, P0, loss="poisson")
    np.testing.assert_allclose(half_bars(np.ravel(counted.plot())[0]), np.sqrt(counts))
    assert not np.ravel(lsq.fit(numpy_decay, X, curves(), P0).plot())[0].containers


def test_groups_are_a_grid_in_natural_order():
    wells = np.repeat(["A10", "A2", "A1"], len(X))
    table = pd.DataFrame({"well": wells, "x": np.tile(X, 3), "y": curves(3).ravel()})
    grid = lsq.fit_groups(numpy_decay, table, P0, x="x", y="y", by="well").plot()
    assert [ax.get_title() for ax in grid] == ["A1", "A2", "A10"]


def test_each_experiment_has_its_own_x():
    late = np.linspace(10, 20, 12)
    line = 1.2 * late + np.random.default_rng(0).normal(0, 0.3, 12)
    experiments = {
        "decay": lsq.Experiment(numpy_decay, X, curves()),
        "line": lsq.Experiment("k*x", late, line),
    }
    above = lsq.fit_joint(experiments, P0).plot()[0]
    assert [ax.get_title() for ax in above] == ["decay", "line"]
    assert above[0].get_xlim()[1] < 6 < above[1].get_xlim()[0]


@pytest.mark.parametrize(("least", "scale"), [(1e-3, "log"), (0, "symlog")])
def test_doses_get_a_logarithmic_axis(least, scale):
    dose = np.r_[least, np.geomspace(0.01, 100, 11)]
    y = lsq.models.hill(dose, 0, 1, 1, 1) + np.random.default_rng(0).normal(0, 0.02, 12)
    assert np.ravel(lsq.fit(lsq.models.hill, dose, y).plot())[0].get_xscale() == scale


def test_a_nyquist_view_of_an_rc_circuit_is_a_half_circle():
    omega = np.geomspace(0.01, 100, 30)
    z = 2 / (1 + 1j * omega) + np.random.default_rng(0).normal(0, 1e-3, (30, 2)) @ [1, 1j]
    ax = lsq.fit("r/(1 + 1j*x*tau)", omega, z).plot("nyquist")
    real, imaginary = max(ax.lines, key=lambda line: len(line.get_xdata())).get_data()
    np.testing.assert_allclose(np.hypot(real - 1, imaginary), 1, atol=0.01)
    assert ax.get_aspect() == 1


def drawn(ax, label):
    return next(line.get_xydata().T for line in ax.lines if line.get_label() == label)


def test_only_a_decay_of_counts_has_a_logarithmic_y_and_a_plot_keeps_to_the_range():
    t, rng = np.linspace(0, 10, 60), np.random.default_rng(0)
    counts = rng.poisson(numpy_decay(t, 5000, 0.8, 3))
    fit = lsq.fit(numpy_decay, t, counts, P0, loss="poisson", x_range=(1, 8))
    ax = np.ravel(fit.plot())[0]
    assert ax.get_yscale() == "log"
    assert 0.5 < ax.get_xlim()[0] < 1.1 and 7.9 < ax.get_xlim()[1] < 8.5
    flat = lsq.fit(numpy_decay, t, counts + 1000, P0, loss="poisson")
    assert np.ravel(flat.plot())[0].get_yscale() == "linear"
    peak = lsq.models.gaussian + lsq.models.constant
    bump = lsq.fit(peak, t, rng.poisson(peak(t, 5000, 3, 0.5, 3)), loss="poisson")
    assert np.ravel(bump.plot())[0].get_yscale() == "linear"


def test_a_fit_that_failed_shows_its_start(tmp_path):
    fit = lsq.fit(numpy_decay, X, curves(), (1, -2, 1), max_steps=2, check=False)
    fit.save(tmp_path / "fit.lsq")
    for each in (fit, lsq.load(tmp_path / "fit.lsq", numpy_decay)):
        x, y = drawn(ax := np.ravel(each.plot())[0], "start")
        np.testing.assert_allclose(y, numpy_decay(x, 1, -2, 1))
        assert ax.get_ylim()[1] <= curves().max() + np.ptp(curves())


def test_profiles_cross_their_threshold_at_the_ends_of_the_intervals():
    fit = lsq.fit(numpy_decay, X, curves(), P0)
    for ax, ends in zip(fit.plot("profiles"), fit.conf_int(method="profile").values(), strict=True):
        threshold = drawn(ax, "95%")[1, 0]
        assert np.interp(ends, *drawn(ax, "profile")) == pytest.approx(threshold, rel=0.01)
