"""Deterministic sampling of a binding's jobs."""

import numpy as np
import pytest

from evals_core.errors import InvalidSuiteError
from evals_core.sampling import Sample, format_sampling, validate_sampling


def test_sample_selects_ratio_of_jobs_deterministically():
    def select_jobs(sample, step_prefix):
        return {
            index
            for index in range(2000)
            if sample.includes_job("key", f"case{index}", f"{step_prefix}{index}")
        }

    by_case, by_step = Sample(0.25, by="case"), Sample(0.25)
    assert 430 < len(select_jobs(by_case, "a")) < 570
    assert (
        select_jobs(by_case, "a")
        == select_jobs(by_case, "b")
        != select_jobs(Sample(0.25, 1, "case"), "a")
    )
    assert select_jobs(by_step, "a") != select_jobs(by_step, "b")
    assert select_jobs(Sample(0.1), "a") < select_jobs(by_step, "a")


def test_format_sampling_keeps_hashed_text() -> None:
    assert format_sampling("all") == "'all'"
    assert format_sampling(Sample(0.5, 7, "case")) == "Sample(ratio=0.5, seed=7, by='case')"


def test_validate_sampling_rejects_float_subclass():
    with pytest.raises(InvalidSuiteError, match="is not a sampling policy"):
        validate_sampling(Sample(np.float64(0.5)))
