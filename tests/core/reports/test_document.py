import pytest

from evals_core.reports.document import Document, FieldList, SuggestedCommand, Table

DOCUMENT = Document(
    "suite:",
    ["a *note*"],
    [
        Table("Scores", ("Case", "Score"), [("a", "1")], 3),
        Table.from_rows("Empty", ("Case",), []),
        FieldList("Failure", {"Input": "[*]"}),
    ],
    suggested_commands=[SuggestedCommand("evalfleet show", "inspect it")],
    status="inconclusive",
    summary="3 cases",
)


def test_text_layout():
    assert DOCUMENT.render("text") == (
        "UNDECIDED  3 cases\n  - a *note*\n\n"
        "Scores\n  Case  Score\n  a         1\n  … and 2 more\n\n"
        "Failure\n  Input     [*]\n\n"
        "Next\n  evalfleet show  # inspect it\n"
    )


def test_markdown_layout():
    assert DOCUMENT.render("md") == (
        "# suite:: undecided\n\n3 cases\n\n- a \\*note\\*\n\n"
        "## Scores\n\n| Case | Score |\n|---|---:|\n| a | 1 |\n\nThe worst 1 of 3 are shown.\n\n"
        "## Failure\n\n    Input     [*]\n"
    )


def test_table_with_all_rows_omitted_keeps_its_count():
    document = Document("title", [], [Table("Regressions", ("Case",), [], 2)])
    assert document.render("text").endswith("Regressions\n  Case\n  … and 2 more\n")


@pytest.mark.parametrize(
    ("cell", "width"), [("日本", 4), ("e\u0301", 1), ("a\N{ZERO WIDTH SPACE}b", 3), ("ab…", 3)]
)
def test_text_columns_align_by_display_width(cell, width):
    table = Table.from_rows("", ("Header", "Next"), [(cell, "x")])
    last_line = Document("title", [], [table]).render("text").splitlines()[-1]
    assert last_line == f"  {cell}{' ' * (len('Header') - width)}  x"
