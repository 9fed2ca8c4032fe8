import pytest

TAGGED_ROWS = [
    {"name": "a", "input": 1, "tags": ["smoke", "math"], "level": 1, "metadata": {"lang": "en"}},
    {"name": "b", "input": 2, "tags": "math, slow", "level": "2", "metadata": {"lang": "de"}},
    {"name": "c", "input": 3, "level": 2, "ok": True},
]


@pytest.mark.parametrize(
    ("where", "where_options", "expected_names"),
    [
        ({"tag": "math"}, [], "ab"),
        ({"tag": ["smoke", "slow"]}, [], "ab"),
        ({"level": 2}, [], "bc"),
        ({"level": 2}, ["tag=math"], "b"),
        ({"lang": "de"}, [], "b"),
        ({}, ["ok=TRUE"], "c"),
        ({}, ["name=a", "name=c"], "ac"),
    ],
)
def test_filters_select_matching_cases(load_cases, where, where_options, expected_names):
    cases = load_cases(TAGGED_ROWS, where_options=where_options, where=where)
    assert "".join(case["name"] for case in cases) == expected_names


@pytest.mark.parametrize(
    ("where", "where_options", "message"),
    [
        ({"tag": ["math", "smok"]}, [], "cases.where.tag: no case has tag 'smok'. Did you mean"),
        ({}, ["levle=1"], '--where: no case has the field "levle". Did you mean "level"?'),
        ({"tag": "smoke"}, ["level=2"], "--where: no case passes all of the filters"),
        ({}, ["smoke"], "--where: 'smoke' should be FIELD=VALUE"),
    ],
)
def test_invalid_or_unmatched_filter_is_rejected(get_input_error, where, where_options, message):
    error = get_input_error(TAGGED_ROWS, where_options=where_options, where=where)
    assert error.startswith(message)
