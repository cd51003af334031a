"""A column of times of day, or of durations, as seconds."""

import re

import numpy as np
import pandas as pd

from jaxlsq.cli.cells import TIME, CellError

HOUR, DAY = 3600, 86400
LATEST_START = 1 / 6
"""Durations begin near zero. Times that are all past this share of a day may be a clock's."""


def to_seconds(cells: pd.Series, given: str | None) -> tuple[pd.Series, bool]:
    """`given` is that of --times. Also returns whether the clock went round."""
    parts = cells.str.extract(rf"^{TIME.pattern}$", flags=re.IGNORECASE)
    if (bad := parts["first"].isna()).any():
        raise CellError(bad.idxmax(), "which is not a time like the others")
    first, second, third = (parts[name].astype(float) for name in ("first", "second", "third"))
    has_fraction, has_half = parts["fraction"].notna(), parts["half"].notna()
    is_short = third.isna() & ~has_half
    # Only seconds have a fraction.
    in_minutes = is_short & (given == "minutes" or (is_short & has_fraction).any())
    if not given and (bad := is_short & ~in_minutes).any():
        raise CellError(
            bad.idxmax(),
            "which may be hours and minutes, or minutes and seconds. Pass --times clock, hours or "
            "minutes",
        )
    first = first.where(~has_half, first % 12 + 12 * parts["half"].isin(["p", "P"]))
    seconds = (HOUR * first + 60 * second + third.fillna(0)).where(~in_minutes, 60 * first + second)
    seconds += (
        parts["fraction"].map(lambda digits: float(f".{digits}"), "ignore").astype(float).fillna(0)
    )
    return unwound(seconds, HOUR if in_minutes.all() else DAY, given)


def unwound(seconds: pd.Series, period: int, given: str | None) -> tuple[pd.Series, bool]:
    """Times that go on rising where a clock starts again, and whether it did."""
    times = seconds.to_numpy()
    steps = np.diff(times)
    if given in ("hours", "minutes") or times.max() >= period or (steps >= 0).all():
        return seconds, False
    # A log may have its newest row first.
    way = -1 if (steps < 0).sum() > max((steps > 0).sum(), 1) else 1
    back = way * steps < 0
    if not back.any():
        return seconds, False
    if not given and not _passes_midnight_once(times[::way], period):
        if period == DAY and _passes_one_oclock(times[::way]):
            raise CellError(
                seconds.index[1:][back][0],
                "so the time runs backwards, as on a clock of twelve hours. Add AM and PM, or pass "
                "--times hours to take the times as they are",
            )
        if abs(steps).max() <= period / 2 and times.min() < LATEST_START * period:
            return seconds, False
        unit, turn = ("hours", "midnight") if period == DAY else ("minutes", "the hour")
        raise CellError(
            seconds.index[1:][back][0],
            f"so the time runs backwards. Pass --times clock if it has passed {turn}, or --times "
            f"{unit} to take the times as they are",
        )
    turns = way * np.cumsum(np.r_[False, back])
    return seconds + period * (turns - turns.min()), True


def _passes_midnight_once(times: np.ndarray, period: int) -> bool:
    """Whether they run from an evening into a morning, at the pace that they have elsewhere."""
    steps = np.diff(times)
    is_steady = steps.min() + period <= 2 * steps.max()
    return bool((steps < 0).sum() == 1 and is_steady and times[0] > max(times[-1], period / 2))


def _passes_one_oclock(times: np.ndarray) -> bool:
    """Whether they keep their pace on a dial that runs from 1:00 to 12:59."""
    steps, dial = np.diff(times), times - HOUR
    is_on_dial = dial.min() >= 0 and dial.max() < DAY / 2
    is_steady = (steps[steps < 0] + DAY / 2 <= 2 * steps.max()).all()
    return bool(is_on_dial and is_steady and not _repeats(times))


def _repeats(times: np.ndarray) -> bool:
    """As the durations of a schedule do, which several subjects follow."""
    return 2 * len(np.unique(times)) <= len(times)
