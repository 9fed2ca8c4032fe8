"""Both ends of the image channel of a fleet.

A process appends its request to the run's list, and waits on a list of its own for the reply.
Redis therefore contains only the images that processes are waiting for.
"""

import secrets
import time
from collections.abc import Callable
from typing import Any

from evals_core.errors import StopRun
from evals_workers.broker.client import RETRY_INTERVAL_SECONDS, RedisClient
from evals_workers.broker.keys import RUN_TTL_SECONDS
from evals_workers.broker.threads import RedisThread
from evals_workers.images.channels import RUN_ENDED_MESSAGE

_REQUESTS_KEY_PART = "requests"
_BLOCK_SECONDS = 1
_FIRST_RESEND_SECONDS = 4.0
# After a restart of Redis, a run needs a moment to write its heartbeat again.
_MAX_MISSED_HEARTBEATS = 15
_MAX_REQUESTS_PER_STEP = 8


def fetch_through_redis(client: RedisClient, run_token: str, reference: str) -> bytes:
    """Return the run's reply. The request is repeated, with backoff, since Redis may lose it.

    Raises:
        StopRun: If the run has ended.
    """
    keys, request_id = client.keys, secrets.token_hex(8)
    requests_key = keys.get_image_key(run_token, _REQUESTS_KEY_PART)
    resend_time, resend_seconds, missed_heartbeat_count = 0.0, _FIRST_RESEND_SECONDS, 0
    while missed_heartbeat_count < _MAX_MISSED_HEARTBEATS:
        with client.suppress_errors():
            pipeline = client.create_pipeline()
            if time.monotonic() >= resend_time:
                pipeline.lpush(requests_key, f"{request_id} {reference}")
                pipeline.expire(requests_key, RUN_TTL_SECONDS)
                resend_time, resend_seconds = time.monotonic() + resend_seconds, 2 * resend_seconds
            pipeline.exists(keys.get_run_heartbeat_key(run_token))
            pipeline.brpop([keys.get_image_key(run_token, request_id)], _BLOCK_SECONDS)
            *_, has_heartbeat, entry = pipeline.execute()
            if entry:
                return bytes(entry[1])
            missed_heartbeat_count = 0 if has_heartbeat else missed_heartbeat_count + 1
            continue
        time.sleep(RETRY_INTERVAL_SECONDS)
        resend_time, resend_seconds = 0.0, _FIRST_RESEND_SECONDS
    raise StopRun(RUN_ENDED_MESSAGE)


class RedisImageResponder(RedisThread):
    """Answers each request of the run `run_token` with what `build_reply` returns for it."""

    def __init__(
        self, client: RedisClient, run_token: str, build_reply: Callable[[str], bytes]
    ) -> None:
        super().__init__(client, _raise_error)
        self._run_token, self._build_reply = run_token, build_reply

    def run_step(self) -> float:
        redis, get_key = self._client.redis, self._client.keys.get_image_key
        requests_key = get_key(self._run_token, _REQUESTS_KEY_PART)
        requests: Any = redis.rpop(requests_key, _MAX_REQUESTS_PER_STEP)
        if not requests:
            entry: Any = redis.brpop([requests_key], _BLOCK_SECONDS)
            requests = [entry[1]] if entry else []
        pipeline = self._client.create_pipeline()
        for request in requests:
            request_id, _, reference = request.decode(errors="replace").partition(" ")
            reply_key = get_key(self._run_token, request_id)
            pipeline.lpush(reply_key, self._build_reply(reference))
            pipeline.expire(reply_key, RUN_TTL_SECONDS)
        pipeline.execute()
        return 0


def _raise_error(error: Exception) -> None:
    raise error
