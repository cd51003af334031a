"""Timing on a noisy machine: contestants take turns, and each keeps its best."""

import time


def once(function):
    """Seconds taken, and the result."""
    began = time.perf_counter()
    result = function()
    return time.perf_counter() - began, result


def race(*functions, rounds=5):
    """The best time of each function, after a first call that is not counted."""
    for function in functions:
        function()
    times = [[once(function)[0] for function in functions] for _ in range(rounds)]
    return [min(column) for column in zip(*times, strict=True)]


def show(rows):
    """Rows of like dicts as a Markdown table."""
    names = list(dict.fromkeys(name for row in rows for name in row))

    def cell(value):
        if isinstance(value, float):
            return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
        return f"{value:,}" if type(value) is int else str(value)

    lines = [names, ["---"] * len(names), *([cell(row.get(n, "")) for n in names] for row in rows)]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)
