"""The life cycle of a fleet worker: its start, its signals and its shutdown.

Celery's event loop has the main thread. The executor, the downloads, the replies, the heartbeat and
the events each have a thread, so that none of them waits for another's round trips.
"""

import logging
import math
import os
import secrets
import socket
from collections.abc import Callable, Mapping
from typing import Any

from celery import signals
from celery.apps.worker import install_worker_term_handler
from celery.platforms import EX_OK
from celery.worker import state

from evals_core.serialization import encode_json
from evals_workers.broker.client import RedisClient
from evals_workers.broker.heartbeats import DescriptorList
from evals_workers.catalog import CallableCatalog
from evals_workers.context import WorkerContext
from evals_workers.pool.pool import ProcessPool
from evals_workers.pool.user_code import UserCode
from evals_workers.redis_address import RedisAddress, RedisUnreachableError, check_redis_server
from evals_workers.worker.celery_worker import EventFlusher, can_use_pubsub, create_controller
from evals_workers.worker.executor import SHUTDOWN_GRACE_SECONDS, BatchExecutor
from evals_workers.worker.heartbeat import HeartbeatSender

logger = logging.getLogger("evalfleet.worker")


class FleetWorker:
    """Serves the callables of `catalog` to the runs that use the Redis at `address`.

    Args:
        max_memory_bytes: The limit for each process of the pool.
        on_heartbeat: Called at each heartbeat, even during an outage, since restarting the worker
            would not restore Redis.
        is_monitored: Whether to answer Celery's remote control, and to send its events.
        user_code: See `ProcessPool`.

    Raises:
        RedisUnreachableError: Redis cannot be reached, is too old, or refuses a command.
    """

    def __init__(
        self,
        address: RedisAddress,
        catalog: CallableCatalog,
        providers: Mapping[str, Any],
        slot_count: int,
        *,
        max_memory_bytes: int | None = None,
        cache_directory: str | None = None,
        on_heartbeat: Callable[[], None] = lambda: None,
        is_monitored: bool = True,
        user_code: UserCode | None = None,
    ) -> None:
        self.worker_id = worker_id = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(2)}"
        self._client = client = RedisClient(address, logger.warning)
        with client.translate_errors():
            self._check_redis()
            is_monitored = is_monitored and can_use_pubsub(client)
        worker_context = WorkerContext(providers, address, cache_directory)
        pool = ProcessPool(catalog, worker_context, slot_count, max_memory_bytes, user_code)
        self._executor = executor = BatchExecutor(
            client, worker_id, pool, self._stop_celery, self._handle_thread_error
        )
        self._controller = create_controller(
            client,
            worker_id,
            executor,
            {
                "score": executor.submit_batch,
                "release": executor.release_batch,
                "recall": executor.recall_run,
                "drop": executor.drop_run,
                "drain": self._handle_drain_task,
            },
            is_monitored=is_monitored,
            on_ready=self._handle_ready,
        )
        consumer = self._controller.consumer
        self._heartbeat = HeartbeatSender(
            client,
            worker_id,
            executor,
            encode_json(DescriptorList(catalog.descriptors)),
            lambda: consumer.is_consuming,
            on_heartbeat,
            self._handle_thread_error,
        )
        self._event_flusher = EventFlusher(client, consumer, self._handle_thread_error)
        self._thread_errors: list[Exception] = []
        self._is_signalled = False

    def run(self) -> None:
        """Run until drained or signalled. This must be the main thread."""
        signals.worker_shutting_down.connect(self._handle_shutdown_signal)
        for signal_name in "SIGINT", "SIGTERM":
            install_worker_term_handler(self._controller, sig=signal_name, verbose=False)
        self._executor.start()
        try:
            self._controller.start()
        finally:
            self._drain(grace_seconds=0)
            self._executor.join()
            self._event_flusher.stop()
            self._heartbeat.unregister_worker()
        if self._thread_errors:
            raise self._thread_errors[0]
        if self._controller.exitcode != EX_OK:
            raise RedisUnreachableError("Celery stopped consuming tasks; the log above says why.")
        job_count = self._executor.completed_job_count
        logger.info("worker %s stopped after %d jobs", self.worker_id, job_count)

    def _check_redis(self) -> None:
        """Fail now if the server is too old, or if its ACL refuses to pop tasks or read batches."""
        client = self._client
        check_redis_server(client.redis, client.address)
        pipeline, empty_key = client.create_pipeline(), client.keys.get_queue_key(self.worker_id)
        pipeline.rpop(empty_key)
        pipeline.getrange(empty_key, 0, 0)
        pipeline.execute()

    def _handle_ready(self) -> None:
        with self._client.suppress_errors():
            self._heartbeat.run_step()
        self._heartbeat.start()
        self._event_flusher.start()
        logger.info("worker %s is ready, with %d slots", self.worker_id, self._executor.slot_count)

    def _handle_drain_task(self, _: str) -> None:
        if not self._executor.is_draining:
            logger.info("worker %s takes no more work, and stops when its jobs end", self.worker_id)
        self._drain()

    def _handle_shutdown_signal(self, **_: object) -> None:
        """Start the grace period. A second signal ends it."""
        self._drain(0 if self._is_signalled else SHUTDOWN_GRACE_SECONDS)
        self._is_signalled = True

    def _handle_thread_error(self, error: Exception) -> None:
        self._thread_errors.append(error)
        self._drain(grace_seconds=0)

    def _drain(self, grace_seconds: float = math.inf) -> None:
        self._executor.drain(grace_seconds)
        self._heartbeat.wake()

    def _stop_celery(self) -> None:
        state.should_stop = EX_OK
        self._controller.hub.call_soon(lambda: None)  # wakes the event loop
