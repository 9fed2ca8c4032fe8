"""The thread that uploads a run's batches, publishes their Celery tasks and revokes them."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from evals_core.limits import MIB
from evals_core.serialization import to_dict
from evals_orchestrator.dispatch.load_balancer import Assignment
from evals_workers.broker.celery_app import TaskPublisher, TaskRequest
from evals_workers.broker.client import RedisClient
from evals_workers.broker.keys import RUN_TTL_SECONDS
from evals_workers.broker.threads import ErrorHandler, RedisThread

# On the slowest supported link, this takes less than the TTL of the first batch in it.
_MAX_UPLOAD_BYTES = 3 * MIB


class _Upload(NamedTuple):
    assignment: Assignment
    message: bytes
    task: TaskRequest


class BatchPublisher(RedisThread):
    """Stores each batch under its own key, and then sends its task. It is thread-safe.

    The task carries only the envelope, which keeps cases out of base64 and out of Celery's
    monitors. `on_revoked` receives the id of each batch that no worker will ever claim.
    """

    def __init__(
        self, client: RedisClient, on_revoked: Callable[[str], None], on_error: ErrorHandler
    ) -> None:
        super().__init__(client, on_error)
        self._on_revoked = on_revoked
        self._task_publisher = TaskPublisher(client.address)
        self._uploads: deque[_Upload] = deque()
        self._revoked_ids: deque[str] = deque()
        self._tasks: deque[tuple[TaskRequest, Assignment | None]] = deque()
        self._is_closing = False

    def publish_batch(self, assignment: Assignment, message: bytes, summary: str) -> None:
        """Queue the batch in `message`. Monitors display `summary` as its task's arguments."""
        envelope = assignment.envelope
        task = TaskRequest(
            assignment.worker_id, "score", to_dict(envelope), envelope.batch_id, summary
        )
        self._uploads.append(_Upload(assignment, message, task))
        self.wake()

    def publish_task(self, task: TaskRequest) -> None:
        self._tasks.append((task, None))
        self.wake()

    def revoke_batches(self, batch_ids: Iterable[str]) -> None:
        """Withdraw each of these batches that its worker has not claimed."""
        self._revoked_ids.extend(batch_ids)
        self.wake()

    def close(self, timeout_seconds: float) -> None:
        """Wait up to `timeout_seconds` for the queued work, and disconnect."""
        self._is_closing = True
        self.wake()
        self.join(timeout_seconds)
        self.stop()
        self._task_publisher.close()

    def run_step(self) -> float | None:
        is_last_step = self._is_closing
        self._withdraw_batches()
        self._upload_batches()
        self._publish_tasks()
        if is_last_step:
            self.stop()
        return 0 if self._uploads else None

    def _withdraw_batches(self) -> None:
        if not (batch_ids := self._revoked_ids.copy()):
            return
        pipeline = self._client.create_pipeline()
        for batch_id in batch_ids:
            pipeline.delete(self._client.keys.get_batch_key(batch_id))
        deleted_counts = pipeline.execute()
        unsent_uploads = {upload.task.task_id: upload for upload in self._uploads.copy()}
        for batch_id, deleted_count in zip(batch_ids, deleted_counts, strict=True):
            self._revoked_ids.popleft()
            if upload := unsent_uploads.pop(batch_id, None):
                self._uploads.remove(upload)
            if upload or deleted_count:
                self._on_revoked(batch_id)

    def _upload_batches(self) -> None:
        pipeline, byte_count = self._client.create_pipeline(), 0
        for assignment, message, _ in self._uploads.copy():
            if (byte_count := byte_count + len(message)) > _MAX_UPLOAD_BYTES and len(pipeline):
                break
            key = self._client.keys.get_batch_key(assignment.envelope.batch_id)
            pipeline.set(key, message, ex=RUN_TTL_SECONDS)
        for _ in pipeline.execute():
            upload = self._uploads.popleft()
            self._tasks.append((upload.task, upload.assignment))

    def _publish_tasks(self) -> None:
        tasks = self._tasks.copy()
        self._task_publisher.publish_tasks(task for task, _ in tasks)
        for _, assignment in tasks:
            self._tasks.popleft()
            if assignment:
                assignment.published_at = time.monotonic()
