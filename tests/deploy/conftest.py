import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from tests.deploy.definitions import DEPLOY_DIRECTORY, read_env_file
from tests.support.processes import BackgroundProcess, find_free_port, is_listening, wait_until


class DeploymentHost:
    """Runs deployment commands with paths under `root_directory` and ports on loopback."""

    def __init__(self, root_directory):
        self.root_directory = root_directory
        self.project_directory = root_directory / "evals"
        shutil.copytree(DEPLOY_DIRECTORY / "project", self.project_directory)
        subprocess.run([DEPLOY_DIRECTORY / "new-secrets.sh", root_directory / ".env"], check=True)
        self.secrets = read_env_file(root_directory / ".env")
        self.redis_port, self.dashboard_port = find_free_port(), find_free_port()
        bin_directory = Path(sys.executable).parent
        self._substitutions = {
            "/opt/evalfleet/bin": str(bin_directory),
            "/store": str(root_directory / "store"),
            "/var/lib/evalfleet": str(root_directory / "store"),
            "/tmp/heartbeat": str(root_directory / "heartbeat"),
            "redis:6379": f"127.0.0.1:{self.redis_port}",
            "dashboard.evalfleet.svc": "127.0.0.1",
            "0.0.0.0": "127.0.0.1",
            "8377": str(self.dashboard_port),
        }
        server_arguments = f'"$@" --bind 127.0.0.1 --port {self.redis_port}'
        self._write_wrapper_script("redis-server", server_arguments)
        self._write_wrapper_script("redis-cli", f'-p {self.redis_port} "$@"')
        self._search_path = f"{root_directory / 'bin'}:{bin_directory}:{os.environ['PATH']}"
        self.processes = []

    def start_process(self, argv, env, cwd=None):
        command = [self._apply_substitutions(argument) for argument in argv]
        env = {name: self._apply_substitutions(value) for name, value in env.items()}
        env["PATH"] = self._search_path
        process = BackgroundProcess(command, cwd or self.project_directory, env)
        self.processes.append(process)
        return process

    def start_service(self, service, port=None):
        """Start `service`, and wait until `port` is open and its probes pass."""
        process = self.start_process(service.argv, service.env)

        def is_ready():
            return (not port or is_listening(port)) and self.is_healthy(service)

        wait_until(lambda: not process.is_running or is_ready())
        assert process.is_running, process.stdout + process.stderr
        return process

    def is_healthy(self, service):
        return all(
            self.fetch_url(probe)
            if isinstance(probe, str)
            else self.start_process(probe, service.env).wait_for_exit().exit_code == 0
            for probe in service.probes
        )

    def fetch_url(self, url, token=None):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        request = Request(self._apply_substitutions(url), headers=headers)
        with build_opener(ProxyHandler({})).open(request, timeout=30) as response:
            return response.read().decode()

    def _apply_substitutions(self, text):
        pattern = "|".join(rf"(?<!\w){re.escape(original)}\b" for original in self._substitutions)
        return re.sub(pattern, lambda match: self._substitutions[match[0]], text)

    def _write_wrapper_script(self, program, arguments):
        executable = shutil.which(program) or pytest.fail(
            f"{program} is not installed: run `make test`"
        )
        wrapper = self.root_directory / "bin" / program
        wrapper.parent.mkdir(exist_ok=True)
        wrapper.write_text(f"#!/bin/sh\nexec {executable} {arguments}\n")
        wrapper.chmod(0o755)


@pytest.fixture
def deployment_host(tmp_path):
    host = DeploymentHost(tmp_path)
    yield host
    for process in host.processes:
        process.close()
