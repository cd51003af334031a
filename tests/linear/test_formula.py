"""Formulas: what they build, what `predict` repeats, and that a table is never code."""

import pickle

import numpy as np
import pandas as pd
import pytest

import jaxlsq as lsq
from tests.linear.data import close, frame


def test_predict_repeats_the_transforms_of_the_fit():
    data = frame()
    fit = lsq.ols("y ~ poly(x, 3) + scale(z) * C(g) + bs(w, df=4)", data)
    for result in (fit, pickle.loads(pickle.dumps(fit))):
        close(result.predict(data.iloc[[5, 9]].drop(columns="y")), fit.fitted[[5, 9]])
    close(fit.predict(data.iloc[5]), fit.fitted[5])
    close(fit.predict(data.iloc[5].to_dict()), fit.fitted[[5]])
    cubic = lsq.ols("y ~ poly(x, 3)", data)
    close(cubic.predict([2.0, 7.0]), np.polyval(np.polyfit(data.x, data.y, 3), [2, 7]))


@pytest.mark.parametrize("term", ["g", "C(g)", "C(g, Sum)"])
@pytest.mark.parametrize("dtype", [object, "category", "string"])
def test_unseen_and_missing_categories(term, dtype):
    fit = lsq.ols(f"y ~ x + {term}", frame().astype({"g": dtype}))
    with pytest.raises(ValueError, match="'new'"):
        fit.predict({"x": [1.0], "g": ["new"]})
    assert np.isnan(fit.predict({"x": [1.0, 1.0], "g": ["b", None]})).tolist() == [False, True]


def test_rows_left_out_add_no_category_and_move_no_centre():
    data = frame()
    data.loc[3, ["g", "x", "w"]] = "rare", 1e3, 0
    data.loc[7, "z"] = np.nan
    formula = "y ~ center(x) + z + g"
    with pytest.raises(ValueError, match="z is NaN at row 7"):
        lsq.ols(formula, data)
    fit = lsq.ols(formula, data, weights="w", missing="omit")
    close(fit.values, lsq.ols(formula, data.drop([3, 7]), weights="w").values)
    assert "missing values: 1 of 80 (row 7)" in fit.summary()


def test_integers_do_not_overflow_and_keep_their_labels():
    data = frame().assign(k=np.arange(80) * 1000, level=np.arange(80) % 2)
    fit = lsq.ols("y ~ I(k ** 5) + C(level) + exp10(z)", data)
    assert fit.names == ("Intercept", "I(k ** 5)", "C(level)[T.1]", "exp10(z)")
    close(fit.values, lsq.ols(np.c_[(1.0 * data.k) ** 5, data.level, 10**data.z], data.y).values)


def test_any_column_name_is_only_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "open('ran','w')"
    names = [
        code,
        f"`+{code}+`",
        "1",
        "C",
        "np",
        "body mass (kg)",
        "<b>&",
        "Solar.R",
        "lambda",
        "y~",
    ]
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.uniform(1, 2, (60, len(names))), columns=names)
    y, g = rng.normal(size=60), rng.choice([code, "<i>"], 60)
    fit = lsq.ols("y ~ .", data.assign(y=y))
    assert fit.names[1:] == tuple(names)
    close(fit.values, lsq.ols(data.to_numpy(), y).values)
    close(fit.predict(data), fit.fitted)
    assert "<b>&" not in fit.summary()._repr_html_()
    text = f"y ~ C + C(g) + np.log(np) + log(`body mass (kg)`) + log(Solar.R) + center(`{code}`)"
    mixed = lsq.ols(text + " + Q('lambda')", data.assign(y=y, g=g))
    close(
        mixed.fitted,
        lsq.ols(
            np.c_[
                data.C,
                g == code,
                np.log(data[["np", "body mass (kg)", "Solar.R"]]),
                data[[code, "lambda"]],
            ],
            y,
        ).fitted,
    )
    assert "log(body mass (kg))" in mixed.names
    assert not list(tmp_path.iterdir())


def test_dot_leaves_out_the_response_and_the_weights():
    fit = lsq.ols("log(x) ~ . - g", frame(), weights="w", intercept=False)
    assert fit.names == ("y", "z")


def test_context_supplies_functions():
    data = frame()
    fit = lsq.ols("y ~ twice(x)", data, context={"twice": lambda x: 2 * x})
    close(fit.values * [1, 2], lsq.ols(data.x, data.y).values)


def test_a_table_is_matched_by_name():
    data = frame()
    fit = lsq.ols(data[["x", "z"]], data.y)
    close(fit.predict(data[["z", "w", "x"]]), fit.fitted)
    with pytest.raises(ValueError, match="lack the columns 'z'"):
        fit.predict(data[["x", "w"]])


@pytest.mark.parametrize(
    ("formula", "error", "words"),
    [
        ("y ~ height", ValueError, "uses 'height'"),
        ("y ~ log(height)", ValueError, "height"),
        ("x + z", ValueError, "response ~ terms"),
        ("y ~ x +* z", ValueError, "Cannot read"),
        ("y ~ log(x", ValueError, "Cannot read"),
        ("g ~ x", TypeError, "one column of numbers"),
        ("y + z ~ x", TypeError, "one column of numbers"),
        ("y ~ log(z)", ValueError, "The formula gives NaN at row"),
        ("y ~ log(x - x)", ValueError, "infinite"),
        ("y ~ day", TypeError, "dates"),
        ("y ~ 0", ValueError, "no terms"),
    ],
)
def test_bad_formulas(formula, error, words):
    with pytest.raises(error, match=words):
        lsq.ols(formula, frame().assign(day=pd.date_range("2020-01-01", periods=80)))


def test_a_stray_word_does_not_make_categories():
    data = frame().astype({"x": str})
    data.loc[4, "x"] = "n/a"
    with pytest.raises(TypeError, match="mostly numbers but holds 'n/a'"):
        lsq.ols("y ~ x", data)
    assert lsq.ols("y ~ g", data.assign(g=["007", "NA"] * 40)).names[1] == "g[T.NA]"


def test_intercept_only():
    data = frame()
    fit = lsq.ols("y ~ 1", data)
    close([fit.values[0], fit.errors[0]], [data.y.mean(), data.y.sem()])
    close(fit.predict(data), np.full(80, data.y.mean()))
    assert "Intercept" in fit.summary() and "Durbin" in str(fit.diagnostics())
