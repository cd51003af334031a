"""From lines of text to rows of cells: the delimiter, quotes, and R's row names."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

from jaxlsq.cli.cells import is_number, is_value
from jaxlsq.cli.layout import SAMPLE, Row
from jaxlsq.cli.table import ReadOptions

DELIMITERS = "\t;|, "
"""By how rarely each turns up inside a cell. A space stands for any run of white space."""
SPACED_COMMA = ", "
"""It parts numbers that have commas of their own."""

MOST_LINES = 0.6
"""A delimiter must find values in this share of the lines that the best one does."""
CLEARLY_MORE = 0.2
"""Spaces win over commas if they leave this much larger a share of the cells as values."""
NEARLY_ALL = 0.9
"""Padding puts spaces after some commas, but not after the same ones in this share of the rows."""
_QUOTED = re.compile(r'"[^"]*"')


def split(lines: list[str], delimiter: str) -> Iterator[Row]:
    if delimiter == " ":
        lines = [re.sub(r"[ \t]+", " ", line).strip() for line in lines]
    elif delimiter == SPACED_COMMA:
        lines, delimiter = [re.sub(r",\s+", "\t", line) for line in lines], "\t"
    form: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": True}
    reader, skipped, done = csv.reader(lines, **form), 0, 0
    while done < len(lines):
        try:
            cells = _next_cells(reader, lines, done, skipped, form)
        except ValueError:
            if not _is_title(lines[done], delimiter):
                raise
            cells, skipped = [lines[done]], done + 1
            reader = csv.reader(islice(lines, skipped, None), **form)
        yield Row.of(done + 1, cells)
        done = skipped + reader.line_num


def _next_cells(
    reader: Any, lines: list[str], done: int, skipped: int, form: dict[str, Any]
) -> list[str]:
    try:
        cells = next(reader)
        if len(taken := lines[done : skipped + reader.line_num]) > 1:
            # A quote that is never closed would swallow rows without a word.
            list(csv.reader(taken, strict=True, **form))
            _refuse_swallowed(taken, done + 1, len(cells), form["delimiter"])
    except csv.Error as error:
        raise ValueError(
            f"Line {done + 1} cannot be read ({error}). Is a quote not closed?"
        ) from None
    return cells


def _is_title(line: str, delimiter: str) -> bool:
    """Whether its open quote is no cell's. Some instruments begin each line of text with one."""
    cells = [cell.strip() for cell in line.split(delimiter)]
    is_ditto = cells[0] == '"' and delimiter != " "
    is_text = 2 * sum(map(is_value, cells)) < len(cells)
    return cells[0].startswith("#") or (cells[0].startswith('"') and is_text and not is_ditto)


def _refuse_swallowed(lines: list[str], first: int, width: int, delimiter: str) -> None:
    """Two ditto marks in a column read as the quotes around one cell."""
    rows = [line.split(delimiter) for line in lines]
    if all(len(cells) >= width > 1 and any(is_value(c.strip()) for c in cells) for cells in rows):
        raise ValueError(
            f"The quote on line {first} runs on to line {first + len(lines) - 1}, and takes in "
            "whole rows. If it is a ditto mark, write the value out."
        )


def without_row_names(lines: list[str], delimiter: str) -> list[str]:
    """R's `write.table` begins each row with a name in quotes, for which its header has no cell."""
    if not all(line.startswith('"') for line in lines if line.strip()):
        return lines
    header, *rows = (_QUOTED.sub('"', line).strip("\n").split(delimiter) for line in lines)
    is_header = len(header) > 1 and set(header) == {'"'}
    if not is_header or any(len(row) != len(header) + 1 for row in rows if row != [""]):
        return lines
    return [lines[0], *(_QUOTED.sub("", line, count=1)[1:] for line in lines[1:])]


def find_delimiter(lines: list[str], how: ReadOptions) -> str:
    """The first of `DELIMITERS` that parts values from the rest in about as many lines as any."""
    begin = max(how.header or 0, (how.first_line or 1) - 1)
    sample = lines[begin :: len(lines[begin:]) // SAMPLE + 1]
    sample = [line for line in sample if not line.startswith("#") and line.strip()] or sample
    shares = {}
    for delimiter in DELIMITERS:
        rows = [row.cells for line in sample for row in split([line], delimiter)]
        found = (sum(map(is_value, cells)) / len(cells) for cells in rows if len(cells) > 1)
        shares[delimiter] = [share for share in found if share]
    most = max(map(len, shares.values()))
    able = [delimiter for delimiter in DELIMITERS if len(shares[delimiter]) >= MOST_LINES * most]
    if able[0] == "," and _has_spaced_commas(sample, lines, how):
        return SPACED_COMMA
    # In "1,5 2,5" commas part out values too, but spaces leave nothing else.
    if able[0] == "," and sum(shares[" "]) > sum(shares[","]) + CLEARLY_MORE * most:
        return " "
    return able[0]


def _has_spaced_commas(sample: list[str], lines: list[str], how: ReadOptions) -> bool:
    """Whether `400,25, 17,125` is two numbers. The header or --decimal must tell."""
    rows = {line: re.split(r",\s+", line.strip().rstrip(",")) for line in sample}
    rows = {
        line: cells for line, cells in rows.items() if any(map(is_number, line.strip().split(",")))
    }
    able = {
        line: cells
        for line, cells in rows.items()
        if len(cells) > 1 and all(is_number(cell) or "," not in cell for cell in cells)
    }
    example = next((line for line, cells in able.items() if "," in "".join(cells)), None)
    if example is None:
        return False
    width, count = Counter(map(len, able.values())).most_common(1)[0]
    if count < NEARLY_ALL * len(rows):
        return False
    above = lines[: how.header or lines.index(next(iter(able)))]
    names = next((line for line in reversed(above) if line.strip()), "").strip(" ,\n").split(",")
    if len(names) in (width, pieces := len(example.strip().rstrip(",").split(","))):
        return len(names) == width
    if how.decimal == ",":
        return True
    raise ValueError(
        f"Line {lines.index(example) + 1}, {example.strip()!r:.60}, may hold {len(able[example])} "
        f"cells or {pieces}. Pass --delimiter '{SPACED_COMMA}' if only a comma with a space after "
        "it parts them, or --delimiter , if every comma does."
    )
