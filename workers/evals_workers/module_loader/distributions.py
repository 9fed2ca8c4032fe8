"""Installed distributions: which one contains a module, and whether it is the user's own."""

import os
import re
import site
import sysconfig
from collections.abc import Iterable
from functools import cache, cached_property
from pathlib import Path

# A larger distribution is identified by its version, because parsing it would take seconds.
_MAX_USER_MODULE_COUNT = 1000
_REQUIREMENT_PATTERN = re.compile(r"\nRequires-Dist: ([\w.-]+)(?![^\n]*\bextra\b)")


class Distribution:
    """The distribution whose metadata is in `root`, in a directory such as `numpy-2.3.1.dist-info`.

    It reads those files itself, because importing `importlib.metadata` would slow every start-up.
    """

    def __init__(self, root: Path, directory_name: str) -> None:
        self._root, self._directory_name = root, directory_name
        name, _, version = directory_name.rpartition(".")[0].partition("-")
        self.name, self.version = _normalize_name(name), version

    @property
    def metadata_path(self) -> Path:
        """The file that an upgrade removes."""
        return self._root / self._directory_name / "METADATA"

    def contains_module(self, relative_path: str) -> bool:
        if self._directory_name.endswith(".egg-info"):  # it lists packages, not files
            package = relative_path.partition("/")[0].removesuffix(".py")
            return package in self._read_metadata("top_level.txt").split()
        return f"\n{relative_path}," in self._record

    def is_user_code(self, defines_callable: bool) -> bool:
        """Return whether it defines the scorer or target, or was installed from a path or URL."""
        is_user_code = defines_callable or self._is_direct_installation
        return is_user_code and self._record.count(".py,") <= _MAX_USER_MODULE_COUNT

    @cached_property
    def requirements(self) -> list[Distribution]:
        """The distributions in the same directory that this one requires, without its extras."""
        names = _REQUIREMENT_PATTERN.findall(self._read_metadata("METADATA"))
        installed = _list_distributions(self._root)
        return [installed[name] for name in map(_normalize_name, names) if name in installed]

    @cached_property
    def _record(self) -> str:
        return "\n" + self._read_metadata("RECORD")

    @cached_property
    def _is_direct_installation(self) -> bool:
        # conda's packages retain the path from which their maintainers built them.
        has_url = bool(self._read_metadata("direct_url.json"))
        return has_url and self._read_metadata("INSTALLER").strip() != "conda"

    def _read_metadata(self, filename: str) -> str:
        path = self._root / self._directory_name / filename
        return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""


def find_distribution(module_name: str, path: Path) -> Distribution | None:
    """Return the distribution that installed the module `module_name` at `path`, if any did."""
    depth = module_name.count(".") + path.name.startswith("__init__.")
    root = path.parents[min(depth, len(path.parents) - 1)]
    if not (installed := _list_distributions(root).values()):
        return None
    relative_path = path.relative_to(root).as_posix()
    package = _normalize_name(module_name.partition(".")[0])
    candidates = sorted(installed, key=lambda entry: package not in entry.name)
    return next((entry for entry in candidates if entry.contains_module(relative_path)), None)


def collect_versions(distributions: Iterable[Distribution]) -> dict[str, str]:
    """Return the versions of `distributions` and of all that they require, by name."""
    versions, pending = {}, list(distributions)
    while pending:
        if (distribution := pending.pop()).name not in versions:
            versions[distribution.name] = distribution.version
            pending += distribution.requirements
    return dict(sorted(versions.items()))


def is_library_path(path: str) -> bool:
    """Return whether `path` is in the standard library or in a `site-packages` directory."""
    return path.startswith(_get_library_directories())


def is_standard_library_path(path: str) -> bool:
    standard_directory, *site_directories = _get_library_directories()
    is_site_path = path.startswith(tuple(site_directories)) or "/site-packages/" in path
    return path.startswith(standard_directory) and not is_site_path


@cache
def _get_library_directories() -> tuple[str, ...]:
    directories = sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()
    return tuple(directory + os.sep for directory in directories)


def _list_distributions(root: Path) -> dict[str, Distribution]:
    return _scan_directory(root, root.stat().st_mtime_ns) if root.is_dir() else {}


@cache
def _scan_directory(root: Path, modification_time: int) -> dict[str, Distribution]:
    """`modification_time` is only a key of the cache: an installation changes it."""
    # Outside a library directory, an `.egg-info` is a by-product of building the user's project.
    suffixes = (".dist-info", ".egg-info") if is_library_path(f"{root}/") else (".dist-info",)
    names = sorted(entry.name for entry in os.scandir(root))
    distributions = (Distribution(root, name) for name in names if name.endswith(suffixes))
    return {distribution.name: distribution for distribution in distributions}


def _normalize_name(name: str) -> str:
    return name.lower().replace("_", "-").replace(".", "-")
