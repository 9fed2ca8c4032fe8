"""The download of batches from Redis, which runs ahead of the slots that will execute them."""

from collections import deque
from collections.abc import Callable

from evals_workers.broker.client import RedisClient
from evals_workers.broker.threads import ErrorHandler, RedisThread
from evals_workers.messages import MAX_MESSAGE_BYTES

ClaimHandler = Callable[[str, bytes | None], None]
"""Receives a batch's id and its message, which is None if the batch is no longer in Redis.

A message that exceeds `MAX_MESSAGE_BYTES` is truncated to one byte more than that.
"""


class BatchDownloader(RedisThread):
    """Claims all the requested batches in one round trip. `request_batch` is thread-safe."""

    def __init__(self, client: RedisClient, on_claim: ClaimHandler, on_error: ErrorHandler) -> None:
        super().__init__(client, on_error)
        self._on_claim = on_claim
        self._batch_ids: deque[str] = deque()

    def request_batch(self, batch_id: str) -> None:
        self._batch_ids.append(batch_id)
        self.wake()

    def run_step(self) -> None:
        pipeline = self._client.create_pipeline()
        for key in map(self._client.keys.get_batch_key, self._batch_ids.copy()):
            pipeline.getrange(key, 0, MAX_MESSAGE_BYTES)
            pipeline.delete(key)
        responses = pipeline.execute()
        # A run revokes a batch by deleting it too, so it belongs to whoever deletes it.
        for message, deleted_count in zip(responses[::2], responses[1::2], strict=True):
            self._on_claim(self._batch_ids.popleft(), message if deleted_count else None)
