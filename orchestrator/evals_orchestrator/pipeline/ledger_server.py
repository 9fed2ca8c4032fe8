"""The server that connects a run's ledger to the processes that call models."""

import selectors
import socket
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Protocol

from evals_core.serialization import encode_json
from evals_orchestrator.pipeline.ledger import CLIENT_TIMEOUT_SECONDS, SpendLedger
from evals_workers.messages import decode_message
from evals_workers.models.reservations import IncomingUpdate, LedgerUpdate

if TYPE_CHECKING:
    from evals_workers.broker.client import RedisClient

_READ_BYTES = 1 << 20


class LedgerListener(Protocol):
    """The run's end of the channels to its ledger. `socket_path` is empty on a fleet."""

    socket_path: str

    def receive_updates(self) -> list[IncomingUpdate]:
        """Return the updates that have arrived, without blocking."""

    def close(self) -> None: ...


class SocketLedgerListener:
    """Listens on a Unix socket in a directory that only this user can open."""

    def __init__(self) -> None:
        self._directory = tempfile.TemporaryDirectory(prefix="evalfleet-")
        self.socket_path = f"{self._directory.name}/ledger"
        self._socket = socket.create_server(self.socket_path, family=socket.AF_UNIX)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._socket, selectors.EVENT_READ)

    def receive_updates(self) -> list[IncomingUpdate]:
        updates = []
        for key, _ in self._selector.select(0):
            if key.data is None:
                connection = self._socket.accept()[0]
                connection.setblocking(False)
                self._selector.register(connection, selectors.EVENT_READ, (connection, bytearray()))
            else:
                updates += self._read_updates(*key.data)
        return updates

    def close(self) -> None:
        for key in list(self._selector.get_map().values()):
            (key.data[0] if key.data else self._socket).close()
        self._selector.close()
        self._directory.cleanup()

    def _read_updates(self, connection: socket.socket, buffer: bytearray) -> list[IncomingUpdate]:
        data = b""
        with suppress(ConnectionError):
            data = connection.recv(_READ_BYTES)
        if not data:
            self._selector.unregister(connection)
            connection.close()
        *lines, buffer[:] = (buffer + data).split(b"\n")
        send_reply = partial(_send_line, connection)
        return [
            IncomingUpdate(decode_message(LedgerUpdate, bytes(line)), send_reply) for line in lines
        ]


class LedgerServer:
    """Answers the updates of `listener`, after `save_usage` has made their reservations durable."""

    def __init__(
        self, ledger: SpendLedger, listener: LedgerListener, save_usage: Callable[[], None]
    ) -> None:
        self.ledger, self.listener, self._save_usage = ledger, listener, save_usage
        self._last_update_time = -CLIENT_TIMEOUT_SECONDS

    @property
    def is_busy(self) -> bool:
        """Whether processes are making calls, each of which waits for `serve_updates`."""
        return time.monotonic() - self._last_update_time < CLIENT_TIMEOUT_SECONDS

    def serve_updates(self) -> None:
        if not (incoming := self.listener.receive_updates()):
            return
        self._last_update_time = now = time.monotonic()
        updates = [entry.update for entry in incoming]
        replies = self.ledger.apply_updates(updates, now)
        has_settlements = any(update.settlements for update in updates)
        if has_settlements or any(reply.granted_count for reply in replies):
            self._save_usage()
        for entry, reply in zip(incoming, replies, strict=True):
            entry.send_reply(encode_json(reply))


def open_listener(run_token: str, client: RedisClient | None) -> LedgerListener:
    """Return the listener for a fleet's `client`, or without one for the local processes."""
    if not client:
        return SocketLedgerListener()
    # Imported here for start-up time: a local run does not need redis.
    from evals_orchestrator.pipeline.redis_ledger_listener import RedisLedgerListener

    return RedisLedgerListener(client, run_token)


def _send_line(connection: socket.socket, line: bytes) -> None:
    """Send a short line, unless its process has died or stopped reading."""
    with suppress(OSError):
        connection.send(line + b"\n")
