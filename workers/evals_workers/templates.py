"""`PromptTemplate`: sandboxed Jinja templates over the fields of a case, and their files."""

import re
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from evals_core.declaration import AnyDeclaration, get_config_parameters
from evals_core.errors import EvalError, InvalidSuiteError, format_suggestion
from evals_core.limits import MIB
from evals_core.text import to_text

MAX_PROMPT_FILE_BYTES = 4 * MIB

_TEMPLATE_OPTIONS = ("prompt", "system", "rubric")
_MARKUP_PATTERN = re.compile(r"\{[{%]")


class TemplateRenderError(EvalError):
    """A template cannot be rendered for one case."""

    code = "template_failed"


class PromptTemplate:
    """A template that is rendered in one pass, so a case's content is never read as a template.

    Values other than strings are written as JSON. An invalid `source` raises InvalidSuiteError at
    `path`.

    Attributes:
        source: The text of the template.
        field_names: Those of `allowed_fields` that the template uses.
        constant_prefix: The start of `source` that is rendered as it is for every case.
    """

    def __init__(self, source: str, allowed_fields: Collection[str], *, path: str) -> None:
        self.source = source
        self.field_names: tuple[str, ...] = ()
        self._compiled: Any = None
        self._option_name = path.rpartition(".")[2]
        self.constant_prefix = source
        if markup := _MARKUP_PATTERN.search(source):
            self.constant_prefix = source[: markup.start()].rstrip()
            self._compile_source(allowed_fields, path)

    def render(self, fields: Mapping[str, Any]) -> str:
        """Return the text for a case. Raise TemplateRenderError if `fields` lacks a used value."""
        if not self._compiled:
            return self.source
        try:
            return str(self._compiled.render(fields))
        except Exception as error:
            message = f"the {self._option_name} does not fit this case: {error}"
            raise TemplateRenderError(message) from None

    def _compile_source(self, allowed_fields: Collection[str], path: str) -> None:
        from jinja2 import TemplateSyntaxError, meta  # start-up time

        try:
            names = meta.find_undeclared_variables(_get_jinja_environment().parse(self.source))
            self._compiled = _get_jinja_environment().from_string(self.source)
        except TemplateSyntaxError as error:
            advice = "Put literal braces between {% raw %} and {% endraw %}."
            message = f"is not a template, at its line {error.lineno}: {error.message} {advice}"
            raise InvalidSuiteError(message, path=path) from None
        if unknown_name := min(names.difference(allowed_fields), default=None):
            suggestion = format_suggestion(unknown_name, allowed_fields)
            advice = f"{suggestion} A key of the input is written input.{unknown_name}."
            raise InvalidSuiteError(f'"{unknown_name}" is not a field. {advice}', path=path)
        self.field_names = tuple(name for name in allowed_fields if name in names)


def get_file_options(declaration: AnyDeclaration) -> dict[str, str]:
    """Return the template options of a built-in, by the option that names a file in their place."""
    options = get_config_parameters(declaration.function)
    return {f"{option}_file": option for option in _TEMPLATE_OPTIONS if option in options}


def inline_prompt_files(
    declaration: AnyDeclaration, config: Mapping[str, Any], directory: Path
) -> dict[str, Any]:
    """Return `config` with each option such as `prompt_file` replaced by `prompt` and its text.

    The key therefore covers the file's content, and not its path, which is relative to `directory`.
    """
    inlined = dict(config)
    for file_option, option in get_file_options(declaration).items():
        if (file_name := inlined.pop(file_option, None)) is None:
            continue
        try:
            if config.get(option) is not None:
                raise ValueError(f"cannot be combined with {option}. Remove one of them.")
            if not isinstance(file_name, str):
                raise ValueError("should be the path of a text file.")
            inlined[option] = _read_prompt_file(directory / file_name)
        except ValueError as error:
            raise InvalidSuiteError(str(error), path=f"config.{file_option}") from None
    return inlined


def _read_prompt_file(path: Path) -> str:
    """Return the text with uniform line endings, so that a checkout on Windows has the same key."""
    try:
        if not path.is_file():
            raise ValueError(f"there is no file {path}. The path is relative to the suite file.")
        if path.stat().st_size > MAX_PROMPT_FILE_BYTES:
            raise ValueError(f"{path} exceeds the limit of {MAX_PROMPT_FILE_BYTES // MIB} MiB.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if not text.strip():
        raise ValueError(f"{path} is empty.")
    return text


@cache
def _get_jinja_environment() -> Any:
    from jinja2 import StrictUndefined, Undefined  # start-up time
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class KeyFirstEnvironment(ImmutableSandboxedEnvironment):
        """Prefers a dict's keys to its methods, so that `input.items` can refer to a key."""

        def getattr(self, obj: Any, attribute: str) -> Any:
            if isinstance(obj, dict) and attribute in obj:
                return obj[attribute]
            return super().getattr(obj, attribute)

    return KeyFirstEnvironment(
        undefined=StrictUndefined,
        finalize=lambda value: str(value) if isinstance(value, Undefined | str) else to_text(value),
        keep_trailing_newline=True,
        # In a prompt, "{#" is far more often literal text than the start of a comment.
        comment_start_string="\0{#",
    )
