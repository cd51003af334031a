import io
import re

import numpy as np
import pandas as pd
import pytest

from benchmarks.datasets import DATA
from jaxlsq.cli.reading import read
from jaxlsq.cli.table import ReadOptions
from tests.reference import needs_data

CLEAN = "time,signal\n0.5,1200.25\n1,-30.5\n2,0.125\n3,7\n"
TIME, SIGNAL = [0.5, 1, 2, 3], [1200.25, -30.5, 0.125, 7]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
BODY = CLEAN.partition("\n")[2]


def table(text, wanted=(), **how):
    return read(text if isinstance(text, bytes) else text.encode(), ReadOptions(**how), wanted)


def numbers(text, name, **how):
    found = table(text, **how)
    return found.numbers(found.need(name)).tolist()


def saved(method, frame, **options):
    file = io.BytesIO()
    getattr(frame, method)(file, **options)
    return file.getvalue()


FRAME = pd.DataFrame({"time": TIME, "signal": SIGNAL})
FORMS = {
    "clean": CLEAN,
    "windows": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": CLEAN.replace("\n", "\r"),
    "utf-16 tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "code page": EUROPEAN.replace("time", "time (µs)").encode("cp1252"),
    "decimal commas": EUROPEAN,
    "decimal commas and spaces": EUROPEAN.replace(";", "  "),
    "thousands": EUROPEAN.replace("1200", "1.200"),
    "quoted thousands": CLEAN.replace("1200.25", '"1,200.25"'),
    "true minus": CLEAN.replace("-", "−"),
    "fortran": CLEAN.replace("1200.25", "1.20025D+03"),
    "aligned": "  time (s)   signal [V]\n" + BODY.replace(",", "    "),
    "commented header": "# run 7\n#  time signal\n" + BODY.replace(",", " "),
    "comments": "# a, b\n" + CLEAN.replace("\n1,", "\n# paused\n#9,9\n1,"),
    "titles": "Report,by Kim\nTemperature,25\n\n" + CLEAN,
    "excel hint": "sep=;\n" + EUROPEAN,
    "units row": "time,signal\ns,V\n" + BODY,
    "no units": "time,signal\n-,-\n" + BODY,
    "one unit": "time,signal\n,V\n" + BODY,
    "empty rows": "\n" + CLEAN.replace("\n", "\n,\n\n"),
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "padded": CLEAN.replace(",", " , "),
    "capitals": CLEAN.upper(),
    "footer": CLEAN + "\nEnd of data\n",
    "header again": CLEAN.replace("\n2,", "\ntime,signal\n2,"),
    "R": '"time" "signal"\n'
    + "".join(f'"{t}0" {t} {y}\n' for t, y in zip(TIME, SIGNAL, strict=True)),
    "R with commas": '"time","signal"\n'
    + "".join(f'"a, {t}",{t},{y}\n' for t, y in zip(TIME, SIGNAL, strict=True)),
    "one open quote": '" Lamp on the bench\n' + CLEAN,
    "two open quotes": '" Lamp\n" Peak: 512 nm\n' + CLEAN.replace(",", " "),
    "quoted title": '"Lamp, on the bench"\n' + CLEAN,
    "quote in a comment": CLEAN.replace(",", " ").replace("\n1 ", '\n# a 3 " pipe\n1 '),
    "excel": saved("to_excel", FRAME, startrow=2, startcol=1, index=False),
    "parquet": saved("to_parquet", FRAME.set_index("time")),
}


@pytest.mark.parametrize("text", FORMS.values(), ids=FORMS)
def test_a_file_as_people_save_it_gives_the_clean_values(text):
    found = table(text, ["time", "signal"])
    assert [found.numbers(found.need(name)).tolist() for name in ("time", "signal")] == [
        TIME,
        SIGNAL,
    ]


def test_random_tables_come_back_exactly():
    rng = np.random.default_rng(0)
    for _ in range(40):
        frame = pd.DataFrame(
            rng.normal(size=(8, 3)) * 10.0 ** rng.integers(-9, 9, 3), columns=[*"abc"]
        )
        frame.iloc[rng.integers(8), rng.integers(3)] = np.nan
        frame["label"] = rng.choice(["NA", "007", "a, b", 'say "x"', "p;q", "two\nlines"], 8)
        sep, decimal = [",.", ";,", ";.", "\t,", "|.", ",,"][rng.integers(6)]
        found = table(frame.to_csv(index=False, sep=sep, decimal=decimal))
        np.testing.assert_array_equal(
            np.transpose([found.numbers(i) for i in range(3)]), frame[[*"abc"]]
        )
        assert found.labels(3).tolist() == frame["label"].tolist()


def test_without_a_header_no_row_is_lost():
    assert numbers(BODY, "col2") == SIGNAL
    for title in ('" Source: lamp\n" Mode: radiance\n', "A lamp on the bench\n"):
        assert numbers(title + BODY.replace(",", " "), "col2") == SIGNAL
    assert numbers("dose,2019,2020\n1,2,3\n2,4,5\n", "2020", wanted=["2020"]) == [3, 5]
    with pytest.raises(ValueError, match=r"Line 1 .*'oops'.*--header 1"):
        numbers("oops,1\n2,3\n3,4\n", "col1", wanted=["col1"])
    assert numbers("1,2\n3,4\n5,6\n", "2", header=1) == [4, 6]


@pytest.mark.parametrize(
    ("text", "cause", "how", "expected"),
    [
        ("x;y\n1;1,234\n2;2,500\n", "Line 2 .*'1,234'.*--decimal", {"decimal": ","}, [1.234, 2.5]),
        ("x;y\n1;1.234\n2;2.500\n", "Line 2 .*--decimal", {"decimal": ","}, [1234, 2500]),
        ("x,y\n1,01/02/2024\n2,03/02/2024\n", "--date-format", {"date_format": "%d/%m/%Y"}, [0, 2]),
        ("x,y\n1,01/02/24\n2,03/02/24\n", "--date-format", {"date_format": "%m/%d/%y"}, [0, 60]),
        ("g,y\na,1\nb,2\nTotal,3\n", "Line 4, 'Total'.*--last-line 3", {"last_line": 3}, [1, 2]),
        ("g,y\na,1\n#b,2\nc,3\nd,4\n", "Line 3 .*--comment", {"comment": ""}, [1, 2, 3, 4]),
    ],
)
def test_what_is_ambiguous_names_the_option_that_settles_it(text, cause, how, expected):
    with pytest.raises(ValueError, match=cause):
        numbers(text, "y")
    assert numbers(text, "y", **how) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("x,y\n1,2\n\n2,oops\n3,4\n", "Line 4 of column 'y' has 'oops'"),
        ("x,y\n1,oops\n2,3\n3,4\n", "Line 2 of column 'y' has 'oops'"),
        ("g,y\na,oops\nb,3\nc,4\n", "Line 2 of column 'y' has 'oops'"),
        ("x,y\n1,2\n2,3\n3,<0.1\n", "Line 4 .*'<0.1'"),
        ("x,y\n1,2\n2,1e999\n", "Line 3 .*not finite"),
        ("x;y\n1;2,5\n2;3.5\n3;4,5\n", "Line 3 .*decimal mark is ','"),
        ("x,y\n1,2\n2,3,5\n3,4\n", "Line 3 has 3 cells"),
        ("x z y\n1 2 3\n2 3\n3 4 5\n", "Line 3 has 2 cells"),
        ('x,y,z\n1,2,"a\n2,3,b\n3,4,c\n', "Line 2 .*quote"),
        ("y,y\n1,2\n2,3\n", "Several columns.*col1"),
        ("x,yy\n1,2\n2,3\n", "Did you mean 'yy'"),
        ("x,y\n", "no rows of numbers"),
        ("", "is empty"),
        (b"PK\x03\x04 cut short", "damaged"),
    ],
)
def test_a_flaw_is_an_error_with_its_line(text, cause):
    with pytest.raises(ValueError, match=cause):
        numbers(text, "y", wanted=["x", "y"])


@pytest.mark.parametrize(
    "dates",
    [
        ["2024-02-28", "2024-03-01 12:00"],
        ["28/02/2024 00:00", "01/03/2024 12:00"],
        ["2/28/24 00:00", "3/1/24 12:00"],
        ["28 Feb 2024 00:00", "1 Mar 2024 12:00"],
        ["2024-02-28T01:00+01:00", "2024-03-01T12:00Z"],
    ],
)
def test_dates_are_days_since_the_first(dates):
    found = table("when,y\n" + "".join(f"{date},1\n" for date in dates))
    assert found.numbers(0).tolist() == [0, 2.5]
    assert found.notes == ["when is in days since 2024-02-28."]


def test_categories_keep_their_spelling_and_numbers_their_gaps():
    found = table("a,b,c,d\nNA,007,NA,10\nEU,7,2,2\n,012,#N/A,2\nNone,12,4,10\n")
    assert found.either(0).dropna().tolist() == ["NA", "EU", "None"]
    assert found.either(1).tolist() == ["007", "7", "012", "12"]
    np.testing.assert_array_equal(found.either(2), [np.nan, 2, np.nan, 4])
    with pytest.raises(ValueError, match="not a number"):
        table("x,y\n1,(2.5)\n2,(3.5)\n3,1.5\n").either(1)
    assert found.categories(3).tolist() == [10, 2, 2, 10]


def test_a_workbook_gives_the_sheet_with_the_columns():
    file = io.BytesIO()
    with pd.ExcelWriter(file) as book:
        pd.DataFrame({"a": [1, 2], "b": [3, 4]}).to_excel(book, sheet_name="About", index=False)
        dates = pd.to_datetime(["2024-01-02", "2024-01-05"])
        pd.DataFrame({"day": dates, "y": [1.234, 5.678]}).to_excel(
            book, sheet_name="Run", index=False
        )
    assert numbers(file.getvalue(), "day", wanted=["day"]) == [0, 3]
    assert numbers(file.getvalue(), "y", sheet="Run") == [1.234, 5.678]
    with pytest.raises(ValueError, match="the sheets are 'About', 'Run'"):
        table(file.getvalue(), sheet="Data")


def test_a_workbook_s_own_numbers_need_no_decimal_mark_and_merged_labels_spread():
    frame = pd.DataFrame({"y": [1.234, 2.345], "typed": ["1.205", "281"], "other": ["1,5", "2"]})
    frame.index = pd.MultiIndex.from_tuples([("a", 1), ("a", 2)], names=["group", "x"])
    book = saved("to_excel", frame)
    assert numbers(book, "y") == numbers(book, "y", decimal=",") == [1.234, 2.345]
    assert numbers(book, "typed") == [1205, 281]
    assert table(book).labels(0).tolist() == ["a", "a"]


@needs_data
@pytest.mark.parametrize(
    ("name", "skip", "column", "place"),
    [
        ("eis_BioLogic.mpt", 61, "Cs/µF", 8),
        ("powder_hrpt_lbco.xye", 1, "intensity", 1),
        ("raman_Si_spectrum01.txt", 0, "col2", 1),
        ("raman_carbon_testDW38C_pos1.txt", 0, "col1", 0),
        ("tcspc_Atto550_DNA.txt", 10, "Data", 1),
        ("tcspc_irf.txt", 10, "Chan", 0),
        ("xanes_Fe2O3.dat", 15, "xmu", 1),
        ("doseresponse_crumb_data.csv", 1, "Dose", 3),
    ],
)
def test_instrument_files(name, skip, column, place):
    path = DATA / "field" / name
    delimiter = "," if path.suffix == ".csv" else None
    expected = np.loadtxt(
        path, skiprows=skip, usecols=place, delimiter=delimiter, encoding="latin-1"
    )
    np.testing.assert_array_equal(numbers(path.read_bytes(), column), expected)


ROWS = [f"s{x},{x},{2 * x + 1}" for x in range(1, 11)]


def with_header(rows):
    return "\n".join(["id,x,y", *rows, ""])


def test_a_spreadsheet_error_in_another_column_keeps_its_row():
    found = table(with_header([*ROWS[:4], "#DIV/0!,5,11", *ROWS[5:]]), ["x", "y"])
    assert found.numbers(1).tolist() == [*range(1, 11)]


@pytest.mark.parametrize(
    ("rows", "words", "mend"),
    [
        ([*ROWS[:4], "#105,5,11", *ROWS[5:]], "Line 6.*--comment", {"comment": ""}),
        ([*ROWS, "Mean,5.5,12", "SD,3.03,6.06"], "Line 12.*--last-line 11", {"last_line": 11}),
        (["Total,55,120", *ROWS], "Line 2.*--first-line 3", {"first_line": 3}),
        ([*ROWS[:2], '",3,7', *ROWS[3:5], '",6,13', *ROWS[6:]], "line 4.*ditto", None),
    ],
)
def test_rows_neither_vanish_nor_appear(rows, words, mend):
    with pytest.raises(ValueError, match=words):
        table(with_header(rows), ["x", "y"])
    if mend:
        assert table(with_header(rows), ["x", "y"], **mend).numbers(1).tolist() == [*range(1, 11)]


def test_a_line_of_settings_is_no_row():
    text = "1,4,250\n" + "".join(f"{i},0,{i},{2 * i},0\n" for i in range(9))
    with pytest.raises(ValueError, match=r"Line 1.*--first-line"):
        table(text)
    assert numbers(text, "col4", first_line=2) == [*range(0, 18, 2)]


def test_a_column_that_is_not_used_sets_no_decimal_mark():
    text = "x,y,rooms\n" + "".join(f'{x},"{x},250","{x},{x + 1}"\n' for x in range(1, 9))
    with pytest.raises(ValueError, match="--decimal"):
        table(text, ["x", "y"]).numbers(1)


@pytest.mark.parametrize("form", ["%y-%m-%d", "%Y%m%d"])
def test_dates_that_could_be_something_else(form):
    days = pd.date_range("2024-03-27", periods=10).strftime(form)
    text = "day,y\n" + "".join(f"{day},1\n" for day in days)
    with pytest.raises(ValueError, match="--date-format"):
        numbers(text, "day")
    assert numbers(text, "day", date_format=form) == [*range(10)]


def test_parquet_keeps_categories_and_long_keys():
    keys = [2**60, 2**60 + 1]
    found = table(saved("to_parquet", pd.DataFrame({"key": keys, "n": pd.Categorical([4, 6])})))
    assert found.categories(0).tolist() == keys
    assert found.either(1).dtype == "category"


def test_labels_that_look_alike():
    names = ["caf\u00e9 1", "cafe\u0301  1", "Caf\u00e9 1"]
    found = table(with_header([f"{name},1,2" for name in names]))
    assert found.labels(0).tolist() == [names[0], names[0], names[2]]
    assert "case" in found.notes[-1]


def test_a_stray_cell_in_a_workbook_costs_nothing():
    import openpyxl

    book, file = openpyxl.Workbook(), io.BytesIO()
    for line, row in enumerate([("time", "signal"), *zip(TIME, SIGNAL, strict=True)], 3):
        book.active[f"B{line}"], book.active[f"C{line}"] = row
    book.active["B1048576"] = "end"
    book.save(file)
    found = table(file.getvalue())
    assert found.numbers(found.need("signal")).to_dict() == dict(enumerate(SIGNAL, 4))


def spectra(opening, starts=(400, 400, 400)):
    """Three blocks of five rows, each under its `opening`, with y counting the rows."""
    return "".join(
        opening.format(name) + "".join(f"{start + i}, {5 * k + i}.5\n" for i in range(5))
        for k, (name, start) in enumerate(zip(("SAMPLE", "DARK", "LAMP"), starts, strict=True))
    )


@pytest.mark.parametrize(
    "text",
    [
        spectra("##TITLE= {}\n##NPOINTS= 5\n"),
        spectra("##TITLE= {}\n", (400, 500, 600)),
        spectra("x, y\n"),
        spectra("\n"),
        spectra("{}\n"),
        spectra("nm, {}\n"),
        spectra("# {}\n").replace(",", ""),
    ],
)
def test_several_tables_in_one_file_are_not_pooled(text):
    with pytest.raises(ValueError, match=r"holds? 3 tables.*--pool") as caught:
        table(text)
    first, last = map(int, re.search(r"then (\d+) to (\d+)", str(caught.value)).groups())
    assert numbers(text, "col2", first_line=first, last_line=last) == [5.5, 6.5, 7.5, 8.5, 9.5]


def test_blocks_that_are_one_table():
    whole = [i + 0.5 for i in range(15)]
    assert numbers(spectra("\n"), "col2", pool=True) == whole
    assert numbers(spectra("# paused\nx, y\n", (400, 405, 410)), "y") == whole
    labelled = "g,x,y\n" + "\n".join("".join(f"{g},{x},1\n" for x in range(4)) for g in "ab")
    assert numbers(labelled, "x") == [0, 1, 2, 3] * 2


def test_decimal_commas_between_spaced_commas():
    text = "400,25, 17,125\n400,5, -3\n401, 2,5\n"
    with pytest.raises(ValueError, match=r"Line 1.* 2 cells or 4.*--delimiter"):
        table(text)
    for text_read, how in [
        (text, {"decimal": ","}),
        (text, {"delimiter": ", "}),
        ("x, y\n" + text, {}),
    ]:
        assert numbers(text_read, "col2", **how) == [17.125, -3, 2.5]
    assert numbers("1,2, 3,4\n5,6, 7,8\n", "col4", delimiter=",") == [4, 8]
    assert numbers("a,b,c,d\n1,2, 3,4\n5,6, 7,8\n", "d") == [4, 8]


def times(cells, **how):
    return numbers("t;y\n" + "".join(f"{cell};1\n" for cell in cells.split("|")), "t", **how)


@pytest.mark.parametrize(
    ("cells", "how", "minutes"),
    [
        ("23:00:00|23:30:00|00:00:00|00:30:00", {}, [1380, 1410, 1440, 1470]),
        ("00:30:00|00:00:00|23:30:00|23:00:00", {}, [1470, 1440, 1410, 1380]),
        ("11:30 PM|12:00 AM|12:30 AM", {}, [1410, 1440, 1470]),
        ("00:00:00|02:00:00|00:00:00|02:00:00", {}, [0, 120, 0, 120]),
        ("00:00:00|25:00:00|00:00:00", {}, [0, 1500, 0]),
        ("00:30.0|01:30|62:30,0", {}, [0.5, 1.5, 62.5]),
        ("58:00.0|59:00.0|00:00.0", {}, [58, 59, 60]),
        ("09:00:00|17:00:00|09:00:00", {"times": "clock"}, [540, 1020, 1980]),
        ("00:00:00|18:00:00|00:00:00", {"times": "hours"}, [0, 1080, 0]),
        ("00:30|01:30", {"times": "hours"}, [30, 90]),
        ("00:30|01:30", {"times": "minutes"}, [0.5, 1.5]),
    ],
)
def test_times_are_seconds_and_do_not_run_backwards(cells, how, minutes):
    assert times(cells, **how) == [60 * each for each in minutes]
    if how:
        with pytest.raises(ValueError, match=r"Line \d of column 't'.*--times"):
            times(cells)


def test_times_in_a_given_format_pass_midnight_too():
    assert times("18h|21h|00h|03h", date_format="%Hh") == [0, 1 / 8, 2 / 8, 3 / 8]
    assert table("dilution,y\n1:10,1\n1:20,2\n").either(0).tolist() == ["1:10", "1:20"]


def test_a_clock_of_twelve_hours_does_not_run_backwards():
    with pytest.raises(ValueError, match=r"Line 4 .*AM and PM"):
        times("12:58:00|12:59:00|01:00:00|01:01:00")
    assert times("01:00:00|12:00:00|01:00:00|12:00:00") == [3600, 43200] * 2


def test_a_file_that_is_cut_off_or_padded():
    whole = "x,y,z\n1,10,0\n2,20,0\n"
    with pytest.raises(ValueError, match=r"Line 4 .*cut off"):
        table(whole + "3,3")
    assert numbers(whole + "3,3", "y", last_line=4) == numbers(whole + "3,3,", "y") == [10, 20, 3]
    assert numbers(whole + "\x1a", "y") == numbers(whole + "\0" * 40, "y") == [10, 20]


@pytest.mark.parametrize(
    ("head", "foot"),
    [
        ("TITLE,a\nFIRSTX,1\nYUNITS,ABS\nNPOINTS,8\nXYDATA\n", "\n## More\n[Notes]\nBand,2\n"),
        ("S1,,\nx,y,\n", "\nS1,\nTime: 1/2/2020\nScan Rate,600\nMode,Abs\nInterval,1\n"),
    ],
    ids=["JASCO", "Cary"],
)
def test_blocks_of_settings_around_a_table_are_skipped(head, foot):
    text = head + "".join(f"{i},{i}.5\n" for i in range(8))
    np.testing.assert_equal(np.array(numbers(text + foot, "col2")), np.arange(8) + 0.5)
    with pytest.raises(ValueError, match="'l0'"):
        numbers(text + "l0,10.5\n" + foot, "col1")
