"""Static validation of the files in deploy/, and their consistency with each other."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from tests.conftest import REPOSITORY_ROOT
from tests.deploy.definitions import (
    DEPLOY_DIRECTORY,
    SYSTEMD_UNIT_PATHS,
    WORKFLOW_PATH,
    load_manifests,
    load_pod_templates,
    parse_dockerfile,
    read_env_file,
)

COMPOSE_PATHS = [DEPLOY_DIRECTORY / "compose" / name for name in ("compose.yaml", "sandbox.yaml")]
KUBERNETES_VERSION = "1.33"


def run_program(program, *arguments, **options):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    return subprocess.run([program, *arguments], capture_output=True, text=True, **options)


def check_output(*command, **options):
    result = run_program(*command, **options)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    return result.stdout


def validate_manifests(manifests):
    for manifest in manifests:
        if not manifest["apiVersion"].startswith("keda.sh/"):
            kubernetes_validate.validate(manifest, KUBERNETES_VERSION, strict=True)


@pytest.mark.parametrize(
    ("schema", "paths"), [("compose-spec", COMPOSE_PATHS), ("github-workflows", [WORKFLOW_PATH])]
)
def test_files_match_published_schemas(schema, paths):
    check_output(sys.executable, "-m", "check_jsonschema", "--builtin-schema", schema, *paths)


def test_manifests_match_kubernetes_schemas():
    validate_manifests(load_manifests().values())


def test_kustomize_builds_with_sandbox_component(tmp_path):
    directory = shutil.copytree(DEPLOY_DIRECTORY / "kubernetes", tmp_path / "kubernetes")
    kustomization_path = directory / "kustomization.yaml"
    kustomization_path.write_text(
        kustomization_path.read_text().replace("# components:", "components:")
    )
    rendered = check_output("kubectl", "kustomize", directory)
    validate_manifests(yaml.safe_load_all(rendered))
    assert (rendered.count("procMount: Unmasked"), rendered.count("image: evalfleet\n")) == (1, 0)


def test_workflow_passes_actionlint():
    check_output("actionlint", WORKFLOW_PATH)


def test_compose_requires_secrets_without_defaults(deployment_host):
    compose = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    if run_program(*compose, "version").returncode:
        pytest.skip("Docker Compose is not installed")
    command = [*compose, *(f"--file={path}" for path in COMPOSE_PATHS), f"--env-file={os.devnull}"]
    env = {name: value for name, value in os.environ.items() if name not in deployment_host.secrets}
    check_output(*command, "config", env=env | deployment_host.secrets)
    for name in deployment_host.secrets:
        result = run_program(*command, "config", env=env | deployment_host.secrets | {name: ""})
        assert result.returncode
        assert name in result.stderr


def test_systemd_units_pass_verification(tmp_path):
    for unit_path in SYSTEMD_UNIT_PATHS:  # systemd-analyze requires each executable to exist
        text = unit_path.read_text().replace("/opt/evalfleet/bin", str(Path(sys.executable).parent))
        (tmp_path / unit_path.name).write_text(text)
    check_output("systemd-analyze", "verify", "--recursive-errors=no", *tmp_path.glob("*.service"))


def test_sysusers_creates_unit_users(tmp_path):
    (tmp_path / "etc").mkdir()
    sysusers_path = DEPLOY_DIRECTORY / "systemd/evalfleet.conf"
    result = run_program("systemd-sysusers", "--dry-run", f"--root={tmp_path}", sysusers_path)
    assert result.returncode == 0, result.stderr
    for unit_path in SYSTEMD_UNIT_PATHS:
        user = unit_path.read_text().partition("\nUser=")[2].split()[0]
        assert f"user '{user}'" in result.stderr


def test_secrets_are_unique_private_and_not_overwritten(tmp_path):
    paths = [tmp_path / "a", tmp_path / "b"]
    for path in paths:
        check_output(DEPLOY_DIRECTORY / "new-secrets.sh", path)
        assert path.stat().st_mode & 0o777 == 0o600
    secrets = [value for path in paths for value in read_env_file(path).values()]
    assert [len(bytes.fromhex(secret)) for secret in set(secrets)] == [24] * 4
    assert run_program(DEPLOY_DIRECTORY / "new-secrets.sh", paths[0]).returncode
    assert list(read_env_file(paths[0]).values()) == secrets[:2]


def test_build_context_equals_copied_paths():
    copy_sources = [
        copy.split()[:-1] for copy in parse_dockerfile()["COPY"] if "--from" not in copy
    ]
    lines = (REPOSITORY_ROOT / ".dockerignore").read_text().splitlines()
    included_paths = {line[1:] for line in lines if line.startswith("!")}
    assert included_paths == {name for sources in copy_sources for name in sources}
    assert "*" in lines
    assert all((REPOSITORY_ROOT / name).exists() for name in included_paths)


def test_image_excludes_project_secrets_and_store(cli):
    retained_paths = {"suite.yaml", "repo/.git/HEAD", "environment.py"}
    removed_paths = {".env", ".env.local", "a/keys.env", ".git/config", ".venv/x", "a/.evalfleet/r"}
    for name in retained_paths | removed_paths:
        cli.write_file(name, "text")
    (script,) = [command for command in parse_dockerfile()["RUN"] if "find ." in command]
    check_output("sh", "-c", script, cwd=cli.directory)
    remaining_paths = {path for path in cli.directory.rglob("*") if path.is_file()}
    assert remaining_paths == {cli.directory / name for name in retained_paths}


def test_pods_run_as_non_root_image_user():
    (user,) = parse_dockerfile()["USER"]
    for name in "worker", "scheduler", "dashboard":
        security_context = load_pod_templates()[name]["spec"]["securityContext"]
        assert f"{security_context['runAsUser']}:{security_context['runAsGroup']}" == user != "0:0"


def test_pods_that_mount_store_share_node():
    for pod in load_pod_templates()["scheduler"], load_pod_templates()["dashboard"]:
        ((rule,),) = pod["spec"]["affinity"]["podAffinity"].values()
        assert rule["labelSelector"]["matchLabels"] == {"evalfleet/store": "mounted"}
        assert pod["metadata"]["labels"]["evalfleet/store"] == "mounted"


def test_only_campaign_file_has_schedule():
    (container,) = load_pod_templates()["scheduler"]["spec"]["containers"]
    assert container["args"][:2] == ["campaign", "serve"]
    assert "CronJob" not in {kind for kind, _ in load_manifests()}


def test_requirements_are_installed_with_git_and_compiler():
    commands = parse_dockerfile()["RUN"]
    (index,) = [index for index, command in enumerate(commands) if "requirements.txt" in command]
    assert {"git", "build-essential", "${PACKAGES}"} <= set(" ".join(commands[:index]).split())
