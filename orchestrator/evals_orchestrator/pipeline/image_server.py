"""The server from which the processes of a run fetch the images of its snapshot.

A batch contains only references, so an image is sent only to a process that uses it. The protocol
is described in `evals_workers.images.channels`.
"""

import socketserver
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evals_core.errors import EvalError
from evals_core.limits import MAX_CONCURRENCY
from evals_orchestrator.store.images import read_image
from evals_orchestrator.store.run_file import RunFile
from evals_workers.images.channels import LENGTH_PREFIX_BYTES, UNREADABLE_IMAGE_REPLY

if TYPE_CHECKING:
    from evals_workers.broker.client import RedisClient

_SHUTDOWN_POLL_SECONDS = 0.02


class _SocketServer(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = MAX_CONCURRENCY

    def __init__(self, path: str, build_reply: Callable[[str], bytes]) -> None:
        super().__init__(path, socketserver.BaseRequestHandler)
        self._build_reply = build_reply

    def finish_request(self, request: Any, client_address: Any) -> None:
        with suppress(OSError), request.makefile("rb") as stream:  # the process may have died
            reply = self._build_reply(stream.readline().decode(errors="replace").strip())
            request.sendall(len(reply).to_bytes(LENGTH_PREFIX_BYTES) + reply)


class ImageServer:
    """Serves the run file at `run_path` from threads, until `close`.

    It listens at `socket_path`, in a directory that only this user can open, and with
    `redis_client` also on the fleet.
    """

    def __init__(self, run_path: Path, run_token: str, redis_client: RedisClient | None) -> None:
        self._lock = threading.Lock()
        with ExitStack() as stack:
            self._file = RunFile(run_path)
            stack.callback(self._close_file)
            directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="evalfleet-"))
            self.socket_path = f"{directory}/images"
            server = stack.enter_context(_SocketServer(self.socket_path, self._build_reply))
            arguments = [_SHUTDOWN_POLL_SECONDS]
            threading.Thread(target=server.serve_forever, args=arguments, daemon=True).start()
            stack.callback(server.shutdown)
            if redis_client:
                # Imported here for start-up time: a local run does not need redis.
                from evals_workers.images.redis_channel import RedisImageResponder

                responder = RedisImageResponder(redis_client, run_token, self._build_reply)
                responder.start()
                stack.callback(responder.stop)
            self.close = stack.pop_all().close

    def _build_reply(self, reference: str) -> bytes:
        try:
            with self._lock:
                return read_image(self._file, reference) or b""
        except EvalError:
            return UNREADABLE_IMAGE_REPLY

    def _close_file(self) -> None:
        with self._lock:
            self._file.close()
