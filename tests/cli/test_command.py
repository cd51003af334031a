"""The command, called in this process, on simulated files."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import curve_fit

import jaxlsq as lsq
from jaxlsq.cli import cache, formulas
from jaxlsq.cli.main import main

DECAY = "signal ~ a*exp(-k*time) + c"
T = np.linspace(0, 5, 20)
Y = 3 * np.exp(-1.2 * T) + 0.5 + np.random.default_rng(0).normal(0, 0.03, 20)


def decay(t, a, k, c):
    return a * np.exp(-k * t) + c


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAXLSQ_CACHE", "")
    rows = {"time (s)": [*T, 6], "signal": [*Y, None], "sd": [*(0.02 + 0.01 * T), None]}
    pd.DataFrame(rows).to_csv("decay.csv", index=False)


@pytest.fixture
def run(capsys):
    def call(*arguments, status=0):
        assert main(arguments) == status, capsys.readouterr().err
        out, err = capsys.readouterr()
        if status:
            assert err.startswith("jaxlsq: error: ")
            assert err.count("\n") == 1
        return err if status else json.loads(out) if "--json" in arguments else out

    return call


def test_a_fit_agrees_with_scipy_and_writes_its_files(run):
    report = run("fit", "decay.csv", DECAY, "--start", "a=1,k=1,c=0", "--json", "--out", "fit.csv")
    values, cov = curve_fit(decay, T, Y, [1, 1, 0], xtol=1e-14, ftol=1e-14)
    np.testing.assert_allclose(list(report["params"].values()), values, rtol=1e-6)
    np.testing.assert_allclose(list(report["stderr"].values()), np.sqrt(np.diag(cov)), rtol=1e-5)
    assert (report["n_obs"], report["omitted"]) == (20, 1)
    np.testing.assert_allclose(pd.read_csv("fit.csv")["estimate"], values, rtol=1e-6)

    text = run("fit", "decay.csv", DECAY, "--plot", "fit.svg", "--diagnostics")
    assert "Omitted 1 of 21 rows for empty cells: 1 in signal." in text
    assert f"{values[1]:.5g}"[:-1] in text
    assert "time (s)" in Path("fit.svg").read_text()
    assert sorted(os.listdir()) == ["decay.csv", "fit.csv", "fit.svg"]


def test_groups_may_be_named_like_a_column_of_the_result(run):
    rows = {
        "status": np.repeat(["ill", "well"], 20),
        "time": np.tile(T, 2),
        "signal": np.tile(Y, 2),
    }
    pd.DataFrame(rows).to_csv("groups.csv", index=False)
    text = run("fit", "groups.csv", DECAY, "--by", "status")
    assert "ill" in text and "well" in text


def test_sigma_bounds_and_fixed_values(run):
    options = ["--sigma", "sd", "--fix", "c=0.4", "--bounds", "k=1.5:", "--json"]
    report = run("fit", "decay.csv", DECAY, *options)
    column, weights = np.exp(-1.5 * T), (0.02 + 0.01 * T) ** -2
    best = (weights * column) @ (Y - 0.4) / (weights @ column**2)
    assert report["params"] == pytest.approx({"a": best, "k": 1.5, "c": 0.4})
    assert report["at_bound"]["k"]
    assert (report["stderr"]["k"], report["stderr"]["c"]) == (None, 0)


def test_groups_get_a_row_each_and_their_names_stay_text(run):
    dose = np.array([0.5, 1, 2, 4, 8, 16])
    truth = {"NA": 1.0, "007": 2.0, "=1+1": 3.0, "-5": 4.0, "$\\x$": 5.0}
    rows = [(name, d, 10 * d / (km + d)) for name, km in truth.items() for d in dose]
    rows += [("empty", 1, None), ("", 1, 1)]
    pd.DataFrame(rows, columns=["@name", "dose", "rate"]).to_csv("screen.csv", index=False)
    options = [
        "--x",
        "dose",
        "--y",
        "rate",
        "--by",
        "@name",
        "--out",
        "fits.csv",
        "--plot",
        "fits.png",
    ]
    report = run("fit", "screen.csv", "--model", "michaelis_menten", *options, "--json")
    found = {group["@name"]: group["km"] for group in report["groups"]}
    assert found.pop("empty") is None
    assert found == pytest.approx(truth)
    assert report["omitted"] == 2
    written = {row[0] for row in csv.reader(Path("fits.csv").read_text().splitlines())}
    assert written == {"'@name", "NA", "007", "'=1+1", "-5", "$\\x$", "empty"}
    assert Path("fits.png").read_bytes().startswith(b"\x89PNG")


def test_ols_agrees_with_statsmodels_and_runs_nothing_from_the_file(run):
    from statsmodels.formula.api import ols

    rng = np.random.default_rng(1)
    code = "open('made','w')"
    frame = pd.DataFrame({"area": rng.uniform(40, 200, 30), "district": ["NA", "007", code] * 10})
    frame["price"] = 3 * frame["area"] + rng.normal(0, 20, 30)
    frame.rename(columns={"area": "Area (m²)"}).assign(**{code: rng.normal(size=30)}).to_excel(
        "houses.xlsx", index=False
    )
    formula = "price ~ area + C(district)"
    report = run("ols", "houses.xlsx", formula, "--cov", "HC3", "--diagnostics", "--json")
    expected = ols(formula, frame).fit(cov_type="HC3")
    assert report["params"] == pytest.approx(dict(expected.params))
    assert report["stderr"] == pytest.approx(dict(expected.bse))
    steps = np.diff(expected.resid)
    assert report["diagnostics"]["durbin_watson"] == pytest.approx(steps @ steps / expected.ssr)
    assert code in run("ols", "houses.xlsx", "price ~ .", "--plot", "fit.pdf")
    assert sorted(os.listdir()) == ["decay.csv", "fit.pdf", "houses.xlsx"]


def test_a_stray_word_does_not_make_categories(run):
    Path("t.csv").write_text("x,y\n1,2\n2,3\ntwo,5\n1,6\n2,8\n")
    assert "Line 4 of column 'x' has 'two'" in run("ols", "t.csv", "y ~ x", status=1)
    assert "C(x)[T.two]" in run("ols", "t.csv", "y ~ C(x)")
    assert "Line 4" in run("columns", "t.csv")


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["fit", "absent.csv", DECAY], 2, "No such file"),
        (["fit", "decay.csv"], 2, "Give a formula"),
        (["fit", "decay.csv", "sigal ~ a*time"], 1, "Did you mean 'signal'"),
        (["fit", "decay.csv", "signal ~ a*exp(-k*t)"], 1, "uses no column"),
        (["fit", "decay.csv", "log(signal - 1) ~ a*time"], 1, "On line 8"),
        (["fit", "decay.csv", "signal ~ " + "(" * 60 + "time"], 1, "50 deep"),
        (["fit", "decay.csv", "--model", "hil"], 1, "the models are"),
        (["fit", "decay.csv", "--model", "hill"], 1, "--x and --y"),
        (["fit", "decay.csv", DECAY, "--start", "a=one"], 1, "not a number"),
        (["fit", "decay.csv", DECAY, "--start", "kk=1"], 1, "--start names 'kk'"),
        (["fit", "decay.csv", DECAY, "--bounds", "k=0"], 1, "LOW:HIGH"),
        (["fit", "decay.csv", DECAY, "--sigma", "time"], 1, "Line 2 of column"),
        (["fit", "decay.csv", DECAY, "--loss", "l3"], 1, "huber"),
        (["fit", "decay.csv", DECAY, "--start", "k=-1000"], 1, "did not converge (NON_FINITE"),
        (["fit", "decay.csv", DECAY, "--out", "./decay.csv"], 1, "is the data file"),
        (["fit", "decay.csv", DECAY, "--out", "no/fit.csv"], 1, "does not exist"),
        (["ols", "decay.csv", "signal ~ " + "time+" * 900 + "1"], 1, "limit is 4,000"),
        (["ols", "decay.csv", "signal ~ " + "(" * 60 + "time" + ")" * 60], 1, "50 deep"),
        (["ols", "decay.csv", "signal ~ tme"], 1, "no column 'tme'"),
    ],
)
def test_a_failure_is_one_line_with_its_cause(run, arguments, status, cause):
    before = Path("decay.csv").read_bytes()
    assert cause in run(*arguments, status=status)
    assert (os.listdir(), Path("decay.csv").read_bytes()) == (["decay.csv"], before)


def test_out_spares_its_input_under_another_name_and_never_leaves_half_a_file(run, monkeypatch):
    os.link("decay.csv", "twin.csv")
    assert "is the data file" in run(
        "ols", "decay.csv", "signal ~ time", "--out", "twin.csv", status=1
    )

    def fill_the_disk(self, path, **options):
        Path(path).write_text("half")
        raise OSError("No space left on device")

    Path("fit.csv").write_text("earlier")
    monkeypatch.setattr(pd.DataFrame, "to_csv", fill_the_disk)
    assert "No space" in run("ols", "decay.csv", "signal ~ time", "--out", "fit.csv", status=1)
    assert Path("fit.csv").read_text() == "earlier"
    assert sorted(os.listdir()) == ["decay.csv", "fit.csv", "twin.csv"]


def test_repeated_models_are_numbered():
    names = formulas.ready_model("lorentzian + lorentzian + polynomial(1)").param_names
    assert names[::3] == ("lorentzian1_height", "lorentzian2_height", "c0")


@pytest.mark.long
@pytest.mark.skipif(os.name != "posix", reason="permission bits")
def test_a_second_run_reuses_the_private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXLSQ_CACHE", str(store := tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))

    def entries_after_run():
        command = [sys.executable, "-m", "jaxlsq", "fit", "decay.csv", DECAY]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        assert not done.stderr
        return sorted(store.glob("*-cache"))

    first = entries_after_run()
    assert first
    assert entries_after_run() == first
    assert store.stat().st_mode & 0o777 == 0o700
    store.chmod(0o777)
    with pytest.warns(UserWarning, match="not cached"):
        assert cache.private_folder() is None


@pytest.mark.long
def test_ties_priors_and_errors_in_x_are_those_of_the_library(run):
    table = pd.DataFrame({"time": T, "signal": Y, "sd": 0.03, "dt": 0.02})
    table.to_csv("both.csv", index=False)
    options = "--tie c=a/6 --prior k=1.1:0.02 --sigma sd --sigma-x dt --save fit.lsq --json"
    report = run("fit", "both.csv", DECAY, *options.split())
    expected = lsq.fit(
        decay, T, Y, {"a": 1, "k": 1}, sigma=0.03, sigma_x=0.02, tied={"c": "a/6"},
        priors={"k": (1.1, 0.02)},
    )  # fmt: skip
    assert report["params"] == pytest.approx(expected.params, rel=1e-7)
    assert report["stderr"] == pytest.approx(expected.stderr, rel=1e-6)
    np.testing.assert_allclose(lsq.load("fit.lsq").predict({"time": T}), expected.predict(T))


def test_shared_parameters_are_one_for_all_groups(run):
    rows = {"time": np.tile(T, 2), "signal": np.r_[Y, 2 * Y + 0.1 * T]}
    pd.DataFrame(rows | {"run": np.repeat(["a", "b"], len(T))}).to_csv("runs.csv", index=False)
    groups = run("fit", "runs.csv", DECAY, "--by", "run", "--shared", "k", "--json")["groups"]

    def both(_, k, a, c, b, d):
        return np.r_[decay(T, a, k, c), decay(T, b, k, d)]

    k = curve_fit(both, rows["time"], rows["signal"], [1, 3, 0, 6, 1], xtol=1e-14, ftol=1e-14)[0][0]
    assert [group["k"] for group in groups] == pytest.approx([k, k], rel=1e-6)


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ("--shared k", 2, "--shared needs --by"),
        ("--sigma-x sd", 2, "needs --sigma"),
        ("--prior k=1", 1, "NAME=MEAN:SD"),
        ("--prior k=1:0", 1, "positive"),
        ("--tie a=c --tie c=a", 1, "circ"),
        ("--tie k=1/sd", 1, "sd, which is a column"),
        ("--start k=-1 --bounds k=0:", 1, "--start of k is -1.0, outside"),
        ("--max-steps 1", 1, "a larger --max-steps"),
    ],
)
def test_a_fault_is_told_in_the_command_s_words(run, options, status, words):
    assert words in run("fit", "decay.csv", DECAY, *options.split(), status=status)


@pytest.mark.long
def test_a_correlation_goes_by_series_and_counts_an_empty_row_as_a_step(run):
    table = pd.DataFrame({"time": T, "signal": Y + 0.1 * np.sin(4 * T), "well": [*"ab"] * 10})
    table.loc[7, "signal"] = np.nan
    table.to_csv("series.csv", index=False)
    how, flags = (
        {"correlation": "ar1", "missing": "omit"},
        ["--correlation", "ar1", "--groups", "well"],
    )
    curve = lsq.fit(decay, T, table.signal, [1, 1, 0], groups=table.well, **how)
    line = lsq.ols("signal ~ time", table, groups="well", **how)
    for expected, *command in ((curve, "fit", DECAY), (line, "ols", "signal ~ time")):
        more = "--json", "--diagnostics", "--plot", "fit.png"
        report = run(command[0], "series.csv", command[1], *flags, *more)
        assert report["params"] == pytest.approx(expected.params, rel=1e-5)


@pytest.mark.long
def test_a_range_and_a_response(run):
    t = np.linspace(0, 12, 97)
    response = np.exp(-(((t - 2) / 0.3) ** 2))
    y = lsq.models.exponential.convolved(response, shift=True)(t, 3, 0.8, 0.1) + 1 + 9 * (t > 10)
    pd.DataFrame({"t": [*t, *t], "y": [*y, *y], "g": [0] * 97 + [1] * 97}).to_csv("two.csv")
    np.savetxt("one.txt", np.c_[t, y])
    np.savetxt("even.txt", np.c_[t, response], fmt="%.3g")
    np.savetxt("short.txt", np.c_[t, response][5:30])
    ready = "--model", "exponential + constant", "--range", ":4,4:10", "--shift", "--json"
    for name in ("even.txt", "short.txt"):
        found = run("fit", "one.txt", *ready, "--response", name)["params"]
        assert [*found.values()][:3] == pytest.approx([3, 0.8, 1], rel=0.01)
        assert abs(found["shift"] - 0.1) < t[1] / 20
    by = "--x", "t", "--y", "y", "--by", "g", "--response", "even.txt"
    assert run("fit", "two.csv", *ready, *by)["groups"][1]["rate"] == pytest.approx(0.8, rel=0.01)
    assert "LOW:HIGH" in run("fit", "decay.csv", DECAY, "--range", "1-2", status=1)
    assert "No point is within" in run("fit", "decay.csv", DECAY, "--range", "20:", status=1)
    assert "needs --response" in run("fit", "decay.csv", DECAY, "--shift", status=2)
    same = "--response", "two.csv", "--out", "two.csv"
    assert "would be lost" in run("fit", "one.txt", *ready, *same, status=1)


def test_a_response_among_the_data(run):
    t = np.linspace(0, 12, 97)
    response = np.exp(-(((t - 2) / 0.3) ** 2))
    y = lsq.models.exponential.convolved(response)(t, 3, 0.8) + 1
    table = {"row": range(97), "t": t, "y": np.where(t == 5, np.nan, y), "irf": response}
    pd.DataFrame(table | {"sd": 0.1 * (t >= 1)}).to_csv("all.csv", index=False)
    ready = "--model", "exponential + constant", "--range", "1:", "--json"
    named = "fit", "all.csv", "--x", "t", "--y", "y", "--sigma", "sd", *ready
    found = run(*named, "--response-column", "irf")["params"]
    assert [*found.values()] == pytest.approx([3, 0.8, 1], rel=1e-8)
    assert "the data themselves" in run(*named, "--response", "all.csv", status=1)
    np.savetxt("three.txt", np.c_[range(97), t, y])
    np.savetxt("two.txt", np.c_[t, response])
    numbered = "fit", "three.txt", "--x", "col2", "--y", "col3", "--response", "two.txt"
    assert run(*numbered, *ready)["params"] == pytest.approx(found)


@pytest.mark.long
def test_a_formula_may_be_broadened(run):
    x = np.linspace(-6, 6, 61)
    np.savetxt("line.txt", np.c_[x, 0.8 * np.exp(-(x**2) / 2)])
    np.savetxt("slit.txt", np.c_[x, np.exp(-((x / 0.6) ** 2) / 2)])
    line = "fit", "line.txt", "h*exp(-(x/s)^2/2)", "--response", "slit.txt", "--json"
    assert run(*line, "--no-causal")["params"] == pytest.approx({"h": 1, "s": 0.8}, rel=1e-5)


def test_a_fit_that_fails_is_still_drawn(run):
    run("fit", "decay.csv", DECAY, "--max-steps", "1", "--plot", "fit.svg", status=1)
    assert "where it stopped" in Path("fit.svg").read_text()


def test_with_no_start_one_is_searched_for(run):
    x = np.linspace(400, 1500, 23)
    y = 17 * np.exp(-0.003 * x) + np.random.default_rng(0).normal(0, 0.01, 23)
    pd.DataFrame({"x": x, "y": y}).to_csv("far.csv", index=False)
    found = run("fit", "far.csv", "y ~ a*exp(-k*x)", "--json")["params"]
    assert found == pytest.approx({"a": 17, "k": 0.003}, rel=0.01)


@pytest.mark.long
def test_noise_is_fitted_and_values_are_censored(run):
    shown = run("fit", "decay.csv", DECAY, "--noise", "proportional", "--censored", "0.55:")
    start = {"a": 3, "k": 1, "c": 1}
    fit = lsq.fit(decay, T, Y, start, noise="proportional", censored=(0.55, None))
    row = next(line.split() for line in shown.splitlines() if line.startswith("noise_cv"))
    assert float(row[1]) == pytest.approx(fit.params["noise_cv"], 1e-4)
    assert "LOW:HIGH" in run("fit", "decay.csv", DECAY, "--censored", "0.55", status=1)
