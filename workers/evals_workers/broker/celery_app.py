"""The fleet's Celery app, and the publisher of its tasks."""

from collections.abc import Iterable
from functools import cached_property
from typing import Literal, NamedTuple
from uuid import uuid4

import redis
from celery import Celery
from kombu import Producer, Queue
from kombu.exceptions import KombuError

from evals_workers.broker.keys import RUN_TTL_SECONDS, get_queue_name
from evals_workers.broker.kombu_transport import build_broker_settings
from evals_workers.redis_address import RedisAddress

TaskType = Literal["score", "release", "recall", "drop", "drain"]
"""What a task asks of a worker, and its one argument.

- score (a `BatchEnvelope`): run the batch.
- release (a batch id): give back the batch's slices that have not started.
- recall (a run token): give back all of the run's jobs that have not started.
- drop (a run token): abort all of the run's jobs.
- drain (an empty string): give back every job that has not started, and exit when the others end.
"""


class TaskRequest(NamedTuple):
    """A task for the queue of `worker_id`. Monitors display `summary` in place of `argument`."""

    worker_id: str
    task_type: TaskType
    argument: object = ""
    task_id: str | None = None
    summary: str | None = None


def get_task_name(task_type: TaskType) -> str:
    return f"evalfleet.{task_type}"


def create_celery_app(address: RedisAddress) -> Celery:
    """Return an app for the fleet at `address`. It has no tasks until a worker registers them."""
    # Results go to the run's stream, so CELERY_RESULT_BACKEND must not enable a backend.
    app = Celery("evalfleet", set_as_current=False, fixups=[], backend="disabled")
    app.conf.update(
        build_broker_settings(address), accept_content=["json"], task_ignore_result=True
    )
    return app


class TaskPublisher:
    """Publishes tasks to the workers at `address`. A task may be lost or repeated."""

    def __init__(self, address: RedisAddress) -> None:
        self._app = create_celery_app(address)
        self._connection = self._app.connection_for_write()

    def publish_tasks(self, requests: Iterable[TaskRequest]) -> None:
        """Publish `requests` in order, in one round trip. Raise redis.RedisError."""
        try:
            with self._producer.batch():
                for request in requests:
                    self._publish_task(request)
        except KombuError as error:
            raise error.__cause__ or redis.ConnectionError(str(error)) from None

    def close(self) -> None:
        self._connection.collect()

    @cached_property
    def _producer(self) -> Producer:
        return self._app.amqp.Producer(self._connection.default_channel, auto_declare=False)

    def _publish_task(self, request: TaskRequest) -> None:
        amqp, name = self._app.amqp, get_task_name(request.task_type)
        task_id, queue_name = request.task_id or str(uuid4()), get_queue_name(request.worker_id)
        message = amqp.create_task_message(
            task_id, name, [request.argument], argsrepr=request.summary, ignore_result=True
        )
        self._producer.channel.expire_queue(queue_name, RUN_TTL_SECONDS)
        amqp.send_task_message(
            self._producer, name, message, queue=Queue(queue_name), declare=[], retry=False
        )
