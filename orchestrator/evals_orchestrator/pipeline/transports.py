"""The choice of a transport for each callable of a run: local pool, fleet or batch runner."""

import secrets
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

from evals_core.scorers import Scorer
from evals_core.suite import Suite
from evals_orchestrator.dispatch.job_queue import JobQueue
from evals_orchestrator.dispatch.transport import LocalTransport, Transport
from evals_orchestrator.pipeline.config import RunConfig
from evals_orchestrator.pipeline.job_sources import JobRoute
from evals_orchestrator.pipeline.plan import CallPlan, RunPlan, build_catalog
from evals_workers.context import WorkerContext
from evals_workers.pool.pool import ProcessPool
from evals_workers.processes.fork import get_cpu_limit
from evals_workers.redis_address import RedisAddress

if TYPE_CHECKING:
    from evals_orchestrator.dispatch.fleet_transport import FleetTransport


@contextmanager
def open_transports(suite: Suite, config: RunConfig) -> Iterator[TransportFactory]:
    """Yield the transports of one attempt at a run, and close them on exit.

    Raise RedisUnreachableError, or ScorerUnavailableError if no worker serves a remote scorer.
    """
    with ExitStack() as stack:
        yield TransportFactory(suite, config, stack)


class TransportFactory:
    """Opens the transports that `suite` needs, and registers their cleanup with `stack`."""

    def __init__(self, suite: Suite, config: RunConfig, stack: ExitStack) -> None:
        self.run_token = secrets.token_hex(8)
        self._config, self._exit_stack = config, stack
        self._catalog = build_catalog(suite)
        self._cache_directory = str(config.store.cache_directory.absolute())
        fleet = self._connect_to_fleet() if config.worker_count or config.redis_url else None
        self.fleet_transport = fleet
        fetch_descriptors = fleet.fetch_descriptors if fleet and config.redis_url else None
        self.plan = RunPlan(suite, config, fetch_descriptors)

    def select_route(self, call_plan: CallPlan) -> JobRoute:
        """Return the route of a scorer or target, with a new queue. It may open a transport."""
        if call_plan.reference.kind != Scorer.KIND:
            return self._select_target_route(call_plan)
        if self._config.runner:
            return JobRoute(self._runner_transport, JobQueue(is_adaptive=False), "serial")
        transport = self.fleet_transport or self._local_transport
        concurrency, batch_size = call_plan.reference.concurrency, call_plan.batch_size
        if call_plan.is_async:
            queue = JobQueue(concurrency * batch_size, min_batch_size=batch_size)
            return JobRoute(transport, queue, "async")
        if concurrency > 1:
            return JobRoute(transport, JobQueue(concurrency), "threads")
        return JobRoute(transport, JobQueue(min_batch_size=batch_size), "serial")

    def _select_target_route(self, call_plan: CallPlan) -> JobRoute:
        """Return a route on which the targets with equal concurrency together stay within it.

        One process enforces that limit itself. For several, `max_in_flight_jobs` enforces it.
        """
        limit, is_async = call_plan.reference.concurrency, call_plan.is_async
        if self.fleet_transport and self._config.execute_on_workers:
            queue = JobQueue(limit if is_async else None, max_in_flight_jobs=limit)
            return JobRoute(self.fleet_transport, queue, "async" if is_async else "serial")
        peers = [plan for plan in self.plan.targets.values() if plan.reference.concurrency == limit]
        has_mixed_modes = any(plan.is_async != is_async for plan in peers)
        # Without prefetching, the budget is checked before each call.
        needs_budget_check = self._config.max_cost_usd is not None and not is_async
        max_in_flight_jobs = limit if has_mixed_modes or needs_budget_check else None
        queue = JobQueue(limit, max_in_flight_jobs)
        return JobRoute(self._local_transport, queue, "async" if is_async else "threads")

    @cached_property
    def _local_transport(self) -> Transport:
        address = self.fleet_transport.client.address if self.fleet_transport else None
        worker_context = WorkerContext(self._config.providers, address, self._cache_directory)
        slot_count = self._config.process_count or get_cpu_limit()
        pool = ProcessPool(self._catalog, worker_context, slot_count)
        return self._exit_stack.enter_context(closing(LocalTransport(pool)))

    @cached_property
    def _runner_transport(self) -> Transport:
        from evals_orchestrator.dispatch.runner_transport import RunnerTransport  # start-up time

        assert self._config.runner
        transport = RunnerTransport(self._config.runner, self._catalog)
        return self._exit_stack.enter_context(closing(transport))

    def _connect_to_fleet(self) -> FleetTransport:
        # Imported here for start-up time: a local run needs neither redis nor Celery.
        from evals_orchestrator.dispatch.fleet_transport import FleetTransport

        if worker_count := self._config.worker_count:
            from evals_orchestrator.dispatch.embedded_fleet import start_embedded_fleet

            providers, cache_directory = self._config.providers, self._cache_directory
            fleet = start_embedded_fleet(worker_count, self._catalog, providers, cache_directory)
            address = self._exit_stack.enter_context(fleet)
        else:
            address = RedisAddress.from_url(self._config.redis_url or "")
        log_message = self._config.reporter.log_message
        transport = FleetTransport(address, self.run_token, log_message, worker_count or 0)
        return self._exit_stack.enter_context(closing(transport))
