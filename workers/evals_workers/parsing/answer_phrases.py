"""The phrases with which languages other than English state the chosen option.

To add a language, add its row to `_PHRASES_BY_LANGUAGE`. A phrase is an answer word, followed by
linking words or a colon, and then the label. A negation is never listed, so it never matches.
"""

from typing import NamedTuple


class _Phrases(NamedTuple):
    """Alternatives of a regular expression, separated by "|"."""

    answer_words: str
    linking_words: str


_PHRASES_BY_LANGUAGE = {
    "Arabic": _Phrases("الإجابة|الجواب", "الصحيحة|الصحيح|هي|هو|الخيار"),
    "Bengali": _Phrases("উত্তর", "হল|হলো|হচ্ছে"),
    "Chinese": _Phrases(
        "答案|正确选项|正確選項|[故应應]选|[故應]選|(?:因此|所以|本题)选",
        "是|为|為|应该|應該|应|应当|选项|選項|选择|选|選",
    ),
    "Dutch": _Phrases("antwoord", "is|dus|optie"),
    "French": _Phrases("réponse", "est|correcte|exacte|finale|donc|la|l'option"),
    "German": _Phrases("antwort|lösung", "ist|lautet|also|daher|somit|die|option"),
    "Hindi": _Phrases("उत्तर|जवाब", "है|विकल्प"),
    "Indonesian": _Phrases("jawabannya|jawaban|jawapan", "adalah|ialah|yang|benar|tepat|opsi"),
    "Italian": _Phrases("risposta", "è|corretta|esatta|finale|quindi|la|l'opzione"),
    "Japanese": _Phrases("答え|正解|解答|回答", "は|選択肢|、"),
    "Korean": _Phrases("정답|답변|답", "은|는"),
    "Persian": _Phrases("پاسخ|جواب", "صحیح|درست|گزینه"),
    "Polish": _Phrases("odpowiedź|odpowiedzią", "to|jest|brzmi"),
    "Portuguese": _Phrases("resposta|alternativa correta", "é|correta|final|a|letra|alternativa"),
    "Russian": _Phrases("ответ|відповідь", "это|вариант"),
    "Spanish": _Phrases("respuesta|opción correcta", "es|correcta|final|la|letra|opción"),
    "Swahili": _Phrases("jibu", "ni|sahihi"),
    "Thai": _Phrases("คำตอบ|คําตอบ", "คือ|ที่ถูกต้อง|ข้อ"),
    "Turkish": _Phrases("doğru cevap|cevap|yanıt", "şık"),  # noqa: RUF001
    "Vietnamese": _Phrases("đáp án|câu trả lời", "là|đúng"),
}

_ANSWER_WORDS, _LINKING_WORDS = (
    "|".join(column).replace(" ", "[ ]")
    for column in zip(*_PHRASES_BY_LANGUAGE.values(), strict=True)
)

FOREIGN_ANSWER_PREFIX = rf"""
    (?<![a-zA-Z错錯误誤不]) (?<!falsche[ ]) (?i:{_ANSWER_WORDS})
    (?: [\s】\]]{{0,3}} (?: (?i:{_LINKING_WORDS})(?![a-z])(?<![A-Z]) | [:=\u2013\u2014-] ) ){{1,5}}
    | (?:【答案】|[故应應]选|[故應]選|(?:因此|所以|本题)选|(?i:doğru[ ]cevap)) """
"""A fragment of a verbose pattern that matches up to the white space before a label."""

FOREIGN_CORRECT_SUFFIX = r"(?:选?项)?[是为]?(?:正确|正確|对的|對的)|が正解|[이가][ ]정답"
"""A fragment that follows a label to call it correct."""
