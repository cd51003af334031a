"""The manual's page on spectra: its commands on the measured files, and its histograms."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from scipy import optimize, special, stats

import jaxlsq as lsq
from benchmarks import guesses
from benchmarks.datasets import DATA
from jaxlsq import models
from jaxlsq.cli.main import main
from tests.reference import needs_data

PAGE = (Path(__file__).parents[2] / "docs" / "spectra.md").read_text("utf-8")
COMMANDS = re.findall(r"^jaxlsq (.*)", PAGE.replace("\\\n", ""), re.MULTILINE)
STATED = [found for row in PAGE.splitlines() if (found := re.findall(r"`(\w+)` ([\d.]+)", row))]
FIELD = DATA / "field"


@needs_data
@pytest.mark.long
@pytest.mark.parametrize("number", range(len(COMMANDS)), ids=[c.split()[1] for c in COMMANDS])
def test_each_command_gives_what_is_stated(number, monkeypatch, capsys):
    monkeypatch.chdir(FIELD)
    monkeypatch.setenv("JAXLSQ_CACHE", "")
    assert main([*shlex.split(COMMANDS[number]), "--json"]) == 0
    out, warned = capsys.readouterr()
    report = json.loads(out)
    found = report | report["params"] | report.get("peaks", {}).get("value", {})
    for name, text in STATED[number]:
        assert f"{found[name]:.{len(text.partition('.')[2])}f}" == text
    assert not warned and report["r2"] > 0.98
    assert all(value > 0 for name, value in found.items() if name.endswith(("height", "amplitude")))


@needs_data
def test_silicon_is_scipys_fit():
    x, y = np.loadtxt(FIELD / "raman_Si_spectrum01.txt").T
    fit, near = lsq.fit(models.voigt + models.line, x, y, x_range=(470, 570)), abs(x - 520) <= 50

    def by_area(x, area, center, sigma, gamma, slope, intercept):
        return area * special.voigt_profile(x - center, sigma, gamma) + slope * x + intercept

    values, cov = optimize.curve_fit(by_area, x[near], y[near], (2e4, 521, 2, 2, 0, 570))
    found = [each["area"] for each in fit.peaks()]
    assert found == pytest.approx([values[0], np.sqrt(cov[0, 0])], rel=1e-4)


@pytest.mark.long
@needs_data
@pytest.mark.parametrize("kind", ["lorentzian", "gaussian", "pseudo_voigt"])
@pytest.mark.parametrize("ends", [(-100, 4000), (200, 4000), (800, 2000), (1000, 1800)])
def test_the_carbon_bands_are_not_negative(kind, ends):
    x, y = np.loadtxt(FIELD / "raman_carbon_testDW38C_pos1.txt").T
    near = (x > ends[0]) & (x < ends[1])
    for count in (2, 3, 4, 5):
        start = (guesses.peaks(*[kind] * count) + models.line).guess(x[near], y[near])
        assert min(start[f"p{i + 1}_height"] for i in range(count)) > 0


@pytest.mark.long
def test_weighted_counts_in_bins_are_unbiased_and_covered():
    """At the bins' centres, a Gaussian would come out 6% too wide."""
    rng, edges, truth = np.random.default_rng(0), np.linspace(0, 10, 21), [800, 5, 0.4, 600]

    def in_bins(x, signal, mean, sd, background):
        share = stats.norm.cdf(x + 0.25, mean, sd) - stats.norm.cdf(x - 0.25, mean, sd)
        return signal * share + background / 20

    def drawn():
        events = np.r_[rng.normal(5, 0.4, rng.poisson(400)), rng.uniform(0, 10, rng.poisson(300))]
        w = rng.gamma(4, 0.5, events.size)
        return np.histogram(events, edges, weights=w)[0], np.full(20, w.sum() / (w**2).sum())

    sums, weights = map(np.array, zip(*(drawn() for _ in range(2000)), strict=True))
    fits = lsq.fit_many(in_bins, edges[1:] - 0.25, sums, truth, loss="poisson", weights=weights)
    assert (abs(fits.values.mean(axis=0) - truth) < 0.1 * fits.errors.mean(axis=0)).all()
    assert (abs(fits.values - truth) < 1.96 * fits.errors).mean() == pytest.approx(0.95, abs=0.01)
