"""Extraction of the option labels (A, B, ...) that a multiple-choice response selects."""

import re
import unicodedata
from collections import deque
from collections.abc import Sequence
from string import ascii_uppercase

from evals_workers.parsing.answer_phrases import FOREIGN_ANSWER_PREFIX, FOREIGN_CORRECT_SUFFIX
from evals_workers.parsing.numbers import extract_final_number
from evals_workers.parsing.words import normalize_phrase, split_words

# A response states its answer at its start or its end, so only this much of each is searched.
_MAX_EDGE_CHARS = 20_000

_MAX_SHORT_REPLY_CHARS = 60
_SENTENCE_ENDINGS = tuple(".!。)'\u0964")

_BOX_PATTERN = re.compile(r"\\boxed(?!\{[^{}\n]{0,8}[=^_])")  # a formula in a box is not a label
_MARKUP_PATTERN = re.compile(r"\\(?:boxed|text(?:bf)?|math(?:rm|bf))|\\[()\[\]]|[*_`$\"{}“”]")
_WRAPPED_LABEL_PATTERN = re.compile(r"(?:\[\[|(?<!\w)')([A-Z])(?:\]\]|'(?!\w))")

# Fragments for the verbose patterns below.
_LABEL_CONTINUATION = r"(?:is|was|and|or|because|since|as|with|which|seems|for|but|not)\b"
_LABEL_START = r"(?<![./-]|[^\W\u0e00-\uffff])"  # in a script without spaces, a letter may precede
_JOINED_LABELS = r"[A-H]{2,8}"
_LABEL = rf"""(?:
    [(\[] [A-Za-z] [)\]]
  | {_LABEL_START} (?: [B-HJ-Z]
                   | [AI] (?![ ](?!{_LABEL_CONTINUATION})[a-z])  # not an article or pronoun
                   | [a-z] (?=[.),]?[ ]{{0,3}}(?:$|\n|<)|\))
                   | (?<![^\n])[a-h] (?=\.[ ]) )
    (?![A-Za-z0-9+\#]|['\u2019./-][A-Za-z]{{2}}|['\u2019.-][A-Za-z]) )"""
_LABEL_SEPARATOR = r"(?:[ ]?[,&、和][ ]?(?:and[ ]|or[ ])?|[ ](?:and|or)[ ])"
_LABEL_LIST = rf"""(?P<labels>
    {_LABEL} (?: {_LABEL_SEPARATOR} {_LABEL} ){{0,25}} | [A-Z](?:/[A-Z]){{1,25}}\b
  | {_LABEL_START} {_JOINED_LABELS} (?=[ ]{{0,3}}(?:$|[.。\n<])) )"""
_LABEL_PREFIX = r"(?i:(?:options?|choices?|letter|answer)[ ])?"
_ANSWER_PREFIX = r"""(?=[aAcCoObBpPsSgGfFrR])
    (?<!ncorrect[ ]) (?<!wrong[ ]) (?<!not[ ]) (?<!n't[ ]) (?<![Ee]ach[ ]) (?<!possible[ ])
    (?: (?i: \b (?:answers?|(?:correct|best|right|final)[ ](?:choice|option|one)s?|choice(?=:))
             (?: (?:[ ]to[ ][^.\n]{1,60}?)? [ ](?:is|are|would[ ]be|should[ ]be|must[ ]be)
                 (?:,?[ ](?:therefore|thus|clearly|probably|likely|most[ ]likely|actually),?)?
               | (?<!the[ ]answers) (?='?[ ]?[:=>\n\u2013\u2014-]) ) )
      | (?i: \b (?:choose|pick|select|go(?:ing)?[ ]with) ) | \bboxed )
    [\s:=>'\u2013\u2014-]{0,8}"""

_EXPLICIT_LABELS_PATTERN = re.compile(
    rf"""{_ANSWER_PREFIX} {_LABEL_PREFIX} {_LABEL_LIST}
    (?![ ](?:is|are|was|would[ ]be)[ ](?:not|incorrect|wrong|false))""",
    re.VERBOSE,
)
_EXPLICIT_TEXT_PATTERN = re.compile(
    rf"{_ANSWER_PREFIX} (?= ([^\n<]{{1,300}}) (?:<|$) )", re.VERBOSE | re.M
)
_NEXT_LIST_ITEM_PATTERN = re.compile(r"[^\n]{0,500}\n[ -]{0,8}\(?([A-Z])[.)][ ]")
_CONCLUSION_PATTERN = re.compile(
    rf"""\b (?i:therefore|thus|hence|so|it's|it[ ]is|would[ ]be) [,:]? [ ]
    {_LABEL_PREFIX} {_LABEL_LIST} [.!]?\Z""",
    re.VERBOSE,
)
_IS_CORRECT_PATTERN = re.compile(
    rf"""{_LABEL_LIST}
    (?: [ ](?:is|are)[ ](?:the[ ])?(?:correct|right|best|answer)\b(?!\?)
      | {FOREIGN_CORRECT_SUFFIX} )""",
    re.VERBOSE,
)
# Outside English, A and I before a word are labels too.
_FOREIGN_LABELS_PATTERN = re.compile(
    rf"(?:{FOREIGN_ANSWER_PREFIX}) \s{{0,3}} (?: {_LABEL_LIST} | (?P<letter>[AI])\b )", re.VERBOSE
)
_LEADING_LABELS_PATTERN = re.compile(
    rf"""^[ \#>-]{{0,8}} {_LABEL_PREFIX} {_LABEL_LIST}
    (?: (?<=[)\]]) | [.):] | [ ]- | [ ]{{0,3}}$ )
    (?![ ](?:is|are)[ ](?:not|incorrect|wrong|false))""",
    re.VERBOSE | re.MULTILINE,
)
_MENTION_PATTERN = re.compile(r"(?:\(|\b[Oo]ption |\b[Ii]t(?:'s| is) )([A-Z])(?:\)|(?= ?[.,:!]|$))")
_NEGATION_PATTERN = re.compile(
    r"(?i)\b(?:not|no|neither|cannot|incorrect|wrong|false|except)\b|n't"
)
_BARE_LABELS_PATTERN = re.compile(
    rf"[(\[]?[A-Za-z][)\]]?\.?(?:(?:{_LABEL_SEPARATOR}| )[(\[]?[A-Z][)\]]?\.?){{0,25}}"
)
_LETTER_PATTERN = re.compile(rf"(?<![A-Za-z])(?:{_JOINED_LABELS}|[A-Za-z])(?![A-Za-z])")
_JOINED_LABELS_PATTERN = re.compile(rf"{_JOINED_LABELS}[.。]?")


def extract_chosen_labels(response: str, options: Sequence[str]) -> frozenset[str]:
    """Return the labels that `response` selects, or an empty set if that is unclear.

    The rules are tried from the most to the least reliable. `options` are the option texts in
    label order, and may be empty.
    """
    if labels := parse_bare_labels(response):
        return labels
    if len(response) > 2 * _MAX_EDGE_CHARS:
        response = f"{response[:_MAX_EDGE_CHARS]}…\n…{response[-_MAX_EDGE_CHARS:]}"
    text = _BOX_PATTERN.sub(" boxed ", unicodedata.normalize("NFKC", response).replace("\r", ""))
    text = _WRAPPED_LABEL_PATTERN.sub(r"(\1)", _MARKUP_PATTERN.sub("", text)).strip()
    last_line = text.rpartition("\n")[2]
    return (
        parse_bare_labels(text)
        or find_label_by_option_text(response, options)
        or _find_explicit_labels(text, options)
        or parse_bare_labels(last_line)
        or parse_joined_labels(last_line)
        or _find_last_labels(_FOREIGN_LABELS_PATTERN, text)
        or _find_last_labels(_IS_CORRECT_PATTERN, text)
        or _find_leading_labels(text)
        or _find_last_labels(_CONCLUSION_PATTERN, text[-200:])
        or _find_mentioned_label(text, options)
    )


def parse_bare_labels(text: str) -> frozenset[str]:
    """Return the labels in `text` if it contains nothing else, as in `B`, `(b)` or `A, C`."""
    return _extract_letters(text) if _BARE_LABELS_PATTERN.fullmatch(text.strip()) else frozenset()


def parse_joined_labels(text: str) -> frozenset[str]:
    """Return the labels in `text` if it is only several distinct ones, as in `AC`."""
    labels = _extract_letters(text) if _JOINED_LABELS_PATTERN.fullmatch(text) else frozenset()
    return labels if len(labels) == len(text.rstrip(".。")) else frozenset()


def find_label_by_option_text(text: str, options: Sequence[str]) -> frozenset[str]:
    """Return the label of the only option that equals `text`, exactly or else word for word."""
    indexes = [index for index, option in enumerate(options) if option.strip() == text.strip()]
    if not indexes and options:
        # A leading label "A" must not be dropped as an article.
        tokenize = split_words if _LEADING_LABELS_PATTERN.match(text) else normalize_phrase
        words = tokenize(text)
        indexes = [index for index, option in enumerate(options) if tokenize(option) == words]
    return frozenset(ascii_uppercase[indexes[0]] if len(indexes) == 1 else "")


def _extract_letters(text: str) -> frozenset[str]:
    return frozenset("".join(_LETTER_PATTERN.findall(text)).upper())


def _find_last_labels(pattern: re.Pattern[str], text: str) -> frozenset[str]:
    match = next(iter(deque(pattern.finditer(text), maxlen=1)), None)
    return _extract_letters(match[match.lastindex or 0] if match else "")


def _find_explicit_labels(text: str, options: Sequence[str]) -> frozenset[str]:
    """Parse what follows the last "the answer is": an option's text, a label or a list of them."""
    match = next(iter(deque(_EXPLICIT_LABELS_PATTERN.finditer(text), maxlen=1)), None)
    answers = _EXPLICIT_TEXT_PATTERN.findall(text, match.start() if match else 0) if options else []
    for answer in reversed(answers[-3:]):
        if not parse_bare_labels(answer) and (labels := find_label_by_option_text(answer, options)):
            return labels
    if not match:
        return frozenset()
    letters, position = match["labels"], match.end()
    while "\n" in match[0] and (list_item := _NEXT_LIST_ITEM_PATTERN.match(text, position)):
        letters, position = f"{letters} {list_item[1]}", list_item.end()
    return _extract_letters(letters)


def _find_leading_labels(text: str) -> frozenset[str]:
    """Return the labels that open `text`, unless it only enumerates the options."""
    if not (match := _LEADING_LABELS_PATTERN.match(text)):
        return frozenset()
    if first_line_labels := parse_bare_labels(text.partition("\n")[0]):
        return first_line_labels
    is_enumeration = _LEADING_LABELS_PATTERN.search(text, match.end())
    return frozenset() if is_enumeration else _extract_letters(match["labels"])


def _find_mentioned_label(text: str, options: Sequence[str]) -> frozenset[str]:
    """Return the only option that `text` mentions, unless it may be rejected or part of working."""
    if _NEGATION_PATTERN.search(text):
        return frozenset()
    labels = set(_MENTION_PATTERN.findall(text))
    mentions = [f"({label})" for label in labels] + list(labels)
    if options:
        padded_text = f" {' '.join(split_words(text))} "
        for label, option in zip(ascii_uppercase, options, strict=False):
            if f" {' '.join(normalize_phrase(option))} " in padded_text:
                labels.add(label)
                mentions.append(option)
    return frozenset(labels if len(labels) == 1 and _is_conclusion(text, mentions) else "")


def _is_conclusion(text: str, mentions: list[str]) -> bool:
    """Return whether `mentions`, which spell one option, are what `text` concludes.

    A response that was cut off concludes nothing, and a number also occurs in calculations.
    """
    if (number := extract_final_number(mentions[-1])) and number.is_finite:
        final_number = extract_final_number(text)
        if not final_number or final_number[1:] != number[1:]:
            return False
    padded_text = f" {' '.join(split_words(text))}"
    endings = tuple(f" {' '.join(normalize_phrase(mention))}" for mention in mentions)
    is_short_reply = len(text) <= _MAX_SHORT_REPLY_CHARS and not any(map(str.isdecimal, text))
    return is_short_reply or padded_text.endswith(endings) or text.endswith(_SENTENCE_ENDINGS)
