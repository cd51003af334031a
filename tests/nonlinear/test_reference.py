"""Certified, published and real problems, under default settings."""

import warnings

import numpy as np
import pytest

import jaxlsq as lsq
from benchmarks import datasets
from benchmarks.peers import curve_fit_loop
from tests.reference import needs_data

pytestmark = [needs_data, pytest.mark.long]


@pytest.mark.parametrize("name", datasets.NIST)
def test_nist_in_any_units(name):
    """Both starts reach the certified digits, also with y, x and each parameter rescaled."""
    problem, rng = datasets.nist(name), np.random.default_rng(list(name.encode()))
    for trial in range(4):
        y_unit, x_unit, *units = 10 ** (bool(trial) * rng.uniform(-12, 12, 2 + len(problem.names)))

        def model(x, *p, y_unit=y_unit, x_unit=x_unit, units=units):
            return y_unit * problem.model(
                x / x_unit, *(v / u for v, u in zip(p, units, strict=True))
            )

        for start in problem.starts:
            fit = lsq.fit(model, problem.x * x_unit, problem.y * y_unit, start * units)
            assert datasets.digits(fit.values / units, problem.params) >= 8
            # Lanczos1 has no noise but the rounding of its data, which float64 does not hold.
            assert datasets.digits(fit.errors / units, problem.stderr) >= 6 or name == "Lanczos1"


@pytest.mark.filterwarnings("ignore::jaxlsq.UndeterminedWarning")
def test_hard_problems_reach_the_best_known_sse():
    problems = datasets.hard_problems()
    excess = {
        name: lsq.fit(p.model, p.x, p.y, p.p0, sigma=p.sigma).sse / p.best - 1
        for name, p in problems.items()
    }
    assert len(excess) == 26
    assert {name: e for name, e in excess.items() if abs(e) > 1e-4} == {}


@pytest.mark.parametrize(("name", "share"), [("qpcr", 0.99), ("sarcoma", 0.95)])
def test_real_screens_against_scipy_and_single_fits(name, share):
    data = getattr(datasets, name)()
    model = datasets.numpy_model(data.formula, data.p0)
    batch = lsq.fit_many(model, data.x, data.y, data.p0, bounds=data.bounds)
    some = slice(None, None, 8)
    starts = np.stack([np.broadcast_to(v, len(data.y)) for v in data.p0.values()], axis=1)[some]
    theirs = curve_fit_loop(model, data.x, data.y[some], starts, list(data.bounds.values()))
    good = batch.converged[some] & (batch.sse[some] <= theirs * (1 + 1e-3))
    assert good[np.isfinite(theirs)].mean() >= share

    warnings.simplefilter("ignore", lsq.UndeterminedWarning)
    for i, start in zip(range(len(data.y))[some], starts, strict=True):
        one = lsq.fit(
            model, data.x, data.y[i], start, bounds=data.bounds, missing="omit", check=False
        )
        known = np.isfinite(one.errors) & batch.converged[i]
        assert np.all(abs(batch.values[i] - one.values)[known] <= 0.01 * one.errors[known]), i
