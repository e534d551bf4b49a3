"""What a model is asked: each answer in some tokenized dialogues, with all that comes before it; or a prompt alone."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from uzaleat.data import Documents
from uzaleat.data.records import texts_of
from uzaleat.data.store import DIALOGUE, token_ids
from uzaleat.errors import UzaleatError
from uzaleat.generation.chat import encode_dialogue
from uzaleat.generation.sequence import checked
from uzaleat.tokenizer import Dialogue, Tokenizer
from uzaleat.tokenizer.tokenizer import Prompt

PLAIN_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '\\n\\n' }}{% endfor %}"
)


def with_any_template(tokenizer: Tokenizer) -> Tokenizer:
    """A model with no chat template gets one that writes a dialogue as plain text, and so marks the answers."""
    return tokenizer if tokenizer.chat_template or tokenizer.bare else tokenizer.with_template(PLAIN_TEMPLATE, {})


@dataclass(frozen=True)
class Question:
    text: str  # the user's last message, to show
    prompt: Prompt  # all that the model reads
    wanted_ids: Sequence[int] = ()  # the right answer with its stop token, if there is one
    number: int = 0  # among its fellows, from 0; sampling adds it to the seed
    max_tokens: int | None = None  # of its answer, in place of the usual limit


def questions_of(dialogues: Mapping[int, Dialogue], tokenizer: Tokenizer, knows_turns: bool = True) -> list[Question]:
    """For dialogues that await an answer, by their numbers."""

    def question(number: int, dialogue: Dialogue) -> Question:
        said = [message.content for message in dialogue.messages if message.role == "user"]
        try:
            checked("".join(texts_of(dialogue)))
            return Question("".join(said[-1:]), encode_dialogue(tokenizer, knows_turns, dialogue), (), number)
        except UzaleatError as error:
            raise UzaleatError(f"prompt {number + 1:,}: {error}") from error

    return [question(*numbered) for numbered in dialogues.items()]


def _answer_places(documents: Documents) -> Iterator[tuple[int, int, int]]:
    """In the store, for each run of scored tokens in a dialogue: the dialogue's start, and the run's start and end."""
    for _, entries in documents.index.chunks():
        for start, length, *_ in entries[entries["kind"] == DIALOGUE].tolist():
            is_scored = documents.store.read(np.arange(start + 1, start + length + 1)) >= 0
            edges = start + 1 + np.flatnonzero(np.diff(is_scored, prepend=False, append=False))
            yield from ((start, first, end) for first, end in edges.reshape(-1, 2).tolist())


def questions_in(documents: Documents, tokenizer: Tokenizer, limit: int | None = None) -> list[Question]:
    """One for each learned answer, in order. Its history is the data's own. Plain text has none.

    With more than `limit`, they are spread evenly, since data often comes sorted.
    """
    store, places = documents.store, list(_answer_places(documents.sequences()))
    count = len(places) if limit is None else min(limit, len(places))

    def question(number: int) -> Question:
        start, first, end = places[number * len(places) // count]
        ids = token_ids(store.read(np.arange(start, end))).tolist()
        said = [(a - start, b - start) for role, a, b in store.messages(start, first) if role == "user"]
        said = said or [(0, first - start)]
        text = tokenizer.decode(ids[slice(*said[-1])]).strip()
        return Question(text, Prompt(ids[: first - start], said[0][0]), ids[first - start :], number)

    return [question(number) for number in range(count)]
