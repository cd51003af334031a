"""The file of `--response`."""

from typing import Any

import numpy as np
import pandas as pd

from jaxlsq.cli.table import Table
from jaxlsq.models.convolved import UNEVEN

OWN_LAYOUT = dict.fromkeys(("header", "first_line", "last_line", "sheet"))
"""These options say where the data are in their own file, and not in this one."""


def response_in(table: Table, x: str, y: str, curves: list[Any]) -> Any:
    """As `convolved` takes it: without its x if all the `curves` have that, which is the faster."""
    if any(np.ndim(curve) > 1 for curve in curves):
        raise ValueError(f"--response is for one x, and this fit has {x}.")
    places = [table.find(x), table.find(y)]
    if None in places and len(table.names) != 2:
        raise ValueError(
            f"The file of --response must have two columns, or {x} and {y} as the data do; it has "
            f"{table.listed()}."
        )
    if None in places:
        places = [1, 0] if places[0] == 1 or places[1] == 0 else [0, 1]
    at, values = pd.concat([table.numbers(i or 0) for i in places], axis=1).dropna().to_numpy().T
    even = np.linspace(at[0], at[-1], len(at)) if len(at) > 1 else at
    slack = UNEVEN / 2 * np.ptp(even) / len(at) if len(at) > 1 and at[-1] > at[0] else 0
    are_same = (len(c) == len(at) and (abs(c - even) < slack).all() for c in (at, *curves))
    return values if all(are_same) else (at, values)
