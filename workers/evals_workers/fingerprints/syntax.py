"""The canonical text of Python code, and the top-level statements that define a module's names."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from evals_core.text import EVALFLEET_PACKAGES
from evals_workers.module_loader.data_files import is_main_guard
from evals_workers.module_loader.sources import ModuleSource

DottedName = tuple[str, ...]
# For each local name, the absolute names that it is imported from, if any.
_Scope = Mapping[str, list[str]]

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_DECLARATIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_IGNORED_FIELDS = frozenset({"ctx", "kind", "returns", "simple", "type_comment", "type_params"})
_BLOCK_FIELDS = ("body", "handlers", "cases", "orelse", "finalbody")
_MUTATING_METHODS = frozenset(
    [
        "add",
        "append",
        "appendleft",
        "clear",
        "discard",
        "extend",
        "insert",
        "pop",
        "popitem",
        "popleft",
        "put",
        "remove",
        "setdefault",
        "update",
        "write",
    ]
)


class Definition(NamedTuple):
    """A top-level statement, with the headers of the `if`, `for` or `with` blocks around it."""

    statement: ast.AST
    headers: tuple[ast.AST, ...] = ()

    def contains_line(self, line: int) -> bool:
        nodes = (node for root in (*self.headers, self.statement) for node in ast.walk(root))
        return any(getattr(node, "lineno", None) == line for node in nodes)


class ModuleOutline:
    """What defines each global name of `source`.

    Attributes:
        definitions: The statements that bind or modify each name, except imports.
        imports: The absolute names that each name is imported from. The key `*` has the modules
            from which everything is imported.
    """

    def __init__(self, source: ModuleSource) -> None:
        self.source = source
        self.definitions = defaultdict[str, list[Definition]](list)
        self.imports = defaultdict[str, list[str]](list)
        self._functions: dict[str, ast.AST] = {}
        self._add_block(source.tree.body, ())

    def is_assigned(self, name: str) -> bool:
        """Return whether a statement creates the value of `name`, and is not merely an alias."""
        return any(
            name in _list_bound_names(statement)
            and not (isinstance(statement, ast.Assign) and get_dotted_name(statement.value))
            for statement, _ in self.definitions.get(name, ())
        )

    def is_declaring_call(self, node: ast.AST) -> bool:
        """Return whether `node` is evalfleet's `scorer` or `target`, with or without options."""
        name = get_dotted_name(node.func if isinstance(node, ast.Call) else node)
        origins = self.imports.get(name[0], ()) if name else ()
        full_names = ([*origin.split("."), *name[1:]] for origin in origins)
        return any(
            parts[0] in EVALFLEET_PACKAGES and parts[-1] in ("scorer", "target")
            for parts in full_names
        )

    def _add_block(self, statements: Iterable[ast.AST], headers: tuple[ast.AST, ...]) -> None:
        for statement in statements:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                for name, origin in _iter_import_bindings(statement, self.source):
                    self.imports[name].append(origin)
            elif isinstance(statement, ast.If) and is_main_guard(statement):
                is_main = self.source.name == "__main__"
                self._add_block(statement.body if is_main else statement.orelse, headers)
            elif isinstance(statement, _DECLARATIONS) or not _get_blocks(statement):
                self._add_statement(statement, headers)
            else:
                blocks = _get_blocks(statement)
                nested = {node for block in blocks for node in block}
                new_headers = [
                    node for node in ast.iter_child_nodes(statement) if node not in nested
                ]
                for name in {name for node in new_headers for name in _list_bound_names(node)}:
                    self.definitions[name].append(Definition(ast.Pass(), (*headers, *new_headers)))
                for block in blocks:
                    self._add_block(block, (*headers, *new_headers))

    def _add_statement(self, statement: ast.AST, headers: tuple[ast.AST, ...]) -> None:
        names = _list_bound_names(statement)
        if isinstance(statement, _DECLARATIONS):
            self._functions[statement.name] = statement
            for decorator in statement.decorator_list:
                names |= self._list_affected_names(decorator) - self.imports.keys()
        elif isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
            names |= self._list_affected_names(statement.value)
        else:
            names |= {name[0] for name in list_modified_names(statement)}
        for name in names:
            self.definitions[name].append(Definition(statement, headers))

    def _list_affected_names(self, call: ast.expr) -> set[str]:
        """Return the globals that a call for its side effect, or a decorator, may modify."""
        called = call.func if isinstance(call, ast.Call) else call
        if not isinstance(called, ast.Name):
            return set(_get_root_name(called)[:1])
        if called.id not in self._functions:
            return set()
        arguments = call.args if isinstance(call, ast.Call) else []
        names = {argument.id for argument in arguments if isinstance(argument, ast.Name)}
        pending, visited = [called.id], set[str]()
        while pending:
            visited.add(function_name := pending.pop())
            function = self._functions[function_name]
            local_names = _build_scope(function, self.source).keys()
            names |= {name[0] for name in list_modified_names(function)} - local_names
            used_names = {node.id for node in ast.walk(function) if isinstance(node, ast.Name)}
            pending += used_names & self._functions.keys() - visited
        return names - self._functions.keys()


class CanonicalCode:
    """The text of `nodes`, without comments, docstrings, formatting and type hints.

    The text omits empty fields, so a Python version that adds a field to a node does not change it.

    Attributes:
        text: The canonical text.
        global_names: The globals that the code reads, each with the attributes read from it.
        imported_names: The absolute names that it reads through its own imports.
        strings: Its string literals.
    """

    def __init__(
        self, nodes: Sequence[ast.AST], outline: ModuleOutline, local_names: Iterable[str] = ()
    ) -> None:
        self.global_names: list[DottedName] = []
        self.imported_names: list[DottedName] = []
        self.strings: set[str] = set()
        self._outline = outline
        self.text = self._format(list(nodes), {name: [] for name in local_names})

    @classmethod
    def from_definition(cls, definition: Definition, outline: ModuleOutline) -> CanonicalCode:
        # Unrelated blocks often reuse a name such as the `file` of `with open(...) as file`.
        local_names = [name for node in definition.headers for name in _list_bound_names(node)]
        return cls([*definition.headers, definition.statement], outline, local_names)

    def _format(self, node: Any, scope: _Scope) -> str:
        if isinstance(node, list):
            return ",".join(filter(None, [self._format(item, scope) for item in node]))
        if not isinstance(node, ast.AST):
            return ascii(node)
        if name := get_dotted_name(node):
            return self._format_name(name, scope)
        match node:
            case ast.Constant(value):
                self.strings.update([value] if isinstance(value, str) else [])
                return format_constant(value)
            case ast.Pass() | ast.Expr(ast.Constant()) | ast.Import() | ast.ImportFrom():
                return ""
            case ast.AnnAssign(target, _, value) if "<class>" not in scope:
                return self._format(ast.Assign([target], value), scope) if value else ""
            case ast.Call(_, [function]) if self._outline.is_declaring_call(node):
                return self._format(function, scope)
            case ast.Call():
                modules = self._outline.source.list_imported_names(node)
                self.imported_names += [tuple(module.split(".")) for module in modules]
        return self._format_fields(node, scope)

    def _format_fields(self, node: ast.AST, scope: _Scope) -> str:
        fields = dict(ast.iter_fields(node))
        if isinstance(node, ast.arguments):
            # The annotation of a keyword-only parameter stays, since it converts an option's value.
            for field in "posonlyargs", "args":
                fields[field] = [argument.arg for argument in fields[field]]
            for field in "vararg", "kwarg":
                fields[field] = fields[field] and fields[field].arg
        if decorators := fields.get("decorator_list"):
            is_declaring_call = self._outline.is_declaring_call
            fields["decorator_list"] = [
                entry for entry in decorators if not is_declaring_call(entry)
            ]
        inner_scope, parts = self._enter_scope(node, scope), []
        for field, value in fields.items():
            if value is not None and field not in _IGNORED_FIELDS:
                is_inner = field == "body" or isinstance(node, _COMPREHENSIONS)
                if text := self._format(value, inner_scope if is_inner else scope):
                    parts.append(f"{field}=[{text}]")
        return f"{type(node).__name__}({' '.join(parts)})"

    def _format_name(self, name: DottedName, scope: _Scope) -> str:
        if name[0] not in scope:
            self.global_names.append(name)
        origins = scope.get(name[0], [])
        self.imported_names += [(*origin.split("."), *name[1:]) for origin in origins]
        return ".".join(name)

    def _enter_scope(self, node: ast.AST, scope: _Scope) -> _Scope:
        if isinstance(node, ast.ClassDef):
            return {**scope, "<class>": []}  # where annotations declare fields
        if isinstance(node, _FUNCTIONS):
            outer_scope = {name: scope[name] for name in scope if name != "<class>"}
            return outer_scope | _build_scope(node, self._outline.source)
        if isinstance(node, _COMPREHENSIONS):
            names = {name for loop in node.generators for name in _list_bound_names(loop.target)}
            # The first iterable is evaluated in the enclosing scope.
            self._format(node.generators[0].iter, scope)
            return {**scope, **{name: [] for name in names}}
        return scope


def format_constant(value: object) -> str:
    """Return `ascii(value)`, or hexadecimal for an integer, which has no limit on its digits."""
    return hex(value) if type(value) is int else ascii(value)


def get_dotted_name(node: ast.AST) -> DottedName:
    """Return `("a", "b")` for the expression `a.b`, and an empty tuple for any other kind."""
    if isinstance(node, ast.Attribute) and (parent := get_dotted_name(node.value)):
        return *parent, node.attr
    return (node.id,) if isinstance(node, ast.Name) else ()


def list_modified_names(root: ast.AST) -> set[DottedName]:
    """Return the names that code below `root` assigns into, mutates, or rebinds from outside."""
    names: set[DottedName] = set()
    for node in ast.walk(root):
        match node:
            case ast.Global(declared) | ast.Nonlocal(declared):
                names.update((name,) for name in declared)
            case ast.Attribute() | ast.Subscript() if not isinstance(node.ctx, ast.Load):
                names.add(_get_root_name(node))
            case ast.Call(ast.Attribute(receiver, method)) if method in _MUTATING_METHODS:
                names.add(_get_root_name(receiver))
    return names - {()}


def _get_root_name(node: ast.AST) -> DottedName:
    """Return the dotted name at the start of an expression such as `a.b[0].c`."""
    while not get_dotted_name(node) and isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return get_dotted_name(node)


def _get_blocks(statement: ast.AST) -> list[list[ast.AST]]:
    return [block for field in _BLOCK_FIELDS if (block := getattr(statement, field, None))]


def _iter_scope_nodes(roots: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yield `roots` and their descendants, without entering a nested scope."""
    pending = list(roots)
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, (*_FUNCTIONS, *_COMPREHENSIONS, ast.ClassDef)):
            pending += ast.iter_child_nodes(node)


def _list_bound_names(*roots: ast.AST) -> set[str]:
    names = set()
    for node in _iter_scope_nodes(roots):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, (*_DECLARATIONS, ast.ExceptHandler, ast.MatchAs)) and node.name:
            names.add(node.name)
        elif isinstance(node, ast.arg):
            names.add(node.arg)
    return names


def _build_scope(function: ast.AST, source: ModuleSource) -> dict[str, list[str]]:
    children = list(ast.iter_child_nodes(function))
    scope: dict[str, list[str]] = {name: [] for name in _list_bound_names(*children)}
    outer_names = set()
    for node in _iter_scope_nodes(children):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for name, origin in _iter_import_bindings(node, source):
                scope.setdefault(name, []).append(origin)
        elif isinstance(node, ast.Global):
            outer_names.update(node.names)
    return {name: origins for name, origins in scope.items() if origins or name not in outer_names}


def _iter_import_bindings(
    node: ast.Import | ast.ImportFrom, source: ModuleSource
) -> Iterator[tuple[str, str]]:
    """Yield each name that `node` binds, with the absolute name of its value."""
    for alias, origin in zip(node.names, source.list_imported_names(node), strict=True):
        if isinstance(node, ast.Import) and not alias.asname:
            yield (package := origin.partition(".")[0]), package
        else:
            yield alias.asname or alias.name, origin.removesuffix(".*")
