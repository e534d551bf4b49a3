"""The tokenizer: encodes text and dialogues to token ids, and decodes them."""

import codecs
import functools
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from numpy.typing import NDArray

from uzaleat.errors import UzaleatError
from uzaleat.legacy.tokenizer_bin import COUNT_LINE, read_tokens
from uzaleat.system.files import replacing
from uzaleat.system.memory import trim_heap
from uzaleat.tokenizer import world
from uzaleat.tokenizer.byte_level import Seams, is_plain_byte_level, is_whole_text, misread_tokens, whole_text_backend
from uzaleat.tokenizer.chat_template import ChatTemplate, Joiner, Layout, Span, until_last_answer
from uzaleat.tokenizer.chatml import CHATML, CONTROL_TOKENS, END_OF_TEXT, TURN_END, TURN_START, turns
from uzaleat.tokenizer.dialogue import Dialogue
from uzaleat.tokenizer.text import cut_text, well_formed
from uzaleat.tokenizer.tokenizer_json import check_size, json_of, matches_longest, parse_backend, vocab_size
from uzaleat.tokenizer.words import prepends_space, word_end

PIECE_CHARS = 1 << 12
MAX_WORD_CHARS = 1 << 16
MAX_SEAMLESS_CHARS = 1 << 19
MAX_FILE_BYTES = 1 << 28
MAX_WHOLE_CHARS = 1 << 16  # the library takes 200 bytes for each byte of a text, so a longer one goes in pieces
MAX_EXACT_CHARS = 1 << 20  # of a stretch with no seam, after which even `encode` cuts it
LEAD_CHARS = 64
MAX_STOP_IDS = 1 << 10
MASK = "<|mask|>"

_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")


class TextStream:
    """Decodes token by token. The pieces join to what `decode` gives for all the tokens at once."""

    def __init__(self, decode: Callable[[list[int]], str]) -> None:
        self._decode = decode
        self._shown: list[int] = []  # the tokens of the last piece: some decoders space a token by what precedes it
        self._held: list[int] = []

    def push(self, token: int) -> str:
        self._held.append(token)
        text = self._held_text()
        if not text or text.endswith("\ufffd"):  # perhaps the first bytes of a character
            return ""
        self._shown, self._held = self._held, []
        return text

    def finish(self) -> str:
        text = self._held_text()
        self._shown, self._held = [], []
        return text

    def _held_text(self) -> str:
        return self._decode(self._shown + self._held)[len(self._decode(self._shown)) :]


def added_around(backend: Any) -> tuple[list[int], list[int]]:
    """The ids that the post-processor puts before a text, and after it."""
    encoded = backend.encode("a")
    ids, own = encoded.ids, [at for at, sequence in enumerate(encoded.sequence_ids) if sequence is not None]
    return (ids[: own[0]], ids[own[-1] + 1 :]) if own else (ids[:1], ids[1:])


def as_stored(fields: Mapping[str, Any]) -> bytes:
    return json.dumps(fields, ensure_ascii=False).encode(errors="backslashreplace")  # JSON's escape of a surrogate


class Prompt(NamedTuple):
    ids: list[int]
    head: int  # of those, the ones before the first user's text, which stay when a long dialogue is cut


class Tokenizer:
    """A vocabulary with its chat template. Control tokens enter only by id, and spell nothing.

    A bare one has no template and no stop token, and puts nothing before, between or after the texts that it encodes.
    An imported one, which has `special_tokens`, encodes prompts as transformers does. So do all with their chats,
    unless they are `apart`: then a message and the template's text around it never share a token.
    """

    def __init__(
        self,
        backend: Any,
        chat_template: str,
        start_id: int,
        stop_ids: Iterable[int],
        bare: bool = False,
        end_id: int | None = None,
        mask_id: int | None = None,
        special_tokens: Mapping[str, str] | None = None,
        template_variables: Mapping[str, Any] | None = None,
        apart: bool = False,
        origin: Mapping[str, Any] | None = None,
    ) -> None:
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = True  # which means: as ordinary text
        self._backend = backend
        self.bare, self.apart = bare, apart
        self.origin = origin  # what its GGUF said that a tokenizer.json cannot, for an export
        self.imported = special_tokens is not None
        self.special_tokens = dict(special_tokens or {})  # by the names that templates use, such as bos_token
        self.chat_template = chat_template  # a base model has none
        self.template_variables = dict(template_variables or {})
        self.start_id = start_id  # opens a plain text in training
        self.end_id = start_id if end_id is None else end_id  # and closes it
        self.mask_id = mask_id
        self.stop_ids = tuple(stop_ids)
        self.control_ids = tuple(sorted(i for i, token in backend.get_added_tokens_decoder().items() if token.special))
        self.added_ids = tuple(sorted(backend.get_added_tokens_decoder()))  # those, and such as <think>
        self.vocab_size: int = vocab_size(backend)

    @classmethod
    def from_json(cls, text: str, bare: bool = False) -> "Tokenizer":
        """From the text of a tokenizer.json. Unless bare, it gains those of ChatML's control tokens that it lacks."""
        backend = parse_backend(text)
        return cls._bare(backend) if bare else cls._with_chatml(backend, {})

    @classmethod
    def from_bytes(cls, data: bytes, name: str, bare: bool = False) -> "Tokenizer":
        """From the content of a tokenizer.json, a tokenizer.bin or RWKV's vocabulary. Errors call it `name`."""
        data = data.removeprefix(codecs.BOM_UTF8).rstrip(b"\0")  # a plugin may count its string's terminator
        if world.FIRST_LINE.match(data):
            backend, named = (
                world.world_backend(data, name),
                dict.fromkeys(("bos_token", "eos_token"), world.END_OF_TEXT),
            )
            return cls._bare(backend) if bare else cls(backend, world.TEMPLATE, 0, [0], special_tokens=named)
        if COUNT_LINE.match(data):
            backend = whole_text_backend(read_tokens(data, name))
            # A learned token may spell a control token. It stays text, and the control token takes another name.
            taken = [token for token in CONTROL_TOKENS if backend.token_to_id(token) is not None]
            return cls._bare(backend) if bare else cls._with_chatml(backend, {t: t.replace("|", "｜") for t in taken})
        try:
            return cls.from_json(data.decode(), bare)
        except UzaleatError as error:
            raise UzaleatError(f"Cannot use {name}. {str(error).rstrip('.')}. Name another --tokenizer.") from error
        except Exception as error:  # the library raises plain Exception
            raise UzaleatError(
                f"{name} is not a tokenizer.json ({error}), nor a tokenizer.bin, whose first line is a count. "
                "Name another --tokenizer."
            ) from error

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], bare: bool = False) -> "Tokenizer":
        try:
            if Path(path).stat().st_size > MAX_FILE_BYTES:
                raise UzaleatError(f"{path} is above a tokenizer's limit of {MAX_FILE_BYTES >> 20} MiB. Name another.")
            data = Path(path).read_bytes()
        except OSError as error:
            raise UzaleatError(f"Cannot read the tokenizer {path}: {error.strerror}.") from error
        return cls.from_bytes(data, str(path), bare)

    @classmethod
    def _bare(cls, backend: Any) -> "Tokenizer":
        tokenizer = cls(backend, "", 0, (), bare=True)
        tokenizer.start_id = tokenizer.end_id = (tokenizer.encode("\n") or [0])[-1]
        return tokenizer

    @classmethod
    def _with_chatml(cls, backend: Any, renamed: dict[str, str]) -> "Tokenizer":
        template = CHATML
        for token, name in renamed.items():
            template = template.replace(token, name)
        backend.add_special_tokens([renamed.get(token, token) for token in CONTROL_TOKENS])
        start, end = (backend.token_to_id(renamed.get(token, token)) for token in (END_OF_TEXT, TURN_END))
        return cls(backend, template, start, (start, end), apart=is_whole_text(backend))  # its tokens span any text

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Tokenizer":
        try:
            backend = parse_backend(stored["tokenizer"])
            template, bare = str(stored["chat_template"]), bool(stored.get("bare"))
            named = stored.get("special_tokens")
            named = None if named is None else {name: token + "" for name, token in named.items()}
            check_size("stop tokens", len(stored["stop_ids"]), MAX_STOP_IDS)
            end, mask = stored.get("end_id"), stored.get("mask_id")
            chats = {**stored.get("template_variables", {})}, bool(stored.get("apart")), stored.get("origin")
            tokenizer = cls(backend, template, stored["start_id"], stored["stop_ids"], bare, end, mask, named, *chats)
        except UzaleatError:
            raise
        except Exception as error:
            raise UzaleatError(f"The stored tokenizer is damaged ({error!r}).") from error
        ids = (tokenizer.start_id, tokenizer.end_id, *tokenizer.stop_ids, 0 if mask is None else mask)
        if not all(type(i) is int and 0 <= i < tokenizer.vocab_size for i in ids):
            raise UzaleatError("The stored tokenizer is damaged: a start or stop id is outside its vocabulary.")
        return tokenizer

    def to_dict(self) -> dict[str, Any]:
        return {
            "tokenizer": json_of(self._backend),
            "chat_template": self.chat_template,
            "start_id": self.start_id,
            "stop_ids": list(self.stop_ids),
            **({"bare": True} if self.bare else {}),
            **({"end_id": self.end_id} if self.end_id != self.start_id else {}),
            **({"mask_id": self.mask_id} if self.mask_id is not None else {}),
            **({"special_tokens": self.special_tokens} if self.imported else {}),
            **({"template_variables": self.template_variables} if self.template_variables else {}),
            **({"apart": True} if self.apart else {}),
            **({"origin": self.origin} if self.origin else {}),
        }

    @functools.cached_property
    def stored(self) -> bytes:
        """`to_dict` as JSON. It is kept, since a large one takes half a second and ten times its size to make."""
        stored = as_stored(self.to_dict())
        trim_heap()
        return stored

    def with_mask(self) -> "Tokenizer":
        """Itself if it has a mask token, else a copy that has gained one."""
        if self.mask_id is not None:
            return self
        backend, (mask,) = self._gaining(MASK)
        return self._changed(backend=backend, mask_id=backend.token_to_id(mask))

    def with_chat(self) -> "Tokenizer":
        """Itself if it has a template or is bare, else a copy with ChatML."""
        return self if self.chat_template or self.bare else self.with_chatml()

    def with_chatml(self) -> "Tokenizer":
        """A copy that has ChatML and its tokens, and also stops at the end of a turn."""
        backend, (start, end) = self._gaining(TURN_START, TURN_END)
        opening = "".join("{{ " + json.dumps(backend.id_to_token(i)) + " }}" for i in self.prompt_edges[0])
        template = opening + CHATML.replace(TURN_START, start).replace(TURN_END, end)
        stop_ids = dict.fromkeys([*self.stop_ids, backend.token_to_id(end)])
        return self._changed(backend=backend, chat_template=template, stop_ids=stop_ids, template_variables={})

    def with_template(self, template: str, variables: Mapping[str, Any]) -> "Tokenizer":
        """A copy that also stops at the control token with which this template ends an answer."""
        changed = self._changed(chat_template=template, template_variables=variables)
        if not (closing := changed.turn_closing()) or set(closing).intersection(self.stop_ids):
            return changed
        return changed._changed(stop_ids=[*self.stop_ids, closing[0]])

    def without_template(self) -> "Tokenizer":
        return self._changed(chat_template="", template_variables={})

    def refusing_chats(self, reason: str) -> "Tokenizer":
        """A copy whose template only fails with that reason, and so is not replaced by ChatML unasked."""
        return self._changed(chat_template=f"{{{{ raise_exception({json.dumps(reason)}) }}}}", template_variables={})

    def _gaining(self, *controls: str) -> tuple[Any, list[str]]:
        """A new backend with these special tokens added, and their names. One that is learned too is renamed."""
        backend = parse_backend(json_of(self._backend))
        added = {token.content for token in backend.get_added_tokens_decoder().values()}
        names = [t if t in added or backend.token_to_id(t) is None else t.replace("|", "｜") for t in controls]
        backend.add_special_tokens([name for name in names if backend.token_to_id(name) not in self.control_ids])
        return backend, names

    def _changed(self, **changes: Any) -> "Tokenizer":
        kept = "chat_template start_id stop_ids bare end_id mask_id template_variables apart origin"
        own = {"backend": self._backend, "special_tokens": self.special_tokens if self.imported else None}
        return Tokenizer(**own | {name: getattr(self, name) for name in kept.split()} | changes)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a tokenizer.json, whichever format was read."""
        try:
            with replacing(Path(path)) as draft:
                draft.write_text(self._backend.to_str(pretty=True), "utf-8")
        except OSError as error:
            raise UzaleatError(f"Cannot write the tokenizer {path}: {error.strerror}.") from error

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokenizer) and self.to_dict() == other.to_dict()

    @functools.cached_property
    def byte_lengths(self) -> NDArray[np.int32]:
        """[vocab_size]: the UTF-8 bytes that each token spells."""
        added = self._backend.get_added_tokens_decoder()
        byte_level = isinstance(self._backend.decoder, tokenizers.decoders.ByteLevel)
        anchor = self.encode("a")
        lengths, skipped = np.zeros(self.vocab_size, np.int32), len(self.decode(anchor).encode())
        for index, token in enumerate(map(self._backend.id_to_token, range(self.vocab_size))):
            if token is None:
                continue
            if index in added:
                lengths[index] = 0 if added[index].special else len(token.encode())
            elif byte_level:
                lengths[index] = len(token)  # one character stands for each byte
            elif _BYTE_TOKEN.fullmatch(token):
                lengths[index] = 1
            else:  # decoded after a word, since these decoders drop the space before the first
                lengths[index] = len(self._backend.decode([*anchor, index], True).encode()) - skipped
        return lengths

    @functools.cached_property
    def _seams(self) -> Seams | None:
        return Seams(self._backend) if is_whole_text(self._backend) or matches_longest(self._backend) else None

    def cut(self, text: str) -> Iterator[str]:
        """Short pieces that encode to the ids of the whole. Only a very long stretch is cut where that may not hold."""
        if self._seams:
            return self._seams.cut(text, PIECE_CHARS, MAX_SEAMLESS_CHARS)
        return cut_text(text, PIECE_CHARS, MAX_WORD_CHARS, self.word_end)

    def cut_apart(self, text: str) -> Iterator[str]:
        """As `cut`, but where the tokenizer puts a space before any text, a later piece is left without its own."""
        if not prepends_space(self._backend):
            yield from self.cut(text)
            return
        held = ""
        for piece in self.cut(text):
            if held and piece != " ":
                yield held
                held = piece.removeprefix(" ")
            else:
                held += piece
        yield held

    def encode(self, text: str) -> list[int]:
        text = well_formed(text)
        if len(text) > PIECE_CHARS and self._seams:
            return [i for piece in self._seams.cut(text, PIECE_CHARS, MAX_EXACT_CHARS) for i in self._ids(piece)]
        ids: list[int] = []
        lead = ""  # some tokenizers put a space before a text, so a piece is encoded after the end of the last
        for piece in cut_text(text, MAX_WHOLE_CHARS, 2 * MAX_WHOLE_CHARS):
            before, joined = self._ids(lead) if lead else [], self._ids(lead + piece)
            ids += joined[len(before) :] if joined[: len(before)] == before else self._ids(piece)
            lead = piece[-LEAD_CHARS:]
        return ids

    def _ids(self, text: str) -> list[int]:
        ids: list[int] = self._backend.encode(text, add_special_tokens=False).ids
        return ids

    @functools.cached_property
    def prompt_edges(self) -> tuple[list[int], list[int]]:
        """The ids before and after a raw prompt, such as BOS. An encoder of our own gets those of its training."""
        if self.imported:
            return added_around(self._backend)
        return ([], []) if self.mask_id is None or self.bare else ([self.start_id], [self.end_id])

    def encode_prompt(self, text: str) -> list[int]:
        """Raw text as the model's own tokenizer encodes it: with a start token, say, or between [CLS] and [SEP]."""
        before, after = self.prompt_edges
        return [*before, *self.encode(text), *after]

    def encode_many(self, texts: list[str]) -> Iterator[list[int]]:
        """The ids of each text, on all cores."""
        return (encoded.ids for encoded in self._backend.encode_batch_fast(texts, add_special_tokens=False))

    @property
    def splits_as_gpt2(self) -> bool:
        """Whether a word's ids depend on that word alone, with GPT-2's idea of a word."""
        return is_plain_byte_level(self._backend) and bool(self._backend.pre_tokenizer.use_regex)

    @functools.cached_property
    def word_end(self) -> re.Pattern[str] | None:
        """Matches a character after which the same holds, with a space next. None if no such place is sure."""
        return word_end(self._backend)

    def forget_words(self) -> None:
        """Turns off the library's cache of words, which in text without spaces takes tens of megabytes a thread."""
        if isinstance(self._backend.model, tokenizers.models.BPE):
            self._backend.model._resize_cache(0)

    @functools.cached_property
    def _respelled(self) -> dict[int, str]:
        """The added tokens that the library would decode wrongly, respelled. An id of a learned token is left alone."""
        return {
            i: token for i, token in misread_tokens(self._backend).items() if not self._backend.model.id_to_token(i)
        }

    def decode(self, ids: Iterable[int]) -> str:
        ids = list(map(int, ids))
        if self._respelled.keys().isdisjoint(ids):
            return str(self._backend.decode(ids, skip_special_tokens=True))
        tokens = (self._respelled.get(i) or self._backend.id_to_token(i) for i in ids if i not in self.control_ids)
        return str(self._backend.decoder.decode(list(filter(None, tokens))))

    def stream(self) -> TextStream:
        return TextStream(self.decode)

    def spell(self, ids: Iterable[int]) -> str:
        """As `decode`, but with the control tokens too."""
        groups, word = itertools.groupby(ids, set(self.control_ids).__contains__), self.encode("a")
        return "".join(  # after a word, since some decoders drop the space before the first
            "".join(map(self._backend.id_to_token, some))
            if are_controls
            else self.decode([*word, *some])[len(self.decode(word)) :]
            for are_controls, some in groups
        )

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        if not self.chat_template:
            raise UzaleatError(
                "The model has no chat template, so it reads only plain text. Fine-tune it on dialogues."
            )
        own = {"bos_token": self.start_id, "eos_token": (self.end_id, *self.stop_ids)[-1]}
        named = self.special_tokens if self.imported else {name: self.spell([i]) for name, i in own.items()}
        return ChatTemplate(self._backend, self.chat_template, named | self.template_variables, self.stop_ids)

    @functools.cached_property
    def _join(self) -> Callable[[list[Span]], list[Span]]:
        return list if self.apart else Joiner(self._backend).join

    @property
    def writes_date(self) -> bool:
        return "strftime_now" in self.chat_template

    def turn_closing(self) -> list[int]:
        return self._template.turn_closing()

    @functools.cached_property
    def reply_end(self) -> str:
        """The text that ends a reply, with RWKV's vocabulary, which has no control token for that. Else empty."""
        return self._template.closing_text() if self.chat_template and matches_longest(self._backend) else ""

    @property
    def chat_ids(self) -> tuple[int, ...]:
        """The ids of the special tokens that the chat template writes."""
        return self._template.written_controls() if self.chat_template else ()

    def lay_out(self, dialogues: Sequence[Dialogue], day: str | None = None) -> list[Layout]:
        """The sequences that each dialogue is trained on. `day` is the date for a template that writes one."""
        if self.bare:
            return [Layout([until_last_answer(_bare_spans(dialogue))]) for dialogue in dialogues]
        layouts = self._template.lay_out(dialogues, day)
        return [Layout([*map(self._join, one.sequences)], one.losses, one.refusal) for one in layouts]

    def encode_spans(self, spans: Iterable[Span]) -> tuple[list[int], list[bool]]:
        """The ids, and which of them are scored."""
        ids: list[int] = []
        scored: list[bool] = []
        for span in spans:
            part = self.encode(span.content) if isinstance(span.content, str) else span.content
            ids += part
            scored += [span.scored] * len(part)
        return ids, scored

    def chat_text(self, dialogue: Dialogue) -> str:
        """The prompt as the template writes it, with its control tokens spelled."""
        spans = _bare_spans(dialogue) if self.bare else self._template.prompt(dialogue)
        return "".join(span.content if isinstance(span.content, str) else self.spell(span.content) for span in spans)

    def chat_prompt(self, dialogue: Dialogue) -> Prompt:
        """Up to where the next answer begins."""
        spans = _bare_spans(dialogue) if self.bare else self._join(self._template.prompt(dialogue))
        at = next((at for at, span in enumerate(spans) if span.role == "user"), 0)
        head, rest = (self.encode_spans(part)[0] for part in (spans[:at], spans[at:]))
        return Prompt(head + rest, len(head))


def _bare_spans(dialogue: Dialogue) -> list[Span]:
    return [Span(text, is_learned, role) for role, text, is_learned in turns(dialogue)]
