"""Moves the one-time cost of a pool's messages out of each process's first job."""

from evals_core.protocol import JobIdentityGrid
from evals_core.serialization import encode_json
from evals_workers.context import RunContext
from evals_workers.messages import (
    BatchHeader,
    BatchResult,
    CallableReference,
    decode_batch,
    encode_batch,
)


def warm_up_codecs() -> None:
    """Decode a placeholder batch, and encode its reply.

    In a parent, this builds the validator and the serializers that its children inherit. In a
    child, it triggers the copy-on-write faults of their pages.
    """
    identities = JobIdentityGrid("", "", "", [""], [""], [0], [""], [0])
    reference = CallableReference("", "", "", "", "", kind="", timeout_seconds=1, concurrency=1)
    decode_batch(encode_batch(BatchHeader("", RunContext(), 0, [reference], identities, []), []))
    encode_json(BatchResult("", 0, [0], identities, [[0.0]]))
