"""One table, as pandas and spreadsheet programs save it, always gives the same cases."""

import json
import zipfile
from datetime import date, datetime
from pathlib import Path

import openpyxl
import pandas
import pytest

pytestmark = pytest.mark.usefixtures("working_directory")

ROWS = [
    {"name": "a", "input": "Café\u2019s city?\nSecond line", "expected": "Zürich", "output": "007"},
    {"name": "b", "input": '"Quoted", 東京', "expected": "Bern", "output": "NA"},
]
CASES = [row | {"output": [row["output"]]} for row in ROWS]
SAVERS = {
    **{
        f"{orient}.json": lambda frame, path, orient=orient: frame.to_json(path, orient=orient)
        for orient in ("records", "columns", "index", "split", "table")
    },
    "split without index.json": lambda frame, path: frame.to_json(
        path, orient="split", index=False
    ),
    "keyed index.json": lambda frame, path: frame.set_index("name").to_json(path, orient="index"),
    "keyed columns.json": lambda frame, path: frame.set_index("name").to_json(path),
    "lists.json": lambda frame, path: Path(path).write_text(json.dumps(frame.to_dict("list"))),
    **{
        f"a.jsonl{suffix}": lambda frame, path: frame.to_json(path, orient="records", lines=True)
        for suffix in ("", ".gz", ".bz2", ".xz")
    },
    "utf-16.txt": lambda frame, path: frame.to_csv(path, sep="\t", encoding="utf-16"),
    "a.xlsx": pandas.DataFrame.to_excel,
    "a.ods": pandas.DataFrame.to_excel,
    "offset.xlsx": lambda frame, path: frame.to_excel(path, startrow=3, startcol=2, index=False),
}


def save_workbook(rows_by_sheet, hidden_sheets=()):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden_sheets else "visible"
        for row in rows:
            sheet.append(row)
    workbook.save("a.xlsx")
    return "a.xlsx"


@pytest.mark.parametrize("file_name", SAVERS)
def test_pandas_files_load_identical_cases(load_cases, file_name):
    SAVERS[file_name](pandas.DataFrame(ROWS), file_name)
    assert load_cases(file_name, "output") == CASES


@pytest.mark.parametrize("file_name", ["values.json", "a.csv", "a.xlsx"])
def test_rows_without_header_need_columns(load_cases, get_input_error, file_name):
    frame = pandas.DataFrame(ROWS)
    if file_name.endswith(".json"):
        frame.to_json(file_name, orient="values")
    else:
        save = frame.to_csv if file_name.endswith(".csv") else frame.to_excel
        save(file_name, header=False, index=False)
    assert "`columns`" in get_input_error(file_name, "output")
    assert load_cases(file_name, "output", columns=list(ROWS[0])) == CASES
    assert "has 4 " in get_input_error(file_name, columns=["name", "input"])


def test_columns_replace_header_at_header_line(write_file, load_cases):
    path = write_file("a.csv", "Title\nFrage,Antwort\nq,a\n")
    [case] = load_cases(path, columns=["input", "expected"], header_line=2)
    assert (case["input"], case["expected"]) == ("q", "a")


@pytest.mark.parametrize("file_name", ["a.jsonl", "a.json", "a.yaml"])
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32"])
def test_unicode_forms_with_byte_order_mark_are_read(write_file, load_cases, file_name, encoding):
    lines = [json.dumps(row, ensure_ascii=False) for row in ROWS]
    text = "\r\n".join(lines) if file_name == "a.jsonl" else f"[{','.join(lines)}]"
    byte_order_mark = "\ufeff" if encoding.endswith("be") else ""
    path = write_file(file_name, (byte_order_mark + text).encode(encoding))
    assert load_cases(path, "output") == CASES


@pytest.mark.parametrize(
    ("file_name", "text"), [("a.csv", "input\nZürich\n"), ("a.jsonl", '{"input": "Zürich"}')]
)
def test_named_code_page_is_decoded(write_file, load_cases, get_input_error, file_name, text):
    path = write_file(file_name, text.encode("cp1252"))
    assert load_cases(path, encoding="windows-1252")[0]["input"] == "Zürich"
    assert "is not an encoding" in get_input_error(path, encoding="rot13")


def test_zstd_is_read_and_its_expansion_is_limited(write_file, load_cases, get_input_error):
    zstd = pytest.importorskip("compression.zstd", reason="this Python was built without zstd")
    frames = [zstd.compress(json.dumps(row).encode() + b"\n") for row in ROWS]
    assert load_cases(write_file("a.jsonl.zst", b"".join(frames)), "output") == CASES
    assert "cannot be decompressed" in get_input_error(write_file("a.jsonl.zst", frames[0][:-5]))
    bomb = zstd.compress(b"\n" * 2**24) * 1000
    assert "250 times its size" in get_input_error(write_file("a.jsonl.zst", bomb))


def test_columns_of_unequal_length_are_rejected(write_file, get_input_error):
    path = write_file("a.json", '{"input": ["a", "b"], "expected": ["x"]}')
    assert "row[1]: is not in every column" in get_input_error(path)


def test_float32_keeps_its_shortest_decimal(load_cases):
    pyarrow = pytest.importorskip("pyarrow", reason="the parquet extra is not installed")
    from pyarrow.parquet import write_table

    nested_type = pyarrow.struct({"values": pyarrow.list_(pyarrow.float32())})
    columns = {
        "input": pyarrow.array([{"values": [0.3, None]}], nested_type),
        "expected": pyarrow.array([0.1], pyarrow.float32()),
    }
    write_table(pyarrow.table(columns), "a.parquet")
    [case] = load_cases("a.parquet")
    assert (case["input"], case["expected"]) == ({"values": [0.3, None]}, 0.1)


def test_pandas_list_and_dict_cells_are_parsed(load_cases):
    cells = [["Aare", "l'Aar"], {"city": "Bern", "ok": True, "n": None}]
    arrays = [pandas.Series(["a", "b"]).to_numpy(), None]
    pandas.DataFrame({"input": cells, "expected": arrays}).to_csv("a.csv")
    cases = load_cases("a.csv", json_columns=["input", "expected"])
    assert [case["input"] for case in cases] == cells
    assert [case["expected"] for case in cases] == [["a", "b"], None]


class TestWorkbook:
    def test_cells_become_text_as_in_csv(self, load_cases):
        cells = [7, 2.5, 0.1 + 0.2, True, date(2024, 3, 1), datetime(2024, 3, 1, 9, 30), "#N/A"]
        path = save_workbook({"Cases": [["input"], *([cell] for cell in cells)]})
        texts = ["7", "2.5", "0.3", "TRUE", "2024-03-01", "2024-03-01 09:30:00", "#N/A"]
        assert [case["input"] for case in load_cases(path)] == texts

    def test_sheet_with_required_columns_is_selected(self, load_cases):
        sheets = {
            "Notes": [["Read me", "first"]],
            "Empty": [],
            "Old": [["input"], ["stale"]],
            "Cases": [["A title"], [], ["Input", "Expected"], ["q", "a"]],
        }
        path = save_workbook(sheets, hidden_sheets=["Old"])
        assert [case["input"] for case in load_cases(path)] == ["q"]
        assert [case["input"] for case in load_cases(path, sheet="old")] == ["stale"]

    def test_ambiguous_or_unknown_sheet_is_rejected(self, get_input_error):
        path = save_workbook({"Train": [["input"], ["a"]], "Test": [["input"], ["b"]]})
        assert "'Train', 'Test'. Set `sheet`" in get_input_error(path)
        assert 'Did you mean "Test"?' in get_input_error(path, sheet="Tests")

    def test_error_names_sheet_and_row(self, get_input_error):
        path = save_workbook({"Cases": [[], [], ["name", "input"], ["a", 1], [], ["a", 2]]})
        assert "a.xlsx: Cases.row[6].name: an earlier case" in get_input_error(path)

    def test_sparse_sheet_that_exceeds_memory_limit_is_refused(self, get_input_error):
        workbook = openpyxl.Workbook()
        workbook.active["A1"], workbook.active["XFD5000"] = "input", "stray"
        workbook.save("a.xlsx")
        assert "delete any cells far outside the table" in get_input_error("a.xlsx")

    def test_archive_that_exceeds_expansion_limit_is_refused(self, get_input_error):
        path = save_workbook({"Cases": [["input"], ["a"]]})
        with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("xl/sharedStrings2.xml", b" " * 60_000_000)
        assert "250 times its size" in get_input_error(path)


class TestInspectLog:
    @staticmethod
    def write_log(*samples):
        with zipfile.ZipFile("a.eval", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("header.json", "{}")
            for sample in samples:
                name = f"samples/{sample['id']}_epoch_{sample['epoch']}.json"
                archive.writestr(name, json.dumps({"input": "q", "target": "Bern"} | sample))
        return "a.eval"

    def test_epochs_become_trials_and_errors_have_no_output(self, load_cases):
        parts = [{"type": "reasoning", "reasoning": "Oslo?"}, {"type": "text", "text": "Basel"}]
        path = self.write_log(
            {"id": 1, "epoch": 1, "output": {"completion": "Bern"}},
            {"id": 2, "epoch": 1, "output": {"completion": "Be"}, "error": {"message": "lost"}},
            {"id": 1, "epoch": 2, "output": {"choices": [{"message": {"content": parts}}]}},
        )
        cases = load_cases(path, "output", trials_from="rows")
        outputs = {case["name"]: case["output"] for case in cases}
        assert outputs == {"1": ["Bern", "Basel"], "2": []}
        assert cases[0]["expected"] == "Bern"

    def test_other_file_is_rejected(self, write_file, get_input_error):
        assert "cannot be read as an Inspect log" in get_input_error(write_file("a.eval", "{}"))
