"""The sources of the user's modules as they were read, and the imports that connect them."""

import ast
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from importlib.machinery import PathFinder
from importlib.util import find_spec, resolve_name
from io import FileIO
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

from evals_core.text import EVALFLEET_PACKAGES
from evals_workers.module_loader.data_files import (
    DataFile,
    find_literal_reads,
    iter_import_time_nodes,
)
from evals_workers.module_loader.distributions import (
    Distribution,
    find_distribution,
    is_standard_library_path,
)
from evals_workers.module_loader.files import hash_source


class ModuleSource:
    """The content that the file of the module `name` has now.

    Attributes:
        namespace: The module's globals, or an empty dictionary if it is not imported.
        spec: The module's `__spec__`, which `importlib.reload` replaces.
        observed_files: The files that its import read, or None if evalfleet did not import it.
    """

    def __init__(self, name: str, path: str | Path) -> None:
        # Every run reads dozens of sources, and pathlib would take longer than the reads.
        self.name, self._filename = name, path
        with FileIO(path) as file:
            self.content = file.readall()
        self.digest = hash_source(self.content)
        self.namespace: dict[str, Any] = {}
        self.spec: object = None
        self.observed_files: list[DataFile] | None = None

    @cached_property
    def path(self) -> Path:
        return Path(self._filename)

    @property
    def is_package(self) -> bool:
        return str(self._filename).rpartition("/")[2].startswith("__init__.")

    @property
    def is_python(self) -> bool:
        """False for a compiled extension."""
        return self.path.suffix == ".py"

    @property
    def data_files(self) -> list[DataFile]:
        return [*self.literal_files, *(self.observed_files or ())]

    @cached_property
    def code(self) -> CodeType:
        return compile(self.content, str(self.path), "exec", dont_inherit=True)

    @cached_property
    def tree(self) -> ast.Module:
        """The syntax tree. It is empty if the source is invalid, which its import will report."""
        with suppress(SyntaxError, RecursionError):
            return ast.parse(self.content if self.is_python else b"")
        return ast.Module([], [])

    @cached_property
    def literal_files(self) -> list[DataFile]:
        if not any(word in self.content for word in (b"open", b"load", b"read_")):
            return []
        return find_literal_reads(self.tree, {"__name__": self.name, "__file__": str(self.path)})

    @cached_property
    def imports(self) -> dict[str, bool]:
        """For each name that may be a module that it imports, whether its own import does so."""
        import_time_nodes, imports = set(iter_import_time_nodes(self.tree)), dict[str, bool]()
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Import | ast.ImportFrom | ast.Call):
                for name in self.list_imported_names(node):
                    for parent_name in _iter_name_prefixes(name):
                        imports[parent_name] = imports.get(parent_name) or node in import_time_nodes
        return imports

    def list_imported_names(self, node: ast.AST) -> list[str]:
        """Return the absolute names that `node` imports, by a statement or by `import_module`."""
        match node:
            case ast.Import(aliases):
                return [alias.name for alias in aliases]
            case ast.ImportFrom(module, aliases, level):
                base_name = self._resolve_name("." * level + (module or ""))
                return [f"{base_name}.{alias.name}" for alias in aliases]
            case ast.Call(
                ast.Name("import_module" | "__import__") | ast.Attribute(attr="import_module"),
                [argument, *_],
            ):
                match argument:
                    case ast.Constant(str(name)):
                        return [self._resolve_name(name)]
                    case ast.JoinedStr([ast.Constant(str(prefix)), *_]) | ast.BinOp(
                        ast.Constant(str(prefix))
                    ):
                        return _list_modules_with_prefix(self._resolve_name(prefix))
        return []

    def has_changed(self) -> bool:
        try:
            return self.path.read_bytes() != self.content
        except OSError:
            return True

    def find_changed_data_file(self) -> Path | None:
        return next((file.path for _, file in self.data_files if file.has_changed()), None)

    def _resolve_name(self, name: str) -> str:
        package = self.name if self.is_package else self.name.rpartition(".")[0]
        with suppress(ImportError):  # the import fails if it is ever executed
            return resolve_name(name, self.namespace.get("__package__") or package)
        return ""


class ModuleGraph(NamedTuple):
    """The user's modules that some root modules import, and the libraries that those import.

    `eager_names` are the modules that are imported together with the roots. `distributions` has,
    for each, whether any of its modules is loaded.
    """

    sources: dict[str, ModuleSource]
    eager_names: set[str]
    distributions: dict[Distribution, bool]
    evalfleet_names: set[str]


class SourceIndex:
    """One version of each of the user's modules, by name.

    While it `is_live`, an entry follows a module that is reloaded, and the file of one that is not
    imported yet. A loaded module's entry never follows its file.
    """

    def __init__(self) -> None:
        self.sources: dict[str, ModuleSource] = {}
        self.is_live = True

    def find_source(self, name: str, root_package: str = "") -> ModuleSource | None:
        """Return the source of the module `name`, unless it is missing or belongs to a library.

        `root_package` is the top-level package that defines the scorer or target.
        """
        source = self._find_origin(name, root_package)
        return source if isinstance(source, ModuleSource) else None

    def collect_graph(self, root_names: Iterable[str], root_package: str = "") -> ModuleGraph:
        """Return the modules `root_names` with all that they import, also inside functions."""
        graph, visited = ModuleGraph({}, set(), {}, set()), set[tuple[str, bool]]()
        pending = [(prefix, True) for name in root_names for prefix in _iter_name_prefixes(name)]
        while pending:
            name, is_eager = entry = pending.pop()
            if entry in visited:
                continue
            visited.add(entry)
            if name.partition(".")[0] in EVALFLEET_PACKAGES:
                graph.evalfleet_names.add(name)
            elif isinstance(origin := self._find_origin(name, root_package), Distribution):
                graph.distributions[origin] = name.partition(".")[0] in sys.modules
            elif origin:
                graph.sources[name] = origin
                graph.eager_names.update([name] if is_eager else [])
                pending += [(other, is_eager and flag) for other, flag in origin.imports.items()]
        return graph

    def _find_origin(self, name: str, root_package: str) -> ModuleSource | Distribution | None:
        package, source = name.partition(".")[0], self.sources.get(name)
        is_fixed = source is not None and not self.is_live
        path = source.path if source and is_fixed else find_module_path(name)
        if not path or package in EVALFLEET_PACKAGES or is_standard_library_path(str(path)):
            return None
        distribution = find_distribution(name, path)
        if distribution and not distribution.is_user_code(package == root_package):
            return distribution
        return source if is_fixed else self._update_source(name, path)

    def _update_source(self, name: str, path: Path) -> ModuleSource | None:
        namespace = getattr(sys.modules.get(name), "__dict__", {})
        source, spec = self.sources.get(name), namespace.get("__spec__")
        if source and source.path == path and namespace:
            is_current = source.namespace is namespace and source.spec is spec
        elif source and source.path == path:
            is_current = not (source.has_changed() or source.find_changed_data_file())
        else:
            is_current = False
        if not is_current:
            if not path.is_file():
                return None
            source = self.sources[name] = ModuleSource(name, path)
            source.namespace, source.spec = namespace, spec
        return source


def find_module_path(name: str) -> Path | None:
    """Locate a module's file without executing anything, since it may be imported only lazily."""
    filename, _ = _locate_module(name)
    return Path(filename).absolute() if isinstance(filename, str) else None


def _locate_module(name: str) -> tuple[object, list[str]]:
    """Return the module's file name, and the directories of its submodules."""
    if name in sys.modules:
        namespace = getattr(sys.modules[name], "__dict__", {})
        return namespace.get("__file__"), list(namespace.get("__path__") or ())
    parent_name, _, last_name = name.rpartition(".")
    if not parent_name:
        spec = find_spec(name) if name else None
    elif directories := _locate_module(parent_name)[1]:
        spec = PathFinder.find_spec(last_name, directories)
    else:
        spec = None
    if spec is None:
        return None, []
    return spec.origin if spec.has_location else None, list(spec.submodule_search_locations or ())


def _list_modules_with_prefix(prefix: str) -> list[str]:
    """Return the modules that a computed name such as `f"rules.{name}"` may import."""
    import pkgutil  # start-up time

    package = prefix.rpartition(".")[0]
    modules = pkgutil.iter_modules(_locate_module(package)[1], f"{package}.") if package else ()
    return [module.name for module in modules if module.name.startswith(prefix)]


def _iter_name_prefixes(name: str) -> Iterator[str]:
    """Yield `a.b.c`, `a.b` and `a`, since importing a module imports its parent packages."""
    while name:
        yield name
        name = name.rpartition(".")[0]
