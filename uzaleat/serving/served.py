"""The model that is served: turns each request into work for it, within the limits."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from uzaleat.data.records import texts_of
from uzaleat.engine import Engine
from uzaleat.errors import OptionError
from uzaleat.generation.batching import SlotBatch, fitting_slots
from uzaleat.generation.chat import CONTINUATION_TOKENS, REPLY_TOKENS, growing_text
from uzaleat.generation.completion import Writer, check_samplers
from uzaleat.generation.jobs import InTurn
from uzaleat.generation.logits_processors import Bias, Schemas
from uzaleat.generation.sequence import LogitsProcessor, SequenceState
from uzaleat.model import Model, embedder_of, opened
from uzaleat.monitor import Monitor
from uzaleat.options import size_text
from uzaleat.plugins.engine_runtime import EngineRuntime
from uzaleat.plugins.hookspecs import Reals
from uzaleat.serving import limits
from uzaleat.serving.errors import ApiError
from uzaleat.serving.requests import ChatBody, CompletionBody, EmbeddingBody, Prompt, Writing
from uzaleat.serving.scheduling import RequestQueue
from uzaleat.tokenizer.dialogue import Dialogue

USUAL_SLOTS = 8
USUAL_TOKENS = 4096  # of a conversation; a slot takes memory for the text that it has
COMPLETION_TOKENS = 16  # OpenAI's default
LONG_REPLY_TOKENS = 4096  # a small model may never stop
CHARS_PER_TOKEN = 16  # far more than a text's mean
SLICE_TOKENS = 256  # that a reply writes before it must give way to an equal
EMBEDDED_TOGETHER = 2048  # tokens, after which another request may have its turn


def _fitting_slots(engine: Engine, monitor: Monitor) -> int:
    slots, each = fitting_slots(engine, tokens := min(engine.context, USUAL_TOKENS), USUAL_SLOTS)
    if slots < USUAL_SLOTS:
        monitor.note(f"A text of {tokens:,} tokens takes {size_text(each)}, so it takes {slots} at once; see --slots.")
    return slots


class Embedding:
    def __init__(self, texts: list[list[int]], prompt: str) -> None:
        self.texts, self.prompt, self.vectors = texts, prompt, list[Reals]()


class Served:
    """The served model. Only `queue.serve` runs it; all other methods may be called from any thread."""

    def __init__(self, model: Model, slots: int | None, monitor: Monitor) -> None:
        self._model, header = opened(model)
        self._tokenizer, self._knows_turns, self._system = header.tokenizer, header.knows_turns, header.system
        self.sampling = header.sampling
        self._schemas, plugin = Schemas(self._tokenizer), self._model.plugin
        self._embedder, self._writes = embedder_of(model), plugin.writes and header.has_head
        self.name, self.created = model.name.removesuffix(".uleat"), int(model.path.stat().st_mtime)
        self.context = self._model.context if self._embedder else min(self._model.reach, limits.MAX_PROMPT_TOKENS)
        self.kind = "encoder" if not self._writes else "dialogue" if self._knows_turns else "text"
        self._slots = 2  # that guidance needs; a plugin starts a second instance of itself
        self.queue: RequestQueue[Any]
        if self._embedder:
            self.queue = RequestQueue(InTurn(self._embed_or_write, lambda request: 0), 1)
            self.manner = "embeddings" + ", and a reply at a time" * self._writes
        elif isinstance(self._model, EngineRuntime) and self._model.decodes:
            engine = self._model.engine
            self._slots = slots or _fitting_slots(engine, monitor)
            batch = SlotBatch(engine.decoder_with(self._slots), self._slots, engine.reach)
            self.queue = RequestQueue(batch, SLICE_TOKENS)
            self.manner = f"{self._slots} replies at once" if self._slots > 1 else "a reply at a time"
        else:
            turns = InTurn(self._write, lambda sequence: sum(map(len, sequence.readings)))
            self.queue, self.manner = RequestQueue(turns, SLICE_TOKENS), "a reply at a time"

    def _write(self, sequence: SequenceState) -> Iterator[str]:
        """Generates a reply. One call of `model_generate` is one piece, since such a plugin cannot be paused."""
        pieces = Writer(self._model, sequence)
        yield from pieces if self._model.can_stream else ["".join(pieces)]

    def _embed(self, embedding: Embedding) -> Iterator[str]:
        assert self._embedder
        while rest := embedding.texts[len(embedding.vectors) :]:
            texts = rest[: max(1, bisect.bisect(list(itertools.accumulate(map(len, rest))), EMBEDDED_TOGETHER))]
            embedding.vectors += list(self._embedder.vectors(texts, embedding.prompt))
            yield ""

    def _embed_or_write(self, request: Embedding | SequenceState) -> Iterator[str]:
        return self._embed(request) if isinstance(request, Embedding) else self._write(request)

    def _require_kind(self, encoder: bool) -> None:
        if not (self._embedder if encoder else self._writes):
            what = "writes text; embeddings need an encoder" if encoder else "is an encoder; it gives only embeddings"
            raise ApiError(400, f"{self.name} {what}", "model_not_supported", "model")

    def _too_long(self, param: str, count: str) -> ApiError:
        what = "the conversation" if param == "messages" else param
        message = f"{what} has {count} tokens, and the limit is {self.context:,}; shorten it"
        return ApiError(400, message, "context_length_exceeded", param)

    def _refuse_far_too_long(self, texts: Iterable[str], param: str) -> None:
        """Refuses a text far beyond the context without encoding it all, which would delay other replies."""
        pieces = (piece for text in texts for piece in self._tokenizer.cut(text))
        if any(
            count > 2 * self.context for count in itertools.accumulate(map(len, map(self._tokenizer.encode, pieces)))
        ):
            raise self._too_long(param, f"over {2 * self.context:,}")

    def _fitting(self, ids: list[int], param: str) -> list[int]:
        if len(ids) > self.context:
            raise self._too_long(param, f"{len(ids):,}")
        return ids

    def _ids(self, prompt: Prompt, param: str) -> list[int]:
        if isinstance(prompt, str):
            self._refuse_far_too_long([prompt], param)
            return self._fitting(self._tokenizer.encode_prompt(prompt), param)
        if not all(0 <= token < self._tokenizer.vocab_size for token in prompt):
            message = f"{param} has an id outside this model's 0 to {self._tokenizer.vocab_size - 1:,}; send text"
            raise ApiError(400, message, "invalid_value", param)
        return self._fitting(prompt, param)

    def _processors(self, body: Writing) -> list[LogitsProcessor]:
        processors: list[LogitsProcessor] = (
            [Bias(body.logit_bias, self._tokenizer.vocab_size)] if body.logit_bias else []
        )
        return processors if (schema := body.json_schema()) is None else [*processors, self._schemas.start(schema)]

    def _sequences(self, body: Writing, prompts: Sequence[list[int]], usual_tokens: int) -> list[SequenceState]:
        body.check_supported()
        if len(prompts) * body.n > limits.MAX_CHOICES:
            raise ApiError(400, f"n times the prompts is over the limit of {limits.MAX_CHOICES}", "invalid_value", "n")
        choices = [body.sampling(choice) for choice in range(body.n)]
        steered = ["logit_bias"] * bool(body.logit_bias) + ["response_format"] * (body.json_schema() is not None)
        check_samplers(self._model, choices[0], *steered)
        self._ids(choices[0].negative_prompt or "", "negative_prompt")
        if choices[0].cfg_scale not in (None, 1) and self._slots < 2:
            raise ApiError(400, "cfg_scale needs a server with two slots or more", "invalid_value", "cfg_scale")
        pairs = itertools.product(prompts, [choice.with_defaults(self.sampling) for choice in choices])
        is_reply = isinstance(body, ChatBody) and self._knows_turns
        return [SequenceState(self._tokenizer, *pair, usual_tokens, self._processors(body), is_reply) for pair in pairs]

    def chat(self, body: ChatBody) -> list[SequenceState]:
        self._require_kind(encoder=False)
        messages = Dialogue(tuple(turn.message for turn in body.messages)).with_system(self._system).messages
        if self._tokenizer.bare:  # a model of the C++ uzaLEAT never saw a second turn
            messages = (*(one for one in messages[:-1] if one.role == "system"), messages[-1])
        if not self._knows_turns:  # its first reply may fill the context, so only the last message must fit
            self._ids(messages[-1].content, "messages")
            ids = self._tokenizer.encode_prompt(growing_text(messages)[-CHARS_PER_TOKEN * self.context :])
            return self._sequences(body, [ids[-self.context :]], CONTINUATION_TOKENS)
        self._refuse_far_too_long(texts_of(dialogue := Dialogue(messages)), "messages")
        prompt = self._fitting(self._tokenizer.chat_prompt(dialogue).ids, "messages")
        return self._sequences(body, [prompt], max(REPLY_TOKENS, min(self.context - len(prompt), LONG_REPLY_TOKENS)))

    def completion(self, body: CompletionBody) -> list[SequenceState]:
        self._require_kind(encoder=False)
        prompts = [self._ids(prompt, "prompt") for prompt in body.prompt]
        echoed = [i for prompt in body.prompt if body.echo and isinstance(prompt, list) for i in prompt]
        if echoed and self._tokenizer.byte_lengths[echoed].sum() > limits.MAX_BODY_BYTES:
            raise ApiError(400, f"echo is over the limit of {limits.MAX_BODY_BYTES:,} bytes", "invalid_value", "echo")
        return self._sequences(body, prompts, COMPLETION_TOKENS)

    def text_of(self, prompt: Prompt) -> str:
        return prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt)

    def embedding(self, body: EmbeddingBody) -> list[Embedding]:
        self._require_kind(encoder=True)
        embedder = self._embedder
        assert embedder
        if body.dimensions not in (None, width := embedder.width):
            raise ApiError(400, f"dimensions can only be {width:,}", "invalid_value", "dimensions")
        texts, left = [], limits.MAX_EMBEDDED_TOKENS
        try:
            opening = embedder.pooling.prompt(body.prompt_name)
        except OptionError as error:
            raise ApiError(400, str(error), "invalid_value", "prompt_name") from error

        def ids_of(prompt: Prompt, param: str) -> list[int]:
            if isinstance(prompt, str) and embedder.max_tokens:
                return embedder.cut(opening + prompt)[0]
            return self._ids(opening + prompt if isinstance(prompt, str) else prompt, param)

        for index, prompt in enumerate(body.input):
            param = f"input[{index}]" if len(body.input) > 1 else "input"
            if not prompt or not (ids := ids_of(prompt, param)):
                raise ApiError(400, f"{param} is empty", "invalid_value", param)
            if (left := left - len(ids)) < 0:
                message = f"input is over the limit of {limits.MAX_EMBEDDED_TOKENS:,} tokens in all; send it in parts"
                raise ApiError(400, message, "max_tokens_per_request", "input")
            texts.append(ids)
        return [Embedding(texts, opening)]
