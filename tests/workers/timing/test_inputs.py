import numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from evals_workers.timing.inputs import (
    apply_shrink_path,
    compute_fingerprint,
    iter_smaller_values,
    shrink_input,
)


@given(st.lists(st.integers(0, 50), max_size=12), st.integers(10, 50))
@settings(max_examples=40)
def test_shrinking_returns_minimal_input_and_its_path(other_values, failing_value):
    input = [*other_values, failing_value]
    result = shrink_input(
        input,
        True,
        iter_smaller_values,
        lambda values: max(values, default=0) >= 10 or None,
        10_000,
    )
    assert result.input == [10]
    assert apply_shrink_path(input, iter_smaller_values, result.path) == [10]


def test_shrinking_stops_at_max_attempts():
    result = shrink_input(1000, True, lambda number: [number - 1], lambda _: True, 128)
    assert (result.input, result.attempt_count) == (872, 128)


def test_fingerprint_depends_only_on_value():
    shared = [1, 2]
    fingerprint = compute_fingerprint([shared, shared, {8, 0}])
    assert fingerprint == compute_fingerprint([[1, 2], [1, 2], {0, 8}])
    distinct_values = [1], [1.0], (1,), numpy.array([1]), [2]
    assert len(set(map(compute_fingerprint, distinct_values))) == 5
