"""Each generated function against mpmath over its whole range, to the error in docs/kernel.md."""

import itertools
import math

import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
import scipy.special as sp
from jax import lax

from jaxlsq.tracing.special import voigt_profile
from tests.fused.common import in_kernel

SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.0, -2.0, -3.0, 0.5, -0.5, np.nan, np.inf, -np.inf]


def scaled_bessel(order):
    return lambda x: mp.besseli(order, x) * mp.exp(-abs(x))


def erfc(x):
    return mp.erfc(x) if abs(x) < 100 else mp.mpf(2 * int(x < 0))


def trigamma(x):
    return mp.psi(1, x) if x > 0 else (mp.pi / mp.sinpi(x)) ** 2 - mp.psi(1, 1 - x)


# The function, its true value, its value at special numbers, and its error in units of eps.
FUNCTIONS = {
    "exp": (lax.exp, mp.exp, np.exp, 1),
    "exp2": (lax.exp2, lambda x: 2**x, np.exp2, 1),
    "expm1": (lax.expm1, mp.expm1, np.expm1, 2),
    "log": (lax.log, mp.log, np.log, 1),
    "log1p": (lax.log1p, mp.log1p, np.log1p, 2),
    "sqrt": (lax.sqrt, mp.sqrt, np.sqrt, 1),
    "rsqrt": (lax.rsqrt, lambda x: 1 / mp.sqrt(x), lambda x: 1 / np.sqrt(x), 1),
    "cbrt": (lax.cbrt, lambda x: mp.sign(x) * mp.cbrt(abs(x)), np.cbrt, 1),
    "logistic": (lax.logistic, lambda x: 1 / (1 + mp.exp(-x)), sp.expit, 2),
    "sinh": (lax.sinh, mp.sinh, np.sinh, 4),
    "cosh": (lax.cosh, mp.cosh, np.cosh, 4),
    "tanh": (lax.tanh, mp.tanh, np.tanh, 4),
    "asinh": (lax.asinh, mp.asinh, np.arcsinh, 2),
    "acosh": (lax.acosh, mp.acosh, np.arccosh, 2),
    "atanh": (lax.atanh, mp.atanh, np.arctanh, 2),
    "sin": (lax.sin, mp.sin, np.sin, 2),
    "cos": (lax.cos, mp.cos, np.cos, 2),
    "tan": (lax.tan, mp.tan, np.tan, 4),
    "asin": (lax.asin, mp.asin, np.arcsin, 4),
    "acos": (lax.acos, mp.acos, np.arccos, 4),
    "atan": (lax.atan, mp.atan, np.arctan, 2),
    "erf": (lax.erf, lambda x: mp.erf(x) if abs(x) < 100 else mp.sign(x), sp.erf, 2),
    "erfc": (lax.erfc, erfc, sp.erfc, 4),
    "erf_inv": (lax.erf_inv, lambda x: mp.erfinv(x) if abs(x) < 1 else mp.nan, sp.erfinv, 4),
    "i0e": (lax.bessel_i0e, scaled_bessel(0), sp.i0e, 4),
    "i1e": (lax.bessel_i1e, scaled_bessel(1), sp.i1e, 4),
}


def samples(dtype, count=250):
    """Every exponent, the everyday sizes, and the neighbours of 1 and of the limits of exp."""
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    sizes = [
        2 ** rng.uniform(limits.minexp, limits.maxexp - 0.001, count),
        10 ** rng.uniform(-3, 3, 2 * count),
        rng.uniform(0, 30, count),
        1 + rng.normal(size=count) * limits.eps ** rng.uniform(0.05, 1, count),
        np.log(limits.max) + rng.uniform(-3, 1, count // 5),
    ]
    x = np.concatenate(sizes)
    return (x * rng.choice([-1, 1], len(x))).astype(dtype)


def worst_error(found, true, dtype, floor=0.0):
    """In units of eps. What is too small or too large to hold must be zero or infinite."""
    limits, worst = np.finfo(dtype), 0.0
    for value, exact in zip(map(float, found), true, strict=True):
        if isinstance(exact, mp.mpc) or mp.isnan(exact):
            assert not math.isfinite(value)
        elif abs(exact) > float(limits.max):
            assert value == mp.sign(exact) * math.inf
        elif max(abs(exact), floor) < 4 * float(limits.tiny):
            assert abs(value) <= 4 * limits.tiny
        else:
            assert math.isfinite(value), exact
            worst = max(worst, abs(value - exact) / max(abs(exact), floor) / float(limits.eps))
    return float(worst)


def generated(function, *args, dtype="float64"):
    return in_kernel(lambda x, one: function(*(one * a for a in x)), args, [1.0], dtype)[0]


@pytest.fixture(autouse=True)
def enough_digits():
    with mp.workdps(40), np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_error(name, dtype):
    function, true, peer, most = FUNCTIONS[name]
    x, special = samples(dtype), np.array(SPECIAL, dtype)
    found = generated(function, np.r_[x, special], dtype=dtype)
    assert worst_error(found[: len(x)], [true(mp.mpf(float(a))) for a in x], dtype) <= most
    np.testing.assert_allclose(found[len(x) :], peer(special), rtol=8 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("function", "true", "most"),
    [
        (lambda x: generated(lax.lgamma, x), lambda x: mp.loggamma(x).real, 32),
        (lambda x: generated(lax.digamma, x), mp.digamma, 8),
        (lambda x: in_kernel(lambda x, a: lax.digamma(x + a), x, [0.0])[1][0], trigamma, 8),
    ],
)
def test_gamma_functions(function, true, most):
    """They pass through zero by cancellation, so their error is against 1 if that is larger."""
    x = samples("float64")
    x = x[(x > 0) | (x != np.round(x))]
    assert worst_error(function(x), map(true, map(mp.mpf, x)), "float64", floor=1) <= most


def test_poles_of_the_gamma_function():
    x = np.array([0.0, -1, -1e300, np.inf, np.nan, 1, 2])
    np.testing.assert_allclose(generated(lax.lgamma, x), sp.gammaln(x), atol=1e-14)
    assert not np.isfinite(generated(lax.digamma, x[:5])).any()


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_power(dtype):
    rng, x = np.random.default_rng(1), abs(samples(dtype))
    exponent = np.log(np.finfo(dtype).max) * rng.uniform(-1, 1, len(x)) ** 3
    y = np.nan_to_num(exponent / np.log(x), posinf=1, neginf=1).astype(dtype)
    true = [mp.mpf(float(a)) ** float(b) for a, b in zip(x, y, strict=True)]
    for found, exact, size in zip(
        generated(lax.pow, x, y, dtype=dtype), true, exponent, strict=True
    ):
        assert worst_error([found], [exact], dtype) <= 2 + abs(size) / 20


@pytest.mark.parametrize(
    ("function", "peer"), [(lax.pow, np.power), (lax.atan2, np.arctan2), (lax.rem, np.fmod)]
)
def test_pairs_of_special_numbers(function, peer):
    x, y = np.transpose(list(itertools.product(SPECIAL, SPECIAL)))
    np.testing.assert_allclose(generated(function, x, y), peer(x, y), rtol=1e-15)


def test_atan2_and_the_exact_remainder():
    x = samples("float64")
    y = np.random.default_rng(2).permutation(x)
    true = [mp.atan2(a, b) for a, b in zip(x, y, strict=True)]
    assert worst_error(generated(lax.atan2, x, y), true, "float64") <= 2
    normal = abs(y) > 1e-290
    np.testing.assert_array_equal(generated(lax.rem, x, y)[normal], np.fmod(x, y)[normal])


def test_subnormal_numbers_count_as_zero():
    x = np.array([5e-324, -1e-310])
    np.testing.assert_array_equal(generated(lax.log, x), -np.inf)
    assert np.float64(5e-324) * 2 > 0, "the kernel left its thread flushing them"


@pytest.mark.parametrize(
    "name", ["exp", "log", "sqrt", "sin", "cos", "tan", "sinh", "cosh", "tanh"]
)
def test_complex(name):
    """Against the size of the result, or of 1 for the logarithm."""
    rng = np.random.default_rng(3)
    top = 150 if name in ("log", "sqrt") else 2.5
    z = 10 ** rng.uniform(-top, top, 300) * np.exp(1j * rng.uniform(-np.pi, np.pi, 300))
    found = generated(lambda a, b: getattr(jnp, name)(lax.complex(a, b)), z.real, z.imag)
    true = np.array([complex(getattr(mp, name)(mp.mpc(each))) for each in z])
    size = np.maximum(abs(true), name == "log")
    assert (abs(found.copy().view(complex) - true) <= 8 * np.finfo(float).eps * size).all()


def test_voigt_profile():
    rng = np.random.default_rng(4)
    x, gamma = rng.normal(size=300) * 10 ** rng.uniform(-2, 4, 300), 10 ** rng.uniform(-2, 3, 300)
    z = [mp.mpc(a, b) / mp.sqrt(2) for a, b in zip(x, gamma, strict=True)]
    true = [float((mp.exp(-w * w) * mp.erfc(-1j * w)).real / mp.sqrt(2 * mp.pi)) for w in z]
    np.testing.assert_allclose(
        generated(lambda x, g: voigt_profile(x, 1.0, g), x, gamma), true, 1e-9
    )
