"""The identities of jobs and runs."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evals_core import JobIdentity
from evals_core.errors import InvalidRunOptionsError
from evals_core.identity import RunIdentity

# A small alphabet of separators makes collisions likely if any are possible.
identity_fields = st.text('a/:,"\\ ', max_size=2)
job_identities = st.builds(JobIdentity, *[identity_fields] * 6, st.integers(0, 2))


@given(st.sets(job_identities, max_size=30))
def test_job_identity_text_is_injective(identities):
    assert {JobIdentity(*json.loads(str(identity))) for identity in identities} == identities


@pytest.mark.parametrize(
    "timestamp",
    ["2026-01-01T00:00:00Z", "2026-02-30T00:00:00.000Z", "2026-01-01T00:00:00.000+00:00", ""],
)
def test_run_identity_rejects_invalid_timestamp(timestamp):
    with pytest.raises(InvalidRunOptionsError):
        RunIdentity("r", timestamp)
