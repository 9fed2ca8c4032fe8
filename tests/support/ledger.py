"""A run's spending ledger in a thread, for tests of the processes that reserve in it."""

import threading

from evals_orchestrator.pipeline.ledger import SpendLedger
from evals_orchestrator.pipeline.ledger_server import LedgerServer, open_listener
from evals_workers.broker.client import RedisClient
from evals_workers.context import RunContext


class LedgerThread:
    """A context manager that serves the run "run", through Redis if it has `redis_address`."""

    def __init__(self, cap_usd, redis_address=None):
        self.usage = {}
        self._client = redis_address and RedisClient(redis_address)
        listener = open_listener("run", self._client)
        self._server = LedgerServer(SpendLedger(cap_usd, {}), listener, self._save_usage)
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._serve_updates)

    def build_run_context(self, use_cache):
        return RunContext("run", True, use_cache, self._server.listener.socket_path, "label")

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop_event.set()
        self._thread.join()
        self._server.listener.close()
        if self._client:
            self._client.redis.close()

    def _save_usage(self):
        self.usage = self._server.ledger.build_usage()["label"]

    def _serve_updates(self):
        while not self._stop_event.wait(0.001):
            self._server.serve_updates()
