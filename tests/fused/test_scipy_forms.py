"""What is written out in place of SciPy's functions has their values and slopes, in the kernel."""

import itertools

import jax
import mpmath as mp
import numpy as np
import pytest
from scipy import interpolate, linalg, ndimage, signal, special, stats

import jaxlsq as lsq
from jaxlsq.backends.fused.cpu import run as fused
from jaxlsq.batch.evaluate import evaluate
from jaxlsq.problem.build import curve_problem
from jaxlsq.problem.options import Request
from jaxlsq.tracing import scipy_twins
from jaxlsq.tracing import special as traced
from jaxlsq.tracing.distributions import FAMILIES

pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
long = pytest.mark.long
RNG = np.random.default_rng(0)


def evaluated(model, x, p0, backend="fused"):
    """Flat values, and slopes `(p, n)`, of a model in NumPy."""
    request = Request(traced=False, backend=backend)
    with request.precision():
        y = jax.tree.map(np.ones_like, model(x, *p0))
        problem = curve_problem(model, x, y, list(p0), request, batched=False).problem
        if backend == "fused":
            return [each[0] for each in fused.evaluate(problem, gradients=True)]
        values, slopes = evaluate(problem, gradients=True, traced=True)
        return np.asarray(values[0]), np.asarray(slopes[0]).T


def assert_is_scipys(model, x, p0, backend="fused", rtol=1e-12, atol=1e-14):
    def flat(params):
        found = np.concatenate([*map(np.ravel, jax.tree.leaves(model(x, *params)))])
        return found.view(float)

    values, slopes = evaluated(model, x, p0, backend)
    np.testing.assert_allclose(values, flat(p0), rtol, atol)
    for slope, step in zip(slopes, 1e-6 * np.eye(len(p0)), strict=True):
        expected = (flat(p0 + step) - flat(p0 - step)) / 2e-6
        used = np.isfinite(expected) & np.isfinite(values)
        np.testing.assert_allclose(slope[used], expected[used], 1e-6, 1e-7)


SIZES = np.r_[10 ** RNG.uniform(-12, 2.8, 60), RNG.uniform(0, 12, 120), 2, 8]
TRUE = {
    "j0": lambda x: mp.besselj(0, x),
    "j1": lambda x: mp.besselj(1, x),
    "y0": lambda x: mp.bessely(0, x),
    "y1": lambda x: mp.bessely(1, x),
    "k0": lambda x: mp.besselk(0, x),
    "k1": lambda x: mp.besselk(1, x),
    "exp1": mp.e1,
}


@pytest.mark.parametrize("name", [n if n == "j1" else pytest.param(n, marks=long) for n in TRUE])
def test_series_against_mpmath(name):
    """J and Y pass through zero, so their error is against their envelope."""
    function, x = getattr(special, name), SIZES
    true = np.array([float(TRUE[name](each)) for each in x])
    size = np.maximum(abs(true), (name[0] in "jy") * (x > 0.5) / np.sqrt(x))
    assert (abs(evaluated(lambda x, a: function(a * x), x, [1.0])[0] - true) / size).max() < 1e-13
    ends = np.array([0, -1, -20.0])
    found = evaluated(lambda x, a: function(a * x), ends, [1.0])[0]
    np.testing.assert_allclose(found, function(ends), 1e-13)


ROUGH = {
    "cbrt": lambda x: x == 0,
    "xlog1py": lambda x, y: y == -1,
    "voigt_profile": lambda x, sigma, gamma: gamma < 0,
}
"""Where a slope is infinite, or the function is not defined."""


@long
def test_the_slope_of_every_function_that_is_written_out():
    """At zero, at whole numbers and at negative ones, wherever the function is smooth."""
    grid, wrong = [-10.5, -2.3, -1, -0.5, 0, 0.25, 0.5, 1, 2, 8, 26.6], []
    for name in traced._TWINS:
        ufunc = getattr(special, name)
        args = np.array([*itertools.product(grid, repeat=ufunc.nin)], float).T
        for move in np.eye(ufunc.nin)[..., None] + 0 * args:
            with jax.enable_x64(True):
                found = jax.jvp(traced.counterpart(ufunc), [*args], [*move])[1]
            at = [ufunc(*(args + k * 1e-6 * move)) for k in (-1, 0, 1)]
            left, right = np.diff(at, axis=0) / 1e-6
            is_smooth = np.isclose(left, right, 1e-3, 1e-5) & np.isfinite(left)
            # Where an argument that stands still has an infinite slope, the fit guards the product.
            is_smooth &= (args != 0).all(0) | (ufunc.nin == 1)
            is_smooth &= ~ROUGH.get(name, lambda *_: np.False_)(*args)
            is_right = np.isclose(found, (left + right) / 2, 1e-5, 1e-8 * (1 + abs(at[1])))
            wrong += [(name, *each) for each in args.T[is_smooth & ~is_right]]
    assert not wrong


@pytest.mark.parametrize("backend", ["fused", pytest.param("xla", marks=long)])
def test_incomplete_gamma(backend):
    a = np.r_[10 ** RNG.uniform(-9, 3, 300), 1, 2, 3, 1, 3, 0, -1, 2, 2]
    x = np.r_[a[:150] * RNG.uniform(0.5, 2, 150), 10 ** RNG.uniform(-6, 3, 150)]
    x = np.r_[x, 5, 5, 4, 0, 0, 1, 1, -1, 1e300]

    def model(x, p, q):
        return special.gammainc(p * x[0], q * x[1]), special.gammaincc(p * x[0], q * x[1])

    assert_is_scipys(model, (a, x), [1.0, 1.0], backend, 1e-10, 1e-300)


@pytest.mark.parametrize("branch", [0, pytest.param(-1, marks=long)])
def test_lambert_w(branch):
    x = np.r_[10 ** RNG.uniform(-300, 300, 100), 10 ** RNG.uniform(-3, 2, 900)]
    x = np.r_[x, -x, -1 / np.e + np.outer([-1, 1], np.logspace(-4, -1, 9)).ravel(), 0, 1, -1]
    model = lambda x, a: special.lambertw(a * x, branch)  # noqa: E731
    values, slopes = (np.ravel(each).copy().view(complex) for each in evaluated(model, x, [1.0]))
    w = special.lambertw(x, branch, tol=1e-14)
    np.testing.assert_allclose(values, w, 1e-13)
    np.testing.assert_allclose(slopes[0 != x], (w / (1 + w))[0 != x], 1e-10)


SHAPES = {"binom": [(12, 0.3), (0, 0.5)], "nbinom": [(2.5, 0.4)], "geom": [(0.3,)]}


@long
@pytest.mark.filterwarnings("ignore:The shape parameter of the erlang")
@pytest.mark.parametrize("name", FAMILIES)
def test_distributions(name):
    """Inside the support, at its ends and beyond them; with shapes that are allowed or not."""
    family, distribution = FAMILIES[name], getattr(stats, name)
    is_discrete, count = hasattr(distribution, "pmf"), distribution.numargs
    methods = [m for m in ("logpdf", "cdf", "sf") if getattr(family, m)] + ["pdf"]
    methods = [m.replace("pdf", "pmf") for m in methods] if is_discrete else methods
    shapes = [*SHAPES.get(name, [(s, 1.7)[:count] for s in (0.6, 1.0, 3.0)]), (-1, 2)[:count]]
    points = [-6, -1.5, 0, 0.01, 0.3, 1, 2, 2.5, 7, 30]
    x = tuple(np.array([(z, *each) for z in points for each in shapes], float).T)

    def model(x, stretch, last):
        z, *shapes = x
        shapes[-1:] = [shape * last for shape in shapes[-1:]]
        # Scaling would move a point across the end of these supports.
        scale = {} if is_discrete else {"scale": np.where(z == 1, 1, stretch)}
        return tuple(getattr(distribution, m)(z, *shapes, **scale) for m in methods)

    assert_is_scipys(model, x, [1.0, 1.0], atol=1e-15)


KNOTS = np.sort(RNG.uniform(0, 5, 12))
TABLE, TCK = np.sin(KNOTS), interpolate.splrep(KNOTS, np.sin(KNOTS), s=0.01)
ROWS = np.stack([TABLE, KNOTS**2])
INTERPOLANTS = {
    "cubic": interpolate.CubicSpline(KNOTS, TABLE),
    "periodic": interpolate.CubicSpline(KNOTS, np.r_[TABLE[:-1], TABLE[0]], bc_type="periodic"),
    "rows": interpolate.PchipInterpolator(KNOTS, ROWS, axis=1, extrapolate=False),
    "akima": interpolate.Akima1DInterpolator(KNOTS, TABLE),
    "b-spline": interpolate.make_interp_spline(KNOTS, ROWS.T, k=5),
    "smoothing": interpolate.UnivariateSpline(KNOTS, TABLE, s=0.01, ext="const"),
    "one piece": interpolate.UnivariateSpline(KNOTS, TABLE, k=2, s=99, ext=1),
    "linear": interpolate.interp1d(KNOTS, ROWS, bounds_error=False, fill_value=(-1, [2, 3])),
    "extended": interpolate.interp1d(KNOTS[::-1], TABLE, fill_value="extrapolate"),
    "table": interpolate.interp1d(KNOTS, TABLE, "cubic", bounds_error=False),
    **{
        kind: interpolate.interp1d(KNOTS, ROWS, kind, fill_value="extrapolate")
        for kind in ("previous", "next", "nearest")
    },
    "splev": lambda x: interpolate.splev(x, TCK) + interpolate.splev(x, TCK, der=2),
    "held slope": lambda x: interpolate.splev(x, TCK, der=1, ext=3),
    "big-endian": interpolate.interp1d(KNOTS.astype(">f8"), TABLE, bounds_error=False),
    "slope": lambda x, f=interpolate.CubicSpline(KNOTS, TABLE): f(x, 1) + f.antiderivative()(x),  # noqa: B008
}


@pytest.mark.parametrize(
    "name", [n if n == "cubic" else pytest.param(n, marks=long) for n in INTERPOLANTS]
)
def test_interpolants(name):
    table = INTERPOLANTS[name]
    assert_is_scipys(lambda x, shift: table(x - shift), np.linspace(-1, 6, 40), [0.2], atol=1e-11)


@long
@pytest.mark.parametrize("mode", ["reflect", "constant", "nearest", "mirror", "wrap"])
def test_gaussian_filter(mode):
    def model(x, k, sigma):
        y = np.exp(-k * x)
        return tuple(ndimage.gaussian_filter1d(y, s, mode=mode, cval=0.3) for s in (sigma, 2.2, 9))

    assert_is_scipys(model, np.linspace(0, 5, 30), [0.7, 1.3])


@long
def test_convolutions_of_images_and_rows():
    image, psf = RNG.normal(size=(6, 9)), RNG.normal(size=(3, 4))

    def model(x, a, s):
        modes = ("full", "same", "valid")
        return (
            ndimage.gaussian_filter(a * image, (s, 1.1)),
            *(signal.fftconvolve(a * image, psf, mode) for mode in modes),
            *(signal.fftconvolve(a * image, psf[:1], mode, axes=-1) for mode in modes),
            *(signal.convolve(a * psf[0], image[0], mode) for mode in modes),
        )

    assert_is_scipys(model, np.zeros(1), [2.0, 0.8], "xla")


@long
def test_a_long_convolution_is_a_fourier_transform():
    x = np.linspace(0, 5, scipy_twins.LONGEST_DIRECT + 1)

    def model(x, a, k):
        return signal.fftconvolve(a * np.exp(-k * x), np.exp(-((x - 1) ** 2)))[: len(x)]

    fit = lsq.fit(model, x, model(x, 2, 0.7), [1, 1])
    np.testing.assert_allclose(fit.values, [2, 0.7])
    assert "signal.fftconvolve" in fit.backend_reason


@pytest.mark.parametrize(
    ("order", "kind"),
    [(2, 1), *(pytest.param(*p, marks=long) for p in [(1, 1), (3, 1j), (4, 1), (5, 1)])],
)
def test_small_matrices(order, kind):
    """The first pivot is zero, so rows must be exchanged."""
    base, move = RNG.normal(size=(2, 9, order, order))
    base[:, 0, 0] = move[:, 0, 0] = order == 1

    def model(x, a):
        matrices = base + a * kind * move
        found = np.linalg.solve(matrices, x), np.linalg.det(matrices)
        return (*found, linalg.inv(matrices)[:, 0, -1])

    assert_is_scipys(model, np.arange(1.0, order + 1), [0.7], rtol=1e-10)


@long
@pytest.mark.parametrize("backend", ["fused", "xla"])
def test_matrix_exponential(backend):
    def model(t, a, b):
        rates = np.array([[-a, 0, 0], [a, -b, 900], [0, b, -900.5]])
        return linalg.expm(rates * t[:, None, None])

    assert_is_scipys(model, np.r_[0, np.logspace(-4, 1, 9)], [1.5, 1.5], backend, 1e-10)


@long
def test_a_mapped_solve_is_not_taken_for_a_plain_one():
    """Three vectors of three entries have the shape of one matrix."""
    base, sides = RNG.normal(size=(3, 3, 3)), RNG.normal(size=(3, 3))

    def model(x, a):
        return jax.vmap(jax.numpy.linalg.solve, (None, 0))(base[0] + a * base[1], x)

    expected = np.linalg.solve(base[0] + 0.7 * base[1], sides.T).T
    np.testing.assert_allclose(evaluated(model, sides, [0.7], "xla")[0], expected.ravel())


def peak(x, a, m):
    return a * np.exp(-4 * (x - m) ** 2)


LISTS = {
    "sum": lambda x, a, k: np.sum([peak(x, a, k), peak(x, k, 3.0)], axis=0),
    "basis": lambda x, a, k: np.array([a, k], dtype=float) @ np.array([np.exp(-k * x), x]),
    "columns": lambda x, a, k: np.asarray((np.exp(-k * x), x)).T.dot([a, k]),
    "ufunc": lambda x, a, k: np.maximum.reduce([a * x, k + x]) + np.exp([-a * x, -k * x]).mean(0),
}


@pytest.mark.parametrize("name", LISTS)
def test_a_list_of_arrays_is_traced_as_one_array(name):
    x, request = np.linspace(0, 5, 1000), Request(traced=False)
    with request.precision():
        setup = curve_problem(LISTS[name], x, x, [6, 0.7], request, batched=False)
    assert len(setup.problem.structure.program.ops) < 40
    assert_is_scipys(LISTS[name], x, [6, 0.7])
