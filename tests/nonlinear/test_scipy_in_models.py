"""SciPy's functions inside a model give SciPy's values and the right slopes."""

import jax
import numpy as np
import pytest
import scipy
from scipy import integrate, optimize, signal, special, stats
from scipy.signal import lfilter

import jaxlsq as lsq
from jaxlsq.tracing import special as traced
from tests.nonlinear.common import X, assert_agrees

UFUNCS = {f.__name__: f for f in vars(special).values() if isinstance(f, np.ufunc)}
# SciPy takes very long over some of these at large orders, so those get small arguments.
SMALL = np.array([0, 0.03, 0.3, 0.5, 0.9, 1, 2, 2.5, 7, -0.4, -1, -3.5])


def arguments(ufunc, name):
    rng = np.random.default_rng(0)
    if name not in traced._TWINS and name != "wofz":
        return rng.choice(SMALL, (ufunc.nin, 12))
    sizes = np.r_[10 ** rng.uniform(-8, 2.8, (1500,)), rng.uniform(0, 1, 300), 0, 1, 2]
    signed = [rng.permutation(sizes) * rng.choice([-1, 1], len(sizes)) for _ in range(3)]
    if name == "wofz":
        return [signed[0] + 1j * signed[1]]
    if name == "voigt_profile":
        return [signed[0], abs(signed[1]), abs(signed[2])]
    return signed[: ufunc.nin]


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")
def test_every_ufunc_gives_scipys_values():
    """All in one program, since most of the time is the compiler's."""
    wanted = {
        n: f for n, f in UFUNCS.items() if any(set(t.split("-")[0]) <= {*"dD"} for t in f.types)
    }
    given = {name: list(arguments(ufunc, name)) for name, ufunc in wanted.items()}

    def all_of_them(given):
        return {name: traced.counterpart(wanted[name])(*args) for name, args in given.items()}

    assert len(wanted) > 200
    with jax.enable_x64(True), np.errstate(all="ignore"):
        found, wrong = jax.device_get(jax.jit(all_of_them)(given)), []
        for name, args in given.items():
            expected = np.array(wanted[name](*args))
            # These have zeros, beside which only the absolute error is small.
            floor = 1e-13 if name in ("gammaln", "psi") else 1e-300
            if name == "voigt_profile":
                floor = 1e-13 * special.voigt_profile(0, *args[1:])
            near = np.isclose(found[name], expected, 1e-9, floor, equal_nan=True)
            # An overflow of wofz may have any parts, and SciPy has changed gamma at its poles.
            near |= (name in ("wofz", "gamma")) & ~np.isfinite(expected) & ~np.isfinite(found[name])
            wrong += [name] * (not near.all())
    assert not wrong


IRF = np.exp(-0.5 * ((np.arange(9) - 3) / 1.3) ** 2)
FROZEN = stats.norm(1, scale=0.7)
MODELS = {
    "j1": lambda x, a, k: a * (2 * special.j1(k * x + 0.1) / (k * x + 0.1)) ** 2,
    "k0": lambda x, a, k: a * special.k0(k * x + 0.2),
    "an order": lambda x, a, k: a * special.jv(k, x + 0.1),
    "gammaincc": lambda x, a, k: a * special.gammaincc(k, x + 0.1),
    "hyp1f1": lambda x, a, k: a * special.hyp1f1(0.5, 1.5, -20 * k * x),
    "two outputs": lambda x, a, k: a * special.airy(k * (1 - x))[0],
    "complex": lambda x, a, k: a * abs(special.erf(k * x * (1 + 0.3j) + 0.1)),
    "convolve": lambda x, a, k: signal.convolve(a * np.exp(-k * x), IRF[:8], "same"),
    "fftconvolve": lambda x, a, k: scipy.signal.fftconvolve(IRF, a * np.exp(-k * x))[:32],
    "lfilter": lambda x, a, k: lfilter([a, 1], [2, -k, 0.1], np.cos(x)),
    "integral": lambda x, a, k: integrate.cumulative_trapezoid(a * np.exp(-k * x), x, initial=0),
    "norm": lambda x, a, k: a * stats.norm.pdf(x, 2, scale=k) + stats.norm(k, 2).cdf(x),
    "lognorm": lambda x, a, k: stats.lognorm.pdf(x, k, scale=a) * 9,
    "frozen": lambda x, a, k: a * FROZEN.pdf(x=x - k),
    "by name": lambda x, a, k: a * stats.poisson.pmf(k=np.arange(32), mu=5 * k),
    "list": lambda x, a, k: a * np.exp(-k * x) / integrate.trapezoid(np.exp(-k * x), X.tolist()),
    "gamma": lambda x, a, k: stats.gamma.pdf(x + 0.1, a, 0, k) * 9,
}


@pytest.mark.parametrize("name", MODELS)
def test_a_fit_is_scipys(name):
    model = MODELS[name]
    y = model(X, 3, 0.8) + np.random.default_rng(0).normal(0, 0.01, 32)
    values, cov = optimize.curve_fit(model, X, y, [3, 0.8], method="trf", jac="3-point", xtol=1e-14)
    assert_agrees(lsq.fit(model, X, y, [2.7, 0.9]), (values, np.sqrt(np.diag(cov))), 1e-5)


@pytest.mark.long
@pytest.mark.parametrize("name", ["k0", "an order", "gammaincc"])
def test_batches_and_gradients(name):
    model = MODELS[name]
    ys = model(X, np.arange(1.0, 71)[:, None], 0.8)
    np.testing.assert_allclose(lsq.fit_many(model, X, ys, [2, 1]).params["a"], ys[:, 0] / ys[0, 0])
    with jax.enable_x64(True):
        slope = jax.grad(lambda s: lsq.fit(model, X, s * ys[2], [2.0, 1.0]).params["a"])(1.0)
        assert float(slope) == pytest.approx(3)


def test_the_rest_of_scipy_is_refused_at_once():
    with pytest.raises(TypeError, match="calls into SciPy"):
        lsq.fit(lambda x, a: signal.savgol_filter(a * x, 5, 2), np.arange(9e4), np.arange(9e4), [1])
