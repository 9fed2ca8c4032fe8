import asyncio

import pytest

from evals_core import Inconclusive
from evals_core.errors import InvalidSuiteError
from evals_workers.registry import resolve_scorer

PASSING_CHILD = {"use": "contains", "with": {"value": "a"}}
FAILING_CHILD = {"use": "contains", "with": {"value": "z"}}
CHILD_MODULE_SOURCE = """
async def score_async(output): return 0.5
def raise_error(output): raise OSError("down")
def return_nan(output): return float("nan")
def clear_output(output): output.clear(); return True
"""


@pytest.fixture
def build_composite(tmp_path):
    (tmp_path / "child_scorers.py").write_text(CHILD_MODULE_SOURCE)
    return lambda use, children: resolve_scorer(use, {"of": children}, tmp_path)


def test_logical_composites_combine_child_scores(build_composite):
    assert build_composite("any", [FAILING_CHILD, PASSING_CHILD])("a") == 1
    assert (
        build_composite("not", FAILING_CHILD)("a")
        == build_composite("not", [FAILING_CHILD])("a")
        == 1
    )
    assert build_composite("not", PASSING_CHILD)("a").reason == "contains gave 1"
    result = build_composite("all", {"good": PASSING_CHILD, "bad": FAILING_CHILD})("a")
    assert (result.value, result.reason) == (0, "bad gave 0 (does not contain 'z')")


def test_weighted_computes_weighted_mean(build_composite):
    assert (
        build_composite("weighted", [{**PASSING_CHILD, "weight": 3}, FAILING_CHILD])("a").value
        == 0.75
    )
    assert build_composite("weighted", [{**PASSING_CHILD, "weight": 0.1}] * 3)("a") == 1


@pytest.mark.parametrize(
    "inconclusive_child", ["child_scorers:raise_error", "child_scorers:return_nan", "exact"]
)
def test_inconclusive_child_makes_composite_inconclusive(build_composite, inconclusive_child):
    nested = {"use": "not", "with": {"of": inconclusive_child}}
    for use in ("all", "any", "weighted"):
        assert isinstance(
            build_composite(use, [PASSING_CHILD, inconclusive_child])("a"), Inconclusive
        )
        assert isinstance(build_composite(use, [PASSING_CHILD, nested])("a"), Inconclusive)


def test_composite_mixes_async_and_sync_children(build_composite):
    assert (
        asyncio.run(
            build_composite("weighted", [PASSING_CHILD, "child_scorers:score_async"])("a")
        ).value
        == 0.75
    )


def test_children_receive_separate_argument_copies(build_composite):
    assert build_composite("all", ["child_scorers:clear_output", PASSING_CHILD])(["a"]) == 1


def test_key_depends_on_children_but_not_their_notation(build_composite):
    key = build_composite("weighted", ["exact", PASSING_CHILD]).key
    assert (
        build_composite("weighted", {"x": {"use": "exact", "weight": 1}, "y": PASSING_CHILD}).key
        == key
    )
    assert build_composite("weighted", ["exact", FAILING_CHILD]).key != key
    assert build_composite("weighted", ["exact", {**PASSING_CHILD, "weight": 2}]).key != key


@pytest.mark.parametrize(
    ("children", "message"),
    [
        ([{"use": "regex", "with": {"pattern": "("}}], r"of\[0\]\.with\.pattern"),
        ([], "config.of: should be a list"),
        (["exact", "exat"], r'config.of\[1\].use: .* Did you mean "exact"'),
        ([{**PASSING_CHILD, "weight": 2}], "allowed only under `weighted`"),
    ],
)
def test_invalid_child_error_includes_path(build_composite, children, message):
    with pytest.raises(InvalidSuiteError, match=message):
        build_composite("all", children).validate()
