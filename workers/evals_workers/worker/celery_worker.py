"""The configuration of Celery's worker: its consumer, remote control, events and logging."""

import logging
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any

import redis
from celery import Celery, signals
from celery.events.dispatcher import EventDispatcher
from celery.worker import WorkController, state
from celery.worker.consumer import Consumer
from celery.worker.control import Panel
from kombu import Queue
from kombu.exceptions import KombuError

from evals_workers.broker.celery_app import TaskType, create_celery_app, get_task_name
from evals_workers.broker.client import RETRY_INTERVAL_SECONDS, RedisClient
from evals_workers.broker.keys import get_queue_name
from evals_workers.broker.threads import ErrorHandler, RedisThread
from evals_workers.redis_address import SOCKET_TIMEOUT_OPTIONS
from evals_workers.worker.celery_pool import BatchPool
from evals_workers.worker.executor import BatchExecutor

logger = logging.getLogger("evalfleet.worker")

# Celery's other commands import modules, write files, send signals or bypass the leases.
ALLOWED_CONTROL_COMMANDS = frozenset({
    *("active", "active_queues", "clock", "conf", "ping", "query_task", "registered", "reserved"),
    *("revoked", "scheduled", "stats", "disable_events", "enable_events", "heartbeat", "shutdown"),
})  # fmt: skip
_EVENT_FLUSH_INTERVAL_SECONDS = 0.5
_LAZY_CELERY_MODULES = (
    *("billiard.pool", "celery.app.amqp", "celery.app.control", "celery.app.events"),
    *("celery.app.log", "celery.backends.base", "celery.worker.autoscale"),
    *("celery.worker.components", "celery.worker.consumer.delayed_delivery"),
    *("celery.worker.strategy", "kombu.pidbox"),
)


class FleetConsumer(Consumer):  # type: ignore[misc]
    """A consumer that survives any message, and reconnects at a fixed interval without limit."""

    is_consuming = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # kombu raises arbitrary exceptions for a malformed message. They restart the consumer.
        self.channel_errors = (Exception,)

    def ensure_connected(self, conn: Any) -> Any:
        return conn.ensure_connection(
            interval_start=RETRY_INTERVAL_SECONDS, interval_step=0, callback=state.maybe_shutdown
        )

    def on_ready(self) -> None:
        self.is_consuming = True
        super().on_ready()

    def on_close(self) -> None:
        self.is_consuming = False
        super().on_close()

    def flush_events(self) -> None:
        """Publish the buffered events. This method is thread-safe."""
        # The consumer's thread closes and replaces the dispatcher when it reconnects.
        with suppress(KombuError, redis.RedisError, OSError, ValueError, AttributeError):
            self.event_dispatcher.flush(errors=False)

    def shutdown(self) -> None:
        self.flush_events()
        super().shutdown()


class BufferedEventDispatcher(EventDispatcher):  # type: ignore[misc]
    """Buffers every event for `EventFlusher`, so that the consumer never waits to publish one."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        groups = ["task", "worker"]
        kwargs |= {
            "groups": kwargs.get("groups") or groups,
            "buffer_group": groups,
            "buffer_limit": math.inf,
            "buffer_while_offline": False,
            "on_send_buffered": None,
        }
        super().__init__(*args, **kwargs)
        self._group_buffer: dict[str, list[object]] = {group: [] for group in groups}


class EventFlusher(RedisThread):
    """Publishes the buffered events of `consumer`."""

    def __init__(
        self, client: RedisClient, consumer: FleetConsumer, on_error: ErrorHandler
    ) -> None:
        super().__init__(client, on_error)
        self._consumer = consumer

    def run_step(self) -> float:
        self._consumer.flush_events()
        return _EVENT_FLUSH_INTERVAL_SECONDS


def create_controller(
    client: RedisClient,
    worker_id: str,
    executor: BatchExecutor,
    task_functions: Mapping[TaskType, Callable[..., None]],
    *,
    is_monitored: bool,
    on_ready: Callable[[], None],
) -> WorkController:
    """Return the Celery worker that consumes the queue of `worker_id`.

    Unless `is_monitored`, it has neither remote control nor events.
    """
    app = create_celery_app(client.address)
    queue_name = get_queue_name(worker_id)
    app.conf.update(
        broker_channel_error_retry=True,
        task_default_queue=queue_name,
        task_queues=[Queue(queue_name, no_declare=True)],
        # This affects only tasks with late acknowledgement, and silences a deprecation warning.
        worker_cancel_long_running_tasks_on_connection_loss=True,
        worker_disable_rate_limits=True,
        worker_enable_prefetch_count_reduction=False,
        worker_enable_remote_control=is_monitored,
        worker_prefetch_multiplier=0,  # no limit: each run bounds the batches that it sends
    )
    app.events.dispatcher_cls = BufferedEventDispatcher
    app.set_current()
    _register_tasks(app, task_functions)
    for command in Panel.data.keys() - ALLOWED_CONTROL_COMMANDS:
        del Panel.data[command]
    signals.setup_logging.connect(_forward_celery_logs)
    app.log.setup_logging_subsystem()
    return app.WorkController(
        hostname=f"evalfleet@{worker_id}",
        pool_cls=type(BatchPool.__name__, (BatchPool,), {"executor": executor}),
        concurrency=executor.slot_count,
        consumer_cls=FleetConsumer,
        task_events=is_monitored,
        without_heartbeat=not is_monitored,
        without_gossip=True,
        without_mingle=True,
        ready_callback=lambda _: on_ready(),
    )


def preload_celery_modules() -> None:
    """Import what Celery imports as a worker starts, so that forked workers do not each do so."""
    for module_name in _LAZY_CELERY_MODULES:
        import_module(module_name)


def can_use_pubsub(client: RedisClient) -> bool:
    """Return whether Redis permits what remote control and events need."""
    channel = f"{client.keys.prefix}probe"
    try:
        client.redis.publish(channel, "")
        with client.redis.pubsub() as subscriber:
            subscriber.subscribe(channel)
            subscriber.get_message(timeout=SOCKET_TIMEOUT_OPTIONS["socket_timeout"])
    except redis.ResponseError as error:
        logger.warning("Celery's monitoring is off, since Redis refuses pub/sub: %s", error)
        return False
    return True


def _register_tasks(app: Celery, functions: Mapping[TaskType, Callable[..., None]]) -> None:
    """Make `functions` the only tasks of `app`, without Celery's built-in ones."""
    app.finalized = True  # `finalize` would register those, and every `shared_task`
    for task_type, function in functions.items():
        app.task(name=get_task_name(task_type), shared=False)(function)


class _LogForwarder(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if logger.isEnabledFor(record.levelno):
            logger.handle(record)


def _forward_celery_logs(**_: object) -> None:
    """Send the warnings of Celery and kombu to the worker's log, which redacts secrets."""
    for library_logger in map(logging.getLogger, ("celery", "kombu")):
        library_logger.handlers, library_logger.propagate = [_LogForwarder()], False
        library_logger.setLevel(logging.WARNING)
