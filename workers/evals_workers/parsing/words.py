"""Tokenization of text in any script, for comparisons that ignore case and punctuation."""

import re
import unicodedata
from functools import cache
from typing import Any

ARTICLES = frozenset({"a", "an", "the"})

# Punctuation is dropped, except where it changes the meaning: -8, 3.5, 1/2, 5%, C#, C++, $5.
_NUMBER = r"(?:(?<![\w-])-)?(?:\d+|(?<![\w.])\.\d+)(?:[./:]\d+)*"
_find_ascii_words = re.compile(rf"[a-z]+|{_NUMBER}|[%$+<=>]|(?<=[a-z])#").findall
_replace_inner_punctuation = re.compile(
    r"['.,](?:(?<=[a-z]')(?=[a-z])|(?<=\b[a-z]\.)(?=[a-z]\b)|(?<=\d,)(?=\d{3}\b))"
).sub
# These scripts put no space between words, so each of their characters counts as one.
_UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_UNSPACED_CHARACTER = rf"[[{_UNSPACED_SCRIPTS}]&&[\p{{L}}\p{{Nl}}]]\p{{M}}*"
_UNICODE_WORD = (
    rf"{_UNSPACED_CHARACTER}|[[\p{{L}}\p{{M}}]--[{_UNSPACED_SCRIPTS}]]+|{_NUMBER}"
    r"|[[%\p{S}]--[`^|~]]|(?<=[a-z])#"
)
_ASCII_PUNCTUATION_TABLE = str.maketrans(
    "\N{RIGHT SINGLE QUOTATION MARK}\N{MINUS SIGN}\N{FRACTION SLASH}", "'-/"
)


def split_words(text: str) -> list[str]:
    """Return the lowercase words, numbers and symbols. In unspaced scripts, each is a character."""
    if text.isascii():
        return _find_ascii_words(_replace_inner_punctuation("", text.lower()))
    text = unicodedata.normalize("NFKC", text).casefold().translate(_ASCII_PUNCTUATION_TABLE)
    text = text.replace("i\N{COMBINING DOT ABOVE}", "i")  # the case-folded form of Turkish İ
    return list(
        _compile_unicode_pattern(_UNICODE_WORD).findall(_replace_inner_punctuation("", text))
    )


def split_at_word_boundaries(text: str) -> list[str]:
    """Split `text` at white space, and before each character of a script without spaces."""
    if not text.isascii():
        text = _compile_unicode_pattern(_UNSPACED_CHARACTER).sub(r" \g<0>", text)
    return text.split()


def select_bleu_tokenizer(text: str) -> str:
    """Return the sacreBLEU tokenizer for the script of most of the letters in `text`."""
    if text.isascii():
        return "13a"
    characters = "".join(_compile_unicode_pattern(_UNSPACED_CHARACTER).findall(text))
    # One such character carries about as much as a short word.
    if 4 * len(characters) <= sum(map(str.isalpha, text)):
        return "13a"
    return "char" if _compile_unicode_pattern(r"\P{Han}").search(characters) else "zh"


def normalize_phrase(text: str) -> list[str]:
    """Return the words without a leading article. A later one may matter, as in "vitamin A"."""
    words = split_words(text)
    return words[1:] if len(words) > 1 and words[0] in ARTICLES else words or text.split()


@cache
def _compile_unicode_pattern(source: str) -> Any:
    import regex  # deferred for start-up time: ASCII text does not need it

    return regex.compile(source, regex.VERSION1)
