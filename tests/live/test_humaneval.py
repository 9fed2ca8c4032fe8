"""All of HumanEval through Celery workers. It starts 820 sandboxes, which takes a minute."""

import pytest

from tests.support.public_datasets import build_humaneval_suite, read_jsonl_rows

# The labels of `mismatched_tasks` depend on the publisher's Python version or on earlier tasks.
# 114 and 117 annotate with a `List` that they never import, which passes from Python 3.14 on.
PUBLISHED_RESULTS = [
    (None, "canonical_solution", None, 164, []),
    ("completions/samples4.jsonl_results.jsonl", "completion", "passed", 42, [112]),
    ("completions/samples6.jsonl_results.jsonl", "completion", "passed", 35, [107]),
    ("completions/samples8.jsonl_results.jsonl", "completion", "passed", 87, [114, 117]),
    ("reflexion/simple_gpt-4.jsonl.gz", "solution", "is_solved", 140, [133]),
]


@pytest.mark.parametrize(
    ("file_name", "output_field", "label_field", "pass_count", "mismatched_tasks"),
    PUBLISHED_RESULTS,
)
def test_humaneval_scores_match_published_labels(
    cli, shared_data_directory, file_name, output_field, label_field, pass_count, mismatched_tasks
):
    suite = build_humaneval_suite(
        shared_data_directory, file_name, output_field, continues_input=output_field != "solution"
    )
    cli("run", cli.write_file("suite.yaml", suite), "--workers", 2)
    scores = {row["case"]: row["score"] for row in cli("export", "latest").json_lines}
    rows = read_jsonl_rows(shared_data_directory / "humaneval" / file_name) if file_name else []
    mismatched_ids = [row["task_id"] for row in rows if scores[row["task_id"]] != row[label_field]]
    assert mismatched_ids == [f"HumanEval/{number}" for number in mismatched_tasks]
    assert (len(scores), sum(scores.values())) == (164, pass_count)
