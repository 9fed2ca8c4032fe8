"""Detecting a runner's changes, and building a patch of them that `git apply` accepts.

Changes are detected from the files themselves, because the runner may have modified `.git`. The
patch includes binary files, modes and symlinks.
"""

import os
import re
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from evals_core.limits import MIB
from evals_core.text import format_count
from evals_workers.agent_tasks.files import GlobMatcher, walk_directory
from evals_workers.agent_tasks.output_parsers import TaskNotes
from evals_workers.agent_tasks.results import TaskFailedError, TaskMetrics
from evals_workers.agent_tasks.workspace import GitClient, PreparedWorkspace

_MAX_WORKSPACE_ENTRIES = 1_000_000
_MAX_FILE_BYTES = 4 * MIB
_MAX_COMPARED_BYTES = 16 * MIB
_MAX_PATCH_BYTES = 4 * MIB
# With a coarse clock, a file this recent could change again and keep its timestamps.
_TIMESTAMP_RESOLUTION_NS = 2_000_000_000
_PATCHABLE_FILE_TYPES = (stat.S_IFREG, stat.S_IFLNK)
_CACHE_DIRECTORIES = ("__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".evalfleet")
_CACHE_DIRECTORY_GLOBS = GlobMatcher(f"{name}/" for name in _CACHE_DIRECTORIES)
_TEST_FILE_GLOBS = GlobMatcher(
    ["test/", "tests/", "__tests__/", "spec/", "conftest.py", "test_*"]
    + [f"*{suffix}.*" for suffix in ("_test", "_spec", ".test", ".spec", "Test", "Tests")]
)
_FILE_DIFF_START_PATTERN = re.compile(rb"^(?=diff --git )", re.MULTILINE)
_TEMPORARY_REPOSITORY_CONFIG = "[core]\nbare\ncompression = 1\n[fastimport]\nunpackLimit = 0\n"
_NO_USER_CONFIG = {"GIT_CONFIG_GLOBAL": os.devnull, "XDG_CONFIG_HOME": os.devnull}
_TEMPORARY_REPOSITORY_ENVIRONMENT = {"GIT_DIR": ".", "GIT_CONFIG_NOSYSTEM": "1", **_NO_USER_CONFIG}


class FileState(NamedTuple):
    """The status of a path. If not `is_in_patch`, it is tracked only because it is forbidden."""

    mode: int
    size: int
    inode: int
    ctime_ns: int
    is_in_patch: bool

    @property
    def has_content(self) -> bool:
        """Whether it is a symlink or regular file that is small enough for the snapshot."""
        return stat.S_IFMT(self.mode) in _PATCHABLE_FILE_TYPES and self.size <= _MAX_FILE_BYTES

    @property
    def git_mode(self) -> int:
        if stat.S_ISREG(self.mode):
            return 0o100755 if self.mode & stat.S_IXUSR else 0o100644
        return stat.S_IFMT(self.mode)


class FileChange(NamedTuple):
    """The states of a path before and after the runner. None means that it did not exist."""

    path: str
    before: FileState | None
    after: FileState | None

    @property
    def states(self) -> list[FileState]:
        return [state for state in (self.before, self.after) if state]


class WorkspaceSnapshot:
    """The state of a workspace before the runner. Contents are saved to the unnamed `pack_file`.

    It covers the paths that a patch can include, and forbidden paths even if Git ignores them.
    Ignore files are read on construction, so that a runner cannot hide a change by editing one.
    """

    def __init__(
        self, workspace: PreparedWorkspace, forbidden_globs: Sequence[str], pack_file: IO[bytes]
    ) -> None:
        self._workspace = workspace
        self._forbidden_globs = GlobMatcher(forbidden_globs)
        # A commit writes .git/logs and .git/index, which `logs/` and `index` must not match.
        git_globs = [glob for glob in forbidden_globs if ".git" in glob.split("/")]
        self._forbidden_git_globs = GlobMatcher(git_globs)
        self._pack_file = pack_file
        self._ignore_globs_by_directory: dict[str, GlobMatcher] = {}
        self._offsets_by_path: dict[str, int] = {}
        self._created_at_ns = time.time_ns()
        self._original_states = dict(self._scan_files(load_ignore_files=True))
        for path, state in self._original_states.items():
            if state.has_content:
                self._offsets_by_path[path] = pack_file.tell()
                pack_file.write(self.read_current_content(path, state))
        pack_file.flush()

    def find_changes(self) -> list[FileChange]:
        """Return the differences between the snapshot and the workspace, sorted by path."""
        before, after = self._original_states, dict(self._scan_files(load_ignore_files=False))
        paths = sorted(before.keys() | after.keys())
        candidates = (FileChange(path, before.get(path), after.get(path)) for path in paths)
        return list(filter(self._has_changed, candidates))

    def check_forbidden_paths(self, changes: Sequence[FileChange]) -> None:
        """Raise TaskFailedError if any of `changes` is to a forbidden path."""
        if violations := list(filter(self._is_violation, changes)):
            path, before, after = min(violations, key=lambda change: change.path.endswith("/"))
            verb = "created" if not before else "modified" if after else "deleted"
            suffix = f", and {len(violations) - 1:,} more" if len(violations) > 1 else ""
            raise TaskFailedError("forbidden_path", f"the runner {verb} {path}{suffix}")

    def read_original_content(self, path: str, state: FileState) -> bytes:
        return os.pread(self._pack_file.fileno(), state.size, self._offsets_by_path[path])

    def read_current_content(self, path: str, state: FileState) -> bytes:
        """Return the target of a symlink, or exactly `state.size` bytes of a file."""
        absolute_path = self._workspace.root / path
        if stat.S_ISLNK(state.mode):
            return os.readlink(os.fsencode(absolute_path))  # noqa: PTH115 (Path would normalize it)
        with absolute_path.open("rb") as file:
            return file.read(state.size).ljust(state.size, b"\0")

    def _has_changed(self, change: FileChange) -> bool:
        path, before, after = change
        if not before or not after:
            return True
        if stat.S_ISDIR(before.mode):
            return False
        if (before.git_mode, before.size) != (after.git_mode, after.size):
            return True
        if not before.has_content:
            return before != after
        if before == after and before.ctime_ns < self._created_at_ns - _TIMESTAMP_RESOLUTION_NS:
            return False
        return self.read_original_content(path, before) != self.read_current_content(path, after)

    def _scan_files(self, load_ignore_files: bool) -> Iterator[tuple[str, FileState]]:
        ignored_directories: set[str] = set()

        def should_descend(directory: str) -> bool:
            if directory in ignored_directories:
                globs = self._forbidden_git_globs if directory == ".git/" else self._forbidden_globs
                return bool(globs)
            if load_ignore_files:
                self._load_ignore_file(directory)
            return True

        for index, (path, entry) in enumerate(walk_directory(self._workspace.root, should_descend)):
            if index >= _MAX_WORKSPACE_ENTRIES:
                reason = f"the workspace exceeds the limit of {_MAX_WORKSPACE_ENTRIES:,} files"
                raise TaskFailedError("command_error", reason)
            parent = path.removesuffix("/").removesuffix(entry.name)
            is_ignored = entry.name == ".git" or parent in ignored_directories
            is_ignored = is_ignored or self._matches_ignore_globs(path)
            if is_ignored and path.endswith("/"):
                ignored_directories.add(path)
            status = entry.stat(follow_symlinks=False)
            mode, size = status.st_mode, status.st_size
            is_in_patch = not is_ignored and stat.S_IFMT(mode) in _PATCHABLE_FILE_TYPES
            if is_in_patch or self._is_forbidden(path, mode):
                yield path, FileState(mode, size, status.st_ino, status.st_ctime_ns, is_in_patch)

    def _is_violation(self, change: FileChange) -> bool:
        return any(self._is_forbidden(change.path, state.mode) for state in change.states)

    def _is_forbidden(self, path: str, mode: int) -> bool:
        globs = self._forbidden_git_globs if path.startswith(".git/") else self._forbidden_globs
        # A symlink can replace a forbidden directory, and with it all of its contents.
        return globs.matches_path(path) or (stat.S_ISLNK(mode) and globs.matches_path(f"{path}/"))

    def _load_ignore_file(self, directory: str) -> None:
        ignore_file = Path(self._workspace.root, directory, ".gitignore")
        if ignore_file.is_file():
            with suppress(ValueError):
                lines = ignore_file.read_text("utf-8-sig", "replace").splitlines()
                patterns = [line for line in lines if not line.startswith("#")]
                self._ignore_globs_by_directory[directory] = GlobMatcher(patterns)

    def _matches_ignore_globs(self, path: str) -> bool:
        """Return whether `path` is ignored. The nearest ignore file with a match decides."""
        if path in self._workspace.original_paths:
            return False
        directory = path
        while directory:
            directory = directory[: directory.rfind("/", 0, -1) + 1]
            globs = self._ignore_globs_by_directory.get(directory)
            if globs and (is_match := globs.check_path(path.removeprefix(directory))) is not None:
                return is_match
        return _CACHE_DIRECTORY_GLOBS.matches_path(path)


def build_patch(
    snapshot: WorkspaceSnapshot, changes: Sequence[FileChange], git: GitClient, notes: TaskNotes
) -> tuple[str, TaskMetrics]:
    """Return the patch of `changes`, and its metrics.

    A file that exceeds a limit is omitted whole, so that the rest of the patch still applies.
    """
    changes = [change for change in changes if any(state.is_in_patch for state in change.states)]
    metrics: TaskMetrics = {"patch.files_changed": len(changes)}
    test_file_count = sum(_TEST_FILE_GLOBS.matches_path(change.path) for change in changes)
    metrics["patch.test_files_modified"] = test_file_count
    selected_changes = _select_changes_within_limits(changes)
    text, size = _compute_diff(snapshot, selected_changes, git) if selected_changes else ("", 0)
    if omitted_count := len(changes) - len(selected_changes):
        limits = f"{_MAX_FILE_BYTES // MIB} MiB per file, {_MAX_COMPARED_BYTES // MIB} MiB in total"
        notes.add(f"The patch omits {format_count(omitted_count, 'file')} (limits: {limits}).")
    else:
        metrics["patch.bytes"] = size
    if size > _MAX_PATCH_BYTES:
        notes.add(f"The patch omits the files beyond its limit of {_MAX_PATCH_BYTES // MIB} MiB.")
    return text, metrics


def _select_changes_within_limits(changes: Sequence[FileChange]) -> list[FileChange]:
    selected_changes, remaining_bytes = [], _MAX_COMPARED_BYTES
    for change in changes:
        size = sum(state.size + len(change.path) for state in change.states)
        if size <= remaining_bytes and all(
            state.size <= _MAX_FILE_BYTES for state in change.states
        ):
            selected_changes.append(change)
            remaining_bytes -= size
    return selected_changes


def _compute_diff(
    snapshot: WorkspaceSnapshot, changes: list[FileChange], git: GitClient
) -> tuple[str, int]:
    """Commit both states to a temporary repository, and return their diff and its full size."""
    repository = git.scratch_directory / f"patch-{os.urandom(8).hex()}"
    for name in ("objects", "refs", "info"):
        (repository / name).mkdir(parents=True)
    (repository / "HEAD").write_text("ref: refs/heads/before\n")
    (repository / "config").write_text(_TEMPORARY_REPOSITORY_CONFIG)
    run_git = partial(git.run_command, cwd=repository, env=_TEMPORARY_REPOSITORY_ENVIRONMENT)
    run_git("fast-import", "--quiet", stdin=_build_fast_import_stream(snapshot, changes))

    def compute_file_diffs() -> tuple[list[bytes], int]:
        arguments = ("diff-tree", "--patch", "--binary", "--no-renames", "before", "after")
        output, size = run_git(*arguments, max_output_bytes=_MAX_PATCH_BYTES)
        diffs = _FILE_DIFF_START_PATTERN.split(output)
        return diffs[:-1] if size > len(output) else diffs, size  # drops a truncated diff

    diffs, size = compute_file_diffs()
    if not all(map(_is_utf8, diffs)):
        # JSON cannot represent text in another encoding, but can represent Git's binary form.
        (repository / "info" / "attributes").write_text("* binary\n")
        binary_diffs = {_get_header(diff): diff for diff in compute_file_diffs()[0]}
        for index, diff in enumerate(diffs):
            diffs[index] = diff if _is_utf8(diff) else binary_diffs.get(_get_header(diff), b"")
    return b"".join(diffs).decode(), size


def _build_fast_import_stream(snapshot: WorkspaceSnapshot, changes: list[FileChange]) -> bytes:
    """Return the input for `git fast-import` that creates the branches `before` and `after`."""
    stream = bytearray()
    readers = {"before": snapshot.read_original_content, "after": snapshot.read_current_content}
    for branch, read_content in readers.items():
        stream += f"commit refs/heads/{branch}\ncommitter evalfleet <> 0 +0000\ndata 0\n".encode()
        for change in changes:
            state = change.before if branch == "before" else change.after
            if state and state.is_in_patch:
                octal_path = b"".join(b"\\%03o" % byte for byte in os.fsencode(change.path))
                stream += b'M %o inline "%b"\ndata %d\n' % (state.git_mode, octal_path, state.size)
                stream += read_content(change.path, state) + b"\n"
    return bytes(stream)


def _get_header(diff: bytes) -> bytes:
    return diff.partition(b"\nindex ")[0]


def _is_utf8(data: bytes) -> bool:
    return data.decode(errors="ignore").encode() == data
