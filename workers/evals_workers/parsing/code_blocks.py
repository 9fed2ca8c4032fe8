"""Extraction of Markdown code blocks and Python programs from a response. No code is executed."""

import ast
import re
import warnings
from collections.abc import Iterator

_PYTHON_TAGS = ("python", "python3", "py", "py3")
_MAX_PARSED_CHARS = 1_000_000
_DefinitionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef

# After prose on the same line, only a fence with a language opens a block.
_OPENING_FENCE_PATTERN = re.compile(
    r"""(?: ^([ \t]{0,8}) | (?<=[^`])(?=```\w{1,20}[ \t]{0,3}\r?\n) )
    (`{3,9}|~{3,9}) [ \t]{0,3} ([\w+#-]{0,20}) [^`\n]{0,200} \n""",
    re.MULTILINE | re.VERBOSE,
)
_INLINE_BLOCK_PATTERN = re.compile(r"```(?:(?i:python3?|py)\b)?([^`\n]++)```")
_TEST_NAME_PATTERN = re.compile(r"test(?:_|\d|$)|Test[A-Z]|(?:main|run_tests)$")
_UNINDENTED_FENCE_PATTERN = re.compile(r"^```", re.MULTILINE)
_DEFINITION_PATTERN = re.compile(r"^(?:def|async def|class|import|from) ", re.MULTILINE)
_CODE_START_PATTERN = re.compile(
    r"\s*(?:(?:def|async def|class|import) \w|from \S+ import |@|\"\"\")"
)


def iter_code_blocks(text: str, languages: tuple[str, ...]) -> Iterator[str]:
    """Yield each block tagged with one of `languages` or with none. The last may be unclosed."""
    position = 0
    while opening := _OPENING_FENCE_PATTERN.search(text, position):
        indent, fence, language = opening.groups("")
        closing = re.compile(rf"^[ \t]{{0,8}}{fence}|{fence}\r?$", re.M).search(text, opening.end())
        end, position = closing.span() if closing else (len(text), len(text))
        if not language or language.lower() in languages:
            yield f"\n{text[opening.end() : end]}".replace(f"\n{indent}", "\n")[1:]


def extract_program(response: str, prompt: str) -> str:
    """Return `prompt` followed by the code in `response`.

    Of several blocks, only those that define the solution are used.
    """
    if "```" in response or "~~~" in response:
        response = _strip_markdown(response, continues_prompt=bool(prompt))
    if prompt and not prompt.endswith("\n") and _DEFINITION_PATTERN.match(response):
        prompt += "\n"
    return prompt + response


def get_entry_point(metadata: object) -> str | None:
    """Return the function name under `entry_point` in a case's `metadata`, if there is one."""
    entry_point = metadata.get("entry_point") if isinstance(metadata, dict) else None
    return str(entry_point) if entry_point else None


def _strip_markdown(response: str, continues_prompt: bool) -> str:
    is_function_body = continues_prompt and response.lstrip("\r\n").startswith((" ", "\t"))
    fence = _UNINDENTED_FENCE_PATTERN.search(response)
    code = response[: fence.start()] if fence else response
    if is_function_body or _is_leading_code(code):
        # An unindented fence ends the code, unless it is inside a string.
        return response if code.count("'''") % 2 or code.count('"""') % 2 else code
    blocks = list(iter_code_blocks(response, _PYTHON_TAGS))
    blocks = blocks or [block.strip() for block in _INLINE_BLOCK_PATTERN.findall(response)]
    return "\n".join(_select_program_blocks(blocks)) or response


def _is_leading_code(text: str) -> bool:
    """Return whether `text`, the start of a response, is code and not an introduction."""
    if _CODE_START_PATTERN.match(text):
        return True
    return bool(_DEFINITION_PATTERN.search(text)) and _parse_statements(text) is not None


def _select_program_blocks(blocks: list[str]) -> list[str]:
    """Return the blocks with the solution, without tests, usage examples and broken drafts."""
    definition_blocks = list(filter(_DEFINITION_PATTERN.search, blocks))
    if len(definition_blocks) < 2:
        return definition_blocks or blocks[:1]
    selected_blocks: list[str] = []
    import_blocks: list[str] = []
    for block in definition_blocks:
        statements = _parse_statements(block) or []
        if any(map(_is_solution_definition, statements)):
            selected_blocks += [*import_blocks, block]
            import_blocks = []
        elif statements and not any(isinstance(node, _DefinitionNode) for node in statements):
            import_blocks.append(block)
    # If no block has a solution that parses, the last one gives the syntax error.
    return selected_blocks or definition_blocks[-1:]


def _parse_statements(source: str) -> list[ast.stmt] | None:
    """Return the statements of `source`, or None if it is not Python."""
    if len(source) > _MAX_PARSED_CHARS:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source).body
    except SyntaxError, ValueError, RecursionError, MemoryError:
        return None


def _is_solution_definition(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.ClassDef):
        is_test_case = any("TestCase" in ast.unparse(base) for base in statement.bases)
        return not (is_test_case or _TEST_NAME_PATTERN.match(statement.name))
    if not isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
        return False
    # A task may ask for a function such as `test_duplicate(values)`, but a test takes no argument.
    return bool(statement.args.args) or not _TEST_NAME_PATTERN.match(statement.name)
