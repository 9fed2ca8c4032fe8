"""The scripts that a command runs, with those that they import or run in turn, and their logic."""

import ast
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from evals_core.limits import MIB
from evals_workers.fingerprints.syntax import CanonicalCode, ModuleOutline
from evals_workers.module_loader.distributions import is_library_path
from evals_workers.module_loader.files import HashedFile, is_hidden
from evals_workers.module_loader.sources import ModuleSource

_HASH_COMMENT_SUFFIXES = frozenset(
    [".awk", ".bash", ".jl", ".jq", ".pl", ".ps1", ".r", ".rb", ".sh", ".zsh"]
)
_SLASH_COMMENT_SUFFIXES = frozenset(
    [".cjs", ".go", ".java", ".js", ".kts", ".mjs", ".mts", ".php", ".swift", ".ts"]
)
_SCRIPT_SUFFIXES = {
    *_HASH_COMMENT_SUFFIXES,
    *_SLASH_COMMENT_SUFFIXES,
    ".jar",
    ".lua",
    ".py",
    ".wasm",
}
# JavaScript and Ruby may omit the suffix of a relative import.
_IMPLIED_ENDINGS = ("", ".js", ".ts", "/index.js", ".rb")
_INSTALLATION_DIRECTORIES = frozenset({"node_modules", "site-packages", "dist-packages"})
_PATH_PATTERN = re.compile(r"[\w./@+-]+")
_OUTPUT_REDIRECTION_PATTERN = re.compile(r">\s*[^\s;&|]+")
_MAX_SCANNED_BYTES = MIB


def find_command_scripts(
    commands: Iterable[str | Sequence[str]], directory: str | Path
) -> tuple[str, ...]:
    """Return the absolute paths of the existing scripts that `commands` run in `directory`.

    A command is a shell line or a list of arguments. Interpreters, installed packages and data
    files are omitted: an argument that is no script may be a file that the command writes.
    """
    directory, pending = Path(directory).absolute(), list[tuple[Path, Path]]()
    for command in commands:
        arguments = [command] if isinstance(command, str) else list(command)
        words = [word for argument in arguments for word in _split_words(argument)]
        for option, word in zip(["", *words], words, strict=False):
            if option == "-m":
                pending += [
                    (path, directory) for path in _find_modules(f"{word}.__main__", directory)
                ]
        pending += [(path, path.parent) for path in _find_scripts([*arguments, *words], directory)]
    scripts: dict[Path, None] = {}
    while pending:
        path, import_root = pending.pop()
        if path not in scripts:
            scripts[path] = None
            pending += _iter_dependencies(path, import_root, directory)
    return tuple(sorted(map(str, scripts)))


def describe_file_logic(file: HashedFile) -> str:
    """Return the canonical text of a script, or the digest of any other file."""
    if file.path.stat().st_size > _MAX_SCANNED_BYTES:
        return file.digest
    source, suffix = ModuleSource("__main__", file.path), file.path.suffix.lower()
    if _is_python_script(file.path, source.content):
        with suppress(SyntaxError, RecursionError):
            tree = ast.parse(source.content)
            imports = [
                node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)
            ]
            names = sorted(name for node in imports for name in source.list_imported_names(node))
            return f"{names}{CanonicalCode(tree.body, ModuleOutline(source)).text}"
    if suffix in _SLASH_COMMENT_SUFFIXES:
        comment_prefix = b"//"
    elif suffix in _HASH_COMMENT_SUFFIXES or source.content.startswith(b"#!"):
        comment_prefix = b"#"
    else:
        return file.digest
    lines = map(bytes.strip, source.content.splitlines())
    return ascii([line for line in lines if line and not line.startswith(comment_prefix)])


def _is_python_script(path: Path, content: bytes) -> bool:
    first_line = content.partition(b"\n")[0]
    return path.suffix == ".py" or (first_line.startswith(b"#!") and b"python" in first_line)


def _iter_dependencies(
    path: Path, import_root: Path, directory: Path
) -> Iterator[tuple[Path, Path]]:
    """Yield each script that `path` imports or names, with the root of that script's imports."""
    if path.stat().st_size > _MAX_SCANNED_BYTES or b"\0" in (content := path.read_bytes()):
        return
    if _is_python_script(path, content):
        module_name = ".".join(path.relative_to(import_root).with_suffix("").parts)
        for name in ModuleSource(module_name.removesuffix(".__init__"), path).imports:
            yield from ((module, import_root) for module in _find_modules(name, import_root))
        return
    lines = content.decode(errors="replace").splitlines()
    code = "\n".join(line for line in lines if not line.lstrip().startswith(("#", "//")))
    # In `"$(dirname "$0")/lib.sh"`, the word that follows the variable starts with a slash.
    words = {form for word in _split_words(code) for form in (word, word.lstrip("/"))}
    for base in {path.parent, directory}:
        yield from ((script, script.parent) for script in _find_scripts(words, base))


def _split_words(text: str) -> list[str]:
    return _PATH_PATTERN.findall(_OUTPUT_REDIRECTION_PATTERN.sub("", text))


def _find_modules(name: str, root: Path) -> Iterator[Path]:
    """Yield the files below `root` of the module `name` and of its parent packages."""
    for segment in name.split("."):
        root /= segment
        yield from filter(os.path.isfile, (root / "__init__.py", Path(f"{root}.py")))


def _find_scripts(words: Iterable[str], directory: Path) -> Iterator[Path]:
    for word in words:
        for ending in _IMPLIED_ENDINGS if word.startswith(("./", "../")) else ("",):
            path = Path(os.path.normpath(directory / (word + ending)))
            if path.is_file() and os.access(path, os.R_OK) and _is_script(path, directory):
                yield path


def _is_script(path: Path, directory: Path) -> bool:
    is_installed = is_library_path(str(path)) or _INSTALLATION_DIRECTORIES & {*path.parts}
    if is_installed or (path.parent.parent / "pyvenv.cfg").exists():
        return False
    if path.suffix.lower() in _SCRIPT_SUFFIXES:
        return True
    is_in_project = path.is_relative_to(directory) and not is_hidden(path, directory)
    return is_in_project and not path.suffix and (os.access(path, os.X_OK) or _has_shebang(path))


def _has_shebang(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"#!"
