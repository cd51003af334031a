"""Signed zeros at branch cuts, NaN in a convolution and overflow, against NumPy and SciPy."""

import itertools
from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy.optimize import curve_fit

import jaxlsq as lsq
from tests.fused.common import in_kernel, in_xla

pytestmark = pytest.mark.cpu

PARTS = np.array([*itertools.product([-2.0, 0.5, 3.0], [-1.5, 0.25], [0.0, -0.0])]).T
ON_THE_AXIS = [
    lambda xp, r, z: r - z,
    lambda xp, r, z: z - r,
    lambda xp, r, z: r + z,
    lambda xp, r, z: -(r * z) + 0j,
    lambda xp, r, z: r * z,
    lambda xp, r, z: r / z,
    lambda xp, r, z: z / r,
    lambda xp, r, z: 1 - z * z,
    lambda xp, r, z: -(r + 0j),
    lambda xp, r, z: (1j * r) * (1j * z),
    lambda xp, r, z: r - xp.conj(z),
    lambda xp, r, z: r * xp.exp(z),
    lambda xp, r, z: r * xp.sin(z),
    lambda xp, r, z: r * xp.cosh(z),
]


@pytest.mark.parametrize(
    "cut",
    [
        lambda xp, z: xp.sqrt(z),
        pytest.param(lambda xp, z: xp.log(z), marks=pytest.mark.long),
        pytest.param(lambda xp, z: z**0.3, marks=pytest.mark.long),
        pytest.param(lambda xp, z: xp.angle(z) + 0j, marks=pytest.mark.long),
        pytest.param(lambda xp, z: xp.cumsum(xp.sqrt(z)), marks=pytest.mark.long),
    ],
    ids=["sqrt", "log", "power", "angle", "whole curve"],
)
@pytest.mark.parametrize("evaluate", [in_kernel, pytest.param(in_xla, marks=pytest.mark.long)])
def test_the_side_of_a_cut_is_numpys(cut, evaluate):
    def model(x, one):
        return tuple(cut(jnp, f(jnp, one * x[0], lax.complex(x[1], x[2]))) for f in ON_THE_AXIS)

    z = PARTS[1].astype(complex)
    z.imag = PARTS[2]
    expected = np.array([cut(np, f(np, PARTS[0], z)) for f in ON_THE_AXIS])
    found = evaluate(model, tuple(PARTS), [1.0])[0].copy().view(complex)
    np.testing.assert_allclose(found.reshape(expected.shape), expected, atol=1e-13)


@pytest.mark.long
@pytest.mark.parametrize("name", ["arcsin", "arccos", "arctan", "arcsinh", "arccosh", "arctanh"])
def test_inverse_functions_have_numpys_side_in_their_values_and_slopes(name):
    def model(x, one):
        return getattr(jnp, name)(lax.complex(one * x[0], one * x[1]))

    parts = np.reshape(np.meshgrid(*[[-3, -0.5, -0.0, 0.0, 0.5, 3]] * 2), (2, -1))
    z, below, above = (
        getattr(np, name)((one * parts).T.copy().view(complex)[:, 0])
        for one in (1, 1 - 1e-6, 1 + 1e-6)
    )
    values, slopes = in_xla(model, tuple(parts), [1.0])[:2]
    np.testing.assert_allclose(values.copy().view(complex).ravel(), z, atol=1e-14)
    found = slopes.ravel().copy().view(complex)
    np.testing.assert_allclose(found, (above - below) / 2e-6, atol=1e-8)


def evanescent(w, a, eps, loss=0.0):
    return a * abs(np.exp(1j * np.sqrt(w**2 - (eps + 1j * loss))))


def fresnel(angle, n, a):
    s = n * np.sin(angle + 0j)
    inside = (1 - s * s) ** 0.5
    return a * (n * np.cos(angle) - inside) / (n * np.cos(angle) + inside)


@pytest.mark.parametrize("backend", ["fused", pytest.param("xla", marks=pytest.mark.long)])
@pytest.mark.parametrize(("model", "truth"), [(evanescent, [2, 1.7]), (fresnel, [1.5, 1])])
def test_optics(model, truth, backend):
    x = np.linspace(0.2, 1.4, 60)
    fit = lsq.fit(model, x, model(x, *truth), np.add(truth, 0.001), backend=backend)
    np.testing.assert_allclose(fit.values, truth)


@pytest.mark.parametrize("evaluate", [in_kernel, pytest.param(in_xla, marks=pytest.mark.long)])
@pytest.mark.parametrize(("sizes", "mode"), [((40, 37), "full"), ((90, 5), "same")])
def test_nan_spoils_only_the_results_that_have_a_term_with_it(evaluate, sizes, mode):
    def model(u, v, x, a):
        return jnp.convolve(a * u, v, mode)

    rng = np.random.default_rng(0)
    for which, place in [(0, 0), (0, 20), (0, -1), (1, 0), (1, -1)]:
        pair = [rng.normal(size=size) for size in sizes]
        pair[which][place] = np.nan
        values, slopes = evaluate(partial(model, *pair), np.zeros(1), [2.0])
        expected = np.convolve(*pair, mode)
        np.testing.assert_allclose(values / 2, expected, atol=1e-12)
        used = ~np.isnan(expected)
        np.testing.assert_allclose(slopes[0][used], expected[used], atol=1e-12)


@pytest.mark.long
def test_nan_in_the_unused_tail_of_a_batch():
    t = np.arange(40) * 0.1
    arterial = np.where(t < 3.65, t * np.exp(-2 * t), np.nan)

    def model(t, a, k):
        return np.convolve(a * np.exp(-k * t), arterial)[:40]

    truths = np.random.default_rng(0).uniform(0.5, 2, (19, 2))
    fits = lsq.fit_many(model, t, [model(t, *p) for p in truths], [1, 1], backend="fused")
    np.testing.assert_allclose(fits.values, truths)


@pytest.mark.long
@pytest.mark.parametrize(
    "tamed",
    [
        lambda z: np.exp(-np.exp(z)),
        pytest.param(lambda z: np.tanh(np.exp(z)), marks=pytest.mark.long),
        pytest.param(lambda z: np.arctan(np.expm1(z)), marks=pytest.mark.long),
        pytest.param(lambda z: 1 / (1 + np.exp(z)), marks=pytest.mark.long),
        pytest.param(lambda z: np.minimum(np.exp(z), 1.5), marks=pytest.mark.long),
    ],
)
def test_a_batch_steps_freely_where_an_exponential_overflows(tamed):
    """At the first point of these simulated curves it does so at the minimum, not at the start."""

    def model(x, a, k, m):
        return a * tamed(k * (m - x))

    x = np.r_[0, np.linspace(892, 912, 40)]
    with np.errstate(over="ignore"):
        ys = model(x, 100, 1, 900) + np.random.default_rng(0).normal(0, 1, (8, len(x)))
        peer = np.array([curve_fit(model, x, y, [100, 1, 900])[0] for y in ys])
    fits = lsq.fit_many(model, x, ys, [90, 0.3, 900])
    assert fits.steps.max() < 15
    assert (abs(fits.values - peer) < 0.01 * fits.errors).all()


def test_a_quotient_of_two_numbers_close_to_overflow_keeps_its_value():
    def model(x, a, c):
        return a * np.exp(x) / (1 + np.exp(x)) + c

    x = np.r_[np.linspace(-3, 3, 7), 709]
    fits = lsq.fit_many(model, x, np.tile(model(x, 0.5, 1), (2, 1)), [0.4, 0], fixed={"a": 0.5})
    np.testing.assert_allclose(fits.params["c"], 1)
