"""Static analysis of a shell line, to find the files that it runs as programs."""

import glob
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import dropwhile, pairwise, takewhile
from pathlib import Path
from string import Template

_PUNCTUATION = "();<>|&`\n"
_ASSIGNMENT_PATTERN = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
# Keywords, and programs that run the rest of their arguments as a command.
_PREFIX_PATTERN = re.compile(
    r"!|\{|if|then|elif|else|while|until|do|exec|command|env|time|timeout|nice|nohup|stdbuf|sudo"
    r"|xargs|xvfb-run|npx|uvx?|poetry|pipenv|pdm|hatch|bundle|run|-.*|[\d.]+[smh]?"
)
_SHELL_PATTERN = re.compile(r"(?:ba|da|k|z)?sh")
_INTERPRETER_PATTERN = re.compile(
    r"\.|source|(?:python|pypy)[\d.]*|coverage|node|deno|bun|tsx|ts-node|ruby|perl|php|lua|Rscript"
    r"|julia|java|go|pwsh|g?awk"
)
_TEST_RUNNER_PATTERN = re.compile(r"py\.?test|unittest|jest|vitest|mocha|rspec|bats")
_TEST_FILE_PATTERN = re.compile(
    r"test(?:_.*|s?)\.py|conftest\.py|.*_(?:test\.(?:py|go)|spec\.rb)|.*\.(?:test|spec)\.\w+|.*\.bats"
)
_DEPENDENCY_DIRECTORY_PATTERN = re.compile(r"\..*|node_modules|site-packages")
_SCRIPT_FILES_BY_PROGRAM = {
    **dict.fromkeys(("make", "gmake"), ("GNUmakefile", "makefile", "Makefile")),
    **dict.fromkeys(("npm", "pnpm", "yarn"), ("package.json",)),
    "just": ("justfile", "Justfile"),
    "tox": ("tox.ini",),
    "nox": ("noxfile.py",),
}


class ShellLine:
    """The simple commands of the shell line `text`, which starts in `cwd` with `variables`.

    Nothing is run, so a path that the line computes, or that one of its programs runs in turn, is
    not found.
    """

    def __init__(self, text: str, cwd: Path, variables: Mapping[str, str]) -> None:
        self._text, self._cwd, self._variables = text, cwd, dict(variables)
        self._loop_values: dict[str, list[str]] = {}

    def iter_programs(self) -> Iterator[Path]:
        """Yield the existing files that the line executes, or gives to an interpreter."""
        for words in self._iter_commands():
            yield from self._find_command_programs(words)

    def iter_named_files(self) -> Iterator[Path]:
        """Yield the existing files that the line names, as programs or as arguments."""
        for words in self._iter_commands():
            yield from self._find_files([word.rpartition("=")[2] for word in words])
            yield from self._find_command_programs(words)

    def _iter_commands(self) -> Iterator[list[str]]:
        """Yield the expanded words of each command, applying assignments, `for` and `cd`."""
        outer_directories = []
        for raw_words, separator in _split_commands(self._text):
            words: list[str] = []
            for word in raw_words:
                match = _ASSIGNMENT_PATTERN.fullmatch(word)
                if match and all(map(_PREFIX_PATTERN.fullmatch, set(words) - {"export"})):
                    self._variables[match[1]] = self._expand_word(match[2])[0]
                else:
                    words += self._expand_word(word)
            match words:
                case ["for", name, "in", *values]:
                    self._loop_values[name] = values
                case ["cd", *_, directory]:
                    self._cwd /= directory
                case _:
                    yield words
            for character in separator:
                if character == "(":
                    outer_directories.append(self._cwd)
                elif character == ")" and outer_directories:
                    self._cwd = outer_directories.pop()

    def _expand_word(self, word: str) -> list[str]:
        template, variables = Template(word), {**self._variables, "PWD": str(self._cwd)}
        for name in template.get_identifiers():
            if values := self._loop_values.get(name):
                return [template.safe_substitute(variables, **{name: value}) for value in values]
        word = template.safe_substitute(variables)
        has_wildcard = not {*"*?["}.isdisjoint(word)
        return (has_wildcard and sorted(glob.glob(word, root_dir=self._cwd))) or [word]  # noqa: PTH207

    def _find_command_programs(self, words: list[str]) -> Iterator[Path]:
        program, *arguments = list(dropwhile(_PREFIX_PATTERN.fullmatch, words)) or [""]
        name = program.rpartition("/")[2]
        if "/" in program or "." in program:
            yield from self._find_files([program])
        if _TEST_RUNNER_PATTERN.fullmatch(name) or (name, *arguments[:1]) == ("go", "test"):
            yield from self._find_test_files(arguments)
        elif name in _SCRIPT_FILES_BY_PROGRAM:
            yield from self._find_script_files(name, arguments)
        elif _SHELL_PATTERN.fullmatch(name) or _INTERPRETER_PATTERN.fullmatch(name):
            yield from self._find_interpreted_files(name, arguments)

    def _find_interpreted_files(self, interpreter: str, arguments: list[str]) -> Iterator[Path]:
        for index, argument in enumerate(arguments):
            value, remaining_arguments = (
                "".join(arguments[index + 1 : index + 2]),
                arguments[index + 2 :],
            )
            if re.fullmatch(r"-[A-Za-z]*c", argument):
                if _SHELL_PATTERN.fullmatch(interpreter):
                    yield from ShellLine(value, self._cwd, self._variables).iter_programs()
                return
            if re.fullmatch(r"-[A-Z]*m", argument):
                module_path = value.replace(".", "/")
                yield from self._find_files([f"{module_path}.py", f"{module_path}/__main__.py"])
                yield from self._find_command_programs([value, *remaining_arguments])
                return
            if argument == "--test":
                yield from self._find_test_files(arguments)
                return
            # Later arguments are the script's own, such as the file that it checks.
            if scripts := list(self._find_files([argument])):
                yield from scripts
                return
            if "." in argument and not argument.startswith("-"):
                return  # a script that the runner is to create

    def _find_script_files(self, program: str, arguments: list[str]) -> Iterator[Path]:
        values_by_option = dict(pairwise(arguments))
        directory = values_by_option.get("-C") or values_by_option.get("--prefix", ".")
        file_option = values_by_option.get("-f")
        names = [file_option] if file_option else _SCRIPT_FILES_BY_PROGRAM[program]
        return self._find_files([f"{directory}/{name}" for name in names])

    def _find_test_files(self, arguments: list[str]) -> Iterator[Path]:
        """Yield the files that a test runner is given, or else those that it would discover."""
        names = [word.partition("::")[0] for word in arguments if not word.startswith("-")]
        names += [f"{name.replace('.', '/')}.py" for name in names]
        files = list(self._find_files(names))
        directories = [self._cwd / name for name in names if (self._cwd / name).is_dir()]
        for path in *files, *directories:
            parents = takewhile(lambda parent: parent.is_relative_to(self._cwd), path.parents)
            yield from self._find_files([f"{parent}/conftest.py" for parent in parents])
        yield from files
        for root in directories or ([] if files else [self._cwd]):
            for directory, subdirectories, file_names in root.walk():
                is_dependency = _DEPENDENCY_DIRECTORY_PATTERN.fullmatch
                subdirectories[:] = [name for name in subdirectories if not is_dependency(name)]
                test_names = filter(_TEST_FILE_PATTERN.fullmatch, file_names)
                yield from self._find_files([f"{directory}/{name}" for name in test_names])

    def _find_files(self, names: Sequence[str]) -> Iterator[Path]:
        return (path for name in names if (path := self._cwd / name).is_file())


def _split_commands(text: str) -> Iterator[tuple[list[str], str]]:
    """Yield the words of each simple command, without its output files, and its separator."""
    lexer = shlex.shlex(text.replace("\\\n", ""), posix=True, punctuation_chars=_PUNCTUATION)
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
    words: list[str] = []
    # An unclosed quotation, which a comment or a here-document may contain, ends the analysis.
    with suppress(ValueError):
        for token in lexer:
            if not token or token.strip(_PUNCTUATION):
                words.append(token)
            elif ">" in token:
                next(lexer, None)
            elif token != "<":
                yield words, token
                words = []
    yield words, ""
