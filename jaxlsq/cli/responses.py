"""The file of `--response`."""

import re
from typing import Any

import numpy as np
import pandas as pd

from jaxlsq.cli.table import Table
from jaxlsq.models.convolved import UNEVEN

OWN_LAYOUT = dict.fromkeys(("header", "first_line", "last_line", "sheet"))
"""These options say where the data are in their own file, and not in this one."""


def columns_in(
    table: Table, x: str, y: pd.Series, column: str | None
) -> tuple[pd.Series, pd.Series]:
    """The response's x and its values. `x` and `y` are the data's."""
    at, of = table.find(x), table.need(column) if column else table.find(str(y.name))
    if len(table.names) == 2 and None in (at, of):
        # A column's number in the data's file says nothing of its number in this one.
        is_second = at == 1 and not re.fullmatch(r"col\d+", x)
        at, of = (1, 0) if of == 0 or (of is None and is_second) else (0, 1)
    if at is None or of is None:
        raise ValueError(
            f"It must have two columns, or {x} and {y.name} as the data "
            f"do, or {x} and a --response-column; it has {table.listed()}."
        )
    values = table.numbers(of).rename(table.names[of])
    if len(values) == len(y) and np.array_equal(values, y, equal_nan=True):
        raise ValueError("The response is the data themselves. Name it with --response-column.")
    return table.numbers(at).rename(table.names[at]), values


def response_of(x: pd.Series, y: pd.Series, curves: list[Any]) -> Any:
    """As `convolved` takes it: without its x if all the `curves` have that, which is the faster."""
    # In the data's own file each group may repeat it.
    at, values = pd.concat([x, y], axis=1).dropna().drop_duplicates().to_numpy().T
    even = np.linspace(at[0], at[-1], len(at)) if len(at) > 1 else at
    slack = UNEVEN / 2 * np.ptp(even) / len(at) if len(at) > 1 and at[-1] > at[0] else 0
    are_same = (len(c) == len(at) and (abs(c - even) < slack).all() for c in (at, *curves))
    return values if all(are_same) else (at, values)
