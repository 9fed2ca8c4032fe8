"""`ModelSession`: the endpoints, cache and accounts that the calls of an event loop share."""

import asyncio
from collections.abc import Callable
from functools import partial

from evals_core.errors import StopRun
from evals_core.usage import UsageCounter, add_usage
from evals_workers.context import CallContext, WorkerContext
from evals_workers.models.budget import CappedAccount, UncappedAccount
from evals_workers.models.cache import DirectoryResponseCache, RedisResponseCache, ResponseCache
from evals_workers.models.endpoint import ProviderEndpoint, RunMonitor
from evals_workers.models.journal import JournaledCall, current_replay
from evals_workers.models.messages import ModelRequest, Reply
from evals_workers.models.providers import describe_unknown_provider

_MAX_RUN_MONITORS = 1024


class ModelSession:
    """The client, in a worker's `ClientPool`, for all the providers of `worker_context`."""

    def __init__(self, worker_context: WorkerContext) -> None:
        self._providers = worker_context.providers
        self._endpoints_by_provider: dict[str, ProviderEndpoint] = {}
        self._monitors_by_run: dict[str, RunMonitor] = {}
        self._uncapped_account = UncappedAccount()
        self._redis = None
        self._cache: ResponseCache | None = None
        if worker_context.redis_address:
            from evals_workers.broker.client import PipelinedRedisClient  # start-up time

            self._redis = PipelinedRedisClient(worker_context.redis_address)
            self._cache = RedisResponseCache(worker_context.redis_address)
        if worker_context.cache_directory:
            self._cache = DirectoryResponseCache(worker_context.cache_directory)

    async def close(self) -> None:
        for endpoint in self._endpoints_by_provider.values():
            await endpoint.close()
        for monitor in self._monitors_by_run.values():
            await monitor.account.close()
        if self._cache:
            await self._cache.close()
        if self._redis:  # last, because the endpoints release their leases through it
            await self._redis.close()

    async def request_completion(
        self,
        provider: str,
        request: ModelRequest,
        call: CallContext,
        is_usable: Callable[[Reply], bool],
    ) -> Reply:
        """Return a reply from the cache, if the run uses one, or else from `provider`.

        Either way, the call adds the reply's own latency and usage to those of its target.
        """
        started_at = call.latency_clock.get_time()
        endpoint = self._get_endpoint(provider)
        get_reply = partial(self._get_reply, endpoint, request, call, is_usable)
        replay = current_replay.get()
        reply = await (replay.get_reply(provider, request, get_reply) if replay else get_reply())
        endpoint.meter_reply(request.model.name, reply, call)
        call.latency_clock.set_time(started_at + reply.latency_ms / 1000)
        return reply

    async def _get_reply(
        self,
        endpoint: ProviderEndpoint,
        request: ModelRequest,
        call: CallContext,
        is_usable: Callable[[Reply], bool],
        journaled: JournaledCall | None = None,
    ) -> Reply:
        run = self._get_run_monitor(call)
        if not (self._cache and call.run_context.use_cache):
            return await endpoint.request_completion(request, call, run, journaled)
        digest = self._cache.compute_digest(endpoint.spec, request, call.trial)
        if journaled and journaled.is_batched:  # its reply has no latency to give to a live call
            digest += "-batch"
        with call.suspend_timeout():
            await asyncio.sleep(0)  # concurrent calls must all start before one of them ends
            reply = await self._cache.get_reply(digest)
        if reply and is_usable(reply):
            add_usage(call.usage, {UsageCounter.CACHE_HITS: 1})
            return reply
        reply = await endpoint.request_completion(request, call, run, journaled)
        if is_usable(reply):
            with call.suspend_timeout():
                await self._cache.store_reply(digest, reply)
        return reply

    def _get_endpoint(self, provider: str) -> ProviderEndpoint:
        """Look `provider` up in the worker's own files. A run can name one, but not define it."""
        if provider not in self._providers:
            raise StopRun(describe_unknown_provider(provider, self._providers))
        if provider not in self._endpoints_by_provider:
            endpoint = ProviderEndpoint(provider, self._providers[provider], self._redis)
            self._endpoints_by_provider[provider] = endpoint
        return self._endpoints_by_provider[provider]

    def _get_run_monitor(self, call: CallContext) -> RunMonitor:
        """Return the monitor of the call's run. Only the most recently used are kept."""
        monitors, run_context = self._monitors_by_run, call.run_context
        if not (monitor := monitors.pop(run_context.token, None)):
            if run_context.has_cap:
                monitor = RunMonitor(CappedAccount(run_context, self._redis))
            else:
                monitor = RunMonitor(self._uncapped_account)
        monitors[run_context.token] = monitor
        if len(monitors) > _MAX_RUN_MONITORS:
            del monitors[next(iter(monitors))]
        return monitor
