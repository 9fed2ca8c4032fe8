import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evals_workers.timing.protocol import (
    PRESETS,
    InvalidBenchmarkError,
    TimingProtocol,
    compute_block_order,
)


def test_preset_settings():
    expected = {
        "warmup_calls": (1, 3, 10),
        "warmup_ms": (0, 5, 10),
        "target_batch_ms": (1, 5, 10),
        "min_iterations": (1, 1, 5),
        "max_iterations": (1000, 10_000, 10_000),
        "sample_cap_ms": (100, 250, 1000),
        "exploratory_blocks": (1, 3, 5),
        "confirmatory_blocks": (3, 10, 20),
        "threshold_percent": (1, 1, 0.5),
        "outliers": ("none", "none", "tukey"),
        "confidence": (0.95, 0.95, 0.99),
        "resamples": (2000, 2000, 2000),
    }
    assert {
        name: tuple(getattr(preset, name) for preset in PRESETS.values()) for name in expected
    } == expected


def test_protocol_reports_all_errors():
    with pytest.raises(InvalidBenchmarkError) as raised:
        TimingProtocol().replace(
            warmup_ms=math.nan,
            target_batch_ms=300,
            min_iterations=0,
            confirmatory_blocks=0,
            holdout_blocks=10**9,
            outliers="tuky",
            warmup_call=1,
        )
    paths = {error.path for error in (raised.value, *raised.value.others)}
    assert len(paths) == 7
    assert 'Did you mean "warmup_calls"' in str(raised.value)


@pytest.mark.parametrize(
    ("size", "elapsed_ms", "total_ms", "expected_size"),
    [
        (1, 0, 0, 10),
        (10, 1.5, 1.5, 34),
        (1, 4.999, 5, 2),
        (10, 5, 5, None),
        (5000, 0.1, 0.1, 10_000),
        (10_000, 0.1, 0.1, None),
        (2, 0.001, 100, 5),
        (2, 0.001, 250, None),
    ],
)
def test_batch_size_grows_towards_target(size, elapsed_ms, total_ms, expected_size):
    assert TimingProtocol().compute_next_batch_size(size, elapsed_ms, total_ms) == expected_size


@given(st.integers(1, 7), st.integers(0, 2**32))
def test_block_order_is_latin_square(count, offset):
    orders = [compute_block_order(count, block_index, offset) for block_index in range(count)]
    for row_or_column in (*orders, *zip(*orders, strict=True)):
        assert sorted(row_or_column) == list(range(count))
