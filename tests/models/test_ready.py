import dataclasses
import pickle

import jax
import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats
from scipy.optimize import least_squares

import jaxlsq as lsq
from benchmarks import guesses
from jaxlsq import models

CASES = guesses.CASES


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_formulas_match_numpy(case):
    draw = guesses.Draw(3, 16, seed=1).shift(min(case.shift, 1))
    truths, cleans = zip(*(term(draw) for term in case.terms), strict=True)
    model = pickle.loads(pickle.dumps(case.model))
    assert model == case.model
    assert hash(model) == hash(case.model)
    got = model(draw.x, *(value for truth in truths for value in truth))
    assert got.dtype == np.float64
    np.testing.assert_allclose(got, np.broadcast_to(sum(cleans), got.shape), rtol=1e-9)


SAMPLED = [
    "polynomial",
    "biexponential",
    "power_law",
    "damped_sine + constant",
    "voigt + line",
    "gaussian2d + constant",
    "fano + line",
    "step + line",
    "logistic",
    "michaelis_menten",
    "p1_gaussian + p2_gaussian + p3_gaussian + line",
]


@pytest.mark.long
@pytest.mark.parametrize("name", SAMPLED)
def test_guesses_are_about_as_good_as_the_truth(name):
    """Without the cost of compiling a fit: the start leaves little more than the noise."""
    case = CASES[name]
    x, y, truth = guesses.simulate(case, 100, seed=2)
    with jax.enable_x64(True):
        start = jax.device_get(jax.jit(jax.vmap(case.model.guess))(x, y))
    found, true = (
        np.nansum((y - case.model(x, **{k: v[:, None] for k, v in p.items()})) ** 2, axis=1)
        for p in (start, truth)
    )
    # The Voigt guess uses a profile that is good to 1% of the height.
    allowance = case.points * (0.01 * truth["height"]) ** 2 if "voigt" in name else 0
    assert np.sum(found < 1.5 * true + allowance) >= 99


def test_fits_without_a_start_find_the_optimum():
    row = guesses.measure(CASES["hill"], curves=100, seed=3)
    assert row["curves"] == 100
    assert row["right"] >= 99


def test_a_numpy_function_adds_to_a_peak():
    def background(x, size, power=-1.0):
        return size * np.power(x, power)

    x = np.linspace(1, 10, 80)

    def plain(p):
        return p[0] / (1 + ((x - p[1]) / p[2]) ** 2) + background(x, *p[3:])

    truth = [-2, 6, 0.3, 20, -1.5]
    y = plain(truth) + np.random.default_rng(0).normal(0, 0.05, 80)
    fit = lsq.fit(models.lorentzian + models.wrap(background, {"size": 15}).prefixed("bg_"), x, y)
    expected = least_squares(lambda p: plain(p) - y, truth, xtol=1e-14, ftol=1e-14).x
    assert list(fit.params) == ["height", "center", "gamma", "bg_size", "bg_power"]
    np.testing.assert_allclose(list(fit.params.values()), expected, rtol=1e-6)
    parts = fit.components()
    assert list(parts) == ["lorentzian", "bg_background"]
    np.testing.assert_allclose(parts["bg_background"], background(x, *expected[3:]), rtol=1e-6)
    np.testing.assert_allclose(parts["bg_background"] + parts["lorentzian"], fit.fitted)
    drawn = fit.plot(ax=Figure().subplots(), level=0.997).get_legend_handles_labels()[1]
    assert drawn == ["99.7% confidence", "lorentzian", "bg_background"]


def test_a_product_has_one_scale_and_guesses_it():
    model = models.gaussian * models.sine + "c"
    assert model.param_names == ("height", "center", "sigma", "frequency", "phase", "c")
    x = np.linspace(0, 10, 200)
    y = 3 * np.exp(-0.5 * ((x - 4) / 1.2) ** 2) * np.sin(2 * np.pi * 1.3 * x + 0.5)
    np.testing.assert_allclose(model(x, 3, 4, 1.2, 1.3, phase=0.5, c=0), y, atol=1e-13)
    np.testing.assert_allclose(model(x, **model.guess(x, y) | {"c": 0}), y, atol=1e-3)
    assert (models.exponential * models.line).param_names == ("rate", "slope", "intercept")


def test_like_terms_are_in_order_unless_the_user_has_placed_them():
    model = guesses.peaks("gaussian", "gaussian")
    x = np.linspace(0, 10, 100)
    y = model(x, 1, 2, 0.3, 5, 7, 0.6)
    assert list(model.guess(x, y).values()) == pytest.approx([1, 2, 0.3, 5, 7, 0.6], rel=1e-3)
    placed = model.guess(x, y, {"p2_center": (1, 3)})
    assert list(placed.values()) == pytest.approx([5, 7, 0.6, 1, 2, 0.3], rel=1e-3)


@pytest.mark.long
def test_hill_at_zero_dose_and_in_single_precision():
    dose = np.array([0, 1e-9, 1e-8, 1e-7, 1e-6, 1e-5])
    y = 10 + 80 / (1 + dose / 1e-7)
    np.testing.assert_allclose(models.hill(dose, 10, 90, 1e-7, -1), y)
    start = jax.jit(models.hill.guess)(dose, y)
    assert start["top"].dtype == np.float32
    assert start == pytest.approx({"bottom": 10, "top": 90, "ec50": 1e-7, "slope": -1}, rel=1e-3)
    slopes = jax.jacfwd(lambda p: models.hill(dose, **p))(start)
    assert all(np.isfinite(slope).all() for slope in slopes.values())


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({"bottom": (100, 100)}, [100, 0, 3, 1]),
        ({"slope": (0, None)}, [100, 0, 3, 1]),
        ({"slope": (None, 0), "top": (100, 100)}, [0, 100, 3, -1]),
    ],
)
def test_what_the_user_says_decides_which_way_up_a_sigmoid_is(limits, expected):
    dose = np.array([0, 0.01, 0.1, 1, 10, 100])
    start = models.hill.guess(dose, 100 / (1 + dose / 3), limits)
    assert list(start.values()) == pytest.approx(expected, abs=0.01)


def test_a_bound_on_the_height_passes_over_a_deeper_dip():
    x = np.linspace(0, 10, 100)
    y = models.gaussian(x, 1, 2, 0.3) - models.gaussian(x, 3, 7, 0.3)
    start = models.gaussian.guess(x, y, {"height": (0, None)})
    assert start == pytest.approx({"height": 1, "center": 2, "sigma": 0.3}, rel=1e-3)


def test_an_image_takes_its_coordinates_in_any_form():
    u, v = np.meshgrid(np.arange(4.0), np.arange(3.0))
    expected = 2 * np.exp(-((u - 1) ** 2) / 2 - (v - 2) ** 2 / 18) + 5
    model = models.gaussian2d + models.constant
    for x in ((u, v), np.stack([u, v]), np.stack([u, v], -1), {"y": v, "x": u}, (u[:1], v[:, :1])):
        np.testing.assert_allclose(model(x, 2, 1, 2, 1, 3, 5), expected)


def test_mistakes_are_named():
    x = np.arange(5.0)
    with pytest.raises(ValueError, match=r"both have height, center, sigma.*prefixed"):
        models.gaussian + models.gaussian
    with pytest.raises(TypeError, match=r"models\.constant"):
        models.gaussian + 1
    with pytest.raises(ValueError, match="Did you mean 'center'"):
        models.gaussian(x, height=1, centre=0, sigma=1)
    with pytest.raises(TypeError, match="one value each for slope, intercept"):
        models.line(x, 1)
    with pytest.raises(ValueError, match="degree must be"):
        models.polynomial(2.5)
    with pytest.raises(ValueError, match="y has shape"):
        lsq.fit(models.line, x, x[1:])
    with pytest.raises(ValueError, match="y must be one array"):
        lsq.fit(models.line, x, {"a": x})
    with pytest.raises(ValueError, match="two coordinates"):
        lsq.fit(models.gaussian2d, x, x)
    with pytest.raises(dataclasses.FrozenInstanceError):
        models.gaussian.names = ()


def test_a_ready_model_takes_one_dose_inside_derive():
    x = np.geomspace(0.1, 100, 12)
    fit = lsq.fit(models.hill, x, 100 * x / (x + 3) + np.random.default_rng(0).normal(0, 2, 12))
    value, error = fit.derive(lambda p: models.hill(2.0, **p))
    assert value == pytest.approx(fit.predict([2.0])[0])
    assert error == pytest.approx(np.ptp(fit.band([2.0])) / 2 / stats.t.ppf(0.975, 8))


def test_hill_of_a_log_dose_points_to_logistic():
    x = np.linspace(-9, -4, 12)
    with pytest.raises(lsq.ConvergenceError, match=r"negative at row 0.*models.logistic"):
        lsq.fit(models.hill, x, 100 / (1 + np.exp(-2.3 * (x + 6.5))))
