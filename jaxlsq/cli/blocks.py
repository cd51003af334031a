"""Telling several tables in one file, such as a sample and its dark, from one table with gaps."""

import dataclasses
import re
from contextlib import suppress
from itertools import pairwise

import numpy as np
import pandas as pd

from jaxlsq.cli.table import Table

FEWEST_ROWS = 3
"""A shorter run of rows is in order by chance."""
MOST_COLUMNS = 4
"""An x that has not been named is among the first so many columns."""
_TITLE = re.compile(
    r"\W*(?:title|name|sample|spectrum|scan|run|label)(?: ?(?:name|id|no\.?))? *[=:] *(.+)",
    re.IGNORECASE,
)


def refuse_several(table: Table, blocks: list[list[int]], between: dict[int, str]) -> None:
    """`blocks` are the lines of each unbroken run of rows; `between` has the other lines' text."""
    blocks = [block for block in blocks if len(block) >= FEWEST_ROWS]
    if table.how.pool or len(blocks) < 2:
        return
    used = {table.find(name) for name in table.wanted} - {None}
    keys = {i for i, column in enumerate(table.columns) if _tells_apart(column, blocks)}
    if keys & used:
        return
    if _have_own_titles(blocks, between):
        why = "has its own title"
    elif not keys and (name := _repeated_axis(table, blocks, used)):
        why = f"goes through the values of {name!r} again"
    else:
        return
    first, second = blocks[:2]
    raise ValueError(
        f"The file seems to hold {len(blocks)} tables, of which each {why}: lines {first[0]} to "
        f"{first[-1]}, then {second[0]} to {second[-1]}. Choose one, as with --first-line "
        f"{first[0]} --last-line {first[-1]}, or pass --pool to take them as one."
    )


def _tells_apart(column: pd.Series, blocks: list[list[int]]) -> bool:
    """Whether it labels the blocks, which makes them the groups of one table."""
    labels = [set(column[block]) for block in blocks]
    return all(len(each) == 1 for each in labels) and len(set().union(*labels)) > 1


def _have_own_titles(blocks: list[list[int]], between: dict[int, str]) -> bool:
    titles = {line: found[1] for line, text in between.items() if (found := _TITLE.match(text))}
    ends = [0, *(block[-1] for block in blocks[:-1])]
    headings = {
        tuple(title for line, title in titles.items() if end < line < block[0])
        for end, block in zip(ends, blocks, strict=True)
    }
    return len(headings - {()}) > 1


def _repeated_axis(table: Table, blocks: list[list[int]], used: set) -> str | None:
    """The name of a column that is in order in each block, and overlaps from one to the next."""
    lines = [line for block in blocks for line in block]
    rows = dataclasses.replace(table, columns=[each[lines] for each in table.columns], notes=[])
    for i in sorted(used.union(range(min(len(table.columns), MOST_COLUMNS)))):
        with suppress(ValueError):
            values = rows.numbers(i)
            runs = [values[block].dropna() for block in blocks]
            if all(map(_is_in_order, runs)) and any(_overlap(a, b) for a, b in pairwise(runs)):
                return table.names[i]
    return None


def _is_in_order(run: pd.Series) -> bool:
    is_sorted = run.is_monotonic_increasing or run.is_monotonic_decreasing
    return is_sorted and run.nunique() >= FEWEST_ROWS


def _overlap(a: pd.Series, b: pd.Series) -> bool:
    """By most of the shorter one's range."""
    common = min(a.max(), b.max()) - max(a.min(), b.min())
    return bool(2 * common > min(np.ptp(a), np.ptp(b)))
