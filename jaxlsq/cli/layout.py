"""Finding the table among a file's rows: its header, and what is title, comment or footer."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

import pandas as pd

from jaxlsq.cli.blocks import refuse_several
from jaxlsq.cli.cells import Exact, is_missing, is_value
from jaxlsq.cli.table import ReadOptions, Table, short_name
from jaxlsq.inference.diagnostics_tests import first_few

SAMPLE = 400
"""About this many rows, spread over the file, decide its layout."""
_SUMMARY = re.compile(r"((grand |sub)?totals?|sum|mean|average|avg|median):?", re.IGNORECASE)
_FURTHER = re.compile(
    r"(n|count|min|max|var|variance|s\.?[de]\.?m?|st\.? ?de?v?\.?):?", re.IGNORECASE
)
"""These could be a label of the data's own, unless they stand beside a `_SUMMARY`."""
_CELL_ERROR = re.compile(r"#(DIV/0!|REF!|VALUE!|NAME\?|NUM!|NULL!|SPILL!|CALC!|##+)")


class Row(NamedTuple):
    line: int
    cells: list[str]
    """Stripped, and without the empty ones at the end."""

    @classmethod
    def of(cls, line: int, cells: Iterable[str]) -> "Row":
        stripped = [c if isinstance(c, Exact) else c.rstrip("\0").strip() for c in cells]
        while stripped and not stripped[-1]:
            stripped.pop()
        return cls(line, stripped)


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

    def is_keyed(self, cells: list[str]) -> bool:
        """Whether it has a word where rows begin with a number, as a setting `Speed,100` has."""
        return 0 in self.numeric and cells[0][:1].isalpha() and self.count(cells[:1]) == (0, 1)


def find_table(
    rows: list[Row], how: ReadOptions, wanted: Collection[str], delimiter: str | None
) -> Table:
    """The table in `rows`. The `wanted` names settle which of several lines is the header."""
    rows = [row for row in rows if row.cells and row.line <= (how.last_line or row.line)]
    mark, after = how.comment or "#", how.header or 0
    begin = max(after + 1, how.first_line or 0)
    shape = _Shape.of([row for row in rows if row.line >= begin], mark)
    comments = _comments(rows, how.comment)
    if how.comment is None and 0 not in shape.numeric:
        comments -= _labels(rows, shape, comments)
    data = (i for i, row in enumerate(rows) if row.line >= begin and row.line not in comments)
    first = next((i for i in data if shape.is_data(rows[i].cells)), None)
    if first is None:
        raise ValueError(
            "There are no rows of numbers in two or more columns. If there should be, pass "
            "--delimiter or --encoding."
        )
    above = [Row(row.line, _names(row, shape, mark, delimiter)) for row in rows[:first]]
    header = _header(above, shape, how.header, wanted, comments)
    is_long = header and delimiter == " " and len(header.cells) > shape.width
    if header and is_long and how.header is None and not _is_wanted(header.cells, wanted):
        header = None  # Spaces part the words of a title too.
    # With no header, rows of numbers that have a stray word are still rows of the table.
    while not (header or how.first_line) and first and rows[first - 1].line not in comments:
        if len(rows[first - 1].cells) != shape.width or not shape.count(rows[first - 1].cells)[0]:
            break
        first -= 1
    top = header.line if header else rows[first].line - 1
    names = header.cells if header else []
    below = [row for row in rows if row.line > top]
    skipped = [
        row for row in below if row.line in comments or row.cells == names or row.line < begin
    ]
    if how.comment is None and wanted and not _is_wanted([*names[:1], "col1"], wanted):
        # Only in a column that is used must a cell be a number, and so a mark before it a comment.
        _refuse_label([row for row in skipped if row.line in comments and _is_row(row, shape)])
    lost = {row.line for row in skipped}
    body, notes = _trimmed([row for row in below if row.line not in lost], shape, bool(header))
    if skipped:
        which = first_few([row.line for row in skipped])
        notes.append(f"Skipped as comments, titles or the header again: line {which}.")
    if not header and rows[:first] and not how.first_line:
        notes.append(f"The lines before line {body[0].line} are taken for titles and skipped.")
    lines = pd.Index([row.line for row in body], name="line")
    columns = list(zip_longest(*(row.cells for row in body), fillvalue=""))
    columns += [("",) * len(body)] * (len(names) - len(columns))
    series = [pd.Series(column, lines, object) for column in columns]
    table = Table(names + [""] * (len(series) - len(names)), series, how, delimiter, notes, wanted)
    refuse_several(table, *_blocks(rows, body, shape))
    if delimiter == " " or (delimiter and header):
        _check_widths(body, len(names) or shape.width, gaps_show=delimiter != " ")
    elif not (header or how.first_line) and len(body[0].cells) < shape.width:
        raise ValueError(
            f"Line {body[0].line} has {len(body[0].cells)} cells where most have {shape.width}, so "
            "it may hold settings. Say where the data begin with --first-line."
        )
    _refuse_summaries(body, shape, how)
    return table


def _blocks(
    rows: list[Row], body: list[Row], shape: _Shape
) -> tuple[list[list[int]], dict[int, str]]:
    """The lines of each run of rows that no empty line or text breaks, and that text by line."""
    blocks: list[list[int]] = []
    expected = None
    for line, cells in body:
        # Most rows show at a glance what they are. One of gaps is still a row.
        is_plain = any(cell[:1].isdigit() for cell in cells)
        if is_plain or not (_is_remark(cells) or _is_heading(cells, shape)):
            blocks += [[]] * (line != expected)
            blocks[-1].append(line)
            expected = line + 1 + "".join(cells).count("\n")
    inside = {line for block in blocks for line in block}
    return blocks, {row.line: " ".join(row.cells) for row in rows if row.line not in inside}


def _is_heading(cells: list[str], shape: _Shape) -> bool:
    values, words = shape.count(cells)
    return words > 1 and not values


def _trimmed(body: list[Row], shape: _Shape, has_header: bool) -> tuple[list[Row], list[str]]:
    """The rows without a line of units or a footer, and what to tell the user."""
    notes = [] if has_header else ["There is no header, so the columns are col1, col2 and so on."]
    if has_header and _is_units(body[0].cells, shape):
        notes.append(f"Line {body[0].line} is taken for units and skipped.")
        body = body[1:]
    end = len(body)
    while end and (_is_remark(body[end - 1].cells) or shape.is_keyed(body[end - 1].cells)):
        end -= 1
    # Settings are a footer only below a line of text. Above it they may be rows with a slip.
    end = next((i for i in range(end, len(body)) if _is_remark(body[i].cells)), len(body))
    if end < len(body):
        notes.append(f"The text from line {body[end].line} on is taken for a footer and skipped.")
    return body[:end], notes


def _is_remark(cells: list[str]) -> bool:
    return sum(map(bool, cells)) == 1 and not any(map(is_value, cells))


def _comments(rows: list[Row], given: str | None) -> set[int]:
    """The lines that begin with the mark. A spreadsheet's `#N/A` or `#DIV/0!` is a cell."""
    mark = "#" if given is None else given
    marked = (row for row in rows if mark and row.cells[0].startswith(mark))
    return {
        r.line for r in marked if not (is_missing(r.cells[0]) or _CELL_ERROR.fullmatch(r.cells[0]))
    }


def _is_row(row: Row, shape: _Shape) -> bool:
    """Whether a line that begins with # would be a row, if that were part of a label."""
    return bool(row.cells[0][1:2].strip()) and shape.is_data(["", *row.cells[1:]])


def _labels(rows: list[Row], shape: _Shape, comments: set[int]) -> set[int]:
    """The lines on which # begins a label, such as `#12`: that is so if most lines have one."""
    labels = [row for row in rows if row.line in comments and _is_row(row, shape)]
    if len(labels) < len(rows) / 2:
        _refuse_label(labels)
    return {row.line for row in labels}


def _refuse_label(rows: list[Row]) -> None:
    if rows:
        raise ValueError(
            f"Line {rows[0].line} starts with {rows[0].cells[0]!r}, which may be a label or a "
            "comment. Pass --comment '#' to skip such lines, or --comment '' to read them."
        )


def _is_wanted(names: list[str], wanted: Collection[str]) -> bool:
    return bool(
        {short_name(n).casefold() for n in names} & {short_name(n).casefold() for n in wanted}
    )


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

    # Among settings that a line of text closes, as `XYDATA` does, `TITLE,a` is one more.
    is_closed = bool(above) and _is_remark(above[-1].cells)
    settings = (r.line for r in above if shape.is_keyed(r.cells) and shape.count(r.cells)[0])
    last_setting = max(settings, default=0) if is_closed else 0

    def could_be(row: Row) -> bool:
        values, words = shape.count(row.cells)
        if len(row.cells) < shape.width or not words:
            return False
        if row.line < last_setting and not merit(row)[0]:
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
    # A dash stands for no unit.
    return not values and (words > bool(labels) or set(cells) - {""} == {"-"})


def _check_widths(body: list[Row], width: int, *, gaps_show: bool) -> None:
    """Refuse rows whose cells may have slipped into other columns."""
    for line, cells in body:
        if len(cells) > width or (len(cells) < width and not gaps_show):
            raise ValueError(
                f"Line {line} has {len(cells)} cells, but the table has {width} columns. Quote any "
                "cell or name that holds the delimiter, write NA in a gap, or pass --delimiter, "
                "--header or --last-line."
            )


def _refuse_summaries(body: list[Row], shape: _Shape, how: ReadOptions) -> None:
    """A total or a mean is no observation. Its name stands once, or else among numbers."""
    labels = [next((cell for cell in row.cells if cell and not is_value(cell)), "") for row in body]
    counts = Counter(labels)
    for i, (row, label) in enumerate(zip(body, labels, strict=True)):
        if not _SUMMARY.fullmatch(label):
            continue
        if counts[label] > 1 and row.cells.index(label) not in shape.numeric:
            continue
        first, last = i, i
        while first and _is_statistic(labels[first - 1]):
            first -= 1
        while last + 1 < len(body) and _is_statistic(labels[last + 1]):
            last += 1
        if last == len(body) - 1:
            is_settled, mend = how.last_line, f"--last-line {body[first].line - 1} to leave it out"
        else:
            is_settled, mend = (
                how.first_line,
                f"--first-line {body[last].line + 1} to begin below it",
            )
        if not is_settled:
            keep = (
                f"--last-line {body[-1].line}" if "last" in mend else f"--first-line {body[0].line}"
            )
            raise ValueError(
                f"Line {row.line}, {label!r}, looks like a summary of other rows. Pass {mend}, or "
                f"{keep} to keep it."
            )


def _is_statistic(label: str) -> bool:
    return bool(_SUMMARY.fullmatch(label) or _FURTHER.fullmatch(label))
