"""Dialogues to ids, through a model's chat template. Any template but our own runs in the sandbox."""

import bisect
import functools
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from uzaleat.system.sandbox import MAX_SECONDS, Sandbox
from uzaleat.tokenizer import chatml, rendering
from uzaleat.tokenizer.dialogue import ROLES, Dialogue, Message, ToolCall, exchange
from uzaleat.tokenizer.text import cut_text, well_formed
from uzaleat.tokenizer.words import prepends_space, word_end, word_pattern

MAX_TEMPLATE_CHARS = 2**17
SECONDS_PER_MESSAGE, SECONDS_PER_CHAR = 0.05, 0.000002  # several times what the slowest real template takes

PIECE_CHARS = 1 << 16
MAX_REMEMBERED_CHARS = 1 << 12
NO_WORD = "\U0010fffd"  # joins with nothing

_sandbox = Sandbox(rendering.__file__, "chat template")


class Span(NamedTuple):
    """A stretch of a document: text that is still to be encoded, or ids."""

    content: str | list[int]
    scored: bool
    role: str | None = None  # of the message whose text begins here


class Layout(NamedTuple):
    """A dialogue as it is trained on. Each sequence ends with an answer."""

    sequences: list[list[Span]]
    losses: Sequence[str] = ()  # what the template leaves out, such as "reasoning"
    refusal: str | None = None  # why there is no sequence


class ChatTemplate:
    def __init__(self, backend: Any, text: str, variables: Mapping[str, Any], stop_ids: Iterable[int]) -> None:
        self._ids = {token.content: i for i, token in backend.get_added_tokens_decoder().items() if token.special}
        self._ids.pop("", None)
        stops = [token for token in map(backend.id_to_token, stop_ids) if token in self._ids]
        self._length, self._rules = len(text), json.dumps([text, dict(variables), [*self._ids], stops])
        names = [name if name in text else name.replace("|", "｜") for name in (chatml.TURN_START, chatml.TURN_END)]
        is_ours = text.replace("｜", "|") == chatml.CHATML and all(name in self._ids for name in names)
        self._turn_ids = [self._ids[name] for name in names] if is_ours else None

    def prompt(self, dialogue: Dialogue) -> list[Span]:
        """Up to where the next answer begins."""
        if self._turn_ids:
            return [*self._chatml(dialogue), Span(self._turn_ids[:1], False), Span("assistant\n", False)]
        return self._spans(self._call("prompt", MAX_SECONDS, dialogue.to_json()))

    def lay_out(self, dialogues: Sequence[Dialogue], day: str | None = None) -> list[Layout]:
        """`day` is the date that a template may ask for, as in 2026-01-31; by default today."""
        if self._turn_ids:
            return [Layout([until_last_answer(self._chatml(dialogue))]) for dialogue in dialogues]
        seconds = sum(
            SECONDS_PER_MESSAGE + SECONDS_PER_CHAR * len(m.content) for one in dialogues for m in one.messages
        )
        results = self._call("lay out", seconds, [dialogue.to_json() for dialogue in dialogues], day)
        return [
            Layout([], refusal=one) if isinstance(one, str) else Layout([*map(self._spans, one[0])], one[1])
            for one in results
        ]

    def turn_closing(self) -> list[int]:
        """The control tokens that it puts after an answer, both at the end and before another turn."""
        question, answer = (dialogue := exchange("a", "b0b")).messages
        (layout,) = self.lay_out([dialogue])
        if layout.refusal:
            raise _sandbox.failure(layout.refusal)
        last, earlier = (
            _controls_in(itertools.dropwhile(lambda span: answer.content not in str(span.content), spans))
            for spans in (layout.sequences[0], self.prompt(Dialogue((question, answer, question))))
        )
        return [i for i, other in zip(last, earlier, strict=False) if i == other] or last

    def closing_text(self) -> str:
        """The text that it puts after an answer, if it puts no control token there."""
        (layout,) = self.lay_out([exchange("a", "b0b")])
        spans = [span for spans in layout.sequences for span in spans if span.scored]
        return "" if _controls_in(spans) else "".join(str(span.content) for span in spans).partition("b0b")[2]

    def written_controls(self) -> tuple[int, ...]:
        call = Message("assistant", "", reasoning="c", tool_calls=(ToolCall("f", {}, "call00001"),))
        question, answer = (plain := exchange("a", "b")).messages
        calling = Dialogue((question, call, Message("tool", "d", tool_call_id="call00001"), answer))
        layouts = self.lay_out([plain, plain.with_system("s"), calling])
        return tuple(sorted({i for layout in layouts for spans in layout.sequences for i in _controls_in(spans)}))

    def _call(self, task: str, seconds: float, *arguments: object) -> Any:
        if self._length > MAX_TEMPLATE_CHARS:
            raise _sandbox.failure(f"it has {self._length:,} characters, and the limit is {MAX_TEMPLATE_CHARS:,}")
        return _sandbox.call(task, seconds, self._rules, *arguments)

    def _spans(self, pieces: list[rendering.Piece]) -> list[Span]:
        return [
            Span([self._ids[text]] if is_control else well_formed(text), is_scored, "user" if opens else None)
            for text, is_control, is_scored, opens in pieces
        ]

    def _chatml(self, dialogue: Dialogue) -> list[Span]:
        assert self._turn_ids
        start, end, spans = Span(self._turn_ids[:1], False), self._turn_ids[1:], list[Span]()
        for role, text, is_learned in chatml.turns(dialogue):
            spans += (start, _ROLE_LINES[role], Span(text, is_learned, role), Span(end, is_learned), _NEWLINE)
        return spans


_ROLE_LINES, _NEWLINE = {role: Span(f"{role}\n", False) for role in ROLES}, Span("\n", False)


def _controls_in(spans: Iterable[Span]) -> list[int]:
    return [i for span in spans if not isinstance(span.content, str) for i in span.content]


def until_last_answer(spans: list[Span]) -> list[Span]:
    """Nothing is learned from what follows it."""
    while spans and not spans[-1].scored:
        spans.pop()
    return spans


class Joiner:
    """Encodes as transformers does: all between two control tokens as one text.

    A token that lies in two spans goes to the later, so the first token of an answer is always scored.
    """

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        controls = {i: token for i, token in backend.get_added_tokens_decoder().items() if token.special}
        self._strip_before = {i for i, token in controls.items() if token.lstrip}
        self._strip_after = {i for i, token in controls.items() if token.rstrip}
        self._pattern, self._word_end = word_pattern(backend), word_end(backend)
        splitter = backend.pre_tokenizer
        self._marks_opening = splitter is not None and b'"prepend_scheme":"first"' in splitter.__getstate__()
        self._marks_pieces = self._marks_opening or prepends_space(backend)
        self._remembered = functools.lru_cache(maxsize=256)(self._shared_out)

    def join(self, spans: list[Span]) -> list[Span]:
        """Text stays text where the tokenizer would cut it just so, as it is then encoded faster."""
        joined: list[Span] = []
        run: list[Span] = []
        before = None
        for span in spans:
            if isinstance(span.content, str):
                run.append(span)
                continue
            if run:
                joined += self._encoded(run, before, span.content[0])
            joined.append(span)
            run, before = [], span.content[-1]
        return joined + self._encoded(run, before, None) if run else joined

    def _encoded(self, run: list[Span], before: int | None, after: int | None) -> list[Span]:
        lstrips, rstrips = before in self._strip_after, after in self._strip_before
        texts = tuple(str(span.content) for span in run)
        if self._pattern and not (lstrips or rstrips) and all(map(self._is_word_end, texts, texts[1:])):
            return run
        if self._word_end and not rstrips and (space := self._word_end.search(texts[-1])):
            last, at = run[-1], space.end()  # only the words at the seams need their offsets
            near = self._encoded([*run[:-1], last._replace(content=texts[-1][:at])], before, None)
            return [*near, Span(texts[-1][at:], last.scored)]
        share_out = self._remembered if sum(map(len, texts)) <= MAX_REMEMBERED_CHARS else self._shared_out
        shares = share_out(texts, before is None, lstrips, rstrips)
        return [Span(ids, span.scored, span.role) for span, ids in zip(run, shares, strict=True)]

    def _is_word_end(self, before: str, after: str) -> bool:
        """GPT-2's pattern leaves the last of several newlines to stand alone, but not at the end of a text.

        Tekken's and GPT-4o's join a slash to the punctuation and the newlines before it.
        """
        is_alone = self._pattern == "llama3" or bool(before[-2:-1].strip())
        return before[-1:] == "\n" and is_alone and not (after[:1].isspace() or after[:1] == "/")

    def _shared_out(self, texts: tuple[str, ...], opens: bool, lstrips: bool, rstrips: bool) -> list[list[int]]:
        text = "".join(texts)
        skipped = len(text) - len(text.lstrip()) if lstrips else 0
        seams = [at - skipped for at in itertools.accumulate(map(len, texts[:-1]))]
        ids: list[int] = []
        counts = [0] * len(seams)
        for some, offsets, shift in self._located((text.rstrip() if rstrips else text)[skipped:], opens):
            ids += some
            counts = [n + bisect.bisect(offsets, at - shift, key=_end) for n, at in zip(counts, seams, strict=True)]
        return [ids[first:last] for first, last in itertools.pairwise([0, *counts, len(ids)])]

    def _located(self, text: str, opens: bool) -> Iterator[tuple[list[int], list[tuple[int, int]], int]]:
        """Ids, their offsets, and what those count from. SentencePiece puts a space before the text that opens all."""
        first = 0
        for piece in cut_text(text, PIECE_CHARS, 2 * PIECE_CHARS, self._word_end):
            lead = NO_WORD * (self._marks_pieces if first else self._marks_opening and not opens)
            encoded = self._backend.encode(lead + piece, add_special_tokens=False)
            offsets = encoded.offsets
            led = bisect.bisect(offsets, len(lead), key=_end) if lead else 0
            yield encoded.ids[led:], offsets[led:], first - len(lead)
            first += len(piece)


def _end(offsets: tuple[int, int]) -> int:
    return offsets[1]
