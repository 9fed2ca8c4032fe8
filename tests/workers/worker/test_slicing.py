"""The division of a batch into slices, and the merging of their replies."""

import random

import pytest

from evals_core.protocol import JobIdentityGrid
from evals_core.serialization import encode_column, encode_json
from evals_orchestrator.pipeline.plan import CallPlan
from evals_workers.builtins import builtin_scorers
from evals_workers.context import RunContext
from evals_workers.jobs.batch import DecodedBatch
from evals_workers.messages import (
    BatchHeader,
    BatchResult,
    ProcessCrash,
    decode_message,
    encode_batch,
)
from evals_workers.pool.pool import EncodedResult
from evals_workers.worker.slicing import SlicedBatch

REFERENCE = CallPlan.from_declaration(builtin_scorers()["exact"]).reference


def make_batch(row_count, rows_per_slice):
    """Return a batch in which each case's output is its row."""
    rows, names = list(range(row_count)), [f"c{row}" for row in range(row_count)]
    identities = JobIdentityGrid("s", "r", "d", names, names, rows, [REFERENCE.key], [0])
    header = BatchHeader("t:1", RunContext("t"), 0, [REFERENCE], identities, ["output"])
    batch = SlicedBatch(header.build_envelope("serial", rows_per_slice))
    batch.load_message(encode_batch(header, [encode_column(rows)]))
    return batch, identities


def iter_slice_results(batch, part, rng):
    """Yield replies that echo some outputs of `part` at one call each, and may end in a crash."""
    decoded = DecodedBatch(batch.start_slice(part))
    completed_count = rng.choice([decoded.row_count, rng.randrange(decoded.row_count)])
    for row in range(completed_count):
        identities = decoded.header.identities.select_cases([row])
        results, is_final = [[decoded.get_column("output")[row]]], row + 1 == decoded.row_count
        reply = BatchResult("t:1", row, [row], identities, results, [1], [{"calls": 1}], is_final)
        yield EncodedResult(part.envelope, encode_json(reply), 1, is_final)
    if completed_count < decoded.row_count:
        crash = ProcessCrash(str(part.rows[completed_count]), [(completed_count, 0)])
        yield EncodedResult.build_final(part.envelope, rng.choice([crash, None]))


@pytest.mark.parametrize("seed", range(60))
def test_each_row_is_answered_or_released_once_and_usage_is_conserved(seed):
    rng = random.Random(seed)
    row_count = rng.randint(1, 20)
    batch, identities = make_batch(row_count, rng.choice([1, 3, 20]))
    started = {part: iter_slice_results(batch, part, rng) for part in batch.slices.values()}
    encoded_replies = []
    while batch.slices:
        part = rng.choice(list(batch.slices.values()))
        batch.add_result(part, next(started[part]), now=0)
        if rng.random() < 0.05:
            batch.release_unstarted_slices(now=0)
        if not batch.slices or rng.random() < 0.3:
            encoded_replies += batch.take_replies()
    replies = [decode_message(BatchResult, reply.payload) for reply in encoded_replies]
    pending_rows = set(range(row_count))
    for reply in replies:
        assert pending_rows >= set(reply.row_indexes)
        if reply.row_indexes:
            assert reply.results == [reply.row_indexes]
            assert reply.identities == identities.select_cases(reply.row_indexes)
            assert reply.usage[0]["calls"] == reply.durations_seconds[0] == len(reply.row_indexes)
        if reply.crash:
            assert reply.crash.running_jobs == [(int(reply.crash.reason), 0)]
            assert int(reply.crash.reason) in pending_rows & set(reply.released_rows)
        pending_rows -= {*reply.row_indexes, *reply.released_rows}
    assert (pending_rows, encoded_replies[-1].pending_row_count) == (set(), 0)
    assert [reply.is_final for reply in replies] == [False] * (len(replies) - 1) + [True]
    assert len({reply.sequence_number for reply in replies}) == len(replies)
