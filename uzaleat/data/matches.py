"""Reads records as matching pairs, from which embeddings are learned: an anchor, its positive, and any negatives."""

from uzaleat.data.records import BadRecordError, Group, Preference, Record, TextPair
from uzaleat.data.store import MATCHES
from uzaleat.tokenizer.dialogue import Dialogue, Message

# Whether a pair's label says that its texts match.
_LABELS = dict.fromkeys(["1", "true", "yes", "entailment", "duplicate", "paraphrase", "equivalent", "relevant"], True)
_LABELS |= {f"not_{word}": False for word in _LABELS if len(word) > len("true")}
_LABELS |= dict.fromkeys(["0", "false", "no", "neutral", "contradiction", "irrelevant"], False)


def _word(mark: str) -> str:
    try:
        return f"{float(mark.replace(',', '.')):g}"
    except ValueError:
        return mark.strip().casefold().replace(" ", "_")


def _said(messages: tuple[Message, ...], *roles: str) -> list[str]:
    """The texts of the messages, if they have those roles and nothing but text. System text is passed over."""
    turns = [message for message in messages if message.role != "system"]
    is_plain = [turn.role for turn in turns] == [*roles] and all(x.content.strip() and not x.tool_calls for x in turns)
    return [turn.content for turn in turns] * is_plain


def _as_pair(record: Record) -> TextPair | None:
    match record:
        case TextPair():
            return record
        case Dialogue(messages) if texts := _said(messages, "user", "assistant"):
            return TextPair(texts[0], texts[1])
        case Preference(prompt, chosen, rejected):
            if texts := _said((*prompt.messages, *chosen, *rejected), "user", "assistant", "assistant"):
                return TextPair(texts[0], texts[1], (texts[2],))
    return None


def _refusal(pair: TextPair) -> str | None:
    if pair.is_judged:
        name, mark = ("score", f"{pair.score:g}") if pair.label is None else ("label", pair.label)
        if (matches := _LABELS.get(_word(mark))) is None:
            raise BadRecordError(
                f"embeddings are learned from texts that match, and the {name} {mark[:40]!r} does not say whether "
                "these do. Keep only the rows that match, and name their columns with --input-key and --output-key"
            )
        if not matches:
            return f"its {name} says that its texts do not match"
    sides = {pair.first.strip(), pair.second.strip()}
    if len(sides) == 1:
        return "its two texts are the same, which teaches nothing"
    if pair.second.strip() in map(str.strip, pair.negatives):
        return "its positive is one of its negatives too"
    return None


def as_match(record: Record, prompts: tuple[str, str]) -> Group | None:
    """A pair of texts, a question with its answer, or a preference, whose rejected answer is a negative."""
    if not (pair := _as_pair(record)):
        return None
    members = prompts[0] + pair.first, *(prompts[1] + text for text in (pair.second, *pair.negatives))
    return Group(MATCHES, members, refusal=_refusal(pair))
