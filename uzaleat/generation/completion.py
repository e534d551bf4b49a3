"""One continuation of some tokens, as a stream of text."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence

from uzaleat.errors import UzaleatError
from uzaleat.generation.sequence import SequenceState, shortened
from uzaleat.options import SamplingOptions, flag
from uzaleat.plugins.hookspecs import Reals
from uzaleat.plugins.runtime import Runtime
from uzaleat.tokenizer import Tokenizer

MAX_TOKENS = 256
PLAIN_MAX_TOKENS = 50  # as in the C++ uzaLEAT
_NEEDING_LOGITS = (
    "top_k",
    "min_p",
    "typical_p",
    "mirostat_tau",
    "mirostat_rate",
    "presence_penalty",
    "frequency_penalty",
)


def check_samplers(runtime: Runtime, options: SamplingOptions, *others: str) -> None:
    """`others` name whatever else is asked for that works on logits."""
    asked = [flag(name) for name in _NEEDING_LOGITS if getattr(options, name)]
    asked += [flag(name) for name in ("cfg_scale", "repetition_penalty") if getattr(options, name) not in (None, 1)]
    asked += others
    if asked and not runtime.can_stream:
        raise UzaleatError(f"{asked[0]} needs the function model_logits, which the plugin {runtime.source.name} lacks")


def usual_tokens(runtime: Runtime) -> int:
    return PLAIN_MAX_TOKENS if runtime.plugin.declares_nothing else MAX_TOKENS


class Writer:
    """Runs the model for one sequence. The first `kept` tokens stay in its view when the text outgrows its context."""

    def __init__(self, runtime: Runtime, sequence: SequenceState, kept: int = 0) -> None:
        self._runtime, self._sequence, self._kept = runtime, sequence, kept
        self.prompt_tokens_per_s = self.tokens_per_s = 0.0

    def __iter__(self) -> Iterator[str]:
        """A piece for each token, which may be empty."""
        sequence = self._sequence
        tokens = self._one_by_one() if self._runtime.can_stream else self._all_at_once()
        while not sequence.is_finished:
            yield sequence.end() if (token := next(tokens, None)) is None else sequence.add(token)

    def _all_at_once(self) -> Iterator[int]:
        runtime, sequence, began = self._runtime, self._sequence, time.perf_counter()
        prompt, sampler = shortened(sequence.readings[0], self._kept, runtime.reach), sequence.sampler
        written = runtime.generate(prompt, sequence.max_tokens, sampler.temperature, sampler.top_p, sequence.seed)
        self.tokens_per_s = len(written) / (time.perf_counter() - began)
        yield from written

    def _reader(self) -> Callable[[], Sequence[Reals] | Reals]:
        runtime, (tokens, *negative) = self._runtime, self._sequence.readings
        if negative:
            pair = runtime.pair()
            return lambda: pair.logits_after(tokens, negative[0], self._kept)
        runtime.prepare_decoding()
        return lambda: [runtime.reader.logits_after(tokens, self._kept)]

    def _one_by_one(self) -> Iterator[int]:
        sequence, read, decoding = self._sequence, self._reader(), 0.0
        for count in itertools.count():
            began = time.perf_counter()
            token = sequence.draw(read())
            seconds = time.perf_counter() - began
            if count:
                decoding += seconds
                self.tokens_per_s = count / decoding
            else:
                self.prompt_tokens_per_s = min(len(sequence.readings[0]), self._runtime.reach) / seconds
            yield token


class Completion:
    """Iterate over it for pieces of text as they are made. Its attributes grow as it goes, and `finish` runs it out."""

    def __init__(
        self,
        runtime: Runtime,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        options: SamplingOptions,
        kept: int = 0,
        is_reply: bool = False,
    ) -> None:
        sequence = SequenceState(tokenizer, prompt, options, usual_tokens(runtime), is_reply=is_reply)
        self.text, self.token_ids, self.seed = "", sequence.token_ids, sequence.seed
        self.temperature = sequence.sampler.temperature
        self.stopped = False  # by the model itself or a stop string, not by the limit on tokens
        self.prompt_tokens_per_s = self.tokens_per_s = 0.0
        self._pieces = self._follow(Writer(runtime, sequence, kept), sequence)

    def __iter__(self) -> Iterator[str]:
        return self._pieces

    def __str__(self) -> str:
        return self.finish().text

    def __repr__(self) -> str:
        return f"Completion(text={self.text!r}, stopped={self.stopped})"

    def finish(self) -> "Completion":
        for _ in self:
            pass
        return self

    def _follow(self, writer: Writer, sequence: SequenceState) -> Iterator[str]:
        for piece in writer:
            self.text, self.stopped = sequence.text, sequence.stopped
            self.prompt_tokens_per_s, self.tokens_per_s = writer.prompt_tokens_per_s, writer.tokens_per_s
            if piece:
                yield piece
