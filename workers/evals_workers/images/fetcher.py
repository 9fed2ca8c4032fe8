"""`ImageFetcher`: a process's cache of images, and its requests for those that it lacks."""

import asyncio
import os
import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from time import perf_counter
from typing import TYPE_CHECKING

from evals_core.errors import StopRun
from evals_core.images import compute_image_reference, encode_data_url
from evals_core.limits import MIB
from evals_workers.context import CallContext
from evals_workers.images.channels import fetch_through_socket
from evals_workers.redis_address import RedisAddress

if TYPE_CHECKING:
    from evals_workers.broker.client import RedisClient

MAX_CACHE_BYTES = 64 * MIB
_MAX_CONCURRENT_FETCHES = 16

_CacheKey = tuple[str, str]
"""A run's token and a reference, so that no run can read the images of another."""
DataUrls = dict[str, str]
"""The data URL of each image, by reference. It omits a reference that the run does not have."""


def fetch_data_urls(references: Iterable[str], call: CallContext) -> DataUrls:
    """Return the images of the run of `call`. Raise StopRun if it cannot supply them."""
    with _exclude_duration(call):
        return _collect_results(_start_fetches(references, call))


async def fetch_data_urls_async(references: Iterable[str], call: CallContext) -> DataUrls:
    """Like `fetch_data_urls`, without blocking the event loop."""
    with _exclude_duration(call):
        futures = _start_fetches(references, call)
        for future in futures.values():
            if not future.done():  # shielded, because other calls may wait for the same image
                await asyncio.shield(asyncio.wrap_future(future))
        return _collect_results(futures)


class ImageFetcher:
    """Fetches each image once, however many calls wait for it, and keeps the most recently used.

    It uses the fleet at `redis_address` if there is one, and otherwise the run's socket.
    """

    def __init__(self, redis_address: RedisAddress | None) -> None:
        self._client: RedisClient | None = None
        if redis_address:
            from evals_workers.broker import client  # start-up time

            self._client = client.RedisClient(redis_address)
        self._executor = ThreadPoolExecutor(_MAX_CONCURRENT_FETCHES)
        self._lock = threading.Lock()
        self._pending_futures: dict[_CacheKey, Future[str]] = {}
        self._cached_futures: OrderedDict[_CacheKey, tuple[Future[str], int]] = OrderedDict()
        self._cached_bytes = 0

    def start_fetch(self, reference: str, call: CallContext) -> Future[str]:
        """Return the future data URL of `reference`, which is empty if the run lacks the image."""
        key, socket_path = (call.run_context.token, reference), call.run_context.image_socket_path
        with self._lock:
            if key in self._cached_futures:
                self._cached_futures.move_to_end(key)
                return self._cached_futures[key][0]
            if key not in self._pending_futures:
                future = self._executor.submit(self._fetch_and_cache, key, socket_path)
                self._pending_futures[key] = future
            return self._pending_futures[key]

    def _fetch_and_cache(self, key: _CacheKey, socket_path: str) -> str:
        data_url = ""
        try:
            data_url = self._fetch_data_url(*key, socket_path)
            return data_url
        finally:
            with self._lock:
                future = self._pending_futures.pop(key)
                if data_url:
                    self._cached_futures[key] = future, len(data_url)
                    self._cached_bytes += len(data_url)
                while self._cached_bytes > MAX_CACHE_BYTES:
                    _, (_, byte_count) = self._cached_futures.popitem(last=False)
                    self._cached_bytes -= byte_count

    def _fetch_data_url(self, run_token: str, reference: str, socket_path: str) -> str:
        if self._client:
            from evals_workers.images.redis_channel import fetch_through_redis  # start-up time

            data = fetch_through_redis(self._client, run_token, reference)
        else:
            data = fetch_through_socket(socket_path, reference)
        if data and compute_image_reference(data) != reference:
            raise StopRun(f"the run's copy of {reference} is damaged. Check it with `verify`")
        return encode_data_url(data) if data else ""


_get_fetcher = cache(ImageFetcher)
os.register_at_fork(after_in_child=_get_fetcher.cache_clear)  # a child has none of its threads
_fetcher_creation_lock = threading.Lock()


def _start_fetches(references: Iterable[str], call: CallContext) -> dict[str, Future[str]]:
    if not call.run_context.image_socket_path:
        return {}
    with _fetcher_creation_lock:
        fetcher = _get_fetcher(call.worker_context.redis_address)
    return {reference: fetcher.start_fetch(reference, call) for reference in references}


def _collect_results(futures: dict[str, Future[str]]) -> DataUrls:
    return {reference: url for reference, future in futures.items() if (url := future.result())}


@contextmanager
def _exclude_duration(call: CallContext) -> Iterator[None]:
    """Count the block towards neither the timeout of `call` nor a target's latency."""
    started_at = perf_counter()
    with call.suspend_timeout():
        yield
    call.latency_clock.offset_seconds -= perf_counter() - started_at
