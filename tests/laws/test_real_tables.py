"""The laws on a real table, with flat curves and midpoints that run off."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import jaxlsq as lsq
from benchmarks.datasets import DATA

PATH = DATA / "field" / "doseresponse_crumb_data.csv"
COLUMNS = {"x": "Dose", "y": "Response"}
pytestmark = pytest.mark.skipif(not PATH.exists(), reason="needs the reference data")


@pytest.mark.parametrize("p0", [None, {"bottom": 0, "top": 100, "ec50": 10, "slope": 1}])
def test_an_inactive_channel_does_not_stall_a_global_fit(p0):
    table = pd.read_csv(PATH).query("Compound == 'Amiodarone'")
    shared = ["bottom", "top", "slope"]
    fit = lsq.fit_groups(lsq.models.hill, table, p0, **COLUMNS, by="Channel", shared=shared)
    channel, dose = pd.factorize(table.Channel)[0], np.log(table.Dose)
    peer = optimize.least_squares(
        lambda p: (
            p[0] + (p[1] - p[0]) / (1 + np.exp(p[2] * (p[3:][channel] - dose))) - table.Response
        ),
        np.r_[0, 100, 1, np.ones(7)],
    )
    assert fit.converged.all() and fit.shared.sse == pytest.approx(2 * peer.cost, rel=1e-5)
    np.testing.assert_allclose([fit.shared.params[name] for name in shared], peer.x[:3], 1e-2)


@pytest.mark.long
def test_a_bound_on_a_tie_is_that_bound_on_a_parameter():
    table, start = pd.read_csv(PATH), {"bottom": 0, "ec50": 1, "slope": 1}
    bounds = {"ec50": (1e-4, 1e4), "slope": (0.2, 5), "top": (50, 100)}
    options = COLUMNS | {"by": ["Compound", "Channel"], "bounds": bounds}
    direct = lsq.fit_groups(lsq.models.hill, table, start | {"top": 80}, **options)
    tied = lsq.fit_groups(
        lsq.models.hill, table, start | {"span": 80}, tied={"top": "bottom + span"}, **options
    )
    # A few flat curves have several minima.
    assert np.mean(tied.converged & np.isclose(tied.sse, direct.sse, 2e-3, 1e-6)) > 0.95
