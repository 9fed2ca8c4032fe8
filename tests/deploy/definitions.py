"""Service definitions parsed from the files in deploy/, by the rules of each platform."""

import json
import re
import shlex
from collections import defaultdict
from dataclasses import dataclass, field

import yaml

from tests.conftest import REPOSITORY_ROOT

DEPLOY_DIRECTORY = REPOSITORY_ROOT / "deploy"
WORKFLOW_PATH = DEPLOY_DIRECTORY / "github/evals.yml"
SYSTEMD_UNIT_PATHS = sorted((DEPLOY_DIRECTORY / "systemd").glob("*.service"))


@dataclass
class ServiceDefinition:
    """A service's command and environment. Each of `probes` is an argument list or a URL."""

    argv: list
    env: dict
    probes: list = field(default_factory=list)
    pre_stop_command: list | None = None


def read_yaml(path):
    return yaml.safe_load(path.read_text())


def read_env_file(path):
    return dict(line.split("=", 1) for line in path.read_text().splitlines())


def parse_dockerfile():
    """Return a mapping from each instruction to its argument strings, in file order."""
    arguments_by_instruction = defaultdict(list)
    for line in (DEPLOY_DIRECTORY / "Dockerfile").read_text().replace("\\\n", "").splitlines():
        if line and not line.startswith("#"):
            instruction, arguments = line.split(" ", 1)
            arguments_by_instruction[instruction].append(arguments)
    return arguments_by_instruction


def build_image_service(arguments, env, probes, pre_stop_command=None):
    """Combine `arguments` and `env` with the image's ENTRYPOINT and ENV."""
    instructions = parse_dockerfile()
    entrypoint = json.loads(instructions["ENTRYPOINT"][-1])
    defaults = dict(assignment.split("=") for assignment in instructions["ENV"][-1].split())
    del defaults["PATH"]
    argv = [*entrypoint[entrypoint.index("--") + 1 :], *arguments]
    return ServiceDefinition(argv, defaults | env, probes, pre_stop_command)


def load_compose_services(secrets):
    def interpolate_secrets(text):
        text = re.sub(r"\$\{(\w+):\?[^}]*\}", lambda match: secrets[match[1]], text)
        return text.replace("$$", "$")

    def build_service(spec):
        command = [interpolate_secrets(argument) for argument in spec["command"]]
        env = {name: interpolate_secrets(value) for name, value in spec["environment"].items()}
        probes = [spec["healthcheck"]["test"][1:]] if "healthcheck" in spec else []
        return (build_image_service if "build" in spec else ServiceDefinition)(command, env, probes)

    services = read_yaml(DEPLOY_DIRECTORY / "compose/compose.yaml")["services"]
    return {name: build_service(spec) for name, spec in services.items()}


def load_manifests():
    """Return the Kubernetes manifests by (kind, name)."""
    directory = DEPLOY_DIRECTORY / "kubernetes"
    file_names = read_yaml(directory / "kustomization.yaml")["resources"]
    return {
        (manifest["kind"], manifest["metadata"]["name"]): manifest
        for file_name in file_names
        for manifest in yaml.safe_load_all((directory / file_name).read_text())
    }


def load_pod_templates():
    return {
        name: manifest["spec"]["template"]
        for (kind, name), manifest in load_manifests().items()
        if kind == "Deployment"
    }


def load_kubernetes_services(secrets):
    return {
        name: _build_container_service(*pod["spec"]["containers"], secrets)
        for name, pod in load_pod_templates().items()
    }


def _build_container_service(spec, secrets):
    env = {}
    for variable in spec["env"]:
        name = variable["name"]
        if "value" in variable:
            env[name] = re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], variable["value"])
        else:
            env[name] = secrets[variable["valueFrom"]["secretKeyRef"]["key"]]
    ports = {port["name"]: port["containerPort"] for port in spec.get("ports", [])}
    probes = []
    for probe in (value for key, value in spec.items() if key.endswith("Probe")):
        if http_get := probe.get("httpGet"):
            probes.append(f"http://127.0.0.1:{ports[http_get['port']]}{http_get['path']}")
        elif "exec" in probe:
            probes.append(probe["exec"]["command"])
    if spec["image"] != "evalfleet":
        return ServiceDefinition(spec["command"], env, probes)
    pre_stop_command = (
        spec["lifecycle"]["preStop"]["exec"]["command"] if "lifecycle" in spec else None
    )
    return build_image_service(spec["args"], env, probes, pre_stop_command)


def load_systemd_services(secrets):
    """Return the units' services, and Compose's Redis in place of the distribution's unit."""
    env_files = {
        "/etc/evalfleet/secrets.env": secrets,
        "/etc/evalfleet/fleet.env": {
            "EVALFLEET_REDIS_URL": f"redis://:{secrets['REDIS_PASSWORD']}@redis:6379/0"
        },
    }
    services = {"redis": load_compose_services(secrets)["redis"]}
    for unit_path in SYSTEMD_UNIT_PATHS:
        service = services[unit_path.stem.removeprefix("evalfleet-")] = ServiceDefinition([], {})
        for key, value in re.findall(r"^(\w+)=(.*)", unit_path.read_text(), re.MULTILINE):
            if key == "ExecStart":
                service.argv = shlex.split(value)
            elif key == "Environment":
                service.env |= dict([value.split("=")])
            elif key == "EnvironmentFile" and not value.startswith("-"):
                service.env |= env_files[value]
    return services
