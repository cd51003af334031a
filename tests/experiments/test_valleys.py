"""Profiles and contours of bent and branching valleys, against grids and closed forms.

The ion-channel readings are Crumb et al.'s. The rest is simulated.
"""

import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.path import Path
from scipy import optimize, stats

import jaxlsq as lsq
from benchmarks import calibration, grids
from benchmarks.scenes import SCENES
from tests.nonlinear.common import P0, X, curves, decay

BLOCK = {
    "verapamil": ([0.05, 0.15, 0.5, 1], [0.8, 0, 0, 0.3, 0.6, 0, 0.8, 0, 0, 1.2, 0.2, 0]),
    "diltiazem, Kir": ([0.02, 0.15, 0.5, 12.5], [0, 7.9, 1.3, 0, 6.8, 6.3, 5.6, 0, 9.1, 4.8, 0, 9]),
    "diltiazem, Nav": (
        [0.02, 0.15, 0.5, 12.5], [0.9, 7.9, 4.5, 0, 0, 6.1, 0, 13.2, 7.5, 43.2, 46.9, 27.1],
    ),
}  # fmt: skip
PLATEAUS = {"bottom": 0, "top": 100}


@pytest.mark.long
@pytest.mark.parametrize(("drug", "least"), [*zip(BLOCK, (1.0, 1.66e4, 12.5), strict=True)])
def test_a_profile_holds_every_ic50_that_the_data_allow(drug, least):
    x, y = np.repeat(BLOCK[drug][0], 3), np.array(BLOCK[drug][1], float)
    ends = lsq.fit(lsq.models.hill, x, y, fixed=PLATEAUS).conf_int(method="profile")
    assert grids.miss_of_hill(x, y, ends).max() < 0.02
    rising = lsq.fit(lsq.models.hill, x, y, fixed=PLATEAUS, bounds={"slope": (0, None)})
    assert rising.conf_int(method="profile")["ec50"][0] == pytest.approx(least, rel=0.02)


@pytest.mark.long
@pytest.mark.skipif(not grids.BLOCK.exists(), reason="needs the reference data")
def test_the_profiles_of_real_curves_are_the_grids():
    misses = grids.real_misses(every=5)
    assert len(misses) == 40 and misses.max() < 0.02


@pytest.mark.long
def test_a_profile_closes_far_from_the_estimate():
    dose = np.repeat(np.geomspace(0.01, 10, 7), 2)
    y = 100 / (1 + 6 / dose) + np.random.default_rng(1).normal(0, 4, 14)
    fit = lsq.fit(lsq.models.hill, dose, y)

    def excess(ec50):
        def sse(slope):
            rise = dose**slope / (ec50**slope + dose**slope)
            return np.linalg.lstsq(np.c_[np.ones(14), rise / rise.max()], y)[1][0]

        least = optimize.minimize_scalar(sse, bounds=(0.1, 4), method="bounded").fun
        return least - fit.sse * (1 + stats.f.ppf(0.95, 1, 10) / 10)

    right = optimize.brentq(excess, fit.params["ec50"], 1e7)
    assert fit.conf_int(method="profile")["ec50"][1] == pytest.approx(right, rel=0.02)


@pytest.mark.long
@pytest.mark.parametrize("name", ["decay, weak signal", "core and wings"])
def test_ends_and_contours_are_the_grids(name):
    ends, outlines = grids.misses(SCENES[name], curves=6)
    assert len(outlines) == 6 and max(ends.max(), outlines.max()) < 0.02


@pytest.mark.long
def test_profiles_cover_where_walds_do_not():
    scene = SCENES["Hill, with little block"]
    fits = scene.fit(*scene.simulate(1000, seed=1))
    wald, profile = (calibration.coverage(scene, fits, how) for how in ("wald", "profile"))
    assert wald < 0.93 < profile < 0.97


def test_a_contour_follows_a_bay():
    """At some amplitudes a fast decay fits and so does a slow one, but none between."""
    scene = SCENES["decay, weak signal"]
    y = scene.simulate(30)[0][1]
    line = lsq.fit(decay, scene.x, y, P0, bounds={"a": (0.1, 1e3), "k": (0.01, 100)}).contour(
        "a", "k"
    )
    grid = grids.Grid(scene, y, 0)
    across = np.c_[np.full(200, 125.0), np.geomspace(0.05, 5, 200)]
    excess = (grid.cost(grid.place(across)) - grid.least) / grid.height(2)
    is_clear = abs(excess - 1) > 0.01
    assert np.count_nonzero(np.diff(excess < 1)) == 4
    np.testing.assert_array_equal(
        Path(line).contains_points(across)[is_clear], (excess < 1)[is_clear]
    )


@pytest.mark.long
def test_the_profile_of_a_ratio_is_fiellers():
    x = np.linspace(-1, 1, 32)
    ys = 3 + np.array([[1], [0.2]]) * x + np.random.default_rng(0).normal(0, 1, 32)
    fits = lsq.fit_many(lsq.models.line, x, ys, [1, 1])
    ends = np.transpose(fits.conf_int(method="profile", of=lambda p: p["intercept"] / p["slope"]))
    t = stats.t.ppf(0.975, 30)
    bottom, top = fits.values.T**2 - (t * fits.errors.T) ** 2
    assert bottom[1] < 0 < bottom[0]
    right = np.sort(np.roots([bottom[0], -2 * fits.values[0].prod(), top[0]]))
    np.testing.assert_allclose(ends, [right, [-np.inf, np.inf]], rtol=1e-3)


@pytest.mark.long
def test_a_tie_has_the_profile_of_what_it_follows():
    ends = lsq.fit(decay, X, curves(), P0, tied={"c": "a/20"}).conf_int(method="profile")
    assert ends["c"] == pytest.approx(np.divide(ends["a"], 20), rel=1e-4)


@pytest.mark.filterwarnings("error::jaxlsq.BetterMinimumWarning")
def test_rounding_is_no_better_minimum():
    ends = lsq.fit(decay, X, curves(noise=0), P0).conf_int(method="profile")
    np.testing.assert_allclose([*ends.values()], [[100] * 2, [1.2] * 2, [5] * 2])


def test_a_profile_goes_to_a_better_minimum():
    def wells(u):
        return jnp.stack([1.2 * (u**2 - 1), 0.8 * (u - 1)])

    options = {"sigma": 1, "absolute_sigma": True}
    stuck, right = (lsq.least_squares(wells, start, **options) for start in (-1.0, 1.5))
    assert stuck.sse > right.sse + 2
    with pytest.warns(lsq.BetterMinimumWarning, match="lower by 2"):
        ends = stuck.conf_int(method="profile")
    roots = np.roots([1.44, 0, 0.64 - 2.88, -1.28, 2.08 - stats.chi2.ppf(0.95, 1)])
    roots = roots[abs(roots.imag) < 1e-9].real
    np.testing.assert_allclose(ends, [roots.min(), roots.max()], rtol=1e-3)


@pytest.mark.long
def test_terms_that_change_places_are_not_another_answer():
    def pair(x, a, fast, b, slow):
        return decay(x, a, fast, 0) + decay(x, b, slow, 0)

    ys = pair(X, 50, 4, 30, 0.5) + np.random.default_rng(0).normal(0, 1.5, (20, 32))
    free, apart = (
        lsq.fit_many(pair, X, ys, [50, 4, 30, 0.5], bounds={"fast": fast, "slow": slow}, starts=8)
        for fast, slow in [((0, 9), (0, 9)), ((1.4, 9), (0, 1.4))]
    )
    assert free.starts.has_rival.all()
    for name, ends in free.conf_int(method="profile").items():
        np.testing.assert_allclose(ends, apart.conf_int(method="profile")[name], rtol=2e-3)


@pytest.mark.long
def test_lines_that_may_be_parallel_may_cross_on_either_side():
    x, other = np.tile(np.linspace(0, 1, 10), 2), np.arange(20) >= 10

    def lines(x, a, b, c, d):
        return np.where(other, a + b * x, c + d * x)

    for gap in (0.1, 0.2, 0.3):
        y = lines(x, 1, 2 + gap, 2, 2)
        fit = lsq.fit(lines, x, y, (1, 1, 1, 1), sigma=0.12, absolute_sigma=True)
        assert fit.derive(lambda p: p["b"] - p["d"])[1] * 1.96 > gap
        ends = fit.conf_int(method="profile", of=lambda p: (p["c"] - p["a"]) / (p["b"] - p["d"]))
        assert ends == (-np.inf, np.inf)
