"""The thread that keeps a run's keys alive, and reads the heartbeats of the workers."""

import time
from collections.abc import Callable
from typing import NamedTuple

from evals_workers.broker.client import RedisClient
from evals_workers.broker.heartbeats import RegisteredWorker, RunHeartbeat, WorkerRegistry
from evals_workers.broker.keys import HEARTBEAT_INTERVAL_SECONDS
from evals_workers.broker.result_stream import ResultReader
from evals_workers.broker.threads import ErrorHandler, RedisThread

_INTERVAL_SECONDS = HEARTBEAT_INTERVAL_SECONDS / 2
_INCOMPATIBLE_WORKER_INTERVAL_SECONDS = 5.0
# While workers that start together with the run are missing, the registry is read more often.
_STARTUP_PERIOD_SECONDS = 10.0
_STARTUP_INTERVAL_SECONDS = 0.01


class FleetSnapshot(NamedTuple):
    """The live workers by id, and the wire version of each one that has another."""

    workers: dict[str, RegisteredWorker]
    incompatible_workers: dict[str, int]


class RunHeartbeatSender(RedisThread):
    """Publishes `heartbeat` once it is set, and passes each new snapshot to `on_snapshot`."""

    def __init__(
        self,
        client: RedisClient,
        reader: ResultReader,
        starting_worker_count: int,
        on_snapshot: Callable[[FleetSnapshot], None],
        on_error: ErrorHandler,
    ) -> None:
        super().__init__(client, on_error)
        self.heartbeat: RunHeartbeat | None = None
        self.registry = WorkerRegistry(client.redis, client.keys)
        self._reader, self._on_snapshot = reader, on_snapshot
        self._starting_worker_count = starting_worker_count
        self._startup_end_time = time.monotonic() + _STARTUP_PERIOD_SECONDS
        self._incompatible_workers: dict[str, int] = {}
        self._next_version_check_time = 0.0

    def run_step(self) -> float:
        pipeline, now = self._client.create_pipeline(), time.monotonic()
        self._reader.renew_stream(pipeline)
        if heartbeat := self.heartbeat:
            self.registry.runs.publish_heartbeat(pipeline, heartbeat.run_token, heartbeat)
        self._client.execute_timed(pipeline)
        if now >= self._next_version_check_time:
            self._incompatible_workers = self.registry.fetch_incompatible_workers()
            self._next_version_check_time = now + _INCOMPATIBLE_WORKER_INTERVAL_SECONDS
        workers = self.registry.fetch_workers()
        self._on_snapshot(FleetSnapshot(workers, self._incompatible_workers))
        is_starting = len(workers) < self._starting_worker_count and now < self._startup_end_time
        return _STARTUP_INTERVAL_SECONDS if is_starting else _INTERVAL_SECONDS
