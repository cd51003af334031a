"""Slices and patterns in `fixed`, `bounds` and `priors`, on simulated data."""

from unittest import mock

import jax
import numpy as np
import pytest

import jaxlsq as lsq
from jaxlsq.tracing.layout import Layout

TARGET = np.arange(12.0).reshape(4, 3)


def nearest(**options):
    """Each entry is measured twice, so the answer is known whatever is said of the others."""
    return lsq.least_squares(
        lambda p: (p["X"] - TARGET - 1, p["X"] - TARGET + 1), {"X": np.ones((4, 3))}, **options
    )


@pytest.mark.parametrize(
    ("name", "index"),
    [("X[0]", 0), ("X[:,2]", np.s_[:, 2]), ("X[-1, ::2]", np.s_[-1, ::2]), ("X[1][2]", (1, 2))],
)
def test_a_slice_is_fixed(name, index):
    expected, errors = TARGET.copy(), np.ones((4, 3))
    expected[index], errors[index] = -TARGET[index], 0
    fit = nearest(fixed={name: expected[index]}, sigma=2**0.5, absolute_sigma=True)
    np.testing.assert_allclose(fit.params["X"], expected, atol=1e-7)
    np.testing.assert_allclose(fit.stderr["X"], errors, atol=1e-7)
    assert fit.dof == 24 - errors.sum()


def test_the_name_with_fewer_entries_has_its_way_in_any_order():
    bounds = {"X[3]": (None, 10.5), "X[:,2]": (None, 4), "X": (None, 6.5)}
    expected = [[0, 1, 2], [3, 4, 4], [6, 6.5, 4], [9, 10, 10.5]]
    for each in bounds, dict(reversed(bounds.items())):
        np.testing.assert_allclose(nearest(bounds=each).params["X"], expected, atol=1e-7)
    with pytest.raises(ValueError, match=r"each give X\[0,0\] another fixed value"):
        nearest(fixed={"X[0]": 1.0, "X[:3,0]": 2.0})
    assert nearest(fixed={"X[0]": 1.0, "X[:3,0]": 2.0, "X[0,0]": 3.0}).params["X"][0, 0] == 3


def test_what_is_fixed_has_no_bound_and_no_prior():
    options = {"fixed": {"X[:2]": -1.0}, "sigma": 2**0.5, "absolute_sigma": True}
    fit = nearest(bounds=(0, None), priors={"X[:,1]": (0, 1)}, **options)
    np.testing.assert_allclose(fit.params["X"][:, 1], [-1, -1, 3.5, 5], atol=1e-7)
    np.testing.assert_allclose(fit.chi2 - fit.sse, 3.5**2 + 5**2)
    low, high = fit.conf_int(of="X[2:,1]")["X[2:,1]"]
    np.testing.assert_allclose(high - low, 2 * 1.959964 * 0.5**0.5, rtol=1e-6)


@pytest.mark.parametrize(
    ("fixed", "message"),
    [
        ({"X[4]": 0.0}, r"X has the shape \(4, 3\)"),
        ({"X[2:2]": 0.0}, r"X has the shape \(4, 3\)"),
        ({"X[::0]": 0.0}, r"X has the shape \(4, 3\)"),
        ({"Y[0]": 0.0}, "the parameters are X"),
        ({"X[0]": np.zeros(4)}, r"has shape \(4,\), but X\[0\] has shape \(3,\)"),
        ({"X[0]": np.nan}, "not finite"),
        ({"*_height": 0.0}, "the parameters to fit are X"),
    ],
)
def test_a_part_that_is_not_there_is_refused(fixed, message):
    with pytest.raises(ValueError, match=message):
        nearest(fixed=fixed)


def test_a_pattern_matches_leaves_and_takes_a_slice():
    net = {"net": [{"w": np.zeros(2), "bias": 0.0}, {"w": np.zeros(2), "bias": 0.0}]}
    fit = lsq.least_squares(
        lambda p: jax.tree.map(lambda a: (a - 4, a - 6), p),
        net,
        fixed={"*.bias": 1.0, "net[1].bias": 2.0},
        bounds={"*.w[1]": (None, 3)},
    )
    np.testing.assert_allclose(fit.values, [1, 5, 3, 2, 5, 3])


def test_a_pattern_is_the_names_that_it_matches():
    model = lsq.models.gaussian.prefixed("a_") + lsq.models.gaussian.prefixed("b_")
    x = np.linspace(0, 10, 60)
    y = 3 * np.exp(-((x - 3) ** 2)) + 2 * np.exp(-((x - 7) ** 2))
    y += np.random.default_rng(0).normal(0, 0.05, 60)
    width = model.param_names[2].removeprefix("a")
    short = lsq.fit(
        model, x, y, fixed={f"*{width}": 0.7}, bounds={"*": (0, 9), "*_height": (0, 2.5)},
        priors={"*_center": (5, 4), "a_center": (3, 1)},
    )  # fmt: skip
    full = lsq.fit(
        model, x, y, fixed={f"a{width}": 0.7, f"b{width}": 0.7},
        bounds={k: (0, 2.5 if "height" in k else 9) for k in model.param_names},
        priors={"b_center": (5, 4), "a_center": (3, 1)},
    )  # fmt: skip
    np.testing.assert_allclose(short.values, full.values, rtol=1e-6)
    assert short.params["a_height"] == 2.5


def test_no_entry_is_named_unless_that_is_asked_for():
    with mock.patch.object(Layout, "names", property(lambda _: pytest.fail("all were named"))):
        fit = nearest(fixed={"X[0]": 0.0}, bounds={"*[:,2]": (0, 9)}, priors={"X[1:]": (0, 9)})
        assert fit.params["X"][3, 2] == 9 and fit.stderr["X"][1, 1] > 0


@pytest.mark.long
def test_a_slice_is_tied_and_has_a_prior_with_a_covariance():
    options = {"sigma": 2**0.5, "absolute_sigma": True}
    cov = np.eye(3) + 0.5
    fit = nearest(tied={"X[1]": "2 * X[0,::-1]"}, priors={("X[3]",): (np.zeros(3), cov)}, **options)
    first = (TARGET[0] + 2 * TARGET[1, ::-1]) / 5
    last = np.linalg.solve(np.eye(3) + np.linalg.inv(cov), TARGET[3])
    np.testing.assert_allclose(fit.params["X"], [first, 2 * first[::-1], TARGET[2], last])
    np.testing.assert_allclose(fit.stderr["X"][:2], np.outer([1, 2], np.full(3, 5**-0.5)))
    with pytest.raises(ValueError, match="must be 3 means"):
        nearest(priors={("X[3]",): (np.zeros(2), cov[:2, :2])})
    with pytest.raises(ValueError, match="goes in a circle"):
        nearest(tied={"X[1:]": "X[:-1]"})
