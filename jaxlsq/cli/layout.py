"""Finding the table among a file's rows: its header, and what is title, comment or footer."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

import pandas as pd

from jaxlsq.cli.cells import is_missing, is_value
from jaxlsq.cli.table import Reading, Table, short_name

SAMPLE = 400
"""About this many rows, spread over the file, decide its layout."""
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?|mean:?|average:?", re.IGNORECASE)


class Row(NamedTuple):
    line: int
    cells: list[str]
    """Stripped, and without the empty ones at the end."""


@dataclass(frozen=True)
class _Shape:
    """What most rows with numbers in them look like."""

    width: int
    numeric: list[int]

    @classmethod
    def of(cls, rows: list[Row], comment: str) -> "_Shape":
        sample = [row.cells for row in rows[:: len(rows) // SAMPLE + 1]]
        sample = [cells for cells in sample if any(map(is_value, cells[1:]))] or sample
        sample = [c for c in sample if not (comment and c[0].startswith(comment))] or sample
        columns = [
            [c for c in column if not is_missing(c)]
            for column in zip_longest(*sample, fillvalue="")
        ]
        numeric = [
            i for i, cells in enumerate(columns)
            if 2 * sum(map(is_value, cells)) >= max(len(cells), 1)
        ]  # fmt: skip
        widths = Counter(map(len, sample))
        return cls(max(widths, key=lambda width: (widths[width], width), default=0), numeric)

    def count(self, cells: list[str]) -> tuple[int, int]:
        """How many values and how many words stand in the columns of numbers."""
        filled = [cells[i] for i in self.numeric if i < len(cells) and not is_missing(cells[i])]
        values = sum(map(is_value, filled))
        return values, len(filled) - values

    def is_data(self, cells: list[str]) -> bool:
        values, words = self.count(cells)
        return values > 0 and not words and len(cells) > 1


def find_table(
    rows: list[Row], how: Reading, wanted: Collection[str], delimiter: str | None
) -> Table:
    """The table in `rows`. The `wanted` names settle which of several lines is the header."""
    rows = [row for row in rows if row.cells and row.line <= (how.last_line or row.line)]
    mark, after = how.comment or "#", how.header or 0
    shape = _Shape.of([row for row in rows if row.line > after], mark)
    comments = _comments(rows, shape, how.comment)
    data = (i for i, row in enumerate(rows) if row.line > after and row.line not in comments)
    first = next((i for i in data if shape.is_data(rows[i].cells)), None)
    if first is None:
        raise ValueError(
            "There are no rows of numbers in two or more columns. If there should be, pass "
            "--delimiter or --encoding."
        )
    above = [Row(row.line, _names(row, shape, mark, delimiter)) for row in rows[:first]]
    header = _header(above, shape, how.header, wanted, comments)
    # With no header, rows of numbers that have a stray word are still rows of the table.
    while not header and first and rows[first - 1].line not in comments:
        if len(rows[first - 1].cells) != shape.width or not shape.count(rows[first - 1].cells)[0]:
            break
        first -= 1
    top = header.line if header else rows[first].line - 1
    names = header.cells if header else []
    body = [row for row in rows if row.line > top and row.line not in comments]
    body, notes = _trimmed([row for row in body if row.cells != names], shape, bool(header))
    if delimiter == " " or (delimiter and header):
        _check_widths(body, len(names) or shape.width, gaps_show=delimiter != " ")
    if not how.last_line:
        _refuse_total(body)
    lines = pd.Index([row.line for row in body], name="line")
    columns = list(zip_longest(*(row.cells for row in body), fillvalue=""))
    columns += [("",) * len(body)] * (len(names) - len(columns))
    series = [pd.Series(column, lines, object) for column in columns]
    return Table(names + [""] * (len(series) - len(names)), series, how, delimiter, notes)


def _trimmed(body: list[Row], shape: _Shape, has_header: bool) -> tuple[list[Row], list[str]]:
    """The rows without a line of units or a footer, and what to tell the user."""
    notes = [] if has_header else ["There is no header, so the columns are col1, col2 and so on."]
    if has_header and _is_units(body[0].cells, shape):
        notes.append(f"Line {body[0].line} is taken for units and skipped.")
        body = body[1:]
    end = len(body)
    while end and _is_remark(body[end - 1].cells):
        end -= 1
    if end < len(body):
        notes.append(f"The text from line {body[end].line} on is taken for a footer and skipped.")
    return body[:end], notes


def _is_remark(cells: list[str]) -> bool:
    return sum(map(bool, cells)) == 1 and not any(map(is_value, cells))


def _comments(rows: list[Row], shape: _Shape, given: str | None) -> set[int]:
    """The lines that are comments. A label such as `#12` in the first column is not one."""
    mark = "#" if given is None else given
    marked = [
        r for r in rows if mark and r.cells[0].startswith(mark) and not is_missing(r.cells[0])
    ]
    if given is None and 0 not in shape.numeric:
        labels = [r for r in marked if r.cells[0][1:2].strip() and shape.is_data(r.cells)]
        if 0 < len(labels) < len(rows) / 2:
            raise ValueError(
                f"Line {labels[0].line} starts with {labels[0].cells[0]!r}, which may be a label "
                "or a comment. Pass --comment '#' to skip such lines, or --comment '' to read them."
            )
        return {row.line for row in marked} - {row.line for row in labels}
    return {row.line for row in marked}


def _names(row: Row, shape: _Shape, mark: str, delimiter: str | None) -> list[str]:
    """The row read as a header, which instruments often write as a comment."""
    cells = list(row.cells)
    if cells[0].startswith(mark) and (cells[0] != mark or delimiter == " "):
        cells[0] = cells[0].lstrip(mark).strip()
        cells = cells[1:] if delimiter == " " and not cells[0] else cells
    if delimiter != " " and len(cells) == 1 and row.cells[0].startswith(mark):
        cells = cells[0].split()
    if len(cells) > shape.width and delimiter == " ":
        cells = re.findall(r"\S+(?: [(\[][^)\]]*[)\]])?", " ".join(cells))
    return [" ".join(cell.split()) for cell in cells]


def _header(
    above: list[Row], shape: _Shape, line: int | None, wanted: Collection[str], comments: set[int]
) -> Row | None:
    if line is not None:
        found = next((row for row in above if row.line == line), None)
        if line and found is None:
            raise ValueError(f"--header {line} names an empty line.")
        return found
    names = {short_name(name).casefold() for name in wanted}

    def merit(row: Row) -> tuple[int, bool, bool, int]:
        asked = len(names & {short_name(cell).casefold() for cell in row.cells})
        return asked, row.line not in comments, not shape.count(row.cells)[0], row.line

    def could_be(row: Row) -> bool:
        values, words = shape.count(row.cells)
        if len(row.cells) < shape.width or not words:
            return False
        # A comment may by chance have as many words as the table has columns, and words among
        # numbers may be typing errors in the first row: either needs a wanted name to count.
        is_prose = row.line in comments and (row is not above[-1] or len(row.cells) > shape.width)
        return bool(merit(row)[0]) or not (is_prose or values)

    # One that is too short is taken if it has the names, so that the error can say so.
    short = [row for row in above if len(row.cells) > 1 and merit(row)[0] > 1]
    return max(list(filter(could_be, above)) or short, key=merit, default=None)


def _is_units(cells: list[str], shape: _Shape) -> bool:
    values, words = shape.count(cells)
    labels = [
        cell for i, cell in enumerate(cells) if i not in shape.numeric and not is_missing(cell)
    ]
    return not values and words > bool(labels)


def _check_widths(body: list[Row], width: int, *, gaps_show: bool) -> None:
    """Refuse rows whose cells may have slipped into other columns."""
    for line, cells in body:
        if len(cells) > width or (len(cells) < width and not gaps_show):
            raise ValueError(
                f"Line {line} has {len(cells)} cells, but the table has {width} columns. Quote any "
                "cell or name that holds the delimiter, write NA in a gap, or pass --delimiter, "
                "--header or --last-line."
            )


def _refuse_total(body: list[Row]) -> None:
    line, label = body[-1].line, next(filter(None, body[-1].cells))
    if _TOTAL.fullmatch(label) and sum(label in r.cells for r in body) == 1:
        raise ValueError(
            f"Line {line}, {label!r}, looks like a summary of the rows above. Pass "
            f"--last-line {line - 1} to leave it out, or --last-line {line} to keep it."
        )
