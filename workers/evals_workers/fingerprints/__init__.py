"""Identification of the code behind a scorer or target: its snapshot, and the Git commit."""

import subprocess
from pathlib import Path
from weakref import WeakKeyDictionary

from evals_core.declaration import AnyDeclaration
from evals_workers.fingerprints.snapshot import CodeSnapshot

_GIT_TIMEOUT_SECONDS = 5

_snapshots = WeakKeyDictionary[AnyDeclaration, CodeSnapshot]()


def take_snapshot(declaration: AnyDeclaration) -> CodeSnapshot:
    """Hash the code of `declaration` as this process would run it now."""
    snapshot = _snapshots[declaration] = CodeSnapshot(declaration)
    return snapshot


def get_snapshot(declaration: AnyDeclaration) -> CodeSnapshot:
    """Return the latest snapshot of `declaration`, taking one if there is none."""
    return _snapshots.get(declaration) or take_snapshot(declaration)


def compute_fingerprint(declaration: AnyDeclaration) -> str:
    return get_snapshot(declaration).fingerprint


def get_git_commit(directory: Path) -> str | None:
    """Return the HEAD commit of the Git checkout that contains `directory`, if there is one."""
    directory = directory.absolute()
    if not any((ancestor / ".git").exists() for ancestor in (directory, *directory.parents)):
        return None
    argv = ["git", "-C", str(directory), "rev-parse", "HEAD"]
    try:
        sha = subprocess.check_output(argv, stderr=subprocess.DEVNULL, timeout=_GIT_TIMEOUT_SECONDS)
    except OSError, subprocess.SubprocessError:
        return None
    return sha.decode().strip()
