"""The models of many fields take the kernel, and give SciPy's fit."""

import numpy as np
import pytest
from scipy.optimize import curve_fit

import jaxlsq as lsq
from benchmarks.corpus import CORPUS
from benchmarks.fields import simulated
from tests.nonlinear.common import assert_agrees

pytestmark = [pytest.mark.cpu, pytest.mark.long]


@pytest.mark.parametrize("name", CORPUS)
def test_against_scipy(name):
    model, x, truth = CORPUS[name]
    y, start = simulated(model, x, truth)

    def real(x, *params):
        return np.ascontiguousarray(model(x, *params)).view(float)

    options = {"method": "trf", "jac": "3-point", "xtol": 1e-14, "ftol": 1e-14, "gtol": None}
    values, cov = curve_fit(real, x, y.view(float), truth, x_scale=abs(truth), **options)
    fit = lsq.fit(model, x, y, list(start), backend="fused")
    assert_agrees(fit, (values, np.sqrt(np.diag(cov))), 1e-4)
