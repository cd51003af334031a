"""Regressions that are saved and loaded. All data are simulated."""

import dataclasses
import json
import zipfile

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import jaxlsq as lsq
from jaxlsq.saving import container
from jaxlsq.saving.regressions import FIELDS

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "x": RNG.uniform(1, 9, 60),
        "odd name": RNG.uniform(1, 2, 60),
        "site": np.tile(["b", "a", "c"], 20),
        "dose": np.repeat([1, 5, 10, 20], 15),
        "day": np.tile(pd.date_range("2024", periods=2, tz="CET"), 30),
        "band": pd.cut(RNG.uniform(0, 3, 60), [0, 1, 2, 3]),
        "flag": RNG.random(60) < 0.5,
    },
    index=[f"row {i}" for i in range(60)],
)
TABLE["y"] = 2 + TABLE["x"] + RNG.normal(0, 0.3, 60)
NEW, X, Y = TABLE.iloc[[7, 3]], TABLE[["x", "odd name"]], TABLE["y"].to_numpy()
GAPS = TABLE.assign(x=TABLE["x"].where(np.arange(60) != 9))
CASES = {
    "arrays": lambda: lsq.ols(X, Y, cov="cluster", groups=TABLE["dose"]),
    "batch": lambda: lsq.ols_many(X, np.stack([Y, Y**2]), cov="HC3"),
    "categories": lambda: lsq.ols("y ~ x*site + C(dose, contr.sum) + C(day) + band + flag", TABLE),
    "reference": lambda: lsq.ols("log(y) ~ C(site, contr.treatment('c')) + I(x > 4) - 1", TABLE),
    "splines": lambda: lsq.ols("y ~ bs(x, df=4) + cr(`odd name`, 3, constraints='center')", TABLE),
    "centring": lambda: lsq.ols("y ~ poly(x, 2):site + scale(dose) + center(`odd name`)", TABLE),
    "constants": lambda: lsq.ols("y ~ np.sin(w*x)", GAPS, context={"w": 0.2}, missing="omit"),
    "ridge": lambda: lsq.ridge("y ~ x + site", TABLE, alpha=1.0),
    "pcr": lambda: lsq.pcr(X, Y, components=1),
    "robust": lambda: lsq.robust("y ~ x", TABLE, method="huber"),
    "linearized": lambda: lsq.linearized("power", TABLE["x"], TABLE["y"]),
}


@pytest.mark.parametrize("data", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_a_regression_comes_back_and_predicts(name, data, tmp_path):
    fit, path = CASES[name](), tmp_path / "fit.lsq"
    fit.save(path, data=data)
    lsq.load(path).save(path)
    found = lsq.load(path)
    assert type(found) is type(fit)
    if name == "batch":
        found, fit = found[1], fit[1]
    np.testing.assert_allclose(found.predict(NEW), fit.fitted[[7, 3]], 1e-12)
    np.testing.assert_equal(found.band(NEW, kind="prediction"), fit.band(NEW, kind="prediction"))
    for each in "values", "cov", "r2", "aic", "pvalues", "f_pvalue":
        np.testing.assert_equal(getattr(found, each, None), getattr(fit, each, None))
    if data:
        assert found.summary() == fit.summary()
        assert str(found.diagnostics()) == str(fit.diagnostics())
        np.testing.assert_equal(*(r.conf_int(method="bootstrap", samples=3) for r in (found, fit)))
        return
    assert Y[5].tobytes() not in path.read_bytes() and found.names[-1] in str(found.summary())
    for needs_data in found.predict, found.diagnostics, lambda: found.residuals:
        with pytest.raises(ValueError, match="saved without"):
            needs_data()


def test_a_loaded_formula_agrees_with_statsmodels(tmp_path):
    text = "y ~ bs(x, df=5) + C(site) * center(dose)"
    lsq.ols(text, TABLE).save(tmp_path / "fit", data=False)
    found, new = lsq.load(tmp_path / "fit"), {"x": [3.3], "site": ["c"], "dose": [7]}
    right = smf.ols(text, TABLE).fit().predict(pd.DataFrame(new))
    np.testing.assert_allclose(found.predict(new), right)
    assert found.score(TABLE).r2 == pytest.approx(found.r2)
    with pytest.raises(ValueError, match="no coefficient for the categories"):
        found.predict(new | {"site": ["d"]})


@pytest.mark.parametrize(
    ("text", "context"),
    [("y ~ f(x)", {"f": np.sqrt}), ("y ~ log(x)", {"log": np.sqrt}), ("y ~ x.pow(0.5)", None)],
)
def test_a_formula_with_code_must_be_passed_again(text, context, tmp_path):
    fit, path = lsq.ols(text, TABLE, context=context), tmp_path / "fit"
    fit.save(path)
    with pytest.raises(ValueError, match="Pass the formula to load again"):
        lsq.load(path).predict(NEW)
    lsq.load(path).save(path)
    found = lsq.load(path, text, context=context).predict(NEW)
    np.testing.assert_allclose(found, fit.values[0] + fit.values[1] * np.sqrt(NEW["x"]))
    with pytest.raises(ValueError, match="not the formula that was fitted"):
        lsq.load(path, "y ~ x")


@pytest.mark.parametrize("text", ["y ~ f(x) + site", "f(y) ~ x"])
def test_another_function_in_the_context_is_refused(text, tmp_path):
    fit, path, same = (
        lsq.ols(text, TABLE, context={"f": np.sqrt}),
        tmp_path / "fit",
        {"f": lambda x: x**0.5},
    )
    fit.save(path, data=False)
    lsq.load(path, text, context=same).save(path)
    np.testing.assert_allclose(lsq.load(path, text, context=same).predict(NEW), fit.predict(NEW))
    with pytest.raises(ValueError, match="f gives other values"):
        lsq.load(path, text, context={"f": np.cbrt})


@pytest.mark.parametrize(
    "code", ["print(1)", "np.save('a', 1)", "np.log.__doc__", "center('\"')", "[a for a in (1,)]"]
)
def test_code_in_a_file_is_not_run(code, tmp_path):
    lsq.ols("y ~ log(x)", TABLE).save(tmp_path / "fit")
    with zipfile.ZipFile(tmp_path / "fit") as old, zipfile.ZipFile(tmp_path / "new", "w") as new:
        for name in old.namelist():
            edit = b'"log(_jaxlsq_num0_)"', json.dumps(code).encode()
            named = b'"constants": {}', b'"constants": {"np.save": 1}'
            new.writestr(name, old.read(name).replace(*edit).replace(*named))
    with pytest.raises(ValueError, match="is code"):
        lsq.load(tmp_path / "new").predict(NEW)


@pytest.mark.parametrize(
    "code",
    [
        *("I(9**9**9**9)", "I([0]*10**11)", "I('a'*10**11)", "I(1<<10**12)", "I(I([0])*10**11)"),
        *("I(abs(9)**10**11)", "poly(X, 10**9)", "bs(X, df=np.power(10, 9))"),
    ],
)
def test_a_small_file_cannot_ask_for_vast_work(code, tmp_path):
    path = tmp_path / "fit.lsq"
    fit = lsq.ols("y ~ I(10**-3 * 2**10 * x**(1/3))", TABLE)
    fit.save(path)
    np.testing.assert_allclose(lsq.load(path).predict(NEW), fit.predict(NEW))
    content = container.read(path)
    terms = content["regression"]["rows"]["encoder"]["terms"]
    terms[1][1] = [(code.replace("X", "_jaxlsq_num0_"), "python")]
    container.write(path, content)
    with pytest.raises(ValueError, match=r"is code|would make 1000000002 columns"):
        lsq.load(path).predict(NEW)


@pytest.mark.parametrize("name", ["arrays", "ridge", "pcr", "robust", "linearized"])
def test_every_field_has_a_name_in_the_file(name):
    fields = {each.name for each in dataclasses.fields(CASES[name]())}
    assert fields - set(FIELDS.values()) <= {"layout", "rows", "refit", "regression", "fingerprint"}
