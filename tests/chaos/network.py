"""Hosts in separate network namespaces, connected by a bridge with no external route."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path


def run_ip_command(*arguments):
    subprocess.run(["ip", *arguments], check=True)


@dataclass(frozen=True)
class Host:
    name: str
    namespace: str
    switch_namespace: str
    address: str

    @property
    def command_prefix(self):
        """Arguments that execute a command in this host's namespace, without forking."""
        return "ip", "netns", "exec", self.namespace

    def call_in_namespace(self, function, *arguments, **options):
        """Call `function` in a thread on this host. Its sockets and threads stay there."""
        with (
            Path("/run/netns", self.namespace).open() as namespace,
            ThreadPoolExecutor(1) as thread,
        ):
            thread.submit(os.setns, namespace, os.CLONE_NEWNET).result()
            return thread.submit(function, *arguments, **options).result()

    def disconnect(self):
        """Detach the host from the bridge, so that its packets are dropped without an error."""
        self._configure_switch_port("nomaster")

    def connect(self):
        self._configure_switch_port("master", "bridge0", "up")

    def _configure_switch_port(self, *settings):
        run_ip_command("-n", self.switch_namespace, "link", "set", self.name, *settings)


@contextmanager
def create_network(label, host_names):
    """Yield connected hosts by name, and delete their namespaces on exit."""
    with ExitStack() as stack:

        def create_namespace(name):
            namespace = f"evalfleet-{os.getpid()}-{label}-{name}"
            run_ip_command("netns", "add", namespace)
            stack.callback(run_ip_command, "netns", "delete", namespace)
            return namespace

        switch_namespace, hosts = create_namespace("switch"), {}
        run_ip_command("-n", switch_namespace, "link", "add", "bridge0", "up", "type", "bridge")
        for host_number, name in enumerate(host_names, 1):
            namespace, address = create_namespace(name), f"192.0.2.{host_number}"
            peer = "peer", "eth0", "netns", namespace
            run_ip_command("-n", switch_namespace, "link", "add", name, "type", "veth", *peer)
            run_ip_command("-n", namespace, "address", "add", f"{address}/24", "dev", "eth0")
            run_ip_command("-n", namespace, "link", "set", "eth0", "up")
            run_ip_command("-n", namespace, "link", "set", "lo", "up")
            hosts[name] = Host(name, namespace, switch_namespace, address)
            hosts[name].connect()
        yield hosts
