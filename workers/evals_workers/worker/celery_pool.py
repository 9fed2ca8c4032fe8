"""The Celery pool class, through which a task is active exactly while its batch runs."""

import logging
import os
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

from celery.concurrency.base import BasePool, ExceptionInfo

from evals_workers.broker.celery_app import get_task_name
from evals_workers.messages import BatchEnvelope, MalformedMessageError, validate_message
from evals_workers.worker.executor import SHUTDOWN_GRACE_SECONDS, BatchExecutor

logger = logging.getLogger("evalfleet.worker")


class TaskFailedError(Exception):
    """The exception that monitors display for a task that was invalid, crashed or was stopped."""


class BatchPool(BasePool):  # type: ignore[misc]
    """Passes each task to `executor`, which a subclass sets, and reports its progress to Celery.

    Celery's tracer is bypassed, so the callbacks and chains that a message may name never run.
    """

    executor: ClassVar[BatchExecutor]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._callbacks: deque[Callable[[], None]] = deque()
        self._hub: Any = None

    def register_with_event_loop(self, loop: Any) -> None:
        self._hub = loop

    def on_apply(self, target: object, args: tuple[Any, ...], _: object, **options: Any) -> None:
        name, _task_id, request = args[:3]
        observer = _TaskObserver(self._call_in_hub, options["accept_callback"], options["callback"])
        try:
            if name == get_task_name("score"):
                (envelope,) = validate_message(tuple[BatchEnvelope], request["args"])
                self.app.tasks[name].run(envelope, observer)
            else:
                (argument,) = validate_message(tuple[str], request["args"])
                self.app.tasks[name].run(argument)
                observer.mark_finished("done")
        except MalformedMessageError as error:
            logger.warning("rejected a task: %s", error)
            observer.mark_finished("", str(error))

    def on_stop(self) -> None:
        self.executor.drain(SHUTDOWN_GRACE_SECONDS)
        self.executor.join()
        self._run_callbacks()

    def _get_info(self) -> dict[str, Any]:
        status = self.executor.get_status()
        return {
            "implementation": f"{__name__}:{BatchPool.__name__}",
            "max-concurrency": self.limit,
            "busy-slots": status.busy_slot_count,
            "completed-jobs": self.executor.completed_job_count,
        }

    def _call_in_hub(self, callback: Callable[[], None]) -> None:
        """Run `callback` in Celery's thread. Unlike the hub's own queue, this keeps the order."""
        self._callbacks.append(callback)
        self._hub.call_soon(self._run_callbacks)

    def _run_callbacks(self) -> None:
        while self._callbacks:
            self._callbacks.popleft()()


class _TaskObserver:
    """Calls the callbacks of a Celery request, through `schedule`, as its batch progresses."""

    def __init__(
        self,
        schedule: Callable[[Callable[[], None]], None],
        on_accepted: Callable[[int, float], None],
        on_result: Callable[[tuple[bool, object, float]], None],
    ) -> None:
        self._schedule, self._on_accepted, self._on_result = schedule, on_accepted, on_result
        self._started_at: float | None = None

    def mark_started(self) -> None:
        if self._started_at is None:
            self._started_at = time.monotonic()
            self._schedule(partial(self._on_accepted, os.getpid(), self._started_at))

    def mark_finished(self, summary: str, failure_reason: str | None = None) -> None:
        runtime_seconds = time.monotonic() - self._started_at if self._started_at else 0.0
        self.mark_started()  # Celery acknowledges a task only when it starts
        result: object = summary
        if failure_reason:
            try:
                raise TaskFailedError(failure_reason)
            except TaskFailedError:
                result = ExceptionInfo()
        self._schedule(partial(self._on_result, (bool(failure_reason), result, runtime_seconds)))
