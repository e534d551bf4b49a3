"""Text that spells a model's control tokens: documents between end tokens, and dialogues that a template has written.

Such text is read as what it stands for. Left as it is, it would teach a model to spell the tokens.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from uzaleat.data.readers.rows import Row
from uzaleat.data.schema.messages import ROLES_BY_NAME

START_TOKENS = ("<s>", "<bos>", "<|startoftext|>", "<|begin_of_text|>", "<｜begin▁of▁sentence｜>")
END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<｜end▁of▁sentence｜>")


class Markup(NamedTuple):
    opening: re.Pattern[str]  # of a turn; its group names the role
    endings: tuple[str, ...]  # of a turn


MARKUPS = {
    "ChatML": Markup(re.compile(r"<\|im_start\|>(\w+)(?:[ \r]*\n|<\|im_sep\|>)"), ("<|im_end|>",)),
    "Llama 3": Markup(re.compile(r"<\|start_header_id\|>(\w+)<\|end_header_id\|>"), ("<|eot_id|>", "<|eom_id|>")),
    "Llama 2, Mistral": Markup(re.compile(r"(?:\[INST\]\s*(?=<<SYS>>))?(<</?SYS>>|\[/?INST\])"), ("</s>",)),
    "Gemma": Markup(re.compile(r"<start_of_turn>(\w+)[ \r]*\n"), ("<end_of_turn>",)),
    "Gemma 4": Markup(re.compile(r"<\|turn>(\w+)[ \r]*\n"), ("<turn|>",)),
    "Phi, Zephyr": Markup(re.compile(r"<\|(system|user|assistant)\|>"), ("<|end|>", "</s>")),
}
TRANSCRIPT = Markup(re.compile(r"(?:\A|\n\r?\n)(Human|Assistant):"), ())  # of HH-RLHF: plain words, so not in MARKUPS
# Glaive's, in a dialogue's column. A function's response has no role here, so its row is refused and not misread.
SCRIPT = Markup(re.compile(r"(?:\A|\n)(SYSTEM|USER|HUMAN|ASSISTANT|FUNCTION RESPONSE|User|Human|Assistant):"), ())

_ROLES = ROLES_BY_NAME | {"<<sys>>": "system", "<</sys>>": "user", "[inst]": "user", "[/inst]": "assistant"}
_START = "|".join(map(re.escape, START_TOKENS))
_LEAD = re.compile(rf"(?:\s++|{_START})*+")
_BEFORE_MARKUP = re.compile(rf"{_LEAD.pattern}(?=[<\[])")
_END = re.compile("|".join(map(re.escape, END_TOKENS)))
_NEW_DIALOGUE = re.compile(rf"\n<s>|(?!</?s>)(?:{_START}|{_END.pattern})")  # Llama 2 has <s> and </s> around each turn
_STRUCK = re.compile(r"[^\s>][ \t]*<s>")  # HTML's, within a line
_SENTENCE_END = r"""[.!?…。！？]["'”’»)]?"""
_BETWEEN_TEXTS = (  # what stands before an end token, and after it, where it is no mention within a sentence
    (re.compile(rf"(?:\A|\n|{_SENTENCE_END})[ \t]*\Z|\S\Z"), re.compile(rf"[ \t\r]*(?:\n|\Z|{_START}|{_END.pattern})")),
    (re.compile(r"""(?:\A|[^\s"'`(=])\Z"""), re.compile(r"\w")),
    (re.compile(rf"{_SENTENCE_END}\s?\Z"), re.compile(r""" ?["“«]?[A-ZА-Я]""")),
)
CONTEXT_CHARS = 16

Turns = list[dict[str, str]]


def parts_of(text: str) -> list[str | Turns]:
    """The documents and dialogues that a text stands for. Most often that is the text itself."""
    if not markup_of(text) and not _END.search(text):
        return [text]
    if dialogues := dialogues_in(text):
        return [*dialogues]
    parts: list[str | Turns] = []
    for document in _documents_in(text):
        parts += dialogues_in(document) or [document]
    return parts


def parted_rows(rows: Iterator[Row]) -> Iterator[Row]:
    """A row for each part of a text file."""
    return ((line, part) for line, text in _whole_documents(rows) for part in parts_of(text))


def markup_of(text: str) -> Markup | None:
    """The markup whose first turn opens the text."""
    if not (lead := _BEFORE_MARKUP.match(text)):
        return None
    return next((markup for markup in MARKUPS.values() if markup.opening.match(text, lead.end())), None)


def dialogues_in(text: str, markup: Markup | None = None) -> list[Turns]:
    """The dialogues that make up the whole text; none if any of it is something else."""
    if not (markup := markup or markup_of(text)):
        return []
    lead, *pieces = markup.opening.split(text.lstrip())
    if not _LEAD.fullmatch(lead):
        return []
    dialogues: list[Turns] = []
    is_new = True
    for name, body in zip(pieces[::2], pieces[1::2], strict=True):
        role, content = _ROLES.get(name.lower()), _without_tail(body, (*markup.endings, *END_TOKENS, *START_TOKENS))
        if not role or any(ending in content for ending in markup.endings):
            return []
        if is_new or (role == "system" and dialogues[-1][-1]["role"] == "assistant"):
            dialogues.append([])
        dialogues[-1].append({"role": role, "content": content.strip()})
        is_new = role == "assistant" and bool(_NEW_DIALOGUE.search(body, len(content)))
    if dialogues and dialogues[-1][-1] == {"role": "assistant", "content": ""}:  # a generation prompt
        dialogues[-1].pop()
    return list(filter(None, dialogues))


def _without_tail(text: str, tokens: tuple[str, ...]) -> str:
    end = len(text)
    while end and (text[end - 1].isspace() or text.endswith(tokens, 0, end)):
        end -= next((len(token) for token in tokens if text.endswith(token, 0, end)), 1)
    return text[:end]


def _documents_in(text: str) -> list[str]:
    """The texts between the end tokens; or the text as it is, if none parts it."""
    if not (cuts := _separators(text)):
        return [text]
    bounds = zip([0, *(end for _, end in cuts)], [*(start for start, _ in cuts), len(text)], strict=True)
    pieces = (_LEAD.sub("", text[start:end], count=1).rstrip() for start, end in bounds)
    return list(filter(None, pieces))


def _separators(text: str) -> list[tuple[int, int]]:
    tokens = list(_END.finditer(text))
    if tokens and "<s>" in text and _STRUCK.search(text):
        tokens = [token for token in tokens if token[0] != "</s>"]
    return [
        (start, end)
        for start, end in (token.span() for token in tokens)
        if any(
            after.match(text, end) and before.search(text, max(start - CONTEXT_CHARS, 0), start)
            for before, after in _BETWEEN_TEXTS
        )
    ]


def _whole_documents(rows: Iterator[Row]) -> Iterator[Row]:
    """Moves each cut of a large text file back to where its last whole document or dialogue ends."""
    held_line, held, end = 0, "", 0
    for line, text in rows:
        if held:
            yield held_line, held[:end]
            line, text = held_line + held.count("\n", 0, end), held[end:] + text
        end = _last_end(text)
        held_line, held = line, text if end else ""
        if not end:
            yield line, text
    if held:
        yield held_line, held


def _last_end(text: str) -> int:
    if markup := markup_of(text):
        turns = list(markup.opening.finditer(text))
        return max((turn.start() for turn in turns[1:] if turn[1] == turns[0][1]), default=0)
    return max((end for _, end in _separators(text)), default=0)
