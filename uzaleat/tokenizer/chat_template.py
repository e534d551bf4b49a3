"""Dialogues to ids, through a chat template.

The template is rendered with placeholders, so no message's text passes through it. Control tokens count only in
that frame, and the messages are then set into it.
"""

import bisect
import contextlib
import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from uzaleat.errors import UzaleatError
from uzaleat.system.sandbox import MAX_SECONDS, Sandbox
from uzaleat.tokenizer import sandbox_tasks
from uzaleat.tokenizer.dialogue import Message
from uzaleat.tokenizer.text import cut_text, well_formed

MAX_TEMPLATE_CHARS = 2**17
MAX_FRAME_CHARS, MAX_CHARS_PER_MESSAGE = 2**16, 2**8  # that it writes: the first, and the second for each message

END_OF_TEXT, TURN_START, TURN_END = CONTROL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
MASK = "<|mask|>"

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

_PLACEHOLDER = re.compile("\ue000([0-9]+)\ue001")
_sandbox = Sandbox(sandbox_tasks.__file__, "chat template")

PIECE_CHARS = 1 << 16
PROBE = "\u2003"  # a space that no template writes: where it is missing, the template has trimmed the message
NO_WORD = "\U0010fffd"  # joins with nothing

Parts = list[str | int]  # text, and the ids of control tokens


def render_frame(
    template: str,
    roles: tuple[str, ...],
    reply_prompt: bool,
    special_tokens: Mapping[str, str] | None = None,
    margin: str = "",
) -> list[str]:
    """The template's own text before, between and after the messages: one string more than there are roles.

    Each message has `margin` at both ends, and what the template leaves of that stays in the frame.
    """
    messages = [{"role": role, "content": f"{margin}\ue000{index}\ue001{margin}"} for index, role in enumerate(roles)]
    variables = {**(special_tokens or {}), "messages": messages, "add_generation_prompt": reply_prompt}
    if template.replace("｜", "|") == CHATML:  # our own, whose control tokens may have been renamed
        text = sandbox_tasks.render(template, variables)
    elif len(template) > MAX_TEMPLATE_CHARS:
        raise _sandbox.failure(f"it has {len(template):,} characters, and the limit is {MAX_TEMPLATE_CHARS:,}")
    else:
        max_chars = MAX_FRAME_CHARS + MAX_CHARS_PER_MESSAGE * len(roles)
        text = well_formed(_sandbox.call("render", MAX_SECONDS, template, variables, max_chars))
    parts = _PLACEHOLDER.split(text)
    if parts[1::2] != [str(index) for index in range(len(roles))]:
        raise UzaleatError("The model's chat template does not show each message once and in order.")
    return parts[::2]


class Frame(NamedTuple):
    gaps: list[Parts]  # before, between and after the messages
    trims: list[tuple[bool, bool]]  # whether each message loses the white space at its start, and at its end


class ChatEncoder:
    """Encodes chats. `apart` and `joined` give the template's text and the messages in turn, template first."""

    def __init__(self, backend: Any, template: str, special_tokens: Mapping[str, str]) -> None:
        self._backend, self._template, self._special_tokens = backend, template, special_tokens
        self._controls = {i: token for i, token in backend.get_added_tokens_decoder().items() if token.special}
        self._ids: dict[str, str | int] = {token.content: i for i, token in self._controls.items()}
        self._frame = functools.lru_cache(maxsize=256)(self._rendered)
        self._gap_ids = functools.lru_cache(maxsize=256)(self._encoded_gaps)
        splitter = backend.pre_tokenizer
        self._marks_opening = splitter is not None and b'"prepend_scheme":"first"' in splitter.__getstate__()

    def written_controls(self) -> tuple[int, ...]:
        gaps = list(self._frame(("user", "assistant", "user"), True).gaps)
        for roles in ("system", "user", "assistant"), ("user", "assistant", "tool", "assistant"):
            with contextlib.suppress(UzaleatError):  # a template may refuse a role
                gaps += self._frame(roles, False).gaps
        return tuple(sorted({part for gap in gaps for part in gap if isinstance(part, int)}))

    def apart(self, messages: Sequence[Message], reply_prompt: bool) -> list[str | list[int]]:
        """Encodes only the template's text, and no message, so a prompt's ids never depend on its answer."""
        opening, *closings = self._gap_ids(tuple(message.role for message in messages), reply_prompt)
        return [opening, *(x for m, gap in zip(messages, closings, strict=True) for x in (m.content, gap))]

    def joined(self, messages: Sequence[Message], reply_prompt: bool) -> list[list[int]]:
        """Encodes as transformers does: all between two special tokens as one text. Messages get the seams."""
        gaps, trims = self._frame(tuple(message.role for message in messages), reply_prompt)
        parts: list[tuple[int, str | int]] = [(0, part) for part in gaps[0]]
        for number, (message, (at_start, at_end)) in enumerate(zip(messages, trims, strict=True), 1):
            text = well_formed(message.content.lstrip() if at_start else message.content)
            parts.append((2 * number - 1, text.rstrip() if at_end else text))
            parts += [(2 * number, part) for part in gaps[number]]

        groups: list[list[int]] = [[] for _ in range(2 * len(messages) + 1)]
        run: list[tuple[int, str]] = []
        before = None
        for owner, part in parts:
            if isinstance(part, str):
                run.append((owner, part))
            else:
                self._share_out(run, before, part, groups)
                groups[owner].append(part)
                run, before = [], part
        self._share_out(run, before, None, groups)
        return groups

    def _share_out(
        self, run: list[tuple[int, str]], before: int | None, after: int | None, groups: list[list[int]]
    ) -> None:
        """Encodes the texts between two control tokens as one, and gives each id to the group that it came from."""
        owners, text = [owner for owner, _ in run], "".join(text for _, text in run)
        ends = list(itertools.accumulate(len(text) for _, text in run))
        skipped = len(text) - len(text.lstrip()) if before is not None and self._controls[before].rstrip else 0
        text = text.rstrip() if after is not None and self._controls[after].lstrip else text
        at = 0
        for token, start, end in self._located(text[skipped:], opens=before is None):
            last = bisect.bisect_left(ends, skipped + end)
            began_in_message = last > 0 and owners[last - 1] % 2 and skipped + start < ends[last - 1]
            at = max(at, last - 1 if began_in_message else last)
            groups[owners[at]].append(token)

    def _located(self, text: str, opens: bool) -> Iterator[tuple[int, int, int]]:
        """Each token with its start and end. SentencePiece puts a space before the text that opens the whole."""
        first = 0
        for piece in cut_text(text, PIECE_CHARS, 2 * PIECE_CHARS):
            lead = NO_WORD * (self._marks_opening and not (opens and first == 0))
            encoded, shift = self._backend.encode(lead + piece, add_special_tokens=False), first - len(lead)
            for token, (start, end) in zip(encoded.ids, encoded.offsets, strict=True):
                if not lead or end > len(lead):
                    yield token, start + shift, end + shift
            first += len(piece)

    def _rendered(self, roles: tuple[str, ...], reply_prompt: bool) -> Frame:
        texts = render_frame(self._template, roles, reply_prompt, self._special_tokens, PROBE)
        trims = [(not a.endswith(PROBE), not b.startswith(PROBE)) for a, b in itertools.pairwise(texts)]
        written = filter("".join(texts).__contains__, self._ids)
        controls = "|".join(map(re.escape, sorted(written, key=len, reverse=True))) or "(?!)"
        gaps: list[list[str]] = [re.split(f"({controls})", t.removeprefix(PROBE).removesuffix(PROBE)) for t in texts]
        return Frame([[self._ids.get(part, part) for part in gap] for gap in gaps], trims)

    def _encoded_gaps(self, roles: tuple[str, ...], reply_prompt: bool) -> list[list[int]]:
        def ids(part: str | int) -> list[int]:
            return [part] if isinstance(part, int) else self._backend.encode(part, add_special_tokens=False).ids

        return [[i for part in gap for i in ids(part)] for gap in self._frame(roles, reply_prompt).gaps]
