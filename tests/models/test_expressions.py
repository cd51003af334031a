import math
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.special

import jaxlsq as lsq
from jaxlsq.models import as_model, expression
from jaxlsq.problem import expressions

X = np.linspace(0.1, 0.9, 5)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("-x**2", -(X**2)),
        ("-2^2*x", -4 * X),
        ("2^3^x", 2 ** (3**X)),
        ("2^-x*3", 3 * 2**-X),
        ("(x-1)**3 + (x-1)^-2", (X - 1) ** 3 + (X - 1) ** -2),
        ("1/2*x - 1 - x/2/4", X / 2 - 1 - X / 8),
        ("10^-2*x + 1e3 + .5 + 2.", 0.01 * X + 1002.5),
        ("sin(pi*x) + ln(x) + log10(x)", np.sin(np.pi * X) + np.log(X) + np.log10(X)),
        ("where(x < 0.4 + 0.05, x, 2)", np.where(X < 0.45, X, 2)),
        ("(x > 0.2) + (x > 0.6) - (x >= 0.8)", [0, 1, 1, 2, 1]),
        ("max(x, 0.5) * erf(x)", np.maximum(X, 0.5) * scipy.special.erf(X)),
        ("gamma(x) + erfcx(26.6)", scipy.special.gamma(X) + scipy.special.erfcx(26.6)),
        ("1/(1 + 2j*x)", 1 / (1 + 2j * X)),
        ("x + 9**9**9**9 + 1/0", np.inf),
    ],
)
def test_values(text, expected):
    np.testing.assert_allclose(expression(text)(X), expected, rtol=1e-13)


def test_random_expressions_mean_what_they_do_in_python():
    rng = np.random.default_rng(0)

    def write(depth):
        if not depth:
            return rng.choice(["x", "2.0", "0.5", "pi"])
        form = rng.choice(["{} + {}", "{}-{}", "{}*{}", "{} / {}", "-{}", "({})", "cos({})**2"])
        return form.format(write(depth - 1), write(rng.integers(depth)))

    for text in (write(4) for _ in range(60)):
        expected = eval(text, {"x": 0.37, "pi": math.pi, "cos": math.cos})
        assert expression(text)(0.37) == pytest.approx(expected, rel=1e-12), text


def test_any_name_is_a_parameter_in_order_of_appearance():
    model = expression("I*exp(-lambda*x) + E + gamma*I + τ + `in (m)`")
    assert model.param_names == ("I", "lambda", "E", "gamma", "τ", "in (m)")
    again = pickle.loads(pickle.dumps(model))
    assert again == model
    np.testing.assert_allclose(again(X, 2, 3, 4, 5, 6, 7), 2 * np.exp(-3 * X) + 27)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("open(x)", "not a known function"),
        ("Exp(x)", "Did you mean exp"),
        ("np.exp(x)", "not np.exp"),
        ("x.real", "not allowed"),
        ("x[0]", "not allowed"),
        ("'a'*x", "must come here"),
        ("lambda x: x", "operator is missing"),
        ("2x", "operator is missing"),
        ("a*(x", r"'\)' is missing"),
        ("a*x)", "not allowed"),
        ("a*", "the end"),
        ("", "the end"),
        ("exp(x, 2)", "takes 1"),
        ("0 < x < 1", "do not chain"),
        ("a*e^(-k*x)", "Write exp"),
        ("a*exp(-k*t)", "does not use x"),
        ("x+" * 2000 + "x", "limit is 4,000"),
        ("(" * 51 + "x" + ")" * 51, "50 deep"),
        ("-" * 500 + "x", "50 deep"),
        ("x^" * 500 + "x", "50 deep"),
        ("1<1+1*exp(" * 60 + "x" + ")" * 60, "50 deep"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_not_a_formula_is_refused_with_its_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        expression(text)


def test_expressions_at_the_limits_work():
    depth = expressions.DEEPEST
    assert expression("(" * depth + "x" + ")" * depth)(2.0) == 2
    assert expression("x+" * 1999 + "x")(1.0) == 2000


def test_variables_come_from_the_table():
    table = pd.DataFrame({"time (s)": X, "T": 1 + X**2, "unused": X})
    y = 2 * np.exp(-3 * X) + 0.5 * table["T"]
    fit = lsq.fit("E*exp(-lambda*`time (s)`) + I*T", table, y)
    assert fit.params == pytest.approx({"E": 2, "lambda": 3, "I": 0.5})
    with pytest.raises(ValueError, match="x has no 'T'"):
        fit.predict({"time (s)": X})
    with pytest.raises(ValueError, match="no start for k"):
        lsq.fit("a*exp(-k*x)", X, y, {"a": 1})
    assert as_model(np.exp, X) is np.exp
