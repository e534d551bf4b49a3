"""One continuation of some tokens, as a stream of text."""

import secrets
import time
from collections.abc import Iterator, Sequence

from uzaleat.data import Tokenizer
from uzaleat.options import SamplingOptions
from uzaleat.plugins.live import LiveModel
from uzaleat.plugins.plain import generate_at_once
from uzaleat.sampling import Sampler

MAX_TOKENS, TEMPERATURE, TOP_P = 256, 0.8, 0.9
PLAIN_MAX_TOKENS = 50  # as in the C++ uzaLEAT


def fresh_seed() -> int:
    return secrets.randbelow(10**6)


class Completion:
    """Iterate over it for pieces of text as they are made. Its attributes grow as it goes, and `finish` runs it out."""

    def __init__(
        self, model: LiveModel, tokenizer: Tokenizer, prompt: Sequence[int], options: SamplingOptions, kept: int = 0
    ) -> None:
        """The prompt's first `kept` tokens stay in the model's view when the text outgrows its context."""
        self.text = ""
        self.token_ids: list[int] = []
        self.seed = fresh_seed() if options.seed is None else options.seed
        self.stopped = False  # by the model itself, not by the limit on tokens
        self.prompt_tokens_per_s = self.tokens_per_s = 0.0
        self._model, self._tokenizer, self._options, self._kept = model, tokenizer, options, kept
        self._pieces = self._text(list(prompt) or [tokenizer.start_id])

    def __iter__(self) -> Iterator[str]:
        return self._pieces

    def __str__(self) -> str:
        return self.finish().text

    def finish(self) -> "Completion":
        for _ in self:
            pass
        return self

    def _text(self, prompt: list[int]) -> Iterator[str]:
        stream = self._tokenizer.stream()
        for token in self._tokens(prompt):
            if token in self._tokenizer.stop_ids:
                self.stopped = True
                break
            self.token_ids.append(token)
            if piece := stream.push(token):
                self.text += piece
                yield piece
        if piece := stream.finish():
            self.text += piece
            yield piece

    def _tokens(self, tokens: list[int]) -> Iterator[int]:
        options, model = self._options, self._model
        temperature = TEMPERATURE if options.temperature is None else options.temperature
        sampler = Sampler(temperature, options.top_p or TOP_P, options.top_k or 0, self.seed)
        usual = PLAIN_MAX_TOKENS if model.declares_nothing else MAX_TOKENS
        draw = self._one_by_one if "model_logits" in model.hooks else self._all_at_once
        return draw(tokens, sampler, usual if options.max_tokens is None else options.max_tokens)

    def _all_at_once(self, tokens: list[int], sampler: Sampler, max_tokens: int) -> Iterator[int]:
        model, began = self._model, time.perf_counter()
        if not max_tokens:
            return
        if "model_seed" in model.hooks.own:
            model.hooks.call("model_seed", seed=self.seed)
        context = model.sizes.context
        kept = min(self._kept, context // 2)
        prompt = tokens[:kept] + tokens[kept:][kept - context :]
        written = generate_at_once(
            model.hooks, prompt, max_tokens, sampler.temperature, sampler.top_p, model.sizes.vocab
        )
        self.tokens_per_s = len(written) / (time.perf_counter() - began)
        yield from written

    def _one_by_one(self, tokens: list[int], sampler: Sampler, max_tokens: int) -> Iterator[int]:
        model = self._model
        model.prepare_decoding()
        decoding = 0.0
        for count in range(max_tokens):
            began = time.perf_counter()
            token = sampler.draw(model.reader.logits_after(tokens, self._kept)[: self._tokenizer.vocab_size])
            seconds = time.perf_counter() - began
            if count:
                decoding += seconds
                self.tokens_per_s = count / decoding
            else:
                self.prompt_tokens_per_s = min(len(tokens), model.reach) / seconds
            tokens.append(token)
            yield token
