"""Random models from every operation that a kernel takes, with the two back ends held together."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxlsq as lsq
from jaxlsq.backends.fused.lowering.interpret import PRIMITIVES
from jaxlsq.tracing.analysis import primitives_in
from jaxlsq.tracing.special import erfcx, voigt_profile
from tests.fused.common import in_kernel, in_xla, problem_of
from tests.nonlinear.common import P0, X, curves, decay

_PLAIN = """sqrt rsqrt cbrt exp exp2 expm1 log log1p logistic tanh sinh cosh asinh atanh sin cos tan
asin acos atan erf erfc erf_inv lgamma digamma bessel_i0e bessel_i1e square abs neg"""
_COMPLEX = "exp log sqrt sin cos tan sinh cosh tanh conj square"


def on_the_line(function):
    return lambda u, v: function(u) + v


def in_the_plane(function):
    def part(u, v):
        # XLA ignores the sign of a zero on the cut of a square root; see the test of that.
        z = function(lax.complex(u, jnp.where(v == 0, 0, v))) / (1 + 1j * v) ** 2
        return z.real - 0.3 * z.imag + abs(z) + jnp.angle(z + 3)

    return part


def rearranged(u, v):
    grid = jnp.tile(jnp.pad(u, 1)[1:-1][::-1], 2).reshape(2, -1).T
    first, second = jnp.unstack(grid, axis=1)
    return jnp.concatenate(jnp.split(first, 2)[::-1]) + second * v + jnp.arange(len(u)) / 9


def reduced(u, v):
    both = jnp.stack([u, v, u * v])
    flags = (both > 0.3).any(axis=0) ^ (both > 0.3).all(axis=0)
    sums = both.sum(0) + both.prod(0) + both.max(0) - both.min(0) + jnp.cumsum(both, 0)[1]
    return sums + flags + jnp.array([0.2, 0.3, 0.5]) @ both


def indexed(u, v):
    table, place = jnp.stack([u[0], v[1], u[2]]), np.arange(len(u)) % 3
    return table[place] * v + lax.dynamic_index_in_dim(table, (u[3] > 0.3) * 1, keepdims=False)


# Each takes two arrays, and is smooth or has rare jumps for values between 0.1 and 0.9.
OPERATIONS = [
    *(on_the_line(getattr(lax, name)) for name in _PLAIN.split()),
    *(in_the_plane(getattr(jnp, name)) for name in _COMPLEX.split()),
    in_the_plane(lambda z: z ** (z + 1) + lax.rsqrt(z)),
    lambda u, v: lax.acosh(1 + u) * v,
    lambda u, v: lax.atan2(u, v),
    lambda u, v: u**v + u**0.5 + u**2.0 + v**-3 / 99 + u**1.7,
    lambda u, v: u / v,
    lambda u, v: lax.rem(u + 5, v + 3),
    lambda u, v: lax.clamp(0.05, u, 0.95) + jnp.maximum(u, v) - jnp.minimum(u, 0.4),
    lambda u, v: u + jnp.sign(v) + jnp.floor(v) + jnp.ceil(v) + jnp.round(v / 2) + lax.round(v / 2),
    lambda u, v: jnp.where((u > 0) & ~(u == 2) | jnp.isfinite(v) & (v <= -1) & (u != v), u, v),
    lambda u, v: jnp.where((u >= 2) | (v < -2), v, jnp.copy(u) + 0 * lax.stop_gradient(v)),
    lambda u, v: u * (v + 2).astype(int) + jnp.logaddexp(u, v) + jax.nn.softplus(u),
    lambda u, v: voigt_profile(u, v, 0.3) + erfcx(v),
    lambda u, v: jnp.polyval(jnp.stack([u[0], v[1], u[2]]), v),
    lambda u, v: lax.cond(u[0] > 2, lambda: u - v, lambda: u * v),
    lambda u, v: jnp.copysign(u, v) + jnp.log2(u) + jnp.sinc(v) + jax.scipy.special.gamma(v),
    lambda u, v: jnp.select([u > 2, v > -1], [u, u * v]) + jnp.argmin(jnp.stack([u + 2, v]), 0),
    lambda u, v: lax.scan(lambda total, k: (total * v + k, total), u, u[:3])[1][2],
    lambda u, v: (
        u * ((v + 9).astype(int) << 2 >> 1) / lax.shift_right_logical(jnp.full(len(u), 64), 2)
    ),
    lambda u, v: u * jnp.searchsorted(np.linspace(-2, 2, 6), v + 0.01),
    lambda u, v: u * jnp.searchsorted(np.linspace(-2, 2, 6), v + 0.01, side="right"),
    rearranged,
    reduced,
    indexed,
]
GROUPS = 12


def random_model(seed, chained=True):
    """Every operation is in one of the `GROUPS` models. Each is fed the others' results."""
    rng = np.random.default_rng(seed)
    order = np.random.default_rng(0).permutation(len(OPERATIONS))[seed % GROUPS :: GROUPS]
    picks = rng.integers(1000, size=(len(order), 2))

    def model(x, a, b, c):
        values, total = [a * x, b + 0 * x, x * (1 - c * x)], a * x + b + c * x**2
        for i, pair in zip(order, picks, strict=True):
            u, v = (values[pick % len(values)] for pick in pair)
            found = OPERATIONS[i](u, v)
            values += [0.5 + 0.4 * found / jnp.sqrt(1 + found**2)] * chained
            total += 0.1 * found
        return total

    return model


POINTS = np.linspace(0.25, 0.95, 8)
TRUTH = [0.8, 0.45, 0.3]


def test_the_sign_of_zero_chooses_the_side_of_a_cut_as_in_numpy():
    def model(x, a, b, c):
        return jnp.sqrt(lax.complex(-b - c + 0 * x, a * x)).imag

    expected = np.sqrt([complex(-4, -0.0), complex(-4, 0.0)] * 2).imag
    np.testing.assert_allclose(in_kernel(model, np.array([-1.0, 1, -2, 2]), [0, 1, 3])[0], expected)


def test_every_operation_is_tried():
    programs = (problem_of(random_model(s), POINTS, TRUTH).structure.program for s in range(GROUPS))
    used = {name for program in programs for op in program.ops for name in primitives_in(op)}
    # These come from derivatives, are the library's own, or are other versions' names.
    inner = {"add_any", "jaxlsq_product", "polygamma", "closed_call", "copy_p", "copy", "jit"}
    inner |= {"one_minus_square", "log2p1", "fma", "fmuladd"} | {
        n for n in ("log2", "polynomial") if not hasattr(lax, n)
    }
    unreached = {"hypot", "quadrants", "strict_product", "trigamma", "incomplete_gamma"}
    # These are held to SciPy in `test_scipy_forms.py`.
    unreached |= {"igamma", "igammac", "igamma_grad_a"}
    # These two arise only on a mesh, in `ahead_of_time.py`.
    unreached |= {"reshard", "sharding_constraint"}
    assert PRIMITIVES - used - inner - unreached == set()


@pytest.mark.parametrize("seed", range(GROUPS))
def test_values_and_slopes(seed):
    model = random_model(seed)
    for ours, theirs in zip(
        in_kernel(model, POINTS, TRUTH), in_xla(model, POINTS, TRUTH), strict=True
    ):
        assert np.isfinite(theirs).all()
        np.testing.assert_allclose(ours, theirs, rtol=1e-11, atol=1e-13)


@pytest.mark.cpu
@pytest.mark.long
@pytest.mark.parametrize("seed", range(GROUPS))
def test_values_and_slopes_at_odd_numbers(seed):
    model = random_model(seed, chained=False)
    x = np.array(
        [0.3, 0.6, 0.4, 0.7, 0.0, -0.0, 5e-324, -1e-310, np.inf, -np.inf, 1e-300, -3.3, 0.5, 0.9]
    )
    for params in (TRUTH, [0.0, 1e-320, 0.3]):
        (values, slopes), (their_values, their_slopes) = (
            in_kernel(model, x, params),
            in_xla(model, x, params),
        )
        finite = np.isfinite(their_values)
        np.testing.assert_array_equal(np.isfinite(values), finite)
        np.testing.assert_allclose(values[finite], their_values[finite], rtol=1e-11, atol=1e-13)
        # A kernel knows of more zeros than XLA does, so it may have a slope where that has NaN.
        known = finite & np.isfinite(their_slopes)
        np.testing.assert_allclose(slopes[known], their_slopes[known], rtol=1e-10, atol=1e-12)


def assert_same_fits(call, least=0.7):
    ours, theirs = call(backend="fused"), call(backend="xla")
    assert (ours.backend, theirs.backend) == ("fused", "xla")
    for name in ("status_code", "n_obs", "dof"):
        np.testing.assert_array_equal(getattr(ours, name), getattr(theirs, name), name)
    good = theirs.converged & (theirs.roles != 3).all(axis=-1)
    assert np.mean(good) >= least
    np.testing.assert_array_equal(ours.roles[theirs.converged], theirs.roles[theirs.converged])
    close = 1e-6 if ours.solution.dtype == np.float64 else 1e-2
    room = close * np.nan_to_num(theirs.errors[good]) + 1e-13
    assert (abs(ours.values[good] - theirs.values[good]) <= room).all()
    for name in ("errors", "sse", "cost", "loss_scale"):
        np.testing.assert_allclose(
            getattr(ours, name)[good], getattr(theirs, name)[good], close, 1e-15
        )


def spoilt(ys):
    """Gaps, infinities, zeros and subnormal numbers, in points and in whole curves."""
    ys = ys.copy()
    ys[0, 2], ys[1], ys[2, 3], ys[3, 1], ys[4, 2:], ys[5, 0] = (
        np.nan,
        np.nan,
        np.inf,
        -np.inf,
        np.nan,
        1e-310,
    )
    return ys


@pytest.mark.long
@pytest.mark.parametrize("seed", range(GROUPS, 2 * GROUPS, 3))
def test_fits_of_random_models(seed):
    model, rng = random_model(seed), np.random.default_rng(seed)
    clean = in_kernel(model, POINTS, TRUTH)[0]
    ys = spoilt(clean + rng.normal(0, 1e-4, (40, len(POINTS))))[[*range(5), *range(6, 40)]]
    start = np.multiply(TRUTH, 1.01)
    assert_same_fits(lambda **backend: lsq.fit_many(model, POINTS, ys, start, **backend))


@pytest.mark.long
@pytest.mark.parametrize(
    "options",
    [
        {"sigma": 1 + X, "bounds": {"k": (0, 1.2), "c": (4.9, None)}, "absolute_sigma": True},
        {"weights": np.arange(40 * 32).reshape(40, 32) % 5, "cov": "HC1", "fixed": {"c": 5}},
        {"tied": {"c": lambda p: p["a"] / 20}, "method": "gauss-newton", "cov": "HC3"},
        {"loss": "huber"},
        {"loss": "tukey", "loss_scale": 30.0, "cov": "HC2"},
        {"loss": "cauchy", "loss_scale": np.linspace(2, 5, 40)},
        {"loss": "soft_l1", "loss_scale": 3.0},
        {"loss": "poisson"},
        {"dtype": "float32"},
    ],
    ids=lambda options: "-".join(v if isinstance(v, str) else k for k, v in options.items()),
)
def test_options(options):
    ys = spoilt(abs(curves(40)))
    ys[6, 4] = 0
    if "loss" not in options and "dtype" not in options:
        ys[7], ys[8], ys[9] = 0, 5e-324, 7
    p0 = {k: v for k, v in (P0 | {"c": 5.0}).items() if k not in {*options.get("tied", ())}}
    assert_same_fits(lambda **backend: lsq.fit_many(decay, X, ys, p0, **options, **backend))


@pytest.mark.long
@pytest.mark.parametrize(("size", "points"), [(7, 40), (14, 300)])
def test_factorisations_that_are_loops(size, points):
    """One fit, and a batch in which every other fit lacks the rank for the normal equations."""
    x, rng = np.linspace(-1, 1, points), np.random.default_rng(0)

    def series(x, c):
        return np.cos(np.arccos(x)[:, None] * np.arange(size)) @ c

    design, ys = np.polynomial.chebyshev.chebvander(x, size - 1), rng.normal(size=(20, points))
    right = np.linalg.lstsq(design, ys.T)[0].T
    fit = lsq.fit(series, x, ys[0], {"c": np.ones(size)}, backend="fused")
    np.testing.assert_allclose(fit.values, right[0], atol=1e-11)
    np.testing.assert_allclose(fit.cov, np.linalg.inv(design.T @ design) * fit.rmse**2, atol=1e-12)
    xs = np.where(np.arange(20)[:, None] % 2, np.round(x * 2) / 2, x)
    many = lsq.fit_many(series, xs, ys, {"c": np.ones(size)}, per_fit_x=True, backend="fused")
    assert many.converged.all()
    assert (abs(many.values - right) < 0.01 * many.errors)[::2].all()
    np.testing.assert_array_equal(many.dof, np.tile([points - size, points - 5], 10))
