import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

HEADER = ["name", "input", "expected"]
ROWS = [
    ["q1", "Agent, licensed; to kill", "007"],
    ["q2", 'Say "olé"\non two lines', "NA"],
    ["q3", "Half of 2\tor so", "1.0"],
]
CASES = [dict(zip(HEADER, row, strict=True)) for row in ROWS]


def format_table(rows=(HEADER, *ROWS), lineterminator="\n", **dialect):
    stream = io.StringIO()
    csv.writer(stream, lineterminator=lineterminator, **dialect).writerows(rows)
    return stream.getvalue()


CONTENT_BY_DIALECT = {
    "clean": format_table(),
    "byte order mark": "\ufeff" + format_table(),
    "byte order mark and quotes": "\ufeff" + format_table(quoting=csv.QUOTE_ALL),
    "CRLF between rows": format_table(lineterminator="\r\n"),
    "CRLF everywhere": format_table().replace("\n", "\r\n"),
    "CR everywhere": format_table().replace("\n", "\r"),
    "no final newline": format_table().rstrip(),
    "semicolons": format_table(delimiter=";"),
    "tabs": format_table(delimiter="\t"),
    "bars": format_table(delimiter="|"),
    "Excel's separator line": "sep=;\n" + format_table(delimiter=";"),
    "header in another case": format_table([[" Name", "INPUT ", " Expected\xa0"], *ROWS]),
    "empty rows": format_table(
        [[], HEADER, [], ROWS[0], ["", "", ""], [" "], *ROWS[1:], ["", "", ""]]
    ),
    "title": "Spring evals, second draft\n\n" + format_table(),
    "padded title": format_table([["Evals", "", ""], HEADER, *ROWS]),
    "title that names a column": format_table([["Input", "Results", ""], HEADER, *ROWS]),
    "trailing separators": format_table([[*row, ""] for row in (HEADER, *ROWS)]),
    "index column": format_table(
        [["", *HEADER], *([index, *row] for index, row in enumerate(ROWS))]
    ),
    "two files end to end": format_table([HEADER, ROWS[0], HEADER, *ROWS[1:]]),
    "spaces after separators": (
        'name, input, expected\nq1, "Agent, licensed; to kill", 007\n'
        'q2,"Say ""olé""\non two lines", NA\nq3, Half of 2\tor so, 1.0\n'
    ),
}


@pytest.mark.parametrize("name", ["cases.csv", "CASES.TSV", "cases.csv.gz", "cases.txt"])
@pytest.mark.parametrize("dialect", CONTENT_BY_DIALECT)
def test_dialect_variants_load_identical_cases(write_file, load_cases, dialect, name):
    assert load_cases(write_file(name, CONTENT_BY_DIALECT[dialect])) == CASES


CELLS = st.text(st.sampled_from('ab 0,;|\t"\n\0é\u2028'), max_size=8)


@settings(max_examples=150)
@given(
    rows=st.lists(st.tuples(CELLS.map("q{}".format), CELLS), min_size=1, max_size=5),
    delimiter=st.sampled_from(",;\t|"),
    newline=st.sampled_from(["\n", "\r\n"]),
)
def test_cells_round_trip(tmp_path_factory, load_cases, rows, delimiter, newline):
    path = tmp_path_factory.getbasetemp() / "cells.csv"
    path.write_bytes(format_table([HEADER[1:], *rows], newline, delimiter=delimiter).encode())
    assert [(case["input"], case["expected"]) for case in load_cases(path)] == rows


def test_cell_of_200_kb_is_loaded(write_file, load_cases):
    cell = "a long line, with a comma\n" * 8000
    path = write_file("a.csv", format_table([HEADER, ["q", cell, "x"]]))
    assert load_cases(path)[0]["input"] == cell


def test_single_column_keeps_other_delimiters(write_file, load_cases):
    cases = load_cases(write_file("a.csv", "input\none; two\nthree; four\n"))
    assert [case["input"] for case in cases] == ["one; two", "three; four"]


def test_leading_space_is_kept_if_spacing_is_inconsistent(write_file, load_cases):
    cases = load_cases(write_file("a.csv", "input, expected\na, Yes\nb,No\n"))
    assert [case["expected"] for case in cases] == [" Yes", "No"]


@pytest.mark.parametrize("row", [",,,$", "Section 2,,,", ",Total:,,12.5"])
def test_blank_row_requires_explicit_policy(write_file, load_cases, get_input_error, row):
    path = write_file("a.csv", f"id,input,expected,price\n1,,empty,2\n2,mean,unkind,3\n{row}\n")
    error = get_input_error(path)
    assert error.startswith("a.csv: line[4]: has no value in the fields that the suite reads")
    assert [case["input"] for case in load_cases(path, blank_rows="skip")] == ["", "mean"]
    assert len(load_cases(path, blank_rows="keep")) == 3


def test_quotes_false_reads_quotation_marks_as_text(write_file, load_cases, get_input_error):
    path = write_file("a.tsv", 'input\texpected\n"Hi" he said\t"\n')
    assert "line[2]" in get_input_error(path)
    assert "quotes: false" in get_input_error(path)
    assert load_cases(path, quotes=False)[0]["input"] == '"Hi" he said'


def test_delimiter_and_header_line_override_detection(write_file, load_cases):
    path = write_file("a.csv", "input:expected\ninput:expected:name\na:b:c\n")
    cases = load_cases(path, delimiter=":", header_line=2)
    assert cases == [{"name": "c", "input": "a", "expected": "b"}]


def test_json_columns_are_decoded(write_file, load_cases, get_input_error):
    rows = [["Input", "x"], ['[{"role": "user"}]', "1"]]
    path = write_file("a.csv", format_table([*rows, ["oops", "2"]]))
    error = get_input_error(path, json_columns="input")
    assert error.startswith('a.csv: line[3]: "input" is in `json')
    assert "list it in `json_columns`" in get_input_error(path, fields={"input": "input.0.role"})
    path = write_file("a.csv", format_table(rows))
    assert load_cases(path, json_columns="input")[0]["input"] == [{"role": "user"}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("input,expected\n1,000,b\n", "line[2]: has 3 cells, but the header has 2. Put quotes"),
        ('input,expected\n"a\nb",c\nTotal\n', "line[4]: has 1 cell, but the header has 2"),
        ('input,expected\na,b\n"open,c\nd,e\n', "line[3]: a quoted cell does not end"),
        ("input,input\na,b\n", "line[1]: 2 columns are named 'input'. Rename"),
        ("input,Expected,EXPECTED\na,b,c\n", "line[1]: 2 columns are named 'Expected'"),
        ("imput,expected\na,b\n", 'line[2]: has no field "input". Did you mean "imput"?'),
        ("input\nok\ncafé\n".encode("cp1252"), "line[3]: is not UTF-8 text. Save the file as"),
        ("input\nok\n".encode("utf-16")[:-1], "cannot be decoded"),
        ("input\ncafé\n".encode("cp1252"), "ambiguous, since the same bytes"),
        ("input\ncafé\n".encode("cp1252"), "`encoding: cp1252`"),
        (b"PK\x03\x04\x14\x00\x06\x00\x08\x00\xb5U", "is not UTF-8 text"),
        ("input,expected\n", "contains no rows"),
        ("", "contains no rows"),
        pytest.param("input" + "," * 16_384 + "\na", "limit of 16,384 columns", id="wide"),
    ],
)
def test_invalid_table_error_names_cause(write_file, get_input_error, content, message):
    assert message in get_input_error(write_file("a.csv", content))
