"""Files as people save them give the clean file's numbers, or an error that says what to do."""

import argparse
import gzip
import io
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.io
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from jaxem.cli import counts, formats, options

PENGUINS = Path(__file__).parents[1] / "examples" / "penguins.csv"
FRAME = pd.read_csv(PENGUINS)
NAMES = list(FRAME.columns[1:])
VALUES = FRAME[NAMES].dropna().to_numpy()
CLEAN = PENGUINS.read_text()
HEADER, BODY = CLEAN.split("\n", 1)
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
SUMS = ",".join(f"{total:.1f}" for total in VALUES.sum(axis=0))
nan = np.nan


def parse(flags=""):
    parser = argparse.ArgumentParser()
    options.add_arguments(parser)
    return options.ReadOptions.of(parser.parse_args(shlex.split(flags)))


@pytest.fixture
def read(tmp_path):
    def read(content, flags="", name="data.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return formats.read_table(str(tmp_path / name), parse(flags))

    return read


def with_row(number, line, text=CLEAN):
    lines = text.splitlines()
    return "\n".join([*lines[: number - 1], line, *lines[number - 1 :]]) + "\n"


def grouped(text, sep, mark):
    return re.sub(rf"(?m){sep}(\d)(\d{{3}})$", rf'{sep}"\1{mark}\2"', text)


def test_clean_file_says_what_it_used(read):
    table = read(CLEAN)
    np.testing.assert_array_equal(table.x, VALUES)
    assert table.describe() == [
        "Columns: bill_length_mm, bill_depth_mm, flipper_length_mm, body_mass_g",
        "Left out: species (text)",
        "Rows: 342 of 344; 2 with no values (rows 5,273)",
    ]


SAME = {
    "decimal commas": EUROPEAN,
    "quoted decimal commas": FRAME.to_csv(index=False, decimal=","),
    "tabs": CLEAN.replace(",", "\t"),
    "tabs with decimal commas": EUROPEAN.replace(";", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "bars": CLEAN.replace(",", "|"),
    "aligned": FRAME.to_string(index=False),
    "aligned with an index": FRAME.to_string(),
    "byte-order mark": "\ufeff" + FRAME[NAMES].to_csv(index=False),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "spaces after separators": CLEAN.replace(",", ", "),
    "spaces round separators": EUROPEAN.replace(";", " ; "),
    "no-break spaces": CLEAN.replace(",", ",\N{NO-BREAK SPACE}"),
    "all quoted": FRAME.to_csv(index=False, quoting=1),
    "blank rows": "\n\n" + CLEAN.replace("\n", "\n\n"),
    "rows of separators": with_row(9, ",,,,") + ",,,,\n  \n",
    "separator at line ends": CLEAN.replace("\n", ",\n"),
    "separator at data line ends": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "empty first column": "," + CLEAN.replace("\n", "\n,"),
    "title": "Penguins, Palmer Station\n\n" + CLEAN,
    "padded title": "Penguins;;;;\n;;;;\n" + EUROPEAN,
    "title with a number": "Year,2009\nSource,LTER\n" + CLEAN,
    "padded title with a number": "Year,2009,,,\n" + CLEAN,
    "title of many commas": "a, b, c, d, e, f, g\n" + CLEAN,
    "comments": "# a,b,c,d,e\n# 2009\n" + CLEAN,
    "group names": ",bill,,body,\n" + CLEAN,
    "sep line": "sep=;\n" + EUROPEAN,
    "footnote": CLEAN + "\nSource: LTER\n",
    "line break in a cell": CLEAN.replace("Adelie", '"Ade\nlie"'),
    "separators in cells": CLEAN.replace("Adelie", "1;2;3;4;5;6;7;8;9;10;11;12;13;14"),
    "prose": CLEAN.replace("Adelie", "seen 12 times in 2007 and 140 times in 2008"),
    "pandas index": FRAME.to_csv(),
    "shuffled pandas index": FRAME.set_axis(np.arange(344) * 7 % 344).to_csv(),
    "index saved twice": pd.read_csv(io.StringIO(FRAME.to_csv())).to_csv(),
    "R write.csv": FRAME.set_axis(range(1, 345)).to_csv(quoting=1, na_rep="NA"),
    "R write.table": FRAME.set_axis(range(1, 345)).to_csv(sep=" ", index_label=False, na_rep="NA"),
    "named row numbers": FRAME.to_csv(index_label="ID"),
    "thousands": grouped(CLEAN, ",", ","),
    "thousands with decimal commas": grouped(EUROPEAN, ";", "."),
    "thousands with spaces": grouped(EUROPEAN, ";", "\N{NARROW NO-BREAK SPACE}"),
    **{f"missing as {na!r}": CLEAN.replace("NA", na) for na in ["", "n/a", "NULL", "#N/A", "?"]},
    **{f"missing as {na!r}": EUROPEAN.replace("NA", na) for na in [".", "-", "None", " NA "]},
}


@pytest.mark.parametrize("form", SAME)
def test_form_gives_the_clean_table(read, form):
    table = read(SAME[form])
    assert table.columns == NAMES
    np.testing.assert_array_equal(table.x, VALUES)


def savetxt(**settings):
    np.savetxt(text := io.StringIO(), VALUES, **settings)
    return text.getvalue()


UNNAMED = {
    "no header": (BODY, "x1 x2 x3 x4"),
    "title and no header": ("Penguins\n" + BODY, "x1 x2 x3 x4"),
    "decimal commas": (pd.DataFrame(VALUES).to_csv(sep=";", decimal=",", header=False), None),
    "savetxt": (savetxt(), "x0 x1 x2 x3"),
    "savetxt with names": (savetxt(header="a b c d"), "a b c d"),
    "savetxt with commas": (savetxt(header="a,b,c,d", delimiter=","), "a b c d"),
    "savetxt with comments": (savetxt(header="made in 2009 1 2 3\nby me"), "x0 x1 x2 x3"),
    "pandas numbers": (pd.DataFrame(VALUES).to_csv(index=False), "0 1 2 3"),
    "pandas numbers and index": (pd.DataFrame(VALUES).to_csv(), "0 1 2 3"),
    "repeated names": ("s,a,a,a.1,\n" + BODY, "a a.2 a.1 x4"),
}


@pytest.mark.parametrize("form", UNNAMED)
def test_first_row_is_neither_lost_nor_invented(read, form):
    text, names = UNNAMED[form]
    table = read(text)
    assert table.columns == (names or "x1 x2 x3 x4").split()
    np.testing.assert_array_equal(table.x, VALUES)


# The file, the start of the message, and the option that the message must offer.
SETTLED = {
    "stray word": (with_row(9, "A,oops,NA,NA,NA"), "row 9 has 'oops'", "--skip-rows 9"),
    "bad cell": (with_row(9, "A,1,oops,2,3"), "row 9, column 'bill_depth_mm'", "--skip-rows 9"),
    "own missing": (CLEAN.replace(",NA\n", ",lost\n"), "row 5 has 'lost'", "--skip-rows 5,273"),
    "units": (with_row(2, ",mm,mm,mm,g"), "row 2 has 'mm'", "--skip-rows 2"),
    "full units": (with_row(2, "name,mm,mm,mm,g"), "row 2 has 'mm'", "--skip-rows 2"),
    "one unit": (with_row(2, ",,,,g"), "row 2 has 'g'", "--skip-rows 2"),
    "units under a title": ("T\n\n" + with_row(2, ",mm,mm,mm,g"), "row 4 has", "--skip-rows 4"),
    "header again": (with_row(100, HEADER), "row 100 has 'bill_length_mm'", "--skip-rows 100"),
    "title like a header": ("a,b,c,d,e\n" + CLEAN, "row 2 has 'bill_length_mm'", "--header 2"),
    "totals": (f"{CLEAN}Total,{SUMS}\n", "row 346 looks like a row of totals", "--skip-rows 346"),
    "totals without a label": (f"{CLEAN},{SUMS}\n", "row 346 looks like", "--skip-rows 346"),
    "totals first": (with_row(2, f"All,{SUMS}"), "row 2 looks like", "--skip-rows 2"),
    "one total": (f"{CLEAN},,,,1437000\n", "row 346 looks like", "--skip-rows 346"),
    "subtotal": (with_row(154, "Adelie Total,1,2,3,4"), "row 154 looks like", "--skip-rows 154"),
    "statistics": (CLEAN + "Mean,44,17,201,4202\nSD,5,2,14,802\n", "row 346", "rows 346-347"),
    "long row": (with_row(9, "A,39,1,18.7,181,3750"), "row 9 has 6 cells", "--skip-rows 9"),
    "long first row": (with_row(2, "A,39,1,18.7,181,3750"), "row 2 has 6 cells", "--skip-rows 2"),
    "cut short": (CLEAN + "Gentoo,39.1,18", "row 346 has only 3 of 5 cells", "--skip-rows 346"),
    "slip of a comma": (with_row(9, 'A,"39,1",1,2,3'), "row 9, column 'bill_length_mm'", None),
    "slip like thousands": (with_row(9, 'A,"39,100",1,2,3'), "row 9, column 'bill_l", None),
    "slip of a point": (with_row(9, "A;39.100;1;2;3", EUROPEAN), "row 9, column 'bill_l", None),
    "bound": (with_row(9, "A,<30,1,2,3"), "row 9, column 'bill_length_mm'", "--skip-rows 9"),
    "infinity": (with_row(9, "A,inf,,,"), "row 9, column 'bill_length_mm' is inf", "--na=inf"),
    "units in cells": (BODY.replace("0\n", "0 g\n"), "row 1, column 'x4' has '3750 g'", None),
    "unclosed quote": (with_row(9, '"A,1,2,3,4'), "row 9 has a quote that is not closed", None),
    "quote closed by another": (with_row(9, '"A,1,2,3,4\n"B",1,2,3,4'), "row 9 has a quote", None),
    "years as names": ("s,2019,2020,2021,2022\n" + BODY, "row 1 (s, 2019", "--header 1"),
    "some years as names": ("s,a,2020,2021,2024\n" + BODY, "row 1, column 'x1'", "--header 1"),
    "cp1252": (CLEAN.replace("Adelie", "Adélie").encode("cp1252"), "line 2", "--encoding cp1252"),
    "utf-16": (CLEAN.encode("utf-16"), "line 1 is not UTF-8", "--encoding utf-16"),
}


@pytest.mark.parametrize("fault", SETTLED)
def test_fault_is_named_with_the_option_that_settles_it(read, fault):
    content, start, option = SETTLED[fault]
    with pytest.raises(ValueError, match=re.escape(f"data.csv: {start}")) as error:
        read(content)
    if option:
        assert option in str(error.value)
        flags = option if option.startswith("--") else f"--skip-{option}"
        np.testing.assert_array_equal(read(content, flags).x, VALUES)


AMBIGUOUS = [
    ("a;b\n1,234;5\n2,500;7\n", {"--decimal ,": [1.234, 2.5], "--thousands ,": [1234, 2500]}),
    ("a;b\n1.234;5\n2.500;7\n", {"--decimal .": [1.234, 2.5], "--thousands .": [1234, 2500]}),
    ("a\n1,5\n2,25\n", {"--sep ';'": [1.5, 2.25]}),
    ("1,5\n2,25\n", {"--sep ';'": [1.5, 2.25], "--sep ','": [1, 2]}),
    ("0,1,2\n5,3,1\n", {"--header 1": [5], "--header none": [0, 5]}),
    (
        "4.1,4.3,4.8,5,5.5,6,7,9\n2,1,2,1,2,1,2,1\n",
        {"--header 1": [2], "--header none": [4.1, 2]},
    ),
    ("a,b\n1.4,2.4\n2.4,7.4\n1.4,1.4\n5.3,11.1\n", {"--skip-rows 5": [1.4, 2.4, 1.4]}),
    ("a,b\n1,2\n2,7\n1,1\n4,10\n3,3\n", {"--skip-rows 5": [1, 2, 1, 3]}),
    ("1.5 2\n# 9 9\n2.5 7\n3 1\n", {"--skip-rows 2": [1.5, 2.5, 3]}),
    ("a;b;c\n1,5;2.0;3.0\n2,5;4.0;7.0\n", {"--decimal ,": [1.5, 2.5]}),
    ("0\n5.5\n", {"--header 1": [5.5], "--header none": [0, 5.5]}),
    ("a\n1\n2\n4\n7\n", {"--skip-rows 5": [1, 2, 4], "--keep-rows 5": [1, 2, 4, 7]}),
    ("a,b\n1,2\n3\n4,5\n", {"--skip-rows 3": [1, 4], "--keep-rows all": [1, 3, 4]}),
    ('a,b\n5.5,0.5\n7,1.5\n"1,200",2.5\n', {"--thousands ,": [5.5, 7, 1200]}),
    ("a,b\n1,2\nlost,3\n4,5\n", {"--na 'lost'": [1, nan, 4], "--exclude 'a'": [2, 3, 5]}),
]


@pytest.mark.parametrize(("text", "readings"), AMBIGUOUS)
def test_ambiguity_is_refused_with_each_reading(read, text, readings):
    with pytest.raises(ValueError, match=r"row \d") as error:
        read(text)
    for flags, first_column in readings.items():
        assert flags in str(error.value)
        np.testing.assert_array_equal(read(text, flags).x[:, 0], first_column)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a\n1.5\n\n2.5\n", [[1.5], [2.5]]),
        ("body mass in g\n1.5\n2.5\n", [[1.5], [2.5]]),
        ("1.5\n2.5\n", [[1.5], [2.5]]),
        ("a,b\n1,234\n5,678\n", [[1, 234], [5, 678]]),
        ("a,b\n1.234,5\n2.500,7\n", [[1.234, 5], [2.5, 7]]),
        ("1,5;2,5\n3,5;4,5\n", [[1.5, 2.5], [3.5, 4.5]]),
        ("a;b\n1.234,5;1e-3\n7,5;\N{MINUS SIGN}2,5E2\n", [[1234.5, 0.001], [7.5, -250]]),
        ("a,b\n0.1234567890123456789,99999999999999999999\n1,2\n", [[0.12345678901234568, 1e20]]),
        ("a,b,when,ok\n1,,2024-01-02,True\n3,4,2024-01-03,False\n", [[1, nan], [3, 4]]),
        ("kind,a\nTotal,1\nPartial,9\nTotal,3\nAverage,4\nAverage,2\n", [[1], [9], [3], [4], [2]]),
        ("a,b\n1,-1\n-2,3\n3,-4\n2,-2\n", [[1, -1], [-2, 3], [3, -4], [2, -2]]),
        ("a;on;version\n1,5;02.01.2024;1.2.3\n2,5;13.02.2024;1.10.0\n", [[1.5], [2.5]]),
        ('a,b\n5,0.5\n7,1.5\n"1,200",2.5\n', [[5, 0.5], [7, 1.5], [1200, 2.5]]),
        ("a;b;c\n1,5;2,5;1.81E+02\n3,5;4,5;7\n", [[1.5, 2.5, 181], [3.5, 4.5, 7]]),
        ("s,a,b\nA,NA,NA\nB,1,2\n", [[1, 2]]),
        ("A,NA,NA\nB,1,5\nC,3,4\n", [[1, 5], [3, 4]]),
        ("A,NA,7\nB,1,5\nC,3,4\n", [[nan, 7], [1, 5], [3, 4]]),
    ],
)
def test_small_files(read, text, expected):
    np.testing.assert_array_equal(read(text).x[: len(expected)], expected)


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("", "", "no rows"),
        (HEADER, "", "no rows of data"),
        ("a,b\nx,y\nz,w\n", "", r"no column holds numbers to fit: 'a' \(text\)"),
        ("a,b\n1,5,2\n3,5,4\n3,2,1\n", "", "row 2 has 3 cells, but the table has 2 columns"),
        ("a,b\n$1.50,2\n$3.25,4\n", "", r"row 2, column 'a' has '\$1.50'"),
        ("a,b\n12%,2\n7%,4\n", "", "row 2, column 'a' has '12%'"),
        ("a,b\n(1.5),2\n(3),4\n1,1\n", "", "no unit, bound or bracket"),
        ('a,b\n"1,20,000",2.5\n"2,40,000",4.5\n', "", "row 2, column 'a' has '1,20,000'"),
        ("%%MatrixMarket matrix coordinate\n2 2 1\n1 1 5\n", "", "name ends in .mtx"),
        ('a,b\n="1.5",2\n="2.5",4\n', "", "row 2, column 'a' has"),
        ("a\0b\n", "", "not text"),
        (CLEAN, "--columns species", "column 'species' is text, such as 'Adelie'"),
        (CLEAN, "--columns Body_Mass", "did you mean 'body_mass_g'"),
        (CLEAN, "--exclude z", "--exclude names 'z'.*it has species, bill"),
        (CLEAN, "--columns body_mass_g:species", "'species' comes first"),
        (CLEAN, "-c body_mass_g -w body_mass_g", "leave no column"),
        (CLEAN, "--skip-rows 400", "the last row is 345"),
        (CLEAN, "--header 400", "past the end"),
        (CLEAN, "--encoding klingon", "not the name of a text encoding"),
        (CLEAN, "--decimal , --thousands ,", "different marks"),
        ("a,w\n1,1\n2,-1\n", "-w w", "row 3, column 'w' has the weight -1"),
        ("a,w\n1,1\n2,\n", "-w w", "row 3, column 'w' has no weight"),
        ("a,w\n1,1\n2,x\n", "-w w", "row 3, column 'w' has 'x'"),
        ("a,w\n1,0\n2,0\n", "-w w", "every weight in 'w' is zero"),
    ],
)
def test_refusals(read, text, flags, message):
    with pytest.raises(ValueError, match=message):
        read(text, flags)


def test_comment_mark_is_not_a_column_name(read):
    assert read(savetxt(header="a b c d"), "--header 1").columns == ["a", "b", "c", "d"]


def test_fault_far_below_the_rows_that_settle_the_layout(read):
    text = HEADER + "\n" + BODY * 20
    assert len(read(text).x) == 20 * 342
    with pytest.raises(ValueError, match="row 6882, column 'body_mass_g' has 'x'"):
        read(text + "A,1,2,3,x\n")


def test_columns_are_chosen_by_name_and_range(read):
    table = read(CLEAN, "-c body_mass_g,bill_length_mm:flipper_length_mm -x bill_depth_mm")
    np.testing.assert_array_equal(table.x, VALUES[:, [3, 0, 2]])
    assert table.columns_left_out == {"species": "not chosen", "bill_depth_mm": "excluded"}
    assert read('"a,b",c:d,e\n1,2,4\n', "-c a,b -c c:d").x.tolist() == [[1, 2]]
    assert read(FRAME.to_csv(), "-c x0").x[:, 0].tolist() == list(range(344))


def test_weights_stay_with_their_rows(read):
    table = read("w,a\n2,1\n0,5\n,\n0.5,3\n", "--weights w")
    assert (table.x.tolist(), table.weights.tolist()) == ([[1], [3]], [2, 0.5])
    assert table.rows.tolist() == [2, 5]
    assert table.rows_left_out == {"with no values": [4], "of weight zero": [3]}


def test_doubtful_columns_are_fitted_with_a_warning(read):
    text = FRAME.fillna(-999).to_csv(index_label="day")
    first, second, *_ = read(text).warnings
    assert "'day' counts up" in first
    assert "--na=-999" in second
    np.testing.assert_array_equal(read(text, "-x day --na=-999").x, VALUES)
    assert "'start date' may be dates" in read("start date,a\n45293,1\n45335,2\n").warnings[0]


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from([*'\n\n\n,,;\t "#a1', "2.5", "3,5", "NA", "Total"]), max_size=30))
def test_any_text_gives_numbers_or_a_message_of_ours(tmp_path_factory, pieces):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text("".join(pieces))
    try:
        outcome = formats.read_table(str(path), options.ReadOptions())
    except ValueError as error:
        outcome = str(error)
    if isinstance(outcome, str):
        assert re.search(r"any.csv: (row \d|there are no rows|no column holds)", outcome)
    else:
        assert outcome.x.shape == (len(outcome.rows), len(outcome.columns))
        assert np.isfinite(outcome.x).any(axis=1).all()


def test_compressed_text(read):
    packed = gzip.compress(CLEAN.encode())
    np.testing.assert_array_equal(read(packed, name="data.CSV.gz").x, VALUES)
    with pytest.raises(ValueError, match="cannot be read"):
        read(packed[:200], name="data.csv.gz")


def test_parquet(read):
    pytest.importorskip("pyarrow")
    frame = FRAME.astype({"species": "category", "body_mass_g": "Int64"})
    frame = frame.assign(seen=pd.Timestamp("2009-01-01"), ok=True, tags=[[1, 2]] * 344)
    table = read(frame.set_axis(np.arange(344) * 7 % 344).to_parquet(), name="a.parquet")
    np.testing.assert_array_equal(table.x, VALUES)
    assert list(table.columns_left_out) == ["index", "species", "seen", "ok", "tags"]
    with pytest.raises(ValueError, match="not a Parquet file"):
        read(CLEAN, name="a.parquet")
    with pytest.raises(ValueError, match=r"--sep does not apply to a \.parquet file"):
        read(frame.to_parquet(), "--sep ,", name="a.parquet")


def test_parquet_without_pyarrow_gives_the_install_command(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(ValueError, match="pip install pyarrow"):
        read("", name="a.parquet")


def npy(array):
    np.save(content := io.BytesIO(), array)
    return content.getvalue()


def test_npy_stays_on_disk(read):
    assert isinstance(read(npy(VALUES), name="a.npy").x, np.memmap)
    table = read(npy(VALUES), "-c x2,x0 -w x3", name="b.npy")
    assert isinstance(table.x.array, np.memmap)
    np.testing.assert_array_equal(table.x[np.array([1, 5])], VALUES[[1, 5]][:, [2, 0]])
    np.testing.assert_array_equal(table.weights, VALUES[:, 3])
    assert read(npy(VALUES[:, 0]), name="c.npy").x.shape == (342, 1)
    assert read(npy(FRAME[NAMES].to_records(index=False)), name="d.npy").columns == NAMES


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (npy(VALUES)[:-8], "", "not a whole .npy file"),
        (b"", "", "not a whole .npy file"),
        (npy(np.array([{}], object)), "", "not a whole .npy file"),
        (npy(np.zeros((2, 2, 2))), "", r"shape \(2, 2, 2\)"),
        (npy(np.array(["a"])), "", "real numbers"),
        (npy(VALUES), "--skip-rows 1", "--skip-rows does not apply"),
    ],
    ids=["cut short", "empty", "pickled", "three axes", "text", "option for text"],
)
def test_npy_refusals(read, content, flags, message):
    with pytest.raises(ValueError, match=message):
        read(content, flags, name="a.npy")


def test_counts_in_every_format(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dense, words = np.array([[2, 0, 1], [0, 3, 0]]), ["ice", "krill", "sea lion"]
    sparse.save_npz("a.npz", sparse.csc_matrix(dense))
    scipy.io.mmwrite("a.mtx", sparse.coo_array(dense))
    scipy.io.mmwrite("flipped.mtx", sparse.coo_array(dense.T))
    Path("a.mtx.gz").write_bytes(gzip.compress(Path("a.mtx").read_bytes()))
    np.save("a.npy", dense.astype(">f2"))
    pd.DataFrame(dense, columns=words).to_csv("a.csv")
    Path("words").write_bytes("\ufeffice\r\nkrill \r\nsea lion\r\n\r\n".encode())
    for name in ["a.npz", "a.mtx", "a.mtx.gz", "a.npy", "a.csv", "flipped.mtx"]:
        found = counts.read_counts(name, parse(), "words", transpose=name == "flipped.mtx")
        np.testing.assert_array_equal(found.x.toarray(), dense)
        assert found.vocabulary == words
    assert counts.read_counts("a.csv", parse()).vocabulary == words

    np.savez("dense.npz", dense)
    Path("cut.npz").write_bytes(Path("a.npz").read_bytes()[:100])
    Path("cut.mtx").write_bytes(Path("a.mtx").read_bytes()[:-6])
    Path("gap.csv").write_text("a,b\n1,2\n3,\n")
    for name, flags, message in [
        ("flipped.mtx", "", "words: there are 3 lines, but the counts have 2 .*--transpose"),
        ("dense.npz", "", "dense.npz: not a whole sparse matrix"),
        ("cut.npz", "", "cut.npz: not a whole sparse matrix"),
        ("cut.mtx", "", "cut.mtx: not a Matrix Market file"),
        ("gap.csv", "", "gap.csv: row 3, column 'b' has no count"),
        ("a.npz", "-w x0", "--weights does not apply to a sparse matrix"),
    ]:
        with pytest.raises(ValueError, match=message):
            counts.read_counts(name, parse(flags), "words")
