"""Published results, reproduced from suite files alone through Celery workers."""

from evals_orchestrator import run
from tests.support.public_datasets import (
    GSM8K_CORRECT_COUNTS,
    build_bbh_suite,
    build_gsm8k_suite,
    build_humaneval_suite,
    read_jsonl_rows,
)

FINAL_ANSWER_SCORER = {"use": "exact", "with": {"extract": r"the answer is (.*?)\.?\s*$"}}


def test_gsm8k_scores_match_published_labels(cli, shared_data_directory):
    suite = build_gsm8k_suite(shared_data_directory)
    stored_run = run(cli.write_file("suite.yaml", suite), workers=2)
    rows = read_jsonl_rows(shared_data_directory / suite["cases"]["file"])
    for model, correct_count in GSM8K_CORRECT_COUNTS.items():
        scores = [observation.score for observation in stored_run.observations(model)]
        assert scores == [row[model]["is_correct"] for row in rows]
        assert sum(scores) == correct_count


def test_bbh_totals_match_published_results(cli, fleet, shared_data_directory):
    fleet.start_worker()
    totals = []
    for task in ("date", "multistep", "sports"):
        for prompting, scorer in ("cot", FINAL_ANSWER_SCORER), ("direct", "exact"):
            suite = build_bbh_suite(shared_data_directory, prompting, task, scorer)
            stored_run = run(cli.write_file("suite.yaml", suite), redis=fleet.url)
            totals.append(sum(observation.score for observation in stored_run.observations()))
    assert totals == [218, 159, 119, 3, 244, 182]


def test_humaneval_sample_matches_published_labels(cli, shared_data_directory):
    """tests/live covers the complete HumanEval data set."""
    filename = "completions/samples8.jsonl_results.jsonl"
    suite = build_humaneval_suite(shared_data_directory, filename, "completion")
    stored_run = run(cli.write_file("suite.yaml", suite), workers=2, limit=12)
    rows = read_jsonl_rows(shared_data_directory / "humaneval" / filename)
    labels = [row["passed"] for row in rows[:12]]
    assert [observation.score for observation in stored_run.observations()] == labels
    assert set(labels) == {True, False}
