"""The commands in the Compose, Kubernetes and systemd files, run as real processes."""

import json
import os
import signal
import time
from urllib.error import HTTPError

import pytest
import redis
from prometheus_client.parser import text_string_to_metric_families

from evals_workers.broker.client import RedisClient
from evals_workers.broker.heartbeats import fetch_fleet_status
from evals_workers.redis_address import RedisAddress
from tests.deploy.definitions import (
    load_compose_services,
    load_kubernetes_services,
    load_manifests,
    load_systemd_services,
)
from tests.support.processes import wait_until

METRICS_URL = "http://127.0.0.1:8377/metrics"
BLOCKING_SCORER_SOURCE = """
import pathlib, time

def brief(output):
    with open("calls", "a") as calls:
        print(output, file=calls)
    while not pathlib.Path("release").exists():
        time.sleep(0.02)
    return True
"""


def sum_metric(text, name):
    families = text_string_to_metric_families(text)
    return sum(point.value for family in families for point in family.samples if point.name == name)


@pytest.mark.parametrize(
    "load_services", [load_compose_services, load_kubernetes_services, load_systemd_services]
)
def test_campaign_runs_on_workers_and_appears_in_metrics(load_services, deployment_host):
    services = load_services(deployment_host.secrets)
    token = deployment_host.secrets["EVALFLEET_DASHBOARD_TOKEN"]
    deployment_host.start_service(services["redis"], deployment_host.redis_port)
    daemons = [
        deployment_host.start_service(services["worker"]),
        deployment_host.start_service(services["dashboard"], deployment_host.dashboard_port),
        deployment_host.start_service(services["scheduler"]),
    ]
    daemons[-1].wait_for_stderr("the next night is at")

    metrics_text = deployment_host.fetch_url(METRICS_URL, token)
    assert sum_metric(metrics_text, "evalfleet_campaign_last_success_timestamp_seconds")
    assert sum_metric(metrics_text, "evalfleet_fleet_up") == 1
    with pytest.raises(HTTPError, match="401") as error_info:
        deployment_host.fetch_url(METRICS_URL)
    error_info.value.close()

    for process in daemons:
        process.send_signal(signal.SIGTERM)
    worker, *_ = [process.wait_for_exit(0) for process in daemons]
    assert "stopped after 6 jobs" in worker.stderr
    logged_text = json.dumps(
        [[child.process.args, child.stdout, child.stderr] for child in deployment_host.processes]
    )
    assert not [secret for secret in deployment_host.secrets.values() if secret in logged_text]
    assert token not in services["worker"].env.values()


@pytest.mark.parametrize("load_services", [load_compose_services, load_kubernetes_services])
def test_redis_requires_password_and_disables_eviction(load_services, deployment_host):
    service = load_services(deployment_host.secrets)["redis"]
    port = deployment_host.redis_port
    deployment_host.start_service(service, port)
    connection_options = {"host": "127.0.0.1", "port": port, "protocol": 2, "retry": None}
    with redis.Redis(**connection_options) as client, pytest.raises(redis.AuthenticationError):
        client.ping()
    password = deployment_host.secrets["REDIS_PASSWORD"]
    with redis.Redis(**connection_options, password=password) as client:
        assert client.config_get("maxmemory-policy") == {"maxmemory-policy": "noeviction"}
    service.env["REDISCLI_AUTH"] = "another"
    assert not deployment_host.is_healthy(service)


@pytest.mark.parametrize("load_services", [load_compose_services, load_kubernetes_services])
def test_redis_rejects_empty_password(load_services, deployment_host):
    service = load_services({**deployment_host.secrets, "REDIS_PASSWORD": ""})["redis"]
    process = deployment_host.start_process(service.argv, service.env)
    assert "requirepass" in process.wait_for_exit(1, timeout_seconds=30).stderr


@pytest.mark.parametrize("load_services", [load_compose_services, load_kubernetes_services])
def test_worker_probes_require_recent_heartbeat(load_services, deployment_host):
    worker = load_services(deployment_host.secrets)["worker"]
    heartbeat_path = deployment_host.root_directory / "heartbeat"
    assert not deployment_host.is_healthy(worker)
    heartbeat_path.touch()
    assert deployment_host.is_healthy(worker)
    os.utime(heartbeat_path, (time.time() - 60,) * 2)
    assert not deployment_host.is_healthy(worker)


def test_autoscaler_backlog_omits_async_jobs(cli, fleet):
    async_source = "import asyncio\nasync def wait(output): await asyncio.sleep(600)"
    cli.write_file("scorers.py", BLOCKING_SCORER_SOURCE + async_source)
    cli.write_file("cases.jsonl", [{"input": index, "output": ""} for index in range(5)])
    scorers = {"sync": "scorers:brief", "async": "scorers:wait"}
    cli.write_file("suite.yaml", {"name": "s", "cases": "cases.jsonl", "scorers": scorers})
    fleet.start_worker("suite.yaml")
    cli.start("run", "suite.yaml", "--redis", fleet.url)
    client = RedisClient(RedisAddress.from_url(fleet.url))
    wait_until(lambda: fetch_fleet_status(client).scalable_job_count)
    status = fetch_fleet_status(client)
    assert (status.pending_job_count, status.scalable_job_count) == (10, 5)


def test_autoscaler_reads_backlog_and_removed_pod_drains_jobs(deployment_host):
    (deployment_host.project_directory / "scorers.py").write_text(BLOCKING_SCORER_SOURCE)
    services, manifests = load_kubernetes_services(deployment_host.secrets), load_manifests()
    (trigger,) = manifests["ScaledObject", "worker"]["spec"]["triggers"]
    authentication = manifests["TriggerAuthentication", trigger["authenticationRef"]["name"]]
    token = deployment_host.secrets[authentication["spec"]["secretTargetRef"][0]["key"]]

    def fetch_backlog():
        metrics_text = deployment_host.fetch_url(trigger["metadata"]["url"], token)
        return sum_metric(metrics_text, trigger["metadata"]["valueLocation"])

    deployment_host.start_service(services["redis"], deployment_host.redis_port)
    worker = deployment_host.start_service(services["worker"])
    scheduler = deployment_host.start_service(services["scheduler"])
    deployment_host.start_service(services["dashboard"], deployment_host.dashboard_port)
    wait_until((deployment_host.project_directory / "calls").exists, description="a job")
    wait_until(fetch_backlog, description="a backlog")

    service = services["worker"]
    pre_stop_hook = deployment_host.start_process(service.pre_stop_command, service.env)
    worker.wait_for_stderr("takes no more work")
    (deployment_host.project_directory / "release").touch()
    worker.wait_for_exit(0)
    pre_stop_hook.wait_for_exit(0)
    deployment_host.start_service(services["worker"])
    scheduler.wait_for_stderr("the next night is at")
    assert len((deployment_host.project_directory / "calls").read_text().splitlines()) == 3
    wait_until(lambda: fetch_backlog() == 0, description="an empty backlog")
