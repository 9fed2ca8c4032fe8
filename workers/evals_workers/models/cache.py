"""The cache of model replies, in a directory or in Redis, for runs that enable it."""

import asyncio
import os
import threading
from abc import ABC, abstractmethod
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import cast

from evals_core.errors import StopRun
from evals_core.limits import MIB
from evals_core.serialization import encode_json
from evals_workers.broker.keys import CACHE_TTL_SECONDS
from evals_workers.messages import MalformedMessageError, decode_message
from evals_workers.models.messages import ModelRequest, Reply
from evals_workers.models.providers import ProviderSpec
from evals_workers.redis_address import RedisAddress

CACHE_FORMAT_VERSION = 2
MAX_REDIS_CACHE_BYTES = 256 * MIB
_REDIS_TIMEOUT_SECONDS = 2.0

# The index lists the entries with their sizes, oldest first. The cache takes at most an eighth of
# `maxmemory`, and shrinks while Redis is over three quarters full. If the server does not state
# its memory, the cache assumes a small one.
_STORE_ENTRY_SCRIPT = f"""
local entry_key, index_key, size_key = unpack(KEYS)
local data, ttl, max_bytes = ARGV[1], ARGV[2], tonumber(ARGV[3])
local info = redis.pcall('INFO', 'memory')
info = type(info) == 'string' and info or ''
local max_memory = tonumber(string.match(info, '%smaxmemory:(%d+)') or {64 * MIB})
local used_memory = tonumber(string.match(info, '%sused_memory:(%d+)') or 0)
if max_memory > 0 then max_bytes = math.min(max_bytes, max_memory / 8) end
local is_crowded = max_memory > 0 and used_memory > 0.75 * max_memory

local entry_size = #data + 2 * #entry_key + 128
if entry_size > max_bytes / 4 then return end
local size = tonumber(redis.call('GET', size_key) or 0)
local target_size = is_crowded and size * 0.9 or max_bytes - entry_size
for _ = 1, 1000 do
  if size <= target_size then break end
  local oldest_size, oldest_key = string.match(redis.call('LPOP', index_key) or '', '(%d+) (.+)')
  size = oldest_key and size - oldest_size or 0
  if oldest_key then redis.call('DEL', oldest_key) end
end
if not is_crowded then
  size = size + entry_size
  redis.call('SET', entry_key, data, 'EX', ttl)
  redis.call('RPUSH', index_key, entry_size .. ' ' .. entry_key)
  redis.call('EXPIRE', index_key, ttl)
end
redis.pcall('SET', size_key, size, 'EX', ttl)
"""


class ResponseCache(ABC):
    """Replies by request digest. An unreadable entry is a miss, and a failed write is ignored."""

    @staticmethod
    def compute_digest(spec: ProviderSpec, request: ModelRequest, trial: int) -> str:
        """Return a cache key. It covers the URL, since servers may use one name for two models."""
        identity = [CACHE_FORMAT_VERSION, spec.cache_identity, request, trial]
        return sha256(encode_json(identity)).hexdigest()

    async def get_reply(self, digest: str) -> Reply | None:
        with suppress(OSError, StopRun, MalformedMessageError):
            if data := await self._read_entry(digest):
                return decode_message(Reply, data)
        return None

    async def store_reply(self, digest: str, reply: Reply) -> None:
        with suppress(OSError, StopRun):
            await self._write_entry(digest, encode_json(reply))

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    async def _read_entry(self, digest: str) -> bytes | None: ...

    @abstractmethod
    async def _write_entry(self, digest: str, data: bytes) -> None: ...


class DirectoryResponseCache(ResponseCache):
    """A cache with one file for each entry, written atomically."""

    def __init__(self, directory: str) -> None:
        self._directory = Path(directory)

    async def close(self) -> None:
        pass

    async def _read_entry(self, digest: str) -> bytes:
        return (self._directory / digest[:2] / digest).read_bytes()

    async def _write_entry(self, digest: str, data: bytes) -> None:
        path = self._directory / digest[:2] / digest
        for directory in self._directory, path.parent:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        temporary_path = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
        temporary_path.touch(mode=0o600)
        temporary_path.write_bytes(data)
        temporary_path.replace(path)


class RedisResponseCache(ResponseCache):
    """A bounded cache that a fleet shares. Entries expire after `CACHE_TTL_SECONDS`.

    It has its own connection and a timeout on writes, so that it never withholds a paid reply.
    """

    def __init__(self, address: RedisAddress) -> None:
        from evals_workers.broker.client import PipelinedRedisClient  # start-up time

        self._redis = PipelinedRedisClient(address)

    async def close(self) -> None:
        await self._redis.close()

    async def _read_entry(self, digest: str) -> bytes | None:
        key = self._redis.keys.get_cache_key(digest)
        return cast(bytes | None, await self._redis.execute_command("GET", key))

    async def _write_entry(self, digest: str, data: bytes) -> None:
        index_key = self._redis.keys.get_cache_index_key()
        keys = self._redis.keys.get_cache_key(digest), index_key, f"{index_key}:size"
        arguments = data, CACHE_TTL_SECONDS, MAX_REDIS_CACHE_BYTES
        async with asyncio.timeout(_REDIS_TIMEOUT_SECONDS):
            await self._redis.execute_command("EVAL", _STORE_ENTRY_SCRIPT, 3, *keys, *arguments)
