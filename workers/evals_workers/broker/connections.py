"""Redis connections on which a large transfer over a slow link is not a timeout."""

from collections.abc import Iterable
from typing import Any

from redis import ConnectionPool

from evals_core.limits import MIB

# The slowest link on which a transfer of any size succeeds.
MIN_BYTES_PER_SECOND = 64 * 1024
# A sender cannot observe the progress of the bytes that socket buffers and proxies hold.
_MAX_BUFFERED_BYTES = 4 * MIB


class _SlowLinkMixin:
    """Applies the socket timeout to the progress of a command, not to its whole transfer."""

    socket_timeout: float
    _sock: Any

    def send_packed_command(self: Any, command: Iterable[bytes], check_health: bool = True) -> None:
        pieces = [
            memoryview(part)[start : start + MIB]
            for part in command
            for start in range(0, len(part), MIB)
        ]
        if not self._sock:
            self.connect()
        buffered_bytes = min(sum(map(len, pieces)), _MAX_BUFFERED_BYTES)
        # The timeout also covers the wait for the response, while the buffers drain.
        self._sock.settimeout(self.socket_timeout + buffered_bytes / MIN_BYTES_PER_SECOND)
        super().send_packed_command(pieces, check_health)  # type: ignore[misc]


def extend_connections(pool: ConnectionPool, mixin: type) -> None:
    """Add `mixin` to the class of the TCP, TLS, Unix or Sentinel connections of `pool`."""
    base_class = pool.connection_class
    pool.connection_class = type(base_class.__name__, (mixin, base_class), {})


def tolerate_slow_links(pool: ConnectionPool) -> None:
    """Make the connections of `pool` time out only if a transfer stalls."""
    extend_connections(pool, _SlowLinkMixin)
