"""One continuation of some tokens, as a stream of text."""

import secrets
import time
from collections.abc import Callable, Iterator, Sequence

from uzaleat.data import Tokenizer
from uzaleat.generation.stopping import StopStrings
from uzaleat.options import SamplingOptions
from uzaleat.plugins.hookspecs import Reals
from uzaleat.plugins.live import LiveModel
from uzaleat.plugins.plain import generate_at_once
from uzaleat.sampling import Mirostat, Sampler, guided

MAX_TOKENS, TEMPERATURE, TOP_P = 256, 0.8, 0.9
PLAIN_MAX_TOKENS = 50  # as in the C++ uzaLEAT


def fresh_seed() -> int:
    return secrets.randbelow(10**6)


def sampler_for(options: SamplingOptions, seed: int) -> Sampler:
    """The usual top-p gives way to a cut that is meant to take its place."""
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
    )


class Completion:
    """Iterate over it for pieces of text as they are made. Its attributes grow as it goes, and `finish` runs it out."""

    def __init__(
        self, model: LiveModel, tokenizer: Tokenizer, prompt: Sequence[int], options: SamplingOptions, kept: int = 0
    ) -> None:
        """The prompt's first `kept` tokens stay in the model's view when the text outgrows its context."""
        self.text = ""
        self.token_ids: list[int] = []
        self.seed = fresh_seed() if options.seed is None else options.seed
        self.stopped = False  # by the model itself or a stop string, not by the limit on tokens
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
        stream, stops = self._tokenizer.stream(), StopStrings(self._options.stop)
        for token in self._tokens(prompt):
            if token in self._tokenizer.stop_ids:
                self.stopped = True
                break
            self.token_ids.append(token)
            yield from self._shown(stops.push(stream.push(token)))
            if stops.found:
                break
        if not stops.found:
            yield from self._shown(stops.push(stream.finish(), is_last=True))
        self.stopped |= stops.found

    def _shown(self, piece: str) -> list[str]:
        self.text += piece
        return [piece] if piece else []

    def _tokens(self, tokens: list[int]) -> Iterator[int]:
        options, model = self._options, self._model
        sampler = sampler_for(options, self.seed)
        usual = PLAIN_MAX_TOKENS if model.declares_nothing else MAX_TOKENS
        draw = self._one_by_one if "model_logits" in model.hooks else self._all_at_once
        return draw(tokens, sampler, usual if options.max_tokens is None else options.max_tokens)

    def _all_at_once(self, tokens: list[int], sampler: Sampler, max_tokens: int) -> Iterator[int]:
        model, began = self._model, time.perf_counter()
        if not max_tokens:
            return
        if "model_seed" in model.hooks.own:
            model.hooks.call("model_seed", seed=self.seed)
        context = model.reach
        kept = min(self._kept, context // 2)
        prompt = tokens[:kept] + tokens[kept:][kept - context :]
        written = generate_at_once(
            model.hooks, prompt, max_tokens, sampler.temperature, sampler.top_p, model.sizes.vocab
        )
        self.tokens_per_s = len(written) / (time.perf_counter() - began)
        yield from written

    def _scores(self, prompt_length: int) -> Callable[[list[int]], Reals]:
        """From the text so far to the logits of the tokenizer's tokens: a model may have more, as padding."""
        model, tokenizer, scale = self._model, self._tokenizer, self._options.cfg_scale
        if scale is None or scale == 1:
            model.prepare_decoding()
            return lambda tokens: model.reader.logits_after(tokens, self._kept)[: tokenizer.vocab_size]
        pair, negative = model.pair(), tokenizer.encode_prompt(self._options.negative_prompt or "")

        def scores(tokens: list[int]) -> Reals:
            other = (negative or [tokenizer.start_id]) + tokens[prompt_length:]
            wanted, unwanted = pair.logits_after(tokens, other, self._kept)
            return guided(wanted[: tokenizer.vocab_size], unwanted[: tokenizer.vocab_size], scale)

        return scores

    def _one_by_one(self, tokens: list[int], sampler: Sampler, max_tokens: int) -> Iterator[int]:
        model, scores, decoding = self._model, self._scores(len(tokens)), 0.0
        for count in range(max_tokens):
            began = time.perf_counter()
            token = sampler.draw(scores(tokens))
            seconds = time.perf_counter() - began
            if count:
                decoding += seconds
                self.tokens_per_s = count / decoding
            else:
                self.prompt_tokens_per_s = min(len(tokens), model.reach) / seconds
            tokens.append(token)
            yield token
