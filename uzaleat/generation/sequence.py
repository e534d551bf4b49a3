"""One sequence as it is generated: its sampler, its tokens and its stop strings. It is handed each step's logits."""

import secrets
from collections.abc import Sequence
from typing import Protocol

from uzaleat.errors import UzaleatError
from uzaleat.options import SamplingOptions
from uzaleat.plugins.hookspecs import Reals
from uzaleat.sampling import Mirostat, Sampler, guided
from uzaleat.tokenizer import Tokenizer

MAX_PROMPT_CHARS = 2**20  # checked before a text is encoded
TEMPERATURE, TOP_P = 0.8, 0.9
MAX_CHARS_PER_TOKEN = 256  # on average, in a reply that is longer than any prompt


def checked(text: str, what: str = "the prompt") -> str:
    if len(text) > MAX_PROMPT_CHARS:
        raise UzaleatError(f"{what} is over the limit of {MAX_PROMPT_CHARS:,} characters; give only a part of it")
    return text


def shortened(prompt: Sequence[int], head: int, room: int) -> list[int]:
    """At most `room` tokens: its end, after as many of its first `head` as fit half of that."""
    kept = min(head, room // 2)
    return [*prompt[:kept], *prompt[kept:][kept - room :]]


class StopStrings:
    """Text that may be the start of one is held back, so that no part of a stop string is ever shown."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.found = False

    def push(self, piece: str, is_last: bool = False) -> str:
        """The text that is now safe to show. The stop that is complete first wins, however the text comes in pieces."""
        text = self._held + piece
        if ends := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.found, self._held = True, ""
            return text[: min(ends)[1]]
        tail = range(max(0, len(text) - max(map(len, self._stops), default=0)), len(text))
        doubtful = (at for at in tail if any(stop.startswith(text[at:]) for stop in self._stops))
        safe = len(text) if is_last else next(doubtful, len(text))
        self._held = text[safe:]
        return text[:safe]


def fresh_seed() -> int:
    return secrets.randbelow(10**6)


def sampler_for(options: SamplingOptions, seed: int, prompt: Sequence[int]) -> Sampler:
    """The default top-p applies only without Mirostat, min-p and typical sampling, which replace it."""
    mirostat = None
    if options.mirostat_tau or options.mirostat_rate:
        mirostat = Mirostat(options.mirostat_tau or Mirostat.tau, options.mirostat_rate or Mirostat.rate)
    return Sampler(
        temperature=TEMPERATURE if options.temperature is None else options.temperature,
        top_p=options.top_p or (1 if mirostat or options.min_p or options.typical_p else TOP_P),
        top_k=options.top_k or 0,
        seed=seed,
        min_p=options.min_p or 0,
        typical_p=options.typical_p or 1,
        mirostat=mirostat,
        presence_penalty=options.presence_penalty or 0,
        frequency_penalty=options.frequency_penalty or 0,
        repetition_penalty=options.repetition_penalty or 1,
        prompt=prompt,
    )


def _left_open(prompt: Sequence[int], tokenizer: Tokenizer) -> list[int]:
    """An encoder's tokenizer closes each text, as with [SEP], and a text that is to be continued must stay open."""
    ids, closing = list(prompt), [] if tokenizer.mask_id is None else tokenizer.prompt_edges[1]
    return ids[: -len(closing)] if closing and ids[-len(closing) :] == closing else ids


class LogitsProcessor(Protocol):
    def adjusted(self, logits: Reals) -> Reals: ...

    def ends_with(self, token: int) -> bool:
        """Is told of each token that is written."""


class SequenceState:
    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        options: SamplingOptions,
        usual_tokens: int,
        processors: Sequence[LogitsProcessor] = (),
        is_reply: bool = False,
    ) -> None:
        self.text = ""
        self.token_ids: list[int] = []
        self.max_tokens = usual_tokens if options.max_tokens is None else options.max_tokens
        self.seed = fresh_seed() if options.seed is None else options.seed
        self.stopped = False  # by the model itself, a stop string or a logits processor, not by the limit on tokens
        self.is_finished = not self.max_tokens
        self._scale = 1 if options.cfg_scale is None else options.cfg_scale
        unwanted = checked(options.negative_prompt or "", "--negative-prompt")
        negative = [tokenizer.encode_prompt(unwanted)] if self._scale != 1 else []
        # What the model must read: the text so far and, under guidance, the same after the negative prompt.
        self.readings = [_left_open(opening, tokenizer) or [tokenizer.start_id] for opening in (prompt, *negative)]
        self.sampler = sampler_for(options, self.seed, self.readings[0])
        self._tokenizer, self._processors = tokenizer, processors
        self._reply_end = tokenizer.reply_end if is_reply else ""
        self._stream, self._stops = tokenizer.stream(), StopStrings([*options.stop, *filter(None, [self._reply_end])])

    def draw(self, after_readings: Sequence[Reals] | Reals) -> int:
        """A model may have more logits than its tokenizer has tokens, as padding."""
        logits, *unwanted = (one[: self._tokenizer.vocab_size] for one in after_readings)
        if unwanted:
            logits = guided(logits, unwanted[0], self._scale)
        for processor in self._processors:
            logits = processor.adjusted(logits)
        return self.sampler.draw(logits)

    def add(self, token: int) -> str:
        """The text that is now safe to show."""
        if token in self._tokenizer.stop_ids:
            self.stopped = True
            return self.end()
        for tokens in (self.token_ids, *self.readings):
            tokens.append(token)
        piece = self._stops.push(self._stream.push(token))
        if self._reply_end and not self.text:  # the space after "Assistant:" is a part of the first token
            piece = piece.lstrip(" ")
        self.text += piece
        if len(self.text) > (most := MAX_PROMPT_CHARS + MAX_CHARS_PER_TOKEN * len(self.token_ids)):
            raise UzaleatError(f"the model's tokens spell over {most:,} characters, the limit for so few of them")
        self.stopped = any([self._stops.found, *(processor.ends_with(token) for processor in self._processors)])
        return piece + self.end() if self.stopped or len(self.token_ids) == self.max_tokens else piece

    def end(self) -> str:
        """The text that was held back."""
        piece = "" if self._stops.found else self._stops.push(self._stream.finish(), is_last=True)
        self.text += piece
        self.stopped |= self._stops.found
        self.is_finished = True
        return piece
