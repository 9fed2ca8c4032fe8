"""The seeded random order in which a run that may stop early stores and runs its cases."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from hashlib import blake2b
from itertools import groupby
from operator import itemgetter
from typing import Any

from evals_core.case_usage import UsageRow, to_usage_columns, to_usage_rows
from evals_core.cases import CASE_FIELDS, CaseChunk, CaseColumns, encode_case_chunks
from evals_core.gating.early_stop import FIRST_CHECKPOINT, compute_next_checkpoint
from evals_core.images import ImageLoaders
from evals_core.limits import CASES_PER_CHUNK, TARGET_CHUNK_BYTES
from evals_core.serialization import ABSENT, decode_column, decode_json, encode_json
from evals_core.statistics.grouping import MAX_CLUSTERS, compute_cluster_digest
from evals_core.transcripts import read_transcript
from evals_orchestrator.files.external_sort import sort_by_name
from evals_orchestrator.store.records import EarlyStopPlan

_CaseRecord = tuple[dict[str, Any], dict[str, list[list[Any]]], UsageRow]
"""A case's fields, its recorded trials by variant, and its usage.

A trial is its output and that output's details, or is empty if it failed.
"""


class CaseShuffler:
    """Orders cases by a hash of `seed` and of their cluster, in bounded memory.

    The order of two clusters does not depend on the other cases, or on the order of the case file.
    The shuffled chunks have no images: each chunk's go to `store_images` as it is read.
    """

    def __init__(
        self, seed: int, cluster_field: str | None, store_images: Callable[[ImageLoaders], None]
    ) -> None:
        self._seed, self._cluster_field, self._store_images = seed, cluster_field, store_images
        self._checkpoints: list[int] = []
        self._max_cluster_size = 1

    def shuffle_chunks(self, chunks: Iterable[CaseChunk]) -> Iterator[CaseChunk]:
        """Return the cases of `chunks` in the random order, with each cluster consecutive."""
        rows = sort_by_name(self._iter_keyed_records(chunks))
        return encode_case_chunks(map(_join_records, _batch_records(self._track_clusters(rows))))

    def build_plan(self) -> EarlyStopPlan:
        """Return the plan for the cases of `shuffle_chunks`, once all of them have been read."""
        order = self._seed, self._cluster_field, self._max_cluster_size
        return EarlyStopPlan(*order, self._checkpoints)

    def _iter_keyed_records(self, chunks: Iterable[CaseChunk]) -> Iterator[tuple[str, bytes]]:
        for chunk in chunks:
            self._store_images(chunk.image_loaders)
            for record in _split_chunk(chunk):
                yield self._compute_sort_key(record[0]), encode_json(record)

    def _compute_sort_key(self, fields: dict[str, Any]) -> str:
        unit = fields["name"]
        if self._cluster_field:
            unit = compute_cluster_digest(self._cluster_field, unit, fields.get("metadata", ABSENT))
        return blake2b(f"{self._seed}/{unit}".encode(), digest_size=12).hexdigest()

    def _track_clusters(self, rows: Iterator[tuple[str, bytes]]) -> Iterator[bytes]:
        """Yield the records of `rows`, and put each checkpoint at the start of a cluster."""
        case_count, next_checkpoint = 0, FIRST_CHECKPOINT
        for cluster_count, (_, cluster_rows) in enumerate(groupby(rows, itemgetter(0))):
            # The gate merges further clusters, into some that may exceed the maximum size.
            is_testable = not self._cluster_field or cluster_count <= MAX_CLUSTERS
            if (first_index := case_count) >= next_checkpoint and is_testable:
                self._checkpoints.append(case_count)
                next_checkpoint = compute_next_checkpoint(case_count)
            for _, record in cluster_rows:
                case_count += 1
                yield record
            self._max_cluster_size = max(self._max_cluster_size, case_count - first_index)


def _split_chunk(chunk: CaseChunk) -> Iterator[_CaseRecord]:
    rows = range(chunk.case_count)
    fields: list[dict[str, Any]] = [{} for _ in rows]
    for name, data in chunk.encoded_columns.items():
        for case_fields, value in zip(fields, decode_column(data), strict=True):
            if value is not ABSENT:
                case_fields[name] = value
    trials: list[dict[str, list[list[Any]]]] = [{} for _ in rows]
    usage_rows: list[UsageRow] = [{}] * chunk.case_count
    for variant, recordings in chunk.recordings_by_variant.items():
        for recording in recordings:
            outputs = decode_column(recording.encoded_outputs)
            details = recording.decode_details() or [None] * len(outputs)
            for row, *trial in zip(recording.rows, outputs, details, strict=True):
                trials[row].setdefault(variant, []).append(trial)
            for row in recording.failed_rows:
                trials[row].setdefault(variant, []).append([])
            recorded_usage = to_usage_rows(recording.usage_columns)
            for row, usage in zip(recording.rows, recorded_usage, strict=False):
                usage_rows[row] = usage
    return zip(fields, trials, usage_rows, strict=True)


def _batch_records(encoded_records: Iterable[bytes]) -> Iterator[list[_CaseRecord]]:
    """Decode the records in batches of about the size of a chunk."""
    batch: list[_CaseRecord] = []
    byte_count = 0
    for data in encoded_records:
        if len(batch) == CASES_PER_CHUNK or byte_count >= TARGET_CHUNK_BYTES:
            yield batch
            batch, byte_count = [], 0
        batch.append(decode_json(data))
        byte_count += len(data)
    yield batch


def _restore_output(output: Any = ABSENT, details: dict[str, Any] | None = None) -> Any:
    transcript = (details or {}).get("transcript")
    return read_transcript(transcript) if transcript else output


def _join_records(records: Sequence[_CaseRecord]) -> CaseColumns:
    fields, trials, usage_rows = zip(*records, strict=True)
    names = dict.fromkeys([*CASE_FIELDS, *(name for case in fields for name in case)])
    outputs_by_variant, trial_counts_by_variant = {}, {}
    for variant in dict.fromkeys(variant for case in trials for variant in case):
        cases = [case.get(variant, []) for case in trials]
        trial_counts = trial_counts_by_variant[variant] = list(map(len, cases))
        outputs_by_variant[variant] = [
            [_restore_output(*case[trial]) if trial < len(case) else ABSENT for case in cases]
            for trial in range(max(trial_counts))
        ]
    return CaseColumns(
        {name: [case.get(name, ABSENT) for case in fields] for name in names},
        lambda row: f"case {fields[row]['name']!r}",
        outputs_by_variant=outputs_by_variant,
        usage_columns=to_usage_columns(usage_rows),
        trial_counts_by_variant=trial_counts_by_variant,
    )
