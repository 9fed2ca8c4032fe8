"""The accounts in which a process records each call's cost: with a spending cap, or without."""

import asyncio
import math
import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from itertools import count, islice
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple, Protocol

from evals_core.errors import StopCode, StopRun
from evals_core.serialization import encode_json
from evals_core.usage import (
    CostQuote,
    CostStatistics,
    Usage,
    UsageCounter,
    add_usage,
    get_call_cost,
)
from evals_workers.broker.keys import RUN_TTL_SECONDS
from evals_workers.context import CallContext, RunContext
from evals_workers.messages import decode_message
from evals_workers.models.reservations import (
    KEEPALIVE_SECONDS,
    REQUESTS_KEY_PART,
    LedgerReply,
    LedgerUpdate,
    ReservationRequest,
)

if TYPE_CHECKING:
    from evals_workers.broker.client import PipelinedRedisClient

BUDGET_EXHAUSTED_MESSAGE = "max_cost_usd is spent"
_MAX_REQUESTS_PER_UPDATE = 128
_DENIED_RETRY_SECONDS = 0.02
_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.002, 0.05
# Estimates are multiples of this, so that adding one to a counter and subtracting it is exact.
_ESTIMATE_UNIT_USD = 2.0**-30


class LedgerUnresponsiveError(Exception):
    """The run's ledger is not answering. The call may be requested again after `flush`."""


class Charge(NamedTuple):
    """One attempt at a call, from just before it is sent. `quote` is None without a price."""

    call: CallContext
    account: str
    quote: CostQuote | None
    call_id: int = 0
    estimate_usd: float = 0


class CostAccount(Protocol):
    """Records the calls of one run. Each is recorded before it is sent, in case of a crash."""

    async def open_charge(self, charge: Charge) -> Charge:
        """Return `charge` once the call may be sent.

        Raises:
            StopRun: If it may never be.
            LedgerUnresponsiveError: If that cannot be decided now.
        """

    def settle_charge(self, charge: Charge, usage: Usage | None) -> None:
        """Record the usage of an attempt, or None if it was not sent."""

    async def flush(self) -> None:
        """Wait until the settlements so far cannot reach the run after the job's result."""

    async def close(self) -> None: ...


class UncappedAccount:
    """Adds usage to the context of each call, which carries it to the run."""

    def __init__(self) -> None:
        self._statistics: dict[str, CostStatistics] = defaultdict(CostStatistics)

    async def open_charge(self, charge: Charge) -> Charge:
        usage: Usage = {UsageCounter.CALLS: 1, UsageCounter.OPEN_CALLS: 1}
        if charge.quote:
            estimate = self._statistics[charge.account].estimate_cost(charge.quote)
            estimate = math.ceil(estimate / _ESTIMATE_UNIT_USD) * _ESTIMATE_UNIT_USD
            charge = charge._replace(estimate_usd=estimate)
            usage[UsageCounter.ASSUMED_COST_USD] = estimate
        add_usage(charge.call.usage, usage)
        return charge

    def settle_charge(self, charge: Charge, usage: Usage | None) -> None:
        total = charge.call.usage
        add_usage(total, {UsageCounter.OPEN_CALLS: -1})
        cost_usd = get_call_cost(usage or {})
        is_unknown = usage and cost_usd is None and UsageCounter.UNKNOWN_USAGE_CALLS in usage
        if charge.quote and not is_unknown:
            add_usage(total, {UsageCounter.ASSUMED_COST_USD: -charge.estimate_usd})
        if charge.quote and cost_usd is not None:
            self._statistics[charge.account].add_call(cost_usd, charge.quote.prompt_usd)
        add_usage(total, {UsageCounter.CALLS: -1} if usage is None else usage)

    async def flush(self) -> None:
        pass

    async def close(self) -> None:
        pass


class LedgerChannel(Protocol):
    """The connection from a process to its run's ledger. It may lose messages."""

    async def send_update(self, message: bytes) -> None: ...

    async def receive_reply(self) -> bytes: ...

    async def close(self) -> None: ...


class SocketLedgerChannel:
    """The channel to a run on this machine, which listens on the Unix socket at `path`."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def send_update(self, message: bytes) -> None:
        self._streams = self._streams or await asyncio.open_unix_connection(self._path)
        self._streams[1].write(message + b"\n")

    async def receive_reply(self) -> bytes:
        assert self._streams
        return await self._streams[0].readuntil()

    async def close(self) -> None:
        if self._streams:
            self._streams[1].close()


class RedisLedgerChannel:
    """The channel to a run on a fleet. Redis only carries messages, and holds no total."""

    def __init__(self, redis_client: PipelinedRedisClient, run_token: str, client_id: str) -> None:
        self._execute_command = redis_client.execute_command
        self._request_key = redis_client.keys.get_ledger_key(run_token, REQUESTS_KEY_PART)
        self._reply_key = redis_client.keys.get_ledger_key(run_token, client_id)

    async def send_update(self, message: bytes) -> None:
        await asyncio.gather(
            self._execute_command("RPUSH", self._request_key, message),
            self._execute_command("EXPIRE", self._request_key, RUN_TTL_SECONDS),
        )

    async def receive_reply(self) -> bytes:
        delay_seconds = _MIN_POLL_SECONDS
        while True:
            await asyncio.sleep(delay_seconds)
            if reply := await self._execute_command("LPOP", self._reply_key):
                return bytes(reply)
            delay_seconds = min(1.5 * delay_seconds, _MAX_POLL_SECONDS)

    async def close(self) -> None:
        pass


class CappedAccount:
    """Reserves each call in the run's ledger, and settles it there. Concurrent calls share a trip.

    The ledger is reached through `redis_client` on a fleet, and otherwise through a Unix socket.
    """

    def __init__(self, run_context: RunContext, redis_client: PipelinedRedisClient | None) -> None:
        self._client_id = os.urandom(8).hex()
        self._channel: LedgerChannel = (
            RedisLedgerChannel(redis_client, run_context.token, self._client_id)
            if redis_client
            else SocketLedgerChannel(run_context.ledger_socket_path)
        )
        self._call_ids, self._sequence_numbers = count(), count()
        self._requests: dict[int, tuple[ReservationRequest, asyncio.Future[None]]] = {}
        self._settlements: list[tuple[int, Usage | None]] = []
        self._flush_waiters: list[asyncio.Future[None]] = []
        self._open_count = 0
        self._is_unresponsive = False
        self._update_requested = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    async def open_charge(self, charge: Charge) -> Charge:
        if self._is_unresponsive:
            raise LedgerUnresponsiveError
        charge = charge._replace(call_id=next(self._call_ids))
        label, grant = charge.call.run_context.usage_label, asyncio.Future[None]()
        assert charge.quote
        request = ReservationRequest(charge.call_id, label, charge.account, charge.quote)
        self._requests[charge.call_id] = request, grant
        self._open_count += 1
        self._request_update()
        try:
            await grant
        except BaseException:
            self.settle_charge(charge, None)
            raise
        finally:
            self._requests.pop(charge.call_id, None)
        return charge

    def settle_charge(self, charge: Charge, usage: Usage | None) -> None:
        self._open_count -= 1
        self._settlements.append((charge.call_id, usage))
        self._request_update()

    async def flush(self) -> None:
        self._flush_waiters.append(waiter := asyncio.Future[None]())
        self._request_update()
        await waiter

    async def close(self) -> None:
        await self._channel.close()

    def _request_update(self) -> None:
        self._update_requested.set()
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._run_update_loop())

    async def _run_update_loop(self) -> None:
        try:
            while self._open_count or self._settlements or self._flush_waiters:
                self._update_requested.clear()
                await self._exchange_update()
                with suppress(TimeoutError):
                    has_requests = any(not grant.done() for _, grant in self._requests.values())
                    async with asyncio.timeout(
                        _DENIED_RETRY_SECONDS if has_requests else KEEPALIVE_SECONDS
                    ):
                        await self._update_requested.wait()
        except (StopRun, OSError, EOFError) as error:
            message = error.message if isinstance(error, StopRun) else "the run has ended"
            self._is_unresponsive = False
            self._fail_requests(lambda: StopRun(message, stop_code=StopCode.RUN_STOPPED))
            self._settlements.clear()
            self._wake_flush_waiters(len(self._flush_waiters))

    async def _exchange_update(self) -> None:
        pending = (entry for entry in self._requests.values() if not entry[1].done())
        entries = list(islice(pending, _MAX_REQUESTS_PER_UPDATE))
        requests, settlements = [request for request, _ in entries], self._settlements
        self._settlements, waiter_count = [], len(self._flush_waiters)
        update = LedgerUpdate(self._client_id, next(self._sequence_numbers), requests, settlements)
        reply = await self._send_until_answered(update)
        for _, grant in entries[: reply.granted_count]:
            if not grant.done():
                grant.set_result(None)
        if reply.is_exhausted:
            stop_code = StopCode.BUDGET_EXHAUSTED
            self._fail_requests(lambda: StopRun(BUDGET_EXHAUSTED_MESSAGE, stop_code=stop_code))
        elif reply.granted_count and len(self._requests) > reply.granted_count:
            self._update_requested.set()
        self._wake_flush_waiters(waiter_count)

    async def _send_until_answered(self, update: LedgerUpdate) -> LedgerReply:
        """Repeat `update` until it is answered, or until no job has needed that for a long time."""
        message, needed_at = encode_json(update), monotonic()
        while monotonic() - needed_at < RUN_TTL_SECONDS:
            await self._channel.send_update(message)
            with suppress(TimeoutError):
                async with asyncio.timeout(2 * KEEPALIVE_SECONDS):
                    while True:
                        reply = decode_message(LedgerReply, await self._channel.receive_reply())
                        if reply.sequence_number == update.sequence_number:
                            self._is_unresponsive = False
                            return reply
            self._is_unresponsive = True
            self._fail_requests(LedgerUnresponsiveError)
            if self._open_count or not all(waiter.done() for waiter in self._flush_waiters):
                needed_at = monotonic()
        raise EOFError

    def _fail_requests(self, create_error: Callable[[], Exception]) -> None:
        for _, grant in self._requests.values():
            if not grant.done():
                grant.set_exception(create_error())

    def _wake_flush_waiters(self, waiter_count: int) -> None:
        for waiter in self._flush_waiters[:waiter_count]:
            if not waiter.done():
                waiter.set_result(None)
        del self._flush_waiters[:waiter_count]
