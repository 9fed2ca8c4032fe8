import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evals_orchestrator.files import external_sort


@given(st.sets(st.text()))
def test_sort_by_name_matches_python_string_order(names):
    rows = [(name, [(name, 0.5)]) for name in names]
    assert list(external_sort.sort_by_name(rows)) == sorted(rows)


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_spilled_sorter_supports_concurrent_iteration(monkeypatch, is_shuffled):
    monkeypatch.setattr(external_sort, "MAX_BUFFER_BYTES", 5000)
    rows = [(f"{row:05}", [("key", row / 7)]) for row in range(2345)]
    sorter = external_sort.ExternalSorter()
    sorter.extend(random.Random(0).sample(rows, len(rows)) if is_shuffled else rows)
    assert list(zip(sorter, sorter, strict=True)) == list(zip(rows, rows, strict=True))
