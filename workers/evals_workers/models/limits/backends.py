"""The backends through which processes share a provider's limits: in memory, or in Redis."""

import os
from collections.abc import Callable
from hashlib import sha256
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from evals_core.serialization import decode_json, encode_json
from evals_workers.models.limits.controller import CapacityController
from evals_workers.models.limits.signals import CallOutcome, Limits

if TYPE_CHECKING:
    from evals_workers.broker.client import PipelinedRedisClient

PERMIT_LEASE_SECONDS = 2.0
# A reservation this soon after the previous one ended continues it, so a round trip wastes none.
_CONTIGUITY_SECONDS = 0.02
_STATE_TTL_MS = 30_000
_MAX_UNREAD_REPORTS = 2048

ControllerFactory = Callable[[float, Limits | None], CapacityController]
"""Creates a controller from the current time and the limits that it inherits."""

# Times are microseconds on Redis's clock, so that the workers' clocks need not agree. A deadline
# is stored with its duration, which bounds the wait if that clock is set back.
_CLOCK_SCRIPT_PRELUDE = """
local clock = redis.call('TIME')
local now = clock[1] * 1e6 + clock[2]
local function set_deadline(key, time)
  local value = string.format('%.0f %.0f', time, math.max(time - now, 0))
  redis.call('SET', key, value, 'PX', math.ceil(math.max(time - now, 0) / 1e3) + 1000)
end
local function get_deadline(key)
  local time, duration = string.match(redis.call('GET', key) or '0 0', '(%d+) (%d+)')
  if time - duration <= now then return tonumber(time) end
  set_deadline(key, now + duration)
  return now + duration
end
"""

# One of the lease holders is the leader. It reads the reports of all, and publishes the limits.
#
# Permits are allocated max-min fairly: the smallest requests are granted first, and the others
# divide the remainder. Ties are reordered every 5 s, so that no process starves when the permits
# do not divide evenly. A permit is never granted while another process holds it.
_RENEW_LEASE_SCRIPT = f"""{_CLOCK_SCRIPT_PRELUDE}
local leases_key, state_key, reports_key, pause_key = unpack(KEYS)
local holder_id, report, new_limits = ARGV[1], ARGV[2], ARGV[3]
local max_permits, held, requested = tonumber(ARGV[4]), tonumber(ARGV[5]), tonumber(ARGV[6])
local in_flight, pause, lease = tonumber(ARGV[7]), tonumber(ARGV[8]), tonumber(ARGV[9])
local previous_leader = redis.call('HGET', state_key, 'leader')

local function make_claim(id, permits)
  return {{id = id, requested = permits, tiebreak = redis.sha1hex(id .. math.floor(now / 5e6))}}
end
local function set_lease(id, ...)
  redis.call('HSET', leases_key, id, string.format('%.0f %d %d %d', now + lease, ...))
end
local claims, peers_held, peers_in_flight = {{make_claim(holder_id, requested)}}, 0, 0
local is_leader = held + requested > 0
local entries = redis.call('HGETALL', leases_key)
for i = 1, #entries, 2 do
  local id = entries[i]
  local expires_at, peer_held, peer_requested, peer_in_flight =
    string.match(entries[i + 1], '(%d+) (%d+) (%d+) (%d+)')
  if tonumber(expires_at) < now then
    redis.call('HDEL', leases_key, id)
  elseif id ~= holder_id then
    if expires_at - lease > now then set_lease(id, peer_held, peer_requested, peer_in_flight) end
    peers_held, peers_in_flight = peers_held + peer_held, peers_in_flight + peer_in_flight
    claims[#claims + 1] = make_claim(id, tonumber(peer_requested))
    is_leader = is_leader and id ~= previous_leader
  end
end

local reports = {{}}
if report ~= '' then
  redis.call('RPUSH', reports_key, report)
  redis.call('LTRIM', reports_key, -{_MAX_UNREAD_REPORTS}, -1)
  redis.call('PEXPIRE', reports_key, lease / 1e3)
end
if is_leader then
  redis.call('HSET', state_key, 'leader', holder_id)
  if new_limits ~= '' then
    redis.call('HSET', state_key, 'limits', new_limits)
    if pause > 0 then set_deadline(pause_key, now + pause) end
  else
    reports = redis.call('LRANGE', reports_key, 0, -1)
    redis.call('DEL', reports_key)
  end
  redis.call('PEXPIRE', state_key, {_STATE_TTL_MS})
end

local limits = redis.call('HGET', state_key, 'limits') or ''
local limit = math.min(tonumber(string.match(limits, '%d+') or 0), max_permits)
table.sort(claims, function(a, b)
  if a.requested ~= b.requested then return a.requested < b.requested end
  return a.tiebreak < b.tiebreak
end)
local unallocated, granted = limit, 0
for i, claim in ipairs(claims) do
  local fair_share = math.min(claim.requested, math.ceil(unallocated / (#claims - i + 1)))
  unallocated = unallocated - fair_share
  if claim.id == holder_id then granted = math.max(0, math.min(fair_share, limit - peers_held)) end
end

if held + requested == 0 then
  redis.call('HDEL', leases_key, holder_id)
else
  -- The calls of new permits start at once, so a peer's next call follows half of them on average.
  local starting = math.max(granted - held, 0) / 2
  set_lease(holder_id, math.max(held, granted), requested, math.ceil(in_flight + starting))
  redis.call('PEXPIRE', leases_key, lease / 1e3)
end
local role = is_leader and (previous_leader == holder_id and 2 or 1) or 0
local pause_left = math.max(get_deadline(pause_key) - now, 0)
return {{granted, limits, pause_left, peers_in_flight, #claims, role, reports}}
"""
_ROLE_FOLLOWER, _ROLE_NEW_LEADER = 0, 1

_RESERVE_INTERVAL_SCRIPT = f"""{_CLOCK_SCRIPT_PRELUDE}
local start_time = get_deadline(KEYS[1])
if start_time < now - {_CONTIGUITY_SECONDS * 1e6} then start_time = now end
set_deadline(KEYS[1], start_time + ARGV[1])
return start_time - now
"""


class LeaseRequest(NamedTuple):
    """A process's demand for permits, and what its calls did since its previous request.

    Attributes:
        leased_count: The permits that it may use until it receives the grant.
    """

    leased_count: int = 0
    requested_count: int = 0
    in_flight_count: int = 0
    started_count: int = 0
    outcomes: tuple[CallOutcome, ...] = ()


class PermitGrant(NamedTuple):
    """The result of a lease renewal.

    Attributes:
        permit_count: The number of calls that this process may have in flight.
        pause_seconds: The remaining time for which all processes are paused.
        process_count: The number of processes that share the limits.
    """

    permit_count: int
    limits: Limits
    pause_seconds: float = 0.0
    peer_in_flight_count: int = 0
    process_count: int = 1


class LimitBackend(Protocol):
    """The record of the use of one set of limits."""

    async def renew_lease(self, request: LeaseRequest) -> PermitGrant:
        """Report to the controller, and return this process's share of the concurrency."""

    async def reserve_interval(self, pacer_name: str, duration_seconds: float) -> float:
        """Reserve a pacer's next free interval, and return the seconds until it starts."""


class LocalLimitBackend:
    """The backend for a provider that only this process calls."""

    def __init__(self, create_controller: ControllerFactory) -> None:
        self._controller = create_controller(monotonic(), None)
        self._end_times_by_pacer: dict[str, float] = {}

    async def renew_lease(self, request: LeaseRequest) -> PermitGrant:
        now, counts = monotonic(), (request.in_flight_count, request.started_count)
        limits = self._controller.update_limits(now, *counts, request.outcomes)
        return PermitGrant(limits.concurrency, limits, max(self._controller.paused_until - now, 0))

    async def reserve_interval(self, pacer_name: str, duration_seconds: float) -> float:
        now, end_time = monotonic(), self._end_times_by_pacer.get(pacer_name, 0)
        start_time = now if end_time < now - _CONTIGUITY_SECONDS else end_time
        self._end_times_by_pacer[pacer_name] = start_time + duration_seconds
        return start_time - now


class RedisLimitBackend:
    """The backend shared by all processes that use the same `scope`, such as a provider's URL."""

    def __init__(
        self,
        create_controller: ControllerFactory,
        scope: str,
        max_permits: int,
        redis_client: PipelinedRedisClient,
    ) -> None:
        self._scope_digest = sha256(scope.encode(errors="replace")).hexdigest()[:16]
        self._redis, self._max_permits = redis_client, max_permits
        self._lease_keys = list(map(self._get_key, ("slots", "state", "reports", "pause")))
        self._holder_id = os.urandom(8).hex()
        self._create_controller = create_controller
        self._controller: CapacityController | None = None

    async def renew_lease(self, request: LeaseRequest) -> PermitGrant:
        has_report = request.started_count or request.outcomes
        report = [request.started_count, list(map(tuple, request.outcomes))]
        grant, role, reports = await self._run_lease_script(request, report if has_report else None)
        if role == _ROLE_FOLLOWER:
            return grant
        now = monotonic()
        if role == _ROLE_NEW_LEADER or not self._controller:
            inherited = grant.limits if grant.limits.concurrency else None
            self._controller = self._create_controller(now, inherited)
        started_counts, outcomes = zip((0, ()), *map(decode_json, reports), strict=True)
        limits = self._controller.update_limits(
            now,
            request.in_flight_count + grant.peer_in_flight_count,
            sum(started_counts),
            (CallOutcome(*outcome) for group in outcomes for outcome in group),
        )
        if limits == grant.limits:
            return grant
        pause_seconds = self._controller.paused_until - now
        return (await self._run_lease_script(request, None, limits, pause_seconds))[0]

    async def reserve_interval(self, pacer_name: str, duration_seconds: float) -> float:
        key, duration_us = self._get_key(pacer_name), int(duration_seconds * 1e6)
        command = "EVAL", _RESERVE_INTERVAL_SCRIPT, 1, key, duration_us
        return float(await self._redis.execute_command(*command)) / 1e6

    def _get_key(self, part: str) -> str:
        return self._redis.keys.get_provider_key(self._scope_digest, part)

    async def _run_lease_script(
        self,
        request: LeaseRequest,
        report: list[Any] | None,
        new_limits: Limits | None = None,
        pause_seconds: float = 0,
    ) -> tuple[PermitGrant, int, list[bytes]]:
        """Return the grant, this process's role and, for the leader, the unread reports."""
        payloads = (encode_json(tuple(value)) if value else b"" for value in (report, new_limits))
        requested_count = min(request.requested_count, self._max_permits)
        counts = self._max_permits, request.leased_count, requested_count, request.in_flight_count
        durations_us = int(pause_seconds * 1e6), int(PERMIT_LEASE_SECONDS * 1e6)
        arguments = *self._lease_keys, self._holder_id, *payloads, *counts, *durations_us
        result = await self._redis.execute_command("EVAL", _RENEW_LEASE_SCRIPT, 4, *arguments)
        permit_count, encoded_limits, pause_us, peer_count, process_count, role, reports = result
        limits = Limits(*decode_json(encoded_limits)) if encoded_limits else Limits(0)
        grant = PermitGrant(permit_count, limits, pause_us / 1e6, peer_count, process_count)
        return grant, role, reports
