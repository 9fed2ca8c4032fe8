"""The file of `evalfleet worker --heartbeat-file`, which liveness probes read."""

import os

from tests.support.processes import wait_until


def test_heartbeat_file_is_updated_while_redis_is_down(fleet, tmp_path):
    heartbeat_path = tmp_path / "heartbeat"
    worker = fleet.start_worker("--heartbeat-file", heartbeat_path)
    assert heartbeat_path.stat().st_mtime > 0
    fleet.server.stop()
    worker.wait_for_stderr("waiting for Redis")
    os.utime(heartbeat_path, (0, 0))
    wait_until(lambda: heartbeat_path.stat().st_mtime > 0, description="a heartbeat")


def test_failed_worker_start_leaves_heartbeat_file_stale(cli):
    heartbeat_path = cli.write_file("heartbeat", "kept")
    url = f"unix://{cli.directory}/absent.sock"
    cli("worker", "--redis", url, "--heartbeat-file", heartbeat_path, exit_code=5)
    assert (heartbeat_path.stat().st_mtime, heartbeat_path.read_text()) == (0, "kept")


def test_unwritable_heartbeat_file_is_rejected(cli, fleet):
    result = cli("worker", "--redis", fleet.url, "--heartbeat-file", "absent/beat", exit_code=2)
    assert "absent/beat cannot be written" in result.stderr
