"""Separation of a model's reasoning blocks, such as `<think>…</think>`, from its answer."""

import re
from typing import Literal, NamedTuple

ReasoningPolicy = Literal["remove", "keep"]

# Prompts also request these tags as a part of the answer's format.
_FORMAT_TAG_NAMES = ("analysis", "reasoning", "scratchpad", "thought", "thoughts")
_TAG_NAMES = ("think", "thinking", "seed:think", *_FORMAT_TAG_NAMES)

_CLOSING_BY_OPENING_TAG = {
    **{f"<{name}>": f"</{name}>" for name in _TAG_NAMES},
    **{f"[{name}]": f"[/{name}]" for name in _TAG_NAMES},
    "◁think▷": "◁/think▷",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|start_thinking|>": "<|end_thinking|>",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|end|><|start|>assistant<|channel|>final<|message|>",
}
_FLAGS = re.IGNORECASE | re.ASCII
_TAGS = [tag for pair in _CLOSING_BY_OPENING_TAG.items() for tag in pair]
_ANY_TAG = "|".join(map(re.escape, _TAGS))
# A leading character class, outside the case-insensitive group, lets the search skip other text.
_TAG_HINT_PATTERN = re.compile(
    rf"[<\[◁](?=[/|A-Za-z])(?ai:{'|'.join(re.escape(tag[1:]) for tag in _TAGS)})"
)
# A tag inside a code block, a code span or a JSON string is only quoted.
_QUOTATION = r"""```.*?```|`[^`\n]*+`|[{\[,:]\s*+"(?:[^"\\]|\\.)*+"(?=\s*[,:}\]])"""
_TAG_OR_QUOTATION_PATTERN = re.compile(rf"(?P<tag>{_ANY_TAG})|{_QUOTATION}", _FLAGS | re.DOTALL)


class SplitText(NamedTuple):
    """A text's answer and reasoning.

    Attributes:
        answer: The text outside reasoning blocks. It is stripped only if there was a block.
        reasoning: The content of the blocks, or None if there was none.
        is_unclosed: Whether the text ends inside a block.
    """

    answer: str
    reasoning: str | None = None
    is_unclosed: bool = False


def remove_reasoning(text: str) -> str:
    """Return the answer in `text`, as `split_reasoning` finds it."""
    return split_reasoning(text).answer if may_contain_reasoning(text) else text


def split_reasoning(text: str, prompt: str = "") -> SplitText:
    """Split `text` into its answer and its reasoning.

    A block that starts a line or a sentence and is never closed extends to the end of `text`. A
    closing tag alone ends a block that the chat template opened before the start of `text`.

    Args:
        text: A model's output.
        prompt: The text that the model was sent. A tag of `_FORMAT_TAG_NAMES` that it contains
            belongs to the requested format, and stays in the answer.
    """
    if not may_contain_reasoning(text):
        return SplitText(text)
    requested_tags = [f"<{name}>" for name in _FORMAT_TAG_NAMES if f"<{name}>" in prompt]
    ignored_tags = {*requested_tags, *map(_CLOSING_BY_OPENING_TAG.get, requested_tags)}
    absent_closing_tags = set()
    answers: list[str] = []
    blocks: list[str] = []
    position = answer_start = 0
    while match := _TAG_OR_QUOTATION_PATTERN.search(text, position):
        position, tag = match.end(), (match["tag"] or "").lower()
        if not tag or tag in ignored_tags:
            continue
        preceding_range = slice(answer_start, match.start())
        if (closing_tag := _CLOSING_BY_OPENING_TAG.get(tag)) is None:
            blocks += [*answers, text[preceding_range]]
            answers, answer_start = [], position
        elif closing_tag not in absent_closing_tags and (
            closing := re.compile(re.escape(closing_tag), _FLAGS).search(text, position)
        ):
            answers.append(text[preceding_range])
            blocks.append(text[position : closing.start()])
            position = answer_start = closing.end()
        elif _starts_unclosed_block(match, answer_start):
            answer = "".join([*answers, text[preceding_range]]).strip()
            return SplitText(answer, _join_blocks([*blocks, text[position:]]), is_unclosed=True)
        else:
            absent_closing_tags.add(closing_tag)
    if not blocks:
        return SplitText(text)
    return SplitText("".join([*answers, text[answer_start:]]).strip(), _join_blocks(blocks))


def may_contain_reasoning(text: str) -> bool:
    """Whether `text` may have a block. This is much faster than splitting it."""
    return ("<" in text or "[" in text or "◁" in text) and bool(_TAG_HINT_PATTERN.search(text))


def _starts_unclosed_block(opening: re.Match[str], answer_start: int) -> bool:
    """Whether a tag that is never closed starts a block, and is not a mention or a heading."""
    text, index = opening.string, opening.start()
    if opening[0].startswith("[") and opening[0].lower() != "[think]":
        return False
    while index > answer_start and text[index - 1] in " \t":
        index -= 1
    return index == answer_start or text[index - 1] in "\n.!?。"


def _join_blocks(blocks: list[str]) -> str:
    return "\n\n".join(filter(None, map(str.strip, blocks)))
