"""Graceful shutdown of workers: each finishes its started jobs, requeues the others and exits."""

import time
from collections.abc import Collection
from contextlib import closing

from evals_core.errors import InvalidRunOptionsError, format_suggestion
from evals_workers.broker.celery_app import TaskPublisher, TaskRequest
from evals_workers.broker.client import RedisClient
from evals_workers.broker.heartbeats import WorkerRegistry

_POLL_INTERVAL_SECONDS = 0.25


def resolve_worker_ids(client: RedisClient, names: Collection[str]) -> list[str]:
    """Return the ids of the workers whose id or host is in `names`, or of all if it is empty."""
    with client.translate_errors():
        all_ids = list(WorkerRegistry(client.redis, client.keys).fetch_workers())
    selected_ids = [] if names else all_ids
    for name in names:
        # A worker id is the host name, followed by two fields that are separated by dashes.
        if not (matching_ids := [id for id in all_ids if name in (id, id.rsplit("-", 2)[0])]):
            hint = format_suggestion(name, all_ids)
            raise InvalidRunOptionsError(f"there is no worker or host {name!r}. {hint}")
        selected_ids += matching_ids
    return list(dict.fromkeys(selected_ids))


def drain_workers(client: RedisClient, ids: Collection[str], timeout_seconds: float) -> list[str]:
    """Drain the workers with these `ids`, and return those still alive after `timeout_seconds`."""
    registry = WorkerRegistry(client.redis, client.keys)
    deadline = time.monotonic() + timeout_seconds
    with closing(TaskPublisher(client.address)) as publisher, client.translate_errors():
        while True:
            workers = {id: worker for id, worker in registry.fetch_workers().items() if id in ids}
            # A task can be lost, so it is sent again until the heartbeat acknowledges it.
            active_ids = [id for id, worker in workers.items() if not worker.heartbeat.is_draining]
            publisher.publish_tasks(TaskRequest(id, "drain") for id in active_ids)
            if not workers or time.monotonic() >= deadline:
                return list(workers)
            time.sleep(_POLL_INTERVAL_SECONDS)
