"""Loading of suite files, and the location and text of their errors."""

import pytest

from evals_core import EvalError, Sample
from evals_orchestrator import load_suite, run

BASE_DOCUMENT = {
    "name": "s",
    "cases": [{"input": 1, "output": "a", "expected": "a"}],
    "scorers": {"e": "exact"},
}


def write_suite(cli, **changes):
    return cli.write_file("suite.yaml", BASE_DOCUMENT | changes)


def get_error_messages(cli, **changes):
    """Return the message of each error from loading the suite with `changes`, by path."""
    with pytest.raises(EvalError) as raised:
        load_suite(write_suite(cli, **changes))
    errors = [raised.value, *raised.value.others]
    assert all(error.file.endswith("suite.yaml") and error.exit_code == 2 for error in errors)
    return {error.path: error.message for error in errors}


def test_error_lists_all_failures_with_their_paths(cli):
    scorers = {"a": "exat", "b": {"use": "length", "with": {"mx": 1}}, "c": "nowhere:f"}
    messages = get_error_messages(
        cli, scorers=scorers, gate={"scorers": {"d": {"mean": 1}}}, tolerance={"absolute": -1}
    )
    assert list(messages) == [
        "scorers.a.use",
        "scorers.b.with.mx",
        "scorers.c.use",
        "gate.scorers.d",
        "tolerance.absolute",
    ]
    assert 'Did you mean "exact"?' in messages["scorers.a.use"]


def test_unknown_key_error_suggests_closest_key_at_any_depth(cli):
    messages = get_error_messages(cli, trails=2, scorers={"e": {"use": "exact", "timout": 1}})
    assert '"trials"' in messages["trails"]
    assert '"timeout"' in messages["scorers.e.timout"]


def test_scorers_with_same_key_require_distinct_ids(cli):
    assert "Set id" in get_error_messages(cli, scorers={"a": "exact", "b": "exact"})["scorers.b"]
    load_suite(write_suite(cli, scorers={"a": "exact", "b": {"use": "exact", "id": "b"}}))


def test_import_error_reports_file_and_line(cli):
    cli.write_file("broken.py", "x = 1\ny = x / 0\n")
    messages = get_error_messages(cli, target="broken:f")
    assert "broken.py, line 2: ZeroDivisionError" in messages["target.use"]


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        (0.1, Sample(0.1, "", "case")),
        ("none", "none"),
        ({"ratio": 0.5, "seed": 3, "by": "step"}, Sample(0.5, "3")),
    ],
)
def test_sample_defaults_to_hashing_case_names(cli, sample, expected):
    path = write_suite(cli, scorers={"e": {"use": "exact", "sample": sample}})
    assert load_suite(path).bindings[0].sampling == expected


def test_scorer_and_run_can_select_one_target(cli):
    source = "def a(input):\n    return 'a'\n\ndef b(input):\n    return 'b'\n"
    cli.write_file("two_apps.py", source)
    scorers = {"e": "exact", "only_b": {"use": "contains", "target": "b"}}
    path = write_suite(cli, targets={"a": "two_apps:a", "b": "two_apps:b"}, scorers=scorers)
    full_run = run(path)
    assert [full_run.report(variant).counts.scores for variant in "ab"] == [1, 2]
    assert full_run.verdict.status == "passed"
    single_target_run = run(load_suite(path, target="a"))
    assert (single_target_run.variants, single_target_run.verdict.status) == (["a"], "passed")


@pytest.mark.parametrize("ratio", [-0.5, 1.5])
def test_sample_ratio_and_threshold_share_range_error(cli, ratio):
    message = f"must be a number from 0 to 1, not {ratio}."
    scorers = {"e": {"use": "exact", "sample": ratio}}
    assert get_error_messages(cli, scorers=scorers) == {"scorers.e.sample.ratio": message}
    assert get_error_messages(cli, gate={"mean": ratio}) == {"gate.mean": message}


def test_stored_run_slices_use_exact_paths(cli):
    """Release 0.1.0 stored these slices, and `verify` requires the same on recomputation."""
    metadata = {"region": "north", "t": ["a", "b"], "x.y": {"z": 1}, "x": {"y": {"z": 2}}}
    cases = [case | {"metadata": metadata} for case in BASE_DOCUMENT["cases"]]
    gate = {"slices": ["Region", "t.-1", "t.01", "x.y.z"]}
    stored_run = run(write_suite(cli, cases=cases, gate=gate))
    (scorer,) = stored_run.report().scorers
    labels = {entry.field: entry.value for entry in scorer.slices}
    assert labels == {"Region": "(none)", "t.-1": "(none)", "t.01": "b", "x.y.z": "2"}
