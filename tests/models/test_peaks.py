"""Lineshapes against lmfit's; areas and widths against quadrature and root finding."""

import re
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import integrate, optimize

import jaxlsq as lsq
from benchmarks import guesses
from jaxlsq import models
from jaxlsq.problem.measures import measures_of

X = np.linspace(-10, 14, 121)
SHAPES = [
    ("gaussian", 1.3),
    ("lorentzian", 0.8),
    ("voigt", 0.9, 0.5),
    ("voigt", 0.9, 0),
    ("voigt", 0, 0.5),
    ("pseudo_voigt", 1.1, 0.3),
    ("skewed_gaussian", 1.5, -4),
    ("exponential_gaussian", 0.7, 2.5),
    ("exponential_gaussian", 0.7, -1e-3),
    ("exponential_gaussian", 0.7, 0),
    ("doniach_sunjic", 0.6, -0.3),
    ("fano", 0.6, 0.4),
    ("rectangle", 3, 0.5, 1.2),
]


def test_shapes_are_lmfits():
    """As the page for its users says: its amplitude is the area, where there is one."""
    shapes = pytest.importorskip("lmfit.lineshapes")

    def check(model, values, theirs):
        area = model.peaks(dict(zip(model.param_names, values, strict=True)))["area"]
        np.testing.assert_allclose(model(X, *values), area * theirs, rtol=1e-8, atol=1e-14)

    check(models.gaussian, (2, 1, 0.7), shapes.gaussian(X, 1, 1, 0.7))
    check(models.lorentzian, (2, 1, 0.7), shapes.lorentzian(X, 1, 1, 0.7))
    check(models.voigt, (2, 1, 0.7, 0.4), shapes.voigt(X, 1, 1, 0.7, 0.4))
    check(models.pseudo_voigt, (2, 1, 0.7, 0.4), shapes.pvoigt(X, 1, 1, 0.7, 0.4))
    check(models.skewed_gaussian, (2, 1, 0.7, 3), shapes.skewed_gaussian(X, 1, 1, 0.7, 3))
    check(models.exponential_gaussian, (2, 1, 0.7, 2), shapes.expgaussian(X, 1, 1, 0.7, 1 / 2))
    pairs = [
        (
            models.doniach_sunjic(X, shapes.doniach(1, 2, 1, 0.7, 0.2), 1, 0.7, 0.2),
            shapes.doniach(X, 2, 1, 0.7, 0.2),
        ),
        (models.fano(X, 2 * 3**2, 1, 0.7 / 2, 1 / 3), shapes.breit_wigner(X, 2, 1, 0.7, 3)),
        (models.step(X, 2, 1, 0.7 / 2**0.5), shapes.step(X, 2, 1, 0.7, "erf")),
        (models.arctan_step(X, 2, 1, 0.7), shapes.step(X, 2, 1, 0.7, "atan")),
        (
            models.rectangle(X, 2, 2.5, 3, 0.7 / 2**0.5, 0.4 / 2**0.5),
            shapes.rectangle(X, 2, 1, 0.7, 4, 0.4, "erf"),
        ),
    ]
    for ours, theirs in pairs:
        np.testing.assert_allclose(ours, theirs, rtol=1e-10, atol=1e-14)


@pytest.mark.parametrize("case", SHAPES, ids=str)
def test_area_and_full_width(case):
    model, values = getattr(models, case[0]), (2.5, 1.0, *case[1:])
    found = model.peaks(dict(zip(model.param_names, values, strict=True)))

    def shape(x):
        return float(model(np.array(x), *values))

    top = optimize.minimize_scalar(lambda x: -shape(x), bounds=(-1, 3), options={"xatol": 1e-9})
    low, high = (optimize.brentq(lambda x: shape(x) + top.fun / 2, top.x, e) for e in (-20, 20))
    assert found["fwhm"] == pytest.approx(high - low, rel=1e-9)
    if case[0] == "doniach_sunjic":
        assert "area" not in found
        return
    wings = 2.5 * case[2] ** 2 if case[0] == "fano" else 0
    area = integrate.quad(lambda u: shape(1 + u) + shape(1 - u) - 2 * wings, 0, np.inf)[0]
    assert found["area"] == pytest.approx(area, rel=1e-6)


def test_a_spot_has_a_volume():
    grid, values = np.mgrid[-12:12:0.25, -12:12:0.25], (3, 1, -1, 0.8, 1.7, 0.6)
    model = models.rotated_gaussian2d
    found = model.peaks(dict(zip(model.param_names, values, strict=True)))
    assert found["volume"] == pytest.approx(model(grid, *values).sum() / 16)
    along = 1 + np.cos(0.6) * found["fwhm_x"] / 2, -1 + np.sin(0.6) * found["fwhm_x"] / 2
    assert model(along, *values) == pytest.approx(1.5)


def slope(x, tilt):
    return tilt * x


MODEL = models.gaussian.prefixed("a_") + models.skewed_gaussian.prefixed("b_") + slope
YS = np.random.default_rng(0).normal(MODEL(X, 3, -4, 1, 2, 4, 2.5, 3, 0.01), 0.02, (300, X.size))


def test_errors_are_the_scatter_and_survive_in_files(tmp_path):
    fits = lsq.fit_many(MODEL, X, YS)
    values, errors = fits.peaks()
    assert list(values) == ["a_area", "a_fwhm", "b_area", "b_fwhm"]
    for name, value in values.items():
        assert value.std() == pytest.approx(errors[name].mean(), rel=0.15)
    frame = fits.to_frame(peaks=True)
    np.testing.assert_array_equal(frame["b_fwhm_stderr"], errors["b_fwhm"])
    one = fits[7]
    exact = one.derive(lambda p: p["a_height"] * p["a_sigma"] * np.sqrt(2 * np.pi))
    row = one.to_frame(peaks=True).loc["a_area"]
    assert (row["estimate"], row["stderr"]) == pytest.approx(exact, rel=1e-8)
    assert f"{exact.stderr:.4g}" in next(s for s in str(one).splitlines() if "a_area" in s)
    # The file lacks the function `slope`, and then the data too.
    for data in (True, False):
        fits.save(tmp_path / "fits.lsq", data=data)
        again = lsq.load(tmp_path / "fits.lsq")[7].peaks()
        assert again.stderr == pytest.approx(one.peaks().stderr, rel=1e-9)


@pytest.mark.long
def test_under_jit_and_in_groups_and_experiments():
    expected = lsq.fit(MODEL, X, YS[0]).peaks()
    with jax.enable_x64():
        start = MODEL.guess(X, YS[0])
        traced = jax.jit(lambda y: lsq.fit(MODEL, X, y, start).peaks())(YS[0])
    table = pd.DataFrame({"x": np.tile(X, 2)[:-9], "y": YS[:2].ravel()[:-9]})
    groups = lsq.fit_groups(MODEL, table.assign(g=table.index // X.size), x="x", y="y", by="g")
    joint = lsq.fit_joint({"one": lsq.Experiment(MODEL, X, YS[0])})
    first = jax.tree.map(lambda a: a[0], groups.peaks())
    for found in (traced, first, joint.peaks(), joint["one"].peaks()):
        np.testing.assert_allclose(jax.tree.leaves(found), jax.tree.leaves(expected), rtol=1e-3)


def test_peaks_of_the_wrong_shape_do_not_cancel():
    """Lorentzians cannot make Gaussian wings, unless some are taken away from others."""
    x, model = np.linspace(0, 10, 300), guesses.peaks(*["lorentzian"] * 3) + models.line
    for seed in range(4):
        rng = np.random.default_rng(seed)
        y = models.pseudo_voigt(x, 5, 4, 1, 0.8) + models.pseudo_voigt(x, 5, 6.5, 0.5, 0.8)
        start = model.guess(x, rng.normal(y, 0.15))
        assert min(start[f"p{i}_height"] for i in (1, 2, 3)) > 0


@pytest.mark.long
def test_a_weak_peak_in_counts_is_found_beside_a_strong_one_or_on_a_decay():
    rng = np.random.default_rng(0)
    x = rng.permutation(np.linspace(0, 100, 200))
    two = models.gaussian.prefixed("a_") + models.gaussian + models.constant
    for model, truth in (
        (two, (1500, 30, 4, 6, 70, 2, 1)),
        (models.exponential + models.gaussian, (10, 0.04, 6, 70, 2)),
    ):
        counts = rng.poisson(model(x, *truth), (4, x.size))
        found = [lsq.fit(model, x, y, loss="poisson").params["center"] for y in counts]
        np.testing.assert_allclose(found, 70, atol=1.5)


def test_a_true_dip_in_a_peak_is_found():
    x, model = np.linspace(0, 10, 200), guesses.peaks("gaussian", "gaussian")
    y = np.random.default_rng(0).normal(model(x, 4, 5, 1.2, -3.5, 5.1, 0.4), 0.05)
    assert [*model.guess(x, y).values()] == pytest.approx([4, 5, 1.2, -3.5, 5.1, 0.4], rel=0.03)


def test_a_spline_is_straight_beyond_its_knots_and_is_saved(tmp_path):
    model = models.spline([-5, 0, 2, 9])
    assert np.diff(model(X, 1, 3, 2, 5), 2)[(X[2:] <= -5) | (X[:-2] >= 9)] == pytest.approx(0)
    np.testing.assert_allclose(model([-5, 0, 2, 9], 1, 3, 2, 5), [1, 3, 2, 5])
    (fit := lsq.fit(model, X, YS[0])).save(tmp_path / "fit.lsq")
    np.testing.assert_allclose(lsq.load(tmp_path / "fit.lsq").predict([1.5]), fit.predict([1.5]))
    for knots in (5, [1], [0, 2, 1], [0, np.nan]):
        with pytest.raises(ValueError, match="rising values of x"):
            models.spline(knots)


@pytest.mark.long
def test_the_expressions_for_lmfits_other_models():
    shapes, x = pytest.importorskip("lmfit.lineshapes"), np.linspace(1.5, 9, 40)
    page = (Path(__file__).parents[2] / "docs" / "scipy.md").read_text("utf-8")
    usual = {"center": 1, "sigma": 0.7, "gamma": 0.4, "skew": 0.3, "left": 1, "right": 0.7}
    usual |= {"beta": 1.5, "expon": 1.5, "kt": 2, "a": 1, "area": 1, "height": 1}
    for name, theirs in {
        "Step": shapes.step(x, 1, 1.5, 0.7, "linear"),
        "SplitLorentzian": shapes.split_lorentzian(x, 1, 1, 1, 0.7),
        "Moffat": shapes.moffat(x, 1, 1, 0.7, 1.5),
        "Pearson4": shapes.pearson4(x, 1, 1, 0.7, 1.5, 0.3),
        "Lognormal": shapes.lognormal(x, 1, 1, 0.7),
        "SkewedVoigt": shapes.skewed_voigt(x, 1, 1, 0.7, 0.4, 0.3),
        "DampedOscillator": shapes.damped_oscillator(x, 1, 1, 0.7),
        "DampedHarmonicOscillator": shapes.dho(x, 1, 1, 0.7, 0.4),
        "Bose": shapes.thermal_distribution(x, 1, 1, 2, "bose"),
    }.items():
        text = re.findall(r'`"([^"]*)"`', re.search(rf"^\| `{name}`.*", page, re.MULTILINE)[0])
        text = max(text, key=len)
        model = models.expression(re.sub(r"\bu\b", "((x - center)/sigma)", text))
        values = usual | {"center": 1.5} if name == "Step" else usual
        ours = model(x, *(values[key] for key in model.param_names))
        np.testing.assert_allclose(ours / ours[-1], theirs / theirs[-1], rtol=1e-9, err_msg=name)


@pytest.mark.long
def test_a_tie_or_a_bound_may_name_an_area(tmp_path):
    x = np.linspace(0, 20, 80)
    model = models.gaussian.prefixed("a_") + models.lorentzian.prefixed("b_")
    y = np.random.default_rng(0).normal(model(x, 5, 6, 1, 3, 13, 0.7), 0.05)
    plain = lsq.fit(model, x, y).derive(
        lambda p: p["a_height"] * p["a_sigma"] / (p["b_height"] * p["b_gamma"]) * (2 / np.pi) ** 0.5
    )
    fit = lsq.fit(model, x, y, tied={"ratio": "a_area/b_area"}, bounds={"b_fwhm": (0, 9)})
    assert (fit.params["ratio"], fit.stderr["ratio"]) == pytest.approx(plain, rel=1e-6)
    fit.save(tmp_path / "fit.lsq")
    loaded = lsq.load(tmp_path / "fit.lsq")
    np.testing.assert_allclose(loaded.predict(x), fit.fitted)
    assert loaded.to_frame(peaks=True).index.is_unique


def test_each_peak_names_what_it_reports():
    for peak in (each for each in vars(models).values() if hasattr(each, "reports")):
        if isinstance(peak, models.Model):
            assert (*peak.peaks(dict.fromkeys(peak.names, 0.5)),) == (*peak.reports,)
            for key, place in (each for each in peak.reports.items() if each[1] is not None):
                values = dict.fromkeys(peak.names, 0.5)
                tripled = peak.peaks(values | {peak.names[place]: 1.5})
                assert tripled[key] == pytest.approx(3 * peak.peaks(values)[key])
            values = dict(zip(peak.names, np.linspace(0.2, 0.7, len(peak.names)), strict=True))
            for key, measure in measures_of(peak).items():
                assert measure(values) == pytest.approx(peak.peaks(values)[key])


@pytest.mark.long
def test_shared_takes_a_pattern():
    x = np.linspace(0, 20, 80)
    model = models.gaussian.prefixed("a_") + models.gaussian.prefixed("b_")
    y = np.random.default_rng(0).normal(model(x, 5, 6, 1, 3, 13, 0.7), 0.05, (3, 80))
    assert [*lsq.fit_many(model, x, y, shared="*_center").shared.params] == ["a_center", "b_center"]


def test_a_sharp_edge_leaves_a_plateau_its_width():
    for left, right in ((1e-9, 0.3), (0.3, 1e-9), (1e-9, 1e-9)):
        found = models.rectangle.peaks(
            dict(zip(models.rectangle.names, (-2, 5, 3, left, right), strict=True))
        )
        assert found["fwhm"] == pytest.approx(3, rel=1e-6)


def _two(model, other=None):
    return model.prefixed("a_") + (other or model).prefixed("b_") + models.constant


@pytest.mark.parametrize(
    ("model", "values", "limits"),
    [
        (models.fano, (0.9, 21, 2, 3.2), {}),
        (models.fano * models.line, (72, 4.6, -2.7, 0.002, 1), {}),
        (models.fano + models.constant, (0.5, 52, 4, 0.4, 1), {"height": (0, None)}),
        (models.fano + models.constant, (0.5, 52, 4, -3, 1), {"height": (0, None)}),
        (_two(models.step), (-2.6, 15, 4, -2.4, 28, 5, 1), {}),
        (_two(models.step), (2.2, 24, 2, 2, 35.5, 5.8, 1), {}),
        (_two(models.step, models.gaussian), (-2.9, 37.5, 1.8, 1.2, 45.7, 4.9, 1), {}),
    ],
)
def test_windows_and_overlapping_edges_are_guessed(model, values, limits):
    x = np.linspace(0, 100, 200)
    y = np.random.default_rng(0).normal(model(x, *values), 0.01)
    assert [*model.guess(x, y, limits).values()] == pytest.approx(values, rel=0.1)


@pytest.mark.long
def test_an_area_or_a_width_that_is_given_sets_the_peak(tmp_path):
    x, model = np.linspace(0, 20, 80), _two(models.gaussian, models.lorentzian)
    y = np.random.default_rng(0).normal(model(x, 5, 6, 1, 3, 13, 0.7, 1), 0.05)

    def doublet(x, height, a, sigma, b, offset):
        area = height * sigma * np.sqrt(2 * np.pi)
        second = area / 2 / np.pi * 0.75 / ((x - b) ** 2 + 0.75**2)
        return height * np.exp(-(((x - a) / sigma) ** 2) / 2) + second + offset

    best, cov = optimize.curve_fit(doublet, x, y, (5, 6, 1, 13, 1))
    fit = lsq.fit(model, x, y, tied={"b_area": "a_area/2"}, fixed={"b_*hm": 1.5})
    np.testing.assert_allclose(fit.fitted, doublet(x, *best), rtol=1e-5)
    assert fit.stderr["a_height"] == pytest.approx(cov[0, 0] ** 0.5, rel=1e-4)
    fit.save(tmp_path / "fit.lsq")
    np.testing.assert_allclose(lsq.load(tmp_path / "fit.lsq").predict(x), fit.fitted)
    started = lsq.fit(model, x, y, {"a_area": 9}, tied={"b_area": lambda p: p["a_area"] / 2})
    assert started.peaks().value["a_area"] == pytest.approx(2 * started.params["b_area"])


@pytest.mark.long
def test_each_peak_goes_where_its_given_width_fits():
    x, model = np.linspace(0, 100, 200), sum(models.gaussian.prefixed(k) for k in "abc")
    model += models.line
    y = np.random.default_rng(0).normal(model(x, 2, 50, 15, 1.5, 62, 2, 3, 35, 1, 0, 1), 0.05)
    for given in (
        {"fixed": {"asigma": 15, "bsigma": 2}},
        {"bounds": {"afwhm": (20, 50), "bfwhm": (4, 6)}},
    ):
        found = lsq.fit(model, x, y, **given).params
        assert [found[f"{k}center"] for k in "abc"] == pytest.approx([50, 62, 35], abs=0.5)
    y = np.random.default_rng(0).normal(
        model(x, 2.1, 76.4, 2.5, 3, 57.3, 8, 2.7, 28.5, 1, 0, 1), 0.05
    )
    found = lsq.fit(model, x, y, fixed={"asigma": 2.5}).params
    assert found["acenter"] == pytest.approx(76.4, abs=0.5)


def test_a_tie_may_use_only_what_is_fixed():
    y = np.random.default_rng(0).normal(2 * X + 3, 0.1)
    fit = lsq.fit("a*x + b", X, y, tied={"b": "2*c"}, fixed={"c": 1.5})
    assert fit.params["a"] == pytest.approx(X @ (y - 3) / (X @ X))


@pytest.mark.long
def test_a_width_may_set_the_rest_of_its_own_peak():
    x, model = np.linspace(0, 20, 80), _two(models.lorentzian, models.lorentzian)
    y = np.random.default_rng(0).normal(model(x, 5, 6, 0.8, 2.5, 12, 0.8, 1), 0.05)

    def doublet(x, height, center, offset):
        return model(x, height, center, 0.75, height / 2, center + 6, 0.75, offset)

    best, _ = optimize.curve_fit(doublet, x, y, (5, 6, 1))
    tied = {"a_area": "2*b_area", "b_fwhm": "a_fwhm", "b_center": "a_center + 4*b_fwhm"}
    fit = lsq.fit(model, x, y, tied=tied, fixed={"a_fwhm": 1.5})
    np.testing.assert_allclose(fit.fitted, doublet(x, *best), rtol=1e-5)
    assert tuple(fit.conf_int(method="profile")["b_gamma"]) == (0.75, 0.75)


@pytest.mark.long
def test_patterns_reach_what_an_area_or_a_width_sets():
    x, model = np.linspace(0, 20, 80), _two(models.lorentzian, models.lorentzian)
    y = np.random.default_rng(0).normal(model(x, 5, 6, 1, 3, 13, 0.7, 1), 0.05, (2, 80))
    fit = lsq.fit(model, x, y[0], {"a_area": 9}, bounds={"*_height": (0, 4.5)})
    assert fit.params["a_height"] == pytest.approx(4.5)
    plain = lsq.fit_many(model, x, y, shared=["a_gamma", "b_gamma"])
    for pattern in ("*_gamma", "*_fwhm"):
        fits = lsq.fit_many(model, x, y, {"a_fwhm": 2}, shared=pattern)
        np.testing.assert_allclose(fits.fitted, plain.fitted, rtol=1e-5)
    with pytest.raises(ValueError, match="To share b_area, give it a start"):
        lsq.fit_many(model, x, y, {"a_area": 9}, shared="*_area")


def test_an_area_or_a_width_that_cannot_be_given_is_refused():
    with pytest.raises(ValueError, match="fwhm follows from sigma and gamma"):
        lsq.fit(models.voigt, X, X, fixed={"fwhm": 2})
    with pytest.raises(ValueError, match="area sets height"):
        lsq.fit(models.voigt, X, X, fixed={"area": 2, "height": 1})
