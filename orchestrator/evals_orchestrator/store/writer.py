"""The writer of a run's snapshot: the cases, outputs and baselines stored before any job runs."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from evals_core.cases import CASE_FIELDS, DEFAULT_VARIANT, CaseChunk, RecordedOutputs
from evals_core.errors import ExecutorError, InvalidSuiteError
from evals_core.gating.anchors import Anchor
from evals_core.gating.manifest import get_manifest, iter_case_labels
from evals_core.results import ScoreSource
from evals_core.serialization import decode_column
from evals_core.targets import NO_RECORDED_OUTPUT_MESSAGE, CaseFailure
from evals_orchestrator.store.baseline_pages import encode_label_pages, encode_score_pages
from evals_orchestrator.store.images import add_images
from evals_orchestrator.store.records import StoredAnchor, StoredBaseline
from evals_orchestrator.store.repository import (
    ChunkInfo,
    OutputBlockData,
    OutputPartition,
    RunRepository,
)
from evals_orchestrator.store.run_file import RunFile
from evals_orchestrator.store.score_sources import (
    CopyKey,
    StoredScoreSource,
    make_anchor_key,
    make_labels_key,
)

_MAX_PENDING_CHUNK_WRITES = 3
_CHUNKS_PER_COMMIT = 16
_SWITCH_INTERVAL_SECONDS = 0.0005
# The index of the column `variant` in each table that has one. `trial` is the next column.
_VARIANT_COLUMN_INDEXES = {"blocks": 1, "failures": 0}


class SnapshotWriter:
    """Fills a new run file, and calls `on_cases_read` with the number of cases stored so far.

    Attributes:
        recorded_output_counts: The largest number of outputs that a case has, by the index of each
            variant that has no target.
    """

    def __init__(self, file: RunFile, on_cases_read: Callable[[int], None]) -> None:
        self.file, self._on_cases_read = file, on_cases_read
        self.case_count = 0
        self.recorded_output_counts: dict[int, int] = {}
        self._repository = RunRepository(file)

    def add_cases(
        self, chunks: Iterable[CaseChunk], recorded_variants: dict[int, str], max_trials: int | None
    ) -> None:
        """Store the cases, and up to `max_trials` outputs per case for `recorded_variants`.

        `recorded_variants` maps the index of each variant that has no target to its name.
        """
        self.recorded_output_counts = dict.fromkeys(recorded_variants, 0)
        writes: deque[Future[None]] = deque()
        # Hashing and SQLite release the GIL, so they overlap with reading the next chunk.
        with _shorten_switch_interval(), ThreadPoolExecutor(1) as executor:
            for chunk_id, chunk in enumerate(chunks):
                arguments = chunk_id, chunk, recorded_variants, max_trials
                writes.append(executor.submit(self._add_chunk, *arguments))
                if len(writes) > _MAX_PENDING_CHUNK_WRITES:
                    writes.popleft().result()
                    self._on_cases_read(self.case_count)
        for write in writes:
            write.result()
        for variant_index, name in recorded_variants.items():
            if not self.file.database.fetch_value(
                "SELECT 1 FROM blocks WHERE variant = ? LIMIT 1", variant_index
            ):
                raise make_no_outputs_error(name)

    def copy_outputs(
        self,
        source: RunFile,
        trial_counts: Sequence[int],
        update_columns: Callable[[Mapping[str, bytes]], Mapping[str, bytes]] = lambda _: {},
    ) -> None:
        """Copy the cases of `source`, and the outputs of each variant's first `trial_counts`.

        `update_columns` receives the encoded columns of each chunk in order, and returns those to
        replace. Copied data keeps its digests, so `verify` still detects an earlier alteration.
        """
        for _, values, digest in source.scan_table("images"):
            self.file.database.insert_row("images", [*values, digest])
        repository = RunRepository(source)
        for chunk in repository.chunks:
            rows = range(chunk.case_count)
            columns = {
                name: repository.read_encoded_field(chunk.id, name, rows) for name in CASE_FIELDS
            }
            self._copy_chunk(source, chunk, update_columns(columns))
        for table in "outputs", "output_details", "blocks", "failures":
            for _, values, digest in source.scan_table(table):
                if table in _VARIANT_COLUMN_INDEXES:
                    variant_index, trial, *_ = values[_VARIANT_COLUMN_INDEXES[table] :]
                    if trial >= trial_counts[variant_index]:
                        continue
                self.file.database.insert_row(table, [*values, digest])

    def repeat_outputs(self, variant_index: int, output_count: int, trial_count: int) -> None:
        """Make trial t score output t modulo `output_count`, to measure the scorers' variance."""
        file, database = self.file, self.file.database
        condition = "WHERE variant = ? AND trial = ?"
        for trial in range(output_count, trial_count):
            source_key, copy_key = (variant_index, trial % output_count), (variant_index, trial)
            block_ids = database.fetch_all(f"SELECT id FROM blocks {condition}", *source_key)
            for (block_id,) in block_ids:
                (block,) = database.fetch_all("SELECT * FROM blocks WHERE id = ?", block_id)
                _id, _variant, _trial, *values, _digest = block
                file.insert_with_digest("blocks", file.get_next_id("blocks"), *copy_key, *values)
            for failure in database.fetch_all(f"SELECT * FROM failures {condition}", *source_key):
                _variant, _trial, *values, _digest = failure
                file.insert_with_digest("failures", *copy_key, *values)

    def add_baseline(self, key: CopyKey, baseline: ScoreSource) -> StoredBaseline:
        """Copy `baseline` under `key`, and return its description for the header."""
        pages_by_key = {
            key: encode_score_pages(baseline.iter_case_scores()),
            make_labels_key(key): encode_label_pages(iter_case_labels(baseline)),
        }
        for page_key, pages in pages_by_key.items():
            for first_case_name, page in pages:
                self.file.insert_with_digest("baselines", page_key, first_case_name, page)
        if not isinstance(baseline, StoredScoreSource):
            return StoredBaseline(baseline.scorer_names, None, get_manifest(baseline))
        return StoredBaseline(baseline.scorer_names, baseline.profile, baseline.manifest)

    def add_anchors(self, variant_index: int, anchors: Sequence[Anchor]) -> list[StoredAnchor]:
        """Copy `anchors`, so that the run's verdict can be recomputed from its file alone."""
        stored_anchors = []
        for index, (run_id, label, scores) in enumerate(anchors):
            key = make_anchor_key(variant_index, index)
            baseline = None if scores is None else self.add_baseline(key, scores)
            stored_anchors.append(StoredAnchor(run_id, label, baseline))
        return stored_anchors

    def _copy_chunk(self, source: RunFile, chunk: ChunkInfo, updates: Mapping[str, bytes]) -> None:
        file, byte_count = self.file, sum(map(len, updates.values()))
        sql = "SELECT field, data, digest FROM columns WHERE chunk = ? ORDER BY rowid"
        for field, data, digest in source.database.fetch_all(sql, chunk.id):
            if field not in updates:
                file.database.insert_row("columns", [chunk.id, field, data, digest])
                byte_count += len(data)
        for field, data in updates.items():
            file.insert_with_digest("columns", chunk.id, field, data)
        file.insert_with_digest("chunks", *chunk._replace(byte_count=byte_count))
        self.case_count += chunk.case_count

    def _add_chunk(
        self, chunk_id: int, chunk: CaseChunk, variants: dict[int, str], max_trials: int | None
    ) -> None:
        sizes = chunk.case_count, sum(map(len, chunk.encoded_columns.values()))
        self.file.insert_with_digest("chunks", chunk_id, self.case_count, *sizes)
        self.case_count += chunk.case_count
        for field, data in chunk.encoded_columns.items():
            self.file.insert_with_digest("columns", chunk_id, field, data)
        add_images(self.file, chunk.image_loaders)
        for variant_index, name in variants.items():
            recordings = chunk.recordings_by_variant.get(name, ())[:max_trials]
            self._add_recordings(OutputPartition(variant_index, 0, chunk_id), chunk, recordings)
        if (chunk_id + 1) % _CHUNKS_PER_COMMIT == 0:
            self.file.commit()  # Flushes in steps, so that the final commit is short.

    def _add_recordings(
        self, partition: OutputPartition, chunk: CaseChunk, recordings: Sequence[RecordedOutputs]
    ) -> None:
        """Store a block for each trial, and a failure for each trial that lacks its output."""
        counts, variant_index = self.recorded_output_counts, partition.variant_index
        for trial, outputs in enumerate(recordings):
            if outputs.rows:
                data = OutputBlockData(
                    outputs.rows,
                    outputs.step_keys,
                    outputs.encoded_outputs,
                    outputs.usage_columns.get("latency_ms"),
                    details=outputs.decode_details(),
                )
                self._repository.add_block(partition._replace(trial=trial), data, None)
            if outputs.rows or outputs.failed_rows:
                counts[variant_index] = max(counts[variant_index], trial + 1)
            if trial and outputs.failed_rows:
                self._add_missing_outputs(
                    partition._replace(trial=trial), chunk, outputs.failed_rows
                )
        recorded_rows = recordings[0].rows if recordings else ()
        if len(recorded_rows) < chunk.case_count:  # every case has a first trial
            missing_rows = sorted(set(range(chunk.case_count)).difference(recorded_rows))
            self._add_missing_outputs(partition, chunk, missing_rows)

    def _add_missing_outputs(
        self, partition: OutputPartition, chunk: CaseChunk, rows: list[int]
    ) -> None:
        names = decode_column(chunk.encoded_columns["name"])
        error = ExecutorError(NO_RECORDED_OUTPUT_MESSAGE)
        for row in rows:
            failure = CaseFailure.from_exception(names[row], error)
            self._repository.add_failure(partition, row, failure, None)


def make_no_outputs_error(variant: str) -> InvalidSuiteError:
    """Return the error for a `variant` that has neither a target nor recorded outputs."""
    return InvalidSuiteError(
        "there is no target, and no case has a recorded output. Set a target, or add outputs.",
        path="target" if variant == DEFAULT_VARIANT else f"targets.{variant}",
    )


@contextmanager
def _shorten_switch_interval() -> Iterator[None]:
    """Shorten the interpreter's thread switch interval inside the block.

    The writer thread waits one interval for the GIL after each SQLite call. The interval is a
    process setting, so it is restored before any scorer runs. When snapshots overlap, only the
    first changes it; the second would otherwise restore the short value permanently.
    """
    previous_seconds = sys.getswitchinterval()
    if is_owner := previous_seconds > _SWITCH_INTERVAL_SECONDS:
        sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    try:
        yield
    finally:
        if is_owner:
            sys.setswitchinterval(previous_seconds)
