"""Formulas as text. They are parsed against the tables below, and never run as Python."""

import difflib
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from jaxlsq.arrays import Array
from jaxlsq.tracing import special
from jaxlsq.tracing.numpy_tracer import unwrap

LONGEST = 4_000
"""Characters."""
DEEPEST = 50
"""Brackets, signs and powers within one another."""

_UNARY = """exp expm1 log log10 log2 log1p sqrt cbrt abs sign sin cos tan asin acos atan arcsin
    arccos arctan sinh cosh tanh asinh acosh atanh arcsinh arccosh arctanh sinc real imag conj
    angle"""
FUNCTIONS: dict[str, tuple[Any, int]] = {
    **{name: (getattr(jnp, name), 1) for name in _UNARY.split()},
    **{n: (getattr(jnp, n), 2) for n in ("atan2", "arctan2", "hypot", "minimum", "maximum")},
    "ln": (jnp.log, 1),
    "erf": (jax.lax.erf, 1),
    "erfc": (jax.lax.erfc, 1),
    "erfcx": (special.erfcx, 1),
    "gamma": (lambda x: jax.scipy.special.gamma(x), 1),
    "lgamma": (jax.lax.lgamma, 1),
    "expit": (jax.nn.sigmoid, 1),
    "pow": (jnp.power, 2),
    "min": (jnp.minimum, 2),
    "max": (jnp.maximum, 2),
    "where": (jnp.where, 3),
    "voigt_profile": (special.voigt_profile, 3),
}
"""Each with its number of arguments."""
_SIGN, _POWER = 4, 5
_OPERATORS: dict[str, tuple[Any, int]] = {
    "<": (lambda a, b: jnp.less(a, b) * 1.0, 1),
    "<=": (lambda a, b: jnp.less_equal(a, b) * 1.0, 1),
    ">": (lambda a, b: jnp.greater(a, b) * 1.0, 1),
    ">=": (lambda a, b: jnp.greater_equal(a, b) * 1.0, 1),
    "+": (jnp.add, 2),
    "-": (jnp.subtract, 2),
    "*": (jnp.multiply, 3),
    "/": (jnp.divide, 3),
    "**": (jnp.power, _POWER),
    "^": (jnp.power, _POWER),
}
"""Each with how tightly it binds."""
_TOKEN = re.compile(
    r"(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?j?)"
    r"|(?P<name>[^\W\d]\w*)|(?P<quoted>`[^`]+`)|(?P<symbol>\*\*|<=|>=|\S)"
)
_WHOLE_POWERS = 64
"""Whole exponents up to this become multiplications, which are exact for a negative base."""

Step = tuple[str, Any]
"""One instruction for a stack: its kind, and a number, a name or a symbol."""


class _Parser:
    """Precedence climbing, which leaves `steps` in postfix order."""

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(f"An expression must be text, not {text!r:.60}.")
        if len(text) > LONGEST:
            raise ValueError(
                f"The expression has {len(text):,} characters; the limit is {LONGEST:,}."
            )
        self.text, self.at = text, 0
        self.tokens = [(m.lastgroup, m.group(), m.start()) for m in _TOKEN.finditer(text)]
        self.tokens.append(("end", "", len(text)))
        self.steps: list[Step] = []
        self.binary(1, 0)
        self.expect("")

    @property
    def next(self) -> str:
        return self.tokens[self.at][1]

    def fail(self, why: str, back: int = 0) -> NoReturn:
        where = self.tokens[self.at - back][2]
        near = self.text[max(where - 30, 0) : where + 30]
        raise ValueError(
            f"The expression cannot be read at character {where + 1} of {near!r}: {why}."
        )

    def expect(self, symbol: str) -> None:
        if self.next != symbol:
            if self.tokens[self.at][0] in ("name", "number", "quoted") or self.next == "(":
                self.fail(
                    "an operator is missing. Write 2*x, and `a name with spaces` in backticks"
                )
            if self.next == ".":
                self.fail("'.' is not allowed. Write exp(x), not np.exp(x)")
            self.fail(
                f"{self.next!r} is not allowed here" if self.next else f"{symbol!r} is missing"
            )
        self.at += 1

    def binary(self, loosest: int, depth: int) -> None:
        if depth > DEEPEST:
            self.fail(f"it is nested more than {DEEPEST} deep")
        self.operand(depth)
        compared = False
        while (symbol := self.next) in _OPERATORS and (binds := _OPERATORS[symbol][1]) >= loosest:
            if compared and binds == 1:
                self.fail("comparisons do not chain. Write (a < x) * (x < b)")
            self.at, compared = self.at + 1, binds == 1
            self.binary(binds + (binds != _POWER), depth + (binds == _POWER))
            kind, last = self.steps[-1]
            is_small = kind == "number" and isinstance(last, float) and abs(last) <= _WHOLE_POWERS
            if binds == _POWER and is_small and last.is_integer():
                self.steps[-1] = kind, int(last)
            self.steps.append(("operator", symbol))

    def operand(self, depth: int) -> None:
        kind, token, _ = self.tokens[self.at]
        self.at += 1
        if kind == "number":
            self.steps.append((kind, complex(token) if token[-1] == "j" else float(token)))
        elif token in ("+", "-"):
            self.binary(_SIGN, depth + 1)
            if token == "-" and self.steps[-1][0] == "number":
                self.steps[-1] = "number", -self.steps[-1][1]
            elif token == "-":
                self.steps.append(("negate", None))
        elif token == "(":
            self.binary(1, depth + 1)
            self.expect(")")
        elif kind == "name" and self.next == "(":
            self.call(token, depth)
        elif token == "e" and self.next in ("^", "**"):
            self.fail("e would be a parameter. Write exp(...), or `e` if you mean one", 1)
        elif kind in ("name", "quoted"):
            self.steps.append(("number", math.pi) if token == "pi" else ("name", token.strip("`")))
        else:
            self.fail(f"a number, a name or '(' must come here, not {token or 'the end'!r}", 1)

    def call(self, name: str, depth: int) -> None:
        if name not in FUNCTIONS:
            close = difflib.get_close_matches(name.lower(), FUNCTIONS, n=1)
            mend = f"Did you mean {close[0]}" if close else f"To multiply, write {name}*(...)"
            self.fail(f"{name} is not a known function. {mend}", 1)
        count = 0
        while not count or self.next == ",":
            self.at, count = self.at + 1, count + 1
            self.binary(1, depth + 1)
        self.expect(")")
        if count != FUNCTIONS[name][1]:
            self.fail(f"{name} takes {FUNCTIONS[name][1]} argument(s), not {count}", 1)
        self.steps.append(("function", name))


@dataclass(frozen=True)
class Formula:
    """A parsed expression, as a function `(x, *values)`."""

    text: str
    steps: tuple[Step, ...]
    variables: tuple[str, ...]
    """Those that the text uses."""
    param_names: tuple[str, ...]

    @classmethod
    def parse(cls, text: str, variables: Sequence[str]) -> "Formula":
        steps = _Parser(text).steps
        used = tuple(name for name in _names(steps) if name in variables)
        params = tuple(name for name in _names(steps) if name not in variables)
        if not used and len(params) > 1:
            raise ValueError(
                f"The expression {text!r:.80} does not use "
                f"{' or '.join(map(str, variables[:20]))}, so it is a constant. Use that name, or "
                "give x as a dict by the expression's own names."
            )
        return cls(text, tuple(steps), used, params)

    @property
    def __name__(self) -> str:
        return " ".join(self.text.split())

    def __call__(self, x: Any, *values: Any) -> Array:
        x, values = unwrap((x, values))
        if not isinstance(x, Mapping):
            if len(self.variables) > 1 or isinstance(x, tuple):
                raise TypeError(f"x must be a dict with the keys {', '.join(self.variables)}.")
            x = dict.fromkeys(self.variables, x)
        if missing := [name for name in self.variables if name not in x]:
            raise ValueError(f"x has no {missing[0]!r}; its keys are {', '.join(map(str, x))}.")
        names = {**x, **dict(zip(self.param_names, values, strict=True))}
        stack: list[Any] = []
        for kind, what in self.steps:
            if kind == "number":
                stack.append(what)
            elif kind == "name":
                stack.append(jnp.asarray(names[what]) * 1.0)
            elif kind == "negate":
                stack[-1] = -stack[-1]
            elif kind == "operator":
                stack[-2:] = [_OPERATORS[what][0](*stack[-2:])]
            else:
                function, count = FUNCTIONS[what]
                stack[-count:] = [function(*stack[-count:])]
        return stack[0]


def names_in(text: str) -> list[str]:
    """The variables and parameters of an expression, in order of first appearance."""
    return _names(_Parser(text).steps)


def _names(steps: list[Step]) -> list[str]:
    return list(dict.fromkeys(what for kind, what in steps if kind == "name"))
