"""Exact match and token F1, after SQuAD's but for any script, numbers and code; and whether JSON and calls match."""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from uzaleat.evaluation.answers import Answer
from uzaleat.evaluation.reply_format import ReplyFormat
from uzaleat.evaluation.tool_calls import JSON
from uzaleat.tokenizer import Tokenizer

_FENCE = re.compile(r"```[\w+#-]*[ \t]*\n|```")
_CODE = re.compile(r"```|[{}][ \t]*$|\);[ \t]*$|\):[ \t]*\n[ \t]+\S|^(?:def|class) .*:", re.MULTILINE)
_WIDE = re.compile("[\uff00-\uffef]+")  # NFKC on everything would turn 2² into 22
_PLAIN_SIGNS = str.maketrans("\u2212\u2018\u2019\u201c\u201d", "-''\"\"")
_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")
_ZERO_FRACTION = re.compile(r"(?<![\d.])(\d+)\.0+(?!\.?\d)")
_UNSPACED = "CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN"  # as their letters' names begin
_SENTENCE_MARKS = frozenset(".,;:!?¡¿…'\"`*«»„‚‹›。、「」『』،؛؟।॥։።")
# Over the kinds of a text's characters: a number with its sign, a word, or any one character with its marks.
_TOKEN = re.compile(r"(?<![a0)])-?\.0+|(?:(?<![a0)])-)?0+(?:\.0+)*|a[a0m]*|[^ ]m*")
_INDENT = re.compile(r"^[ \t]+(?=\S)", re.MULTILINE)


@functools.cache
def _kind(character: str) -> str:
    """`0` for a digit, `a` for a letter, `m` for a mark on one, and `x` for one that is a token by itself."""
    category = unicodedata.category(character)
    if character.isspace() or category == "Cf":
        return " "
    if category[0] == "L" or character == "_":
        return "x" if unicodedata.name(character, "").startswith(_UNSPACED) else "a"
    return "0" if category == "Nd" else "m" if category[0] == "M" else character if character in "-.)" else "x"


def _split(text: str) -> list[str]:
    return [text[found.start() : found.end()] for found in _TOKEN.finditer("".join(map(_kind, text)))]


def tokens_of(text: str, is_code: bool = False) -> list[str]:
    """Words, numbers and signs. Code keeps its case and its indentation, and every sign."""
    text = unicodedata.normalize("NFC", _FENCE.sub("", text)).strip()
    if is_code:
        depths = sorted({len(indent) for indent in _INDENT.findall(text)})
        return _split(_INDENT.sub(lambda indent: "\u21e5" * (1 + depths.index(len(indent[0]))), text))
    text = _WIDE.sub(lambda wide: unicodedata.normalize("NFKC", wide[0]), text).translate(_PLAIN_SIGNS).casefold()
    tokens = _split(_ZERO_FRACTION.sub(r"\1", _THOUSANDS.sub(lambda number: number[0].replace(",", ""), text)))
    inner = [at for at, token in enumerate(tokens) if token not in _SENTENCE_MARKS]
    return tokens[inner[0] : inner[-1] + 1] if inner else tokens


def token_f1(wanted: Sequence[str], written: Sequence[str]) -> float:
    """The harmonic mean of precision and recall, over bags of tokens."""
    shared = (Counter(wanted) & Counter(written)).total()
    return 2 * shared / (len(wanted) + len(written)) if wanted or written else 1.0


def _comparable(value: Any) -> Any:
    """Python takes True for 1, and JSON does not."""
    if isinstance(value, dict):
        return {key: _comparable(item) for key, item in value.items()}
    return list(map(_comparable, value)) if isinstance(value, list | tuple) else (isinstance(value, bool), value)


def _json_in(text: str) -> Any:
    """The object or list that is the whole text, perhaps in a code fence. Else None."""
    text = text.strip()
    if (fence := _FENCE.match(text)) and text.endswith("```"):
        text = text[fence.end() : -len("```")]
    try:
        return _comparable(value) if isinstance(value := JSON.decode(text), dict | list) else None
    except (ValueError, RecursionError):
        return None


class Grade(NamedTuple):
    kind: str  # of the wanted answer: "text", "json" or "tool_call"
    is_match: bool
    f1: float
    parses: bool = True


@dataclass(frozen=True)
class AnswerScores:
    """Each share is of the count before it, and is None if that is 0."""

    answers: int
    exact_match: float | None  # JSON and tool calls match by their structure
    f1: float | None
    cut_off: float | None  # by the limit on tokens
    json_answers: int
    json_parse: float | None
    json_match: float | None
    tool_calls: int  # answers that call one tool or more
    tool_call_parse: float | None
    tool_call_match: float | None


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None


class Grader:
    """Compares written answers with wanted ones, in the format of one chat template. Reasoning is left out of both."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._format = ReplyFormat(tokenizer)

    def _calls_in(self, text: str) -> Any:
        return _comparable([(call.name, call.arguments) for call in self._format.calls_in(text)[1]]) or None

    def grade(self, answer: Answer) -> Grade:
        wanted = self._format.final(answer.wanted or "")
        written = "" if answer.is_in_reasoning else self._format.final(answer.text)
        is_code = bool(_CODE.search(wanted))
        tokens = [tokens_of(text, is_code) for text in (wanted, written)]
        words = [[token for token in some if is_code or token not in _SENTENCE_MARKS] or some for some in tokens]
        for kind, parse in ("tool_call", self._calls_in), ("json", _json_in):
            if (structure := parse(wanted)) is not None:
                is_match = (own := parse(written)) == structure
                values = [[token for token in some if any(map(str.isalnum, token))] for some in words]
                return Grade(kind, is_match, 1.0 if is_match else token_f1(*values), own is not None)
        return Grade("text", tokens[0] == tokens[1], token_f1(*words))

    def scores(self, answers: Sequence[Answer]) -> AnswerScores:
        grades = list(map(self.grade, answers))

        def of_kind(kind: str) -> tuple[int, float | None, float | None]:
            some = [grade for grade in grades if grade.kind == kind]
            return len(some), _mean([grade.parses for grade in some]), _mean([grade.is_match for grade in some])

        return AnswerScores(
            len(grades),
            _mean([grade.is_match for grade in grades]),
            _mean([grade.f1 for grade in grades]),
            _mean([not answer.stopped for answer in answers]),
            *of_kind("json"),
            *of_kind("tool_call"),
        )
