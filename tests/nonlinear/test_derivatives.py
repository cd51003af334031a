"""A derivative is that of the answer returned, as differences show it, or it is NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlsq as lsq

T = np.linspace(0, 4, 20)
NOISE = np.random.default_rng(0).normal(0, 0.1, (3, 20))
Y = 3 * np.exp(-1.2 * T) + NOISE[0]
P0 = {"a": 1.0, "k": 1.0}


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64(True):
        yield


def decay(t, a, k):
    return a * jnp.exp(-k * t)


def hinge(t, a, place):
    return a * jnp.maximum(t - place, 0)


def slope_and_difference(function, at, step=1e-6):
    """By reverse mode, and by a difference on the upper side."""
    both = jax.jit(lambda at: (function(at), jax.jacrev(function)(at)))
    value, slope = both(at)
    return np.asarray(slope), np.asarray(both(at + step)[0] - value) / step


WEIGHED = {
    "squared": lambda w: lsq.fit(decay, T, Y, P0, weights=w, absolute_sigma=True),
    "poisson": lambda w: lsq.fit(decay, T, np.round(abs(Y) * 9), P0, weights=w, loss="poisson"),
    "global": lambda w: lsq.fit_many(decay, T, Y + NOISE, P0, weights=w, shared="k"),
}


@pytest.mark.long
@pytest.mark.parametrize("kind", WEIGHED)
def test_by_a_weight_that_is_zero(kind):
    def outcome(weight):
        fit = WEIGHED[kind](jnp.ones(20).at[3].set(weight))
        more = [fit.stderr["k"], fit.r2] if kind == "squared" else []
        return jnp.stack([fit.params["k"].sum(), fit.sse.sum(), *more])

    slope, difference = slope_and_difference(outcome, 0.0, 1e-4 if kind == "global" else 1e-5)
    assert (slope != 0).all()
    np.testing.assert_allclose(slope, difference, rtol=2e-3)


@pytest.mark.long
def test_of_the_errors_of_counts_whose_means_are_under_their_own_errors():
    counts = np.random.default_rng(0).poisson(20 * np.exp(-1.5 * T), (3, 20)) + 0.05

    def sloping(t, a, k, c):
        return decay(t, a, k) + c

    def errors(more):
        start = {"a": 20.0, "k": 1.0, "c": 1.0}
        return lsq.fit_many(sloping, T, counts + more, start, loss="poisson").stderr["c"]

    slope, difference = slope_and_difference(errors, 0.0, 1e-5)
    np.testing.assert_allclose(slope, difference, rtol=1e-2)


@pytest.mark.long
def test_a_zero_weight_still_hides_a_wild_point():
    y, mask = np.where(T == T[3], 1e300, Y), T != T[3]

    def rate(power):
        return lsq.fit(decay, T, y, P0, weights=mask * (1 + T) ** power).params["k"]

    slope, difference = slope_and_difference(rate, 1.0)
    assert slope == pytest.approx(difference, rel=1e-4)


@pytest.mark.long
def test_at_the_corner_of_a_loss():
    def rate(shift):
        return lsq.fit(decay, T, Y + shift * T, P0, loss=lambda m, y: abs(m - y) / 0.1).params["k"]

    slope, difference = slope_and_difference(rate, 0.01, 1e-4)
    assert np.isfinite(difference) and np.isnan(slope)


@pytest.mark.long
def test_at_the_corner_of_a_model_and_beside_it():
    """The dip holds the hinge at a point, which moves with x. Without it the minimum is smooth."""

    def outcome(moves, dip):
        y = 2 * np.maximum(T - T[8] + 0.05, 0) + 0.1 * NOISE[0] - dip * (T == T[8])
        return lsq.fit(
            hinge, T + moves[0], y + moves[1] * NOISE[1], {"a": 1.0, "place": 1.0}
        ).values

    both = jax.jit(lambda *a: (outcome(*a), jax.jacrev(outcome)(*a)))
    for dip in 0.0, 1.0:
        values, slopes = both(np.zeros(2), dip)
        differences = np.stack([(both(0.1 * e, dip)[0] - values) / 0.1 for e in np.eye(2)], 1)
        assert (abs(values[1] - T[8]) < 1e-6) == (dip > 0)
        differences[:, 0] = np.nan if dip else differences[:, 0]
        np.testing.assert_allclose(slopes, differences, rtol=1e-2, atol=1e-5)


@pytest.mark.long
def test_of_what_is_undetermined():
    """Only the product of a and b is determined, and the rate is."""

    def outcome(shift):
        model = lambda t, a, b, k: decay(t, a * b, k)  # noqa: E731
        fit = lsq.fit(model, T, Y + shift * T, {"a": 1.0, "b": 2.0, "k": 1.0})
        return jnp.append(fit.values, fit.sse)

    slope, difference = slope_and_difference(outcome, 0.0)
    assert np.isnan(slope[:2]).all()
    np.testing.assert_allclose(slope[2:], difference[2:], rtol=1e-3)


@pytest.mark.long
def test_by_the_start():
    """Only the second fit is still under way. A direction whose entries cancel moves it too."""
    best = lsq.fit(decay, T, Y, P0).params

    def rates(starts):
        p0 = {"a": best["a"] + starts[0], "k": best["k"] + starts[1]}
        return lsq.fit_many(decay, T, np.stack([Y, Y]), p0, max_steps=3).last_params["k"]

    starts = np.array([[0, 2.0], [0, 3.0]])
    slopes = jax.jit(jax.jacrev(rates))(starts)
    assert (slopes[0] == 0).all() and (slopes[1, :, 0] == 0).all()
    assert np.isnan(slopes[1, :, 1]).all()
    assert np.isnan(jax.jvp(rates, (starts,), (np.array([[0, 1.0], [0, -1.0]]),))[1][1])
