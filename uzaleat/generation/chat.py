"""A conversation, kept within the model's context."""

import bisect
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from uzaleat.generation.completion import Completion, usual_tokens
from uzaleat.generation.sequence import MAX_PROMPT_CHARS, checked, fresh_seed
from uzaleat.options import SamplingOptions
from uzaleat.plugins.runtime import Runtime
from uzaleat.tokenizer import Dialogue, Message, Tokenizer
from uzaleat.tokenizer.tokenizer import Prompt

REPLY_TOKENS = 512
CONTINUATION_TOKENS = 128  # a model of plain text seldom stops by itself


def growing_text(messages: Sequence[Message]) -> str:
    """A conversation, to a model that learned from plain text and so knows no turns."""
    return "".join(message.content + "\n" * (message.role != "user") for message in messages)


def encode_dialogue(tokenizer: Tokenizer, knows_turns: bool, dialogue: Dialogue) -> Prompt:
    """Up to where the next answer begins."""
    if knows_turns:
        return tokenizer.chat_prompt(dialogue)
    system = [message for message in dialogue.messages[:1] if message.role == "system"]
    head = len(tokenizer.encode_prompt(growing_text(system))) if system else 0
    return Prompt(tokenizer.encode_prompt(growing_text(dialogue.messages)), head)


def reply_tokens(runtime: Runtime, knows_turns: bool) -> int:
    """The default limit on a reply."""
    if runtime.plugin.declares_nothing:
        return usual_tokens(runtime)
    return REPLY_TOKENS if knows_turns else CONTINUATION_TOKENS


class Chat:
    def __init__(
        self,
        runtime: Runtime,
        tokenizer: Tokenizer,
        knows_turns: bool,
        system: str | None,
        options: SamplingOptions,
        notify: Callable[[str], None],
    ) -> None:
        self._runtime, self._tokenizer, self._knows_turns, self._notify = runtime, tokenizer, knows_turns, notify
        self._system = [Message("system", checked(system, "--system"))] if system else []
        self._turns: list[tuple[str, Completion]] = []
        self._forgotten = 0  # turns that the model no longer sees
        self.seed = fresh_seed() if options.seed is None else options.seed
        self._options = options.with_defaults({"max_tokens": reply_tokens(runtime, knows_turns)})

    @property
    def messages(self) -> list[dict[str, str]]:
        """The whole conversation so far."""
        return [message.to_json() for message in self._messages(0)]

    def clear(self) -> None:
        """Starts a new conversation, with the same system text."""
        self._turns, self._forgotten = [], 0

    def reply(self, text: str) -> Completion:
        """The answer, which is made as it is iterated. The history keeps as much of it as was."""
        checked(text, "the message")
        options = replace(self._options, seed=(self.seed + len(self._turns)) % 2**63)
        ids, head = self._fitting_prompt(text)
        completion = Completion(self._runtime, self._tokenizer, ids, options, head, self._knows_turns)
        self._turns.append((text, completion))
        return completion

    def _messages(self, first: int) -> list[Message]:
        turns = ((Message("user", text), Message("assistant", reply.text)) for text, reply in self._turns[first:])
        return [*self._system, *(message for turn in turns for message in turn)]

    def _fitting_prompt(self, text: str) -> Prompt:
        """Old turns go until there is room for an answer as long as the longest so far, or for half the context."""
        if self._tokenizer.bare:  # a model of the C++ uzaLEAT never saw a second turn, nor a mark between turns
            self._forgotten = len(self._turns)
        context, before = self._runtime.reach, self._forgotten
        room = min(context // 2, max((len(reply.token_ids) for _, reply in self._turns), default=0))

        @functools.cache
        def prompt_from(first: int) -> Prompt:
            dialogue = Dialogue((*self._messages(first), Message("user", text)))
            return encode_dialogue(self._tokenizer, self._knows_turns, dialogue)

        def fits(first: int) -> bool:
            history = sum(len(said) + len(reply.text) for said, reply in self._turns[first:])
            return history <= MAX_PROMPT_CHARS and len(prompt_from(first).ids) <= context - room

        if not fits(before):
            self._forgotten = bisect.bisect_left(range(len(self._turns)), True, before, key=fits)
        prompt = prompt_from(self._forgotten)
        if self._forgotten and not before:
            self._notify(
                f"the conversation has outgrown the context of {context} tokens, so the oldest turns are dropped"
            )
        if len(prompt.ids) > context:
            self._notify(f"this takes {len(prompt.ids):,} tokens, and the model reads only {context:,} of them")
        return prompt
