import tracemalloc
from random import Random

from evals_core import Case, Score, Suite, scorer, target
from evals_core.reports.export import export_json_lines
from evals_orchestrator import run
from evals_orchestrator.store import chunk_results


@scorer
def pad_metadata(output):
    return Score(0.5, meta={"text": "x" * output}) if output else 1.0


@target
def echo_size(input):
    if input == 13:
        raise ValueError("unlucky")
    return input


def run_sizes(sizes, trial_count):
    cases = [Case(f"c{index}", size) for index, size in enumerate(sizes)]
    return run(
        Suite("sizes", cases, [pad_metadata], target=echo_size, trials=trial_count), processes=2
    )


def test_split_pages_have_same_content_as_whole_chunk(monkeypatch):
    random = Random(5)
    stored = run_sizes([random.choice([0, 13, 20, 300, 5000]) for _ in range(120)], 3)

    def read_contents():
        export = "".join(export_json_lines(stored, include_outputs=True))
        return list(stored.cases()), export, stored.variant().compute_default_report().counts

    expected_contents = read_contents()
    for max_bytes in 1, 2000, 40_000:
        monkeypatch.setattr(chunk_results, "MAX_PAGE_RESULT_BYTES", max_bytes)
        assert len(list(stored.iter_pages())) > 5
        assert read_contents() == expected_contents


def test_export_memory_is_bounded_by_page_size(monkeypatch):
    stored = run_sizes([20_000] * 400, 4)
    monkeypatch.setattr(chunk_results, "MAX_PAGE_RESULT_BYTES", 2**19)
    tracemalloc.start()
    try:
        byte_count = sum(map(len, export_json_lines(stored)))
        _, peak_byte_count = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_byte_count < byte_count / 3
