"""A large batch keeps its errors, and finds its covariance again when that is asked for."""

import pickle

import jax
import numpy as np
import pytest

import jaxlsq as lsq
from jaxlsq.batch import postponed
from tests.nonlinear.common import P0, X, curves, decay


def is_waiting(result):
    held = vars(result)["cov_root"]
    return isinstance(held, postponed.Postponed) and "formed" not in vars(held)


def awkward(count=24):
    """Simulated decays, among them a flat one, an empty one, some of noise and one with gaps."""
    ys = np.array(curves(count))
    ys[1], ys[2], ys[4, ::3] = 3.0, np.nan, np.nan
    ys[3] = np.random.default_rng(0).normal(0, 0.1, len(X))
    ys[12:] = 3 + np.random.default_rng(1).normal(0, 0.1, ys[12:].shape)
    return ys.reshape(4, count // 4, -1)


@pytest.fixture
def both(monkeypatch):
    def fits(ys, **options):
        kept = lsq.fit_many(decay, X, ys, P0, **options)
        monkeypatch.setattr(postponed, "WORTH_POSTPONING", 0)
        return lsq.fit_many(decay, X, ys, P0, **options), kept

    return fits


@pytest.mark.parametrize("options", [{}, {"fixed": {"k": 0.7}, "mask": np.eye(4, 6) == 0}])
def test_it_is_the_covariance_that_would_have_been_kept(both, options):
    later, kept = both(ys := awkward(), **options)
    ys[...] = 0
    for name in ("params", "stderr", "identified", "pvalues"):
        np.testing.assert_equal(getattr(later, name), getattr(kept, name))
    assert later.to_frame().equals(kept.to_frame())
    assert repr(later) == repr(kept)
    np.testing.assert_array_equal(later[1:3, ::2].cov, kept[1:3, ::2].cov)
    assert is_waiting(later)
    np.testing.assert_array_equal(later.cov, kept.cov)
    np.testing.assert_array_equal(later[2, 1].cov, kept[2, 1].cov)
    np.testing.assert_array_equal(later.band(X), kept.band(X))


def test_it_is_found_for_a_pickle_a_file_and_a_trace(both, tmp_path):
    later, kept = both(awkward())
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(later[:1])).cov, kept[:1].cov)
    later[1:2].save(tmp_path / "fit.lsq")
    np.testing.assert_array_equal(lsq.load(tmp_path / "fit.lsq").cov, kept[1:2].cov)
    assert is_waiting(later)
    np.testing.assert_allclose(jax.jit(lambda: later[3].cov * 1.0)(), kept[3].cov, 1e-6)
    assert later[:0].cov.shape == (0, 6, 3, 3)


@pytest.mark.parametrize("model", [decay, lsq.models.exponential + lsq.models.constant])
def test_it_waits_when_there_is_no_start_too(model, monkeypatch):
    """The awkward curves are tried again, from other starts."""
    kept = lsq.fit_many(model, X, awkward())
    monkeypatch.setattr(postponed, "WORTH_POSTPONING", 0)
    later = lsq.fit_many(model, X, awkward())
    assert is_waiting(later)
    np.testing.assert_array_equal(later.errors, kept.errors)
    np.testing.assert_allclose(later.cov, kept.cov, 1e-6)
