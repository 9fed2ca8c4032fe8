"""The logic of a user's scorer or target: its function, and the user's code that it references.

A value that a module binds at its top level is described by the statements that define it, never
by what they evaluate to, so that the environment has no effect. Only a value that has no such
statement, such as a closure made inside a function, is described by its content.
"""

import ast
import inspect
import os
import re
import sys
from collections import defaultdict, deque
from collections.abc import Buffer, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cached_property, lru_cache, partial
from itertools import islice
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from evals_core.declaration import Declaration
from evals_core.text import EVALFLEET_PACKAGES
from evals_workers.fingerprints.syntax import (
    CanonicalCode,
    Definition,
    DottedName,
    ModuleOutline,
    format_constant,
    list_modified_names,
)
from evals_workers.module_loader.distributions import is_library_path
from evals_workers.module_loader.files import hash_source
from evals_workers.module_loader.sources import ModuleSource, SourceIndex

_COLLECTIONS = (list, tuple, set, frozenset, deque)
_SCALARS = (int, float, complex, bytes, range, re.Pattern, PurePath)
_VALUE_MODULES = ("datetime", "decimal", "fractions")
_MAX_VALUE_DEPTH = 12
_MAX_REGISTRY_SIZE = 1000
# A shorter string, such as "1", may equal an environment variable by chance.
_MIN_ENVIRONMENT_VALUE_LENGTH = 8

_Bindings = dict[int, list[tuple[str, str]]]

_get_outline = lru_cache(maxsize=1024)(ModuleOutline)


class FunctionLogic:
    """The logic of `function`, whose modules are in `index`.

    Attributes:
        parts: The canonical text of each piece, in the order of their first reference.
        bytecode: The parts that stand for functions without a file, as in a notebook.
        strings: The string constants among them.
        module_names: The modules in which a walk of the imports must start to reach them all.
    """

    def __init__(self, function: object, index: SourceIndex, root_package: str) -> None:
        self.parts: list[str] = []
        self.bytecode: list[str] = []
        self.strings: set[str] = set()
        self.module_names: set[str] = set()
        self._find_source = lru_cache(None)(partial(index.find_source, root_package=root_package))
        self._index = index
        self._visited: set[object] = set()
        self._pending: deque[tuple[ModuleSource, DottedName]] = deque()
        self.parts.append(self._describe_value(function, ()))
        while self._pending:
            self._add_global(*self._pending.popleft())

    def _visit(self, key: object) -> bool:
        """Return whether this is the first visit of `key`."""
        is_new = key not in self._visited
        self._visited.add(key)
        return is_new

    def _add_global(self, source: ModuleSource, name: DottedName) -> None:
        """Add what defines the global `name[0]` of `source` or, if `name` is empty, all of them."""
        if not self._visit((source, name)):
            return
        outline = _get_outline(source)
        if not source.is_python:
            self.parts.append(source.digest)
        if name in ((), ("globals",), ("eval",)):
            all_names = sorted({*outline.definitions, *outline.imports})
            self._pending += [(source, (other,)) for other in all_names]
            return
        origins = outline.imports.get(name[0], [])
        is_user_code = [self._add_import((*origin.split("."), *name[1:])) for origin in origins]
        self.parts += [f"{name[0]}={origin.rpartition('.')[2]}" for origin in origins]
        # A call such as `logging.basicConfig()` is not part of the logic of what uses `logging`.
        if not origins or any(is_user_code) or outline.is_assigned(name[0]):
            for definition in outline.definitions.get(name[0], ()):
                self._add_definition(definition, outline)
        if not origins and name[0] not in outline.definitions:
            star_sources = filter(None, map(self._find_source, outline.imports.get("*", ())))
            self._pending += [(star_source, name) for star_source in star_sources]
        elif not origins:
            self._add_registered_functions(source, name[0])

    def _add_import(self, name: DottedName) -> bool:
        """Add what the absolute `name` refers to. Return whether that is in the user's code."""
        for length in range(len(name), 0, -1):
            if source := self._find_source(".".join(name[:length])):
                self._pending.append((source, name[length:]))
                # A package may bind the name of its submodule to something else.
                if length > 1 and (parent := self._find_source(".".join(name[: length - 1]))):
                    self._pending.append((parent, name[length - 1 :]))
                return True
        self.parts.append(".".join(name))
        return False

    def _add_definition(self, definition: Definition, outline: ModuleOutline) -> None:
        if not self._visit(definition):
            return
        try:
            self._add_code(CanonicalCode.from_definition(definition, outline), outline.source)
        except RecursionError:  # an expression of hundreds of operands
            self.parts.append(outline.source.digest)
        data_files = outline.source.data_files
        digests = {file.digest for line, file in data_files if definition.contains_line(line)}
        self.parts += sorted(digests)

    def _add_code(self, code: CanonicalCode, source: ModuleSource) -> None:
        self.parts.append(code.text)
        self.strings |= code.strings
        self._pending += [(source, name) for name in code.global_names]
        for name in code.imported_names:
            self._add_import(name)

    def _add_registered_functions(self, source: ModuleSource, name: str) -> None:
        """Add the functions and classes that other modules have put in a global collection."""
        value = source.namespace.get(name)
        members = value.values() if isinstance(value, dict) else value
        if isinstance(value, (dict, *_COLLECTIONS)):
            members = islice(members or (), _MAX_REGISTRY_SIZE)
            functions = [member for member in members if isinstance(member, FunctionType | type)]
            for module_name, qualname in sorted(
                (item.__module__, item.__qualname__) for item in functions
            ):
                if module_name != source.name and (other := self._find_source(module_name)):
                    self._pending.append((other, (qualname.partition(".")[0],)))

    def _describe_value(self, value: Any, ancestors: tuple[int, ...]) -> str:
        """Return the canonical text of `value`, and add the code that it refers to."""
        if id(value) in ancestors or len(ancestors) > _MAX_VALUE_DEPTH:
            return "..."
        describe = partial(self._describe_value, ancestors=(*ancestors, id(value)))
        match value:
            case Enum():
                return f"{describe(type(value))}.{value.name}"
            case str():
                self.strings.add(value)
                return "environment" if value in self._environment_values else ascii(value)
            case Declaration():
                return f"{describe(value.function)}{describe(value.config)}"
            case ModuleType():
                self._add_import(tuple(value.__name__.split(".")))
                return "module"
        if value is None or isinstance(value, _SCALARS):
            return _describe_scalar(value)
        if isinstance(value, set | frozenset):
            return f"{{{','.join(sorted(map(describe, value)))}}}"
        if isinstance(value, (dict, *_COLLECTIONS)):
            members = value.items() if isinstance(value, dict) else value
            return f"[{','.join(map(describe, members))}]"
        if binding := self._find_binding(value):
            self.module_names.add(binding[0].name)
            self._pending.append((binding[0], (binding[1],)))
            return "global"
        return self._describe_object(value, describe)

    def _describe_object(self, value: Any, describe: partial[str]) -> str:
        """Describe a function, class or instance that no top-level statement defines."""
        if isinstance(value, partial):
            return describe([value.func, value.args, value.keywords])
        if isinstance(value, MethodType):
            return describe([value.__func__, value.__self__])
        if isinstance(value, staticmethod | classmethod | property):
            return describe(value.fget if isinstance(value, property) else value.__func__)
        if isinstance(value, FunctionType) and not self._is_library(
            value.__globals__.get("__name__")
        ):
            return self._describe_function(value, describe)
        if wrapped := inspect.getattr_static(value, "__wrapped__", None):
            return describe(wrapped)
        if isinstance(value, type) and not self._is_library(value.__module__):
            members = {name: member for name, member in vars(value).items() if _is_logic(name)}
            return describe([value.__bases__, members])
        if isinstance(value, type) or inspect.isroutine(value):
            return str(getattr(value, "__qualname__", ""))
        if self._is_library(type(value).__module__):
            return _describe_library_object(value)
        return describe([type(value), self._get_constant_attributes(value)])

    def _describe_function(self, function: FunctionType, describe: partial[str]) -> str:
        code, (source, nodes) = function.__code__, self._find_function_nodes(function)
        variables: dict[str, Any] = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # the variable is not assigned yet
                variables[name] = cell.cell_contents
        if source and nodes:
            self.module_names.add(source.name)
            self._add_code(CanonicalCode(nodes, _get_outline(source), code.co_freevars), source)
            # A variable that the function modifies, such as a counter, is state and not logic.
            for name, *_ in set().union(*map(list_modified_names, nodes)):
                variables.pop(name, None)
        else:
            self.bytecode.append(ascii(_normalize_bytecode(code)))
            self.parts.append(self.bytecode[-1])
            names = sorted(set(_iter_bytecode_names(code)) & function.__globals__.keys())
            variables |= {name: function.__globals__[name] for name in names}
        return describe([variables, function.__defaults__, function.__kwdefaults__])

    def _get_constant_attributes(self, instance: object) -> dict[str, Any]:
        """Return the attributes of `instance` that only its constructor sets."""
        state = object.__getstate__(instance)
        parts = state if isinstance(state, tuple) else [state]  # a pair if it has `__slots__`
        attributes = {name: part[name] for part in parts if isinstance(part, dict) for name in part}
        state_names = set()
        for owner in type(instance).__mro__:
            for name, member in vars(owner).items():
                if isinstance(member, cached_property):
                    state_names.add(name)
                elif isinstance(member, FunctionType) and not name.endswith("init__"):
                    for node in self._find_function_nodes(member)[1]:
                        state_names.update(*(path[1:2] for path in list_modified_names(node)))
        return {name: value for name, value in attributes.items() if name not in state_names}

    def _find_function_nodes(
        self, function: FunctionType
    ) -> tuple[ModuleSource | None, list[ast.AST]]:
        """Return the function's source and its node. Lambdas on one line are returned together."""
        source, code = (
            self._find_source(function.__globals__.get("__name__", "")),
            function.__code__,
        )
        if not source or source.path != Path(code.co_filename).absolute():
            return None, []
        return source, _build_function_index(source).get((code.co_name, code.co_firstlineno), [])

    def _find_binding(self, value: object) -> tuple[ModuleSource, str] | None:
        """Return the module of the user whose top level creates `value`, and the value's name."""
        module_name = value.__module__ if isinstance(value, FunctionType | type) else ""
        defining_source = self._find_source(module_name) if module_name else None
        local_bindings = _build_global_index(
            {module_name: defining_source.namespace} if defining_source else {}
        )
        return self._select_binding(local_bindings[id(value)]) or self._select_binding(
            self._bindings_by_id[id(value)]
        )

    def _select_binding(self, bindings: list[tuple[str, str]]) -> tuple[ModuleSource, str] | None:
        for module_name, name in bindings:
            if (source := self._find_source(module_name)) and _get_outline(source).is_assigned(
                name
            ):
                return source, name
        return None

    @cached_property
    def _bindings_by_id(self) -> _Bindings:
        """The globals of all the user's loaded modules, with those of `__main__` last."""
        namespaces = {name: source.namespace for name, source in self._index.sources.items()}
        for name, module in list(sys.modules.items()):
            namespace = vars(module) if type(module) is ModuleType else {}
            filename = namespace.get("__file__")
            is_evalfleet = name.startswith(EVALFLEET_PACKAGES)
            if isinstance(filename, str) and not (is_evalfleet or is_library_path(filename)):
                namespaces.setdefault(name, namespace)
        names = sorted(namespaces, key=lambda name: (name == "__main__", name))
        return _build_global_index({name: namespaces[name] for name in names})

    @cached_property
    def _environment_values(self) -> set[str]:
        values = os.environ.values()
        return {value for value in values if len(value) >= _MIN_ENVIRONMENT_VALUE_LENGTH}

    def _is_library(self, module_name: object) -> bool:
        """Return False for the user's modules, and for code without a file, as in a notebook."""
        module = sys.modules.get(str(module_name))
        has_origin = getattr(module, "__spec__", None) is not None
        return has_origin and not self._find_source(str(module_name))


@lru_cache(maxsize=1024)
def _build_function_index(source: ModuleSource) -> dict[tuple[str, int], list[ast.AST]]:
    """Return the nodes of the functions of `source`, by `co_name` and `co_firstlineno`."""
    nodes: dict[tuple[str, int], list[ast.AST]] = {}
    for node in ast.walk(source.tree):
        if isinstance(node, ast.Lambda):
            nodes.setdefault(("<lambda>", node.lineno), []).append(node)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            first_line = min(entry.lineno for entry in (node, *node.decorator_list))
            nodes.setdefault((node.name, first_line), []).append(node)
    return nodes


def _build_global_index(namespaces: Mapping[str, Mapping[str, Any]]) -> _Bindings:
    """Return the module and name of each global, by the id of its value or declared function."""
    bindings: _Bindings = defaultdict(list)
    for module_name, namespace in namespaces.items():
        for name, value in list(namespace.items()):
            is_declaration = issubclass(type(value), Declaration)
            bindings[id(value.function if is_declaration else value)].append((module_name, name))
    return bindings


def _describe_library_object(value: object) -> str:
    """Return the content of a plain value or an array, and the type's name for anything else."""
    if type(value).__module__ in _VALUE_MODULES:
        return str(value)
    if isinstance(value, Buffer):
        with suppress(ValueError, BufferError):  # it is closed, or its item type has no format
            view = memoryview(value)
            return hash_source(view.tobytes()) if view.format != "O" else "objects"
    return type(value).__qualname__


def _describe_scalar(value: Any) -> str:
    """Return the text of `value`, but not of a path, which depends on the machine."""
    match value:
        case PurePath():
            return "path"
        case re.Pattern():
            return f"pattern({value.pattern!a},{value.flags})"
    return format_constant(value)


def _is_logic(member_name: str) -> bool:
    """Return False for the attributes that Python itself adds to a class."""
    return member_name in ("__init__", "__call__") or not member_name.startswith(("__", "_abc"))


def _normalize_bytecode(code: Any) -> Any:
    """Return a value whose `repr` depends on neither line numbers nor the hash seed."""
    if isinstance(code, CodeType):
        constants = code.co_consts[bool(code.co_flags & inspect.CO_HAS_DOCSTRING) :]
        return code.co_code, code.co_names, list(map(_normalize_bytecode, constants))
    return sorted(map(repr, code)) if isinstance(code, frozenset) else code


def _iter_bytecode_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_bytecode_names(constant)
