"""File utilities for workspaces: glob matching, directory traversal and protected files."""

import hashlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from pathspec import GitIgnoreSpec

from evals_workers.agent_tasks.results import TaskFailedError

type DirectoryEntries = Iterator[tuple[str, os.DirEntry[str]]]
"""Entries with their paths from the root. The path of a directory ends in a slash."""


class GlobMatcher:
    """Globs with the syntax and semantics of `.gitignore` lines. False if there are none.

    The constructor raises ValueError for an invalid pattern.
    """

    def __init__(self, patterns: Iterable[str]) -> None:
        try:
            self._spec = GitIgnoreSpec.from_lines(map(_to_gitignore_line, patterns))
        except (ValueError, re.error) as error:
            raise ValueError(f"is not a valid glob ({error}).") from None

    def __bool__(self) -> bool:
        return bool(self._spec.patterns)

    def check_path(self, path: str) -> bool | None:
        """Return True if `path` matches, False if a `!` pattern negates it, and otherwise None.

        A `path` that ends in a slash is a directory.
        """
        # Wildcards do not match a newline, so a name with one could evade a pattern.
        return self._spec.check_file(path.replace("\n", "?")).include if self else None

    def matches_path(self, path: str) -> bool:
        return bool(self.check_path(path))


def _to_gitignore_line(pattern: str) -> str:
    if pattern.startswith("#"):
        return "\\" + pattern
    return pattern[1:] if pattern.startswith("./") else pattern


def walk_directory(root: Path, should_descend: Callable[[str], bool]) -> DirectoryEntries:
    """Yield the entries under `root`, at any depth and without following symlinks.

    `should_descend` is called with each directory, starting with "" for the root, after the
    directory has been yielded and before any of its entries is.
    """
    pending_directories = [""]
    while pending_directories:
        if not should_descend(directory := pending_directories.pop()):
            continue
        with os.scandir(f"{root}/{directory}") as scanner:
            entries = list(scanner)
        for entry in entries:
            path = directory + entry.name
            if entry.is_dir(follow_symlinks=False):
                pending_directories.append(path := path + "/")
            yield path, entry


class ProtectedFiles:
    """Files that the runner must not change, hashed on construction.

    `root` must be a real path, without symlinks.
    """

    def __init__(self, root: Path, paths: Sequence[str]) -> None:
        self._root = root
        for path in paths:
            if error := _get_file_error(root / path):
                raise TaskFailedError("setup_failed", f"the protected file {path} {error}")
        self._signatures_by_path = {path: _compute_signature(root / path) for path in paths}

    def check_unchanged(self) -> None:
        """Raise TaskFailedError for the first file that differs from its original."""
        for path, (size, digest) in self._signatures_by_path.items():
            file = self._root / path
            error = _get_file_error(file)
            # The size is compared first, so that a file extended to terabytes is not read.
            if error or file.stat().st_size != size or _compute_signature(file) != (size, digest):
                reason = f"the protected file {path} {error or 'was changed'}"
                raise TaskFailedError("protected_file_changed", reason)


class ProtectedPrograms:
    """The `programs` of the verification commands that are under `root` and not `editable`.

    The runner may neither change one nor add, beside a Python program, a module that Python or
    pytest would load in its place. A program may be a symlink, but must keep its target.
    """

    def __init__(self, root: Path, programs: Iterable[Path], editable: GlobMatcher) -> None:
        self._root, self._editable = root, editable
        paths = (os.path.relpath(program, root) for program in programs)
        self._paths = {
            path for path in paths if not (path.startswith("../") or editable.matches_path(path))
        }
        self._signatures_by_path = {path: self._sign_program(path) for path in sorted(self._paths)}
        self._shadowing_paths = self._find_shadowing_paths()

    def check_unchanged(self) -> None:
        """Raise TaskFailedError for the first program that was changed or shadowed."""
        advice = "If the runner may do that, list it under verify.editable_files"
        for path, (real_path, size, digest) in self._signatures_by_path.items():
            if self._sign_program(path, size) != (real_path, size, digest):
                reason = f"{path}, which verify runs, was changed. {advice}"
                raise TaskFailedError("protected_file_changed", reason)
        if added_paths := self._find_shadowing_paths() - self._shadowing_paths:
            reason = f"{min(added_paths)} was added, and verify would import it. {advice}"
            raise TaskFailedError("protected_file_changed", reason)

    def compute_digest(self) -> str | None:
        """Return a digest of the programs' paths and contents, or None if none of them exists."""
        entries = [(path, entry[2]) for path, entry in self._signatures_by_path.items() if entry[2]]
        return hashlib.sha256(repr(entries).encode()).hexdigest()[:12] if entries else None

    def _sign_program(self, path: str, expected_size: int | None = None) -> tuple[Path, int, bytes]:
        """Return the real path, size and digest. Only a file of `expected_size` is read."""
        real_path = Path(os.path.realpath(self._root / path))
        if _get_file_error(real_path) or not real_path.is_relative_to(self._root):
            return real_path, -1, b""
        if expected_size not in (None, size := real_path.stat().st_size):
            return real_path, size, b""
        return real_path, *_compute_signature(real_path)

    def _find_shadowing_paths(self) -> set[str]:
        programs = [Path(path) for path in self._paths if path.endswith(".py")]
        return {
            path
            for directory in {parent for program in programs for parent in program.parents}
            for pattern in ("*.py", "*/__init__.py")
            for module in (self._root / directory).glob(pattern)
            if _is_shadowing(module, directory, programs)
            and not self._editable.matches_path(path := os.path.relpath(module, self._root))
        }


def _is_shadowing(module: Path, directory: Path, programs: Sequence[Path]) -> bool:
    """Return whether one of `programs` would load `module`, which is in `directory`, unasked."""
    name = module.parent.name if module.name == "__init__.py" else module.stem
    if name in ("conftest", "pytest"):
        return True
    is_on_path = not directory.parts or any(program.parent == directory for program in programs)
    return is_on_path and name in sys.stdlib_module_names


def _get_file_error(path: Path) -> str | None:
    """Return why `path` is not a readable regular file, or None if it is one."""
    if Path(os.path.realpath(path)) != path:
        return "is a symlink, or is reached through one"
    if not os.path.lexists(path):
        return "is missing"
    if not path.is_file():
        return "is not a file (use forbid_paths for a directory)"
    return None if os.access(path, os.R_OK) else "cannot be read"


def _compute_signature(path: Path) -> tuple[int, bytes]:
    with path.open("rb") as file:
        return os.fstat(file.fileno()).st_size, hashlib.file_digest(file, "sha256").digest()
