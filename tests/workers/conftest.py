import asyncio

import pytest

from evals_core.usage import add_usage
from evals_workers import http_client
from evals_workers.context import CallContext, RunContext, WorkerContext, current_call_context
from evals_workers.models.providers import ProviderSpec
from tests.support.ledger import LedgerThread


@pytest.fixture
def short_backoff(monkeypatch):
    monkeypatch.setattr(http_client, "INITIAL_BACKOFF_SECONDS", 0.002)


class FakeWorker:
    """Awaits a function in a worker's call context, with `server` as the provider "main".

    `budget` is a cap in USD, or a `LedgerThread` that several workers share.
    """

    def __init__(self, server):
        self.model_server = server
        self.usage = {}

    def __call__(
        self,
        function,
        *,
        budget=None,
        cache=False,
        cache_directory=None,
        redis_address=None,
        trial=0,
        **provider_settings,
    ):
        spec = ProviderSpec(**self.model_server.build_provider_config(**provider_settings))
        cache_directory = cache_directory and str(cache_directory)
        worker_context = WorkerContext({"main": spec}, redis_address, cache_directory)

        async def call_in_context(run_context):
            current_call_context.set(CallContext(worker_context, run_context, trial, self.usage))
            return await function()

        if isinstance(budget, LedgerThread):
            return asyncio.run(call_in_context(budget.build_run_context(cache)))
        if budget is None:
            return asyncio.run(call_in_context(RunContext("run", use_cache=cache)))
        with LedgerThread(budget, redis_address) as ledger:
            try:
                return asyncio.run(call_in_context(ledger.build_run_context(cache)))
            finally:
                add_usage(self.usage, ledger.usage)


@pytest.fixture
def worker(model_server, short_backoff):
    return FakeWorker(model_server)
