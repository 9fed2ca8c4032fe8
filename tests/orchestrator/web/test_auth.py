import asyncio
import json
import os
import re
import signal
import subprocess
from base64 import b64encode

import pytest
from aiohttp import web

from evals_core.errors import InvalidRunOptionsError
from evals_orchestrator import Store
from evals_orchestrator.web.app import PAGE_ROUTES, serve_dashboard
from evals_orchestrator.web.auth import AccessPolicy, load_stored_token
from evals_orchestrator.web.context import DashboardContext
from tests.support.dashboard import DashboardClient, DashboardServer
from tests.support.processes import EVALFLEET_COMMAND

TOKEN = "correct horse battery stäple"
PATHS = [*PAGE_ROUTES, "/metrics", "/static/style.css", "/elsewhere"]


def build_basic_auth_header(password):
    return "Basic " + b64encode(f"anyone:{password}".encode()).decode()


def start_serve_command(cli, *options, **settings):
    server = cli.start("serve", "--port", 0, *options, **settings)
    server.wait_for_stderr(" is at ")
    return server, DashboardClient(re.search(r"http://[\d.:]+", server.stderr)[0])


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:8377", "127.0.0.1:1", "[::1]:8377"])
def test_loopback_host_header_is_accepted(shop_dashboard, host):
    assert shop_dashboard.request("/", Host=host).status == 200


@pytest.mark.parametrize("host", ["example.com", "localhost.example.com", "127.0.0.1.example", ""])
def test_unlisted_host_header_is_rejected_on_all_paths(shop_dashboard, host):
    for path in PATHS:
        response = shop_dashboard.request(path, Host=host)
        assert (response.status, "--allow-host" in response.body) == (421, True)


def test_allowed_host_is_accepted_on_any_port():
    with DashboardServer(access_policy=AccessPolicy(allowed_hosts=["Evals.example"])) as dashboard:
        assert dashboard.request("/", Host="evals.example:443").status == 200
        assert dashboard.request("/", Host="other.example").status == 421


def test_token_is_required_except_for_health_check():
    with DashboardServer(access_policy=AccessPolicy(TOKEN)) as dashboard:
        for path in PATHS:
            assert dashboard.request(path).status == 401
        wrong_password_headers = map(build_basic_auth_header, [TOKEN[:-1], ""])
        for invalid_header in *wrong_password_headers, "Basic !", "Bearer", "Bearer é":
            assert dashboard.request("/", Authorization=invalid_header).status == 401
        assert dashboard.request("/").headers["WWW-Authenticate"].startswith("Basic ")
        for valid_header in build_basic_auth_header(TOKEN), f"Bearer {TOKEN}".encode():
            response = dashboard.request("/", Authorization=valid_header, Host="evals.example")
            assert response.status == 200
        assert dashboard.request("/healthz", Host="pod.example").body == "ok\n"


def test_write_methods_are_rejected(shop_dashboard):
    for method in "POST", "PUT", "DELETE":
        assert {shop_dashboard.request(path, method).status for path in PATHS} == {405}


def test_responses_forbid_external_assets_and_framing(shop_dashboard):
    rejected_response = shop_dashboard.request("/", Host="example.com")
    for response in *map(shop_dashboard.request, PATHS), rejected_response:
        policy = response.headers["Content-Security-Policy"]
        assert "default-src 'none'" in policy
        assert "frame-ancestors 'none'" in policy


def test_serve_without_token_writes_no_files_and_exits_on_sigterm(cli):
    server, client = start_serve_command(cli, "--log-json", "--no-token")
    assert "is at http://127.0.0.1:" in json.loads(server.stderr)["message"]
    assert "No runs yet" in client.get().visible_text
    result = cli("serve", "--no-token", "--port", client.base_url.rpartition(":")[2], exit_code=2)
    assert "Address already in use. Use another --host or --port." in result.stderr
    server.send_signal(signal.SIGTERM)
    server.wait_for_exit(0)
    assert list(cli.directory.iterdir()) == []


def test_token_file_accepts_bom_and_crlf(cli):
    (cli.directory / "token").write_bytes(f"\ufeff{TOKEN}\r\n".encode())
    server, client = start_serve_command(cli, "--token-file", "token")
    assert client.request("/").status == 401
    assert client.request("/", Authorization=build_basic_auth_header(TOKEN)).status == 200
    assert TOKEN not in server.stderr


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "evals.example"])
def test_non_loopback_bind_address_requires_token(host, monkeypatch):
    monkeypatch.setattr(
        web, "TCPSite", lambda *_: pytest.fail("TCPSite was created without a token")
    )
    message_pattern = r"needs a token\. Set \$EVALFLEET_DASHBOARD_TOKEN"
    with pytest.raises(InvalidRunOptionsError, match=message_pattern):
        asyncio.run(serve_dashboard(DashboardContext(Store()), AccessPolicy(), host, 0))
    AccessPolicy(TOKEN).check_bind_address(host)


def test_short_token_is_rejected_without_being_logged(cli):
    result = cli("serve", "--port", 0, env={"EVALFLEET_DASHBOARD_TOKEN": "hunter2"}, exit_code=2)
    assert "at least 16 characters" in result.stderr
    assert "hunter2" not in result.stderr


def test_default_token_is_stored_privately_and_not_logged(cli):
    server, client = start_serve_command(cli)
    token_path = cli.directory / ".evalfleet" / "dashboard-token"
    token = token_path.read_text().strip()
    assert token_path.stat().st_mode & 0o777 == 0o600
    assert load_stored_token(Store()) == token
    assert token not in server.stderr + server.stdout
    open_paths = [path for path in [*PATHS, "/healthz"] if client.request(path).status != 401]
    assert open_paths == ["/metrics", "/healthz"]
    assert client.request("/metrics", Host="example.com").status == 421
    assert client.request("/?token=wrong").status == 401
    response = client.request(f"/?token={token}")
    cookie, *attributes = response.headers["Set-Cookie"].split("; ")
    assert (response.status, "HttpOnly" in attributes) == (200, True)
    assert token not in response.body + cookie
    assert client.request("/fleet", Cookie=cookie).status == 200
    assert client.request("/fleet", Cookie=f"{cookie}0").status == 401


def test_metrics_need_token_under_public_host_name():
    policy = AccessPolicy(TOKEN, ["evals.example"], is_local=True)
    with DashboardServer(access_policy=policy) as dashboard:
        assert dashboard.request("/metrics", Host="evals.example").status == 401


def test_terminal_receives_address_with_token(cli):
    primary_descriptor, terminal_descriptor = os.openpty()
    command = [*EVALFLEET_COMMAND, "serve", "--port", "0"]
    streams = {"stdout": terminal_descriptor, "stderr": terminal_descriptor}
    with subprocess.Popen(command, **streams) as server, os.fdopen(primary_descriptor) as terminal:
        os.close(terminal_descriptor)
        try:
            login_line = next(line for line in terminal if line.startswith("Open "))
        finally:
            server.terminate()
    assert login_line.endswith(f"/?token={load_stored_token(Store())}\n")
