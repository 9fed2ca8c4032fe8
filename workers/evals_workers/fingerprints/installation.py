"""evalfleet's own code: the modules that a built-in uses, and the libraries that those import."""

import os
import re
import sys
from collections.abc import Iterator
from functools import cache
from hashlib import sha256

import evals_core
import evals_workers
from evals_workers.module_loader.distributions import Distribution, find_distribution
from evals_workers.module_loader.files import HashedFile
from evals_workers.module_loader.sources import ModuleSource, find_module_path

# evalfleet's source is formatted, so this finds its imports in a fraction of a parser's time.
_IMPORT_PATTERN = re.compile(rb"\n *(?:import ([\w.]+)|from ([\w.]+) import (\([^)]*|[^\n#]*))")
_DIRECTORIES_BY_PACKAGE = {
    package.__name__: package.__path__[0] for package in (evals_core, evals_workers)
}
# A sandbox imports these from disk, in another interpreter.
_SANDBOXED_PACKAGES = ("evals_workers.sandbox.guest", "evals_workers.timing.sandboxed")
# The packages whose modules are loaded by name, and the module or package that loads each.
_IMPORTERS_BY_PACKAGE = {
    "evals_workers.builtins": "evals_workers.registry",
    **{package: package.rpartition(".")[0] for package in _SANDBOXED_PACKAGES},
}


class BuiltinCode:
    """The modules `root_names` with all that they import, as this process first read them.

    Attributes:
        sources: evalfleet's modules among them, by name.
        digest: A digest of `sources`.
        distributions: The installed third-party distributions among them.
        sandboxed_files: The files of `sources` that are read from disk for each call.
    """

    def __init__(self, root_names: frozenset[str]) -> None:
        self.sources: dict[str, ModuleSource] = {}
        names, pending = set[str](), set(root_names)
        while pending:
            names.add(name := pending.pop())
            if source := _read_module(name):
                self.sources[name] = source
                pending |= _list_imports(source) - names
        entries = sorted(f"{name} {source.digest}" for name, source in self.sources.items())
        self.digest = sha256("\n".join(entries).encode()).hexdigest()
        packages = {name.partition(".")[0] for name in names} - _DIRECTORIES_BY_PACKAGE.keys()
        libraries = map(_find_package_distribution, packages - sys.stdlib_module_names)
        self.distributions = list(filter(None, libraries))
        self.sandboxed_files = [
            HashedFile(source.path, source.path.parent)
            for name, source in self.sources.items()
            if name.startswith(_SANDBOXED_PACKAGES)
        ]


get_builtin_code = cache(BuiltinCode)


def _get_base_path(name: str) -> str | None:
    """Return the path of an evalfleet module without its suffix, or None for any other module."""
    package, *segments = name.split(".")
    directory = _DIRECTORIES_BY_PACKAGE.get(package)
    return directory and "/".join([directory, *segments])


@cache
def _read_module(name: str) -> ModuleSource | None:
    if base_path := _get_base_path(name):
        for ending in ".py", "/__init__.py":
            if os.access(base_path + ending, os.R_OK):
                return ModuleSource(name, base_path + ending)
    return None


@cache
def _list_imports(source: ModuleSource) -> frozenset[str]:
    names = set()
    for module, base, members in _IMPORT_PATTERN.findall(source.content):
        names.add(base_name := (module or base).decode())
        if (base_source := _read_module(base_name)) and base_source.is_package:
            names.update(f"{base_name}.{word}" for word in re.findall(r"\w+", members.decode()))
    for package, importer in _IMPORTERS_BY_PACKAGE.items():
        if source.name.startswith(importer):
            names.update(_iter_submodules(package))
    return frozenset(names)


def _iter_submodules(package: str) -> Iterator[str]:
    for entry in list(os.scandir(_get_base_path(package))):
        if entry.name.endswith(".py"):
            yield f"{package}.{entry.name.removesuffix('.py')}".removesuffix(".__init__")


@cache
def _find_package_distribution(package: str) -> Distribution | None:
    path = find_module_path(package)
    return find_distribution(package, path) if path else None
