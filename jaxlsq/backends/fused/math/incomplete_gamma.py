"""The regularised incomplete gamma functions P and Q as nodes, with the slope of P in its order.

Below x = a + 1, P is a power series; from there on Q is Legendre's continued fraction, summed by
Steed's rule. Each recurrence carries its own derivative by a.
"""

import math
from collections.abc import Callable

from jaxlsq.backends.fused.ir.graph import F64, Node, select

NEGLIGIBLE = 2.0**-55
MOST_TERMS = 20_000
"""About 9√a are needed near x = a. Beyond this the result is NaN."""


def _summed(used: Node, first: list[Node], step: Callable[..., list[Node]]) -> list[Node]:
    """The sums of a state's first two entries, a term and its slope, as `step(n, *state)` goes on.

    A lane's sums stop when its own terms are negligible, so that its neighbours cannot change them.
    """
    graph = used.graph
    first = [graph.splat(value) if used.varying else value for value in first]
    with graph.loop() as loop:
        n, going = loop.carry(graph.constant(1, F64)), loop.carry(used)
        state, sums = [*map(loop.carry, first)], [*map(loop.carry, first[:2])]
        after = step(n, *state)
        added = [select(going, a + b, a) for a, b in zip(sums, after, strict=False)]
        still = going & (abs(after[0]) + abs(after[1]) > NEGLIGIBLE * abs(added[0]))
        loop.update([n, going, *state, *sums], [n + 1, still, *after, *added])
        loop.again = graph.any(still) & (n < MOST_TERMS)
    return [select(loop.results[going], math.nan, loop.results[each]) for each in sums]


def incomplete_gamma(a: Node, x: Node) -> tuple[Node, Node, Node]:
    """P, Q and ∂P/∂a, in double precision."""
    call, is_low = a.graph.call, x < a + 1
    is_valid = (a > 0) & (x >= 0) | a.eq(0) & (x > 0)
    # x^a exp(-x) / Γ(a + 1), and the slope of its logarithm.
    factor = call("exp", a * call("log", x) - x - call("lgamma", a + 1))
    rate = call("log", x) - call("digamma", a + 1)
    matters = is_valid & (factor > 0)

    def series(n: Node, term: Node, slope: Node) -> list[Node]:
        inverse = 1 / (a + n)
        after = term * x * inverse
        return [after, (slope * x - after) * inverse]

    def fraction(n: Node, term: Node, slope: Node, d: Node, d_slope: Node) -> list[Node]:
        top, top_slope = n * (a - n) * d, n * (d + (a - n) * d_slope)
        d = 1 / (x - a + (2 * n + 1) + top)
        d_slope = (1 - top_slope) * d * d
        ratio, ratio_slope = -top * d, -(top_slope * d + top * d_slope)
        return [term * ratio, slope * ratio + term * ratio_slope, d, d_slope]

    low, low_slope = _summed(matters & is_low, [a.like(1), a.like(0)], series)
    d = 1 / (x - a + 1)
    high, high_slope = _summed(matters & ~is_low, [d, d * d, d, d * d], fraction)
    smaller = select(matters, factor * select(is_low, low, a * high), 0)
    slope = select(is_low, low_slope + rate * low, -(high + a * (high_slope + rate * high)))
    p, q = select(is_low, smaller, 1 - smaller), select(is_low, 1 - smaller, smaller)
    found = [select(is_valid, v, math.nan) for v in (p, q, select(matters, factor * slope, 0))]
    return found[0], found[1], found[2]
