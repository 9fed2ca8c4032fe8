"""The fleet of `--workers`: a Redis server on a private socket, and forked Celery workers."""

import logging
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

from evals_workers.catalog import CallableCatalog
from evals_workers.pool.user_code import UserCode
from evals_workers.pool.warm_up import warm_up_codecs
from evals_workers.processes import fork
from evals_workers.redis_address import RedisAddress, RedisUnreachableError

_REDIS_START_TIMEOUT_SECONDS = 10.0


@contextmanager
def start_embedded_fleet(
    worker_count: int, catalog: CallableCatalog, providers: Mapping[str, Any], cache_directory: str
) -> Iterator[RedisAddress]:
    """Start a fleet of single-slot workers, and yield its address. Raise RedisUnreachableError.

    Its processes and files are removed on exit. On Linux, its processes also end if this process
    is killed.
    """
    if not (executable := shutil.which("redis-server") or shutil.which("valkey-server")):
        raise RedisUnreachableError(
            "--workers needs redis-server or valkey-server on PATH. Install one (apt install "
            "redis-server, brew install redis), or omit --workers to score on this machine."
        )
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="evalfleet-")))
        path = directory / "redis.sock"
        server = subprocess.Popen(
            [executable, "--port", "0", "--unixsocket", path, "--save", "", "--dir", directory],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=fork.set_parent_death_signal,
        )
        stack.enter_context(server)
        stack.callback(server.kill)
        # Done while Redis starts, and before forking, so that the workers do not repeat it.
        from evals_workers.worker.celery_worker import preload_celery_modules
        from evals_workers.worker.fleet_worker import FleetWorker

        preload_celery_modules()
        warm_up_codecs()
        user_code = UserCode(catalog)
        _wait_for_redis_server(server, path)
        address = RedisAddress.from_url(f"unix://{quote(str(path))}")

        def run_worker() -> None:
            logging.getLogger("evalfleet.worker").setLevel(logging.ERROR)
            FleetWorker(
                address,
                catalog,
                providers,
                slot_count=1,
                cache_directory=cache_directory,
                is_monitored=False,  # no monitor can reach the private socket
                user_code=user_code,
            ).run()

        for _ in range(worker_count):
            stack.callback(fork.kill_process_group, fork.fork_process(run_worker))
        yield address


def _wait_for_redis_server(server: subprocess.Popen[bytes], socket_path: Path) -> None:
    deadline = time.monotonic() + _REDIS_START_TIMEOUT_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with socket.socket(socket.AF_UNIX) as probe:
            if socket_path.exists() and probe.connect_ex(str(socket_path)) == 0:
                return
        time.sleep(0.002)
    server.kill()
    last_line = server.communicate()[0].decode(errors="replace").strip().rpartition("\n")[2]
    raise RedisUnreachableError(f"the private Redis server did not start: {last_line}")
