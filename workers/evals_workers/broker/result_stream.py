"""A run's result stream: the writer in each worker, and the reader in the run.

An entry has the replies that one worker sent together. Redis refuses new entries while the stream
holds more than `MAX_UNREAD_BYTES`, so a run that stores slowly makes its workers wait. Workers
treat a run as live while its stream exists.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from redis.client import Pipeline

from evals_core.limits import MIB
from evals_core.serialization import encode_json
from evals_workers.broker.client import RedisClient
from evals_workers.broker.keys import RUN_TTL_SECONDS, RedisKeys
from evals_workers.broker.threads import ErrorHandler, RedisThread
from evals_workers.messages import MalformedMessageError, decode_message

MAX_UNREAD_BYTES = 8 * MIB
MAX_OUTBOX_BYTES = 8 * MIB
_TARGET_ENTRY_BYTES = 1 * MIB
_BLOCKED_RETRY_SECONDS = 0.02
_MAX_ENTRIES_PER_READ = 1024
_READ_TIMEOUT_MILLISECONDS = 1000

# Returns whether the stream accepts entries. If it does, appends the entry in ARGV[3..], if any.
_APPEND_SCRIPT = """
if redis.call('EXISTS', KEYS[1]) == 0 then return 0 end
if tonumber(redis.call('GET', KEYS[2]) or 0) > tonumber(ARGV[1]) then return 0 end
if ARGV[3] then
  redis.call('XADD', KEYS[1], '*', 'worker', ARGV[3], 'batches', ARGV[4], 'replies', ARGV[5])
  redis.call('INCRBY', KEYS[2], #ARGV[5])
  redis.call('EXPIRE', KEYS[2], ARGV[2])
end
return 1
"""
# Deletes the entries ARGV[2..], whose replies total ARGV[1] bytes. A repetition changes nothing.
_DELETE_SCRIPT = """
if redis.call('XDEL', KEYS[1], unpack(ARGV, 2)) > 0 and redis.call('EXISTS', KEYS[2]) == 1 then
  redis.call('DECRBY', KEYS[2], ARGV[1])
end
"""


class BatchReply(NamedTuple):
    """An encoded `BatchResult`, and the number of its batch's rows that the worker still has."""

    batch_id: str
    pending_row_count: int
    payload: bytes


class StreamEntry(NamedTuple):
    worker_id: str
    replies: list[BatchReply]


@dataclass
class _Outbox:
    """The unsent replies of one run. `is_blocked` means that its stream refused the last entry."""

    replies: deque[BatchReply] = field(default_factory=deque)
    byte_count: int = 0
    is_blocked: bool = False

    def peek_entry(self) -> list[BatchReply]:
        """Return the first replies, up to about `_TARGET_ENTRY_BYTES`."""
        replies, byte_count = [], 0
        for reply in self.replies:
            replies.append(reply)
            if (byte_count := byte_count + len(reply.payload)) >= _TARGET_ENTRY_BYTES:
                break
        return replies


class ResultWriter(RedisThread):
    """Appends a worker's replies to the streams of their runs, in order. It is thread-safe."""

    def __init__(self, client: RedisClient, worker_id: str, on_error: ErrorHandler) -> None:
        super().__init__(client, on_error)
        self._worker_id = worker_id
        self._outboxes: dict[str, _Outbox] = {}
        self._lock = threading.Lock()

    def list_unsent_batches(self) -> dict[str, str]:
        """Return the run token of each batch that has an unsent reply, by batch id."""
        with self._lock:
            outboxes = self._outboxes.items()
            return {reply.batch_id: token for token, box in outboxes for reply in box.replies}

    def is_congested(self, run_token: str) -> bool:
        """Return whether the run's unsent replies exceed `MAX_OUTBOX_BYTES`."""
        outbox = self._outboxes.get(run_token)
        return outbox is not None and outbox.byte_count > MAX_OUTBOX_BYTES

    def send_replies(self, run_token: str, replies: list[BatchReply]) -> None:
        with self._lock:
            outbox = self._outboxes.setdefault(run_token, _Outbox())
            outbox.replies += replies
            outbox.byte_count += sum(len(reply.payload) for reply in replies)
        self.wake()

    def discard_replies(self, run_token: str) -> None:
        with self._lock:
            self._outboxes.pop(run_token, None)

    def run_step(self) -> float | None:
        with self._lock:
            # A blocked stream is only probed, so that its entry is not uploaded repeatedly.
            entries = [
                (token, outbox, [] if outbox.is_blocked else outbox.peek_entry())
                for token, outbox in self._outboxes.items()
            ]
        if not entries:
            return None
        pipeline = self._client.create_pipeline()
        for token, _, replies in entries:
            self._append_entry(pipeline, token, replies)
        outcomes = pipeline.execute()
        with self._lock:
            for (token, outbox, replies), is_accepted in zip(entries, outcomes, strict=True):
                outbox.is_blocked = not is_accepted
                for _ in replies if is_accepted else ():
                    outbox.byte_count -= len(outbox.replies.popleft().payload)
                if not outbox.replies and self._outboxes.get(token) is outbox:
                    del self._outboxes[token]
        return 0 if any(outcomes) else _BLOCKED_RETRY_SECONDS

    def _append_entry(self, pipeline: Pipeline, run_token: str, replies: list[BatchReply]) -> None:
        arguments: list[Any] = [MAX_UNREAD_BYTES, RUN_TTL_SECONDS]
        if replies:
            batches = encode_json([[reply.batch_id, reply.pending_row_count] for reply in replies])
            arguments += self._worker_id, batches, b"\n".join(reply.payload for reply in replies)
        keys = get_stream_keys(self._client.keys, run_token)
        pipeline.eval(_APPEND_SCRIPT, len(keys), *keys, *arguments)


class ResultReader(RedisThread):
    """Reads a run's stream ahead of `take_entries`, and calls `on_entries` after each read.

    Attributes:
        caught_up_at: Every entry that was appended before this monotonic time has been read.
        pause_seconds: A pause before each read, so that one read returns several entries.
    """

    def __init__(
        self,
        client: RedisClient,
        run_token: str,
        on_entries: Callable[[], None],
        on_error: ErrorHandler,
    ) -> None:
        super().__init__(client, on_error)
        self.caught_up_at = time.monotonic()
        self.pause_seconds = 0.0
        self._keys, self._on_entries = get_stream_keys(client.keys, run_token), on_entries
        self._entries: deque[StreamEntry] = deque()
        self._read_entry_ids: list[bytes] = []
        self._read_byte_count = 0

    def renew_stream(self, pipeline: Pipeline) -> None:
        """Add to `pipeline` the commands that create the stream or extend its TTL."""
        pipeline.xadd(self._keys[0], {"alive": 1})
        for key in self._keys:
            pipeline.expire(key, RUN_TTL_SECONDS)

    def delete_stream(self, pipeline: Pipeline) -> None:
        """Add to `pipeline` the commands that end a blocked read and delete the stream."""
        self.renew_stream(pipeline)
        pipeline.delete(*self._keys)

    def take_entries(self) -> list[StreamEntry]:
        entries = [self._entries.popleft() for _ in range(len(self._entries))]
        if entries:
            self.wake()
        return entries

    def run_step(self) -> float | None:
        if self._entries:  # not reading any further is what makes the workers wait
            return None
        time.sleep(self.pause_seconds)
        pipeline, started_at = self._client.create_pipeline(), time.monotonic()
        # Entries are deleted once read, so there is no position for a failover to invalidate.
        if self._read_entry_ids:
            arguments: list[Any] = [*self._keys, self._read_byte_count, *self._read_entry_ids]
            pipeline.eval(_DELETE_SCRIPT, len(self._keys), *arguments)
        pipeline.xread({self._keys[0]: "0"}, _MAX_ENTRIES_PER_READ, _READ_TIMEOUT_MILLISECONDS)
        streams: list[Any] = pipeline.execute()[-1]
        fields_by_id: dict[bytes, dict[bytes, bytes]] = dict(streams[0][1]) if streams else {}
        entries = [fields for fields in fields_by_id.values() if b"replies" in fields]
        self._read_entry_ids = list(fields_by_id)
        self._read_byte_count = sum(len(fields[b"replies"]) for fields in entries)
        parsed_entries = list(filter(None, map(_parse_entry, entries)))
        self._entries += parsed_entries
        if len(fields_by_id) < _MAX_ENTRIES_PER_READ:
            self.caught_up_at = started_at
        if not parsed_entries:
            return 0
        self._on_entries()
        return None


def get_stream_keys(keys: RedisKeys, run_token: str) -> tuple[str, str]:
    """Return the keys of a run's stream and of the count of its unread bytes."""
    return keys.get_result_stream_key(run_token), keys.get_unread_bytes_key(run_token)


def _parse_entry(fields: dict[bytes, bytes]) -> StreamEntry | None:
    """Return the entry with these `fields`, or None if it does not say which batches it answers."""
    try:
        batches = decode_message(list[tuple[str, int]], fields.get(b"batches", b""))
    except MalformedMessageError:
        return None
    pairs = zip(batches, fields[b"replies"].split(b"\n"), strict=False)
    worker_id = fields.get(b"worker", b"").decode(errors="replace")
    return StreamEntry(worker_id, [BatchReply(*batch, payload) for batch, payload in pairs])
