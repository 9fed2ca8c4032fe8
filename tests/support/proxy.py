"""A loopback TCP proxy that simulates a network link: delay, jitter, bandwidth and partitions."""

import asyncio
import random
import socket
import threading
import time
from contextlib import suppress

_READ_BYTES = 1 << 16
# Loopback buffers grow to megabytes, which would hide a bandwidth limit from the sender.
_LIMITED_BUFFER_BYTES = 1 << 17


class NetworkProxy:
    """Forwards the connections that it accepts at `url` to `upstream_port` on loopback.

    Each direction adds half of `round_trip_seconds`, and up to `jitter_seconds` more, without
    reordering. All connections share `bytes_per_second` in each direction. These attributes may be
    changed at any time.

    Attributes:
        is_partitioned: While true, bytes are dropped without an error.
        uploaded_bytes: The bytes that clients have sent.
        downloaded_bytes: The bytes that the upstream server has sent.
    """

    def __init__(
        self,
        upstream_port,
        round_trip_seconds=0.0,
        jitter_seconds=0.0,
        bytes_per_second=None,
        listen_host="127.0.0.1",
    ):
        self.round_trip_seconds, self.jitter_seconds = round_trip_seconds, jitter_seconds
        self.bytes_per_second = bytes_per_second
        self.is_partitioned = False
        self._upstream_port = upstream_port
        self._byte_counts = {"up": 0, "down": 0}
        self._link_free_times = {"up": 0.0, "down": 0.0}
        self._rng = random.Random(0)
        self._listener = socket.create_server((listen_host, 0))
        if bytes_per_second:
            self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _LIMITED_BUFFER_BYTES)
        self.port = self._listener.getsockname()[1]
        self.url = f"redis://{listen_host}:{self.port}/0"
        self._loop, self._stop_event = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run_event_loop, daemon=True)
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stop_event.set)
        self._thread.join()

    @property
    def uploaded_bytes(self):
        return self._byte_counts["up"]

    @property
    def downloaded_bytes(self):
        return self._byte_counts["down"]

    def _run_event_loop(self):
        asyncio.run(self._serve_connections(), loop_factory=lambda: self._loop)

    async def _serve_connections(self):
        server = await asyncio.start_server(self._forward_connection, sock=self._listener)
        await self._stop_event.wait()
        server.close()
        server.abort_clients()

    async def _forward_connection(self, client_reader, client_writer):
        writers = [client_writer]
        with suppress(OSError, asyncio.CancelledError):
            reader, writer = await asyncio.open_connection("127.0.0.1", self._upstream_port)
            writers.append(writer)
            for stream_writer in writers:
                endpoint = stream_writer.get_extra_info("socket")
                endpoint.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await asyncio.gather(
                self._forward_stream(client_reader, writer, "up"),
                self._forward_stream(reader, client_writer, "down"),
            )
        for stream_writer in writers:
            stream_writer.close()

    async def _forward_stream(self, reader, writer, direction):
        chunks = asyncio.Queue()
        delivery_task = asyncio.create_task(self._deliver_chunks(chunks, writer))
        is_broken = False  # a stream that has dropped bytes stays unusable
        with suppress(OSError):
            while data := await reader.read(_READ_BYTES):
                if not (is_broken := is_broken or self.is_partitioned):
                    await self._wait_for_bandwidth(direction, len(data))
                    delay = self.round_trip_seconds / 2 + self._rng.uniform(0, self.jitter_seconds)
                    chunks.put_nowait((time.monotonic() + delay, data))
        chunks.put_nowait(None)
        await delivery_task

    async def _wait_for_bandwidth(self, direction, byte_count):
        self._byte_counts[direction] += byte_count
        if self.bytes_per_second:
            start_time = max(self._link_free_times[direction], time.monotonic())
            self._link_free_times[direction] = start_time + byte_count / self.bytes_per_second
            await asyncio.sleep(self._link_free_times[direction] - time.monotonic())

    async def _deliver_chunks(self, chunks, writer):
        with suppress(OSError):
            while chunk := await chunks.get():
                delivery_time, data = chunk
                await asyncio.sleep(delivery_time - time.monotonic())
                writer.write(data)
                await writer.drain()
        writer.close()
