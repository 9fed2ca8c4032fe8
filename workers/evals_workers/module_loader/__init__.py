"""`ModuleLoader`, which imports users' modules from the same source that was hashed."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module, invalidate_caches
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from evals_core.errors import StopRun
from evals_workers.module_loader.data_files import ReadRecorder
from evals_workers.module_loader.sources import ModuleSource, SourceIndex

# The global in which an unloaded module keeps its index, for the functions that outlive it.
_INDEX_GLOBAL = "__evalfleet_sources__"


class _PinnedSourceLoader(SourceFileLoader):
    """Executes the content of `source`, whatever its file and its bytecode cache contain now."""

    def __init__(self, source: ModuleSource) -> None:
        super().__init__(source.name, str(source.path))
        self._source = source

    def get_code(self, fullname: str) -> CodeType:
        return self._source.code

    def exec_module(self, module: ModuleType) -> None:
        source = self._source
        if path := source.find_changed_data_file():
            raise StopRun(describe_changed_file(path))
        source.namespace, source.spec = vars(module), module.__spec__
        super().exec_module(module)


class _PinnedSourceFinder:
    """An entry of `sys.meta_path` that imports the modules in `sources` from their content."""

    def __init__(self) -> None:
        self.sources: dict[str, ModuleSource] = {}
        self.evalfleet_sources: dict[str, ModuleSource] = {}

    def install(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        source = self.sources.get(name) or self.evalfleet_sources.get(name)
        if source is None or target is not None or not source.is_python:
            return None
        if name in self.evalfleet_sources and not source.has_changed():
            return None  # its bytecode cache is faster
        return spec_from_file_location(name, source.path, loader=_PinnedSourceLoader(source))


class ModuleLoader:
    """The only code that edits `sys.path`, `sys.meta_path` and `sys.modules`.

    Attributes:
        index: The sources of the modules that are loaded now, and of those that they may import.
    """

    def __init__(self) -> None:
        self.index = SourceIndex()
        self._directories_by_module: dict[str, Path] = {}
        self._finder = _PinnedSourceFinder()
        self._inherited_modules: list[ModuleType | None] = []

    def import_module(self, name: str, directory: Path) -> ModuleType:
        """Import the module `name`, searching `directory` first, and record what it reads.

        `directory` stays on `sys.path`, because the module may import its siblings lazily.
        """
        if str(directory) in sys.path:
            sys.path.remove(str(directory))
        sys.path.insert(0, str(directory))
        if not self.index.is_live:
            return import_module(name)
        package, loaded_names = name.partition(".")[0], set(sys.modules)
        sources = self.index.collect_graph([name], package).sources
        recorder = ReadRecorder(directory, sources)
        try:
            with self._pin_temporarily(sources), recorder.record_reads():
                return import_module(name)
        finally:
            if name not in loaded_names:  # it may have extended `sys.path`
                sources = self.index.collect_graph([name], package).sources
            for module_name in sources.keys() - {"__main__"}:
                self._directories_by_module.setdefault(module_name, directory)
                if module_name in sys.modules and module_name not in loaded_names:
                    sources[module_name].observed_files = recorder.list_files(module_name)

    def get_index(self, namespace: Mapping[str, Any]) -> SourceIndex:
        """Return the index that has the source of the module whose globals are `namespace`."""
        index: SourceIndex = namespace.get(_INDEX_GLOBAL, self.index)
        return index

    def _pin_sources(self, sources: Mapping[str, ModuleSource]) -> None:
        """Make every later import of one of `sources` in this process execute that content."""
        self._finder.install()
        self._finder.sources |= sources

    def pin_builtin_sources(self, sources: Mapping[str, ModuleSource]) -> None:
        """Pin evalfleet's own `sources`, which an upgrade may replace under a running process."""
        self._finder.install()
        self._finder.evalfleet_sources |= sources

    def activate_sources(self, sources: Mapping[str, ModuleSource]) -> None:
        """Pin `sources`, and unload each module that has the name of one but is another's.

        A worker that serves several directories may have two modules of one name.
        """
        if sources.items() <= self._finder.sources.items():
            return
        self._pin_sources(sources)
        for name in sources.keys() & sys.modules.keys():
            filename = getattr(sys.modules[name], "__file__", None)
            if filename and Path(filename).resolve() != sources[name].path.resolve():
                self._inherited_modules.append(sys.modules.pop(name))

    def unload_stale_modules(self, directory: Path) -> None:
        """Unload all the user's modules if any was edited or is shadowed by one in `directory`."""
        invalidate_caches()
        names = self._directories_by_module
        if not (self.index.is_live and any(self._is_stale(name, directory) for name in names)):
            return
        old_index, self.index = self.index, SourceIndex()
        old_index.is_live = False
        for name, source in old_index.sources.items():
            if name in names:
                source.namespace[_INDEX_GLOBAL] = old_index
                sys.modules.pop(name, None)
            else:
                self.index.sources[name] = source
        names.clear()
        self._finder.sources.clear()

    def unload_for_reimport(self) -> None:
        """In a forked process, unload the user's modules and pin the sources that were hashed.

        The unloaded modules stay referenced, so that no finalizer closes a resource of the parent.
        """
        self.index.is_live = False
        self._pin_sources(self.index.sources)
        for name in self._directories_by_module:
            if self.index.sources[name].is_python:
                self._inherited_modules.append(sys.modules.pop(name, None))

    @contextmanager
    def _pin_temporarily(self, sources: Mapping[str, ModuleSource]) -> Iterator[None]:
        previous_sources = dict(self._finder.sources)
        self._pin_sources(sources)
        # Bytecode is validated by the source's size and mtime in seconds, so it can be stale.
        previous_setting, sys.dont_write_bytecode = sys.dont_write_bytecode, True
        try:
            yield
        finally:
            self._finder.sources, sys.dont_write_bytecode = previous_sources, previous_setting

    def _is_stale(self, name: str, directory: Path) -> bool:
        is_from_other_directory = self._directories_by_module[name] != directory
        if is_from_other_directory and PathFinder.find_spec(name.split(".")[0], [str(directory)]):
            return True
        source = self.index.sources[name]
        return source.has_changed() or source.find_changed_data_file() is not None


MODULE_LOADER = ModuleLoader()
"""The process's only loader, since `sys.path` and `sys.modules` are process-wide."""


def describe_changed_file(path: Path) -> str:
    return (
        f"{path} is part of the code, and has changed since this process loaded it. Restore it, "
        "or restart the worker and start a new run."
    )
