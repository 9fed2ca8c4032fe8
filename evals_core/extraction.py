"""Time-limited regular expressions, and extraction of the part of an output that is scored."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from evals_core.errors import InvalidSuiteError
from evals_core.metrics import Inconclusive, Score
from evals_core.text import format_repr, get_output_text

MAX_SEARCH_SECONDS = 2

_FINAL_RESULT_TYPES = (Score, Inconclusive)

_PreparedCall = tuple[list[Any], Callable[[Any], Any]]
"""The arguments of a call (none if it is skipped), and a function that finalizes its result."""


class NoAnswer(Score):
    """The score of an output from which nothing was extracted, so that no scorer has read it."""

    __slots__ = ()


class TimeLimitedPattern:
    """A regular expression whose searches raise TimeoutError after `MAX_SEARCH_SECONDS`.

    An invalid `source` raises InvalidSuiteError at `path`.
    """

    def __init__(self, source: object, *, path: str, ignore_case: bool = False) -> None:
        import regex  # start-up time

        if not isinstance(source, str) or not source:
            message = f"should be a regular expression, not {format_repr(source)}."
            raise InvalidSuiteError(message, path=path)
        try:
            self._compiled = regex.compile(source, regex.IGNORECASE if ignore_case else 0)
        except (regex.error, RecursionError) as error:
            raise InvalidSuiteError(f"is not a regular expression: {error}.", path=path) from None
        self.source = source

    def has_match(self, text: str) -> bool:
        return self._compiled.search(text, timeout=MAX_SEARCH_SECONDS) is not None

    def has_full_match(self, text: str) -> bool:
        return self._compiled.fullmatch(text, timeout=MAX_SEARCH_SECONDS) is not None

    def extract_answer(self, output: Any) -> str | Score | Inconclusive:
        """Return the first participating group of the last match in `output`, or that whole match.

        If nothing matches, return a score of 0. If the search times out, return an `Inconclusive`.
        """
        text, last_match = get_output_text(output), None
        try:
            for match in self._compiled.finditer(text, timeout=MAX_SEARCH_SECONDS):
                last_match = match
        except TimeoutError:
            return self.make_timeout_outcome()
        if last_match is None:
            return NoAnswer(0.0, f"no answer: nothing matches /{self.source}/")
        return next((group for group in last_match.groups() if group is not None), last_match[0])

    def make_timeout_outcome(self) -> Inconclusive:
        return Inconclusive(
            f"the pattern /{self.source}/ took over {MAX_SEARCH_SECONDS} s on this output. "
            "Rewrite it so that it backtracks less."
        )


class OutputExtractor:
    """Wraps a scoring function so that its argument at `output_index` passes through `extract`.

    If `extract` returns a `Score` or an `Inconclusive`, that is the result for the case, and the
    function does not receive the case.
    """

    def __init__(self, output_index: int, extract: Callable[[Any], Any]) -> None:
        self._output_index = output_index
        self._extract = extract

    def wrap_function(self, function: Callable[..., Any], *, is_batch: bool, is_async: bool) -> Any:
        prepare_call = self._prepare_batch_call if is_batch else self._prepare_single_call

        @wraps(function)
        def call_with_extraction(*fields: Any) -> Any:
            arguments, finalize = prepare_call(list(fields))
            return finalize(function(*arguments) if arguments else [])

        @wraps(function)
        async def call_with_extraction_async(*fields: Any) -> Any:
            arguments, finalize = prepare_call(list(fields))
            return finalize(await function(*arguments) if arguments else [])

        return call_with_extraction_async if is_async else call_with_extraction

    def _prepare_single_call(self, fields: list[Any]) -> _PreparedCall:
        answer = fields[self._output_index] = self._extract(fields[self._output_index])
        if isinstance(answer, _FINAL_RESULT_TYPES):
            return [], lambda _: answer
        return fields, _return_unchanged

    def _prepare_batch_call(self, columns: list[Any]) -> _PreparedCall:
        answers = list(map(self._extract, columns[self._output_index]))
        columns[self._output_index] = answers
        rows = [
            row for row, answer in enumerate(answers) if not isinstance(answer, _FINAL_RESULT_TYPES)
        ]

        def merge_results(results: Any) -> list[Any]:
            if len(results := list(results)) != len(rows):
                raise ValueError(f"{len(results)} results came back for {len(rows)} outputs")
            results_by_row = dict(zip(rows, results, strict=True))
            return [results_by_row.get(row, answer) for row, answer in enumerate(answers)]

        return [[column[row] for row in rows] for column in columns] if rows else [], merge_results


def _return_unchanged(result: Any) -> Any:
    return result
