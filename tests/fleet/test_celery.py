"""What Celery's own tools see of a fleet, and what they cannot do to it."""

import json
import os
import subprocess
import sys
from contextlib import suppress

import pytest

from evals_workers.broker.celery_app import create_celery_app
from evals_workers.redis_address import RedisAddress
from tests.support.processes import wait_until

PASSWORD = "s3cret-password"


def run_celery_command(url, *arguments):
    command = [sys.executable, "-m", "celery", "-A", "evals_workers.app", *arguments]
    env = os.environ | {"EVALFLEET_REDIS_URL": url}
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)


def test_inspect_and_events_show_batches_while_they_run(project, fleet):
    app, events = create_celery_app(RedisAddress.from_url(fleet.url)), []
    worker = fleet.start_worker("suite.yaml")
    node_name = f"evalfleet@{next(iter(fleet.list_workers()))}"
    inspector = app.control.inspect([node_name], timeout=30)
    with app.connection() as connection:
        receiver = app.events.Receiver(connection, handlers={"*": events.append})
        with receiver.consumer_context() as (event_connection, *_):

            def list_event_types(task_id):
                with suppress(TimeoutError):
                    event_connection.drain_events(timeout=0.05)
                return [event["type"] for event in events if event.get("uuid") == task_id]

            list_event_types(None)  # subscribes
            run_process = project.start_run_and_block_job("--redis", fleet.url)
            options = "--json", "--timeout", "30", "--destination", node_name
            output = run_celery_command(fleet.url, "inspect", "active", *options).stdout
            (task,) = json.loads(output)[node_name]
            assert (task["name"], task["args"][0]["batch"]) == ("evalfleet.score", task["id"])
            pool_stats = inspector.stats()[node_name]["pool"]
            assert (pool_stats["max-concurrency"], pool_stats["busy-slots"]) == (1, 1)
            wait_until(lambda: list_event_types(task["id"]) == ["task-received", "task-started"])
            project.unblock_jobs()
            run_process.wait_for_exit(0)
            wait_until(lambda: list_event_types(task["id"])[2:] == ["task-succeeded"])
    assert inspector.active() == inspector.reserved() == {node_name: []}
    app.control.shutdown()
    worker.wait_for_exit(0)
    assert fleet.list_workers() == {}


def test_remote_control_reveals_no_password_and_imports_no_module(fleet, cli):
    fleet.server.client.config_set("requirepass", PASSWORD)
    url = fleet.url.replace("//", f"//:{PASSWORD}@")
    cli.write_file("planted.py", "open('imported', 'w').close()\n")
    worker = fleet.start_worker(url=url)
    control = create_celery_app(RedisAddress.from_url(url)).control
    inspector = control.inspect(timeout=30, limit=1)
    replies = [wait_until(inspector.ping), inspector.conf(), inspector.stats()]
    assert all(replies)
    assert PASSWORD not in json.dumps(replies)
    (reply,) = control.broadcast("registered", {"builtins": True}, reply=True, timeout=30, limit=1)
    (task_names,) = reply.values()
    assert all(name.startswith("evalfleet.") for name in task_names)
    (reply,) = control.pool_restart(["planted"], reply=True, timeout=30, limit=1)
    assert list(reply.values()) == [{"error": "KeyError('pool_restart')"}]
    assert (worker.is_running, (cli.directory / "imported").exists()) == (True, False)


@pytest.mark.parametrize(
    ("url", "command", "expected_message"),
    [
        ("", "status", "Set EVALFLEET_REDIS_URL"),
        ("unix:///nonexistent/redis.sock", "worker", "evalfleet worker FILE"),
    ],
)
def test_misused_app_gives_the_fix(url, command, expected_message):
    result = run_celery_command(url, command)
    assert (result.returncode, expected_message in result.stderr) == (1, True), result.stderr
