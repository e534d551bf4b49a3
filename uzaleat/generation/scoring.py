"""Reads whole texts and generates nothing: their hidden states, embeddings or logits, or the chances of options."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Literal, TypeVar

import numpy as np

from uzaleat.batch import UNSCORED, Batch
from uzaleat.errors import OptionError, UzaleatError
from uzaleat.generation.sequence import checked
from uzaleat.objectives.choice import at_markers, encode_choice
from uzaleat.plugins.hookspecs import Reals
from uzaleat.plugins.runtime import Runtime
from uzaleat.pooling import Pooling
from uzaleat.sampling import log_softmax
from uzaleat.tokenizer import Tokenizer
from uzaleat.tokenizer.dialogue import exchange

Text = str | Sequence[int]
T = TypeVar("T", bound=Text)
Question = tuple[str, Sequence[str]]  # a prompt and its options

EMBEDDED_TOGETHER = 2**14  # tokens


def _require_list(texts: object) -> None:
    if isinstance(texts, str):
        raise UzaleatError("expected a list of texts; put this one in a list")
    if not isinstance(texts, Iterable):
        raise UzaleatError(f"expected a list of texts, not {texts!r:.60}")


def _ids(runtime: Runtime, tokenizer: Tokenizer, text: Text) -> list[int]:
    if isinstance(text, str):
        ids = tokenizer.encode_prompt(checked(text, "a text"))
    elif (
        isinstance(text, Iterable)
        and not isinstance(text, bytes)
        and all(isinstance(i, Integral) and 0 <= i < runtime.sizes.vocab for i in text)
    ):
        ids = list(text)
    else:
        raise UzaleatError(f"expected text, or a list of ids from 0 to {runtime.sizes.vocab - 1:,}, not {text!r:.60}")
    if len(ids) > runtime.context:
        raise UzaleatError(
            f"a text has {len(ids):,} tokens, and the model reads {runtime.context:,}; cut it into parts"
        )
    return ids


def states_of(
    runtime: Runtime, tokenizer: Tokenizer, texts: Iterable[Text], result: Literal["hidden", "logits"]
) -> list[Reals]:
    _require_list(texts)
    encoded = [_ids(runtime, tokenizer, text) for text in texts]
    ends = np.cumsum([0, *map(len, encoded)])
    inputs = np.array([token for ids in encoded for token in ids], np.int32)
    batch = Batch(inputs, np.zeros_like(inputs), np.unique(ends).astype(np.int32))  # an empty text is no segment
    return np.split(runtime.outputs(result, batch), ends[1:])[:-1]


class Embedder:
    """Makes a vector of each text. `pooling` is the model's own; an encoder that has none gets the usual one."""

    def __init__(
        self, runtime: Runtime, tokenizer: Tokenizer, pooling: Pooling | None, tensors: Mapping[str, Reals]
    ) -> None:
        self._runtime, self._tokenizer, self._tensors = runtime, tokenizer, tensors
        self.pooling = pooling or Pooling()
        self.width = self.pooling.width(runtime.sizes.hidden, tensors)
        self.max_tokens = self.pooling.max_tokens and min(self.pooling.max_tokens, runtime.context)

    def cut(self, text: str) -> tuple[list[int], bool]:
        """The ids of as much of its start as `max_tokens` allows, and whether there is more, which is not encoded."""
        assert self.max_tokens
        tokenizer, (before, after) = self._tokenizer, self._tokenizer.prompt_edges
        room, pieces, count = max(self.max_tokens - len(before) - len(after), 0), [], 0
        for piece in tokenizer.cut(checked(text, "a text")):
            pieces.append(piece)
            if (count := count + len(ids := tokenizer.encode(piece))) > room + len(pieces):
                break
        ids = ids if len(pieces) == 1 else tokenizer.encode("".join(pieces))
        return [*before, *ids[:room], *after], len(ids) > room

    def vectors(self, texts: Sequence[Sequence[int]], prompt: str) -> Reals:
        """[texts, width], for ids that begin with those of the `prompt`."""
        if not all(map(len, texts)):
            raise UzaleatError("a text has no tokens, and so no embedding")
        tokenizer = self._tokenizer
        skipped = len(tokenizer.prompt_edges[0]) + len(tokenizer.encode(prompt)) if prompt else 0
        states = states_of(self._runtime, tokenizer, texts, "hidden")
        pooled = np.array([self.pooling.pooled(one, skipped)[0] for one in states], np.float32)
        return self.pooling.finished(pooled, self._tensors)[0]

    def parts(self, texts: Iterable[T], prompt: str, warn: Callable[[str], None]) -> Iterator[tuple[list[T], Reals]]:
        """Some texts at a time, with their vectors, so that the hidden states of many need not fit the memory."""
        _require_list(texts)
        taken, waiting, tokens, cut = [], [], 0, 0
        for text in texts:
            if isinstance(text, str) and self.max_tokens:
                ids, was_cut = self.cut(prompt + text)
                cut += was_cut
            else:
                ids = _ids(self._runtime, self._tokenizer, prompt + text if isinstance(text, str) else text)
            taken.append(text)
            waiting.append(ids)
            if (tokens := tokens + len(ids)) >= EMBEDDED_TOGETHER:
                yield taken, self.vectors(waiting, prompt)
                taken, waiting, tokens = [], [], 0
        if waiting:
            yield taken, self.vectors(waiting, prompt)
        if cut:
            warn(f"this model embeds only the first {self.max_tokens:,} tokens of a text, so {cut:,} had to be cut")

    def embed(self, texts: Iterable[Text], prompt: str, warn: Callable[[str], None]) -> Reals:
        parts = (vectors for _, vectors in self.parts(texts, prompt, warn))
        return np.concatenate([np.zeros((0, self.width), np.float32), *parts])


def check_question(prompt: str, options: Sequence[str]) -> None:
    if not isinstance(prompt, str):
        raise OptionError(f"--prompt must be text, not {prompt!r:.60}")
    if isinstance(options, str) or len(options) < 2:
        raise OptionError("choosing needs two options or more; give --option for each")
    if wrong := [option for option in options if not isinstance(option, str) or not option.strip()]:
        raise OptionError(f"an --option must be text that is not blank, not {wrong[0]!r:.60}")
    checked("".join([prompt, *options]), "the question with its options")


def _normalised(scores: Reals, counts: Iterable[int]) -> list[Reals]:
    """Log-probabilities within each question."""
    return [log_softmax(part) for part in np.split(scores, list(itertools.accumulate(counts))[:-1])]


def by_scorer(
    runtime: Runtime, tokenizer: Tokenizer, questions: Sequence[Question], warn: Callable[[str], None]
) -> list[Reals]:
    """An encoder reads each question once, with all its options."""
    encoded = [encode_choice(tokenizer, *question, runtime.context) for question in questions]
    if any(was_cut for _, _, was_cut in encoded):
        warn(f"a question with its options is longer than the context of {runtime.context:,} tokens, and was shortened")
    targets = [np.where(np.isin(np.arange(len(ids)), markers), 0, UNSCORED) for ids, markers, _ in encoded]
    return at_markers(runtime, Batch.of([ids for ids, _, _ in encoded], targets))


def _continued(
    tokenizer: Tokenizer, knows_turns: bool, system: str | None, prompt: str, option: str
) -> tuple[list[int], list[int]]:
    """The ids before an option, and its own: a whole reply, or else the next words."""
    if knows_turns and not tokenizer.bare:
        (layout,) = tokenizer.lay_out([exchange(prompt, option).with_system(system)])
        if layout.refusal:
            raise UzaleatError(f"The model's chat template refuses the question: {layout.refusal}")
        ids, scored = tokenizer.encode_spans(layout.sequences[0])
        first = scored.index(True)
        return ids[:first], ids[first : first + sum(scored)]
    opening = prompt.rstrip(" ")  # a word's token begins with its space
    gap = " " * (bool(opening) and not opening[-1].isspace() and not option[0].isspace())
    return tokenizer.encode_prompt(opening) or [tokenizer.start_id], tokenizer.encode(gap + option)


def by_likelihood(
    runtime: Runtime,
    tokenizer: Tokenizer,
    knows_turns: bool,
    system: str | None,
    questions: Sequence[Question],
    warn: Callable[[str], None],
) -> list[Reals]:
    """A decoder's option is as likely as all its tokens together."""
    texts, was_cut = [], False
    for prompt, options in questions:
        pairs = [_continued(tokenizer, knows_turns, system, prompt, option) for option in options]
        if (room := runtime.context + 1 - max(len(own) for _, own in pairs)) < 1:
            raise UzaleatError(f"an option is longer than the context of {runtime.context:,} tokens")
        was_cut |= len(pairs[0][0]) > room
        texts += [(before[-room:], own) for before, own in pairs]
    if was_cut:
        warn(f"a prompt with its option is longer than the context of {runtime.context:,} tokens; only its end is read")
    score = _scored_together if runtime.can_score else _read_in_turn
    return _normalised(score(runtime, texts), [len(options) for _, options in questions])


def _scored_together(runtime: Runtime, texts: Sequence[tuple[list[int], list[int]]]) -> Reals:
    inputs = [[*before, *own][:-1] for before, own in texts]
    batch = Batch.of(inputs, [[UNSCORED] * (len(before) - 1) + own for before, own in texts])
    return -np.add.reduceat(runtime.losses(batch), batch.bounds[:-1])


def _read_in_turn(runtime: Runtime, texts: Sequence[tuple[list[int], list[int]]]) -> Reals:
    if not runtime.can_stream:
        raise UzaleatError(
            f"choose needs model_score or model_logits, and the plugin {runtime.source.name} has neither"
        )

    def likelihood(before: list[int], own: list[int]) -> float:
        return sum(log_softmax(runtime.reader.logits_after(before + own[:at]))[token] for at, token in enumerate(own))

    return np.array([likelihood(*text) for text in texts], np.float32)
