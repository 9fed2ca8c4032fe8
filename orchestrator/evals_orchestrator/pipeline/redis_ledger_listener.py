"""The run's end of the ledger's channels on a fleet."""

import time
from collections import deque
from functools import partial
from typing import Any

from evals_orchestrator.pipeline.ledger import CLIENT_TIMEOUT_SECONDS
from evals_workers.broker.client import RedisClient
from evals_workers.broker.keys import RUN_TTL_SECONDS
from evals_workers.broker.threads import RedisThread
from evals_workers.messages import decode_message
from evals_workers.models.reservations import REQUESTS_KEY_PART, IncomingUpdate, LedgerUpdate

_BUSY_POLL_SECONDS, _IDLE_POLL_SECONDS = 0.003, 0.025


class RedisLedgerListener(RedisThread):
    """Reads updates from a Redis list, and appends each reply to the list of its process."""

    socket_path = ""

    def __init__(self, client: RedisClient, run_token: str) -> None:
        self._errors: list[Exception] = []
        super().__init__(client, self._errors.append)
        self._get_key = partial(client.keys.get_ledger_key, run_token)
        self._request_key = self._get_key(REQUESTS_KEY_PART)
        self._updates: deque[LedgerUpdate] = deque()
        self._replies: deque[tuple[str, bytes]] = deque()
        self._read_count, self._last_read_time = 0, -CLIENT_TIMEOUT_SECONDS
        self.start()

    def receive_updates(self) -> list[IncomingUpdate]:
        if self._errors:
            raise self._errors.pop()
        updates = [self._updates.popleft() for _ in range(len(self._updates))]
        return [
            IncomingUpdate(update, partial(self._queue_reply, update.client_id))
            for update in updates
        ]

    def close(self) -> None:
        self.stop()

    def run_step(self) -> float:
        pipeline = self._client.create_pipeline()
        if self._read_count:
            pipeline.ltrim(self._request_key, self._read_count, -1)
            self._read_count = 0
        while self._replies:
            key, reply = self._replies.popleft()
            pipeline.rpush(key, reply)
            pipeline.expire(key, RUN_TTL_SECONDS)
        pipeline.lrange(self._request_key, 0, -1)
        messages: Any = pipeline.execute()[-1]
        if messages:
            self._updates.extend([decode_message(LedgerUpdate, message) for message in messages])
            self._read_count, self._last_read_time = len(messages), time.monotonic()
        is_busy = time.monotonic() - self._last_read_time < CLIENT_TIMEOUT_SECONDS
        return _BUSY_POLL_SECONDS if is_busy else _IDLE_POLL_SECONDS

    def _queue_reply(self, client_id: str, reply: bytes) -> None:
        self._replies.append((self._get_key(client_id), reply))
        self.wake()
